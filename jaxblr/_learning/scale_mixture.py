"""The posterior of one output, integrated over one prior scale, or the noise, or both.

Given the ratio of the prior's variance to the noise's, the rest has a closed form. So the integral
is a sum over a grid of x, the logarithm of that ratio.
`cpp/learning/scale_mixture.cc` is the same in C++.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from .. import _backend
from .._backend import Kernel, Operation
from .._base.pair import Precise, joined, pair_type
from .._base.pytree import PyTree
from .._base.rows import Rows
from .._linalg import householder, triangular
from .._model import accuracy, conditioning, student
from .._model.accuracy import RANK_TOLERANCE
from .._model.conditioning import Settings
from .._model.posterior import Posterior
from .._model.summary import Data, observations, sizes
from . import integrated, spectrum
from .integrated import FLAT_TAIL, HALF_CAUCHY, Mixture, Plain
from .single import Task
from .spectrum import NOISE_FLOOR, Reduced, or_one

Nodes = Float[Array, " M"]


class _Grid(NamedTuple):
    nodes: int = 48
    spacing: float = 1.2  # a short grid takes as few nodes as this allows, but at least half
    few_features: int = 8  # a peak is about sqrt(2 / D) wide, so more features take all the nodes
    depth: float = 12  # the grid covers where the log density is within this of its highest
    margin: float = 24  # the first grid reaches this far beyond every scale of the problem
    max_zooms: int = 8
    coarse_share: float = 0.8  # nodes beyond that spacing zoom in if less than this share is kept
    least_residual: float = 1e-15  # as a share of y: the rounding of the rotated rows
    tail: float = 0.025  # the probability of the noisiest nodes: see `capped`


GRID = _Grid()


def run(data: Data, given: Settings, plain: Plain, task: Task) -> Posterior:
    return _backend.run(_OPERATION, data, given, plain, task=task, dtype=given.sigma.dtype)


class Model(NamedTuple):
    """What turns the fit at a node into its weight."""

    n: Float[Array, ""]
    rank: Float[Array, ""]
    signal: Float[Array, ""]  # the sum of the squares of A
    sigma: Float[Array, ""]  # as given, like the next two
    dof: Float[Array, ""]
    scale: Float[Array, ""]  # the prior SD of each weight

    @property
    def centre(self) -> Float[Array, ""]:
        """The x at which the signal is as large as the noise."""
        return jnp.log(jnp.maximum(self.n, 1) / self.signal)


class Span(NamedTuple):
    """Where the nodes lie: evenly from `low` to `high`, but those beyond `cut` move up by `gap`.

    Columns of very different sizes can make two peaks, and the valley between them needs no nodes.
    """

    low: Precise
    high: Precise
    cut: Precise
    gap: Precise


class _Held(NamedTuple):
    """The grid and the constants that the derivatives hold still, in the data's own units."""

    span: Span
    log_floor: Precise  # of what is added to rss
    rank: Precise


def _evidence(task: Task, m: Model, x: Nodes, log_det: Nodes, rss: Nodes) -> tuple[Nodes, Nodes]:
    """The log evidence up to a constant, and the squared scale of the noise."""
    if not task.learn_noise:
        squares = rss / m.sigma**2
        noise = m.sigma**2 * student.noise_ratio(squares, m.n, m.dof)
        return student.log_density(squares, m.n, m.dof) - log_det / 2, noise
    if task.scale_mode == "fixed":
        noise = m.scale**2 * jnp.exp(-x)
        return (m.n * x - rss / noise - log_det) / 2, noise
    return -(m.n * jnp.log(rss) + log_det) / 2, rss / m.n


def nodes_of(span: Span, d: float = jnp.inf, spacing: Array | float = GRID.spacing) -> Nodes:
    """Evenly spaced. If fewer suffice, the last is repeated, and `_hyperprior` drops the copies."""
    low, high, cut, gap = joined(span)
    fewest = GRID.nodes // 2 if d <= GRID.few_features else GRID.nodes
    steps = jnp.clip(jnp.floor((high - low) / spacing) + 1, fewest - 1, GRID.nodes - 1)
    x = low + jnp.minimum(jnp.arange(GRID.nodes), steps) * (high - low) / steps
    return jnp.where(x > cut, x + gap, x)


def _has_hyperprior(task: Task, m: Model) -> Array | bool:
    """A noise alone has Jeffreys' prior, unless that is improper since every row can be fitted."""
    return task.scale_mode != "fixed" or m.n <= m.rank


def _hyperprior(task: Task, m: Model, x: Nodes) -> Nodes:
    # An evidence needs a proper prior.
    flat = (m.rank > 0) & (m.n > m.rank) & (not task.marginal)
    density = integrated.hyperprior(x - m.centre, jnp.where(flat, FLAT_TAIL, HALF_CAUCHY))
    copies = jnp.diff(x, prepend=-jnp.inf) < (x[1] - x[0]) / 2
    return jnp.where(copies, -jnp.inf, jnp.where(_has_hyperprior(task, m), density, 0))


def _weights(
    task: Task, m: Model, x: Nodes, log_det: Nodes, rss: Nodes
) -> tuple[Nodes, Nodes, Float[Array, ""]]:
    """Each node's weight and its part in the squared scale of the noise, and the mixture's dof."""
    heights, noises = _evidence(task, m, x, log_det, rss)
    heights += _hyperprior(task, m, x)
    dof = m.n if task.learn_noise else m.dof + m.n
    if task.scale_mode == "fixed":  # the nodes are Gaussian, and not Student-t
        noises *= integrated.deflation(dof)
        # Without a variance, weigh the nodes so as to get the scale.
        heights += jnp.where((m.n <= 2) & ~jnp.asarray(_has_hyperprior(task, m)), x, 0)
    weights = jax.nn.softmax(heights)
    if task.learn_noise and task.scale_mode != "fixed":
        weights = capped(weights, noises)
    return weights, weights * noises, dof


def capped(weights: Nodes, noises: Nodes) -> Nodes:
    """With few spare rows, a remote chance that y is all noise would decide the variances, and
    intervals made from those. So no node counts for more than the noisiest ones typically do.
    """
    shares = jnp.clip(GRID.tail - (weights.cumsum() - weights), 0, weights)
    most = jnp.exp(shares @ jnp.log(noises) / GRID.tail)
    weights *= jnp.minimum(1, most / noises)
    return weights / weights.sum()


def _central(task: Task, m: Model, x: Nodes, weights: Nodes, noise: Array) -> Float[Array, ""]:
    if task.scale_mode == "fixed":
        return m.scale**2 / noise
    return integrated.central(weights, jnp.exp(x), m.signal / jnp.maximum(m.rank, 1))


def _fits(reduced: Reduced, x: Nodes) -> tuple[Nodes, Nodes]:
    """The log determinant of C over the noise, and the rss, at each node."""
    growth = 1 + jnp.exp(x)[:, None] * reduced.spectrum
    return jnp.log(growth).sum(1), reduced.rss + (reduced.z**2 / growth).sum(1)


def grid(task: Task, m: Model, reduced: Reduced) -> Span:
    """A grid of which at least half holds the posterior."""
    n, e, d = jnp.maximum(m.n, 1), reduced.spectrum, reduced.A.shape[1]
    if task.scale_mode == "fixed":
        marks = m.scale**2 * n / jnp.stack([reduced.rss, reduced.rss + reduced.z @ reduced.z])
    else:
        noise = reduced.rss / n if task.learn_noise else m.sigma**2
        marks = 1 + reduced.rank * reduced.least_squares / noise
    weakest = e.min(where=e > 0, initial=1)
    marks = jnp.hstack([jnp.log(marks), m.centre, m.centre - jnp.log(n), -jnp.log(weakest)])
    heights = lambda x: _evidence(task, m, x, *_fits(reduced, x))[0] + _hyperprior(task, m, x)
    return zoomed(heights, marks, d)


def zoomed(heights_at: Callable[[Nodes], Nodes], marks: Array, d: float = jnp.inf) -> Span:
    """`grid`, from the values of x that mark the scales of a problem, and its features."""

    def zoom(state: PyTree) -> PyTree:
        count, span, _ = state
        # Wide peaks can be found with half the nodes, but that grid is never the last.
        scouting = (count == 0) & (d <= GRID.few_features)
        x = nodes_of(span, d, jnp.where(scouting, 2 * GRID.spacing, GRID.spacing))
        step = x[1] - x[0]
        heights = heights_at(x)
        kept = heights > heights.max() - GRID.depth
        first, last = x.min(where=kept, initial=x[-1]), x.max(where=kept, initial=x[0])
        before = lax.cummax(jnp.where(kept, x, first))[:-1]
        valleys = jnp.where(kept[1:], x[1:] - before, 0)
        gap = jnp.maximum(valleys.max() - 2 * step, 0)
        inner = Span(first - step, last + step - gap, before[valleys.argmax()] + step, gap)
        share = jnp.where(step > GRID.spacing, GRID.coarse_share, 0.5)
        coarse = scouting | (inner.high - inner.low < share * (span.high - span.low))
        return count + 1, Span(*jnp.where(coarse, jnp.stack(inner), jnp.stack(span))), coarse

    low, high = marks.min() - GRID.margin, marks.max() + GRID.margin
    start = 0, Span(low, high, high, jnp.zeros_like(high)), True
    return lax.while_loop(lambda s: s[2] & (s[0] < GRID.max_zooms), zoom, start)[1]


def model(
    reduced: Reduced, condition: Float[Array, ""], sigma: Float[Array, ""], dof: Array | None
) -> tuple[Model, Reduced, Float[Array, ""]]:
    """For rows without their repeats: the model, the rows with a floor added to rss, and that.

    `condition` is the squared condition number of the columns, each scaled to the length 1. It
    shows a dependence among long columns whose rounding hides in the row of a short one.
    """
    square = ((reduced.A != 0).any(0).sum() == reduced.rank) & (reduced.n == reduced.rank)
    rank = reduced.rank - (square & (reduced.rank > 1) & (condition * RANK_TOLERANCE**2 > 1))
    exact = (reduced.rss == 0) & (reduced.n > reduced.rank)
    floor = jnp.where(exact, reduced.n * NOISE_FLOOR**2, GRID.least_residual**2)
    held = sigma / reduced.y_unit, _prior_dof(dof), reduced.x_unit[0] / reduced.y_unit
    m = Model(reduced.n, rank, or_one(reduced.spectrum.sum()), *held)
    return m, reduced._replace(rss=reduced.rss + floor), floor


class Weighed(NamedTuple):
    """The nodes of a grid. Along the reduced rows, a node's mean is A'(gains z)."""

    x: Nodes
    weights: Nodes
    noises: Nodes  # each one's part in the squared scale of the noise
    gains: Float[Array, "M R"]
    apart: Float[Array, "M R"]  # a root of the gains' part in the scale matrix
    central: Float[Array, ""]  # see `integrated.central`
    dof: Float[Array, ""]


def on_grid(task: Task, m: Model, reduced: Reduced, span: Span) -> Weighed:
    x = nodes_of(span, reduced.A.shape[1])
    weights, noises, dof = _weights(task, m, x, *_fits(reduced, x))
    gains = jnp.exp(x)[:, None] / (1 + jnp.exp(x)[:, None] * reduced.spectrum)
    apart = _root(integrated.deflation(dof) * weights)[:, None] * (gains - weights @ gains)
    central = _central(task, m, x, weights, noises.sum())
    return Weighed(x, weights, noises, gains, apart, central, dof)


def _integrate(
    data: Data, given: Settings, plain: Plain, task: Task, dtype: DTypeLike
) -> tuple[Posterior, _Held]:
    """Along the reduced rows, the nodes' covariances are all diagonal.

    Their average is that of a fit to those rows, reweighted, under the average prior. The spread of
    the nodes' means is then added to that fit's covariance. For R rows all this costs O(R D²).
    """
    given, plain = _backend.cast((given, plain), jnp.float64)
    reduced, flat_rows = spectrum.reduce(observations(data), given.prior, None, False)
    n, z, d = reduced.n - plain.repeats, reduced.z, len(flat_rows)
    x_unit, y_unit = reduced.x_unit[0], reduced.y_unit
    squares = (integrated.regression(data, given).A ** 2).sum(0)
    e = or_one(reduced.spectrum)[:, None]
    real = RANK_TOLERANCE**2 * e < reduced.A**2  # the other entries are the rotations' rounding
    of_rows = (jnp.where(real, reduced.A / e, 0) ** 2 @ squares).sum() / x_unit**2
    m, reduced, floor = model(reduced._replace(n=n), of_rows, given.sigma, given.noise_dof)

    span = grid(task, m, reduced)
    x, weights, noises, gains, apart, central, dof = on_grid(task, m, reduced, span)
    ratios, noise = jnp.exp(x), noises.sum()
    gain, variance, within = weights @ gains, noises @ ratios, noises @ gains
    precision = (noises * ratios) @ gains / (variance * within)  # of each row
    targets = jnp.vstack([gain, apart]) * z / (within * jnp.sqrt(precision))

    flat = given.prior._basis.flat(d)
    rows = jnp.hstack([m.scale * jnp.sqrt(precision)[:, None] * reduced.A, targets.T])
    flat_rows = jnp.pad(flat_rows, ((0, 0), (0, GRID.nodes))) / (y_unit * jnp.sqrt(noise))
    rows, ridge = jnp.vstack([flat_rows, rows]), jnp.where(flat, 0, m.scale / jnp.sqrt(variance))
    form = householder.triangularize(Rows(rows[:, :d], rows[:, d:]), jnp.diag(ridge), 0.0)
    mean = triangular.solve(triangular.invertible(form.R), form.z[:, :1])[:, 0]
    R = triangular.solve(householder.widening(form.z[:, 1:]), form.R)

    if task.marginal:
        plain = plain._replace(log_evidence=plain.log_evidence + _gain(task, m, reduced, x))
    # Remote nodes can be far worse conditioned than the fit at the maximum, which has the status.
    condition = squares @ triangular.variances(form.R) / (noise * y_unit**2)
    accurate = reduced.resolved & (condition <= accuracy.limits(dtype, d).mixture_condition)
    ratio = central / x_unit**2
    mixture = Mixture(mean, R, noise * y_unit**2, dof, ratio)
    post = integrated.of_mixture(mixture, given, n, y_unit**2, plain, accurate, dtype)
    shift = 2 * jnp.log(x_unit)
    span = Span(span.low - shift, span.high - shift, span.cut - shift, span.gap)
    return post, _Held(span, jnp.log(floor * y_unit**2), m.rank)


def _prior_dof(dof: Float[Array, ""] | None) -> Float[Array, ""]:
    return jnp.float64(jnp.inf) if dof is None else dof


def _gain(task: Task, m: Model, reduced: Reduced, x: Nodes) -> Float[Array, ""]:
    """The integrated log evidence, less that at the given prior and noise."""
    evidence = lambda x: _evidence(task, m, x, *_fits(reduced, x))[0]
    integral = jax.nn.logsumexp(evidence(x) + _hyperprior(task, m, x)) + jnp.log(x[1] - x[0])
    integral -= jnp.where(_has_hyperprior(task, m), jnp.log(jnp.pi), 0)
    return integral - evidence(2 * jnp.log(m.scale / m.sigma)[None])[0]


def _resume(
    saved: _Held, data: Data, given: Settings, plain: Plain, task: Task, dtype: DTypeLike
) -> tuple[Posterior, _Held]:
    """The same mixture from a whole fit at each node, since rotating rows has no derivative."""
    given, plain = _backend.cast((given, plain), jnp.float64)
    saved, regression = lax.stop_gradient(saved), integrated.regression(data, given)
    flat = given.prior._basis.flat(len(regression.W))
    W, norms = integrated.apart_from_flat(regression.A, flat)
    A = jnp.where(norms > 0, regression.A @ W, 0)
    signal = jnp.where(saved.rank > 0, integrated.signal(A.T @ A, flat).sum(), 1)
    held = given.sigma, _prior_dof(given.noise_dof), jnp.ones(())
    m = Model(regression.n - plain.repeats, saved.rank, signal, *held)

    standard, ones = integrated.in_basis(data, given.prior), jnp.where(flat, jnp.inf, 1.0)

    def fit(x: Float[Array, ""]) -> tuple[Array, ...]:
        sigma = jnp.exp(-x / 2)
        post = conditioning.posterior(integrated.centred(ones, sigma), standard, (), jnp.float64)
        factor, u, rss, *_ = joined(post._state)
        R = triangular.unpack(factor)
        log_det = 2 * jnp.log(R.diagonal()).sum() - flat.sum() * x
        root = triangular.solve(R, jnp.eye(len(R)), transposed=True) / sigma
        return u[:, 0], root, log_det, rss[0] * sigma**2 + jnp.exp(saved.log_floor)

    x = nodes_of(saved.span, len(flat))
    means, roots, log_det, rss = jax.vmap(fit)(x)
    weights, noises, dof = _weights(task, m, x, log_det, rss)
    mean, noise = weights @ means, noises.sum()
    within = jnp.concatenate(_root(noises)[:, None, None] * roots)
    between = _root(integrated.deflation(dof) * weights)[:, None] * (means - mean)
    R = integrated.inverse_factor(jnp.vstack([within, between]))
    mixture = Mixture(mean, R, noise, dof, _central(task, m, x, weights, noise))
    post = integrated.of_mixture(mixture, given, m.n, regression.size, plain, jnp.bool(True), dtype)
    return post, saved


def _root(weights: Nodes) -> Nodes:
    """A weight that has underflowed must not get an infinite derivative."""
    return jnp.sqrt(jnp.maximum(weights, 1e-200 * lax.stop_gradient(weights.max())))


def _declare(
    data: Data, given: Settings, plain: Plain, task: Task, dtype: DTypeLike
) -> tuple[Posterior, _Held]:
    d, prior = sizes(data).d, given.prior
    post = integrated.stored_type(d, prior._scale.shape, prior._root is not None, dtype)
    number = pair_type((), dtype)
    return post, _Held(Span(*[number] * 4), number, number)


def constants(task: Task) -> dict[str, float]:
    """What a kernel needs to weigh the nodes."""
    switches = {"learn_scale": task.scale_mode != "fixed", "learn_noise": task.learn_noise}
    return {**GRID._asdict(), **switches, "marginal": task.marginal}


def _kernel(data: Data, given: Settings, plain: Plain, task: Task, dtype: DTypeLike) -> Kernel:
    return Kernel("scale_mixture", {**spectrum.constants(data, dtype), **constants(task)})


def _chunk(room: int, data: Data, *_: object, **__: object) -> int:
    return room // (GRID.nodes * sizes(data).d ** 2)


_OPERATION = Operation(_integrate, _declare, _kernel, resume=_resume, chunk=_chunk)
