"""A table's rows, a grouping's levels or a smooth's grid, as combinations of a model's weights."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from ..._base import inputs
from ..._learning.mixed.mixture import Combinations
from ..._learning.mixed.sums import GroupedRows, spans
from .. import answers, key_order
from .. import table as tables
from ..answers import Live
from ..design import Chunk
from ..expressions import label
from ..smooths import Inputs
from ..table import Frame
from .model import MixedModel

_GRID = {1: 200, 2: 40}  # the points along each axis of a smooth of so many


class Query(NamedTuple):
    """What is asked for: P combinations of the weights, each with an offset and some noise."""

    Z: list[sparse.csr_array]  # for each grouping: its levels, and then any new ones
    X: Float[np.ndarray, "P B"]  # the smooths' penalised columns, and then the fixed ones
    offset: Float[np.ndarray, " P"]
    noise: Float[np.ndarray, " P"]  # a multiple of the noise's variance

    def combined(self, mix: sparse.csr_array) -> "Query":
        noise = mix**2 @ self.noise if self.noise.any() else np.zeros(mix.shape[0])
        return Query([mix @ Z for Z in self.Z], mix @ self.X, mix @ self.offset, noise)

    def plus(self, other: "Query") -> "Query":
        Z = [a + b for a, b in zip(self.Z, other.Z)]
        return Query(Z, self.X + other.X, self.offset + other.offset, self.noise + other.noise)


def in_coordinates(model: MixedModel, query: Query) -> tuple[Combinations, Float[np.ndarray, " P"]]:
    """Those of the system, and what they leave of each mean, apart from the origin of y."""
    centre, axes, *_ = model.coordinates
    curves, X = np.split(query.X, [-len(centre)], 1)
    return Combinations(query.Z, np.hstack([curves, X @ axes])), query.offset + X @ centre


def adding(total: Int[np.ndarray, " M"], count: int) -> sparse.csr_array:
    """The matrix that adds each row to its total."""
    return GroupedRows(total, np.ones((len(total), 1)), count).matrix().T.tocsr()


def stacked(queries: Sequence[Query]) -> Query:
    Z, *rest = zip(*queries)
    return Query._make(
        [[sparse.vstack(each, "csr") for each in zip(*Z)], *map(np.concatenate, rest)]
    )


def of_rows(
    model: MixedModel,
    df: Frame,
    live: Live,
    unseen: str,
    response: bool = False,
    known: Sequence[str] | None = None,
    more: int = 0,
) -> Iterator[tuple[Chunk, slice, Query]]:
    """For each chunk of the live rows, with its place among those.

    With `known`, a grouping is left out unless that lists all its columns. The chunks leave room
    for `more` numbers in each row.
    """
    inputs.one_of("unseen", unseen, "population", "raise")
    design, weights, start = model.design, model.options.weights, 0
    used = [t for t, g in enumerate(model.groupings) if known is None or set(g.by) <= set(known)]
    found = {t: levels(df, live, model.data.keys[t], unseen) for t in used}
    for chunk in design.chunks(
        df, np.flatnonzero(live), response, weights, len(model.data.sums.XX) + more
    ):
        n, part = len(chunk.X), slice(start, start := start + len(chunk.X))
        query = of_dense(model, design.with_smooths(df, chunk))
        for t, (ids, count) in found.items():
            values = model.groupings[t].values(design, df, chunk.rows) @ model.data.bases[t]
            query.Z[t] = GroupedRows(ids[part], values, count).matrix()
        yield chunk, part, query._replace(offset=chunk.offset + np.zeros(n), noise=chunk.noises())


def levels(df: Frame, live: Live, keys: Frame, unseen: str) -> tuple[Int[np.ndarray, " M"], int]:
    """The level of each live row, and the number of levels. New ones come after the fitted."""
    groups, present = tables.groups(df, keys.columns, live)
    ids = key_order.match(present, keys)
    if unseen == "raise":
        answers.refuse_unseen(":".join(keys.columns), live, ids[groups])
    new = np.flatnonzero(ids < 0)
    ids[new] = len(keys) + np.arange(len(new))
    return ids[groups], len(keys) + len(new)


def of_dense(model: MixedModel, X: Float[np.ndarray, "P E"]) -> Query:
    """Without any group. X has the last of the dense columns, and the others are 0."""
    n, sums = len(X), model.data.sums
    Z = [sparse.csr_array((n, len(ZX))) for ZX in sums.ZX]
    if missing := len(sums.XX) - 1 - X.shape[1]:
        X = np.pad(X, ((0, 0), (missing, 0)))
    return Query(Z, X, np.zeros(n), np.zeros(n))


def of_groups(model: MixedModel, X: Float[np.ndarray, "P D"]) -> Query:
    """The same combinations of the weights of each group of `by`."""
    count, values = len(model.data.keys[0]), X[:, model.groupings[0].picked] @ model.data.bases[0]
    query = of_dense(model, np.tile(X, (count, 1)))
    query.Z[0] = sparse.kron(sparse.eye_array(count), values, "csr")
    return query


def of_levels(model: MixedModel, t: int) -> Query:
    """Each effect at each level of a grouping."""
    count, basis = len(model.data.keys[t]), model.data.bases[t]
    query = of_dense(model, np.zeros((count * len(basis), 0)))
    query.Z[t] = sparse.kron(sparse.eye_array(count), basis, "csr")
    return query


def of_curve(model: MixedModel, s: int) -> tuple[dict[str, Any], Query]:
    """A smooth on a grid over the range of each of its levels. Also returns that grid."""
    design, smooth = model.design, model.design.smooths[s]
    count = len(smooth.splines)
    steps = np.indices([_GRID[count]] * count).reshape(count, -1) / (_GRID[count] - 1)
    grid = list(np.hstack([ends[:, :1] + np.diff(ends) * steps for ends in smooth.ranges]))
    by = np.arange(len(smooth.ranges)).repeat(steps.shape[1])
    keys: dict[str, Any] = dict(zip(map(label, smooth.call.arguments), grid))
    for name, days in keys.items():
        if design.kinds.get(name) in ("dates", "times with a zone"):
            keys[name] = (days * 86_400e6).round().astype("datetime64[us]")
    if smooth.levels:
        keys = {label(smooth.call.options["by"]): [smooth.levels[i] for i in by.tolist()]} | keys

    given = Inputs(grid, by if smooth.levels else None)
    penalised = [sum(size for _, size in other.blocks) for other in design.smooths]
    free = [len(other.free_names) for other in design.smooths]
    places = spans([*penalised, len(design.terms) - sum(free), *free])
    X = np.zeros((len(by), places[-1].stop))
    X[:, places[s]] = smooth.penalised(given).T
    X[:, places[s - len(free)]] = smooth.free(given).T
    return keys, of_dense(model, X)
