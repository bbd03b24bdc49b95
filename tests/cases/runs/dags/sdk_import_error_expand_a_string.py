"""Expanding over a literal string is an import error."""

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG

CASE = {"import_error": "expand"}
with DAG("sdk_import_error_expand_a_string"):
    BashOperator.partial(task_id="each").expand(bash_command="echo 1")
