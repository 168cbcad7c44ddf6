"""A variance for each weight: automatic relevance determination."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._linalg import lapack, triangular
from .._linalg.tiny import inverse, total
from . import ascent, components
from .ascent import Objective, Options, Point, Summit
from .components import Terms
from .spectrum import Problem

RESTARTS = 16
WARM_UP = 12  # fixed-point steps before each restart's Newton steps
# Columns of unit norm are distinct if A'A has no smaller eigenvalue, and each has this many rows.
DISTINCT_EIGENVALUE, DISTINCT_ROWS = 0.04, 3


def form(problem: Problem, v: Float[Array, " D"], noise: Float[Array, ""]) -> Terms:
    live = problem.spectrum > 0
    # C = R'R, by QR since the noise may be 16 orders below the rest.
    ridge = jnp.diag(jnp.where(live, jnp.sqrt(noise), 1.0))
    R = lapack.triangularize(jnp.vstack([(problem.A * jnp.sqrt(v)).T, ridge]))
    columns = jnp.column_stack([problem.A, jnp.diag(live * 1.0), problem.z])
    whitened = triangular.solve(R, columns, transposed=True)
    # Each variance multiplies the outer products of some columns: one of A, or all those of I.
    products = whitened.T @ whitened
    S, q, d = products[:-1, :-1], products[-1, :-1], len(v)

    def gather(a: Array) -> Array:
        return jnp.concatenate([a[:d], total(a[d:], 0)[None]])

    return Terms(
        total(jnp.log(R.diagonal() ** 2)),
        products[-1, -1],
        gather(S.diagonal()),
        gather(q * q),
        gather(gather(S * S).T),
        gather(gather(q * S * q[:, None]).T),
    )


def distinct(problem: Problem) -> Bool[Array, ""]:
    """Whether no column can stand in for the others. If one can, there are many maxima."""
    count = (problem.A != 0).any(0).sum()
    large = (problem.spectrum > DISTINCT_EIGENVALUE).sum()
    return (large == count) & (problem.n >= DISTINCT_ROWS * count)


def distinct_form(problem: Problem) -> components.Form:
    """A faster `form` for distinct columns, in the coordinates of the least-squares weights."""
    useful = (problem.A != 0).any(0)
    P = jnp.where(problem.spectrum > 0, problem.A.T / problem.spectrum, 0)
    H = P @ P.T

    def form(problem: Problem, v: Array, noise: Array) -> Terms:
        w = total(P * problem.z)
        S, pivots = inverse(noise * H + jnp.eye(len(v)) * jnp.where(useful, v, 1))
        S = jnp.where(useful, S, 0)
        q = total(S * w)
        both = S.diagonal(), q * q, S * S, q * S * q[:, None]
        found = Terms(total(jnp.log(pivots)), total(q * w), *both)
        return components.with_noise(found, v, noise, problem.rank)

    return form


def restarts(d: int) -> Float[np.ndarray, "restarts D+1"]:
    """For each restart, fixed random factors for the D variances and then one for the noise."""
    rng = np.random.RandomState(0)
    spreads = 2 * rng.normal(size=(RESTARTS, d))
    return np.exp(np.column_stack([spreads, rng.uniform(-9, 0, RESTARTS)]))


def search(problem: Problem, objective: Objective, start: Point, options: Options) -> Summit:
    """The best of several climbs, or one climb from `start` if the columns are distinct."""
    d, once = problem.A.shape[1], distinct(problem)
    useful, draws = (problem.A != 0).any(0), jnp.asarray(restarts(d))
    size = problem.rss + total(problem.z**2)
    typical = size / jnp.maximum(useful.sum(), 1)

    def settle(_: Array, x: Point) -> Point:
        factors = components.growth(problem, components.terms(form, problem, x))
        grown = jnp.maximum(x * factors, objective.lower)
        return jnp.where(objective.movable, grown, x)

    def climb(state: Any) -> Any:
        i, best = state
        v = useful * draws[i, :d] * jnp.where(i % 4 == 1, problem.least_squares, typical)
        x = jnp.append(v, jnp.maximum(draws[i, d] * size / problem.n, problem.floor))
        x = jnp.where((i > 0) & objective.movable, x, start)
        # Newton's method drops a weight in one step, often too early. The fixed-point steps
        # shrink weights gradually, so that similar columns can compete first.
        x = lax.fori_loop(0, jnp.where(once, 0, WARM_UP), settle, x)
        found = ascent.maximise(objective, x, options)
        return i + 1, ascent.choose((i == 0) | found.beats(best), found, best)

    first = 0, ascent.unvisited(start)
    return lax.while_loop(lambda s: s[0] < jnp.where(once, 1, RESTARTS), climb, first)[1]
