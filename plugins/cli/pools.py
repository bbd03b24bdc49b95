"""`tinyflow pools`."""

from __future__ import annotations

import json
from collections import Counter
from typing import IO, Any

import click

from tinyflow import AirflowNotFoundException, Engine, RunRecord, TinyflowError, did_you_mean
from tinyflow_plugins.cli.common import Group, Session, note, output_option, pass_session, show


@click.group(cls=Group)
def pools() -> None:
    """Limit how many tasks use something at once."""


def _rows(engine: Engine) -> dict[str, dict[str, Any]]:
    used = Counter[str]()
    live = "SELECT graph, task_id FROM task JOIN run ON run = id WHERE spool IS NOT NULL"
    for graph, task_id in engine.store.connection.execute(live).fetchall():
        if node := engine.graph(RunRecord(graph=graph)).nodes.get(task_id):
            used[node.pool] += node.pool_slots
    return {
        one.name: {"pool": one.name, "slots": one.slots, "running": used[one.name], "description": one.description}
        for one in engine.pools()
    }


def _row(engine: Engine, name: str) -> dict[str, Any]:
    if name not in (rows := _rows(engine)):
        raise AirflowNotFoundException(f"There is no pool {name!r}.{did_you_mean(name, rows)}")
    return rows[name]


@pools.command("list")
@output_option
@pass_session
def list_(session: Session, output: str) -> None:
    """List the pools, and the slots of each that running tasks take."""
    show(list(_rows(session.engine).values()), output)


@pools.command()
@click.argument("name")
@output_option
@pass_session
def get(session: Session, name: str, output: str) -> None:
    """Show one pool."""
    show([_row(session.engine, name)], output)


@pools.command("set", context_settings={"ignore_unknown_options": True})  # So that -1 is a number.
@click.argument("name")
@click.argument("slots", type=click.IntRange(-1, 2**31 - 1))
@click.argument("description", required=False)
@output_option
@pass_session
def set_(session: Session, name: str, slots: int, description: str | None, output: str) -> None:
    """Make or resize a pool. With -1 slots it has no limit."""
    for option in (word for word in (name, description or "") if word.startswith("--")):
        raise click.NoSuchOption(option)
    kept = _rows(session.engine).get(name, {}).get("description", "")
    session.engine.set_pool(name, slots, kept if description is None else description)
    show([_row(session.engine, name)], output)


@pools.command()
@click.argument("name")
@pass_session
def delete(session: Session, name: str) -> None:
    """Delete a pool. Its tasks wait until it is made again."""
    if name == "default_pool":
        raise TinyflowError("default_pool cannot be deleted. Resize it with: tinyflow pools set default_pool SLOTS")
    slots = _row(session.engine, name)["slots"]
    session.engine.set_pool(name, None)
    note(f"Deleted pool {name}, which had {slots} slots.")


@pools.command()
@click.argument("file", type=click.File("w", encoding="utf-8"))
@pass_session
def export(session: Session, file: IO[str]) -> None:
    """Write the pools to a JSON file, or with - to stdout."""
    data = {one.name: {"slots": one.slots, "description": one.description} for one in session.engine.pools()}
    click.echo(json.dumps(data, indent=2), file)


@pools.command("import")
@click.argument("file", type=click.File("rb"))
@pass_session
def import_(session: Session, file: IO[bytes]) -> None:
    """Make or resize the pools in a JSON file, such as Airflow exports: all of them, or none."""
    form = """Write it as {"name": {"slots": 3, "description": "..."}}."""
    try:
        data = json.load(file)
    except (ValueError, RecursionError) as error:
        raise TinyflowError(f"{file.name} is not JSON: {error}. {form}") from None
    if not isinstance(data, dict):
        raise TinyflowError(f"{file.name} holds no pools. {form}")
    with session.engine.store.edit():
        for name, pool in data.items():
            if not (isinstance(pool, dict) and type(pool.get("slots")) is int and -1 <= pool["slots"] < 2**31):
                raise TinyflowError(f"Pool {name!r} in {file.name} has no whole number of slots. {form}")
            if pool.get("include_deferred"):
                note(f"Pool {name}: include_deferred is left out, because a deferred task takes no slot.")
            session.engine.set_pool(name, pool["slots"], str(pool.get("description") or ""))
    note(f"Imported {len(data)} pool(s).")
