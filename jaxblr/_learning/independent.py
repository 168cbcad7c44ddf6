"""Groups whose noises come from a learned distribution, independently of their weights.

A fixed number of rounds alternates between the two steps of `noise/mixing.py`.
`cpp/learning/noises.h` is the same in C++, for a learned population.
"""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float

from .. import _backend
from .._backend import Kernel, Operation, host
from .._base.pair import Pair, joined, leading
from .._base.status import Status, worst
from .._linalg import triangular
from .._model import accuracy, conditioning, student
from .._model.conditioning import Settings
from .._model.posterior import Origin, Posterior, factored
from .._model.prior import Prior
from .._model.problem import Basis
from .._model.summary import Summary
from . import groups as grouped
from . import integrated, pooled
from .ascent import Options
from .groups import Groups, Pooling
from .learned import Pooled
from .noise.mixing import DofPrior, Noises, Residuals
from .pooled import Request
from .population import Population
from .spectrum import or_one

_ROUNDS, _STEPS = 4, 6  # of fits, and of Newton's method after each
_LEAST_DOF, _FIRST_DOF, _MOST_DOF = 0.1, 10.0, 1e6
_LEAST_VARIANCE = 1e-8  # of the median group's. A smaller residual counts as none


def _improved(noises: Noises, seen: Residuals, held: bool) -> Noises:
    """Climb toward the distribution under which the residuals are most likely."""

    def step(noises: Noises, _: None) -> tuple[Noises, None]:
        noises = noises if held else noises.with_better_variance(seen)
        return noises.with_better_dof(seen, DofPrior(_LEAST_DOF, _MOST_DOF)), None

    return lax.scan(step, noises, length=_STEPS)[0]


def _reweighted(groups: Groups, precisions: Float[Array, " G"]) -> Groups:
    """With every row's weight multiplied by its group's precision."""
    times = lambda name, power: (getattr(groups, name).T * precisions**power).T
    parts = {name: times(name, 0.5) for name in ("R", "z", "residual")}
    parts |= {name: times(name, 1) for name in ("cross", "rss")}
    log_weight = groups.log_weight + groups.count * jnp.log(precisions)
    return groups._replace(**parts, log_weight=log_weight)


def _leverages(groups: Groups, post: Posterior) -> tuple[Residuals, Float[Array, "G D D"]]:
    """Also returns the share of each posterior's precision that the group's own rows give."""
    fits = jax.vmap(factored)(post)
    whiten = lambda fit, R: fit.basis.factor(fit.factor.R[0]).whiten(R.T) / fit.sigma
    whitened = jax.vmap(whiten)(fits, groups.R)
    shares, good = whitened @ whitened.mT, post.status < Status.IMPROPER
    dof = jnp.maximum(groups.count - jnp.linalg.trace(shares), 0)
    return Residuals(
        *(jnp.where(good, a, 0) for a in (grouped.squares(groups, fits.mean), dof))
    ), shares


def _student(post: Posterior, share: Array, noise: Array, dof: Float[Array, ""]) -> Posterior:
    """The posterior as a Student-t for an uncertain noise, on which the prior does not depend.

    What the prior contributes to the scale shrinks, so that the heavier tails leave its variance
    and its entropy as they were, to first order in 1 / dof.
    """
    fit, eye, kept = factored(post), jnp.eye(len(share)), jnp.exp(-2 / dof)
    root = fit.factor.colour(triangular.cholesky(kept * eye + (1 - kept) * share).T[None])[0]
    basis, rest = Basis(jnp.ones(len(eye)), root), (post.log_evidence_per_output, post.status)
    return integrated.stored(
        fit.mean[:, 0], basis, eye, noise, dof, 0.0, post._state.magnitude, *rest, Origin.OPAQUE
    )


def _first_residuals(groups: Groups) -> tuple[Residuals, Bool[Array, " G"]]:
    """Those of each group's own least squares, and which groups have spare rows but no residual.

    Such ties come from counts or rounding, as when a shop sells nothing. Taking them for a noise of
    0 would let those groups decide everything, so they say nothing of the noise.
    """
    squares = (groups.residual**2 + groups.rss)[:, 0]
    dof = groups.count - (jnp.linalg.diagonal(groups.R) != 0).sum(1)
    spare, variance = dof > 0, squares / dof
    noisy = spare & (squares > accuracy.RANK_TOLERANCE**2 * (groups.z**2).sum((1, 2)))
    typical = jnp.nanmedian(lax.stop_gradient(jnp.where(noisy, variance, jnp.nan)))
    noisy &= variance > _LEAST_VARIANCE * typical
    return Residuals(*(jnp.where(noisy, a, 0) for a in (squares, dof))), spare & ~noisy


# From reweighted groups, the variance of the noises' distribution, and whether the fit is the last.
_Fit = Callable[[Groups, Float[Array, ""], bool], Population]


def _alternate(fit: _Fit, groups: Groups, sigma: Array | None) -> Population:
    groups, held = grouped.valid(groups), sigma is not None
    seen, tied = _first_residuals(groups)

    def refit(
        noises: Noises, seen: Residuals, last: bool
    ) -> tuple[Population, Noises, Residuals, Float[Array, "G D D"]]:
        precisions = noises.precisions(seen)
        weighted = _reweighted(groups, precisions)
        population = joined(fit(weighted, noises.variance, last))
        (squares, dof), shares = _leverages(weighted, population.learned.posterior)
        seen = Residuals(*(jnp.where(tied, 0, a) for a in (squares / precisions, dof)))
        noises = noises._replace(variance=population.learned.sigma_y.reshape(()) ** 2)
        return population, noises, seen, shares

    def advance(state: tuple[Noises, Residuals], _: None) -> tuple[tuple[Noises, Residuals], None]:
        _population, noises, seen, _shares = refit(*state, False)
        return (_improved(noises, seen, held), seen), None

    size, squares = (groups.z**2).sum((1, 2)).mean(), seen.squares.sum()
    guess = jnp.where(squares > 0, squares / jnp.maximum(seen.dof.sum(), 1), size)
    noises = Noises(or_one(guess) if sigma is None else sigma**2, jnp.float64(_FIRST_DOF))
    noises, seen = lax.scan(advance, (_improved(noises, seen, held), seen), length=_ROUNDS)[0]

    precisions = noises.precisions(seen)
    population, noises, seen, shares = refit(noises, seen, True)
    learned = population.learned
    each = learned.posterior._sigma / jnp.sqrt(precisions)
    # The fit's evidence holds each noise fixed. Exchange that part for its integral.
    fixed = student.log_density(seen.squares / each**2, seen.dof, None) - seen.dof * jnp.log(each)
    evidence = learned.log_evidence + noises.log_density(seen) - jnp.nansum(fixed)
    dof = jnp.minimum(noises.dof + seen.dof, jnp.maximum(seen.dof.sum(), 1))
    post = jax.vmap(_student)(learned.posterior, shares, each, dof)
    accurate = precisions.max() < accuracy.MAX_NOISE_RANGE * precisions.min()
    post = dataclasses.replace(post, status=worst(post.status, accurate=accurate))
    learned = dataclasses.replace(
        learned, noise_dof=noises.dof, posterior=post, log_evidence=evidence
    )
    return population._replace(learned=learned)


@partial(host.jit, static_argnames="request")
def run(groups: Groups, sigma: ArrayLike | None, request: Request) -> Population:
    """With a learned population. The groups must have whole triangles, and no shared rows."""
    dtype = leading(groups.count).dtype
    return _backend.run(_POOLED, groups, sigma, request=request, dtype=dtype)


def _pooled(groups: Groups, sigma: Array | None, request: Request, dtype: DTypeLike) -> Population:
    sigma, plain = (
        _backend.cast(sigma, jnp.float64),
        request.pooling._replace(integrate=False, marginal=False),
    )
    requests = request._replace(pooling=plain, joint=False), request
    return _alternate(
        lambda weighted, _, last: pooled.run(weighted, sigma, requests[last]), groups, sigma
    )


def _declare(groups: Groups, sigma: Array | None, request: Request, dtype: DTypeLike) -> Population:
    result = pooled.declare(groups, sigma, request, dtype)
    number = result.learned.log_evidence
    return result._replace(learned=dataclasses.replace(result.learned, noise_dof=number))


def _kernel(
    groups: Groups, sigma: Array | None, request: Request, dtype: DTypeLike
) -> Kernel | None:
    if (shared := pooled.kernel(groups, sigma, request, dtype)) is None:
        return None
    constants = {
        **shared.constants,
        "rounds": _ROUNDS,
        "steps": _STEPS,
        "least_dof": _LEAST_DOF,
        "first_dof": _FIRST_DOF,
        "most_dof": _MOST_DOF,
        "least_variance": _LEAST_VARIANCE,
        "noise_range": accuracy.MAX_NOISE_RANGE,
    }
    return Kernel("learn_noises", constants)


_POOLED = Operation(_pooled, _declare, _kernel)


@jax.jit
def under(summaries: Summary, sigma: Array | None, prior: Prior) -> Pooled:
    """The groups have this prior, and share only the distribution of their noises. In float64."""
    return _backend.run(_UNDER, summaries, sigma, prior)


def _under(summaries: Summary, sigma: Array | None, prior: Prior) -> Pooled:
    def fit(groups: Groups, variance: Array, last: bool) -> Population:
        names, noise = ("R", "z", "residual", "cross", "rss", "log_weight"), jnp.sqrt(variance)
        weighted = dataclasses.replace(summaries, **{f"_{n}": getattr(groups, n) for n in names})
        one = lambda s: conditioning.posterior(Settings(prior, noise, None), (s,), (), jnp.float64)
        post, d = jax.vmap(one)(weighted), groups.R.shape[-1]
        evidence = post.log_evidence.sum(where=groups.count > 0)
        search = jnp.bool(True), jnp.int32(0)
        return pooled.only(Pooled(prior, noise, None, post, evidence, *search, jnp.zeros((d, d))))

    return _alternate(fit, grouped.groups_of(summaries), sigma).learned


def _declare_under(summaries: Summary, sigma: Array | None, prior: Prior) -> Pooled:
    request = Request(Pooling(True, (), True), Options(None, 0, 0), (), False)
    learned = _declare(grouped.groups_of(summaries), sigma, request, jnp.float64).learned
    root = None if prior._root is None else Pair(prior._root, None)
    prior = Prior.tree_unflatten(prior._ndim, (prior.mean, prior._scale, root))
    return dataclasses.replace(learned, prior=prior)


_UNDER = Operation(_under, _declare_under)


@jax.jit
def with_uncertain_noise(summaries: Summary, post: Posterior) -> Posterior:
    """Posteriors under a given prior, integrated over the noise that they share. In float64."""
    return _backend.run(_SHARED, summaries, post)


def _shared(summaries: Summary, post: Posterior) -> Posterior:
    seen, shares = _leverages(grouped.valid(grouped.groups_of(summaries)), post)
    dof = jnp.maximum(seen.dof.sum(), _LEAST_DOF)
    return jax.vmap(_student, (0, 0, 0, None))(post, shares, post._sigma, dof)


_SHARED = Operation(
    _shared, lambda summaries, _: _declare_under(summaries, None, Prior()).posterior
)
