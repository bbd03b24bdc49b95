"""ExternalTaskSensor on several tasks, several dates and mapped tasks, deferred, and on what does not exist."""

from datetime import datetime, timedelta

import pendulum
from airflow import DAG
from airflow.operators.bash import BashOperator
from airflow.operators.empty import EmptyOperator
from airflow.sensors.external_task import ExternalTaskMarker, ExternalTaskSensor

CASE = {"trigger": ["external_task_sensor_variants"], "logical_date": "2024-01-02T00:00:00+00:00"}
with DAG(
    "external_task_sensor_variants_source",
    start_date=datetime(2024, 1, 1),
    end_date=datetime(2024, 1, 2),
    schedule="@daily",
    catchup=True,
):
    EmptyOperator(task_id="a") >> ExternalTaskMarker(
        task_id="marker", external_dag_id="external_task_sensor_variants", external_task_id="several"
    )
    BashOperator.partial(task_id="mapped").expand(bash_command=["true", "exit 1"])
with DAG(
    "external_task_sensor_variants",
    start_date=datetime(2024, 1, 1),
    schedule=None,
    default_args={
        "external_dag_id": "external_task_sensor_variants_source",
        "mode": "reschedule",
        "poke_interval": 0.5,
    },
):
    ExternalTaskSensor(
        task_id="both_runs", allowed_states=["failed"], execution_date_fn=lambda date: [date, date - timedelta(days=1)]
    ) >> [
        ExternalTaskSensor(task_id="several", external_task_ids=["a", "marker"]),
        ExternalTaskSensor(task_id="delta", external_task_id="a", execution_delta=timedelta(days=1)),
        ExternalTaskSensor(
            task_id="fn_with_context", external_task_id="a", execution_date_fn=lambda date, ds: pendulum.parse(ds)
        ),
        ExternalTaskSensor(task_id="deferred", external_task_id="a", deferrable=True, poll_interval=0.5),
        ExternalTaskSensor(task_id="mapped_failed", external_task_id="mapped", failed_states=["failed"]),
        ExternalTaskSensor(task_id="soft", failed_states=["failed"], soft_fail=True),
        ExternalTaskSensor(task_id="no_task", external_task_id="nope", check_existence=True),
        ExternalTaskSensor(
            task_id="no_dag", external_dag_id="external_task_sensor_variants_nope", check_existence=True
        ),
    ]
