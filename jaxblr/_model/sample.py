"""Random draws of weights and of new observations."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from .._backend import Kernel, Operation, cast, in_float64, run
from .._base import inputs
from .._base.inputs import Input
from .._base.pytree import PerRow, PerWeight, require_one
from .._base.status import report
from .._linalg import triangular
from . import heavy_tails, student
from .correlated import CorrelatedPosterior, correlation_root
from .eager import entry_point
from .posterior import Posterior, factored, like_y, require_room
from .predict import new_rows, report_rows, screened
from .problem import Basis


@entry_point
def sample(key: PRNGKeyArray, post: Posterior, shape: int | Sequence[int] = ()) -> PerWeight:
    """Draw weights from the posterior. The result has shape `shape + post.mean.shape`."""
    require_one("post", post, Posterior, "sample")
    report(post.status, lambda: None, quiet=True)
    return _draw(key, post, None, _shape(shape), True, _surely_gaussian(post))


@entry_point
def sample_predictive(
    key: PRNGKeyArray,
    post: Posterior,
    X_new: Input,
    shape: int | Sequence[int] = (),
    *,
    latent: bool = False,
) -> PerRow:
    """Draw new observations at the rows of `X_new` jointly, or with `latent` draw `X_new w`.

    The weights beneath are those that `sample` draws with the same key and shape.
    """
    X = new_rows("sample_predictive", post, X_new)
    draws, status = _draw(key, post, X, _shape(shape), bool(latent), _surely_gaussian(post))
    report_rows(status, X)
    return draws


def _surely_gaussian(post: Posterior) -> bool:
    return inputs.surely(post._noise_dof, np.inf)


def _shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    lengths = shape if isinstance(shape, tuple | list) else (shape,)
    return tuple(inputs.integer("Each length in shape", n, 0) for n in lengths)


@partial(jax.jit, static_argnames=("shape", "latent", "gaussian"))
def _draw(
    key: PRNGKeyArray,
    post: Posterior,
    X: Array | None,
    shape: tuple[int, ...],
    latent: bool,
    gaussian: bool,
) -> Any:
    """Draws of the weights, or if X is given, of the observations and their status."""
    (d, k), dtype = post._state.mean.high.shape, post._dtype
    # The weights take the key itself, since in a scan a split costs as much as their draw.
    width = d if post._form is None else post._form.width(d)
    normal = jax.random.normal(key, (k, width, *shape), dtype)
    noise, log_ratio, tails = None, None, heavy_tails.tail_dof(post)
    if X is not None and not latent:
        own, size = _other_keys(key)[0], (*shape, len(X), k)
        if tails is None:
            noise = jax.random.normal(own, size, dtype)
        else:
            noise = heavy_tails.standard_draws(own, tails, size, dtype)
    if isinstance(post, CorrelatedPosterior):
        normal, noise = _correlated(key, post, shape, normal, noise)
    elif not gaussian:
        log_ratio = _log_ratios(key, post, shape, post._state.count.high)
    post = post._marginals
    if X is None:
        return run(_WEIGHTS, _only_what_is_read(post), normal, log_ratio, dtype=dtype)
    return in_float64(
        _observations, inputs.result_dtype(post, X), post, X, normal, noise, log_ratio
    )


def _log_ratios(
    key: PRNGKeyArray, post: Posterior, shape: tuple[int, ...], count: Float[Array, "*K"]
) -> Float[Array, "*draws 1 K"]:
    """Draws of log(chi² / dof), for the degrees of freedom that this count of rows gives."""
    d, k = post._state.mean.high.shape
    static = {"impl": jax.random.key_impl(key), "shape": (*shape, 1, k), "d": d}
    parts = post._noise_dof, count, post._basis.scale
    return run(_LOG_RATIO, jax.random.key_data(key), *parts, **static, dtype=post._dtype)


def _correlated(
    key: PRNGKeyArray,
    post: CorrelatedPosterior,
    shape: tuple[int, ...],
    normal: Float[Array, "K P *draws"],
    noise: Float[Array, "*draws M K"] | None,
) -> tuple[Array, Array | None]:
    """The standard draws, mixed across the outputs by one draw of the noise's covariance each."""
    k, count = len(normal), post._state.count.high
    require_room("The draws of the noise's covariance", *shape, k, k)
    log_ratios = _log_ratios(key, post, shape, count + jnp.arange(k, dtype=count.dtype))
    upper = jax.random.normal(jax.random.fold_in(key, 2**32 - 2), (*shape, k, k), post._dtype)
    return in_float64(_mixed, post._dtype, post, log_ratios, upper, normal, noise)


def _mixed(
    post: CorrelatedPosterior, log_ratios: Array, upper: Array, normal: Array, noise: Array | None
) -> tuple[Array, Array | None]:
    """By Bartlett's decomposition, A A' is Wishart if the triangle A has standard normals above
    its diagonal, and on it chi variables with dof, dof + 1, ... degrees of freedom.

    So A⁻¹L is the root of an inverse-Wishart draw. Here A is divided by the root of dof.
    """
    k, dof = len(normal), student.finite(factored(post._marginals).dof)
    chi = jnp.exp(log_ratios / 2) * jnp.sqrt(1 + jnp.arange(k) / dof)
    A = jnp.where(jnp.eye(k, dtype=bool), chi, jnp.triu(upper, 1) / jnp.sqrt(dof))
    solve = jax.vmap(triangular.solve, (0, None))
    root = solve(A.reshape(-1, k, k), correlation_root(post)).reshape(A.shape)
    return jnp.einsum("jp...,...jk->kp...", normal, root), None if noise is None else noise @ root


def _only_what_is_read(post: Posterior) -> Posterior:
    """Put constants in the fields that a draw ignores. A loop must copy each field that it both
    draws from and updates, and those copies cost more than the draw.
    """
    if post._form is not None:
        return post
    blank = partial(jax.tree.map, lambda a: np.ones(a.shape, a.dtype))
    blanked = lambda tree, *names: {name: blank(getattr(tree, name)) for name in names}
    state = post._state._replace(**blanked(post._state, "magnitude", "offset"))
    others = blanked(post, "_sigma", "log_evidence_per_output", "_origin")
    return dataclasses.replace(post, _state=state, **others)


def _other_keys(key: PRNGKeyArray) -> PRNGKeyArray:
    """Those for the noise of observations, and for the noise's variance."""
    return jax.random.split(jax.random.fold_in(key, 2**32 - 1))


def _log_ratio(
    bits: Array,
    noise_dof: Array,
    count: Array,
    scale: Array,
    *,
    impl: str,
    shape: tuple[int, ...],
    d: int,
    **_: object,
) -> Array:
    """Draws of log(chi² / dof)."""
    key = _other_keys(jax.random.wrap_key_data(bits, impl=impl))[1]
    dof = noise_dof + count - Basis(scale, None).flat(d).sum(dtype=count.dtype)
    # The gamma sampler's rejection loop never ends for a NaN, and its derivative is a series that
    # is too slow for a huge dof. Above the limit, Wilson and Hilferty's cube is off by under 1e-7.
    dof, limit = jnp.broadcast_to(jnp.where(dof > 0, dof, 1), shape), 2e5
    half, width = jnp.minimum(dof, limit) / 2, (2 / 9) ** 0.5 * jnp.clip(dof, limit, 1e37) ** -0.5
    exact = jax.random.loggamma(key, half, shape, dof.dtype) - jnp.log(half)
    cube = 3 * jnp.log1p(width * (jax.random.normal(key, shape, dof.dtype) - width))
    return jnp.where(dof < limit, exact, jnp.where(dof < jnp.inf, cube, 0))


# A known noise needs no such draws, and an operation can skip them even under `vmap`.
_LOG_RATIO = Operation(
    _log_ratio,
    lambda *_, shape, dtype, **__: jax.ShapeDtypeStruct(shape, dtype),
    attempt=lambda _, dof, *__, shape, **___: (jnp.zeros(shape, dof.dtype), dof == jnp.inf),
)


def _weights(
    post: Posterior, normal: Float[Array, "K D *draws"], log_ratio: Array | None
) -> tuple[Float[Array, "*draws D K"], Array]:
    """The weights that these standard draws stand for, and the spread of each."""
    b = factored(post)
    spread = b.spread if log_ratio is None else b.spread * jnp.exp(-log_ratio / 2)
    offsets = b.factor.colour(normal.reshape(*normal.shape[:2], normal[0, 0].size))
    offsets = offsets.reshape(*offsets.shape[:2], *normal.shape[2:])
    return b.mean + spread * jnp.moveaxis(offsets, (0, 1), (-1, -2)), spread


def _declare(post: Posterior, normal: Array, _: object, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*normal.shape[2:], post._n_features, *post._outputs), dtype)


_WEIGHTS = Operation(
    lambda post, *draws, dtype: like_y(post, _weights(*cast((post, *draws), jnp.float64))[0]),
    _declare,
    lambda post, *_, dtype: Kernel("sample") if post._has_kernels else None,
)


def _observations(
    post: Posterior, X: Array, normal: Array, noise: Array | None, log_ratio: Array | None
) -> tuple[Array, Array]:
    (w, spread), (X, status) = _weights(post, normal, log_ratio), screened(post, X)
    y = jnp.einsum("md,...dk->...mk", X, w)
    return like_y(post, y if noise is None else y + spread * post._sigma * noise), status
