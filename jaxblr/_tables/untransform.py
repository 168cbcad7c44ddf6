"""Undo a formula's left side."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse, special

from .answers import Answer, Draws
from .design import Design
from .estimates import Student, checked_level
from .expressions import Call, Expression, columns, label, needing_a_sign

Undo = Callable[[np.ndarray], np.ndarray]

_WORK, _LEAST_DRAWS, _MOST_DRAWS = 2**26, 1000, 40_000  # the numbers that are drawn for totals

# A value that the transform cannot give, such as a negative root, stands for its nearest.
_UNARY: dict[Any, Undo] = {
    np.asarray: np.asarray,
    np.positive: np.positive,
    np.negative: np.negative,
    np.log: np.exp,
    np.log2: np.exp2,
    np.log10: lambda z: 10.0**z,
    np.log1p: np.expm1,
    np.exp: lambda z: np.log(np.maximum(z, 0)),
    np.expm1: lambda z: np.log1p(np.maximum(z, -1)),
    np.sqrt: lambda z: np.maximum(z, 0) ** 2,
    np.tanh: lambda z: np.arctanh(np.clip(z, -1, 1)),
    np.arcsinh: np.sinh,
}
# For `y op c`, and for `c op y`. Powers and reciprocals are those of a positive y.
_BINARY: dict[Any, tuple[Any, Any]] = {
    np.add: (np.subtract, np.subtract),
    np.subtract: (np.add, lambda z, c: c - z),
    np.multiply: (np.divide, np.divide),
    np.divide: (np.multiply, lambda z, c: 1 / np.maximum(z / c, 0)),
    np.power: (
        lambda z, c: np.maximum(z, 0) ** (1 / c),
        lambda z, c: np.log(np.maximum(z, 0)) / np.log(c),
    ),
}


def is_linear(node: Expression) -> bool:
    """Whether it only adds columns up, in some units. A sum of that needs no undoing."""
    if not isinstance(node, Call) or not columns(node):
        return True
    varying = [bool(columns(argument)) for argument in node.arguments]
    scaled = node.function is np.multiply and not all(varying)
    scaled |= node.function is np.divide and not varying[1]
    added = node.function in (np.add, np.subtract, np.negative, np.positive, np.asarray)
    return (added or scaled) and all(map(is_linear, node.arguments))


def inverse(design: Design) -> Undo:
    steps, node = list[Undo](), design.formula.response
    while isinstance(node, Call):
        if (found := _step(design, node)) is None:
            raise ValueError(
                f"{label(design.formula.response)} cannot be undone, since it is not a monotone "
                "function of one column over its rows. Undo it on the draws of sample(). For a "
                "rate, write np.log(y) ~ offset(np.log(n)) + x."
            )
        step, node = found
        steps.append(step)

    def undo(values: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            for step in steps:
                values = step(values)
        return values

    return undo


def _step(design: Design, node: Call) -> tuple[Undo, Expression] | None:
    """The inverse of the outermost function, and its argument."""
    inner = [argument for argument in node.arguments if columns(argument)]
    if node.function is np.log and (share := _odds_of(inner[0])):
        return special.expit, share
    if len(inner) != 1:
        return None
    if node.function in ("center", "scale"):
        state = design.constants[node.text]
        return lambda z: z * (state.get("scale") or 1) + (state.get("center") or 0), inner[0]
    if node.function in _UNARY:
        return _UNARY[node.function], inner[0]
    if node.function not in _BINARY:
        return None
    side = node.arguments.index(inner[0])
    undo, constant = _BINARY[node.function][side], _constant(node.arguments[1 - side])
    if needing_a_sign(node) is None:
        return lambda z: undo(z, constant), inner[0]
    odd = node.function is np.divide or constant % 2 == 1
    if odd and node.function is np.power and constant > 0:
        return lambda z: np.sign(z) * undo(abs(z), constant), inner[0]
    if not (sign := design.constants.get(node.text, {}).get("sign")):
        return None
    return lambda z: sign * undo(sign * z if odd else z, constant), inner[0]


def _odds_of(node: Expression) -> Expression | None:
    """The p of p / (1 - p)."""
    match node:
        case Call(np.divide, (share, Call(np.subtract, (1.0, other)))) if share == other:
            return share
    return None


def _constant(node: Expression) -> float:
    if not isinstance(node, Call):
        return float(node)
    return float(node.function(*map(_constant, node.arguments)))


def of_rows(undo: Undo, rows: Student, level: float) -> Answer:
    ends = [undo(end) for end in rows.ends(level).values()]
    return {"median": undo(rows.mean), "lower": np.minimum(*ends), "upper": np.maximum(*ends)}


def of_totals(undo: Undo, draws: Draws, total: Int[np.ndarray, " M"], level: float) -> Answer:
    """These have no formula, so they come from draws. The seed is fixed."""
    count = int(np.clip(_WORK // draws.size, _LEAST_DRAWS, _MOST_DRAWS))
    add = sparse.csr_array((np.ones(len(total)), (total, np.arange(len(total)))))
    sums: Float[np.ndarray, "T S"] = np.hstack(
        [add @ undo(part).T for part in draws.parts(count, 0)]
    )
    tail = (1 - checked_level(level)) / 2
    quantiles = np.quantile(sums, [0.5, tail, 1 - tail], axis=1, method="inverted_cdf")
    return dict(zip(("median", "lower", "upper"), quantiles))
