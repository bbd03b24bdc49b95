"""The pages for Variables, Connections and pools."""

from __future__ import annotations

from flask import Blueprint, render_template, request
from flask.typing import ResponseReturnValue

from tinyflow_plugins.web.request_args import done, number
from tinyflow_plugins.web.resources import ANY_KIND, KINDS

blueprint = Blueprint("admin", __name__, url_prefix=f"/{ANY_KIND}")
_PAGE = 50


@blueprint.get("")
def listing(plural: str) -> ResponseReturnValue:
    kind, word, offset = KINDS[plural], request.args.get("q", "").strip().lower(), number("offset", 0)
    names = [name for name in kind.names() if word in name.lower()]
    shown = {"items": kind.show(names[offset : offset + _PAGE]), "total": len(names), "offset": offset, "size": _PAGE}
    return render_template(f"{plural}.html", plural=plural, kind=kind, **shown)


@blueprint.route("/edit", methods=["GET", "POST"])
def edit(plural: str) -> ResponseReturnValue:
    """Change the item that `name` names, or else make one."""
    kind, name = KINDS[plural], request.args.get("name")
    if request.method == "GET":
        return render_template(f"forms/{plural}.html", kind=kind, name=name, item=kind.get(name) if name else {})
    values = {field: request.form[field].replace("\r\n", "\n") for field in kind.fields if field in request.form}
    item = kind.update(name, values) if name else kind.create(request.form.get("name"), values)
    return done(f"Saved {item[kind.key]}.")


@blueprint.route("/delete", methods=["GET", "POST"])
def delete(plural: str) -> ResponseReturnValue:
    kind, name = KINDS[plural], request.args.get("name", "")
    if request.method == "GET":
        return render_template("forms/delete.html", kind=kind, name=name)
    kind.delete(name)
    return done(f"Deleted {name}.")
