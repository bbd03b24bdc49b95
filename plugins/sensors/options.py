"""For type checkers: the keyword arguments that sensors share. Import this only under `TYPE_CHECKING`."""

from __future__ import annotations

from typing import Any

from tinyflow_plugins.operators.options import Duration, OperatorOptions


class SensorOptions(OperatorOptions, total=False):
    """Every argument of `BaseSensorOperator`."""

    poke_interval: Duration
    timeout: Duration
    soft_fail: bool
    mode: str
    exponential_backoff: bool
    max_wait: Duration | None
    silent_fail: bool
    never_fail: bool


class DeferrableOptions(SensorOptions, total=False):
    """Every argument of `DeferrableSensor`."""

    deferrable: bool | None
    start_from_trigger: bool
    end_from_trigger: bool
    trigger_kwargs: Any
