"""What each effect would show if its levels were the model's only weights."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import optimize

# Log variances, in units of the noise at the average level. An outlier can make that one huge.
_GRID = np.arange(-4.0, 60, 3)
_MANY_LEVELS = 2000  # these leave no doubt about the order of magnitude


class OneWay(NamedTuple):
    sizes: Float[np.ndarray, " G"]  # each level's z'z, which is 1 on average
    sums: Float[np.ndarray, " G"]  # its z'y

    def effective_levels(self, variance: float) -> float:
        """How many balanced levels would tell this variance as well."""
        precisions = self.sizes / (1 + variance * self.sizes)
        return float(precisions.sum() ** 2 / (precisions**2).sum())

    def best(self, total: float, rows: float) -> tuple[float, float]:
        """The likeliest variance over the noise's, and that noise. `total` is y'y."""
        squares = self.sums**2

        def fitted(x: float) -> tuple[float, float]:
            spread = 1 + np.exp(x) * self.sizes
            rss = max(total - np.exp(x) * (squares / spread).sum(), 1e-6 * total)
            return np.log(spread).sum() + rows * np.log(rss), rss / rows

        bounds = _GRID[0], 20.0
        if len(self.sizes) < _MANY_LEVELS:
            start = min(_GRID, key=fitted)
            bounds = start - 3, start + 3
        x = optimize.minimize_scalar(
            lambda x: fitted(x)[0], bounds=bounds, options={"xatol": 1e-3}
        ).x
        return float(np.exp(x)), fitted(x)[1]


def guess(
    effects: list[OneWay], total: float, rows: float, noise: float | None
) -> Float[np.ndarray, " K"]:
    """A root's diagonal, from which to start."""
    ratios, noises = np.transpose([effect.best(total, rows) for effect in effects])
    left = max(total / rows - (total / rows - noises).sum(), 0.3 * noises.min())
    return np.sqrt(np.maximum(ratios * noises / (noise or left), 0.1))
