"""The operation behind `fit`, `condition` and `update`: from a prior and data to a posterior.

It tries the Cholesky route of `formulas`, and redoes the doubtful members with Householder
reflections, which decide the status. `cpp/model/conditioning.h` is the same operation in C++.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .. import _backend
from .._backend import Kernel, Operation
from .._base.pair import Precise, array_type, leading, pair_type
from .._base.rows import Rows
from .._base.status import Status, nan_unless, worst
from .._linalg import householder, triangular
from .._linalg.gram import is_tiny
from . import accuracy, counts, derivatives, failures, formulas, student
from . import outputs as by_output
from .posterior import Origin, Posterior, State
from .prior import Prior
from .problem import Basis, Problem, Solution, for_each_noise
from .reduction import shares_design
from .summary import Data, Observations, has_gaps, observations, sizes

# Reflections add N rows in O(N D²). The Cholesky route is faster for each row, but adds O(D³).
# So it is tried only for an update by more rows than this, and for a wide fit only if N > D / 16.
MAX_REFLECTED_UPDATE = 16
# Those of a posterior that no later row changes.
SETTLED_FIELDS = "scale", "root", "_sigma", "_noise_dof", "_origin"


class Settings(NamedTuple):
    prior: Prior
    sigma: Float[Array, "*K"]  # a scalar when the outputs share one noise, and so one factor
    noise_dof: Float[Array, ""] | None

    def valid(self) -> Bool[Array, ""]:
        return self.valid_per_output().all()

    def valid_per_output(self) -> Bool[Array, "*K"]:
        mean, scale = map(jnp.atleast_1d, (self.prior.mean, self.prior._scale))
        prior = jnp.isfinite(mean).all(0) & (scale >= 0).all(0)
        sigma = jnp.isfinite(self.sigma) & (self.sigma > 0)
        return prior & sigma & (self.noise_dof is None or self.noise_dof >= 0)

    def of_output(self, output: by_output.Index) -> "Settings":
        sigma = self.sigma[output] if self.sigma.ndim else self.sigma
        return Settings(by_output.of_prior(self.prior, output), sigma, self.noise_dof)


Start = Settings | Posterior  # what is known before the data


class Evidence(NamedTuple):
    log_evidence: Float[Array, ""]
    status: Int[Array, ""]


class _SavedFit(NamedTuple):
    """The solution, from which the derivatives follow."""

    factor: Precise
    u: Precise
    rss: Precise
    statuses: Int[Array, " K"]


def posterior(start: Start, data: Data, outputs: tuple[int, ...], dtype: DTypeLike) -> Posterior:
    if not _apart(start, data):
        return _backend.run(_operation(start, data), start, data, outputs=outputs, dtype=dtype)

    def alone(k: by_output.Index) -> Posterior:
        single = (
            start.of_output(k) if isinstance(start, Settings) else by_output.of_posterior(start, k)
        )
        return posterior(single, counts.resolved(by_output.of_data(data, k), dtype), (), dtype)

    own_counts = has_gaps(data) or (isinstance(start, Posterior) and start._has_gaps)
    each = by_output.each(alone, *outputs)
    return by_output.joined_posteriors(each, _per_output(start), own_counts)


def evidence(start: Settings, data: Data, dtype: DTypeLike) -> Evidence:
    if _apart(start, data):
        post = posterior(start, data, (sizes(data).k,), dtype)
        return Evidence(post.log_evidence, post.status)
    return _backend.run(_operation(start, data), start, data, outputs=None, dtype=dtype)


def _per_output(start: Start) -> bool:
    return (start.prior if isinstance(start, Settings) else start)._per_output


def _apart(start: Start, data: Data) -> bool:
    """Whether the outputs must be fitted as the members of a batch."""
    return _per_output(start) or has_gaps(data) or getattr(start, "_has_gaps", False)


def _tries_cholesky(start: Start, data: Data) -> bool:
    n, d, _ = sizes(data)
    few = MAX_REFLECTED_UPDATE if isinstance(start, Posterior) else 0
    return n > max(few, d // 16 if d > 32 else 0)


def _operation(start: Start, data: Data) -> Operation:
    return _TWO_ROUTES if _tries_cholesky(start, data) else _ONE_ROUTE


def _limits(start: Start, data: Data, dtype: DTypeLike) -> accuracy.Limits:
    return accuracy.limits(dtype, sizes(data).d, "fit" if isinstance(start, Settings) else "update")


class _Context(NamedTuple):
    """What a fit needs beside its problem."""

    data: Observations  # with the count and the error of the earlier rows included
    valid: Bool[Array, "*K"]  # whether what was known before the data is
    rss: Float[Array, " K"]  # these three are from the earlier rows, as in `State`
    magnitude: Float[Array, " K"]
    offset: Float[Array, " K"]
    flat: Bool[Array, " D"]
    noise_dof: Float[Array, ""] | None


def _pose(start: Start, data: Data, dtype: DTypeLike) -> tuple[Problem, _Context]:
    (_, d, k), new, start = sizes(data), observations(data), _backend.cast(start, jnp.float64)
    if isinstance(start, Settings):
        prior, sigma, noise_dof = start
        basis, mean = prior._basis, jnp.broadcast_to(prior.mean.T, (k, d)).T
        P = jnp.broadcast_to(jnp.where(basis.flat(d), 0.0, 1.0)[:, None], (*sigma.shape, d, 1))
        earlier, valid = tuple(jnp.zeros((3, k))), start.valid_per_output()
    else:
        state, basis, sigma, noise_dof = start._state, start._basis, start._sigma, start._noise_dof
        mean, P = state.mean, triangular.unpack(state.factor)
        earlier = state.rss, state.magnitude, state.offset
        # More rows can cure any other status, so that is judged afresh.
        valid = start.status_per_output != Status.INVALID_INPUT
        new = new._replace(n=new.n + state.count)
    limits = _limits(start, data, dtype)
    error = jnp.maximum(new.error, max(accuracy.rounding(len(new.rows.X)), limits.storage_error))
    if isinstance(start, Posterior):  # each row may have been an update, which rounded the state
        error += limits.update_error * jnp.sqrt(jax.lax.stop_gradient(new.n))
    new = new._replace(error=error)
    problem = Problem(new.rows, new.rss, new.cross, mean, basis, P, sigma)
    rss, magnitude, offset = earlier
    return problem, _Context(new, valid, rss, magnitude, offset, basis.flat(d), noise_dof)


def _by_householder(problem: Problem) -> Solution:
    """The same solution as `formulas.posterior`, without squaring the condition number."""
    T, sigma = problem.basis, problem.sigma
    whiten = lambda X, Y, m: (T.adjoint(X.T).T / sigma, (Y - X @ m) / sigma)
    form = householder.triangularize(
        problem.rows, problem.prior_factor(), accuracy.RANK_TOLERANCE, whiten, problem.mean
    )
    u = triangular.solve(triangular.invertible(form.R), form.z)
    return Solution(form.R, u, form.rss + problem.rss / sigma**2, form.x_norms, form.y_norms)


def _outcome(
    problem: Problem, context: _Context, R: Array, u: Array, rss: Array
) -> accuracy.Outcome:
    """An improper fit gets stand-in values, which keep its derivative finite."""
    n, n_flat, rss = context.data.n, context.flat.sum(), context.rss + rss
    proper = context.noise_dof is None or context.noise_dof + n - n_flat > 0
    R += jnp.where(R == 0, jnp.eye(len(u)), 0)
    evidence = formulas.log_evidence(
        R, jnp.where(proper, rss, 1), jnp.where(proper, n, n_flat + 1), n_flat, problem.sigma,
        context.noise_dof,
    )  # fmt: skip
    evidence += context.offset + context.data.log_weight / 2
    noise_ratio = student.noise_ratio(rss, n - n_flat, context.noise_dof)
    return accuracy.Outcome(problem.mean + problem.basis.apply(u), rss, noise_ratio, evidence, n)


def _solve(
    cholesky: bool, start: Start, data: Data, outputs: tuple[int, ...] | None, dtype: DTypeLike
) -> Any:
    """Take one route, and judge its solution."""
    whole, context = _pose(start, data, dtype)
    limits, observed = _limits(start, data, dtype), context.data

    def route(
        problem: Problem, _: None, rss: Array, magnitude: Array, offset: Array
    ) -> tuple[Array, ...]:
        solved = formulas.posterior(problem) if cholesky else _by_householder(problem)
        R = solved.R if cholesky else triangular.invertible(solved.R)
        how = accuracy.sensitivity(problem, solved._replace(R=R))
        how = how._replace(magnitude=how.magnitude + magnitude**2)
        earlier = context._replace(rss=rss, offset=offset)
        fit = _outcome(problem, earlier, solved.R, solved.u, solved.rss)
        dof = context.noise_dof
        proper = dof is None or dof + observed.n - context.flat.sum() > 0
        if cholesky:
            accurate = accuracy.cholesky_suffices(limits, how, fit, len(problem.rows.X))
        else:
            accurate = accuracy.within_tolerances(limits, how, fit, observed.error)
            proper &= ~accuracy.undetermined(how, solved.R, context.flat)
        if problem.basis.root is not None:
            accurate &= accuracy.root_suffices(limits, fit)
        status = worst(
            observed.status,
            valid=jnp.isfinite(solved.x_norms).all() & jnp.isfinite(solved.y_norms + problem.rss),
            proper=proper,
            accurate=accurate & accuracy.storable(limits, how, fit),
        )
        return solved.R, solved.u, solved.rss, jnp.sqrt(how.magnitude), status

    earlier = context.rss, context.magnitude, context.offset
    R, u, rss, magnitude, statuses = for_each_noise(route, whole, None, *earlier)
    context = context._replace(magnitude=magnitude)
    statuses = worst(statuses, valid=context.valid)
    result = _result(start, whole, context, R, u, rss, statuses, outputs)
    trusted = ((statuses == Status.OK) | failures.alone(statuses)).all()
    return (result, trusted) if cholesky else result


def _resume(
    squared: bool,
    saved: _SavedFit,
    start: Start,
    data: Data,
    outputs: tuple[int, ...] | None,
    dtype: DTypeLike,
) -> Any:
    """The result with one of the rules of its derivative, and for the squared one its verdict."""
    problem, context = _pose(start, data, dtype)
    if len(saved.statuses) > 1:
        problem, context, saved = _without_failures(problem, context, saved)
    R = triangular.unpack(saved.factor)
    if squared:
        judge = lambda problem, R, u: (R, accuracy.may_square(problem, R, u))
        sound = for_each_noise(judge, *jax.lax.stop_gradient((problem, R, saved.u)))[1]
    rule = partial(derivatives.solution, squared=squared)
    R, u, rss = for_each_noise(rule, problem, R, saved.u, saved.rss)
    context = context._replace(magnitude=jax.lax.stop_gradient(context.magnitude))
    # The evidence of an improper step is NaN. A scan gives it a cotangent of 0 even if the loss
    # ignores it, and 0 * NaN would spoil the gradient. The primitive's transpose gives 0 there.
    times = jax.vmap(partial(_backend.in_float64, jnp.multiply, jnp.float64))
    result, saved = _result(start, problem, context, R, u, rss, saved.statuses, outputs, times)
    if isinstance(start, Settings) and isinstance(result, Posterior) and problem.basis.root is None:
        result = _with_still_scales(result)
    return ((result, saved), sound.all()) if squared else (result, saved)


def _without_failures(
    problem: Problem, context: _Context, saved: _SavedFit
) -> tuple[Problem, _Context, _SavedFit]:
    """Put constants in place of the outputs that failed alone, so that they move no others."""
    failed = failures.alone(saved.statuses)
    zero, one = lambda a: jnp.where(failed, 0, a), lambda a: jnp.where(failed, 1, a)
    problem = problem._replace(
        rows=problem.rows._replace(y=zero(problem.rows.y)),
        rss=zero(problem.rss),
        cross=zero(problem.cross),
        mean=zero(problem.mean),
    )
    saved = saved._replace(u=zero(saved.u), rss=one(saved.rss))
    if problem.sigma.ndim:
        own, eye = failed[:, None, None], jnp.eye(len(saved.u))
        P = jnp.where(own, eye if problem.P.shape[-1] > 1 else 1, problem.P)
        problem = problem._replace(P=P, sigma=one(problem.sigma))
        saved = saved._replace(factor=jnp.where(own, triangular.pack(eye), saved.factor))
    return problem, context._replace(rss=zero(context.rss)), saved


def _with_still_scales(post: Posterior) -> Posterior:
    """The same posterior, with the derivative of its scales moved into its factor.

    Otherwise a chain of updates would give both huge cotangents that cancel, and the scales are
    not stored as pairs.
    """
    scale, state = post._basis.scale, post._state
    regular, factors = (scale > 0) & (scale < jnp.inf), post._basis.stretch(len(state.mean))
    factor = triangular.pack(triangular.unpack(state.factor) / factors)
    state = state._replace(factor=factor, offset=state.offset - jnp.log(factors).sum())
    basis = Basis(jnp.where(regular, jax.lax.stop_gradient(scale), scale), None)
    return dataclasses.replace(post, _state=state, _basis=basis)


def _result(
    start: Start,
    problem: Problem,
    context: _Context,
    R: Array,
    u: Array,
    rss: Array,
    statuses: Int[Array, " K"],
    outputs: tuple[int, ...] | None,
    times: Callable[[Array, Array], Array] = jnp.multiply,
) -> tuple[Posterior | Evidence, _SavedFit]:
    fit, factor = _outcome(problem, context, R, u, rss), triangular.pack(R)
    evidence = times(fit.log_evidence, nan_unless(statuses < Status.IMPROPER))
    saved, status = _SavedFit(factor, u, rss, statuses), statuses.max()
    if outputs is None:
        return Evidence(evidence.sum(), status), saved
    offset = context.offset + context.data.log_weight / 2
    state = State(factor, fit.mean, fit.rss, context.magnitude, fit.n, offset)
    dof = jnp.float64(jnp.inf) if context.noise_dof is None else context.noise_dof
    origin = start._origin if isinstance(start, Posterior) else jnp.int32(Origin.FIT)
    parts = problem.basis, problem.sigma, dof, evidence.reshape(outputs), status, origin
    return Posterior(state, *parts, statuses if len(statuses) > 1 else None), saved


def posterior_type(start: Start, d: int, outputs: tuple[int, ...], dtype: DTypeLike) -> Posterior:
    """The declaration of a posterior with the prior and the noise of `start`."""
    if isinstance(start, Settings):
        scale, root, sigma = start.prior._scale, start.prior._root, start.sigma
    else:
        (scale, root), sigma = start._basis, start._sigma
    scales, noises = ((*outputs, d), outputs) if _per_output(start) else (scale.shape, sigma.shape)
    array = partial(array_type, dtype=dtype)
    pair, k = partial(pair_type, dtype=dtype), outputs or (1,)
    factor = pair((*noises, *triangular.packed_shape(d)))
    return Posterior(
        State(factor, pair((d, *k)), pair(k), array(k), pair(()), pair(k)),
        Basis(array(scales), None if root is None else pair(leading(root).shape)),
        array(noises),
        array(()),
        array(outputs),
        array((), dtype=jnp.int32),
        array((), dtype=jnp.int32),
        None if k == (1,) else array(k, dtype=jnp.int32),
    )


def _declare(
    start: Start, data: Data, outputs: tuple[int, ...] | None, dtype: DTypeLike
) -> tuple[Posterior | Evidence, _SavedFit]:
    _, d, k = sizes(data)
    post = posterior_type(start, d, (k,) if outputs is None else outputs, dtype)
    state = post._state
    saved = _SavedFit(state.factor, state.mean, state.rss, array_type((k,), jnp.int32))
    evidence = array_type((), dtype)
    return Evidence(evidence, post.status) if outputs is None else post, saved


def _kernel(start: Start, data: Data, outputs: tuple[int, ...] | None, dtype: DTypeLike) -> Kernel:
    constants = {
        **_limits(start, data, dtype)._asdict(),
        "update": isinstance(start, Posterior),
        "summarized": not isinstance(data, Rows),
        "with_state": outputs is not None,
        "cholesky": _tries_cholesky(start, data),
    }
    if isinstance(start, Settings):
        return Kernel("condition", constants, pullback=True)
    # With two routes, the second must read the earlier posterior after the first has written. And a
    # loop that also draws must copy what it overwrites, which at small D costs more than it saves.
    in_place = not _tries_cholesky(start, data) and sizes(data).d > 16
    return Kernel("condition", constants, True, unchanged=SETTLED_FIELDS, in_place=in_place)


def _chunk(room: int, start: Start, data: Data, **_: object) -> int:
    n, d, k = sizes(data)
    return room // ((n + d) * (d + k))


def _shares_factor(mapped: tuple[Start, Data], start: Start, data: Data, **_: object) -> bool:
    given, rows = mapped
    if not isinstance(given, Settings) or not shares_design(rows, data):
        return False
    return not any(jax.tree.leaves((given.prior._scale, given.prior._root, given.sigma)))


_ONE_ROUTE = Operation(
    partial(_solve, False), _declare, _kernel, resume=partial(_resume, False), chunk=_chunk
)
_TWO_ROUTES = dataclasses.replace(
    _ONE_ROUTE,
    attempt=partial(_solve, True),
    resume_attempt=partial(_resume, True),
    tiny=lambda start, data, **_: is_tiny(*sizes(data)),
    shares=_shares_factor,
)
