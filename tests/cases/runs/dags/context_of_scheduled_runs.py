"""The prev_* values and the old date keys over catch-up runs, of which the second fails."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task

from case_support import observer

seen = observer(__file__)

CASE = {"trigger": []}
KEYS = [
    "run_id",
    "execution_date",
    "next_execution_date",
    "prev_execution_date",
    "prev_ds",
    "next_ds",
    "next_ds_nodash",
    "yesterday_ds",
    "tomorrow_ds",
    "data_interval_start",
    "data_interval_end",
    "prev_data_interval_start_success",
    "prev_data_interval_end_success",
    "prev_execution_date_success",
    "task_instance_key_str",
    "ts_nodash_with_tz",
]
with DAG(
    "context_of_scheduled_runs",
    start_date=datetime(2024, 1, 1),
    end_date=datetime(2024, 1, 2, 7),
    schedule="0 6,18 * * *",
    catchup=True,
    max_active_runs=1,
):

    @task
    def report(rendered, **context):
        run, ti = context["dag_run"], context["ti"]
        seen(context["ts"], dict(zip(KEYS, rendered)))
        previous, previous_ti = ti.get_previous_dagrun(), ti.get_previous_ti(state="success")
        seen(
            f"{context['ts']} run",
            [
                run.run_type,
                run.external_trigger,
                run.conf,
                previous and previous.state,
                previous_ti and previous_ti.run_id,
                bool(context["prev_start_date_success"]),
                bool(context["prev_end_date_success"]),
            ],
        )
        if context["logical_date"].hour == 18:
            raise ValueError

    report([f"{{{{ {key} }}}}" for key in KEYS])
