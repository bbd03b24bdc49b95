"""The page of assets, with the DAGs that update each and the DAGs that it starts."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from flask import Blueprint, render_template
from flask.typing import ResponseReturnValue
from peewee import fn

from tinyflow import AssetEventRecord, BlobRecord, DagRecord, RunRecord, asset_leaves
from tinyflow_plugins.web import queries
from tinyflow_plugins.web.formatting import asset_name
from tinyflow_plugins.web.request_args import int_arg, search_text

blueprint = Blueprint("assets", __name__)

_PAGE_SIZE = 50

StoredAsset = dict[str, str]  # Its "name", its "uri" or both; or else an "alias".


class Producer(NamedTuple):
    dag_id: str
    task_id: str


class Update(NamedTuple):
    """An asset event, and where it came from. The DAG and the run are None if that run has been deleted."""

    timestamp: datetime
    dag_id: str | None
    run_id: str | None
    task_id: str


@dataclass
class LinkedAsset:
    """An asset or an alias, with the DAGs on each side of it."""

    described: StoredAsset = field(default_factory=dict)
    producers: list[Producer] = field(default_factory=list)
    consumers: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return asset_name(self.described)

    def last_update(self) -> Update | None:
        if "uri" in self.described:
            is_ours = AssetEventRecord.uri == self.described["uri"]
        elif "name" in self.described:
            is_ours = AssetEventRecord.name == self.described["name"]
        else:
            is_ours = AssetEventRecord.through == self.described["alias"]
        columns = (AssetEventRecord.timestamp, RunRecord.dag_id, RunRecord.run_id, AssetEventRecord.task_id)
        query = (
            AssetEventRecord.select(*columns)
            .left_outer_join(RunRecord, on=AssetEventRecord.run == RunRecord.id)
            .where(is_ours)
            .order_by(AssetEventRecord.id.desc())
        )
        row = queries.first(query.tuples())
        return Update(*row) if row else None


def _outlets() -> Iterator[tuple[StoredAsset, Producer]]:
    """Each asset that a task updates, with that task."""
    query = (
        DagRecord.select(DagRecord.dag_id, BlobRecord.data)
        .join(BlobRecord, on=DagRecord.graph == BlobRecord.digest)
        .where(DagRecord.active, fn.instr(BlobRecord.data, b'"outlets"'))  # The other graphs need not be parsed.
    )
    for dag_id, graph in queries.tuples(query):
        for task in json.loads(graph)["tasks"]:
            for asset in task.get("outlets", ()):
                yield asset, Producer(dag_id, task["task_id"])


def _awaited() -> Iterator[tuple[StoredAsset, str]]:
    """Each asset that a DAG's schedule waits for, with that DAG's id."""
    query = DagRecord.select(DagRecord.dag_id, queries.dag_detail("assets")).where(DagRecord.active)
    for dag_id, condition in queries.tuples(query):
        if condition:
            for asset in asset_leaves(json.loads(condition)):
                yield asset, dag_id


def _linked_assets() -> list[LinkedAsset]:
    outlets = list(_outlets())
    awaited = list(_awaited())
    uris = {asset["name"]: asset["uri"] for asset, _ in [*outlets, *awaited] if "name" in asset and "uri" in asset}
    found: dict[str, LinkedAsset] = defaultdict(LinkedAsset)

    def entry_for(asset: StoredAsset) -> LinkedAsset:
        """One entry serves all references to an asset, whether they give its URI or only its name."""
        if asset.get("uri"):
            key = asset["uri"]
        elif asset.get("name") in uris:
            key = uris[asset["name"]]
        else:
            key = json.dumps(asset)
        found[key].described.update(asset)
        return found[key]

    for asset, producer in outlets:
        entry_for(asset).producers.append(producer)
    for asset, dag_id in awaited:
        entry_for(asset).consumers.append(dag_id)
    for entry in found.values():  # A task or a schedule may name an asset twice.
        entry.producers = list(dict.fromkeys(entry.producers))
        entry.consumers = list(dict.fromkeys(entry.consumers))
    return sorted(found.values(), key=lambda entry: entry.name)


@blueprint.get("/assets")
def show() -> ResponseReturnValue:
    wanted = search_text()
    assets = [asset for asset in _linked_assets() if wanted in " ".join(asset.described.values()).lower()]
    return render_template("assets.html", assets=assets, offset=int_arg("offset"), size=_PAGE_SIZE)
