"""The root at which the evidence is highest, by steps of average information."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from . import one_way
from .scores import LEAST_ROOT, Axes, Scores, gram, principal, scores
from .system import Fit, Root, System

# The later climbs begin where each effect adds so many noise SDs to the average row.
_LATER_STARTS = 0.02, 20.0
_MANY_WEIGHTS = 1500  # beyond this many there is only the first climb
# A climb takes its last step when that would gain less. The rough one tells which climb is best.
_TOL, _COSTLY_TOL, _ROUGH_TOL, _HASTY_TOL = 1e-10, 1e-6, 1e-4, 0.02
_COSTLY = 100_000  # the numbers in the factor of the eliminated terms
# A step within one SD that moves no level's variance by more than this share is all but exact.
_SHORT = 0.02
_MAX_STEPS, _HALVINGS = 300, 12
_RIDGE = 1e-9
# The share of a variance's information under which the rows say nothing of it. A large root shows
# what small levels know, and has more rounding.
_UNKNOWN, _UNKNOWN_IF_LARGE, _LARGE_ROOTS = 1e-9, 1e-5, (30.0, 1e3, 3e4)


class Maximum(NamedTuple):
    last: Scores  # at the last point that was tried
    root: Root  # one more step on
    noise: float
    residual: float  # the sum of squares that the fitted values leave
    value: float
    converged: bool

    @property
    def edf(self) -> Float[np.ndarray, " K"]:
        """The effective number of weights along each axis."""
        shares = self.last.precision.diagonal() * self.last.axes.lengths**2
        return np.where(self.root.any(0), self.last.fitted.system.counts * shares, 0)


class Unidentified(ValueError):
    """The rows cannot tell the variances of some effects."""

    def __init__(self, effects: Bool[np.ndarray, " K"], noise: bool) -> None:
        self.effects, self.noise = effects, noise


def maximum(
    system: System, hasty: bool, tick: Callable[[], object], near: Axes | None = None
) -> Maximum:
    """With `hasty`, costly steps end sooner. An integral around the last point corrects that.

    There is only one climb if the maximum of a like system is given as `near`.
    """
    if not system.terms:
        here = _scores_at(system, np.zeros(0))
        return Maximum(here, here.axes.root, *_squares(here, np.zeros(0)), here.fitted.value, True)
    costly = system.plan.chain_size + system.plan.core.shape[0] ** 2 > _COSTLY
    tol = (_HASTY_TOL if hasty else _COSTLY_TOL) if costly else _TOL
    if near:
        with suppress(np.linalg.LinAlgError):
            return _climb(scores(Fit(system, near.root), near), tol, tick)
    many, tops = sum(term.size for term in system.terms) > _MANY_WEIGHTS, list[Maximum]()
    later = [size * np.sqrt(system.fixed.rows / system.counts) for size in _LATER_STARTS]
    first = one_way.guess(
        system.one_ways, system.gram[-1, -1], system.fixed.rows, system.fixed.noise
    )
    for lengths in [first, *later]:
        with suppress(np.linalg.LinAlgError):
            start = _scores_at(system, lengths)
            if not tops:
                _require_identified(start)
            tops.append(_climb(start, max(tol, _ROUGH_TOL), tick))
            if many:
                break
    best = max(tops, key=lambda top: top.value + 1e-6 * top.converged)
    return _climb(best.last, tol, tick) if tol < _ROUGH_TOL else best


def _scores_at(system: System, lengths: Float[np.ndarray, " K"]) -> Scores:
    axes = Axes(np.eye(len(lengths)), lengths)
    return scores(Fit(system, axes.root), axes)


def _climb(here: Scores, tol: float, tick: Callable[[], object]) -> Maximum:
    system = here.fitted.system
    for _ in range(_MAX_STEPS):
        tick()
        step, value = _step(here), here.fitted.value
        gain = step @ here.gradient / 2
        # What a variance would gain by falling below the least does not count.
        least = here.axes.lengths < 10 * LEAST_ROOT
        floor = 2 * system.counts @ np.where(least, here.axes.lengths**2, 0)
        short = abs(here.precision @ unfolded(system, step)).max() < _SHORT
        if gain < floor + (0.5 if short and tol == _HASTY_TOL else tol):
            last = _moved(here, step)
            root = np.where(last.lengths > 10 * LEAST_ROOT, last.root, 0)
            return Maximum(here, root, *_squares(here, step), value + gain, True)
        # The evidence is a difference of sums as large as those of y alone.
        rounding = 1e-15 * (abs(value) + system.gram[-1, -1] / here.fitted.noise)
        for halving in range(_HALVINGS):
            axes = _moved(here, step / 3**halving)
            with suppress(np.linalg.LinAlgError):
                if (fitted := Fit(system, axes.root)).value > value - rounding:
                    break
        else:
            break
        if fitted.value < value + rounding and gain < 1e-3 and halving:
            break
        here = scores(fitted, axes)
    converged = bool(gain < max(1e-5, 100 * rounding))
    return Maximum(here, here.axes.root, *_squares(here, 0 * step), here.fitted.value, converged)


def _squares(here: Scores, step: Float[np.ndarray, " P"]) -> tuple[float, float]:
    """The noise and the residual after a small step."""
    fitted, fixed = here.fitted, here.fitted.system.fixed
    ratio = np.exp(-step @ here.explained)
    residual = (fitted.rss - fitted.penalty) * ratio
    return fitted.noise * (ratio if fixed.noise is None else 1), residual


def unfolded(system: System, x: Float[np.ndarray, "*batch P"]) -> Float[np.ndarray, "*batch K K"]:
    (i, j), A = system.entries, np.zeros((*x.shape[:-1], *system.pattern.shape))
    A[..., i, j] = A[..., j, i] = x
    return A


def by_cell(
    system: System, A: np.ndarray, function: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """A function of each cell's eigenvalues, for any batch of symmetric matrices."""
    diagonal, result = np.arange(A.shape[-1]), np.zeros(A.shape)
    result[..., diagonal, diagonal] = function(A[..., diagonal, diagonal])
    for cell in (cell for cell in system.cells if cell.stop - cell.start > 1):
        sizes, turn = np.linalg.eigh(A[..., cell, cell])
        result[..., cell, cell] = turn * function(sizes)[..., None, :] @ turn.mT
    return result


def _step(here: Scores) -> Float[np.ndarray, " P"]:
    """Newton's step in the covariance, which stiffens toward a variance of 0 as a root's does."""
    system, lengths = here.fitted.system, here.axes.lengths
    moves = unfolded(system, np.eye(len(here.gradient))) / (lengths + lengths[:, None])
    falling = by_cell(system, here.slope, lambda sizes: np.minimum(sizes, 0))
    curvature = here.information - 2 * np.tensordot(falling @ moves, moves, ((1, 2), (1, 2)))
    scale = np.sqrt(np.maximum(abs(curvature.diagonal()), np.finfo(float).tiny))
    sizes, turn = np.linalg.eigh(curvature / scale / scale[:, None])
    return turn @ (here.gradient / scale @ turn / np.maximum(abs(sizes), _RIDGE)) / scale


def level_root(here: Scores) -> Root:
    """The root of the average level's precision."""
    return by_cell(here.fitted.system, here.precision, lambda a: np.sqrt(np.maximum(a, 1e-30)))


def _moved(here: Scores, step: Float[np.ndarray, " P"]) -> Axes:
    """The step is taken in the levels' precision, where for balanced ones it ends at the top."""
    system, (directions, lengths), root = here.fitted.system, here.axes, level_root(here)
    relative = root @ unfolded(system, step) @ root
    relative = by_cell(system, relative, lambda d: np.minimum(d, 30) / np.maximum(1 - d, 0.1))
    inverse = np.linalg.inv(root)
    cov = np.diag(lengths**2) + inverse @ relative @ inverse
    turned = principal(system, cov)
    directions = directions @ turned.directions
    # Rounding must not decide the signs, since the lattice of the integral turns with them.
    signs = np.sign(directions[abs(directions).argmax(0), np.arange(len(lengths))])
    return turned._replace(directions=directions * signs)


def _require_identified(start: Scores) -> None:
    fitted, system = start.fitted, start.fitted.system
    unknown = _unknown(fitted, _UNKNOWN)
    for size in _LARGE_ROOTS:
        if unknown.any():
            with suppress(np.linalg.LinAlgError):
                unknown &= _unknown(Fit(system, size * np.eye(len(unknown))), _UNKNOWN_IF_LARGE)
    if unknown.any():
        raise Unidentified(unknown, noise=False)

    # If the terms can stand in for the noise, it takes all the information of some sum of them.
    if system.saturating.any():
        taken = np.outer(start.explained, start.explained) * fitted.rss / (2 * fitted.noise)
        scale = np.sqrt(abs(start.information + taken).diagonal()) + np.finfo(float).tiny ** 0.25
        regular = not _singular(system, start.information + taken, scale, 1e-6).any()
        if regular and (unknown := _singular(system, start.information, scale, _UNKNOWN)).any():
            raise Unidentified(unknown, noise=True)


def _unknown(fitted: Fit, least: float) -> Bool[np.ndarray, " K"]:
    """For made-up y, the average information is singular just where the expected one is."""
    system, rng = fitted.system, np.random.default_rng(0)
    count = max(system.pattern.sum(1).max(), 1 if len(fitted.mean) > _MANY_WEIGHTS else 4)
    made_up = (fitted.explained(rng.normal(size=len(fitted.mean))) for _ in range(count))
    information = np.sum([gram(fitted, u) for u in made_up], 0)
    return _singular(system, information, np.sqrt(system.counts[system.entries[0]]), least)


def _singular(
    system: System, information: np.ndarray, scale: np.ndarray, least: float
) -> Bool[np.ndarray, " K"]:
    """The effects that have a part in a direction without information."""
    (i, j), (sizes, turn) = system.entries, np.linalg.eigh(information / scale / scale[:, None])
    involved = (turn[:, sizes < least] ** 2).sum(1) > 1e-4
    return np.isin(np.arange(len(system.counts)), [i[involved], j[involved]])
