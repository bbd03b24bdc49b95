"""With one slot, ready tasks start in order of total weight, which the weight rule defines."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task

from case_support import count, observer

seen = observer(__file__)

CASE = {"needs_scheduler": True}
with DAG(
    "priority_weights_order_tasks",
    start_date=datetime(2024, 1, 1),
    schedule=None,
    max_active_tasks=1,
    default_args={"weight_rule": "downstream"},
):

    @task
    def work(ti=None):
        # A child may become ready just before or just after the slot is given away, so only roots are counted.
        position = None if ti.task.upstream_task_ids else count("priority_weights_order_tasks")
        seen(ti.task_id, {"position": position, "weight": ti.priority_weight})

    def make(name, weight, **options):
        return work.override(task_id=name, priority_weight=weight, **options)()

    make("low", -1)
    make("high", 10)
    make("absolute", 5, weight_rule="absolute") >> make("after_absolute", 100, weight_rule="upstream")
    make("lifted", 1) >> make("heavy", 50)
