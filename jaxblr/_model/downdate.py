"""Outputs with gaps, from one decomposition of all the rows.

Taking g rows out of a fit changes its covariance by a matrix of rank g, by Woodbury's identity.
That costs g² D where a fit of its own costs N D². It magnifies rounding by at most `amplification`,
which is 1 plus the sum of h / (1 - h) over the eigenvalues h of the missing rows' leverages.

This is only a shortcut, in `cpp/model/downdate.cc`. `deferred` defines the results, and fits alone
each output that is not trusted here. Without the kernels that is every output.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .._backend import Kernel, Operation, run
from .._base.pair import array_type, joined
from .._base.pytree import PyTree
from .._base.rows import Rows
from .._base.status import Status
from . import accuracy, counts, reduction, spectral, student
from .conditioning import Settings
from .decomposition import Decomposition, decomposition, flat_directions


class Fits(NamedTuple):
    """The first five are as in `State`."""

    mean: Float[Array, "D K"]
    rss: Float[Array, " K"]
    magnitude: Float[Array, " K"]
    n: Float[Array, " K"]
    offset: Float[Array, " K"]
    evidence: Float[Array, " K"]
    statuses: Int[Array, " K"]


class Complete(NamedTuple):
    """All the rows, for the kernels."""

    X: Float[Array, "N D"]  # times `roots`
    roots: Float[Array, " N"]  # of the weights, with 0 for a row that does not exist
    tally: Float[Array, "N 2"]  # each row's count, and that times its log weight
    mask: Bool[Array, "N K"]
    directions: Float[Array, "D D"]
    spectrum: Float[Array, " D"]
    flat: Bool[Array, " D"]  # which directions are
    penalty: Float[Array, "*K"]  # the noise's variance over the prior's, along the others

    @property
    def gains(self) -> Float[Array, "D #K"]:
        """Without gaps, the variances along the directions over the noise's."""
        return jnp.where(self.flat[:, None], 1, 1 / (self.penalty + self.spectrum[:, None]))


class _Solved(NamedTuple):
    mean: Float[Array, "D K"]
    rss: Float[Array, " K"]
    explained: Float[Array, " K"]  # the squares that were subtracted to find it
    magnitude: Float[Array, " K"]  # as in `Sensitivity`
    length: Float[Array, " K"]  # of the mean
    n: Float[Array, " K"]  # these two are of the missing rows
    log_weight: Float[Array, " K"]
    log_det: Float[Array, " K"]  # what the gaps add to that of the precision
    amplification: Float[Array, " K"]


def _complete(
    settings: Settings, rows: Rows, dtype: DTypeLike
) -> tuple[Complete, Decomposition, Bool[Array, "*K"]]:
    """Also returns which outputs the decomposition serves."""
    assert rows.mask is not None
    (n, d, _), prior = rows.sizes, settings.prior
    design = Rows(rows.X, jnp.zeros(n), rows.weights, rows.mask.any(1), rows.counts)
    weighted = counts.as_weights(design)
    X, roots = weighted.weighted()[0], jnp.where(weighted.live(), weighted.precisions() ** 0.5, 0)
    summary = joined(reduction.summary(Rows(X, design.y), (), jnp.float64))
    basis, multiples = spectral.multiples_of(prior)
    parts = decomposition(summary._R, basis, accuracy.eigenvalue_gap(jnp.float64))
    flat, penalty = flat_directions(basis.flat(d)), (settings.sigma / multiples) ** 2

    served = (summary._status == Status.OK) & parts.resolved & settings.valid_per_output()
    served &= spectral.determined(parts, flat)
    if prior._per_output:
        served &= spectral.are_multiples(prior._scale, basis.scale, multiples, dtype)
    tally = jnp.stack(counts.tallies(design), 1)
    complete = Complete(X, roots, tally, rows.mask, parts.directions, parts.spectrum, flat, penalty)
    return complete, parts, served


def fits(rows: Rows, settings: Settings, dtype: DTypeLike) -> tuple[Fits, Bool[Array, " K"]]:
    """The fits, and which of them are trusted. The settings are in float64."""
    (n, d, k), (prior, sigma, dof) = rows.sizes, settings
    complete, parts, served = _complete(settings, rows, dtype)
    found = run(_FIT, complete, rows.Y, prior._mean_columns(d))

    count, log_weight = complete.tally.sum(0)
    count, offset = count - found.n, (log_weight - found.log_weight) / 2
    rss, free = found.rss / sigma**2, count - complete.flat.sum()
    growth = 1 + parts.spectrum[:, None] / complete.penalty
    precision = jnp.where(complete.flat[:, None], sigma**-2, growth)
    log_det = jnp.log(precision).sum(0) - 2 * parts.log_volume + found.log_det
    evidence = student.log_density(rss, free, dof) - count * jnp.log(sigma) - log_det / 2 + offset

    magnitude, extent = found.magnitude / sigma**2, (precision + 1 / precision).sum(0)
    how = accuracy.Sensitivity(parts.reach[:, None] * complete.gains, magnitude, extent)
    noise_ratio = student.noise_ratio(rss, free, dof)
    fit = accuracy.Outcome(found.length[None], rss, noise_ratio, evidence, count)
    limits, explained = accuracy.limits(dtype, d), found.explained / sigma**2
    trusted = served & accuracy.downdate_suffices(
        limits, how, fit, n, found.amplification, explained
    )
    trusted &= dof is None or dof + free > 0
    if prior._root is not None:
        trusted &= accuracy.root_suffices(limits, fit)
    statuses = jnp.full(k, Status.OK, jnp.int32)
    return Fits(found.mean, rss, jnp.sqrt(magnitude), count, offset, evidence, statuses), trusted


def variances(
    settings: Settings, rows: Rows, X: Float[Array, "M D"]
) -> tuple[Float[Array, "M K"], Bool[Array, " K"]]:
    """`Factor.variances` of the fits, and which of them are trusted."""
    complete, parts, served = _complete(settings, rows, jnp.float64)
    along = X @ parts.directions
    added, amplification = run(_VARIANCES, complete, along.T)
    trusted = served & (amplification <= accuracy.MOST_AMPLIFIED)
    return (along**2 @ complete.gains + added) * settings.sigma**2, trusted


def _shortcut(declare: Callable[..., PyTree], kernel: Kernel) -> Operation:
    """The JAX path answers NaN, which is never trusted."""
    unknown = lambda *args: jax.tree.map(lambda a: jnp.full(a.shape, jnp.nan), declare(*args))
    return Operation(unknown, declare, lambda *_: kernel)


def _solved_type(complete: Complete, Y: Array, start: Array) -> _Solved:
    each = array_type(Y.shape[1:], jnp.float64)
    return _Solved(array_type((start.shape[0], *each.shape), jnp.float64), *[each] * 8)


def _variances_type(complete: Complete, along: Array) -> tuple[Array, Array]:
    k = complete.mask.shape[1]
    return array_type((along.shape[1], k), jnp.float64), array_type((k,), jnp.float64)


_FIT = _shortcut(_solved_type, Kernel("fit_gaps", {"most_cancelled": accuracy.MOST_EXPLAINED}))
_VARIANCES = _shortcut(_variances_type, Kernel("gap_variances"))
