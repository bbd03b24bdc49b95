"""What one trivial task costs on each executor, beside a bare Celery task and a bare Dask future that return a result.

The target is twice the bare cost, plus that of a local task.

CPU time is that of all processes together: scheduler or client, broker and worker. It needs redis-server on the PATH.
"""

import contextlib
import io
import os
import statistics
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parent.parent))

import psutil
from clusters import KINDS, Cluster, processes_under
from tabulate import tabulate

TASKS, REPEATS = 100, 3
SHAPES = {
    "chain": f"""
        step, value = task(lambda value: value + 1, task_id="step"), 0
        for _ in range({TASKS}):
            value = step(value)
    """,
    "fan": f"task(lambda value: value + 1, task_id='step').expand(value=list(range({TASKS})))",
}
BARE_APP = """
import celery

app = celery.Celery("bare", broker={url!r}, backend={url!r})

@app.task(name="step")
def step(value):
    return value + 1
"""


class Cost(NamedTuple):
    """In milliseconds a task."""

    wall: float
    cpu: float

    def __str__(self):
        return f"{self.wall:.1f} ({self.cpu:.1f})"


def cpu_seconds(cluster):
    total = 0
    for pid in processes_under(f"{cluster.folder}/"):
        with contextlib.suppress(psutil.Error):
            total += sum(psutil.Process(pid).cpu_times()[:4])  # With the children that have ended.
    return total


def cost_of(cluster, work):
    """The median of some repeats after a first. `work` gives its wall time, and its CPU time in this process."""
    costs = []
    for _ in range(REPEATS + 1):
        before = cpu_seconds(cluster)
        wall, own_cpu = work()
        time.sleep(0.5)  # For the last processes to be reaped.
        costs.append((wall, own_cpu + cpu_seconds(cluster) - before))
    return Cost(*(statistics.median(seconds) / TASKS * 1000 for seconds in zip(*costs[1:], strict=True)))


def run_dag(cluster, shape):
    run = cluster.engine.trigger(shape)
    while run.state not in ("success", "failed"):
        time.sleep(0.1)
    assert run.state == "success"
    return (run.record.end_date - run.record.start_date).total_seconds(), 0


def run_bare(shape, submit, result):
    began, cpu_before = time.perf_counter(), time.process_time()
    if shape == "chain":
        value = 0
        for _ in range(TASKS):
            value = result(submit(value))
    else:
        value = [result(future) for future in list(map(submit, range(TASKS)))][-1]
    assert value == TASKS
    return time.perf_counter() - began, time.process_time() - cpu_before


def measure_ours(cluster):
    if cluster.kind != "local":
        cluster.start_service()
        cluster.start_worker(slots=16)
    for shape, body in SHAPES.items():
        source = f"from tinyflow import DAG, task\nwith DAG({shape!r}):\n"
        cluster.home.write(f"dags/{shape}.py", source + textwrap.indent(textwrap.dedent(body), "    "))
    cluster.home.cli("dags", "reserialize")
    cluster.start_scheduler()
    return {shape: cost_of(cluster, lambda shape=shape: run_dag(cluster, shape)) for shape in SHAPES}


@contextlib.contextmanager
def bare_celery(cluster):
    import celery

    url = cluster.home.env["TINYFLOW__CELERY__BROKER_URL"]
    worker = cluster.machine()
    worker.write("bare.py", BARE_APP.format(url=url))
    worker.start(sys.executable, "-m", "celery", "--app", "bare", "worker", "--concurrency", "16")
    with celery.Celery(broker=url, backend=url) as app:
        yield lambda value: app.send_task("step", [value]), lambda future: future.get(timeout=120)


@contextlib.contextmanager
def bare_dask(cluster):
    from distributed import Client

    cluster.start_worker(slots=16)
    with Client(cluster.home.env["TINYFLOW__DASK__CLUSTER_ADDRESS"]) as client:
        yield lambda value: client.submit(sum, [value, 1], pure=False), lambda future: future.result(120)


def measure_bare(cluster):
    cluster.start_service()
    with {"celery": bare_celery, "dask": bare_dask}[cluster.kind](cluster) as calls:
        return {shape: cost_of(cluster, lambda shape=shape: run_bare(shape, *calls)) for shape in SHAPES}


def costs_of(kind, measure):
    quiet = contextlib.redirect_stdout(io.StringIO())
    with tempfile.TemporaryDirectory() as folder, quiet, Cluster(Path(folder), kind) as cluster:
        return measure(cluster)


def rows(kind, local):
    ours = costs_of(kind, measure_ours)
    bare = costs_of(kind, measure_bare)
    for shape in SHAPES:
        target = 2 * bare[shape].wall + local[shape].wall
        verdict = "met" if ours[shape].wall <= target else "missed"
        yield [f"{kind} {shape}", ours[shape], bare[shape], local[shape], f"{target:.1f}", verdict]


if __name__ == "__main__":
    print(f"{TASKS} tasks, {os.cpu_count()} cores, everything on this machine. Milliseconds a task: wall (CPU)")
    local = costs_of("local", measure_ours)
    table = [list(map(str, row)) for kind in sys.argv[1:] or KINDS for row in rows(kind, local)]
    print(tabulate(table, ["", "ours", "bare", "local", "target", ""], disable_numparse=True))
