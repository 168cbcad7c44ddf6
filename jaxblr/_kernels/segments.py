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
    d, k, pairs = rows.X.shape[1], rows.Y.shape[1], rows.pairs()
    left, right = np.array(pairs).T

    def products(block: Rows) -> list[Array]:
        if d + k <= 8:  # written out, they need no copy of the block
            columns = block.columns()
            terms = [(columns[i] * columns[j])[:, None] for i, j in pairs]
        else:
            both = jnp.hstack(block.weighted())
            terms = [both[:, left] * both[:, right]]
        logs = [] if rows.weights is None else [jnp.log(block.precisions())[:, None]]
        return [*terms, 1.0 * block.live()[:, None], *logs]

    def add(totals: Array, block: tuple[Rows, Ids], new: Array | None) -> Array:
        terms, ids = products(block[0]), block[1] if new is None else jnp.where(new, block[1], -1)
        if paired:
            terms = [lax.complex(a, b) for a, b in zip(terms[::2], [*terms[1::2], 0 * terms[-1]])]
        return totals.at[ids].add(jnp.hstack(terms), mode="drop", wrap_negative_indices=False)

    # A CPU scatters one element at a time, and a complex number as fast as a real one.
    paired, width = cpu and d + k <= 8, len(pairs) + 1 + (rows.weights is not None)
    totals = (
        jnp.zeros((groups, (width + 1) // 2), complex) if paired else jnp.zeros((groups, width))
    )
    # Unrolled, one core makes the next block's products while another scatters.
    totals = blocks(add, totals, (rows, ids), budget(cpu) // (2 * width), unroll=4).view(
        jnp.float64
    )
    place = np.zeros((d + k,) * 2, int)
    place[left, right] = place[right, left] = range(len(left))
    gram = totals[:, place[:d, :d]], totals[:, place[:d, d:]], totals[:, place.diagonal()[d:]]
    log_weight = totals[:, len(pairs) + 1 : width].sum(1)
    return gram, totals[:, len(pairs)], log_weight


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
