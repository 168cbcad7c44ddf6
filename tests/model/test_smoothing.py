"""Uneven steps and the smoother: against one dense Gaussian, and against statsmodels."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import jaxblr as blr
from benchmarks import reference
from jaxblr._backend import library

from ..problems import ordinary

N = 13
ELAPSED = np.array([np.nan, 1, 0, 2.5, 0.25, 0, 0, 7, 1, 1, 0.5, 3, 2])
FLAT, ROOT = blr.Prior(0.0, np.inf), np.array([[0.25, 0], [0.125, 0.25], [0, -0.5]])
WEIGHTS, MASK = np.linspace(0.5, 2, N), np.arange(N) % 4 != 0


def dense(X, y, mean, root, flat, step_mean, step_root, sigma, noise_dof=None, **options):
    """One regression on the first weights and on all the steps: its fit, and each row's weights."""
    (n, d), times = X.shape, np.nan_to_num(ELAPSED)
    steps = np.kron(np.tri(n) * np.sqrt(times), step_root).reshape(n, d, -1)
    maps = np.dstack([np.broadcast_to(root, (n, *root.shape)), steps])
    centres = mean + times.cumsum()[:, None] * step_mean
    scale = np.append(np.where(flat, np.inf, np.ones(root.shape[1])), np.ones(steps.shape[2]))
    Z, rest = np.einsum("ti,tij->tj", X, maps), y - (X * centres).sum(1)
    fit = reference.fit(Z, rest, 0, scale, sigma, noise_dof=noise_dof, **options)
    return fit, centres + maps @ fit.mean, maps @ fit.scale_matrix @ maps.mT / (1 - 2 / fit.dof)


CASES = {
    "flat": (np.eye(3), True, 0.125, ROOT),
    "pinned": (np.diag([1.0, 0, 2]), [True, False, False], 0.0, np.diag([0.5, 0, 0])),
    "still": (2 * np.eye(3), False, 0.0, np.zeros((3, 3))),
    "large steps": (np.eye(3), True, 0.0, np.diag([300, 1e-3, 1])),
    "correlated": (np.tri(3), False, -0.25, np.diag([0.25, 0.5, 0])),
    "singular prior": (ROOT * [2, 3], False, ROOT[:, 0], ROOT @ [[1.0], [2]]),
}


def priors(root, flat, step_mean, step_root):
    def prior(mean, root, flat):
        if root.shape == (3, 3) and not np.tril(root, -1).any():
            return blr.Prior(mean, np.where(flat, np.inf, root.diagonal()))
        return blr.Prior.from_root(mean, root)

    return prior(0.5, root, flat), prior(step_mean, step_root, False)


@pytest.mark.accuracy
@pytest.mark.parametrize("name", CASES)
def test_the_smoother_is_the_dense_gaussian(x64, name):
    (X, y), (prior, step) = ordinary(N, 3), priors(*CASES[name])
    options = {"noise_dof": 3.0, "weights": WEIGHTS, "mask": MASK}
    fit, mean, cov = dense(X, y, 0.5, *CASES[name], 0.5, **options)
    path = blr.rolling(
        X, np.where(MASK, y, np.nan), prior, 0.5, drift=step, elapsed=ELAPSED, **options
    )
    post, size = path.smoothed, np.sqrt(cov.max())
    assert not post.status.any() and bool(path.status.any()) == bool(np.any(CASES[name][1]))
    assert_allclose(post.mean / size, mean / size, atol=1e-9)
    assert_allclose(post.cov / size**2, cov / size**2, atol=1e-9)
    assert_allclose(post.std, np.sqrt(cov.diagonal(0, 1, 2)), 1e-8)
    assert_allclose(post.log_evidence, fit.log_evidence, 1e-9)
    assert_allclose(post.dof, fit.dof)
    # It is a posterior like any other: a further row adds its density to the evidence.
    new = blr.predict(post[4], X[:1])
    assert_allclose(new.latent_std**2, X[0] @ cov[4] @ X[0], 1e-8)
    gain = blr.update(post[4], X[:1], y[:1]).log_evidence - fit.log_evidence
    assert_allclose(gain, new.log_prob(y[:1]).sum(), 1e-7)


@pytest.mark.parametrize("sigma, scale", [(0.5, 2.0), ([0.5, 2], 2.0), (0.5, [[1.0, 3]] * 2)])
def test_each_output_is_smoothed_as_if_alone(x64, sigma, scale):
    (X, Y), means = ordinary(N, 2, (2,)), np.array([[0.1, -0.2], [0, 0.3]])
    sigma, scale, step = np.array(sigma), np.array(scale), np.array([0.3, 0.1])
    run = lambda *args, drift: blr.rolling(X, *args, drift=drift, elapsed=ELAPSED).smoothed
    post = run(Y, blr.Prior(0.0, scale), sigma, drift=blr.Prior(means, step))
    for k in range(2):
        root, own = np.eye(2) * np.resize(scale, 2)[k], np.resize(sigma, 2)[k]
        fit, mean, cov = dense(X, Y[:, k], 0, root, False, means[:, k], np.diag(step), own)
        assert_allclose(post.mean[..., k], mean, atol=1e-10)
        assert_allclose(post.cov[:, k], cov, atol=1e-10)
        assert_allclose(post.log_evidence_per_output[:, k], fit.log_evidence)


def test_a_bad_output_spoils_no_other(x64):
    X, Y = ordinary(N, 2, (2,))
    Y[7, 1] = np.nan
    run = lambda y: blr.rolling(X, y, FLAT, 0.5, drift=blr.Prior(0.0, 0.25)).smoothed
    both = run(Y)
    assert (both.status_per_output == np.array([0, blr.Status.INVALID_INPUT])).all()
    assert_allclose(both.mean[..., 0], run(Y[:, 0]).mean)


def test_a_weight_that_no_row_determines_stays_improper(x64):
    X, y = ordinary(N, 2)
    with pytest.warns(RuntimeWarning, match="No row has a forecast"):
        post = blr.rolling(X * [1, 0], y, FLAT, 0.5, drift=blr.Prior(0.0, 0.25)).smoothed
    assert (post.status == blr.Status.IMPROPER).all() and np.isnan(post.mean).all()


@pytest.mark.accuracy
@pytest.mark.parametrize("dtype, error", [("float64", 1e-7), ("float32", 1e-3)])
def test_a_long_series_is_statsmodels(dtype, error):
    X, y = ordinary(2000, 2, dtype=dtype)
    X[:, 0], X[:, 1] = 1, X[:, 1] + 10
    elapsed, step = np.random.default_rng(0).integers(0, 5, len(y)), np.array([2.0**-4, 2.0**-9])
    peer = KalmanSmoother(1, 2, tolerance=0)
    peer.bind(np.float64(y))
    peer["design"], peer["obs_cov"] = np.float64(X).T[None], [[0.25]]
    peer["state_cov"] = np.diag(step**2)[..., None] * np.roll(elapsed, -1)
    peer["transition"] = peer["selection"] = np.eye(2)
    peer.initialize_known(np.zeros(2), np.eye(2))
    peer = peer.smooth()
    with jax.enable_x64(dtype == "float64"):
        drift = blr.Prior(0.0, step.astype(dtype))
        path = blr.rolling(X, y, blr.Prior(), 0.5, drift=drift, elapsed=elapsed)
    post, sd = path.smoothed, np.sqrt(peer.smoothed_state_cov.diagonal())
    assert post.mean.dtype == dtype and not post.status.any()
    assert_allclose((post.mean - peer.smoothed_state.T) / sd, 0, atol=error)
    assert_allclose(post.std, sd, error)
    assert_allclose(path.forecast.mean, peer.forecasts[0], atol=error)
    assert_allclose(path.forecast.std**2, peer.forecasts_error_cov[0, 0], error)


@pytest.mark.native
@pytest.mark.parametrize("batch", [1, 9])
def test_the_paths_agree_on_uneven_and_bad_steps(x64, batch):
    (X, y), elapsed = ordinary(N, 3, batch=(9,)), np.outer(np.arange(9), ELAPSED)
    elapsed[[2, 3, 4], [5, 1, 9]] = -1, np.nan, np.inf
    scale = np.tile([0.25, 0, 0.5], (9, 1))
    scale[[0, 5], 0] = np.inf  # the first takes no step

    def run(X, y, elapsed, scale):
        prior, step = blr.Prior(0.5, np.array([np.inf, 1, 2])), blr.Prior(0.125, scale)
        path = blr.rolling(X, y, prior, 0.5, drift=step, elapsed=elapsed, mask=MASK, noise_dof=2)
        post = path.posterior
        return post.status, post.interval(), post.log_evidence, path.forecast, path.log_evidence

    def results():
        function = jax.jit(jax.vmap(run))
        parts = [
            function(*(a[i : i + batch] for a in (X, y, elapsed, scale)))
            for i in range(0, 9, batch)
        ]
        return jax.tree.leaves(jax.tree.map(lambda *a: np.concatenate(a), *parts))

    with library.forced("jax"):
        expected = results()
    invalid = (expected[0] == blr.Status.INVALID_INPUT).sum(1)
    assert invalid.tolist() == [0, 0, N - 5, N - 1, N - 9, N - 1, 0, 0, 0]
    for instructions in library.instruction_sets():
        with library.forced(instructions):
            for a, b in zip(results(), expected, strict=True):
                assert_allclose(a, b, 1e-9, 1e-9)


@pytest.mark.native
@pytest.mark.parametrize(
    "batch, d, rank", [(9, 1, 0), (9, 3, 2), (1, 5, 5), (2, 35, 0), (1, 35, 30)]
)
def test_the_paths_agree_on_the_smoother(x64, batch, d, rank):
    (X, Y), rng = ordinary(N, d, (2,), batch=(batch,)), np.random.default_rng(0)
    root = rng.normal(size=(d, rank)) if rank else np.eye(d)
    prior = (
        blr.Prior.from_root(0.5, root) if rank else blr.Prior(0.5, np.r_[np.inf, np.ones(d - 1)])
    )
    step = blr.Prior.from_root(root[:, 0], root[:, :3] / 4)
    run = lambda X, Y, time: blr.rolling(X, Y, prior, 0.5, drift=step, elapsed=time * ELAPSED)
    paths = jax.vmap(run)(X, Y, (1 + np.arange(batch)) % 3)

    def results():
        post = jax.jit(lambda paths: paths.smoothed)(paths)
        return post.status, post.mean, post.cov

    with library.forced("jax"):
        expected = results()
    assert not expected[0].any()
    for instructions in library.instruction_sets():
        with library.forced(instructions):
            for a, b in zip(results(), expected):
                assert_allclose(a, b, 1e-9, 1e-9)


def test_a_batch_is_smoothed_inside_vmap_or_after_it():
    X, y = ordinary(N, 2, batch=(3,), dtype="float32")
    run = lambda X, y, q: blr.rolling(X, y, FLAT, 0.5, drift=blr.Prior(0.0, q), elapsed=ELAPSED)
    steps = np.float32([0, 0.25, 2])
    inside = jax.jit(jax.vmap(lambda *args: run(*args).smoothed))(X, y, steps)
    paths = jax.vmap(run)(X, y, steps)
    assert_allclose(paths.smoothed.std, inside.std, 1e-6)
    assert_allclose(paths[1].smoothed.mean, inside.mean[1], 1e-6)
    assert_allclose(run(X[2], y[2], steps[2]).smoothed.mean, inside.mean[2], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flat", "correlated", "singular prior"])
def test_the_gradients_are_right(x64, name):
    (X, y), (root, flat, step_mean, step_root) = ordinary(N, 3), CASES[name]

    @jax.jit
    def answers(t):
        prior = FLAT if flat else blr.Prior.from_root(t, t * root)
        step = blr.Prior.from_root(t * step_mean, t * step_root)
        path = blr.rolling(X, t * y, prior, t, drift=step, elapsed=t * np.nan_to_num(ELAPSED))
        post = path.smoothed
        return jnp.stack([path.log_evidence, post.mean.sum(), post.std.sum()])

    slopes = (answers(0.80001) - answers(0.79999)) / 2e-5
    assert_allclose(jax.jit(jax.jacrev(answers))(0.8), slopes, 1e-6)


def test_a_stored_path_can_be_smoothed(tmp_path):
    X, y = ordinary(N, 2, dtype="float32")
    frame, step = pd.DataFrame(X, columns=["a", "b"]), blr.Prior.from_root(0.25, ROOT[:2, :1])
    path = blr.rolling(frame, y, FLAT, 0.5, drift=step, elapsed=ELAPSED)
    blr.save(tmp_path / "path.npz", path)
    for back in blr.load(tmp_path / "path.npz"), pickle.loads(pickle.dumps(path)):
        jax.tree.map(assert_array_equal, back.smoothed, path.smoothed)
        swapped = blr.predict(back.smoothed[0], frame[["b", "a"]])
        assert_array_equal(swapped.mean, blr.predict(path.smoothed[0], X).mean)

    old = Path(__file__).parents[1] / "version2/models/drift.npz"
    for path in blr.load(old), pickle.loads(old.with_suffix(".pickle").read_bytes()):
        with pytest.raises(ValueError, match="did not keep the step, so fit it again"):
            _ = path.smoothed


def test_bad_arguments():
    run = lambda **options: blr.rolling(*ordinary(4, 2), blr.Prior(), 1.0, **options)
    with pytest.raises(ValueError, match="smoothed needs a drift"):
        _ = run(window=2).smoothed
    with pytest.raises(ValueError, match="Give drift too"):
        run(elapsed=np.ones(4))
    for elapsed, error, words in [
        (np.ones(3), ValueError, r"one value per row, of shape \(4,\)"),
        ([0, 1, -1, np.inf], ValueError, "negative or not finite at index 2, 3. Sort"),
        (np.ones(4, "m8[D]"), TypeError, "Divide by a unit"),
    ]:
        with pytest.raises(error, match=words):
            run(drift=blr.Prior(), elapsed=elapsed)
