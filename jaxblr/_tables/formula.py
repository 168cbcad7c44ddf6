"""A formula as data: its response and its terms of each kind. formulaic parses the text."""

import keyword
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from . import bars
from .expressions import (
    QUOTED,
    SMOOTHS,
    Call,
    Expression,
    Reader,
    columns,
    formulaic,
    is_plain,
    label,
    options_of,
)
from .terms import Expansion

MAX_FACTORS = 8  # in one term of a new fit
_MAX_LENGTH = 2**17
_WORD = re.compile(r"(?:[\w.]|[^\x00-\x7f\s])+")
# A column as a factor: in backticks, in Q(), or as a bare word that is no number and no call.
_NAME = re.compile(r"""`(.*)`|Q\(\s*["']([^"'\\]*)["']\s*\)|([^\d.(){}][^(){}]*)""")
# What the libraries call a column without a name, which is nearly always the rows' old index.
_INDEX = re.compile(r"|Unnamed: \d+|__index_level_\d+__")


class Columns(NamedTuple):
    """A model that names its columns of numbers, in place of a formula's text."""

    y: str
    x: tuple[str, ...]
    intercept: bool


Terms = tuple[tuple[int, ...], ...]  # the factors that each multiplies: none for the intercept


class Bar(NamedTuple):
    """Terms whose weights differ between groups."""

    terms: Terms
    by: tuple[str, ...]
    correlated: bool
    text: str


class Formula(NamedTuple):
    source: str | Columns
    response: Expression
    factors: tuple[Expression, ...]
    terms: Terms
    offsets: tuple[Expression, ...]
    # A new fit checks these for unclear meanings. A stored model is not checked.
    repeated: tuple[int, ...]  # the factors that were multiplied by themselves
    parents: tuple[int, ...]  # the factors in which others were nested
    quotients: tuple[tuple[int, ...], ...]  # the factors on both sides of each /
    absent: tuple[str, ...]  # the terms that were subtracted without being there
    bars: tuple[Bar, ...] = ()
    smooths: tuple[Call, ...] = ()
    serial: Call | None = None  # the term ar1
    sigma_formula: str | None = None
    sigma_terms: Terms = ((),)  # the first is always the intercept

    @property
    def mixed(self) -> bool:
        """Whether some of its terms have a variance to learn."""
        return bool(self.bars or self.smooths)

    @property
    def keys(self) -> tuple[str, ...]:
        """The columns that name groups."""
        return tuple(dict.fromkeys([*(name for bar in self.bars for name in bar.by), *self.series]))

    @property
    def series(self) -> tuple[str, ...]:
        """The columns that name the series of ar1."""
        return self.serial.options["by"] if self.serial else ()

    @property
    def text(self) -> str:
        if isinstance(self.source, str):
            return self.source
        y, x, intercept = self.source
        terms = [*map(quoted, x)] if intercept else ["0", *map(quoted, x)]
        return f"{quoted(y)} ~ {' + '.join(terms) or 1}"

    def label(self, term: tuple[int, ...]) -> str:
        return ":".join(label(self.factors[i]) for i in term) or "intercept"

    @property
    def predictors(self) -> tuple[Expression, ...]:
        return *self.factors, *self.offsets, *self.smooths, *filter(None, [self.serial])

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return self.response, *self.predictors


def written_for(
    text: str, present: Sequence[Any], reserved: Sequence[str | None], sigma: str | None = None
) -> Formula:
    """The formula of a new fit to a table with these columns. `.` skips the reserved ones.

    Its text is spelled out, so that `parse` gives the same formula without the table.
    """
    formula = _written(text, present, reserved)
    if sigma is None:
        return formula
    if not isinstance(sigma, str):
        raise TypeError(f"sigma_formula must be text such as '~ x', got {type(sigma).__name__}.")
    left, _, right = _masked(sigma).rpartition("~")
    if left.strip() not in ("", "sigma"):
        raise ValueError(f"sigma_formula has no left side. Write it like '~ x', got {sigma!r}.")
    taken = [*reserved, *columns(formula.response), *formula.series]
    response = formula.text[: _masked(formula.text).index("~")]
    own = _written(f"{response}~ {sigma[len(sigma) - len(right) :].strip()}", present, taken)
    return parse(formula.text, own.text[len(response) :])


def _written(text: str, present: Sequence[Any], reserved: Sequence[str | None]) -> Formula:
    if not isinstance(text, str):
        raise TypeError(f"formula must be text such as 'y ~ x', got {type(text).__name__}.")
    masked = _masked(text)
    # Python's parser would read such a name as another one: nº as no.
    words = _WORD.finditer(masked)
    changed = [word.span() for word in words if not unicodedata.is_normalized("NFKC", word[0])]
    text = _replaced(text, changed, [f"`{text[start:end]}`" for start, end in changed])
    if re.search(r"(?<![\w.])\.(?![\w.])", masked):
        text = _without_dots(text, present, reserved)
    text = _with_one_spelling(text)

    for name in present:
        if (
            isinstance(name, str)
            and re.fullmatch(r"[\w.]+([-+*/:][\w.]+)+", name)
            and re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.])", masked)
        ):
            raise ValueError(
                f"In the formula, {name} may be the column of that name, or arithmetic. For the "
                f"column write `{name}` in backticks, and otherwise put spaces around the sign."
            )
    formula = parse(text)
    if "" in columns(*formula.expressions):
        raise ValueError("The formula uses a column without a name. Give that column one.")
    if formula.absent:
        raise ValueError(
            f"The formula subtracts {formula.absent[0]!r}, which is not among its terms. Drop "
            "that. For a difference of columns write I(a - b), and put a name that holds a '-' "
            "in `backticks`."
        )
    if len(longest := formula.terms[-1]) > MAX_FACTORS:
        raise ValueError(
            f"The term {formula.label(longest)} has {len(longest)} factors, and a term takes at "
            f"most {MAX_FACTORS}. Keep the interactions up to some order, as in (a + b + c)**2, or "
            "write a product of numbers as I(a * b * c)."
        )
    return formula


def _masked(text: str) -> str:
    """With letters in place of all that is quoted."""
    if len(text) > _MAX_LENGTH:
        raise ValueError(
            f"The formula has {len(text):,} characters, and may have {_MAX_LENGTH:,}. List fewer "
            "terms, levels or knots. A column with very many levels belongs in (1 | g)."
        )
    return QUOTED.sub(_letters, text)


def _replaced(text: str, spans: Sequence[tuple[int, int]], parts: Sequence[str]) -> str:
    pieces, done = list[str](), 0
    for (start, end), part in zip(spans, parts):
        pieces += text[done:start], part
        done = end
    return "".join(pieces) + text[done:]


def _factor_spans(text: str) -> list[tuple[int, int]]:
    """Where each name, number or whole call stands on the right side."""
    # Letters replace the inside of calls and braces, so that each becomes one word.
    signs, depth = list(_masked(text)), 0
    for i, sign in enumerate(signs):
        if sign == "{" or (sign == "(" and i and _WORD.match(signs[i - 1])):
            depth += 1
        if depth:
            signs[i] = "q"
            depth -= sign in ")}"
    masked = "".join(signs)
    return [word.span() for word in _WORD.finditer(masked, masked.find("~") + 1)]


def _with_one_spelling(text: str) -> str:
    """a.b, `a.b` and Q("a.b") are one factor, so each is written as the first of them is."""
    first: dict[str, str] = {}
    changes = {}
    for start, end in _factor_spans(text):
        if column := _NAME.fullmatch(written := text[start:end]):
            spelling = first.setdefault("".join(column.groups("")), written)
            if spelling != written:
                changes[start, end] = spelling
    return _replaced(text, list(changes), list(changes.values()))


def _without_dots(text: str, present: Sequence[Any], reserved: Sequence[str | None]) -> str:
    """Each `.` that stands as a term becomes the sum of the columns that have no other part."""
    dots = [(start, end) for start, end in _factor_spans(text) if text[start:end] == "."]
    if not dots:
        return text
    rest = parse(_replaced(text, dots, ["(1 + dot)"] * len(dots)))
    taken = {*reserved, *columns(rest.response, *rest.offsets)}
    taken |= {*rest.keys, *columns(*rest.smooths, *filter(None, [rest.serial]))} - {*rest.absent}
    if not all(isinstance(name, str) for name in present):
        raise TypeError("For '.', names must be text. Rename them with table.rename(columns=str).")
    if not (
        names := [name for name in present if name not in taken and not _INDEX.fullmatch(name)]
    ):
        raise ValueError("The table has no other column for '.' to stand for. Write 'y ~ 1'.")
    return _replaced(text, dots, [f"({' + '.join(map(quoted, names))})"] * len(dots))


def quoted(name: str) -> str:
    """A column's name, as a formula must have it."""
    if "`" in name:
        return f"Q({name!r})"
    return name if is_plain(name) else f"`{name}`"


def _letters(part: re.Match[str]) -> str:
    return "q" * len(part[0])


def read(source: str | Columns) -> Formula:
    """Only a text needs formulaic."""
    if isinstance(source, str):
        return parse(source)
    y, x, intercept = source
    if not x and not intercept:
        raise ValueError("The model needs an intercept or a column in x.")
    if intercept and "intercept" in x:
        raise ValueError("The results use the name 'intercept'. Rename that column.")
    # As in I(x), each column must hold numbers, and is never taken for a category.
    factors = tuple(Call(np.asarray, (name,), {}, name) for name in x)
    terms = [(i,) for i in range(len(x))]
    return Formula(source, y, factors, ((), *terms) if intercept else (*terms,), (), (), (), (), ())


def parse(text: str, sigma: str | None = None) -> Formula:
    try:
        return _parse(text) if sigma is None else _with_sigma(_parse(text), sigma)
    except (SyntaxError, RecursionError, formulaic(".errors").FormulaicError) as error:
        reason = str(error).splitlines()[0]
        if words := list(filter(keyword.iskeyword, _WORD.findall(_masked(text)))):
            reason += f". If {words[0]} is a column, write `{words[0]}`"
        raise ValueError(
            f"The formula {text[:200]!r} cannot be read. Write it like 'y ~ a + np.log(b)', with "
            f"each column by name and odd names in `backticks`. The parser says: {reason}"
        ) from None


def _with_sigma(formula: Formula, sigma: str) -> Formula:
    """The terms of the noise's log SD take their factors from the same list as the others."""
    own = _parse(f"y {sigma}")
    if odd := [*own.bars, *own.smooths, *own.offsets, *filter(None, [own.serial])]:
        raise ValueError(
            f"sigma_formula takes only plain terms, and has {getattr(odd[0], 'text', odd[0])}. Its "
            "weights are pooled anyway, so write C(g) for groups, and for a curve "
            'cr(x, df=4, constraints="center"). A known factor belongs in `weights`.'
        )
    if set(response := columns(formula.response)) <= set(columns(*own.factors)):
        raise ValueError(
            f"sigma_formula uses the response {response[0]!r}, which a new row lacks. Use the "
            "predictors, or transform the response, as in np.log(y)."
        )
    factors = [*formula.factors, *(f for f in own.factors if f not in formula.factors)]
    placed = lambda numbers: tuple(factors.index(own.factors[i]) for i in numbers)
    return formula._replace(
        factors=tuple(factors),
        repeated=formula.repeated + placed(own.repeated),
        parents=formula.parents + placed(own.parents),
        quotients=formula.quotients + tuple(map(placed, own.quotients)),
        sigma_formula=sigma,
        sigma_terms=((), *map(placed, filter(None, own.terms))),
    )


@lru_cache(256)
def _parse(text: str) -> Formula:
    masked = _masked(text)
    if masked.count("~") != 1 or not masked.partition("~")[0].strip():
        raise ValueError(f"The formula {text!r} needs one '~' after the response, as in 'y ~ x'.")
    reader, tilde, written = Reader(text), masked.index("~"), bars.find(masked)
    expand = lambda part: Expansion(
        formulaic(".parser").DefaultFormulaParser().get_ast(reader.plain(part))
    )
    # A name stands in for each term with a bar, and its two sides are read as formulas.
    stand_ins = {f"{reader.prefix}bar{i}": bar for i, bar in enumerate(written)}
    main = expand(_replaced(text, [bar.span for bar in written], list(stand_ins))[tilde + 1 :])
    used = {code: bar for code, bar in stand_ins.items() if any(code in t for t in main.terms)}
    sides = {code: expand(text[bar.effects]) for code, bar in used.items()}
    expansions = [main, *sides.values()]

    read = {
        code: reader.factor(code, code in expansion.names)
        for expansion in expansions
        for code in dict.fromkeys(code for term in expansion.terms for code in term)
        if code not in used
    }
    calls = {code: f for code, f in read.items() if isinstance(f, Call)}
    offsets = {code: call for code, call in calls.items() if call.function == "offset"}
    smooths = {code: call for code, call in calls.items() if call.function in SMOOTHS}
    serial = {code: call for code, call in calls.items() if call.function == "ar1"}
    if len(serial) > 1:
        raise ValueError("A formula takes one ar1. For several series, write ar1(time, by=g).")
    shown = {code: label(f) for code, f in read.items()}
    shown |= {code: text[slice(*bar.span)] for code, bar in used.items()}
    special = offsets | smooths | serial
    number = {code: i for i, code in enumerate(c for c in read if c not in special)}

    def numbered(expansion: Expansion) -> Terms:
        for term in expansion.terms:
            odd = [code for code in term if code not in number]
            if odd and (len(term) > 1 or expansion is not main):
                raise ValueError(
                    f"{shown[odd[0]]} cannot be in a product, or before a '|'. Add it alone. For a "
                    "smooth in each level, write s(x, by=f)."
                )
        plain = (term for term in expansion.terms if all(code in number for code in term))
        return tuple(tuple(number[code] for code in term) for term in plain)

    if not (terms := numbered(main)):
        kind = "fixed terms" if used or smooths or serial else "terms"
        raise ValueError(f"The formula {text!r} has no {kind}. It needs an intercept or a column.")
    grouped = [
        Bar(numbered(sides[code]), by, bar.correlated, shown[code])
        for code, bar in used.items()
        for by in _groupings(expand(text[bar.grouping]), reader, shown[code])
    ]
    if empty := [bar.text for bar in grouped if not bar.terms]:
        raise ValueError(f"{empty[0]} has no terms. Write (1 | g) for an intercept.")
    factors = [read[code] for code in number]
    for call in smooths.values():
        if "by" in options_of(call) and options_of(call)["by"] not in factors:
            factors.append(options_of(call)["by"])

    # On the left, + and - are arithmetic, as they are in R.
    left = reader.plain(text[:tilde]).strip().removeprefix("{").removesuffix("}")
    return Formula(
        text,
        reader.factor(left, bool(re.fullmatch(r"[\w.]+", left)), whole=False),
        tuple(factors),
        terms,
        tuple(offset.arguments[0] for offset in offsets.values()),
        tuple(i for code, i in number.items() if any(code in e.repeated for e in expansions)),
        tuple(i for code, i in number.items() if any(code in e.parents for e in expansions)),
        tuple(tuple(number[c] for c in q if c in number) for e in expansions for q in e.quotients),
        tuple(
            text[slice(*stand_ins[term[0]].span)]
            if term[0] in stand_ins
            else reader.restored(":".join(term), "")
            for expansion in expansions
            for term in expansion.absent
            if term
        ),
        tuple(grouped),
        tuple(smooths.values()),
        next(iter(serial.values()), None),
    )


def _groupings(expansion: Expansion, reader: Reader, text: str) -> list[tuple[str, ...]]:
    """The columns of each grouping after a bar. a/b has two: a, and a with b."""
    groupings = []
    for term in filter(None, expansion.terms):
        factors = [reader.factor(code, code in expansion.names) for code in term]
        names = [
            f.arguments[0] if isinstance(f, Call) and f.function == "C" else f for f in factors
        ]
        groupings.append(tuple(name for name in names if isinstance(name, str)))
        if len(groupings[-1]) < len(names):
            break
    else:
        if groupings and not expansion.absent:
            return groupings
    raise ValueError(f"In {text}, the groups must be named by columns, as in g, a:b or a/b.")


def factors_of(name: str) -> set[str] | None:
    """The labels of the factors, if `name` is one term as a formula would have it."""
    try:
        formula = written_for(f"y ~ 0 + {name}", (), ())
    except ValueError:
        return None
    return (
        set(map(label, formula.factors)) if len(formula.terms) == 1 and not formula.mixed else None
    )
