"""Queries that pages and calls share. Each goes by DAG or by run, so none slows as the task table grows."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from peewee import SQL, fn

from tinyflow import FINISHED, DagRecord, Run, RunRecord, TaskRecord, TryRecord
from tinyflow_plugins.web.request_args import engine

RUN_DATE = fn.coalesce(RunRecord.logical_date, RunRecord.run_after)


def tuples(query: Any) -> list[Any]:
    """Rows as SQLite holds them. Making records of thousands would take ten times as long."""
    return list(engine.store.database.execute(query))


def count(query: Any) -> int:
    return int(tuples(query.select(fn.count(SQL("*"))).order_by())[0][0])


def detail(name: str) -> Any:
    """One of a DAG's details, as a column."""
    return fn.json_extract(DagRecord.details, f"$.{name}").coerce(False)


def has_detail(name: str, value: str) -> Any:
    """A condition: the list of tags or owners holds this one."""
    return SQL("EXISTS (SELECT 1 FROM json_each(details, ?) WHERE value = ?)", [f"$.{name}", value])


def last_run_state() -> Any:
    newest = RunRecord.select(RunRecord.state).where(RunRecord.dag_id == DagRecord.dag_id)
    return fn.coalesce(newest.order_by(RunRecord.id.desc()).limit(1), "none")


def recent_runs(dag_id: str, limit: int) -> list[Run]:
    """The runs that were made last, newest first."""
    query = RunRecord.select().where(RunRecord.dag_id == dag_id).order_by(RunRecord.id.desc())
    return [Run(engine, record) for record in engine.select(query.limit(limit))]


def tags() -> list[str]:
    lists = tuples(DagRecord.select(detail("tags")).where(DagRecord.active).distinct())
    return sorted({tag for (text,) in lists for tag in json.loads(text)})


def state_counts(run: RunRecord) -> dict[str, Counter[str | None]]:
    """How many instances of each task are in each state."""
    columns = (TaskRecord.task_id, TaskRecord.state)
    found: dict[str, Counter[str | None]] = defaultdict(Counter)
    query = TaskRecord.select(*columns, fn.count(SQL("*"))).where(TaskRecord.run == run.id)
    for task_id, state, amount in tuples(query.group_by(*columns)):
        found[task_id][state] = amount
    return found


def total(counts: Iterable[Counter[str | None]]) -> Counter[str | None]:
    found: Counter[str | None] = Counter()
    for one in counts:
        found.update(one)
    return found


def unfinished_tasks() -> list[tuple[str, str, str, str | None, int]]:
    """The (DAG, graph, task, state, number of instances) of what has begun and not ended, in all runs."""
    columns = (RunRecord.dag_id, RunRecord.graph, TaskRecord.task_id, TaskRecord.state)
    query = RunRecord.select(*columns, fn.count(SQL("*"))).join(TaskRecord, on=TaskRecord.run == RunRecord.id)
    begun = TaskRecord.state.not_in(list(FINISHED))
    return tuples(query.where(RunRecord.state == "running", begun).group_by(*columns))


def pool_use() -> dict[str, Counter[str | None]]:
    """The slots of each pool that tasks in each state hold or ask for."""
    used: dict[str, Counter[str | None]] = defaultdict(Counter)
    for _, digest, task_id, state, amount in sorted(unfinished_tasks(), key=lambda row: row[1]):
        if node := engine.store.graph(digest).nodes.get(task_id):
            used[node.pool][state] += amount * node.pool_slots
    return used


def seconds(record: RunRecord | TaskRecord | TryRecord) -> float | None:
    """How long something took, or has taken so far."""
    if not record.start_date:
        return None
    return float((record.end_date.timestamp() if record.end_date else engine.clock()) - record.start_date.timestamp())
