"""Tables as the readers of files leave them give the clean table's result, or name the cause."""

import datetime
import io
import unicodedata

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow.csv
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxblr as blr

from ..optional import pl, with_polars
from .test_formulas import LIBRARIES, column, same
from .test_table_groups import sales

READERS = {"pandas": pd.read_csv, "arrow": pyarrow.csv.read_csv}
READERS |= with_polars(lambda: {"polars": pl.read_csv})
FORMULA = "units ~ price + shift + date + C(region)"
pytestmark = pytest.mark.filterwarnings("ignore:Dropped")


def clean():
    t = sales().replace("c", "é").assign(region=lambda t: 8 * t.region + 2)
    return t.assign(date=pd.Timestamp("2024-01-01") + pd.to_timedelta(t.day * 3, "D"))


def through(reader, table):
    return READERS[reader](io.BytesIO(table.to_csv(index=False).encode()))


def with_cell(name, cell):
    t = clean().astype({name: str})
    t.loc[[3, 40], name] = cell
    return t


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *((name, "NA") for name in ("units", "price", "date", "region", "w")),
        *((name, cell) for name in ("price", "shift", "store") for cell in ("", " ")),
    ],
)
def test_a_gap_is_a_gap_in_every_reader(reader, name, cell):
    options = {"weights": "w", "by": "store" if name == "store" else None, "pool": False}
    formula = "units ~ price" if name == "store" else FORMULA
    table, rest = through(reader, with_cell(name, cell)), clean().drop([3, 40])
    with pytest.raises(ValueError, match=f"'{name}' is missing in 2 of"):
        blr.fit_table(table, formula, **options)
    model, expected = (blr.fit_table(t, formula, missing="drop", **options) for t in (table, rest))
    assert_allclose(*(column(m.coefficients(), "lower") for m in (model, expected)), 1e-7)
    found = column(model.predict(table, missing="keep"), "mean")
    assert_allclose(found[rest.index], expected.predict(rest)["mean"], 1e-7)
    assert np.isnan(found[3]) or name == "units"
    same(model.predict(rest), expected.predict(rest), 1e-7)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("table", "message"),
    [
        (with_cell("price", "?"), r"'price' holds numbers as text, and \['\?'\].*C\(price\)"),
        (with_cell("price", "."), "'price' holds numbers as text"),
        (with_cell("price", "1,234.5"), "'price' holds numbers as text.*thousands"),
        (with_cell("units", "<0.1"), "'units' holds numbers as text"),
        (
            clean().assign(price=lambda t: t.price.map("{:.2f}".format).str.replace(".", ",")),
            "decimal",
        ),
        (clean().assign(price=lambda t: t.price.map("${:.2f}".format)), "'price' holds numbers"),
        *(
            (clean().assign(price=clean().price.map(form.format)), r"with a unit.*C\(price\)")
            for form in ("{:.1f} mm", "{:.0f}kg", "{:.1f} °C", "{:.2f} m2", "{:.1f} km/h")
        ),
        (clean().assign(date=lambda t: t.date.dt.strftime("%d/%m/%Y")), "'date' holds dates"),
        (clean().assign(date=lambda t: t.date.dt.strftime("%b %d, %Y")), "'date' holds dates"),
        (with_cell("shift", "A"), r"'A' and 'a'.*C\(shift\)"),
        (with_cell("shift", "a."), "'a' and 'a.'"),
        (with_cell("shift", "a\u200b"), "two spellings"),
        (with_cell("shift", "NA"), "'shift' (is missing|has the text 'NA')"),
    ],
    ids=range(17),
)
def test_unclear_text_names_its_cause(reader, table, message):
    with pytest.raises(ValueError, match=message):
        blr.fit_table(through(reader, table), FORMULA)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("dtype", [str, "category"])
def test_levels_are_one_whatever_their_spaces_or_unicode_form(library, dtype):
    t = clean()
    odd = t["shift"].where(
        t.index % 2 == 0, t["shift"].map(lambda s: unicodedata.normalize("NFD", s) + " ")
    )
    table = LIBRARIES[library](t.assign(shift=odd.where(t.index != 5, "").astype(dtype)))
    model, expected = (blr.fit_table(rows, FORMULA, missing="drop") for rows in (table, t.drop(5)))
    assert sorted(model.terms) == sorted(expected.terms)
    same(model.predict(table[6:]), expected.predict(table[6:]), 1e-7)
    assert len(blr.fit_table(table, "units ~ C(shift)", missing="drop").terms) == 6


@pytest.mark.parametrize("library", LIBRARIES)
def test_text_stays_text_where_the_user_says_so(library):
    t = clean().assign(code=lambda t: np.array(["007", "7", "7.0"])[t.day % 3])
    table = LIBRARIES[library](t.assign(area=t["shift"].replace("b", "NA")))
    fit = lambda formula, **options: blr.fit_table(table, formula, pool=False, **options)
    assert fit("units ~ C(code)").terms[1:] == ["C(code)[T.7]", "C(code)[T.7.0]"]
    assert fit("units ~ price", by="code").labels == ["007", "7", "7.0"]
    assert len(fit("units ~ C(area)").terms) == 3
    assert len(fit("units ~ C(area, levels=['a', 'NA', 'é'])", missing="drop").terms) == 3
    for formula, options in (
        ("code", {}),
        ("code", {"by": "code"}),
        ("C(area)", {"missing": "drop"}),
    ):
        with pytest.raises(ValueError, match=r"C\("):
            fit(f"units ~ {formula}", **options)


@pytest.mark.parametrize("reader", list(READERS)[1:])
def test_a_key_that_pandas_would_drop_raises(reader):
    with pytest.raises(ValueError, match="'store' has the text 'NA'"):
        blr.fit_table(
            through(reader, with_cell("store", "NA")), FORMULA, by="store", missing="drop"
        )


@pytest.mark.parametrize(
    ("levels", "term"),
    [
        (["18-24", "25-34", "65+"], "shift"),
        (["5mg", "10mg", "?"], "shift"),
        (["2020Q1", "May", "1"], "shift"),
        (["4th", "5th", "10th"], "shift"),
        (["1a", "1b", "2a"], "shift"),
        (["5mg", "10mg", "20mg"], "C(shift)"),
    ],
)
def test_labels_with_digits_are_categories(levels, term):
    t = sales().assign(shift=levels * 32)
    assert len(blr.fit_table(t, f"units ~ {term}").terms) == 3


def test_spaces_around_a_number_never_split_its_group():
    t = sales().assign(key=[f"{i % 4:{1 + i // 48}}" for i in range(96)])
    fit = lambda table: blr.fit_table(table, "units ~ price", by="key", pool=False)
    for reader in READERS:
        try:
            assert len(fit(through(reader, t)).labels) == 4
        except ValueError as error:
            assert "'key' has the key" in str(error)
    assert len(fit(t.astype({"key": "category"})).labels) == 8
    assert len(fit(t.assign(key=t.key.str.strip() + " ")).labels) == 4


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("form", ["%Y-%m-%d", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S+00:00"])
def test_dates_as_text_order_a_series(reader, form):
    t = clean()
    path = lambda rows: blr.rolling_table(rows, "units ~ date", order="date", window="2w")
    table = through(reader, t.assign(date=t.date.dt.strftime(form)))
    same(path(table).forecasts(), path(t).forecasts(), 1e-7)


def means(times, y, **options):
    """Of each fit's rows."""
    table = times if y is None else pd.DataFrame({"t": times, "y": y})
    path = blr.rolling_table(table, "y ~ 1", order="t", sigma_y=1, **options)
    return column(path.coefficients(), "mean")


def test_rows_that_tie_are_remembered_alike():
    for y in [0, 30, 3, 6], [30, 0, 6, 3]:
        assert_allclose(means([1, 1, 2, 2], y, window=3), [15, 15, 9.75, 9.75])
        assert_allclose(means([1, 1, 2, 2], y, window=1), [15, 15, 4.5, 4.5])
        assert_allclose(means([1, 1, 2, 2], y, halflife=2), [15, 15, 8, 8])


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    ("step", "spans", "rows"),
    [
        ("D", ["7d", "P1W", "1 week", datetime.timedelta(days=7), np.timedelta64(7, "D")], 7),
        ("MS", ["P3M", "3mo", "1q", "3 months", np.timedelta64(3, "M")], 3),
        ("MS", ["P1Y6M", "1.5 years", "1y6mo", pd.DateOffset(years=1, months=6)], 18),
        ("h", ["PT3H", "180m", "2h 60min"], 3),
    ],
)
def test_days_and_months_follow_the_calendar(library, step, spans, rows):
    y = np.random.default_rng(0).normal(size=250)
    times = pd.date_range("2024-03-25", periods=250, freq=step, tz="Europe/Berlin")
    table = LIBRARIES[library](pd.DataFrame({"t": times, "y": y}))
    for memory in "window", "halflife":
        expected = means(np.arange(250), y, **{memory: rows})
        for span in spans:
            assert_allclose(means(table, None, **{memory: span}), expected, 1e-9, err_msg=span)


def test_a_window_of_months_holds_so_many_month_ends():
    ends, y = pd.date_range("2023-01-31", periods=30, freq="ME"), np.arange(30.0)
    for months in 1, 3, 12:
        assert_allclose(means(ends, y, window=f"{months}mo"), means(y, y, window=months))


def test_offsets_that_change_name_no_zone():
    text = pd.date_range("2024-03-25", periods=9, tz="Europe/Berlin").astype(str)
    for times in text, [datetime.datetime.fromisoformat(time) for time in text]:
        with pytest.raises(ValueError, match="several offsets"):
            means(times, np.arange(9), window="7d")
        assert means(times, np.arange(9), window="168h")[-1] == pytest.approx(4.5)


@pytest.mark.parametrize(
    "span", ["6MS", "3M", "P", "-2d", "0d", "1.5mo", "P3", "3 fortnights", "3d 4"]
)
def test_an_unclear_duration_raises(span):
    with pytest.raises(ValueError, match="positive duration"):
        means(pd.date_range("2024-01-01", periods=4), np.ones(4), window=span)


NAMES = ["a b", "x-y", "nº", "class", "é", "ab", "no", "1st", "Q", "a.b", "C", "y~|", "'"]


@settings(max_examples=25)
@given(
    seed=st.integers(0, 10**6),
    library=st.sampled_from(sorted(LIBRARIES)),
    names=st.permutations(NAMES),
    options=st.sampled_from([{}, {"pool": False}, {"varying": "intercept"}]),
)
def test_order_names_library_and_units_change_no_answer(seed, library, names, options):
    rng, t = np.random.default_rng(seed), sales(6, 12, seed % 3)
    x_unit, y_unit, w_unit = 10.0 ** rng.integers(-6, 7, 3)
    other = t.assign(price=(t.price + 5) * x_unit, units=(t.units - 40) * y_unit, w=t.w * w_unit)
    order, renamed = rng.permutation(len(t)), dict(zip(t.columns, names))
    other = other.iloc[order, rng.permutation(t.shape[1])].rename(columns=renamed)

    def answers(table, name):
        y, x, f = (f"`{name[key]}`" for key in ("units", "price", "shift"))
        shared = {"weights": name["w"], "by": name["store"] if options else None}
        full, less = (
            blr.fit_table(table, f"{y} ~ {r}", **shared, **options) for r in (f"{x} + {f}", x)
        )
        path = blr.rolling_table(table, f"{y} ~ {x}", order=name["day"], window=8, **shared)
        ends = [
            nw.from_native(a)[["lower", "upper"]].to_numpy()
            for a in (full.predict(table), path.forecasts())
        ]
        odds = np.diff(column(blr.compare({"a": full, "b": less}), "log_evidence"))
        return np.hstack(ends), column(full.residuals(table), "z"), odds

    ends, z, odds = answers(t, {name: name for name in t.columns})
    found = answers(LIBRARIES[library](other.reset_index(drop=True)), renamed)
    assert_allclose(found[0] / y_unit + 40, ends[order], 1e-6, 1e-5)
    assert_allclose(found[1], z[order], atol=1e-5)
    assert_allclose(found[2], odds, atol=1e-5)
