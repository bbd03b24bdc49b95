"""Airflow's provider packages, hosted on our import names without Airflow itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from tinyflow import hookimpl

COMMANDS = {"providers": "providers.cli:providers"}

# Listed here because asking the installed providers would slow every DAG file that says `@task.bash`.
_DECORATORS = {
    "analytics": "common.sql.decorators.analytics",
    "docker": "docker.decorators.docker",
    "kubernetes": "cncf.kubernetes.decorators.kubernetes",
    "kubernetes_cmd": "cncf.kubernetes.decorators.kubernetes_cmd",
    "pyspark": "apache.spark.decorators.pyspark",
    "sftp_sensor": "sftp.decorators.sensors.sftp",
    "snowpark": "snowflake.decorators.snowpark",
    "sql": "common.sql.decorators.sql",
}


def _decorate(name: str, /, *args: Any, **kwargs: Any) -> Any:
    import importlib

    from tinyflow_plugins.airflow_names.finder import install_airflow_names

    install_airflow_names()
    return getattr(importlib.import_module(f"airflow.providers.{_DECORATORS[name]}"), f"{name}_task")(*args, **kwargs)


@hookimpl(tryfirst=True)  # So that any plugin's decorator of the same name takes its place.
def tinyflow_task_decorators() -> Mapping[str, Callable[..., Any]]:
    return {name: functools.partial(_decorate, name) for name in _DECORATORS}


def hook_class(conn_type: str) -> Any:
    """The connection hook class that an installed provider has for this type of connection, or None."""
    from tinyflow_plugins.providers.registry import ProvidersManager

    found = ProvidersManager().hooks.get(conn_type)
    return found and found.load()
