"""`tinyflow pools`."""

from __future__ import annotations

import json
from collections import Counter
from typing import IO, Any

import click

from tinyflow import AirflowNotFoundException, Engine, Json, RunRecord, TaskRecord, TinyflowError, did_you_mean
from tinyflow_plugins.cli.common import Group, Session, note, output_option, pass_session, show

_MAX_SLOTS = 2**31 - 1


@click.group(cls=Group)
def pools() -> None:
    """Limit how many tasks use something at once."""


def _slots_in_use(engine: Engine) -> Counter[str]:
    """The slots that tasks with a process take, by pool."""
    running = (
        TaskRecord.select(RunRecord.graph, TaskRecord.task_id)
        .join(RunRecord, on=TaskRecord.run == RunRecord.id)
        .where(TaskRecord.spool.is_null(False))
    )
    in_use: Counter[str] = Counter()
    for digest, task_id in engine.select(running.tuples()):
        node = engine.graph(digest).nodes.get(task_id)
        if node:
            in_use[node.pool] += node.pool_slots
    return in_use


def _rows(engine: Engine) -> dict[str, dict[str, Any]]:
    in_use = _slots_in_use(engine)
    return {
        pool.name: {
            "pool": pool.name,
            "slots": pool.slots,
            "running": in_use[pool.name],
            "description": pool.description,
        }
        for pool in engine.pools()
    }


def _row(engine: Engine, name: str) -> dict[str, Any]:
    rows = _rows(engine)
    if name not in rows:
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
@click.argument("slots", type=click.IntRange(-1, _MAX_SLOTS))
@click.argument("description", required=False)
@output_option
@pass_session
def set_(session: Session, name: str, slots: int, description: str | None, output: str) -> None:
    """Make or resize a pool. With -1 slots it has no limit."""
    for word in (name, description):
        if word and word.startswith("--"):  # click lets unknown options through here.
            raise click.NoSuchOption(word)
    if description is None:
        descriptions = {pool.name: pool.description for pool in session.engine.pools()}
        description = descriptions.get(name, "")
    session.engine.set_pool(name, slots, description)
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
    data = {pool.name: {"slots": pool.slots, "description": pool.description} for pool in session.engine.pools()}
    click.echo(json.dumps(data, indent=2), file)


def _has_valid_slots(pool: Json) -> bool:
    if not isinstance(pool, dict):
        return False
    slots = pool.get("slots")
    return type(slots) is int and -1 <= slots <= _MAX_SLOTS  # Not isinstance, which takes true for a number.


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
    with session.engine.transaction():
        for name, pool in data.items():
            if not _has_valid_slots(pool):
                raise TinyflowError(f"Pool {name!r} in {file.name} has no whole number of slots. {form}")
            if pool.get("include_deferred"):
                note(f"Pool {name}: include_deferred is left out, because a deferred task takes no slot.")
            session.engine.set_pool(name, pool["slots"], str(pool.get("description") or ""))
    note(f"Imported {len(data)} pool(s).")
