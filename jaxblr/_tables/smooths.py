"""The columns of s() and te(): some that are free, and blocks that each have a variance."""

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from . import splines
from .expressions import Call, label
from .splines import Spline

Columns = Float[np.ndarray, "C N"]

_KNOTS, _MAX_KNOTS = {"s": 10, "te": 5}, 300
_CONSTANT, _LINE, _WIGGLES = range(3)


class Inputs(NamedTuple):
    """What a smooth takes from some rows."""

    axes: Sequence[Float[np.ndarray, " N"]]
    by: np.ndarray | None  # the number of each row's level, or its multiplier

    def of_rows(self, rows: slice) -> "Inputs":
        return Inputs([x[rows] for x in self.axes], None if self.by is None else self.by[rows])


def outer(a: Columns, b: Columns) -> Columns:
    """All products of two sets of columns. The first changes fastest."""
    return (b[:, None] * a).reshape(-1, a.shape[1])


def learned(call: Call, inputs: Inputs, levels: int) -> dict[str, Any]:
    """The constants of a `Smooth`. `levels` is 0 unless its `by` is a category."""
    counts, periods = _each(call, "k", _KNOTS[call.function]), _each(call, "period", None)
    if not all(type(k) is int and 3 <= k <= _MAX_KNOTS for k in counts):
        raise ValueError(f"In {call.text}, k must be an integer from 3 to {_MAX_KNOTS}.")
    if not all(p is None or (isinstance(p, int | float) and 0 < p < np.inf) for p in periods):
        raise ValueError(f"In {call.text}, period must be a positive number.")
    found = [splines.learned(call.text, *each) for each in zip(inputs.axes, counts, periods)]
    ranges = np.tile([spline.knots[[0, -1]] for spline in found], (max(levels, 1), 1, 1))
    for level in range(levels):
        for axis, x in enumerate(x[inputs.by == level] for x in inputs.axes):
            if len(x) and not periods[axis]:
                ranges[level, axis] = x.min(), x.max()
    fields = {
        name: [np.asarray(a).tolist() for a in each]
        for name, each in zip(Spline._fields, zip(*found))
    }
    return fields | {"ranges": ranges.tolist()}


def _each(call: Call, option: str, default: Any) -> list[Any]:
    value, count = call.options.get(option, default), len(call.arguments)
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    if len(values) != count:
        raise ValueError(f"In {call.text}, {option} must be one value, or one for each column.")
    return values


class Smooth:
    """Each column gives a constant, a line and wiggles. A *block* takes one of those from each.

    With a category as `by`, each of its `levels` has all the blocks.
    """

    def __init__(self, call: Call, constants: dict[str, Any], levels: Sequence[Any] | None) -> None:
        self.call, self.text, self.levels = call, call.text, levels
        self.ranges: Float[np.ndarray, "levels axes 2"] = np.array(constants["ranges"])
        self.splines = [
            Spline(np.array(knots), np.array(coefficients), mean, period)
            for knots, coefficients, mean, period in zip(
                *map(constants.__getitem__, Spline._fields)
            )
        ]
        kinds = ([_CONSTANT, *[_LINE] * (not s.period), _WIGGLES] for s in self.splines)
        # The intercept has the constant, unless a number multiplies the smooth.
        multiplied = "by" in call.options and levels is None
        blocks = list(itertools.product(*kinds))[not multiplied :]
        self._free = [block for block in blocks if _WIGGLES not in block]
        self._penalised = [block for block in blocks if _WIGGLES in block]

    def _names(self, blocks: Sequence[tuple[int, ...]]) -> list[str]:
        patterns, axes = ("", "{}", "curve({})"), list(map(label, self.call.arguments))
        parts = (
            [patterns[k].format(axis) for k, axis in zip(block, axes) if k] for block in blocks
        )
        names = [":".join(part) or "1" for part in parts]
        if self.levels is None:
            return names
        by = label(self.call.options["by"])
        return [f"{by}[{level}]:{name}" for level in self.levels for name in names]

    @property
    def free_names(self) -> list[str]:
        return [f"{self.text}[{name}]" for name in self._names(self._free)]

    @property
    def blocks(self) -> list[tuple[str, int]]:
        """The name and the number of columns of each penalised block."""
        width = lambda kind, spline: len(spline.coefficients) if kind == _WIGGLES else 1
        sizes = [int(np.prod(list(map(width, block, self.splines)))) for block in self._penalised]
        return list(zip(self._names(self._penalised), itertools.cycle(sizes)))

    def free(self, inputs: Inputs) -> Columns:
        return self._columns(self._free, inputs)

    def penalised(self, inputs: Inputs) -> Columns:
        return self._columns(self._penalised, inputs)

    def _columns(self, blocks: Sequence[tuple[int, ...]], inputs: Inputs) -> Columns:
        n, parts = len(inputs.axes[0]), dict[tuple[int, int], Columns]()
        for axis, kind in {pair for block in blocks for pair in enumerate(block) if pair[1]}:
            spline, x = self.splines[axis], inputs.axes[axis]
            parts[axis, kind] = (x - spline.mean)[None] if kind == _LINE else spline.wiggles(x)
        factors = [[parts[pair] for pair in enumerate(block) if pair[1]] for block in blocks]
        each = [reduce(outer, factor) if factor else np.ones((1, n)) for factor in factors]
        columns = each[0] if len(each) == 1 else np.vstack([np.zeros((0, n)), *each])
        if inputs.by is None or not each:
            return columns
        if self.levels is None:
            return columns * inputs.by
        return outer(columns, inputs.by == np.arange(len(self.levels))[:, None])
