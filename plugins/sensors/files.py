"""Waiting for a file."""

from __future__ import annotations

import glob
import os
from collections.abc import AsyncIterator, Sequence
from typing import Any

from tinyflow import AirflowNotFoundException, Context
from tinyflow_plugins.connections.connection import Connection
from tinyflow_plugins.runtime.triggers import BaseTrigger, TriggerEvent
from tinyflow_plugins.sensors.base import DeferrableSensor


def _exists(pattern: str, recursive: bool) -> bool:
    """Whether the pattern matches a file, or a folder with a file somewhere in it."""
    matches = glob.iglob(pattern, recursive=recursive)
    return any(os.path.isfile(path) or any(files for _, _, files in os.walk(path)) for path in matches)


class FileTrigger(BaseTrigger):
    def __init__(self, filepath: str, recursive: bool = False, poke_interval: float = 5.0) -> None:
        self.filepath, self.recursive, self.poke_interval = filepath, recursive, poke_interval

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.FileTrigger", {
            name: getattr(self, name) for name in ("filepath", "recursive", "poke_interval")
        }

    async def run(self) -> AsyncIterator[TriggerEvent]:
        import asyncio

        while not await asyncio.to_thread(_exists, self.filepath, self.recursive):
            await asyncio.sleep(self.poke_interval)
        yield TriggerEvent(True)


class FileSensor(DeferrableSensor):
    """Waits for a path or glob, under the `path` in the extra of its connection."""

    template_fields: Sequence[str] = ("filepath",)

    def __init__(
        self, *, filepath: Any, fs_conn_id: str = "fs_default", recursive: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.filepath, self.fs_conn_id, self.recursive = filepath, fs_conn_id, recursive

    @property
    def path(self) -> str:
        try:
            base = Connection.get(self.fs_conn_id).extra_dejson.get("path", "")
        except AirflowNotFoundException:
            if self.fs_conn_id != "fs_default":
                raise
            base = ""
        return str(os.path.join(base, self.filepath))

    def poke(self, context: Context) -> bool:
        return _exists(self.path, self.recursive)

    def trigger(self, context: Context) -> FileTrigger:
        return FileTrigger(os.path.abspath(self.path), self.recursive, self.poke_interval)
