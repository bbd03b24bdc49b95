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
    """The result of a hook in `KINDS`, which is a mapping, a list of classes or a list of commands, as a dict."""
    if hasattr(given, "keys"):
        return dict(given)
    objects = {}
    for value in given or ():
        name = value.__name__ if isinstance(value, type) else value.name
        objects[name] = value
    return objects


def _is_importable_by_name(source: Source) -> bool:
    """Whether importing the file's module name would find this file, and not another module of that name."""
    top_level = source.module.partition(".")[0]
    if not top_level.isidentifier():
        return False
    try:
        spec = importlib.util.find_spec(top_level)
    except ValueError:  # A loaded module without a spec has the name.
        return False
    if not spec:
        return False
    if spec.origin and source.path.startswith(spec.origin):
        return True
    return any(source.path.startswith(f"{folder}/") for folder in spec.submodule_search_locations or ())


def _import_file(source: Source, settings: Settings) -> ModuleType:
    """Import a plugin file: if possible under the name that DAG files use, so that both have the same classes."""
    extend_module_path(settings)
    importlib.invalidate_caches()
    if _is_importable_by_name(source):
        return importlib.import_module(source.module)
    name = f"tinyflow_plugin_{zlib.crc32(source.path.encode()):x}"
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = source.path
        sys.modules[name] = module
        code = compile(Path(source.path).read_bytes(), source.path, "exec", dont_inherit=True)
        exec(code, vars(module))
    return sys.modules[name]


def _airflow_plugins_in(module: ModuleType) -> Iterator[type[AirflowPlugin]]:
    """The `AirflowPlugin` classes that a module defines. One that it has only imported is another file's to give."""
    for value in list(vars(module).values()):
        if isinstance(value, type) and issubclass(value, AirflowPlugin) and value.__module__ == module.__name__:
            yield value


def load(source: Source, settings: Settings) -> list[Any]:
    """Import a plugin, and give its parts: the objects that may have plugin hooks."""
    target = pkgutil.resolve_name(source.target) if source.package else _import_file(source, settings)
    if isinstance(target, ModuleType):
        return [target, *map(Adapter, _airflow_plugins_in(target))]
    if not isinstance(target, type):
        return [target]
    if issubclass(target, AirflowPlugin):
        return [Adapter(target)]
    return [target()]
