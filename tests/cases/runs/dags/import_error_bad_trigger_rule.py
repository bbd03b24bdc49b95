"""A trigger rule that does not exist is an import error."""

from datetime import datetime

from airflow import DAG
from airflow.operators.empty import EmptyOperator

CASE = {"import_error": "most_success"}
with DAG("import_error_bad_trigger_rule", start_date=datetime(2024, 1, 1), schedule=None):
    EmptyOperator(task_id="only", trigger_rule="most_success")
