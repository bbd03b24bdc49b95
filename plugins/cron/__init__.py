"""Crontabs as DAGs, and the scheduler as a system service."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from tinyflow import DAG, Engine, Json, Scheduler, Settings, TaskService, Watcher, hookimpl

NAMES = {"job": "cron_dag CronOperator", "timetable": "CrontabTimetable RebootTimetable"}
SUFFIX = ".crontab"


def _read_dags(path: str, source: bytes) -> Iterable[DAG]:
    from tinyflow_plugins.cron.live import read_dags

    return read_dags(path, source)


def _surroundings(service: TaskService, path: str) -> Json:
    from tinyflow_plugins.cron.live import surroundings

    return surroundings(service.engine, path)


def _failure_to_mail(service: TaskService) -> Json:
    from tinyflow_plugins.cron.streaks import note_failure

    return note_failure(service)


@hookimpl
def tinyflow_dag_files() -> Mapping[str, Callable[[str, bytes], Iterable[DAG]]]:
    return {SUFFIX: _read_dags}


@hookimpl
def tinyflow_requests() -> Mapping[str, Callable[..., Json]]:
    return {"crontab_surroundings": _surroundings, "cron_failure_to_mail": _failure_to_mail}


@hookimpl
def tinyflow_secrets_in_source(text: str, path: str, settings: Settings) -> Iterable[str] | None:
    if not path.endswith(SUFFIX):
        return None
    from tinyflow_plugins.cron.crontab import secrets_in_variables

    return secrets_in_variables(text, settings)


@hookimpl
def tinyflow_operators() -> Iterable[type]:
    from tinyflow_plugins.cron.job import CronOperator

    return [CronOperator]


@hookimpl
def tinyflow_preload(dag: DAG | None) -> Iterable[str]:
    return [] if dag else [f"{__name__}.live"]


@hookimpl
def tinyflow_watcher(engine: Engine, scheduler: Scheduler) -> Watcher | None:
    if not scheduler.serves:
        return None
    from tinyflow_plugins.cron.reboot import RebootWatcher

    return RebootWatcher(engine)
