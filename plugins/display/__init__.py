"""Shows DAGs, and the progress of runs to whoever waits for them."""

from __future__ import annotations

import sys
from typing import Any

from tinyflow import DAG, Engine, Run, Watcher, hookimpl


def kernel_shell() -> Any:
    """IPython's shell if this process is a notebook's kernel, or else None."""
    if "IPython" not in sys.modules:
        return None
    shell = sys.modules["IPython"].get_ipython()
    return shell if hasattr(shell, "kernel") else None


@hookimpl
def tinyflow_watcher(engine: Engine, run: Run | None) -> Watcher | None:
    from tinyflow_plugins.display.progress import SchedulerLog, TextProgress

    if not engine.settings.getboolean("core", "show_progress", True):
        return None
    if run is None:
        return SchedulerLog()
    if kernel_shell():
        from tinyflow_plugins.display.notebook import NotebookProgress

        return NotebookProgress(run)
    return TextProgress(run)


def mimebundle(subject: DAG | Run) -> dict[str, str]:
    """What a notebook shows for a DAG or a run, by media type."""
    from tinyflow_plugins.display import notebook

    if isinstance(subject, DAG):
        return notebook.dag_bundle(subject)
    return notebook.run_bundle(subject)
