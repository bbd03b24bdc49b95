"""Airflow's form of plugin, and the same in terms of our plugin hooks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import pluggy

from tinyflow import hookimpl

listener_hookimpl = pluggy.HookimplMarker("airflow")


class AirflowPlugin:
    """A subclass gives its `macros` as `{{ macros.NAME.function }}`, and its `listeners`.

    A timetable needs no registering: the DAG file imports it.
    """

    name: str | None = None
    macros: Sequence[Any] = ()
    listeners: Sequence[Any] = ()
    timetables: Sequence[type] = ()
    operators: Sequence[type] = ()
    sensors: Sequence[type] = ()
    hooks: Sequence[type] = ()

    @classmethod
    def on_load(cls, *args: Any, **kwargs: Any) -> None:
        """Called in each process that loads the plugin."""


class Adapter:
    """An `AirflowPlugin` as one of ours."""

    def __init__(self, kind: type[AirflowPlugin]) -> None:
        if not kind.name:
            raise ValueError(f"The AirflowPlugin {kind.__name__} has no name. Give it one.")
        self.kind = kind
        kind().on_load()

    def ignored(self) -> list[str]:
        """The parts, such as web views, that tinyflow has no place for."""
        own = (name for name, value in vars(self.kind).items() if isinstance(value, list | tuple) and value)
        return [name for name in own if not (hasattr(AirflowPlugin, name) or name.startswith("_"))]

    @hookimpl
    def tinyflow_macros(self) -> Mapping[str, Any]:
        macros = {macro.__name__: macro for macro in self.kind.macros}
        return {str(self.kind.name): SimpleNamespace(**macros)} if macros else {}

    @hookimpl
    def tinyflow_listeners(self) -> Iterable[Any]:
        return self.kind.listeners

    @hookimpl
    def tinyflow_operators(self) -> Iterable[type]:
        return [*self.kind.operators, *self.kind.sensors]

    @hookimpl
    def tinyflow_hooks(self) -> Iterable[type]:
        return self.kind.hooks
