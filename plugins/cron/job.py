"""A cron job as a DAG of one task."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tinyflow import DAG, AirflowException, BaseOperator, Context, to_zone
from tinyflow_plugins.connections.sensitive import mask_sensitive
from tinyflow_plugins.cron.environment import account_of, cron_environment
from tinyflow_plugins.cron.process import run_as_cron
from tinyflow_plugins.cron.timetable import timetable_for

TASK_ID = "command"
_DAG_ARGUMENTS = {*DAG.ARGUMENTS, "description", "start_date", "catchup", "default_args", "params"}


class CronOperator(BaseOperator):
    """Runs `command` as cron would: with cron's variables and `env`, in the home folder. Nothing is templated."""

    def __init__(
        self,
        *,
        command: str,
        stdin: str = "",
        env: Mapping[str, Any] | None = None,
        user: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(command, str):
            raise AirflowException(f"A cron job's command must be text for the shell, not {command!r}.")
        self.command = command
        self.stdin = stdin
        self.user = user
        self.env = {name: str(value) for name, value in (env or {}).items()}

    def execute(self, context: Context) -> None:
        account = account_of(self.user)
        env = cron_environment(account, self.env)
        mask_sensitive(env)
        status, output = run_as_cron(self.command, self.stdin, env, account)
        if output:
            from tinyflow_plugins.cron.mail import mail_output

            mail_output(printable(self.command), output, env)
        if status < 0:
            raise AirflowException(f"The command was killed by signal {-status}.")
        if status > 0:
            raise AirflowException(f"The command exited with status {status}.")


def cron_dag(dag_id: str, schedule: str, command: str, *, timezone: str | None = None, **options: Any) -> DAG:
    """A DAG that runs a shell command as cron would. It waits for its next slot, and never overlaps or catches up.

    `options` are the arguments of `CronOperator`, such as `env` and `retries`, and of `DAG`, such as `missed_runs`.
    The time zone is `timezone`, else `CRON_TZ` in `env`, else the machine's.
    """
    env = options.get("env") or {}
    timezone = timezone or env.get("CRON_TZ") or "system"
    dag_options: dict[str, Any] = {
        "description": printable(str(command)),
        "max_active_runs": 1,
        "is_paused_upon_creation": False,
        "tags": ["cron"],
    }
    if "catchup" not in options:
        dag_options["missed_runs"] = "none"
    task_options = {}
    for name, value in options.items():
        if name in _DAG_ARGUMENTS:
            dag_options[name] = value
        else:
            task_options[name] = value
    with DAG(dag_id, schedule=timetable_for(schedule, timezone), **dag_options) as dag:
        dag.timezone = to_zone(timezone)
        CronOperator(task_id=TASK_ID, command=command, **task_options)
    return dag


def printable(text: str) -> str:
    """Text with escapes for control characters and stray bytes, which could steer a terminal or end a comment."""
    return "".join(map(_escaped, text))


def _escaped(character: str) -> str:
    if character.isprintable() or character == "\t":
        return character
    return repr(character)[1:-1]
