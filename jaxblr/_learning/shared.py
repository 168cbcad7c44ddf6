"""One variance for all weights. C is then diagonal, so a search of the whole range is cheap."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._linalg.tiny import total
from .._model import student
from . import components
from .ascent import Point, choose
from .components import Problem, Terms

GRID_STEP = 0.7  # in log variance. No peak is much narrower than 1.


def form(problem: Problem, v: Float[Array, " 1"], noise: Array, z: Float[Array, " R"]) -> Terms:
    e = problem.spectrum
    c = jnp.where(e > 0, v * e + noise, 1.0)
    slopes = jnp.where(e > 0, jnp.stack([e, jnp.ones_like(e)]) / c, 0)
    pairs, q = slopes * slopes[:, None], z * z / c
    # A logarithm costs more than all the rest, and products of four stay in range.
    fours = jnp.pad(c, (0, -len(c) % 4), constant_values=1).reshape(4, -1)
    logs = jnp.log(fours[0] * fours[1] * fours[2] * fours[3])
    return Terms(*map(total, (logs, q, slopes, q * slopes, pairs, q * pairs)))


def start(
    problem: Problem, v: Float[Array, " 1"] | None, noise: Float[Array, " K"] | None
) -> Point:
    """A point near the highest maximum. `v` and `noise` are None unless they are held."""
    if v is not None:
        return jnp.concatenate([v, _best_noise(problem, v) if noise is None else noise])
    e, squares = problem.spectrum, problem.Z**2
    least, most = _noise_range(problem) if noise is None else (noise, noise)

    def at(v: Array) -> Point:
        return jnp.concatenate([v[None], _best_noise(problem, v[None]) if noise is None else noise])

    def at_ratio(ratio: Array) -> Point:
        """With one output, the best noise for a given v / noise has a closed form."""
        left = problem.rss + total(squares / (1 + ratio * e))
        noise = jnp.maximum(left / problem.n, problem.floor)
        return jnp.concatenate([ratio * noise, noise])

    def height(x: Point) -> Float[Array, ""]:
        return components.values(problem, components.terms(form, problem, x[:1], x[1:])).sum()

    # Below the grid, v hardly matters. Above it the evidence is concave in the logarithms, and
    # peaks near the least-squares solution.
    low, high = 0.05 / e.max(), 20 / jnp.where(e > 0, e, jnp.inf).min()
    widest = problem.least_squares
    if noise is None and len(squares) == 1:
        peak = at_ratio(_scan(lambda ratio: height(at_ratio(ratio)), low, high))
        ends = jnp.stack([jnp.append(0, most), jnp.append(widest, least)])
    else:
        peak = at(_scan(lambda v: height(at(v)), low * least.min(), high * most.max()))
        ends = jax.vmap(at)(jnp.stack([0, widest]))
    points = jnp.vstack([ends, peak])
    return points[jnp.nanargmax(jax.vmap(height)(points))]


def _noise_range(problem: Problem) -> tuple[Float[Array, " K"], Float[Array, " K"]]:
    """The best noise if the weights explain all that they can, and if they explain nothing."""
    least = problem.rss / jnp.maximum(problem.spare, 1)
    most = (problem.rss + total(problem.Z**2)) / problem.n
    return jnp.maximum(least, problem.floor), jnp.maximum(most, problem.floor)


def _improved(
    problem: Problem, v: Float[Array, " 1"], noise: Float[Array, " K"]
) -> Float[Array, " K"]:
    """One step of MacKay's fixed-point iteration for each output's noise.

    With `noise_dof`, an unknown factor multiplies both v and the noise. We estimate it from the
    weights alone. `components.growth` estimates it from all rows and has the same fixed points,
    but the factor then absorbs most of any error in the noise, and the steps become tiny.
    """
    t = components.terms(form, problem, v, noise)
    ratio = student.noise_ratio(v * t.fits[:, 0], v * t.traces[:, 0], problem.dof)
    factor = t.fits[:, 1] / (t.traces[:, 1] * jnp.where(ratio > 0, ratio, 1.0))
    return jnp.maximum(noise * factor, problem.floor)


def _best_noise(problem: Problem, v: Float[Array, " 1"]) -> Float[Array, " K"]:
    """For each output, the best of several short fixed-point iterations."""

    def climb(noise: Array) -> tuple[Array, Array]:
        noise = lax.fori_loop(0, 6, lambda _, noise: _improved(problem, v, noise), noise)
        return noise, components.values(problem, components.terms(form, problem, v, noise))

    least, most = _noise_range(problem)
    if problem.dof is not None:
        # The unknown factor can make up for a v that is too small for an output's weights. The
        # noise is then too small by as much, so it may have a maximum below the usual range.
        share = jnp.where(v > 0, jnp.minimum(v / problem.least_squares, 1), 1)
        least = jnp.maximum(share * least, problem.floor)
    noises, heights = jax.vmap(climb)(least * (most / least) ** jnp.linspace(0, 1, 16)[:, None])
    return jnp.take_along_axis(noises, jnp.nanargmax(heights, 0)[None], 0)[0]


def _scan(height: Callable[[Array], Array], low: Array, high: Array) -> Float[Array, ""]:
    """The highest point of a geometric grid, with each peak refined by a parabola."""

    def advance(state: Any) -> Any:
        x, before, middle, best = state
        after = height(x)
        bend, slope = 2 * middle - before - after, (after - before) / 2
        peak = (middle >= before) & (middle >= after) & (bend > 0) & (bend < jnp.inf)
        top = middle + slope * slope / (2 * bend), x, slope / bend - 1
        found = choose(peak, top, (after, x, 0.0))
        return x * jnp.exp(GRID_STEP), middle, after, choose(found[0] > best[0], found, best)

    nothing = jnp.float64(-jnp.inf)
    first = low, nothing, nothing, (nothing, low, jnp.float64(0))
    _, x, shift = lax.while_loop(lambda s: (s[0] > 0) & (s[0] < high), advance, first)[3]
    return x * jnp.exp(GRID_STEP * shift)
