"""What all sensors share: the poke loop, its modes and its ways of failing."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import Any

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
    current_client,
    format_error,
    from_timestamp,
)
from tinyflow_plugins.operators.branch import SkipMixin


class PokeReturnValue:
    """What `poke` can return to push a value once it is done."""

    def __init__(self, is_done: bool, xcom_value: Any = None) -> None:
        self.is_done, self.xcom_value = is_done, xcom_value

    def __bool__(self) -> bool:
        return bool(self.is_done)


def _seconds(name: str, value: float | timedelta) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(seconds, int | float) or seconds < 0:
        raise AirflowException(f"Bad {name} {value!r}. Give a timedelta or a number of seconds, zero or more.")
    return seconds


class BaseSensorOperator(BaseOperator, SkipMixin):
    """Calls `poke` until it is true. It keeps its process meanwhile in "poke" mode, and not in "reschedule" mode.

    Either way it gives up its slot between pokes, so that it cannot starve the tasks that it waits for.
    """

    def __init__(
        self,
        *,
        poke_interval: float | timedelta = 60,
        timeout: float | timedelta = 7 * 24 * 3600,
        soft_fail: bool = False,
        mode: str = "poke",
        exponential_backoff: bool = False,
        max_wait: float | timedelta | None = None,
        silent_fail: bool = False,
        never_fail: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if mode not in ("poke", "reschedule"):
            raise AirflowException(f"Bad mode {mode!r} for task {self.task_id!r}. Use 'poke' or 'reschedule'.")
        self.poke_interval, self.timeout = _seconds("poke_interval", poke_interval), _seconds("timeout", timeout)
        self.mode, self.exponential_backoff = mode, exponential_backoff
        self.max_wait = None if max_wait is None else timedelta(seconds=_seconds("max_wait", max_wait))
        self.soft_fail, self.silent_fail, self.never_fail = soft_fail, silent_fail, never_fail

    @property
    def reschedule(self) -> bool:
        return self.mode == "reschedule"

    def poke(self, context: Context) -> bool | PokeReturnValue:
        raise NotImplementedError(f"{self.task_type} has no poke(context) method.")

    def next_wait(self, pokes: int, context: Context) -> float:
        """The seconds until the next poke."""
        wait = self.poke_interval * 2 ** min(pokes - 1, 32) if self.exponential_backoff else self.poke_interval
        return float(min(wait, self.max_wait.total_seconds()) if self.max_wait and self.exponential_backoff else wait)

    def execute(self, context: Context) -> Any:
        client = current_client()
        began = client.runner.request.start_date if client.runner else None
        deadline = (began or time.time()) + self.timeout
        pokes = context.get("task_reschedule_count", 0)
        while not (result := self._poke_once(context)):
            if (now := time.time()) > deadline:
                raise self._soften(AirflowSensorTimeout(f"The sensor gave up after its timeout of {self.timeout:g} s."))
            pokes += 1
            wait = min(self.next_wait(pokes, context), deadline - now + 0.001)
            if client.runner and (self.reschedule or not client.request("wait")):
                raise AirflowRescheduleException(from_timestamp(now + wait), keep_operator=not self.reschedule)
            time.sleep(wait)
        return result.xcom_value if isinstance(result, PokeReturnValue) else None

    def _soften(self, error: BaseException) -> BaseException:
        return AirflowSkipException(f"{error} (soft_fail)") if self.soft_fail else error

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


def poke_mode_only(kind: type[BaseSensorOperator]) -> type[BaseSensorOperator]:
    """Marks a sensor that keeps state between pokes, and so cannot be rescheduled."""

    def refuse(self: BaseSensorOperator, mode: str) -> None:
        if mode != "poke":
            raise ValueError(f"{type(self).__name__} keeps state between pokes, so its mode must be 'poke'.")

    kind.mode = property(lambda self: "poke", refuse)  # type: ignore[assignment]
    return kind


class DeferrableSensor(BaseSensorOperator):
    """A sensor whose `poke` keeps no state. With `deferrable`, it waits with neither a slot nor a process.

    `start_from_trigger` and `end_from_trigger` save Airflow a process start, and change nothing here.
    """

    def __init__(
        self,
        *,
        deferrable: bool | None = None,
        start_from_trigger: bool = False,
        end_from_trigger: bool = False,
        trigger_kwargs: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        by_default = current_client().settings.getboolean("operators", "default_deferrable", False)
        self.deferrable = by_default if deferrable is None else deferrable

    def trigger(self, context: Context) -> Any:
        """What fires when `poke` is worth calling again."""
        raise NotImplementedError

    def execute(self, context: Context) -> Any:
        return self.execute_complete(context) if self.deferrable else super().execute(context)

    def execute_complete(self, context: Context, event: Any = None) -> None:
        if not self._poke_once(context):
            left = context["ti"].start_date.timestamp() + self.timeout - time.time()
            self.defer(trigger=self.trigger(context), method_name="execute_complete", timeout=max(left, 0))
