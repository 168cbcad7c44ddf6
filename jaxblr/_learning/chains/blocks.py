"""The blocks' scales for the chains, and when they need them.

`cpp/learning/chains/blocks.h` is the same in C++.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._linalg import factors
from .. import integrated
from ..horseshoe import UNSEEN
from ..terms.model import Model
from . import walk
from .walk import Fit, Random, State, Target, Weights


class _Effort(NamedTuple):
    block_moves: int = 3  # of each scale, in a sweep
    block_depth: float = 10  # how far the log variances reach below what anything can tell from 0
    block_range: float = 76  # their range, for columns of equal size. Smaller columns add to it
    # See `hardly_interact`.
    block_spare: float = 10
    block_inflation: float = 4
    block_ridge: float = 1e-3
    block_grading: float = 1e8


_EFFORT = _Effort()
CONSTANTS = {**_EFFORT._asdict(), "unseen": UNSEEN}


def hardly_interact(model: Model) -> Bool[Array, ""]:
    """Whether the posterior can be taken to have one peak, and no long ridge.

    Spare rows must fix the noise. The other blocks must inflate a weight's variance little. And a
    block's columns must be of like size, since far smaller ones could have a peak of their own.
    """
    G = lax.stop_gradient(model.gram[:-1, :-1])
    squares, together = G.diagonal(), model.effect == model.effect[:, None]
    seen = (squares > 0) & ~model.flat
    ridge = jnp.diag(jnp.where(seen, _EFFORT.block_ridge * squares, 1))
    variances = lambda G: (factors.solve(factors.cholesky(G + ridge), jnp.eye(len(G))) ** 2).sum(1)
    apart = variances(G) < _EFFORT.block_inflation * variances(jnp.where(together, G, 0))
    even = _EFFORT.block_grading * squares > 1  # their mean is 1
    return (apart & even).all(where=seen) & (model.spare > _EFFORT.block_spare + len(model.counts))


class Blocks(NamedTuple):
    """A `walk.Scales`."""

    owner: Int[Array, " D"]
    movable: Bool[Array, " P"]
    levels: Int[Array, ""]
    spacing: Float[Array, ""]
    lowest: Float[Array, " P"]  # the log variance at level 0, for the model's columns
    signal: Float[Array, " P"]
    tail: Float[Array, " P"]
    squares: Weights  # of the model's columns

    def logs(self, state: State) -> Float[Array, " P"]:
        return self.lowest + state * self.spacing

    def ridge(self, state: State) -> Weights:
        variances = jnp.where(self.movable, jnp.exp(self.logs(state)), UNSEEN / self.signal)
        return 1 / (self.squares * variances[self.owner])

    def log_prior(self, state: State) -> Float[Array, ""]:
        each = integrated.hyperprior(self.logs(state) + jnp.log(self.signal), self.tail)
        return each.sum(where=self.movable)

    def redraw(self, target: Target, random: Random, fit: Fit) -> Fit:
        p = len(self.movable)

        def move(i: Array, fit: Fit) -> Fit:
            change = jnp.where(jnp.arange(p) == i % p, walk.shift(self, random(2 * i)), 0)
            return walk.attempt(target, self, fit, change, random(2 * i + 1))

        return lax.fori_loop(0, _EFFORT.block_moves * p, move, fit)


def pose(target: Target, model: Model, x_unit: Float[Array, " P"]) -> tuple[Target, Blocks]:
    """A block's columns were divided by `x_unit` for the model, which is 0 if no row sees them."""
    used, signal = x_unit > 0, model.signal.diagonal()
    order = walk.ranking(target, jnp.eye(len(used))[model.effect])
    # No peak is much narrower than a level.
    spacing = 2 / jnp.sqrt(jnp.minimum(model.counts.max(), jnp.maximum(target.n, 1)) + 1)
    lowest = -jnp.log(jnp.maximum(model.counts, lax.stop_gradient(signal))) - _EFFORT.block_depth
    squares = (target.units / jnp.where(used, x_unit, 1)[model.effect]) ** 2
    smallest = squares.min(initial=1, where=target.useful)
    levels = jnp.rint((_EFFORT.block_range - jnp.log(smallest)) / spacing).astype(int)
    each = spacing, lowest[order], signal[order], model.tail[order]
    scales = Blocks(jnp.argsort(order)[model.effect], used[order], levels, *each, squares)
    return target._replace(useful=used[model.effect] & ~target.flat), scales
