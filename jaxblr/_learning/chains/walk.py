"""Markov chains over the prior's scales.

The weights and the noise are integrated out exactly, so a chain's state is only each scale's level
on a lattice. A sweep redraws each level, and then tries to move several at once, which is how
columns take each other's place. The random numbers are fixed, and the states are whole numbers, so
rounding rarely changes them. `cpp/learning/chains/walk.h` is the same in C++.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._linalg import householder, triangular
from ..._model import accuracy, student
from ..._model.conditioning import Settings
from ..._model.summary import Data
from .. import integrated
from ..integrated import Plain, Regression
from ..spectrum import NOISE_FLOOR, or_one

Weights = Float[Array, " D"]
State = Int[Array, " P"]
Random = Callable[[Array], Array]  # the uniform numbers in these slots of a sweep

CHAINS = 16
SWEEPS = 32  # in a batch
_JUMPS = 5  # in a sweep, one of each kind
_LAG = 12  # see `start`
CONSTANTS = {"chains": CHAINS, "sweeps": SWEEPS, "jumps": _JUMPS, "lag": _LAG}


class Target(NamedTuple):
    regression: Regression  # whose columns have norms of 1 or 0
    units: Weights  # the norms that they had
    n: Float[Array, ""]
    sigma: Float[Array, ""]
    prior_dof: Float[Array, ""]
    useful: Bool[Array, " D"]  # whether a weight's scale is learned
    flat: Bool[Array, " D"]

    def has_spare_rows(self) -> Bool[Array, ""]:
        return self.n > (self.useful & self.regression.A.any(0)).sum()

    def misfit(self, rss: Float[Array, "*M"]) -> Float[Array, "*M"]:
        squares, dof = rss / self.sigma**2, student.finite(self.prior_dof)
        return jnp.where(
            self.prior_dof == jnp.inf, squares, (dof + self.n) * jnp.log(dof + squares)
        )


def pose(data: Data, given: Settings, plain: Plain, learn_noise: bool) -> Target:
    regression = integrated.regression(data, given)
    flat = given.prior._basis.flat(len(regression.W))
    W, norms = integrated.apart_from_flat(regression.A, flat)
    units = jnp.where(norms > 0, norms, or_one(jnp.where(flat, 0, norms).max()))
    regression = regression.changed(W / units)
    regression = regression._replace(A=jnp.where(norms > 0, regression.A, 0))
    known = jnp.inf if given.noise_dof is None else given.noise_dof
    n, prior_dof = regression.n - plain.repeats, jnp.float64(0 if learn_noise else known)
    return Target(regression, units, n, given.sigma, prior_dof, (norms > 0) & ~flat, flat)


class Fit(NamedTuple):
    state: State
    ridge: Weights
    mean: Weights
    root: Float[Array, "D D"]  # the covariance over the noise is root root'
    noise: Float[Array, ""]
    height: Float[Array, ""]  # the log of the state's posterior mass, up to a constant


class Scales(Protocol):
    """A hyperprior on a lattice."""

    @property
    def owner(self) -> Int[Array, " D"]:
        """The number of each weight's scale."""

    @property
    def movable(self) -> Bool[Array, " P"]: ...

    @property
    def levels(self) -> Array | int: ...

    def ridge(self, state: State) -> Weights:
        """The prior precisions, times the noise."""

    def log_prior(self, state: State) -> Float[Array, ""]: ...

    def redraw(self, target: Target, random: Random, fit: Fit) -> Fit:
        """Move each scale given the others. Only the state of the result need be right."""


def ranking(target: Target, member: Float[Array, "D P"]) -> Int[Array, " P"]:
    """The scales by how well their columns go with y, so that no order of theirs matters."""
    r = target.regression
    return jnp.argsort(-jnp.where(target.useful, (r.z @ r.A) ** 2, 0) @ member)


def _uniform(draw: Int[Array, ""], slots: Int[Array, "*S"]) -> Float[Array, "*S"]:
    def mixed(bits: Array) -> Array:
        bits = (bits ^ bits >> 16) * jnp.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * jnp.uint32(0xC2B2AE35)
        return bits ^ bits >> 16

    bits = mixed(mixed(jnp.uint32(draw) + 1) + jnp.uint32(slots) * jnp.uint32(0x9E3779B9))
    return (bits.astype(jnp.float64) + 0.5) / 2.0**32


def fitted(target: Target, scales: Scales, state: State) -> Fit:
    """By reflections, since a Gram matrix would lose what tells rival columns apart."""
    r, d, ridge = target.regression, len(target.flat), scales.ridge(state)
    # The last entry only keeps z independent of the columns.
    diagonal = jnp.diag(jnp.append(jnp.sqrt(ridge) * ~target.flat, jnp.sqrt(or_one(r.size))))
    R = householder.full_rank(jnp.vstack([jnp.column_stack([r.A, r.z]), diagonal]))[:d]
    root = triangular.solve(R[:, :d], jnp.eye(d))
    mean = root @ (R[:, d] + r.cross @ root)
    rss = r.squares(mean) + (ridge * mean**2).sum(where=target.useful)
    noise = target.sigma**2 * student.noise_ratio(rss / target.sigma**2, target.n, target.prior_dof)
    log_det = jnp.log(abs(R.diagonal())).sum() - jnp.log(ridge).sum(where=target.useful) / 2
    height = scales.log_prior(state) - log_det - target.misfit(rss) / 2
    return Fit(state, ridge, mean, root, noise, height)


def floored(target: Target, scales: Scales) -> Target:
    """An exact fit has no posterior if the noise is learned, so its residual gets a floor."""
    r, size = target.regression, or_one(target.regression.size)
    highest = jnp.full(len(scales.movable), scales.levels - 1, int)
    rss = lax.stop_gradient(fitted(target, scales, highest).noise) * target.n
    rounding = accuracy.RANK_TOLERANCE**2 * size
    exact = target.has_spare_rows() & (rss <= rounding)
    floor = jnp.where(exact, target.n * NOISE_FLOOR**2 * size, rounding)
    return target._replace(regression=r._replace(rss=jnp.maximum(r.rss, floor)))


def shift(scales: Scales, random: Float[Array, "*S"]) -> Int[Array, "*S"]:
    """Up or down, by a number of levels whose logarithm is uniform."""
    signed = 2 * random - 1
    return jnp.copysign(jnp.floor((0.75 * scales.levels) ** abs(signed)), signed).astype(int)


def attempt(target: Target, scales: Scales, fit: Fit, move: State, chance: Array) -> Fit:
    """Metropolis's step. A `chance` of 0 always takes it."""
    state = fit.state + scales.movable * move
    inside = ((state >= 0) & (state < scales.levels)).all()
    new = fitted(target, scales, jnp.where(inside, state, fit.state))
    taken = (chance == 0) | (jnp.log(chance) < new.height - fit.height)
    return jax.tree.map(partial(jnp.where, taken), new, fit)


def affinity(target: Target, scales: Scales) -> Float[Array, "P P"]:
    """How closely two scales' columns go together, alone or with the help of others: 0 to 1."""
    A, p, useful = target.regression.A, len(scales.movable), target.useful
    root = fitted(target, scales, jnp.full(p, 3 * scales.levels // 4, int)).root
    root /= jnp.linalg.norm(root, axis=1, keepdims=True)
    each = jnp.where(useful & useful[:, None], jnp.maximum((A.T @ A) ** 2, (root @ root.T) ** 2), 0)
    return jnp.zeros((p, p)).at[scales.owner[:, None], scales.owner].max(each)


def _jump(scales: Scales, affinity: Array, state: State, kind: Array, random: Array) -> State:
    """One of five moves around a random scale, each as likely as its reverse.

    They swap its level with a partner's, shift it with those that go with it, shift it and a
    partner separately, shift it with a random share of the scales, and shift them all.
    """
    movable, index, chances = scales.movable, jnp.arange(len(state)), random[6:]
    shifts = shift(scales, random)
    j = (movable.cumsum() > jnp.floor(random[1] * movable.sum())).argmax()
    liking = jnp.where(movable, jnp.where(index == j, 0, (affinity[j] + 0.01) / chances), -1)
    partner = liking.argmax()
    first, second = index == j, index == partner
    offset = jnp.where(random[3] < 0.5, 0, jnp.floor(random[4] * 7).astype(int) - 3)
    gap = state[partner] - state[j] + offset
    together = lambda share: shifts[2] * (first | (chances < share))
    swap, apart = gap * first - gap * second, shifts[2] * first + shifts[4] * second
    moves = jnp.stack([swap, together(affinity[j]), apart, together(1.5 * random[3]), together(1)])
    return moves[kind]


def _sweep(target: Target, scales: Scales, affinity: Array, fit: Fit, draw: Array) -> Fit:
    """Its first jump goes nowhere and is always taken, which renews the fit."""
    slots = len(fit.state) + 6  # of each jump

    def jump(kind: Array, fit: Fit) -> Fit:
        random = _uniform(draw, kind * slots + jnp.arange(slots))
        move = jnp.where(kind < 0, 0, _jump(scales, affinity, fit.state, kind, random))
        return attempt(target, scales, fit, move, jnp.where(kind < 0, 0, random[0]))

    redrawn = scales.redraw(target, lambda slot: _uniform(draw, _JUMPS * slots + slot), fit)
    return lax.fori_loop(-1, _JUMPS, jump, redrawn)


def batch(
    target: Target, scales: Scales, affinity: Array, fits: Fit, number: Array | int
) -> tuple[Fit, Fit]:
    """The chains' last fits, and all their draws, sweep after sweep."""

    def advance(fits: Fit, draws: Array) -> tuple[Fit, Fit]:
        fits = jax.vmap(partial(_sweep, target, scales, affinity))(fits, draws)
        return fits, fits

    numbers = number * SWEEPS * CHAINS + jnp.arange(SWEEPS * CHAINS).reshape(SWEEPS, CHAINS)
    fits, draws = lax.scan(advance, fits, numbers)
    return fits, jax.tree.map(lambda a: lax.collapse(a, 0, 2), draws)


def start(target: Target, scales: Scales, affinity: Array) -> Fit:
    """Run a batch from all over the lattice. Chains left on peaks without mass join the highest."""
    levels = scales.levels * jnp.arange(1, CHAINS + 1) // (CHAINS + 3)
    fits = jax.vmap(partial(fitted, target, scales))(levels[:, None].repeat(len(affinity), 1))
    fits = batch(target, scales, affinity, fits, 0)[0]
    behind = fits.height < fits.height.max() - _LAG - 2 * scales.movable.sum()
    source = jnp.where(behind, fits.height.argmax(), jnp.arange(CHAINS))
    return jax.tree.map(lambda a: a[source], fits)
