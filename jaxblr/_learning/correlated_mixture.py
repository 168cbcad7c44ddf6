"""The posterior of correlated outputs, integrated over their one ratio t of signal to noise.

The integral is a sum over a grid of x = log t, with the hyperprior of `scale_mixture`. A node has
the weight of its evidence under Jeffreys' prior for the covariance, since that of noise_dof=0 can
grow without bound in t. Its posterior is the fit with noise_dof=0 all the same, in which each
output has the degrees of freedom that it has alone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from .. import _backend
from .._backend import Operation, cast
from .._base.pair import Precise, pair_type
from .._base.rows import Rows
from .._linalg import householder, triangular
from .._model import correlated, student
from .._model import outputs as by_output
from .._model.conditioning import Settings
from .._model.correlated import CorrelatedPosterior
from .._model.correlated_summary import CorrelatedSummary
from .._model.matrix_t import whitened
from .._model.posterior import Posterior, safe_sqrt, stored_type
from .._model.summary import sizes
from . import integrated
from .correlated_evidence import (
    Fit,
    Held,
    Nodes,
    Number,
    Regression,
    chunk,
    each_node,
    guess_rows,
    held_type,
    log_evidence_at,
    moving_triangle,
    regression,
    rotate,
    rotated_fit,
    whole_fit,
)
from .integrated import FLAT_TAIL, HALF_CAUCHY, Mixture, Plain
from .scale_mixture import Span, capped, nodes_of, zoomed
from .single import Task
from .spectrum import or_one


def posterior(
    summary: CorrelatedSummary,
    given: Settings,
    best: Precise,
    plain: CorrelatedPosterior,
    task: Task,
) -> CorrelatedPosterior:
    """`best` is the x of the maximum. The fit there, `plain`, gives the evidence and the status."""
    return _backend.run(_MIXTURE, summary, given, best, plain, task=task, dtype=plain._dtype)


class _Model(NamedTuple):
    """What turns the fit at a node into its weight."""

    n: Number
    dof: Number
    rank: Number
    signal: Number  # the sum of the squares of A

    @property
    def centre(self) -> Number:
        """The x at which the signal is as large as the noise."""
        return jnp.log(jnp.maximum(self.n, 1) / self.signal)


def _posterior_height(
    task: Task, m: _Model, x: Number, fitted: Fit
) -> tuple[Number, Float[Array, "K K"]]:
    """`log_evidence_at`, with the hyperprior of `scale_mixture`."""
    height, root = log_evidence_at(task, m.n, m.dof, jnp.exp(x), fitted)
    # With as many rows as outputs, the evidence is the same at every ratio.
    spare = (m.n > m.rank) & ((m.n > len(root)) | (m.dof > 0))
    density = integrated.hyperprior(
        x - m.centre, jnp.where(spare & (m.rank > 0), FLAT_TAIL, HALF_CAUCHY)
    )
    if task.scale_mode == "fixed":  # Jeffreys' prior for the size of the noise, if that is proper
        density = jnp.where(m.n > m.rank, 0, density)
    return height + density, root


class _Shares(NamedTuple):
    """How the nodes make up the mixture."""

    weights: Nodes  # in the mean
    noises: Nodes  # in the scale matrix of the weights, relative to the mixture's noise
    root: Float[Array, "K K"]  # of the scale matrix of that noise


def _shares(task: Task, m: _Model, x: Nodes, heights: Nodes, roots: Array) -> _Shares:
    k = roots.shape[-1]
    if task.scale_mode == "fixed":  # the size of each node's noise is known, and not Student-t
        roots *= jnp.sqrt(integrated.deflation(k * m.n))
        heights += jnp.where((k * m.n <= 2) & (m.n > m.rank), x, 0)
    weights = jax.nn.softmax(heights)
    if task.learn_noise and task.scale_mode != "fixed":
        weights = capped(weights, jnp.exp(2 * jnp.log(jnp.linalg.diagonal(roots)).mean(1)))
    # A weight that has underflowed must not get an infinite derivative.
    weights = jnp.maximum(weights, 1e-200)
    root = moving_triangle(jnp.concatenate(jnp.sqrt(weights)[:, None, None] * roots))
    relative = (whitened(root, roots) ** 2).sum((1, 2)) / k
    return _Shares(weights, weights * relative, root)


class _Grid(NamedTuple):
    span: Span
    held: Held

    @property
    def nodes(self) -> Nodes:
        return nodes_of(self.span)


def _mixture(
    summary: CorrelatedSummary,
    given: Settings,
    best: Number,
    plain: CorrelatedPosterior,
    task: Task,
    dtype: DTypeLike,
) -> tuple[CorrelatedPosterior, _Grid]:
    """As in `scale_mixture`, the nodes' average covariance is that of a fit to reweighted rows."""
    given, plain = cast((given, plain), jnp.float64)
    r, flat = regression(summary, given, task), given.prior._basis.flat(sizes((summary,)).d)
    rotated, held = rotate(r, flat, task, dtype)
    e, d, k = rotated.spectrum, len(flat), len(r.units)
    m = _Model(r.n - held.repeats, r.dof, held.rank, or_one(e.sum()))

    def node(x: Number) -> tuple[Number, Array]:
        return _posterior_height(task, m, x, rotated_fit(rotated, guess_rows(r, held), jnp.exp(x)))

    weakest = -jnp.log(e.min(where=e > 0, initial=m.signal))
    # Unless the scale is fixed, a maximum below all the other marks stands for a ratio of 0.
    marks = jnp.stack([m.centre, -jnp.log(m.signal), weakest])
    marks = jnp.append(marks, best if task.scale_mode == "fixed" else best.clip(marks.min()))
    grid = _Grid(zoomed(lambda x: each_node(node, x)[0], marks), held)
    shares = _shares(task, m, grid.nodes, *each_node(node, grid.nodes))

    (weights, noises, _), ratios = shares, jnp.exp(grid.nodes)
    gains = ratios[:, None] / (1 + ratios[:, None] * e)  # a node's mean is A'(gains Z)
    gain, variance, within = weights @ gains, noises @ ratios, noises @ gains
    root_precision = jnp.sqrt((noises * ratios) @ gains / (variance * within))  # of each row
    # The last D targets give the map from a row's gain times Z to R times the mean.
    targets = (
        jnp.hstack([gain[:, None] * rotated.Z, jnp.eye(d)]) / (within * root_precision)[:, None]
    )
    rows = jnp.hstack([root_precision[:, None] * rotated.A, targets])
    rows = jnp.vstack([jnp.pad(rotated.flat_rows, ((0, 0), (0, d))), rows])
    ridge = jnp.diag(jnp.where(flat, 0, lax.rsqrt(variance)))
    form = householder.triangularize(Rows(rows[:, :d], rows[:, d:]), ridge, 0.0)
    mean = triangular.solve(triangular.invertible(form.R), form.z[:, :k])

    apart, Z = jnp.sqrt(weights)[:, None] * (gains - gain), whitened(shares.root, rotated.Z)
    between = form.z[:, k:] @ ((apart.T @ apart) * (Z @ Z.T)) @ form.z[:, k:].T
    moments = mean, form.R, between
    return _stored(r, m, grid, shares, *moments, given, plain, rotated.resolved, task, dtype), grid


def _resume_mixture(
    grid: _Grid,
    summary: CorrelatedSummary,
    given: Settings,
    best: Number,
    plain: CorrelatedPosterior,
    task: Task,
    dtype: DTypeLike,
) -> tuple[CorrelatedPosterior, _Grid]:
    (given, plain), grid = cast((given, plain), jnp.float64), lax.stop_gradient(grid)
    r, flat = regression(summary, given, task), given.prior._basis.flat(sizes((summary,)).d)
    W, norms = integrated.apart_from_flat(r.A, flat)
    A, held = jnp.where(norms > 0, r.A @ W, 0), grid.held
    signal = jnp.where(held.rank > 0, integrated.signal(A.T @ A, flat).sum(), 1)
    m = _Model(r.n - held.repeats, r.dof, held.rank, signal)

    def node(x: Number) -> tuple[Array, ...]:
        fitted, R, u = whole_fit(r, flat, held, x)
        return *_posterior_height(task, m, x, fitted), triangular.solve(R, jnp.eye(len(R)), True), u

    heights, roots, inverses, means = jax.vmap(node)(grid.nodes)
    shares = _shares(task, m, grid.nodes, heights, roots)
    mean = jnp.tensordot(shares.weights, means, 1)
    R = integrated.inverse_factor(
        jnp.concatenate(safe_sqrt(shares.noises)[:, None, None] * inverses)
    )
    apart = R @ whitened(shares.root, means - mean)
    between = jnp.einsum("m,mik,mjk->ij", shares.weights, apart, apart)
    return _stored(r, m, grid, shares, mean, R, between, given, plain, True, task, dtype), grid


def _stored(
    r: Regression,
    m: _Model,
    grid: _Grid,
    shares: _Shares,
    mean: Float[Array, "D K"],
    R: Float[Array, "D D"],
    between: Float[Array, "D D"],
    given: Settings,
    plain: CorrelatedPosterior,
    resolved: Bool[Array, ""] | bool,
    task: Task,
    dtype: DTypeLike,
) -> CorrelatedPosterior:
    """The matrix-t with the mixture's mean and noise, and the nearest covariance of its form.

    That covariance of the weights is the noise's times one matrix: the mixture's own, whitened by
    the noise and averaged over the outputs. R'R is the inverse of its part from within the nodes.
    `between` is the scatter of the nodes' means, whitened by R and by the noise.
    """
    (d, k), dof = mean.shape, m.dof + m.n
    widened = jnp.eye(d) + integrated.deflation(dof) * between / k
    R = triangular.solve(triangular.cholesky(widened[::-1, ::-1]).T[::-1, ::-1], R)
    noises = (shares.root**2).sum(0)
    ratio = integrated.central(
        shares.weights, jnp.exp(grid.nodes), m.signal / jnp.maximum(m.rank, 1)
    )
    if task.scale_mode == "fixed":
        ratio = jnp.exp(-jnp.log(noises).mean())
    first = by_output.of_prior(given.prior, 0)

    def alone(j: by_output.Index) -> Posterior:
        unit, noise = r.units[j], r.units[j] ** 2 * noises[j]
        prior = first._with(by_output.of_prior(given.prior, j).mean, *first._basis)
        mixture = Mixture(mean[:, j] * unit, R * lax.rsqrt(noise), noise, dof, ratio)
        top = Plain(plain.log_evidence_per_output[j], plain.status, grid.held.repeats)
        size, settings = (r.sizes[j] * unit) ** 2, given._replace(prior=prior)
        return integrated.of_mixture(mixture, settings, m.n, size, top, jnp.bool(resolved), dtype)

    marginals = by_output.joined_posteriors(by_output.each(alone, k), True, False)
    U = correlated.unit_columns(shares.root) * jnp.sqrt(student.finite(dof))
    return correlated.with_evidence(marginals, U, plain.log_evidence)


def _declare_mixture(
    summary: CorrelatedSummary,
    given: Settings,
    best: Number,
    plain: CorrelatedPosterior,
    task: Task,
    dtype: DTypeLike,
) -> tuple[Posterior, _Grid]:
    end = pair_type((), dtype)
    return stored_type(plain, dtype), _Grid(Span(*[end] * 4), held_type(summary._outputs[0], dtype))


_MIXTURE = Operation(_mixture, _declare_mixture, resume=_resume_mixture, chunk=chunk)
