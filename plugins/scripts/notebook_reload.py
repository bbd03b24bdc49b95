"""Lets a resumed run use the functions that a notebook's cells have defined anew since its DAG was made."""

from __future__ import annotations

import inspect
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

from tinyflow import DAG, BaseOperator, MappedOperator


def _arguments(task: BaseOperator) -> dict[str, Any]:
    return task.partial_kwargs if isinstance(task, MappedOperator) else vars(task)


def _functions(dags: Iterable[DAG]) -> set[Any]:
    found = (_arguments(task).get("python_callable") for dag in dags for task in dag.tasks)
    return set(filter(inspect.isfunction, found))


def use_latest_functions(dag: DAG, known: Iterable[DAG]) -> None:
    """Give each task the function that its own function's name now stands for.

    A name may also be used again for something else. So one that stands for several functions of this DAG is left
    alone, and so is one whose new function a DAG already uses.
    """
    own, taken = _functions([dag]), _functions([dag, *known])
    names, latest = Counter(function.__qualname__ for function in own), {}
    for old in (one for one in own if one.__module__ == "__main__" and names[one.__qualname__] == 1):
        named = vars(sys.modules["__main__"]).get(old.__qualname__)
        new = getattr(named, "function", named)
        if inspect.isfunction(new) and new not in taken and new.__qualname__ == old.__qualname__:
            latest[id(old)] = new
    for arguments in map(_arguments, dag.tasks):
        new = latest.get(id(arguments.get("python_callable")))
        if new:
            arguments["python_callable"] = new
