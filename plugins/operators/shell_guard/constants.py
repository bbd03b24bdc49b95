"""Finds the author's own text in a command that Python code has built."""

from __future__ import annotations

import dis
import inspect
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tinyflow_plugins.operators.shell_guard.conf import Origin, strings_in

_PLACEHOLDER = re.compile(r"\n|\{\{.*?\}\}|\{%.*?%\}|(?<![{$])\{\w*\}|%s")
_LOADS_A_NAME = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_BORROW")
_ONLY_INSPECTS = ("BINARY_SUBSCR", "COMPARE_OP", "CONTAINS_OP")
_DEEPEST_CALL = 2


def origins_in(command: str, functions: Iterable[Any]) -> bytes:
    """An `Origin` for each character. The constants of a function, found in their order, are the author's."""
    origins = bytearray([Origin.UNKNOWN]) * len(command)
    for function in functions:
        constants = list(_constants(function, depth=0))
        if command.strip() in map(str.strip, constants):
            return bytes(len(command))
        at = 0
        for constant in constants:
            for part in filter(None, map(str.strip, _PLACEHOLDER.split(constant))):
                start = command.find(part, at)
                if start >= 0:
                    at = start + len(part)
                    origins[start:at] = bytes(len(part))
    return bytes(origins)


def _constants(function: Any, depth: int) -> Iterator[str]:
    if isinstance(function, FunctionType) and depth <= _DEEPEST_CALL:
        yield from _loaded_by(function.__code__, function, depth)


def _loaded_by(code: CodeType, function: FunctionType, depth: int) -> Iterator[str]:
    """The strings that code loads: its literals, and those of the names and helpers that its module defines."""
    scope = _scope(function)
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
            yield from _loaded_by(value, function, depth)
        elif isinstance(value, FunctionType) and value.__globals__ is function.__globals__:
            yield from _constants(value, depth + 1)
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
