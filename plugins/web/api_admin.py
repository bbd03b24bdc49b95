"""REST calls for Variables, Connections and pools."""

from __future__ import annotations

from flask import Blueprint, abort, request
from flask.typing import ResponseReturnValue

from tinyflow import Json
from tinyflow_plugins.web.api import Listing, body, masked
from tinyflow_plugins.web.resources import ANY_KIND, KINDS, Kind

blueprint = Blueprint("api_admin", __name__, url_prefix=f"/api/v2/{ANY_KIND}")
_PATTERNS = {"variables": "variable_key", "connections": "connection_id", "pools": "pool_name"}


def _read(kind: Kind) -> tuple[Json, dict[str, Json]]:
    """The name in the body, and its other fields. A PATCH calls a pool's name "pool"."""
    fields = body(**dict.fromkeys((kind.key, kind.noun, *kind.fields, "is_encrypted"), object))
    fields.pop("is_encrypted", None)  # It comes back when a Variable is read, edited and sent.
    names = fields.pop(kind.key, None), fields.pop(kind.noun, None)
    return names[0] or names[1], fields


@blueprint.get("")
def listing(plural: str) -> ResponseReturnValue:
    kind, page = KINDS[plural], Listing()
    words = [word.strip("%~").lower() for word in page.values(f"{_PATTERNS[plural]}_pattern")]
    names = [name for name in kind.names() if all(word in name.lower() for word in words)]
    found, total = page.of_list(names, **{kind.key: str, "id": str})
    return {plural: kind.show(found), "total_entries": total}


@blueprint.post("")
def create(plural: str) -> ResponseReturnValue:
    return KINDS[plural].create(*_read(KINDS[plural])), 201


@blueprint.route("/<path:name>", methods=["GET", "PATCH", "DELETE"])
def item(plural: str, name: str) -> ResponseReturnValue:
    kind = KINDS[plural]
    if request.method == "DELETE":
        kind.delete(name)
        return "", 204
    if request.method != "PATCH":
        return kind.get(name)
    named, changes = _read(kind)
    if named not in (None, name):
        abort(400, f"The body names {named!r} and the path {name!r}. A {kind.noun} cannot be renamed.")
    return kind.update(name, masked(changes))
