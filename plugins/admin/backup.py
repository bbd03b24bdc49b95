"""A consistent copy of the database, taken while it is in use."""

from __future__ import annotations

import os
import sqlite3
import tempfile
from pathlib import Path

from tinyflow import Engine, Settings, TinyflowError


def back_up(engine: Engine, target: Path, overwrite: bool = False) -> None:
    """Write one self-contained file that only its owner can read. It appears whole or not at all."""
    if target.resolve() in _files_in_use(engine.settings):
        raise TinyflowError(f"{target} is in use by this home. Back up to another file.")
    if target.exists() and not overwrite:
        raise TinyflowError(f"{target} exists. Choose another name, or pass --overwrite.")
    try:
        with tempfile.TemporaryDirectory(prefix=".backup-", dir=target.parent) as folder:
            partial = Path(folder, "copy")
            partial.touch(0o600)
            engine.storage.copy_to(partial)
            os.replace(partial, target)
    except (OSError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise TinyflowError(f"Cannot write {target}: {cause}. Check its folder and the free space there.") from None


def _files_in_use(settings: Settings) -> list[Path]:
    database = settings.database
    files = [database, Path(f"{database}-wal"), Path(f"{database}-shm"), settings.key_file]
    return [file.resolve() for file in files]
