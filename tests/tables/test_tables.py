"""`fit_groups` on pandas, Polars and Arrow tables."""

import datetime
import sys
import warnings
from decimal import Decimal
from functools import partial

import jax
import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.optimize import minimize_scalar
from statsmodels.datasets import grunfeld
from statsmodels.formula.api import mixedlm, ols

import jaxblr as blr
from benchmarks import reference

from .. import stored_models
from ..compilations import compiled
from ..optional import pl, with_polars

DATA = grunfeld.load_pandas().data.sample(frac=1, random_state=0)
CODES = DATA.firm.astype("category").cat.codes.astype(int)
DATA = DATA.assign(
    number=CODES * 10**12,
    day=[datetime.date(2020, 1, 1 + i) for i in CODES],
    moment=pd.to_datetime(CODES, unit="D"),
    kind=DATA.firm.astype("category"),
    high=CODES // 4,
    low=CODES % 4,
)
MODEL = {"y": "invest", "x": ["value", "capital"]}
KINDS = {"pandas": lambda df: df, "arrow": pa.Table.from_pandas}
KINDS |= with_polars(lambda: {"polars": pl.from_pandas})


def fit(table=DATA, **options):
    return blr.fit_groups(table, **{**MODEL, "by": "firm", **options})


@pytest.mark.parametrize("reml", [True, False])
def test_grunfeld_is_at_least_as_good_as_statsmodels(reml):
    with warnings.catch_warnings(action="ignore"):
        peer = mixedlm("invest ~ value + capital", DATA, "~ value + capital", groups="firm")
        assert fit(reml=reml).log_evidence > peer.fit(reml=reml).llf - 1e-4
    assert not jax.config.jax_enable_x64


def test_an_intercept_alone_is_the_analysis_of_variance():
    groups, means = fit(x=[], integrate=False), DATA.groupby("firm").invest.mean()
    within = DATA.groupby("firm").invest.var().mean()
    np.testing.assert_allclose(groups.sigma_y**2, within)
    np.testing.assert_allclose(groups.prior.cov, [[means.var() - within / 20]], rtol=1e-8)
    population = groups.population().iloc[0]
    np.testing.assert_allclose(population[["mean", "std"]].tolist(), [means.mean(), means.sem()])
    assert groups.labels == list(means.index)
    assert "220 rows, 11 groups by firm, pooled, 11 OK" in str(groups) and "intercept" in str(
        groups
    )


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_key_gives_the_same_fit(kind):
    table, base = KINDS[kind](DATA), fit()
    for by in "firm", "number", "day", "moment", "kind", ["high", "low"]:
        groups = fit(table, by=by)
        for found, expected in [
            (groups.coefficients(), base.coefficients()),
            (groups.predict(table), base.predict(DATA)),
            (groups.population(), base.population()),
        ]:
            assert type(found) is type(table)
            np.testing.assert_allclose(nw.from_native(found)["upper"], expected.upper, rtol=1e-9)
        assert len(groups.predict(table[:0])) == 0


def test_predictions_are_row_for_row():
    groups = fit(integrate=False)
    new = pd.DataFrame({"firm": ["IBM", "new", "IBM"], "value": 9, "capital": [0, 4, 2]}, [7, 7, 1])
    pred, X = groups.predict(new), np.column_stack([np.ones(3), new.value, new.capital])
    own = groups.coefficients().query("firm == 'IBM'")["mean"]
    assert pred.index.tolist() == [7, 7, 1]
    np.testing.assert_allclose(pred["mean"], [X[0] @ own, X[1] @ groups.prior.mean, X[2] @ own])
    np.testing.assert_allclose(pred["std"] ** 2, pred.latent_std**2 + groups.sigma_y**2)
    np.testing.assert_allclose(pred.upper - pred["mean"], 1.959963985 * pred["std"])
    assert pred.latent_std.iloc[1] ** 2 > X[1] @ groups.prior.cov @ X[1]
    with pytest.raises(ValueError, match=r"'firm' is a group that was not fitted.*positions 1"):
        groups.predict(new, unseen="raise")
    with pytest.raises(TypeError, match=r"keys like .*1.*, but those of the fit"):
        groups.predict(new.assign(firm=1))


@pytest.mark.parametrize("kind", KINDS)
def test_times_that_python_cannot_tell_apart(kind):
    night = pd.Timestamp("2021-11-07 03:00", tz="UTC")  # New York's clocks go back
    times = night + pd.to_timedelta(DATA.high + 1, unit="h") + pd.to_timedelta(DATA.low, unit="ns")
    groups = fit(KINDS[kind](DATA.assign(t=times.dt.tz_convert("America/New_York"))), by="t")
    found = groups.predict(DATA.assign(t=times), "raise")
    np.testing.assert_allclose(found["mean"], fit().predict(DATA)["mean"], rtol=1e-9)


def test_a_given_prior_fits_each_group_alone():
    table, scale = DATA.assign(w=np.arange(220) % 3), [np.inf, 1, 1]
    groups = fit(table, prior=blr.Prior(0.0, scale), weights="w")

    def fits(sigma):
        return [
            reference.fit(
                np.c_[np.ones(20), g.value, g.capital], g.invest, 0, scale, sigma, weights=g.w
            )
            for _, g in table.groupby("firm")
        ]

    best = minimize_scalar(lambda s: -sum(f.log_evidence for f in fits(s)), (30, 60))
    np.testing.assert_allclose([groups.sigma_y, groups.log_evidence], [best.x, -best.fun], 1e-6)
    np.testing.assert_allclose(
        groups.coefficients()["mean"], np.ravel([f.mean for f in fits(best.x)]), 1e-5
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("column", ["invest", "firm", "value"])
def test_missing_values(kind, column):
    gap = np.isin(np.arange(220), [3, 8])
    table = KINDS[kind](DATA.assign(**{column: DATA[column].mask(gap)}))
    with pytest.raises(ValueError, match=rf"'{column}' is missing in 2 of 220 .* positions 3, 8"):
        fit(table)
    with pytest.warns(UserWarning, match="Dropped 2 of 220 rows"):
        dropped = fit(table, missing="drop")
    np.testing.assert_allclose(dropped.log_evidence, fit(DATA[~gap]).log_evidence)


@pytest.mark.parametrize(
    "options, error, words",
    [
        ({"x": ["price"]}, ValueError, "no column 'price'"),
        ({"x": "kind"}, TypeError, "'kind' must hold numbers"),
        ({"varying": ["year"]}, ValueError, "varying names 'year'"),
        ({"table": DATA.assign(value=np.inf)}, ValueError, "'value' is inf"),
        ({"table": DATA.assign(w=-1), "weights": "w"}, ValueError, "'w' is negative"),
        ({"table": DATA[:0]}, ValueError, "has 0 rows"),
        ({"table": DATA.to_numpy()}, TypeError, "pandas, Polars or Arrow"),
        ({"table": DATA.assign(firm=1)}, ValueError, "One group"),
        ({"by": []}, ValueError, "by must name a column.*blr.fit"),
        ({"by": "term"}, ValueError, "Rename"),
        ({"sigma_y": 0}, ValueError, "sigma_y must be a positive"),
        ({"prior": blr.Prior(np.nan)}, ValueError, "prior.mean is NaN"),
        ({"prior": blr.Prior(0.0, -1.0)}, ValueError, "prior.scale is negative"),
        ({"prior": blr.Prior(np.zeros(2))}, ValueError, "3"),
        ({"x": [], "intercept": False}, ValueError, "needs an intercept"),
    ],
)
def test_bad_input(options, error, words):
    with pytest.raises(error, match=words):
        fit(**options)


def test_a_name_that_polars_takes_for_a_pattern_is_refused():
    table = pytest.importorskip("polars").from_pandas(DATA).rename({"firm": "^f$"})
    with pytest.raises(ValueError, match="pattern"):
        fit(table=table, by="^f$")


def test_numbers_in_any_type_give_the_same_fit():
    base = fit()
    whole = DATA.assign(value=2**54 * (10 * DATA.value / 128).round().astype(int))
    decimals = DATA.assign(value=[Decimal(str(v)) for v in DATA.value])
    for table, floats in [
        (decimals, DATA),
        *with_polars(lambda: [(pl.from_pandas(decimals), DATA)]),
        (pa.Table.from_pandas(decimals), DATA),
        (DATA.astype({"invest": object, "value": "Sparse[float]"}), DATA),
        (pa.Table.from_pandas(whole), whole.astype({"value": float})),
        (whole.astype({"value": "int64[pyarrow]"}), whole.astype({"value": float})),
    ]:
        found, expected = fit(table), base if floats is DATA else fit(floats)
        np.testing.assert_allclose(found.log_evidence, expected.log_evidence, rtol=1e-12)
        np.testing.assert_allclose(found.predict(table)["mean"], expected.predict(floats)["mean"])
    decimals.iloc[3, decimals.columns.get_loc("value")] = None
    with pytest.raises(ValueError, match="'value' is missing in 1 of 220"):
        fit(decimals)


def test_only_the_names_in_use_must_be_unique():
    names = [*DATA.columns[:-2], "year", "year"]
    arrow = pa.Table.from_pandas(DATA, preserve_index=False)
    for table in DATA.set_axis(names, axis=1), arrow.rename_columns(names):
        groups = fit(table)
        assert len(groups.predict(table)) == 220
        assert groups.log_evidence == pytest.approx(
            fit().log_evidence, rel=1e-12
        )  # a GPU's sums vary
        with pytest.raises(ValueError, match="3 columns named 'year'"):
            fit(table, x="year")


@pytest.mark.parametrize("kind", KINDS)
def test_predictions_can_keep_rows_with_gaps(kind):
    new = DATA[["firm", "value", "capital"]][:5].copy()
    groups = fit()
    full = groups.predict(new).to_numpy()
    new.iloc[1, 0], new.iloc[3, 1] = None, np.nan
    with pytest.raises(ValueError, match='missing="keep"'):
        groups.predict(KINDS[kind](new))
    found = groups.predict(KINDS[kind](new), "raise", missing="keep")
    assert kind != "pandas" or found.index.equals(new.index)
    found = nw.from_native(found)
    assert found.null_count().rows() == [(2,) * 5]
    np.testing.assert_array_equal(found[[0, 2, 4], :].to_numpy(), full[::2])
    empty = groups.predict(KINDS[kind](new.assign(firm=None, value=None)), missing="keep")
    assert nw.from_native(empty).null_count().rows() == [(5,) * 5]


@pytest.mark.parametrize(
    "prior",
    [lambda: blr.Prior(5400000.2, 0.01), lambda: blr.Prior.from_cov([5400000.2], [[1e-4]])],
)
def test_a_prior_made_without_x64_is_not_rounded(prior):
    table = pd.DataFrame({"g": 0, "y": 5400000.2 + np.array([0.01, -0.01, 0.02, 0])})
    groups = blr.fit_groups(table, y="y", x=[], by="g", prior=prior(), sigma_y=0.02)
    found = groups.coefficients().iloc[0]
    assert abs(found["mean"] - 5400000.2025) < 1e-8 and groups.sigma_y == 0.02
    np.testing.assert_allclose(found["std"], 2e4**-0.5, rtol=1e-12)


@pytest.mark.parametrize(
    "dose, words",
    [
        (5.0, "Column 'dose' is constant, like the intercept"),
        (0.0, "Column 'dose' is 0 in every row"),
        (2 * DATA.value + 1, "'dose' is a combination of 'intercept', 'value'"),
    ],
)
def test_dependent_columns_are_named(dose, words):
    table = DATA.assign(dose=dose)
    with pytest.warns(UserWarning, match=words) as seen:
        groups = fit(table, x=["value", "dose"])
    assert len(seen) == 1 and seen[0].filename == __file__ and "'dose'" in str(groups)
    assert np.isnan(groups.population()["mean"].iloc[-1])
    np.testing.assert_allclose(groups.predict(table), fit(x="value").predict(DATA), 1e-6)


@pytest.mark.parametrize("dose, words", [(CODES, "group 'American Steel': "), (5.0, "\n")])
def test_columns_that_a_given_prior_leaves_open_are_named(dose, words):
    with pytest.warns(RuntimeWarning, match=f"(?s)IMPROPER.*{words}Column 'dose'") as seen:
        fit(DATA.assign(dose=dose), x=["value", "dose"], prior=blr.Prior(0.0, [np.inf, 1, np.inf]))
    assert len(seen) == 1 and seen[0].filename == __file__


@pytest.mark.parametrize("start", [2000.0, 1.75e9])
def test_dependent_columns_with_an_offset_are_named(start):
    table = DATA.assign(t=DATA.year - 1935, year=DATA.year + start)
    with pytest.warns(UserWarning, match="'t' is a combination of 'inter"):
        assert np.isnan(fit(table, x=["year", "t"]).population()["mean"].iloc[-1])


def test_a_new_group_under_a_flat_prior_warns():
    groups = fit(prior=blr.Prior(0.0, np.inf))
    with pytest.warns(RuntimeWarning, match="220 rows are in groups that were not fitted"):
        assert groups.predict(DATA.assign(firm="new"))["mean"].isna().all()


def test_an_object_that_is_no_number_is_shown():
    with pytest.raises(TypeError, match=r"'value' must hold numbers.* list .* in row 219"):
        fit(DATA.assign(value=[*DATA.value[1:], [1]]))


def test_a_group_fit_is_not_a_posterior():
    with pytest.raises(TypeError, match=r"got TableFit.*its own .predict"):
        blr.update(fit(), np.ones((1, 3)), np.ones(1))


def test_student_intervals_are_those_of_the_posteriors(x64):
    groups, X = fit(x=[], noise="independent"), np.ones((220, 1))
    summaries = blr.summarize_groups(X, DATA.invest, CODES, 11)
    post, found = (
        blr.learn_pooled(summaries, noise="independent").posterior,
        groups.coefficients(0.8),
    )
    for name, value in ("std", post.std), ("upper", post.interval(0.8)[1]):
        np.testing.assert_allclose(found[name], value[:, 0], rtol=1e-7)
    upper = blr.predict(post[0], X[:1]).interval(0.8)[1]
    new = pd.DataFrame({"firm": groups.labels[:1]})
    np.testing.assert_allclose(groups.predict(new, level=0.8).upper, upper, rtol=1e-7)


def test_any_name_and_any_key_work_without_formulaic(monkeypatch, tmp_path):
    names = {"invest": "y ~ `x`", "value": "a + b", "capital": 'Q("', "firm": "scale"}
    keys = DATA.firm.replace({"IBM": "", "Chrysler": " 1", "Goodyear": "1", "US Steel": "NA"})
    table, expected = DATA.assign(firm=keys).rename(columns=names), fit().predict(DATA)
    for module in "formulaic", "formulaic.parser", "formulaic.errors", "formulaic.transforms":
        monkeypatch.setitem(sys.modules, module, None)
    model = {"y": "y ~ `x`", "x": ["a + b", 'Q("'], "by": ["scale"], "missing": "drop"}
    blr.save(tmp_path / "model", blr.fit_groups(table[:150], **model))
    groups = blr.load(tmp_path / "model").update(table[150:])
    assert groups.labels == [(key,) for key in sorted(set(keys))] and "a + b" in str(groups)
    assert list(groups.coefficients()["scale"][:3]) == [""] * 3
    np.testing.assert_allclose(groups.predict(table), expected, 1e-5)
    with pytest.raises(ValueError, match="varying names 'a'"):
        blr.fit_groups(table, **model, varying="a")


def test_text_and_dates_are_read_as_in_a_formula():
    table = DATA.assign(value=DATA.value.astype(str), when=pd.to_datetime(DATA.year, unit="D"))
    expected = fit(x=["value", "year"]).predict(DATA)
    np.testing.assert_allclose(fit(table, x=["value", "when"]).predict(table), expected, 1e-9)


@pytest.mark.parametrize("firms", [1, 11])
def test_with_nothing_varying_it_is_least_squares(firms):
    table = DATA[firms > CODES]
    groups, peer = fit(table, varying=[]), ols("invest ~ value + capital", table).fit()
    found = groups.predict(table)
    np.testing.assert_allclose(
        found[["lower", "upper"]], peer.get_prediction().conf_int(True), 1e-6
    )
    np.testing.assert_allclose(groups.population()[["lower", "upper"]], peer.conf_int(), 1e-6)
    total = np.c_[np.ones(len(table)), table[["value", "capital"]]].sum(0)
    variance = total @ peer.cov_params() @ total * peer.df_resid / (peer.df_resid - 2)
    np.testing.assert_allclose(groups.predict(table, total_by=[]).latent_std ** 2, variance, 1e-6)


def test_a_group_without_weight_is_a_new_group():
    table = DATA.assign(w=1.0 * (DATA.firm != "IBM"))
    for varying in None, "intercept":
        groups = fit(table, weights="w", varying=varying)
        expected = fit(DATA[DATA.firm != "IBM"], varying=varying).predict(DATA)
        assert "IBM" in groups.labels
        np.testing.assert_allclose(groups.predict(DATA.assign(w=1), "raise"), expected, 1e-6)


def test_a_given_population_takes_more_rows_and_has_independent_groups():
    prior = blr.Prior.from_cov([0.0, 0.1, 0.2], [[np.inf, 0, 0], [0, 0.02, 0.01], [0, 0.01, 0.03]])
    groups, whole = fit(DATA[:100], prior=prior).update(DATA[100:]), fit(prior=prior)
    np.testing.assert_allclose(groups.predict(DATA), whole.predict(DATA), 1e-6)
    np.testing.assert_allclose(groups.prior.cov, prior.cov, 1e-6)
    each, total = (whole.predict(DATA, total_by=by).latent_std ** 2 for by in ("firm", []))
    np.testing.assert_allclose(total, each.sum())
    with pytest.raises(ValueError, match="given population"):
        blr.compare({"given": whole, "learned": fit()})


def test_a_stored_model_without_its_data_says_what_it_cannot_do():
    groups, rows = blr.load(stored_models.FOLDER / "groups_integrated.npz"), stored_models.TABLE
    totals, weigh = partial(groups.predict, total_by=[]), lambda _: blr.compare({"a": groups})
    for ask in groups.update, groups.residuals, totals, weigh:
        with pytest.raises(ValueError, match="Call fit_groups on the table again"):
            ask(rows)


def test_tables_of_other_sizes_compile_nothing(on_cpu):
    def use(table, points):
        groups = fit(table)
        return groups.predict(points), groups.coefficients(), groups.population(), str(groups)

    jax.clear_caches()
    with compiled() as first:
        use(DATA, DATA)
    with compiled() as later:
        use(DATA[CODES > 2], pd.concat([DATA] * 7))
    assert len(first) <= 3 and not later, (first, later)
