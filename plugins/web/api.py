"""What the REST calls share: reading a body, and filtering, ordering and paging a list."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, NamedTuple

from flask import abort, request

from tinyflow import Json, T
from tinyflow_plugins.web import queries
from tinyflow_plugins.web.queries import Expression, Query
from tinyflow_plugins.web.request_args import engine, int_arg, parse_date, parse_json

ANY = "~"  # In place of an id or a pattern, this matches everything.

_MAX_PAGE_SIZE = 1000
_MAX_FILTER_VALUES = 1000
_MAX_PATTERN_LENGTH = 500
_COMPARISONS = {"gte": operator.ge, "gt": operator.gt, "lte": operator.le, "lt": operator.lt}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_TYPE_NAMES = {str: "text", bool: "true or false", dict: "an object", list: "a list", int: "a whole number"}


def read_body(**types: type) -> dict[str, Json]:
    """The request's JSON object. A field that we would not act on is refused, unless it is null, false or empty."""
    given = parse_json(request.get_data() or b"{}", "The body")
    if not isinstance(given, dict):
        abort(422, "The body must be a JSON object.")
    fields = {}
    for name, value in given.items():
        if name in types:
            if value is not None and not isinstance(value, types[name]):
                abort(422, f"The field {name!r} must be {_TYPE_NAMES[types[name]]}.")
            fields[name] = value
        elif value:
            abort(422, f"The field {name!r} is not supported here. These are: {', '.join(types)}.")
    return fields


def apply_update_mask(changes: dict[str, Json]) -> dict[str, Json]:
    """The fields of a PATCH that its `update_mask` lets through."""
    mask = ",".join(request.args.getlist("update_mask"))
    if not mask:
        return changes
    return {name: value for name, value in changes.items() if name in mask.split(",")}


def bool_arg(name: str) -> bool | None:
    """A true or false argument, or None if it was not given."""
    text = request.args.get(name)
    if text is None:
        return None
    if text.lower() not in _BOOLEANS:
        abort(422, f"{name} must be true or false, not {text!r}.")
    return _BOOLEANS[text.lower()]


def collection(name: str, entries: Sequence[object], total: int | None = None) -> dict[str, object]:
    """The answer to a call that lists things. `total` counts all pages, if there may be several."""
    return {name: entries, "total_entries": len(entries) if total is None else total}


class Page(NamedTuple, Generic[T]):
    items: list[T]
    total: int  # On all pages.


class _SortField(NamedTuple):
    name: str
    descending: bool


class Listing:
    """The filters, order and page that a request for a list asks for.

    Each method that reads an argument also accepts it. Any other is refused, as ignoring it would give a wrong answer.
    """

    def __init__(self, *other_arguments: str) -> None:
        self._accepted = {"limit", "offset", "order_by", *other_arguments}
        self._conditions: list[Expression] = []
        self._offset = int_arg("offset")
        self._limit = min(int_arg("limit", default=50), _MAX_PAGE_SIZE)

    def values(self, name: str) -> list[str]:
        """All values that were given for an argument."""
        self._accepted.add(name)
        return request.args.getlist(name)[:_MAX_FILTER_VALUES]

    def where(self, *conditions: Expression) -> None:
        self._conditions += conditions

    def filter_by_values(self, **columns: Expression) -> None:
        """Accept `NAME=value`, any number of times, for each column."""
        for name, column in columns.items():
            values = self.values(name)
            if values:
                self.where(column.in_(values))

    def filter_by_patterns(self, **columns: Expression) -> None:
        """Accept `NAME_pattern=text` for each column."""
        for name, column in columns.items():
            for pattern in self.values(f"{name}_pattern"):
                if pattern != ANY:
                    self.where(column.ilike(f"%{pattern[:_MAX_PATTERN_LENGTH]}%"))

    def filter_by_dates(self, **columns: Expression) -> None:
        """Accept `NAME_gte=date` and the other comparisons for each column."""
        for name, column in columns.items():
            for suffix, compare in _COMPARISONS.items():
                for text in self.values(f"{name}_{suffix}"):
                    self.where(compare(column, parse_date(text)))

    def _refuse_unknown_arguments(self) -> None:
        unknown = sorted(request.args.keys() - self._accepted)
        if unknown:
            abort(422, f"The argument {unknown[0]!r} is not supported. These are: {', '.join(sorted(self._accepted))}.")

    def _sort_fields(self, sortable: Collection[str]) -> list[_SortField]:
        fields = []
        for text in self.values("order_by"):
            name = text.removeprefix("-")
            if name not in sortable:
                abort(400, f"Cannot order by {name!r}. Use one of: {', '.join(sortable)}.")
            fields.append(_SortField(name, descending=text.startswith("-")))
        return fields

    def page_of_query(self, query: Query, sortable: Mapping[str, Expression], *tie_breakers: Expression) -> Page[Any]:
        """The page of a query's rows. The tie breakers make the order total, so that pages do not overlap."""
        self._refuse_unknown_arguments()
        order = []
        for name, descending in self._sort_fields(sortable):
            order.append(sortable[name].desc() if descending else sortable[name])
        if self._conditions:
            query = query.where(*self._conditions)
        rows = engine.select(query.order_by(*order, *tie_breakers).offset(self._offset).limit(self._limit))
        return Page(rows, queries.count(query))

    def page_of_list(self, items: Sequence[T], sort_keys: Mapping[str, Callable[[T], Any]]) -> Page[T]:
        """The page of a list that the caller has filtered."""
        self._refuse_unknown_arguments()
        ordered = list(items)
        for name, descending in reversed(self._sort_fields(sort_keys)):
            ordered.sort(key=sort_keys[name], reverse=descending)
        return Page(ordered[self._offset : self._offset + self._limit], len(ordered))
