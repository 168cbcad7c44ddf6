"""What the integrals over hyperparameters share: their coordinates, and the form of the result."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._base.pair import pair_type
from .._base.status import Status, nan_unless, worst
from .._linalg import triangular
from .._model import accuracy, student
from .._model.accuracy import RANK_TOLERANCE
from .._model.conditioning import Settings
from .._model.posterior import Posterior, State
from .._model.problem import Basis
from .._model.summary import Data, observations
from .components import or_one

MAX_NATIVE_FEATURES = 319  # beyond that, the JAX path's LAPACK is faster than the kernels


class Plain(NamedTuple):
    """What an integrated posterior takes over from the one at the maximum."""

    log_evidence: Float[Array, "*K"]
    status: Int[Array, ""]


class Regression(NamedTuple):
    """With w = mean + T v, the sum of squares is |Z - A v|² + rss - 2 v'cross."""

    mean: Float[Array, "D K"]
    T: Float[Array, "D D"]
    A: Float[Array, "R D"]
    Z: Float[Array, "R K"]
    rss: Float[Array, " K"]
    cross: Float[Array, "D K"]
    n: Float[Array, ""]  # rows less flat weights
    size: Float[Array, " K"]  # of the squares that cancel in the residuals

    def changed(self, W: Float[Array, "D D"]) -> "Regression":
        """The same regression in new coordinates, of which the old ones are W times."""
        return self._replace(T=self.T @ W, A=self.A @ W, cross=W.T @ self.cross)


def regression(data: Data, given: Settings) -> Regression:
    """In the prior's basis."""
    seen, basis = observations(data), given.prior._basis
    X, Y = seen.rows.weighted()
    (d, k), T = seen.cross.shape, basis.apply(jnp.eye(X.shape[1]))
    mean = jnp.broadcast_to(given.prior.mean.T, (k, d)).T
    Z, rss = Y - X @ mean, seen.rss - 2 * (mean * seen.cross).sum(0)
    size = lax.stop_gradient(jnp.maximum((Y * Y).sum(0), (Z * Z).sum(0)) + rss)
    A, n = basis.adjoint(X.T).T, seen.n - basis.flat(d).sum()
    return Regression(mean, T, A, Z, rss, basis.adjoint(seen.cross), n, size)


def apart_from_flat(A: Float[Array, "R D"], flat: Bool[Array, " D"]) -> tuple[Array, Array]:
    """W such that each flat column of A W is orthogonal to the others, and the columns' norms.

    W changes only the flat weights, and so not the prior. A norm is 0 if it is rounding error.
    """
    A, r = lax.stop_gradient(A), len(A)

    def project(state: tuple[Array, Array]) -> tuple[Array, Array]:
        pending, both = state
        j = pending.argmax()
        dots = both[:r, j] @ both[:r]
        shares = (dots / or_one(dots[j])).at[j].set(0)
        return pending.at[j].set(False), both - both[:, j, None] * shares

    start = flat, jnp.vstack([A, jnp.eye(len(flat))])
    both = lax.while_loop(lambda state: state[0].any(), project, start)[1]
    left = jnp.linalg.norm(both[:r], axis=0)
    return both[r:], jnp.where(left > RANK_TOLERANCE * jnp.linalg.norm(A, axis=0), left, 0)


def signal(G: Float[Array, "D D"], flat: Bool[Array, " D"]) -> Float[Array, " D"]:
    """The squared norm of each column without its flat part, from the Gram matrix."""
    R = triangular.cholesky(jnp.where(flat & flat[:, None], G, jnp.eye(len(G))))
    explained = triangular.solve(R, flat[:, None] * G, transposed=True)
    return jnp.where(flat, 0, G.diagonal() - (explained**2).sum(0))


def half_cauchy(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """The log density of x = log r² for a standard half-Cauchy r, up to a constant."""
    return -jnp.logaddexp(x / 2, -x / 2)


def deflation(dof: Float[Array, ""] | None) -> Float[Array, ""] | float:
    """A Student-t's squared scale over its variance, or 1 if it has no variance."""
    return 1.0 if dof is None else jnp.where(dof > 2, 1 - 2 / student.finite(jnp.fmax(dof, 2)), 1)


class Moments(NamedTuple):
    """Of a mixture, for each output. `scale` is the scale matrix of the Student-t."""

    mean: Float[Array, "K D"]
    scale: Float[Array, "K D D"]
    noise: Float[Array, " K"]  # the squared scale of the noise


def of_moments(
    at: Regression, found: Moments, dof: Any, plain: Plain, accurate: Array, dtype: Any
) -> Posterior:
    # The inverse of a lower triangular root is upper triangular once its coordinates are reversed.
    eye, basis = jnp.eye(len(at.T)), at.T[:, ::-1]
    inverse = jax.vmap(lambda M: triangular.solve(triangular.cholesky(M), eye, transposed=True))
    R, sigma = inverse(found.scale)[:, ::-1, ::-1], jnp.sqrt(found.noise)
    largest = accuracy.limits(dtype, 1).largest
    accurate &= (abs(R) < largest).all() & (abs(basis) < largest).all()
    status = worst(plain.status, proper=dof is None or dof > 0, accurate=accurate)
    mean, magnitude = at.mean + at.T @ found.mean.T, jnp.sqrt(at.size) / lax.stop_gradient(sigma)
    if not plain.log_evidence.ndim:
        R, sigma = R[0], sigma[0]
    return stored(mean, basis, R, sigma, dof, magnitude, Plain(plain.log_evidence, status))


def stored(
    mean: Float[Array, "D K"],
    basis: Float[Array, "D D"],
    R: Float[Array, "*K D D"],
    sigma: Float[Array, "*K"],
    dof: Float[Array, ""] | None,
    magnitude: Float[Array, " K"],
    plain: Plain,
) -> Posterior:
    """The posterior whose scale matrix has the root `basis` R⁻¹.

    It is stored as a prior that has seen no rows, which is how `update` should take it.
    """
    evidence = plain.log_evidence * nan_unless(plain.status < Status.IMPROPER)
    offset = evidence.ravel() + jnp.log(jnp.linalg.diagonal(R)).sum(-1)
    state = State(
        triangular.pack(R), mean, jnp.zeros_like(offset), magnitude, jnp.zeros(()), offset
    )
    return Posterior(
        state, Basis(jnp.ones(len(mean)), basis), sigma, dof, evidence, plain.status, True
    )


def stored_type(d: int, outputs: tuple[int, ...], unknown: bool, dtype: Any) -> Posterior:
    """The declaration of such a posterior. `unknown` says whether it is a Student-t."""
    array: Any = partial(jax.ShapeDtypeStruct, dtype=dtype)
    pair, k = partial(pair_type, dtype=dtype), outputs or (1,)
    factor = pair((*outputs, *triangular.packed_shape(d)))
    state = State(factor, pair((d, *k)), pair(k), array(k), pair(()), pair(k))
    noise = array(outputs), array(()) if unknown else None
    status = array((), dtype=jnp.int32)
    return Posterior(state, Basis(array((d,)), pair((d, d))), *noise, array(outputs), status, True)
