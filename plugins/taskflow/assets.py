"""`@asset`: a function that is a DAG of one task, and the asset that it updates."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from typing import Any

from tinyflow import DAG, Asset, AssetAll, AssetAny, AssetCondition, Context
from tinyflow_plugins.operators.python import PythonOperator, finish
from tinyflow_plugins.taskflow.tasks import TaskDecorator


class _AssetOperator(PythonOperator):
    """Its function can take `self`, `context`, and any other asset by that asset's name."""

    custom_operator_name = "@asset"

    def call(self, context: Context) -> Any:
        given = {"self": self.outlets[0], "context": context}
        names = inspect.signature(self.python_callable).parameters
        arguments = {
            name: given[name] if name in given else _latest(name, context)
            for name in names
            if name in given or Asset.ref(name=name) in self.inlets
        }
        return finish(self.python_callable(**arguments), context)


def _latest(name: str, context: Context) -> Asset:
    events = context["inlet_events"][Asset.ref(name=name)]
    return events[-1].asset if events else Asset(name)


class AssetDefinition:
    """Stands for its asset in schedules, inlets and outlets."""

    def __init__(self, function: Any, outlets: list[Asset], dag: DAG) -> None:
        self.asset, self.dag = outlets[0], dag
        self.name, self.uri = self.asset.name, self.asset.uri
        self.condition: AssetCondition = AssetAll(*outlets)
        options: dict[str, Any] = (
            function.kwargs if isinstance(function, TaskDecorator) else {"task_id": function.__name__}
        )
        self.function = function.function if isinstance(function, TaskDecorator) else function
        parameters = inspect.signature(self.function).parameters.values()
        inlets = [
            Asset.ref(name=one.name)
            for one in parameters
            if one.name not in ("self", "context") and one.default is one.empty
        ]
        with dag:
            _AssetOperator(**{**options, "inlets": inlets, "outlets": outlets}, python_callable=self.function)

    def __and__(self, other: Any) -> AssetCondition:
        return AssetAll(self, other)

    def __or__(self, other: Any) -> AssetCondition:
        return AssetAny(self, other)


class AssetDecorator:
    """`@asset` for one dialect. Its other arguments are the DAG's."""

    def __init__(self, dag_class: type[DAG]) -> None:
        self._dag_class = dag_class

    def __call__(
        self,
        function: Callable[..., Any] | None = None,
        *,
        name: str = "",
        uri: str = "",
        group: str = "asset",
        extra: Any = None,
        **options: Any,
    ) -> Any:
        def decorate(function: Any) -> Any:
            made = Asset(name or function.__name__, uri, group=group, extra=extra)
            return self.multi(outlets=[made], **{"dag_id": made.name} | options)(function)

        return decorate(function) if function else decorate

    def multi(self, *, outlets: Collection[Asset], dag_id: str = "", schedule: Any = None, **options: Any) -> Any:
        """For a function that updates several assets."""
        return lambda function: AssetDefinition(
            function, list(outlets), self._dag_class(dag_id or function.__name__, schedule=schedule, **options)
        )


asset = AssetDecorator(DAG)
