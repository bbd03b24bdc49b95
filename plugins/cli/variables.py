"""`tinyflow variables`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click

from tinyflow import Engine, TinyflowError, did_you_mean
from tinyflow_plugins.cli.common import Session, note, output_option, pass_session, show
from tinyflow_plugins.cli.secret_options import (
    client_for,
    delete_stored,
    file_options,
    read_secret,
    sources,
    warn_if_shadowed,
)
from tinyflow_plugins.connections import formats
from tinyflow_plugins.connections.sensitive import hidden
from tinyflow_plugins.connections.transfer import VariableEntry, check_name, read_variables
from tinyflow_plugins.connections.variable import DESCRIPTION, Variable


@click.group()
def variables() -> None:
    """Keep named values for DAGs to read, encrypted."""


def _store(engine: Engine, given: dict[str, VariableEntry]) -> None:
    with engine.transaction():
        for key, (value, description) in given.items():
            engine.set_secret("variable", key, value)
            if description is not None:
                engine.set_secret(DESCRIPTION, key, description or None)
    warn_if_shadowed("variable", given)


def _decoded(key: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TinyflowError(f"The value of {key!r} is not JSON: {error}. Correct it, or leave out --json.") from None


@variables.command()
@click.argument("key")
@click.option("-d", "--default", help="What to print if there is no such Variable.")
@click.option("-j", "--json", "is_json", is_flag=True, help="Check that the value is JSON, and print it on one line.")
@pass_session
def get(session: Session, key: str, default: str | None, is_json: bool) -> None:
    """Print a Variable's value, even if it is a secret."""
    with client_for(session.engine).current():
        text = Variable.get(key, default)
    if text is None:
        raise TinyflowError(f"There is no Variable {key!r}.{did_you_mean(key, sources(session.engine, 'variable'))}")
    print(json.dumps(_decoded(key, text)) if is_json else text)


@variables.command("set", context_settings={"ignore_unknown_options": True})
@click.argument("key")
@click.argument("value")
@click.option("--description", help="What it is for.")
@click.option("-j", "--json", "is_json", is_flag=True, help="Check that the value is JSON.")
@pass_session
def set_(session: Session, key: str, value: str, description: str | None, is_json: bool) -> None:
    """Store a Variable. For the VALUE "-", it is asked for, or read from standard input."""
    value = read_secret(value)
    if is_json:
        _decoded(key, value)
    _store(session.engine, {check_name(key): VariableEntry(value, description)})
    note(f"Variable {key} is stored.")


@variables.command("list")
@click.option("--show-values", is_flag=True, help="Show the values, secrets too.")
@click.option("--hide-sensitive", is_flag=True, help="With --show-values: all but the secrets.")
@output_option
@pass_session
def list_(session: Session, show_values: bool, hide_sensitive: bool, output: str) -> None:
    """List the Variables in the store and the environment."""
    engine = session.engine
    rows = [{"key": key, "source": source} for key, source in sources(engine, "variable").items()]
    if show_values:
        with client_for(engine).current():
            for row in rows:
                value = Variable.get(row["key"])
                row["val"] = hidden(value, engine.settings, row["key"]) if hide_sensitive else value
    show(rows, output, "There are no Variables. Set one with: tinyflow variables set KEY VALUE")


@variables.command()
@click.argument("key")
@pass_session
def delete(session: Session, key: str) -> None:
    """Delete a stored Variable."""
    with session.engine.transaction():
        delete_stored(session.engine, "variable", key)
        session.engine.set_secret(DESCRIPTION, key, None)
    note(f"Variable {key} is deleted.")


@variables.command("import")
@file_options
@click.option(
    "-a",
    "--action-on-existing-key",
    "action",
    type=click.Choice(["overwrite", "fail", "skip"]),
    default="overwrite",
    show_default=True,
    help="What to do with a Variable that is stored already.",
)
@pass_session
def import_(session: Session, file: Path, form: str | None, action: str) -> None:
    """Store the Variables in a JSON, YAML or .env file: all of them, or none."""
    engine = session.engine
    found = read_variables(file, form)
    with engine.transaction():
        existing = sorted(found.keys() & set(engine.secret_keys("variable")))
        if existing and action == "fail":
            raise TinyflowError(f"Nothing was stored, because these Variables exist: {', '.join(existing)}.")
        if action == "skip":
            for key in existing:
                del found[key]
        _store(engine, found)
    message = f"Imported {len(found)} Variable(s)."
    if existing:
        verb = "Kept" if action == "skip" else "Replaced"
        message += f" {verb} the stored {', '.join(existing)}."
    note(message)


@variables.command()
@file_options
@pass_session
def export(session: Session, file: Path, form: str | None) -> None:
    """Write the stored Variables, secrets too, to a file or to "-"."""
    engine = session.engine
    form = formats.format_of(file, form)
    values: dict[str, Any] = {}
    for key in engine.secret_keys("variable"):
        entry = VariableEntry(engine.get_secret("variable", key) or "", engine.get_secret(DESCRIPTION, key))
        if entry.description and form != "env":
            values[key] = entry._asdict()
        else:
            values[key] = entry.value
    formats.write(file, form, values)
    note(f"Exported {len(values)} Variable(s), in the clear.")
