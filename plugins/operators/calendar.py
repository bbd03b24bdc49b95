"""Branches on the date, the time of day and the day of the week."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import UTC, datetime, time
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Unpack

from tinyflow import AirflowException, Context, to_aware
from tinyflow_plugins.operators.branch import BaseBranchOperator

if TYPE_CHECKING:
    from tinyflow_plugins.operators.options import OperatorOptions, TimeBranchOptions


class WeekDay(IntEnum):
    MONDAY = 1
    TUESDAY = 2
    WEDNESDAY = 3
    THURSDAY = 4
    FRIDAY = 5
    SATURDAY = 6
    SUNDAY = 7

    @classmethod
    def validate_week_day(cls, days: Any) -> set[WeekDay]:
        """One or more days, given as members or by name."""
        try:
            several = days if isinstance(days, Iterable) and not isinstance(days, str) else [days]
            return {day if isinstance(day, cls) else cls[day.strip().upper()] for day in several}
        except (KeyError, AttributeError):
            raise AirflowException(f"Bad week_day {days!r}. Give names such as 'Monday', or WeekDay members.") from None


def moment_of(context: Context, use_logical_date: bool) -> datetime:
    """The run's logical date, or else now, in the DAG's time zone."""
    moment = datetime.now(UTC)
    if use_logical_date:
        moment = context.get("logical_date") or context["dag_run"].run_after
    return datetime.fromtimestamp(moment.timestamp(), context["dag"].timezone)


class _BranchOnTime(BaseBranchOperator):
    def __init__(
        self,
        *,
        follow_task_ids_if_true: str | Iterable[str],
        follow_task_ids_if_false: str | Iterable[str],
        use_task_logical_date: bool = False,
        use_task_execution_date: bool = False,
        use_task_execution_day: bool = False,
        **kwargs: Unpack[OperatorOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.follow_task_ids_if_true = follow_task_ids_if_true
        self.follow_task_ids_if_false = follow_task_ids_if_false
        self.use_task_logical_date = use_task_logical_date or use_task_execution_date or use_task_execution_day

    def holds_at(self, moment: datetime) -> bool:
        raise NotImplementedError

    def choose_branch(self, context: Context) -> Any:
        holds = self.holds_at(moment_of(context, self.use_task_logical_date))
        return self.follow_task_ids_if_true if holds else self.follow_task_ids_if_false


class BranchDayOfWeekOperator(_BranchOnTime):
    def __init__(self, *, week_day: Any, **kwargs: Unpack[TimeBranchOptions]) -> None:
        super().__init__(**kwargs)
        self.week_day = week_day
        self._days = WeekDay.validate_week_day(week_day)

    def holds_at(self, moment: datetime) -> bool:
        return moment.isoweekday() in self._days


def _target_near(moment: datetime, target: datetime | time | None) -> datetime:
    """A target as a datetime to compare with `moment`. A time is on the same day, and no target is no limit."""
    if isinstance(target, time):
        target = datetime.combine(moment, target)
    return to_aware(target or moment, moment.tzinfo)


class BranchDateTimeOperator(_BranchOnTime):
    """True between the two targets. Times of day may wrap past midnight."""

    def __init__(
        self,
        *,
        target_lower: datetime | time | None = None,
        target_upper: datetime | time | None = None,
        **kwargs: Unpack[TimeBranchOptions],
    ) -> None:
        super().__init__(**kwargs)
        if target_lower is None and target_upper is None:
            raise AirflowException(f"Task {self.task_id!r} needs target_lower, target_upper or both.")
        self.target_lower = target_lower
        self.target_upper = target_upper

    def holds_at(self, moment: datetime) -> bool:
        lower = _target_near(moment, self.target_lower)
        upper = _target_near(moment, self.target_upper)
        if isinstance(self.target_lower, time) and isinstance(self.target_upper, time) and upper < lower:
            return moment >= lower or moment <= upper
        return lower <= moment <= upper
