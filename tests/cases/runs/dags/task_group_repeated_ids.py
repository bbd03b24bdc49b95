"""Calling a group again adds a suffix, as does add_suffix_on_collision; a plain repeat is refused."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task, task_group
from airflow.operators.empty import EmptyOperator
from airflow.utils.task_group import TaskGroup

from case_support import observer, outcome

seen = observer(__file__)

with DAG("task_group_repeated_ids", start_date=datetime(2024, 1, 1), schedule=None):

    @task
    def step():
        pass

    @task_group
    def inner():
        step()

    @task_group
    def outer():
        inner()

    outer()
    outer()
    inner.override(group_id="inner__5")()
    inner()
    inner()
    for _ in range(2):
        with TaskGroup("classic", add_suffix_on_collision=True):
            EmptyOperator(task_id="only")
    EmptyOperator(task_id="taken")
    REFUSED = [
        outcome(lambda name=name: TaskGroup(name).group_id) for name in ("classic", "taken", "with.dot", "with space")
    ]

    @task
    def report(dag=None):
        seen("groups", sorted(dag.task_group_dict))
        seen("refused", REFUSED)

    report()
