"""The terms of a model, and the sums of products of their columns."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from .blas import tall_gram


class Term(NamedTuple):
    """It has a weight for each level and effect. The effects of one level lie side by side."""

    name: str
    levels: int
    cells: tuple[int, ...]  # the widths of its root's diagonal blocks

    @property
    def effects(self) -> int:
        return sum(self.cells)

    @property
    def size(self) -> int:
        return self.levels * self.effects


class GroupedRows(NamedTuple):
    """A term's columns Z, in which each row has values at one level only."""

    level: Int[np.ndarray, " N"]
    values: Float[np.ndarray, "N Q"]
    levels: int

    def places(self) -> Int[np.ndarray, "N Q"]:
        q = self.values.shape[1]
        return self.level[:, None] * q + np.arange(q) if q > 1 else self.level[:, None]

    def matrix(self) -> sparse.csr_array:
        n, q = self.values.shape
        parts = self.values.ravel(), self.places().ravel(), np.arange(0, q * n + 1, q)
        return sparse.csr_array(parts, shape=(n, self.levels * q))

    def squares(self) -> Float[np.ndarray, "Q Q G"]:
        """The diagonal blocks of Z'Z."""
        return self._sums_with(self)

    def _sums_with(self, other: "GroupedRows") -> Float[np.ndarray, "Q R G"]:
        summed = lambda products: np.bincount(self.level, products, self.levels)
        return np.array([[summed(a * b) for b in other.values.T] for a in self.values.T])

    def add_products(
        self, rows: slice, X: Float[np.ndarray, "M B"], ZX: Float[np.ndarray, "G*Q B"]
    ) -> None:
        """Add Z'X of some rows in place, at a cost that does not grow with the levels."""
        for i, z in enumerate(self.values[rows].T):
            for total, x in zip(ZX[i :: self.values.shape[1]].T, X.T):
                np.add.at(total, self.level[rows], z * x)

    def products(self, other: "GroupedRows") -> sparse.csr_array:
        """Z'Z with another term."""
        (_, q), (_, r) = self.values.shape, other.values.shape
        shape = self.levels * q, other.levels * r
        if self.levels < other.levels:
            return other.products(self).T.tocsr()
        if (parents := nesting(self.level, other.level, self.levels)) is not None:
            blocks = self._sums_with(other).transpose(2, 0, 1).reshape(-1, r)
            return GroupedRows(parents.repeat(q), blocks, other.levels).matrix()
        values = self.values[:, :, None] * other.values[:, None]
        rows, columns = np.broadcast_arrays(self.places()[:, :, None], other.places()[:, None])
        return sparse.csr_array((values.ravel(), (rows.ravel(), columns.ravel())), shape=shape)


class Sums(NamedTuple):
    """The Gram matrix of [Z X]: Z for each grouped term, and X for all the dense columns.

    X has the columns of the other terms, then the fixed ones, and last y.
    """

    squares: Sequence[Float[np.ndarray, "Q Q G"]]
    products: Sequence[sparse.csr_array]  # of the terms 1 and 0, 2 and 0, 2 and 1, and so on
    ZX: Sequence[Float[np.ndarray, "G*Q B"]]
    XX: Float[np.ndarray, "B B"]
    # A whitened row may hold two levels of one term. Such a term's whole Z'Z is here.
    linked: Mapping[int, sparse.csr_array] = MappingProxyType({})

    @classmethod
    def of(
        cls, terms: Sequence[Term], Zs: Sequence[sparse.csr_array], X: Float[np.ndarray, "N B"]
    ) -> "Sums":
        """From rows that may hold any levels."""
        squares, linked, turned = [], {}, [Z.T.tocsr() for Z in Zs]
        for t, (term, Z) in enumerate(zip(terms, Zs)):
            q, whole = term.effects, turned[t] @ Z
            own = lambda i, j, q=q, A=whole: A.diagonal(j - i)[min(i, j) :: q]
            squares.append(np.array([[own(i, j) for j in range(q)] for i in range(q)]))
            if whole.nnz > np.count_nonzero(squares[-1]):
                linked[t] = whole
        products = [turned[a] @ Zs[b] for a, b in pairs(len(Zs))]
        return cls(squares, products, [Z @ X for Z in turned], tall_gram(X), linked)

    def between(self, a: int, b: int) -> sparse.sparray:
        """Z'Z of two terms, or of one with itself."""
        if a == b and a in self.linked:
            return self.linked[a]
        if a == b:
            return block_diagonal(self.squares[a].transpose(2, 0, 1))
        return self.products[a * (a - 1) // 2 + b] if a > b else self.between(b, a).T

    def with_columns(self, change: Float[np.ndarray, "D E"]) -> "Sums":
        """With combinations of the last D dense columns in their place."""
        d = len(change)
        changed = lambda A: np.hstack([A[:, :-d], A[:, -d:] @ change])
        return self._replace(ZX=list(map(changed, self.ZX)), XX=changed(changed(self.XX).T))

    def placed(self, places: Sequence[tuple[Int[np.ndarray, " G"], int]]) -> "Sums":
        """With each term's levels at these places, among so many."""
        squares, moves = [], []
        for old, (place, levels) in zip(self.squares, places):
            q = len(old)
            squares.append(np.zeros((q, q, levels)))
            squares[-1][..., place] = old
            moves.append(
                GroupedRows(place.repeat(q), np.tile(np.eye(q), (len(place), 1)), levels).matrix()
            )
        products = [
            moves[a].T.tocsr() @ self.between(a, b) @ moves[b] for a, b in pairs(len(moves))
        ]
        return Sums(squares, products, [move.T @ ZX for move, ZX in zip(moves, self.ZX)], self.XX)

    def plus(self, other: "Sums") -> "Sums":
        squares, products, ZX = (
            [a + b for a, b in zip(*pair)] for pair in zip(self[:3], other[:3])
        )
        return Sums(squares, products, ZX, self.XX + other.XX)


def nesting(
    inner: Int[np.ndarray, " N"], outer: Int[np.ndarray, " N"], levels: int
) -> np.ndarray | None:
    """The outer level of each of so many inner ones, or None if any has rows in two."""
    parents = np.zeros(levels, np.int32)
    parents[inner] = outer
    return parents if (parents[inner] == outer).all() else None


def level_order(Z: sparse.csr_array) -> Int[np.ndarray, " N"]:
    """The rows in the order of their first columns."""
    return np.argsort(np.pad(Z.indices, (0, 1))[Z.indptr[:-1]], kind="stable")


def pairs(count: int) -> list[tuple[int, int]]:
    return [(a, b) for a in range(count) for b in range(a)]


def block_diagonal(blocks: Float[np.ndarray, "G Q Q"]) -> sparse.csr_array:
    count, q, _ = blocks.shape
    return GroupedRows(np.arange(count).repeat(q), blocks.reshape(-1, q), count).matrix()


def spans(sizes: Sequence[int]) -> list[slice]:
    """Where parts of these sizes lie, side by side."""
    return [slice(end - size, end) for end, size in zip(np.cumsum(sizes).tolist(), sizes)]
