"""The scheduler's CPU seconds for one run, beside many things that have nothing to do with it.

python one_of_many.py KIND COUNT
"""

import statistics
import sys
import time
from datetime import datetime

from tinyflow import DAG, Asset, BaseOperator, Engine, Signal


class Work(BaseOperator):
    def execute(self, context):
        pass


class Wait(BaseOperator):
    def execute(self, context):
        self.defer(trigger=Signal("an answer"), method_name="execute")


def add(engine, dag_id, operator=Work, arguments=None, **options):
    with DAG(dag_id, **options) as dag:
        operator(task_id="only", **(arguments or {}))
    engine.add(dag)


def queued(engine, count):
    for index in range(count):
        engine.trigger("work", run_id=f"r{index}")


def assets(engine, count):
    for index in range(count):
        add(engine, f"other_{index}", schedule=[Asset(f"asset_{index}")])


def dags(engine, count):
    for index in range(count):
        add(engine, f"other_{index}", schedule="@daily", start_date=datetime(2100, 1, 1))


def paused(engine, count):
    for index in range(count):
        add(engine, f"other_{index}", is_paused_upon_creation=True)
        engine.trigger(f"other_{index}")


def in_progress(engine, count, operator, **arguments):
    for index in range(count):
        dag_id = f"other_{index // 10}"
        if index % 10 == 0:
            add(engine, dag_id, operator, arguments)
        engine.trigger(dag_id)


def waiting(engine, count):
    in_progress(engine, count, Wait)


def blocked(engine, count):
    engine.set_pool("closed", 0)
    in_progress(engine, count, Work, pool="closed")


def ready(engine, count):
    """They have a lower priority, and so wait for as long as there is other work."""
    in_progress(engine, count, Work, priority_weight=-1)
    queued(engine, min(count, 100))


def main(kind, count):
    runs = min(count, 100)
    with Engine("state.db") as engine:
        with engine.transaction():
            add(engine, "work", arguments={"outlets": [Asset("unrelated")]}, max_active_runs=1)
            kind(engine, count)
        with engine.scheduler("sequential") as scheduler:
            scheduler.call_watchers(None)
            if kind is not queued:
                scheduler.step(0)
            while kind is waiting and scheduler.board.attempt_count:
                scheduler.step(0)
            times = []
            for index in range(runs):
                spent = 0
                run = engine.get_run("work", f"r{index}") if kind in (queued, ready) else engine.trigger("work")
                while run.state != "success":
                    began = time.process_time()
                    scheduler.step(0)
                    spent += time.process_time() - began
                times.append(spent)
    print(statistics.mean(times[2:] or times))  # The first two also pay for taking in all the others, once.


KINDS = {kind.__name__: kind for kind in (queued, assets, dags, paused, waiting, blocked, ready)}
main(KINDS[sys.argv[1]], int(sys.argv[2]))
