"""@dag arguments as params, and nested groups with labels."""

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import Label, chain, dag, task, task_group

from case_support import observer

seen = observer(__file__)

CASE = {"conf": {"size": 7}}


@dag(dag_id="sdk_dag_arguments_and_groups")
def flow(size: int = 1, city: str = "Oslo"):
    """About this DAG."""

    @task
    def step(value=0):
        return value + 1

    @task_group
    def inner(value):
        return step(step(value))

    @task_group
    def outer(value):
        inner(value) >> Label("then") >> inner(0)

    @task
    def report(value, where, dag=None, params=None):
        seen("values", [value, where, dict(params), dag.doc_md])
        for item in dag.tasks:
            seen(item.task_id, sorted(item.upstream_task_ids))

    chain(EmptyOperator(task_id="start"), outer(size), Label("done"), report(inner(size), city))


flow(city="Bergen")
