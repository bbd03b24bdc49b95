"""Waiting for a file."""

from __future__ import annotations

import glob
import os
from collections.abc import AsyncIterator, Sequence
from typing import Any

from tinyflow import Context
from tinyflow_hooks.files import FSHook
from tinyflow_plugins.runtime.triggers import BaseTrigger, TriggerEvent
from tinyflow_plugins.sensors.base import DeferrableSensor


def _exists(pattern: str, recursive: bool) -> bool:
    """Whether the pattern matches a file, or a folder with a file somewhere in it."""
    if "://" in pattern:
        from tinyflow_hooks.storage import has_files

        return has_files(pattern)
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
    """Waits for a path, URL or glob, under the `path` in the extra of its connection."""

    template_fields: Sequence[str] = ("filepath",)

    def __init__(
        self, *, filepath: Any, fs_conn_id: str = "fs_default", recursive: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.filepath, self.fs_conn_id, self.recursive = filepath, fs_conn_id, recursive

    @property
    def path(self) -> str:
        base, path = FSHook(self.fs_conn_id).get_path(), str(self.filepath)
        return path if "://" in path else os.path.join(base, path)

    def poke(self, context: Context) -> bool:
        return _exists(self.path, self.recursive)

    def trigger(self, context: Context) -> FileTrigger:
        path = self.path
        return FileTrigger(path if "://" in path else os.path.abspath(path), self.recursive, self.poke_interval)
