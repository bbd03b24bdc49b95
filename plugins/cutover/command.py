"""An `airflow` command for the tasks of Airflow DAGs, which is our command line on their home."""

from __future__ import annotations

import functools
import os
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import tinyflow
from tinyflow import Settings


class Command(NamedTuple):
    folder: str
    script: bytes


@functools.lru_cache(8)
def command_for(settings: Settings) -> Command:
    home = settings.database if settings.standalone else settings.home
    words = shlex.join([sys.executable, "-P", tinyflow.__file__, "--home", str(home)])
    return Command(str(settings.run_folder / "bin"), os.fsencode(f'#!/bin/sh\nexec {words} "$@"\n'))


def put_on_path(settings: Settings) -> None:
    """Put it first, so that a task cannot reach the Airflow that was left."""
    command = command_for(settings)
    path = os.environ.get("PATH", os.defpath)
    if path.startswith(command.folder + os.pathsep):
        return
    if not _is_written(command):
        _write_script(Path(command.folder, "airflow"), command.script)
    os.environ["PATH"] = command.folder + os.pathsep + path


def _is_written(command: Command) -> bool:
    try:
        with open(f"{command.folder}/airflow", "rb", buffering=0) as file:
            return file.read() == command.script
    except FileNotFoundError:
        return False


def _write_script(path: Path, script: bytes) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")  # Another task may be running the script.
    partial.write_bytes(script)
    partial.chmod(0o700)
    partial.replace(path)
