"""The operation that turns one output's rows with Student-t noise into Gaussian working rows.

Each round is a ridge regression in the prior's basis, followed by the step of `tails.py`. The prior
is D more rows, whose precisions are the ridge. `cpp/learning/tails.cc` is the same in C++.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from ... import _backend
from ..._backend import Kernel, Operation
from ..._base import digits
from ..._base.pair import Precise, array_type, pair_type
from ..._base.rows import Rows
from ..._base.status import worst
from ..._linalg import triangular
from ..._model import student
from ..._model.accuracy import RANK_TOLERANCE
from ..._model.conditioning import Settings
from ..._model.counts import tallies
from ..spectrum import NOISE_FLOOR, or_one
from . import mixing, tails
from .mixing import Noises
from .tails import Each, Round, Tails

MOST_ROUNDS = 100
# The rounds end once no precision changes by more than the first. The second still counts as done.
_TOLERANCE, _SETTLED = 1e-3, 1e-2
_FALLING = 0.9  # the tails stay Cauchy while a round shrinks the variance by this factor
_FAINT = 1e-12  # a ridge of this share of a column's squares leaves least squares
_RESERVE = 4.0  # rows: see `_ridge`
_LEAST_SPARE = 1e-6  # fewer spare rows are what that ridge leaves of none


class Job(NamedTuple):
    owners: tuple[int, ...]  # for each weight, which learned scale it has. Empty if none is learned
    learn_noise: bool
    dof: float | None  # if it is given


class Working(NamedTuple):
    """The last fit is on `y` and `weights`, with its noise held at `sigma`."""

    y: Each
    weights: Each
    precisions: Each  # of the rounds
    sigma: Float[Array, ""]
    dof: Float[Array, ""]
    spare: Precise  # the rows less the effective number of weights
    count: Precise  # that and the flat weights
    gain: Float[Array, ""]  # the log likelihood of the rows, less that of the working rows
    status: Int[Array, ""]
    converged: Bool[Array, ""]
    rounds: Int[Array, ""]


class _Regression(NamedTuple):
    """The scaled rows for the u of w = m + T u, and below them a row for each entry of u."""

    A: Float[Array, "N+D D"]
    z: Float[Array, " N+D"]
    counts: Each
    squares: Float[Array, " D"]  # of each column
    flat: Bool[Array, " D"]
    variance: Float[Array, ""]  # of the noise, as given


class _State(NamedTuple):
    fit: Round
    tails: Tails
    ridge: Float[Array, " D"]
    W: Float[Array, "D D"]  # the columns of A W were orthonormal in the last round
    size: Float[Array, ""]  # the mean square of z, without its outliers
    cauchy: Bool[Array, ""]
    change: Float[Array, ""]
    rounds: Int[Array, ""]


def run(rows: Rows, given: Settings, job: Job) -> Working:
    dtype = given.sigma.dtype
    of_rows = np.dtype(np.float64) if digits.narrow.value else dtype
    return _backend.run(_OPERATION, rows, given, job=job, dtype=dtype, of_rows=of_rows)


def _regression(rows: Rows, given: Settings) -> _Regression:
    (X, Y), basis, d = rows.weighted(), given.prior._basis, rows.sizes.d
    A, z = basis.adjoint(X.T).T, Y[:, 0] - X @ jnp.broadcast_to(given.prior.mean, d)
    counts = tallies(rows)[0]
    A, z, squares = jnp.vstack([A, jnp.eye(d)]), jnp.pad(z, (0, d)), counts @ A**2
    return _Regression(A, z, counts, squares, basis.flat(d), given.sigma**2)


def _first(data: _Regression) -> _State:
    """Least squares, or without spare rows the prior whose signal is as large as the noise."""
    n, d, ones = data.counts.sum(), len(data.flat), jnp.ones_like(data.counts)
    ridge = or_one(data.squares) * jnp.where(n > d, _FAINT, d / jnp.maximum(n, 1))
    zero, noises = jnp.float64(0), Noises(data.variance, jnp.float64(1))
    fit = Round(ones, ones, ones, data.counts, zero)
    progress = jnp.bool(True), jnp.float64(jnp.inf), jnp.int32(0)
    return _State(fit, Tails(noises, ones, ones < 0), ridge, jnp.eye(d), zero, *progress)


def _fit(
    data: _Regression, weights: Float[Array, " N+D"], W: Float[Array, "D D"]
) -> tuple[Float[Array, " N+D"], Float[Array, " N+D"], Float[Array, "D D"]]:
    """The residuals, the variances of the fitted values over the noise's, and the next W.

    No result depends on W, but it keeps the Gram matrix near the identity. So the shift, which lets
    any matrix be factored, matters only to the first rounds of an ill-conditioned problem.
    """
    A = data.A @ W
    G = (A.T * weights) @ A
    R = triangular.cholesky(G + jnp.diag(or_one(RANK_TOLERANCE * G.diagonal())))
    Q = triangular.solve(R, A.T, transposed=True)
    W = triangular.solve(R, W.T, transposed=True).T
    return data.z - (Q @ (weights * data.z)) @ Q, (Q * Q).sum(0), lax.stop_gradient(W)


def _ridge(
    data: _Regression,
    job: Job,
    ridge: Float[Array, " D"],
    u: Float[Array, " D"],
    variances: Float[Array, " D"],
    noise: Float[Array, ""],
    spare: Float[Array, ""],
) -> Float[Array, " D"]:
    """MacKay's step for the prior's scales, with two terms that stand for the hyperprior.

    The weights' mean variance keeps a scale from 0. A reserve of rows, which grows with the scales
    in use, keeps the weights from fitting the noise. The last fit learns the scales exactly.
    """
    if not job.owners:
        return jnp.full_like(ridge, noise)
    owners, live = np.array(job.owners), ~data.flat & (data.squares > 0)
    total = lambda a: jnp.zeros(len(live)).at[owners].add(jnp.where(live, a, 0))[owners]
    n, scales = data.counts.sum(), max(job.owners) + 1
    if job.learn_noise:
        noise *= 1 + (_RESERVE + 2 * jnp.minimum(n - spare, scales - 1)) / (spare + _LEAST_SPARE)
    effective = total(jnp.maximum(1 - ridge * variances, RANK_TOLERANCE))
    doubt = total(variances) / or_one(total(1.0)) * jnp.minimum(1, n / (2 * scales))
    return jnp.where(live, effective / or_one(total(u**2) / noise + doubt), 1)


def _round(data: _Regression, job: Job, state: _State) -> _State:
    counts, precisions = data.counts, state.tails.precisions
    n, d = len(counts), len(data.flat)
    weights = jnp.append(counts * precisions, jnp.where(data.flat, 0, state.ridge))
    residuals, variances, W = _fit(data, weights, state.W)
    u, before = residuals[n:], state.tails.noises
    fit = Round(residuals[:n], variances[:n], precisions, counts, weights[n:] @ u**2)
    size = weights @ data.z**2 / or_one(weights[:n].sum())

    # A given scale is at first only a floor, or every row would be far from the fit of an outlier.
    least = tails.least_variance(size) if job.learn_noise else data.variance
    if not job.learn_noise:
        before = before._replace(variance=jnp.where(state.cauchy, before.variance, least))
    if job.dof is not None:
        before = before._replace(dof=jnp.where(state.cauchy, 1, job.dof))
    learned = job.learn_noise | state.cauchy, job.dof is None and ~state.cauchy
    after = tails.reweighted(fit, before, *learned, least)
    ratio = after.noises.variance / before.variance
    of_rows = jnp.where(counts > 0, after.precisions / precisions - 1, 0)
    moves = jnp.hstack([of_rows, ratio - 1, 1 / after.noises.dof - 1 / before.dof])
    change = jnp.where(state.cauchy, jnp.inf, abs(moves).max())

    # While outliers inflate the noise, the prior would take over. So where it can, it waits.
    ridge = _ridge(data, job, state.ridge, u, variances[n:], after.noises.variance, fit.spare)
    ridge = jnp.where(state.cauchy & (counts.sum() > 2 * d), state.ridge, ridge)
    rounds = state.rounds + 1
    falling = (ratio < _FALLING) & (rounds < MOST_ROUNDS // 2)
    cauchy = state.cauchy & ((rounds < tails.CAUCHY_ROUNDS) | falling)
    return _State(fit, after, ridge, W, size, cauchy, change, rounds)


def _working(rows: Rows, given: Settings, job: Job, state: _State) -> Working:
    fit, (noises, _, _), d = state.fit, state.tails, rows.sizes.d
    n, live, weights = fit.counts.sum(), rows.live(), rows.precisions()
    # An exact fit gets the noise that it would get under normal tails.
    floor = NOISE_FLOOR**2 * jnp.where(state.size > tails.TINY**0.5, n * state.size, 1)
    exact = tails.is_exact(noises, state.size) & job.learn_noise
    sigma = jnp.sqrt(jnp.where(exact, floor, noises.variance)) if job.learn_noise else given.sigma

    precisions, residuals = tails.working(fit, noises.dof)
    y = jnp.where(live, rows.y, 0) + (residuals - fit.residuals) / jnp.sqrt(weights)
    heavy = student.log_density((fit.residuals / sigma) ** 2, 1.0, noises.dof)
    normal = student.log_density(precisions * (residuals / sigma) ** 2, 1.0, None)
    gain = fit.counts @ (heavy - normal - jnp.log(precisions) / 2)

    spare = fit.spare
    # As in `spectrum.repeats`, rows that the spare columns could have fitted anyway prove nothing.
    repeated = exact & (spare <= (n - spare) * (d - (n - spare)))
    collapsed = repeated | tails.collapsed(state.tails, fit.counts, state.size)
    status = worst(0, proper=(spare > _LEAST_SPARE) | (not job.learn_noise), accurate=~collapsed)
    return Working(
        y,
        jnp.where(live, weights * precisions, 0),
        jnp.where(live, fit.precisions, 0),
        sigma,
        noises.dof,
        spare,
        spare + given.prior._basis.flat(d).sum(),
        gain,
        status,
        (state.change < _SETTLED) & ~collapsed,
        state.rounds,
    )


def _compute(rows: Rows, given: Settings, job: Job, **_: DTypeLike) -> tuple[Working, Array]:
    given = _backend.cast(given, jnp.float64)
    data = _regression(rows, given)
    unfinished = lambda state: (state.change > _TOLERANCE) & (state.rounds < MOST_ROUNDS)
    state = lax.while_loop(unfinished, lambda state: _round(data, job, state), _first(data))
    return _working(rows, given, job, state), state.rounds


def _resume(
    rounds: Int[Array, ""], rows: Rows, given: Settings, job: Job, **_: DTypeLike
) -> tuple[Working, Array]:
    """The same rounds in a loop that can be reversed, so the derivative is that of the values."""
    given = _backend.cast(given, jnp.float64)
    data = _regression(rows, given)

    @jax.checkpoint
    def step(state: _State, _: None) -> tuple[_State, None]:
        advance = lambda state: _round(data, job, state)
        return lax.cond(state.rounds < rounds, advance, lambda state: state, state), None

    state = lax.scan(step, _first(data), length=MOST_ROUNDS)[0]
    return _working(rows, given, job, state), rounds


def _declare(
    rows: Rows, given: Settings, job: Job, dtype: DTypeLike, of_rows: DTypeLike
) -> tuple[Working, Array]:
    wide, each = (array_type(rows.y.shape, t) for t in (of_rows, dtype))
    real, whole, flag = (array_type((), t) for t in (dtype, jnp.int32, bool))
    pair = pair_type((), dtype)
    return Working(wide, wide, each, real, real, pair, pair, real, whole, flag, whole), whole


def _kernel(rows: Rows, given: Settings, job: Job, **_: DTypeLike) -> Kernel:
    constants = {
        "owners": job.owners,
        "learn_noise": job.learn_noise,
        "given_dof": job.dof or 0.0,
        "most_rounds": MOST_ROUNDS,
        "tolerance": _TOLERANCE,
        "settled": _SETTLED,
        "falling": _FALLING,
        "faint": _FAINT,
        "reserve": _RESERVE,
        "least_spare": _LEAST_SPARE,
        "rank_tolerance": RANK_TOLERANCE,
        "noise_floor": NOISE_FLOOR,
        "difference": mixing.DIFFERENCE,
        "cauchy_rounds": tails.CAUCHY_ROUNDS,
        "gross": tails.GROSS,
        "most_gross": tails.MOST_GROSS,
        "most_gross_if_exact": tails.MOST_GROSS_IF_EXACT,
        "tiny": tails.TINY,
        "rounding": tails.ROUNDING,
        "least_working": tails.LEAST_WORKING,
        **{f"dof_{name}": value for name, value in tails.PRIOR._asdict().items()},
    }
    return Kernel("student_rounds", constants)


_OPERATION = Operation(_compute, _declare, _kernel, resume=_resume)
