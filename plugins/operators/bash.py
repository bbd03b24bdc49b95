"""A task that is a shell command."""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from tinyflow import AirflowException, AirflowSkipException, BaseOperator, Context, current_client
from tinyflow_plugins.operators.shell import Finished, run_command

_LONGEST_ARGUMENT = 100_000  # Linux refuses one of 128 KiB.


def run_bash(script: str, env: Mapping[str, Any] | None, cwd: str | None = None, encoding: str = "utf-8") -> Finished:
    import shutil
    import tempfile

    if not isinstance(script, str):
        raise AirflowException(f"A Bash command must be text, not {script!r}.")
    if cwd is not None and not os.path.isdir(cwd):
        raise AirflowException(f"The working folder {cwd!r} does not exist.")
    bash, variables = shutil.which("bash") or "bash", None if env is None else {k: str(v) for k, v in env.items()}
    if len(script.encode(errors="replace")) < _LONGEST_ARGUMENT:
        return run_command([bash, "-c", script], variables, cwd, encoding)
    with tempfile.NamedTemporaryFile("w", suffix=".sh", encoding="utf-8") as file:
        print(script, file=file, flush=True)
        return run_command([bash, file.name], variables, cwd, encoding)


def guard(task: BaseOperator, env: Mapping[str, Any] | None) -> None:
    """Refuse to start Bash if the run's conf would be code to it."""
    if (runner := current_client().runner) and runner.request.run.conf:
        from tinyflow_plugins.operators.shell_guard import check_start

        check_start(task, env, runner.context)


def check_exit(finished: Finished, skip_codes: int | Container[int] | None, what: str) -> None:
    if finished.exit_code in ([skip_codes] if isinstance(skip_codes, int) else skip_codes or ()):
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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.bash_command, self.env, self.append_env, self.cwd = bash_command, env, append_env, cwd
        self.output_encoding, self.output_processor = output_encoding, output_processor
        self.skip_on_exit_code = skip_on_exit_code if skip_exit_code is None else skip_exit_code

    def execute(self, context: Context) -> Any:
        guard(self, self.env)
        env = {**os.environ, **self.env} if self.env is not None and self.append_env else self.env
        finished = run_bash(self.bash_command, env, self.cwd, self.output_encoding)
        check_exit(finished, self.skip_on_exit_code, "The command")
        return self.output_processor(finished.output) if self.output_processor else finished.output
