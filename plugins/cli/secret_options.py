"""What the `connections` and `variables` commands share."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path

import click

from tinyflow import AirflowNotFoundException, Engine, EngineClient, Spool, T, TaskService, did_you_mean
from tinyflow_plugins.connections.formats import FORMATS

_PREFIXES = {"connection": ("TINYFLOW_CONN_", "AIRFLOW_CONN_"), "variable": ("TINYFLOW_VAR_", "AIRFLOW_VAR_")}


def file_options(command: T) -> T:
    choice, text = click.Choice(FORMATS, case_sensitive=False), "The format, if the file's name does not show it."
    command = click.option("--file-format", "--format", "form", type=choice, help=text)(command)  # type: ignore[type-var]
    return click.argument("file", type=click.Path(path_type=Path))(command)  # type: ignore[type-var]


def link_to(engine: Engine) -> EngineClient:
    """For reading secrets as a task would. If a task has run this command, they are masked in that task's log."""
    name, settings = os.path.basename(os.environ.get("TINYFLOW_TRY", "")), engine.settings
    spool = Spool(settings, name) if name and (settings.run_folder / name).is_file() else None
    return EngineClient(settings, TaskService(engine).answer, spool)


def in_environment(kind: str) -> dict[str, str]:
    """The environment variable that gives each name of this kind."""
    names = [(name, prefix) for prefix in reversed(_PREFIXES[kind]) for name in os.environ if name.startswith(prefix)]
    return {name.removeprefix(prefix).lower(): name for name, prefix in names if name == name.upper()}


def sources(engine: Engine, kind: str) -> dict[str, str]:
    """Where each connection or Variable comes from, by name. Plugins cannot be asked for a list."""
    given, stored = in_environment(kind), engine.secret_keys(kind)
    unstored = given.keys() - {key.lower() for key in stored}
    return {key: given.get(key.lower(), "store") for key in sorted({*stored, *unstored})}


def warn_if_shadowed(kind: str, keys: Iterable[str]) -> None:
    given = in_environment(kind)
    for key in (key for key in keys if key.lower() in given):
        click.echo(f"Note: {given[key.lower()]} is set, and is used instead of the stored {key}.", err=True)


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
