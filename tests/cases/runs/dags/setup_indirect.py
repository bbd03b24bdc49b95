"""A task needs every setup whose scope it is in to succeed, whatever its own trigger rule."""

from datetime import datetime

from airflow import DAG
from airflow.operators.bash import BashOperator
from airflow.operators.empty import EmptyOperator
from airflow.utils.task_group import TaskGroup

with DAG("setup_indirect", start_date=datetime(2024, 1, 1), schedule=None):
    for name, status in (("ok", 0), ("fails", 1), ("skips", 99)):
        with TaskGroup(name):
            create = BashOperator(task_id="create", bash_command=f"exit {status}")
            direct = EmptyOperator(task_id="direct")
            indirect = EmptyOperator(task_id="indirect", trigger_rule="all_done")
            delete = EmptyOperator(task_id="delete").as_teardown(setups=create)
            create >> direct >> indirect >> delete
            direct >> EmptyOperator(task_id="out_of_scope", trigger_rule="all_done")
    lone = BashOperator(task_id="no_teardown", bash_command="exit 1").as_setup()
    lone >> EmptyOperator(task_id="child") >> EmptyOperator(task_id="grandchild", trigger_rule="all_done")
