"""Waiting for a moment."""

from __future__ import annotations

import time as clock
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime, time, timedelta
from typing import TYPE_CHECKING, Any, Unpack

from tinyflow import Context, to_aware, to_pendulum
from tinyflow_plugins.operators.calendar import WeekDay, moment_of
from tinyflow_plugins.runtime.triggers import BaseTrigger, TriggerEvent
from tinyflow_plugins.sensors.base import BaseSensorOperator, DeferrableSensor

if TYPE_CHECKING:
    from tinyflow_plugins.sensors.options import DeferrableOptions, SensorOptions


class DateTimeTrigger(BaseTrigger):
    def __init__(self, moment: Any = None, *, target_time: Any = None, end_from_trigger: bool = False) -> None:
        """`target_time` is Airflow 3's other name for `moment`."""
        if not (moment or target_time):
            raise TypeError("DateTimeTrigger needs a moment.")
        self.moment = to_aware(moment or target_time)

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.DateTimeTrigger", {"moment": self.moment}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        import asyncio

        while True:
            left = self.moment.timestamp() - clock.time()
            if left <= 0:
                break
            await asyncio.sleep(min(left, 30))  # The machine may sleep, or its clock be set, meanwhile.
        yield TriggerEvent(to_pendulum(self.moment))


class TimeDeltaTrigger(DateTimeTrigger):
    def __init__(self, delta: timedelta, *, end_from_trigger: bool = False) -> None:
        super().__init__(datetime.now(UTC) + delta)


def _as_timedelta(length: timedelta | float | str) -> timedelta:
    """A number counts minutes, and so does the text that a template gives."""
    return length if isinstance(length, timedelta) else timedelta(minutes=float(length))


class _MomentSensor(DeferrableSensor):
    _trigger_suffices = True

    def moment(self, context: Context) -> datetime:
        raise NotImplementedError

    def poke(self, context: Context) -> bool:
        return clock.time() >= self.moment(context).timestamp()

    def next_wait(self, pokes: int, context: Context) -> float:
        left = self.moment(context).timestamp() - clock.time()
        return max(0, min(super().next_wait(pokes, context), left))

    def trigger(self, context: Context) -> DateTimeTrigger:
        return DateTimeTrigger(self.moment(context))


class DateTimeSensor(_MomentSensor):
    template_fields: Sequence[str] = ("target_time",)

    def __init__(self, *, target_time: datetime | str, **kwargs: Unpack[DeferrableOptions]) -> None:
        super().__init__(**kwargs)
        self.target_time = target_time

    def moment(self, context: Context) -> datetime:
        return to_aware(self.target_time)


class TimeSensor(_MomentSensor):
    """Waits for a time of the day on which its try began, in the DAG's time zone."""

    def __init__(self, *, target_time: time, **kwargs: Unpack[DeferrableOptions]) -> None:
        super().__init__(**kwargs)
        self.target_time = target_time

    def moment(self, context: Context) -> datetime:
        zone = self.get_dag().timezone
        day = datetime.fromtimestamp(context["ti"].start_date.timestamp(), zone)
        return datetime.combine(day, self.target_time, self.target_time.tzinfo or zone)


class TimeDeltaSensor(_MomentSensor):
    """Waits until `delta` after the end of the run's data interval."""

    template_fields: Sequence[str] = ("delta",)

    def __init__(self, *, delta: timedelta, **kwargs: Unpack[DeferrableOptions]) -> None:
        super().__init__(**kwargs)
        self.delta = delta

    def moment(self, context: Context) -> datetime:
        end: datetime = context.get("data_interval_end") or context["dag_run"].run_after
        return end + _as_timedelta(self.delta)


class WaitSensor(_MomentSensor):
    """Waits for a length of time, given as a timedelta or in minutes."""

    template_fields: Sequence[str] = ("time_to_wait",)

    def __init__(self, *, time_to_wait: timedelta | int, **kwargs: Unpack[DeferrableOptions]) -> None:
        super().__init__(**kwargs)
        self.time_to_wait = timedelta(minutes=time_to_wait) if isinstance(time_to_wait, int) else time_to_wait

    def moment(self, context: Context) -> datetime:
        began: datetime = context["ti"].start_date
        return began + _as_timedelta(self.time_to_wait)


class _Deferred(_MomentSensor):
    def __init__(self, **kwargs: Unpack[DeferrableOptions]) -> None:
        kwargs["deferrable"] = True
        super().__init__(**kwargs)


class DateTimeSensorAsync(DateTimeSensor, _Deferred):
    pass


class TimeSensorAsync(TimeSensor, _Deferred):
    pass


class TimeDeltaSensorAsync(TimeDeltaSensor, _Deferred):
    pass


class DayOfWeekSensor(BaseSensorOperator):
    def __init__(
        self,
        *,
        week_day: Any,
        use_task_logical_date: bool = False,
        use_task_execution_day: bool = False,
        **kwargs: Unpack[SensorOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.week_day = week_day
        self._days = WeekDay.validate_week_day(week_day)
        self.use_task_logical_date = use_task_logical_date or use_task_execution_day

    def poke(self, context: Context) -> bool:
        return moment_of(context, self.use_task_logical_date).isoweekday() in self._days
