"""Shows the progress of runs to whoever waits for them."""

from __future__ import annotations

from tinyflow import Engine, Run, Watcher, hookimpl


@hookimpl
def tinyflow_watcher(engine: Engine, run: Run | None) -> Watcher | None:
    from tinyflow_plugins.display.progress import RunProgress, SchedulerLog

    if not engine.settings.getboolean("core", "show_progress", True):
        return None
    return RunProgress(run) if run else SchedulerLog()
