"""Moving a project over from Airflow: its home, its database, and what its tasks still expect of Airflow."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tinyflow import DAG, Context, Serializer, Settings, hookimpl

AIRFLOW_OBJECT = "airflow"  # The type of an imported XCom that is kept as Airflow wrote it.


def _decode(parts: list[Any]) -> Any:
    from tinyflow_plugins.cutover.objects import build

    return build(*parts)


@hookimpl
def tinyflow_serializers() -> Iterable[Serializer]:
    return [Serializer(AIRFLOW_OBJECT, accepts=lambda value: False, encode=list, decode=_decode)]


@hookimpl
def tinyflow_preload() -> Iterable[str]:
    return [f"{__name__}.command"]


@hookimpl
def tinyflow_before_fork(dags: Sequence[DAG], settings: Settings) -> None:
    if any(dag.dialect.name != "tinyflow" for dag in dags):
        from tinyflow_plugins.cutover.command import command_for

        command_for(settings)


@hookimpl
def tinyflow_before_execute(context: Context) -> None:
    runner = context.runner
    if runner.dag.dialect.name != "tinyflow":
        from tinyflow_plugins.cutover.command import put_on_path

        put_on_path(runner.client.settings)
