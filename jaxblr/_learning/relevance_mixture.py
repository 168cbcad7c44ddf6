"""The posterior of ARD, integrated over each weight's scale.

Where the scales hardly interact, each is integrated while the others are held, at the value that
shrinks its weight as much as its integral does on average. The law of total variance then adds the
variance of that shrinkage to the covariance. All other data go to `chains`.
`cpp/learning/relevance_mixture.cc` is the same in C++.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax, nn
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from .. import _backend
from .._backend import Kernel, Operation
from .._base.status import Status
from .._linalg import triangular
from .._model import accuracy, student
from .._model.conditioning import Settings
from .._model.posterior import Posterior
from .._model.summary import Data, sizes
from . import horseshoe, integrated, spectrum
from .chains import moments, relevance, walk
from .chains.relevance import Relevance
from .chains.walk import Target, Weights
from .horseshoe import UNSEEN
from .integrated import Mixture, Plain
from .single import Task
from .spectrum import NOISE_FLOOR, or_one

_MAX_NATIVE_FEATURES = 319  # beyond that, the JAX path's LAPACK is faster than the kernel


class _Schedule(NamedTuple):
    rounds: int = 6
    damping: float = 0.8
    least_precision: float = 1e-14  # of the data on a weight, relative to the hyperprior's centre
    # See `_hardly_interact`.
    clear: float = 60
    most_inflation: float = 3
    least_spare: float = 10
    ample_spare: float = 200


_SCHEDULE = _Schedule()


def run(data: Data, given: Settings, top: Settings, plain: Plain, task: Task) -> Posterior:
    """`top` is the maximum of the evidence, from which the rounds start."""
    return _backend.run(_OPERATION, data, given, top, plain, task=task, dtype=given.sigma.dtype)


class _Fit(NamedTuple):
    mean: Weights
    cov: Float[Array, "D D"]  # over the noise
    noise: Float[Array, ""]
    exact: Bool[Array, ""]


class _Problem(NamedTuple):
    target: Target
    scales: Relevance
    G: Float[Array, "D D"]
    learn_noise: bool

    def fit(self, ridge: Weights) -> _Fit:
        t, r = self.target, self.target.regression
        root = triangular.solve(triangular.cholesky(self.G + jnp.diag(ridge)), jnp.eye(len(ridge)))
        cov = root @ root.T
        mean = cov @ (r.A.T @ r.z + r.cross)
        rss, size = r.squares(mean) + ridge @ mean**2, or_one(r.size)
        noise = t.sigma**2 * student.noise_ratio(rss / t.sigma**2, t.n, t.prior_dof)
        exact = self.learn_noise & (rss <= accuracy.RANK_TOLERANCE**2 * size)
        return _Fit(mean, cov, noise + jnp.where(exact, NOISE_FLOOR**2 * size, 0), exact)


def _pose(data: Data, given: Settings, plain: Plain, task: Task) -> _Problem:
    target = walk.pose(data, given, plain, task.learn_noise)
    G = target.regression.A.T @ target.regression.A
    signal = jnp.where(target.useful, integrated.signal(G, target.flat), 1)
    lattice = horseshoe.lattice(target.n, target.useful.sum())
    return _Problem(target, relevance.scales(target, lattice, signal), G, task.learn_noise)


def _shrinkage(fit: _Fit, ridge: Weights, problem: _Problem) -> tuple[Weights, Weights]:
    """Integrate each weight's scale, given what the data and the other priors say of that weight.

    Returns the `central` ratios, and the variance of each weight's mean over its scale.
    """
    variance, (lattice, signal, _, _) = fit.cov.diagonal(), problem.scales
    precision = jnp.maximum(1 / variance - ridge, _SCHEDULE.least_precision / lattice.centre)
    estimate = fit.mean / variance / precision  # its variance is the noise over `precision`
    ratios = lattice.ratios[:, None] / signal
    left = 1 / (1 + precision * ratios)  # the share of the estimate that shrinkage takes away
    heights = (jnp.log(left) - estimate**2 * precision / fit.noise * left) / 2
    weights = horseshoe.posterior(lattice, nn.softmax(heights, 0), problem.target.useful)
    excess = (weights * (estimate * (left - (weights * left).sum(0))) ** 2).sum(0)
    return integrated.central(weights, ratios, precision), excess


def _hardly_interact(problem: _Problem, dtype: DTypeLike) -> Bool[Array, ""]:
    """Whether the scales may be integrated one by one, judged from the fit without any ridge.

    A weight whose loss would cost a clear misfit is never shrunk, whatever the other scales are.
    The rest must inflate each other's variances little. They also interact through the noise,
    unless spare rows outnumber them. That takes ample rows if one is so vague that its posterior
    can have a second peak, far from the hyperprior's. And the Gram matrix must resolve the fit.
    """
    target = problem.target
    free = problem.fit(1.0 - (target.useful | target.flat))
    useful, dof, s = target.useful, target.prior_dof + target.n, _SCHEDULE
    d, variance, spare = len(useful), free.cov.diagonal(), dof - useful.sum()
    square, finite = free.mean**2 / variance / free.noise, student.finite(dof)
    gain = jnp.where(dof == jnp.inf, square, finite * jnp.log1p(square / finite))
    unsure = useful & ~(gain > s.clear) & ~free.exact
    R = triangular.cholesky(jnp.where(unsure & unsure[:, None], free.cov, jnp.eye(d)))
    inflation = variance * (triangular.solve(R, jnp.eye(d)) ** 2).sum(1)
    sharp = variance < problem.scales.lattice.centre
    plain = (inflation < s.most_inflation) & (sharp | (spare >= s.ample_spare))
    measured = target.has_spare_rows() & (free.exact | (spare >= s.least_spare + unsure.sum()))
    trace, size = variance.sum(), (free.mean**2).sum(where=useful) / free.noise
    error = accuracy.rounding(d) * (trace + jnp.sqrt(trace * size))
    return plain.all(where=unsure) & measured & (error < accuracy.limits(dtype, d).variance_error)


def _log_inflation(dof: Float[Array, ""]) -> Float[Array, ""]:
    """The log of a Student-t's variance over its squared scale, as a series that stays finite."""
    inverse = 1 / jnp.maximum(dof, 1)
    return 2 * inverse + 4 / 3 * inverse**2


def _held(problem: _Problem, learned: Weights) -> Mixture:
    """The mixture by holding the other scales. `learned` holds the maximum's SDs over the noise."""
    target, units, fit = problem.target, problem.target.units, problem.fit
    useful, flat, W = target.useful, target.flat, target.regression.W
    centre, spare = problem.scales.lattice.centre / problem.scales.signal, target.has_spare_rows()

    def advance(ratio: Weights, _: None) -> tuple[Weights, None]:
        ridge = jnp.where(flat, 0, 1 / ratio)
        new = jnp.where(useful, _shrinkage(fit(ridge), ridge, problem)[0], ratio)
        return ratio * (new / ratio) ** _SCHEDULE.damping, None

    # Without spare rows the maximum tends to fit the noise, and is a poor start.
    start = lax.stop_gradient(
        jnp.where(useful & spare, jnp.fmax((learned * units) ** 2, centre), centre)
    )
    start = jnp.where(useful, start, UNSEEN * centre)
    ratio = lax.scan(advance, start, length=_SCHEDULE.rounds)[0]

    ridge, dof = jnp.where(flat, 0, 1 / ratio), target.prior_dof + target.n
    last = fit(ridge)
    cov, variance = last.cov, last.cov.diagonal()
    excess = jnp.where(useful, _shrinkage(last, ridge, problem)[1], 0)
    between = cov * (excess / variance**2) @ cov
    # The rounds hold the noise still. It is less certain by the rows that the weights take, which
    # by Stein's count is how far the fitted values follow y. Where spare rows measure the noise,
    # that includes following it through the scales.
    taken = jnp.where(useful, 1 - ridge * variance, 0).sum()
    taken += jnp.where(spare, (problem.G * between).sum() / last.noise, 0)
    taken = jnp.minimum(taken, useful.sum())
    noise = last.noise * jnp.exp(_log_inflation(dof - taken) - _log_inflation(dof))
    scale = noise * cov + integrated.deflation(dof) * between
    R = integrated.inverse_factor(triangular.cholesky(scale) @ W.T)
    return Mixture(W @ last.mean, R, noise, dof, ratio / units**2)


def _integrate(
    data: Data,
    given: Settings,
    top: Settings,
    plain: Plain,
    task: Task,
    dtype: DTypeLike,
    *,
    chains: bool = False,
) -> tuple[Posterior, Bool[Array, ""]]:
    """The posterior, and whether the chains would leave it as it is."""
    given, top, plain = _backend.cast((given, top, plain), jnp.float64)
    problem = _pose(data, given, plain, task)
    target, few = problem.target, sizes(data).d <= moments.MAX_FEATURES
    dof, apart = target.prior_dof + target.n, _hardly_interact(problem, dtype)
    wanted = ~apart & few & (dof > 0) & (plain.status < Status.IMPROPER)
    learned = top.prior.scale / or_one(given.prior.scale) / top.sigma
    hold = lambda: (_held(problem, learned), apart)
    sample = lambda: moments.mixture(target, problem.scales, task.learn_noise, wanted, dtype)
    mixture, accurate = lax.cond(wanted, sample, hold) if chains and few else hold()
    size = target.regression.size
    return integrated.of_mixture(mixture, given, target.n, size, plain, accurate, dtype), ~wanted


def _compute(*args: Any, **static: Any) -> Posterior:
    return _integrate(*args, **static, chains=True)[0]


def _declare(data: Data, *_: object, task: Task, dtype: DTypeLike) -> Posterior:
    d = sizes(data).d
    return integrated.stored_type(d, (d,), False, dtype)


def _kernel(data: Data, *_: object, task: Task, dtype: DTypeLike) -> Kernel | None:
    if sizes(data).d > _MAX_NATIVE_FEATURES:
        return None
    constants = spectrum.constants(data, dtype) | _SCHEDULE._asdict()
    constants |= moments.CONSTANTS | horseshoe.CONSTANTS
    return Kernel("relevance_mixture", {**constants, "learn_noise": task.learn_noise})


def _chunk(room: int, data: Data, *_: object, **__: object) -> int:
    d = sizes(data).d
    return room // (8 * d * (d + horseshoe.LEVELS))


_OPERATION = Operation(_compute, _declare, _kernel, _integrate, chunk=_chunk)
