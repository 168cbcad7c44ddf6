"""A posterior that takes its data a few rows at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from . import _conditioning, _inputs
from ._conditioning import Earlier, Fitted, Settings
from ._fit import _culprit, _settings
from ._inputs import Input
from ._kernels import choice, wide
from ._kernels.pair import join
from ._kernels.program import Kernel, Launch
from ._kernels.rows import Rows
from ._kernels.triangle import expand
from ._posterior import Posterior, State
from ._prior import Prior
from ._result import require_one
from ._status import Status, report
from ._summary import opened, sizes


def init(
    n_features: int,
    prior: Prior,
    sigma_y: Input,
    *,
    noise_dof: Input | None = None,
    n_outputs: int | None = None,
    dtype: Any = None,
) -> Posterior:
    """The posterior before any data, for `update` to add rows to.

    With a flat weight or `noise_dof=0` it is `IMPROPER` until the rows determine it.

    Args:
        n_features: The number of columns of X.
        prior: As in `fit`.
        sigma_y: As in `fit`.
        noise_dof: As in `fit`.
        n_outputs: K, if y will have shape `(N, K)`.
        dtype: float32 or float64, which every update keeps. By default, the dtype that JAX gives
            the prior and the noise.
    """
    d = _inputs.integer("n_features", n_features, 1)
    _inputs.limit_features("The model", d)
    outputs = () if n_outputs is None else (_inputs.integer("n_outputs", n_outputs, 1),)
    if n_outputs is None and _inputs.array("sigma_y", sigma_y).ndim == 1:
        raise ValueError("sigma_y must be a scalar, unless n_outputs gives one output for each.")
    rows = Rows(jnp.zeros((0, d), "float32"), jnp.zeros((0, *outputs), "float32"))
    settings = _settings("init", rows, outputs, prior, sigma_y, noise_dof)
    if dtype is None:
        dtype = _inputs.result_dtype(settings)
    elif np.dtype(dtype) not in (np.float32, np.float64):
        raise TypeError(
            f"dtype must be float32 or float64, got {np.dtype(dtype)}. The rows may have any dtype."
        )
    elif jax.dtypes.canonicalize_dtype(dtype) != np.dtype(dtype):
        raise ValueError("dtype is float64, which JAX allows only with jax_enable_x64. Set that.")
    post = _init(rows, settings, np.dtype(dtype))
    return _reported(post, lambda: _culprit(rows, settings))


def update(
    post: Posterior, X: Input, y: Input, *, weights: Input | None = None, mask: Input | None = None
) -> Posterior:
    """The posterior that `fit` gives on the rows behind `post` and these, in O(N D²).

    The result has the structure and dtype of `post`, so it can be the carry of a `lax.scan`. Its
    evidence is that of all the rows so far. The other arguments are those of `fit`: one row is
    `x[None], y[None]`.
    """
    require_one("post", post, Posterior, "update")
    rows, outputs = _inputs.rows(X, y, weights, mask, post._n_features)
    if outputs != post._outputs:
        raise ValueError(
            f"y must have shape {(len(rows.X), *post._outputs)} to match the outputs of post, "
            f"got {rows.y.shape}. The first fit, or n_outputs in init, sets them."
        )
    return _reported(_update(post, rows), lambda: _inputs.bad_rows(rows))


def _reported(post: Posterior, culprit: Callable[[], str | None]) -> Posterior:
    # Being improper is a stage on the way, and no cause for a warning.
    if not isinstance(post.status, jax.core.Tracer) and int(post.status) != Status.IMPROPER:
        report(post.status, culprit)
    return post


@partial(jax.jit, static_argnames="dtype")
def _init(rows: Rows, settings: Settings, dtype: Any) -> Posterior:
    settings = jax.tree.map(lambda a: a.astype(dtype), settings)
    fitted = wide.run(Kernel(_begin), rows, settings, dtype=dtype)
    return _conditioning.posterior(fitted, settings, rows.y.shape[1:])


@jax.jit
def _update(post: Posterior, rows: Rows) -> Posterior:
    # The state has absorbed the prior's mean.
    leaves = jnp.zeros_like(post._prior_scale), post._prior_scale, post._prior_root
    prior = Prior.tree_unflatten(post._prior_scale.ndim, leaves)
    settings = Settings(prior, post._sigma, post._noise_dof)
    kernel = _FEW_ROWS if len(rows.X) <= choice.MAX_REFLECTED_ROWS else _MANY_ROWS
    fitted = wide.run(kernel, rows, settings, post._state, post.status, dtype=post._dtype)
    return _conditioning.posterior(fitted, settings, post._outputs)


def _begin(launch: Launch, rows: Rows, settings: Settings, dtype: Any) -> Fitted:
    settings, (_, d, k) = wide.cast(settings, jnp.float64), sizes(rows)
    R = jnp.where(settings.prior.scale == jnp.inf, 0.0, jnp.eye(d))
    mean = jnp.broadcast_to(settings.prior.mean, (k, d)).T
    blank = Earlier(jnp.broadcast_to(R, (*settings.sigma.shape, d, d)), mean, *jnp.zeros((2, k)))
    return _conditioning.solve(False, launch, opened(rows), settings, blank, dtype)


def _resume(
    fast: bool,
    launch: Launch,
    rows: Rows,
    settings: Settings,
    state: State,
    status: Int[Array, ""],
    dtype: Any,
) -> Any:
    factor, mean, totals = map(join, state)
    k, new = mean.shape[1], opened(rows)
    earlier = Earlier(expand(factor), mean, totals[:k], totals[k : 2 * k] ** 2)
    # More rows can cure any other status, so that is judged afresh.
    inherited = jnp.where(status == Status.INVALID_INPUT, status, Status.OK)
    source = new._replace(
        n=new.n + totals[2 * k], log_weight=new.log_weight + totals[2 * k + 1], status=inherited
    )
    settings = wide.cast(settings, jnp.float64)
    return _conditioning.solve(fast, launch, source, settings, earlier, dtype)


def _chunk(launch: Launch, rows: Rows, settings: Settings, *_: Any, dtype: Any) -> int:
    return _conditioning._chunk(launch, rows, settings)


_FEW_ROWS = Kernel(partial(_resume, False), chunk=_chunk)
_MANY_ROWS = _FEW_ROWS._replace(fast=partial(_resume, True))
