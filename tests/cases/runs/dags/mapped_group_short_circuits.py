"""A short circuit inside a mapped group, and what it does to tasks in and after the group."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task, task_group

from case_support import observer

seen = observer(__file__)


def positive(n):
    return n > 0


with DAG("mapped_group_short_circuits", start_date=datetime(2024, 1, 1), schedule=None):

    @task
    def work(n, ti=None):
        seen(ti.task_id, n)

    for name, ignore in (("hard", True), ("soft", False)):

        @task_group(group_id=name)
        def each(n, ignore=ignore):
            gate = task.short_circuit(positive, task_id="gate", ignore_downstream_trigger_rules=ignore)(n)
            gate >> work(n) >> work.override(task_id="last", trigger_rule="all_done")(n)

        each.expand(n=[0, 1]) >> work.override(task_id=f"after_{name}", trigger_rule="none_failed")(None)
