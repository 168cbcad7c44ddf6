"""Learn one scale from far more features than rows, within the span of the rows."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from .._backend import Operation, cast, host, run
from .._base import digits
from .._base.pair import array_type
from .._base.rows import Rows
from .._model import compression, fit, spectral, wide
from .._model.compression import Compressed
from .._model.conditioning import Settings
from .._model.forms import Plan
from .._model.posterior import stored_type
from .._model.prior import Prior
from .._model.summary import Data
from .learned import Learned
from .single import Task

Learn = Callable[[Data, Settings, Task, Plan, bool], Learned]


def suits(data: Data, given: Settings, task: Task) -> bool:
    """Only a scale that all the weights share leaves the span of the rows as it is."""
    return task.one_scale and wide.suits(given, data, spectral.proportional(given.prior))


@partial(host.jit, static_argnames=("inner", "task", "plan", "integrate"))
def learned(
    rows: Rows, given: Settings, inner: Learn, task: Task, plan: Plan, integrate: bool
) -> Learned:
    """What `inner` would give on all the features."""
    given = fit._rounded(rows, given)
    static = {"inner": inner, "task": task, "plan": plan, "integrate": integrate}
    return run(_OPERATION, rows, given, **static, dtype=given.sigma.dtype)


def _learned(
    rows: Rows,
    given: Settings,
    inner: Learn,
    task: Task,
    plan: Plan,
    integrate: bool,
    dtype: DTypeLike,
) -> Learned:
    small = compression.compressed(given, rows, dtype, any_noise=True)
    small = _with_spare_columns(small) if task.learn_noise else small
    if rows.counts is not None:  # they make repeats for which the span has no columns to spare
        task = task._replace(hidden_columns=rows.sizes.d - rows.sizes.n)
    with digits.narrow(dtype == jnp.float32):  # the inner rows are in float64 either way
        found = inner(small.rows, small.settings, task, plan, integrate)

    form = wide.LowRank(small.frame, small.origin, found.posterior)
    scale = wide.lifted_scale(small.frame, cast(found.prior._basis.scale, jnp.float64)).T
    shape = max(scale.shape, given.prior.mean.shape, key=len)
    mean = jnp.broadcast_to(given.prior.mean.T, shape[::-1]).T
    prior = Prior.tree_unflatten(len(shape), (mean, scale, None))
    post = wide.lifted(form, small.cancelled, dtype)
    return dataclasses.replace(found, prior=prior, posterior=post)


def _with_spare_columns(small: Compressed) -> Compressed:
    """Spread the last coordinate over the unused ones, by a reflection, which changes no result.

    `spectrum.repeats` counts the columns that are not zero, to tell an exact fit from rows that are
    duplicated or centred. The inner rows must have as many as the given ones, or one for each row.
    """
    Q, X, n = small.frame.Q, small.rows.X, len(small.frame.Q)
    used = (X[:, :n] != 0).any(0) | (Q != 0).any(1)
    wanted = jnp.minimum((Q != 0).any(0).sum(), small.rows.live().sum()) - used.sum()
    others = ~used & ((~used).cumsum() <= wanted)
    last = jnp.arange(n) == n - 1 - used[::-1].argmax()
    normal = lax.stop_gradient(jnp.where(others.any(), last + 2.0 * others, 0))
    step = normal * 2 / jnp.maximum(normal @ normal, 1)
    Q, X = Q - step[:, None] * (normal @ Q), X.at[:, :n].add(-jnp.outer(X[:, :n] @ normal, step))
    return small._replace(frame=small.frame._replace(Q=Q), rows=small.rows._replace(X=X))


def _declare(rows: Rows, given: Settings, dtype: DTypeLike, **static: Any) -> Learned:
    found = jax.eval_shape(partial(_learned, dtype=dtype, **static), rows, given)
    stored = lambda a: dtype if jnp.issubdtype(a.dtype, jnp.floating) else a.dtype
    rounded = lambda a: array_type(a.shape, stored(a))
    post = stored_type(found.posterior, dtype)
    return dataclasses.replace(jax.tree.map(rounded, found), posterior=post)


_OPERATION = Operation(_learned, _declare)
