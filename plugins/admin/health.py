"""Whether the scheduler is alive, and whether its loop still turns."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tinyflow import DAG_FOLDER, Engine, Lock, Scheduler, Settings, Watcher


class Health(NamedTuple):
    state: str  # "running", "frozen" or "stopped".
    pid: int | None = None
    silent_for: float = 0  # Seconds since its loop last turned.

    @property
    def ok(self) -> bool:
        return self.state == "running"

    def __str__(self) -> str:
        if self.state == "frozen":
            return f"frozen: process {self.pid} has done nothing for {self.silent_for:.0f} s. Restart it"
        if self.state == "stopped":
            return "not running. Start it with: tinyflow scheduler"
        return f"running (process {self.pid})" if self.pid else "starting"


def live_schedulers(settings: Settings) -> list[str]:
    """The name of each loop that is using this database: schedulers, scripts and commands."""
    return [path.stem for path in settings.run_folder.glob("*.lock") if Lock.is_held(path)]


def _pulses(settings: Settings) -> Iterator[tuple[float, int]]:
    for name in live_schedulers(settings):
        with suppress(OSError, ValueError):  # It has no pulse, or is about to write its first.
            at, pid = (settings.run_folder / f"{name}.pulse").read_text().split()
            yield time.monotonic() - float(at), int(pid)


def scheduler_health(engine: Engine) -> Health:
    if not (pulse := min(_pulses(engine.settings), default=None)):
        return Health("running" if engine.scheduler_is_alive() else "stopped")
    silent_for, pid = pulse
    frozen = silent_for > engine.settings.getfloat("scheduler", "scheduler_health_check_threshold", 30)
    return Health("frozen" if frozen else "running", pid, silent_for)


def is_in_charge(scheduler: Scheduler) -> bool:
    """False for a standby, and for a loop that only sees some runs through."""
    return DAG_FOLDER in scheduler.serves or bool(scheduler.serves and scheduler.settings.standalone)


class Pulse(Watcher):
    """Shows that the loop turns: to systemd, and in a file, so that an idle scheduler never writes to the database.

    The time is monotonic, which all processes share, so neither a clock step nor a sleeping laptop looks like a freeze.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self.path = scheduler, scheduler.settings.run_folder / f"{scheduler.name}.pulse"
        # An application that embeds an engine speaks to systemd for itself.
        self.systemd = "" if scheduler.dag_objects else os.environ.get("NOTIFY_SOCKET", "")
        self._notify("READY=1")

    def tick(self) -> None:
        self._notify("WATCHDOG=1")
        if is_in_charge(self.scheduler):
            with suppress(OSError), open(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                file.write(f"{time.monotonic():020.3f} {os.getpid()}")  # In place, so that a reader never finds none.

    def close(self) -> None:
        self.path.unlink(missing_ok=True)

    def _notify(self, message: str) -> None:
        if self.systemd:
            address = "\0" + self.systemd[1:] if self.systemd.startswith("@") else self.systemd
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
                manager.sendto(message.encode(), socket.MSG_DONTWAIT, address)
