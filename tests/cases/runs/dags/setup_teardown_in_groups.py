"""What follows a group waits for its work, not for its teardown, whose failure it ignores."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task
from airflow.operators.bash import BashOperator
from airflow.utils.task_group import TaskGroup

from case_support import observer

seen = observer(__file__)


def bash(name, status=0):
    return BashOperator(task_id=name, bash_command=f"exit {status}")


with DAG("setup_teardown_in_groups", start_date=datetime(2024, 1, 1), schedule=None):
    groups = []
    for name, work, cleanup in (("first", 0, 1), ("second", 1, 0)):
        with TaskGroup(name) as group:
            create = bash("create")
            create >> bash("work", work) >> bash("delete", cleanup).as_teardown(setups=create)
        groups.append(group)
    outer = bash("outer_create")
    outer >> groups[0] >> groups[1] >> bash("outer_delete").as_teardown(setups=outer)

    @task(trigger_rule="all_done")
    def report(dag=None):
        for item in dag.tasks:
            seen(item.task_id, [sorted(item.upstream_task_ids), item.is_setup, item.is_teardown, item.trigger_rule])

    groups[1] >> report()
