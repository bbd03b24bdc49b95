"""Decorators that make tasks, groups, DAGs and assets out of functions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tinyflow import hookimpl

NAMES = {
    "tasks": "task setup teardown DecoratedOperator TaskDecorator task_decorator_factory",
    "dags": "dag task_group",
    "assets": "asset",
}

_KINDS = {
    "python": "PythonOperator",
    "branch": "BranchPythonOperator",
    "short_circuit": "ShortCircuitOperator",
    "sensor": "PythonSensor",
    "virtualenv": "PythonVirtualenvOperator",
    "external_python": "ExternalPythonOperator",
    "branch_virtualenv": "BranchPythonVirtualenvOperator",
    "branch_external_python": "BranchExternalPythonOperator",
    "bash": "BashOperator",
}


@hookimpl
def tinyflow_preload() -> Iterable[str]:
    return [f"{__name__}.{name}" for name in ("tasks", "dags")]


@hookimpl
def tinyflow_task_decorators() -> Mapping[str, Callable[..., Any]]:
    from tinyflow_plugins.taskflow.tasks import bundled_decorator

    return {name: bundled_decorator(name, operator) for name, operator in _KINDS.items()}
