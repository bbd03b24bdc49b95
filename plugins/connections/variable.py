"""Named text that DAG files and tasks can read and write."""

from __future__ import annotations

import json
from typing import Any

from tinyflow import NOTSET, current_client
from tinyflow_plugins.connections.sensitive import mask_sensitive

DESCRIPTION = "variable description"  # The kind of secret under which the store keeps one.


class Variable:
    """Plugins and the environment answer first, then the store. Only the store is written to."""

    @classmethod
    def missing(cls, key: str) -> Exception:
        return KeyError(f"There is no Variable {key!r}. Set it with: tinyflow variables set {key} VALUE")

    @classmethod
    def get(cls, key: str, default_var: Any = NOTSET, deserialize_json: bool = False, *, default: Any = NOTSET) -> Any:
        client = current_client()
        text = client.settings.plugins.hook.tinyflow_variable(key=key)
        if text is None:
            text = client.request("secret_get", kind="variable", key=key)
        if text is None:
            if default is not NOTSET:
                return default
            if default_var is not NOTSET:
                return default_var
            raise cls.missing(key)
        text = str(text)
        mask_sensitive(text, key)
        return json.loads(text) if deserialize_json else text

    @classmethod
    def set(cls, key: str, value: Any, description: str | None = None, serialize_json: bool = False) -> None:
        text = json.dumps(value, indent=2) if serialize_json else str(value)
        mask_sensitive(text, key)
        current_client().request("secret_set", kind="variable", key=key, value=text)
        if description is not None:
            current_client().request("secret_set", kind=DESCRIPTION, key=key, value=description or None)

    @classmethod
    def setdefault(cls, key: str, default: Any, description: str | None = None, deserialize_json: bool = False) -> Any:
        value = cls.get(key, None, deserialize_json)
        if value is not None:
            return value
        cls.set(key, default, description, deserialize_json)
        return default

    @classmethod
    def update(cls, key: str, value: Any, serialize_json: bool = False) -> None:
        cls.get(key)  # This raises if there is none to update.
        cls.set(key, value, serialize_json=serialize_json)

    @classmethod
    def delete(cls, key: str) -> int:
        current_client().request("secret_set", kind=DESCRIPTION, key=key, value=None)
        return int(current_client().request("secret_set", kind="variable", key=key, value=None))
