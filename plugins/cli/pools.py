"""`tinyflow pools`."""

from __future__ import annotations

import click

from tinyflow_plugins.cli.common import Session, note, output_option, pass_session, show


@click.group()
def pools() -> None:
    """Limit how many tasks use something at once."""


@pools.command("list")
@output_option
@pass_session
def list_(session: Session, output: str) -> None:
    """List the pools."""
    show(
        [{"pool": one.name, "slots": one.slots, "description": one.description} for one in session.engine.pools()],
        output,
    )


@pools.command("set")
@click.argument("name")
@click.argument("slots", type=click.IntRange(-1))
@click.argument("description", default="")
@pass_session
def set_(session: Session, name: str, slots: int, description: str) -> None:
    """Make or resize a pool."""
    session.engine.set_pool(name, slots, description)
    note(f"Pool {name} has {slots} slots.")


@pools.command()
@click.argument("name")
@pass_session
def delete(session: Session, name: str) -> None:
    """Delete a pool."""
    session.engine.set_pool(name, None)
    note(f"Pool {name} is deleted.")
