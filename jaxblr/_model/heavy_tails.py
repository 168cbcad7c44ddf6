"""Posteriors and predictions whose noise is Student-t in each row, with few degrees of freedom.

A new observation is x'w plus that noise. Its moments and draws are those of the sum. The sum has no
closed form, so its density and quantiles are those of a Student-t that matches it.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from .. import _backend
from .._backend import Operation, per_member
from .._base.columns import by_name
from .._base.inputs import Input
from .._base.pair import array_type
from .._base.pytree import PerOutput, PerRow, keeps_float64, pytree
from . import interval, predictive, student
from .correlated_summary import fields_of
from .posterior import Posterior
from .predictive import Predictive

Entries = Float[Array, "..."]

# With this, a central interval of the match holds the sum to within 0.025 at 1 degree of freedom,
# and 0.01 at 3. The match is exact in both limits: only noise, and none.
_MATCH = 5.0
# Quantiles are interpolated from those at Chebyshev's points, since each row has its own dof.
_POINTS = np.cos(np.pi * (np.arange(12) + 0.5) / 12)
_TO_POWERS = np.linalg.inv(np.vander(_POINTS))


@pytree
class StudentPosterior(Posterior):
    """A `Posterior` whose rows have Student-t noise, of scale `sigma_y`.

    `dof` is that of the weights, as ever.

    Attributes:
        tail_dof: The degrees of freedom of each row's noise.
    """

    tail_dof: PerOutput = dataclasses.field(kw_only=True)

    @property
    def _marginals(self) -> Posterior:
        return Posterior(**fields_of(Posterior, self))


@pytree
class StudentPredictive(Predictive):
    """A `Predictive` whose observations have heavier tails than `x'w` has.

    `dof` is that of `x'w`, and `scale` adds the squared scales of `x'w` and the noise. So those two
    are not the parameters of an observation: use `interval`, `cdf`, `log_prob` and `std`.

    Attributes:
        tail_dof: The degrees of freedom of the noise. With two or fewer, `std` is infinite.
    """

    tail_dof: PerOutput = dataclasses.field(kw_only=True)

    @property
    @keeps_float64
    def std(self) -> PerRow:
        """The standard deviation of a new observation."""
        return self._each(_STD)

    @keeps_float64
    def interval(self, level: Input = 0.95, latent: bool = False) -> tuple[Array, Array]:
        """The lower and upper ends of central intervals: of observations, or of `x'w`."""
        if latent:
            return Predictive.interval(self, level, latent)
        return self._each(_INTERVAL, interval.tail_of(level))

    @by_name
    @keeps_float64
    def log_prob(self, y_new: Input) -> PerRow:
        """The log density of each entry of `y_new`, as in `Predictive.log_prob`."""
        return self._at(y_new, _LOG_PROB, *self._spread, 0.0)

    @by_name
    @keeps_float64
    def cdf(self, y_new: Input, latent: bool = False) -> PerRow:
        """The probability that an observation, or `x'w`, is at most each entry of `y_new`."""
        if latent:
            return Predictive.cdf(self, y_new, latent)
        return self._at(y_new, _CDF, *self._spread, 0.5)

    @property
    def _spread(self) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        return (self.scale, self.latent_scale), (self.dof, self.tail_dof)

    def _each(self, operation: Operation, *same: Input) -> Any:
        def apply(*rows: Array) -> Array:
            member = *rows, self.dof, self.tail_dof
            return per_member(operation, self.status.ndim, member, *same, dtype=self.mean.dtype)

        return self._by_row(apply, self.mean, self.scale, self.latent_scale, others=same)


def tail_dof(post: Posterior) -> PerOutput | None:
    return post.tail_dof if isinstance(post, StudentPosterior) else None


def with_tails(plain: Posterior | Predictive, dof: PerOutput | None) -> Any:
    """The same result with Student-t noise, unless `dof` is None."""
    if dof is None:
        return plain
    if isinstance(plain, Posterior):
        return StudentPosterior(**fields_of(Posterior, plain), tail_dof=dof)
    return StudentPredictive(**fields_of(Predictive, plain), tail_dof=dof)


def require_normal(post: Posterior, caller: str, remedy: str) -> None:
    if isinstance(post, StudentPosterior):
        raise ValueError(
            f"post was learned with heavy tails, under which the weight of each row depends on all "
            f"the others, but {caller} holds only for normal noise. {remedy}"
        )


def standard_draws(
    key: PRNGKeyArray, dof: PerOutput, shape: tuple[int, ...], dtype: DTypeLike
) -> Entries:
    """Student-t draws by Bailey's polar method, which needs no rejection and has a derivative."""
    angle, level = jax.random.uniform(key, (2, *shape), dtype)
    exponential = jnp.maximum(-jnp.log1p(-level), jnp.finfo(dtype).eps ** 2)
    dof = jnp.broadcast_to(dof.astype(dtype), shape)
    return jnp.cos(2 * jnp.pi * angle) * jnp.sqrt(dof * jnp.expm1(2 * exponential / dof))


def _noise_share(scale: Entries, latent_scale: Entries) -> Entries:
    """Of the squared scale. It is never quite 0, since its powers would have no derivative."""
    regular = (scale > 0) & (scale < jnp.inf)
    ratio = jnp.where(regular, latent_scale, 0) / jnp.where(regular, scale, 1)
    return jnp.maximum(1 - ratio**2, 1e-30)


def _matched(scale: Entries, latent_scale: Entries, nu: PerOutput) -> tuple[Entries, Entries]:
    """An observation's scale, and the share of the noise's 1 / dof that adds to that of x'w.

    With many degrees of freedom, these give the variance and the kurtosis of the sum.
    """
    share = _noise_share(scale, latent_scale)
    stretch = jnp.sqrt(1 + 2 * share * (1 - share) / (nu + _MATCH))
    return _times(scale, stretch), share ** (2 * nu / (nu + _MATCH))


def _times(scale: Entries, factor: Entries) -> Entries:
    """The infinite scale of a row that does not exist stays out of the derivative."""
    absent = scale == jnp.inf
    return jnp.where(absent, jnp.inf, jnp.where(absent, 1, scale) * factor)


def _at(function: Callable[..., Array], member: tuple[Array, ...], dtype: DTypeLike) -> Array:
    y, mean, scale, latent_scale, dof, nu = _backend.cast(member, jnp.float64)
    scale, heaviness = _matched(scale, latent_scale, nu)
    return function((y, mean, scale, 1 / (1 / student.finite(dof) + heaviness / nu)), dtype)


def _std(member: tuple[Array, ...], dtype: DTypeLike) -> Array:
    _, scale, latent_scale, dof, nu = _backend.cast(member, jnp.float64)
    share = _noise_share(scale, latent_scale)
    variance = 1 - share + student.inflate(share, nu, 1)
    return student.inflate(_times(scale, jnp.sqrt(variance)), dof, 0.5)


def _interval(member: tuple[Array, ...], tail: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    (mean, scale, latent_scale, dof, nu), tail = _backend.cast((member, tail), jnp.float64)
    scale, heaviness = _matched(scale, latent_scale, nu)
    dofs = 1 / (1 / student.finite(dof)[..., None] + (1 + _POINTS) / 2 / nu[..., None])
    quantiles = jnp.vectorize(partial(interval.upper_quantile, tail))(dofs)
    powers = jnp.moveaxis(jnp.log(quantiles) @ _TO_POWERS.T, -1, 0)
    quantile = jnp.exp(jnp.polyval(powers, 2 * heaviness - 1))
    half = _times(scale, jnp.where((quantiles == jnp.inf).any(-1), jnp.inf, quantile))
    return mean - half, mean + half


def _declare(member: tuple[Array, ...], *_: Array, dtype: DTypeLike) -> Array:
    return array_type(member[1].shape, dtype)


_LOG_PROB = Operation(partial(_at, predictive.log_prob_at), _declare)
_CDF = Operation(partial(_at, predictive.cdf_at), _declare)
_STD = Operation(_std, _declare)
_INTERVAL = Operation(_interval, lambda member, _, dtype: (_declare(member, dtype=dtype),) * 2)
