"""Cubic splines whose penalty is the integral of their squared second derivative."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg

from .._learning.mixed.blas import tall_times

# The most quantiles of x over which the wiggles are centred, and for each knot made orthogonal.
_CENTRED, _TURNED = 2**15, 32


class Spline(NamedTuple):
    """A straight line, and *wiggles*, whose weights have the penalty of a sum of squares.

    Over the fitted x, the wiggles sum to 0, and are about orthogonal to each other and to the
    line. A periodic spline has no line.
    """

    knots: Float[np.ndarray, " K"]
    coefficients: Float[np.ndarray, "K-2 3*K"]  # of `_pieces`
    mean: float
    period: float | None

    def wiggles(self, x: Float[np.ndarray, " N"]) -> Float[np.ndarray, "K-2 N"]:
        if self.period:
            x = self.knots[0] + (x - self.knots[0]) % self.period
        return tall_times(_pieces(self.knots, x).T, self.coefficients.T).T


def _pieces(
    knots: Float[np.ndarray, " K"], x: Float[np.ndarray, " N"]
) -> Float[np.ndarray, "3*K N"]:
    """Powers of how far x goes into each interval, how far it is beyond each end, and 1.

    A spline is the sum of its gains over the intervals, in which nothing cancels.
    """
    k, pieces = len(knots), np.empty((3 * len(knots), len(x)))
    first, second, third = pieces[:-3].reshape(3, k - 1, -1)
    np.clip(x, knots[:-1, None], knots[1:, None], out=first)
    first -= knots[:-1, None]
    np.multiply(first, first, out=second)
    np.multiply(second, first, out=third)
    pieces[-3], pieces[-2], pieces[-1] = (
        np.minimum(x - knots[0], 0),
        np.maximum(x - knots[-1], 0),
        1,
    )
    return pieces


def learned(text: str, x: Float[np.ndarray, " N"], k: int, period: float | None) -> Spline:
    """The knots are quantiles of the distinct x.

    With a knot at every distinct x it is the smoothing spline, to which more knots add nothing.
    """
    x = np.sort(x % period if period else x)
    # Closer values differ by rounding. Each tie pushes the distinct values after it one place on.
    ties = np.flatnonzero(x[1:] - x[:-1] <= 1e-15 * max(abs(x[0]), abs(x[-1])))
    count, before = len(x) - len(ties), ties - np.arange(len(ties))
    if count < 3:
        raise ValueError(
            f"{text} needs at least 3 distinct values of each column, and has {count}. Use that "
            "column as a plain term."
        )
    places = np.linspace(0, count - (not period), min(k, count + bool(period)))
    ends = np.array([np.floor(places), np.ceil(places)], int)
    below, above = x[(ends + np.searchsorted(before, ends)) % len(x)] + (ends == count) * (
        period or 0
    )
    knots = below + places % 1 * (above - below)

    span = knots[-1] - knots[0]
    units = np.append(
        np.repeat(span ** -np.arange(1.0, 4), len(knots) - 1), [1 / span, 1 / span, 1]
    )
    coefficients = _white(np.diff(knots) / span, bool(period)) * units
    # As pieces, 1 is the last alone, and x has the slope 1 everywhere.
    free, ones = np.zeros((2, len(units))), len(knots) - 1
    free[0, -1], free[1, :ones], free[1, -3:-1] = 1, 1 / span, 1 / span
    free, pieces = free[: 1 if period else 2], _pieces(knots, _quantiles(x, _TURNED * len(knots)))
    coefficients -= np.linalg.lstsq((free @ pieces).T, (coefficients @ pieces).T)[0].T @ free
    coefficients = (
        np.linalg.svd(np.linalg.qr((coefficients @ pieces).T, mode="r"))[2] @ coefficients
    )
    sample = _quantiles(x, _CENTRED)
    totals = sum(_pieces(knots, part).sum(1) for part in np.array_split(sample, 8))
    coefficients[:, -1] -= coefficients @ totals / len(sample)
    return Spline(knots, coefficients, float(x.mean()), period)


def _quantiles(x: Float[np.ndarray, " N"], most: int) -> Float[np.ndarray, " M"]:
    """x must be sorted."""
    return x if len(x) <= most else x[((np.arange(most) + 0.5) * len(x) / most).astype(int)]


def _white(widths: Float[np.ndarray, " K-1"], periodic: bool) -> Float[np.ndarray, "K-2 3*K"]:
    """The coefficients of splines whose second derivatives are orthonormal."""
    k = len(widths) + 1
    overlaps = np.diag(np.append(widths, 0) + np.append(0, widths)) / 3
    overlaps += (np.diag(widths, 1) + np.diag(widths, -1)) / 6
    # The second derivatives at the knots. They are 0 at both ends, or equal there with a mean of 0.
    bends = np.eye(k)[1:-1]
    if periodic:
        ends = np.eye(k)[0] - np.eye(k)[-1]
        bends = linalg.null_space(np.array([ends, overlaps.sum(0)])).T
    bends = linalg.solve_triangular(
        np.linalg.cholesky(bends @ overlaps @ bends.T), bends, lower=True
    )

    start, end = bends[:, :-1], bends[:, 1:]
    slopes = np.pad(np.cumsum(widths * (start + end) / 2, 1), ((0, 0), (1, 0)))
    if periodic:
        slopes -= (slopes[:, :-1] * widths + widths**2 * (start / 3 + end / 6)).sum(
            1, keepdims=True
        )
    outside = slopes[:, :1], slopes[:, -1:], np.zeros((k - 2, 1))
    return np.hstack([slopes[:, :-1], start / 2, (end - start) / (6 * widths), *outside])
