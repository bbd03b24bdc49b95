"""Shows DAGs, and the progress of runs to whoever waits for them."""

from __future__ import annotations

import sys
from typing import Any

from tinyflow import DAG, Engine, Run, Watcher, hookimpl


def kernel_shell() -> Any:
    """IPython's shell, if this process is a notebook's kernel."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


@hookimpl
def tinyflow_watcher(engine: Engine, run: Run | None) -> Watcher | None:
    from tinyflow_plugins.display.progress import SchedulerLog, TextProgress

    if not engine.settings.getboolean("core", "show_progress", True):
        return None
    if run and kernel_shell():
        from tinyflow_plugins.display.notebook import NotebookProgress

        return NotebookProgress(run)
    return TextProgress(run) if run else SchedulerLog()


def mimebundle(subject: DAG | Run) -> dict[str, str]:
    """How a notebook shows a DAG or a run."""
    from tinyflow_plugins.display import notebook

    return notebook.of_dag(subject) if isinstance(subject, DAG) else notebook.of_run(subject)
