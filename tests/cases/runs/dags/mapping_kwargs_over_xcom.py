"""expand_kwargs over a result, over .map, over a literal, and with a clash or a bad item."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task

from case_support import observer

seen = observer(__file__)

with DAG("mapping_kwargs_over_xcom", start_date=datetime(2024, 1, 1), schedule=None):

    @task
    def give(value):
        return value

    @task
    def show(a, b="default", ti=None):
        seen(f"{ti.task_id}[{ti.map_index}]", [a, b])

    rows = give.override(task_id="rows")([{"a": 1}, {"a": 2, "b": 3}])
    words = give.override(task_id="words")(["x"])
    show.override(task_id="plain").expand_kwargs(rows)
    show.override(task_id="converted").expand_kwargs(words.map(lambda word: {"a": word * 2}))
    show.override(task_id="literal").expand_kwargs([{"a": 1, "b": 2}, {"a": "{{ ds }}"}])
    show.override(task_id="clash").partial(b=0).expand_kwargs(rows)
    show.override(task_id="lenient").partial(b=0).expand_kwargs(rows, strict=False)
    show.override(task_id="not_dicts").expand_kwargs(words)
