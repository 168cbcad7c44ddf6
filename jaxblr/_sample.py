"""Random draws of weights and of new observations."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from . import _inputs
from ._inputs import Input
from ._kernels.wide import in_float64
from ._posterior import Posterior, belief, like_y
from ._predict import new_rows, report_rows, screened
from ._result import PerRow, PerWeight, require_one
from ._status import report


def sample(key: PRNGKeyArray, post: Posterior, shape: int | Sequence[int] = ()) -> PerWeight:
    """Draw weights from the posterior. The result has shape `shape + post.mean.shape`."""
    require_one("post", post, Posterior, "sample")
    report(post.status, lambda: None, warn=False)
    return _draw(key, post, None, _shape(shape), latent=True)[0]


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
    draws, status = _draw(key, post, X, _shape(shape), bool(latent))
    report_rows(status, X)
    return draws


def _shape(shape: Any) -> tuple[int, ...]:
    lengths = shape if isinstance(shape, tuple | list) else (shape,)
    return tuple(_inputs.integer("Each length in shape", n, 0) for n in lengths)


@partial(jax.jit, static_argnames=("shape", "latent"))
def _draw(
    key: PRNGKeyArray, post: Posterior, X: Array | None, shape: tuple[int, ...], latent: bool
) -> tuple[Array, Array]:
    d, k = post._state.mean.high.shape
    # The weights take the key itself, since in a scan a split costs as much as their draw.
    keys, dtype = jax.random.split(jax.random.fold_in(key, 2**32 - 1)), post._dtype
    normal = jax.random.normal(key, (k, d, *shape), dtype)
    noise = None if latent or X is None else jax.random.normal(keys[0], (*shape, len(X), k), dtype)
    log_ratio = None if post._noise_dof is None else _log_ratio(keys[1], post.dof, (*shape, 1, k))
    return in_float64(_transform, _inputs.result_dtype(post, X), post, X, normal, noise, log_ratio)


def _log_ratio(key: PRNGKeyArray, dof: Float[Array, ""], shape: tuple[int, ...]) -> Array:
    """Draws of log(chi² / dof)."""
    # A failed posterior's NaN must not reach the gamma sampler's rejection loop, nor a huge dof its
    # derivative's series. Above the limit, Wilson and Hilferty's cube is off by under 1e-7.
    dof, limit = jnp.broadcast_to(jnp.where(dof > 0, dof, 1), shape), 2e5
    half, width = jnp.minimum(dof, limit) / 2, (2 / 9) ** 0.5 * jnp.clip(dof, limit, 1e37) ** -0.5
    exact = jax.random.loggamma(key, half, shape, dof.dtype) - jnp.log(half)
    cube = 3 * jnp.log1p(width * (jax.random.normal(key, shape, dof.dtype) - width))
    return jnp.where(dof < limit, exact, cube)


def _transform(
    post: Posterior, X: Array | None, normal: Array, noise: Array | None, log_ratio: Array | None
) -> tuple[Array, Array]:
    b = belief(post)
    spread = b.spread if log_ratio is None else b.spread * jnp.exp(-log_ratio / 2)
    offsets = b.colour(normal.reshape(*normal.shape[:2], normal[0, 0].size)).reshape(normal.shape)
    w = b.mean + spread * jnp.moveaxis(offsets, (0, 1), (-1, -2))
    if X is None:
        return like_y(post, w), post.status
    X, status = screened(post, X)
    y = jnp.einsum("md,...dk->...mk", X, w)
    return like_y(post, y if noise is None else y + spread * b.sigma * noise), status
