"""`tinyflow db`."""

from __future__ import annotations

import click

from tinyflow_plugins.cli.common import Session, note, pass_session


@click.group()
def db() -> None:
    """Look after the database file."""


@db.command()
@pass_session
def migrate(session: Session) -> None:
    """Create or upgrade the database. Every other command does this too."""
    note(f"{session.engine.settings.database} is up to date.")
