"""Many candidate columns, each added alone to one regression.

`covariates` does the work that they share, and `added_column` the pass over them.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from .. import _backend
from .._backend import Operation, host, padding
from .._backend.library import backend
from .._base import inputs
from .._base.inputs import Input, first_bad
from .._base.pair import array_type
from .._base.pytree import require_one
from .._base.rows import Rows
from .._base.status import Status, warn_once
from . import added_column, screen_derivatives
from .added_column import Answers
from .candidates import Candidates, in_place
from .conditioning import Settings
from .covariates import covariates
from .eager import entry_point
from .fit import _culprit, _settings
from .outputs import of_data
from .prior import Prior
from .screening import Screening

# An eager call pads candidates of up to this many entries, and reads larger ones where they lie.
_MAX_COPIED = 2**17
# An output with its own noise or prior has its own D × D matrices. This many entries take 3 GB.
_MAX_FACTOR_ENTRIES = 2**25


@entry_point
def screen(
    X: Input,
    y: Input,
    candidates: Input,
    prior: Prior,
    sigma_y: Input,
    *,
    candidate_scale: Input = 1.0,
    noise_dof: Input | None = None,
    weights: Input | None = None,
    mask: Input | None = None,
) -> Screening:
    """For each column of `candidates`, what `fit` would give with that one column added to X.

    Each candidate has its own status, and a bad one raises nothing. One that X explains is
    `ILL_CONDITIONED`, and keeps the values of its fit, or `IMPROPER` if that fit is.

    Args:
        X: The covariates that every fit has, of shape `(N, D)`. D may be 0. No intercept is added.
        y: The targets: `(N,)`, or `(N, K)` for K regressions on each candidate.
        candidates: `(N, M)`. Integers and booleans are read as they are, with no copy in floats.
        prior: The prior of the covariates' weights.
        sigma_y: The noise SD: a scalar, or `(K,)`.
        candidate_scale: The prior SD of a candidate's weight, around 0: a scalar, or `(M,)`. `inf`
            makes it flat, with unit density, and 0 pins it.
        noise_dof: As in `fit`. With 0 and flat priors, `mean / scale` is the classical t statistic.
        weights: The precision of each row, `(N,)`. A row of weight 0 does not exist.
        mask: Which rows exist: `(N,)`, or `(N, K)` for each output, which takes K passes. The
            others may hold anything, NaN included.
    """
    X, prior = _with_a_column(X, prior)
    rows, outputs = _rows(X, y, weights, mask)
    settings = _settings("screen", rows, outputs, prior, sigma_y, noise_dof)
    candidates = _matrix(candidates, len(rows.X))
    _limit_factors(rows, settings)
    if type(candidate_scale) is not float:
        m = candidates.shape[1]
        expected = f"a scalar or of shape ({m},), with one SD for each candidate"
        candidate_scale = inputs.shaped("candidate_scale", candidate_scale, expected, (), (m,))

    arranged = _arranged(rows, candidates, settings, candidate_scale)
    found = _screening(*arranged, settings, candidate_scale)
    _report(found, rows, settings, candidate_scale)
    return found


def _with_a_column(X: Input, prior: Prior) -> tuple[Input, Prior]:
    """A column of zeros with a pinned weight stands for none."""
    shape: tuple[int, ...] = getattr(X, "shape", ())
    if len(shape) != 2 or shape[1]:
        return X, prior
    require_one("prior", prior, Prior, "screen")
    if prior.mean.shape[:1] not in ((), (0,)):
        raise ValueError(f"prior must be scalar, since X has no columns, got {len(prior.mean)}.")
    return np.zeros((shape[0], 1), bool), Prior(0.0, 0.0)


def _rows(
    X: Input, y: Input, weights: Input | None, mask: Input | None
) -> tuple[Rows, tuple[int, ...]]:
    per_output = mask is not None and (mask := inputs.array("mask", mask)).ndim == 2
    rows, outputs = inputs.rows(X, y, weights, None if per_output else mask, any_form=True)
    inputs.limit_features("X", rows.sizes.d)
    if not per_output:
        return rows, outputs
    mask = inputs.shaped("mask", mask, f"of shape ({len(rows.X)},) or like y", rows.y.shape)
    if mask.dtype != bool:
        raise TypeError(f"mask must be boolean, got dtype {mask.dtype}. Pass mask != 0.")
    if rows.mask is not None:
        mask = mask & rows.mask.reshape(len(mask), -1)
    return rows._replace(mask=mask), outputs


def _matrix(candidates: Input, n: int) -> Any:
    candidates = inputs.array("candidates", candidates)
    if candidates.ndim != 2 or len(candidates) != n or not candidates.shape[1]:
        remedy = "Give each candidate a column, with the rows of X."
        if candidates.ndim != 2:
            remedy = "For one candidate use c[:, None]; for a batch of data sets, jax.vmap."
        raise ValueError(
            f"candidates must have shape ({n}, M) with M at least 1, got {candidates.shape}. "
            + remedy
        )
    return candidates


def _limit_factors(rows: Rows, settings: Settings) -> None:
    _, d, k = rows.sizes
    own = settings.prior._per_output or np.ndim(settings.sigma) > 0
    factors = k if own and not rows.has_gaps else 1
    if factors * d * d > _MAX_FACTOR_ENTRIES:
        remedy = "Use fewer covariates."
        if factors > 1:
            remedy = "Screen fewer outputs at once, or give them one sigma_y and one prior scale."
        raise ValueError(
            f"screen would need {factors:,} × {d:,} × {d:,} numbers for the factors of X, and "
            f"allows {_MAX_FACTOR_ENTRIES:,}. {remedy}"
        )


def _arranged(rows: Rows, candidates: Any, *others: object) -> tuple[Rows, Candidates]:
    """Small data at a length that eager calls share, and large data with no copy."""
    leaves = jax.tree.leaves((rows, candidates, others))
    eager = not any(isinstance(a, jax.core.Tracer) for a in leaves)
    if candidates.size > _MAX_COPIED:
        native = jax.default_backend() == "cpu" and backend() == "native"
        return rows, in_place(candidates, split=eager and native)
    rows = padding.padded(rows, candidates, others)
    return rows, Candidates(padding.resized(candidates, len(rows.X)))


@host.jit
def _screening(rows: Rows, candidates: Candidates, settings: Settings, scale: Array) -> Screening:
    dtype = inputs.result_dtype(rows, candidates, settings, scale)
    m, outputs = candidates.shape[1], rows.y.shape[1:]
    scale = jnp.broadcast_to(scale, (m,))
    run = partial(_backend.run, _SCREEN, dtype=dtype)
    if rows.has_gaps:

        def alone(k: Array) -> tuple[Answers, Array]:
            return run(of_data(rows, k), candidates, settings.of_output(k), scale)

        answers, dof = jax.lax.map(alone, jnp.arange(outputs[0]))
        answers, dof = jax.tree.map(lambda a: a[..., 0].T, (answers, dof))
    else:
        answers, dof = run(rows, candidates, settings, scale)
        dof = dof if settings.prior._per_output else dof[0]
    mean, spread, log_bayes_factor, status = (a.reshape(m, *outputs) for a in answers)
    return Screening(mean, spread, log_bayes_factor, status, dof, scale == jnp.inf)


def _report(found: Screening, rows: Rows, settings: Settings, scale: Input) -> None:
    """In an eager call, raise if what all the fits share is at fault, and otherwise warn once."""
    if isinstance(found.status, jax.core.Tracer) or not (status := np.asarray(found.status)).any():
        return
    if (status == Status.INVALID_INPUT).all():
        negative = ~(np.asarray(scale) >= 0)
        cause = _culprit(of_data(rows, 0) if rows.has_gaps else rows, settings)
        if cause := cause or first_bad("candidate_scale", negative, "negative or NaN{where}"):
            raise ValueError(f"INVALID_INPUT: {cause}")
    warn_once(found)


Result = tuple[Answers, Float[Array, " K"]]  # with the degrees of freedom without a candidate


def _compute(
    rows: Rows, candidates: Candidates, settings: Settings, scale: Array, dtype: DTypeLike
) -> tuple[Result, Array]:
    base, scale = covariates(rows, settings), scale.astype(jnp.float64)
    answers = _backend.run(added_column.SCREEN, base, candidates, scale, dtype=dtype)
    return (answers, base.noise_dof + base.free), answers.status


def _resume(
    status: Array,
    rows: Rows,
    candidates: Candidates,
    settings: Settings,
    scale: Array,
    dtype: DTypeLike,
) -> tuple[Result, Array]:
    return screen_derivatives.answers(status, rows, candidates, settings, scale), status


def _declare(
    rows: Rows, candidates: Candidates, settings: Settings, scale: Array, dtype: DTypeLike
) -> tuple[Result, Array]:
    answers = added_column.declare(len(scale), rows.sizes.k, dtype)
    return (answers, array_type((rows.sizes.k,), dtype)), answers.status


_SCREEN = Operation(_compute, _declare, resume=_resume)
