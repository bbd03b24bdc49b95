"""A file in the style of Airflow 1.10: old modules, provide_context, apply_defaults and schedule_interval."""

from datetime import datetime

from airflow.contrib.sensors.python_sensor import PythonSensor
from airflow.hooks.base_hook import BaseHook
from airflow.models import DAG
from airflow.operators.bash_operator import BashOperator
from airflow.operators.dagrun_operator import TriggerDagRunOperator
from airflow.operators.dummy import DummyOperator as NewerDummy
from airflow.operators.dummy_operator import DummyOperator
from airflow.operators.latest_only_operator import LatestOnlyOperator
from airflow.operators.python_operator import BranchPythonOperator, PythonOperator
from airflow.sensors.base_sensor_operator import BaseSensorOperator
from airflow.sensors.external_task_sensor import ExternalTaskSensor
from airflow.utils.decorators import apply_defaults
from airflow.utils.helpers import chain

from case_support import observer

seen = observer(__file__)


class Ready(BaseSensorOperator):
    @apply_defaults
    def __init__(self, colour, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.colour = colour

    def poke(self, context):
        seen("colour", self.colour)
        return True


def report(ds, **kwargs):
    seen("context", [ds, kwargs["execution_date"].isoformat(), kwargs["task_instance"].xcom_pull("bash")])
    seen("names", [kind.__name__ for kind in (BaseHook, TriggerDagRunOperator, ExternalTaskSensor)])
    seen("limits", [kwargs["dag"].max_active_tasks, kwargs["task"].max_active_tis_per_dag])


defaults = {"start_date": datetime(2024, 1, 1), "colour": "red", "provide_context": True, "catchup": False}
flow = DAG("old_import_paths", default_args=defaults, schedule_interval=None, concurrency=3)
branch = BranchPythonOperator(task_id="branch", python_callable=lambda **_: "bash", dag=flow)
branch.set_downstream(NewerDummy(task_id="other", dag=flow))
chain(
    DummyOperator(task_id="start", dag=flow),
    LatestOnlyOperator(task_id="latest", dag=flow),
    Ready(task_id="ready", dag=flow),
    PythonSensor(task_id="sensor", python_callable=lambda: True, dag=flow),
    branch,
    BashOperator(task_id="bash", bash_command="echo {{ yesterday_ds_nodash }}", dag=flow),
    PythonOperator(task_id="report", python_callable=report, provide_context=True, task_concurrency=2, dag=flow),
)
