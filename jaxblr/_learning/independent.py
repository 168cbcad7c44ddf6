"""Groups whose noises come from a learned distribution, independently of their weights.

Given each group's noise, this is the model with a shared noise on reweighted rows. Given that fit,
each group has a residual sum of squares with effective degrees of freedom, from which its noise and
the noises' distribution follow. A fixed number of rounds alternates between the two.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .. import _backend
from .._backend import Operation
from .._base.pair import Pair, joined
from .._base.status import Status, worst
from .._linalg import triangular
from .._model import accuracy, conditioning, student
from .._model.conditioning import Settings
from .._model.posterior import Origin, Posterior, factored
from .._model.prior import Prior
from .._model.problem import Basis
from .._model.summary import Summary, observations
from . import integrated, pooled
from .ascent import Options
from .learned import Pooled
from .mixed import Design

_ROUNDS, _STEPS = 4, 6  # of fits, and of Newton's method after each
_LEAST_DOF, _MOST_DOF = 0.1, 1e6
_LEAST_VARIANCE = 1e-8  # of the median group's. A smaller residual counts as none


class Residuals(NamedTuple):
    """A group's residual sum of squares is about its noise variance times a chi-squared."""

    squares: Float[Array, "*G"]
    dof: Float[Array, "*G"]


class _Noises(NamedTuple):
    """A scaled inverse chi-squared distribution."""

    variance: Float[Array, ""]
    dof: Float[Array, ""]

    def precisions(self, seen: Residuals) -> Float[Array, " G"]:
        """Each group's expected precision, relative to that of a new group."""
        return (self.dof + seen.dof) / (self.dof + seen.squares / self.variance)

    def log_density(self, seen: Residuals) -> Float[Array, ""]:
        each = student.log_density(seen.squares / self.variance, seen.dof, self.dof)
        return (each - seen.dof / 2 * jnp.log(self.variance)).sum()


def _improved(noises: _Noises, seen: Residuals, held: bool) -> _Noises:
    """Climb toward the distribution under which the residuals are most likely."""

    def step(noises: _Noises, _: None) -> tuple[_Noises, None]:
        if not held:
            weights = 1 / (noises.dof + seen.squares / noises.variance)
            variance = weights @ seen.squares / (weights @ seen.dof)
            noises = noises._replace(variance=jnp.where(variance > 0, variance, noises.variance))
        # Newton's method in log dof. Differences cost less than derivatives of gamma functions.
        h, height = 0.01, lambda change: noises._replace(dof=noises.dof * change).log_density(seen)
        below, here, above = jax.vmap(height)(jnp.exp(h * jnp.arange(-1.0, 2)))
        slope, bend = (above - below) / (2 * h), (2 * here - above - below) / h**2
        dof = noises.dof * jnp.exp(slope / (jnp.maximum(bend, abs(slope)) + 1e-6))
        return noises._replace(dof=jnp.clip(dof, _LEAST_DOF, _MOST_DOF)), None

    return lax.scan(step, noises, length=_STEPS)[0]


def _reweighted(summary: Summary, precision: Float[Array, ""]) -> Summary:
    """The summary with every row's weight multiplied."""
    parts = {name: getattr(summary, name) * precision**0.5 for name in ("_R", "_z", "_residual")}
    parts |= {name: getattr(summary, name) * precision for name in ("_cross", "_rss")}
    log_weight = summary._log_weight + summary._count * jnp.log(precision)
    return dataclasses.replace(summary, **parts, _log_weight=log_weight)


def _leverages(summary: Summary, post: Posterior) -> tuple[Residuals, Float[Array, "D D"]]:
    """Also returns the share of the posterior's precision that the group's own rows give."""
    seen, b = observations((summary,)), factored(post)
    whitened = b.whiten(seen.rows.X)[0] / b.sigma
    squares = (
        (seen.rows.y - seen.rows.X @ b.mean) ** 2 - 2 * b.mean * seen.cross
    ).sum() + seen.rss[0]
    share, good = whitened @ whitened.T, post.status < Status.IMPROPER
    parts = squares, jnp.maximum(seen.n - share.trace(), 0)
    return Residuals(*(jnp.where(good, a, 0) for a in parts)), share


def _student(post: Posterior, share: Array, noise: Array, dof: Float[Array, ""]) -> Posterior:
    """The posterior as a Student-t for an uncertain noise, on which the prior does not depend.

    What the prior contributes to the scale shrinks, so that the heavier tails do not widen its
    95% intervals. The factor is the ratio of the two quantiles, as a series in 1 / dof.
    """
    b, eye = factored(post), jnp.eye(len(share))
    kept = 1 / (1 + 1.21 / dof + 1.44 / dof**2 + 2.8 / dof**3) ** 2
    basis = b.root()[0] @ triangular.cholesky(kept * eye + (1 - kept) * share).T
    own = Basis(jnp.ones(len(eye)), basis)
    rest = post._state.magnitude, post.log_evidence_per_output, post.status
    return integrated.stored(b.mean[:, 0], own, eye, noise, dof, 0.0, *rest, Origin.OPAQUE)


def _under(prior: Prior, summaries: Summary, sigma: Float[Array, ""]) -> Pooled:
    """Each group alone under a given prior."""
    fit = lambda s: conditioning.posterior(Settings(prior, sigma, None), (s,), (), jnp.float64)
    post, d = jax.vmap(fit)(summaries), summaries._R.shape[-1]
    evidence = jnp.where(summaries._count > 0, post.log_evidence, 0).sum()
    return Pooled(
        prior, sigma, None, post, evidence, jnp.bool(True), jnp.int32(0), jnp.zeros((d, d))
    )


def _first_residuals(summaries: Summary) -> tuple[Residuals, Bool[Array, " G"]]:
    """Those of each group's own least squares, and which groups have spare rows but no residual.

    Such ties come from counts or rounding, as when a shop sells nothing. Taking them for a noise of
    0 would let those groups decide everything, so they say nothing of the noise.
    """
    squares = summaries._residual[:, 0] ** 2 + summaries._rss[:, 0]
    dof = summaries._count - (jnp.linalg.diagonal(summaries._R) != 0).sum(1)
    spare, variance = (summaries._status < Status.IMPROPER) & (dof > 0), squares / dof
    noisy = spare & (squares > accuracy.RANK_TOLERANCE**2 * (summaries._z**2).sum((1, 2)))
    typical = jnp.nanmedian(lax.stop_gradient(jnp.where(noisy, variance, jnp.nan)))
    noisy &= variance > _LEAST_VARIANCE * typical
    return Residuals(*(jnp.where(noisy, a, 0) for a in (squares, dof))), spare & ~noisy


def _learn(
    summaries: Summary, sigma: Any, prior: Prior | None, design: Design, options: Options, **_: Any
) -> Pooled:
    summaries, sigma, prior = _backend.cast((summaries, sigma, prior), jnp.float64)

    seen, tied = _first_residuals(summaries)

    def fit(noises: _Noises, seen: Residuals, design: Design) -> tuple[Pooled, Residuals, Any]:
        precisions = noises.precisions(seen)
        weighted = jax.vmap(_reweighted)(summaries, precisions)
        if prior is None:
            found = joined(pooled.run(weighted, sigma, design, options))
        else:
            found = joined(_under(prior, weighted, jnp.sqrt(noises.variance)))
        seen, shares = jax.vmap(_leverages)(weighted, found.posterior)
        seen = Residuals(seen.squares / precisions * ~tied, seen.dof * ~tied)
        return found, seen, (precisions, shares)

    def advance(state: tuple[_Noises, Residuals], _: None) -> Any:
        found, seen, _rest = fit(*state, design._replace(integrate=False))
        noises = state[0]._replace(variance=found.sigma_y.reshape(()) ** 2)
        return (_improved(noises, seen, sigma is not None), seen), None

    size = jnp.where(summaries._status < Status.IMPROPER, (summaries._z**2).sum((1, 2)), 0).mean()
    guess = jnp.where(
        seen.squares.sum() > 0, seen.squares.sum() / jnp.maximum(seen.dof.sum(), 1), size
    )
    noises = _Noises(guess + (guess == 0) if sigma is None else sigma**2, jnp.float64(10))
    start = _improved(noises, seen, sigma is not None), seen
    noises, seen = lax.scan(advance, start, length=_ROUNDS)[0]

    found, seen, (precisions, shares) = fit(noises, seen, design)
    each = found.posterior._sigma / jnp.sqrt(precisions)
    # The fit's evidence holds each noise fixed. Exchange that part for its integral.
    fixed = student.log_density(seen.squares / each**2, seen.dof, None) - seen.dof * jnp.log(each)
    noises = noises._replace(variance=found.sigma_y.reshape(()) ** 2)
    evidence = found.log_evidence + noises.log_density(seen) - jnp.nansum(fixed)
    dof = jnp.minimum(noises.dof + seen.dof, jnp.maximum(seen.dof.sum(), 1))
    post = jax.vmap(_student)(found.posterior, shares, each, dof)
    accurate = precisions.max() < accuracy.MAX_NOISE_RANGE * precisions.min()
    post = dataclasses.replace(post, status=worst(post.status, accurate=accurate))
    return dataclasses.replace(found, noise_dof=noises.dof, posterior=post, log_evidence=evidence)


def _declare(
    summaries: Summary, sigma: Any, prior: Any, design: Design, options: Options, dtype: Any
) -> Pooled:
    design = design._replace(integrate=design.integrate and prior is None)
    result = pooled.declare(summaries, None, design, dtype)[0]
    result = dataclasses.replace(result, noise_dof=result.log_evidence)  # both are one number
    if prior is None:
        return result
    root = None if prior._root is None else Pair(prior._root, None)  # it is in float64
    prior = Prior.tree_unflatten(prior._ndim, (prior.mean, prior._scale, root))
    return dataclasses.replace(result, prior=prior)


_OPERATION = Operation(_learn, _declare)


@partial(jax.jit, static_argnames=("design", "options"))
def run(
    summaries: Summary, sigma: Any, prior: Prior | None, design: Design, options: Options
) -> Pooled:
    """With a `prior`, the groups share only the distribution of their noises."""
    static = {"design": design, "options": options, "dtype": summaries.count.dtype}
    return _backend.run(_OPERATION, summaries, sigma, prior, **static)


@jax.jit
def with_uncertain_noise(summaries: Summary, post: Posterior) -> Posterior:
    """Posteriors under a given prior, integrated over the noise that they share. In float64."""
    return _backend.run(_SHARED, summaries, post)


def _shared(summaries: Summary, post: Posterior) -> Posterior:
    seen, shares = jax.vmap(_leverages)(summaries, post)
    dof = jnp.maximum(seen.dof.sum(), _LEAST_DOF)
    return jax.vmap(_student, (0, 0, 0, None))(post, shares, post._sigma, dof)


def _declare_shared(summaries: Summary, post: Posterior) -> Posterior:
    design = Design(True, (), True)
    return pooled.declare(summaries, None, design, jnp.float64)[0].posterior


_SHARED = Operation(_shared, _declare_shared)
