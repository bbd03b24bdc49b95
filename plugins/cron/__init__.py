"""From a crontab to DAGs, and the scheduler as a system service."""

from __future__ import annotations

from collections.abc import Iterable

from tinyflow import Engine, Scheduler, Watcher, hookimpl

NAMES = {"job": "cron_dag CronOperator", "timetable": "CrontabTimetable RebootTimetable"}


@hookimpl
def tinyflow_operators() -> Iterable[type]:
    from tinyflow_plugins.cron.job import CronOperator

    return [CronOperator]


@hookimpl
def tinyflow_preload() -> Iterable[str]:
    return [f"{__name__}.job"]


@hookimpl
def tinyflow_watcher(engine: Engine, scheduler: Scheduler) -> Watcher | None:
    if not scheduler.serves:
        return None
    from tinyflow_plugins.cron.reboot import RebootWatcher

    return RebootWatcher(engine)
