"""s() and te(), against SciPy's splines, a dense Gaussian and mgcv."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import interpolate, optimize

import jaxblr as blr
from jaxblr import plot
from jaxblr._tables import splines

from .mixed_models import kriging

EXACT = {"prior": "flat", "integrate": False}


def waves(n=150):
    """No random numbers are needed, so R can be given the same rows."""
    i = np.arange(1, n + 1)
    rows = pd.DataFrame({"x": (i * 0.618034 % 1) ** 2, "z": i * 0.414214 % 1, "month": i % 12})
    rows["f"], noise = np.array(["p", "q", "r"])[i * 7 // 5 % 3], np.sin(i**2) / 2
    y = np.sin(6 * rows.x) * (1 + (rows.f == "q")) + rows.z**2 + np.cos(np.pi * rows.month / 6)
    return rows.assign(y=y + noise, g=i % 7)


@pytest.mark.parametrize("period", [None, 7.0])
def test_the_wiggles_are_cubic_splines_with_a_penalty_of_squares(period):
    x = np.random.default_rng(0).lognormal(size=200)
    basis = splines.learned("s(x)", x, 9, period)
    knots, ends = basis.knots, "periodic" if period else "natural"
    cubic = interpolate.CubicSpline(knots, basis.wiggles(knots).T, bc_type=ends)
    grid = np.linspace(knots[0], knots[-1], 200_001)
    assert_allclose(basis.wiggles(grid), cubic(grid).T, atol=1e-12)
    bends = cubic((grid[1:] + grid[:-1]) / 2, 2) * np.ptp(knots) ** 2
    assert_allclose(bends.T @ bends / len(bends), np.eye(7), atol=1e-4)
    assert_allclose(basis.wiggles(x).sum(1), 0, atol=1e-12)


def test_with_a_knot_at_each_value_it_is_the_smoothing_spline():
    """That is the mean of an integrated Wiener process, by Wahba (1978)."""
    rows = waves().assign(x=lambda t: t.x.round(1))
    model = blr.fit_table(rows, "y ~ s(x, k=40)", **EXACT)
    x = np.tile(rows.x, 2)
    low, high = np.minimum.outer(x, x), np.maximum.outer(x, x)
    wiener, X = low**2 * (3 * high - low) / 6, np.column_stack([x**0, x])
    dense = lambda p: kriging(X, rows.y.to_numpy(), np.exp(p[0]) * wiener, np.exp(p[1]))

    best = dense(
        optimize.minimize(
            lambda p: -dense(p).log_evidence, [5, 0], method="Nelder-Mead", tol=1e-9
        ).x
    )
    assert_allclose(model.log_evidence, best.log_evidence, atol=1e-7)
    assert_allclose(model.predict(rows)["mean"], best.mean, atol=1e-5)
    assert_allclose(model.predict(rows).latent_std ** 2, best.cov.diagonal(), 1e-4)
    leverage = best.cov.trace() / model.sigma_y**2
    assert_allclose(model.variances().edf[0], leverage - 1, 1e-4)


# From mgcv 1.9, by REML with bs="cr", "cc" and "re": the noise, and two fits with their errors.
MGCV = {
    "y ~ s(x) + s(z, k=6)": (0.9342214, 1.260761, 1.084681, 0.1769874, 0.1591823),
    "y ~ f + s(x, by=f) + s(month, k=8, period=12)": (
        0.4551702,
        2.87979,
        1.040139,
        0.1810391,
        0.159476,
    ),
    "y ~ s(x, by=z) + (1 | month)": (0.6381663, 1.984413, 1.093893, 0.192892, 0.2111754),
}


@pytest.mark.parametrize("formula", MGCV)
def test_it_has_the_numbers_of_mgcv(formula):
    model = blr.fit_table(waves(), formula, **EXACT)
    first = model.predict(waves()[:2])
    assert_allclose([model.sigma_y, *first["mean"], *first.latent_std], MGCV[formula], 2e-4)


def test_a_smooth_sums_to_zero_and_goes_on_straight():
    rows = waves()
    model = blr.fit_table(rows, "y ~ s(x)")
    assert_allclose(model.coefficients()["mean"], rows.y.mean(), 1e-9)
    for beyond in [1.5, 2, 2.5], [-0.5, -1, -1.5]:
        found = model.predict(pd.DataFrame({"x": beyond}))
        assert_allclose(np.diff(found["mean"], 2), 0, atol=1e-9)
        assert (np.diff(found.latent_std) > 0).all()
    curve = model.effects("s( x )")
    assert_allclose(curve["mean"] + rows.y.mean(), model.predict(curve)["mean"], atol=1e-9)


def test_a_period_wraps():
    model = blr.fit_table(waves(), "y ~ s(month, period=12)")
    found = model.predict(pd.DataFrame({"month": [0.5, 12.5, -23.5]}))
    assert_allclose(found, found.iloc[[0, 0, 0]], 1e-9)


def test_a_straight_line_is_not_penalised_or_counted_twice():
    rows = waves()
    expected = blr.fit_table(rows, "y ~ s(x)").predict(rows)["mean"]
    steep = rows.assign(y=rows.y + 1e4 * rows.x)
    for formula in "y ~ s(x)", "y ~ x + s(x)":
        found = blr.fit_table(steep, formula).predict(rows)["mean"]
        assert_allclose(found - 1e4 * rows.x, expected, atol=1e-5)


@pytest.mark.parametrize("formula", ["y ~ te(x, z, k=7)", "y ~ s(x) + te(x, z, k=(7, 6))"])
def test_a_tensor_finds_a_surface(formula):
    rng = np.random.default_rng(0)
    x, z = rng.uniform(size=(2, 1500))
    truth = np.sin(4 * x) * np.cos(3 * z) + x
    rows = pd.DataFrame({"x": x, "z": 1000 * z, "y": truth + rng.normal(0, 0.2, 1500)})
    model = blr.fit_table(rows, formula)
    found = model.predict(rows, latent=True)
    assert np.std(found["mean"] - truth) < 0.035
    assert ((found.lower < truth) & (truth < found.upper)).mean() > 0.9
    leverage = model.residuals(rows).leverage.sum()
    assert_allclose(model.variances().edf.sum(), leverage - 1, 1e-4)


def test_dates_and_large_tables_are_smoothed():
    rng, days = np.random.default_rng(0), np.arange(40_000)
    rows = pd.DataFrame({"day": np.datetime64("2020-01-01") + days.astype("m8[h]")})
    rows["y"] = np.sin(days / 8000) + rng.normal(size=len(days))
    model = blr.fit_table(rows, "y ~ s(day)")
    assert np.std(model.predict(rows)["mean"] - np.sin(days / 8000)) < 0.02
    assert model.effects("s(day)").day.iloc[0] == rows.day[0]


@pytest.mark.parametrize("outlier", [1e3, 1e8, 1e10])
def test_a_far_outlier_does_not_straighten_the_curve(outlier):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 300)
    rows = pd.DataFrame(
        {"x": np.append(outlier, x[1:]), "y": np.sin(x) + 0.2 * rng.normal(size=300)}
    )
    model = blr.fit_table(rows, "y ~ s(x)", integrate=False)
    assert np.std((model.predict(rows)["mean"] - np.sin(x))[1:]) < 0.06


@pytest.mark.parametrize("seed", range(8))
def test_each_level_of_a_skewed_column_has_a_curve_over_its_own_range(seed):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"x": rng.lognormal(0, 3, 300), "f": [*"pqr"] * 100})
    model = blr.fit_table(rows.assign(y=rng.normal(np.log(rows.x))), "y ~ f + s(x, by=f)")
    grid = model.effects("s(x, by=f)")
    assert_allclose(grid.groupby("f").x.max(), rows.groupby("f").x.max())


@pytest.mark.parametrize(
    "right, message",
    [
        ("s(two)", r"s\(two\) needs at least 3 distinct"),
        ("s(f)", "'f' must hold numbers"),
        ("s(x, k=2)", "k must be"),
        ("s(x, period=0)", "period must be"),
        ("s(x, bs='re')", r"\(1 \| g\)"),
        ("s(x, z)", r"te\(a, b\)"),
        ("te(x, z, k=[4, 4, 4])", "one for each column"),
        ("s(x) * f", r"s\(x, by=f\)"),
        ("np.log(s(x))", "stand alone"),
        ("C(month) + s(month)", r"s\(month\) bends.*other terms fit"),
        ("s(x, by=class)", "write `class`"),
        ("0 + s(x)", "no fixed terms"),
        ("s(x, by=C(f, levels=['p', 'q', 'r', 'none']))", "none.*0 in every row"),
    ],
)
def test_bad_smooths_are_named(right, message):
    with pytest.raises((TypeError, ValueError), match=message):
        blr.fit_table(waves().assign(two=lambda t: t.g % 2), f"y ~ {right}")


def test_each_smooth_is_drawn_with_its_band():
    model = blr.fit_table(waves(), "y ~ f + s(x, by=f) + te(z, month)")
    curves, surface = plot.smooths(model)
    assert len(curves.collections) == len(curves.get_legend().texts) == 3
    expected = model.effects("s(x, by=f)")
    assert_allclose(curves.lines[1].get_ydata(), expected["mean"][expected.f == "q"])
    assert (surface.get_xlabel(), surface.get_ylabel()) == ("z", "month")
    assert plot.smooth(model, "s(x, by=f)", ax=plt.subplots()[1]).get_xlabel() == "x"
    with pytest.raises(ValueError, match="no smooth"):
        plot.smooths(blr.fit_table(waves(), "y ~ x"))
    plt.close("all")
