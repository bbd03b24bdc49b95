"""@asset and @asset.multi each declare a DAG of one task, chained by their schedules."""

from airflow.sdk import Asset, asset

from case_support import observer

seen = observer(__file__)

CASE = {"trigger": ["sdk_deco_raw"]}
LEFT, RIGHT = Asset("sdk_deco_left"), Asset("sdk_deco_right")


@asset(schedule=None, uri="case://deco/raw")
def sdk_deco_raw(self, context):
    seen("raw", [self.name, self.uri, self.group, context["ti"].dag_id, context["ti"].task_id])
    context["outlet_events"][self].extra = {"rows": 2}
    return [1, 2]


@asset.multi(schedule=sdk_deco_raw, outlets=[LEFT, RIGHT])
def sdk_deco_split(sdk_deco_raw, context):
    seen("split", [sdk_deco_raw.name, [event.extra for event in context["inlet_events"][sdk_deco_raw]]])


@asset(schedule=LEFT & RIGHT, name="sdk_deco_renamed")
def sdk_deco_joined(self, context):
    seen(
        "joined",
        [self.name, self.uri, context["ti"].dag_id, sorted(key.name for key in context["triggering_asset_events"])],
    )
