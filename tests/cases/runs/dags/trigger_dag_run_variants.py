"""TriggerDagRunOperator resetting a run, waiting on a failing one, deferred, mapped, and with no such DAG."""

from datetime import datetime

import pendulum
from airflow import DAG
from airflow.decorators import task
from airflow.operators.trigger_dagrun import TriggerDagRunOperator

from case_support import observer

seen = observer(__file__)


def launch(name, day, **options):
    return TriggerDagRunOperator(
        task_id=name, trigger_run_id=f"day_{day}", logical_date=pendulum.datetime(2024, 2, day), **options
    )


with DAG(
    "trigger_dag_run_variants",
    start_date=datetime(2024, 1, 1),
    schedule=None,
    default_args={"trigger_dag_id": "trigger_dag_run_variants_child", "poke_interval": 1, "wait_for_completion": True},
):
    (
        launch("first", 1, conf={"n": 1})
        >> launch("reset", 1, conf={"n": 2}, reset_dag_run=True)
        >> launch("child_fails", 2, conf={"fail": True})
    )
    launch(
        "failure_allowed", 3, conf={"fail": True}, allowed_states=["failed"], failed_states=["success"], deferrable=True
    )
    launch("deferred", 4, deferrable=True)
    launch("deferred_fails", 5, conf={"fail": True}, deferrable=True)
    launch("no_such_dag", 6, trigger_dag_id="trigger_dag_run_variants_nope")
    TriggerDagRunOperator.partial(task_id="mapped", wait_for_completion=False).expand_kwargs(
        [{"trigger_run_id": f"mapped_{n}", "conf": {"n": n}, "logical_date": f"2024-02-1{n}"} for n in (0, 1)]
    )
with DAG("trigger_dag_run_variants_child", start_date=datetime(2024, 1, 1), schedule=None):

    @task
    def work(dag_run=None, ds=None, ti=None):
        seen(dag_run.run_id, [ds, dag_run.conf, ti.try_number])
        if dag_run.conf.get("fail"):
            raise ValueError

    work()
