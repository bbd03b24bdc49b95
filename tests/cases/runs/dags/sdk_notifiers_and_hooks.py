"""Notifiers, on_skipped and on_execute callbacks, and run_if and skip_if, in Airflow 3."""

from datetime import datetime

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, BaseNotifier, task

from case_support import observer

seen = observer(__file__)


class Note(BaseNotifier):
    template_fields = ("message",)

    def __init__(self, label, message):
        super().__init__()
        self.label, self.message = label, message

    def notify(self, context):
        seen(self.label, self.message)


CALLBACKS = {
    f"on_{kind}_callback": Note(kind, "{{ ti.task_id }} {{ ds }}") for kind in ("execute", "success", "skipped")
}
with DAG("sdk_notifiers_and_hooks", start_date=datetime(2024, 1, 1), schedule=None, default_args=CALLBACKS):

    @task.run_if(lambda context: context["ds"] == "2024-03-05")
    @task
    def runs():
        pass

    @task.skip_if(lambda context: True)
    @task
    def skips():
        seen("never")

    @task(on_failure_callback=[Note("failure", "{{ exception }}")])
    def fails():
        raise ValueError("no luck")

    runs() >> EmptyOperator(task_id="empty")
    skips()
    fails()
