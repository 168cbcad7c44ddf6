"""What the integrals over hyperparameters share: the hyperprior, and the form of the result."""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .._base.pair import array_type, pair_type
from .._base.rows import Rows
from .._base.status import Status, nan_unless, worst
from .._linalg import householder, triangular
from .._model import accuracy, formulas, student
from .._model.accuracy import RANK_TOLERANCE
from .._model.conditioning import Settings
from .._model.posterior import Origin, Posterior, State
from .._model.prior import Prior
from .._model.problem import Basis
from .._model.summary import Data, observations, sizes
from .spectrum import or_one

# The power of 1 + r² in the hyperprior's density: see `hyperprior`.
HALF_CAUCHY, FLAT_TAIL = 1.0, 0.5


class Plain(NamedTuple):
    """What an integrated posterior takes over from the search and the fit at its maximum."""

    log_evidence: Float[Array, ""]
    status: Int[Array, ""]
    repeats: Float[Array, ""]  # see `spectrum.repeats`


class Regression(NamedTuple):
    """With w = mean + T W v, the sum of squares is |z - A v|² + rss - 2 v'cross."""

    W: Float[Array, "D D"]
    A: Float[Array, "R D"]
    z: Float[Array, " R"]
    rss: Float[Array, ""]
    cross: Float[Array, " D"]
    n: Float[Array, ""]  # rows less flat weights
    size: Float[Array, ""]  # of the squares that cancel in the residuals

    def changed(self, W: Float[Array, "D D"]) -> "Regression":
        """The same regression in new coordinates, of which the old ones are W times."""
        return self._replace(W=self.W @ W, A=self.A @ W, cross=W.T @ self.cross)

    def squares(self, v: Float[Array, " D"]) -> Float[Array, ""]:
        e = self.z - self.A @ v
        return e @ e + self.rss - 2 * v @ self.cross


def regression(data: Data, given: Settings) -> Regression:
    """In the prior's basis T."""
    seen, basis = observations(data), given.prior._basis
    X, Y = seen.rows.weighted()
    d, y = X.shape[1], Y[:, 0]
    mean = jnp.broadcast_to(given.prior.mean, d)
    z, rss = y - X @ mean, seen.rss[0] - 2 * mean @ seen.cross[:, 0]
    size = lax.stop_gradient(jnp.maximum(y @ y, z @ z) + rss)
    A, n = basis.adjoint(X.T).T, seen.n - basis.flat(d).sum()
    return Regression(jnp.eye(d), A, z, rss, basis.adjoint(seen.cross)[:, 0], n, size)


def in_basis(data: Data, prior: Prior) -> Data:
    """The same data for the u of w = m + T u, whose prior is standard normal or flat."""
    T, mean = prior._basis, prior._mean_columns(sizes(data).d)
    if isinstance(data, Rows):
        X = jnp.where((data.live() | data.dormant())[:, None], data.X.astype(float), 0)
        return data._replace(X=T.adjoint(X.T).T, y=data.y - (X @ mean).reshape(data.y.shape))
    return tuple(
        dataclasses.replace(
            s,
            _R=T.adjoint(s._R.T).T,
            _z=s._z - s._R @ mean,
            _cross=T.adjoint(s._cross),
            _rss=s._rss - 2 * (mean * s._cross).sum(0),
        )
        for s in data
    )


def centred(scale: Float[Array, " D"], sigma: Float[Array, ""]) -> Settings:
    """A known noise, and a prior for data that are `in_basis`."""
    return Settings(Prior.tree_unflatten(1, (jnp.zeros_like(scale), scale, None)), sigma, None)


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
    explained = triangular.solve(R, jnp.where(flat[:, None], G, 0), transposed=True)
    return jnp.where(flat, 0, G.diagonal() - (explained**2).sum(0))


def hyperprior(x: Float[Array, "..."], power: Float[Array, ""] | float) -> Float[Array, "..."]:
    """The log of r / (1 + r²)^power: the density of x = log r², up to a constant.

    The half-Cauchy charges a factor of r for a strong signal, which a few spare rows cannot repay.
    So wherever there are spare rows, the density is flat on the right instead.
    """
    return x / 2 - power * jax.nn.softplus(x)


def deflation(dof: Float[Array, "..."]) -> Float[Array, "..."]:
    """A Student-t's squared scale over its variance, or 1 if it has no variance."""
    return jnp.where(dof > 2, 1 - 2 / student.finite(jnp.fmax(dof, 2)), 1)


def central(
    weights: Float[Array, "M *P"], ratios: Float[Array, "M *P"], precision: Float[Array, "*P"]
) -> Float[Array, "*P"]:
    """The ratio of variances that shrinks an estimate as much as a mixture of ratios does."""
    left = weights / (1 + precision * ratios)
    return (left * ratios).sum(0) / left.sum(0)


class Mixture(NamedTuple):
    """The Student-t with a mixture's moments, for the u of w = m + T u."""

    mean: Float[Array, " D"]
    R: Float[Array, "D D"]  # the inverse of the scale matrix is R'R
    noise: Float[Array, ""]  # the squared scale of the noise
    dof: Float[Array, ""]
    ratio: Float[Array, "*D"]  # the `central` prior variance of u, over the noise


def inverse_factor(root: Float[Array, "M D"]) -> Float[Array, "D D"]:
    """The upper triangular R for which R'R is the inverse of root'root."""
    upper = householder.full_rank(root[:, ::-1])[::-1, ::-1].T
    return triangular.solve(upper, jnp.eye(len(upper)))


def of_mixture(
    mixture: Mixture,
    given: Settings,
    n: Float[Array, ""],
    size: Float[Array, ""],
    plain: Plain,
    accurate: Bool[Array, ""],
    dtype: DTypeLike,
) -> Posterior:
    """Store it as a fit is stored, in the basis of the central prior.

    `n` counts the rows less the flat weights and the repeats. `size` is as in `Regression`.
    """
    prior, d = given.prior, len(mixture.mean)
    mean = prior.mean + prior._basis.apply(mixture.mean[:, None])[:, 0]
    # A row and its repeats have one noise between them, so each holds only a share of it.
    sigma = jnp.sqrt(mixture.noise * jnp.where(plain.repeats > 0, n / (n + plain.repeats), 1))
    flat, stretch = prior._scale == jnp.inf, sigma * jnp.sqrt(mixture.ratio)
    # The scales are not stored as pairs, so the rest must suit them as they will be rounded.
    exact, bits = jnp.where(flat, 1, prior._scale) * stretch, jnp.finfo(dtype).nmant
    rounded = exact + lax.stop_gradient(lax.reduce_precision(exact, 11, bits) - exact)
    largest = accuracy.limits(dtype, d).largest
    # A scale that is 0, or underflows, pins its weight, which needs a row of R all the same.
    correction = jnp.maximum(rounded, 1 / largest) / jnp.maximum(exact, 1 / largest)
    stretch = jnp.where(flat, 1, stretch * lax.stop_gradient(correction))
    scale = jnp.where(flat, jnp.inf, rounded)
    basis = Basis(scale, None if prior._root is None else prior._root * stretch)

    R = mixture.R * stretch
    accurate &= (abs(R) < largest).all() & (abs(mean) < largest).all()
    accurate &= (flat | (rounded < largest)).all()
    status = worst(plain.status, proper=mixture.dof > 0, accurate=accurate)
    noise, magnitude = (sigma, mixture.dof, n), jnp.sqrt(size) / lax.stop_gradient(sigma)
    return stored(mean, basis, R, *noise, magnitude, plain.log_evidence, status, Origin.MIXTURE)


def stored(
    mean: Float[Array, " D"],
    basis: Basis,
    R: Float[Array, "D D"],
    sigma: Float[Array, ""],
    dof: Float[Array, ""],
    n: Float[Array, ""] | float,
    magnitude: Float[Array, ""],
    log_evidence: Float[Array, "*K"],
    status: Int[Array, ""],
    origin: Origin,
) -> Posterior:
    """The posterior whose scale matrix has the root `basis` R⁻¹, as if it had fitted n free rows.

    Their rss is n, so that the noise scale stays `sigma`.
    """
    flat, rss, noise_dof = basis.flat(len(mean)).sum(), jnp.full(1, n, float), dof - n
    evidence = log_evidence * nan_unless(status < Status.IMPROPER)
    offset = evidence.ravel() - formulas.log_evidence(R, rss, n + flat, flat, sigma, noise_dof)
    state = State(triangular.pack(R), mean[:, None], rss, magnitude.reshape(1), n + flat, offset)
    return Posterior(state, basis, sigma, noise_dof, evidence, status, jnp.int32(origin))


def stored_type(d: int, scales: tuple[int, ...], full: bool, dtype: DTypeLike) -> Posterior:
    """The declaration of such a posterior, whose basis has a root if it is `full`."""
    array = partial(array_type, dtype=dtype)
    pair = partial(pair_type, dtype=dtype)
    factor, code = pair(triangular.packed_shape(d)), array((), dtype=jnp.int32)
    state = State(factor, pair((d, 1)), pair((1,)), array((1,)), pair(()), pair((1,)))
    basis = Basis(array(scales), pair((d, d)) if full else None)
    return Posterior(state, basis, array(()), array(()), array(()), code, code)
