"""The scheduler's side: it finds earlier tries, and hands on their stored results without opening them."""

from __future__ import annotations

import hashlib
import json
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import peewee

from tinyflow import FINISHED, AirflowException, Json, RunRecord, TaskRecord, TaskService, TaskState, XComRow
from tinyflow_plugins.cache.entries import Candidate, Entry

_FIRST_MARK = 1 << 40
_RUNS_SEARCHED = 20  # For the try to compare with, in order to say what has changed.

# Every instance of a mapped task asks the same of a task upstream, which may have as many instances itself.
_upstream_answers: weakref.WeakKeyDictionary[Any, dict[tuple[int, str], Json]] = weakref.WeakKeyDictionary()


def _prepared(build: Callable[..., Any]) -> Callable[..., list[Any]]:
    """A function that gives a query's rows. Building a query takes far longer than running it, so that is done once.

    `build` is given a different number for each argument, by which their places in the statement are found.
    """
    marks = [_FIRST_MARK + position for position in range(build.__code__.co_argcount)]
    statements: dict[type, tuple[str, list[Any]]] = {}  # By the kind of database, as each has its own dialect.

    def rows(service: TaskService, *arguments: Any) -> list[Any]:
        database = service.engine.storage.database.queries
        if type(database) not in statements:
            statements[type(database)] = database.get_sql_context().sql(build(*marks)).query()
        sql, values = statements[type(database)]
        given = dict(zip(map(str, marks), arguments, strict=True))
        return service.engine.select(peewee.RawQuery(sql, [given.get(str(value), value) for value in values]).tuples())

    return rows


def _candidates() -> Any:
    query = TaskRecord.select(TaskRecord.run, TaskRecord.map_index, TaskRecord.cache_entry)
    return query.where(TaskRecord.state == TaskState.SUCCESS.value)


def _is_instance(run: int, task_id: str, map_index: int) -> Any:
    return (TaskRecord.run == run) & (TaskRecord.task_id == task_id) & (TaskRecord.map_index == map_index)


@_prepared
def _with_key(key: str, own_run: int, limit: int) -> Any:
    query = _candidates().where(TaskRecord.cache_key == key, TaskRecord.run != own_run)
    return query.order_by(TaskRecord.run.desc()).limit(limit)


@_prepared
def _instance_with_key(key: str, run: int, task_id: str, map_index: int) -> Any:
    return _candidates().where(TaskRecord.cache_key == key, _is_instance(run, task_id, map_index))


@_prepared
def _run_id_and_rendered(run: int, task_id: str, map_index: int) -> Any:
    query = TaskRecord.select(RunRecord.run_id, TaskRecord.rendered).join(RunRecord, on=RunRecord.id == TaskRecord.run)
    return query.where(_is_instance(run, task_id, map_index))


@_prepared
def _latest_entries(dag_id: str, own_run: int, task_id: str, map_index: int, first_index: int) -> Any:
    others = RunRecord.select(RunRecord.id).where(RunRecord.dag_id == dag_id, RunRecord.id != own_run)
    latest = others.order_by(RunRecord.id.desc()).limit(_RUNS_SEARCHED).alias("latest")
    query = _candidates().where(
        TaskRecord.run.in_(peewee.Select([latest], [latest.c.id])),  # MySQL takes no LIMIT directly inside IN.
        TaskRecord.task_id == task_id,
        TaskRecord.map_index.in_([map_index, first_index]),
        TaskRecord.cache_entry.is_null(False),
    )
    return query.order_by(TaskRecord.run.desc(), TaskRecord.map_index).limit(2)


def _find(service: TaskService, key: str, limit: int) -> list[Candidate]:
    """The tries of other runs that have this key, the latest first."""
    attempt = service.own_attempt()
    found = list(map(Candidate._make, _with_key(service, key, attempt.run.id, limit)))
    if found and found[0].map_index != attempt.key[1]:  # Of equal elements, each is to keep its own result.
        found[:0] = map(Candidate._make, _instance_with_key(service, key, found[0].run, *attempt.key))
    return found


def _xcoms(service: TaskService, run_id: str, **where: Json) -> list[XComRow]:
    answer = service.answer("xcom_get", {"dag_id": service.own_attempt().run.dag_id, "run_id": run_id, **where})
    if "error" in answer:
        raise AirflowException(answer["message"])
    return list(answer["value"])


def _take(service: TaskService, run: int, map_index: int) -> Json:
    """The XComs and rendered fields of a candidate."""
    task_id, _ = service.own_attempt().key
    for run_id, rendered in _run_id_and_rendered(service, run, task_id, map_index):
        rows = _xcoms(service, run_id, task_id=task_id, map_index=map_index)
        return {"xcoms": {row.key: row.text for row in rows}, "rendered": json.loads(rendered or "{}")}
    return {"xcoms": {}, "rendered": {}}


def _last(service: TaskService) -> dict[str, str] | None:
    """The parts of the key that this task instance last had. Those that all elements share are kept with the first."""
    attempt = service.own_attempt()
    task_id, map_index = attempt.key
    rows = _latest_entries(service, attempt.run.dag_id, attempt.run.id, task_id, map_index, min(map_index, 0))
    latest = [row for row in map(Candidate._make, rows) if row.run == rows[0][0]]
    if not latest or latest[-1].map_index != map_index:
        return None
    return {label: digest for row in latest for label, digest in Entry.loads(row.entry).parts.items()}


def _upstream(service: TaskService, task_id: str) -> Json:
    """Digests of what a task upstream has given, and of the tries that really did its work."""
    attempt = service.own_attempt()
    answers = _upstream_answers.setdefault(attempt.active_run, {})
    known_as = attempt.run.revision, task_id
    if known_as in answers:
        return answers[known_as]
    nodes = service.engine.graph(attempt.run).nodes
    group = nodes[task_id].mapped_group
    is_beside = group is not None and group == nodes[attempt.key[0]].mapped_group
    where: dict[str, Json] = {"map_index": attempt.key[1]} if is_beside else {}
    tasks = list(_working_tasks(service, task_id, where))
    results = [row[2:] for row in sorted(_xcoms(service, attempt.run.run_id, task_id=task_id, **where))]
    tries = [Entry.loads(task.cache_entry).made_at if task.cache_entry else str(task.end_date) for task in tasks]
    answer = {"results": _digest((results, [task.state for task in tasks])), "tries": _digest(tries)}
    if not is_beside and all(task.state in FINISHED for task in tasks):
        answers[known_as] = answer
    return answer


def _working_tasks(service: TaskService, task_id: str, where: dict[str, Json]) -> Iterator[TaskRecord]:
    """The instances of a task or, if it does nothing, those of the tasks that it waits for."""
    run = service.own_attempt().run
    nodes = service.engine.graph(run).nodes
    task_ids = [task_id]
    for name in task_ids:  # The list grows as the loop passes tasks that do nothing.
        if nodes[name].instant:
            task_ids += [above for above in nodes[name].upstream if above not in task_ids]
            continue
        query = TaskRecord.select().where(TaskRecord.run == run.id, TaskRecord.task_id == name)
        if where:
            query = query.where(TaskRecord.map_index.in_([-1, where["map_index"]]))
        yield from service.engine.select(query.order_by(TaskRecord.map_index))


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


REQUESTS: dict[str, Callable[..., Json]] = {
    "cache_find": _find,
    "cache_take": _take,
    "cache_last": _last,
    "cache_upstream": _upstream,
}
