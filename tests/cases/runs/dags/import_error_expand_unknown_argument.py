"""Expanding over an argument that the function does not take is an import error."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task

CASE = {"import_error": "colour"}
with DAG("import_error_expand_unknown_argument", start_date=datetime(2024, 1, 1), schedule=None):

    @task
    def paint(shade=None):
        pass

    paint.expand(colour=["red"])
