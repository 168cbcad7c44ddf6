"""Directions of the weights along which both the data and the prior are independent.

For rows A in the prior's basis, the columns of A B are orthogonal. The first columns of B move only
flat weights, and give columns of length 1. The others have independent standard normal priors. So
one decomposition serves every noise, every multiple of the prior's scales, and every output.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._base.pair import joined
from .._base.rows import Rows
from .._linalg import triangular
from . import accuracy, reduction, rotation
from .derivatives import differentiable_if

_NEWTON_STEPS = 3  # each squares the cosines that rounding has left between the directions


class Targets(NamedTuple):
    """At the weights u, the sum of squares is |z - A u|² + rss - 2 u'cross. `cross` is zero."""

    z: Float[Array, "D K"]
    rss: Float[Array, " K"]
    cross: Float[Array, "D K"]


class Decomposition(NamedTuple):
    B: Float[Array, "D D"]
    inverse: Float[Array, "D D"]  # of B
    log_volume: Float[Array, ""]  # log |det B|
    spectrum: Float[Array, " D"]  # the squared lengths of the columns of A B
    products: Float[Array, "K D"]  # of those columns with z
    rss: Float[Array, " K"]  # of least squares


class Verdict(NamedTuple):
    resolved: Bool[Array, ""]
    smooth: Bool[Array, ""]  # whether there are second derivatives


def flat_directions(flat: Bool[Array, " D"]) -> Bool[Array, " D"]:
    return jnp.arange(len(flat)) < flat.sum()


@jax.custom_jvp
def decompose(
    A: Float[Array, "D D"], targets: Targets, ridge: Float[Array, " D"], gap: Float[Array, ""]
) -> tuple[Decomposition, Verdict]:
    """`ridge` is the prior precision of each weight: 1, or 0 if it is flat. It has a derivative.

    Equal eigenvalues would have none, so the prior moves them apart by the share `gap`.
    """
    d, flat = len(A), ridge == 0
    first = flat_directions(flat)
    # With the long columns first, the reflections keep the digits of the short ones.
    norms = jnp.linalg.norm(A, axis=0)
    order = jnp.argsort(jnp.where(flat, -jnp.inf, -norms))
    form = joined(reduction.summary(Rows(A[:, order], jnp.eye(d)), (d,), jnp.float64))
    R, reflected = form._R, form._z

    rest = jnp.hstack([jnp.where(first[:, None], 0, R), jnp.where(first[:, None], 0, reflected)])
    rest, settled = rotation.orthogonalise(rest, jnp.where(first, 0, norms[order]))
    lengths = jnp.linalg.norm(rest[:, :d], axis=1)
    ranking = jnp.roll(jnp.argsort(-lengths), flat.sum())
    rest, lengths = rest[ranking], lengths[ranking]
    seen = (lengths > 0)[:, None]
    right = jnp.where(
        first[:, None], jnp.eye(d), rest[:, :d] / jnp.where(seen, lengths[:, None], 1)
    )
    right = _completed(right, first[:, None] | seen) / _separation(lengths, gap)[:, None]
    lengths *= _separation(lengths, gap)
    V = right.T
    for _ in range(_NEWTON_STEPS):
        V += V @ (jnp.eye(d) - right @ V)
    resolved = settled & (abs(right @ V - jnp.eye(d)).max() < accuracy.INVERSE_ERROR)

    flat_rows = jnp.where(first[:, None], R, jnp.eye(d))
    F = triangular.invertible(flat_rows)
    lengths = jnp.where(first, triangular.determined(R), lengths)
    left = jnp.where(first[:, None], reflected, rest[:, d:])
    rotated = targets.z.T @ _completed(left, (lengths > 0)[:, None]).T
    unsorted = jnp.argsort(order)
    result = Decomposition(
        triangular.solve(F, V)[unsorted],
        (right @ flat_rows)[:, unsorted],
        -jnp.log(F.diagonal()).sum(),
        lengths**2,
        rotated * lengths,
        targets.rss + jnp.where(lengths > 0, 0, rotated**2).sum(1),
    )
    apart = (lengths[1:] < lengths[:-1] * (1 - gap**0.5)) | first[:-1]
    return result, Verdict(resolved, apart.all() & (lengths > 0).all())


def _completed(rows: Float[Array, "D D"], given: Bool[Array, "D 1"]) -> Float[Array, "D D"]:
    """The given rows, and in place of the others an orthonormal basis of what those leave."""
    order = jnp.argsort(~given[:, 0], stable=True)
    others = lambda: jnp.linalg.qr(jnp.where(given, rows, 0)[order].T)[0].T[jnp.argsort(order)]
    return jnp.where(given, rows, lax.cond(given.all(), lambda: rows, others))


def _separation(lengths: Float[Array, " D"], gap: Float[Array, ""]) -> Float[Array, " D"]:
    """The factors, nearest to 1, that make each length less than the one before by this share."""
    heights = jnp.where(lengths > 0, jnp.log(lengths) + gap * jnp.arange(len(lengths)), jnp.inf)
    return jnp.where(lengths > 0, jnp.exp(lax.cummin(heights) - heights), 1)


@decompose.defjvp
def _rule(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """With dB = B Ω, both B'A'A B and the prior's precision of the directions stay diagonal."""
    (A, targets, ridge, _), (dA, change, d_ridge, _) = primals, tangents
    result, verdict = decompose(*primals)
    B, inverse, _, e, b, _ = jax.tree.map(lambda a: differentiable_if(verdict.smooth, a), result)
    prior, seen = jnp.where(flat_directions(ridge == 0), 0.0, 1.0), e > 0
    C, dC = jnp.where(seen, A @ B, 0), dA @ B
    of_data, of_prior = C.T @ dC + dC.T @ C, B.T @ (d_ridge[:, None] * B)
    apart = e * prior[:, None] - e[:, None] * prior
    turn = (of_data * prior - of_prior * e) / jnp.where(apart == 0, 1, apart)
    turn = jnp.where(apart == 0, -jnp.where(prior == 0, of_data, of_prior) / 2, turn)
    d_spectrum = prior * (of_data.diagonal() - e * of_prior.diagonal())

    fitted = (b / jnp.where(seen, e, 1)).T
    residuals, d_cross = targets.z - C @ fitted, B.T @ change.cross
    d_products = b @ turn + (dC.T @ targets.z + C.T @ change.z + d_cross).T
    d_rss = change.rss + 2 * (residuals * (change.z - dC @ fitted) - fitted * d_cross).sum(0)
    moved = Decomposition(B @ turn, -turn @ inverse, turn.trace(), d_spectrum, d_products, d_rss)
    still = jax.tree.map(lambda a: jax.custom_derivatives.zero_from_primal(a), verdict)
    return (result, verdict), (moved, still)
