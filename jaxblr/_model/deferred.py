"""Many outputs that share no factor: they have gaps of their own, or unrelated prior scales.

The posterior keeps the rows, and makes the triangles of a few outputs at a time, when needed.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .._backend import Operation, cast, run
from .._base.pair import Precise, joined
from .._base.pytree import PyTree
from .._base.rows import Rows, Sizes
from .._linalg import triangular
from . import conditioning, counts, downdate, outputs, reduction
from .conditioning import Settings
from .downdate import Fits
from .factor import Triangles
from .outputs import Index
from .posterior import Origin, Posterior, State, posterior_operation
from .prior import Prior
from .summary import Data, has_gaps, sizes

_ROOM = 2**21  # how many numbers the outputs that are fitted at once may take


class Deferred(NamedTuple):
    """The `Form`. Without gaps, the rows' triangle stands for them."""

    X: Precise  # (N, D)
    weights: Precise | None  # (N,), with any counts
    mask: Bool[Array, "N K"] | None

    def width(self, d: int) -> int:
        return d

    def factor(self, post: Posterior) -> "_Remade":
        return _Remade(post)

    def dense(self, post: Posterior) -> Posterior:
        packed = jnp.moveaxis(_each(_packed, None, _work(post), post), -1, 0)
        sigma = jnp.broadcast_to(post._sigma, len(packed))
        return dataclasses.replace(post, _state=post._state._replace(factor=packed), _sigma=sigma)

    def updated(self, post: Posterior, rows: Rows) -> Posterior:
        return run(_UPDATE, post, rows, dtype=post._dtype)


class _Job(NamedTuple):
    alone: Callable[..., PyTree]  # of an output and the arguments
    shortcut: Callable[..., tuple[PyTree, Bool[Array, " K"]]] | None  # all, and which are trusted
    static: tuple[tuple[str, object], ...]
    k: int
    length: int  # how many outputs to take at once

    def several(self, chosen: Int[Array, " L"], args: tuple[PyTree, ...]) -> PyTree:
        """An index past the end repeats the last output."""
        alone = lambda output: self.alone(output, *args, **dict(self.static))
        return jax.vmap(alone, out_axes=-1)(jnp.minimum(chosen, self.k - 1))


def _each(
    alone: Callable[..., PyTree],
    shortcut: Callable[..., PyTree] | None,
    work: Sizes,
    *args: PyTree,
    **static: object,
) -> PyTree:
    """The results of every output, along a last axis. Call it inside an operation."""
    n, d, k = work
    length = max(1, min(k // 8, _ROOM // ((n + d) * d)))
    return run(_EACH, args, job=_Job(alone, shortcut, tuple(static.items()), k, length))


def _all_alone(_: None, args: tuple[PyTree, ...], job: _Job) -> tuple[PyTree, None]:
    """A derivative makes each piece again, so that it holds only one at a time."""
    pieces = jnp.arange(job.k + -job.k % job.length).reshape(-1, job.length)
    results = lax.map(jax.checkpoint(lambda chosen: job.several(chosen, args)), pieces)
    join = lambda a: jnp.moveaxis(a, 0, -2).reshape(*a.shape[1:-1], pieces.size)[..., : job.k]
    return jax.tree.map(join, results), None


def _doubtful_alone(args: tuple[PyTree, ...], job: _Job) -> tuple[PyTree, None]:
    if job.shortcut is None:
        return _all_alone(None, args, job)
    results, trusted = job.shortcut(*args, **dict(job.static))

    def mended() -> PyTree:
        doubtful = jnp.nonzero(~trusted, size=job.k + job.length, fill_value=job.k)[0]

        def step(i: Array, results: PyTree) -> PyTree:
            chosen = lax.dynamic_slice_in_dim(doubtful, i * job.length, job.length)
            put = lambda a, new: a.at[..., chosen].set(new, mode="drop")
            return jax.tree.map(put, results, job.several(chosen, args))

        steps = ((~trusted).sum() + job.length - 1) // job.length
        return lax.fori_loop(0, steps, step, results)

    return lax.cond(trusted.all(), lambda: results, mended), None


_EACH = Operation(
    _doubtful_alone,
    lambda args, job: jax.eval_shape(partial(_all_alone, None, job=job), args),
    resume=_all_alone,
)


def _work(post: Posterior, more_rows: int = 0) -> Sizes:
    n, d, k = _rows(post).sizes
    return Sizes(n + more_rows, d, k)


def _rows(post: Posterior) -> Rows:
    """Those of a deferred posterior, with targets of 0."""
    X, weights, mask = post._state.factor
    return Rows(X, jnp.zeros((len(X), *post._outputs)), weights, mask)


def _settings(post: Posterior) -> Settings:
    """Those that give its factors."""
    scale, root = post._basis
    prior = Prior.tree_unflatten(scale.ndim, (jnp.zeros(scale.T.shape), scale.T, root))
    return Settings(prior, post._sigma, None)


def _packed(output: Index, post: Posterior) -> Float[Array, "..."]:
    settings, rows = _settings(post).of_output(output), _rows(post)
    mask = None if rows.mask is None else rows.mask[:, output]
    alone = Rows(rows.X, jnp.zeros(len(rows.X)), rows.weights, mask)
    fit = joined(conditioning.posterior(settings, alone, (), jnp.float64))
    # A fit moves the derivative of its scales into its factor, but `post` keeps it in its basis.
    stretch = settings.prior._basis.stretch(post._n_features)
    return triangular.pack(triangular.unpack(fit._state.factor) * stretch)


def _of_triangle(
    output: Index, post: Posterior, shared: tuple[Array, ...], own: tuple[Array, ...], name: str
) -> Array:
    """A method of one output's `Triangles`, without the axis of the outputs."""
    R = triangular.unpack(_packed(output, post))[None]
    factor = Triangles(_settings(post).of_output(output).prior._basis, R)
    result = getattr(factor, name)(*shared, *(a[output, None] for a in own))
    return result[..., 0] if name in ("variances", "influence") else result[0]


def _downdated(post: Posterior, shared: tuple[Array, ...], *_: object, name: str) -> PyTree:
    return downdate.variances(_settings(post), _rows(post), *shared)


class _Remade(NamedTuple):
    """The `Factor` of a deferred posterior."""

    post: Posterior

    def _first(self, name: str, m: int, shared: tuple[Array | None, ...], *own: Array) -> Array:
        """A result for M rows or vectors, whose first axis is that of the outputs."""
        each = _each(_of_triangle, None, _work(self.post, m), self.post, shared, own, name=name)
        return jnp.moveaxis(each, -1, 0)

    def diagonal(self) -> Float[Array, "D K"]:
        return self.variances(jnp.eye(self.post._n_features))

    def variances(self, X: Float[Array, "M D"]) -> Float[Array, "M K"]:
        shortcut = _downdated if _takes_shortcut(_rows(self.post)) else None
        work = _work(self.post, len(X))
        return _each(_of_triangle, shortcut, work, self.post, (X,), (), name="variances")

    def covariance(self, X: Float[Array, "M D"] | None) -> Float[Array, "K M M"]:
        return self._first("covariance", 0 if X is None else len(X), (X,))

    def colour(self, t: Float[Array, "K D M"]) -> Float[Array, "K D M"]:
        return self._first("colour", t.shape[2], (), t)

    def influence(self, X: Float[Array, "M D"]) -> Float[Array, "M K"]:
        return self._first("influence", len(X), (X,)).T

    def distance(self, u: Float[Array, "K D M"]) -> Float[Array, "K M"]:
        return self._first("distance", u.shape[2], (), u)

    def log_det(self) -> Float[Array, " K"]:
        return self._first("log_det", 0, ())


def _takes_shortcut(data: Data) -> bool:
    return has_gaps(data) and sizes(data).n > 0


def _without_factor(post: Posterior) -> Fits:
    """Those of a posterior of one output, as an operation returned it."""
    post = cast(joined(post), jnp.float64)
    _, mean, rss, magnitude, count, offset = post._state
    evidence = post.log_evidence_per_output
    return Fits(mean[:, 0], rss[0], magnitude[0], count, offset[0], evidence, post.status)


def _fit_alone(output: Index, data: Data, settings: Settings, dtype: DTypeLike) -> Fits:
    own = counts.resolved(outputs.of_data(data, output), dtype)
    return _without_factor(conditioning.posterior(settings.of_output(output), own, (), dtype))


def _update_alone(output: Index, post: Posterior, rows: Rows, dtype: DTypeLike) -> Fits:
    before = outputs.of_posterior(post, output, _packed(output, post))
    own = counts.resolved(outputs.of_data(rows, output), dtype)
    return _without_factor(conditioning.posterior(before, own, (), dtype))


def _state(form: Deferred, fits: Fits) -> State:
    best = fits.statuses.argmin()
    count = fits.n[best] if form.mask is None else fits.n
    return State(form, fits.mean, fits.rss, fits.magnitude, count, fits.offset)


def _kept(data: Data) -> Deferred:
    if not isinstance(data, Rows):
        return Deferred(data[0]._R, None, None)
    weights = counts.as_weights(data._replace(mask=data.live())).weights
    X, weights = jax.tree.map(lambda a: a.astype(jnp.float64), (data.X, weights))
    return Deferred(X, weights, data.mask)


def posterior(settings: Settings, data: Data, dtype: DTypeLike) -> Posterior:
    """Only rows with gaps may have counts."""
    return run(_FIT, settings, data, dtype=dtype)


def _fit(settings: Settings, data: Data, dtype: DTypeLike) -> Posterior:
    settings, data = (
        cast(settings, jnp.float64),
        data if has_gaps(data) else (reduction.as_one(data),),
    )
    shortcut = downdate.fits if _takes_shortcut(data) else None
    fits = _each(_fit_alone, shortcut, sizes(data), data, settings, dtype=dtype)
    (prior, sigma, dof), statuses = settings, fits.statuses
    return Posterior(
        _state(_kept(data), fits),
        prior._basis,
        jnp.broadcast_to(sigma, statuses.shape) if prior._per_output else sigma,
        jnp.float64(jnp.inf) if dof is None else dof,
        fits.evidence,
        statuses.max(),
        jnp.int32(Origin.FIT),
        statuses,
    )


def _update(post: Posterior, rows: Rows, dtype: DTypeLike) -> Posterior:
    post = cast(post, jnp.float64)
    fits = _each(_update_alone, None, _work(post, len(rows.X)), post, rows, dtype=dtype)

    def spelled_out(part: Rows) -> Deferred:
        weights = counts.as_weights(part._replace(mask=part.live())).precisions()
        mask = jnp.broadcast_to(part.observed(), part.Y.shape)
        return Deferred(part.X.astype(float), weights, mask)

    form = jax.tree.map(lambda *a: jnp.concatenate(a), *map(spelled_out, (_rows(post), rows)))
    if not (post._has_gaps or rows.has_gaps):
        assert form.mask is not None
        design = Rows(form.X, jnp.zeros((len(form.X), 1)), form.weights, form.mask[:, 0])
        form = _kept((reduction.as_one(design),))
    return dataclasses.replace(
        post,
        _state=_state(form, fits),
        log_evidence_per_output=fits.evidence,
        status=fits.statuses.max(),
        _statuses=fits.statuses,
    )


_FIT, _UPDATE = posterior_operation(_fit), posterior_operation(_update)
