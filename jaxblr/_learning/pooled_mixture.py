"""The groups' posteriors, integrated over the population's covariance by importance sampling.

The mean and the noise have closed forms. The covariance over sigma² is L L' along the
principal axes of the maximum, for a triangular L. A node holds the logarithms of L's diagonal and
its other entries, scaled so that all are nearly independent. The nodes lie on a fixed lattice, so
the result is deterministic. `cpp/learning/pooled_mixture.h` is the same in C++.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._base.pair import Precise
from .._linalg import householder, triangular
from .._model.posterior import Origin, Posterior
from .._model.problem import Basis
from . import integrated, lattice, mixed
from .mixed import Design, Frame, Groups, Population

# Beyond each of these numbers of groups the covariance matters less, and gets fewer nodes.
_GROUPS_PER_LEVEL = 100, 3000
# With fewer spare rows than this, the maximum may have almost no noise, and be far from the bulk of
# the posterior. So many smaller covariances are then tried as a start.
_FEW_SPARE_ROWS, _STARTS = 10, 12
_LEAST_EXCESS = 1e-8  # of a variance over the Gaussian's. Less is rounding error
CONSTANTS = {
    "groups_per_level": _GROUPS_PER_LEVEL,
    "few_spare_rows": _FEW_SPARE_ROWS,
    "starts": _STARTS,
    "least_excess": _LEAST_EXCESS,
    **lattice.CONSTANTS,
}


class Proposal(NamedTuple):
    """The principal axes, and the `lattice.Proposal` of the nodes."""

    axes: Precise  # (D, Q)
    centre: Precise  # (P,)
    width: Precise  # (P,)


def entries(design: Design) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of L for each entry of a node."""
    q = len(design.varying) or 1
    return (np.arange(q),) * 2 if design.diagonal else np.triu_indices(q)[::-1]


def _level(data: Groups) -> Int[Array, ""]:
    return ((data.n > 0).sum() > jnp.array(_GROUPS_PER_LEVEL)).sum()


def _population(
    design: Design, data: Groups, at: Frame, axes: Array, node: Float[Array, " P"]
) -> tuple[Population, Float[Array, ""]]:
    """The population at a node, and the log of its posterior density."""
    (i, j), (d, q) = entries(design), axes.shape
    logs = node[np.flatnonzero(i == j)]
    widths = jnp.sqrt(1 + jnp.exp(2 * logs))[i]
    L = jnp.zeros((q, q)).at[i, j].set(jnp.where(i == j, jnp.exp(logs)[i], node * widths))
    plain = design._replace(diagonal=True, reml=True)
    found = mixed.population(jnp.ones(q), data, at._replace(spread=axes @ L), plain)

    directions = at.R @ found.root
    ratios = directions.T @ data.gram[:d, :d].sum(-1) @ directions / data.n.sum()
    if design.diagonal:
        prior = (logs - jnp.log1p(ratios.diagonal())).sum()
    else:  # the matrix half-Cauchy, and the Jacobian of a node
        prior = -2 * q * jnp.log(triangular.cholesky(jnp.eye(q) + ratios).diagonal()).sum()
        prior += (q - np.arange(q)) @ logs + jnp.log(widths) @ (i != j)
    return found, found.log_evidence + prior


def proposal(
    design: Design, data: Groups, at: Frame, unit: Float[Array, "D Q"], x: Array
) -> Proposal:
    """Start from the maximum x with the widths of a balanced design, and adapt to the weights.

    `unit` is the spread of `mixed.frame`.
    """
    (i, j), q = entries(design), unit.shape[1]
    root = (at.R @ unit).T @ at.R @ mixed.root(x, at, design)
    variances, axes = root.diagonal() ** 2, unit
    if not design.diagonal:
        # Variances of 0 tie, and the small addition gives those the same axes on both paths.
        cov = jnp.nan_to_num(root @ root.T)
        variances, turn = jnp.linalg.eigh(
            cov + jnp.diag(q - np.arange(q)) * (1e-6 + 1e-12 * cov.trace())
        )
        variances, axes = variances[::-1], unit @ (turn * jnp.copysign(1, turn.sum(0)))[:, ::-1]
    count = jnp.maximum((data.n > 0).sum(), 1)
    height = lambda node: _population(design, data, at, axes, node)[1]

    def start(size: Array) -> tuple[Array, Array]:
        """The centre and the variances of the nodes, for a multiple of the maximum."""
        own = size * variances + (1 + size * variances) * jnp.sqrt(2 / count)
        blur = (1 + 1 / own)[j]
        return jnp.where(i == j, jnp.log(own)[j] / 2, 0), jnp.where(
            i == j, blur / 2, 1
        ) * blur / count

    def scanned() -> tuple[Array, Array]:
        centres, spreads = jax.vmap(start)(
            (10 * (1 + variances.max())) ** -jnp.linspace(0, 1, _STARTS)
        )
        weights = jax.nn.softmax(jnp.fmax(lax.map(height, centres), -jnp.inf))
        return weights @ centres, weights @ (spreads + (centres - weights @ centres) ** 2)

    spare = jnp.maximum(data.n - q, 0).sum() - (len(at.R) - q)
    few = (spare < _FEW_SPARE_ROWS) & (data.noise is None)
    centre, spread = lax.cond(few, scanned, lambda: start(jnp.ones(())))
    return Proposal(axes, *lattice.adapted(height, centre, jnp.sqrt(spread), _level(data)))


def posteriors(
    design: Design, data: Groups, at: Frame, x: Array, proposal: Proposal, plain: Posterior
) -> tuple[Posterior, Float[Array, "D D+1"], Float[Array, " D"], Float[Array, ""]]:
    """Each group's mixture, and a root of the population mean's second moments about its best.

    Also returns that mean's dof, and the log integral of the density that `_population` gives.
    """
    (axes, *logistic), d = proposal, len(at.R)
    population = partial(_population, design, data, at, axes)
    height = lambda node: population(node)[1]
    nodes, weights, integral = lattice.weighted(height, lattice.Proposal(*logistic), _level(data))
    outside = at.unit * triangular.solve(at.R, jnp.eye(d))
    mean_root = lambda found: triangular.solve(found.mean_factor, jnp.eye(d))

    def moments(found: Population) -> tuple[Array, Array]:
        """The means and scale matrices of the groups, and last of the population's mean."""
        u, scale = jax.vmap(partial(mixed.group_moments, found, at), -1)(data.gram)
        means = found.mean + jnp.pad(u[..., 0] @ (at.R @ found.root).T, ((0, 1), (0, 0)))
        return means, jnp.vstack([scale, (mean_root(found) @ mean_root(found).T)[None]])

    # Squares about the means at the maximum do not cancel.
    origin = lax.stop_gradient(moments(mixed.population(x, data, at, design))[0])

    def terms(node: Array) -> Any:
        found = population(node)[0]
        means, scales = moments(found)
        apart, spread = means - origin, ((outside @ mean_root(found)) ** 2).sum(1)
        return apart, apart[:, None] * apart[..., None], scales, found.noise, spread, 1 / spread

    shift, squares, scales, noise, spread, precision = lattice.average(terms, nodes, weights)
    dof = data.n.sum() - d if data.noise is None else jnp.float64(jnp.inf)
    deflation = integrated.deflation(dof)
    scales += deflation * (squares - shift[:, None] * shift[..., None])
    means, factors = at.centre + (origin + shift) @ outside.T, jax.vmap(triangular.cholesky)(scales)

    # The basis is the distribution of a new group at the centre of the nodes.
    centre = population(weights @ nodes)[0]
    parts = [(at.R @ centre.root).T, mean_root(centre).T / jnp.sqrt(centre.noise)]
    prior_root = jnp.sqrt(noise) * householder.full_rank(jnp.vstack(parts)).T
    basis = Basis(jnp.ones(d), outside @ prior_root[:, ::-1])

    def store(mean: Array, factor: Array, n: Array, plain: Posterior) -> Posterior:
        # A lower triangle becomes an upper one when its coordinates are reversed.
        R = triangular.solve(factor, prior_root, transposed=True)[::-1, ::-1]
        noises = at.unit * jnp.sqrt(noise), dof, jnp.minimum(n, dof)
        kept = plain._state.magnitude, plain.log_evidence_per_output, plain.status
        return integrated.stored(mean, basis, R, *noises, *kept, Origin.MIXTURE)

    each = jax.vmap(store)(means[:-1], factors[:-1], data.n, plain)
    second = outside @ jnp.column_stack([factors[-1].T / jnp.sqrt(deflation), shift[-1]])
    # A Student-t's variance times its mean precision is dof / (dof - 2).
    excess = jnp.maximum(spread * precision / deflation - 1, _LEAST_EXCESS)
    return each, second, jnp.minimum(2 + 2 / excess, dof), integral
