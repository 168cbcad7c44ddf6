"""The algebra of a formula's terms, with bounds on its work.

formulaic would do this too, and gives the same terms in the same order. But it takes exponential
time over a power, and does not say when it merges a repeated factor or subtracts an absent term.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from .._base.inputs import MAX_FEATURES

Term = tuple[str, ...]  # the code of each factor: none for the intercept
Terms = dict[frozenset[str], Term]  # in order. A term is the same whatever its factors' order
Product = list[tuple[int, bool]]  # factors by their numbers, and whether each drops a column

_MAX_PAIRS = 2**18  # that one formula may multiply


class Expansion:
    """Multiplies out formulaic's syntax tree.

    Attributes:
        terms: The result, with those of fewer factors first.
        names: The factors that are bare names, and not code.
        repeated: The factors that were multiplied by themselves.
        parents: The factors in which others were nested, as a is in a / b.
        quotients: The factors on both sides of each /.
        absent: The terms that were subtracted without being there.
    """

    def __init__(self, tree: Any) -> None:
        self.names: set[str] = set()
        self.repeated: set[str] = set()
        self.parents: set[str] = set()
        self.quotients: list[frozenset[str]] = []
        self.absent: list[Term] = []
        self._pairs = 0
        self.terms = sorted(self._expanded(tree).values(), key=len)

    def _expanded(self, node: Any) -> Terms:
        # A long sum is a deep tree, so its left edge is walked in a loop.
        steps = []
        while getattr(node, "args", None):
            steps.append((node.operator.symbol, node.args[-1]))
            node = node.args[0] if len(node.args) == 2 else None
        terms = {} if node is None else self._leaf(node)
        for symbol, right in reversed(steps):
            if symbol == "**":
                terms = self._power(terms, right)
            else:
                terms = self._combined(terms, symbol, self._expanded(right))
            _limit(len(terms))
        return terms

    def _leaf(self, token: Any) -> Terms:
        if token.kind.value == "name":
            self.names.add(token.token)
        return _distinct([() if token.token == "1" else (token.token,)])

    def _combined(self, left: Terms, symbol: str, right: Terms) -> Terms:
        if symbol == "-":
            self.absent += [term for key, term in right.items() if left.pop(key, None) is None]
            return left
        if symbol == "/":
            self.quotients.append(frozenset().union(*left, *right))
        if symbol == "in":
            left, right = right, left
        if symbol != "+":
            self.repeated |= frozenset().union(*left) & frozenset().union(*right)
        if symbol == ":":
            return self._times(left, right)
        if symbol == "*":
            right = _distinct([*right.values(), *self._times(left, right).values()])
        elif symbol != "+":  # the right is nested in all of the left
            parent = tuple(dict.fromkeys(factor for term in left.values() for factor in term))
            self.parents.update(parent)
            right = self._times(_distinct([parent]), right)
        for key, term in right.items():
            left.setdefault(key, term)
        return left

    def _power(self, base: Terms, exponent: Any) -> Terms:
        digits = getattr(exponent, "token", "")
        if not digits.isdecimal() or int(digits) < 1:
            raise SyntaxError("a power of terms must be a positive integer.")
        if int(digits) > 1 and len(alone := [term for term in base.values() if term]) == 1:
            self.repeated.update(alone[0])
        terms = base
        for _ in range(min(int(digits), len(base)) - 1):
            terms = self._times(terms, base)
        return terms

    def _times(self, left: Terms, right: Terms) -> Terms:
        self._pairs += len(left) * len(right)
        if self._pairs > _MAX_PAIRS:
            raise ValueError("The formula multiplies too many terms. Keep fewer interactions.")
        products: Terms = {}
        for key, term in left.items():
            for other, factors in right.items():
                if (both := key | other) not in products:
                    products[both] = (*term, *(f for f in factors if f not in key))
            _limit(len(products))
        return products


def _distinct(terms: Iterable[Term]) -> Terms:
    distinct: Terms = {}
    for term in terms:
        distinct.setdefault(frozenset(term), term)
    return distinct


def _limit(count: int) -> None:
    if count > MAX_FEATURES:
        raise ValueError(
            f"The formula has more than {MAX_FEATURES:,} columns. Keep fewer terms or interactions."
        )


@lru_cache(256)
def full_rank(
    terms: tuple[tuple[int, ...], ...], spanning: frozenset[int]
) -> list[tuple[int, Product]]:
    """The products that code the terms without repeating what an earlier one spans.

    Each comes with its term's number. The columns of a `spanning` factor sum to a constant, so
    the factor is that constant and its contrasts. A term is then a sum of pieces: one for each way
    to leave some such factors out. It keeps the pieces that are new, and two that differ in one
    factor's contrasts join into a product with that factor's every column.
    """
    seen: set[frozenset[int]] = set()
    coded = []
    for t, term in enumerate(terms):
        pieces, waiting = [], [frozenset(term)]
        while waiting:
            if (piece := waiting.pop()) not in seen:
                seen.add(piece)
                _limit(len(seen))
                pieces.append([place for place, i in enumerate(term) if i in piece])
                waiting += [piece - {i} for i in piece & spanning]
        products: dict[tuple[tuple[int, bool], ...], int] = {}  # with the turn at which each came
        for turn, places in enumerate(sorted(pieces, key=lambda places: (len(places), places))):
            product = tuple((term[place], term[place] in spanning) for place in places)
            while partners := [
                (products[rest], j, rest)
                for j, (_, reduced) in enumerate(product)
                if reduced and (rest := product[:j] + product[j + 1 :]) in products
            ]:
                _, j, rest = min(partners)
                del products[rest]
                product = (*product[:j], (product[j][0], False), *product[j + 1 :])
            products[product] = turn
        coded += [(t, list(product)) for product in products]
    return coded
