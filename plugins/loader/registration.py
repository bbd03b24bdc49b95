"""Registering the plugins that passed their trial. Each is imported only when one of its plugin hooks is called."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import pluggy

from tinyflow import EngineClient, Settings, format_error, hookimpl, log
from tinyflow_plugins.loader.importing import KINDS, by_name, load
from tinyflow_plugins.loader.listeners import Listeners
from tinyflow_plugins.loader.sources import Source
from tinyflow_plugins.loader.trial import Trials, Verdict

# What these raise would stop a scheduler or fail every DAG, so it is only logged.
_SHIELDED = {*KINDS, "tinyflow_register", "tinyflow_run_ended", "tinyflow_watcher", "tinyflow_listeners"}
_IMPORTABLE = ("operators", "sensors", "connection hooks")
_NAMED = (*KINDS.values(), "connection types")


class Plugin:
    def __init__(self, source: Source, verdict: Verdict, settings: Settings) -> None:
        self.source, self.verdict, self.settings = source, verdict, settings
        self.gives = {kind: dict(things) for kind, things in verdict.gives.items()}
        self.problems = [f"It {verdict.error}."] if verdict.error else list(verdict.problems)
        self._parts: list[Any] | None = None
        self._loading = threading.RLock()

    def give_way(self, owners: dict[tuple[str, str], tuple[Plugin, str]]) -> None:
        """Give up each name that an earlier plugin has for something else, and claim the rest."""
        for kind in self.gives.keys() & _NAMED:
            for name, thing in list(self.gives[kind].items()):
                owner, theirs = owners.setdefault(("import" if kind in _IMPORTABLE else kind, name), (self, thing))
                if owner is not self and not (thing and thing == theirs):
                    self.problems.append(f"Its {name} is not used, because {owner.source} has that name. Rename one.")
                    del self.gives[kind][name]

    def _load(self) -> list[Any]:
        try:
            if self.verdict.uses_airflow:
                from tinyflow_plugins.airflow_compat.finder import install_airflow_names

                install_airflow_names()
            return load(self.source, self.settings)
        except (Exception, SystemExit) as error:
            self.problems.append(f"It raises {error!r} when it is loaded.")
            log.warning("The plugin %s failed to load:\n%s", self.source, format_error(error))
            return []

    def _function(self, index: int, attribute: str) -> Any:
        """None if it cannot be had: the plugin has failed, or is itself being imported and has not got that far."""
        with self._loading:
            if self._parts is None:
                module = sys.modules.get(self.source.module)
                if getattr(getattr(module, "__spec__", None), "_initializing", False):
                    return getattr(module, attribute, None)
                self._parts = []  # Its import may call plugin hooks, and so come back here.
                try:
                    self._parts = self._load()
                except BaseException:  # Such as a task's timeout, which is no fault of the plugin.
                    self._parts = None
                    raise
            return getattr(self._parts[index], attribute, None) if index < len(self._parts) else None

    def _call(self, index: int, attribute: str, hook: str, arguments: dict[str, Any]) -> Any:
        from tinyflow_plugins.operators.python import determine_kwargs

        if not (function := self._function(index, attribute)):
            return None
        try:
            return function(**determine_kwargs(function, (), arguments))
        except Exception as error:
            if hook not in _SHIELDED:
                error.add_note(f"This came from {hook} in the plugin {self.source}.")
                raise
            log.warning("%s failed in the plugin %s:\n%s", hook, self.source, format_error(error))
            return None

    def _allowed(self, hook: str, given: Any) -> Any:
        things = {name: thing for name, thing in by_name(given).items() if name in self.gives.get(KINDS[hook], ())}
        return things if isinstance(given, Mapping) else list(things.values()) or None

    def _stand_in(self, index: int, attribute: str, spec: Any, options: Any) -> Callable[..., Any]:
        def call(*values: Any) -> Any:
            return self._call(index, attribute, spec.name, dict(zip(spec.argnames, values, strict=True)))

        def give(*values: Any) -> Any:
            return self._allowed(spec.name, call(*values))

        def wrap(*values: Any) -> Generator[Any, Any, Any]:
            wrapper = call(*values)
            return (yield from wrapper) if wrapper else (yield)

        is_wrapper = options.get("wrapper") or options.get("hookwrapper")
        chosen = wrap if is_wrapper else give if spec.name in KINDS else call
        # pluggy passes the arguments that the wrapped function names, which here are all that the hook has.
        return hookimpl(**options | {"specname": spec.name})(functools.wraps(spec.function)(chosen))  # type: ignore[no-any-return]

    def register(self, manager: pluggy.PluginManager) -> None:
        stand_ins = {}
        for index, attribute, hook, options in self.verdict.hooks:
            if hook == "tinyflow_register":  # That hook is being called now, without us.
                self._call(index, attribute, hook, {"manager": manager, "settings": self.settings})
            else:
                spec = getattr(manager.hook, hook).spec
                stand_ins[f"{attribute}_{index}"] = self._stand_in(index, attribute, spec, options)
        manager.register(
            type("Plugin", (), {name: staticmethod(one) for name, one in stand_ins.items()}), self.source.key
        )


def find_plugins(sources: Sequence[Source], settings: Settings, afresh: bool = False) -> list[Plugin]:
    plugins = [Plugin(source, verdict, settings) for source, verdict in Trials(settings).verdicts(sources, afresh)]
    owners: dict[tuple[str, str], tuple[Plugin, str]] = {}
    for plugin in plugins:
        plugin.give_way(owners)
    return plugins


class Troubles:
    """Makes sure that a DAG which needs a faulty plugin is told which."""

    def __init__(self, plugins: Sequence[Plugin]) -> None:
        # A provider's plugin is mostly for Airflow's web server, and the provider works without it.
        self.plugins = [plugin for plugin in plugins if not plugin.source.module.startswith("airflow.providers.")]

    def lines(self) -> list[str]:
        return [f"Plugin {plugin.source}: {problem}" for plugin in self.plugins for problem in plugin.problems]

    @hookimpl
    def tinyflow_before_import(self) -> None:
        if self not in sys.meta_path and any(plugin.verdict.hangs for plugin in self.plugins):
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if any(plugin.verdict.hangs and plugin.source.module == name for plugin in self.plugins):
            raise ImportError(f"The plugin {name} would hang this import.", name=name)

    @hookimpl
    def tinyflow_import_failed(self, error: BaseException) -> None:
        if isinstance(error, ImportError | AttributeError) and (lines := self.lines()):
            error.add_note("\n".join([*lines, "If that is the cause, see more with: tinyflow plugins"]))


def register(sources: Sequence[Source], manager: pluggy.PluginManager, settings: Settings) -> None:
    plugins = find_plugins(sources, settings)
    for plugin in reversed(plugins):  # pluggy calls the last one first.
        plugin.register(manager)
    manager.register(troubles := Troubles(plugins))
    if events := {event for plugin in plugins for event in plugin.gives.get("listeners", ())}:
        manager.register(Listeners(events, settings))
    for line in troubles.lines() if not EngineClient.of_process else ():
        log.warning("%s", line)
