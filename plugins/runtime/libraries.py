"""Imports third-party libraries in a process that tries are forked from, and finds those that are not safe to fork."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from tinyflow import Link, Settings
from tinyflow_plugins.runtime import forking
from tinyflow_plugins.runtime.import_watch import Spy, author_of, importing_file, is_seeded

# They seed a generator in compiled code, where that cannot be seen, so all forks would draw the same numbers.
_NEVER_FORKED = ("torch", "tensorflow", "jax", "mxnet", "paddle")
# Their generators are seeded anew in a fork.
_RESEEDED = ("/random.py", "/tempfile.py", "/numpy/random/")
_OWN_RESOURCES = ("tempfile.mkdtemp", "mmap.__new__", "socket.connect")


class _LibraryWatch(Spy):
    def __init__(self) -> None:
        self.is_unsafe = False
        super().__init__()

    def on_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        if event == "exec":
            # The user's code is imported afresh for each run, also if a library is what imports it.
            self.is_unsafe |= author_of(getattr(arguments[0], "co_filename", "<string>")) == "user"
        elif event in ("seed", "_urandom") and not is_seeded(event, arguments):
            self.is_unsafe |= not _is_reseeded(frame)
        else:
            self.is_unsafe |= event in _OWN_RESOURCES


def _is_reseeded(frame: FrameType) -> bool:
    caller = frame.f_back.f_code.co_filename if frame.f_back else ""
    return caller.endswith("/tempfile.py") or any(part in importing_file(frame) for part in _RESEEDED)


def _refuse(question: str, arguments: Any) -> Any:
    raise SystemExit  # What a library reads from the engine may have changed by the next run.


def import_libraries(names: Sequence[str], settings: Settings) -> str | None:
    """Import them in order, up to the first that fails or is not safe to fork, and give the name of that one."""
    forking.trust_imported_modules()
    settings.bundled.hook.tinyflow_before_import(settings=settings)
    descriptors = forking.open_descriptors()
    for name in names:
        if name.partition(".")[0] in _NEVER_FORKED:
            continue
        watch = _LibraryWatch()
        try:
            with Link(settings, _refuse).current():
                importlib.import_module(name)
        except BaseException:
            return name
        finally:
            watch.stop()
        has_loaded_plugins = "plugins" in vars(settings)
        is_seeded_unseen = any(package in sys.modules for package in _NEVER_FORKED)
        if watch.is_unsafe or has_loaded_plugins or is_seeded_unseen:
            return name
        if forking.open_descriptors() - descriptors or forking.has_threads() or forking.has_used_numpy_random():
            return name
    forking.opaque_package()  # Once, for all forks.
    return None
