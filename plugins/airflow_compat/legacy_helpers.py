"""Small helpers of Airflow's that DAG files lean on."""

from __future__ import annotations

import json
import logging
import pkgutil
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from enum import StrEnum
from typing import Any, ClassVar, NamedTuple

from tinyflow import (
    FINISHED,
    NOTSET,
    AirflowException,
    RunState,
    T,
    TaskState,
    current_client,
    current_settings,
    to_aware,
    to_pendulum,
    to_zone,
)
from tinyflow_plugins.runtime.instances import DagRun

VERSION = "3.4.1"  # The Airflow whose behaviour provider packages may count on.


def days_ago(n: int, hour: int = 0, minute: int = 0, second: int = 0, microsecond: int = 0) -> datetime:
    """Midnight UTC, `n` days back."""
    return datetime.now(UTC).replace(hour=hour, minute=minute, second=second, microsecond=microsecond) - timedelta(n)


def apply_defaults(function: T) -> T:
    """Every operator's `__init__` gets its `default_args` anyway."""
    return function


def is_venv_installed() -> bool:
    return True


def check_cycle(dag: Any) -> None:
    dag.topological_sort()


def chunks(items: Sequence[T], chunk_size: int) -> Iterator[Sequence[T]]:
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}.")
    return (items[start : start + chunk_size] for start in range(0, len(items), chunk_size))


def merge_dicts(dict1: dict[Any, Any], dict2: dict[Any, Any]) -> dict[Any, Any]:
    """A new dict with both, merged at every depth. The second wins."""
    nested = (key for key in dict2 if isinstance(dict1.get(key), dict) and isinstance(dict2[key], dict))
    return dict1 | dict2 | {key: merge_dicts(dict1[key], dict2[key]) for key in nested}


class _ParsingContext(NamedTuple):
    dag_id: str | None = None
    task_id: str | None = None


def get_parsing_context() -> _ParsingContext:
    """One import serves many tasks, so a file is always asked for all of its DAGs."""
    return _ParsingContext()


def trigger_dag(
    dag_id: str,
    run_id: str | None = None,
    conf: dict[str, Any] | str | None = None,
    execution_date: datetime | None = None,
    replace_microseconds: bool = True,
    *,
    logical_date: datetime | None = None,
    triggered_by: Any = None,
) -> DagRun:
    """Queue a run of a DAG."""
    date = to_aware(logical_date or execution_date or datetime.now(UTC))
    date = date.replace(microsecond=0) if replace_microseconds else date
    conf = json.loads(conf) if isinstance(conf, str) else conf
    return DagRun(
        current_client().request("trigger", dag_id=dag_id, run_id=run_id, conf=conf, logical_date=date.timestamp())
    )


class _Places:
    """The constants of `airflow.settings`."""

    AIRFLOW_HOME = property(lambda self: str(current_settings().home))
    DAGS_FOLDER = property(lambda self: conf.get("core", "dags_folder"))
    PLUGINS_FOLDER = property(lambda self: conf.get("core", "plugins_folder"))
    TIMEZONE = property(lambda self: to_zone(conf.get("core", "default_timezone")))


places = _Places()


class LoggingMixin:
    def __init__(self, context: Any = None) -> None:
        pass

    @property
    def log(self) -> logging.Logger:
        return logging.getLogger(f"{type(self).__module__}.{type(self).__name__}")


class WeightRule(StrEnum):
    DOWNSTREAM = "downstream"
    UPSTREAM = "upstream"
    ABSOLUTE = "absolute"


class _States:
    """`State.SUCCESS` and its kin, with the sets that group them."""

    NONE = None
    task_states = (None, *TaskState)
    finished = FINISHED
    unfinished = frozenset(task_states) - FINISHED
    failed_states = frozenset({TaskState.FAILED, TaskState.UPSTREAM_FAILED})
    success_states = frozenset({TaskState.SUCCESS, TaskState.SKIPPED})


State = type("State", (_States,), dict(TaskState.__members__))
TaskInstanceState, DagRunState = TaskState, RunState


class AirflowConfigException(AirflowException):
    pass


class _Configuration:
    """Airflow's `conf`: our settings, except that an option with no value and no fallback is an error."""

    FALLBACKS: ClassVar[dict[tuple[str, str], str]] = {
        ("core", "security"): "",
        ("email", "ssl_context"): "default",
        ("operators", "default_queue"): "default",
    }

    def _read(self, getter: str, section: str, key: str, fallback: Any) -> Any:
        settings, option = current_settings(), (section.lower(), key.lower())
        if option[1] in ("dags_folder", "plugins_folder"):
            return str(settings.folder(option[1]))
        if (value := getattr(settings, getter)(*option, self.FALLBACKS.get(option, fallback))) is NOTSET:
            from tinyflow_plugins.providers.registry import default_setting

            value = default_setting(*option, getter)
        if value is NOTSET:
            raise AirflowConfigException(f"[{section}] {key} is not set. Set it in tinyflow.cfg, or pass fallback=.")
        return value

    def get(self, section: str, key: str, fallback: Any = NOTSET, **options: Any) -> Any:
        return self._read("get", section, key, fallback)

    def getint(self, section: str, key: str, fallback: Any = NOTSET) -> Any:
        return self._read("getint", section, key, fallback)

    def getfloat(self, section: str, key: str, fallback: Any = NOTSET) -> Any:
        return self._read("getfloat", section, key, fallback)

    def getboolean(self, section: str, key: str, fallback: Any = NOTSET) -> Any:
        return self._read("getboolean", section, key, fallback)

    def getjson(self, section: str, key: str, fallback: Any = None, **options: Any) -> Any:
        return json.loads(text) if (text := self.get(section, key, None)) else fallback

    def getimport(self, section: str, key: str, fallback: Any = NOTSET, **options: Any) -> Any:
        return pkgutil.resolve_name(path) if (path := self.get(section, key, fallback)) else None

    get_mandatory_value = get

    def has_option(self, section: str, key: str) -> bool:
        return self.get(section, key, None) is not None


conf: _Configuration = _Configuration()


class Timezone:
    """The functions of `airflow.utils.timezone`."""

    utc = UTC

    @staticmethod
    def utcnow() -> datetime:
        return datetime.now(UTC)

    @staticmethod
    def datetime(*args: Any, **kwargs: Any) -> Any:
        return to_aware(datetime(*args, **kwargs))

    @staticmethod
    def parse(string: str, timezone: Any = None) -> Any:
        import pendulum

        return pendulum.parse(string, tz=timezone or "UTC", strict=False)

    @staticmethod
    def convert_to_utc(value: Any) -> Any:
        return value and to_pendulum(to_aware(value))

    @staticmethod
    def coerce_datetime(value: Any, tz: tzinfo | None = None) -> Any:
        import pendulum

        return value and pendulum.instance(to_aware(value, tz))

    @staticmethod
    def make_aware(value: Any, timezone: tzinfo | None = None) -> Any:
        return value and to_aware(value, timezone)

    @staticmethod
    def make_naive(value: Any, timezone: tzinfo | None = None) -> Any:
        return value.astimezone(timezone or to_zone(conf.get("core", "default_timezone"))).replace(tzinfo=None)

    @staticmethod
    def is_naive(value: Any) -> bool:
        return value.utcoffset() is None

    @staticmethod
    def is_localized(value: Any) -> bool:
        return value.utcoffset() is not None
