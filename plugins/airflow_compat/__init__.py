"""Airflow's import names, as aliases of our own. No package called `airflow` is shipped."""

from __future__ import annotations

from collections.abc import Iterable

from tinyflow import DAG, hookimpl

NAMES = {
    "finder": "install_airflow_names",
    "legacy_helpers": "days_ago apply_defaults conf get_parsing_context trigger_dag State TaskInstanceState "
    "DagRunState WeightRule LoggingMixin",
    "dagbag": "DagBag",
    "dialects": "Dataset DatasetAlias DatasetOrTimeSchedule",
}


@hookimpl
def tinyflow_preload(dag: DAG | None) -> Iterable[str]:
    if dag:
        return []
    return [f"{__name__}.{name}" for name in ("finder", "dialects", "legacy_helpers")]


@hookimpl
def tinyflow_before_import() -> None:
    from tinyflow_plugins.airflow_compat.finder import install_airflow_names

    install_airflow_names()
