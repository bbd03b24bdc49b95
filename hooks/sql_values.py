"""Values as the built-in types that database drivers know.

A driver goes by a value's exact type. It refuses a subclass or a NumPy scalar, or stores its bytes or its `str()`.
"""

from __future__ import annotations

import datetime as dt
import json
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Set, Sized
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from tinyflow import AirflowException

_ALREADY_PLAIN = {type(None), bool, int, str, bytes, dt.datetime, dt.date, dt.time, dt.timedelta, Decimal, UUID}


def _float(value: float) -> float | None:
    """Arrays and frames mark a missing value as NaN, even in a column of text."""
    return None if math.isnan(value) else float(value)


def _time(value: dt.time | dt.datetime) -> dt.time:
    return dt.time(value.hour, value.minute, value.second, value.microsecond, value.tzinfo, fold=value.fold)


def _date(value: dt.date) -> dt.date:
    return dt.date(value.year, value.month, value.day)


def _datetime(value: dt.datetime) -> dt.datetime:
    return dt.datetime.combine(_date(value), _time(value))


def _timedelta(value: dt.timedelta) -> dt.timedelta:
    """By the base class's arithmetic, because pendulum gives `days` and `seconds` other meanings."""
    return dt.timedelta.__add__(dt.timedelta(), value)


# The first that fits is used.
_CONVERTERS: dict[Any, Callable[[Any], Any]] = {
    Enum: lambda member: plain_value(member.value),
    float: _float,
    int: int,
    str: str.__str__,
    bytes | bytearray | memoryview: bytes,
    dt.datetime: _datetime,
    dt.date: _date,
    dt.time: _time,
    dt.timedelta: _timedelta,
    Decimal: Decimal,
    UUID: lambda value: UUID(int=value.int),
    PurePath: str,
    Mapping: lambda mapping: {plain_value(key): plain_value(item) for key, item in mapping.items()},
    list: lambda items: [plain_value(item) for item in items],
    tuple | Set: lambda items: tuple(plain_value(item) for item in items),
}


def _from_numpy_time(value: Any, numpy: Any) -> Any:
    unit, _ = numpy.datetime_data(value.dtype)
    if unit in ("ns", "ps", "fs", "as"):  # Too fine for Python's types, so item() would give an integer.
        value = value.astype(f"{type(value).__name__}[us]")
    item = value.item()
    if isinstance(item, int):
        raise AirflowException(
            f"Cannot store {value!r}: it is out of range, or has no fixed length. Convert it to text or a number."
        )
    return item


def _from_numpy(value: Any, numpy: Any) -> Any:
    if value is numpy.ma.masked:
        return None
    if isinstance(value, numpy.ndarray):
        return list(value) if value.ndim else plain_value(value[()])
    if isinstance(value, numpy.datetime64 | numpy.timedelta64):
        return _from_numpy_time(value, numpy)
    if value.dtype.names:  # A record, whose item() would hold its times as integers.
        return tuple(value)
    if isinstance(value, numpy.floating):
        return float(value)  # The item() of a long double is itself.
    return value.item()


def _from_pandas(value: Any, pandas: Any) -> Any:
    if value is pandas.NaT or value is pandas.NA:
        return None
    if isinstance(value, pandas.Timedelta):
        return value.to_pytimedelta()
    if isinstance(value, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray):
        return list(value)
    return value


def _unwrapped(value: Any) -> Any:
    """A library that is not imported has made no values, so none is imported here."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic | numpy.ndarray):
        return _from_numpy(value, numpy)
    pyarrow = sys.modules.get("pyarrow")
    if pyarrow and isinstance(value, pyarrow.Scalar):
        value = value.as_py()
    pandas = sys.modules.get("pandas")
    return _from_pandas(value, pandas) if pandas else value


def plain_value(value: Any) -> Any:
    """The same value in a built-in type. One of an unknown type is left as it is, for the driver to adapt."""
    if type(value) in _ALREADY_PLAIN:
        return value
    if type(value) is float:
        return _float(value)
    value = _unwrapped(value)
    if type(value) in _ALREADY_PLAIN:
        return value
    for kind, convert in _CONVERTERS.items():
        if isinstance(value, kind):
            return convert(value)
    return value


def _json_default(value: Any) -> Any:
    if isinstance(value, dt.date | dt.time):
        return value.isoformat()
    if isinstance(value, dt.timedelta):
        return value.total_seconds()
    if isinstance(value, Decimal | UUID):
        return str(value)
    raise AirflowException(f"Cannot store a {type(value).__name__} inside JSON. Convert it to text or a number.")


def json_text(value: Any) -> str:
    return json.dumps(value, default=_json_default)


def plain_row(row: Any) -> list[Any]:
    """Values that are matched to columns or placeholders by their order."""
    is_iterable = isinstance(row, Iterable | Sized)  # A NumPy record has a length, and no __iter__.
    if not is_iterable or isinstance(row, str | bytes | bytearray | Mapping | Set):
        raise AirflowException(f"Each row must be a tuple or list of values, not a {type(row).__name__}.")
    return [plain_value(value) for value in row]


def rows_of(rows: Any) -> Iterable[Any]:
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(rows, pandas.DataFrame):  # A loop over a frame gives the names of its columns.
        rows = rows.itertuples(index=False, name=None)
    return rows  # type: ignore[no-any-return]
