"""Time sensors, plain and deferred, and date branches from the standard provider."""

from datetime import datetime, time, timedelta

from airflow.providers.standard.operators.datetime import BranchDateTimeOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.weekday import BranchDayOfWeekOperator
from airflow.providers.standard.sensors.date_time import (
    DateTimeSensor,
    DateTimeSensorAsync,
)
from airflow.providers.standard.sensors.time import TimeSensor
from airflow.providers.standard.sensors.time_delta import TimeDeltaSensor
from airflow.providers.standard.sensors.weekday import DayOfWeekSensor
from airflow.sdk import DAG

CASE = {"needs_scheduler": True}
with DAG(
    "sdk_time_sensors_and_branches", start_date=datetime(2024, 1, 1), schedule=None, default_args={"poke_interval": 0.2}
):
    DateTimeSensor(task_id="past", target_time="{{ logical_date }}")
    DateTimeSensorAsync(task_id="past_deferred", target_time="{{ ds }}")
    TimeSensor(task_id="midnight", target_time=time(0), deferrable=True)
    TimeDeltaSensor(task_id="delta", delta=timedelta(seconds=1), deferrable=True)
    DayOfWeekSensor(task_id="monday", week_day="Monday", use_task_logical_date=True, timeout=0.3, soft_fail=True)
    for branch in (
        BranchDateTimeOperator(
            task_id="hour",
            target_lower=time(6),
            target_upper=time(7),
            use_task_logical_date=True,
            follow_task_ids_if_true="hour_yes",
            follow_task_ids_if_false="hour_no",
        ),
        BranchDayOfWeekOperator(
            task_id="day",
            week_day=["Monday", "Friday"],
            use_task_logical_date=True,
            follow_task_ids_if_true="day_yes",
            follow_task_ids_if_false="day_no",
        ),
    ):
        branch >> [EmptyOperator(task_id=f"{branch.task_id}_{answer}") for answer in ("yes", "no")]
