"""For type checkers: what the decorators take and give. Import this only under `TYPE_CHECKING`."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

from tinyflow import DAG, Context, TaskGroup, XComArg
from tinyflow_plugins.operators.options import DagOptions, InterpreterOptions, OperatorOptions, PythonTaskOptions
from tinyflow_plugins.sensors.options import SensorOptions
from tinyflow_plugins.taskflow.tasks import TaskDecorator

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class TaskOutput(XComArg, Generic[R_co]):
    """The result of a task whose function has this return type. At run time it is a plain `XComArg`."""

    def resolve(self, context: Context) -> R_co:
        raise NotImplementedError


class _Unrelated:
    """A type that fits only a parameter which accepts anything."""


class Unannotated(Protocol[R_co]):
    """A task whose function leaves the type of its first parameter open.

    Calls to it are not checked, since a type checker cannot tell which of its parameters the context fills.
    """

    @property
    def function(self) -> Callable[Concatenate[_Unrelated, ...], R_co]: ...


class ShortCircuitTaskOptions(PythonTaskOptions, total=False):
    ignore_downstream_trigger_rules: bool


class SensorTaskOptions(SensorOptions, total=False):
    templates_dict: dict[str, Any] | None


class ExternalTaskOptions(PythonTaskOptions, InterpreterOptions, total=False):
    python: str


class VirtualenvTaskOptions(PythonTaskOptions, InterpreterOptions, total=False):
    requirements: str | Iterable[str] | None
    python_version: str | None
    system_site_packages: bool
    pip_install_options: Sequence[str] | None
    index_urls: str | Collection[str] | None
    venv_cache_path: str | os.PathLike[str] | None


class BashTaskOptions(OperatorOptions, total=False):
    env: Any
    append_env: bool
    output_encoding: str
    skip_on_exit_code: int | Container[int] | None
    skip_exit_code: int | None
    cwd: str | None
    output_processor: Callable[[str], Any] | None


class AnyTaskOptions(
    ShortCircuitTaskOptions, SensorTaskOptions, ExternalTaskOptions, VirtualenvTaskOptions, BashTaskOptions
):
    """The options of every bundled kind of task, for `override`, which does not know its kind."""


class GroupOptions(TypedDict, total=False):
    """Every argument of `TaskGroup` after its id."""

    prefix_group_id: bool
    parent_group: TaskGroup | None
    dag: DAG | None
    default_args: Mapping[str, Any] | None
    tooltip: str
    ui_color: str | None
    ui_fgcolor: str | None
    add_suffix_on_collision: bool
    group_display_name: str
    doc_md: str | None


class MakesTask(Protocol):
    """A task decorator that has been given its options."""

    def __call__(self, function: Callable[P, R], /) -> TaskDecorator[P, R]: ...


# A protocol cannot be generic in its keywords, so each kind of task has its own.


class PythonKind(Protocol):
    @overload
    def __call__(
        self, python_callable: Callable[P, R], **options: Unpack[PythonTaskOptions]
    ) -> TaskDecorator[P, R]: ...
    @overload
    def __call__(self, **options: Unpack[PythonTaskOptions]) -> MakesTask: ...


class ShortCircuitKind(Protocol):
    @overload
    def __call__(
        self, python_callable: Callable[P, R], **options: Unpack[ShortCircuitTaskOptions]
    ) -> TaskDecorator[P, R]: ...
    @overload
    def __call__(self, **options: Unpack[ShortCircuitTaskOptions]) -> MakesTask: ...


class SensorKind(Protocol):
    @overload
    def __call__(
        self, python_callable: Callable[P, R], **options: Unpack[SensorTaskOptions]
    ) -> TaskDecorator[P, R]: ...
    @overload
    def __call__(self, **options: Unpack[SensorTaskOptions]) -> MakesTask: ...


class ExternalKind(Protocol):
    @overload
    def __call__(
        self, python_callable: Callable[P, R], **options: Unpack[ExternalTaskOptions]
    ) -> TaskDecorator[P, R]: ...
    @overload
    def __call__(self, **options: Unpack[ExternalTaskOptions]) -> MakesTask: ...


class VirtualenvKind(Protocol):
    @overload
    def __call__(
        self, python_callable: Callable[P, R], **options: Unpack[VirtualenvTaskOptions]
    ) -> TaskDecorator[P, R]: ...
    @overload
    def __call__(self, **options: Unpack[VirtualenvTaskOptions]) -> MakesTask: ...


class BashKind(Protocol):
    @overload
    def __call__(self, python_callable: Callable[P, R], **options: Unpack[BashTaskOptions]) -> TaskDecorator[P, R]: ...
    @overload
    def __call__(self, **options: Unpack[BashTaskOptions]) -> MakesTask: ...


class MakesDag(Protocol):
    """A `@dag` that has been given its options."""

    def __call__(self, function: Callable[P, object], /) -> Callable[P, DAG]: ...


class DagDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, object], /) -> Callable[P, DAG]: ...
    @overload
    def __call__(self, dag_id: str = "", **options: Unpack[DagOptions]) -> MakesDag: ...
