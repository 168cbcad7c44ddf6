"""`drift`, `discount` of a posterior and `rolling`: against refits and statsmodels' filter."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

import jaxblr as blr
import jaxblr.plot
from benchmarks import reference
from jaxblr._backend import library

from ..problems import assert_matches, ordinary

FLAT, ROOT = blr.Prior(0.0, np.inf), np.array([[0.25, 0], [0.125, 0.25], [0, -0.5]])


def kalman(X, y, cov, step_cov, step_mean, sigma):
    d = X.shape[1]
    peer = KalmanFilter(1, d, tolerance=0)
    peer.bind(y.copy())
    peer["design"], peer["obs_cov"], peer["state_cov"] = X.T[None], [[sigma**2]], step_cov
    peer["transition"] = peer["selection"] = np.eye(d)
    peer["state_intercept"] = np.full(d, step_mean)
    peer.initialize_diffuse() if cov is None else peer.initialize_known(np.zeros(d), cov)
    return peer.filter()


@jax.jit
def by_scan(X, y, prior, step, sigma):
    def advance(post, row):
        post = blr.update(post, *row)
        return blr.drift(post, step), post

    start = blr.init(X.shape[1], prior, sigma, dtype=X.dtype)
    return jax.lax.scan(advance, start, (X[:, None], y[:, None]))[1]


@pytest.mark.accuracy
@pytest.mark.parametrize(
    "cov", [4 * np.eye(3), np.eye(3) + 0.5, None], ids=["axes", "full", "flat"]
)
def test_the_filter_is_statsmodels(x64, cov):
    (X, y), step = ordinary(40, 3), blr.Prior.from_root(0.0625, ROOT)
    prior = (
        FLAT if cov is None else blr.Prior.from_cov(0.0, cov) if cov[0, 1] else blr.Prior(0.0, 2.0)
    )
    peer, path = (
        kalman(X, y, cov, ROOT @ ROOT.T, 0.0625, 0.5),
        blr.rolling(X, y, prior, 0.5, drift=step),
    )
    for post in by_scan(X, y, prior, step, 0.5), path.posterior:
        assert_allclose(post.mean[3:], peer.filtered_state.T[3:], atol=1e-10)
        assert_allclose(post.cov[3:], peer.filtered_state_cov.T[3:], atol=1e-10)
        # statsmodels' diffuse likelihood counts a Gaussian's constant for the flat weights too.
        constant = 1.5 * np.log(2 * np.pi) * (cov is None)
        assert_allclose(post.log_evidence[-1], peer.llf + constant, atol=1e-10)
    assert_allclose(path.forecast.mean[3:], peer.forecasts[0, 3:], atol=1e-10)
    assert_allclose(path.log_evidence, peer.llf_obs[3 * (cov is None) :].sum(), atol=1e-10)


@pytest.mark.accuracy
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("sigma", [1e-1, 2e-2, 8e-3, 4e-3, 2e-3])
@pytest.mark.parametrize("seed", range(3))
def test_a_row_that_a_huge_drift_hides_is_not_lost_in_silence(x64, seed, sigma):
    X, y = ordinary(12, 3, seed=seed)
    X[:, 0], X[:, 2] = 1, X[:, 2] + 1e5
    step = blr.Prior(0.0, [0.0, 0.01, 1.0])
    with mp.workdps(160):
        cov, sds = mp.eye(3) * mp.mpf(10) ** 90, []
        for x in map(mp.matrix, X.tolist()):
            along = cov * x
            cov -= along * along.T / ((x.T * along)[0] + sigma**2)
            sds.append([float(mp.sqrt(cov[j, j])) for j in range(3)])
            cov += mp.diag([0, 1e-4, 1])
    whole = blr.rolling(X, y, FLAT, sigma, drift=step).posterior
    for post in by_scan(X, y, FLAT, step, sigma), whole:
        right = np.isclose(post.std, sds, rtol=0.01).all(1)
        assert (right | (post.status != blr.Status.OK)).all()


def test_float32_does_not_drift_in_100_000_steps():
    X, y = ordinary(100_000, 2, dtype="float32")
    X[:, 0], X[:, 1] = 1, X[:, 1] + 100
    prior, step = blr.Prior(0.0, 16.0), blr.Prior(0.0, np.float32([2**-12, 0]))
    peer = kalman(np.float64(X), np.float64(y), 256 * np.eye(2), np.diag([2.0**-24, 0]), 0, 0.5)
    sd = np.sqrt(peer.filtered_state_cov[..., -1].diagonal())
    for posts in (
        by_scan(X, y, prior, step, 0.5),
        blr.rolling(X, y, prior, 0.5, drift=step).posterior,
    ):
        assert not posts.status.any()
        assert_allclose((posts.mean[-1] - peer.filtered_state[:, -1]) / sd, 0, atol=1e-3)
        assert_allclose(posts.std[-1], sd, 1e-4)


@pytest.mark.accuracy
def test_moving_and_forgetting_keep_the_noise_and_the_evidence(x64):
    (X, Y), scale = ordinary(9, 3, (2,)), np.array([0, 0.25, 0.5])
    post = blr.fit(X, Y, blr.Prior(1.0, [0, 1, np.inf]), np.array([0.5, 1]), noise_dof=3)
    growth = (post.sigma_y / np.array([0.5, 1])) ** 2 * post.dof / (post.dof - 2)
    for later, cov in [
        (
            blr.drift(post, blr.Prior(0.0, scale)),
            post.cov + growth[:, None, None] * np.diag(scale**2),
        ),
        (blr.discount(post, 0.8), post.cov / 0.8),
    ]:
        assert jax.tree.structure(later) == jax.tree.structure(post)
        assert_allclose(later.cov, cov, atol=1e-12)
        for name in "mean", "dof", "sigma_y", "log_evidence":
            assert_allclose(getattr(later, name), getattr(post, name))
        step = blr.predict(later, X[:1]).log_prob(Y[:1]).sum()
        assert_allclose(blr.update(later, X[:1], Y[:1]).log_evidence, post.log_evidence + step)


def test_what_is_pinned_cannot_move():
    for prior in blr.Prior(0.0, [1, 1, 0]), blr.Prior.from_root(0.0, ROOT):
        post = blr.init(3, prior, 1.0)
        for step in blr.Prior(0.0, 1.0), blr.Prior(1.0, 0.0), FLAT:
            with pytest.raises(ValueError, match="moves a direction that the prior pins"):
                blr.drift(post, step)
        assert_allclose(blr.drift(post, prior).cov, 2 * prior.cov, atol=1e-6)
    with pytest.raises(ValueError, match="factor is not positive"):
        blr.discount(post, 0.0)


@pytest.mark.accuracy
@pytest.mark.parametrize("mode", [{"window": 1}, {"window": 6}, {"discount": 0.9}, {}], ids=str)
def test_each_posterior_is_the_fit_of_its_rows(x64, mode):
    (X, Y), t = ordinary(23, 3, (2,)), np.arange(23)
    weights, mask, prior = np.linspace(0.5, 2, 23), t % 5 != 3, blr.Prior(0.5, [np.inf, 1, 2])
    Y[3], X[8] = np.nan, np.nan
    path = blr.rolling(X, Y, prior, 0.5, noise_dof=2, weights=weights, mask=mask, **mode)

    def refit(now):
        def own(row, x, y, weight, live):
            live &= (row <= now) & (row > now - mode.get("window", 99))
            summary = blr.summarize(x[None], y[None], weights=weight[None], mask=live[None])
            return blr.discount(summary, mode.get("discount", 1.0) ** (now - row))

        each = jax.vmap(own)(t, X, Y, weights, mask)
        return blr.condition(blr.merge(*(each[i] for i in t)), prior, 0.5, noise_dof=2)

    expected = jax.jit(jax.vmap(refit))(t)
    for name in "status", "mean", "scale", "dof", "log_evidence":
        assert_allclose(getattr(path.posterior, name), getattr(expected, name), 1e-9)
    forecast = lambda post, x, w: blr.predict(post, x[None], weights=w[None])
    pred, usable = jax.vmap(forecast)(expected[:-1], X[1:], weights[1:]), t[1:] != 8
    assert path.forecast.mean.shape == Y.shape and path.forecast.status[0] == blr.Status.IMPROPER
    assert_allclose(path.forecast.std[1:][usable], pred.std[usable, 0], 1e-9)
    densities = np.where(mask[1:], pred.log_prob(Y[1:, None]).sum((1, 2)), 0)
    assert_allclose(path.log_evidence_per_row[1:], densities, 1e-9)
    assert_allclose(path.log_evidence, np.nansum(densities))


@pytest.mark.parametrize("d, window", [(3, 37), (20, 101), (70, 900)])
def test_long_windows_are_the_fits_of_their_rows(x64, d, window):
    X, y = ordinary(2 * window + 11, d)
    path = blr.rolling(X, y, blr.Prior(0.1, 2.0), 0.5, window=window)
    for now in {*range(0, len(X), window // 9), window - 1, window, 2 * window, len(X) - 1}:
        rows = slice(max(0, now + 1 - window), now + 1)
        post = jax.tree.map(lambda a: np.asarray(a)[now], path.posterior)  # noqa: B023
        assert_matches(post, reference.fit(X[rows], y[rows], 0.1, 2.0, 0.5))


@pytest.mark.parametrize("d", [4, 17])
@pytest.mark.parametrize("q", [1e-4, 0.3, 300])
def test_small_and_large_steps_are_statsmodels(x64, d, q):
    (X, y), prior, step = ordinary(60, d), blr.Prior(0.0, 2.0), blr.Prior(0.0, q)
    peer = kalman(X, y, 4 * np.eye(d), q**2 * np.eye(d), 0, 0.5)
    sd = np.sqrt(peer.filtered_state_cov.diagonal())
    for post in (
        by_scan(X, y, prior, step, 0.5),
        blr.rolling(X, y, prior, 0.5, drift=step).posterior,
    ):
        assert_allclose((post.mean - peer.filtered_state.T) / sd, 0, atol=1e-9)
        assert_allclose(post.std, sd, 1e-9)


@pytest.mark.accuracy
@pytest.mark.filterwarnings("ignore:ILL_CONDITIONED")
@pytest.mark.parametrize("bad", [1e15, np.nan])
def test_a_bad_row_leaves_no_trace_after_its_window(bad):
    X, y = ordinary(40, 2, dtype="float32")
    X[:, 0], X[:, 1] = 1, 2000 + np.arange(40)
    run = partial(blr.rolling, prior=FLAT, sigma_y=1.0, window=7, noise_dof=0)
    clean, t = run(X, y), np.arange(40)
    assert clean.status.tolist() == [2, 2] + [0] * 38
    X[9, 1], y[24] = bad, bad
    spoilt, apart = run(X, y), ((t < 9) | (t > 15)) & ((t < 24) | (t > 30))
    assert_array_equal(spoilt.posterior.mean[apart], clean.posterior.mean[apart])
    assert_array_equal(spoilt.posterior.std[apart], clean.posterior.std[apart])
    assert spoilt.forecast.mean[24] == clean.forecast.mean[24]
    assert bad == bad or (spoilt.status[~apart] == blr.Status.INVALID_INPUT).all()


def test_a_weight_that_is_no_longer_observed_returns_to_its_prior():
    X, y = ordinary(5000, 2, dtype="float32")
    X[10:, 0] = 0
    path = blr.rolling(X, y, blr.Prior(0.5, 2.0), 0.5, discount=0.5)
    assert not path.status.any() and (path.posterior.mean[-1, 0], path.posterior.std[-1, 0]) == (
        0.5,
        2,
    )


@pytest.mark.native
@pytest.mark.slow
@pytest.mark.parametrize("mode", ["window", "discount", "drift"])
def test_the_paths_agree_in_a_batch(mode):
    X, y = ordinary(30, 3, batch=(11,), dtype="float32")
    X[1, 5, 0], X[2, :, 2], X[3, :12, 1], y[4, 7] = np.nan, X[2, :, 1], 0, np.inf
    value = {"window": 8, "discount": 0.9, "drift": blr.Prior(0.125, [0.25, 0, 0.5])}[mode]

    def run(X, y):
        prior = blr.Prior.from_cov(0.5, np.array([[1, 0, 0.5], [0, np.inf, 0], [0.5, 0, 2]]))
        path = blr.rolling(X, y, prior, 0.5, noise_dof=0, mask=np.arange(30) != 2, **{mode: value})
        return path.status, path.posterior.interval(), path.forecast, path.log_evidence_per_row

    with library.forced("jax"):
        expected = jax.tree.leaves(jax.jit(jax.vmap(run))(X, y))
    for instructions in library.instruction_sets():
        with library.forced(instructions):
            for a, b in zip(jax.tree.leaves(jax.jit(jax.vmap(run))(X, y)), expected):
                assert_allclose(a, b, 1e-4, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["window", "discount", "drift"])
def test_the_evidence_has_a_gradient(x64, mode):
    X, y = ordinary(20, 3)

    @jax.jit
    def evidence(t):
        value = {"window": 6, "discount": t, "drift": blr.Prior.from_root(0.0, t * ROOT)}[mode]
        prior = blr.Prior(0.0, jnp.array([jnp.inf, t, 1]))
        return blr.rolling(X + t * X[::-1], y, prior, t, **{mode: value}).log_evidence

    assert_allclose(jax.grad(evidence)(0.8), (evidence(0.80001) - evidence(0.79999)) / 2e-5, 1e-6)


def test_a_path_is_saved_pickled_printed_and_drawn(tmp_path):
    X, y = ordinary(12, 2, dtype="float32")
    path = blr.rolling(X, y, FLAT, 1.0, window=5, noise_dof=0)
    blr.save(tmp_path / "path.npz", path)
    for back in blr.load(tmp_path / "path.npz"), pickle.loads(pickle.dumps(path)):
        jax.tree.map(assert_array_equal, back, path)
    assert "12 rows" in repr(path) and "10 OK, 2 IMPROPER" in repr(path)
    assert_allclose(path.forecast.log_prob(y), path.log_evidence_per_row, 1e-5)
    assert path.forecast[5].interval()[0] == path.forecast.interval()[0][5]
    (line,) = blr.plot.path(path, [None, "slope"], ax=blr.plot.plt.subplots()[1]).lines
    assert_array_equal(line.get_ydata(), path.posterior.mean[:, 1])


@pytest.mark.parametrize(
    "options, words",
    [
        ({"window": 0}, "window must be at least 1"),
        ({"discount": 1.5}, r"discount is not in \(0, 1\]"),
        ({"discount": 0}, r"discount is not in \(0, 1\]"),
        ({"window": 3, "drift": blr.Prior()}, "got window and drift"),
        ({"drift": FLAT}, "step is not finite"),
        ({"sigma_y": -1.0}, "sigma_y is not a positive"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(ValueError, match=words):
        blr.rolling(*ordinary(5, 2), blr.Prior(), **{"sigma_y": 1.0, **options})
