"""Importing one plugin into this process."""

from __future__ import annotations

import importlib.util
import pkgutil
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from tinyflow import Settings, extend_module_path
from tinyflow_plugins.loader.airflow_plugin import Adapter, AirflowPlugin
from tinyflow_plugins.loader.sources import Source

# The plugin hooks that give things by name, and what those things are called.
KINDS = {
    "tinyflow_operators": "operators",
    "tinyflow_sensors": "sensors",
    "tinyflow_hooks": "connection hooks",
    "tinyflow_task_decorators": "task decorators",
    "tinyflow_macros": "macros",
    "tinyflow_executors": "executors",
    "tinyflow_commands": "commands",
}


def by_name(given: Any) -> dict[str, Any]:
    """What one of the `KINDS` of hook has returned: a mapping already, classes, or commands."""
    if hasattr(given, "keys"):
        return dict(given)
    return {one.__name__ if isinstance(one, type) else one.name: one for one in given or ()}


def _import_file(source: Source, settings: Settings) -> ModuleType:
    """Under the name by which DAG files import it, so that both have the same classes; if that is free."""
    extend_module_path(settings)
    importlib.invalidate_caches()
    top = source.module.partition(".")[0]
    try:
        spec = top.isidentifier() and importlib.util.find_spec(top)
    except ValueError:  # A loaded module without a spec has the name.
        spec = None
    places = [spec.origin, *(f"{place}/" for place in spec.submodule_search_locations or ())] if spec else []
    if any(place and source.path.startswith(place) for place in places):
        return importlib.import_module(source.module)
    if (name := f"tinyflow_plugin_{zlib.crc32(source.path.encode()):x}") not in sys.modules:
        (module := ModuleType(name)).__file__ = source.path
        sys.modules[name] = module
        exec(compile(Path(source.path).read_bytes(), source.path, "exec", dont_inherit=True), vars(module))
    return sys.modules[name]


def _parts(target: Any) -> Iterator[Any]:
    if isinstance(target, type):
        yield Adapter(target) if issubclass(target, AirflowPlugin) else target()
        return
    yield target
    for one in list(vars(target).values()) if isinstance(target, ModuleType) else ():
        # One that it has only imported is another file's to give.
        if isinstance(one, type) and issubclass(one, AirflowPlugin) and one.__module__ == target.__name__:
            yield Adapter(one)


def load(source: Source, settings: Settings) -> list[Any]:
    """The objects of a plugin that may have plugin hooks."""
    return list(_parts(pkgutil.resolve_name(source.target) if source.package else _import_file(source, settings)))
