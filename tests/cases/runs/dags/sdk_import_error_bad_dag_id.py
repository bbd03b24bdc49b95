"""A DAG id with a slash is an import error."""

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG

CASE = {"import_error": "sales/daily"}
with DAG("sales/daily"):
    EmptyOperator(task_id="only")
