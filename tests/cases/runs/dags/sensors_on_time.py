"""Date, time, delta and weekday sensors, plain and deferred, whose moment has passed or is far off."""

from datetime import datetime, time, timedelta

from airflow import DAG
from airflow.operators.python import PythonOperator
from airflow.sensors.date_time import DateTimeSensor, DateTimeSensorAsync
from airflow.sensors.time_delta import TimeDeltaSensor, TimeDeltaSensorAsync
from airflow.sensors.time_sensor import TimeSensor, TimeSensorAsync
from airflow.sensors.weekday import DayOfWeekSensor
from airflow.utils.weekday import WeekDay

from case_support import observer

seen = observer(__file__)

with DAG("sensors_on_time", start_date=datetime(2024, 1, 1), schedule=None, default_args={"poke_interval": 0.2}):
    DateTimeSensor(task_id="past", target_time="{{ logical_date.add(hours=1) }}")
    DateTimeSensor(task_id="future", target_time=datetime(2999, 1, 1), timeout=0.3, soft_fail=True)
    TimeSensor(task_id="midnight", target_time=time(0))
    TimeSensorAsync(task_id="midnight_deferred", target_time=time(0))
    TimeDeltaSensor(task_id="delta", delta=timedelta(hours=1))
    TimeDeltaSensor(task_id="long_delta", delta=timedelta(days=99999), timeout=0.3, mode="reschedule")
    DayOfWeekSensor(task_id="tuesday", week_day="Tuesday", use_task_logical_date=True)
    DayOfWeekSensor(
        task_id="weekend", week_day={WeekDay.SATURDAY, WeekDay.SUNDAY}, use_task_logical_date=True, timeout=0.3
    )
    deferred = [
        DateTimeSensorAsync(task_id="past_deferred", target_time="{{ ds }}"),
        DateTimeSensorAsync(task_id="ends_in_trigger", target_time="{{ ds }}", end_from_trigger=True),
        TimeDeltaSensorAsync(task_id="delta_deferred", delta=timedelta(hours=1)),
    ]
    deferred >> PythonOperator(task_id="report", python_callable=seen, op_args=["result", deferred[0].output])
