"""Branching on the logical date (a Tuesday, 06:07:08), and a BaseBranchOperator subclass."""

from datetime import datetime, time

from airflow import DAG
from airflow.operators.branch import BaseBranchOperator
from airflow.operators.datetime import BranchDateTimeOperator
from airflow.operators.empty import EmptyOperator
from airflow.operators.weekday import BranchDayOfWeekOperator
from airflow.utils.weekday import WeekDay


class Pick(BaseBranchOperator):
    def choose_branch(self, context):
        return {f"pick_{context['logical_date'].day}"}


def fork(kind, name, **options):
    branch = kind(
        task_id=name,
        follow_task_ids_if_true=f"{name}_yes",
        follow_task_ids_if_false=[f"{name}_no"],
        use_task_logical_date=True,
        **options,
    )
    branch >> [EmptyOperator(task_id=f"{name}_yes"), EmptyOperator(task_id=f"{name}_no")]


with DAG("branch_on_datetime_and_weekday", start_date=datetime(2024, 1, 1), schedule=None):
    fork(BranchDateTimeOperator, "inside", target_lower=time(6), target_upper=time(7))
    fork(BranchDateTimeOperator, "over_midnight", target_lower=time(22), target_upper=time(7))
    fork(BranchDateTimeOperator, "on_the_bound", target_lower=None, target_upper=datetime(2024, 3, 5, 6, 7, 8))
    fork(BranchDateTimeOperator, "too_early", target_lower=datetime(2024, 3, 6), target_upper=None)
    fork(BranchDayOfWeekOperator, "by_name", week_day="tuesday")
    fork(BranchDayOfWeekOperator, "weekend", week_day={WeekDay.SATURDAY, WeekDay.SUNDAY})
    Pick(task_id="pick") >> [EmptyOperator(task_id="pick_4"), EmptyOperator(task_id="pick_5")]
