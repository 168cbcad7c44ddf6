"""One variance for all weights. C is then diagonal, so a search of the whole range is cheap.

`cpp/learning/one_scale.h` is the same in C++.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._linalg.tiny import total
from . import components
from .ascent import Point, choose
from .components import Parts
from .spectrum import Reduced

GRID_STEP = 0.7  # in log variance. No peak is much narrower than 1.

# The next point, the heights of the two before it, and the best peak's height, point and shift.
_Scan = tuple[Array, Array, Array, tuple[Array, Array, Array]]


def form(reduced: Reduced, v: Float[Array, " 1"], noise: Float[Array, ""]) -> Parts:
    e = reduced.spectrum
    c = jnp.where(e > 0, v * e + noise, 1.0)
    slopes = jnp.where(e > 0, jnp.stack([e, jnp.ones_like(e)]) / c, 0)
    pairs, q = slopes * slopes[:, None], reduced.z**2 / c
    # A logarithm costs more than all the rest, and products of two stay in range.
    twos = jnp.pad(c, (0, len(c) % 2), constant_values=1).reshape(2, -1)
    logs = jnp.log(twos[0] * twos[1])
    return Parts(*map(total, (logs, q, slopes, q * slopes, pairs, q * pairs)))


def start(reduced: Reduced, given: Point, learn_scale: bool, learn_noise: bool) -> Point:
    """A point near the highest maximum. What is not learned stays as `given`."""
    (v, noise), e, squares = given, reduced.spectrum, reduced.z**2
    # The best noise if the weights explain all that they can, and if they explain nothing.
    least = jnp.maximum(reduced.rss / jnp.maximum(reduced.spare, 1), reduced.floor)
    most = jnp.maximum((reduced.rss + total(squares)) / reduced.n, reduced.floor)
    # Below these ratios of v to the noise, v hardly matters. Above them the evidence is concave in
    # the logarithms, and peaks near the least-squares solution.
    low, high = 0.05 / e.max(), 20 / jnp.where(e > 0, e, jnp.inf).min()
    widest = reduced.least_squares

    def place(t: Float[Array, ""]) -> Point:
        """t is the variance that is learned. If both are, it is their ratio."""
        if learn_scale and learn_noise:
            left = reduced.rss + total(squares / (1 + t * e))
            return jnp.maximum(left / reduced.n, reduced.floor) * jnp.stack([t, 1])
        return jnp.stack([t, noise] if learn_scale else [v, t])

    def height(x: Point) -> Float[Array, ""]:
        return components.value(reduced, components.parts(form, reduced, x))

    if learn_scale and learn_noise:
        ends = [0, most], [widest, least]
    elif learn_scale:
        low, high, ends = low * noise, high * noise, ([0, noise], [widest, noise])
    elif learn_noise:
        # With `noise_dof`, an unknown factor can make up for a v that is too small. The noise is
        # then too small by as much.
        share = 1 if reduced.dof is None else jnp.where(v > 0, jnp.minimum(v / widest, 1), 1)
        low, high = jnp.maximum(share * least, reduced.floor), most
        ends = [v, most], [v, low]
    else:
        return given
    points = jnp.vstack([jnp.array(ends), place(_scan(lambda t: height(place(t)), low, high))])
    return points[jnp.nanargmax(jax.vmap(height)(points))]


def _scan(height: Callable[[Array], Array], low: Array, high: Array) -> Float[Array, ""]:
    """The highest point of a geometric grid, with each peak refined by a parabola."""

    def advance(state: _Scan) -> _Scan:
        x, before, middle, best = state
        after = height(x)
        bend, slope = 2 * middle - before - after, (after - before) / 2
        peak = (middle >= before) & (middle >= after) & (bend > 0) & (bend < jnp.inf)
        top = middle + slope * slope / (2 * bend), x, slope / bend - 1
        here = choose(peak, top, (after, x, jnp.float64(0)))
        return x * jnp.exp(GRID_STEP), middle, after, choose(here[0] > best[0], here, best)

    nothing = jnp.float64(-jnp.inf)
    first = low, nothing, nothing, (nothing, low, jnp.float64(0))
    _, x, shift = lax.while_loop(lambda s: (s[0] > 0) & (s[0] < high), advance, first)[3]
    return x * jnp.exp(GRID_STEP * shift)
