"""Sends what a try in the caller's process prints and logs to its spool, and shows it, masked, to the host."""

from __future__ import annotations

import codecs
import io
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, ClassVar, Literal

from tinyflow import LOG_FORMAT, Spool, on_main_thread
from tinyflow_plugins.runtime.host_state import HostState, LoopAside
from tinyflow_plugins.runtime.log_writer import Backlog

_current: ContextVar[Capture | Literal["host"] | None] = ContextVar("capture", default=None)
_Decoder = codecs.getincrementaldecoder("utf-8")
_PAUSE = 0.02  # Lines that come faster than this are shown in batches.


class Capture:
    """One try's output. On the main thread it takes descriptors 1 and 2 too, for child processes and C code."""

    active: ClassVar[list[Capture]] = []
    lock: ClassVar[Any] = threading.RLock()
    redirection: ClassVar[_Redirection]

    def __init__(self, spool: Spool, output: int, show: Callable[[str], None] | None) -> None:
        self._spool, self._output, self._show = spool, output, show
        self._offset = self._trimmed = os.lseek(output, 0, os.SEEK_END)
        self._decoder = _Decoder("replace")
        self._saved: list[int] = []
        self._shown_at = 0.0
        self._backlog = Backlog()

    @classmethod
    def of_caller(cls) -> Capture | None:
        """The try that the calling thread works for. A thread that a try started is taken to be the latest try's."""
        capture = _current.get()
        if capture == "host" or capture in cls.active:
            return capture if isinstance(capture, Capture) else None
        thread = threading.current_thread()
        return next((one for one in reversed(cls.active) if thread not in one._threads_before), None)

    @classmethod
    def host_fd(cls, fd: int) -> int:
        """Where the host's descriptor 1 or 2 is now."""
        return next((one._saved[fd - 1] for one in cls.active if one._saved), fd)

    def __enter__(self) -> None:
        with self.lock:
            self._outer, self._threads_before = self.of_caller() if self.active else None, threading.enumerate()
            self._token, self._loop = _current.set(self), LoopAside()
            if not self.active:
                Capture.redirection = _Redirection()
            self.active.append(self)
            if on_main_thread():
                self.redirection.flush()
                with suppress(OSError):  # The host may have closed them.
                    self._saved = [os.dup(1), os.dup(2)]
                    os.dup2(self._output, 1)
                    os.dup2(self._output, 2)

    def __exit__(self, *error: object) -> None:
        with self.lock:
            try:
                self.redirection.flush()
                self._backlog.catch_up(self._output)
                self.pass_on(final=True)
            finally:
                for fd, saved in enumerate(self._saved, 1):
                    os.dup2(saved, fd)
                    os.close(saved)
                self.active.remove(self)
                _current.reset(self._token)
                self._loop.restore()
                if not self.active:
                    self.redirection.remove()

    def write(self, data: bytes) -> None:
        self._backlog.write(self._output, data)
        if data.endswith(b"\n") and time.monotonic() > self._shown_at + _PAUSE:
            self.pass_on()

    def pass_on(self, final: bool = False) -> None:
        """Show what has been written since the last time, by whichever thread or process."""
        with self.lock:
            size = os.lseek(self._output, 0, os.SEEK_END)
            while self._show and self._offset < size:
                data, end = self._spool.read(self._offset, final)
                if end == self._offset:
                    break
                self._offset, token = end, _current.set(self._outer or "host")
                try:
                    self._show(self._decoder.decode(data))
                finally:
                    _current.reset(token)
            if size > self._trimmed + (1 << 24):
                self._trimmed = size
                self._spool.trim()
            self._shown_at = time.monotonic() if size else 0

    @classmethod
    def _after_fork(cls) -> None:
        """A task's fork only writes. Its parent does the showing, and one of that one's threads may hold the lock."""
        cls.lock = threading.RLock()
        for capture in cls.active:
            capture._show = None
            capture._output = os.open(capture._spool.path, os.O_WRONLY | os.O_APPEND)  # A fork closes the engine's.


os.register_at_fork(after_in_child=Capture._after_fork)


class _Bytes(io.RawIOBase):
    def __init__(self, stream: _Stream) -> None:
        self._stream = stream

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._stream.fileno()

    def close(self) -> None:
        """A wrapper that a task puts around it closes it when it is dropped."""

    def write(self, data: Any) -> int:
        capture = Capture.of_caller()
        if capture:
            capture.write(bytes(data))
        else:
            self._stream.write(bytes(data).decode(errors="replace"))
        return len(data)


class _Stream(io.TextIOBase):
    """Stands in for `sys.stdout` or `sys.stderr`. The host's own threads still reach the real one."""

    encoding, errors, line_buffering = "utf-8", "backslashreplace", True

    def __init__(self, real: Any, fd: int) -> None:
        self.real, self._fd, self.buffer = real, fd, _Bytes(self)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def isatty(self) -> bool:
        return not Capture.of_caller() and os.isatty(Capture.host_fd(self._fd))

    def reconfigure(self, **options: Any) -> None:
        """A log is always unbuffered UTF-8."""

    def close(self) -> None:
        """It is not the task's to close."""

    def flush(self) -> None:
        capture = Capture.of_caller()
        if capture:
            capture.pass_on()
        elif self.real:
            self.real.flush()

    def write(self, text: str) -> int:
        capture = Capture.of_caller()
        if capture:
            capture.write(str.encode(text, errors=self.errors))
        elif self.real:
            with Capture.lock:
                self._write_for_host(text)
        return len(text)

    def _write_for_host(self, text: str) -> None:
        fd = None
        with suppress(AttributeError, OSError, ValueError):
            fd = self.real.fileno()
        moved = Capture.host_fd(fd) if fd in (1, 2) else fd
        if moved is not None and moved != fd:
            with open(moved, "w", encoding=self.real.encoding, errors=self.errors, closefd=False) as file:
                file.write(text)
        else:
            self.real.write(text)


class _Handler(logging.Handler):
    def handle(self, record: logging.LogRecord) -> bool:
        """Takes no lock of its own, which showing a line could otherwise wait for."""
        capture = Capture.of_caller()
        if capture:
            try:
                capture.write(f"{self.format(record)}\n".encode(errors="backslashreplace"))
            except Exception:
                self.handleError(record)
        elif logging.root.handlers == [self] and logging.lastResort and record.levelno >= logging.lastResort.level:
            logging.lastResort.handle(record)  # As would happen without us.
        return True


class _Redirection:
    """The process-wide part, in place while any try is being captured."""

    handler = _Handler()
    handler.setFormatter(logging.Formatter(LOG_FORMAT))

    def __init__(self) -> None:
        self.host = HostState()
        self._streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
        sys.stdout, sys.stderr = _Stream(sys.stdout, 1), _Stream(sys.stderr, 2)
        for handler in self.host.handlers:
            console = getattr(handler, "stream", False) in self._streams
            handler.addFilter(self._for_console if console else self._was_enabled)
        logging.root.addHandler(self.handler)
        if logging.root.level > logging.INFO:
            logging.root.setLevel(logging.INFO)

    def _was_enabled(self, record: logging.LogRecord) -> bool:
        """The host's handlers get no more than they did."""
        logger: Any = logging.getLogger(record.name)
        while logger.parent and not logger.level:
            logger = logger.parent
        return bool(logger.parent) or record.levelno >= self.host.level

    def _for_console(self, record: logging.LogRecord) -> bool:
        """Its console shows a task's lines only once, masked."""
        return self._was_enabled(record) and not Capture.of_caller()

    def flush(self) -> None:
        """Empty the buffers in front of descriptors 1 and 2, before those are pointed elsewhere."""
        for stream in {id(one): one for one in (*self._streams, sys.stdout, sys.stderr)}.values():
            if isinstance(stream, io.TextIOWrapper):
                try:
                    stream.flush()
                except (OSError, ValueError):
                    continue

    def remove(self) -> None:
        for handler in self.host.handlers:
            handler.removeFilter(self._for_console)
            handler.removeFilter(self._was_enabled)
        self.host.restore()
