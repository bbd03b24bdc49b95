"""The dates that tasks see under EventsTimetable, CronTriggerTimetable, a timedelta and @once."""

from datetime import datetime, timedelta

import pendulum
from airflow import DAG
from airflow.operators.python import PythonOperator
from airflow.timetables.events import EventsTimetable
from airflow.timetables.trigger import CronTriggerTimetable

from case_support import observer

seen = observer(__file__)

CASE = {"trigger": []}
SCHEDULES = {
    "events": EventsTimetable([pendulum.datetime(2024, 1, 2, 9), pendulum.datetime(2024, 1, 1, 8)]),
    "trigger": CronTriggerTimetable("0 9 * * 2", timezone="Europe/Oslo", interval=timedelta(hours=2)),
    "delta": timedelta(hours=36),
    "once": "@once",
}
for name, schedule in SCHEDULES.items():
    with DAG(
        f"timetables_built_in_{name}",
        start_date=datetime(2024, 1, 1),
        end_date=datetime(2024, 1, 3),
        schedule=schedule,
        catchup=True,
    ):
        PythonOperator(
            task_id="report",
            python_callable=seen,
            op_args=[
                name,
                ["{{ run_id }}", "{{ ts }}", "{{ data_interval_start | ts }}", "{{ data_interval_end | ts }}"],
            ],
        )
