"""What Python does when a program ends, done for a task's process, which ends without Python's own shutdown.

multiprocessing has the same need, and calls the same two underscored functions of threading and atexit.
"""

from __future__ import annotations

import atexit
import gc
import io
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tinyflow_plugins.runtime.log_writer import wait_until_written

_BUFFERS = (io.BufferedWriter, io.BufferedRandom)
_NOT_FINALISED = ("builtins", "_io", "socket", "tinyflow", "tinyflow_plugins")


def wind_up(is_last: bool) -> None:
    """Wait for threads and empty buffers. If `is_last`, also run exit handlers and close what is open."""
    if threading.active_count() > 1:
        _await_threads(is_last)
    if is_last:
        atexit._run_exitfuncs()
    # What the fork server and the host made is frozen, and so is not among these.
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__")}
    if kinds:
        _empty_buffers([one for one in objects if type(one) in kinds], is_last)
    if ctypes := sys.modules.get("ctypes"):  # Libraries in C have buffers of their own.
        ctypes.CDLL(None).fflush(None)
    wait_until_written()


def _await_threads(is_last: bool) -> None:
    notice = threading.Timer(5, _say_what_is_awaited)
    notice.daemon = True
    notice.start()
    try:
        if is_last:
            threading._shutdown()  # type: ignore[attr-defined]
        else:
            _await_work()
    finally:
        notice.cancel()


def _say_what_is_awaited() -> None:
    names = ", ".join(thread.name for thread in _awaited_threads())
    print(f"The task has returned, and waits for its threads: {names}. To leave one behind, give it daemon=True.")


def _awaited_threads() -> Iterator[threading.Thread]:
    return (one for one in threading.enumerate() if not one.daemon and one is not threading.main_thread())


def _await_work() -> None:
    """Callbacks may yet use a pool, so its idle threads stay. Its pending work and all other threads are awaited."""
    import concurrent.futures as futures

    while True:
        pending = [one for one in gc.get_objects() if issubclass(type(one), futures.Future) and not one.done()]
        threads = [one for one in _awaited_threads() if not _belongs_to_pool(one)]
        if not threads and not any(future.running() for future in pending):
            return
        futures.wait(pending, timeout=0.05)
        for thread in threads:
            thread.join(0.05)


def _belongs_to_pool(thread: threading.Thread) -> bool:
    owner = getattr(thread, "_target", None) or type(thread)
    return str(getattr(owner, "__module__", "")).startswith("concurrent.futures.")


def _empty_buffers(objects: list[Any], is_last: bool) -> None:
    """From the outside in: text, then whatever wraps a file, such as gzip or zip, then the files themselves."""
    for text in objects:
        if isinstance(text, io.TextIOWrapper):
            _flush(text)
    for wrapper in objects:
        if type(wrapper).__module__.partition(".")[0] in _NOT_FINALISED:
            continue
        with suppress(Exception):  # As Python itself does with what a finaliser raises.
            if is_last:
                wrapper.__del__()
            elif isinstance(wrapper, io.IOBase):
                wrapper.flush()
    for buffer in objects:
        if isinstance(buffer, _BUFFERS):
            _flush(buffer)


def _flush(file: Any) -> None:
    """Data that cannot be written fails the task."""
    with suppress(ValueError, BrokenPipeError):  # It is closed or detached, or its reader has gone.
        file.flush()
