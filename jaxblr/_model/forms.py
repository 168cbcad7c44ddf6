"""The form that a posterior takes, which follows from the shapes of its problem.

| Problem | Form |
|---|---|
| Far more features than rows | `wide.LowRank` |
| Many outputs with gaps, or very many with unrelated prior scales | `deferred.Deferred` |
| Very many outputs, whose priors and noises are multiples of one | `spectral.Spectral` |
| Any other | Packed triangles |
"""

from dataclasses import dataclass
from typing import NamedTuple

from jax.typing import DTypeLike

from .._base.pair import Pair
from .._base.pytree import exportable
from .._base.rows import Rows
from . import conditioning, correlated, counts, deferred, few_rows, reduction, spectral, wide
from .conditioning import Evidence, Settings
from .correlated_predictive import LeftOut
from .low_rank import Frame
from .posterior import Posterior, State, dense
from .problem import Basis
from .spectral_factor import Design
from .summary import Data, has_gaps, sizes

# Each output keeps a triangle, unless there are many outputs and those would be large together.
_MOST_NUMBERS, _MANY_OUTPUTS = 2**17, 64
# Outputs with gaps share one decomposition, if there are enough to repay it and its compilation.
_LEAST_DOWNDATED, _LEAST_WORK = 16, 2**24

# The named tuples that results are made of, in any of these forms.
_FORMS = wide.LowRank, Frame, deferred.Deferred, spectral.Spectral, Design
for _part in Pair, Basis, State, correlated.Noise, LeftOut, *_FORMS:
    exportable(_part, _part._fields)


class Plan(NamedTuple):
    """What is known of a problem before it is traced."""

    outputs: tuple[int, ...]  # the shape of a row of y
    correlated: bool = False
    proportional: bool = False  # whether the outputs' prior scales are multiples of one vector


def too_many_triangles(d: int, k: int) -> bool:
    return k >= _MANY_OUTPUTS and k * d * d > _MOST_NUMBERS


def _has_many_factors(settings: Settings, data: Data) -> bool:
    _, d, k = sizes(data)
    own = settings.sigma.ndim > 0 or settings.prior._per_output
    return own and too_many_triangles(d, k) and not _has_own_roots(settings)


def _has_own_roots(settings: Settings) -> bool:
    """Such a prior is itself as large as a triangle for each output."""
    return settings.prior._per_output and settings.prior._root is not None


def _defers(settings: Settings, data: Data) -> bool:
    """For outputs with gaps: whether a fit of each alone would be large or slow."""
    n, d, k = sizes(data)
    slow = k >= _LEAST_DOWNDATED and k * n * d * d > _LEAST_WORK
    return not _has_own_roots(settings) and (slow or too_many_triangles(d, k))


def posterior(settings: Settings, data: Data, *, plan: Plan, dtype: DTypeLike) -> Posterior:
    if wide.suits(settings, data, plan.proportional):
        return wide.posterior(settings, data, _Inner(plan), dtype)  # type: ignore[arg-type]
    return _of_all_features(settings, data, plan, dtype)


@dataclass(frozen=True)
class _Inner:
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
    data = counts.resolved(data, dtype)
    if _has_many_factors(settings, data):
        if isinstance(data, Rows):  # outside an operation, the kernel reads a large Y where it lies
            data = (reduction.summary(data, plan.outputs, dtype),)
        form = spectral if plan.proportional else deferred
        return form.posterior(settings, data, dtype)
    return conditioning.posterior(settings, data, plan.outputs, dtype)


def evidence(settings: Settings, data: Data, *, plan: Plan, dtype: DTypeLike) -> Evidence:
    """That of `posterior`, by a shorter way where there is one."""
    if isinstance(data, Rows) and few_rows.suits(settings, data) and not plan.correlated:
        return few_rows.evidence(settings, data, _OfTheFit(plan), dtype)
    return _OfTheFit(plan)(settings, data, dtype)


@dataclass(frozen=True)
class _OfTheFit:
    """The evidence by the route that the posterior takes."""

    plan: Plan

    def __call__(self, settings: Settings, data: Data, dtype: DTypeLike) -> Evidence:
        apart = has_gaps(data) or _has_many_factors(settings, data)
        if apart or self.plan.correlated or wide.suits(settings, data, self.plan.proportional):
            post = posterior(settings, data, plan=self.plan, dtype=dtype)
            return Evidence(post.log_evidence, post.status)
        return conditioning.evidence(settings, counts.resolved(data, dtype), dtype)


def updated(post: Posterior, rows: Rows) -> Posterior:
    if post._form is not None:
        return post._form.updated(post, rows) or updated(dense(post), rows)
    if isinstance(post, correlated.CorrelatedPosterior):
        return correlated.updated(post, rows)
    data = rows if rows.has_gaps else counts.resolved(rows, post._dtype)
    return conditioning.posterior(post, data, post._outputs, post._dtype)
