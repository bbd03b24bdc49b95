"""The prev_* values and include_prior_dates over catch-up runs in Airflow 3; the second run fails."""

from datetime import datetime

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task
from airflow.timetables.interval import CronDataIntervalTimetable

from case_support import observer

seen = observer(__file__)

CASE = {"trigger": []}
with DAG(
    "sdk_previous_runs",
    start_date=datetime(2024, 1, 1),
    end_date=datetime(2024, 1, 3),
    schedule=CronDataIntervalTimetable("0 0 * * *", timezone="UTC"),
    catchup=True,
    max_active_runs=1,
):

    @task
    def report(rendered, ds=None, ti=None, prev_start_date_success=None):
        previous = ti.get_previous_dagrun()
        seen(ds, [rendered, bool(prev_start_date_success), previous and [previous.run_id, previous.state]])
        mark = ti.xcom_pull(task_ids="report", key="mark", include_prior_dates=True)
        seen(f"{ds} mark", sorted(mark) if isinstance(mark, list) else mark)  # Airflow's order varies.
        ti.xcom_push("mark", ds)
        if ds == "2024-01-02":
            raise ValueError

    report(
        [
            "{{ run_id }}",
            "{{ data_interval_end | ts }}",
            "{{ prev_data_interval_start_success }}",
            "{{ prev_data_interval_end_success }}",
        ]
    )
    EmptyOperator(task_id="late", start_date=datetime(2024, 1, 2))
