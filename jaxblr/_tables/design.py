"""From a formula and a table to the columns of X, with the levels and knots of the first fit."""

import copy
import itertools
import math
from collections.abc import Iterator, Mapping
from functools import cached_property, reduce
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from jaxtyping import Bool, Float, Int

from .._base import inputs
from . import ambiguities, categories, cells, expressions, key_order, smooths
from . import clock as clocks
from . import table as tables
from .categories import is_c
from .clock import Clock
from .expressions import BASES, Call, Expression, formulaic, label, matches_text, options_of
from .formula import Formula, Terms, factors_of
from .smooths import Inputs, Smooth
from .table import Frame
from .terms import Product, full_rank

CHUNK = 2**21  # the most numbers of X that exist at a time
_MAX_SAMPLE = 2**18  # the most values from which a basis takes its constants


# A factor's number, whether it drops a column, the names of the others, and their value by level.
Coding = tuple[int, bool, list[str], Any]


class Chunk(NamedTuple):
    rows: Int[np.ndarray, " M"]  # their positions in the table
    X: Float[np.ndarray, "M D"]
    y: Float[np.ndarray, " M"] | None
    weights: Float[np.ndarray, " M"] | None
    offset: Float[np.ndarray, " M"] | float

    def target(self, origin: float = 0) -> Float[np.ndarray, " M"]:
        """What the columns must explain."""
        assert self.y is not None
        return self.y - origin - self.offset

    def noises(self) -> Float[np.ndarray, " M"]:
        """The variance of each row's noise, relative to that of the weight 1."""
        with np.errstate(divide="ignore"):
            return np.ones(len(self.X)) if self.weights is None else 1 / self.weights


class Design:
    """What a first table has settled. Nothing changes it afterwards.

    Attributes:
        kinds: What each column that is used as a number held: numbers, dates or durations.
        levels: The levels of each categorical factor, by the factor's number.
        constants: The state of each transform, by its text, as JSON values.
    """

    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self.kinds: dict[str, str] = {}
        self.levels: dict[int, Frame] = {}
        self.constants: dict[str, dict[str, Any]] = {}
        self._coded: dict[Terms, list[list[Coding]]] = {}

    @classmethod
    def learned(
        cls,
        formula: Formula,
        df: Frame,
        live: Bool[np.ndarray, " N"],
        missing: str,
        also: Bool[np.ndarray, " N"] | bool = False,
    ) -> "Design":
        """From the live rows. The rows marked in `also` add their levels."""
        self, rows = cls(formula), np.flatnonzero(live)
        ambiguities.require_clear(formula, df, rows)
        for node in expressions.nodes(*formula.expressions):
            if isinstance(node, Call) and node.function in ("center", "scale", *BASES):
                self.constants[node.text] = self._constants(node, df, rows)
        self.constants |= self._signs(df, rows)
        for i, factor in enumerate(formula.factors):
            if categories.is_category(factor, df, rows[0]):
                column = self._category(factor, df, np.flatnonzero(live | also))
                self.levels[i] = categories.levels(factor, column, missing)
        for call in formula.smooths:
            levels = len(self.levels.get(self._by(call), ()))
            self.constants[call.text] = smooths.learned(call, self.inputs(call, df, rows), levels)
        if formula.serial:
            clock = Clock.of(*self._times(df, rows), label(formula.serial.arguments[0]))
            self.constants[formula.serial.text] = clock._asdict()
        terms = self.terms
        if len(set(terms)) < len(terms):
            twice = next(name for name in terms if terms.count(name) > 1)
            raise ValueError(f"Two columns of the model are called {twice!r}. Rename one.")
        return self

    def _signs(self, df: Frame, rows: np.ndarray) -> dict[str, dict[str, Any]]:
        """Of what the left side takes powers or reciprocals of. It is 0 if both signs occur."""
        signs = {}
        for node in expressions.nodes(self.formula.response):
            if (inner := expressions.needing_a_sign(node)) is not None:
                x = self.values(inner, df, rows)
                signs[label(node)] = {"sign": int(x.min() >= 0) - int(x.max() <= 0)}
        return signs

    def extended(self, df: Frame, rows: Int[np.ndarray, " M"]) -> "Design":
        """The same for these rows too. If they break a sign, the left side cannot be undone."""
        signs, other = self._signs(df, rows), copy.copy(self)
        broken = (text for text, sign in signs.items() if sign != self.constants.get(text))
        other.constants = self.constants | {text: {"sign": 0} for text in broken}
        return other

    def _constants(self, node: Call, df: Frame, rows: np.ndarray) -> dict[str, Any]:
        x, state = self.values(node.arguments[0], df, rows), dict[str, Any]()
        if node.function in BASES and len(x) > _MAX_SAMPLE:
            x = np.sort(x)[np.linspace(0, len(x) - 1, _MAX_SAMPLE).round().astype(int)]
        _transformed(ambiguities.checked(node, x), x, state)
        if "norms2" in state:  # a polynomial's norms are those on all the rows
            state["alpha"] = [a for _, a in sorted(state["alpha"].items())]
            state["norms2"] = [a * len(rows) / len(x) for _, a in sorted(state["norms2"].items())]
        return {key: np.asarray(value).tolist() for key, value in state.items()}

    def cleaned(self, df: Frame, keys: Mapping[str, Any], weights: str | None) -> Frame:
        """With its text read as the formula uses it. `keys` has the known keys of each column."""
        formula = self.formula
        plain = (
            name for name in (weights, formula.response, *formula.offsets) if isinstance(name, str)
        )
        numbers, levels = {*self.kinds, *plain}, dict[str, Any]()
        for node in expressions.nodes(*formula.expressions):
            if not isinstance(node, Call):
                continue
            names = [argument for argument in node.arguments if isinstance(argument, str)]
            if is_c(node) or matches_text(node):
                levels |= dict.fromkeys(names, categories.listed(node))
            else:
                numbers.update(names)
        for known in self.levels.values():
            levels |= known.to_dict(as_series=False)
        exact = () if isinstance(formula.source, str) else keys  # `fit_groups` takes any key
        return cells.read(df, keys, exact, numbers, levels | dict(keys))

    def origin(self, df: Frame, rows: Int[np.ndarray, " M"]) -> float:
        """A number to take from y and give to the intercept, so that y's offset costs no digits.

        It is 0 unless all values are within a factor of 2, which makes the subtraction exact.
        """
        if not self.intercept or self.formula.offsets:
            return 0.0
        y = self.values(self.formula.response, df, rows)
        near, far = sorted([y.min(), y.max()], key=abs)
        return float(near) if abs(far - near) <= abs(near) else 0.0

    def _times(self, df: Frame, rows: np.ndarray) -> tuple[Float[np.ndarray, " M"], bool]:
        """Those of ar1, and whether they are days."""
        assert self.formula.serial
        (time,) = self.formula.serial.arguments
        if not isinstance(time, str):
            return self.values(time, df, rows), False
        days = self._numbers(clocks.checked(_taken(df.get_column(time), rows)))
        return clocks.finite(time, days), self.kinds[time] != "numbers"

    def steps(self, df: Frame, rows: Int[np.ndarray, " M"]) -> Float[np.ndarray, " M"]:
        """The times of ar1, counted by the first table's clock."""
        assert self.formula.serial
        return Clock(**self.constants[self.formula.serial.text]).steps(self._times(df, rows)[0])

    def _category(self, factor: Expression, df: Frame, rows: np.ndarray) -> key_order.Column:
        source = factor.arguments[0] if isinstance(factor, Call) else factor
        if isinstance(source, str):
            return _taken(df.get_column(source), rows)
        values = self.values(source, df, rows)
        whole = (values == values.round()).all() and abs(values).max() < 2**53
        return nw.new_series(
            label(source), values.astype(int if whole else float), backend="pandas"
        )

    def codes(self, i: int, df: Frame, rows: np.ndarray) -> Int[np.ndarray, " M"]:
        factor = self.formula.factors[i]
        return categories.codes(factor, self._category(factor, df, rows), self.levels[i], rows)

    def _coding(self, i: int, reduced: bool) -> tuple[list[str], Any]:
        """The names of a factor's columns, and for a category their values at each level."""
        factor = self.formula.factors[i]
        if i in self.levels:
            levels = self.levels[i].get_column(self.levels[i].columns[0])
            return categories.coding(factor, levels.to_list(), reduced)
        if not isinstance(factor, Call) or factor.function not in BASES:
            return [label(factor)], None
        state = self.constants[factor.text]
        basis = _transformed(factor, np.array([state.get("lower_bound", 0.0)]), dict(state))
        return [f"{factor.text}[{key}]" for key in basis][reduced:], None

    def _sized(self, terms: Terms) -> list[tuple[int, Product, int]]:
        """The products that have columns: each one's term, its factors and its size."""
        factors = enumerate(self.formula.factors)
        spanning = {i for i, factor in factors if options_of(factor).get("include_intercept")}
        sized = []
        # A category's coding has the square of its size, so sizes are checked before any is made.
        widths = [
            len(self.levels[i]) if i in self.levels else len(self._coding(i, False)[0])
            for i in range(len(self.formula.factors))
        ]
        for t, product in full_rank(terms, frozenset({*self.levels, *spanning})):
            if size := math.prod(widths[i] - reduced for i, reduced in product):
                sized.append((t, product, size))
        inputs.limit_features("The formula", sum(size for *_, size in sized))
        return sized

    def _products(self, terms: Terms) -> list[list[Coding]]:
        """Each product's factors, with their codings."""
        if terms not in self._coded:
            products = [product for _, product, _ in self._sized(terms)]
            codings = {part: (*part, *self._coding(*part)) for part in set().union(*products)}
            self._coded[terms] = [[codings[part] for part in product] for product in products]
        return self._coded[terms]

    @cached_property
    def smooths(self) -> list[Smooth]:
        def levels(call: Call) -> list[Any] | None:
            known = self.levels.get(self._by(call))
            return None if known is None else known[:, 0].to_list()

        return [Smooth(c, self.constants[c.text], levels(c)) for c in self.formula.smooths]

    def _by(self, smooth: Call) -> int:
        """The number of the factor that multiplies a smooth, or -1."""
        return self.formula.factors.index(smooth.options["by"]) if "by" in smooth.options else -1

    def inputs(self, smooth: Call, df: Frame, rows: Int[np.ndarray, " M"]) -> Inputs:
        axes, i = [self.values(x, df, rows) for x in smooth.arguments], self._by(smooth)
        if i in self.levels:
            return Inputs(axes, self.codes(i, df, rows))
        return Inputs(axes, None if i < 0 else self.values(self.formula.factors[i], df, rows))

    @cached_property
    def term_of(self) -> Int[np.ndarray, " D"]:
        """For each column of X, the number of its term in the formula, or for a smooth's -1."""
        free = sum(len(s.free_names) for s in self.smooths)
        return np.append(self.owners(self.formula.terms), np.full(free, -1))

    def owners(self, terms: Terms) -> Int[np.ndarray, " Q"]:
        """For each column of some terms, the number of its term among them."""
        return np.array([t for t, _, size in self._sized(terms) for _ in range(size)], int)

    @cached_property
    def terms(self) -> list[str]:
        """The names of the columns of X. The last are the smooths' columns without a penalty."""
        free = [name for smooth in self.smooths for name in smooth.free_names]
        return self.names(self.formula.terms) + free

    def names(self, terms: Terms) -> list[str]:
        """Of the columns of some terms. Within a product, the first factor changes fastest."""
        return [
            ":".join(names[::-1]) if names else "intercept"
            for product in self._products(terms)
            for names in itertools.product(*(factor[2] for factor in product[::-1]))
        ]

    @property
    def intercept(self) -> bool:
        return () in self.formula.terms

    def chunk_length(self, more: int = 0) -> int:
        """For X, and so many more columns."""
        return 1 << max(CHUNK // (len(self.terms) + more), 1024).bit_length() - 1

    def select(self, argument: str, name: Any) -> Bool[np.ndarray, " D"]:
        """The column of this name, or all the columns of the formula's term of this name."""
        if name in self.terms:
            return np.array([name == term for term in self.terms])
        labels = list(map(self.formula.label, self.formula.terms))
        matches = [t for t, text in enumerate(labels) if text == name]
        if not matches and isinstance(name, str) and isinstance(self.formula.source, str):
            wanted, factors = factors_of(name), list(map(label, self.formula.factors))
            terms = enumerate(self.formula.terms)
            matches = [t for t, term in terms if {factors[i] for i in term} == wanted]
        if len(matches) > 1:
            raise ValueError(f"{argument} names {name!r}, which two terms are called. Rename one.")
        if matches:
            return self.term_of == matches[0]
        hint = tables.nearest(str(name), [*labels, *self.terms])
        if "[" in str(name):
            hint = " A reference level has no column, since its weight is 0: leave it out."
        raise ValueError(
            f"{argument} names {name!r}, which is not among the terms {labels[:30]} or their "
            f"columns {self.terms[:30]}.{hint}"
        )

    def chunks(
        self,
        df: Frame,
        rows: Int[np.ndarray, " M"],
        response: bool,
        weights: str | None,
        more: int = 0,
    ) -> Iterator[Chunk]:
        """The model's numbers for some rows without gaps, in the order given.

        The chunks leave room for `more` columns.
        """
        terms, length = self.formula.terms, self.chunk_length(more)
        codes = self._all_codes(terms, df, rows) if len(rows) else {}
        for start in range(0, len(rows), length):
            part = slice(start, start + length)
            blocks = self._blocks(terms, df, rows[part], {i: c[part] for i, c in codes.items()})
            blocks += [s.free(self.inputs(s.call, df, rows[part])) for s in self.smooths]
            X = np.concatenate(blocks).T
            y = self.values(self.formula.response, df, rows[part]) if response else None
            w = self.values(weights, df, rows[part]) if weights in df.columns else None
            if w is not None and (w < 0).any():
                raise ValueError(
                    f"Column {weights!r} is negative at position {rows[part][w.argmin()]}. "
                    "Weights are precisions: use 0 to drop a row."
                )
            offset = sum(self.values(node, df, rows[part]) for node in self.formula.offsets)
            yield Chunk(rows[part], X, y, w, offset)

    def with_smooths(self, df: Frame, chunk: Chunk) -> Float[np.ndarray, "M B"]:
        """The smooths' penalised columns, and then X."""
        curves = [s.penalised(self.inputs(s.call, df, chunk.rows)).T for s in self.smooths]
        return np.hstack([*curves, chunk.X]) if curves else chunk.X

    def matrix(self, terms: Terms, df: Frame, rows: np.ndarray) -> Float[np.ndarray, "M Q"]:
        """The columns of some terms."""
        return np.concatenate(self._blocks(terms, df, rows, self._all_codes(terms, df, rows))).T

    def _all_codes(self, terms: Terms, df: Frame, rows: np.ndarray) -> dict[int, np.ndarray]:
        return {i: self.codes(i, df, rows) for i in self.levels if i in set().union(*terms)}

    def _blocks(
        self, terms: Terms, df: Frame, rows: np.ndarray, codes: dict[int, np.ndarray]
    ) -> list[Float[np.ndarray, "C M"]]:
        factors, used = self.formula.factors, sorted(set().union(*terms) - codes.keys())
        numbers = {i: np.atleast_2d(self.values(factors[i], df, rows)) for i in used}
        blocks = []
        for product in self._products(terms):
            parts = [
                numbers[i][reduced:] if coding is None else coding[:, codes[i]]
                for i, reduced, _, coding in product
            ]
            blocks.append(reduce(smooths.outer, parts) if parts else np.ones((1, len(rows))))
        return blocks

    def values(self, node: Expression, df: Frame, rows: np.ndarray) -> np.ndarray:
        """An expression's values, `(M,)` or for a basis `(C, M)`. Any that is not finite raises."""
        if isinstance(node, float):
            return np.full(len(rows), node)
        if isinstance(node, str):
            values = self._numbers(_taken(df.get_column(node), rows))
        elif "with" in node.options:
            values = self._compared(node, _taken(df[node.arguments[0]], rows)).astype(float)
        else:
            arguments = [self.values(argument, df, rows) for argument in node.arguments]
            plain = (df[name].dtype for name in node.arguments if isinstance(name, str))
            if node.function in expressions.COMPARISONS.values() and nw.Float32 in list(plain):
                arguments = [a.astype(np.float32) for a in arguments]  # 0.2 must equal a stored 0.2
            with np.errstate(all="ignore"):
                if callable(node.function):
                    values = node.function(*arguments).astype(float, copy=False)
                else:
                    basis = _transformed(node, arguments[0], dict(self.constants[node.text]))
                    values = np.array([*basis.values()]) if isinstance(basis, dict) else basis
        if not np.isfinite(values).all():
            row = rows[np.isfinite(np.atleast_2d(values)).all(0).argmin()].item()
            where = ", ".join(f"column {n!r} is {df[n][row]}" for n in expressions.columns(node))
            raise ValueError(
                f"{label(node)} is NaN or infinite at position {row}, where {where}. Drop or mend "
                f"such rows{'' if isinstance(node, str) else ', or change the transform'}."
            )
        return values

    def _compared(self, node: Call, column: key_order.Column) -> Bool[np.ndarray, " M"]:
        """With a text, which may stand for a number or a date."""
        text = node.options["with"]
        if not cells.counts_as_numbers(column, 0) and matches_text(node):
            return node.function(categories.equal(column, text), True)
        values, other = self._numbers(column), cells.literal(text)
        if other is None or cells.kind(other) != self.kinds[column.name]:
            raise TypeError(
                f"In {node.text}, column {column.name!r} holds {self.kinds[column.name]}, and "
                f"{text!r} is not one. Write a number without quotes, and a date as '2024-12-31', "
                "with a time and its offset from UTC if the column has a zone."
            )
        return node.function(values, self._numbers(other.alias(column.name)))

    def _numbers(self, column: key_order.Column) -> Float[np.ndarray, " M"]:
        """Dates count the days since 1970, and durations days."""
        name, kind = column.name, cells.kind(column)
        if self.kinds.setdefault(name, kind) != kind:
            raise TypeError(
                f"Column {name!r} has the type {column.dtype}, but the model was fitted on "
                f"{self.kinds[name]}. Convert it to those."
            )
        ticks = None if kind == "numbers" else key_order.ticks(column)
        return ticks.days() if ticks else tables.numbers(column)


def _taken(column: key_order.Column, rows: np.ndarray) -> key_order.Column:
    first, last = int(rows[0]), int(rows[-1])
    if last - first + 1 == len(rows) and np.all(rows[1:] > rows[:-1]):
        return column if len(rows) == len(column) else column[first : last + 1]
    return column[rows]


def _transformed(node: Call, x: np.ndarray, state: dict[str, Any]) -> Any:
    """A vector, or for a basis a dict of them. An empty `state` gains the constants."""
    transform = formulaic(".transforms").TRANSFORMS[node.function]
    if isinstance(state.get("constraints"), list):
        state["constraints"] = np.array(state["constraints"])
    try:
        with np.errstate(all="ignore"):
            values = transform(x, **node.options, _state=state)
    except (ValueError, TypeError, IndexError) as error:
        reason = str(error)
        if "extend beyond" in reason:
            reason = (
                f"its column runs from {x.min():.6g} to {x.max():.6g}, beyond the spline's range "
                f"of {state['lower_bound']:.6g} to {state['upper_bound']:.6g}. Fit with a wider "
                'lower_bound and upper_bound, or with extrapolation="extend" or "clip".'
            )
        raise ValueError(f"{node.text} cannot be computed: {reason}") from None
    if node.function == "poly":
        return dict(enumerate(np.asarray(values).T, not node.options.get("raw")))
    return dict(values) if node.function in BASES else values
