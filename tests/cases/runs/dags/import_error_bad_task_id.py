"""A task id with a space is an import error."""

from datetime import datetime

from airflow import DAG
from airflow.operators.empty import EmptyOperator

CASE = {"import_error": "load data"}
with DAG("import_error_bad_task_id", start_date=datetime(2024, 1, 1), schedule=None):
    EmptyOperator(task_id="load data")
