import datetime as dates
import decimal
import random
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tinyflow import DAG, DIALECTS, AirflowException, RunFailed, Settings, task

COLUMNS = {
    "int": pd.Series([1, 2, 3], dtype="int8"),
    "float": pd.Series([0.1, np.nan, np.inf]),
    "complex": pd.Series([1j, 2, 3]),
    "text": pd.Series(["a", None, "é\0"]),
    "python text": pd.Series(["a", None, ""], dtype="string[python]"),
    "arrow text": pd.Series(["a", None, ""], dtype="string[pyarrow]"),
    "text as objects": pd.Series(["a", None, "c"], dtype=object),
    "lists": pd.Series([[1, 2], [3, 4], [5, 6]]),
    "mixed": pd.Series([{"a": 1}, (1, "b"), decimal.Decimal("1.50")]),
    "missing": pd.Series([pd.NA, pd.NaT, dates.date(2024, 1, 1)]),
    "nullable": pd.Series([2**62 + 1, None, 3], dtype="Int64"),
    "nullable float": pd.Series([1.5, None, 3], dtype="Float32"),
    "boolean": pd.Series([True, None, False], dtype="boolean"),
    "category": pd.Series(pd.Categorical(["b", None, "a"], ["b", "a", "unused"], ordered=True)),
    "bins": pd.Series(pd.cut([1, 5, 9], 2)),
    "naive": pd.Series(pd.to_datetime(["2024-01-01 00:00:00.000000001", None, "2024-01-02 00:00:00.0"])),
    "repeated hour": pd.Series(pd.date_range("2024-10-27 01:00", periods=3, freq="h", tz="Europe/Paris")),
    "utc": pd.Series(pd.date_range("2024-01-01", periods=3, tz="UTC")),
    "offset": pd.Series(pd.to_datetime(["2024-01-01T00:00+05:30", None, None])),
    "delta": pd.Series(pd.to_timedelta([1, None, 3], "s")),
    "period": pd.Series(pd.period_range("2024-01", periods=3, freq="M")),
    "interval": pd.Series(pd.interval_range(0, 3, closed="left")),
    "sparse": pd.Series(pd.arrays.SparseArray([0, 0, 4])),
    "arrow": pd.Series([[1], None, [2]], dtype=pd.ArrowDtype(pa.list_(pa.int64()))),
}
INDEXES = [
    pd.RangeIndex(10, 4, -2, name="down"),
    pd.Index(["a", "a", "b"]),
    pd.Index([1, "one", (1, 2)]),
    pd.MultiIndex.from_tuples([("a", 1), ("a", None), ("b", 2)], names=["x", None]),
    pd.date_range("2024-01-31", periods=3, freq="ME", name=("a", 1)),
    pd.date_range("2024-03-30", periods=3, tz="Europe/Paris"),
    *(pd.Index(COLUMNS[name]) for name in ("category", "period", "interval", "delta", "nullable")),
]


@pytest.fixture(params=sorted(DIALECTS))
def stored(request, home):
    codec = Settings().codec
    return lambda value: codec.loads(codec.dumps(value, DIALECTS[request.param]))


def test_each_kind_of_column_comes_back_the_same(stored):
    for name, column in COLUMNS.items():
        pd.testing.assert_series_equal(stored(column.rename(name)), column.rename(name), check_exact=True)
        for value in column:
            assert (type(stored(value)), repr(stored(value))) == (type(value), repr(value))


def test_random_frames_come_back_the_same(stored):
    rng = random.Random(4)
    for _ in range(30):
        frame = pd.DataFrame(dict(enumerate(rng.choices(list(COLUMNS.values()), k=3))))
        frame.index, frame.columns, frame.attrs = rng.choice(INDEXES), rng.choice(INDEXES), {"source": "here"}
        frame = frame.iloc[: rng.choice([0, 3, 3]), : rng.choice([0, 3, 3, 3])]
        pd.testing.assert_frame_equal(back := stored(frame), frame, check_exact=True)
        assert back.attrs == frame.attrs


def test_numpy_values_come_back_the_same(stored):
    arrays = [
        np.arange(12, dtype=">i2").reshape(3, 4).T[::2],
        np.array(1.5),
        np.empty((0, 3), object),
        np.array([["a", "bc"]]),
        np.array(["a", "bc"], "T"),
        np.array([b"\0a"]),
        np.array([[1], [2, 3], None], object),
        np.array([(1, 2.0)], [("a", "i4"), ("b", "f8")]),
        np.ma.masked_equal([1, 2], 2),
        np.ma.array([1.0]),
    ]
    scalars = [np.float32(0.1), np.float64(2), np.uint64(2**64 - 1), np.True_, np.str_("a"), np.datetime64(1, "ns")]
    for value in [*arrays, *scalars, np.complex64(1j), np.longdouble(1) / 3]:
        back = stored({"inside": [value]})["inside"][0]
        assert (type(back), back.dtype, back.shape, repr(back)) == (type(value), value.dtype, value.shape, repr(value))
    assert all(stored(array).flags.writeable for array in arrays)


def test_arrow_values_come_back_the_same(stored):
    table = pa.table({"a": [1, None], "b": pa.array(["x", "y"]).dictionary_encode()})
    for value in (table, table.to_batches()[0], table["a"], table["b"].chunk(0), pa.array([], pa.int8())):
        assert type(stored(value)) is type(value) and stored(value).equals(value)


def test_a_stored_array_is_never_unpickled(home, tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    codec = Settings().codec
    with pytest.raises(ValueError, match="allow_pickle"):
        codec.loads(
            f'{{"__type__": "numpy.ndarray", "value": {codec.dumps([(tmp_path / "objects.npy").read_bytes()])}}}'
        )


def test_what_cannot_be_stored_is_named_with_the_way_out(home):
    class Special(pd.DataFrame):
        pass

    for value, name in ((Special(), "Special"), (pd.DataFrame({"a": [sys.stdout.write]}), "method"), (range, "type")):
        with pytest.raises(AirflowException, match=f"of type .*{name}.*write it to a file.*tinyflow_serializers"):
            Settings().codec.dumps(value)


def test_frames_pass_between_tasks_and_survive_a_resume(home):
    calls = []

    @task(multiple_outputs=True)
    def extract():
        calls.append("extract")
        return {"frame": pd.DataFrame({"a": [1, 2]}), "weights": np.array([3, 4])}

    @task
    def split(frame, weights, offsets):
        calls.append("split")
        assert len(calls) > 2
        return [frame.a * weight + offsets for weight in weights]

    with DAG("frames") as dag:
        parts = extract()
        task(lambda part: part.sum()).expand(part=split(parts["frame"], parts["weights"], pd.Series([0, 1])))
    with pytest.raises(RunFailed) as failure:
        dag.run()
    assert failure.value.run.resume().result("lambda") == [10, 13]
    assert calls == ["extract", "split", "split"]


def test_pandas_needs_no_arrow_and_plain_values_load_no_library(home):
    code = """
        import datetime, sys, tinyflow
        codec = tinyflow.Settings().codec
        codec.loads(codec.dumps(datetime.date.today()))
        assert not {"numpy", "pandas", "pyarrow"} & set(sys.modules)
        sys.modules["pyarrow"] = None
        import pandas
        frame = pandas.DataFrame({"a": ["x", None], "b": [1, 2]})
        pandas.testing.assert_frame_equal(codec.loads(codec.dumps(frame)), frame)
    """
    home.run(sys.executable, home.write("bare.py", code))
