"""A trigger that raises, ends silently or outlasts a timeout fails the try; a task may defer twice."""

from datetime import datetime, timedelta

from airflow import DAG
from airflow.models import BaseOperator

from case_support import observer
from deferral_failures_files.triggers import Scripted

seen = observer(__file__)

CASE = {"needs_scheduler": True}


class Waiter(BaseOperator):
    def __init__(self, actions, patience=None, **kwargs):
        super().__init__(**kwargs)
        self.actions, self.patience = actions, patience

    def execute(self, context):
        action = self.actions[context["ti"].try_number - 1]
        self.defer(trigger=Scripted(action), method_name="again", timeout=self.patience)

    def again(self, context, event):
        self.defer(trigger=Scripted("fires"), method_name="finish", kwargs={"first": event})

    def finish(self, context, event, first):
        seen(f"{self.task_id} finished", [first, event, context["ti"].try_number])


def note(kind):
    return lambda context: seen(f"{context['ti'].task_id} {kind}", context["ti"].try_number)


with DAG(
    "deferral_failures",
    start_date=datetime(2024, 1, 1),
    schedule=None,
    default_args={
        "retry_delay": timedelta(0),
        "on_failure_callback": note("failed"),
        "on_retry_callback": note("retried"),
    },
):
    Waiter(task_id="raises", actions=["raises"])
    Waiter(task_id="silent", actions=["ends"])
    Waiter(task_id="recovers", actions=["raises", "fires"], retries=1)
    Waiter(task_id="times_out", actions=["hangs"], patience=timedelta(seconds=1))
    Waiter(task_id="execution_timeout", actions=["hangs"], execution_timeout=timedelta(seconds=5))
