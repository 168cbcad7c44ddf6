"""`fit_groups` on pandas, Polars and Arrow tables."""

import datetime
import warnings

import jax
import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.optimize import minimize_scalar
from statsmodels.datasets import grunfeld
from statsmodels.formula.api import mixedlm

import jaxblr as blr
from benchmarks import reference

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
KINDS = {"pandas": lambda df: df, "polars": pl.from_pandas, "arrow": pa.Table.from_pandas}


def fit(table=DATA, **options):
    return blr.fit_groups(table, **{**MODEL, "by": "firm", **options})


@pytest.mark.parametrize("reml", [True, False])
def test_grunfeld_is_at_least_as_good_as_statsmodels(reml):
    with warnings.catch_warnings(action="ignore"):
        peer = mixedlm("invest ~ value + capital", DATA, "~ value + capital", groups="firm")
        assert fit(reml=reml).log_evidence > peer.fit(reml=reml).llf - 1e-4
    assert not jax.config.jax_enable_x64


def test_an_intercept_alone_is_the_analysis_of_variance():
    groups, means = fit(x=[]), DATA.groupby("firm").invest.mean()
    within = DATA.groupby("firm").invest.var().mean()
    np.testing.assert_allclose(groups.sigma_y**2, within)
    np.testing.assert_allclose(groups.prior.cov, [[means.var() - within / 20]], rtol=1e-8)
    population = groups.population().iloc[0]
    np.testing.assert_allclose(population[["mean", "std"]].tolist(), [means.mean(), means.sem()])
    assert groups.labels == list(means.index)
    assert "11 groups, 220 rows, 11 OK" in str(groups) and "intercept" in str(groups)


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
    groups = fit()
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
        ({"table": DATA.assign(value=np.inf)}, ValueError, "'value' is infinite"),
        ({"table": DATA.assign(w=-1), "weights": "w"}, ValueError, "'w' is negative"),
        ({"table": DATA[:0]}, ValueError, "has 0 rows"),
        ({"table": DATA.to_numpy()}, TypeError, "pandas, Polars or Arrow"),
        ({"table": DATA.assign(firm=1)}, ValueError, "One group"),
        ({"by": "term"}, ValueError, "Rename"),
        ({"sigma_y": 0}, ValueError, "sigma_y is not a positive"),
    ],
)
def test_bad_input(options, error, words):
    with pytest.raises(error, match=words):
        fit(**options)
