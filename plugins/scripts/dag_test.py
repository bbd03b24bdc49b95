"""`dag.test()`, with the arguments and the result that Airflow gives it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from tinyflow import DAG, Engine, Run
from tinyflow_plugins.connections.transfer import read_connections, read_variables
from tinyflow_plugins.runtime.instances import DagRun


class TestedRun(Run):
    """A `Run` that also answers as Airflow's `DagRun` does, `get_task_instance` for one."""

    __test__ = False

    def __init__(self, run: Run, dag: DAG) -> None:
        vars(self).update(vars(run))
        (self._dag_run,) = DagRun.find(run.dag_id, run.run_id)
        self._dag_run.dag = dag

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_dag_run"), name)


def rehearse(
    engine: Engine,
    dag: DAG,
    /,
    execution_date: datetime | None = None,
    run_conf: Any = None,
    conn_file_path: str | None = None,
    variable_file_path: str | None = None,
    use_executor: bool = False,
    mark_success_pattern: re.Pattern[str] | str | None = None,
    *,
    logical_date: datetime | None = None,
    run_after: datetime | None = None,
) -> Run:
    passed = [name for name in dag.task_ids if mark_success_pattern and re.fullmatch(mark_success_pattern, name)]
    with _in_environment(_as_variables(conn_file_path, variable_file_path)):
        run = engine.run(
            dag,
            conf=run_conf,
            logical_date=logical_date or execution_date or run_after,
            executor=engine.settings.get("core", "executor") if use_executor else None,
            check=False,
            test=True,
            mark_success=passed,
        )
    return TestedRun(run, dag)


def _as_variables(conn_file: str | None, variable_file: str | None) -> dict[str, str]:
    """The environment variables that give the files' Connections and Variables, to task processes too."""
    connections = read_connections(Path(conn_file)) if conn_file else {}
    variables = read_variables(Path(variable_file)) if variable_file else {}
    return {f"TINYFLOW_CONN_{name.upper()}": one.as_json() for name, one in connections.items()} | {
        f"TINYFLOW_VAR_{name.upper()}": one.value for name, one in variables.items()
    }


@contextmanager
def _in_environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
