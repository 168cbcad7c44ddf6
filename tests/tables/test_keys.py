"""Every key stays distinct and in order, matches itself, and survives a file."""

import datetime as dt
import decimal
import json
import tracemalloc
import zoneinfo

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxblr as blr
from jaxblr._storage import keys, migrations
from jaxblr._tables import key_order
from jaxblr._tables import table as tables

from ..optional import pl, with_polars

NEW_YORK, INDIA = zoneinfo.ZoneInfo("America/New_York"), dt.timezone(dt.timedelta(hours=5.5))
CLOCKS_GO_BACK = 1_636_264_800


def near(*centres):
    """Neighbours are the keys that a lossy conversion would merge."""
    return st.builds(int.__add__, st.sampled_from(centres), st.integers(0, 3))


SMALL, SIGNED = st.integers(0, 99), near(-(2**63), -1, 2**53, 2**63 - 4)
UNSIGNED, HUGE = near(0, 2**63 - 2, 2**64 - 4), near(-(2**100), 2**64, 2**100)
NANOS = near(-1, CLOCKS_GO_BACK * 10**9, (CLOCKS_GO_BACK - 3600) * 10**9)
SECONDS, OF_DAY = near(0, CLOCKS_GO_BACK, CLOCKS_GO_BACK - 3600), near(0, 80_000 * 10**9)
TEXT = st.builds(
    str.__add__, st.sampled_from(["", "1", "é😀", "k" * 300]), st.text("a\0 ", max_size=2)
)
BYTES, DOUBLES = TEXT.map(str.encode), st.floats(allow_nan=False)
SINGLES = st.floats(allow_nan=False, width=32)
DECIMALS = st.decimals(10**20, 10**20 + 1, places=9) | st.decimals(-1, 1, places=9)


def pandas(dtype):
    # pandas reads a list of integers on both sides of 2^63 through floats.
    return lambda v: pd.Series(np.array(v, np.uint64) if dtype == "UInt64" else v, dtype=dtype)


def polars(dtype):
    return lambda v: pl.Series(v, dtype=dtype)


def arrow(kind):
    return lambda v: pa.chunked_array([v[:1], v[1:]], kind)


def zoned(zone):
    return lambda v: pd.Series(pd.to_datetime(v, utc=True)).dt.tz_convert(zone)


def periods(v):
    return pd.Series([pd.Period(ordinal=i, freq="Q-NOV") for i in v])


def intervals(v):
    return pd.Series([pd.Interval(i, i + 2, "left") for i in v])


def objects(make):
    return lambda v: pd.Series(list(map(make, v)), dtype=object)


ARROW = [
    *[
        (SIGNED, pa.int64()),
        (UNSIGNED, pa.uint64()),
        (SMALL, pa.int8()),
        (st.booleans(), pa.bool_()),
    ],
    *[(SINGLES, pa.float32()), (DOUBLES, pa.float64()), (DECIMALS, pa.decimal128(38, 9))],
    *[(TEXT, pa.string()), (TEXT, pa.large_string()), (BYTES, pa.binary())],
    *[(st.binary(min_size=2, max_size=2), pa.binary(2)), (st.dates(), pa.date32())],
    *[(st.dates(), pa.date64()), (SMALL, pa.time32("s")), (OF_DAY, pa.time64("ns"))],
    *[(NANOS, pa.timestamp("ns", zone)) for zone in (None, "America/New_York", "+05:30")],
    *[(SECONDS, pa.timestamp("s")), (NANOS, pa.duration("ns"))],
    (TEXT, pa.dictionary(pa.int8(), pa.string())),
]
KINDS = {
    **{f"arrow {t}": (values, arrow(t)) for values, t in ARROW},
    **{
        f"pandas on arrow {t}": (
            values,
            lambda v, t=t: pd.Series(pd.arrays.ArrowExtensionArray(arrow(t)(v))),
        )
        for values, t in ARROW
    },
    "arrow string_view": (TEXT, arrow(pa.string_view())),
    "arrow runs": (TEXT, lambda v: pc.run_end_encode(pa.array(v))),
    "arrow uuid": (st.uuids().map(lambda u: u.bytes), arrow(pa.uuid())),
    **{
        f"pandas {t}": (values, pandas(t))
        for values, t in [
            *[(SIGNED, "int64"), (UNSIGNED, "uint64"), (UNSIGNED, "UInt64"), (SINGLES, "float32")],
            *[(DOUBLES, "Float64"), (st.booleans(), "bool"), (st.booleans(), "boolean")],
            *[(TEXT, "str"), (TEXT, "string[python]"), (SMALL, "category"), (SMALL, "Sparse[int]")],
            *[(NANOS, "datetime64[ns]"), (SECONDS, "datetime64[s]"), (NANOS, "timedelta64[ns]")],
        ]
    },
    **{
        f"pandas objects, {name}": (values, pandas(object))
        for name, values in {
            "text": TEXT,
            "bytes": BYTES,
            "numbers": HUGE | DOUBLES,
            "decimals": DECIMALS,
            "fractions": st.fractions(),
            "dates": st.dates(),
            "datetimes": st.datetimes(),
            "times": st.times(),
            "durations": st.timedeltas(),
            "uuids": st.uuids(),
            "addresses": st.ip_addresses(v=6),
            "tuples": st.tuples(TEXT, st.dates()),
        }.items()
    },
    **{f"pandas in {z}": (NANOS, zoned(z)) for z in (NEW_YORK, INDIA, "dateutil/Europe/Paris")},
    "pandas periods": (SMALL, periods),
    "pandas intervals": (SMALL, intervals),
    "pandas objects, periods": (SMALL, lambda v: periods(v).astype(object)),
    "pandas objects, intervals": (SMALL, lambda v: intervals(v).astype(object)),
    "pandas objects, zoned": (SECONDS, objects(lambda s: dt.datetime.fromtimestamp(s, NEW_YORK))),
    "pandas objects, Timestamp": (NANOS, objects(lambda n: pd.Timestamp(n, tz=INDIA))),
    "pandas objects, Timedelta": (NANOS, objects(pd.Timedelta)),
    "pandas objects, datetime64": (NANOS, objects(lambda n: np.datetime64(n, "ns"))),
    "pandas objects, uint64": (UNSIGNED, objects(np.uint64)),
    "pandas categories of intervals": (SMALL, lambda v: intervals(v).astype("category")),
    "pandas categories of instants": (NANOS, lambda v: zoned(INDIA)(v).astype("category")),
}
KINDS |= with_polars(
    lambda: {
        "arrow from polars": (
            TEXT,
            lambda v: pl.Series(v, dtype=pl.Categorical).to_arrow(
                compat_level=pl.CompatLevel.newest()
            ),
        ),
        **{
            f"polars {t}": (values, polars(t))
            for values, t in [
                *[
                    (SIGNED, pl.Int64),
                    (UNSIGNED, pl.UInt64),
                    (HUGE, pl.Int128),
                    (SINGLES, pl.Float32),
                ],
                *[(st.booleans(), pl.Boolean), (DECIMALS, pl.Decimal(38, 9)), (TEXT, pl.String)],
                *[
                    (TEXT, pl.Categorical),
                    (BYTES, pl.Binary),
                    (st.dates(), pl.Date),
                    (OF_DAY, pl.Time),
                ],
                *[(NANOS, pl.Datetime("ns", zone)) for zone in (None, "America/New_York")],
                *[(NANOS, pl.Duration("ns")), (st.uuids(), pl.Object)],
            ]
        },
    }
)


def table(column, **others):
    if pl and isinstance(column, pl.Series):
        return pl.DataFrame({"k": column, **others})
    return (pd.DataFrame if isinstance(column, pd.Series) else pa.table)({"k": column, **others})


def through_a_file(part):
    if isinstance(part, dict):
        assert "array" not in part
        return {name: through_a_file(value) for name, value in part.items()}
    if isinstance(part, np.ndarray):
        assert not part.dtype.hasobject
        return part
    return json.loads(json.dumps(part))


def assert_faithful(column, expected):
    df = tables.frame(table(column), ["k"])
    assert not tables.gaps(df, "k").any()
    ids, distinct = tables.groups(df, ["k"])
    assert ids.tolist() == expected
    record = through_a_file(keys.to_record(distinct["k"]))
    loaded = keys.from_record(record, str(df.implementation), "k")
    assert key_order.ranks(loaded).tolist() == list(range(len(distinct)))
    for known in distinct, loaded.to_frame():
        assert key_order.match(df, known).tolist() == expected
    return distinct["k"].to_native(), loaded.to_native()


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=10)
@given(data=st.data())
def test_every_kind_of_key(kind, data):
    strategy, make = KINDS[kind]
    values = data.draw(st.lists(strategy, min_size=2, max_size=8)) * 2
    order = sorted(set(values))
    saved, loaded = assert_faithful(make(values), [order.index(v) for v in values])
    if not any(word in kind for word in ("Sparse", "dateutil", "python")):
        types = [
            getattr(c, "type" if kind.startswith("arrow") else "dtype") for c in (saved, loaded)
        ]
        assert types[0] == types[1]


LEVELS, SIZES = ["low", "unused", "mid", "high"], ["high", "low", "mid", "low"]
ORDERED = pd.Series(pd.Categorical(SIZES, LEVELS, ordered=True))


@pytest.mark.parametrize(
    "column",
    [
        ORDERED,
        *with_polars(lambda: [pl.Series(SIZES, dtype=pl.Enum(LEVELS))]),
        pa.chunked_array([pa.array(ORDERED)]),
        pd.Series(pd.arrays.ArrowExtensionArray(pa.array(ORDERED))),
    ],
)
def test_ordered_categories_keep_their_order(column):
    assert_faithful(column, [2, 0, 1, 0])


@pytest.mark.parametrize(
    "kind, values",
    [
        ("arrow uint64", [1, 2**63, 2**63 + 1]),
        ("arrow string_view", ["a", "b", "c"]),
        ("pandas periods", [1, 2, 3]),
        ("polars String", ["a", "a\0", "a\0\0"]),
        ("polars Int128", [1, 2**100, 2**100 + 1]),
    ],
)
def test_keys_from_fit_to_file_to_forecast(kind, values, tmp_path):
    pytest.importorskip("polars" if "polars" in kind else "pandas")
    data = table(KINDS[kind][1](values * 2), y=[0.0, 10.0, 20.0, 0.1, 10.1, 20.1])
    fit = blr.fit_groups(data, y="y", x=[], by="k")
    blr.save(tmp_path / "fit.npz", fit)
    loaded = blr.load(tmp_path / "fit.npz")
    assert loaded.labels == fit.labels and len(loaded.coefficients()) == 3
    np.testing.assert_allclose(loaded.predict(data, "raise")["mean"], data["y"], atol=0.06)


def test_keys_match_across_libraries_and_units():
    moments = [dt.datetime(2020, 1, 2), dt.datetime(2020, 1, 1)]
    for values in moments, [m.date() for m in moments], [dt.time(2), dt.time(1)], [b"b", b"a"]:
        columns = pd.Series(values, dtype=object), pd.Series(values)
        columns += (pl.Series(values),) if pl else ()
        frames = [nw.from_native(table(c)) for c in (*columns, pa.array(values))]
        assert all(key_order.match(a, b).tolist() == [0, 1] for a in frames for b in frames)
    months = table(pd.Series([pd.Period("2020-01", "M")]))
    with pytest.raises(TypeError, match="Convert it to the same type"):
        key_order.match(nw.from_native(months), nw.from_native(table(periods([1]))))


def matched(new, known):
    return key_order.match(*(tables.frame(table(c), ["k"]) for c in (new, known))).tolist()


def test_fractions_match_in_the_narrowest_float():
    narrow = np.array([0.1, 0.7], "float32")
    columns = [
        pd.Series([0.1, 0.7]),
        pd.Series(narrow).astype("category"),
        pd.Series(list(narrow), dtype=object),
        pa.array(narrow).dictionary_encode(),
        pa.array([decimal.Decimal("0.1"), decimal.Decimal("0.7")]),
    ]
    assert all(matched(a, b) == [0, 1] for a in columns for b in columns)
    with pytest.raises(TypeError, match="too coarse"):
        matched(pd.Series(narrow), pd.Series([0.1, 0.1 + 1e-12]))


def test_a_date_matches_its_midnight():
    days = pa.array([dt.date(2020, 1, 2), dt.date(2020, 1, 1)], pa.date64())
    assert matched(pytest.importorskip("polars").from_arrow(days), days) == [0, 1]


def test_periods_keep_their_frequency_in_arrow():
    months = pd.Series(pd.period_range("2020-01", periods=2, freq="M"))
    assert matched(pa.array(months), months) == [0, 1]
    with pytest.raises(TypeError, match="Convert it to the same type"):
        matched(pa.array(periods([600, 601])), pa.array(months))


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_records_of_format_1(library):
    pytest.importorskip(library)

    def read(kind, values, **rest):
        record = migrations.column_from_version_1({"type": kind, "values": values, **rest}, library)
        return keys.from_record(record, library, "k").to_list()

    for values in ["a", "b"], [-1, 2], [0.5], [False, True], [1, 2**63 + 1]:
        assert read("json", values) == values
    assert read("date", ["2020-01-02"]) == [dt.date(2020, 1, 2)]
    (moment,) = read("time", np.array([0], "M8[us]"), zone="America/New_York")
    assert moment == dt.datetime(1969, 12, 31, 19, tzinfo=NEW_YORK) and moment.hour == 19


def test_keys_that_are_refused():
    for column, words in [
        *with_polars(lambda: [(pl.Series([[1], [2]]), "nested type.*Split it")]),
        (pa.array([{"a": 1}, {"a": 2}]), "nested type.*Split it"),
        (pd.Series([1, "a"]), "cannot be compared.*Convert them"),
    ]:
        with pytest.raises(TypeError, match=words):
            blr.fit_groups(table(column, y=[1.0, 2.0]), y="y", x=[], by="k")
    with pytest.raises(TypeError, match=r"cannot be saved.*Convert the column"):
        keys.to_record(nw.from_native(pd.Series([object()], name="k"), series_only=True))


@pytest.mark.parametrize("dtype", ["String", "Categorical"])
def test_one_long_key_costs_no_memory(dtype):
    make = polars(getattr(pytest.importorskip("polars"), dtype))
    df = nw.from_native(table(make(["k" * 1000] + [f"g{i % 50}" for i in range(99_999)])))
    tracemalloc.start()
    distinct = tables.groups(df, ["k"])[1]
    key_order.match(distinct, distinct)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6 and keys.to_record(distinct["k"])["values"].nbytes < 20e3
