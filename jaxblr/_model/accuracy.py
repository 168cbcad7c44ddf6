"""How far a result can be trusted. Every threshold that decides a status is here.

The documented tolerances are 0.05 SD for a mean, 1% for an SD and 0.05 + 1e-5 relative for the log
evidence. The bounds are first-order ones from the perturbation theory of least squares.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from .._linalg import triangular
from .problem import Basis, Problem, Solution

EPS = 2.0**-53
# The relative error of a float32 pair that has been through storage and a few operations.
PAIR_EPS = 2.0**-46
# A column is dependent if less than this fraction of it is new.
RANK_TOLERANCE = 2.0**-43

# By how much the shorter rule of a fit's derivative may magnify rounding.
MOST_SQUARED = 1e8

# Leave-one-out predictions divide by 1 - leverage. They may lose this fraction of a variance and
# this many SDs of a mean. A leverage further above 1 than the last figure is not from the fit.
LOO_VARIANCE, LOO_MEAN, LOO_EXCESS_LEVERAGE = 2e-3, 0.02, 1e-3
LOO_MIXTURE_LEVERAGE = 0.5  # up to this, a mixture's own covariance may stand for a fit's

# A table's fit under a flat prior reports what its rows determine, even if they leave some weights
# open. The rest must have a condition number below the first figure, and residuals above the second
# as a fraction of y. An answer is open if more of it than the third lies along an open direction.
PARTIAL_CONDITION, PARTIAL_RESIDUAL, OPEN_SHARE = 1e9, 1e-12, 1e-8
ORIGIN_ROUNDING = 0.05  # in SDs: how far adding the origin of y back may round a table's intercept
FULL_LEVERAGE = 1 - 1e-9  # from here on, the other rows of a table say nothing of this one


class Limits(NamedTuple):
    """The thresholds for one operation. The C++ gets these same numbers."""

    largest: float  # numbers from its inverse to it keep their bits in storage and when squared
    storage_error: float  # relative, of a stored factor
    update_error: float  # relative, added by each update or merge
    cholesky_error: float  # the largest estimated relative error for the Cholesky route
    cholesky_condition: float  # and the largest squared condition number
    cholesky_rss: float = 2e-3  # and the largest error of rss, absolute
    cholesky_rss_share: float = 1e-9  # and relative
    variance_error: float = 5e-3  # relative
    mean_error: float = 0.04  # in posterior SDs
    evidence_error: float = 0.04
    evidence_share: float = 8e-6
    rank_tolerance: float = RANK_TOLERANCE
    pair_error: float = PAIR_EPS
    longest_sum: float = 8192  # longer sums are made in blocks, so their error stops growing
    most_misfit: float = 1e9  # in SDs, under a prior with a root: see `root_suffices`
    least_variance: float = float(jnp.finfo(jnp.float64).tiny)  # see `holds_variances`
    # The largest squared condition number of a mixture over scales. Beyond it, a direction that
    # was dropped as rounding error could change the variances by a tenth.
    mixture_condition: float = 0.1 / RANK_TOLERANCE**2


def limits(dtype: DTypeLike, d: int, operation: str = "fit") -> Limits:
    """Those for a "fit", an "update" or a "summary" of D features that is stored in `dtype`."""
    # These lie far inside the tolerances, since the error is only estimated. The estimate is a sum
    # over the weights, so with many weights it overstates the error of each.
    error = 1e-9 * max(1, d / 32) if dtype == jnp.float64 else 1e-5
    # The errors of many updates add up. A summary must be good enough for any prior and noise.
    error = {"fit": error, "update": min(error, 1e-7), "summary": 1e-9}[operation]
    if dtype == jnp.float64:
        # The cap on the condition number gives a weight far smaller than its SD its digits too.
        return Limits(1e140, 0.0, EPS, error, 1e4 * d)
    tiny = float(jnp.finfo(jnp.float32).tiny)
    return Limits(1e30, PAIR_EPS, PAIR_EPS / 8, error, math.inf, least_variance=1e3 * tiny)


class PoolingLimits(NamedTuple):
    """The thresholds of `learn_pooled`.

    Noise variances are fractions of the residual variance of one fit to all the rows. Gram matrices
    lose as many digits as the noise lies below that, so a noise near 0 is flagged.
    """

    min_noise: float = 1e-13  # added to every row, so that exact fits have a finite evidence
    accurate_noise: float = 1e-10
    accurate_noise_per_row: float = 1e-14
    rank_tolerance: float = RANK_TOLERANCE
    # The bound of `within_tolerances` on a mean, for the condition number times the root of N.
    sensitivity: float = Limits._field_defaults["mean_error"] / PAIR_EPS

    def accurate(self, noise: Array, rows: Array, condition: Array) -> Bool[Array, ""]:
        least = jnp.maximum(self.accurate_noise, self.accurate_noise_per_row * rows)
        return (noise > least) & (condition * jnp.sqrt(rows) < self.sensitivity)


POOLING = PoolingLimits()
# With independent noises, the groups' noise variances may differ by at most this factor.
MAX_NOISE_RANGE = 1e14


class SpanLimits(NamedTuple):
    """The thresholds for the span of wide rows."""

    least_pivot: float = 1e-8  # a row with a smaller share of new squares waits for the next pass
    skew: float = 1e-9  # the largest estimated error of Q Q' that needs no further pass,
    noise_share: float = 1e-3  # or this share of the noise over the data, if that is less
    settled_condition: float = 3  # for each row. Below it, a further pass would gain nothing
    max_passes: int = 16
    # These two are shares of the noise. Less of a row than the first is dropped, and the second is
    # the phantom of a dependent row, whose square is a bias and whose inverse magnifies rounding.
    negligible: float = 1e-9
    phantom: float = 1e-6
    inside: float = 1e-12  # a column with a leverage this near 1 lies within the span
    outside_error: float = 1e-9  # the largest estimated relative error of |x|² - |Q x|²
    most_leverage: float = 0.99  # of a column, up to which 1 - leverage keeps its digits


SPAN = SpanLimits()


class CovarianceLimits(NamedTuple):
    """The thresholds for a correlation matrix."""

    asymmetry: float
    # Without pivoting, one small pivot magnifies the rounding of the next. So that route is trusted
    # only if every pivot is above the square root of the next figure.
    least_pivot: float  # a smaller one is the factorisation's own rounding, and counts as 0
    rounded_pivot: float  # the same, if the rounding of the input has made the matrix indefinite
    residual_factor: float = 16  # the root must give the matrix back to within so many such pivots


def covariance_limits(dtype: DTypeLike, d: int) -> CovarianceLimits:
    eps = float(jnp.finfo(dtype).eps)
    return CovarianceLimits(eps**0.5, 8 * d * EPS, d * max(eps, 8 * EPS))


NULL_ENTRY = 1e-10  # smaller entries of a precision's scaled null vectors are rounded zeros


def null_eigenvalues(dtype: DTypeLike, d: int, largest: Any) -> tuple[Any, float, float]:
    """For a precision with a unit diagonal: the largest eigenvalue that may be a rounded 0, the
    smallest that may be real, and the least ratio between those two kinds."""
    eps = float(jnp.finfo(dtype).eps)
    return (2 * d**0.5 + 4 * largest) * eps, 4 * eps, 30


# A drift's rounding moves variances, whose tolerance is this many times tighter than a mean's.
DRIFT_MARGIN = 10
# A kernel may square a step whose variance is up to this many times the posterior's. That rounds at
# most `DRIFT_MARGIN` times as much as reflections do.
MODEST_STEP = DRIFT_MARGIN**2


def most_cancelled(dtype: DTypeLike) -> float:
    """The largest terms that may cancel in a drift, in posterior SDs and with that margin."""
    bounds = limits(dtype, 1)
    return bounds.mean_error / max(rounding(0), bounds.storage_error)


def off_range(dtype: DTypeLike) -> float:
    """The share of a step that may lie along pinned directions, as the rounding of its prior."""
    return 100 * float(jnp.finfo(dtype).eps)


# Taking an output's gaps out of all the rows may magnify rounding by the first factor. If its step
# explains more than the second times the squares that it leaves, another step follows.
MOST_AMPLIFIED, MOST_EXPLAINED = 1e3, 1e5

INVERSE_ERROR = 1e-9  # the most by which the directions of a decomposition may miss their inverse


def eigenvalue_gap(dtype: DTypeLike) -> float:
    """The least share by which eigenvalues differ. Where they were equal, this moves the prior's
    scales by D times as much, and a derivative in X has the error of storage divided by it."""
    return 2.0**-35 if dtype == jnp.float64 else 2.0**-28


def rounding(n: int) -> float:
    """The typical relative error of a float64 sum of N products."""
    return EPS * (4 + math.sqrt(min(n, Limits._field_defaults["longest_sum"])))


def summary_error(stored: Float[Array, ""], count: Float[Array, ""]) -> Float[Array, ""]:
    """The relative error of a summary. Each of its rows may have been a merge, which rounds."""
    return jnp.maximum(stored, jnp.minimum(PAIR_EPS, EPS * (4 + jnp.sqrt(count))))


class Sensitivity(NamedTuple):
    """How much a relative change e in each column of the data can move the answers.

    It moves variances by the fraction e sqrt(condition), and residuals by e sqrt(magnitude). The
    Cholesky route's rounding moves variances by e condition, and rss by e magnitude.
    """

    per_weight: Float[Array, " D"]  # its sum is the squared condition number of the scaled columns
    magnitude: Float[Array, " K"]  # the squared size of the terms that cancel in the residuals
    extent: Float[Array, ""]  # bounds the squares of the entries of R and of its inverse

    @property
    def condition(self) -> Float[Array, ""]:
        return self.per_weight.sum(0)


def sensitivity(problem: Problem, solution: Solution) -> Sensitivity:
    x_norms, (scale, root) = solution.x_norms[:, None], problem.basis
    y_norms = (
        solution.y_norms + problem.rss + (x_norms * problem.mean**2).sum(0)
    ) / problem.sigma**2
    T = Basis(scale, None if root is None else root**2)
    x_norms = T.adjoint(T.adjoint(x_norms) if root is None else x_norms)[:, 0] / problem.sigma**2
    if problem.P.shape[1] > 1:
        x_norms += (problem.P**2).sum(0)
    variances = triangular.variances(solution.R)
    magnitude = y_norms + (x_norms[:, None] * solution.u**2).sum(0)
    return Sensitivity(x_norms * variances, magnitude, (x_norms + variances).sum())


class Outcome(NamedTuple):
    """What a fit will report, for each output, with all the earlier rows counted."""

    mean: Float[Array, "D K"]
    rss: Float[Array, " K"]
    noise_ratio: Float[Array, " K"]  # the posterior's noise variance over sigma²
    log_evidence: Float[Array, " K"]
    n: Float[Array, ""]


def storable(limits: Limits, how: Sensitivity, fit: Outcome) -> Bool[Array, " K"]:
    """Whether the results lie within the range of the dtype."""
    big = limits.largest
    within = (how.extent + (fit.mean**2).sum(0) < big**2) & (abs(fit.log_evidence) < big)
    return within & (fit.rss < big) & (fit.noise_ratio > 1 / big)


def holds_variances(limits: Limits, variances: Float[Array, "D K"]) -> Bool[Array, " K"]:
    """For a form that stores variances, whose range is the square of their roots'."""
    return ((variances >= limits.least_variance) & (variances * limits.least_variance <= 1)).all(0)


def root_suffices(limits: Limits, fit: Outcome) -> Bool[Array, " K"]:
    """The rounding of a prior's root moves the mean in proportion to how badly the rows fit."""
    return ~(fit.rss > fit.noise_ratio * limits.most_misfit**2)


def well_conditioned(limits: Limits, how: Sensitivity, error: float) -> Bool[Array, ""]:
    """Whether the Cholesky factor of sums with this relative error has enough digits."""
    return how.condition <= min(limits.cholesky_error / error, limits.cholesky_condition)


def cholesky_suffices(limits: Limits, how: Sensitivity, fit: Outcome, n: int) -> Bool[Array, " K"]:
    allowed = jnp.minimum(limits.cholesky_error * (1 + fit.n), limits.cholesky_rss)
    allowed = fit.noise_ratio * allowed + limits.cholesky_rss_share * fit.rss
    return well_conditioned(limits, how, rounding(n)) & (rounding(n) * how.magnitude <= allowed)


def may_square(problem: Problem, R: Float[Array, "D D"], u: Float[Array, "D K"]) -> Array:
    """Whether a solution's derivative keeps its digits with plain residuals and products of rows.

    The residuals' products with X cancel down to the prior's pull, however weak that is.
    """
    X, Y = problem.rows.weighted()
    terms = abs(Y) + abs(X) @ abs(problem.mean + problem.basis.apply(u))
    norms = (R * R).sum(0)
    condition = norms @ triangular.variances(R)
    strength = jnp.where(problem.basis.flat(len(R)), 0, norms).max()
    magnitude = (terms * terms).sum(0) / problem.sigma**2 + strength + condition
    return jnp.sqrt(condition) * magnitude <= MOST_SQUARED


def downdate_suffices(
    limits: Limits,
    how: Sensitivity,
    fit: Outcome,
    n: int,
    amplification: Float[Array, " K"],
    explained: Float[Array, " K"],
) -> Bool[Array, " K"]:
    """Whether the results of `downdate` hold. `how` is that of all the rows."""
    error = max(rounding(n), limits.storage_error) * amplification
    lost = rounding(n) * amplification * (1 + jnp.sqrt(how.condition)) * explained
    allowed = fit.noise_ratio * limits.cholesky_error * (1 + fit.n)
    accurate = within_tolerances(limits, how, fit, error) & storable(limits, how, fit)
    accurate &= lost <= allowed + limits.cholesky_rss_share * fit.rss
    return accurate & (amplification <= MOST_AMPLIFIED)


def within_tolerances(
    limits: Limits, how: Sensitivity, fit: Outcome, error: Float[Array, ""] | float
) -> Bool[Array, " K"]:
    """Whether the results hold if each column of the data has this relative error."""
    variance_error = error * jnp.sqrt(how.condition)
    residual_error = error * jnp.sqrt(how.magnitude / fit.noise_ratio)
    misfit = jnp.sqrt(fit.rss / fit.noise_ratio)
    evidence_limit = limits.evidence_error + limits.evidence_share * abs(fit.log_evidence)
    return (
        (variance_error <= limits.variance_error)
        & (residual_error + variance_error * misfit <= limits.mean_error)
        & (residual_error * misfit <= evidence_limit)
    )


def row_space_suffices(
    limits: Limits,
    C: Float[Array, "N N"],
    R: Float[Array, "N N"],
    d: int,
    whitened: Float[Array, " K"],
    given: Float[Array, " K"],
    fit: Outcome,
) -> Bool[Array, ""]:
    """Whether the factor R of the rows' covariance C gives the evidence, as in `few_rows`.

    `given` is the squared size of the terms that cancel in (Y - X m) / sigma. `whitened` is
    `Sensitivity.magnitude` of the regression that remains after solving with R'.
    """
    how = Sensitivity(C.diagonal() * triangular.variances(R), whitened, jnp.zeros(()))
    error = rounding(d) * (how.condition * jnp.sqrt(whitened) + jnp.sqrt(given))
    allowed = limits.cholesky_error * (fit.noise_ratio * (1 + fit.n) + fit.rss)
    accurate = error * (jnp.sqrt(fit.rss) + error) <= jnp.minimum(
        allowed, limits.cholesky_rss * fit.noise_ratio
    )
    return (
        well_conditioned(limits, how, rounding(d)) & (accurate & storable(limits, how, fit)).all()
    )


def span_suffices(
    limits: Limits,
    skew: Float[Array, ""],
    leak: Float[Array, ""],
    magnitude: Float[Array, " K"],
    fit: Outcome,
) -> Bool[Array, ""]:
    """Whether the results hold in a `span.Span` with these errors. `leak` is in noise SDs."""
    error = jnp.maximum(skew, limits.storage_error)
    leak *= max(1, limits.storage_error / rounding(100))
    how = Sensitivity((leak / jnp.maximum(error, EPS))[None] ** 2, magnitude, jnp.zeros(()))
    accurate = within_tolerances(limits, how, fit, jnp.maximum(error, EPS))
    return (skew < 1) & (accurate & (abs(fit.mean) < limits.largest).all(0)).all()


def undetermined(how: Sensitivity, R: Float[Array, "D D"], flat: Bool[Array, " D"]) -> Array:
    """Whether some flat weight's column depends on the others."""
    return (~triangular.determined(R) | (flat & (how.per_weight > RANK_TOLERANCE**-2))).any()


def in_range(limits: Limits, norms: Float[Array, " C"]) -> Bool[Array, ""]:
    """Whether columns with these squared norms can be stored."""
    return ((norms == 0) | ((norms > limits.largest**-2) & (norms < limits.largest**2))).all()


def rank_is_clear(R: Float[Array, "D D"]) -> Bool[Array, ""]:
    """Whether no direction of a summary is only rounding error, which a small pivot can hide."""
    kept = triangular.determined(R)
    R = jnp.where(kept & kept[:, None], R, jnp.eye(len(R)))
    return (R * R).sum(0) @ triangular.variances(R) < RANK_TOLERANCE**-2


def smooth(R: Float[Array, "D D"], dtype: DTypeLike) -> Bool[Array, ""]:
    """Whether a summary has usable second derivatives. They grow with its condition number."""
    condition = (R * R).sum(0) @ triangular.variances(triangular.invertible(R))
    return triangular.determined(R).all() & (condition < (0.01 / float(jnp.finfo(dtype).eps)) ** 2)


class ScreenLimits(NamedTuple):
    """The thresholds of `screen`. The C++ gets these same numbers."""

    error: float  # relative, of each column and of a sum of products
    result_error: float  # relative, of a result as it is rounded to its dtype
    largest: float  # these and the next are as in `Limits`
    variance_error: float
    mean_error: float
    evidence_error: float
    evidence_share: float
    rank_tolerance: float = RANK_TOLERANCE
    # Sums of squares that cancel are redone from residuals, unless that has cost them less than
    # this fraction, and a mean less than this many SDs.
    cancelled_share: float = 1e-9
    cancelled_mean: float = 1e-3


def screen_limits(dtype: DTypeLike, n: int) -> ScreenLimits:
    fit = limits(dtype, 1)
    return ScreenLimits(
        rounding(n),
        float(jnp.finfo(dtype).eps) / 2,
        fit.largest,
        fit.variance_error,
        fit.mean_error,
        fit.evidence_error,
        fit.evidence_share,
    )
