"""The posterior of ARD, integrated over all its scales together by Markov chains.

The weights and the noise are integrated out exactly, so a chain's state is only each scale's level
on a lattice. A sweep redraws each level from its conditional, and then tries to move several at
once, which is how columns take each other's place. The chains run in batches until they agree.
Their random numbers are fixed, and their states are whole numbers, so rounding rarely changes them.
`cpp/learning/relevance_chains.h` is the same in C++.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._linalg import householder, triangular
from .._model import student
from . import horseshoe, integrated
from .horseshoe import LEVELS, UNSEEN
from .integrated import Regression
from .spectrum import or_one

Weights = Float[Array, " D"]
State = Int[Array, " D"]


class Schedule(NamedTuple):
    chains: int = 16
    sweeps: int = 32  # in a batch
    jumps: int = 5  # in a sweep, one of each kind
    lag: float = 12  # see `_start`
    # See `_caps`. `capped`, `bulk` and `most_beyond` are shares of the draws.
    bins: int = 1024
    bin_width: float = 0.25
    capped: float = 0.01
    bulk: float = 0.9
    remote: float = 50
    reach: float = 3.5  # the 95% interval's, in squared scales
    most_beyond: float = 0.06
    least_batches: int = 2
    most_batches: int = 128
    # The standard errors of a mean, in SDs, and of a variance, relative. The chains stop at the
    # goals, and a result that ends beyond the limits has not settled.
    mean_goal: float = 0.025
    square_goal: float = 0.05
    mean_limit: float = 0.04
    square_limit: float = 0.5


MAX_FEATURES = 128  # a sweep's work grows with their cube


class Target(NamedTuple):
    regression: Regression  # whose useful columns have norms of 1
    n: Float[Array, ""]
    sigma: Float[Array, ""]
    prior_dof: Float[Array, ""]
    lattice: horseshoe.Lattice
    signal: Weights  # the columns' squared norms: 1, but with derivatives
    useful: Bool[Array, " D"]
    flat: Bool[Array, " D"]

    def misfit(self, rss: Float[Array, "*M"]) -> Float[Array, "*M"]:
        squares, dof = rss / self.sigma**2, student.finite(self.prior_dof)
        return jnp.where(
            self.prior_dof == jnp.inf, squares, (dof + self.n) * jnp.log(dof + squares)
        )


class Moments(NamedTuple):
    mean: Weights
    root: Float[Array, "D D"]  # the scale matrix is root'root
    noise: Float[Array, ""]
    ratio: Weights  # as in `integrated.central`


def _uniform(draw: Int[Array, ""], slots: Int[Array, "*S"]) -> Float[Array, "*S"]:
    def mixed(bits: Array) -> Array:
        bits = (bits ^ bits >> 16) * jnp.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * jnp.uint32(0xC2B2AE35)
        return bits ^ bits >> 16

    bits = mixed(mixed(jnp.uint32(draw) + 1) + jnp.uint32(slots) * jnp.uint32(0x9E3779B9))
    return (bits.astype(jnp.float64) + 0.5) / 2.0**32


def _level(heights: Float[Array, " L"], random: Float[Array, ""]) -> Int[Array, ""]:
    """Draw a level, given the logs of their odds."""
    below = jnp.exp(heights - heights.max()).cumsum()
    return (below[:-1] < below[-1] * random).sum()


class _Fit(NamedTuple):
    state: State
    ridge: Weights
    mean: Weights
    root: Float[Array, "D D"]  # the covariance over the noise is root root'
    noise: Float[Array, ""]
    height: Float[Array, ""]  # the log of the state's posterior mass, up to a constant


def _fit(target: Target, state: State) -> _Fit:
    """By reflections, since a Gram matrix would lose what tells rival columns apart."""
    r, d = target.regression, len(state)
    ratios, unseen = target.lattice.ratios[state], UNSEEN * target.lattice.centre
    ridge = jnp.where(target.useful, target.signal / ratios, 1 / unseen)
    # The last entry only keeps z independent of the columns.
    diagonal = jnp.diag(jnp.append(jnp.sqrt(ridge) * ~target.flat, jnp.sqrt(or_one(r.size))))
    R = householder.full_rank(jnp.vstack([jnp.column_stack([r.A, r.z]), diagonal]))[:d]
    root = triangular.solve(R[:, :d], jnp.eye(d))
    mean = root @ (R[:, d] + r.cross @ root)
    rss = r.squares(mean) + (ridge * mean**2).sum(where=target.useful)
    noise = target.sigma**2 * student.noise_ratio(rss / target.sigma**2, target.n, target.prior_dof)
    prior = jax.nn.logsumexp(horseshoe.log_joint(target.lattice, state, target.useful))
    log_det = jnp.log(abs(R.diagonal())).sum() - jnp.log(ridge).sum(where=target.useful) / 2
    return _Fit(state, ridge, mean, root, noise, prior - log_det - target.misfit(rss) / 2)


def _redraw(target: Target, draw: Array, priors: Float[Array, " L"], j: Array, fit: _Fit) -> _Fit:
    """Draw level j given the others and its log prior. The noise and the height are not renewed.

    The weights follow weight j along u. Its precision is a sum of squares, so nothing cancels.
    """
    r, p = target.regression, fit.root[j]
    u, ridge = (fit.root @ p / (p @ p)).at[j].set(1), (fit.ridge * target.useful).at[j].set(0)
    Au, e = r.A @ u, r.z - r.A @ fit.mean
    precision = Au @ Au + ridge @ u**2
    step = (Au @ e - ridge @ (u * fit.mean)) / precision
    free = fit.mean + step * u  # the mean if weight j were flat
    rss = r.rss + ((e - step * Au) ** 2).sum() + ridge @ free**2
    ratios = target.lattice.ratios
    left = 1 / (1 + precision * ratios)
    heights = priors + (jnp.log(left) - target.misfit(rss + free[j] ** 2 * precision * left)) / 2
    level = _level(heights, _uniform(draw, j))
    own = 1 / ratios[level]
    variance = 1 / (precision + own)
    root = fit.root - jnp.outer(u, p) + jnp.outer(u * jnp.sqrt(variance / (p @ p)), p)
    mean = free - u * (free[j] * own * variance)
    new = _Fit(fit.state.at[j].set(level), fit.ridge.at[j].set(own), mean, root, *fit[4:])
    return jax.tree.map(partial(jnp.where, target.useful[j]), new, fit)


def _affinity(target: Target) -> Float[Array, "D D"]:
    """How closely two columns go together, alone or with the help of others: from 0 to 1."""
    A = target.regression.A
    root = _fit(target, jnp.full(A.shape[1], int(0.75 * LEVELS))).root
    root /= jnp.linalg.norm(root, axis=1, keepdims=True)
    return jnp.maximum((A.T @ A) ** 2, (root @ root.T) ** 2)


def _proposal(
    useful: Bool[Array, " D"], affinity: Array, state: State, kind: Array, random: Array
) -> State:
    """One of five moves around a random weight, each as likely as its reverse.

    They swap its level with a partner's, shift it with those that go with it, shift it and a
    partner separately, shift it with a random share of the weights, and shift them all.
    """
    index, chances = jnp.arange(len(state)), random[6:]
    signed = 2 * random - 1
    shifts = jnp.copysign(jnp.floor((0.75 * LEVELS) ** abs(signed)), signed).astype(int)
    j = (useful.cumsum() > jnp.floor(random[1] * useful.sum())).argmax()
    liking = jnp.where(useful, jnp.where(index == j, 0, (affinity[j] + 0.01) / chances), -1)
    partner = liking.argmax()
    first, second = index == j, index == partner
    offset = jnp.where(random[3] < 0.5, 0, jnp.floor(random[4] * 7).astype(int) - 3)
    gap = state[partner] - state[j] + offset
    together = lambda share: shifts[2] * (first | (chances < share))
    swap, apart = gap * first - gap * second, shifts[2] * first + shifts[4] * second
    moves = jnp.stack([swap, together(affinity[j]), apart, together(1.5 * random[3]), together(1)])
    new = state + useful * moves[kind]
    return jnp.where(((new >= 0) & (new < LEVELS)).all(), new, state)


def _sweep(target: Target, affinity: Array, fit: _Fit, draw: Int[Array, ""]) -> _Fit:
    """The global scale is drawn for the redraws, and summed out for the jumps.

    The first jump goes nowhere and is always taken, which renews the fit.
    """
    d, jumps = len(fit.state), Schedule().jumps

    def jump(i: Array, fit: _Fit) -> _Fit:
        random = _uniform(draw, d + i * (d + 6) + jnp.arange(d + 6))
        state = _proposal(target.useful, affinity, fit.state, i, random)
        new = _fit(target, jnp.where(i < 0, fit.state, state))
        taken = (i < 0) | (jnp.log(random[0]) < new.height - fit.height)
        return jax.tree.map(partial(jnp.where, taken), new, fit)

    joint = horseshoe.log_joint(target.lattice, fit.state, target.useful)
    priors = jnp.log(horseshoe.LOCAL)[_level(joint, _uniform(draw, jnp.array(d + jumps * (d + 6))))]
    redrawn = lax.fori_loop(0, d, partial(_redraw, target, draw, priors), fit)
    return lax.fori_loop(-1, jumps, jump, redrawn)


def _batch(target: Target, affinity: Array, fits: _Fit, number: Array | int) -> tuple[_Fit, _Fit]:
    """The chains' last fits, and all their draws, sweep after sweep."""
    s = Schedule()

    def advance(fits: _Fit, draws: Array) -> tuple[_Fit, _Fit]:
        fits = jax.vmap(partial(_sweep, target, affinity))(fits, draws)
        return fits, fits

    numbers = number * s.sweeps * s.chains + jnp.arange(s.sweeps * s.chains).reshape(s.sweeps, -1)
    fits, draws = lax.scan(advance, fits, numbers)
    return fits, jax.tree.map(lambda a: lax.collapse(a, 0, 2), draws)


def _start(target: Target, affinity: Array) -> _Fit:
    """Run a batch from all over the lattice. Chains left on peaks without mass join the highest."""
    s = Schedule()
    levels = jnp.array([int(0.85 * LEVELS * (i + 1) / s.chains) for i in range(s.chains)])
    fits = jax.vmap(partial(_fit, target))(levels[:, None].repeat(len(affinity), 1))
    fits = _batch(target, affinity, fits, 0)[0]
    behind = fits.height < fits.height.max() - s.lag - 2 * target.useful.sum()
    source = jnp.where(behind, fits.height.argmax(), jnp.arange(s.chains))
    return jax.tree.map(lambda a: a[source], fits)


def _caps(counts: Int[Array, "B D"]) -> Weights:
    """The most that a draw may add to each squared scale, given their histograms so far.

    A remote tail can decide a variance or make it infinite. So the very widest draws are capped
    if they lie far from the bulk, unless too many would then lie beyond the 95% interval.
    """
    s = Schedule()
    values = jnp.exp(s.bin_width * (jnp.arange(s.bins) - s.bins / 2))[:, None]
    total, below = counts.sum(0), counts.cumsum(0)
    quantile = lambda share: values[(below < share * total).sum(0), 0]
    caps = jnp.maximum(quantile(1 - s.capped), s.remote * quantile(s.bulk))
    reach = s.reach * (counts * jnp.minimum(values, caps)).sum(0) / total
    return jnp.where(counts.sum(0, where=values > reach) > s.most_beyond * total, jnp.inf, caps)


def _weights(target: Target, draws: _Fit, counts: Int[Array, "B D"]) -> tuple[Array, Array, Array]:
    """Each draw's weight, its part in each squared scale about the median, and the new counts."""
    s, median = Schedule(), jnp.sort(draws.mean, 0)[len(draws.mean) // 2]
    between = integrated.deflation(target.prior_dof + target.n) * (draws.mean - median) ** 2
    squares = draws.noise[:, None] * (draws.root**2).sum(2) + between
    relative = squares / or_one(target.regression.size)
    bins = jnp.clip(jnp.rint(jnp.log(relative) / s.bin_width + s.bins / 2), 0, s.bins - 1)
    counts = counts.at[bins.astype(int), jnp.arange(len(median))].add(1)
    return jnp.min(_caps(counts) / relative, 1, initial=1, where=target.useful), squares, counts


class _Sums(NamedTuple):
    R: Float[Array, "D+1 D+1"]  # its first row holds the mean, and the others the root
    noise: Float[Array, ""]
    variance: Weights  # over the noise
    left: Weights  # the share of each estimate that shrinkage takes away
    mass: Float[Array, ""]


def _added(target: Target, sums: _Sums, draws: _Fit, weights: Float[Array, " M"]) -> _Sums:
    between = jnp.sqrt(weights * integrated.deflation(target.prior_dof + target.n))
    means = between[:, None] * jnp.column_stack([jnp.ones_like(weights), draws.mean])
    roots = jnp.sqrt(weights * draws.noise)[:, None, None] * draws.root.mT
    rows = jnp.vstack([sums.R, means, jnp.pad(lax.collapse(roots, 0, 2), [(0, 0), (1, 0)])])
    each = (draws.root**2).sum(2)
    more = weights @ draws.noise, weights @ each, weights @ (each * draws.ridge), weights.sum()
    return _Sums(householder.full_rank(rows), *map(jnp.add, sums[1:], more))


def _moments(sums: _Sums) -> Moments:
    R, noise, variance, left, mass = sums
    root = R[1:, 1:] * jnp.sign(R.diagonal())[1:, None] / jnp.sqrt(mass)
    return Moments(R[0, 1:] / R[0, 0], root, noise / mass, variance / left)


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
    fits: _Fit
    sums: _Sums
    totals: Float[Array, "C 3 D"]  # see `_within`
    counts: Int[Array, "B D"]  # see `_caps`
    states: Int[Array, "M D"]  # of the last batch's draws
    weights: Float[Array, " M"]


def moments(moving: Target, wanted: Bool[Array, ""]) -> tuple[Moments, Bool[Array, ""]]:
    """The moments, and whether they have settled. The chains stop at once unless `wanted`."""
    target, d = lax.stop_gradient(moving), len(moving.useful)
    s, affinity, useful = Schedule(), _affinity(target), target.useful

    def unfinished(run: _Run) -> Array:
        close = _within(useful, run.totals, s.mean_goal, s.square_goal)
        done = (run.batches >= s.most_batches) | ((run.batches >= s.least_batches) & close)
        return wanted & jnp.isfinite(run.sums.noise) & ~done

    def advance(run: _Run) -> _Run:
        fits, draws = _batch(target, affinity, run.fits, run.batches + 1)
        weights, squares, counts = _weights(target, draws, run.counts)
        terms = weights[:, None, None] * jnp.stack([jnp.ones_like(squares), draws.mean, squares], 1)
        totals = run.totals + terms.reshape(s.sweeps, *run.totals.shape).sum(0)
        sums = _added(target, run.sums, draws, weights)
        return _Run(run.batches + 1, fits, sums, totals, counts, draws.state, weights)

    size, zero = s.sweeps * s.chains, jnp.zeros(())
    empty = _Sums(jnp.zeros((d + 1, d + 1)), zero, jnp.zeros(d), jnp.zeros(d), zero)
    start = _Run(
        batches=jnp.int32(0),
        fits=_start(target, affinity),
        sums=empty,
        totals=jnp.zeros((s.chains, 3, d)),
        counts=jnp.zeros((s.bins, d), int),
        states=jnp.zeros((size, d), int),
        weights=jnp.ones(size),
    )
    _, _, sums, totals, _, states, weights = lax.while_loop(unfinished, advance, start)

    # The derivatives are those of the last batch, whose states hold still and change their weights.
    draws = jax.vmap(partial(_fit, moving))(states)
    weights *= jnp.exp(draws.height - lax.stop_gradient(draws.height))
    changes = _moments(_added(moving, empty, draws, weights))
    found = jax.tree.map(lambda a, b: a + (b - lax.stop_gradient(b)), _moments(sums), changes)
    return found, _within(useful, totals, s.mean_limit, s.square_limit)
