"""Airflow's provider packages, hosted on our import names without Airflow itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from tinyflow import AirflowException, BaseOperator, Context, current_client, hookimpl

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

    from tinyflow_plugins.airflow_compat.finder import install_airflow_names

    install_airflow_names()
    return getattr(importlib.import_module(f"airflow.providers.{_DECORATORS[name]}"), f"{name}_task")(*args, **kwargs)


@hookimpl(tryfirst=True)  # So that any plugin's decorator of the same name takes its place.
def tinyflow_task_decorators() -> Mapping[str, Callable[..., Any]]:
    return {name: functools.partial(_decorate, name) for name in _DECORATORS}


def _derives_from(task: BaseOperator, *packages: str) -> bool:
    return any(base.__module__.startswith(packages) for base in type(task).__mro__)


@hookimpl
def tinyflow_before_execute(task: BaseOperator, context: Context) -> None:
    """Providers see Airflow 3, so they keep the ids of remote jobs in its store, in an Airflow 2 DAG as well."""
    if "task_state_store" not in context and _derives_from(task, "airflow.providers.", f"{__name__}."):
        from tinyflow_plugins.runtime.state_store import TaskStateStore

        context["task_state_store"] = TaskStateStore(context.runner)


def hook_class(conn_type: str) -> Any:
    """The connection hook class that an installed provider has for this type of connection, or None."""
    from tinyflow_plugins.providers.catalog import provider_of
    from tinyflow_plugins.providers.registry import ProvidersManager

    if found := ProvidersManager().hooks.get(conn_type):
        return found.load()
    # The operators of common-sql would refuse a bundled connection hook, and blame a provider's age for it.
    runner, name = current_client().runner, provider_of(conn_type)
    if name and runner and not runner.ended_at and _derives_from(runner.task, "airflow.providers.common.sql."):
        advice = f"Install it with: tinyflow providers install {name}"
        raise AirflowException(f"{runner.task.task_type} needs the provider for {conn_type} connections. {advice}")
    return None
