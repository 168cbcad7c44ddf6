"""The form that a posterior takes, which follows from the shapes of its problem.

| Problem | Form |
|---|---|
| Far more features than rows | `wide.LowRank` |
| Many outputs with gaps, or very many with unrelated prior scales | `deferred.Deferred` |
| Very many outputs, whose priors and noises are multiples of one | `spectral.Spectral` |
| Any other | Packed triangles |
"""

from typing import NamedTuple

from jax.typing import DTypeLike

from .._base.rows import Rows
from . import conditioning, correlated, counts, deferred, few_rows, reduction, spectral, wide
from .conditioning import Evidence, Settings
from .posterior import Posterior, dense
from .summary import Data, has_gaps, sizes

# Each output keeps a triangle, unless there are many outputs and those would be large together.
_MOST_NUMBERS, _MANY_OUTPUTS = 2**17, 64
# Outputs with gaps share one decomposition, if there are enough to repay it and its compilation.
_LEAST_DOWNDATED, _LEAST_WORK = 16, 2**24


class Plan(NamedTuple):
    """What is known of a problem before it is traced."""

    outputs: tuple[int, ...]  # the shape of a row of y
    correlated: bool = False
    proportional: bool = False  # whether the outputs' prior scales are multiples of one vector


def too_many_triangles(d: int, k: int) -> bool:
    return k >= _MANY_OUTPUTS and k * d * d > _MOST_NUMBERS


def _defers(settings: Settings, data: Data) -> bool:
    """For outputs with gaps: whether a fit of each alone would be large or slow."""
    n, d, k = sizes(data)
    own_roots = settings.prior._per_output and settings.prior._root is not None
    slow = k >= _LEAST_DOWNDATED and k * n * d * d > _LEAST_WORK
    return not own_roots and (slow or too_many_triangles(d, k))


def posterior(settings: Settings, data: Data, *, plan: Plan, dtype: DTypeLike) -> Posterior:
    if wide.suits(settings, data, plan.proportional):
        return wide.posterior(settings, data, _Inner(plan), dtype)  # type: ignore[arg-type]
    return _of_all_features(settings, data, plan, dtype)


class _Inner(NamedTuple):
    """The fit within the span of wide rows. Unlike a `partial`, it is cached by its value."""

    plan: Plan

    def __call__(self, settings: Settings, rows: Rows, dtype: DTypeLike) -> Posterior:
        return _of_all_features(settings, rows, self.plan, dtype)


def _of_all_features(settings: Settings, data: Data, plan: Plan, dtype: DTypeLike) -> Posterior:
    if plan.correlated:
        return correlated.posterior(settings, data, dtype)
    if has_gaps(data):
        if _defers(settings, data):
            return deferred.posterior(settings, data, dtype)
        return conditioning.posterior(settings, data, plan.outputs, dtype)
    data, (_, d, k) = counts.resolved(data, dtype), sizes(data)
    if (settings.sigma.ndim or settings.prior._per_output) and too_many_triangles(d, k):
        if isinstance(data, Rows):  # outside an operation, the kernel reads a large Y where it lies
            data = (reduction.summary(data, plan.outputs, dtype),)
        form = spectral if plan.proportional else deferred
        return form.posterior(settings, data, dtype)
    return conditioning.posterior(settings, data, plan.outputs, dtype)


def evidence(settings: Settings, data: Data, *, plan: Plan, dtype: DTypeLike) -> Evidence:
    """That of `posterior`, by a shorter way where there is one."""
    (_, d, k), counted = sizes(data), isinstance(data, Rows) and data.counts is not None
    own_factors = settings.sigma.ndim or settings.prior._per_output
    plain = not (plan.correlated or has_gaps(data) or (own_factors and too_many_triangles(d, k)))
    plain = plain and not wide.suits(settings, data, plan.proportional)
    if plain and not counted and few_rows.suits(settings, data):
        return few_rows.evidence(settings, data, dtype)  # type: ignore[arg-type]
    if plain:
        return conditioning.evidence(settings, counts.resolved(data, dtype), dtype)
    post = posterior(settings, data, plan=plan, dtype=dtype)
    return Evidence(post.log_evidence, post.status)


def updated(post: Posterior, rows: Rows) -> Posterior:
    if post._form is not None:
        return post._form.updated(post, rows) or updated(dense(post), rows)
    if isinstance(post, correlated.CorrelatedPosterior):
        return correlated.updated(post, rows)
    data = rows if rows.has_gaps else counts.resolved(rows, post._dtype)
    return conditioning.posterior(post, data, post._outputs, post._dtype)
