"""Stores NumPy, pandas and Arrow values in XCom, with no pickle. A library is imported only to read its own values.

Arrays are NumPy's .npy, and Arrow's values its IPC stream. pandas is stored column by column on top of those: it then
needs no Arrow, and keeps what Parquet would change or refuse, such as lists in cells and labels that repeat.
"""

from __future__ import annotations

import datetime as dates
import importlib
import io
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tinyflow import AirflowException, Serializer


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise AirflowException(f"Cannot read a stored {name} value: {error}. Install it: pip install {name}") from None


def _serializer(
    path: str, encode: Callable[[Any], Any], decode: Callable[..., Any], subclasses: bool = False
) -> Serializer:
    """For the class at `path`. `decode` gets the library and the parts that `encode` gave.

    A subclass is refused unless asked for, as it would come back without what it adds.
    """
    library, *names = path.split(".")

    def accepts(value: Any) -> bool:
        if not type(value).__module__.startswith(library):
            return False
        kind: Any = sys.modules.get(library)
        for name in names:
            kind = getattr(kind, name, None)
        return kind is not None and (isinstance(value, kind) if subclasses else type(value) is kind)

    return Serializer(path, accepts, encode, lambda parts: decode(_library(library), *parts))


def _encode_array(array: Any) -> list[Any]:
    if array.dtype.kind in "OTU":  # Objects are stored one by one; and text as text, so that secrets in it are seen.
        return [array.ravel().tolist(), array.dtype.str if array.dtype.kind == "U" else array.dtype.kind, array.shape]
    if array.dtype.hasobject:
        raise AirflowException("Cannot store a structured array with objects in it. Return a DataFrame of it instead.")
    file = io.BytesIO()
    _library("numpy").save(file, array, allow_pickle=False)
    return [file.getvalue()]


def _decode_array(numpy: Any, data: Any, dtype: str = "", shape: Any = None) -> Any:
    if not dtype:
        return numpy.load(io.BytesIO(data), allow_pickle=False)
    return (numpy.fromiter(data, object) if dtype == "O" else numpy.array(data, dtype)).reshape(shape)


def _encode_scalar(value: Any) -> list[Any]:
    item = value.item()
    plain = type(item) in (bool, int, float, str) and value.dtype.kind not in "mM"
    return [
        item if plain else _library("numpy").asarray(value),
        value.dtype.name if value.dtype.kind in "iuf" else None,
    ]


def _encode_zone(zone: Any) -> Any:
    if zone is None or isinstance(zone, dates.timezone):
        return zone and zone.utcoffset(None)
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    if name:
        return name
    raise AirflowException(f"Cannot store times in the zone {zone!r}. Name it, as in tz_convert('Europe/Paris').")


def _in_zone(utc: Any, zone: Any) -> Any:
    if zone is None:
        return utc
    return utc.tz_localize("UTC").tz_convert(zone if isinstance(zone, str) else dates.timezone(zone))


def _encode_masked(array: Any) -> list[Any]:
    return [array.to_numpy(array.dtype.numpy_dtype, na_value=0), array.isna()]


def _encode_text(array: Any) -> list[Any]:
    return [array.to_numpy(object, na_value=None).tolist(), array.dtype.storage, array.dtype.na_value]


def _decode_text(pandas: Any, texts: list[str | None], storage: str, missing: Any) -> Any:
    options = {} if missing is pandas.NA else {"na_value": missing}  # pandas 2 has only the one kind.
    return pandas.array(texts, pandas.StringDtype(storage, **options))


def _values(column: Any) -> Any:
    """The NumPy or pandas array behind a Series or Index."""
    return column.to_numpy() if isinstance(column.dtype, _library("numpy").dtype) else column.array


def _encode_index(index: Any) -> list[Any]:
    return [_values(index), index.name, index.freqstr if index.dtype.kind in "mM" and hasattr(index, "freq") else None]


def _decode_index(pandas: Any, values: Any, name: Any, frequency: str | None) -> Any:
    index = pandas.Index(values, dtype=values.dtype, name=name, tupleize_cols=False)
    if frequency:
        with suppress(ValueError):  # Its name may leave something out, such as a business day's holidays.
            index.freq = frequency
    return index


def _decode_series(pandas: Any, values: Any, index: Any = None, name: Any = None, attrs: Any = ()) -> Any:
    series = pandas.Series(values, index, values.dtype, name, copy=False)
    series.attrs = dict(attrs)
    return series


def _encode_frame(frame: Any) -> list[Any]:
    return [frame.columns, frame.index, frame.attrs, [_values(column) for _, column in frame.items()]]


def _decode_frame(pandas: Any, labels: Any, index: Any, attrs: Any, columns: list[Any]) -> Any:
    series = {place: _decode_series(pandas, values) for place, values in enumerate(columns)}
    frame = pandas.DataFrame(series, pandas.RangeIndex(len(index)))
    frame.index, frame.columns, frame.attrs = index, labels, attrs
    return frame


def _encode_table(table: Any) -> list[bytes]:
    arrow = _library("pyarrow")
    file = io.BytesIO()
    with arrow.ipc.new_stream(file, table.schema) as writer:
        writer.write(table)
    return [file.getvalue()]


def _encode_column(array: Any) -> list[bytes]:
    arrow = _library("pyarrow")
    return _encode_table((arrow.record_batch if isinstance(array, arrow.Array) else arrow.table)([array], ["values"]))


SERIALIZERS = [
    _serializer("numpy.ndarray", _encode_array, _decode_array),
    _serializer("numpy.generic", _encode_scalar, lambda np, item, dtype: np.array(item, dtype)[()], subclasses=True),
    _serializer(
        "numpy.ma.MaskedArray",
        lambda array: [array.data, array.mask, array.fill_value],
        lambda np, data, mask, fill: np.ma.MaskedArray(data, mask, fill_value=fill),
    ),
    _serializer("pandas.DataFrame", _encode_frame, _decode_frame),
    _serializer("pandas.Series", lambda one: [_values(one), one.index, one.name, one.attrs], _decode_series),
    _serializer(
        "pandas.RangeIndex",
        lambda index: [index.start, index.stop, index.step, index.name],
        lambda pd, start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    ),
    _serializer(
        "pandas.MultiIndex",
        lambda index: [list(index.levels), list(index.codes), list(index.names)],
        lambda pd, levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    ),
    _serializer("pandas.Index", _encode_index, _decode_index, subclasses=True),
    _serializer(
        "pandas.Categorical",
        lambda array: [array.codes, array.categories, array.ordered],
        lambda pd, *parts: pd.Categorical.from_codes(*parts),
    ),
    _serializer("pandas.arrays.BooleanArray", _encode_masked, lambda pd, *parts: pd.arrays.BooleanArray(*parts)),
    _serializer("pandas.arrays.IntegerArray", _encode_masked, lambda pd, *parts: pd.arrays.IntegerArray(*parts)),
    _serializer("pandas.arrays.FloatingArray", _encode_masked, lambda pd, *parts: pd.arrays.FloatingArray(*parts)),
    _serializer("pandas.arrays.StringArray", _encode_text, _decode_text, subclasses=True),
    _serializer("pandas.arrays.ArrowStringArray", _encode_text, _decode_text, subclasses=True),
    _serializer(
        "pandas.arrays.ArrowExtensionArray",
        lambda array: [array.__arrow_array__()],
        lambda pd, column: pd.arrays.ArrowExtensionArray(column),
    ),
    _serializer(
        "pandas.arrays.DatetimeArray",
        lambda array: [array.asi8.view(f"M8[{array.unit}]"), _encode_zone(array.tz)],
        lambda pd, utc, zone: _in_zone(pd.array(utc), zone),
    ),
    _serializer("pandas.arrays.TimedeltaArray", lambda array: [array.to_numpy()], lambda pd, values: pd.array(values)),
    _serializer(
        "pandas.arrays.PeriodArray",
        lambda array: [array.asi8, array.dtype.name],
        lambda pd, ordinals, dtype: pd.arrays.PeriodArray(ordinals, pd.PeriodDtype(dtype)),
    ),
    _serializer(
        "pandas.arrays.IntervalArray",
        lambda array: [array.left, array.right, array.closed],
        lambda pd, *parts: pd.arrays.IntervalArray.from_arrays(*parts),
    ),
    _serializer(
        "pandas.arrays.SparseArray",
        lambda array: [array.to_dense(), array.fill_value],
        lambda pd, values, fill: pd.arrays.SparseArray(values, fill_value=fill),
    ),
    _serializer(
        "pandas.Timestamp",
        lambda value: [value.asm8, _encode_zone(value.tz)],
        lambda pd, utc, zone: _in_zone(pd.Timestamp(utc), zone),
    ),
    _serializer("pandas.Timedelta", lambda value: [value.asm8], lambda pd, value: pd.Timedelta(value)),
    _serializer(
        "pandas.Period",
        lambda value: [value.ordinal, value.freqstr],
        lambda pd, ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
    ),
    _serializer("pandas.Interval", lambda one: [one.left, one.right, one.closed], lambda pd, *ends: pd.Interval(*ends)),
    _serializer("pandas.api.typing.NAType", lambda value: [], lambda pd: pd.NA),
    _serializer("pandas.api.typing.NaTType", lambda value: [], lambda pd: pd.NaT),
    _serializer("pyarrow.Table", _encode_table, lambda pa, data: pa.ipc.open_stream(data).read_all()),
    _serializer("pyarrow.RecordBatch", _encode_table, lambda pa, data: pa.ipc.open_stream(data).read_next_batch()),
    _serializer("pyarrow.ChunkedArray", _encode_column, lambda pa, data: pa.ipc.open_stream(data).read_all()[0]),
    _serializer(
        "pyarrow.Array", _encode_column, lambda pa, data: pa.ipc.open_stream(data).read_next_batch()[0], subclasses=True
    ),
]
