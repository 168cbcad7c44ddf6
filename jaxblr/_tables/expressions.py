"""The code inside a formula's terms. Only what is listed here may appear in it.

No part of a formula is ever given to `eval`. `design.py` computes the checked syntax trees.
"""

import ast
import importlib
import keyword
import re
from typing import Any, NamedTuple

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
_MIRRORED = {ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.Gt: ast.Lt, ast.GtE: ast.LtE}
BOUNDS = "lower_bound", "upper_bound"
# The calls that are not row by row, with their options in order. Most are formulaic's transforms.
TRANSFORMS = {
    "center": (),
    "scale": ("center", "scale", "ddof"),
    "poly": ("degree", "raw"),
    "bs": ("df", "knots", "degree", "include_intercept", *BOUNDS, "extrapolation"),
    "cr": ("df", "knots", *BOUNDS, "constraints", "extrapolation"),
    "cc": ("df", "knots", *BOUNDS, "constraints", "extrapolation"),
    "C": ("contrasts", "levels"),
    "factor": ("contrasts", "levels"),
    "offset": (),
}
SMOOTHS = {"s": 1, "te": 2}  # with the number of their columns
BASES = "poly", "bs", "cr", "cc"  # these give several columns
_CONTRASTS = "treatment", "sum", "helmert", "diff", "poly"
_MAX_DEGREE = 1000
QUOTED = re.compile(r"""("[^"]*"|'[^']*')|`([^`]*)`""")


class Call(NamedTuple):
    """A node of an expression. Its arguments are calls, the names of columns, or numbers.

    A comparison with a text has the column as its one argument, and the option `with`.
    """

    function: Any  # a function of NumPy, or the name of a transform
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    text: str


Expression = Call | str | float


def label(node: Expression) -> str:
    return node.text if isinstance(node, Call) else str(node)


def options_of(node: Expression) -> dict[str, Any]:
    return node.options if isinstance(node, Call) else {}


def matches_text(node: Call) -> bool:
    return "with" in node.options and node.function in (np.equal, np.not_equal)


def needing_a_sign(node: Expression) -> Expression | None:
    """The y of c / y or of a power of y, which are monotone only while y keeps its sign."""
    if not isinstance(node, Call) or node.function not in (np.divide, np.power):
        return None
    inner = node.arguments[node.function is np.divide]
    return inner if columns(inner) == columns(node) != [] else None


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


class Reader:
    """Turns Python's syntax trees into expressions, and refuses whatever is not listed.

    Names in backticks are first replaced by plain ones, so that no parser ever sees them.
    """

    def __init__(self, text: str) -> None:
        self.aliases: dict[str, str] = {}
        self.names: list[str] = []
        self.prefix = "c" * (1 + max(map(len, re.findall("c*", text))))

    def plain(self, text: str) -> str:
        # formulaic counts the brackets inside a text too, so those are escaped.
        escaped = lambda text: re.sub(r"[][(){}`]", lambda sign: f"\\x{ord(sign[0]):x}", text)
        quoted = lambda q: escaped(q[1]) if q[1] else f" {self._alias(q[2])} "
        # As in R, ^ is a power.
        return re.sub(rf"{QUOTED.pattern}|\^", lambda q: "**" if q[0] == "^" else quoted(q), text)

    def _alias(self, name: str) -> str:
        if is_plain(name):
            return name
        if name not in self.aliases:
            self.aliases[name] = f"{self.prefix}{len(self.names)}_"
            self.names.append(name)
        return self.aliases[name]

    def restored(self, code: str, quote: str = "`") -> str:
        restore = lambda alias: quote + self.names[int(alias[1])] + quote
        return re.sub(rf"{self.prefix}(\d+)_", restore, code)

    def factor(self, code: str, lookup: bool, whole: bool = True) -> Expression:
        if lookup:
            return self.restored(code, "")
        expression = self._read(ast.parse(code.strip(), mode="eval").body, whole)
        if not columns(expression):
            raise ValueError(f"The term {code!r} of the formula has no column in it. Drop it.")
        return expression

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
            case ast.Attribute() if re.fullmatch(r"[\w.]+", text):  # a name such as Sepal.Length
                return text
            case ast.BinOp(op=op) if type(op) in OPERATORS:
                return call(OPERATORS[type(op)], node.left, node.right)
            case ast.UnaryOp(op=op) if type(op) in OPERATORS:
                return call(OPERATORS[type(op)], node.operand)
            case ast.Compare(left=ast.Constant(value=str(value)), ops=[test], comparators=[other]):
                return self._against(other, _MIRRORED.get(type(test), type(test)), value, text)
            case ast.Compare(ops=[test], comparators=[ast.Constant(value=str(value))]):
                return self._against(node.left, type(test), value, text)
            case ast.Compare(ops=[test]) if type(test) in OPERATORS:
                return call(OPERATORS[type(test)], node.left, *node.comparators)
            case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))], keywords=[]):
                return name
            case ast.Call(func=ast.Name(id=name), args=[first, *_]) if name in TRANSFORMS:
                name = "C" if name == "factor" else name
                if not whole and name in (*BASES, "C", "offset"):
                    raise ValueError(f"{text} is a term of its own, so it must stand alone.")
                if not columns(argument := self._read(first)):
                    raise ValueError(f"{text} must have a column in its first argument.")
                return Call(name, (argument,), self._options(name, node, text), text)
            case ast.Call(func=ast.Name(id=name)) if name in SMOOTHS:
                if not whole:
                    raise ValueError(f"{text} is a term of its own, so it must stand alone.")
                return self._smooth(name, node, text)
            case ast.Call(func=ast.Name(id="ar1")):
                if not whole:
                    raise ValueError(f"{text} is a term of its own, so it must stand alone.")
                return self._serial(node, text)
            case ast.Call(keywords=[]):
                name = re.sub(r"^(np|numpy)\.", "", ast.unparse(node.func))
                function, count = ELEMENTWISE.get(name, (None, -1))
                if count == len(node.args):
                    return call(function, *node.args)
        raise ValueError(
            f"{text} is not allowed in a formula, which may hold only columns, numbers, arithmetic "
            f"and the functions {', '.join([*ELEMENTWISE, *TRANSFORMS, *SMOOTHS, 'ar1'])}. "
            "Compute anything else as a new column, and put odd column names in `backticks`."
        )

    def _smooth(self, name: str, node: ast.Call, text: str) -> Call:
        given, axes = {k.arg: k.value for k in node.keywords}, tuple(map(self._read, node.args))
        usable = len({label(axis) for axis in axes if columns(axis)}) == len(axes) == SMOOTHS[name]
        if not usable or not set(given) <= {"k", "by", "period"}:
            raise ValueError(
                f"{text} is not allowed. Write s(x) for one column and te(a, b) for two, with the "
                "options k, by and period. For effects of groups, write (1 | g)."
            )
        by = {"by": self._read(given.pop("by"), whole=True)} if "by" in given else {}
        for factor in by.values():
            if not columns(factor) or getattr(factor, "function", "") in (
                *BASES,
                *SMOOTHS,
                "offset",
                "ar1",
            ):
                raise ValueError(f"In {text}, by must be one column of categories or of numbers.")
        try:
            options = {str(key): ast.literal_eval(value) for key, value in given.items()}
        except (ValueError, TypeError):
            raise ValueError(f"In {text}, k and period must be written out as numbers.") from None
        return Call(name, axes, options | by, text)

    def _serial(self, node: ast.Call, text: str) -> Call:
        given = [k.value for k in node.keywords if k.arg == "by"]
        listed = [part for value in given for part in getattr(value, "elts", [value])]
        by: list[Any] = [
            part.value if isinstance(part, ast.Constant) else self._read(part, whole=True)
            for part in listed
        ]
        by = [key.arguments[0] if getattr(key, "function", "") == "C" else key for key in by]
        times = tuple(map(self._read, node.args))
        named = all(isinstance(key, str) and key not in columns(*times) for key in by)
        if not (len(times) == 1 and columns(*times) and named and len(given) == len(node.keywords)):
            raise ValueError(
                f"{text} is not allowed. Write ar1(time) for one series, and ar1(time, by=g) or "
                "ar1(time, by=[g, h]) for several."
            )
        return Call("ar1", times, {"by": tuple(dict.fromkeys(by))}, text)

    def _against(self, node: ast.expr, test: type, value: str, text: str) -> Call:
        if not isinstance(column := self._read(node), str) or test not in COMPARISONS:
            raise ValueError(
                f'{text} is not allowed in a formula. Compare a text with a column: I(arm == "B").'
            )
        return Call(COMPARISONS[test], (column,), {"with": value}, text)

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


def is_plain(name: str) -> bool:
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
