"""How the fit of a table prints, as text and in a notebook."""

import html
import textwrap
from collections.abc import Sequence
from typing import Any

from .._base import display
from .answers import Answer

# A line of text, or a table whose first column names its rows.
Report = Sequence[str | Answer]

_MAX_SHOWN, _MAX_NAME, _WIDTH = 40, 30, 80


def of_variances(variances: Answer) -> list[Answer]:
    """A table of the SDs and correlations, and one of the smooths, if there are any."""
    names, smooths, edf = list[Any](), [], variances["edf"]
    smooth = {group for group, size in zip(variances["group"], edf) if size is not None}
    for group, term, other, size in zip(*(variances[k] for k in ("group", "term", "other", "edf"))):
        if size is not None:
            level = term.rpartition("]:")[0]
            smooths.append((f"{group} {level}]" if level else group, size))
        name = f"{group}: cor({term}, {other})" if other else f"{group}: {term}" if term else group
        names.append(None if group in smooth else name)
    rows = [i for i, name in enumerate(names) if name]
    sds = {
        "learned" if {"ar1", "sigma_formula", "tails"} & {*variances["group"]} else "SD": [
            names[i] for i in rows
        ]
    } | {k: variances[k][rows] for k in ("estimate", "lower", "upper")}
    return [dict(zip(("smooth", "edf"), zip(*smooths))), sds] if smooths else [sds]


def text(report: Report) -> str:
    lines = list[str]()
    for part in report:
        if isinstance(part, str):
            indent = "  " if lines else ""
            lines.append(textwrap.fill(part, _WIDTH, initial_indent=indent, subsequent_indent="  "))
        else:
            (heading, names), *columns = part.items()
            most = _MAX_NAME if heading == "term" else _MAX_NAME + 14
            short = (
                n if len(n) <= most else f"{n[: most // 2 - 1]}…{n[-most // 2 :]}" for n in names
            )
            lines.append(display.table(heading, short, dict(columns), _MAX_SHOWN))
    return "\n".join(lines)


def as_html(report: Report) -> str:
    cell = lambda tag, v: f"<{tag}>{html.escape(v if isinstance(v, str) else f'{v:.5g}')}</{tag}>"
    parts = []
    for part in report:
        if isinstance(part, str):
            parts.append(cell("p", part))
        else:
            rows = ["".join(cell("th", name) for name in part)]
            rows += ["".join(cell("td", v) for v in row) for row in zip(*part.values())]
            parts.append(f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>")
    return "".join(parts)
