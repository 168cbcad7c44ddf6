"""Passes over the columns of wide matrices, a block at a time, so that none is copied whole."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from .._backend.schedule import pieces

_BLOCK = 2**20  # the most numbers of one matrix in a block

T = TypeVar("T")
Start = Int[Array, ""] | int


def fold(step: Callable[..., T], state: T, *arrays: Array, height: int = 1) -> T:
    """Thread `state` through `step(state, start, new, *blocks)`, for blocks along the last axis.

    The last block may overlap the one before it, and `new` says which of its columns do not.
    `height` counts the rows of any matrix in the state from which the step cuts blocks itself.
    """
    d, rows = arrays[0].shape[-1], max(a.size // a.shape[-1] for a in arrays)
    count, width = pieces(d, max(_BLOCK // max(rows, height), 256))
    if count == 1:
        return step(state, 0, jnp.ones(d, bool), *arrays)

    def body(i: Array, state: T) -> T:
        start = jnp.minimum(i * width, d - width)
        blocks = (cut(a, start, width) for a in arrays)
        return step(state, start, start + jnp.arange(width) >= i * width, *blocks)

    return lax.fori_loop(0, count, body, state)


def cut(a: Array, start: Start, width: int) -> Array:
    return lax.dynamic_slice_in_dim(a, start, width, -1)


def pasted(whole: Array, start: Start, block: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(whole, block, start, -1)


def total(term: Callable[..., T], *arrays: Array) -> T:
    """The sum of `term(*blocks)`, which must be 0 for columns of zeros."""

    def add(state: T, _: Start, new: Bool[Array, " W"], *blocks: Array) -> T:
        return jax.tree.map(jnp.add, state, term(*(jnp.where(new, a, 0) for a in blocks)))

    shapes = jax.eval_shape(term, *arrays)
    return fold(add, jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes), *arrays)


def mapped(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, where each column of the result depends on that column alone."""
    whole = jax.eval_shape(function, *arrays)
    step = lambda result, start, _, *blocks: pasted(result, start, function(*blocks))
    return fold(step, jnp.zeros(whole.shape, whole.dtype), *arrays)
