"""REST calls for DAGs, their runs and import errors."""

from __future__ import annotations

import functools
import operator
import zlib
from collections.abc import Callable
from typing import Any

from flask import Blueprint, abort, request
from flask.typing import ResponseReturnValue

from tinyflow import NOTSET, DagRecord, DagRunInfo, DataInterval, FileRecord, Run, RunRecord, __version__
from tinyflow_plugins.admin.clearing import tasks_to_clear
from tinyflow_plugins.web import reads, schemas
from tinyflow_plugins.web.actions import run_again
from tinyflow_plugins.web.api import Listing, body, flag, masked
from tinyflow_plugins.web.request_args import engine, moment, now

blueprint = Blueprint("api_dags", __name__, url_prefix="/api/v2")
version_1 = Blueprint("api_1", __name__, url_prefix="/api/v1")
RUNS = "/dags/<dag_id>/dagRuns"
RUN = f"{RUNS}/<run_id>"


@blueprint.get("/version")
def version() -> ResponseReturnValue:
    return {"version": __version__, "git_version": None}


@blueprint.get("/dags")
def dags() -> ResponseReturnValue:
    listing = Listing("paused", "exclude_stale", "tags_match_mode")
    listing.like(dag_id=DagRecord.dag_id, dag_display_name=reads.detail("dag_display_name"))
    listing.among(last_dag_run_state=reads.last_run_state())
    listing.conditions += [] if flag("exclude_stale") is False else [DagRecord.active]
    listing.conditions += [] if flag("paused") is None else [DagRecord.paused == flag("paused")]
    for name in ("tags", "owners"):
        if found := [reads.has_detail(name, value) for value in listing.values(name)[:100]]:
            all_of = name == "tags" and request.args.get("tags_match_mode") == "all"
            listing.conditions += found if all_of else [functools.reduce(operator.or_, found)]
    order = {"dag_id": DagRecord.dag_id, "dag_display_name": reads.detail("dag_display_name")}
    order |= {"next_dagrun": DagRecord.next_start, "last_run_state": reads.last_run_state()}
    found, total = listing.of_query(DagRecord.select(), order, DagRecord.dag_id)
    return {"dags": list(map(schemas.dag, found)), "total_entries": total}


@blueprint.get("/dagTags")
def tags() -> ResponseReturnValue:
    found, total = Listing().of_list(reads.tags(), name=str)
    return {"tags": found, "total_entries": total}


@blueprint.route("/dags/<dag_id>", methods=["GET", "PATCH"])
def dag(dag_id: str) -> ResponseReturnValue:
    if request.method == "PATCH":
        if (paused := masked(body(is_paused=bool)).get("is_paused")) is None:
            abort(422, 'Only is_paused can be changed. Send {"is_paused": true} or false.')
        engine.pause(dag_id, paused)
    return schemas.dag(engine.dag(dag_id, active=False))


@blueprint.delete("/dags/<dag_id>")
def delete_dag(dag_id: str) -> ResponseReturnValue:
    engine.delete(dag_id)
    return "", 204


@blueprint.get("/dags/<dag_id>/details")
def details(dag_id: str) -> ResponseReturnValue:
    return schemas.dag_details(engine.dag(dag_id, active=False))


@blueprint.get("/dags/<dag_id>/tasks")
def tasks(dag_id: str) -> ResponseReturnValue:
    nodes = engine.graph(engine.dag(dag_id, active=False)).nodes
    return {"tasks": [schemas.task(nodes[name]) for name in sorted(nodes)], "total_entries": len(nodes)}


def of_dag(listing: Listing, dag_id: str) -> None:
    """Keep a list to the runs of one DAG. "~" stands for all."""
    if dag_id != "~":
        listing.conditions.append(RunRecord.dag_id == engine.dag(dag_id, active=False).dag_id)


def _list_runs(dag_id: str, shape: Callable[[RunRecord], schemas.Shape], **aliases: Any) -> ResponseReturnValue:
    dates = {name: getattr(RunRecord, name) for name in ("logical_date", "run_after", "start_date", "end_date")}
    of_dag(listing := Listing(), dag_id)
    listing.among(state=RunRecord.state, run_type=RunRecord.run_type)
    listing.like(run_id=RunRecord.run_id, dag_id=RunRecord.dag_id)
    listing.dated(**dates, **aliases)
    order = {name: getattr(RunRecord, name) for name in ("id", "state", "dag_id", "run_id")} | dates | aliases
    found, total = listing.of_query(RunRecord.select(), order | {"dag_run_id": RunRecord.run_id}, RunRecord.id)
    return {"dag_runs": list(map(shape, found)), "total_entries": total}


def _set_note(run: Run, fields: dict[str, Any]) -> None:
    if "note" in fields:
        engine.set_note("run-note", schemas.note_key(run.record), fields["note"])


def _trigger(dag_id: str, *date_names: str) -> RunRecord:
    dates = dict.fromkeys((*date_names, "data_interval_start", "data_interval_end"), str)
    fields = body(dag_run_id=str, conf=dict, note=str, **dates)
    start, end = (fields.get(f"data_interval_{side}") for side in ("start", "end"))
    date, slot = next((fields[name] for name in date_names if fields.get(name)), NOTSET), None
    if start or end:
        if not (start and end) or moment(start) > moment(end) or (date is not NOTSET and moment(date) != moment(start)):
            abort(422, "A data interval needs a start and an end, in order, and the logical date must be its start.")
        slot = DagRunInfo(now(), DataInterval(moment(start), moment(end)))
    # Only Airflow 3 has runs without a date. The templates of other DAGs expect one.
    elif date is NOTSET and len(date_names) == 1 and engine.dag(dag_id).details["dialect"] == "airflow3":
        date = None
    with engine.store.edit():
        run_id = fields.get("dag_run_id") or None
        run = engine.trigger(dag_id, conf=fields.get("conf"), run_id=run_id, logical_date=date, slot=slot)
        _set_note(run, fields)
    return run.refresh()


@blueprint.route(RUNS, methods=["GET", "POST"])
def runs(dag_id: str) -> ResponseReturnValue:
    return (
        schemas.run(_trigger(dag_id, "logical_date")) if request.method == "POST" else _list_runs(dag_id, schemas.run)
    )


@version_1.route(RUNS, methods=["GET", "POST"])
def runs_of_version_1(dag_id: str) -> ResponseReturnValue:
    if request.method == "POST":
        return schemas.run_of_version_1(_trigger(dag_id, "logical_date", "execution_date"))
    return _list_runs(dag_id, schemas.run_of_version_1, execution_date=RunRecord.logical_date)


@version_1.get(RUN)
def run_of_version_1(dag_id: str, run_id: str) -> ResponseReturnValue:
    return schemas.run_of_version_1(engine.get_run(dag_id, run_id).record)


@blueprint.route(RUN, methods=["GET", "PATCH"])
def run(dag_id: str, run_id: str) -> ResponseReturnValue:
    found = engine.get_run(dag_id, run_id)
    if request.method == "PATCH":
        fields = masked(body(state=str, note=str))
        with engine.store.edit():
            state = fields.get("state")
            if state == "queued":
                run_again(found, engine.with_setups(found, [task for task in found.tasks() if not task.state]))
            elif state:
                engine.mark(found, state)
            _set_note(found, fields)
    return schemas.run(found.refresh())


@blueprint.delete(RUN)
def delete_run(dag_id: str, run_id: str) -> ResponseReturnValue:
    with engine.store.edit():
        _set_note(found := engine.get_run(dag_id, run_id), {"note": None})
        engine.delete_runs([found])
    return "", 204


@blueprint.post(f"{RUN}/clear")
def clear_run(dag_id: str, run_id: str) -> ResponseReturnValue:
    found, fields = engine.get_run(dag_id, run_id), body(dry_run=bool, only_failed=bool, run_on_latest_version=bool)
    chosen = tasks_to_clear(found, only_failed=bool(fields.get("only_failed")))
    if fields.get("dry_run") is not False:
        instances = [schemas.task_instance(found.record, task) for task in chosen]
        return {"task_instances": instances, "total_entries": len(instances)}
    run_again(found, chosen)
    return schemas.run(found.refresh())


def _import_errors() -> list[schemas.Shape]:
    return [
        {"import_error_id": zlib.crc32(file.path.encode()), "filename": file.path, "stack_trace": file.error}
        | {"timestamp": file.parsed_at, "bundle_name": "dags-folder"}
        for file in engine.select(FileRecord.select().where(FileRecord.error.is_null(False)).order_by(FileRecord.path))
    ]


@blueprint.get("/importErrors")
def import_errors() -> ResponseReturnValue:
    keys = {name: operator.itemgetter(name) for name in ("import_error_id", "filename", "timestamp")}
    found, total = Listing().of_list(_import_errors(), id=keys["import_error_id"], **keys)
    return {"import_errors": found, "total_entries": total}


@blueprint.get("/importErrors/<int:key>")
def import_error(key: int) -> ResponseReturnValue:
    found = (error for error in _import_errors() if error["import_error_id"] == key)
    return next(found, None) or abort(404, f"There is no import error {key}.")
