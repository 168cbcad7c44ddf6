"""The triangular form of each group of rows, for rows in any order and with no padding."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from . import dense
from .householder import RANK_TOLERANCE, differentiable_if, invertible, smooth
from .rows import Rows, blocks
from .schedule import budget
from .triangle import Triangle

Ids = Int[Array, " N"]


def grams(rows: Rows, ids: Ids, groups: int, cpu: bool) -> tuple[dense.Gram, Array, Array]:
    """Each group's Gram matrices, count and sum of log weights, in one pass."""
    d, k = rows.X.shape[1], rows.Y.shape[1]
    pairs = [(i, j) for i, j in zip(*np.triu_indices(d + k)) if i < d or i == j]
    left, right = np.array([*pairs, (d + k, d + k)]).T

    def add(totals: Array, block: Rows, ids: Ids) -> Array:
        columns = jnp.column_stack([*block.weighted(), block.live()])
        terms = columns[:, left] * columns[:, right]
        if rows.weights is not None:
            terms = jnp.column_stack([terms, jnp.log(block.precisions())])
        return totals.at[ids].add(terms, mode="drop")

    totals = jnp.zeros((groups, len(left) + (rows.weights is not None)))
    totals = blocks(add, totals, rows, budget(cpu) // (2 * len(left)), ids)
    place = np.zeros((d + k + 1,) * 2, int)
    place[left, right] = place[right, left] = range(len(left))
    gram = tuple(totals[:, i] for i in (place[:d, :d], place[:d, d:-1], place.diagonal()[d:-1]))
    log_weight = totals[:, len(left) :].sum(1)
    return gram, totals[:, len(pairs)], log_weight  # type: ignore[return-value]


def by_gram_schmidt(rows: Rows, ids: Ids, groups: int) -> Triangle:
    """The careful route. Modified Gram-Schmidt gives as accurate an R as Householder does."""
    d = rows.X.shape[1]
    total = partial(jax.ops.segment_sum, segment_ids=ids, num_segments=groups)
    columns = jnp.hstack(rows.weighted())
    norms = total(columns * columns)

    def eliminate(columns: Array, j: Array) -> tuple[Array, Array]:
        v, ahead = columns[:, j, None], jnp.arange(columns.shape[1]) > j
        dots = total(columns * v)
        pivot = jnp.sqrt(dots[:, j, None])
        skip = pivot**2 <= RANK_TOLERANCE**2 * norms[:, j, None]
        row, step = jnp.where(skip, 0, dots / pivot), jnp.where(skip, 0, dots / pivot**2)
        return jnp.where(ahead, columns - v * step.at[ids].get(mode="clip"), 0), row

    columns, top = lax.scan(eliminate, columns, jnp.arange(d))
    top, rss = top.swapaxes(0, 1), total(columns[:, d:] ** 2)
    z = top[..., d:]
    return Triangle(top[..., :d], z, rss, jnp.zeros_like(z), norms[:, :d], norms[:, d:])


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def following(form: Triangle, rows: Rows, ids: Ids, eps: float) -> Triangle:
    """`form`, with the derivative in the rows that `householder` gives a single data set."""
    return form


@following.defjvp
def _following_jvp(eps: float, primals: Any, tangents: Any) -> Any:
    form, (_, rows, ids) = following(*primals, eps), primals
    (X, Y), (dX, dY) = jax.jvp(Rows.weighted, (rows,), tangents[1:2])

    def inverse(form: Triangle) -> tuple[Float[Array, "D D"], Array, Array]:
        P = dense.solve(invertible(form.R), jnp.diag(1.0 * (form.R.diagonal() != 0)))
        return P, P @ form.z, smooth(form, eps)

    P, w, is_smooth = (a.at[ids].get(mode="clip") for a in jax.vmap(inverse)(form))
    Q = differentiable_if(is_smooth[:, None], (X[..., None] * P).sum(1))
    e = differentiable_if(is_smooth[:, None], Y - (X[..., None] * w).sum(1))
    total = partial(jax.ops.segment_sum, segment_ids=ids, num_segments=len(form.R))
    dR, dz, cross = (total(a[..., None] * b[:, None]) for a, b in [(Q, dX), (Q, dY), (dX, e)])
    still = map(jnp.zeros_like, (form.x_norms, form.y_norms))
    return form, Triangle(dR, dz, total(2 * e * dY), cross, *still)
