"""TriggerDagRunOperator in Airflow 3: reset, a taken id, failed states, deferral and no logical date."""

from datetime import datetime

from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.sdk import DAG, task

from case_support import observer

seen = observer(__file__)


def launch(name, run_id, **options):
    return TriggerDagRunOperator(task_id=name, trigger_run_id=run_id, **options)


DAY = "2024-02-01T00:00:00+00:00"
with DAG(
    "sdk_trigger_dag_run_variants",
    start_date=datetime(2024, 1, 1),
    schedule=None,
    default_args={
        "trigger_dag_id": "sdk_trigger_dag_run_variants_child",
        "poke_interval": 1,
        "wait_for_completion": True,
    },
):
    (
        launch("first", "dated", logical_date=DAY, conf={"n": 1})
        >> launch("reset", "dated", logical_date=DAY, conf={"n": 2}, reset_dag_run=True)
        >> [
            launch("taken", "dated", logical_date=DAY),
            launch("taken_skips", "dated", logical_date=DAY, skip_when_already_exists=True),
            launch("child_fails", "failing", logical_date=None, conf={"fail": True}),
        ]
    )
    launch("deferred", "deferred", logical_date="2024-02-02T00:00:00+00:00", deferrable=True)
    launch(
        "deferred_fails",
        "deferred_fails",
        logical_date="2024-02-03T00:00:00+00:00",
        conf={"fail": True},
        deferrable=True,
    )
    launch("no_such_dag", "nope", trigger_dag_id="sdk_trigger_dag_run_variants_nope")
with DAG("sdk_trigger_dag_run_variants_child", start_date=datetime(2024, 1, 1), schedule=None):

    @task
    def work(dag_run=None, ti=None):
        seen(dag_run.run_id, [dag_run.logical_date, dag_run.run_type, dag_run.conf, ti.try_number])
        if dag_run.conf.get("fail"):
            raise ValueError

    work()
