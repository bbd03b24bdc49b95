"""The pages that span DAGs: the list, and assets."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from flask import Blueprint, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue
from peewee import SQL, fn

from tinyflow import AssetEventRecord, BlobRecord, DagRecord, Json, RunRecord, asset_leaves, from_timestamp
from tinyflow_plugins.web import reads
from tinyflow_plugins.web.formatting import asset_name
from tinyflow_plugins.web.request_args import engine, number

blueprint = Blueprint("pages", __name__)
_PAGE, _RECENT = 50, 10


def _filters() -> dict[str, Any]:
    running = RunRecord.select(SQL("1")).where(RunRecord.state == "running", RunRecord.dag_id == DagRecord.dag_id)
    return {
        "all": SQL("1"),
        "active": ~DagRecord.paused,
        "paused": DagRecord.paused,
        "running": fn.EXISTS(running),
        "failed": reads.last_run_state() == "failed",
    }


def _recent(dag_id: str) -> list[tuple[str, str, Any, float]]:
    """The (run id, state, date, seconds taken) of a DAG's last runs, oldest first."""
    rows = engine.store.connection.execute(  # Fifty of these make a page, and building each would cost more than all.
        "SELECT run_id, state, coalesce(start_date, queued_at), coalesce(end_date, ?) - start_date FROM run "
        "WHERE dag_id = ? ORDER BY id DESC LIMIT ?",
        [engine.clock(), dag_id, _RECENT],
    )
    return [(run_id, state, from_timestamp(at), taken) for run_id, state, at, taken in rows][::-1]


@blueprint.get("/")
def dags() -> ResponseReturnValue:
    errors, filters, offset = engine.import_errors(), _filters(), number("offset", 0)
    conditions: list[Any] = [
        DagRecord.active | DagRecord.file.in_(list(errors))
    ]  # A typo must not hide a DAG's history.
    texts = (DagRecord.dag_id, *map(reads.detail, ("dag_display_name", "description", "tags", "owners")))
    text = fn.printf("%s " * len(texts), *texts)
    conditions += [fn.instr(fn.lower(text), fn.lower(word)) for word in request.args.get("q", "").split()[:20]]
    conditions += [reads.has_detail("tags", tag) for tag in filter(None, [request.args.get("tag")])]
    matching = DagRecord.select().where(*conditions)
    sums = reads.tuples(matching.select(*(fn.coalesce(fn.sum(one), 0) for one in filters.values())))[0]
    chosen = request.args.get("show", "all") if request.args.get("show") in filters else "all"
    page = matching.where(filters[chosen]).order_by(DagRecord.dag_id).offset(offset).limit(_PAGE)
    return render_template(
        "dags.html",
        rows=[(dag, _recent(dag.dag_id)) for dag in engine.select(page)],
        counts=dict(zip(filters, sums, strict=True)),
        chosen=chosen,
        tags=reads.tags(),
        errors=errors,
        offset=offset,
        size=_PAGE,
        folder=engine.settings.folder("dags_folder"),
    )


@blueprint.get("/dags")
@blueprint.get("/home")
def airflows_home() -> ResponseReturnValue:
    return redirect(url_for(".dags"))


@dataclass
class Linked:
    """An asset or an alias, with the DAGs on each side of it."""

    described: Json = field(default_factory=dict)
    producers: dict[tuple[str, str], None] = field(default_factory=dict)  # Each a DAG and its task.
    consumers: dict[str, None] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return asset_name(self.described)

    def last_update(self) -> Any:
        """The latest event's time, with the DAG, run and task that it came from."""
        event, described = AssetEventRecord, self.described
        kind = next(kind for kind in ("uri", "name", "alias") if kind in described)
        column = {"uri": event.uri, "name": event.name, "alias": event.through}[kind]
        query = event.select(event.timestamp, RunRecord.dag_id, RunRecord.run_id, event.task_id)
        query = query.left_outer_join(RunRecord, on=event.run == RunRecord.id).where(column == described[kind])
        return next(iter(engine.select(query.order_by(event.id.desc()).limit(1).namedtuples())), None)


def _linked_assets() -> list[Linked]:
    outlets = (  # Only the graphs that name an outlet are parsed.
        DagRecord.select(DagRecord.dag_id, BlobRecord.data)
        .join(BlobRecord, on=DagRecord.graph == BlobRecord.digest)
        .where(DagRecord.active, fn.instr(BlobRecord.data, b'"outlets"'))
    )
    waits = DagRecord.select(DagRecord.dag_id, reads.detail("assets")).where(DagRecord.active)
    made = [
        (asset, (dag_id, task["task_id"]))
        for dag_id, data in reads.tuples(outlets)
        for task in json.loads(data)["tasks"]
        for asset in task.get("outlets", ())
    ]
    used = [(leaf, dag_id) for dag_id, text in reads.tuples(waits) if text for leaf in asset_leaves(json.loads(text))]
    uris = {asset["name"]: asset["uri"] for asset, _ in [*made, *used] if "name" in asset and "uri" in asset}
    found: dict[str, Linked] = defaultdict(Linked)

    def linked(asset: Json) -> Linked:
        one = found[asset.get("uri") or uris.get(asset.get("name")) or json.dumps(asset)]
        one.described |= asset
        return one

    for asset, producer in made:
        linked(asset).producers[producer] = None
    for asset, dag_id in used:
        linked(asset).consumers[dag_id] = None
    return sorted(found.values(), key=lambda one: one.name)


@blueprint.get("/assets")
def assets() -> ResponseReturnValue:
    word = request.args.get("q", "").strip().lower()
    found = [one for one in _linked_assets() if word in " ".join(one.described.values()).lower()]
    return render_template("assets.html", assets=found, offset=number("offset", 0), size=_PAGE)
