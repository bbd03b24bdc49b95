"""The child process in which a plugin is tried. It prints what the plugin gives, and what is wrong with it."""

from __future__ import annotations

import functools
import inspect
import json
import os
import signal
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import pluggy

from tinyflow import Engine, EngineClient, Json, PluginHooks, Settings, TaskService, did_you_mean, format_error
from tinyflow_plugins.airflow_compat.finder import install_airflow_names
from tinyflow_plugins.connections.sensitive import masked
from tinyflow_plugins.loader.airflow_plugin import Adapter
from tinyflow_plugins.loader.importing import KINDS, by_name, load
from tinyflow_plugins.loader.listeners import EVENTS
from tinyflow_plugins.loader.sources import Source
from tinyflow_plugins.loader.trial import IN_TRIAL, Implementation, TrialRequest

HOOKS = [name for name in vars(PluginHooks) if name.startswith("tinyflow_")]
_EVENT_PREFIXES = ("on_", "before_stop")
_UNSUPPORTED_EVENT_SUBJECTS = ("asset", "dataset", "import_error")


class Examination:
    """Collects what a plugin's parts give. Its attributes become the fields of `Verdict` that have those names."""

    def __init__(self) -> None:
        self.hooks: list[Implementation] = []
        self.gives: dict[str, dict[str, str]] = {}
        self.command_help: dict[str, str] = {}
        self.problems: list[str] = []
        self.ignored: list[str] = []

    def examine(self, index: int, part: Any) -> None:
        manager = pluggy.PluginManager("tinyflow")
        manager.add_hookspecs(PluginHooks)
        manager.register(part, "the plugin")  # This refuses an argument that the hook does not have.
        for attribute in dir(part):
            options = manager.parse_hookimpl_opts(part, attribute)
            if options is not None:
                hook = options.get("specname") or attribute
                self._examine_hook(Implementation(index, attribute, hook, dict(options)), part)
            elif attribute in HOOKS:
                self.problems.append(f"{attribute} is not used, because it lacks @tinyflow.hookimpl.")
        if isinstance(part, Adapter):
            self.ignored += part.ignored()
            self._record("timetables", by_name(part.plugin_class.timetables))

    def _examine_hook(self, implementation: Implementation, part: Any) -> None:
        """Keep an implementation unless it gives nothing, so that no process need import the plugin to learn that."""
        hook = implementation.hook
        if hook not in HOOKS:
            if not implementation.options.get("optionalhook"):
                self.problems.append(f"There is no plugin hook called {hook}.{did_you_mean(hook, HOOKS)}")
            return
        function = getattr(part, implementation.attribute)
        if implementation.is_wrapper:
            is_used = True
        elif hook == "tinyflow_listeners":
            is_used = self._record_listeners(function() or ())
        elif hook in KINDS:
            is_used = self._record_named(hook, by_name(function()))
        else:
            self._record("plugin hooks", {hook: None})
            is_used = True
        if is_used:
            self.hooks.append(implementation)

    def _record(self, kind: str, objects: Mapping[str, Any]) -> None:
        for name, value in objects.items():
            class_path = ""
            if isinstance(value, type):
                class_path = f"{value.__module__}.{value.__qualname__}"
            self.gives.setdefault(kind, {})[name] = class_path

    def _record_listeners(self, listeners: Iterable[Any]) -> bool:
        """Record the events that the listeners take. False if none has a function that is named like an event."""
        events = [name for listener in listeners for name in dir(listener) if name.startswith(_EVENT_PREFIXES)]
        for name in events:
            if name in EVENTS:
                self._record("listeners", {name: None})
            elif any(subject in name for subject in _UNSUPPORTED_EVENT_SUBJECTS):
                self.ignored.append(name)
            else:
                self.problems.append(f"There is no listener event {name}.{did_you_mean(name, EVENTS)}")
        return bool(events)

    def _record_named(self, hook: str, objects: dict[str, Any]) -> bool:
        """Record the operators, macros or the like whose names are free. False if there are none."""
        if not objects:
            return False
        from tinyflow_plugins.loader.reserved import reserved_names

        for name in sorted(objects.keys() & reserved_names(hook)):
            self.problems.append(f"Its {name} is not used, because tinyflow has that name. Rename it.")
            del objects[name]
        self._record(KINDS[hook], objects)
        for name, value in objects.items():
            if hook == "tinyflow_commands":
                self.command_help[name] = value.get_short_help_str(95)
            elif hook == "tinyflow_hooks" and getattr(value, "conn_type", None):
                self._record("connection types", {value.conn_type: value})
        return bool(objects)


def _editable_files() -> set[str]:
    """The files loaded so far that can change without an install."""
    standard_library = os.path.dirname(os.__file__)
    paths = set()
    for module in list(sys.modules.values()):
        path = inspect.getattr_static(module, "__file__", None)
        if isinstance(path, str) and not path.startswith(standard_library) and "-packages" not in path:
            paths.add(path)
    return paths


def _answer(settings: Settings, question: str, arguments: Json) -> Json:
    with Engine(settings) as engine:
        return TaskService(engine).answer(question, arguments)


def _lacks_name(error: BaseException) -> bool:
    """Whether an import from `tinyflow` has failed. The plugin may have raised an error of its own in its place."""
    causes = (error, error.__cause__, error.__context__)
    return any(isinstance(cause, ImportError) and cause.name == "tinyflow" for cause in causes)


def _try_plugin(source: Source, settings: Settings) -> dict[str, Any]:
    """Load a plugin, and give the fields of its verdict."""
    examination = Examination()
    try:
        for index, part in enumerate(load(source, settings)):
            examination.examine(index, part)
    except BaseException as error:
        failure = f"exits with {error.code!r}" if isinstance(error, SystemExit) else f"raises {error!r}"
        return {
            "error": masked(f"{failure} when it is loaded"),
            "traceback": masked(format_error(error)),
            "lacks_name": _lacks_name(error),
        }
    return {**vars(examination), "uses_airflow": "airflow" in sys.modules}


def main() -> None:
    request = TrialRequest(**json.load(sys.stdin))
    report_file = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the plugin prints must not get into the report.
    signal.alarm(int(request.timeout) + 5)  # In case the parent, which would end us, dies first.
    sys.path[:] = request.module_path
    os.environ[IN_TRIAL] = "1"
    settings = Settings(*request.settings_arguments)
    loaded_before = _editable_files()
    install_airflow_names()
    EngineClient.of_process = EngineClient(settings, functools.partial(_answer, settings))
    report = _try_plugin(Source(**request.source), settings)
    report["files"] = sorted(_editable_files() - loaded_before)
    with report_file:
        json.dump(report, report_file)
    os._exit(0)  # A normal exit would wait for any thread that the plugin has started.
