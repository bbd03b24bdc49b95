"""The trigger form's fields, made from a DAG's Params, and the conf that comes back from them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from enum import StrEnum

from tinyflow import NOTSET, DagRecord, Json, TinyflowError
from tinyflow_plugins.web.redaction import redact
from tinyflow_plugins.web.request_args import parse_json

_JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string"}


class FieldKind(StrEnum):
    """The control that a param gets in the form."""

    CHOICE = "choice"
    SWITCH = "switch"
    NUMBER = "number"
    SECRET = "secret"
    DATE = "date"
    LINES = "lines"
    TEXT = "text"
    JSON = "json"


_TEXT_KINDS = (FieldKind.TEXT, FieldKind.LINES, FieldKind.DATE)


def _declared_types(schema: Mapping[str, Json]) -> set[str]:
    declared = schema.get("type", [])
    return {declared} if isinstance(declared, str) else set(declared)


class Field:
    """The form field of one stored param."""

    def __init__(self, name: str, param: Json) -> None:
        self.name = name
        self.schema = param["schema"] or {}
        self.default = param.get("default", NOTSET)
        self.title = self.schema.get("title") or name
        self.help = param["description"] or self.schema.get("description_md") or self.schema.get("description")
        self._declared_types = _declared_types(self.schema)
        self._is_nullable = "null" in self._declared_types
        self._has_default = self.default is not NOTSET and self.default is not None

    @property
    def required(self) -> bool:
        if self.default is None:
            return bool(self._declared_types) and not self._is_nullable
        return self.default is NOTSET

    @property
    def _type(self) -> str | None:
        """The param's one JSON type, as declared or else as its default has it. None if there is no such type."""
        types = self._declared_types - {"null"}
        if not types:
            return _JSON_TYPES.get(type(self.default))
        return types.pop() if len(types) == 1 else None

    @property
    def _is_secret(self) -> bool:
        if self.schema.get("format") == "password":
            return True
        sample = self.default if self._has_default and self.default else "-"  # An empty value is never redacted.
        return bool(redact(sample, self.name) != sample)

    @property
    def kind(self) -> FieldKind:
        if self.choices:
            return FieldKind.CHOICE
        if self._type == "boolean":
            return FieldKind.SWITCH
        if self._type in ("integer", "number"):
            return FieldKind.NUMBER
        if self._is_secret:
            return FieldKind.SECRET
        is_untyped = not self._has_default and "type" not in self.schema
        if self._type != "string" and not is_untyped:
            return FieldKind.JSON
        if self.schema.get("format") == "date":
            return FieldKind.DATE
        if self.schema.get("format") == "multiline" or "\n" in str(self.default):
            return FieldKind.LINES
        return FieldKind.TEXT

    @property
    def choices(self) -> dict[str, str]:
        """The label of each option, by the JSON text that it sends."""
        if "enum" in self.schema:
            values = self.schema["enum"]
        elif self._type == "boolean" and not isinstance(self.default, bool):  # A switch cannot start out undecided.
            values = [True, False]
        else:
            return {}
        labels = self.schema.get("values_display", {})
        return {json.dumps(value): str(labels.get(str(value), value)) for value in values}

    @property
    def text(self) -> str:
        """What the field holds at first."""
        kind = self.kind
        if not self._has_default or kind == FieldKind.SECRET:
            return ""
        if kind == FieldKind.NUMBER and isinstance(self.default, str):  # Such as Infinity, which a browser would blank.
            return ""
        if kind == FieldKind.JSON:
            return json.dumps(self.default, indent=2, ensure_ascii=False)
        if kind in _TEXT_KINDS:
            return str(self.default)
        return json.dumps(self.default)

    @property
    def _takes_plain_text(self) -> bool:
        """Whether what is typed is the value itself, and not JSON."""
        if self.kind != FieldKind.SECRET:
            return self.kind in _TEXT_KINDS
        return self._type == "string" or (self._type is None and not self._has_default)

    def read(self, text: str) -> Json:
        """The value that was entered, or NOTSET if the field was left as it was."""
        text = text.replace("\r\n", "\n")
        if self.kind == FieldKind.SWITCH and not text:  # A browser sends nothing for a box that is not ticked.
            text = "false"
        if text == self.text.replace("\r\n", "\n"):
            return NOTSET
        if not text and self._is_nullable:
            return None
        if self._takes_plain_text:
            return text
        if self.kind == FieldKind.NUMBER:
            return _parse_number(text, self.name)
        if not text.strip():
            return None
        return parse_json(text, f"Param {self.name!r}")


def _parse_number(text: str, name: str) -> Json:
    """A number from a browser's number field, which also takes ".5" and "007" although JSON does not."""
    try:
        if text.strip().lstrip("+-").isdecimal():
            return int(text)
        return parse_json(repr(float(text)), f"Param {name!r}")  # This refuses "inf" and "nan".
    except ValueError:
        raise TinyflowError(f"Param {name!r} must be a number, not {text[:50]!r}.") from None


def fields(dag: DagRecord) -> list[Field]:
    return [Field(name, param) for name, param in dag.details["params"].items()]


def read_json_conf(form: Mapping[str, str]) -> dict[str, Json]:
    """The conf that was typed as JSON."""
    text = form.get("conf", "").strip()
    if not text:
        return {}
    conf = parse_json(text, "The conf")
    if not isinstance(conf, dict):
        raise TinyflowError('The conf must be a JSON object, such as {"size": 7}.')
    return conf


def read_conf(dag: DagRecord, form: Mapping[str, str]) -> dict[str, Json]:
    """The conf from the whole form.

    Only what was changed goes into it: a default is the author's text, and may be used in a command.
    """
    conf = {}
    for field in fields(dag):
        value = field.read(form.get(f"param.{field.name}", ""))
        if value is not NOTSET:
            conf[field.name] = value
    return conf | read_json_conf(form)
