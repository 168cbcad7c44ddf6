"""How much of y a fit explains."""

import numpy as np
from jaxtyping import Float

from .estimates import Estimates
from .table_data import TableData


def total(data: TableData, intercept: bool, each: bool) -> Float[np.ndarray, "*G"]:
    """The weighted sum of squares of y, about its mean if there is an intercept."""
    if each:
        return (data.groups.z[:, intercept:] ** 2).sum(1) + data.groups.residual**2
    return (data.triangle()[intercept:, -1] ** 2).sum()


def residual(data: TableData, fits: Estimates, each: bool) -> Float[np.ndarray, "*G"]:
    """The weighted sum of squares that the groups' mean weights leave."""
    groups = data.groups
    means = fits.weights.marginals(np.arange(len(groups.R)))[0].copy()
    means[:, 0] -= data.origin
    squares = ((groups.z - np.vecdot(groups.R, means[:, None])) ** 2).sum(1) + groups.residual**2
    # The shared rows are 0 in the varying columns, so any group's weights serve.
    return squares if each else squares.sum() + ((data.shared @ np.append(means[0], -1)) ** 2).sum()
