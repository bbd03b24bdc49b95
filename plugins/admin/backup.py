"""A consistent copy of the database, taken while it is in use."""

from __future__ import annotations

import os
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from tinyflow import Engine, TinyflowError


def back_up(engine: Engine, target: Path, overwrite: bool = False) -> None:
    """Write one self-contained file that only its owner can read. It appears whole or not at all."""
    settings = engine.settings
    in_use = [Path(f"{settings.database}{suffix}") for suffix in ("", "-wal", "-shm")] + [settings.key_file]
    if target.resolve() in map(Path.resolve, in_use):
        raise TinyflowError(f"{target} is in use by this home. Back up to another file.")
    if target.exists() and not overwrite:
        raise TinyflowError(f"{target} exists. Choose another name, or pass --overwrite.")
    try:
        with tempfile.TemporaryDirectory(prefix=".backup-", dir=target.parent) as folder:
            (partial := Path(folder, "copy")).touch(0o600)
            with closing(sqlite3.connect(partial)) as copy:
                engine.store.connection.backup(copy)  # In one step, from one snapshot. Writers do not wait for it.
            os.replace(partial, target)
    except (OSError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise TinyflowError(f"Cannot write {target}: {cause}. Check its folder and the free space there.") from None
