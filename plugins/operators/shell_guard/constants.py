"""Finds the author's own text in a command that Python code has built."""

from __future__ import annotations

import dis
import inspect
import itertools
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tinyflow import BaseOperator
from tinyflow_plugins.operators.shell_guard.conf import Origin, strings_in

_PLACEHOLDER = re.compile(r"\n|\{\{.*?\}\}|\{%.*?%\}|(?<![{$])\{\w*\}|%s")
_LOADS_A_NAME = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_BORROW")
_ONLY_INSPECTS = ("BINARY_SUBSCR", "COMPARE_OP", "CONTAINS_OP")
_OUTSIDE_A_WORD = r"(?:(?<![^\W_])|(?![^\W_]))"
_DEEPEST_CALL = 2


@dataclass(frozen=True)
class Maker:
    """A function that may have built a command, and those of its arguments that the DAG file spells out."""

    function: Any
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, unrendered: BaseOperator, computed: Container[int]) -> Maker:
        """`computed` holds the ids of the values that came from other tasks."""
        function = getattr(unrendered, "python_callable", None)
        positional = getattr(unrendered, "op_args", None)
        named = getattr(unrendered, "op_kwargs", None)
        arguments: dict[str, Any] = {}
        if (
            isinstance(function, FunctionType)
            and isinstance(positional, list | tuple)
            and id(positional) not in computed
        ):
            arguments |= zip(inspect.signature(function).parameters, positional, strict=False)
        if isinstance(named, dict) and id(named) not in computed:
            arguments |= named
        return cls(function, {name: value for name, value in arguments.items() if id(value) not in computed})


def origins_in(command: str, makers: Iterable[Maker]) -> bytes:
    """An `Origin` for each character. Each constant of a function accounts for one place in the command."""
    origins = bytearray([Origin.UNKNOWN]) * len(command)
    for maker in makers:
        constants = list(_constants(maker, depth=0))
        if command.strip() in map(str.strip, constants):
            return bytes([Origin.WRITTEN]) * len(command)
        at = 0
        for part in _parts(constants):
            found = _find(part, command, at)
            if not found and any(char.isalpha() for char in part):
                found = _find(part, command, 0)  # Words may be put together in another order than they are loaded.
            if found:
                origins[found.start() : found.end()] = bytes([Origin.WRITTEN]) * len(part)
                at = found.end()
    for run in re.finditer(bytes([Origin.UNKNOWN]) + b"+", bytes(origins)):
        if not command[run.start() : run.end()].strip(" "):  # The spaces that were stripped off the constants.
            origins[run.start() : run.end()] = bytes([Origin.WRITTEN]) * len(run[0])
    return bytes(origins)


def _parts(constants: list[str]) -> list[str]:
    parts = [part.strip() for constant in constants for part in _PLACEHOLDER.split(constant)]
    return [part for part in parts if part]


def _find(part: str, command: str, at: int) -> re.Match[str] | None:
    """A match never starts or ends in the middle of a word, which would hide that word."""
    if part not in command:
        return None
    return re.compile(_OUTSIDE_A_WORD + re.escape(part) + _OUTSIDE_A_WORD).search(command, at)


def _constants(maker: Maker, depth: int) -> Iterator[str]:
    if isinstance(maker.function, FunctionType) and depth <= _DEEPEST_CALL:
        scope = _scope(maker.function) | dict(maker.arguments)
        yield from _loaded_by(maker.function.__code__, maker.function, scope, depth)


def _loaded_by(code: CodeType, function: FunctionType, scope: dict[str, Any], depth: int) -> Iterator[str]:
    """The strings that code loads: its literals, and those of the names and helpers that its module defines."""
    value = None
    steps = list(dis.get_instructions(code))
    for step, following in itertools.pairwise([*steps, steps[0]]):
        if step.opname in ("LOAD_CONST", "RETURN_CONST"):
            value = step.argval
        elif step.opname in _LOADS_A_NAME:
            value = scope.get(step.argval)
        elif step.opname == "LOAD_ATTR" and isinstance(value, ModuleType | type):
            value = vars(value).get(step.argval)
        else:
            value = None
        if following.opname in _ONLY_INSPECTS or following.argrepr == "[]":
            continue
        if isinstance(value, CodeType):
            yield from _loaded_by(value, function, scope, depth)
        elif isinstance(value, FunctionType) and value.__globals__ is function.__globals__:
            yield from _constants(Maker(value), depth + 1)
        else:
            yield from strings_in(value)


def _scope(function: FunctionType) -> dict[str, Any]:
    scope = dict(function.__globals__)
    for name in function.__code__.co_varnames:
        scope.pop(name, None)
    for name, parameter in inspect.signature(function).parameters.items():
        scope[name] = parameter.default
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            scope[name] = cell.cell_contents
    return scope
