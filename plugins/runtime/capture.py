"""Sends what a try in the caller's process prints and logs to its spool, and leaves the host as it was."""

from __future__ import annotations

import codecs
import io
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, ClassVar

from tinyflow import LOG_FORMAT, Spool

_current: ContextVar[Capture | None] = ContextVar("capture", default=None)


class Capture:
    """One try's output. On the main thread it takes descriptors 1 and 2 too, for child processes and C code."""

    active: ClassVar[list[Capture]] = []
    lock: ClassVar[Any] = threading.RLock()

    def __init__(self, spool: Spool, output: int, show: Callable[[str], None] | None) -> None:
        self._spool, self._output, self._show = spool, output, show
        self._offset, self._showing = os.fstat(output).st_size, False
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._saved: list[int] = []

    @classmethod
    def of_caller(cls) -> Capture | None:
        """The try that the calling thread works for. A thread that a try started is taken to be the latest try's."""
        capture = _current.get()
        if capture not in cls.active:
            thread = threading.current_thread()
            capture = next((one for one in reversed(cls.active) if thread not in one._threads_before), None)
        return None if capture is None or capture._showing else capture

    def __enter__(self) -> None:
        with self.lock:
            self._threads_before, self._token = threading.enumerate(), _current.set(self)
            if not self.active:
                _Redirection.install()
            self.active.append(self)
            if threading.current_thread() is threading.main_thread():
                _Redirection.flush()
                with suppress(OSError):  # The host may have closed them.
                    self._saved = [os.dup(1), os.dup(2)]
                self._point([self._output] * len(self._saved))

    def __exit__(self, *error: object) -> None:
        with self.lock:
            _Redirection.flush()
            self._point(self._saved)
            for fd in self._saved:
                os.close(fd)
            self._saved = []
            self._pass_on(final=True)
            self.active.remove(self)
            _current.reset(self._token)
            if not self.active:
                _Redirection.remove()

    @staticmethod
    def _point(targets: list[int]) -> None:
        for fd, target in enumerate(targets, 1):
            os.dup2(target, fd)

    @classmethod
    @contextmanager
    def lifted(cls) -> Iterator[None]:
        """Give the host its descriptors back for a moment."""
        with cls.lock:
            holders = [capture for capture in cls.active if capture._saved]
            _Redirection.flush()
            cls._point(holders[0]._saved if holders else [])
            try:
                yield
            finally:
                _Redirection.flush()
                cls._point([holders[-1]._output] * 2 if holders else [])

    def write(self, data: bytes) -> None:
        with self.lock:
            view = memoryview(data)
            while view:
                view = view[os.write(self._output, view) :]
            self._pass_on(final=False)

    def _pass_on(self, final: bool) -> None:
        start = self._offset
        while self._show and self._offset < os.fstat(self._output).st_size:
            data, end = self._spool.read(self._offset, final)
            if end == self._offset:
                break
            self._offset, self._showing = end, True
            try:
                with self.lifted():
                    self._show(self._decoder.decode(data))
            finally:
                self._showing = False
        if start >> 24 != self._offset >> 24:
            self._spool.trim()


class _Bytes(io.RawIOBase):
    def __init__(self, stream: _Stream) -> None:
        self._stream = stream

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if capture := Capture.of_caller():
            capture.write(bytes(data))
        else:
            self._stream.write(bytes(data).decode(errors="replace"))
        return len(data)


class _Stream(io.TextIOBase):
    """Stands in for `sys.stdout` or `sys.stderr`. The host's own threads still reach the real one."""

    encoding = "utf-8"

    def __init__(self, real: Any, fd: int) -> None:
        self.real, self._fd, self.buffer = real, fd, _Bytes(self)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def isatty(self) -> bool:
        return not Capture.of_caller() and bool(self.real and self.real.isatty())

    def write(self, text: str) -> int:
        if capture := Capture.of_caller():
            capture.write(text.encode(errors="backslashreplace"))
        elif self.real and Capture.active and not any(one._showing for one in Capture.active):
            with Capture.lifted():
                self.real.write(text)
        elif self.real:
            self.real.write(text)
        return len(text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if capture := Capture.of_caller():
            try:
                capture.write(f"{self.format(record)}\n".encode(errors="backslashreplace"))
            except Exception:
                self.handleError(record)


class _Redirection:
    """The process-wide part, in place while any try is being captured."""

    handler = _Handler()
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    streams: ClassVar[tuple[Any, Any]] = (None, None)
    level = logging.WARNING
    filters: ClassVar[list[tuple[logging.Handler, Any]]] = []

    @classmethod
    def install(cls) -> None:
        cls.streams, cls.level = (sys.stdout, sys.stderr), logging.root.level
        sys.stdout, sys.stderr = _Stream(sys.stdout, 1), _Stream(sys.stderr, 2)
        cls.filters = [(handler, cls._filter(handler)) for handler in logging.root.handlers]
        for handler, keep in cls.filters:
            handler.addFilter(keep)
        logging.root.addHandler(cls.handler)
        if cls.level > logging.INFO:
            logging.root.setLevel(logging.INFO)

    @classmethod
    def _filter(cls, handler: logging.Handler) -> Callable[[logging.LogRecord], bool]:
        """The host's handlers get no more than they did, and its console shows a task's lines only once, masked."""
        console = getattr(handler, "stream", None) in (*cls.streams, sys.__stdout__, sys.__stderr__)

        def was_enabled(record: logging.LogRecord) -> bool:
            logger: Any = logging.getLogger(record.name)
            while logger.parent and not logger.level:
                logger = logger.parent
            return bool(logger.parent) or record.levelno >= cls.level

        return lambda record: was_enabled(record) and not (console and Capture.of_caller())

    @classmethod
    def flush(cls) -> None:
        for stream in cls.streams:
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()

    @classmethod
    def remove(cls) -> None:
        sys.stdout, sys.stderr = cls.streams
        logging.root.removeHandler(cls.handler)
        for handler, keep in cls.filters:
            handler.removeFilter(keep)
        if logging.root.level != cls.level:
            logging.root.setLevel(cls.level)
