"""A variance for each weight: automatic relevance determination."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._kernels import dense
from .._kernels.lanes import inverse, total
from . import ascent, components
from .ascent import Objective, Options, Point, Summit
from .components import Problem, Terms

RESTARTS = 16
WARM_UP = 12


def form(problem: Problem, v: Float[Array, " D"], noise: Array, z: Float[Array, " R"]) -> Terms:
    live = problem.spectrum > 0
    # C = R'R, by QR since the noise may be 16 orders below the rest.
    ridge = jnp.diag(jnp.where(live, jnp.sqrt(noise), 1.0))
    R = dense.triangularize(jnp.vstack([(problem.A * jnp.sqrt(v)).T, ridge]))
    whitened = dense.solve(R, jnp.column_stack([problem.A, jnp.diag(live * 1.0), z]), True)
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
    return ((problem.spectrum > 0.04).sum() == count) & (problem.n >= 3 * count)


def distinct_form(problem: Problem) -> components.Form:
    """A faster `form` for distinct columns, in the coordinates of the least-squares weights."""
    useful = (problem.A != 0).any(0)
    P = jnp.where(problem.spectrum > 0, problem.A.T / problem.spectrum, 0)
    H = P @ P.T

    def form(problem: Problem, v: Array, noise: Array, z: Array) -> Terms:
        w = total(P * z)
        S, pivots = inverse(noise * H + jnp.eye(len(v)) * jnp.where(useful, v, 1))
        S = jnp.where(useful, S, 0)
        q = total(S * w)

        def with_noise(a: Array, whole: Array) -> Array:
            """C is linear in the variances, so a term's entries weighted by them sum to `whole`."""
            return jnp.concatenate([a, (whole - total(a * v))[..., None] / noise], axis=-1)

        def pairs(a: Array, whole: Array) -> Array:
            return with_noise(with_noise(a, whole[:-1]).T, whole)

        traces, fits = with_noise(S.diagonal(), problem.rank), with_noise(q * q, total(q * w))
        both = pairs(S * S, traces), pairs(q * S * q[:, None], fits)
        return Terms(total(jnp.log(pivots)), total(q * w), traces, fits, *both)

    return form


def search(problem: Problem, objective: Objective, start: Point, options: Options) -> Summit:
    """The best of several climbs, or one climb from `start` if the columns are distinct."""
    d, once = problem.A.shape[1], distinct(problem)
    useful = (problem.A != 0).any(0)
    size = problem.rss + total(problem.Z**2)
    typical = size.mean() / jnp.maximum(useful.sum(), 1)
    rng = np.random.RandomState(0)
    spreads = jnp.exp(2 * rng.normal(size=(RESTARTS, d)))
    noises = jnp.exp(rng.uniform(-9, 0, RESTARTS))

    def settle(_: Array, x: Point) -> Point:
        factors = components.growth(problem, components.terms(form, problem, x[:d], x[d:]))
        grown = jnp.maximum(x * jnp.concatenate(factors), objective.lower)
        return jnp.where(objective.movable, grown, x)

    def climb(state: Any) -> Any:
        i, best = state
        v = useful * spreads[i] * jnp.where(i % 4 == 1, problem.least_squares, typical)
        x = jnp.concatenate([v, jnp.maximum(noises[i] * size / problem.n, problem.floor)])
        x = jnp.where((i > 0) & objective.movable, x, start)
        # Newton's steps drop weights at once. These let them compete for a while first.
        x = lax.fori_loop(0, jnp.where(once, 0, WARM_UP), settle, x)
        found = ascent.maximise(objective, x, options)
        return i + 1, ascent.choose((i == 0) | found.beats(best), found, best)

    first = 0, ascent.unvisited(start)
    return lax.while_loop(lambda s: s[0] < jnp.where(once, 1, RESTARTS), climb, first)[1]
