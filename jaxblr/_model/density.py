"""The density of the weights and its entropy, on the support and in the weights' own units."""

import math
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from .._backend import per_member
from .._base import digits, inputs
from .._base.inputs import Input
from .._base.pytree import Batchable
from .._linalg import triangular
from . import accuracy, matrix_t, student
from .correlated import CorrelatedPosterior, correlation_root
from .factor import Factor, Triangles
from .posterior import Posterior, factored
from .predictive import leading_shape
from .support import Axes, Offsets, Span, support

Result = TypeVar("Result", bound=Batchable)


class Ellipsoid(NamedTuple):
    """The distribution of each output's weights: mean + spread S t, for a standard t."""

    mean: Float[Array, "D K"]
    spread: Float[Array, " K"]
    dof: Float[Array, "*K"]
    support: Axes | Span
    metric: Factor | None  # its `distance` is that of the shortest u. None stands for |u|²
    log_det: Float[Array, " #K"]  # of the precision of that u

    def distance(self, offsets: Offsets) -> Float[Array, "K M"]:
        """Squared, and at unit spread."""
        u = self.support.coordinates(offsets)
        return (u * u).sum(1) if self.metric is None else self.metric.distance(u)

    def log_volume(self) -> Float[Array, " K"]:
        """Half the log determinant of the scale matrix, within the support."""
        return self.support.log_volume - self.log_det / 2 + self.support.rank * jnp.log(self.spread)


def ellipsoid(post: Posterior, dtype: DTypeLike) -> Ellipsoid:
    """Inside an operation. The part of u that moves no weight is integrated out."""
    b, d = factored(post), post._n_features
    span, metric = support(b.basis, d, dtype), b.factor
    if not isinstance(metric, Triangles):
        idle = _isotropic_log_det(metric, span, b.mean.shape)
    elif isinstance(span, Axes):
        pivots = jnp.linalg.diagonal(metric.R)[..., None]
        idle = 2 * span.idle(jnp.log(pivots)).sum((1, 2))
    else:
        R, idle = jax.vmap(_marginal)(metric.R, jnp.broadcast_to(span.null, metric.R.shape))
        metric = metric._replace(R=R)
    return Ellipsoid(b.mean, b.spread, b.dof, span, metric, b.factor.log_det() - idle)


def _marginal(R: Float[Array, "D D"], null: Float[Array, "D D"]) -> tuple[Array, Array]:
    """A root of the precision with a null space integrated out, and the log determinant there.

    A fit leaves that space at its prior, but a drift or a mixture does not.
    """
    Z = R @ null
    W = triangular.cholesky(Z.T @ Z + jnp.eye(len(R)) - null)
    Q = triangular.solve(W, Z.T, transposed=True)
    return R - Q.T @ (Q @ R), 2 * jnp.log(W.diagonal()).sum()


def _isotropic_log_det(factor: Factor, span: Axes | Span, shape: tuple[int, ...]) -> Array:
    """In the other forms, all the directions that move no weight have one precision."""
    d, k = shape
    probe = span.idle(jnp.broadcast_to(2 + jnp.sin(jnp.arange(d) ** 2.0)[:, None], (k, d, 1)))
    squares = factor.distance(probe)[:, 0], (probe * probe).sum((1, 2))
    after, before = (jnp.where(span.rank < d, a, 1) for a in squares)
    return (d - span.rank) * jnp.log(after / before)


def whiten(post: Posterior, p: Ellipsoid, offsets: Offsets) -> Float[Array, "K P M"]:
    """The shortest t that the root of `post`, whose ellipsoid is p, takes to the offsets."""
    colour = factored(post).factor.colour
    half_distance = lambda t: p.distance(offsets + colour(t)).sum() / 2
    return jax.grad(half_distance)(jnp.zeros((len(offsets), width(post), offsets.shape[2])))


def width(post: Posterior) -> int:
    return post._n_features if post._form is None else post._form.width(post._n_features)


def total_correlation(post: Posterior, p: Ellipsoid) -> Float[Array, ""] | float:
    """By how much the entropy falls short of the sum of those of the outputs."""
    if not isinstance(post, CorrelatedPosterior):
        return 0.0
    return matrix_t.total_correlation(correlation_root(post), p.support.rank[0], p.dof)


def broadcast(result: Result, batch: tuple[int, ...]) -> Result:
    depth = len(result._batch_shape)
    if result._batch_shape == batch:
        return result
    return jax.tree.map(lambda a: jnp.broadcast_to(a, batch + a.shape[depth:]), result)


def coarsest(*dtypes: DTypeLike) -> np.dtype:
    floats = (np.dtype(dtype) for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating))
    return max(floats, key=lambda dtype: float(jnp.finfo(dtype).eps))


def log_prob(post: Posterior, w: Input) -> Float[Array, "..."]:
    w, depth = inputs.array("w", w), len(post._batch_shape)
    member = (post._n_features, *post._outputs)
    lead = leading_shape("w", w.shape, post._batch_shape, member, "the posterior's mean")
    draws, batch = lead[: len(lead) - depth], lead[len(lead) - depth :]
    with digits.kept_for(w):
        static = {"stored": post._dtype, "drawn": coarsest(post._dtype, w.dtype)}
        dtype = inputs.result_dtype(post, w)
        w = jnp.broadcast_to(w, lead + member)
        w = w.reshape(math.prod(draws), *batch, member[0], math.prod(member[1:]))
        parts = broadcast(post, batch), jnp.moveaxis(w, 0, depth)
        densities = per_member(_log_prob, depth, parts, dtype=dtype, **static)
        return jnp.moveaxis(densities, -1, 0).reshape(lead)


def _log_prob(
    member: tuple[Posterior, Float[Array, "M D K"]], stored: DTypeLike, drawn: DTypeLike
) -> Float[Array, " M"]:
    post, p, w = member[0], ellipsoid(member[0], stored), member[1].T
    mean, infinite = p.mean.T[..., None], jnp.isinf(w)
    offsets = jnp.where(infinite, 0, w) - mean
    # Half precision has too few digits to spare the usual margin.
    rounding = max(accuracy.off_range(stored), 2 * float(jnp.finfo(drawn).eps))
    off = p.support.excludes(offsets, rounding * (abs(w) + abs(mean))) | infinite.any(1)
    if isinstance(post, CorrelatedPosterior):
        draws = whiten(post, p, offsets).T / p.spread
        density = matrix_t.log_prob(draws, correlation_root(post), p.support.rank[0], p.dof)
    else:
        squares = p.distance(offsets).T / p.spread**2
        density = student.log_density(squares, p.support.rank, p.dof).sum(1)
    density -= p.log_volume().sum()
    return jnp.where(off.any(0) & ~jnp.isnan(density), -jnp.inf, density)


def entropy(post: Posterior) -> Float[Array, "*batch"]:
    return per_member(_entropy, post.status.ndim, post, dtype=post._dtype, stored=post._dtype)


def _entropy(post: Posterior, stored: DTypeLike) -> Float[Array, ""]:
    p = ellipsoid(post, stored)
    each = student.entropy(p.support.rank, p.dof) + p.log_volume()
    return each.sum() - total_correlation(post, p)
