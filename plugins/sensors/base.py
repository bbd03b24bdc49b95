"""What all sensors share: the poke loop, its modes and its ways of failing."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Unpack

from tinyflow import (
    AirflowException,
    AirflowFailException,
    AirflowRescheduleException,
    AirflowSensorTimeout,
    AirflowSkipException,
    AirflowTaskTimeout,
    BaseOperator,
    Context,
    TaskDeferralError,
    TaskDeferralTimeout,
    TaskDeferred,
    current_client,
    current_settings,
    format_error,
    from_timestamp,
)
from tinyflow_plugins.operators.branch import SkipMixin

if TYPE_CHECKING:
    from tinyflow_plugins.operators.options import OperatorOptions
    from tinyflow_plugins.sensors.options import SensorOptions


class PokeReturnValue:
    """What `poke` can return to push a value once it is done."""

    def __init__(self, is_done: bool, xcom_value: Any = None) -> None:
        self.is_done = is_done
        self.xcom_value = xcom_value

    def __bool__(self) -> bool:
        return bool(self.is_done)


def to_seconds(name: str, value: float | timedelta) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(seconds, int | float) or seconds < 0:
        raise AirflowException(f"Bad {name} {value!r}. Give a timedelta or a number of seconds, zero or more.")
    return seconds


def _start_of_try() -> float:
    runner = current_client().runner
    began = runner.request.start_date if runner else None
    return began or time.time()


class BaseSensorOperator(BaseOperator, SkipMixin):
    """Calls `poke` until it is true. It keeps its process meanwhile in "poke" mode, and not in "reschedule" mode.

    Either way it gives up its slot between pokes, so that it cannot starve the tasks that it waits for.
    """

    valid_modes: Collection[str] = ("poke", "reschedule")

    def __init__(
        self,
        *,
        poke_interval: float | timedelta = 60,
        timeout: float | timedelta | None = None,
        soft_fail: bool = False,
        mode: str = "poke",
        exponential_backoff: bool = False,
        max_wait: float | timedelta | None = None,
        silent_fail: bool = False,
        never_fail: bool = False,
        **kwargs: Unpack[OperatorOptions],
    ) -> None:
        super().__init__(**kwargs)
        if mode not in self.valid_modes:
            raise AirflowException(f"Bad mode {mode!r} for task {self.task_id!r}. Use 'poke' or 'reschedule'.")
        self.poke_interval = to_seconds("poke_interval", poke_interval)
        if timeout is None:
            timeout = current_settings().getfloat("sensors", "default_timeout", 7 * 24 * 3600.0)
        self.timeout = to_seconds("timeout", timeout)
        self.mode = mode
        self.exponential_backoff = exponential_backoff
        self.max_wait = None if max_wait is None else timedelta(seconds=to_seconds("max_wait", max_wait))
        self.soft_fail = soft_fail
        self.silent_fail = silent_fail
        self.never_fail = never_fail

    @property
    def reschedule(self) -> bool:
        return self.mode == "reschedule"

    def poke(self, context: Context) -> bool | PokeReturnValue:
        raise NotImplementedError(f"{self.task_type} has no poke(context) method.")

    def next_wait(self, pokes: int, context: Context) -> float:
        """The seconds until the next poke."""
        began = _start_of_try()
        return self._get_next_poke_interval(from_timestamp(began), lambda: time.time() - began, pokes)

    def _get_next_poke_interval(self, started_at: datetime, run_duration: Callable[[], float], pokes: int) -> float:
        """Airflow's sensors override this in place of `next_wait`."""
        if not self.exponential_backoff:
            return float(self.poke_interval)
        wait = self.poke_interval * 2 ** min(pokes - 1, 32)
        if self.max_wait:
            wait = min(wait, self.max_wait.total_seconds())
        return float(wait)

    def execute(self, context: Context) -> Any:
        runner = current_client().runner
        deadline = _start_of_try() + self.timeout
        pokes = context.get("task_reschedule_count", 0)
        while True:
            result = self._poke_once(context)
            if result:
                return result.xcom_value if isinstance(result, PokeReturnValue) else None
            now = time.time()
            if now > deadline:
                raise self._soften(AirflowSensorTimeout(f"The sensor gave up after its timeout of {self.timeout:g} s."))
            pokes += 1
            wait = min(self.next_wait(pokes, context), deadline - now + 0.001)
            if runner and not self._may_wait_in_process():
                raise AirflowRescheduleException(from_timestamp(now + wait), keep_operator=not self.reschedule)
            time.sleep(wait)

    def _may_wait_in_process(self) -> bool:
        """In "poke" mode, ask the scheduler to take back this task's slot while its process sleeps."""
        if self.reschedule:
            return False
        return bool(current_client().request("wait"))

    def _soften(self, error: BaseException) -> BaseException:
        """The exception to raise for a failure, which with `soft_fail` is a skip."""
        if self.soft_fail:
            return AirflowSkipException(f"{error} (soft_fail)")
        return error

    def _poke_once(self, context: Context) -> bool | PokeReturnValue:
        try:
            return self.poke(context)
        except (AirflowSkipException, AirflowRescheduleException):
            raise
        except (AirflowSensorTimeout, AirflowTaskTimeout, AirflowFailException) as error:
            if self.soft_fail or self.never_fail:
                raise AirflowSkipException(str(error)) from error
            raise
        except Exception as error:
            if self.silent_fail:
                self.log.error("The poke failed, and will be tried again:\n%s", format_error(error))
                return False
            if self.never_fail:
                raise AirflowSkipException(f"{error} (never_fail)") from error
            raise

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any], context: Context) -> Any:
        try:
            return super().resume_execution(next_method, next_kwargs, context)
        except TaskDeferralTimeout as error:
            raise self._soften(AirflowSensorTimeout(str(error))) from None
        except (TaskDeferralError, AirflowFailException) as error:
            raise self._soften(error) from None
        except AirflowRescheduleException:
            raise
        except AirflowException as error:  # What providers raise for a trigger's bad news.
            is_airflows = self.dag and self.dag.dialect.name != "tinyflow"
            if is_airflows and (self.soft_fail or self.never_fail):
                raise AirflowSkipException(str(error)) from error
            raise


def poke_mode_only(kind: type[BaseSensorOperator]) -> type[BaseSensorOperator]:
    """Marks a sensor that keeps state between pokes, and so cannot be rescheduled."""

    def refuse(self: BaseSensorOperator, mode: str) -> None:
        if mode != "poke":
            raise ValueError(f"{type(self).__name__} keeps state between pokes, so its mode must be 'poke'.")

    kind.mode = property(lambda self: "poke", refuse)  # type: ignore[assignment]
    return kind


class _LastWait(TaskDeferred):
    event_is_success = True


class DeferrableSensor(BaseSensorOperator):
    """A sensor whose `poke` keeps no state. With `deferrable`, it waits with neither a slot nor a process.

    `start_from_trigger` and `end_from_trigger` save Airflow a process start, and change nothing here.
    """

    _trigger_suffices = False  # Its trigger looks for just what `poke` does.

    def __init__(
        self,
        *,
        deferrable: bool | None = None,
        start_from_trigger: bool = False,
        end_from_trigger: bool = False,
        trigger_kwargs: Any = None,
        **kwargs: Unpack[SensorOptions],
    ) -> None:
        super().__init__(**kwargs)
        by_default = current_client().settings.getboolean("operators", "default_deferrable", False)
        self.deferrable = by_default if deferrable is None else deferrable

    def trigger(self, context: Context) -> Any:
        """A trigger that fires when `poke` is worth calling again."""
        raise NotImplementedError

    def execute(self, context: Context) -> Any:
        if self.deferrable:
            return self.execute_complete(context)
        return super().execute(context)

    def execute_complete(self, context: Context, event: Any = None) -> None:
        if not self._poke_once(context):
            left = context["ti"].start_date.timestamp() + self.timeout - time.time()
            wait = {"trigger": self.trigger(context), "method_name": "execute_complete", "timeout": max(left, 0)}
            is_bundled = type(self).__module__.startswith("tinyflow_plugins.sensors.")  # A subclass may ask for more.
            if self._trigger_suffices and is_bundled:
                raise _LastWait(**wait)
            self.defer(**wait)
