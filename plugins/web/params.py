"""The trigger form's fields, made from a DAG's Params, and the conf that comes back from them."""

from __future__ import annotations

import json
from collections.abc import Mapping

from tinyflow import NOTSET, DagRecord, Json, TinyflowError
from tinyflow_plugins.web.redaction import hidden
from tinyflow_plugins.web.request_args import parse_json

_TYPES = {bool: "boolean", int: "number", float: "number", str: "string"}


class Field:
    def __init__(self, name: str, param: Json) -> None:
        self.name, self.schema, self.default = name, param["schema"] or {}, param.get("default", NOTSET)
        self.title = self.schema.get("title") or name
        self.help = param["description"] or self.schema.get("description_md") or self.schema.get("description")
        declared = self.schema.get("type", [])
        types = {declared} if isinstance(declared, str) else set(declared)
        self._nullable, types = "null" in types, types - {"null"}
        self._type = (types.pop() if len(types) == 1 else None) if types else _TYPES.get(type(self.default))
        self._has_default = self.default is not NOTSET and self.default is not None
        self.required = self.default is NOTSET or (self.default is None and bool(declared) and not self._nullable)

    @property
    def kind(self) -> str:
        """One of "secret", "choice", "switch", "number", "date", "lines", "text" or "json"."""
        form, sample = self.schema.get("format"), (self._has_default and self.default) or "-"
        if self.choices:
            return "choice"
        if plain := {"boolean": "switch", "integer": "number", "number": "number"}.get(self._type or ""):
            return plain
        if form == "password" or hidden(sample, self.name) != sample:
            return "secret"
        if self._type == "string" or (self._type is None and not self._has_default and "type" not in self.schema):
            return "date" if form == "date" else "lines" if form == "multiline" or "\n" in str(sample) else "text"
        return "json"

    @property
    def choices(self) -> dict[str, str]:
        """What each option sends, and what it is called."""
        undecided = self._type == "boolean" and not isinstance(self.default, bool)
        names = self.schema.get("values_display", {})
        values = self.schema.get("enum", [True, False] if undecided else [])
        return {json.dumps(value): str(names.get(str(value), value)) for value in values}

    @property
    def text(self) -> str:
        """What the field holds at first."""
        if not self._has_default or (kind := self.kind) == "secret":
            return ""
        if kind == "number" and isinstance(self.default, str):  # Such as Infinity, which a browser would blank.
            return ""
        if kind == "json":
            return json.dumps(self.default, indent=2, ensure_ascii=False)
        return str(self.default) if kind in ("text", "lines", "date") else json.dumps(self.default)

    def read(self, text: str) -> Json:
        """The value that was entered, or NOTSET if the field was left as it was."""
        text, kind = text.replace("\r\n", "\n"), self.kind
        if kind == "switch":
            text = text or "false"
        if text == self.text.replace("\r\n", "\n"):
            return NOTSET
        if not text and self._nullable:
            return None
        if kind in ("text", "lines", "date") or (kind == "secret" and self._type == "string"):
            return text
        if kind == "secret" and self._type is None and not self._has_default:
            return text
        if kind == "number":
            return _number(text, self.name)
        return parse_json(text, f"Param {self.name!r}") if text.strip() else None


def _number(text: str, name: str) -> Json:
    """A browser's number field also takes ".5" and "007", which JSON does not."""
    try:
        return int(text) if text.strip().lstrip("+-").isdecimal() else parse_json(repr(float(text)), f"Param {name!r}")
    except ValueError:
        raise TinyflowError(f"Param {name!r} must be a number, not {text[:50]!r}.") from None


def fields(dag: DagRecord) -> list[Field]:
    return [Field(name, param) for name, param in dag.details["params"].items()]


def read_json_conf(form: Mapping[str, str]) -> dict[str, Json]:
    conf = parse_json(form.get("conf", "").strip() or "{}", "The conf")
    if not isinstance(conf, dict):
        raise TinyflowError('The conf must be a JSON object, such as {"size": 7}.')
    return conf


def read_conf(dag: DagRecord, form: Mapping[str, str]) -> dict[str, Json]:
    """Only what was changed goes into the conf: a default is the author's text, and may be used in a command."""
    entered = {field.name: field.read(form.get(f"param.{field.name}", "")) for field in fields(dag)}
    return {name: value for name, value in entered.items() if value is not NOTSET} | read_json_conf(form)
