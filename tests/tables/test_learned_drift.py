"""`rolling_table(drift="learned")`: against the Nile's numbers, and against dense Gaussians."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from statsmodels.datasets import nile

import jaxblr as blr

from ..optional import pl, with_polars

LIBRARIES = {"pandas": pd.DataFrame, "arrow": pa.table}
LIBRARIES |= with_polars(lambda: {"polars": pl.from_pandas})
learned = partial(blr.rolling_table, order="t", drift="learned")


def series(n=50, steps=(0.3, 0.2), noise=0.5, seed=0):
    """With uneven times and ties."""
    rng = np.random.default_rng(seed)
    gaps, x, w = rng.choice([0, 1, 1, 3], n), rng.normal(1, 1, n), rng.uniform(0.5, 2, n)
    a, b = (rng.normal(size=(n, 2)) * np.outer(np.sqrt(gaps), steps)).cumsum(0).T
    y = 5 + a + b * x + noise * rng.normal(size=n) / np.sqrt(w)
    return pd.DataFrame({"t": gaps.cumsum(), "x": x, "w": w, "y": y})


def dense(table, X, steps, noise):
    """By kriging: the restricted likelihood's two terms, and the weights' means and variances."""
    t, y = (table.t - table.t.min()).to_numpy(), table.y.to_numpy()
    walks = np.minimum.outer(t, t) * np.square(steps)[:, None, None]
    inverse = np.linalg.inv(np.einsum("ij,jik,kj->ik", X, walks, X) + np.diag(noise**2 / table.w))
    cov = np.linalg.inv(X.T @ inverse @ X)
    start = cov @ X.T @ inverse @ y
    rest, cross = y - X @ start, walks * X.T[:, None]
    left = np.eye(X.shape[1])[:, None] - cross @ inverse @ X
    variances = np.outer(np.square(steps), t) - np.vecdot(cross @ inverse, cross)
    variances += np.vecdot(left @ cov, left)
    log_det = np.linalg.slogdet(inverse)[1] + np.linalg.slogdet(cov)[1]
    return log_det / 2, rest @ inverse @ rest, start + (cross @ inverse @ rest).T, variances.T


def numbers(fit):
    tables = fit.coefficients(), fit.coefficients(smoothed=True), fit.forecasts(), fit.variances()
    names = ["mean", "estimate", "std", "latent_std", "lower", "upper"]
    return [table.filter(names).to_numpy() for table in tables]


def test_the_nile():
    """Durbin and Koopman's local level."""
    table = nile.load_pandas().data
    fit = learned(table, "volume ~ 1", order="year")
    found = fit.variances()
    assert list(found) == ["group", "term", "other", "estimate", "lower", "upper", "edf"]
    assert found.group.tolist() == ["drift", "noise"] and found.term[0] == "intercept"
    assert (found.estimate**2).round().tolist() == [1469, 15099]
    assert fit.sigma_y == found.estimate[1]
    text = " ".join(repr(fit).split())
    assert "drift: intercept 38.33" in text and "not strictly out of sample" in text
    level = learned(table, "volume ~ 1", order="year", integrate=False).coefficients(smoothed=True)
    assert_allclose([level["mean"][0], level["std"][0] ** 2], [1111.67, 4032.2], 1e-4)


@pytest.mark.parametrize("sigma", [None, 0.4])
def test_the_maximum_and_its_answers_are_the_dense_gaussians(sigma):
    whole = series().sample(frac=1, random_state=0).reset_index(drop=True)
    whole.loc[7, "y"] = np.nan
    with pytest.warns(UserWarning):
        fit = learned(whole, "y ~ x", weights="w", sigma_y=sigma, missing="drop", integrate=False)
    whole.loc[7, ["y", "w"]] = 0, 1e-14
    X = np.column_stack([np.ones(len(whole)), whole.x])

    def loss(logs):
        kept = whole.index != 7
        log_det, squares, *_ = dense(
            whole[kept], X[kept], np.exp(logs[:2]), sigma or np.exp(logs[2])
        )
        return squares / 2 - log_det

    best = np.exp(optimize.minimize(loss, np.full(3, -1.0)).x)
    *steps, noise = found = fit.variances().estimate
    assert_allclose(found, [*best[:2], sigma or best[2]], 1e-3)
    smoothed, (*_, mean, variance) = fit.coefficients(smoothed=True), dense(whole, X, steps, noise)
    assert_allclose(smoothed["mean"], mean.ravel(), 1e-7)
    assert_allclose(smoothed["std"] ** 2, variance.ravel(), 1e-7)

    tied = np.flatnonzero(whole.t.duplicated() & (whole.t > 10))[0]
    for row in 7, tied:
        *_, mean, variance = dense(
            whole.assign(w=np.where(whole.t <= whole.t[row], whole.w, 1e-14)), X, steps, noise
        )
        now = fit.coefficients()[2 * row : 2 * row + 2]
        assert_allclose([now["mean"], now["std"] ** 2], [mean[row], variance[row]], 1e-6)
    rows = np.append(np.flatnonzero(whole.t < whole.t[tied]), tied)
    ahead = fit.forecasts().iloc[tied]
    squares = lambda y: dense(
        whole.iloc[rows].assign(y=[*whole.y[rows[:-1]], y]), X[rows], steps, noise
    )[1]
    z = np.array([-1, 2])
    assert_allclose(
        [squares(ahead["mean"] + a * ahead["std"]) for a in z], squares(ahead["mean"]) + z**2
    )


@pytest.mark.parametrize("step, seed", [(0, 1), (0.3, 0)])
def test_the_integral_is_a_fine_grids(step, seed):
    table = series(40, (step, 0), seed=seed).assign(t=np.arange(40), w=1.0)
    fit, dof = learned(table, "y ~ 1"), 39
    ratios = np.tan(np.pi / 2 * (np.arange(1000) + 0.5) / 1000)  # a uniform direction
    each = (dense(table, np.ones((40, 1)), [ratio], 1.0) for ratio in ratios)
    log_det, squares, means, variances = map(np.array, zip(*each))
    weights = special.softmax(log_det - dof / 2 * np.log(squares))
    smoothed, scales = fit.coefficients(smoothed=True), np.sqrt(variances.T[0] * squares / dof)
    below = lambda name: (
        stats.t.cdf((smoothed[[name]].to_numpy() - means.T[0]) / scales, dof) @ weights
    )
    assert_allclose((smoothed["mean"] - means.T[0] @ weights) / smoothed["std"], 0, atol=0.02)
    assert_allclose(below("upper") - below("lower"), 0.95, atol=0.01)
    found = fit.variances(0.9)
    for (_, row), factor in zip(found.iterrows(), (ratios, 1)):
        tails = [
            stats.chi2.sf(squares * (factor / end) ** 2, dof) @ weights
            for end in (row.lower, row.upper)
        ]
        assert_allclose(tails, [0.05, 0.95], atol=0.01)
    if not step:
        at_maximum = learned(table, "y ~ 1", integrate=False).coefficients(smoothed=True)
        assert found.estimate[0] == 0 < found.upper[0]
        assert (smoothed["std"] > 1.1 * at_maximum["std"]).all()


def test_units_change_nothing():
    table = series()
    fit = learned(table, "y ~ x", weights="w")
    scaled = table.assign(x=table.x * 1e-6, y=table.y * 1e-30, w=table.w * 100, t=table.t * 60 + 7)
    terms = np.tile([1e-30, 1e-24], len(table))[:, None]
    units = terms, terms, 1e-30, np.array([[1e-30], [1e-24], [1e-29]])
    for a, b, unit in zip(numbers(learned(scaled, "y ~ x", weights="w")), numbers(fit), units):
        assert_allclose(a / unit, b, 1e-4)


@pytest.mark.parametrize(
    "frequency, words", [("ME", "1 month"), ("QS", "3 months"), ("YE", "1 year"), ("h", "1 hour")]
)
def test_the_calendars_steps_are_even(frequency, words):
    table = series()
    dated = table.assign(t=pd.date_range("1950", periods=200, freq=frequency)[table.t])
    fit = learned(dated, "y ~ x")
    assert f"a step of {words}." in " ".join(repr(fit).split())
    for a, b in zip(numbers(fit), numbers(learned(table, "y ~ x"))):
        assert_allclose(a, b)


def test_each_series_learns_alone():
    parts = [series(seed=1), series(45, noise=30), series(2)]
    table = pd.concat([part.assign(g=g) for g, part in zip("abc", parts)], ignore_index=True)
    with pytest.warns(RuntimeWarning, match="1 of 3 series have too few rows"):
        fit = learned(table[::-1], "y ~ x", by="g")
    found, forecasts = fit.variances(), fit.forecasts().sort_index()
    assert found.g.tolist() == list("aaabbbccc") and "3 series" in " ".join(repr(fit).split())
    for i, g in enumerate("ab"):
        alone = learned(parts[i], "y ~ x")
        assert_allclose(found.upper[found.g == g], alone.variances().upper, 1e-4)
        assert_allclose(forecasts.upper[table.g == g], alone.forecasts().upper, 1e-4)
        assert_allclose(fit.sigma_y[i], alone.sigma_y, 1e-4)
    assert np.isnan(fit.sigma_y[2]) and (forecasts.status[table.g == "c"] == 2).all()


def test_only_what_the_rows_leave_open_is_nan():
    table = series().assign(none=0.0, twice=lambda table: 2 * table.x)
    fit, plain = learned(table, "y ~ x + none"), learned(table, "y ~ x")
    assert fit.variances().estimate.isna().tolist() == [False, False, True, False]
    assert_allclose(fit.forecasts(), plain.forecasts(), 1e-4)
    for formula, open in ("y ~ x + none", ["none"]), ("y ~ x + twice", ["x", "twice"]):
        found = learned(table, formula).coefficients(smoothed=True)
        assert (found["mean"].isna() == found.term.isin(open)).all()
        assert (found.status == 2 * found.term.isin(open)).all()


def test_a_transform_may_see_all_the_rows():
    table = series()
    centred = learned(table.assign(x=table.x - table.x.mean()), "y ~ x")
    assert_allclose(learned(table, "y ~ center(x)").forecasts(), centred.forecasts(), 1e-4)


def test_a_pinned_term_does_not_move():
    table = series()
    fit = learned(table, "y ~ x", prior={"x": (2, 0)}, sigma_y=0.5)
    offset = learned(table, "y ~ 1 + offset(2 * x)", sigma_y=0.5)
    assert fit.variances().upper.tolist()[1:] == [0, pytest.approx(0.5)]
    assert_allclose(fit.forecasts(), offset.forecasts(), 1e-6)


def test_a_walk_without_noise_and_a_constant():
    table = series(60).drop_duplicates("t").assign(y=lambda table: np.sin(table.t / 5))
    for integrate in True, False:
        fit = learned(table, "y ~ 1", integrate=integrate)
        step = np.sqrt(np.mean(np.diff(table.y) ** 2 / np.diff(table.t)))
        assert not fit.status.any() and fit.sigma_y < 1e-3
        assert_allclose(fit.variances().estimate[0], step, 1e-4)
    assert_allclose(learned(table, "y ~ 1", sigma_y=1e-8).variances().estimate[0], step, 1e-4)
    with pytest.warns(RuntimeWarning, match="ILL_CONDITIONED"):  # copies leave no noise at all
        assert learned(pd.concat([table, table]), "y ~ 1").status.all()
    with pytest.warns(RuntimeWarning, match="ILL_CONDITIONED"):
        assert_allclose(learned(table.assign(y=3.0), "y ~ 1").coefficients()["mean"], 3)


@pytest.mark.parametrize("library", LIBRARIES)
def test_it_is_saved_and_pickled(library, tmp_path):
    table = LIBRARIES[library](series().assign(g=np.arange(50) % 2))
    fit = learned(table, "y ~ x", by="g")
    blr.save(tmp_path / "fit.npz", fit)
    for back in blr.load(tmp_path / "fit.npz"), pickle.loads(pickle.dumps(fit)):
        assert repr(back) == repr(fit) and type(back.variances()) is type(table)
        assert back.variances(0.5).equals(fit.variances(0.5))
        assert back.coefficients(smoothed=True).equals(fit.coefficients(smoothed=True))


def test_bad_arguments():
    table = series(9)
    for options, error, words in [
        ({"window": 3}, ValueError, "at most one of window, halflife and drift"),
        ({"prior": {"x": (0, 1)}}, ValueError, "needs sigma_y, since a drift"),
        ({"drift": 0.1}, ValueError, "For a given step, use blr.rolling"),
        ({"integrate": "no"}, TypeError, "integrate must be True or False"),
    ]:
        with pytest.raises(error, match=words):
            learned(table, "y ~ x", **options)
    for huge in table.assign(y=table.y * 1e200), table.assign(x=table.x * 1e200):
        with pytest.raises(ValueError, match="squares overflow"):
            learned(huge, "y ~ x")
    with pytest.raises(TypeError, match="Convert it to dates, or to numbers"):
        learned(table.assign(t=pd.Categorical(list("abcdefghi"), ordered=True)), "y ~ x")
    fit = learned(table, "y ~ x", drift=None)
    for ask in fit.variances, lambda: fit.sigma_y, lambda: fit.coefficients(smoothed=True):
        with pytest.raises(ValueError, match="needs a drift"):
            ask()
