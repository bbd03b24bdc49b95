"""The command line: parse, call the engine, render. Data goes to stdout, and all else to stderr."""

from __future__ import annotations

import functools
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

import click

import tinyflow
from tinyflow import DAG, RunFailed, Settings, TinyflowError, did_you_mean
from tinyflow_plugins.cli.common import Group, Session

# Each command as "module:attribute"; other bundled plugins have a table like it. Only the one in use is imported.
# A name such as "dags show" adds a command to a group.
COMMANDS = {
    "dags": "cli.dags:dags",
    "tasks": "cli.tasks:tasks",
    "scheduler": "cli.scheduler:scheduler",
    "db": "cli.db:db",
    "pools": "cli.pools:pools",
    "check": "cli.check:check",
    "version": "cli:version",
    "status": "cli.status:status",
    "why": "cli.status:why",
    "jobs": "cli.status:jobs",
    "backfill": "cli.backfill:backfill",
    "dags backfill": "cli.backfill:dags_backfill",
    "dags cancel": "cli.changes:cancel",
    "dags clear": "cli.changes:clear_runs",
    "dags delete": "cli.changes:delete",
    "dags mark": "cli.changes:mark_run",
    "tasks clear": "cli.changes:clear_tasks",
    "tasks mark": "cli.changes:mark_task",
    "tasks run": "cli.changes:run_task",
    "assets": "cli.assets:assets",
    "config": "cli.setup:config",
    "info": "cli.setup:info",
    "completion": "cli.setup:completion",
    "alerts": "cli.alerts:alerts",
    "connections": "cli.connections:connections",
    "variables": "cli.variables:variables",
    "crontab": "cli.crontab:crontab",
    "init": "cli.init:init",
    "service": "cli.service:service",
    "dags show": "cli.show_and_resume:show",
    "dags resume": "cli.show_and_resume:resume",
    "plugins": "cli.plugins:plugins",
    "providers": "cli.providers:providers",
    "celery": "cli.remote:celery",
    "remote": "cli.remote:remote",
}


def bundled_commands() -> dict[str, str]:
    tables = [COMMANDS, *(getattr(module, "COMMANDS", {}) for module in tinyflow.bundled_modules())]
    return {name: target for table in tables for name, target in table.items()}


def _load(target: str) -> Any:
    module, _, attribute = target.partition(":")
    return getattr(importlib.import_module(f"tinyflow_plugins.{module}"), attribute)


def summary(name: str) -> str:
    return str(_load(bundled_commands()[name]).get_short_help_str(95))


class _Commands(click.Group):
    """Help and completion list only the bundled commands, so that they run no code from a home."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(name for name in bundled_commands() if " " not in name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from tinyflow_plugins.cli.summaries import SUMMARIES

        with formatter.section("Commands"):
            formatter.write_dl([(name, SUMMARIES.get(name) or summary(name)) for name in self.list_commands(ctx)])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in (bundled := bundled_commands()):
            command = _load(bundled[cmd_name])
            for name in (name for name in bundled if name.startswith(f"{cmd_name} ")):
                if isinstance(command, Group):
                    command.lazy[name.split()[1]] = functools.partial(_load, bundled[name])
                else:
                    command.add_command(_load(bundled[name]), name.split()[1])
            return command  # type: ignore[no-any-return]
        if ctx.resilient_parsing:
            return None
        added = {command.name: command for command in Settings(ctx.params.get("home")).gather("tinyflow_commands")}
        if cmd_name not in added:
            raise click.UsageError(
                f"There is no command {cmd_name!r}.{did_you_mean(cmd_name, [*bundled_commands(), *added])}"
            )
        return added[cmd_name]  # type: ignore[no-any-return]


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--home", type=click.Path(file_okay=True), help="The folder with dags/ and tinyflow.db, or a database file."
)
@click.version_option(tinyflow.__version__, message="%(version)s")
@click.pass_context
def cli(context: click.Context, home: str | None) -> None:
    """Airflow's DAGs with SQLite's footprint."""
    if home:
        os.environ["TINYFLOW_HOME"] = os.path.abspath(os.path.expanduser(home))  # So that tasks find the same one.
    context.call_on_close(context.ensure_object(Session).close)


@click.command()
def version() -> None:
    """Print tinyflow's version."""
    click.echo(tinyflow.__version__)


def main(arguments: Sequence[str] | None = None, dag: DAG | None = None) -> int:
    """Run one command, and give its exit status. A mistake gets one line, not a traceback."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(tinyflow.LOG_FORMAT))
    tinyflow.log.handlers, tinyflow.log.propagate = [handler], False
    tinyflow.log.setLevel(logging.INFO)
    try:
        status = cli.main(arguments, "tinyflow", standalone_mode=False, obj=Session(dag))
        sys.stdout.flush()
        return status if isinstance(status, int) else 0
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        return 2
    except click.ClickException as error:
        click.echo(f"Error: {error.format_message()}", err=True)
        return error.exit_code
    except RunFailed:
        return 1  # Its summary has been shown.
    except TinyflowError as error:
        click.echo(f"Error: {error}", err=True)
        return 1
    except (click.Abort, KeyboardInterrupt):
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
