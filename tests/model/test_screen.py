"""`screen` against one fit for each candidate: ours, statsmodels' and one in 60 digits."""

import pickle
import warnings
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxblr as blr
from jaxblr import Status
from jaxblr._backend import library, run
from jaxblr._base.rows import Rows
from jaxblr._model import added_column
from jaxblr._model.candidates import in_place
from jaxblr._model.conditioning import Settings
from jaxblr._model.covariates import covariates

from .. import exact

pytestmark = [
    pytest.mark.accuracy,
    pytest.mark.filterwarnings("ignore:(ILL_CONDITIONED|IMPROPER|INVALID_INPUT)"),
]

N, D, M, K = 29, 3, 11, 2
SCALES = np.resize([1.0, np.inf, 0.3, 0.0, 50.0], M)
FIELDS = "mean", "scale", "log_bayes_factor", "status"


def problem(seed=0, n=N, m=M):
    rng = np.random.default_rng(seed)
    X, C = np.c_[np.ones(n), rng.normal(size=(n, D - 1))], rng.normal(size=(n, m))
    return X, X @ rng.normal(size=(D, K)) + C[:, :K] + rng.normal(size=(n, K)), C + X[:, 1:2]


def screened(X, y, C, scale=np.inf, candidate_scale=np.inf, dof=0.0, sigma=0.7, mean=0.0, **rows):
    """Always with arguments of the same shapes, so that most tests share one program."""
    full = lambda a, n: np.broadcast_to(np.asarray(a, float), n)
    rows = {"weights": np.ones(len(X))} | rows
    options = {"candidate_scale": full(candidate_scale, M), "noise_dof": np.float64(dof)} | rows
    return blr.screen(X, y, C, blr.Prior(full(mean, D), full(scale, D)), sigma, **options)


def exactly(X, y, c, scale=np.inf, candidate_scale=np.inf, dof=0.0, sigma=0.7, mean=0.0, **rows):
    """The mean, scale and log Bayes factor of one candidate. `scale` may be a covariance."""
    d, dof = X.shape[1], None if dof == np.inf else dof
    cov, mean = exact.mpf(np.zeros((d + 1, d + 1))), np.r_[np.broadcast_to(mean, d), 0]
    cov[:d, :d] = scale if np.ndim(scale) == 2 else np.diag(exact.mpf(np.resize(scale, d)) ** 2)
    cov[d, d] = exact.mpf(candidate_scale).item() ** 2
    fit = exact.fit(np.c_[X, c], y, mean, cov, sigma, dof, **rows)
    without = exact.fit(X, y, mean[:d], cov[:d, :d], sigma, dof, **rows)
    return fit.mean[d], fit.scale_matrix[d, d] ** 0.5, fit.log_evidence - without.log_evidence


def entry(found, *index):
    return [np.asarray(getattr(found, name))[index] for name in FIELDS[:3]]


def assert_same(found, expected, rtol=1e-9):
    for name in FIELDS:
        assert_allclose(getattr(found, name), getattr(expected, name), rtol, rtol, err_msg=name)


@pytest.mark.parametrize("dof", [np.inf, 0.0, 2.5])
def test_each_candidate_is_a_fit(x64, dof):
    (X, Y, C), scale, mean = problem(), [np.inf, 2.0, 0.0], [1.0, -2.0, 0.5]
    rows = {"weights": np.resize([1, 0, 2, 0.5, 3], N), "mask": np.arange(N) % 7 > 0}
    X[0], Y[1], C[[0, 1]] = np.nan, np.inf, np.nan
    found = screened(X, Y[:, 0], C, scale, SCALES, dof, mean=mean, **rows)
    fit = partial(blr.fit, y=Y[:, 0], sigma_y=0.7, noise_dof=dof, **rows)
    without = fit(X, prior=blr.Prior(mean, scale))
    blr.check(found)
    for j in range(5):
        post = fit(np.c_[X, C[:, j]], prior=blr.Prior([*mean, 0], [*scale, SCALES[j]]))
        gain = post.log_evidence - without.log_evidence
        assert_allclose(entry(found, j), [post.mean[D], post.scale[D], gain], 1e-9, 1e-11)
        assert_allclose([found.std[j], found.dof[j]], [post.std[D], post.dof], 1e-9)
        assert_allclose(np.array(found.interval(0.9))[:, j], np.array(post.interval(0.9))[:, D])


def test_flat_priors_give_least_squares(x64):
    OLS = pytest.importorskip("statsmodels.regression.linear_model").OLS
    X, Y, C = problem()
    found = screened(X, Y[:, 0], C)
    for j in range(M):
        fit = OLS(Y[:, 0], np.c_[X, C[:, j]]).fit()
        assert_allclose(found.mean[j] / found.scale[j], fit.tvalues[D], 1e-10)
        assert_allclose(np.array(found.interval())[:, j], fit.conf_int()[D], 1e-9)


def test_outputs_with_their_own_noises_means_and_correlated_weights(x64):
    (X, Y, C), sigma = problem(), np.array([0.5, 3.0])
    cov, mean = np.array([[np.inf, 0, 0], [0, 4, 2], [0, 2, 1]]), np.arange(6.0).reshape(D, K)
    found = blr.screen(X, Y, C, blr.Prior.from_cov(mean, cov), sigma, candidate_scale=SCALES)
    assert_array_equal(found.std, found.scale)
    for j, k in np.ndindex(3, K):
        truth = exactly(X, Y[:, k], C[:, j], cov, SCALES[j], np.inf, sigma[k], mean[:, k])
        assert_allclose(entry(found, j, k), np.array(truth, float), 1e-10)


def test_outputs_with_their_own_scales_and_rows(x64):
    (X, Y, C), mask = problem(), np.arange(N)[:, None] % [5, 9] > 0
    scale = np.array([[np.inf, np.inf], [0.1, 3], [2, 0]])
    prior = blr.Prior.tree_unflatten(2, (jnp.zeros((D, K)), jnp.asarray(scale), None))
    for rows in None, mask:
        gaps = Y if rows is None else np.where(rows, Y, np.nan)
        found = blr.screen(X, gaps, C, prior, 0.7, candidate_scale=SCALES, noise_dof=1, mask=rows)
        for k in range(K):
            own = None if rows is None else rows[:, k]
            alone = screened(X, Y[:, k], C, scale[:, k], SCALES, 1, mask=own)
            assert_allclose(entry(found, ..., k), entry(alone, ...), 1e-10, 1e-12)
            assert_allclose(np.array(found.interval())[..., k], alone.interval(), 1e-9)


def awkward(seed):
    """Each feature that makes sums cancel, to a random degree."""
    rng, (X, Y, C) = np.random.default_rng(seed), problem(seed)
    power = lambda most, *shape: 10 ** rng.uniform(0, most, shape) if rng.random() < 0.5 else 1.0
    X[:, 2] = X[:, 1] + X[:, 2] / power(9)
    X[:, 1] += power(9)
    C[:, 0] += 1.7e9
    C[:, 1] = X @ rng.normal(size=D) + C[:, 1] / 10 ** rng.uniform(0, 15)
    y = C[:, 2] + Y[:, 0] / power(13) + power(12)
    scale = rng.choice([np.inf, np.inf, 1e6, 1.0, 0.0], D, p=[0.3, 0.3, 0.2, 0.15, 0.05])
    priors = scale, rng.choice([np.inf, 1e3, 1.0]), rng.choice([np.inf, 0, 0, 2]), 1 / power(6)
    return X * power(12, D) / power(6), y, C * power(8, M), priors


def assert_within_tolerances(found, j, truth):
    (mean, scale, factor), truth = entry(found, j), np.array(truth, float)
    assert abs(mean - truth[0]) <= 0.05 * truth[1]
    assert_allclose(scale, truth[1], 0.01)
    assert_allclose(factor, truth[2], 1e-5, 0.05)


def test_awkward_candidates_are_right_or_flagged(x64):
    statuses = []
    for seed in range(40):
        X, y, C, priors = awkward(seed)
        found = screened(X, y, C, *priors)
        statuses.append(np.asarray(found.status[:3]))
        for j in np.flatnonzero(statuses[-1] == Status.OK):
            assert_within_tolerances(found, j, exactly(X, y, C[:, j], *priors))
    assert (np.mean(np.equal(statuses, Status.OK), 0) > 0.4).all()


@pytest.mark.parametrize("kind", ["times", "explained", "offset", "exact", "scaled", "collinear"])
def test_sums_that_cancel_are_redone(x64, kind):
    (X, Y, C), scale = problem(), np.inf
    y = Y[:, 0]
    match kind:
        case "times":
            X[:, 1], C = X[:, 1] + 1.7e9, C + 1.7e9
        case "explained":
            C = X[:, 1:2] - X[:, 2:] + 1e-9 * C
        case "offset":
            y = y + 1e10
        case "exact":
            y = X.sum(1) + 3 * C[:, 4] + 1e-10 * y
        case "scaled":
            X = X * [1e-12, 1, 1e12]
        case "collinear":
            X[:, 2], scale = 1 - X[:, 1], 1e4
    found = screened(X, y, C, scale)
    blr.check(found)
    for j in 0, 4, M - 1:
        assert_within_tolerances(found, j, exactly(X, y, C[:, j], scale))


def spoilt():
    X, Y, C = problem()
    C[:, 1], C[:, 3], C[:, 4], C[5, 6], C[0, 7] = 7.3, X @ [1, 2, 3], 0, np.nan, np.inf
    return X, Y[:, 0], C


@pytest.mark.parametrize(
    ("scale", "candidate_scale", "explained"),
    [
        (np.inf, np.inf, Status.IMPROPER),
        (np.inf, 2.0, Status.ILL_CONDITIONED),
        (3.0, 2.0, Status.ILL_CONDITIONED),
    ],
)
def test_a_bad_candidate_has_its_own_status(x64, scale, candidate_scale, explained):
    X, y, C = spoilt()
    with pytest.warns(RuntimeWarning, match="INVALID_INPUT in 2 of 11") as caught:
        found = screened(X, y, C, scale, candidate_scale)
    assert len(caught) == 1
    expected = np.zeros(M)
    expected[[1, 3, 4]], expected[[6, 7]] = explained, Status.INVALID_INPUT
    assert_array_equal(found.status, expected)
    good, values = expected == 0, np.array([*entry(found, ...), found.std, found.dof])
    assert (np.isnan(values) == (expected >= Status.IMPROPER)).all()
    clean = screened(X, y, problem()[2], scale, candidate_scale)
    assert_array_equal(entry(found, good), entry(clean, good))
    if explained != Status.IMPROPER:
        for j in 1, 3, 4:
            truth = exactly(X, y, C[:, j], scale, candidate_scale)
            assert_allclose(entry(found, j), np.array(truth, float), 1e-9, 1e-12)
    with pytest.raises(ValueError, match="One that X explains"):
        blr.check(found)


def test_what_explains_nothing(x64):
    """Pinned covariates, and so many with a proper prior that they span all the rows."""
    X, y, C = spoilt()
    assert not screened(X, y, C, [0, np.inf, 1]).status[1]
    assert not screened(X, y, C, candidate_scale=0).status[1]
    few = np.arange(N) < D
    found = screened(X, y, C, 2.0, 1.0, mask=few)
    assert not found.status[0]
    assert_allclose(entry(found, 0), np.array(exactly(X, y, C[:, 0], 2, 1, mask=few), float))


def test_what_all_candidates_share(x64):
    X, y, C = problem()[0], problem()[1][:, 0], problem()[2]
    assert (screened(X[:, [0, 1, 1]], y, C).status == Status.IMPROPER).all()
    one_spare = screened(X, y, C, candidate_scale=SCALES, mask=np.arange(N) <= D)
    assert_array_equal(one_spare.status == Status.IMPROPER, np.isinf(SCALES))
    no_rows = screened(X, y, C, 1.0, 2.0, np.inf, mask=np.zeros(N, bool))
    assert_allclose(entry(no_rows, 0), [0, 2, 0])
    negative = screened(X, y, C, candidate_scale=SCALES - 0.1)
    assert_array_equal(negative.status == Status.INVALID_INPUT, SCALES == 0)
    for options, cause in [
        ({"y": np.r_[np.nan, y[1:]]}, "y is NaN or infinite at index 0"),
        ({"sigma": -1.0}, "sigma_y is not a positive"),
        ({"weights": -np.ones(N)}, "weights is negative"),
        ({"candidate_scale": -1}, "candidate_scale is negative"),
    ]:
        with pytest.raises(ValueError, match=cause):
            screened(**{"X": X, "y": y, "C": C} | options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"candidates": np.ones(N)}, ValueError, r"c\[:, None\]"),
        ({"candidates": np.ones((M, N))}, ValueError, r"shape \(29, M\)"),
        ({"candidates": np.ones((N, 0))}, ValueError, "at least 1"),
        ({"candidates": np.full((N, 1), "a")}, TypeError, "real numbers"),
        ({"candidate_scale": np.ones(D)}, ValueError, "one SD for each candidate"),
        ({"mask": np.ones((N, M), bool)}, ValueError, "like y"),
        ({"mask": np.ones((N, K))}, TypeError, "boolean"),
        ({"X": np.ones((N, 5000)), "sigma_y": np.ones(K)}, ValueError, "fewer outputs"),
        ({"X": np.ones((N, 0)), "prior": blr.Prior(np.ones(D))}, ValueError, "no columns"),
    ],
)
def test_wrong_arguments(change, error, message):
    arguments = dict(zip(("X", "y", "candidates"), problem()), prior=blr.Prior(), sigma_y=1.0)
    with pytest.raises(error, match=message):
        blr.screen(**arguments | change)


def test_float32_results_without_covariates():
    _, Y, C = problem()
    C[:, 1] *= 1e9
    Y[:, 1] = 1e7 * C[:, 0]  # so many SDs from 0 that float32 cannot hold the mean
    found = blr.screen(np.empty((N, 0)), Y, C, blr.Prior(), 1.0, candidate_scale=np.inf)
    assert found.mean.dtype == found.dof.dtype == found.interval()[0].dtype == np.float32
    assert_allclose(found.mean, C.T @ Y / (C * C).sum(0)[:, None], 1e-6)
    assert_allclose(found.std[:, 0], (C * C).sum(0) ** -0.5, 1e-6)
    assert not found.status[:, 0].any() and found.status[0, 1] == Status.ILL_CONDITIONED


@pytest.fixture(scope="module")
def larger():
    """Several blocks and tiles, with ragged ends, and outputs that some candidates nearly fit."""
    rng, n, m = np.random.default_rng(0), 141, 509
    X, C = problem(n=n)[0], rng.integers(0, 2, (n, m)) * rng.integers(1, 100, m)
    C[:, 5::7], C[:, 100:140] = 100, C[:, 100:140] + 20
    X[:, 1] = C[:, 300] + 1e-5 * X[:, 1]
    Y = rng.normal(size=(n, 35)) * np.resize([1, 1e-5], 35) + C[:, 90:125]
    weights, scales = np.resize([1, 0, 2.0], n), np.resize(SCALES, m)

    @partial(jax.jit, static_argnums=0)
    def shared(k, sigma):
        prior = blr.Prior.tree_unflatten(1, (jnp.zeros(D), jnp.array([np.inf, 1e3, 0.1]), None))
        return covariates(Rows(X, Y[:, :k], weights), Settings(prior, sigma, jnp.zeros(())))

    with jax.enable_x64(True):
        bases = shared(2, np.array([1.0, 0.01])), shared(35, 1.0)

    def answers(path, base, candidates, split=False):
        with library.forced(path):
            stored = in_place(candidates, split)
            return run(added_column.SCREEN, base, stored, scales, dtype=np.dtype(float))

    return SimpleNamespace(C=C, bases=bases, answers=answers)


@pytest.mark.native
@pytest.mark.parametrize("which", [0, 1])
def test_the_kernel_follows_the_definition(x64, larger, which):
    base, C = larger.bases[which], larger.C.astype(np.int16)
    expected = larger.answers("jax", base, np.asfortranarray(C) if which else C, split=True)
    assert set(np.unique(expected.status)) == {0, 1, 2}
    for path in library.instruction_sets():
        for order in "CF":
            assert_same(larger.answers(path, base, np.asarray(C, float, order)), expected, 1e-6)


@pytest.mark.native
@pytest.mark.parametrize("dtype", "?bBhHiIlLefd")
def test_any_type_is_read_where_it_lies(x64, larger, dtype):
    C = (larger.C * (-1 if dtype in "bhil" else 1)).astype(dtype)
    for path in library.instruction_sets():
        expected = larger.answers(path, larger.bases[0], C.astype(float))
        for order, shift in ("C", 0), ("C", 1), ("F", 3):
            moved = np.empty(C.size + shift, dtype)[shift:].reshape(C.shape, order=order)
            moved[...] = C
            body = in_place(moved, split=True).body
            assert np.shares_memory(body, moved) and body.ctypes.data % 64 == 0
            assert_same(larger.answers(path, larger.bases[0], moved, split=True), expected, 1e-7)


def test_many_small_integers_get_no_copy_in_floats(x64):
    n, m = 1024, 2**15 + 1
    (X, Y, _), C = problem(n=n), np.random.default_rng(0).integers(0, 3, (n, m), np.int8)
    screen = jax.jit(lambda C: blr.screen(X, Y[:, 0], C, blr.Prior(0.0, np.inf), 1.0))
    with library.forced("jax"):
        compiled = screen.lower(C).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * C.size
    some = np.r_[:m:999, m - 1]
    rest = C[:, some] - X @ np.linalg.lstsq(X, C[:, some])[0]
    for found in compiled(C), blr.screen(X, Y[:, 0], C, blr.Prior(0.0, np.inf), 1.0):
        assert_allclose(found.mean[some], Y[:, 0] @ rest / (1 + (rest * rest).sum(0)), 1e-9)


def test_derivatives_in_every_input(x64):
    """With dependent covariates, a row of weight 0, a nearly exact fit and failed candidates."""
    X, y, C = spoilt()
    X[:, 2], y, chosen = 1 - X[:, 1], C[:, 2] + 1e-4 * y, [0, 2, 10]
    point = {
        "X": X,
        "y": y,
        "C": C,
        "weights": np.resize([1, 0, 2.0], N),
        "mean": np.full(D, 1e-3),
        "scale": np.array([np.inf, 1e-3, 2e-3]),
        "candidate_scale": np.resize([1e-3, np.inf, 1e3], M),
        "sigma": np.array(1e-3),
        "dof": np.array(2.0),
    }

    def loss(p):
        options = {"candidate_scale": p["candidate_scale"], "weights": p["weights"]}
        prior = blr.Prior(p["mean"], p["scale"])
        found = blr.screen(p["X"], p["y"], p["C"], prior, p["sigma"], noise_dof=p["dof"], **options)
        return (found.mean + found.scale + found.log_bayes_factor)[np.array(chosen)].sum()

    slopes, rng = jax.jit(jax.grad(loss))(point), np.random.default_rng(0)
    for name, value in point.items():
        step = rng.normal(size=value.shape) * (point["weights"] if name == "weights" else 1)

        def truth(h, name=name, step=step):
            p = point | {name: exact.mpf(point[name]) + h * exact.mpf(step)}
            C, scales = p.pop("C"), p.pop("candidate_scale")
            return sum(sum(exactly(c=C[:, j], candidate_scale=scales[j], **p)) for j in chosen)

        assert_allclose(np.sum(slopes[name] * step), exact.derivative(truth), 1e-6, err_msg=name)


def test_a_batch_is_indexed_printed_and_stored(tmp_path):
    X, Y, C = (np.float32(a) for a in problem())
    screen = partial(blr.screen, prior=blr.Prior(), sigma_y=1.0, noise_dof=3.0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        batch = jax.jit(jax.vmap(screen, (None, 0, None)))(X, np.stack([Y, Y * [1, np.nan]]), C)
    found = screen(pd.DataFrame(X, columns=[*"abc"]), Y, pd.DataFrame(C))
    assert_same(batch[0], found, 1e-5)
    assert_array_equal(batch.status[1], [[Status.OK, Status.INVALID_INPUT]] * M)
    assert_allclose(
        np.array(batch.interval())[:, 1, :, 0], np.array(found.interval())[..., 0], 1e-4
    )
    assert repr(batch) == "Screening batch (2,): shape (11, 2), 33 OK, 11 INVALID_INPUT"
    assert "candidate[0, 1]" in repr(found) and found._names == {"X": [*"abc"]}
    for result in found, batch:
        blr.save(tmp_path / "found.npz", result)
        for twin in blr.load(tmp_path / "found.npz"), pickle.loads(pickle.dumps(result)):
            jax.tree.map(assert_array_equal, twin, result)
            assert twin._names == result._names


def test_a_masked_entry_of_y_is_missing_from_its_own_output_alone():
    (X, Y, C), mask = problem(), np.arange(N)[:, None] % [5, 9] > 0
    found = blr.screen(X, np.ma.masked_array(Y, ~mask), C, blr.Prior(), 0.7)
    assert_allclose(found.mean, blr.screen(X, Y, C, blr.Prior(), 0.7, mask=mask).mean, 1e-6)
