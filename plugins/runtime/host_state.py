"""What a try in the caller's process borrows from that process, and how it is given back."""

from __future__ import annotations

import logging
import os
import posix
import signal
import sys
from contextlib import suppress

from tinyflow import on_main_thread

_SIGNALS = [getattr(signal, f"SIG{name}") for name in "INT TERM HUP QUIT ALRM CHLD PIPE USR1 USR2".split()]


def _folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


class HostState:
    """The process-wide things that tasks change, so that neither the host nor the next task finds them changed."""

    def __init__(self) -> None:
        self.level, self.handlers = logging.root.level, logging.root.handlers.copy()
        self._disabled = logging.root.manager.disable
        self._streams = sys.stdin, sys.stdout, sys.stderr
        self._folder = _folder()
        self._environment = posix.environ.copy()  # The dict behind `os.environ`, and fifty times as quick to copy.
        self._handlers = list(map(signal.getsignal, _SIGNALS)) if on_main_thread() else []

    def restore(self) -> None:
        sys.stdin, sys.stdout, sys.stderr = self._streams
        logging.root.handlers = self.handlers
        if logging.root.level != self.level:
            logging.root.setLevel(self.level)
        if logging.root.manager.disable != self._disabled:
            logging.disable(self._disabled)
        if self._folder and _folder() != self._folder:
            with suppress(OSError):  # A task may have removed it.
                os.chdir(self._folder)
        if posix.environ != self._environment:
            environment = posix.environ.copy()
            for name in environment.keys() - self._environment.keys():
                del os.environb[name]
            os.environb.update(self._environment.items() - environment.items())
        if self._handlers and list(map(signal.getsignal, _SIGNALS)) != self._handlers and on_main_thread():
            for number, handler in zip(_SIGNALS, self._handlers, strict=True):
                if handler is not None and signal.getsignal(number) != handler:
                    signal.signal(number, handler)


class LoopAside:
    """Hides this thread's running event loop, which stands still while we block it, so that a task can run its own.

    asyncio exports these underscored functions for whoever implements a loop or a task.
    """

    def __init__(self) -> None:
        asyncio = sys.modules.get("asyncio")
        self._loop = asyncio and asyncio._get_running_loop()
        if asyncio and self._loop:
            self._task = asyncio.current_task()
            if self._task:
                asyncio._leave_task(self._loop, self._task)
            asyncio._set_running_loop(None)

    def restore(self) -> None:
        if self._loop:
            asyncio = sys.modules["asyncio"]
            asyncio._set_running_loop(self._loop)
            asyncio.set_event_loop(self._loop)  # `asyncio.run` unsets it.
            if self._task:
                asyncio._enter_task(self._loop, self._task)
