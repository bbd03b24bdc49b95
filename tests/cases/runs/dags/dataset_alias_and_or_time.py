"""An alias resolves to the dataset that a task names; a dataset-or-time DAG runs for both reasons."""

from datetime import datetime

import pendulum
from airflow import DAG
from airflow.datasets import Dataset, DatasetAlias
from airflow.datasets.metadata import Metadata
from airflow.decorators import task
from airflow.operators.python import PythonOperator
from airflow.timetables.datasets import DatasetOrTimeSchedule
from airflow.timetables.events import EventsTimetable

from case_support import observer

seen = observer(__file__)

TABLE, ALIAS = Dataset("case://alias/table"), DatasetAlias("case_alias_outputs")
with DAG("dataset_alias_and_or_time", start_date=datetime(2024, 1, 1), schedule=None):

    @task(outlets=[ALIAS])
    def produce():
        yield Metadata(TABLE, {"rows": 1}, alias=ALIAS)

    @task(outlets=[DatasetAlias("case_alias_unused")])
    def silent():
        pass

    @task(inlets=[ALIAS, TABLE])
    def inspect(inlet_events=None):
        seen("inlets", [[event.extra for event in inlet_events[key]] for key in (ALIAS, TABLE)])

    produce() >> silent() >> inspect()


@task
def consume(dag_run=None, triggering_dataset_events=None):
    seen(
        f"{dag_run.dag_id} {dag_run.run_type}",
        {uri: [e.extra for e in events] for uri, events in triggering_dataset_events.items()},
    )


with DAG("dataset_alias_and_or_time_direct", start_date=datetime(2024, 1, 1), schedule=[TABLE]):
    consume()
with DAG(
    "dataset_alias_and_or_time_unused", start_date=datetime(2024, 1, 1), schedule=[DatasetAlias("case_alias_unused")]
):
    consume()
EITHER = DatasetOrTimeSchedule(timetable=EventsTimetable([pendulum.datetime(2024, 1, 2)]), datasets=[TABLE])
with DAG("dataset_alias_and_or_time_either", start_date=datetime(2024, 1, 1), schedule=EITHER, catchup=True):
    PythonOperator(task_id="only", python_callable=seen, op_args=["either", "{{ run_id.split('__')[0] }}"])
