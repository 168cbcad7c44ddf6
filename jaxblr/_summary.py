"""Sufficient statistics of data, whose size does not depend on the number of rows."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from . import _display, _inputs, _sharded
from ._inputs import Input
from ._kernels import choice, triangle, wide
from ._kernels.householder import by_householder
from ._kernels.pair import PAIR_EPS, Pair, join, split
from ._kernels.program import Kernel, Launch
from ._kernels.rows import Rows
from ._kernels.triangle import Rest, Triangle
from ._result import Batchable, pytree, require_one, static
from ._status import Status, nan_unless, report, worst

# The prior and the noise are not known yet, so the fast route must be good enough for any.
_TOLERANCE = 1e-9


@pytree
class Summary(Batchable):
    """All that a fit needs of some data. Made by `summarize` and `merge`, used by `condition`.

    Attributes:
        status: A `Status`.
    """

    # The triangular form of the data: see `_kernels.triangle`.
    _R: Pair  # (D, D)
    _z: Pair  # (D, K)
    _residual: Pair  # (K,): the root of rss, which has the range of y
    _slack: Rest  # zeros, which carry the derivatives of cross and rss
    _count: Pair
    _log_weight: Pair
    status: Int[Array, "*batch"]
    _outputs: tuple[int, ...] = static()  # the shape of a row of y

    @property
    def count(self) -> Float[Array, "*batch"]:
        """The number of rows, as a float."""
        return self._count.high

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.status.shape

    @_display.if_concrete
    def __repr__(self) -> str:
        rows, d = np.nansum(self.count, dtype=float), self._z.high.shape[-2]
        return _display.title(self, f"{rows:,.10g} rows", f"{d} features")


Data = Rows | tuple[Summary, ...]


class Opened(NamedTuple):
    """Data of either kind as the kernels take it."""

    rows: Rows
    rest: Rest | None
    n: Float[Array, ""]  # how many rows exist behind them
    log_weight: Float[Array, ""]
    status: Int[Array, ""] | int
    eps: Float[Array, ""] | float  # the relative error that the rows come with


def opened(data: Data) -> Opened:
    if isinstance(data, Rows):
        return Opened(data, None, *data.tally(), Status.OK, 0.0)

    def stacked(field: str) -> Array:
        return jnp.stack([join(getattr(summary, field)) for summary in data])

    slack = jax.tree.map(lambda *a: jnp.stack(a).astype(float).sum(0), *(s._slack for s in data))
    count = stacked("_count").sum()
    paired = any(summary._R.low is not None for summary in data)
    return Opened(
        Rows(jnp.concatenate(stacked("_R")), jnp.concatenate(stacked("_z"))),
        slack._replace(rss=slack.rss + (stacked("_residual") ** 2).sum(0)),
        count,
        stacked("_log_weight").sum(),
        jnp.stack([summary.status for summary in data]).max(),
        # In float64, each row may have been a merge, which rounded the summary once more.
        PAIR_EPS if paired else jnp.minimum(PAIR_EPS, 2.0**-53 * (4 + jnp.sqrt(count))),
    )


def sizes(data: Data) -> tuple[int, int, int]:
    """The numbers of rows, features and outputs that the kernels will see."""
    if isinstance(data, Rows):
        return len(data.X), data.X.shape[1], math.prod(data.y.shape[1:])
    d, k = data[0]._z.high.shape
    return d * len(data), d, k


def summarize(
    X: Input,
    y: Input,
    *,
    weights: Input | None = None,
    mask: Input | None = None,
    mesh: Mesh | None = None,
) -> Summary:
    """Reduce data to a `Summary`. The arguments are those of `fit`.

    With a `mesh`, each of its devices summarises a share of the rows, and only summaries cross
    between them. That also happens by itself if the rows of X are visibly sharded.
    """
    rows, outputs = _inputs.rows(X, y, weights, mask)
    _sharded.require_mesh(mesh)
    return _reported(reduced(rows, outputs, mesh), lambda: _inputs.bad_rows(rows))


def reduced(rows: Rows, outputs: tuple[int, ...], mesh: Mesh | None = None) -> Summary:
    return _summarize(local(rows, outputs, mesh), outputs)


def local(rows: Rows, outputs: tuple[int, ...], mesh: Mesh | None = None) -> Data:
    """The rows if they are in one place, and otherwise a summary from each device."""
    sharding = _sharded.of_rows(rows.X, mesh)
    return rows if sharding is None else _sharded.by_device(_summarize, rows, sharding, outputs)


def merge(*summaries: Summary) -> Summary:
    """The summary of all the rows behind the given ones. Order and grouping do not matter.

    To pool the members of a small batch, call `merge(*batch)`.
    """
    if not summaries:
        raise ValueError("merge needs at least one summary.")
    for summary in summaries:
        require_one("summary", summary, Summary, "merge")
    shapes = [(sizes((summary,))[1], summary._outputs) for summary in summaries]
    if len(set(shapes)) > 1:
        found = " and ".join(f"{d} features with rows of y of shape {k}" for d, k in set(shapes))
        raise ValueError(f"The summaries must have the same features and outputs, got {found}.")
    return _reported(_summarize(summaries, summaries[0]._outputs), lambda: None)


def discount(summary: Summary, factor: Input) -> Summary:
    """Forget: multiply every sum by `factor`, the count included.

    That raises the likelihood of the rows to the power `factor` and leaves the prior whole, so
    `merge(discount(summary, 0.99), new)` remembers about the last 100 steps, and a weight that
    is no longer observed returns to its prior. The result keeps the dtype of `summary`.
    """
    require_one("summary", summary, Summary, "discount")
    factor = _inputs.shaped("factor", factor, "a scalar", ())
    problem = "negative or not finite. Use a number from 0 (forget all) to 1 (forget nothing)"
    culprit = lambda: _inputs.first_bad("factor", ~((factor >= 0) & (factor < math.inf)), problem)
    return _reported(_discount(summary, factor), culprit)


def _reported(summary: Summary, culprit: Any) -> Summary:
    report(summary.status, culprit)
    return summary


@partial(jax.jit, static_argnames=("outputs", "dtype"))
def _summarize(data: Data, outputs: tuple[int, ...], dtype: Any = None) -> Summary:
    # Merges pile up by the thousand, and with them any error, so they always go with care.
    kernel = Kernel(_careful, _fast, _chunk) if isinstance(data, Rows) else Kernel(_careful)
    return wide.run(kernel, data, outputs=outputs, dtype=dtype or _inputs.result_dtype(data))


@jax.jit
def _discount(summary: Summary, factor: Float[Array, ""]) -> Summary:
    return wide.run(Kernel(_discounted), summary, factor, dtype=summary.count.dtype)


def _discounted(_: Launch, summary: Summary, factor: Float[Array, ""], dtype: Any) -> Summary:
    valid, big = (factor >= 0) & (factor < jnp.inf), choice.largest(dtype)
    factor = factor.astype(jnp.float64) * nan_unless(valid)
    R, z, residual = (
        join(a) * jnp.sqrt(factor) for a in (summary._R, summary._z, summary._residual)
    )
    x_norms, y_norms = (R * R).sum(0), (z * z).sum(0) + residual**2

    def faded(a: Array, norms: Array) -> Pair:
        # A column that is no longer observed decays for ever. Drop it before it underflows.
        return split(a - lax.stop_gradient(jnp.where(norms < 4 / big**2, a, 0)), dtype)

    storable = (x_norms < big**2).all() & (y_norms < big**2).all()
    return Summary(
        faded(R, x_norms),
        faded(z, y_norms),
        faded(residual, y_norms),
        jax.tree.map(lambda a: (a * factor).astype(dtype), summary._slack),
        split(join(summary._count) * factor, dtype),
        split(join(summary._log_weight) * factor, dtype),
        worst(summary.status, valid=valid, accurate=storable),
        summary._outputs,
    )


def _chunk(launch: Launch, rows: Rows, **_: Any) -> int:
    return choice.chunk_for(launch, *sizes(rows), 1, choice.shares_gram(launch))


def _fast(launch: Launch, rows: Rows, **static: Any) -> tuple[Summary, Bool[Array, ""]]:
    algebra = choice.algebra_for(launch, *sizes(rows))
    gram = algebra.gram(rows, launch.cpu, choice.shares_gram(launch))
    form, trusted = from_gram(algebra, gram, choice.rounding(len(rows.X)), static["dtype"])
    return _store(form, opened(rows), jnp.int32(Status.OK), **static), trusted


def from_gram(algebra: Any, gram: Any, error: Any, dtype: Any) -> tuple[Triangle, Bool[Array, ""]]:
    """The triangular form, and whether it can be trusted if the sums have that relative error."""
    form = triangle.by_cholesky(algebra, gram, None, None)
    how = triangle.sensitivity(algebra, form.R, algebra.solve(form.R, form.z), form, None)
    form = jax.tree.map(algebra.pack, form)
    trusted = how.condition <= choice.max_condition(error, len(form.R), _TOLERANCE, dtype)
    trusted &= (error * how.magnitude <= _TOLERANCE * form.rss).all()
    return form, trusted & _storable(form, dtype)


def _careful(launch: Launch, data: Data, **static: Any) -> Summary:
    source = opened(data)
    form = by_householder(source.rows, source.rest, None, launch.cpu, static["dtype"])
    return checked(form, source, **static)


def checked(form: Triangle, source: Opened, outputs: tuple[int, ...], dtype: Any) -> Summary:
    """A summary with the status that its form deserves."""
    status = worst(source.status, valid=form.finite(), accurate=_storable(form, dtype))
    spoil = nan_unless(status != Status.INVALID_INPUT)
    form = jax.tree.map(lambda a: a * spoil, form)
    return _store(form, source._replace(n=source.n * spoil), status, outputs, dtype)


def _storable(form: Triangle, dtype: Any) -> Bool[Array, ""]:
    norms, big = jnp.concatenate([form.x_norms, form.y_norms]), choice.largest(dtype) ** 2
    return ((norms == 0) | ((norms > 1 / big) & (norms < big))).all()


def _store(
    form: Triangle, source: Opened, status: Int[Array, ""], outputs: tuple[int, ...], dtype: Any
) -> Summary:
    rss = lax.stop_gradient(form.rss)
    slack = Rest(jnp.zeros_like(form.z) if form.cross is None else form.cross, form.rss - rss)
    return Summary(
        split(form.R, dtype),
        split(form.z, dtype),
        split(jnp.sqrt(rss), dtype),
        wide.cast(slack, dtype),
        split(source.n, dtype),
        split(source.log_weight, dtype),
        status,
        outputs,
    )
