"""xcom_pull from a mapped task, inside one, and inside a mapped group."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task, task_group

from case_support import observer, outcome

seen = observer(__file__)


def plain(value):
    return value if value is None or isinstance(value, (str, int)) else {"sequence": list(value)}


with DAG("mapping_xcom_pull", start_date=datetime(2024, 1, 1), schedule=None):

    @task
    def source(n, ti=None):
        ti.xcom_push("extra", f"extra {n}")
        return n * 10

    @task
    def single():
        return "single"

    @task
    def pull(n=None, ti=None):
        for label, options in {
            "all": {"task_ids": "source"},
            "key": {"task_ids": "source", "key": "extra"},
            "one index": {"task_ids": "source", "map_indexes": 1},
            "two indexes": {"task_ids": "source", "map_indexes": [1, 0]},
            "no such index": {"task_ids": "source", "map_indexes": 7, "default": "fallback"},
            "no such key": {"task_ids": "source", "key": "absent"},
            "unmapped": {"task_ids": "single"},
            "both": {"task_ids": ["single", "source"]},
        }.items():
            seen(
                f"{ti.task_id}[{ti.map_index}] {label}", outcome(lambda options=options: plain(ti.xcom_pull(**options)))
            )

    @task
    def sibling(ti=None):
        seen(
            f"sibling[{ti.map_index}]",
            [
                plain(ti.xcom_pull(task_ids="each.source")),
                plain(ti.xcom_pull(task_ids="each.source", map_indexes=ti.map_index)),
            ],
        )

    @task_group
    def each(n):
        source(n) >> sibling()

    sources = [source.expand(n=[1, 2]), single()]
    sources >> pull()
    sources >> pull.override(task_id="mapped").expand(n=[0])
    each.expand(n=[3])
