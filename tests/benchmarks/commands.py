"""How long the quick commands take with 1,000 DAGs: the best of nine, in wall and processor time.

uv run python tests/benchmarks/commands.py [FILES]
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TINYFLOW = str(Path(sys.executable).with_name("tinyflow"))
FILE = """
from tinyflow import DAG, EmptyOperator
for number in range({}, {}):
    with DAG(f"dag_{{number}}", schedule=f"{{number % 60}} {{number // 60}} * * *"):
        EmptyOperator(task_id="t")
"""


def measure(*command):
    began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    assert b"Error" not in subprocess.run(command, capture_output=True).stderr
    return time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def main(files=1000):
    with tempfile.TemporaryDirectory() as home:
        os.environ["TINYFLOW_HOME"], each = home, 1000 // files
        Path(home, "dags").mkdir()
        for first in range(0, 1000, each):
            Path(home, f"dags/d{first}.py").write_text(FILE.format(first, first + each))
        measure(TINYFLOW, "dags", "list")
        commands = {"import tinyflow": [sys.executable, "-c", "import tinyflow"]}
        commands |= {
            words: [TINYFLOW, *words.split()] for words in ("--help", "dags list", "dags trigger dag_7", "status")
        }
        for name, command in commands.items():
            wall, processor = map(min, zip(*(measure(*command) for _ in range(9)), strict=True))
            print(f"{name:<20} {wall * 1000:4.0f} ms wall {processor * 1000:4.0f} ms processor")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
