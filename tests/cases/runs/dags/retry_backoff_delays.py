"""Exponential back-off doubles the delay with a fixed jitter, up to max_retry_delay."""

from datetime import datetime, timedelta

from airflow import DAG
from airflow.decorators import task

from case_support import observer, scratch

seen = observer(__file__)


def retrying(context):
    ti = context["ti"]
    seen(f"{ti.task_id} retry {ti.try_number}", [ti.max_tries, ti.state])


with DAG(
    "retry_backoff_delays", start_date=datetime(2024, 1, 1), schedule=None, default_args={"on_retry_callback": retrying}
):

    @task
    def flaky(least, ti=None):
        now = datetime.now().timestamp()
        stamp = scratch(f"retry_backoff_delays.{ti.task_id}")
        if ti.try_number > 1:
            seen(f"{ti.task_id} try {ti.try_number} waited", now - float(stamp.read_text()) >= least[ti.try_number - 2])
        else:
            seen(f"{ti.task_id} settings", [ti.task.retry_delay, ti.task.max_retry_delay])
        stamp.write_text(str(now))
        if ti.try_number <= len(least):
            raise ValueError

    flaky.override(task_id="doubles", retries=2, retry_delay=timedelta(seconds=1), retry_exponential_backoff=True)(
        [1, 2]
    )
    flaky.override(task_id="capped", retries=1, retry_delay=3600, retry_exponential_backoff=True, max_retry_delay=1)(
        [1]
    )
    flaky.override(task_id="text_retries", retries="1", retry_delay=0.5)([0.5])
