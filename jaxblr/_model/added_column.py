"""What a fit says of one more column, for many columns. `cpp/model/screen.cc` is the same in C++.

Let s be the squared residuals that the covariates leave of a candidate, and b their product with
those of y, both over sigma². The candidate's weight has the precision s + 1 / scale² and the mean
b over that, and rss falls by b times that mean.

One product gives s as a difference of two sums of squares. Where they cancel, s is redone from the
candidate's residuals. Where the new rss cancels, that is redone from the new residuals of y.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .._backend import Kernel, Operation
from .._backend.schedule import pieces
from .._base.pair import array_type
from .._base.status import Status, worst
from . import accuracy, student
from .accuracy import ScreenLimits
from .candidates import Candidates
from .covariates import Covariates

T = TypeVar("T")

BLOCK = 2**21  # about the most numbers that the JAX path works on at once


class Answers(NamedTuple):
    mean: Float[Array, "M K"]
    scale: Float[Array, "M K"]
    log_bayes_factor: Float[Array, "M K"]
    status: Int[Array, "M K"]


class Weight(NamedTuple):
    """The posterior of a candidate's weight w = unit u. As in `Basis`, u is standard or flat."""

    flat: Bool[Array, "..."]
    unit: Float[Array, "..."]
    precision: Float[Array, "..."]  # of u
    u: Float[Array, "..."]

    @property
    def mean(self) -> Float[Array, "..."]:
        return self.unit * self.u

    @property
    def gain(self) -> Float[Array, "..."]:
        """By how much rss falls."""
        return self.precision * self.u**2

    @property
    def penalty(self) -> Float[Array, "..."]:
        """The prior's part of the new rss."""
        return jnp.where(self.flat, 0.0, self.u**2)

    def noise_ratio(self, rss: Array, free: Array, noise_dof: Array) -> Float[Array, "..."]:
        return student.noise_ratio(rss, jnp.where(self.flat, free - 1, free), noise_dof)

    def described(
        self, rss: Array, free: Array, noise_dof: Array, flat_gain: Array
    ) -> tuple[Array, Array, Array]:
        """The mean, the scale and the log Bayes factor, given the new rss and the old `free`."""
        nu, left = student.finite(noise_dof), jnp.where(self.flat, free - 1, free)
        fitted = jnp.where(
            noise_dof == jnp.inf, self.gain, (nu + left) * jnp.log1p(self.gain / (nu + rss))
        )
        factor = (fitted - jnp.log(self.precision)) / 2 + jnp.where(self.flat, flat_gain, 0.0)
        scale = self.unit * jnp.sqrt(self.noise_ratio(rss, free, noise_dof) / self.precision)
        return self.mean, scale, factor


def weight(s: Array, b: Array, scale: Array) -> Weight:
    flat = scale == jnp.inf
    unit = jnp.where(flat, 1.0, scale)
    precision = unit**2 * s + jnp.where(flat, 0.0, 1.0)
    return Weight(flat, unit, precision, unit * b / precision)


class _Sums(NamedTuple):
    """What a pass over the rows tells of some weighted candidates."""

    norms: Float[Array, " M"]  # squared
    along: Float[Array, "D M"]  # the coordinates
    rest: Float[Array, " M"]  # the squared norm of the rest
    products: Float[Array, "K M"]  # with the rest of each output


def _sums(base: Covariates, C: Float[Array, "N M"]) -> _Sums:
    along, products = jnp.split(base.probes.T @ C, [base.maps.shape[1]])
    norms = (C * C).sum(0)
    return _Sums(norms, along, norms - (along**2).sum(0), products)


class _Solved(NamedTuple):
    weight: Weight  # (M, K)
    residuals: Float[Array, "#K 2*D M"]  # L a
    magnitude: Float[Array, "M K"]  # the squared size of the terms that cancel in s
    explained: Bool[Array, "M K"]  # the data cannot tell it from the covariates
    absorbed: Bool[Array, "M K"]  # and nor can their prior


def _solve(base: Covariates, sums: _Sums, scale: Array, limits: ScreenLimits) -> _Solved:
    d = len(sums.along)
    residuals, terms = jnp.split(jnp.einsum("kdj,dm->kjm", base.maps, sums.along), [2 * d], axis=1)
    if len(residuals) == 1:
        b = sums.products + base.residuals.T @ residuals[0]
    else:
        b = sums.products + jnp.einsum("jk,kjm->km", base.residuals, residuals)
    s, magnitude = sums.rest + (residuals**2).sum(1), sums.norms + (terms**2).sum(1)

    least = limits.rank_tolerance**2 * magnitude
    absorbed = s <= least
    explained = absorbed | ((sums.rest <= least) & ~base.saturated)
    s, b = (jnp.where(absorbed, 0.0, a).T / base.sigma**2 for a in (s, b))
    solved = weight(s, b, scale[:, None])
    return _Solved(solved, residuals, magnitude.T / base.sigma**2, explained.T, absorbed.T)


def _answers(
    base: Covariates, sums: _Sums, solved: _Solved, rss: Array, limits: ScreenLimits
) -> Answers:
    """The bounds are those of `accuracy.within_tolerances`, for the candidate's weight alone."""
    w, free, noise_dof = solved.weight, base.free, base.noise_dof
    mean, scale, factor = w.described(rss, free, noise_dof, base.flat_gain)
    ratio = w.noise_ratio(rss, free, noise_dof)
    condition = base.condition + w.unit**2 * solved.magnitude / w.precision
    cancelled = base.magnitude + mean**2 * solved.magnitude + condition * abs(rss)
    shift = 2 * limits.error**2 * cancelled / ratio  # of the mean in SDs, squared
    allowed = limits.evidence_error + limits.evidence_share * abs(factor)
    accurate = (
        (limits.error**2 * condition <= limits.variance_error**2)
        & (shift + limits.result_error**2 * w.gain / ratio <= limits.mean_error**2)
        & (shift * w.gain <= allowed**2 * student.noise_ratio(base.rss, free, noise_dof))
        & (abs(mean) + scale + abs(factor) < limits.largest)
        & ((w.unit == 0) | ((scale > 1 / limits.largest) & ~solved.explained))
    )
    status = worst(
        base.status,
        valid=jnp.isfinite(sums.norms)[:, None] & (w.unit >= 0),
        proper=~(w.flat & (solved.absorbed | (noise_dof + free <= 1))),
        accurate=accurate,
    )
    values = (jnp.where(status < Status.IMPROPER, a, jnp.nan) for a in (mean, scale, factor))
    return Answers._make((*values, status))


def _quickly(
    base: Covariates, C: Float[Array, "N M"], scale: Array, limits: ScreenLimits
) -> tuple[Answers, Bool[Array, " M"]]:
    """From one product, and which candidates are in doubt."""
    sums = _sums(base, C)
    solved = _solve(base, sums, scale, limits)
    rss = base.rss - solved.weight.gain
    ratio = solved.weight.noise_ratio(rss, base.free, base.noise_dof)
    lost = (limits.error * sums.norms / sums.rest)[:, None]
    doubtful = (limits.error * sums.norms > limits.cancelled_share * sums.rest) | (
        (lost * base.rss > limits.cancelled_share * rss)
        | (lost**2 * base.rss > limits.cancelled_mean**2 * ratio)
    ).any(1)
    return _answers(base, sums, solved, rss, limits), doubtful


def _carefully(
    base: Covariates, C: Float[Array, "N M"], scale: Array, limits: ScreenLimits
) -> Answers:
    """From the candidates' residuals."""
    Q, outputs = jnp.split(base.probes, [base.maps.shape[1]], axis=1)
    along = Q.T @ C
    sums = _sums(base, C - Q @ along)
    sums = sums._replace(norms=(C * C).sum(0), along=along + sums.along)
    solved = _solve(base, sums, scale, limits)
    w = solved.weight

    def from_residuals(chosen: Int[Array, " 1"], rss: Array) -> Array:
        k = chosen[0]
        own = jnp.vstack([C - Q @ sums.along, solved.residuals[k % len(solved.residuals)]])
        left = jnp.hstack([outputs[:, k], base.residuals[:, k]])[:, None] - own * w.mean[:, k]
        return rss.at[:, k].set((left * left).sum(0) / base.sigma[k] ** 2 + w.penalty[:, k])

    rss = base.rss - w.gain
    doubtful = (limits.error * base.rss > limits.cancelled_share * rss).any(0)
    return _answers(base, sums, solved, _redo(from_residuals, rss, doubtful, 1), limits)


def _redo(step: Callable[[Array, T], T], state: T, doubtful: Bool[Array, " M"], width: int) -> T:
    """Call `step` with `width` indices at a time, until it has had the doubtful ones.

    Unlike a branch, such a loop is skipped under `vmap` too, if no member is in doubt.
    """
    order = jnp.flatnonzero(doubtful, size=len(doubtful), fill_value=doubtful.argmax())
    body = lambda i, state: step(lax.dynamic_slice_in_dim(order, i * width, width), state)
    return lax.fori_loop(0, (doubtful.sum() + width - 1) // width, body, state)


def _screen(
    base: Covariates, candidates: Candidates, scale: Float[Array, " M"], dtype: DTypeLike
) -> Answers:
    (n, m), k = candidates.shape, len(base.rss)
    limits, lines = accuracy.screen_limits(dtype, n), candidates.lines()
    axis = 0 if candidates.transposed else 1
    count, width = pieces(m, BLOCK // (n + k + len(base.maps) * base.maps.shape[2]))

    def weighted(block: Array) -> Float[Array, "N width"]:
        C, roots = jnp.moveaxis(block, axis, 1).astype(jnp.float64), base.roots[:, None]
        return jnp.where(roots == 0, 0.0, C * roots)

    def rounded(answers: Answers) -> Answers:
        return Answers._make(a.astype(like.dtype) for a, like in zip(answers, declared))

    # The last block overlaps its neighbour, since dynamic slices stay in bounds.
    def first(i: Array, state: tuple[Answers, Array]) -> tuple[Answers, Array]:
        take = partial(lax.dynamic_slice_in_dim, start_index=i * width, slice_size=width)
        put = partial(lax.dynamic_update_slice_in_dim, start_index=i * width, axis=0)
        answers, doubtful = _quickly(base, weighted(take(lines, axis=axis)), take(scale), limits)
        return jax.tree.map(put, state, (rounded(answers), doubtful))

    def again(chosen: Array, answers: Answers) -> Answers:
        C = weighted(jnp.take(lines, chosen, axis, mode="clip"))
        redone = rounded(_carefully(base, C, scale[chosen], limits))
        return jax.tree.map(lambda a, new: a.at[chosen].set(new), answers, redone)

    declared = declare(m, k, dtype)
    empty = jax.tree.map(jnp.zeros_like, declared), jnp.zeros(m, bool)
    answers, doubtful = lax.fori_loop(0, count, first, empty)
    return _redo(again, answers, doubtful, min(width, 256))


def declare(m: int, k: int, dtype: DTypeLike) -> Answers:
    values = array_type((m, k), dtype)
    return Answers(values, values, values, array_type((m, k), jnp.int32))


def _kernel(base: Covariates, candidates: Candidates, scale: Array, dtype: DTypeLike) -> Kernel:
    limits = accuracy.screen_limits(dtype, candidates.shape[0])
    return Kernel("screen", {**limits._asdict(), "transposed": candidates.transposed})


# It has no derivative of its own: `screen` gives it one.
SCREEN = Operation(
    _screen,
    lambda base, candidates, scale, dtype: declare(len(scale), base.rss.size, dtype),
    _kernel,
    chunk=lambda room, base, candidates, scale, dtype: room // min(BLOCK, candidates.body.size + 1),
)
