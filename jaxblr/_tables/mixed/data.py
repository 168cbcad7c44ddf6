"""All that a mixed model keeps of its rows: the keys of each grouping, and sums of products."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import linalg

from ..._learning.mixed import blas, limits
from ..._learning.mixed.sums import GroupedRows, Sums, Term, pairs, spans
from .. import dependence, table_data
from .. import table as tables
from ..dependence import triangle
from ..design import Chunk, Design
from ..formula import Terms
from ..table import Frame
from ..table_data import TableData
from ..table_solution import TableOptions

_PART = 8192  # rows


class Grouping(NamedTuple):
    """All that varies between the groups of some columns."""

    by: tuple[str, ...]
    text: str  # as the formula has it
    parts: tuple[Terms, ...]
    picked: Int[np.ndarray, " Q"]  # among the columns of those
    effects: list[str]
    cells: tuple[int, ...]  # the numbers of effects that are correlated with each other

    @property
    def name(self) -> str:
        return ":".join(self.by)

    def values(self, design: Design, df: Frame, rows: np.ndarray) -> Float[np.ndarray, "N Q"]:
        parts = [design.matrix(terms, df, rows) for terms in self.parts]
        whole = np.hstack(parts) if len(parts) > 1 else parts[0]
        return whole if len(self.picked) == whole.shape[1] else whole[:, self.picked]


def groupings(design: Design, options: TableOptions) -> list[Grouping]:
    """`by` stands for a bar with the varying terms."""
    if options.by:
        picked = np.flatnonzero(options.varying)
        cells = (1,) * len(picked) if options.cov == "diagonal" else (len(picked),)
        effects, text = [design.terms[j] for j in picked], f"by={list(options.by)}"
        return [Grouping(options.by, text, (design.formula.terms,), picked, effects, cells)]
    found, all_bars = [], design.formula.bars
    for by in dict.fromkeys(frozenset(bar.by) for bar in all_bars):
        bars = [bar for bar in all_bars if frozenset(bar.by) == by]
        names = [design.names(bar.terms) for bar in bars]
        if not all(names):
            raise ValueError(f"{bars[names.index([])].text} has a category of one level. Drop it.")
        cells = sum(
            ((len(n),) if bar.correlated else (1,) * len(n) for bar, n in zip(bars, names)), ()
        )
        text, effects = " + ".join(bar.text for bar in bars), [name for n in names for name in n]
        parts = tuple(bar.terms for bar in bars)
        found.append(Grouping(bars[0].by, text, parts, np.arange(len(effects)), effects, cells))
    return found


class MixedData(NamedTuple):
    """The sums are of columns times their basis, in which they keep their digits."""

    keys: Sequence[Frame]
    bases: Sequence[Float[np.ndarray, "Q Q"]]
    basis: Float[np.ndarray, "D+1 D+1"]  # of [X y]
    sums: Sums

    def plus(self, new: "MixedData") -> "MixedData":
        """Both must have the same bases."""
        each = list(map(table_data.united, self.keys, new.keys))
        old = self.sums.placed([(places, len(keys)) for keys, places, _ in each])
        more = new.sums.placed([(places, len(keys)) for keys, _, places in each])
        return self._replace(keys=[keys for keys, *_ in each], sums=old.plus(more))


def terms_of(design: Design, grouped: Sequence[Grouping], keys: Sequence[Frame]) -> list[Term]:
    """Those of the groupings, and then the blocks of the smooths."""
    terms = [Term(g.name, len(known), g.cells) for g, known in zip(grouped, keys)]
    return terms + [Term(s.text, size, (1,)) for s in design.smooths for _, size in s.blocks]


def read(
    design: Design,
    options: TableOptions,
    df: Frame,
    live: Bool[np.ndarray, " N"],
    fixed: TableData,
    first: MixedData | None = None,
) -> MixedData:
    """`fixed` must hold these rows. With `first`, they take its bases."""
    rows, grouped = np.flatnonzero(live), groupings(design, options)
    levels = [tables.groups(df, g.by, live) for g in grouped]
    keys, width = [known for _, known in levels], len(design.terms) + 1
    terms = terms_of(design, grouped, keys)
    limits.require_room(terms, len(grouped), width, len(rows))

    values = [g.values(design, df, rows) for g in grouped]
    if options.weights:
        roots = np.sqrt(tables.floats(df, options.weights, live)[rows, None])
        values = [a * roots for a in values]
    bases = first.bases if first else list(map(level_basis, grouped, values))
    Zs = [
        GroupedRows(ids, np.dot(a, b), len(known))
        for (ids, known), a, b in zip(levels, values, bases)
    ]
    basis = first.basis if first else fixed_basis(fixed.triangle())
    width += sum(term.size for term in terms[len(Zs) :])
    ZX, XX = [np.zeros((term.size, width)) for term in terms[: len(Zs)]], np.zeros((width, width))
    start = 0
    for chunk in design.chunks(df, rows, True, options.weights):
        for X in _dense(design, df, chunk, basis, fixed.origin):
            part = slice(start, start := start + len(X))
            XX += blas.tall_gram(X)
            for Z, total in zip(Zs, ZX):
                Z.add_products(part, X, total)
    products = [Zs[a].products(Zs[b]) for a, b in pairs(len(Zs))]
    return MixedData(keys, bases, basis, Sums([Z.squares() for Z in Zs], products, ZX, XX))


def _dense(
    design: Design, df: Frame, chunk: Chunk, basis: Float[np.ndarray, "D+1 D+1"], origin: float
) -> Iterator[Float[np.ndarray, "N B"]]:
    """The weighted dense columns, for so few rows at a time that they stay in the cache."""
    inputs = [design.inputs(smooth.call, df, chunk.rows) for smooth in design.smooths]
    y = chunk.target(origin)
    for part in (slice(start, start + _PART) for start in range(0, len(y), _PART)):
        each = [smooth.penalised(x.of_rows(part)).T for smooth, x in zip(design.smooths, inputs)]
        each.append(blas.tall_times(np.vstack([chunk.X[part].T, y[part]]).T, basis))
        X = np.empty((len(each[-1]), sum(a.shape[1] for a in each)))  # by rows, as BLAS likes it
        np.concatenate(each, 1, out=X)
        yield X if chunk.weights is None else X * np.sqrt(chunk.weights[part, None])


def of_groups(
    design: Design,
    options: TableOptions,
    keys: Frame,
    data: TableData,
    noises: Float[np.ndarray, " G"],
) -> tuple[MixedData, TableData]:
    """The same from the rows that `by` keeps. Each group's are divided by its relative noise."""
    groups, (grouping,) = data.groups, groupings(design, options)
    groups = groups._replace(
        R=groups.R / noises[:, None, None],
        z=groups.z / noises[:, None],
        residual=groups.residual / noises,
    )
    data, (count, h, d) = data._replace(groups=groups), groups.R.shape
    rows, top = groups.rows().reshape(-1, d + 1), data.triangle()
    own, basis = level_basis(grouping, rows[:, grouping.picked]), fixed_basis(top)
    Z = GroupedRows(np.arange(count).repeat(h), rows[:, grouping.picked] @ own, count)
    sums = Sums([Z.squares()], [], [Z.matrix().T @ (rows @ basis)], basis.T @ top.T @ (top @ basis))
    return MixedData([keys], [own], basis, sums), data


def level_basis(grouping: Grouping, values: Float[np.ndarray, "N Q"]) -> Float[np.ndarray, "Q Q"]:
    blocks = []
    for cell in spans(grouping.cells):
        Z = values[:, cell]
        top = triangle(Z) if Z.shape[1] > 1 else np.array([[linalg.norm(Z[:, 0])]])
        if cause := dependence.sentences(top, dependence.find(top), grouping.effects[cell]):
            raise ValueError(f"{grouping.text} has an effect too many. {cause} Drop it there.")
        blocks.append(np.linalg.inv(top * np.sign(top.diagonal())[:, None]))
    return linalg.block_diag(*blocks)


def fixed_basis(top: Float[np.ndarray, "D+1 D+1"]) -> Float[np.ndarray, "D+1 D+1"]:
    """It is upper triangular. A dependent column, and y, become what the others leave of them."""
    kept, null = dependence.find(top[:, :-1])
    basis, columns = linalg.block_diag(null, 1), np.flatnonzero(kept)
    R = triangle(top[:, [*kept, True]])
    basis[columns[:, None], columns] = inverse = np.linalg.inv(R[:-1, :-1])
    basis[columns, -1] = -inverse @ R[:-1, -1]
    return basis
