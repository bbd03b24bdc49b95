"""A deferral that times out, in an operator and in sensors with and without soft_fail."""

from datetime import datetime, timedelta

from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger
from airflow.sdk import DAG, BaseOperator, BaseSensorOperator

from case_support import observer

seen = observer(__file__)

CASE = {"needs_scheduler": True}


def wait(operator, seconds):
    operator.defer(
        trigger=TimeDeltaTrigger(timedelta(seconds=seconds)),
        method_name="resume",
        timeout=timedelta(seconds=1) if seconds else None,
    )


class Waiter(BaseOperator):
    def execute(self, context):
        wait(self, 600 if context["ti"].try_number == 1 else 0)

    def resume(self, context, event):
        seen(self.task_id, [isinstance(event, datetime), context["ti"].try_number])


class Sensor(BaseSensorOperator):
    def execute(self, context):
        seen(f"{self.task_id} try", context["ti"].try_number)
        wait(self, 600)

    def resume(self, context, event):
        seen(f"{self.task_id} resumed")


with DAG(
    "sdk_deferral_timeouts", start_date=datetime(2024, 1, 1), schedule=None, default_args={"retry_delay": timedelta(0)}
):
    Waiter(task_id="fails")
    Waiter(task_id="retried", retries=1)
    Sensor(task_id="sensor", retries=1)
    Sensor(task_id="soft", soft_fail=True)
