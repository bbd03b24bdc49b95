"""What Python does when a program ends, done for a task's process, which ends without Python's own shutdown.

multiprocessing has the same need, and calls the same two underscored functions of threading and atexit.
"""

from __future__ import annotations

import atexit
import gc
import io
import math
import sys
import threading
import time
import types
from contextlib import suppress
from typing import Any

from tinyflow_plugins.runtime.import_watch import author_of
from tinyflow_plugins.runtime.log_writer import wait_until_written

_PLAIN_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_NOT_FINALISED = ("builtins", "_io", "socket", "tinyflow", "tinyflow_plugins")


def wind_up(is_last: bool, patience: float) -> bool:
    """Wait `patience` seconds for threads, and complete the open files. True if exit handlers have run as well."""
    if threading.active_count() > 1 and not all(map(_belongs_to_pool, _awaited_threads())):
        is_last = True  # Such a thread may wait for the program's end, so the callbacks get a process of their own.
    if threading.active_count() > 1:
        _await_threads(is_last, patience)
    if is_last:
        atexit._run_exitfuncs()
    # What the fork server and the host made is frozen, and so is not among these.
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__")}
    unfinished = [one for one in objects if type(one) in kinds and _is_ours_to_finish(one)] if kinds else []
    for one in _from_the_outside_in(unfinished):
        _finish(one, is_last)
    if "ctypes" in sys.modules:  # Libraries in C have buffers of their own.
        sys.modules["ctypes"].pythonapi.fflush(None)
    wait_until_written()
    return is_last


def _await_threads(is_last: bool, patience: float) -> None:
    notice = threading.Timer(5, _say_what_is_awaited)
    notice.daemon = True
    notice.start()
    try:
        if is_last and patience == math.inf:
            threading._shutdown()  # type: ignore[attr-defined]
        else:
            _await_work(time.monotonic() + patience)
    finally:
        notice.cancel()


def _say_what_is_awaited() -> None:
    names = ", ".join(thread.name for thread in _awaited_threads())
    print(f"The task has returned, and waits for its threads: {names}. To leave one behind, give it daemon=True.")


def _awaited_threads() -> list[threading.Thread]:
    return [one for one in threading.enumerate() if not one.daemon and one is not threading.main_thread()]


def _await_work(deadline: float) -> None:
    """Wait for threads and for the work of pools. A pool's idle threads stay, since callbacks may yet use it."""
    import concurrent.futures as futures

    while time.monotonic() < deadline:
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


def _is_ours_to_finish(one: Any) -> bool:
    if isinstance(one, types.GeneratorType):  # Its `with` and `finally` blocks may hold a file.
        return one.gi_suspended and author_of(one.gi_code.co_filename) == "user"
    return isinstance(one, _PLAIN_FILES) or type(one).__module__.partition(".")[0] not in _NOT_FINALISED


def _from_the_outside_in(objects: list[Any]) -> list[Any]:
    """Each object before those that it holds: text before the gzip stream under it, and that before its file."""
    if len(objects) < 2:
        return objects
    import graphlib

    by_id = {id(one): one for one in objects}
    sorter = graphlib.TopologicalSorter[int]({key: () for key in by_id})
    for key, one in by_id.items():
        held = gc.get_referents(one)
        held += [value for part in held if type(part) is dict for value in part.values()]
        for inner in by_id.keys() & map(id, held):
            sorter.add(inner, key)
    try:
        return [by_id[key] for key in sorter.static_order()]
    except graphlib.CycleError:
        return objects[::-1]  # What wraps a thing is made after it.


def _finish(one: Any, is_last: bool) -> None:
    """Data that cannot be written fails the task. Whatever else a finaliser raises is dropped, as Python does."""
    is_archive = type(one).__module__ == "zipfile"
    if isinstance(one, _PLAIN_FILES):
        with suppress(ValueError, BrokenPipeError):  # It is closed or detached, or its reader has gone.
            one.flush()
    elif isinstance(one, io.IOBase) or is_archive:  # Such a file is whole only once it is closed.
        with suppress(ValueError, BrokenPipeError, AttributeError):
            if is_last or is_archive or one.writable():
                one.close()
    elif is_last:
        with suppress(Exception):
            one.__del__()
