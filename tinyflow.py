"""tinyflow: Airflow's DAGs with SQLite's footprint.

This module decides what runs, runs it and records it. Everything else is a plugin on the names in `__all__`.
It reads top to bottom, and each section builds on those above it:

    errors and states    what can go wrong, and where a task or run can be
    plugin hooks         what a plugin may add
    settings             the home, its files and its configuration
    timetables           when a DAG is due
    the DAG model        what authors write
    graphs               a DAG as plain data, and the rules that decide from it
    the store            the SQLite file, and the one door for each state change
    running a try        user code, wherever it runs
    child processes      the fork server, hosts and task processes
    executors            where a try runs
    discovery            from files to stored DAGs
    the scheduler        one loop, and one transaction for each turn of it
    the engine           the API that scripts, the CLI and the web UI call
    plugin loading       bundled names, and the command line's entry point
"""

from __future__ import annotations

import copy
import errno
import fcntl
import fnmatch
import functools
import gc
import hashlib
import heapq
import importlib
import importlib.machinery
import importlib.util
import inspect
import itertools
import json
import linecache
import logging
import math
import operator
import os
import re
import selectors
import signal
import socket
import sqlite3
import sys
import threading
import time
import traceback
import types
import weakref
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn, ParamSpec, Self, TypeVar

import peewee
import pluggy

if TYPE_CHECKING:
    import psutil

if __name__ == "__main__":
    import tinyflow  # So that plugins and DAG files share one copy of the classes.

    sys.exit(tinyflow.main())

__version__ = "0.1.0"

# fmt: off
__all__ = [  # noqa: RUF022 (in reading order)
    "Json", "T", "log", "TinyflowError", "AirflowException", "AirflowNotFoundException", "TaskNotFound",
    "DuplicateTaskIdFound", "DagRunAlreadyExists", "ParamValidationError", "StorageError", "RunFailed",
    "AirflowSkipException", "AirflowFailException", "AirflowSensorTimeout", "AirflowTaskTimeout",
    "AirflowTaskTerminated", "AirflowRescheduleException", "TaskDeferred", "TaskDeferralError", "TaskDeferralTimeout",
    "TaskState", "RunState", "FINISHED", "did_you_mean", "format_error", "hookimpl", "PluginHooks", "DEFAULTS",
    "find_home", "Settings", "current_settings", "from_timestamp", "to_pendulum", "to_zone", "to_aware",
    "DataInterval", "TimeRestriction", "DagRunInfo", "Ticks", "Cron", "Timetable", "OnceTimetable",
    "ContinuousTimetable", "TickTimetable", "CronDataIntervalTimetable", "DeltaDataIntervalTimetable",
    "TriggerTimetable", "MultipleCronTriggerTimetable", "CronTriggerTimetable", "DeltaTriggerTimetable",
    "EventsTimetable", "STATE_KEY", "NOTSET", "RETURN_KEY", "MAX_TASKS", "MAX_NESTING", "Dialect", "DIALECTS",
    "TriggerRule", "Param", "ParamsDict", "Lazy", "DagParam", "AssetCondition", "AssetAll", "AssetAny", "AssetRef",
    "Asset", "AssetAlias", "AssetOrTimeSchedule", "current_group", "Linkable", "Label", "Result", "XComArg",
    "Expansion", "TaskGroup", "BaseOperator", "reach", "PartialOperator", "MappedOperator", "templates_of", "Renderer",
    "DAG", "describe", "TaskSpec", "Graph", "Tally", "apply_trigger_rule", "asset_leaves", "Record", "BlobRecord",
    "FileRecord", "DagRecord", "RunRecord", "TaskRecord", "TryRecord", "XComRecord", "LogRecord", "CallbackRecord",
    "AssetEventRecord", "MissedRecord", "PoolRecord", "NoteRecord", "SecretRecord", "task_label", "Lock", "wake",
    "Store", "mask", "mask_text", "Redactor", "Spool", "LogPage", "TryLog", "Serializer", "Codec", "MappedResults",
    "EngineClient", "on_main_thread", "current_client", "mask_secret", "get_current_context", "Context", "TaskRunner", "holds_text",
    "is_local",
    "extend_module_path", "import_dags", "Channel", "LOG_FORMAT", "FORK_IS_SAFE", "start_fork_server", "fork_child",
    "ImportFindings", "file_signature",
    "dag_sources", "Loop", "cause_of_death", "processes_of", "signal_each", "Worker", "Executor", "LocalExecutor",
    "SequentialExecutor", "executor_name", "list_files", "Schedule", "TaskService", "Change", "Watcher", "ActiveRun", "Attempt",
    "Origin", "OriginKind", "DAG_FOLDER", "RunFacts", "TaskRequest", "Storage",
    "Scheduler", "Run", "Engine", "bundled_modules", "main",
]
# fmt: on

Json = Any
T = TypeVar("T")
_P = ParamSpec("_P")
log = logging.getLogger("tinyflow")


# ══ Errors and states ═════════════════════════════════════════════════════════════════════════════════════════════════
# What can go wrong, how a task signals its wishes, and where a task or run can be.


class TinyflowError(Exception):
    """The base of our errors. The message names the thing, what is wrong with it and the next step."""


class AirflowException(TinyflowError):
    """An error in a DAG or task. A task that raises it fails, and is retried if it has retries left."""


class AirflowNotFoundException(AirflowException):
    """The DAG, run, task, connection or XCom that was asked for does not exist."""


class TaskNotFound(AirflowNotFoundException):
    """The DAG has no such task."""


class DuplicateTaskIdFound(AirflowException):
    """Two tasks or groups of a DAG have the same id."""


class DagRunAlreadyExists(AirflowException):
    """The DAG already has a run with this id or logical date."""


class ParamValidationError(AirflowException, ValueError):
    """A param has no value, or one that its schema rejects."""


class StorageError(TinyflowError):
    """The database cannot be read or written."""


class RunFailed(TinyflowError):
    """A run that the caller waited for has failed. It is in `run`."""

    def __init__(self, run: Run) -> None:
        failed = [task.label for task in run.tasks() if task.state == TaskState.FAILED]
        cause = f"failed tasks: {', '.join(failed[:10])}" if failed else run.record.reason
        super().__init__(f"Run {run.run_id} of DAG {run.dag_id} failed ({cause}).")
        self.run = run

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of a traceback. The task's own has been shown."""
        return [f"RunFailed: {self}"]


def _for_callers(method: Callable[_P, T]) -> Callable[_P, T]:
    """Leave our frames out of the traceback of a run that failed or was interrupted."""

    @functools.wraps(method)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> T:
        try:
            return method(*args, **kwargs)
        except (RunFailed, KeyboardInterrupt) as error:
            error.__traceback__ = None
            raise

    return call


class AirflowSkipException(AirflowException):
    """Raise it to end the task as skipped."""


class AirflowFailException(AirflowException):
    """Raise it to fail the task without using its retries."""


class AirflowSensorTimeout(AirflowException):
    """A sensor gave up. It is not retried."""


class AirflowTaskTimeout(BaseException):
    """Raised inside a task that outlasts `execution_timeout`. `except Exception` does not catch it."""


class AirflowTaskTerminated(BaseException):
    """Raised inside a task that is told to stop."""


class AirflowRescheduleException(AirflowException):
    """Raise it to give up the task's slot and go on at `reschedule_date`, within the same try.

    With `keep_operator`, a try that runs in the caller's process goes on with the same operator object.
    """

    def __init__(
        self,
        reschedule_date: datetime,
        method_name: str = "execute",
        kwargs: Mapping[str, Any] | None = None,
        keep_operator: bool = False,
    ) -> None:
        super().__init__(f"Rescheduled for {reschedule_date}")
        self.reschedule_date, self.method_name, self.kwargs = reschedule_date, method_name, kwargs
        self.keep_operator = keep_operator


class TaskDeferred(BaseException):
    """Raised by `defer`: the task ends its process, and goes on in `method_name` once `trigger` fires."""

    def __init__(
        self,
        *,
        trigger: Any,
        method_name: str,
        kwargs: Mapping[str, Any] | None = None,
        timeout: timedelta | float | None = None,
    ) -> None:
        super().__init__()
        self.trigger, self.method_name, self.kwargs, self.timeout = trigger, method_name, kwargs, _duration(timeout)


class TaskDeferralError(AirflowException):
    """The trigger of a deferred task failed."""


class TaskDeferralTimeout(TaskDeferralError):
    """The trigger of a deferred task did not fire in time."""


class TaskState(StrEnum):
    """Where a task instance is. One that still waits for its upstream tasks has the state None."""

    SCHEDULED = "scheduled"  # May run, and waits for a slot.
    QUEUED = "queued"  # Has a slot, and waits for a process.
    RUNNING = "running"
    DEFERRED = "deferred"  # Waits for its trigger, without a slot.
    UP_FOR_RESCHEDULE = "up_for_reschedule"  # Between two pokes, without a slot.
    UP_FOR_RETRY = "up_for_retry"
    RESTARTING = "restarting"  # Cleared while it ran; waits for that process to end.
    SUCCESS = "success"
    FAILED = "failed"
    SKIPPED = "skipped"
    UPSTREAM_FAILED = "upstream_failed"
    REMOVED = "removed"  # No longer part of the DAG, or past the end of a mapping that shrank.


class RunState(StrEnum):
    """Where a run is."""

    QUEUED = "queued"  # Waits for a scheduler, for its DAG to be unpaused or for `max_active_runs`.
    RUNNING = "running"
    SUCCESS = "success"
    FAILED = "failed"


FINISHED = frozenset(map(TaskState, ("success", "failed", "skipped", "upstream_failed", "removed")))

# The steps forward that a task can take. Besides these, any task can be cleared or be given a finished state.
_MOVES: dict[str | None, Collection[str]] = {
    None: {"scheduled", "queued", "running"},
    "scheduled": {"queued", "running"},
    "queued": {"running", "scheduled", "up_for_retry"},
    "running": {"deferred", "up_for_reschedule", "up_for_retry", "restarting", "scheduled"},
    "deferred": {"scheduled"},
    "up_for_reschedule": {"scheduled"},
    "up_for_retry": {"scheduled"},
}

# Which of a task's callbacks follows each way that a try can end.
_CALLBACKS: dict[str | None, str] = {
    "success": "success",
    "failed": "failure",
    "up_for_retry": "retry",
    "skipped": "skipped",
}


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the nearest choice, or nothing."""
    import difflib

    return "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(word, list(choices), 1))


def format_error(error: BaseException) -> str:
    """A traceback without our own frames, so that the reader sees the user's code."""
    packages = [pluggy, *(sys.modules[name] for name in _BUNDLED if name in sys.modules)]
    ours = (__file__, "<frozen ", *(package.__path__[0] + os.sep for package in packages))
    pending = [summary := traceback.TracebackException.from_exception(error)]
    for part in pending:
        theirs = (frame for frame in part.stack if not frame.filename.startswith(ours))
        part.stack[:] = itertools.dropwhile(lambda frame: Path(frame.filename).parent.name == "asyncio", theirs)
        pending += filter(None, [part.__cause__, part.__context__, *(part.exceptions or ())])
    return "".join(summary.format()).replace(f"\n{__name__}.", "\n").removeprefix(f"{__name__}.")


# ══ Plugin hooks ══════════════════════════════════════════════════════════════════════════════════════════════════════
# What a plugin may add. The bundled plugins use these hooks and no others.

hookimpl = pluggy.HookimplMarker("tinyflow")
_hookspec = pluggy.HookspecMarker("tinyflow")


class PluginHooks:
    """Mark a function with `@tinyflow.hookimpl` and give it one of these names. It may leave arguments out."""

    @_hookspec
    def tinyflow_register(self, manager: pluggy.PluginManager, settings: Settings) -> None:
        """Register further plugins. Fires once for each `Settings`, after the bundled plugins are in."""

    @_hookspec
    def tinyflow_operators(self) -> Iterable[type] | None:
        """Operator classes. Each can then be imported from `tinyflow`."""

    @_hookspec
    def tinyflow_sensors(self) -> Iterable[type] | None:
        """Sensor classes. Each can then be imported from `tinyflow`."""

    @_hookspec
    def tinyflow_hooks(self) -> Iterable[type] | None:
        """Connection hook classes. Each can then be imported from `tinyflow`."""

    @_hookspec
    def tinyflow_task_decorators(self) -> Mapping[str, Callable[..., Any]] | None:
        """Decorators by name: `{"x": ...}` gives `@task.x`."""

    @_hookspec
    def tinyflow_macros(self) -> Mapping[str, Any] | None:
        """Values by name: `{"x": ...}` gives `{{ macros.x }}`."""

    @_hookspec
    def tinyflow_context(self, dialect: Dialect, dated: bool) -> Mapping[str, Callable[[TaskRunner], Any]] | None:
        """Context keys, each with a function that makes its value on first use. `dated`: the run has a logical date."""

    @_hookspec
    def tinyflow_serializers(self) -> Iterable[Serializer] | None:
        """Ways to store further types of value in XCom."""

    @_hookspec
    def tinyflow_executors(self) -> Mapping[str, Callable[[Scheduler], Executor]] | None:
        """Executors by lower-case name, without the word "executor"."""

    @_hookspec(firstresult=True)
    def tinyflow_why_queued(self, engine: Engine, node: TaskSpec) -> str | None:
        """Why a queued task has no worker yet, if its executor knows. It may fire in any process."""

    @_hookspec
    def tinyflow_commands(self) -> Iterable[Any] | None:
        """click commands and groups for the command line."""

    @_hookspec
    def tinyflow_listeners(self) -> Iterable[Any] | None:
        """Modules or objects with functions named as Airflow's listener events, such as `on_task_instance_failed`."""

    @_hookspec(firstresult=True)
    def tinyflow_variable(self, key: str) -> str | None:
        """The text of a Variable, or None to let the next plugin, and last the store, answer."""

    @_hookspec(firstresult=True)
    def tinyflow_connection(self, conn_id: str) -> Any:
        """A `Connection`, or None to let the next plugin, and last the store, answer."""

    @_hookspec
    def tinyflow_secrets(self, settings: Settings) -> Iterable[str] | None:
        """Text to mask in all output, whether or not a task asked for it."""

    @_hookspec
    def tinyflow_secrets_in(self, value: Json, settings: Settings) -> Iterable[str] | None:
        """The secrets that can be recognised inside a value, such as a run's conf, before it is stored."""

    @_hookspec(firstresult=True)
    def tinyflow_templates(self, dag: DAG | None) -> Any:
        """What renders a DAG's templates: an object with `environment` and `render(text, context, is_file)`."""

    @_hookspec
    def tinyflow_before_import(self, settings: Settings) -> None:
        """Prepare a process in which a DAG file is about to be imported."""

    @_hookspec
    def tinyflow_import_failed(self, error: Exception) -> None:
        """A DAG file's import has raised this. What is added with `error.add_note` is shown with it."""

    @_hookspec
    def tinyflow_preload(self, dag: DAG | None) -> Iterable[str] | None:
        """Modules to import before tries are forked, so that none pays for them. They must start no thread.

        `dag` is given if only that one will run, and then what it does not need can be left out.
        """

    @_hookspec
    def tinyflow_before_fork(self, dags: Sequence[DAG], settings: Settings) -> None:
        """Make once what every try of these DAGs needs: they will be forks of this process. Start no thread."""

    @_hookspec(firstresult=True)
    def tinyflow_watch_import(self) -> Callable[[], ImportFindings] | None:
        """A DAG is about to be imported. Give a function that says afterwards what it did. Bundled plugins only."""

    @_hookspec(firstresult=True)
    def tinyflow_import_libraries(self, names: Sequence[str], settings: Settings) -> str | None:
        """Import these for later forks, and name the first that is not safe to fork. Bundled plugins only."""

    @_hookspec
    def tinyflow_start_interpreter(self) -> None:
        """Prepare an interpreter that tries will run in or be forked from. Bundled plugins only."""

    @_hookspec
    def tinyflow_wind_up(self, is_last: bool, patience: float) -> None:
        """Complete what a try has left unfinished in its process, waiting up to `patience` seconds for threads.

        Unless `is_last`, its callbacks are yet to run.
        """

    @_hookspec
    def tinyflow_before_execute(self, task: BaseOperator, unrendered: BaseOperator, context: Context) -> None:
        """Fires in the try, once its templates are rendered. What it raises is the task's error."""

    @_hookspec(firstresult=True)
    def tinyflow_after_error(self, runner: TaskRunner, error: Exception) -> Mapping[str, Json] | None:
        """Changes to the outcome of a try that has raised and may be retried, such as `state` or `retry_delay`."""

    @_hookspec
    def tinyflow_callbacks(self, owner: BaseOperator | DAG, kind: str) -> Iterable[Callable[[Context], Any]] | None:
        """Further callbacks for a task or DAG. `kind` is "success", "failure", "retry" or "skipped"."""

    @_hookspec(firstresult=True)
    def tinyflow_capture(self, spool: Spool, output: int, show: Callable[[str], None] | None) -> Any:
        """A context manager that sends what a try in the caller's process prints to `output`, and masked to `show`."""

    @_hookspec(firstresult=True)
    def tinyflow_serve_triggers(self, orders: Channel, client: EngineClient) -> Any:
        """Run triggers until `orders` closes, reporting each end with `client.request("fired", ...)`."""

    @_hookspec
    def tinyflow_before_resume(self, dag: DAG, known: Iterable[DAG]) -> None:
        """Bring a DAG object up to today's code before a run of it is resumed. `known`: this process's DAGs."""

    @_hookspec
    def tinyflow_run_ended(self, engine: Engine, run: RunRecord) -> None:
        """Fires inside the transaction that ends a run, so that notes set here are committed with it. Be quick."""

    @_hookspec
    def tinyflow_watcher(self, engine: Engine, run: Run | None, scheduler: Scheduler) -> Watcher | None:
        """Something to tell of progress: of the `run` that the caller waits for, or of a scheduler if that is None."""


class _Plugins(pluggy.PluginManager):
    """Remembers which functions each hook calls. On a task's path, that is several times quicker than pluggy's loop."""

    def __init__(self) -> None:
        super().__init__("tinyflow")
        self.calls = functools.cache(self._find_calls)
        self.add_hookspecs(PluginHooks)

    def register(self, plugin: object, name: str | None = None) -> str | None:
        try:
            return super().register(plugin, name)
        finally:
            self.calls.cache_clear()

    def unregister(self, plugin: object = None, name: str | None = None) -> Any:
        try:
            return super().unregister(plugin, name)
        finally:
            self.calls.cache_clear()

    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        """Most names in our own modules are their imports, which pluggy would take some milliseconds to examine."""
        is_ours = type(plugin) is types.ModuleType and plugin.__name__.partition(".")[0] in _BUNDLED
        return None if is_ours and not name.startswith("tinyflow_") else super().parse_hookimpl_opts(plugin, name)

    def _find_calls(self, hook: str) -> list[tuple[Callable[..., Any], Sequence[str]]]:
        found = (caller := getattr(self.hook, hook)).get_hookimpls()
        if any(one.wrapper or one.hookwrapper for one in found):
            return [(functools.partial(_through_pluggy, caller), caller.spec.argnames)]
        return [(one.function, one.argnames) for one in reversed(found)]


def _through_pluggy(caller: Any, *values: Any) -> Any:
    """A hook that has wrappers, as one plugin's answer."""
    answer = caller(**dict(zip(caller.spec.argnames, values, strict=True)))
    return answer if caller.spec.opts.get("firstresult") else [one for part in answer for one in part]


# ══ Settings ══════════════════════════════════════════════════════════════════════════════════════════════════════════
# The home, the files in it, and its configuration.

DEFAULTS = {
    ("core", "dags_folder"): "dags",
    ("core", "plugins_folder"): "plugins",
    ("core", "executor"): "LocalExecutor",
    ("core", "parallelism"): "32",
    ("core", "max_active_tasks_per_dag"): "16",
    ("core", "max_active_runs_per_dag"): "16",
    ("core", "default_pool_task_slot_count"): "128",
    ("core", "default_timezone"): "UTC",
    ("core", "dag_discovery_safe_mode"): "True",
    ("core", "dagbag_import_timeout"): "30",
    ("core", "killed_task_cleanup_time"): "5",
    ("core", "callback_timeout"): "300",
    ("core", "max_map_length"): "1024",
    ("core", "max_mapped_instances"): "100000",
    ("core", "max_waiting_sensors"): "128",
    ("core", "max_xcom_bytes"): "100000000",
    ("core", "max_conf_bytes"): "1000000",
    ("core", "max_log_bytes"): "100000000",
    ("scheduler", "min_file_process_interval"): "600",
}
_SYNONYMS = {
    ("core", "max_active_tasks_per_dag"): ("core", "dag_concurrency"),
    ("core", "dag_discovery_safe_mode"): ("dag_processor", "dag_discovery_safe_mode"),
    ("scheduler", "min_file_process_interval"): ("dag_processor", "min_file_process_interval"),
}
# These describe an Airflow that may be running beside us, so we never read them from Airflow's configuration.
_NOT_FROM_AIRFLOW = re.compile(r"(database|celery|dask|webserver|api) .*|core (executor|sql_alchemy_conn|fernet_key)")
_BOOLEANS = dict.fromkeys(("true", "t", "1", "yes", "on"), True) | dict.fromkeys(
    ("false", "f", "0", "no", "off"), False
)


def find_home() -> Path:
    """`TINYFLOW_HOME`, else the nearest trusted folder with `dags/` or `tinyflow.db`, else `~/.tinyflow`."""

    def trusted(path: Path) -> bool:
        with suppress(OSError):
            status = path.stat()
            return status.st_uid == os.getuid() and not status.st_mode & 0o002
        return False

    if given := os.environ.get("TINYFLOW_HOME"):
        return Path(given)
    for folder in (here := Path.cwd(), *here.parents):
        if trusted(folder) and (trusted(folder / "tinyflow.db") or trusted(folder / "dags")):
            return folder
    return Path.home() / ".tinyflow"


class Settings:
    """Where one engine keeps its files, and how it is configured.

    `location` is a home or a database file. A file with a name of its own stands alone: the folder around it is no
    home, so no code or configuration is taken from there. `state` or `[core] state_folder` moves the database.
    """

    def __init__(self, location: str | os.PathLike[str] | None = None, state: str | None = None) -> None:
        path = Path(os.path.abspath(os.path.expanduser(location or find_home())))
        is_file = path.is_file() or (path.suffix in (".db", ".sqlite", ".sqlite3") and not path.is_dir())
        self.database = path if is_file else path / "tinyflow.db"
        self.home = self.database.parent
        self.standalone = self.database.name != "tinyflow.db"
        if not (state or self.standalone) and (folder := self.get("core", "state_folder")):
            state = str(self.home / os.path.expanduser(folder))
        self.arguments = [str(self.database), state or ""]  # From which a child process makes the same settings.
        self.database = Path(state, self.database.name) if state else self.database
        self.key_file = self.database.with_suffix(".key")
        self.run_folder = self.database.parent / (f".{self.database.name}.run" if self.standalone else ".run")

    @functools.cached_property
    def _files(self) -> dict[str, dict[tuple[str, str], str]]:
        names = () if self.standalone else ("tinyflow", "airflow")
        return {name: _read_config(path) for name in names if (path := self.home / f"{name}.cfg").is_file()}

    def lookup(self, section: str, key: str) -> tuple[str, str] | None:
        """The value that the user gave an option, and where they gave it."""
        raw = getattr(os.environ, "_data", None)  # A miss in `os.environ` itself raises twice, and misses are the rule.
        for _, _, variable in (places := _places_of(section, key)):
            if variable in os.environ if raw is None else os.fsencode(variable) in raw:
                return os.environ[variable], variable
        for owner, spelling, _ in places if self._files else ():
            if spelling in self._files.get(owner, ()):
                return self._files[owner][spelling], f"{owner}.cfg"
        return None

    def options(self) -> list[tuple[str, str]]:
        """Every option that has a default or that the user gave, as (section, key)."""
        given = [name.lower().split("__", 2) for name in os.environ if name.startswith(("TINYFLOW__", "AIRFLOW__"))]
        return sorted({*DEFAULTS, *itertools.chain(*self._files.values()), *((p[1], p[2]) for p in given if p[2:])})

    def _value(self, section: str, key: str, fallback: Any, parse: Callable[[str], Any], expected: str) -> Any:
        text, source = self.lookup(section, key) or ("", "")
        text = text.strip() or DEFAULTS.get((section, key), "")
        try:
            return parse(text) if text else fallback
        except (ValueError, KeyError):
            raise TinyflowError(f"[{section}] {key} is {text!r} in {source}. Set it to {expected}.") from None

    def get(self, section: str, key: str, fallback: Any = None) -> Any:
        return self._value(section, key, fallback, str, "text")

    def getint(self, section: str, key: str, fallback: Any = None) -> Any:
        return self._value(section, key, fallback, int, "a whole number")

    def getfloat(self, section: str, key: str, fallback: Any = None) -> Any:
        return self._value(section, key, fallback, float, "a number")

    def getboolean(self, section: str, key: str, fallback: Any = None) -> Any:
        return self._value(section, key, fallback, lambda text: _BOOLEANS[text.lower()], "True or False")

    def folder(self, key: str) -> Path | None:
        """The `dags_folder` or `plugins_folder`. A relative one is under the home."""
        return None if self.standalone else Path(self._folder(key))

    def _folder(self, key: str) -> str:
        return os.path.abspath(os.path.join(self.home, os.path.expandvars(os.path.expanduser(self.get("core", key)))))

    @property
    def module_path(self) -> list[str]:
        """Where the modules that DAG files import live, to be searched after site-packages."""
        folders = (self._folder("dags_folder"), self._folder("plugins_folder"), os.path.join(self.home, "config"))
        return [] if self.standalone else list(dict.fromkeys((*folders, str(self.home))))

    @functools.cached_property
    def bundled(self) -> _Plugins:
        """The manager before `plugins` adds the user's own. The fork server makes it once for all of its children."""
        return _bundled_plugins()

    @functools.cached_property
    def plugins(self) -> _Plugins:
        manager = self.bundled
        vars(self)["plugins"] = manager  # A plugin may ask for the others while it loads.
        self.call("tinyflow_register", manager=manager, settings=self)
        return manager

    def gather(self, hook: str, **arguments: Any) -> list[Any]:
        """All that the plugins give for a hook that returns a list."""
        found: list[Any] = []
        for function, names in self.plugins.calls(hook):
            found += function(*map(arguments.__getitem__, names)) or ()
        return found

    def call(self, hook: str, **arguments: Any) -> list[Any]:
        """What each plugin gives for a hook."""
        return [function(*map(arguments.__getitem__, names)) for function, names in self.plugins.calls(hook)]

    def first(self, hook: str, **arguments: Any) -> Any:
        """The first answer to a hook that is not None."""
        for function, names in self.plugins.calls(hook):
            if (answer := function(*map(arguments.__getitem__, names))) is not None:
                return answer
        return None

    def merge(self, hook: str, **arguments: Any) -> dict[str, Any]:
        """All that the plugins give for a hook that returns a mapping. On a clash the first registered wins."""
        return {name: value for part in getattr(self.plugins.hook, hook)(**arguments) for name, value in part.items()}

    @functools.cached_property
    def codec(self) -> Codec:
        return Codec(self)

    @functools.cached_property
    def context_makers(self) -> Callable[[Dialect, bool], dict[str, Callable[[TaskRunner], Any]]]:
        return functools.cache(lambda dialect, dated: self.merge("tinyflow_context", dialect=dialect, dated=dated))


@functools.lru_cache(1024)
def _places_of(section: str, key: str) -> list[tuple[str, tuple[str, str], str]]:
    """Where an option may be given, in order: whose configuration, its (section, key) there, and its variable."""
    option = (section.lower(), key.lower())
    spellings = [option, *([_SYNONYMS[option]] if option in _SYNONYMS else [])]
    owners = ("tinyflow",) if _NOT_FROM_AIRFLOW.fullmatch(" ".join(option)) else ("tinyflow", "airflow")
    return [(owner, one, "__".join((owner, *one)).replace(".", "_").upper()) for owner in owners for one in spellings]


def _read_config(path: Path) -> dict[tuple[str, str], str]:
    import configparser

    parser = configparser.ConfigParser(interpolation=None, strict=False, inline_comment_prefixes=("#",))
    try:
        parser.read_string(path.read_text("utf-8-sig"), str(path))
    except (configparser.Error, UnicodeError, OSError) as error:
        raise TinyflowError(f"Cannot read {path}: {error}. Save it as UTF-8 with [section] and key = value.") from None
    return {(name.strip().lower(), key): value for name in parser.sections() for key, value in parser.items(name)}


@functools.cache
def _shared_settings(home: Path) -> Settings:
    return Settings(home)


def current_settings() -> Settings:
    """The settings of the try or import in progress, or else those of the default home."""
    client = _client.get() or EngineClient.of_process
    return client.settings if client else _shared_settings(find_home().absolute())


# ══ Timetables ════════════════════════════════════════════════════════════════════════════════════════════════════════
# When a DAG is due: pure functions of the last run and `now`. Instants are compared in UTC only.

_MICROSECOND = timedelta(microseconds=1)
_PRESETS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@quarterly": "0 0 1 */3 *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def from_timestamp(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def to_pendulum(moment: datetime | float | None) -> Any:
    """The kind of datetime that DAG authors expect, in UTC."""
    import pendulum

    seconds = moment.timestamp() if isinstance(moment, datetime) else moment
    return None if seconds is None else pendulum.from_timestamp(seconds)


def to_zone(zone: str | int | tzinfo) -> tzinfo:
    """A time zone from its name, "system", or an offset in seconds."""
    if isinstance(zone, tzinfo):
        return zone
    if isinstance(zone, int):
        return timezone(timedelta(seconds=zone))
    if is_system := zone.lower() == "system":
        zone = (os.environ.get("TZ") or "/etc/localtime").lstrip(":")
        zone = os.path.realpath(zone).split("zoneinfo/")[-1] if zone.startswith("/") else zone
    if zone.lower() == "utc" or (zone == "/etc/localtime" and not os.path.exists(zone)):
        return UTC
    import zoneinfo

    try:
        if is_system and zone.startswith("/"):  # A copy of a zone's file, as containers have, does not tell its name.
            with open(zone, "rb") as file:
                return zoneinfo.ZoneInfo.from_file(file, "system")
        return zoneinfo.ZoneInfo(zone)
    except (KeyError, ValueError, OSError):
        raise AirflowException(f"Unknown time zone {zone!r}. Use a name such as 'Europe/Berlin'.") from None


def _zone_name(zone: str | int | tzinfo) -> str | int:
    """What `to_zone` needs to make this zone again, whether it came from zoneinfo, pendulum, pytz or dateutil."""
    zone = to_zone(zone)
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None) or getattr(zone, "_filename", None):
        return os.path.realpath(name).split("zoneinfo/")[-1] if name.startswith("/") else str(name)
    offset = zone.utcoffset(datetime.now()) or timedelta()
    return "system" if type(zone).__name__ == "tzlocal" else int(offset.total_seconds()) or "UTC"


_TYPED_DATE = r"""
    (?: (?P<year>\d{4}) (?P<dash>[-/.]) (?P<month>\d\d?) (?P=dash) (?P<day>\d\d?)
      | (?P<digits>[1-9]\d{7})
      | (?P<week>\d{4} -? W \d\d (?:-?\d)? )
      | (?P<words> \d\d? [\s-]+ [A-Z]{3,9} ,? [\s-]+ \d{4} | [A-Z]{3,9} \s+ \d\d? ,? \s+ \d{4} ) )
    (?: (?:[T_]|,?\s+)
        (?P<hour>\d\d|\d(?!\d))
        (?: (?P<colon>[:.]?) (?P<minute>\d\d) (?: (?P=colon) (?P<second>\d\d) (?:[.,](?P<fraction>\d+))? )? )?
        \s* (?P<half>AM|PM)? )?
    \s* (?: Z | UTC | GMT )? (?P<offset> [+-] \d\d (?: :? [0-5]\d ){0,2} )?
"""


def _parse_date(given: str) -> datetime:
    """A date as people type it, year first or with the month's name. `fromisoformat` misreads several of these."""
    text = given.strip().upper()
    parts = re.fullmatch(_TYPED_DATE, text, re.VERBOSE | re.ASCII)
    advice = "Write it as 2024-03-05 or 2024-03-05T06:07."
    if not parts:
        if re.match(r"\d\d?[-/.]\d\d?[-/.]\d", text):
            raise AirflowException(f"{given!r} does not say which is the day and which the month. {advice}")
        raise AirflowException(f"{given!r} is not a date. {advice}")
    try:
        hour, offset = int(parts["hour"] or 0), parts["offset"] or ""
        if parts["half"]:
            hour = datetime.strptime(f"{hour} {parts['half']}", "%I %p").hour
        if offset.startswith("-") and not parts["minute"]:
            raise ValueError(f"{offset} could be a time or a zone")
        if not offset and text.endswith(("Z", "UTC", "GMT")):
            offset = "Z"
        clock = f"{hour:02}:{parts['minute'] or '00'}:{parts['second'] or '00'}.{parts['fraction'] or 0}"
        return datetime.fromisoformat(f"{_iso_day(parts)}T{clock}{offset}")
    except ValueError as error:
        raise AirflowException(f"{given!r} is not a date: {error}. {advice}") from None


def _iso_day(parts: re.Match[str]) -> str:
    if parts["year"]:
        return f"{parts['year']}-{parts['month']:0>2}-{parts['day']:0>2}"
    if not parts["words"]:
        return datetime.fromisoformat(parts["digits"] or parts["week"]).date().isoformat()
    day, year = re.findall(r"\d+", parts["words"])
    (name,) = re.findall("[A-Z]+", parts["words"])
    months = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER".split()
    for number, month in enumerate(months, 1):
        if month.startswith(name):
            return f"{year}-{number:02}-{day:0>2}"
    raise ValueError(f"there is no month {name.title()}")


def to_aware(moment: datetime | str, zone: tzinfo | None = None) -> datetime:
    """A datetime with a zone. A naive one is read in `zone`, or else in the `default_timezone` setting."""
    if isinstance(moment, str):
        moment = _parse_date(moment)
    if not isinstance(moment, datetime):
        raise AirflowException(f"Expected a datetime such as datetime(2024, 3, 5), not {moment!r}.")
    if moment.tzinfo is not None:
        return moment
    return moment.replace(tzinfo=zone or to_zone(current_settings().get("core", "default_timezone")))


def _utc(moment: datetime | str) -> datetime:
    return from_timestamp(to_aware(moment).timestamp())


def _duration(value: timedelta | float | None) -> timedelta | None:
    if value is None or isinstance(value, timedelta):
        return value
    if not isinstance(value, int | float):
        raise AirflowException(f"Expected a timedelta or a number of seconds, not {value!r}.")
    return timedelta(seconds=value)


def _delta_to_json(delta: Any) -> Json:
    if isinstance(delta, timedelta):
        return delta.total_seconds()
    if isinstance(delta, int | float | dict):
        return delta
    fields = {name: value for name, value in vars(delta).items() if value is not None and name[0] != "_"}
    return fields | ({"weekday": [delta.weekday.weekday, delta.weekday.n]} if delta.weekday else {})


def _delta_from_json(data: Json) -> Any:
    if not isinstance(data, dict):
        return timedelta(seconds=data)
    from dateutil.relativedelta import relativedelta, weekday

    fields: dict[str, Any] = data | ({"weekday": weekday(*data["weekday"])} if "weekday" in data else {})
    return relativedelta(**fields)


class DataInterval(NamedTuple):
    start: datetime
    end: datetime

    @classmethod
    def exact(cls, at: datetime) -> DataInterval:
        return cls(at, at)


class TimeRestriction(NamedTuple):
    earliest: datetime | None
    latest: datetime | None
    catchup: bool


class DagRunInfo(NamedTuple):
    """One slot of a schedule."""

    run_after: datetime
    data_interval: DataInterval

    @classmethod
    def exact(cls, at: datetime) -> DagRunInfo:
        return cls(at, DataInterval(at, at))

    @classmethod
    def interval(cls, start: datetime, end: datetime) -> DagRunInfo:
        return cls(end, DataInterval(start, end))

    @property
    def logical_date(self) -> datetime:
        return self.data_interval.start


class Ticks:
    """A series of instants."""

    def after(self, moment: datetime) -> datetime:
        raise NotImplementedError

    def before(self, moment: datetime) -> datetime:
        raise NotImplementedError

    def ceiling(self, moment: datetime) -> datetime:
        return self.after(moment - _MICROSECOND)

    def floor(self, moment: datetime) -> datetime:
        return self.before(moment + _MICROSECOND)

    def latest(self, now: datetime, anchor: datetime | None) -> datetime:
        """The last tick that is not in the future, in the series that has a tick at `anchor`."""
        return self.floor(now)


class Cron(Ticks):
    """The ticks of cron expressions in a time zone. Each wall time fires once, unless the hour field is `*`."""

    def __init__(self, expressions: Iterable[str], zone: str | int | tzinfo) -> None:
        self.zone = to_zone(zone)
        self.expressions = [self._normalise(expression) for expression in expressions]

    @staticmethod
    def _normalise(given: str) -> str:
        # croniter reads the range "5-5" as "every".
        return re.sub(r"(?<![\w-])(\w+)-\1(/\d+)?(?![\w-])", r"\1", _PRESETS.get(given.strip().lower(), given))

    def check(self) -> None:
        for expression in self.expressions:
            try:
                if re.search(r"(^|[\s,])r($|[\s,(/])", expression, re.IGNORECASE):
                    raise ValueError("R picks another time at each import")
                self.walls(expression, datetime(2000, 1, 1)).get_next(datetime)
            except ValueError as error:
                advice = f"Give five fields, as in '30 2 * * 1-5', or one of @once, {', '.join(_PRESETS)}."
                raise AirflowException(f"Bad cron expression {expression!r}: {error}. {advice}") from None

    def walls(self, expression: str, start: datetime) -> Any:
        """A croniter over naive wall times. Given a zone, it would fire twice in a repeated hour."""
        from croniter import croniter

        return croniter(expression, start)

    def instants(self, expression: str, wall: datetime) -> list[datetime]:
        """When a wall time fires: clock changes make some happen twice and others never."""
        folds = [wall.replace(tzinfo=self.zone, fold=fold).astimezone(UTC) for fold in (0, 1)]
        hourly = expression.split()[1] == "*"
        return [instant for instant in folds if self._wall(instant) == wall] if hourly else [max(folds)]

    def _wall(self, moment: datetime) -> datetime:
        return moment.astimezone(self.zone).replace(tzinfo=None)

    def _shift(self, moment: datetime) -> timedelta:
        """How far the clocks change near a moment, which is how far wall order can differ from real order."""
        reach = timedelta(hours=3)
        return abs(self._wall(moment + reach) - self._wall(moment - reach) - 2 * reach)

    def _nearest(self, expression: str, moment: datetime, sign: int) -> datetime:
        start = self._wall(moment).replace(microsecond=0) - sign * (self._shift(moment) + timedelta(seconds=1))
        walls, found = self.walls(expression, start), []
        while True:
            wall = walls.get_next(datetime) if sign > 0 else walls.get_prev(datetime)
            found += [instant for instant in self.instants(expression, wall) if sign * (instant - moment) > timedelta()]
            found = [min(found) if sign > 0 else max(found)] if found else []
            if found and sign * (wall - self._wall(found[0])) >= self._shift(found[0]):
                return found[0]

    def after(self, moment: datetime) -> datetime:
        return _tick(self, _whole_seconds(moment), 1)

    def before(self, moment: datetime) -> datetime:
        return _tick(self, _whole_seconds(moment) + bool(moment.microsecond), -1)


def _whole_seconds(moment: datetime) -> int:
    return round(moment.timestamp() - moment.microsecond / 1e6)


@functools.lru_cache(1024)
def _tick(cron: Cron, second: int, sign: int) -> datetime:
    """Ticks fall on whole seconds, so the many DAGs that share a schedule ask the same few questions."""
    ticks = [cron._nearest(expression, from_timestamp(second), sign) for expression in cron.expressions]
    return min(ticks) if sign > 0 else max(ticks)


class _Every(Ticks):
    """Ticks a timedelta or relativedelta apart, from wherever they start."""

    def __init__(self, delta: Any) -> None:
        self.delta = _delta_from_json(_delta_to_json(delta))
        if self.after(moment := datetime(2000, 1, 31, tzinfo=UTC)) <= moment:
            raise AirflowException(f"A schedule must be a positive length of time, not {delta!r}.")

    def after(self, moment: datetime) -> datetime:
        return moment + self.delta  # type: ignore[no-any-return]

    def before(self, moment: datetime) -> datetime:
        return moment - self.delta  # type: ignore[no-any-return]

    def ceiling(self, moment: datetime) -> datetime:
        return moment

    floor = ceiling

    def latest(self, now: datetime, anchor: datetime | None) -> datetime:
        if anchor and isinstance(self.delta, timedelta):
            return now - (now - anchor) % self.delta
        while anchor and self.after(anchor) <= now:
            anchor = self.after(anchor)
        return anchor or now


class Timetable:
    """A schedule; this one has no slots. A custom one overrides `next_dagrun_info` and `infer_manual_data_interval`.

    The scheduler rebuilds a class that is `built_in` from its `arguments` and calls `plan`. Any other class is user
    code, which only the process that imports its DAG file calls.
    """

    summary = "None"
    description = ""
    built_in: ClassVar[bool] = True
    arguments: Mapping[str, Json] = types.MappingProxyType({})

    def __init_subclass__(cls, built_in: bool = False) -> None:
        cls.built_in = built_in

    def plan(self, last: DataInterval | None, limits: TimeRestriction, now: datetime) -> DagRunInfo | None:
        """The slot after the one that covered `last`, or None if the schedule has ended."""
        return None

    def next_dagrun_info(
        self, *, last_automated_data_interval: DataInterval | None, restriction: TimeRestriction
    ) -> DagRunInfo | None:
        last = last_automated_data_interval and DataInterval(*map(_utc, last_automated_data_interval))
        earliest, latest = (moment and _utc(moment) for moment in restriction[:2])
        slot = self.plan(last, TimeRestriction(earliest, latest, restriction.catchup), datetime.now(UTC))
        return slot and DagRunInfo(to_pendulum(slot.run_after), DataInterval(*map(to_pendulum, slot.data_interval)))

    def infer_manual_data_interval(self, *, run_after: datetime) -> DataInterval:
        return DataInterval.exact(run_after)

    def validate(self) -> None:
        """Raise if this cannot be a schedule."""


class OnceTimetable(Timetable, built_in=True):
    summary = "@once"

    def plan(self, last: DataInterval | None, limits: TimeRestriction, now: datetime) -> DagRunInfo | None:
        at = limits.earliest or now
        return None if last or (limits.latest and at > limits.latest) else DagRunInfo.exact(at)


class ContinuousTimetable(Timetable, built_in=True):
    summary = "@continuous"

    def plan(self, last: DataInterval | None, limits: TimeRestriction, now: datetime) -> DagRunInfo | None:
        start = last.end if last else limits.earliest or now - _MICROSECOND
        end = max(now, start + _MICROSECOND)
        return None if limits.latest and end > limits.latest else DagRunInfo.interval(start, end)


class TickTimetable(Timetable):
    """A schedule made of `ticks`."""

    ticks: Ticks

    def validate(self) -> None:
        if isinstance(self.ticks, Cron):
            self.ticks.check()


class _DataIntervalTimetable(TickTimetable):
    """Each run covers the time between two ticks, and starts at the second."""

    def plan(self, last: DataInterval | None, limits: TimeRestriction, now: datetime) -> DagRunInfo | None:
        starts = [self.ticks.ceiling(limits.earliest)] if limits.earliest else []
        if last:
            aligned = self.ticks.floor(last.end)
            starts.append(aligned if aligned > last.start else self.ticks.after(aligned))
        if not limits.catchup:
            starts.append(self._last_whole_interval(now, max(starts, default=None)))
        if not starts or (limits.latest and max(starts) > limits.latest):
            return None
        return DagRunInfo.interval(max(starts), self.ticks.after(max(starts)))

    def _last_whole_interval(self, now: datetime, anchor: datetime | None) -> datetime:
        return self.ticks.before(self.ticks.latest(now, anchor))

    def infer_manual_data_interval(self, *, run_after: datetime) -> DataInterval:
        end = self.ticks.floor(_utc(run_after))
        return DataInterval(self.ticks.before(end), end)


class CronDataIntervalTimetable(_DataIntervalTimetable, built_in=True):
    def __init__(self, cron: str, timezone: str | int | tzinfo) -> None:
        self.summary, self.arguments = cron, {"cron": cron, "timezone": _zone_name(timezone)}
        self.ticks = Cron([cron], self.arguments["timezone"])


class DeltaDataIntervalTimetable(_DataIntervalTimetable, built_in=True):
    ticks: _Every

    def __init__(self, delta: Any) -> None:
        self.ticks = _Every(delta)
        self.summary, self.arguments = str(self.ticks.delta), {"delta": _delta_to_json(delta)}

    def _last_whole_interval(self, now: datetime, anchor: datetime | None) -> datetime:
        # Airflow lines fixed lengths up with the epoch when it skips ahead.
        return super()._last_whole_interval(
            now, from_timestamp(0) if isinstance(self.ticks.delta, timedelta) else anchor
        )


class TriggerTimetable(TickTimetable):
    """Each run starts at a tick, and covers the `interval` before it."""

    def __init__(self, ticks: Ticks, interval: Any, run_immediately: bool | timedelta | float = True) -> None:
        self.ticks, self._interval = ticks, _delta_from_json(_delta_to_json(interval))
        self._run_immediately = _delta_to_json(run_immediately)
        self.arguments = {"interval": _delta_to_json(interval), "run_immediately": self._run_immediately}

    def plan(self, last: DataInterval | None, limits: TimeRestriction, now: datetime) -> DagRunInfo | None:
        ticks = [self.ticks.after(last.end)] if last else []
        ticks += [self.ticks.ceiling(limits.earliest)] if limits.earliest else []
        ticks = ticks or [self._first_tick(now)]
        at = max(ticks) if limits.catchup else max(*ticks, self.ticks.latest(now, last and last.end))
        return None if limits.latest and at > limits.latest else DagRunInfo.interval(at - self._interval, at)

    def _first_tick(self, now: datetime) -> datetime:
        """With no start date, the tick just past still runs if it was recent."""
        past = self.ticks.floor(now)
        coming, grace = self.ticks.after(past), self._run_immediately
        allowed = max((coming - past) / 10, timedelta(minutes=5)) if grace is False else timedelta(seconds=grace)
        return past if grace is True or now - past <= allowed else coming

    def infer_manual_data_interval(self, *, run_after: datetime) -> DataInterval:
        return DataInterval(run_after - self._interval, run_after)


class MultipleCronTriggerTimetable(TriggerTimetable, built_in=True):
    def __init__(
        self, *crons: str, timezone: str | int | tzinfo, interval: Any = 0, run_immediately: bool | timedelta = False
    ) -> None:
        if not crons:
            raise AirflowException(f"{type(self).__name__} needs at least one cron expression.")
        super().__init__(Cron(crons, zone := _zone_name(timezone)), interval, run_immediately)
        self.summary, self.arguments = ", ".join(crons), {**self.arguments, "*": crons, "timezone": zone}


class CronTriggerTimetable(MultipleCronTriggerTimetable, built_in=True):
    def __init__(
        self, cron: str, *, timezone: str | int | tzinfo, interval: Any = 0, run_immediately: bool | timedelta = False
    ) -> None:
        super().__init__(cron, timezone=timezone, interval=interval, run_immediately=run_immediately)


class DeltaTriggerTimetable(TriggerTimetable, built_in=True):
    def __init__(self, delta: Any, *, interval: Any = 0) -> None:
        super().__init__(every := _Every(delta), interval)
        self.summary = str(every.delta)
        self.arguments = {"delta": _delta_to_json(delta), "interval": _delta_to_json(interval)}


class EventsTimetable(Timetable, built_in=True):
    def __init__(
        self,
        event_dates: Iterable[datetime | str],
        restrict_to_events: bool = False,
        presorted: bool = False,
        description: str | None = None,
    ) -> None:
        self.event_dates, self.restrict_to_events = sorted(map(_utc, event_dates)), restrict_to_events
        self.summary = self.description = description or f"{len(self.event_dates)} events"
        self.arguments = {"event_dates": list(map(str, self.event_dates)), "restrict_to_events": restrict_to_events}

    def plan(self, last: DataInterval | None, limits: TimeRestriction, now: datetime) -> DagRunInfo | None:
        bounds = (limits.earliest, last and last.end + _MICROSECOND, None if limits.catchup else now)
        earliest = max(filter(None, bounds), default=None)
        at = next((event for event in self.event_dates if not earliest or event >= earliest), None)
        return None if not at or (limits.latest and at > limits.latest) else DagRunInfo.exact(at)

    def infer_manual_data_interval(self, *, run_after: datetime) -> DataInterval:
        if not (self.restrict_to_events and self.event_dates):
            return DataInterval.exact(run_after)
        return DataInterval.exact(max((at for at in self.event_dates if at <= run_after), default=self.event_dates[0]))


# ══ The DAG model ═════════════════════════════════════════════════════════════════════════════════════════════════════
# What authors write: DAGs, operators, groups, and the values that flow between tasks.


STATE_KEY = "task_state_store"  # The one XCom of a task that its next try still has.


class _NotSet:
    def __repr__(self) -> str:
        return "NOTSET"

    def __reduce__(self) -> str:
        return "NOTSET"


NOTSET: Any = _NotSet()
RETURN_KEY = "return_value"
MAX_TASKS = 200_000  # In one DAG.
MAX_NESTING = 100  # Of groups, and of the values in a conf.


class Dialect(NamedTuple):
    """How one generation of DAG files reads the same words."""

    name: str
    data_intervals: bool  # A cron or timedelta run starts at the end of its interval, not at a tick.
    catchup: bool
    schedule: timedelta | None  # When it is omitted.
    paused: bool  # A new DAG.
    legacy: bool  # Airflow 2's arguments, context keys and XCom rules.


DIALECTS = {
    "tinyflow": Dialect("tinyflow", data_intervals=True, catchup=True, schedule=None, paused=False, legacy=False),
    "airflow2": Dialect("airflow2", data_intervals=True, catchup=True, schedule=timedelta(1), paused=True, legacy=True),
    "airflow3": Dialect("airflow3", data_intervals=False, catchup=False, schedule=None, paused=True, legacy=False),
}


class TriggerRule(StrEnum):
    """Which states of the upstream tasks let a task run."""

    ALL_SUCCESS = "all_success"
    ALL_FAILED = "all_failed"
    ALL_DONE = "all_done"
    ALL_DONE_MIN_ONE_SUCCESS = "all_done_min_one_success"
    ALL_DONE_SETUP_SUCCESS = "all_done_setup_success"
    ALL_SKIPPED = "all_skipped"
    ONE_SUCCESS = "one_success"
    ONE_FAILED = "one_failed"
    ONE_DONE = "one_done"
    NONE_FAILED = "none_failed"
    NONE_FAILED_MIN_ONE_SUCCESS = "none_failed_min_one_success"
    NONE_SKIPPED = "none_skipped"
    ALWAYS = "always"
    NONE_FAILED_OR_SKIPPED = NONE_FAILED_MIN_ONE_SUCCESS
    DUMMY = ALWAYS

    @classmethod
    def _missing_(cls, value: object) -> TriggerRule:
        if (name := str(value).upper()) not in cls.__members__:
            raise AirflowException(f"Unknown trigger_rule {value!r}. Use one of: {', '.join(cls)}.")
        return cls[name]


class Param:
    """A parameter of a DAG or task. Its keywords are a JSON Schema."""

    def __init__(self, default: Any = NOTSET, description: str | None = None, **schema: Any) -> None:
        self.value, self.description, self.schema = default, description, schema.get("schema", schema)

    def resolve(self, value: Any = NOTSET, name: str = "") -> Any:
        """`value` or the default, once the schema has accepted it."""
        value = self.value if value is NOTSET else value
        if value is NOTSET:
            raise ParamValidationError(f"Param {name!r} has no value. Give it a default, or pass it in the run's conf.")
        if self.schema:
            import jsonschema

            try:
                jsonschema.validate(value, self.schema, format_checker=jsonschema.FormatChecker())
            except (jsonschema.ValidationError, jsonschema.SchemaError) as error:
                raise ParamValidationError(f"Invalid value for param {name!r}: {error.message}") from None
        return value

    def dump(self) -> dict[str, Any]:
        default = {} if self.value is NOTSET else {"default": self.value}
        return default | {"description": self.description, "schema": self.schema}


class ParamsDict(MutableMapping[str, Any]):
    """Params by name. Reading one gives its default."""

    def __init__(self, params: Mapping[str, Any] | None = None) -> None:
        self.params: dict[str, Param] = {}
        if params is not None:
            self.update(params.params if isinstance(params, ParamsDict) else params or {})

    def __getitem__(self, name: str) -> Any:
        return None if self.params[name].value is NOTSET else self.params[name].value

    def __setitem__(self, name: str, value: Any) -> None:
        self.params[name] = value if isinstance(value, Param) else Param(value)

    def __delitem__(self, name: str) -> None:
        del self.params[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.params)

    def __len__(self) -> int:
        return len(self.params)

    def get_param(self, name: str) -> Param:
        return self.params[name]

    def validate(self, conf: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The values for a run with this conf."""
        values = {name: param.resolve((conf or {}).get(name, NOTSET), name) for name, param in self.params.items()}
        return copy.deepcopy({**values, **(conf or {})})


class Lazy:
    """A value that is known only once its task runs. Rendering a template field resolves it."""

    def resolve(self, context: Context) -> Any:
        raise NotImplementedError

    def references(self) -> Iterable[XComArg]:
        """The results that it is made of."""
        return ()


class DagParam(Lazy):
    """The value that a param has in the run."""

    def __init__(self, name: str) -> None:
        self.name = name

    def resolve(self, context: Context) -> Any:
        return context["params"][self.name]


class AssetCondition:
    """Assets joined with `&` and `|`: a schedule that is met by updates."""

    def __init__(self, *parts: AssetCondition | Any) -> None:
        self.parts = [getattr(part, "condition", part) for part in parts]
        if wrong := [part for part in self.parts if not isinstance(part, AssetCondition)]:
            raise AirflowException(f"A schedule given as a list or with & and | takes assets, not {wrong[0]!r}.")

    def __and__(self, other: AssetCondition) -> AssetCondition:
        return AssetAll(self, other)

    def __or__(self, other: AssetCondition) -> AssetCondition:
        return AssetAny(self, other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.parts))})"

    def describe(self) -> dict[str, Json]:
        return {"any" if isinstance(self, AssetAny) else "all": [part.describe() for part in self.parts]}


class AssetAll(AssetCondition):
    pass


class AssetAny(AssetCondition):
    pass


def _without_password(uri: str) -> str:
    """An asset's uri is stored and shown, and a password is no part of what it stands for."""
    return re.sub(r"(://[^\s/:@]*):[^\s/]+@", r"\1:***@", uri) if "@" in uri else uri


def _without_secrets(uri: str) -> str:
    client = current_client()
    return Redactor(client.settings, {*client.secrets, *client.read_outside}).identifier(uri)


class AssetRef(AssetCondition):
    """An asset known by one `field`: its uri, its name or an alias."""

    def __init__(self, field: str, value: str) -> None:
        if not isinstance(value, str) or not value.strip():
            raise AirflowException(f"An asset needs a name or a uri, not {value!r}.")
        self.key = (field, _without_password(value))

    def describe(self) -> dict[str, Json]:
        return {self.key[0]: _without_secrets(self.key[1])}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AssetRef) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.key[1]!r})"


class Asset(AssetRef):
    """Data that tasks update and that DAGs can be scheduled on. Its uri identifies it."""

    def __init__(
        self, name: str = "", uri: str = "", *, group: str = "asset", extra: Json = None, access_control: Any = None
    ) -> None:
        self.name, self.uri, self.group, self.extra = name or uri, uri or name, group, dict(extra or {})
        super().__init__("uri", self.uri.rstrip("/") if isinstance(self.uri, str) else self.uri)

    @staticmethod
    def ref(*, name: str = "", uri: str = "") -> AssetRef:
        return AssetRef("name", name) if name else AssetRef("uri", uri.rstrip("/"))

    def describe(self) -> dict[str, Json]:
        return {"uri": _without_secrets(self.key[1]), "name": _without_secrets(_without_password(self.name))}

    def __fspath__(self) -> str:
        return self.uri


class AssetAlias(AssetRef):
    """Stands for whichever assets a task adds to it while it runs."""

    def __init__(self, name: str, *, group: str = "asset") -> None:
        super().__init__("alias", name)
        self.name, self.group = name, group


class AssetOrTimeSchedule(Timetable):
    """Runs at the timetable's slots, and whenever the assets are updated."""

    def __init__(self, *, timetable: Timetable, assets: Any = None, datasets: Any = None) -> None:
        self.timetable, self.assets = timetable, AssetAll(*_as_list(assets or datasets))


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


_ID = re.compile(r"[\w.-]{1,250}")


def _check_id(kind: str, value: str) -> str:
    if not isinstance(value, str) or not _ID.fullmatch(value):
        raise AirflowException(f"Bad {kind} {value!r}. Use up to 250 letters, digits, dashes, dots and underscores.")
    return value


# The `with` blocks that are open, innermost last; and the task that a mapped instance's operator is being built for.
_open_groups: ContextVar[tuple[TaskGroup, ...]] = ContextVar("open_groups", default=())
_unmapping: ContextVar[BaseOperator | None] = ContextVar("unmapping", default=None)


def current_group(dag: DAG | None = None) -> TaskGroup | None:
    """The group that a new task of `dag`, or of the DAG whose `with` block is open, belongs to."""
    group = next(reversed(_open_groups.get()), None)
    return dag.task_group if dag and (group is None or group.dag is not dag) else group


class Linkable:
    """Something that `>>` can join: edges arrive at its roots and leave from its leaves."""

    @property
    def roots(self) -> Sequence[BaseOperator]:
        raise NotImplementedError

    @property
    def leaves(self) -> Sequence[BaseOperator]:
        return self.roots

    def set_downstream(self, *others: Any, edge_modifier: Label | None = None) -> None:
        for other in _linkables(others):
            _join(self, other, edge_modifier)

    def set_upstream(self, *others: Any, edge_modifier: Label | None = None) -> None:
        for other in _linkables(others):
            _join(other, self, edge_modifier)

    def __rshift__(self, other: T) -> T:
        self.set_downstream(other)
        return other

    def __lshift__(self, other: T) -> T:
        self.set_upstream(other)
        return other

    def __rrshift__(self, other: Any) -> Self:
        self.set_upstream(other)
        return self

    def __rlshift__(self, other: Any) -> Self:
        self.set_downstream(other)
        return self


def _linkables(values: Iterable[Any]) -> Iterator[Linkable]:
    for value in values:
        if isinstance(value, Linkable):
            yield value
        elif type(value) is list or (isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)):
            yield from _linkables(value)
        else:
            hint = " Call a @task function to make its task." if callable(value) else ""
            raise AirflowException(f"Only tasks, groups and lists of them can be joined, not {value!r}.{hint}")


class Label(Linkable):
    """Names the edges that it stands in: `check >> Label("clean") >> save`."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.before: list[Linkable] = []
        self.after: list[Linkable] = []


def _join(up: Linkable, down: Linkable, label: Label | None = None) -> None:
    if isinstance(down, Label):
        down.before.append(up)
        for after in down.after:
            _join(up, after, down)
    elif isinstance(up, Label):
        up.after.append(down)
        for before in up.before:
            _join(before, down, up)
    else:
        for first, second in itertools.product(up.leaves, down.roots):
            dag = first.dag or second.dag
            if dag is None:
                raise AirflowException(f"{first} and {second} are in no DAG. Make them inside `with DAG(...):`.")
            first.dag = second.dag = dag
            first.downstream_task_ids.add(second.task_id)
            second.upstream_task_ids.add(first.task_id)
            if label:
                dag.edge_labels[first.task_id, second.task_id] = label.label


class _Tasks(Linkable):
    """One or more tasks. Used in `with`, its setups and teardowns surround the tasks made inside."""

    def as_setup(self) -> Self:
        for task in self.roots:
            task.is_setup = True
        return self

    def as_teardown(self, *, setups: Any = None, on_failure_fail_dagrun: bool | None = None) -> Self:
        for task in self.roots:
            task.is_teardown, task.trigger_rule = True, TriggerRule.ALL_DONE_SETUP_SUCCESS
            if on_failure_fail_dagrun is not None:
                task.on_failure_fail_dagrun = on_failure_fail_dagrun
            for setup in _as_list(setups):
                setup.as_setup() >> task
        return self

    def __enter__(self) -> Self:
        if not all(task.is_setup or task.is_teardown for task in self.roots):
            raise AirflowException(f"{self} is no setup or teardown, so it cannot be used in `with`.")
        self._tasks_before = len(self.roots[0].get_dag().task_dict)
        return self

    def __exit__(self, *error: object) -> None:
        self.add_task(list(self.roots[0].get_dag().task_dict.values())[self._tasks_before :])

    def add_task(self, tasks: Any) -> None:
        """Put tasks between these setups and teardowns."""
        inside = {task.task_id: task for one in _linkables([tasks]) for task in one.roots}
        near = [*self.roots, *(other for task in self.roots for other in task.upstream_list + task.downstream_list)]
        near = [task for task in near if task.task_id not in inside]
        for task in inside.values():
            if task.upstream_task_ids.isdisjoint(inside):
                task.set_upstream(other for other in near if other.is_setup)
            if task.downstream_task_ids.isdisjoint(inside):
                task.set_downstream(other for other in near if other.is_teardown)


class Result(_Tasks, Lazy):
    """What tasks return, or a sequence made from that. A task can be expanded over it."""

    @property
    def roots(self) -> Sequence[BaseOperator]:
        return [reference.operator for reference in self.references()]

    def size(self) -> Json:
        """How the scheduler can work out its length: see `_measure`."""
        raise NotImplementedError

    def element(self, context: Context, index: int) -> Any:
        raise NotImplementedError

    def length(self, context: Context) -> int:
        return _measure(self.size(), lambda task_id, key: context["ti"].xcom_element(task_id, key, None)[0]) or 0

    def resolve(self, context: Context) -> Any:
        return [self.element(context, index) for index in range(self.length(context))]

    def map(self, function: Callable[[Any], Any]) -> Result:
        if not callable(function) or hasattr(function, "expand"):
            raise AirflowException("map() takes a plain function. To run a task for each element, use expand().")
        return _Derived([self], self.size(), lambda context, index: function(self.element(context, index)))

    def zip(self, *others: Result, fillvalue: Any = NOTSET) -> Result:
        def element(context: Context, index: int) -> tuple[Any, ...]:
            return tuple(part.element(context, index) if index < part.length(context) else fillvalue for part in parts)

        parts = [self, *others]
        return _Derived(parts, ["min" if fillvalue is NOTSET else "max", *(part.size() for part in parts)], element)

    def concat(self, *others: Result) -> Result:
        def element(context: Context, index: int) -> Any:
            for part in parts:
                if index < (length := part.length(context)):
                    return part.element(context, index)
                index -= length
            raise IndexError(index)

        parts = [self, *others]
        return _Derived(parts, ["sum", *(part.size() for part in parts)], element)

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{self!r} has no value until the DAG runs, so it cannot be looped over. Use expand().")


class _Derived(Result):
    def __init__(self, parts: list[Result], size: Json, element: Callable[[Context, int], Any]) -> None:
        self._parts, self._size, self._element = parts, size, element

    def references(self) -> Iterable[XComArg]:
        return [reference for part in self._parts for reference in part.references()]

    def size(self) -> Json:
        return self._size

    def element(self, context: Context, index: int) -> Any:
        return self._element(context, index)


class XComArg(Result):
    """What a task returns, or pushes under `key`. Passing it to another task adds the edge between them."""

    def __init__(self, operator: BaseOperator, key: str = RETURN_KEY) -> None:
        self.operator, self.key = operator, key

    def __getitem__(self, key: str) -> XComArg:
        if not isinstance(key, str):
            raise AirflowException(f"A task's result is looked up by XCom key, not by {key!r}. Index it in a task.")
        return XComArg(self.operator, key)

    def __repr__(self) -> str:
        return f"XComArg({self.operator!r}, {self.key!r})"

    def __str__(self) -> str:
        return f"{{{{ task_instance.xcom_pull(task_ids={self.operator.task_id!r}, key={self.key!r}) }}}}"

    def references(self) -> Iterable[XComArg]:
        return (self,)

    def size(self) -> Json:
        return ["xcom", self.operator.task_id, self.key]

    def element(self, context: Context, index: int) -> Any:
        return context["ti"].xcom_element(self.operator.task_id, self.key, index)[1]

    def resolve(self, context: Context) -> Any:
        if (runner := getattr(context, "runner", None)) and (
            text := runner.inputs.get((self.operator.task_id, self.key))
        ):
            return runner.client.settings.codec.loads(text)
        return context["ti"].result_of(self.operator, self.key)


def _measure(size: Json, length_of: Callable[[str, str], int | None]) -> int | None:
    """The length that `size` describes: a number, ["xcom", task, key] or [function, *sizes]. None if one is missing."""
    if isinstance(size, int):
        return size
    if size[0] == "xcom":
        return length_of(size[1], size[2])
    parts: list[Any] = [_measure(part, length_of) for part in size[1:]]
    combine: dict[str, Callable[[list[int]], int]] = {"min": min, "max": max, "sum": sum, "product": math.prod}
    return None if None in parts else combine[size[0]](parts)


_PLAIN = frozenset((str, int, float, bool, type(None)))
_CONTAINERS = (dict, list, tuple, set)


def _references(values: Iterable[Any]) -> list[XComArg]:
    """The results anywhere inside these values of template fields."""
    found: list[XComArg] = []
    pending, seen = list(values), set()
    for value in pending:
        if type(value) in _PLAIN or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Lazy):
            found += value.references()
        elif isinstance(value, _CONTAINERS):
            pending += value.values() if isinstance(value, dict) else value
        elif hasattr(type(value), "template_fields"):
            pending += [getattr(value, name, None) for name in _template_fields(value)]
    return found


def _template_fields(owner: Any) -> Sequence[str]:
    # ("sql") is a common slip for ("sql",).
    return [owner.template_fields] if isinstance(owner.template_fields, str) else owner.template_fields


class Expansion(Lazy):
    """The arguments of `expand` (every combination of `named`) or of `expand_kwargs` (each of `rows`)."""

    def __init__(self, named: Mapping[str, Any] | None = None, rows: Any = NOTSET, fixed: Collection[str] = ()) -> None:
        self.named, self.rows, self.fixed = dict(named or {}), rows, set(fixed)  # No row may replace what is `fixed`.
        self.sources = list(self.named.values()) if rows is NOTSET else [rows]
        if not self.sources:
            raise TypeError("expand() needs at least one argument to expand over.")
        for source in self.sources:
            if isinstance(source, str | bytes) or not isinstance(source, Result | Sequence | Mapping):
                raise AirflowException(f"Cannot expand over {source!r}. Give a list, a dict or a task's result.")

    def references(self) -> Iterable[XComArg]:
        return _references(self.sources)

    def size(self) -> Json:
        return ["product", *(source.size() if isinstance(source, Result) else len(source) for source in self.sources)]

    def pick(self, context: Context, computed: set[int]) -> dict[str, Any]:
        """The arguments of this instance. The ids of those that came from a task are added to `computed`."""
        index, values = context["ti"].map_index, []
        for position, source in reversed(list(enumerate(self.sources))):
            if position:
                index, own = divmod(index, source.length(context) if isinstance(source, Result) else len(source))
            else:
                own = index
            if isinstance(source, Result):
                values.append(value := source.element(context, own))
                computed.update(map(id, [value, *(value.values() if isinstance(value, dict) else ())]))
            else:
                values.append(list(source.items())[own] if isinstance(source, Mapping) else source[own])
        if self.rows is NOTSET:
            return dict(zip(self.named, reversed(values), strict=True))
        row = values[0].resolve(context) if isinstance(values[0], Lazy) else values[0]
        if not isinstance(row, Mapping):
            raise AirflowException(f"expand_kwargs() needs a dict for each instance, but got {type(row).__name__}.")
        if twice := self.fixed.intersection(row):
            raise TypeError(
                f"expand_kwargs(): {min(twice)!r} is also given to partial(). To allow it, pass strict=False."
            )
        return dict(row)


class TaskGroup(Linkable):
    """Tasks that share a prefix and defaults, and can be joined as one. With an `expansion`, it is mapped."""

    def __init__(
        self,
        group_id: str | None,
        prefix_group_id: bool = True,
        parent_group: TaskGroup | None = None,
        dag: DAG | None = None,
        default_args: Mapping[str, Any] | None = None,
        tooltip: str = "",
        ui_color: str | None = None,
        ui_fgcolor: str | None = None,
        add_suffix_on_collision: bool = False,
        group_display_name: str = "",
        doc_md: str | None = None,
        expansion: Expansion | None = None,
    ) -> None:
        parent = None if group_id is None else parent_group or current_group(dag)
        if not (dag := parent.dag if parent else dag):
            raise AirflowException(f"Task group {group_id!r} is in no DAG. Make it inside `with DAG(...):`.")
        self.dag: DAG = dag
        self.parent_group, self.prefix_group_id, self.tooltip = parent, prefix_group_id, tooltip or doc_md or ""
        self.default_args: dict[str, Any] = {**(parent.default_args if parent else {}), **(default_args or {})}
        self.children: dict[str, BaseOperator | TaskGroup] = {}
        self.expansion = expansion
        self.depth: int = parent.depth + 1 if parent else 0
        if self.depth > MAX_NESTING:
            raise AirflowException(f"Group {group_id!r} is inside over {MAX_NESTING} others. Flatten them.")
        self.mapped_group: TaskGroup | None = self if expansion else parent and parent.mapped_group
        self.group_id, self.label = group_id, group_display_name or group_id
        if parent and group_id is not None:
            if expansion and parent.mapped_group:
                raise AirflowException(f"Group {group_id!r} is expanded inside an expanded group. Expand only one.")
            if "." in group_id:
                raise AirflowException(f"Bad group_id {group_id!r}: a dot separates the ids of nested groups.")
            # Airflow 2 also takes a group at the top of the DAG for a collision, and task ids depend on that.
            taken = dag.dialect.legacy and group_id in dag.task_group_dict
            name = parent.free_id(group_id, taken) if add_suffix_on_collision else group_id
            self.group_id = dag.claim_id(parent.child_id(_check_id("group_id", name)))
            dag.task_group_dict[self.group_id] = parent.children[self.group_id] = self

    def __repr__(self) -> str:
        return f"<TaskGroup: {self.group_id}>"

    def __enter__(self) -> Self:
        _open_groups.set((*_open_groups.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        _open_groups.set(_open_groups.get()[:-1])
        if self.expansion:
            self.set_upstream(self.expansion.references())

    def __iter__(self) -> Iterator[BaseOperator]:
        for child in self.children.values():
            yield from child if isinstance(child, TaskGroup) else [child]

    iter_tasks = __iter__

    def child_id(self, name: str) -> str:
        return f"{self.group_id}.{name}" if self.group_id and self.prefix_group_id else name

    def get_child_by_label(self, name: str) -> BaseOperator | TaskGroup:
        return self.children[self.child_id(name)]

    def free_id(self, name: str, taken: bool = False) -> str:
        """`name`, or if that is taken in this group, `name__N` with an N above all in use."""
        if not (taken or self.child_id(name) in self.dag.task_dict or self.child_id(name) in self.dag.task_group_dict):
            return name
        stem = re.sub(r"__\d+$", "", name)
        return f"{stem}__{self.dag.suffixes[self.child_id(stem)] + 1}"

    @property
    def roots(self) -> Sequence[BaseOperator]:
        inside = {task.task_id for task in self}
        return [task for task in self if task.upstream_task_ids.isdisjoint(inside)]

    @property
    def leaves(self) -> Sequence[BaseOperator]:
        # What follows a group waits for its work, not for its teardowns.
        work = {task.task_id for task in self if not task.is_teardown} or {task.task_id for task in self}
        ends = [task for task in self if task.task_id in work and task.downstream_task_ids.isdisjoint(work)]
        return [task for task in ends if not task.is_setup] or ends


def _with_defaults(init: Callable[..., None]) -> Callable[..., None]:
    """Wrap an operator's `__init__` so that `default_args` fill the arguments that it names."""
    parameters = list(inspect.signature(init).parameters.values())[1:]
    names = [one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]

    @functools.wraps(init)
    def construct(self: BaseOperator, *args: Any, **kwargs: Any) -> None:
        outermost = "_defaults" not in vars(self)
        if outermost:
            group = kwargs.get("task_group") or current_group(kwargs.get("dag"))
            inherited = source._defaults if (source := _unmapping.get()) else group.default_args if group else {}
            self._defaults = {**inherited, **own} if (own := kwargs.pop("default_args", None)) else inherited
        if self._defaults:
            kwargs = {name: self._defaults[name] for name in names[len(args) :] if name in self._defaults} | kwargs
        init(self, *args, **kwargs)
        if outermost and not _unmapping.get():
            self.link_results()

    construct.names = names  # type: ignore[attr-defined]
    return construct


class BaseOperator(_Tasks):
    """A kind of task. A subclass implements `execute`, and names the attributes to render in `template_fields`.

    The annotated attributes below are the arguments that every operator takes, with their defaults.
    """

    owner: str = "airflow"
    retries: int = 0
    retry_delay: timedelta = timedelta(minutes=5)
    retry_exponential_backoff: bool | float = False
    max_retry_delay: timedelta | None = None
    retry_policy: Any = None
    execution_timeout: timedelta | None = None
    sla: timedelta | None = None
    start_date: datetime | None = None
    end_date: datetime | None = None
    trigger_rule: str = TriggerRule.ALL_SUCCESS
    depends_on_past: bool = False
    wait_for_downstream: bool = False
    wait_for_past_depends_before_skipping: bool = False
    ignore_first_depends_on_past: bool = True
    priority_weight: int = 1
    weight_rule: Any = "downstream"
    pool: str = "default_pool"
    pool_slots: int = 1
    max_active_tis_per_dag: int | None = None
    max_active_tis_per_dagrun: int | None = None
    queue: str = "default"
    executor: str | None = None
    executor_config: Any = None
    resources: Any = None
    do_xcom_push: bool = True
    multiple_outputs: bool = False
    map_index_template: str | None = None
    inlets: Any = ()
    outlets: Any = ()
    email: str | Iterable[str] | None = None
    email_on_retry: bool = True
    email_on_failure: bool = True
    on_execute_callback: Any = None
    on_success_callback: Any = None
    on_failure_callback: Any = None
    on_retry_callback: Any = None
    on_skipped_callback: Any = None
    task_display_name: str | None = None
    doc: str | None = None
    doc_md: str | None = None
    doc_json: str | None = None
    doc_yaml: str | None = None
    doc_rst: str | None = None
    logger_name: str | None = None
    allow_nested_operators: bool = True
    ARGUMENTS = frozenset(__annotations__)

    template_fields: Sequence[str] = ()
    template_ext: Sequence[str] = ()
    template_fields_renderers: Mapping[str, str] = types.MappingProxyType({})
    is_setup = is_teardown = on_failure_fail_dagrun = False
    does_nothing = False  # If true, the scheduler marks it a success without starting a try.
    expansion: Expansion | None = None
    _defaults: Mapping[str, Any]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not hasattr(cls.__init__, "names") or "__init__" in vars(cls):
            cls.__init__ = _with_defaults(cls.__init__)  # type: ignore[method-assign]

    @_with_defaults
    def __init__(
        self,
        task_id: str,
        *,
        dag: DAG | None = None,
        task_group: TaskGroup | None = None,
        params: Mapping[str, Any] | None = None,
        pre_execute: Callable[[Context], Any] | None = None,
        post_execute: Callable[[Context, Any], Any] | None = None,
        task_concurrency: int | None = None,
        run_as_user: str | None = None,
        default_args: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        inherited = {name: value for name, value in self._defaults.items() if name in self.ARGUMENTS}
        options = {"max_active_tis_per_dag": task_concurrency} | inherited | options
        if unknown := options.keys() - self.ARGUMENTS:
            name, owner = min(unknown), f"{type(self).__name__} {task_id!r}"
            raise TypeError(f"{owner} has no argument {name!r}.{did_you_mean(name, self.argument_names())}")
        if run_as_user and run_as_user != importlib.import_module("getpass").getuser():
            raise AirflowException(f"Task {task_id!r}: run_as_user is not supported. Use sudo in its command.")
        vars(self).update({name: value for name, value in options.items() if value is not None})
        self._normalise(task_id)
        self.params = ParamsDict(self._defaults.get("params"))
        if params:
            self.params.update(ParamsDict(params).params)
        self._pre_execute_hook, self._post_execute_hook = pre_execute, post_execute
        self.task_id = _check_id("task_id", task_id)
        self._dag: DAG | None = None
        self.task_group: TaskGroup | None = None
        self.upstream_task_ids: set[str] = set()
        self.downstream_task_ids: set[str] = set()
        if source := _unmapping.get():
            vars(self).update({name: value for name, value in vars(source).items() if name in _PLACE_IN_DAG})
        elif group := task_group or current_group(dag):
            self.task_id = group.child_id(task_id)
            group.dag.add_task(self, group)

    def _normalise(self, task_id: str) -> None:
        given = vars(self)
        for name in given.keys() & _NORMAL_FORMS:
            try:
                given[name] = _NORMAL_FORMS[name](given[name])
            except (AirflowException, ValueError, TypeError) as error:
                raise AirflowException(f"Bad {name} for task {task_id!r}: {error}") from None
        if self.wait_for_downstream:
            self.depends_on_past = True

    @classmethod
    def argument_names(cls) -> set[str]:
        own = (getattr(vars(base).get("__init__"), "names", ()) for base in cls.__mro__)
        return {*cls.ARGUMENTS, *itertools.chain(*own)}

    def __repr__(self) -> str:
        return f"<Task({self.task_type}): {getattr(self, 'task_id', '?')}>"

    @property
    def task_type(self) -> str:
        return type(self).__name__

    @property
    def operator_name(self) -> str:
        return getattr(self, "custom_operator_name", None) or self.task_type

    @property
    def label(self) -> str:
        prefix = self.task_group.child_id("") if self.task_group else ""
        return self.task_display_name or self.task_id.removeprefix(prefix)

    @property
    def log(self) -> logging.Logger:
        return logging.getLogger(f"airflow.task.operators.{self.logger_name or self.task_type}")

    @property
    def dag(self) -> DAG | None:
        return self._dag

    @dag.setter
    def dag(self, dag: DAG) -> None:
        if dag is not self._dag:
            dag.add_task(self)

    def get_dag(self) -> DAG:
        if self._dag is None:
            raise AirflowException(f"{self} is in no DAG. Make it inside `with DAG(...):`, or pass dag=.")
        return self._dag

    def has_dag(self) -> bool:
        return self._dag is not None

    @property
    def dag_id(self) -> str:
        return self._dag.dag_id if self._dag else f"adhoc_{self.owner}"

    @property
    def roots(self) -> Sequence[BaseOperator]:
        return (self,)

    @property
    def output(self) -> XComArg:
        return XComArg(self)

    @property
    def mapped_group(self) -> TaskGroup | None:
        return self.task_group and self.task_group.mapped_group

    @property
    def upstream_list(self) -> list[BaseOperator]:
        return self.get_direct_relatives(upstream=True)

    @property
    def downstream_list(self) -> list[BaseOperator]:
        return self.get_direct_relatives()

    def get_direct_relative_ids(self, upstream: bool = False) -> set[str]:
        return self.upstream_task_ids if upstream else self.downstream_task_ids

    def get_direct_relatives(self, upstream: bool = False) -> list[BaseOperator]:
        return [self.get_dag().task_dict[task_id] for task_id in sorted(self.get_direct_relative_ids(upstream))]

    def get_flat_relative_ids(self, *, upstream: bool = False) -> set[str]:
        tasks = self.get_dag().task_dict
        return reach([self.task_id], lambda task_id: tasks[task_id].get_direct_relative_ids(upstream))

    def get_flat_relatives(self, upstream: bool = False) -> list[BaseOperator]:
        return [self.get_dag().task_dict[task_id] for task_id in sorted(self.get_flat_relative_ids(upstream=upstream))]

    def references(self) -> list[XComArg]:
        """The results that this task's template fields hold."""
        return _references([getattr(self, name, None) for name in _template_fields(self)])

    def link_results(self) -> list[XComArg]:
        """Put the tasks whose results it uses upstream of it, and give the results in its template fields."""
        for reference in [*(own := self.references()), *(self.expansion.references() if self.expansion else ())]:
            if reference.operator.task_id not in self.upstream_task_ids:
                _join(reference.operator, self)
        return own

    def __copy__(self) -> Self:
        vars(twin := object.__new__(type(self))).update(vars(self))
        return twin

    @classmethod
    def partial(cls, **kwargs: Any) -> PartialOperator:
        return PartialOperator(cls, kwargs)

    @classmethod
    def mapped_arguments(cls, partial: dict[str, Any], picked: dict[str, Any]) -> dict[str, Any]:
        """The constructor's arguments for one mapped instance."""
        return partial | picked

    def callbacks(self, kind: str) -> list[Callable[[Context], Any]]:
        return _callbacks(self, kind, current_settings())

    def pre_execute(self, context: Context) -> None:
        """Called before `execute`."""

    def execute(self, context: Context) -> Any:
        raise NotImplementedError(f"{self.task_type} has no execute(context) method.")

    def post_execute(self, context: Context, result: Any = None) -> None:
        """Called after `execute`, with what it returned."""

    def on_kill(self) -> None:
        """Called when the task is stopped or times out: end whatever it started elsewhere."""

    def defer(self, *, trigger: Any, method_name: str, kwargs: Any = None, timeout: Any = None) -> NoReturn:
        raise TaskDeferred(trigger=trigger, method_name=method_name, kwargs=kwargs, timeout=timeout)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any], context: Context) -> Any:
        """Go on after a deferral. The method "__fail__" means that the trigger failed or timed out."""
        if next_method == "__fail__":
            raise (TaskDeferralTimeout if next_kwargs.get("timed_out") else TaskDeferralError)(next_kwargs["error"])
        return getattr(self, next_method)(context, **next_kwargs)

    @staticmethod
    def xcom_push(context: Context, key: str, value: Any) -> None:
        context["ti"].xcom_push(key, value)

    @staticmethod
    def xcom_pull(
        context: Context, task_ids: Any = None, dag_id: Any = None, key: Any = RETURN_KEY, **more: Any
    ) -> Any:
        return context["ti"].xcom_pull(task_ids, dag_id, key, **more)

    def get_template_env(self, dag: DAG | None = None) -> Any:
        return templates_of(dag or self._dag).environment

    def render_template(self, content: Any, context: Any, jinja_env: Any = None, seen_oids: Any = None) -> Any:
        return Renderer(self._dag, self.template_ext, context, seen_oids).render(content)

    def render_template_fields(self, context: Any, jinja_env: Any = None) -> None:
        computed = context.runner.computed if getattr(context, "runner", None) else None
        self._do_render_template_fields(self, _template_fields(self), context, jinja_env, computed)

    # Providers call and override these two. Kubernetes, for one, names the fields of its library's objects this way.
    def _do_render_template_fields(
        self, parent: Any, template_fields: Any, context: Any, jinja_env: Any, seen_oids: Any
    ) -> None:
        Renderer(self._dag, self.template_ext, context, seen_oids, self).render_fields(parent, template_fields)

    def _render_nested_template_fields(self, content: Any, context: Any, jinja_env: Any, seen_oids: Any) -> None:
        pass


_PLACE_IN_DAG = {"task_id", "_dag", "task_group", "upstream_task_ids", "downstream_task_ids", "is_setup", "is_teardown"}


def _check_text(value: Any) -> str:
    if not (isinstance(value, str) and value.isprintable()):
        raise AirflowException(f"Expected a name, not {value!r}.")
    return value


def _at_least_one(value: Any) -> int:
    if int(value) < 1:
        raise ValueError("it must be at least 1.")
    return int(value)


_NORMAL_FORMS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("retry_delay", "max_retry_delay", "execution_timeout", "sla"), _duration),
    **dict.fromkeys(("retries", "priority_weight"), lambda value: min(max(int(value), -(2**31)), 2**31)),
    **dict.fromkeys(("pool_slots", "max_active_tis_per_dag", "max_active_tis_per_dagrun"), _at_least_one),
    **dict.fromkeys(("inlets", "outlets"), lambda value: [getattr(one, "asset", one) for one in _as_list(value)]),
    **dict.fromkeys(("pool", "queue"), _check_text),
    "retry_exponential_backoff": lambda value: value if isinstance(value, bool) else min(max(float(value), 0), 1000),
    "trigger_rule": TriggerRule,
}


def reach(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """All that is one or more steps away from `starts`."""
    found: set[T] = set()
    pending = list(starts)
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found


def _callbacks(owner: BaseOperator | DAG, kind: str, settings: Settings) -> list[Callable[[Context], Any]]:
    added = settings.gather("tinyflow_callbacks", owner=owner, kind=kind)
    return added if (own := getattr(owner, f"on_{kind}_callback", None)) is None else _as_list(own) + added


class PartialOperator(NamedTuple):
    """An operator's fixed arguments, waiting for those to expand over."""

    operator_class: type[BaseOperator]
    kwargs: dict[str, Any]

    def expand(self, **named: Any) -> MappedOperator:
        known = self.operator_class.argument_names() - BaseOperator.argument_names() | {"params"}
        for name in named:
            if name not in known or name in self.kwargs:
                problem = (
                    "is also given to partial()" if name in self.kwargs else "is not an argument that can be mapped"
                )
                raise TypeError(f"{self.operator_class.__name__}.expand(): {name!r} {problem}.")
        return MappedOperator(self.operator_class, Expansion(named), **self.kwargs)

    def expand_kwargs(self, rows: Any, *, strict: bool = True) -> MappedOperator:
        return MappedOperator(
            self.operator_class, Expansion(rows=rows, fixed=self.kwargs if strict else ()), **self.kwargs
        )


class MappedOperator(BaseOperator):
    """A task with one instance for each element of its `expansion`. The real operator is built in each try."""

    expansion: Expansion

    def __init__(self, operator_class: type[BaseOperator], expansion: Expansion, **kwargs: Any) -> None:
        self.operator_class, self.expansion = operator_class, expansion
        self.partial_kwargs = {name: value for name, value in kwargs.items() if name not in ("dag", "task_group")}
        own = operator_class.argument_names() - BaseOperator.argument_names()
        super().__init__(**{name: value for name, value in kwargs.items() if name not in own})
        if self.mapped_group:
            raise AirflowException(f"Task {self.task_id!r} is expanded inside an expanded group. Expand only one.")

    @property
    def task_type(self) -> str:
        return self.operator_class.__name__

    @property
    def operator_name(self) -> str:
        return getattr(self.operator_class, "custom_operator_name", None) or self.task_type

    def references(self) -> list[XComArg]:
        return _references(self.partial_kwargs.values())

    def unmap(self, picked: dict[str, Any]) -> BaseOperator:
        common = {name: value for name, value in vars(self).items() if name in self.ARGUMENTS}
        token = _unmapping.set(self)
        try:
            return self.operator_class(**self.operator_class.mapped_arguments(self.partial_kwargs | common, picked))
        finally:
            _unmapping.reset(token)


def templates_of(dag: DAG | None) -> Any:
    """What renders the templates of a DAG."""
    if dag is None or dag not in _templates:
        templates = current_settings().plugins.hook.tinyflow_templates(dag=dag)
        return templates if dag is None else _templates.setdefault(dag, templates)
    return _templates[dag]


_templates: weakref.WeakKeyDictionary[DAG, Any] = weakref.WeakKeyDictionary()


class Renderer:
    """Renders the text and resolves the results inside a value, into a copy. Objects in `done` are left alone."""

    def __init__(self, dag: DAG | None, extensions: Sequence[str], context: Any, done: Any, task: Any = None) -> None:
        self.dag, self.context, self.done = dag, context, set(done or ())
        nested = getattr(type(task), "_render_nested_template_fields", BaseOperator._render_nested_template_fields)
        self._nested = nested is not BaseOperator._render_nested_template_fields and functools.partial(nested, task)
        self.extensions = (extensions,) if isinstance(extensions, str) else tuple(extensions)

    def render(self, value: Any) -> Any:
        if value is None or type(value) is int or id(value) in self.done:
            return value
        if type(value) is dict and not value:
            return {}
        if isinstance(value, str):
            return templates_of(self.dag).render(value, self.context, value.endswith(self.extensions))
        if isinstance(value, Lazy):
            return value.resolve(self.context)
        if isinstance(value, _CONTAINERS):
            return self._render_items(value)
        if hasattr(value, "template_fields") and not isinstance(value, type | BaseOperator):
            self.done.add(id(value))
            self.render_fields(rendered := copy.copy(value))
            self.done.remove(id(value))
            return rendered
        if self._nested and hasattr(value, "__dict__"):
            self._nested(value := copy.copy(value), self.context, None, set(self.done))
        return value

    def _render_items(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self.render, value))
        items = list(map(self.render, value.values() if isinstance(value, dict) else value))
        if type(value) is dict:
            return dict(zip(value, items, strict=True))
        if isinstance(value, dict):
            rendered = copy.copy(value)  # Keeps its class, such as defaultdict.
            dict.update(rendered, zip(value, items, strict=True))
            return rendered
        if hasattr(value, "_make"):
            return value._make(items)
        return items if isinstance(value, list) else set(items) if isinstance(value, set) else tuple(items)

    def render_fields(self, owner: Any, names: Iterable[str] | None = None) -> None:
        for name in _template_fields(owner) if names is None else names:
            value = getattr(owner, name)
            if (rendered := self.render(value)) is not value:
                setattr(owner, name, rendered)


class DAG:
    """Tasks, the order in which they run, and a schedule.

    The annotated attributes below are its further arguments, with their defaults.
    """

    end_date: datetime | None = None
    max_active_tasks: int = 16
    max_active_runs: int = 16
    max_consecutive_failed_dag_runs: int = 0
    dagrun_timeout: timedelta | None = None
    fail_fast: bool = False
    missed_runs: str | None = None  # Which slots to run after downtime: "all", "latest" or "none". Overrides `catchup`.
    is_paused_upon_creation: bool | None = None
    on_success_callback: Any = None
    on_failure_callback: Any = None
    sla_miss_callback: Any = None
    template_searchpath: Any = None
    template_undefined: Any = None
    user_defined_macros: Mapping[str, Any] | None = None
    user_defined_filters: Mapping[str, Any] | None = None
    jinja_environment_kwargs: Mapping[str, Any] | None = None
    render_template_as_native_obj: bool = False
    allow_shell_in_conf: bool = False
    auto_register: bool = True
    tags: Collection[str] = ()
    doc_md: str | None = None
    dag_display_name: str | None = None
    owner_links: Mapping[str, str] | None = None
    # These shape Airflow's own web server and storage, and change nothing here.
    access_control: Any = None
    default_view: str | None = None
    orientation: str | None = None
    full_filepath: str | None = None
    disable_bundle_versioning: bool = False
    rerun_with_latest_version: bool | None = None
    ARGUMENTS = frozenset(__annotations__)

    dialect = DIALECTS["tinyflow"]

    def __init__(
        self,
        dag_id: str,
        description: str | None = None,
        *,
        schedule: Any = NOTSET,
        start_date: datetime | str | None = None,
        catchup: bool | None = None,
        default_args: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        settings = current_settings()
        self.dag_id, self.description = _check_id("dag_id", dag_id), description
        if unknown := options.keys() - self.ARGUMENTS:
            known = [*self.ARGUMENTS, *inspect.signature(DAG).parameters]
            raise TypeError(f"DAG {dag_id!r} has no argument {min(unknown)!r}.{did_you_mean(min(unknown), known)}")
        vars(self).update({name: value for name, value in options.items() if value is not None})
        self.task_dict: dict[str, BaseOperator] = {}
        self.task_group_dict: dict[str, TaskGroup] = {}
        self.edge_labels: dict[tuple[str, str], str] = {}
        self.suffixes: Counter[str] = Counter()
        self.task_group = TaskGroup(None, dag=self, default_args=default_args)
        self.params = ParamsDict({**self.default_args.pop("params", {}), **ParamsDict(params).params})
        self.max_consecutive_failed_dag_runs = int(self.max_consecutive_failed_dag_runs)
        self.dagrun_timeout, self.tags = _duration(self.dagrun_timeout), _as_list(self.tags)
        if self.missed_runs not in (None, "all", "latest", "none"):
            raise AirflowException(f"missed_runs is {self.missed_runs!r}. Use 'all', 'latest' or 'none'.")
        if isinstance(catchup, str):
            raise AirflowException(f"catchup is the text {catchup!r}. Write True or False, without quotes.")
        catchup = self.missed_runs == "all" if self.missed_runs else catchup
        self.schedule = self.dialect.schedule if schedule is NOTSET else schedule
        self._given = {name: options.get(name) for name in ("max_active_tasks", "max_active_runs", "end_date")}
        self._given |= {"start_date": start_date or self.default_args.get("start_date"), "catchup": catchup}
        self._task_dates: dict[str, tuple[Any, Any]] = {}  # The start and end that some tasks were given.
        self._derived = self._derive(settings)
        self._home = settings.arguments
        vars(self).update(self._derived)
        self.fileloc = _calling_file()
        _latest_dags[dag_id] = self

    if TYPE_CHECKING:
        start_date: datetime | None
        timezone: tzinfo
        catchup: bool
        catchup_given: bool
        timetable: Timetable
        assets: AssetCondition | None

    def _derive(self, settings: Settings) -> dict[str, Any]:
        """The attributes that depend on a home's settings, where the author has left them open."""
        given, zone = self._given, to_zone(settings.get("core", "default_timezone"))
        start_date = to_aware(given["start_date"], zone) if given["start_date"] else None
        if start_date and start_date.tzinfo:
            zone = start_date.tzinfo
        timetable, assets = self._read_schedule(self.schedule, zone, settings)
        defaults = {
            "max_active_tasks": settings.getint("core", "max_active_tasks_per_dag"),
            "max_active_runs": settings.getint("core", "max_active_runs_per_dag"),
            "catchup": settings.getboolean("scheduler", "catchup_by_default", self.dialect.catchup),
        }
        return {
            **{name: default if given[name] is None else given[name] for name, default in defaults.items()},
            "catchup_given": given["catchup"] is not None or bool(settings.lookup("scheduler", "catchup_by_default")),
            "start_date": start_date,
            "end_date": given["end_date"] and to_aware(given["end_date"], zone),
            "timezone": zone,
            "timetable": timetable,
            "assets": assets,
        }

    def use_settings(self, settings: Settings) -> None:
        """Take the time zone and limits from the home that is to run it, which may not be the default one."""
        if settings.arguments == self._home:
            return
        before, self._derived, self._home = self._derived, self._derive(settings), settings.arguments
        inherited = self.start_date, self.end_date
        for name, value in self._derived.items():
            if getattr(self, name) is before[name]:  # Or the author has set it since.
                setattr(self, name, value)
            else:
                self._derived[name] = NOTSET
        for task in self.tasks:
            if task.task_id in self._task_dates or (task.start_date, task.end_date) == inherited:
                self._set_task_dates(task, *self._task_dates.get(task.task_id, (None, None)))

    def _set_task_dates(self, task: BaseOperator, start: datetime | str | None, end: datetime | str | None) -> None:
        task.start_date = to_aware(start, self.timezone) if start else self.start_date
        task.end_date = to_aware(end, self.timezone) if end else self.end_date
        if task.start_date and self.start_date and task.start_date < self.start_date:
            task.start_date = self.start_date
        if task.end_date and self.end_date and task.end_date > self.end_date:
            task.end_date = self.end_date

    def _read_schedule(
        self, schedule: Any, zone: tzinfo, settings: Settings
    ) -> tuple[Timetable, AssetCondition | None]:
        def intervals(kind: str) -> bool:
            return bool(settings.getboolean("scheduler", f"create_{kind}_data_intervals", self.dialect.data_intervals))

        if isinstance(schedule, AssetOrTimeSchedule):
            return schedule.timetable, schedule.assets
        if isinstance(schedule, Timetable) or hasattr(schedule, "next_dagrun_info"):
            return schedule, None
        if schedule is None or schedule == []:
            return Timetable(), None
        if isinstance(schedule, str):
            if special := {"@once": OnceTimetable, "@continuous": ContinuousTimetable}.get(schedule.strip().lower()):
                return special(), None
            cron = CronDataIntervalTimetable if intervals("cron") else CronTriggerTimetable
            return cron(schedule, timezone=zone), None
        if isinstance(schedule, timedelta) or type(schedule).__name__ == "relativedelta":
            return (DeltaDataIntervalTimetable if intervals("delta") else DeltaTriggerTimetable)(schedule), None
        if isinstance(schedule, AssetCondition | list | tuple | set) or hasattr(schedule, "condition"):
            return Timetable(), AssetAll(*_as_list(schedule))
        raise AirflowException(f"Bad schedule {schedule!r}. Give cron text, a timedelta, a timetable, assets or None.")

    def __repr__(self) -> str:
        return f"<DAG: {self.dag_id}>"

    def __enter__(self) -> Self:
        self.task_group.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self.task_group.__exit__()
        if self.auto_register and (importing := _importing.get()) is not None:
            importing.append(self)

    @property
    def default_args(self) -> dict[str, Any]:
        return self.task_group.default_args

    @default_args.setter
    def default_args(self, values: Mapping[str, Any]) -> None:
        self.task_group.default_args = dict(values)

    @property
    def folder(self) -> str:
        return os.path.dirname(self.fileloc)

    @property
    def tasks(self) -> list[BaseOperator]:
        return list(self.task_dict.values())

    @property
    def task_ids(self) -> list[str]:
        return list(self.task_dict)

    @property
    def roots(self) -> list[BaseOperator]:
        return [task for task in self.tasks if not task.upstream_task_ids]

    @property
    def leaves(self) -> list[BaseOperator]:
        return [task for task in self.tasks if not task.downstream_task_ids]

    def has_task(self, task_id: str) -> bool:
        return task_id in self.task_dict

    def get_task(self, task_id: str) -> BaseOperator:
        if task_id not in self.task_dict:
            hint = did_you_mean(task_id, self.task_dict)
            raise TaskNotFound(f"DAG {self.dag_id!r} has no task {task_id!r}.{hint}")
        return self.task_dict[task_id]

    def claim_id(self, name: str) -> str:
        if name in self.task_dict or name in self.task_group_dict:
            raise DuplicateTaskIdFound(f"The id {name!r} is used twice in DAG {self.dag_id!r}. Rename one of the two.")
        stem, marker, number = name.rpartition("__")
        if marker and number.isdecimal():
            self.suffixes[stem] = max(self.suffixes[stem], int(number))
        return name

    def add_task(self, task: BaseOperator, group: TaskGroup | None = None) -> None:
        if task.dag is self:
            return
        if task.dag is not None:
            raise AirflowException(f"{task} is in {task.dag}, so it cannot be joined to tasks of {self}.")
        group = group or self.task_group
        if len(self.task_dict) >= MAX_TASKS:
            raise AirflowException(f"DAG {self.dag_id!r} has over {MAX_TASKS:,} tasks. Split it, or use expand().")
        self.task_dict[self.claim_id(task.task_id)] = group.children[task.task_id] = task
        task._dag, task.task_group = self, group
        if task.start_date or task.end_date:
            self._task_dates[task.task_id] = task.start_date, task.end_date
        self._set_task_dates(task, task.start_date, task.end_date)

    def param(self, name: str, default: Any = NOTSET) -> DagParam:
        """A param to pass to tasks."""
        if default is not NOTSET or name not in self.params:
            self.params[name] = default
        return DagParam(name)

    def topological_sort(self) -> list[BaseOperator]:
        """The tasks, each after those upstream of it. A cycle is an error."""
        waits = {task_id: len(task.upstream_task_ids) for task_id, task in self.task_dict.items()}
        order = self.roots
        for task in order:
            for task_id in sorted(task.downstream_task_ids):
                waits[task_id] -= 1
                if not waits[task_id]:
                    order.append(self.task_dict[task_id])
        if stuck := {task_id for task_id, count in waits.items() if count}:
            path, task_id = dict[str, None](), min(stuck)
            while task_id not in path:
                path[task_id], task_id = None, min(self.task_dict[task_id].upstream_task_ids & stuck)
            ring = " >> ".join([task_id, *reversed(list(path)[list(path).index(task_id) :])])
            raise AirflowException(f"DAG {self.dag_id!r} has a cycle: {ring}. Remove one of these edges.")
        return order

    @_for_callers
    def run(
        self,
        *,
        conf: Mapping[str, Json] | None = None,
        logical_date: datetime | str | None = None,
        executor: str | None = None,
        resume: bool = False,
        check: bool = True,
    ) -> Run:
        """Run the DAG now, wait for it and record it in the default home. See `Engine.run`."""
        with _default_engine() as engine:
            return engine.run(self, conf=conf, logical_date=logical_date, executor=executor, resume=resume, check=check)

    def test(self, *args: Any, **options: Any) -> Any:
        """Run the DAG with Airflow's arguments, replacing an earlier test at that date. A failure does not raise."""
        with _default_engine() as engine:
            rehearsal = importlib.import_module("tinyflow_plugins.scripts.dag_test")
            return rehearsal.rehearse(engine, self, *args, **options)

    def cli(self) -> None:
        """Run the command line with this DAG as its subject."""
        _refuse_in_import("dag.cli()")
        importlib.import_module("tinyflow_plugins.cli.own_dag").main(self)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return importlib.import_module("tinyflow_plugins.display").mimebundle(self)


def _calling_file() -> str:
    """The file whose top level is making a DAG."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return os.path.abspath(frame.f_code.co_filename)


# A notebook's cell that is run again makes a new DAG, and resuming a run should use that one.
_latest_dags: weakref.WeakValueDictionary[str, DAG] = weakref.WeakValueDictionary()
# The DAGs that the file being imported has registered so far.
_importing: ContextVar[list[DAG] | None] = ContextVar("importing", default=None)


def _refuse_in_import(call: str) -> None:
    if _importing.get() is not None:
        raise AirflowException(
            "This file runs a DAG while it is imported, which would happen at every scan of the DAG folder. "
            f'Guard the call:\n\nif __name__ == "__main__":\n    {call}'
        )


def _default_engine() -> Engine:
    _refuse_in_import("dag.run()")
    return Engine(current_settings())


# ══ Graphs ════════════════════════════════════════════════════════════════════════════════════════════════════════════
# A DAG as plain data, which is all that the scheduler sees of it, and the pure rules that decide from that data.


def describe(dag: DAG, settings: Settings) -> dict[str, Json]:
    """Check a DAG, and give its `graph`, which a run keeps, and its `details`, which follow the file."""
    inputs = {task.task_id: task.link_results() for task in dag.tasks}  # A field may have been set since it was made.
    order = dag.topological_sort()
    dag.timetable.validate()
    starts = [task.start_date for task in order if task.start_date]
    earliest = dag.start_date or min(starts, default=None)
    ends: list[Any] = [task.end_date for task in order]
    latest = dag.end_date or (max(ends) if ends and all(ends) else None)
    timed = type(dag.timetable) is not Timetable
    if timed or dag.assets:
        dag.params.validate()  # Nobody is there to pass a conf.
    graph = {
        "tasks": [_describe_task(task, inputs[task.task_id], (earliest, latest), settings) for task in order],
        "groups": [
            {"id": name, "label": group.label, "tooltip": group.tooltip, "mapped": bool(group.expansion)}
            | {"parent": group.parent_group and group.parent_group.group_id}
            for name, group in dag.task_group_dict.items()
        ],
        "labels": [[*edge, label] for edge, label in dag.edge_labels.items()],
        "max_active_tasks": _at_least_one(dag.max_active_tasks),
        "timeout": dag.dagrun_timeout and dag.dagrun_timeout.total_seconds(),
        "fail_fast": dag.fail_fast,
        "callbacks": [kind for kind in ("success", "failure") if _callbacks(dag, kind, settings)],
    }
    details = _describe_details(dag, earliest, latest, settings)
    graph, details = Redactor(settings, {*EngineClient.read_outside, *current_client().secrets}).description(
        graph, details
    )
    return {"dag_id": dag.dag_id, "graph": graph, "details": details}


def _describe_details(dag: DAG, earliest: datetime | None, latest: datetime | None, settings: Settings) -> Json:
    kind, paused = type(dag.timetable), dag.is_paused_upon_creation
    if paused is None:
        paused = settings.getboolean("core", "dags_are_paused_at_creation", dag.dialect.paused or None)
    details = {
        "dialect": dag.dialect.name,
        "schedule": str(getattr(dag.timetable, "summary", "None")) if kind.built_in else kind.__name__,
        "timetable": [kind.__module__, kind.__name__, dict(dag.timetable.arguments)] if kind.built_in else None,
        "assets": dag.assets and dag.assets.describe(),
        "timezone": _zone_name(dag.timezone),
        "start_date": earliest and max(earliest.timestamp(), -3e10),  # There is no room to step from datetime.min.
        "end_date": latest and min(latest.timestamp(), 2e11),
        "catchup": bool(dag.catchup) and kind is not ContinuousTimetable,
        "paused_at_creation": False if paused is None and dag.catchup_given else paused,  # None: if it has a backlog.
        "max_active_runs": 1 if kind is ContinuousTimetable else int(dag.max_active_runs),
        "params": {name: param.dump() for name, param in dag.params.params.items()},
        "owners": sorted({str(task.owner) for task in dag.tasks}),
        "tags": sorted(map(str, dag.tags)),
    }
    details["render_template_as_native_obj"] = bool(dag.render_template_as_native_obj)
    plain = "description doc_md dag_display_name missed_runs max_active_tasks max_consecutive_failed_dag_runs".split()
    text = json.dumps(details | {name: getattr(dag, name) for name in plain}, default=str)
    details = json.loads(text, parse_constant=str)  # SQLite's JSON has no Infinity or NaN, so they become text.
    for name, exact in json.loads(text)["params"].items() if details["params"] else ():
        if details["params"][name] != exact:
            details["params"][name]["masked"] = True
    return details


class TaskSpec:
    """One task of a stored graph. The attributes below are what may be stored about it, with their defaults."""

    task_id: str
    operator: str
    upstream: Sequence[str] = ()
    group: str | None = None
    inputs: Sequence[tuple[str, str]] = ()  # The (task, key) of each XCom that it will ask for.
    size: Json = None  # If it is mapped: see `_measure`.
    mapped_group: str | None = None
    callbacks: Sequence[str] = ()
    instant: bool = False
    given: int | None = None  # In a script's DAG, a checksum of the plain values that it is called with.
    inlets: Sequence[Json] = ()
    outlets: Sequence[Json] = ()
    start_date: float | None = None
    end_date: float | None = None
    # The rest are the operator's own arguments, with lengths of time in seconds.
    trigger_rule: str = "all_success"
    retries: int = 0
    retry_delay: float = 300
    retry_exponential_backoff: float = False
    max_retry_delay: float | None = None
    execution_timeout: float | None = None
    sla: float | None = None
    depends_on_past: bool = False
    wait_for_downstream: bool = False
    priority_weight: int = 1
    weight_rule: str = "downstream"
    pool: str = "default_pool"
    pool_slots: int = 1
    max_active_tis_per_dag: int | None = None
    max_active_tis_per_dagrun: int | None = None
    queue: str = "default"
    executor: str | None = None
    executor_config: Json = None
    is_setup: bool = False
    is_teardown: bool = False
    on_failure_fail_dagrun: bool = False
    owner: str = "airflow"
    task_display_name: str | None = None
    doc_md: str | None = None
    ARGUMENTS = frozenset(list(__annotations__)[list(__annotations__).index("trigger_rule") :])

    def __init__(self, stored: Mapping[str, Json]) -> None:
        for name, value in stored.items():  # One by one, so that all nodes share one table of names.
            setattr(self, name, value)
        self.task_id, self.operator = sys.intern(self.task_id), sys.intern(self.operator)
        self.upstream = tuple(map(sys.intern, self.upstream))
        self.inputs = tuple([(sys.intern(task_id), sys.intern(key)) for task_id, key in self.inputs])
        self.downstream: list[str] = []
        self.priority = self.priority_weight
        self.feeds: Sequence[str] = ()  # The keys of its XComs that other tasks expand over.
        self.setups: Sequence[str] = ()  # The setups that must have succeeded before it begins, however far upstream.

    def retry_after(self, try_number: int) -> float:
        """The seconds between this failed try and the next."""
        factor = 2 if self.retry_exponential_backoff is True else self.retry_exponential_backoff or 1
        grown = max(self.retry_delay, 1) * factor ** min(try_number - 1, 64) if factor != 1 else self.retry_delay
        return min(grown, self.max_retry_delay or (86400 if factor != 1 else math.inf))


def _describe_task(task: BaseOperator, inputs: list[XComArg], window: tuple[Any, Any], settings: Settings) -> Json:
    task._normalise(task.task_id)
    if task.weight_rule not in ("downstream", "upstream", "absolute"):
        raise AirflowException(f"Task {task.task_id!r}: weight_rule must be 'downstream', 'upstream' or 'absolute'.")
    if task.executor:
        executor_name(task.executor, settings)
    node: dict[str, Json] = {"task_id": task.task_id, "operator": task.operator_name}
    for name in sorted(vars(task).keys() & TaskSpec.ARGUMENTS):
        value = getattr(task, name)
        node[name] = value.total_seconds() if isinstance(value, timedelta) else value
        if type(node[name]) not in _PLAIN:  # As text, in which secrets can be found.
            node[name] = json.loads(json.dumps(value, default=str, skipkeys=True))
    group = task.mapped_group
    expansion = group.expansion if group else task.expansion
    callbacks = [kind for kind in _CALLBACKS.values() if _callbacks(task, kind, settings)]
    hooks = task.on_execute_callback or task._pre_execute_hook or task._post_execute_hook
    facts = {
        "upstream": sorted(task.upstream_task_ids),
        "group": task.task_group and task.task_group.group_id,
        "inputs": sorted({(reference.operator.task_id, reference.key) for reference in inputs}),
        "size": expansion and expansion.size(),
        "mapped_group": group and group.group_id,
        "callbacks": callbacks,
        "instant": task.does_nothing and not ("success" in callbacks or hooks or task.outlets),
        "inlets": [asset.describe() for asset in task.inlets if isinstance(asset, AssetRef)],
        "outlets": [asset.describe() for asset in task.outlets if isinstance(asset, AssetRef)],
        "start_date": task.start_date and window[0] and task.start_date > window[0] and task.start_date.timestamp(),
        "end_date": task.end_date != window[1] and task.end_date and task.end_date.timestamp(),
    }
    return node | {name: value for name, value in facts.items() if value}


class Graph:
    """A stored DAG. `nodes` holds its tasks by id, each after those upstream of it."""

    def __init__(self, stored: Mapping[str, Json]) -> None:
        self.nodes = {task["task_id"]: TaskSpec(task) for task in stored["tasks"]}
        self.groups: list[dict[str, Json]] = stored["groups"]
        self.labels: dict[tuple[str, str], str] = {(up, down): label for up, down, label in stored["labels"]}
        self.max_active_tasks: int = stored["max_active_tasks"]
        self.timeout: float | None = stored["timeout"]
        self.fail_fast: bool = stored["fail_fast"]
        self.callbacks: list[str] = stored["callbacks"]
        # What the import of its file was seen to do: see `ImportFindings`.
        self.libraries: tuple[str, ...] = tuple(stored.get("libraries", ()))
        self.import_doubt: str | None = stored.get("import_doubt")
        for node in self.nodes.values():
            for task_id in node.upstream:
                self.nodes[task_id].downstream.append(node.task_id)
            for task_id, key in _sources(node.size):
                if self.nodes[task_id].size is None:  # The results of a mapped task make a list by themselves.
                    self.nodes[task_id].feeds = [*self.nodes[task_id].feeds, key]
        self._weigh("downstream", list(reversed(self.nodes.values())))
        self._weigh("upstream", list(self.nodes.values()))
        for setup, teardowns, scope in self.scopes:
            for node in map(self.nodes.__getitem__, scope.difference(teardowns)):
                if node.trigger_rule != TriggerRule.ALWAYS and not node.is_teardown:
                    node.setups = [*node.setups, setup]

    def _weigh(self, side: str, order: list[TaskSpec]) -> None:
        """Add to each priority the weights of all tasks on one side. Sets of tasks are the bits of an int."""
        if all(node.weight_rule != side for node in order):
            return
        position = {node.task_id: index for index, node in enumerate(order)}
        users = Counter(task_id for node in order for task_id in getattr(node, side))
        unusual: dict[int, int] = {}  # By weight, the tasks whose weight is not 1.
        beyond: dict[str, int] = {}
        for node in order:
            bits = 0
            for task_id in getattr(node, side):
                users[task_id] -= 1
                bits |= (beyond[task_id] if users[task_id] else beyond.pop(task_id)) | 1 << position[task_id]
            beyond[node.task_id] = bits
            if node.weight_rule == side:
                node.priority += bits.bit_count() + sum(
                    (w - 1) * (bits & some).bit_count() for w, some in unusual.items()
                )
            if node.priority_weight != 1:
                unusual[node.priority_weight] = unusual.get(node.priority_weight, 0) | 1 << position[node.task_id]

    def relatives(self, task_ids: Iterable[str], side: str) -> set[str]:
        """All tasks "upstream" or "downstream" of these."""
        return reach(task_ids, lambda task_id: getattr(self.nodes[task_id], side))

    @functools.cached_property
    def scopes(self) -> list[tuple[str, list[str], set[str]]]:
        """Each setup, its teardowns, and the tasks that lie between."""
        found = []
        for node in (node for node in self.nodes.values() if node.is_setup):
            teardowns = [task_id for task_id in node.downstream if self.nodes[task_id].is_teardown]
            scope = self.relatives([node.task_id], "downstream")
            found.append(
                (node.task_id, teardowns, scope & self.relatives(teardowns, "upstream") if teardowns else scope)
            )
        return found

    @functools.cached_property
    def teardown_waits(self) -> dict[str, set[str]]:
        """For each teardown, the tasks that must be over before it begins: its parents, and its setups' work."""
        waits = {name: set(node.upstream) for name, node in self.nodes.items() if node.is_teardown}
        for _, teardowns, scope in self.scopes:
            for teardown in teardowns:
                waits[teardown] |= scope & self.relatives([teardown], "upstream")
        return waits

    @functools.cached_property
    def setup_waits(self) -> dict[str, set[str]]:
        """For each setup, the tasks whose earlier tries must be gone before it runs again."""
        return {setup: scope.union(teardowns) for setup, teardowns, scope in self.scopes}

    def with_setups(self, task_ids: Iterable[str], standing: Collection[str] = ()) -> set[str]:
        """These tasks, and the setups and teardowns that must run again with them, apart from the `standing` setups."""
        chosen = set(task_ids)
        count = -1
        while count != len(chosen):  # A setup that is added may lie in the scope of another.
            count = len(chosen)
            for setup, teardowns, scope in self.scopes:
                is_needed = setup in chosen or any(not self.nodes[one].is_teardown for one in scope & chosen)
                if teardowns and is_needed and setup not in standing:
                    chosen |= {setup, *teardowns}
        return chosen

    def new_since(self, old: Graph) -> set[str]:
        """The tasks that an older graph lacks, or that have since been made mapped or plain."""
        return {
            name
            for name, node in self.nodes.items()
            if name not in old.nodes or (node.size is None) != (old.nodes[name].size is None)
        }

    @functools.cached_property
    def depends_on_past(self) -> bool:
        return any(node.depends_on_past for node in self.nodes.values())

    @functools.cached_property
    def leaves(self) -> list[str]:
        """The tasks that decide the run's state. A teardown does so only if it asks to."""
        counted = {name for name, node in self.nodes.items() if not node.is_teardown or node.on_failure_fail_dagrun}
        counted = counted or set(self.nodes)
        return [name for name in counted if counted.isdisjoint(self.nodes[name].downstream)]


def _sources(size: Json) -> list[tuple[str, str]]:
    """The (task, key) of each XCom that a mapping's size depends on."""
    if not isinstance(size, list):
        return []
    return [(size[1], size[2])] if size[0] == "xcom" else [source for part in size[1:] for source in _sources(part)]


class Tally:
    """How many upstream instances are in each state."""

    __slots__ = ("failed", "pending", "removed", "skipped", "success", "upstream_failed")

    def __init__(self, states: Iterable[str | None] = ()) -> None:
        self.pending = self.success = self.failed = self.upstream_failed = self.skipped = self.removed = 0
        for state in states:
            self.add(state, 1)

    def add(self, state: str | None, count: int) -> None:
        if state not in FINISHED:
            self.pending += count
        elif state == "success":  # Most do.
            self.success += count
        else:
            setattr(self, state, getattr(self, state) + count)

    @property
    def broken(self) -> int:
        return self.failed + self.upstream_failed


_RUN, _SKIP, _BLOCK = TaskState.SCHEDULED, TaskState.SKIPPED, TaskState.UPSTREAM_FAILED

# For each trigger rule: what settles it at once, and what settles it when every upstream task has finished.
_TRIGGER_RULES: dict[str, tuple[Callable[[Tally], Any], Callable[[Tally], TaskState]]] = {
    "all_success": (lambda up: (up.broken and _BLOCK) or (up.skipped and _SKIP), lambda up: _RUN),
    "all_failed": (lambda up: (up.success or up.skipped) and _SKIP, lambda up: _RUN),
    "all_skipped": (lambda up: (up.success or up.broken) and _SKIP, lambda up: _RUN),
    "all_done": (lambda up: None, lambda up: _RUN),
    "all_done_setup_success": (lambda up: None, lambda up: _RUN),
    "all_done_min_one_success": (lambda up: None, lambda up: _SKIP if up.skipped else _RUN if up.success else _BLOCK),
    "one_success": (lambda up: up.success and _RUN, lambda up: _BLOCK if up.broken else _SKIP),
    "one_failed": (lambda up: up.broken and _RUN, lambda up: _SKIP),
    "one_done": (lambda up: (up.success or up.failed) and _RUN, lambda up: _SKIP),
    "none_failed": (lambda up: up.broken and _BLOCK, lambda up: _RUN),
    "none_failed_min_one_success": (lambda up: up.broken and _BLOCK, lambda up: _RUN if up.success else _SKIP),
    "none_skipped": (lambda up: up.skipped and _SKIP, lambda up: _RUN),
    "always": (lambda up: _RUN, lambda up: _RUN),
}


def apply_trigger_rule(rule: str, upstream: Tally) -> TaskState | None:
    """The state that a task with upstream tasks takes next: scheduled, skipped or upstream_failed; or None to wait."""
    at_once, in_the_end = _TRIGGER_RULES[rule]
    return at_once(upstream) or (None if upstream.pending else in_the_end(upstream))


def asset_leaves(condition: Json) -> list[dict[str, str]]:
    """The assets and aliases in a described condition."""
    parts = condition.get("all", condition.get("any"))
    return [condition] if parts is None else [leaf for part in parts for leaf in asset_leaves(part)]


def _is_met(condition: Json, updated: Callable[[dict[str, str]], bool]) -> bool:
    for word, combine in (("all", all), ("any", any)):
        if word in condition:
            return combine(_is_met(part, updated) for part in condition[word])
    return updated(condition)


# ══ The store ═════════════════════════════════════════════════════════════════════════════════════════════════════════
# The SQLite file, the locks and spools beside it, and the one door for each state change.


class _MomentField(peewee.Field):
    """Stored as seconds since the epoch; read as a datetime in UTC."""

    field_type = "REAL"

    def db_value(self, value: Any) -> Any:
        return value.timestamp() if isinstance(value, datetime) else value

    def python_value(self, value: Any) -> Any:
        return None if value is None else from_timestamp(value)


class _JsonField(peewee.Field):
    field_type = "TEXT"

    def db_value(self, value: Any) -> Any:
        return None if value is None else json.dumps(value)

    def python_value(self, value: Any) -> Any:
        return None if value is None else json.loads(value)


class _SerialField(peewee.AutoField):
    """An id that is not used again after its row is deleted."""

    def ddl(self, ctx: Any) -> Any:
        return peewee.NodeList((super().ddl(ctx), peewee.SQL("AUTOINCREMENT")))


class Record(peewee.Model):
    """A table. None is bound to a database, so that engines stay apart: read with `Engine.select(query)`."""

    class Meta:
        table_function = staticmethod(lambda model: model.__name__.removesuffix("Record").lower())


class BlobRecord(Record):
    """The source of a DAG file, or a graph."""

    digest = peewee.TextField(primary_key=True)
    pinned = peewee.BooleanField()  # A run uses it, so it outlives the file's next edit.
    data = peewee.BlobField()


class FileRecord(Record):
    """The last import of a file in the DAG folder."""

    path = peewee.TextField(primary_key=True)
    stamps = _JsonField()  # The file and the local files that it read, each with its time and size.
    variables = _JsonField()  # The keys of the Variables and Connections that it read.
    environment = peewee.TextField(null=True)  # A digest of all else that it depends on. None: import it again.
    error = peewee.TextField(null=True)
    parsed_at = _MomentField()


class OriginKind(StrEnum):
    """What kind of program holds a DAG's code."""

    FILE = "file"  # A file in the DAG folder.
    APP = "app"  # A program that schedules DAG objects with `Engine.add`.
    SCRIPT = "script"  # A script that calls `dag.run()`.
    KERNEL = "kernel"  # A notebook or a prompt.


class Origin(NamedTuple):
    """Where the code of a DAG or a run comes from. Only the same origin may resume a run."""

    kind: OriginKind
    program: str = ""  # The path of the script, application or notebook.
    is_test: bool = False  # Made by `dags test` or `dag.test()`.

    @property
    def is_served(self) -> bool:
        """Whether a scheduler runs it. Any other needs its own program."""
        return self.kind in (OriginKind.FILE, OriginKind.APP) and not self.is_test

    def columns(self) -> dict[str, Any]:
        return {"origin_kind": str(self.kind), "origin_program": self.program, "is_test": self.is_test}


DAG_FOLDER = Origin(OriginKind.FILE)


class _WithOrigin(Record):
    origin_kind = peewee.TextField()
    origin_program = peewee.TextField()
    is_test = peewee.BooleanField()

    @property
    def origin(self) -> Origin:
        return Origin(OriginKind(self.origin_kind), self.origin_program, bool(self.is_test))

    @classmethod
    def has_origin(cls, origin: Origin | type[_WithOrigin]) -> Any:
        """A condition for a query: the origin is this one, or that of the row of another table."""
        if isinstance(origin, Origin):
            kind, program, is_test = origin.columns().values()
        else:
            kind, program, is_test = origin.origin_kind, origin.origin_program, origin.is_test
        return (cls.origin_kind == kind) & (cls.origin_program == program) & (cls.is_test == is_test)

    @classmethod
    def is_served(cls) -> Any:
        """A condition for a query: a scheduler runs it."""
        return cls.origin_kind.in_([OriginKind.FILE.value, OriginKind.APP.value]) & ~cls.is_test


class DagRecord(_WithOrigin):
    dag_id = peewee.TextField(primary_key=True)
    file = peewee.TextField(null=True, index=True)
    fileloc = peewee.TextField()  # Differs from `file` for a DAG inside a zip.
    active = peewee.BooleanField()  # False while its file is gone or broken.
    paused = peewee.BooleanField()
    details = _JsonField()
    source = peewee.TextField(null=True, index=True)
    graph = peewee.TextField(index=True)
    first_seen = _MomentField()
    last_start = _MomentField(null=True)  # The data interval of the last slot that was run or passed over.
    last_end = _MomentField(null=True)
    next_start = _MomentField(null=True)
    next_end = _MomentField(null=True)
    next_run_after = _MomentField(null=True, index=True)
    asset_cursor = peewee.IntegerField(null=True, index=True)  # The last event it has used, if it waits for assets.


class RunRecord(_WithOrigin):
    id = _SerialField()
    dag_id = peewee.TextField(index=True)
    run_id = peewee.TextField()
    run_type = peewee.TextField()
    state = peewee.TextField(constraints=[peewee.Check("state IN ('queued', 'running', 'success', 'failed')")])
    reason = peewee.TextField(null=True)  # Why it ended; or, until its teardowns have run, why it was stopped.
    logical_date = _MomentField(null=True)
    data_interval_start = _MomentField(null=True)
    data_interval_end = _MomentField(null=True)
    run_after = _MomentField()
    queued_at = _MomentField()
    start_date = _MomentField(null=True)
    end_date = _MomentField(null=True)
    conf = _JsonField()  # With secrets masked.
    secret_conf = peewee.TextField(null=True)  # If it holds any: the whole conf and those secrets, encrypted.
    cause = _JsonField(null=True)  # The command, task or asset events that started it.
    fileloc = peewee.TextField()
    source = peewee.TextField(null=True)
    graph = peewee.TextField()
    owner = peewee.TextField(null=True, index=True)  # The scheduler that has work left on it.
    revision = peewee.IntegerField()  # Raised by a change that the owner did not make, so that it reads the run again.
    made_way = peewee.BooleanField(null=True)  # It is back in the queue for the sake of an earlier run.

    class Meta:
        indexes = ((("dag_id", "run_id"), True), (("dag_id", "logical_date"), True), (("state", "dag_id"), False))


# The order in which runs are listed. SQLite takes no table name in an index's expression.
RunRecord.add_index(RunRecord.dag_id, peewee.SQL("coalesce(logical_date, run_after)"), name="run_by_date")


class _OfTask(Record):
    run = peewee.IntegerField()
    task_id = peewee.TextField()
    map_index = peewee.IntegerField()

    @property
    def label(self) -> str:
        return task_label(self.task_id, self.map_index)


class _OfTry(_OfTask):
    try_number = peewee.IntegerField()
    state = peewee.TextField(null=True)
    queued_at = _MomentField(null=True)
    start_date = _MomentField(null=True)
    end_date = _MomentField(null=True)
    error = peewee.TextField(null=True)
    rendered = _JsonField(null=True)  # Its template fields as text, masked and shortened.


class TaskRecord(_OfTry):
    """A task instance, with its latest try.

    One that has an `end_date` and no state is withheld: its run was stopped before it began, and only a clear lets it.
    """

    max_tries = peewee.IntegerField()  # A failed try with a number up to this is retried.
    due = _MomentField(null=True)  # Its next try or poke, or when its trigger times out.
    resume = _JsonField(null=True)  # How this try goes on after a reschedule or deferral.
    skips = _JsonField(null=True)  # The tasks that it chose to skip.
    # These are set for as long as a process of its try may be alive.
    spool = peewee.TextField(null=True)
    executor = peewee.TextField(null=True)
    handle = peewee.TextField(null=True)  # What that executor needs in order to adopt it.

    class Meta:
        primary_key = peewee.CompositeKey("run", "task_id", "map_index")
        without_rowid = True


TaskRecord.add_index(TaskRecord.index(TaskRecord.spool, where=peewee.SQL("spool IS NOT NULL")))


class TryRecord(_OfTry):
    """An earlier try of a task instance."""

    class Meta:
        primary_key = peewee.CompositeKey("run", "task_id", "map_index", "try_number")
        without_rowid = True


class XComRecord(_OfTask):
    id = peewee.AutoField()
    key = peewee.TextField()
    length = peewee.IntegerField(null=True)  # If a task can be expanded over it.
    value = peewee.TextField()

    class Meta:
        indexes = ((("run", "task_id", "key", "map_index"), True),)


class LogRecord(_OfTask):
    """A piece of a try's output. That of a DAG's callbacks has an empty `task_id`."""

    try_number = peewee.IntegerField()
    position = peewee.IntegerField()  # In the whole log. Pieces do not meet where the middle of a long log was dropped.
    size = peewee.IntegerField()
    spool = peewee.TextField()
    spool_end = peewee.IntegerField()
    data = peewee.BlobField()

    class Meta:
        indexes = ((("run", "task_id", "map_index", "try_number", "position"), True),)


class CallbackRecord(_OfTask):
    """Callbacks that are owed. It is committed with the state change, and deleted once they have run."""

    id = peewee.AutoField()
    try_number = peewee.IntegerField()
    kind = peewee.TextField()
    reason = peewee.TextField(null=True)

    class Meta:
        indexes = ((("run",), False),)


class AssetEventRecord(_OfTask):
    id = _SerialField()
    uri = peewee.TextField(index=True)
    name = peewee.TextField(index=True)
    through = peewee.TextField(null=True, index=True)  # The alias that it was updated through.
    extra = _JsonField()
    timestamp = _MomentField()


class MissedRecord(Record):
    """Slots that were passed over: those due from `first` until before `until`."""

    id = peewee.AutoField()
    dag_id = peewee.TextField(index=True)
    first = _MomentField()
    until = _MomentField()


class PoolRecord(Record):
    name = peewee.TextField(primary_key=True)
    slots = peewee.IntegerField()
    description = peewee.TextField()


class NoteRecord(Record):
    """What a plugin keeps for itself."""

    topic = peewee.TextField()
    key = peewee.TextField()
    value = _JsonField()

    class Meta:
        primary_key = peewee.CompositeKey("topic", "key")


class SecretRecord(Record):
    """A Variable or a Connection, encrypted."""

    kind = peewee.TextField()
    key = peewee.TextField()
    value = peewee.TextField()

    class Meta:
        primary_key = peewee.CompositeKey("kind", "key")


R = TypeVar("R", bound=Record)
_OF_A_RUN = (TaskRecord, TryRecord, XComRecord, LogRecord, CallbackRecord)
_TABLES = (
    BlobRecord,
    FileRecord,
    DagRecord,
    RunRecord,
    AssetEventRecord,
    MissedRecord,
    PoolRecord,
    NoteRecord,
    SecretRecord,
)
_MOUNTS = "/proc/self/mounts"
_NETWORK_FILE_SYSTEMS = (
    r"nfs4?|cifs|smb3|smbfs|afpfs|webdav|ceph|afs|lustre|fuse\.(sshfs|glusterfs|s3fs|gcsfuse|rclone)"
)
_APPLICATION_ID = int.from_bytes(b"tnfl")


def _to_format_2(database: peewee.SqliteDatabase) -> None:
    database.execute_sql("ALTER TABLE run ADD COLUMN secret_conf TEXT")
    database.execute_sql("ALTER TABLE run ADD COLUMN made_way INTEGER")
    for table in ("dag", "run"):
        database.execute_sql(f"ALTER TABLE {table} RENAME COLUMN origin TO origin_kind")
        database.execute_sql(f"ALTER TABLE {table} ADD COLUMN origin_program TEXT NOT NULL DEFAULT ''")
        database.execute_sql(f"ALTER TABLE {table} ADD COLUMN is_test INTEGER NOT NULL DEFAULT 0")
        for (packed,) in database.execute_sql(f"SELECT DISTINCT origin_kind FROM {table}").fetchall():
            kind, _, program = packed.removeprefix("test:").partition(":")
            database.execute_sql(
                f"UPDATE {table} SET origin_kind = ?, origin_program = ?, is_test = ? WHERE origin_kind = ?",
                [kind, program, packed.startswith("test:"), packed],
            )
    database.execute_sql("DROP INDEX taskrecord_worker")
    database.execute_sql("ALTER TABLE task RENAME COLUMN worker TO spool")
    database.execute_sql("ALTER TABLE task ADD COLUMN executor TEXT")
    database.execute_sql("ALTER TABLE task ADD COLUMN handle TEXT")
    database.execute_sql("CREATE INDEX taskrecord_spool ON task (spool) WHERE spool IS NOT NULL")
    for (packed,) in database.execute_sql("SELECT spool FROM task WHERE spool IS NOT NULL").fetchall():
        database.execute_sql(
            "UPDATE task SET executor = ?, spool = ?, handle = ? WHERE spool = ?", [*packed.split(" ", 2), packed]
        )
    # The tasks that a stop kept from starting are withheld.
    database.execute_sql(
        "UPDATE task SET end_date = (SELECT end_date FROM run WHERE id = task.run) WHERE state IS NULL"
    )


# A change to the tables comes with a step here: the first takes a file from format 1 to format 2, and so on.
_MIGRATIONS: list[Callable[[peewee.SqliteDatabase], None]] = [_to_format_2]


def task_label(task_id: str, map_index: int) -> str:
    return task_id if map_index < 0 else f"{task_id}[{map_index}]"


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _write_whole(path: str, data: bytes) -> None:
    """Write a file so that no reader and no power cut ever sees part of it."""
    with open(partial := f"{path}.{os.getpid()}.part", "wb", opener=_private) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)
    os.fsync(folder := os.open(os.path.dirname(path), os.O_RDONLY))
    os.close(folder)


class Lock:
    """An OS lock on a file. It dies with its holder, which is how we know who is alive."""

    _open: ClassVar[weakref.WeakSet[Lock]] = weakref.WeakSet()

    def __init__(self, path: str | Path) -> None:
        self.fd = _private(str(path), os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self._open.add(self)

    def acquire(self, wait: bool = False) -> bool:
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        return True

    def release(self) -> None:
        fcntl.flock(self.fd, fcntl.LOCK_UN)

    def detach(self) -> int:
        """Hand the descriptor over."""
        fd, self.fd = getattr(self, "fd", -1), -1
        return fd

    def close(self, close: Callable[[int], None] = os.close) -> None:
        if (fd := self.detach()) >= 0:
            close(fd)

    __del__ = close

    @staticmethod
    def is_held(path: str | Path) -> bool:
        try:
            with open(path, "rb", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, FileNotFoundError) as error:
            return isinstance(error, BlockingIOError)
        return False

    @classmethod
    def close_inherited(cls) -> None:
        for lock in list(cls._open):
            lock.close()


os.register_at_fork(after_in_child=Lock.close_inherited)  # Or a child would keep its dead parent "alive".


def wake(settings: Settings) -> None:
    """Tell every scheduler of this database to look at it."""
    for path in settings.run_folder.glob("*.wake"):
        with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
            pipe.write(b".")


@functools.cache
def _statement(verb: str, table: type[Record], columns: tuple[str, ...], where: tuple[str, ...], nulls: Any) -> Any:
    """SQL, and the places of the moments and the JSON among its parameters. peewee is slow to build even one."""
    fields, name = table._meta.fields, table._meta.table_name
    quoted = [f'"{fields[column].column_name}"' for column in columns + where]
    own, tests = quoted[: len(columns)], itertools.zip_longest(quoted[len(columns) :], nulls)
    row = f'INTO "{name}" ({", ".join(own)}) VALUES ({", ".join("?" * len(own))})'
    sql = {
        "select": f'SELECT {", ".join(own)} FROM "{name}"',
        "insert": f"INSERT {row}",
        "replace": f"INSERT OR REPLACE {row}",
        "update": f'UPDATE "{name}" SET {" = ?, ".join(own)} = ?',
        "delete": f'DELETE FROM "{name}"',
    }[verb] + " WHERE " * bool(where)
    sql += " AND ".join(f"{column} {'IS' if null else '='} ?" for column, null in tests)
    kinds = [type(fields[column]) for column in (where if verb == "select" else columns + where)]
    return sql, *([at for at, one in enumerate(kinds) if one is kind] for kind in (_MomentField, _JsonField))


def _mounts() -> dict[str, str]:
    """The kind of file system at each mount point. Importing psutil would slow every command, so Linux is read."""
    if os.path.exists(_MOUNTS):
        with open(_MOUNTS, errors="surrogateescape") as file:
            return {point.replace("\\040", " "): kind for _, point, kind, *_ in map(str.split, file)}
    import psutil

    return {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}


class _Busy(StorageError):
    """Someone else holds the write lock. Nothing has changed."""

    def __init__(self, database: Path, by_us: bool) -> None:
        holder = "Another tinyflow process" if by_us else "Another process"
        super().__init__(f"{holder} has kept {database} locked. End it, or try again.")
        self.by_us = by_us


class Store:
    """One SQLite file. Each thread has its own connection, and every commit is synced."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.edits = settings, 0
        self._local, self._pid = threading.local(), os.getpid()
        # Syncing a log that is being overwritten is quicker than syncing one that grows, so it is kept short.
        self.database = peewee.SqliteDatabase(
            str(settings.database),
            pragmas={"synchronous": "FULL", "fullfsync": 1, "journal_size_limit": 1 << 24, "wal_autocheckpoint": 250},
            timeout=5,
        )
        self.graph = functools.lru_cache(64)(lambda digest: Graph(json.loads(self.blob(digest))))
        with self.errors():
            self._refuse_network()
            if not settings.database.exists():
                self._create_files()
            version = self._version()
            settings.run_folder.mkdir(0o700, exist_ok=True)
            if version != len(_MIGRATIONS) + 1:
                self._migrate()

    def _refuse_network(self) -> None:
        path, mounts = os.path.realpath(self.settings.database), _mounts()
        point = max((one for one in mounts if path.startswith(os.path.join(one, ""))), key=len, default=None)
        if point and re.fullmatch(_NETWORK_FILE_SYSTEMS, mounts[point]):
            raise StorageError(
                f"{self.settings.database} is on a network file system ({mounts[point]}), where SQLite's locks "
                "cannot be trusted. Set TINYFLOW__CORE__STATE_FOLDER to a folder on a local disk."
            )

    def _create_files(self) -> None:
        settings = self.settings
        settings.database.parent.mkdir(0o700, parents=True, exist_ok=True)
        settings.run_folder.mkdir(0o700, exist_ok=True)
        (settings.run_folder / ".gitignore").write_text("*\n")
        with suppress(FileExistsError):  # Closing a file that exists would drop this process's SQLite locks on it.
            os.close(_private(str(settings.database), os.O_CREAT | os.O_EXCL))
        if checkout := next((folder for folder in settings.database.parents if (folder / ".git/info").is_dir()), None):
            with suppress(OSError), (checkout / ".git/info/exclude").open("a") as exclude:
                paths = (f"{settings.database}*", settings.key_file)
                exclude.writelines(f"\n/{Path(path).relative_to(checkout)}" for path in paths)
                exclude.write("\n")

    def _version(self) -> int:
        version, owner, tables = self.connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version, pragma_application_id"
        ).fetchone()
        if tables and owner != _APPLICATION_ID:
            raise StorageError(f"{self.settings.database} belongs to another program. Give tinyflow a file of its own.")
        if version > len(_MIGRATIONS) + 1:
            raise StorageError(
                f"{self.settings.database} has format {version}, from a newer tinyflow; this one reads formats up to "
                f"{len(_MIGRATIONS) + 1}. Upgrade tinyflow. The file was not changed."
            )
        return int(version)

    def _migrate(self) -> None:
        self.connection.execute("PRAGMA auto_vacuum = INCREMENTAL")  # So that pruning can give space back.
        self._retry(60, "PRAGMA journal_mode = WAL")
        self._local.lock.release()
        with self.write():
            if version := self._version():
                for step in _MIGRATIONS[version - 1 :]:
                    step(self.database)
            else:
                for table in _TABLES + _OF_A_RUN:
                    peewee.SchemaManager(table, self.database).create_all()
            self.connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            self.connection.execute(f"PRAGMA user_version = {len(_MIGRATIONS) + 1}")

    @property
    def connection(self) -> sqlite3.Connection:
        connection: sqlite3.Connection | None = getattr(self._local, "connection", None)
        if not connection:
            connection = self._local.connection = self.database.connection()
        return connection

    @functools.cached_property
    def identity(self) -> str:
        """Tells this home from a copy of it, and survives a move. It ends the name of each scheduler and spool."""
        return f"{os.stat(self.settings.run_folder).st_ino:x}"

    def is_copied(self, name: str) -> bool:
        """Whether a scheduler or spool on record is that of another home, which this one is a copy or backup of."""
        return name.partition(".")[0].partition("_")[2] not in ("", self.identity)

    def close(self) -> None:
        """Close this thread's connection. The next use opens another."""
        if os.getpid() != self._pid:
            return
        lock = vars(self._local).pop("lock", None)
        if vars(self._local).pop("connection", None) or not self.database.is_closed():
            with suppress(OSError):  # Closing may checkpoint. If a writer has the side lock, we are not the last.
                (lock := lock or Lock(self.settings.run_folder / "write")).acquire()
            self.database.close()
        if lock:
            lock.close()

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._explain(error)
            raise

    def _explain(self, error: Exception) -> None:
        """Raise a `StorageError` in place of an error that is about the file."""
        if isinstance(error, sqlite3.OperationalError | peewee.OperationalError | OSError):
            advice = "Check the free space and permissions there."
            if getattr(error, "errno", None) == errno.EMFILE:
                advice = "Raise the limit with `ulimit -n`, or lower [core] parallelism."
            raise StorageError(f"Cannot use {self.settings.database}: {error}. {advice}") from error
        if type(error) in (sqlite3.DatabaseError, peewee.DatabaseError):
            advice = "Restore it from a backup, or move it away to start afresh."
            raise StorageError(f"Cannot read {self.settings.database}: {error}. {advice}") from error

    def _retry(self, patience: float, sql: str) -> None:
        """Take the side lock and run `sql`. It keeps checkpoints and writes apart, which older SQLites may not."""
        if os.getpid() != self._pid:
            raise StorageError("A forked process cannot write through its parent's Engine. Open it after the fork.")
        if not hasattr(self._local, "lock"):
            self._local.lock = Lock(self.settings.run_folder / "write")
        deadline = time.monotonic() + patience
        while True:
            if has_side_lock := self._local.lock.acquire():
                try:
                    self.connection.execute(sql)
                    return
                except BaseException as error:
                    self._local.lock.release()
                    if getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_BUSY:
                        raise
            if time.monotonic() > deadline:
                raise _Busy(self.settings.database, by_us=not has_side_lock)
            time.sleep(0.0005)

    @contextmanager
    def write(self, patience: float = 120) -> Iterator[None]:
        """A transaction, or part of the one that is open. If the block raises, none of its writes are kept."""
        connection = self.connection
        if connection.in_transaction:
            connection.execute("SAVEPOINT part")
            try:
                yield
            except BaseException:
                if connection.in_transaction:  # After some errors, such as a full disk, SQLite has undone it all.
                    connection.execute("ROLLBACK TO part")
                    connection.execute("RELEASE part")
                raise
            connection.execute("RELEASE part")
            return
        edits = self.edits
        try:
            self._retry(patience, "BEGIN IMMEDIATE")
            try:
                yield
                connection.execute("COMMIT")  # Unlike `commit()`, this keeps its compiled statement.
            finally:
                connection.rollback()
                self._local.lock.release()
        except Exception as error:
            self._explain(error)
            raise
        if self.edits != edits:
            wake(self.settings)

    @contextmanager
    def edit(self) -> Iterator[None]:
        """A transaction that schedulers must hear of."""
        with self.write():
            self.edits += 1
            yield

    def epoch(self) -> tuple[int, int]:
        """Changes whenever another connection has written, or `edit` was used."""
        return self.connection.execute("PRAGMA data_version").fetchone()[0], self.edits

    def _run(self, verb: str, table: type[Record], values: Any, where: dict[str, Any]) -> sqlite3.Cursor:
        """`values` has the columns to write, or is the names of those to select."""
        nulls = tuple(value is None for value in where.values()) if None in where.values() else ()
        sql, moments, texts = _statement(verb, table, tuple(values), tuple(where), nulls)
        given = [*where.values()] if verb == "select" else [*values.values(), *where.values()]
        for at in moments:
            if isinstance(given[at], datetime):
                given[at] = given[at].timestamp()
        for at in texts:
            if given[at] is not None:
                given[at] = json.dumps(given[at])
        return self.connection.execute(sql, given)

    def values(self, table: type[Record], columns: str, /, **where: Any) -> list[Any]:
        """Rows as tuples of the named columns, as SQLite holds them."""
        return self._run("select", table, columns.split(), where).fetchall()

    def all(self, table: type[R], /, **where: Any) -> list[R]:
        fields = table._meta.fields
        rows = [dict(zip(fields, row, strict=True)) for row in self._run("select", table, fields, where).fetchall()]
        for name, field in fields.items() if rows else ():
            if type(field) is _JsonField:  # A whole column at once is quicker.
                column = json.loads(f"[{','.join([row[name] or 'null' for row in rows])}]")
                for row, value in zip(rows, column, strict=True):
                    row[name] = value
            elif convert := {_MomentField: from_timestamp, peewee.BooleanField: bool}.get(type(field)):
                for row in rows:
                    if row[name] is not None:
                        row[name] = convert(row[name])
        records = [table(__no_default__=True) for _ in rows]
        for record, row in zip(records, rows, strict=True):
            record.__data__ = row
        return records

    def get(self, table: type[R], /, **where: Any) -> R | None:
        return next(iter(self.all(table, **where)), None)

    def select(self, query: Any) -> list[Any]:
        return list(query.clone().execute(self.database))

    def insert(self, table: type[Record], /, **values: Any) -> int:
        return self._run("insert", table, values, {}).lastrowid or 0

    def replace(self, table: type[Record], /, **values: Any) -> None:
        self._run("replace", table, values, {})

    def update(self, table: type[Record], where: dict[str, Any], /, **values: Any) -> int:
        return self._run("update", table, values, where).rowcount

    def delete(self, table: type[Record], /, **where: Any) -> int:
        return self._run("delete", table, {}, where).rowcount

    def move_task(self, run: int, task: Instance | TaskRecord, state: str | None, **changes: Any) -> bool:
        """The one door for a task's state. False if the row is no longer in the state and try that `task` saw."""
        if not (state is None or state in FINISHED or state in _MOVES.get(task.state, ())):
            raise TinyflowError(f"Task {task.task_id!r} cannot go from {task.state} to {state}.")
        if state is None:
            changes.setdefault("end_date", None)  # Or it would be withheld.
        seen = {"run": run, "task_id": task.task_id, "map_index": task.map_index, "try_number": task.try_number}
        seen["state"], changes["state"] = task.state and str(task.state), state and str(state)
        return bool(self._run("update", TaskRecord, changes, seen).rowcount)

    def move_run(self, run: RunRecord, state: RunState, **changes: Any) -> bool:
        """The one door for a run's state. It brings `run` up to date if the move lands."""
        if landed := bool(self.update(RunRecord, {"id": run.id, "state": run.state}, state=state, **changes)):
            run.__data__.update(changes, state=state)
        return landed

    def keep_try(self, run: int, task_id: str, map_index: int, state: str | None = None) -> None:
        """Copy a task's latest try into its history, before its row is used for the next."""
        task = self.get(TaskRecord, run=run, task_id=task_id, map_index=map_index)
        if task and task.start_date and task.state not in (None, TaskState.UP_FOR_RETRY):
            kept = {name: getattr(task, name) for name in TryRecord._meta.fields}
            self.replace(TryRecord, **kept | {"state": state or task.state})

    def blob(self, digest: str | None) -> bytes:
        return bytes(self.values(BlobRecord, "data", digest=digest)[0][0])

    def put_blob(self, data: bytes) -> str:
        digest = hashlib.sha256(data).hexdigest()[:32]
        if not self.values(BlobRecord, "pinned", digest=digest):
            self.insert(BlobRecord, digest=digest, pinned=False, data=data)
        return digest

    def _cipher(self, create: bool) -> Any:
        from cryptography.fernet import Fernet

        path = self.settings.key_file
        if create and not path.exists():
            with self.write():
                if not path.exists() and not self.values(SecretRecord, "kind"):
                    _write_whole(str(path), Fernet.generate_key())
        try:
            return Fernet(path.read_bytes())
        except (OSError, ValueError) as error:
            raise TinyflowError(
                f"Cannot read the key to the stored secrets, {path}: {error}. Put it back from a backup. "
                "If it is lost, delete the stored Variables and Connections and add them again."
            ) from None

    def encrypt(self, text: str) -> str:
        return str(self._cipher(create=True).encrypt(text.encode(errors="surrogatepass")).decode())

    def decrypt(self, token: str) -> str:
        from cryptography.fernet import InvalidToken

        try:
            return str(self._cipher(create=False).decrypt(token).decode(errors="surrogatepass"))
        except InvalidToken:
            advice = "Put back the key that this database was used with."
            raise TinyflowError(f"{self.settings.key_file} does not open the stored secrets. {advice}") from None

    def put_xcom(self, run: int, task_id: str, map_index: int, key: str, text: str, length: int | None) -> None:
        value = "!" + self.encrypt(text) if text.startswith((Codec.SECRET, "!")) else text
        self.replace(XComRecord, run=run, task_id=task_id, map_index=map_index, key=key, length=length, value=value)

    def xcoms(self, run: int, **where: Any) -> list[tuple[str, int, str, str]]:
        """The (task, map index, key, encoded value) of each match, oldest first."""
        rows = sorted(self.values(XComRecord, "id task_id map_index key value", run=run, **where))
        return [(task, at, key, self.decrypt(text[1:]) if text[:1] == "!" else text) for _, task, at, key, text in rows]


class Storage:
    """Care of the database file as a whole."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def damage(self) -> list[str]:
        """The first few faults that SQLite finds in the file."""
        with self._store.errors():
            rows = self._store.connection.execute("PRAGMA integrity_check(10)").fetchall()
        return [text for (text,) in rows if text != "ok"]

    def check_writable(self) -> None:
        with self._store.write(patience=10):
            pass

    def copy_to(self, path: Path) -> None:
        """Write one snapshot of the database. Writers do not wait for it."""
        with closing(sqlite3.connect(path)) as target:
            self._store.connection.backup(target)

    def empty(self) -> None:
        """Delete the rows of every table."""
        connection = self._store.connection
        with self._store.write():
            for (table,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
                connection.execute(f'DELETE FROM "{table}"')

    def reclaim_space(self) -> None:
        """Shrink the file by the pages that deletions have freed."""
        connection = self._store.connection
        free = self._free_pages()
        while free:
            with self._store.write():
                # The sqlite3 module may take only one step of this statement, and a step frees one page.
                for _ in range(min(free, 2000)):
                    connection.execute("PRAGMA incremental_vacuum(1)").fetchall()
            before, free = free, self._free_pages()
            if free >= before:
                break
        # The file shrinks at a checkpoint, which no write may race.
        with closing(Lock(self._store.settings.run_folder / "write")) as lock:
            lock.acquire(wait=True)
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _free_pages(self) -> int:
        return int(self._store.connection.execute("PRAGMA freelist_count").fetchone()[0])


def mask(data: bytes, secrets: Collection[bytes], final: bool = True) -> tuple[bytes, int]:
    """`data` with each secret as ***, and how many bytes that covers: unless `final`, a secret may be half written."""
    if not secrets:
        return data, len(data)
    pattern = re.compile(b"|".join(map(re.escape, sorted(secrets, key=len, reverse=True))))
    end, longest = len(data), max(map(len, secrets))
    if not final:
        starts = range(max(0, end - longest + 1), end)
        end = next((at for at in starts if any(secret.startswith(data[at:]) for secret in secrets)), end)
        end = next((found.start() for found in pattern.finditer(data) if found.start() < end < found.end()), end)
    return pattern.sub(b"***", data[:end]), end


def mask_text(text: str, secrets: Collection[bytes]) -> str:
    return mask(text.encode(errors="replace"), secrets)[0].decode(errors="replace")


class Redactor:
    """The one door for what user code hands over to be stored or shown. It comes out with its secrets masked."""

    _COMMON_WORD = "[a-z]{1,10}"

    def __init__(self, settings: Settings, secrets: Iterable[str] = ()) -> None:
        """It knows these secrets, and those of the environment and the settings."""
        self.secrets = {*secrets, *settings.gather("tinyflow_secrets", settings=settings)} - {""}

    @functools.cached_property
    def encoded(self) -> set[bytes]:
        return {secret.encode(errors="replace") for secret in self.secrets}

    def text(self, text: str) -> str:
        return mask_text(text, self.encoded)

    def value(self, value: Json) -> Json:
        """JSON with *** for each secret in it, in keys and numbers too."""
        if isinstance(value, dict):
            return {self.value(key): self.value(part) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(part) for part in value]
        if isinstance(value, str):
            return self.text(value) if any(secret in value for secret in self.secrets) else value
        return "***" if type(value) is int and str(value) in self.secrets else value

    def name(self, name: str) -> str:
        """A tag or an owner. One that is a plain word, such as "postgres", is no leak of a password like it."""
        return name if re.fullmatch(self._COMMON_WORD, name) else self.text(name)

    def identifier(self, name: str) -> str:
        """A name that things are looked up by. A short or plain password may well turn up in one by chance."""
        for secret in sorted(self.secrets, key=len, reverse=True):
            if len(secret) >= 8 and not re.fullmatch(self._COMMON_WORD, secret):
                name = name.replace(secret, "***")
        return name

    def fields(self, fields: dict[str, Json], structure: Collection[str]) -> dict[str, Json]:
        """All fields masked, apart from those named in `structure`, which the scheduler decides with."""
        return {name: value if name in structure else self.value(value) for name, value in fields.items()}

    def description(self, graph: Json, details: Json) -> tuple[Json, Json]:
        """A DAG's graph and details, as `describe` makes them."""
        if not self.secrets:
            return graph, details
        graph = graph | {
            "tasks": [self._task(node) for node in graph["tasks"]],
            "groups": [self.fields(group, ("id", "parent", "mapped")) for group in graph["groups"]],
            "labels": [[up, down, self.value(label)] for up, down, label in graph["labels"]],
        }
        masked = self.fields(details, _DETAILS_STRUCTURE)
        for field in ("tags", "owners"):
            masked[field] = list(map(self.name, details[field]))
        masked["params"] = {}
        for name, param in details["params"].items():
            shown = {part: self.value(value) for part, value in param.items()}
            masked["params"][name] = param if shown == param else shown | {"masked": True}
        return graph, masked

    def _task(self, node: Json) -> Json:
        masked = self.fields(node, _TASK_STRUCTURE)
        return masked | {"owner": self.name(str(node["owner"]))} if "owner" in node else masked


# Ids, and what the scheduler decides with. Any other field, also one that is added later, is masked.
_TASK_STRUCTURE = frozenset(
    "task_id operator upstream group inputs size mapped_group callbacks inlets outlets trigger_rule weight_rule pool "
    "queue executor retries priority_weight pool_slots max_active_tis_per_dag max_active_tis_per_dagrun".split()
)
_DETAILS_STRUCTURE = frozenset(
    "dialect schedule timetable assets timezone missed_runs max_active_runs max_active_tasks "
    "max_consecutive_failed_dag_runs".split()
)


class Spool:
    """The files of one task process: its output, which it also locks; the secrets it has seen; and what it left."""

    def __init__(self, settings: Settings, name: str) -> None:
        self.settings, self.name, self.path = settings, name, f"{settings.run_folder}/{name}"
        self.lock: int | None = None  # In the task's process, the descriptor that holds it.

    def exists(self) -> bool:
        """In the task's process, this follows the file if its home has been moved."""
        if os.path.exists(self.path):
            return True
        if self.lock is not None:
            import psutil

            for file in psutil.Process().open_files():
                if file.fd == self.lock:
                    self.path = file.path
                    return True
        return False

    def _write_patiently(self, write: Callable[[], None]) -> None:
        """A full disk is waited out, for as long as the try is wanted."""
        while self.exists():
            with suppress(OSError):
                return write()
            time.sleep(1)

    def add_secret(self, secret: str) -> None:
        """It must be on record before the task can print it. The first line end follows any write that broke off."""
        line = f"\n{json.dumps(secret)}\n"
        try:
            self.append(line, ".secrets")
        except OSError:
            self._write_patiently(lambda: self.append(line, ".secrets"))

    def put_file(self, suffix: str, message: Json) -> None:
        self._write_patiently(lambda: _write_whole(self.path + suffix, json.dumps(message).encode()))

    def open(self) -> tuple[Lock, Lock]:
        """The file twice: locked, and to write output to. Children inherit copies of the second, so not the lock."""
        (lock := Lock(self.path)).acquire(wait=True)
        return lock, Lock(self.path)

    def size(self) -> int:
        try:
            return os.stat(self.path).st_size
        except FileNotFoundError:
            return 0

    def append(self, text: str, suffix: str = "") -> None:
        with open(self.path + suffix, "ab", opener=_private) as file:
            file.write(text.encode(errors="replace"))

    def redactor(self) -> Redactor:
        """It knows the secrets that the try has seen so far."""
        seen = []
        with suppress(FileNotFoundError), open(f"{self.path}.secrets", "rb") as file:
            for line in file:
                if line.endswith(b'"\n'):
                    with suppress(ValueError):
                        seen.append(json.loads(line))
        return Redactor(self.settings, seen)

    def secrets(self) -> set[bytes]:
        return self.redactor().encoded

    def read(self, offset: int, final: bool, limit: int = 1 << 20) -> tuple[bytes, int]:
        """Masked output from `offset` on, and the offset to go on from."""
        try:
            with open(self.path, "rb") as file:
                data = os.pread(file.fileno(), limit, offset)
        except FileNotFoundError:
            return b"", offset
        masked, used = mask(data, self.secrets(), final and len(data) < limit)
        return masked, offset + used

    def trim(self) -> None:
        """Give back the disk space of the middle, which no reader keeps, once the output is past its cap."""
        half = self.settings.getint("core", "max_log_bytes") // 2
        start, end = half + (2 << 20), self.size() - half
        if end <= start:
            return
        with suppress(OSError), open(self.path, "r+b") as file:
            if sys.platform == "linux":
                import ctypes

                # 3 is FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE.
                ctypes.CDLL(None).fallocate(file.fileno(), 3, ctypes.c_int64(start), ctypes.c_int64(end - start))
            else:
                import struct

                # 99 is F_PUNCHHOLE of macOS, which takes whole blocks only.
                start, end = start + -start % 4096, end - end % 4096
                fcntl.fcntl(file, 99, struct.pack("IIqq", 0, 0, start, end - start))

    def leave(self, outcome: Json) -> None:
        """Keep an outcome for the next scheduler. This is the only copy."""
        self.put_file(".outcome", outcome)

    def outcome(self) -> Json:
        with suppress(FileNotFoundError), open(f"{self.path}.outcome", "rb") as file:
            return json.load(file)

    def remove(self) -> None:
        for path in (f"{self.path}.outcome", f"{self.path}.secrets", self.path):
            with suppress(FileNotFoundError):
                os.unlink(path)


class LogPage(NamedTuple):
    text: str
    position: int  # Where to read on from.
    finished: bool  # The try is over and nothing is left to read.


class TryLog:
    """The output of one try: pieces in the database, then the rest in the spool of a process that may still write."""

    def __init__(self, store: Store, spool: Spool | None, **key: Any) -> None:
        self.store, self.spool, self.key = store, spool, key
        self._cursor: tuple[int, int] | None = None

    def _stored(self) -> list[Any]:
        return sorted(self.store.values(LogRecord, "position size spool spool_end", **self.key))

    def _unstored(self, stored: list[Any] | None, final: bool) -> Iterator[tuple[int, bytes, int]]:
        """The (position, data, spool offset after it) of each further piece, leaving out the middle past the cap."""
        if not self.spool or not (size := self.spool.size()):
            return
        if self._cursor is None:
            position, length, name, end = (stored or self._stored() or [(0, 0, "", 0)])[-1]
            self._cursor = position + length, end if name == self.spool.name else 0
        position, offset = self._cursor
        half = self.store.settings.getint("core", "max_log_bytes") // 2
        while offset < size:
            # A jump may land inside a secret, so what follows it is dropped as well.
            gap = size - half - offset if offset >= half else 0
            lead = max(map(len, self.spool.secrets()), default=0) if gap > 0 else 0
            position, offset = position + max(gap, 0) + lead, offset + max(gap, 0)
            data, end = self.spool.read(offset, final, min(1 << 20, max(half, 1 << 16)))
            if end == offset:
                return
            if data := data[lead:]:
                yield position, data, end
            position, offset = position + len(data), end

    def move(self, final: bool) -> bool:
        """Store some more of the spool. False if there is more to store now."""
        if self.spool and not final:
            self.spool.trim()
            if self._cursor and self._cursor[1] >= self.store.settings.getint("core", "max_log_bytes") // 2:
                return True  # Which part is the tail is known only at the end.
        for position, data, end in self._unstored(None, final):
            name = self.spool and self.spool.name
            self.store.insert(
                LogRecord, **self.key, position=position, size=len(data), spool=name, spool_end=end, data=data
            )
            self._cursor = position + len(data), end
            return self.spool is None or end >= self.spool.size()
        return True

    def append(self, data: bytes) -> None:
        """Add to the log of a try that has no process now, up to the cap."""
        position = sum(max(self._stored(), default=(0, 0))[:2])
        if position < self.store.settings.getint("core", "max_log_bytes") // 2:
            self.store.insert(
                LogRecord, **self.key, position=position, size=len(data), spool="", spool_end=0, data=data
            )

    def read(self, position: int, limit: int) -> tuple[str, int]:
        """About `limit` bytes of text from `position`, which counts from the end if negative, and where it ends."""
        import codecs

        stored = self._stored()
        if position < 0:
            at, size, name, end = stored[-1] if stored else (0, 0, "", 0)
            rest = self.spool.size() - (end if name == self.spool.name else 0) if self.spool else 0
            position = max(0, at + size + rest + position)
        wanted = (at for at, size, *_ in stored if at + size > position)
        pieces = ((at, self.store.values(LogRecord, "data", **self.key, position=at)[0][0], 0) for at in wanted)
        text, decoder = "", codecs.getincrementaldecoder("utf-8")("replace")
        for at, data, _ in itertools.chain(pieces, self._unstored(stored, final=False)):
            if at > position:
                text += f"\n[... {at - position:,} bytes left out: the log passed [core] max_log_bytes ...]\n"
            data = data[max(0, position - at) :][: limit - len(text)]
            text, position = text + decoder.decode(data), max(at, position) + len(data)
            if len(text) + 4 > limit:
                break
        return text, position - len(decoder.getstate()[0])


# ══ Running a try ═════════════════════════════════════════════════════════════════════════════════════════════════════
# User code, wherever it runs: importing a DAG file, and taking one task from its order to its outcome.


class Serializer(NamedTuple):
    """Stores one more type of value in XCom. `encode` may return anything that can itself be stored."""

    name: str
    accepts: Callable[[Any], bool]
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


class Codec:
    """Values to JSON text and back, keeping their types. Nothing is ever unpickled."""

    SECRET = '{"__type__": "secret"'
    _BUILT_IN: ClassVar[dict[str, Callable[[Any], Any]]] = {
        "tuple": tuple,
        "set": set,
        "frozenset": frozenset,
        "dict": dict,
    }

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @functools.cached_property
    def _serializers(self) -> dict[str, Serializer]:
        return {one.name: one for one in self.settings.gather("tinyflow_serializers")}

    def dumps(self, value: Any, dialect: Dialect = DIALECTS["tinyflow"]) -> str:
        if type(value) is int:
            return str(value)
        try:
            return json.dumps(self._encode(value, dialect.name != "tinyflow", dialect.legacy, top=True))
        except RecursionError:
            raise AirflowException("Cannot store a value that contains itself or is nested this deep.") from None

    def _encode(self, value: Any, text_keys: bool, flatten: bool, top: bool = False) -> Json:
        """Airflow turns dict keys into text; Airflow 2 also turns a tuple inside plain JSON into a list."""
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is list or (kind is tuple and flatten and not top):
            return [item if type(item) in _PLAIN else self._encode(item, text_keys, flatten) for item in value]
        if kind is dict:
            if "__type__" not in value and all(type(key) in (_PLAIN if text_keys else (str,)) for key in value):
                return {key: self._encode(item, text_keys, flatten) for key, item in value.items()}
            return {"__type__": "dict", "value": self._encode(list(map(list, value.items())), text_keys, False)}
        if kind in (tuple, set, frozenset):
            return {"__type__": kind.__name__, "value": self._encode(list(value), text_keys, False)}
        for serializer in self._serializers.values():
            if serializer.accepts(value):
                return {"__type__": serializer.name, "value": self._encode(serializer.encode(value), text_keys, False)}
        if isinstance(value, str | int | float):
            return value
        if isinstance(value, Mapping | tuple | list | MappedResults):
            plain = dict if isinstance(value, Mapping) else tuple if isinstance(value, tuple) else list
            return self._encode(plain(value), text_keys, flatten, top)
        raise AirflowException(
            f"Cannot store a value of type {kind.__module__}.{kind.__qualname__}. Return plain data, or write it to "
            "a file and return the path, or add a serializer for it with the tinyflow_serializers plugin hook."
        )

    def loads(self, text: str) -> Any:
        return json.loads(text, object_hook=self._decode) if '"__type__"' in text else json.loads(text)

    def _decode(self, data: dict[str, Any]) -> Any:
        if (name := data.get("__type__")) is None:
            return data
        if name == "secret":
            mask_secret(data["secrets"])
            return data["value"]
        if name not in self._BUILT_IN and name not in self._serializers:
            raise AirflowException(f"Cannot read a stored {name!r} value. Install the plugin that stored it.")
        return (self._BUILT_IN.get(name) or self._serializers[name].decode)(data["value"])

    @classmethod
    def guard(cls, text: str, secrets: Iterable[str]) -> str:
        """Mark a value that holds secrets, so that it is stored encrypted and its readers mask them."""
        held = [secret for secret in secrets if json.dumps(secret)[1:-1] in text]
        return f'{cls.SECRET}, "secrets": {json.dumps(held)}, "value": {text}}}' if held else text

    @classmethod
    def elements(cls, text: str) -> list[str]:
        """An encoded list, tuple, set or dict as its encoded elements, without running any plugin."""
        data, secrets = json.loads(text), []
        if text.startswith(cls.SECRET):
            data, secrets = data["value"], data["secrets"]
        if isinstance(data, dict):
            pairs = data["value"] if data.get("__type__") == "dict" else None if "__type__" in data else data.items()
            data = data["value"] if pairs is None else [{"__type__": "tuple", "value": pair} for pair in pairs]
        return [cls.guard(json.dumps(element), secrets) for element in data]


class MappedResults(Sequence[Any]):
    """What the instances of a mapped task returned, in index order. Each is decoded when it is used."""

    def __init__(self, texts: list[str], codec: Codec) -> None:
        self._texts, self._codec = texts, codec

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: Any) -> Any:
        found = self._texts[index]
        return self._codec.loads(found) if isinstance(found, str) else list(map(self._codec.loads, found))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


class EngineClient:
    """How user code reaches the engine. `TaskService` has the questions that `request` takes."""

    of_process: ClassVar[EngineClient | None] = (
        None  # For threads that user code starts, which do not inherit `_client`.
    )
    read_outside: ClassVar[set[str]] = (
        set()
    )  # Secrets read outside any try, as at a file's top level. Every try masks them.

    def __init__(self, settings: Settings, answer: Callable[[str, Json], Json], spool: Spool | None = None) -> None:
        self.settings, self.spool, self._answer = settings, spool, answer
        self.secrets: set[str] = set()
        self.runner: TaskRunner | None = None
        for secret in list(self.read_outside) if spool else ():
            self.hide(secret)

    def request(self, question: str, /, **arguments: Json) -> Json:
        if question == "trigger":  # Only this process knows what, in a conf, it has read as a secret.
            arguments["secrets"] = sorted(Redactor(self.settings, {*self.secrets, *self.read_outside}).secrets)
        answer = self._answer(question, arguments)
        if "error" in answer:
            kinds = (AirflowNotFoundException, DagRunAlreadyExists, ParamValidationError, StorageError)
            raise {kind.__name__: kind for kind in kinds}.get(answer["error"], AirflowException)(answer["message"])
        for secret in answer.get("secrets", ()):
            self.hide(secret)
        return answer["value"]

    def hide(self, secret: str) -> None:
        if secret and secret not in self.secrets:
            self.secrets.add(secret)
            if self.spool:
                self.spool.add_secret(secret)
            else:
                self.read_outside.add(secret)

    def current(self) -> _ClientInUse:
        """A context manager inside which user code reaches the engine through this link."""
        return _ClientInUse(self)


class _ClientInUse:
    def __init__(self, client: EngineClient) -> None:
        self._client, self._on_main_thread = client, on_main_thread()

    def __enter__(self) -> None:
        self._token, self._before = _client.set(self._client), EngineClient.of_process
        if self._on_main_thread:
            EngineClient.of_process = self._client

    def __exit__(self, *error: object) -> None:
        _client.reset(self._token)
        if self._on_main_thread:
            EngineClient.of_process = self._before


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


_client: ContextVar[EngineClient | None] = ContextVar("link", default=None)


def current_client() -> EngineClient:
    """The link of the try or import in progress. Other code, such as a script's top level, reaches the default home."""

    def answer(question: str, arguments: Json) -> Json:
        with Engine(settings) as engine:
            return TaskService(engine).answer(question, arguments)

    if client := _client.get() or EngineClient.of_process:
        return client
    return EngineClient(settings := current_settings(), answer)


def mask_secret(secret: Any) -> None:
    """Show this text, or all text inside this list or dict, as *** in what the current try stores and prints."""
    if isinstance(secret, str):
        for spelling in (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1]):  # As when a list of them is printed.
            current_client().hide(spelling)
    elif isinstance(secret, Mapping | list | tuple | set):
        for part in secret.values() if isinstance(secret, Mapping) else secret:
            mask_secret(part)


def get_current_context() -> Context:
    """The context of the task that is running."""
    if not (runner := current_client().runner):
        raise AirflowException("There is no current context: get_current_context() works only inside a running task.")
    return runner.context


class Context(MutableMapping[str, Any]):
    """What a task knows of its run. Each value is made on first use, so a task pays only for what it reads."""

    def __init__(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        self._values = {**(values or {}), **more}
        self._makers: Mapping[str, Callable[[TaskRunner], Any]] = {}
        self.runner: Any = None

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            self._values[key] = self._makers[key](self.runner)
        return self._values[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._values[key] = value

    def update(self, *others: Any, **more: Any) -> None:
        self._values.update(*others, **more)

    def __delitem__(self, key: str) -> None:
        self._values.pop(key, None)
        self._makers = {name: make for name, make in self._makers.items() if name != key}

    def __contains__(self, key: object) -> bool:
        return key in self._values or key in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter({**self._makers, **self._values})

    def __len__(self) -> int:
        return len({**self._makers, **self._values})

    def __repr__(self) -> str:
        return repr(dict(self))

    def copy(self) -> Context:
        twin = Context(self._values)
        twin._makers, twin.runner = self._makers, self.runner
        return twin

    __copy__ = copy


@contextmanager
def _time_limit(seconds: float | None, message: str) -> Iterator[None]:
    """Raise inside the block once time is up, and each second after that in case it is swallowed."""

    def expire(*_: object) -> None:
        raise AirflowTaskTimeout(message)

    if seconds is None:
        yield
        return
    if seconds <= 0:
        expire()
    handler = signal.signal(signal.SIGALRM, expire)
    left, interval = signal.setitimer(signal.ITIMER_REAL, seconds, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, left, interval)
        signal.signal(signal.SIGALRM, handler)


def _refuse_secret(name: str, what: str, redactor: Redactor) -> str:
    """A name cannot be masked or encrypted, since things are looked up by it."""
    if redactor.identifier(name) != name:
        raise AirflowException(f"{what} is stored as it is, so it must not hold a secret. Use another.")
    return name


def _after_failure(try_number: int, max_tries: int) -> TaskState:
    return TaskState.UP_FOR_RETRY if try_number <= max_tries else TaskState.FAILED


class RunFacts(NamedTuple):
    """A run as its tasks see it. Dates are seconds since the epoch."""

    id: int
    dag_id: str
    run_id: str
    run_type: str = "manual"
    state: str = "running"
    conf: Mapping[str, Json] = types.MappingProxyType({})
    cause: Json = None
    logical_date: float | None = None
    data_interval_start: float | None = None
    data_interval_end: float | None = None
    run_after: float | None = None
    queued_at: float | None = None
    start_date: float | None = None
    end_date: float | None = None


class TaskRequest(NamedTuple):
    """All that a process needs in order to run one try."""

    run: RunFacts
    task_id: str
    map_index: int
    try_number: int
    max_tries: int
    start_date: float | None


class TaskRunner:
    """One try of a task, in whichever process it runs: an order goes in, and an outcome comes out."""

    def __init__(self, task: BaseOperator, order: Json, client: EngineClient) -> None:
        self.task, self.dag, self.order, self.client = task.__copy__(), task.get_dag(), order, client
        run = RunFacts(**{name: order["run"][name] for name in RunFacts._fields if name in order["run"]})
        self.request = TaskRequest(run, *map(order.get, TaskRequest._fields[1:]))
        self.state: str = order.get("state", TaskState.RUNNING)
        self.error: BaseException | None = None
        self.ended_at: float | None = None
        self.skips: set[str] = set()  # Tasks to skip, once this one has succeeded.
        self.asset_events: dict[tuple[str, str | None], dict[str, Json]] = {}  # By (uri, alias).
        self.computed: set[int] = set()  # The ids of mapped values that came from tasks, and so are not templates.
        self.rendered: dict[str, str] = {}
        self.prepared = False  # Whether `task` is already built and rendered.
        self.inputs = {(row[0], row[2]): row[3] for row in order["inputs"]}  # The XComs that came with the order.
        self._unsent: dict[str, tuple[str, int | None]] = {}
        self.pushed: dict[str, tuple[str, int | None]] = {}
        for secret in order.get("secrets", ()):
            client.hide(secret)
        self.context = Context()
        self.context.runner = self
        self.context._makers = client.settings.context_makers(
            self.dag.dialect, order["run"]["logical_date"] is not None
        )

    def push(self, key: str, value: Any) -> None:
        """Add an XCom. It goes with the outcome, unless `flush` sends it sooner."""
        settings, key = self.client.settings, _check_text(key)
        text = settings.codec.dumps(value, self.dag.dialect)
        if len(text) > 1000 and len(text) > (limit := settings.getint("core", "max_xcom_bytes")):
            raise AirflowException(
                f"XCom {key!r} takes {len(text):,} bytes, and the limit, [core] max_xcom_bytes, is {limit:,}. "
                "Write the data to a file and pass its path."
            )
        length = len(value) if isinstance(value, list | tuple | set | frozenset | dict | MappedResults) else None
        if '"' in text or key != RETURN_KEY or self.client.secrets:
            redactor = Redactor(settings, self.client.secrets)
            text = Codec.guard(text, redactor.secrets)
            key = key if key == RETURN_KEY else _refuse_secret(key, "An XCom's key", redactor)
        self._unsent[key] = self.pushed[key] = text, length

    def flush(self) -> None:
        if self._unsent:
            self.client.request("xcom_set", values=self._unsent)
            self._unsent = {}

    def environment(self) -> dict[str, str]:
        """The variables that tell a child process which try it belongs to."""
        run = self.order["run"]
        return {
            **_run_environment(run["dag_id"], run["run_id"], run["logical_date"]),
            "AIRFLOW_CTX_TASK_ID": self.task.task_id,
            "AIRFLOW_CTX_DAG_OWNER": str(self.task.owner),
            "AIRFLOW_CTX_TRY_NUMBER": str(self.order["try_number"]),
            _MARKER: self.client.spool.name if self.client.spool else "",
        }

    def run(self, wind_up: Callable[[str], None] | None = None) -> Json:
        """Run the task, and give the outcome to record. Unless it has failed, `wind_up` is first told its state."""
        self.client.runner = self
        with self.client.current():
            try:
                try:
                    if self.order["time_left"] is None:
                        self._execute()
                    else:
                        self._execute_in_time()
                    if self.asset_events:
                        json.dumps(list(self.asset_events.values()))  # Their extras must be JSON.
                    outcome: dict[str, Json] = {"state": TaskState.SUCCESS}
                except (TaskDeferred, AirflowRescheduleException) as pause:
                    self.error, outcome = pause, self._pause(pause)
            except BaseException as error:
                self.error = error
                outcome = self._classify(error)
            if wind_up and outcome["state"] not in (TaskState.FAILED, TaskState.UP_FOR_RETRY):
                try:
                    wind_up(outcome["state"])
                except BaseException as error:
                    self.error = error
                    outcome = self._classify(error)
        self.state, self.ended_at = outcome["state"], time.time()
        if self.state == TaskState.SUCCESS:
            outcome |= {"skips": sorted(self.skips), "events": self._events()}
        return outcome | {"xcoms": self._unsent, "rendered": self.rendered}

    def prepare(self) -> None:
        """Build the operator of a mapped instance, and render its templates."""
        if isinstance(self.task, MappedOperator):
            self.task = self.task.unmap(self.task.expansion.pick(self.context, self.computed))
        task, context = self.task, self.context
        if self.dag.params or task.params:
            context["params"]  # Fails the task if the run's conf does not fit them.
        unrendered = task.__copy__()
        task.render_template_fields(context)
        for name in _template_fields(task):
            if holds_text(getattr(unrendered, name)):
                self.rendered[name] = str(getattr(task, name))
        self.client.settings.call("tinyflow_before_execute", task=task, unrendered=unrendered, context=context)
        self.prepared = True

    def _execute_in_time(self) -> None:
        limit = self.order.get("limit") or f"its execution_timeout of {self.task.execution_timeout}"
        with _time_limit(self.order["time_left"], f"The task ran past {limit}."):
            self._execute()

    def _execute(self) -> None:
        if not self.prepared:
            self.prepare()
        task, context, resume = self.task, self.context, self.order["resume"]
        if task._pre_execute_hook:
            task._pre_execute_hook(context)
        task.pre_execute(context)
        if task.on_execute_callback is not None:
            self._call(_as_list(task.on_execute_callback))
        try:
            if resume and (resume["data"] or resume["method"] != "execute"):
                parts = map(self.client.settings.codec.loads, resume["data"])
                result = task.resume_execution(
                    resume["method"], {k: v for part in parts for k, v in part.items()}, context
                )
            else:
                result = task.execute(context)
        finally:
            if task.map_index_template and self.order["map_index"] >= 0:
                with suppress(Exception):
                    self.rendered["map_index"] = str(task.render_template(task.map_index_template, context))
        self._push_result(result)
        if task._post_execute_hook:
            task._post_execute_hook(context, result)
        task.post_execute(context, result)

    def _push_result(self, result: Any) -> None:
        if self.task.do_xcom_push and result is not None:
            if self.task.multiple_outputs:
                if not isinstance(result, Mapping) or not all(isinstance(key, str) for key in result):
                    raise AirflowException(f"multiple_outputs needs a dict with text keys, not {result!r:.200}.")
                for key, value in result.items():
                    self.push(key, value)
            self.push(RETURN_KEY, result)
        if RETURN_KEY in self.order["feeds"]:
            length, limit = (
                self._unsent.get(RETURN_KEY, ("", None))[1],
                self.client.settings.getint("core", "max_map_length"),
            )
            if length is None:
                raise AirflowException(
                    f"A task expands over this result, so return a list or dict, not {result!r:.200}."
                )
            if length > limit:
                raise AirflowException(
                    f"A task expands over these {length:,} elements, but [core] max_map_length is {limit:,}. "
                    "Raise it, or return batches."
                )

    def _events(self) -> list[Json]:
        for asset in self.task.outlets:
            if isinstance(asset, Asset):
                self.asset_events.setdefault((asset.key[1], None), asset.describe() | {"through": None, "extra": {}})
        return list(self.asset_events.values())

    def _pause(self, pause: TaskDeferred | AirflowRescheduleException) -> Json:
        dumps = self.client.settings.codec.dumps
        resume = {"method": pause.method_name, "data": [dumps(dict(pause.kwargs))] if pause.kwargs else []}
        if isinstance(pause, AirflowRescheduleException):
            return {"state": TaskState.UP_FOR_RESCHEDULE, "resume": resume, "due": pause.reschedule_date.timestamp()}
        waits = [None if pause.timeout is None else pause.timeout.total_seconds(), self.order["time_left"]]
        trigger = Codec.guard(dumps(list(pause.trigger.serialize())), self.client.secrets)
        wait = min((seconds for seconds in waits if seconds is not None), default=None)
        return {"state": TaskState.DEFERRED, "resume": resume | {"trigger": trigger}, "wait": wait}

    def _classify(self, error: BaseException) -> Json:
        if isinstance(error, SystemExit) and error.code in (0, None):
            self.error = None
            return {"state": TaskState.SUCCESS}
        if isinstance(error, AirflowSkipException):
            print(f"Skipped. {error}".strip())
            self.error = None
            return {"state": TaskState.SKIPPED}
        if isinstance(error, AirflowTaskTimeout | AirflowTaskTerminated | KeyboardInterrupt):
            self._call([lambda context: self.task.on_kill()])
        print(text := format_error(error), end="", file=sys.stderr)
        final = isinstance(error, AirflowFailException | AirflowSensorTimeout | KeyboardInterrupt)
        state = TaskState.FAILED if final else _after_failure(self.order["try_number"], self.order["max_tries"])
        hook = self.client.settings.plugins.hook.tinyflow_after_error
        changes = isinstance(error, Exception) and not final and hook(runner=self, error=error)
        return {"state": state, "error": text} | (changes or {})

    def _call(self, callbacks: Iterable[Callable[[Context], Any]]) -> None:
        for callback in callbacks:
            try:
                callback(self.context)
            except (Exception, SystemExit) as error:
                print(f"A callback failed:\n{format_error(error)}", end="", file=sys.stderr)

    def call_back(self) -> None:
        """Run the callbacks that the recorded outcome calls for, or those that the order names."""
        owed, self.client.runner = self.order.get("callback"), self
        owner = self.dag if owed and not owed["task_id"] else self.task
        if owed and owed["reason"] and owner is self.task:
            self.error = AirflowException(owed["reason"])
        self.context.update({"reason": owed["reason"]} if owner is self.dag else {"exception": self.error})
        with self.client.current(), suppress(AirflowTaskTerminated):
            self._call(_callbacks(owner, owed["kind"] if owed else _CALLBACKS[self.state], self.client.settings))


_MARKER = "TINYFLOW_TRY"  # In the environment of every process of a try, so that those that leave its group are found.


@functools.lru_cache(8)
def _run_environment(dag_id: str, run_id: str, logical_date: float | None) -> dict[str, str]:
    date = "" if logical_date is None else from_timestamp(logical_date).isoformat()
    dates = {"AIRFLOW_CTX_LOGICAL_DATE": date, "AIRFLOW_CTX_EXECUTION_DATE": date} if date else {}
    return {"AIRFLOW_CTX_DAG_ID": dag_id, "AIRFLOW_CTX_DAG_RUN_ID": run_id} | dates


def holds_text(value: Any) -> bool:
    """Whether there is any text, and so perhaps a template, in the value of a template field."""
    if isinstance(value, _CONTAINERS):
        return any(map(holds_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str)


def _task_for(dag: DAG, order: Json) -> BaseOperator:
    """The task that an order is for. A DAG's callbacks get the context of its last task."""
    if order["task_id"] or dag.tasks:
        return dag.get_task(order["task_id"] or dag.task_ids[-1])
    (stand_in := BaseOperator(task_id="dag"))._dag = dag
    return stand_in


class _LocalModuleLoader(importlib.machinery.SourceFileLoader):
    """Reads the source each time: cached bytecode hides an edit that keeps the size within the same second."""

    def get_code(self, fullname: str) -> types.CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def is_local(path: str, settings: Settings) -> bool:
    """Whether a file is the user's own, and not part of an environment or of our state that lives in the home."""
    return _local_test(settings)(path)


def _local_test(settings: Settings) -> Callable[[str], bool]:
    folders = tuple(os.path.join(folder, "") for folder in settings.module_path)
    environment = (sys.prefix, os.path.dirname(os.__file__), os.path.join(sys.prefix, "lib"))
    # An environment may lie inside the home, be the home, or hold it, as /usr/local does.
    places = [os.path.join(place, "") for place in environment]
    others = tuple(place for place in places if not any(folder.startswith(place) for folder in folders))
    others += (str(settings.run_folder), str(settings.database))

    def is_own(path: str) -> bool:
        inside = next((path[len(folder) :] for folder in folders if f"{path}/".startswith(folder)), None)
        return inside is not None and not path.startswith(others) and "site-packages" not in inside

    return is_own


def extend_module_path(settings: Settings) -> None:
    """Let the home's modules be imported, after those in site-packages."""

    def find_local(folder: str) -> importlib.machinery.FileFinder:
        if not (is_local(folder, settings) and os.path.isdir(folder)):
            raise ImportError(folder)
        extensions = (importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES)
        return importlib.machinery.FileFinder(folder, extensions, (_LocalModuleLoader, [".py"]))

    if new := [folder for folder in settings.module_path if folder not in sys.path]:
        sys.path_hooks.insert(0, find_local)
        sys.path += new


def import_dags(path: str, source: bytes, settings: Settings, errors: list[str] | None = None) -> list[DAG]:
    """Run `source` as the file at `path`, and give the DAGs that it registers or names at its top level.

    Two DAGs with one id are an error. Given `errors`, that is added there, and the other DAGs are returned.
    """
    plugins = settings.plugins  # Found first, or each import would list the whole DAG folder in search of packages.
    extend_module_path(settings)
    if (archive := re.match(r".*?\.zip(?=/)", path)) and archive[0] not in sys.path:
        sys.path.append(archive[0])
    settings.call("tinyflow_before_import", settings=settings)
    stem = re.sub(r"\W", "_", os.path.splitext(os.path.basename(path))[0])
    name = f"tinyflow_dag_{zlib.crc32(os.fsencode(path)):08x}_{stem}"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__, code = path, compile(source, path, "exec", dont_inherit=True)
    # Tracebacks and inspect must show this source, which may be older than the file.
    linecache.cache[path] = (len(source), None, importlib.util.decode_source(source).splitlines(keepends=True), path)
    registered: list[DAG] = []
    tokens = _importing.set(registered), _open_groups.set(())
    try:
        exec(code, vars(module))
    except Exception as error:
        plugins.hook.tinyflow_import_failed(error=error)
        raise
    finally:
        _importing.reset(tokens[0])
        _open_groups.reset(tokens[1])
    found: dict[str, DAG] = {}
    twice = set()
    for dag in registered + [value for value in vars(module).values() if issubclass(type(value), DAG)]:
        if found.setdefault(dag.dag_id, dag) is not dag:
            twice.add(dag.dag_id)
    for dag_id in sorted(twice):
        error_text = f"This file makes two DAGs with the id {dag_id!r}. Rename one of them."
        if errors is None:
            raise AirflowException(error_text)
        errors.append(error_text)
    return [dag for dag_id, dag in found.items() if dag_id not in twice]


# ══ Child processes ═══════════════════════════════════════════════════════════════════════════════════════════════════
# The far side of the sockets: the fork server, the hosts that import DAG files, and the processes that run tries.


_MOST_FORKS = 8  # In one message to a fork server, each with up to three descriptors.
_ROOM_FOR_FDS = socket.CMSG_SPACE(4 * 3 * _MOST_FORKS)
_decode_line = json.JSONDecoder().raw_decode  # It touches fewer pages than `json.loads` does; see `_serve_forks`.


class Channel:
    """JSON messages over a socket, one a line. A message can carry descriptors."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.fds: deque[int] = deque()
        self.messages: deque[Json] = deque()
        self._pieces: list[bytes] = []

    def send(self, *message: Json) -> None:
        self.socket.sendall(json.dumps(message).encode() + b"\n")

    def fill(self) -> bool:
        """Read once. False if the other side is gone."""
        try:
            data, attached, _, _ = self.socket.recvmsg(1 << 16, _ROOM_FOR_FDS)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        for _, _, fds in attached:
            self.fds.extend(memoryview(fds).cast("i"))
        *ends, rest = data.split(b"\n")
        for end in ends:
            self.messages.append(_decode_line(b"".join([*self._pieces, end]).decode())[0])
            self._pieces = []
        if rest:
            self._pieces.append(rest)
            if len(self._pieces) % 1024 == 0 and sum(map(len, self._pieces)) > 1 << 30:
                raise ValueError("A message is over 1 GiB.")
        return bool(data)

    def receive(self) -> Json:
        """The next message, or None if the other side is gone."""
        while not self.messages:
            if not self.fill():
                return None
        return self.messages.popleft()


class _SocketClient(EngineClient):
    """Asks over a socket. A try whose scheduler is gone, or a fork of it, asks through files beside its spool."""

    def __init__(self, settings: Settings, channel: Channel, spool: Spool | None = None) -> None:
        super().__init__(settings, self._exchange, spool)
        self.channel, self.pid, self._turn, self._owed = channel, os.getpid(), threading.Lock(), 0
        self.lock: int | None = None
        self.interruptible = False

    def call(self, *message: Json) -> Json:
        """The reply to a message, or None if no scheduler is listening."""
        if os.getpid() != self.pid:
            return None
        with self._turn, suppress(OSError):
            self.channel.send(*message)
            self._owed += 1
            while True:  # A timeout may have interrupted an earlier call, whose reply then comes first.
                reply = self.channel.receive()
                self._owed -= 1
                if reply is None or not self._owed:
                    return reply and reply[0]

    def _exchange(self, question: str, arguments: Json) -> Json:
        if (answer := self.call("ask", question, arguments)) is not None:
            return answer
        if not self.spool:
            raise StorageError("The scheduler has stopped.")
        letter = f".{os.urandom(6).hex()}"
        self.spool.put_file(f"{letter}.ask", [question, arguments])
        wake(self.settings)
        while not os.path.exists(path := f"{self.spool.path}{letter}.answer"):
            if not self.spool.exists():
                raise StorageError("The try that this process belongs to is over.")
            time.sleep(0.02)
        answer = json.loads(Path(path).read_bytes())
        os.unlink(path)
        return answer


def _fork_server(described: str, location: str, state: str) -> NoReturn:
    """The entry point of every interpreter that we start: the fork server, or where forking is unsafe, one child."""
    role, settings = json.loads(described), Settings(location, state)
    settings.bundled.hook.tinyflow_start_interpreter()
    logging.basicConfig(stream=sys.stdout, level=logging.INFO, format=LOG_FORMAT)
    if role["kind"] != "server":
        signal.signal(signal.SIGTERM, _terminate)
        _prepare_tries()
        _child_main(role, settings, None)
    for name in itertools.chain(*settings.bundled.hook.tinyflow_preload(dag=None)) if role["preload"] else ():
        importlib.import_module(name)
    with suppress(TinyflowError):  # A bad setting is for a real import to report.
        _warm_up(settings, libraries=role["preload"])
        _read_ahead(settings)
    os.dup2(1, 2)  # From here on nobody reads our errors; until here, the user should.
    os.set_inheritable(role["fds"][0], False)
    _serve_libraries(Channel(socket.socket(fileno=role["fds"][0])), settings, role.get("libraries", []))


def _serve_libraries(channel: Channel, settings: Settings, names: list[str]) -> NoReturn:
    """Be a fork server that has these libraries imported. If one proves unsafe to fork, start afresh without it."""
    if names:
        signal.alarm(max(0, math.ceil(settings.getfloat("core", "dagbag_import_timeout"))))
        unsafe = settings.bundled.hook.tinyflow_import_libraries(names=names, settings=settings)
        signal.alarm(0)
        if unsafe:
            channel.socket.set_inheritable(True)  # The requests that wait in it are still unread.
            role = {"kind": "server", "preload": True, "fds": [channel.socket.fileno()]}
            role["libraries"] = [name for name in names if name.partition(".")[0] != unsafe.partition(".")[0]]
            os.execv(sys.executable, _interpreter(json.dumps(role), *settings.arguments))
    _serve_forks(channel, settings, None)


LOG_FORMAT = "[%(asctime)s] %(levelname)s - %(message)s"
FORK_IS_SAFE = sys.platform != "darwin"  # On macOS the system's frameworks crash in a fork that has not called exec.


def _interpreter(*arguments: str, preload: str = "tinyflow") -> list[str]:
    code = f"import sys, tinyflow, {preload}; tinyflow._fork_server(*sys.argv[1:])"
    return [sys.executable, "-P", "-c", code, *arguments]


def start_fork_server(settings: Settings, preload: str = "tinyflow", lean: bool = False) -> tuple[Any, socket.socket]:
    """Its process, and the socket on which it takes roles for `fork_child`, each followed by its number of "fds"."""
    from subprocess import DEVNULL, Popen

    ours, theirs = socket.socketpair()
    with theirs:
        role = json.dumps({"kind": "server", "preload": not lean, "fds": (fds := [theirs.fileno()])})
        command = _interpreter(role, *settings.arguments, preload=preload)
        return Popen(command, stdin=DEVNULL, stdout=DEVNULL, pass_fds=fds, start_new_session=True), ours


def fork_child(
    role: Json, fds: list[int], settings: Settings, dags: dict[str, DAG] | None, close: Iterable[int]
) -> int:
    """Start a child in a session of its own, with `fds` but not those in `close`, and give its pid.

    The first of `fds` is its socket. A "worker" takes two more: the lock and the output that `Spool.open` gives.
    """
    if not (pid := os.fork()):
        for inherited in close:
            os.close(inherited)
        os.setsid()
        _child_main(role | {"fds": fds}, settings, dags)
    for fd in fds:
        os.close(fd)
    return pid


def _serve_forks(channel: Channel, settings: Settings, dags: dict[str, DAG] | None) -> NoReturn:
    """Fork a child for each request, and report those that end badly.

    Each page of memory that a child or we touch after a fork is copied, and that is most of what a try costs. So what
    can be is done once beforehand, or by the engine, and children are reaped between requests and not by a signal.
    """
    import select

    names: dict[int, str] = {}
    (poll := select.poll()).register(channel.socket, select.POLLIN)
    signal.signal(signal.SIGTERM, _terminate)
    _prepare_tries()
    gc.freeze()  # Or each child's first collection would copy every page.
    with suppress(OSError):
        while not poll.poll(100 if names else None) or channel.fill():
            while channel.messages:
                for role in channel.messages.popleft():
                    fds = [channel.fds.popleft() for _ in range(role["fds"])]
                    names[fork_child(role, fds, settings, dags, (channel.socket.fileno(), *channel.fds))] = role["name"]
            while names and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if (name := names.pop(ended[0], None)) and ended[1]:
                    channel.send("exited", name, os.waitstatus_to_exitcode(ended[1]))
    os._exit(0)


def _terminate(number: int, frame: object) -> None:
    """TERM is an exception in a task's code, once; is ignored while its result is handed over; and else is fatal."""
    client = EngineClient.of_process
    if not (isinstance(client, _SocketClient) and client.runner and client.pid == os.getpid()):
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
    elif client.interruptible:
        client.interruptible = False
        raise AirflowTaskTerminated("The task was told to stop.")


@functools.cache
def _prepare_tries() -> None:
    """Set up, once and before they are forked, what the forks of a try inherit."""

    def hold_term(how: int) -> None:
        if getattr(EngineClient.of_process, "lock", None) is not None:
            signal.pthread_sigmask(how, [signal.SIGTERM])

    def leave_try() -> None:
        # A fork must not keep the lock or socket by which the try is known to be alive. And Python drops a signal
        # that comes just after a fork, so a pool that ends its workers at once would hang without the default action.
        if isinstance(client := EngineClient.of_process, _SocketClient) and client.lock is not None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            hold_term(signal.SIG_UNBLOCK)
            os.close(client.lock)
            client.channel.socket.close()
            client.lock = None
            if client.spool:
                client.spool.lock = None

    hold, release = (functools.partial(hold_term, how) for how in (signal.SIG_BLOCK, signal.SIG_UNBLOCK))
    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=leave_try)


def _child_main(role: Json, settings: Settings, dags: dict[str, DAG] | None) -> NoReturn:
    """Be one kind of child, and never return to the code that forked."""
    status = 1
    try:
        for fd in role["fds"]:
            os.set_inheritable(fd, role["exec"])
        if role["exec"]:
            os.execv(sys.executable, _interpreter(json.dumps(role | {"exec": False}), *settings.arguments))
        channel = Channel(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, role["fds"][0]))
        if role["kind"] == "worker":
            _run_task_process(channel, Spool(settings, role["name"]), role["fds"][1], role["fds"][2], dags)
        elif role["kind"] == "libraries":
            _serve_libraries(channel, settings, role["libraries"])
        elif "module" in role:  # A plugin's own kind of child.
            getattr(importlib.import_module(role["module"]), role["kind"])(channel, settings, role)
        else:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            channel.send("started", os.getpid())
            client = EngineClient.of_process = _SocketClient(settings, channel)
            {"parser": _parse, "host": _host, "triggers": _run_triggers}[role["kind"]](client, channel.receive()[0])
        status = 0
    except BaseException as error:
        print(format_error(error), end="", file=sys.stderr)
    finally:
        with suppress(BaseException):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def _load(code: Json, client: EngineClient) -> dict[str, DAG]:
    """The DAGs in what `Scheduler.code_of` gave: a stored file, or a DAG sent from a script."""
    data, settings = code["data"].encode("latin-1"), client.settings
    timeout = settings.getfloat("core", "dagbag_import_timeout")
    with _time_limit(timeout if timeout > 0 else None, f"The DAG's import took over {timeout:g} s."):
        if "sys_path" in code:
            sys.path[:] = code["sys_path"]
            for secret in code["secrets"]:
                client.hide(secret)
            settings.plugins.hook.tinyflow_before_import(settings=settings)
            dags = [importlib.import_module("pickle").loads(data)]  # From the engine's own process, never from a store.
        else:
            dags = import_dags(code["path"], data, settings, errors=[])
            # A process that multiprocessing spawns imports this for `__main__`, and so finds the DAG's functions.
            sys.modules["__main__"].__spec__ = importlib.machinery.ModuleSpec("tinyflow_plugins.runtime.spawned", None)
            os.environ["TINYFLOW_SPAWNED"] = json.dumps([code["path"], *settings.arguments])
    for dag in dags:
        for task in dag.tasks:
            task.link_results()
    return {dag.dag_id: dag for dag in dags}


class ImportFindings(NamedTuple):
    """What the import of a DAG was seen to do."""

    doubt: str | None  # Why a fork of it may differ from a fresh import. None: a run's tries can share it.
    libraries: list[str]  # The third-party modules that can be imported ahead of it.
    files: dict[str, list[int] | None]  # What it read or looked for, each with its `file_signature`.
    folders: list[str]  # Those of which it only learnt that they exist.


def _host(client: _SocketClient, code: Json) -> None:
    """Import a DAG once and fork a run's tries, unless forking could give them other results than importing would."""
    finish_watching = client.settings.bundled.hook.tinyflow_watch_import()
    dags = _load(code, client)
    findings = finish_watching()
    if findings.doubt:
        return client.channel.send("loaded", findings._asdict())
    if "sys_path" in code:  # A script's fork server is lean, so what its one DAG needs is imported here.
        (dag,) = dags.values()
        for name in client.settings.gather("tinyflow_preload", dag=dag):
            importlib.import_module(name)
    client.settings.call("tinyflow_before_fork", dags=list(dags.values()), settings=client.settings)
    client.settings.plugins.calls("tinyflow_wind_up")
    client.channel.send("loaded", findings._asdict())
    _serve_forks(client.channel, client.settings, dags)


def _run_task_process(channel: Channel, spool: Spool, lock: int, output: int, dags: dict[str, DAG] | None) -> None:
    """Be the process of one try."""
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    client = EngineClient.of_process = _SocketClient(spool.settings, channel, spool)
    client.lock = spool.lock = lock
    is_wound_up = False

    def wind_up(is_last: bool, patience: float = math.inf) -> None:
        nonlocal is_wound_up
        if not is_wound_up and os.getpid() == client.pid:
            is_wound_up = is_last
            spool.settings.call("tinyflow_wind_up", is_last=is_last, patience=patience)

    _run_request(client, spool, dags, wind_up)
    runner = client.runner
    # A try that was told to stop does not wait for its threads.
    if runner and not isinstance(runner.error, AirflowTaskTimeout | AirflowTaskTerminated | KeyboardInterrupt):
        client.runner = None  # From here on, TERM is fatal.
        # A failure may have skipped whatever was to stop a thread, and the retry must not wait for that.
        wind_up(is_last=True, patience=spool.settings.getfloat("core", "killed_task_cleanup_time"))


def _run_request(
    client: _SocketClient, spool: Spool, dags: dict[str, DAG] | None, wind_up: Callable[[bool], None]
) -> None:
    """Wait for one order and carry it out. The outcome is kept whether or not a scheduler is there to hear it."""
    if (order := client.call("started", os.getpid())) is None:
        return spool.leave({"state": TaskState.SCHEDULED})  # The scheduler may have recorded a try that never began.
    if not order:
        return None
    try:
        if not dags:
            dags = _load(order["code"], client)
            if order["time_left"] is not None:
                client.call("ask", "imported", {})
        if order["run"]["dag_id"] not in dags:
            raise AirflowException(f"The DAG's file no longer makes a DAG called {order['run']['dag_id']!r}.")
        runner = TaskRunner(_task_for(dags[order["run"]["dag_id"]], order), order, client)
    except BaseException as error:
        print(text := format_error(error), end="", file=sys.stderr)
        outcome = {"state": _after_failure(order["try_number"], order["max_tries"]), "error": text}
        return spool.leave(outcome)
    for name, value in runner.environment().items():
        os.environ[name] = value
    client.interruptible = True
    if "callback" in order:
        runner.call_back()
    else:
        # What the task has left to threads and buffers is part of its work, so that comes before its result.
        outcome = runner.run(lambda state: wind_up(_CALLBACKS.get(state) not in order["callbacks"]))
        client.interruptible = False
        if os.getpid() != client.pid:
            return  # A fork of the task has fallen out of it.
        sys.stdout.flush()
        sys.stderr.flush()
        if (owed := client.call("finish", outcome)) is None:
            spool.leave(outcome | {"xcoms": runner.pushed})  # A restored database lacks those that were sent before.
            owed = runner.state in _CALLBACKS
        if not owed:
            return
        runner.call_back()
    sys.stdout.flush()
    if client.call("called_back") is None:
        spool.leave((spool.outcome() or {}) | {"called_back": True})


_WARM_UP_DAG = """
from tinyflow import DAG, task
with DAG("rehearsal", schedule={schedule!r}):
    step = task(lambda value, text: value + 1, task_id="step")
    step(step(0, None), {text!r})
"""


def _warm_up(settings: Settings, libraries: bool) -> None:
    """Import a DAG of our own and run its task a few times, so that each fork finds the caches on its path filled."""
    stage, environment, path = Settings(settings.run_folder / "rehearsal.db"), dict(os.environ), "/rehearsal"
    stage.plugins = settings.bundled  # No file is made, and no code of the user's hears of it.
    source = _WARM_UP_DAG.format(schedule="@daily" if libraries else None, text="{{ ds }}" if libraries else "")
    order: Json = {"run": {"dag_id": "rehearsal", "run_id": "", "logical_date": 0, "conf": {}}, "task_id": "step__1"}
    order |= {"inputs": [["step", -1, RETURN_KEY, "1"]], "try_number": 1, "max_tries": 0, "feeds": []}
    order |= {"time_left": None, "resume": None, "callbacks": []}
    with EngineClient(stage, lambda *_: {"value": None}).current():
        for _ in range(10 if libraries else 1):  # Python adapts a function's bytecode after a few calls.
            (dag,) = import_dags(path, source.encode(), stage)
            _report_on(dag, path, {})
    for _ in range(10):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.sendall(json.dumps([order]).encode() + b"\n[false]\n")
            ours.shutdown(socket.SHUT_WR)  # Any further question fails, and does not wait.
            spool = Spool(stage, "")
            _run_request(_SocketClient(stage, Channel(theirs), spool), spool, {dag.dag_id: dag}, lambda is_last: None)
    for name in [name for name in sys.modules if name.startswith("tinyflow_dag_")]:
        del sys.modules[name]
    for name in os.environ.keys() - environment:
        del os.environ[name]
    os.environ.update(environment)


def _read_ahead(settings: Settings) -> None:
    """Fill the caches that depend on the real settings, which every child would otherwise fill for itself."""
    settings.bundled.calls("tinyflow_register")
    settings.bundled.hook.tinyflow_secrets(settings=settings)
    _local_test(settings)


def _run_triggers(client: _SocketClient, _: Json) -> None:
    orders = Channel(socket.socket(fileno=client.channel.fds.popleft()))
    extend_module_path(client.settings)
    client.settings.plugins.hook.tinyflow_before_import(settings=client.settings)
    client.settings.plugins.hook.tinyflow_serve_triggers(orders=orders, client=client)


def file_signature(path: str) -> list[int] | None:
    """What changes when a file or folder does. None if there is none."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_mtime_ns, status.st_size, status.st_ino]


_LARGEST_SOURCE = 20_000_000


def _mentions_dags(source: bytes) -> bool:
    text = source.lower()
    return (b"airflow" in text or b"tinyflow" in text) and (b"dag" in text or b"asset" in text)


def _read_source(member: str, archive: Any) -> bytes:
    size = archive.getinfo(member).file_size if archive else os.path.getsize(member)
    if size > _LARGEST_SOURCE:
        raise AirflowException(f"{member} is over {_LARGEST_SOURCE:,} bytes. Keep data out of Python files.")
    with archive.open(member) if archive else open(member, "rb", buffering=0) as file:
        return bytes(file.read())


def dag_sources(
    path: str, settings: Settings, safe_mode: bool = True, errors: list[str] | None = None
) -> Iterator[tuple[str, bytes]]:
    """The path and source of a file, or of each Python file in a zip, that is worth importing.

    Given `errors`, a member of a zip that cannot be read is named there, and the others are still given.
    """
    wanted = None
    if name := settings.get("core", "might_contain_dag_callable"):
        extend_module_path(settings)
        module, _, function = name.rpartition(".")
        wanted = None if module == "airflow.utils.file" else getattr(importlib.import_module(module), function)
    with ExitStack() as stack:
        archive = (
            stack.enter_context(importlib.import_module("zipfile").ZipFile(path)) if path.endswith(".zip") else None
        )
        for member in sorted(name for name in archive.namelist() if name.endswith(".py")) if archive else [path]:
            if member.startswith("__MACOSX/"):
                continue
            try:
                source = _read_source(member, archive)
            except Exception as error:
                if errors is None or not archive:
                    raise
                errors.append(f"Cannot read {member}: {error}")
                continue
            if not (safe_mode and settings.getboolean("core", "dag_discovery_safe_mode")) or (
                wanted(member, zip_file=archive) if wanted else _mentions_dags(source)
            ):
                yield os.path.join(path, member), source  # An absolute member is the file itself.


def _parse(client: _SocketClient, request: Json) -> None:
    """Import a file and report its DAGs, with the local files that they depend on."""
    settings, written = client.settings, set[str]()
    stamps: dict[str, Any] = {}
    folders: dict[str, Any] = {}

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("open", "os.listdir", "os.scandir") and isinstance(arguments[0], str | os.PathLike):
            path = os.path.abspath(arguments[0])
            if isinstance(path, str) and is_own(path) and "__pycache__" not in path:
                if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
                    written.add(path)
                by_import = event != "open" and sys._getframe(1).f_code.co_filename.startswith("<frozen importlib")
                is_home = path == str(settings.home)  # Its time changes whenever the database is opened.
                (folders if by_import or is_home else stamps).setdefault(path, file_signature(path))

    if (timeout := settings.getfloat("core", "dagbag_import_timeout")) > 0:
        signal.alarm(int(timeout) + 5)  # In case the engine, which would end us, dies first.
    is_own = _local_test(settings)
    sys.addaudithook(watch)
    report: dict[str, Json] = {"dags": [], "sources": {}}
    errors: list[str] = []
    imported: list[tuple[str, DAG]] = []

    @contextmanager
    def noting_errors() -> Iterator[None]:
        """One bad DAG, or one bad member of a zip, does not take the others with it."""
        try:
            yield
        except BaseException as error:
            errors.append(format_error(error))
            if isinstance(error, SystemExit):
                errors.append("A DAG file must not exit while it is imported.\n")
            if isinstance(error, ImportError):  # The missing module may yet be added or installed.
                stamps.update(folders)
                elsewhere = [folder for folder in sys.path if not is_own(folder) and folder not in stamps]
                stamps.update({folder: file_signature(folder) for folder in elsewhere})

    finish_watching = settings.bundled.hook.tinyflow_watch_import()
    with noting_errors():
        for path, source in dag_sources(request["path"], settings, errors=errors):
            with noting_errors():
                imported += [(path, dag) for dag in import_dags(path, source, settings, errors)]
                report["sources"][path] = source.decode("latin-1")
    findings = finish_watching()
    for path, dag in imported:
        with noting_errors():
            found = _report_on(dag, path, request)
            notes = {"libraries": findings.libraries, "import_doubt": findings.doubt}
            found["graph"].update({name: note for name, note in notes.items() if note})
            report["dags"].append(found)
    if errors:
        text = "".join(error if error.endswith("\n") else f"{error}\n" for error in errors)
        report["error"] = Redactor(settings, client.secrets).text(text)
    client.channel.send(
        "parsed", report | {"stamps": {path: stamps[path] for path in list(stamps) if path not in written}}
    )


def _report_on(dag: DAG, path: str, request: Json) -> Json:
    client = current_client()
    found: dict[str, Json] = describe(dag, client.settings) | {"fileloc": path, "borrowed": dag.fileloc != path}
    if found["details"]["timetable"] is None:
        return found | _plan_custom(dag, found["details"], client, request)
    earliest = found["details"]["start_date"]
    limits = TimeRestriction(None if earliest is None else from_timestamp(earliest), None, dag.catchup)
    dag.timetable.plan(None, limits, datetime.now(UTC))  # What the scheduler cannot work out is this file's error.
    return found


def _plan_custom(dag: DAG, details: Json, client: EngineClient, request: Json) -> Json:
    """Ask a custom timetable for its next slots, here where user code may run."""
    cursor = None if request.get("window") else client.request("cursor", dag_id=dag.dag_id)
    earliest, latest = request.get("window") or (details["start_date"], details["end_date"])
    limits = TimeRestriction(to_pendulum(earliest), to_pendulum(latest), "window" in request or details["catchup"])
    last, slots = cursor and DataInterval(*map(to_pendulum, cursor)), list[Json]()
    while len(slots) < request.get("count", 1):
        if not (slot := dag.timetable.next_dagrun_info(last_automated_data_interval=last, restriction=limits)):
            break
        last = slot.data_interval
        slots.append([moment.timestamp() for moment in (*last, slot.run_after)])
        _stored_slot(slots[-1])  # A date that cannot be stored is this file's error.
    return {"cursor": cursor, "slots": slots}


# ══ Executors ═════════════════════════════════════════════════════════════════════════════════════════════════════════
# Where a try runs: the scheduler's side of the sockets, and the sequential and local executors.


class Loop:
    """Waits for sockets and timers. What they bring goes to `inbox`, which the scheduler empties in a transaction."""

    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()
        self.inbox: deque[Callable[[], Any]] = deque()
        self.afterwards: deque[Callable[[], Any]] = deque()  # What must wait until the transaction is on disk.
        self._timers: list[tuple[float, int, Callable[[], Any]]] = []
        self._serial = itertools.count()

    def post(self, action: Callable[..., Any], *arguments: Any) -> None:
        self.inbox.append(functools.partial(action, *arguments))

    def after_commit(self, action: Callable[..., Any], *arguments: Any) -> None:
        self.afterwards.append(functools.partial(action, *arguments))

    def later(self, seconds: float, action: Callable[[], Any]) -> None:
        """Post an action after some time, however the wall clock is set meanwhile."""
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._serial), action))

    def wait(self, seconds: float) -> None:
        seconds = min(seconds, self._timers[0][0] - time.monotonic()) if self._timers else seconds
        for key, events in self.selector.select(0 if self.inbox else max(seconds, 0)):
            key.data(events)
        while self._timers and self._timers[0][0] <= time.monotonic():
            self.inbox.append(heapq.heappop(self._timers)[2])


_MESSAGES: dict[str, tuple[type, ...]] = {
    "started": (int,),
    "loaded": (dict,),
    "exited": (str, int),
    "parsed": (dict,),
    "ask": (str, dict),
}
_MESSAGES |= {"finish": (object,), "called_back": ()}


_Role = tuple[Json, list[socket.socket | Lock]]


class _Peer:
    """A child process as the loop sees it. Its message `["x", ...]` calls `on_x(...)`. Sending never blocks."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self.loop, self.name = scheduler, scheduler.loop, scheduler.new_name()
        self.channel: Channel | None = None
        self.pid, self.status = 0, 0
        self._unsent: deque[tuple[memoryview, Sequence[int]]] = deque()
        self._backed_up = False

    def connect(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.channel = Channel(sock)
        self.loop.selector.register(sock, selectors.EVENT_READ, self._ready)
        self.scheduler.peers[self.name] = self

    def role(self, kind: str, files: Sequence[Lock] = ()) -> _Role:
        """What a fork server needs in order to start this child. If it is dropped, its files close."""
        ours, theirs = socket.socketpair()
        self.connect(ours)
        role = {"kind": kind, "name": self.name, "exec": not FORK_IS_SAFE, "fds": 1 + len(files)}
        return role, [theirs, *files]

    @property
    def is_backed_up(self) -> bool:
        """Whether messages wait here for it, and with them the descriptors that they carry."""
        return self._backed_up

    def fork(self, children: Sequence[_Role]) -> None:
        """Have this process start children. It copies fewer of its pages if it forks several in a row."""
        for first in range(0, len(children), _MOST_FORKS):
            batch = children[first : first + _MOST_FORKS]
            self._queue([role for role, _ in batch], [file.detach() for _, files in batch for file in files])

    def send(self, message: Json, fds: Sequence[int] = ()) -> None:
        """Send a message, and hand over these descriptors with it."""
        self._queue([message], fds)

    def _queue(self, parts: list[Json], fds: Sequence[int]) -> None:
        self._unsent.append((memoryview(json.dumps(parts).encode() + b"\n"), fds))
        self._flush()

    def _flush(self) -> None:
        while self._unsent:
            (data, fds), ours = self._unsent[0], self.channel and self.channel.socket
            try:
                sent = len(data) if not ours else socket.send_fds(ours, [data], fds) if fds else ours.send(data)
            except BlockingIOError:
                break
            except OSError:
                sent = len(data)  # It is gone, which reading will tell us.
            for fd in fds:
                os.close(fd)
            self._unsent[0] = data[sent:], ()
            if sent == len(data):
                self._unsent.popleft()
        if self.channel and self._backed_up != bool(self._unsent):
            self._backed_up = not self._backed_up
            events = selectors.EVENT_READ | selectors.EVENT_WRITE * self._backed_up
            self.loop.selector.modify(self.channel.socket, events, self._ready)

    def _ready(self, events: int) -> None:
        if events & selectors.EVENT_WRITE:
            self._flush()
        if (channel := self.channel) and events & selectors.EVENT_READ:
            try:
                alive = channel.fill()
                while channel.messages:
                    kind, *arguments = channel.messages.popleft()
                    if not _fits(arguments, _MESSAGES[kind]):
                        raise ValueError(kind)
                    self.loop.post(getattr(self, f"on_{kind}"), *arguments)
            except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
                alive = False  # User code has written to our socket.
            if not alive:
                self.close()
                self.loop.post(self.on_close)

    def close(self) -> None:
        if channel := self.channel:
            self.channel = None
            self.loop.selector.unregister(channel.socket)
            channel.socket.close()
            self._flush()

    def on_ask(self, question: str, arguments: Json) -> None:
        self.loop.after_commit(self.send, TaskService(self.scheduler.engine).answer(question, arguments))

    def on_exited(self, name: str, status: int) -> None:
        if child := self.scheduler.peers.get(name):
            child.status = status
            child.close()
            child.on_close()

    def on_close(self) -> None:
        """It has closed its socket or died. This may be called more than once."""


def cause_of_death(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}" if status else "ended without a result"
    hint = ", which is how the system ends a process when memory runs out" * (-status == signal.SIGKILL)
    return f"was killed by {next((one.name for one in signal.Signals if one == -status), -status)}{hint}"


class _ForkServer(_Peer):
    """A clean, single-threaded process to fork from, whatever threads and connections the engine's process has."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self.process, ours = start_fork_server(
            scheduler.settings, lean=bool(scheduler.pickled) and not scheduler.serves
        )
        self.connect(ours)

    def on_close(self) -> None:
        if (status := self.process.wait()) > 0:
            raise TinyflowError(
                f"Cannot start task processes: {sys.executable} exited with status {status}; see above."
            )


class _LibraryServer(_Peer):
    """A fork server that keeps a DAG's third-party libraries imported, so that importing the DAG again is cheap."""

    IDLE_SECONDS, MOST_SECONDS = 30, 600  # A library may have read its own settings, so it is not kept for ever.

    def __init__(self, scheduler: Scheduler, libraries: tuple[str, ...]) -> None:
        super().__init__(scheduler)
        self.has_failed = False
        self._born = self._last_use = time.monotonic()
        role, files = self.role("libraries")
        scheduler.fork_server().fork([(role | {"libraries": libraries}, files)])
        self.loop.later(self.IDLE_SECONDS, self._expire)

    def fork(self, children: Sequence[_Role]) -> None:
        self._last_use = time.monotonic()
        super().fork(children)

    def on_close(self) -> None:
        """A library has crashed or hung it. Until it expires, the DAG's own processes find that out and report it."""
        self.has_failed = True
        self.scheduler.peers.pop(self.name, None)

    def _expire(self) -> None:
        now = time.monotonic()
        # It reports how its children end, so it stays for those that are running.
        has_children = any(getattr(peer, "parent", None) is self for peer in self.scheduler.peers.values())
        is_stale = now - self._last_use >= self.IDLE_SECONDS and not has_children
        if is_stale or now - self._born >= self.MOST_SECONDS:
            self.scheduler.forget_library_server(self)
        if self.has_failed or is_stale:
            self.scheduler.forget_library_server(self)
            self.close()
            self.scheduler.peers.pop(self.name, None)
        else:
            self.loop.later(self.IDLE_SECONDS, self._expire)


def _output_of(process: psutil.Process) -> str:
    """The file that a process prints to. On Linux, psutil would examine all of its descriptors to say so."""
    if sys.platform == "linux":
        return os.readlink(f"/proc/{process.pid}/fd/1")
    return next((file.path for file in process.open_files() if file.fd == 1), "")


def _runs_in_another_home(spool: Spool, pid: int) -> bool:
    """Whether this process prints to a spool of the same name, but not to ours."""
    import psutil

    with suppress(psutil.Error, OSError):
        output = _output_of(psutil.Process(pid))
        is_namesake = os.path.basename(output).removesuffix(" (deleted)") == spool.name
        return is_namesake and output != os.path.realpath(spool.path)
    return False


def processes_of(spool: Spool, pid: int) -> list[int]:
    """The live processes of a try: those in the session of `pid`, those that carry its marks, and their children."""
    import psutil

    found, children, path = [], defaultdict[int, list[int]](list), os.path.realpath(spool.path)
    for other in set(psutil.pids()) - {0, os.getpid()}:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(other)
            with process.oneshot():
                if process.status() == psutil.STATUS_ZOMBIE:
                    continue
                children[process.ppid()].append(other)
            is_in_session = pid and os.getsid(other) == pid
            if is_in_session or process.environ().get(_MARKER) == spool.name or _output_of(process) == path:
                found.append(other)
    return [*{*found, *reach(found, lambda parent: children.get(parent, ()))}]


def signal_each(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


class Worker:
    """The place where one try runs. It reports to its job with `finish`, `called_back` and last `end`."""

    spool: Spool
    handle = ""  # Stored with the try, for `Executor.adopt`.
    is_clean = False  # The try has left its spool empty, and another will use it.

    def begin(self, order: Json) -> None:
        """Run the order. The try is on record by now."""

    def acknowledge(self, call_back: bool) -> None:
        """The outcome is on record. If `call_back`, run the task's callbacks."""

    def stop(self) -> None:
        """End the try and all of its processes."""

    def check(self) -> None:
        """Called once a second, to notice a death that nothing reported."""


class Executor:
    """Finds workers for jobs. Its methods are called inside the scheduler's transaction, and must not block."""

    capacity = math.inf

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler

    def submit(self, attempt: Attempt) -> None:
        """Call `attempt.start(worker)`, now or from a later action of the loop, unless `attempt.over` by then."""
        raise NotImplementedError

    def adopt(self, attempt: Attempt, spool: Spool, handle: str) -> Worker:
        """The worker of a try that another scheduler started."""
        return _Process.adopt(attempt, spool, handle)

    def release(self, active_run: ActiveRun) -> None:
        """A run needs no more workers."""

    def close(self) -> None:
        """The scheduler is stopping. Tries that are running go on."""


_COPIED = "This try was started in another home, of which this one is a copy or a backup, or .run/ was lost."


class _Process(_Peer, Worker):
    """A task process. Its lock, not its socket, says whether it is alive."""

    def __init__(self, scheduler: Scheduler, spool: Spool | None = None, host: _Host | None = None) -> None:
        super().__init__(scheduler)
        self.spool, self.host = spool or Spool(scheduler.settings, self.name), host
        self.attempt: Attempt | None = None
        self.witnessed = True  # We know that `pid` was ours until just now, so it is not a stranger's.
        self._kill_at: float | None = None
        self._looks, self._polling = 0, False
        self._pauses = iter((0.001, 0.005))  # A process that exits closes its socket a moment before its lock.
        self.parent: _Peer | None = None
        self.unknown: str | None = None  # Why it is not ours to signal, and its end cannot be learnt.

    @classmethod
    def adopt(cls, attempt: Attempt, spool: Spool, handle: str, unknown: str | None = None) -> _Process:
        worker = cls(attempt.scheduler, spool)
        worker.attempt, worker.witnessed, worker.unknown = attempt, False, unknown
        worker.pid = int(handle) if handle.isdecimal() else 0
        attempt.scheduler.loop.post(worker.on_close)
        return worker

    @property
    def handle(self) -> str:  # type: ignore[override]
        return str(self.pid)

    def request(self) -> _Role:
        """Its lock is taken here and travels to it, so that it is held for as long as the process can exist."""
        return self.role("worker", self.spool.open())

    def on_started(self, pid: int) -> None:
        if self.host and not self.pid:
            self.pid = pid
            self.host.offer(self)

    def begin(self, order: Json) -> None:
        if self.attempt and not self.attempt.callback:
            self.scheduler.journal.add(self.attempt, self.pid, order["resume"])
        self.send(order)

    def acknowledge(self, call_back: bool) -> None:
        self.loop.after_commit(self.send, call_back)  # Last of all, as its exit would hold up the next try's start.

    def on_ask(self, question: str, arguments: Json) -> None:
        self.loop.after_commit(self.send, TaskService(self.scheduler.engine, self.attempt).answer(question, arguments))

    def on_exited(self, name: str, status: int) -> None:
        """A task has no say on other processes."""

    def on_finish(self, outcome: Json) -> None:
        if self.attempt:  # A process that talks has begun, so it cannot claim that it never did.
            self.attempt.finish(
                None if isinstance(outcome, dict) and outcome.get("state") == TaskState.SCHEDULED else outcome
            )

    def on_called_back(self) -> None:
        if self.attempt:
            self.attempt.called_back()
            self.loop.after_commit(self.send, True)

    def check(self) -> None:
        if not self._polling and not Lock.is_held(self.spool.path):
            self.on_close()

    def on_close(self) -> None:
        if self.attempt and not self.attempt.over:
            if not self._polling:
                self._polling = True
                self._poll()
        elif self.scheduler.peers.pop(self.name, None):
            if not self.attempt:
                self.spool.remove()
            if self.host:
                self.host.forget(self)

    def _poll(self) -> None:
        """Follow a process that we have no socket to, until it and all that it leaves behind are gone."""
        if not (attempt := self.attempt) or attempt.over:
            return self.on_close()
        alive = Lock.is_held(self.spool.path)
        if outcome := self.spool.outcome():
            attempt.take_left(outcome)
        if alive or attempt.over:
            self.witnessed = True
            return self.loop.later(next(self._pauses, 0.05), self._poll)
        if not self.host and not attempt.succeeded and self._waits_for_original(attempt):
            return None
        self._looks += 1
        if not (attempt.finished or attempt.callback) and self.host and not self.status and self._looks < 30:
            return self.loop.later(0.01, self._poll)  # Its parent is about to tell us how it died.
        if not attempt.succeeded and self._signal_all():
            return self.loop.later(0.02, self._poll)
        self.close()
        attempt.end(
            f"The task's process {cause_of_death(self.status)}." if self.host else "The task's process is gone."
        )
        self.loop.post(self._poll)

    def _waits_for_original(self, attempt: Attempt) -> bool:
        """An adopted try that holds no lock here may be alive elsewhere. It is then neither signalled nor repeated."""
        is_alive = bool(self.pid) and _runs_in_another_home(self.spool, self.pid)
        if is_alive:
            self.unknown = _COPIED
        if not self.unknown:
            return False
        if is_alive or processes_of(self.spool, 0):
            self.loop.later(0.5, self._poll)
        else:
            attempt.end(
                f"{self.unknown} How it ended is not known, so it is not retried: clear it or mark it.", retry=False
            )
            self.loop.post(self._poll)
        return True

    def stop(self) -> None:
        self.witnessed |= Lock.is_held(self.spool.path)
        if self.attempt and not self.attempt.over and self._signal_all():
            self.loop.later(0.2, self.stop)

    def _is_ours(self) -> bool:
        return Lock.is_held(self.spool.path) or not (self.unknown or _runs_in_another_home(self.spool, self.pid))

    def _signal_all(self) -> bool:
        """TERM the first time, and KILL once the grace period is over. False if there is nothing left."""
        if not self.pid or (not self.host and not self._is_ours()):
            return False
        pids = processes_of(self.spool, self.pid if self.witnessed else 0)
        if self._kill_at is None:
            self._kill_at = time.monotonic() + self.scheduler.settings.getfloat("core", "killed_task_cleanup_time")
            signal_each(pids, signal.SIGTERM)
        elif time.monotonic() > self._kill_at:
            signal_each(pids, signal.SIGKILL)
        return bool(pids)


class _Host(_Peer):
    """The task processes of one run, forked ahead of need: from one import of its DAG, or to import it themselves."""

    FEWEST_SPARES, MOST_SPARES, IDLE_SECONDS = 2, 6, 3

    def __init__(self, executor: LocalExecutor, active_run: ActiveRun, shares: bool) -> None:
        super().__init__(scheduler := executor.scheduler)
        self.executor, self.active_run, self.code = executor, active_run, scheduler.code_of(active_run)
        self.libraries = active_run.graph.libraries
        self.attempts: deque[Attempt] = deque()
        self.idle: deque[_Process] = deque()
        self.coming: set[_Process] = set()
        self.working: set[_Process] = set()
        self.loaded = self.retired = self._is_waiting = False
        self.failed = not shares  # Each try imports the DAG for itself.
        self.wants_spares = True
        self.served = 0
        self._findings: ImportFindings | None = None
        self._secrets: dict[tuple[str, str], list[Any]] = {}  # Those that the import read, as they were stored.
        self._has_asked_more = False
        self._last_use = time.monotonic()
        if shares:
            self.parent = scheduler.fork_server(self.libraries)
            self.parent.fork([self.role("host")])
            self.send(self.code)
        self.loop.later(self.IDLE_SECONDS, self._expire)

    def _stored_secret(self, kind: str, key: str) -> list[Any]:
        return self.scheduler.store.values(SecretRecord, "value", kind=kind, key=key)

    def on_ask(self, question: str, arguments: Json) -> None:
        if question == "secret_get":
            name = str(arguments.get("kind")), str(arguments.get("key"))
            self._secrets.setdefault(name, self._stored_secret(*name))
        else:
            self._has_asked_more = True
        super().on_ask(question, arguments)

    def _is_current(self) -> bool:
        """Whether all that the import read is still as it was."""
        if not self._findings:
            return True
        return (
            all(file_signature(path) == then for path, then in self._findings.files.items())
            and all(map(os.path.isdir, self._findings.folders))
            and all(self._stored_secret(*name) == then for name, then in self._secrets.items())
        )

    def on_started(self, pid: int) -> None:
        self.pid = pid
        timeout = self.scheduler.settings.getfloat("core", "dagbag_import_timeout")
        if timeout > 0:
            self.loop.later(
                timeout + 1, lambda: signal_each([-pid] if self.channel and not self.loaded else [], signal.SIGKILL)
            )

    def on_loaded(self, reported: Json) -> None:
        findings = ImportFindings(**reported)
        self.libraries = self.libraries or tuple(findings.libraries)
        if findings.doubt or self._has_asked_more:
            self.close()
            return self.on_close()
        self.loaded = True
        if findings.files or findings.folders or self._secrets:
            self._findings = findings
        self.match()

    def on_close(self) -> None:
        # From here on each try imports the DAG for itself, and if that fails, it fails with the reason in its log.
        self.scheduler.peers.pop(self.name, None)
        self.failed = True
        self.match()

    def offer(self, worker: _Process) -> None:
        self.coming.discard(worker)
        self.idle.append(worker)
        self.match()

    def forget(self, worker: _Process) -> None:
        self.working.discard(worker)
        if worker in self.coming or worker in self.idle:
            self.coming.discard(worker)
            self.idle = deque(other for other in self.idle if other is not worker)
            self.loop.later(0.05, self.match)

    def match(self) -> None:
        """Give waiting jobs to idle processes. Once they are under way, ask for as many more as will be needed."""
        if self.idle and self.attempts and not self.retired and not self._is_current():
            return self.executor.replace(self)
        while self.idle and (self.retired or self.attempts):
            if self.retired:
                self.idle.popleft().send(False)
            elif not (attempt := self.attempts.popleft()).over:
                worker, self._last_use = self.idle.popleft(), time.monotonic()
                worker.attempt = attempt
                self.working.add(worker)
                self.served += 1
                attempt.start(worker, {"code": self.code} if self.failed else {})
        self.loop.after_commit(self._replenish)

    def _spares_wanted(self, spare: int) -> int:
        scheduler, active_run = self.scheduler, self.active_run
        runs = max(len(scheduler.active_runs), 1)
        unstarted = active_run.unfinished - len(active_run.attempts)
        if spare >= min(self.FEWEST_SPARES, unstarted) or not self.wants_spares:
            return 0
        # While every slot is taken, a run among many is far from its next turn.
        if (runs > 1 and not scheduler.has_room()) or not scheduler.descriptors.are_plenty():
            return 0
        return min(max(self.FEWEST_SPARES, self.MOST_SPARES // runs), unstarted)

    def _replenish(self) -> None:
        if not (self.loaded or self.failed) or self.retired:
            return
        spare = len(self.idle) + len(self.coming) - len(self.attempts)
        wanted = self._spares_wanted(spare) - spare
        while wanted > 0:
            with self.scheduler.store.errors():
                parent = self.scheduler.fork_server(self.libraries) if self.failed else self
                count = 0 if parent.is_backed_up else min(wanted, _MOST_FORKS, self.scheduler.descriptors.room())
                if not count:
                    return self._try_again_soon()
                workers = [_Process(self.scheduler, host=self) for _ in range(count)]
                self.coming.update(workers)
                for worker in workers:
                    worker.parent = parent
                parent.fork([worker.request() for worker in workers])
            wanted -= count

    def _try_again_soon(self) -> None:
        def again() -> None:
            self._is_waiting = False
            self.match()

        if not self._is_waiting:
            self._is_waiting = True
            self.loop.later(0.02, again)

    def _expire(self) -> None:
        if self.attempts or self.working or time.monotonic() - self._last_use < self.IDLE_SECONDS:
            self.loop.later(self.IDLE_SECONDS, self._expire)
        else:
            self.retire()

    def retire(self) -> None:
        self.retired = True
        self.match()
        if self.channel and not self.loaded and self.pid:
            signal_each([-self.pid], signal.SIGKILL)
        self.close()
        self.scheduler.peers.pop(self.name, None)


class LocalExecutor(Executor):
    """Each try in a process of its own."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._hosts: dict[ActiveRun, _Host] = {}
        self._for_retries: dict[ActiveRun, _Host] = {}

    def submit(self, attempt: Attempt) -> None:
        """No import serves two runs, and none that has served a try serves its retry."""
        active_run, instance = attempt.active_run, attempt.instance
        is_retry = instance and instance.failed_before
        hosts = self._for_retries if is_retry else self._hosts
        host = hosts.get(active_run)
        if not host or host.retired:
            host = hosts[active_run] = _Host(
                self, active_run, shares=not is_retry and self._is_worth_sharing(active_run)
            )
            host.wants_spares = not is_retry
        host.attempts.append(attempt)
        host.match()

    def _is_worth_sharing(self, active_run: ActiveRun) -> bool:
        is_possible = FORK_IS_SAFE and not active_run.graph.import_doubt and self.scheduler.descriptors.are_plenty()
        return is_possible and active_run.unfinished > 1

    def replace(self, old: _Host) -> None:
        """Something that an import read has changed. A new one is shared, unless the last one did not pay."""
        old.retire()
        new = self._hosts[old.active_run] = _Host(
            self, old.active_run, shares=old.served > 1 and self._is_worth_sharing(old.active_run)
        )
        new.attempts, old.attempts = old.attempts, deque()
        new.match()

    def release(self, active_run: ActiveRun) -> None:
        for hosts in (self._hosts, self._for_retries):
            if host := hosts.pop(active_run, None):
                host.retire()

    def close(self) -> None:
        for active_run in [*self._hosts, *self._for_retries]:
            self.release(active_run)


class SequentialExecutor(LocalExecutor):
    """One try at a time. A DAG object runs in the caller's process; a DAG file gets one local slot."""

    capacity = 1

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._caller: _Caller | None = None
        self._exported: dict[str, str] = {}
        self._environment = dict(os.environ)
        self.paused: dict[
            tuple[ActiveRun, tuple[str, int], int], BaseOperator
        ] = {}  # Sensors that made way for other work.

    def submit(self, attempt: Attempt) -> None:
        if not attempt.active_run.dag:
            return super().submit(attempt)
        # Most tries print nothing, and then the next can use the same spool.
        spare = self._caller if self._caller and self._caller.attempt.over and self._caller.is_clean else None
        if self._caller and not spare:
            self._caller.close()
        self._caller = _Caller(self, attempt, spare)
        attempt.start(self._caller, {})

    def export(self, variables: dict[str, str]) -> None:
        """Set a try's variables in our own environment, unless that belongs to a host whose other threads go on."""
        if on_main_thread():
            variables.pop(_MARKER, None)  # It would mark the host's later children too.
            for name, value in variables.items():
                if self._exported.pop(name, None) != value:
                    os.environ[name] = value
            for name in self._exported:
                if name in self._environment:
                    os.environ[name] = self._environment[name]
                else:
                    os.environ.pop(name, None)
            self._exported = variables

    def close(self) -> None:
        super().close()
        self.export({})
        if self._caller and self._caller.attempt.over:
            self._caller.spool.remove()
            self._caller.close()


class _Caller(Worker):
    """A try in the scheduler's own thread."""

    def __init__(self, executor: SequentialExecutor, attempt: Attempt, spare: _Caller | None) -> None:
        self.executor, self.scheduler, self.attempt = executor, executor.scheduler, attempt
        self.spool: Spool = spare.spool if spare else Spool(self.scheduler.settings, self.scheduler.new_name())
        self._files: tuple[Lock, Lock] = spare._files if spare else self.spool.open()

    def _call(self, action: Callable[[], T]) -> T:
        self.executor.export(self.runner.environment())
        show = functools.partial(self.scheduler.tell, "output", self.attempt) if self.scheduler.watchers else None
        with self.scheduler.settings.first("tinyflow_capture", spool=self.spool, output=self._files[1].fd, show=show):
            try:
                self.scheduler.in_user_code = True
                return action()
            finally:
                self.scheduler.in_user_code = False

    def begin(self, order: Json) -> None:
        attempt, dag = self.attempt, self.attempt.active_run.dag
        assert dag
        client = EngineClient(self.scheduler.settings, TaskService(self.scheduler.engine, attempt).answer, self.spool)
        self.runner = runner = TaskRunner(_task_for(dag, order), order, client)
        if "callback" in order:
            return self.acknowledge(True)
        if operator := self.executor.paused.pop(key := (attempt.active_run, attempt.key, attempt.try_number), None):
            runner.task, runner.prepared = operator, True
        limit = attempt.active_run.graph.timeout
        if limit and not runner.task.is_teardown:  # The loop cannot stop this try, so the try must stop itself.
            left = attempt.active_run.run.start_date.timestamp() + limit - self.scheduler.clock()
            if order["time_left"] is None or left < order["time_left"]:
                order["time_left"], order["limit"] = left, f"its DAG's dagrun_timeout of {dag.dagrun_timeout}"
        outcome = self._call(runner.run)
        if getattr(runner.error, "keep_operator", False):
            self.executor.paused[key] = runner.task
        self._rest()
        self.scheduler.loop.post(attempt.finish, outcome)

    def close(self) -> None:
        for file in self._files if self.attempt.over else ():
            file.close()

    def _rest(self) -> None:
        self.is_clean = not self.runner.client.secrets and not os.fstat(self._files[1].fd).st_size

    def acknowledge(self, call_back: bool) -> None:
        if call_back:
            self.scheduler.flush_changes()
            self._call(self.runner.call_back)
            self._rest()
            self.scheduler.loop.post(self.attempt.called_back)
        if not self.attempt.over:
            self.scheduler.loop.post(self.attempt.end, "")


class _Executors:
    """The two executors of the engine, offered through the same hook as any other."""

    @hookimpl
    def tinyflow_executors(self) -> Mapping[str, Callable[[Scheduler], Executor]]:
        return {"local": LocalExecutor, "sequential": SequentialExecutor}


def _short_name(given: str) -> str:
    name = given.partition(",")[0].strip().rpartition(".")[2].lower().removesuffix("executor")
    return "sequential" if name == "debug" else name


def executor_name(given: str, settings: Settings) -> str:
    """The name that an executor is registered under: "local" for "LocalExecutor". Of a list, the first."""
    name, known = _short_name(given), settings.merge("tinyflow_executors")
    if name not in known:
        raise TinyflowError(f"There is no executor called {given!r}. Use one of: {', '.join(sorted(known))}.")
    return name


class _Triggers(_Peer):
    """The process, or for a DAG in the caller's process the thread, where the triggers of deferred tasks wait."""

    def __init__(self, scheduler: Scheduler, in_process: bool) -> None:
        super().__init__(scheduler)
        self.waiting: dict[str, tuple[ActiveRun, tuple[str, int]]] = {}
        self.orders, (ours, theirs) = _Peer(scheduler), socket.socketpair()
        self.orders.connect(ours)
        if in_process:
            ours, answers = socket.socketpair()
            self.connect(ours)
            threading.Thread(target=self._serve, args=(theirs, answers), name="tinyflow-triggers", daemon=True).start()
        else:
            scheduler.fork_server().fork([self.role("triggers")])
            self.send(None, [theirs.detach()])

    def _serve(self, orders: socket.socket, answers: socket.socket) -> None:
        client = _SocketClient(self.scheduler.settings, Channel(answers))
        with orders, answers, client.current():
            client.settings.plugins.hook.tinyflow_serve_triggers(orders=Channel(orders), client=client)

    def on_started(self, pid: int) -> None:
        self.pid = pid

    def watch(self, active_run: ActiveRun, instance: Instance) -> None:
        if (token := active_run.token(instance)) not in self.waiting:
            self.waiting[token] = active_run, instance.key
            whose: dict[str, Json] = {
                "dag_id": active_run.run.dag_id,
                "run_id": active_run.run.run_id,
                "task_id": instance.task_id,
            }
            whose |= {"map_index": instance.map_index, "try_number": instance.try_number}
            try:
                trigger = self.scheduler.store.decrypt(instance.resume["trigger"])
            except TinyflowError as error:
                return active_run.move(
                    instance, TaskState.FAILED, error=str(error), end_date=self.scheduler.clock(), resume=None
                )
            self.loop.after_commit(self.orders.send, {"start": token, "trigger": trigger, "task": whose})

    def drop(self, token: str) -> None:
        if self.waiting.pop(token, None):
            self.loop.after_commit(self.orders.send, {"cancel": token})
            self.loop.later(3, self._expire)

    def on_ask(self, question: str, arguments: Json) -> None:
        if question == "log":
            return self.loop.after_commit(self.send, {"value": self._log(**arguments)})
        if question != "fired":
            return super().on_ask(question, arguments)
        if waiter := self.waiting.pop(arguments.pop("token"), None):
            waiter[0].wake(waiter[1], **arguments)
            self.loop.later(3, self._expire)
        self.loop.after_commit(self.send, {"value": None})

    def _log(self, token: str, text: str) -> bool:
        """Add a trigger's lines to its task's log. False if the task's own output is still being stored."""
        active_run, key = self.waiting.get(token, (None, ("", -1)))
        if active_run and key not in active_run.attempts and (instance := active_run.find(key)):
            where = {"task_id": key[0], "map_index": key[1], "try_number": instance.try_number}
            TryLog(active_run.store, None, run=active_run.run.id, **where).append(text.encode())
        return not (active_run and key in active_run.attempts)

    def _expire(self) -> None:
        if not self.waiting:
            self.on_close()

    def on_close(self) -> None:
        for peer in (self, self.orders):
            peer.close()
            self.scheduler.peers.pop(peer.name, None)
        waiting, self.waiting = self.waiting, {}
        for active_run, key in waiting.values():
            active_run.lose_trigger(key)


# ══ Discovery ═════════════════════════════════════════════════════════════════════════════════════════════════════════
# From the files in the DAG folder to stored DAGs, and from a stored DAG to its next slot.

_NEVER_SEARCHED = {"__pycache__", ".git", ".run", ".ipynb_checkpoints", "node_modules"}


class _IgnoreRule:
    """One line of an `.airflowignore` in the folder `base`."""

    def __init__(self, line: str, base: tuple[str, ...], syntax: str | None) -> None:
        self.text, self.base, self.regexp, self.used = line, base, None, False
        looks_like_regexp = re.search(r"[\^$\\+(|]|\.\*", line) and line[0] not in "!/" and line != ".*"
        if syntax == "regexp" or (not syntax and looks_like_regexp):
            with suppress(re.error, OverflowError, RecursionError):
                self.regexp = re.compile(line)
        self.is_glob = not self.regexp and syntax != "regexp"
        self.is_word = self.is_glob and not syntax and not re.search(r"[*?\[]|^[!/]", line)
        self.ignores, glob = not line.startswith("!"), line.removeprefix("!")
        segments = re.sub(r"\\(.)", r"[\1]", glob.strip("/").replace("[^", "[!")).split("/")
        self.segments = segments if "/" in glob.rstrip("/") else ["**", *segments]

    def verdict(self, parts: tuple[str, ...], is_folder: bool) -> bool | None:
        """Whether the path is ignored, or None if this rule does not speak of it."""
        if self.regexp:
            return True if self.regexp.search("/".join(parts)) else None
        if self.is_glob and (is_folder or self.text[-1] != "/") and self._matches(parts[len(self.base) :]):
            self.used = True
            return self.ignores
        return None

    def _matches(self, parts: tuple[str, ...]) -> bool:
        reached = {0}  # How many parts the segments so far can have used up.
        for number, segment in enumerate(self.segments, 1):
            if segment == "**":
                first = min(reached, default=len(parts) + 1) + (number == len(self.segments))
                reached = set(range(first, len(parts) + 1))
            else:
                reached = {at + 1 for at in reached if at < len(parts) and fnmatch.fnmatchcase(parts[at], segment)}
        return len(parts) in reached


def _is_ignored(parts: tuple[str, ...], is_folder: bool, rules: list[_IgnoreRule]) -> bool:
    """The last rule that speaks of a path decides."""
    return [one for rule in rules if (one := rule.verdict(parts, is_folder)) is not None][-1:] == [True]


def list_files(
    folder: Path, settings: Settings, top: Path | None = None, reading: Callable[[str], object] = str
) -> list[str]:
    """The Python files and zips in a folder that no `.airflowignore` in it, or from `top` down to it, leaves out.

    `reading` is told of each folder and ignore file, just before it is read.
    """
    syntax, top = settings.get("core", "dag_ignore_file_syntax", "").lower() or None, top or folder
    if syntax not in (None, "glob", "regexp"):
        raise TinyflowError(f"[core] dag_ignore_file_syntax is {syntax!r}. Set it to glob or regexp, or leave it out.")
    way, found, seen, words = folder.relative_to(top).parts, list[tuple[str, ...]](), set(), list[_IgnoreRule]()
    pending: deque[tuple[tuple[str, ...], list[_IgnoreRule]]] = deque([((), [])])
    while pending:
        base, rules = pending.popleft()
        with suppress(OSError):
            reading(path := os.path.join(top, *base))
            if (identity := os.stat(path)[1:3]) in seen:
                continue
            seen.add(identity)
            entries = {entry.name: entry for entry in os.scandir(path)}
            if ".airflowignore" in entries:
                reading(ignore := os.path.join(path, ".airflowignore"))
                lines = Path(ignore).read_text("utf-8-sig", "surrogateescape").splitlines()
                own = [
                    _IgnoreRule(text, base, syntax)
                    for line in lines
                    if (text := re.sub(r"(?<!\\)#.*", "", line).strip())
                ]
                rules, words = rules + own, words + [rule for rule in own if rule.is_word]
            wanted = entries.keys() - _NEVER_SEARCHED if len(base) >= len(way) else entries.keys() & {way[len(base)]}
            for name in sorted(wanted) if "pyvenv.cfg" not in entries else ():
                entry, parts = entries[name], (*base, name)
                is_folder = os.path.isdir(entry) if (is_link := entry.is_symlink()) else entry.is_dir()
                if rules and _is_ignored(parts, is_folder, rules):
                    continue
                if is_folder:
                    pending.append((parts, rules))
                elif name.endswith((".py", ".zip")) and (os.path.isfile(entry) if is_link else entry.is_file()):
                    found.append(parts)
    # Airflow 2 read a plain word as part of a name. We do so if it is nobody's whole name.
    for word in (word for word in words if not word.used):
        found = [p for p in found if p[: len(word.base)] != word.base or word.text not in "/".join(p[len(word.base) :])]
    # A name that is not valid text can be neither stored nor shown.
    paths = ["/".join((start, *parts)) for start in [str(top)] for parts in found]
    return [path for path in paths if path.isascii() or not re.search("[\udc80-\udcff]", path)]


@functools.lru_cache(2048)
def _built_in_timetable(described: str) -> Timetable:
    module, name, arguments = json.loads(described)
    try:
        return getattr(importlib.import_module(module), name)(*arguments.pop("*", ()), **arguments)  # type: ignore[no-any-return]
    except Exception as error:  # Its plugin or its time zone is gone. The file's next import reports that.
        log.warning("Cannot make the timetable %s.%s, so it has no slots: %s", module, name, error)
        return Timetable()


class Schedule:
    """The slots of a stored DAG. `timetable` is None for a custom one, whose next slot comes with each import."""

    GRACE = timedelta(minutes=1)  # How late a slot can be before it counts as missed.

    def __init__(self, dag: DagRecord) -> None:
        self.dag, details = dag, dag.details
        self.timetable = details["timetable"] and _built_in_timetable(json.dumps(details["timetable"]))
        dates = (details["start_date"], details["end_date"])
        earliest, latest = (None if seconds is None else from_timestamp(seconds) for seconds in dates)
        self.limits = TimeRestriction(earliest, latest, details["catchup"])
        self.last = dag.last_start and DataInterval(dag.last_start, dag.last_end)
        self.stored = dag.next_run_after and DagRunInfo(dag.next_run_after, DataInterval(dag.next_start, dag.next_end))

    def after(self, last: DataInterval | None, now: datetime, catchup: bool = True) -> DagRunInfo | None:
        with suppress(ValueError, OverflowError):  # A cron with a year field, or the calendar itself, has run out.
            return self.timetable.plan(last, self.limits._replace(catchup=catchup), now) if self.timetable else None
        return None

    def first(self, now: datetime) -> DagRunInfo | None:
        """The next slot of a schedule that is new or has changed."""
        if self.limits.earliest or self.dag.details["dialect"] != "tinyflow" or self.last:
            slot = self.after(self.last, now, self.limits.catchup)
            return self.upcoming(slot, now) if self.dag.details["missed_runs"] == "none" else slot
        # With no start date, a tinyflow DAG starts when it is first seen: a cron's first run is at the next tick.
        seen = self.dag.first_seen
        if isinstance(getattr(self.timetable, "ticks", None), Cron):
            return self.upcoming(self.after(None, seen, catchup=False), seen)
        return self.timetable.plan(None, self.limits._replace(earliest=seen), now) if self.timetable else None

    def upcoming(self, slot: DagRunInfo | None, now: datetime) -> DagRunInfo | None:
        """The first slot from this one on that is not in the past."""
        for catchup in (False, True, True):
            if slot and slot.run_after < now:
                slot = self.after(slot.data_interval, now, catchup)
        return slot

    def next(self, now: datetime) -> DagRunInfo | None:
        """The slot to run next: the stored one, unless it was missed and the DAG does not catch up."""
        slot: DagRunInfo | None = self.stored
        if not slot or slot.run_after > now or self.limits.catchup or not self.timetable:
            return slot
        if (following := self.after(slot.data_interval, now)) and following.run_after <= now:
            slot = self.after(self.last, now, catchup=False)
        if slot and self.dag.details["missed_runs"] == "none" and slot.run_after < now - self.GRACE:
            return self.upcoming(slot, now)
        return slot

    def manual_interval(self, date: datetime, was_chosen: bool) -> DataInterval | None:
        """What a manual run with this logical date covers. A custom timetable is asked by the run's own tries."""
        if not self.timetable:
            return None
        # A date has one run. So in our dialect, a run that takes a slot's date does that slot's work.
        if (
            was_chosen
            and self.dag.details["dialect"] == "tinyflow"
            and isinstance(self.timetable, _DataIntervalTimetable)
        ):
            ticks = self.timetable.ticks
            anchors = filter(None, (self.stored and self.stored.logical_date, self.limits.earliest))
            if any(ticks.latest(date, anchor) == date for anchor in ([date] if isinstance(ticks, Cron) else anchors)):
                return DataInterval(date, ticks.after(date))
        interval: DataInterval = self.timetable.infer_manual_data_interval(run_after=date)
        return interval

    def rewound(self, now: datetime) -> tuple[DataInterval | None, DagRunInfo] | None:
        """The last interval and the next slot as of `now`, if the clock went back over slots that may not have run."""
        if not self.timetable or (self.limits.catchup and self.last):
            return None
        if isinstance(self.timetable, OnceTimetable):
            last, slot = self.last, self.after(self.last, now)
        elif isinstance(self.timetable, TickTimetable):
            anchor = self.stored.run_after if self.stored else self.last and self.last.end
            tick = self.timetable.ticks.latest(now, anchor)
            last = DataInterval(self.timetable.ticks.before(tick), tick)
            slot = self.after(last, now)
        else:
            last = DataInterval.exact(now)
            slot = self.after(last, now)
        if slot and (not self.stored or slot.run_after < self.stored.run_after):
            return last, slot
        return None

    def backlog(self, now: datetime, most: int) -> int:
        """How many slots are due, counting up to `most`."""
        slot, count = self.next(now), 0
        while slot and slot.run_after <= now and count < most:
            slot, count = self.after(slot.data_interval, now), count + 1
        return count


def _slot_columns(slot: DagRunInfo | None) -> dict[str, Any]:
    values = (*slot.data_interval, slot.run_after) if slot else (None, None, None)
    return dict(zip(("next_start", "next_end", "next_run_after"), values, strict=True))


def _stored_slot(values: Sequence[float]) -> DagRunInfo:
    start, end, run_after = map(from_timestamp, values)
    return DagRunInfo(run_after, DataInterval(start, end))


def _last_event(store: Store) -> int:
    return int(store.connection.execute("SELECT coalesce(max(id), 0) FROM assetevent").fetchone()[0])


def _standing(origin: Origin) -> int:
    """Of two DAGs with one id, the one with the higher standing keeps it."""
    if origin == DAG_FOLDER:
        return 2
    return 1 if origin.is_served else 0


def _register(store: Store, found: Json, now: datetime, unchanged: bool = False, **place: Any) -> DagRecord:
    """Store a described DAG, keeping what its earlier self had: its pause switch and its place in the schedule."""
    old, details = store.get(DagRecord, dag_id=found["dag_id"]), found["details"]
    kept = old.__data__ if old else {"first_seen": now, "paused": bool(details["paused_at_creation"])}
    graph = store.put_blob(json.dumps(found["graph"], default=str).encode())
    dag = DagRecord(**kept | place | {"dag_id": found["dag_id"], "active": True, "details": details, "graph": graph})
    if old and old.active and _standing(old.origin) > _standing(dag.origin):
        return dag  # A script may run a DAG under the id of a scheduled DAG, but does not replace it.
    # A script may have run it before. It is new to the schedule all the same.
    is_new = dag.origin.is_served and not (old and (old.origin.is_served or old.last_end))
    if is_new:
        dag.first_seen, dag.asset_cursor = now, None
    if unchanged and old and old.next_start and not old.paused and details["start_date"] != old.details["start_date"]:
        # A start date such as now() moves at each import, and would keep its first slot from ever coming.
        details["start_date"] = min(details["start_date"] or math.inf, old.next_start.timestamp())
    elif details["timetable"] is None:
        current = found.get("cursor") == (dag.last_start and [dag.last_start.timestamp(), dag.last_end.timestamp()])
        dag.__data__.update(_slot_columns(_stored_slot(found["slots"][0]) if current and found["slots"] else None))
    elif not old or old.origin != dag.origin or any(old.details[name] != details[name] for name in _SHAPES_SCHEDULE):
        dag.__data__.update(_slot_columns(Schedule(dag).first(now)))
    if is_new and not dag.paused:
        wish = details["paused_at_creation"]
        dag.paused = Schedule(dag).backlog(now, 2) > 1 if wish is None else wish
    if not details["assets"] or dag.asset_cursor is None:
        dag.asset_cursor = _last_event(store) if details["assets"] else None
    store.replace(DagRecord, **{name: getattr(dag, name) for name in DagRecord._meta.fields})
    for column, digest in (("source", old.source), ("graph", old.graph)) if old else ():
        if digest and not store.values(DagRecord, "dag_id", **{column: digest}):
            store.delete(BlobRecord, digest=digest, pinned=False)
    return dag


_SHAPES_SCHEDULE = ("timetable", "start_date", "end_date", "catchup", "missed_runs")


def _used_twice(dag_id: str, fileloc: str) -> str:
    return f"The DAG id {dag_id!r} is already used by {fileloc}. Rename one of the two DAGs."


class _Scan(NamedTuple):
    stale: list[str]  # The files that need importing.
    gone: list[str]
    stamps: dict[str, Json]  # Of every file and folder that this rests on.
    until: float  # When the oldest import becomes too old.


class Discovery:
    """Knows which files in the DAG folder need importing, and stores what their import found."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.store, self.settings = engine, engine.store, engine.settings
        self._variables = sorted(
            item for item in os.environ.items() if re.match("(AIRFLOW|TINYFLOW)(__|_VAR_|_CONN_)", item[0])
        )
        # The settings are read once, so these count as they were then.
        self._settings_stamps = [
            file_signature(str(self.settings.home / name)) for name in ("tinyflow.cfg", "airflow.cfg")
        ]
        self._settings_stamps.append(file_signature(__file__))
        self.look_at_packages()

    def look_at_packages(self) -> dict[str, Json]:
        """The stamps of the folders that an install changes. Every import rests on them."""
        stamps = {folder: file_signature(folder) for folder in sys.path if folder.endswith("-packages")}
        facts = repr((self._variables, self._settings_stamps, list(stamps.values())))
        self.environment = hashlib.sha256(facts.encode()).hexdigest()[:16]
        return stamps

    def is_current(self, path: str, environment: bool = True) -> bool:
        rows = self.store.values(FileRecord, "stamps environment", path=path)
        if not (rows and self._holds_here(rows[0][1], environment)):
            return False
        return all(file_signature(name) == known for name, known in json.loads(rows[0][0]).items())

    def _holds_here(self, seen_in: str | None, environment: bool) -> bool:
        return seen_in == self.environment if environment else seen_in is not None

    def scan(self, max_age: float = math.inf, environment: bool = True, only: Collection[str] | None = None) -> _Scan:
        if not (folder := self.settings.folder("dags_folder")):
            return _Scan([], [], {}, math.inf)
        stamps = self.look_at_packages()
        files = list_files(folder, self.settings, reading=lambda path: stamps.update({path: file_signature(path)}))
        rows, now = self.store.values(FileRecord, "path stamps environment parsed_at"), self.engine.clock()
        if only is not None:
            files, rows = [path for path in files if path in only], [row for row in rows if row[0] in only]
        known = json.loads(f"[{','.join(row[1] for row in rows)}]")
        stamps |= {name: file_signature(name) for name in set().union(*known) - stamps.keys()}
        current = {
            path
            for (path, _, seen_in, at), then in zip(rows, known, strict=True)
            if now - max_age < at < now + 60
            and self._holds_here(seen_in, environment)
            and then.items() <= stamps.items()
        }
        stale, gone = [path for path in files if path not in current], list({row[0] for row in rows}.difference(files))
        return _Scan(stale, gone, stamps, min((row[3] for row in rows), default=math.inf) + max_age)

    def forget(self, path: str) -> None:
        self.store.delete(FileRecord, path=path)
        self.store.update(DagRecord, {"file": path}, active=False)

    def expire(self, path: str | None) -> None:
        """Have a file imported again, although it has not changed."""
        self.store.update(FileRecord, {"path": path}, environment=None)

    def needs_process(self, path: str) -> bool:
        """False for a file that safe mode plainly passes over, so that no process is spent on it."""
        if path.endswith(".py") and not self.settings.get("core", "might_contain_dag_callable"):
            with suppress(OSError):
                return os.path.getsize(path) > 1 << 20 or any(dag_sources(path, self.settings))
        return True

    def record(self, path: str, stamp: Json, report: Json) -> None:
        now, stamps = from_timestamp(self.engine.clock()), report.get("stamps", {}) | {path: stamp}
        unchanged, environment = self.is_current(path), self.environment
        errors = [report["error"]] if report.get("error") else []
        wanted: list[Json] = []
        in_file: dict[str, Json] = {}
        dags: list[dict[str, Json]] = report["dags"]
        for found in sorted(dags, key=lambda one: one["borrowed"]):
            first: Json = in_file.setdefault(found["dag_id"], found)
            if first is not found:  # Two members of a zip.
                if not found["borrowed"]:
                    errors.append(_used_twice(found["dag_id"], first["fileloc"]))
                continue
            other = self.store.get(DagRecord, dag_id=found["dag_id"])
            rival = other and other.active and other.file != path and self.store.get(FileRecord, path=other.file)
            if not (other and rival):
                wanted.append(found)
                continue
            stamps[rival.path] = rival.stamps[rival.path]  # When that changes, look again.
            if other.details.get("borrowed") and not found["borrowed"]:
                wanted.append(found)
            elif not found["borrowed"]:
                errors.append(_used_twice(found["dag_id"], other.fileloc))
        self.store.update(DagRecord, {"file": path}, active=False)
        sources = {name: text.encode("latin-1") for name, text in report.get("sources", {}).items()}
        for found in wanted:
            found["details"]["borrowed"] = found["borrowed"]  # The file imported it from another.
            place = {**DAG_FOLDER.columns(), "file": path, "fileloc": found["fileloc"]}
            dag = _register(
                self.store, found, now, unchanged, source=self.store.put_blob(sources[found["fileloc"]]), **place
            )
            environment = None if found.get("slots") and not dag.next_run_after else environment  # type: ignore[assignment]
        values = {
            "stamps": stamps,
            "variables": report.get("variables", []),
            "environment": environment,
            "error": "\n".join(errors) or None,
        }
        self.store.replace(FileRecord, path=path, parsed_at=now, **values)


class _Parser(_Peer):
    """The import of one file, in a process that can raise, exit or hang without harming any other."""

    def __init__(self, scheduler: Scheduler, request: Json, done: Callable[[Json], None]) -> None:
        super().__init__(scheduler)
        self.done: Callable[[Json], None] | None = done
        self.variables: set[str] = set()
        self.order = self.role("parser")  # For a fork server.
        self.send(request)

    def on_started(self, pid: int) -> None:
        self.pid, timeout = pid, self.scheduler.settings.getfloat("core", "dagbag_import_timeout")
        advice = "Move slow work into tasks, or raise [core] dagbag_import_timeout."
        if timeout > 0:
            self.loop.later(timeout, lambda: self._fail(f"Importing the file took over {timeout:g} s. {advice}"))

    def on_ask(self, question: str, arguments: Json) -> None:
        self.variables.update([arguments["key"]] if question == "secret_get" else [])
        super().on_ask(question, arguments)

    def on_parsed(self, report: Json) -> None:
        done, self.done = self.done, None
        self.close()
        self.scheduler.peers.pop(self.name, None)
        if done:
            done(report and report | {"variables": sorted(self.variables)})

    def _fail(self, error: str) -> None:
        if self.done:
            signal_each([-self.pid] if self.channel else [], signal.SIGKILL)
            self.on_parsed({"dags": [], "error": error})

    def on_close(self) -> None:
        if not self.pid:
            return self.on_parsed(None)  # The fork server died, which is no fault of the file.
        self.loop.later(
            0 if self.status else 0.2, lambda: self._fail(f"The file's import {cause_of_death(self.status)}.")
        )


def _is_computing(pid: int) -> bool:
    import psutil

    with suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_RUNNING
    return False


class _Imports:
    """Imports the files that have changed, a few at a time. A slow one soon stops counting towards the few."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self.discovery = scheduler, scheduler.engine.discovery
        self.pending: set[str] = set()
        self._queue: deque[str] = deque()
        self._fresh: dict[str, _Parser] = {}  # In their first second.
        self._computing: dict[str, _Parser] = {}
        self._quiet: tuple[object, _Scan] | None = None  # The last scan, if it found nothing, and the store's epoch.
        self._looks = itertools.count()

    def look(self) -> None:
        """Request what has changed. While no stamp has, the folders are listed only now and then, to be sure."""
        epoch, now = self.scheduler.store.epoch(), self.scheduler.clock()
        if next(self._looks) % 10 and self._quiet and self._quiet[0] == epoch and now < self._quiet[1].until:
            stamps = self._quiet[1].stamps
            if list(map(file_signature, stamps)) == list(stamps.values()):
                return
        began = time.time_ns()
        environment = self.discovery.environment
        scan = self.discovery.scan(self.scheduler.settings.getfloat("scheduler", "min_file_process_interval"))
        if self.discovery.environment != environment:
            self.scheduler.renew_fork_servers()
        # A folder that has just changed may change again without getting another time.
        is_settled = not any(stamp and abs(stamp[0] - began) < 2e9 for stamp in scan.stamps.values())
        self._quiet = (epoch, scan) if is_settled and not (scan.stale or scan.gone) else None
        self.scheduler.loop.post(self.request, scan.stale, scan.gone)

    def request(self, stale: Iterable[str], gone: Iterable[str] = ()) -> None:
        for path in gone:
            self.discovery.forget(path)
        new = [path for path in stale if path not in self.pending]
        self.pending.update(new)
        self._queue.extendleft(reversed(new))  # An edit goes before a backlog, and has room kept for it.
        self._pump(reserve=bool(new and self._computing))

    def _pump(self, reserve: bool = False) -> None:
        if len(self._fresh) > (cores := os.cpu_count() or 1):
            return  # Several are forked at once, which costs less.
        orders = []
        most = len(self._fresh) + len(self._computing) + max(1, self.scheduler.descriptors.room() // 2)
        while self._queue and len(self._fresh) + len(self._computing) < min((3 + reserve) * cores, most):
            path = self._queue.popleft()
            done = functools.partial(self._record, path, file_signature(path))
            if self.discovery.needs_process(path):
                parser = self._fresh[path] = _Parser(self.scheduler, {"path": path}, done)
                orders.append(parser.order)
                self.scheduler.loop.later(1, functools.partial(self._pass_over, path, parser.name, 10))
            else:
                self.scheduler.loop.post(done, {"dags": []})
        if orders:
            self.scheduler.fork_server().fork(orders)

    def _pass_over(self, path: str, name: str, patience: int) -> None:
        """One that waits stops counting at once. One that computes does not, or more and more would share the cores."""
        if (parser := self._fresh.get(path) or self._computing.get(path)) and parser.name == name:
            self._stop_counting(path)
            if patience and (not parser.pid or _is_computing(parser.pid)):
                self._computing[path] = parser
                self.scheduler.loop.later(1, functools.partial(self._pass_over, path, name, patience - 1))
            self._pump()

    def _stop_counting(self, path: str) -> None:
        self._fresh.pop(path, None)
        self._computing.pop(path, None)

    def _record(self, path: str, stamp: Json, report: Json) -> None:
        self.pending.remove(path)
        self._stop_counting(path)
        self._quiet = None
        if report is None:
            self.request([path])
        else:
            self.discovery.record(path, stamp, report)
            self.scheduler.planner.dirty = self.scheduler.imported = True
        self._pump()


# ══ The scheduler ═════════════════════════════════════════════════════════════════════════════════════════════════════
# One loop. Each turn is one transaction: take in what happened, decide, record, and only then start anything.


_MARKED_SUCCESS = "marked as success"
_MARKED_SKIPPED = "It was marked as skipped."
_NO_WORKER = dict.fromkeys(("executor", "spool", "handle"))
_NO_TRY = dict.fromkeys(("start_date", "end_date", "error", "due", "resume", "skips", "rendered"))


class RunMutations:
    """Changes to a whole run, made in the database. Its owner sees the new revision and reads the run again."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.store, self.clock = engine, engine.store, engine.clock

    def create(self, dag: DagRecord, run_type: str, slot: DagRunInfo | None = None, **values: Any) -> RunRecord:
        now = from_timestamp(self.clock())
        if slot:
            values = {"logical_date": slot.logical_date, "run_after": slot.run_after} | values
            values |= {"data_interval_start": slot.data_interval.start, "data_interval_end": slot.data_interval.end}
        values = {"logical_date": None, "run_after": now, "conf": {}, **dag.origin.columns()} | values
        scheduled_by_3 = run_type == "scheduled" and dag.details["dialect"] == "airflow3"
        named_after = values["run_after"] if scheduled_by_3 else values["logical_date"] or values["run_after"]
        values["run_id"] = values.get("run_id") or f"{run_type}__{named_after.isoformat()}"
        for column in ("run_id", "logical_date"):
            if values[column] and (twin := self.store.get(RunRecord, dag_id=dag.dag_id, **{column: values[column]})):
                raise DagRunAlreadyExists(
                    f"DAG {dag.dag_id!r} already has a run with the {column.replace('_', ' ')} {values[column]}: "
                    f"{twin.run_id}, which is {twin.state}. Resume or clear that run to run it again."
                )
        values |= {
            "dag_id": dag.dag_id,
            "run_type": run_type,
            "state": RunState.QUEUED,
            "queued_at": now,
            "revision": 0,
        }
        values |= self._pin(dag)
        run = RunRecord(id=self.store.insert(RunRecord, **values), **values)
        self._add_tasks(run, self.store.graph(run.graph).nodes.values())
        return run

    def _pin(self, dag: DagRecord) -> dict[str, Any]:
        for digest in (dag.source, dag.graph):
            self.store.update(BlobRecord, {"digest": digest, "pinned": False}, pinned=True)
        return {"fileloc": dag.fileloc, "source": dag.source, "graph": dag.graph}

    def use_code(self, run: RunRecord, dag: DagRecord) -> None:
        """Put a run on the DAG's present code and graph."""
        if (run.source, run.graph) == (dag.source, dag.graph):
            return
        graph = self.store.graph(dag.graph)
        new = graph.new_since(self.store.graph(run.graph))
        pinned = self._pin(dag)
        run.__data__.update(pinned)
        self.store.update(RunRecord, {"id": run.id}, **pinned)
        present, removed = set(), {}
        for task in self.store.all(TaskRecord, run=run.id):
            if task.task_id in graph.nodes and task.task_id not in new:
                present.add(task.task_id)
                continue
            if task.state != TaskState.REMOVED:
                self._keep_try(run, task)
                self.store.move_task(run.id, task, TaskState.REMOVED)
                task.state = TaskState.REMOVED
            removed[task.task_id, task.map_index] = task
        for task_id in new:  # The results of its other shape are not this task's.
            self.store.delete(XComRecord, run=run.id, task_id=task_id)
        self._add_tasks(run, [node for name, node in graph.nodes.items() if name not in present], removed)

    def _add_tasks(
        self, run: RunRecord, nodes: Iterable[TaskSpec], removed: Mapping[tuple[str, int], TaskRecord] | None = None
    ) -> None:
        """Give a run the instances of these tasks, bringing back those that an earlier edit removed."""
        date = run.logical_date and run.logical_date.timestamp()
        limit = self.store.settings.getint("core", "max_mapped_instances")
        for node in nodes:
            if date and not (node.start_date or date) <= date <= (node.end_date or date):
                continue
            width = node.size is not None and _measure(node.size, lambda task_id, key: None)
            for index in range(width) if width and width <= limit else (-1,):
                if removed and (node.task_id, index) in removed:
                    self._reset(run, removed[node.task_id, index], node)
                else:
                    self.add_task(run.id, node, index)

    def add_task(self, run: int, node: TaskSpec, map_index: int) -> None:
        self.store.insert(
            TaskRecord, run=run, task_id=node.task_id, map_index=map_index, try_number=0, max_tries=node.retries
        )

    def revise(self, run: RunRecord) -> None:
        run.revision += 1
        self.store.update(RunRecord, {"id": run.id}, revision=run.revision)

    def reopen(self, run: RunRecord) -> None:
        if run.end_date or run.reason or run.made_way:
            now = from_timestamp(self.clock())
            self.store.move_run(run, RunState.QUEUED, queued_at=now, end_date=None, reason=None, made_way=None)
        self.revise(run)

    def clear(self, run: RunRecord, tasks: Iterable[TaskRecord]) -> None:
        """Make tasks run again. Their earlier tries stay on record."""
        nodes = self.store.graph(run.graph).nodes
        for task in tasks:
            if task.task_id in nodes and task.state != TaskState.REMOVED:
                self._keep_try(run, task)
                self.store.delete(XComRecord, run=run.id, task_id=task.task_id, map_index=task.map_index)
                self._reset(run, task, nodes[task.task_id])
        self.reopen(run)

    def _keep_try(self, run: RunRecord, task: TaskRecord) -> None:
        self.store.keep_try(run.id, task.task_id, task.map_index, None if task.state in FINISHED else "restarting")

    def _reset(self, run: RunRecord, task: TaskRecord, node: TaskSpec) -> None:
        state = TaskState.RESTARTING if task.state == TaskState.RUNNING else None
        self.store.move_task(run.id, task, state, max_tries=task.try_number + node.retries, **_NO_TRY)

    def rewind(self, run: RunRecord) -> bool:
        """Count a run's waits and time limits from now, where they began in the future. True if any did."""
        now = from_timestamp(self.clock())
        future = now + Schedule.GRACE
        is_ahead = bool(run.start_date and run.start_date > future)
        if is_ahead:
            self.store.move_run(run, RunState(run.state), start_date=now, queued_at=min(run.queued_at, now))
        waiting = TaskRecord.select().where(TaskRecord.run == run.id, TaskRecord.state.not_in(list(FINISHED)))
        for task in self.store.select(waiting.where((TaskRecord.due > future) | (TaskRecord.start_date > future))):
            since = task.end_date or task.start_date  # When a retry's delay, or a deferral's time limit, began.
            changes = {}
            if task.state == TaskState.UP_FOR_RESCHEDULE and task.due > now + timedelta(days=1):
                changes["due"] = now  # An early poke does no harm.
            elif task.due and since and since > future:
                changes["due"] = now + (task.due - since)
            for name in ("start_date", "end_date"):
                if getattr(task, name) and getattr(task, name) > future:
                    changes[name] = now
            if changes:
                key = {"run": run.id, "task_id": task.task_id, "map_index": task.map_index}
                self.store.update(TaskRecord, key, **changes)
                is_ahead = True
        return is_ahead

    def unsuccessful(self, run: RunRecord) -> list[TaskRecord]:
        """The tasks that resuming a run runs again."""

        def is_settled(task: TaskRecord) -> bool:
            chose_to_skip = task.state == TaskState.SKIPPED and task.start_date and not task.error
            return bool(chose_to_skip or task.state in (TaskState.SUCCESS, TaskState.REMOVED, TaskState.RUNNING))

        tasks = self.store.all(TaskRecord, run=run.id)
        again = {
            task.task_id for task in tasks if not is_settled(task) and (task.state != TaskState.SKIPPED or task.error)
        }
        graph = self.store.graph(run.graph)
        again &= graph.nodes.keys()
        again |= graph.relatives(again, "downstream") & {task.task_id for task in tasks if not is_settled(task)}
        around = graph.with_setups(again) - again
        return [task for task in tasks if not is_settled(task) or task.task_id in around]

    def mark(self, run: RunRecord, task: TaskRecord, state: TaskState, why: str) -> None:
        error = None if state == TaskState.SUCCESS else why
        if task.state in FINISHED:
            self.store.keep_try(run.id, task.task_id, task.map_index)
        self.store.move_task(run.id, task, state, end_date=self.clock(), error=error, due=None, resume=None)

    def end(self, run: RunRecord, state: RunState, reason: str) -> None:
        """Record how a run ended, with the callbacks that it is owed."""
        self.store.move_run(run, state, end_date=from_timestamp(self.clock()), reason=reason)
        try:
            with self.store.write():
                self.engine.settings.call("tinyflow_run_ended", engine=self.engine, run=run)
        except (StorageError, sqlite3.OperationalError):
            raise
        except Exception:
            log.exception("A plugin failed at the end of run %s of %s.", run.run_id, run.dag_id)
        if (kind := _CALLBACKS[state]) in self.store.graph(run.graph).callbacks and run.start_date:
            self.store.update(RunRecord, {"id": run.id, "owner": None}, owner="gone")  # So that a scheduler adopts it.
            self.store.insert(
                CallbackRecord, run=run.id, task_id="", map_index=-1, try_number=0, kind=kind, reason=reason
            )

    def owed_teardowns(self, run: RunRecord) -> list[TaskRecord]:
        """The teardowns that would still run if the run were stopped now. A second stop leaves none."""
        graph = self.store.graph(run.graph)
        if run.reason or not run.start_date or not graph.teardown_waits:
            return []
        tasks = self.store.all(TaskRecord, run=run.id)
        begun = {task.task_id for task in tasks if task.start_date}
        succeeded = {(task.task_id, task.map_index) for task in tasks if task.state == TaskState.SUCCESS}
        partly_succeeded = {task_id for task_id, _ in succeeded}

        def is_set_up(setup: TaskSpec, task: TaskRecord) -> bool:
            if (
                task.map_index >= 0
                and setup.mapped_group
                and setup.mapped_group == graph.nodes[task.task_id].mapped_group
            ):
                return (setup.task_id, task.map_index) in succeeded
            return setup.task_id in partly_succeeded

        def is_owed(task: TaskRecord) -> bool:
            if task.task_id not in graph.teardown_waits or task.state in FINISHED:
                return False
            if task.state is None and task.end_date:
                return False  # An earlier stop withheld it.
            if task.state not in (None, TaskState.RESTARTING):
                return True
            parents = [graph.nodes[name] for name in graph.nodes[task.task_id].upstream]
            setups = [node for node in parents if node.is_setup]
            if setups:
                return any(is_set_up(setup, task) for setup in setups)
            return not begun.isdisjoint(graph.relatives([task.task_id], "upstream"))

        return list(filter(is_owed, tasks))

    def halt(
        self, run: RunRecord, reason: str, task_state: TaskState = TaskState.FAILED, teardowns: bool = True
    ) -> None:
        """Stop a run's work, whose processes are then ended. The run ends now, or once its owed teardowns have run.

        The tasks that had begun take `task_state`. The others are withheld, unless they are all to be a success.
        """
        owed = {(task.task_id, task.map_index) for task in self.owed_teardowns(run)} if teardowns else set()
        for task in self.store.all(TaskRecord, run=run.id):
            if task.state in FINISHED or (task.task_id, task.map_index) in owed:
                continue
            is_waiting = task.state in (TaskState.SCHEDULED, TaskState.QUEUED) and not task.resume
            if task_state != TaskState.SUCCESS and (not task.state or (is_waiting and task_state == TaskState.FAILED)):
                self.store.move_task(run.id, task, None, end_date=self.clock())
            else:
                self.mark(run, task, task_state, f"The run was stopped: {reason}.")
        if owed:
            self.store.move_run(run, RunState(run.state), reason=reason)
        else:
            self.end(run, _state_after_stop(reason), reason)
        self.revise(run)

    def delete(self, run: RunRecord) -> None:
        if self.store.select(TaskRecord.select().where((TaskRecord.run == run.id) & TaskRecord.spool.is_null(False))):
            raise TinyflowError(f"Run {run.run_id} of DAG {run.dag_id} has tasks that are running. Cancel it first.")
        for table in _OF_A_RUN:
            self.store.delete(table, run=run.id)
        self.store.delete(RunRecord, id=run.id)


def _state_after_stop(reason: str) -> RunState:
    return RunState.SUCCESS if reason == _MARKED_SUCCESS else RunState.FAILED


def _as_json(record: Record, *names: str) -> dict[str, Json]:
    values = {name: getattr(record, name) for name in names or record._meta.fields}
    return {name: value.timestamp() if isinstance(value, datetime) else value for name, value in values.items()}


def _whole_conf(store: Store, run: RunRecord) -> tuple[Json, list[str]]:
    """A run's conf as it was given, and the secrets in it."""
    if not run.secret_conf:
        return run.conf, []
    conf, secrets = json.loads(store.decrypt(run.secret_conf))
    return conf, secrets


def _run_facts(store: Store, run: RunRecord) -> tuple[Json, list[str]]:
    """A run as its tasks see it, and the secrets that they must then mask."""
    conf, secrets = _whole_conf(store, run)
    return _as_json(run) | {"conf": conf, "secret_conf": None}, secrets


class TaskService:
    """The task protocol: each `ask_x` answers the question "x" from user code. Dates are seconds since the epoch."""

    def __init__(self, engine: Engine, attempt: Attempt | None = None) -> None:
        self.engine, self.store, self._attempt = engine, engine.store, attempt
        self._revealed: list[str] = []  # The secrets in the answer that is being made, for the asker to mask.

    def answer(self, question: str, arguments: Json) -> Json:
        try:
            self._revealed = []
            value = getattr(self, f"ask_{question}")(**arguments)
            return {"value": value, "secrets": self._revealed} if self._revealed else {"value": value}
        except Exception as error:
            if isinstance(error, StorageError | sqlite3.OperationalError) and self.store.connection.in_transaction:
                raise
            return {"error": type(error).__name__, "message": str(error)}

    @property
    def attempt(self) -> Attempt:
        if not self._attempt:
            raise AirflowException("This works only inside a task of a recorded run.")
        return self._attempt

    def _facts(self, run: RunRecord) -> Json:
        facts, secrets = _run_facts(self.store, run)
        self._revealed += secrets
        return facts

    def ask_xcom_set(self, values: dict[str, tuple[str, int | None]]) -> None:
        if not _fits(values, _XCOMS):
            raise AirflowException("These are not XComs.")
        with self.store.write():
            self.attempt.store_xcoms(values)

    def ask_xcom_get(self, dag_id: str, run_id: str, prior: int = 0, **where: Any) -> list[Any]:
        """The [task, map index, key, value] of a run's XComs; or of the last `prior` runs up to it that have any."""
        own = self._attempt.active_run.run if self._attempt else None
        run = (
            own
            if own and (own.dag_id, own.run_id) == (dag_id, run_id)
            else self.store.get(RunRecord, dag_id=dag_id, run_id=run_id)
        )
        if not prior:
            if not run:
                return []
            nodes = self._attempt.active_run.graph.nodes if self._attempt and run is own else None
            return [row for row in self.store.xcoms(run.id, **where) if nodes is None or row[0] in nodes]
        date = (run := run or own) and (run.logical_date or run.run_after)
        order = peewee.fn.coalesce(RunRecord.logical_date, RunRecord.run_after)
        query = RunRecord.select(RunRecord.id).where(
            RunRecord.dag_id == dag_id, order <= (date.timestamp() if date else math.inf)
        )
        matches = [getattr(XComRecord, name) == value for name, value in where.items()]
        has_any = peewee.fn.EXISTS(XComRecord.select(XComRecord.id).where(XComRecord.run == RunRecord.id, *matches))
        found = self.store.select(query.where(has_any).order_by(order.desc()).limit(prior))
        return [row for one in reversed(found) for row in self.store.xcoms(one.id, **where)]

    def ask_xcom_element(self, task_id: str, key: str, index: int | None) -> list[Any]:
        """The length of a result that is expanded over, and one encoded element of it."""
        elements = self.attempt.active_run.elements(task_id, key)
        return [len(elements), None if index is None else elements[index]]

    def ask_secret_get(self, kind: str, key: str) -> str | None:
        return self.engine.get_secret(kind, key)

    def ask_secret_set(self, kind: str, key: str, value: str | None) -> bool:
        return self.engine.set_secret(kind, key, value)

    def ask_note_set(self, topic: str, key: str, value: Json) -> None:
        self.engine.set_note(topic, key, value)

    def ask_runs(self, dag_id: str | None, **filters: Any) -> list[Json]:
        """Runs, newest first. The filters are those of `Engine.runs`."""
        return [self._facts(run.record) for run in self.engine.runs(dag_id, **filters)]

    def ask_tasks(self, dag_id: str, run_id: str, **where: Any) -> list[Json]:
        run = self.engine.get_run(dag_id, run_id).record
        names = "task_id map_index state try_number max_tries start_date end_date".split()
        return [_as_json(task, *names) for task in self.store.all(TaskRecord, run=run.id, **where)]

    def ask_dag(self, dag_id: str) -> Json:
        """Whether a DAG is paused, its details, and the group of each task and of each group."""
        graph = self.engine.graph(dag := self.engine.dag(dag_id))
        parents = {"tasks": {name: node.group for name, node in graph.nodes.items()}}
        return (
            _as_json(dag, "paused", "details")
            | parents
            | {"groups": {one["id"]: one["parent"] for one in graph.groups}}
        )

    def ask_trigger(self, dag_id: str, reset: bool = False, **options: Any) -> Json:
        """Start a run, with the options of `Engine.trigger`. With `reset`, one that exists is cleared instead."""
        attempt = self._attempt
        cause = attempt and {
            "run": attempt.active_run.run.id,
            "task": task_label(*attempt.key),
            "try": attempt.try_number,
        }
        if options.get("logical_date"):
            options["logical_date"] = from_timestamp(options["logical_date"])
        with self.store.edit():
            try:
                run = self.engine.trigger(dag_id, cause=cause, **options)
            except DagRunAlreadyExists:
                twins = self.engine.runs(dag_id, run_id=options.get("run_id") or "")
                run = (twins or self.engine.runs(dag_id, logical_dates=[options["logical_date"]]))[0]
                if reset:
                    self.engine.clear(run)
                elif not cause or run.record.cause != cause or (attempt and attempt.has_socket):
                    raise  # Unless this try is asking again, because its scheduler died before it could answer.
        if attempt:
            attempt.scheduler.follow_child(run.record)
        return self._facts(run.record)

    def ask_asset_events(self, ids: list[int] | None = None, asset: Json = None) -> list[Json]:
        """The events with these ids, or all of one described asset or alias, oldest first."""
        query = AssetEventRecord.select(AssetEventRecord, RunRecord.dag_id, RunRecord.run_id).order_by(
            AssetEventRecord.id
        )
        query = query.join(RunRecord, peewee.JOIN.LEFT_OUTER, on=RunRecord.id == AssetEventRecord.run).objects()
        wanted = (
            _events_of(asset)
            if asset
            else AssetEventRecord.id.in_(peewee.SQL("(SELECT value FROM json_each(?))", [json.dumps(ids)]))
        )
        return [
            _as_json(event, *event._meta.fields, "dag_id", "run_id") for event in self.store.select(query.where(wanted))
        ]

    def ask_imported(self) -> None:
        """The try has imported its DAG, and its time limit starts now."""
        self.attempt.note_imported()

    def ask_wait(self) -> bool:
        """A sensor is about to sleep between pokes. False if it must reschedule itself instead, to make way."""
        return self.attempt.step_aside()

    def ask_cursor(self, dag_id: str) -> list[float] | None:
        found = self.store.values(DagRecord, "last_start last_end", dag_id=dag_id)
        return list(found[0]) if found and found[0][0] is not None else None


def _events_of(asset: Json) -> Any:
    field = next(name for name in ("uri", "name", "alias") if name in asset)
    return getattr(AssetEventRecord, "through" if field == "alias" else field) == asset[field]


class Change(NamedTuple):
    """A task, or with an empty `task_id` a run, has moved to `state`."""

    run: RunRecord
    task_id: str
    map_index: int
    state: str | None
    try_number: int
    error: str | None
    at: float


class Watcher:
    """Is told of progress, in the scheduler's thread, once it is on record. Be quick."""

    def changed(self, changes: Sequence[Change]) -> None:
        pass

    def output(self, attempt: Attempt, text: str) -> None:
        """A try in the caller's process has printed something. Secrets are masked."""

    def tick(self) -> None:
        """Called about once a second."""

    def close(self) -> None:
        pass


class Instance:
    """A task instance of a run in progress, as its row has it."""

    COLUMNS = "task_id map_index state try_number max_tries due resume skips start_date error end_date"
    FIELDS = frozenset(COLUMNS.split()) - {"end_date"}
    __slots__ = (*FIELDS, "is_withheld", "key", "step")
    task_id: str
    map_index: int
    state: str | None
    try_number: int
    max_tries: int
    due: float | None
    start_date: float | None
    error: str | None

    def __init__(self, step: ActiveTask, row: Sequence[Any]) -> None:
        self.task_id = step.node.task_id
        self.map_index, self.state, self.try_number, self.max_tries, self.due = row[1:6]
        self.resume: Json = row[6] and json.loads(row[6])
        self.skips: Json = row[7] and json.loads(row[7])
        self.start_date, self.error = row[8:10]
        self.is_withheld = self.state is None and row[10] is not None
        if self.is_withheld:  # It has no state on record. To the tasks below it, it is one that could not run.
            self.state = TaskState.UPSTREAM_FAILED
        self.step, self.key = step, (self.task_id, self.map_index)

    @property
    def failed_before(self) -> bool:
        """Whether the try that is about to begin or go on is a retry. A clear starts the count anew."""
        number = self.try_number if self.resume else self.try_number + 1
        return number > self.max_tries - self.step.node.retries + 1

    @property
    def was_stopped(self) -> bool:
        """Whether its work was left undone because its run was stopped."""
        return self.is_withheld or (self.state == TaskState.SKIPPED and self.error not in (None, _MARKED_SKIPPED))


class ActiveTask:
    """A task of a run in progress: its instances, and a running count of the states upstream of it."""

    __slots__ = ("expanded", "instances", "node", "pending", "position", "undecided", "upstream")

    def __init__(self, node: TaskSpec, position: int) -> None:
        self.node, self.position, self.upstream = node, position, Tally()
        self.pending = self.undecided = 0  # How many instances have not finished, and how many have no state yet.
        self.instances: dict[int, Instance] = {}
        self.expanded = node.size is None

    def waiting(self) -> list[int]:
        """The indexes of the instances that have no state yet."""
        return [index for index, one in self.instances.items() if one.state is None] if self.undecided else []

    def beside(self, other: ActiveTask) -> bool:
        """Whether both are in one mapped group, where each instance depends only on those with its own index."""
        return self.node.mapped_group is not None and self.node.mapped_group == other.node.mapped_group

    def at(self, map_index: int) -> Iterable[Instance]:
        """Its instance at an index, or all of them if the index is -1 or it has none there."""
        own = self.instances.get(map_index) or self.instances.get(-1) if map_index >= 0 else None
        return [own] if own else self.instances.values()

    def states(self, map_index: int = -1) -> list[str | None]:
        """The states of its instances, or of the one at an index. A task outside its dates counts as skipped."""
        return [one.state for one in self.at(map_index)] or [TaskState.SKIPPED]


class RunView:
    """A run's tasks in memory, and the verdict on each. It changes nothing, so it also explains why a task waits."""

    def __init__(self, store: Store, run: RunRecord) -> None:
        self.store, self.run, self.run_key = store, run, run.id  # A record's fields are slow to read.
        self.read()

    def read(self) -> None:
        self.graph = self.store.graph(self.run.graph)
        self.steps = {
            name: ActiveTask(node, position) for position, (name, node) in enumerate(self.graph.nodes.items())
        }
        self.skipped: set[tuple[str, int]] = set()  # What branches have chosen to skip. Index -1 stands for all.
        self.unfinished = 0
        for row in self.store.values(TaskRecord, Instance.COLUMNS, run=self.run.id):
            if step := self.steps.get(row[0]):
                self.add(instance := Instance(step, row))
                if instance.skips:
                    self.note_skips(instance)
        for step in (step for step in self.steps.values() if not step.instances):
            self._count(step, TaskState.SKIPPED, 1)

    def instances(self) -> Iterator[Instance]:
        return (instance for step in self.steps.values() for instance in list(step.instances.values()))

    def find(self, key: tuple[str, int]) -> Instance | None:
        return self.steps[key[0]].instances.get(key[1]) if key[0] in self.steps else None

    def add(self, instance: Instance, count: int = 1) -> None:
        """Count an instance in, or with -1 out."""
        step, index = instance.step, instance.map_index
        if count < 0:
            del step.instances[index]
        else:
            step.instances[index] = instance
        step.undecided += count * (instance.state is None)
        self._count(step, instance.state, count)

    def _count(self, step: ActiveTask, state: str | None, count: int) -> None:
        if state not in FINISHED:
            step.pending += count
            self.unfinished += count
        for task_id in step.node.downstream:
            if not step.beside(below := self.steps[task_id]):
                below.upstream.add(state, count)

    def note_skips(self, instance: Instance) -> list[tuple[str, int]]:
        """Take in what a branch has chosen to skip. One instance of a mapped branch decides for its own index only."""
        marks = []
        for task_id in instance.skips or ():
            if task_id in self.steps and (instance.map_index < 0 or self.steps[task_id].node.size is not None):
                marks.append((task_id, instance.map_index))
        self.skipped.update(marks)
        return marks

    def upstream_of(self, instance: Instance) -> Tally:
        step = instance.step
        if step.node.mapped_group is None:
            return step.upstream
        above = [self.steps[task_id] for task_id in step.node.upstream]
        tally = copy.copy(step.upstream)
        for state in (state for one in above if one.beside(step) for state in one.states(instance.map_index)):
            tally.add(state, 1)
        return tally

    def verdict(self, instance: Instance) -> TaskState | None:
        """What the other tasks of its run make of an instance, or None if it must wait for them."""
        verdict = self.parents_verdict(instance)
        return self.scope_verdict(instance) if verdict == _RUN else verdict

    def parents_verdict(self, instance: Instance) -> TaskState | None:
        """What branches and its trigger rule make of an instance."""
        node = instance.step.node
        if self.skipped and (instance.key in self.skipped or (node.task_id, -1) in self.skipped):
            return _SKIP
        return apply_trigger_rule(node.trigger_rule, self.upstream_of(instance)) if node.upstream else _RUN

    def scope_verdict(self, instance: Instance) -> TaskState | None:
        """What setups and teardowns make of an instance that its parents let run."""
        node = instance.step.node
        if (node.is_setup or node.is_teardown) and self.scope_obstacles(instance):
            return None
        if node.trigger_rule == TriggerRule.ALL_DONE_SETUP_SUCCESS:
            setups = [task_id for task_id in node.upstream if self.graph.nodes[task_id].is_setup]
            return self._judge("one_success", setups, instance) if setups else _RUN
        return self._judge("all_success", node.setups, instance) if node.setups else _RUN

    def scope_obstacles(self, instance: Instance) -> list[Instance]:
        """What a teardown waits for: work that is not over. What a setup waits for: teardowns and stopped tries."""
        node = instance.step.node
        if node.is_teardown:
            work = self._instances_for(instance, self.graph.teardown_waits[node.task_id])
            return [one for one in work if one.state not in FINISHED or self.has_process(one)]
        earlier = self._instances_for(instance, self.graph.setup_waits.get(node.task_id, ()))
        return [
            one
            for one in earlier
            if self.has_process(one) and (one.step.node.is_teardown or one.state != TaskState.RUNNING)
        ]

    def has_process(self, instance: Instance) -> bool:
        """Whether a process of one of its tries may be alive."""
        where = {"run": self.run_key, "task_id": instance.task_id, "map_index": instance.map_index}
        return self.store.values(TaskRecord, "spool", **where) not in ([], [(None,)])

    def _instances_for(self, instance: Instance, task_ids: Iterable[str]) -> Iterator[Instance]:
        """The instances of these tasks that bear on this one: in its own mapped group, only those at its index."""
        for step in map(self.steps.__getitem__, task_ids):
            yield from step.at(instance.map_index if step.beside(instance.step) else -1)

    def _judge(self, rule: str, task_ids: Iterable[str], instance: Instance) -> TaskState | None:
        steps = [self.steps[task_id] for task_id in task_ids]
        states = (step.states(instance.map_index if step.beside(instance.step) else -1) for step in steps)
        return apply_trigger_rule(rule, Tally(itertools.chain(*states)))

    def is_stalled(self) -> bool:
        """Whether nothing of the run can go on until an earlier run has."""
        waits_for_past = False
        for instance in self.instances():
            if instance.state in FINISHED:
                continue
            if instance.state is not None:
                return False
            if verdict := self.verdict(instance):
                if verdict != _RUN or not self.past_obstacle(instance):
                    return False
                waits_for_past = True
        return waits_for_past and not any(map(self.has_process, self.instances()))

    def past_obstacle(self, instance: Instance) -> str | None:
        """What `depends_on_past` or `wait_for_downstream` makes an instance wait for, if anything."""
        node, run = instance.step.node, self.run
        if not node.depends_on_past or not run.logical_date or run.origin.is_test:
            return None
        if run.reason:  # A stopped run's teardowns wait for no other run.
            return None
        earlier = RunRecord.select().where(RunRecord.dag_id == run.dag_id, RunRecord.logical_date < run.logical_date)
        if (
            run.run_type == "scheduled"
            and (dag := self.store.get(DagRecord, dag_id=run.dag_id))
            and dag.details["catchup"]
        ):
            earlier = earlier.where(RunRecord.run_type != "manual")
        for before in self.store.select(earlier.order_by(RunRecord.logical_date.desc()).limit(1)):
            for task_id in [node.task_id, *(node.downstream if node.wait_for_downstream else ())]:
                for (state,) in self.store.values(TaskRecord, "state", run=before.id, task_id=task_id):
                    if state not in (TaskState.SUCCESS, TaskState.SKIPPED, TaskState.REMOVED):
                        return f"it depends on {task_id} of the earlier {before.run_id}, which is {state or 'not done'}"
        return None

    def claims(self, node: TaskSpec) -> tuple[Claim, ...]:
        """The slots that a try of this task takes."""
        return _claims(self.run, self.graph.max_active_tasks, node)


class Claim(NamedTuple):
    key: tuple[Any, ...]  # The name of a limit, and whose it is.
    amount: int
    limit: float | None  # None for a pool, whose size can change.

    @property
    def is_shared(self) -> bool:
        """Whether it is on all tasks alike, and not the author's choice. A waiting sensor gives these up."""
        return bool(self.key[0] in ("parallelism", "max_active_tasks") or self.key == ("pool", "default_pool"))


def _claims(run: RunRecord, max_active_tasks: int, node: TaskSpec) -> tuple[Claim, ...]:
    """The DAG's claim, then the pool's, then the task's own."""
    claims = [Claim(("max_active_tasks", run.dag_id), 1, max_active_tasks)]
    if not run.origin.is_test:
        claims.append(Claim(("pool", node.pool), node.pool_slots, None))
    if node.max_active_tis_per_dag:
        claims.append(Claim(("max_active_tis_per_dag", run.dag_id, node.task_id), 1, node.max_active_tis_per_dag))
    if node.max_active_tis_per_dagrun:
        claims.append(Claim(("max_active_tis_per_dagrun", run.id, node.task_id), 1, node.max_active_tis_per_dagrun))
    return tuple(claims)


class Slots:
    """How much of each limit is in use, by our own tries and by those of other schedulers."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.ours: defaultdict[tuple[Any, ...], int] = defaultdict(int)

    def refresh(self, owner: str | None) -> None:
        self.pools = {"default_pool": self.store.settings.getint("core", "default_pool_task_slot_count")}
        self.pools |= dict(self.store.values(PoolRecord, "name slots"))
        self.theirs: Counter[tuple[Any, ...]] = Counter()
        rows = "SELECT run, task_id, state = 'running' AND due IS NOT NULL FROM task WHERE spool IS NOT NULL"
        for run_id, tasks in itertools.groupby(sorted(self.store.connection.execute(rows)), lambda row: row[0]):
            if (run := self.store.get(RunRecord, id=run_id)) and run.owner != owner:
                graph = self.store.graph(run.graph)
                for _, task_id, waits in (row for row in tasks if row[1] in graph.nodes):
                    claims = _claims(run, graph.max_active_tasks, graph.nodes[task_id])
                    self.theirs.update({one.key: one.amount for one in claims if not (waits and one.is_shared)})

    def obstacle(self, claims: Iterable[Claim]) -> str | None:
        """The limit that keeps these claims from being met, in words, or None."""
        for key, amount, limit in claims:
            if limit is None and (limit := self.pools.get(key[1])) is None:
                return f"its pool, {key[1]}, does not exist; make it with: tinyflow pools set {key[1]} SLOTS"
            if (used := self.ours[key] + self.theirs.get(key, 0)) + amount > limit >= 0:
                name = f"pool {key[1]}" if key[0] == "pool" else key[0]
                return f"it needs {amount} of the {limit} slots of {name}, and {used} are in use"
        return None

    def take(self, claims: Iterable[Claim], sign: int = 1) -> None:
        for key, amount, _ in claims:
            self.ours[key] += sign * amount


_NEED_A_JOB = frozenset((TaskState.RUNNING, TaskState.QUEUED, TaskState.RESTARTING))


class ActiveRun(RunView):
    """A run that this scheduler owns. A task that finishes costs work for its own edges only."""

    def __init__(self, scheduler: Scheduler, run: RunRecord) -> None:
        self.scheduler = scheduler
        self.dag = (
            scheduler.dag_objects.get(run.dag_id)
            if run.id in scheduler.foreground or run.origin != DAG_FOLDER
            else None
        )
        self.attempts: dict[tuple[str, int], Attempt] = {}
        self.tokens: set[str] = set()
        self.paused = False
        self.served = scheduler.clock()  # When it last got a slot.
        self._losses: Counter[str] = Counter()  # By token, how often a trigger's process has died.
        self._callback_deaths: Counter[tuple[str, int]] = Counter()  # Of the first callback that each task is owed.
        super().__init__(scheduler.store, run)
        alive = "SELECT task_id, map_index, try_number, executor, spool, handle FROM task WHERE run = ? AND spool IS NOT NULL"
        for task_id, index, try_number, *worker in self.store.connection.execute(alive, [run.id]).fetchall():
            Attempt(self, (task_id, index)).adopt(try_number, *worker)
        self.begin()

    def begin(self) -> None:
        """Pick the run up from what is stored."""
        self.lanes: dict[tuple[Claim, ...], list[tuple[int, int, int, int, Instance]]] = {}
        self.unsettled: deque[tuple[ActiveTask, int | None]] = deque()
        self.unwritten: dict[Instance, bool] = {}
        self.held: dict[tuple[str, int], Instance] = {}
        self.recent: dict[tuple[str, int, str], Any] = {}
        self._elements: dict[tuple[str, str], list[str]] = {}
        self.halted = self.graph.fail_fast and any(one.state == TaskState.FAILED for one in self.instances())
        vars(self).pop("facts", None)
        self.owed: dict[tuple[str, int], list[CallbackRecord]] = {}
        for callback in self.store.all(CallbackRecord, run=self.run.id):
            self.owed.setdefault((callback.task_id, callback.map_index), []).append(callback)
        tokens, self.tokens = self.tokens, set()
        for attempt in list(self.attempts.values()):
            attempt.reconcile()
        for instance in self.instances():
            self._follow_up(instance)
        for token in tokens - self.tokens:
            self.scheduler.drop_trigger(token)
        for key in list(self.owed):
            self.free(key)
        self.scheduler.touched[self] = None

    @functools.cached_property
    def facts(self) -> tuple[Json, list[str]]:
        """Made when a try needs them, so that a lost key fails that try and not the scheduler."""
        return _run_facts(self.store, self.run)

    @property
    def fingerprint(self) -> int:
        return zlib.crc32(repr((self.run.conf, self.run.source)).encode(errors="replace"))

    def reload(self, run: RunRecord | None = None) -> None:
        if run:  # Someone has changed it. What runs from here on imports the DAG afresh.
            self.run = run
            self.withdraw_attempts()
            self.scheduler.release_workers(self)
        self.read()
        self.begin()

    def claims(self, node: TaskSpec) -> tuple[Claim, ...]:
        """Each executor has a `parallelism` of its own, so that a queue with no worker holds up no local task."""
        has_own_limit = node.max_active_tis_per_dag or node.max_active_tis_per_dagrun
        kind = node if has_own_limit else (node.pool, node.pool_slots, node.executor)  # Most tasks claim the same.
        if not (claims := self._claims.get(kind)):
            capacity = self.scheduler.capacity(self.scheduler.executor_for(self, node))
            claims = self._claims[kind] = (*super().claims(node), capacity)
        return claims

    def read(self) -> None:
        super().read()
        self._claims: dict[object, tuple[Claim, ...]] = {}

    def has_process(self, instance: Instance) -> bool:
        attempt = self.attempts.get(instance.key)
        return bool(attempt and attempt.worker)

    def withdraw_attempts(self) -> None:
        """Give up the jobs that still wait for a worker. `begin` makes again those that are still wanted."""
        self.owed = {}
        for attempt in [attempt for attempt in self.attempts.values() if not attempt.worker]:
            attempt.end("")

    def move(self, instance: Instance, state: str | None, **changes: Any) -> None:
        """Take an instance through the store's door, and line up whatever follows from its new state."""
        self._write(instance, state, changes)
        if instance.state == TaskState.DEFERRED:
            self.tokens.discard(token := self.token(instance))
            self.scheduler.drop_trigger(token)
        step, before, instance.state = instance.step, instance.state, state
        for name in Instance.FIELDS.intersection(changes):
            setattr(instance, name, changes[name])
        step.undecided += (state is None) - (before is None)
        if before in FINISHED or state in FINISHED:
            self._count(step, before, -1)
            self._count(step, state, 1)
            self._finished(instance)
        self.scheduler.report(self.run, instance)
        self._follow_up(instance)

    def _write(self, instance: Instance, state: str | None, changes: dict[str, Any]) -> None:
        shown = instance.state
        if instance.is_withheld:
            instance.state, instance.is_withheld = None, False
        if self.unwritten.pop(instance, None):
            instance.state, changes = None, changes | {"queued_at": self.scheduler.clock()}
        if not self.store.move_task(self.run_key, instance, state, **changes):
            raise StorageError(f"Task {instance.task_id} of run {self.run.run_id} was changed by something else.")
        instance.state = shown

    def _make_ready(self, instance: Instance) -> None:
        """Most tasks start in the turn in which they become ready, so `write_ready` writes only the others."""
        instance.state, self.unwritten[instance] = TaskState.SCHEDULED, True
        instance.step.undecided -= 1
        self.scheduler.to_write[self] = None
        self.free(instance.key)

    def write_ready(self) -> None:
        for instance in list(self.unwritten):
            self._write(instance, TaskState.SCHEDULED, {})
            self.scheduler.report(self.run, instance)

    def _finished(self, instance: Instance) -> None:
        step, index = instance.step, instance.map_index
        if instance.skips:
            for task_id, at in self.note_skips(instance):
                for child in list(self.steps[task_id].at(at)):
                    self._reconsider(child)
        for task_id in step.node.downstream:
            if not step.beside(below := self.steps[task_id]):
                self.unsettled.append((below, None))
            else:
                self.unsettled += [(below, one) for one in ([index, -1] if index >= 0 else below.waiting())]
        if instance.state == TaskState.FAILED and self.graph.fail_fast and not self.halted:
            self._fail_fast(instance)
        self.scheduler.touched[self] = None
        self.scheduler.progressed.add(self.run.dag_id)

    def _reconsider(self, instance: Instance) -> None:
        """A branch has ruled an instance out. It may be ready already, through another parent."""
        attempt = self.attempts.get(instance.key)
        if instance.state is None:
            self.unsettled.append((instance.step, instance.map_index))
        elif instance.state in (TaskState.SCHEDULED, TaskState.QUEUED) and self._take_back(instance) and attempt:
            attempt.reconcile()

    def _fail_fast(self, failed: Instance) -> None:
        self.halted, now = True, self.scheduler.clock()
        for other in self.instances():
            if other.state not in FINISHED and not other.step.node.is_teardown:
                state = TaskState.FAILED if other.state == TaskState.RUNNING else TaskState.SKIPPED
                self.move(other, state, end_date=now, error=f"Stopped because {failed.task_id} failed (fail_fast).")
                if attempt := self.attempts.get(other.key):
                    attempt.reconcile()

    def _follow_up(self, instance: Instance) -> None:
        if (state := instance.state) in FINISHED:
            return
        if state is None:
            self.unsettled.append((instance.step, instance.map_index))
            self.scheduler.touched[self] = None
        elif state in _NEED_A_JOB:
            if instance.key not in self.attempts:
                self.move(instance, None if state == TaskState.RESTARTING else TaskState.SCHEDULED)
        elif state == TaskState.SCHEDULED:
            if not self._take_back(instance):
                self.free(instance.key)
        else:
            if instance.due is not None:
                self.scheduler.at(instance.due, functools.partial(self._when_due, instance, state, instance.due))
            if state == TaskState.DEFERRED:
                self.tokens.add(self.token(instance))
                self.scheduler.watch_trigger(self, instance)

    def _take_back(self, instance: Instance) -> bool:
        """Have a ready task decided anew, if what let it run has been cleared or marked while it waited to begin."""
        if instance.resume:
            return False
        if self.verdict(instance) == _RUN and not self.past_obstacle(instance):
            return False
        self.move(instance, None, start_date=None, error=None)
        return True

    def _when_due(self, instance: Instance, state: str, due: float) -> None:
        if self.find(instance.key) is instance and (instance.state, instance.due) == (state, due) and self.is_running:
            if state == TaskState.DEFERRED:
                self.wake(instance.key, error="The trigger did not fire in time.", timed_out=True)
            else:
                anew = {"queued_at": self.scheduler.clock()} if state == TaskState.UP_FOR_RETRY else {}
                self.move(instance, TaskState.SCHEDULED, due=None, **anew)

    @property
    def is_running(self) -> bool:
        return self.run.state == RunState.RUNNING and self.scheduler.active_runs.get(self.run_key) is self

    def token(self, instance: Instance) -> str:
        return f"{self.run.id} {instance.task_id} {instance.map_index} {instance.try_number} {instance.resume['count']}"

    def wake(self, key: tuple[str, int], event: str | None = None, **failure: Json) -> None:
        """End a deferral, with the trigger's encoded {"event": ...} or with its `error`."""
        if (instance := self.find(key)) and instance.state == TaskState.DEFERRED:
            data = self.store.encrypt(event or json.dumps(failure))
            onward = {"data": [*instance.resume["data"], data]} if event else {"method": "__fail__", "data": [data]}
            self.move(instance, TaskState.SCHEDULED, due=None, resume=instance.resume | onward)

    def lose_trigger(self, key: tuple[str, int]) -> None:
        if (instance := self.find(key)) and instance.state == TaskState.DEFERRED:
            self._losses[token := self.token(instance)] += 1
            if self._losses[token] > 10:
                self.wake(key, error="The trigger process keeps dying while this trigger runs in it.")
            else:
                self.scheduler.watch_trigger(self, instance, self._losses[token])

    def free(self, key: tuple[str, int]) -> None:
        """Go on with a task that may have no process left: first the callbacks that it is owed, then its next try."""
        if key in self.attempts or self.scheduler.passive:
            return
        if owed := self.owed.get(key):
            if self._callback_deaths[key] < 3:
                return Attempt(self, key, callback=owed[0]).submit()
            log.error(
                "Gave up on the %s callback of %s %s: its process keeps dying.", owed[0].kind, self.run.dag_id, key[0]
            )
            self.settle_callback(key)
            return self.free(key)
        if (instance := self.find(key)) and instance.state == TaskState.SCHEDULED:
            node = instance.step.node
            entry = (-node.priority, instance.step.position, instance.map_index, next(self.scheduler.serial), instance)
            heapq.heappush(self.lanes.setdefault(self.claims(node), []), entry)
        elif instance and instance.state == TaskState.RESTARTING:
            self.move(instance, None)

    def owe_callback(self, instance: Instance) -> bool:
        """Record that the callback for an instance's new state is due, if it has one."""
        if owed := (kind := _CALLBACKS.get(instance.state)) in instance.step.node.callbacks:
            values = {"run": self.run.id, "task_id": instance.task_id, "map_index": instance.map_index, "kind": kind}
            values |= {"try_number": instance.try_number, "reason": instance.error}
            self.owed.setdefault(instance.key, []).append(
                CallbackRecord(id=self.store.insert(CallbackRecord, **values), **values)
            )
        return owed

    def lose_callback(self, callback: CallbackRecord) -> None:
        """The process that was to deliver a callback is gone. It counts as a death if the callback is still owed."""
        owed = self.owed.get(key := (callback.task_id, callback.map_index))
        if owed and (owed[0].try_number, owed[0].kind) == (callback.try_number, callback.kind):
            self._callback_deaths[key] += 1

    def settle_callback(self, key: tuple[str, int]) -> None:
        del self._callback_deaths[key]
        if owed := self.owed.pop(key, None):
            self.store.delete(CallbackRecord, id=owed[0].id)
            self.owed.update({key: owed[1:]} if owed[1:] else {})

    def recheck_held(self) -> None:
        self.unsettled += [(instance.step, instance.map_index) for instance in self.held.values()]
        self.held = {}
        self.scheduler.touched[self] = None

    def recheck_ready(self) -> None:
        """Take back the tasks that wait for a slot, if an earlier run that they depend on has changed."""
        for entry in [entry for lane in self.lanes.values() for entry in lane]:
            instance = entry[-1]
            if instance.step.node.depends_on_past and instance.state == TaskState.SCHEDULED:
                self._take_back(instance)

    def settle(self) -> None:
        """Decide for each instance whose upstream tasks have changed."""
        self._past: dict[ActiveTask, str | None] = {}  # The same for all instances of a task.
        while self.unsettled:
            step, index = self.unsettled.popleft()
            if index is not None:
                indexes = [index]
            elif step.undecided and apply_trigger_rule(step.node.trigger_rule, step.upstream):
                indexes = step.waiting()
            else:
                continue
            for one in indexes:
                if (instance := step.instances.get(one)) and instance.state is None:
                    self._decide(instance)

    def _decide(self, instance: Instance) -> None:
        step, verdict, now = instance.step, self.parents_verdict(instance), self.scheduler.clock()
        if verdict is None:
            return  # A parent that finishes has it decided again.
        if verdict == _RUN:
            verdict = self.scope_verdict(instance)
        if step.node.depends_on_past and step not in self._past:
            self._past[step] = self.past_obstacle(instance)
        if verdict in (_SKIP, _BLOCK):
            self.move(instance, verdict, end_date=now)
        elif verdict is None or self._past.get(step) or not (step.expanded or self._expand(instance)):
            self.held[instance.key] = instance
        elif step.instances.get(instance.map_index) is not instance or instance.state is not None:
            return  # Expanding has replaced it.
        elif step.node.instant:
            self.move(instance, TaskState.SUCCESS, try_number=instance.try_number + 1, start_date=now, end_date=now)
        else:
            self._make_ready(instance)

    def remember(self, key: tuple[str, int, str], text: str) -> None:
        """Keep a few small XComs at hand: the next tries usually ask for the latest."""
        if len(self.recent) >= 256:
            self.recent.clear()
        self._elements.pop((key[0], key[2]), None)
        self.recent[key] = [(*key, text)] if len(text) < 4096 else None

    def input(self, task_id: str, map_index: int, key: str) -> list[Any]:
        rows = self.recent.get((task_id, map_index, key))
        return rows or self.store.xcoms(self.run_key, task_id=task_id, key=key, map_index=map_index)

    def _length(self, task_id: str, key: str) -> int | None:
        lengths = self.store.values(XComRecord, "length", run=self.run.id, task_id=task_id, key=key)
        return len(lengths) if self.graph.nodes[task_id].size is not None else lengths[0][0] if lengths else None

    def elements(self, task_id: str, key: str) -> list[str]:
        """The encoded elements of a result that is expanded over, read once for all instances."""
        if (task_id, key) not in self._elements:
            rows = sorted(self.store.xcoms(self.run.id, task_id=task_id, key=key))
            mapped = self.graph.nodes[task_id].size is not None
            self._elements[task_id, key] = [row[3] for row in rows] if mapped else Codec.elements(rows[0][3])
        return self._elements[task_id, key]

    def _expand(self, instance: Instance) -> bool:
        """Give a mapped task, or all tasks of its mapped group, their instances. False if it is too early to know."""
        step, now, limit = (
            instance.step,
            self.scheduler.clock(),
            self.store.settings.getint("core", "max_mapped_instances"),
        )
        if any(self.steps[task_id].pending for task_id, _ in _sources(step.node.size)):
            return False
        width = _measure(step.node.size, self._length)
        if width is None:
            sources = Tally(state for task_id, _ in _sources(step.node.size) for state in self.steps[task_id].states())
            state = _SKIP if sources.skipped and not sources.broken else _BLOCK
            self.move(
                instance, state, end_date=now, error="The list to expand over is missing." if state == _BLOCK else None
            )
        elif width > limit:
            error = f"It expands to {width:,} instances, and the limit, [core] max_mapped_instances, is {limit:,}."
            self.move(instance, TaskState.FAILED, end_date=now, error=error)
        else:
            for member in (
                [one for one in self.steps.values() if one.beside(step)] if step.node.mapped_group else [step]
            ):
                if member.instances and (member is step or member.pending):
                    self._resize(member, width)
        return True

    def _resize(self, step: ActiveTask, width: int) -> None:
        step.expanded = True
        for index in range(width) or [-1]:
            if not (instance := step.instances.get(index)):
                self.scheduler.runs.add_task(self.run.id, step.node, index)
                self.add(
                    instance := Instance(step, (step.node.task_id, index, None, 0, step.node.retries, *[None] * 6))
                )
                self._follow_up(instance)
            elif instance.state == TaskState.REMOVED:
                self.move(instance, None, max_tries=instance.try_number + step.node.retries, **_NO_TRY)
            if not width and instance.state is None:
                self.move(instance, _SKIP, end_date=self.scheduler.clock())
        for instance in [one for index, one in step.instances.items() if index >= width or (index < 0 and width)]:
            self.store.delete(XComRecord, run=self.run.id, task_id=instance.task_id, map_index=instance.map_index)
            self.recent.clear()
            if instance.map_index < 0 and not instance.try_number:
                self.store.delete(TaskRecord, run=self.run.id, task_id=instance.task_id, map_index=-1)
                self.add(instance, -1)
                self._finished(instance)
            elif instance.state != TaskState.REMOVED:
                self.store.keep_try(self.run_key, *instance.key)
                self.move(instance, TaskState.REMOVED)
                if attempt := self.attempts.get(instance.key):
                    attempt.reconcile()

    def outcome(self) -> tuple[RunState, str]:
        """How a run whose tasks have all finished has ended, and why."""
        if self.run.reason:
            return _state_after_stop(self.run.reason), self.run.reason
        if not self.halted and any(instance.was_stopped for instance in self.instances()):
            return RunState.FAILED, "some of its tasks were stopped earlier, and have not been cleared"
        leaves = Tally(state for task_id in self.graph.leaves for state in self.steps[task_id].states())
        if leaves.broken or self.halted:
            return RunState.FAILED, "task_failure"
        return RunState.SUCCESS, "success"


def _fits(value: Any, shape: Any) -> bool:
    """Whether JSON from a task's process has a shape: a type, a list of items, a tuple of fields or a dict of keys."""
    if isinstance(shape, dict):  # The key "*" stands for any key. Any key may be left out.
        return type(value) is dict and all(
            _fits(key, str) and _fits(part, shape.get(key, shape.get("*", ()))) for key, part in value.items()
        )
    if isinstance(shape, list | tuple):
        shapes = shape if isinstance(shape, tuple) else shape * len(value) if isinstance(value, list) else ()
        return isinstance(value, list | tuple) and len(value) == len(shapes) and all(map(_fits, value, shapes))
    if not isinstance(value, shape):
        return False
    if isinstance(value, str):
        return shape is object or value.isascii() or not re.search("[\ud800-\udfff]", value)
    return shape is object or not isinstance(value, int | float) or -1e11 < value < 2e11


_XCOMS = {"*": (str, int | None)}
_OUTCOME = {
    "state": str,
    "error": object,
    "xcoms": _XCOMS,
    "rendered": {"*": object},
    "skips": [str],
    "called_back": bool,
}
_OUTCOME |= {
    "due": int | float,
    "retry_delay": int | float,
    "wait": int | float | None,
    "resume": {"method": str, "data": [str], "trigger": str},
}
_OUTCOME |= {"events": [{"uri": str, "name": str, "through": str | None, "extra": object}]}


def _is_outcome(outcome: Json) -> bool:
    """User code shares its process with our side of the protocol, so what comes from there is checked."""
    if not _fits(outcome, _OUTCOME) or any(
        len(event) < 4 or event["extra"] is None for event in outcome.get("events", ())
    ):
        return False
    state, given = outcome.get("state"), outcome.get("resume", {}).keys() | outcome.keys() & {"due"}
    if state in (TaskState.DEFERRED, TaskState.UP_FOR_RESCHEDULE):
        return bool(given == {"method", "data", "trigger" if state == TaskState.DEFERRED else "due"})
    return "resume" not in outcome and (state in _CALLBACKS or state == TaskState.SCHEDULED)


def _redacted(outcome: Json, redactor: Redactor) -> Json:
    """An outcome that is fit to store. Text is cut short only once it is masked, or half a secret would be left."""
    error = outcome.get("error")
    return outcome | {
        "error": error and redactor.text(str(error))[-8000:],
        "rendered": {name: redactor.text(str(text))[:4000] for name, text in outcome.get("rendered", {}).items()},
        "events": [redactor.fields(event, ("uri", "name", "through")) for event in outcome.get("events", ())],
    }


class Attempt:
    """A try, or a delivery of callbacks, from when it gets its slots until its last process is gone."""

    def __init__(self, active_run: ActiveRun, key: tuple[str, int], callback: CallbackRecord | None = None) -> None:
        self.active_run, self.key, self.callback = active_run, key, callback
        self.scheduler, self.store = active_run.scheduler, active_run.store
        self.node = active_run.graph.nodes.get(key[0])
        self.executor_name = self.scheduler.executor_for(active_run, self.node)
        self.claims = (
            active_run.claims(self.node)
            if self.node and not callback
            else (self.scheduler.capacity(self.executor_name),)
        )
        self.worker: Worker | None = None
        self._log: TryLog | None = None
        self.try_number = callback.try_number if callback else 0
        self.finished = self.succeeded = self.over = self.waits = self._warned = False
        self.has_socket = True  # It has not had to fall back on asking through files.
        self._why_stopped, self._superseded = "", False
        self._deadlines = 0  # How many have been set. Only the last one counts.
        self._time_given: float | None = None
        active_run.attempts[key] = self
        self.scheduler.slots.take(self.claims)
        self.scheduler.active += 1

    @property
    def instance(self) -> Instance | None:
        """Its task instance, for as long as the stored state is this job's to change."""
        instance = None if self.callback or self.finished else self.active_run.find(self.key)
        if instance and self.worker:
            return instance if (instance.state, instance.try_number) == (TaskState.RUNNING, self.try_number) else None
        return instance if instance and instance.state in (TaskState.SCHEDULED, TaskState.QUEUED) else None

    def submit(self) -> None:
        if self.scheduler.strays and self._take_up_stray():
            return
        try:
            self.scheduler.executor(self.executor_name).submit(self)
        except Exception as error:  # The executor that the task names is missing, broken or not set up.
            if isinstance(error, StorageError | sqlite3.Error | OSError) or self.worker:
                raise
            if instance := self.instance:
                self.active_run.move(instance, TaskState.FAILED, end_date=self.scheduler.clock(), error=str(error))
            if self.callback:
                self.active_run.lose_callback(self.callback)
            return self._close()
        if not self.worker and (instance := self.instance):
            self.active_run.move(instance, TaskState.QUEUED)

    def _take_up_stray(self) -> bool:
        """Adopt the try that ran this task before the database was restored, in place of starting a second."""
        run, instance = self.active_run.run, self.instance
        stray = instance and self.scheduler.strays.pop((run.dag_id, run.run_id, *self.key), None)
        if not (instance and stray):
            return False
        worker = {"executor": "local", "spool": stray.spool, "handle": str(stray.pid)}
        start = {"start_date": self.scheduler.clock(), "end_date": None, "error": None}
        self.active_run.move(instance, TaskState.RUNNING, try_number=stray.try_number, **worker, **start)
        self.adopt(stray.try_number, *worker.values())
        if stray.fingerprint != self.active_run.fingerprint:  # It does other work, so it is ended and done afresh.
            self.active_run.move(instance, TaskState.RESTARTING, max_tries=instance.max_tries + 1)
            self.reconcile()
        return True

    @property
    def log(self) -> TryLog:
        assert self.worker
        if not self._log:
            self._log = TryLog(self.store, self.worker.spool, **self._row, try_number=self.try_number)
        return self._log

    def start(self, worker: Worker, extras: Json) -> None:
        """Record that the try is running on this worker, and once that is on disk, send it its order."""
        if instance := self.instance:
            self.try_number = instance.try_number + (not instance.resume)
            changes = {
                "try_number": self.try_number,
                "executor": self.executor_name,
                "spool": worker.spool.name,
                "handle": worker.handle,
            }
            if not instance.resume:
                changes |= {"start_date": self.scheduler.clock(), "end_date": None, "error": None}
                if instance.try_number:
                    self.active_run.recent.clear()
                    for key in {key for (key,) in self.store.values(XComRecord, "key", **self._row)} - {STATE_KEY}:
                        self.store.delete(XComRecord, **self._row, key=key)
            self.active_run.move(instance, TaskState.RUNNING, **changes)
        self.worker = worker
        try:
            order = self._order(instance or self.active_run.find(self.key))
            self._time_given = order["time_left"]
            self.scheduler.loop.after_commit(worker.begin, order | extras)
        except TinyflowError as error:  # What it needs is sealed, and the key is gone.
            if isinstance(error, StorageError):
                raise
            self.finish({"state": TaskState.FAILED, "error": str(error)})
        if "code" in extras and self._time_given is not None:  # Its import has a time limit of its own.
            seconds = self.scheduler.settings.getfloat("core", "dagbag_import_timeout")
            self._set_deadline(self._time_given + (seconds if seconds > 0 else 1e9))
        else:
            self._set_deadline()

    def note_imported(self) -> None:
        self._set_deadline(self._time_given)

    def adopt(self, try_number: int, executor: str, name: str, handle: str) -> None:
        self.executor_name = executor
        self.try_number, self.has_socket = try_number, False
        spool = Spool(self.scheduler.settings, name)
        if self.store.is_copied(name):
            self.worker = _Process.adopt(self, spool, handle, unknown=_COPIED)
        else:
            self.worker = self._adopt_through_executor(spool, handle)
        self._set_deadline()

    def _adopt_through_executor(self, spool: Spool, handle: str) -> Worker:
        try:
            return self.scheduler.executor(self.executor_name).adopt(self, spool, handle)
        except (StorageError, sqlite3.Error):
            raise
        except Exception as error:
            if self.scheduler.passive:  # A scheduler may have the plugin, although this command has not.
                idle = Worker()
                idle.spool = spool
                return idle
            return _Process.adopt(self, spool, handle, unknown=f"This try's executor cannot be used: {error}")

    def _time_left(self) -> float | None:
        if self.callback or self.finished:
            return self.scheduler.settings.getfloat("core", "callback_timeout")  # type: ignore[no-any-return]
        if not (self.node and (limit := self.node.execution_timeout) and (instance := self.instance)):
            return None
        counts_wait = instance.start_date and not (instance.resume and "trigger" not in instance.resume)
        return limit - (self.scheduler.clock() - instance.start_date if counts_wait and instance.start_date else 0)

    def _set_deadline(self, seconds: float | None = None) -> None:
        """The try raises at its time limit. If that does not end it, we do, from outside."""
        self._deadlines += 1
        seconds = self._time_left() if seconds is None else seconds
        if seconds is not None:
            seconds += self.scheduler.settings.getfloat("core", "killed_task_cleanup_time")
            self.scheduler.loop.later(seconds, functools.partial(Attempt._expire, weakref.ref(self), self._deadlines))

    @staticmethod
    def _expire(reference: weakref.ref[Attempt], deadline: int) -> None:
        if (attempt := reference()) and attempt.worker and not attempt.over and deadline == attempt._deadlines:
            attempt._why_stopped = "The task ran past its execution_timeout, and had to be killed."
            attempt.worker.stop()

    def _order(self, instance: Instance | None) -> Json:
        step, resume = instance and instance.step, instance and instance.resume
        facts, secrets = self.active_run.facts
        order: dict[str, Json] = {
            "run": facts,
            "secrets": secrets,
            "task_id": self.key[0],
            "map_index": self.key[1],
            "try_number": self.try_number,
            "max_tries": instance.max_tries if instance else 0,
            "start_date": instance and instance.start_date,
            "resume": resume and resume | {"data": list(map(self.store.decrypt, resume["data"]))},
            "width": len(step.instances) if step and self.key[1] >= 0 else None,
            "priority": step.node.priority if step else 1,
            "feeds": step.node.feeds if step else (),
            "callbacks": step.node.callbacks if step else (),
            "inputs": self._inputs(step) if step and not self.callback else [],
            "time_left": None if self.callback else self._time_left(),
        }
        if self.callback:
            state = next(state for state, kind in _CALLBACKS.items() if kind == self.callback.kind)
            order |= {"state": state, "callback": _as_json(self.callback, "task_id", "kind", "reason")}
        return order

    def _inputs(self, step: ActiveTask) -> list[Any]:
        rows = []
        for task_id, key in step.node.inputs:
            source = self.active_run.steps[task_id]
            index = self.key[1] if source.beside(step) else -1
            if index >= 0 or source.node.size is None:
                rows += self.active_run.input(task_id, index, key)
        return rows

    def store_xcoms(self, values: Mapping[str, tuple[str, int | None]]) -> None:
        if self._superseded or not (self.instance or (self.key[0] and (self.callback or self.finished))):
            raise AirflowException("This try has been stopped, so it can no longer push XComs.")
        for key, (text, length) in values.items():
            self.store.put_xcom(self.active_run.run_key, *self.key, key, text, length)
            self.active_run.remember((*self.key, key), text)

    def step_aside(self) -> bool:
        """Let a sensor wait without its slots, so that it cannot starve the tasks that it waits for."""
        scheduler = self.scheduler
        if isinstance(self.worker, _Caller):
            return not scheduler.has_other_work(self)
        if not self.waits:
            is_full = scheduler.waiting >= scheduler.settings.getint("core", "max_waiting_sensors")
            if is_full or not scheduler.descriptors.are_plenty():
                return False
            shared = [claim for claim in self.claims if claim.is_shared]
            scheduler.slots.take(shared, -1)
            self.claims, self.waits = tuple(claim for claim in self.claims if claim not in shared), True
            scheduler.waiting += 1
            where = {
                "run": self.active_run.run_key,
                "task_id": self.key[0],
                "map_index": self.key[1],
                "state": TaskState.RUNNING,
            }
            self.store.update(
                TaskRecord, where, due=scheduler.clock()
            )  # So that other schedulers do not count it either.
        if self.node and self.node.pool != "default_pool" and not self._warned:
            self._name_deadlock(self.node.pool)
        return True

    def _name_deadlock(self, pool: str) -> None:
        """A sensor keeps the slots of a pool that its author chose. Say so if only waiting sensors stand in the way."""
        active_runs, key = self.scheduler.active_runs.values(), ("pool", pool)
        holders = (
            attempt
            for active_run in active_runs
            for attempt in active_run.attempts.values()
            if any(one.key == key for one in attempt.claims)
        )
        wanted = (one for active_run in active_runs for claims in active_run.lanes for one in claims if one.key == key)
        if self.worker and self.scheduler.slots.obstacle(wanted) and all(attempt.waits for attempt in holders):
            self._warned = True
            text = (
                f"Possible deadlock: waiting sensors fill the pool {pool}, and other tasks need it. "
                'Give the sensors mode="reschedule" or another pool, or the pool more slots.'
            )
            log.warning("%s.%s: %s", self.active_run.run.dag_id, self.key[0], text)
            self.worker.spool.append(text + "\n")

    def finish(self, outcome: Json) -> None:
        """Record how the try ended. The outcome of a try that has been stopped or superseded is dropped."""
        assert self.worker
        is_our_own = type(self.worker) is _Caller and outcome["state"] == TaskState.SUCCESS
        if not (is_our_own or _is_outcome(outcome)):
            outcome = {"state": TaskState.FAILED, "error": "The task's process sent a result that makes no sense."}
        state, owed = outcome["state"], False
        if instance := self.instance:
            if outcome.get("error") or outcome.get("rendered") or outcome.get("events"):
                outcome = _redacted(outcome, self.worker.spool.redactor())
            self.store_xcoms(outcome.get("xcoms", {}))
            if state == TaskState.UP_FOR_RETRY:
                state = outcome["state"] = _after_failure(self.try_number, instance.max_tries)
            self.succeeded = state not in (TaskState.FAILED, TaskState.UP_FOR_RETRY)
            is_over = self.succeeded and _CALLBACKS.get(state) not in instance.step.node.callbacks
            changes = self._changes(instance, outcome)
            if stored := is_over and (self.worker.is_clean or self.log.move(final=True)):
                changes |= _NO_WORKER
            if state == TaskState.UP_FOR_RETRY:
                self.store.update(TaskRecord, self._row, **{k: changes[k] for k in ("end_date", "error", "rendered")})
                self.store.keep_try(self.active_run.run_key, *self.key, state=TaskState.FAILED)
            for event in outcome.get("events", ()):
                self.store.insert(AssetEventRecord, **self._row, **event, timestamp=self.scheduler.clock())
                self.scheduler.planner.dirty = True
            self.finished = True
            self.active_run.move(instance, state, **changes)
            owed = not is_over and self.active_run.owe_callback(instance)
            if stored:
                self._close()
        self.finished = True
        self.scheduler.loop.after_commit(self.worker.acknowledge, owed)
        if not self.over:
            self._set_deadline()

    @property
    def _row(self) -> dict[str, Any]:
        return {"run": self.active_run.run_key, "task_id": self.key[0], "map_index": self.key[1]}

    def _changes(self, instance: Instance, outcome: Json) -> dict[str, Any]:
        state, now = outcome["state"], self.scheduler.clock()
        if state == TaskState.SCHEDULED:  # It never began.
            return (
                {"due": None}
                if instance.resume
                else {"try_number": self.try_number - 1, "start_date": None, "due": None}
            )
        changes: dict[str, Any] = {"error": outcome.get("error") or None, "rendered": outcome.get("rendered") or None}
        if resume := outcome.get("resume"):
            sealed = {
                "data": list(map(self.store.encrypt, resume["data"])),
                "count": (instance.resume or {}).get("count", 0) + 1,
            }
            sealed |= {"trigger": self.store.encrypt(resume["trigger"])} if "trigger" in resume else {}
            due = outcome.get("due") if outcome.get("wait") is None else now + outcome["wait"]
            return changes | {"resume": resume | sealed, "due": due}
        due = (
            now + min(outcome.get("retry_delay", instance.step.node.retry_after(self.try_number)), 1e10)
            if state == TaskState.UP_FOR_RETRY
            else None
        )
        return changes | {"end_date": now, "resume": None, "due": due, "skips": outcome.get("skips") or None}

    def take_left(self, outcome: Json) -> None:
        """Use what a try wrote beside its spool when it had no scheduler to tell."""
        if "state" in outcome and not self.finished and not self.callback:
            self.finish(outcome)
        instance = self.active_run.find(self.key)
        if outcome.get("called_back") and (not instance or outcome.get("state") in (None, instance.state)):
            self.called_back()

    def called_back(self) -> None:
        if self.active_run.owed.get(self.key) and self.active_run.owed[self.key][0].try_number == self.try_number:
            self.active_run.settle_callback(self.key)

    def reconcile(self) -> None:
        """Stop the try if its task has been cleared, marked or cancelled."""
        if not (self.callback or self.finished or self.instance):
            if not self.worker:
                return self._close()
            self.finished, self._superseded = True, self.has_socket or not self.active_run.owed.get(self.key)
            if self.has_socket and (instance := self.active_run.find(self.key)) and instance.state == TaskState.FAILED:
                self.active_run.owe_callback(instance)
            if self._superseded:
                self.scheduler.loop.after_commit(self.worker.stop)
            self._set_deadline()

    def end(self, cause: str, retry: bool = True) -> None:
        """No process of the try is left. If it gave no outcome, it has failed for this cause."""
        if self.over:
            return
        if self.worker:
            if instance := self.instance:
                self.worker.spool.append(f"\n{(cause := self._why_stopped or cause)}\n")
                state = _after_failure(self.try_number, instance.max_tries) if retry else TaskState.FAILED
                self.finish({"state": state, "error": cause})
            if not self.log.move(final=True):
                return self.scheduler.loop.later(0, lambda: self.end(cause))  # A long log takes several turns.
            if self.callback:
                self.active_run.lose_callback(self.callback)
            else:
                self.store.update(TaskRecord, self._row, **_NO_WORKER)
        self._close()

    def _close(self) -> None:
        scheduler, self.over = self.scheduler, True
        scheduler.slots.take(self.claims, -1)
        scheduler.active -= 1
        scheduler.waiting -= self.waits
        scheduler.touched[self.active_run] = None
        if self.active_run.held:  # A setup or teardown may have been waiting for this process to go.
            scheduler.progressed.add(self.active_run.run.dag_id)
        del self.active_run.attempts[self.key]
        if self.worker and not self.worker.is_clean:
            scheduler.loop.after_commit(self.worker.spool.remove)
        self.active_run.free(self.key)


class Planner:
    """Makes the runs that are due, and starts those that may start. Each step is safe to repeat after a crash."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self.store, self.engine = scheduler, scheduler.store, scheduler.engine
        self.dirty, self.next_look = True, math.inf
        self._last_turn = math.inf
        self._stepped_back = False
        self._seen_events: dict[str, int] = {}

    def read_clock(self, now: float) -> None:
        """Notice that a slot has come due, or that the clock has gone back, as it may have before we began."""
        self._stepped_back |= now < self._last_turn - 1
        self._last_turn = now
        self.dirty |= self._stepped_back or now >= self.next_look

    def plan(self) -> None:
        self.dirty, now = False, from_timestamp(self.scheduler.clock())
        is_served = functools.reduce(operator.or_, map(DagRecord.has_origin, self.scheduler.serves), peewee.SQL("0"))
        live = DagRecord.select().where(DagRecord.active, ~DagRecord.paused, is_served)
        self.next_look, last_event = math.inf, _last_event(self.store)
        stepped_back, self._stepped_back = self._stepped_back, False
        if stepped_back:
            self._rewind_runs(now)
        if self.scheduler.serves:
            if stepped_back:
                self._rewind(now)
            for dag in filter(self._is_ours, self.store.select(live.where(DagRecord.next_run_after <= now))):
                self._create_scheduled(dag, now)
            for dag in filter(self._is_ours, self.store.select(live.where(DagRecord.asset_cursor < last_event))):
                self._create_for_assets(dag, last_event, now)
            soonest = live.where(DagRecord.next_run_after > now).order_by(DagRecord.next_run_after).limit(1)
            self.next_look = min(
                (dag.next_run_after.timestamp() for dag in self.store.select(soonest)), default=math.inf
            )
        for dag_id in {row[0] for row in self.store.values(RunRecord, "dag_id", state=RunState.QUEUED)}:
            self._start_queued(dag_id, now)

    def _rewind_runs(self, now: datetime) -> None:
        """Bring back the waits that a wrong clock set: those of our own runs, and of runs that were asked for."""
        for active_run in list(self.scheduler.active_runs.values()):
            if active_run.is_running:
                active_run.write_ready()
                if self.scheduler.runs.rewind(active_run.run):
                    self.scheduler.take(active_run.run)
        early = RunRecord.select().where(RunRecord.state == RunState.QUEUED, RunRecord.queued_at > now + Schedule.GRACE)
        for run in self.store.select(early.where(RunRecord.run_type != "scheduled")):
            wait = max(run.run_after - run.queued_at, timedelta())
            self.store.update(RunRecord, {"id": run.id}, queued_at=now, run_after=min(run.run_after, now + wait))

    def _rewind(self, now: datetime) -> None:
        """Bring back the schedules that a wrong clock took into the future. A slot that ran there keeps its one run."""
        passed = MissedRecord.select(MissedRecord.dag_id).where(MissedRecord.until > now)
        imported = FileRecord.select(FileRecord.path).where(FileRecord.parsed_at > now + Schedule.GRACE)
        ahead = (DagRecord.last_end > now) | (DagRecord.first_seen > now)
        ahead |= DagRecord.dag_id.in_(passed) | DagRecord.file.in_(imported)
        for dag in self.store.select(DagRecord.select().where(DagRecord.active, ahead)):
            schedule, where = Schedule(dag), {"dag_id": dag.dag_id}
            if not schedule.timetable and not schedule.limits.catchup:  # Its next import finds the present slot.
                self.store.update(DagRecord, where, last_start=None, last_end=None, **_slot_columns(None))
                self.engine.discovery.expire(dag.file)
            elif rewound := schedule.rewound(now):
                last, slot = rewound
                cursor = {"last_start": last.start, "last_end": last.end} if last and dag.last_end else {}
                cursor["first_seen"] = min(dag.first_seen, now)
                self.store.update(DagRecord, where, **cursor, **_slot_columns(slot))
                for missed in self.store.all(MissedRecord, dag_id=dag.dag_id):
                    if missed.first >= slot.run_after:
                        self.store.delete(MissedRecord, id=missed.id)
                    elif missed.until > slot.run_after:
                        self.store.update(MissedRecord, {"id": missed.id}, until=slot.run_after)

    def _is_ours(self, dag: DagRecord) -> bool:
        """Whether we can run this DAG's present code. If its file has changed, that is imported first."""
        if not dag.file:
            return dag.dag_id in self.scheduler.dag_objects
        if not (current := self.engine.discovery.is_current(dag.file, environment=DAG_FOLDER in self.scheduler.serves)):
            self.scheduler.imports.request(*(([dag.file], []) if os.path.exists(dag.file) else ([], [dag.file])))
        return current

    def _room(self, dag: DagRecord, *states: RunState) -> int:
        where = {"dag_id": dag.dag_id, **dag.origin.columns()}
        taken = sum(len(self.store.values(RunRecord, "id", state=state, **where)) for state in states)
        return int(dag.details["max_active_runs"]) - taken

    def _create_scheduled(self, dag: DagRecord, now: datetime) -> None:
        schedule, room = Schedule(dag), self._room(dag, RunState.RUNNING)
        queued = self.store.values(RunRecord, "run_type run_after", state="queued", dag_id=dag.dag_id)
        room -= sum(kind == "scheduled" and due <= now.timestamp() for kind, due in queued)
        if room <= 0:
            return
        slot = schedule.next(now)
        began = schedule.last or dag.details["missed_runs"] or dag.next_run_after > dag.first_seen
        if slot != schedule.stored and began and dag.details["schedule"] != "@continuous":
            self.store.insert(
                MissedRecord, dag_id=dag.dag_id, first=dag.next_run_after, until=slot.run_after if slot else now
            )
        last = schedule.last
        while slot and slot.run_after <= now and room > 0:
            last, following = slot.data_interval, schedule.after(slot.data_interval, now)
            try:
                self.scheduler.runs.create(dag, "scheduled", slot)
                room -= 1
            except DagRunAlreadyExists:
                self._note_if_uncovered(dag, slot, following)
            slot = following
        cursor = {"last_start": last.start, "last_end": last.end} if last else {}
        self.store.update(DagRecord, {"dag_id": dag.dag_id}, **cursor, **_slot_columns(slot))
        if not schedule.timetable:
            self.engine.discovery.expire(dag.file)
            self._is_ours(dag)

    def _note_if_uncovered(self, dag: DagRecord, slot: DagRunInfo, following: DagRunInfo | None) -> None:
        """Another run has this slot's date. If it covered other data, or came too early, the slot is missed."""
        twin = self.store.get(RunRecord, dag_id=dag.dag_id, logical_date=slot.logical_date)
        if twin and twin.run_type != "scheduled":
            covered = twin.data_interval_start or twin.logical_date, twin.data_interval_end or twin.logical_date
            if covered != slot.data_interval or twin.queued_at < slot.data_interval.end:
                until = following.run_after if following else slot.run_after + timedelta(seconds=1)
                self.store.insert(MissedRecord, dag_id=dag.dag_id, first=slot.run_after, until=until)
                log.warning(
                    "%s passes over its slot for %s: %s has that date.", dag.dag_id, slot.logical_date, twin.run_id
                )

    def _create_for_assets(self, dag: DagRecord, last_event: int, now: datetime) -> None:
        @functools.cache
        def events(asset: str) -> list[int]:
            query = AssetEventRecord.select(AssetEventRecord.id).where(AssetEventRecord.id > dag.asset_cursor)
            return [event.id for event in self.store.select(query.where(_events_of(json.loads(asset))))]

        condition = dag.details["assets"]
        if self._seen_events.get(dag.dag_id) == last_event or self._room(dag, RunState.RUNNING, RunState.QUEUED) <= 0:
            return
        self._seen_events[dag.dag_id] = last_event
        if _is_met(condition, lambda asset: bool(events(json.dumps(asset)))):
            cause = {"events": sorted({one for asset in asset_leaves(condition) for one in events(json.dumps(asset))})}
            dialect = dag.details["dialect"]
            kind = "dataset_triggered" if dialect == "airflow2" else "asset_triggered"
            with suppress(DagRunAlreadyExists):
                self.scheduler.runs.create(
                    dag, kind, None if dialect == "airflow3" else DagRunInfo.exact(now), cause=cause, run_after=now
                )
                self.store.update(DagRecord, {"dag_id": dag.dag_id}, asset_cursor=last_event)

    def _start_queued(self, dag_id: str, now: datetime) -> None:
        scheduler, dag = self.scheduler, self.store.get(DagRecord, dag_id=dag_id)
        served = dag and dag.origin in scheduler.serves and dag.active and not dag.paused
        room = self._room(dag, RunState.RUNNING) if dag else 0
        may_make_way = True
        for queued in self._queued_runs(dag_id, dag):
            ours = queued.id in scheduler.foreground
            shares_limit = dag and queued[2:5] == dag.origin
            if not (ours or (served and shares_limit)) or queued.owner not in (None, scheduler.name):
                continue
            if queued.run_after > now.timestamp() and not ours:
                self.next_look = min(self.next_look, queued.run_after)
                continue
            while dag and shares_limit and room <= 0 and may_make_way:
                may_make_way = self._make_way(dag, queued)  # If none does for this run, none will for those behind it.
                room += may_make_way
            if shares_limit and room <= 0:
                continue
            (run,) = self.store.all(RunRecord, id=queued.id)
            # A run that made way or was stopped goes on as it was. Any other starts on today's code.
            goes_on = run.reason or run.made_way
            if dag and shares_limit and not ours and not goes_on:
                if not self._is_ours(dag):
                    return
                if not (run.revision and self._adds_work(dag, run)):
                    scheduler.runs.use_code(run, dag)
            room -= bool(shares_limit)
            start_date = run.start_date if goes_on else now
            self.store.move_run(run, RunState.RUNNING, start_date=start_date, owner=scheduler.name, made_way=None)
            scheduler.take(run)

    def _adds_work(self, dag: DagRecord, run: RunRecord) -> bool:
        """Whether a run that was cleared would, on an edit made since, do more than the clear's preview listed."""
        if dag.graph == run.graph:
            return False
        now, then = self.store.graph(dag.graph), self.store.graph(run.graph)
        return bool(now.new_since(then)) or now.scopes != then.scopes

    def _queued_runs(self, dag_id: str, dag: DagRecord | None) -> list[_QueuedRun]:
        """In the order in which they should start: as they were queued, or by date if they depend on each other."""
        rows = self.store.values(RunRecord, " ".join(_QueuedRun._fields), state="queued", dag_id=dag_id)
        runs = sorted(map(_QueuedRun._make, rows))
        if len(runs) > 1 and dag and self.store.graph(dag.graph).depends_on_past:
            runs.sort(key=lambda run: run.place)
        return runs

    def _make_way(self, dag: DagRecord, queued: _QueuedRun) -> bool:
        """Put a later run back in the queue, if it holds a place under `max_active_runs` only to wait for the past."""
        where = {"state": RunState.RUNNING, "dag_id": dag.dag_id, **dag.origin.columns()}
        rows = self.store.values(RunRecord, "logical_date id graph", **where)
        later = sorted((row for row in rows if row[0] is not None and row[0] > queued.place), reverse=True)
        for _, key, graph in later:
            if not self.store.graph(graph).depends_on_past:
                continue
            (run,) = self.store.all(RunRecord, id=key)
            active_run = self.scheduler.active_runs.get(key)
            if (active_run or RunView(self.store, run)).is_stalled():
                with self.store.edit():
                    self.store.move_run(run, RunState.QUEUED, made_way=True)
                    self.scheduler.runs.revise(run)
                if active_run:
                    active_run.reload(run)
                    self.scheduler.report(run)
                return True
        return False


class _QueuedRun(NamedTuple):
    queued_at: float
    id: int
    origin_kind: OriginKind
    origin_program: str
    is_test: bool
    owner: str | None
    run_after: float
    logical_date: float | None
    reason: str | None

    @property
    def place(self) -> float:
        """Its place among runs that depend on the past. One that has only teardowns left goes first."""
        if self.reason:
            return -math.inf
        return math.inf if self.logical_date is None else self.logical_date


class _JournalEntry(NamedTuple):
    spool: str
    pid: int
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    try_number: int
    pauses: int  # How often the try had been deferred or rescheduled before.
    fingerprint: int  # Of its run's conf and code, since another run can be given the same id.


class _Journal:
    """Which try each task process was given. It lies beside the spools, where restoring a backup does not undo it."""

    def __init__(self, path: str) -> None:
        self._path, self._size = path, 0
        self._file: Lock | None = None
        self._lines: weakref.WeakKeyDictionary[Attempt, bytes] = weakref.WeakKeyDictionary()

    def add(self, attempt: Attempt, pid: int, resume: Json) -> None:
        assert attempt.worker
        run, pauses = attempt.active_run.run, resume["count"] if resume else 0
        entry = (
            attempt.worker.spool.name,
            pid,
            run.dag_id,
            run.run_id,
            *attempt.key,
            attempt.try_number,
            pauses,
            attempt.active_run.fingerprint,
        )
        line = self._lines[attempt] = json.dumps(entry).encode() + b"\n"
        with suppress(OSError):  # A full disk must not keep a recorded try from starting.
            self._file = self._file or Lock(self._path)
            if self._size > 1 << 16:
                os.ftruncate(self._file.fd, 0)
                self._size = -os.write(self._file.fd, b"".join(self._live_lines()))
            else:
                self._size += os.write(self._file.fd, line)

    def _live_lines(self) -> list[bytes]:
        return [line for attempt, line in self._lines.items() if not attempt.over]

    def close(self) -> None:
        """Remove ours if no try goes on, and those of earlier schedulers that have left no other file."""
        if self._file:
            self._file.close()
            if not self._live_lines():
                Path(self._path).unlink(missing_ok=True)
        with suppress(OSError):
            names = os.listdir(folder := Path(self._path).parent)
            files_of = Counter(name.partition(".")[0] for name in names)
            for name in names:
                if name.endswith(".tries") and files_of[name.partition(".")[0]] == 1:
                    (folder / name).unlink(missing_ok=True)

    @staticmethod
    def read(path: Path) -> Iterator[_JournalEntry]:
        with suppress(FileNotFoundError):
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # A write has broken off.
                    yield _JournalEntry(*json.loads(line))


class _Recovery:
    """Picks up what dead schedulers left: their runs, their tries' questions and their files."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self.store, self.settings = scheduler, scheduler.store, scheduler.settings

    def look(self) -> None:
        names = os.listdir(self.settings.run_folder)
        alive = {
            name[:-5] for name in names if name.endswith(".lock") and Lock.is_held(self.settings.run_folder / name)
        }
        self._adopt(alive)
        self._sweep(names, alive)
        if (letters := [name for name in names if name.endswith(".ask")]) and not self.scheduler.passive:
            self._answer(letters)

    def _adopt(self, alive: set[str]) -> None:
        rows = "SELECT id, dag_id, owner, origin_kind, origin_program, is_test FROM run WHERE owner > '' AND owner != ?"
        for key, dag_id, owner, *parts in self.store.connection.execute(rows, [self.scheduler.name]).fetchall():
            origin = Origin(*parts)
            served = origin in self.scheduler.serves and (origin == DAG_FOLDER or dag_id in self.scheduler.dag_objects)
            if self.store.is_copied(owner) and not self.scheduler.adopts_copied:
                continue
            if owner not in alive and (run := self.store.get(RunRecord, id=key)):
                if served or key in self.scheduler.foreground or self.scheduler.passive:
                    self.scheduler.runs.rewind(run)
                    self.scheduler.take(run)
                elif self.scheduler.serves and not origin.is_served:
                    self.scheduler.loop.after_commit(self.scheduler.engine.recover_orphans, True)

    def _sweep(self, names: list[str], alive: set[str]) -> None:
        """Remove the files of dead schedulers that no try needs."""
        dead = [name for name in names if re.match(r"\d+-\w+\.", name) and name.partition(".")[0] not in alive]
        if not dead:
            self.scheduler.strays = {}
            return
        rows = "SELECT spool FROM task WHERE spool IS NOT NULL"
        needed = {spool for (spool,) in self.store.connection.execute(rows)}
        needed |= self._find_strays(dead, needed)
        needed |= {f"{name.partition('.')[0]}.tries" for name in needed}
        for name in dead:
            spool = self.settings.run_folder / ".".join(name.split(".")[:2])
            if spool.name not in needed and (name.endswith(".wake") or not Lock.is_held(spool)):
                (self.settings.run_folder / name).unlink(missing_ok=True)

    def _find_strays(self, dead: list[str], on_record: set[str]) -> set[str]:
        """Note the tries that the database has forgotten, as after a restore, and give the names of their spools."""
        strays = {}
        unknown = {name for name in dead if name.partition(".")[2].isdecimal()} - on_record
        for journal in {f"{name.partition('.')[0]}.tries" for name in unknown}:
            for entry in _Journal.read(self.settings.run_folder / journal):
                if entry.spool in unknown and self._is_stray(entry):
                    strays[entry.dag_id, entry.run_id, entry.task_id, entry.map_index] = entry
        for key, entry in strays.items():
            if key not in self.scheduler.strays and not self.scheduler.passive:
                task = f"{entry.dag_id}.{task_label(entry.task_id, entry.map_index)} of {entry.run_id}"
                log.warning(
                    "Process %d has a try of %s that is not on record. It is adopted in its turn.", entry.pid, task
                )
        self.scheduler.strays = strays
        return {entry.spool for entry in strays.values()}

    def _is_stray(self, entry: _JournalEntry) -> bool:
        path = self.settings.run_folder / entry.spool
        if not Lock.is_held(path):
            left = file_signature(f"{path}.outcome")
            if not left or time.time() - left[0] / 1e9 > 86400:
                return False
        run = self.store.get(RunRecord, dag_id=entry.dag_id, run_id=entry.run_id)
        task = run and self.store.get(TaskRecord, run=run.id, task_id=entry.task_id, map_index=entry.map_index)
        if not task or task.try_number != entry.try_number:
            return not task or bool(task.try_number < entry.try_number)
        return bool(task.resume and task.resume["count"] <= entry.pauses)

    def _answer(self, letters: list[str]) -> None:
        """Answer the questions that tries without a socket to us have left beside their spools."""

        def reply(letter: Path, answer: Json) -> None:
            with self.store.errors():
                _write_whole(str(letter.with_suffix(".answer")), json.dumps(answer).encode())
                letter.unlink()

        attempts = {
            attempt.worker.spool.name: attempt
            for active_run in self.scheduler.active_runs.values()
            for attempt in active_run.attempts.values()
            if attempt.worker
        }
        for name in letters:
            if attempt := attempts.get(".".join(name.split(".")[:2])):
                letter = self.settings.run_folder / name
                answer = TaskService(self.scheduler.engine, attempt).answer(*json.loads(letter.read_bytes()))
                self.scheduler.loop.after_commit(reply, letter, answer)


def _rank(active_run: ActiveRun, claims: tuple[Claim, ...], used: Mapping[Any, int], now: float) -> tuple[Any, ...]:
    """The place in line of a lane's first task; the least goes first.

    In a pool of the user's own, priority decides. Elsewhere the DAG with the fewest running tasks goes first, then
    priority, and a run that has had no slot for a minute goes before all.
    """
    first = active_run.lanes[claims][0]
    in_own_pool = claims[1].key[0] == "pool" and claims[1].key[1] != "default_pool"
    if not in_own_pool and active_run.served < now - 60:
        return -1, active_run.served, active_run.run_key, first[1:4], active_run, claims
    return used[claims[in_own_pool].key], first[0], active_run.run_key, first[1:4], active_run, claims


class _Descriptors:
    """Keeps a scheduler under the limit on open files. Each child process takes one, and three more to start it."""

    RESERVE = 24  # For the database, the locks and whatever else is opened for a moment.

    def __init__(self, peers: Collection[str]) -> None:
        self._peers = peers

    @functools.cached_property
    def _budget(self) -> int:
        limit = os.sysconf("SC_OPEN_MAX")
        return max(8, (limit if limit > 0 else 1 << 20) - len(os.listdir("/dev/fd")) - self.RESERVE)

    def room(self) -> int:
        """How many children can be started at once now."""
        return max(0, self._budget - len(self._peers)) // 4

    def are_plenty(self) -> bool:
        """Whether there are enough for processes that only save time, or that only wait."""
        return len(self._peers) < self._budget // 2


class Scheduler:
    """The loop. It serves the DAGs of some origins, sees some runs through for a caller who waits, or both."""

    def __init__(self, engine: Engine, executor: str | None = None, passive: bool = False) -> None:
        if not passive:
            _refuse_in_import("...")
        self.engine, self.store, self.settings, self.clock = engine, engine.store, engine.settings, engine.clock
        self.executor_name = executor_name(executor or self.settings.get("core", "executor"), self.settings)
        self.parallelism = self.settings.getint("core", "parallelism") or math.inf
        self.passive = passive  # It records what became of tries, and starts nothing.
        self.name = f"{os.getpid()}-{os.urandom(3).hex()}_{self.store.identity}"
        self.serial = itertools.count()
        self.adopts_copied = not passive  # Merely reading a copy or a backup changes nothing in it.
        self.strays: dict[tuple[str, str, str, int], _JournalEntry] = {}
        self.serves: list[Origin] = []
        self.foreground: set[int] = set()
        self.dag_objects: dict[str, DAG] = {}
        self.pickled: dict[str, bytes] = {}
        self.watchers: list[Watcher] = []
        self.active_runs: dict[int, ActiveRun] = {}
        self.touched: dict[ActiveRun, None] = {}
        self.to_write: dict[ActiveRun, None] = {}
        self.progressed: set[str] = set()  # The DAGs in which a task has finished during this turn.
        self.peers: dict[str, _Peer] = {}
        self.descriptors = _Descriptors(self.peers)
        self.active = self.waiting = 0
        self.stopping: str | None = None
        self.in_user_code = self.imported = self._woken = False
        self.loop, self.slots, self.runs = Loop(), Slots(self.store), RunMutations(engine)
        self.planner, self.imports = Planner(self), _Imports(self)
        self._executors: dict[str, Executor] = {}
        self._capacities: dict[str, Claim] = {}
        self._alarms: list[tuple[float, int, Callable[[], None]]] = []
        self._changes: list[Change] = []
        self._fork_server: _ForkServer | None = None
        self._library_servers: dict[tuple[str, ...], _LibraryServer] = {}
        self._triggers: dict[tuple[bool, int, int], _Triggers] = {}
        self._epoch: object = None
        self._next_housekeeping = 0.0
        self._busy_since: float | None = None
        self._path = f"{self.settings.run_folder}/{self.name}"
        self.journal = _Journal(f"{self._path}.tries")
        with self.store.write():  # So that no sweep of dead schedulers' files sees ours half made.
            self._lock = Lock(f"{self._path}.lock")
            self._lock.acquire(wait=True)
            os.mkfifo(f"{self._path}.wake", 0o600)
        self._wake_up_pipe = os.open(f"{self._path}.wake", os.O_RDWR | os.O_NONBLOCK)
        self.loop.selector.register(self._wake_up_pipe, selectors.EVENT_READ, self._on_wake_up)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.push(self)
            self.executor(self.executor_name)  # One that cannot work says so before any run is made.
            stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        """Let go. Tries that are running go on, and the next scheduler adopts them."""
        for executor in self._executors.values():
            executor.close()
        for peer in list(self.peers.values()):
            if isinstance(peer, _Process) and not peer.attempt:
                peer.spool.remove()  # With no spool, it has nothing to leave behind.
            elif isinstance(peer, _Parser) and peer.pid and peer.channel:
                signal_each([-peer.pid], signal.SIGKILL)
            peer.close()
        if self._fork_server:
            self._fork_server.process.kill()
            self._fork_server.process.wait()
        self.loop.selector.close()
        self.journal.close()
        for suffix in (".wake", ".lock"):
            Path(self._path + suffix).unlink(missing_ok=True)
        self._wake_up_pipe, bell = -1, self._wake_up_pipe
        os.close(bell)
        self._lock.close()
        self.tell("close")

    def admit(self, dag: DAG, background: bool = False) -> None:
        """Take on a DAG object, refusing up front what the executor could not do with it."""
        dag.use_settings(self.settings)
        background |= not on_main_thread()
        if self.executor_name != "sequential":
            self.pickled[dag.dag_id] = importlib.import_module("tinyflow_plugins.scripts.pickling").pack(dag)
        elif background and (limits := _time_limits(dag)):
            raise TinyflowError(
                f"{limits[0]}, which cannot interrupt a task in a background thread. "
                'Use executor="local", or run the DAG from the main thread.'
            )
        self.dag_objects[dag.dag_id] = dag

    @property
    def is_behind(self) -> bool:
        """Whether others have written since our last turn."""
        return self._epoch != self.store.epoch()

    def serve(self, origin: Origin = DAG_FOLDER) -> None:
        """Schedule the DAGs of this origin as well."""
        self.serves.append(origin)
        self.planner.dirty, self._next_housekeeping = True, 0.0

    def wake_up(self) -> None:
        """Wake the loop. Safe from a signal handler or another thread."""
        with suppress(OSError):
            os.write(self._wake_up_pipe, b".")

    def _on_wake_up(self, events: int) -> None:
        os.read(self._wake_up_pipe, 65536)
        self._woken = True

    def new_name(self) -> str:
        return f"{self.name}.{next(self.serial)}"

    def fork_server(self, libraries: tuple[str, ...] = ()) -> _Peer:
        """A process to fork from: if it can be had, one that has these libraries imported."""
        if libraries and FORK_IS_SAFE:
            if libraries not in self._library_servers and self.descriptors.are_plenty():
                self._library_servers[libraries] = _LibraryServer(self, libraries)
            server = self._library_servers.get(libraries)
            if server and server.channel:
                return server
        if not (self._fork_server and self._fork_server.channel):
            self._fork_server = _ForkServer(self)
        return self._fork_server

    def forget_library_server(self, server: _LibraryServer) -> None:
        self._library_servers = {names: other for names, other in self._library_servers.items() if other is not server}

    def renew_fork_servers(self) -> None:
        """Packages have been installed or removed, which an interpreter that is running may not see."""
        self._library_servers = {}
        if old := self._fork_server:
            self._fork_server = None
            old.close()
            self.peers.pop(old.name, None)
            old.process.kill()
            old.process.wait()

    def executor(self, name: str) -> Executor:
        if name not in self._executors:
            self._executors[name] = self.settings.merge("tinyflow_executors")[executor_name(name, self.settings)](self)
        return self._executors[name]

    def capacity(self, name: str) -> Claim:
        if name not in self._capacities:
            most = self.executor(name).capacity if name == self.executor_name else math.inf
            self._capacities[name] = Claim(("parallelism", name), 1, min(self.parallelism, most))
        return self._capacities[name]

    def executor_for(self, active_run: ActiveRun, node: TaskSpec | None) -> str:
        if node and node.executor and not (active_run.dag and self.executor_name == "sequential"):
            return _short_name(node.executor)
        return self.executor_name

    def release_workers(self, active_run: ActiveRun) -> None:
        for executor in self._executors.values():
            executor.release(active_run)

    def code_of(self, active_run: ActiveRun) -> Json:
        """What another process needs in order to make a run's DAG."""
        if active_run.dag:
            return {
                "data": self.pickled[active_run.run.dag_id].decode("latin-1"),
                "secrets": list(EngineClient.read_outside),
                "sys_path": [os.path.abspath(p) for p in sys.path],
            }
        return {
            "data": self.store.blob(active_run.run.source).decode("latin-1"),
            "path": self._path_here(active_run.run.fileloc),
        }

    def _path_here(self, fileloc: str) -> str:
        """Where a run's file is in this home, if the run began before the home was moved or copied."""
        folder, path = self.settings.folder("dags_folder"), Path(fileloc)
        if not folder or path.is_relative_to(folder):
            return fileloc
        endings = (folder.joinpath(*path.parts[start:]) for start in range(1, len(path.parts)))
        found = (one for one in endings if one.exists() or any(above.is_file() for above in one.parents))  # In a zip.
        return str(next(found, folder / path.name))

    def watch_trigger(self, active_run: ActiveRun, instance: Instance, losses: int = 0) -> None:
        if not self.passive and instance.state == TaskState.DEFERRED:
            token = active_run.token(instance)
            if any(token in triggers.waiting for triggers in self._triggers.values()):
                return
            # After each death the waiters are dealt anew among a few processes, so that only the culprit keeps dying.
            place = (bool(active_run.dag), losses, losses and hash((token, losses)) % 4)
            if not (triggers := self._triggers.get(place)) or not triggers.channel:
                triggers = self._triggers[place] = _Triggers(self, in_process=bool(active_run.dag))
            triggers.watch(active_run, instance)

    def drop_trigger(self, token: str) -> None:
        for triggers in self._triggers.values():
            triggers.drop(token)

    def at(self, moment: float, action: Callable[[], None]) -> None:
        """Act at a time of the wall clock."""
        heapq.heappush(self._alarms, (moment, next(self.serial), action))

    def report(self, run: RunRecord, task: Instance | None = None) -> None:
        if self.watchers:
            facts = (
                (task.task_id, task.map_index, task.state, task.try_number, task.error)
                if task
                else ("", -1, run.state, 0, run.reason)
            )
            self._changes.append(Change(run, *facts, self.clock()))

    def flush_changes(self) -> None:
        if self._changes:
            changes, self._changes = self._changes, []
            self.tell("changed", changes)

    def tell(self, event: str, *arguments: Any) -> None:
        for watcher in self.watchers:
            try:
                getattr(watcher, event)(*arguments)
            except Exception:
                log.exception("%s failed.", type(watcher).__name__)

    def take(self, run: RunRecord) -> None:
        """Own a run from here on."""
        self.store.update(RunRecord, {"id": run.id}, owner=self.name)
        run.owner = self.name
        if active_run := self.active_runs.get(run.id):
            active_run.reload(run)
        else:
            active_run = self.active_runs[run.id] = ActiveRun(self, run)
        self._epoch = None if active_run.attempts else self._epoch  # Its tries were counted as another scheduler's.
        self.report(run)
        if run.state == RunState.RUNNING and active_run.graph.timeout:
            self.at(
                run.start_date.timestamp() + active_run.graph.timeout,
                functools.partial(self._time_out, run.id, run.start_date),
            )

    def follow_child(self, run: RunRecord) -> None:
        """See a run that one of our tasks has started through as well, if no scheduler is there to do it."""
        if self.foreground and not self.engine.dag(run.dag_id).paused and not self.engine.scheduler_is_alive():
            self.foreground.add(run.id)

    def _time_out(self, run: int, started: datetime) -> None:
        active_run = self.active_runs.get(run)
        if active_run and active_run.is_running and active_run.run.start_date == started and not active_run.run.reason:
            self.halt(active_run, "timed_out", TaskState.SKIPPED)

    def halt(self, active_run: ActiveRun, reason: str, task_state: TaskState = TaskState.FAILED) -> None:
        active_run.write_ready()
        self.runs.halt(active_run.run, reason, task_state)
        active_run.paused = False
        self._ended(active_run)

    def _ended(self, active_run: ActiveRun) -> None:
        if active_run.unfinished or active_run.graph.callbacks:
            active_run.reload()
        self.planner.dirty = True
        self.report(active_run.run)

    def has_other_work(self, attempt: Attempt) -> bool:
        """Whether anything but this try could run before long."""
        others = (
            active_run.lanes or active_run.tokens or active_run is not attempt.active_run
            for active_run in self.active_runs.values()
        )
        return bool(any(others) or self._alarms or self.serves or len(self.foreground) > 1)

    @property
    def is_idle(self) -> bool:
        """Whether nothing is running or due, and no run waits for a mere time or trigger."""
        if self.active or self.imports.pending or self.planner.dirty or self.loop.inbox or self.touched:
            return False
        if self.planner.next_look <= self.clock() and not self.stopping:
            return False
        active_runs = (
            active_run for active_run in self.active_runs.values() if active_run.is_running and not active_run.paused
        )
        return not any(
            one.due or one.state == TaskState.DEFERRED
            for active_run in active_runs
            for one in active_run.instances()
            if one.state not in FINISHED
        )

    def step(self, patience: float = 1.0) -> None:
        """Wait up to `patience` seconds for something to happen, and take one turn."""
        alarm = min(self._alarms[0][0] if self._alarms else math.inf, self.planner.next_look) - self.clock()
        busy = self.touched or self.planner.dirty or self._epoch is None
        self.loop.wait(0 if busy else min(patience, alarm, self._next_housekeeping - time.monotonic()))
        if housekeeping := time.monotonic() >= self._next_housekeeping:
            self._next_housekeeping = time.monotonic() + 1
            if DAG_FOLDER in self.serves:
                self.imports.look()
        try:
            with self.store.write(patience=1):
                self._turn(housekeeping)
        except _Busy as error:
            return self._report_busy(error)
        self._busy_since = None
        self.flush_changes()
        while self.loop.afterwards:
            self.loop.afterwards.popleft()()
        if self.imported and (housekeeping or not self.imports.pending):
            self.imported = False
            if not self.serves:
                wake(self.settings)
        if housekeeping:
            self.tell("tick")

    def _report_busy(self, error: _Busy) -> None:
        """Our own processes take turns, and a long one is no fault. Only a lock that is not given back is told of."""
        now = time.monotonic()
        self._busy_since = self._busy_since or now
        if not error.by_us or now - self._busy_since > 60:
            log.warning("%s", error)
            self._busy_since = now

    def _turn(self, housekeeping: bool) -> None:
        if self._epoch != (epoch := self.store.epoch()):
            self._epoch = epoch
            self._refresh()
        if housekeeping or self._woken:
            self._woken = False
            _Recovery(self).look()
        if housekeeping:
            self._check_on_processes()
        while self.loop.inbox:
            self.loop.inbox.popleft()()
        now = self.clock()
        while self._alarms and self._alarms[0][0] <= now:
            heapq.heappop(self._alarms)[2]()
        self._settle()
        self.planner.read_clock(now)
        if self.planner.dirty and not (self.stopping or self.passive):
            self.planner.plan()
            self._settle()
        self.planner.dirty &= not (self.stopping or self.passive)
        self._dispatch()
        while self.to_write:
            self.to_write.popitem()[0].write_ready()

    def _check_on_processes(self) -> None:
        with suppress(ChildProcessError):  # As a container's first process, we inherit every orphan.
            while os.getpid() == 1 and os.waitpid(-1, os.WNOHANG)[0]:
                pass
        for attempt in [
            attempt for active_run in self.active_runs.values() for attempt in active_run.attempts.values()
        ]:
            if attempt.worker and not attempt.over:
                attempt.log.move(final=False)
                attempt.worker.check()

    def _refresh(self) -> None:
        """Catch up with what others have written."""
        self.slots.refresh(self.name)
        self.planner.dirty = True
        revisions = dict(self.store.values(RunRecord, "id revision", owner=self.name)) if self.active_runs else {}
        for key, active_run in list(self.active_runs.items()):
            if key not in revisions:  # It was deleted.
                active_run.run.state = RunState.FAILED
                active_run.withdraw_attempts()
                self._let_go(active_run)
            elif revisions[key] != active_run.run.revision:
                active_run.reload(self.store.get(RunRecord, id=key))
                self.report(active_run.run)
            active_run.paused = False
            if key not in self.foreground and not active_run.run.reason:  # A stopped run's teardowns run in any case.
                active_run.paused = self.store.values(DagRecord, "paused", dag_id=active_run.run.dag_id) == [(1,)]
            if active_run.graph.depends_on_past:
                active_run.recheck_ready()
            active_run.recheck_held()

    def _settle(self) -> None:
        while self.touched or self.progressed:
            if not self.touched:
                progressed, self.progressed = self.progressed, set()
                for active_run in self.active_runs.values():
                    if active_run.held and active_run.run.dag_id in progressed:
                        active_run.recheck_held()
                continue
            active_run = next(iter(self.touched))
            if active_run.is_running:
                active_run.settle()
                if not active_run.unfinished and not active_run.attempts and not active_run.owed:
                    self.runs.end(active_run.run, *active_run.outcome())
                    self._ended(active_run)
                elif active_run.held and not active_run.attempts and not active_run.lanes:
                    self.planner.dirty = True  # It may have to make way for the run that it waits for.
            del self.touched[active_run]
            if active_run.run.state != RunState.RUNNING and not active_run.attempts and not active_run.owed:
                self._let_go(active_run)

    def _let_go(self, active_run: ActiveRun) -> None:
        if self.active_runs.get(active_run.run_key) is active_run:
            del self.active_runs[active_run.run_key]
            if not (active_run.run.state == RunState.QUEUED and active_run.run_key in self.foreground):
                self.store.update(RunRecord, {"id": active_run.run.id}, owner=None)
            self.release_workers(active_run)
            for token in active_run.tokens:
                self.drop_trigger(token)

    def _dispatch(self) -> None:
        """Give the free slots to the tasks that are ready."""
        if self.stopping or self.passive or not self.has_room():
            return
        now, used = self.clock(), self.slots.ours
        ready = [
            active_run
            for active_run in self.active_runs.values()
            if active_run.lanes and not active_run.paused and active_run.is_running
        ]
        heapq.heapify(
            queue := [_rank(active_run, claims, used, now) for active_run in ready for claims in active_run.lanes]
        )
        while queue:
            active_run, claims = heapq.heappop(queue)[-2:]
            if self.slots.obstacle(claims):
                continue
            instance = heapq.heappop(lane := active_run.lanes[claims])[-1]
            if instance.state == TaskState.SCHEDULED and instance.key not in active_run.attempts:
                active_run.served = now
                Attempt(active_run, instance.key).submit()
            if not lane:
                del active_run.lanes[claims]
            if not self.has_room():
                return
            if lane:
                heapq.heappush(queue, _rank(active_run, claims, used, now))

    def has_room(self) -> bool:
        for key, _, limit in self._capacities.values():  # noqa: SIM110 (quicker than `any`)
            if self.slots.ours[key] < (limit or 0):
                return True
        return False

    def stop(self, how: str) -> None:
        """Start nothing more, and "leave" the running tries for the next scheduler, "drain" them or "kill" them."""
        self.stopping = how
        self.loop.post(self._stop_work)
        self.wake_up()

    def _stop_work(self) -> None:
        for active_run in list(self.active_runs.values()):
            if self.stopping == "kill" and active_run.run.id in self.foreground and active_run.is_running:
                self.halt(active_run, "interrupted")
            for attempt in list(active_run.attempts.values()):
                if not attempt.worker and not attempt.callback:
                    instance = attempt.instance
                    attempt.end("")
                    if instance and instance.state == TaskState.QUEUED:
                        active_run.move(instance, TaskState.SCHEDULED)
                elif attempt.worker and self.stopping == "kill" and not attempt.finished and not attempt.callback:
                    self.loop.after_commit(attempt.worker.stop)

    @property
    def has_stopped(self) -> bool:
        return self.stopping == "leave" or bool(self.stopping and not self.active and not self.loop.inbox)

    @contextmanager
    def stopped_by(self, signals: Mapping[signal.Signals, str]) -> Iterator[None]:
        """Stop in an orderly way on these signals. A second one leaves at once."""

        def handle(number: int, frame: object) -> None:
            self.stop("leave" if self.stopping else signals[signal.Signals(number)])
            if self.in_user_code:
                raise KeyboardInterrupt

        before = {number: signal.signal(number, handle) for number in signals if on_main_thread()}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


# ══ The engine ════════════════════════════════════════════════════════════════════════════════════════════════════════
# The API that scripts, the command line and the web UI call.


class Run:
    """A recorded run. `record` is its row as last read; `state` and the methods read afresh."""

    def __init__(self, engine: Engine, record: RunRecord, dag: DAG | None = None, executor: str | None = None) -> None:
        self.engine, self.record, self._dag, self._executor = engine, record, dag, executor
        self.dag_id: str = record.dag_id
        self.run_id: str = record.run_id

    def __repr__(self) -> str:
        return f"<Run {self.run_id} of {self.dag_id}: {self.state}>"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return importlib.import_module("tinyflow_plugins.display").mimebundle(self)

    def refresh(self) -> RunRecord:
        if not (record := self.engine.store.get(RunRecord, id=self.record.id, dag_id=self.dag_id, run_id=self.run_id)):
            raise AirflowNotFoundException(f"Run {self.run_id} of DAG {self.dag_id} has been deleted.")
        self.record = record
        return record

    @property
    def state(self) -> str:
        return str(self.refresh().state)

    @property
    def conf(self) -> Json:
        """Its conf as it was given. That in `record` has its secrets masked, and so is fit to show."""
        return _whole_conf(self.engine.store, self.record)[0]

    @property
    def graph(self) -> Graph:
        return self.engine.graph(self.record)

    def tasks(self, task_id: str | None = None) -> list[TaskRecord]:
        """Its task instances, or those of one task, in the graph's order."""
        tasks = self.engine.store.all(TaskRecord, run=self.record.id, **({"task_id": task_id} if task_id else {}))
        if task_id and not tasks:
            hint = did_you_mean(task_id, self.graph.nodes)
            raise AirflowNotFoundException(f"Run {self.run_id} of DAG {self.dag_id} has no task {task_id!r}.{hint}")
        order = {} if task_id else {name: position for position, name in enumerate(self.graph.nodes)}
        return sorted(tasks, key=lambda task: (order.get(task.task_id, len(order)), task.map_index))

    def task(self, task_id: str, map_index: int = -1) -> TaskRecord:
        if task := self.engine.store.get(TaskRecord, run=self.record.id, task_id=task_id, map_index=map_index):
            return task
        indexes = [task.map_index for task in self.tasks(task_id)]
        has = f"is mapped: give a map index from 0 to {max(indexes)}" if max(indexes) >= 0 else "is not mapped"
        raise AirflowNotFoundException(f"Task {task_id!r} {has}.")

    def tries(self, task_id: str, map_index: int = -1) -> list[TryRecord | TaskRecord]:
        """Every try of a task instance, oldest first."""
        task, key = self.task(task_id, map_index), {"task_id": task_id, "map_index": map_index}
        tries: list[Any] = self.engine.store.all(TryRecord, run=self.record.id, **key)
        return tries + [task] * (task.try_number > max((one.try_number for one in tries), default=0))

    def result(self, task_id: str, key: str = RETURN_KEY, map_index: int | None = None) -> Any:
        """What a task returned, or pushed under `key`. A mapped task gives a list."""
        tasks = self.tasks(task_id) if map_index is None else [self.task(task_id, map_index)]
        tasks = [task for task in tasks if task.state != TaskState.REMOVED] or tasks
        texts = {row[1]: row[3] for row in self.engine.store.xcoms(self.record.id, task_id=task_id, key=key)}
        for task in tasks:
            if task.map_index not in texts and task.state not in (TaskState.SUCCESS, TaskState.SKIPPED):
                raise AirflowNotFoundException(f"Task {task.label} has no result: it is {task.state or 'not done'}.")
        with EngineClient(self.engine.settings, TaskService(self.engine).answer).current():
            values = [self.engine.settings.codec.loads(texts.get(task.map_index, "null")) for task in tasks]
        if map_index is None and (node := self.graph.nodes.get(task_id)) and node.size is not None:
            return [value for task, value in zip(tasks, values, strict=True) if task.map_index >= 0]
        return values[0]

    def xcoms(self, task_id: str, map_index: int = -1) -> dict[str, str]:
        """A task instance's XComs by key, as JSON text with secrets masked: fit to show."""
        shown = {}
        for _, _, key, text in self.engine.store.xcoms(self.record.id, task_id=task_id, map_index=map_index):
            data = json.loads(text) if text.startswith(Codec.SECRET) else None
            secrets = {json.dumps(secret)[1:-1].encode() for secret in data["secrets"]} if data else ()
            shown[key] = mask_text(json.dumps(data["value"]), secrets) if data else text
        return shown

    def read_log(
        self, task_id: str, try_number: int | None = None, map_index: int = -1, position: int = 0, limit: int = 1 << 20
    ) -> LogPage:
        """Part of a try's log, the latest by default, while it runs or after. The task "" is the DAG's callbacks."""
        task = self.task(task_id, map_index) if task_id else TaskRecord(try_number=0, state=TaskState.SUCCESS)
        if try_number and not 0 < try_number <= task.try_number:
            raise AirflowNotFoundException(f"Task {task.label} has no try {try_number}: it has had {task.try_number}.")
        latest = try_number in (None, task.try_number)
        spool = Spool(self.engine.settings, task.spool) if latest and task.spool else None
        key = {"task_id": task_id, "map_index": map_index, "try_number": try_number or task.try_number}
        text, end = TryLog(self.engine.store, spool, run=self.record.id, **key).read(position, limit)
        over = not latest or (not spool and (task.state in FINISHED or task.state == TaskState.UP_FOR_RETRY))
        return LogPage(text, end, over and not text)

    def log(self, task_id: str, try_number: int | None = None, map_index: int = -1) -> str:
        """All that a try has printed so far."""
        return self.read_log(task_id, try_number, map_index, limit=sys.maxsize).text

    @_for_callers
    def resume(self, *, executor: str | None = None, check: bool = True) -> Run:
        """Run again what did not succeed, with today's code and the stored results."""
        dag = (
            _latest_dags.get(self.dag_id, self._dag)
            if self.record.origin._replace(is_test=False) == _kernel()
            else self._dag
        )
        return self.engine.run(dag or self.dag_id, resume=self, executor=executor or self._executor, check=check)

    def waiting(self) -> dict[str, str]:
        """Why each unfinished task is not running, by its label, from the rules that the scheduler decides with."""
        view, slots, reasons = RunView(self.engine.store, self.refresh()), Slots(self.engine.store), {}
        slots.refresh(None)
        for one in (one for one in view.instances() if one.state not in FINISHED and one.state != TaskState.RUNNING):
            node, when = one.step.node, one.due and from_timestamp(one.due).isoformat(" ", "seconds")
            if one.state is None and not view.verdict(one):
                above = [name for name in (*node.upstream, *node.setups) if view.steps[name].pending]
                above = list(dict.fromkeys(above or (other.task_id for other in view.scope_obstacles(one))))
                names = ", ".join(above[:5]) + " and others" * (len(above) > 5)
                reason = f"it waits for {names} (trigger rule {node.trigger_rule})"
            elif one.state in (None, TaskState.SCHEDULED):
                reason = (
                    view.past_obstacle(one)
                    or slots.obstacle(view.claims(node))
                    or "it is ready, and waits for a free worker"
                )
            else:
                hook = self.engine.settings.plugins.hook
                known = one.state == TaskState.QUEUED and hook.tinyflow_why_queued(engine=self.engine, node=node)
                reason = known or _WAITS[one.state].format(when=when, queue=node.queue)
            reasons[task_label(*one.key)] = reason
        return reasons


_WAITS = {
    "queued": "it has a slot, and waits for a worker on the queue {queue!r}",
    "deferred": "it waits for its trigger to fire",
    "up_for_reschedule": "it pokes again at {when}",
    "up_for_retry": "its next try is at {when}",
    "restarting": "it was cleared, and waits for its old process to end",
}


def _is_too_deep(value: Json) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        parts = (part for one in level for part in (one.values() if isinstance(one, Mapping) else one))
        if not (level := [part for part in parts if isinstance(part, _CONTAINERS)]):
            return False
    return True


def _fingerprint(task: BaseOperator) -> int:
    """A checksum of the plain values in a task's template fields, less secrets."""
    values = [getattr(task, name, None) for name in _template_fields(task)]
    if isinstance(task, MappedOperator):
        values = [*map(task.partial_kwargs.get, _template_fields(task.operator_class)), *task.expansion.sources]
    plain = []
    for value in values:
        if type(value) in (list, tuple, dict):
            values += value.values() if isinstance(value, dict) else value  # type: ignore[arg-type]
        elif type(value) in _PLAIN or isinstance(value, Path):
            plain.append(value)
    return zlib.crc32(
        mask_text(repr(plain), {secret.encode(errors="replace") for secret in EngineClient.read_outside}).encode()
    )


def _script_origin() -> Origin:
    """The program that is running a DAG object. Only the same program may resume its run."""
    if (
        path := getattr(sys.modules["__main__"], "__file__", None)
        if "__IPYTHON__" not in vars(sys.modules["builtins"])
        else None
    ):
        return Origin(OriginKind.SCRIPT, os.path.realpath(path))
    return _kernel()


def _starting_folder() -> str:
    """Where the script was started, which its path tells even if it has moved to another folder since."""
    folder = getattr(sys.modules["__main__"], "__file__", "").removesuffix(sys.argv[0])
    return folder if os.path.isdir(folder) else os.getcwd()


@functools.cache
def _kernel() -> Origin:
    return Origin(OriginKind.KERNEL, os.environ.get("JPY_SESSION_NAME") or os.getcwd())


# `tinyflow dags resume` starts a script again as the launch that it was. Its calls then go on with that launch's runs.
_RELAUNCH = os.environ.pop("TINYFLOW_RESUME", None)
_LAUNCH = _RELAUNCH or os.urandom(8).hex()
_taken_up: set[tuple[str, str]] = set()


def _time_limits(dag: DAG) -> list[str]:
    timed = [f"Task {task.task_id!r} has an execution_timeout" for task in dag.tasks if task.execution_timeout]
    return timed + [f"DAG {dag.dag_id!r} has a dagrun_timeout"] * bool(dag.dagrun_timeout)


class _Foreground:
    """Runs that a caller waits for, in a scheduler of its own."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self.engine, self.runs = scheduler, scheduler.engine, scheduler.runs
        self.store, self.settings = scheduler.store, scheduler.settings

    def begin(self, dag: DagRecord, resume: bool | Run, mark_success: Collection[str], **options: Any) -> RunRecord:
        """Make a run or take one up again, and own it unless it has nothing left to do."""
        with self.store.edit():
            row = self._reopen(dag, resume, **options) or self._open(dag, **options)
            if _RELAUNCH:
                _taken_up.add((row.dag_id, row.run_id))
            if row.state == RunState.SUCCESS:
                return row
            if mark_success:
                run = Run(self.engine, row)
                self.engine.mark(run, TaskState.SUCCESS, [one for one in run.tasks() if one.task_id in mark_success])
            self.scheduler.foreground.add(row.id)
            self.store.update(RunRecord, {"id": row.id}, owner=self.scheduler.name)
            if row.state == RunState.RUNNING or row.owner:
                self.runs.rewind(row)
                self.scheduler.take(row)
        return row

    def _open(self, dag: DagRecord, **options: Any) -> RunRecord:
        if dag.origin.is_test and options["logical_date"] is not NOTSET:
            earlier = self.engine.runs(dag.dag_id, logical_dates=[self.engine._date(options["logical_date"])])
            self.engine.delete_runs([run for run in earlier if run.record.origin.is_test])
        cause: Json = None
        if dag.origin.kind == OriginKind.SCRIPT:
            # What `tinyflow dags resume` starts again. A script's own arguments may hold a password.
            command = [sys.executable, *sys.orig_argv[1:]]
            stored = self.store.encrypt(json.dumps(command)) if sys.argv[1:] else command
            cause = {"command": stored, "folder": _starting_folder(), "launch": _LAUNCH}
        return self.engine.trigger(dag, cause=cause, **options).record

    def _run_of_launch(self, dag: DagRecord, conf: Any, run_id: Any, logical_date: Any) -> Run | None:
        """The run that this call made when the script was first started: one like it, or else one that failed."""
        runs = self.store.all(RunRecord, dag_id=dag.dag_id, **dag.origin.columns())
        runs = [run for run in runs if (run.cause or {}).get("launch") == _LAUNCH]
        runs = sorted((run for run in runs if (run.dag_id, run.run_id) not in _taken_up), key=lambda run: run.id)
        asked = {"run_id": run_id, "logical_date": None if logical_date is NOTSET else self.engine._date(logical_date)}
        conf = self.engine._check_conf(dag, conf)
        alike = (
            run
            for run in runs
            if all(value in (None, getattr(run, name)) for name, value in asked.items())
            if conf == Run(self.engine, run).conf
        )
        failed = (run for run in runs if run.state != RunState.SUCCESS)
        return next((Run(self.engine, run) for run in itertools.chain(alike, failed)), None)

    def _reopen(
        self, dag: DagRecord, resume: bool | Run, conf: Any, run_id: Any, logical_date: Any
    ) -> RunRecord | None:
        """The run to resume, made ready to go on; None if a new one should start."""
        implied = resume is True
        if _RELAUNCH and (earlier := self._run_of_launch(dag, conf, run_id, logical_date)):
            resume, conf, implied = earlier, None, False
        if resume is True:
            same = [RunRecord.dag_id == dag.dag_id, RunRecord.has_origin(dag.origin)]
            same += [RunRecord.run_id == run_id] if run_id else []
            same += [RunRecord.logical_date == self.engine._date(logical_date)] if logical_date is not NOTSET else []
            latest = self.engine.select(RunRecord.select().where(*same).order_by(RunRecord.id.desc()).limit(1))
            named = len(same) > 2
            resume = Run(self.engine, latest[0]) if latest and (named or latest[0].state != RunState.SUCCESS) else False
        if not isinstance(resume, Run):
            return None
        run = resume.refresh()
        if run.owner and Lock.is_held(self.settings.run_folder / f"{run.owner}.lock"):
            raise TinyflowError(
                f"Run {run.run_id} of DAG {run.dag_id} is still in progress. Wait for it, or cancel it."
            )
        if conf is not None and self.engine._check_conf(dag, conf) != resume.conf:
            raise TinyflowError(
                f"Run {run.run_id} has another conf, and its stored results rest on that. Start a new run."
            )
        if dag.origin == DAG_FOLDER and run.origin.kind != OriginKind.FILE:
            raise TinyflowError(f"Run {run.run_id} is not the DAG file's. Use: tinyflow dags resume {run.dag_id} RUN")
        self._check_results(run, dag, refuse=implied)
        run.__data__.update(dag.origin.columns())
        self.store.update(RunRecord, {"id": run.id}, **dag.origin.columns())
        is_whole = run.state == RunState.SUCCESS and not self.store.get(TaskRecord, run=run.id, state="failed")
        if not is_whole or run.graph != dag.graph:
            self.runs.use_code(run, dag)
            self.runs.clear(run, self.runs.unsuccessful(run))
        return run

    def _check_results(self, run: RunRecord, dag: DagRecord, refuse: bool) -> None:
        """A stored result answers the arguments that its task had then, which may not be today's."""
        then, now = self.store.graph(run.graph).nodes, self.store.graph(dag.graph).nodes
        done = sorted(
            {row[0] for row in self.store.values(TaskRecord, "task_id", run=run.id, state="success")} & now.keys()
        )
        if changed := [
            name
            for name in done
            if name in then and then[name].given not in (None, now[name].given) and now[name].given is not None
        ]:
            problem = f"In run {run.run_id}, task {changed[0]!r} succeeded with other arguments than it has now."
            if refuse:
                raise TinyflowError(
                    f"{problem} Start a new run without resume=True, or keep that result with: "
                    f"tinyflow dags resume {run.dag_id} {run.run_id}"
                )
            log.warning("%s Its stored result is kept.", problem)

    def see_through(self, run: Run | None) -> None:
        scheduler = self.scheduler
        scheduler.watchers = self.settings.plugins.hook.tinyflow_watcher(
            engine=self.engine, run=run, scheduler=scheduler
        )
        self._step_until_done()
        if not scheduler.stopping:
            return
        with self.store.edit():
            for key in scheduler.foreground:
                if (row := self.store.get(RunRecord, id=key)) and row.state == RunState.QUEUED:
                    self.runs.halt(row, "interrupted", teardowns=False)
        if scheduler.stopping == "kill" and any(active_run.is_running for active_run in scheduler.active_runs.values()):
            log.warning("Running the teardowns. Press Ctrl-C again to stop them too.")
            scheduler.stopping = None
            self._step_until_done()
        raise KeyboardInterrupt

    def _step_until_done(self) -> None:
        scheduler = self.scheduler
        with scheduler.stopped_by({signal.SIGINT: "kill"}):
            while not scheduler.has_stopped:
                scheduler.step()
                if not scheduler.active and scheduler.is_idle and not self._still_waiting():
                    break

    def _still_waiting(self) -> bool:
        """With nothing of ours running: whether another scheduler may yet let our runs go on. If not, they fail."""
        scheduler = self.scheduler
        unfinished = self.engine.select(
            RunRecord.select().where(RunRecord.state.in_([RunState.QUEUED, RunState.RUNNING]))
        )
        if not (ours := [run for run in unfinished if run.id in scheduler.foreground]):
            return False
        if scheduler.stopping or scheduler.is_behind:  # Another may just have made room.
            return True
        owners = {run.owner for run in unfinished if run.owner != scheduler.name and run.state == RunState.RUNNING}
        if not any(Lock.is_held(self.settings.run_folder / f"{owner}.lock") for owner in owners):
            with self.store.edit():
                for run in ours:
                    waits = [
                        f"{label} cannot run: {why}"
                        for label, why in Run(self.engine, run).waiting().items()
                        if "(trigger" not in why
                    ]
                    full = "its DAG is at max_active_runs, with runs that need a scheduler"
                    self.runs.halt(run, waits[0] if waits and run.state == RunState.RUNNING else full)
        return True


class Engine:
    """One database, and all that can be done with it. `location` is a home or a database file; see `Settings`."""

    def __init__(
        self, location: str | os.PathLike[str] | Settings | None = None, clock: Callable[[], float] = time.time
    ) -> None:
        self.settings = location if isinstance(location, Settings) else Settings(location)
        self.store, self.clock = Store(self.settings), clock
        self._runs = RunMutations(self)
        self._added: dict[str, DAG] = {}
        self._scheduler: Scheduler | None = None
        self._thread: threading.Thread | None = None
        self._closing = threading.Event()
        with suppress(StorageError):  # A database that cannot be written can still be read.
            self.recover_orphans()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop a background scheduler, once its running tasks have ended, and close the file."""
        if self._thread:
            self._closing.set()
            if scheduler := self._scheduler:
                scheduler.wake_up()
            self._thread.join()
            self._thread = None
            self._closing.clear()
        self.store.close()

    @functools.cached_property
    def discovery(self) -> Discovery:
        return Discovery(self)

    def select(self, query: Any) -> list[Any]:
        """The rows of a peewee query on the `...Record` tables."""
        return self.store.select(query)

    def execute(self, query: Any) -> int:
        """Run a peewee insert, update or delete, and give the number of rows that it changed."""
        with self.store.write():
            return int(self.store.database.execute(query).rowcount)

    def transaction(self, wake: bool = True) -> AbstractContextManager[None]:
        """Make the calls in a `with` block all or nothing. Unless `wake` is false, schedulers are told afterwards."""
        return self.store.edit() if wake else self.store.write()

    def disconnect(self) -> None:
        """Close the calling thread's connection, before that thread ends."""
        self.store.close()

    def encrypt(self, text: str) -> str:
        """Text that is safe to store, under the home's key."""
        return self.store.encrypt(text)

    def decrypt(self, token: str) -> str:
        return self.store.decrypt(token)

    @property
    def storage(self) -> Storage:
        return Storage(self.store)

    # DAGs

    def discover(self, max_age: float = math.inf, only: Collection[str] | None = None) -> None:
        """Import the DAG files, all or `only` these, that have changed or were imported over `max_age` seconds ago."""
        for _ in range(3):  # An import can make another stale, as when a DAG moves between files.
            # A scheduler that is running has the say on the environment that files are imported in.
            found = self.discovery.scan(max_age, not self.scheduler_is_alive(), None if only is None else set(only))[:2]
            if not any(found):
                return
            with Scheduler(self, "local") as scheduler:
                scheduler.loop.post(scheduler.imports.request, *found)
                while scheduler.loop.inbox or scheduler.imports.pending:
                    scheduler.step()
            max_age = math.inf

    def dags(self) -> list[DagRecord]:
        return sorted(self.store.all(DagRecord, active=True), key=lambda dag: dag.dag_id)

    def dag(self, dag_id: str, active: bool = True) -> DagRecord:
        """A stored DAG. With `active` false, also one whose file is gone or broken."""
        dag = self.store.get(DagRecord, dag_id=dag_id)
        if dag and (dag.active or not active):
            return dag
        errors, see = self.import_errors(), "see: tinyflow dags list-import-errors"
        if dag:
            cause = f"fails to import; {see}" if dag.file in errors else "no longer defines it"
            raise AirflowNotFoundException(f"DAG {dag_id!r} is not available: {dag.file} {cause}.")
        folder = self.settings.folder("dags_folder") or self.settings.database
        hint = did_you_mean(dag_id, (dag.dag_id for dag in self.dags()))
        hint = hint or (f" Some files fail to import; {see}" if errors else "")
        raise AirflowNotFoundException(f"There is no DAG {dag_id!r} in {folder}.{hint}")

    def import_errors(self) -> dict[str, str]:
        return {path: error for path, error in sorted(self.store.values(FileRecord, "path error")) if error}

    def graph(self, of: DagRecord | RunRecord | str) -> Graph:
        """The graph of a DAG or a run, or the one that their `graph` column names."""
        return self.store.graph(of if isinstance(of, str) else of.graph)

    def source(self, of: DagRecord | RunRecord) -> str | None:
        """The DAG's file, as it is stored or as that run saw it."""
        return importlib.util.decode_source(self.store.blob(of.source)) if of.source else None

    def _file_dag(self, dag_id: str) -> DagRecord:
        if (record := self.dag(dag_id)).origin != DAG_FOLDER:
            raise TinyflowError(f"DAG {dag_id!r} is not in the DAG folder: {record.origin.program} runs it.")
        return record

    def load(self, dag_id: str) -> DAG:
        """Import a DAG from its file into this process."""
        record = self._file_dag(dag_id)
        with EngineClient(self.settings, TaskService(self).answer).current():
            dags = import_dags(record.fileloc, self.store.blob(record.source), self.settings, errors=[])
        for dag in (dag for dag in dags if dag.dag_id == dag_id):
            return dag
        raise AirflowNotFoundException(f"{record.fileloc} did not make the DAG {dag_id!r} this time.")

    def register(self, dag: DAG) -> DagRecord:
        """Store a DAG object, as running it would, so that it can be looked at."""
        return self._describe(dag, _script_origin())

    def _describe(self, dag: DAG, origin: Origin) -> DagRecord:
        dag.use_settings(self.settings)
        with EngineClient(self.settings, TaskService(self).answer).current():
            found: dict[str, Json] = describe(dag, self.settings) | {"slots": []}
        for node in (
            found["graph"]["tasks"]
            if origin.kind in (OriginKind.SCRIPT, OriginKind.KERNEL) and not origin.is_test
            else ()
        ):
            node["given"] = _fingerprint(dag.task_dict[node["task_id"]])
        source = "".join(linecache.getlines(dag.fileloc)).encode() or None
        with self.store.edit():
            place: dict[str, Any] = {
                **origin.columns(),
                "file": None,
                "fileloc": dag.fileloc,
                "source": source and self.store.put_blob(source),
            }
            record = _register(self.store, found, from_timestamp(self.clock()), **place)
            self._runs._pin(record)
        return record

    def add(self, dag: DAG) -> None:
        """Have `start` or `serve` schedule a DAG object."""
        if not dag.timetable.built_in:
            raise TinyflowError(f"DAG {dag.dag_id!r} has a custom timetable. Put it in the DAG folder to schedule it.")
        if self._scheduler:
            self._scheduler.admit(dag, background=True)
        record = self._describe(dag, self._app)
        if self.dag(dag.dag_id).origin != record.origin:
            raise TinyflowError(f"The DAG id {dag.dag_id!r} is already used by a file in the DAG folder. Rename one.")
        self._added[dag.dag_id] = dag

    @functools.cached_property
    def _app(self) -> Origin:
        return Origin(OriginKind.APP, _script_origin().program)

    def pause(self, dag_id: str, paused: bool = True, skip_missed: bool = False) -> None:
        """Stop or resume scheduling a DAG. With `skip_missed`, it goes on from its next slot in the future."""
        with self.store.edit():
            dag, now = self.dag(dag_id, active=False), from_timestamp(self.clock())
            changes: dict[str, Any] = {"paused": paused}
            if dag.paused and dag.asset_cursor is not None:
                changes["asset_cursor"] = _last_event(self.store)
            if skip_missed and (schedule := Schedule(dag)).stored and schedule.stored.run_after < now:
                if not schedule.timetable:
                    raise TinyflowError(
                        f"DAG {dag_id!r} has a custom timetable. Set catchup=False to skip its backlog."
                    )
                changes |= _slot_columns(slot := schedule.upcoming(schedule.stored, now))
                passed = schedule.after(schedule.last, now, catchup=False)
                if passed and passed.run_after <= now:  # So that an edit to the schedule does not bring them back.
                    changes |= {"last_start": passed.data_interval.start, "last_end": passed.data_interval.end}
                self.store.insert(
                    MissedRecord, dag_id=dag_id, first=dag.next_run_after, until=slot.run_after if slot else now
                )
            self.store.update(DagRecord, {"dag_id": dag_id}, **changes)

    def slots(self, dag_id: str, count: int, between: tuple[datetime, datetime] | None = None) -> list[DagRunInfo]:
        """A DAG's next `count` slots; or, whatever has run, up to that many with logical dates `between` two dates."""
        schedule, now = Schedule(dag := self.dag(dag_id)), from_timestamp(self.clock())
        if not schedule.timetable:
            return self._custom_slots(
                dag, {"count": count} | ({"window": [at.timestamp() for at in between]} if between else {})
            )
        if between:
            schedule.limits = TimeRestriction(_utc(between[0]), _utc(between[1]), True)
        slot, slots = schedule.after(None, now) if between else schedule.next(now), list[DagRunInfo]()
        while slot and len(slots) < count:
            slots.append(slot)
            slot = schedule.after(slot.data_interval, now)
        return slots

    def _custom_slots(self, dag: DagRecord, request: Json) -> list[DagRunInfo]:
        reports: list[Json] = []
        with Scheduler(self, "local") as scheduler:
            scheduler.fork_server().fork([_Parser(scheduler, request | {"path": dag.file}, reports.append).order])
            while not reports:
                scheduler.step()
        for found in (found for found in (reports[0] or {}).get("dags", ()) if found["dag_id"] == dag.dag_id):
            return list(map(_stored_slot, found["slots"]))
        raise TinyflowError(f"Cannot ask the timetable of DAG {dag.dag_id!r}:\n{(reports[0] or {}).get('error')}")

    def delete(self, dag_id: str) -> None:
        """Delete a DAG's history. If its file is still there, the DAG comes back as new."""
        with self.store.edit():
            dag = self.dag(dag_id, active=False)
            self.delete_runs(self.runs(dag_id))
            self.store.delete(MissedRecord, dag_id=dag_id)
            self.store.delete(DagRecord, dag_id=dag_id)
            self.discovery.expire(dag.file)

    # Runs

    def runs(
        self,
        dag_id: str | None = None,
        *,
        run_id: str | None = None,
        states: Collection[str] = (),
        logical_dates: Collection[datetime | float] | None = None,
        since: datetime | float | None = None,
        until: datetime | float | None = None,
        limit: int | None = None,
    ) -> list[Run]:
        """Runs, latest logical date first. `since` and `until` bound that date, and are included."""
        date = RunRecord.logical_date
        conditions = [
            dag_id is None or RunRecord.dag_id == dag_id,
            run_id is None or RunRecord.run_id == run_id,
            not states or RunRecord.state.in_(list(states)),
            logical_dates is None or date.in_(list(logical_dates)),
            since is None or date >= since,
            until is None or date <= until,
        ]
        query = RunRecord.select().where(peewee.SQL("1"), *(one for one in conditions if one is not True))
        order = peewee.fn.coalesce(date, RunRecord.run_after).desc()
        return [Run(self, record) for record in self.select(query.order_by(order, RunRecord.id.desc()).limit(limit))]

    def get_run(self, dag_id: str, which: str | None = None) -> Run:
        """A run by its id or its logical date, or else the one that was started last."""
        if which is None:
            newest = RunRecord.select().where(RunRecord.dag_id == dag_id).order_by(RunRecord.id.desc())
            found = self.select(newest.where(RunRecord.start_date.is_null(False)).limit(1)) or self.select(
                newest.limit(1)
            )
        elif not (found := self.store.all(RunRecord, dag_id=dag_id, run_id=which)):
            with suppress(AirflowException):  # A date with no zone is tried in the home's, then in the DAG's.
                found = self.store.all(RunRecord, dag_id=dag_id, logical_date=self._date(which))
                zone = to_zone(self.dag(dag_id, active=False).details["timezone"])
                found = found or self.store.all(RunRecord, dag_id=dag_id, logical_date=to_aware(which, zone))
        if found:
            return Run(self, found[0])
        self.dag(dag_id, active=False)
        has = (
            f"has no run {which!r}. See: tinyflow dags list-runs"
            if which
            else "has not run yet. Try: tinyflow dags run"
        )
        raise AirflowNotFoundException(f"DAG {dag_id!r} {has} {dag_id}")

    def _date(self, given: datetime | str) -> datetime:
        return _utc(to_aware(given, to_zone(self.settings.get("core", "default_timezone"))))

    def trigger(
        self,
        dag_id: str | DagRecord,
        *,
        conf: Mapping[str, Json] | None = None,
        run_id: str | None = None,
        logical_date: datetime | str | None = NOTSET,
        run_type: str = "manual",
        slot: DagRunInfo | None = None,
        cause: Json = None,
        secrets: Collection[str] = (),
    ) -> Run:
        """Queue a run for a scheduler. Its logical date is now, unless given or from `slot`. None gives it none.

        A conf that holds any of `secrets`, or any that can be recognised, is stored encrypted.
        """
        if run_id is not None and (not re.fullmatch(r"[\w.~:+-]{1,250}", run_id) or run_id.startswith("scheduled__")):
            raise TinyflowError(
                f"Bad run id {run_id!r}. Use letters, digits and _.~:+-, not starting with scheduled__."
            )
        with self.store.edit():
            dag, now = self.dag(dag_id) if isinstance(dag_id, str) else dag_id, from_timestamp(self.clock())
            if isinstance(dag_id, str) and not dag.origin.is_served:
                raise TinyflowError(f"No scheduler can run DAG {dag_id!r}: {dag.origin.program} runs it.")
            values = {"conf": self._check_conf(dag, conf), "run_id": run_id, "cause": cause}
            if values["conf"] or run_id:
                values |= self._protect_conf(values["conf"], run_id, {*secrets, *EngineClient.read_outside})
            if not slot and logical_date is not None:
                date = values["logical_date"] = now if logical_date is NOTSET else self._date(logical_date)
                values["run_after"] = due = max(now, date) if dag.details["dialect"] == "airflow2" else now
                if interval := Schedule(dag).manual_interval(date, was_chosen=logical_date is not NOTSET):
                    slot = DagRunInfo(due, interval)
            return Run(self, self._runs.create(dag, run_type, slot, **values))

    def _protect_conf(self, conf: Json, run_id: str | None, secrets: set[str]) -> dict[str, Json]:
        """The columns that store a conf."""
        secrets.update(self.settings.gather("tinyflow_secrets_in", value=conf, settings=self.settings))
        with suppress(TinyflowError):  # Without the key, nothing could read the stored ones either.
            for kind, key, token in self.store.values(SecretRecord, "kind key value") if conf else ():
                stored = {key if kind == "variable" else "": self.store.decrypt(token)}
                secrets.update(self.settings.gather("tinyflow_secrets_in", value=stored, settings=self.settings))
        redactor = Redactor(self.settings, secrets)
        _refuse_secret(run_id or "", "A run's id", redactor)
        masked = redactor.value(conf)
        text = json.dumps(conf)
        if json.dumps(masked) == text:
            return {"conf": conf}
        held = [secret for secret in redactor.secrets if json.dumps(secret)[1:-1] in text]
        # The tasks that get it may print a secret in another spelling than the conf has.
        spellings = self.settings.gather("tinyflow_secrets_in", value={"secret": held}, settings=self.settings)
        return {"conf": masked, "secret_conf": self.store.encrypt(json.dumps([conf, sorted({*held, *spellings})]))}

    def _check_conf(self, dag: DagRecord, conf: Any) -> Json:
        if not isinstance(conf := {} if conf is None else conf, Mapping):
            raise TinyflowError(f'A run\'s conf must be a JSON object, such as {{"size": 7}}, not {conf!r:.100}.')
        try:
            text = json.dumps(dict(conf))
        except (TypeError, ValueError, RecursionError) as error:
            raise TinyflowError(f"A run's conf must hold only JSON values: {error}.") from None
        if _is_too_deep(conf):
            raise TinyflowError(f"The conf is nested over {MAX_NESTING} levels deep. Flatten it.")
        if len(text) > (limit := self.settings.getint("core", "max_conf_bytes")):
            raise TinyflowError(
                f"The conf is over [core] max_conf_bytes, {limit:,}. Put it in a file and pass the path."
            )
        conf = json.loads(text)
        for name, param in dag.details["params"].items():
            if param.get("masked"):  # It is not stored as it is, so only its tasks can check it. A form sends it back.
                if name in conf and conf[name] == param.get("default"):
                    del conf[name]
            elif name in conf or "default" not in param or param["default"] is None:
                try:
                    Param(param.get("default", NOTSET), schema=param["schema"]).resolve(conf.get(name, NOTSET), name)
                except ParamValidationError as error:
                    secrets = self.settings.gather("tinyflow_secrets_in", value=conf, settings=self.settings)
                    raise ParamValidationError(Redactor(self.settings, secrets).text(str(error))) from None
        return conf

    @_for_callers
    def run(
        self,
        dag: DAG | str,
        *,
        conf: Mapping[str, Json] | None = None,
        logical_date: datetime | str | None = None,
        run_id: str | None = None,
        executor: str | None = None,
        resume: bool | Run = False,
        check: bool = True,
        test: bool = False,
        mark_success: Collection[str] = (),
    ) -> Run:
        """Run a DAG object, or a DAG of the DAG folder by its id, and wait for it. No scheduler is needed.

        A DAG object runs in this process unless `executor` says otherwise. With `resume`, the latest run from the
        same program goes on if it did not succeed. A `test` ignores pools and past runs, and replaces an earlier test
        at the same date. The tasks in `mark_success` succeed without running. A failed run raises `RunFailed`, unless
        `check` is false.
        """
        if isinstance(dag, str):
            self.discover()
        subject = dag if isinstance(dag, DAG) else self.load(dag) if test else None
        with Scheduler(self, executor or ("sequential" if subject else None)) as scheduler:
            if subject:
                if resume:
                    self.settings.plugins.hook.tinyflow_before_resume(dag=subject, known=list(_latest_dags.values()))
                scheduler.admit(subject)
                if scheduler.pickled:
                    scheduler.fork_server()  # It starts up while the run is being recorded.
                record = self._describe(
                    subject, (DAG_FOLDER if isinstance(dag, str) else _script_origin())._replace(is_test=test)
                )
            else:
                record = self._file_dag(str(dag))
            foreground = _Foreground(scheduler)
            options = {"conf": conf, "run_id": run_id, "logical_date": logical_date or NOTSET}
            row = foreground.begin(record, resume, mark_success, **options)
            run = Run(self, row, None if isinstance(dag, str) else dag, executor)
            if row.state != RunState.SUCCESS:
                foreground.see_through(run)
        if check and run.state == RunState.FAILED:
            raise RunFailed(run)
        return run

    def finish(self, runs: Sequence[Run], executor: str | None = None) -> None:
        """Run queued runs of the DAG folder's DAGs, or wait for the scheduler that has them."""
        with Scheduler(self, executor) as scheduler:
            with self.store.edit():
                for run in runs:
                    self.store.update(
                        RunRecord, {"id": run.record.id, "owner": None, "state": "queued"}, owner=scheduler.name
                    )
            scheduler.foreground |= {run.record.id for run in runs}
            _Foreground(scheduler).see_through(None)

    def _code_for_rerun(self, run: RunRecord) -> DagRecord | None:
        """The DAG whose present code a scheduler would run this run's tasks with, if it is not the run's own."""
        dag = self.store.get(DagRecord, dag_id=run.dag_id, active=True)
        if dag and dag.origin.is_served and run.origin in (dag.origin, DAG_FOLDER._replace(is_test=True)):
            return dag
        return None

    def graph_for_rerun(self, run: Run) -> Graph:
        """The graph that a run will have once it is cleared."""
        return self.graph(self._code_for_rerun(run.record) or run.record)

    def with_setups(self, run: Run, tasks: Iterable[TaskRecord]) -> list[TaskRecord]:
        """These tasks, with those that today's code adds and the setups and teardowns that they need."""
        return self._with_setups(run, self.graph_for_rerun(run), tasks, only_torn_down=False)

    def _with_setups(
        self, run: Run, graph: Graph, tasks: Iterable[TaskRecord], only_torn_down: bool
    ) -> list[TaskRecord]:
        stored = run.tasks()
        new = graph.new_since(run.graph)
        keys = {(task.task_id, task.map_index) for task in tasks if task.task_id in graph.nodes}
        wanted = {task_id for task_id, _ in keys} | new
        # A setup whose teardown is still to come has not been undone, and running it again would orphan its work.
        begun = {task.task_id for task in stored if task.start_date or (task.end_date and not only_torn_down)}
        unsuccessful = {task.task_id for task in stored if task.state != TaskState.SUCCESS} | wanted
        standing = {
            setup
            for setup, teardowns, _ in graph.scopes
            if begun.isdisjoint(teardowns) and (only_torn_down or setup not in unsuccessful)
        }
        around = graph.with_setups(wanted, standing) - wanted
        found = [
            task
            for task in stored
            if task.task_id not in new and task.state != TaskState.REMOVED
            if task.task_id in around or (task.task_id, task.map_index) in keys
        ]
        found += [TaskRecord(run=run.record.id, task_id=name, map_index=-1, try_number=0) for name in new]
        order = {name: position for position, name in enumerate(graph.nodes)}
        return sorted(found, key=lambda task: (order[task.task_id], task.map_index))

    def clear(self, run: Run, tasks: Iterable[TaskRecord] | None = None) -> None:
        """Have a scheduler run these tasks of a run again, or all of them, with today's code."""
        with self.store.edit():
            self.dag(run.dag_id)  # Without its DAG, the run would lose its results and then wait for ever.
            self._clear(run, tasks)

    def _clear(self, run: Run, tasks: Iterable[TaskRecord] | None) -> None:
        record = run.refresh()
        keys = None if tasks is None else {(task.task_id, task.map_index) for task in tasks}
        if dag := self._code_for_rerun(record):
            self.store.update(RunRecord, {"id": record.id}, **dag.origin.columns())
            self._runs.use_code(record, dag)
        self._runs.clear(record, [one for one in run.tasks() if keys is None or (one.task_id, one.map_index) in keys])

    def unsuccessful(self, run: Run) -> list[TaskRecord]:
        """The tasks that resuming a run would run again. Pass them to `clear` to have a scheduler do so."""
        return self.with_setups(run, self._runs.unsuccessful(run.refresh()))

    def released_by(self, run: Run, state: str, tasks: Iterable[TaskRecord]) -> list[TaskRecord]:
        """The other tasks that get another turn if these are marked: those that a failure above them held back."""
        marked = {(task.task_id, task.map_index) for task in tasks}
        record, graph = run.refresh(), run.graph
        below = graph.relatives({task_id for task_id, _ in marked} & graph.nodes.keys(), "downstream")
        blocked = [one for one in run.tasks() if one.task_id in below and one.state == _BLOCK]
        if state == TaskState.FAILED:
            blocked = []
        if record.reason:  # Marking reopens it, and so puts it on today's code.
            graph = self.graph_for_rerun(run)
            new = graph.new_since(run.graph)
            marked = {key for key in marked if key[0] not in new}
        released = self._with_setups(run, graph, blocked, only_torn_down=True)
        return [task for task in released if (task.task_id, task.map_index) not in marked]

    def owed_teardowns(self, run: Run) -> list[TaskRecord]:
        """The teardowns that still run if this run is cancelled or marked now."""
        return self._runs.owed_teardowns(run.refresh())

    def mark(self, run: Run, state: str, tasks: Iterable[TaskRecord] | None = None) -> None:
        """Set tasks, or else the run and its unfinished tasks, to a finished state. Their processes are stopped.

        What runs afterwards is what `released_by` gives for tasks, and what `owed_teardowns` gives for a run.
        """
        with self.store.edit():
            record, why = run.refresh(), f"marked as {state}"
            if state not in ("success", "failed", *(("skipped",) if tasks is not None else ())):
                raise TinyflowError(f"Cannot mark anything as {state!r}. Use success or failed.")
            if tasks is None:
                return self._runs.halt(record, why, TaskState(state))
            chosen = [run.task(one.task_id, one.map_index) for one in tasks]
            released = self.released_by(run, state, chosen)
            for task in chosen:
                if task.state != state:
                    self._runs.mark(run.record, task, TaskState(state), f"It was {why}.")
            if record.reason:
                self._clear(run, released)
            else:
                self._runs.clear(run.record, released)

    def cancel(self, run: Run) -> None:
        """Stop a run and its tasks. Its owed teardowns still run, unless it is cancelled again. It can be resumed."""
        with self.store.edit():
            if run.refresh().state not in (RunState.QUEUED, RunState.RUNNING):
                raise TinyflowError(f"Run {run.run_id} of DAG {run.dag_id} has already ended as {run.record.state}.")
            self._runs.halt(run.record, "cancelled")

    def delete_runs(self, runs: Iterable[Run]) -> None:
        with self.store.edit():
            for run in runs:
                self._runs.delete(run.record)

    # Scheduling

    def scheduler_is_alive(self) -> bool:
        """Whether a process is scheduling the DAG folder."""
        return Lock.is_held(self.settings.run_folder / "scheduler")

    def serve(self, *, until_idle: bool = False, executor: str | None = None, on_term: str = "leave") -> None:
        """Schedule the DAG folder and the added DAGs until SIGINT, which kills running tasks, or SIGTERM.

        SIGTERM will "leave" them for the next scheduler, "drain" them or "kill" them. If another process has the
        DAG folder, this one takes over when that one ends.
        """
        while not self._closing.is_set():
            try:
                with self.scheduler(executor) as scheduler, ExitStack() as stack:
                    stack.enter_context(scheduler.stopped_by({signal.SIGINT: "kill", signal.SIGTERM: on_term}))
                    hook = self.settings.plugins.hook
                    scheduler.watchers = hook.tinyflow_watcher(engine=self, run=None, scheduler=scheduler)
                    stack.callback((lead := Lock(self.settings.run_folder / "scheduler")).close)
                    while not scheduler.has_stopped:
                        if DAG_FOLDER not in scheduler.serves and not self.settings.standalone and lead.acquire():
                            scheduler.serve(DAG_FOLDER)
                            if not until_idle:
                                scheduler.fork_server()  # Now, so that the first tick does not wait for it to start.
                        scheduler.step()
                        if self._closing.is_set() and not scheduler.stopping:
                            scheduler.stop("drain")
                        if until_idle and scheduler.is_idle:
                            break
                    return
            except StorageError as error:
                # What we held in memory may be ahead of the file, so start afresh from the file, as after a crash.
                if until_idle:
                    raise
                log.error("%s Trying again shortly.", error)
                self._closing.wait(2)

    def scheduler(self, executor: str | None = None) -> Scheduler:
        """A scheduler for the added DAGs, to drive with `step`. Its `serve()` adds the DAG folder."""
        with ExitStack() as stack:
            scheduler = stack.enter_context(Scheduler(self, executor))
            for dag in list(self._added.values()):
                scheduler.admit(dag)
            scheduler.serve(self._app)
            stack.pop_all()
        self._scheduler = scheduler
        return scheduler

    def start(self, executor: str | None = None) -> None:
        """Schedule in a background thread until `close`."""
        if self._thread:
            raise TinyflowError("This engine has been started already.")
        with Scheduler(self, executor) as trial:
            for dag in self._added.values():
                trial.admit(dag, background=True)
        self._thread = threading.Thread(target=lambda: self.serve(executor=executor), name="tinyflow", daemon=True)
        self._thread.start()

    def recover_orphans(self, copied_too: bool = False) -> None:
        """Record what became of the tries of dead schedulers, and fail the runs of scripts that have died.

        Runs that were in progress in another home, of which this is a copy, are left as they are unless `copied_too`.
        """
        owned = (
            "SELECT owner, spool, origin_kind, origin_program, is_test FROM run "
            "LEFT JOIN task ON run = id AND spool IS NOT NULL WHERE owner > ''"
        )
        held = functools.cache(lambda name: Lock.is_held(self.settings.run_folder / name))
        if not any(
            not held(f"{owner}.lock") and (not held(spool) if spool else not Origin(*origin).is_served)
            for owner, spool, *origin in self.store.connection.execute(owned).fetchall()
            if copied_too or not self.store.is_copied(owner)
        ):
            return
        with Scheduler(self, "local", passive=True) as scheduler:
            scheduler.adopts_copied = copied_too
            scheduler.step(0)
            with self.store.write():
                for active_run in list(scheduler.active_runs.values()):
                    if not active_run.run.origin.is_served and not active_run.attempts:
                        if active_run.run.state == RunState.RUNNING:
                            self._runs.halt(active_run.run, "the program that ran it ended", teardowns=False)
                        self.store.delete(CallbackRecord, run=active_run.run.id)  # Their code went with the program.
                        self.store.update(RunRecord, {"id": active_run.run.id}, owner=None)

    # Notes, pools, Variables and Connections

    def notes(self, topic: str, key: str | None = None) -> dict[str, Json]:
        """A plugin's notes on a topic, by key: all, or the one with `key`."""
        return {
            note.key: note.value for note in self.store.all(NoteRecord, topic=topic, **({"key": key} if key else {}))
        }

    def set_note(self, topic: str, key: str, value: Json) -> None:
        """Keep a JSON value, or with None delete it. Inside `store.write()`, it is part of that transaction."""
        with self.store.write():
            if value is None:
                self.store.delete(NoteRecord, topic=topic, key=key)
            else:
                self.store.replace(NoteRecord, topic=topic, key=key, value=value)

    def pools(self) -> list[PoolRecord]:
        default = PoolRecord(
            name="default_pool", slots=self.settings.getint("core", "default_pool_task_slot_count"), description=""
        )
        return list(({"default_pool": default} | {pool.name: pool for pool in self.store.all(PoolRecord)}).values())

    def set_pool(self, name: str, slots: int | None, description: str = "") -> None:
        """Make or resize a pool; -1 slots is no limit. With None, delete it."""
        with self.store.edit():
            if slots is not None:
                self.store.replace(PoolRecord, name=name, slots=slots, description=description)
            elif not self.store.delete(PoolRecord, name=name):
                raise AirflowNotFoundException(f"There is no pool {name!r} to delete.")

    def secret_keys(self, kind: str) -> list[str]:
        """The keys of the stored secrets of a kind: "variable" or "connection"."""
        return sorted(key for (key,) in self.store.values(SecretRecord, "key", kind=kind))

    def get_secret(self, kind: str, key: str) -> str | None:
        found = self.store.values(SecretRecord, "value", kind=kind, key=key)
        return self.store.decrypt(found[0][0]) if found else None

    def set_secret(self, kind: str, key: str, value: str | None) -> bool:
        """Store text encrypted, or with None delete it. True if that changed anything."""
        with self.store.edit():
            if value is None:
                changed = bool(self.store.delete(SecretRecord, kind=kind, key=key))
            elif changed := self.get_secret(kind, key) != value:
                self.store.replace(SecretRecord, kind=kind, key=key, value=self.store.encrypt(value))
            for path, keys in self.store.values(FileRecord, "path variables") if changed else ():
                if key in json.loads(keys):
                    self.discovery.expire(path)
        return changed


# ══ Plugin loading ════════════════════════════════════════════════════════════════════════════════════════════════════
# The bundled plugins and their names, and the command line's entry point.

# Each is a plugin, and lists further `PLUGINS` and the `NAMES` that can be imported from here, by module.
_BUNDLED = ("tinyflow_plugins", "tinyflow_hooks")


def bundled_modules() -> list[types.ModuleType]:
    """The bundled plugins."""
    modules = list(map(importlib.import_module, _BUNDLED))
    for module in modules:
        modules += [importlib.import_module(f"{module.__name__}.{name}") for name in getattr(module, "PLUGINS", ())]
    return modules


def _bundled_plugins() -> _Plugins:
    manager = _Plugins()
    manager.register(_Executors(), "tinyflow")
    for module in bundled_modules():
        manager.register(module)
    return manager


def _find_name(name: str) -> Any:
    # Bundled names come from a table, so that a plugin which imports one is not asked for its hooks half loaded.
    for package in bundled_modules():
        for module, names in getattr(package, "NAMES", {}).items():
            if name in names.split():
                return getattr(importlib.import_module(f"{package.__name__}.{module}"), name)
    hooks = ("tinyflow_operators", "tinyflow_sensors", "tinyflow_hooks")
    return next((kind for hook in hooks for kind in current_settings().gather(hook) if kind.__name__ == name), None)


if TYPE_CHECKING:
    from tinyflow_hooks.names import *  # noqa: F403
    from tinyflow_plugins.names import *  # noqa: F403
else:

    def __getattr__(name):
        try:
            found = None if name.startswith("_") else _find_name(name)
        except AttributeError as error:  # Python would hide it behind "cannot import name".
            raise TinyflowError(f"A plugin failed while tinyflow.{name} was looked up: {error}") from error
        if found is None:
            raise AttributeError(f"module 'tinyflow' has no attribute {name!r}")
        globals()[name] = found
        return found


def main() -> int:
    """The `tinyflow` command."""
    gc.freeze()  # The modules stay until exit, so no collection need look at them, the last one included.
    cli = importlib.import_module("tinyflow_plugins.cli")
    gc.freeze()
    return int(cli.main())
