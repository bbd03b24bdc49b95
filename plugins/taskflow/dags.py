"""`@dag` and `@task_group`: calling the function makes the DAG or group, with the tasks that its body makes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from tinyflow import DAG, NOTSET, Context, Expansion, Lazy, TaskGroup, XComArg


def dag_decorator(dag_class: type[DAG]) -> Callable[..., Any]:
    """`@dag` for one dialect. The function's arguments become params."""

    def dag(dag_id: Any = "", *arguments: Any, **options: Any) -> Any:
        def decorate(function: Callable[..., Any]) -> Callable[..., DAG]:
            @functools.wraps(function)
            def build(*args: Any, **kwargs: Any) -> DAG:
                call = inspect.signature(function).bind(*args, **kwargs)
                call.apply_defaults()
                settings: dict[str, Any] = {"doc_md": function.__doc__} | options
                with dag_class(dag_id or function.__name__, *arguments, **settings) as made:
                    for name, value in call.arguments.items():
                        if call.signature.parameters[name].kind not in _VARIADIC:
                            call.arguments[name] = made.param(name, value)
                    function(*call.args, **call.kwargs)
                return made

            return build

        return dag()(dag_id) if callable(dag_id) else decorate

    return dag


_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
dag = dag_decorator(DAG)


class _MappedArgument(Lazy):
    """What an argument of a mapped group is for the instance that asks."""

    def __init__(self, expansion: Expansion, name: str, default: Any) -> None:
        self._expansion, self._name, self._default = expansion, name, default

    def references(self) -> Iterable[XComArg]:
        return self._expansion.references()

    def resolve(self, context: Context) -> Any:
        computed: set[int] = set()
        picked = self._expansion.pick(context, computed)
        value = picked[self._name] if self._default is NOTSET else picked.get(self._name, self._default)
        return context["task"].render_template(value, context, seen_oids=computed)


class TaskGroupDecorator:
    def __init__(
        self, function: Callable[..., Any], options: dict[str, Any], fixed: dict[str, Any] | None = None
    ) -> None:
        functools.update_wrapper(self, function)
        self.function, self._fixed = function, fixed or {}
        self._options: dict[str, Any] = {
            "group_id": function.__name__,
            "tooltip": function.__doc__ or "",
            "add_suffix_on_collision": True,
        } | options

    def override(self, **options: Any) -> TaskGroupDecorator:
        return TaskGroupDecorator(self.function, self._options | options, self._fixed)

    def partial(self, **kwargs: Any) -> TaskGroupDecorator:
        return TaskGroupDecorator(self.function, self._options, self._fixed | kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """What the function returns, or else the group."""
        with TaskGroup(**self._options) as group:
            result = self.function(*args, **self._fixed, **kwargs)
        return group if result is None else result

    def expand(self, **named: Any) -> Any:
        return self._expand(Expansion(named), dict.fromkeys(named, NOTSET))

    def expand_kwargs(self, rows: Any) -> Any:
        free = (one for one in inspect.signature(self.function).parameters.values() if one.name not in self._fixed)
        defaults = {
            one.name: NOTSET if one.default is one.empty else one.default for one in free if one.kind not in _VARIADIC
        }
        return self._expand(Expansion(rows=rows), defaults)

    def _expand(self, expansion: Expansion, defaults: dict[str, Any]) -> Any:
        arguments = {name: _MappedArgument(expansion, name, default) for name, default in defaults.items()}
        return self.override(expansion=expansion)(**arguments)


def task_group(group_id: Any = None, **options: Any) -> Any:
    """Takes the arguments of `TaskGroup`."""
    if callable(group_id):
        return TaskGroupDecorator(group_id, options)
    return lambda function: TaskGroupDecorator(function, options | ({"group_id": group_id} if group_id else {}))
