"""A task has no instance in scheduled runs outside its own dates."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task

from case_support import observer

seen = observer(__file__)

CASE = {"trigger": []}
with DAG(
    "task_start_and_end_dates",
    start_date=datetime(2024, 1, 1),
    end_date=datetime(2024, 1, 3),
    schedule="@daily",
    catchup=True,
):

    @task
    def work(ds=None, task=None):
        seen(f"{task.task_id} {ds}", [task.start_date, task.end_date])

    late = work.override(task_id="late", start_date=datetime(2024, 1, 2), depends_on_past=True)()
    early = work.override(task_id="early", end_date=datetime(2024, 1, 2))()
    wide = work.override(task_id="wide", start_date=datetime(2023, 1, 1), end_date=datetime(2025, 1, 1))()
    wide >> [late, early]
