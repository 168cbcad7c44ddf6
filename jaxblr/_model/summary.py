"""Sufficient statistics of data, whose size does not depend on the number of rows."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from .._base import display
from .._base.inputs import surely
from .._base.pair import Precise, array_type, leading, pair_type
from .._base.pytree import Batchable, pytree, static
from .._base.rows import Rows, Sizes
from .._base.status import Status
from . import accuracy

ARITHMETIC = (
    "This summary is a sum or an average of summaries, which means nothing. Combine them with "
    "merge(a, b), merge(batch, axis=0) or merge(summary, axis_name=...)."
)


@pytree
class Summary(Batchable):
    """All that a fit needs of some data. Made by `summarize` and `merge`, used by `condition`.

    It holds factors and not sums, so only `merge` can combine summaries.
    """

    # The weighted sum of squares at w is |z - R w|² + residual².
    _R: Precise  # (D, D)
    _z: Precise  # (D, K)
    _residual: Precise  # (K,): stored as a root, which has the range of y. See `common_status`
    # Zeros, which carry the derivatives that R and z cannot: see `derivatives.summary`.
    _cross: Precise  # (D, K)
    _rss: Precise  # (K,)
    _count: Precise
    _log_weight: Precise  # the sum of the rows' log weights
    # The relative error of the columns: from storage, and from dropping nearly dependent ones.
    _error: Float[Array, "*batch"]
    _status: Int[Array, "*batch"]
    # It is 1, so that adding summaries leaves a trace. Averaging them turns it into a float.
    _copies: Int[Array, "*batch"]
    _outputs: tuple[int, ...] = static()  # the shape of a row of y

    @property
    def count(self) -> Float[Array, "*batch"]:
        """The number of rows, as a float."""
        return self._count.high

    @property
    def status(self) -> Int[Array, "*batch"]:
        """A `Status`. The sum or the average of summaries is `INVALID_INPUT`."""
        intact = self._intact()
        if not isinstance(intact, jax.core.Tracer) and intact.all():
            return self._status
        return jnp.where(intact, self._status.astype(jnp.int32), Status.INVALID_INPUT)

    def _intact(self) -> Any:
        """Whether no arithmetic was done on the leaves. All zeros are the summary of no rows."""
        copies, count = self._copies, leading(self._count)
        if not np.issubdtype(copies.dtype, np.integer):
            return np.zeros(copies.shape, bool)
        if surely(copies, 1):
            return np.True_
        return (copies == 1) | ((copies == 0) & (count == 0))

    def _checked(self) -> "Summary":
        """The summary with the stored status, which is all that a kernel reads, made true."""
        status, residual = self.status, self._residual
        if status is not self._status and leading(residual).shape[-1] > 1:
            # Arithmetic spoils every output, and not only those that were lost before it.
            spoilt = jnp.where(self._intact()[..., None], residual.high, jnp.nan)
            residual = residual._replace(high=spoilt)
        return dataclasses.replace(self, _status=status, _residual=residual)

    @property
    def _cause(self) -> str:
        intact = self._intact()
        return "" if isinstance(intact, jax.core.Tracer) or intact.all() else ARITHMETIC

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self._status.shape

    @display.if_concrete
    def __repr__(self) -> str:
        rows, d = np.nansum(np.asarray(self.count), dtype=float), self._z.high.shape[-2]
        return display.title(self, f"{rows:,.10g} rows", f"{d} features")


def common_status(summary: Summary) -> Int[Array, "*batch"]:
    """The status of the outputs that are not lost.

    An invalid summary keeps the outputs that are OK, if it has any. The rest have NaN residuals.
    """
    lost = jnp.isnan(leading(summary._residual))
    if lost.shape[-1] == 1:
        return summary._status
    return jnp.where(lost.any(-1) & ~lost.all(-1), jnp.int32(Status.OK), summary._status)


def statuses(summary: Summary) -> Int[Array, "*batch K"]:
    """The status of each output."""
    lost = jnp.isnan(leading(summary._residual))
    return jnp.where(lost, jnp.int32(Status.INVALID_INPUT), common_status(summary)[..., None])


def summary_type(d: int, outputs: tuple[int, ...], dtype: DTypeLike, *batch: int) -> Summary:
    """The declaration of a summary among an operation's results."""
    k = outputs or (1,)
    pairs = (pair_type((*batch, *s), dtype) for s in [(d, d), (d, *k), k, (d, *k), k, (), ()])
    array = partial(array_type, batch)
    fields: Any = *pairs, array(dtype), array(jnp.int32), array(jnp.int32), outputs
    return Summary(*fields)


Data = Rows | tuple[Summary, ...]


def sizes(data: Data) -> Sizes:
    """The numbers of rows, features and outputs that an operation will see."""
    if isinstance(data, Rows):
        return data.sizes
    d, k = leading(data[0]._z).shape
    return Sizes(d * len(data), d, k)


def has_gaps(data: Data) -> bool:
    return isinstance(data, Rows) and data.has_gaps


class Observations(NamedTuple):
    """Data of either kind inside an operation. The rows of a summary are [R z]."""

    rows: Rows
    rss: Float[Array, " K"]  # with `cross`, what the rows leave out: see `Problem`
    cross: Float[Array, "D K"]
    n: Float[Array, ""]  # how many rows exist behind them
    log_weight: Float[Array, ""]
    status: Int[Array, ""] | int  # an output that is invalid by itself has a NaN rss instead
    error: Float[Array, ""] | float  # the relative error that the rows come with


def observations(data: Data) -> Observations:
    if isinstance(data, Rows):
        _, d, k = data.sizes
        return Observations(data, jnp.zeros(k), jnp.zeros((d, k)), *data.tally(), Status.OK, 0.0)
    return stacked(jax.tree.map(lambda *leaves: jnp.stack(leaves), *data))


def stacked(s: Summary) -> Observations:
    """Those behind all the members of a batch of summaries."""
    error = accuracy.summary_error(s._error.max().astype(float), s._count.sum())
    return Observations(
        Rows(jnp.concatenate(s._R), jnp.concatenate(s._z)),
        (s._residual**2 + s._rss).sum(0),
        s._cross.sum(0),
        s._count.sum(),
        s._log_weight.sum(),
        common_status(s).max(),
        jax.lax.stop_gradient(error),
    )
