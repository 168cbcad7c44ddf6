"""A variance for each weight: automatic relevance determination."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._kernels import dense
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
        return jnp.concatenate([a[:d], a[d:].sum(0, keepdims=True)])

    return Terms(
        jnp.log(R.diagonal() ** 2).sum(),
        products[-1, -1],
        gather(S.diagonal()),
        gather(q * q),
        gather(gather(S * S).T),
        gather(gather(q * S * q[:, None]).T),
    )


def search(problem: Problem, objective: Objective, shared: Point, options: Options) -> Summit:
    """The best of several climbs, the first from the best point with one variance for all.

    There are many maxima when columns can stand in for each other, so that case gets restarts.
    """
    d, k, e = problem.A.shape[1], len(problem.rss), problem.spectrum
    useful = (problem.A != 0).any(0)
    count = useful.sum()
    distinct = ((e > 0.04).sum() == count) & (problem.n >= 3 * count)
    total = problem.rss + (problem.Z**2).sum(1)
    rng = np.random.RandomState(0)
    spreads = jnp.exp(2 * rng.normal(size=(RESTARTS, d)))
    noises = jnp.exp(rng.uniform(-9, 0, RESTARTS))

    def settle(_: Array, x: Point) -> Point:
        factors = components.growth(problem, components.terms(form, problem, x[:d], x[d:]))
        grown = jnp.maximum(x * jnp.concatenate(factors), objective.lower)
        return jnp.where(objective.movable, grown, x)

    def climb(state: Any) -> Any:
        i, best = state
        v = jnp.where(i == 0, shared[0], spreads[i] * total.mean() / jnp.maximum(count, 1))
        noise = jnp.maximum(noises[i] * total / problem.n, problem.floor)
        noise = jnp.where((i == 0) | ~objective.movable[-k:], shared[1:], noise)
        # Newton's steps drop weights at once. These let them compete for a while first.
        x = jnp.concatenate([jnp.where(useful, v, 0), noise])
        x = lax.fori_loop(0, jnp.where(distinct, 0, WARM_UP), settle, x)
        found = ascent.maximise(objective, x, options)
        better = (i == 0) | (found.value > best.value + jnp.where(best.converged, 1e-6, -1e-6))
        return i + 1, ascent.choose(better, found, best)

    first = 0, Summit(jnp.zeros(d + k), jnp.float64(0), jnp.bool(False), jnp.int32(0))
    return lax.while_loop(lambda s: s[0] < jnp.where(distinct, 1, RESTARTS), climb, first)[1]
