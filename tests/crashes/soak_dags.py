"""Runs of 100 tasks: ten lanes of ten, some with a child process and some deferred."""

import subprocess
import time
from datetime import timedelta

import ledger

from tinyflow import DAG, BaseOperator, TimeDeltaTrigger

LANES, DEPTH = 10, 10


class Work(BaseOperator):
    def __init__(self, kind, **kwargs):
        super().__init__(**kwargs)
        self.kind = kind

    def execute(self, context):
        if self.kind == "deferred":
            self.defer(trigger=TimeDeltaTrigger(timedelta(seconds=0.1)), method_name="work")
        return self.work(context)

    def work(self, context, event=None):
        with ledger.working(context["ti"]) as lock:
            if self.kind == "child":  # If the task is killed, its child lives on with the lock.
                subprocess.run(["sleep", "0.3"], pass_fds=[lock], start_new_session=True, check=True)
            context["ti"].xcom_push("asked", 1)
            time.sleep(0.02)


with DAG("soak", max_active_runs=2, default_args={"retries": 1000, "retry_delay": 0}):
    for lane in range(LANES):
        kinds = ["deferred" if depth == lane else "child" if depth == 9 - lane else "plain" for depth in range(DEPTH)]
        steps = [Work(kind, task_id=f"t{lane}_{depth}") for depth, kind in enumerate(kinds)]
        for before, after in zip(steps, steps[1:], strict=False):  # noqa: RUF007
            before >> after
