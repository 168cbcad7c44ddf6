"""One learned scale, where rounding or a second peak could pass for something else."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxblr as blr

pytestmark = pytest.mark.filterwarnings("ignore:ILL_CONDITIONED")


def test_a_small_residual_beside_collinear_columns_is_no_repeat():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 6, 5)) * np.logspace(0, -4, 5) @ stats.ortho_group.rvs(5, 1, rng)
    y = X.sum(2) + 0.02 * rng.normal(size=(100, 6))
    post = jax.vmap(blr.learn)(X.astype("float32"), y.astype("float32")).posterior
    assert (post.dof == 6).sum() >= 99


def test_flat_weights_that_take_every_row_leave_the_scale_nothing(x64):
    """The prior is then the same, however collinear the flat columns are."""
    rng = np.random.default_rng(0)
    X, y, prior = (
        rng.normal(size=(9, 5)),
        rng.normal(size=9),
        blr.Prior(scale=[np.inf] * 3 + [1, 1]),
    )
    close = X @ np.eye(5)[[0, 0, 0, 3, 4]].T + X * [0, 1e-6, 1e-6, 0, 0]
    learn = lambda X: blr.learn(X, y, prior, 1.0, weights=1.0 * (np.arange(9) < 3)).posterior
    assert_allclose(learn(close).scale[3:], learn(X).scale[3:], 1e-6)


@pytest.mark.parametrize("z", [3.6, 3.65, 3.7])
def test_two_peaks_far_apart(x64, z):
    """Ten columns are 1e-20 of the first. Either they are all noise, or they carry signal."""
    lengths, targets = np.r_[1, np.full(10, 1e-20)], np.r_[3, np.full(10, z), 1]
    X = np.vstack([np.diag(lengths), np.zeros(11)])
    ratios = np.exp(np.linspace(-40, 140, 9001))[:, None]
    growth = 1 + ratios * lengths**2
    heights = -(np.log(growth) + targets[:11] ** 2 / growth).sum(1) / 2
    weights = special.softmax(heights - np.log1p(12 / ratios[:, 0]) / 2)
    means = ratios / growth * lengths * targets[:11]
    mean = weights @ means
    sd = np.sqrt(weights @ (ratios / growth + (means - mean) ** 2))
    assert 0.02 < weights[ratios[:, 0] > 1e20].sum() < 0.98

    post = blr.learn(X, targets, sigma_y=1.0).posterior
    assert_allclose(post.mean / sd, mean / sd, atol=0.05)
    assert_allclose(post.std, sd, 0.05)


def test_one_outputs_repeats_leave_the_others_intervals(x64):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(3, 20)), rng.normal(size=(3, 330))
    X, Y[:, 0] = X - X.mean(0), Y[:, 0] - Y[:, 0].mean()
    width = lambda post: stats.t.ppf(0.975, post.dof) * post.scale
    together = blr.learn(X, Y).posterior
    for k in 0, 1:
        alone = blr.learn(X, Y[:, k]).posterior
        assert alone.dof == 2 + k
        assert_allclose(together.mean[:, k], alone.mean, 1e-6)
        assert_allclose(width(together)[:, k], width(alone), 0.03)


@pytest.mark.accuracy
@pytest.mark.parametrize(
    "name, kind, seeds",
    [
        ("integrated scale", (5, "float64", "unknown"), [19007097]),  # a peak beyond rounding
        ("outputs, spectral", (20, "float32", "known"), [15000013]),  # variances that underflow
        ("drift", (5, "float64", "unknown"), range(64, 72)),  # a step after a spoilt fit
    ],
)
def test_what_rounding_has_spoilt_is_not_silent(name, kind, seeds):
    pytest.importorskip("flint")
    from .. import survey

    assert "wrong" not in survey.verdicts(name, kind, seeds)


@pytest.mark.accuracy
def test_the_evidence_of_many_outputs_if_a_pivot_is_mere_rounding():
    pytest.importorskip("flint")
    from .. import survey

    assert survey.verdicts("outputs, spectral", (20, "float64", "known"), [15000746]) == "right"
