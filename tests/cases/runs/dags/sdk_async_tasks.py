"""An async def task is awaited, sees the context, may be mapped, and can skip, fail or time out."""

import asyncio
from datetime import datetime, timedelta

from airflow.exceptions import AirflowSkipException
from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import DAG, get_current_context, task

from case_support import observer

seen = observer(__file__)

with DAG("sdk_async_tasks", start_date=datetime(2024, 1, 1), schedule=None):

    @task
    async def fetch(n, ds=None):
        await asyncio.sleep(0.01)
        return [n, ds, get_current_context()["ti"].map_index]

    @task
    async def ends(how):
        await asyncio.sleep(20 if how == "slow" else 0)
        raise AirflowSkipException if how == "skips" else ValueError

    async def classic(n):
        return sum(await asyncio.gather(asyncio.sleep(0, n), asyncio.sleep(0, n)))

    @task
    def report(one, many, other):
        seen("results", [one, list(many), other])

    report(
        fetch(0), fetch.expand(n=[1, 2]), PythonOperator(task_id="classic", python_callable=classic, op_args=[2]).output
    )
    ends.override(task_id="skips")("skips")
    ends.override(task_id="fails")("fails")
    ends.override(task_id="slow", execution_timeout=timedelta(seconds=1))("slow")
