"""What a new fit refuses, since on this table its formula may mean something else."""

import itertools

import numpy as np
from jaxtyping import Float, Int

from . import categories, cells
from . import table as tables
from .expressions import BOUNDS, COMPARISONS, Call, Expression, columns, label, matches_text, nodes
from .formula import Formula, quoted
from .table import Frame

_YEARS = 1700, 2200


def require_clear(formula: Formula, df: Frame, rows: Int[np.ndarray, " M"]) -> None:
    """`rows` are the live ones."""
    for i in formula.repeated:
        if not categories.is_category(factor := formula.factors[i], df, rows[0]):
            name = _written(factor)
            raise ValueError(
                f"In a formula, {name} times itself is just {name}. Write I({name}**2) for its "
                "square, and (a + b)**2 for the products of different terms."
            )
    for i in formula.parents:
        if _is_boolean(formula.factors[i], df[rows[:1]]):
            name = _written(formula.factors[i])
            raise ValueError(
                f"{name} counts as 0 or 1, so a term nested in it would be 0 where it is false. "
                f"To nest a term in both values, write C({name})."
            )
    for factors in formula.quotients:
        if not any(categories.is_category(formula.factors[i], df, rows[0]) for i in factors):
            raise ValueError(
                "In a formula, a / b nests b in a, and does not divide. For a quotient of numbers "
                "write I(a / b) or I(1 / b), and for the nested terms write a + a:b."
            )
    for node in nodes(*formula.expressions):
        if isinstance(node, Call) and matches_text(node):
            _require_a_match(node, df, rows)
        elif isinstance(node, Call) and node.function in COMPARISONS.values():
            _require_no_year(node, df[rows[:1]])


def _written(factor: Expression) -> str:
    return quoted(factor) if isinstance(factor, str) else label(factor)


def _is_boolean(factor: Expression, row: Frame) -> bool:
    if not isinstance(factor, Call):
        return isinstance(factor, str) and isinstance(row[factor].to_list()[0], bool)
    if factor.function is np.asarray:
        return _is_boolean(factor.arguments[0], row)
    return factor.function in COMPARISONS.values()


def _require_a_match(node: Call, df: Frame, rows: Int[np.ndarray, " M"]) -> None:
    column, text = df[node.arguments[0]][rows], node.options["with"]
    if not cells.counts_as_numbers(column, 0) and not categories.equal(column, text).any():
        values = tables.groups(column.to_frame(), [column.name])[1][:10, 0].to_list()
        raise ValueError(
            f"In {node.text}, column {column.name!r} never holds {text!r}. Name one of its "
            f"values, which begin {values}."
        )


def _require_no_year(node: Call, row: Frame) -> None:
    """A year, or a date without quotes, would count as so many days since 1970."""
    for name, other in itertools.permutations(node.arguments, 2):
        if not isinstance(name, str) or cells.kind(row[name]) in ("numbers", "durations"):
            continue
        numbers = [part for part in nodes(other) if isinstance(part, float)]
        if not columns(other) and any(_YEARS[0] <= number <= _YEARS[1] for number in numbers):
            raise ValueError(
                f"In {node.text}, column {name!r} holds dates. Compare it with a date in quotes, "
                "such as '2024-12-31'."
            )


def checked(node: Call, x: Float[np.ndarray, " M"]) -> Call:
    """A transform of a new fit, with its knots in order."""
    options = node.options
    low, high = map(options.get, BOUNDS)
    if node.function == "cc" and None in (low, high):
        raise ValueError(
            f"{node.text} needs its period, which the data cannot show. Give lower_bound and "
            "upper_bound one period apart: 0 and 12 for months, or 0 and 24 for hours."
        )
    if options.get("knots") is None:
        return node
    try:
        knots = np.sort(np.array(options["knots"], float, ndmin=1))
        low, high = x.min() if low is None else low, x.max() if high is None else high
        inside = ((low <= knots) & (knots <= high)).all()
    except (TypeError, ValueError):
        raise ValueError(f"In {node.text}, the knots and the bounds must be numbers.") from None
    if not inside:
        raise ValueError(
            f"In {node.text}, the knots must lie from {low:.6g} to {high:.6g}. Drop the others, or "
            "give a wider lower_bound and upper_bound."
        )
    return node._replace(options=options | {"knots": knots.tolist()})
