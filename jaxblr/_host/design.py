"""From a formula and a table to the columns of X, with the levels and knots of the first fit."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from jaxtyping import Bool, Float, Int

from .._base import inputs
from . import formula as formulas
from . import key_order
from . import table as tables
from .formula import BASES, Call, Expression, Formula, formulaic, label
from .table import Frame

MAX_LEVELS = 1000
CHUNK = 2**21  # the most numbers of X that exist at a time
_MAX_SAMPLE = 2**18  # the most values from which a basis takes its constants
_KINDS = {"date": "dates", "timestamp": "dates", "duration": "durations"}
_KINDS["timestamp with a zone"] = "times with a zone"


class Chunk(NamedTuple):
    rows: Int[np.ndarray, " M"]  # their positions in the table
    X: Float[np.ndarray, "M D"]
    y: Float[np.ndarray, " M"] | None
    weights: Float[np.ndarray, " M"] | None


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

    @classmethod
    def learned(
        cls, formula: Formula, df: Frame, live: Bool[np.ndarray, " N"], also: Any = False
    ) -> "Design":
        """From the live rows. The rows marked in `also` add their levels."""
        self, rows = cls(formula), np.flatnonzero(live)
        for node in formulas.nodes(formula.response, *formula.factors):
            if isinstance(node, Call) and node.function in ("center", "scale", *BASES):
                self.constants[node.text] = self._constants(node, df, rows)
        for i, factor in enumerate(formula.factors):
            if _is_c(factor) or (isinstance(factor, str) and not _numeric(df[factor], rows[0])):
                self.levels[i] = self._levels(factor, df, np.flatnonzero(live | also))
        terms = self.terms
        if len(set(terms)) < len(terms):
            twice = next(name for name in terms if terms.count(name) > 1)
            raise ValueError(f"Two columns of the model are called {twice!r}. Rename one.")
        return self

    def _constants(self, node: Call, df: Frame, rows: np.ndarray) -> dict[str, Any]:
        x, state = self._finite(node.arguments[0], df, rows), dict[str, Any]()
        if node.function in BASES and len(x) > _MAX_SAMPLE:
            x = np.sort(x)[np.linspace(0, len(x) - 1, _MAX_SAMPLE).round().astype(int)]
        _transformed(node, x, state)
        if "norms2" in state:  # a polynomial's norms are those on all the rows
            state["alpha"] = [a for _, a in sorted(state["alpha"].items())]
            state["norms2"] = [a * len(rows) / len(x) for _, a in sorted(state["norms2"].items())]
        return {key: np.asarray(value).tolist() for key, value in state.items()}

    def _levels(self, factor: Expression, df: Frame, rows: np.ndarray) -> Frame:
        column = self._category(factor, df, rows)
        if (listed := _options(factor).get("levels")) is not None:
            if not isinstance(listed, list | tuple) or len(set(listed)) < max(len(listed), 1):
                raise ValueError(f"In {label(factor)}, levels must list each level once.")
            return nw.new_series(column.name, list(listed), backend="pandas").to_frame()
        if column.dtype == nw.Categorical and column.implementation.is_pandas_like():
            # The order of pandas' categories is how users choose the reference level.
            native = column.to_native()
            if hasattr(native, "cat"):
                column = nw.from_native(native.cat.as_ordered(), series_only=True)
        levels = tables.groups(column.to_frame(), [column.name])[1]
        if len(levels) > MAX_LEVELS:
            raise ValueError(
                f"Column {column.name!r} has {len(levels):,} levels, such as "
                f"{levels.item(0, 0)!r}, and a formula takes at most {MAX_LEVELS:,}. If it holds "
                "numbers or dates as text, convert it. If it names groups, pass it as by=."
            )
        return levels

    def _category(self, factor: Expression, df: Frame, rows: np.ndarray) -> key_order.Column:
        source = factor.arguments[0] if isinstance(factor, Call) else factor
        if isinstance(source, str):
            return _taken(df[source], rows)
        values = self._finite(source, df, rows)
        whole = (values == values.round()).all() and abs(values).max() < 2**53
        return nw.new_series(
            label(source), values.astype(int if whole else float), backend="pandas"
        )

    def _codes(self, i: int, df: Frame, rows: np.ndarray) -> Int[np.ndarray, " M"]:
        column, levels = self._category(self.formula.factors[i], df, rows), self.levels[i]
        ids, found = tables.groups(column.to_frame(), [column.name])
        codes = key_order.match(found, levels).astype(np.int16)
        if (codes < 0).any():
            new, known = found[np.flatnonzero(codes < 0)[:5], 0], levels[:10, 0]
            raise ValueError(
                f"Column {column.name!r} has the new levels {new.to_list()}, first at position "
                f"{rows[(codes < 0)[ids].argmax()]}. The model knows {len(levels):,}, beginning "
                f"{known.to_list()}. Drop or recode those rows, or fit again with "
                f"C({column.name}, levels=[...])."
            )
        return codes[ids]

    def _coding(self, i: int, reduced: bool) -> tuple[list[str], Any]:
        """The names of a factor's columns, and for a category the row of each level."""
        factor = self.formula.factors[i]
        if i not in self.levels:
            if not isinstance(factor, Call) or factor.function not in BASES:
                return [label(factor)], None
            state = self.constants[factor.text]
            basis = _transformed(factor, np.array([state.get("lower_bound", 0.0)]), dict(state))
            return [f"{factor.text}[{key}]" for key in basis][reduced:], None
        levels, (name, *base) = (
            self.levels[i][:, 0].to_list(),
            _options(factor).get("contrasts", ["treatment"]),
        )
        if base and base[0] not in levels:
            raise ValueError(f"In {label(factor)}, {base[0]!r} is not among {levels[:10]}.")
        if len(levels) == reduced:
            return [], np.zeros((1, 0))
        coding = getattr(formulaic(".transforms").ContrastsRegistry, name)(*base)
        pattern = coding.get_factor_format(levels, reduced)
        fields = coding.get_coding_column_names(levels, reduced)
        names = [pattern.format(name=label(factor), field=field) for field in fields]
        return names, np.asarray(coding.get_coding_matrix(levels, reduced), float).T

    @cached_property
    def _products(self) -> list[tuple[int, list[tuple[int, bool, list[str], Any]]]]:
        """Each product's term, and its factors with their codings."""
        spanning = tuple(
            i in self.levels or bool(_options(factor).get("include_intercept"))
            for i, factor in enumerate(self.formula.factors)
        )
        return [
            (t, [(i, reduced, *self._coding(i, reduced)) for i, reduced in product])
            for t, products in enumerate(formulas.full_rank(self.formula.terms, spanning))
            for product in products
        ]

    @cached_property
    def term_of(self) -> Int[np.ndarray, " D"]:
        """For each column of X, the number of its term in the formula."""
        sizes = [math.prod(len(factor[2]) for factor in product) for _, product in self._products]
        inputs.limit_features("The formula", sum(sizes))
        return np.repeat([t for t, _ in self._products], sizes)

    @cached_property
    def terms(self) -> list[str]:
        """The names of the columns of X. Within a product, the first factor changes fastest."""
        assert len(self.term_of)
        return [
            ":".join(names[::-1]) or "intercept"
            for _, product in self._products
            for names in itertools.product(*(factor[2] for factor in product[::-1]))
        ]

    @property
    def intercept(self) -> bool:
        return () in self.formula.terms

    def select(self, argument: str, name: Any) -> Bool[np.ndarray, " D"]:
        """The column of this name, or all the columns of the formula's term of this name."""
        if name in self.terms:
            return np.array([name == term for term in self.terms])
        labels = list(map(self.formula.label, self.formula.terms))
        parts = lambda text: sorted(str(text).replace(" ", "").replace("`", "").split(":"))
        for t, text in enumerate(labels):
            if parts(text) == parts(name):
                return self.term_of == t
        hint = tables.nearest(str(name), [*labels, *self.terms])
        if "[" in str(name):
            hint = " A reference level has no column, since its weight is 0: leave it out."
        raise ValueError(
            f"{argument} names {name!r}, which is not among the terms {labels[:30]} or their "
            f"columns {self.terms[:30]}.{hint}"
        )

    def chunks(
        self, df: Frame, rows: Int[np.ndarray, " M"], response: bool, weights: str | None
    ) -> Iterator[Chunk]:
        """The model's numbers for some rows without gaps, in the order given."""
        codes = {i: self._codes(i, df, rows) for i in self.levels} if len(rows) else {}
        length = 1 << max(CHUNK // len(self.terms), 1024).bit_length() - 1
        for start in range(0, len(rows), length):
            part = slice(start, start + length)
            X = self._matrix(df, rows[part], {i: c[part] for i, c in codes.items()})
            y = self._finite(self.formula.response, df, rows[part]) if response else None
            w = self._finite(weights, df, rows[part]) if weights in df.columns else None
            if w is not None and (w < 0).any():
                raise ValueError(
                    f"Column {weights!r} is negative at position {rows[part][w.argmin()]}. "
                    "Weights are precisions: use 0 to drop a row."
                )
            yield Chunk(rows[part], X, y, w)

    def _matrix(self, df: Frame, rows: np.ndarray, codes: dict[int, np.ndarray]) -> np.ndarray:
        factors = enumerate(self.formula.factors)
        numbers = {
            i: np.atleast_2d(self._finite(f, df, rows)) for i, f in factors if i not in codes
        }
        outer = lambda a, b: (b[:, None] * a).reshape(-1, len(rows))
        blocks = []
        for _, product in self._products:
            parts = [
                numbers[i][reduced:]
                if coding is None
                else coding.reshape(len(names), len(self.levels[i]))[:, codes[i]]
                for i, reduced, names, coding in product
            ]
            blocks.append(reduce(outer, parts) if parts else np.ones((1, len(rows))))
        return np.concatenate(blocks).T

    def _finite(self, node: Any, df: Frame, rows: np.ndarray) -> np.ndarray:
        """An expression's values, `(M,)` or for a basis `(C, M)`. Any that is not finite raises."""
        if isinstance(node, float):
            return np.full(len(rows), node)
        if isinstance(node, str):
            values = self._numbers(_taken(df[node], rows))
        else:
            arguments = [self._finite(argument, df, rows) for argument in node.arguments]
            plain = (df[name].dtype for name in node.arguments if isinstance(name, str))
            if node.function in formulas.COMPARISONS.values() and nw.Float32 in list(plain):
                arguments = [a.astype(np.float32) for a in arguments]  # 0.2 must equal a stored 0.2
            with np.errstate(all="ignore"):
                if callable(node.function):
                    values = node.function(*arguments).astype(float, copy=False)
                else:
                    found = _transformed(node, arguments[0], dict(self.constants[node.text]))
                    values = np.array([*found.values()]) if isinstance(found, dict) else found
        if not np.isfinite(values).all():
            at = rows[np.isfinite(np.atleast_2d(values)).all(0).argmin()].item()
            where = ", ".join(f"column {n!r} is {df[n][at]}" for n in formulas.columns(node))
            raise ValueError(
                f"{label(node)} is NaN or infinite at position {at}, where {where}. Drop or mend "
                "such rows, or change the transform."
            )
        return values

    def _numbers(self, column: key_order.Column) -> Float[np.ndarray, " M"]:
        """Dates count the days since 1970, and durations days."""
        name, ticks = column.name, key_order.ticks(column)
        kind = _KINDS.get(ticks.kind, "numbers") if ticks else "numbers"
        if self.kinds.setdefault(name, kind) != kind:
            raise TypeError(
                f"Column {name!r} has the type {column.dtype}, but the model was fitted on "
                f"{self.kinds[name]}. Convert it to those."
            )
        return ticks.days() if ticks and kind != "numbers" else tables.numbers(column)


def _is_c(factor: Expression) -> bool:
    return isinstance(factor, Call) and factor.function == "C"


def _options(factor: Expression) -> dict[str, Any]:
    return factor.options if isinstance(factor, Call) else {}


def _numeric(column: key_order.Column, row: int) -> bool:
    """Whether a column counts as numbers. One of Python objects is judged by the given row."""
    if column.dtype not in (nw.Object, nw.Unknown):
        return column.dtype.is_numeric() or column.dtype.is_temporal() or column.dtype == nw.Boolean
    one = column[int(row) : int(row) + 1]
    objects = np.fromiter(one.to_list(), object, 1)
    return inputs.from_objects(objects) is not None or key_order.ticks(one) is not None


def _taken(column: key_order.Column, rows: Sequence[int] | np.ndarray) -> key_order.Column:
    first, last = int(rows[0]), int(rows[-1])
    if last - first + 1 == len(rows) and (np.diff(rows) == 1).all():
        return column if len(rows) == len(column) else column[first : last + 1]
    return column[np.asarray(rows)]


def _transformed(node: Call, x: np.ndarray, state: dict[str, Any]) -> Any:
    """A vector, or for a basis a dict of them. An empty `state` gains the constants."""
    transform = formulaic(".transforms").TRANSFORMS[node.function]
    if isinstance(state.get("constraints"), list):
        state["constraints"] = np.array(state["constraints"])
    try:
        with np.errstate(all="ignore"):
            found = transform(x, **node.options, _state=state)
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
        return dict(enumerate(np.asarray(found).T, not node.options.get("raw")))
    return dict(found) if node.function in BASES else found
