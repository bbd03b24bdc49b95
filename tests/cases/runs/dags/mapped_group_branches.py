"""A branch inside a mapped group decides for its own index only."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task, task_group

from case_support import observer

seen = observer(__file__)

with DAG("mapped_group_branches", start_date=datetime(2024, 1, 1), schedule=None):

    @task.branch
    def choose(n):
        return "each.odd" if n % 2 else "each.even"

    @task
    def side(n):
        return n

    @task(trigger_rule="none_failed_min_one_success")
    def join(ti=None):
        return ti.map_index

    @task_group
    def each(n):
        joined = join()
        choose(n) >> [side.override(task_id="odd")(n), side.override(task_id="even")(n)] >> joined
        return joined

    @task
    def total(values):
        seen("joined", list(values))

    total(each.expand(n=[1, 2]))
