"""A task that is a Python callable."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tinyflow import AirflowException, BaseOperator, Context
from tinyflow_plugins.runtime.assets import Metadata


def _parameters(function: Callable[..., Any]) -> tuple[Sequence[str], Sequence[str], bool]:
    """The names that it takes by position, those that it takes by keyword, and whether it takes any keyword."""
    if inspect.isfunction(function) and not vars(function):  # Ten times as fast as a signature, on each task's path.
        code = function.__code__
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return names[: code.co_argcount], names[code.co_posonlyargcount :], bool(code.co_flags & inspect.CO_VARKEYWORDS)
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions have none.
        return (), (), False
    positional = [one.name for one in found if one.kind <= one.POSITIONAL_OR_KEYWORD]
    named = [one.name for one in found if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    return positional, named, any(one.kind == one.VAR_KEYWORD for one in found)


def determine_kwargs(function: Callable[..., Any], args: Collection[Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the offered keywords that a function takes, besides what `args` fills."""
    positional, named, takes_any = _parameters(function)
    filled = positional[: len(args)]
    if clash := [name for name in filled if name in offered]:
        dag = offered.get("dag")
        if dag and dag.dialect.name != "tinyflow":
            raise ValueError(
                f"The argument {clash[0]!r} is passed by position, but its name is a context key. Rename it."
            )
    return {name: offered[name] for name in (offered if takes_any else named) if name in offered and name not in filled}


def finish(result: Any, context: Context) -> Any:
    """What a call comes to: a coroutine is run, and the `Metadata` that a generator yields is recorded."""
    if inspect.iscoroutine(result):
        return _run_coroutine(result)
    if not inspect.isgenerator(result):
        return result
    yielded: list[Any] = []
    while True:
        try:
            item = next(result)
        except StopIteration as end:
            return yielded or None if end.value is None else end.value
        item.record(context["outlet_events"]) if isinstance(item, Metadata) else yielded.append(item)


def _run_coroutine(coroutine: Any) -> Any:
    import asyncio

    return asyncio.run(coroutine)


class CallsPython:
    """Calls `python_callable` with `op_args`, `op_kwargs`, and the context keys that its signature names."""

    template_fields: Sequence[str] = ("templates_dict", "op_args", "op_kwargs")

    def set_call(self, function: Callable[..., Any], op_args: Any, op_kwargs: Any, templates_dict: Any = None) -> None:
        if not callable(function):
            raise AirflowException(f"python_callable must be a function, not {function!r}. Pass it without calling it.")
        self.python_callable, self.templates_dict = function, templates_dict
        self.op_args, self.op_kwargs = op_args or (), op_kwargs or {}

    def call(self, context: Context) -> Any:
        context.update(self.op_kwargs, templates_dict=self.templates_dict)
        if "templates_dict" in self.op_kwargs:
            context["templates_dict"] = self.op_kwargs["templates_dict"]
        kwargs = determine_kwargs(self.python_callable, self.op_args, context)
        return finish(self.python_callable(*self.op_args, **kwargs), context)


class PythonOperator(CallsPython, BaseOperator):
    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        op_args: Any = None,
        op_kwargs: Any = None,
        templates_dict: dict[str, Any] | None = None,
        templates_exts: Sequence[str] | None = None,
        show_return_value_in_logs: bool = True,
        provide_context: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.set_call(python_callable, op_args, op_kwargs, templates_dict)
        if templates_exts:
            self.template_ext = templates_exts

    def execute(self, context: Context) -> Any:
        return self.call(context)
