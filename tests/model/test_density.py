"""The density of the weights, its entropy and the divergence, against SciPy and 60 digits."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxblr as blr
from jaxblr._linalg import triangular
from jaxblr._model import divergence, student
from jaxblr._model.factor import Triangles

from .. import exact
from ..problems import hard, ordinary

pytestmark = pytest.mark.usefixtures("x64")

X, Y = ordinary(9, 3, (2,))
y, KEY = Y[:, 0], jax.random.key(0)
MEAN, PINNED = np.full(3, 0.25), np.array([1.5, 0.0, 2.0])
ROOT = np.array([[1.0, 0.5, 0.0], [-2.0, 0.25, 1.0], [0.5, 3.0, -1.0]])
CENTRING = np.eye(3) - 1 / 3


def fit(prior, dof=np.inf, sigma=0.7, X=X, y=y):
    return blr.fit(X, y, prior, sigma, noise_dof=dof)


def on_support(post):
    """SciPy's distribution in an orthonormal basis of the support, and that basis."""
    dof = float(post.dof)
    values, vectors = np.linalg.eigh(post.cov * (1 - 2 / dof))
    basis, values = vectors[:, values > 1e-12], values[values > 1e-12]
    if dof == np.inf:
        return stats.multivariate_normal(post.mean @ basis, np.diag(values)), basis
    return stats.multivariate_t(post.mean @ basis, np.diag(values), dof), basis


def gaussian_kl(mean, cov, other_mean, other_cov):
    """The textbook formula, in 60 digits."""
    A, B = (mp.matrix(exact.mpf(a).tolist()) for a in (cov, other_cov))
    shift, ratio = mp.matrix((exact.mpf(mean) - exact.mpf(other_mean)).tolist()), B**-1 * A
    trace = sum(ratio[i, i] for i in range(len(mean)))
    return float(trace - len(mean) - mp.log(mp.det(ratio)) + (shift.T * B**-1 * shift)[0]) / 2


PRIORS = {
    "independent": lambda: blr.Prior(MEAN, [1.5, 0.1, 2.0]),
    "flat and pinned": lambda: blr.Prior(MEAN, [np.inf, 0.0, 2.0]),
    "full": lambda: blr.Prior.from_root(MEAN, ROOT),
    "a plane": lambda: blr.Prior.from_cov(MEAN, ROOT[:, :2] @ ROOT[:, :2].T),
    "dependent columns": lambda: blr.Prior.from_root(MEAN, CENTRING * [[1], [3], [0.2]]),
    "a flat direction": lambda: blr.Prior.from_precision(MEAN, 3 * np.eye(3) - 1),
}


@pytest.mark.parametrize("name", PRIORS)
def test_log_prob_and_entropy(name):
    for dof in np.inf, 2.5, 5e3:
        post = fit(PRIORS[name](), dof)
        (law, basis), w = on_support(post), blr.sample(KEY, post, (2, 2))
        assert_allclose(post.log_prob(w), law.logpdf(w @ basis), rtol=1e-9)
        assert_allclose(post.entropy, law.entropy(), rtol=1e-8)
        moved = post.log_prob(w + 1e-9)
        assert (moved == -np.inf).all() if basis.shape[1] < 3 else np.isfinite(moved).all()


def test_a_null_space_that_has_left_its_prior():
    prior = PRIORS["dependent columns"]()
    post = blr.discount(
        blr.drift(fit(prior), blr.Prior.from_root(0.0, CENTRING * [[1], [3], [0.2]])), 0.5
    )
    (law, basis), w = on_support(post), blr.sample(KEY, post, (2, 2))
    assert_allclose(post.log_prob(w), law.logpdf(w @ basis), rtol=1e-9)


def test_everything_pinned_and_bad_values():
    prior = blr.Prior(MEAN, np.zeros(3))
    post, w = fit(prior, 3.0), MEAN + np.reshape([0, 1, np.inf, np.nan], (2, 2, 1))
    assert_allclose(post.log_prob(w).ravel(), [0, -np.inf, -np.inf, np.nan], atol=1e-14)
    assert_allclose([post.entropy, blr.kl(post, prior), blr.kl(post, post)], 0, atol=1e-14)


def test_float32_draws_stay_on_the_support():
    with jax.enable_x64(False):
        prior = blr.Prior.from_root(100.0, np.float32(CENTRING * 30))
        post = fit(prior, X=np.float32(X), y=np.float32(y))
        densities, entropy = post.log_prob(blr.sample(KEY, post, 4000)), post.entropy
    assert densities.dtype == entropy.dtype == np.float32
    assert_allclose(entropy, fit(blr.Prior.from_root(100.0, CENTRING * 30)).entropy, rtol=1e-5)
    assert abs(densities.mean() + entropy) < 4 / 4000**0.5


def test_outputs_are_summed_and_batches_are_not():
    prior = blr.Prior(0.25, np.stack([PINNED, [1.0, 2.0, 3.0]], 1))
    targets = np.stack([Y, Y[::-1], Y * np.nan])
    posts = jax.vmap(lambda Y: fit(prior, 4.0, y=Y))(targets)
    w = jnp.stack([posts.mean, posts.mean * np.array([[1.1], [1], [0.9]])])
    found = posts.log_prob(w), posts.entropy, blr.kl(posts, prior)
    assert [a.shape for a in found] == [(2, 3), (3,), (3,)]
    assert all(np.isnan(a[..., 2]).all() for a in found)
    expected = np.zeros(3)
    for k in range(2):
        own = blr.Prior(MEAN, prior.scale[:, k])
        post = fit(own, 4.0, y=targets[1, :, k])
        law, basis = on_support(post)
        expected += law.logpdf(w[1, 1, :, k] @ basis), law.entropy(), blr.kl(post, own)
    assert_allclose([found[0][1, 1], found[1][1], found[2][1]], expected)


@pytest.mark.parametrize("name", ["independent", "full", "a plane", "dependent columns"])
def test_the_evidence_is_the_elbo_of_the_posterior(name):
    prior = PRIORS[name]()
    post = fit(prior)
    misfit = stats.norm(X @ post.mean, 0.7).logpdf(y).sum() - (X @ post.cov * X).sum() / 0.98
    assert_allclose(misfit - blr.kl(post, prior), post.log_evidence, rtol=1e-11)


@pytest.mark.parametrize("name", ["years", "degree 6"])
def test_badly_scaled_columns(name):
    X, y, scale, sigma = hard(name)
    with jax.enable_x64(False):
        p = blr.fit(X, y, blr.Prior(0, scale), sigma)
        q = blr.fit(X, y, blr.Prior(0, scale), sigma, mask=np.arange(len(X)) > 0)
        found = blr.kl(p, q), p.entropy
    a, b = exact.fit(X, y, 0, scale, sigma), exact.fit(X[1:], y[1:], 0, scale, sigma)
    entropy = mp.log(mp.det(2 * mp.pi * mp.e * mp.matrix(a.scale_matrix.tolist()))) / 2
    truth = gaussian_kl(a.mean, a.scale_matrix, b.mean, b.scale_matrix)
    assert_allclose(found, [truth, float(entropy)], rtol=1e-3)


def test_close_posteriors_keep_their_digits():
    scale = np.array([1.5, 0.1, 2.0])
    p, a = fit(blr.Prior(MEAN, scale)), exact.fit(X, y, MEAN, scale, 0.7)
    assert blr.kl(p, p) == 0
    for sigma in 0.7 + 10.0 ** -np.arange(11):
        b = exact.fit(X, y, MEAN, scale, sigma)
        truth = gaussian_kl(a.mean, a.scale_matrix, b.mean, b.scale_matrix)
        assert_allclose(blr.kl(p, fit(blr.Prior(MEAN, scale), sigma=float(sigma))), truth, 1e-4)


def test_other_supports_and_flat_priors_are_infinitely_far():
    diagonal = lambda *scale: blr.Prior(MEAN, np.array(scale))
    for prior, other in [
        (diagonal(1.0, 1, 1), diagonal(1.0, 0, 1)),
        (diagonal(1.0, 0, 1), diagonal(1.0, 1, 1)),
        (diagonal(1.0, 0, 1), diagonal(0.0, 1, 1)),
        (diagonal(1.0, 0, 1), blr.Prior(MEAN + 1e-6, PINNED)),
        (diagonal(1.0, 1, 1), diagonal(1.0, 1, np.inf)),
        (PRIORS["a plane"](), PRIORS["dependent columns"]()),
    ]:
        assert blr.kl(fit(prior), other) == np.inf


def one_weight(mean, scale, dof):
    return blr.fit(X[:0, :1], y[:0], blr.Prior(mean, scale), 1.0, noise_dof=dof)


@pytest.mark.parametrize(
    ("dof", "other_dof", "shift", "ratio"),
    [
        (5.0, 3.0, 1.0, 2.0),
        (0.05, 0.3, 30.0, 1e-6),
        (1.0, 1e6, 0.0, 1.0),
        (1e9, 0.01, 1e4, 1e3),
        (np.inf, 4.0, 2.0, 0.1),
        (1e7, 1e12, 0.5, 0.5),
        (4.0, np.inf, 1.0, 3.0),
    ],
)
def test_student_t_divergence_in_one_dimension(dof, other_dof, shift, ratio):
    def log_density(t, nu):
        nu = mp.mpf(min(nu, 1e15))
        constant = mp.loggamma((nu + 1) / 2) - mp.loggamma(nu / 2) - mp.log(nu * mp.pi) / 2
        return lambda x: constant - (nu + 1) / 2 * mp.log1p(t(x) ** 2 / nu)

    with mp.workdps(40):
        p = log_density(mp.sinh, dof)
        q = log_density(lambda x: shift + ratio * mp.sinh(x), other_dof)
    with mp.workdps(12):
        integrand = lambda x: mp.exp(p(x)) * mp.cosh(x) * (p(x) - q(x) - mp.log(ratio))
        peak = np.arcsinh(-shift / ratio)
        truth = mp.quad(integrand, sorted({-1000, -30, -3, 0, 3, 30, 1000, peak}))
    post = one_weight(shift, ratio, dof)
    assert_allclose(blr.kl(post, one_weight(0.0, 1.0, other_dof)), float(truth), rtol=1e-6)
    assert 0 <= blr.kl(post, post) < 1e-13


def test_student_t_divergence_by_monte_carlo():
    prior = blr.Prior(MEAN, PINNED)
    p, q = fit(prior, 1.0, y=Y), fit(prior, 3.0, np.array([1.0, 0.4]), X[:5], Y[:5])
    w = blr.sample(KEY, p, 200_000)
    gains = p.log_prob(w) - q.log_prob(w)
    assert abs(blr.kl(p, q) - gains.mean()) < 4 * gains.std() / len(w) ** 0.5
    assert blr.kl(one_weight(0.0, 1.0, 2.0), blr.Prior()) == np.inf


def assert_derivative(function, *values):
    """Reverse mode against a difference, along a random direction that leaves zeros alone."""
    rng, both = np.random.default_rng(0), jax.jit(jax.value_and_grad(function))
    steps = [1e-6 * a * rng.normal(size=np.shape(a)) for a in values]
    ends = [both([a + sign * step for a, step in zip(values, steps)]) for sign in (1, 0, -1)]
    change = sum((gradient * step).sum() for gradient, step in zip(ends[1][1], steps))
    assert_allclose(change, (ends[0][0] - ends[2][0]) / 2, rtol=1e-6)
    return ends[1][1]


def test_gradients_at_a_pinned_weight():
    def total(values):
        scale, sigma, dof, w = values
        prior = blr.Prior(MEAN, scale)
        post = fit(prior, dof, sigma)
        return post.log_prob(jnp.insert(w, 1, 0.25)) + 2 * post.entropy + 4 * blr.kl(post, prior)

    assert assert_derivative(total, PINNED, 0.7, 3.0, np.array([0.1, -0.5]))[0][1] == 0


@pytest.mark.slow
def test_gradients_in_a_singular_root():
    def total(values):
        prior = blr.Prior.from_root(MEAN, values[0] @ CENTRING[:2])
        post = fit(prior)
        return post.entropy + 2 * blr.kl(post, prior) + post.log_prob(MEAN + values[0][:, 0])

    assert_derivative(total, ROOT[:, :2])


@pytest.mark.slow
def test_gradients_of_the_quadrature_where_eigenvalues_repeat():
    def total(values):
        mean, root, dof, other_dof = values
        p = blr.init(3, blr.Prior.from_root(mean, root - ROOT + np.eye(3)), 1.0, noise_dof=dof)
        return blr.kl(p, blr.init(3, blr.Prior(0.0, 2.0), 1.0, noise_dof=other_dof))

    assert_derivative(total, MEAN, ROOT, 3.0, 5.0)


class Wider(NamedTuple):
    """The factor of `Repacked`, whose draws take one more number than they need."""

    inner: Triangles

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def colour(self, t):
        return self.inner.colour(jnp.linalg.qr(X[:4])[0].T @ t)


class Repacked(NamedTuple):
    """A form that shows nothing but the interface."""

    packed: jax.Array
    updated = None

    def width(self, d):
        return d + 1

    def factor(self, post):
        return Wider(Triangles(post._basis, triangular.unpack(self.packed)[None]))


def test_another_form_in_blocks(monkeypatch):
    prior = blr.Prior(MEAN, PINNED)
    p, q = fit(prior, 4.0), fit(prior, 2.0, 1.5)
    answers = lambda p, q: [p.entropy, blr.kl(p, prior), blr.kl(p, q), blr.kl(p, fit(prior))]
    repacked = lambda a: dataclasses.replace(
        a, _state=a._state._replace(factor=Repacked(a._state.factor))
    )
    expected = answers(p, q)
    monkeypatch.setattr(divergence, "_BLOCK", 8)
    assert_allclose(answers(repacked(p), repacked(q)), expected, rtol=1e-12)


def test_refusals(monkeypatch):
    prior = blr.Prior(MEAN, PINNED)
    post = fit(prior, 4.0)
    batch = lambda n: jax.tree.map(lambda a: np.stack([a] * n), post)
    for call, error, message in [
        (lambda: post.log_prob(np.zeros((3, 1))), ValueError, r"w must have the shape \(3,\)"),
        (lambda: blr.kl(prior, post), TypeError, "blr.init makes one"),
        (lambda: blr.kl(post, post.mean), TypeError, "other must be a jaxblr.Posterior or"),
        (lambda: blr.kl(post, blr.Prior(MEAN[:2])), ValueError, r"shape \(3,\) of post's"),
        (lambda: blr.kl(batch(2), batch(3)), ValueError, "do not broadcast"),
    ]:
        with pytest.raises(error, match=message):
            call()
    for limit in "MAX_HELD", "MAX_VISITED":
        monkeypatch.setattr(divergence, limit, 8)
        with pytest.raises(ValueError, match="9 covariances, but takes at most 8"):
            blr.kl(post, post)


@pytest.mark.parametrize("n", [1, 6, 1000])
@pytest.mark.parametrize("dof", [0, 2e-8, 0.9, 2, 15, 16, 2e3, 2e15, 1e40])
def test_the_constant_of_a_student_t_has_all_its_digits(x64, dof, n):
    with mp.workdps(60):
        a, h = mp.mpf(dof) / 2, mp.mpf(n) / 2
        normaliser = a * mp.log(a) - mp.loggamma(a) if dof else 0
        truth = normaliser + mp.loggamma(a + h) - (a + h) * mp.log(a + 1)
        truth -= h * mp.log(2 * mp.pi)
    found = student.log_density(jnp.float64(2), n, jnp.float64(dof))
    assert_allclose(found, float(truth), 2e-14)
