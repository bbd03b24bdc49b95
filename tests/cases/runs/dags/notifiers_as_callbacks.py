"""A notifier renders its template fields and runs as a callback; one that raises stops nothing."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task
from airflow.notifications.basenotifier import BaseNotifier
from airflow.operators.bash import BashOperator

from case_support import observer

seen = observer(__file__)


class Note(BaseNotifier):
    template_fields = ("message",)

    def __init__(self, label, message, broken=False):
        super().__init__()
        self.label, self.message, self.broken = label, message, broken

    def notify(self, context):
        seen(self.label, self.message)
        if self.broken:
            raise ValueError


with DAG(
    "notifiers_as_callbacks",
    start_date=datetime(2024, 1, 1),
    schedule=None,
    user_defined_macros={"team": "data"},
    on_failure_callback=Note("dag", "{{ dag.dag_id }} {{ ds }} {{ reason }}"),
):
    BashOperator(
        task_id="good",
        bash_command="true",
        on_success_callback=[
            Note("broken", "first", broken=True),
            Note("{{ not rendered }}", "{{ ti.task_id }} {{ team }}"),
        ],
    )

    @task(
        retries=1,
        retry_delay=0,
        on_retry_callback=Note("retry", "{{ ti.try_number }}"),
        on_failure_callback=Note("failure", "{{ exception }} {{ ti.state }}"),
    )
    def bad():
        raise ValueError("no luck")

    bad()
