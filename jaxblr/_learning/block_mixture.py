"""The posterior of one output, integrated over the scales of its blocks by importance sampling.

A node holds the logarithm of each block's prior variance over the noise.
"""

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
from .integrated import FLAT_TAIL, HALF_CAUCHY, Mixture, Plain
from .single import Found, Task
from .spectrum import or_one

_FEATURES_PER_LEVEL = 64, 400  # beyond each of these, a node costs so much that there are fewer
_RANK_RIDGE = 1e-10  # relative to a column's square, for counting the directions that rows see


def run(data: Data, given: Settings, top: Found, plain: Plain, task: Task) -> Posterior:
    """`top` is the maximum of the evidence, where the sampling starts."""
    return _backend.run(_OPERATION, data, given, top, plain, task=task, dtype=given.sigma.dtype)


def _ranks(G: Float[Array, "D D"], member: Float[Array, "D P"]) -> Float[Array, " P"]:
    """How many directions each block adds to the others' span, with shared ones split."""
    ridge = _RANK_RIDGE * or_one(G.diagonal())
    root = triangular.solve(triangular.cholesky(G + jnp.diag(ridge)), jnp.eye(len(G)))
    return (1 - (root * root).sum(1) * ridge) @ member


def _integrate(
    data: Data, given: Settings, top: Found, plain: Plain, task: Task, dtype: Any
) -> Posterior:
    assert task.blocks is not None and top.block_scales is not None
    given, top, plain = _backend.cast((given, top, plain), jnp.float64)
    at = integrated.regression(data, given)
    member = blocks.membership(given.prior._basis, task.blocks)[0]
    (d, p), n, flat = member.shape, at.n - plain.repeats, given.prior._basis.flat(len(at.W))
    W, norms = integrated.apart_from_flat(at.A, flat)
    unit = jnp.sqrt(norms**2 @ member)
    units = or_one(jnp.where(flat, norms, member @ unit))
    at = at.changed(W / units)
    at, eye = at._replace(A=at.A * (norms > 0)), jnp.eye(d)
    G, slope = at.A.T @ at.A, at.A.T @ at.z + at.cross
    signal = jnp.where(unit > 0, integrated.signal(G, flat) @ member, 1)
    centre = jnp.log(jnp.maximum(n, 1) / jnp.maximum((unit > 0).sum(), 1) / signal)
    known = jnp.inf if given.noise_dof is None else given.noise_dof
    sigma, prior_dof = given.sigma, jnp.float64(0 if task.learn_noise else known)

    # Under a flat tail, a direction that no row sees has a variance only beside three that some do.
    ranks, columns = _ranks(lax.stop_gradient(G), member), (norms > 0) @ member
    spare = n > ranks.sum() + 0.5
    finite = (ranks > 2.5) | ((ranks > columns - 0.5) & (columns > 0))
    power = jnp.where(spare & finite, FLAT_TAIL, HALF_CAUCHY)

    def fit(x: Float[Array, " P"]) -> tuple[Array, ...]:
        """The factor, the mean, rss, and the evidence's log determinant, at the log ratios x."""
        ridge = ~flat * jnp.exp(-member @ x)
        R = triangular.cholesky(G + jnp.diag(ridge))
        mean = triangular.solve(R, triangular.solve(R, slope[:, None], transposed=True))[:, 0]
        rss = at.squares(mean) + ridge @ mean**2 + accuracy.RANK_TOLERANCE**2 * or_one(at.size)
        return R, mean, rss, 2 * jnp.log(R.diagonal()).sum() + (member @ x).sum()

    def height(x: Array) -> Array:
        _, _, rss, log_det = fit(x)
        evidence = student.log_density(rss / sigma**2, n, prior_dof) - log_det / 2
        return evidence + integrated.hyperprior(x - centre, power).sum()

    # Start from the maximum, off its bounds, unless no rows are spare and it fits the noise.
    learned = (top.block_scales * unit / top.settings.sigma) ** 2
    start = jnp.log(jnp.fmin(learned, 1e30) + jnp.sqrt(member.sum(0) + 1))
    start = lax.stop_gradient(jnp.where(spare & (unit > 0), start, centre))
    # The information on a block's log variance is half the sum of its squared shares of precision.
    root = lax.stop_gradient(triangular.solve(fit(start)[0], eye))
    shares = 1 - (root * root).sum(1) * jnp.exp(-member @ start)
    sd = jnp.minimum(jnp.sqrt(2 / (shares**2 @ member)), 2)
    level = sum(d > most for most in _FEATURES_PER_LEVEL) + (p == 1)
    # The closure is evaluated with its tangents cut, since only the final weights need them.
    still, constants = jax.closure_convert(height, start)
    frozen = lambda x: still(x, *lax.stop_gradient(constants))
    nodes, weights = lattice.weighted(height, lattice.adapted(frozen, start, sd, level), level)[:2]
    origin = lax.stop_gradient(fit(weights @ nodes)[1])

    def moments(x: Array) -> Any:
        R, mean, rss, _ = fit(x)
        noise = sigma**2 * student.noise_ratio(rss / sigma**2, n, prior_dof)
        root, apart = triangular.solve(R, eye), mean - origin
        condition = (root * root).sum(1) @ G.diagonal()
        return apart, jnp.outer(apart, apart), noise * root @ root.T, noise, condition

    shift, squares, scale, noise, condition = lattice.average(moments, nodes, weights)
    scale += integrated.deflation(prior_dof + n) * (squares - jnp.outer(shift, shift))
    R = integrated.inverse_factor(triangular.cholesky(scale) @ at.W.T)
    ratios = jnp.exp(jnp.where(weights[:, None] > 0, nodes, 0))
    ratio = member @ integrated.central(weights[:, None], ratios, 1 / jnp.maximum(ranks, 1))
    found = Mixture(at.W @ (origin + shift), R, noise, prior_dof + n, or_one(ratio) / units**2)
    accurate = accuracy.rounding(d) * condition < accuracy.limits(dtype, d).variance_error
    return integrated.of_mixture(found, given, n, at.size, plain, accurate, dtype)


def _declare(data: Data, given: Settings, *_: Any, task: Task, dtype: Any) -> Posterior:
    d = sizes(data)[1]
    return integrated.stored_type(d, (d,), given.prior._root is not None, dtype)


_OPERATION = Operation(_integrate, _declare)
