"""The factor of I + Λ'Z'Z Λ for terms with many levels.

The largest term and those that it is nested in form a *chain*, whose levels are eliminated one by
one without filling anything in. The terms that cross the chain, or whose levels are linked, form a
dense *core*.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import linalg, sparse

from .sums import Sums, Term, block_diagonal, level_order, spans

_BLOCK = 2**22  # the numbers that are made dense at a time
# The cost of a multiplication if both factors are sparse, or one is, over that if both are dense.
_SPARSE_PRODUCT, _SPARSE_SUM = 400, 50
_EMPTY = sparse.csr_array((0, 0))


class Link(NamedTuple):
    """A term of the chain. A level's *front* has its own effects, then those of its ancestors."""

    rows: Float[np.ndarray, "Q W G"]  # each level's rows of Z'Z, in the columns of its front
    parent: Int[np.ndarray, " G"]  # its level in the next link
    columns: Int[np.ndarray, "G W"]  # those of the front, in the whole chain


def arranged(terms: Sequence[Term], sums: Sums, chosen: Sequence[int]) -> tuple[list, list, list]:
    """The terms of the chain, the parents of their levels, and the terms of the core."""
    chain, core, parents = list[int](), list[int](), list[np.ndarray]()
    for t in sorted(chosen, key=lambda t: (-terms[t].levels, terms[t].name)):
        if t in sums.linked or not chain:
            (core if t in sums.linked else chain).append(t)
            continue
        met = [_meetings(terms, sums, s, t) for s in chain]
        parent = np.zeros(terms[chain[-1]].levels, int)
        parent[met[-1][0]] = met[-1][1]
        ancestor, nested = np.arange(terms[t].levels), True
        for up, (inner, outer) in zip([parent, *parents[::-1]], met[::-1]):
            ancestor = ancestor[up]
            nested &= np.array_equal(ancestor[inner], outer)
        if nested:
            chain, parents = [*chain, t], [*parents, parent]
        else:
            core.append(t)
    return chain, parents, core


def _meetings(terms: Sequence[Term], sums: Sums, a: int, b: int) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of levels that share a row."""
    entries = sums.between(a, b).tocoo()
    return entries.row // terms[a].effects, entries.col // terms[b].effects


class Plan:
    """All that does not depend on Λ.

    Attributes:
        order: The numbers of the terms: those of the chain, and then those of the core.
    """

    def __init__(self, terms: Sequence[Term], sums: Sums, chosen: Sequence[int]) -> None:
        chain, parents, core = arranged(terms, sums, chosen)
        self.order = chain + core
        self.terms = [terms[t] for t in self.order]
        self.spans = spans([term.size for term in self.terms])
        self.chain_size = sum(terms[t].size for t in chain)
        self.links: list[Link] = []
        for s in reversed(range(len(chain))):
            (_, levels, _), q = terms[chain[s]], terms[chain[s]].effects
            parent = parents[s] if self.links else np.zeros(levels, int)
            above = [self.links[0].columns[parent]] if self.links else []
            own = self.spans[s].start + np.arange(levels * q).reshape(levels, q)
            rows = [sums.squares[chain[s]]]
            for t in chain[s + 1 :]:  # a level meets one of t's, so their sum picks that one
                pick = np.tile(np.eye(terms[t].effects), (terms[t].levels, 1))
                rows.append(
                    np.moveaxis((sums.between(chain[s], t) @ pick).reshape(levels, q, -1), 0, 2)
                )
            self.links.insert(0, Link(np.hstack(rows), parent, np.hstack([own, *above])))
        joined = lambda rows: sparse.block_array(
            [[sums.between(a, b).tocsr() for b in core] for a in rows], format="csr"
        )
        self.core = joined(core) if core else sparse.csr_array((0, 0))
        apart = sparse.csr_array((self.chain_size, self.core.shape[0]))
        self.crossing = joined(chain) if chain and core else apart

    def rows_of(self, fronts: Sequence[Float[np.ndarray, "Q W G"]]) -> sparse.csr_array:
        """A matrix over the chain, from each level's rows."""
        values = [np.moveaxis(front, 2, 0).ravel() for front in fronts]
        parts = np.concatenate([np.zeros(0), *values]), *self._pattern
        return sparse.csr_array(parts, shape=(self.chain_size, self.chain_size))

    @cached_property
    def _pattern(self) -> tuple[np.ndarray, np.ndarray]:
        each = [link.columns.repeat(len(link.rows), 0) for link in self.links]
        ends = np.concatenate([[0], *(np.full(len(a), a.shape[1]) for a in each)]).cumsum()
        columns = np.concatenate([np.zeros(0, int), *map(np.ravel, each)])
        return columns.astype(np.int32), ends.astype(np.int32)


class Elimination:
    """The covariance of u is S S', where S = [[chain, -chain coupling R⁻¹], [0, R⁻¹]]."""

    def __init__(self, plan: Plan, roots: Sequence[Float[np.ndarray, "Q Q"]]) -> None:
        self.plan, self.roots, count = plan, roots, len(plan.links)
        self.log_det, factors, carried = 0.0, [], None
        for s, link in enumerate(plan.links):
            q, w, levels = link.rows.shape
            front = np.zeros((w, w, levels)) if carried is None else carried
            columns = np.einsum("qwg,wv->qvg", link.rows, linalg.block_diag(*roots[s:count]))
            front[:q] += np.einsum("qp,qvg->pvg", roots[s], columns)
            for i in range(q):
                if not (front[i, i] > -1).all():
                    raise np.linalg.LinAlgError
                pivot = np.sqrt(1 + front[i, i])
                front[i, i], front[i, i + 1 :] = pivot, front[i, i + 1 :] / pivot
                front[i + 1 :, i + 1 :] -= front[i, i + 1 :, None] * front[i, None, i + 1 :]
                self.log_det += 2 * np.log(pivot).sum()
            factors.append(front[:q])
            if w > q:
                add = lambda a, n=plan.terms[s + 1].levels, up=link.parent: np.bincount(up, a, n)
                carried = np.array([[add(a) for a in row] for row in front[q:, q:]])
        self._fronts = _inverted(plan.links, factors)
        self.chain = plan.rows_of(self._fronts) if count else _EMPTY

        self.coupling, self.R = plan.crossing, np.zeros((0, 0))
        if plan.core.shape[0]:
            inner, outer = self._root(slice(count)), self._root(slice(count, None))
            self.coupling = (inner @ self.chain).T.tocsr() @ plan.crossing @ outer
            precision, own = _gram(self.coupling), outer.T @ plan.core @ outer
            np.negative(precision, out=precision)
            own = own.tocoo()
            precision[own.row, own.col] += own.data
            precision[np.diag_indices_from(precision)] += 1
            # So R lies by rows, as a product with a sparse matrix needs its inverse.
            self.R = linalg.cholesky(precision, True, overwrite_a=True, check_finite=False).T
            self.log_det += 2 * np.log(self.R.diagonal()).sum()

    def _root(self, part: slice) -> sparse.csr_array:
        each = zip(self.plan.terms[part], self.roots[part])
        blocks = [
            block_diagonal(np.broadcast_to(root, (t.levels, *root.shape))) for t, root in each
        ]
        return sparse.block_diag(blocks, "csr") if len(blocks) > 1 else [*blocks, _EMPTY][0]

    @cached_property
    def root(self) -> sparse.csr_array:
        """Λ, for all the levels."""
        return self._root(slice(None))

    def _solve(self, x: Float[np.ndarray, "C M"], transposed: bool) -> Float[np.ndarray, "C M"]:
        return linalg.solve_triangular(self.R.T, x, 1 - transposed, lower=True, check_finite=False)

    def whiten(self, x: Float[np.ndarray, "U M"]) -> Float[np.ndarray, "U M"]:
        """S'x."""
        if not len(x):
            return x
        n = self.plan.chain_size
        t = self.chain.T @ x[:n]
        return np.vstack([t, self._solve(x[n:] - self.coupling.T @ t, True)]) if len(self.R) else t

    def colour(self, t: Float[np.ndarray, "U M"]) -> Float[np.ndarray, "U M"]:
        """S t."""
        if not len(self.R):
            return self.chain @ t if len(t) else t
        n = self.plan.chain_size
        core = self._solve(t[n:], False)
        return np.vstack([self.chain @ (t[:n] - self.coupling @ core), core])

    def covariances(self) -> list[Float[np.ndarray, "Q Q"]]:
        """For each term, the sum of its levels' covariances."""
        totals = [np.einsum("iwg,jwg->ij", front, front) for front in self._fronts]
        if not len(self.R):
            return totals
        # These sums only steer the search, and nothing in them cancels, so float32 serves.
        n, inverse = self.plan.chain_size, self._inverse.astype(np.float32)
        through = (self.chain @ self.coupling).astype(np.float32)
        for t, (term, span) in enumerate(zip(self.plan.terms, self.plan.spans)):
            q = term.effects
            if t >= len(totals):
                totals.append(_summed(self._inverse[span.start - n : span.stop - n], q))
                continue
            length = q * (1 + _BLOCK // (q * len(inverse)))
            for start in range(span.start, span.stop, length):
                rows = through[start : min(start + length, span.stop)]
                totals[t] += _summed(_times_triangle(rows, inverse), q)
        return totals

    @cached_property
    def _inverse(self) -> Float[np.ndarray, "C C"]:
        return linalg.lapack.dtrtri(self.R.T, lower=True)[0].T

    def variances(self, Z: sparse.csr_array) -> Float[np.ndarray, " P"]:
        """Of Z u."""
        n = self.plan.chain_size
        alone = Z[:, :n] @ self.chain
        variances = alone.multiply(alone).sum(1)
        if not len(self.R):
            return variances
        # Rows of one level share their costly product with R⁻¹, so they are taken together.
        order, core = level_order(alone), Z[:, n:]
        length = _BLOCK // len(self.R)
        for start in range(0, len(order), length):
            rows = order[start : start + length]
            used = np.unique((part := alone[rows]).indices)
            shared = core[rows] @ self._inverse
            if len(used) < len(rows):
                shared -= part[:, used] @ _times_triangle(self.coupling[used], self._inverse)
            else:
                shared -= _times_triangle(part @ self.coupling, self._inverse)
            variances[rows] += np.einsum("pc,pc->p", shared, shared)
        return variances


def _inverted(links: Sequence[Link], factors: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each level's rows of the inverse of the chain's triangular factor, in its front."""
    fronts, above = list[np.ndarray](), np.zeros((0, 0, 1))
    for link, R in zip(links[::-1], factors[::-1]):
        q, w, levels = R.shape
        inverse = np.zeros((w, w, levels))
        inverse[q:, q:] = above[..., link.parent]
        for i in reversed(range(q)):
            inverse[i] = -np.einsum("kg,kwg->wg", R[i, i + 1 :], inverse[i + 1 :])
            inverse[i, i] = 1
            inverse[i] /= R[i, i]
        fronts, above = [inverse[:q], *fronts], inverse
    return fronts


def _summed(root: Float[np.ndarray, "G*Q C"], q: int) -> Float[np.ndarray, "Q Q"]:
    """The sum of the levels' covariances, from their rows of a root."""
    root = root.reshape(-1, q, root.shape[1])
    return np.einsum("gic,gjc->gij", root, root).sum(0, float)


def _gram(A: sparse.csr_array) -> Float[np.ndarray, "C C"]:
    """At least the lower triangle of A'A, by columns."""
    rows, columns = A.shape
    if _SPARSE_PRODUCT * (np.diff(A.indptr) ** 2.0).sum() < rows * columns**2:
        return (A.T.tocsr() @ A).toarray().T
    total, length = np.zeros((columns, columns), order="F"), _BLOCK // columns
    for start in range(0, rows, length):
        linalg.blas.dsyrk(
            1, A[start : start + length].toarray().T, 1, total, lower=1, overwrite_c=1
        )
    return total


def _times_triangle(A: sparse.csr_array, T: Float[np.ndarray, "C C"]) -> Float[np.ndarray, "P C"]:
    """T is upper triangular, and lies by rows."""
    if _SPARSE_SUM * A.nnz < A.shape[0] * len(T):
        return A @ T
    multiply = linalg.blas.get_blas_funcs("trmm", dtype=T.dtype)
    return multiply(1, T.T, A.toarray().T, lower=True, overwrite_b=True).T
