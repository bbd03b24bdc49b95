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
        if text is None and (text := client.request("secret_get", kind="variable", key=key)) is None:
            if default is NOTSET and default_var is NOTSET:
                raise cls.missing(key)
            return default_var if default is NOTSET else default
        mask_sensitive(text := str(text), key)
        return json.loads(text) if deserialize_json else text

    @classmethod
    def set(cls, key: str, value: Any, description: str | None = None, serialize_json: bool = False) -> None:
        mask_sensitive(text := json.dumps(value, indent=2) if serialize_json else str(value), key)
        current_client().request("secret_set", kind="variable", key=key, value=text)
        if description is not None:
            current_client().request("secret_set", kind=DESCRIPTION, key=key, value=description or None)

    @classmethod
    def setdefault(cls, key: str, default: Any, description: str | None = None, deserialize_json: bool = False) -> Any:
        if (value := cls.get(key, None, deserialize_json)) is None:
            cls.set(key, value := default, description, deserialize_json)
        return value

    @classmethod
    def update(cls, key: str, value: Any, serialize_json: bool = False) -> None:
        cls.get(key)
        cls.set(key, value, serialize_json=serialize_json)

    @classmethod
    def delete(cls, key: str) -> int:
        current_client().request("secret_set", kind=DESCRIPTION, key=key, value=None)
        return int(current_client().request("secret_set", kind="variable", key=key, value=None))
