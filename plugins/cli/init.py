"""`tinyflow init`."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from tinyflow import Engine, Settings, TinyflowError, find_home
from tinyflow_plugins.cli.common import note

_DAYS = 90
_RETENTION = f"""\
[retention]
# Runs and their logs are deleted after this many days. Remove the line to keep them for ever.
days = {_DAYS}
"""
_RETENTION_COMMENTED_OUT = f"""\
[retention]
# Runs and their logs are deleted after this many days. Leave it out to keep them for ever.
# days = {_DAYS}
"""


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn a refusal by the file system into one line."""
    try:
        yield
    except OSError as error:
        raise TinyflowError(f"Cannot {action}: {error}.") from None


def create_private(path: Path, text: str, append: bool = False) -> None:
    """Write a file that only its owner can read, since it may hold passwords. Nothing is overwritten."""
    mode = "a" if append else "x"
    with open(path, mode, encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)


def dags_folder(settings: Settings) -> Path:
    folder = settings.folder("dags_folder")
    if not folder:
        raise TinyflowError(f"{settings.database} is a file, and this needs a home. Name a folder instead.")
    return folder


def make_home(settings: Settings) -> None:
    """Add what a home lacks, and say what that means for its history."""
    with explained(f"make a home in {settings.home}"):
        for folder in (dags_folder(settings).parent, dags_folder(settings)):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        with Engine(settings) as engine:
            has_history = bool(engine.runs(limit=1))
        message = _add_retention_section(settings, has_history)
    if message:
        note(message)


def _add_retention_section(settings: Settings, has_history: bool) -> str | None:
    """Add `[retention]` to the configuration unless it has one, and give what the user should be told of that."""
    config = settings.home / "tinyflow.cfg"
    text = config.read_text("utf-8-sig") if config.exists() else ""
    if "[retention]" in text.lower() or any(section == "retention" for section, _ in settings.options()):
        return None
    gap = "\n\n" if text else ""
    if has_history:  # Nobody has asked for that to be deleted.
        create_private(config, gap + _RETENTION_COMMENTED_OUT, append=True)
        return f"This home has runs already, so all are kept. To keep {_DAYS} days, uncomment days in {config}."
    create_private(config, gap + _RETENTION, append=True)
    return f"Runs are kept for {_DAYS} days. To change that, edit {config}."


def command_for(home: Path) -> str:
    """How to call tinyflow so that it finds this home."""
    by_option = click.get_current_context().find_root().params.get("home")
    if find_home().absolute() == home and not by_option:
        return "tinyflow"
    return f"tinyflow --home {shlex.quote(str(home))}"


@click.command()
@click.argument("folder", required=False, type=click.Path(file_okay=False))
def init(folder: str | None) -> None:
    """Make a home in FOLDER, by default the one given with --home or this one. What exists is kept."""
    settings = Settings(folder or os.environ.get("TINYFLOW_HOME") or ".")
    make_home(settings)
    command = command_for(settings.home)
    note(f"The home is {settings.home}. Put DAG files in {dags_folder(settings)}, or run: {command} crontab import")
    note(f"Then start them with `{command} scheduler`, or for good with `{command} service install`.")
