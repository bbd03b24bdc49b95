"""Ways to join many tasks at once."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from tinyflow import AirflowException, Label, Linkable


def _several(step: Any) -> list[Any]:
    if isinstance(step, Linkable):
        return [step]
    if not isinstance(step, Sequence) or isinstance(step, str):
        raise TypeError(f"Only tasks, groups, labels and lists of them can be chained, not {step!r}.")
    return list(step)


def cross_downstream(from_tasks: Any, to_tasks: Any) -> None:
    """Put each of `from_tasks` upstream of each of `to_tasks`."""
    targets = _several(to_tasks)
    for task in _several(from_tasks):
        task.set_downstream(targets)


def chain(*steps: Any) -> None:
    """Join each step to the next. Two lists in a row are joined pairwise."""
    for before, after in pairwise(steps):
        if isinstance(before, Linkable) or isinstance(after, Linkable):
            cross_downstream(before, after)
        elif len(_several(before)) != len(_several(after)):
            lengths = f"{len(before)} and {len(after)}"
            raise AirflowException(
                f"chain() cannot pair lists of {lengths} tasks. To join all to all, use chain_linear()."
            )
        else:
            for first, second in zip(before, after, strict=True):
                first.set_downstream(second)


def chain_linear(*steps: Any) -> None:
    """Join every task of each step to every task of the next."""
    if any(isinstance(one, Label) for step in steps for one in _several(step)):
        raise AirflowException("chain_linear() takes no labels. Use chain().")
    for before, after in pairwise(steps):
        cross_downstream(before, after)
