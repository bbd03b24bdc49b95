"""What tasks write about themselves. The promises are judged by this, not by the database."""

import fcntl
import os
import time
from contextlib import contextmanager
from pathlib import Path

FOLDER = Path(os.environ.get("TINYFLOW_HOME", "."))


def note(*words, folder=FOLDER):
    with open(folder / "ledger", "ab", buffering=0) as file:
        file.write(" ".join(map(str, (time.monotonic(), *words))).encode() + b"\n")


def read(folder):
    """Each line as (time, event, *details)."""
    lines = (folder / "ledger").read_text().split("\n")[:-1] if (folder / "ledger").exists() else []
    return [(float(at), *rest) for at, *rest in map(str.split, lines)]


@contextmanager
def working(ti):
    """Note the start and the end of a try, and whether a process of another try of the same task is alive."""
    run, task = f"{ti.dag_id}/{ti.run_id}", ti.task_id + f"[{ti.map_index}]" * (ti.map_index >= 0)
    (FOLDER / "locks").mkdir(exist_ok=True)
    lock = os.open(FOLDER / "locks" / f"{ti.dag_id} {ti.run_id} {task}", os.O_CREAT | os.O_RDWR)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        note("overlap", run, task)
    note("start", run, task)
    yield lock
    note("end", run, task)
    os.close(lock)
