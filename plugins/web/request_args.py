"""What a view has to work with: the engine, and the checked parts of the request."""

from __future__ import annotations

import json
from datetime import datetime
from typing import Any, NoReturn, cast
from urllib.parse import quote, urlencode

from flask import current_app, request
from werkzeug.local import LocalProxy

from tinyflow import Engine, TinyflowError, from_timestamp, to_aware, to_zone

engine = cast(Engine, LocalProxy(lambda: current_app.extensions["tinyflow"]))


def now() -> datetime:
    return from_timestamp(engine.clock())


def is_api_call() -> bool:
    return request.path.startswith(("/api/", "/auth/", "/metrics", "/health"))


def whole_number(given: Any, name: str, least: int = 0) -> int:
    text = str(given).strip()
    if not (text.removeprefix("-").isdecimal() and len(text) < 16 and int(text) >= least):
        raise TinyflowError(f"{name} must be a whole number, {least} or more, not {text[:50]!r}.")
    return int(text)


def number(name: str, default: int, least: int = 0) -> int:
    """A number from the query or the form."""
    return whole_number(request.values.get(name) or default, name, least)


def moment(given: str) -> datetime:
    return to_aware(given.strip(), to_zone(engine.settings.get("core", "default_timezone")))


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


def parse_json(text: str | bytes, what: str) -> Any:
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # Half a surrogate pair cannot be stored.
    except (ValueError, RecursionError) as error:
        raise TinyflowError(f"{what} is not valid JSON: {error}.") from None
    return value


def here(**changes: Any) -> str:
    """The address of this page, with some arguments changed. None removes one."""
    query = urlencode({name: value for name, value in (request.args.to_dict() | changes).items() if value is not None})
    return quote(request.script_root + request.path, safe="/:") + f"?{query}" * bool(query)


def done(message: str, go: str | None = None) -> dict[str, str | None]:
    """The answer to a form: what to tell the reader, and where to take them."""
    return {"message": message, "go": go}
