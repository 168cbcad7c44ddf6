"""The hierarchical models that learning integrates over, for NumPyro's NUTS."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS


def _flat(name, *shape):
    return numpyro.sample(name, dist.ImproperUniform(dist.constraints.real, (), shape))


def _noise(sigma):
    return jnp.exp(_flat("log_sigma")) if sigma is None else sigma


def _scale_and_noise(X, sigma, ard):
    """The root r of a signal-to-noise ratio is half-Cauchy, or with spare rows has a flat tail.

    ARD's are half-Cauchy, times a global scale. That is a power of 2, and is summed out.
    """
    (n, d), sigma = X.shape, _noise(sigma)
    squares = d * (X * X).sum(0) if ard else (X * X).sum()
    log_r = _flat("log_r", *np.shape(squares))
    density = lambda x, power: x - power * jax.nn.softplus(2 * x)
    if ard:
        logs = np.log(2) * np.arange(50)
        local = density(log_r[:, None] - logs, 1).sum(0)
        numpyro.factor("r", jax.nn.logsumexp(local if n > d else local - logs))
    else:
        numpyro.factor("r", density(log_r, 0.5 if n > d else 1))
    return sigma * jnp.exp(log_r) * jnp.sqrt(n / squares), sigma


def one_data_set(X, y, sigma=None, ard=False):
    d, (scale, sigma) = X.shape[1], _scale_and_noise(X, sigma, ard)
    w = numpyro.deterministic("w", scale * numpyro.sample("z", dist.Normal().expand([d])))
    numpyro.sample("y", dist.Normal(X @ w, sigma), obs=y)


def wide_data_set(X, y, sigma=None, ard=False):
    """The model of `one_data_set`, in a form that NUTS can explore with fewer rows than features.

    There the noise may be tiny, which confines the weights to a funnel that NUTS rarely enters.
    So the weights are integrated out, and then drawn by conditioning a draw from the prior on y.
    """
    (n, d), (scale, sigma) = X.shape, _scale_and_noise(X, sigma, ard)
    K = X * scale**2 @ X.T + sigma**2 * jnp.eye(n)
    numpyro.sample("y", dist.MultivariateNormal(jnp.zeros(n), K), obs=y)
    z = numpyro.sample("z", dist.Normal().expand([d + n]))
    w, noise = scale * z[:d], sigma * z[d:]
    numpyro.deterministic("w", w + scale**2 * (X.T @ jnp.linalg.solve(K, y - X @ w - noise)))


def groups(X, y, ids, weights, sigma=None):
    """A root of the covariance is matrix-Cauchy, where the average row has unit covariance.

    The last group has no rows, and the population's mean follows it.
    """
    (n, d), sigma, count = X.shape, _noise(sigma), int(ids.max()) + 2
    unit, root = np.linalg.inv(np.linalg.cholesky(X.T * weights @ X / n)).T, _flat("root", d, d)
    numpyro.factor("cauchy", -d * jnp.linalg.slogdet(jnp.eye(d) + root @ root.T)[1])
    mean, z = _flat("mean", d), numpyro.sample("z", dist.Normal().expand([count, d]))
    w = mean + sigma * z @ (unit @ root).T
    numpyro.deterministic("w", jnp.vstack([w, mean]))
    numpyro.sample("y", dist.Normal((X * w[ids]).sum(1), sigma / np.sqrt(weights)), obs=y)


def sampler(model, *args, draws=4000, **options):
    """A compiled function from a key to draws of the weights."""

    def run(key):
        kernel = NUTS(model, target_accept_prob=0.95)
        mcmc = MCMC(kernel, num_warmup=1000, num_samples=draws, progress_bar=False)
        mcmc.run(key, *args, **options)
        return mcmc.get_samples()["w"]

    return jax.jit(run)


def small_data_set(n, d, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, X @ (rng.normal(size=d) * 0.5 ** np.arange(d)) + rng.normal(size=n)


def small_groups(count, rows, seed=0):
    """X, y, the group of each row and its weight."""
    rng, ids = np.random.default_rng(seed), np.arange(count * rows) // rows
    X = np.column_stack([ids**0, rng.normal(size=len(ids))])
    w = [2, -1] + [1, 0.5] * rng.normal(size=(count, 2))
    return X, (X * w[ids]).sum(1) + rng.normal(size=len(ids)), ids, np.ones(len(ids))


# The effects of coaching and their standard errors, from Rubin (1981). The noise is known to be 1.
_EFFECTS, _ERRORS = np.array([[28.0, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])
EIGHT_SCHOOLS = np.ones((8, 1)), _EFFECTS, np.arange(8), _ERRORS**-2
