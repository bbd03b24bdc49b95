"""A page of a DAG's runs, for the grid and the chart of durations."""

from __future__ import annotations

from typing import NamedTuple

from peewee import Tuple

from tinyflow import RunRecord
from tinyflow_plugins.web.reads import RUN_DATE
from tinyflow_plugins.web.request_args import engine


class Window(NamedTuple):
    runs: list[RunRecord]  # Oldest first.
    until: int | None  # As in `Place`.
    older: int | None  # The `until` of the page before, if there is one.
    newer: int | None  # And of the page after; None if that is the latest.


def _beside(dag_id: str, run: RunRecord | None, limit: int, later: bool = False) -> list[RunRecord]:
    """The runs after `run`, or else it and those before it; nearest first."""
    query = RunRecord.select().where(RunRecord.dag_id == dag_id)
    if run:
        date = (run.logical_date or run.run_after).timestamp()
        place, bound = Tuple(RUN_DATE, RunRecord.id), Tuple(date, run.id)
        # The first of each pair adds nothing, but SQLite can look it up in an index.
        query = query.where(*((date <= RUN_DATE, place > bound) if later else (date >= RUN_DATE, place <= bound)))
    order = (RUN_DATE, RunRecord.id) if later else (RUN_DATE.desc(), RunRecord.id.desc())
    return engine.select(query.order_by(*order).limit(limit))


def window(dag_id: str, size: int, until: int | None, selected: RunRecord | None) -> Window:
    """The runs up to `until`. With none given, the latest; or, if `selected` is not among those, the ones around it."""
    last = engine.store.get(RunRecord, id=until, dag_id=dag_id) if until else None
    runs = _beside(dag_id, last, size + 1)
    if until is None and selected and selected.id not in [run.id for run in runs[:size]]:
        last = [selected, *_beside(dag_id, selected, size // 2, later=True)][-1]
        runs = _beside(dag_id, last, size + 1)
    later = _beside(dag_id, last, size + 1, later=True) if last else []
    return Window(
        runs[:size][::-1],
        last.id if last and later else None,
        runs[size].id if len(runs) > size else None,
        later[size - 1].id if len(later) > size else None,
    )
