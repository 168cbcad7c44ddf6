"""A scale for each block of weights, as a model of terms: a block is a term, and a column a level.

`cpp/learning/blocks.h` is the same in C++.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .. import _backend
from .._backend import Kernel, Operation
from .._base.status import Status
from .._linalg import factors
from .._model import accuracy
from .._model.accuracy import RANK_TOLERANCE
from .._model.conditioning import Settings
from .._model.posterior import Posterior
from .._model.problem import Basis
from .._model.summary import Data, observations
from . import integrated, spectrum
from .ascent import Options
from .chains import blocks as block_chains
from .chains import moments, walk
from .integrated import FLAT_TAIL, HALF_CAUCHY, Mixture, Plain, Regression
from .spectrum import or_one
from .terms import grid, quadrature, rival, search
from .terms.model import Model, Root, Structure, fit

_EXACT_NOISE = 1e-11  # the noise variance of an exact fit, over the sum of the squares of y
_FLOORED = 1e-2  # if y can be fitted exactly, a noise SD under this share of y's rests on the floor
_RANK_RIDGE = 1e-10  # relative to a column's square, for counting the directions that rows see
_ZERO_ENTRY = 1e-9  # entries of a root's row so far below its largest are the rounding of zeros


def constants(
    data: Data, blocks: tuple[int, ...], learn_noise: bool, dtype: DTypeLike
) -> dict[str, float | Sequence[float]]:
    """What a kernel needs to make the model."""
    return {
        **spectrum.constants(data, dtype),
        "rounding": spectrum.rounding(dtype),
        "blocks": blocks,
        "learn_noise": learn_noise,
        "exact_noise": _EXACT_NOISE,
        "floored": _FLOORED,
        "rank_ridge": _RANK_RIDGE,
        "zero_entry": _ZERO_ENTRY,
        "half_cauchy": HALF_CAUCHY,
        "flat_tail": FLAT_TAIL,
    }


def membership(
    basis: Basis, blocks: tuple[int, ...]
) -> tuple[Float[Array, "D P"], Bool[Array, ""]]:
    """Which block each proper column of the basis is in, and whether each is in only one."""
    member, proper = np.eye(max(blocks) + 1)[list(blocks)], ~basis.flat(len(blocks))[:, None]
    if basis.root is None:
        return jnp.where(proper, member, 0), jnp.bool(True)
    sizes = jnp.where(proper.T, abs(lax.stop_gradient(basis.root)), 0)
    touched = (sizes > _ZERO_ENTRY * sizes.max(1, keepdims=True)).T @ member > 0
    return touched.astype(float), (touched.sum(1) <= 1).all()


class _Blocks(NamedTuple):
    structure: Structure
    model: Model
    regression: Regression  # in the model's columns, with y as it was
    x_unit: Float[Array, " P"]  # a block's columns were divided by this
    y_unit: Float[Array, ""]
    ranks: Float[Array, " P"]  # how many directions each adds to the others, with shared ones split


def _exact(regression: Regression) -> Bool[Array, ""]:
    return regression.rss <= RANK_TOLERANCE**2 * regression.size


def _as_terms(
    data: Data, given: Settings, blocks: tuple[int, ...], learn_noise: bool, repeats: Array
) -> _Blocks:
    d, p, basis = len(blocks), max(blocks) + 1, given.prior._basis
    member, flat = membership(basis, blocks)[0], basis.flat(d)
    regression = integrated.regression(data, given)
    W, norms = integrated.apart_from_flat(regression.A, flat)
    seen, n = norms > 0, regression.n - repeats
    counts = jnp.maximum(seen @ member, 1)
    x_unit = or_one(jnp.sqrt(norms**2 @ member / counts))
    regression = regression.changed(W / or_one(jnp.where(flat, norms, member @ x_unit)))
    # A flat weight that no row sees makes the fit improper. The search must leave that to the fit.
    A, z, flat = jnp.where(seen, regression.A, 0), regression.z, flat & seen
    G = A.T @ A

    ridge = _RANK_RIDGE * or_one(lax.stop_gradient(G).diagonal())
    inverse = factors.solve(factors.cholesky(lax.stop_gradient(G) + jnp.diag(ridge)), jnp.eye(d))
    ranks = (1 - (inverse**2).sum(1) * ridge) @ member
    spare, used = n - ranks.sum(), seen @ member > 0
    # Under a flat tail, a direction that no row sees has a variance only beside three that some do.
    # Two blocks get half each of a direction that they share, so the bar must not lie at a half.
    finite = used & (ranks > jnp.minimum(counts, 3) - 0.45)
    signal = jnp.where(used, integrated.signal(G, flat) @ member, 1) * jnp.maximum(used.sum(), 1)

    apart = z - A @ jnp.where(flat, z @ A, 0)
    size = or_one(lax.stop_gradient(apart @ apart + regression.rss))
    y_unit, floor = jnp.sqrt(size / jnp.maximum(n, 1)), _EXACT_NOISE * size * jnp.maximum(spare, 1)
    rss = regression.rss + jnp.where(_exact(regression), floor, 0)
    rows = jnp.column_stack([A, z / y_unit])
    edge = jnp.append(jnp.where(seen, regression.cross, 0) / y_unit, rss / y_unit**2 / 2)
    residual = jnp.zeros(d + 1).at[d].set(jnp.sqrt(lax.stop_gradient(rss)) / y_unit)
    model = Model(
        ZZ=jnp.zeros((0, 0, 0)),
        ZX=jnp.zeros((0, 0, d + 1)),
        gram=(rows.T @ rows).at[d].add(edge).at[:, d].add(edge),
        effect=member.argmax(1),
        flat=flat,
        n=n + flat.sum(),
        spare=spare,
        counts=counts,
        columns=jnp.eye(p),
        signal=jnp.diag(signal / jnp.maximum(n, 1)),
        tail=jnp.where((spare > 0.5) & finite, FLAT_TAIL, HALF_CAUCHY),
        noise=None if learn_noise else (given.sigma / y_unit) ** 2,
        noise_dof=None if learn_noise else given.noise_dof,
        rows=lax.stop_gradient(jnp.vstack([rows, residual])),
    )
    x_unit = jnp.where(used, x_unit, 0)
    return _Blocks(Structure((1,) * p, 0, ((d, 1),)), model, regression, x_unit, y_unit, ranks)


def repeats(data: Data, given: Settings, tolerance: float) -> Float[Array, ""]:
    """As `spectrum.repeats`. The rows are rotated for it only if y may be fitted exactly."""

    def count() -> Float[Array, ""]:
        reduced = spectrum.reduce(observations(data), given.prior, None, True)[0]
        return spectrum.repeats(reduced, tolerance)

    regression = integrated.regression(data, given)
    close = regression.rss <= spectrum.GAP**2 * regression.size
    return lax.cond(close, count, lambda: jnp.float64(0))


def maximum(
    data: Data,
    given: Settings,
    blocks: tuple[int, ...],
    learn_noise: bool,
    repeats: Array,
    options: Options,
) -> tuple[Float[Array, " P+1"], Bool[Array, " P+1"], Bool[Array, ""], Int[Array, ""]]:
    """The best multipliers of the blocks' scales and of the noise, and which lie off their bounds.

    Also returns whether the search converged, and its steps.
    """
    structure, model, regression, x_unit, y_unit, _ = _as_terms(
        data, given, blocks, learn_noise, repeats
    )
    top = search.maximum(structure, model, options)
    root = top.root(structure)
    sigma = y_unit * jnp.sqrt(fit(structure, model, root).noise) if learn_noise else given.sigma
    multipliers = jnp.append(sigma * abs(root.diagonal()) / x_unit, sigma / given.sigma)
    informed = regression.n - repeats > 0
    moved = informed & jnp.append(x_unit > 0, learn_noise)
    free = jnp.append(root.diagonal() != 0, ~_exact(regression) | (sigma > _FLOORED * y_unit))
    steps = jnp.where(informed, top.steps, 0)
    return jnp.where(moved, multipliers, 1), moved & free, top.converged | ~informed, steps


class Best(NamedTuple):
    """The maximum of the evidence, where the sampling starts."""

    multipliers: Float[Array, " P"]
    sigma: Float[Array, ""]


def posterior(
    data: Data,
    given: Settings,
    best: Best,
    plain: Plain,
    blocks: tuple[int, ...],
    learn_noise: bool,
) -> Posterior:
    """Integrated over the blocks' scales."""
    static = {"blocks": blocks, "learn_noise": learn_noise, "dtype": given.sigma.dtype}
    operation = _WITH_CHAINS if _may_need_chains(blocks) else _DIRECT
    return _backend.run(operation, data, given, best, plain, **static)


def _may_need_chains(blocks: tuple[int, ...]) -> bool:
    return len(blocks) <= moments.MAX_FEATURES and not grid.suits(len(blocks), max(blocks) + 1)


def _sampled(
    structure: Structure, model: Model, best: Root, precisions: Float[Array, " P"]
) -> grid.Integral:
    """On lattices, for more blocks or columns than a grid can afford."""
    nodes = rival.nodes(structure, model, best)
    conditioning = lambda one: (
        (one.factor.rest.T**2).sum(1) @ model.gram.diagonal()[:-1] / one.noise
    )
    post, condition = quadrature.moments(structure, model, nodes, conditioning)
    variances = jnp.linalg.diagonal(nodes.roots) ** 2
    ratios = integrated.central(nodes.weights[:, None], variances, precisions)
    return grid.Integral(post.mean, post.factor.rest.T.T, post.noise, ratios, condition)


def _integrate(
    data: Data,
    given: Settings,
    best: Best,
    plain: Plain,
    blocks: tuple[int, ...],
    learn_noise: bool,
    dtype: DTypeLike,
    *,
    chains: bool = False,
) -> tuple[Posterior, Bool[Array, ""]]:
    """The posterior, and whether the chains would leave it as it is."""
    given, best, plain = _backend.cast((given, best, plain), jnp.float64)
    structure, model, regression, x_unit, y_unit, ranks = _as_terms(
        data, given, blocks, learn_noise, plain.repeats
    )
    d, precisions = len(blocks), model.counts / jnp.maximum(ranks, 1)
    dof = quadrature.posterior_dof(structure, model)
    if grid.suits(d, len(x_unit)):
        residual = grid.Residual(regression.rss / y_unit**2, or_one(regression.size) / y_unit**2)
        post = grid.integral(model, lax.stop_gradient(residual), dof, precisions)
    else:
        root = jnp.diag(jnp.fmin(best.multipliers * x_unit / best.sigma, 1e70))
        post = _sampled(structure, model, root, precisions)
    ratio = jnp.where(model.flat, 1, (post.ratios / or_one(x_unit) ** 2)[model.effect])
    W = y_unit * regression.W
    R = integrated.inverse_factor(post.upper @ W.T)
    mixture = Mixture(W @ post.mean, R, y_unit**2 * post.noise, dof, ratio)
    accurate = accuracy.rounding(d) * post.condition < accuracy.limits(dtype, d).variance_error
    n = regression.n - plain.repeats
    wanted = jnp.bool(False)
    if _may_need_chains(blocks):
        wanted = ~block_chains.hardly_interact(model) & (dof > 0) & (plain.status < Status.IMPROPER)
    if chains:
        posed = block_chains.pose(walk.pose(data, given, plain, learn_noise), model, x_unit)
        sample = lambda: moments.mixture(*posed, learn_noise, wanted, dtype)
        mixture, accurate = lax.cond(wanted, sample, lambda: (mixture, accurate))
    size = regression.size
    return integrated.of_mixture(mixture, given, n, size, plain, accurate, dtype), ~wanted


def _compute(*args: Any, **static: Any) -> Posterior:
    return _integrate(*args, **static, chains=_may_need_chains(static["blocks"]))[0]


def _declare(
    data: Data,
    given: Settings,
    *_: object,
    blocks: tuple[int, ...],
    learn_noise: bool,
    dtype: DTypeLike,
) -> Posterior:
    return integrated.stored_type(len(blocks), (len(blocks),), given.prior._root is not None, dtype)


def _kernel(
    data: Data, *_: object, blocks: tuple[int, ...], learn_noise: bool, dtype: DTypeLike
) -> Kernel | None:
    own = constants(data, blocks, learn_noise, dtype)
    lattices = {**quadrature.CONSTANTS, **rival.CONSTANTS}
    chains = {**moments.CONSTANTS, **block_chains.CONSTANTS}
    return Kernel("block_mixture", {**own, **grid.CONSTANTS, **lattices, **chains})


_DIRECT = Operation(_compute, _declare, _kernel)
_WITH_CHAINS = Operation(_compute, _declare, _kernel, _integrate)
