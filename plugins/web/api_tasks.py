"""REST calls for task instances, their logs and their XComs."""

from __future__ import annotations

import json
from typing import Any

from flask import Blueprint, Response, abort, request
from flask.typing import ResponseReturnValue
from peewee import fn

from tinyflow import Json, Run, RunRecord, TaskRecord
from tinyflow_plugins.admin.clearing import tasks_to_clear
from tinyflow_plugins.web import schemas
from tinyflow_plugins.web.actions import run_again
from tinyflow_plugins.web.api import Listing, body, flag, masked
from tinyflow_plugins.web.api_dags import RUN, of_dag
from tinyflow_plugins.web.dag_page import read_place, whole_log
from tinyflow_plugins.web.redaction import hidden
from tinyflow_plugins.web.request_args import engine, moment, number, whole_number

blueprint = Blueprint("api_tasks", __name__, url_prefix="/api/v2")
TASK = f"{RUN}/taskInstances/<task_id>"
INSTANCE = f"{TASK}/<int(signed=True, max=1000000000):map_index>"
_MOST_LOG_BYTES = 1 << 24


def _collection(run: Run, tasks: list[Any]) -> schemas.Shape:
    return {"task_instances": [schemas.task_instance(run.record, task) for task in tasks], "total_entries": len(tasks)}


@blueprint.get(f"{RUN}/taskInstances")
@blueprint.get(f"{TASK}/listMapped")
def instances(dag_id: str, run_id: str, task_id: str | None = None) -> ResponseReturnValue:
    of_dag(listing := Listing(), dag_id)
    if run_id != "~":
        listing.conditions.append(
            RunRecord.run_id == (run_id if dag_id == "~" else engine.get_run(dag_id, run_id).run_id)
        )
    listing.conditions += [TaskRecord.task_id == task_id, TaskRecord.map_index >= 0] if task_id else []
    plain = {name: getattr(TaskRecord, name) for name in ("task_id", "map_index", "try_number")}
    dates = {"start_date": TaskRecord.start_date, "end_date": TaskRecord.end_date}
    dates |= {"logical_date": RunRecord.logical_date, "run_after": RunRecord.run_after}
    listing.among(state=fn.coalesce(TaskRecord.state, "none"), **plain)
    listing.like(run_id=RunRecord.run_id, dag_id=RunRecord.dag_id)
    listing.dated(**dates)
    query = TaskRecord.select().join(RunRecord, on=TaskRecord.run == RunRecord.id)
    order = plain | dates | {"id": RunRecord.id, "state": TaskRecord.state}
    tasks, total = listing.of_query(query, order, RunRecord.id, TaskRecord.task_id, TaskRecord.map_index)
    runs = {key: engine.store.all(RunRecord, id=key)[0] for key in {task.run for task in tasks}}
    return {"task_instances": [schemas.task_instance(runs[one.run], one) for one in tasks], "total_entries": total}


@blueprint.get(TASK)
@blueprint.get(INSTANCE)
def instance(dag_id: str, run_id: str, task_id: str, map_index: int = -1) -> ResponseReturnValue:
    run = engine.get_run(dag_id, run_id)
    return schemas.task_instance(run.record, run.task(task_id, map_index))


@blueprint.patch(TASK)
@blueprint.patch(INSTANCE)
def mark(dag_id: str, run_id: str, task_id: str, map_index: int | None = None) -> ResponseReturnValue:
    run, fields = engine.get_run(dag_id, run_id), masked(body(new_state=str))
    map_index = read_place(dag_id).map_index if map_index is None else map_index
    tasks = run.tasks(task_id) if map_index is None else [run.task(task_id, map_index)]
    engine.mark(run, fields.get("new_state", ""), tasks)
    return _collection(run, [run.task(task.task_id, task.map_index) for task in tasks])


@blueprint.get(f"{TASK}/tries")
@blueprint.get(f"{INSTANCE}/tries")
def tries(dag_id: str, run_id: str, task_id: str, map_index: int | None = None) -> ResponseReturnValue:
    run = engine.get_run(dag_id, run_id)
    return _collection(run, run.tries(task_id, number("map_index", -1, -1) if map_index is None else map_index))


def _targets(given: list[Json] | None) -> list[tuple[list[str] | None, int | None]]:
    """The arguments for `tasks_to_clear` that a list of task ids and [task id, map index] pairs stands for."""
    if given is None:
        return [(None, None)]
    pairs = [one for one in given if not isinstance(one, str)]
    if not all(isinstance(one, list) and list(map(type, one)) == [str, int] for one in pairs):
        abort(422, "Each of task_ids must be a task id, or a list of a task id and a map index.")
    return [([one for one in given if isinstance(one, str)], None), *(([name], index) for name, index in pairs)]


@blueprint.post("/dags/<dag_id>/clearTaskInstances")
def clear(dag_id: str) -> ResponseReturnValue:
    flags = "dry_run only_failed only_running include_upstream include_downstream reset_dag_runs run_on_latest_version"
    fields = body(dag_run_id=str, task_ids=list, start_date=str, end_date=str, **dict.fromkeys(flags.split(), bool))
    if fields.get("reset_dag_runs") is False:
        abort(422, "A run whose tasks are cleared is always queued again. Leave reset_dag_runs out.")
    options = {side: bool(fields.get(f"include_{side}")) for side in ("upstream", "downstream")}
    options["only_running"] = bool(fields.get("only_running"))
    options["only_failed"] = fields.get("only_failed") is not False and not options["only_running"]
    since, until = (moment(fields[name]) if fields.get(name) else None for name in ("start_date", "end_date"))
    engine.dag(dag_id)
    named = fields.get("dag_run_id")
    runs = [engine.get_run(dag_id, named)] if named else engine.runs(dag_id, since=since, until=until)
    chosen: dict[Run, dict[str, TaskRecord]] = {run: {} for run in runs}
    for run, tasks in chosen.items():
        for task_ids, index in _targets(fields.get("task_ids")):
            tasks |= {task.label: task for task in tasks_to_clear(run, task_ids, map_index=index, **options)}
    if fields.get("dry_run") is False:
        with engine.store.edit():
            for run in filter(chosen.get, runs):
                run_again(run, chosen[run].values())
    found = [schemas.task_instance(run.record, task) for run, tasks in chosen.items() for task in tasks.values()]
    return {"task_instances": found, "total_entries": len(found)}


@blueprint.get(f"{TASK}/logs/<int(max=1000000000):try_number>")
def log(dag_id: str, run_id: str, task_id: str, try_number: int) -> ResponseReturnValue:
    """While there is more, or may be, `continuation_token` is the `token` to ask for it with."""
    run, index = engine.get_run(dag_id, run_id), number("map_index", -1, -1)
    position = whole_number(request.args.get("token") or 0, "token")
    kind = request.accept_mimetypes.best_match(["application/json", "application/x-ndjson", "text/plain"])
    if kind == "text/plain":
        return whole_log(run, task_id, try_number, index, position)
    page = run.read_log(task_id, try_number, index, position, _MOST_LOG_BYTES if flag("full_content") else 1 << 20)
    finished = run.read_log(task_id, try_number, index, page.position, 8).finished
    text, position = page.text, page.position
    if not finished and (whole := text.rpartition("\n"))[1] and "\ufffd" not in whole[2]:  # Stop at a line's end.
        text, position = whole[0], position - len(whole[2].encode())
    lines = [{"event": line} for line in text.removesuffix("\n").split("\n")] if page.text else []
    if kind == "application/x-ndjson":
        return Response("".join(f"{json.dumps(line)}\n" for line in lines), mimetype=kind)
    return {"content": lines, "continuation_token": None if finished else str(position)}


@blueprint.get(f"{TASK}/xcomEntries")
def xcoms(dag_id: str, run_id: str, task_id: str) -> ResponseReturnValue:
    run, listing = engine.get_run(dag_id, run_id), Listing()
    keys, indexes = listing.values("xcom_key"), listing.values("map_index")
    entries = [
        (task, key)
        for task in run.tasks(task_id)
        if not indexes or str(task.map_index) in indexes
        for key in run.xcoms(task_id, task.map_index)
        if not keys or key in keys
    ]
    found, total = listing.of_list(entries, key=lambda entry: entry[1], map_index=lambda entry: entry[0].map_index)
    return {"xcom_entries": [schemas.xcom(run.record, *entry) for entry in found], "total_entries": total}


@blueprint.get(f"{TASK}/xcomEntries/<path:key>")
def xcom(dag_id: str, run_id: str, task_id: str, key: str) -> ResponseReturnValue:
    """The value is as it is stored: making objects of it again could run a DAG's code."""
    run = engine.get_run(dag_id, run_id)
    task = run.task(task_id, number("map_index", -1, -1))
    if (text := run.xcoms(task_id, task.map_index).get(key)) is None:
        abort(404, f"Task {task.label} has no XCom {key!r}.")
    value = hidden(json.loads(text), key)
    return schemas.xcom(run.record, task, key) | {"value": str(value) if flag("stringify") else value}
