"""Secrets go in, and never come back out."""

from __future__ import annotations

import json
from contextlib import suppress

from tinyflow import Json, TinyflowError
from tinyflow_plugins.connections import sensitive
from tinyflow_plugins.web.request_args import engine


def _inside(text: Json) -> Json:
    """The object or list that is written in some text, if one is."""
    with suppress(ValueError, RecursionError):
        if isinstance(text, str) and text.lstrip().startswith(("{", "[")):
            return json.loads(text)
    return None


def hidden(value: Json, name: str = "") -> Json:
    """A value with stars for its secrets. Text that holds JSON still does, so that it can be edited."""
    if (inner := _inside(value)) and not sensitive.is_sensitive(name, engine.settings):
        return value if (safe := hidden(inner)) == inner else json.dumps(safe, ensure_ascii=False)
    return sensitive.hidden(value, engine.settings, name)


def restored(given: Json, old: Json, name: str = "") -> Json:
    """An edited value, with the old secrets back wherever their stars were left alone."""
    if given == (shown := hidden(old, name)):
        return old
    if isinstance(given, dict) and isinstance(old, dict):
        return {key: restored(part, old[key], key) if key in old else part for key, part in given.items()}
    if isinstance(given, list) and isinstance(old, list) and len(given) == len(old):
        return list(map(restored, given, old))
    if (inner := _inside(given)) and _inside(old):
        return given if (whole := restored(inner, _inside(old))) == inner else json.dumps(whole, ensure_ascii=False)
    if shown != old and "***" in str(given):
        raise TinyflowError(
            f"{name or 'The value'} was changed around a hidden secret. Type that in place of its stars."
        )
    return given
