"""Nested @task_group: a call gives the function's result, or the group if it returns nothing."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task, task_group
from airflow.operators.empty import EmptyOperator

from case_support import observer

seen = observer(__file__)

with DAG("task_group_decorator_returns", start_date=datetime(2024, 1, 1), schedule=None) as flow:

    @task
    def step(value=0):
        return value + 1

    @task_group
    def returns_result(value):
        step.override(task_id="aside")()
        return step(step(value))

    @task_group
    def returns_nothing():
        """Shown as the tooltip."""
        step() >> step()

    @task_group(default_args={"retries": 3})
    def outer(value):
        result = returns_result(value)
        result >> returns_nothing()
        return {"result": result}

    @task
    def report(value, dag=None):
        seen("value", value)
        for item in dag.tasks:
            seen(item.task_id, [sorted(item.upstream_task_ids), item.retries])
        seen("tooltip", dag.task_group_dict["returns_nothing"].tooltip)

    start = EmptyOperator(task_id="start")
    start >> returns_result(1) >> returns_nothing() >> report(outer(10))
