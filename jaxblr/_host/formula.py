"""A formula as data: formulaic parses it, and only what is listed here may appear in it.

No part of a formula is ever given to `eval`. `design.py` computes the checked syntax trees.
"""

import ast
import importlib
import itertools
import keyword
import re
from functools import lru_cache
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

_UNARY = "log log2 log10 log1p exp expm1 sqrt square abs sign floor ceil sin cos tan tanh arcsinh"
# Each function that works row by row, with the number of its arguments.
ELEMENTWISE: dict[str, tuple[Any, int]] = {name: (getattr(np, name), 1) for name in _UNARY.split()}
ELEMENTWISE |= {name: (getattr(np, name), 2) for name in ("minimum", "maximum", "power")}
ELEMENTWISE |= {"clip": (np.clip, 3), "I": (np.asarray, 1)}
COMPARISONS: dict[type, Any] = {
    ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater, ast.GtE: np.greater_equal,
    ast.Eq: np.equal, ast.NotEq: np.not_equal,
}  # fmt: skip
OPERATORS: dict[type, Any] = COMPARISONS | {
    ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide, ast.Mod: np.mod, ast.Pow: np.power,
    ast.USub: np.negative, ast.UAdd: np.positive,
}  # fmt: skip
_BOUNDS = "lower_bound", "upper_bound"
# formulaic's transforms, which may take constants from the data, with their options in order.
TRANSFORMS = {
    "center": (),
    "scale": ("center", "scale", "ddof"),
    "poly": ("degree", "raw"),
    "bs": ("df", "knots", "degree", "include_intercept", *_BOUNDS, "extrapolation"),
    "cr": ("df", "knots", *_BOUNDS, "constraints", "extrapolation"),
    "cc": ("df", "knots", *_BOUNDS, "constraints", "extrapolation"),
    "C": ("contrasts", "levels"),
}
BASES = "poly", "bs", "cr", "cc"  # these give several columns
_CONTRASTS = "treatment", "sum", "helmert", "diff", "poly"
_MAX_DEGREE = 1000
_QUOTED = re.compile(r"""("[^"]*"|'[^']*')|`([^`]*)`""")


class Call(NamedTuple):
    """A node of an expression. Its arguments are calls, the names of columns, or numbers."""

    function: Any  # a function of NumPy, or the name of a transform
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    text: str


Expression = Call | str | float


class Formula(NamedTuple):
    text: str
    response: Expression
    factors: tuple[Expression, ...]
    terms: tuple[tuple[int, ...], ...]  # the factors that each multiplies: none for the intercept

    def label(self, term: tuple[int, ...]) -> str:
        return ":".join(label(self.factors[i]) for i in term) or "intercept"


def label(node: Expression) -> str:
    return node.text if isinstance(node, Call) else str(node)


def nodes(*roots: Expression) -> list[Expression]:
    """Everything in some expressions, with each node after its arguments."""
    inner = lambda node: nodes(*node.arguments) if isinstance(node, Call) else []
    return [found for node in roots for found in (*inner(node), node)]


def columns(*roots: Expression) -> list[str]:
    return list(dict.fromkeys(node for node in nodes(*roots) if isinstance(node, str)))


def formulaic(module: str = "") -> Any:
    try:
        return importlib.import_module(f"formulaic{module}")
    except ModuleNotFoundError as error:
        message = "Formulas need formulaic: pip install formulaic"
        raise ModuleNotFoundError(message, name=error.name) from error


def parse(text: str) -> Formula:
    if not isinstance(text, str):
        raise TypeError(f"formula must be text such as 'y ~ x', got {type(text).__name__}.")
    try:
        return _parse(text)
    except (SyntaxError, RecursionError, formulaic(".errors").FormulaicError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(
            f"The formula {text!r} cannot be read. Write it like 'y ~ a + np.log(b)', with each "
            f"column by name and odd names in `backticks`. The parser says: {reason}"
        ) from None


@lru_cache(256)
def _parse(text: str) -> Formula:
    reader = _Reader(text)
    left, *right = reader.plain.split("~")
    if len(right) != 1 or not left.strip():
        raise ValueError(f"The formula {text!r} needs one '~' after the response, as in 'y ~ x'.")
    if "|" in _QUOTED.sub("", text):
        raise ValueError(f"The formula {text!r} has a '|'. For groups, pass by= and varying=.")
    tokens = list(formulaic(".parser.algos.tokenize").tokenize(right[0]))
    for token, following in itertools.pairwise(tokens):
        if token.kind.value != "context" and following.token in ("**", "^"):
            name = reader.restored(token.token)
            raise ValueError(f"In a formula, {name}**2 is just {name}. Write I({name}**2).")

    factors: dict[str, Expression] = {}
    terms = []
    for term in formulaic().Formula(right[0]):
        used = [factor for factor in term.factors if factor.expr != "1"]
        for factor in used:
            factors[factor.expr] = reader.factor(factor.expr, factor.eval_method.value == "lookup")
        terms.append(tuple(list(factors).index(factor.expr) for factor in used))
    if not terms:
        raise ValueError(f"The formula {text!r} has no terms. It needs an intercept or a column.")
    # On the left, + and - are arithmetic, as they are in R.
    left = left.strip().removeprefix("{").removesuffix("}")
    response = reader.factor(left, bool(re.fullmatch(r"[\w.]+", left)), whole=False)
    return Formula(text, response, tuple(factors.values()), tuple(terms))


class _Reader:
    """Turns Python's syntax trees into expressions, and refuses whatever is not listed.

    Names in backticks are first replaced by plain ones, so that no parser ever sees them.
    """

    def __init__(self, text: str) -> None:
        self.names: dict[str, str] = {}
        self.prefix = "c" * (1 + max(map(len, re.findall("c*", text))))
        self.plain = _QUOTED.sub(lambda found: found[1] or f" {self._alias(found[2])} ", text)

    def _alias(self, name: str) -> str:
        self.names.setdefault(name, name if _is_plain(name) else f"{self.prefix}{len(self.names)}_")
        return self.names[name]

    def restored(self, code: str, quote: str = "`") -> str:
        originals = {alias: name for name, alias in self.names.items() if alias != name}
        restore = lambda found: quote + originals[found[0]] + quote
        return re.sub("|".join(originals), restore, code) if originals else code

    def factor(self, code: str, lookup: bool, whole: bool = True) -> Expression:
        if lookup:
            return self.restored(code, "")
        found = self._read(ast.parse(code.strip(), mode="eval").body, whole)
        if not columns(found):
            raise ValueError(f"The term {code!r} of the formula has no column in it. Drop it.")
        return found

    def _read(self, node: ast.expr, whole: bool = False) -> Expression:
        text = self.restored(ast.unparse(node))
        call = lambda function, *parts: Call(function, tuple(map(self._read, parts)), {}, text)
        match node:
            case ast.Name(id=name):
                return self.restored(name, "")
            case ast.Constant(value=int() | float() as value) if abs(value) < 1e308:
                return float(value)
            case ast.Attribute(value=ast.Name(id="np" | "numpy"), attr="pi"):
                return np.pi
            case ast.BinOp(op=op) if type(op) in OPERATORS:
                return call(OPERATORS[type(op)], node.left, node.right)
            case ast.UnaryOp(op=op) if type(op) in OPERATORS:
                return call(OPERATORS[type(op)], node.operand)
            case ast.Compare(ops=[test]) if type(test) in OPERATORS:
                return call(OPERATORS[type(test)], node.left, *node.comparators)
            case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))], keywords=[]):
                return name
            case ast.Call(func=ast.Name(id=name), args=[first, *_]) if name in TRANSFORMS:
                if not whole and name in (*BASES, "C"):
                    raise ValueError(f"{text} gives several columns, so it must stand alone.")
                if not columns(argument := self._read(first)):
                    raise ValueError(f"{text} must have a column in its first argument.")
                return Call(name, (argument,), self._options(name, node, text), text)
            case ast.Call(keywords=[]):
                name = re.sub(r"^(np|numpy)\.", "", ast.unparse(node.func))
                function, count = ELEMENTWISE.get(name, (None, -1))
                if count == len(node.args):
                    return call(function, *node.args)
        raise ValueError(
            f"{text} is not allowed in a formula, which may hold only columns, numbers, arithmetic "
            f"and the functions {', '.join([*ELEMENTWISE, *TRANSFORMS])}. Compute anything else "
            "as a new column, and put odd column names in `backticks`."
        )

    def _options(self, name: str, node: ast.Call, text: str) -> dict[str, Any]:
        allowed = TRANSFORMS[name]
        given = dict(zip(allowed, node.args[1:])) | {str(k.arg): k.value for k in node.keywords}
        if len(given) < len(node.args) + len(node.keywords) - 1 or not set(given) <= set(allowed):
            raise ValueError(f"In {text}, {name} takes a column and the options {list(allowed)}.")
        try:
            options: dict[str, Any] = {
                key: _contrast(value) if key == "contrasts" else ast.literal_eval(value)
                for key, value in given.items()
            }
        except (ValueError, TypeError):
            raise ValueError(
                f"In {text}, each option must be written out as a number, a text or a list. "
                "Contrasts are Treatment, Treatment('level'), Sum, Helmert, Diff or Poly."
            ) from None
        for key in {"df", "degree"} & set(options):
            if type(options[key]) is not int or not 0 <= options[key] <= _MAX_DEGREE:
                raise ValueError(f"In {text}, {key} must be an integer up to {_MAX_DEGREE:,}.")
        return options


def _is_plain(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def _contrast(node: ast.expr) -> tuple[Any, ...]:
    """The name of a coding in formulaic's registry, and perhaps a reference level."""
    arguments: list[ast.expr] = []
    if isinstance(node, ast.Call):
        arguments = [*node.args, *(k.value for k in node.keywords)]
        node = node.func
    name = ast.unparse(node).lower().removeprefix("contr.")
    if name not in _CONTRASTS or len(arguments) > (name == "treatment"):
        raise ValueError(name)
    return name, *map(ast.literal_eval, arguments)


@lru_cache(256)
def full_rank(
    terms: tuple[tuple[int, ...], ...], spanning: tuple[bool, ...]
) -> list[list[list[tuple[int, bool]]]]:
    """For each term, the products that code it: each lists its factors, and which drop a column.

    A factor is `spanning` if its columns sum to a constant. formulaic decides on a tiny table.
    """
    products = (":".join(f"f{i}" for i in term) or "1" for term in terms)
    values: Any = {f"f{i}": ["a", "b"] if spans else [0.0, 1.0] for i, spans in enumerate(spanning)}
    table = nw.from_dict(values | {"": [0, 0]}, backend="pandas").to_native()
    matrix = formulaic().model_matrix(" + ".join(["0", *products]), table, context={})
    return [
        [[(int(f.factor.expr[1:]), f.reduced) for f in part.factors] for part in term.scoped_terms]
        for term in matrix.model_spec.structure
    ]
