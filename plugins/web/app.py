"""The Flask application: its parts, what templates may use, and what an error looks like."""

from __future__ import annotations

import hashlib
from datetime import datetime
from pathlib import Path
from typing import Any

from flask import Flask, Response, render_template, request, url_for
from flask.json.provider import DefaultJSONProvider
from flask.typing import ResponseReturnValue
from markupsafe import Markup
from werkzeug.exceptions import HTTPException
from werkzeug.http import HTTP_STATUS_CODES

import tinyflow
from tinyflow import AirflowNotFoundException, DagRunAlreadyExists, Engine, StorageError, TinyflowError
from tinyflow_plugins.admin.health import scheduler_health
from tinyflow_plugins.display import summary, svg
from tinyflow_plugins.web import (
    actions,
    admin,
    api_admin,
    api_dags,
    api_tasks,
    request_args,
    dag_page,
    monitor,
    pages,
    reads,
    formatting,
)
from tinyflow_plugins.web.access import Gate
from tinyflow_plugins.web.redaction import hidden
from tinyflow_plugins.web.server import access_token
from tinyflow_plugins.web.url_state import path_to

_STATUSES = {AirflowNotFoundException: 404, DagRunAlreadyExists: 409, StorageError: 503}


class _Json(DefaultJSONProvider):
    sort_keys = False

    @staticmethod
    def default(value: Any) -> Any:
        return value.isoformat().replace("+00:00", "Z") if isinstance(value, datetime) else str(value)


def create_app(engine: Engine, host: str = "127.0.0.1") -> Flask:
    """The UI and the API of one engine, as a WSGI application. `host` is the address that it is served on."""
    app = Flask(__name__)
    app.extensions["tinyflow"], app.json = engine, _Json(app)
    limit = engine.settings.getint("webserver", "max_request_bytes", 4_000_000)
    app.config.update(MAX_CONTENT_LENGTH=limit, MAX_FORM_MEMORY_SIZE=limit, SEND_FILE_MAX_AGE_DEFAULT=365 * 86400)
    Gate(engine.settings, access_token(engine), host).install(app)
    for module in (pages, dag_page, actions, admin, monitor, api_dags, api_tasks, api_admin):
        app.register_blueprint(module.blueprint)
    app.register_blueprint(api_dags.version_1)
    app.register_error_handler(HTTPException, _explain)
    app.register_error_handler(TinyflowError, _explain)
    app.after_request(_spare_repeats)
    _prepare_templates(app, engine)
    return app


def _explain(error: Exception) -> ResponseReturnValue:
    if isinstance(error, HTTPException):
        status, message = error.code or 500, error.description
    else:
        status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 400)
        message = str(error)
    if request_args.is_api_call() or request.method not in ("GET", "HEAD"):
        return {"detail": message, "status": status, "title": HTTP_STATUS_CODES[status]}, status
    if status == 403:  # The asker is not known, so gets nothing of ours.
        return Response(message, status, mimetype="text/plain")
    return render_template("error.html", title=HTTP_STATUS_CODES[status], message=message), status


def _spare_repeats(response: Response) -> Response:
    """A page that has not changed since the last refresh is not sent again."""
    if request.method == "GET" and response.status_code == 200 and response.mimetype == "text/html":
        response.add_etag()
        response.make_conditional(request)
    return response


def _time(moment: datetime | float | None, style: str = "long") -> Markup:
    """A time in UTC, which the page's script puts in the reader's zone. `style` is long, short or relative."""
    if moment is None:
        return Markup('<span class="faint">—</span>')
    moment = moment if isinstance(moment, datetime) else tinyflow.from_timestamp(moment)
    text = moment.isoformat(timespec="seconds")
    return Markup(f'<time datetime="{text}" data-style="{style}">{text[:10]} {text[11:19]}</time>')


def _prepare_templates(app: Flask, engine: Engine) -> None:
    files = sorted(Path(app.static_folder or "").iterdir())
    stamp = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]
    signs = "".join(f'.tf-{state}{{--sign:"{sign}"}}' for state, (sign, _) in svg.LOOKS.items())
    environment = app.jinja_env
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.filters.update(
        time=_time,
        duration=formatting.duration,
        seconds=reads.seconds,
        counted=formatting.count,
        state_name=formatting.state_name,
        schedule=formatting.schedule_in_words,
        cause=summary.cause,
        hidden=hidden,
    )
    environment.globals.update(
        here=request_args.here,
        path_to=path_to,
        task_label=tinyflow.task_label,
        static=lambda name: url_for("static", filename=name, v=stamp),
        health=lambda: scheduler_health(engine),
        state_style=Markup(svg.STYLE + signs),
        states=list(svg.LOOKS),
    )
