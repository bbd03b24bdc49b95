"""REST calls for task instances, their logs and their XComs."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import NamedTuple

from flask import Blueprint, Response, abort, request
from flask.typing import ResponseReturnValue
from peewee import fn

from tinyflow import Json, LogPage, Run, RunRecord, TaskRecord, TryRecord
from tinyflow_plugins.admin.clearing import tasks_to_clear
from tinyflow_plugins.web import schemas
from tinyflow_plugins.web.actions import run_again, select_instances
from tinyflow_plugins.web.api import ANY, Listing, apply_update_mask, bool_arg, collection, read_body
from tinyflow_plugins.web.api_runs import RUN, filter_by_dag
from tinyflow_plugins.web.logs import stream_log
from tinyflow_plugins.web.redaction import redact
from tinyflow_plugins.web.request_args import engine, map_index_arg, parse_date, parse_int
from tinyflow_plugins.web.url_state import UrlState

blueprint = Blueprint("api_tasks", __name__, url_prefix="/api/v2")

TASK = f"{RUN}/taskInstances/<task_id>"
INSTANCE = f"{TASK}/<int(signed=True, max=1000000000):map_index>"

_LOG_PAGE_BYTES = 1 << 20
_FULL_LOG_PAGE_BYTES = 1 << 24


def _instances_of(run: Run, tasks: Iterable[TaskRecord | TryRecord]) -> ResponseReturnValue:
    return collection("task_instances", [schemas.task_instance(run.record, task) for task in tasks])


def _filter_by_run(listing: Listing, dag_id: str, run_id: str) -> None:
    filter_by_dag(listing, dag_id)
    if run_id == ANY:
        return
    if dag_id != ANY:
        run_id = engine.get_run(dag_id, run_id).run_id  # The run must exist, and may be named by its logical date.
    listing.where(RunRecord.run_id == run_id)


@blueprint.get(f"{RUN}/taskInstances")
@blueprint.get(f"{TASK}/listMapped")
def list_instances(dag_id: str, run_id: str, task_id: str | None = None) -> ResponseReturnValue:
    keys = {"task_id": TaskRecord.task_id, "map_index": TaskRecord.map_index, "try_number": TaskRecord.try_number}
    dates = {
        "start_date": TaskRecord.start_date,
        "end_date": TaskRecord.end_date,
        "logical_date": RunRecord.logical_date,
        "run_after": RunRecord.run_after,
    }
    listing = Listing()
    _filter_by_run(listing, dag_id, run_id)
    if task_id:
        listing.where(TaskRecord.task_id == task_id, TaskRecord.map_index >= 0)
    listing.filter_by_values(state=fn.coalesce(TaskRecord.state, "none"), **keys)
    listing.filter_by_patterns(run_id=RunRecord.run_id, dag_id=RunRecord.dag_id)
    listing.filter_by_dates(**dates)
    query = TaskRecord.select().join(RunRecord, on=TaskRecord.run == RunRecord.id)
    sortable = {**keys, **dates, "id": RunRecord.id, "state": TaskRecord.state}
    page = listing.page_of_query(query, sortable, RunRecord.id, TaskRecord.task_id, TaskRecord.map_index)
    their_runs = RunRecord.select().where(RunRecord.id.in_({task.run for task in page.items}))
    runs = {record.id: record for record in engine.select(their_runs)}
    entries = [schemas.task_instance(runs[task.run], task) for task in page.items]
    return collection("task_instances", entries, page.total)


@blueprint.get(TASK)
@blueprint.get(INSTANCE)
def get_instance(dag_id: str, run_id: str, task_id: str, map_index: int = -1) -> ResponseReturnValue:
    run = engine.get_run(dag_id, run_id)
    return schemas.task_instance(run.record, run.task(task_id, map_index))


@blueprint.patch(TASK)
@blueprint.patch(INSTANCE)
def mark_instances(dag_id: str, run_id: str, task_id: str, map_index: int | None = None) -> ResponseReturnValue:
    run = engine.get_run(dag_id, run_id)
    fields = apply_update_mask(read_body(new_state=str))
    if map_index is None:
        map_index = UrlState.from_request(dag_id).map_index
    tasks = select_instances(run, task_id, map_index)
    engine.mark(run, fields.get("new_state", ""), tasks)
    return _instances_of(run, [run.task(task.task_id, task.map_index) for task in tasks])


@blueprint.get(f"{TASK}/tries")
@blueprint.get(f"{INSTANCE}/tries")
def list_tries(dag_id: str, run_id: str, task_id: str, map_index: int | None = None) -> ResponseReturnValue:
    run = engine.get_run(dag_id, run_id)
    if map_index is None:
        map_index = map_index_arg()
    return _instances_of(run, run.tries(task_id, map_index))


class _ClearTarget(NamedTuple):
    task_ids: list[str] | None = None  # None is all tasks.
    map_index: int | None = None  # None is all instances.


def _clear_targets(given: list[Json] | None) -> list[_ClearTarget]:
    """What the field `task_ids` selects. It lists task ids, and pairs of a task id and a map index."""
    if given is None:
        return [_ClearTarget()]
    whole_tasks = []
    instances = []
    for entry in given:
        if isinstance(entry, str):
            whole_tasks.append(entry)
        elif isinstance(entry, list) and [type(part) for part in entry] == [str, int]:
            task_id, map_index = entry
            instances.append(_ClearTarget([task_id], map_index))
        else:
            abort(422, "Each of task_ids must be a task id, or a list of a task id and a map index.")
    return [_ClearTarget(whole_tasks), *instances]


def _runs_to_clear(dag_id: str, fields: dict[str, Json]) -> list[Run]:
    since = parse_date(fields["start_date"]) if fields.get("start_date") else None
    until = parse_date(fields["end_date"]) if fields.get("end_date") else None
    engine.dag(dag_id)  # An unknown DAG is an error, and not an empty list.
    if fields.get("dag_run_id"):
        return [engine.get_run(dag_id, fields["dag_run_id"])]
    return engine.runs(dag_id, since=since, until=until)


def _instances_to_clear(run: Run, fields: dict[str, Json]) -> list[TaskRecord]:
    only_running = bool(fields.get("only_running"))
    by_label = {}  # Targets may overlap.
    for target in _clear_targets(fields.get("task_ids")):
        tasks = tasks_to_clear(
            run,
            target.task_ids,
            map_index=target.map_index,
            upstream=bool(fields.get("include_upstream")),
            downstream=bool(fields.get("include_downstream")),
            only_running=only_running,
            only_failed=fields.get("only_failed") is not False and not only_running,
        )
        for task in tasks:
            by_label[task.label] = task
    return list(by_label.values())


@blueprint.post("/dags/<dag_id>/clearTaskInstances")
def clear_instances(dag_id: str) -> ResponseReturnValue:
    fields = read_body(
        dag_run_id=str,
        task_ids=list,
        start_date=str,
        end_date=str,
        dry_run=bool,
        only_failed=bool,
        only_running=bool,
        include_upstream=bool,
        include_downstream=bool,
        reset_dag_runs=bool,
        run_on_latest_version=bool,
    )
    if fields.get("reset_dag_runs") is False:
        abort(422, "A run whose tasks are cleared is always queued again. Leave reset_dag_runs out.")
    chosen = {run: _instances_to_clear(run, fields) for run in _runs_to_clear(dag_id, fields)}
    if fields.get("dry_run") is False:
        with engine.transaction():
            for run, tasks in chosen.items():
                if tasks:
                    run_again(run, tasks)
    entries = []
    for run, tasks in chosen.items():
        entries += [schemas.task_instance(run.record, task) for task in tasks]
    return collection("task_instances", entries)


def _up_to_last_newline(page: LogPage) -> LogPage:
    """A page without its unfinished last line, which the next page then starts with."""
    whole_lines, newline, rest = page.text.rpartition("\n")
    if not newline or "\ufffd" in rest:  # Where bytes were replaced, their number is not known.
        return page
    return page._replace(text=whole_lines, position=page.position - len(rest.encode()))


@blueprint.get(f"{TASK}/logs/<int(max=1000000000):try_number>")
def get_log(dag_id: str, run_id: str, task_id: str, try_number: int) -> ResponseReturnValue:
    """A page of a log. While there may be more, `continuation_token` is the `token` to ask for it with."""
    run = engine.get_run(dag_id, run_id)
    map_index = map_index_arg()
    position = parse_int(request.args.get("token") or 0, "token")
    media_type = request.accept_mimetypes.best_match(["application/json", "application/x-ndjson", "text/plain"])
    if media_type == "text/plain":
        return stream_log(run, task_id, try_number, map_index, position)
    limit = _FULL_LOG_PAGE_BYTES if bool_arg("full_content") else _LOG_PAGE_BYTES
    page = run.read_log(task_id, try_number, map_index, position, limit)
    is_last_page = run.read_log(task_id, try_number, map_index, page.position, limit=8).finished
    events = []
    if page.text:
        if not is_last_page:
            page = _up_to_last_newline(page)
        events = [{"event": line} for line in page.text.removesuffix("\n").split("\n")]
    if media_type == "application/x-ndjson":
        return Response("".join(f"{json.dumps(event)}\n" for event in events), mimetype=media_type)
    return {"content": events, "continuation_token": None if is_last_page else str(page.position)}


class _XComEntry(NamedTuple):
    task: TaskRecord
    key: str


@blueprint.get(f"{TASK}/xcomEntries")
def list_xcoms(dag_id: str, run_id: str, task_id: str) -> ResponseReturnValue:
    run = engine.get_run(dag_id, run_id)
    listing = Listing()
    wanted_keys = listing.values("xcom_key")
    wanted_indexes = listing.values("map_index")
    entries = []
    for task in run.tasks(task_id):
        if wanted_indexes and str(task.map_index) not in wanted_indexes:
            continue
        for key in run.xcoms(task_id, task.map_index):
            if not wanted_keys or key in wanted_keys:
                entries.append(_XComEntry(task, key))
    page = listing.page_of_list(
        entries, {"key": lambda entry: entry.key, "map_index": lambda entry: entry.task.map_index}
    )
    return collection("xcom_entries", [schemas.xcom(run.record, task, key) for task, key in page.items], page.total)


@blueprint.get(f"{TASK}/xcomEntries/<path:key>")
def get_xcom(dag_id: str, run_id: str, task_id: str, key: str) -> ResponseReturnValue:
    """An XCom with its value as it is stored. Making objects of it again could run a DAG's code."""
    run = engine.get_run(dag_id, run_id)
    task = run.task(task_id, map_index_arg())
    text = run.xcoms(task_id, task.map_index).get(key)
    if text is None:
        abort(404, f"Task {task.label} has no XCom {key!r}.")
    value = redact(json.loads(text), key)
    if bool_arg("stringify"):
        value = str(value)
    return {**schemas.xcom(run.record, task, key), "value": value}
