"""`task_state_store`: what a try leaves for the retries after it, such as a checkpoint or the id of a remote job."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import Any

from tinyflow import STATE_KEY, Try

NEVER_EXPIRE = timedelta.max


class TaskStateStore:
    """Each write is on disk when it returns. The values belong to one task instance, until that is cleared."""

    def __init__(self, attempt: Try) -> None:
        self._instance = attempt.context["ti"]

    def _read(self) -> dict[str, Any]:
        stored = self._instance.xcom_pull(self._instance.task_id, key=STATE_KEY, map_indexes=self._instance.map_index)
        return {key: entry for key, entry in (stored or {}).items() if entry["until"] > time.time()}

    def get(self, key: str, default: Any = None) -> Any:
        return self._read().get(key, {"value": default})["value"]

    def set(self, key: str, value: Any, *, retention: timedelta | None = None) -> None:
        until = time.time() + (NEVER_EXPIRE if retention is None else retention).total_seconds()
        self._instance.xcom_push(STATE_KEY, self._read() | {key: {"value": value, "until": until}})

    def delete(self, key: str) -> None:
        self._instance.xcom_push(STATE_KEY, {name: entry for name, entry in self._read().items() if name != key})

    def clear(self) -> None:
        self._instance.xcom_push(STATE_KEY, {})

    async def aget(self, key: str, default: Any = None) -> Any:
        return self.get(key, default)

    async def aset(self, key: str, value: Any, *, retention: timedelta | None = None) -> None:
        self.set(key, value, retention=retention)

    async def adelete(self, key: str) -> None:
        self.delete(key)

    async def aclear(self) -> None:
        self.clear()
