"""Registering the plugins that passed their trial. Each is imported only when one of its plugin hooks is called."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import pluggy

from tinyflow import EngineClient, Settings, format_error, hookimpl, log
from tinyflow_plugins.loader.importing import KINDS, by_name, load
from tinyflow_plugins.loader.listeners import Listeners
from tinyflow_plugins.loader.sources import Source
from tinyflow_plugins.loader.trial import Implementation, Trials, Verdict

# What these raise would stop a scheduler or fail every DAG, so it is only logged.
_ERRORS_ONLY_LOGGED = {*KINDS, "tinyflow_register", "tinyflow_run_ended", "tinyflow_watcher", "tinyflow_listeners"}
_UNIQUELY_NAMED = (*KINDS.values(), "connection types")
_IMPORTABLE = ("operators", "sensors", "connection hooks")  # These share one namespace, the module `tinyflow`.


class _Claim(NamedTuple):
    """The plugin that has a name, and the class that the name stands for, if it is one."""

    source: Source
    class_path: str


class Plugin:
    """A third-party plugin, known from its verdict until one of its hooks is called."""

    def __init__(self, source: Source, verdict: Verdict, settings: Settings) -> None:
        self.source = source
        self.verdict = verdict
        self.settings = settings
        self.gives = {kind: dict(names) for kind, names in verdict.gives.items()}
        self.problems = [f"It {verdict.error}."] if verdict.error else list(verdict.problems)
        self._parts: list[Any] | None = None
        self._loading = threading.RLock()

    def claim_names(self, claims: dict[tuple[str, str], _Claim]) -> None:
        """Add this plugin's names to `claims`, and give up each that an earlier plugin has for something else."""
        for kind in self.gives.keys() & _UNIQUELY_NAMED:
            namespace = "import" if kind in _IMPORTABLE else kind
            for name, class_path in list(self.gives[kind].items()):
                claim = claims.setdefault((namespace, name), _Claim(self.source, class_path))
                is_same_class = class_path != "" and class_path == claim.class_path
                if claim.source is not self.source and not is_same_class:
                    self.problems.append(f"Its {name} is not used, because {claim.source} has that name. Rename one.")
                    del self.gives[kind][name]

    def register(self, manager: pluggy.PluginManager) -> None:
        """Register a proxy for each of the plugin's hook implementations."""
        proxies = {}
        for implementation in self.verdict.hooks:
            if implementation.hook == "tinyflow_register":  # That hook is being called now, too late to join in.
                self._call(implementation, {"manager": manager, "settings": self.settings})
                continue
            spec = getattr(manager.hook, implementation.hook).spec
            name = f"{implementation.attribute}_{implementation.part}"
            proxies[name] = staticmethod(self._proxy(implementation, spec))
        manager.register(type("Plugin", (), proxies), self.source.key)

    def _proxy(self, implementation: Implementation, spec: Any) -> Callable[..., Any]:
        def call(*values: Any) -> Any:
            return self._call(implementation, dict(zip(spec.argnames, values, strict=True)))

        def call_and_filter(*values: Any) -> Any:
            return self._only_claimed(spec.name, call(*values))

        def wrap(*values: Any) -> Generator[Any, Any, Any]:
            wrapper = call(*values)
            if not wrapper:
                return (yield)
            return (yield from wrapper)

        proxy: Callable[..., Any]
        if implementation.is_wrapper:
            proxy = wrap
        elif spec.name in KINDS:
            proxy = call_and_filter
        else:
            proxy = call
        # pluggy passes the arguments that the wrapped function names, which here are all that the hook has.
        functools.update_wrapper(proxy, spec.function)
        mark = hookimpl(**{**implementation.options, "specname": spec.name})
        return mark(proxy)  # type: ignore[no-any-return]

    def _only_claimed(self, hook: str, given: Any) -> Any:
        """A hook's result, without the objects whose names this plugin has had to give up."""
        claimed = self.gives.get(KINDS[hook], {})
        objects = {name: value for name, value in by_name(given).items() if name in claimed}
        if isinstance(given, Mapping):
            return objects
        return list(objects.values()) if objects else None

    def _call(self, implementation: Implementation, arguments: dict[str, Any]) -> Any:
        from tinyflow_plugins.operators.python import determine_kwargs

        function = self._function(implementation)
        if not function:
            return None
        try:
            return function(**determine_kwargs(function, (), arguments))
        except Exception as error:
            if implementation.hook not in _ERRORS_ONLY_LOGGED:
                error.add_note(f"This came from {implementation.hook} in the plugin {self.source}.")
                raise
            log.warning("%s failed in the plugin %s:\n%s", implementation.hook, self.source, format_error(error))
            return None

    def _function(self, implementation: Implementation) -> Any:
        """The real function, or None if the plugin has failed, or is being imported and has not defined it yet."""
        with self._loading:
            if self._parts is None:
                module = sys.modules.get(self.source.module)
                if _is_being_imported(module):
                    return getattr(module, implementation.attribute, None)
                self._parts = []  # Its import may call plugin hooks, and so come back here.
                try:
                    self._parts = self._load()
                except BaseException:  # Such as a task's timeout, which is no fault of the plugin.
                    self._parts = None
                    raise
            if implementation.part >= len(self._parts):
                return None
            return getattr(self._parts[implementation.part], implementation.attribute, None)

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


def _is_being_imported(module: object) -> bool:
    spec = getattr(module, "__spec__", None)
    return getattr(spec, "_initializing", False)


def find_plugins(sources: Sequence[Source], settings: Settings, retry_failed: bool = False) -> list[Plugin]:
    """The plugins of these sources, after any trials that are due. Of two with the same name, the first keeps it."""
    plugins = []
    claims: dict[tuple[str, str], _Claim] = {}
    for source, verdict in Trials(settings).verdicts(sources, retry_failed):
        plugin = Plugin(source, verdict, settings)
        plugin.claim_names(claims)
        plugins.append(plugin)
    return plugins


class ProblemReporter:
    """Tells a DAG file whose import needs a faulty plugin which plugin that is."""

    def __init__(self, plugins: Sequence[Plugin]) -> None:
        # A provider's plugin is mostly for Airflow's web server, and the provider works without it.
        self.plugins = [plugin for plugin in plugins if not plugin.source.module.startswith("airflow.providers.")]
        self._hanging_modules = {plugin.source.module for plugin in self.plugins if plugin.verdict.hangs}

    def lines(self) -> list[str]:
        return [f"Plugin {plugin.source}: {problem}" for plugin in self.plugins for problem in plugin.problems]

    @hookimpl
    def tinyflow_before_import(self) -> None:
        if self._hanging_modules and self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        """As an import finder, refuse the modules that hung in their trial."""
        if name in self._hanging_modules:
            raise ImportError(f"The plugin {name} would hang this import.", name=name)

    @hookimpl
    def tinyflow_import_failed(self, error: BaseException) -> None:
        lines = self.lines()
        if lines and isinstance(error, ImportError | AttributeError):
            error.add_note("\n".join([*lines, "If that is the cause, see more with: tinyflow plugins"]))


def register(sources: Sequence[Source], manager: pluggy.PluginManager, settings: Settings) -> None:
    plugins = find_plugins(sources, settings)
    for plugin in reversed(plugins):  # pluggy calls the last one first.
        plugin.register(manager)
    reporter = ProblemReporter(plugins)
    manager.register(reporter)
    events = {event for plugin in plugins for event in plugin.gives.get("listeners", ())}
    if events:
        manager.register(Listeners(events, settings))
    if not EngineClient.of_process:  # The user's own process warns, and not each import and task again.
        for line in reporter.lines():
            log.warning("%s", line)
