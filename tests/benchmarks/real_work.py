"""Work other than empty tasks, each beside what it is held to. A measure checks the work, and gives rows."""

import os
import statistics
import sys
import time
from functools import partial
from typing import NamedTuple

import breadth
from breadth import CHAIN, HEAD, LOG
from harness import HERE, duration, expect, megabytes, number, table
from schedulers import started

from tinyflow import Engine

PANDAS = """
import pandas
with DAG("work"):
    task(lambda: [time.time(), pandas.__name__], task_id="stamp")() >> task(lambda: 1, task_id="after")()
"""
DEFERS = """
from datetime import timedelta
from tinyflow import BaseOperator, EmptyOperator, TimeDeltaTrigger

class Wait(BaseOperator):
    def execute(self, context):
        self.defer(trigger=TimeDeltaTrigger(timedelta(0)), method_name="done", timeout=timedelta(days=7))

    def done(self, context, event=None):
        pass

with DAG("work", max_active_runs=8):
    Wait(task_id="wait") >> [EmptyOperator(task_id=f"after_{index}") for index in range(300)]
"""
PRINTS = """
import sys, time
sys.stdout = open("printed", "w")
began = time.perf_counter()
for index in range({lines}):
    print(f"line {{index:>94}}")
sys.stdout.close()
print(time.perf_counter() - began, file=sys.__stdout__)
"""

OTHER_WORK = {
    "queued": "runs queued",
    "assets": "DAGs on other assets",
    "dags": "other DAGs",
    "paused": "paused DAGs that have a run queued",
    "waiting": "runs that wait for a signal",
    "blocked": "runs that wait for a pool",
    "ready": "runs that wait for a worker",
}


class Row(NamedTuple):
    work: str
    figure: float
    limit: float
    basis: str = ""  # Where the limit comes from.
    show: object = duration


def run_seconds(bench, source, check=None, **env):
    """From the start of a run of the DAG "work" to its end, under a scheduler that has run it once before."""
    with bench.home() as home:
        home.env |= env
        home.add_dag("work", HEAD + source)
        with started(bench, "tinyflow", {}, 1, home) as system:
            times = []
            for _ in range(bench.size(4, 2)):
                run = system.finish(system.engine.trigger("work"))
                times.append((run.record.end_date - run.record.start_date).total_seconds())
            if check:
                check(run)
    return statistics.median(times[1:])


def synced_write(folder, size):
    data = os.urandom(size)
    times = []
    for index in range(30):
        began = time.perf_counter()
        with open(folder / f"written_{index}", "wb", buffering=0) as file:
            file.write(data)
            os.fsync(file.fileno())
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def megabyte(bench):
    size = bench.size(100, 3)

    def check(run):
        expect(run.result(f"t{size - 1}"), ("b" * (size - 1)).rjust(1_000_000, "a"), "the answer")

    full = run_seconds(bench, CHAIN.format(size=size, first="'a' * 1_000_000", step="value[1:] + 'b'"), check) / size
    empty = run_seconds(bench, CHAIN.format(size=size, first=1, step="value + 1")) / size
    with bench.home() as home:
        write = synced_write(home.path, 1_000_000)
    basis = f"3 synced writes of {duration(write)}, and an empty task of {duration(empty)}"
    yield Row("a task of a chain that passes 1 MB", full, 3 * write + empty, basis)


def log(bench):
    lines = bench.size(1_000_000, 1000)

    def check(run):
        expect(run.log("talk").count("line  "), lines, "the lines in the log")

    # 100 MB of lines and a heading would just pass the usual limit.
    seconds = run_seconds(bench, LOG.format(lines=lines), check, TINYFLOW__CORE__MAX_LOG_BYTES="101000000")
    with bench.home() as home:
        plain = statistics.median(
            float(home.run(sys.executable, "-c", PRINTS.format(lines=lines))[1]) for _ in range(3)
        )
    yield Row("printing and storing 100 MB of log", seconds, 3 * plain, f"3 times the {duration(plain)} to a file")


def pandas(bench):
    delays = []
    with started(bench, "tinyflow", {"work": HEAD + PANDAS}, 1) as system:
        for _ in range(bench.size(8, 2)):
            began = time.time()
            delays.append(system.finish(system.engine.trigger("work")).result("stamp")[0] - began)
            time.sleep(bench.size(1, 0))
    yield Row("from a trigger to the first task, of a file that imports pandas", statistics.median(delays[1:]), 0.05)


def growth(bench):
    few, many = bench.size((100, 10_000), (2, 4))
    for kind, words in OTHER_WORK.items():
        figures = []
        for size in (few, many):
            with bench.home() as home:
                figures.append(float(home.run(sys.executable, HERE / "work/one_of_many.py", kind, size)[1]))
        basis = f"1.5 times the {duration(figures[0])} with {few}"
        yield Row(f"the scheduler's CPU for a run, with {many:,} {words}", figures[1], 1.5 * figures[0], basis)


def deferred_memory(bench):
    def after(count):
        for run in [system.engine.trigger("work") for _ in range(count)]:
            system.finish(run)
        return megabytes(scheduler, alone=True)

    with started(bench, "tinyflow", {"work": HEAD + DEFERS}, 1) as system:
        (scheduler,) = system.processes
        first = after(bench.size(50, 1))
        last = after(bench.size(150, 1))
    show = partial(number, unit=" MB")
    yield Row("memory after 200 runs that deferred with a timeout", last, first + 2, "2 MB over that after 50", show)


def sensors(bench):
    with bench.home() as home:
        figures = breadth.sensors(bench, home, bench.size(10_000, 3))
    deferring, _, waking = figures.values()
    yield Row("deferring 10,000 sensors", deferring, 15)
    yield Row("waking and finishing them", waking, 15)


def airflow_files(bench):
    with bench.home() as home:
        (seconds,) = breadth.airflow_discovery(bench, home, bench.size(1000, 3)).values()
    yield Row("1,000 usual Airflow files from cold", seconds, 5)


def drivers(bench):
    """Both drivers are installed here. For the comparison, modules in front of them fail as missing ones do."""
    times = {True: [], False: []}
    with bench.home() as home:
        Engine(home.path).close()
        home.run(sys.executable, "-c", "import psycopg, pymysql")
        (home.path / "hidden").mkdir()
        for name in ("psycopg", "pymysql"):
            (home.path / "hidden" / f"{name}.py").write_text("raise ImportError")
        for _ in range(bench.size(15, 1)):
            for are_installed, taken in times.items():
                home.env["PYTHONPATH"] = "" if are_installed else str(home.path / "hidden")
                taken.append(home.tinyflow("dags", "list")[0])
    with_them, without = map(statistics.median, times.values())
    yield Row("`dags list` with psycopg and pymysql", with_them, 1.05 * without, f"5% over {duration(without)} without")


MEASURES = {
    "megabyte": megabyte,
    "log-speed": log,
    "first-task": pandas,
    "one-of-many": growth,
    "deferred-memory": deferred_memory,
    "many-sensors": sensors,
    "airflow-files": airflow_files,
    "drivers": drivers,
}


def real_work(bench, names=MEASURES):
    rows = [row for name in names for row in bench.attempt(name, lambda name=name: list(MEASURES[name](bench))) or ()]
    shown = [
        [row.work, row.show(row.figure), row.show(row.limit), row.basis or "-", bench.verdict(row.figure <= row.limit)]
        for row in rows
    ]
    table("Real work", ["Work", "tinyflow", "Target", "Which is", "Met"], shown)
