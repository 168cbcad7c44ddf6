"""What the rows of pooled groups can say about how those groups differ."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from . import dependence
from .dependence import triangle

_BLOCK = 2**18  # the numbers that are factorised at a time
# One spare row would tell the noise's variance with this variance, in units of its own square.
# A noise that the rows tell less well than that is open.
_ONE_ROW = 2.0
# With this ridge, a variance of which the rows say nothing is far less certain than the limit.
_RIDGE, _LIMIT = 1e-10, 1e5
_APART = 1e4  # an SD between groups, in units of the noise, at which all groups count alike


def varying(R: Float[np.ndarray, "G D D"], intercept: bool) -> Bool[np.ndarray, " D"]:
    """The columns that vary by default: those that two groups can tell from the plainer ones."""
    if dependence.independent(R[:8]).all(1).sum() >= 2:  # most tables show it at once
        return np.ones(R.shape[1], bool)
    order, groups = _plainest_first(R, intercept), np.zeros(R.shape[1], int)
    for block in np.array_split(R, min(len(R), 1 + R.size // _BLOCK)):
        groups[order] += dependence.independent(block[..., order]).sum(0)
        if groups.min() >= 2:
            break
    return groups >= 2


def _plainest_first(R: Float[np.ndarray, "G D D"], intercept: bool) -> Int[np.ndarray, " D"]:
    """The columns in an order that comes from the data, and not from how they were listed.

    After the intercept come those that change within the most groups, and among them those that
    differ least between the groups. So age comes before age times sex, and before the year.
    """
    if not intercept:
        return np.argsort(-R.any(1).sum(0), kind="stable")
    ones, along = R[:, 0, 0], R[:, 0]  # the rest of a triangle holds the centred columns
    within = np.einsum("gij,gij->gj", R[:, 1:], R[:, 1:])
    between = ((along - np.outer(ones, ones @ along / (ones @ ones))) ** 2).sum(0)
    changing = (within > dependence.EXACTLY**2 * along**2).sum(0)
    share = between / np.maximum(between + within.sum(0), np.finfo(float).tiny)
    return np.lexsort([share.round(6), -changing, np.arange(len(share)) > 0])


class Open(NamedTuple):
    """The variances that the rows do not determine."""

    noise: bool
    between: Bool[np.ndarray, " D"]
    means: Bool[np.ndarray, " D"]  # the population's means whose own variance is open

    def require_means(self, terms: Sequence[str]) -> None:
        """An interval of such a mean would be the hyperprior's, and not the data's."""
        if self.means.any():
            raise ValueError(
                f"The terms {_marked(terms, self.means)} use up the differences between the "
                f"groups, so nothing is left to show how much {_marked(terms, self.between)} vary. "
                "Drop the terms that only tell the groups apart, or name others in `varying`, or "
                "fit each group alone, as fit_table does with pool=False."
            )

    def sentence(self, terms: Sequence[str]) -> str:
        """What is open and what to do about it, or ""."""
        names = _marked(terms, self.between)
        if self.noise:
            return (
                "The groups have too few rows to tell the noise from their differences, so sigma_y "
                f"is NaN, and so is the between_std of {names}. Each group's weights and "
                "predictions average over the ways to split the two. Name fewer terms in "
                "`varying`, or give sigma_y."
            )
        if names:
            return (
                f"The rows cannot tell how much {names} vary between groups, so their "
                "between_std is NaN. Leave them out of `varying`."
            )
        return ""


def _marked(terms: Sequence[str], marks: Bool[np.ndarray, " D"]) -> list[str]:
    return [term for term, marked in zip(terms, marks) if marked][:10]


def left_open(
    R: Float[np.ndarray, "G H D"],
    shared: Float[np.ndarray, "N D"],
    rows: float,
    marks: Bool[np.ndarray, " D"],
    diagonal: bool,
    learn_noise: bool,
) -> Open:
    """R and `shared` are as in `TableData`. Their columns must be independent over all the rows."""
    count, q = len(R), marks.sum()
    between = np.zeros(len(marks), bool)
    if not q:
        return Open(False, between, between)
    # Fitting a column's mean uses up the evidence of at most two groups. So if more than two groups
    # for each column have independent varying columns, the rows determine every variance.
    means, noise, enough = between.copy(), False, 2 * len(marks)
    some = R[:: 1 + count // (8 * enough)]
    if dependence.independent(some[..., marks]).all(1).sum() <= enough:
        # The rows as they would count if the groups lay far apart. Otherwise one group with large
        # values would hide what the others show.
        Z = _APART * R[..., marks] @ _whitening(R[..., marks])
        prior = np.broadcast_to(np.eye(q, q + R.shape[2]), (count, q, q + R.shape[2]))
        apart = triangle(np.hstack([prior, np.dstack([Z, R])]))[:, q:, q:]
        uncertainty = _uncertainty(apart, shared, count, marks, diagonal)
        between[marks], means = (v > _LIMIT for v in uncertainty)

    if learn_noise and rows <= count * q + len(marks):  # else some row is spare
        vague = _uncertainty(R, shared, rows, marks, diagonal, True)[0] > _ONE_ROW * (1 + 1e-6)
        if noise := bool(vague[-1]):
            between[marks] |= vague[:-1]
    return Open(noise, between, means)


def _whitening(X: Float[np.ndarray, "*G M D"]) -> Float[np.ndarray, "D D"]:
    return np.linalg.inv(triangle(X.reshape(-1, X.shape[-1])))


def _uncertainty(
    R: Float[np.ndarray, "G M D"],
    shared: Float[np.ndarray, "N D"],
    rows: float,
    marks: Bool[np.ndarray, " D"],
    diagonal: bool,
    learn_noise: bool = False,
) -> tuple[Float[np.ndarray, " V"], Float[np.ndarray, " D"]]:
    """The variances of the estimated variances, with the noise's last, and of those of the means.

    The covariance of y is a sum of matrices A, each times one variance. Where the groups do not
    differ, the Fisher information is tr(P A P B) / 2, for the P that projects out the columns.
    """
    d, q = len(marks), marks.sum()
    unit = lambda V: V / np.linalg.norm(V, axis=1, keepdims=True)
    # In these coordinates the average row of Z has the size 1, so the noise is the unit of all.
    # Each variance multiplies a matrix E there, and `summed` is the sum of a' E b over the groups.
    if diagonal:
        T, each = np.diag(1 / np.linalg.norm(R[..., marks], axis=(0, 1))), np.eye(q)
        summed = lambda a, b: a.transpose(1, 2, 0) @ b.transpose(1, 0, 2)
        paired = lambda a, b: (a * b).sum(0)
    else:
        T, (i, j) = _whitening(R[..., marks]), np.triu_indices(q)
        # Each E has a 1 at (i, j) and another at (j, i), so a product with it picks two entries.
        picked = lambda A: A[i, j] + A[j, i]
        each = 2 * unit(T)[:, i] * unit(T)[:, j]
        summed = lambda a, b: picked(np.tensordot(a, b, (0, 0)).swapaxes(1, 2))
        paired = lambda a, b: picked(summed(a, b).transpose(1, 2, 0)).T

    Z, U = R[..., marks] @ T * np.sqrt(rows), _whitening(np.vstack([R.reshape(-1, d), shared]))
    G, M = Z.mT @ Z, Z.mT @ (R @ U)
    through, whole, cross = summed(M, M), paired(G, G), paired(G, M @ M.mT)
    information = whole - cross - cross.T + np.tensordot(through, through, ((1, 2), (1, 2)))
    # The variance of each least-squares weight is a sum of the variances too.
    means, size = (unit(U) @ through * unit(U)).sum(2).T, whole.diagonal()
    if learn_noise:
        with_noise = np.linalg.trace(summed(Z.mT, Z.mT)) - np.linalg.trace(through)
        information = np.block([[information, with_noise[:, None]], [with_noise, rows - d]])
        size, each = np.append(size, rows), np.pad(each, (0, 1))
        each[-1, -1], means = 1, np.column_stack([means, np.ones(d)])
    cov = np.linalg.inv(information / 2 + np.diag(_RIDGE * np.maximum(size, 1)))
    return (each @ cov * each).sum(1), (means @ cov * means).sum(1)
