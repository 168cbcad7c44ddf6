"""Outputs that have priors of their own: take one out, or put several together."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from .._base.rows import Rows
from .._base.status import Status
from .posterior import Posterior, State
from .prior import Prior
from .problem import Basis
from .summary import Data, statuses

T = TypeVar("T")
Index = Int[Array, ""] | int


def each(function: Callable[[Index], T], k: int) -> T:
    """The batch of `function(output)` for K outputs. What they share is not copied."""
    return jax.vmap(function)(jnp.arange(k))


def _column(tree: T, output: Index) -> T:
    """One entry of each last axis, which stays with the length 1."""
    return jax.tree.map(lambda a: a[..., output, None], tree)


def _member(tree: T, index: Index) -> T:
    return jax.tree.map(lambda a: a[index], tree)


def of_data(data: Data, output: Index) -> Data:
    if isinstance(data, Rows):
        mask = data.mask[:, output] if data.has_gaps else data.mask  # type: ignore[index]
        return data._replace(y=data.Y[:, output], mask=mask)
    names = "_z", "_residual", "_cross", "_rss"
    return tuple(
        dataclasses.replace(
            summary,
            **{name: _column(getattr(summary, name), output) for name in names},
            _status=statuses(summary)[output],
            _outputs=(),
        )
        for summary in data
    )


def of_prior(prior: Prior, output: Index) -> Prior:
    if prior._ndim < 2:
        return prior
    basis = _member(prior._basis, output) if prior._per_output else prior._basis
    return Prior.tree_unflatten(1, (prior.mean[:, output], *basis))


def of_posterior(post: Posterior, output: Index, factor: Array | None = None) -> Posterior:
    """Of packed triangles, unless the output's own is given."""
    packed, mean, rss, magnitude, count, offset = post._state
    own = lambda tree, is_own: _member(tree, output) if is_own else tree
    factor = own(packed, post._sigma.ndim) if factor is None else factor
    mean, rss, magnitude, offset = _column((mean, rss, magnitude, offset), output)
    return dataclasses.replace(
        post,
        _state=State(factor, mean, rss, magnitude, own(count, post._has_gaps), offset),
        _basis=own(post._basis, post._per_output),
        _sigma=own(post._sigma, post._sigma.ndim),
        log_evidence_per_output=post.log_evidence_per_output[output],
        status=post.status_per_output[output],
        _statuses=None,
    )


def joined_priors(batch: Prior, d: int) -> Prior:
    """One prior for K outputs, from a batch of K."""
    k = len(batch.mean)
    mean, scale = (jnp.broadcast_to(a.reshape(k, -1).T, (d, k)) for a in (batch.mean, batch._scale))
    return Prior.tree_unflatten(2, (mean, scale, batch._root))


def joined_posteriors(batch: Posterior, own_bases: bool, own_counts: bool) -> Posterior:
    """One posterior of K outputs, from a batch of K.

    Without `own_bases` all must have the same basis, and without `own_counts` the same rows.
    """
    factor, mean, rss, magnitude, count, offset = batch._state
    last = lambda a: jnp.moveaxis(a[..., 0], 0, -1)
    mean, rss, magnitude, offset = jax.tree.map(last, (mean, rss, magnitude, offset))
    (scale, root), k = batch._basis, len(batch.status)
    basis = Basis(jnp.broadcast_to(scale.reshape(k, -1), (k, batch._n_features)), root)
    # Outputs that share their degrees of freedom get the fewest that any of them has.
    failed = batch.status >= Status.IMPROPER
    fewest = jnp.argmin(jnp.where(failed, jnp.inf, jax.tree.leaves(count)[0]))
    first = jnp.argmin(failed)
    return Posterior(
        State(
            factor, mean, rss, magnitude, count if own_counts else _member(count, fewest), offset
        ),
        basis if own_bases else _member(batch._basis, first),
        batch._sigma,
        batch._noise_dof[first],
        batch.log_evidence_per_output,
        batch.status.max(),
        batch._origin[first],
        batch.status if k > 1 else None,
    )
