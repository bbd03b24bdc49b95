"""tinyflow: Airflow's DAGs with SQLite's footprint.

This module decides what runs, runs it and records it. Everything else is a plugin on the names in `__all__`.
It reads top to bottom, and each section builds on those above it:

    errors and states      what can go wrong, and where a task or run can be
    plugin hooks           what a plugin may add
    settings               the home, its files and its configuration
    timetables             when a DAG is due
    the DAG model          what authors write
    graphs                 a DAG as plain data, and the rules that decide from it
    tables and the store   the database, and the one door for each change of state
    logs and masking       a try's output, and how secrets are kept out of what is stored
    changes to runs        making, clearing, marking and stopping a run
    the task protocol      user code, wherever it runs
    processes              fork servers, hosts and task processes
    executors              where a try runs
    discovery              from files to stored DAGs
    runs in progress       which tasks may go on, and each try from its start to its end
    requests from tasks    what user code may ask of the engine
    the scheduler          one loop, and one transaction for each turn of it
    the engine             the API that scripts, the CLI and the web UI call
    plugin loading         bundled names, and the command line's entry point

The words that it uses:

    run        one execution of a DAG, usually for one logical date
    instance   one task in one run; a mapped task has an instance for each element
    try        one go at an instance, with a log of its own; it may pause and go on
    attempt    the scheduler's side of a try's process, or of a delivery of callbacks
    slot       of a schedule, a time at which a run is due; of a limit, room for one try
    origin     the program that holds a DAG's code: the DAG folder, an application, a script or a notebook
    spool      the files of a task's process: its output, which it also locks, and its result
    host       a process that has imported a run's DAG, and from which that run's tries are forked
    withheld   an instance that a stop kept from starting; only a clear lets it run
"""

from __future__ import annotations

import copy
import errno
import fcntl
import fnmatch
import functools
import gc
import graphlib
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
import os
import re
import resource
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
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from enum import StrEnum
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    Literal,
    NamedTuple,
    NoReturn,
    NotRequired,
    ParamSpec,
    Protocol,
    Required,
    Self,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
)

import pluggy

# peewee imports every database driver that is installed, and each takes longer than all of our own imports. So it is
# shown none, and gets them only if a program opens a server through it: see `_defer_drivers`.
_DRIVERS = {"psycopg", "psycopg2", "psycopg2cffi", "pymysql", "MySQLdb"} - sys.modules.keys()
sys.modules.update(cast("Any", dict.fromkeys(_DRIVERS)))
try:
    import peewee
finally:
    for _driver in _DRIVERS:
        del sys.modules[_driver]

if TYPE_CHECKING:
    from subprocess import Popen

    import psutil
    from cryptography.fernet import Fernet

    from tinyflow_plugins.scripts.history import Runs

if __name__ == "__main__":
    import tinyflow  # So that plugins and DAG files share one copy of the classes.

    sys.exit(tinyflow.main())

__version__ = "0.2.0"

# fmt: off
__all__ = [  # noqa: RUF022 (in reading order)
    # Errors and states
    "Json", "T", "log", "TinyflowError", "AirflowException", "AirflowNotFoundException", "TaskNotFound",
    "DuplicateTaskIdFound", "DagRunAlreadyExists", "ParamValidationError", "StorageError", "RunFailed",
    "DatabaseBusy", "DatabaseLost",
    "AirflowSkipException", "AirflowFailException", "AirflowSensorTimeout", "AirflowTaskTimeout",
    "AirflowTaskTerminated", "AirflowRescheduleException", "TaskDeferred", "TaskDeferralError", "TaskDeferralTimeout",
    "Signal", "TaskState", "RunState", "FINISHED", "did_you_mean", "format_error",
    # Plugin hooks and settings
    "hookimpl", "PluginHooks", "DEFAULTS", "find_home", "Settings", "current_settings",
    # Timetables
    "from_timestamp", "to_pendulum", "to_zone", "to_aware", "DataInterval", "TimeRestriction", "DagRunInfo", "Cron",
    "Timetable", "OnceTimetable", "ContinuousTimetable", "TickTimetable", "CronDataIntervalTimetable",
    "DeltaDataIntervalTimetable", "TriggerTimetable", "MultipleCronTriggerTimetable", "CronTriggerTimetable",
    "DeltaTriggerTimetable", "EventsTimetable", "STATE_KEY",
    # What authors write, and its graph
    "NOTSET", "RETURN_KEY", "item_key", "Dialect", "DIALECTS", "TriggerRule", "Param", "ParamsDict", "Lazy", "DagParam",
    "AssetCondition", "AssetAll", "AssetAny", "AssetRef", "Asset", "AssetAlias", "AssetOrTimeSchedule", "current_group",
    "AssetAndTimeSchedule",
    "Linkable", "Label", "Result", "XComArg", "Expansion", "TaskGroup", "BaseOperator", "reach", "PartialOperator",
    "MappedOperator", "templates_of", "Renderer", "DAG", "describe", "TaskSpec", "Graph", "asset_leaves",
    "Tally", "apply_trigger_rule", "refuse_dag",
    # Tables, logs and masking
    "Record", "BlobRecord", "FileRecord", "OriginKind", "Origin", "DAG_FOLDER", "DagRecord", "RunRecord", "task_label",
    "TaskRecord", "TryRecord", "XComRecord", "LogRecord", "CallbackRecord", "AssetEventRecord", "MissedRecord",
    "TimerRecord",
    "PoolRecord", "NoteRecord", "SecretRecord", "file_signature", "Lock", "Storage", "mask_text", "Redactor", "Spool",
    "LogPage", "XComRow", "Database", "Presence", "Membership",
    # Running a try
    "Serializer", "Codec", "MappedResults", "RunFacts", "DagCode", "TaskRequest", "CacheReport", "TaskResult", "Answer",
    "on_main_thread", "EngineClient", "current_client", "mask_secret", "get_current_context", "Context", "holds_text",
    "TaskRunner", "extend_module_path", "import_dags", "dag_sources", "LOG_FORMAT", "FORK_IS_SAFE", "Channel", "Role",
    "start_fork_server", "PreloadedLibraries", "fork_child", "ImportFindings", "cause_of_death", "processes_of",
    "signal_each", "local_tries", "Usage",
    # Executors and watchers
    "Loop", "Timer", "Change", "Watcher", "Worker", "ExecutorContext", "Executor", "LocalExecutor",
    "SequentialExecutor", "list_files", "Schedule", "Attempt", "TaskService", "Scheduler",
    # The engine
    "Actor", "acting_as", "Edit", "Run", "History", "Engine", "bundled_modules", "main",
]
# fmt: on

Json = Any
T = TypeVar("T")
_P = ParamSpec("_P")
_Init = TypeVar("_Init", bound=Callable[..., None])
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


class DatabaseBusy(StorageError):
    """Someone else holds the write lock. Nothing has changed."""

    def __init__(self, name: str, by_us: bool) -> None:
        holder = "Another tinyflow process" if by_us else "Another process"
        super().__init__(f"{holder} has kept {name} locked. End it, or try again.")
        self.by_us = by_us


class DatabaseLost(StorageError):
    """A database server is out of reach, or has shut this process out. What it holds is whole, and work can go on."""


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
        self.reschedule_date = reschedule_date
        self.method_name = method_name
        self.kwargs = kwargs
        self.keep_operator = keep_operator


class TaskDeferred(BaseException):
    """Raised by `defer`: the task ends its process, and goes on in `method_name` once `trigger` fires."""

    event_is_success = False  # Its method has nothing to add to an event, and so may be left out.

    def __init__(
        self,
        *,
        trigger: Any,
        method_name: str,
        kwargs: Mapping[str, Any] | None = None,
        timeout: timedelta | float | None = None,
    ) -> None:
        super().__init__()
        self.trigger = trigger
        self.method_name = method_name
        self.kwargs = kwargs
        self.timeout = _duration(timeout)


_SUCCEED = "__succeed__"  # In place of the method of a deferred task that has nothing to do after its trigger's event.


class Signal(NamedTuple):
    """Give it to `defer` as the trigger, to wait with no process at all until `Engine.send_signal` is called.

    The task then goes on in its method, with the `event` that was sent, if any. At its timeout it goes on with none.
    The wait does not count towards the task's `execution_timeout`.
    """

    topic: str  # It ends the sentence "it waits for ...".
    data: Json = None  # What a sender may need to know, such as a question. It is stored with secrets masked.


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
    summary = traceback.TracebackException.from_exception(error)
    pending = [summary]
    for part in pending:  # It grows meanwhile.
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

    @_hookspec(firstresult=True)
    def tinyflow_hook_class(self, conn_type: str, prefer_bundled: bool) -> Any:
        """A provider's or the bundled connection hook class for a type of connection, or None. Bundled plugins only."""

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

    @_hookspec(firstresult=True)
    def tinyflow_encode_result(self, runner: TaskRunner, key: str | None, value: Any) -> str | None:
        """The text to store for an XCom or, with no `key`, another value that a try keeps. Bundled plugins only."""

    @_hookspec(firstresult=True)
    def tinyflow_xcom_backend(self, settings: Settings) -> Callable[[TaskRunner, str, Any], Any] | None:
        """A function that gives what to store for the key and value of an XCom. Bundled plugins only."""

    @_hookspec(firstresult=True)
    def tinyflow_result_store(self, settings: Settings) -> Any:
        """A `ResultStore` for the files of large results, or None to keep them in the state folder."""

    @_hookspec(firstresult=True)
    def tinyflow_database(self, url: str, settings: Settings) -> Database | None:
        """The server that `[database] url` names, to hold the state in place of the file. Bundled plugins only."""

    @_hookspec
    def tinyflow_executors(self) -> Mapping[str, Callable[[ExecutorContext], Executor]] | None:
        """Executors by lower-case name, without the word "executor"."""

    @_hookspec(firstresult=True)
    def tinyflow_executor_config(self, task: BaseOperator) -> Json:
        """What to store as a task's `executor_config`, if it has that or `process_options`. Bundled plugins only."""

    @_hookspec(firstresult=True)
    def tinyflow_why_queued(self, engine: Engine, node: TaskSpec, run: RunRecord, map_index: int) -> str | None:
        """Why a queued task has no worker yet, if its executor knows. It may fire in any process."""

    @_hookspec
    def tinyflow_requests(self) -> Mapping[str, Callable[..., Json]] | None:
        """By name, functions that answer `EngineClient.request`. Each gets a `TaskService` and the JSON arguments.

        They run in the scheduler's transaction, so be quick. A DAG whose import makes a request is imported for each
        try, unless the name starts with `fixed_`, which promises that the answer holds for a whole run.
        """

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

    @_hookspec
    def tinyflow_secrets_in_source(self, text: str, path: str, settings: Settings) -> Iterable[str] | None:
        """The secrets that are written into a DAG's file. They are stored only encrypted. Bundled plugins only."""

    @_hookspec
    def tinyflow_dag_files(self) -> Mapping[str, Callable[[str, bytes], Iterable[DAG]]] | None:
        """Further kinds of DAG file: for each suffix, such as ".yaml", what makes DAGs from a path and its bytes.

        That function runs wherever a Python file would be imported. It can report one bad DAG with `refuse_dag`.
        """

    @_hookspec(firstresult=True)
    def tinyflow_templates(self, dag: DAG | None) -> Any:
        """What renders a DAG's templates: an object like `tinyflow_plugins.runtime.templates.Templates`."""

    @_hookspec
    def tinyflow_before_import(self, settings: Settings) -> None:
        """Prepare a process in which a DAG file is about to be imported."""

    @_hookspec(firstresult=True)
    def tinyflow_admit_dag(self, dag: DAG, settings: Settings) -> bool | None:
        """A file has made this DAG, which may be changed here. False leaves it out, and so does an error."""

    @_hookspec(firstresult=True)
    def tinyflow_task_defaults(self, settings: Settings) -> Mapping[str, Any] | None:
        """Arguments of `BaseOperator`, for tasks that neither give nor inherit them. Bundled plugins only."""

    @_hookspec
    def tinyflow_after_import(self, path: str, settings: Settings) -> None:
        """The DAG file at `path` has been imported in this process, for the sake of its tries."""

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
    def tinyflow_import_libraries(self, names: Sequence[str], settings: Settings) -> PreloadedLibraries | None:
        """Import these for later forks, as far as that is safe. Bundled plugins only."""

    @_hookspec
    def tinyflow_start_interpreter(self) -> None:
        """Prepare an interpreter that tries will run in or be forked from. Bundled plugins only."""

    @_hookspec(firstresult=True)
    def tinyflow_wind_up(self, is_last: bool, patience: float) -> bool | None:
        """Complete what a try has left unfinished in its process, waiting up to `patience` seconds for threads.

        Unless `is_last`, its callbacks are yet to run. Give True if no further user code can run in this process.
        """

    @_hookspec
    def tinyflow_before_execute(self, task: BaseOperator, unrendered: BaseOperator, context: Context) -> None:
        """Fires in the try, once its templates are rendered. What it raises is the task's error."""

    @_hookspec(firstresult=True)
    def tinyflow_cache(self, runner: TaskRunner, execute: Callable[[], Any]) -> CacheReport | None:
        """Fires in the try of a task that has `cache` set. Call `execute`, or else push the XComs that it would.

        `execute` renders the templates, runs the task and gives what that returned. Let what it raises through.
        """

    @_hookspec(firstresult=True)
    def tinyflow_limits(self, task: BaseOperator) -> Callable[[TaskRunner], AbstractContextManager[None]] | None:
        """Check a task's `process_options`, and give what makes them hold for a `with` block around its work.

        It fires only for a task that has some: when its DAG is described, and in each try once that is rendered.
        """

    @_hookspec(firstresult=True)
    def tinyflow_after_error(self, runner: TaskRunner, error: Exception, result: TaskResult) -> TaskResult | None:
        """Another result for a try that has raised and may be retried, such as one with another `retry_delay`."""

    @_hookspec
    def tinyflow_callbacks(self, owner: BaseOperator | DAG, kind: str) -> Iterable[Callable[[Context], Any]] | None:
        """Further callbacks for a task or DAG. `kind` is "success", "failure", "retry" or "skipped".

        For a DAG it may be "timer": one from `Engine.set_timer` is due, and `context["reason"]` is its name.
        """

    @_hookspec(firstresult=True)
    def tinyflow_capture(self, spool: Spool, output: int, show: Callable[[str], None] | None) -> Any:
        """A context manager that sends what a try in the caller's process prints to `output`, and masked to `show`."""

    @_hookspec(firstresult=True)
    def tinyflow_serve_triggers(self, orders: Channel, client: EngineClient) -> Any:
        """Run triggers until `orders` closes, reporting each end with `client.request("fired", ...)`."""

    @_hookspec
    def tinyflow_before_run(self, dag: DAG, conf: Any, is_resumed: bool, known: Iterable[DAG]) -> None:
        """Check a DAG object, or bring it up to today's code, before a caller runs it. `known`: this process's DAGs."""

    @_hookspec(firstresult=True)
    def tinyflow_checksums(self, dag: DAG) -> Mapping[str, int] | None:
        """By task id, a checksum of its code and arguments. A script's run is not resumed past a change in one."""

    @_hookspec
    def tinyflow_dag_extras(self, dag: DAG) -> Mapping[str, Json] | None:
        """By topic, what to store with a DAG, in `DagRecord.extras`, so as to act on it without the DAG's code."""

    @_hookspec
    def tinyflow_run_queued(self, engine: Engine, run: RunRecord, extras: Mapping[str, Json]) -> None:
        """Fires inside the transaction that makes a run, or queues it again, if its DAG has `extras`. Be quick."""

    @_hookspec
    def tinyflow_signal_awaited(self, engine: Engine, run: RunRecord, label: str, signal: Signal) -> None:
        """Fires inside the transaction in which the task with this label begins to wait for a signal. Be quick."""

    @_hookspec
    def tinyflow_run_ended(self, engine: Engine, run: RunRecord) -> None:
        """Fires inside the transaction that ends a run, so that notes set here are committed with it. Be quick."""

    @_hookspec
    def tinyflow_edited(self, engine: Engine, edit: Edit) -> None:
        """Fires inside the transaction of a trigger, clear, mark, pause or other change that was asked for."""

    @_hookspec
    def tinyflow_runs_to_keep(self, engine: Engine, dag_id: str) -> Iterable[int] | None:
        """The `id`s of those runs of a DAG that retention must not delete yet, however old they are."""

    @_hookspec(firstresult=True)
    def tinyflow_read_log(
        self, run: Run, task_id: str, map_index: int, try_number: int, position: int, limit: int
    ) -> LogPage | None:
        """Part of a finished try's log of which the database has nothing, from elsewhere. Bundled plugins only."""

    @_hookspec
    def tinyflow_watcher(self, engine: Engine, run: Run | None, scheduler: Scheduler) -> Watcher | None:
        """Something to tell of progress: of the `run` that the caller waits for, or of a scheduler if that is None."""


class _Plugins(pluggy.PluginManager):
    def __init__(self) -> None:
        super().__init__("tinyflow")
        self.add_hookspecs(PluginHooks)

    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        """Most names in our own modules are their imports, which pluggy would take some milliseconds to examine."""
        is_ours = type(plugin) is types.ModuleType and plugin.__name__.partition(".")[0] in _BUNDLED
        if is_ours and not name.startswith("tinyflow_"):
            return None
        return super().parse_hookimpl_opts(plugin, name)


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
    ("core", "max_xcom_bytes"): "0",
    ("core", "max_conf_bytes"): "1000000",
    ("core", "max_log_bytes"): "100000000",
    ("scheduler", "min_file_process_interval"): "600",
    ("scheduler", "keep_warm_time"): "30",
    ("database", "lease"): "60",
}
# The other names that some options have had in Airflow.
_SYNONYMS = {
    ("core", "max_active_tasks_per_dag"): ("core", "dag_concurrency"),
    ("core", "default_pool_task_slot_count"): ("core", "non_pooled_task_slot_count"),
    ("core", "sensitive_var_conn_names"): ("admin", "sensitive_variable_fields"),
    ("core", "dag_discovery_safe_mode"): ("dag_processor", "dag_discovery_safe_mode"),
    ("scheduler", "min_file_process_interval"): ("dag_processor", "min_file_process_interval"),
}
# These describe an Airflow that may be running beside us, so we never read them from Airflow's configuration.
_NOT_FROM_AIRFLOW = re.compile(
    r"(database|celery|dask|webserver|api) .*|core (executor|sql_alchemy_conn|fernet_key)|logging remote_logging"
)
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "1", "yes", "on"), True),
    **dict.fromkeys(("false", "f", "0", "no", "off"), False),
}


def find_home() -> Path:
    """The home: `TINYFLOW_HOME`, else the nearest trusted folder with `dags/` or `tinyflow.db`, else `~/.tinyflow`."""
    given = os.environ.get("TINYFLOW_HOME")
    if given:
        return Path(given)
    here = Path.cwd()
    for folder in (here, *here.parents):
        if _is_trusted(folder) and (_is_trusted(folder / "tinyflow.db") or _is_trusted(folder / "dags")):
            return folder
    return Path.home() / ".tinyflow"


def _is_trusted(path: Path) -> bool:
    """True if the path exists, belongs to this user and is not writable by everyone."""
    try:
        status = path.stat()
    except OSError:
        return False
    is_world_writable = status.st_mode & 0o002
    return status.st_uid == os.getuid() and not is_world_writable


def _database_path(location: str | os.PathLike[str]) -> Path:
    """The database file that a location names: the location itself, or `tinyflow.db` inside it."""
    path = Path(os.path.abspath(os.path.expanduser(location)))
    if path.is_file():
        return path
    if path.suffix in (".db", ".sqlite", ".sqlite3") and not path.is_dir():
        return path
    return path / "tinyflow.db"


class Settings:
    """Where one engine keeps its files, and how it is configured.

    `location` is a home or a database file. A file with a name of its own stands alone: the folder around it is no
    home, so no code or configuration is taken from there. `state` or `[core] state_folder` moves the database.
    """

    _reads_airflow = True

    def __init__(
        self, location: str | os.PathLike[str] | None = None, state: str | None = None, *, _as_read: Json = None
    ) -> None:
        if _as_read is not None:
            files = {owner: {(section, key): text for section, key, text in rows} for owner, rows in _as_read.items()}
            vars(self)["_files"] = files
        self.database = _database_path(location or find_home())
        self.home = self.database.parent
        self.standalone = self.database.name != "tinyflow.db"
        state_folder = None if self.standalone else self.get("core", "state_folder")
        own_state = str(self.home / os.path.expanduser(state_folder)) if state_folder else None
        state = state or own_state
        # A database that a caller has put elsewhere, such as a scratch one, is a file whatever the home's is.
        self.database_url: str | None = None if self.standalone or state != own_state else self.get("database", "url")
        self.arguments = [str(self.database), state or ""]  # A child process makes the same settings from these.
        if state:
            self.database = Path(state, self.database.name)
        self.key_file = self.database.with_suffix(".key")
        self.results_folder = self.database.with_name(f"{self.database.name}-results")
        run_folder_name = f".{self.database.name}.run" if self.standalone else ".run"
        self.run_folder = self.database.parent / run_folder_name

    @functools.cached_property
    def _files(self) -> dict[str, dict[tuple[str, str], str]]:
        """The options in the home's configuration files, by the file's owner: "tinyflow" or "airflow"."""
        if self.standalone:
            return {}
        files = {}
        for owner in ("tinyflow", "airflow"):
            path = self.home / f"{owner}.cfg"
            if path.is_file():
                files[owner] = _read_config(path, is_airflows=owner == "airflow")
        return files

    def _files_as_read(self) -> Json:
        """For another process, which is not to see the edits that have been made since."""
        return {owner: [[*option, text] for option, text in found.items()] for owner, found in self._files.items()}

    def lookup(self, section: str, key: str) -> tuple[str, str] | None:
        """The value that the user gave an option, and where they gave it. The environment wins over the files."""
        places = _places_of(section, key)
        if not self._reads_airflow:
            places = [place for place in places if place.owner != "airflow"]
        for place in places:
            if place.variable in os.environ:
                return self._expand(os.environ[place.variable], place), place.variable
        for place in places:
            options = self._files.get(place.owner, {})
            if place.option in options:
                return self._expand(options[place.option], place), f"{place.owner}.cfg"
        return None

    def without_airflow(self) -> Settings:
        """These settings less Airflow's, for options that DAG files may read there but that we must not obey."""
        own = Settings(*self.arguments)
        own._reads_airflow = False
        return own

    def _expand(self, text: str, place: _OptionPlace) -> str:
        """Airflow fills in `~` and `$NAME` in its values. Where `$AIRFLOW_HOME` is not set, it is our home."""
        if place.owner != "airflow":
            return text
        text = os.path.expanduser(os.path.expandvars(text))
        return text.replace("${AIRFLOW_HOME}", str(self.home)).replace("$AIRFLOW_HOME", str(self.home))

    def options(self) -> list[tuple[str, str]]:
        """Every option that has a default or that the user gave, as (section, key)."""
        found = set(DEFAULTS)
        for options in self._files.values():
            found.update(options)
        for variable in os.environ:
            if variable.startswith(("TINYFLOW__", "AIRFLOW__")):
                _, _, option = variable.lower().partition("__")
                section, separator, key = option.partition("__")
                if separator:
                    found.add((section, key))
        return sorted(found)

    def _value(self, section: str, key: str, fallback: Any, parse: Callable[[str], Any], expected: str) -> Any:
        """An option's parsed value. One that is missing or blank takes its default, or else `fallback`."""
        text, source = self.lookup(section, key) or ("", "")
        if parse is not str:  # No number or truth value holds a #, so it starts a comment even in airflow.cfg.
            text = text.partition("#")[0]
        text = text.strip()
        if not text:
            text = DEFAULTS.get((section, key), "")
        if not text:
            return fallback
        try:
            return parse(text)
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
        """The `dags_folder` or `plugins_folder`. A relative one is under the home. A standalone database has none."""
        if self.standalone:
            return None
        return Path(self._folder(key))

    def _folder(self, key: str) -> str:
        expanded = os.path.expandvars(os.path.expanduser(self.get("core", key)))
        return os.path.abspath(os.path.join(self.home, expanded))

    @property
    def module_path(self) -> list[str]:
        """The folders of the modules that DAG files import, to be searched after site-packages."""
        if self.standalone:
            return []
        folders = [
            self._folder("dags_folder"),
            self._folder("plugins_folder"),
            os.path.join(self.home, "config"),
            str(self.home),
        ]
        return list(dict.fromkeys(folders))

    @functools.cached_property
    def bundled(self) -> _Plugins:
        """The plugin manager, before `plugins` adds the user's own. The fork server makes it once for all children."""
        return _bundled_plugins()

    @functools.cached_property
    def plugins(self) -> _Plugins:
        """The plugin manager, with the bundled plugins and the user's own."""
        manager = self.bundled
        vars(self)["plugins"] = manager  # Cached early, because a plugin may ask for the others while it loads.
        self.call("tinyflow_register", manager=manager, settings=self)
        return manager

    def gather(self, hook: str, **arguments: Any) -> list[Any]:
        """Call a plugin hook that returns a list, and join the plugins' lists."""
        found: list[Any] = []
        for answer in getattr(self.plugins.hook, hook)(**arguments):
            found.extend(answer)
        return found

    def call(self, hook: str, **arguments: Any) -> list[Any]:
        """Call a plugin hook, and return each answer that is not None."""
        answers: list[Any] = getattr(self.plugins.hook, hook)(**arguments)
        return answers

    def first(self, hook: str, **arguments: Any) -> Any:
        """Call a `firstresult` plugin hook, and return the first answer that is not None."""
        return getattr(self.plugins.hook, hook)(**arguments)

    def merge(self, hook: str, **arguments: Any) -> dict[str, Any]:
        """Call a plugin hook that returns a mapping, and merge the answers. On a clash the first registered wins."""
        merged: dict[str, Any] = {}
        for answer in getattr(self.plugins.hook, hook)(**arguments):
            merged.update(answer)
        return merged

    @functools.cached_property
    def task_defaults(self) -> Mapping[str, Any]:
        return self.bundled.hook.tinyflow_task_defaults(settings=self) or {}

    @functools.cached_property
    def xcom_backend(self) -> Callable[[TaskRunner, str, Any], Any] | None:
        backend: Callable[[TaskRunner, str, Any], Any] | None = self.bundled.hook.tinyflow_xcom_backend(settings=self)
        return backend

    @functools.cached_property
    def dag_readers(self) -> dict[str, Callable[[str, bytes], Iterable[DAG]]]:
        """What reads each further kind of DAG file, by its suffix."""
        return self.merge("tinyflow_dag_files")

    @functools.cached_property
    def codec(self) -> Codec:
        return Codec(self)

    @functools.cached_property
    def context_makers(self) -> Callable[[Dialect, bool], dict[str, Callable[[TaskRunner], Any]]]:
        """A cached function that gives the context keys of a dialect, each with the function that makes its value."""

        @functools.cache
        def makers(dialect: Dialect, dated: bool) -> dict[str, Callable[[TaskRunner], Any]]:
            return self.merge("tinyflow_context", dialect=dialect, dated=dated)

        return makers


class _OptionPlace(NamedTuple):
    """One place where the user may give an option."""

    owner: str  # Whose configuration it is: "tinyflow" or "airflow".
    option: tuple[str, str]  # The section and key in that owner's file.
    variable: str  # The environment variable.


@functools.lru_cache(1024)
def _places_of(section: str, key: str) -> list[_OptionPlace]:
    """The places where an option may be given, in order of precedence."""
    option = (section.lower(), key.lower())
    spellings = [option]
    if option in _SYNONYMS:
        spellings.append(_SYNONYMS[option])
    owners = ["tinyflow"]
    if not _NOT_FROM_AIRFLOW.fullmatch(" ".join(option)):
        owners.append("airflow")
    places = []
    for owner, spelling in itertools.product(owners, spellings):
        variable = "__".join((owner, *spelling)).replace(".", "_").upper()
        places.append(_OptionPlace(owner, spelling, variable))
    return places


def _read_config(path: Path, is_airflows: bool) -> dict[tuple[str, str], str]:
    """The values in a configuration file, by (section, key). Airflow's has `%(key)s`, and no comment after a value."""
    import configparser

    parser = configparser.ConfigParser(strict=False, inline_comment_prefixes=() if is_airflows else ("#",))
    try:
        parser.read_string(path.read_text("utf-8-sig"), str(path))
    except (configparser.Error, UnicodeError, OSError) as error:
        raise TinyflowError(f"Cannot read {path}: {error}. Save it as UTF-8 with [section] and key = value.") from None
    options = {}
    for section in parser.sections():
        for key, value in parser.items(section, raw=True):
            if is_airflows:
                with suppress(configparser.InterpolationError):  # A lone % stays as it is written.
                    value = parser.get(section, key)
            options[section.strip().lower(), key] = value
    return options


@functools.cache
def _shared_settings(home: Path, state_folder: str | None) -> Settings:
    """`state_folder` is only part of the key: a test suite may move the state while it runs."""
    return Settings(home)


def current_settings() -> Settings:
    """The settings of the try or import in progress, or else those of the default home."""
    client = _client.get() or EngineClient.of_process
    if client:
        return client.settings
    return _shared_settings(find_home().absolute(), os.environ.get("TINYFLOW__CORE__STATE_FOLDER"))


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
    """A moment as the pendulum datetime that DAG authors expect, in UTC. None stays None."""
    import pendulum

    if moment is None:
        return None
    seconds = moment.timestamp() if isinstance(moment, datetime) else moment
    return pendulum.from_timestamp(seconds)


def to_zone(zone: str | int | tzinfo) -> tzinfo:
    """A time zone from its name, "system", or an offset in seconds."""
    if isinstance(zone, tzinfo):
        return zone
    if isinstance(zone, int):
        return timezone(timedelta(seconds=zone))
    is_system = zone.lower() == "system"
    name = _system_zone_name() if is_system else zone
    if name.lower() == "utc":
        return UTC
    if name == "/etc/localtime" and not os.path.exists(name):
        return UTC
    import zoneinfo

    try:
        if is_system and name.startswith("/"):  # A copy of a zone's file, as containers have, does not tell its name.
            with open(name, "rb") as file:
                return zoneinfo.ZoneInfo.from_file(file, "system")
        return zoneinfo.ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise AirflowException(f"Unknown time zone {name!r}. Use a name such as 'Europe/Berlin'.") from None


def _system_zone_name() -> str:
    """The name of this machine's time zone, or the path of its file if that gives no name."""
    name = os.environ.get("TZ") or "/etc/localtime"
    return _shorten_zone_path(name.lstrip(":"))


def _shorten_zone_path(name: str) -> str:
    """Turn a path that leads to /usr/share/zoneinfo/Europe/Berlin into "Europe/Berlin". A name stays as it is."""
    if name.startswith("/"):
        with suppress(OSError):
            return _zone_at(name, os.stat(name).st_ino)
    return str(name)


@functools.lru_cache(8)
def _zone_at(path: str, inode: int) -> str:
    """Following the links is slow, so that is done again only when they lead to another file."""
    return os.path.realpath(path).split("zoneinfo/")[-1]


def _zone_name(zone: str | int | tzinfo) -> str | int:
    """The name or offset from which `to_zone` makes this zone again."""
    zone = to_zone(zone)
    for attribute in ("key", "zone", "_filename"):  # Where zoneinfo and pendulum, pytz, and dateutil keep the name.
        name = getattr(zone, attribute, None)
        if name:
            return _shorten_zone_path(name)
    if type(zone).__name__ == "tzlocal":
        return "system"
    offset = zone.utcoffset(datetime.now()) or timedelta()
    seconds = int(offset.total_seconds())
    return "UTC" if seconds == 0 else seconds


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
    """Parse a date as people type it, year first or with the month's name. `fromisoformat` misreads some of these."""
    text = given.strip().upper()
    parts = re.fullmatch(_TYPED_DATE, text, re.VERBOSE | re.ASCII)
    advice = "Write it as 2024-03-05 or 2024-03-05T06:07."
    if not parts:
        if re.match(r"\d\d?[-/.]\d\d?[-/.]\d", text):
            raise AirflowException(f"{given!r} does not say which is the day and which the month. {advice}")
        raise AirflowException(f"{given!r} is not a date. {advice}")
    try:
        clock = _iso_time(parts)
        offset = _iso_offset(parts)
        day = _iso_day(parts)
        return datetime.fromisoformat(f"{day}T{clock}{offset}")
    except ValueError as error:
        raise AirflowException(f"{given!r} is not a date: {error}. {advice}") from None


def _iso_time(parts: re.Match[str]) -> str:
    """The time of day in a match of `_TYPED_DATE`, in ISO format."""
    hour = int(parts["hour"] or 0)
    if parts["half"]:
        hour = datetime.strptime(f"{hour} {parts['half']}", "%I %p").hour
    minute = parts["minute"] or "00"
    second = parts["second"] or "00"
    fraction = parts["fraction"] or "0"
    return f"{hour:02}:{minute}:{second}.{fraction}"


def _iso_offset(parts: re.Match[str]) -> str:
    """The offset from UTC in a match of `_TYPED_DATE`, in ISO format. It is empty if none was typed."""
    offset = parts["offset"]
    if not offset:
        return "Z" if parts.string.endswith(("Z", "UTC", "GMT")) else ""
    if offset.startswith("-") and not parts["minute"]:
        raise ValueError(f"{offset} could be a time or a zone")
    return offset


def _iso_day(parts: re.Match[str]) -> str:
    """The day in a match of `_TYPED_DATE`, in ISO format."""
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
    if not zone:
        zone = to_zone(current_settings().get("core", "default_timezone"))
    return moment.replace(tzinfo=zone)


def _utc(moment: datetime | str) -> datetime:
    return from_timestamp(to_aware(moment).timestamp())


def _duration(value: timedelta | float | None) -> timedelta | None:
    if value is None or isinstance(value, timedelta):
        return value
    if not isinstance(value, int | float):
        raise AirflowException(f"Expected a timedelta or a number of seconds, not {value!r}.")
    return timedelta(seconds=value)


def _delta_to_json(delta: Any) -> Json:
    """A timedelta as seconds, or a relativedelta as a dict of its fields. What is JSON already stays as it is."""
    if isinstance(delta, timedelta):
        return delta.total_seconds()
    if isinstance(delta, int | float | dict):
        return delta
    fields = {}
    for name, value in vars(delta).items():
        if value is not None and not name.startswith("_"):
            fields[name] = value
    if delta.weekday:
        fields["weekday"] = [delta.weekday.weekday, delta.weekday.n]
    return fields


def _delta_from_json(data: Json) -> Any:
    """The timedelta or relativedelta that `_delta_to_json` described."""
    if not isinstance(data, dict):
        return timedelta(seconds=data)
    from dateutil.relativedelta import relativedelta, weekday

    fields = dict(data)
    if "weekday" in fields:
        fields["weekday"] = weekday(*fields["weekday"])
    return relativedelta(**fields)


class DataInterval(NamedTuple):
    """The stretch of time whose data a run handles."""

    start: datetime
    end: datetime

    @classmethod
    def exact(cls, at: datetime) -> DataInterval:
        return cls(at, at)


class TimeRestriction(NamedTuple):
    """The limits that a DAG puts on its schedule: its start date, its end date and whether it catches up."""

    earliest: datetime | None
    latest: datetime | None
    catchup: bool


class DagRunInfo(NamedTuple):
    """One slot of a schedule: when its run may start, and the interval that the run covers."""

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


def _is_past_end(moment: datetime, limits: TimeRestriction) -> bool:
    """True if the schedule ends before this moment."""
    return limits.latest is not None and moment > limits.latest


class Ticks:
    """A series of instants, called ticks, from which a timetable makes its slots."""

    def after(self, moment: datetime) -> datetime:
        """The first tick that is later than `moment`."""
        raise NotImplementedError

    def before(self, moment: datetime) -> datetime:
        """The last tick that is earlier than `moment`."""
        raise NotImplementedError

    def ceiling(self, moment: datetime) -> datetime:
        """The first tick at or after `moment`."""
        return self.after(moment - _MICROSECOND)

    def floor(self, moment: datetime) -> datetime:
        """The last tick at or before `moment`."""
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
        expression = _PRESETS.get(given.strip().lower(), given)
        # croniter reads the range "5-5" as "every", so such a range becomes "5".
        return re.sub(r"(?<![\w-])(\w+)-\1(/\d+)?(?![\w-])", r"\1", expression)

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
        walls = copy.copy(_parsed_cron(expression))
        walls.set_current(start)
        return walls

    def instants(self, expression: str, wall: datetime) -> list[datetime]:
        """The instants at which a wall time fires. Clock changes make some wall times happen twice and others never."""
        readings = [wall.replace(tzinfo=self.zone, fold=fold).astimezone(UTC) for fold in (0, 1)]
        is_hourly = expression.split()[1] == "*"
        if is_hourly:
            return [instant for instant in readings if self._wall(instant) == wall]
        return [max(readings)]

    def _wall(self, moment: datetime) -> datetime:
        """The naive time that a clock in this zone shows at a moment."""
        return moment.astimezone(self.zone).replace(tzinfo=None)

    def _shift(self, moment: datetime) -> timedelta:
        """How far the clocks change near a moment, which is how far wall order can differ from real order."""
        margin = timedelta(hours=3)
        on_the_clock = self._wall(moment + margin) - self._wall(moment - margin)
        return abs(on_the_clock - 2 * margin)

    def _next_tick(self, expression: str, moment: datetime) -> datetime:
        """The first tick of one expression after a moment.

        Near a clock change, a later wall time can be an earlier instant. So the search starts early by the size of the
        change, and goes on for as long past the best tick so far.
        """
        margin = self._shift(moment) + timedelta(seconds=1)
        walls = self.walls(expression, self._wall(moment).replace(microsecond=0) - margin)
        best = None
        while True:
            wall = walls.get_next(datetime)
            for instant in self.instants(expression, wall):
                if instant > moment and (best is None or instant < best):
                    best = instant
            if best is not None and wall - self._wall(best) >= self._shift(best):
                return best

    def _previous_tick(self, expression: str, moment: datetime) -> datetime:
        """The last tick of one expression before a moment. It mirrors `_next_tick`."""
        margin = self._shift(moment) + timedelta(seconds=1)
        walls = self.walls(expression, self._wall(moment).replace(microsecond=0) + margin)
        best = None
        while True:
            wall = walls.get_prev(datetime)
            for instant in self.instants(expression, wall):
                if instant < moment and (best is None or instant > best):
                    best = instant
            if best is not None and self._wall(best) - wall >= self._shift(best):
                return best

    def after(self, moment: datetime) -> datetime:
        return _tick_after(self, _whole_seconds(moment))

    def before(self, moment: datetime) -> datetime:
        second = _whole_seconds(moment)
        if moment.microsecond:
            second += 1  # A tick at the start of this second is before the moment too.
        return _tick_before(self, second)


@functools.lru_cache(64)
def _parsed_cron(expression: str) -> Any:
    from croniter import croniter

    return croniter(expression)


def _whole_seconds(moment: datetime) -> int:
    """A moment's timestamp, rounded down to a second."""
    return round(moment.timestamp() - moment.microsecond / 1e6)


# Ticks fall on whole seconds, so the many DAGs that share a schedule ask the same few questions. Hence the caches.
@functools.lru_cache(1024)
def _tick_after(cron: Cron, second: int) -> datetime:
    moment = from_timestamp(second)
    return min(cron._next_tick(expression, moment) for expression in cron.expressions)


@functools.lru_cache(1024)
def _tick_before(cron: Cron, second: int) -> datetime:
    moment = from_timestamp(second)
    return max(cron._previous_tick(expression, moment) for expression in cron.expressions)


class _Every(Ticks):
    """Ticks that are a timedelta or relativedelta apart. The series can start anywhere, so any moment is a tick."""

    def __init__(self, delta: Any) -> None:
        self.delta = _delta_from_json(_delta_to_json(delta))
        sample = datetime(2000, 1, 31, tzinfo=UTC)  # A relativedelta has a length only once it is added to a date.
        if self.after(sample) <= sample:
            raise AirflowException(f"A schedule must be a positive length of time, not {delta!r}.")

    def after(self, moment: datetime) -> datetime:
        return moment + self.delta  # type: ignore[no-any-return]

    def before(self, moment: datetime) -> datetime:
        return moment - self.delta  # type: ignore[no-any-return]

    def ceiling(self, moment: datetime) -> datetime:
        return moment

    def floor(self, moment: datetime) -> datetime:
        return moment

    def latest(self, now: datetime, anchor: datetime | None) -> datetime:
        if anchor is None:
            return now
        if isinstance(self.delta, timedelta):
            return now - (now - anchor) % self.delta
        tick = anchor
        while self.after(tick) <= now:  # Months differ in length, so there is nothing to divide by.
            tick = self.after(tick)
        return tick


class Timetable:
    """A schedule, here with no slots. A custom one overrides `next_dagrun_info` and `infer_manual_data_interval`.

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
        """Airflow's form of `plan`: it reads the clock itself, and answers in pendulum datetimes."""
        last = None
        if last_automated_data_interval:
            last = DataInterval(*map(_utc, last_automated_data_interval))
        earliest = _utc(restriction.earliest) if restriction.earliest else None
        latest = _utc(restriction.latest) if restriction.latest else None
        slot = self.plan(last, TimeRestriction(earliest, latest, restriction.catchup), datetime.now(UTC))
        if slot is None:
            return None
        start, end = slot.data_interval
        return DagRunInfo(to_pendulum(slot.run_after), DataInterval(to_pendulum(start), to_pendulum(end)))

    def infer_manual_data_interval(self, *, run_after: datetime) -> DataInterval:
        """The interval that a run covers if it is triggered by hand at `run_after`."""
        return DataInterval.exact(run_after)

    def validate(self) -> None:
        """Raise if this cannot be a schedule."""


class OnceTimetable(Timetable, built_in=True):
    """A schedule with one slot: at the start date, or else now."""

    summary = "@once"

    def plan(self, last: DataInterval | None, limits: TimeRestriction, now: datetime) -> DagRunInfo | None:
        at = limits.earliest or now
        if last or _is_past_end(at, limits):
            return None
        return DagRunInfo.exact(at)


class ContinuousTimetable(Timetable, built_in=True):
    """A schedule whose next slot is always due, and covers the time since the last one."""

    summary = "@continuous"

    def plan(self, last: DataInterval | None, limits: TimeRestriction, now: datetime) -> DagRunInfo | None:
        if last:
            start = last.end
        elif limits.earliest:
            start = limits.earliest
        else:
            start = now - _MICROSECOND
        end = max(now, start + _MICROSECOND)
        if _is_past_end(end, limits):
            return None
        return DagRunInfo.interval(start, end)


class TickTimetable(Timetable):
    """A schedule made of `ticks`."""

    ticks: Ticks

    def validate(self) -> None:
        if isinstance(self.ticks, Cron):
            self.ticks.check()


class _DataIntervalTimetable(TickTimetable):
    """A schedule in which each run covers the time between two ticks, and starts at the second."""

    def plan(self, last: DataInterval | None, limits: TimeRestriction, now: datetime) -> DagRunInfo | None:
        lower_bounds = []
        if limits.earliest:
            lower_bounds.append(self.ticks.ceiling(limits.earliest))
        if last:
            lower_bounds.append(self._start_after(last))
        if not limits.catchup:
            anchor = max(lower_bounds, default=None)
            lower_bounds.append(self._last_whole_interval(now, anchor))
        start = max(lower_bounds, default=None)
        if start is None or _is_past_end(start, limits):
            return None
        return DagRunInfo.interval(start, self.ticks.after(start))

    def _start_after(self, last: DataInterval) -> datetime:
        """The start of the interval that follows `last`, which may be off the ticks if the schedule has changed."""
        aligned = self.ticks.floor(last.end)
        if aligned > last.start:
            return aligned
        return self.ticks.after(aligned)

    def _last_whole_interval(self, now: datetime, anchor: datetime | None) -> datetime:
        """The start of the latest interval that has ended."""
        return self.ticks.before(self.ticks.latest(now, anchor))

    def infer_manual_data_interval(self, *, run_after: datetime) -> DataInterval:
        end = self.ticks.floor(_utc(run_after))
        return DataInterval(self.ticks.before(end), end)


class CronDataIntervalTimetable(_DataIntervalTimetable, built_in=True):
    """Intervals between the ticks of a cron expression."""

    def __init__(self, cron: str, timezone: str | int | tzinfo) -> None:
        zone = _zone_name(timezone)
        self.summary = cron
        self.arguments = {"cron": cron, "timezone": zone}
        self.ticks = Cron([cron], zone)


class DeltaDataIntervalTimetable(_DataIntervalTimetable, built_in=True):
    """Intervals that are a timedelta or relativedelta long."""

    ticks: _Every

    def __init__(self, delta: Any) -> None:
        self.ticks = _Every(delta)
        self.summary = str(self.ticks.delta)
        self.arguments = {"delta": _delta_to_json(delta)}

    def _last_whole_interval(self, now: datetime, anchor: datetime | None) -> datetime:
        if isinstance(self.ticks.delta, timedelta):
            anchor = from_timestamp(0)  # Airflow lines fixed lengths up with the epoch when it skips ahead.
        return super()._last_whole_interval(now, anchor)


class TriggerTimetable(TickTimetable):
    """A schedule in which each run starts at a tick, and covers the `interval` before it."""

    def __init__(self, ticks: Ticks, interval: Any, run_immediately: bool | timedelta | float = True) -> None:
        self.ticks = ticks
        self._interval = _delta_from_json(_delta_to_json(interval))
        self._run_immediately = _delta_to_json(run_immediately)
        self.arguments = {"interval": _delta_to_json(interval), "run_immediately": self._run_immediately}

    def plan(self, last: DataInterval | None, limits: TimeRestriction, now: datetime) -> DagRunInfo | None:
        lower_bounds = []
        if last:
            lower_bounds.append(self.ticks.after(last.end))
        if limits.earliest:
            lower_bounds.append(self.ticks.ceiling(limits.earliest))
        if not lower_bounds:
            lower_bounds.append(self._first_tick(now))
        if not limits.catchup:
            anchor = last.end if last else None
            lower_bounds.append(self.ticks.latest(now, anchor))
        at = max(lower_bounds)
        if _is_past_end(at, limits):
            return None
        return DagRunInfo.interval(at - self._interval, at)

    def _first_tick(self, now: datetime) -> datetime:
        """The first tick of a DAG with no start date: the one just past if that is recent enough, or else the next."""
        past = self.ticks.floor(now)
        coming = self.ticks.after(past)
        if self._run_immediately is True:
            return past
        if self._run_immediately is False:
            grace = max((coming - past) / 10, timedelta(minutes=5))
        else:
            grace = timedelta(seconds=self._run_immediately)
        return past if now - past <= grace else coming

    def infer_manual_data_interval(self, *, run_after: datetime) -> DataInterval:
        return DataInterval(run_after - self._interval, run_after)


class MultipleCronTriggerTimetable(TriggerTimetable, built_in=True):
    """A run at each tick of any of several cron expressions."""

    def __init__(
        self, *crons: str, timezone: str | int | tzinfo, interval: Any = 0, run_immediately: bool | timedelta = False
    ) -> None:
        if not crons:
            raise AirflowException(f"{type(self).__name__} needs at least one cron expression.")
        zone = _zone_name(timezone)
        super().__init__(Cron(crons, zone), interval, run_immediately)
        self.summary = ", ".join(crons)
        self.arguments = {**self.arguments, "*": crons, "timezone": zone}  # "*" holds the positional arguments.


class CronTriggerTimetable(MultipleCronTriggerTimetable, built_in=True):
    """A run at each tick of a cron expression."""

    def __init__(
        self, cron: str, *, timezone: str | int | tzinfo, interval: Any = 0, run_immediately: bool | timedelta = False
    ) -> None:
        super().__init__(cron, timezone=timezone, interval=interval, run_immediately=run_immediately)


class DeltaTriggerTimetable(TriggerTimetable, built_in=True):
    """Runs that are a timedelta or relativedelta apart."""

    def __init__(self, delta: Any, *, interval: Any = 0) -> None:
        ticks = _Every(delta)
        super().__init__(ticks, interval)
        self.summary = str(ticks.delta)
        self.arguments = {"delta": _delta_to_json(delta), "interval": _delta_to_json(interval)}


class EventsTimetable(Timetable, built_in=True):
    """A run at each of the given dates."""

    def __init__(
        self,
        event_dates: Iterable[datetime | str],
        restrict_to_events: bool = False,
        presorted: bool = False,
        description: str | None = None,
    ) -> None:
        self.event_dates = sorted(map(_utc, event_dates))
        self.restrict_to_events = restrict_to_events
        self.description = description or f"{len(self.event_dates)} events"
        self.summary = self.description
        self.arguments = {"event_dates": list(map(str, self.event_dates)), "restrict_to_events": restrict_to_events}

    def plan(self, last: DataInterval | None, limits: TimeRestriction, now: datetime) -> DagRunInfo | None:
        lower_bounds = []
        if limits.earliest:
            lower_bounds.append(limits.earliest)
        if last:
            lower_bounds.append(last.end + _MICROSECOND)
        if not limits.catchup:
            lower_bounds.append(now)
        earliest = max(lower_bounds, default=None)
        upcoming = (event for event in self.event_dates if earliest is None or event >= earliest)
        at = next(upcoming, None)
        if at is None or _is_past_end(at, limits):
            return None
        return DagRunInfo.exact(at)

    def infer_manual_data_interval(self, *, run_after: datetime) -> DataInterval:
        if not self.restrict_to_events or not self.event_dates:
            return DataInterval.exact(run_after)
        past_events = [event for event in self.event_dates if event <= run_after]
        return DataInterval.exact(max(past_events, default=self.event_dates[0]))


# ══ The DAG model ═════════════════════════════════════════════════════════════════════════════════════════════════════
# What authors write: DAGs, operators, groups, and the values that flow between tasks.


STATE_KEY = "task_state_store"  # The one XCom of a task that its next try still has.


class _NotSet:
    """The type of `NOTSET`, which stands for an omitted argument where None is a valid value."""

    def __repr__(self) -> str:
        return "NOTSET"

    def __reduce__(self) -> str:
        return "NOTSET"


NOTSET: Any = _NotSet()
RETURN_KEY = "return_value"
MAX_TASKS = 200_000  # The most tasks that one DAG may have.
MAX_NESTING = 100  # How deep groups, and the values in a conf, may be nested.


class Dialect(NamedTuple):
    """The defaults and rules of one kind of DAG file: tinyflow's own, Airflow 2's or Airflow 3's."""

    name: str
    data_intervals: bool  # A cron or timedelta run starts at the end of its interval, not at a tick.
    catchup: bool
    schedule: timedelta | None  # The schedule of a DAG that gives none.
    paused: bool  # A new DAG starts paused.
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
        name = str(value).upper()
        if name not in cls.__members__:
            raise AirflowException(f"Unknown trigger_rule {value!r}. Use one of: {', '.join(cls)}.")
        return cls[name]


class StoredParam(TypedDict):
    """A param as JSON."""

    default: NotRequired[Json]
    description: str | None
    schema: dict[str, Json]
    masked: NotRequired[bool]  # What is stored differs from the real param, which held a secret, Infinity or NaN.


class Param:
    """A parameter of a DAG or task. Its keywords are a JSON Schema."""

    def __init__(self, default: Any = NOTSET, description: str | None = None, **schema: Any) -> None:
        self.value = default
        self.description = description
        self.schema = schema.get("schema", schema)

    def resolve(self, value: Any = NOTSET, name: str = "") -> Any:
        """Return `value`, or else the default, once the schema has accepted it."""
        if value is NOTSET:
            value = self.value
        if value is NOTSET:
            raise ParamValidationError(f"Param {name!r} has no value. Give it a default, or pass it in the run's conf.")
        if self.schema:
            import jsonschema

            try:
                jsonschema.validate(value, self.schema, format_checker=jsonschema.FormatChecker())
            except (jsonschema.ValidationError, jsonschema.SchemaError) as error:
                raise ParamValidationError(f"Invalid value for param {name!r}: {error.message}") from None
        return value

    def dump(self) -> StoredParam:
        if self.value is NOTSET:
            return {"description": self.description, "schema": self.schema}
        return {"default": self.value, "description": self.description, "schema": self.schema}


class ParamsDict(MutableMapping[str, Any]):
    """Params by name. Reading one gives its default."""

    def __init__(self, params: Mapping[str, Any] | None = None) -> None:
        self.params: dict[str, Param] = {}
        if params is None:
            return
        if isinstance(params, ParamsDict):
            self.update(params.params)  # Its own items are bare defaults, without their schemas.
        elif params:
            self.update(params)

    def __getitem__(self, name: str) -> Any:
        value = self.params[name].value
        return None if value is NOTSET else value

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
        """Check a run's conf against the params, and return the values for that run."""
        conf = conf or {}
        values = {}
        for name, param in self.params.items():
            values[name] = param.resolve(conf.get(name, NOTSET), name)
        return copy.deepcopy({**values, **conf})


class Lazy:
    """A value that is known only once its task runs. Rendering a template field resolves it."""

    def resolve(self, context: Context) -> Any:
        raise NotImplementedError

    def references(self) -> Iterable[XComArg]:
        """The results of other tasks that this value is made of."""
        return ()


if TYPE_CHECKING:
    _AnyValue = Any  # A type checker then accepts a param or a result in place of the value that it stands for.
else:
    _AnyValue = object


class DagParam(Lazy, _AnyValue):  # type: ignore[misc]
    """The value that a param has in the run."""

    def __init__(self, name: str) -> None:
        self.name = name

    def resolve(self, context: Context) -> Any:
        return context["params"][self.name]


# An asset as JSON: its "uri", its "name" or both, or else an "alias".
StoredAsset: TypeAlias = dict[str, str]
# A condition on assets as JSON: one asset, {"all": conditions} or {"any": conditions}.
StoredCondition: TypeAlias = StoredAsset | dict[str, list["StoredCondition"]]


class AssetCondition:
    """Assets joined with `&` and `|`: a schedule that is met by updates."""

    def __init__(self, *parts: AssetCondition | Any) -> None:
        self.parts = [getattr(part, "condition", part) for part in parts]
        for part in self.parts:
            if not isinstance(part, AssetCondition):
                raise AirflowException(f"A schedule given as a list or with & and | takes assets, not {part!r}.")

    def __and__(self, other: AssetCondition) -> AssetCondition:
        return AssetAll(self, other)

    def __or__(self, other: AssetCondition) -> AssetCondition:
        return AssetAny(self, other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.parts))})"

    def describe(self) -> StoredCondition:
        word = "any" if isinstance(self, AssetAny) else "all"
        parts: list[StoredCondition] = [part.describe() for part in self.parts]
        return {word: parts}


class AssetAll(AssetCondition):
    """A condition that is met when all of its parts are."""


class AssetAny(AssetCondition):
    """A condition that is met when any of its parts is."""


def _without_password(uri: str) -> str:
    """A uri with its password masked. An asset's uri is stored and shown, and the password does not identify it."""
    if "@" not in uri:
        return uri
    return re.sub(r"(://[^\s/:@]*):[^\s/]+@", r"\1:***@", uri)


def _without_secrets(uri: str) -> str:
    """A uri with the secrets that this process knows of masked."""
    client = current_client()
    return Redactor(client.settings, {*client.secrets, *client.read_outside}).identifier(uri)


class AssetRef(AssetCondition):
    """An asset known by one `field`: its uri, its name or an alias."""

    def __init__(self, field: str, value: str) -> None:
        if not isinstance(value, str) or not value.strip():
            raise AirflowException(f"An asset needs a name or a uri, not {value!r}.")
        self.key = (field, _without_password(value))

    def describe(self) -> StoredAsset:
        field, value = self.key
        return {field: _without_secrets(value)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AssetRef) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.key[1]!r})"


class Asset(AssetRef):
    """Data that tasks update and that DAGs can be scheduled on. Its uri identifies it."""

    def __init__(
        self,
        name: str = "",
        uri: str = "",
        *,
        group: str = "asset",
        extra: Json = None,
        watchers: Iterable[Any] = (),
        access_control: Any = None,
    ) -> None:
        self.watchers = list(watchers)
        self.name = name or uri
        self.uri = uri or name
        self.group = group
        self.extra = dict(extra or {})
        identifier = self.uri
        if isinstance(identifier, str):  # The base class refuses anything else, with a helpful message.
            identifier = identifier.rstrip("/")
        super().__init__("uri", identifier)

    @staticmethod
    def ref(*, name: str = "", uri: str = "") -> AssetRef:
        if name:
            return AssetRef("name", name)
        return AssetRef("uri", uri.rstrip("/"))

    def describe(self) -> StoredAsset:
        _, uri = self.key
        return {"uri": _without_secrets(uri), "name": _without_secrets(_without_password(self.name))}

    def __fspath__(self) -> str:
        return self.uri


class AssetAlias(AssetRef):
    """A name that stands for whichever assets a task adds to it while it runs."""

    def __init__(self, name: str, *, group: str = "asset") -> None:
        super().__init__("alias", name)
        self.name = name
        self.group = group


class AssetOrTimeSchedule(Timetable):
    """A schedule that runs at the timetable's slots, and also whenever the assets are updated."""

    def __init__(self, *, timetable: Timetable, assets: Any = None, datasets: Any = None) -> None:
        self.timetable = timetable
        self.assets = AssetAll(*_as_list(assets or datasets))


class AssetAndTimeSchedule(AssetOrTimeSchedule):
    """A schedule in which each of the timetable's slots waits until the assets have been updated."""


def _as_list(value: Any) -> list[Any]:
    """A list from an argument that may be None, one value or a collection of values."""
    if value is None:
        return []
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    return [value]


_ID = re.compile(r"[\w.-]{1,250}")


def _check_id(kind: str, value: str) -> str:
    if not isinstance(value, str) or not _ID.fullmatch(value):
        raise AirflowException(f"Bad {kind} {value!r}. Use up to 250 letters, digits, dashes, dots and underscores.")
    return value


# The groups whose `with` blocks are open, innermost last.
_open_groups: ContextVar[tuple[TaskGroup, ...]] = ContextVar("open_groups", default=())
# The mapped task for which the operator of one instance is being built.
_unmapping: ContextVar[BaseOperator | None] = ContextVar("unmapping", default=None)


def current_group(dag: DAG | None = None) -> TaskGroup | None:
    """The group that a new task of `dag`, or of the DAG whose `with` block is open, belongs to."""
    open_groups = _open_groups.get()
    innermost = open_groups[-1] if open_groups else None
    if dag and (innermost is None or innermost.dag is not dag):
        return dag.task_group
    return innermost


class Linkable:
    """Something that `>>` can join: edges arrive at its roots and leave from its leaves."""

    @property
    def roots(self) -> Sequence[BaseOperator]:
        raise NotImplementedError

    @property
    def leaves(self) -> Sequence[BaseOperator]:
        return self.roots

    def set_downstream(self, task_or_task_list: Any = (), *others: Any, edge_modifier: Label | None = None) -> None:
        for other in _linkables([task_or_task_list, *others]):
            _join(self, other, edge_modifier)

    def set_upstream(self, task_or_task_list: Any = (), *others: Any, edge_modifier: Label | None = None) -> None:
        for other in _linkables([task_or_task_list, *others]):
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


def _is_collection(value: Any) -> bool:
    if type(value) is list:  # The usual case, and much quicker to test for than the rest.
        return True
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _linkables(values: Iterable[Any]) -> Iterator[Linkable]:
    """Flatten nested collections of tasks, groups and labels."""
    for value in values:
        if isinstance(value, Linkable):
            yield value
        elif _is_collection(value):
            yield from _linkables(value)
        else:
            hint = " Call a @task function to make its task." if callable(value) else ""
            raise AirflowException(f"Only tasks, groups and lists of them can be joined, not {value!r}.{hint}")


class Label(Linkable):
    """A name for the edges between its two sides: `check >> Label("clean") >> save`."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.before: list[Linkable] = []
        self.after: list[Linkable] = []


def _join(up: Linkable, down: Linkable, label: Label | None = None) -> None:
    """Add an edge from each leaf of `up` to each root of `down`. A label remembers one side until it has the other."""
    if isinstance(down, Label):
        down.before.append(up)
        for after in down.after:
            _join(up, after, down)
    elif isinstance(up, Label):
        up.after.append(down)
        for before in up.before:
            _join(before, down, up)
    else:
        leaves = up.leaves
        roots = down.roots
        if not roots and isinstance(down, TaskGroup):
            down.bridged += leaves
        for first, second in itertools.product(leaves, roots):
            dag = first.dag or second.dag
            if dag is None:
                raise AirflowException(f"{first} and {second} are in no DAG. Make them inside `with DAG(...):`.")
            # The setter adds a task that is in no DAG yet, and refuses one that is in another.
            first.dag = dag
            second.dag = dag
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
            task.is_teardown = True
            task.trigger_rule = TriggerRule.ALL_DONE_SETUP_SUCCESS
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
        tasks = self.roots[0].get_dag().tasks
        made_inside = tasks[self._tasks_before :]
        self.add_task(made_inside)

    def add_task(self, tasks: Any) -> None:
        """Put tasks between these setups and teardowns."""
        inside = {}
        for linkable in _linkables([tasks]):
            for task in linkable.roots:
                inside[task.task_id] = task
        # A setup brings along the teardowns that it is joined to, and a teardown its setups.
        around = list(self.roots)
        for task in self.roots:
            around += task.upstream_list + task.downstream_list
        around = [task for task in around if task.task_id not in inside]
        setups = [task for task in around if task.is_setup]
        teardowns = [task for task in around if task.is_teardown]
        for task in inside.values():
            if task.upstream_task_ids.isdisjoint(inside):
                task.set_upstream(setups)
            if task.downstream_task_ids.isdisjoint(inside):
                task.set_downstream(teardowns)


# The length of a mapping, as a formula that the scheduler can work out without user code. It is one of:
#     a number
#     ["xcom", task_id, key]    the length of that XCom
#     [function, *sizes]        the "min", "max", "sum" or "product" of further sizes
MappingSize: TypeAlias = int | list["str | MappingSize"]


class Result(_Tasks, Lazy, _AnyValue):  # type: ignore[misc]
    """What tasks return, or a sequence made from that. A task can be expanded over it."""

    @property
    def roots(self) -> Sequence[BaseOperator]:
        return [reference.operator for reference in self.references()]

    def size(self) -> MappingSize:
        """The formula for this sequence's length."""
        raise NotImplementedError

    def element(self, context: Context, index: int) -> Any:
        raise NotImplementedError

    def length(self, context: Context) -> int:
        def length_of(task_id: str, key: str) -> int | None:
            length: int | None = context["ti"].xcom_element(task_id, key, None)[0]
            return length

        return _measure(self.size(), length_of) or 0

    def resolve(self, context: Context) -> Any:
        return [self.element(context, index) for index in range(self.length(context))]

    def map(self, function: Callable[[Any], Any]) -> Result:
        """The sequence of what `function` returns for each element."""
        if not callable(function) or hasattr(function, "expand"):
            raise AirflowException("map() takes a plain function. To run a task for each element, use expand().")

        def element(context: Context, index: int) -> Any:
            return function(self.element(context, index))

        return _Derived([self], self.size(), element)

    def zip(self, *others: Result, fillvalue: Any = NOTSET) -> Result:
        """The sequence of tuples across these results: as long as the shortest, or with `fillvalue` the longest."""
        parts = [self, *others]

        def element(context: Context, index: int) -> tuple[Any, ...]:
            values = []
            for part in parts:
                if index < part.length(context):
                    values.append(part.element(context, index))
                else:
                    values.append(fillvalue)
            return tuple(values)

        function = "min" if fillvalue is NOTSET else "max"
        sizes = [part.size() for part in parts]
        return _Derived(parts, [function, *sizes], element)

    def concat(self, *others: Result) -> Result:
        """The sequence of these results' elements, one result after the other."""
        parts = [self, *others]

        def element(context: Context, index: int) -> Any:
            for part in parts:
                length = part.length(context)
                if index < length:
                    return part.element(context, index)
                index -= length
            raise IndexError(index)

        sizes = [part.size() for part in parts]
        return _Derived(parts, ["sum", *sizes], element)

    def __iter__(self) -> Iterator[Any]:
        raise TypeError(
            f"{self!r} has no value until the DAG runs, so it cannot be looped over. Use expand(). To unpack a tuple "
            "in a tinyflow.DAG, annotate the task's function with its length, as in `-> tuple[int, str]`."
        )


class _Derived(Result):
    """A sequence that `map`, `zip` or `concat` has made from other results."""

    def __init__(self, parts: list[Result], size: MappingSize, element: Callable[[Context, int], Any]) -> None:
        self._parts = parts
        self._size = size
        self._element = element

    def references(self) -> Iterable[XComArg]:
        return [reference for part in self._parts for reference in part.references()]

    def size(self) -> MappingSize:
        return self._size

    def element(self, context: Context, index: int) -> Any:
        return self._element(context, index)


class XComArg(Result):
    """What a task returns, or pushes under `key`. Passing it to another task adds the edge between them."""

    def __init__(self, operator: BaseOperator, key: str = RETURN_KEY) -> None:
        self.operator = operator
        self.key = key

    def __getitem__(self, key: str | int) -> Any:
        if isinstance(key, str) and not self._is_ours:
            return XComArg(self.operator, key)
        if not (isinstance(key, int | str) and self._is_ours):
            raise AirflowException(f"A task's result is looked up by XCom key, not by {key!r}. Index it in a task.")
        if isinstance(key, int) or self.key != RETURN_KEY:
            return _Item(self, key)
        if key != RETURN_KEY:
            self.operator.used_items |= {key}
        return XComArg(self.operator, key)

    @property
    def _is_ours(self) -> bool:
        return self.operator.dag is not None and self.operator.dag.dialect.name == "tinyflow"

    def __iter__(self) -> Iterator[Any]:
        """The items of the tuple that its function is annotated to return, for `a, b = split(frame)`."""
        is_whole = self._is_ours and self.key == RETURN_KEY and not self.operator.expansion
        length = _bundled("unpacking").tuple_length(self.operator) if is_whole else None
        if length is None:
            return super().__iter__()
        return iter([self[index] for index in range(length)])

    def __repr__(self) -> str:
        return f"XComArg({self.operator!r}, {self.key!r})"

    def __str__(self) -> str:
        return f"{{{{ task_instance.xcom_pull(task_ids={self.operator.task_id!r}, key={self.key!r}) }}}}"

    def references(self) -> Iterable[XComArg]:
        return (self,)

    def size(self) -> MappingSize:
        return ["xcom", self.operator.task_id, self.key]

    def element(self, context: Context, index: int) -> Any:
        return context["ti"].xcom_element(self.operator.task_id, self.key, index)[1]

    def resolve(self, context: Context) -> Any:
        runner = getattr(context, "runner", None)
        if runner:
            text = runner.inputs.get((self.operator.task_id, self.key))
            if text:  # It was sent along with the task, which saves a request.
                return runner.client.settings.codec.loads(text)
        return context["ti"].result_of(self.operator, self.key)


def item_key(index: int) -> str:
    """The key of the XCom that holds one item of a task's result."""
    return f"{RETURN_KEY}[{index}]"


class _Item(Result):
    """One item of a result, as in `result[0]`. Where it can, the task that makes it stores it as an XCom of its own."""

    def __init__(self, whole: XComArg | _Item, index: int | str) -> None:
        self.whole = whole
        self.index = index
        self._own: XComArg | None = None
        if isinstance(whole, XComArg) and whole.key == RETURN_KEY and isinstance(index, int):
            task = whole.operator
            if not (task.expansion or task.mapped_group):
                task.used_items |= {index}
                self._own = XComArg(task, item_key(index))

    def __getitem__(self, index: int | str) -> _Item:
        return _Item(self, index)

    def __repr__(self) -> str:
        return f"{self.whole!r}[{self.index!r}]"

    def __str__(self) -> str:
        return f"{str(self.whole).removesuffix(' }}')}[{self.index!r}] }}}}"

    def references(self) -> Iterable[XComArg]:
        return (self._own or self.whole).references()

    def _sequence(self) -> XComArg:
        if not self._own:
            raise AirflowException(f"Cannot expand over {self!r}. Have a task return it, and expand over that.")
        return self._own

    def size(self) -> MappingSize:
        return self._sequence().size()

    def element(self, context: Context, index: int) -> Any:
        return self._sequence().element(context, index)

    def resolve(self, context: Context) -> Any:
        runner = getattr(context, "runner", None)
        if self._own and runner and (self._own.operator.task_id, self._own.key) in runner.inputs:
            return self._own.resolve(context)
        return self.whole.resolve(context)[self.index]  # As when its task ran before an edit asked for this item.


def _has_elements(value: Any) -> bool:
    """Whether a task can be expanded over it. A data frame is left out: that could mean its rows or its columns."""
    if isinstance(value, Sequence | Mapping):
        return not isinstance(value, str | bytes | bytearray)
    return hasattr(value, "__array__") and bool(getattr(value, "shape", ())) and not hasattr(value, "columns")


def _element_at(value: Any, position: int) -> Any:
    """One element of what a task is expanded over. Those of a dict are its items."""
    if isinstance(value, Mapping):
        return list(value.items())[position]
    if isinstance(value, set | frozenset):
        raise AirflowException("Cannot expand over this set, whose order differs between processes. Return a list.")
    return getattr(value, "iloc", value)[position]


_SIZE_FUNCTIONS: dict[str, Callable[[list[int]], int]] = {"min": min, "max": max, "sum": sum, "product": math.prod}


def _measure(size: MappingSize, length_of: Callable[[str, str], int | None]) -> int | None:
    """Work out a mapping's length from the lengths of XComs. It is None if one of those is missing."""
    if isinstance(size, int):
        return size
    function, *operands = cast("list[Any]", size)
    if function == "xcom":
        task_id, key = operands
        return length_of(task_id, key)
    lengths: list[Any] = [_measure(operand, length_of) for operand in operands]
    if None in lengths:
        return None
    return _SIZE_FUNCTIONS[function](lengths)


_PLAIN = frozenset((str, int, float, bool, type(None)))
_CONTAINERS = (dict, list, tuple, set)


def _references(values: Iterable[Any]) -> list[XComArg]:
    """The results anywhere inside these values of template fields."""
    found: list[XComArg] = []
    seen = set()
    pending = list(values)
    for value in pending:  # The list grows as the loop finds nested values.
        if type(value) in _PLAIN or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Lazy):
            found += value.references()
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, _CONTAINERS):
            pending += value
        elif hasattr(type(value), "template_fields"):
            pending += [getattr(value, name, None) for name in _template_fields(value)]
    return found


def _template_fields(owner: Any) -> Sequence[str]:
    names: Sequence[str] = owner.template_fields
    if isinstance(names, str):  # ("sql") is a common typo for ("sql",).
        return [names]
    return names


class Expansion(Lazy):
    """The arguments of `expand` (every combination of `named`) or of `expand_kwargs` (each of `rows`)."""

    def __init__(self, named: Mapping[str, Any] | None = None, rows: Any = NOTSET, fixed: Collection[str] = ()) -> None:
        self.named = dict(named or {})
        self.rows = rows
        self.fixed = set(fixed)  # The arguments that no row may replace.
        self.sources = list(self.named.values()) if rows is NOTSET else [rows]
        if not self.sources:
            raise TypeError("expand() needs at least one argument to expand over.")
        for source in self.sources:
            if not (isinstance(source, Result) or _has_elements(source)):
                advice = "Give a list, a dict, an array or a task's result."
                raise AirflowException(f"Cannot expand over {source!r:.200}. {advice}")

    def references(self) -> Iterable[XComArg]:
        return _references(self.sources)

    def size(self) -> MappingSize:
        sizes = [source.size() if isinstance(source, Result) else len(source) for source in self.sources]
        return ["product", *sizes]

    def pick(self, context: Context, computed: set[int]) -> dict[str, Any]:
        """The arguments of this mapped instance. The ids of those that came from a task are added to `computed`."""
        # The map index counts through the combinations like a number whose last digit is the last source.
        index = context["ti"].map_index
        values = []
        for source in reversed(self.sources[1:]):
            length = source.length(context) if isinstance(source, Result) else len(source)
            index, position = divmod(index, length)
            values.append(self._element_of(source, position, context, computed))
        values.append(self._element_of(self.sources[0], index, context, computed))
        if self.rows is NOTSET:
            return dict(zip(self.named, reversed(values), strict=True))
        return self._row_arguments(values[0], context)

    @staticmethod
    def _element_of(source: Any, position: int, context: Context, computed: set[int]) -> Any:
        if isinstance(source, Result):
            value = source.element(context, position)
            computed.add(id(value))
            if isinstance(value, dict):
                computed.update(map(id, value.values()))
            return value
        return _element_at(source, position)

    def _row_arguments(self, row: Any, context: Context) -> dict[str, Any]:
        """Check one row of `expand_kwargs`, and return it as arguments."""
        if isinstance(row, Lazy):
            row = row.resolve(context)
        if not isinstance(row, Mapping):
            raise AirflowException(f"expand_kwargs() needs a dict for each instance, but got {type(row).__name__}.")
        given_twice = self.fixed.intersection(row)
        if given_twice:
            name = min(given_twice)
            raise TypeError(f"expand_kwargs(): {name!r} is also given to partial(). To allow it, pass strict=False.")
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
        parent = None
        if group_id is not None:  # Only a DAG's root group has no id.
            parent = parent_group or current_group(dag)
        if parent:
            dag = parent.dag
        if not dag:
            raise AirflowException(f"Task group {group_id!r} is in no DAG. Make it inside `with DAG(...):`.")
        self.dag: DAG = dag
        self.parent_group = parent
        self.prefix_group_id = prefix_group_id
        self.tooltip = tooltip or doc_md or ""
        inherited = parent.default_args if parent else {}
        self.default_args: dict[str, Any] = {**inherited, **(default_args or {})}
        self.children: dict[str, BaseOperator | TaskGroup] = {}
        self.bridged: list[BaseOperator] = []  # The tasks that were put upstream of it while it had none of its own.
        self.expansion = expansion
        self.depth: int = parent.depth + 1 if parent else 0
        if self.depth > MAX_NESTING:
            raise AirflowException(f"Group {group_id!r} is inside over {MAX_NESTING} others. Flatten them.")
        self.mapped_group: TaskGroup | None = None  # The mapped group that this one is, or lies in.
        if expansion:
            self.mapped_group = self
        elif parent:
            self.mapped_group = parent.mapped_group
        # These two are for a loop's iterations. The guard is a task upstream that must succeed, whatever the rules.
        self.guard: str | None = parent.guard if parent else None
        self.context_values: Mapping[str, Any] = parent.context_values if parent else {}
        self.group_id = group_id
        self.label = group_display_name or group_id
        if parent and group_id is not None:
            self._add_to_parent(parent, group_id, add_suffix_on_collision)

    def _add_to_parent(self, parent: TaskGroup, name: str, add_suffix_on_collision: bool) -> None:
        """Give this group its full id, and register it with its parent and its DAG."""
        if self.expansion and parent.mapped_group:
            raise AirflowException(f"Group {name!r} is expanded inside an expanded group. Expand only one.")
        if "." in name:
            raise AirflowException(f"Bad group_id {name!r}: a dot separates the ids of nested groups.")
        if add_suffix_on_collision:
            # Airflow 2 also takes a group at the top of the DAG for a collision, and task ids depend on that.
            taken = self.dag.dialect.legacy and name in self.dag.task_group_dict
            name = parent.free_id(name, taken)
        _check_id("group_id", name)
        self.group_id = self.dag.claim_id(parent.child_id(name))
        self.dag.task_group_dict[self.group_id] = self
        parent.children[self.group_id] = self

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
            if isinstance(child, TaskGroup):
                yield from child
            else:
                yield child

    iter_tasks = __iter__

    def check_edges(self) -> None:
        """Raise if its tasks are joined in a way that this kind of group does not allow."""

    def child_id(self, name: str) -> str:
        """The full id of a task or group that has this name inside the group."""
        if self.group_id and self.prefix_group_id:
            return f"{self.group_id}.{name}"
        return name

    def get_child_by_label(self, name: str) -> BaseOperator | TaskGroup:
        return self.children[self.child_id(name)]

    def free_id(self, name: str, taken: bool = False) -> str:
        """An unused name in this group: `name`, or if that is taken, `name__N` with an N above all in use."""
        full_id = self.child_id(name)
        in_use = taken or full_id in self.dag.task_dict or full_id in self.dag.task_group_dict
        if not in_use:
            return name
        stem = re.sub(r"__\d+$", "", name)
        highest = self.dag.suffixes[self.child_id(stem)]
        return f"{stem}__{highest + 1}"

    @property
    def roots(self) -> Sequence[BaseOperator]:
        inside = {task.task_id for task in self}
        return [task for task in self if task.upstream_task_ids.isdisjoint(inside)]

    @property
    def leaves(self) -> Sequence[BaseOperator]:
        # What follows a group waits for its work, not for its setups and teardowns, unless it has nothing else.
        work = [task for task in self if not task.is_teardown]
        if not work:
            work = list(self)
        if not work and not self.dag.dialect.legacy:  # In Airflow 2, an empty group breaks a chain.
            return self.bridged
        work_ids = {task.task_id for task in work}
        ends = [task for task in work if task.downstream_task_ids.isdisjoint(work_ids)]
        without_setups = [task for task in ends if not task.is_setup]
        return without_setups or ends


def _with_defaults(init: _Init) -> _Init:
    """Wrap an operator's `__init__` so that `default_args` fill the arguments that it names."""
    parameters = list(inspect.signature(init).parameters.values())[1:]
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    names = [parameter.name for parameter in parameters if parameter.kind not in variadic]

    @functools.wraps(init)
    def construct(self: BaseOperator, *args: Any, **kwargs: Any) -> None:
        # Each class's `__init__` is wrapped, and they call one another through `super()`.
        is_outermost = "_defaults" not in vars(self)
        if is_outermost:
            self._defaults = _inherited_defaults(kwargs)
            own_defaults = kwargs.pop("default_args", None)
            if own_defaults:
                self._defaults = {**self._defaults, **own_defaults}
                if own_defaults.get("params"):  # As for a DAG, these win over the `params` argument.
                    kwargs["params"] = ParamsDict(kwargs.get("params")).params | dict(own_defaults["params"])
        if self._defaults:
            not_positional = names[len(args) :]
            defaults = {name: self._defaults[name] for name in not_positional if name in self._defaults}
            kwargs = defaults | kwargs
        init(self, *args, **kwargs)
        if is_outermost and not _unmapping.get():
            self.link_results()

    construct.names = names  # type: ignore[attr-defined]
    return cast(_Init, construct)


def _inherited_defaults(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """The `default_args` that an operator with these arguments takes from its mapped task, or else from its group."""
    mapped_task = _unmapping.get()
    if mapped_task:
        return mapped_task._defaults
    group = arguments.get("task_group") or current_group(arguments.get("dag"))
    if not group or _names_no_dag(group, arguments.get("dag"), arguments.get("task_group")):
        return {}
    return group.default_args


def _names_no_dag(group: TaskGroup, dag: DAG | None, task_group: TaskGroup | None) -> bool:
    """Whether Airflow would make a task outside any DAG: it does not take one from `with TaskGroup(dag=dag):`."""
    if dag or task_group or group.dag.dialect.name == "tinyflow":
        return False
    return group.dag.task_group not in _open_groups.get()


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
    cache: bool | timedelta | None = None  # Whether, or for how long, a result is reused. None leaves it to the DAG.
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
    is_setup = False
    is_teardown = False
    on_failure_fail_dagrun = False
    does_nothing = False  # If true, the scheduler marks it a success without starting a try.
    is_stray = False  # Only its group names a DAG, and nothing has joined it to that. Airflow leaves it out.
    expansion: Expansion | None = None
    used_items: frozenset[int | str] = frozenset()  # The positions and keys in its result that other tasks ask for.
    _defaults: Mapping[str, Any]
    _process_options: Mapping[str, Any] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        is_wrapped = hasattr(cls.__init__, "names")  # One that is inherited from a mixin is not.
        if "__init__" in vars(cls) or not is_wrapped:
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
        memory_limit: str | int | None = None,
        cpu_limit: str | float | timedelta | None = None,
        nice: int | None = None,
        default_args: Mapping[str, Any] | None = None,
        **attributes: Unpack[OperatorAttributes],
    ) -> None:
        inherited = {name: value for name, value in self._defaults.items() if name in self.ARGUMENTS}
        mapped_task = _unmapping.get()
        group = mapped_task.task_group if mapped_task else task_group or current_group(dag)
        configured = group.dag._task_defaults if group else current_settings().task_defaults
        # `task_concurrency` is the old name of `max_active_tis_per_dag`.
        options = {"max_active_tis_per_dag": task_concurrency, **configured, **inherited, **attributes}
        unknown = options.keys() - self.ARGUMENTS
        if unknown:
            name = min(unknown)
            hint = did_you_mean(name, self.argument_names())
            raise TypeError(f"{type(self).__name__} {task_id!r} has no argument {name!r}.{hint}")
        # These are no attributes, since many operators use the same names for a container or a job elsewhere.
        process = {"memory_limit": memory_limit, "cpu_limit": cpu_limit, "nice": nice, "run_as_user": run_as_user}
        process["resources"] = options.get("resources")
        process = {name: value for name, value in process.items() if value is not None}
        if process:
            self._process_options = process
        # An option that is None or left out keeps the class's default, and takes no memory in each task.
        vars(self).update({name: value for name, value in options.items() if value is not None})
        self._normalise(task_id)
        self.inlets = list(self.inlets)
        self.outlets = list(self.outlets)
        # In a try, this is replaced by the values that the params have in that run.
        self.params: Any = ParamsDict(group.dag.params if group else None)
        for declared in (self._defaults.get("params"), params):
            if declared:
                self.params.update(ParamsDict(declared).params)
        self._pre_execute_hook = pre_execute
        self._post_execute_hook = post_execute
        self.task_id = _check_id("task_id", task_id)
        self._dag: DAG | None = None
        self.task_group: TaskGroup | None = None
        self.upstream_task_ids: set[str] = set()
        self.downstream_task_ids: set[str] = set()
        if mapped_task:  # This operator stands in for one instance of that task, and is no new task of the DAG.
            vars(self).update({name: value for name, value in vars(mapped_task).items() if name in _PLACE_IN_DAG})
            return
        if group:
            is_stray = _names_no_dag(group, dag, task_group)
            if group.dag.dialect.legacy or not is_stray:
                self.task_id = group.child_id(task_id)
            self.task_group = group
            group.dag.add_task(self)  # A subclass of Airflow's DAG may override this, with one argument.
            if is_stray:
                self.is_stray = True

    def _normalise(self, task_id: str) -> None:
        """Check the options that the task was given, and convert each to its normal form."""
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
        """The names of all arguments that this operator takes, with those of its base classes."""
        names = set(cls.ARGUMENTS)
        for base in cls.__mro__:
            init = vars(base).get("__init__")
            names.update(getattr(init, "names", ()))
        return names

    @classmethod
    def own_argument_names(cls) -> set[str]:
        """The names of the arguments that not every operator takes, or to which this one gives its own meaning."""
        names = cls.argument_names() - BaseOperator.argument_names()
        for base in cls.__mro__[: cls.__mro__.index(BaseOperator)]:
            names.update(_OWN_LIMITS.intersection(getattr(vars(base).get("__init__"), "names", ())))
        return names

    @property
    def process_options(self) -> Mapping[str, Any] | None:
        """The arguments that say whom its process runs as, and within which limits. `tinyflow_limits` applies them."""
        options = self._process_options
        if not options or self.get_dag().dialect.name == "tinyflow":
            return options
        # Airflow ignores `resources`, and the names of our limits in its `default_args` are meant for other operators.
        ignored = {"resources", *(name for name in _OWN_LIMITS if options.get(name) is self._defaults.get(name))}
        return {name: value for name, value in options.items() if name not in ignored}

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
        if self.task_display_name and self.task_display_name != self.task_id:
            return self.task_display_name
        prefix = self.task_group.child_id("") if self.task_group else ""
        return self.task_id.removeprefix(prefix)

    @property
    def log(self) -> logging.Logger:
        return logging.getLogger(f"airflow.task.operators.{self.logger_name or self.task_type}")

    @property
    def dag(self) -> DAG | None:
        return self._dag

    @dag.setter
    def dag(self, dag: DAG) -> None:
        if dag is not self._dag or self.is_stray:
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
        return self.task_group.mapped_group if self.task_group else None

    @property
    def upstream_list(self) -> list[BaseOperator]:
        return self.get_direct_relatives(upstream=True)

    @property
    def downstream_list(self) -> list[BaseOperator]:
        return self.get_direct_relatives()

    def get_direct_relative_ids(self, upstream: bool = False) -> set[str]:
        return self.upstream_task_ids if upstream else self.downstream_task_ids

    def get_direct_relatives(self, upstream: bool = False) -> list[BaseOperator]:
        task_ids = self.get_direct_relative_ids(upstream)
        return [self.get_dag().task_dict[task_id] for task_id in sorted(task_ids)]

    def get_flat_relative_ids(self, *, upstream: bool = False) -> set[str]:
        tasks = self.get_dag().task_dict
        return reach([self.task_id], lambda task_id: tasks[task_id].get_direct_relative_ids(upstream))

    def get_flat_relatives(self, upstream: bool = False) -> list[BaseOperator]:
        task_ids = self.get_flat_relative_ids(upstream=upstream)
        return [self.get_dag().task_dict[task_id] for task_id in sorted(task_ids)]

    def references(self) -> list[XComArg]:
        """The results that this task's template fields hold."""
        return _references([getattr(self, name, None) for name in _template_fields(self)])

    def link_results(self) -> list[XComArg]:
        """Put the tasks whose results this task uses upstream of it. Return the results in its template fields."""
        in_fields = self.references()
        used = list(in_fields)
        if self.expansion:
            used += self.expansion.references()
        for reference in used:
            if reference.operator.task_id not in self.upstream_task_ids:
                _join(reference.operator, self)
        return in_fields

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    @classmethod
    def partial(cls, **kwargs: Any) -> PartialOperator:
        return PartialOperator(cls, kwargs)

    @classmethod
    def mapped_arguments(cls, partial: dict[str, Any], picked: dict[str, Any]) -> dict[str, Any]:
        """The constructor's arguments for one mapped instance."""
        return partial | picked

    def callbacks(self, kind: str) -> list[Callable[[Context], Any]]:
        return _callbacks(self, kind, current_settings())

    def overrides(self, *methods: str) -> bool:
        """Whether this task has its own version of any of these methods of `BaseOperator`."""
        found = {name: getattr(getattr(self, name), "__func__", None) for name in methods}
        return any(function is not getattr(BaseOperator, name) for name, function in found.items())

    def resolve_template_files(self) -> None:
        """Replace the names of template files in the template fields with their text, and call `prepare_template`."""
        for name in _template_fields(self):
            value = getattr(self, name, None)
            if isinstance(value, str | list):
                setattr(self, name, templates_of(self._dag).read_files(value, self.template_ext))
        self.prepare_template()

    def prepare_template(self) -> None:
        """Called before the templates are rendered, when the fields hold the text of their template files."""

    def prepare_for_execution(self) -> BaseOperator:
        """The copy of this task that a try renders and runs."""
        return self.__copy__()

    def pre_execute(self, context: Context) -> None:
        """Called before `execute`."""

    def execute(self, context: Context) -> Any:
        raise NotImplementedError(f"{self.task_type} has no execute(context) method.")

    def post_execute(self, context: Context, result: Any = None) -> None:
        """Called after `execute`, with what it returned."""

    def run(self, *args: Any, **options: Any) -> Any:
        """For tests: run this task alone for some dates, with Airflow 2's arguments."""
        return _bundled("by_hand").run_task(self, *args, **options)

    def clear(self, *args: Any, **options: Any) -> Any:
        """For tests: let `run` run this task again."""
        return _bundled("by_hand").clear_task(self, *args, **options)

    def on_kill(self) -> None:
        """Called when the task is stopped or times out: end whatever it started elsewhere."""

    def defer(self, *, trigger: Any, method_name: str, kwargs: Any = None, timeout: Any = None) -> NoReturn:
        raise TaskDeferred(trigger=trigger, method_name=method_name, kwargs=kwargs, timeout=timeout)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any], context: Context) -> Any:
        """Go on after a deferral. The method "__fail__" means that the trigger failed or timed out."""
        if next_method == _SUCCEED:
            return None
        if next_method == "__fail__":
            if next_kwargs.get("timed_out"):
                raise TaskDeferralTimeout(next_kwargs["error"])
            raise TaskDeferralError(next_kwargs["error"])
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
        return Renderer(self._dag, self.template_ext, context, seen_oids, self, jinja_env).render(content)

    def render_template_fields(self, context: Any, jinja_env: Any = None) -> None:
        runner = getattr(context, "runner", None)
        computed = runner.computed if runner else None  # Values that came from other tasks are data, not templates.
        self._do_render_template_fields(self, _template_fields(self), context, jinja_env, computed)

    # Providers call and override these two. Kubernetes, for one, names the fields of its library's objects this way.
    def _do_render_template_fields(
        self, parent: Any, template_fields: Any, context: Any, jinja_env: Any, seen_oids: Any
    ) -> None:
        renderer = Renderer(self._dag, self.template_ext, context, seen_oids, self, jinja_env)
        renderer.render_fields(parent, template_fields)

    def _render_nested_template_fields(self, content: Any, context: Any, jinja_env: Any, seen_oids: Any) -> None:
        pass


# The attributes that the operator of a mapped instance takes from its mapped task.
_PLACE_IN_DAG = frozenset(
    "task_id _dag task_group upstream_task_ids downstream_task_ids is_setup is_teardown used_items".split()
)
_OWN_LIMITS = frozenset(("memory_limit", "cpu_limit", "nice"))  # The arguments of every operator that Airflow lacks.


def _check_text(value: Any) -> str:
    if not (isinstance(value, str) and value.isprintable()):
        raise AirflowException(f"Expected a name, not {value!r}.")
    return value


def _at_least_one(value: Any) -> int:
    if int(value) < 1:
        raise ValueError("it must be at least 1.")
    return int(value)


def _bounded_int(value: Any) -> int:
    limit: int = 2**31
    return min(max(int(value), -limit), limit)


def _backoff_factor(value: Any) -> bool | float:
    if isinstance(value, bool):
        return value
    return min(max(float(value), 0), 1000)


def _check_cache(value: Any) -> bool | timedelta | None:
    if not isinstance(value, bool | timedelta | None):
        raise AirflowException(f"cache must be True, False or a timedelta, not {value!r}.")
    return value


def _asset_list(value: Any) -> list[Any]:
    return [getattr(item, "asset", item) for item in _as_list(value)]


# The function that checks and converts each of these options of an operator.
_NORMAL_FORMS: dict[str, Callable[[Any], Any]] = {
    "retry_delay": _duration,
    "max_retry_delay": _duration,
    "execution_timeout": _duration,
    "sla": _duration,
    "retries": _bounded_int,
    "priority_weight": _bounded_int,
    "pool_slots": _at_least_one,
    "max_active_tis_per_dag": _at_least_one,
    "max_active_tis_per_dagrun": _at_least_one,
    "cache": _check_cache,
    "inlets": _asset_list,
    "outlets": _asset_list,
    "pool": _check_text,
    "queue": _check_text,
    "retry_exponential_backoff": _backoff_factor,
    "trigger_rule": TriggerRule,
}


def reach(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """The nodes of a graph that are one or more steps away from `starts`."""
    found: set[T] = set()
    pending = list(starts)
    while pending:
        node = pending.pop()
        new = set(neighbours(node)) - found
        found |= new
        pending += new
    return found


def _callbacks(owner: BaseOperator | DAG, kind: str, settings: Settings) -> list[Callable[[Context], Any]]:
    """The callbacks of one kind for a task or DAG: its own, and then those that plugins add."""
    added = settings.gather("tinyflow_callbacks", owner=owner, kind=kind)
    own = getattr(owner, f"on_{kind}_callback", None)
    if own is None:
        return added
    return _as_list(own) + added


class PartialOperator(NamedTuple):
    """An operator's fixed arguments, waiting for those to expand over."""

    operator_class: type[BaseOperator]
    kwargs: dict[str, Any]

    def expand(self, **named: Any) -> MappedOperator:
        mappable = self.operator_class.own_argument_names()
        mappable.add("params")
        call = f"{self.operator_class.__name__}.expand()"
        for name in named:
            if name in self.kwargs:
                raise TypeError(f"{call}: {name!r} is also given to partial().")
            if name not in mappable:
                raise TypeError(f"{call}: {name!r} is not an argument that can be mapped.")
        return MappedOperator(self.operator_class, Expansion(named), **self.kwargs)

    def expand_kwargs(self, rows: Any, *, strict: bool = True) -> MappedOperator:
        fixed = self.kwargs if strict else ()
        return MappedOperator(self.operator_class, Expansion(rows=rows, fixed=fixed), **self.kwargs)


class MappedOperator(BaseOperator):
    """A task with one instance for each element of its `expansion`. The real operator is built in each try."""

    expansion: Expansion

    def __init__(self, operator_class: type[BaseOperator], expansion: Expansion, **kwargs: Any) -> None:
        self.operator_class = operator_class
        self.expansion = expansion
        self.partial_kwargs = {name: value for name, value in kwargs.items() if name not in ("dag", "task_group")}
        specific = operator_class.own_argument_names()
        common = {name: value for name, value in kwargs.items() if name not in specific}
        super().__init__(**common)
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
        """Build the real operator for the instance whose mapped arguments are `picked`."""
        common = {name: value for name, value in vars(self).items() if name in self.ARGUMENTS}
        token = _unmapping.set(self)
        try:
            arguments = self.operator_class.mapped_arguments(self.partial_kwargs | common, picked)
            return self.operator_class(**arguments)
        finally:
            _unmapping.reset(token)


def templates_of(dag: DAG | None) -> Any:
    """The object that renders a DAG's templates. A plugin makes it, once for each DAG."""
    if dag is not None and dag in _templates:
        return _templates[dag]
    templates = current_settings().plugins.hook.tinyflow_templates(dag=dag)
    if dag is None:
        return templates
    return _templates.setdefault(dag, templates)


_templates: weakref.WeakKeyDictionary[DAG, Any] = weakref.WeakKeyDictionary()


class Renderer:
    """Makes a copy of a value with its templates rendered and its results resolved.

    Objects whose ids are in `done` are left alone. Text that ends in one of `extensions` names a template file.
    """

    def __init__(
        self,
        dag: DAG | None,
        extensions: Sequence[str],
        context: Any,
        done: Any,
        task: Any = None,
        environment: Any = None,  # Jinja's, in place of the DAG's.
    ) -> None:
        self.dag = dag
        self.environment = environment
        self.context = context
        self.done = set(done or ())
        self.extensions = (extensions,) if isinstance(extensions, str) else tuple(extensions)
        # An operator may override this method, to render objects that have no `template_fields`.
        default = BaseOperator._render_nested_template_fields
        method = getattr(type(task), "_render_nested_template_fields", default)
        self._nested = None if method is default else functools.partial(method, task)
        self._own_render = task.render_template if task and task.overrides("render_template") else None

    def _render_part(self, value: Any) -> Any:
        """Render a field or an item of one, through the operator's own `render_template` if it has one."""
        if self._own_render:
            return self._own_render(value, self.context, self.environment, self.done)
        return self.render(value)

    def render(self, value: Any) -> Any:
        if value is None or type(value) is int or id(value) in self.done:
            return value
        if type(value) is dict and not value:
            return {}
        if isinstance(value, str):
            is_file = value.endswith(self.extensions)
            templates = templates_of(self.dag)
            if self.environment:
                templates = templates.in_environment(self.environment)
            return templates.render(value, self.context, is_file)
        if isinstance(value, Lazy):
            return value.resolve(self.context)
        if isinstance(value, dict):
            return self._render_dict(value)
        if isinstance(value, _CONTAINERS):
            return self._render_items(value)
        if hasattr(value, "template_fields") and not isinstance(value, type | BaseOperator):
            return self._render_object(value)
        if self._nested and hasattr(value, "__dict__"):
            rendered = copy.copy(value)
            self._nested(rendered, self.context, self.environment, set(self.done))
            return rendered
        return value

    def _render_dict(self, value: dict[Any, Any]) -> dict[Any, Any]:
        items = list(map(self._render_part, value.values()))
        pairs = zip(value, items, strict=True)
        if type(value) is dict:
            return dict(pairs)
        rendered = copy.copy(value)  # Keeps its class, such as defaultdict.
        dict.update(rendered, pairs)
        return rendered

    def _render_items(self, value: Any) -> Any:
        """Render the items of a list, set or tuple."""
        items = list(map(self._render_part, value))
        if hasattr(value, "_make"):  # A named tuple.
            return value._make(items)
        if isinstance(value, list):
            return items
        if isinstance(value, set):
            return set(items)
        return tuple(items)

    def _render_object(self, value: Any) -> Any:
        """Render an object that has `template_fields` of its own."""
        self.done.add(id(value))  # In case it contains itself.
        rendered = copy.copy(value)
        self.render_fields(rendered)
        self.done.remove(id(value))
        return rendered

    def render_fields(self, owner: Any, names: Iterable[str] | None = None) -> None:
        """Render these attributes of `owner` in place, or else its `template_fields`."""
        if names is None:
            names = _template_fields(owner)
        for name in names:
            value = getattr(owner, name)
            rendered = self._render_part(value)
            if rendered is not value:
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
    cache: bool | timedelta | None = None  # For its tasks that call Python functions.
    missed_runs: str | None = None  # Which slots to run after downtime: "all", "latest" or "none". Overrides `catchup`.
    is_paused_upon_creation: bool | None = None
    on_success_callback: Any = None
    on_failure_callback: Any = None
    sla_miss_callback: Any = None
    deadline: Any = None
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
    dialect_evidence: str | None = "its import"  # What decided the dialect. None: nothing did, so it may yet change.
    hold: str | None = None  # Why its timetable must start no run, and what the user can do about that.
    # A plugin's kind of file may give the part of it that makes this DAG alone. That is then stored, and tries read it.
    own_source: bytes | None = None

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
        **options: Unpack[DagAttributes],
    ) -> None:
        settings = current_settings()
        self.dag_id = _check_id("dag_id", dag_id)
        self.description = description
        self._set_options(options)
        self.task_dict: dict[str, BaseOperator] = {}
        self.task_group_dict: dict[str, TaskGroup] = {}
        self.edge_labels: dict[tuple[str, str], str] = {}
        self.suffixes: Counter[str] = Counter()  # For each name, the highest N among the ids `name__N`.
        self.task_group = TaskGroup(None, dag=self, default_args=default_args)
        default_params = self.default_args.pop("params", {})
        self.params = ParamsDict(ParamsDict(params).params | ParamsDict(default_params).params)
        self.dagrun_timeout = _duration(self.dagrun_timeout)
        _check_cache(self.cache)
        self.tags = _as_list(self.tags)
        self.schedule = self.dialect.schedule if schedule is NOTSET else schedule
        # What the author gave is kept apart from what the settings add, because `use_settings` may change those.
        self._given: dict[str, Any] = {
            "max_active_tasks": options.get("max_active_tasks"),
            "max_active_runs": options.get("max_active_runs"),
            "max_consecutive_failed_dag_runs": options.get("max_consecutive_failed_dag_runs"),
            "end_date": options.get("end_date"),
            "start_date": start_date or self.default_args.get("start_date"),
            "catchup": _read_catchup(catchup, self.missed_runs),
        }
        self._task_dates: dict[str, tuple[Any, Any]] = {}  # The start and end that some tasks were given.
        self._derived = self._derive(settings)
        self._home = settings.arguments
        self._task_defaults = settings.task_defaults
        vars(self).update(self._derived)
        self.fileloc = os.path.abspath(_calling_frame().f_code.co_filename)
        _latest_dags[dag_id] = self

    if TYPE_CHECKING:
        start_date: datetime | None
        timezone: tzinfo
        catchup: bool
        catchup_given: bool
        timetable: Timetable
        assets: AssetCondition | None

    def _set_options(self, options: Mapping[str, Any]) -> None:
        """Make the further arguments attributes. One that is None keeps the class's default."""
        unknown = options.keys() - self.ARGUMENTS
        if unknown:
            name = min(unknown)
            hint = did_you_mean(name, [*self.ARGUMENTS, *inspect.signature(DAG).parameters])
            raise TypeError(f"DAG {self.dag_id!r} has no argument {name!r}.{hint}")
        vars(self).update({name: value for name, value in options.items() if value is not None})

    def _derive(self, settings: Settings) -> dict[str, Any]:
        """The attributes that depend on a home's settings, where the author has left them open."""
        given = self._given
        zone = to_zone(settings.get("core", "default_timezone"))
        start_date = to_aware(given["start_date"], zone) if given["start_date"] else None
        if start_date and start_date.tzinfo:
            zone = start_date.tzinfo
        timetable, assets = self._read_schedule(self.schedule, zone, settings)
        limits = {
            "max_active_tasks": settings.getint("core", "max_active_tasks_per_dag"),
            "max_active_runs": settings.getint("core", "max_active_runs_per_dag"),
            "max_consecutive_failed_dag_runs": settings.getint("core", "max_consecutive_failed_dag_runs_per_dag", 0),
            "catchup": settings.getboolean("scheduler", "catchup_by_default", self.dialect.catchup),
        }
        for name in limits:
            if given[name] is not None:
                limits[name] = given[name]
        return {
            **limits,
            "catchup_given": given["catchup"] is not None or bool(settings.lookup("scheduler", "catchup_by_default")),
            "start_date": start_date,
            "end_date": to_aware(given["end_date"], zone) if given["end_date"] else None,
            "timezone": zone,
            "timetable": timetable,
            "assets": assets,
        }

    def use_settings(self, settings: Settings) -> None:
        """Take the time zone and limits from the home that is to run this DAG, which may not be the default one."""
        if settings.arguments == self._home:
            return
        old_derived = self._derived
        old_dates = (self.start_date, self.end_date)
        self._derived = self._derive(settings)
        self._home = settings.arguments
        for name, value in self._derived.items():
            if getattr(self, name) is old_derived[name]:
                setattr(self, name, value)
            else:  # The author has set it since, so later calls must leave it alone too.
                self._derived[name] = NOTSET
        self._use_task_defaults(settings.task_defaults)
        for task in self.tasks:
            if task.task_id in self._task_dates:
                start, end = self._task_dates[task.task_id]
                self._set_task_dates(task, start, end)
            elif (task.start_date, task.end_date) == old_dates:
                self._set_task_dates(task, None, None)

    def _use_task_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Replace what the tasks took from another home's settings, or from their class."""
        for name in self._task_defaults.keys() | defaults.keys():
            for task in self.tasks:
                if vars(task).get(name) is self._task_defaults.get(name):
                    setattr(task, name, defaults.get(name, getattr(type(task), name)))
        self._task_defaults = defaults

    def _set_task_dates(self, task: BaseOperator, start: datetime | str | None, end: datetime | str | None) -> None:
        """Give a task these dates, kept within the DAG's own. For one that is None, it takes the DAG's."""
        task.start_date = to_aware(start, self.timezone) if start else self.start_date
        task.end_date = to_aware(end, self.timezone) if end else self.end_date
        if task.start_date and self.start_date and task.start_date < self.start_date:
            task.start_date = self.start_date
        if task.end_date and self.end_date and task.end_date > self.end_date:
            task.end_date = self.end_date

    def _read_schedule(
        self, schedule: Any, zone: tzinfo, settings: Settings
    ) -> tuple[Timetable, AssetCondition | None]:
        """The timetable and the condition on assets that a `schedule` argument stands for."""
        if isinstance(schedule, AssetOrTimeSchedule):
            return schedule.timetable, schedule.assets
        if isinstance(schedule, Timetable) or hasattr(schedule, "next_dagrun_info"):
            return schedule, None
        if schedule is None or schedule == []:
            return Timetable(), None
        if isinstance(schedule, str):
            return self._text_timetable(schedule, zone, settings), None
        if isinstance(schedule, timedelta) or type(schedule).__name__ == "relativedelta":
            return self._delta_timetable(schedule, settings), None
        if isinstance(schedule, AssetCondition | list | tuple | set) or hasattr(schedule, "condition"):
            return Timetable(), AssetAll(*_as_list(schedule))
        raise AirflowException(f"Bad schedule {schedule!r}. Give cron text, a timedelta, a timetable, assets or None.")

    def _text_timetable(self, schedule: str, zone: tzinfo, settings: Settings) -> Timetable:
        preset = schedule.strip().lower()
        if preset == "@once":
            return OnceTimetable()
        if preset == "@continuous":
            return ContinuousTimetable()
        if settings.getboolean("scheduler", "create_cron_data_intervals", self.dialect.data_intervals):
            return CronDataIntervalTimetable(schedule, timezone=zone)
        return CronTriggerTimetable(schedule, timezone=zone)

    def _delta_timetable(self, delta: Any, settings: Settings) -> Timetable:
        if settings.getboolean("scheduler", "create_delta_data_intervals", self.dialect.data_intervals):
            return DeltaDataIntervalTimetable(delta)
        return DeltaTriggerTimetable(delta)

    def __repr__(self) -> str:
        return f"<DAG: {self.dag_id}>"

    def __enter__(self) -> Self:
        self.task_group.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self.task_group.__exit__()
        registered = _importing.get()
        if self.auto_register and registered is not None:
            registered.append(self)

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
        """Check that no task or group has this id yet, note its suffix for `free_id`, and return it."""
        if name in self.task_dict or name in self.task_group_dict:
            raise DuplicateTaskIdFound(f"The id {name!r} is used twice in DAG {self.dag_id!r}. Rename one of the two.")
        stem, separator, number = name.rpartition("__")
        if separator and number.isdecimal():
            self.suffixes[stem] = max(self.suffixes[stem], int(number))
        return name

    def add_task(self, task: BaseOperator, group: TaskGroup | None = None) -> None:
        if task.dag is self:
            task.is_stray = False
            return
        if task.dag is not None:
            raise AirflowException(f"{task} is in {task.dag}, so it cannot be joined to tasks of {self}.")
        group = group or task.task_group or self.task_group
        if len(self.task_dict) >= MAX_TASKS:
            raise AirflowException(f"DAG {self.dag_id!r} has over {MAX_TASKS:,} tasks. Split it, or use expand().")
        task_id = self.claim_id(task.task_id)
        self.task_dict[task_id] = task
        group.children[task_id] = task
        task._dag = self
        task.task_group = group
        if task.start_date or task.end_date:
            self._task_dates[task_id] = (task.start_date, task.end_date)
        self._set_task_dates(task, task.start_date, task.end_date)

    def param(self, name: str, default: Any = NOTSET) -> DagParam:
        """A param to pass to tasks."""
        if default is not NOTSET or name not in self.params:
            self.params[name] = default
        return DagParam(name)

    def topological_sort(self) -> list[BaseOperator]:
        """The tasks, each after those upstream of it. A cycle is an error.

        Stored graphs depend on the order: the roots as they were defined, then breadth first with children by id.
        """
        sorter = graphlib.TopologicalSorter[str]({task.task_id: () for task in self.roots})
        for task_id in sorted(self.task_dict):
            sorter.add(task_id, *sorted(self.task_dict[task_id].upstream_task_ids))
        try:
            return [self.task_dict[task_id] for task_id in sorter.static_order()]
        except graphlib.CycleError as error:
            cycle = " >> ".join(error.args[1])
            raise AirflowException(f"DAG {self.dag_id!r} has a cycle: {cycle}. Remove one of these edges.") from None

    @_for_callers
    def run(
        self,
        *,
        conf: Mapping[str, Json] | None = None,
        logical_date: datetime | str | None = None,
        executor: str | None = None,
        resume: bool = False,
        rerun: str | Iterable[str] = (),
        check: bool = True,
    ) -> Run:
        """Run the DAG now, wait for it and record it in the default home. See `Engine.run`."""
        with _default_engine() as engine:
            return engine.run(
                self, conf=conf, logical_date=logical_date, executor=executor, resume=resume, rerun=rerun, check=check
            )

    def start(
        self,
        *,
        conf: Mapping[str, Json] | None = None,
        logical_date: datetime | str | None = None,
        executor: str | None = None,
        resume: bool = False,
        rerun: str | Iterable[str] = (),
    ) -> Run:
        """As `run`, but in a thread. It returns once the run is on record; `wait` for that, or await it."""
        with _default_engine() as engine:
            options = {"conf": conf, "logical_date": logical_date, "executor": executor, "resume": resume}
            run: Run = _bundled("waiting").start(engine, self, rerun=rerun, **options)
            return run

    def runs(self, *, states: Collection[str] = (), limit: int | None = None) -> Runs:
        """This DAG's runs in the default home, oldest first. With a `limit`, only the latest."""
        with _default_engine() as engine:
            runs: Runs = _bundled("history").runs_of(engine, self, _script_origin(), states, limit)
            return runs

    def test(self, *args: Any, **options: Any) -> Any:
        """Run the DAG with Airflow's arguments, replacing an earlier test at that date. A failure does not raise."""
        with _default_engine() as engine:
            dag_test = _bundled("dag_test")
            return dag_test.rehearse(engine, self, *args, **options)

    def cli(self) -> None:
        """Run the command line with this DAG as its subject."""
        _refuse_in_import("dag.cli()")
        _bundled("dag_cli").main(self)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return _bundled("display").mimebundle(self)


def _read_catchup(catchup: bool | None, missed_runs: str | None) -> bool | None:
    """Whether a DAG's arguments ask it to catch up, or None if they leave that open."""
    if missed_runs not in (None, "all", "latest", "none"):
        raise AirflowException(f"missed_runs is {missed_runs!r}. Use 'all', 'latest' or 'none'.")
    if isinstance(catchup, str):
        raise AirflowException(f"catchup is the text {catchup!r}. Write True or False, without quotes.")
    if missed_runs:
        return missed_runs == "all"
    return catchup


def _calling_frame() -> types.FrameType:
    """The top level of the file that is making a DAG."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame


class _RefusedDag(DAG):
    """Stands in for a DAG that could not be made, so that the rest of its file can run."""

    problem: str


def refuse_dag(error: Exception, line: int | None = None) -> DAG:
    """Report an error at a line of the file being imported, by default the calling one, and let its other DAGs go on.

    It gives a stand-in for the DAG, which is left out. Outside an import, it raises the error.
    """
    registered = _importing.get()
    if registered is None:
        raise error
    stand_in = _RefusedDag("refused")
    stand_in.problem = f"Line {line or _calling_frame().f_lineno}: {error}"
    registered.append(stand_in)
    return stand_in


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


class StoredTask(TypedDict, total=False):
    """A task as JSON. `TaskSpec` explains the keys, and has the default for each that is left out."""

    task_id: Required[str]
    operator: Required[str]
    upstream: list[str]
    group: str
    inputs: Sequence[Sequence[str]]
    size: MappingSize
    mapped_group: str
    guard: str
    priorities: list[int]
    callbacks: list[str]
    instant: bool
    is_branch: bool
    checksum: int | None
    inlets: list[StoredAsset]
    outlets: list[StoredAsset]
    start_date: float
    end_date: float
    trigger_rule: str
    retries: int
    retry_delay: float
    retry_exponential_backoff: bool | float
    max_retry_delay: float | None
    execution_timeout: float | None
    sla: float | None
    depends_on_past: bool
    wait_for_downstream: bool
    priority_weight: int
    weight_rule: str
    pool: str
    pool_slots: int
    max_active_tis_per_dag: int | None
    max_active_tis_per_dagrun: int | None
    queue: str
    executor: str | None
    executor_config: Json
    is_setup: bool
    is_teardown: bool
    on_failure_fail_dagrun: bool
    owner: str
    task_display_name: str | None
    doc_md: str | None


class StoredGroup(TypedDict):
    """A task group as JSON."""

    id: str
    label: str
    tooltip: str
    mapped: bool
    parent: str | None


class StoredGraph(TypedDict):
    """The part of a DAG that a run keeps from its start, as JSON. `Graph` is made from it."""

    tasks: list[StoredTask]  # Each after those upstream of it.
    groups: list[StoredGroup]
    labels: list[list[str]]  # Each is [upstream task id, downstream task id, label].
    max_active_tasks: int
    timeout: float | None  # For a whole run, in seconds.
    fail_fast: bool
    callbacks: list[str]  # The kinds that the DAG has: "success" and "failure".
    # What the import of its file was seen to do: see `ImportFindings`.
    libraries: NotRequired[Sequence[str]]
    import_doubt: NotRequired[str | None]


class DagDetails(TypedDict):
    """The part of a DAG that always follows its file, as JSON: its schedule, its limits and what is shown about it."""

    borrowed: NotRequired[bool]  # Its file imported it from another.
    dialect: str
    dialect_evidence: NotRequired[str | None]
    hold: NotRequired[str | None]
    schedule: str  # A summary for people to read.
    timetable: list[Json] | None  # [module, class name, arguments], or None if the timetable is user code.
    assets: StoredCondition | None
    slots_wait_for_assets: NotRequired[bool]  # Updates then start no run of their own.
    timezone: str | int
    start_date: float | None
    end_date: float | None
    catchup: bool
    paused_at_creation: bool | None  # None means: paused only if it has a backlog.
    max_active_runs: int
    params: dict[str, StoredParam]
    owners: list[str]
    tags: list[str]
    render_template_as_native_obj: bool
    description: str | None
    doc_md: str | None
    dag_display_name: str | None
    missed_runs: str | None
    max_active_tasks: int
    max_consecutive_failed_dag_runs: int


class DagDescription(TypedDict):
    """All that is stored about a DAG."""

    dag_id: str
    graph: StoredGraph
    details: DagDetails
    extras: dict[str, Json]


def describe(dag: DAG, settings: Settings) -> DagDescription:
    """Check a DAG, and turn it into plain data with its secrets masked."""
    # The results are linked again, because a template field may have been set since its task was made.
    inputs = {task.task_id: task.link_results() for task in dag.tasks}
    for group in dag.task_group_dict.values():
        group.check_edges()
    order = dag.topological_sort()
    dag.timetable.validate()
    if hasattr(dag.timetable, "generate_run_id"):
        name = type(dag.timetable).__name__
        raise AirflowException(f"{name}.generate_run_id is not supported: a run's id is its type and date. Remove it.")
    earliest = _earliest_start(dag, order)
    latest = _latest_end(dag, order)
    has_timetable = type(dag.timetable) is not Timetable
    if has_timetable or dag.assets:
        dag.params.validate()  # Nobody passes a conf to a scheduled run, so the defaults must do.
    tasks = [_describe_task(task, inputs[task.task_id], earliest, latest, settings) for task in order]
    graph = _describe_graph(dag, tasks, settings)
    details = _describe_details(dag, earliest, latest, settings)
    redactor = Redactor(settings, {*EngineClient.read_outside, *current_client().secrets})
    graph, details = redactor.description(graph, details)
    extras = settings.merge("tinyflow_dag_extras", dag=dag)
    for topic, extra in extras.items():
        redactor.refuse_secret_in(json.dumps(extra), f"What DAG {dag.dag_id!r} says of its {topic}")
    return {"dag_id": dag.dag_id, "graph": graph, "details": details, "extras": extras}


def _earliest_start(dag: DAG, tasks: list[BaseOperator]) -> datetime | None:
    """The DAG's start date, or else the earliest among its tasks."""
    if dag.start_date:
        return dag.start_date
    return min((task.start_date for task in tasks if task.start_date), default=None)


def _latest_end(dag: DAG, tasks: list[BaseOperator]) -> datetime | None:
    """The DAG's end date, or else the latest among its tasks if every one of them has one."""
    if dag.end_date:
        return dag.end_date
    ends = [task.end_date for task in tasks if task.end_date]
    if len(ends) < len(tasks):
        return None
    return max(ends, default=None)


def _describe_graph(dag: DAG, tasks: list[StoredTask], settings: Settings) -> StoredGraph:
    return {
        "tasks": tasks,
        "groups": [_describe_group(group_id, group) for group_id, group in dag.task_group_dict.items()],
        "labels": [[up, down, label] for (up, down), label in dag.edge_labels.items()],
        "max_active_tasks": _at_least_one(dag.max_active_tasks),
        "timeout": dag.dagrun_timeout.total_seconds() if dag.dagrun_timeout else None,
        "fail_fast": dag.fail_fast,
        "callbacks": [kind for kind in ("success", "failure") if _callbacks(dag, kind, settings)],
    }


def _describe_group(group_id: str, group: TaskGroup) -> StoredGroup:
    return {
        "id": group_id,
        "label": cast(str, group.label),  # Only the root group has none, and it is not stored.
        "tooltip": group.tooltip,
        "mapped": bool(group.expansion),
        "parent": group.parent_group.group_id if group.parent_group else None,
    }


# A schedule's dates are kept within these, because there is no room to step on from datetime.min or datetime.max.
_MIN_TIMESTAMP = -3e10
_MAX_TIMESTAMP = 2e11


def _describe_details(dag: DAG, earliest: datetime | None, latest: datetime | None, settings: Settings) -> DagDetails:
    kind = type(dag.timetable)
    is_continuous = kind is ContinuousTimetable
    if kind.built_in:
        schedule = str(getattr(dag.timetable, "summary", "None"))
        timetable = [kind.__module__, kind.__name__, dict(dag.timetable.arguments)]
    else:
        schedule = kind.__name__
        timetable = None
    details: DagDetails = {
        "dialect": dag.dialect.name,
        "dialect_evidence": dag.dialect_evidence,
        "hold": dag.hold,
        "schedule": schedule,
        "timetable": timetable,
        "assets": dag.assets.describe() if dag.assets else None,
        "slots_wait_for_assets": isinstance(dag.schedule, AssetAndTimeSchedule),
        "timezone": _zone_name(dag.timezone),
        "start_date": max(earliest.timestamp(), _MIN_TIMESTAMP) if earliest else None,
        "end_date": min(latest.timestamp(), _MAX_TIMESTAMP) if latest else None,
        "catchup": bool(dag.catchup) and not is_continuous,
        "paused_at_creation": _paused_at_creation(dag, settings),
        "max_active_runs": 1 if is_continuous else int(dag.max_active_runs),
        "params": {name: param.dump() for name, param in dag.params.params.items()},
        "owners": sorted({str(task.owner) for task in dag.tasks}),
        "tags": sorted(map(str, dag.tags)),
        "render_template_as_native_obj": bool(dag.render_template_as_native_obj),
        "description": dag.description,
        "doc_md": dag.doc_md,
        "dag_display_name": dag.dag_display_name,
        "missed_runs": dag.missed_runs,
        "max_active_tasks": dag.max_active_tasks,
        "max_consecutive_failed_dag_runs": int(dag.max_consecutive_failed_dag_runs),
    }
    return _storable_details(details)


def _paused_at_creation(dag: DAG, settings: Settings) -> bool | None:
    """Whether a new DAG starts paused. None means that it does only if it has a backlog."""
    if dag.is_paused_upon_creation is not None:
        return dag.is_paused_upon_creation
    configured: bool | None = settings.getboolean("core", "dags_are_paused_at_creation")
    if configured is not None:
        return configured
    if dag.dialect.paused:
        return True
    if dag.catchup_given:  # The user has decided about the backlog, so it is no surprise.
        return False
    return None


def _storable_details(details: DagDetails) -> DagDetails:
    """A copy of the details in which any value that SQLite's JSON cannot hold, such as Infinity or NaN, is text."""
    text = json.dumps(details, default=str)
    stored: DagDetails = json.loads(text, parse_constant=str)
    if stored["params"]:
        exact_params = json.loads(text)["params"]
        for name, param in stored["params"].items():
            if param != exact_params[name]:
                param["masked"] = True
    return stored


class TaskSpec:
    """One task of a stored graph. The attributes below are what may be stored about it, with their defaults."""

    task_id: str
    operator: str
    upstream: Sequence[str] = ()
    group: str | None = None
    inputs: Sequence[tuple[str, str]] = ()  # The (task, key) of each XCom that it will ask for.
    size: MappingSize | None = None  # Set if it is mapped.
    mapped_group: str | None = None
    guard: str | None = None  # A task somewhere upstream that must have succeeded, whatever the trigger rule.
    priorities: Sequence[int] = ()  # Of its first try, its second and so on, if its `weight_rule` is user code.
    callbacks: Sequence[str] = ()
    instant: bool = False  # It does nothing, so the scheduler marks it a success without starting a try.
    is_branch: bool = False  # It may choose to skip tasks below it.
    checksum: int | None = None  # In a script's DAG: see `tinyflow_checksums`.
    inlets: Sequence[StoredAsset] = ()
    outlets: Sequence[StoredAsset] = ()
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
    _FIELDS = tuple(__annotations__)
    ARGUMENTS = frozenset(_FIELDS[_FIELDS.index("trigger_rule") :])

    def __init__(self, stored: StoredTask) -> None:
        # Two things keep a large graph small. Instances share one table of attribute names as long as these are set
        # one by one, and interning keeps a single copy of each id.
        for name, value in stored.items():
            setattr(self, name, value)
        self.task_id = sys.intern(self.task_id)
        self.operator = sys.intern(self.operator)
        self.upstream = tuple(map(sys.intern, self.upstream))
        self.inputs = tuple([(sys.intern(task_id), sys.intern(key)) for task_id, key in self.inputs])
        # `Graph` fills in the rest.
        self.downstream: list[str] = []
        self.priority = self.priority_weight
        self.feeds: Sequence[str] = ()  # The keys of its XComs that other tasks expand over.
        self.setups: Sequence[str] = ()  # The setups that must have succeeded before it begins, however far upstream.

    @property
    def awaited_in_past(self) -> list[str]:
        """With `depends_on_past`: the tasks of the run before that must have succeeded."""
        return [self.task_id, *self.downstream] if self.wait_for_downstream else [self.task_id]

    def priority_of(self, try_number: int) -> int:
        if not self.priorities:
            return self.priority
        return self.priorities[min(try_number, len(self.priorities)) - 1]

    def retry_after(self, try_number: int) -> float:
        """The seconds between this failed try and the next."""
        factor = self.retry_exponential_backoff
        if factor is True:
            factor = 2
        if not factor or factor == 1:
            return min(self.retry_delay, self.max_retry_delay or math.inf)
        exponent = min(try_number - 1, 64)  # So that the power cannot overflow.
        delay = max(self.retry_delay, 1) * factor**exponent
        one_day = 86400
        return min(delay, self.max_retry_delay or one_day)


def _describe_task(
    task: BaseOperator, inputs: list[XComArg], earliest: datetime | None, latest: datetime | None, settings: Settings
) -> StoredTask:
    """Check a task, and turn it into plain data. What is empty is left out, to keep a large graph small."""
    _check_task(task, settings)
    stored = _describe_arguments(task)
    if stored.get("executor_config") or task.process_options:
        config = settings.first("tinyflow_executor_config", task=task)
        if config is not None:
            stored["executor_config"] = config
    if task.upstream_task_ids:
        stored["upstream"] = sorted(task.upstream_task_ids)
    if task.task_group and task.task_group.group_id:
        stored["group"] = task.task_group.group_id
        if task.task_group.guard:
            stored["guard"] = task.task_group.guard
    if task.weight_rule not in ("downstream", "upstream", "absolute"):
        stored["priorities"] = _bundled("priorities").priorities_of(task)
        stored["weight_rule"] = "absolute"
    if inputs:
        stored["inputs"] = sorted({(reference.operator.task_id, reference.key) for reference in inputs})
    if hasattr(task, "skip_all_except"):
        stored["is_branch"] = True
    _add_mapping(stored, task)
    _add_callbacks(stored, task, settings)
    _add_assets(stored, task)
    _add_dates(stored, task, earliest, latest)
    return stored


def _check_task(task: BaseOperator, settings: Settings) -> None:
    task._normalise(task.task_id)  # Again, because an option may have been set since the task was made.
    if task.wait_for_past_depends_before_skipping and task.depends_on_past:
        raise AirflowException(
            f"Task {task.task_id!r}: wait_for_past_depends_before_skipping is not supported. "
            "Remove it, and give the DAG max_active_runs=1."
        )
    if task.executor:
        executor_name(task.executor, settings)  # Raises if there is no such executor.
    if task.process_options:
        settings.first("tinyflow_limits", task=task)  # Raises if they cannot be made to hold.


def _describe_arguments(task: BaseOperator) -> StoredTask:
    """A task's id and operator, and those of its arguments that `TaskSpec` keeps."""
    stored: StoredTask = {"task_id": task.task_id, "operator": task.operator_name}
    for name in sorted(vars(task).keys() & TaskSpec.ARGUMENTS):
        value = getattr(task, name)
        if isinstance(value, timedelta):
            value = value.total_seconds()
        elif type(value) not in _PLAIN:  # Objects become text, in which secrets can be found and masked.
            value = json.loads(json.dumps(value, default=str, skipkeys=True))
        stored[name] = value  # type: ignore[literal-required]
    return stored


def _add_mapping(stored: StoredTask, task: BaseOperator) -> None:
    group = task.mapped_group
    expansion = group.expansion if group else task.expansion
    if expansion:
        stored["size"] = expansion.size()
    if group and group.group_id:
        stored["mapped_group"] = group.group_id


def _add_callbacks(stored: StoredTask, task: BaseOperator, settings: Settings) -> None:
    """Store the kinds of callback that a task has, and whether it can succeed without a try."""
    kinds = [kind for kind in _CALLBACKS.values() if _callbacks(task, kind, settings)]
    if kinds:
        stored["callbacks"] = kinds
    if task.does_nothing:
        runs_user_code = task.on_execute_callback or task._pre_execute_hook or task._post_execute_hook
        if not (runs_user_code or "success" in kinds or task.outlets):
            stored["instant"] = True


def _add_assets(stored: StoredTask, task: BaseOperator) -> None:
    if not task.inlets and not task.outlets:
        return
    inlets = [asset.describe() for asset in task.inlets if isinstance(asset, AssetRef)]
    if inlets:
        stored["inlets"] = inlets
    outlets = [asset.describe() for asset in task.outlets if isinstance(asset, AssetRef)]
    if outlets:
        stored["outlets"] = outlets


def _add_dates(stored: StoredTask, task: BaseOperator, earliest: datetime | None, latest: datetime | None) -> None:
    """Store a task's start and end dates where they differ from those of the whole DAG."""
    if task.start_date and earliest and task.start_date > earliest:
        start = task.start_date.timestamp()
        if start:
            stored["start_date"] = start
    if task.end_date and task.end_date != latest:
        end = task.end_date.timestamp()
        if end:
            stored["end_date"] = end


class Graph:
    """A stored DAG. `nodes` holds its tasks by id, each after those upstream of it."""

    def __init__(self, stored: StoredGraph) -> None:
        self.nodes = {task["task_id"]: TaskSpec(task) for task in stored["tasks"]}
        self.groups = stored["groups"]
        self.labels = {(up, down): label for up, down, label in stored["labels"]}
        self.max_active_tasks = stored["max_active_tasks"]
        self.timeout = stored["timeout"]
        self.fail_fast = stored["fail_fast"]
        self.callbacks = stored["callbacks"]
        self.libraries = tuple(stored.get("libraries", ()))
        self.import_doubt = stored.get("import_doubt")
        self._link_nodes()
        self._add_priorities("downstream", list(reversed(self.nodes.values())))
        self._add_priorities("upstream", list(self.nodes.values()))
        self._assign_setups()

    def _link_nodes(self) -> None:
        """Tell each task which tasks follow it, and which of its XComs they expand over."""
        for node in self.nodes.values():
            for task_id in node.upstream:
                self.nodes[task_id].downstream.append(node.task_id)
            if node.size is None:
                continue
            for task_id, key in _sources(node.size):
                source = self.nodes[task_id]
                if source.size is None:  # The results of a mapped task make a list by themselves.
                    source.feeds = [*source.feeds, key]

    def _assign_setups(self) -> None:
        """Tell each task which setups it needs."""
        for setup, teardowns, scope in self.scopes:
            for task_id in scope.difference(teardowns):
                node = self.nodes[task_id]
                if node.trigger_rule != TriggerRule.ALWAYS and not node.is_teardown:
                    node.setups = [*node.setups, setup]

    def _add_priorities(self, side: str, order: list[TaskSpec]) -> None:
        """To the priority of each task whose `weight_rule` is `side`, add the weights of all tasks on that side of it.

        In `order`, each task comes after those on that side. A set of tasks is an int with one bit for each position
        in `order`, because real sets would take gigabytes for a long chain.
        """
        if all(node.weight_rule != side for node in order):
            return
        position = {node.task_id: index for index, node in enumerate(order)}
        uses_left = Counter(task_id for node in order for task_id in getattr(node, side))
        relatives_of: dict[str, int] = {}
        tasks_by_weight: dict[int, int] = {}  # Only for weights other than 1, which are rare.
        for node in order:
            relatives = 0
            for task_id in getattr(node, side):
                relatives |= relatives_of[task_id] | (1 << position[task_id])
                uses_left[task_id] -= 1
                if uses_left[task_id] == 0:
                    del relatives_of[task_id]  # To free its memory.
            relatives_of[node.task_id] = relatives
            if node.weight_rule == side:
                node.priority += relatives.bit_count()  # This counts each as 1, and the loop corrects that.
                for weight, tasks in tasks_by_weight.items():
                    node.priority += (weight - 1) * (relatives & tasks).bit_count()
            if node.priority_weight != 1:
                same_weight = tasks_by_weight.get(node.priority_weight, 0)
                tasks_by_weight[node.priority_weight] = same_weight | (1 << position[node.task_id])

    def relatives(self, task_ids: Iterable[str], side: str) -> set[str]:
        """All tasks "upstream" or "downstream" of these."""
        return reach(task_ids, lambda task_id: getattr(self.nodes[task_id], side))

    @functools.cached_property
    def scopes(self) -> list[tuple[str, list[str], set[str]]]:
        """Each setup, its teardowns, and its scope: the tasks between them, or all that follow if it has none."""
        found = []
        for node in self.nodes.values():
            if not node.is_setup:
                continue
            teardowns = [task_id for task_id in node.downstream if self.nodes[task_id].is_teardown]
            scope = self.relatives([node.task_id], "downstream")
            if teardowns:
                scope &= self.relatives(teardowns, "upstream")
            found.append((node.task_id, teardowns, scope))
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
        while True:  # A setup that is added may lie in the scope of another, so repeat until nothing is added.
            count_before = len(chosen)
            for setup, teardowns, scope in self.scopes:
                if not teardowns or setup in standing:
                    continue
                has_chosen_work = any(not self.nodes[task_id].is_teardown for task_id in scope & chosen)
                if setup in chosen or has_chosen_work:
                    chosen |= {setup, *teardowns}
            if len(chosen) == count_before:
                return chosen

    def new_since(self, old: Graph) -> set[str]:
        """The tasks that an older graph lacks, or that have since been made mapped or plain."""
        new = set()
        for task_id, node in self.nodes.items():
            if task_id not in old.nodes:
                new.add(task_id)
                continue
            is_mapped = node.size is not None
            was_mapped = old.nodes[task_id].size is not None
            if is_mapped != was_mapped:
                new.add(task_id)
        return new

    @functools.cached_property
    def depends_on_past(self) -> bool:
        return any(node.depends_on_past for node in self.nodes.values())

    @functools.cached_property
    def leaves(self) -> list[str]:
        """The tasks that decide the run's state. A teardown does so only if it asks to, or if there is no other."""
        counted = {name for name, node in self.nodes.items() if not node.is_teardown or node.on_failure_fail_dagrun}
        if not counted:
            counted = set(self.nodes)
        return [name for name in counted if counted.isdisjoint(self.nodes[name].downstream)]


def _sources(size: MappingSize | None) -> list[tuple[str, str]]:
    """The (task, key) of each XCom that a mapping's size depends on."""
    if not isinstance(size, list):
        return []
    function, *operands = cast("list[Any]", size)
    if function == "xcom":
        task_id, key = operands
        return [(task_id, key)]
    found = []
    for operand in operands:
        found += _sources(operand)
    return found


class Tally:
    """How many upstream instances are in each state."""

    __slots__ = ("failed", "pending", "removed", "skipped", "success", "upstream_failed")

    def __init__(self, states: Iterable[str | None] = ()) -> None:
        self.pending = 0
        self.success = 0
        self.failed = 0
        self.upstream_failed = 0
        self.skipped = 0
        self.removed = 0
        for state in states:
            self.add(state, 1)

    def add(self, state: str | None, count: int) -> None:
        if state not in FINISHED:
            self.pending += count
        elif state == "success":  # The usual case, which is worth sparing the lookup by name below.
            self.success += count
        else:
            setattr(self, state, getattr(self, state) + count)

    @property
    def broken(self) -> int:
        """How many have failed, or could not run because of a failure upstream."""
        return self.failed + self.upstream_failed


# What a trigger rule can decide about a task.
_RUN = TaskState.SCHEDULED
_SKIP = TaskState.SKIPPED
_BLOCK = TaskState.UPSTREAM_FAILED


class _Rule:
    """One row of the table of trigger rules.

    An entry such as `"skipped": _SKIP` reads "if any upstream task is skipped, skip this one", and the first entry that
    applies decides. Those of `at_once` apply at any time, and those of `in_the_end` once every upstream task has
    finished. If none applies even then, the decision is `otherwise`.
    """

    def __init__(
        self,
        *,
        at_once: Mapping[str, TaskState] | None = None,
        in_the_end: Mapping[str, TaskState] | None = None,
        otherwise: TaskState,
    ) -> None:
        self.at_once = tuple((at_once or {}).items())
        self.in_the_end = tuple((in_the_end or {}).items())
        self.otherwise = otherwise


_TRIGGER_RULES = {
    "all_success": _Rule(at_once={"failed": _BLOCK, "upstream_failed": _BLOCK, "skipped": _SKIP}, otherwise=_RUN),
    "all_failed": _Rule(at_once={"success": _SKIP, "skipped": _SKIP}, otherwise=_RUN),
    "all_skipped": _Rule(at_once={"success": _SKIP, "failed": _SKIP, "upstream_failed": _SKIP}, otherwise=_RUN),
    "all_done": _Rule(otherwise=_RUN),
    "all_done_setup_success": _Rule(otherwise=_RUN),
    "all_done_min_one_success": _Rule(in_the_end={"skipped": _SKIP, "success": _RUN}, otherwise=_BLOCK),
    "one_success": _Rule(
        at_once={"success": _RUN}, in_the_end={"failed": _BLOCK, "upstream_failed": _BLOCK}, otherwise=_SKIP
    ),
    "one_failed": _Rule(at_once={"failed": _RUN, "upstream_failed": _RUN}, otherwise=_SKIP),
    "one_done": _Rule(at_once={"success": _RUN, "failed": _RUN}, otherwise=_SKIP),
    "none_failed": _Rule(at_once={"failed": _BLOCK, "upstream_failed": _BLOCK}, otherwise=_RUN),
    "none_failed_min_one_success": _Rule(
        at_once={"failed": _BLOCK, "upstream_failed": _BLOCK}, in_the_end={"success": _RUN}, otherwise=_SKIP
    ),
    "none_skipped": _Rule(at_once={"skipped": _SKIP}, otherwise=_RUN),
    "always": _Rule(at_once={"pending": _RUN}, otherwise=_RUN),
}


def apply_trigger_rule(rule: str, upstream: Tally) -> TaskState | None:
    """The state that a task with upstream tasks takes next: scheduled, skipped or upstream_failed; or None to wait."""
    row = _TRIGGER_RULES[rule]
    for upstream_state, decision in row.at_once:
        if getattr(upstream, upstream_state):
            return decision
    if upstream.pending:
        return None
    for upstream_state, decision in row.in_the_end:
        if getattr(upstream, upstream_state):
            return decision
    return row.otherwise


def asset_leaves(condition: StoredCondition) -> list[StoredAsset]:
    """The assets and aliases in a stored condition."""
    parts = condition.get("all", condition.get("any"))
    if not isinstance(parts, list):
        return [cast(StoredAsset, condition)]
    leaves = []
    for part in parts:
        leaves += asset_leaves(part)
    return leaves


def _is_met(condition: StoredCondition, updated: Callable[[StoredAsset], bool]) -> bool:
    """True if a stored condition holds, where `updated` tells whether one asset has been updated."""
    parts = condition.get("all", condition.get("any"))
    if not isinstance(parts, list):
        return updated(cast(StoredAsset, condition))
    if "all" in condition:
        return all(_is_met(part, updated) for part in parts)
    return any(_is_met(part, updated) for part in parts)


# ══ Tables and the store ══════════════════════════════════════════════════════════════════════════════════════════════
# The database: its tables, every query that the engine makes, and the one door for each change of state.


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
        if ctx.state.param != peewee.SqliteDatabase.param:  # A server's ids are like that anyway.
            return super().ddl(ctx)
        return peewee.NodeList((super().ddl(ctx), peewee.SQL("AUTOINCREMENT")))


class Record(peewee.Model):
    """A table. None is bound to a database, so that engines stay apart: read with `Engine.select(query)`."""

    class Meta:
        table_function = staticmethod(lambda model: model.__name__.removesuffix("Record").lower())


class BlobRecord(Record):
    """The source of a DAG file, or a graph."""

    digest = peewee.TextField(primary_key=True)
    pinned = peewee.BooleanField()  # A run uses it, so it outlives the file's next edit.
    data = peewee.BlobField()  # With secrets masked.
    secret_data = peewee.TextField(null=True)  # If it holds any: the whole source and those secrets, encrypted.


class FileRecord(Record):
    """The last import of a file in the DAG folder."""

    path = peewee.TextField(primary_key=True)
    signatures = _JsonField()  # Of the file, and of the local files that it read.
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
    """A DAG as it was last described, and its place in its schedule."""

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
    extras = _JsonField(null=True)  # What `tinyflow_dag_extras` gave, if anything.

    @staticmethod
    def has_extras() -> Any:
        """A condition for a query, spelt as its index has it."""
        return peewee.SQL("extras IS NOT NULL")


DagRecord.add_index(DagRecord.index(DagRecord.dag_id, where=DagRecord.has_extras(), name="dag_with_extras"))


class RunRecord(_WithOrigin):
    """A run, with the code and the graph that it keeps."""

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
    params = _JsonField(null=True)  # The defaults that its DAG's params had, with secrets masked.
    cause = _JsonField(null=True)  # The command, task or asset events that started it.
    fileloc = peewee.TextField()
    source = peewee.TextField(null=True)
    graph = peewee.TextField()
    earlier_sources = _JsonField(null=True)  # Each source that it had before a clear, as [digest, until when].
    owner = peewee.TextField(null=True, index=True)  # The scheduler that has work left on it.
    revision = peewee.IntegerField()  # Raised by a change that the owner did not make, so that it reads the run again.
    made_way = peewee.BooleanField(null=True)  # It is back in the queue for the sake of an earlier run.
    clear_number = peewee.IntegerField(null=True)  # How often it was cleared after it had ended.

    class Meta:
        indexes = (
            (("dag_id", "run_id"), True),
            (("dag_id", "logical_date"), True),
            (("state", "dag_id", "queued_at"), False),
        )


# The order in which runs are listed. SQLite takes no table name in an index's expression.
RunRecord.add_index(RunRecord.dag_id, peewee.SQL("coalesce(logical_date, run_after)"), name="run_by_date")

TaskKey = tuple[str, int]  # A task instance within its run: its task id and its map index.


def task_label(task_id: str, map_index: int) -> str:
    return task_id if map_index < 0 else f"{task_id}[{map_index}]"


class _OfTask(Record):
    run = peewee.IntegerField()
    task_id = peewee.TextField()
    map_index = peewee.IntegerField()

    @property
    def label(self) -> str:
        return task_label(self.task_id, self.map_index)

    @property
    def instance_key(self) -> TaskKey:
        return self.task_id, self.map_index


class _OfTry(_OfTask):
    try_number = peewee.IntegerField()
    state = peewee.TextField(null=True)
    queued_at = _MomentField(null=True)
    start_date = _MomentField(null=True)
    end_date = _MomentField(null=True)
    error = peewee.TextField(null=True)
    rendered = _JsonField(null=True)  # Its template fields as text, masked and shortened.
    peak_memory = peewee.IntegerField(null=True)  # In bytes.
    cpu_time = peewee.FloatField(null=True)  # In seconds.


class TaskRecord(_OfTry):
    """A task instance, with its latest try.

    One that has an `end_date` and no state is withheld: its run was stopped before it began, and only a clear lets it.
    """

    max_tries = peewee.IntegerField()  # A failed try with a number up to this is retried.
    due = _MomentField(null=True)  # Its next try or poke, or when its trigger times out.
    resume = _JsonField(null=True)  # How this try goes on after a reschedule or deferral.
    skips = _JsonField(null=True)  # The tasks that it chose to skip.
    # These are the parts of its `CacheReport`.
    cached = peewee.BooleanField(null=True)
    cache_reason = peewee.TextField(null=True)
    cache_key = peewee.TextField(null=True)
    cache_entry = peewee.TextField(null=True)
    # These are set for as long as a process of its try may be alive.
    spool = peewee.TextField(null=True)
    executor = peewee.TextField(null=True)
    handle = peewee.TextField(null=True)  # What that executor needs in order to adopt it.

    @property
    def signal(self) -> Signal | None:
        """The signal that it is waiting for."""
        if self.state == TaskState.DEFERRED and "signal" in self.resume:
            return Signal(*self.resume["signal"])
        return None

    class Meta:
        primary_key = peewee.CompositeKey("run", "task_id", "map_index")
        without_rowid = True


TaskRecord.add_index(TaskRecord.index(TaskRecord.spool, where=peewee.SQL("spool IS NOT NULL")))
TaskRecord.add_index(TaskRecord.index(TaskRecord.state, where=peewee.SQL("state = 'failed'")))
TaskRecord.add_index(TaskRecord.index(TaskRecord.cache_key, where=peewee.SQL("cache_key IS NOT NULL")))


class TryRecord(_OfTry):
    """An earlier try of a task instance."""

    class Meta:
        primary_key = peewee.CompositeKey("run", "task_id", "map_index", "try_number")
        without_rowid = True


class XComRecord(_OfTask):
    """A value that a task returned or pushed."""

    id = peewee.AutoField()
    key = peewee.TextField()
    length = peewee.IntegerField(null=True)  # If a task can be expanded over it.
    value = peewee.TextField()
    files = _JsonField(null=True)  # The digests of the result files that the value refers to.

    class Meta:
        indexes = ((("run", "task_id", "key", "map_index"), True),)

    @staticmethod
    def has_files() -> Any:
        """A condition for a query, spelt as its index has it."""
        return peewee.SQL("files IS NOT NULL")


XComRecord.add_index(XComRecord.index(XComRecord.files, where=XComRecord.has_files()))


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


class TimerRecord(Record):
    """A time at which a run's DAG is owed a callback of the kind "timer"."""

    run = peewee.IntegerField()
    name = peewee.TextField()
    due = _MomentField(index=True)

    class Meta:
        primary_key = peewee.CompositeKey("run", "name")


class AssetEventRecord(_OfTask):
    """An update of an asset. One that no task made has the run 0 and an empty `task_id`."""

    id = _SerialField()
    uri = peewee.TextField(index=True)
    name = peewee.TextField(index=True)
    through = peewee.TextField(null=True, index=True)  # The alias that it was updated through.
    extra = _JsonField()
    timestamp = _MomentField()

    @staticmethod
    def match_for(asset: Mapping[str, str]) -> tuple[str, str]:
        """The column and the value by which the events of a described asset or alias are known."""
        if "uri" in asset:
            return "uri", asset["uri"]
        if "name" in asset:
            return "name", asset["name"]
        return "through", asset["alias"]

    @classmethod
    def is_of(cls, asset: Mapping[str, str]) -> Any:
        """A condition for a query: it updates this described asset or alias."""
        column, value = cls.match_for(asset)
        return cls._meta.fields[column] == value


class _AssetReaderRecord(Record):
    """An asset or alias that a DAG is scheduled on. By these, an event costs nothing for the DAGs of other assets."""

    dag_id = peewee.TextField()
    reference = peewee.TextField(index=True)
    has_news = peewee.BooleanField(index=True)  # The DAG's condition may have been met since it was last looked at.

    class Meta:
        table_name = "asset_reader"
        primary_key = peewee.CompositeKey("dag_id", "reference")


class MissedRecord(Record):
    """Slots that were passed over: those due from `first` until before `until`."""

    id = peewee.AutoField()
    dag_id = peewee.TextField(index=True)
    first = _MomentField()
    until = _MomentField()


class PoolRecord(Record):
    """A number of slots that tasks share."""

    name = peewee.TextField(primary_key=True)
    slots = peewee.IntegerField()
    description = peewee.TextField()


class NoteRecord(Record):
    """A JSON value that a plugin keeps for itself."""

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


class _PluginVersionRecord(Record):
    """How many of a plugin's migrations have been applied."""

    plugin = peewee.TextField(primary_key=True)
    version = peewee.IntegerField()

    class Meta:
        table_name = "plugin_version"


_TABLES: tuple[type[Record], ...] = (
    BlobRecord,
    FileRecord,
    DagRecord,
    RunRecord,
    TaskRecord,
    TryRecord,
    XComRecord,
    LogRecord,
    CallbackRecord,
    TimerRecord,
    AssetEventRecord,
    _AssetReaderRecord,
    MissedRecord,
    PoolRecord,
    NoteRecord,
    SecretRecord,
    _PluginVersionRecord,
)


def _to_format_2(database: peewee.SqliteDatabase) -> None:
    """A step is plain SQL, because the records above describe only the latest format."""
    sql: Callable[..., sqlite3.Cursor] = database.execute_sql
    sql("CREATE TABLE plugin_version (plugin TEXT NOT NULL PRIMARY KEY, version INTEGER NOT NULL)")
    sql("ALTER TABLE file RENAME COLUMN stamps TO signatures")
    sql("ALTER TABLE run ADD COLUMN secret_conf TEXT")
    sql("ALTER TABLE run ADD COLUMN made_way INTEGER")

    # An origin was one string, such as "test:script:/path".
    for table in ("dag", "run"):
        sql(f"ALTER TABLE {table} RENAME COLUMN origin TO origin_kind")
        sql(f"ALTER TABLE {table} ADD COLUMN origin_program TEXT NOT NULL DEFAULT ''")
        sql(f"ALTER TABLE {table} ADD COLUMN is_test INTEGER NOT NULL DEFAULT 0")
        for (packed,) in sql(f"SELECT DISTINCT origin_kind FROM {table}").fetchall():
            kind, _, program = packed.removeprefix("test:").partition(":")
            values = [kind, program, packed.startswith("test:"), packed]
            sql(f"UPDATE {table} SET origin_kind = ?, origin_program = ?, is_test = ? WHERE origin_kind = ?", values)

    # So was a worker: its executor, spool and handle, with spaces between.
    sql("DROP INDEX taskrecord_worker")
    sql("ALTER TABLE task RENAME COLUMN worker TO spool")
    sql("ALTER TABLE task ADD COLUMN executor TEXT")
    sql("ALTER TABLE task ADD COLUMN handle TEXT")
    sql("CREATE INDEX taskrecord_spool ON task (spool) WHERE spool IS NOT NULL")
    for (packed,) in sql("SELECT spool FROM task WHERE spool IS NOT NULL").fetchall():
        sql("UPDATE task SET executor = ?, spool = ?, handle = ? WHERE spool = ?", [*packed.split(" ", 2), packed])

    # The tasks that a stop kept from starting are withheld.
    sql("UPDATE task SET end_date = (SELECT end_date FROM run WHERE id = task.run) WHERE state IS NULL")


def _to_format_3(database: peewee.SqliteDatabase) -> None:
    sql: Callable[..., sqlite3.Cursor] = database.execute_sql
    sql("ALTER TABLE run ADD COLUMN earlier_sources TEXT")
    sql("CREATE INDEX taskrecord_state ON task (state) WHERE state = 'failed'")
    sql("ALTER TABLE run ADD COLUMN params TEXT")
    sql("DROP INDEX runrecord_state_dag_id")
    sql("CREATE INDEX runrecord_state_dag_id_queued_at ON run (state, dag_id, queued_at)")
    sql("ALTER TABLE dag ADD COLUMN extras TEXT")
    sql("CREATE INDEX dag_with_extras ON dag (dag_id) WHERE extras IS NOT NULL")
    sql("CREATE TABLE timer (run INTEGER NOT NULL, name TEXT NOT NULL, due REAL NOT NULL, PRIMARY KEY (run, name))")
    sql("CREATE INDEX timerrecord_due ON timer (due)")
    sql("ALTER TABLE task ADD COLUMN cached INTEGER")
    for column in ("cache_reason", "cache_key", "cache_entry"):
        sql(f"ALTER TABLE task ADD COLUMN {column} TEXT")
    sql("CREATE INDEX taskrecord_cache_key ON task (cache_key) WHERE cache_key IS NOT NULL")
    sql("ALTER TABLE blob ADD COLUMN secret_data TEXT")
    for table in ("task", "try"):
        sql(f"ALTER TABLE {table} ADD COLUMN peak_memory INTEGER")
        sql(f"ALTER TABLE {table} ADD COLUMN cpu_time REAL")
    sql("ALTER TABLE xcom ADD COLUMN files TEXT")
    sql("CREATE INDEX xcomrecord_files ON xcom (files) WHERE files IS NOT NULL")
    sql("ALTER TABLE run ADD COLUMN clear_number INTEGER")
    # It is filled as each DAG is stored again, which an upgrade causes.
    columns = "dag_id TEXT NOT NULL, reference TEXT NOT NULL, has_news INTEGER NOT NULL"
    sql(f"CREATE TABLE asset_reader ({columns}, PRIMARY KEY (dag_id, reference))")
    for column in ("reference", "has_news"):
        sql(f"CREATE INDEX _assetreaderrecord_{column} ON asset_reader ({column})")


# A change to the tables comes with a step here: the first takes a file from format 1 to format 2, and so on.
# Servers began at format 3, so later steps are to use peewee's migrator, which speaks every dialect.
_MIGRATIONS: list[Callable[[Any], None]] = [_to_format_2, _to_format_3]
_FORMAT = len(_MIGRATIONS) + 1
_APPLICATION_ID = int.from_bytes(b"tnfl")


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _write_whole(path: str, data: bytes) -> None:
    """Write a file so that no reader and no power cut ever sees part of it."""
    partial = f"{path}.{os.getpid()}.part"
    with open(partial, "wb", opener=_open_private) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


Signature = list[int] | None  # Of a file: its time, size and inode. None if there is no such file.


def file_signature(path: str) -> Signature:
    """What changes when a file or folder does."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_mtime_ns, status.st_size, status.st_ino]


class Lock:
    """An OS lock on a file. It dies with its holder, which is how we know who is alive."""

    _open: ClassVar[weakref.WeakSet[Lock]] = weakref.WeakSet()
    fd = -1

    def __init__(self, path: str | Path) -> None:
        self.fd = _open_private(str(path), os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self._open.add(self)

    def acquire(self, wait: bool = False) -> bool:
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def release(self) -> None:
        fcntl.flock(self.fd, fcntl.LOCK_UN)

    def detach(self) -> int:
        """Hand the descriptor over."""
        fd = self.fd
        self.fd = -1
        return fd

    def close(self, close: Callable[[int], None] = os.close) -> None:
        # `os.close` is bound early, since this may run while the interpreter shuts down.
        if self.fd >= 0:
            close(self.detach())

    __del__ = close

    @staticmethod
    def is_held(path: str | Path) -> bool:
        try:
            with open(path, "rb", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            return False
        return False

    @classmethod
    def close_inherited(cls) -> None:
        for lock in list(cls._open):
            lock.close()


os.register_at_fork(after_in_child=Lock.close_inherited)  # Or a child would keep its dead parent "alive".


class Presence:
    """Which schedulers are alive, and how to wake them. This one knows those of one machine, by their locks."""

    def __init__(self, settings: Settings) -> None:
        self._folder = settings.run_folder

    @functools.cached_property
    def home_id(self) -> str:
        """Tells this home from a copy of it, and survives a move."""
        return f"{os.stat(self._folder).st_ino:x}"

    def new_name(self) -> str:
        """A name for a scheduler. The names of its spools and other files begin with it and a dot."""
        return f"{os.getpid()}-{os.urandom(3).hex()}_{self.home_id}"

    @staticmethod
    def owner_of(file_name: str) -> str | None:
        """The scheduler that a file in the run folder belongs to, if it is any one's."""
        match = re.match(r"(\d+-\w+)\.", file_name)
        return match[1] if match else None

    @staticmethod
    def home_of(name: str) -> str:
        """The `home_id` in the name of a scheduler or a spool."""
        return name.partition(".")[0].partition("_")[2]

    def is_copied(self, name: str) -> bool:
        """Whether a scheduler or spool on record is that of another home, which this one is a copy or backup of."""
        return self.home_of(name) not in ("", self.home_id)

    def join(self, name: str, is_passive: bool) -> Membership:
        """Called inside a transaction."""
        return Membership(self._folder, name)

    def is_alive(self, name: str | None) -> bool:
        return name is not None and Lock.is_held(self._folder / f"{name}.lock")

    def hosts(self) -> list[str]:
        """The machine of each loop that is using the database: schedulers, scripts and commands."""
        return [socket.gethostname() for path in self._folder.glob("*.lock") if Lock.is_held(path)]

    def leader(self) -> str | None:
        """The machine of the scheduler that serves the DAG folder, if one does."""
        return socket.gethostname() if Lock.is_held(self._folder / "scheduler") else None

    def keeps_dags(self) -> bool:
        """Whether the stored DAGs are to follow this home's files, and not those of another machine."""
        return True

    def guard_tries(self) -> None:
        """Called inside a transaction, before tries get processes of their own on this machine."""

    def follow(self, context: ExecutorContext, attempt: Attempt, spool: Spool, handle: str) -> Worker | None:
        """The worker of a try that a scheduler started on its own machine, if that is not this one."""
        return None

    def wake_all(self) -> None:
        """Tell every scheduler of this database to look at it."""
        for path in self._folder.glob("*.wake"):
            with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
                pipe.write(b".")


class Membership:
    """One scheduler's lock, which shows that it is alive, and its wake-up pipe."""

    def __init__(self, folder: Path, name: str) -> None:
        self._path = path = f"{folder}/{name}"
        self._lead: Lock | None = None
        self._lead_path = folder / "scheduler"
        self._lock = Lock(f"{path}.lock")
        self._lock.acquire(wait=True)
        os.mkfifo(f"{path}.wake", 0o600)
        self.pipe = os.open(f"{path}.wake", os.O_RDWR | os.O_NONBLOCK)

    def start(self) -> None:
        """The transaction in which it has joined is committed."""

    def take_lead(self) -> bool:
        """Become the one scheduler that serves the DAG folder. False while another is."""
        self._lead = self._lead or Lock(self._lead_path)
        return self._lead.acquire()

    def check(self) -> None:
        """Raise `DatabaseLost` if another scheduler has taken it for dead. Called at the start of each turn."""

    def confirm(self) -> None:
        """Likewise, but after the turn's commit and before anything is started."""

    def is_confirmed(self) -> bool:
        """Whether it is sure that no other scheduler has taken it for dead. Safe from another thread."""
        return True

    def wake(self) -> None:
        """Safe from a signal handler or another thread."""
        with suppress(OSError):
            os.write(self.pipe, b".")

    def leave(self) -> None:
        for suffix in (".wake", ".lock"):
            Path(self._path + suffix).unlink(missing_ok=True)
        pipe = self.pipe
        self.pipe = -1  # First, so that a late wake-up cannot reach whatever gets that number next.
        os.close(pipe)
        self._lock.close()
        if self._lead:
            self._lead.close()


R = TypeVar("R", bound=Record)
_Verb = Literal["select", "insert", "replace", "update", "delete"]


class _Statement(NamedTuple):
    sql: str
    order: list[int]  # For each placeholder, the position of its value.
    converters: list[tuple[int, Callable[[Any], Any]]]  # By position, for the values that SQLite cannot take as is.


def _to_sql(query: Any, dialect: type[peewee.Database]) -> str:
    sql: str = dialect(None).get_sql_context().sql(query).query()[0]
    return sql


@functools.cache
def _prepare(
    dialect: Any,
    verb: _Verb,
    record: type[Record],
    columns: tuple[str, ...],
    where: tuple[str, ...],
    nulls: tuple[str, ...],
) -> _Statement:
    """The SQL for rows with given keys. peewee takes thirty times as long to build it as SQLite takes to run it."""
    fields = record._meta.fields
    written = () if verb == "select" else columns
    placeholders = [peewee.SQL(f"?{position}") for position in range(len(written + where))]
    values = {fields[name]: placeholders[position] for position, name in enumerate(written)}
    query: Any
    if verb == "select":
        query = record.select(*(fields[name] for name in columns))
        if dialect is not peewee.SqliteDatabase:  # Which gives the rows in the order of the index that it uses.
            query = query.order_by(*record._meta.get_primary_keys())
    elif verb == "insert":
        query = record.insert(values)
        if dialect.returning_clause and record._meta.auto_increment:  # It has no other way to give the new id.
            query = query.returning(record._meta.primary_key)
    elif verb == "replace":
        query = record.insert(values).on_conflict_replace()
    elif verb == "update":
        query = record.update(values)
    else:
        query = record.delete()
    for position, name in enumerate(where, len(written)):
        operation, value = ("IS", peewee.SQL("NULL")) if name in nulls else ("=", placeholders[position])
        query = query.where(peewee.Expression(fields[name], operation, value))
    sql = _to_sql(query, dialect)
    converters = [
        (position, fields[name].db_value)
        for position, name in enumerate(written + where)
        if isinstance(fields[name], _MomentField | _JsonField)
    ]
    order = [int(position) for position in re.findall(r"\?(\d+)", sql)]
    return _Statement(re.sub(r"\?\d+", dialect.param, sql), order, converters)


class _Table(Generic[R]):
    """The rows of one table that have given values. These are the statements on a task's path, so their SQL is kept."""

    def __init__(self, store: Store, record: type[R]) -> None:
        self._store = store
        self._record = record

    def _run(self, verb: _Verb, columns: Iterable[str], given: list[Any], where: dict[str, Any]) -> Any:
        nulls: tuple[str, ...] = ()
        if None in where.values():
            nulls = tuple(name for name, value in where.items() if value is None)
        sql, order, converters = _prepare(self._store.dialect, verb, self._record, tuple(columns), tuple(where), nulls)
        given += where.values()
        for position, convert in converters:
            given[position] = convert(given[position])
        return self._store.database.connection.execute(sql, [given[position] for position in order])

    def _ask(self, build: Callable[[], Any], *arguments: Any) -> list[Any]:
        """The rows of a query that a scheduler makes again and again. It has a ? for each argument."""
        sql = _sql_of(build, self._store.dialect)
        return list(self._store.database.connection.execute(sql, arguments).fetchall())

    def rows(self, columns: Iterable[str], /, **where: Any) -> list[Any]:
        """Tuples of the named columns, as the database holds them."""
        rows: list[Any] = self._run("select", columns, [], where).fetchall()
        return rows

    def column(self, name: str, /, **where: Any) -> list[Any]:
        return [value for (value,) in self.rows((name,), **where)]

    def find(self, /, **where: Any) -> list[R]:
        fields = self._record._meta.fields
        converted = [
            (name, field.python_value)
            for name, field in fields.items()
            if isinstance(field, _MomentField | _JsonField | peewee.BooleanField)
        ]
        records = []
        for row in self.rows(fields, **where):
            record = self._record(__no_default__=True)
            record.__data__ = data = dict(zip(fields, row, strict=True))
            for name, convert in converted:
                if data[name] is not None:
                    data[name] = convert(data[name])
            records.append(record)
        return records

    def first(self, /, **where: Any) -> R | None:
        return next(iter(self.find(**where)), None)

    def insert(self, /, **values: Any) -> int:
        """Gives the new row's id."""
        return int(self._run("insert", values, [*values.values()], {}).lastrowid or 0)

    def replace(self, /, **values: Any) -> None:
        self._run("replace", values, [*values.values()], {})

    def update(self, where: dict[str, Any], /, **values: Any) -> int:
        return int(self._run("update", values, [*values.values()], where).rowcount)

    def delete(self, /, **where: Any) -> int:
        return int(self._run("delete", (), [], where).rowcount)


@functools.cache
def _sql_of(build: Callable[[], Any], dialect: Any) -> str:
    return _to_sql(build(), dialect).replace("?", dialect.param)


def _secrets_in_source(source: bytes, path: str, settings: Settings) -> list[str]:
    text = source.decode(errors="replace")
    found = settings.bundled.hook.tinyflow_secrets_in_source(text=text, path=path, settings=settings)
    return sorted(set().union(*found))


class _Blobs(_Table[BlobRecord]):
    def read(self, digest: str | None) -> bytes:
        return bytes(self.column("data", digest=digest)[0])

    def put(self, data: bytes) -> str:
        """Store data unless it is there already, and give its digest."""
        digest = hashlib.sha256(data).hexdigest()[:32]
        if not self.column("pinned", digest=digest):
            self.insert(digest=digest, pinned=False, data=data)
        return digest

    def put_source(self, source: bytes, path: str) -> str:
        """As `put`, for a DAG's file. One that holds secrets is stored twice: masked, and encrypted."""
        secrets = _secrets_in_source(source, path, self._store.settings)
        if not secrets:
            return self.put(source)
        masked, _ = _mask(source, {secret.encode(errors="replace") for secret in secrets})
        try:
            token = self._store.cipher.encrypt(json.dumps([source.decode("latin-1"), secrets]))
            digest = self._store.cipher.digest(source)
        except TinyflowError:  # The key is lost. A try that needs this source will say so.
            token = ""
            digest = hashlib.sha256(b"no key" + masked).hexdigest()[:32]
        if not self.column("pinned", digest=digest):
            self.insert(digest=digest, pinned=False, data=masked, secret_data=token)
        return digest

    def read_source(self, digest: str | None) -> tuple[bytes, list[str]]:
        """A whole source, and the secrets in it, which whoever runs it must mask."""
        ((data, token),) = self.rows(("data", "secret_data"), digest=digest)
        if token is None:
            return bytes(data), []
        source, secrets = json.loads(self._store.cipher.decrypt(token))
        return source.encode("latin-1"), secrets

    def encrypt_old_sources(self) -> bool:
        """Store again the sources that formats 1 and 2 kept in clear. True if any held a secret."""
        store = self._store
        has_changed = False
        for old in {*store.dags.column("source"), *store.runs.column("source")}.intersection(self.column("digest")):
            new = self.put_source(self.read(old), ".py")
            if new != old:
                self.update({"digest": new}, pinned=True)
                self.delete(digest=old)
                store.runs.update({"source": old}, source=new)
                for dag in store.dags.find(source=old):  # A cron job's description is its command.
                    details = dag.details | {"description": None, "doc_md": None}
                    store.dags.update({"dag_id": dag.dag_id}, source=new, details=details)
                has_changed = True
        return has_changed

    def pin(self, digest: str | None) -> None:
        self.update({"digest": digest, "pinned": False}, pinned=True)


class _Touched(NamedTuple):
    """What some transactions have changed."""

    dag_ids: Collection[str] | None  # The DAGs whose own rows or runs are among it. None stands for any.
    has_dag_rows: bool = True  # It is not only runs.


class _LogEntry(NamedTuple):
    name: str
    dag_ids: list[str] | None
    has_dag_rows: bool


class _ChangeLog:
    """Which DAGs the last transactions have touched, so that a scheduler need not look at all the others.

    It is one note: a list of entries, each with a random name. A reader that does not find the last one that it has
    read, having fallen behind or had its database restored, looks at everything.
    """

    _WHERE: ClassVar[dict[str, str]] = {"topic": "tinyflow", "key": "changes"}
    _MOST_ENTRIES = 32
    _MOST_DAGS = 32  # In one entry.

    def __init__(self, notes: _Table[NoteRecord]) -> None:
        self._notes = notes
        self._dag_ids: set[str] = set()
        self._has_any = False
        self._has_dags = False

    def add(self, record: type[Record], dag_ids: Iterable[str] | None) -> None:
        if dag_ids is None:
            self._has_any = True
        else:
            self._dag_ids.update(dag_ids)
        self._has_dags |= record is DagRecord

    def _entries(self) -> list[_LogEntry]:
        texts = self._notes.column("value", **self._WHERE)
        return [_LogEntry(*entry) for text in texts for entry in json.loads(text)]

    def write(self) -> None:
        """Store what has been added, in the transaction that made those changes."""
        if not (self._dag_ids or self._has_any):
            return
        is_any = self._has_any or len(self._dag_ids) > self._MOST_DAGS
        entry = _LogEntry(os.urandom(6).hex(), None if is_any else sorted(self._dag_ids), self._has_dags)
        self._notes.replace(**self._WHERE, value=[*self._entries(), entry][-self._MOST_ENTRIES :])
        self._dag_ids = set()
        self._has_any = False
        self._has_dags = False

    def since(self, name: str | None) -> tuple[_Touched, str | None]:
        """What was touched after the entry with this name, and the name of the last one."""
        self.write()  # The reader's own transaction counts too.
        entries = self._entries()
        names = [entry.name for entry in entries]
        last = names[-1] if names else None
        if name not in names:
            return _Touched(None), last
        later = entries[names.index(name) + 1 :]
        has_dags = any(one.has_dag_rows for one in later)
        if any(one.dag_ids is None for one in later):
            return _Touched(None, has_dags), last
        return _Touched({dag_id for one in later for dag_id in one.dag_ids or ()}, has_dags), last


class _LoggedTable(_Table[R]):
    """One whose rows each belong to a DAG. Every write to it goes into the change log."""

    def _log(self, row: Mapping[str, Any]) -> None:
        dag_ids = [row["dag_id"]] if "dag_id" in row else self.column("dag_id", **row)
        self._store.change_log.add(self._record, dag_ids)

    def insert(self, /, **values: Any) -> int:
        self._log(values)
        return super().insert(**values)

    def replace(self, /, **values: Any) -> None:
        self._log(values)
        super().replace(**values)

    def update(self, where: dict[str, Any], /, **values: Any) -> int:
        self._log(where)
        return super().update(where, **values)

    def delete(self, /, **where: Any) -> int:
        self._log(where)
        return super().delete(**where)


def _scheduled_dags(column: Any) -> Any:
    is_served = peewee.SQL("origin_kind IN ('file', 'app')")
    return DagRecord.select(column).where(DagRecord.active, ~DagRecord.paused, is_served, ~DagRecord.is_test)


def _dags_due() -> Any:
    return _scheduled_dags(DagRecord.dag_id).where(peewee.SQL("next_run_after > ? AND next_run_after <= ?"))


def _dags_with_news() -> Any:
    with_news = _AssetReaderRecord.select(_AssetReaderRecord.dag_id).where(peewee.SQL("has_news = TRUE"))
    return _scheduled_dags(DagRecord.dag_id).where(DagRecord.dag_id.in_(with_news))


def _next_slot() -> Any:
    query = _scheduled_dags(DagRecord.next_run_after).where(peewee.SQL("next_run_after > ?"))
    return query.order_by(DagRecord.next_run_after).limit(peewee.SQL("1"))


class _Dags(_LoggedTable[DagRecord]):
    def due_between(self, after: float, until: float) -> list[str]:
        """The ids of those that are switched on, and whose next slot comes due in this time."""
        return [dag_id for (dag_id,) in self._ask(_dags_due, after, until)]

    def with_news(self) -> list[str]:
        """The ids of those that are switched on, and whose assets may have been updated."""
        return [dag_id for (dag_id,) in self._ask(_dags_with_news)]

    def next_due(self, now: float) -> float:
        """When the first slot that is still to come is due."""
        return min((due for (due,) in self._ask(_next_slot, now)), default=math.inf)

    def touched_after(self, now: datetime, grace: timedelta) -> list[DagRecord]:
        """Those whose schedule was worked out by a clock that was ahead of this one."""
        missed = MissedRecord.select(MissedRecord.dag_id).where(MissedRecord.until > now)
        imported = FileRecord.select(FileRecord.path).where(FileRecord.parsed_at > now + grace)
        is_ahead = (DagRecord.last_end > now) | (DagRecord.first_seen > now)
        is_ahead |= DagRecord.dag_id.in_(missed) | DagRecord.file.in_(imported)
        return self._store.select(DagRecord.select().where(DagRecord.active, is_ahead))


class OwnedRun(NamedTuple):
    id: int
    dag_id: str
    owner: str
    origin: Origin


class QueuedRun(NamedTuple):
    queued_at: float
    id: int
    origin_kind: str
    origin_program: str
    is_test: bool
    owner: str | None
    run_after: float
    logical_date: float | None
    reason: str | None

    @property
    def origin(self) -> Origin:
        return Origin(OriginKind(self.origin_kind), self.origin_program, bool(self.is_test))

    @property
    def place(self) -> float:
        """Its place among runs that depend on the past. One that has only teardowns left goes first."""
        if self.reason:
            return -math.inf
        return math.inf if self.logical_date is None else self.logical_date


def _runs_of_others() -> Any:
    origin = (RunRecord.origin_kind, RunRecord.origin_program, RunRecord.is_test)
    query = RunRecord.select(RunRecord.id, RunRecord.dag_id, RunRecord.owner, *origin)
    # As two ranges of its index, which leave out the asker's own runs however many they are.
    return query.where(peewee.SQL("owner > '' AND owner < ?")).union_all(query.where(peewee.SQL("owner > ?")))


def _next_queued_dag() -> Any:
    return RunRecord.select(peewee.fn.min(RunRecord.dag_id)).where(peewee.SQL("state = 'queued' AND dag_id > ?"))


def _queued_runs() -> Any:
    columns = (RunRecord._meta.fields[name] for name in QueuedRun._fields)
    query = RunRecord.select(*columns).where(peewee.SQL("state = 'queued' AND dag_id = ? AND (queued_at, id) > (?, ?)"))
    return query.order_by(RunRecord.queued_at, RunRecord.id).limit(peewee.SQL("32"))


class _EarlierRun(NamedTuple):
    id: int
    run_id: str


def _run_before() -> Any:
    query = RunRecord.select(RunRecord.id, RunRecord.run_id)
    query = query.where(peewee.SQL("dag_id = ? AND logical_date < ? AND run_type != ?"))
    return query.order_by(RunRecord.logical_date.desc()).limit(peewee.SQL("1"))


class _Runs(_LoggedTable[RunRecord]):
    def move(self, run: RunRecord, state: RunState, **changes: Any) -> bool:
        """The one door for a run's state. It brings `run` up to date if the move lands."""
        has_landed = bool(self.update({"id": run.id, "state": run.state}, state=state, **changes))
        if has_landed:
            run.__data__.update(changes, state=state)
        return has_landed

    def change(self, run: RunRecord, **changes: Any) -> None:
        """Change anything but its state, in its row and in `run`."""
        self.update({"id": run.id}, **changes)
        run.__data__.update(changes)

    def count(self, dag: DagRecord, state: RunState) -> int:
        """How many runs in this state count towards the DAG's `max_active_runs`."""
        return len(self.column("id", state=state, dag_id=dag.dag_id, **dag.origin.columns()))

    def dags_with_queued(self) -> Iterator[str]:
        """Each is one step in an index, however many runs it has queued."""
        dag_id = ""
        while True:
            ((dag_id,),) = self._ask(_next_queued_dag, dag_id)
            if dag_id is None:
                return
            yield dag_id

    def queued(self, dag_id: str) -> Iterator[QueuedRun]:
        """In the order in which they were queued. They are read only as far as they are asked for."""
        last = (-math.inf, 0)
        while True:
            page = self._ask(_queued_runs, dag_id, *last)
            if not page:
                return
            yield from map(QueuedRun._make, page)
            last = page[-1][:2]

    def owned(self, but_by: str = "") -> list[OwnedRun]:
        """The runs that some scheduler, alive or not, has work left on."""
        rows = self._ask(_runs_of_others, but_by, but_by)
        return [
            OwnedRun(key, dag_id, owner, Origin(OriginKind(kind), program, bool(is_test)))
            for key, dag_id, owner, kind, program, is_test in rows
        ]

    def unfinished(self) -> list[RunRecord]:
        return self.find(state=RunState.QUEUED) + self.find(state=RunState.RUNNING)

    def matching(self, *conditions: Any, limit: int | None = None) -> list[RunRecord]:
        """Latest logical date first."""
        date = peewee.fn.coalesce(RunRecord.logical_date, RunRecord.run_after)
        query = RunRecord.select().order_by(date.desc(), RunRecord.id.desc()).limit(limit)
        return self._store.select(query.where(*conditions) if conditions else query)

    def newest(self, *conditions: Any) -> RunRecord | None:
        """The one that was made last."""
        query = RunRecord.select().where(*conditions).order_by(RunRecord.id.desc()).limit(1)
        return next(iter(self._store.select(query)), None)

    def before(self, run: RunRecord, manual_too: bool) -> _EarlierRun | None:
        """The run of the same DAG with the logical date before this one's."""
        rows = self._ask(_run_before, run.dag_id, run.logical_date.timestamp(), "" if manual_too else "manual")
        return _EarlierRun._make(rows[0]) if rows else None

    def with_xcoms(self, dag_id: str, until: float, limit: int, where: Mapping[str, Any]) -> list[int]:
        """The ids of the last runs up to a date that have such an XCom, oldest first."""
        date = peewee.fn.coalesce(RunRecord.logical_date, RunRecord.run_after)
        matches = [XComRecord._meta.fields[name] == value for name, value in where.items()]
        has_any = peewee.fn.EXISTS(XComRecord.select(XComRecord.id).where(XComRecord.run == RunRecord.id, *matches))
        query = RunRecord.select(RunRecord.id).where(RunRecord.dag_id == dag_id, date <= until, has_any)
        query = query.order_by(date.desc()).limit(limit if limit > 0 else None)
        return [run.id for run in reversed(self._store.select(query))]

    def queued_after(self, moment: datetime) -> list[RunRecord]:
        is_asked_for = RunRecord.run_type != "scheduled"
        query = RunRecord.select().where(RunRecord.state == RunState.QUEUED, RunRecord.queued_at > moment, is_asked_for)
        return self._store.select(query)


class LiveTry(NamedTuple):
    """A try of which a process may be alive."""

    run: int
    task_id: str
    map_index: int
    try_number: int
    state: str | None
    due: float | None
    executor: str
    spool: str
    handle: str

    @property
    def is_waiting(self) -> bool:
        """Whether it is a sensor that has given up its slots."""
        return self.state == TaskState.RUNNING and self.due is not None


def _live_tries() -> Any:
    columns = (TaskRecord._meta.fields[name] for name in LiveTry._fields)
    return TaskRecord.select(*columns).where(peewee.SQL("spool IS NOT NULL"))  # As the index has it.


class _SeenTask(Protocol):
    """A task instance as its mover last saw it."""

    task_id: Any
    map_index: Any
    state: Any
    try_number: Any


class _TaskTable(_Table[TaskRecord]):
    def move(self, run: int, task: _SeenTask, state: str | None, **changes: Any) -> bool:
        """The one door for a task's state. False if the row is no longer in the state and try that `task` saw."""
        if not (state is None or state in FINISHED or state in _MOVES.get(task.state, ())):
            raise TinyflowError(f"Task {task.task_id!r} cannot go from {task.state} to {state}.")
        if state is None:
            changes.setdefault("end_date", None)  # Or it would be withheld.
        # sqlite3 takes plain text more quickly than an enum.
        changes["state"] = None if state is None else str(state)
        seen = {
            "run": run,
            "task_id": task.task_id,
            "map_index": task.map_index,
            "try_number": task.try_number,
            "state": None if task.state is None else str(task.state),
        }
        return bool(self._run("update", changes, [*changes.values()], seen).rowcount)

    def add(self, run: int, spec: TaskSpec, map_index: int) -> None:
        self.insert(run=run, task_id=spec.task_id, map_index=map_index, try_number=0, max_tries=spec.retries)

    def keep_try(self, run: int, key: TaskKey, state: str | None = None) -> None:
        """Copy a task's latest try into its history, before its row is used for the next."""
        task = self.first(run=run, task_id=key[0], map_index=key[1])
        if task and task.start_date and task.state not in (None, TaskState.UP_FOR_RETRY):
            values = {name: getattr(task, name) for name in TryRecord._meta.fields}
            values["state"] = state or task.state
            self._store.tries.replace(**values)

    def live(self) -> list[LiveTry]:
        return [LiveTry(*row) for row in self._ask(_live_tries)]

    def timed_after(self, run: int, moment: datetime) -> list[TaskRecord]:
        """The unfinished ones that are due, or that began, after a moment."""
        is_later = (TaskRecord.due > moment) | (TaskRecord.start_date > moment)
        query = TaskRecord.select().where(TaskRecord.run == run, TaskRecord.state.not_in(list(FINISHED)), is_later)
        return self._store.select(query)


class XComRow(NamedTuple):
    task_id: str
    map_index: int
    key: str
    text: str  # The value, as `Codec` encodes it.


_HOLDS_SECRETS = '{"__type__": "secret"'  # How an encoded value begins if it must be stored encrypted.
_ENCRYPTED = "!"
_FILE_REFERENCE = '{"__type__": "file", "value": {"digest": "'  # In a user's text, these quotes would be escaped.


def _files_of(text: str) -> list[str]:
    """The digests of the result files that an encoded value refers to."""
    if _FILE_REFERENCE not in text:
        return []
    return sorted(set(re.findall(re.escape(_FILE_REFERENCE) + "([0-9a-f]{64})", text)))


def _next_xcom_key() -> Any:
    key = XComRecord.key
    return XComRecord.select(peewee.fn.min(key)).where(peewee.SQL("run = ? AND task_id = ?"), key > peewee.SQL("?"))


class _XComs(_Table[XComRecord]):
    _MOST_KEYS_TRIED = 16

    def put(self, run: int, task: TaskKey, key: str, text: str, length: int | None) -> None:
        files = _files_of(text) or None
        if text.startswith((_HOLDS_SECRETS, _ENCRYPTED)):
            text = _ENCRYPTED + self._store.cipher.encrypt(text)
        self.replace(run=run, task_id=task[0], map_index=task[1], key=key, length=length, value=text, files=files)

    def read(self, run: int, **where: Any) -> list[XComRow]:
        """Oldest first."""
        columns = ("id", "task_id", "map_index", "key", "value")
        if where.keys() == {"task_id", "map_index"}:
            keys = self.keys_of(run, (where["task_id"], where["map_index"]))
            rows = [row for key in keys for row in self.rows(columns, run=run, key=key, **where)]
        else:
            rows = self.rows(columns, run=run, **where)
        return [XComRow(task_id, map_index, key, self.open(text)) for _, task_id, map_index, key, text in sorted(rows)]

    def remove(self, run: int, task: TaskKey, keep: Collection[str] = ()) -> None:
        """Delete those of a task instance, but for some keys."""
        for key in self.keys_of(run, task):
            if key not in keep:
                self.delete(run=run, task_id=task[0], map_index=task[1], key=key)

    def keys_of(self, run: int, task: TaskKey) -> list[str]:
        """The keys that an instance may have.

        The index has the key before the map index, so a search for an instance would pass all the others. They mostly
        share a few keys, and each of those is one step.
        """
        task_id, map_index = task
        keys = [""]  # It sorts before all others, and may be a key itself.
        while map_index >= 0 and len(keys) <= self._MOST_KEYS_TRIED:
            ((key,),) = self._ask(_next_xcom_key, run, task_id, keys[-1])
            if key is None:
                return keys
            keys.append(key)
        return self.column("key", run=run, task_id=task_id, map_index=map_index)

    def open(self, text: str) -> str:
        return self._store.cipher.decrypt(text[1:]) if text.startswith(_ENCRYPTED) else text


def _first_timer() -> Any:
    return TimerRecord.select(peewee.fn.min(TimerRecord.due))


class _Timers(_Table[TimerRecord]):
    def first_due(self) -> float:
        due: float | None = self._ask(_first_timer)[0][0]
        return math.inf if due is None else due

    def due_by(self, now: datetime) -> list[TimerRecord]:
        return self._store.select(TimerRecord.select().where(TimerRecord.due <= now).order_by(TimerRecord.due))

    def next_after(self, now: datetime) -> float:
        query = TimerRecord.select().where(TimerRecord.due > now).order_by(TimerRecord.due).limit(1)
        return min((float(timer.due.timestamp()) for timer in self._store.select(query)), default=math.inf)


def _last_event() -> Any:
    return AssetEventRecord.select(peewee.fn.max(AssetEventRecord.id))


def _reference(column: str, value: str) -> str:
    """Stands for the events that have this value in this column."""
    return hashlib.sha256(f"{column} {value}".encode(errors="replace")).hexdigest()[:32]


class _AssetReaders(_Table[_AssetReaderRecord]):
    def keep(self, dag_id: str, condition: StoredCondition | None) -> None:
        self.delete(dag_id=dag_id)
        for asset in asset_leaves(condition) if condition else ():
            self.replace(dag_id=dag_id, reference=_reference(*AssetEventRecord.match_for(asset)), has_news=True)

    def has_news(self, dag_id: str) -> bool:
        return any(self.column("has_news", dag_id=dag_id))

    def set_news(self, dag_id: str, has_news: bool) -> None:
        self.update({"dag_id": dag_id}, has_news=has_news)


class _AssetEvents(_Table[AssetEventRecord]):
    def insert(self, /, **values: Any) -> int:
        for column in ("uri", "name", "through"):
            if values.get(column):
                self._store.asset_readers.update({"reference": _reference(column, values[column])}, has_news=True)
        return super().insert(**values)

    def last_id(self) -> int:
        return self._ask(_last_event)[0][0] or 0

    def ids_after(self, cursor: int, asset: Mapping[str, str], limit: int | None = None) -> list[int]:
        query = AssetEventRecord.select(AssetEventRecord.id).limit(limit)
        query = query.where(AssetEventRecord.id > cursor, AssetEventRecord.is_of(asset))
        return [event.id for event in self._store.select(query)]


class _Cipher:
    """Encrypts with the home's key, which is made with the first secret."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._path = store.settings.key_file
        self._is_key_checked = False

    def _fernet(self) -> Fernet:
        from cryptography.fernet import Fernet

        try:
            return Fernet(self._path.read_bytes())
        except (OSError, ValueError) as error:
            advice = "Put it back from a backup. "
            advice += "If it is lost, delete the stored Variables and Connections and add them again."
            if self._store.database.key_id():
                advice = f"Copy it from a machine that uses {self._store.database.name}."
            raise TinyflowError(f"Cannot read the key to the stored secrets, {self._path}: {error}. {advice}") from None

    def make_key(self) -> None:
        """A key that is missing beside stored secrets has been lost, and a new one would hide that."""
        if self._path.exists():
            return
        import base64

        with self._store.write():
            if self._path.exists() or self._store.secrets.column("kind") or self._store.database.key_id():
                return
            _write_whole(str(self._path), base64.urlsafe_b64encode(os.urandom(32)))

    def encrypt(self, text: str) -> str:
        self.make_key()
        fernet = self._fernet()
        if not self._is_key_checked:
            self._is_key_checked = self._store.database.check_key(self.digest(b"key"))
        return fernet.encrypt(text.encode(errors="surrogatepass")).decode()

    def digest(self, data: bytes) -> str:
        """A digest against which no guess at a password can be tried without the key. Call it after `encrypt`."""
        return hashlib.blake2b(data, key=self._path.read_bytes()[:64], digest_size=16).hexdigest()

    def decrypt(self, token: str) -> str:
        from cryptography.fernet import InvalidToken

        try:
            return self._fernet().decrypt(token).decode(errors="surrogatepass")
        except InvalidToken:
            advice = "Put back the key that this database was used with."
            raise TinyflowError(f"{self._path} does not open the stored secrets. {advice}") from None


_MOUNTS = "/proc/self/mounts"
_NETWORK_FILE_SYSTEMS = (
    "nfs nfs4 cifs smb3 smbfs afpfs webdav ceph afs lustre fuse.sshfs fuse.glusterfs fuse.s3fs fuse.gcsfuse fuse.rclone"
).split()


def _mounts() -> dict[str, str]:
    """The kind of file system at each mount point. Importing psutil would slow every command, so Linux is read."""
    if os.path.exists(_MOUNTS):
        with open(_MOUNTS, errors="surrogateescape") as file:
            return {point.replace("\\040", " "): kind for _, point, kind, *_ in map(str.split, file)}
    import psutil

    return {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}


def _refuse_network(database: Path) -> None:
    path = os.path.realpath(database)
    mounts = _mounts()
    above = [point for point in mounts if path.startswith(os.path.join(point, ""))]
    kind = mounts[max(above, key=len)] if above else ""
    if kind in _NETWORK_FILE_SYSTEMS:
        raise StorageError(
            f"{database} is on a network file system ({kind}), where SQLite's locks cannot be trusted. "
            "Set TINYFLOW__CORE__STATE_FOLDER to a folder on a local disk."
        )


def _create_files(settings: Settings) -> None:
    _create_run_folder(settings)
    with suppress(FileExistsError):  # Closing a file that exists would drop this process's SQLite locks on it.
        os.close(_open_private(str(settings.database), os.O_CREAT | os.O_EXCL))


def _create_run_folder(settings: Settings) -> None:
    """It and the other state files are kept out of git."""
    settings.database.parent.mkdir(0o700, parents=True, exist_ok=True)
    settings.run_folder.mkdir(0o700, exist_ok=True)
    (settings.run_folder / ".gitignore").write_text("*\n")
    checkouts = [folder for folder in settings.database.parents if (folder / ".git/info").is_dir()]
    if checkouts:
        with suppress(OSError), (checkouts[0] / ".git/info/exclude").open("a") as exclude:
            for path in (Path(f"{settings.database}*"), settings.key_file):
                exclude.write(f"\n/{path.relative_to(checkouts[0])}")
            exclude.write("\n")


class Database:
    """What holds a store's tables: an SQLite file, or a plugin's server. Only what differs between those is here."""

    name: str  # Fit to show.
    queries: peewee.Database  # It builds and runs peewee's queries, on the calling thread's connection.
    presence: Presence

    @property
    def connection(self) -> Any:
        """The calling thread's. It has `execute` and `in_transaction`, as one of sqlite3 does."""
        raise NotImplementedError

    def close(self) -> None:
        """Close the calling thread's connection. The next use opens another."""
        raise NotImplementedError

    def begin(self, patience: float) -> None:
        """Begin a transaction, beside which no other writes. After `patience` seconds, raise `DatabaseBusy`."""
        raise NotImplementedError

    def commit(self) -> None:
        """It is on disk once this returns."""
        raise NotImplementedError

    def end(self) -> None:
        """End the transaction, and undo it unless it was committed."""
        raise NotImplementedError

    def version(self) -> int:
        """It changes whenever another connection has written."""
        raise NotImplementedError

    def format(self) -> int:
        """That of the tables, or 0 if there are none yet."""
        raise NotImplementedError

    def set_format(self, number: int) -> None:
        raise NotImplementedError

    def identity(self) -> str:
        """What tells it from any other, a copy of it included. It is the same for all who use it."""
        raise NotImplementedError

    def tables(self) -> list[str]:
        """The names of the engine's and the plugins' tables."""
        raise NotImplementedError

    def create_table(self, record: type[Record]) -> None:
        """Make it, unless it exists."""
        peewee.SchemaManager(record, self.queries).create_all()

    def next_id(self, table: str) -> int:
        """No row of this table has had this id, or a higher one."""
        raise NotImplementedError

    def set_next_id(self, table: str, number: int) -> None:
        raise NotImplementedError

    def size(self) -> int:
        """In bytes."""
        raise NotImplementedError

    def snapshot(self) -> AbstractContextManager[None]:
        """For a `with` block whose queries all see one moment. Writers do not wait for it."""
        raise NotImplementedError

    def copy_to(self, path: Path) -> None:
        """Write one snapshot as an SQLite file."""
        raise NotImplementedError

    def contained(self) -> AbstractContextManager[None]:
        """For a `with` block in which a statement may fail, and must not spoil the open transaction by that."""
        return nullcontext()

    def explain(self, error: Exception) -> None:
        """Raise a `StorageError` in place of an error that is about the database or the state folder."""
        if isinstance(error, sqlite3.OperationalError | peewee.OperationalError | OSError):
            advice = "Check the free space and permissions there."
            if isinstance(error, OSError) and error.errno == errno.EMFILE:
                advice = "Raise the limit with `ulimit -n`, or lower [core] parallelism."
            raise StorageError(f"Cannot use {self.name}: {error}. {advice}") from error

    def key_id(self) -> str | None:
        """That of the key which its users share, where each of them has a copy of their own."""
        return None

    def check_key(self, key_id: str) -> bool:
        """Raise unless this is the key that its users share. The first one becomes that. True if that is on disk."""
        return True

    def damage(self) -> list[str]:
        """The first few faults in how the tables are kept."""
        return []

    def reclaim_space(self) -> None:
        """Give back the space that deletions have freed."""

    def erase_deleted(self) -> None:
        """Overwrite what may be left of deleted rows."""


class _ThreadState(threading.local):
    connection: sqlite3.Connection | None = None
    side_lock: Lock | None = None  # It keeps checkpoints and writes apart, which older SQLites may not.


class _SqliteFile(Database):
    """Each thread has its own connection, and every commit is synced."""

    def __init__(self, settings: Settings) -> None:
        self.name = str(settings.database)
        self.presence = Presence(settings)
        # Syncing a log that is being overwritten is quicker than syncing one that grows, so it is kept short.
        pragmas = {"synchronous": "FULL", "fullfsync": 1, "journal_size_limit": 1 << 24, "wal_autocheckpoint": 250}
        self.queries = peewee.SqliteDatabase(self.name, pragmas=pragmas, timeout=5)
        self._settings = settings
        self._thread = _ThreadState()
        try:
            self._open()
        except Exception as error:
            self.explain(error)
            raise

    def _open(self) -> None:
        _refuse_network(self._settings.database)
        if not self._settings.database.exists():
            _create_files(self._settings)
        is_new = not self.format()
        self._settings.run_folder.mkdir(0o700, exist_ok=True)
        if is_new:
            self.connection.execute("PRAGMA auto_vacuum = INCREMENTAL")  # So that pruning can give space back.
            self._lock_and_run("PRAGMA journal_mode = WAL", patience=60).release()

    def format(self) -> int:
        version, owner, tables = self.connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version, pragma_application_id"
        ).fetchone()
        if tables and owner != _APPLICATION_ID:
            raise StorageError(f"{self.name} belongs to another program. Give tinyflow a file of its own.")
        return int(version)

    def set_format(self, number: int) -> None:
        self.connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        self.connection.execute(f"PRAGMA user_version = {number}")

    def identity(self) -> str:
        return f"{socket.gethostname()}:{self._settings.database.resolve()}"

    def tables(self) -> list[str]:
        return [name for name in self.queries.get_tables() if not name.startswith("sqlite_")]

    def next_id(self, table: str) -> int:
        rows = self.connection.execute("SELECT seq FROM sqlite_sequence WHERE name = ?", [table]).fetchall()
        rows += self.connection.execute(f'SELECT coalesce(max(rowid), 0) FROM "{table}"').fetchall()
        return int(max(rows)[0]) + 1

    def set_next_id(self, table: str, number: int) -> None:
        self.connection.execute("DELETE FROM sqlite_sequence WHERE name = ?", [table])
        self.connection.execute("INSERT INTO sqlite_sequence VALUES (?, ?)", [table, number - 1])

    def size(self) -> int:
        return self._settings.database.stat().st_size

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        self.connection.execute("BEGIN")
        try:
            yield
        finally:
            self.connection.rollback()

    def copy_to(self, path: Path) -> None:
        with closing(sqlite3.connect(path)) as target:
            self.connection.backup(target)

    @property
    def connection(self) -> sqlite3.Connection:
        connection = self._thread.connection
        if connection is None:
            connection = self._thread.connection = self.queries.connection()
        return connection

    def close(self) -> None:
        if not self.queries.is_closed():
            with suppress(OSError):  # Closing may checkpoint. If a writer has the side lock, we are not the last.
                self._side_lock().acquire()
            self.queries.close()
        if self._thread.side_lock:
            self._thread.side_lock.close()
        self._thread.connection = None
        self._thread.side_lock = None

    def explain(self, error: Exception) -> None:
        super().explain(error)
        if type(error) in (sqlite3.DatabaseError, peewee.DatabaseError):
            advice = "Restore it from a backup, or move it away to start afresh."
            raise StorageError(f"Cannot read {self.name}: {error}. {advice}") from error

    def _side_lock(self) -> Lock:
        if self._thread.side_lock is None:
            self._thread.side_lock = Lock(self._settings.run_folder / "write")
        return self._thread.side_lock

    def _lock_and_run(self, sql: str, patience: float) -> Lock:
        """Take the side lock and run a statement, trying for `patience` seconds. The caller releases the lock."""
        lock = self._side_lock()
        deadline = time.monotonic() + patience
        while True:
            has_side_lock = lock.acquire()
            if has_side_lock:
                try:
                    self.connection.execute(sql)
                    return lock
                except BaseException as error:
                    lock.release()
                    if getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_BUSY:
                        raise
            if time.monotonic() > deadline:
                raise DatabaseBusy(self.name, by_us=not has_side_lock)
            time.sleep(0.0005)

    def begin(self, patience: float) -> None:
        self._lock_and_run("BEGIN IMMEDIATE", patience)

    def commit(self) -> None:
        self.connection.execute("COMMIT")  # Unlike `commit()`, this keeps its compiled statement.

    def end(self) -> None:
        self.connection.rollback()
        self._side_lock().release()

    def version(self) -> int:
        version: int = self.connection.execute("PRAGMA data_version").fetchone()[0]
        return version

    def damage(self) -> list[str]:
        return [text for (text,) in self.connection.execute("PRAGMA integrity_check(10)").fetchall() if text != "ok"]

    def reclaim_space(self) -> None:
        free = self._free_pages()
        while free:
            self.begin(patience=120)
            try:
                # The sqlite3 module may take only one step of this statement, and a step frees one page.
                for _ in range(min(free, 2000)):
                    self.connection.execute("PRAGMA incremental_vacuum(1)").fetchall()
                self.commit()
            finally:
                self.end()
            left = self._free_pages()
            if left >= free:
                break
            free = left
        # The file shrinks at a checkpoint, which no write may race.
        with closing(Lock(self._settings.run_folder / "write")) as lock:
            lock.acquire(wait=True)
            self.connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _free_pages(self) -> int:
        return int(self.connection.execute("PRAGMA freelist_count").fetchone()[0])

    def erase_deleted(self) -> None:
        for sql in ("VACUUM", "PRAGMA wal_checkpoint(TRUNCATE)"):
            self._lock_and_run(sql, patience=60).release()


def _open_database(settings: Settings) -> Database:
    if not settings.database_url:
        return _SqliteFile(settings)
    database: Database = settings.bundled.hook.tinyflow_database(url=settings.database_url, settings=settings)
    if not settings.run_folder.exists():
        _create_run_folder(settings)
    return database


_savepoint_depth: ContextVar[int] = ContextVar("savepoint_depth", default=0)


class Store:
    """The tables of one database, and its transactions."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = _open_database(settings)
        self.dialect: Any = type(self.database.queries)  # peewee's class for this kind of database.
        self.presence = self.database.presence
        self.cipher = _Cipher(self)
        self.blobs = _Blobs(self, BlobRecord)
        self.files = _Table(self, FileRecord)
        self.dags = _Dags(self, DagRecord)
        self.runs = _Runs(self, RunRecord)
        self.tasks = _TaskTable(self, TaskRecord)
        self.tries = _Table(self, TryRecord)
        self.xcoms = _XComs(self, XComRecord)
        self.logs = _Table(self, LogRecord)
        self.callbacks = _Table(self, CallbackRecord)
        self.timers = _Timers(self, TimerRecord)
        self.asset_events = _AssetEvents(self, AssetEventRecord)
        self.asset_readers = _AssetReaders(self, _AssetReaderRecord)
        self.missed = _Table(self, MissedRecord)
        self.pools = _Table(self, PoolRecord)
        self.notes = _Table(self, NoteRecord)
        self.secrets = _Table(self, SecretRecord)
        self.change_log = _ChangeLog(self.notes)
        self.graph = functools.lru_cache(64)(self._read_graph)
        self._pid = os.getpid()
        self._edits = 0
        with self.errors():
            if self._format() != _FORMAT:
                self._migrate()

    def _read_graph(self, digest: str) -> Graph:
        return Graph(json.loads(self.blobs.read(digest)))

    def _format(self) -> int:
        number = self.database.format()
        if number > _FORMAT:
            raise StorageError(
                f"{self.database.name} has format {number}, from a newer tinyflow; this one reads formats up to "
                f"{_FORMAT}. Upgrade tinyflow. The file was not changed."
            )
        return number

    def _migrate(self) -> None:
        with self.write():
            number = self._format()  # Another process may have got here first.
            if number:
                for step in _MIGRATIONS[number - 1 :]:
                    step(self.database.queries)
            else:
                for table in _TABLES:
                    self.database.create_table(table)
            held_secrets = 0 < number < 3 and self.blobs.encrypt_old_sources()
            self.database.set_format(_FORMAT)
        if held_secrets:
            self.database.erase_deleted()

    def close(self) -> None:
        """Close this thread's connection. The next use opens another."""
        if os.getpid() == self._pid:
            self.database.close()

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Turn the errors that are about the database into a `StorageError`."""
        try:
            yield
        except Exception as error:
            self.database.explain(error)
            raise

    @contextmanager
    def write(self, patience: float = 120) -> Iterator[None]:
        """A transaction, or part of the one that is open. If the block raises, none of its writes are kept."""
        database = self.database
        if database.connection.in_transaction:
            with self._savepoint():
                yield
            return
        if os.getpid() != self._pid:
            raise StorageError("A forked process cannot write through its parent's Engine. Open it after the fork.")
        edits = self._edits
        try:
            database.begin(patience)
            try:
                yield
                self.change_log.write()
                database.commit()
            finally:
                database.end()
        except Exception as error:
            database.explain(error)
            raise
        if self._edits != edits:
            self.presence.wake_all()

    @contextmanager
    def _savepoint(self) -> Iterator[None]:
        connection = self.database.connection
        name = f"part_{_savepoint_depth.get()}"  # MySQL forgets a savepoint when an inner one takes its name.
        connection.execute(f"SAVEPOINT {name}")
        depth = _savepoint_depth.set(_savepoint_depth.get() + 1)
        try:
            yield
        except BaseException:
            if connection.in_transaction:  # After some errors, such as a full disk, SQLite has undone it all.
                connection.execute(f"ROLLBACK TO SAVEPOINT {name}")
                connection.execute(f"RELEASE SAVEPOINT {name}")
            raise
        finally:
            _savepoint_depth.reset(depth)
        connection.execute(f"RELEASE SAVEPOINT {name}")

    @contextmanager
    def edit(self) -> Iterator[None]:
        """A transaction that schedulers must hear of."""
        with self.write():
            self._edits += 1
            yield

    def epoch(self) -> tuple[int, int]:
        """Changes whenever another connection has written, or `edit` was used."""
        return self.database.version(), self._edits

    def select(self, query: Any) -> list[Any]:
        return list(query.clone().execute(self.database.queries))  # A query that has been run would give its old rows.

    def delete_run(self, run: RunRecord) -> None:
        for table in (self.tasks, self.tries, self.xcoms, self.logs, self.callbacks, self.timers):
            table.delete(run=run.id)
        self.runs.delete(id=run.id)


class Storage:
    """Care of the database as a whole, and of the tables that plugins keep in it."""

    def __init__(self, store: Store) -> None:
        self.database = store.database
        self._store = store
        self._versions = _Table(store, _PluginVersionRecord)

    @property
    def identity(self) -> str:
        """What tells this database from any other. It is the same on every machine that uses it."""
        return self.database.identity()

    def migrate(self, plugin: str, steps: Sequence[Callable[[], None]]) -> None:
        """Run those of a plugin's migrations that this database has not had, all or none. Add steps only at the end."""
        if self._versions.column("version", plugin=plugin) == [len(steps)]:
            return
        with self._store.write():
            version = max(self._versions.column("version", plugin=plugin), default=0)
            if version > len(steps):
                raise TinyflowError(f"The tables of {plugin} are from a newer version of that plugin. Upgrade it.")
            for step in steps[version:]:
                step()
            self._versions.replace(plugin=plugin, version=len(steps))

    def create_table(self, record: type[Record]) -> None:
        self.database.create_table(record)

    def add_column(self, field: Any) -> None:
        """Add a field that may be null to its table, unless that was made with it."""
        from playhouse.migrate import SchemaMigrator

        queries = self.database.queries
        table = field.model._meta.table_name
        if field.column_name not in [column.name for column in queries.get_columns(table)]:
            SchemaMigrator.from_database(queries).add_column(table, field.column_name, copy.copy(field)).run()

    def damage(self) -> list[str]:
        """The first few faults in how the tables are kept."""
        with self._store.errors():
            return self.database.damage()

    def check_writable(self) -> None:
        with self._store.write(patience=10):
            pass

    def copy_to(self, path: Path) -> None:
        """Write one snapshot as an SQLite file. Writers do not wait for it."""
        self.database.copy_to(path)

    def empty(self) -> None:
        """Delete the rows of every table. The plugins' tables keep their shapes, and so their versions."""
        with self._store.write():
            for table in self.database.tables():
                if table != _PluginVersionRecord._meta.table_name:
                    peewee.Table(table).delete().execute(self.database.queries)

    def reclaim_space(self) -> None:
        with self._store.errors():
            self.database.reclaim_space()


# ══ Logs and masking ══════════════════════════════════════════════════════════════════════════════════════════════════
# How secrets are kept out of what is stored or shown, and how a try's output gets from its file into the database.


def _mask(data: bytes, secrets: Collection[bytes], is_final: bool = True) -> tuple[bytes, int]:
    """`data` with each secret as ***, and how many bytes that covers. Unless final, it may end in half a secret."""
    if not secrets:
        return data, len(data)
    pattern = re.compile(b"|".join(map(re.escape, sorted(secrets, key=len, reverse=True))))
    end = len(data) if is_final else _end_of_whole_text(data, secrets, pattern)
    return pattern.sub(b"***", data[:end]), end


def _end_of_whole_text(data: bytes, secrets: Collection[bytes], pattern: re.Pattern[bytes]) -> int:
    """Where to stop, so that neither the start of a secret nor a whole one is cut in two."""
    end = len(data)
    for start in range(max(0, len(data) - max(map(len, secrets)) + 1), len(data)):
        if any(secret.startswith(data[start:]) for secret in secrets):
            end = start
            break
    for match in pattern.finditer(data):
        if match.start() < end < match.end():
            return match.start()
    return end


def mask_text(text: str, secrets: Collection[bytes]) -> str:
    masked, _ = _mask(text.encode(errors="replace"), secrets)
    return masked.decode(errors="replace")


# Ids, and what the scheduler decides with. Any other field, also one that is added later, is masked.
_TASK_STRUCTURE = frozenset(
    "task_id operator upstream group guard inputs size mapped_group callbacks inlets outlets trigger_rule weight_rule "
    "pool queue executor retries priority_weight priorities pool_slots max_active_tis_per_dag "
    "max_active_tis_per_dagrun".split()
)
_DETAILS_STRUCTURE = frozenset(
    "dialect schedule timetable assets timezone missed_runs max_active_runs max_active_tasks "
    "max_consecutive_failed_dag_runs".split()
)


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
        if isinstance(value, str) and any(secret in value for secret in self.secrets):
            return self.text(value)
        if type(value) is int and str(value) in self.secrets:
            return "***"
        return value

    def name(self, name: str) -> str:
        """A tag or an owner. One that is a plain word, such as "postgres", is no leak of a password like it."""
        return name if re.fullmatch(self._COMMON_WORD, name) else self.text(name)

    def identifier(self, name: str) -> str:
        """A name that things are looked up by. A short or plain password may well turn up in one by chance."""
        for secret in sorted(self.secrets, key=len, reverse=True):
            if len(secret) >= 8 and not re.fullmatch(self._COMMON_WORD, secret):
                name = name.replace(secret, "***")
        return name

    def refuse_secret_in(self, name: str, what: str) -> None:
        """For a name that can be neither masked nor encrypted."""
        if self.identifier(name) != name:
            raise AirflowException(f"{what} is stored as it is, so it must not hold a secret. Use another.")

    def fields(self, fields: Mapping[str, Json], structure: Collection[str]) -> Json:
        """All fields masked, apart from those named in `structure`, which the scheduler decides with."""
        return {name: value if name in structure else self.value(value) for name, value in fields.items()}

    def description(self, graph: StoredGraph, details: DagDetails) -> tuple[StoredGraph, DagDetails]:
        """A DAG's graph and details, as `describe` makes them."""
        if not self.secrets:
            return graph, details
        return self._graph(graph), self._details(details)

    def _graph(self, graph: StoredGraph) -> StoredGraph:
        masked: Json = dict(graph)
        masked["tasks"] = [self._task(task) for task in graph["tasks"]]
        masked["groups"] = [self.fields(group, ("id", "parent", "mapped")) for group in graph["groups"]]
        masked["labels"] = [[up, down, self.value(label)] for up, down, label in graph["labels"]]
        return cast("StoredGraph", masked)

    def _task(self, task: Mapping[str, Json]) -> Json:
        masked = self.fields(task, _TASK_STRUCTURE)
        if "owner" in task:
            masked["owner"] = self.name(str(task["owner"]))
        return masked

    def _details(self, details: DagDetails) -> DagDetails:
        masked = self.fields(details, _DETAILS_STRUCTURE)
        masked["tags"] = [self.name(tag) for tag in details["tags"]]
        masked["owners"] = [self.name(owner) for owner in details["owners"]]
        masked["params"] = {}
        for name, param in details["params"].items():
            shown = self.fields(param, ())
            if shown != param:
                shown["masked"] = True
            masked["params"][name] = shown
        return cast("DagDetails", masked)


class Spool:
    """The files of one task process: its output, which it also locks; the secrets it has seen; and its result."""

    CLAIMS = ".claims"  # The suffix of the file that lists the result files which it needs kept.

    def __init__(self, settings: Settings, name: str) -> None:
        self.settings = settings
        self.name = name
        self.path = f"{settings.run_folder}/{name}"
        self.lock: int | None = None  # In the task's process, the descriptor that holds it.

    def open(self) -> tuple[Lock, Lock]:
        """The file twice: locked, and to write output to. Children inherit copies of the second, so not the lock."""
        lock = Lock(self.path)
        lock.acquire(wait=True)
        return lock, Lock(self.path)

    def is_locked(self) -> bool:
        return Lock.is_held(self.path)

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

    def size(self) -> int:
        try:
            return os.stat(self.path).st_size
        except FileNotFoundError:
            return 0

    def append(self, text: str, suffix: str = "") -> None:
        with open(self.path + suffix, "ab", opener=_open_private) as file:
            file.write(text.encode(errors="replace"))

    def _write_patiently(self, write: Callable[[], None]) -> None:
        """A full disk is waited out, for as long as the try is wanted."""
        while self.exists():
            with suppress(OSError):
                return write()
            time.sleep(1)

    def put_file(self, suffix: str, message: Json) -> None:
        self._write_patiently(lambda: _write_whole(self.path + suffix, json.dumps(message).encode()))

    def ask(self, name: str, arguments: Json) -> Json:
        """Make a request through files, and wait until a scheduler has answered it."""
        stem = f".{os.urandom(6).hex()}"
        self.put_file(f"{stem}.ask", [name, arguments])
        Presence(self.settings).wake_all()
        while not os.path.exists(f"{self.path}{stem}.answer"):
            if not self.exists():
                raise StorageError("The try that this process belongs to is over.")
            time.sleep(0.02)
        path = Path(f"{self.path}{stem}.answer")
        answer = json.loads(path.read_bytes())
        path.unlink()
        return answer

    @staticmethod
    def answer(request: Path, answer: Json) -> None:
        """Reply to a request that was made with `ask`."""
        _write_whole(str(request.with_suffix(".answer")), json.dumps(answer).encode())
        request.unlink()

    def add_secret(self, secret: str) -> None:
        """It must be on record before the task can print it. The first line end follows any write that broke off."""
        line = f"\n{json.dumps(secret)}\n"
        try:
            self.append(line, ".secrets")
        except OSError:
            self._write_patiently(lambda: self.append(line, ".secrets"))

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
        masked, used = _mask(data, self.secrets(), final and len(data) < limit)
        return masked, offset + used

    def trim(self) -> None:
        """Give back the disk space of the middle, which no reader keeps, once the output is past its cap."""
        half = self.settings.getint("core", "max_log_bytes") // 2
        start = half + (2 << 20)
        end = self.size() - half
        if end > start:
            with suppress(OSError), open(self.path, "r+b") as file:
                _punch_hole(file.fileno(), start, end)

    def leave(self, result: Json) -> None:
        """Keep a result for the next scheduler. This is the only copy."""
        self.put_file(".outcome", result)

    def left_result(self) -> Json:
        with suppress(FileNotFoundError), open(f"{self.path}.outcome", "rb") as file:
            return json.load(file)
        return None

    def remove(self) -> None:
        for path in (f"{self.path}.outcome", f"{self.path}.secrets", self.path + self.CLAIMS, self.path):
            with suppress(FileNotFoundError):
                os.unlink(path)


def _punch_hole(fd: int, start: int, end: int) -> None:
    if sys.platform == "linux":
        import ctypes

        keep_size_and_punch_hole = 3
        ctypes.CDLL(None).fallocate(fd, keep_size_and_punch_hole, ctypes.c_int64(start), ctypes.c_int64(end - start))
    else:
        import struct

        f_punchhole = 99  # That of macOS, which takes whole blocks only.
        start += -start % 4096
        end -= end % 4096
        fcntl.fcntl(fd, f_punchhole, struct.pack("IIqq", 0, 0, start, end - start))


class LogPage(NamedTuple):
    """Part of a try's log."""

    text: str
    position: int  # Where to read on from.
    finished: bool  # The try is over and nothing is left to read.


class _StoredPiece(NamedTuple):
    position: int
    size: int
    spool: str
    spool_end: int


class _Piece(NamedTuple):
    position: int
    data: bytes
    spool_end: int = 0


class _LogCursor(NamedTuple):
    """How much has been stored: of the whole log, and of the present spool."""

    position: int
    offset: int


class TryLog:
    """The output of one try: pieces in the database, then the rest in the spool of a process that may still write."""

    def __init__(self, store: Store, spool: Spool | None, run: int, task: TaskKey, try_number: int) -> None:
        self._store = store
        self._spool = spool
        self._key = {"run": run, "task_id": task[0], "map_index": task[1], "try_number": try_number}
        self._cursor: _LogCursor | None = None

    @property
    def _half_of_cap(self) -> int:
        return int(self._store.settings.getint("core", "max_log_bytes")) // 2

    def _stored(self) -> list[_StoredPiece]:
        return sorted(map(_StoredPiece._make, self._store.logs.rows(_StoredPiece._fields, **self._key)))

    def is_stored(self) -> bool:
        return bool(self._stored())

    def _cursor_after(self, stored: list[_StoredPiece]) -> _LogCursor:
        if not stored:
            return _LogCursor(0, 0)
        last = stored[-1]
        is_same_spool = self._spool and self._spool.name == last.spool  # A try that pauses gets a new one.
        return _LogCursor(last.position + last.size, last.spool_end if is_same_spool else 0)

    def _unstored(self, spool: Spool, cursor: _LogCursor, is_final: bool) -> Iterator[_Piece]:
        """The further pieces, leaving out the middle past the cap."""
        position, offset = cursor
        size = spool.size()
        half = self._half_of_cap
        while offset < size:
            dropped = 0
            gap = size - half - offset
            if offset >= half and gap > 0:
                # A jump may land inside a secret, so what follows it is dropped as well.
                dropped = max(map(len, spool.secrets()), default=0)
                position += gap + dropped
                offset += gap
            data, end = spool.read(offset, is_final, min(1 << 20, max(half, 1 << 16)))
            if end == offset:
                return
            data = data[dropped:]
            if data:
                yield _Piece(position, data, end)
            position += len(data)
            offset = end

    def _insert(self, piece: _Piece, spool_name: str) -> None:
        self._store.logs.insert(**self._key, **piece._asdict(), size=len(piece.data), spool=spool_name)

    def store_more(self, is_final: bool) -> bool:
        """Store the next piece of the spool. False if there is more to store now."""
        spool = self._spool
        if not spool or not spool.size():
            return True
        self._cursor = self._cursor or self._cursor_after(self._stored())
        if not is_final:
            spool.trim()
            if self._cursor.offset >= self._half_of_cap:
                return True  # Which part is the tail is known only at the end.
        piece = next(self._unstored(spool, self._cursor, is_final), None)
        if not piece:
            return True
        self._insert(piece, spool.name)
        self._cursor = _LogCursor(piece.position + len(piece.data), piece.spool_end)
        return piece.spool_end >= spool.size()

    def append(self, data: bytes) -> None:
        """Add to the log of a try that has no process now, up to the cap."""
        position = self._cursor_after(self._stored()).position
        if position < self._half_of_cap:
            self._insert(_Piece(position, data), "")

    def _pieces_from(self, position: int, stored: list[_StoredPiece]) -> Iterator[_Piece]:
        for piece in stored:
            if piece.position + piece.size > position:
                (data,) = self._store.logs.column("data", **self._key, position=piece.position)
                yield _Piece(piece.position, data)
        if self._spool:
            yield from self._unstored(self._spool, self._cursor_after(stored), is_final=False)

    def read(self, position: int, limit: int) -> tuple[str, int]:
        """About `limit` bytes of text from `position`, which counts from the end if negative, and where it ends."""
        import codecs

        stored = self._stored()
        if position < 0:
            cursor = self._cursor_after(stored)
            unstored = self._spool.size() - cursor.offset if self._spool else 0
            position = max(0, cursor.position + unstored + position)
        text = ""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for piece in self._pieces_from(position, stored):
            if piece.position > position:
                gap = piece.position - position
                text += f"\n[... {gap:,} bytes left out: the log passed [core] max_log_bytes ...]\n"
                position = piece.position
            data = piece.data[position - piece.position :][: limit - len(text)]
            text += decoder.decode(data)
            position += len(data)
            if len(text) + 4 > limit:  # The next character may take four bytes.
                break
        undecoded, _ = decoder.getstate()
        return text, position - len(undecoded)


# ══ Changes to runs ═══════════════════════════════════════════════════════════════════════════════════════════════════
# Making, clearing, marking and stopping a run, in the database. Its owner sees the new revision and reads it again.

_MARKED_SUCCESS = "marked as success"
_MARKED_SKIPPED = "It was marked as skipped."
_USAGE = ("peak_memory", "cpu_time")
_NO_TRY = dict.fromkeys(("start_date", "end_date", "error", "due", "resume", "skips", "rendered", *_USAGE))
_NO_TRY |= dict.fromkeys(("cached", "cache_reason", "cache_key", "cache_entry"))
_NO_WORKER = dict.fromkeys(("executor", "spool", "handle"))
_CLOCK_GRACE = timedelta(minutes=1)  # A time that is further in the future than this was read from a wrong clock.


def _state_after_stop(reason: str) -> RunState:
    return RunState.SUCCESS if reason == _MARKED_SUCCESS else RunState.FAILED


def _whole_conf(store: Store, run: RunRecord) -> tuple[dict[str, Json], list[str]]:
    """A run's conf as it was given, and the secrets in it."""
    if not run.secret_conf:
        return run.conf, []
    conf, secrets = json.loads(store.cipher.decrypt(run.secret_conf))
    return conf, secrets


def _unsuccessful(graph: Graph, tasks: list[TaskRecord]) -> list[TaskRecord]:
    """The tasks that resuming a run runs again."""

    def is_settled(task: TaskRecord) -> bool:
        if task.state == TaskState.SKIPPED:
            return bool(task.start_date and not task.error)  # It chose to skip.
        return task.state in (TaskState.SUCCESS, TaskState.REMOVED, TaskState.RUNNING)

    unsettled = [task for task in tasks if not is_settled(task) and task.task_id in graph.nodes]
    # What was merely passed over is decided again, and can run only if something above it does.
    again = {task.task_id for task in unsettled if task.state != TaskState.SKIPPED or task.error}
    again |= graph.relatives(again, "downstream") & {task.task_id for task in unsettled}
    around = graph.with_setups(again) - again
    return [task for task in tasks if not is_settled(task) or task.task_id in around]


def _owed_teardowns(graph: Graph, tasks: list[TaskRecord]) -> list[TaskRecord]:
    """The teardowns that must still run if the work of these tasks is stopped."""
    begun = {task.task_id for task in tasks if task.start_date}
    succeeded = {task.instance_key for task in tasks if task.state == TaskState.SUCCESS}
    partly_succeeded = {task_id for task_id, _ in succeeded}

    def is_set_up(setup: TaskSpec, teardown: TaskRecord) -> bool:
        group = graph.nodes[teardown.task_id].mapped_group
        if teardown.map_index >= 0 and group and setup.mapped_group == group:
            return (setup.task_id, teardown.map_index) in succeeded
        return setup.task_id in partly_succeeded

    def is_owed(task: TaskRecord) -> bool:
        if task.task_id not in graph.teardown_waits or task.state in FINISHED:
            return False
        if task.state is None and task.end_date:
            return False  # An earlier stop withheld it.
        if task.state not in (None, TaskState.RESTARTING):
            return True
        parents = [graph.nodes[name] for name in graph.nodes[task.task_id].upstream]
        setups = [parent for parent in parents if parent.is_setup]
        if setups:
            return any(is_set_up(setup, task) for setup in setups)
        return not begun.isdisjoint(graph.relatives([task.task_id], "upstream"))

    return [task for task in tasks if is_owed(task)]


class RunMutations:
    """Changes to a whole run. Each is made inside the caller's transaction."""

    def __init__(self, store: Store, clock: Callable[[], float], tell: Callable[..., object]) -> None:
        """`tell` calls a plugin hook."""
        self._store = store
        self._clock = clock
        self._tell = tell

    def tell_plugins(self, hook: str, run: RunRecord, **more: Any) -> None:
        """What a plugin raises undoes its own writes, and not the change that it was told of."""
        try:
            with self._store.write():
                self._tell(hook, run=run, **more)
        except (StorageError, sqlite3.OperationalError):
            raise
        except Exception:
            log.exception("A plugin failed in %s, for run %s of %s.", hook, run.run_id, run.dag_id)

    def _now(self) -> datetime:
        return from_timestamp(self._clock())

    def create(self, dag: DagRecord, run_type: str, slot: DagRunInfo | None = None, **given: Any) -> RunRecord:
        now = self._now()
        values: dict[str, Any] = {"logical_date": None, "run_after": now, "conf": {}}
        if slot:
            values["logical_date"] = slot.logical_date
            values["run_after"] = slot.run_after
            values["data_interval_start"], values["data_interval_end"] = slot.data_interval
        values |= given
        values["run_id"] = values.get("run_id") or self._run_id(dag, run_type, values)
        self._refuse_twin(dag, "run_id", values["run_id"])
        self._refuse_twin(dag, "logical_date", values["logical_date"])
        values |= {
            "dag_id": dag.dag_id,
            "run_type": run_type,
            "state": RunState.QUEUED,
            "queued_at": now,
            "revision": 0,
        }
        values |= dag.origin.columns() | self.pin(dag)
        run = RunRecord(id=self._store.runs.insert(**values), **values)
        self._add_tasks(run, self._store.graph(run.graph).nodes.values(), removed={})
        if dag.extras:
            self.tell_plugins("tinyflow_run_queued", run, extras=dag.extras)
        return run

    @staticmethod
    def _run_id(dag: DagRecord, run_type: str, values: Mapping[str, Any]) -> str:
        named_after = values["logical_date"] or values["run_after"]
        if run_type == "scheduled" and dag.details["dialect"] == "airflow3":
            named_after = values["run_after"]
        return f"{run_type}__{named_after.isoformat()}"

    def _refuse_twin(self, dag: DagRecord, column: str, value: Any) -> None:
        twin = self._store.runs.first(dag_id=dag.dag_id, **{column: value}) if value else None
        if twin:
            raise DagRunAlreadyExists(
                f"DAG {dag.dag_id!r} already has a run with the {column.replace('_', ' ')} {value}: "
                f"{twin.run_id}, which is {twin.state}. Resume or clear that run to run it again."
            )

    def pin(self, dag: DagRecord) -> dict[str, Any]:
        """Keep a DAG's present source and graph, and give the columns by which a run refers to them."""
        self._store.blobs.pin(dag.source)
        self._store.blobs.pin(dag.graph)
        params = {name: param.get("default") for name, param in dag.details["params"].items()}
        return {"fileloc": dag.fileloc, "source": dag.source, "graph": dag.graph, "params": params or None}

    def use_code(self, run: RunRecord, dag: DagRecord) -> None:
        """Put a run on the DAG's present code and graph."""
        if (run.source, run.graph) == (dag.source, dag.graph):
            return
        graph = self._store.graph(dag.graph)
        new = graph.new_since(self._store.graph(run.graph))
        if run.source != dag.source:
            self._store.runs.change(run, earlier_sources=[*(run.earlier_sources or ()), [run.source, self._clock()]])
        self._store.runs.change(run, **self.pin(dag))
        present = set()
        removed = {}
        for task in self._store.tasks.find(run=run.id):
            if task.task_id in graph.nodes and task.task_id not in new:
                present.add(task.task_id)
            else:
                self._remove(run, task)
                removed[task.instance_key] = task
        for task_id in new:  # The results of its other shape are not this task's.
            self._store.xcoms.delete(run=run.id, task_id=task_id)
        self._add_tasks(run, [spec for name, spec in graph.nodes.items() if name not in present], removed)

    def _remove(self, run: RunRecord, task: TaskRecord) -> None:
        if task.state != TaskState.REMOVED:
            self._keep_try(run, task)
            self._store.tasks.move(run.id, task, TaskState.REMOVED)
            task.state = TaskState.REMOVED

    def _add_tasks(self, run: RunRecord, specs: Iterable[TaskSpec], removed: Mapping[TaskKey, TaskRecord]) -> None:
        """Give a run the instances of these tasks, bringing back those that an earlier edit removed."""
        run_key = run.id
        date = run.logical_date.timestamp() if run.logical_date else None
        limit = self._store.settings.getint("core", "max_mapped_instances")
        for spec in specs:
            if date and not (spec.start_date or date) <= date <= (spec.end_date or date):
                continue
            indexes: Iterable[int] = (-1,)
            if spec.size is not None:
                width = _measure(spec.size, lambda task_id, key: None)  # Known only if it depends on no result.
                if width and width <= limit:
                    indexes = range(width)
            for index in indexes:
                if (spec.task_id, index) in removed:
                    self._reset(run, removed[spec.task_id, index], spec)
                else:
                    self._store.tasks.add(run_key, spec, index)

    def revise(self, run: RunRecord) -> None:
        self._store.runs.change(run, revision=run.revision + 1)

    def clear(self, run: RunRecord, tasks: Iterable[TaskRecord]) -> None:
        """Make tasks run again, and their run too if it has ended. Their earlier tries stay on record."""
        specs = self._store.graph(run.graph).nodes
        for task in tasks:
            if task.task_id in specs and task.state != TaskState.REMOVED:
                self._keep_try(run, task)
                self._store.xcoms.remove(run.id, task.instance_key)
                self._reset(run, task, specs[task.task_id])
        if run.end_date:
            self._store.runs.change(run, clear_number=(run.clear_number or 0) + 1)
        if run.end_date or run.reason or run.made_way:
            self._store.runs.move(
                run, RunState.QUEUED, queued_at=self._now(), end_date=None, reason=None, made_way=None
            )
            dag = self._store.dags.first(dag_id=run.dag_id)
            if dag and dag.extras:
                self.tell_plugins("tinyflow_run_queued", run, extras=dag.extras)
        self.revise(run)

    def _keep_try(self, run: RunRecord, task: TaskRecord) -> None:
        state = None if task.state in FINISHED else TaskState.RESTARTING
        self._store.tasks.keep_try(run.id, task.instance_key, state)

    def _reset(self, run: RunRecord, task: TaskRecord, spec: TaskSpec) -> None:
        state = TaskState.RESTARTING if task.state == TaskState.RUNNING else None
        self._store.tasks.move(run.id, task, state, max_tries=task.try_number + spec.retries, **_NO_TRY)

    def unsuccessful(self, run: RunRecord) -> list[TaskRecord]:
        return _unsuccessful(self._store.graph(run.graph), self._store.tasks.find(run=run.id))

    def mark(self, run: RunRecord, task: TaskRecord, state: TaskState, why: str) -> None:
        error = None if state == TaskState.SUCCESS else why
        if task.state in FINISHED:
            self._keep_try(run, task)
        self._store.tasks.move(run.id, task, state, end_date=self._clock(), error=error, due=None, resume=None)

    def end(self, run: RunRecord, state: RunState, reason: str) -> None:
        """Record how a run ended, with the callbacks that it is owed."""
        self._store.runs.move(run, state, end_date=self._now(), reason=reason)
        self.tell_plugins("tinyflow_run_ended", run)
        kind = _CALLBACKS[state]
        if run.start_date and kind in self._store.graph(run.graph).callbacks:
            self.owe_callback(run, kind, reason)

    def owe_callback(self, run: RunRecord, kind: str, reason: str) -> None:
        """Record that the run's DAG is owed its callbacks of this kind."""
        self._store.runs.update({"id": run.id, "owner": None}, owner="gone")  # So that a scheduler adopts it.
        self._store.callbacks.insert(run=run.id, task_id="", map_index=-1, try_number=0, kind=kind, reason=reason)

    def owed_teardowns(self, run: RunRecord) -> list[TaskRecord]:
        """The teardowns that would still run if the run were stopped now. A second stop leaves none."""
        graph = self._store.graph(run.graph)
        if run.reason or not run.start_date or not graph.teardown_waits:
            return []
        return _owed_teardowns(graph, self._store.tasks.find(run=run.id))

    def halt(
        self, run: RunRecord, reason: str, task_state: TaskState = TaskState.FAILED, teardowns: bool = True
    ) -> list[TaskRecord]:
        """Stop a run's work, whose processes are then ended. The run ends now, or once its owed teardowns have run.

        The tasks that had begun take `task_state`. The others are withheld, unless they are all to be a success.
        It gives those that took the state.
        """
        marked = []
        owed = {task.instance_key for task in self.owed_teardowns(run)} if teardowns else set()
        for task in self._store.tasks.find(run=run.id):
            if task.state in FINISHED or task.instance_key in owed:
                continue
            if self._is_withheld_by_stop(task, task_state):
                self._store.tasks.move(run.id, task, None, end_date=self._clock())
            else:
                self.mark(run, task, task_state, f"The run was stopped: {reason}.")
                marked.append(task)
        if owed:
            self._store.runs.change(run, reason=reason)
        else:
            self.end(run, _state_after_stop(reason), reason)
        self.revise(run)
        return marked

    @staticmethod
    def _is_withheld_by_stop(task: TaskRecord, task_state: TaskState) -> bool:
        if task_state == TaskState.SUCCESS:
            return False
        is_ready = task.state in (TaskState.SCHEDULED, TaskState.QUEUED) and not task.resume
        return task.state is None or (is_ready and task_state == TaskState.FAILED)

    def rewind(self, run: RunRecord) -> bool:
        """Count a run's waits and time limits from now, where they began in the future. True if any did."""
        now = self._now()
        was_ahead = bool(run.start_date and run.start_date > now + _CLOCK_GRACE)
        if was_ahead:
            self._store.runs.change(run, start_date=now, queued_at=min(run.queued_at, now))
        for task in self._store.tasks.timed_after(run.id, now + _CLOCK_GRACE):
            changes = self._rewound_times(task, now)
            if changes:
                self._store.tasks.update(
                    {"run": run.id, "task_id": task.task_id, "map_index": task.map_index}, **changes
                )
                was_ahead = True
        return was_ahead

    @staticmethod
    def _rewound_times(task: TaskRecord, now: datetime) -> dict[str, datetime]:
        future = now + _CLOCK_GRACE
        changes = {}
        since = task.end_date or task.start_date  # When a retry's delay, or a deferral's time limit, began.
        if task.state == TaskState.UP_FOR_RESCHEDULE and task.due > now + timedelta(days=1):
            changes["due"] = now  # An early poke does no harm.
        elif task.due and since and since > future:
            changes["due"] = now + (task.due - since)
        if task.start_date and task.start_date > future:
            changes["start_date"] = now
        if task.end_date and task.end_date > future:
            changes["end_date"] = now
        return changes

    def delete(self, run: RunRecord) -> None:
        if any(self._store.tasks.column("spool", run=run.id)):
            raise TinyflowError(f"Run {run.run_id} of DAG {run.dag_id} has tasks that are running. Cancel it first.")
        self._store.delete_run(run)


# ══ The task protocol and runner ══════════════════════════════════════════════════════════════════════════════════════
# User code, wherever it runs: importing a DAG file, and taking one try from its request to its result.


class Serializer(NamedTuple):
    """Stores one more type of value in XCom. `encode` may return anything that can itself be stored."""

    name: str
    accepts: Callable[[Any], bool]
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]
    airflow_only: bool = False  # It stores values only for the DAGs of Airflow 2 and 3.


class _Encoding(NamedTuple):
    """What a dialect does to plain data on its way into XCom."""

    text_keys: bool  # Airflow turns the keys of a dict into text.
    str_keys: bool  # Airflow 3 does that with `str`, whatever their type.
    flat_tuples: bool  # Airflow 2 also turns a tuple inside plain JSON into a list.


class Codec:
    """Values to JSON text and back, keeping their types. Pickles and files are read by a plugin's serializers."""

    _BUILT_IN: ClassVar[dict[str, type]] = {"tuple": tuple, "set": set, "frozenset": frozenset, "dict": dict}

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @functools.cached_property
    def _serializers(self) -> dict[str, Serializer]:
        return {one.name: one for one in self.settings.gather("tinyflow_serializers")}

    def serializer(self, name: str) -> Serializer:
        if name not in self._serializers:
            raise AirflowException(f"Cannot read a stored {name!r} value. Install the plugin that stored it.")
        return self._serializers[name]

    files_of = staticmethod(_files_of)

    def dumps(self, value: Any, dialect: Dialect = DIALECTS["tinyflow"]) -> str:
        if type(value) is int:
            return str(value)
        is_airflow = dialect.name != "tinyflow"
        encoding = _Encoding(is_airflow, str_keys=is_airflow and not dialect.legacy, flat_tuples=dialect.legacy)
        try:
            return json.dumps(self._encode(value, encoding, is_top=True))
        except RecursionError:
            raise AirflowException("Cannot store a value that contains itself or is nested this deep.") from None

    def _encode(self, value: Any, encoding: _Encoding, is_top: bool = False) -> Json:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is list or (kind is tuple and encoding.flat_tuples and not is_top):
            return [item if type(item) in _PLAIN else self._encode(item, encoding) for item in value]
        if kind is dict:
            if encoding.str_keys:
                value = {str(key): item for key, item in value.items()}
            key_types = _PLAIN if encoding.text_keys else (str,)
            if "__type__" not in value and all(type(key) in key_types for key in value):
                return {key: self._encode(item, encoding) for key, item in value.items()}
            return self._tagged("dict", [list(pair) for pair in value.items()], encoding)
        if kind in (tuple, set, frozenset):
            return self._tagged(kind.__name__, list(value), encoding)
        for serializer in self._serializers.values():
            if (encoding.text_keys or not serializer.airflow_only) and serializer.accepts(value):
                return self._tagged(serializer.name, serializer.encode(value), encoding)
        if isinstance(value, str | int | float):
            return value
        return self._encode(self._as_plain_container(value), encoding, is_top)

    def _tagged(self, name: str, value: Any, encoding: _Encoding) -> Json:
        return {"__type__": name, "value": self._encode(value, encoding._replace(flat_tuples=False))}

    @staticmethod
    def _as_plain_container(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, tuple):
            return tuple(value)
        if isinstance(value, list | MappedResults):
            return list(value)
        kind = type(value)
        raise AirflowException(
            f"Cannot store a value of type {kind.__module__}.{kind.__qualname__}. Return plain data, or write it to "
            "a file and return the path, or add a serializer for it with the tinyflow_serializers plugin hook."
        )

    def loads(self, text: str) -> Any:
        if '"__type__"' in text:
            return json.loads(text, object_hook=self._decode)
        return json.loads(text)

    def _decode(self, data: dict[str, Any]) -> Any:
        name = data.get("__type__")
        if name is None:
            return data
        if name == "secret":
            mask_secret(data["secrets"])
            return data["value"]
        if name in self._BUILT_IN:
            return self._BUILT_IN[name](data["value"])
        if name == "element":
            return _element_at(*data["value"])
        return self.serializer(name).decode(data["value"])

    @staticmethod
    def guard(text: str, secrets: Iterable[str]) -> str:
        """Mark a value that holds secrets, so that it is stored encrypted and its readers mask them."""
        held = [secret for secret in secrets if json.dumps(secret)[1:-1] in text]
        if not held:
            return text
        return f'{_HOLDS_SECRETS}, "secrets": {json.dumps(held)}, "value": {text}}}'

    @staticmethod
    def masked(text: str) -> str:
        """An encoded value that is fit to show. A pickle or a file in it is replaced by its stored preview."""

        def with_preview(data: dict[str, Json]) -> Json:
            return data["value"]["preview"] if data.get("__type__") in ("pickle", "file") else data

        if '"preview"' in text:
            text = json.dumps(json.loads(text, object_hook=with_preview))
        if not text.startswith(_HOLDS_SECRETS):
            return text
        data = json.loads(text)
        secrets = {json.dumps(secret)[1:-1].encode() for secret in data["secrets"]}
        return mask_text(json.dumps(data["value"]), secrets)

    @classmethod
    def elements(cls, text: str, length: int = 0) -> list[str]:
        """An encoded collection as its encoded elements, without running any plugin.

        One that only a plugin can open, such as a pickle, needs its `length`. Its reader then picks the element.
        """
        data = json.loads(text)
        secrets = []
        if text.startswith(_HOLDS_SECRETS):
            secrets = data["secrets"]
            data = data["value"]
        if isinstance(data, list):
            elements = data
        elif data.get("__type__") in (None, "dict"):
            pairs = data["value"] if "__type__" in data else data.items()
            elements = [{"__type__": "tuple", "value": pair} for pair in pairs]
        elif data["__type__"] in cls._BUILT_IN:
            elements = data["value"]
        else:
            elements = [{"__type__": "element", "value": [data, index]} for index in range(length)]
        return [cls.guard(json.dumps(element), secrets) for element in elements]


class MappedResults(Sequence[Any]):
    """What the instances of a mapped task returned, in index order. Each is decoded when it is used."""

    def __init__(self, texts: list[str], codec: Codec) -> None:
        self._texts = texts
        self._codec = codec

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._codec.loads(text) for text in self._texts[index]]
        return self._codec.loads(self._texts[index])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


_NOTHING: Mapping[str, Any] = types.MappingProxyType({})


class RunFacts(NamedTuple):
    """A run as its tasks see it. Dates are seconds since the epoch."""

    id: int
    dag_id: str
    run_id: str
    run_type: str = "manual"
    state: str = "running"
    conf: Mapping[str, Json] = _NOTHING
    cause: Json = None
    logical_date: float | None = None
    data_interval_start: float | None = None
    data_interval_end: float | None = None
    run_after: float | None = None
    queued_at: float | None = None
    start_date: float | None = None
    end_date: float | None = None
    clear_number: int | None = None


def _run_facts(store: Store, run: RunRecord) -> tuple[RunFacts, list[str]]:
    """A run's facts, and the secrets in its conf, which whoever gets them must mask."""
    conf, secrets = _whole_conf(store, run)
    values = [getattr(run, name) for name in RunFacts._fields]
    facts = RunFacts._make(value.timestamp() if isinstance(value, datetime) else value for value in values)
    return facts._replace(conf=conf), secrets


class Resume(TypedDict):
    """How a try goes on after a reschedule or a deferral. In the database, `data` and `trigger` are encrypted."""

    method: str
    data: list[str]  # Encoded dicts, which together are that method's arguments.
    trigger: NotRequired[str]  # The encoded class and arguments of the trigger that it waits for.
    signal: NotRequired[Sequence[Json]]  # In place of a trigger, the `Signal` that it waits for.
    count: NotRequired[int]  # How often it has paused.


class DagCode(NamedTuple):
    """What another process needs in order to make a run's DAG: a stored file, or a DAG object that was pickled."""

    data: str  # Its bytes, as Latin-1.
    path: str | None = None  # That of the file.
    sys_path: Sequence[str] = ()  # That of the script which pickled it.
    secrets: Sequence[str] = ()  # Those that are written into the file, or that the script has read.

    def time_limit(self, settings: Settings) -> float:
        """The seconds that loading it may take, or 0 for any. An object needs only libraries that its script has."""
        return max(0.0, settings.getfloat("core", "dagbag_import_timeout")) if self.path else 0


class OwedCallback(NamedTuple):
    kind: str  # "success", "failure", "retry" or "skipped"; or for a DAG, "timer".
    reason: str | None


class TaskRequest(NamedTuple):
    """All that a process needs in order to run one try, or to deliver its callbacks."""

    run: RunFacts
    task_id: str  # Empty for the callbacks of a DAG.
    map_index: int = -1
    try_number: int = 1
    max_tries: int = 0
    start_date: float | None = None
    resume: Resume | None = None
    width: int | None = None  # How many instances a mapped task has.
    priority: int | None = None
    feeds: Sequence[str] = ()  # The keys of its XComs that other tasks expand over.
    callbacks: Sequence[str] = ()  # The kinds of callback that it has.
    inputs: Sequence[tuple[str, int, str, str]] = ()  # The XComs that it will need, each as an `XComRow`.
    secrets: Sequence[str] = ()  # Those in its run's conf.
    time_left: float | None = None
    time_limit_name: str | None = None  # If that is not its own `execution_timeout`.
    callback: OwedCallback | None = None  # If given, only these callbacks are run.
    code: DagCode | None = None  # If the process has yet to make the DAG.
    test_mode: bool = False
    is_remote: bool = False  # Its process cannot count on reaching the home's files.

    @classmethod
    def from_json(cls, values: list[Json]) -> TaskRequest:
        """JSON has made a list of it, and of each named tuple inside it."""
        request = cls(RunFacts(*values[0]), *values[1:])
        if request.callback:
            request = request._replace(callback=OwedCallback(*request.callback))
        if request.code:
            request = request._replace(code=DagCode(*request.code))
        return request


class AssetUpdate(TypedDict):
    uri: str
    name: str
    through: str | None  # The alias that it was updated through.
    extra: Json


EncodedXComs = Mapping[str, tuple[str, int | None]]  # By key: the value, and its length if it can be expanded over.


class CacheReport(TypedDict):
    """What `tinyflow_cache` did for a try that has succeeded. It is committed with the result, in the task's row."""

    cached: bool  # Its XComs are those of an earlier try.
    cache_reason: str | None  # If they are not: why the task had to run.
    cache_key: str | None  # By which later tries can find it.
    cache_entry: str | None  # What they need in order to judge it.


class TaskResult(NamedTuple):
    """How a try has ended or paused."""

    state: str  # "scheduled" means that it never began.
    error: str | None = None
    xcoms: EncodedXComs = _NOTHING
    rendered: Mapping[str, str] = _NOTHING  # Its template fields.
    skips: Sequence[str] = ()  # The tasks that it chose to skip.
    events: Sequence[AssetUpdate] = ()
    resume: Resume | None = None
    due: float | None = None  # When a rescheduled try goes on.
    wait: float | None = None  # For how many seconds a deferred try may wait.
    retry_delay: float | None = None  # In place of the task's own.
    called_back: bool = False  # In a result that was left for the next scheduler.
    cache: CacheReport | None = None
    peak_memory: int | None = None  # In KiB.
    cpu_time: float | None = None

    def to_json(self) -> dict[str, Json]:
        return {
            name: value for name, value in zip(self._fields, self, strict=True) if value or type(value) in (int, float)
        }

    @classmethod
    def from_json(cls, message: Json) -> TaskResult:
        """User code shares its process with our side of the protocol, so what comes from there is checked."""
        if _fits(message, _RESULT_SHAPE) and "state" in message:
            result = cls(**message)
            if result._makes_sense():
                return result
        return cls(TaskState.FAILED, "The task's process sent a result that makes no sense.")

    def _makes_sense(self) -> bool:
        if any(len(event) < 4 or event["extra"] is None for event in self.events):
            return False
        resume = set(self.resume or ())
        if self.state == TaskState.DEFERRED:
            return resume in ({"method", "data", "trigger"}, {"method", "data", "signal"}) and self.due is None
        if self.state == TaskState.UP_FOR_RESCHEDULE:
            return resume == {"method", "data"} and self.due is not None
        return self.resume is None and (self.state in _CALLBACKS or self.state == TaskState.SCHEDULED)

    def redacted(self, redactor: Redactor) -> TaskResult:
        """Fit to store. Text is cut short only once it is masked, or half a secret would be left."""
        return self._replace(
            error=redactor.text(str(self.error))[-8000:] if self.error else None,
            rendered={name: redactor.text(str(text))[:4000] for name, text in self.rendered.items()},
            events=[redactor.fields(event, ("uri", "name", "through")) for event in self.events],
        )


_XCOMS_SHAPE = {"*": (str, int | None)}
_RESULT_SHAPE = {
    "state": str,
    "error": object,
    "xcoms": _XCOMS_SHAPE,
    "rendered": {"*": object},
    "skips": [str],
    "events": [{"uri": str, "name": str, "through": str | None, "extra": object}],
    "resume": {"method": str, "data": [str], "trigger": str, "signal": (str, object)},
    "due": int | float,
    "wait": int | float | None,
    "retry_delay": int | float,
    "called_back": bool,
    "cache": {"cached": bool, "cache_reason": str | None, "cache_key": str | None, "cache_entry": str | None},
    "peak_memory": int,
    "cpu_time": int | float,
}


def _fits(value: Any, shape: Any) -> bool:
    """Whether JSON from a task's process has a shape: a type, a list of items, a tuple of fields or a dict of keys."""
    if shape is object:
        return True
    if isinstance(shape, dict):
        return type(value) is dict and all(_entry_fits(key, part, shape) for key, part in value.items())
    if isinstance(shape, list):
        return isinstance(value, list | tuple) and all(_fits(item, shape[0]) for item in value)
    if isinstance(shape, tuple):
        return isinstance(value, list | tuple) and len(value) == len(shape) and all(map(_fits, value, shape))
    if not isinstance(value, shape):
        return False
    if isinstance(value, str):  # SQLite takes no lone surrogate.
        return value.isascii() or not re.search("[\ud800-\udfff]", value)
    return not isinstance(value, int | float) or -1e11 < value < 2e11  # It must do as a date.


def _entry_fits(key: Any, value: Any, shape: Mapping[str, Any]) -> bool:
    """Any key may be left out, and the key "*" stands for any."""
    expected = shape.get(key, shape.get("*"))
    return expected is not None and _fits(key, str) and _fits(value, expected)


class Answer(TypedDict, total=False):
    """The engine's reply to a request from user code: a value, or the name and message of an error."""

    value: Json
    secrets: list[str]  # Those in the value.
    error: str
    message: str


_ERRORS_BY_NAME = {
    kind.__name__: kind for kind in (AirflowNotFoundException, DagRunAlreadyExists, ParamValidationError, StorageError)
}


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class EngineClient:
    """How user code reaches the engine. `TaskService` and the plugins' `tinyflow_requests` answer its requests."""

    of_process: ClassVar[EngineClient | None] = None  # For threads that user code starts, which inherit no context.
    read_outside: ClassVar[set[str]] = set()  # Secrets read outside any try, as at a file's top level.

    def __init__(self, settings: Settings, answer: Callable[[str, Json], Json], spool: Spool | None = None) -> None:
        self.settings = settings
        self.spool = spool
        self.secrets: set[str] = set()
        self.runner: TaskRunner | None = None
        self.is_remote = False
        self._answer = answer
        if spool:
            for secret in list(self.read_outside):
                self.hide(secret)

    def request(self, name: str, /, **arguments: Json) -> Json:
        """Ask the engine for something. The arguments and the answer are JSON."""
        if name == "trigger":  # Only this process knows what, in a conf, it has read as a secret.
            arguments["secrets"] = sorted(self.redactor().secrets)
        answer: Answer = self._answer(name, arguments)
        if "error" in answer:
            raise _ERRORS_BY_NAME.get(answer["error"], AirflowException)(answer["message"])
        for secret in answer.get("secrets", ()):
            self.hide(secret)
        return answer["value"]

    def hide(self, secret: str) -> None:
        """Mask this text from here on."""
        if secret and secret not in self.secrets:
            self.secrets.add(secret)
            if self.spool:
                self.spool.add_secret(secret)
            else:
                self.read_outside.add(secret)

    def redactor(self) -> Redactor:
        """It knows every secret that this process has read."""
        return Redactor(self.settings, {*self.secrets, *self.read_outside})

    def current(self) -> _ClientInUse:
        """A context manager inside which user code reaches the engine through this client."""
        return _ClientInUse(self)


_client: ContextVar[EngineClient | None] = ContextVar("client", default=None)


class _ClientInUse:
    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._is_on_main_thread = on_main_thread()

    def __enter__(self) -> None:
        self._token = _client.set(self._client)
        self._before = EngineClient.of_process
        if self._is_on_main_thread:
            EngineClient.of_process = self._client

    def __exit__(self, *error: object) -> None:
        _client.reset(self._token)
        if self._is_on_main_thread:
            EngineClient.of_process = self._before


def current_client() -> EngineClient:
    """The client of the try or import in progress. Other code, such as a script's top level, gets the default home."""
    client = _client.get() or EngineClient.of_process
    if client:
        return client
    settings = current_settings()
    return EngineClient(settings, functools.partial(_answer_from_home, settings))


def mask_secret(secret: Any) -> None:
    """Show this text, or all text inside this list or dict, as *** in what the current try stores and prints."""
    if isinstance(secret, str):
        for spelling in (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1]):  # As when a list of them is printed.
            current_client().hide(spelling)
    elif isinstance(secret, Mapping):
        mask_secret(list(secret.values()))
    elif isinstance(secret, list | tuple | set):
        for part in secret:
            mask_secret(part)


def get_current_context() -> Context:
    """The context of the task that is running."""
    runner = current_client().runner
    if not runner:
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
        twin._makers = self._makers
        twin.runner = self.runner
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
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


def _after_failure(try_number: int, max_tries: int) -> TaskState:
    return TaskState.UP_FOR_RETRY if try_number <= max_tries else TaskState.FAILED


def holds_text(value: Any) -> bool:
    """Whether there is any text, and so perhaps a template, in the value of a template field."""
    if isinstance(value, dict):
        return any(map(holds_text, value.values()))
    if isinstance(value, _CONTAINERS):
        return any(map(holds_text, value))
    return isinstance(value, str)


_MARKER = "TINYFLOW_TRY"  # In the environment of every process of a try, so that those that leave its group are found.
_FAILURES = (TaskState.FAILED, TaskState.UP_FOR_RETRY)
_STOPS = (AirflowTaskTimeout, AirflowTaskTerminated, KeyboardInterrupt)


@functools.lru_cache(8)
def _run_environment(dag_id: str, run_id: str, logical_date: float | None) -> dict[str, str]:
    variables = {"AIRFLOW_CTX_DAG_ID": dag_id, "AIRFLOW_CTX_DAG_RUN_ID": run_id}
    if logical_date is not None:
        date = from_timestamp(logical_date).isoformat()
        variables |= {"AIRFLOW_CTX_LOGICAL_DATE": date, "AIRFLOW_CTX_EXECUTION_DATE": date}
    return variables


class Usage(NamedTuple):
    """What some processes have used."""

    peak_memory: int = 0  # In KiB.
    cpu_time: float = 0  # In seconds.

    @classmethod
    def so_far(cls) -> Usage:
        """That of this process and of the children that it has waited for. The peak is that of the largest one."""
        own = resource.getrusage(resource.RUSAGE_SELF)
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        peak = max(own.ru_maxrss, children.ru_maxrss)
        if sys.platform == "darwin":  # It counts in bytes.
            peak //= 1024
        return cls(peak, own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime)


class TaskRunner:
    """One try of a task, in whichever process it runs: a `TaskRequest` goes in, and a `TaskResult` comes out."""

    def __init__(self, task: BaseOperator, request: TaskRequest, client: EngineClient) -> None:
        self.task = task.__copy__()
        self.dag = task.get_dag()
        self.request = request
        self.client = client
        self.state: str = TaskState.RUNNING
        if request.callback:
            self.state = _STATE_OF_CALLBACK.get(request.callback.kind, self.state)
        self.error: BaseException | None = None
        self.ended_at: float | None = None
        self.skips: set[str] = set()  # Tasks to skip, once this one has succeeded.
        # Each `AssetUpdate`, by its uri and alias.
        self.asset_events: dict[tuple[str, str | None], dict[str, Json]] = {}
        self.computed: set[int] = set()  # The ids of mapped values that came from tasks, and so are not templates.
        self.rendered: dict[str, str] = {}
        self.measured = Usage()  # What its limits have seen of all its processes together.
        self.has_read_files = False  # Set by the plugin that reads large results.
        self.prepared = False  # Whether `task` is already built and rendered.
        self.inputs = {(task_id, key): text for task_id, _, key, text in request.inputs}
        self.pushed: dict[str, tuple[str, int | None]] = {}
        self._cache_report: CacheReport | None = None
        self._unsent: dict[str, tuple[str, int | None]] = {}
        self.exits = ExitStack()  # What is put here ends with `execute`, or with the callback that is running.
        self.context: Context = Context(task.task_group.context_values if task.task_group else None)
        self.context.runner = self
        self.context._makers = client.settings.context_makers(self.dag.dialect, request.run.logical_date is not None)
        for secret in request.secrets:
            client.hide(secret)

    def push(self, key: str, value: Any) -> None:
        """Add an XCom. It goes with the result, unless `flush` sends it sooner."""
        key = _check_text(key)
        if len(key) > 500 and self.client.settings.database_url:
            raise AirflowException(f"The XCom key {key[:50]!r}... is too long. A database server takes 500 characters.")
        backend = self.client.settings.xcom_backend
        text = self.encode(backend(self, key, value) if backend else value, key)
        if '"' in text or key != RETURN_KEY or self.client.secrets:
            redactor = Redactor(self.client.settings, self.client.secrets)
            text = Codec.guard(text, redactor.secrets)
            if key != RETURN_KEY:
                redactor.refuse_secret_in(key, "An XCom's key")
        self.push_encoded(key, text, self._expandable_length(value))

    def encode(self, value: Any, key: str | None = None) -> str:
        """The text that stores a value: as the XCom with this key, or else as something that the try keeps."""
        if type(value) is int and value.bit_length() <= 64:
            return str(value)
        text: str = self.client.settings.first("tinyflow_encode_result", runner=self, key=key, value=value)
        return text

    def _expandable_length(self, value: Any) -> int | None:
        if type(value) in _PLAIN:
            return None
        if isinstance(value, list | tuple | set | frozenset | dict | MappedResults):
            return len(value)
        return len(value) if self.dag.dialect.name == "tinyflow" and _has_elements(value) else None

    def push_encoded(self, key: str, text: str, length: int | None) -> None:
        """Add an XCom as it is stored."""
        self._unsent[key] = self.pushed[key] = text, length

    def flush(self) -> None:
        if self._unsent:
            self.client.request("xcom_set", values=self._unsent)
            self._unsent = {}

    def environment(self) -> dict[str, str]:
        """The variables that tell a child process which try it belongs to."""
        run = self.request.run
        return {
            **_run_environment(run.dag_id, run.run_id, run.logical_date),
            "AIRFLOW_CTX_TASK_ID": self.task.task_id,
            "AIRFLOW_CTX_DAG_OWNER": str(self.task.owner),
            "AIRFLOW_CTX_DAG_EMAIL": ",".join(map(str, _as_list(self.task.email))),
            "AIRFLOW_CTX_TRY_NUMBER": str(self.request.try_number),
            _MARKER: self.client.spool.name if self.client.spool else "",
        }

    def run(self, wind_up: Callable[[str], None] | None = None) -> TaskResult:
        """Run the task, and give the result to record. Unless it has failed, `wind_up` is first told its state."""
        before = Usage.so_far()
        result = self._run(wind_up)
        after = Usage.so_far()
        # In the caller's process, a peak that the try has not raised is that of earlier work.
        has_own_process = self.client.spool is not None and self.client.spool.lock is not None
        is_own_peak = has_own_process or after.peak_memory > before.peak_memory
        return result._replace(
            peak_memory=max(after.peak_memory, self.measured.peak_memory) if is_own_peak else None,
            cpu_time=round(max(after.cpu_time - before.cpu_time, self.measured.cpu_time), 4),
        )

    def _run(self, wind_up: Callable[[str], None] | None) -> TaskResult:
        self.client.runner = self
        with self.client.current():
            try:
                result = self._run_or_pause()
            except BaseException as error:
                result = self._classify(error)
            if wind_up and result.state not in _FAILURES:
                try:
                    wind_up(result.state)
                except BaseException as error:
                    result = self._classify(error)
            self.state = result.state
            self.ended_at = time.time()
            self._call_late_callbacks()
            if self.state == TaskState.SUCCESS:
                skips = sorted(self.skips)
                return TaskResult(
                    self.state, None, self._unsent, self.rendered, skips, self._events(), cache=self._cache_report
                )
        return result._replace(xcoms=self._unsent, rendered=self.rendered)

    def _call_late_callbacks(self) -> None:
        """Call those that the scheduler cannot know of, since the try set them, as a mapped task's constructor may."""
        kind = _CALLBACKS.get(self.state)
        if not kind or kind in self.request.callbacks:
            return
        name = f"on_{kind}_callback"
        callbacks = getattr(self.task, name)
        if callbacks and not getattr(self.dag.task_dict.get(self.task.task_id), name, None):
            self.context["exception"] = self.error
            self._call(_as_list(callbacks))

    def _run_or_pause(self) -> TaskResult:
        try:
            if self.request.time_limit_name:
                with _time_limit(self.request.time_left, f"The task ran past {self.request.time_limit_name}."):
                    self._execute_or_reuse()
            else:
                self._execute_or_reuse()
        except (TaskDeferred, AirflowRescheduleException) as pause:
            self.error = pause
            return self._pause(pause)
        if self.asset_events:
            json.dumps(list(self.asset_events.values()))  # Their extras must be JSON.
        return _SUCCESS

    def prepare(self) -> None:
        """Build the operator of a mapped instance, and render its templates."""
        if isinstance(self.task, MappedOperator):
            self.task = self.task.unmap(self.task.expansion.pick(self.context, self.computed))
            self.context._values.pop("params", None)  # It may have been made before the mapped params were known.
        elif self.task.overrides("prepare_template", "resolve_template_files", "prepare_for_execution"):
            self.task.resolve_template_files()
            self.task = self.task.prepare_for_execution()
        task = self.task
        if self.dag.params or task.params or self.request.run.conf:
            task.params = self.context["params"]  # Fails the task if the run's conf does not fit them.
        unrendered = task.__copy__()
        if self.dag.dialect.name != "tinyflow" and task.overrides("render_template_fields"):
            task.render_template_fields(self.context, task.get_template_env())
        else:
            task.render_template_fields(self.context)
        for name in _template_fields(task):
            if holds_text(getattr(unrendered, name)):
                self.rendered[name] = str(getattr(task, name))
        self.client.settings.plugins.hook.tinyflow_before_execute(
            task=task, unrendered=unrendered, context=self.context
        )
        self.prepared = True

    def _execute_or_reuse(self) -> None:
        if self.task.cache or (self.task.cache is None and self.dag.cache):
            self._cache_report = self.client.settings.plugins.hook.tinyflow_cache(runner=self, execute=self._execute)
        else:
            self._execute()

    def _execute(self) -> Any:
        if not self.prepared:
            self.prepare()
        limits = self.client.settings.first("tinyflow_limits", task=self.task) if self.task.process_options else None
        if limits:
            with limits(self):
                return self._do_work()
        return self._do_work()

    def _do_work(self) -> Any:
        task = self.task
        context = self.context
        self._set_outer_limit(None)
        if task._pre_execute_hook:
            task._pre_execute_hook(context)
        self._call_method(task.pre_execute)
        if task.on_execute_callback is not None:
            self._call(_as_list(task.on_execute_callback))
        try:
            with self.exits:
                value = self._call_within_limit()
        finally:
            if task.map_index_template and self.request.map_index >= 0:
                with suppress(Exception):
                    self.rendered["map_index"] = str(task.render_template(task.map_index_template, context))
        self._push_returned(value)
        if task._post_execute_hook:
            task._post_execute_hook(context, value)
        if task.overrides("post_execute"):
            takes_result = len(inspect.signature(task.post_execute).parameters) > 1  # Airflow 3 passes none.
            if takes_result or self.dag.dialect.legacy:
                self._call_method(task.post_execute, result=value)
            else:
                task.post_execute(context)
        return value

    def _call_method(self, method: Callable[..., Any], **more: Any) -> Any:
        """Call an operator's method with the context. Airflow 2 passes that by name, and `**kwargs` relies on it."""
        if self.dag.dialect.legacy:
            return method(context=self.context, **more)
        return method(self.context, *more.values())

    def _call_within_limit(self) -> Any:
        """`execution_timeout` is for `execute` alone, and not for what is called before and after it."""
        if self.request.time_left is None or self.request.time_limit_name:
            return self._call_operator()
        self._set_outer_limit(self.request.time_left)
        message = f"The task ran past its execution_timeout of {self.task.execution_timeout}."
        with _time_limit(self.request.time_left, message):
            value = self._call_operator()
        self._set_outer_limit(None)
        return value

    def _set_outer_limit(self, seconds: float | None) -> None:
        """Stop or start the scheduler's watch on `execution_timeout`, if user code runs around `execute`."""
        if self.request.time_left is not None and self._has_code_around_execute():
            self.client.request("time_limit", seconds=seconds)

    def _has_code_around_execute(self) -> bool:
        task = self.task
        has_hooks = task._pre_execute_hook or task._post_execute_hook or task.on_execute_callback
        return bool(has_hooks) or task.overrides("pre_execute", "post_execute")

    def _call_operator(self) -> Any:
        resume = self.request.resume
        if not resume or (resume["method"] == "execute" and not resume["data"]):
            if self.dag.dialect.name == "tinyflow":
                return self.task.execute(self.context)
            return self.task.execute(context=self.context)
        arguments: dict[str, Any] = {}
        for part in resume["data"]:
            arguments |= self.client.settings.codec.loads(part)
        return self.task.resume_execution(resume["method"], arguments, self.context)

    def _push_returned(self, value: Any) -> None:
        if self.task.do_xcom_push and value is not None:
            if self.task.multiple_outputs:
                if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
                    raise AirflowException(f"multiple_outputs needs a dict with text keys, not {value!r:.200}.")
                for key, part in value.items():
                    self.push(key, part)
            for index in self.task.used_items:
                self._push_item(value, index)
            self.push(RETURN_KEY, value)
        if RETURN_KEY in self.request.feeds:
            self._check_expandable(value)

    def _push_item(self, value: Any, index: int | str) -> None:
        key = item_key(index) if isinstance(index, int) else index
        if isinstance(index, str) and (key in self.pushed or not hasattr(value, "keys") or key not in value):
            return
        try:
            item = value[index]
        except (LookupError, TypeError):
            return  # The task that asks for it fails, and this one keeps its result.
        self.push(key, item)

    def _check_expandable(self, value: Any) -> None:
        _, length = self._unsent.get(RETURN_KEY, ("", None))
        if length is None:
            raise AirflowException(f"A task expands over this result, so return a list or dict, not {value!r:.200}.")
        limit = self.client.settings.getint("core", "max_map_length")
        if length > limit:
            raise AirflowException(
                f"A task expands over these {length:,} elements, but [core] max_map_length is {limit:,}. "
                "Raise it, or return batches."
            )

    def _events(self) -> list[AssetUpdate]:
        for asset in self.task.outlets:
            if isinstance(asset, Asset):
                self.asset_events.setdefault((asset.key[1], None), {**asset.describe(), "through": None, "extra": {}})
        return cast("list[AssetUpdate]", list(self.asset_events.values()))

    def _pause(self, pause: TaskDeferred | AirflowRescheduleException) -> TaskResult:
        dumps = self.client.settings.codec.dumps
        resume = Resume(method=pause.method_name, data=[self.encode(dict(pause.kwargs))] if pause.kwargs else [])
        if isinstance(pause, AirflowRescheduleException):
            return TaskResult(TaskState.UP_FOR_RESCHEDULE, resume=resume, due=pause.reschedule_date.timestamp())
        if pause.event_is_success and self._needs_no_further_process():
            resume["method"] = _SUCCEED
        if isinstance(pause.trigger, Signal):
            data = json.loads(json.dumps(pause.trigger.data))  # What is not JSON is the task's error.
            resume["signal"] = [pause.trigger.topic, self.client.redactor().value(data)]
        else:
            resume["trigger"] = Codec.guard(dumps(list(pause.trigger.serialize())), self.client.secrets)
        limits = []
        if pause.timeout is not None:
            limits.append(pause.timeout.total_seconds())
        if self.request.time_left is not None and not isinstance(pause.trigger, Signal):
            limits.append(self.request.time_left)
        return TaskResult(TaskState.DEFERRED, resume=resume, wait=min(limits, default=None))

    def _needs_no_further_process(self) -> bool:
        """A remote try does, since its trigger waits on another machine, which may have other files."""
        task = self.task
        has_more_to_do = self._has_code_around_execute() or task.on_success_callback or task.outlets
        return not (has_more_to_do or self.request.is_remote)

    def _classify(self, error: BaseException) -> TaskResult:
        """The result of a try that has raised."""
        self.error = None
        if isinstance(error, SystemExit) and error.code in (0, None):
            return _SUCCESS
        if isinstance(error, AirflowSkipException):
            print(f"Skipped. {error}".strip())
            return TaskResult(TaskState.SKIPPED)
        self.error = error
        if isinstance(error, _STOPS):
            self._call([lambda context: self.task.on_kill()])
        text = format_error(error)
        print(text, end="", file=sys.stderr)
        if isinstance(error, AirflowFailException | AirflowSensorTimeout | KeyboardInterrupt):
            return TaskResult(TaskState.FAILED, text)
        result = TaskResult(_after_failure(self.request.try_number, self.request.max_tries), text)
        if not isinstance(error, Exception):
            return result
        return self.client.settings.first("tinyflow_after_error", runner=self, error=error, result=result) or result

    def _call(self, callbacks: Iterable[Callable[[Context], Any]]) -> None:
        for callback in callbacks:
            try:
                with self.exits:
                    callback(self.context)
            except (Exception, SystemExit) as error:
                print(f"A callback failed:\n{format_error(error)}", end="", file=sys.stderr)

    def release(self) -> None:
        """Let go of large inputs, which cycles of references would keep until some later garbage collection."""
        if self.has_read_files:
            self.task = _task_for(self.dag, self.request).__copy__()
            self.context._values.clear()

    def call_back(self) -> None:
        """Run the callbacks that the recorded result calls for, or those that the request names."""
        self.client.runner = self
        owed = self.request.callback
        owner: BaseOperator | DAG = self.task
        if owed and not self.request.task_id:
            owner = self.dag
            self.context["reason"] = owed.reason
        else:
            if owed and owed.reason:
                self.error = AirflowException(owed.reason)
            self.context["exception"] = self.error
        with self.client.current(), suppress(AirflowTaskTerminated):
            self._call(_callbacks(owner, owed.kind if owed else _CALLBACKS[self.state], self.client.settings))


_SUCCESS = TaskResult(TaskState.SUCCESS)
_STATE_OF_CALLBACK = {kind: str(state) for state, kind in _CALLBACKS.items()}


def _task_for(dag: DAG, request: TaskRequest) -> BaseOperator:
    """The task that a request is for. A DAG's callbacks get the context of its last task."""
    if request.task_id:
        return dag.get_task(request.task_id)
    if dag.task_dict:
        return dag.tasks[-1]
    stand_in = BaseOperator(task_id="dag")
    stand_in._dag = dag
    return stand_in


class _LocalModuleLoader(importlib.machinery.SourceFileLoader):
    """Reads the source each time: cached bytecode hides an edit that keeps the size within the same second."""

    def get_code(self, fullname: str) -> types.CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def is_local(path: str, settings: Settings) -> bool:
    """Whether a file is the user's own, and not part of an environment or of our state that lives in the home."""
    return _local_test(settings)(path)


def _local_test(settings: Settings) -> Callable[[str], bool]:
    folders = [os.path.join(folder, "") for folder in settings.module_path]
    environment = (sys.prefix, os.path.dirname(os.__file__), os.path.join(sys.prefix, "lib"))
    # An environment may lie inside the home, be the home, or hold it, as /usr/local does.
    places = [os.path.join(place, "") for place in environment]
    others = tuple(place for place in places if not any(folder.startswith(place) for folder in folders))
    others += (str(settings.run_folder), str(settings.database))

    def is_own(path: str) -> bool:
        for folder in folders:
            if f"{path}/".startswith(folder):
                return not path.startswith(others) and "site-packages" not in path[len(folder) :]
        return False

    return is_own


def extend_module_path(settings: Settings) -> None:
    """Let the home's modules be imported, after those in site-packages."""

    def find_local(folder: str) -> importlib.machinery.FileFinder:
        if not (is_local(folder, settings) and os.path.isdir(folder)):
            raise ImportError(folder)
        extensions = (importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES)
        return importlib.machinery.FileFinder(folder, extensions, (_LocalModuleLoader, [".py"]))

    new = [folder for folder in settings.module_path if folder not in sys.path]
    if new:
        sys.path_hooks.insert(0, find_local)
        sys.path += new


def import_dags(path: str, source: bytes, settings: Settings, errors: list[str] | None = None) -> list[DAG]:
    """Run `source` as the file at `path`, and give the DAGs that it registers or names at its top level.

    A refused DAG is an error, and so are two with one id. Given `errors`, it is added there, and the rest are returned.
    """
    found: dict[str, DAG] = {}
    problems = []
    used_twice = set()
    for dag in _make_dags(path, source, settings):
        if isinstance(dag, _RefusedDag):
            problems.append(dag.problem)
        elif found.setdefault(dag.dag_id, dag) is not dag:
            used_twice.add(dag.dag_id)
    for dag_id in sorted(used_twice):
        problems.append(f"This file makes two DAGs with the id {dag_id!r}. Rename one of them.")
        del found[dag_id]
    if errors is not None:
        errors += dict.fromkeys(problems)
    elif problems:
        raise AirflowException(problems[0])
    return [dag for dag in found.values() if _is_admitted(dag, settings, errors)]


def _is_admitted(dag: DAG, settings: Settings, errors: list[str] | None) -> bool:
    try:
        return settings.first("tinyflow_admit_dag", dag=dag, settings=settings) is not False
    except Exception as error:
        if errors is None:
            raise
        errors.append(format_error(error))
        return False


def _reader_of(path: str, settings: Settings) -> Callable[[str, bytes], Iterable[DAG]] | None:
    """What a plugin reads this kind of file with. Python needs none."""
    if path.endswith((".py", ".zip")):
        return None
    return next((read for suffix, read in settings.dag_readers.items() if path.endswith(suffix)), None)


def _make_dags(path: str, source: bytes, settings: Settings) -> list[DAG]:
    read = _reader_of(path, settings)
    if not read:
        return _execute_dag_file(path, source, settings)
    registered: list[DAG] = []
    importing = _importing.set(registered)
    try:
        registered.extend(read(path, source))
    finally:
        _importing.reset(importing)
    for dag in registered:
        dag.fileloc = path
    return registered


def _execute_dag_file(path: str, source: bytes, settings: Settings) -> list[DAG]:
    hook = settings.plugins.hook  # Found first, or each import would list the whole DAG folder in search of packages.
    extend_module_path(settings)
    archive = re.match(r".*?\.zip(?=/)", path)
    if archive and archive[0] not in sys.path:
        sys.path.append(archive[0])
    hook.tinyflow_before_import(settings=settings)
    stem = re.sub(r"\W", "_", os.path.splitext(os.path.basename(path))[0])
    module = types.ModuleType(f"tinyflow_dag_{zlib.crc32(os.fsencode(path)):08x}_{stem}")
    module.__file__ = path
    if stem == "__init__":  # It is a package, so that it can import the modules beside it with `from .`.
        module.__path__ = [os.path.dirname(path)]
    sys.modules[module.__name__] = module
    code = compile(source, path, "exec", dont_inherit=True)
    # Tracebacks and inspect must show this source, which may be older than the file.
    linecache.cache[path] = (len(source), None, importlib.util.decode_source(source).splitlines(keepends=True), path)
    registered: list[DAG] = []
    importing = _importing.set(registered)
    groups = _open_groups.set(())
    try:
        exec(code, vars(module))
    except Exception as error:
        hook.tinyflow_import_failed(error=error)
        raise
    finally:
        _importing.reset(importing)
        _open_groups.reset(groups)
    return registered + [value for value in vars(module).values() if issubclass(type(value), DAG)]


_LARGEST_SOURCE = 20_000_000


def dag_sources(
    path: str, settings: Settings, safe_mode: bool = True, errors: list[str] | None = None
) -> Iterator[tuple[str, bytes]]:
    """The path and source of a file, or of each Python file in a zip, that is worth importing.

    Given `errors`, a member of a zip that cannot be read is named there, and the others are still given.
    """
    is_worth_importing = _source_filter(settings, safe_mode)
    if not path.endswith(".zip"):
        _check_source_size(path, os.path.getsize(path))
        with open(path, "rb", buffering=0) as file:
            source = file.read()
        if _reader_of(path, settings) or is_worth_importing(path, source, None):
            yield path, source
        return
    import zipfile

    with zipfile.ZipFile(path) as archive:
        for member in sorted(archive.namelist()):
            if not member.endswith(".py") or member.startswith("__MACOSX/"):
                continue
            try:
                _check_source_size(member, archive.getinfo(member).file_size)
                source = archive.read(member)
            except Exception as error:
                if errors is None:
                    raise
                errors.append(f"Cannot read {member}: {error}")
                continue
            if is_worth_importing(member, source, archive):
                yield os.path.join(path, member), source


def _check_source_size(name: str, size: int) -> None:
    if size > _LARGEST_SOURCE:
        raise AirflowException(f"{name} is over {_LARGEST_SOURCE:,} bytes. Keep data out of Python files.")


def _source_filter(settings: Settings, safe_mode: bool) -> Callable[[str, bytes, Any], bool]:
    if not (safe_mode and settings.getboolean("core", "dag_discovery_safe_mode")):
        return lambda name, source, archive: True
    module, _, function = settings.get("core", "might_contain_dag_callable", "").rpartition(".")
    if not function or module == "airflow.utils.file":
        return lambda name, source, archive: _mentions_dags(source)
    extend_module_path(settings)
    might_contain_dag = getattr(importlib.import_module(module), function)
    return lambda name, source, archive: might_contain_dag(name, zip_file=archive)


def _mentions_dags(source: bytes) -> bool:
    text = source.lower()
    return (b"airflow" in text or b"tinyflow" in text) and (b"dag" in text or b"asset" in text)


# ══ Processes ═════════════════════════════════════════════════════════════════════════════════════════════════════════
# The far side of the sockets: fork servers, the processes that import DAG files, and those that run tries.

LOG_FORMAT = "[%(asctime)s] %(levelname)s - %(message)s"
FORK_IS_SAFE = sys.platform != "darwin"  # On macOS the system's frameworks crash in a fork that has not called exec.
_MOST_FORKS = 8  # In one message to a fork server, each with up to three descriptors.
_ROOM_FOR_FDS = socket.CMSG_SPACE(4 * 3 * _MOST_FORKS)


class Channel:
    """JSON messages over a socket, one a line. A message can carry descriptors."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.fds: deque[int] = deque()
        self.messages: deque[Json] = deque()
        self._pieces: list[bytes] = []  # Of a line that has not ended yet.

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
        *line_ends, rest = data.split(b"\n")
        for line_end in line_ends:
            message, _ = _JSON_DECODER.raw_decode(b"".join([*self._pieces, line_end]).decode())
            self.messages.append(message)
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


_JSON_DECODER = json.JSONDecoder()  # Used directly, it touches fewer pages in a fork than `json.loads` does.


class _SocketClient(EngineClient):
    """Asks over a socket. A try whose scheduler is gone, or a fork of it, asks through files beside its spool."""

    def __init__(self, settings: Settings, channel: Channel, spool: Spool | None = None) -> None:
        super().__init__(settings, self._exchange, spool)
        self.channel = channel
        self.pid = os.getpid()
        self.is_interruptible = False  # Whether TERM is an exception now.
        self._turn = threading.Lock()
        self._replies_owed = 0

    def call(self, *message: Json) -> Json:
        """The reply to a message, or None if no scheduler is listening."""
        if os.getpid() != self.pid:
            return None
        with self._turn, suppress(OSError):
            self.channel.send(*message)
            self._replies_owed += 1
            while True:  # A timeout may have interrupted an earlier call, whose reply then comes first.
                reply = self.channel.receive()
                self._replies_owed -= 1
                if reply is None:
                    return None
                if not self._replies_owed:
                    return reply[0]
        return None

    def _exchange(self, name: str, arguments: Json) -> Json:
        answer = self.call("ask", name, arguments)
        if answer is not None:
            return answer
        if not self.spool:
            raise StorageError("The scheduler has stopped.")
        return self.spool.ask(name, arguments)


class Role(TypedDict, total=False):
    """What a child process is to be."""

    kind: str  # "server", "libraries", "worker", "host", "parser" or "triggers"; or a function of `module`.
    module: str  # For a plugin's own kind of child.
    name: str
    exec: bool  # It starts a new interpreter.
    fds: Any  # On its way to a fork server, how many descriptors come with it. In the child, those descriptors.
    preload: bool  # A server imports what tries usually need.
    libraries: Sequence[str]  # A server imports these as well.
    config: int  # A descriptor from which a server reads the configuration, in place of the home's files.


def _interpreter(role: Role, settings: Settings, preload: str = "tinyflow") -> list[str]:
    code = f"import sys, tinyflow, {preload}; tinyflow._interpreter_main(*sys.argv[1:])"
    return [sys.executable, "-P", "-c", code, json.dumps(role), *settings.arguments]


def start_fork_server(
    settings: Settings, preload: str = "tinyflow", lean: bool = False, as_read: bool = False
) -> tuple[Popen[bytes], socket.socket]:
    """Its process, and the socket on which it takes lists of roles, each with its descriptors.

    With `as_read`, it gets the configuration files as `settings` has read them, and does not read them again.
    """
    from subprocess import DEVNULL, Popen

    ours, theirs = socket.socketpair()
    config_out, config_in = socket.socketpair()  # It may hold secrets, which a command line would show.
    with theirs, config_out, config_in:
        role = Role(kind="server", preload=not lean, fds=[theirs.fileno()], config=config_in.fileno())
        fds = [theirs.fileno(), config_in.fileno()]
        command = _interpreter(role, settings, preload)
        process = Popen(command, stdin=DEVNULL, stdout=DEVNULL, pass_fds=fds, start_new_session=True)
        config_in.close()
        with suppress(OSError):  # Its death is noticed on its own socket.
            Channel(config_out).send(settings._files_as_read() if as_read else None)
    return process, ours


def _interpreter_main(described: str, location: str, state: str) -> NoReturn:
    """The entry point of every interpreter that we start: a fork server, or where forking is unsafe, one child."""
    role: Role = json.loads(described)
    as_read = None
    if "config" in role:
        with socket.socket(fileno=role["config"]) as config:
            (as_read,) = Channel(config).receive() or [None]
    settings = Settings(location, state, _as_read=as_read)
    hook = settings.bundled.hook
    hook.tinyflow_start_interpreter()
    logging.basicConfig(stream=sys.stdout, level=logging.INFO, format=LOG_FORMAT)
    if role["kind"] != "server":
        _prepare_for_tries()
        _child_main(role, settings, None)
    if role["preload"]:
        for name in itertools.chain(*hook.tinyflow_preload(dag=None)):
            importlib.import_module(name)
    with suppress(TinyflowError):  # A bad setting is for a real import to report.
        _warm_up(settings, with_libraries=role["preload"])
    os.dup2(1, 2)  # From here on nobody reads our errors; until here, the user should.
    os.set_inheritable(role["fds"][0], False)
    _serve_libraries(Channel(socket.socket(fileno=role["fds"][0])), settings, role.get("libraries", ()))


class PreloadedLibraries(NamedTuple):
    """What came of importing libraries in a fork server."""

    unsafe: str | None  # The first that is not safe to fork. Those after it were not imported.
    have_changed: Callable[[], bool]  # Whether their files have been edited since.


def _serve_libraries(channel: Channel, settings: Settings, names: Sequence[str]) -> NoReturn:
    """Be a fork server that has these libraries imported. If one proves unsafe to fork, start afresh without it."""

    def start_afresh(libraries: Sequence[str]) -> None:
        channel.socket.set_inheritable(True)  # The requests that wait in it are still unread.
        role = Role(kind="server", preload=True, fds=[channel.socket.fileno()], libraries=libraries)
        os.execv(sys.executable, _interpreter(role, settings))

    def follow_edits() -> None:
        if preloaded.have_changed():
            start_afresh(names)

    if not names:
        _serve_forks(channel, settings, None)
    signal.alarm(max(0, math.ceil(settings.getfloat("core", "dagbag_import_timeout"))))
    preloaded: PreloadedLibraries = settings.bundled.hook.tinyflow_import_libraries(names=names, settings=settings)
    signal.alarm(0)
    if preloaded.unsafe:
        package = preloaded.unsafe.partition(".")[0]
        start_afresh([name for name in names if name.partition(".")[0] != package])
    _serve_forks(channel, settings, None, follow_edits)


def fork_child(
    role: Role, fds: list[int], settings: Settings, dags: dict[str, DAG] | None, close: Iterable[int]
) -> int:
    """Start a child in a session of its own, with `fds` but not those in `close`, and give its pid.

    The first of `fds` is its socket. A "worker" takes two more: the lock and the output that `Spool.open` gives.
    """
    pid = os.fork()
    if pid == 0:
        for inherited in close:
            os.close(inherited)
        os.setsid()
        role["fds"] = fds
        _child_main(role, settings, dags)
    for fd in fds:
        os.close(fd)
    return pid


def _serve_forks(
    channel: Channel, settings: Settings, dags: dict[str, DAG] | None, before_reading: Callable[[], None] | None = None
) -> NoReturn:
    """Fork a child for each role that comes, and report those that end badly.

    Each page of memory that a child or we touch after a fork is copied, and that is most of what a try costs. So what
    can be is done once beforehand, or by the engine, and children are reaped between requests and not by a signal.
    """
    import select

    children: dict[int, str] = {}
    poll = select.poll()
    poll.register(channel.socket, select.POLLIN)
    _prepare_for_tries()
    gc.freeze()  # Or each child's first collection would copy every page.
    with suppress(OSError):
        while True:
            if poll.poll(100 if children else None):
                if before_reading:
                    before_reading()
                if not channel.fill():
                    break
            while channel.messages:
                for role in channel.messages.popleft():
                    fds = [channel.fds.popleft() for _ in range(role["fds"])]
                    pid = fork_child(role, fds, settings, dags, close=(channel.socket.fileno(), *channel.fds))
                    children[pid] = role["name"]
            _reap(children, channel)
    os._exit(0)


def _reap(children: dict[int, str], channel: Channel) -> None:
    while children:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if not pid:
            return
        name = children.pop(pid, None)
        if name and status:
            channel.send("exited", name, os.waitstatus_to_exitcode(status))


def _client_of_try() -> _SocketClient | None:
    """The client of this process, if it is the one that holds a try's lock."""
    client = EngineClient.of_process
    if isinstance(client, _SocketClient) and client.spool and client.spool.lock is not None:
        return client
    return None


def _on_term(number: int, frame: object) -> None:
    """TERM is an exception in a task's code, once; is ignored while its result is handed over; and else is fatal."""
    client = _client_of_try()
    if not (client and client.runner):
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
    elif client.is_interruptible:
        client.is_interruptible = False
        raise AirflowTaskTerminated("The task was told to stop.")


def _hold_term(how: int) -> None:
    if _client_of_try():
        signal.pthread_sigmask(how, [signal.SIGTERM])


def _leave_try() -> None:
    """A task's own fork must not keep the lock or the socket by which the try is known to be alive."""
    client = _client_of_try()
    if client and client.spool and client.spool.lock is not None:
        # Python drops a signal that comes just after a fork, so a pool that ends its workers at once would hang.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _hold_term(signal.SIG_UNBLOCK)
        os.close(client.spool.lock)
        client.spool.lock = None
        client.channel.socket.close()


@functools.cache
def _register_fork_handlers() -> None:
    os.register_at_fork(
        before=functools.partial(_hold_term, signal.SIG_BLOCK),
        after_in_parent=functools.partial(_hold_term, signal.SIG_UNBLOCK),
        after_in_child=_leave_try,
    )


def _prepare_for_tries() -> None:
    """Set up, before they are forked, what task processes inherit."""
    signal.signal(signal.SIGTERM, _on_term)
    _register_fork_handlers()


def _child_main(role: Role, settings: Settings, dags: dict[str, DAG] | None) -> NoReturn:
    """Be one kind of child, and never return to the code that forked."""
    status = 1
    try:
        for fd in role["fds"]:
            os.set_inheritable(fd, role["exec"])
        if role["exec"]:
            role["exec"] = False
            os.execv(sys.executable, _interpreter(role, settings))
        _play(role, Channel(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, role["fds"][0])), settings, dags)
        status = 0
    except BaseException as error:
        print(format_error(error), end="", file=sys.stderr)
    finally:
        _flush_output()
        os._exit(status)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # The task may have closed or replaced it.
            stream.flush()


def _play(role: Role, channel: Channel, settings: Settings, dags: dict[str, DAG] | None) -> None:
    kind = role["kind"]
    if kind == "worker":
        _, lock, output = role["fds"]
        _run_task_process(channel, Spool(settings, role["name"]), lock, output, dags)
    elif kind == "libraries":
        _serve_libraries(channel, settings, role["libraries"])
    elif "module" in role:
        getattr(importlib.import_module(role["module"]), kind)(channel, settings, role)
    else:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        channel.send("started", os.getpid())
        client = EngineClient.of_process = _SocketClient(settings, channel)
        (message,) = channel.receive()
        if kind == "parser":
            _run_parser(client, ParseRequest(*message))
        elif kind == "host":
            _run_host(client, DagCode(*message))
        else:
            _run_triggers(client)


def _load(code: DagCode, client: EngineClient) -> dict[str, DAG]:
    """Make the DAGs, by their ids."""
    settings = client.settings
    data = code.data.encode("latin-1")
    for secret in code.secrets:
        client.hide(secret)
    timeout = code.time_limit(settings)
    advice = "Move slow work into tasks, or raise [core] dagbag_import_timeout."
    with _time_limit(timeout or None, f"The DAG's import took over {timeout:g} s. {advice}"):
        if code.path:
            dags = import_dags(code.path, data, settings, errors=[])
            settings.plugins.hook.tinyflow_after_import(path=code.path, settings=settings)
        else:
            import pickle

            sys.path[:] = code.sys_path
            settings.plugins.hook.tinyflow_before_import(settings=settings)
            dags = [pickle.loads(data)]  # It comes from the engine's own process, never from a store.
    for dag in dags:
        for task in dag.tasks:
            task.link_results()
    return {dag.dag_id: dag for dag in dags}


class ImportFindings(NamedTuple):
    """What the import of a DAG was seen to do."""

    doubt: str | None  # Why a fork of it may differ from a fresh import. None: a run's tries can share it.
    libraries: list[str]  # The third-party modules that can be imported ahead of it.
    files: dict[str, Signature]  # What it read or looked for.
    folders: list[str]  # Those of which it only learnt that they exist.


def _run_host(client: _SocketClient, code: DagCode) -> None:
    """Import a DAG once and fork a run's tries, unless forking could give them other results than importing would."""
    settings = client.settings
    finish_watching = settings.bundled.hook.tinyflow_watch_import()
    dags = _load(code, client)
    findings: ImportFindings = finish_watching()
    if findings.doubt:
        client.channel.send("loaded", *findings)
        return
    if not code.path:  # A script's fork server is lean, so what its one DAG needs is imported here.
        (dag,) = dags.values()
        for name in settings.gather("tinyflow_preload", dag=dag):
            importlib.import_module(name)
    settings.plugins.hook.tinyflow_before_fork(dags=list(dags.values()), settings=settings)
    client.channel.send("loaded", *findings)
    _serve_forks(client.channel, settings, dags)


def _run_task_process(channel: Channel, spool: Spool, lock: int, output: int, dags: dict[str, DAG] | None) -> None:
    """Be the process of one try."""
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    spool.lock = lock
    client = EngineClient.of_process = _SocketClient(spool.settings, channel, spool)
    process = _TaskProcess(client)
    process.serve(dags)
    process.exit()


class _TaskProcess:
    """Waits for one request and carries it out. The result is kept whether or not a scheduler is there to hear it."""

    def __init__(self, client: _SocketClient) -> None:
        self._client = client
        self._is_wound_up = False

    @property
    def _spool(self) -> Spool:
        """The client's, which a try that becomes another user replaces with one that it may still use."""
        assert self._client.spool
        return self._client.spool

    @property
    def _is_fork(self) -> bool:
        """Whether this is a task's own fork, which has fallen out of the task's code."""
        return os.getpid() != self._client.pid

    def serve(self, dags: dict[str, DAG] | None) -> None:
        message = self._client.call("started", os.getpid())
        if message is None:  # The scheduler may have recorded a try that never began.
            self._spool.leave(TaskResult(TaskState.SCHEDULED).to_json())
        if not message:
            return
        request = TaskRequest.from_json(message)
        self._client.is_remote = request.is_remote
        try:
            runner = self._make_runner(request, dags)
        except BaseException as error:
            text = format_error(error)
            print(text, end="", file=sys.stderr)
            self._spool.leave(TaskResult(_after_failure(request.try_number, request.max_tries), text).to_json())
            return
        for name, value in runner.environment().items():
            os.environ[name] = value
        self._client.is_interruptible = True
        if request.callback or self._run_task(runner):
            self._call_back(runner)

    def _make_runner(self, request: TaskRequest, dags: dict[str, DAG] | None) -> TaskRunner:
        if not dags:
            assert request.code
            dags = _load(request.code, self._client)
            if request.time_left is not None:
                self._client.call("ask", "imported", {})
        if request.run.dag_id not in dags:
            raise AirflowException(f"The DAG's file no longer makes a DAG called {request.run.dag_id!r}.")
        return TaskRunner(_task_for(dags[request.run.dag_id], request), request, self._client)

    def _run_task(self, runner: TaskRunner) -> bool:
        """True if its callbacks are to run in this process."""
        # What the task has left to threads and buffers is part of its work, so that comes before its result.
        result = runner.run(lambda state: self._wind_up(_CALLBACKS.get(state) not in runner.request.callbacks))
        self._client.is_interruptible = False
        if self._is_fork:
            return False
        _flush_output()
        is_owed = self._client.call("finish", result.to_json())
        if is_owed is None:
            # A restored database lacks the XComs that were sent before.
            self._spool.leave(result._replace(xcoms=runner.pushed).to_json())
            is_owed = runner.state in _CALLBACKS
        return bool(is_owed) and not self._is_wound_up  # Or else they get a process of their own.

    def _call_back(self, runner: TaskRunner) -> None:
        runner.call_back()
        _flush_output()
        if self._client.call("called_back") is None:
            self._spool.leave((self._spool.left_result() or {}) | {"called_back": True})

    def _wind_up(self, is_last: bool, patience: float = math.inf) -> None:
        if not (self._is_wound_up or self._is_fork):
            self._is_wound_up = is_last  # Also if it raises.
            hook = self._client.settings.plugins.hook
            self._is_wound_up = hook.tinyflow_wind_up(is_last=is_last, patience=patience)

    def exit(self) -> None:
        runner = self._client.runner
        if runner and not self._is_wound_up and not isinstance(runner.error, _STOPS):
            self._client.runner = None  # From here on, TERM is fatal.
            # A failure may have skipped whatever was to stop a thread, and the retry must not wait for that.
            self._wind_up(is_last=True, patience=self._client.settings.getfloat("core", "killed_task_cleanup_time"))


_WARM_UP_DAG = """
from tinyflow import DAG, task
with DAG("warm_up", schedule={schedule!r}):
    step = task(lambda value, text: value + 1, task_id="step")
    step(step(0, None), {text!r})
"""


class _WarmUpProcess(_TaskProcess):
    def _wind_up(self, is_last: bool, patience: float = math.inf) -> None:
        """The fork server goes on."""


def _warm_up(settings: Settings, with_libraries: bool) -> None:
    """Import a DAG of our own and run its task a few times, so that each fork finds the caches on its path filled."""
    environment = dict(os.environ)
    stage = Settings(settings.run_folder / "warm_up.db")
    stage.plugins = settings.bundled  # No file is made, and no code of the user's hears of it.
    if with_libraries:
        source = _WARM_UP_DAG.format(schedule="@daily", text="{{ ds }}")
    else:
        source = _WARM_UP_DAG.format(schedule=None, text="")
    with EngineClient(stage, lambda *_: {"value": None}).current():
        for _ in range(10 if with_libraries else 1):  # Python adapts a function's bytecode after a few calls.
            (dag,) = import_dags("/warm_up", source.encode(), stage)
            _report_on(dag, "/warm_up", ParseRequest(""))
    run = RunFacts(0, dag.dag_id, "", conf={}, logical_date=0)
    request = TaskRequest(run, "step__1", inputs=[XComRow("step", -1, RETURN_KEY, "1")])
    for _ in range(10):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.sendall(json.dumps([request]).encode() + b"\n[false]\n")
            ours.shutdown(socket.SHUT_WR)  # Any further request fails, and does not wait.
            _WarmUpProcess(_SocketClient(stage, Channel(theirs), Spool(stage, ""))).serve({dag.dag_id: dag})
    for name in [name for name in sys.modules if name.startswith("tinyflow_dag_")]:
        del sys.modules[name]
    for name in os.environ.keys() - environment:
        del os.environ[name]
    os.environ.update(environment)
    # These fill the caches that depend on the real settings.
    settings.bundled.hook.tinyflow_secrets(settings=settings)
    _local_test(settings)


def _run_triggers(client: _SocketClient) -> None:
    orders = Channel(socket.socket(fileno=client.channel.fds.popleft()))
    extend_module_path(client.settings)
    client.settings.plugins.hook.tinyflow_before_import(settings=client.settings)
    client.settings.plugins.hook.tinyflow_serve_triggers(orders=orders, client=client)


class ParseRequest(NamedTuple):
    """A file to import, and what to ask of its custom timetables."""

    path: str
    slot_count: int = 1
    window: Sequence[float] | None = None  # The logical dates to give slots for, whatever has run.


class ParsedDag(TypedDict):
    description: DagDescription
    fileloc: str
    borrowed: bool  # The file imported it from another.
    own_source: NotRequired[str]  # As Latin-1.
    # For a custom timetable: the last interval that it was told of, and the start, end and due time of the next slots.
    cursor: list[float] | None
    slots: list[list[float]]


class ParseReport(TypedDict):
    """What the import of a file found."""

    dags: list[ParsedDag]
    sources: dict[str, str]  # By `fileloc`, as Latin-1.
    signatures: dict[str, Signature]  # Of the local files that it read.
    variables: list[str]  # The keys of the Variables and Connections that it read.
    error: str | None


def _empty_report(error: str | None = None) -> ParseReport:
    return ParseReport(dags=[], sources={}, signatures={}, variables=[], error=error)


class _LocalReads:
    """The user's own files that an import reads. When one of them changes, the file is imported again."""

    def __init__(self, settings: Settings) -> None:
        self._is_own = _local_test(settings)
        self._home = str(settings.home)
        self._read: dict[str, Signature] = {}
        self._searched: dict[str, Signature] = {}  # Folders, which matter only if a module was missing.
        self._written: set[str] = set()
        sys.addaudithook(self._on_event)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.listdir", "os.scandir") or not isinstance(arguments[0], str | os.PathLike):
            return
        path = os.path.abspath(arguments[0])
        if not isinstance(path, str) or not self._is_own(path) or "__pycache__" in path:
            return
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self._written.add(path)
        is_search = event != "open" and sys._getframe(1).f_code.co_filename.startswith("<frozen importlib")
        # The home's own time changes whenever the database is opened.
        seen = self._searched if is_search or path == self._home else self._read
        seen.setdefault(path, file_signature(path))

    def note_missing_module(self) -> None:
        """It may yet be added or installed."""
        self._read.update(self._searched)
        for folder in sys.path:
            if not self._is_own(folder):
                self._read.setdefault(folder, file_signature(folder))

    def signatures(self) -> dict[str, Signature]:
        return {path: signature for path, signature in list(self._read.items()) if path not in self._written}


def _run_parser(client: _SocketClient, request: ParseRequest) -> None:
    """Import a file and report its DAGs, with the local files that they depend on."""
    settings = client.settings
    timeout = settings.getfloat("core", "dagbag_import_timeout")
    if timeout > 0:
        signal.alarm(int(timeout) + 5)  # In case the engine, which would end us, dies first.
    reads = _LocalReads(settings)
    report = _empty_report()
    errors: list[str] = []

    @contextmanager
    def noting_errors() -> Iterator[None]:
        """One bad DAG, or one bad member of a zip, does not take the others with it."""
        try:
            yield
        except BaseException as error:
            errors.append(format_error(error))
            if isinstance(error, SystemExit):
                errors.append("A DAG file must not exit while it is imported.")
            if isinstance(error, ImportError):
                reads.note_missing_module()

    imported: list[tuple[str, DAG]] = []
    finish_watching = settings.bundled.hook.tinyflow_watch_import()
    with noting_errors():
        for path, source in dag_sources(request.path, settings, errors=errors):
            with noting_errors():
                for secret in _secrets_in_source(source, path, settings):
                    client.hide(secret)
                imported += [(path, dag) for dag in import_dags(path, source, settings, errors)]
                report["sources"][path] = source.decode("latin-1")
    findings = finish_watching()
    for path, dag in imported:
        with noting_errors():
            parsed = _report_on(dag, path, request)
            _note_findings(parsed["description"]["graph"], findings)
            report["dags"].append(parsed)
    if errors:
        report["error"] = client.redactor().text("".join(error.removesuffix("\n") + "\n" for error in errors))
    report["signatures"] = reads.signatures()
    client.channel.send("parsed", report)


def _note_findings(graph: StoredGraph, findings: ImportFindings) -> None:
    if findings.libraries:
        graph["libraries"] = findings.libraries
    if findings.doubt:
        graph["import_doubt"] = findings.doubt


def _report_on(dag: DAG, path: str, request: ParseRequest) -> ParsedDag:
    description = describe(dag, current_settings())
    parsed = ParsedDag(description=description, fileloc=path, borrowed=dag.fileloc != path, cursor=None, slots=[])
    if dag.own_source:
        parsed["own_source"] = dag.own_source.decode("latin-1")
    details = description["details"]
    if dag.hold:
        return parsed
    if details["timetable"] is None:
        if not request.window:
            parsed["cursor"] = current_client().request("cursor", dag_id=dag.dag_id)
        parsed["slots"] = _custom_slots(dag, details, parsed["cursor"], request)
    else:  # What the scheduler could not work out is this file's error.
        limits = TimeRestriction(_moment(details["start_date"]), None, dag.catchup)
        dag.timetable.plan(None, limits, datetime.now(UTC))
    return parsed


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else from_timestamp(seconds)


def _custom_slots(
    dag: DAG, details: DagDetails, cursor: list[float] | None, request: ParseRequest
) -> list[list[float]]:
    """Ask a custom timetable for its next slots, here where user code may run."""
    earliest, latest = request.window or (details["start_date"], details["end_date"])
    limits = TimeRestriction(to_pendulum(earliest), to_pendulum(latest), bool(request.window) or details["catchup"])
    last = DataInterval(*map(to_pendulum, cursor)) if cursor else None
    slots: list[list[float]] = []
    while len(slots) < request.slot_count:
        slot = dag.timetable.next_dagrun_info(last_automated_data_interval=last, restriction=limits)
        if not slot:
            break
        last = slot.data_interval
        slots.append([moment.timestamp() for moment in (*last, slot.run_after)])
        _stored_slot(slots[-1])  # A date that cannot be stored is this file's error.
    return slots


def _stored_slot(values: Sequence[float]) -> DagRunInfo:
    start, end, run_after = map(from_timestamp, values)
    return DagRunInfo(run_after, DataInterval(start, end))


def cause_of_death(status: int) -> str:
    """How a process ended, from its exit status as `subprocess` gives it."""
    if status == 0:
        return "ended without a result"
    if status > 0:
        return f"exited with status {status}"
    names = {known.value: known.name for known in signal.Signals}
    cause = f"was killed by {names.get(-status, -status)}"
    if -status == signal.SIGKILL:
        cause += ", which is how the system ends a process when memory runs out"
    return cause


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

    path = os.path.realpath(spool.path)
    found = set()
    children: defaultdict[int, list[int]] = defaultdict(list)
    for other in set(psutil.pids()) - {0, os.getpid()}:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(other)
            with process.oneshot():
                if process.status() == psutil.STATUS_ZOMBIE:
                    continue
                children[process.ppid()].append(other)
            is_in_session = pid and os.getsid(other) == pid
            if is_in_session or process.environ().get(_MARKER) == spool.name or _output_of(process) == path:
                found.add(other)
    return list(found | reach(found, children.__getitem__))


def signal_each(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def _kill_group(pid: int) -> None:
    if pid > 0:
        signal_each([-pid], signal.SIGKILL)


# ══ Executors ═════════════════════════════════════════════════════════════════════════════════════════════════════════
# Where a try runs: the scheduler's side of the sockets, and the sequential and local executors.


class Timer:
    """An action that a loop has yet to take."""

    __slots__ = ("action",)

    def __init__(self, action: Callable[[], Any]) -> None:
        self.action: Callable[[], Any] | None = action

    def cancel(self) -> None:
        self.action = None


class _TimerQueue:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Timer]] = []
        self._serial = itertools.count()  # Orders those that are due together.
        self._tidy_at = 64

    def add(self, moment: float, action: Callable[[], Any]) -> Timer:
        if len(self._heap) >= self._tidy_at:  # Those that are cancelled may not be due for days.
            self._heap = sorted(entry for entry in self._heap if entry[2].action)
            self._tidy_at = 2 * len(self._heap) + 64
        timer = Timer(action)
        heapq.heappush(self._heap, (moment, next(self._serial), timer))
        return timer

    @property
    def first(self) -> float:
        while self._heap and not self._heap[0][2].action:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def take_due(self, now: float) -> Iterator[Callable[[], Any]]:
        while self.first <= now:
            *_, timer = heapq.heappop(self._heap)
            assert timer.action
            yield timer.action


class Loop:
    """Waits for sockets and timers. What they bring goes to `inbox`, which the scheduler empties in a transaction."""

    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()
        self.inbox: deque[Callable[[], Any]] = deque()
        self._afterwards: deque[Callable[[], Any]] = deque()
        self._timers = _TimerQueue()
        self._alarms = _TimerQueue()

    def post(self, action: Callable[..., Any], *arguments: Any) -> None:
        """Act in the next transaction, or in this one if the inbox is being emptied. Safe from another thread."""
        self.inbox.append(functools.partial(action, *arguments))

    def after_commit(self, action: Callable[..., Any], *arguments: Any) -> None:
        """Act once the transaction is on disk."""
        self._afterwards.append(functools.partial(action, *arguments))

    def later(self, seconds: float, action: Callable[[], Any]) -> Timer:
        """Post an action after some time, however the wall clock is set meanwhile."""
        return self._timers.add(time.monotonic() + seconds, action)

    def at(self, moment: float, action: Callable[[], Any]) -> Timer:
        """Act at a time of the engine's wall clock."""
        return self._alarms.add(moment, action)

    @property
    def next_alarm(self) -> float:
        return self._alarms.first

    def wait(self, seconds: float) -> None:
        seconds = min(seconds, self._timers.first - time.monotonic())
        for key, events in self.selector.select(0 if self.inbox else max(seconds, 0)):
            key.data(events)
        self.inbox.extend(self._timers.take_due(time.monotonic()))

    def run_inbox(self) -> None:
        while self.inbox:
            self.inbox.popleft()()

    def run_alarms(self, now: float) -> None:
        for action in self._alarms.take_due(now):
            action()

    def run_afterwards(self) -> None:
        while self._afterwards:
            self._afterwards.popleft()()


class Change(NamedTuple):
    """A task, or with an empty `task_id` a run, has moved to `state`."""

    run: RunRecord
    task_id: str
    map_index: int
    state: str | None
    try_number: int
    error: str | None
    at: float
    cached: bool = False  # The task has succeeded with the result of an earlier try.


class Watcher:
    """Is told of progress, in the scheduler's thread, once it is on record. Be quick."""

    def changed(self, changes: Sequence[Change]) -> None:
        """Tasks or runs have moved."""

    def output(self, attempt: Attempt, text: str) -> None:
        """A try in the caller's process has printed something. Secrets are masked."""

    def tick(self) -> None:
        """Called about once a second."""

    def dags_changed(self) -> None:
        """DAGs may have been imported, added, paused or deleted."""

    def is_busy(self) -> bool:
        """Whether it is about to give the scheduler work, so that one which stops when it is idle should wait."""
        return False

    def close(self) -> None:
        """The scheduler is stopping."""


class _Watchers:
    """All watchers of one scheduler. What one of them raises is logged, and stops nothing."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.all: list[Watcher] = []
        self._clock = clock
        self._changes: list[Change] = []

    def note_run(self, run: RunRecord) -> None:
        if self.all:
            self._changes.append(Change(run, "", -1, run.state, 0, run.reason, self._clock()))

    def note_task(self, run: RunRecord, task: Instance, cached: bool = False) -> None:
        if self.all:
            self._changes.append(Change(run, *task.key, task.state, task.try_number, task.error, self._clock(), cached))

    def flush(self) -> None:
        """Tell them of the changes, which are on record by now."""
        if self._changes:
            changes = self._changes
            self._changes = []
            self.tell(lambda watcher: watcher.changed(changes))

    def show_output(self, attempt: Attempt, text: str) -> None:
        self.tell(lambda watcher: watcher.output(attempt, text))

    def tell(self, event: Callable[[Watcher], None]) -> None:
        for watcher in self.all:
            try:
                event(watcher)
            except DatabaseLost as error:  # No fault of the watcher's.
                log.warning("%s was interrupted: %s", type(watcher).__name__, error)
            except Exception:
                log.exception("%s failed.", type(watcher).__name__)


# The messages that children send, each with the types of its arguments.
_MESSAGES: dict[str, tuple[Any, ...]] = {
    "started": (int,),
    "loaded": (object, [str], dict, [object]),
    "exited": (str, int),
    "parsed": (dict,),
    "ask": (str, dict),
    "finish": (object,),
    "called_back": (),
}


class _ForkRequest(NamedTuple):
    """What a fork server needs in order to start a child. If it is dropped, its files close."""

    role: Role
    files: list[socket.socket | Lock]


class _Peer:
    """A child process as the loop sees it. Each of its `_MESSAGES` calls a method here. Sending never blocks."""

    def __init__(self, processes: _Processes) -> None:
        self.processes = processes
        self.loop = processes.loop
        self.name = processes.new_name()
        self.channel: Channel | None = None
        self.parent: _Peer | None = None  # The process that it is forked from, which reports how it ends.
        self.pid = 0
        self.status = 0
        self.is_backed_up = False  # Messages wait here for it, and with them the descriptors that they carry.
        self._unsent: deque[tuple[memoryview, Sequence[int]]] = deque()

    def connect(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.channel = Channel(sock)
        self.loop.selector.register(sock, selectors.EVENT_READ, self._on_ready)
        self.processes.peers[self.name] = self

    def fork_request(self, kind: str, files: Sequence[Lock] = ()) -> _ForkRequest:
        ours, theirs = socket.socketpair()
        self.connect(ours)
        role = Role(kind=kind, name=self.name, exec=not FORK_IS_SAFE, fds=1 + len(files))
        return _ForkRequest(role, [theirs, *files])

    def fork(self, children: Sequence[_ForkRequest]) -> None:
        """Have this process start children. It copies fewer of its pages if it forks several in a row."""
        for first in range(0, len(children), _MOST_FORKS):
            batch = children[first : first + _MOST_FORKS]
            self._queue([child.role for child in batch], [file.detach() for child in batch for file in child.files])

    def send(self, message: Json, fds: Sequence[int] = ()) -> None:
        """Send a message, and hand over these descriptors with it."""
        self._queue([message], fds)

    def _queue(self, parts: list[Json], fds: Sequence[int]) -> None:
        self._unsent.append((memoryview(json.dumps(parts).encode() + b"\n"), fds))
        self._flush()

    def _flush(self) -> None:
        while self._unsent:
            data, fds = self._unsent[0]
            try:
                sent = self._send_some(data, fds)
            except BlockingIOError:
                break
            for fd in fds:
                os.close(fd)
            if sent == len(data):
                self._unsent.popleft()
            else:
                self._unsent[0] = data[sent:], ()
        if self.channel and self.is_backed_up != bool(self._unsent):
            self.is_backed_up = bool(self._unsent)
            events = selectors.EVENT_READ | selectors.EVENT_WRITE if self._unsent else selectors.EVENT_READ
            self.loop.selector.modify(self.channel.socket, events, self._on_ready)

    def _send_some(self, data: memoryview, fds: Sequence[int]) -> int:
        """How many bytes are dealt with. All are if the child is gone, which reading will tell us."""
        if not self.channel:
            return len(data)
        try:
            if fds:
                return socket.send_fds(self.channel.socket, [data], fds)
            return self.channel.socket.send(data)
        except BlockingIOError:
            raise
        except OSError:
            return len(data)

    def _on_ready(self, events: int) -> None:
        if events & selectors.EVENT_WRITE:
            self._flush()
        if self.channel and events & selectors.EVENT_READ and not self._read(self.channel):
            self.close()
            self.loop.post(self.on_close)

    def _read(self, channel: Channel) -> bool:
        """False if the child is gone, or if user code has written to its socket."""
        try:
            is_alive = channel.fill()
            while channel.messages:
                kind, *arguments = channel.messages.popleft()
                if not _fits(arguments, _MESSAGES[kind]):
                    return False
                self.loop.post(getattr(self, f"on_{kind}"), *arguments)
        except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
            return False
        return is_alive

    def close(self) -> None:
        channel = self.channel
        if channel:
            self.channel = None
            self.loop.selector.unregister(channel.socket)
            channel.socket.close()
            self._flush()

    def forget(self) -> bool:
        """Close it, and stop counting it. False if that was done before."""
        self.close()
        return self.processes.peers.pop(self.name, None) is not None

    def abandon(self) -> None:
        """The scheduler is stopping."""
        self.close()

    def on_started(self, pid: int) -> None:
        self.pid = pid

    def on_ask(self, name: str, arguments: Json) -> None:
        self.loop.after_commit(self.send, self.processes.answer(name, arguments))

    def on_exited(self, name: str, status: int) -> None:
        child = self.processes.peers.get(name)
        if child:
            child.status = status
            child.close()
            child.on_close()

    def on_close(self) -> None:
        """It has closed its socket or died. This may be called more than once."""


class _ForkServer(_Peer):
    """A clean, single-threaded process to fork from, whatever threads and connections the engine's process has."""

    def __init__(self, processes: _Processes, as_read: bool) -> None:
        super().__init__(processes)
        self._process, sock = start_fork_server(processes.settings, lean=processes.wants_lean_server(), as_read=as_read)
        self.connect(sock)

    def kill(self) -> None:
        """Its children go on."""
        self.forget()
        self._process.kill()
        self._process.wait()

    def on_close(self) -> None:
        self.forget()
        status = self._process.wait()
        if status > 0:
            raise TinyflowError(
                f"Cannot start task processes: {sys.executable} exited with status {status}; see above."
            )


class _LibraryServer(_Peer):
    """A fork server that keeps a DAG's third-party libraries imported, so that importing the DAG again is cheap."""

    IDLE_SECONDS = 30
    MOST_SECONDS = 600  # What a library has learnt of the machine may change, so it is not kept for ever.

    def __init__(self, processes: _Processes, libraries: tuple[str, ...]) -> None:
        super().__init__(processes)
        self.is_offered = True  # To new runs.
        self._born = self._last_use = time.monotonic()
        request = self.fork_request("libraries")
        request.role["libraries"] = libraries
        processes.fork_server().fork([request])
        self.loop.later(1, self._expire)

    def fork(self, children: Sequence[_ForkRequest]) -> None:
        self._last_use = time.monotonic()
        super().fork(children)

    def on_close(self) -> None:
        """A library has crashed or hung it. Until it expires, the DAG's own processes find that out and report it."""
        self.forget()

    def _expire(self) -> None:
        now = time.monotonic()
        is_idle = now - self._last_use >= self.IDLE_SECONDS
        if now - self._born >= self.MOST_SECONDS:
            self.is_offered = False
        if (is_idle or not self.is_offered) and not self._has_children():
            self.is_offered = False
            self.forget()
        else:
            self.loop.later(3, self._expire)

    def _has_children(self) -> bool:
        return any(peer.parent is self for peer in self.processes.peers.values())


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

    SUFFIX = ".tries"

    def __init__(self, folder: Path, scheduler_name: str) -> None:
        self._folder = folder
        self._path = folder / f"{scheduler_name}{self.SUFFIX}"
        self._file: Lock | None = None
        self._growth = 0  # Bytes since it was last rewritten.
        self._lines: weakref.WeakKeyDictionary[Attempt, bytes] = weakref.WeakKeyDictionary()

    def add(self, attempt: Attempt, entry: _JournalEntry) -> None:
        line = self._lines[attempt] = json.dumps(entry).encode() + b"\n"
        with suppress(OSError):  # A full disk must not keep a recorded try from starting.
            self._file = self._file or Lock(self._path)
            if self._growth > 1 << 16:
                os.ftruncate(self._file.fd, 0)
                os.write(self._file.fd, b"".join(self._live_lines()))
                self._growth = 0
            else:
                self._growth += os.write(self._file.fd, line)

    def _live_lines(self) -> list[bytes]:
        return [line for attempt, line in self._lines.items() if not attempt.is_over]

    def close(self) -> None:
        """Remove ours if no try goes on, and those of earlier schedulers that have left no other file."""
        if self._file:
            self._file.close()
            if not self._live_lines():
                self._path.unlink(missing_ok=True)
        with suppress(OSError):
            names = os.listdir(self._folder)
            files_of = Counter(map(Presence.owner_of, names))
            for name in names:
                if name.endswith(self.SUFFIX) and files_of[Presence.owner_of(name)] == 1:
                    (self._folder / name).unlink(missing_ok=True)

    @staticmethod
    def read(path: Path) -> Iterator[_JournalEntry]:
        with suppress(FileNotFoundError):
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # A write has broken off.
                    yield _JournalEntry(*json.loads(line))


def local_tries(settings: Settings) -> dict[str, int]:
    """By its spool, the pid of each try that has a live process of its own in this home. It needs no database."""
    entries = [entry for path in settings.run_folder.glob(f"*{_Journal.SUFFIX}") for entry in _Journal.read(path)]
    return {entry.spool: entry.pid for entry in entries if Spool(settings, entry.spool).is_locked()}


class _Processes:
    """A scheduler's child processes, and the servers that it forks them from."""

    MOST_LIBRARY_SERVERS = 4  # Each can hold some hundred megabytes.
    RESERVED_DESCRIPTORS = 24  # For the database, the locks and whatever else is opened for a moment.
    SHORTEST_REST = 60  # In seconds. A DAG that runs every minute keeps its fork server.
    WAKE_AHEAD = 3

    def __init__(
        self,
        name: str,
        store: Store,
        loop: Loop,
        answer: Callable[[str, Json], Answer],
        wants_lean_server: Callable[[], bool],
    ) -> None:
        self.store = store
        self.settings = store.settings
        self.loop = loop
        self.answer = answer  # For the requests of children that run no try.
        self.wants_lean_server = wants_lean_server
        self.peers: dict[str, _Peer] = {}
        self.journal = _Journal(self.settings.run_folder, name)
        self.generation = 0  # Raised by an install, which no earlier import may outlive.
        self._names = (f"{name}.{number}" for number in itertools.count())
        self._fork_server: _ForkServer | None = None
        self._is_resting = False  # The fork server was ended for want of work.
        self._last_use = time.monotonic()
        self._library_servers: dict[tuple[str, ...], _LibraryServer] = {}  # The one used longest ago comes first.

    def new_name(self) -> str:
        return next(self._names)

    def new_spool(self) -> Spool:
        return Spool(self.settings, self.new_name())

    def fork_server(self, libraries: tuple[str, ...] = ()) -> _Peer:
        """A process to fork from: if it can be had, one that has these libraries imported."""
        if libraries and FORK_IS_SAFE:
            server = self._library_server(libraries)
            if server and server.channel:
                return server
        if not (self._fork_server and self._fork_server.channel):
            # A rest is to change nothing, whatever has been typed into a configuration file meanwhile.
            self._fork_server = _ForkServer(self, as_read=self._is_resting)
        self._is_resting = False
        self._last_use = time.monotonic()
        return self._fork_server

    def expect_work_in(self, seconds: float) -> None:
        """The fork server is half of an idle scheduler's memory. It ends in a lull, and is back before work is due."""
        if self._is_resting and seconds < self.WAKE_AHEAD:
            self.fork_server()
        if any(peer is not self._fork_server for peer in self.peers.values()):
            self._last_use = time.monotonic()
            return
        is_unused = time.monotonic() - self._last_use > self.settings.getfloat("scheduler", "keep_warm_time")
        if self._fork_server and is_unused and seconds > self.SHORTEST_REST:
            self._end_fork_server()
            self._is_resting = True

    def _end_fork_server(self) -> None:
        if self._fork_server:
            self._fork_server.kill()
            self._fork_server = None

    def _library_server(self, libraries: tuple[str, ...]) -> _LibraryServer | None:
        server = self._library_servers.pop(libraries, None)
        if not (server and server.is_offered):
            if not self.has_descriptors_to_spare():
                return None
            server = _LibraryServer(self, libraries)
        self._library_servers[libraries] = server
        if len(self._library_servers) > self.MOST_LIBRARY_SERVERS:
            self._library_servers.pop(next(iter(self._library_servers))).is_offered = False
        return server

    def renew(self) -> None:
        """Packages have been installed or removed, which an interpreter that is running may not see."""
        self.generation += 1
        while self._library_servers:
            self._library_servers.popitem()[1].is_offered = False
        self._end_fork_server()

    @functools.cached_property
    def _descriptor_budget(self) -> int:
        limit = os.sysconf("SC_OPEN_MAX")
        if limit <= 0:  # There is none.
            return 1 << 20
        return max(8, limit - len(os.listdir("/dev/fd")) - self.RESERVED_DESCRIPTORS)

    def room(self) -> int:
        """How many children the limit on open files lets start at once. Each takes one, and three more to start."""
        return max(0, self._descriptor_budget - len(self.peers)) // 4

    def has_descriptors_to_spare(self) -> bool:
        """Whether there are enough for processes that only save time, or that only wait."""
        return len(self.peers) < self._descriptor_budget // 2

    def close(self) -> None:
        for peer in list(self.peers.values()):
            peer.abandon()
        self._end_fork_server()
        self.journal.close()


class Worker:
    """The place where one try runs. It reports to its attempt with `finish`, `called_back` and last `end`."""

    spool: Spool
    handle = ""  # Stored with the try, for `Executor.adopt`.
    is_clean = False  # The try has left its spool empty, and another will use it.
    is_in_callers_process = False

    def begin(self, request: TaskRequest) -> None:
        """Carry out the request. The try is on record by now."""

    def acknowledge(self, call_back: bool) -> None:
        """The result is on record. If `call_back`, run the task's callbacks."""

    def stop(self) -> None:
        """End the try and all of its processes."""

    def check(self) -> None:
        """Called once a second, to notice a death that nothing reported."""


class ExecutorContext(NamedTuple):
    """All that an executor gets of its scheduler."""

    name: str  # The scheduler's own.
    engine: Engine
    loop: Loop
    is_passive: bool  # The scheduler only records what became of earlier tries, and starts nothing.
    default_executor: str
    executor: Callable[[str], Executor]  # Another executor, by its name.
    code_of: Callable[[Attempt], DagCode]
    wake_up: Callable[[], None]  # After `loop.post` from another thread.
    is_confirmed: Callable[[], bool]  # Whether no other scheduler can have taken this one's runs. Safe in any thread.
    processes: _Processes
    watchers: _Watchers

    @property
    def settings(self) -> Settings:
        return self.engine.settings

    def new_spool(self) -> Spool:
        return self.processes.new_spool()


class Executor:
    """Finds workers for attempts. Its methods are called inside the scheduler's transaction, and must not block."""

    capacity = math.inf

    def __init__(self, context: ExecutorContext) -> None:
        self.context = context

    def submit(self, attempt: Attempt) -> None:
        """Call `attempt.start(worker)`, now or from a later action of the loop, unless `attempt.is_over` by then."""
        raise NotImplementedError

    def adopt(self, attempt: Attempt, spool: Spool, handle: str) -> Worker:
        """The worker of a try that another scheduler started."""
        processes = self.context.processes
        elsewhere = processes.store.presence.follow(self.context, attempt, spool, handle)
        return elsewhere or _AdoptedProcess(processes, attempt, spool, handle)

    def release(self, run: int) -> None:
        """The run with this id needs no more workers, or is about to be read afresh."""

    def close(self) -> None:
        """The scheduler is stopping. Tries that are running go on."""


class _LocalProcess(_Peer, Worker):
    """A task process. Its lock, not its socket, says whether it is alive."""

    def __init__(self, processes: _Processes, spool: Spool | None = None) -> None:
        super().__init__(processes)
        self.spool = spool or Spool(processes.settings, self.name)
        self.attempt: Attempt | None = None
        self._is_polling = False
        self._pauses = iter((0.001, 0.005))  # A process that exits closes its socket a moment before its lock.
        self._kill_at: float | None = None

    def check(self) -> None:
        if not self._is_polling and not self.spool.is_locked():
            self.on_close()

    def on_close(self) -> None:
        if not self.attempt or self.attempt.is_over:
            self._on_gone()
        elif not self._is_polling:
            self._is_polling = True
            self._poll()

    def _on_gone(self) -> None:
        """Nothing more is expected of it."""

    def _poll(self) -> None:
        """Follow a process that we have no socket to, until it and all that it leaves behind are gone."""
        attempt = self.attempt
        if not attempt or attempt.is_over:
            return self.on_close()
        is_alive = self._is_alive()
        left = self.spool.left_result()
        if left:
            attempt.take_left(left)
        if is_alive or attempt.is_over:
            self.loop.later(next(self._pauses, 0.05), self._poll)
        else:
            self._after_death(attempt)

    def _is_alive(self) -> bool:
        return self.spool.is_locked()

    def _after_death(self, attempt: Attempt) -> None:
        if not attempt.has_succeeded and self._signal_all():
            self.loop.later(0.02, self._poll)
            return
        self.close()
        attempt.end(self._cause_of_death())
        self.loop.post(self._poll)

    def _cause_of_death(self) -> str:
        return f"The task's process {cause_of_death(self.status)}."

    def stop(self) -> None:
        if self.attempt and not self.attempt.is_over and self._signal_all():
            self.loop.later(0.2, self.stop)

    def _pids(self) -> list[int]:
        return processes_of(self.spool, self.pid) if self.pid else []

    def _signal_all(self) -> bool:
        """TERM the first time, and KILL once the grace period is over. False if there is nothing left."""
        pids = self._pids()
        if self._kill_at is None:
            self._kill_at = time.monotonic() + self.processes.settings.getfloat("core", "killed_task_cleanup_time")
            signal_each(pids, signal.SIGTERM)
        elif time.monotonic() > self._kill_at:
            signal_each(pids, signal.SIGKILL)
        return bool(pids)


_COPIED = "This try was started in another home, of which this one is a copy or a backup, or .run/ was lost."


class _AdoptedProcess(_LocalProcess):
    """A task process that an earlier scheduler started."""

    def __init__(
        self, processes: _Processes, attempt: Attempt, spool: Spool, handle: str, foreign: str | None = None
    ) -> None:
        super().__init__(processes, spool)
        self.attempt = attempt
        self.pid = int(handle) if handle.isdecimal() else 0
        self._foreign = foreign  # Why it is not ours to signal, and its end cannot be learnt.
        self._was_seen_alive = False  # Until then, its pid may be a stranger's.
        self.loop.post(self.on_close)

    def _is_alive(self) -> bool:
        is_alive = super()._is_alive()
        self._was_seen_alive |= is_alive
        return is_alive

    def _is_alive_elsewhere(self) -> bool:
        is_alive = bool(self.pid) and _runs_in_another_home(self.spool, self.pid)
        if is_alive:
            self._foreign = _COPIED
        return is_alive

    def _pids(self) -> list[int]:
        is_ours = self._is_alive() or not (self._is_alive_elsewhere() or self._foreign)
        if not (self.pid and is_ours):
            return []
        return processes_of(self.spool, self.pid if self._was_seen_alive else 0)

    def _after_death(self, attempt: Attempt) -> None:
        """One that holds no lock here may be alive elsewhere. It is then neither signalled nor repeated."""
        is_alive = not attempt.has_succeeded and self._is_alive_elsewhere()
        if attempt.has_succeeded or not self._foreign:
            super()._after_death(attempt)
        elif is_alive or processes_of(self.spool, 0):
            self.loop.later(0.5, self._poll)
        else:
            advice = "How it ended is not known, so it is not retried: clear it or mark it."
            attempt.end(f"{self._foreign} {advice}", retry=False)
            self.loop.post(self._poll)

    def _cause_of_death(self) -> str:
        return "The task's process is gone."


class _ForkedProcess(_LocalProcess):
    """A task process that this scheduler has forked, and has a socket to."""

    def __init__(self, pool: _WorkerPool, parent: _Peer) -> None:
        super().__init__(parent.processes)
        self.parent = parent
        self._pool = pool
        self._looks_for_status = 30

    def request(self) -> _ForkRequest:
        """Its lock is taken here and travels to it, so that it is held for as long as the process can exist."""
        return self.fork_request("worker", self.spool.open())

    def on_started(self, pid: int) -> None:
        if not self.pid:
            self.pid = pid
            self.handle = str(pid)
            self._pool.offer(self)

    def begin(self, request: TaskRequest) -> None:
        if self.attempt and not request.callback:
            run = request.run
            pauses = request.resume.get("count", 0) if request.resume else 0
            task = (run.dag_id, run.run_id, request.task_id, request.map_index)
            fingerprint = self.attempt.active_run.fingerprint
            entry = _JournalEntry(self.spool.name, self.pid, *task, request.try_number, pauses, fingerprint)
            self.processes.journal.add(self.attempt, entry)
        self.send(request)

    def acknowledge(self, call_back: bool) -> None:
        self.loop.after_commit(self.send, call_back)  # Last of all, as its exit would hold up the next try's start.

    def on_ask(self, name: str, arguments: Json) -> None:
        answer = self.attempt.answer if self.attempt else self.processes.answer
        self.loop.after_commit(self.send, answer(name, arguments))

    def on_exited(self, name: str, status: int) -> None:
        """A task has no say on other processes."""

    def on_finish(self, message: Json) -> None:
        if self.attempt:
            result = TaskResult.from_json(message)
            if result.state == TaskState.SCHEDULED:  # A process that talks has begun, and cannot claim otherwise.
                result = TaskResult.from_json(None)
            self.attempt.finish(result)

    def on_called_back(self) -> None:
        if self.attempt:
            self.attempt.called_back()
            self.loop.after_commit(self.send, True)

    def _after_death(self, attempt: Attempt) -> None:
        needs_status = not (attempt.is_finished or attempt.callback or self.status)
        if needs_status and self._looks_for_status:  # Its parent is about to tell us how it died.
            self._looks_for_status -= 1
            self.loop.later(0.01, self._poll)
        else:
            super()._after_death(attempt)

    def _on_gone(self) -> None:
        if self.forget():
            if not self.attempt:
                self.spool.remove()
            self._pool.forget(self)

    def abandon(self) -> None:
        if not self.attempt:
            self.spool.remove()  # With no spool, it has nothing to leave behind.
        super().abandon()


class _Host(_Peer):
    """One run's import of its DAG, which that run's tries are forked from."""

    def __init__(self, processes: _Processes, code: DagCode, libraries: tuple[str, ...], on_change: Callable[[], None]):
        super().__init__(processes)
        self.findings: ImportFindings | None = None
        self.is_loaded = False
        self._timeout = code.time_limit(processes.settings)
        self._deadline: Timer | None = None
        self._on_change = on_change
        self._generation = processes.generation
        self._secrets: dict[tuple[str, str], list[str]] = {}  # Those that the import read, as they were stored.
        self._has_asked_more = False
        self.parent = processes.fork_server(libraries)
        self.parent.fork([self.fork_request("host")])
        self.send(code)

    def on_started(self, pid: int) -> None:
        self.pid = pid
        if self._timeout and self.channel:
            self._deadline = self.loop.later(self._timeout + 1, self._kill_if_importing)

    def forget(self) -> bool:
        if self._deadline:
            self._deadline.cancel()  # Or it would keep the run in memory until it was due.
        return super().forget()

    def _kill_if_importing(self) -> None:
        if self.channel and not self.is_loaded:
            _kill_group(self.pid)

    def _stored_secret(self, kind: str, key: str) -> list[str]:
        return self.processes.store.secrets.column("value", kind=kind, key=key)

    def on_ask(self, name: str, arguments: Json) -> None:
        if name == "secret_get":
            secret = str(arguments.get("kind")), str(arguments.get("key"))
            self._secrets.setdefault(secret, self._stored_secret(*secret))
        elif not name.startswith("fixed_"):
            self._has_asked_more = True
        super().on_ask(name, arguments)

    def on_loaded(self, *findings: Any) -> None:
        self.findings = ImportFindings(*findings)
        self.is_loaded = not (self.findings.doubt or self._has_asked_more)
        if not self.is_loaded:
            self.forget()
        self._on_change()

    def on_close(self) -> None:
        self.forget()
        self._on_change()

    def is_outdated(self) -> bool:
        """Whether a fresh import would read anything other than this one did."""
        if not (self.is_loaded and self.findings):
            return False
        if self._generation != self.processes.generation:
            return True
        for path, signature in self.findings.files.items():
            if file_signature(path) != signature:
                return True
        for secret, stored in self._secrets.items():
            if self._stored_secret(*secret) != stored:
                return True
        return not all(map(os.path.isdir, self.findings.folders))

    def end(self) -> None:
        self._kill_if_importing()
        self.forget()


class _WorkerPool:
    """The task processes of one run, forked ahead of need: from its host, or else to import the DAG themselves."""

    FEWEST_SPARES = 2
    MOST_SPARES = 6
    IDLE_SECONDS = 3

    def __init__(self, context: ExecutorContext, first: Attempt, may_share: bool, wants_spares: bool = True) -> None:
        self.is_retired = False
        self._processes = context.processes
        self._loop = context.loop
        self._run = first.active_run
        self._code = context.code_of(first)
        self._wants_spares = wants_spares
        self._attempts: deque[Attempt] = deque()  # Those that wait for a process.
        self._coming: set[_ForkedProcess] = set()
        self._idle: deque[_ForkedProcess] = deque()
        self._working: set[_ForkedProcess] = set()
        self._served = 0  # By the present host.
        self._last_use = time.monotonic()
        self._will_try_again = False
        self._processes.store.presence.guard_tries()
        self._host = self._new_host() if may_share else None
        self._expiry = self._loop.later(self.IDLE_SECONDS, self._expire)

    def _new_host(self) -> _Host | None:
        """None if each try had better import the DAG for itself."""
        is_possible = FORK_IS_SAFE and not self._run.graph.import_doubt and self._processes.has_descriptors_to_spare()
        if is_possible and self._run.unfinished > 1:
            return _Host(self._processes, self._code, self._run.graph.libraries, self._match)
        return None

    @property
    def _live_host(self) -> _Host | None:
        """Once a host is gone, each try imports the DAG, and if that fails, it fails with the reason in its log."""
        return self._host if self._host and self._host.channel else None

    def add(self, attempt: Attempt) -> None:
        self._attempts.append(attempt)
        self._match()

    def offer(self, worker: _ForkedProcess) -> None:
        if worker in self._coming:
            self._coming.remove(worker)
            self._idle.append(worker)
            self._match()
        else:  # It was asked for before its host was replaced, or its run ended.
            worker.send(False)

    def forget(self, worker: _ForkedProcess) -> None:
        self._working.discard(worker)
        if worker in self._coming:
            self._coming.remove(worker)
        elif worker in self._idle:
            self._idle.remove(worker)
        else:
            return
        self._loop.later(0.05, self._match)

    def _match(self) -> None:
        """Give waiting attempts to idle processes. Once they are under way, ask for as many more as will be needed."""
        if self.is_retired:
            return
        if self._idle and self._attempts and self._host and self._host.is_outdated():
            self._replace_host()
        while self._idle and self._attempts:
            attempt = self._attempts.popleft()
            if not attempt.is_over:
                self._start(attempt, self._idle.popleft())
        self._loop.after_commit(self._replenish)

    def _start(self, attempt: Attempt, worker: _ForkedProcess) -> None:
        self._last_use = time.monotonic()
        self._served += 1
        self._working.add(worker)
        worker.attempt = attempt
        attempt.start(worker, None if worker.parent is self._host else self._code)

    def _dismiss_spares(self) -> None:
        self._coming.clear()
        while self._idle:
            self._idle.popleft().send(False)
        if self._host:
            self._host.end()

    def _replace_host(self) -> None:
        """Something that the import read has changed. A new one is shared, unless the last one did not pay."""
        self._dismiss_spares()
        self._host = self._new_host() if self._served > 1 else None
        self._served = 0

    def _spares_wanted(self, spare: int) -> int:
        board = self._run.board
        unstarted = self._run.unfinished - len(self._run.attempts)
        if not self._wants_spares or spare >= min(self.FEWEST_SPARES, unstarted):
            return 0
        runs = max(len(board.runs), 1)
        if runs > 1 and not board.slots.has_room():
            return 0  # While every slot is taken, a run among many is far from its next turn.
        if not self._processes.has_descriptors_to_spare():
            return 0
        return min(max(self.FEWEST_SPARES, self.MOST_SPARES // runs), unstarted)

    def _parent(self) -> _Peer:
        if self._live_host:
            return self._live_host
        libraries = self._run.graph.libraries
        if not libraries and self._host and self._host.findings:  # The graph of a script's DAG names none.
            libraries = tuple(self._host.findings.libraries)
        return self._processes.fork_server(libraries)

    def _replenish(self) -> None:
        if self.is_retired or (self._live_host and not self._live_host.is_loaded):
            return
        spare = len(self._idle) + len(self._coming) - len(self._attempts)
        wanted = self._spares_wanted(spare) - spare
        while wanted > 0:
            with self._processes.store.errors():
                parent = self._parent()
                count = min(wanted, _MOST_FORKS, self._processes.room())
                if parent.is_backed_up or not count:
                    return self._try_again_soon()
                workers = [_ForkedProcess(self, parent) for _ in range(count)]
                self._coming.update(workers)
                parent.fork([worker.request() for worker in workers])
            wanted -= count

    def _try_again_soon(self) -> None:
        def again() -> None:
            self._will_try_again = False
            self._match()

        if not self._will_try_again:
            self._will_try_again = True
            self._loop.later(0.02, again)

    def _expire(self) -> None:
        if self._attempts or self._working or time.monotonic() - self._last_use < self.IDLE_SECONDS:
            self._expiry = self._loop.later(self.IDLE_SECONDS, self._expire)
        else:
            self.retire()

    def retire(self) -> None:
        self.is_retired = True
        self._expiry.cancel()
        self._dismiss_spares()


class LocalExecutor(Executor):
    """Each try in a process of its own."""

    def __init__(self, context: ExecutorContext) -> None:
        super().__init__(context)
        self._pools: dict[tuple[int, bool], _WorkerPool] = {}  # By run, and by whether it is for retries.

    def submit(self, attempt: Attempt) -> None:
        """No import serves two runs, and a retry has one of its own."""
        is_retry = attempt.is_retry
        key = attempt.active_run.run_key, is_retry
        pool = self._pools.get(key)
        if not pool or pool.is_retired:
            pool = _WorkerPool(self.context, attempt, may_share=not is_retry, wants_spares=not is_retry)
            self._pools[key] = pool
        pool.add(attempt)

    def release(self, run: int) -> None:
        for is_retry in (False, True):
            pool = self._pools.pop((run, is_retry), None)
            if pool:
                pool.retire()

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].retire()


class _ExportedVariables:
    """A try's variables in our own environment, which are taken out again at the end."""

    def __init__(self) -> None:
        self._original = dict(os.environ)
        self._exported: dict[str, str] = {}

    def set(self, variables: dict[str, str]) -> None:
        if not on_main_thread():  # The environment belongs to a program whose other threads go on.
            return
        variables.pop(_MARKER, None)  # It would mark the program's later children too.
        for name, value in variables.items():
            if self._exported.pop(name, None) != value:
                os.environ[name] = value
        for name in self._exported:
            if name in self._original:
                os.environ[name] = self._original[name]
            else:
                os.environ.pop(name, None)
        self._exported = variables


class SequentialExecutor(LocalExecutor):
    """One try at a time. A DAG object runs in the caller's process; a DAG file gets one local slot."""

    capacity = 1

    def __init__(self, context: ExecutorContext) -> None:
        super().__init__(context)
        self.variables = _ExportedVariables()
        self.paused: dict[tuple[int, TaskKey, int], BaseOperator] = {}  # Sensors that made way for other work.
        self.is_in_user_code = False
        self.unrecorded: dict[Spool, TaskResult] = {}  # What a commit that fails would lose.
        self._last: _InProcessWorker | None = None

    def submit(self, attempt: Attempt) -> None:
        dag = attempt.active_run.dag
        if not dag:
            return super().submit(attempt)
        last = self._last
        if last and last.attempt.is_over and last.is_clean:  # Most tries print nothing, and so can share a spool.
            spool, files = last.spool, last.files
            self.unrecorded.pop(spool, None)  # It could be taken for this try's.
        else:
            if last:
                last.close()
            spool = self.context.new_spool()
            files = spool.open()
            self.unrecorded[spool] = TaskResult(TaskState.SCHEDULED)  # Which says that it has not begun.
        self._last = _InProcessWorker(self, attempt, dag, spool, files)
        attempt.start(self._last)

    def close(self) -> None:
        super().close()
        self.variables.set({})
        if self._last:
            self._last.leave()
        for spool, result in self.unrecorded.items():  # For the next scheduler.
            with suppress(OSError):
                _write_whole(f"{spool.path}.outcome", json.dumps(result.to_json()).encode())


class _InProcessWorker(Worker):
    """A try in the scheduler's own thread."""

    is_in_callers_process = True

    def __init__(
        self, executor: SequentialExecutor, attempt: Attempt, dag: DAG, spool: Spool, files: tuple[Lock, Lock]
    ) -> None:
        self.attempt = attempt
        self.spool = spool
        self.files = files
        self._executor = executor
        self._context = executor.context
        self._dag = dag

    def begin(self, request: TaskRequest) -> None:
        attempt = self.attempt
        self._executor.unrecorded.pop(self.spool, None)
        task = _task_for(self._dag, request)
        if attempt.active_run.graph.timeout and not task.is_teardown:
            request = self._within_run_timeout(request, attempt.active_run.graph.timeout)
        self._runner = runner = TaskRunner(task, request, EngineClient(self.spool.settings, attempt.answer, self.spool))
        if request.callback:
            return self.acknowledge(call_back=True)
        key = request.run.id, attempt.key, request.try_number
        if key in self._executor.paused:
            runner.task = self._executor.paused.pop(key)
            runner.prepared = True
        result = self._call(runner.run)
        if isinstance(runner.error, AirflowRescheduleException) and runner.error.keep_operator:
            self._executor.paused[key] = runner.task
        if result.state != TaskState.SUCCESS:  # It can hold what user code has put there, such as a date.
            result = TaskResult.from_json(result.to_json())
        self._executor.unrecorded[self.spool] = result
        self._context.loop.post(attempt.finish, result)

    def _within_run_timeout(self, request: TaskRequest, timeout: float) -> TaskRequest:
        """The loop cannot stop this try, so the try must stop itself."""
        left = self.attempt.run.start_date.timestamp() + timeout - self._context.engine.clock()
        if request.time_left is not None and request.time_left <= left:
            return request
        return request._replace(
            time_left=left, time_limit_name=f"its DAG's dagrun_timeout of {self._dag.dagrun_timeout}"
        )

    def _call(self, action: Callable[[], T]) -> T:
        watchers = self._context.watchers
        show = functools.partial(watchers.show_output, self.attempt) if watchers.all else None
        output = self.files[1].fd
        self._executor.variables.set(self._runner.environment())
        with self.spool.settings.plugins.hook.tinyflow_capture(spool=self.spool, output=output, show=show):
            try:
                self._executor.is_in_user_code = True
                value = action()
            finally:
                self._executor.is_in_user_code = False
        may_share = not self.spool.settings.database_url  # A server's commits fail now and then.
        self.is_clean = may_share and not self._runner.client.secrets and not os.fstat(output).st_size
        return value

    def acknowledge(self, call_back: bool) -> None:
        self._executor.unrecorded.pop(self.spool, None)
        if call_back:
            self._context.watchers.flush()
            self._call(self._runner.call_back)
            self._context.loop.post(self.attempt.called_back)
        self._runner.release()
        if not self.attempt.is_over:
            self._context.loop.post(self.attempt.end, "")

    def close(self) -> None:
        if self.attempt.is_over:
            for file in self.files:
                file.close()

    def leave(self) -> None:
        """The scheduler is stopping."""
        if self.attempt.is_over and self.spool not in self._executor.unrecorded:
            self.spool.remove()
        for file in self.files:
            file.close()


class _BuiltInExecutors:
    """The two executors of the engine, offered through the same hook as any other."""

    @hookimpl
    def tinyflow_executors(self) -> Mapping[str, Callable[[ExecutorContext], Executor]]:
        return {"local": LocalExecutor, "sequential": SequentialExecutor}


def _short_name(given: str) -> str:
    first = given.partition(",")[0].strip()
    name = first.rpartition(".")[2].lower().removesuffix("executor")
    return "sequential" if name == "debug" else name


def executor_name(given: str, settings: Settings) -> str:
    """The name that an executor is registered under: "local" for "LocalExecutor". Of a list, the first."""
    name = _short_name(given)
    known = settings.merge("tinyflow_executors")
    if name not in known:
        raise TinyflowError(f"There is no executor called {given!r}. Use one of: {', '.join(sorted(known))}.")
    return name


class _Deferral(NamedTuple):
    """One wait of a try for its trigger."""

    run: int
    task_id: str
    map_index: int
    try_number: int
    pauses: int

    @property
    def token(self) -> str:
        """What the trigger process knows it by."""
        return " ".join(map(str, self))


class _TriggerProcess(_Peer):
    """The process, or for a DAG in the caller's process the thread, where the triggers of deferred tasks wait."""

    IDLE_SECONDS = 3

    def __init__(self, processes: _Processes, is_thread: bool) -> None:
        super().__init__(processes)
        self.waiting: dict[str, tuple[ActiveRun, TaskKey]] = {}  # By token.
        self._orders = _Peer(processes)
        ours, orders = socket.socketpair()
        self._orders.connect(ours)
        if is_thread:
            ours, requests = socket.socketpair()
            self.connect(ours)
            threading.Thread(target=self._serve, args=(orders, requests), name="tinyflow-triggers", daemon=True).start()
        else:
            processes.fork_server().fork([self.fork_request("triggers")])
            self.send(None, [orders.detach()])

    def _serve(self, orders: socket.socket, requests: socket.socket) -> None:
        client = _SocketClient(self.processes.settings, Channel(requests))
        with orders, requests, client.current():
            client.settings.plugins.hook.tinyflow_serve_triggers(orders=Channel(orders), client=client)

    def watch(self, token: str, active_run: ActiveRun, instance: Instance, trigger: str) -> None:
        self.waiting[token] = active_run, instance.key
        task = {
            "dag_id": active_run.run.dag_id,
            "run_id": active_run.run.run_id,
            "task_id": instance.task_id,
            "map_index": instance.map_index,
            "try_number": instance.try_number,
        }
        self.loop.after_commit(self._orders.send, {"start": token, "trigger": trigger, "task": task})

    def drop(self, token: str) -> None:
        if self.waiting.pop(token, None):
            self.loop.after_commit(self._orders.send, {"cancel": token})
            self.loop.later(self.IDLE_SECONDS, self._expire)

    def on_ask(self, name: str, arguments: Json) -> None:
        if name == "log":
            self.loop.after_commit(self.send, Answer(value=self._log(**arguments)))
        elif name == "fired":
            for outcome in arguments["outcomes"]:
                self._on_fired(**outcome)
            self.loop.after_commit(self.send, Answer(value=None))
        else:
            super().on_ask(name, arguments)

    def _on_fired(self, token: str, event: str | None = None, error: str | None = None) -> None:
        if token in self.waiting:
            active_run, key = self.waiting.pop(token)
            active_run.end_deferral(key, event, error)
            self.loop.later(self.IDLE_SECONDS, self._expire)

    def _log(self, token: str, text: str) -> bool:
        """Add a trigger's lines to its task's log. False if the task's own output is still being stored."""
        if token not in self.waiting:
            return True
        active_run, key = self.waiting[token]
        if key in active_run.attempts:
            return False
        instance = active_run.find(key)
        if instance:
            TryLog(self.processes.store, None, active_run.run_key, key, instance.try_number).append(text.encode())
        return True

    def _expire(self) -> None:
        if not self.waiting:
            self.on_close()

    def on_close(self) -> None:
        self.forget()
        self._orders.forget()
        lost = list(self.waiting.values())
        self.waiting = {}
        for active_run, key in lost:
            active_run.lose_trigger(key)


# Is given a trigger's name, and either its encoded {"event": ...} or its error.
OnTriggerEvent = Callable[[str, str | None, str | None], None]


class _StandingTriggerProcess(_TriggerProcess):
    """The process of the triggers that belong to no task. Each may fire any number of times."""

    def __init__(self, processes: _Processes, on_event: OnTriggerEvent) -> None:
        super().__init__(processes, is_thread=False)
        self._on_event = on_event
        self._running: set[str] = set()

    def keep(self, triggers: Mapping[str, str]) -> None:
        for name in self._running - triggers.keys():
            self.loop.after_commit(self._orders.send, {"cancel": name})
        for name in triggers.keys() - self._running:
            self.loop.after_commit(self._orders.send, {"start": name, "trigger": triggers[name], "task": None})
        self._running = set(triggers)

    def _on_fired(self, token: str, event: str | None = None, error: str | None = None) -> None:
        self._on_event(token, event, error)  # Also if it has been cancelled since: the event may have no other copy.


class _Triggers:
    """All of a scheduler's trigger processes."""

    def __init__(self, processes: _Processes) -> None:
        self._processes = processes
        self._standing: _StandingTriggerProcess | None = None
        self._by_place: dict[tuple[bool, int, int], _TriggerProcess] = {}

    def keep_standing(self, triggers: Mapping[str, str], on_event: OnTriggerEvent) -> None:
        if triggers and not (self._standing and self._standing.channel):
            self._standing = _StandingTriggerProcess(self._processes, on_event)
        if self._standing:
            self._standing.keep(triggers)
            if not triggers:
                self._standing.on_close()
                self._standing = None

    def is_watched(self, deferral: _Deferral) -> bool:
        return any(deferral.token in process.waiting for process in self._by_place.values())

    def watch(self, deferral: _Deferral, active_run: ActiveRun, instance: Instance, trigger: str, losses: int) -> None:
        """After each death the waiters are dealt anew among a few processes, so that only the culprit keeps dying."""
        is_thread = active_run.dag is not None
        share = hash((deferral.token, losses)) % 4 if losses else 0
        process = self._by_place.get((is_thread, losses, share))
        if not (process and process.channel):
            process = self._by_place[is_thread, losses, share] = _TriggerProcess(self._processes, is_thread)
        process.watch(deferral.token, active_run, instance, trigger)

    def drop(self, deferral: _Deferral) -> None:
        for process in self._by_place.values():
            process.drop(deferral.token)


# ══ Discovery ═════════════════════════════════════════════════════════════════════════════════════════════════════════
# From the files in the DAG folder to stored DAGs, and from a stored DAG to its next slot.

_NEVER_SEARCHED = {"__pycache__", ".git", ".run", ".ipynb_checkpoints", "node_modules", "tinyflow.db-results"}
_PathParts = tuple[str, ...]


class _IgnoreRule:
    """One line of an `.airflowignore` in the folder `base`. With no `syntax`, the line's own looks decide."""

    def __init__(self, line: str, base: _PathParts, syntax: str | None) -> None:
        self.text = line
        self.base = base
        self.has_matched = False
        self._regexp = None
        looks_like_regexp = re.search(r"[\^$\\+(|]|\.\*", line) and line[0] not in "!/" and line != ".*"
        if syntax == "regexp" or (not syntax and looks_like_regexp):
            with suppress(re.error, OverflowError, RecursionError):
                self._regexp = re.compile(line)
        self._is_glob = not self._regexp and syntax != "regexp"
        self.is_word = self._is_glob and not syntax and not re.search(r"[*?\[]|^[!/]", line)
        glob = line.removeprefix("!")
        # fnmatch has no backslash, and spells a negated set with "!".
        self._segments = re.sub(r"\\(.)", r"[\1]", glob.strip("/").replace("[^", "[!")).split("/")
        if "/" not in glob.rstrip("/"):
            self._segments.insert(0, "**")

    def verdict(self, parts: _PathParts, is_folder: bool) -> bool | None:
        """Whether the path is ignored, or None if this rule does not speak of it."""
        if self._regexp:
            return True if self._regexp.search("/".join(parts)) else None
        if not self._is_glob or (self.text.endswith("/") and not is_folder):
            return None
        if not self._matches(parts[len(self.base) :]):
            return None
        self.has_matched = True
        return not self.text.startswith("!")

    def _matches(self, parts: _PathParts) -> bool:
        reached = {0}  # How many parts the segments so far can have used up.
        for number, segment in enumerate(self._segments, 1):
            if not reached:
                return False
            if segment == "**":
                least = 1 if number == len(self._segments) else 0  # At the end, it stands for what is inside a folder.
                reached = set(range(min(reached) + least, len(parts) + 1))
            else:
                reached = {at + 1 for at in reached if at < len(parts) and fnmatch.fnmatchcase(parts[at], segment)}
        return len(parts) in reached

    def is_part_of(self, parts: _PathParts) -> bool:
        depth = len(self.base)
        return parts[:depth] == self.base and self.text in "/".join(parts[depth:])


def _is_ignored(parts: _PathParts, is_folder: bool, rules: list[_IgnoreRule]) -> bool:
    """The last rule that speaks of a path decides."""
    is_ignored = False
    for rule in rules:
        verdict = rule.verdict(parts, is_folder)
        if verdict is not None:
            is_ignored = verdict
    return is_ignored


class _FolderWalk:
    """A search for files with some suffixes, breadth first, which follows links and obeys `.airflowignore`."""

    def __init__(
        self, top: Path, way: _PathParts, syntax: str | None, on_read: Callable[[str], object], suffixes: Iterable[str]
    ) -> None:
        self._suffixes = tuple(suffixes)
        self._top = str(top)
        self._way = way  # From `top` to the folder to search. Above that, only ignore files count.
        self._syntax = syntax
        self._on_read = on_read
        self._pending: deque[tuple[_PathParts, list[_IgnoreRule]]] = deque([((), [])])
        self._visited: set[tuple[int, int]] = set()
        self._words: list[_IgnoreRule] = []
        self._found: list[_PathParts] = []

    def run(self) -> list[str]:
        while self._pending:
            with suppress(OSError):
                self._visit(*self._pending.popleft())
        found = self._found
        # Airflow 2 read a plain word as part of a name. We do so if it is nobody's whole name.
        for word in self._words:
            if not word.has_matched:
                found = [parts for parts in found if not word.is_part_of(parts)]
        paths = ["/".join((self._top, *parts)) for parts in found]
        # A name that is not valid text can be neither stored nor shown.
        return [path for path in paths if path.isascii() or not re.search("[\udc80-\udcff]", path)]

    def _visit(self, base: _PathParts, rules: list[_IgnoreRule]) -> None:
        path = os.path.join(self._top, *base)
        self._on_read(path)
        status = os.stat(path)
        if (status.st_dev, status.st_ino) in self._visited:
            return
        self._visited.add((status.st_dev, status.st_ino))
        entries = {entry.name: entry for entry in os.scandir(path)}
        if ".airflowignore" in entries:
            rules = rules + self._read_rules(os.path.join(path, ".airflowignore"), base)
        if "pyvenv.cfg" in entries:
            return
        names = entries.keys() - _NEVER_SEARCHED
        if len(base) < len(self._way):
            names = entries.keys() & {self._way[len(base)]}
        for name in sorted(names):
            self._take(entries[name], (*base, name), rules)

    def _take(self, entry: os.DirEntry[str], parts: _PathParts, rules: list[_IgnoreRule]) -> None:
        is_link = entry.is_symlink()  # An entry's own methods raise on a loop of links.
        is_folder = os.path.isdir(entry) if is_link else entry.is_dir()
        if rules and _is_ignored(parts, is_folder, rules):
            return
        if is_folder:
            self._pending.append((parts, rules))
        elif entry.name.endswith(self._suffixes) and (os.path.isfile(entry) if is_link else entry.is_file()):
            self._found.append(parts)

    def _read_rules(self, path: str, base: _PathParts) -> list[_IgnoreRule]:
        self._on_read(path)
        rules = []
        for line in Path(path).read_text("utf-8-sig", "surrogateescape").splitlines():
            text = re.sub(r"(?<!\\)#.*", "", line).strip()
            if text:
                rules.append(_IgnoreRule(text, base, self._syntax))
        self._words += [rule for rule in rules if rule.is_word]
        return rules


def list_files(
    folder: Path,
    settings: Settings,
    top: Path | None = None,
    reading: Callable[[str], object] = str,
    also: Iterable[str] = (),
) -> list[str]:
    """The Python files and zips in a folder that no `.airflowignore` in it, or from `top` down to it, leaves out.

    `reading` is told of each folder and ignore file, just before it is read. `also` has further suffixes to find.
    """
    syntax = settings.get("core", "dag_ignore_file_syntax", "").lower() or None
    if syntax not in (None, "glob", "regexp"):
        raise TinyflowError(f"[core] dag_ignore_file_syntax is {syntax!r}. Set it to glob or regexp, or leave it out.")
    top = top or folder
    return _FolderWalk(top, folder.relative_to(top).parts, syntax, reading, (".py", ".zip", *also)).run()


@functools.lru_cache(2048)
def _built_in_timetable(described: str) -> Timetable:
    module, name, arguments = json.loads(described)
    try:
        timetable: Timetable = getattr(importlib.import_module(module), name)(*arguments.pop("*", ()), **arguments)
    except Exception as error:  # Its plugin or its time zone is gone. The file's next import reports that.
        log.warning("Cannot make the timetable %s.%s, so it has no slots: %s", module, name, error)
        return Timetable()
    return timetable


class Schedule:
    """The slots of a stored DAG. `timetable` is None for a custom one, whose next slot comes with each import."""

    GRACE = timedelta(minutes=1)  # How late a slot can be before it counts as missed.

    def __init__(self, dag: DagRecord) -> None:
        self.dag = dag
        self._details: DagDetails = dag.details
        details = self._details
        self.limits = TimeRestriction(_moment(details["start_date"]), _moment(details["end_date"]), details["catchup"])
        self.timetable = _built_in_timetable(json.dumps(details["timetable"])) if details["timetable"] else None
        self.last = DataInterval(dag.last_start, dag.last_end) if dag.last_start else None
        self.stored: DagRunInfo | None = None  # The next slot, as it is on record.
        if dag.next_run_after:
            self.stored = DagRunInfo(dag.next_run_after, DataInterval(dag.next_start, dag.next_end))

    def after(self, last: DataInterval | None, now: datetime, catchup: bool = True) -> DagRunInfo | None:
        if self.timetable and not self._details.get("hold"):
            with suppress(ValueError, OverflowError):  # A cron with a year field, or the calendar itself, has run out.
                return self.timetable.plan(last, self.limits._replace(catchup=catchup), now)
        return None

    def first(self, now: datetime) -> DagRunInfo | None:
        """The next slot of a schedule that is new or has changed."""
        if not self.timetable or self._details.get("hold"):
            return None
        if self.limits.earliest or self.last or self._details["dialect"] != "tinyflow":
            slot = self.after(self.last, now, self.limits.catchup)
            return self.upcoming(slot, now) if self._details["missed_runs"] == "none" else slot
        # With no start date, a tinyflow DAG starts when it is first seen: a cron's first run is at the next tick.
        seen = self.dag.first_seen
        if isinstance(self.timetable, TickTimetable) and isinstance(self.timetable.ticks, Cron):
            return self.upcoming(self.after(None, seen, catchup=False), seen)
        return self.timetable.plan(None, self.limits._replace(earliest=seen), now)

    def upcoming(self, slot: DagRunInfo | None, now: datetime) -> DagRunInfo | None:
        """The first slot from this one on that is not in the past."""
        for catchup in (False, True, True):  # One jump to the latest that is due, and at most two steps from there.
            if slot and slot.run_after < now:
                slot = self.after(slot.data_interval, now, catchup)
        return slot

    def next(self, now: datetime) -> DagRunInfo | None:
        """The slot to run next: the stored one, unless it was missed and the DAG does not catch up."""
        slot = self.stored
        if not slot or slot.run_after > now or self.limits.catchup or not self.timetable:
            return slot
        following = self.after(slot.data_interval, now)
        if following and following.run_after <= now:
            slot = self.after(self.last, now, catchup=False)
        if slot and self._details["missed_runs"] == "none" and slot.run_after < now - self.GRACE:
            return self.upcoming(slot, now)
        return slot

    def manual_interval(self, date: datetime, was_chosen: bool) -> DataInterval | None:
        """What a manual run with this logical date covers. A custom timetable is asked by the run's own tries."""
        if not self.timetable:
            return None
        # A date has one run. So in our dialect, a run that takes a slot's date does that slot's work.
        takes_slot = was_chosen and self._details["dialect"] == "tinyflow"
        if takes_slot and isinstance(self.timetable, _DataIntervalTimetable):
            ticks = self.timetable.ticks
            if self._is_tick(ticks, date):
                return DataInterval(date, ticks.after(date))
        return self.timetable.infer_manual_data_interval(run_after=date)

    def _is_tick(self, ticks: Ticks, date: datetime) -> bool:
        if isinstance(ticks, Cron):
            return ticks.floor(date) == date
        anchors = [self.limits.earliest, self.stored.logical_date if self.stored else None]
        return any(ticks.latest(date, anchor) == date for anchor in anchors if anchor)

    def rewound(self, now: datetime) -> tuple[DataInterval | None, DagRunInfo] | None:
        """The last interval and the next slot as of `now`, if the clock went back over slots that may not have run."""
        if not self.timetable or (self.limits.catchup and self.last):
            return None
        last = self._last_as_of(now)
        slot = self.after(last, now)
        if slot and (not self.stored or slot.run_after < self.stored.run_after):
            return last, slot
        return None

    def _last_as_of(self, now: datetime) -> DataInterval | None:
        if isinstance(self.timetable, OnceTimetable):
            return self.last
        if not isinstance(self.timetable, TickTimetable):
            return DataInterval.exact(now)
        anchor = self.stored.run_after if self.stored else self.dag.last_end
        tick = self.timetable.ticks.latest(now, anchor)
        return DataInterval(self.timetable.ticks.before(tick), tick)

    def backlog(self, now: datetime, most: int) -> int:
        """How many slots are due, counting up to `most`."""
        count = 0
        slot = self.next(now)
        while slot and slot.run_after <= now and count < most:
            count += 1
            slot = self.after(slot.data_interval, now)
        return count


def _next_columns(slot: DagRunInfo | None) -> dict[str, datetime | None]:
    """The columns of a DAG's row that hold its next slot."""
    if not slot:
        return {"next_start": None, "next_end": None, "next_run_after": None}
    return {
        "next_start": slot.data_interval.start,
        "next_end": slot.data_interval.end,
        "next_run_after": slot.run_after,
    }


def _last_columns(last: DataInterval | None) -> dict[str, datetime]:
    return {"last_start": last.start, "last_end": last.end} if last else {}


class _Location(NamedTuple):
    """Where a DAG's code is."""

    origin: Origin
    file: str | None  # In the DAG folder.
    fileloc: str
    source: str | None  # The digest of its stored source.


def _standing(origin: Origin) -> int:
    """Of two DAGs with one id, the one with the higher standing keeps it."""
    if origin == DAG_FOLDER:
        return 2
    return 1 if origin.is_served else 0


def _register(store: Store, parsed: ParsedDag, location: _Location, now: datetime, is_unchanged: bool) -> DagRecord:
    """Store a described DAG, keeping what its earlier self had: its pause switch and its place in the schedule."""
    description = parsed["description"]
    details = description["details"]
    old = store.dags.first(dag_id=description["dag_id"])
    values = dict(old.__data__) if old else {"first_seen": now, "paused": bool(details["paused_at_creation"])}
    values |= location.origin.columns()
    values |= {"file": location.file, "fileloc": location.fileloc, "source": location.source}
    values |= {"dag_id": description["dag_id"], "active": True, "details": details}
    values["extras"] = description["extras"] or None
    dag = DagRecord(**values)
    dag.graph = store.blobs.put(json.dumps(description["graph"], default=str).encode())
    if old and old.active and _standing(old.origin) > _standing(dag.origin):
        return dag  # A script may run a DAG under the id of a scheduled DAG, but does not replace it.
    # A script may have run it before. It is new to the schedule all the same.
    is_new = dag.origin.is_served and not (old and (old.origin.is_served or old.last_end))
    if is_new:
        dag.first_seen = now
        dag.asset_cursor = None
    _plan_next_slot(dag, old, parsed, now, is_unchanged)
    if is_new and not dag.paused:
        wish = details["paused_at_creation"]
        dag.paused = Schedule(dag).backlog(now, 2) > 1 if wish is None else wish
    if not details["assets"]:
        dag.asset_cursor = None
    elif dag.asset_cursor is None:
        dag.asset_cursor = store.asset_events.last_id()
    store.dags.replace(**{name: getattr(dag, name) for name in DagRecord._meta.fields})
    if details["assets"] or (old and old.details["assets"]):
        store.asset_readers.keep(dag.dag_id, details["assets"])
    if old:
        _drop_unused_blobs(store, old, dag)
    return dag


_SHAPES_SCHEDULE = ("timetable", "start_date", "end_date", "catchup", "missed_runs", "hold")


def _plan_next_slot(
    dag: DagRecord, old: DagRecord | None, parsed: ParsedDag, now: datetime, is_unchanged: bool
) -> None:
    details = dag.details
    has_moved = old and details["start_date"] != old.details["start_date"]
    if is_unchanged and has_moved and old and old.next_start and not old.paused:
        # A start date such as now() moves at each import, and would keep its first slot from ever coming.
        details["start_date"] = min(details["start_date"] or math.inf, old.next_start.timestamp())
    elif details["timetable"] is None:
        cursor = [dag.last_start.timestamp(), dag.last_end.timestamp()] if dag.last_start else None
        is_current = parsed["slots"] and parsed["cursor"] == cursor  # Or a run was made while it was imported.
        dag.__data__.update(_next_columns(_stored_slot(parsed["slots"][0]) if is_current else None))
    elif not old or old.origin != dag.origin or any(old.details.get(key) != details[key] for key in _SHAPES_SCHEDULE):
        dag.__data__.update(_next_columns(Schedule(dag).first(now)))
    if details["hold"] and not dag.paused:
        log.warning("%s", details["hold"])


def _drop_unused_blobs(store: Store, old: DagRecord, new: DagRecord) -> None:
    """Many DAGs may share a blob, so looking for its users is left to when one has given it up."""
    if old.source not in (None, new.source) and not store.dags.column("dag_id", source=old.source):
        store.blobs.delete(digest=old.source, pinned=False)
    if old.graph != new.graph and not store.dags.column("dag_id", graph=old.graph):
        store.blobs.delete(digest=old.graph, pinned=False)


class _Scan(NamedTuple):
    stale: list[str]  # The files that need importing.
    gone: list[str]
    signatures: dict[str, Signature]  # Of every file and folder that this rests on.
    until: float  # When the oldest import becomes too old.


class _LastImport(NamedTuple):
    path: str
    signatures: str  # As JSON.
    environment: str | None
    parsed_at: float


class Discovery:
    """Knows which files in the DAG folder need importing, and stores what their import found."""

    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self._store = store
        self._settings = store.settings
        self._clock = clock
        is_ours = re.compile("(AIRFLOW|TINYFLOW)(__|_VAR_|_CONN_)").match
        # These are read once by a process, so they count as they were then.
        self._fixed = (
            sorted(item for item in os.environ.items() if is_ours(item[0])),
            [file_signature(str(self._settings.home / name)) for name in ("tinyflow.cfg", "airflow.cfg")],
            file_signature(__file__),
        )
        self._look_at_packages()

    def _look_at_packages(self) -> dict[str, Signature]:
        """The signatures of the folders that an install changes. `environment` sums up all that imports rest on."""
        signatures = {folder: file_signature(folder) for folder in sys.path if folder.endswith("-packages")}
        self.environment = hashlib.sha256(repr((self._fixed, list(signatures.values()))).encode()).hexdigest()[:16]
        return signatures

    def is_current(self, path: str, in_this_environment: bool = True) -> bool:
        for signatures, environment in self._store.files.rows(("signatures", "environment"), path=path):
            if self._holds_here(environment, in_this_environment):
                return all(file_signature(name) == known for name, known in json.loads(signatures).items())
        return False

    def _holds_here(self, environment: str | None, in_this_environment: bool) -> bool:
        return environment == self.environment if in_this_environment else environment is not None

    def scan(
        self, max_age: float = math.inf, in_this_environment: bool = True, only: Collection[str] | None = None
    ) -> _Scan:
        folder = self._settings.folder("dags_folder")
        if not folder:
            return _Scan([], [], {}, math.inf)
        signatures = self._look_at_packages()

        def note_signature(path: str) -> None:
            signatures[path] = file_signature(path)

        files = list_files(folder, self._settings, reading=note_signature, also=self._settings.dag_readers)
        imports = list(map(_LastImport._make, self._store.files.rows(_LastImport._fields)))
        if only is not None:
            files = [path for path in files if path in only]
            imports = [last for last in imports if last.path in only]
        known = json.loads(f"[{','.join(last.signatures for last in imports)}]")  # All at once is quicker.
        signatures |= {path: file_signature(path) for path in set().union(*known) - signatures.keys()}
        now = self._clock()
        current = set()
        for last, then in zip(imports, known, strict=True):
            is_recent = now - max_age < last.parsed_at < now + 60
            if (
                is_recent
                and self._holds_here(last.environment, in_this_environment)
                and then.items() <= signatures.items()
            ):
                current.add(last.path)
        stale = [path for path in files if path not in current]
        gone = list({last.path for last in imports}.difference(files))
        oldest = min((last.parsed_at for last in imports), default=math.inf)
        return _Scan(stale, gone, signatures, oldest + max_age)

    def forget(self, path: str) -> None:
        self._store.files.delete(path=path)
        self._store.dags.update({"file": path}, active=False)

    def expire(self, path: str | None) -> None:
        """Have a file imported again, although it has not changed."""
        self._store.files.update({"path": path}, environment=None)

    def expire_readers_of(self, key: str) -> None:
        """A Variable or a Connection has changed."""
        for path, keys in self._store.files.rows(("path", "variables")):
            if key in json.loads(keys):
                self.expire(path)

    def needs_process(self, path: str) -> bool:
        """False for a file that safe mode plainly passes over, so that no process is spent on it."""
        if path.endswith(".py") and not self._settings.get("core", "might_contain_dag_callable"):
            with suppress(OSError):
                return os.path.getsize(path) > 1 << 20 or any(dag_sources(path, self._settings))
        return True

    def record(self, path: str, signature: Signature, report: ParseReport) -> None:
        """Store what the import of a file found. `signature` is the one that the file had when that began."""
        now = from_timestamp(self._clock())
        is_unchanged = self.is_current(path)
        signatures = report["signatures"] | {path: signature}
        errors = [report["error"]] if report["error"] else []
        wanted = self._without_duplicates(path, report["dags"], signatures, errors)
        self._store.dags.update({"file": path}, active=False)
        environment: str | None = self.environment

        @functools.cache
        def put_source(text: str, fileloc: str) -> str:
            digest = self._store.blobs.put_source(text.encode("latin-1"), fileloc)
            if self._store.blobs.column("secret_data", digest=digest) != [None]:  # With another key, store it again.
                key_file = str(self._settings.key_file)
                signatures[key_file] = file_signature(key_file)
            return digest

        for parsed in wanted:
            parsed["description"]["details"]["borrowed"] = parsed["borrowed"]
            source = put_source(parsed.get("own_source") or report["sources"][parsed["fileloc"]], parsed["fileloc"])
            location = _Location(DAG_FOLDER, path, parsed["fileloc"], source)
            dag = _register(self._store, parsed, location, now, is_unchanged)
            if parsed["slots"] and not dag.next_run_after:
                environment = None  # Its custom timetable was asked too early, so ask it again.
        self._store.files.replace(
            path=path,
            signatures=signatures,
            variables=report["variables"],
            environment=environment,
            error="\n".join(errors) or None,
            parsed_at=now,
        )

    def _without_duplicates(
        self, path: str, dags: list[ParsedDag], signatures: dict[str, Signature], errors: list[str]
    ) -> list[ParsedDag]:
        """The DAGs whose ids are free. An id goes to whichever file had it first, unless that one only borrowed it."""
        wanted: dict[str, ParsedDag] = {}
        for parsed in sorted(dags, key=lambda one: one["borrowed"]):
            dag_id = parsed["description"]["dag_id"]
            holder = wanted[dag_id]["fileloc"] if dag_id in wanted else None  # Another member of its zip.
            other = self._store.dags.first(dag_id=dag_id, active=True)
            rival = self._store.files.first(path=other.file) if other and other.file != path else None
            if other and rival:
                signatures[rival.path] = rival.signatures[rival.path]  # When that changes, look again.
                if parsed["borrowed"] or not other.details.get("borrowed"):
                    holder = other.fileloc
            if not holder:
                wanted[dag_id] = parsed
            elif not parsed["borrowed"]:
                errors.append(f"The DAG id {dag_id!r} is already used by {holder}. Rename one of the two DAGs.")
        return list(wanted.values())


class _Parser(_Peer):
    """The import of one file, in a process that can raise, exit or hang without harming any other."""

    def __init__(
        self, processes: _Processes, request: ParseRequest, done: Callable[[ParseReport | None], None]
    ) -> None:
        """`done` gets None if the fork server died, which is no fault of the file."""
        super().__init__(processes)
        self._done: Callable[[ParseReport | None], None] | None = done
        self._variables: set[str] = set()
        self.request = self.fork_request("parser")
        self.send(request)

    def on_started(self, pid: int) -> None:
        self.pid = pid
        timeout = self.processes.settings.getfloat("core", "dagbag_import_timeout")
        if timeout > 0:
            advice = "Move slow work into tasks, or raise [core] dagbag_import_timeout."
            self.loop.later(timeout, lambda: self._fail(f"Importing the file took over {timeout:g} s. {advice}"))

    def on_ask(self, name: str, arguments: Json) -> None:
        if name == "secret_get":
            self._variables.add(arguments["key"])
        super().on_ask(name, arguments)

    def on_parsed(self, report: ParseReport) -> None:
        report["variables"] = sorted(self._variables)
        self._finish(report)

    def _finish(self, report: ParseReport | None) -> None:
        done = self._done
        self._done = None
        self.forget()
        if done:
            done(report)

    def _fail(self, error: str) -> None:
        if self._done:
            self.abandon()
            self.on_parsed(_empty_report(error))

    def abandon(self) -> None:
        if self.channel:
            _kill_group(self.pid)
        super().abandon()

    def on_close(self) -> None:
        if not self.pid:
            return self._finish(None)
        patience = 0 if self.status else 0.2  # Its parent is about to tell us how it died.
        self.loop.later(patience, lambda: self._fail(f"The file's import {cause_of_death(self.status)}."))

    def is_computing(self) -> bool:
        """Whether it is using a core, or is about to."""
        import psutil

        with suppress(psutil.Error):
            return not self.pid or psutil.Process(self.pid).status() == psutil.STATUS_RUNNING
        return False


class _Imports:
    """Imports changed files, a few at a time. One that takes long frees its place, so that it holds up no other."""

    def __init__(
        self, discovery: Discovery, processes: _Processes, clock: Callable[[], float], on_import: Callable[[], None]
    ) -> None:
        self.pending: set[str] = set()
        self._discovery = discovery
        self._processes = processes
        self._loop = processes.loop
        self._clock = clock
        self._on_import = on_import
        self._queue: deque[str] = deque()
        self._moving: dict[str, set[str]] = {}  # By the name of a pending file, its namesakes that are gone.
        self._fresh: dict[str, _Parser] = {}  # In their first second.
        self._computing: dict[str, _Parser] = {}
        self._quiet: tuple[object, _Scan] | None = None  # The store's epoch and the last scan, if that found nothing.
        self._looks = itertools.count()

    def look(self) -> None:
        """Request what has changed. While no signature has, the folders are listed only now and then, to be sure."""
        epoch = self._processes.store.epoch()
        if next(self._looks) % 10 and self._is_still_quiet(epoch):
            return
        began = time.time_ns()
        environment = self._discovery.environment
        scan = self._discovery.scan(self._processes.settings.getfloat("scheduler", "min_file_process_interval"))
        if self._discovery.environment != environment:
            self._processes.renew()
        # A folder that has just changed may change again without getting another time.
        is_settled = not any(one and abs(one[0] - began) < 2e9 for one in scan.signatures.values())
        self._quiet = (epoch, scan) if is_settled and not (scan.stale or scan.gone) else None
        self._loop.post(self.request, scan.stale, scan.gone)

    def _is_still_quiet(self, epoch: object) -> bool:
        if not self._quiet:
            return False
        then, scan = self._quiet
        if then != epoch or self._clock() >= scan.until:
            return False
        return list(map(file_signature, scan.signatures)) == list(scan.signatures.values())

    def request(self, stale: Iterable[str], gone: Iterable[str] = ()) -> None:
        new = [path for path in stale if path not in self.pending]
        self.pending.update(new)
        for path in new:
            self._moving.setdefault(os.path.basename(path), set())
        for path in gone:
            self._forget(path)
        self._queue.extendleft(reversed(new))  # An edit goes before a backlog, and has room kept for it.
        self._start_more(use_reserve=bool(new and self._computing))

    def _forget(self, path: str) -> None:
        """A file that may only have moved keeps its DAGs until its namesake is imported, so that none is missed."""
        name = os.path.basename(path)
        if name in self._moving:
            self._moving[name].add(path)
        else:
            self._discovery.forget(path)

    def _start_more(self, use_reserve: bool = False) -> None:
        cores = os.cpu_count() or 1
        if len(self._fresh) > cores:
            return  # Several are forked at once, which costs less.
        most = (4 if use_reserve else 3) * cores
        room = min(most - len(self._fresh) - len(self._computing), max(1, self._processes.room() // 2))
        requests: list[_ForkRequest] = []
        while self._queue and len(requests) < room:
            path = self._queue.popleft()
            done = functools.partial(self._record, path, file_signature(path))
            if self._discovery.needs_process(path):
                parser = self._fresh[path] = _Parser(self._processes, ParseRequest(path), done)
                requests.append(parser.request)
                self._loop.later(1, functools.partial(self._free_place, path, parser.name, 10))
            else:
                self._loop.post(done, _empty_report())
        if requests:
            self._processes.fork_server().fork(requests)

    def _free_place(self, path: str, name: str, patience: int) -> None:
        """One that waits frees its place at once. One that computes does not, or ever more would share the cores."""
        parser = self._fresh.get(path) or self._computing.get(path)
        if not parser or parser.name != name:
            return
        self._stop_counting(path)
        if patience and parser.is_computing():
            self._computing[path] = parser
            self._loop.later(1, functools.partial(self._free_place, path, name, patience - 1))
        self._start_more()

    def _stop_counting(self, path: str) -> None:
        self._fresh.pop(path, None)
        self._computing.pop(path, None)

    def _record(self, path: str, signature: Signature, report: ParseReport | None) -> None:
        self.pending.remove(path)
        self._stop_counting(path)
        self._quiet = None
        if report is None:
            self.request([path])
        else:
            for gone in self._moving.pop(os.path.basename(path), ()):
                self._discovery.forget(gone)
            self._discovery.record(path, signature, report)
            self._on_import()
        self._start_more()


# ══ Runs in progress ══════════════════════════════════════════════════════════════════════════════════════════════════
# A run's tasks in memory: which may go on, the slots that they take, and each try from its start to its end.


class _TaskRow(NamedTuple):
    """The columns of a task instance that decisions rest on, as the database holds them."""

    task_id: str
    map_index: int
    state: str | None = None
    try_number: int = 0
    max_tries: int = 0
    due: float | None = None
    resume: str | None = None
    skips: str | None = None
    start_date: float | None = None
    error: str | None = None
    end_date: float | None = None


class Instance:
    """A task instance of a run in progress, as its row has it."""

    FIELDS = frozenset(_TaskRow._fields) - {"end_date"}
    __slots__ = (*FIELDS, "is_withheld", "key", "task")

    def __init__(self, task: ActiveTask, row: _TaskRow) -> None:
        self.task = task
        self.task_id = task.spec.task_id
        self.map_index = row.map_index
        self.key: TaskKey = self.task_id, self.map_index
        self.try_number = row.try_number
        self.max_tries = row.max_tries
        self.due = row.due
        self.resume: Resume | None = json.loads(row.resume) if row.resume else None
        self.skips: list[str] | None = json.loads(row.skips) if row.skips else None
        self.start_date = row.start_date
        self.error = row.error
        self.is_withheld = row.state is None and row.end_date is not None
        # One that is withheld has no state on record. To the tasks below it, it is one that could not run.
        self.state: str | None = TaskState.UPSTREAM_FAILED if self.is_withheld else row.state

    @property
    def next_try_number(self) -> int:
        """That of the try that is about to begin or go on."""
        return self.try_number if self.resume else self.try_number + 1

    @property
    def is_retry(self) -> bool:
        """Whether that try follows a failure. A clear starts the count anew."""
        return self.next_try_number > self.max_tries - self.task.spec.retries + 1

    @property
    def pauses(self) -> int:
        """How often its try has been deferred or rescheduled."""
        return self.resume.get("count", 0) if self.resume else 0

    @property
    def was_stopped(self) -> bool:
        """Whether its work was left undone because its run was stopped."""
        return self.is_withheld or (self.state == TaskState.SKIPPED and self.error not in (None, _MARKED_SKIPPED))


class ActiveTask:
    """A task of a run in progress: its instances, and a running count of the states upstream of it."""

    __slots__ = ("instances", "is_expanded", "pending", "position", "spec", "undecided", "upstream")

    def __init__(self, spec: TaskSpec, position: int) -> None:
        self.spec = spec
        self.position = position  # In the graph's order.
        self.instances: dict[int, Instance] = {}
        self.upstream = Tally()
        self.pending = 0  # How many instances have not finished.
        self.undecided = 0  # How many have no state yet.
        self.is_expanded = spec.size is None

    def undecided_indexes(self) -> list[int]:
        if not self.undecided:
            return []
        return [index for index, instance in self.instances.items() if instance.state is None]

    def is_beside(self, other: ActiveTask) -> bool:
        """Whether both are in one mapped group, where each instance depends only on those with its own index."""
        return self.spec.mapped_group is not None and self.spec.mapped_group == other.spec.mapped_group

    def at(self, map_index: int) -> Iterable[Instance]:
        """Its instance at an index, or all of them if the index is -1 or it has none there."""
        if map_index >= 0:
            own = self.instances.get(map_index) or self.instances.get(-1)
            if own:
                return [own]
        return self.instances.values()

    def bearing_on(self, instance: Instance) -> Iterable[Instance]:
        """Its instances that matter to another task's: in the same mapped group, only the one at that index."""
        return self.at(instance.map_index if self.is_beside(instance.task) else -1)


def _states(instances: Iterable[Instance]) -> list[str | None]:
    """The states of one task's instances. A task that has none is outside its dates, and counts as skipped."""
    return [instance.state for instance in instances] or [TaskState.SKIPPED]


class RunView:
    """A run's tasks in memory, and the verdict on each. It changes nothing, so it also explains why a task waits."""

    def __init__(self, store: Store, run: RunRecord) -> None:
        self.store = store
        self.run = run
        self.run_key: int = run.id  # A record's fields are slow to read.
        self.read()

    def read(self) -> None:
        self.graph = self.store.graph(self.run.graph)
        self.tasks = {spec.task_id: ActiveTask(spec, place) for place, spec in enumerate(self.graph.nodes.values())}
        self.unfinished = 0
        self._ruled_out: set[TaskKey] = set()  # What branches have chosen to skip. Index -1 stands for all.
        for row in map(_TaskRow._make, self.store.tasks.rows(_TaskRow._fields, run=self.run_key)):
            if row.task_id in self.tasks:
                instance = Instance(self.tasks[row.task_id], row)
                self.add(instance)
                if instance.skips:
                    self._note_skips(instance)
        for task in self.tasks.values():
            if not task.instances:
                self._count(task, TaskState.SKIPPED, 1)

    def instances(self) -> Iterator[Instance]:
        for task in self.tasks.values():
            yield from list(task.instances.values())

    def find(self, key: TaskKey) -> Instance | None:
        task = self.tasks.get(key[0])
        return task.instances.get(key[1]) if task else None

    def add(self, instance: Instance) -> None:
        task = instance.task
        task.instances[instance.map_index] = instance
        if instance.state is None:
            task.undecided += 1
        self._count(task, instance.state, 1)

    def _count(self, task: ActiveTask, state: str | None, count: int) -> None:
        if state not in FINISHED:
            task.pending += count
            self.unfinished += count
        for task_id in task.spec.downstream:
            below = self.tasks[task_id]
            if not task.is_beside(below):
                below.upstream.add(state, count)

    def _note_skips(self, instance: Instance) -> list[TaskKey]:
        """Take in what a branch has chosen to skip. One instance of a mapped branch decides for its own index only."""
        keys = []
        for task_id in instance.skips or ():
            if task_id in self.tasks and (instance.map_index < 0 or self.tasks[task_id].spec.size is not None):
                keys.append((task_id, instance.map_index))
        self._ruled_out.update(keys)
        return keys

    def _upstream_of(self, instance: Instance) -> Tally:
        task = instance.task
        if task.spec.mapped_group is None:
            return task.upstream
        tally = copy.copy(task.upstream)
        for task_id in task.spec.upstream:
            above = self.tasks[task_id]
            if above.is_beside(task):
                for state in _states(above.at(instance.map_index)):
                    tally.add(state, 1)
        return tally

    def verdict(self, instance: Instance) -> TaskState | None:
        """What the other tasks of its run make of an instance, or None if it must wait for them."""
        verdict = self.parents_verdict(instance)
        return self.scope_verdict(instance) if verdict == _RUN else verdict

    def parents_verdict(self, instance: Instance) -> TaskState | None:
        """What branches and its trigger rule make of an instance."""
        spec = instance.task.spec
        if self._ruled_out and (instance.key in self._ruled_out or (spec.task_id, -1) in self._ruled_out):
            return _SKIP
        if not spec.upstream:
            return _RUN
        return apply_trigger_rule(spec.trigger_rule, self._upstream_of(instance))

    def scope_verdict(self, instance: Instance) -> TaskState | None:
        """What a guard, setups and teardowns make of an instance that its parents let run."""
        spec = instance.task.spec
        if spec.guard:
            verdict = self._judge("all_success", [spec.guard], instance)
            if verdict != _RUN:
                return verdict
        if (spec.is_setup or spec.is_teardown) and self.scope_obstacles(instance):
            return None
        if spec.trigger_rule == TriggerRule.ALL_DONE_SETUP_SUCCESS:
            setups = [task_id for task_id in spec.upstream if self.graph.nodes[task_id].is_setup]
            return self._judge("one_success", setups, instance) if setups else _RUN
        return self._judge("all_success", spec.setups, instance) if spec.setups else _RUN

    def scope_obstacles(self, instance: Instance) -> list[Instance]:
        """What a teardown waits for: work that is not over. What a setup waits for: teardowns and stopped tries."""
        spec = instance.task.spec
        if spec.is_teardown:
            work = self._bearing_on(instance, self.graph.teardown_waits[spec.task_id])
            return [other for other in work if other.state not in FINISHED or self.has_process(other)]
        earlier = self._bearing_on(instance, self.graph.setup_waits.get(spec.task_id, ()))
        alive = filter(self.has_process, earlier)
        return [other for other in alive if other.task.spec.is_teardown or other.state != TaskState.RUNNING]

    def has_process(self, instance: Instance) -> bool:
        """Whether a process of one of its tries may be alive."""
        return any(
            self.store.tasks.column("spool", run=self.run_key, task_id=instance.task_id, map_index=instance.map_index)
        )

    def _bearing_on(self, instance: Instance, task_ids: Iterable[str]) -> Iterator[Instance]:
        for task_id in task_ids:
            yield from self.tasks[task_id].bearing_on(instance)

    def _judge(self, rule: str, task_ids: Iterable[str], instance: Instance) -> TaskState | None:
        states = []
        for task_id in task_ids:
            states += _states(self.tasks[task_id].bearing_on(instance))
        return apply_trigger_rule(rule, Tally(states))

    def tally(self, task_ids: Iterable[str]) -> Tally:
        return Tally(state for task_id in task_ids for state in _states(self.tasks[task_id].instances.values()))

    def is_stalled(self) -> bool:
        """Whether nothing of the run can go on until an earlier run has."""
        waits_for_past = False
        for instance in self.instances():
            if instance.state in FINISHED:
                continue
            if instance.state is not None:
                return False
            verdict = self.verdict(instance)
            if verdict:
                if verdict != _RUN or not self.past_obstacle(instance):
                    return False
                waits_for_past = True
        return waits_for_past and not any(map(self.has_process, self.instances()))

    def past_obstacle(self, instance: Instance) -> str | None:
        """What `depends_on_past` or `wait_for_downstream` makes an instance wait for, if anything."""
        spec = instance.task.spec
        earlier = self._earlier_run() if spec.depends_on_past else None
        if not earlier:
            return None
        for task_id in spec.awaited_in_past:
            for state in self.store.tasks.column("state", run=earlier.id, task_id=task_id):
                if state not in (TaskState.SUCCESS, TaskState.SKIPPED, TaskState.REMOVED):
                    return f"it depends on {task_id} of the earlier {earlier.run_id}, which is {state or 'not done'}"
        return None

    def _earlier_run(self) -> _EarlierRun | None:
        """The run that this one depends on. A test depends on none, and nor do a stopped run's teardowns."""
        run = self.run
        if not run.logical_date or run.is_test or run.reason:
            return None
        dag = self.store.dags.first(dag_id=run.dag_id) if run.run_type == "scheduled" else None
        return self.store.runs.before(run, manual_too=not (dag and dag.details["catchup"]))

    def claims(self, spec: TaskSpec) -> tuple[Claim, ...]:
        """The slots that a try of this task takes."""
        return _claims(self.run, self.graph.max_active_tasks, spec)


class Limit(NamedTuple):
    """One limit on how many tries run at once."""

    name: str  # "pool", or that of the setting or argument.
    owner: Any  # The pool's name, or which executor, DAG or task it is on.


_DEFAULT_POOL = Limit("pool", "default_pool")


class Claim(NamedTuple):
    limit: Limit
    amount: int
    size: float | None  # None for a pool, whose size can change.

    @property
    def is_shared(self) -> bool:
        """Whether it is on all tasks alike, and not the author's choice. A waiting sensor gives these up."""
        return self.limit.name in ("parallelism", "max_active_tasks") or self.limit == _DEFAULT_POOL


def _claims(run: RunRecord, max_active_tasks: int, spec: TaskSpec) -> tuple[Claim, ...]:
    """The DAG's claim, then the pool's, then the task's own."""
    claims = [Claim(Limit("max_active_tasks", run.dag_id), 1, max_active_tasks)]
    if not run.is_test:
        claims.append(Claim(Limit("pool", spec.pool), spec.pool_slots, None))
    if spec.max_active_tis_per_dag:
        limit = Limit("max_active_tis_per_dag", (run.dag_id, spec.task_id))
        claims.append(Claim(limit, 1, spec.max_active_tis_per_dag))
    if spec.max_active_tis_per_dagrun:
        limit = Limit("max_active_tis_per_dagrun", (run.id, spec.task_id))
        claims.append(Claim(limit, 1, spec.max_active_tis_per_dagrun))
    return tuple(claims)


class Slots:
    """How much of each limit is in use, by our own tries and by those of other schedulers."""

    def __init__(self, store: Store) -> None:
        self.ours: defaultdict[Limit, int] = defaultdict(int)
        self.capacities: dict[str, Claim] = {}  # What each try claims of its executor, by that one's name.
        self.eased: set[Limit] = set()  # Those that may have more room than when tasks were last given slots.
        self._store = store
        self._theirs: Counter[Limit] = Counter()
        self._pools: dict[str, int] = {}

    def refresh(self, owner: str | None) -> None:
        """Read the pools, and count the tries of every scheduler but `owner`."""
        store = self._store
        pools, theirs = self._pools, self._theirs
        self._pools = {"default_pool": store.settings.getint("core", "default_pool_task_slot_count")}
        self._pools.update(store.pools.rows(("name", "slots")))
        self._theirs = Counter()
        find_run = functools.cache(lambda key: store.runs.first(id=key))
        for live in store.tasks.live():
            run = find_run(live.run)
            if run and run.owner != owner:
                self._count_theirs(run, live)
        self.eased.update(theirs - self._theirs)
        self.eased.update(Limit("pool", name) for name, _ in self._pools.items() - pools.items())

    def _count_theirs(self, run: RunRecord, live: LiveTry) -> None:
        graph = self._store.graph(run.graph)
        if live.task_id in graph.nodes:
            for claim in _claims(run, graph.max_active_tasks, graph.nodes[live.task_id]):
                if not (live.is_waiting and claim.is_shared):
                    self._theirs[claim.limit] += claim.amount

    def _size(self, claim: Claim) -> float | None:
        """None for a pool that does not exist."""
        return self._pools.get(claim.limit.owner) if claim.size is None else claim.size

    def _used(self, limit: Limit) -> int:
        return self.ours[limit] + self._theirs.get(limit, 0)

    def unmet(self, claims: Iterable[Claim]) -> Claim | None:
        """The first of these claims that cannot be met now."""
        for claim in claims:
            size = self._size(claim)
            if size is None or self._used(claim.limit) + claim.amount > size >= 0:
                return claim
        return None

    def obstacle(self, claims: Iterable[Claim]) -> str | None:
        """The limit that keeps these claims from being met, in words, or None."""
        claim = self.unmet(claims)
        if not claim:
            return None
        limit = claim.limit
        size = self._size(claim)
        if size is None:
            return f"its pool, {limit.owner}, does not exist; make it with: tinyflow pools set {limit.owner} SLOTS"
        name = f"pool {limit.owner}" if limit.name == "pool" else limit.name
        return f"it needs {claim.amount} of the {size} slots of {name}, and {self._used(limit)} are in use"

    def has_room(self) -> bool:
        """Whether any executor could take another try."""
        for limit, _, size in self.capacities.values():  # noqa: SIM110 (quicker than `any`)
            if self.ours[limit] < (size or 0):
                return True
        return False

    def take(self, claims: Iterable[Claim]) -> None:
        for limit, amount, _ in claims:
            self.ours[limit] += amount

    def give_back(self, claims: Iterable[Claim]) -> None:
        for limit, amount, _ in claims:
            self.ours[limit] -= amount
            self.eased.add(limit)


class _Executors:
    """A scheduler's executors, each made when it is first needed."""

    def __init__(self, context: Callable[[], ExecutorContext], settings: Settings, default: str, slots: Slots) -> None:
        self.default = default
        self.made: dict[str, Executor] = {}
        self._context = context
        self._settings = settings
        self._slots = slots
        self._parallelism = settings.getint("core", "parallelism") or math.inf

    def get(self, name: str) -> Executor:
        if name not in self.made:
            make = self._settings.merge("tinyflow_executors")[executor_name(name, self._settings)]
            self.made[name] = make(self._context())
        return self.made[name]

    def name_for(self, active_run: ActiveRun, spec: TaskSpec | None) -> str:
        if spec and spec.executor and not (active_run.dag and self.default == "sequential"):
            return _short_name(spec.executor)
        return self.default

    def capacity(self, name: str) -> Claim:
        """Each has a `parallelism` of its own, so that a queue with no worker holds up no local task."""
        capacities = self._slots.capacities
        if name not in capacities:
            most = self.get(name).capacity if name == self.default else math.inf
            capacities[name] = Claim(Limit("parallelism", name), 1, min(self._parallelism, most))
        return capacities[name]

    def release(self, run: int) -> None:
        for executor in self.made.values():
            executor.release(run)


_Lane = tuple[Claim, ...]  # The ready tasks that claim the same slots wait in one lane.


class _Turn(NamedTuple):
    """The place in line of a lane's first task. The least goes first."""

    load: int
    urgency: float
    run: int
    within_run: tuple[int, int, int]
    active_run: ActiveRun
    lane: _Lane


def _load_limit(lane: _Lane) -> Limit:
    """The limit whose use counts against a lane: a pool of the user's own, or else that of its DAG."""
    of_dag, of_pool = lane[0].limit, lane[1].limit
    return of_pool if of_pool.name == "pool" and of_pool != _DEFAULT_POOL else of_dag


def _turn_of(active_run: ActiveRun, lane: _Lane, used: Mapping[Limit, int], now: float) -> _Turn:
    """In a pool of the user's own, priority decides.

    Elsewhere the DAG with the fewest running tasks goes first, then priority, and a run that has had no slot for a
    minute goes before all.
    """
    first = active_run.lanes[lane][0]
    within_run = first.position, first.map_index, first.serial
    limit = _load_limit(lane)
    if limit.name != "pool" and active_run.served_at < now - 60:
        return _Turn(-1, active_run.served_at, active_run.run_key, within_run, active_run, lane)
    return _Turn(used[limit], first.negative_priority, active_run.run_key, within_run, active_run, lane)


class _Line:
    """The order in which ready tasks get slots. It is kept between turns, so a long line costs a task no more.

    A place is worked out again when it may have become better. That it has become worse is noticed at the front.
    """

    def __init__(self, runs: Mapping[int, ActiveRun], slots: Slots) -> None:
        self._runs = runs
        self._slots = slots
        self._heap: list[_Turn] = []
        self._current: dict[tuple[int, _Lane], _Turn] = {}  # Any other turn in the heap has been replaced.
        self._to_place: set[int] = set()
        self._by_limit: defaultdict[Limit, set[int]] = defaultdict(set)  # The runs that gain if that limit eases.
        self._ordered_at = 0.0

    def join(self, run: int) -> None:
        """A run has new ready tasks, or may go on."""
        self._to_place.add(run)

    def take_first(self, now: float) -> _Turn | None:
        """The first lane that can have its slots. Its run must join again for the next."""
        self._place_runs(now)
        while self._heap:
            turn = heapq.heappop(self._heap)
            if self._current.get((turn.run, turn.lane)) is not turn:
                continue
            del self._current[turn.run, turn.lane]
            if not self._may_go(turn.active_run) or turn.lane not in turn.active_run.lanes:
                continue
            unmet = self._slots.unmet(turn.lane)
            if unmet:
                self._by_limit[unmet.limit].add(turn.run)
                continue
            if not self._heap or _turn_of(turn.active_run, turn.lane, self._slots.ours, now) <= turn:
                return turn
            self._place(turn.active_run, turn.lane, now)
        return None

    @staticmethod
    def _may_go(active_run: ActiveRun) -> bool:
        return not active_run.is_paused and active_run.is_running

    def _place_runs(self, now: float) -> None:
        if abs(now - self._ordered_at) >= 1:  # Waiting for long also makes a place better.
            self._ordered_at = now
            self._to_place.update(run for run, _ in self._current)
            self._heap = []
            self._current = {}
        while self._slots.eased:
            self._to_place.update(self._by_limit.pop(self._slots.eased.pop(), ()))
        while self._to_place:
            active_run = self._runs.get(self._to_place.pop())
            if active_run:
                for lane in active_run.lanes:
                    self._place(active_run, lane, now)

    def _place(self, active_run: ActiveRun, lane: _Lane, now: float) -> None:
        turn = _turn_of(active_run, lane, self._slots.ours, now)
        if self._current.get((turn.run, lane)) != turn:
            self._current[turn.run, lane] = turn
            heapq.heappush(self._heap, turn)
        self._by_limit[_load_limit(lane)].add(turn.run)


_StrayKey = tuple[str, str, str, int]  # The ids of a DAG, a run and a task, and a map index.


class _Board:
    """What the parts of one scheduler share: the runs that it owns, and the work that is left in this turn."""

    def __init__(self, engine: Engine, default_executor: str, is_passive: bool) -> None:
        self.engine = engine
        self.store = engine.store
        self.settings = engine.settings
        self.clock = engine.clock
        self.mutations = engine._mutations
        self.name = self.store.presence.new_name()
        self.is_passive = is_passive  # It records what became of tries, and starts nothing.
        self.loop = Loop()
        self.slots = Slots(self.store)
        self.watchers = _Watchers(self.clock)
        self.processes = _Processes(
            self.name, self.store, self.loop, TaskService(engine).answer, self._has_only_objects
        )
        self.triggers = _Triggers(self.processes)
        self.executors = _Executors(self._executor_context, self.settings, default_executor, self.slots)
        with ExitStack() as unless_joined:
            with self.store.write():  # So that no sweep of dead schedulers' files sees ours half made.
                self.membership = self.store.presence.join(self.name, is_passive)
                unless_joined.callback(self.membership.leave)
            unless_joined.pop_all()
        self.membership.start()

        self.serves: list[Origin] = []
        self.foreground: set[int] = set()  # The runs that a caller waits for.
        self.dag_objects: dict[str, DAG] = {}
        self.pickled: dict[str, bytes] = {}
        self.runs: dict[int, ActiveRun] = {}
        self._runs_by_dag: dict[str, dict[int, ActiveRun]] = {}
        self.dags_with_past: set[str] = set()  # Their runs may wait for the tasks of another scheduler's runs.
        self.line = _Line(self.runs, self.slots)
        self.strays: dict[_StrayKey, _JournalEntry] = {}  # Tries that are alive, but not on record.
        self.attempt_count = 0
        self.waiting_sensors = 0

        self.touched: dict[ActiveRun, None] = {}  # Those with something to decide, in order.
        self.to_write: dict[ActiveRun, None] = {}  # Those with ready tasks that are not on record as such.
        self.progressed: defaultdict[str, set[str]] = defaultdict(set)  # By DAG, the tasks that have finished.
        self.needs_planning = True
        self.epoch: object = None  # The store's, when we last caught up with what others have written.

    def _has_only_objects(self) -> bool:
        return bool(self.pickled) and not self.serves

    def _executor_context(self) -> ExecutorContext:
        return ExecutorContext(
            name=self.name,
            engine=self.engine,
            loop=self.loop,
            is_passive=self.is_passive,
            default_executor=self.executors.default,
            executor=self.executors.get,
            code_of=self._code_of,
            wake_up=self.membership.wake,
            is_confirmed=self.membership.is_confirmed,
            processes=self.processes,
            watchers=self.watchers,
        )

    def _code_of(self, attempt: Attempt) -> DagCode:
        run = attempt.run
        if attempt.active_run.dag:
            sys_path = [os.path.abspath(folder) for folder in sys.path]
            return DagCode(self.pickled[run.dag_id].decode("latin-1"), None, sys_path, list(EngineClient.read_outside))
        source, secrets = self.store.blobs.read_source(run.source)
        return DagCode(source.decode("latin-1"), _path_here(run.fileloc, self.settings), secrets=secrets)

    def attempts(self) -> list[Attempt]:
        return [attempt for active_run in self.runs.values() for attempt in active_run.attempts.values()]

    def runs_of(self, dag_ids: Iterable[str]) -> list[ActiveRun]:
        return [active_run for dag_id in dag_ids for active_run in self._runs_by_dag.get(dag_id, {}).values()]

    def _add(self, run: RunRecord) -> ActiveRun:
        active_run = self.runs[run.id] = ActiveRun(self, run)
        self._runs_by_dag.setdefault(run.dag_id, {})[run.id] = active_run
        return active_run

    def _remove(self, active_run: ActiveRun) -> None:
        del self.runs[active_run.run_key]
        of_dag = self._runs_by_dag[active_run.run.dag_id]
        del of_dag[active_run.run_key]
        if not of_dag:
            del self._runs_by_dag[active_run.run.dag_id]

    def take(self, run: RunRecord) -> None:
        """Own a run from here on."""
        self.store.runs.change(run, owner=self.name)
        active_run = self.runs.get(run.id)
        if active_run:
            active_run.reload(run)
        else:
            active_run = self._add(run)
        if active_run.attempts:
            self.epoch = None  # Its tries were counted as another scheduler's.
        self.watchers.note_run(run)
        if run.state == RunState.RUNNING and active_run.graph.timeout:
            moment = run.start_date.timestamp() + active_run.graph.timeout
            active_run.set_alarm(("", -1), moment, functools.partial(self._time_out, run.id, run.start_date))

    def deliver_callbacks(self, run: RunRecord) -> None:
        """Own a run, in whatever state it is, for as long as its DAG is owed callbacks."""
        active_run = self.runs.get(run.id)
        if active_run:
            active_run.callbacks.read()
            active_run.go_on(("", -1))
        else:
            self.store.runs.change(run, owner=self.name)
            self._add(run)

    def _time_out(self, run: int, started: datetime) -> None:
        active_run = self.runs.get(run)
        if active_run and active_run.is_running and active_run.run.start_date == started and not active_run.run.reason:
            active_run.halt("timed_out", TaskState.SKIPPED)

    def let_go(self, active_run: ActiveRun) -> None:
        key = active_run.run_key
        if self.runs.get(key) is active_run:
            self._remove(active_run)
            if not (active_run.run.state == RunState.QUEUED and key in self.foreground):
                self.store.runs.update({"id": key}, owner=None)
            self.executors.release(key)
            active_run.deferrals.drop_all()
            active_run.cancel_alarms()

    def settle(self) -> None:
        """Make every decision that the changes of this turn call for."""
        while self.touched or self.progressed:
            if not self.touched:
                self._recheck_progressed()
                continue
            active_run = next(iter(self.touched))
            if active_run.is_running:
                active_run.settle()
            del self.touched[active_run]
            if active_run.run.state != RunState.RUNNING and not active_run.has_work_out:
                self.let_go(active_run)

    def _recheck_progressed(self) -> None:
        progressed = self.progressed
        self.progressed = defaultdict(set)
        for dag_id, task_ids in progressed.items():
            for active_run in self.runs_of([dag_id]):
                if active_run.held or active_run.awaits_past:
                    active_run.recheck_held(task_ids)


def _path_here(fileloc: str, settings: Settings) -> str:
    """Where a run's file is in this home, if the run began before the home was moved or copied."""
    folder = settings.folder("dags_folder")
    path = Path(fileloc)
    if not folder or path.is_relative_to(folder):
        return fileloc
    for start in range(1, len(path.parts)):
        candidate = folder.joinpath(*path.parts[start:])
        is_in_zip = any(above.is_file() for above in candidate.parents)
        if candidate.exists() or is_in_zip:
            return str(candidate)
    return str(folder / path.name)


class _OwedCallbacks:
    """The callbacks that a run's tasks are owed, oldest first. Those of the DAG itself have the task id ""."""

    MOST_DEATHS = 3

    def __init__(self, store: Store, run: int) -> None:
        self.by_task: dict[TaskKey, list[CallbackRecord]] = {}
        self._store = store
        self._run = run
        self._deaths: Counter[TaskKey] = Counter()  # Of the processes that were to deliver each task's first.

    def read(self) -> None:
        self.by_task = {}
        for callback in self._store.callbacks.find(run=self._run):
            self.by_task.setdefault(callback.instance_key, []).append(callback)

    def first(self, key: TaskKey) -> CallbackRecord | None:
        return self.by_task[key][0] if key in self.by_task else None

    def add(self, instance: Instance) -> bool:
        """Record that the callback for an instance's new state is due. False if it has none."""
        kind = _CALLBACKS.get(instance.state)
        if kind not in instance.task.spec.callbacks:
            return False
        values = {
            "run": self._run,
            "task_id": instance.task_id,
            "map_index": instance.map_index,
            "try_number": instance.try_number,
            "kind": kind,
            "reason": instance.error,
        }
        callback = CallbackRecord(id=self._store.callbacks.insert(**values), **values)
        self.by_task.setdefault(instance.key, []).append(callback)
        return True

    def note_lost(self, callback: CallbackRecord) -> None:
        """The process that was to deliver a callback is gone. It counts as a death if the callback is still owed."""
        first = self.first(callback.instance_key)
        if first and (first.try_number, first.kind) == (callback.try_number, callback.kind):
            self._deaths[callback.instance_key] += 1

    def next_to_deliver(self, key: TaskKey, dag_id: str) -> CallbackRecord | None:
        callback = self.first(key)
        if callback and self._deaths[key] >= self.MOST_DEATHS:
            log.error("Gave up on the %s callback of %s %s: its process keeps dying.", callback.kind, dag_id, key[0])
            self.remove_first(key)
            return self.first(key)
        return callback

    def remove_first(self, key: TaskKey) -> None:
        del self._deaths[key]
        self._store.callbacks.delete(id=self.by_task[key].pop(0).id)
        if not self.by_task[key]:
            del self.by_task[key]


class _Deferrals:
    """The tasks of one run that wait for their triggers."""

    MOST_LOSSES = 10

    def __init__(self, active_run: ActiveRun) -> None:
        self.waiting: set[_Deferral] = set()
        self._run = active_run
        self._board = active_run.board
        self._losses: Counter[_Deferral] = Counter()  # How often the process of each trigger has died.

    def _of(self, instance: Instance) -> _Deferral:
        return _Deferral(self._run.run_key, *instance.key, instance.try_number, instance.pauses)

    def watch(self, instance: Instance) -> None:
        assert instance.resume
        deferral = self._of(instance)
        self.waiting.add(deferral)
        if "signal" in instance.resume or self._board.is_passive or self._board.triggers.is_watched(deferral):
            return
        try:
            trigger = self._board.store.cipher.decrypt(instance.resume["trigger"])
        except TinyflowError as error:  # The key is gone.
            return self._run.move(instance, TaskState.FAILED, end_date=self._board.clock(), error=str(error))
        self._board.triggers.watch(deferral, self._run, instance, trigger, self._losses[deferral])

    def drop(self, instance: Instance) -> None:
        deferral = self._of(instance)
        self.waiting.discard(deferral)
        self._board.triggers.drop(deferral)

    def drop_all(self) -> None:
        while self.waiting:
            self._board.triggers.drop(self.waiting.pop())

    def keep_only(self, instances: Iterable[Instance]) -> None:
        wanted = {self._of(instance) for instance in instances if instance.state == TaskState.DEFERRED}
        for deferral in self.waiting - wanted:
            self._board.triggers.drop(deferral)
        self.waiting &= wanted

    def fire(self, instance: Instance, event: str) -> None:
        """Let the try go on, with the trigger's encoded {"event": ...} among its arguments."""
        assert instance.resume
        spec = instance.task.spec
        if instance.resume["method"] == _SUCCEED and not (spec.outlets or "success" in spec.callbacks):
            # No process is needed, unless a plugin or an edit has given the task something to do at its end.
            return self._run.move(instance, TaskState.SUCCESS, end_date=self._board.clock(), resume=None, due=None)
        resume = instance.resume.copy()
        resume["data"] = [*resume["data"], self._board.store.cipher.encrypt(event)]
        self._run.move(instance, TaskState.SCHEDULED, due=None, resume=resume)

    def fail(self, instance: Instance, error: str | None, timed_out: bool = False) -> None:
        """Let the try go on, only to raise this error."""
        assert instance.resume
        resume = instance.resume.copy()
        resume["method"] = "__fail__"
        resume["data"] = [self._board.store.cipher.encrypt(json.dumps({"error": error, "timed_out": timed_out}))]
        self._run.move(instance, TaskState.SCHEDULED, due=None, resume=resume)

    def note_lost(self, instance: Instance) -> None:
        deferral = self._of(instance)
        self._losses[deferral] += 1
        if self._losses[deferral] > self.MOST_LOSSES:
            self.fail(instance, "The trigger process keeps dying while this trigger runs in it.")
        else:
            self.watch(instance)


class _Results:
    """The XComs of one run. A few small ones are kept at hand, since the next tries usually ask for the latest."""

    def __init__(self, store: Store, run: int, graph: Graph) -> None:
        self._xcoms = store.xcoms
        self._run = run
        self._graph = graph
        self._recent: dict[tuple[str, int, str], str] = {}
        self._elements: dict[tuple[str, str], list[str]] = {}

    def put(self, task: TaskKey, key: str, text: str, length: int | None) -> None:
        self._xcoms.put(self._run, task, key, text, length)
        self._elements.pop((task[0], key), None)
        if len(self._recent) >= 256:
            self._recent.clear()
        if len(text) < 4096:
            self._recent[*task, key] = text
        else:
            self._recent.pop((*task, key), None)

    def get(self, task_id: str, map_index: int, key: str) -> list[XComRow]:
        text = self._recent.get((task_id, map_index, key))
        if text is not None:
            return [XComRow(task_id, map_index, key, text)]
        return self._xcoms.read(self._run, task_id=task_id, key=key, map_index=map_index)

    def delete(self, task: TaskKey, keep: Collection[str] = ()) -> None:
        self._recent.clear()
        self._xcoms.remove(self._run, task, keep)

    def length(self, task_id: str, key: str) -> int | None:
        """That of a result which is expanded over, or None if it is missing."""
        lengths = self._xcoms.column("length", run=self._run, task_id=task_id, key=key)
        if self._graph.nodes[task_id].size is not None:
            return len(lengths)
        return lengths[0] if lengths else None

    def elements(self, task_id: str, key: str) -> list[str]:
        """The encoded elements of a result that is expanded over, read once for all instances."""
        if (task_id, key) not in self._elements:
            texts = [row.text for row in sorted(self._xcoms.read(self._run, task_id=task_id, key=key))]
            if self._graph.nodes[task_id].size is None:
                texts = Codec.elements(texts[0], self.length(task_id, key) or 0)
            self._elements[task_id, key] = texts
        return self._elements[task_id, key]


class _Expander:
    """Gives a mapped task, or all tasks of its mapped group, their instances."""

    def __init__(self, active_run: ActiveRun) -> None:
        self._run = active_run
        self._store = active_run.store
        self._now = active_run.board.clock()

    def expand(self, instance: Instance) -> bool:
        """False if it is too early to know how many there are."""
        run = self._run
        size = instance.task.spec.size
        assert size is not None
        sources = [task_id for task_id, _ in _sources(size)]
        if any(run.tasks[task_id].pending for task_id in sources):
            return False
        width = _measure(size, run.results.length)
        limit = self._store.settings.getint("core", "max_mapped_instances")
        if width is None:
            self._give_up(instance, run.tally(sources))
        elif width > limit:
            error = f"It expands to {width:,} instances, and the limit, [core] max_mapped_instances, is {limit:,}."
            run.move(instance, TaskState.FAILED, end_date=self._now, error=error)
        else:
            for task in self._members(instance.task):
                self._resize(task, width)
        return True

    def _give_up(self, instance: Instance, sources: Tally) -> None:
        if sources.skipped and not sources.broken:
            self._run.move(instance, _SKIP, end_date=self._now, error=None)
        else:
            self._run.move(instance, _BLOCK, end_date=self._now, error="The list to expand over is missing.")

    def _members(self, task: ActiveTask) -> Iterator[ActiveTask]:
        if not task.spec.mapped_group:
            yield task
            return
        for member in self._run.tasks.values():
            if member.is_beside(task) and member.instances and (member is task or member.pending):
                yield member

    def _resize(self, task: ActiveTask, width: int) -> None:
        task.is_expanded = True
        for index in range(width):
            self._provide(task, index)
        if not width:
            placeholder = self._provide(task, -1)
            if placeholder.state is None:
                self._run.move(placeholder, _SKIP, end_date=self._now)
        for index, instance in list(task.instances.items()):
            if index >= width or (index < 0 and width):
                self._remove(instance)

    def _provide(self, task: ActiveTask, index: int) -> Instance:
        instance = task.instances.get(index)
        if not instance:
            return self._run.create_instance(task, index)
        if instance.state == TaskState.REMOVED:
            self._run.move(instance, None, max_tries=instance.try_number + task.spec.retries, **_NO_TRY)
        return instance

    def _remove(self, instance: Instance) -> None:
        self._run.results.delete(instance.key)
        if instance.map_index < 0 and not instance.try_number:
            self._run.delete_instance(instance)
        elif instance.state != TaskState.REMOVED:
            self._store.tasks.keep_try(self._run.run_key, instance.key)
            self._run.move(instance, TaskState.REMOVED)
            self._run.reconcile(instance)


class _Ready(NamedTuple):
    """A task instance that waits for a slot. The least goes first."""

    negative_priority: int
    position: int
    map_index: int
    serial: int
    instance: Instance


_NEED_AN_ATTEMPT = frozenset((TaskState.RUNNING, TaskState.QUEUED, TaskState.RESTARTING))
_serials = itertools.count()


class ActiveRun(RunView):
    """A run that this scheduler owns. A task that finishes costs work for its own edges only."""

    def __init__(self, board: _Board, run: RunRecord) -> None:
        self.board = board
        is_object = run.id in board.foreground or run.origin != DAG_FOLDER
        self.dag = board.dag_objects.get(run.dag_id) if is_object else None
        self.attempts: dict[TaskKey, Attempt] = {}
        self.callbacks = _OwedCallbacks(board.store, run.id)
        self.deferrals = _Deferrals(self)
        self.is_paused = False
        self.served_at = board.clock()  # When it last got a slot.
        self._alarms: dict[TaskKey, Timer] = {}
        super().__init__(board.store, run)
        if run.start_date:
            for live in self.store.tasks.live():
                if live.run == self.run_key:
                    Attempt(self, (live.task_id, live.map_index)).adopt(live.try_number, *live[-3:])
        self._pick_up()

    def read(self) -> None:
        super().read()
        if self.graph.depends_on_past:
            self.board.dags_with_past.add(self.run.dag_id)
        self.results = _Results(self.store, self.run_key, self.graph)
        self.lanes: dict[_Lane, list[_Ready]] = {}
        self.held: dict[TaskKey, Instance] = {}  # Those that wait for tasks of this run other than their parents.
        self.awaits_past: dict[str, set[TaskKey]] = {}  # By the task of the run before that they wait for.
        self._unsettled: deque[tuple[ActiveTask, int | None]] = deque()  # With None, all of the task's instances.
        self._unwritten: dict[Instance, None] = {}
        self._lane_of: dict[object, _Lane] = {}
        self._past: dict[ActiveTask, str | None] = {}
        self.has_failed_fast = self.graph.fail_fast and any(one.state == TaskState.FAILED for one in self.instances())
        for cached in ("facts", "fingerprint"):
            vars(self).pop(cached, None)

    def _pick_up(self) -> None:
        """Go on from what is stored."""
        self.callbacks.read()
        for attempt in list(self.attempts.values()):
            attempt.reconcile()
        if self.deferrals.waiting:
            self.deferrals.keep_only(self.instances())
        for instance in self.instances():
            self._follow_up(instance)
        for key in list(self.callbacks.by_task):
            self.go_on(key)
        self._wake_later_runs()
        self.board.touched[self] = None

    def reload(self, run: RunRecord | None = None) -> None:
        if run:  # Someone has changed it. What runs from here on imports the DAG afresh.
            self.run = run
            self.withdraw_attempts()
            self.board.executors.release(self.run_key)
        self.read()
        self._pick_up()

    def withdraw_attempts(self) -> None:
        """Give up those that still wait for a worker. `_pick_up` makes again those that are still wanted."""
        self.callbacks.by_task = {}
        for attempt in list(self.attempts.values()):
            if not attempt.worker:
                attempt.end("")

    @functools.cached_property
    def facts(self) -> tuple[RunFacts, list[str]]:
        """Made when a try needs them, so that a lost key fails that try and not the scheduler."""
        return _run_facts(self.store, self.run)

    @functools.cached_property
    def fingerprint(self) -> int:
        return zlib.crc32(repr((self.run.conf, self.run.source)).encode(errors="replace"))

    @property
    def is_running(self) -> bool:
        return self.run.state == RunState.RUNNING and self.board.runs.get(self.run_key) is self

    @property
    def has_work_out(self) -> bool:
        return bool(self.attempts or self.callbacks.by_task)

    def claims(self, spec: TaskSpec) -> _Lane:
        has_own_limit = spec.max_active_tis_per_dag or spec.max_active_tis_per_dagrun
        kind = spec if has_own_limit else (spec.pool, spec.pool_slots, spec.executor)  # Most tasks claim the same.
        if kind not in self._lane_of:
            executors = self.board.executors
            self._lane_of[kind] = (*super().claims(spec), executors.capacity(executors.name_for(self, spec)))
        return self._lane_of[kind]

    def has_process(self, instance: Instance) -> bool:
        attempt = self.attempts.get(instance.key)
        return bool(attempt and attempt.worker)

    def reconcile(self, instance: Instance) -> None:
        """End the attempt of an instance whose state has been changed under it."""
        attempt = self.attempts.get(instance.key)
        if attempt:
            attempt.reconcile()

    def set_alarm(self, key: TaskKey, moment: float, action: Callable[[], None]) -> None:
        """A task has one at most, and so has the run, under the task id ""."""
        if key in self._alarms:
            self._alarms[key].cancel()
        self._alarms[key] = self.board.loop.at(moment, action)

    def cancel_alarms(self) -> None:
        """Or each would keep the run in memory until it was due."""
        while self._alarms:
            self._alarms.popitem()[1].cancel()

    # Changes of state

    def move(self, instance: Instance, state: str | None, **changes: Any) -> None:
        """Take an instance through the store's door, and line up whatever follows from its new state."""
        before = instance.state
        self._write(instance, state, changes)
        if before == TaskState.DEFERRED:
            self.deferrals.drop(instance)
        instance.state = state
        for name in Instance.FIELDS.intersection(changes):
            setattr(instance, name, changes[name])
        task = instance.task
        task.undecided += (state is None) - (before is None)
        if before in FINISHED or state in FINISHED:
            self._count(task, before, -1)
            self._count(task, state, 1)
            self._tell_downstream(instance)
        self.board.watchers.note_task(self.run, instance, cached=bool(changes.get("cached")))
        self._follow_up(instance)

    def _write(self, instance: Instance, state: str | None, changes: dict[str, Any]) -> None:
        """In memory, one that is withheld or newly ready has a state that its row has not."""
        shown = instance.state
        if instance.is_withheld:
            instance.is_withheld = False
            instance.state = None
        if instance in self._unwritten:
            del self._unwritten[instance]
            instance.state = None
            changes = changes | {"queued_at": self.board.clock()}
        if not self.store.tasks.move(self.run_key, instance, state, **changes):
            raise StorageError(f"Task {instance.task_id} of run {self.run.run_id} was changed by something else.")
        instance.state = shown

    def _make_ready(self, instance: Instance) -> None:
        """Most tasks start in the turn in which they become ready, so `write_ready` writes only the others."""
        instance.state = TaskState.SCHEDULED
        instance.task.undecided -= 1
        self._unwritten[instance] = None
        self.board.to_write[self] = None
        self.go_on(instance.key)

    def write_ready(self) -> None:
        for instance in list(self._unwritten):
            self._write(instance, TaskState.SCHEDULED, {})
            self.board.watchers.note_task(self.run, instance)

    def create_instance(self, task: ActiveTask, map_index: int) -> Instance:
        self.store.tasks.add(self.run_key, task.spec, map_index)
        instance = Instance(task, _TaskRow(task.spec.task_id, map_index, max_tries=task.spec.retries))
        self.add(instance)
        self._follow_up(instance)
        return instance

    def delete_instance(self, instance: Instance) -> None:
        task = instance.task
        self.store.tasks.delete(run=self.run_key, task_id=instance.task_id, map_index=instance.map_index)
        del task.instances[instance.map_index]
        if instance.state is None:
            task.undecided -= 1
        self._count(task, instance.state, -1)
        self._tell_downstream(instance)

    def halt(self, reason: str, task_state: TaskState = TaskState.FAILED) -> None:
        self.write_ready()
        self.board.mutations.halt(self.run, reason, task_state)
        self.is_paused = False
        self._after_end()

    def _after_end(self) -> None:
        if self.unfinished or self.graph.callbacks:
            self.reload()
        self._wake_later_runs()
        self.board.needs_planning = True
        self.board.watchers.note_run(self.run)

    def _wake_later_runs(self) -> None:
        """One may wait for a task of this run that an edit has removed, or that a stop has ended."""
        dag_id = self.run.dag_id
        if dag_id in self.board.dags_with_past:
            for other in self.board.runs_of([dag_id]):
                self.board.progressed[dag_id].update(other.awaits_past)

    def end_deferral(self, key: TaskKey, event: str | None, error: str | None) -> None:
        instance = self.find(key)
        if instance and instance.state == TaskState.DEFERRED:
            if event:
                self.deferrals.fire(instance, event)
            else:
                self.deferrals.fail(instance, error)

    def lose_trigger(self, key: TaskKey) -> None:
        instance = self.find(key)
        if instance and instance.state == TaskState.DEFERRED:
            self.deferrals.note_lost(instance)

    # What follows from a change

    def _tell_downstream(self, instance: Instance) -> None:
        task = instance.task
        if instance.skips:
            for task_id, map_index in self._note_skips(instance):
                for child in list(self.tasks[task_id].at(map_index)):
                    self._reconsider(child)
        for task_id in task.spec.downstream:
            below = self.tasks[task_id]
            if not task.is_beside(below):
                self._unsettled.append((below, None))
            elif instance.map_index >= 0:
                self._unsettled += [(below, instance.map_index), (below, -1)]
            else:
                self._unsettled += [(below, index) for index in below.undecided_indexes()]
        if instance.state == TaskState.FAILED and self.graph.fail_fast and not self.has_failed_fast:
            self._fail_fast(instance)
        self.board.touched[self] = None
        self.board.progressed[self.run.dag_id].add(instance.task_id)

    def _reconsider(self, instance: Instance) -> None:
        """A branch has ruled an instance out. It may be ready already, through another parent."""
        if instance.state is None:
            self._unsettled.append((instance.task, instance.map_index))
        elif instance.state in (TaskState.SCHEDULED, TaskState.QUEUED) and self._take_back(instance):
            self.reconcile(instance)

    def _fail_fast(self, failed: Instance) -> None:
        self.has_failed_fast = True
        error = f"Stopped because {failed.task_id} failed (fail_fast)."
        for other in self.instances():
            if other.state not in FINISHED and not other.task.spec.is_teardown:
                state = TaskState.FAILED if other.state == TaskState.RUNNING else TaskState.SKIPPED
                self.move(other, state, end_date=self.board.clock(), error=error)
                self.reconcile(other)

    def _follow_up(self, instance: Instance) -> None:
        state = instance.state
        if state in FINISHED:
            return
        if state is None:
            self._unsettled.append((instance.task, instance.map_index))
            self.board.touched[self] = None
        elif state in _NEED_AN_ATTEMPT:
            if instance.key not in self.attempts:
                self.move(instance, None if state == TaskState.RESTARTING else TaskState.SCHEDULED)
        elif state == TaskState.SCHEDULED:
            if not self._take_back(instance):
                self.go_on(instance.key)
        else:
            if instance.due is not None:
                when_due = functools.partial(self._when_due, instance, state, instance.due)
                self.set_alarm(instance.key, instance.due, when_due)
            if state == TaskState.DEFERRED:
                self.deferrals.watch(instance)

    def _take_back(self, instance: Instance) -> bool:
        """Have a ready task decided anew, if what let it run has been cleared or marked while it waited to begin."""
        if instance.resume:
            return False
        if self.verdict(instance) == _RUN and not self.past_obstacle(instance):
            return False
        self.move(instance, None, start_date=None, error=None)
        return True

    def _when_due(self, instance: Instance, state: str, due: float) -> None:
        is_unchanged = self.find(instance.key) is instance and (instance.state, instance.due) == (state, due)
        if not (is_unchanged and self.is_running):
            return
        if state == TaskState.DEFERRED and not (instance.resume and "signal" in instance.resume):
            self.deferrals.fail(instance, "The trigger did not fire in time.", timed_out=True)
        elif state == TaskState.UP_FOR_RETRY:
            self.move(instance, TaskState.SCHEDULED, due=None, queued_at=self.board.clock())
        else:
            self.move(instance, TaskState.SCHEDULED, due=None)

    def go_on(self, key: TaskKey) -> None:
        """Go on with a task that may have no process left: first the callbacks that it is owed, then its next try."""
        if key in self.attempts or self.board.is_passive:
            return
        callback = self.callbacks.next_to_deliver(key, self.run.dag_id) if self.callbacks.by_task else None
        if callback:
            return Attempt(self, key, callback).submit()
        instance = self.find(key)
        if instance and instance.state == TaskState.SCHEDULED:
            task = instance.task
            priority = task.spec.priority_of(instance.next_try_number)
            ready = _Ready(-priority, task.position, instance.map_index, next(_serials), instance)
            heapq.heappush(self.lanes.setdefault(self.claims(task.spec), []), ready)
            self.board.line.join(self.run_key)
        elif instance and instance.state == TaskState.RESTARTING:
            self.move(instance, None)

    def recheck_held(self, finished: Iterable[str] | None = None) -> None:
        """Decide again for those that these tasks, of this run or another, may have released; or else for all."""
        keys = list(self.held)
        self.held = {}
        for task_id in list(self.awaits_past) if finished is None else sorted(finished):
            keys += sorted(self.awaits_past.pop(task_id, ()))
        self._unsettled += [(self.tasks[task_id], map_index) for task_id, map_index in keys]
        self.board.touched[self] = None

    def recheck_ready(self) -> None:
        """Take back the tasks that wait for a slot, if an earlier run that they depend on has changed."""
        for instance in [ready.instance for lane in self.lanes.values() for ready in lane]:
            if instance.task.spec.depends_on_past and instance.state == TaskState.SCHEDULED:
                self._take_back(instance)

    # Decisions

    def settle(self) -> None:
        """Decide for each instance whose upstream tasks have changed, and end the run if nothing is left."""
        self._past.clear()
        while self._unsettled:
            task, index = self._unsettled.popleft()
            if index is not None:
                self._decide(task.instances.get(index))
            elif task.undecided and apply_trigger_rule(task.spec.trigger_rule, task.upstream):
                for undecided in task.undecided_indexes():
                    self._decide(task.instances.get(undecided))
        if not self.unfinished and not self.has_work_out:
            self.board.mutations.end(self.run, *self._outcome())
            self._after_end()
        elif self.awaits_past and not self.attempts and not self.lanes:
            self.board.needs_planning = True  # It may have to make way for the run that it waits for.

    def _decide(self, instance: Instance | None) -> None:
        if not instance or instance.state is not None:
            return
        verdict = self.parents_verdict(instance)
        if verdict is None:
            return  # A parent that finishes has it decided again.
        if verdict == _RUN:
            verdict = self.scope_verdict(instance)
        if verdict in (_SKIP, _BLOCK):
            self.move(instance, verdict, end_date=self.board.clock())
        elif verdict is None:
            self.held[instance.key] = instance
        elif self._waits_for_past(instance):
            for task_id in instance.task.spec.awaited_in_past:
                self.awaits_past.setdefault(task_id, set()).add(instance.key)
        elif instance.task.is_expanded:
            self._let_run(instance)
        elif not _Expander(self).expand(instance):
            self.held[instance.key] = instance
        elif self.find(instance.key) is instance and instance.state is None:  # Expanding has not replaced it.
            self._let_run(instance)

    def _waits_for_past(self, instance: Instance) -> bool:
        task = instance.task
        if not task.spec.depends_on_past:
            return False
        if task not in self._past:  # It is the same for all of a task's instances.
            self._past[task] = self.past_obstacle(instance)
        return self._past[task] is not None

    def _let_run(self, instance: Instance) -> None:
        if instance.task.spec.instant:
            now = self.board.clock()
            self.move(instance, TaskState.SUCCESS, try_number=instance.try_number + 1, start_date=now, end_date=now)
        else:
            self._make_ready(instance)

    def _outcome(self) -> tuple[RunState, str]:
        """How a run whose tasks have all finished has ended, and why."""
        if self.run.reason:
            return _state_after_stop(self.run.reason), self.run.reason
        if not self.has_failed_fast and any(instance.was_stopped for instance in self.instances()):
            return RunState.FAILED, "some of its tasks were stopped earlier, and have not been cleared"
        if self.has_failed_fast or self.tally(self.graph.leaves).broken:
            return RunState.FAILED, "task_failure"
        return RunState.SUCCESS, "success"


class _Phase(StrEnum):
    """How far an attempt has come."""

    WAITING = "waiting"  # For a worker.
    RUNNING = "running"
    RECORDED = "recorded"  # Its result is on record. Its process may yet run callbacks.
    STOPPED = "stopped"  # Its task was cleared, marked or cancelled, so nothing that it sends counts.
    OVER = "over"  # Its slots are free. Its process is gone, or has nothing left to do but exit.


_PHASE_MOVES = {
    _Phase.WAITING: {_Phase.RUNNING, _Phase.OVER},
    _Phase.RUNNING: {_Phase.RECORDED, _Phase.STOPPED, _Phase.OVER},
    _Phase.RECORDED: {_Phase.OVER},
    _Phase.STOPPED: {_Phase.OVER},
    _Phase.OVER: set(),
}
_UNDECIDED_PHASES = (_Phase.WAITING, _Phase.RUNNING)


def _request_for(attempt: Attempt, time_left: float | None, code: DagCode | None) -> TaskRequest:
    active_run = attempt.active_run
    facts, secrets = active_run.facts
    owed = OwedCallback(attempt.callback.kind, attempt.callback.reason) if attempt.callback else None
    instance = active_run.find(attempt.key)
    if not instance:  # The callbacks of a DAG, or of a task that is gone.
        return TaskRequest(
            facts, *attempt.key, attempt.try_number, priority=1, secrets=secrets, callback=owed, code=code
        )
    resume = instance.resume
    if resume:
        resume = resume.copy()
        resume["data"] = [active_run.store.cipher.decrypt(part) for part in resume["data"]]
    task = instance.task
    return TaskRequest(
        run=facts,
        task_id=instance.task_id,
        map_index=instance.map_index,
        try_number=attempt.try_number,
        max_tries=instance.max_tries,
        start_date=instance.start_date,
        resume=resume,
        width=len(task.instances) if instance.map_index >= 0 else None,
        priority=task.spec.priority_of(attempt.try_number),
        feeds=task.spec.feeds,
        callbacks=task.spec.callbacks,
        inputs=() if owed else _inputs_of(instance, active_run),
        secrets=secrets,
        time_left=time_left,
        callback=owed,
        code=code,
    )


def _inputs_of(instance: Instance, active_run: ActiveRun) -> list[XComRow]:
    """The single results that a try will need. It asks for the lists of mapped tasks itself."""
    rows = []
    for task_id, key in instance.task.spec.inputs:
        source = active_run.tasks[task_id]
        index = instance.map_index if source.is_beside(instance.task) else -1
        if index >= 0 or source.spec.size is None:
            rows += active_run.results.get(task_id, index, key)
    return rows


def _columns_after(instance: Instance, result: TaskResult, now: float, encrypt: Callable[[str], str]) -> dict[str, Any]:
    """What a try's result changes in its task's row, besides the state."""
    if result.state == TaskState.SCHEDULED:  # It never began.
        if instance.resume:
            return {"due": None}
        return {"try_number": instance.try_number - 1, "start_date": None, "due": None}
    columns: dict[str, Any] = {"error": result.error or None, "rendered": result.rendered or None}
    if result.cache:
        columns |= result.cache
    if result.resume:
        resume = result.resume.copy()
        resume["data"] = [encrypt(part) for part in resume["data"]]
        resume["count"] = instance.pauses + 1
        if "trigger" in resume:
            resume["trigger"] = encrypt(resume["trigger"])
        return columns | {"resume": resume, "due": result.due if result.wait is None else now + result.wait}
    due = None
    if result.state == TaskState.UP_FOR_RETRY:
        delay = (
            instance.task.spec.retry_after(instance.try_number) if result.retry_delay is None else result.retry_delay
        )
        due = now + min(delay, 1e10)
    return columns | {"end_date": now, "resume": None, "due": due, "skips": result.skips or None}


class Attempt:
    """A try, or a delivery of callbacks, from when it gets its slots until no user code of it can run."""

    def __init__(self, active_run: ActiveRun, key: TaskKey, callback: CallbackRecord | None = None) -> None:
        self.active_run = active_run
        self.key = key
        self.callback = callback
        self.spec = active_run.graph.nodes.get(key[0])
        self.try_number: int = callback.try_number if callback else 0
        self.worker: Worker | None = None
        self.has_succeeded = False  # Or has paused, or been skipped: what it leaves running is then not killed.
        self.has_socket = True  # It has not had to fall back on asking through files.
        self.is_waiting = False  # It is a sensor that has given up its shared slots.
        self._board = board = active_run.board
        self._phase = _Phase.WAITING
        self._executor_name = board.executors.name_for(active_run, self.spec)
        self._log: TryLog | None = None
        self._time_given: float | None = None
        self._deadline: Timer | None = None
        self._why_stopped = ""
        self._has_named_deadlock = False
        if self.spec and not callback:
            self.claims = active_run.claims(self.spec)
        else:
            self.claims = (board.executors.capacity(self._executor_name),)
        active_run.attempts[key] = self
        board.slots.take(self.claims)
        board.attempt_count += 1

    def _enter(self, phase: _Phase) -> None:
        """The one door for its phase."""
        assert phase in _PHASE_MOVES[self._phase], f"An attempt cannot go from {self._phase} to {phase}."
        self._phase = phase

    @property
    def run(self) -> RunRecord:
        return self.active_run.run

    @property
    def is_finished(self) -> bool:
        """Whether its task's state no longer depends on it."""
        return self._phase not in _UNDECIDED_PHASES

    @property
    def is_over(self) -> bool:
        return self._phase is _Phase.OVER

    @property
    def is_retry(self) -> bool:
        instance = self.instance
        return bool(instance and instance.is_retry)

    @property
    def instance(self) -> Instance | None:
        """Its task instance, for as long as the stored state is this attempt's to change."""
        if self.callback or self._phase not in _UNDECIDED_PHASES:
            return None
        instance = self.active_run.find(self.key)
        if not instance:
            return None
        if self.worker:
            is_ours = instance.state == TaskState.RUNNING and instance.try_number == self.try_number
        else:
            is_ours = instance.state in (TaskState.SCHEDULED, TaskState.QUEUED)
        return instance if is_ours else None

    @property
    def log(self) -> TryLog:
        assert self.worker
        if not self._log:
            self._log = TryLog(self._board.store, self.worker.spool, self.active_run.run_key, self.key, self.try_number)
        return self._log

    @property
    def _row(self) -> dict[str, Any]:
        return {"run": self.active_run.run_key, "task_id": self.key[0], "map_index": self.key[1]}

    # Its start

    def submit(self) -> None:
        if self._board.strays and self._take_up_stray():
            return
        try:
            self._board.executors.get(self._executor_name).submit(self)
        except Exception as error:  # The executor that the task names is missing, broken or not set up.
            if isinstance(error, StorageError | sqlite3.Error | OSError) or self.worker:
                raise
            return self._fail_to_submit(error)
        instance = None if self.worker else self.instance
        if instance:
            self.active_run.move(instance, TaskState.QUEUED)

    def _fail_to_submit(self, error: Exception) -> None:
        instance = self.instance
        if instance:
            self.active_run.move(instance, TaskState.FAILED, end_date=self._board.clock(), error=str(error))
        if self.callback:
            self.active_run.callbacks.note_lost(self.callback)
        self._close()

    def _record_start(self, instance: Instance, executor: str, spool: str, handle: str) -> None:
        changes = {"try_number": self.try_number, "executor": executor, "spool": spool, "handle": handle}
        if self.try_number != instance.try_number:
            changes |= {"start_date": self._board.clock(), "end_date": None, "error": None}
            changes |= dict.fromkeys(_USAGE)
        self.active_run.move(instance, TaskState.RUNNING, **changes)

    def start(self, worker: Worker, code: DagCode | None = None) -> None:
        """Record that the try is running on this worker, and once that is on disk, send it its request."""
        instance = self.instance
        if instance:
            self.try_number = instance.next_try_number
            if instance.try_number and not instance.resume:
                self.active_run.results.delete(self.key, keep=[STATE_KEY])
            self._record_start(instance, self._executor_name, worker.spool.name, worker.handle)
        self.worker = worker
        self._enter(_Phase.RUNNING)
        self._time_given = self._task_time_left()
        try:
            self._board.loop.after_commit(worker.begin, _request_for(self, self._time_given, code))
        except StorageError:
            raise
        except TinyflowError as error:  # What it needs is encrypted, and the key is gone.
            return self.finish(TaskResult(TaskState.FAILED, str(error)))
        if self.callback:
            self._set_callback_deadline()
        elif self._time_given is not None:
            self._set_deadline(self._time_given + (self._import_timeout(code) if code else 0))

    def _take_up_stray(self) -> bool:
        """Adopt the try that ran this task before the database was restored, in place of starting a second."""
        instance = self.instance
        stray = self._board.strays.pop((self.run.dag_id, self.run.run_id, *self.key), None) if instance else None
        if not (instance and stray):
            return False
        self.try_number = stray.try_number
        self._record_start(instance, "local", stray.spool, str(stray.pid))
        self.adopt(stray.try_number, "local", stray.spool, str(stray.pid))
        if stray.fingerprint != self.active_run.fingerprint:  # It does other work, so it is ended and done afresh.
            self.active_run.move(instance, TaskState.RESTARTING, max_tries=instance.max_tries + 1)
            self.reconcile()
        return True

    def adopt(self, try_number: int, executor: str, spool_name: str, handle: str) -> None:
        """Follow a try that another scheduler started."""
        self.try_number = try_number
        self.has_socket = False
        self._executor_name = executor
        self._enter(_Phase.RUNNING)
        self.worker = self._adopted_worker(Spool(self._board.settings, spool_name), handle)
        self._set_deadline(self._task_time_left())

    def _adopted_worker(self, spool: Spool, handle: str) -> Worker:
        board = self._board
        if board.store.presence.is_copied(spool.name):
            return _AdoptedProcess(board.processes, self, spool, handle, foreign=_COPIED)
        try:
            return board.executors.get(self._executor_name).adopt(self, spool, handle)
        except (StorageError, sqlite3.Error):
            raise
        except Exception as error:
            if board.is_passive:  # A scheduler may have the plugin, although this command has not.
                idle = Worker()
                idle.spool = spool
                return idle
            return _AdoptedProcess(board.processes, self, spool, handle, f"This try's executor cannot be used: {error}")

    # Its time limits

    def _task_time_left(self) -> float | None:
        limit = self.spec.execution_timeout if self.spec else None
        instance = self.instance if limit else None
        if not (limit and instance):
            return None
        starts_anew = instance.resume and "trigger" not in instance.resume  # Each poke does, and so does a signal.
        if starts_anew or not instance.start_date:
            return limit
        return limit - (self._board.clock() - instance.start_date)

    def _import_timeout(self, code: DagCode) -> float:
        return code.time_limit(self._board.settings) or 1e9

    def note_imported(self) -> None:
        """It has imported its DAG, and its own time limit starts now."""
        if not self.is_finished:
            self._set_deadline(self._time_given)

    def set_time_limit(self, seconds: float | None) -> None:
        """Its `execute` is about to begin, and has so many seconds. None means that other code of the task runs."""
        if not self.is_finished:
            self._set_deadline(None if seconds is None else float(seconds))

    def _set_callback_deadline(self) -> None:
        self._set_deadline(self._board.settings.getfloat("core", "callback_timeout"))

    def _set_deadline(self, seconds: float | None) -> None:
        """The try raises at its time limit. If that does not end it, we do, from outside."""
        if self._deadline:
            self._deadline.cancel()
        if seconds is not None:
            seconds += self._board.settings.getfloat("core", "killed_task_cleanup_time")
            self._deadline = self._board.loop.later(seconds, self._expire)

    def _expire(self) -> None:
        if self.worker and not self.is_over:
            self._why_stopped = "The task ran past its execution_timeout, and had to be killed."
            self.worker.stop()

    # What it asks for

    def answer(self, name: str, arguments: Json) -> Answer:
        """The reply to a request from its code. One in the caller's process waits for a server that is away."""
        while True:
            answer = TaskService(self._board.engine, self).answer(name, arguments)
            if answer.get("error") != DatabaseLost.__name__:
                return answer
            time.sleep(1)

    def store_xcoms(self, values: EncodedXComs) -> None:
        is_calling_back = self.key[0] and (self._phase is _Phase.RECORDED or (self.callback and not self.is_over))
        if not (is_calling_back or self.instance):
            raise AirflowException("This try has ended or been stopped, so it can no longer push XComs.")
        for key, (text, length) in values.items():
            self.active_run.results.put(self.key, key, text, length)

    def step_aside(self) -> bool:
        """Let a sensor wait without its slots, so that it cannot starve the tasks that it waits for."""
        board = self._board
        if self.worker and self.worker.is_in_callers_process:
            return not _has_other_work(board, self.active_run)
        if not self.is_waiting:
            is_full = board.waiting_sensors >= board.settings.getint("core", "max_waiting_sensors")
            if is_full or not board.processes.has_descriptors_to_spare():
                return False
            self._give_up_shared_slots()
        if self.spec and self.spec.pool != "default_pool" and not self._has_named_deadlock:
            self._name_deadlock(self.spec.pool)
        return True

    def _give_up_shared_slots(self) -> None:
        board = self._board
        board.slots.give_back(claim for claim in self.claims if claim.is_shared)
        self.claims = tuple(claim for claim in self.claims if not claim.is_shared)
        self.is_waiting = True
        board.waiting_sensors += 1
        # So that other schedulers do not count it either.
        board.store.tasks.update(self._row | {"state": TaskState.RUNNING}, due=board.clock())

    def _name_deadlock(self, pool: str) -> None:
        if self.worker and _sensors_block(self._board, Limit("pool", pool)):
            self._has_named_deadlock = True
            text = (
                f"Possible deadlock: waiting sensors fill the pool {pool}, and other tasks need it. "
                'Give the sensors mode="reschedule" or another pool, or the pool more slots.'
            )
            log.warning("%s.%s: %s", self.run.dag_id, self.key[0], text)
            self.worker.spool.append(text + "\n")

    def follow(self, run: RunRecord) -> None:
        """See a run that this try has started through as well, if no scheduler is there to do it."""
        board = self._board
        if board.foreground and not board.engine.dag(run.dag_id).paused and not board.engine.scheduler_is_alive():
            board.foreground.add(run.id)

    # Its end

    def finish(self, result: TaskResult) -> None:
        """Record how the try ended. The result of a try that has been stopped is dropped."""
        assert self.worker
        instance = self.instance
        owes_callback = False
        if instance:
            owes_callback = self._record(instance, self._to_store(instance, result, self.worker), self.worker)
        elif self._phase is _Phase.RUNNING:
            self._enter(_Phase.RECORDED)
        self._board.loop.after_commit(self.worker.acknowledge, owes_callback)
        if not self.is_over:
            self._set_callback_deadline()

    def _to_store(self, instance: Instance, result: TaskResult, worker: Worker) -> TaskResult:
        if result.error or result.rendered or result.events:
            result = result.redacted(worker.spool.redactor())
        if result.state == TaskState.UP_FOR_RETRY:  # Whether a try is left is not the task's to say.
            result = result._replace(state=_after_failure(self.try_number, instance.max_tries))
        return result

    def _record(self, instance: Instance, result: TaskResult, worker: Worker) -> bool:
        """True if callbacks are owed."""
        board = self._board
        self.store_xcoms(result.xcoms)
        self.has_succeeded = result.state not in _FAILURES
        needs_process = not self.has_succeeded or _CALLBACKS.get(result.state) in instance.task.spec.callbacks
        is_over = not needs_process and (worker.is_clean or self.log.store_more(is_final=True))
        changes = _columns_after(instance, result, board.clock(), board.store.cipher.encrypt)
        changes |= self._usage_columns(instance, result)
        if is_over:
            changes |= _NO_WORKER
        if result.state == TaskState.UP_FOR_RETRY:
            kept = ("end_date", "error", "rendered", *_USAGE)
            board.store.tasks.update(self._row, **{name: changes[name] for name in kept})
            board.store.tasks.keep_try(self.active_run.run_key, self.key, TaskState.FAILED)
        for event in result.events:
            board.store.asset_events.insert(**self._row, **event, timestamp=board.clock())
            board.needs_planning = True
        self._enter(_Phase.RECORDED)
        self.active_run.move(instance, result.state, **changes)
        if result.resume and "signal" in result.resume:
            awaited = {"label": task_label(*self.key), "signal": Signal(*result.resume["signal"])}
            board.mutations.tell_plugins("tinyflow_signal_awaited", self.run, **awaited)
        if is_over:
            self._close()
        return needs_process and self.active_run.callbacks.add(instance)

    def _usage_columns(self, instance: Instance, result: TaskResult) -> dict[str, Any]:
        """What the try has used, also in the processes that it had before a pause."""
        peak = result.peak_memory * 1024 if result.peak_memory else None
        cpu_time = result.cpu_time
        if instance.resume:
            ((earlier_peak, earlier_time),) = self._board.store.tasks.rows(_USAGE, **self._row)
            peak = max(peak or 0, earlier_peak or 0) or None
            cpu_time = (cpu_time or 0) + (earlier_time or 0)
        return {"peak_memory": peak, "cpu_time": cpu_time}

    def take_left(self, left: Json) -> None:
        """Use what a try wrote beside its spool when it had no scheduler to tell."""
        if "state" in left and not self.is_finished and not self.callback:
            self.finish(TaskResult.from_json(left))
        instance = self.active_run.find(self.key)
        if left.get("called_back") and (not instance or left.get("state") in (None, instance.state)):
            self.called_back()

    def called_back(self) -> None:
        callback = self.active_run.callbacks.first(self.key)
        if callback and callback.try_number == self.try_number:
            self.active_run.callbacks.remove_first(self.key)

    def reconcile(self) -> None:
        """Stop the try if its task has been cleared, marked or cancelled."""
        if self.callback or self.is_finished or self.instance:
            return
        if not self.worker:
            return self._close()
        callbacks = self.active_run.callbacks
        if not self.has_socket and callbacks.first(self.key):  # An earlier scheduler has recorded its result.
            self._enter(_Phase.RECORDED)
        else:
            self._enter(_Phase.STOPPED)
            self._board.loop.after_commit(self.worker.stop)
        instance = self.active_run.find(self.key)
        if self.has_socket and instance and instance.state == TaskState.FAILED:
            callbacks.add(instance)
        self._set_callback_deadline()

    def end(self, cause: str, retry: bool = True) -> None:
        """No process of the try is left. If it gave no result, it has failed for this cause."""
        if self.is_over:
            return
        if not self.worker:
            return self._close()
        if self.instance:
            cause = self._why_stopped or cause
            self.worker.spool.append(f"\n{cause}\n")
            self.finish(TaskResult(TaskState.UP_FOR_RETRY if retry else TaskState.FAILED, cause))
        if not self.log.store_more(is_final=True):
            self._board.loop.later(0, lambda: self.end(cause))  # A long log takes several turns.
            return
        if self.callback:
            self.active_run.callbacks.note_lost(self.callback)
        else:
            self._board.store.tasks.update(self._row, **_NO_WORKER)
        self._close()

    def _close(self) -> None:
        board = self._board
        active_run = self.active_run
        self._enter(_Phase.OVER)
        self._set_deadline(None)
        board.slots.give_back(self.claims)
        board.attempt_count -= 1
        if self.is_waiting:
            board.waiting_sensors -= 1
        board.touched[active_run] = None
        if active_run.held:  # A setup or teardown may have been waiting for this process to go.
            board.progressed[self.run.dag_id].add(self.key[0])
        del active_run.attempts[self.key]
        if self.worker and not self.worker.is_clean:
            board.loop.after_commit(self.worker.spool.remove)
        active_run.go_on(self.key)


def _has_other_work(board: _Board, active_run: ActiveRun) -> bool:
    """Whether anything but the one try of this run could run before long."""
    if board.serves or len(board.foreground) > 1 or board.loop.next_alarm < math.inf:
        return True
    return any(other.lanes or other.deferrals.waiting or other is not active_run for other in board.runs.values())


def _sensors_block(board: _Board, pool: Limit) -> bool:
    """A sensor keeps the slots of a pool that its author chose. True if only waiting sensors hold up other tasks."""
    lanes = [lane for active_run in board.runs.values() for lane in active_run.lanes]
    if not board.slots.obstacle(claim for lane in lanes for claim in lane if claim.limit == pool):
        return False
    holders = [attempt for attempt in board.attempts() if any(claim.limit == pool for claim in attempt.claims)]
    return all(attempt.is_waiting for attempt in holders)


# ══ Requests from tasks ═══════════════════════════════════════════════════════════════════════════════════════════════
# The engine's side of `EngineClient.request`. Plugins add requests of their own with `tinyflow_requests`.


class TaskService:
    """Answers one caller's requests. Each is a function of this service and the request's JSON arguments."""

    def __init__(
        self, engine: Engine, attempt: Attempt | None = None, overrides: Mapping[str, Callable[..., Json]] = _NOTHING
    ) -> None:
        self.engine = engine
        self.attempt = attempt  # None outside a recorded try, as in the import of a DAG file.
        self._overrides = overrides
        self._revealed: list[str] = []

    def answer(self, name: str, arguments: Json) -> Answer:
        """Errors go back to the caller, except one that has spoilt the scheduler's transaction."""
        self._revealed = []
        database = self.engine.store.database
        was_in_transaction = database.connection.in_transaction
        try:
            with database.contained():
                value = self._handler(name)(self, **arguments)
        except Exception as error:
            has_spoilt = isinstance(error, StorageError | sqlite3.OperationalError)
            if has_spoilt and was_in_transaction:
                raise
            return Answer(error=type(error).__name__, message=str(error))
        return Answer(value=value, secrets=self._revealed) if self._revealed else Answer(value=value)

    def _handler(self, name: str) -> Callable[..., Json]:
        handler = self._overrides.get(name) or _REQUESTS.get(name) or self.engine._plugin_requests.get(name)
        if not handler:
            raise AirflowException(f"No plugin answers the request {name!r}. Install it where the scheduler runs.")
        return handler

    def acting(self) -> AbstractContextManager[None]:
        """Put the changes that are made in a `with` block down to the caller."""
        if not self.attempt:
            return acting_as("Python")
        return acting_as("task", f"{self.attempt.run.dag_id}.{task_label(*self.attempt.key)}")

    def own_attempt(self) -> Attempt:
        if not self.attempt:
            raise AirflowException("This works only inside a task of a recorded run.")
        return self.attempt

    def describe_run(self, run: Run) -> dict[str, Json]:
        """A run's facts for the caller, which is also told to mask the secrets in its conf."""
        facts, secrets = _run_facts(self.engine.store, run.record)
        self._revealed += secrets
        return facts._asdict()


def _xcom_set(service: TaskService, values: EncodedXComs) -> None:
    if not _fits(values, _XCOMS_SHAPE):
        raise AirflowException("These are not XComs.")
    with service.engine.store.write():
        service.own_attempt().store_xcoms(values)


def _xcom_get(service: TaskService, dag_id: str, run_id: str, prior: int = 0, **where: Any) -> list[XComRow]:
    """The XComs of a run; or of the last `prior` runs up to it that have any."""
    store = service.engine.store
    own = service.attempt.active_run if service.attempt else None
    is_own = own and (own.run.dag_id, own.run.run_id) == (dag_id, run_id)
    run = own.run if own and is_own else store.runs.first(dag_id=dag_id, run_id=run_id)
    if prior:
        run = run or (own.run if own else None)
        until = (run.logical_date or run.run_after).timestamp() if run else math.inf
        return [
            row for key in store.runs.with_xcoms(dag_id, until, prior, where) for row in store.xcoms.read(key, **where)
        ]
    rows = store.xcoms.read(run.id, **where) if run else []
    if own and is_own:
        return [row for row in rows if row.task_id in own.tasks]  # Not those of tasks that an edit has removed.
    return rows


def _xcom_element(service: TaskService, task_id: str, key: str, index: int | None) -> list[Json]:
    """The length of a result that is expanded over, and one encoded element of it."""
    elements = service.own_attempt().active_run.results.elements(task_id, key)
    return [len(elements), None if index is None else elements[index]]


def _trigger(service: TaskService, dag_id: str, reset: bool = False, **options: Any) -> dict[str, Json]:
    """Start a run, with the options of `Engine.trigger`. With `reset`, one that exists is cleared instead."""
    engine = service.engine
    attempt = service.attempt
    cause = {"run": attempt.run.id, "task": task_label(*attempt.key), "try": attempt.try_number} if attempt else None
    if options.get("logical_date"):
        options["logical_date"] = from_timestamp(options["logical_date"])
    with engine.transaction(), service.acting():
        try:
            run = engine.trigger(dag_id, cause=cause, **options)
        except DagRunAlreadyExists:
            twins = engine.runs(dag_id, run_id=options.get("run_id") or "")
            run = (twins or engine.runs(dag_id, logical_dates=[options["logical_date"]]))[0]
            # A try asks again if its scheduler died before it could answer.
            is_asking_again = attempt and not attempt.has_socket and run.record.cause == cause
            if reset:
                engine.clear(run)
            elif not is_asking_again:
                raise
    if attempt:
        attempt.follow(run.record)
    return service.describe_run(run)


def _secret_set(service: TaskService, kind: str, key: str, value: str | None) -> bool:
    with service.acting():
        return service.engine.set_secret(kind, key, value)


def _cursor(service: TaskService, dag_id: str) -> list[float] | None:
    """The data interval of a DAG's last slot."""
    for start, end in service.engine.store.dags.rows(("last_start", "last_end"), dag_id=dag_id):
        if start is not None:
            return [start, end]
    return None


_REQUESTS: dict[str, Callable[..., Json]] = {
    "xcom_set": _xcom_set,
    "xcom_get": _xcom_get,
    "xcom_element": _xcom_element,
    "secret_get": lambda service, kind, key: service.engine.get_secret(kind, key),
    "secret_set": _secret_set,
    "trigger": _trigger,
    "cursor": _cursor,
    "imported": lambda service: service.own_attempt().note_imported(),
    "time_limit": lambda service, seconds: service.attempt and service.attempt.set_time_limit(seconds),
    # A sensor is about to sleep between pokes. False if it must reschedule itself instead, to make way.
    "wait": lambda service: service.own_attempt().step_aside(),
}


def _answer_from_home(settings: Settings, name: str, arguments: Json) -> Answer:
    with Engine(settings) as engine:
        return TaskService(engine).answer(name, arguments)


# ══ The scheduler ═════════════════════════════════════════════════════════════════════════════════════════════════════
# One loop. Each turn is one transaction: take in what happened, decide, record, and only then start anything.


_LONG_AGO = -1e12  # In seconds since the epoch: before any date.


class _Planner:
    """Makes the runs that are due, and starts those that may start. Each step is safe to repeat after a crash."""

    def __init__(self, board: _Board, discovery: Discovery, imports: _Imports) -> None:
        self.next_look = math.inf
        self._board = board
        self._store = board.store
        self._discovery = discovery
        self._imports = imports
        self._last_turn = math.inf
        self._has_stepped_back = False
        self._planned_to: str | None = None  # An entry of the change log.
        self._last_plan = 0.0
        self._to_revisit: set[str] = set()  # The DAGs that may be able to go on without any change to their rows.

    def look_at_all(self) -> None:
        """Otherwise, a plan passes over the DAGs to which nothing has happened since the last."""
        self._planned_to = None
        self._board.needs_planning = True

    def read_clock(self, now: float) -> None:
        """Notice that a slot has come due, or that the clock has gone back, as it may have before we began."""
        if now < self._last_turn - 1:
            self._has_stepped_back = True
        self._last_turn = now
        if self._has_stepped_back or now >= self.next_look:
            self._board.needs_planning = True

    def plan(self) -> None:
        board = self._board
        board.needs_planning = False
        now = from_timestamp(board.clock())
        self.next_look = math.inf
        if self._has_stepped_back:
            self._has_stepped_back = False
            _ClockRewind(board, self._discovery, now).apply()
            self._planned_to = None
        touched, self._planned_to = self._store.change_log.since(self._planned_to)
        is_whole = touched.dag_ids is None or bool(board.foreground)  # A run that is awaited follows rules of its own.
        dag_ids = self._to_revisit.union(touched.dag_ids or ())
        self._to_revisit = set()
        if board.serves:
            dag_ids.update(self._store.dags.due_between(_LONG_AGO if is_whole else self._last_plan, now.timestamp()))
            dag_ids.update(self._store.dags.with_news())
            self._create_runs(sorted(dag_ids), now)
        self._last_plan = now.timestamp()
        for dag_id in self._store.runs.dags_with_queued() if is_whole else sorted(dag_ids):
            queue = _RunQueue(board, dag_id, now, self._is_runnable)
            self.next_look = min(self.next_look, queue.start_runs())
            if not queue.is_settled:
                self._to_revisit.add(dag_id)
        self.next_look = min(self.next_look, self._fire_timers(now))

    def _fire_timers(self, now: datetime) -> float:
        """Turn each timer that is due into a callback that is owed. Gives the time of the next."""
        board = self._board
        first = self._store.timers.first_due()
        if first > now.timestamp():
            return first
        for timer in self._store.timers.due_by(now):
            (run,) = self._store.runs.find(id=timer.run)
            has_code = run.origin == DAG_FOLDER or run.dag_id in board.dag_objects
            is_ours = run.id in board.foreground or (run.origin in board.serves and has_code)
            if is_ours and run.owner in (None, board.name):
                self._store.timers.delete(run=run.id, name=timer.name)
                board.mutations.owe_callback(run, "timer", timer.name)
                board.deliver_callbacks(run)
            elif not (run.origin.is_served or run.owner):  # Its code has gone with its program.
                self._store.timers.delete(run=run.id, name=timer.name)
        return self._store.timers.next_after(now)

    def _create_runs(self, dag_ids: Iterable[str], now: datetime) -> None:
        for dag_id in dag_ids:
            dag = self._store.dags.first(dag_id=dag_id)
            if dag and dag.active and not dag.paused and dag.origin in self._board.serves:
                self._create_runs_of(dag, now)
        self.next_look = self._store.dags.next_due(now.timestamp())

    def _create_runs_of(self, dag: DagRecord, now: datetime) -> None:
        is_due = dag.next_run_after and dag.next_run_after <= now
        has_news = dag.asset_cursor is not None and self._store.asset_readers.has_news(dag.dag_id)
        if not (is_due or has_news):
            return
        if not self._is_runnable(dag):
            self._to_revisit.add(dag.dag_id)
            return
        last_event = self._store.asset_events.last_id()
        if dag.details.get("slots_wait_for_assets"):
            self._store.asset_readers.set_news(dag.dag_id, False)  # A slot that comes due has it looked at again.
            events = self._events_that_meet(dag) if is_due else None
            if events and self._create_scheduled(dag, now, most=1, cause={"events": events}):
                self._store.dags.update({"dag_id": dag.dag_id}, asset_cursor=last_event)
            return
        if is_due:
            self._create_scheduled(dag, now)
        if dag.asset_cursor is not None:
            self._create_for_assets(dag, last_event, now)

    def _is_runnable(self, dag: DagRecord) -> bool:
        """Whether we can run this DAG's present code. If its file has changed, that is imported first."""
        if not dag.file:
            return dag.dag_id in self._board.dag_objects
        if self._discovery.is_current(dag.file, in_this_environment=DAG_FOLDER in self._board.serves):
            return True
        is_ours = _path_here(dag.file, self._board.settings) == dag.file  # Another home may have stored it.
        if is_ours and os.path.exists(dag.file):
            self._imports.request([dag.file])
        else:
            self._imports.request([], gone=[dag.file])
        return False

    def _room_for_slots(self, dag: DagRecord, now: datetime) -> int:
        queued = self._store.runs.rows(("run_type", "run_after"), state=RunState.QUEUED, dag_id=dag.dag_id)
        due = sum(run_type == "scheduled" and run_after <= now.timestamp() for run_type, run_after in queued)
        return int(dag.details["max_active_runs"] - self._store.runs.count(dag, RunState.RUNNING) - due)

    def _create_scheduled(self, dag: DagRecord, now: datetime, most: int = sys.maxsize, cause: Json = None) -> int:
        """Gives the number of runs."""
        room = min(self._room_for_slots(dag, now), most)
        if room <= 0:
            return 0
        count = 0
        schedule = Schedule(dag)
        slot = schedule.next(now)
        has_begun = schedule.last or dag.details["missed_runs"] or dag.next_run_after > dag.first_seen
        if slot != schedule.stored and has_begun and dag.details["schedule"] != "@continuous":
            self._store.missed.insert(
                dag_id=dag.dag_id, first=dag.next_run_after, until=slot.run_after if slot else now
            )
        last = schedule.last
        while slot and slot.run_after <= now and count < room:
            last = slot.data_interval
            following = schedule.after(last, now)
            try:
                self._board.mutations.create(dag, "scheduled", slot, cause=cause)
                count += 1
            except DagRunAlreadyExists:
                self._note_if_uncovered(dag, slot, following)
            slot = following
        self._store.dags.update({"dag_id": dag.dag_id}, **_last_columns(last), **_next_columns(slot))
        if not schedule.timetable:  # Only an import can ask a custom one for the next slot.
            self._discovery.expire(dag.file)
            self._is_runnable(dag)
        return count

    def _note_if_uncovered(self, dag: DagRecord, slot: DagRunInfo, following: DagRunInfo | None) -> None:
        """Another run has this slot's date. If it covered other data, or came too early, the slot is missed."""
        twin = self._store.runs.first(dag_id=dag.dag_id, logical_date=slot.logical_date)
        if not twin or twin.run_type == "scheduled":
            return
        date = slot.logical_date
        covered = DataInterval(twin.data_interval_start or date, twin.data_interval_end or date)
        if covered != slot.data_interval or twin.queued_at < slot.data_interval.end:
            until = following.run_after if following else slot.run_after + timedelta(seconds=1)
            self._store.missed.insert(dag_id=dag.dag_id, first=slot.run_after, until=until)
            log.warning("%s passes over its slot for %s: %s has that date.", dag.dag_id, slot.logical_date, twin.run_id)

    def _events_that_meet(self, dag: DagRecord) -> list[int]:
        """The events that a DAG has not used, if they are enough for its condition."""

        def new_events(asset: StoredAsset, limit: int | None = None) -> list[int]:
            return self._store.asset_events.ids_after(dag.asset_cursor or 0, asset, limit)

        condition = dag.details["assets"]
        if not _is_met(condition, lambda asset: bool(new_events(asset, limit=1))):
            return []
        return sorted({event for asset in asset_leaves(condition) for event in new_events(asset)})

    def _create_for_assets(self, dag: DagRecord, last_event: int, now: datetime) -> None:
        runs = self._store.runs
        unfinished = runs.count(dag, RunState.RUNNING) + runs.count(dag, RunState.QUEUED)
        if unfinished >= dag.details["max_active_runs"]:
            return
        self._store.asset_readers.set_news(dag.dag_id, False)
        events = self._events_that_meet(dag)
        if not events:
            return
        dialect = dag.details["dialect"]
        run_type = "dataset_triggered" if dialect == "airflow2" else "asset_triggered"
        slot = None if dialect == "airflow3" else DagRunInfo.exact(now)
        with suppress(DagRunAlreadyExists):
            self._board.mutations.create(dag, run_type, slot, cause={"events": events}, run_after=now)
            self._store.dags.update({"dag_id": dag.dag_id}, asset_cursor=last_event)


class _ClockRewind:
    """Brings back the waits and schedules that a wrong clock took into the future."""

    def __init__(self, board: _Board, discovery: Discovery, now: datetime) -> None:
        self._board = board
        self._store = board.store
        self._discovery = discovery
        self._now = now

    def apply(self) -> None:
        for active_run in list(self._board.runs.values()):
            if active_run.is_running:
                active_run.write_ready()
                if self._board.mutations.rewind(active_run.run):
                    self._board.take(active_run.run)
        for run in self._store.runs.queued_after(self._now + _CLOCK_GRACE):
            wait = max(run.run_after - run.queued_at, timedelta())
            self._store.runs.change(run, queued_at=self._now, run_after=min(run.run_after, self._now + wait))
        if self._board.serves:
            for dag in self._store.dags.touched_after(self._now, _CLOCK_GRACE):
                self._rewind_schedule(dag)

    def _rewind_schedule(self, dag: DagRecord) -> None:
        """A slot that ran in the future keeps its one run."""
        schedule = Schedule(dag)
        where = {"dag_id": dag.dag_id}
        if not schedule.timetable and not schedule.limits.catchup:  # Its next import finds the present slot.
            self._store.dags.update(where, last_start=None, last_end=None, **_next_columns(None))
            self._discovery.expire(dag.file)
            return
        rewound = schedule.rewound(self._now)
        if not rewound:
            return
        last, slot = rewound
        cursor = _last_columns(last if dag.last_end else None)
        self._store.dags.update(where, first_seen=min(dag.first_seen, self._now), **cursor, **_next_columns(slot))
        for missed in self._store.missed.find(dag_id=dag.dag_id):
            if missed.first >= slot.run_after:
                self._store.missed.delete(id=missed.id)
            elif missed.until > slot.run_after:
                self._store.missed.update({"id": missed.id}, until=slot.run_after)


class _RunQueue:
    """The queued runs of one DAG, and the places that its `max_active_runs` has for them."""

    def __init__(self, board: _Board, dag_id: str, now: datetime, is_runnable: Callable[[DagRecord], bool]) -> None:
        self._board = board
        self._store = board.store
        self._dag_id = dag_id
        self._now = now
        self._is_runnable = is_runnable
        self._dag = dag = self._store.dags.first(dag_id=dag_id)
        self._origin = dag.origin if dag else None  # Only the runs of this origin count towards the limit.
        self._is_served = bool(dag and dag.origin in board.serves and dag.active and not dag.paused)
        self._room = dag.details["max_active_runs"] - self._store.runs.count(dag, RunState.RUNNING) if dag else 0
        self._may_make_way = True
        self.is_settled = True  # After `start_runs`: no more can start until a row of the DAG or of its runs changes.

    def start_runs(self) -> float:
        """Gives the time at which the next one that is not due yet will be."""
        next_due = math.inf
        if not (self._is_served or self._board.foreground):
            return next_due
        for queued in self._in_order():
            is_awaited = queued.id in self._board.foreground
            dag = self._dag if queued.origin == self._origin else None
            if not (is_awaited or (dag and self._is_served)) or queued.owner not in (None, self._board.name):
                continue
            if queued.run_after > self._now.timestamp() and not is_awaited:
                next_due = min(next_due, queued.run_after)
                self.is_settled = False
            elif not dag:
                self._start(queued, None)
            elif self._find_room(dag, queued):
                if not self._start(queued, None if is_awaited else dag):
                    break
                self._room -= 1
            elif not self._board.foreground:  # Those behind it have no room either.
                break
        return next_due

    def _in_order(self) -> Iterable[QueuedRun]:
        """As they were queued, or by date if they depend on each other."""
        runs = self._store.runs.queued(self._dag_id)
        if self._dag and self._store.graph(self._dag.graph).depends_on_past:
            return sorted(runs, key=lambda run: run.place)
        return runs

    def _find_room(self, dag: DagRecord, queued: QueuedRun) -> bool:
        while self._room <= 0 and self._may_make_way:
            if self._make_way(dag, queued):
                self._room += 1
            else:
                self._may_make_way = False  # If none does for this run, none will for those behind it.
        return bool(self._room > 0)

    def _start(self, queued: QueuedRun, present: DagRecord | None) -> bool:
        """Start a run, on the `present` code if that is given. False if its file must be imported first."""
        (run,) = self._store.runs.find(id=queued.id)
        goes_on = run.reason or run.made_way  # One that was stopped, or made way, goes on as it was.
        if present and not goes_on:
            if not self._is_runnable(present):
                self.is_settled = False
                return False
            if not (run.revision and self._adds_work(present, run)):
                self._board.mutations.use_code(run, present)
        self._store.runs.move(run, RunState.RUNNING, start_date=run.start_date if goes_on else self._now, made_way=None)
        self._board.take(run)
        return True

    def _adds_work(self, dag: DagRecord, run: RunRecord) -> bool:
        """Whether a run that was cleared would, on an edit made since, do more than the clear's preview listed."""
        if dag.graph == run.graph:
            return False
        now = self._store.graph(dag.graph)
        then = self._store.graph(run.graph)
        return bool(now.new_since(then)) or now.scopes != then.scopes

    def _make_way(self, dag: DagRecord, queued: QueuedRun) -> bool:
        """Put a later run back in the queue, if it holds a place under `max_active_runs` only to wait for the past."""
        where = {"state": RunState.RUNNING, "dag_id": dag.dag_id, **dag.origin.columns()}
        rows = self._store.runs.rows(("logical_date", "id", "graph"), **where)
        later = [(date, key, graph) for date, key, graph in rows if date is not None and date > queued.place]
        for _, key, graph in sorted(later, reverse=True):
            if self._store.graph(graph).depends_on_past:
                self.is_settled = False  # That run may stall later, which changes only the rows of its tasks.
                if self._requeue_if_stalled(key):
                    return True
        return False

    def _requeue_if_stalled(self, key: int) -> bool:
        (run,) = self._store.runs.find(id=key)
        active_run = self._board.runs.get(key)
        if not (active_run or RunView(self._store, run)).is_stalled():
            return False
        with self._store.edit():
            self._store.runs.move(run, RunState.QUEUED, made_way=True)
            self._board.mutations.revise(run)
        if active_run:
            active_run.reload(run)
            self._board.watchers.note_run(run)
        return True


def _spool_of(file_name: str) -> str:
    """A spool's name is its scheduler's and a number. The names of its other files add to that."""
    return ".".join(file_name.split(".")[:2])


class _Recovery:
    """Picks up what dead schedulers left: their runs, their tries' requests and their files."""

    def __init__(self, board: _Board, adopts_copied: bool) -> None:
        self._board = board
        self._store = board.store
        self._folder = board.settings.run_folder
        self._adopts_copied = adopts_copied
        self._is_alive = functools.cache(self._store.presence.is_alive)

    def look(self) -> None:
        names = os.listdir(self._folder)
        for owned in self._store.runs.owned(but_by=self._board.name):
            if not self._is_alive(owned.owner):
                self._adopt(owned)
        self._sweep([name for name in names if self._is_of_dead_scheduler(name)])
        requests = [name for name in names if name.endswith(".ask")]
        if requests and not self._board.is_passive:
            self._answer(requests)

    def _is_of_dead_scheduler(self, file_name: str) -> bool:
        owner = Presence.owner_of(file_name)
        return owner not in (None, self._board.name) and not self._is_alive(owner)

    def _adopt(self, owned: OwnedRun) -> None:
        board = self._board
        if self._store.presence.is_copied(owned.owner) and not self._adopts_copied:
            return
        has_code = owned.origin == DAG_FOLDER or owned.dag_id in board.dag_objects
        if (owned.origin in board.serves and has_code) or owned.id in board.foreground or board.is_passive:
            (run,) = self._store.runs.find(id=owned.id)
            board.mutations.rewind(run)
            board.take(run)
        elif board.serves and not owned.origin.is_served:
            board.loop.after_commit(board.engine.recover_orphans, True)

    def _sweep(self, names: list[str]) -> None:
        """Remove those files of dead schedulers that no try needs."""
        if not names:
            self._board.strays = {}
            return
        needed = {live.spool for live in self._store.tasks.live()}
        needed |= self._find_strays({name for name in names if name.partition(".")[2].isdecimal()} - needed)
        needed |= {self._journal_of(spool) for spool in needed}
        for name in names:
            spool = _spool_of(name)
            if spool not in needed and (name.endswith(".wake") or not Lock.is_held(self._folder / spool)):
                (self._folder / name).unlink(missing_ok=True)

    @staticmethod
    def _journal_of(spool: str) -> str:
        return f"{Presence.owner_of(spool)}{_Journal.SUFFIX}"

    def _find_strays(self, unknown_spools: set[str]) -> set[str]:
        """Note the tries that the database has forgotten, as after a restore, and give the names of their spools."""
        strays = {}
        for journal in set(map(self._journal_of, unknown_spools)):
            for entry in _Journal.read(self._folder / journal):
                if entry.spool in unknown_spools and self._is_stray(entry):
                    strays[entry.dag_id, entry.run_id, entry.task_id, entry.map_index] = entry
        for key, entry in strays.items():
            if key not in self._board.strays and not self._board.is_passive:
                task = f"{entry.dag_id}.{task_label(entry.task_id, entry.map_index)} of {entry.run_id}"
                log.warning(
                    "Process %d has a try of %s that is not on record. It is adopted in its turn.", entry.pid, task
                )
        self._board.strays = strays
        return {entry.spool for entry in strays.values()}

    def _is_stray(self, entry: _JournalEntry) -> bool:
        path = self._folder / entry.spool
        if not Lock.is_held(path):
            result = file_signature(f"{path}.outcome")
            one_day = 86400
            if not result or time.time() - result[0] / 1e9 > one_day:
                return False
        run = self._store.runs.first(dag_id=entry.dag_id, run_id=entry.run_id)
        task = self._store.tasks.first(run=run.id, task_id=entry.task_id, map_index=entry.map_index) if run else None
        if not task:
            return True
        if task.try_number != entry.try_number:
            return bool(task.try_number < entry.try_number)
        return bool(task.resume and task.resume["count"] <= entry.pauses)

    def _answer(self, names: list[str]) -> None:
        """Answer the requests that tries without a socket to us have left beside their spools."""
        attempts = {attempt.worker.spool.name: attempt for attempt in self._board.attempts() if attempt.worker}
        for name in names:
            attempt = attempts.get(_spool_of(name))
            if attempt:
                path = self._folder / name
                self._board.loop.after_commit(self._reply, path, attempt.answer(*json.loads(path.read_bytes())))

    def _reply(self, request: Path, answer: Answer) -> None:
        with self._store.errors():
            Spool.answer(request, answer)


def _dispatch(board: _Board) -> None:
    """Give the free slots to the tasks that are ready."""
    now = board.clock()
    while board.slots.has_room():
        turn = board.line.take_first(now)
        if not turn:
            return
        active_run = turn.active_run
        waiting = active_run.lanes[turn.lane]
        instance = heapq.heappop(waiting).instance
        if not waiting:
            del active_run.lanes[turn.lane]
        if instance.state == TaskState.SCHEDULED and instance.key not in active_run.attempts:
            active_run.served_at = now
            Attempt(active_run, instance.key).submit()
        board.line.join(active_run.run_key)


def _catch_up(board: _Board, dag_ids: Collection[str] | None) -> None:
    """Take in what others have written, to these DAGs and their runs or else to any."""
    store = board.store
    board.slots.refresh(board.name)
    board.needs_planning = True
    is_paused = functools.cache(lambda dag_id: any(store.dags.column("paused", dag_id=dag_id)))
    runs = board.runs.values() if dag_ids is None else board.runs_of(sorted({*dag_ids, *board.dags_with_past}))
    for active_run in list(runs):
        key = active_run.run_key
        found = store.runs.rows(("owner", "revision"), id=key)
        owner, revision = found[0] if found else (None, None)
        if owner != board.name:  # It was deleted.
            active_run.run.state = RunState.FAILED
            active_run.withdraw_attempts()
            board.let_go(active_run)
        elif revision != active_run.run.revision:
            active_run.reload(store.runs.first(id=key))
            board.watchers.note_run(active_run.run)
        can_pause = key not in board.foreground and not active_run.run.reason  # A stopped run's teardowns run anyway.
        active_run.is_paused = can_pause and is_paused(active_run.run.dag_id)
        board.line.join(key)
        if active_run.graph.depends_on_past:
            active_run.recheck_ready()
        active_run.recheck_held()


def _check_on_processes(board: _Board) -> None:
    with suppress(ChildProcessError):  # As a container's first process, we inherit every orphan.
        while os.getpid() == 1 and os.waitpid(-1, os.WNOHANG)[0]:
            pass
    for attempt in board.attempts():
        if attempt.worker and not attempt.is_over:
            attempt.log.store_more(is_final=False)
            attempt.worker.check()


def _time_limit_in(dag: DAG) -> str | None:
    for task in dag.tasks:
        if task.execution_timeout:
            return f"Task {task.task_id!r} has an execution_timeout"
    return f"DAG {dag.dag_id!r} has a dagrun_timeout" if dag.dagrun_timeout else None


class Scheduler:
    """The loop. It serves the DAGs of some origins, sees some runs through for a caller who waits, or both."""

    WHOLE_LOOK_SECONDS = 30.0  # After a write by another.

    def __init__(self, engine: Engine, executor: str | None = None, passive: bool = False) -> None:
        if not passive:
            _refuse_in_import("...")
            if engine.settings.database_url:
                engine.encrypt("")  # A machine without the shared key says so now, and not by failing tries.
        self.engine = engine
        self.settings = engine.settings
        default = executor_name(executor or self.settings.get("core", "executor"), self.settings)
        self.board = board = _Board(engine, default, passive)
        self.name = board.name
        self.serves = board.serves
        self.dag_objects = board.dag_objects
        self.stopping: str | None = None
        self.adopts_copied = not passive  # Merely reading a copy or a backup changes nothing in it.
        self.imports = _Imports(engine.discovery, board.processes, board.clock, self._on_import)
        self._planner = _Planner(board, engine.discovery, self.imports)
        self._store = engine.store
        self._has_imported = False
        self._have_dags_changed = False
        self._was_woken = False
        self._is_closed = False
        self._next_housekeeping = 0.0
        self._busy_since: float | None = None
        self._caught_up_to: str | None = None  # An entry of the change log.
        self._whole_look: Timer | None = None
        self._membership = board.membership
        board.loop.selector.register(self._membership.pipe, selectors.EVENT_READ, self._on_wake_up)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.push(self)
            self.board.executors.get(self.board.executors.default)  # One that cannot work says so before any run.
            stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def successor(self) -> Scheduler:
        """A new scheduler for the same DAG objects, and the same runs that a caller waits for."""
        other = Scheduler(self.engine, self.board.executors.default)
        other.dag_objects.update(self.dag_objects)
        other.board.pickled.update(self.board.pickled)
        other.board.foreground.update(self.board.foreground)
        return other

    def close(self) -> None:
        """Let go. Tries that are running go on, and the next scheduler adopts them."""
        if self._is_closed:
            return
        self._is_closed = True
        for executor in self.board.executors.made.values():
            executor.close()
        self.board.processes.close()
        self.board.loop.selector.close()
        self._membership.leave()
        self.board.watchers.tell(lambda watcher: watcher.close())

    def admit(self, dag: DAG, background: bool = False) -> None:
        """Take on a DAG object, refusing up front what the executor could not do with it."""
        dag.use_settings(self.settings)
        if self.board.executors.default != "sequential":
            self.board.pickled[dag.dag_id] = _bundled("pickling").pack(dag)
        elif (background or not on_main_thread()) and _time_limit_in(dag):
            raise TinyflowError(
                f"{_time_limit_in(dag)}, which cannot interrupt a task in a background thread. "
                'Use executor="local", or run the DAG from the main thread.'
            )
        self.dag_objects[dag.dag_id] = dag

    def serve(self, origin: Origin = DAG_FOLDER) -> None:
        """Schedule the DAGs of this origin as well."""
        self.serves.append(origin)
        self._have_dags_changed = True
        self._planner.look_at_all()
        self._next_housekeeping = 0.0

    def call_watchers(self, run: Run | None) -> None:
        """Let the plugins watch it: for the `run` that a caller waits for, or else for its own sake."""
        self.board.watchers.all = self.settings.call("tinyflow_watcher", engine=self.engine, run=run, scheduler=self)

    def keep_triggers(self, triggers: Mapping[str, str], on_event: OnTriggerEvent) -> None:
        """Run these encoded triggers, by name, and no others that belong to no task. Call it from a watcher's `tick`.

        That also replaces their process if it has died. `on_event` is called in the scheduler's transaction, and the
        trigger goes on only once that is committed.
        """
        self.board.triggers.keep_standing(triggers, on_event)
        self.board.loop.run_afterwards()

    def wake_up(self) -> None:
        """Wake the loop. Safe from a signal handler or another thread."""
        self._membership.wake()

    def _on_wake_up(self, events: int) -> None:
        os.read(self._membership.pipe, 65536)
        self._was_woken = True

    def _on_import(self) -> None:
        self._has_imported = True
        self._have_dags_changed = True
        self.board.needs_planning = True

    @property
    def is_behind(self) -> bool:
        """Whether others have written since our last turn."""
        return self.board.epoch != self._store.epoch()

    @property
    def expects_work(self) -> bool:
        """Whether a watcher is about to give it work."""
        return any(watcher.is_busy() for watcher in self.board.watchers.all)

    @property
    def is_idle(self) -> bool:
        """Whether nothing is running or due, and no run waits for a mere time, trigger or signal."""
        board = self.board
        if board.attempt_count or self.imports.pending or board.needs_planning or board.loop.inbox or board.touched:
            return False
        if self._planner.next_look <= board.clock() and not self.stopping:
            return False
        for active_run in board.runs.values():
            if active_run.is_running and not active_run.is_paused:
                for instance in active_run.instances():
                    if instance.state == TaskState.DEFERRED or (instance.due and instance.state not in FINISHED):
                        return False
        return True

    def import_files(self, stale: Iterable[str], gone: Iterable[str] = ()) -> None:
        """Import these DAG files, forget those that are gone, and take turns until that is done."""
        self.board.loop.post(self.imports.request, stale, gone)
        while self.board.loop.inbox or self.imports.pending:
            self.step()

    def step(self, patience: float = 1.0) -> None:
        """Wait up to `patience` seconds for something to happen, and take one turn."""
        board = self.board
        board.loop.wait(self._time_to_wait(patience))
        is_housekeeping = time.monotonic() >= self._next_housekeeping
        if is_housekeeping:
            self._next_housekeeping = time.monotonic() + 1
            if DAG_FOLDER in self.serves:
                self.imports.look()
        try:
            with self._store.write(patience=1):
                self._membership.check()
                self._take_in(is_housekeeping)
                self._decide()
        except DatabaseBusy as error:
            return self._report_busy(error)
        self._busy_since = None
        self._membership.confirm()
        board.watchers.flush()
        board.loop.run_afterwards()
        if self._has_imported and (is_housekeeping or not self.imports.pending):
            self._has_imported = False
            if not self.serves:
                self._store.presence.wake_all()
        if self._have_dags_changed and (is_housekeeping or not self.imports.pending):
            self._have_dags_changed = False
            board.watchers.tell(lambda watcher: watcher.dags_changed())
        if is_housekeeping:
            board.watchers.tell(lambda watcher: watcher.tick())
            if self.serves:
                board.processes.expect_work_in(self._time_until_due())

    def _time_until_due(self) -> float:
        return min(self.board.loop.next_alarm, self._planner.next_look) - self.board.clock()

    def _time_to_wait(self, patience: float) -> float:
        board = self.board
        if board.touched or board.needs_planning or board.epoch is None:
            return 0
        return min(patience, self._time_until_due(), self._next_housekeeping - time.monotonic())

    def _report_busy(self, error: DatabaseBusy) -> None:
        """Our own processes take turns, and a long one is no fault. Only a lock that is not given back is told of."""
        now = time.monotonic()
        self._busy_since = self._busy_since or now
        if not error.by_us or now - self._busy_since > 60:
            log.warning("%s", error)
            self._busy_since = now

    def _take_in(self, is_housekeeping: bool) -> None:
        board = self.board
        epoch = self._store.epoch()
        if board.epoch != epoch:
            board.epoch = epoch
            touched, self._caught_up_to = self._store.change_log.since(self._caught_up_to)
            self._have_dags_changed |= touched.has_dag_rows
            _catch_up(board, touched.dag_ids)
            if touched.dag_ids is not None and not self._whole_look:
                self._whole_look = board.loop.later(self.WHOLE_LOOK_SECONDS, self._look_at_all)
        if is_housekeeping or self._was_woken:
            self._was_woken = False
            _Recovery(board, self.adopts_copied).look()
        if is_housekeeping:
            _check_on_processes(board)
        board.loop.run_inbox()

    def _look_at_all(self) -> None:
        """Find what the change log cannot tell of, such as a row that another program has written."""
        self._whole_look = None
        self._caught_up_to = None
        self.board.epoch = None
        self._planner.look_at_all()

    def _decide(self) -> None:
        board = self.board
        now = board.clock()
        board.loop.run_alarms(now)
        board.settle()
        self._planner.read_clock(now)
        if self.stopping or board.is_passive:
            board.needs_planning = False
        else:
            if board.needs_planning:
                self._planner.plan()
                board.settle()
            _dispatch(board)
        while board.to_write:
            active_run, _ = board.to_write.popitem()
            active_run.write_ready()

    def stop(self, how: str) -> None:
        """Start nothing more, and "leave" the running tries for the next scheduler, "drain" them or "kill" them."""
        self.stopping = how
        self.board.loop.post(self._stop_work)
        self.wake_up()

    def _stop_work(self) -> None:
        for active_run in list(self.board.runs.values()):
            if self.stopping == "kill" and active_run.run_key in self.board.foreground and active_run.is_running:
                active_run.halt("interrupted")
            for attempt in list(active_run.attempts.values()):
                if not attempt.callback:
                    self._stop_try(attempt)

    def _stop_try(self, attempt: Attempt) -> None:
        if not attempt.worker:
            instance = attempt.instance
            attempt.end("")
            if instance and instance.state == TaskState.QUEUED:
                attempt.active_run.move(instance, TaskState.SCHEDULED)
        elif self.stopping == "kill" and not attempt.is_finished:
            self.board.loop.after_commit(attempt.worker.stop)

    @property
    def has_stopped(self) -> bool:
        if self.stopping == "leave":
            return True
        return bool(self.stopping and not self.board.attempt_count and not self.board.loop.inbox)

    @contextmanager
    def stopped_by(self, signals: Mapping[signal.Signals, str]) -> Iterator[None]:
        """Stop in an orderly way on these signals. A second one leaves at once."""

        def handle(number: int, frame: object) -> None:
            self.stop("leave" if self.stopping else signals[signal.Signals(number)])
            executor = self.board.executors.made.get("sequential")
            if isinstance(executor, SequentialExecutor) and executor.is_in_user_code:
                raise KeyboardInterrupt

        before = {number: signal.signal(number, handle) for number in signals if on_main_thread()}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


# ══ The engine ════════════════════════════════════════════════════════════════════════════════════════════════════════
# The API that scripts, the command line and the web UI call.


class Actor(NamedTuple):
    """Who asks for a change."""

    via: str  # Such as "command line" or "web UI".
    name: str = ""  # Empty for the user that this process runs as.


_actor: ContextVar[Actor | None] = ContextVar("actor", default=None)


@contextmanager
def acting_as(via: str, name: str = "") -> Iterator[None]:
    """Put the changes that are made in a `with` block down to someone."""
    token = _actor.set(Actor(via, name))
    try:
        yield
    finally:
        _actor.reset(token)


class Edit(NamedTuple):
    """A change that was asked for, as the plugin hook `tinyflow_edited` is told of it."""

    actor: Actor
    # To a run: trigger, clear, mark, mark_run, cancel, delete_run. To a DAG: pause, unpause, delete_dag.
    # To a pool, a Variable or a Connection: set, delete.
    action: str
    dag_id: str | None = None
    run_id: str | None = None
    names: Sequence[str] = ()  # The labels of the tasks that it changed, or the name of what was set or deleted.
    detail: str = ""  # The state of a mark, or the kind of thing that was set or deleted.


class Run:
    """A recorded run. `record` is its row as last read; `state` and the methods read afresh."""

    def __init__(self, engine: Engine, record: RunRecord, dag: DAG | None = None, executor: str | None = None) -> None:
        self.engine = engine
        self.record = record
        self.dag_id: str = record.dag_id
        self.run_id: str = record.run_id
        self._store = engine.store
        self._dag = dag
        self._executor = executor

    def __repr__(self) -> str:
        return f"<Run {self.run_id} of {self.dag_id}: {self.state}>"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return _bundled("display").mimebundle(self)

    def copy(self) -> Run:
        """The same run with a `record` of its own, for another thread."""
        return Run(self.engine, RunRecord(**self.record.__data__), self._dag, self._executor)

    def refresh(self) -> RunRecord:
        record = self._store.runs.first(id=self.record.id, dag_id=self.dag_id, run_id=self.run_id)
        if not record:
            raise AirflowNotFoundException(f"Run {self.run_id} of DAG {self.dag_id} has been deleted.")
        self.record = record
        return record

    @property
    def state(self) -> str:
        return str(self.refresh().state)

    @property
    def conf(self) -> Json:
        """Its conf as it was given. That in `record` has its secrets masked, and so is fit to show."""
        conf, _ = _whole_conf(self._store, self.record)
        return conf

    @property
    def params(self) -> dict[str, Json]:
        """The defaults that its DAG's params had, with its conf over them. Secrets are masked."""
        return {**(self.record.params or {}), **self.record.conf}

    @property
    def logical_date(self) -> datetime | None:
        return cast("datetime | None", self.record.logical_date)

    @property
    def data_interval(self) -> DataInterval | None:
        record = self.record
        return DataInterval(record.data_interval_start, record.data_interval_end) if record.data_interval_end else None

    @property
    def start_date(self) -> datetime | None:
        return cast("datetime | None", self.refresh().start_date)

    @property
    def end_date(self) -> datetime | None:
        return cast("datetime | None", self.refresh().end_date)

    @property
    def duration(self) -> timedelta | None:
        """None until it has ended."""
        record = self.refresh()
        return record.end_date - record.start_date if record.start_date and record.end_date else None

    @_for_callers
    def wait(self, timeout: float | timedelta | None = None, *, check: bool = True) -> Run:
        """Wait for its end. A failure raises `RunFailed` unless `check` is false, and a timeout `TimeoutError`."""
        _bundled("waiting").wait(self, _duration(timeout), check)
        return self

    def __await__(self) -> Generator[Any, None, Run]:
        """As `wait`, while the event loop goes on."""
        yield from _bundled("waiting").wait_async(self).__await__()
        return self

    @property
    def graph(self) -> Graph:
        return self.engine.graph(self.record)

    def facts(self) -> RunFacts:
        """The run as its tasks see it, with the conf as it was given."""
        facts, _ = _run_facts(self._store, self.record)
        return facts

    def tasks(self, task_id: str | None = None) -> list[TaskRecord]:
        """Its task instances, or those of one task, in the graph's order."""
        if not task_id:
            return _in_order(self._store.tasks.find(run=self.record.id), self.graph)
        tasks = self._store.tasks.find(run=self.record.id, task_id=task_id)
        if not tasks:
            hint = did_you_mean(task_id, self.graph.nodes)
            raise AirflowNotFoundException(f"Run {self.run_id} of DAG {self.dag_id} has no task {task_id!r}.{hint}")
        return sorted(tasks, key=lambda task: task.map_index)

    def task(self, task_id: str, map_index: int = -1) -> TaskRecord:
        task = self._store.tasks.first(run=self.record.id, task_id=task_id, map_index=map_index)
        if task:
            return task
        last = self.tasks(task_id)[-1].map_index
        problem = f"is mapped: give a map index from 0 to {last}" if last >= 0 else "is not mapped"
        raise AirflowNotFoundException(f"Task {task_id!r} {problem}.")

    def tries(self, task_id: str, map_index: int = -1) -> list[TryRecord | TaskRecord]:
        """Every try of a task instance, oldest first."""
        task = self.task(task_id, map_index)
        earlier = self._store.tries.find(run=self.record.id, task_id=task_id, map_index=map_index)
        if task.try_number > max((one.try_number for one in earlier), default=0):
            return [*earlier, task]
        return [*earlier]

    def source(self, of: TryRecord | TaskRecord) -> str | None:
        """The DAG's file as a try saw it. A clear since then may have put the run on a newer one."""
        digest = self.record.source
        for earlier, until in reversed(self.record.earlier_sources or ()):
            if of.start_date and of.start_date.timestamp() <= until:
                digest = earlier
        return self.engine.source(RunRecord(source=digest))

    def result(self, task_id: str | BaseOperator | Result, key: str = RETURN_KEY, map_index: int | None = None) -> Any:
        """What a task returned, or pushed under `key`. A mapped task gives a list.

        In place of a task's id, this takes the task, or what calling its function gave.
        """
        if isinstance(task_id, _Item):
            return self.result(task_id.whole, key, map_index)[task_id.index]
        if isinstance(task_id, XComArg):
            return self._result(task_id.operator.task_id, task_id.key if key == RETURN_KEY else key, map_index)
        if isinstance(task_id, BaseOperator):
            return self._result(task_id.task_id, key, map_index)
        if not isinstance(task_id, str):
            raise TypeError(f"result() takes a task's id, a task, or what calling a @task gave; not {task_id!r}.")
        return self._result(task_id, key, map_index)

    def _result(self, task_id: str, key: str, map_index: int | None) -> Any:
        tasks = self.tasks(task_id) if map_index is None else [self.task(task_id, map_index)]
        tasks = [task for task in tasks if task.state != TaskState.REMOVED] or tasks
        one = {} if map_index is None else {"map_index": map_index}
        rows = self._store.xcoms.read(self.record.id, task_id=task_id, key=key, **one)
        texts = {row.map_index: row.text for row in rows}
        for task in tasks:
            if task.map_index not in texts and task.state not in (TaskState.SUCCESS, TaskState.SKIPPED):
                raise AirflowNotFoundException(f"Task {task.label} has no result: it is {task.state or 'not done'}.")
        with self.engine.client().current():
            values = [self.engine.settings.codec.loads(texts.get(task.map_index, "null")) for task in tasks]
        spec = self.graph.nodes.get(task_id)
        if map_index is None and spec and spec.size is not None:
            return [value for task, value in zip(tasks, values, strict=True) if task.map_index >= 0]
        return values[0]

    def xcoms(self, task_id: str, map_index: int = -1) -> dict[str, str]:
        """A task instance's XComs by key, as JSON text with secrets masked: fit to show."""
        rows = self._store.xcoms.read(self.record.id, task_id=task_id, map_index=map_index)
        return {row.key: Codec.masked(row.text) for row in rows}

    def read_log(
        self,
        task_id: str,
        try_number: int | None = None,
        map_index: int = -1,
        position: int = 0,
        limit: int = 1 << 20,
        *,
        fetch: bool = True,
    ) -> LogPage:
        """Part of a try's log, the latest by default, while it runs or after. The task "" is the DAG's callbacks.

        With `fetch` false, a log that remote logging has moved away reads as empty, and no network is waited for.
        """
        task = self.task(task_id, map_index) if task_id else TaskRecord(try_number=0, state=TaskState.SUCCESS)
        if try_number and not 0 < try_number <= task.try_number:
            raise AirflowNotFoundException(f"Task {task.label} has no try {try_number}: it has had {task.try_number}.")
        is_latest = try_number in (None, task.try_number)
        spool = Spool(self.engine.settings, task.spool) if is_latest and task.spool else None
        try_number = try_number or task.try_number
        try_log = TryLog(self._store, spool, self.record.id, (task_id, map_index), try_number)
        text, end = try_log.read(position, limit)
        has_ended = task.state in FINISHED or task.state == TaskState.UP_FOR_RETRY
        is_over = not is_latest or (has_ended and not spool)
        if fetch and not (text or spool or try_log.is_stored()):
            moved: LogPage | None = self.engine.settings.bundled.hook.tinyflow_read_log(
                run=self, task_id=task_id, map_index=map_index, try_number=try_number, position=position, limit=limit
            )
            if moved:
                return moved
        return LogPage(text, end, is_over and not text)

    def log(self, task_id: str, try_number: int | None = None, map_index: int = -1) -> str:
        """All that a try has printed so far."""
        return self.read_log(task_id, try_number, map_index, limit=sys.maxsize).text

    @_for_callers
    def resume(self, *, executor: str | None = None, rerun: str | Iterable[str] = (), check: bool = True) -> Run:
        """Run again what did not succeed, and the tasks in `rerun`, with today's code and the stored results."""
        dag = self._dag
        if self.record.origin._replace(is_test=False) == _kernel():  # Its cell may have been run again since.
            dag = _latest_dags.get(self.dag_id, dag)
        executor = executor or self._executor
        return self.engine.run(dag or self.dag_id, resume=self, executor=executor, rerun=rerun, check=check)

    def waiting(self) -> dict[str, str]:
        """Why each unfinished task is not running, by its label, from the rules that the scheduler decides with."""
        view = RunView(self._store, self.refresh())
        slots = Slots(self._store)
        slots.refresh(None)
        return {
            task_label(*instance.key): _why_waiting(instance, view, slots, self.engine)
            for instance in view.instances()
            if instance.state not in FINISHED and instance.state != TaskState.RUNNING
        }


def _in_order(tasks: Iterable[TaskRecord], graph: Graph) -> list[TaskRecord]:
    """Those that the graph does not have come last."""
    order = {name: position for position, name in enumerate(graph.nodes)}
    return sorted(tasks, key=lambda task: (order.get(task.task_id, len(order)), task.map_index))


_WAITS: dict[str | None, str] = {
    "queued": "it has a slot, and waits for a worker on the queue {queue!r}",
    "deferred": "it waits for its trigger to fire",
    "up_for_reschedule": "it pokes again at {when}",
    "up_for_retry": "its next try is at {when}",
    "restarting": "it was cleared, and waits for its old process to end",
}


def _why_waiting(instance: Instance, view: RunView, slots: Slots, engine: Engine) -> str:
    spec = instance.task.spec
    if instance.state is None and not view.verdict(instance):
        above = [name for name in (*spec.upstream, *spec.setups) if view.tasks[name].pending]
        above = list(dict.fromkeys(above or [other.task_id for other in view.scope_obstacles(instance)]))
        others = " and others" if len(above) > 5 else ""
        return f"it waits for {', '.join(above[:5])}{others} (trigger rule {spec.trigger_rule})"
    if instance.state in (None, TaskState.SCHEDULED):
        obstacle = view.past_obstacle(instance) or slots.obstacle(view.claims(spec))
        return obstacle or "it is ready, and waits for a free worker"
    if instance.state == TaskState.QUEUED:
        known: str | None = engine.settings.first(
            "tinyflow_why_queued", engine=engine, node=spec, run=view.run, map_index=instance.map_index
        )
        if known:
            return known
    if instance.state == TaskState.DEFERRED and instance.resume and "signal" in instance.resume:
        return f"it waits for {instance.resume['signal'][0]}"
    when = from_timestamp(instance.due).isoformat(" ", "seconds") if instance.due else None
    return _WAITS[instance.state].format(when=when, queue=spec.queue)


def _is_too_deep(value: Json) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        below: list[Json] = []
        for container in level:
            below += container.values() if isinstance(container, Mapping) else container
        level = [part for part in below if isinstance(part, _CONTAINERS)]
        if not level:
            return False
    return True


def _plain_json(given: Mapping[str, Any], name: str, settings: Settings) -> dict[str, Json]:
    """A run's conf, or the extra of an asset's event, as plain JSON, if it is within the limits."""
    try:
        text = json.dumps(dict(given))
    except (TypeError, ValueError, RecursionError) as error:
        raise TinyflowError(f"The {name} must hold only JSON values: {error}.") from None
    if _is_too_deep(given):
        raise TinyflowError(f"The {name} is nested over {MAX_NESTING} levels deep. Flatten it.")
    limit = settings.getint("core", "max_conf_bytes")
    if len(text) > limit:
        raise TinyflowError(f"The {name} is over [core] max_conf_bytes, {limit:,}. Put it in a file and pass the path.")
    plain: dict[str, Json] = json.loads(text)
    return plain


def _checked_conf(conf: Any, dag: DagRecord, settings: Settings) -> dict[str, Json]:
    """A conf as plain JSON, if it is within the limits and fits the DAG's params."""
    if conf is None:
        conf = {}
    if not isinstance(conf, Mapping):
        raise TinyflowError(f'A run\'s conf must be a JSON object, such as {{"size": 7}}, not {conf!r:.100}.')
    plain = _plain_json(conf, "conf", settings)
    try:
        _check_params(plain, dag.details["params"])
    except ParamValidationError as error:
        secrets = settings.gather("tinyflow_secrets_in", value=plain, settings=settings)
        raise ParamValidationError(Redactor(settings, secrets).text(str(error))) from None
    return plain


def _check_params(conf: dict[str, Json], params: Mapping[str, Json]) -> None:
    for name, param in params.items():
        if param.get("masked"):  # It is not stored as it is, so only its tasks can check it. A form sends it back.
            if name in conf and conf[name] == param.get("default"):
                del conf[name]
        elif name in conf or param.get("default") is None:
            Param(param.get("default", NOTSET), schema=param["schema"]).resolve(conf.get(name, NOTSET), name)


def _stored_secrets(store: Store) -> frozenset[str]:
    """The secrets in the stored Variables and Connections."""
    with suppress(TinyflowError):  # Without the key, nothing could read the stored ones either.
        return _secrets_in_rows(store, tuple(store.secrets.rows(("kind", "key", "value"))))
    return frozenset()


@functools.lru_cache(1)  # Many runs may be made in a row.
def _secrets_in_rows(store: Store, rows: tuple[tuple[str, str, str], ...]) -> frozenset[str]:
    secrets = set()
    for kind, key, token in rows:
        value = {key if kind == "variable" else "": store.cipher.decrypt(token)}
        secrets.update(store.settings.gather("tinyflow_secrets_in", value=value, settings=store.settings))
    return frozenset(secrets)


def _conf_columns(conf: Json, run_id: str | None, known_secrets: Iterable[str], store: Store) -> dict[str, Json]:
    """How a conf is stored: masked, and if that hides anything, also whole and encrypted."""
    settings = store.settings

    def secrets_in(value: Json) -> list[str]:
        return settings.gather("tinyflow_secrets_in", value=value, settings=settings)

    secrets = {*known_secrets, *secrets_in(conf)}
    redactor = Redactor(settings, secrets)
    redactor.refuse_secret_in(run_id or "", "A run's id")
    masked = redactor.value(conf)
    text = json.dumps(conf)
    if json.dumps(masked) == text:
        return {"conf": conf}
    held = [secret for secret in redactor.secrets if json.dumps(secret)[1:-1] in text]
    # The tasks that get it may print a secret in another spelling than the conf has.
    spellings = sorted({*held, *secrets_in({"secret": held})})
    return {"conf": masked, "secret_conf": store.cipher.encrypt(json.dumps([conf, spellings]))}


def _with_setups(run: Run, graph: Graph, tasks: Iterable[TaskRecord], only_torn_down: bool) -> list[TaskRecord]:
    """These tasks, with those that `graph` adds to the run, and the setups and teardowns that they need."""
    stored = run.tasks()
    new = graph.new_since(run.graph)
    keys = {task.instance_key for task in tasks if task.task_id in graph.nodes}
    wanted = {task_id for task_id, _ in keys} | new
    # A setup whose teardown is still to come has not been undone, and running it again would orphan its work.
    begun = {task.task_id for task in stored if task.start_date or (task.end_date and not only_torn_down)}
    unsuccessful = {task.task_id for task in stored if task.state != TaskState.SUCCESS} | wanted
    standing = set()
    for setup, teardowns, _ in graph.scopes:
        if begun.isdisjoint(teardowns) and (only_torn_down or setup not in unsuccessful):
            standing.add(setup)
    around = graph.with_setups(wanted, standing) - wanted
    kept = [task for task in stored if task.task_id not in new and task.state != TaskState.REMOVED]
    found = [task for task in kept if task.task_id in around or task.instance_key in keys]
    found += [TaskRecord(run=run.record.id, task_id=name, map_index=-1, try_number=0) for name in new]
    return _in_order(found, graph)


def _tasks_to_rerun(names: str | Iterable[str], graph: Graph) -> list[str]:
    task_ids = sorted({names} if isinstance(names, str) else set(names))
    for task_id in task_ids:
        if task_id not in graph.nodes:
            raise TaskNotFound(f"There is no task {task_id!r} to rerun.{did_you_mean(task_id, graph.nodes)}")
    return task_ids


def _script_origin() -> Origin:
    """The program that is running a DAG object. Only the same program may resume its run."""
    path = getattr(sys.modules["__main__"], "__file__", None)
    if not path or hasattr(sys.modules["builtins"], "__IPYTHON__"):
        return _kernel()
    return Origin(OriginKind.SCRIPT, os.path.realpath(path))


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
_taken_up: set[tuple[str, str]] = set()  # The DAG id and run id of each run that this relaunch has gone on with.


class _WantedRun(NamedTuple):
    """What a caller has said of the run that it wants. None leaves a thing open."""

    conf: Mapping[str, Json] | None
    run_id: str | None
    logical_date: datetime | None


class _RunOpener:
    """Makes the run that a caller waits for, or finds the one to resume and makes it ready to go on."""

    def __init__(self, engine: Engine, dag: DagRecord, wanted: _WantedRun, rerun: str | Iterable[str]) -> None:
        self._engine = engine
        self._store = engine.store
        self._dag = dag
        self._wanted = wanted
        self._rerun = _tasks_to_rerun(rerun, engine.graph(dag)) if rerun else []

    def open(self, resume: bool | Run) -> RunRecord:
        relaunched = self._run_of_launch() if _RELAUNCH else None
        if relaunched:
            run = self._reopen(relaunched, is_chosen=True)
        else:
            earlier = self._latest() if resume is True else resume
            if isinstance(earlier, Run):
                self._refuse_other_conf(earlier)
                run = self._reopen(earlier, is_chosen=resume is not True)
            else:
                run = self._create()
        if self._rerun:  # The run's tasks are told its cause, and so those named here take no cached result.
            self._store.runs.change(run, cause=(run.cause or {}) | {"rerun": self._rerun})
        if _RELAUNCH:
            _taken_up.add((run.dag_id, run.run_id))
        return run

    def _create(self) -> RunRecord:
        dag = self._dag
        conf, run_id, logical_date = self._wanted
        if dag.is_test and logical_date:
            earlier = self._engine.runs(dag.dag_id, logical_dates=[logical_date])
            self._engine.delete_runs([run for run in earlier if run.record.is_test])
        cause = self._launch() if dag.origin.kind == OriginKind.SCRIPT else None
        return self._engine.trigger(
            dag, conf=conf, run_id=run_id, logical_date=logical_date or NOTSET, cause=cause
        ).record

    def _launch(self) -> Json:
        """What `tinyflow dags resume` starts again. A script's own arguments may hold a password."""
        command = [sys.executable, *sys.orig_argv[1:]]
        stored = self._store.cipher.encrypt(json.dumps(command)) if sys.argv[1:] else command
        return {"command": stored, "folder": _starting_folder(), "launch": _LAUNCH}

    def _run_of_launch(self) -> Run | None:
        """The run that this call made when the script was first started: one like it, or else one that failed."""
        runs = []
        for record in self._store.runs.find(dag_id=self._dag.dag_id, **self._dag.origin.columns()):
            if (record.cause or {}).get("launch") == _LAUNCH and (record.dag_id, record.run_id) not in _taken_up:
                runs.append(Run(self._engine, record))
        runs.sort(key=lambda run: run.record.id)
        conf = _checked_conf(self._wanted.conf, self._dag, self._engine.settings)
        for run in runs:
            has_same_id = self._wanted.run_id in (None, run.run_id)
            has_same_date = self._wanted.logical_date in (None, run.record.logical_date)
            if has_same_id and has_same_date and run.conf == conf:
                return run
        return next((run for run in runs if run.record.state != RunState.SUCCESS), None)

    def _latest(self) -> Run | None:
        """The run that `resume=True` means: the one that was named, or else the last if it did not succeed."""
        named = []
        if self._wanted.run_id:
            named.append(RunRecord.run_id == self._wanted.run_id)
        if self._wanted.logical_date:
            named.append(RunRecord.logical_date == self._wanted.logical_date)
        is_ours = (RunRecord.dag_id == self._dag.dag_id) & RunRecord.has_origin(self._dag.origin)
        record = self._store.runs.newest(is_ours, *named)
        return Run(self._engine, record) if record and (named or record.state != RunState.SUCCESS) else None

    def _refuse_other_conf(self, run: Run) -> None:
        conf = self._wanted.conf
        if conf is not None and _checked_conf(conf, self._dag, self._engine.settings) != run.conf:
            raise TinyflowError(
                f"Run {run.run_id} has another conf, and its stored results rest on that. Start a new run."
            )

    def _reopen(self, earlier: Run, is_chosen: bool) -> RunRecord:
        dag = self._dag
        run = earlier.refresh()
        if self._store.presence.is_alive(run.owner):
            raise TinyflowError(
                f"Run {run.run_id} of DAG {run.dag_id} is still in progress. Wait for it, or cancel it."
            )
        if dag.origin == DAG_FOLDER and run.origin.kind != OriginKind.FILE:
            raise TinyflowError(f"Run {run.run_id} is not the DAG file's. Use: tinyflow dags resume {run.dag_id} RUN")
        redone = {*self._rerun, *self._store.graph(dag.graph).relatives(self._rerun, "downstream")}
        self._check_results(run, redone, may_keep=is_chosen)
        self._store.runs.change(run, **dag.origin.columns())
        is_whole = run.state == RunState.SUCCESS and not self._store.tasks.first(run=run.id, state=TaskState.FAILED)
        if redone or not is_whole or run.graph != dag.graph:
            mutations = self._engine._mutations
            mutations.use_code(run, dag)
            if redone:
                mutations.clear(run, [task for task in earlier.tasks() if task.task_id in redone])
            tasks = mutations.unsuccessful(run)
            mutations.clear(run, tasks)
            self._engine._edited_run("clear", earlier, tasks)
        return run

    def _check_results(self, run: RunRecord, redone: set[str], may_keep: bool) -> None:
        """A stored result answers the code and arguments that its task had then, which may not be today's."""
        then = self._store.graph(run.graph).nodes
        now = self._store.graph(self._dag.graph).nodes
        kept = set(self._store.tasks.column("task_id", run=run.id, state=TaskState.SUCCESS)) - redone
        checksums = {name: {then[name].checksum, now[name].checksum} for name in then.keys() & now.keys() & kept}
        changed = sorted(name for name, both in checksums.items() if len(both - {None}) > 1)
        if not changed:
            return
        problem = (
            f"In run {run.run_id}, task {changed[0]!r} succeeded with other arguments or code than it has now. "
            f"To run it again, with the tasks below it, resume with rerun={changed!r}."
        )
        if may_keep:
            return log.warning("%s Its stored result is kept.", problem)
        raise TinyflowError(
            f"{problem} Or start a new run without resume=True, or keep that result with: "
            f"tinyflow dags resume {run.dag_id} {run.run_id}"
        )


class _Foreground:
    """Sees the runs that a caller waits for through, in a scheduler of its own."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._board = scheduler.board
        self._engine = scheduler.engine
        self._store = scheduler.engine.store

    def own(self, run: RunRecord) -> None:
        had_owner = run.owner is not None
        self._board.foreground.add(run.id)
        self._store.runs.change(run, owner=self._board.name)
        if run.state == RunState.RUNNING or had_owner:
            self._board.mutations.rewind(run)
            self._board.take(run)

    def see_through(self, run: Run | None) -> None:
        try:
            return self._see_through(run)
        except DatabaseLost as error:
            log.error("%s Trying again shortly.", error)
        # What we held in memory may be ahead of the database, so another scheduler goes on from that.
        successor = self._hand_over()
        self._scheduler.close()
        with successor:
            _Foreground(successor).see_through(run)

    def _hand_over(self) -> Scheduler:
        while True:
            time.sleep(1)
            with suppress(DatabaseLost), ExitStack() as unless_done:
                successor = unless_done.push(self._scheduler.successor())
                with self._store.edit():
                    for run in self._store.runs.find(owner=self._board.name):
                        _Foreground(successor).own(run)
                unless_done.pop_all()
                return successor

    def _see_through(self, run: Run | None) -> None:
        scheduler = self._scheduler
        scheduler.call_watchers(run)
        self._step_until_done()
        if not scheduler.stopping:
            return
        with self._store.edit():
            for key in self._board.foreground:
                for queued in self._store.runs.find(id=key, state=RunState.QUEUED):
                    self._board.mutations.halt(queued, "interrupted", teardowns=False)
        if scheduler.stopping == "kill" and any(active_run.is_running for active_run in self._board.runs.values()):
            log.warning("Running the teardowns. Press Ctrl-C again to stop them too.")
            scheduler.stopping = None
            self._step_until_done()
        raise KeyboardInterrupt

    def _step_until_done(self) -> None:
        scheduler = self._scheduler
        with scheduler.stopped_by({signal.SIGINT: "kill"}):
            while not scheduler.has_stopped:
                scheduler.step()
                if scheduler.is_idle and not self._is_still_waiting():
                    break

    def _is_still_waiting(self) -> bool:
        """With nothing of ours running: whether another scheduler may yet let our runs go on. If not, they fail."""
        unfinished = self._store.runs.unfinished()
        ours = [run for run in unfinished if run.id in self._board.foreground]
        if not ours:
            return False
        if self._scheduler.stopping or self._scheduler.is_behind:  # Another may just have made room.
            return True
        others = {run.owner for run in unfinished if run.state == RunState.RUNNING} - {self._board.name}
        if not any(map(self._store.presence.is_alive, others)):
            with self._store.edit():
                for run in ours:
                    self._board.mutations.halt(run, self._why_stuck(run))
        return True

    def _why_stuck(self, run: RunRecord) -> str:
        if run.state == RunState.RUNNING:
            for label, reason in Run(self._engine, run).waiting().items():
                if "(trigger" not in reason:
                    return f"{label} cannot run: {reason}"
        return "its DAG is at max_active_runs, with runs that need a scheduler"


class History:
    """Records what another scheduler has done, so that ours goes on from there. Use it in `engine.transaction()`.

    Rows are given as their columns. No callback is owed for them, and no plugin is told.
    """

    def __init__(self, store: Store, mutations: RunMutations, now: datetime) -> None:
        self._store = store
        self._mutations = mutations
        self._now = now

    @functools.cached_property
    def secrets(self) -> frozenset[str]:
        """Those of the stored Variables and Connections, as they were when this was first asked for."""
        return _stored_secrets(self._store)

    def expect_dag(self, dag_id: str, file: str) -> None:
        """Keep a place in the schedule for a DAG whose file does not load yet. It will be paused once it does."""
        description = describe(DAG(dag_id, is_paused_upon_creation=True), self._store.settings)
        parsed = ParsedDag(description=description, fileloc=file, borrowed=False, cursor=None, slots=[])
        _register(self._store, parsed, _Location(DAG_FOLDER, file, file, None), self._now, is_unchanged=False)
        self._store.dags.update({"dag_id": dag_id}, active=False)

    def go_on_after(self, dag: DagRecord, last: DataInterval) -> None:
        """Have a schedule go on with the slot that follows `last`, unless it is further already."""
        if dag.last_start and dag.last_start >= last.start:
            return
        dag.__data__.update(_last_columns(last))
        slot = Schedule(dag).first(self._now)
        self._store.dags.update({"dag_id": dag.dag_id}, **_last_columns(last), **_next_columns(slot))
        if not dag.details["timetable"]:  # Only an import can ask a custom one for the next slot.
            self._store.files.update({"path": dag.file}, environment=None)

    def put_run(
        self, dag: DagRecord, columns: Json, tasks: Iterable[Json], tries: Iterable[Json], graph: StoredGraph | None
    ) -> RunRecord:
        """Add a run, or replace the one whose `id` is among `columns`. `graph` is its own, if it had other tasks.

        One that is queued is put on the DAG's present graph. If it has a start date, it keeps that.
        """
        store = self._store
        if "id" in columns:
            self._mutations.delete(RunRecord(**columns))
        values = {"dag_id": dag.dag_id, "revision": 0, **columns, **dag.origin.columns(), **self._mutations.pin(dag)}
        if values["conf"]:
            values |= _conf_columns(values["conf"], None, self.secrets, store)
        if graph:
            values["graph"] = store.blobs.put(json.dumps(graph).encode())
            store.blobs.pin(values["graph"])
        is_queued = values["state"] == RunState.QUEUED
        if is_queued and values["start_date"]:
            values["made_way"] = True
        values["id"] = store.runs.insert(**values)
        run = RunRecord(**values)
        for task in tasks:
            store.tasks.insert(run=values["id"], **task)
        for earlier in tries:
            store.tries.replace(run=values["id"], **earlier)
        if is_queued:
            self._mutations.use_code(run, dag)
        return run

    def put_xcom(self, run: int, task: TaskKey, key: str, text: str, length: int | None) -> None:
        """`text` is the value as `Codec` encodes it, and `length` its length if a task can be expanded over it."""
        self._store.xcoms.put(run, task, key, text, length)

    def add_asset_event(self, columns: Json) -> int:
        """Gives its id."""
        return self._store.asset_events.insert(**columns)

    def set_asset_cursor(self, dag: DagRecord, last_used: int) -> None:
        """Have a DAG that waits for assets count the events after this one."""
        self._store.dags.update({"dag_id": dag.dag_id}, asset_cursor=last_used)
        self._store.asset_readers.set_news(dag.dag_id, True)


class _EngineCore:
    """The database of an `Engine`. Its other methods are in the classes below, one for each subject."""

    def __init__(self, settings: Settings, clock: Callable[[], float]) -> None:
        self.settings = settings
        self.clock = clock
        self.store = Store(settings)  # The engine's own. Plugins use `select`, `execute` and `storage`.

    def _now(self) -> datetime:
        return from_timestamp(self.clock())

    def _date(self, given: datetime | str) -> datetime:
        return _utc(to_aware(given, to_zone(self.settings.get("core", "default_timezone"))))

    def _edited(self, action: str, **fields: Any) -> None:
        edit = Edit(_actor.get() or Actor("Python"), action, **fields)
        self.settings.call("tinyflow_edited", engine=self, edit=edit)

    def _edited_run(self, action: str, run: Run, tasks: Iterable[TaskRecord] = (), detail: str = "") -> None:
        labels = [task.label for task in tasks]
        self._edited(action, dag_id=run.dag_id, run_id=run.run_id, names=labels, detail=detail)

    @functools.cached_property
    def discovery(self) -> Discovery:
        return Discovery(self.store, self.clock)

    @property
    def storage(self) -> Storage:
        return Storage(self.store)

    def select(self, query: Any) -> list[Any]:
        """The rows of a peewee query on the `...Record` tables."""
        return self.store.select(query)

    def execute(self, query: Any) -> int:
        """Run a peewee insert, update or delete, and give the number of rows that it changed."""
        with self.store.write():
            record = getattr(query, "model", None)
            if record in (DagRecord, RunRecord):
                self.store.change_log.add(record, None)
            return int(self.store.database.queries.execute(query).rowcount)

    def transaction(self, wake: bool = True) -> AbstractContextManager[None]:
        """Make the calls in a `with` block all or nothing. Unless `wake` is false, schedulers are told afterwards."""
        return self.store.edit() if wake else self.store.write()

    def disconnect(self) -> None:
        """Close the calling thread's connection, before that thread ends."""
        self.store.close()

    def make_key(self) -> None:
        """Give the home its key, unless it has one or has lost one that stored secrets need."""
        self.store.cipher.make_key()

    def encrypt(self, text: str) -> str:
        """Text that is safe to store, under the home's key."""
        return self.store.cipher.encrypt(text)

    def decrypt(self, token: str) -> str:
        return self.store.cipher.decrypt(token)

    def graph(self, of: DagRecord | RunRecord | str) -> Graph:
        """The graph of a DAG or a run, or the one that their `graph` column names."""
        return self.store.graph(of if isinstance(of, str) else of.graph)

    def source(self, of: DagRecord | RunRecord) -> str | None:
        """The DAG's file, as it is stored or as that run saw it, with its secrets masked."""
        if not of.source:
            return None
        source = self.store.blobs.read(of.source)
        with suppress(SyntaxError, UnicodeError):  # A kind of file other than Python may hold any bytes.
            return importlib.util.decode_source(source)
        return source.decode(errors="backslashreplace")

    def scheduler_is_alive(self, name: str | None = None) -> bool:
        """Whether a process is scheduling the DAG folder; or whether the one with this name is alive."""
        return self.store.presence.is_alive(name) if name else self.scheduler_host() is not None

    def scheduler_host(self) -> str | None:
        """The name of the machine on which a process is scheduling the DAG folder."""
        return self.store.presence.leader()


class _EngineValues(_EngineCore):
    """Notes, pools, Variables and Connections."""

    def notes(self, topic: str, key: str | None = None) -> dict[str, Json]:
        """A plugin's notes on a topic, by key: all, or the one with `key`."""
        notes = self.store.notes.find(topic=topic, key=key) if key else self.store.notes.find(topic=topic)
        return {note.key: note.value for note in notes}

    def set_note(self, topic: str, key: str, value: Json) -> None:
        """Keep a JSON value, or with None delete it."""
        with self.store.write():
            if value is None:
                self.store.notes.delete(topic=topic, key=key)
            else:
                self.store.notes.replace(topic=topic, key=key, value=value)

    def pools(self) -> list[PoolRecord]:
        size = self.settings.getint("core", "default_pool_task_slot_count")
        pools = {"default_pool": PoolRecord(name="default_pool", slots=size, description="")}
        pools |= {pool.name: pool for pool in self.store.pools.find()}
        return list(pools.values())

    def set_pool(self, name: str, slots: int | None, description: str = "") -> None:
        """Make or resize a pool; -1 slots is no limit. With None, delete it."""
        with self.store.edit():
            if slots is not None:
                self.store.pools.replace(name=name, slots=slots, description=description)
            elif not self.store.pools.delete(name=name):
                raise AirflowNotFoundException(f"There is no pool {name!r} to delete.")
            self._edited("delete" if slots is None else "set", names=[name], detail="pool")

    def secret_keys(self, kind: str) -> list[str]:
        """The keys of the stored secrets of a kind: "variable" or "connection"."""
        return sorted(self.store.secrets.column("key", kind=kind))

    def get_secret(self, kind: str, key: str) -> str | None:
        tokens = self.store.secrets.column("value", kind=kind, key=key)
        return self.decrypt(tokens[0]) if tokens else None

    def set_secret(self, kind: str, key: str, value: str | None) -> bool:
        """Store text encrypted, or with None delete it. True if that changed anything."""
        with self.store.edit():
            if value is None:
                has_changed = bool(self.store.secrets.delete(kind=kind, key=key))
            else:
                has_changed = self.get_secret(kind, key) != value
                if has_changed:
                    self.store.secrets.replace(kind=kind, key=key, value=self.encrypt(value))
            if has_changed:
                self.discovery.expire_readers_of(key)
                self._edited("delete" if value is None else "set", names=[key], detail=kind)
        return has_changed


class _EngineDags(_EngineValues):
    """The stored DAGs."""

    def dags(self) -> list[DagRecord]:
        return sorted(self.store.dags.find(active=True), key=lambda dag: dag.dag_id)

    def dag(self, dag_id: str, active: bool = True) -> DagRecord:
        """A stored DAG. With `active` false, also one whose file is gone or broken."""
        dag = self.store.dags.first(dag_id=dag_id)
        if dag and (dag.active or not active):
            return dag
        errors = self.import_errors()
        see = "see: tinyflow dags list-import-errors"
        if dag:
            cause = f"fails to import; {see}" if dag.file in errors else "no longer defines it"
            raise AirflowNotFoundException(f"DAG {dag_id!r} is not available: {dag.file} {cause}.")
        folder = self.settings.folder("dags_folder") or self.settings.database
        hint = did_you_mean(dag_id, (dag.dag_id for dag in self.dags()))
        if errors and not hint:
            hint = f" Some files fail to import; {see}"
        raise AirflowNotFoundException(f"There is no DAG {dag_id!r} in {folder}.{hint}")

    def import_errors(self) -> dict[str, str]:
        return {path: error for path, error in sorted(self.store.files.rows(("path", "error"))) if error}

    def _file_dag(self, dag_id: str) -> DagRecord:
        record = self.dag(dag_id)
        if record.origin != DAG_FOLDER:
            raise TinyflowError(f"DAG {dag_id!r} is not in the DAG folder: {record.origin.program} runs it.")
        return record

    def pause(self, dag_id: str, paused: bool = True, skip_missed: bool = False) -> None:
        """Stop or resume scheduling a DAG. With `skip_missed`, it goes on from its next slot in the future."""
        with self.store.edit():
            dag = self.dag(dag_id, active=False)
            self.store.dags.update({"dag_id": dag_id}, paused=paused)
            if dag.paused and dag.asset_cursor is not None:
                self.store.dags.update({"dag_id": dag_id}, asset_cursor=self.store.asset_events.last_id())
            if skip_missed:
                self._skip_missed(dag)
            if dag.paused != paused:
                self._edited("pause" if paused else "unpause", dag_id=dag_id)

    def _skip_missed(self, dag: DagRecord) -> None:
        now = self._now()
        schedule = Schedule(dag)
        if not schedule.stored or schedule.stored.run_after >= now:
            return
        if not schedule.timetable:
            raise TinyflowError(f"DAG {dag.dag_id!r} has a custom timetable. Set catchup=False to skip its backlog.")
        slot = schedule.upcoming(schedule.stored, now)
        self.store.dags.update({"dag_id": dag.dag_id}, **_next_columns(slot))
        passed = schedule.after(schedule.last, now, catchup=False)
        if passed and passed.run_after <= now:  # So that an edit to the schedule does not bring them back.
            self.store.dags.update({"dag_id": dag.dag_id}, **_last_columns(passed.data_interval))
        self.store.missed.insert(dag_id=dag.dag_id, first=dag.next_run_after, until=slot.run_after if slot else now)


class Engine(_EngineDags):
    """One database, and all that can be done with it. `location` is a home or a database file; see `Settings`."""

    def __init__(
        self, location: str | os.PathLike[str] | Settings | None = None, clock: Callable[[], float] = time.time
    ) -> None:
        super().__init__(location if isinstance(location, Settings) else Settings(location), clock)
        self._mutations = RunMutations(self.store, clock, functools.partial(self.settings.call, engine=self))
        self._added: dict[str, DAG] = {}
        self._scheduler: Scheduler | None = None
        self._thread: threading.Thread | None = None
        self._background_executor: str | None = None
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
            if self._scheduler:
                self._scheduler.wake_up()
            self._thread.join()
            self._thread = None
            self._closing.clear()
        self.store.close()

    def client(self, spool: Spool | None = None) -> EngineClient:
        """For user code in this process, outside any try: `with engine.client().current(): ...`."""
        return EngineClient(self.settings, TaskService(self).answer, spool)

    @functools.cached_property
    def _plugin_requests(self) -> dict[str, Callable[..., Json]]:
        return self.settings.merge("tinyflow_requests")

    # DAGs and their code

    def discover(self, max_age: float = math.inf, only: Collection[str] | None = None) -> None:
        """Import the DAG files, all or `only` these, that have changed or were imported over `max_age` seconds ago."""
        if not self.store.presence.keeps_dags():
            return
        for _ in range(3):  # An import can make another stale, as when a DAG moves between files.
            # A scheduler that is running has the say on the environment that files are imported in.
            scan = self.discovery.scan(max_age, not self.scheduler_is_alive(), None if only is None else set(only))
            if not (scan.stale or scan.gone):
                return
            with Scheduler(self, "local") as scheduler:
                scheduler.import_files(scan.stale, scan.gone)
            max_age = math.inf

    def time_imports(self, paths: Sequence[str]) -> dict[str, float]:
        """Import these DAG files again, one at a time, and give the seconds that each took."""
        seconds = {}
        with Scheduler(self, "local") as scheduler:
            for path in [*paths[:1], *paths]:  # The first import also waits for the fork server to start.
                began = time.perf_counter()
                scheduler.import_files([path])
                seconds[path] = time.perf_counter() - began
        return seconds

    def load(self, dag_id: str) -> DAG:
        """Import a DAG from its file into this process."""
        record = self._file_dag(dag_id)
        source, secrets = self.store.blobs.read_source(record.source)
        with self.client().current():
            mask_secret(secrets)
            dags = import_dags(record.fileloc, source, self.settings, errors=[])
        for dag in dags:
            if dag.dag_id == dag_id:
                return dag
        raise AirflowNotFoundException(f"{record.fileloc} did not make the DAG {dag_id!r} this time.")

    def register(self, dag: DAG, test: bool = False) -> DagRecord:
        """Store a DAG object, as running it or a `test` of it would, so that it can be looked at."""
        return self._store_dag(dag, _script_origin()._replace(is_test=test))

    def _store_dag(self, dag: DAG, origin: Origin) -> DagRecord:
        dag.use_settings(self.settings)
        with self.client().current():
            description = describe(dag, self.settings)
        if origin.kind in (OriginKind.SCRIPT, OriginKind.KERNEL) and not origin.is_test:
            checksums = self.settings.first("tinyflow_checksums", dag=dag) or {}
            for task in description["graph"]["tasks"]:
                task["checksum"] = checksums.get(task["task_id"])
        parsed = ParsedDag(description=description, fileloc=dag.fileloc, borrowed=False, cursor=None, slots=[])
        source = "".join(linecache.getlines(dag.fileloc)).encode()
        with self.store.edit():
            digest = self.store.blobs.put_source(source, ".py") if source else None
            location = _Location(origin, None, dag.fileloc, digest)
            record = _register(self.store, parsed, location, self._now(), is_unchanged=False)
            self._mutations.pin(record)
        return record

    def add(self, dag: DAG) -> None:
        """Have `start` or `serve` schedule a DAG object."""
        if not dag.timetable.built_in:
            raise TinyflowError(f"DAG {dag.dag_id!r} has a custom timetable. Put it in the DAG folder to schedule it.")
        if self._scheduler:
            self._scheduler.admit(dag, background=True)
        record = self._store_dag(dag, self._app)
        if self.dag(dag.dag_id).origin != record.origin:
            raise TinyflowError(f"The DAG id {dag.dag_id!r} is already used by a file in the DAG folder. Rename one.")
        self._added[dag.dag_id] = dag

    @functools.cached_property
    def _app(self) -> Origin:
        return Origin(OriginKind.APP, _script_origin().program)

    def slots(self, dag_id: str, count: int, between: tuple[datetime, datetime] | None = None) -> list[DagRunInfo]:
        """A DAG's next `count` slots; or, whatever has run, up to that many with logical dates `between` two dates."""
        dag = self.dag(dag_id)
        if dag.details.get("hold"):
            raise TinyflowError(dag.details["hold"])
        schedule = Schedule(dag)
        now = self._now()
        if not schedule.timetable:
            window = [moment.timestamp() for moment in between] if between else None
            return self._custom_slots(dag, ParseRequest(str(dag.file), count, window))
        if between:
            schedule.limits = TimeRestriction(_utc(between[0]), _utc(between[1]), True)
        slots: list[DagRunInfo] = []
        slot = schedule.after(None, now) if between else schedule.next(now)
        while slot and len(slots) < count:
            slots.append(slot)
            slot = schedule.after(slot.data_interval, now)
        return slots

    def _custom_slots(self, dag: DagRecord, request: ParseRequest) -> list[DagRunInfo]:
        reports: list[ParseReport | None] = []
        with Scheduler(self, "local") as scheduler:
            processes = scheduler.board.processes
            processes.fork_server().fork([_Parser(processes, request, reports.append).request])
            while not reports:
                scheduler.step()
        report = reports[0] or _empty_report("Its process could not be started.")
        for parsed in report["dags"]:
            if parsed["description"]["dag_id"] == dag.dag_id:
                return list(map(_stored_slot, parsed["slots"]))
        raise TinyflowError(f"Cannot ask the timetable of DAG {dag.dag_id!r}:\n{report['error']}")

    def delete(self, dag_id: str) -> None:
        """Delete a DAG's history. If its file is still there, the DAG comes back as new."""
        with self.store.edit():
            dag = self.dag(dag_id, active=False)
            for run in self.runs(dag_id):
                self._mutations.delete(run.record)
            self._edited("delete_dag", dag_id=dag_id)
            self.store.missed.delete(dag_id=dag_id)
            self.store.dags.delete(dag_id=dag_id)
            self.store.asset_readers.keep(dag_id, None)
            self.discovery.expire(dag.file)

    # Finding and starting runs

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
        conditions = []
        if dag_id is not None:
            conditions.append(RunRecord.dag_id == dag_id)
        if run_id is not None:
            conditions.append(RunRecord.run_id == run_id)
        if states:
            conditions.append(RunRecord.state.in_(list(states)))
        if logical_dates is not None:
            conditions.append(RunRecord.logical_date.in_(list(logical_dates)))
        if since is not None:
            conditions.append(RunRecord.logical_date >= since)
        if until is not None:
            conditions.append(RunRecord.logical_date <= until)
        return [Run(self, record) for record in self.store.runs.matching(*conditions, limit=limit)]

    def get_run(self, dag_id: str, which: str | None = None) -> Run:
        """A run by its id or its logical date, or else the one that was started last."""
        runs = self.store.runs
        if which is None:
            of_dag = RunRecord.dag_id == dag_id
            record = runs.newest(of_dag, RunRecord.start_date.is_null(False)) or runs.newest(of_dag)
        else:
            record = runs.first(dag_id=dag_id, run_id=which) or self._run_at(dag_id, which)
        if record:
            return Run(self, record)
        self.dag(dag_id, active=False)
        if which:
            raise AirflowNotFoundException(
                f"DAG {dag_id!r} has no run {which!r}. See: tinyflow dags list-runs {dag_id}"
            )
        raise AirflowNotFoundException(f"DAG {dag_id!r} has not run yet. Try: tinyflow dags run {dag_id}")

    def _run_at(self, dag_id: str, date: str) -> RunRecord | None:
        """A date with no zone is tried in the home's, then in the DAG's."""
        with suppress(AirflowException):
            record = self.store.runs.first(dag_id=dag_id, logical_date=self._date(date))
            if record:
                return record
            zone = to_zone(self.dag(dag_id, active=False).details["timezone"])
            return self.store.runs.first(dag_id=dag_id, logical_date=to_aware(date, zone))
        return None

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
            dag = self._served_dag(dag_id) if isinstance(dag_id, str) else dag_id
            values = {"conf": _checked_conf(conf, dag, self.settings), "run_id": run_id, "cause": cause}
            if conf:
                _bundled("conf_typos").warn_of_triggered(dag, conf, caller=sys._getframe(1))
            if values["conf"] or run_id:
                stored = _stored_secrets(self.store) if values["conf"] else ()
                known = [*secrets, *stored, *EngineClient.read_outside]
                values |= _conf_columns(values["conf"], run_id, known, self.store)
            if not slot and logical_date is not None:
                values |= self._dates_of_manual_run(dag, logical_date)
            run = Run(self, self._mutations.create(dag, run_type, slot, **values))
            if dag.origin.is_served:  # A script's run already says which program made it.
                self._edited_run("trigger", run)
            return run

    def _served_dag(self, dag_id: str) -> DagRecord:
        dag = self.dag(dag_id)
        if not dag.origin.is_served:
            raise TinyflowError(f"No scheduler can run DAG {dag_id!r}: {dag.origin.program} runs it.")
        return dag

    def _dates_of_manual_run(self, dag: DagRecord, given: datetime | str) -> dict[str, datetime]:
        now = self._now()
        date = now if given is NOTSET else self._date(given)
        dates = {"logical_date": date, "run_after": max(now, date) if dag.details["dialect"] == "airflow2" else now}
        interval = Schedule(dag).manual_interval(date, was_chosen=given is not NOTSET)
        if interval:
            dates |= {"data_interval_start": interval.start, "data_interval_end": interval.end}
        return dates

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
        rerun: str | Iterable[str] = (),
        check: bool = True,
        test: bool = False,
        mark_success: Collection[str] = (),
        on_start: Callable[[Run], None] | None = None,
    ) -> Run:
        """Run a DAG object, or a DAG of the DAG folder by its id, and wait for it. No scheduler is needed.

        A DAG object runs in this process unless `executor` says otherwise. With `resume`, the latest run from the
        same program goes on if it did not succeed. A `test` ignores pools and past runs, and replaces an earlier test
        at the same date. The tasks in `mark_success` succeed without running. A failed run raises `RunFailed`, unless
        `check` is false. The tasks in `rerun` run even if they are cached or, in a resumed run, have succeeded.
        `on_start` is given the run once it is on record.
        """
        if isinstance(dag, str):
            self.discover()
            origin = DAG_FOLDER
            dag_object = self.load(dag) if test else None
        else:
            origin = _script_origin()
            dag_object = dag
        wanted = _WantedRun(conf, run_id, self._date(logical_date) if logical_date else None)
        with Scheduler(self, executor or ("sequential" if dag_object else None)) as scheduler:
            if dag_object:
                record = self._prepare(dag_object, origin._replace(is_test=test), scheduler, conf, bool(resume))
            else:
                record = self._file_dag(str(dag))
            foreground = _Foreground(scheduler)
            with self.store.edit():
                opened = _RunOpener(self, record, wanted, rerun).open(resume)
                run = Run(self, opened, None if isinstance(dag, str) else dag, executor)
                has_work = run.record.state != RunState.SUCCESS
                if has_work and mark_success:
                    self.mark(run, TaskState.SUCCESS, [task for task in run.tasks() if task.task_id in mark_success])
                if has_work:
                    foreground.own(run.record)
            if on_start:
                on_start(run)
            if has_work:
                foreground.see_through(run)
        if check and run.state == RunState.FAILED:
            raise RunFailed(run)
        return run

    def _prepare(self, dag: DAG, origin: Origin, scheduler: Scheduler, conf: Any, is_resumed: bool) -> DagRecord:
        known = list(_latest_dags.values())
        self.settings.plugins.hook.tinyflow_before_run(dag=dag, conf=conf, is_resumed=is_resumed, known=known)
        scheduler.admit(dag)
        if scheduler.board.pickled:
            scheduler.board.processes.fork_server()  # It starts up while the run is being recorded.
        return self._store_dag(dag, origin)

    def can_run(self, run: Run) -> bool:
        """Whether this engine has the code of a run: in the DAG folder, or as a DAG that was added."""
        origin = run.record.origin
        return origin == DAG_FOLDER or (origin == self._app and run.dag_id in self._added)

    @property
    def is_started(self) -> bool:
        """Whether it is scheduling in the background."""
        return self._thread is not None

    def finish(self, runs: Sequence[Run], executor: str | None = None) -> None:
        """Run queued runs of the DAG folder's DAGs or of added ones, or wait for the scheduler that has them."""
        for run in runs:
            if not (self.can_run(run) or run.refresh().end_date):
                program = run.record.origin.program
                raise TinyflowError(f"Only {program} can run {run.run_id} of DAG {run.dag_id}. Use run.wait().")
        added = {run.dag_id for run in runs if run.record.origin != DAG_FOLDER and self.can_run(run)}
        with Scheduler(self, executor or self._background_executor) as scheduler:
            for dag_id in added:
                scheduler.admit(self._added[dag_id])
            with self.store.edit():
                for run in runs:
                    unowned = {"id": run.record.id, "owner": None, "state": RunState.QUEUED}
                    self.store.runs.update(unowned, owner=scheduler.name)
                    scheduler.board.foreground.add(run.record.id)
            _Foreground(scheduler).see_through(None)

    # Changing runs

    def _code_for_rerun(self, run: RunRecord) -> DagRecord | None:
        """The DAG whose present code a scheduler would run this run's tasks with, if it is not the run's own."""
        dag = self.store.dags.first(dag_id=run.dag_id, active=True)
        if dag and dag.origin.is_served and run.origin in (dag.origin, DAG_FOLDER._replace(is_test=True)):
            return dag
        return None

    def graph_for_rerun(self, run: Run) -> Graph:
        """The graph that a run will have once it is cleared."""
        return self.graph(self._code_for_rerun(run.record) or run.record)

    def with_setups(self, run: Run, tasks: Iterable[TaskRecord]) -> list[TaskRecord]:
        """These tasks, with those that today's code adds and the setups and teardowns that they need."""
        return _with_setups(run, self.graph_for_rerun(run), tasks, only_torn_down=False)

    def clear(self, run: Run, tasks: Iterable[TaskRecord] | None = None) -> None:
        """Have a scheduler run these tasks of a run again, or all of them, with today's code."""
        with self.store.edit():
            self.dag(run.dag_id)  # Without its DAG, the run would lose its results and then wait for ever.
            self._edited_run("clear", run, self._clear(run, tasks))

    def _clear(self, run: Run, tasks: Iterable[TaskRecord] | None) -> list[TaskRecord]:
        keys = None if tasks is None else {task.instance_key for task in tasks}
        record = run.refresh()
        dag = self._code_for_rerun(record)
        if dag:
            self.store.runs.change(record, **dag.origin.columns())
            self._mutations.use_code(record, dag)
        cleared = [task for task in run.tasks() if keys is None or task.instance_key in keys]
        self._mutations.clear(record, cleared)
        return cleared

    def unsuccessful(self, run: Run) -> list[TaskRecord]:
        """The tasks that resuming a run would run again. Pass them to `clear` to have a scheduler do so."""
        return self.with_setups(run, self._mutations.unsuccessful(run.refresh()))

    def released_by(self, run: Run, state: str, tasks: Iterable[TaskRecord]) -> list[TaskRecord]:
        """The other tasks that get another turn if these are marked: those that a failure above them held back."""
        marked = {task.instance_key for task in tasks}
        record = run.refresh()
        graph = run.graph
        blocked = []
        if state != TaskState.FAILED:
            below = graph.relatives({task_id for task_id, _ in marked} & graph.nodes.keys(), "downstream")
            blocked = [task for task in run.tasks() if task.task_id in below and task.state == _BLOCK]
        if record.reason:  # Marking reopens it, and so puts it on today's code.
            graph = self.graph_for_rerun(run)
            new = graph.new_since(run.graph)
            marked = {key for key in marked if key[0] not in new}
        released = _with_setups(run, graph, blocked, only_torn_down=True)
        return [task for task in released if task.instance_key not in marked]

    def owed_teardowns(self, run: Run) -> list[TaskRecord]:
        """The teardowns that still run if this run is cancelled or marked now."""
        return self._mutations.owed_teardowns(run.refresh())

    def mark(self, run: Run, state: str, tasks: Iterable[TaskRecord] | None = None) -> None:
        """Set tasks, or else the run and its unfinished tasks, to a finished state. Their processes are stopped.

        What runs afterwards is what `released_by` gives for tasks, and what `owed_teardowns` gives for a run.
        """
        if state not in ("success", "failed") and (state != "skipped" or tasks is None):
            raise TinyflowError(f"Cannot mark anything as {state!r}. Use success or failed.")
        reason = f"marked as {state}"
        with self.store.edit():
            record = run.refresh()
            if tasks is not None:
                self._mark_tasks(run, TaskState(state), [run.task(*task.instance_key) for task in tasks], reason)
            elif record.reason != reason:  # A repeat, as from a double click, must not stop the teardowns.
                marked = self._mutations.halt(record, reason, TaskState(state))
                self._edited_run("mark_run", run, marked, state)

    def _mark_tasks(self, run: Run, state: TaskState, tasks: list[TaskRecord], reason: str) -> None:
        released = self.released_by(run, state, tasks)
        marked = [task for task in tasks if task.state != state]
        for task in marked:
            self._mutations.mark(run.record, task, state, f"It was {reason}.")
        self._edited_run("mark", run, marked, state)
        if run.record.reason:
            self._clear(run, released)
        else:
            self._mutations.clear(run.record, released)

    def cancel(self, run: Run) -> None:
        """Stop a run and its tasks. Its owed teardowns still run, unless it is cancelled again. It can be resumed."""
        with self.store.edit():
            if run.refresh().state not in (RunState.QUEUED, RunState.RUNNING):
                raise TinyflowError(f"Run {run.run_id} of DAG {run.dag_id} has already ended as {run.record.state}.")
            self._edited_run("cancel", run, self._mutations.halt(run.record, "cancelled"))

    def awaiting(self, topic: str) -> list[tuple[Run, TaskRecord]]:
        """The tasks that are waiting for a `Signal` with this topic, oldest run first."""
        is_running = RunRecord.state == RunState.RUNNING
        query = TaskRecord.select().join(RunRecord, on=RunRecord.id == TaskRecord.run)
        tasks = self.select(query.where(is_running, TaskRecord.state == TaskState.DEFERRED).order_by(TaskRecord.run))
        waiting = [task for task in tasks if task.signal and task.signal.topic == topic]
        return [(Run(self, run), task) for task in waiting for run in self.store.runs.find(id=task.run)]

    def send_signal(self, run: Run, task: TaskRecord, event: Any = None) -> bool:
        """Let a task that waits for a `Signal` go on, with this `event`. False if that wait is already over."""
        with self.store.edit():
            now = run.task(*task.instance_key)
            is_same_wait = now.signal and (now.try_number, now.resume) == (task.try_number, task.resume)
            if not is_same_wait or (now.due and now.due <= self._now()):
                return False
            data = list(now.resume["data"])
            if event is not None:
                data.append(self.encrypt(self.settings.codec.dumps({"event": event})))
            self.store.tasks.move(now.run, now, TaskState.SCHEDULED, due=None, resume=now.resume | {"data": data})
            self._mutations.revise(run.refresh())
        return True

    def store_output(self, task: TaskRecord, is_final: bool) -> bool:
        """Store more of what a try prints here, for its scheduler on another machine. False if there is yet more."""
        spool = Spool(self.settings, task.spool) if task.spool else None
        with self.store.write():
            return TryLog(self.store, spool, task.run, task.instance_key, task.try_number).store_more(is_final)

    def timers(self, run: RunRecord) -> list[TimerRecord]:
        return self.store.timers.find(run=run.id)

    def set_timer(self, run: RunRecord, name: str, due: datetime | None) -> None:
        """Have the "timer" callbacks of a run's DAG called at a time, whatever its state by then. None cancels that."""
        with self.store.edit():
            if due:
                self.store.timers.replace(run=run.id, name=name, due=due)
            else:
                self.store.timers.delete(run=run.id, name=name)

    def update_asset(self, asset: Asset | str, extra: Mapping[str, Json] | None = None) -> AssetEventRecord:
        """Record an update of an asset, as a task with that outlet would. Text is the asset's name or its uri."""
        if not isinstance(extra, Mapping | None):
            raise TinyflowError(f"The extra of an asset's event must be a JSON object, not {extra!r:.100}.")
        secrets = self.settings.gather("tinyflow_secrets_in", value=extra, settings=self.settings)
        values = {"run": 0, "task_id": "", "map_index": -1, "timestamp": self._now()}
        values["extra"] = Redactor(self.settings, secrets).value(_plain_json(extra or {}, "extra", self.settings))
        with self.store.edit(), self.client().current():
            values |= self._known_asset(asset) if isinstance(asset, str) else asset.describe()
            return AssetEventRecord(id=self.store.asset_events.insert(**values), **values)

    def _known_asset(self, text: str) -> StoredAsset:
        """The uri and name that the DAGs give the asset with this name or uri."""
        given = Asset(text).describe()
        names: set[str] = set()
        partly_known = None  # A reference gives only one of the two.
        for asset in self._used_assets():
            names.update(asset.values())
            if asset.items() & given.items():
                partly_known = given | asset
                if asset.keys() == given.keys():
                    break
        if not partly_known:
            raise AirflowNotFoundException(f"No DAG uses an asset {text!r}.{did_you_mean(text, names)}")
        return partly_known

    def _used_assets(self) -> Iterator[StoredAsset]:
        """Those that DAGs wait for come first, since they need no graph to be read."""
        for dag in self.select(DagRecord.select().where(DagRecord.active, DagRecord.asset_cursor >= 0)):
            yield from asset_leaves(dag.details["assets"])
        for dag in self.dags():
            for spec in self.graph(dag).nodes.values():
                yield from (*spec.inlets, *spec.outlets)

    def set_xcoms(self, run: int, values: Mapping[tuple[str, int, str], tuple[str, int | None] | None]) -> None:
        """Change XComs of the run with this `id`, by task id, map index and key.

        Each value is encoded text and its length, as `TaskRunner.pushed` has them, or None to delete the XCom.
        """
        with self.store.edit():
            for record in self.store.runs.find(id=run):
                for (task_id, map_index, key), value in values.items():
                    if value is None:
                        self.store.xcoms.delete(run=run, task_id=task_id, map_index=map_index, key=key)
                    else:
                        self.store.xcoms.put(run, (task_id, map_index), key, *value)
                if record.owner:  # It has some XComs in memory.
                    self._mutations.revise(record)

    def xcom_text(self, stored: str) -> str:
        """The `value` of an `XComRecord` as the text that `Codec.loads` reads."""
        return self.store.xcoms.open(stored)

    def history(self) -> History:
        """The door for runs that another scheduler has made."""
        return History(self.store, self._mutations, self._now())

    def delete_runs(self, runs: Iterable[Run]) -> None:
        with self.store.edit():
            for run in runs:
                self._mutations.delete(run.record)
                if run.run_id:  # Retention gives only the ids of rows, and its runs are too many to tell of.
                    self._edited_run("delete_run", run)

    # Scheduling

    def serve(self, *, until_idle: bool = False, executor: str | None = None, on_term: str = "leave") -> None:
        """Schedule the DAG folder and the added DAGs until SIGINT, which kills running tasks, or SIGTERM.

        SIGTERM will "leave" them for the next scheduler, "drain" them or "kill" them. If another process has the
        DAG folder, this one takes over when that one ends.
        """
        signals = {signal.SIGINT: "kill", signal.SIGTERM: on_term}
        while not self._closing.is_set():
            try:
                with self.scheduler(executor) as scheduler, scheduler.stopped_by(signals):
                    return self._serve_with(scheduler, until_idle)
            except StorageError as error:
                if self._scheduler and self._scheduler.stopping:
                    raise
                # What we held in memory may be ahead of the database, so start afresh from that, as after a crash.
                if until_idle and not isinstance(error, DatabaseLost):
                    raise
                log.error("%s Trying again shortly.", error)
                self._closing.wait(2)

    @acting_as("scheduler")
    def _serve_with(self, scheduler: Scheduler, until_idle: bool) -> None:
        scheduler.call_watchers(None)
        while not scheduler.has_stopped:
            may_lead = DAG_FOLDER not in scheduler.serves and not self.settings.standalone
            if may_lead and scheduler.board.membership.take_lead():
                scheduler.serve(DAG_FOLDER)
                if not until_idle:
                    scheduler.board.processes.fork_server()  # So that the first tick does not wait for it.
            scheduler.step()
            if self._closing.is_set() and not scheduler.stopping:
                scheduler.stop("drain")
            if until_idle and scheduler.is_idle and not scheduler.expects_work:
                return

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
        self._background_executor = executor
        self._thread = threading.Thread(target=lambda: self.serve(executor=executor), name="tinyflow", daemon=True)
        self._thread.start()

    def recover_orphans(self, copied_too: bool = False) -> None:
        """Record what became of the tries of dead schedulers, and fail the runs of scripts that have died.

        Runs that were in progress in another home, of which this is a copy, are left as they are unless `copied_too`.
        """
        if not _has_orphans(self.store, copied_too):
            return
        with Scheduler(self, "local", passive=True) as scheduler:
            scheduler.adopts_copied = copied_too
            scheduler.step(0)
            with self.store.write():
                for active_run in list(scheduler.board.runs.values()):
                    if not active_run.run.origin.is_served and not active_run.attempts:
                        self._end_orphan(active_run.run)

    def _end_orphan(self, run: RunRecord) -> None:
        if run.state == RunState.RUNNING:
            self._mutations.halt(run, "the program that ran it ended", teardowns=False)
        self.store.callbacks.delete(run=run.id)  # Their code went with the program.
        self.store.runs.change(run, owner=None)


def _has_orphans(store: Store, copied_too: bool) -> bool:
    """Whether a dead scheduler has left a try that has ended, or a run that no other scheduler can take."""
    is_alive = functools.cache(store.presence.is_alive)
    runs = [run for run in store.runs.owned() if not is_alive(run.owner)]
    runs = [run for run in runs if copied_too or not store.presence.is_copied(run.owner)]
    spools: defaultdict[int, list[Spool]] = defaultdict(list)
    for live in store.tasks.live() if runs else ():
        spools[live.run].append(Spool(store.settings, live.spool))
    for run in runs:
        if not spools[run.id] and not run.origin.is_served:
            return True
        if not all(spool.is_locked() for spool in spools[run.id]):
            return True
    return False


# ══ Plugin loading ════════════════════════════════════════════════════════════════════════════════════════════════════
# The bundled plugins and their names, and the command line's entry point. No other section names a plugin.

# Each is a plugin, and lists further `PLUGINS` and the `NAMES` that can be imported from here, by module.
_BUNDLED = ("tinyflow_plugins", "tinyflow_hooks")

# The modules behind those of the engine's own methods that are no part of its job.
_BUNDLED_PARTS = {
    "by_hand": "tinyflow_plugins.runtime.by_hand",
    "cli": "tinyflow_plugins.cli",
    "conf_typos": "tinyflow_plugins.scripts.conf_typos",
    "dag_cli": "tinyflow_plugins.cli.own_dag",
    "dag_test": "tinyflow_plugins.scripts.dag_test",
    "display": "tinyflow_plugins.display",
    "history": "tinyflow_plugins.scripts.history",
    "unpacking": "tinyflow_plugins.scripts.unpacking",
    "waiting": "tinyflow_plugins.scripts.waiting",
    "peewee_drivers": "tinyflow_plugins.databases.peewee_drivers",
    "pickling": "tinyflow_plugins.scripts.pickling",
    "priorities": "tinyflow_plugins.runtime.priorities",
}


def _bundled(part: str) -> types.ModuleType:
    return importlib.import_module(_BUNDLED_PARTS[part])


def _defer_drivers(kind: Any) -> None:
    """Have one of peewee's classes for a server import the drivers that it was not shown, when it is first used."""
    init = kind.init

    def init_with_drivers(self: Any, *arguments: Any, **options: Any) -> None:
        _bundled("peewee_drivers").provide()
        init(self, *arguments, **options)

    kind.init = init_with_drivers


_defer_drivers(peewee.PostgresqlDatabase)
_defer_drivers(peewee.MySQLDatabase)


def bundled_modules() -> list[types.ModuleType]:
    """The bundled plugins."""
    return list(_import_bundled())


@functools.cache
def _import_bundled() -> list[types.ModuleType]:
    modules = list(map(importlib.import_module, _BUNDLED))
    for module in modules:  # It grows meanwhile.
        modules += [importlib.import_module(f"{module.__name__}.{name}") for name in getattr(module, "PLUGINS", ())]
    return modules


def _bundled_plugins() -> _Plugins:
    manager = _Plugins()
    manager.register(_BuiltInExecutors(), "tinyflow")
    for module in bundled_modules():
        manager.register(module)
    return manager


@functools.cache
def _bundled_names() -> dict[str, str]:
    """Each name with its module, from a table, so that a plugin which imports one is not asked half loaded."""
    modules: dict[str, str] = {}
    for package in bundled_modules():
        for module, names in getattr(package, "NAMES", {}).items():
            modules = dict.fromkeys(names.split(), f"{package.__name__}.{module}") | modules
    return modules


def _find_name(name: str) -> Any:
    if name in _bundled_names():
        return getattr(importlib.import_module(_bundled_names()[name]), name)
    for hook in ("tinyflow_operators", "tinyflow_sensors", "tinyflow_hooks"):
        for kind in current_settings().gather(hook):
            if kind.__name__ == name:
                return kind
    return None


if TYPE_CHECKING:
    from tinyflow_hooks.names import *  # noqa: F403
    from tinyflow_plugins.names import *  # noqa: F403
    from tinyflow_plugins.names import DagAttributes, OperatorAttributes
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

    def __dir__():
        return sorted({*globals(), *_bundled_names()})


def main() -> int:
    """The `tinyflow` command."""
    gc.freeze()  # The modules stay until exit, so no collection need look at them, the last one included.
    cli = _bundled("cli")
    gc.freeze()
    return int(cli.main())
