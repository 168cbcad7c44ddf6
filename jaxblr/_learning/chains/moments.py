"""The posterior's moments, from batches of the chains' draws until the chains agree.

`cpp/learning/chains/moments.h` is the same in C++.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from ..._linalg import householder
from ..._model import accuracy
from .. import integrated
from ..integrated import Mixture
from ..spectrum import or_one
from . import walk
from .walk import CHAINS, SWEEPS, Fit, Scales, Target, Weights

MAX_FEATURES = 128  # a sweep's work grows with their cube


class _Effort(NamedTuple):
    # See `_caps`. `capped`, `bulk` and `most_beyond` are shares of the draws.
    bins: int = 1024
    bin_width: float = 0.25
    capped: float = 0.007
    bulk: float = 0.9
    remote: float = 50
    reach: float = 3.5  # the 95% interval's, in squared scales
    most_beyond: float = 0.06
    # A fit may be exact by chance if the noise is below this share of y's squares, and the weights
    # leave fewer rows than this.
    vanished: float = 1e-12
    telling_rows: float = 10
    # The chains run for so many batches.
    least_batches: int = 2
    most_batches: int = 128
    # The standard errors of a mean, in SDs, and of a variance, relative. The chains stop at the
    # goals, and a result that ends beyond the limits has not settled.
    mean_goal: float = 0.025
    square_goal: float = 0.05
    mean_limit: float = 0.04
    square_limit: float = 0.5


_EFFORT = _Effort()
CONSTANTS = {**_EFFORT._asdict(), **walk.CONSTANTS, "most_features": MAX_FEATURES}


class _Moments(NamedTuple):
    mean: Weights
    root: Float[Array, "D D"]  # the scale matrix is root'root
    noise: Float[Array, ""]
    ratio: Weights  # as in `integrated.central`
    left: Weights  # as in `_Sums`


def _caps(counts: Int[Array, "B D"]) -> Weights:
    """The squared scales beyond which a draw loses weight, given their histograms so far.

    A remote tail can decide a variance or make it infinite. So the very widest draws are capped
    if they lie far from the bulk, unless too many would then lie beyond the 95% interval.
    """
    s = _EFFORT
    values = jnp.exp(s.bin_width * (jnp.arange(s.bins) - s.bins / 2))[:, None]
    total, below = counts.sum(0), counts.cumsum(0)
    quantile = lambda share: values[(below < share * total).sum(0), 0]
    caps = jnp.maximum(quantile(1 - s.capped), s.remote * quantile(s.bulk))
    reach = s.reach * (counts * jnp.minimum(values, caps)).sum(0) / total
    return jnp.where(counts.sum(0, where=values > reach) > s.most_beyond * total, jnp.inf, caps)


def _weights(target: Target, draws: Fit, counts: Int[Array, "B D"]) -> tuple[Array, Array, Array]:
    """Each draw's weight, its part in each squared scale about the median, and the new counts."""
    s, median = _EFFORT, jnp.sort(draws.mean, 0)[len(draws.mean) // 2]
    between = integrated.deflation(target.prior_dof + target.n) * (draws.mean - median) ** 2
    squares = draws.noise[:, None] * (draws.root**2).sum(2) + between
    relative = squares / or_one(target.regression.size)
    bins = jnp.clip(jnp.rint(jnp.log(relative) / s.bin_width + s.bins / 2), 0, s.bins - 1)
    counts = counts.at[bins.astype(int), jnp.arange(len(median))].add(1)
    weights = jnp.min(_caps(counts) / relative, 1, initial=1, where=target.useful) ** 2
    return weights, squares, counts


class _Sums(NamedTuple):
    R: Float[Array, "D+1 D+1"]  # its first row holds the mean, and the others the root
    noise: Float[Array, ""]
    variance: Weights  # over the noise
    left: Weights  # the share of each estimate that shrinkage takes away
    mass: Float[Array, ""]


def _added(target: Target, sums: _Sums, draws: Fit, weights: Float[Array, " M"]) -> _Sums:
    between = jnp.sqrt(weights * integrated.deflation(target.prior_dof + target.n))
    means = between[:, None] * jnp.column_stack([jnp.ones_like(weights), draws.mean])
    roots = jnp.sqrt(weights * draws.noise)[:, None, None] * draws.root.mT
    rows = jnp.vstack([sums.R, means, jnp.pad(lax.collapse(roots, 0, 2), [(0, 0), (1, 0)])])
    each = (draws.root**2).sum(2)
    more = weights @ draws.noise, weights @ each, weights @ (each * draws.ridge), weights.sum()
    return _Sums(householder.full_rank(rows), *map(jnp.add, sums[1:], more))


def _moments(sums: _Sums) -> _Moments:
    R, noise, variance, left, mass = sums
    root = R[1:, 1:] * jnp.sign(R.diagonal())[1:, None] / jnp.sqrt(mass)
    return _Moments(R[0, 1:] / R[0, 0], root, noise / mass, variance / left, left / mass)


def _within(
    useful: Bool[Array, " D"], totals: Float[Array, "C 3 D"], mean: float, square: float
) -> Bool[Array, ""]:
    """Given each chain's weighted sums of 1, of the means and of the squares."""
    mass = totals[:, :1].sum(0)
    average = totals.sum(0) / mass
    errors = jnp.linalg.norm(totals - average * totals[:, :1], axis=0) / mass
    small = (errors[1] <= mean * jnp.sqrt(average[2])) & (errors[2] <= square * average[2])
    return small.all(where=useful)


class _Run(NamedTuple):
    batches: Int[Array, ""]
    fits: Fit
    sums: _Sums
    totals: Float[Array, "C 3 D"]  # see `_within`
    counts: Int[Array, "B D"]  # see `_caps`
    states: Int[Array, "M P"]  # of the last batch's draws
    weights: Float[Array, " M"]


def _settle(
    moving: Target, changing: Scales, wanted: Bool[Array, ""]
) -> tuple[_Moments, Bool[Array, ""]]:
    """The moments, and whether they have settled. The chains stop at once unless `wanted`."""
    target, scales = lax.stop_gradient((moving, changing))
    s, d, useful, affinity = _EFFORT, len(target.flat), target.useful, walk.affinity(target, scales)

    def unfinished(run: _Run) -> Array:
        close = _within(useful, run.totals, s.mean_goal, s.square_goal)
        done = (run.batches >= s.most_batches) | ((run.batches >= s.least_batches) & close)
        return wanted & jnp.isfinite(run.sums.noise) & ~done

    def advance(run: _Run) -> _Run:
        fits, draws = walk.batch(target, scales, affinity, run.fits, run.batches + 1)
        weights, squares, counts = _weights(target, draws, run.counts)
        terms = weights[:, None, None] * jnp.stack([jnp.ones_like(squares), draws.mean, squares], 1)
        totals = run.totals + terms.reshape(SWEEPS, *run.totals.shape).sum(0)
        sums = _added(target, run.sums, draws, weights)
        return _Run(run.batches + 1, fits, sums, totals, counts, draws.state, weights)

    size, zero = SWEEPS * CHAINS, jnp.zeros(())
    empty = _Sums(jnp.zeros((d + 1, d + 1)), zero, jnp.zeros(d), jnp.zeros(d), zero)
    start = _Run(
        batches=jnp.int32(0),
        fits=walk.start(target, scales, affinity),
        sums=empty,
        totals=jnp.zeros((CHAINS, 3, d)),
        counts=jnp.zeros((s.bins, d), int),
        states=jnp.zeros((size, len(affinity)), int),
        weights=jnp.ones(size),
    )
    _, _, sums, totals, _, states, weights = lax.while_loop(unfinished, advance, start)

    # The derivatives are those of the last batch, whose states hold still and change their weights.
    draws = jax.vmap(partial(walk.fitted, moving, changing))(states)
    weights *= jnp.exp(draws.height - lax.stop_gradient(draws.height))
    changes = _moments(_added(moving, empty, draws, weights))
    found = jax.tree.map(lambda a, b: a + (b - lax.stop_gradient(b)), _moments(sums), changes)
    return found, _within(useful, totals, s.mean_limit, s.square_limit)


def mixture(
    target: Target, scales: Scales, learn_noise: bool, wanted: Bool[Array, ""], dtype: DTypeLike
) -> tuple[Mixture, Bool[Array, ""]]:
    """Also returns whether it is accurate."""
    r, size = target.regression, or_one(target.regression.size)
    floored = walk.floored(target, scales) if learn_noise else target
    (mean, root, noise, ratio, left), settled = _settle(floored, scales, wanted)
    W, limits = r.W, accuracy.limits(dtype, len(mean))
    squares = (mean**2 + (root**2).sum(0)).sum(where=target.useful)
    error = (accuracy.rounding(len(mean)) + limits.storage_error) * jnp.sqrt(squares / noise)
    R, dof = integrated.inverse_factor(root @ W.T), target.prior_dof + target.n
    # Among a few rows of whole numbers, some columns often fit y exactly by chance.
    few = target.n - (1 - left).sum(where=target.useful) < _EFFORT.telling_rows
    chance = learn_noise & few & ~target.has_spare_rows() & (noise < _EFFORT.vanished * size)
    accurate = settled & (error < limits.mean_error) & ~chance
    return Mixture(W @ mean, R, noise, dof, ratio / target.units**2), accurate
