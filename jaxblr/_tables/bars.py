"""Find a formula's terms in parentheses with a bar, such as (x | g), in its text."""

import re
from typing import NamedTuple


class Written(NamedTuple):
    """The text of such a term, and where it stands."""

    span: tuple[int, int]
    effects: slice
    grouping: slice
    correlated: bool


def find(masked: str) -> list[Written]:
    """`masked` must have nothing in quotes. Any other bar raises."""
    found, opened, bar = [], list[int](), None
    for sign in re.finditer(r"\|\|?|[()]", masked):
        if sign[0] == "(":
            opened.append(sign.start())
        elif sign[0] != ")":
            called = opened and re.search(r"[\w.]\s*$", masked[max(opened[0] - 9, 0) : opened[0]])
            if bar or len(opened) != 1 or called or "~" in masked[sign.start() :]:
                raise ValueError(
                    "A '|' must stand in parentheses of its own, as in y ~ x + (1 | g). For "
                    "'or', write np.maximum(a, b)."
                )
            bar = sign
        elif opened:
            start = opened.pop()
            if bar and not opened:
                sides = slice(start + 1, bar.start()), slice(bar.end(), sign.start())
                if not all(masked[side].strip() for side in sides):
                    raise ValueError("A '|' needs terms before it and a column after it: (1 | g).")
                found.append(Written((start, sign.end()), *sides, bar[0] == "|"))
                bar = None
    if bar:
        raise ValueError("The parenthesis before a '|' is never closed.")
    return found
