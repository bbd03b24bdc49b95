"""Mapping over a mapped task: None and skipped indexes drop out, and lists are not flattened."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task
from airflow.exceptions import AirflowSkipException

from case_support import observer

seen = observer(__file__)

with DAG("mapping_chained", start_date=datetime(2024, 1, 1), schedule=None):

    @task
    def first(n):
        if n == 2:
            raise AirflowSkipException
        return None if n == 1 else [n, n]

    @task
    def second(value, ti=None):
        seen(f"{ti.task_id}[{ti.map_index}]", value)
        return value

    @task
    def last(values):
        seen("sequence", [len(values), values[0], values[-1], list(values[0:1]), isinstance(values, list)])
        return values

    firsts = first.expand(n=[0, 1, 2, 3])
    second.override(task_id="strict").expand(value=firsts)
    lenient = second.override(task_id="lenient", trigger_rule="none_failed").expand(value=firsts)
    second.override(task_id="forwarded")(last(second.override(task_id="third").expand(value=lenient)))
