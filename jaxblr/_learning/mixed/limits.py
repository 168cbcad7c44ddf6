"""Refuse a model that is too large, before any of its memory is taken."""

from collections.abc import Sequence

from .sums import Term

MAX_BYTES = 16e9
MAX_BORDER = 4000  # its cube is the cost of each of about a thousand nodes
MAX_ENTRIES = 300  # the variances and correlations

# A term joins the border if it has few levels, or not many while the border has room.
_FEW_LEVELS, _MANY_LEVELS, _BORDER_ROOM = 30, 100, 500


def eliminated(terms: Sequence[Term]) -> list[int]:
    """Which of the grouped terms have too many levels for the border."""
    chosen, columns = [], 0
    for t in sorted(range(len(terms)), key=lambda t: (terms[t].levels, terms[t].name)):
        levels, size = terms[t].levels, terms[t].size
        if levels <= _FEW_LEVELS or (levels <= _MANY_LEVELS and columns + size <= _BORDER_ROOM):
            columns += size
        else:
            chosen.append(t)
    return chosen


def require_room(
    terms: Sequence[Term], grouped: int, fixed: int, rows: int, core: Sequence[int] = ()
) -> None:
    """The first terms are grouped. `core` numbers those that cross the largest, if it is known."""
    many = [terms[t] for t in eliminated(terms[:grouped])]
    weights, crossing = sum(t.size for t in many), sum(terms[t].size for t in core)
    border = sum(term.size for term in terms) - weights + fixed
    entries = sum(q * (q + 1) // 2 for term in terms for q in term.cells)
    effects = sum(term.effects for term in terms[:grouped])
    numbers = 3 * crossing**2 + weights * (7 * border + 3 * entries) + 2 * rows * effects**2
    sizes = ", ".join(
        f"{term.name} has {term.size:,}" for term in sorted(terms, key=lambda t: -t.size)[:3]
    )
    if entries > MAX_ENTRIES:
        widest = max(terms, key=lambda term: term.effects).name
        raise ValueError(
            f"The model has {entries:,} variances and correlations, and may have {MAX_ENTRIES}. "
            f"Let fewer terms vary by {widest}, write || for |, or give a smooth fewer levels."
        )
    if 8 * numbers > MAX_BYTES:
        raise MemoryError(
            f"The model needs about {8 * numbers / 1e9:,.0f} GB, and may take "
            f"{MAX_BYTES / 1e9:.0f} GB. Of its weights, {sizes}. {crossing:,} of them cross the "
            f"largest grouping, and {border:,} columns are dense. Drop a grouping, merge its rare "
            "levels, or keep fewer columns. If one grouping lies within another, write (1 | a/b)."
        )
    if border > MAX_BORDER:
        raise ValueError(
            f"The model has {border:,} dense columns, and may have {MAX_BORDER:,}. Of its weights, "
            f"{sizes}. Lower k, or write a category of many levels as (1 | g)."
        )


def require_room_for_rows(rows: int, columns: int) -> None:
    """For a model that keeps its rows, and works on about four copies."""
    if (size := 32 * rows * columns) > MAX_BYTES:
        raise MemoryError(
            f"ar1, sigma_formula and tails keep all {rows:,} rows of {columns:,} columns. That "
            f"needs about {size / 1e9:,.0f} GB, and a model may take {MAX_BYTES / 1e9:.0f} GB. Fit "
            "a part of the table, or write a category of many levels as (1 | g)."
        )


def require_room_for_factors(terms: Sequence[Term], numbers: int) -> None:
    """`numbers` counts those of the factors, beside each of which a model keeps as many again."""
    if 16 * numbers > MAX_BYTES:
        raise MemoryError(
            f"Few rows tell how much the levels of {[term.name for term in terms]} differ. To "
            f"allow for that needs about {16 * numbers / 1e9:,.0f} GB, and a model may take "
            f"{MAX_BYTES / 1e9:.0f} GB. Leave out some levels that have one row, or pass "
            "integrate=False to take the variances as known."
        )
