"""external_python in Airflow 3, and an operator executed by hand inside a task."""

import sys
from datetime import datetime

from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import DAG, task

from case_support import observer

seen = observer(__file__)

with DAG("sdk_other_interpreter_and_by_hand", start_date=datetime(2024, 1, 1), schedule=None):

    @task.external_python(python=sys.executable, expect_airflow=False, multiple_outputs=True)
    def external(text, b=0):
        return {"text": text, "pair": (b, b)}

    @task.external_python(python=sys.executable, expect_airflow=False, skip_on_exit_code=[7])
    def skips():
        raise SystemExit(7)

    @task
    def report(text, pair, **context):
        seen("results", [text, pair])
        seen("bash", BashOperator(task_id="inner", bash_command="echo '{{ ds }}'").execute(context))
        seen("python", PythonOperator(task_id="call", python_callable=lambda ds: ds).execute(context))

    result = external("{{ ds }}", b=2)
    report(result["text"], result["pair"])
    skips()
