"""The posterior of ARD, integrated over each weight's scale while the others are held.

Each scale is held at the value that shrinks its weight as much as its integral does on average.
The law of total variance then adds the variance of that shrinkage to the covariance. Columns that
could take each other's place add the variance of that choice too.
`cpp/learning/relevance_mixture.cc` is the same in C++.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax, nn
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from .. import _backend
from .._backend import Kernel, Operation
from .._linalg import triangular
from .._model import accuracy, student
from .._model.conditioning import Settings
from .._model.posterior import Posterior
from .._model.summary import Data, sizes
from . import integrated, spectrum
from .integrated import FLAT_TAIL, HALF_CAUCHY, Mixture, Plain
from .single import Task
from .spectrum import NOISE_FLOOR, or_one

Weights = Float[Array, " D"]

_MAX_NATIVE_FEATURES = 319  # beyond that, the JAX path's LAPACK is faster than the kernel


class _Schedule(NamedTuple):
    rounds: int = 12
    damping: float = 0.8
    nodes: int = 32
    below: float = 9  # how far the grid of a log variance reaches beyond its problem's scales
    above: float = 10
    least_precision: float = 1e-14  # of the data on a weight, relative to the hyperprior's centre
    flat_share: float = 0.02  # of the flat tail beside the half-Cauchy: see `_hyperprior`


_SCHEDULE = _Schedule()


def run(data: Data, given: Settings, top: Settings, plain: Plain, task: Task) -> Posterior:
    """`top` is the maximum of the evidence, from which the rounds start."""
    return _backend.run(_OPERATION, data, given, top, plain, task=task, dtype=given.sigma.dtype)


class _Fit(NamedTuple):
    mean: Weights
    cov: Float[Array, "D D"]  # over the noise
    noise: Float[Array, ""]


def _hyperprior(x: Float[Array, "M D"], spare: Bool[Array, ""]) -> Float[Array, "M D"]:
    """A half-Cauchy whose tail turns flat far out, if there are spare rows.

    A flat tail for every weight would let them fit the noise of a few spare rows at no cost.
    """
    share = jnp.where(spare, _SCHEDULE.flat_share, 0)
    flat = integrated.hyperprior(x, FLAT_TAIL) + jnp.log(share)
    return jnp.logaddexp(integrated.hyperprior(x, HALF_CAUCHY), flat)


def _shrinkage(fit: _Fit, ridge: Weights, centre: Weights, spare: Array) -> tuple[Weights, Weights]:
    """Integrate each weight's scale, given what the data and the other priors say of that weight.

    Returns the `central` ratios, and the variance of each weight's mean over its scale.
    """
    variance = fit.cov.diagonal()
    precision = jnp.maximum(1 / variance - ridge, _SCHEDULE.least_precision / centre)
    estimate = fit.mean / variance / precision  # its variance is the noise over `precision`
    low = jnp.log(jnp.minimum(centre, 1 / precision)) - _SCHEDULE.below
    high = jnp.log(jnp.maximum(centre, 1 / precision + estimate**2 / fit.noise)) + _SCHEDULE.above
    x = jnp.linspace(low, high, _SCHEDULE.nodes)
    left = 1 / (1 + precision * jnp.exp(x))  # the share of the estimate that shrinkage takes away
    heights = (jnp.log(left) - estimate**2 * precision / fit.noise * left) / 2
    weights = nn.softmax(heights + _hyperprior(x - jnp.log(centre), spare), 0)
    excess = (weights * (estimate * (left - (weights * left).sum(0))) ** 2).sum(0)
    return integrated.central(weights, jnp.exp(x), precision), excess


def _rivalry(fit: _Fit, ridge: Weights, useful: Bool[Array, " D"]) -> tuple[Weights, Array]:
    """The chance that a weight has swapped scales with one that is shrunk more, and its effect.

    A swap leaves the hyperprior as it is, and changes the precision in two entries. What it gains
    beyond those two changes alone is what holding the other scales has missed. Returns a and B,
    such that the swaps move the mean by cov a, with the covariance cov B cov.
    """
    C, change = fit.cov, ridge - ridge[:, None]  # of weight i's ridge, if it takes that of j
    pair = useful & useful[:, None] & (change > 0)
    change = jnp.where(pair, change, 0)
    mi, mj, Ci, Cj = fit.mean[:, None], fit.mean, C.diagonal()[:, None], C.diagonal()
    growth_i, growth_j = 1 + change * Ci, jnp.maximum(1 - change * Cj, accuracy.EPS)
    det = growth_i * growth_j + (change * C) ** 2
    ai = -change * (growth_j * mi + change * C * mj) / det
    aj = change * (growth_i * mj - change * C * mi) / det
    together = ((ai * mi + aj * mj) / fit.noise - jnp.log(det)) / 2
    fitted = change * (mj**2 / growth_j - mi**2 / growth_i) / fit.noise
    alone = (fitted - jnp.log(growth_i * growth_j)) / 2
    together = jnp.minimum(together, 0)  # a better swap has equal odds, since it is only a sign
    odds = jnp.where(pair, jnp.exp(together) - jnp.exp(jnp.minimum(alone, together)), 0)
    p = odds / (1 + odds.sum(1, keepdims=True))

    moves = p * aj + jnp.diag((p * ai).sum(1))  # row i holds the expected a of weight i's choice
    squares = jnp.diag((p * ai**2).sum(1) + (p * aj**2).sum(0)) + p * ai * aj + (p * ai * aj).T
    return moves.sum(0), squares - moves.T @ moves


def _log_inflation(dof: Float[Array, ""]) -> Float[Array, ""]:
    """The log of a Student-t's variance over its squared scale, as a series that stays finite."""
    inverse = 1 / jnp.maximum(dof, 1)
    return 2 * inverse + 4 / 3 * inverse**2


def _integrate(
    data: Data, given: Settings, top: Settings, plain: Plain, task: Task, dtype: DTypeLike
) -> Posterior:
    given, top, plain = _backend.cast((given, top, plain), jnp.float64)
    regression = integrated.regression(data, given)
    d, n = len(regression.W), regression.n - plain.repeats
    flat, size = given.prior._basis.flat(d), or_one(regression.size)
    W, norms = integrated.apart_from_flat(regression.A, flat)
    useful = (norms > 0) & ~flat
    units = jnp.where(norms > 0, norms, or_one(jnp.where(flat, 0, norms).max()))
    regression = regression.changed(W / units)
    regression = regression._replace(A=jnp.where(norms > 0, regression.A, 0))
    G, slope = regression.A.T @ regression.A, regression.A.T @ regression.z + regression.cross
    signal = jnp.where(useful, integrated.signal(G, flat), 1)
    spare, count = n > useful.sum(), jnp.maximum(useful.sum(), 1)
    # Without spare rows the data cannot overrule a narrow hyperprior, so it is wider there.
    centre = jnp.maximum(n, 1) / jnp.where(spare, count, jnp.sqrt(count)) / signal
    known = jnp.inf if given.noise_dof is None else given.noise_dof
    prior_dof = jnp.float64(0 if task.learn_noise else known)

    def fit(ridge: Weights) -> _Fit:
        root = triangular.solve(triangular.cholesky(G + jnp.diag(ridge)), jnp.eye(d))
        cov = root @ root.T
        mean = cov @ slope
        rss = regression.squares(mean) + ridge @ mean**2
        noise = given.sigma**2 * student.noise_ratio(rss / given.sigma**2, n, prior_dof)
        exact = task.learn_noise & (rss <= accuracy.RANK_TOLERANCE**2 * size)
        return _Fit(mean, cov, noise + jnp.where(exact, NOISE_FLOOR**2 * size, 0))

    def advance(ratio: Weights, _: None) -> tuple[Weights, None]:
        ridge = jnp.where(flat, 0, 1 / ratio)
        new = jnp.where(useful, _shrinkage(fit(ridge), ridge, centre, spare)[0], centre)
        return ratio * (new / ratio) ** _SCHEDULE.damping, None

    # Without spare rows the maximum tends to fit the noise, and is a poor start.
    learned = top.prior.scale / or_one(given.prior.scale) * units / top.sigma
    start = lax.stop_gradient(jnp.where(useful & spare, jnp.fmax(learned**2, centre), centre))
    ratio = lax.scan(advance, start, length=_SCHEDULE.rounds)[0]

    ridge, dof = jnp.where(flat, 0, 1 / ratio), prior_dof + n
    last = fit(ridge)
    cov, variance = last.cov, last.cov.diagonal()
    excess = jnp.where(useful, _shrinkage(last, ridge, centre, spare)[1], 0)
    move, swaps = _rivalry(last, ridge, useful)
    between = cov @ (jnp.diag(excess / variance**2) + swaps) @ cov
    # The rounds hold the noise still. It is less certain by the rows that the weights take, which
    # by Stein's count is how far the fitted values follow y. Where spare rows measure the noise,
    # that includes following it through the scales.
    taken = jnp.where(useful, 1 - ridge * variance, 0).sum()
    taken += jnp.where(spare, (G * between).sum() / last.noise, 0)
    taken = jnp.minimum(taken, useful.sum())
    noise = last.noise * jnp.exp(_log_inflation(dof - taken) - _log_inflation(dof))
    scale = noise * cov + integrated.deflation(dof) * between
    R = integrated.inverse_factor(triangular.cholesky(scale) @ regression.W.T)
    mixture = Mixture(regression.W @ (last.mean + cov @ move), R, noise, dof, ratio / units**2)
    error = accuracy.rounding(d) * variance.sum()
    accurate = error < accuracy.limits(dtype, d).variance_error
    return integrated.of_mixture(mixture, given, n, regression.size, plain, accurate, dtype)


def _declare(data: Data, *_: object, task: Task, dtype: DTypeLike) -> Posterior:
    d = sizes(data).d
    return integrated.stored_type(d, (d,), False, dtype)


def _kernel(data: Data, *_: object, task: Task, dtype: DTypeLike) -> Kernel | None:
    if sizes(data).d > _MAX_NATIVE_FEATURES:
        return None
    constants = {**spectrum.constants(data, dtype), **_SCHEDULE._asdict()}
    return Kernel("relevance_mixture", {**constants, "learn_noise": task.learn_noise})


def _chunk(room: int, data: Data, *_: object, **__: object) -> int:
    d = sizes(data).d
    return room // (8 * d * (d + _SCHEDULE.nodes))


_OPERATION = Operation(_integrate, _declare, _kernel, chunk=_chunk)
