"""Means, draws, undone transforms and R², for every kind of model."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxblr as blr

from .mixed_models import trial

KINDS = {
    "plain": ("x + f", {}),
    "alone": ("x", {"by": "a", "pool": False}),
    "pooled": ("x + f", {"by": "a", "varying": ["intercept", "x"]}),
    "noises": ("x", {"by": "a", "noise": "independent"}),
    "mixed": ("x + f + s(z) + (x | a) + (1 | b)", {}),
    "large": ("x + f + (1 | many) + (1 | more) + offset(z)", {}),
}


def fitted(kind, left="y", **more):
    rows = trial(0, 600, 12).assign(many=np.arange(600) % 110, more=np.arange(600) % 131)
    rows["size"], (right, options) = np.exp(rows.y / 4), KINDS[kind]
    return blr.fit_table(rows, f"{left} ~ {right}", **options, **more), rows


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_draws_have_the_moments_of_rows_and_of_totals(kind, latent):
    model, rows = fitted(kind, weights="w")
    new = rows[:8].assign(a=[0, 0, 1, 2, 3, 3, 3, 4], many=[0, 1, 1, 2, -1, -1, -2, 3])
    if kind != "alone":
        new["a"] = new.a.replace(3, 99)
    draws, name = model.sample(new, 40_000, latent=latent), "latent_std" if latent else "std"
    each, total = model.predict(new, latent=latent), model.predict(new, total_by=[])
    assert_allclose((draws.mean(0) - each["mean"]) / each[name], 0, atol=0.02)
    assert_allclose(draws.std(0), each[name], 0.02)
    assert_allclose(draws.sum(1).std(), total[name], 0.02)
    inside = (each.lower.to_numpy() < draws) & (draws < each.upper.to_numpy())
    assert_allclose(inside.mean(0), 0.95, atol=0.006)
    assert np.array_equal(model.sample(new, 3, 1), model.sample(new, 3, seed=1))
    assert model.sample(new[:0], 3).shape == (3, 0)


@pytest.mark.parametrize("kind", KINDS)
def test_r_squared_is_that_of_the_fitted_values(kind):
    model, rows = fitted(kind, weights="w", integrate=False)
    y, by = rows.y - rows.z * (kind == "large"), rows.a * (kind == "alone")
    centre = (y * rows.w).groupby(by).transform("sum") / rows.w.groupby(by).transform("sum")
    squares = lambda e: (rows.w * e**2).groupby(by).sum()
    left = squares(rows.y - model.predict(rows)["mean"]) / squares(y - centre)
    assert_allclose(model.r_squared, 1 - left, 1e-5)


def test_least_squares_has_the_classical_answers():
    rows = trial()
    model, ols = blr.fit_table(rows, "y ~ x * f"), smf.ols("y ~ x * f", rows).fit()
    assert_allclose(model.r_squared, ols.rsquared)
    band = ols.get_prediction(rows).summary_frame()[["mean_ci_lower", "mean_ci_upper"]]
    assert_allclose(model.predict(rows, latent=True)[["lower", "upper"]], band)
    ends = np.sqrt(ols.ssr / stats.chi2.ppf([0.975, 0.025], ols.df_resid))
    assert_allclose(model.variances()[["lower", "upper"]], [ends])

    x = rows.x.mean()
    grid = np.array([[1, 0, 0, x, 0, 0], [1, 1, 0, x, x, 0], [1, 0, 1, x, 0, x]])
    means, pairs = model.means(rows, "f"), model.means(rows.drop(columns="f"), "f", pairs=True)
    assert means.columns.tolist() == ["f", "mean", "std", "lower", "upper"]
    assert_allclose(means[["lower", "upper"]], ols.t_test(grid).conf_int())
    test = ols.t_test(grid[[0, 0, 1]] - grid[[1, 2, 2]])
    assert (pairs["first"] + pairs.second).tolist() == ["pq", "pr", "qr"]
    assert_allclose(pairs[["lower", "upper"]], test.conf_int())
    assert_allclose(2 * np.minimum(pairs.prob_positive, 1 - pairs.prob_positive), test.pvalue)
    both = model.means(rows, {"x": [0, 1], "f": None})
    assert_allclose(both["mean"], model.predict(both)["mean"])


@pytest.mark.parametrize(
    "options",
    [{"formula": "y ~ f + (1 | a)"}, {"formula": "y ~ f", "by": "a", "varying": "intercept"}],
)
def test_means_are_the_populations(options):
    """In complete blocks they are the treatments' averages, with the blocks' variance too."""
    rng, (a, f) = np.random.default_rng(0), np.indices((9, 3)).reshape(2, -1)
    rows = pd.DataFrame({"a": a, "f": np.array([*"pqr"])[f]})
    rows["y"] = f + 3 * rng.normal(size=9)[a] + rng.normal(size=27)
    model = blr.fit_table(rows, **options, integrate=False)
    blocks, noise = model.variances().estimate ** 2
    means = model.means(rows[["f"]], "f")
    assert_allclose(means["mean"], rows.groupby("f").y.mean())
    assert_allclose(means["std"] ** 2, (blocks + noise) / 9)
    assert_allclose(model.means(rows, "f", pairs=True)["std"] ** 2, 2 * noise / 9)
    own = model.effects("a")["mean"] + rows.y.mean()
    assert_allclose(model.means(rows, "a")["mean"], own)


def test_the_difference_of_two_means_is_a_contrast():
    model, rows = fitted("mixed")
    pair = model.means(rows, {"f": ["r", "q"]}, pairs=True).iloc[:, 2:]
    pd.testing.assert_frame_equal(pair, model.contrast({"f[T.r]": 1, "f[T.q]": -1}), rtol=1e-6)


@pytest.mark.parametrize(
    "left, undo",
    [
        ("np.log(size)", np.exp),
        ("log10(size + 2 * 3)", lambda z: 10**z - 6),
        ("np.sqrt(size)", lambda z: np.maximum(z, 0) ** 2),
        ("I(size^0.5 / 4)", lambda z: np.maximum(4 * z, 0) ** 2),
        ("I(-np.log1p(size))", lambda z: np.expm1(-z)),
        ("I(100 / (size + 50))", lambda z: 100 / z - 50),
        ("I(100 / (-50 - size))", lambda z: -50 - 100 / z),
        ("I((-50 - size)**2)", lambda z: np.sqrt(np.maximum(z, 0)) - 50),
        ("I((size - 3)**3)", lambda z: np.cbrt(z) + 3),
        ("np.log(share / (1 - share))", special.expit),
        ("size", lambda z: z),
    ],
)
def test_a_monotone_left_side_is_undone(left, undo):
    rows = trial().assign(size=lambda t: np.exp(t.y / 4), share=lambda t: special.expit(t.y / 4))
    model = blr.fit_table(rows, f"{left} ~ x + (1 | a)")
    raw, found = model.predict(rows), model.predict(rows, untransform=True)
    assert found.columns.tolist() == ["median", "lower", "upper"]
    assert_allclose(found["median"], undo(raw["mean"]))
    means = [model.means(rows, {"x": 1}, untransform=flag) for flag in (False, True)]
    assert_allclose(means[1]["median"], undo(means[0]["mean"]))
    assert_allclose(found[["lower", "upper"]], np.sort(undo(raw[["lower", "upper"]])))


def test_rows_of_the_other_sign_end_the_undoing_of_a_square():
    rows = trial().assign(y=lambda t: t.y + 50)
    model = blr.fit_table(rows, "I(y**2) ~ x")
    same, both = model.update(rows), model.update(rows.assign(y=-rows.y))
    assert_allclose(*(m.predict(rows, untransform=True)["median"] for m in (model, same)))
    with pytest.raises(ValueError, match="not a monotone"):
        both.predict(rows, untransform=True)


def test_a_scaled_left_side_is_undone():
    rows = trial()
    found = blr.fit_table(rows, "scale(y) ~ x").predict(rows, untransform=True)
    assert_allclose(found, blr.fit_table(rows, "y ~ x").predict(rows)[["mean", "lower", "upper"]])


@pytest.mark.parametrize("kind", ["plain", "pooled", "mixed"])
def test_a_total_is_of_the_column_itself(kind):
    model, rows = fitted(kind, "np.log(size)")
    new = rows[:40].assign(part=[0] + [1] * 39)
    with pytest.raises(ValueError, match="untransform=True"):
        model.predict(new, total_by="part")
    found = model.predict(new, total_by="part", untransform=True).set_index("part")
    assert_allclose(found.loc[0], model.predict(new, untransform=True).loc[0], 0.02)
    sums = np.exp(model.sample(new[1:], 20_000, seed=5)).sum(1)
    assert_allclose(found.loc[1], np.quantile(sums, [0.5, 0.025, 0.975]), 0.01)


def test_questions_without_an_answer_say_why():
    model, rows = fitted("plain", "np.log(size / z)", weights="w")
    alone = fitted("alone")[0]
    for call, message in [
        (lambda: model.predict(rows, untransform=True), "cannot be undone"),
        (lambda: fitted("plain", "I(y**2)")[0].predict(rows, untransform=True), "not a monotone"),
        (lambda: model.means(rows, "x"), "give its values"),
        (lambda: model.means(rows, "b"), "does not use a column 'b'"),
        (lambda: model.means(rows, {"f": ["s"]}), "new levels"),
        (lambda: model.means(rows[:0], "f"), "0 rows"),
        (lambda: model.sample(rows.drop(columns="w"), 5), "need the column 'w'"),
        (lambda: model.effects("f"), "coefficients"),
        (lambda: alone.variances(), "sigma_y"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
