"""What the REST calls share: reading a body, and filtering, ordering and paging a list."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flask import abort, request
from peewee import SQL

from tinyflow import Json, T
from tinyflow_plugins.web import reads
from tinyflow_plugins.web.request_args import engine, moment, number, parse_json

_MOST_IN_A_PAGE = 1000
_BOUNDS = {"gte": operator.ge, "gt": operator.gt, "lte": operator.le, "lt": operator.lt}
_TYPE_NAMES = {str: "text", bool: "true or false", dict: "an object", list: "a list", int: "a whole number"}


def body(**types: type) -> dict[str, Json]:
    """The request's JSON object. A field that we would not act on is refused, unless it is null, false or empty."""
    given = parse_json(request.get_data() or b"{}", "The body")
    if not isinstance(given, dict):
        abort(422, "The body must be a JSON object.")
    for name, value in given.items():
        if name not in types and value:
            abort(422, f"The field {name!r} is not supported here. These are: {', '.join(types)}.")
        if name in types and value is not None and not isinstance(value, types[name]):
            abort(422, f"The field {name!r} must be {_TYPE_NAMES[types[name]]}.")
    return {name: value for name, value in given.items() if name in types}


def masked(changes: dict[str, Json]) -> dict[str, Json]:
    """The fields of a PATCH that its `update_mask` lets through."""
    mask = ",".join(request.args.getlist("update_mask")).split(",")
    return {name: value for name, value in changes.items() if mask == [""] or name in mask}


def flag(name: str) -> bool | None:
    if (text := request.args.get(name)) is not None and text.lower() not in ("true", "false", "1", "0"):
        abort(422, f"{name} must be true or false, not {text!r}.")
    return None if text is None else text.lower() in ("true", "1")


class Listing:
    """One page of a list. A filter that is not known is refused, as ignoring it would give a wrong answer."""

    def __init__(self, *known: str) -> None:
        self._known = {"limit", "offset", "order_by", *known}
        self.conditions: list[Any] = [SQL("1")]
        self.offset, self.limit = number("offset", 0), min(number("limit", 50), _MOST_IN_A_PAGE)

    def values(self, name: str) -> list[str]:
        self._known.add(name)
        return request.args.getlist(name)[:_MOST_IN_A_PAGE]

    def among(self, **columns: Any) -> None:
        self.conditions += [column.in_(given) for name, column in columns.items() if (given := self.values(name))]

    def like(self, **columns: Any) -> None:
        for name, column in columns.items():
            for pattern in (text for text in self.values(f"{name}_pattern") if text != "~"):
                self.conditions.append(column ** f"%{pattern[:500]}%")

    def dated(self, **columns: Any) -> None:
        for name, column in columns.items():
            for suffix, compare in _BOUNDS.items():
                self.conditions += [compare(column, moment(text)) for text in self.values(f"{name}_{suffix}")]

    def _order(self, known: Sequence[str]) -> list[tuple[str, bool]]:
        """Each field to order by, and whether it descends."""
        if unknown := sorted(request.args.keys() - self._known):
            abort(422, f"The argument {unknown[0]!r} is not supported. These are: {', '.join(sorted(self._known))}.")
        order = [(name.removeprefix("-"), name.startswith("-")) for name in self.values("order_by")]
        if wrong := [name for name, _ in order if name not in known]:
            abort(400, f"Cannot order by {wrong[0]!r}. Use one of: {', '.join(known)}.")
        return order

    def of_query(self, query: Any, columns: Mapping[str, Any], *last: Any) -> tuple[list[Any], int]:
        """The page's rows, and the number on all pages. `last` breaks ties, so that pages do not overlap."""
        order = [columns[name].desc() if descends else columns[name] for name, descends in self._order(list(columns))]
        query = query.where(*self.conditions)
        return engine.select(query.order_by(*order, *last).offset(self.offset).limit(self.limit)), reads.count(query)

    def of_list(self, items: Sequence[T], **keys: Callable[[T], Any]) -> tuple[list[T], int]:
        ordered = list(items)
        for name, descends in reversed(self._order(list(keys))):
            ordered.sort(key=keys[name], reverse=descends)
        return ordered[self.offset : self.offset + self.limit], len(ordered)
