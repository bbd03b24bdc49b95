"""A task that is a shell command."""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from tinyflow import AirflowException, AirflowSkipException, BaseOperator, Context, current_client
from tinyflow_plugins.operators.shell import Finished, run_command

if TYPE_CHECKING:
    from tinyflow_plugins.operators.options import OperatorOptions

_LONGEST_ARGUMENT = 100_000  # Linux refuses one of 128 KiB.


def run_bash(script: str, env: Mapping[str, Any] | None, cwd: str | None = None, encoding: str = "utf-8") -> Finished:
    """Run a script with Bash, with its output in the task's log."""
    import shutil
    import tempfile

    if not isinstance(script, str):
        raise AirflowException(f"A Bash command must be text, not {script!r}.")
    if cwd is not None and not os.path.isdir(cwd):
        raise AirflowException(f"The working folder {cwd!r} does not exist.")
    bash = shutil.which("bash") or "bash"
    variables = None
    if env is not None:
        variables = {name: str(value) for name, value in env.items()}
    if len(script.encode(errors="replace")) < _LONGEST_ARGUMENT:
        return run_command([bash, "-c", script], variables, cwd, encoding)
    with tempfile.NamedTemporaryFile("w", suffix=".sh", encoding="utf-8") as file:
        print(script, file=file, flush=True)
        return run_command([bash, file.name], variables, cwd, encoding)


def guard(task: BaseOperator, env: Mapping[str, Any] | None) -> None:
    """Refuse to start Bash if the run's conf would be code to it."""
    runner = current_client().runner
    if runner and runner.request.run.conf:
        from tinyflow_plugins.operators.shell_guard import check_start

        check_start(task, env, runner.context)


def check_exit(finished: Finished, skip_codes: int | Container[int] | None, what: str) -> None:
    """Skip or fail the task, if a command's exit status calls for that. `what` names the command in the message."""
    if isinstance(skip_codes, int):
        skip_codes = [skip_codes]
    if skip_codes and finished.exit_code in skip_codes:
        raise AirflowSkipException(f"{what} exited with status {finished.exit_code}.")
    if finished.exit_code:
        raise AirflowException(f"{what} exited with status {finished.exit_code}.")


class BashOperator(BaseOperator):
    """Runs `bash_command`, and returns the last line of its output. `env` replaces the environment unless appended."""

    template_fields: Sequence[str] = ("bash_command", "env", "cwd")
    template_fields_renderers: Mapping[str, str] = {"bash_command": "bash", "env": "json"}
    template_ext: Sequence[str] = (".sh", ".bash")

    def __init__(
        self,
        *,
        bash_command: Any,
        env: Any = None,
        append_env: bool = False,
        output_encoding: str = "utf-8",
        skip_on_exit_code: int | Container[int] | None = 99,
        skip_exit_code: int | None = None,
        cwd: str | None = None,
        output_processor: Callable[[str], Any] | None = None,
        **kwargs: Unpack[OperatorOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.bash_command = bash_command
        self.env = env
        self.append_env = append_env
        self.cwd = cwd
        self.output_encoding = output_encoding
        self.output_processor = output_processor
        self.skip_on_exit_code = skip_on_exit_code if skip_exit_code is None else skip_exit_code

    def execute(self, context: Context) -> Any:
        guard(self, self.env)
        env = self.env
        if env is not None and self.append_env:
            env = {**os.environ, **env}
        finished = run_bash(self.bash_command, env, self.cwd, self.output_encoding)
        check_exit(finished, self.skip_on_exit_code, "The command")
        if self.output_processor:
            return self.output_processor(finished.output)
        return finished.output
