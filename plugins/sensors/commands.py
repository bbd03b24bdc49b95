"""Sensors whose poke is the user's own function or command."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from tinyflow import AirflowFailException, Context
from tinyflow_plugins.operators.bash import guard, run_bash
from tinyflow_plugins.operators.python import CallsPython
from tinyflow_plugins.sensors.base import BaseSensorOperator, PokeReturnValue

if TYPE_CHECKING:
    from tinyflow_plugins.sensors.options import SensorOptions


class PythonSensor(CallsPython, BaseSensorOperator):
    """Done when its function returns a true value."""

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        op_args: Any = None,
        op_kwargs: Any = None,
        templates_dict: dict[str, Any] | None = None,
        **kwargs: Unpack[SensorOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.set_call(python_callable, op_args, op_kwargs, templates_dict)

    def poke(self, context: Context) -> bool | PokeReturnValue:
        result = self.call(context)
        return result if isinstance(result, PokeReturnValue) else bool(result)


class BashSensor(BaseSensorOperator):
    """Done when the command exits with 0. With a `retry_exit_code`, any other status is a failure."""

    template_fields: Sequence[str] = ("bash_command", "env")
    template_fields_renderers: Mapping[str, str] = {"bash_command": "bash"}

    def __init__(
        self,
        *,
        bash_command: str,
        env: Mapping[str, str] | None = None,
        output_encoding: str = "utf-8",
        retry_exit_code: int | None = None,
        **kwargs: Unpack[SensorOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.bash_command = bash_command
        self.env = env
        self.output_encoding = output_encoding
        self.retry_exit_code = retry_exit_code

    def poke(self, context: Context) -> bool:
        guard(self, self.env)
        status = run_bash(self.bash_command, self.env, encoding=self.output_encoding).exit_code
        if status and self.retry_exit_code not in (None, status):
            raise AirflowFailException(f"The command exited with status {status}.")
        return status == 0
