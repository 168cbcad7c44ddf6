"""What the text in a table's cells means: a gap, a number, a date or a level.

The readers of pandas, Polars and Arrow leave different cells of one file as text. Here they are
made to agree. The patterns only recognise what text looks like. pandas, which comes with
formulaic, does the reading, whichever library holds the table.
"""

import importlib
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import islice
from typing import Any

import narwhals as nw
import numpy as np

from .._base import inputs
from . import key_order
from .formula import quoted
from .key_order import Column
from .table import Frame

# pandas reads these as gaps in any column, Arrow most of them among numbers, and Polars none.
GAPS = {
    "NA", "N/A", "n/a", "#N/A", "#NA", "#N/A N/A", "<NA>", "NULL", "null", "None",
    "NaN", "nan", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN",
}  # fmt: skip
_KINDS = {"date": "dates", "timestamp": "dates", "duration": "durations"}
_KINDS["timestamp with a zone"] = "times with a zone"
_VOTES = 2000  # more distinct cells than a category may have
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TIME = r"\d\d?:\d\d[\d:.,]* ?([ap]m|z|utc|gmt)? ?([-+][\d:]+)?"
_NUMBER = re.compile(
    r"\(?[-+\u2212]?[$€£¥]?\s?[-+]?[.,]?\d([.,'\u2019_\s]?\d)*\.?(e[-+]?\d+)?\s?[%$€£]?\)?-?", re.I
)
# A number and its unit, such as 39.1 mm or 20°C. An ordinal, such as 4th, is a label.
_QUANTITY = re.compile(
    rf"{_NUMBER.pattern}(?!(?<=\d)(st|nd|rd|th)\b)\s?(?P<unit>[^\d\s+.,:%)$€£-]\D*[23]?)", re.I
)
_DATE = re.compile(
    rf"(\w+, )?(\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d{{4}}[-/](0\d|1[012])|(0?\d|1[012])/\d{{4}}"
    rf"|(\d\d?\.?[- /]?)?{_MONTH}\.?[- /]?(\d\d?,? )?\d\d(\d\d)?)([t ,]+({_TIME}|\d\d))?|{_TIME}",
    re.I,
)
_ISO_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d([T ][\d:.]+ ?(?P<zone>Z|[-+][\d:]+)?)?")
_CODE = re.compile(r"0\d")  # a leading zero marks a code, such as a postcode


def pandas() -> Any:
    return importlib.import_module("pandas")


def is_text(column: Column) -> bool:
    """Whether it holds text that nobody has declared to be categories."""
    if column.dtype in (nw.Object, nw.Unknown):
        return any(isinstance(value, str) for value in column.to_list())
    return column.dtype == nw.String


def counts_as_numbers(column: Column, row: int) -> bool:
    """Dates and booleans do too. A column of Python objects is judged by the given row."""
    if column.dtype not in (nw.Object, nw.Unknown):
        return column.dtype.is_numeric() or column.dtype.is_temporal() or column.dtype == nw.Boolean
    one = column[int(row) : int(row) + 1]
    objects = np.fromiter(one.to_list(), object, 1)
    return inputs.from_objects(objects) is not None or key_order.ticks(one) is not None


def kind(column: Column) -> str:
    """What a column that counts as numbers holds. Its first row must have a value."""
    ticks = None if column.dtype.is_numeric() else key_order.ticks(column[:1])
    return _KINDS.get(ticks.kind, "numbers") if ticks else "numbers"


def read(
    df: Frame,
    keys: Collection[str],
    exact: Collection[str],
    numbers: Collection[str],
    levels: dict[str, Collection[Any]],
) -> Frame:
    """The table with its gaps as nulls, and with text that holds numbers or dates as those.

    Args:
        df: The columns that a model uses.
        keys: Columns in which nothing changes, except that a blank cell is a gap.
        exact: Columns in which nothing changes at all.
        numbers: Columns that must hold numbers or dates.
        levels: Columns that are categories whatever they hold, with the levels or the keys
            that are already known. None of those is a gap.
    """
    for name in (name for name, dtype in df.schema.items() if not dtype.is_numeric()):
        if name in exact:
            continue
        column = df.get_column(name)
        if not (text := is_text(column)) and column.dtype not in (nw.Categorical, nw.Enum):
            continue
        cells = distinct(column)
        gaps = [cell for cell in cells if isinstance(cell, str) and not cell.strip()]
        known = set(levels.get(name, ())) if gaps or name not in keys else set()
        gaps = [cell for cell in gaps if cell not in known]
        if text and name not in keys and not any(isinstance(level, str) for level in known):
            stripped = {cell: str(cell).strip() for cell in cells}
            marks = [cell for cell, short in stripped.items() if short in GAPS]
            values = {
                cell: short for cell, short in stripped.items() if short and short not in GAPS
            }
            # A mark for a gap is why a reader leaves numbers as text. Without one, C() keeps text.
            may_convert = name not in levels or marks
            if name in numbers or known or (may_convert and looks_like(values.values())):
                if (cast := _cast(list(values.values()))) is not None:
                    df = df.with_columns(_recoded(column, list(values), cast))
                    continue
                if name not in levels:
                    raise _unreadable(name, list(values.values()))
                gaps += marks
        if gaps:
            keep = nw.new_series(name, _positions(column, gaps) < 0, backend=df.implementation)
            df = df.with_columns(nw.when(keep).then(column).alias(name))
    return df


def looks_like(cells: Collection[str]) -> str:
    """What most of these distinct cells look like: "numbers", "dates", or else ""."""
    # A mark such as ? or . is no vote, since it may stand for a gap.
    voters = [cell.strip() for cell in islice(cells, _VOTES) if any(map(str.isalnum, cell))]
    for name, pattern in ("dates", _DATE), ("numbers", _NUMBER):
        if 2 * sum(bool(pattern.fullmatch(cell)) for cell in voters) > len(voters):
            return name
    return "numbers" if _unit(voters) else ""


def _unit(cells: list[str]) -> str:
    """The unit that follows a number in most of these distinct cells, or else ""."""
    units = Counter(match["unit"] for match in map(_QUANTITY.fullmatch, cells) if match)
    # Two values give the same fit as numbers and as levels.
    return next((unit for unit, n in units.items() if n > max(2, len(cells) / 2)), "")


def literal(cell: str) -> Column | None:
    """The number or the date that a text in a formula stands for, if that is certain."""
    cast = _cast([cell.strip()])
    return None if cast is None else nw.from_native(cast, series_only=True)


def offsets(column: Column) -> set[Any]:
    """The ways in which a column of text or of Python's times gives its offset from UTC."""
    if is_text(column):
        dates = (_ISO_DATE.fullmatch(str(cell).strip()) for cell in distinct(column))
        return {date["zone"] for date in dates if date}
    if column.dtype in (nw.Object, nw.Unknown):
        return {cell.tzinfo for cell in distinct(column) if hasattr(cell, "tzinfo")}
    return set()


def distinct(column: Column) -> list[Any]:
    if column.implementation.is_pandas_like():
        return column.to_native().dropna().unique().tolist()
    return [value for value in column.unique().to_list() if value is not None]


def _cast(cells: list[str]) -> Any:
    """A pandas column of numbers or of times, or None unless every cell is certain."""
    pd = pandas()
    series = pd.Series(cells, dtype=object)
    try:
        if cells and all(dates := [_ISO_DATE.fullmatch(cell) for cell in cells]):
            if len(zoned := {bool(date and date["zone"]) for date in dates}) > 1:
                return None
            return pd.to_datetime(series, format="ISO8601", utc=zoned.pop())
        if any(map(_CODE.match, cells)):
            return None
        # The first cast is strict, and the second rounds correctly.
        numbers = pd.to_numeric(series)
        return numbers if numbers.dtype == np.int64 else series.astype(float)
    except (ValueError, OverflowError):
        return None


def _unreadable(name: str, cells: list[str]) -> Exception:
    category = f"If they are categories, write C({quoted(name)})."
    if looks_like(cells) == "dates":
        return ValueError(
            f"Column {name!r} holds dates as text, such as {sorted(cells[:3])}, in a form that is "
            f"not certain. Convert it to dates, and give the format. {category}"
        )
    if unit := _unit(cells):
        return ValueError(
            f"Column {name!r} holds numbers with a unit, such as {sorted(cells)[:3]}. Remove "
            f"{unit!r}, and convert it to numbers. {category}"
        )
    odd = pandas().to_numeric(pandas().Series(cells, dtype=object), errors="coerce").isna()
    odd = [cell for cell, bad in zip(cells, odd) if bad or _CODE.match(cell)]
    if not looks_like(cells):
        return TypeError(f"Column {name!r} must hold numbers, but has text such as {odd[:5]}.")
    return ValueError(
        f"Column {name!r} holds numbers as text, and {odd[:5]} cannot be read for certain. Convert "
        "it, or tell the reader of the file its decimal mark, thousands separator and marks for a "
        f"gap. {category}"
    )


def _positions(column: Column, values: list[Any]) -> np.ndarray:
    """Of each cell among the values, or -1."""
    pd = pandas()
    return pd.Index(values, dtype=object).get_indexer(pd.Index(column.to_list(), dtype=object))


def _recoded(column: Column, values: list[Any], cast: Any) -> Column:
    """With each of the values replaced by its cast, and with gaps elsewhere."""
    full = cast.reindex(_positions(column, values))
    zoned = getattr(full.dtype, "tz", None) is not None
    array = (full.dt.tz_convert(None) if zoned else full).to_numpy()
    if array.dtype.kind == "M" and np.datetime_data(array.dtype)[0] == "s":
        array = array.astype("M8[us]")  # Polars has no seconds
    new = nw.new_series(column.name, array, backend=column.implementation)
    return new.dt.replace_time_zone("UTC") if zoned else new


def tidy(level: Any) -> Any:
    """A level without outer spaces, and in one Unicode form."""
    return unicodedata.normalize("NFC", level.strip()) if isinstance(level, str) else level


def tidied(levels: Column) -> Column:
    """Distinct levels, made `tidy`. The result may repeat one."""
    values = levels.to_list()
    if (new := list(map(tidy, values))) == values:
        return levels
    return nw.new_series(levels.name, new, backend=levels.implementation)


def require_one_spelling(name: str, levels: Sequence[Any], remedy: str) -> None:
    """Levels that differ only in how they were typed may be one or two."""
    spellings: dict[str, str] = {}
    for level in (level for level in levels if isinstance(level, str)):
        first = spellings.setdefault(_folded(level), level)
        if first != level:
            raise ValueError(
                f"Column {name!r} has the levels {first!r} and {level!r}, which may be two "
                f"spellings of one. Give them one spelling. {remedy}"
            )


def _folded(level: str) -> str:
    """Without case, the style of letters, spacing, invisible characters and a last full stop."""
    words = unicodedata.normalize("NFKC", level).casefold().split()
    return "".join(filter(str.isprintable, " ".join(words))).removesuffix(".")


def require_no_padded_twins(name: str, keys: Sequence[Any]) -> None:
    """Polars leaves numbers with outer spaces as text, and the other readers strip those."""
    if all(not isinstance(key, str) or key == key.strip() for key in keys):
        return
    counts = Counter(str(key).strip() for key in keys)
    [(key, count)] = counts.most_common(1)
    if count > 1 and looks_like(counts) == "numbers":
        raise ValueError(
            f"Column {name!r} has the key {key!r} with different spaces around it. Strip the "
            "spaces. If those are different groups, give the column a categorical type."
        )


def require_no_gap_marks(name: str, levels: Sequence[Any], remedy: str) -> None:
    if marks := [level for level in levels if isinstance(level, str) and level.strip() in GAPS]:
        raise ValueError(
            f"Column {name!r} has the text {marks[0]!r}, which some readers of files take as a "
            "missing value, and others as a level. If it is missing, tell the reader so: "
            f"null_values= in Polars, or strings_can_be_null=True in Arrow. {remedy}"
        )
