"""A formula fits what it says, or raises."""

import json
import tracemalloc
import zipfile

import formulaic
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxblr as blr
from jaxblr._tables import formula as formulas
from jaxblr._tables.design import Design
from jaxblr._tables.table import frame

from .. import stored_formulas
from .test_formulas import LIBRARIES, same, wages
from .test_table_groups import sales

sums = st.recursive(
    st.sampled_from(["gender", "union", "region", "w", "year"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from([*"+++-*:/", "%in%"]), inner)
        | st.builds("{}**{}".format, inner.map("({})".format), st.integers(1, 3))
    ),
    max_leaves=7,
)


@given(st.sampled_from(["1", "0"]), sums, sums)
def test_terms_expand_and_are_coded_as_in_formulaic(intercept, first, second):
    t, right = wages(40), f"{intercept} + {first} + {second} + education"
    try:
        expected = formulaic.model_matrix(right, t)
    except TypeError:  # it cannot nest in an empty sum
        return
    formula = formulas.parse(f"wage ~ {right}")._replace(repeated=(), parents=(), quotients=())
    df, rows = frame(t, list(t.columns)), np.arange(40)
    design = Design.learned(formula, df, rows >= 0, "raise")
    assert design.terms == [name.replace("Intercept", "intercept") for name in expected.columns]
    assert_allclose(next(design.chunks(df, rows, False, None)).X, expected)


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("w + w-sq", "`w-sq` in backticks"),
        ("w + year - educaton", "subtracts 'educaton'"),
        ("w * year - w:education", "subtracts 'w:education'"),
        ("-w + year", "subtracts 'w'"),
        *((right, r"I\(w\*\*2\)") for right in ("w*w", "w:w", "(w)**2", "w^2", "w * (year + w)")),
        ("w:region:w", r"I\(w\*\*2\)"),
        ("log(w) / log(w)", r"I\(log\(w\)\*\*2\)"),
        *(
            (right, r"I\(a / b\)")
            for right in ("1/w", "year + 1/w", "w / year", "(w + year)/1", "w / (1 + log(year))")
        ),
        ("cc(year, df=5)", "period.*lower_bound"),
        ("cc(year, df=5, upper_bound=2021)", "period"),
        ("bs(w, knots=[1, 7])", "knots must lie"),
        ("offset(w):year", "offset.*product"),
        ("log(offset(w))", "stand alone"),
        ("old / w", r"C\(old\)"),
        ("I(year > 2000) / w", r"C\(I\(year > 2000\)\)"),
        ("I(day >= 2000-12-31)", "date in quotes"),
        ("I(2005 < day)", "date in quotes"),
        ("Q('')", "without a name"),
        ("log(.)", "cannot be read"),
        ("I(region == 'x')", "never holds 'x'"),
        ("I(region == 'N')", "'N' and 'n'"),
        ("I(region < 'n')", "must hold numbers"),
        ("I(w == 'n')", "holds numbers"),
        ("I(log(w) == 'n')", "Compare a text with a column"),
    ],
)
def test_an_unclear_formula_raises(right, message):
    t = wages().assign(**{"w-sq": 1.0})
    t = t.assign(old=t.year < 2000, day=pd.to_datetime(t.year.astype(str), format="%Y"))
    with pytest.raises((ValueError, TypeError), match=message):
        blr.fit_table(t, f"wage ~ {right}")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("bs(w, knots=[2, 1])", "bs(w, knots=[1, 2])"),
        ("cr(w, knots=[2, 1], constraints='center')", "cr(w, knots=[1, 2], constraints='center')"),
        ("factor(education)", "C(education)"),
        ("region * region", "region"),
        ("I(union == 'yes')", "union"),
        ("I('no' != union):w + w", "union:w + w"),
        ("I(region == 'a~|`b)') + I(w > '1.5')", "I(odd) + I(w > 1.5)"),
        ("I(day >= '2005-01-01')", "I(year >= 2005)"),
        ("center(nº) + log(Sepal.Length)", "center(w) + log(year)"),
    ],
)
def test_two_ways_to_write_one_model(written, meant):
    t = wages().replace("n", "a~|`b)")
    t = t.assign(no=t.experience, odd=t.region == "a~|`b)", day=t.year.astype(str) + "-06-30")
    t["nº"], t["Sepal.Length"] = t.w, t.year
    found, expected = (blr.fit_table(t, f"wage ~ {right}") for right in (written, meant))
    same(*(m.coefficients().drop(columns="term") for m in (found, expected)))
    same(found.predict(t[:9]), expected.predict(t[:9]))


def test_a_cycle_has_the_period_that_its_bounds_give():
    t = wages().assign(month=np.arange(200) % 12 + 1)
    spline = "cc(month, df=5, lower_bound=0, upper_bound=12, constraints='center')"
    found = blr.fit_table(t, f"wage ~ {spline}").predict(pd.DataFrame({"month": [1, 13, 12]}))
    assert_allclose(found["mean"][0], found["mean"][1])
    assert abs(found["mean"][0] - found["mean"][2]) > 1e-3


def test_a_name_selects_only_its_own_term():
    t = wages().rename(columns={"w": "a b"})
    fit = lambda name: blr.fit_table(t, "wage ~ `a b` * region + I(year**2)", prior={name: (0, 0)})
    pinned = lambda name: list(fit(name).coefficients().query("scale == 0").term)
    assert pinned("a b") == pinned("`a b`") == ["a b"] and pinned("I(year**2)") == ["I(year ** 2)"]
    assert len(pinned("region : `a b`")) == 3
    for name in "ab", "a  b", "region:ab", "I(year**2) + region":
        with pytest.raises(ValueError, match="not among the terms"):
            fit(name)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_dot_is_the_columns_that_have_no_other_part(library, tmp_path):
    t = sales().rename(columns={"price": "net `price`", "day": "class"})
    t[["Unnamed: 0", "__index_level_0__"]] = 1
    table, options = LIBRARIES[library](t), {"by": "store", "pool": False, "weights": "w"}
    model = blr.fit_table(table, "log(units) ~ . - shift + offset(region)", **options)
    assert model.terms == ["intercept", "class", "net `price`"]
    blr.save(tmp_path / "model", model)
    same(blr.load(tmp_path / "model").predict(t.assign(more=1)), model.predict(t))
    path = blr.rolling_table(table, "units ~ (. - shift)**2", order="class", by="store")
    assert len(path.terms) == 7


def test_an_offset_is_a_term_with_the_weight_one():
    t = wages()
    model = blr.fit_table(t, "wage ~ w + offset(log(experience)) + offset(education)")
    pinned = {"log(experience)": (1, 0), "education": (1, 0)}
    expected = blr.fit_table(t, "wage ~ w + log(experience) + education", prior=pinned)
    same(model.coefficients(), expected.coefficients()[:2])
    same(model.predict(t), expected.predict(t))
    same(model.predict(t, total_by="region"), expected.predict(t, total_by="region"))
    same(model.residuals(t), expected.residuals(t))
    assert_allclose(blr.compare({"a": model, "b": expected}).probability, 0.5)
    path = lambda formula: blr.rolling_table(t, formula, order="experience").forecasts()["mean"]
    assert_allclose(path("wage ~ w + offset(year)"), path("wage - year ~ w") + t.year)


def test_the_named_levels_of_an_index_are_columns():
    t = sales()
    indexed = t.set_index(["store", "day", "w"])
    fit = lambda rows: blr.fit_table(rows, "units ~ day", by="store", pool=False, weights="w")
    found = fit(indexed).predict(indexed)
    same(found, fit(t).predict(t))
    assert found.index.equals(indexed.index) and list(indexed.columns) == [*t.columns[[1, 3, 5, 6]]]
    path = lambda rows: blr.rolling_table(rows, "units ~ price", order="day", by="store")
    same(path(indexed).coefficients(), path(t).coefficients())
    same(path(indexed).forecasts(), path(t).forecasts())


@pytest.mark.parametrize("name", stored_formulas.FORMULAS)
def test_a_stored_model_keeps_the_meaning_that_it_had(name):
    model = blr.load(stored_formulas.FOLDER / f"{name}.npz")
    expected = np.load(stored_formulas.FOLDER / "expected.npz")[name]
    assert_allclose(stored_formulas.numbers(model), expected, 1e-9)


def test_a_stored_model_is_least_squares_after_an_update_and_in_a_comparison():
    model, t = blr.load(stored_formulas.FOLDER / "repeated.npz"), stored_formulas.TABLE
    fit = lambda rows: blr.fit_table(rows, "y ~ x + z")
    same(model.update(t).coefficients(), fit(pd.concat([t, t])).coefficients())
    assert_allclose(blr.compare({"old": model, "new": fit(t)}).probability, 0.5)


@pytest.mark.parametrize("name", ["Sepal.Width", "größe", "plain"])
@pytest.mark.parametrize("spelling", ["{}", "`{}`", "Q('{}')"])
def test_each_spelling_of_a_name_is_one_term(name, spelling):
    t = wages()[["wage", "w", "year", "education"]].rename(columns={"w": name, "year": "1"})
    terms = lambda right: blr.fit_table(t, f"wage ~ {right.format(spelling.format(name))}").terms
    assert terms(". - {} - 1") == ["1", "education"]
    assert terms(". + {}") == terms("{} + .") == ["intercept", name, "1", "education"]
    with pytest.raises(ValueError, match="times itself"):
        terms(f"{name} * {{}}")


def test_brackets_inside_a_call_belong_to_it():
    text = "y ~ `a.b` + I((a.b + 1) * (c - {d})) + (a.b + log(c)):e"
    assert formulas._with_one_spelling(text) == text.replace("(a.b + log", "(`a.b` + log")
    with pytest.raises(ValueError, match="cannot be read"):
        blr.fit_table(wages(), f"wage ~ {'f(' * 40_000}w{')' * 40_000}")


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_high_power_is_all_the_products():
    formula = formulas.parse("y ~ (a + b + c + d + e + f)**1000000")
    assert len(formula.terms) == 64 and not formula.repeated


@pytest.mark.parametrize(
    "right",
    [
        " * ".join(f"x{i}" for i in range(10)),
        " * ".join(f"x{i}" for i in range(40)),
        f"({' + '.join(f'x{i}' for i in range(40))})**12",
        f"C(x0, levels={list(range(30_000))})",
        " * ".join(f"C(x{i}, levels={list(range(900))})" for i in range(8)),
    ],
    ids=range(5),
)
def test_a_huge_formula_is_refused_from_a_call_and_from_a_file(right, tmp_path):
    t = pd.DataFrame(np.arange(5)[:, None] * np.ones(41, int)).add_prefix("x")
    blr.save(tmp_path / "model.npz", blr.fit_table(wages(), "wage ~ w"))
    arrays = dict(np.load(tmp_path / "model.npz"))
    header = json.loads(str(arrays["header"]))
    header["result"]["formula"] = f"x40 ~ {right}"
    np.savez(tmp_path / "model.npz", **arrays | {"header": json.dumps(header)})

    def refused():
        with pytest.raises(ValueError, match=r"at most 8|16,384|too many|characters"):
            blr.fit_table(t, f"x40 ~ {right}")
        with pytest.raises(ValueError, match="damaged"):
            blr.load(tmp_path / "model.npz")

    assert peak_bytes(refused) < 5e7


@pytest.mark.parametrize("claimed", [None, 100])
def test_a_compressed_file_cannot_grow_without_bound(claimed, tmp_path):
    with zipfile.ZipFile(tmp_path / "model", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("header.npy", bytes(2**25))
        archive.getinfo("header.npy").file_size = claimed or 2**25

    def refused():
        with pytest.raises(ValueError, match="damaged" if claimed else "would unpack to"):
            blr.load(tmp_path / "model")

    assert peak_bytes(refused) < 1e6
