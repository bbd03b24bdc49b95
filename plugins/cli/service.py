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
        click.echo(wanted.text(), nl=False)
        return
    if not dags_folder(settings).is_dir():
        raise TinyflowError(f"{dags_folder(settings)} does not exist. Make a home first: tinyflow init")
    existed = _write(wanted, force)
    note(f"Wrote {wanted.path}, for the home {settings.home}.")
    _warn_of_shell_settings()
    if no_start:
        note(f"Start it with: {_start_line(wanted)}")
        return
    if existed:
        _run_manager(wanted.stop_command())  # This fails if it was not running, which is as good.
    _start(wanted)
    note(f"The scheduler is running.\n{wanted.advice()}")


@service.command()
@name_option
@manager_option
def uninstall(name: str, manager: str) -> None:
    """Stop the service and remove it. Running tasks go on, and the home is left as it is."""
    installed = MANAGERS[manager](name)
    if not installed.path.exists():
        raise TinyflowError(f"There is no {installed.path}. If the service has another name, pass --name.")
    problem = _run_manager(installed.stop_command())
    if problem:
        note(f"The service was not stopped, and may not have been running. {problem}")
    with explained(f"remove {installed.path}"):
        installed.path.unlink()
    note(f"Removed {installed.path}.")


def _tinyflow_command() -> list[str]:
    """How the service is to start tinyflow: by the script that runs now, if this is it."""
    script = os.path.abspath(sys.argv[0])
    if os.path.basename(script) == "tinyflow" and os.access(script, os.X_OK):
        return [script]
    return [sys.executable, "-P", "-c", "import sys, tinyflow; sys.exit(tinyflow.main())"]


def _describe(kind: type[Service], name: str, settings: Settings) -> Service:
    dags_folder(settings)  # This raises for a database file that has no home.
    command = [*_tinyflow_command(), "--home", str(settings.home), "scheduler"]
    # Tasks then find the programs, and the time zone, that they find when run from this shell.
    env = {"PATH": os.environ.get("PATH", os.defpath)}
    if "TZ" in os.environ:
        env["TZ"] = os.environ["TZ"]
    for text in (*command, *env.values()):
        if not text.isprintable():
            raise TinyflowError(f"A service cannot be given {text!r}, which has a control character. Rename it.")
    return kind(name, settings.home, command, env)


def _write(wanted: Service, force: bool) -> bool:
    """Write the service's file. True if there was one already."""
    text = wanted.text().encode()
    path = wanted.path
    with explained(f"write {path}"):
        existed = path.exists()
        if existed and path.read_bytes() != text and not force:
            raise TinyflowError(f"{path} exists and differs. Replace it with --force, or choose another --name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text)
    return existed


def _warn_of_shell_settings() -> None:
    variables = sorted(name for name in os.environ if re.match("(TINYFLOW|AIRFLOW)(__|_VAR_|_CONN_)", name))
    if variables:
        note(f"The service does not get this shell's {', '.join(variables)}. Keep what it needs in the home.")


def _start_line(wanted: Service) -> str:
    """The shell line with which the user can start the service."""
    return " && ".join(map(shlex.join, wanted.start_commands()))


def _start(wanted: Service) -> None:
    for command in wanted.start_commands():
        problem = _run_manager(command)
        if problem:
            advice = f"Once that is put right, run: {_start_line(wanted)}"
            raise TinyflowError(f"The service was not started. {problem}\n{advice}")


def _run_manager(command: Sequence[str]) -> str | None:
    """Run a service manager's command, and give what went wrong, if anything."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        return f"Cannot run {command[0]}: {error.strerror}."
    if done.returncode:
        return f"`{shlex.join(command)}` says: {done.stderr.strip()}"
    return None
