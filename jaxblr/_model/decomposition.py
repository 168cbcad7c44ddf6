"""Directions of the weights along which both the data and the prior are independent.

For rows A = R T in the prior's basis, the columns of A B are orthogonal. The first columns of B
move only flat weights, and give columns of length 1. The others have independent standard normal
priors. So one decomposition serves every noise, multiple of the prior's scales, and output.
`cpp/model/decomposition.cc` is the same operation in C++.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .. import _backend
from .._backend import Kernel, Operation
from .._base.pair import array_type
from .._base.rows import Rows
from .._linalg import householder, triangular
from . import accuracy, rotation
from .derivatives import differentiable_if
from .problem import Basis

_NEWTON_STEPS = 3  # each squares the cosines that rounding has left between the directions
_MAX_KERNEL_FEATURES = 256  # beyond this, LAPACK's SVD repays the time that the JAX path compiles


class Decomposition(NamedTuple):
    directions: Float[Array, "D D"]  # T B
    inverse: Float[Array, "D D"]  # of B
    log_volume: Float[Array, ""]  # log |det B|
    spectrum: Float[Array, " D"]  # the squared lengths of the columns of A B
    images: Float[Array, "D D"]  # A B, without the rounding that the product would have
    # The rest have no derivative.
    left: Float[Array, "D D"]  # orthogonal, with those columns' directions as its rows
    reach: Float[Array, " D"]  # the squares that cancel in each of those columns
    columns: Float[Array, " D"]  # the lengths of the columns of A, less their flat parts
    resolved: Bool[Array, ""]


class _Saved(NamedTuple):
    B: Float[Array, "D D"]
    inverse: Float[Array, "D D"]
    log_volume: Float[Array, ""]
    spectrum: Float[Array, " D"]
    images: Float[Array, "D D"]


def flat_directions(flat: Bool[Array, " D"]) -> Bool[Array, " D"]:
    return jnp.arange(len(flat)) < flat.sum()


def decomposition(R: Float[Array, "D D"], basis: Basis, gap: float) -> Decomposition:
    """Equal eigenvalues would have no derivative, so the prior moves them apart by the share `gap`.

    Call it inside an operation.
    """
    return _backend.run(_OPERATION, R, basis, gap=gap)


def _decompose(R: Array, basis: Basis, gap: float) -> tuple[Decomposition, _Saved]:
    A, d = basis.adjoint(R.T).T, len(R)
    flat, eye = basis.flat(d), jnp.eye(d)
    first = flat_directions(flat)[:, None]
    # With the long columns first, the reflections keep the digits of the short ones.
    norms = jnp.linalg.norm(A, axis=0)
    order = jnp.argsort(jnp.where(flat, -jnp.inf, -norms))
    unsorted = jnp.argsort(order)
    form = householder.triangularize(Rows(A[:, order], eye), 0 * eye, accuracy.RANK_TOLERANCE)
    form = _orthonormal(form)

    rest = jnp.where(first, 0, jnp.hstack([form.R, form.z]))
    columns = jnp.linalg.norm(rest[:, :d], axis=0)[unsorted]
    rest, settled = rotation.orthogonalise(rest, jnp.where(first[:, 0], 0, norms[order]))
    lengths = jnp.linalg.norm(rest[:, :d], axis=1)
    ranking = jnp.roll(jnp.argsort(-lengths), flat.sum())
    rest, lengths = rest[ranking], lengths[ranking]
    seen, separation = (lengths > 0)[:, None], _separation(lengths, gap)
    right = jnp.where(first, eye, rest[:, :d] / jnp.where(seen, lengths[:, None], 1))
    right = _completed(right, first | seen) / separation[:, None]
    V = lax.fori_loop(0, _NEWTON_STEPS, lambda _, V: V + V @ (eye - right @ V), right.T)
    resolved = settled & (abs(right @ V - eye).max() < accuracy.INVERSE_ERROR)

    flat_rows = jnp.where(first, form.R, eye)
    F = triangular.invertible(flat_rows)
    B, inverse = triangular.solve(F, V)[unsorted], (right @ flat_rows)[:, unsorted]
    spectrum = jnp.where(first[:, 0], triangular.determined(form.R), lengths * separation) ** 2
    left = _completed(jnp.where(first, form.z, rest[:, d:]), (spectrum > 0)[:, None])
    saved = _Saved(B, inverse, -jnp.log(F.diagonal()).sum(), spectrum, left.T * jnp.sqrt(spectrum))
    directions = basis.apply(B)
    reach = (R * R).sum(0) @ directions**2
    return Decomposition(directions, *saved[1:], left, reach, columns, resolved), saved


def _orthonormal(form: householder.Triangle) -> householder.Triangle:
    """The same z'R, with orthonormal rows of z. A pivot of mere rounding leaves its row short."""
    order = jnp.argsort(~triangular.determined(form.R), stable=True)
    Q, T = jnp.linalg.qr(form.z[order].T)
    signs, unsorted = jnp.where(T.diagonal() < 0, -1, 1)[:, None], jnp.argsort(order)
    return form._replace(R=(signs * T @ form.R[order])[unsorted], z=(signs * Q.T)[unsorted])


def _completed(rows: Float[Array, "D D"], given: Bool[Array, "D 1"]) -> Float[Array, "D D"]:
    """The given rows, and in place of the others an orthonormal basis of what those leave."""
    order = jnp.argsort(~given[:, 0], stable=True)
    others = jnp.linalg.qr(jnp.where(given, rows, 0)[order].T)[0].T[jnp.argsort(order)]
    return jnp.where(given, rows, others)


def _separation(lengths: Float[Array, " D"], gap: float) -> Float[Array, " D"]:
    """The factors, nearest to 1, that make each length less than the one before by this share."""
    heights = jnp.where(lengths > 0, jnp.log(lengths) + gap * jnp.arange(len(lengths)), jnp.inf)
    return jnp.where(lengths > 0, jnp.exp(lax.cummin(heights) - heights), 1)


def _resume(saved: _Saved, R: Array, basis: Basis, gap: float) -> tuple[Decomposition, _Saved]:
    """Through the rows, the derivative in a scale would be huge terms that cancel. So a scale acts
    as the prior's precision instead, as in `derivatives`."""
    d, regular = len(R), (basis.scale > 0) & (basis.scale < jnp.inf) & (basis.root is None)
    stretch = basis.stretch(d)
    still = basis._replace(scale=jnp.where(regular, lax.stop_gradient(basis.scale), basis.scale))
    saved = _moving(gap, still.adjoint(R.T).T, jnp.where(basis.flat(d), 0, stretch**-2), saved)
    log_volume = saved.log_volume - jnp.log(stretch).sum()
    parts = still.apply(saved.B), saved.inverse * stretch, log_volume, saved.spectrum, saved.images
    return Decomposition(*parts, jnp.eye(d), jnp.zeros(d), jnp.zeros(d), jnp.bool(True)), saved


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _moving(gap: float, A: Float[Array, "D D"], ridge: Float[Array, " D"], saved: _Saved) -> _Saved:
    return saved


@_moving.defjvp
def _rule(
    gap: float, primals: tuple[Array, Array, _Saved], tangents: tuple[Array, Array, _Saved]
) -> tuple[_Saved, _Saved]:
    """With dB = B turn, both B'A'A B and the prior's precision B'diag(ridge) B stay diagonal.

    Second derivatives would divide by the squares of the gaps, so they need wide ones.
    """
    (_, ridge, saved), (dA, d_ridge, _) = primals, tangents
    flat, e = flat_directions(ridge == 0), saved.spectrum
    smooth = (e > 0).all() & (flat[:-1] | (e[1:] < e[:-1] * (1 - gap**0.5))).all()
    B, inverse, _, e, C = jax.tree.map(partial(differentiable_if, smooth), saved)
    dC, prior = dA @ B, jnp.where(flat, 0.0, 1.0)
    of_data, of_prior = C.T @ dC + dC.T @ C, B.T @ (d_ridge[:, None] * B)
    apart = e * prior[:, None] - e[:, None] * prior
    same = (apart == 0) | jnp.eye(len(e), dtype=bool)
    turn = (of_data * prior - of_prior * e) / jnp.where(same, 1, apart)
    turn = jnp.where(same, -jnp.where(flat, of_data, of_prior) / 2, turn)
    d_spectrum = prior * (of_data.diagonal() - e * of_prior.diagonal())
    return saved, _Saved(B @ turn, -turn @ inverse, turn.trace(), d_spectrum, dC + C @ turn)


def _declare(R: Array, basis: Basis, gap: float) -> tuple[Decomposition, _Saved]:
    matrix, vector = (array_type(shape, jnp.float64) for shape in (R.shape, R.shape[:1]))
    saved = _Saved(matrix, matrix, array_type((), jnp.float64), vector, matrix)
    return Decomposition(*saved, matrix, vector, vector, array_type((), bool)), saved


def _kernel(R: Array, basis: Basis, gap: float) -> Kernel | None:
    constants = {
        **rotation.CONSTANTS,
        "rank_tolerance": accuracy.RANK_TOLERANCE,
        "inverse_error": accuracy.INVERSE_ERROR,
        "newton_steps": _NEWTON_STEPS,
        "gap": gap,
    }
    return Kernel("decompose", constants) if R.shape[0] <= _MAX_KERNEL_FEATURES else None


_OPERATION = Operation(_decompose, _declare, _kernel, resume=_resume)
