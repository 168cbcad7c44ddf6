"""The stored quantities of a model with bars or smooths.

These names are in users' files. The axes are V effects, B dense columns and S nodes. Each grouping
has axes of its own: L levels and Q effects.

- `Mixed`: For a formula with bars or smooths. For each grouping, its `keys`, and in `bases` the
  matrix that turns its effects into columns Z. `basis` does that for [X y]. The sums of weighted
  products: `squares` `(Q, Q, L)` within each level, `products` between groupings 1 and 0, 2 and 0,
  2 and 1 and so on, `ZX` with the dense columns, and `XX` among those, where the smooths' blocks
  come first. At the maximum: the `root` of all terms, in units in which the average level has Z'Z =
  I, the variance of the `noise`, each effect's `edf`, and the `residual` sum of squares. If it is
  integrated, the records `nodes` and `kept`, and in `doubts` the variance of each fixed weight's
  log variance that `kept` leaves out.
- `Sparse`: `shape`, `data`, `indices` and `indptr`, as in SciPy's CSR.
- `Nodes`: `roots`, the variances in `noises`, and `weights`.
"""

import dataclasses
from typing import Any

import numpy as np
from scipy import sparse

from .._learning.mixed.integral import Nodes
from .._learning.mixed.sums import Sums, pairs
from .._tables.design import Design
from .._tables.mixed import data as mixed_data
from .._tables.mixed.data import MixedData
from .._tables.mixed.model import Learned, Mixed
from .._tables.table_solution import TableOptions
from .keys import Table
from .schema import Array, Field, Part, Plain, Reading, Schema, Several


@dataclasses.dataclass(frozen=True)
class Apart(Field):
    """A quantity whose axes are its own."""

    item: Field

    def write(self, value: Any, pickling: bool) -> Any:
        return self.item.write(value, pickling)

    def read(self, stored: Any, label: str, reading: Reading) -> Any:
        return self.item.read(stored, label, Reading())


def _sparse(shape: tuple[int, int], **parts: np.ndarray) -> sparse.csr_array:
    matrix = sparse.csr_array((parts["data"], parts["indices"], parts["indptr"]), shape=shape)
    matrix.check_format()
    return matrix


SPARSE = Schema(
    "Sparse",
    sparse.csr_array,
    {
        "shape": Several(Plain(int)),
        "data": Array("N"),
        "indices": Array("N", "i"),
        "indptr": Array("R", "i"),
    },
    {"": _sparse},
)


NODES = Schema(
    "Nodes", Nodes, {"roots": Array("S V V"), "noises": Array("S"), "weights": Array("S")}
)


def each(item: Field, held: str) -> Several:
    return Several(Apart(item), container=list, held=held)


LEARNED: dict[str, Field] = {
    "root": Array("V V"),
    "noise": Plain(float),
    "edf": Array("V"),
    "residual": Plain(float),
    "nodes": Apart(Part([NODES]), optional=True),
    "kept": Apart(Part([NODES]), optional=True),
    "doubts": Array("D"),
}

MIXED = Schema(
    "Mixed",
    Mixed,
    {
        "keys": each(Table("L"), "data.keys"),
        "bases": each(Array("Q Q"), "data.bases"),
        "basis": Array("D+1 D+1", held="data.basis"),
        "squares": each(Array("Q Q L"), "data.sums.squares"),
        "products": each(Part([SPARSE]), "data.sums.products"),
        "ZX": each(Array("L B"), "data.sums.ZX"),
        "XX": Array("B B", held="data.sums.XX"),
        **{name: dataclasses.replace(f, held=f"learned.{name}") for name, f in LEARNED.items()},
    },
    {"data": MixedData, "data.sums": Sums, "learned": Learned},
)


def require_consistent(design: Design, options: TableOptions, mixed: Mixed | None) -> None:
    if design.formula.mixed != (mixed is not None):
        raise ValueError("its formula does not match its variances")
    if mixed is None:
        return
    (keys, bases, _, sums), groupings = mixed.data, mixed_data.groupings(design, options)
    terms, count = mixed_data.terms_of(design, groupings, keys), len(groupings)
    width = sum(term.size for term in terms[count:]) + len(design.terms) + 1
    expected = [
        *((t.effects, t.effects) for t in terms[:count]),
        *((t.effects, t.effects, t.levels) for t in terms[:count]),
        *((terms[a].size, terms[b].size) for a, b in pairs(count)),
        *((t.size, width) for t in terms[:count]),
        (width, width),
    ]
    shapes = [a.shape for a in (*bases, *sums.squares, *sums.products, *sums.ZX, sums.XX)]
    for nodes in filter(None, (mixed.learned.nodes, mixed.learned.kept)):
        shapes, expected = [*shapes, nodes.roots.shape[1:]], [*expected, mixed.learned.root.shape]
    if shapes != expected or [k.columns for k in keys] != [list(g.by) for g in groupings]:
        raise ValueError("its sums do not match its formula")
