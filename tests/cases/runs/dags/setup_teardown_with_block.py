"""A `with` block puts its tasks between a setup and a teardown, also when nested."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import setup, task, teardown
from airflow.operators.empty import EmptyOperator

from case_support import observer

seen = observer(__file__)

with DAG("setup_teardown_with_block", start_date=datetime(2024, 1, 1), schedule=None):

    @setup
    def create():
        return "cluster"

    @teardown
    def delete(name):
        seen("deleted", name)

    @task
    def work():
        pass

    outside = EmptyOperator(task_id="outside")
    with delete(create()) as scope:
        work() >> work()
        scope.add_task(outside)
    opened, closed = EmptyOperator(task_id="open"), EmptyOperator(task_id="close")
    with closed.as_teardown(setups=opened):
        EmptyOperator(task_id="middle")
        with EmptyOperator(task_id="lock").as_setup() >> EmptyOperator(task_id="unlock").as_teardown():
            EmptyOperator(task_id="inner")

    @task
    def report(dag=None):
        for item in dag.tasks:
            seen(item.task_id, sorted(item.upstream_task_ids))

    report()
