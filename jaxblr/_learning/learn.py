"""Learn the prior scale and the noise of one data set from its evidence."""

import dataclasses
import numbers
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from .._backend import host, padding
from .._base import inputs
from .._base.inputs import Input
from .._base.pair import Pair, leading
from .._base.pytree import require_one
from .._base.rows import Rows
from .._base.status import NOT_CONVERGED, Status, report, warn
from .._model import conditioning, fit, forms, summarize
from .._model import outputs as by_output
from .._model.conditioning import Settings
from .._model.correlated_summary import CorrelatedSummary
from .._model.counts import resolved
from .._model.eager import entry_point
from .._model.forms import Plan
from .._model.heavy_tails import with_tails
from .._model.posterior import require_room
from .._model.prior import Prior
from .._model.summary import Data, Summary, has_gaps, sizes
from . import blocks as by_block
from . import correlated as by_covariance
from . import relevance_mixture, scale_mixture, single, spectral, wide
from .ascent import Options
from .integrated import Plain
from .learned import Learned
from .noise import student_rows
from .noise.tails import checked
from .single import Task

ScaleMode = Literal["shared", "ard", "fixed"]


@entry_point
def learn(
    X: Input,
    y: Input,
    prior: Prior | None = None,
    sigma_y: Input | None = None,
    *,
    scale_mode: ScaleMode = "shared",
    noise_dof: Input | None = None,
    weights: Input | None = None,
    mask: Input | None = None,
    counts: Input | None = None,
    correlated: bool = False,
    tails: str | float = "normal",
    blocks: Sequence[int] | np.ndarray | None = None,
    integrate: bool = True,
    optimizer: Any = None,
    max_steps: int | None = None,
    tol: float | None = None,
) -> Learned:
    """Learn the prior scale and the noise from the evidence, and fit allowing for doubt in both.

    Args:
        X: The features, `(N, D)`. No intercept is added.
        y: The targets, `(N,)` or `(N, K)`. Each output is learned alone.
        prior: Gives the mean, the flat and pinned weights, and the relative scales. By default
            the mean is 0 and the scales are equal.
        sigma_y: If given, the noise is held at this value.
        scale_mode: `"shared"` learns one multiplier of the prior's scales, `"ard"` one for each
            weight, and `"fixed"` none.
        noise_dof: If given, the noise is integrated out, as in `fit`.
        weights: The precision of each row, as in `fit`.
        mask: Which rows exist, as in `fit`.
        counts: How often each row occurs, as in `fit`.
        correlated: Whether to learn the covariance of the outputs' noises, and one ratio of
            signal to noise for them all. A `sigma_y` is then a guess, and needs `noise_dof`.
        tails: `"student"` gives each row Student-t noise, which outliers hardly move, and learns
            its degrees of freedom. A number holds them. `sigma_y` is then the Student-t's scale.
        blocks: An integer from 0 for each column of X. The columns with the same one share a
            multiplier of their prior scales, which is in the result's `block_scales`.
        integrate: Whether `posterior` counts the uncertainty of what was learned. Otherwise it
            is the fit at the maximum. The other attributes are those of the maximum either way.
        optimizer: An optax transformation to use in place of Newton's method.
        max_steps: The most steps to take: by default 200, or 5,000 with an `optimizer`.
        tol: Stop once a Newton step would add less than this to the log evidence: by default
            1e-10, or 1e-7 with an `optimizer`.
    """
    rows, outputs = inputs.rows(X, y, weights, mask, counts=counts, any_form=True)
    search = options(optimizer, max_steps, tol)
    inputs.switch("correlated", correlated)
    model = prior, sigma_y, scale_mode, noise_dof, blocks, integrate
    return _run("learn", rows, outputs, *model, search, bool(correlated), checked(tails))


@entry_point
def learn_from_summary(
    summary: Summary,
    prior: Prior | None = None,
    sigma_y: Input | None = None,
    *,
    scale_mode: ScaleMode = "shared",
    noise_dof: Input | None = None,
    tails: str | float = "normal",
    blocks: Sequence[int] | np.ndarray | None = None,
    integrate: bool = True,
    optimizer: Any = None,
    max_steps: int | None = None,
    tol: float | None = None,
) -> Learned:
    """What `learn` gives on the rows behind `summary`. Its `tails` can only be normal."""
    require_one("summary", summary, Summary, "learn_from_summary")
    correlated = isinstance(summary, CorrelatedSummary)
    data = (summary if correlated else summary._checked(),)
    search = options(optimizer, max_steps, tol)
    model = prior, sigma_y, scale_mode, noise_dof, blocks, integrate
    return _run(
        "learn_from_summary", data, summary._outputs, *model, search, correlated, checked(tails)
    )


def options(optimizer: Any, max_steps: int | None, tol: float | None) -> Options:
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be an optax transformation such as optax.adam(0.1), got {optimizer!r}."
        )
    if tol is not None and not (isinstance(tol, numbers.Real) and tol > 0):
        raise ValueError(f"tol must be a positive Python number, got {tol!r}.")
    steps, gain = (200, 1e-10) if optimizer is None else (5000, 1e-7)
    steps = steps if max_steps is None else inputs.integer("max_steps", max_steps, 0)
    return Options(optimizer, steps, float(tol or gain))


def _run(
    caller: str,
    data: Data,
    outputs: tuple[int, ...],
    prior: Prior | None,
    sigma_y: Input | None,
    scale_mode: str,
    noise_dof: Input | None,
    blocks: Sequence[int] | np.ndarray | None,
    integrate: bool,
    search: Options,
    correlated: bool = False,
    tails: str | float = "normal",
) -> Learned:
    inputs.switch("integrate", integrate)
    if tails != "normal":
        student_rows.require(data, noise_dof, correlated)
    inputs.one_of("scale_mode", scale_mode, "shared", "ard", "fixed")
    if scale_mode == "fixed" and prior is None:
        raise ValueError('scale_mode="fixed" keeps the scales of `prior`, so pass one.')
    sigma = 1.0 if sigma_y is None else sigma_y
    given = fit._settings(
        caller, data, outputs, _standard(np.asarray) if prior is None else prior, sigma, noise_dof
    )
    if prior is None:
        given = given._replace(prior=_standard(float))
    if scale_mode == "ard":
        given = given._replace(prior=_independent(given.prior))
    task = Task(
        scale_mode,
        sigma_y is None,
        search,
        _blocks(blocks, given.prior, sizes(data)[1], scale_mode),
    )
    if correlated:
        learned = by_covariance.learn(data, outputs, given, task, bool(integrate))
    else:
        plan = fit._plan(data, outputs, given, False)
        if isinstance(data, Rows) and tails != "normal":
            inputs.limit_features("X", data.sizes.d)
            learned = _learn(padding.padded(data, given), given, task, plan, bool(integrate), tails)
            row_weights = padding.resized(learned.row_weights, len(data.X))
            learned = dataclasses.replace(learned, row_weights=row_weights)
        elif isinstance(data, Rows) and wide.suits(data, given, task):
            learned = wide.learned(data, given, _learn, task, plan, bool(integrate))
        else:
            inputs.limit_features("X", sizes(data).d)
            learned = _learn(_shortened(data, given, outputs), given, task, plan, bool(integrate))
    traced = isinstance(learned.converged, jax.core.Tracer)
    cause = "" if traced else learned._cause
    if not correlated:
        report(learned.status, lambda: fit._culprit(data, given), quiet=bool(cause))
    if not traced and not learned.converged and int(learned.status) < Status.IMPROPER:
        warn(f"NOT_CONVERGED: {cause or NOT_CONVERGED}")
    if not integrate and scale_mode == "shared":
        warn_if_certain(learned, given.prior)
    return learned


def _independent(prior: Prior) -> Prior:
    """The prior without its matrix, which must be diagonal."""
    if prior._root is None:
        return prior
    root = leading(prior._root)
    off_diagonal = ~np.eye(root.shape[-1], dtype=bool)
    if isinstance(root, jax.core.Tracer) or np.asarray(root)[..., off_diagonal].any():
        raise ValueError(
            'scale_mode="ard" learns independent weights, but the prior has correlations, or a '
            'matrix that is being traced. Pass Prior(mean, scale), or use scale_mode="shared".'
        )
    return prior._with(prior.mean, prior._scale, None)


def _blocks(
    blocks: Sequence[int] | np.ndarray | None, prior: Prior, d: int, scale_mode: str
) -> tuple[int, ...] | None:
    if blocks is None:
        return None
    if scale_mode != "shared":
        raise ValueError(f'blocks needs scale_mode="shared", got {scale_mode!r}. Drop one of them.')
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(blocks)):
        raise TypeError("blocks sets shapes, so under jit it must be a list or a NumPy array.")
    marks = np.asarray(blocks)
    if (
        marks.shape != (d,)
        or marks.dtype.kind not in "iu"
        or not 0 <= marks.min() <= marks.max() < d
    ):
        raise ValueError(
            f"blocks must hold an integer from 0 to {d - 1} for each of the {d} columns, "
            f"got {marks}."
        )
    numbers = tuple(marks.tolist())
    separate = prior._root is None or _separate(prior, numbers)
    if not isinstance(separate, jax.core.Tracer) and not separate:
        raise ValueError(
            "The prior has correlations between blocks, so their scales cannot be learned apart. "
            "Make its matrix block-diagonal, or give correlated columns one block."
        )
    return numbers


@partial(jax.jit, static_argnames="numbers")
def _separate(prior: Prior, numbers: tuple[int, ...]) -> jax.Array:
    basis = by_output.of_prior(prior, 0)._basis
    return by_block.membership(
        jax.tree.map(leading, basis, is_leaf=lambda a: isinstance(a, Pair)), numbers
    )[1]


def warn_if_certain(learned: Learned, given: Prior | None) -> None:
    """Warn if a shared scale was learned as 0, which gives an SD of 0 to weights not pinned."""
    scales = learned.prior._basis.scale, 1 if given is None else given._basis.scale
    if any(isinstance(scale, jax.core.Tracer) for scale in scales):
        return
    after, before = map(np.asarray, scales)
    if learned.prior._per_output and given is not None and not given._per_output:
        before = before[..., None, :] if given._ndim else before[..., None, None]
    if ((after == 0) & (before != 0)).any():
        message = (
            "The evidence is highest at a prior scale of 0, so weights get an SD of exactly 0, "
            "which overstates what the data show. Leave integrate=True for honest intervals."
        )
        warn(message, UserWarning)


def _standard(number: Any) -> Prior:
    """`Prior()` without JAX arrays, which take longer to make than a small search takes.

    The checks need NumPy's shapes. The search gets Python floats, so that the data set the dtype.
    """
    return Prior.tree_unflatten(0, (number(0.0), number(1.0), None))


def _shortened(data: Data, given: Settings, outputs: tuple[int, ...]) -> Data:
    """Summarise the data, so that the search is compiled once for any number of rows.

    Fewer rows than features are smaller than their summary, so those are only padded.
    """
    if isinstance(data, Rows):
        data = summarize.prepared(data, outputs, given)
    n, d, _ = sizes(data)
    short = 0 < n < d and data.counts is None if isinstance(data, Rows) else n == d
    if short or has_gaps(data):
        return data
    return (summarize.in_blocks(data, outputs, inputs.result_dtype(data, given)),)


@partial(host.jit, static_argnames=("task", "plan", "integrate", "tails"))
def _learn(
    data: Data,
    given: Settings,
    task: Task,
    plan: Plan,
    integrate: bool,
    tails: str | float = "normal",
) -> Learned:
    given, outputs, (_, d, k) = fit._rounded(data, given), plan.outputs, sizes(data)
    normal = tails == "normal"
    one_output = _one_output if normal else partial(student_rows.learned, _one_output, tails)
    data = data if has_gaps(data) or not normal else resolved(data, given.sigma.dtype)
    if task.scale_mode == "ard":  # the given scales say only which weights are flat or pinned
        prior = given.prior
        given = given._replace(prior=prior._with(prior.mean, *jax.lax.stop_gradient(prior._basis)))
    integrate &= task.learn_noise or task.scale_mode != "fixed"
    if not outputs:
        return one_output(data, given, task, integrate)
    if (
        normal
        and task.one_scale
        and plan.proportional
        and forms.too_many_triangles(d, k)
        and not has_gaps(data)
    ):
        return spectral.learn(data, given, task, integrate)

    require_room("A factor for each output", k, d, d)

    def alone(k: by_output.Index) -> Learned:
        own = by_output.of_data(data, k)
        if has_gaps(data) and normal:
            own = (summarize.of_data(own, (), given.sigma.dtype),)
        return one_output(own, given.of_output(k), task, integrate)

    each = by_output.each(alone, *outputs)
    per_output = task.scale_mode != "fixed" or given.prior._per_output
    post = by_output.joined_posteriors(each.posterior, per_output, has_gaps(data) or not normal)
    return Learned(
        by_output.joined_priors(each.prior, sizes(data)[1])
        if per_output
        else _first(each.prior, given),
        each.sigma_y,
        given.noise_dof,
        with_tails(post, each.tail_dof),
        post.log_evidence,
        each.converged.all(),
        each.steps.max(),
        block_scales=None if each.block_scales is None else each.block_scales.T,
        tail_dof=each.tail_dof,
        row_weights=None if each.row_weights is None else each.row_weights.T,
    )


def _first(priors: Prior, given: Settings) -> Prior:
    """The prior that was kept for every output, with any mean that each has."""
    return given.prior._with(given.prior.mean.astype(given.sigma.dtype), *priors[0]._basis)


def _one_output(data: Data, given: Settings, task: Task, integrate: bool) -> Learned:
    best = single.run(data, given, task)
    prior, sigma, noise_dof = best.settings
    # The search returns the prior's mean rounded.
    mean = given.prior.mean if given.prior.mean.shape == prior.mean.shape else prior.mean
    top = Settings(prior._with(mean, prior._scale, prior._root), sigma, noise_dof)
    if integrate:
        plain = Plain(*conditioning.evidence(top, data, sigma.dtype), best.repeats)
        if task.blocks:
            start = by_block.Best(best.block_scales, sigma)  # type: ignore[arg-type]
            post = by_block.posterior(data, given, start, plain, task.blocks, task.learn_noise)
        elif task.scale_mode == "ard":
            post = relevance_mixture.run(data, given, top, plain, task)
        else:
            post = scale_mixture.run(data, given, plain, task)
    else:
        post = conditioning.posterior(top, data, (), sigma.dtype)
    scale, sigma, converged = single.reported(best, post.status)
    multipliers = best.block_scales
    if multipliers is not None:
        multipliers = jnp.where(post.status < Status.IMPROPER, multipliers, jnp.nan)
    prior = prior._with(prior.mean, scale, prior._root)
    evidence, steps = post.log_evidence, best.steps
    return Learned(
        prior, sigma, noise_dof, post, evidence, converged, steps, block_scales=multipliers
    )
