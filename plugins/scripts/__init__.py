"""What running a DAG object from a script, a notebook or a test needs beyond the engine."""

from __future__ import annotations

from collections.abc import Iterable

from tinyflow import DAG, hookimpl


@hookimpl
def tinyflow_before_resume(dag: DAG, known: Iterable[DAG]) -> None:
    from tinyflow_plugins.scripts.notebook_reload import use_latest_functions

    use_latest_functions(dag, known)
