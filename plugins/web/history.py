"""A page of a DAG's runs, for the grid and the chart of durations."""

from __future__ import annotations

from typing import NamedTuple

from peewee import Tuple

from tinyflow import RunRecord
from tinyflow_plugins.web import queries
from tinyflow_plugins.web.queries import RUN_DATE
from tinyflow_plugins.web.request_args import engine

_SORT_KEY = Tuple(RUN_DATE, RunRecord.id)


class Window(NamedTuple):
    """The runs on one page, and how to reach the pages beside it."""

    runs: list[RunRecord]  # Oldest first.
    until: int | None  # As in `UrlState`.
    older: int | None  # The `until` of the page before, if there is one.
    newer: int | None  # And of the page after; None if that is the latest.


def _date_of(run: RunRecord) -> float:
    return float((run.logical_date or run.run_after).timestamp())


def _runs_up_to(dag_id: str, last: RunRecord | None, limit: int) -> list[RunRecord]:
    """The run `last` and those before it, newest first. Without `last`, the latest runs."""
    query = RunRecord.select().where(RunRecord.dag_id == dag_id)
    if last:
        date = _date_of(last)
        # The first condition follows from the second, but SQLite can look it up in an index.
        query = query.where(date >= RUN_DATE, Tuple(date, last.id) >= _SORT_KEY)
    return engine.select(query.order_by(RUN_DATE.desc(), RunRecord.id.desc()).limit(limit))


def _runs_after(run: RunRecord, limit: int) -> list[RunRecord]:
    """The runs of the same DAG that follow a run, oldest first."""
    date = _date_of(run)
    query = RunRecord.select().where(RunRecord.dag_id == run.dag_id, date <= RUN_DATE, Tuple(date, run.id) < _SORT_KEY)
    return engine.select(query.order_by(RUN_DATE, RunRecord.id).limit(limit))


def window(dag_id: str, size: int, until: int | None, selected: RunRecord | None) -> Window:
    """The runs up to `until`. With none given, the latest; or, if `selected` is not among those, the ones around it."""
    last = None
    if until:
        last = queries.first(RunRecord.select().where(RunRecord.id == until, RunRecord.dag_id == dag_id))
    runs = _runs_up_to(dag_id, last, size + 1)  # One more than fits tells whether there is another page.
    if until is None and selected and selected.id not in [run.id for run in runs[:size]]:
        following = _runs_after(selected, size // 2)
        last = following[-1] if following else selected
        runs = _runs_up_to(dag_id, last, size + 1)
    later = _runs_after(last, size + 1) if last else []
    return Window(
        runs=list(reversed(runs[:size])),
        until=last.id if last and later else None,
        older=runs[size].id if len(runs) > size else None,
        newer=later[size - 1].id if len(later) > size else None,
    )
