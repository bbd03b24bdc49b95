"""REST calls for DAGs and import errors."""

from __future__ import annotations

import functools
import operator

from flask import Blueprint, abort, request
from flask.typing import ResponseReturnValue

from tinyflow import DagRecord, FileRecord, __version__
from tinyflow_plugins.web import queries, schemas
from tinyflow_plugins.web.api import Listing, apply_update_mask, bool_arg, collection, read_body
from tinyflow_plugins.web.request_args import engine

blueprint = Blueprint("api_dags", __name__, url_prefix="/api/v2")

_MAX_TAGS_OR_OWNERS = 100


@blueprint.get("/version")
def version() -> ResponseReturnValue:
    return {"version": __version__, "git_version": None}


def _filter_by_detail(listing: Listing, name: str, match_all: bool = False) -> None:
    """Keep the DAGs that have any of the tags or owners that were asked for, or else all of them."""
    conditions = [queries.dag_detail_contains(name, value) for value in listing.values(name)[:_MAX_TAGS_OR_OWNERS]]
    if match_all:
        listing.where(*conditions)
    elif conditions:
        listing.where(functools.reduce(operator.or_, conditions))


@blueprint.get("/dags")
def list_dags() -> ResponseReturnValue:
    display_name = queries.dag_detail("dag_display_name")
    listing = Listing("paused", "exclude_stale", "tags_match_mode")
    listing.filter_by_patterns(dag_id=DagRecord.dag_id, dag_display_name=display_name)
    listing.filter_by_values(last_dag_run_state=queries.last_run_state())
    if bool_arg("exclude_stale") is not False:
        listing.where(DagRecord.active)
    paused = bool_arg("paused")
    if paused is not None:
        listing.where(DagRecord.paused == paused)
    _filter_by_detail(listing, "tags", match_all=request.args.get("tags_match_mode") == "all")
    _filter_by_detail(listing, "owners")
    sortable = {
        "dag_id": DagRecord.dag_id,
        "dag_display_name": display_name,
        "next_dagrun": DagRecord.next_start,
        "last_run_state": queries.last_run_state(),
    }
    page = listing.page_of_query(DagRecord.select(), sortable, DagRecord.dag_id)
    return collection("dags", [schemas.dag(dag) for dag in page.items], page.total)


@blueprint.get("/dagTags")
def list_tags() -> ResponseReturnValue:
    page = Listing().page_of_list(queries.tags(), {"name": str})
    return collection("tags", page.items, page.total)


@blueprint.get("/dags/<dag_id>")
def get_dag(dag_id: str) -> ResponseReturnValue:
    return schemas.dag(engine.dag(dag_id, active=False))


@blueprint.patch("/dags/<dag_id>")
def update_dag(dag_id: str) -> ResponseReturnValue:
    paused = apply_update_mask(read_body(is_paused=bool)).get("is_paused")
    if paused is None:
        abort(422, 'Only is_paused can be changed. Send {"is_paused": true} or false.')
    engine.pause(dag_id, paused)
    return get_dag(dag_id)


@blueprint.delete("/dags/<dag_id>")
def delete_dag(dag_id: str) -> ResponseReturnValue:
    engine.delete(dag_id)
    return "", 204


@blueprint.get("/dags/<dag_id>/details")
def get_details(dag_id: str) -> ResponseReturnValue:
    return schemas.dag_details(engine.dag(dag_id, active=False))


@blueprint.get("/dags/<dag_id>/tasks")
def list_tasks(dag_id: str) -> ResponseReturnValue:
    nodes = engine.graph(engine.dag(dag_id, active=False)).nodes
    return collection("tasks", [schemas.task(nodes[task_id]) for task_id in sorted(nodes)])


def _import_errors() -> list[schemas.JsonObject]:
    files = engine.select(FileRecord.select().where(FileRecord.error.is_null(False)).order_by(FileRecord.path))
    return [schemas.import_error(file) for file in files]


@blueprint.get("/importErrors")
def list_import_errors() -> ResponseReturnValue:
    sort_keys = {
        "id": operator.itemgetter("import_error_id"),
        "import_error_id": operator.itemgetter("import_error_id"),
        "filename": operator.itemgetter("filename"),
        "timestamp": operator.itemgetter("timestamp"),
    }
    page = Listing().page_of_list(_import_errors(), sort_keys)
    return collection("import_errors", page.items, page.total)


@blueprint.get("/importErrors/<int:key>")
def get_import_error(key: int) -> ResponseReturnValue:
    for error in _import_errors():
        if error["import_error_id"] == key:
            return error
    abort(404, f"There is no import error {key}.")
