"""What becomes of a mapped task, by trigger rule, when the task that feeds it skips or fails."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task
from airflow.exceptions import AirflowSkipException
from airflow.operators.empty import EmptyOperator

with DAG("mapping_upstream_skipped_or_failed", start_date=datetime(2024, 1, 1), schedule=None):

    @task
    def skips():
        raise AirflowSkipException

    @task
    def fails():
        raise ValueError

    @task
    def work(n):
        return n

    for name, source in (("skips", skips()), ("fails", fails())):
        for rule in ("all_success", "all_done", "none_failed", "one_failed"):
            fed = work.override(task_id=f"fed_{name}_{rule}", trigger_rule=rule).expand(n=source)
            fed >> EmptyOperator(task_id=f"after_{name}_{rule}")
        for rule in ("all_success", "all_done"):
            source >> work.override(task_id=f"literal_{name}_{rule}", trigger_rule=rule).expand(n=[1, 2])
