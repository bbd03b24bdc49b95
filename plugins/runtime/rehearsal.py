"""`dag.test()`, with the arguments and the result that Airflow gives it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from tinyflow import DAG, Engine, Run, TinyflowError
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
    with _in_environment(_entries("CONN", conn_file_path) | _entries("VAR", variable_file_path)):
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


def _entries(kind: str, path: str | None) -> dict[str, str]:
    """A file of Variables or Connections, as the environment variables that would give them."""
    import yaml

    if not path:
        return {}
    readers: dict[str, Any] = {".json": json.loads, ".yaml": yaml.safe_load, ".yml": yaml.safe_load, ".env": _read_env}
    if not (read := readers.get(Path(path).suffix.lower())):
        raise TinyflowError(f"Cannot tell the format of {path}. Its name must end in {', '.join(readers)}.")
    try:
        entries = dict(read(Path(path).read_text("utf-8-sig")) or {})
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        raise TinyflowError(f"Cannot read {path}: {error}. It must map names to values.") from None
    return {
        f"TINYFLOW_{kind}_{name}".upper(): value if isinstance(value, str) else json.dumps(value, default=str)
        for name, value in entries.items()
    }


def _read_env(text: str) -> Any:
    lines = (line.strip() for line in text.splitlines())
    return [[part.strip() for part in line.split("=", 1)] for line in lines if line and not line.startswith("#")]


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
