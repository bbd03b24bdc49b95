"""Setups that fail or skip, seen from indirect tasks, and a teardown inside a group, in Airflow 3."""

from datetime import datetime

from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, TaskGroup

with DAG("sdk_setup_scopes", start_date=datetime(2024, 1, 1), schedule=None):
    for name, status in (("ok", 0), ("fails", 1), ("skips", 99)):
        with TaskGroup(name) as group:
            create = BashOperator(task_id="create", bash_command=f"exit {status}")
            with BashOperator(task_id="delete", bash_command="exit 1").as_teardown(setups=create):
                EmptyOperator(task_id="direct") >> EmptyOperator(task_id="indirect")
        group >> EmptyOperator(task_id=f"after_{name}")
