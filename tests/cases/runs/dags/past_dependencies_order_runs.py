"""depends_on_past accepts a skipped past; wait_for_downstream also waits for the past run's children."""

from datetime import datetime
from time import sleep

from airflow import DAG
from airflow.decorators import task
from airflow.exceptions import AirflowSkipException

from case_support import observer, scratch

seen = observer(__file__)

CASE = {"trigger": []}


def log(name, ds):
    with scratch(f"past_dependencies_order_runs.{name}").open("a") as file:
        file.write(f"{ds[-1]} ")


def read(name):
    path = scratch(f"past_dependencies_order_runs.{name}")
    return path.read_text() if path.exists() else ""


with DAG(
    "past_dependencies_order_runs",
    start_date=datetime(2024, 1, 1),
    end_date=datetime(2024, 1, 3),
    schedule="@daily",
    catchup=True,
):

    @task(depends_on_past=True)
    def ordered(ds=None):
        seen(f"ordered {ds}", read("ordered"))
        log("ordered", ds)
        if ds == "2024-01-02":
            raise AirflowSkipException

    @task(wait_for_downstream=True)
    def parent(ds=None, task=None):
        seen(f"parent {ds}", [read("child"), task.depends_on_past])

    @task
    def child(ds=None):
        sleep(0.5)
        log("child", ds)

    ordered()
    parent() >> child()
