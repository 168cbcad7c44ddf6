"""The operation behind `rolling`, as merges, fits and updates. No row is ever subtracted.

`cpp/model/filtering.cc` is the same operation in C++.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .. import _backend
from .._backend import Kernel, Operation
from .._base.pair import array_type, joined
from .._base.rows import Rows
from .._base.status import Status, nan_unless
from . import accuracy, conditioning, drift, predict, reduction, student
from .conditioning import Settings
from .posterior import Posterior
from .predictive import Predictive
from .prior import Prior
from .summary import Summary

Path = tuple[Posterior, Predictive, Float[Array, ""], Float[Array, " N"]]


def run(
    settings: Settings,
    rows: Rows,
    factor: Float[Array, "*N"] | None,
    starts: Int[Array, " N"] | None,
    step: Prior | None,
    window: int | None,
    skipped: int = 0,
    elapsed: Float[Array, " N"] | None = None,
) -> Path:
    """`factor` discounts the earlier rows before each row. One for each row may be 0, to restart.

    `starts` gives the first row of each window. It must not decrease, and `window` then bounds the
    windows' lengths. The first rows may be `skipped`: they are fitted, but have no results.
    The step before each row but the first lasts for the time `elapsed`, or else for 1.
    """
    arguments = settings, rows, factor, starts, step, elapsed
    static = {"window": window, "skipped": skipped, "dtype": settings.sigma.dtype}
    return _backend.run(_OPERATION, *arguments, **static)


def _summaries(
    each: Rows,
    empty: Summary,
    fresh: Bool[Array, " N"],
    factors: Float[Array, " N"] | None = None,
    reverse: bool = False,
) -> Summary:
    """For each row, the summary of the rows up to it since the last `fresh` one."""
    summary = partial(reduction.summary, outputs=empty._outputs, dtype=jnp.float64)

    def add(before: Summary, step: tuple[Rows, Array, Array | None]) -> tuple[Summary, Summary]:
        row, fresh, factor = step
        before = jax.tree.map(partial(jnp.where, fresh), empty, before)
        faded = before if factor is None else reduction.discounted(before, factor)
        after = summary((faded, summary(row)))
        return after, after

    return lax.scan(add, empty, (each, fresh, factors), reverse=reverse)[1]


def _windows(each: Rows, empty: Summary, starts: Int[Array, " N"]) -> tuple[Summary, Summary]:
    """Each window is the end of one block of rows and the beginning of the next.

    A new block begins as soon as a window would leave out the first row of the current one.
    """

    def advance(middle: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.where(step[1] > middle, step[0], middle)
        return middle, middle

    times = jnp.arange(len(starts))
    middles = lax.scan(advance, jnp.zeros((), int), (times, starts))[1]
    ends = _summaries(each, empty, jnp.roll(middles == times, -1), reverse=True)
    pick = lambda start, middle: jax.tree.map(
        lambda a, none: jnp.where(start < middle, a[start], none), ends, empty
    )
    return jax.vmap(pick)(starts, middles), _summaries(each, empty, middles == times)


def _filter(
    settings: Settings,
    rows: Rows,
    factor: Array | None,
    starts: Array | None,
    step: Prior | None,
    elapsed: Array | None,
    window: int | None,
    skipped: int,
    dtype: DTypeLike,
) -> Path:
    outputs, each = rows.y.shape[1:], jax.tree.map(lambda a: a[:, None], rows)
    n, none = len(rows.X), jax.tree.map(lambda a: a[:0], rows)
    fit = partial(conditioning.posterior, outputs=outputs, dtype=dtype)
    first = fit(settings, none)
    if step is not None:
        step = _backend.cast(step, jnp.float64)
        waits = None if elapsed is None else jnp.roll(elapsed.astype(float), -1).at[-1:].set(0)

        def advance(
            before: Posterior, now: tuple[Rows, Array | None]
        ) -> tuple[Posterior, tuple[Posterior, Posterior]]:
            row, wait = now
            after = fit(before, row)
            change = step if wait is None else drift.lasting(step, wait)
            return drift.moved(after, change), (before, after)

        before, after = lax.scan(advance, first, (each, waits))[1]
    else:
        empty, parts = reduction.summary(none, outputs, jnp.float64), tuple[Summary, ...]()
        if factor is not None and not factor.ndim:
            factor = jnp.full(n, factor * nan_unless((factor > 0) & (factor <= 1)))
        if window is None:
            fresh = jnp.zeros(n, bool) if factor is None else factor == 0
            parts = (_summaries(each, empty, fresh, factor),)
        else:
            least = jnp.maximum(jnp.arange(n) + 1 - window, 0)
            parts = _windows(each, empty, least if starts is None else starts.astype(int))
        after = jax.vmap(partial(fit, settings))(parts)
        before = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b])[:-1], first, after)
    before, after, each = jax.tree.map(lambda a: a[skipped:], (before, after, each))
    forecast, densities = jax.vmap(_forecast)(joined(before), each)
    return joined(after), forecast, jnp.nansum(densities), densities


def _forecast(post: Posterior, row: Rows) -> tuple[Predictive, Float[Array, ""]]:
    """A masked row gets a forecast too, unless its X or its weight cannot be used."""
    weight, live = jnp.ones(1) if row.weights is None else row.weights.astype(float), row.live()[0]
    usable = jnp.isfinite(row.X).all() & jnp.isfinite(weight) & (weight >= 0)
    pred = predict.compiled(post, row.X, jnp.where(live | usable, weight, 0))
    rows = (a[0] for a in (pred.mean, pred.scale, pred.latent_scale))
    pred = Predictive(*rows, pred.dof, pred.status)  # type: ignore[call-arg]

    known = live & (pred.status < Status.IMPROPER) & jnp.isfinite(row.y).all()
    error, scale = jnp.where(known, row.y[0] - pred.mean, 0), jnp.where(known, pred.scale, 1)
    dof = jnp.where(known, pred.dof, 1)
    density = (student.log_density((error / scale) ** 2, 1.0, dof) - jnp.log(scale)).sum()
    return pred, jnp.where(known, density, jnp.where(live, jnp.nan, 0))


def _declare(
    settings: Settings, rows: Rows, *_: object, skipped: int, dtype: DTypeLike, **__: object
) -> Path:
    n, d = rows.sizes.n - skipped, rows.sizes.d
    post = conditioning.posterior_type(settings, d, rows.y.shape[1:], dtype)
    post = jax.tree.map(lambda a: array_type((n, *a.shape), a.dtype), post)
    like_y = array_type((n, *rows.y.shape[1:]), dtype)
    per_row = array_type((n,), dtype)
    forecast = Predictive(like_y, like_y, like_y, per_row, post.status)
    return post, forecast, array_type((), dtype), per_row


def _kernel(
    settings: Settings, rows: Rows, *_: object, window: int | None, skipped: int, dtype: DTypeLike
) -> Kernel | None:
    n, d, _k = rows.sizes
    if settings.sigma.size > 1 or settings.prior._per_output or not n:
        return None
    fit = {"update": False, "summarized": False, "with_state": True, "cholesky": False}
    limits = accuracy.limits(dtype, d)._asdict()
    lengths = {"window": window or 0, "skipped": skipped}
    constants = {**limits, **fit, **drift.constants(dtype), **lengths, "backward": False}
    return Kernel("filter", constants)


_OPERATION = Operation(_filter, _declare, _kernel)
