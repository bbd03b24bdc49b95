"""A mapped custom operator takes default_args, is built once per index, and retries per index."""

from datetime import datetime, timedelta

from airflow import DAG
from airflow.models import BaseOperator
from airflow.utils.task_group import TaskGroup

from case_support import observer

seen = observer(__file__)


class Greet(BaseOperator):
    template_fields = ("greeting",)

    def __init__(self, name, greeting, mark=".", **kwargs):
        super().__init__(**kwargs)
        self.name, self.greeting, self.mark = name.title(), greeting, mark

    def execute(self, context):
        ti = context["ti"]
        context["label"] = self.name
        seen(
            f"{self.task_id}[{ti.map_index}]",
            [ti.try_number, self.greeting, self.name, self.mark, self.retries, self.owner, context["params"]["p"]],
        )
        if self.name == "Bo" and ti.try_number == 1:
            raise ValueError
        return self.name


def succeeded(context):
    seen("callback", [context["ti"].task_id, context["ti"].map_index, type(context["task"]).__name__])


defaults = {
    "greeting": "hi {{ ds }}",
    "mark": "!",
    "retries": 1,
    "retry_delay": timedelta(0),
    "owner": "team",
    "unknown": 1,
}
with DAG(
    "mapping_classic_default_args",
    start_date=datetime(2024, 1, 1),
    schedule=None,
    default_args=defaults,
    params={"p": "dag"},
):
    first = Greet.partial(task_id="first", on_success_callback=succeeded, map_index_template="{{ task.name }}").expand(
        name=["al", "bo"]
    )
    with TaskGroup("group", default_args={"mark": "?"}):
        Greet.partial(task_id="second", retries=2, params={"p": "task"}).expand(name=first.output)
        Greet.partial(task_id="third", name="cy").expand(mark=["mapped wins"])
