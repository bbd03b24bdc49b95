"""DagRun.find, XCom.get_one and XCom.get_many, called from a task."""

from datetime import datetime, timedelta

from airflow import DAG
from airflow.decorators import task
from airflow.models import DagRun, XCom
from airflow.utils.state import DagRunState, State

from case_support import observer

seen = observer(__file__)

CASE = {"trigger": []}
with DAG(
    "models_find_and_get",
    start_date=datetime(2024, 1, 1),
    end_date=datetime(2024, 1, 2),
    schedule="@daily",
    catchup=True,
    max_active_runs=1,
):

    @task
    def write(ds=None, ti=None):
        ti.xcom_push("note", {"day": ds})
        return ds

    @task
    def read(ds=None, run_id=None, logical_date=None, dag=None):
        if ds == "2024-01-01":
            return
        for label, options in {
            "all": {},
            "success": {"state": DagRunState.SUCCESS},
            "failed": {"state": State.FAILED},
            "by id": {"run_id": run_id},
            "by date": {"execution_date": logical_date - timedelta(days=1)},
            "since": {"execution_start_date": logical_date},
            "external": {"external_trigger": True},
        }.items():
            seen(
                f"find {label}",
                [[run.run_id, run.state, run.execution_date] for run in DagRun.find(dag_id=dag.dag_id, **options)],
            )
        where = {"dag_id": dag.dag_id, "task_id": "write"}
        seen(
            "one",
            [
                XCom.get_one(run_id=run_id, key="note", **where),
                XCom.get_one(execution_date=logical_date, key="return_value", **where),
                XCom.get_one(run_id=run_id, key="absent", **where),
            ],
        )
        many = XCom.get_many(run_id=run_id, dag_ids=dag.dag_id, task_ids=["write"])
        seen("many", [many.count(), sorted([x.key, x.task_id, x.value] for x in many)])
        seen(
            "many prior",
            [
                x.value
                for x in XCom.get_many(
                    execution_date=logical_date, dag_ids=dag.dag_id, key="return_value", include_prior_dates=True
                )
            ],
        )
        seen("last run", dag.get_last_dagrun().run_id)

    write() >> read()
