"""An orthonormal basis of a few long rows, and the coordinates of other rows in it.

A = L Q comes from the Cholesky factor of A A'. Where that has too few digits, the step is repeated
on its own result. A row that lies nearly in the span of others is only reduced to its residual,
which the next pass takes or finds to be rounding error. Each step treats each column alone, so a
huge column does not spoil the others as it would in a reflection, and Q is overwritten in place.

`cpp/model/span.cc` is the same in C++.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from .._backend import Kernel, Operation, run
from .._base.pair import array_type
from .._base.status import nan_unless
from .._linalg import columns, triangular
from . import accuracy
from .accuracy import RANK_TOLERANCE, SPAN

Scalar = Float[Array, ""]


class Scaled(NamedTuple):
    """The rows A = diag(factors) X diag(units), which are never formed whole."""

    X: Shaped[Array, "N D"]
    factors: Float[Array, " N"]  # a row whose factor is 0 may hold anything
    units: Float[Array, "*D"]

    def parts(self) -> tuple[Array, Array]:
        """The arrays that `block` takes blocks of."""
        return self.X, jnp.broadcast_to(self.units, self.X.shape[1])

    def block(self, X: Shaped[Array, "N W"], units: Float[Array, " W"]) -> Float[Array, "N W"]:
        factors = self.factors[:, None]
        return jnp.where(factors == 0, 0, X.astype(jnp.float64)) * (factors * units)

    def whole(self) -> Float[Array, "N D"]:
        return self.block(*self.parts())

    def squares(self) -> Float[Array, " N"]:
        return columns.total(lambda *part: (self.block(*part) ** 2).sum(1), *self.parts())


class Span(NamedTuple):
    """A = L Q, and L[order] is lower triangular. The rows of Q are orthonormal, or else zero."""

    Q: Float[Array, "N D"]
    L: Float[Array, "N N"]
    order: Int[Array, " N"]
    skew: Scalar  # the estimated error of each entry of Q Q'
    leak: Scalar  # the estimated norm of the part of A that rounding left outside the span


def basis(rows: Scaled, noise: Scalar, tolerance: Scalar) -> Span:
    """To within `tolerance`, and far within a `noise` in the units of A. See `moving` too."""
    return run(_BASIS, *lax.stop_gradient((*rows, noise, tolerance)))


def phantom(span: Span, noise: Scalar) -> Scalar:
    """A size for `moving` that changes no result."""
    largest = abs(span.L).max()
    return SPAN.phantom * jnp.minimum(noise, jnp.where(largest > 0, largest, 1))


def moving(span: Span, rows: Scaled, phantoms: Float[Array, "*N"]) -> Span:
    """The span with its derivative in the rows.

    A row that adds nothing to the span could add something after any change, so Q has no derivative
    there. Such a row is therefore given a feature of its own, which holds its entry of `phantoms`
    and is left out of Q. That adds the entry's square to the row's noise, and nothing else.
    """
    own = jnp.arange(len(span.order))[:, None] == span.order
    L = jnp.where(own & (span.L == 0), lax.stop_gradient(phantoms)[..., None], span.L)
    Q, L = _moving(rows.whole(), span.Q, L, span.order)
    return span._replace(Q=Q, L=L)


@jax.custom_jvp
def _moving(A: Array, Q: Array, L: Array, order: Array) -> tuple[Array, Array]:
    return Q, L


@_moving.defjvp
def _moving_rule(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Q turns within its span so that L stays triangular, and leaves it as L⁻¹dA does."""
    (Q, L), order, dA = _moving(*primals), primals[3], tangents[0]
    U = L[order].T

    def divided(B: Array) -> Array:
        solved = triangular.solve(triangular.invertible(U), B[order], transposed=True)
        return jnp.where(triangular.determined(U)[:, None], solved, 0)

    within, M = dA @ Q.T, divided(dA)
    upper = jnp.triu(divided(within), 1)
    turn = upper - upper.T
    return (Q, L), (M + (turn - M @ Q.T) @ Q, within - L @ turn)


class _Factor(NamedTuple):
    """U'U = G[moves][:, moves] in the first `rank` rows. The others have 1 on the diagonal."""

    U: Float[Array, "N N"]
    moves: Int[Array, " N"]
    rank: Int[Array, ""]

    def condition(self, G: Float[Array, "N N"]) -> tuple[Scalar, Int[Array, ""]]:
        """The squared condition number of the rows taken, and how many of them are not zero."""
        taken = jnp.arange(len(G)) < self.rank
        squares = jnp.where(taken, G.diagonal()[self.moves], 0)
        variances = triangular.variances(jnp.where(taken, self.U, jnp.eye(len(G))))
        return squares @ variances, (squares > 0).sum()


def _factor(G: Float[Array, "N N"], forced: Array, pending: Bool[Array, ""]) -> _Factor:
    """Cholesky's, if need be with pivoting. The first `forced` rows keep their order."""
    n, index = len(G), jnp.arange(len(G))
    plain = _Factor(triangular.cholesky(G + jnp.diag(G.diagonal() == 0)), index, jnp.int64(n))
    suffices = ~pending & (plain.condition(G)[0] * SPAN.least_pivot < 1)

    def eligible(left: Array, place: Array) -> Bool[Array, " N"]:
        return (place >= n) & (left > SPAN.least_pivot * G.diagonal()) & ~suffices

    def take(state: tuple[Array, ...]) -> tuple[Array, ...]:
        U, left, place, k = state
        p = jnp.where(eligible(left, place), jnp.where(index < forced, jnp.inf, left), 0).argmax()
        pivot = jnp.sqrt(left[p])
        row = jnp.where(place >= n, (G[p] - U[:, p] @ U) / pivot, 0).at[p].set(pivot)
        return U.at[k].set(row), left - row * row, place.at[p].set(k), k + 1

    start: tuple[Array, ...] = jnp.zeros((n, n)), G.diagonal(), n + index, jnp.int64(0)
    U, _, place, rank = lax.while_loop(lambda s: eligible(*s[1:3]).any(), take, start)
    moves = jnp.argsort(place)
    pivoted = _Factor(U[:, moves] + jnp.diag(index >= rank), moves, rank)
    return jax.tree.map(partial(jnp.where, suffices), plain, pivoted)


class _Measures(NamedTuple):
    """Of the part of A that each row of Q stands for."""

    ratios: Float[Array, " N"]  # its largest squared share of a column
    squares: Float[Array, " N"]
    exposure: Scalar  # the squares of all the parts, as far as their columns lie outside the span


def _solved(
    Q: Float[Array, "N D"], factor: _Factor, weights: Float[Array, " N"], norms: Float[Array, " D"]
) -> tuple[Float[Array, "N D"], _Measures]:
    def step(
        state: tuple[Array, _Measures], start: Array, new: Array, norms: Array
    ) -> tuple[Array, _Measures]:
        Q, (ratios, squares, exposure) = state
        old = columns.cut(Q, start, len(new))
        block = triangular.solve(factor.U, old[factor.moves], transposed=True)
        parts, outside = jnp.where(new, weights[:, None] * block**2, 0), 1 - (block**2).sum(0)
        return columns.pasted(Q, start, jnp.where(new, block, old)), _Measures(
            jnp.maximum(ratios, (parts / jnp.maximum(norms, 1e-300)).max(1)),
            squares + parts.sum(1),
            exposure + jnp.where(outside > SPAN.inside, outside, 0) @ parts.sum(0),
        )

    zeros = jnp.zeros(len(Q))
    state = Q, _Measures(zeros, zeros, jnp.zeros(()))
    return columns.fold(step, state, norms, height=len(Q))


class _Passes(NamedTuple):
    span: Span
    rank: Int[Array, ""]
    pending: Bool[Array, ""]  # whether some row is a residual that has yet to be taken
    dropped: Scalar  # the largest squared share of a column that was taken for rounding error
    settled: Bool[Array, ""]
    done: Int[Array, ""]


def _basis(X: Array, factors: Array, units: Array, noise: Scalar, tolerance: Scalar) -> Span:
    rows, (n, d) = Scaled(X, factors, units), X.shape
    norms = columns.mapped(lambda *part: (rows.block(*part) ** 2).sum(0), *rows.parts())
    squares = rows.squares()
    finite = jnp.isfinite(squares.sum())
    tolerance = jnp.fmin(tolerance, SPAN.noise_share * noise / jnp.sqrt(squares.sum()))

    def one_pass(state: _Passes) -> _Passes:
        Q, L, order, *_ = state.span
        G = columns.total(lambda block: block @ block.T, Q)
        factor = _factor(G, state.rank, state.pending)
        L, order = L[:, factor.moves] @ factor.U.T, order[factor.moves]
        Q, parts = _solved(Q, factor, (L * L).sum(0), norms)

        faint = parts.squares <= SPAN.negligible**2 * jnp.minimum(noise**2, squares[order])
        null = faint | (parts.ratios <= RANK_TOLERANCE**2)
        dropped = jnp.maximum(state.dropped, jnp.where(null & ~faint, parts.ratios, 0).max())
        pending = (~null & (jnp.arange(n) >= factor.rank)).any()

        condition, count = factor.condition(G)
        error = accuracy.rounding(d) * condition
        accurate = (error <= tolerance) | (condition <= SPAN.settled_condition * count)
        settled = ~finite | (accurate & ~pending)
        skew = jnp.where(settled, error / jnp.maximum(count, 1), 1)
        leak = (accuracy.rounding(n) + jnp.sqrt(dropped)) * jnp.sqrt(parts.exposure)
        span = Span(jnp.where(null[:, None], 0, Q), jnp.where(null, 0, L), order, skew, leak)
        return _Passes(span, factor.rank, pending, dropped, settled, state.done + 1)

    zero, no = jnp.zeros(()), jnp.bool(False)
    span = Span(rows.whole(), jnp.eye(n), jnp.arange(n), zero, zero)
    start = _Passes(span, jnp.int64(0), no, zero, no, jnp.int64(0))
    span = lax.while_loop(lambda s: ~s.settled & (s.done < SPAN.max_passes), one_pass, start).span
    return span._replace(L=span.L * nan_unless(finite))


def _declare_basis(X: Array, *_: Array) -> Span:
    n, real = X.shape[0], partial(array_type, dtype=jnp.float64)
    return Span(real(X.shape), real((n, n)), array_type((n,), jnp.int32), real(()), real(()))


def _basis_kernel(X: Array, *_: Array) -> Kernel:
    solve_error, gram_error = map(accuracy.rounding, X.shape)
    errors = {"solve_error": solve_error, "gram_error": gram_error}
    return Kernel("span_basis", {**SPAN._asdict(), **errors, "rank_tolerance": RANK_TOLERANCE})


_BASIS = Operation(_basis, _declare_basis, _basis_kernel)

Located = tuple[Float[Array, "M N"], Float[Array, " M"]]


def located(Q: Float[Array, "N D"], rows: Scaled, skew: Scalar) -> Located:
    """Each row's coordinates, and the squared norm of its part outside the span."""
    found = run(_LOCATE, *lax.stop_gradient((Q, *rows, skew)))
    return _moving_rows(Q, rows.whole(), *found)


@jax.custom_jvp
def _moving_rows(Q: Array, A: Array, coordinates: Array, outside: Array) -> Located:
    return coordinates, outside


@_moving_rows.defjvp
def _moving_rows_rule(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Located, Located]:
    (Q, A), (dQ, dA), (coordinates, outside) = primals[:2], tangents[:2], _moving_rows(*primals)
    d_outside = 2 * (residuals(Q, A, coordinates) * (dA - coordinates @ dQ)).sum(1)
    return (coordinates, outside), (dA @ Q.T + A @ dQ.T, d_outside)


def residuals(
    Q: Float[Array, "N D"], A: Float[Array, "M D"], coordinates: Float[Array, "M N"]
) -> Float[Array, "M D"]:
    """The parts outside the span, without what rounding left of them within it."""
    rest = A - coordinates @ Q
    return rest - lax.stop_gradient(rest @ Q.T @ Q)


def _products(Q: Array, X: Array, factors: Array, units: Array, *less: Array) -> Located:
    """A Q' and the squared norms of the rows of A, which first lose c Q for each c in `less`."""
    rows = Scaled(X, factors, units)

    def term(Q: Array, *part: Array) -> Located:
        A = rows.block(*part)
        for coordinates in less:
            A -= coordinates @ Q
        return A @ Q.T, (A * A).sum(1)

    return columns.total(term, Q, *rows.parts())


def _declare_located(Q: Array, X: Array, *_: Array) -> Located:
    return array_type((X.shape[0], Q.shape[0]), jnp.float64), array_type(X.shape[:1], jnp.float64)


_PRODUCTS = Operation(_products, _declare_located, lambda *_: Kernel("span_products"))


def _by_difference(
    Q: Array, X: Array, factors: Array, units: Array, skew: Scalar
) -> tuple[Located, Bool[Array, ""]]:
    coordinates, squares = run(_PRODUCTS, Q, X, factors, units)
    outside = squares - (coordinates**2).sum(1)
    return (coordinates, outside), ~(skew * squares > SPAN.outside_error * outside).any()


def _by_residuals(Q: Array, X: Array, factors: Array, units: Array, _: Scalar) -> Located:
    """For rows in or near the span, whose difference of squares cancels."""
    first, _ = run(_PRODUCTS, Q, X, factors, units)
    second, squares = _products(Q, X, factors, units, first)
    outside = squares - (second**2).sum(1)
    # Beside a huge column, even the rounding of the first residual can outweigh what lies outside.
    cancels = (outside < (1 - SPAN.most_leverage) * squares).any()
    again = lambda: _products(Q, X, factors, units, first, second)[1]
    return first + second, lax.cond(cancels, again, lambda: outside)


_LOCATE = Operation(_by_residuals, _declare_located, attempt=_by_difference)


def outside_of_axes(Q: Float[Array, "N D"]) -> Float[Array, " D"]:
    """For each unit vector, the squared norm of its part outside the span."""
    leverages = columns.mapped(lambda block: (block * block).sum(0), Q)

    def mended() -> Float[Array, " D"]:
        # The leverages sum to at most N, so only N of them can be near 1. As Q'Q is a projection,
        # the squares beside its diagonal sum to leverage * (1 - leverage), and they do not cancel.
        near, top = lax.top_k(leverages, len(Q))
        axes = Q[:, top].T

        def beside(block: Array, index: Array) -> Float[Array, " N"]:
            return (jnp.where(top[:, None] == index, 0, axes @ block) ** 2).sum(1)

        squares = columns.total(beside, Q, jnp.arange(Q.shape[1]))
        exact = jnp.where(near > 0.5, squares / jnp.maximum(near, 0.5), 1 - near)
        return (1 - leverages).at[top].set(exact)

    return lax.cond((leverages > SPAN.most_leverage).any(), mended, lambda: 1 - leverages)
