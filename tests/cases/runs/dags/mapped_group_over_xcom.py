"""Groups mapped over a result, with partial, expand_kwargs, a nested group, and nothing to map."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task, task_group

from case_support import observer

seen = observer(__file__)

with DAG("mapped_group_over_xcom", start_date=datetime(2024, 1, 1), schedule=None):

    @task
    def give(value):
        return value

    @task
    def add(a, b):
        return a + b

    @task
    def report(values, ti=None):
        seen(ti.task_id, list(values))

    @task_group
    def inner(value):
        return add(value, 100)

    @task_group
    def outer(a, b):
        return inner(add(a, b))

    report(outer.partial(b=10).expand(a=give([1, 2])))
    report(outer.override(group_id="rows").expand_kwargs(give([{"a": 1, "b": 2}, {"a": 3, "b": 4}])))
    report(outer.override(group_id="empty").partial(b=0).expand(a=give([])))
