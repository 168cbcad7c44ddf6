"""The kernel behind `fit`, `condition` and `update`: from data, prior and noise to a state."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from . import _student
from ._kernels import choice, dense, small, triangle, wide
from ._kernels.householder import RANK_TOLERANCE, by_householder, by_reflections, invertible, kink
from ._kernels.pair import PAIR_EPS, split
from ._kernels.program import Kernel, Launch
from ._kernels.triangle import Model, Sensitivity, Triangle
from ._posterior import Posterior, State
from ._prior import Prior, whitening
from ._status import Status, nan_unless, worst
from ._summary import Data, Opened, opened, sizes


class Settings(NamedTuple):
    prior: Prior
    sigma: Float[Array, "*K"]  # a scalar when the outputs share one noise, and so one factor
    noise_dof: Float[Array, ""] | None

    def valid(self) -> Bool[Array, ""]:
        prior = jnp.isfinite(self.prior.mean) & (self.prior.scale >= 0)
        sigma = jnp.isfinite(self.sigma) & (self.sigma > 0)
        return prior.all() & sigma.all() & (self.noise_dof is None or self.noise_dof >= 0)


class Fitted(NamedTuple):
    state: Any  # a State, or None if only the evidence is wanted
    log_evidence: Float[Array, " K"]
    status: Int[Array, ""]


class Earlier(NamedTuple):
    """What an update starts from, in float64."""

    R: Float[Array, "*K D D"]
    mean: Float[Array, "D K"]
    rss: Float[Array, " K"]
    magnitude: Float[Array, " K"]


class _Solution(NamedTuple):
    """The answer for some outputs, in float64."""

    factor: Float[Array, "..."]
    mean: Float[Array, "D K"]
    rss: Float[Array, " K"]
    magnitude: Float[Array, " K"]
    log_evidence: Float[Array, " K"]
    status: Int[Array, ""]  # from the fast route, anything but OK just means "try with care"


def run(data: Data, settings: Settings, keep_state: bool) -> Fitted:
    """The results have the dtype of the settings."""
    return wide.run(_KERNEL, data, settings, dtype=settings.sigma.dtype, keep_state=keep_state)


def careful_evidence(cpu: bool, source: Opened, settings: Settings) -> Float[Array, ""]:
    """The log evidence, for use inside another kernel."""
    route = partial(_by_householder, cpu, jnp.float64)
    return _per_noise(route, source, settings).log_evidence.sum()


def posterior(fitted: Fitted, settings: Settings, outputs: tuple[int, ...]) -> Posterior:
    state, evidence, status = fitted
    # Tie what is passed through to a result, so that vmap shards every leaf the same way.
    prior, sigma, dof = jax.tree.map(lambda a: jnp.where(status >= 0, a, a), settings)
    return Posterior(state, prior.scale, prior._root, sigma, dof, evidence.reshape(outputs), status)


def _chunk(launch: Launch, data: Data, settings: Settings, **_: Any) -> int:
    shared = choice.shares_gram(launch)
    return choice.chunk_for(launch, *sizes(data), settings.sigma.size, shared)


def _fit(
    fast: bool, launch: Launch, data: Data, settings: Settings, dtype: Any, keep_state: bool
) -> Any:
    return solve(
        fast, launch, opened(data), wide.cast(settings, jnp.float64), None, dtype, keep_state
    )


def solve(
    fast: bool,
    launch: Launch,
    source: Opened,
    settings: Settings,
    earlier: Earlier | None,
    dtype: Any,
    keep_state: bool = True,
) -> Any:
    """Take one route, and round its solution for storage. `launch` describes the data first."""
    shared = choice.shares_gram(launch) or settings.sigma.ndim == 1
    algebra = choice.algebra_for(launch, *sizes(source.rows))
    route = partial(_by_cholesky, algebra, shared) if fast else _by_householder
    solution = _per_noise(partial(route, launch.cpu, dtype), source, settings, earlier)
    size = jnp.sqrt(jax.lax.stop_gradient(solution.magnitude))
    totals = jnp.concatenate([solution.rss, size, source.n[None], source.log_weight[None]])
    state = State(*(split(a, dtype) for a in (solution.factor, solution.mean, totals)))
    # If the batch shares the factor, round it once and then copy it, not the other way round.
    state = state._replace(factor=jax.lax.optimization_barrier(state.factor))
    status = jnp.int32(Status.OK) if fast else solution.status
    fitted = Fitted(state if keep_state else None, solution.log_evidence.astype(dtype), status)
    return (fitted, solution.status == Status.OK) if fast else fitted


_KERNEL = Kernel(partial(_fit, False), partial(_fit, True), _chunk)


def _per_noise(
    route: Any, source: Opened, settings: Settings, earlier: Earlier | None = None
) -> _Solution:
    """Solve once if the outputs share their noise, and otherwise once for each."""
    if settings.sigma.ndim == 0:
        return route(source, settings, earlier)

    def one(y: Array, rest: Any, sigma: Array, earlier: Any) -> _Solution:
        rest = jax.tree.map(lambda a: a[..., None], rest)
        own = source._replace(rows=source.rows._replace(y=y), rest=rest)
        if earlier is not None:
            earlier = Earlier(earlier.R, *(a[..., None] for a in earlier[1:]))
        return route(own, settings._replace(sigma=sigma), earlier)

    axes = -1, -1, -1, earlier and Earlier(0, -1, -1, -1)  # type: ignore[arg-type]
    each = jax.vmap(one, axes)(source.rows.Y, source.rest, settings.sigma, earlier)
    status = each.status.max()
    evidence = _unless_failed(each.log_evidence[:, 0], status)
    mean, rss, magnitude = each.mean[..., 0].T, each.rss[:, 0], each.magnitude[:, 0]
    return _Solution(each.factor, mean, rss, magnitude, evidence, status)


def _unless_failed(evidence: Float[Array, " K"], status: Int[Array, ""]) -> Float[Array, " K"]:
    # A scan pulls a cotangent of 0 back through the evidence of each improper step. The primitive
    # keeps that from becoming NaN.
    return wide.in_float64(
        jnp.multiply, jnp.float64, evidence, nan_unless(status < Status.IMPROPER)
    )


def _model(
    settings: Settings, d: int, earlier: Earlier | None = None
) -> tuple[Model, Bool[Array, " D"]]:
    basis, flat = whitening(settings.prior.scale, settings.prior._root, d)
    if earlier is not None:
        return Model(earlier.mean, basis, jnp.zeros(d), 1 / settings.sigma[None], earlier.R), flat
    mean = jnp.broadcast_to(settings.prior.mean, (d,))[:, None]
    return Model(mean, basis, jnp.where(flat, 0.0, 1.0), 1 / settings.sigma[None]), flat


def _read_off(
    algebra: Any,
    form: Triangle,
    model: Model,
    free: Array,
    source: Opened,
    settings: Settings,
    dtype: Any,
    earlier: Earlier | None = None,
) -> tuple[_Solution, Sensitivity, Float[Array, " K"]]:
    """The solution, its sensitivity and the noise ratio, from an invertible triangular form.

    `free` is the number of rows less the number of flat weights.
    """
    u = algebra.solve(form.R, form.z)
    mean, rss = model.mean + model.basis.apply(u), algebra.pack(form.rss)
    how = triangle.sensitivity(algebra, form.R, u, form, model)
    if earlier is not None:
        rss, how = rss + earlier.rss, how._replace(magnitude=how.magnitude + earlier.magnitude)
    jacobian = source.log_weight / 2 - source.n * jnp.log(settings.sigma)
    proper = settings.noise_dof is None or settings.noise_dof + free > 0
    squares, n = (jnp.where(proper, a, 1.0) for a in (rss, free))  # for a finite derivative
    evidence = _student.log_density(squares, n, settings.noise_dof)
    evidence += jacobian - algebra.log_det(form.R)

    noise = _student.noise_ratio(rss, free, settings.noise_dof)
    big = choice.largest(dtype)
    storable = (how.extent + algebra.pack((mean * mean).sum(0)) < big**2) & (abs(evidence) < big)
    status = worst(
        source.status,
        valid=settings.valid(),
        proper=proper,
        accurate=(storable & (rss < big) & (noise > 1 / big)).all(),
    )
    factor = triangle.compress(algebra, form.R)
    return _Solution(factor, algebra.pack(mean), rss, how.magnitude, evidence, status), how, noise


def _by_cholesky(
    algebra: Any,
    shared: bool,
    cpu: bool,
    dtype: Any,
    source: Opened,
    settings: Settings,
    earlier: Earlier | None = None,
) -> _Solution:
    n, d = source.rows.X.shape
    model, flat = _model(settings, d, earlier)
    model, rest = triangle.unpack(algebra, (model, source.rest))
    form = triangle.by_cholesky(algebra, algebra.gram(source.rows, cpu, shared), rest, model)
    free = source.n - flat.sum()
    solution, how, noise = _read_off(algebra, form, model, free, source, settings, dtype, earlier)

    # Far inside the documented tolerances, since the sensitivity is only an estimate.
    error, tolerance = choice.rounding(n), choice.fast_tolerance(dtype, d)
    if earlier is not None:  # the errors of many updates add up
        tolerance = min(tolerance, 1e-7)
    rss_error = noise * jnp.minimum(tolerance * (1 + source.n), 2e-3) + 1e-9 * solution.rss
    accurate = how.condition <= choice.max_condition(error, d, tolerance, dtype)
    accurate &= (error * how.magnitude <= rss_error).all()
    return solution._replace(status=worst(solution.status, accurate=accurate))


def _by_householder(
    cpu: bool, dtype: Any, source: Opened, settings: Settings, earlier: Earlier | None = None
) -> _Solution:
    n, d = source.rows.X.shape
    model, flat = _model(settings, d, earlier)
    algebra: Any = dense
    if earlier is not None and n <= choice.MAX_REFLECTED_ROWS:
        form, algebra = by_reflections(source.rows, model), small
    else:
        form = by_householder(source.rows, source.rest, model, cpu, dtype)
    solvable = form._replace(R=invertible(form.R))
    free = source.n - flat.sum()
    solution, how, noise = _read_off(
        algebra, solvable, model, free, source, settings, dtype, earlier
    )

    # First-order bounds from perturbation theory for least squares, in posterior SDs.
    error = jnp.maximum(source.eps, max(choice.rounding(n), PAIR_EPS * (dtype == jnp.float32)))
    if earlier is not None:  # each row may have been an update, which rounded the state once more
        error += (PAIR_EPS / 8 if dtype == jnp.float32 else 2.0**-53) * jnp.sqrt(source.n)
    turn, slip = error * jnp.sqrt(how.condition), error * jnp.sqrt(how.magnitude / noise)
    misfit = jnp.sqrt(solution.rss / noise)
    accurate = (turn <= 5e-3) & (slip + turn * misfit <= 0.04)
    accurate &= slip * misfit <= 0.04 + 8e-6 * abs(solution.log_evidence)
    undetermined = (form.R.diagonal() == 0) | (flat & (how.per_weight > RANK_TOLERANCE**-2))
    status = worst(
        solution.status, valid=form.finite(), proper=~undetermined.any(), accurate=accurate.all()
    )
    zero = kink(form.R, source.rows)  # for the updates that will cure an improper state
    return solution._replace(
        factor=triangle.compress(dense, form.R) + zero,
        mean=solution.mean + zero,
        rss=solution.rss + zero,
        log_evidence=_unless_failed(solution.log_evidence, status),
        status=status,
    )
