"""The pages for Variables, Connections and pools."""

from __future__ import annotations

from flask import Blueprint, render_template, request
from flask.typing import ResponseReturnValue

from tinyflow_plugins.web.request_args import form_result, int_arg, search_text
from tinyflow_plugins.web.resources import ANY_RESOURCE, RESOURCES

blueprint = Blueprint("admin", __name__, url_prefix=f"/{ANY_RESOURCE}")

_PAGE_SIZE = 50


@blueprint.get("")
def listing(plural: str) -> ResponseReturnValue:
    resource = RESOURCES[plural]
    offset = int_arg("offset")
    wanted = search_text()
    names = [name for name in resource.names() if wanted in name.lower()]
    return render_template(
        f"{plural}.html",
        plural=plural,
        resource=resource,
        items=resource.show(names[offset : offset + _PAGE_SIZE]),
        total=len(names),
        offset=offset,
        size=_PAGE_SIZE,
    )


@blueprint.route("/edit", methods=["GET", "POST"])
def edit(plural: str) -> ResponseReturnValue:
    """Change the item that the argument `name` names, or else make one."""
    resource = RESOURCES[plural]
    name = request.args.get("name")
    if request.method == "GET":
        item = resource.get(name) if name else {}
        return render_template(f"forms/{plural}.html", resource=resource, name=name, item=item)
    values = {field: request.form[field].replace("\r\n", "\n") for field in resource.fields if field in request.form}
    item = resource.update(name, values) if name else resource.create(request.form.get("name"), values)
    return form_result(f"Saved {item[resource.key]}.")


@blueprint.route("/delete", methods=["GET", "POST"])
def delete(plural: str) -> ResponseReturnValue:
    resource = RESOURCES[plural]
    name = request.args.get("name", "")
    if request.method == "GET":
        return render_template("forms/delete.html", resource=resource, name=name)
    resource.delete(name)
    return form_result(f"Deleted {name}.")
