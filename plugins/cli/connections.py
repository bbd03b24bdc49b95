"""`tinyflow connections`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click

from tinyflow import Engine, Settings, TinyflowError
from tinyflow_plugins.cli.common import Session, note, output_option, pass_session, show, show_one
from tinyflow_plugins.cli.secret_options import (
    client_for,
    delete_stored,
    file_options,
    read_secret,
    sources,
    warn_if_shadowed,
)
from tinyflow_plugins.connections import formats
from tinyflow_plugins.connections.connection import FIELDS, Connection
from tinyflow_plugins.connections.sensitive import hidden
from tinyflow_plugins.connections.transfer import checked_connection, read_connections

_COLUMNS = ("conn_id", "conn_type", "host", "port", "schema", "login")
_show_values = click.option("--show-values", is_flag=True, help="Show passwords and other secrets too.")
_hide_sensitive = click.option("--hide-sensitive", is_flag=True, help="Undo --show-values.")
_overwrite = click.option("--overwrite", is_flag=True, help="Replace a connection that has the same id.")


@click.group()
def connections() -> None:
    """Keep hosts and logins, encrypted."""


def _store(engine: Engine, given: dict[str, Connection], overwrite: bool) -> None:
    """Store all of these connections, or none. One that is stored already, just as it is given, is no clash."""
    with engine.transaction():
        for conn_id, connection in given.items():
            if not overwrite and engine.get_secret("connection", conn_id) not in (None, connection.as_json()):
                raise TinyflowError(
                    f"Connection {conn_id!r} exists, so nothing was stored. To replace it, pass --overwrite."
                )
            engine.set_secret("connection", conn_id, connection.as_json())
    warn_if_shadowed("connection", given)


@connections.command()
@click.argument("conn_id")
@click.option(
    "--conn-uri", "uri", help="All of it as TYPE://LOGIN:PASSWORD@HOST:PORT/SCHEMA?EXTRA. A dash asks for it."
)
@click.option("--conn-json", "as_json", help="All of it as a JSON object. A dash asks for it.")
@click.option("--conn-type", "conn_type", help="Such as postgres, mysql, sqlite, http, smtp, fs or generic.")
@click.option("--conn-host", "host", help="The host, or the file of a SQLite database.")
@click.option("--conn-port", "port", help="The port.")
@click.option("--conn-login", "login", help="The user's name.")
@click.option("--conn-password", "password", help="The password. A dash asks for it.")
@click.option("--conn-schema", "schema", help="The database.")
@click.option("--conn-extra", "extra", help="Further options, as a JSON object.")
@click.option("--conn-description", "description", help="What it is for.")
@_overwrite
@pass_session
def add(session: Session, conn_id: str, overwrite: bool, **options: str | None) -> None:
    """Store a connection."""
    given = {name: value for name, value in options.items() if value is not None}
    for name in ("uri", "as_json", "password"):
        if name in given:
            given[name] = read_secret(given[name])
    fields = _merge_options(conn_id, given)
    _store(session.engine, {conn_id: checked_connection(conn_id, fields)}, overwrite)
    note(f"Connection {conn_id} is stored.")


def _merge_options(conn_id: str, options: dict[str, str]) -> dict[str, Any]:
    """The fields of the URI or JSON, if one is given, with those that have options of their own."""
    whole = [options[name] for name in ("uri", "as_json") if name in options]
    separate = {name: value for name, value in options.items() if name in FIELDS}
    if not whole and "conn_type" in separate:
        return separate
    if len(whole) != 1:
        raise click.UsageError("Give one of --conn-uri, --conn-json and --conn-type.")
    fields: dict[str, Any] = json.loads(Connection.parse(conn_id, whole[0]).as_json())
    for name in separate:
        if fields.get(name):
            raise click.UsageError(f"The {name} is given twice: by an option of its own, and in the URI or JSON.")
    return fields | separate


def _row(connection: Connection, settings: Settings, reveal: bool) -> dict[str, Any]:
    if reveal:
        return connection.to_dict()
    row: dict[str, Any] = hidden(connection.to_dict(), settings)
    row["password"] = "***" if connection.password else connection.password
    return row


@connections.command()
@click.argument("conn_id")
@_show_values
@_hide_sensitive
@output_option
@pass_session
def get(session: Session, conn_id: str, show_values: bool, hide_sensitive: bool, output: str) -> None:
    """Show a connection as a task would find it."""
    with client_for(session.engine).current():
        row = _row(Connection.get(conn_id), session.engine.settings, show_values and not hide_sensitive)
    show_one(row, output)


@connections.command("list")
@click.option("--conn-id", "only", help="Only this one.")
@_show_values
@_hide_sensitive
@output_option
@pass_session
def list_(session: Session, only: str | None, show_values: bool, hide_sensitive: bool, output: str) -> int:
    """List the connections in the store and the environment."""
    reveal = show_values and not hide_sensitive
    rows = []
    problems = []
    with client_for(session.engine).current():
        for conn_id, source in sources(session.engine, "connection").items():
            if only is not None and conn_id != only:
                continue
            try:
                row = _row(Connection.get(conn_id), session.engine.settings, reveal)
            except TinyflowError as error:
                row = Connection(conn_id).to_dict()  # Its id is still needed, to delete it.
                problems.append(str(error))
            rows.append(row | {"source": source})
    secret_columns = ("password", "extra") if reveal else ()
    empty = "There are no connections. Add one with: tinyflow connections add ID --conn-uri URI"
    show(rows, output, empty, (*_COLUMNS, *secret_columns, "source"))
    for problem in dict.fromkeys(problems):
        note(f"Error: {problem}")
    return 1 if problems else 0


@connections.command()
@click.argument("conn_id")
@pass_session
def delete(session: Session, conn_id: str) -> None:
    """Delete a stored connection."""
    delete_stored(session.engine, "connection", conn_id)
    note(f"Connection {conn_id} is deleted.")


@connections.command()
@click.argument("conn_id")
@pass_session
def test(session: Session, conn_id: str) -> None:
    """Try to reach what a connection names."""
    import logging

    logging.getLogger("airflow").addHandler(logging.NullHandler())  # What a connection hook logs here is not masked.
    with client_for(session.engine).current():
        works, message = Connection.get(conn_id).test_connection()
    if not works:
        raise TinyflowError(f"Connection {conn_id} failed its test: {message}")
    note(f"Connection {conn_id} works.")


@connections.command("import")
@file_options
@_overwrite
@pass_session
def import_(session: Session, file: Path, form: str | None, overwrite: bool) -> None:
    """Store the connections in a JSON, YAML or .env file: all of them, or none."""
    found = read_connections(file, form)
    _store(session.engine, found, overwrite)
    note(f"Imported {len(found)} connection(s).")


@connections.command()
@file_options
@click.option("--serialization-format", type=click.Choice(["uri", "json"]), default="uri", help="For a .env file.")
@pass_session
def export(session: Session, file: Path, form: str | None, serialization_format: str) -> None:
    """Write the stored connections, with their passwords, to a file or to "-"."""
    engine = session.engine
    form = formats.format_of(file, form)
    values: dict[str, Any] = {}
    for conn_id in engine.secret_keys("connection"):
        connection = Connection.parse(conn_id, engine.get_secret("connection", conn_id) or "")
        if form != "env":
            values[conn_id] = {name: getattr(connection, name) for name in FIELDS}
        elif serialization_format == "uri":
            values[conn_id] = connection.get_uri()
        else:
            values[conn_id] = connection.as_json()
    formats.write(file, form, values)
    note(f"Exported {len(values)} connection(s), with their passwords in the clear.")
