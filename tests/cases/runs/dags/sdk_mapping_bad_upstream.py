"""A mapped task whose input skipped, failed or cannot be mapped, by trigger rule, in Airflow 3."""

from datetime import datetime

from airflow.exceptions import AirflowSkipException
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task

with DAG("sdk_mapping_bad_upstream", start_date=datetime(2024, 1, 1), schedule=None):

    @task
    def source(how):
        if how == "skips":
            raise AirflowSkipException
        if how == "fails":
            raise ValueError
        return {"text": "abc", "none": None}[how]

    @task
    def work(n):
        return n

    for how in ("skips", "fails", "text", "none"):
        values = source.override(task_id=how)(how)
        for rule in ("all_success", "all_done", "none_failed"):
            work.override(task_id=f"{how}_{rule}", trigger_rule=rule).expand(n=values) >> EmptyOperator(
                task_id=f"after_{how}_{rule}"
            )
