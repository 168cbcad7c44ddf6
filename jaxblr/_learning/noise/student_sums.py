"""The Student-t that stands for a normal plus a sum of Student-t shocks.

That is a normal with the random variance V = 1 - share + share mean(1 / w), where each w is a
chi-squared over its dof. The moments of V of order 1/8 and 1/4 follow from its Laplace transform,
and exist for every dof from 1 on. The Student-t has the same two.
"""

from functools import lru_cache

import numpy as np
from jaxtyping import Float
from scipy import interpolate, special

Values = Float[np.ndarray, " P"]

_ORDERS = np.array([0.125, 0.25])
_ROOT_SHARES, _LOG_COUNTS = np.linspace(0, 1, 41), np.linspace(0, 1, 41) ** 2 * 20
_STEP = 0.5
_TIMES = np.exp(np.arange(-90, 12, _STEP))  # the arguments of the Laplace transform


def fitted(dof: float, shares: Values, counts: Values) -> tuple[Values, Values]:
    """The scale, and 1 over the degrees of freedom. The squared scales of the parts add up to 1."""
    points = np.sqrt(np.clip(shares, 0, 1)), np.clip(np.log(counts), 0, _LOG_COUNTS[-1])
    log_scale, inverse = _table(dof)(points).T
    return np.exp(log_scale), inverse


def _log_moments(dof: Values) -> Float[np.ndarray, "2 P"]:
    """Of a single 1 / w."""
    return np.log(
        (dof / 2) ** _ORDERS[:, None] / special.poch(dof / 2 - _ORDERS[:, None], _ORDERS[:, None])
    )


@lru_cache(8)
def _table(dof: float) -> interpolate.RegularGridInterpolator:
    logs = np.sinh(np.arange(-6, 3, 0.02)) / np.sqrt(dof)  # of w
    masses = special.softmax(dof / 2 * (logs - np.exp(logs)) + np.log(np.gradient(logs)))
    lost = np.log(-np.expm1(-np.outer(_TIMES, np.exp(-logs))) @ masses)  # log(1 - transform)
    one = interpolate.CubicSpline(
        np.log(_TIMES), np.log(-np.log1p(-np.exp(lost).clip(0, 1 - 1e-15)))
    )

    shares, counts = _ROOT_SHARES[:, None, None] ** 2, np.exp(_LOG_COUNTS)[:, None]
    each = shares * _TIMES / counts
    shocks = np.where(each > _TIMES[0], np.exp(one(np.log(np.maximum(each, _TIMES[0])))), each)
    apart = np.expm1(-_TIMES) - np.expm1(-(1 - shares) * _TIMES - counts * shocks)
    kernel = _STEP * _ORDERS / special.gamma(1 - _ORDERS) * _TIMES[:, None] ** -_ORDERS
    low, high = np.moveaxis(np.log1p(apart @ kernel), -1, 0)

    inverses = np.linspace(0, 1.2, 241)
    known = np.pad(_log_moments(1 / inverses[1:]), ((0, 0), (1, 0)))
    inverse = np.interp(high - 2 * low, known[1] - 2 * known[0], inverses)
    log_scale = (high - np.interp(inverse, inverses, known[1])) / (2 * _ORDERS[1])
    values = np.dstack([log_scale, inverse])
    return interpolate.RegularGridInterpolator(
        (_ROOT_SHARES, _LOG_COUNTS), values, bounds_error=False
    )
