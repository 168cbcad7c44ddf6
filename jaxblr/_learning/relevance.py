"""A variance for each weight: automatic relevance determination."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._linalg import lapack, triangular
from .._linalg.tiny import inverse, total
from . import ascent, components
from .ascent import Objective, Options, Point, Summit
from .components import Parts
from .spectrum import Reduced

RESTARTS = 16
WARM_UP = 12  # fixed-point steps before each restart's Newton steps
# Columns of unit norm are distinct if A'A has no smaller eigenvalue, and each has this many rows.
DISTINCT_EIGENVALUE, DISTINCT_ROWS = 0.04, 3


def form(reduced: Reduced, v: Float[Array, " D"], noise: Float[Array, ""]) -> Parts:
    live = reduced.spectrum > 0
    # C = R'R, by QR since the noise may be 16 orders below the rest.
    ridge = jnp.diag(jnp.where(live, jnp.sqrt(noise), 1.0))
    R = lapack.triangularize(jnp.vstack([(reduced.A * jnp.sqrt(v)).T, ridge]))
    columns = jnp.column_stack([reduced.A, jnp.diag(live.astype(float)), reduced.z])
    whitened = triangular.solve(R, columns, transposed=True)
    # Each variance multiplies the outer products of some columns: one of A, or all those of I.
    products = whitened.T @ whitened
    S, q, d = products[:-1, :-1], products[-1, :-1], len(v)

    def gather(a: Array) -> Array:
        return jnp.concatenate([a[:d], total(a[d:], 0)[None]])

    return Parts(
        total(jnp.log(R.diagonal() ** 2)),
        products[-1, -1],
        gather(S.diagonal()),
        gather(q * q),
        gather(gather(S * S).T),
        gather(gather(q * S * q[:, None]).T),
    )


def distinct(reduced: Reduced) -> Bool[Array, ""]:
    """Whether no column can stand in for the others. If one can, there are many maxima."""
    count = (reduced.A != 0).any(0).sum()
    large = (reduced.spectrum > DISTINCT_EIGENVALUE).sum()
    return (large == count) & (reduced.n >= DISTINCT_ROWS * count)


def distinct_form(reduced: Reduced) -> components.Form:
    """A faster `form` for distinct columns, in the coordinates of the least-squares weights."""
    useful = (reduced.A != 0).any(0)
    P = jnp.where(reduced.spectrum > 0, reduced.A.T / reduced.spectrum, 0)
    H = P @ P.T

    def form(reduced: Reduced, v: Array, noise: Array) -> Parts:
        w = total(P * reduced.z)
        S, pivots = inverse(noise * H + jnp.eye(len(v)) * jnp.where(useful, v, 1))
        S = jnp.where(useful, S, 0)
        q = total(S * w)
        both = S.diagonal(), q * q, S * S, q * S * q[:, None]
        without_noise = Parts(total(jnp.log(pivots)), total(q * w), *both)
        return components.with_noise(without_noise, v, noise, reduced.rank)

    return form


def restarts(d: int) -> Float[np.ndarray, "restarts D+1"]:
    """For each restart, fixed random factors for the D variances and then one for the noise."""
    rng = np.random.RandomState(0)
    spreads = 2 * rng.normal(size=(RESTARTS, d))
    return np.exp(np.column_stack([spreads, rng.uniform(-9, 0, RESTARTS)]))


def search(reduced: Reduced, objective: Objective, start: Point, options: Options) -> Summit:
    """The best of several climbs, or one climb from `start` if the columns are distinct."""
    d, once = reduced.A.shape[1], distinct(reduced)
    useful, draws = (reduced.A != 0).any(0), jnp.asarray(restarts(d))
    size = reduced.rss + total(reduced.z**2)
    typical = size / jnp.maximum(useful.sum(), 1)

    def settle(_: Array, x: Point) -> Point:
        factors = components.growth(reduced, components.parts(form, reduced, x))
        grown = jnp.maximum(x * factors, objective.lower)
        return jnp.where(objective.movable, grown, x)

    def climb(state: tuple[int, Summit]) -> tuple[int, Summit]:
        i, best = state
        variance = jnp.where(i % 4 == 1, reduced.least_squares, typical)
        v = jnp.where(useful, draws[i, :d] * variance, 0)
        x = jnp.append(v, jnp.maximum(draws[i, d] * size / reduced.n, reduced.floor))
        x = jnp.where((i > 0) & objective.movable, x, start)
        # Newton's method drops a weight in one step, often too early. The fixed-point steps
        # shrink weights gradually, so that similar columns can compete first.
        x = lax.fori_loop(0, jnp.where(once, 0, WARM_UP), settle, x)
        summit = ascent.maximise(objective, x, options)
        return i + 1, ascent.choose((i == 0) | summit.beats(best), summit, best)

    first = 0, ascent.unvisited(start)
    return lax.while_loop(lambda s: s[0] < jnp.where(once, 1, RESTARTS), climb, first)[1]
