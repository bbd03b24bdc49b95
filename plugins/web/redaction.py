"""Replaces secrets with stars in what is shown, and puts them back in what is edited and saved."""

from __future__ import annotations

import json
from contextlib import suppress

from tinyflow import Json, TinyflowError
from tinyflow_plugins.connections import sensitive
from tinyflow_plugins.web.request_args import engine


def _embedded_json(value: Json) -> Json:
    """The object or list that a value holds as JSON text, or None."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return None


def redact(value: Json, name: str = "") -> Json:
    """A value with stars for its secrets. Text that holds JSON still does, so that it can be edited."""
    embedded = _embedded_json(value)
    if not embedded or sensitive.is_sensitive(name, engine.settings):
        return sensitive.hidden(value, engine.settings, name)
    redacted = redact(embedded)
    if redacted == embedded:
        return value
    return json.dumps(redacted, ensure_ascii=False)


def restore_secrets(edited: Json, old: Json, name: str = "") -> Json:
    """An edited value, with the old secrets back wherever their stars were left alone."""
    shown = redact(old, name)
    if edited == shown:
        return old
    if isinstance(edited, dict) and isinstance(old, dict):
        restored = dict(edited)
        for key, part in edited.items():
            if key in old:
                restored[key] = restore_secrets(part, old[key], key)
        return restored
    if isinstance(edited, list) and isinstance(old, list) and len(edited) == len(old):
        return [restore_secrets(part, old_part) for part, old_part in zip(edited, old, strict=True)]
    embedded = _embedded_json(edited)
    old_embedded = _embedded_json(old)
    if embedded and old_embedded:
        restored = restore_secrets(embedded, old_embedded)
        if restored == embedded:
            return edited
        return json.dumps(restored, ensure_ascii=False)
    if shown != old and "***" in str(edited):
        subject = name or "The value"
        raise TinyflowError(f"{subject} was changed around a hidden secret. Type that in place of its stars.")
    return edited
