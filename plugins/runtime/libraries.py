"""Imports third-party libraries in a process that tries are forked from, and finds those that are not safe to fork."""

from __future__ import annotations

import importlib
import sys
import time
from collections.abc import Sequence
from types import FrameType
from typing import Any

from tinyflow import EngineClient, PreloadedLibraries, Settings, file_signature
from tinyflow_plugins.runtime import forking
from tinyflow_plugins.runtime.import_watch import Spy, author_of


class _LibraryWatch(Spy):
    is_users_own = False  # It has run the user's code or read the user's settings, which each run gets afresh.

    def on_library_settings(self, path: str) -> None:
        self.is_users_own = True

    def on_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        super().on_event(event, arguments, frame)
        if event == "exec" and author_of(getattr(arguments[0], "co_filename", "<string>")) == "user":
            self.is_users_own = True


def _refuse(question: str, arguments: Any) -> Any:
    raise SystemExit  # What a library reads from the engine may have changed by the next run.


class _SourceWatch:
    """Notices an edit to the modules that were imported since it was made."""

    def __init__(self) -> None:
        self._before = set(sys.modules)
        self._signatures: dict[str, list[int] | None] = {}
        self._looked_at = 0.0

    def note_new_modules(self) -> None:
        for name in sys.modules.keys() - self._before:
            path = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if isinstance(path, str) and author_of(path) == "library":
                self._signatures[path] = file_signature(path)

    def has_changed(self) -> bool:
        """A large library has a thousand files, so a burst of forks shares one look."""
        if time.monotonic() - self._looked_at < 0.2:
            return False
        self._looked_at = time.monotonic()
        return any(file_signature(path) != signature for path, signature in self._signatures.items())


def import_libraries(names: Sequence[str], settings: Settings) -> PreloadedLibraries:
    """Import them in order, up to the first that fails or is not safe to fork."""
    forking.trust_imported_modules()
    settings.bundled.hook.tinyflow_before_import(settings=settings)
    sources = _SourceWatch()
    for name in names:
        if name.partition(".")[0] not in forking.NEVER_FORKED and not _import_safely(name, settings):
            return PreloadedLibraries(name, sources.has_changed)
    forking.opaque_package()  # Once, for all forks.
    sources.note_new_modules()
    return PreloadedLibraries(None, sources.has_changed)


def _import_safely(name: str, settings: Settings) -> bool:
    watch = _LibraryWatch()
    try:
        with EngineClient(settings, _refuse).current():
            importlib.import_module(name)
    except BaseException:
        return False
    finally:
        watch.stop()
    has_loaded_plugins = "plugins" in vars(settings)
    return not (watch.is_users_own or has_loaded_plugins or watch.fork_hazard())
