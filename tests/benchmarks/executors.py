"""What one trivial task costs on each executor, in a chain and side by side. It needs redis-server on the PATH."""

import contextlib
import io
import os
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from clusters import Cluster, outcome

TASKS, REPEATS = 50, 3
SHAPES = {
    "chain": f"""
        step, value = task(lambda value: value + 1, task_id="step"), 0
        for _ in range({TASKS}):
            value = step(value)
    """,
    "fan": f"task(lambda value: value + 1, task_id='step').expand(value=list(range({TASKS})))",
}


def measure(folder, kind):
    """Milliseconds a task, by shape: the median of some runs after one that warms up."""
    with Cluster(folder, kind) as cluster:
        if kind != "local":
            cluster.start_service(), cluster.start_worker(slots=16)
        cluster.start_scheduler()
        for shape, body in SHAPES.items():
            seconds = []
            for _ in range(REPEATS + 1):
                run = cluster.trigger(shape, body)
                assert outcome(run, 600) == "success"
                seconds.append((run.record.end_date - run.record.start_date).total_seconds())
            yield f"{shape} {statistics.median(seconds[1:]) / TASKS * 1000:6.1f} ms"


if __name__ == "__main__":
    print(f"{TASKS} tasks, {os.cpu_count()} cores, everything on this machine")
    for kind in sys.argv[1:] or ("local", "celery", "dask"):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            figures = list(measure(Path(folder), kind))
        print(f"{kind:8}", "   ".join(figures))
