"""Work that the scheduler's loop starts, and never waits for."""

from __future__ import annotations

import threading
from collections.abc import Callable

from tinyflow import Engine, log


class Chore:
    """Does `work` in a thread, at most once in `every` seconds of the engine's clock, and never twice at a time."""

    def __init__(self, engine: Engine, name: str, work: Callable[[], object], every: float = 0) -> None:
        self.engine, self.name, self.work, self.every = engine, name, work, every
        self._last, self._thread = -float("inf"), threading.Thread()

    @property
    def is_due(self) -> bool:
        return not (0 <= self.engine.clock() - self._last < self.every or self._thread.is_alive())

    def start(self) -> None:
        """Start it, if it is due."""
        if self.is_due:
            self._last, self._thread = self.engine.clock(), threading.Thread(target=self._run, daemon=True)
            self._thread.start()

    def wait(self, seconds: float | None = None) -> None:
        if self._thread.is_alive():
            self._thread.join(seconds)

    def _run(self) -> None:
        try:
            self.work()
        except Exception:
            log.exception("%s failed.", self.name)
        finally:
            self.engine.store.close()
