"""All that a model keeps of its rows: a summary for each group, as NumPy arrays."""

import dataclasses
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
from .._model.summary import Summary, summary_type
from . import key_order
from . import table as tables
from .dependence import triangle
from .design import CHUNK, Chunk, Design
from .table import Frame


class Data(NamedTuple):
    keys: Frame  # it has no columns if there are no groups
    summaries: Summary
    checksum: int  # of the responses and the weights, in any order
    origin: float  # it was subtracted from y, and belongs to the intercept

    @property
    def R(self) -> Float[np.ndarray, "G D D"]:
        return self.summaries._R.high

    @property
    def counts(self) -> Float[np.ndarray, " G"]:
        return np.asarray(self.summaries.count)

    def triangles(self) -> Float[np.ndarray, "G D+1 D+1"]:
        """For each group, rows with the Gram matrix of [X y]."""
        (g, d, _), s = self.R.shape, self.summaries
        rows = np.zeros((g, d + 1, d + 1))
        rows[:, :d, :d], rows[:, :d, d:], rows[:, d, d:] = self.R, s._z.high, s._residual.high
        return rows

    def triangle(self) -> Float[np.ndarray, "D+1 D+1"]:
        """The same for the whole table."""
        return triangle(self.triangles().reshape(-1, self.R.shape[1] + 1))

    def agrees(self, checksum: int, cross: Any) -> bool:
        """Whether some rows have these responses and weights, and the same X'Wy."""
        top = self.triangle()
        norms, gap = np.linalg.norm(top, axis=0), cross - top[:, -1] @ top[:, :-1]
        return (
            checksum % 2**64 == self.checksum and (abs(gap) <= 1e-10 * norms[:-1] * norms[-1]).all()
        )


def read(
    design: Design, df: Frame, live: np.ndarray, by: tuple[str, ...], weights: Any, origin: float
) -> Data:
    found, keys = tables.groups(df, by, live)
    rows, count, d = np.flatnonzero(live), max(len(keys), 1) if by else 1, len(design.terms)
    if by and len(rows) * d > CHUNK // 2:  # in this order, few groups span two chunks
        order = np.argsort(found, kind="stable")
        rows, found = rows[order], found[order]
    total, checksum, start = _empty(count, d), 0, 0
    for chunk in design.chunks(df, rows, True, weights):
        ids, start = found[start:][: len(chunk.X)], start + len(chunk.X)
        new = _summaries(chunk, origin, ids - ids.min())
        _add(total, np.arange(ids.min(), ids.max() + 1), new)
        checksum += checksum_of(chunk)
    if (total.status == Status.INVALID_INPUT).any():
        raise ValueError("The table has numbers whose squares overflow. Rescale its columns.")
    return Data(keys, total, checksum % 2**64, origin)


def checksum_of(chunk: Chunk) -> int:
    """A sum of hashes of the rows' responses and weights, modulo 2^64."""
    assert chunk.y is not None
    weights, bits = np.ones(len(chunk.y)) if chunk.weights is None else chunk.weights, np.uint64(0)
    for values in chunk.y, weights:
        bits ^= (values[weights != 0] + 0.0).view(np.uint64)
        for _ in range(2):
            bits = (bits ^ bits >> 32) * np.uint64(0x9E3779B97F4A7C15)
    return int(np.sum(bits))


def combined(old: Data, new: Data) -> Data:
    """The data of both, with the new groups among the old in the order of their keys."""
    keys, places, ids = old.keys, np.zeros(1, int), np.zeros(1, int)
    if keys.columns:
        ids, count = key_order.match(new.keys, keys), len(keys)
        if (fresh := np.flatnonzero(ids < 0)).size:
            keys, ids[fresh] = _stacked(keys, new.keys[fresh]), count + np.arange(len(fresh))
        places, keys = tables.groups(keys, keys.columns)
        places, ids = places[:count], places[ids]
    total = _empty(max(places.max(), ids.max()) + 1, old.R.shape[1])
    _add(total, places, old.summaries)
    _add(total, ids, new.summaries)
    return Data(keys, total, (old.checksum + new.checksum) % 2**64, old.origin)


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


def padded(summaries: Summary, count: int) -> Summary:
    """With empty groups up to a shared length of at least `count`."""
    return jax.tree.map(lambda a: resized(a, bucket(count)), summaries)


def with_columns(summaries: Summary, kept: Bool[np.ndarray, " D"]) -> Summary:
    """The summaries of a model that has only some of the columns."""
    if kept.all():
        return summaries
    return _with_rows(summaries, summaries._R.high[..., kept], summaries._z.high[..., 0])


def with_stand_ins(summaries: Summary, unseen: Bool[np.ndarray, "G D"]) -> Summary:
    """Each marked column is replaced by one that is 1 in a new row, and 0 in all the others.

    A flat weight fits that row exactly. So the other weights, the degrees of freedom and the
    evidence are those of the model without the column, and yet all groups have one shape.
    """
    if not len(ids := np.flatnonzero(unseen.any(1))):
        return summaries
    old, marks = jax.tree.map(lambda a: a[ids], summaries), unseen[ids, None]
    X = np.hstack([np.where(marks, 0, old._R.high), np.eye(unseen.shape[1]) * marks])
    new = _with_rows(old, X, np.pad(old._z.high[..., 0], ((0, 0), (0, unseen.shape[1]))))
    new = dataclasses.replace(new, _count=Pair(old.count + unseen[ids].sum(1), None))
    summaries = jax.tree.map(np.array, summaries)
    jax.tree.map(lambda a, b: a.__setitem__(ids, b), summaries, new)
    return summaries


def _with_rows(old: Summary, X: Float[np.ndarray, "G M K"], z: Float[np.ndarray, "G M"]) -> Summary:
    """With other rows in place of R and z."""
    with jax.enable_x64(True):
        new = first(_each(tuple(resized(a, bucket(len(X))) for a in (X, z))), len(X))
    residual = Pair(np.hypot(new._residual.high, old._residual.high), None)
    error = np.maximum(new._error, old._error)
    return dataclasses.replace(
        old, _R=new._R, _z=new._z, _cross=new._cross, _residual=residual, _error=error
    )


def _empty(count: int, d: int) -> Summary:
    return jax.tree.map(
        lambda t: np.zeros(t.shape, t.dtype), summary_type(d, (), np.float64, count)
    )


def first(batch: Any, count: int) -> Any:
    return jax.tree.map(lambda a: np.asarray(a)[:count], batch)


def _summaries(chunk: Chunk, origin: float, ids: Int[np.ndarray, " M"]) -> Summary:
    parts: Iterable[Any] = chunk.X, chunk.target(origin), chunk.weights, np.ones(len(ids), bool)
    rows, count = Rows._make(resized(a, bucket(len(ids))) for a in parts), ids.max() + 1
    with jax.enable_x64(True):
        if count == 1:
            return jax.tree.map(lambda a: np.asarray(a)[None], of_data(rows, ()))
        return first(by_group(rows, resized(ids, len(rows.X)), bucket(int(count)), ()), count)


def _add(total: Summary, ids: Int[np.ndarray, " G"], new: Summary) -> None:
    """Merge summaries into some members of `total`, in place."""
    shared = np.flatnonzero(total.count[ids] != 0)
    pairs = [jax.tree.map(lambda a, i=i: a[i], s) for s, i in ((total, ids[shared]), (new, shared))]
    jax.tree.map(lambda a, b: a.__setitem__(ids, b), total, new)
    if len(shared):
        with jax.enable_x64(True):
            merged = first(_merged(*(padded(s, len(shared)) for s in pairs)), len(shared))
        jax.tree.map(lambda a, b: a.__setitem__(ids[shared], b), total, merged)


_each = jax.jit(jax.vmap(lambda rows: of_data(Rows(*rows), ())))
_merged = jax.jit(jax.vmap(lambda a, b: of_data((a, b), ())))
