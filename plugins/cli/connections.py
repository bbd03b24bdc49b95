"""`tinyflow connections`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click

from tinyflow import Engine, Settings, TinyflowError
from tinyflow_plugins.cli.common import Session, note, output_option, pass_session, show, show_one
from tinyflow_plugins.cli.secret_options import (
    delete_stored,
    file_options,
    link_to,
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
    """All of them or none. One that is stored already, just as it is given, is no clash."""
    with engine.store.edit():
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
    given |= {name: read_secret(given[name]) for name in given.keys() & {"uri", "as_json", "password"}}
    if not given.keys() & {"uri", "as_json", "conn_type"} or {"uri", "as_json"} <= given.keys():
        raise click.UsageError("Give one of --conn-uri, --conn-json and --conn-type.")
    whole = given.pop("uri", given.pop("as_json", None))
    fields = {} if whole is None else json.loads(Connection.parse(conn_id, whole).as_json())
    if twice := [name for name in given if fields.get(name)]:
        raise click.UsageError(f"The {twice[0]} is given twice: by an option of its own, and in the URI or JSON.")
    _store(session.engine, {conn_id: checked_connection(conn_id, fields | given)}, overwrite)
    note(f"Connection {conn_id} is stored.")


def _row(connection: Connection, settings: Settings, reveal: bool) -> dict[str, Any]:
    row = connection.to_dict()
    return row if reveal else hidden(row, settings) | {"password": connection.password and "***"}


@connections.command()
@click.argument("conn_id")
@_show_values
@_hide_sensitive
@output_option
@pass_session
def get(session: Session, conn_id: str, show_values: bool, hide_sensitive: bool, output: str) -> None:
    """Show a connection as a task would find it."""
    with link_to(session.engine).current():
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
    rows, problems, reveal = [], {}, show_values and not hide_sensitive
    with link_to(session.engine).current():
        for conn_id, source in sources(session.engine, "connection").items():
            if only in (None, conn_id):
                try:
                    row = _row(Connection.get(conn_id), session.engine.settings, reveal)
                except TinyflowError as error:  # Its id is still needed, to delete it.
                    row, problems[str(error)] = Connection(conn_id).to_dict(), True
                rows.append(row | {"source": source})
    columns = (*_COLUMNS, *(("password", "extra") if reveal else ()), "source")
    show(rows, output, "There are no connections. Add one with: tinyflow connections add ID --conn-uri URI", columns)
    for problem in problems:
        note(f"Error: {problem}")
    return int(bool(problems))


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
    with link_to(session.engine).current():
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
    _store(session.engine, found := read_connections(file, form), overwrite)
    note(f"Imported {len(found)} connection(s).")


@connections.command()
@file_options
@click.option("--serialization-format", type=click.Choice(["uri", "json"]), default="uri", help="For a .env file.")
@pass_session
def export(session: Session, file: Path, form: str | None, serialization_format: str) -> None:
    """Write the stored connections, with their passwords, to a file or to "-"."""
    engine, form = session.engine, formats.format_of(file, form)
    values: dict[str, Any] = {}
    for conn_id in engine.secret_keys("connection"):
        connection = Connection.parse(conn_id, engine.get_secret("connection", conn_id) or "")
        if form == "env":
            values[conn_id] = connection.get_uri() if serialization_format == "uri" else connection.as_json()
        else:
            values[conn_id] = {name: getattr(connection, name) for name in FIELDS}
    formats.write(file, form, values)
    note(f"Exported {len(values)} connection(s), with their passwords in the clear.")
