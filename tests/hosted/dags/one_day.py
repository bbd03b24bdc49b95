from datetime import datetime, timedelta

from airflow import DAG


def one_day(dag_id, **default_args):
    """A DAG that the scheduler runs once, for 2024-03-05."""
    day, limit = datetime(2024, 3, 5), {"execution_timeout": timedelta(minutes=5)}
    return DAG(
        dag_id,
        schedule="@daily",
        start_date=day,
        end_date=day,
        is_paused_upon_creation=False,
        default_args=limit | default_args,
    )
