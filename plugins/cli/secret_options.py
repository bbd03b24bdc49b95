"""What the `connections` and `variables` commands share."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import click

from tinyflow import AirflowNotFoundException, Engine, EngineClient, Spool, TaskService, did_you_mean
from tinyflow_plugins.connections.formats import FORMATS

_PREFIXES = {"connection": ("TINYFLOW_CONN_", "AIRFLOW_CONN_"), "variable": ("TINYFLOW_VAR_", "AIRFLOW_VAR_")}


def file_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the argument FILE and the option for its format."""
    file_argument = click.argument("file", type=click.Path(path_type=Path))
    format_option = click.option(
        "--file-format",
        "--format",
        "form",
        type=click.Choice(FORMATS, case_sensitive=False),
        help="The format, if the file's name does not show it.",
    )
    return file_argument(format_option(command))


def client_for(engine: Engine) -> EngineClient:
    """A client that reads secrets as a task would. If a task has run this command, they are masked in its log."""
    settings = engine.settings
    spool_name = os.path.basename(os.environ.get("TINYFLOW_TRY", ""))
    spool = None
    if spool_name and (settings.run_folder / spool_name).is_file():
        spool = Spool(settings, spool_name)
    return EngineClient(settings, TaskService(engine).answer, spool)


def in_environment(kind: str) -> dict[str, str]:
    """The environment variable that gives each name of this kind."""
    variables = {}
    for prefix in reversed(_PREFIXES[kind]):  # So that the first prefix wins.
        for variable in os.environ:
            if variable.startswith(prefix) and variable == variable.upper():
                variables[variable.removeprefix(prefix).lower()] = variable
    return variables


def sources(engine: Engine, kind: str) -> dict[str, str]:
    """Where each connection or Variable comes from, by name. Plugins cannot be asked for a list."""
    given = in_environment(kind)
    stored = engine.secret_keys(kind)
    unstored = given.keys() - {key.lower() for key in stored}
    return {key: given.get(key.lower(), "store") for key in sorted({*stored, *unstored})}


def warn_if_shadowed(kind: str, keys: Iterable[str]) -> None:
    given = in_environment(kind)
    for key in keys:
        variable = given.get(key.lower())
        if variable:
            click.echo(f"Note: {variable} is set, and is used instead of the stored {key}.", err=True)


def delete_stored(engine: Engine, kind: str, key: str) -> None:
    if not engine.set_secret(kind, key, None):
        source = in_environment(kind).get(key.lower())
        hint = f" It comes from {source}: unset that." if source else did_you_mean(key, engine.secret_keys(kind))
        raise AirflowNotFoundException(f"There is no stored {kind} {key!r}.{hint}")


def read_secret(given: str) -> str:
    """A dash stands for a prompt or standard input, which keeps a secret out of the shell's history and of `ps`."""
    if given != "-":
        return given
    if sys.stdin.isatty():
        return str(click.prompt("Value", hide_input=True, err=True))
    return sys.stdin.read().removesuffix("\n")
