"""`tinyflow service`."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence

import click

from tinyflow import Settings, TinyflowError
from tinyflow_plugins.cli.common import note
from tinyflow_plugins.cli.init import dags_folder, explained
from tinyflow_plugins.cron.units import MANAGERS, Service


def _check_name(context: click.Context, parameter: click.Parameter, name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        raise click.BadParameter("use up to 100 letters, digits, dashes, dots and underscores.")
    return name


name_option = click.option(
    "--name", default="tinyflow", callback=_check_name, help="The service's name. Each home needs its own."
)
manager_option = click.option(
    "--manager",
    type=click.Choice(list(MANAGERS)),
    default="launchd" if sys.platform == "darwin" else "systemd",
    help="launchd on macOS and systemd elsewhere, by default.",
)


@click.group()
def service() -> None:
    """Keep the scheduler running, with systemd or launchd."""


@service.command()
@click.option("--print", "only_print", is_flag=True, help="Show the unit or agent, and install nothing.")
@click.option("--no-start", is_flag=True, help="Write the file, and say how to start it.")
@click.option("--force", is_flag=True, help="Replace a different service of this name.")
@name_option
@manager_option
def install(only_print: bool, no_start: bool, force: bool, name: str, manager: str) -> None:
    """Install and start this home's scheduler as a service of your user. A restart leaves running tasks alive."""
    settings = Settings()
    wanted = _describe(MANAGERS[manager], name, settings)
    if only_print:
        return click.echo(wanted.text(), nl=False)
    if not dags_folder(settings).is_dir():
        raise TinyflowError(f"{dags_folder(settings)} does not exist. Make a home first: tinyflow init")
    existed = _write(wanted, force)
    note(f"Wrote {wanted.path}, for the home {settings.home}.")
    if local := sorted(
        variable for variable in os.environ if re.match("(TINYFLOW|AIRFLOW)(__|_VAR_|_CONN_)", variable)
    ):
        note(f"The service does not get this shell's {', '.join(local)}. Keep what it needs in the home.")
    steps = " && ".join(map(shlex.join, wanted.start_commands()))
    if no_start:
        return note(f"Start it with: {steps}")
    if existed:
        _problem_with(wanted.stop_command())  # There is one if it was not running, which is as good.
    for command in wanted.start_commands():
        if problem := _problem_with(command):
            raise TinyflowError(f"The service was not started. {problem}\nOnce that is put right, run: {steps}")
    note(f"The scheduler is running.\n{wanted.advice()}")


@service.command()
@name_option
@manager_option
def uninstall(name: str, manager: str) -> None:
    """Stop the service and remove it. Running tasks go on, and the home is left as it is."""
    if not (installed := MANAGERS[manager](name)).path.exists():
        raise TinyflowError(f"There is no {installed.path}. If the service has another name, pass --name.")
    if problem := _problem_with(installed.stop_command()):
        note(f"The service was not stopped, and may not have been running. {problem}")
    with explained(f"remove {installed.path}"):
        installed.path.unlink()
    note(f"Removed {installed.path}.")


def _describe(kind: type[Service], name: str, settings: Settings) -> Service:
    dags_folder(settings)
    script = os.path.abspath(sys.argv[0])
    by_script = os.path.basename(script) == "tinyflow" and os.access(script, os.X_OK)
    program = [script] if by_script else [sys.executable, "-P", "-c", "import sys, tinyflow; sys.exit(tinyflow.main())"]
    # Tasks then find the programs, and the time zone, that they find when run from this shell.
    env = {"PATH": os.defpath} | {name: os.environ[name] for name in ("PATH", "TZ") if name in os.environ}
    command = [*program, "--home", str(settings.home), "scheduler"]
    for text in (text for text in (*command, *env.values()) if not text.isprintable()):
        raise TinyflowError(f"A service cannot be given {text!r}, which has a control character. Rename it.")
    return kind(name, settings.home, command, env)


def _write(wanted: Service, force: bool) -> bool:
    """True if there was such a file already."""
    text, path = wanted.text().encode(), wanted.path
    with explained(f"write {path}"):
        if (existed := path.exists()) and path.read_bytes() != text and not force:
            raise TinyflowError(f"{path} exists and differs. Replace it with --force, or choose another --name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text)
    return existed


def _problem_with(command: Sequence[str]) -> str | None:
    """Run a service manager's command, and give what went wrong, if anything."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        return f"Cannot run {command[0]}: {error.strerror}."
    return f"`{shlex.join(command)}` says: {done.stderr.strip()}" if done.returncode else None
