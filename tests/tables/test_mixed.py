"""Formulas with bars, against a dense Gaussian, lme4 and classical intervals."""

import itertools
import pickle

import matplotlib.pyplot as plt
import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from tqdm import tqdm

import jaxblr as blr
from benchmarks.tables import coverage
from jaxblr import plot
from jaxblr._learning.mixed import elimination, integral, limits

from .. import survey
from ..optional import pl, with_polars
from .mixed_models import covariance, kriging, same, trial

FULL = "y ~ x + (x | a) + (x || b) + (1 | a:c)"
EXACT = {"prior": "flat", "integrate": False}


def line(rows):
    return np.column_stack([np.ones(len(rows)), rows.x])


def with_new(rows):
    """The rows, and then some of them with levels that were not fitted."""
    new = rows[:6].assign(x=np.arange(6.0), a=[0, 1, 99, 99, 98, 2], b=[0, 99, 1, 2, 99, 0])
    return pd.concat([rows, new], ignore_index=True), new


@pytest.fixture(params=["border", "some", "sparse", "dense"])
def route(request, monkeypatch):
    """Small terms take the ways of large ones."""
    if request.param != "border":
        most = {"some": 5}.get(request.param, 0)
        monkeypatch.setattr(limits, "_FEW_LEVELS", most)
        monkeypatch.setattr(limits, "_MANY_LEVELS", most)
    if request.param in ("sparse", "dense"):
        for name in "_SPARSE_PRODUCT", "_SPARSE_SUM":
            monkeypatch.setattr(elimination, name, 0 if request.param == "sparse" else 1e9)
        monkeypatch.setattr(elimination, "_BLOCK", 64)


@pytest.mark.parametrize("reml", [True, False])
def test_it_reaches_the_maximum_of_a_dense_gaussian(route, reml):
    rows = trial()
    model, (both, new) = blr.fit_table(rows, FULL, weights="w", reml=reml, **EXACT), with_new(rows)
    noise, y = model.sigma_y**2 / rows.w.to_numpy(), rows.y.to_numpy()
    dense = kriging(line(both), y, covariance(model, both), noise, reml)
    assert model.converged and model.status == blr.Status.OK
    assert_allclose(model.log_evidence, dense.log_evidence, atol=1e-7)
    found = model.predict(new)
    assert_allclose(found["mean"], dense.mean, 1e-6)
    assert_allclose(found.latent_std**2, dense.cov.diagonal(), 1e-5)
    total = model.predict(new, total_by=[])
    assert_allclose(total["std"] ** 2, dense.cov.sum() + (model.sigma_y**2 / new.w).sum(), 1e-5)

    def loss(p):
        a, b = line(rows) @ [[p[0], 0], p[1:3]], line(rows) * p[3:5]
        K = a @ a.T * same(rows, "a") + b @ b.T * same(rows, "b") + p[5] ** 2 * same(rows, "a", "c")
        return -kriging(line(rows), y, K, p[6] ** 2 / rows.w.to_numpy(), reml).log_evidence

    assert_allclose(model.log_evidence, -optimize.minimize(loss, np.ones(7)).fun, atol=1e-6)


@settings(max_examples=25)
@given(st.integers(0, 999), st.lists(st.sampled_from("ABCDE"), min_size=1, unique=True))
def test_any_terms_have_the_posterior_of_their_variances(seed, chosen):
    """Here a has so many levels that it is eliminated, and c lies within it."""
    terms = {"A": "(x | a)", "B": "(1 | b)", "C": "(1 | a:c)", "D": "(0 + z | b)", "E": "(1 | f)"}
    rows = trial(seed, 440, 110)
    model = blr.fit_table(rows, "y ~ x + " + " + ".join(map(terms.get, chosen)), **EXACT)
    both, new = with_new(rows)
    dense = kriging(line(both), rows.y.to_numpy(), covariance(model, both), model.sigma_y**2)
    assert model.converged
    assert_allclose(model.log_evidence, dense.log_evidence, atol=1e-6)
    assert_allclose(model.predict(new)["mean"], dense.mean, 1e-6, 1e-6)
    assert_allclose(model.predict(new).latent_std ** 2, dense.cov.diagonal(), 1e-5)


def with_squares(shape, strata, squares):
    """A complete layout has the REML fit of its sums of squares, whatever else its data are."""
    e, y = np.random.default_rng(0).normal(size=shape), 0
    e -= e.mean()
    for axes, size in zip(strata, squares):
        part = e.mean(axes, keepdims=True) + 0 * e
        y, e = y + part * np.sqrt(size / (part**2).sum()), e - part
    return pd.DataFrame(dict(zip("abc", np.indices(shape).reshape(len(shape), -1)), y=y.ravel()))


@pytest.mark.parametrize(
    "formula, layout, expected",
    [
        (  # Penicillin, of Davies and Goldsmith (1972)
            "y ~ 1 + (1 | a) + (1 | b)",
            ((24, 6), (1, 0, ()), (105.888889, 449.222222, 34.777778)),
            (330.8606, 0.8467, 1.9316, 0.5499),
        ),
        (  # Pastes, from the same book
            "y ~ 1 + (1 | a/b)",
            ((10, 3, 2), ((1, 2), 2, ()), (247.402667, 350.906667, 20.34)),
            (246.9907, 1.2874, 2.9041, 0.8234),
        ),
    ],
)
def test_it_has_the_numbers_of_lme4(formula, layout, expected):
    model = blr.fit_table(with_squares(*layout), formula, **EXACT)
    assert_allclose([-2 * model.log_evidence, *model.variances().estimate], expected, atol=1e-4)


def integrated(rows, new, prior_sd=np.inf):
    """y ~ x + (1 | a) + (1 | b) on a grid of the SDs and the noise, under their priors."""
    both, n, y = pd.concat([rows, new]), len(rows), rows.y.to_numpy()
    logs, found = np.arange(-7, 6, 0.35), []
    sigmas = 1.6 * np.exp(np.arange(-0.6, 0.7, 0.06)) if prior_sd < np.inf else [1.0]
    X = line(both)[:, : 2 if prior_sd == np.inf else 1]
    for *x, sigma in itertools.product(logs, logs, sigmas):
        r = np.exp(x)
        K = sigma**2 * (r[0] ** 2 * same(both, "a") + r[1] ** 2 * same(both, "b"))
        if prior_sd < np.inf:
            one = kriging(X, y, K + prior_sd**2 * np.outer(both.x, both.x), sigma**2)
            height, noise, variance = one.log_evidence + np.log(0.12), sigma**2, one.cov.diagonal()
        else:
            one, empty = kriging(X, y, K, 1.0), kriging(X, 0 * y, K, 1.0).log_evidence
            rss, dof = 2 * (empty - one.log_evidence), n - 2
            height = empty + special.gammaln(dof / 2) - dof / 2 * np.log(rss / 2)
            noise, variance = rss / dof, one.cov.diagonal() * rss / (dof - 2)
        levels = np.array([rows.a.nunique(), rows.b.nunique()])
        flat = np.log(r / np.sqrt(1 + r**2 * n / levels)).sum()
        proper = np.log(2 / np.pi * r / (1 + r**2) * 0.35).sum()
        found.append((height + flat, height + proper, one.mean, variance, r[0] * noise**0.5))
    heights, proper, means, variances, sds = map(np.array, zip(*found))
    return special.softmax(heights), special.logsumexp(proper), means, variances, sds


@pytest.mark.parametrize("prior_sd", [np.inf, pytest.param(0.2, marks=pytest.mark.slow)])
def test_the_default_integrates_the_variances(prior_sd):
    rows = trial(1, 48, 8, 6)
    new, prior = with_new(rows)[1], {"x": (0, prior_sd)}
    model = blr.fit_table(rows, "y ~ x + (1 | a) + (1 | b)", prior=prior)
    weights, evidence, means, variances, _ = integrated(rows, new, prior_sd)
    mean, found = weights @ means, model.predict(new, latent=True)
    sd = np.sqrt(weights @ (variances + (means - mean) ** 2))
    assert_allclose(model.log_evidence, evidence, atol=0.02)
    assert_allclose((found["mean"] - mean) / sd, 0, atol=0.01)
    assert_allclose(found.latent_std, sd, 0.015)
    below = lambda end: special.ndtr((end.to_numpy() - means) / np.sqrt(variances))
    assert_allclose(weights @ (below(found.upper) - below(found.lower)), 0.95, atol=0.004)


@pytest.mark.parametrize("groups", [3, 4, 8, 40, 400])
def test_a_term_of_the_groups_has_their_degrees_of_freedom(groups):
    rng, g = np.random.default_rng(groups), np.arange(6 * groups) // 6
    w, x = rng.normal(size=groups), np.tile(np.arange(6) - 2.5, groups)
    rows = pd.DataFrame({"g": g, "w": w[g], "x": x})
    rows["y"] = 300 * rng.normal(size=groups)[g] + rng.normal(size=len(g))
    found = blr.fit_table(rows, "y ~ x + w + (1 | g)").coefficients().set_index("term")
    means = blr.fit_table(rows.groupby("g").mean(), "y ~ w").coefficients().set_index("term")
    # With one group to spare, the moments that choose the Student-t do not exist.
    assert_allclose(found.dof["w"], groups - 2, 0.25 if groups == 3 else 0.06)
    assert_allclose(found.dof["x"], 5 * groups - 1, 0.06)
    width = lambda table: (table.upper - table.lower)["w"]
    assert_allclose(width(found), width(means), 0.25 if groups == 3 else 0.02)


@pytest.mark.parametrize("formula", ["y ~ x + (x | a)", "y ~ x + (1 | a/c) + (1 | b)"])
def test_many_levels_are_integrated_as_few_are(formula, monkeypatch):
    """These have the fewest levels that count as many, where the quadratic is at its worst."""
    rows = trial(2, 606, 101)
    fast, new = blr.fit_table(rows, formula), with_new(rows)[1].assign(a=[0, 1, 2, 3, -1, -2])
    monkeypatch.setattr(limits, "_FEW_LEVELS", 1000)
    exact = blr.fit_table(rows, formula)
    assert_allclose(fast.log_evidence, exact.log_evidence, atol=0.05)
    for end in "lower", "upper":
        width = exact.variances().upper - exact.variances().lower
        assert_allclose((fast.variances()[end] - exact.variances()[end]) / width, 0, atol=0.12)
    assert_allclose(fast.predict(new).latent_std, exact.predict(new).latent_std, 0.03)


@pytest.mark.parametrize("pairs, sd", [(2, 1), (20, 5)])
def test_many_levels_with_few_spare_rows_leave_the_noise_in_doubt(pairs, sd, monkeypatch):
    rng, g = np.random.default_rng(0), np.r_[:120, :pairs]
    rows = pd.DataFrame({"g": g, "y": sd * rng.normal(size=120)[g] + rng.normal(size=len(g))})
    sparse, new = blr.fit_table(rows, "y ~ (1 | g)"), pd.DataFrame({"g": [0, 100, -1]})
    assert_allclose(sparse.sample(new, 40_000).std(0), sparse.predict(new)["std"], 0.02)
    if pairs == 2:
        with monkeypatch.context() as large:
            large.setattr(integral, "_SMALL_FACTOR", 0)
            assert_allclose(blr.fit_table(rows, "y ~ (1 | g)").predict(new), sparse.predict(new))
            large.setattr(limits, "MAX_BYTES", 1e5)
            with pytest.raises(MemoryError, match=r"levels of \['g'\].*integrate=False"):
                blr.fit_table(rows, "y ~ (1 | g)")
            assert "intercept" in repr(blr.fit_table(rows, "y ~ (1 | g)", integrate=False))
    monkeypatch.setattr(limits, "_FEW_LEVELS", 1000)
    dense = blr.fit_table(rows, "y ~ (1 | g)")
    assert_allclose(sparse.predict(new, latent=True), dense.predict(new, latent=True), atol=0.02)
    assert_allclose(sparse.variances().upper, dense.variances().upper, 1e-3)


def test_a_few_large_levels_among_many_small_ones(monkeypatch):
    rng, g = np.random.default_rng(0), np.repeat(range(101), [300] * 3 + [1] * 98)
    rows = pd.DataFrame({"g": g, "y": 0.3 * rng.normal(size=101)[g] + rng.normal(size=len(g))})
    sparse = blr.fit_table(rows, "y ~ (1 | g)")
    monkeypatch.setattr(limits, "_FEW_LEVELS", 1000)
    dense = blr.fit_table(rows, "y ~ (1 | g)")
    assert_allclose(sparse.effects("g")["std"], dense.effects("g")["std"], 0.02)
    assert_allclose(sparse.variances().upper, dense.variances().upper, 1e-3)


@pytest.mark.parametrize("formula, n", [("y ~ s(x)", 6), ("y ~ x + (x | g)", 12)])
def test_intervals_hold_where_the_weights_can_fit_every_row(formula, n):
    rng, held = np.random.default_rng(0), []
    for _ in range(60):
        rows = pd.DataFrame({"x": rng.uniform(-2, 2, n), "g": np.arange(n) // 2})
        truth = rows.x + ("g" in formula) * rng.normal(size=n)[rows.g]
        found = blr.fit_table(rows.assign(y=truth + rng.normal(size=n)), formula).predict(
            rows, latent=True
        )
        held.append(((found.lower < truth) & (truth < found.upper)).mean())
    assert np.mean(held) > 0.88


@pytest.mark.parametrize("error", [0.02, 1e-4])
def test_one_huge_study_does_not_hide_the_others(error):
    y, v = (
        np.array([0.1, 0.9, -0.5, 0.7, 0.3, 1.2]),
        np.array([error, 0.5, 0.6, 0.4, 0.5, 0.7]) ** 2,
    )
    rows = pd.DataFrame({"y": y, "w": 1 / v, "study": range(6)})
    model = blr.fit_table(rows, "y ~ (1 | study)", weights="w", sigma_y=1)
    reml = lambda tau: -kriging(np.ones((6, 1)), y, tau**2 * np.eye(6), v).log_evidence
    assert_allclose(
        model.variances().estimate[0], optimize.minimize_scalar(reml, bounds=(0, 3)).x, 1e-3
    )


def test_studies_that_agree_exactly_do_not_differ():
    model = blr.fit_table(pd.DataFrame({"y": 0.3, "study": range(4)}), "y ~ (1 | study)", sigma_y=1)
    assert model.variances().estimate[0] == 0
    assert_allclose(model.coefficients()["mean"], 0.3)


def test_many_levels_that_hardly_differ_keep_their_intervals():
    model = blr.fit_table(with_squares((300, 3), (1, ()), (280, 600)), "y ~ (1 | a)")
    assert model.variances().estimate[0] == 0 and 0.1 < model.variances().upper[0] < 0.4
    assert model.effects("a")["std"].between(0.05, 0.2).all()


def test_the_interval_of_an_sd_is_classical_when_the_groups_stand_out():
    rows = with_squares((7, 5), (1, ()), (6e6, 28))
    found = blr.fit_table(rows, "y ~ (1 | a)").variances()
    for row, (squares, dof) in zip(found.itertuples(), [(6e6 / 5, 6), (28, 28)]):
        expected = np.sqrt(squares / stats.chi2.ppf([0.975, 0.025], dof))
        assert_allclose([row.lower, row.upper], expected, 0.04)


@pytest.mark.slow
@pytest.mark.parametrize("kind, levels", [("crossed", 5), ("nested", 7)])
def test_intervals_cover(kind, levels):
    shares = coverage.coverage(kind, levels, 1.5, rounds := 400)
    error = np.sqrt(shares * (1 - shares) / rounds)  # of the simulation
    assert ((shares + error > 0.91) & (shares - error < 0.98)).all()


@pytest.mark.parametrize("cov, bar", [("full", "(x | a)"), ("diagonal", "(x || a)")])
def test_by_is_a_bar(cov, bar):
    rows = trial(3, 200, 20)
    for options in EXACT, {}:
        pooled = blr.fit_table(rows, "y ~ x", by="a", cov=cov, **options)
        mixed = blr.fit_table(rows, f"y ~ x + {bar}", **options)
        assert_allclose(pooled.log_evidence, mixed.log_evidence, atol=1e-6 if options else 0.05)
        assert_allclose(pooled.r_squared, mixed.r_squared, 1e-3)
        assert_allclose(pooled.predict(rows)["std"], mixed.predict(rows)["std"], 0.02)
        pd.testing.assert_frame_equal(pooled.variances(), mixed.variances(), rtol=1e-4)
        pd.testing.assert_frame_equal(pooled.effects("a"), mixed.effects("a"), rtol=1e-4)
    own = mixed.effects("a")["mean"] + np.tile(mixed.coefficients()["mean"], 20)
    # The two have different hyperpriors.
    assert_allclose(
        (pooled.coefficients()["mean"] - own) / pooled.coefficients()["std"], 0, atol=0.2
    )


def test_a_meta_analysis_is_weighted_by_both_variances():
    rng = np.random.default_rng(0)
    v = rng.uniform(0.02, 0.3, 14)
    rows = pd.DataFrame({"y": rng.normal(0.5, np.sqrt(v + 0.3)), "w": 1 / v, "study": range(14)})
    model = blr.fit_table(rows, "y ~ 1 + (1 | study)", weights="w", sigma_y=1, **EXACT)
    reml = lambda tau: -kriging(np.ones((14, 1)), rows.y.to_numpy(), tau**2 * np.eye(14), v)[0]
    tau = optimize.minimize_scalar(reml, bounds=(0, 3), options={"xatol": 1e-9}).x
    assert_allclose(model.variances().estimate, [tau, 1], 1e-5)
    assert_allclose(model.coefficients()["std"], (1 / (v + tau**2)).sum() ** -0.5, 1e-5)


def test_priors_on_the_fixed_terms():
    rows = trial()
    both, new = with_new(rows)
    prior = {"x": (0.5, 0.1), "z": (-1, 0), "intercept": (1, 3)}
    model = blr.fit_table(rows, "y ~ x + z + c + (1 | a)", prior=prior, integrate=False)
    centre = (1 + 0.5 * both.x - both.z).to_numpy()
    K = covariance(model, both) + 9 + 0.01 * np.outer(both.x, both.x)
    y = rows.y.to_numpy() - centre[:-6]
    dense = lambda sigma: kriging(both[["c"]].to_numpy(), y, K, sigma**2)
    best = dense(model.sigma_y)
    assert_allclose(model.log_evidence, best.log_evidence, atol=1e-6)
    assert all(dense(model.sigma_y * k).log_evidence < best.log_evidence for k in (0.999, 1.001))
    assert_allclose(model.predict(new)["mean"], best.mean + centre[-6:], 1e-6)
    assert model.coefficients().set_index("term").loc["z", ["mean", "std"]].tolist() == [-1, 0]

    shrunk = blr.fit_table(rows, "y ~ x + z + c + (1 | a)", prior="learned")
    assert shrunk.variances().group.tolist() == ["a", "prior", "noise"]


@pytest.mark.parametrize("shift, unit", [(1e8, 1), (0, 1e-9), (0, 1e12)])
def test_units_and_offsets_do_not_matter(shift, unit):
    rows, formula = trial(4), "y ~ x + (x | a) + (1 | b) + s(z)"
    other = rows.assign(**{name: rows[name] * unit + shift for name in "xyz"})
    expected, found = (blr.fit_table(table, formula).predict(table) for table in (rows, other))
    assert_allclose((found["mean"] - shift) / unit, expected["mean"], atol=2e-3)
    assert_allclose(found["std"] / unit, expected["std"], 2e-3)


@pytest.mark.parametrize("convert", [pa.table, *with_polars(lambda: [pl.DataFrame])])
def test_any_library_keys_and_order_give_the_same(convert, tmp_path):
    rows = trial(5)
    expected = blr.fit_table(rows, FULL + " + s(z, by=f)")
    other = rows[::-1].assign(a="firm " + rows.a.astype(str), b=rows.b / 2, c=rows.c == 1)
    other = convert(other.to_dict("list"))
    blr.save(tmp_path / "model.npz", model := blr.fit_table(other, FULL + " + s(z, by=f)"))
    for twin in model, blr.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)):
        answers = (
            lambda m: m.variances(),
            lambda m: m.effects("a:c"),
            lambda m: m.effects("s(z, by=f)"),
        )
        for answer in answers:
            found = nw.from_native(answer(twin))
            assert type(found.to_native()) is type(other)
            assert_allclose(found["upper"], answer(expected).upper, 1e-3, 1e-3)
        assert_allclose(
            twin.predict(other)["mean"], expected.predict(rows)["mean"][::-1], atol=1e-3
        )


def test_an_update_equals_one_fit(route):
    rows = trial(6).sort_values("a", ascending=False)
    rows["late"] = 1.0 * (rows.a == 0) * rows.z
    formula = FULL + " + late"
    with pytest.warns(UserWarning, match="'late' is 0 in every row"):
        first = blr.fit_table(rows[:90], formula, weights="w", **EXACT)
    found, expected = first.update(rows[90:]), blr.fit_table(rows, formula, weights="w", **EXACT)
    assert_allclose(found.log_evidence, expected.log_evidence, atol=1e-7)
    pd.testing.assert_frame_equal(found.effects("a:c"), expected.effects("a:c"), atol=1e-5)
    pd.testing.assert_frame_equal(found.residuals(rows), expected.residuals(rows), atol=1e-4)


def test_residuals_leave_each_row_out():
    rows = trial(7, 60)
    model = blr.fit_table(rows, FULL)
    found = model.residuals(rows)
    for i in 0, 31:
        moved = pd.concat([rows.drop(i), rows[i : i + 1]])
        K = covariance(model, moved)
        dense = kriging(line(moved), moved.y.to_numpy()[:-1], K, model.sigma_y**2)
        expected = dense.mean[0], np.sqrt(dense.cov[0, 0] + model.sigma_y**2)
        assert_allclose(found.loc[i, ["mean", "std"]].to_numpy(float), expected, 1e-5)


def test_compare_finds_the_terms_that_made_the_data():
    rows = trial(8, 300, 10, 8)
    true = "y ~ x + s(z) + (x | a) + (1 | b) + (1 | a:c)"
    changes = [("s(z)", "z"), ("(x | a)", "(1 | a)"), (" + (1 | b)", ""), ("y ~ x", "y ~ x + f")]
    formulas = [true, "y ~ x + z", true + " + (1 | f)", *(true.replace(*c) for c in changes)]
    models = {text: blr.fit_table(rows, text) for text in formulas}
    found = blr.compare(models).set_index("name")
    assert found.probability.idxmax() == true
    models[true] = blr.fit_table(rows, true, integrate=False)
    assert_allclose(blr.compare(models).log_evidence, found.log_evidence, 1e-9)


def test_a_dependent_fixed_column_is_open():
    rows = trial().assign(twice=lambda t: 2 * t.x)
    with pytest.warns(UserWarning, match="'twice' is a combination of 'x'"):
        model = blr.fit_table(rows, "y ~ x + twice + (1 | a)")
    assert model.coefficients()["mean"].isna().tolist() == [False, True, True]
    assert_allclose(model.predict(rows), blr.fit_table(rows, "y ~ x + (1 | a)").predict(rows), 1e-6)
    with pytest.warns(RuntimeWarning, match="IMPROPER"):
        assert model.predict(rows.assign(twice=0))["mean"].isna().all()


@pytest.mark.parametrize(
    "right, message",
    [
        ("(1 | one)", r"\(1 \| one\).*one level"),
        ("(1 | row)", r"\(1 \| row\).*level for each row"),
        ("(odd | a)", r"\(odd \| a\).*constant within"),
        ("C(a) + (1 | a)", r"\(1 \| a\).*use up"),
        ("(1 | a) + (1 | twin)", r"\(1 \| a\) and \(1 \| twin\)"),
        ("(1 | a) + (x | a)", r"\(1 \| a\) \+ \(x \| a\)"),
        ("(first | pair)", r"\(first \| pair\) from the noise"),
        ("(x + I(2 * x) | a)", r"\| a\) has an effect too many"),
        ("(0 | a)", "has no terms"),
        ("x:(1 | a)", r"\(1 \| a\) cannot be in a product"),
        ("(s(x) | a)", "before a '|'"),
        ("(1 | np.log(x))", "named by columns"),
        ("(1 | a | b)", "parentheses of its own"),
        ("I(x | z)", "parentheses of its own"),
        ("(1 | )", "column after it"),
        ("(1 | nowhere)", "no column 'nowhere'"),
        ("x - (1 | a)", r"subtracts '\(1 \| a\)'"),
        ("(C(row) | a)", "variances and correlations"),
    ],
)
def test_bad_terms_are_named(right, message):
    rows = trial().assign(one="all", row=range(120), odd=lambda t: t.a % 2, twin=lambda t: -t.a)
    rows = rows.assign(pair=rows.row // 2, first=rows.row % 2)
    with pytest.raises(ValueError, match=message):
        blr.fit_table(rows, f"y ~ {right}")


def test_bad_calls_are_named():
    rows = trial()
    model = blr.fit_table(rows, "y ~ x + (1 | a)")
    for call, message in [
        (lambda: model.predict(rows.drop(columns="a")), "no column 'a'"),
        (lambda: model.predict(rows.assign(a=99), unseen="raise"), "not fitted"),
        (lambda: model.effects("b"), r"no grouping or smooth 'b'.*\['a'\]"),
        (lambda: model.population(), "coefficients"),
        (lambda: blr.fit_table(rows, "y ~ (1 | a)", by="b"), "takes no by"),
        (lambda: blr.rolling_table(rows, "y ~ (1 | a)", order="z"), "look ahead"),
        (lambda: blr.fit_table(rows.assign(y=rows.x), "y ~ x + (1 | a)"), "fit y exactly"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_model_too_large_is_refused_with_its_size():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.integers(60_000, size=(200_000, 3)), columns=["y", "user", "item"])
    with pytest.raises(MemoryError, match=r"needs about \d+ GB.*(user|item) has 5\d,\d\d\d"):
        blr.fit_table(rows, "y ~ (1 | user) + (1 | item)")


def test_a_noise_lost_in_rounding_is_flagged():
    rows = trial().assign(y=lambda t: np.sin(t.a) + 1e-9 * t.y)
    with pytest.warns(RuntimeWarning, match="ILL_CONDITIONED"):
        blr.fit_table(rows, "y ~ (1 | a)")


def test_the_report_has_the_terms_the_variances_and_the_smooths():
    model = blr.fit_table(trial(), "y ~ . - a - b - c - w - f + (x | a) + s(z, by=f)")
    assert model.terms == model.coefficients().term.tolist() == ["intercept", "x"]
    for text in repr(model), model._repr_html_():
        assert all(part in text for part in ("6 groups by a", "a: cor(intercept, x)", "f[q]", "R²"))


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table, *with_polars(lambda: [pl.DataFrame])])
@pytest.mark.parametrize("key", [int, "id {}".format])
def test_a_few_keys_are_found_among_many(convert, key):
    rows = trial(0, 4000, 2000)
    whole = rows.assign(a=rows.a.map(key)).to_dict("list")
    model = blr.fit_table(convert(whole), "y ~ (1 | a)")
    few = np.asarray(model.predict(convert({"a": [key(1999), key(-5), key(7)]}))["mean"])
    each = np.asarray(model.predict(convert(whole))["mean"])
    assert_allclose(few, [each[1999], model.coefficients()["mean"].to_numpy()[0], each[7]])


def test_the_effects_of_a_grouping_are_drawn():
    model = blr.fit_table(trial(), FULL)
    for term, grouping in ("x", None), ("intercept", "a:c"):
        ax, effects = plt.subplots()[1], model.effects(grouping or "a")
        plot.groups(model, term, grouping=grouping, ax=ax)
        assert_allclose(ax.lines[-1].get_xdata(), effects["mean"][effects.term == term])
    plt.close("all")


def test_a_long_fit_shows_its_steps(monkeypatch, capsys):
    """As if on a terminal, and as if it took long."""
    shown = lambda **options: tqdm(**options | {"disable": False, "delay": 0, "mininterval": 0})
    monkeypatch.setattr("jaxblr._tables.mixed.model.tqdm", shown)
    blr.fit_table(trial(), "y ~ (1 | a)")
    assert "Learning the variances: 2 steps" in capsys.readouterr().err


def test_nested_groups_come_in_the_order_of_their_keys():
    rows = trial().assign(inner=lambda t: (7 * t.a + 5 * t.c) % 50 * 3 % 101)
    keys = blr.fit_table(rows, "y ~ (1 | a:inner)").effects("a:inner")[["a", "inner"]]
    assert keys.to_numpy().tolist() == sorted(map(list, set(zip(rows.a, rows.inner))))


@pytest.mark.accuracy
@pytest.mark.parametrize(
    "name, noise, seeds",
    [
        ("table, crossed", "known", [27000060, 27700121]),  # either grouping can explain y
        ("table, nested", "known", [28000109, 28000114]),
        ("table, nested", "unknown", [28500239]),
        ("table, crossed", "unknown", [27000269]),  # an SD is in doubt by orders of magnitude
        ("table with bars", "unknown", [26000259]),
    ],
)
def test_few_levels_give_the_exact_integral(name, noise, seeds):
    assert set(survey.verdicts(name, (2, "float64", noise), seeds)) == {"right"}
