"""One scale and one noise for each of many outputs, from one decomposition of X.

`cpp/learning/spectral_learning.cc` is `_each_output` in C++.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .. import _backend
from .._backend import Kernel, Operation
from .._base.pair import array_type
from .._base.status import Status, worst
from .._model import accuracy, spectral
from .._model.conditioning import Settings
from .._model.prior import Prior
from .._model.problem import Basis
from .._model.spectral import Fits, Outputs
from .._model.summary import Data
from . import scale_mixture, single, spectral_output, spectrum
from .learned import Learned, learned_type
from .single import Task
from .spectral_output import LEAST_SPREAD, SPREADS, Output, Shared


class _Job(NamedTuple):
    task: Task
    integrate: bool
    has_root: bool
    stored: DTypeLike


class _Learned(NamedTuple):
    """For each output. What is learned is NaN where the output has failed."""

    fits: Fits  # at the maximum, or of the mixture, whose rss is its number of free rows
    multiples: Float[Array, " K"]  # these two are at the maximum
    sigma: Float[Array, " K"]
    converged: Bool[Array, " K"]
    steps: Int[Array, " K"]
    spread: Float[Array, "Q D K"] | None = None  # the rest are those of a mixture
    central: Float[Array, " K"] | None = None
    noise: Float[Array, " K"] | None = None


def learn(data: Data, given: Settings, task: Task, integrate: bool) -> Learned:
    """The prior must be `proportional`."""
    dtype = given.sigma.dtype
    return _backend.run(_OPERATION, data, given, task=task, integrate=integrate, dtype=dtype)


def _each_output(outputs: Outputs, largest: Float[Array, ""], job: _Job) -> _Learned:
    """`largest` is the greatest finite scale of the basis."""
    (d, k), parts, targets = outputs.z.shape, outputs.decomposition, spectral.along(outputs)
    e, free = jnp.where(outputs.flat, 0, parts.spectrum), outputs.n - outputs.flat.sum()
    condition = lax.stop_gradient(jnp.where(e > 0, parts.reach / spectrum.or_one(e), 0).sum())
    shared = Shared(e, outputs.flat, parts.columns, condition, free, outputs.noise_dof)
    usable = (outputs.sigma > 0) & (outputs.sigma < jnp.inf) & (outputs.multiples >= 0)
    given = (
        jnp.broadcast_to(jnp.where(usable, a, 1), k) for a in (outputs.multiples, outputs.sigma)
    )
    static = {"task": job.task, "integrate": job.integrate, "stored": job.stored}
    alone = partial(_backend.run, spectral_output.OPERATION, shared, **static)
    top, mixture = jax.vmap(alone, -1, -1)(
        Output(targets.products, targets.rss, targets.size, *given)
    )

    usable &= single.is_storable(top.multiple * largest, job.stored)
    best = outputs._replace(multiples=top.multiple, sigma=jnp.where(usable, top.sigma, jnp.nan))
    limits = accuracy.limits(job.stored, d)
    fits = spectral.fits(best, targets, limits, job.has_root)
    if job.integrate:  # as `integrated.of_mixture` stores one output
        mean = targets.weights(outputs, mixture.gains)
        accurate = (abs(mean).max(0) < limits.largest) & (
            mixture.multiple * largest < limits.largest
        )
        ratios = mixture.variances * (mixture.multiple / mixture.sigma) ** 2
        accurate &= jnp.where(outputs.flat, 0, parts.reach) @ ratios <= limits.mixture_condition
        accurate &= accuracy.holds_variances(limits, mixture.variances)
        statuses = worst(fits.statuses, proper=mixture.dof > 0, accurate=accurate)
        magnitude = jnp.sqrt(targets.size) / lax.stop_gradient(mixture.sigma)
        state = free - top.repeats, magnitude, jnp.zeros(k)
        fits = Fits(
            mean, mixture.variances, *state, spectral.withheld(fits.evidence, statuses), statuses
        )
    multiples, sigma = (spectral.withheld(a, fits.statuses) for a in (top.multiple, top.sigma))
    converged = top.converged & parts.resolved & (fits.statuses < Status.IMPROPER)
    of_mixture = mixture.spread, mixture.multiple, mixture.sigma
    return _Learned(fits, multiples, sigma, converged, top.steps, *of_mixture)


def _declare(outputs: Outputs, _: Array, job: _Job) -> _Learned:
    fits = spectral.fits_type(outputs)
    top = _Learned(fits, fits.rss, fits.rss, array_type(fits.rss.shape, bool), fits.statuses)
    spread = array_type((SPREADS, *fits.mean.shape), jnp.float64)
    return top._replace(spread=spread, central=fits.rss, noise=fits.rss) if job.integrate else top


def _kernel(outputs: Outputs, _: Array, job: _Job) -> Kernel | None:
    if job.task.options.optimizer is not None:
        return None
    constants = {
        **spectrum.thresholds(outputs.z.shape[0], job.stored),
        **single.constants(job.task, outputs.noise_dof, job.stored),
        **scale_mixture.constants(job.task),
        "least_spread": LEAST_SPREAD,
        "has_root": job.has_root,
    }
    return Kernel("learn_spectral", constants)


_EACH_OUTPUT = Operation(_each_output, _declare, _kernel)


def _log_width(dof: Float[Array, "*K"]) -> Float[Array, "*K"]:
    """The log of a Student-t's 95% interval over a Gaussian's, to within 0.02."""
    inverse = 1 / jnp.maximum(lax.stop_gradient(dof), 1)
    return inverse * (1.21 + 0.67 * inverse)


def _learn(data: Data, given: Settings, task: Task, integrate: bool, dtype: DTypeLike) -> Learned:
    given = _backend.cast(given, jnp.float64)
    outputs, design = spectral.posed(data, given, dtype)
    basis, d = design.basis, len(outputs.R)
    largest = jnp.where(basis.scale == jnp.inf, 0, basis.scale).max()
    job = _Job(task, integrate, basis.root is not None, dtype)
    each = _backend.run(_EACH_OUTPUT, outputs, largest, job=job)

    def bases(multiples: Float[Array, " K"]) -> Basis:
        if task.scale_mode == "fixed":
            return given.prior._basis
        stretch = jnp.where(basis.flat(d), 1, multiples[:, None])
        scale = jnp.where(
            basis.flat(d), jnp.inf, jnp.where(basis.flat(d), 0, basis.scale) * stretch
        )
        return Basis(scale, None if basis.root is None else basis.root * stretch[:, None])

    prior, (scale, root) = given.prior, bases(each.multiples)
    if task.scale_mode != "fixed":
        prior = Prior.tree_unflatten(
            2, (jnp.broadcast_to(outputs.mean, scale.T.shape), scale.T, root)
        )
    fits, final = each.fits, outputs._replace(multiples=each.multiples, sigma=each.sigma)
    if each.central is not None and each.noise is not None:
        # The outputs share their degrees of freedom, so they get the fewest that any of them has.
        free = jnp.where(fits.statuses < Status.IMPROPER, fits.rss, fits.rss.max()).min()
        dof = jnp.zeros(()) if task.learn_noise else outputs.noise_dof
        n = free + outputs.flat.sum()
        final = outputs._replace(multiples=each.central, sigma=each.noise, n=n, noise_dof=dof)
        # The others' scales shrink, so that the heavier tails leave their intervals as they were.
        own = jnp.where(fits.statuses < Status.IMPROPER, fits.rss, free)
        fits = fits._replace(rss=free * jnp.exp(2 * (_log_width(own) - _log_width(free))))
    post = spectral.assembled(final, design, fits, bases(final.multiples), each.spread)
    search = each.converged.all(), each.steps.max()
    return Learned(prior, each.sigma, given.noise_dof, post, post.log_evidence, *search)


def _declare_all(*args: Data | Settings, dtype: DTypeLike, **static: Any) -> Learned:
    return learned_type(jax.eval_shape(partial(_learn, dtype=dtype, **static), *args), dtype)


_OPERATION = Operation(_learn, _declare_all)
