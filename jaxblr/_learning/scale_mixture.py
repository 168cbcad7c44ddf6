"""The posterior of one data set, integrated over one prior scale, or the noise, or both.

Given the ratio of the prior's variance to the noise's, the rest has a closed form. So the integral
is a sum over a grid of x, the logarithm of that ratio. `cpp/scale_mixture.cc` is the same in C++.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .. import _backend
from .._backend import Kernel, Operation
from .._base.pair import Precise, pair_type
from .._base.rows import Rows
from .._linalg import triangular
from .._model import accuracy, student
from .._model.accuracy import RANK_TOLERANCE
from .._model.conditioning import Settings
from .._model.posterior import Posterior
from .._model.summary import Data, sizes
from . import integrated, rotation
from .components import NOISE_FLOOR, or_one
from .integrated import Moments, Plain, Regression
from .single import Task


class _Grid(NamedTuple):
    """The C++ gets these same numbers, in this order."""

    nodes: int = 48
    depth: float = 12  # the grid covers where the log density is within this of its highest
    margin: float = 26  # the first grid reaches this far beyond every scale of the problem
    max_zooms: int = 8


_GRID = _Grid()


def run(data: Data, given: Settings, plain: Plain, task: Task) -> Posterior:
    return _backend.run(_OPERATION, data, given, plain, task=task, dtype=given.sigma.dtype)


class _Axes(NamedTuple):
    """Coordinates in which the columns are orthogonal, and the prior is flat or spherical."""

    W: Precise  # (D, D)
    flat: Bool[Array, " D"]
    unit: Precise  # the given prior's SD in these coordinates


def _axes(at: Regression, flat: Bool[Array, " D"]) -> tuple[_Axes, Bool[Array, ""]]:
    """Also returns whether the SVD resolves all the columns."""
    W, norms = integrated.apart_from_flat(at.A, flat)
    unit, d = or_one(jnp.where(flat, 0, norms).max()), len(flat)
    # The flat columns are made the longest, so that they come first among the singular vectors.
    W *= jnp.where(flat, 2 * d**0.5 / or_one(norms), 1 / unit)
    A = jnp.nan_to_num(at.A @ W) * (norms > 0)
    square = jnp.pad(A, ((0, d - len(A)), (0, 0)))
    V = rotation.left_vectors(lax.stop_gradient(square).T)
    first = jnp.arange(d) < flat.sum()
    resolved = (flat | (norms == 0) | (norms > rotation.RESOLVED_RANGE * unit)).all()
    return _Axes(W @ (V * (flat[:, None] == first)), first, unit), resolved


class _Output(NamedTuple):
    """The sum of squares is rss - 2 step'slope + step'G step, at v = best + step."""

    best: Float[Array, " D"]
    slope: Float[Array, " D"]  # 0, but it carries a derivative
    rss: Float[Array, ""]
    sigma: Float[Array, ""]


class _Problem(NamedTuple):
    G: Float[Array, " D"] | Float[Array, "D D"]  # diagonal, but its derivative is not
    outputs: _Output  # with a leading axis K
    flat: Bool[Array, " D"]
    unit: Float[Array, ""]
    n: Float[Array, ""]
    dof: Float[Array, ""] | None
    centre: Float[Array, ""]  # the x at which the signal is as large as the noise


def _pose(whole: Regression, axes: _Axes, given: Settings, full: bool) -> _Problem:
    at, flat = whole.changed(axes.W), axes.flat
    A, Z = lax.stop_gradient((at.A, at.Z))
    rounding = jnp.linalg.norm(lax.stop_gradient(whole.A), axis=0) @ abs(axes.W)
    live = jnp.linalg.norm(A, axis=0) > RANK_TOLERANCE * jnp.maximum(rounding, 1)
    moving, A = at.A - A * ~live, A * live
    squares, best = (A * A).sum(0), jnp.zeros_like(at.cross)
    for _ in range(3):  # the columns are orthogonal only up to rounding
        best += A.T @ (Z - A @ best) / or_one(squares)[:, None]

    e = at.Z - moving @ best
    slope, rss = moving.T @ e + at.cross, (e * e).sum(0) + at.rss - 2 * (best * at.cross).sum(0)
    exact = (rss <= RANK_TOLERANCE**2 * at.size) & (at.n > (live & ~flat).sum())
    rss += jnp.where(exact, at.n * NOISE_FLOOR**2, RANK_TOLERANCE**2) * or_one(at.size)
    sigma = jnp.broadcast_to(given.sigma, rss.shape)
    outputs = _Output(best.T, (slope - lax.stop_gradient(slope)).T, rss, sigma)

    G = moving.T @ moving if full else squares
    signal = (integrated.signal(G, flat) if full else squares * ~flat).sum()
    centre = jnp.log(jnp.maximum(at.n, 1) / jnp.where((live & ~flat).any(), signal, 1))
    return _Problem(G, outputs, flat, axes.unit, at.n, given.noise_dof, centre)


class _Node(NamedTuple):
    height: Float[Array, ""]  # the log evidence, up to a constant
    mean: Float[Array, " D"]
    cov: Float[Array, " D"] | Float[Array, "D D"]  # over the noise, and shaped like G
    noise: Float[Array, ""]


def _node(unknown: str, p: _Problem, one: _Output, x: Float[Array, ""]) -> _Node:
    """One output's posterior at x. `unknown` is "scale", "noise" or "both"."""
    if unknown == "scale":  # x refers to the geometric mean of the outputs' noises
        x += 2 * (jnp.log(p.outputs.sigma).mean() - jnp.log(one.sigma))
    ridge = ~p.flat * jnp.exp(-x)
    if p.G.ndim == 1:
        times: Any = jnp.multiply
        cov, log_det = 1 / (p.G + ridge), jnp.log(p.G + ridge).sum()
    else:
        times, R = jnp.matmul, triangular.cholesky(p.G + jnp.diag(ridge))
        root = triangular.solve(R, jnp.eye(len(R)))
        cov, log_det = root @ root.T, 2 * jnp.log(R.diagonal()).sum()
    # Either of these two could follow from the other, but with cancellation.
    mean = times(cov, times(p.G, one.best) + one.slope)
    step = times(cov, one.slope - ridge * one.best)
    rss = one.rss + step @ (times(p.G, step) - 2 * one.slope) + mean @ (ridge * mean)

    if unknown == "both":
        noise, height = rss / p.n, -p.n / 2 * jnp.log(rss)
    elif unknown == "noise":
        noise = p.unit**2 * jnp.exp(-x)
        height = (p.n * x - rss / noise) / 2
    else:
        noise = one.sigma**2 * student.noise_ratio(rss / one.sigma**2, p.n, p.dof)
        height = student.log_density(rss / one.sigma**2, p.n, p.dof)
    return _Node(height - (log_det + (~p.flat).sum() * x) / 2, mean, cov, noise)


def _mixture(unknown: str, p: _Problem, outputs: _Output) -> tuple[Moments, Float[Array, ""]]:
    """The moments of outputs that share their x, and the `_gain`."""
    still, same = lax.stop_gradient((p, outputs))
    still = still._replace(G=still.G.diagonal() if p.G.ndim > 1 else still.G)
    live = (still.G > 0) & ~p.flat
    # Jeffreys' prior for the noise is improper if the weights can fit every row.
    prior = unknown != "noise" or p.n <= live.sum()

    def nodes(p: _Problem, outputs: _Output, x: Array) -> tuple[Array, _Node]:
        found = jax.vmap(lambda one: jax.vmap(partial(_node, unknown, p, one))(x))(outputs)
        return found.height.sum(0) + prior * integrated.half_cauchy(x - p.centre), found

    def zoom(state: Any) -> Any:
        count, low, high, _ = state
        x, step = jnp.linspace(low, high, _GRID.nodes, retstep=True)
        heights = nodes(still, same, x)[0]
        kept = heights > heights.max() - _GRID.depth
        ends = x.min(where=kept, initial=high) - step, x.max(where=kept, initial=low) + step
        return count + 1, *ends, ends[1] - ends[0] < (high - low) / 2

    start = 0, *_range(unknown, still, same, live), True
    _, low, high, _ = lax.while_loop(lambda s: s[3] & (s[0] < _GRID.max_zooms), zoom, start)
    x = jnp.linspace(low, high, _GRID.nodes)
    heights, found = nodes(p, outputs, x)
    gain = _gain(unknown, p, outputs, heights + jnp.log((x[1] - x[0]) / jnp.pi**prior))

    # The nodes are Student-t if the prior scales with the noise, and Gaussian if it does not.
    dof = {"scale": None if p.dof is None else p.dof + p.n}.get(unknown, p.n)
    deflation, noise = integrated.deflation(dof), found.noise
    if unknown == "noise":
        heights, noise = (
            heights + ((p.n <= 2) & ~jnp.asarray(prior)) * x,
            deflation * noise,
        )  # as a scale, if need be
    weights = jax.nn.softmax(heights)
    mean = weights @ found.mean
    within = jnp.einsum("kg,kg...->k...", weights * noise, found.cov)
    apart = found.mean - mean[:, None]
    between = deflation * apart.mT * weights @ apart
    within = within if p.G.ndim > 1 else jax.vmap(jnp.diag)(within)
    return Moments(mean, within + between, noise @ weights), gain


def _gain(unknown: str, p: _Problem, outputs: _Output, masses: Array) -> Float[Array, ""]:
    """The integrated log evidence of one output, less that at the given prior and noise."""
    one = jax.tree.map(lambda a: a[0], outputs)
    given = _node(unknown, p, one, 2 * jnp.log(p.unit / one.sigma))
    return jax.nn.logsumexp(masses) - given.height


def _range(unknown: str, p: _Problem, outputs: _Output, live: Array) -> tuple[Array, Array]:
    """An interval of x that holds all of the posterior."""
    n, best = jnp.maximum(p.n, 1), jnp.where(live, outputs.best, 0)
    least = outputs.rss / n
    if unknown == "noise":
        marks = p.unit**2 / jnp.hstack([least, least + best**2 @ p.G / n])
    else:
        typical = jnp.exp(2 * jnp.log(outputs.sigma).mean())
        marks = 1 + (best**2).sum(1) / (least if unknown == "both" else typical)
    weakest = p.G.min(where=live, initial=1)
    marks = jnp.hstack([jnp.log(marks), p.centre, p.centre - jnp.log(n), -jnp.log(weakest)])
    return marks.min() - _GRID.margin, marks.max() + _GRID.margin


def _integrate(
    axes: _Axes | None, data: Data, given: Settings, plain: Plain, task: Task, dtype: Any
) -> tuple[Posterior, _Axes]:
    """Find the axes, or for a derivative, take those in which the result was stored."""
    given, plain = _backend.cast((given, plain), jnp.float64)
    at, full, resolved = integrated.regression(data, given), axes is not None, jnp.bool(True)
    if axes is None:
        axes, resolved = _axes(at, given.prior._basis.flat(len(at.T)))
    axes = lax.stop_gradient(axes)
    p = _pose(at, axes, given, full)

    dof: Any = None if p.dof is None else p.dof + p.n
    if task.learn_noise:
        alone = partial(_mixture, "noise" if task.scale_mode == "fixed" else "both", p)
        found, gain = jax.vmap(alone)(jax.tree.map(lambda a: a[:, None], p.outputs))
        found, dof = jax.tree.map(lambda a: a[:, 0], found), p.n
        # Several outputs go on to share a scale, each with the noise that it gave alone.
        p = p._replace(outputs=p.outputs._replace(sigma=jnp.sqrt(found.noise)), dof=None)
    if not task.learn_noise or (len(at.rss) > 1 and task.scale_mode != "fixed"):
        found, gain = _mixture("scale", p, p.outputs)
    if task.marginal:
        plain = plain._replace(log_evidence=plain.log_evidence + gain.sum())
    return integrated.of_moments(at.changed(axes.W), found, dof, plain, resolved, dtype), axes


def _declare(data: Data, given: Settings, plain: Plain, task: Task, dtype: Any) -> Any:
    d, unknown = sizes(data)[1], task.learn_noise or given.noise_dof is not None
    flat: Any = jax.ShapeDtypeStruct((d,), bool)
    axes = _Axes(pair_type((d, d), dtype), flat, pair_type((), dtype))
    return integrated.stored_type(d, task.outputs, unknown, dtype), axes


def _kernel(data: Data, given: Settings, plain: Plain, task: Task, dtype: Any) -> Kernel | None:
    if (d := sizes(data)[1]) > integrated.MAX_NATIVE_FEATURES:
        return None
    switches = (
        not isinstance(data, Rows),
        task.scale_mode != "fixed",
        task.learn_noise,
        task.marginal,
    )
    limits = *accuracy.limits(dtype, d), *rotation.CONSTANTS, NOISE_FLOOR
    return Kernel("scale_mixture", (*limits, *_GRID, *switches))


def _chunk(room: int, data: Data, *_: Any, **__: Any) -> int:
    d, k = sizes(data)[1:]
    return room // (_GRID.nodes * k * d * d)


_OPERATION = Operation(
    partial(_integrate, None), _declare, _kernel, resume=_integrate, chunk=_chunk
)
