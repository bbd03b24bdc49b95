"""Whether the cost of a task rises with the size of its DAG, or with the history beside it."""

import os
import sqlite3
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from types import SimpleNamespace

import psutil
from harness import HERE, duration, expect, megabytes, number, table

from tinyflow import Engine

SHAPES = ("chain", "fan", "mesh", "mapped")
MOST_GROWTH, MOST_MEGABYTES = 1.5, 300
MODES = {"inline": "in process", "process": "a process each", "file": "a process each, from a DAG file"}
DAG_FILE = """
import sys
sys.path.append({folder!r})
import job, on_tinyflow
dag = on_tinyflow.build({shape!r}, job.parents({shape!r}, {size}))
"""
TIMES = "logical_date data_interval_start data_interval_end run_after queued_at start_date end_date".split()


@contextmanager
def held_still(parent):
    """A fork that ended while the others were being read would take its share of their memory out of the sum."""
    with ExitStack() as stack:
        for process in (pending := parent.children()):
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                stack.enter_context(suppress(psutil.NoSuchProcess))
                stack.callback(process.resume)
                pending += process.children()
        yield parent.children()


@contextmanager
def peak_memory():
    """The most that our descendants held together, looking every few seconds."""
    peak, ended = SimpleNamespace(megabytes=0), threading.Event()

    def watch():
        while not ended.wait(3):
            with held_still(psutil.Process(os.getpid())) as children:
                peak.megabytes = max(peak.megabytes, megabytes(*children))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        ended.set()
        thread.join()


def from_a_file(home, shape, size):
    home.add_dag("work", DAG_FILE.format(folder=str(HERE / "work"), shape=shape, size=size))
    home.tinyflow("dags", "run", shape)
    with Engine(home.path) as engine:
        run = engine.get_run(shape)
        expect(len(engine.store.tasks.column("task_id", state="success")), size, "the successful tasks")
    return {"seconds": (run.record.end_date - run.record.queued_at).total_seconds(), "megabytes": 0}


def cost(bench, shape, size, mode):
    with bench.home() as home, peak_memory() as peak:
        home.env["TINYFLOW__CORE__MAX_MAP_LENGTH"] = str(size)
        report = from_a_file(home, shape, size) if mode == "file" else bench.work(home, "tinyflow", shape, size, mode)
    return {"seconds": report["seconds"] / size, "megabytes": max(report["megabytes"], peak.megabytes)}


def by_size(bench, mode, large):
    sizes, rows = bench.size((500, large), (10, 30)), []
    for shape in SHAPES:
        plans = {
            f"{shape} of {size}": (repeats, partial(cost, bench, shape, size, mode))
            for size, repeats in zip(sizes, (3, 1), strict=True)
        }
        few, many = bench.medians(plans).values()
        if not (few and many):
            rows.append([shape, *["failed"] * 2, *"----"])
            continue
        ratio, memory = many["seconds"] / few["seconds"], many["megabytes"]
        rows.append([shape, duration(few["seconds"]), duration(many["seconds"]), number(ratio, "x")])
        rows[-1] += [bench.verdict(ratio <= MOST_GROWTH), number(memory, " MB"), bench.verdict(memory < MOST_MEGABYTES)]
    headers = ["Shape", *(f"{size:,} tasks" for size in sizes), "Growth", f"Within {MOST_GROWTH}x", "Peak memory"]
    note = "Time a task, graph building included. `[core] max_map_length` is raised."
    table(f"Growth with the DAG, {MODES[mode]}", [*headers, f"Under {MOST_MEGABYTES} MB"], rows, note)


def inline(bench):
    by_size(bench, "inline", 50_000)


def process(bench):
    by_size(bench, "process", 3000)


def process_in_full(bench):
    by_size(bench, "process", 50_000)


def file_in_full(bench):
    by_size(bench, "file", 50_000)


def copy_run(home, copies):
    """Store copies of the home's only run, each a minute before the last."""
    numbers = f"WITH RECURSIVE copy(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copy WHERE n < {copies})"
    with closing(sqlite3.connect(home.path / "tinyflow.db")) as database, database:
        for name in ("run", "task", "xcom"):
            changes = {time: f"{time} - 60 * n" for time in TIMES} | {"run": "run + n", "run_id": "run_id || n"}
            changes["id"] = "id + n" if name == "run" else "NULL"
            columns = [changes.get(row[1], f'"{row[1]}"') for row in database.execute(f"PRAGMA table_info({name})")]
            database.execute(f"{numbers} INSERT INTO {name} SELECT {', '.join(columns)} FROM copy CROSS JOIN {name}")
        return database.execute("SELECT count(*) FROM task").fetchone()[0]


def history(bench):
    runs, width, size = bench.size((20_000, 50, 500), (10, 5, 10))

    def per_task(home, mode):
        return {"seconds": bench.work(home, "tinyflow", "chain", size, mode)["seconds"] / size}

    def command(home, *words):
        seconds, output = home.tinyflow(*words, codes=(0, 1, 2))  # `status` fails for want of a scheduler.
        expect(bool(output), True, f"output from {words}")
        return {"seconds": seconds}

    works = {
        f"a task of a chain of {size}, {MODES[mode]}": partial(per_task, mode=mode) for mode in ("inline", "process")
    }
    for words in ("dags list", "status", "dags state chain"):
        works[f"`{words}`"] = lambda home, words=words: command(home, *words.split())
    with bench.home() as new, bench.home() as old:
        for home in (new, old):
            bench.work(home, "tinyflow", "chain", width, "script")
        expect(copy_run(old, runs - 1), runs * width, "the task instances of history")
        rows = []
        for work, measure in works.items():
            plans = {f"{work}, {age}": (3, partial(measure, home)) for age, home in (("new", new), ("old", old))}
            if all(found := list(bench.medians(plans).values())):
                before, after = (one["seconds"] for one in found)
                ratio = after / before
                rows.append(
                    [work, duration(before), duration(after), number(ratio, "x"), bench.verdict(ratio <= MOST_GROWTH)]
                )
    headers = ["Work", "New home", f"{runs * width:,} task instances", "Growth", f"Within {MOST_GROWTH}x"]
    table("Growth with history", headers, rows, f"The history is {runs:,} copies of a real run of the same DAG.")
