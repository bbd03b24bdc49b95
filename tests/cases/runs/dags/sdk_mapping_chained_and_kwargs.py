"""Chained mapping past a None, expand_kwargs over a result, and zip, map and concat, in Airflow 3."""

from datetime import datetime

from airflow.sdk import DAG, task

from case_support import observer

seen = observer(__file__)

with DAG("sdk_mapping_chained_and_kwargs", start_date=datetime(2024, 1, 1), schedule=None):

    @task
    def give(value):
        return value

    @task
    def show(a, b="default", ti=None):
        seen(f"{ti.task_id}[{ti.map_index}]", [a, b])

    rows = give.override(task_id="rows").expand(value=[{"a": 1}, {"a": 2, "b": 3}])
    holes = give.override(task_id="holes").expand(value=[None, "x"])
    words = give.override(task_id="words")(["w"])
    show.override(task_id="kwargs").expand_kwargs(rows)
    show.override(task_id="past_none").expand(a=holes)
    show.override(task_id="zipped").expand(a=words.zip(rows))
    show.override(task_id="joined").expand(a=words.map(lambda word: word.upper()).concat(words))
    show.override(task_id="from_dict").expand(a=give.override(task_id="mapping")({"k": 1}))
