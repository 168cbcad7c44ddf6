"""All that a model keeps of its rows: a few rows with the same sums of squares, in NumPy."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import narwhals as nw
import numpy as np
from jaxtyping import Bool, Float, Int

from .._backend.padding import bucket, resized
from .._base.pair import Pair
from .._base.rows import Rows
from .._base.status import Status
from .._model.summarize import by_group, of_data
from .._model.summary import Summary
from . import dependence, key_order
from . import table as tables
from .dependence import triangle
from .design import Chunk, Design
from .table import Frame

Ids = Int[np.ndarray, " N"]
Varying = Int[np.ndarray, " H"]  # the columns for which each group keeps a row

_BLOCK = 2**19  # the numbers that are factorised at a time


class Triangles(NamedTuple):
    """Each group's weighted sum of squares at w is |z - R w|² + residual²."""

    R: Float[np.ndarray, "G H D"]
    z: Float[np.ndarray, "G H"]
    residual: Float[np.ndarray, " G"]
    count: Float[np.ndarray, " G"]  # type: ignore[assignment]
    log_weight: Float[np.ndarray, " G"]
    error: Float[np.ndarray, " G"]  # as in `Summary`
    status: Int[np.ndarray, " G"]

    @property
    def whole(self) -> bool:
        return self.R.shape[1] == self.R.shape[2]

    def members(self, ids: Ids | slice) -> "Triangles":
        return Triangles._make(a[ids] for a in self)

    def blocks(self) -> list[slice]:
        """Runs of groups that are small enough to copy."""
        step = 1 + _BLOCK // self.R[0].size
        return [slice(start, start + step) for start in range(0, len(self.R), step)]

    def put(self, ids: Ids, new: "Triangles") -> None:
        for mine, theirs in zip(self, new):
            mine[ids] = theirs

    def rows(self) -> Float[np.ndarray, "G H D+1"]:
        """Of [X y], without the residual."""
        return np.dstack([self.R, self.z])

    def padded(self, count: int) -> "Triangles":
        """With empty groups up to a shared length of at least `count`."""
        return Triangles._make(resized(a, bucket(count)) for a in self)

    def summaries(self) -> Summary:
        """They must be whole."""
        z, residual = self.z[..., None], self.residual[:, None]
        parts = self.R, z, residual, *map(np.zeros_like, (z, residual)), self.count, self.log_weight
        rest = self.error, self.status, np.ones_like(self.status), ()
        return Summary(*(Pair(a, None) for a in parts), *rest)  # type: ignore[call-arg, arg-type]


# Each group's rows, and those of [X y] that the groups share.
Reduced = tuple[Triangles, Float[np.ndarray, "N D+1"]]


def triangles_of(batch: Summary, count: int | None = None) -> Triangles:
    """Of the first members of a batch in float64."""
    batch = first(batch, count)
    parts: Any = batch._R.high, batch._z.high[..., 0], batch._residual.high[:, 0], batch.count
    return Triangles._make([*parts, batch._log_weight.high, batch._error, batch.status])


def first(batch: Any, count: int | None) -> Any:
    return jax.tree.map(lambda a: np.asarray(a)[:count], batch)


class TableData(NamedTuple):
    """If only some weights vary, a group keeps only as many rows, and all groups share the rest."""

    groups: Triangles
    shared: Float[np.ndarray, "N D+1"]  # rows of [X y] that are 0 in the varying columns
    checksum: int  # of the responses and the weights, in any order
    origin: float  # it was subtracted from y, and belongs to the intercept

    def triangle(self) -> Float[np.ndarray, "D+1 D+1"]:
        """Rows with the Gram matrix of the whole table's [X y]."""
        groups, width = self.groups, self.shared.shape[1]
        residual = np.zeros((width, width))  # square, so that there are enough rows
        residual[-1, -1] = np.linalg.norm(groups.residual)
        top = np.vstack([self.shared, residual])
        for block in groups.blocks():
            top = triangle(np.vstack([top, groups.members(block).rows().reshape(-1, width)]))
        return top

    def agrees(self, checksum: int, cross: Float[np.ndarray, " D"]) -> bool:
        """Whether some rows have these responses and weights, and the same X'Wy."""
        top = self.triangle()
        norms, gap = np.linalg.norm(top, axis=0), cross - top[:, -1] @ top[:, :-1]
        return (
            checksum % 2**64 == self.checksum and (abs(gap) <= 1e-10 * norms[:-1] * norms[-1]).all()
        )

    def with_columns(self, kept: Bool[np.ndarray, " D"]) -> "TableData":
        """The data of a model that has only some of the columns."""
        if kept.all():
            return self
        groups = self.groups._replace(R=self.groups.R[..., kept])
        if self.groups.whole:
            groups = _with_rows(groups, groups.rows())
        return self._replace(groups=groups, shared=triangle(self.shared[:, [*kept, True]]))


def read(
    design: Design,
    df: Frame,
    live: Bool[np.ndarray, " N"],
    by: tuple[str, ...],
    weights: str | None,
    varying: Varying,
    origin: float,
) -> tuple[Frame, TableData]:
    """The keys of the groups, and their data."""
    group, keys = tables.groups(df, by, live)
    rows, d = np.flatnonzero(live), len(design.terms)
    if by and len(rows) > design.chunk_length():  # in this order, few groups span two chunks
        order = np.argsort(group, kind="stable")
        rows, group = rows[order], group[order]
    total, shared = _empty(group.max() + 1, len(varying), d), np.zeros((0, d + 1))
    checksum, start = 0, 0
    for chunk in design.chunks(df, rows, True, weights):
        ids, start = group[start:][: len(chunk.X)], start + len(chunk.X)
        new, rest = _reduced(chunk, origin, ids - ids.min(), varying)
        more = _add(total, np.arange(ids.min(), ids.max() + 1), new, varying)
        shared = triangle(np.vstack([shared, rest, more]))
        checksum += checksum_of(chunk)
    if (total.status == Status.INVALID_INPUT).any():
        raise ValueError("The table has numbers whose squares overflow. Rescale its columns.")
    return keys, TableData(total, shared, checksum % 2**64, origin)


def checksum_of(chunk: Chunk) -> int:
    """A sum of hashes of the rows' responses and weights, modulo 2^64."""
    assert chunk.y is not None
    weights, bits = np.ones(len(chunk.y)) if chunk.weights is None else chunk.weights, np.uint64(0)
    for values in chunk.y, weights:
        bits ^= (values[weights != 0] + 0.0).view(np.uint64)
        for _ in range(2):
            bits = (bits ^ bits >> 32) * np.uint64(0x9E3779B97F4A7C15)
    return int(np.sum(bits))


def combined(
    keys: Frame, old: TableData, new_keys: Frame, new: TableData, varying: Varying
) -> tuple[Frame, TableData]:
    """The data of both, with the new groups among the old in the order of their keys."""
    places, ids = np.zeros(1, int), np.zeros(1, int)
    if keys.columns:
        keys, places, ids = united(keys, new_keys)
    total = _empty(max(places.max(), ids.max()) + 1, *old.groups.R.shape[1:])
    total.put(places, old.groups)
    shared = np.vstack([old.shared, new.shared])
    for block in new.groups.blocks():
        more = _add(total, ids[block], new.groups.members(block), varying)
        shared = triangle(np.vstack([shared, more]))
    return keys, TableData(total, shared, (old.checksum + new.checksum) % 2**64, old.origin)


def united(old: Frame, new: Frame) -> tuple[Frame, Ids, Ids]:
    """The keys of both in order, and the places of the old and of the new ones among them."""
    ids, keys = key_order.match(new, old), old
    if (fresh := np.flatnonzero(ids < 0)).size:
        keys, ids[fresh] = _stacked(old, new[fresh]), len(old) + np.arange(len(fresh))
    places, keys = tables.groups(keys, keys.columns)
    return keys, places[: len(old)], places[ids]


def _stacked(old: Frame, new: Frame) -> Frame:
    """Both tables of keys, in the library of the first."""
    try:
        if new.implementation != old.implementation:
            new = nw.from_dict(new.to_dict(as_series=False), backend=old.implementation)
        if old.implementation.is_pandas_like():
            both = nw.concat([old, new])
        elif old.implementation.is_pyarrow():
            pa = key_order.pyarrow()
            roomy = lambda t: pa.dictionary(pa.int32(), t.value_type, t.ordered)
            types = [
                (f.name, roomy(f.type) if hasattr(f.type, "ordered") else f.type)
                for f in old.to_native().schema
            ]
            both = nw.concat(
                [nw.from_native(t.to_native().cast(pa.schema(types))) for t in (old, new)]
            )
        else:
            both = nw.concat([old, new.with_columns(new[n].cast(t) for n, t in old.schema.items())])
        # A cast that changed a key would put its rows in the wrong group.
        if (key_order.match(new, both) == len(old) + np.arange(len(new))).all():
            return both
    except Exception as error:  # each library has its own
        cause: Any = error
    else:
        cause = None
    raise TypeError(
        f"The new keys in {old.columns} do not fit the model's types, {list(old.schema.values())}. "
        "Convert them, or fit the first table with wider types."
    ) from cause


def with_stand_ins(groups: Triangles, unseen: Bool[np.ndarray, "G D"]) -> Triangles:
    """Whole triangles with `dependence.with_stand_ins` for the marked columns."""
    if not len(ids := np.flatnonzero(unseen.any(1))):
        return groups
    old, groups = groups.members(ids), Triangles._make(map(np.array, groups))
    new = _with_rows(old, dependence.with_stand_ins(old.rows(), unseen[ids]))
    groups.put(ids, new._replace(count=old.count + unseen[ids].sum(1)))
    return groups


def _with_rows(old: Triangles, rows: Float[np.ndarray, "G M K+1"]) -> Triangles:
    """Whole triangles, with other rows in place of R and z."""
    longer = resized(rows, bucket(len(rows)))
    with jax.enable_x64(True):
        new = triangles_of(_each(longer[..., :-1], longer[..., -1]), len(rows))
    residual, error = np.hypot(new.residual, old.residual), np.maximum(new.error, old.error)
    return old._replace(R=new.R, z=new.z, residual=residual, error=error)


def _empty(count: int, h: int, d: int) -> Triangles:
    totals = (np.zeros(count) for _ in range(4))
    return Triangles._make(
        [np.zeros((count, h, d)), np.zeros((count, h)), *totals, np.zeros(count, np.int32)]
    )


def _reduced(chunk: Chunk, origin: float, ids: Ids, varying: Varying) -> Reduced:
    count, d = int(ids.max()) + 1, chunk.X.shape[1]
    if len(varying) < d and count * d > len(ids):  # whole triangles would outgrow the rows
        weights = np.ones(len(ids)) if chunk.weights is None else chunk.weights
        columns = np.vstack([chunk.X.T, chunk.target(origin)]) * np.sqrt(weights)
        new, live = _eliminated(columns, ids, count, varying), weights > 0
        new.count[:] = np.bincount(ids[live], minlength=count)
        new.log_weight[:] = np.bincount(ids[live], np.log(weights[live]), count)
        return new, triangle(columns.T)
    parts: Iterable[Any] = chunk.X, chunk.target(origin), chunk.weights, np.ones(len(ids), bool)
    rows = Rows(*(resized(a, bucket(len(ids))) for a in parts))
    with jax.enable_x64(True):
        if count == 1:
            batch = jax.tree.map(lambda a: np.asarray(a)[None], of_data(rows, ()))
        else:
            batch = by_group(rows, resized(ids, len(rows.X)), bucket(count), ())
    new = triangles_of(batch, count)
    return _shortened(new, varying) if len(varying) < d else (new, np.zeros((0, d + 1)))


def _shortened(groups: Triangles, varying: Varying) -> Reduced:
    """With a row for each varying column."""
    count, h, d = groups.R.shape
    columns = groups.rows().reshape(-1, d + 1).T.copy()
    new = _eliminated(columns, np.arange(count).repeat(h), count, varying)
    status = np.maximum(groups.status, new.status)
    return groups._replace(R=new.R, z=new.z, status=status), triangle(columns.T)


def _eliminated(
    columns: Float[np.ndarray, "D+1 N"], ids: Ids, count: int, varying: Varying
) -> Triangles:
    """Take from the columns of [X y], in place, what the varying ones explain within each group.

    This is the modified Gram-Schmidt method for all groups at once, so its work and memory are in
    proportion to the rows. It returns what it took, without the counts.
    """
    taken, left = _empty(count, len(varying), len(columns) - 1), list(range(len(columns)))
    if not np.isfinite(np.einsum("ij,ij->", columns, columns)):
        taken.status[:] = Status.INVALID_INPUT
        return taken
    for h, j in enumerate(varying):
        direction = columns[j] / (abs(columns[j]).max() or 1)
        lengths = np.sqrt(np.bincount(ids, direction**2, count))
        direction /= np.where(lengths > 0, lengths, 1)[ids]
        row = np.zeros((len(columns), count))
        for k in left:
            row[k] = np.bincount(ids, direction * columns[k], count)
            columns[k] -= direction * row[k, ids]
        taken.R[:, h], taken.z[:, h], columns[j] = row[:-1].T, row[-1], 0
        left.remove(j)
    return taken


def _add(
    total: Triangles, ids: Ids, new: Triangles, varying: Varying
) -> Float[np.ndarray, "M D+1"]:
    """Merge rows into some groups of `total`, in place. Returns those that the groups share."""
    both, width = np.flatnonzero(total.count[ids] != 0), total.R.shape[2] + 1
    a, b, shared = total.members(ids[both]), new.members(both), np.zeros((0, width))
    total.put(ids, new)
    if not len(both):
        return shared
    if total.whole:
        with jax.enable_x64(True):
            batch = _merged(*(part.padded(len(both)).summaries() for part in (a, b)))
        merged = triangles_of(batch, len(both))
    else:
        stacked = Triangles(
            np.hstack([a.R, b.R]),
            np.hstack([a.z, b.z]),
            np.hypot(a.residual, b.residual),
            a.count + b.count,
            a.log_weight + b.log_weight,
            np.maximum(a.error, b.error),
            np.maximum(a.status, b.status),
        )
        merged, shared = _shortened(stacked, varying)
    total.put(ids[both], merged)
    return shared


_each = jax.jit(jax.vmap(lambda X, y: of_data(Rows(X, y), ())))
_merged = jax.jit(jax.vmap(lambda a, b: of_data((a, b), ())))
