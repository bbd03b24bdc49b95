"""Waiting for a file."""

from __future__ import annotations

import glob
import os
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Unpack

from tinyflow import NOTSET, AirflowFailException, Context
from tinyflow_plugins.operators.filesystems import DEFAULT_CONN_ID, base_path, has_files
from tinyflow_plugins.operators.open_files import is_being_written
from tinyflow_plugins.runtime.triggers import BaseTrigger, TriggerEvent
from tinyflow_plugins.sensors.base import DeferrableSensor, to_seconds

if TYPE_CHECKING:
    from tinyflow_plugins.sensors.options import DeferrableOptions


def _exists(pattern: str, recursive: bool, settle: float | None) -> bool:
    """Whether the pattern matches a file, or a folder with a file somewhere in it, and all of those have settled."""
    if "://" in pattern:
        return has_files(pattern)
    files = _files_in(glob.iglob(pattern, recursive=recursive))
    if settle is None:
        return any(files)
    paths = list(files)
    return bool(paths) and all(_has_settled(path, settle) for path in paths)


def _files_in(paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        if os.path.isfile(path):
            yield path
        for folder, _, names in os.walk(path):
            yield from (os.path.join(folder, name) for name in names)


def _has_settled(path: str, settle: float) -> bool:
    try:
        is_still = not settle or os.lstat(path).st_ctime + settle <= time.time()
    except FileNotFoundError:
        return False
    return is_still and not is_being_written(path)


class FileTrigger(BaseTrigger):
    def __init__(
        self, filepath: str, recursive: bool = False, poke_interval: float = 5.0, settle: float | None = None
    ) -> None:
        self.filepath = filepath
        self.recursive = recursive
        self.poke_interval = poke_interval
        self.settle = settle

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = {"filepath": self.filepath, "recursive": self.recursive, "poke_interval": self.poke_interval}
        return f"{__name__}.FileTrigger", arguments | {"settle": self.settle}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        import asyncio

        while not await asyncio.to_thread(_exists, self.filepath, self.recursive, self.settle):
            await asyncio.sleep(self.poke_interval)
        yield TriggerEvent(True)


class FileSensor(DeferrableSensor):
    """Waits for a path, URL or glob, under the `path` in the extra of its connection.

    With `settle`, every match must have been still for that long, and be open for writing nowhere. That is 0 by default
    in tinyflow's dialect. In Airflow's it is None, which takes a file as soon as it exists.
    """

    template_fields: Sequence[str] = ("filepath", "fs_conn_id")
    _trigger_suffices = True

    def __init__(
        self,
        *,
        filepath: Any,
        fs_conn_id: str = DEFAULT_CONN_ID,
        recursive: bool = False,
        settle: float | timedelta | None = NOTSET,
        **kwargs: Unpack[DeferrableOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.filepath = filepath
        self.fs_conn_id = fs_conn_id
        self.recursive = recursive
        self.settle: Any = settle if settle is None or settle is NOTSET else to_seconds("settle", settle)

    @property
    def path(self) -> str:
        base = base_path(self.fs_conn_id)
        path = str(self.filepath)
        return path if "://" in path else os.path.join(base, path)

    def _seconds_to_settle(self) -> float | None:
        if self.settle is NOTSET:
            return 0 if self.dag and self.dag.dialect.name == "tinyflow" else None
        if self.settle and "://" in self.path:
            raise AirflowFailException("settle is for local files. For those at a URL, schedule the DAG with OnFile.")
        seconds: float | None = self.settle
        return seconds

    def poke(self, context: Context) -> bool:
        return _exists(self.path, self.recursive, self._seconds_to_settle())

    def trigger(self, context: Context) -> FileTrigger:
        path = self.path
        if "://" not in path:
            path = os.path.abspath(path)
        return FileTrigger(path, self.recursive, self.poke_interval, self._seconds_to_settle())
