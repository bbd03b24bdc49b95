"""REST calls for Variables, Connections and pools."""

from __future__ import annotations

from flask import Blueprint, abort
from flask.typing import ResponseReturnValue

from tinyflow import Json
from tinyflow_plugins.web.api import Listing, apply_update_mask, collection, read_body
from tinyflow_plugins.web.resources import ANY_RESOURCE, RESOURCES, Resource

blueprint = Blueprint("api_admin", __name__, url_prefix=f"/api/v2/{ANY_RESOURCE}")


def _read_item(resource: Resource) -> tuple[object, dict[str, Json]]:
    """The name in the request's body, and the body's other fields."""
    accepted = (resource.key, resource.noun, *resource.fields, "is_encrypted")
    fields = read_body(**dict.fromkeys(accepted, object))
    fields.pop("is_encrypted", None)  # It comes back when a Variable is read, edited and sent.
    name = fields.pop(resource.key, None)
    other_name = fields.pop(resource.noun, None)  # A PATCH calls a pool's name "pool".
    return name or other_name, fields


@blueprint.get("")
def list_items(plural: str) -> ResponseReturnValue:
    resource = RESOURCES[plural]
    listing = Listing()
    words = [pattern.strip("%~").lower() for pattern in listing.values(resource.pattern_argument)]
    names = [name for name in resource.names() if all(word in name.lower() for word in words)]
    page = listing.page_of_list(names, {resource.key: str, "id": str})
    return collection(plural, resource.show(page.items), page.total)


@blueprint.post("")
def create_item(plural: str) -> ResponseReturnValue:
    resource = RESOURCES[plural]
    name, values = _read_item(resource)
    return resource.create(name, values), 201


@blueprint.get("/<path:name>")
def get_item(plural: str, name: str) -> ResponseReturnValue:
    return RESOURCES[plural].get(name)


@blueprint.patch("/<path:name>")
def update_item(plural: str, name: str) -> ResponseReturnValue:
    resource = RESOURCES[plural]
    name_in_body, changes = _read_item(resource)
    if name_in_body not in (None, name):
        abort(400, f"The body names {name_in_body!r} and the path {name!r}. A {resource.noun} cannot be renamed.")
    return resource.update(name, apply_update_mask(changes))


@blueprint.delete("/<path:name>")
def delete_item(plural: str, name: str) -> ResponseReturnValue:
    RESOURCES[plural].delete(name)
    return "", 204
