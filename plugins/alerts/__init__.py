"""Tells people when runs fail, recover, or are late or slow."""

from __future__ import annotations

from tinyflow import Engine, RunRecord, Scheduler, Watcher, hookimpl

NAMES = {"outbox": "send_alert"}


@hookimpl
def tinyflow_run_ended(engine: Engine, run: RunRecord) -> None:
    if any(section.startswith("alerts") for section, _ in engine.settings.options()):
        from tinyflow_plugins.alerts.detect import run_ended

        run_ended(engine, run)


@hookimpl
def tinyflow_watcher(scheduler: Scheduler) -> Watcher:
    from tinyflow_plugins.alerts.watcher import AlertWatcher

    return AlertWatcher(scheduler)
