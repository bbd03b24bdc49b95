"""Running a command. `BashOperator` and `BashSensor` are its operator and sensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tinyflow_hooks.base import BaseHook
from tinyflow_plugins.operators.shell import Finished, run_command


class SubprocessHook(BaseHook):
    def run_command(
        self,
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        output_encoding: str = "utf-8",
        cwd: str | None = None,
    ) -> Finished:
        """Run a command, without a shell, with its output in the log. Gives its `exit_code` and last line, `output`."""
        return run_command(command, env, cwd, output_encoding)

    def send_sigterm(self) -> None:
        """For an operator's `on_kill`. Whatever interrupted `run_command` has ended the command already."""
