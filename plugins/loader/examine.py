"""The child process in which a plugin is tried. It prints what the plugin gives, and what is wrong with it."""

from __future__ import annotations

import functools
import inspect
import json
import os
import signal
import sys
from typing import Any

import pluggy

import tinyflow
from tinyflow import Engine, EngineClient, Json, PluginHooks, Settings, TaskService, did_you_mean, format_error
from tinyflow_plugins.connections.sensitive import masked
from tinyflow_plugins.loader import trial
from tinyflow_plugins.loader.airflow_plugin import Adapter
from tinyflow_plugins.loader.importing import KINDS, by_name, load
from tinyflow_plugins.loader.listeners import EVENTS
from tinyflow_plugins.loader.sources import Source

HOOKS = [name for name in vars(PluginHooks) if name.startswith("tinyflow_")]
_LIKE_EVENTS = ("on_", "before_stop")


def _built_in(hook: str) -> set[str]:
    """The names that tinyflow itself has where this hook's would go."""
    if hook == "tinyflow_macros":
        from tinyflow_plugins.runtime.macros import Macros

        return {*vars(Macros), "json", "time", "uuid", "yaml", "dateutil"}
    if hook == "tinyflow_commands":
        from tinyflow_plugins.cli import bundled_commands

        return set(bundled_commands())
    if hook in ("tinyflow_executors", "tinyflow_task_decorators"):
        makers = (getattr(module, hook) for module in tinyflow.bundled_modules() if hasattr(module, hook))
        own = {"local", "sequential"} if hook == "tinyflow_executors" else {"run_if", "skip_if"}
        return own.union(*(make() for make in makers))
    tables = (getattr(module, "NAMES", {}) for module in tinyflow.bundled_modules())
    return {*tinyflow.__all__, *(name for table in tables for names in table.values() for name in names.split())}


class Examination:
    def __init__(self) -> None:
        self.hooks: list[Json] = []  # Each as [which part of the plugin, attribute, hook, pluggy's options].
        self.gives: dict[str, dict[str, str]] = {}  # By kind, then by name: what the thing is.
        self.command_help: dict[str, str] = {}
        self.problems: list[str] = []
        self.ignored: list[str] = []

    def examine(self, index: int, part: Any) -> None:
        (manager := pluggy.PluginManager("tinyflow")).add_hookspecs(PluginHooks)
        manager.register(part, "the plugin")  # This refuses an argument that the hook does not have.
        for attribute in dir(part):
            if (options := manager.parse_hookimpl_opts(part, attribute)) is None:
                if attribute in HOOKS:
                    self.problems.append(f"{attribute} is not used, because it lacks @tinyflow.hookimpl.")
            elif (hook := options.get("specname") or attribute) in HOOKS:
                if (
                    options.get("wrapper")
                    or options.get("hookwrapper")
                    or self._is_used(hook, getattr(part, attribute))
                ):
                    self.hooks.append([index, attribute, hook, options])
            elif not options.get("optionalhook"):
                self.problems.append(f"There is no plugin hook called {hook}.{did_you_mean(hook, HOOKS)}")
        if isinstance(part, Adapter):
            self.ignored += part.ignored()
            self._add("timetables", by_name(part.kind.timetables))

    def _add(self, kind: str, things: dict[str, Any]) -> None:
        for name, thing in things.items():
            is_class = isinstance(thing, type)
            self.gives.setdefault(kind, {})[name] = f"{thing.__module__}.{thing.__qualname__}" if is_class else ""

    def _is_used(self, hook: str, function: Any) -> bool:
        """Note what a hook gives. False if that is nothing, so that no process need import the plugin to ask."""
        if hook == "tinyflow_listeners":
            events = [name for listener in function() or () for name in dir(listener) if name.startswith(_LIKE_EVENTS)]
            self._add("listeners", dict.fromkeys(name for name in events if name in EVENTS))
            for name in (name for name in events if name not in EVENTS):
                if "asset" in name or "dataset" in name or "import_error" in name:
                    self.ignored.append(name)
                else:
                    self.problems.append(f"There is no listener event {name}.{did_you_mean(name, EVENTS)}")
            return bool(events)
        if hook not in KINDS:
            self._add("plugin hooks", {hook: None})
            return True
        things = by_name(function())
        for name in sorted(things.keys() & _built_in(hook)) if things else ():
            self.problems.append(f"Its {name} is not used, because tinyflow has that name. Rename it.")
            del things[name]
        self._add(KINDS[hook], things)
        if hook == "tinyflow_commands":
            self.command_help.update({name: command.get_short_help_str(95) for name, command in things.items()})
        if hook == "tinyflow_hooks":
            typed = {getattr(one, "conn_type", ""): one for one in things.values()}
            self._add("connection types", {name: one for name, one in typed.items() if name})
        return bool(things)


def _own_files() -> list[str]:
    """The files loaded so far that can change without an install."""
    paths = (inspect.getattr_static(module, "__file__", None) for module in list(sys.modules.values()))
    library = os.path.dirname(os.__file__)
    return [
        path for path in paths if isinstance(path, str) and not path.startswith(library) and "-packages" not in path
    ]


def _answer(settings: Settings, question: str, arguments: Json) -> Json:
    with Engine(settings) as engine:
        return TaskService(engine).answer(question, arguments)


def main() -> None:
    from tinyflow_plugins.airflow_compat.finder import install_airflow_names

    request, answer = json.load(sys.stdin), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    signal.alarm(int(request["timeout"]) + 5)  # In case the parent, which would end us, dies first.
    sys.path[:] = request["path"]
    os.environ[trial.IN_TRIAL] = "1"
    settings, found, before = Settings(*request["settings"]), Examination(), set(_own_files())
    install_airflow_names()
    EngineClient.of_process = EngineClient(settings, functools.partial(_answer, settings))
    try:
        for index, part in enumerate(load(Source(*request["source"]), settings)):
            found.examine(index, part)
        report = vars(found) | {"uses_airflow": "airflow" in sys.modules}
    except BaseException as error:
        what = f"exits with {error.code!r}" if isinstance(error, SystemExit) else f"raises {error!r}"
        report = {"error": masked(f"{what} when it is loaded"), "traceback": masked(format_error(error))}
    with answer:
        json.dump(report | {"files": sorted(set(_own_files()) - before)}, answer)
    os._exit(0)  # Whatever threads it has started.
