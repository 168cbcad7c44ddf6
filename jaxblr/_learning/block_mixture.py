"""The posterior of one data set, integrated over the scales of its blocks by importance sampling.

A node holds the logarithm of each block's prior variance over the noise.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .. import _backend
from .._backend import Operation
from .._linalg import triangular
from .._model import accuracy, student
from .._model.conditioning import Settings
from .._model.posterior import Posterior
from .._model.summary import Data, sizes
from . import blocks, integrated, lattice
from .components import or_one
from .integrated import Moments, Plain
from .single import Found, Task

_FEATURES_PER_LEVEL = 64, 400  # beyond each of these, a node costs so much that there are fewer


def run(data: Data, given: Settings, top: Found, plain: Plain, task: Task) -> Posterior:
    """`top` is the maximum of the evidence, where the sampling starts."""
    return _backend.run(_OPERATION, data, given, top, plain, task=task, dtype=given.sigma.dtype)


def _integrate(
    data: Data, given: Settings, top: Found, plain: Plain, task: Task, dtype: Any
) -> Posterior:
    assert task.blocks is not None and top.block_scales is not None
    given, top, plain = _backend.cast((given, top, plain), jnp.float64)
    at, (member, _) = (
        integrated.regression(data, given),
        blocks.membership(given.prior._basis, task.blocks),
    )
    (d, k), flat = at.cross.shape, given.prior._basis.flat(len(at.T))
    W, norms = integrated.apart_from_flat(at.A, flat)
    unit = jnp.sqrt(norms**2 @ member)
    at = at.changed(W / or_one(jnp.where(flat, norms, member @ unit)))
    A, eye = at.A * (norms > 0), jnp.eye(d)
    G, slope = A.T @ A, (A.T @ at.Z + at.cross).T
    n, p = jnp.maximum(at.n, 1), member.shape[1]
    signal = jnp.where(unit > 0, integrated.signal(G, flat) @ member, 1)
    centre = jnp.log(n / jnp.maximum((unit > 0).sum(), 1) / signal)
    sigma = jnp.broadcast_to(given.sigma, k)
    dof: Any = 0.0 if task.learn_noise else given.noise_dof

    def output(x: Float[Array, " P"], c: Array) -> tuple[Array, ...]:
        """The factor, the mean, rss, and the evidence's log determinant, at the log ratios x."""
        ridge = ~flat * jnp.exp(-member @ x)
        R = triangular.cholesky(G + jnp.diag(ridge))
        mean = triangular.solve(R, triangular.solve(R, slope[c][:, None], transposed=True))[:, 0]
        e = at.Z[:, c] - A @ mean
        rss = e @ e + at.rss[c] + mean @ (ridge * mean - 2 * at.cross[:, c])
        rss += accuracy.RANK_TOLERANCE**2 * or_one(at.size[c])
        return R, mean, rss, 2 * jnp.log(R.diagonal()).sum() + (member @ x).sum()

    # Start from the maximum, off its bounds, unless so few rows are spare that it fits the noise.
    learned = (top.block_scales * unit) ** 2 / jnp.exp(2 * jnp.log(top.settings.sigma).mean())
    start = jnp.log(jnp.fmin(learned, 1e30) + jnp.sqrt(member.sum(0) + 1))
    start = lax.stop_gradient(
        jnp.where((at.n >= (norms > 0).sum() + 3) & (unit > 0), start, centre)
    )
    R, _, rss, _ = jax.vmap(partial(output, start))(jnp.arange(k))
    logs = jnp.log(rss if task.learn_noise else sigma**2)

    def outputs(x: Array) -> tuple[Array, ...]:
        return jax.vmap(output)(x + (logs.mean() - logs)[:, None], jnp.arange(k))

    def height(x: Array) -> Array:
        _, _, rss, log_det = outputs(x)
        evidence = student.log_density(rss / sigma**2, at.n, dof) - log_det / 2
        return evidence.sum() + integrated.half_cauchy(x - centre).sum()

    # The information on a block's log variance is half the sum of its squared shares of precision.
    root = lax.stop_gradient(triangular.solve(R[0], eye))
    shares = 1 - (root * root).sum(1) * jnp.exp(-member @ start)
    sd = jnp.minimum(jnp.sqrt(2 / (k * shares**2 @ member)), 2)
    level = sum(d > most for most in _FEATURES_PER_LEVEL) + (p == 1)
    # The closure is evaluated with its tangents cut, since only the final weights need them.
    still, constants = jax.closure_convert(height, start)
    frozen = lambda x: still(x, *lax.stop_gradient(constants))
    nodes, weights = lattice.weighted(height, lattice.adapted(frozen, start, sd, level), level)[:2]
    origin = lax.stop_gradient(outputs(weights @ nodes)[1])

    def moments(x: Array) -> Any:
        R, mean, rss, _ = outputs(x)
        noise = sigma**2 * student.noise_ratio(rss / sigma**2, at.n, dof)
        root, apart = jax.vmap(triangular.solve, (0, None))(R, eye), mean - origin
        variance = (root * root).sum(2)
        scale = noise[:, None, None] * root @ root.mT
        return apart, apart[:, None] * apart[..., None], scale, noise, variance @ G.diagonal()

    shift, squares, scale, noise, condition = lattice.average(moments, nodes, weights)
    dof = None if dof is None else dof + at.n
    scale += integrated.deflation(dof) * (squares - shift[:, None] * shift[..., None])
    accurate = accuracy.rounding(d) * condition.max() < accuracy.limits(dtype, d).variance_error
    found = Moments(origin + shift, scale, noise)
    return integrated.of_moments(at, found, dof, plain, accurate, dtype)


def _declare(data: Data, given: Settings, *_: Any, task: Task, dtype: Any) -> Posterior:
    unknown = task.learn_noise or given.noise_dof is not None
    return integrated.stored_type(sizes(data)[1], task.outputs, unknown, dtype)


_OPERATION = Operation(_integrate, _declare)
