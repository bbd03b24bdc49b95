"""`@task` and its kin: calling the function makes a task, and gives its result to pass to others."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tinyflow
from tinyflow import (
    DIALECTS,
    AirflowException,
    AirflowSkipException,
    BaseOperator,
    Context,
    Expansion,
    MappedOperator,
    XComArg,
    current_group,
    current_settings,
    did_you_mean,
)
from tinyflow_plugins.operators.bash import BashOperator
from tinyflow_plugins.operators.python import CallsPython, PythonOperator


class DecoratedOperator(BaseOperator):
    """The first base of an operator that a decorator makes: its mapped arguments are the function's."""

    template_fields: Sequence[str] = ("op_args", "op_kwargs")

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        op_args: Any = None,
        op_kwargs: Any = None,
        kwargs_to_upstream: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.python_callable, self.op_args, self.op_kwargs = python_callable, op_args or (), op_kwargs or {}
        super().__init__(**(kwargs_to_upstream or {}), **kwargs)

    @classmethod
    def mapped_arguments(cls, partial: dict[str, Any], picked: dict[str, Any]) -> dict[str, Any]:
        return partial | {"op_kwargs": partial["op_kwargs"] | picked}

    def get_python_source(self) -> str:
        """For decorators that send the function elsewhere, such as `@task.docker`."""
        from tinyflow_plugins.operators.isolated import source_of

        return source_of(self.python_callable)


class _BashFunction(BashOperator, CallsPython):
    """Runs the command that its function returns."""

    template_fields: Sequence[str] = ("op_args", "op_kwargs", "env", "cwd")

    def __init__(self, *, python_callable: Any, op_args: Any = None, op_kwargs: Any = None, **kwargs: Any) -> None:
        super().__init__(bash_command=None, **kwargs)
        self.set_call(python_callable, op_args, op_kwargs)

    def execute(self, context: Context) -> Any:
        from tinyflow_plugins.operators.shell_guard import check_field, check_returned

        if not isinstance(template := self.call(context), str) or not template.strip():
            raise TypeError(f"A @task.bash function must return the command as text, not {template!r}.")
        check_returned(template, context)
        self.bash_command = context.runner.rendered["bash_command"] = self.render_template(template, context)
        check_field(self, "bash_command", template, context)
        return super().execute(context)


class _PythonDecoratedOperator(PythonOperator):
    """The usual one is written out, so that it is sent to other processes by name."""

    custom_operator_name = "@task"
    mapped_arguments = vars(DecoratedOperator)["mapped_arguments"]


@functools.cache
def _decorated_class(kind: str, operator: str) -> type[BaseOperator]:
    """The operator, with a name of its own and with `expand` going to the function's arguments."""
    if kind == "python":
        return _PythonDecoratedOperator
    base = _BashFunction if kind == "bash" else getattr(tinyflow, operator)
    members: dict[str, Any] = {"custom_operator_name": f"@task.{kind}"}
    members |= {"__module__": __name__, "mapped_arguments": vars(DecoratedOperator)["mapped_arguments"]}
    return type(f"_{kind.title().replace('_', '')}DecoratedOperator", (base,), members)


def _returns_mapping(function: Callable[..., Any]) -> bool:
    """Whether it is annotated to return a dict, which in Airflow implies `multiple_outputs`."""
    annotation = getattr(function, "__annotations__", {}).get("return")
    if isinstance(annotation, str):
        head = re.split(r"[\[|]", annotation)[0].strip()
        if "|" in re.sub(r"\[.*\]", "", annotation):
            return False
        named = getattr(function, "__globals__", {}).get(head)
        annotation = dict if head.rpartition(".")[2] in ("dict", "Dict", "Mapping") else named
    kind = getattr(annotation, "__origin__", annotation)
    return isinstance(kind, type) and issubclass(kind, Mapping)


def _is_required(parameter: inspect.Parameter) -> bool:
    variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not variadic


def _fills(function: Callable[..., Any], count: int) -> bool:
    """Whether so many positional arguments plainly fit, as they mostly do. A signature is slow to make."""
    if not inspect.isfunction(function) or vars(function) or (code := function.__code__).co_kwonlyargcount:
        return False
    return count == code.co_argcount or (count > code.co_argcount and bool(code.co_flags & inspect.CO_VARARGS))


def _is_context_key(name: str) -> bool:
    makers = current_settings().context_makers
    return name == "templates_dict" or any(name in makers(dialect, True) for dialect in DIALECTS.values())


class TaskDecorator:
    """A function that has become a kind of task. The plain function is in `function`."""

    def __init__(self, function: Callable[..., Any], operator_class: type[BaseOperator], **options: Any) -> None:
        if not callable(function):
            raise TypeError(f"A task decorator takes a function, and keyword arguments only; not {function!r}.")
        functools.update_wrapper(self, function)
        self.function, self.operator_class = function, operator_class
        self.kwargs: dict[str, Any] = {
            "task_id": getattr(function, "__name__", type(function).__name__).strip("<>")
        } | options
        if self.kwargs.get("multiple_outputs") is None:
            self.kwargs["multiple_outputs"] = _returns_mapping(function) or None
        self.op_kwargs: dict[str, Any] = {}
        self.finishers: tuple[Callable[[BaseOperator], Any], ...] = ()

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def _with(self, **changes: Any) -> TaskDecorator:
        vars(twin := object.__new__(type(self))).update(vars(self), **changes)
        return twin

    def override(self, **options: Any) -> TaskDecorator:
        """The same function with other operator arguments."""
        return self._with(kwargs=self.kwargs | options)

    def then(self, finisher: Callable[[BaseOperator], Any]) -> TaskDecorator:
        """The same function, with something done to each task that it makes."""
        return self._with(finishers=(*self.finishers, finisher))

    def _make(self, build: Callable[..., BaseOperator], **arguments: Any) -> XComArg:
        options = {name: value for name, value in self.kwargs.items() if value is not None}
        if group := options.get("task_group") or current_group(options.get("dag")):
            options["task_id"] = group.free_id(options["task_id"])
        if self.function.__doc__ and not any(name.startswith("doc") for name in options):
            options["doc_md"] = self.function.__doc__
        made = build(**options | arguments, python_callable=self.function)
        for finish in self.finishers:
            finish(made)
        return made.output

    def _check(self, args: Sequence[Any], kwargs: Mapping[str, Any], complete: bool) -> None:
        """Report a bad call when the DAG is written, not when the task runs."""
        if not kwargs and _fills(self.function, len(args)):
            return
        try:
            given = self.signature.bind_partial(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{self.kwargs['task_id']}(): {error}") from None
        for name, one in self.signature.parameters.items() if complete else ():
            if name not in given and _is_required(one) and not _is_context_key(name):
                raise TypeError(f"{self.kwargs['task_id']}(): missing a required argument: {name!r}")

    def __call__(self, *args: Any, **kwargs: Any) -> XComArg:
        self._check(args, kwargs := self.op_kwargs | kwargs, complete=True)
        return self._make(self.operator_class, op_args=args, op_kwargs=kwargs)

    def partial(self, **kwargs: Any) -> TaskDecorator:
        """Fix some arguments, before `expand`."""
        self._check((), kwargs, complete=False)
        return self._with(op_kwargs=self.op_kwargs | kwargs)

    def expand(self, **named: Any) -> XComArg:
        """One instance for each combination of the elements of these lists, dicts or results."""
        self._check((), self.op_kwargs | named, complete=True)
        return self._expand(Expansion(named))

    def expand_kwargs(self, rows: Any, *, strict: bool = True) -> XComArg:
        """One instance for each dict of arguments."""
        return self._expand(Expansion(rows=rows, fixed=self.op_kwargs if strict else ()))

    def _expand(self, expansion: Expansion) -> XComArg:
        return self._make(functools.partial(MappedOperator, self.operator_class, expansion), op_kwargs=self.op_kwargs)


def task_decorator_factory(
    python_callable: Callable[..., Any] | None = None, *, decorated_operator_class: type[BaseOperator], **options: Any
) -> Any:
    """A decorator, for use with or without arguments, that makes tasks of this class."""
    if python_callable is None:
        return lambda function: TaskDecorator(function, decorated_operator_class, **options)
    return TaskDecorator(python_callable, decorated_operator_class, **options)


def bundled_decorator(kind: str, operator: str) -> Callable[..., Any]:
    def decorate(python_callable: Callable[..., Any] | None = None, **options: Any) -> Any:
        return task_decorator_factory(
            python_callable, decorated_operator_class=_decorated_class(kind, operator), **options
        )

    return decorate


def _skip_when(
    condition: Callable[[Context], Any], answer: bool, message: str
) -> Callable[[TaskDecorator], TaskDecorator]:
    def guard(made: BaseOperator) -> None:
        def check(context: Context, earlier: Any = made._pre_execute_hook) -> None:
            if bool(condition(context)) == answer:
                raise AirflowSkipException(message)
            if earlier:
                earlier(context)

        made._pre_execute_hook = check
        if isinstance(made, MappedOperator):
            made.partial_kwargs["pre_execute"] = check

    def decorate(decorated: TaskDecorator) -> TaskDecorator:
        if not isinstance(decorated, TaskDecorator):
            raise TypeError("@task.run_if and @task.skip_if go above a @task decorator.")
        return decorated.then(guard)

    return decorate


class _Task:
    """`@task` makes a Python task, and `@task.x` one of the kind that a plugin has registered as "x"."""

    def __call__(self, python_callable: Callable[..., Any] | None = None, **options: Any) -> Any:
        return bundled_decorator("python", PythonOperator.__name__)(python_callable, **options)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in (known := current_settings().merge("tinyflow_task_decorators")):
            hint = did_you_mean(name, known) or " Install the plugin or provider that has it."
            raise AttributeError(f"There is no @task.{name}.{hint}")
        return known[name]  # type: ignore[no-any-return]

    def run_if(self, condition: Callable[[Context], Any], skip_message: str | None = None) -> Any:
        return _skip_when(condition, False, skip_message or "Its run_if condition is false.")

    def skip_if(self, condition: Callable[[Context], Any], skip_message: str | None = None) -> Any:
        return _skip_when(condition, True, skip_message or "Its skip_if condition is true.")


task = _Task()


def _as_task(function: Any) -> TaskDecorator:
    if hasattr(function, "expand") and not isinstance(function, TaskDecorator):
        raise AirflowException("A task group cannot be a setup or teardown. Mark tasks inside it.")
    return function if isinstance(function, TaskDecorator) else task(function)


def setup(function: Any) -> TaskDecorator:
    """A task that makes something which a teardown later removes."""
    return _as_task(function).then(BaseOperator.as_setup)


def teardown(function: Any = None, *, on_failure_fail_dagrun: bool = False) -> Any:
    """A task that runs once the work is over, however that went, if one of its setups succeeded."""
    if function is None:
        return functools.partial(teardown, on_failure_fail_dagrun=on_failure_fail_dagrun)
    return _as_task(function).then(lambda made: made.as_teardown(on_failure_fail_dagrun=on_failure_fail_dagrun))
