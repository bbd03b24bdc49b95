"""Retention, backups, backfills, the scheduler's health, and answers to "why": all that the CLI and web UI share."""

from __future__ import annotations

from tinyflow import Scheduler, Watcher, hookimpl


@hookimpl
def tinyflow_watcher(scheduler: Scheduler) -> Watcher | None:
    if not scheduler.serves:
        return None
    from tinyflow_plugins.upkeep.caretaker import Caretaker

    return Caretaker(scheduler)
