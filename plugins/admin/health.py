"""Whether the scheduler is alive, and whether its loop still turns."""

from __future__ import annotations

import os
import socket
import time
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple

from tinyflow import DAG_FOLDER, Engine, Lock, Scheduler, Settings, Watcher


class SchedulerState(StrEnum):
    RUNNING = "running"
    FROZEN = "frozen"  # Its process is alive, but its loop does not turn.
    STOPPED = "stopped"


class Health(NamedTuple):
    state: SchedulerState
    pid: int | None = None
    silent_for: float = 0  # Seconds since its loop last turned.

    @property
    def ok(self) -> bool:
        return self.state == SchedulerState.RUNNING

    def __str__(self) -> str:
        if self.state == SchedulerState.FROZEN:
            return f"frozen: process {self.pid} has done nothing for {self.silent_for:.0f} s. Restart it"
        if self.state == SchedulerState.STOPPED:
            return "not running. Start it with: tinyflow scheduler"
        if not self.pid:
            return "starting"
        return f"running (process {self.pid})"


def live_schedulers(settings: Settings) -> list[str]:
    """The name of each loop that is using this database: schedulers, scripts and commands."""
    return [path.stem for path in settings.run_folder.glob("*.lock") if Lock.is_held(path)]


class _LastPulse(NamedTuple):
    age: float
    pid: int


def _read_pulses(settings: Settings) -> list[_LastPulse]:
    pulses = []
    for name in live_schedulers(settings):
        with suppress(OSError, ValueError):  # It has no pulse, or is about to write its first.
            written_at, pid = (settings.run_folder / f"{name}.pulse").read_text().split()
            pulses.append(_LastPulse(time.monotonic() - float(written_at), int(pid)))
    return pulses


def scheduler_health(engine: Engine) -> Health:
    pulses = _read_pulses(engine.settings)
    if not pulses:
        return Health(SchedulerState.RUNNING if engine.scheduler_is_alive() else SchedulerState.STOPPED)
    latest = min(pulses)
    threshold = engine.settings.getfloat("scheduler", "scheduler_health_check_threshold", 30)
    state = SchedulerState.FROZEN if latest.age > threshold else SchedulerState.RUNNING
    return Health(state, latest.pid, latest.age)


def is_in_charge(scheduler: Scheduler) -> bool:
    """Whether this scheduler looks after the home. A standby does not, nor does a loop that only finishes some runs."""
    if DAG_FOLDER in scheduler.serves:
        return True
    return bool(scheduler.serves) and scheduler.settings.standalone


class Pulse(Watcher):
    """Shows that the loop turns: to systemd, and in a file, so that an idle scheduler never writes to the database.

    The time is monotonic, which all processes share, so neither a clock step nor a sleeping laptop looks like a freeze.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._path = scheduler.settings.run_folder / f"{scheduler.name}.pulse"
        # An application that embeds an engine speaks to systemd for itself.
        self._systemd_address = "" if scheduler.dag_objects else _systemd_address()
        self._notify_systemd("READY=1")

    def tick(self) -> None:
        self._notify_systemd("WATCHDOG=1")
        if is_in_charge(self.scheduler):
            with suppress(OSError):
                self._write_file()

    def close(self) -> None:
        self._path.unlink(missing_ok=True)

    def _write_file(self) -> None:
        # The file is overwritten and never truncated, so that a reader never finds it empty.
        descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        with open(descriptor, "w") as file:
            file.write(f"{time.monotonic():020.3f} {os.getpid()}")

    def _notify_systemd(self, message: str) -> None:
        if self._systemd_address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
                systemd.sendto(message.encode(), socket.MSG_DONTWAIT, self._systemd_address)


def _systemd_address() -> str:
    address = os.environ.get("NOTIFY_SOCKET", "")
    if address.startswith("@"):  # A socket in Linux's abstract namespace.
        return "\0" + address[1:]
    return address
