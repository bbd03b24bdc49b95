"""What a process that a task spawns with `multiprocessing` runs first: it imports the task's DAG file again."""

import json
import os
from pathlib import Path

from tinyflow import Settings, import_dags

if __name__ == "__mp_main__":
    path, location, state = json.loads(os.environ["TINYFLOW_SPAWNED"])
    if os.path.isfile(path):
        import_dags(path, Path(path).read_bytes(), Settings(location, state))
