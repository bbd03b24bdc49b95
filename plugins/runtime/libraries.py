"""Imports third-party libraries in a process that tries are forked from, and finds those that are not safe to fork."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from types import FrameType
from typing import Any

from tinyflow import EngineClient, Settings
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


def import_libraries(names: Sequence[str], settings: Settings) -> str | None:
    """Import them in order, up to the first that fails or is not safe to fork, and give the name of that one."""
    forking.trust_imported_modules()
    settings.bundled.hook.tinyflow_before_import(settings=settings)
    for name in names:
        if name.partition(".")[0] in forking.NEVER_FORKED:
            continue
        watch = _LibraryWatch()
        try:
            with EngineClient(settings, _refuse).current():
                importlib.import_module(name)
        except BaseException:
            return name
        finally:
            watch.stop()
        has_loaded_plugins = "plugins" in vars(settings)
        if watch.is_users_own or has_loaded_plugins or watch.fork_hazard():
            return name
    forking.opaque_package()  # Once, for all forks.
    return None
