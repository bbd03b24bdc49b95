"""Assets reached through an alias, by reference, and on an asset-or-time schedule."""

from datetime import datetime

import pendulum
from airflow.sdk import DAG, Asset, AssetAlias, task
from airflow.timetables.assets import AssetOrTimeSchedule
from airflow.timetables.events import EventsTimetable

from case_support import observer

seen = observer(__file__)

TABLE, ALIAS = Asset(name="sdk_alias_table", uri="case://sdk_alias/table"), AssetAlias("sdk_alias_outputs")
with DAG("sdk_asset_alias_refs_and_or_time", start_date=datetime(2024, 1, 1), schedule=None):

    @task(outlets=[ALIAS])
    def produce(outlet_events=None):
        outlet_events[ALIAS].add(TABLE, extra={"rows": 1})

    @task(inlets=[ALIAS, TABLE])
    def inspect(inlet_events=None):
        seen("inlets", [[event.extra for event in inlet_events[key]] for key in (ALIAS, TABLE)])

    produce() >> inspect()


@task
def consume(dag_run=None, triggering_asset_events=None):
    seen(
        f"{dag_run.dag_id} {dag_run.run_type.value}",
        {key.name: [e.extra for e in events] for key, events in triggering_asset_events.items()},
    )


for name, schedule in {
    "by_name": [Asset.ref(name="sdk_alias_table")],
    "by_uri": Asset.ref(uri="case://sdk_alias/table") | Asset("sdk_alias_never"),
    "unused": [AssetAlias("sdk_alias_unused")],
}.items():
    with DAG(f"sdk_asset_alias_refs_and_or_time_{name}", schedule=schedule):
        consume()
EITHER = AssetOrTimeSchedule(timetable=EventsTimetable([pendulum.datetime(2024, 1, 2)]), assets=[TABLE])
with DAG("sdk_asset_alias_refs_and_or_time_either", start_date=datetime(2024, 1, 1), schedule=EITHER, catchup=True):
    consume()
