"""A timetable of the user's own decides the intervals of scheduled and manual runs."""

from datetime import datetime

from airflow import DAG
from airflow.operators.python import PythonOperator

from case_support import observer
from timetable_custom_files.table import EveryFewDays

seen = observer(__file__)

CASE = {
    "logical_date": "2024-01-05T06:07:08+00:00",
    "env": {"AIRFLOW__CORE__PLUGINS_FOLDER": "${CASE_OUT}/../dags/timetable_custom_files"},
    "needs_scheduler": True,
}
with DAG(
    "timetable_custom",
    start_date=datetime(2024, 1, 1),
    end_date=datetime(2024, 1, 6),
    schedule=EveryFewDays(3),
    catchup=True,
):
    PythonOperator(
        task_id="report",
        python_callable=seen,
        op_args=["{{ run_id }}", ["{{ ts }}", "{{ data_interval_start | ts }}", "{{ data_interval_end | ts }}"]],
    )
