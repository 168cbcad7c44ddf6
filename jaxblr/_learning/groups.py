"""Groups of rows as a model of terms: one term with a level for each group, and β as the rest.

`cpp/learning/groups.h` is the same in C++.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._base.pair import Precise
from .._base.status import Status
from .._linalg import triangular
from .._model.accuracy import POOLING
from .._model.summary import Summary
from .integrated import HALF_CAUCHY
from .terms.frame import Frame, frame, whitened
from .terms.model import Model, Structure

MAX_CORRELATED = 64


def require_few_correlated(varying: int, diagonal: bool) -> None:
    """A full covariance has thousands of entries by then, and the time grows faster still."""
    if varying > MAX_CORRELATED and not diagonal:
        raise ValueError(
            f"{varying:,} weights vary between the groups, and a full covariance takes at most "
            f'{MAX_CORRELATED}. Name fewer in `varying`, or pass cov="diagonal".'
        )


class Pooling(NamedTuple):
    diagonal: bool
    varying: tuple[int, ...]
    reml: bool
    integrate: bool = False
    marginal: bool = False  # whether the evidence is integrated too: see `marginal.py`

    @property
    def structure(self) -> Structure:
        """With nothing varying, one effect whose column is 0 keeps the shapes from being empty."""
        q = len(self.varying) or 1
        require_few_correlated(q, self.diagonal)
        return Structure((1,) * q if self.diagonal else (q,), q, reml=self.reml)


class Groups(NamedTuple):
    """A group's sum of squares at w is |z - R w|² + residual², as in a `Summary`."""

    R: Precise  # (G, H, D), for any number H of rows
    z: Precise  # (G, H, 1)
    residual: Precise  # (G, 1)
    count: Precise  # type: ignore[assignment]  # (G,), with the rows behind `shared`
    log_weight: Precise  # (G,)
    status: Int[Array, " G"]
    shared: Float[Array, "N D+1"] | None = None  # rows [X y] that are 0 in the varying columns
    # A summary's zeros, which carry derivatives.
    cross: Precise | None = None  # (G, D, 1)
    rss: Precise | None = None  # (G, 1)


def groups_of(s: Summary) -> Groups:
    return Groups(
        s._R, s._z, s._residual, s._count, s._log_weight, s._status, None, s._cross, s._rss
    )


def valid(groups: Groups) -> Groups:
    """Inside an operation: with zeros for an invalid group, and for what is absent."""
    good, (g, _, d) = groups.status < Status.IMPROPER, groups.R.shape

    def kept(a: Array | None, *shape: int) -> Array:
        return jnp.zeros((g, *shape)) if a is None else jnp.where(good, a.T, 0).T

    shared = jnp.zeros((0, d + 1)) if groups.shared is None else groups.shared
    parts = {name: kept(getattr(groups, name)) for name in ("R", "z", "residual", "log_weight")}
    zeros = {"cross": kept(groups.cross, d, 1), "rss": kept(groups.rss, 1)}
    return groups._replace(**parts, **zeros, count=kept(groups.count), shared=shared)


def squares(groups: Groups, w: Float[Array, "*G D 1"]) -> Float[Array, " G"]:
    """Each valid group's sum of squares."""
    assert groups.cross is not None and groups.rss is not None
    rows = ((groups.z - groups.R @ w) ** 2).sum((1, 2)) - 2 * (w * groups.cross).sum((1, 2))
    return rows + (groups.residual**2 + groups.rss)[:, 0]


class GroupTerms(NamedTuple):
    groups: Groups  # the `valid` ones
    structure: Structure
    model: Model
    frame: Frame
    spread: Float[Array, "D Q"]  # the term's columns are X times this
    place: Float[Array, "D Q"]  # and the frame's columns times this
    valid: Bool[Array, ""] | bool  # whether a held noise is


def as_terms(groups: Groups, sigma: Array | None, pooling: Pooling) -> GroupTerms:
    groups = valid(groups)
    assert groups.shared is not None and groups.cross is not None and groups.rss is not None
    rows, n = jnp.dstack([groups.R, groups.z]), groups.count.sum()
    d, q, count = rows.shape[2] - 1, pooling.structure.leading, (groups.count > 0).sum()
    residual = jnp.zeros(d + 1).at[d].set(jnp.linalg.norm(lax.stop_gradient(groups.residual)))
    stacked = jnp.vstack([rows.reshape(-1, d + 1), groups.shared, residual])
    units, R = frame(*lax.stop_gradient((stacked, n)))
    # One group says nothing of how groups differ.
    units = units._replace(determined=units.determined & (count > bool(pooling.varying)))
    counts, spread = jnp.full(q, jnp.maximum(count, 1), float), jnp.zeros((d, 1))
    columns = jnp.eye(q)
    if pooling.varying:
        pick = jnp.eye(d)[:, np.array(pooling.varying)]
        columns = whitened(R @ pick, counts[0], pooling.diagonal)
        spread = pick @ triangular.solve(columns, jnp.eye(q))

    Z, rows, cross = groups.R @ spread, units.columns(rows), groups.cross[..., 0] / units.unit
    ZZ, ZX = Z.mT @ Z, (Z.mT @ rows).at[..., d].add(cross @ spread)
    rows, cross = jnp.vstack([rows.reshape(-1, d + 1), units.columns(groups.shared)]), cross.sum(0)
    rest = (groups.residual**2 + groups.rss).sum() / units.unit**2 + POOLING.min_noise * n
    edge = jnp.append(cross @ units.inverse, rest / 2 - cross @ units.centre / units.unit)
    model = Model(
        ZZ,
        ZX,
        gram=(rows.T @ rows).at[d].add(edge).at[:, d].add(edge),
        effect=jnp.zeros(d, int),
        flat=jnp.ones(d, bool),
        n=n,
        spare=jnp.maximum(groups.count - q, 0).sum() - (d - q),
        counts=counts,
        columns=columns,
        signal=ZZ.sum(0) / n if pooling.varying else jnp.diag(counts / n),
        tail=jnp.full(q, HALF_CAUCHY),
        noise=None if sigma is None else (sigma.astype(float) / units.unit) ** 2,
    )
    held = sigma is None or (sigma > 0) & jnp.isfinite(sigma)
    return GroupTerms(groups, pooling.structure, model, units, spread, R @ spread, held)
