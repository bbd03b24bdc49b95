"""A worker's half of the lease: a try's processes run only while the scheduler is sure to wait for them."""

from __future__ import annotations

import math
import signal
import sys
import threading
import time
from enum import Enum

from tinyflow import Spool, processes_of, signal_each
from tinyflow_plugins.remote.options import Terms


def now() -> float:
    """Seconds on a clock that nobody sets, and that goes on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME if sys.platform == "linux" else time.CLOCK_MONOTONIC)


class Standing(Enum):
    HELD = "run"
    SUSPENDED = "stand still"  # The scheduler is down. The next one grants a new lease, so the work need not be lost.
    LOST = "end"  # The scheduler is out of reach, and may be about to start another try.


def standing(moment: float, renewed: float, seen_away: float, lease: float) -> Standing:
    if moment <= renewed + lease:
        return Standing.HELD
    return Standing.SUSPENDED if moment <= seen_away + lease else Standing.LOST


class Keeper:
    """Freezes, thaws and ends the processes of one try."""

    def __init__(self, spool: Spool, pid: int, terms: Terms, renewed: float) -> None:
        self.spool, self.pid, self.terms = spool, pid, terms
        self.renewed = renewed  # When the last request that was granted was sent, which is before it was heard.
        self.seen_away = -math.inf
        self.why_stopped: str | None = None
        self._frozen: set[int] = set()
        self._kill_at: float | None = None
        self._lock = threading.RLock()

    def stop(self, why: str) -> None:
        """Have `enforce` end the processes. The first reason given is kept, and goes into the log."""
        with self._lock:
            if self.why_stopped is None:
                self.why_stopped = why
                if why:
                    self.spool.append(f"\n{why}\n")

    def enforce(self) -> None:
        with self._lock:
            found = standing(now(), self.renewed, self.seen_away, self.terms.lease)
            if found is Standing.LOST:
                self.stop(f"The worker was cut off from the scheduler for {self.terms.lease:g} s, and ended the try.")
            if self.why_stopped is not None:
                self._press()
            elif found is Standing.SUSPENDED and not self._frozen:
                while more := set(processes_of(self.spool, self.pid)) - self._frozen:  # They may be forking.
                    signal_each(more, signal.SIGSTOP)
                    self._frozen |= more
            elif found is Standing.HELD and self._frozen:
                signal_each(self._frozen, signal.SIGCONT)
                self._frozen = set()

    def release(self) -> None:
        """The scheduler has closed the try, so whatever it leaves in the background needs no lease."""
        self.renewed = math.inf
        self.enforce()

    def _press(self) -> bool:
        """TERM once, and KILL after the grace period, or when another try may start. False if none is left."""
        pids = processes_of(self.spool, self.pid)
        if self._kill_at is None:
            self._kill_at = 0 if self._frozen else now() + self.terms.grace
            signal_each(pids, signal.SIGTERM)
        if now() >= min(self._kill_at, self.renewed + sum(self.terms)):
            signal_each(pids, signal.SIGKILL)
        return bool(pids)

    def clear(self) -> None:
        """Return once no process of the try is left."""
        while True:
            with self._lock:
                if not self._press():
                    return
            time.sleep(0.02)
