"""Branches and short circuits inside a group mapped over a result, in Airflow 3."""

from datetime import datetime

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task, task_group

with DAG("sdk_group_branches_per_index", start_date=datetime(2024, 1, 1), schedule=None):

    @task
    def numbers():
        return [0, 1]

    @task.branch
    def choose(n):
        return "branching.odd" if n else "branching.even"

    @task.short_circuit
    def gate(n):
        return n

    @task_group
    def branching(n):
        (
            choose(n)
            >> [EmptyOperator(task_id="odd"), EmptyOperator(task_id="even")]
            >> EmptyOperator(task_id="join", trigger_rule="none_failed_min_one_success")
        )

    @task_group
    def gated(n):
        gate(n) >> EmptyOperator(task_id="work") >> EmptyOperator(task_id="last", trigger_rule="all_done")

    source = numbers()
    branching.expand(n=source)
    gated.expand(n=source) >> EmptyOperator(task_id="after", trigger_rule="none_failed")
