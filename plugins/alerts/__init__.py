"""Tells people when runs fail, recover, or are late or slow."""

from __future__ import annotations

from tinyflow import Engine, RunRecord, Scheduler, Settings, Watcher, hookimpl

NAMES = {"outbox": "send_alert"}


def has_alert_settings(settings: Settings) -> bool:
    return any(section.startswith("alerts") for section, _ in settings.options())


@hookimpl
def tinyflow_run_ended(engine: Engine, run: RunRecord) -> None:
    if has_alert_settings(engine.settings):
        from tinyflow_plugins.alerts.detect import run_ended

        run_ended(engine, run)


@hookimpl
def tinyflow_watcher(scheduler: Scheduler) -> Watcher:
    from tinyflow_plugins.alerts.watcher import AlertWatcher

    return AlertWatcher(scheduler)
