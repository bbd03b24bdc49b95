"""include_prior_dates finds the latest value up to this run, as a watermark."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task

from case_support import observer

seen = observer(__file__)

CASE = {"trigger": []}
with DAG(
    "xcom_include_prior_dates",
    start_date=datetime(2024, 1, 1),
    end_date=datetime(2024, 1, 4),
    schedule="@daily",
    catchup=True,
    max_active_runs=1,
):

    @task
    def write(ds=None, ti=None):
        seen(f"{ds} before", ti.xcom_pull(task_ids="write", key="mark", include_prior_dates=True, default="none yet"))
        if ds != "2024-01-03":
            ti.xcom_push("mark", ds)

    @task
    def read(ds=None, ti=None):
        seen(
            f"{ds} after",
            [
                ti.xcom_pull(task_ids="write", key="mark"),
                ti.xcom_pull(task_ids="write", key="mark", include_prior_dates=True),
                ti.xcom_pull(key="mark", include_prior_dates=True),
            ],
        )

    write() >> read()
