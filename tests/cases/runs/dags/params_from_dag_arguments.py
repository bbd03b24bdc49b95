"""Arguments of a @dag function and dag.param become params, which conf overrides."""

from datetime import datetime

from airflow.decorators import dag, task
from airflow.operators.python import PythonOperator

from case_support import observer

seen = observer(__file__)

CASE = {"conf": {"size": 7, "late": "from conf"}}


@dag(start_date=datetime(2024, 1, 1), schedule=None)
def params_from_dag_arguments(city, size: int = 1, names=("a", "b"), options={"deep": True}):  # noqa: B006
    @task
    def show(value, ti=None):
        seen(ti.task_id, value)

    @task
    def everything(params=None):
        seen("params", dict(params))

    show.override(task_id="plain")(city)
    show.override(task_id="nested")({"size": [size], "options": options})
    show.override(task_id="template")("{{ params.city }} {{ params.size }}")
    first = PythonOperator(task_id="classic", python_callable=seen, op_args=["classic", names])
    show.override(task_id="declared")(first.dag.param("late", "default"))
    everything()


params_from_dag_arguments("Oslo", names=["c"])
