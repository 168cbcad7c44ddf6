"""Pictures of fits, with matplotlib.

Each function but `smooths` draws on `ax`, by default the current one, and returns it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import narwhals as nw
import numpy as np

from ._base import inputs
from ._base.inputs import Input
from ._base.pytree import require_one
from ._base.status import Status, check
from ._model.posterior import Posterior
from ._model.predict import predict
from ._model.rolling import RollingFit
from ._model.sample import sample_predictive
from ._tables.estimates import Student
from ._tables.table_fit import TableFit

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.colors import CenteredNorm
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jaxblr.plot needs matplotlib: pip install matplotlib", name=error.name
    ) from error

__all__ = ["coefficients", "draws", "fit", "groups", "path", "residuals", "smooth", "smooths"]

Features = Callable[[Any], Input]


def fit(
    post: Posterior,
    x: Input,
    features: Features,
    *,
    data: tuple[Input, Input] | None = None,
    level: float = 0.95,
    output: int | None = None,
    color: Any = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The mean along `x`, with the bands of the function and of a new observation.

    Args:
        post: One posterior.
        x: Where to draw, `(M,)`.
        features: Turns `x` into rows of X, such as `blr.features.with_intercept`.
        data: Points `(x, y)` to show.
        level: The probability inside each band.
        output: Which column of y, if there are several.
        color: A matplotlib colour. By default the next in the cycle.
        label: Names the fit in a legend, in place of an entry for each band.
        ax: Where to draw.
    """
    (x, X), ax = _grid(post, x, features), ax or plt.gca()
    pred = predict(post, X)
    (line,) = ax.plot(x, _one(pred.mean, post, output), color=color, label=label or "mean")
    for latent, alpha, name in (True, 0.35, "function"), (False, 0.13, "new observation"):
        low, high = (_one(end, post, output) for end in pred.interval(level, latent))
        name = f"{'_' if label else ''}{name}, {100 * level:g}%"
        ax.fill_between(x, low, high, color=line.get_color(), alpha=alpha, linewidth=0, label=name)
    if data is not None:
        y = np.asanyarray(_points("data[1]", data[1]))
        y = _one(y, post, output) if y.ndim == 2 and post._outputs else y
        ax.plot(
            _points("data[0]", data[0]),
            y,
            ".",
            color=line.get_color() if label else "k",
            label=None if label else "data",
        )
    ax.legend()
    return ax


def draws(
    key: Any,
    post: Posterior,
    x: Input,
    features: Features,
    count: int = 20,
    *,
    output: int | None = None,
    color: Any = "C0",
    ax: Axes | None = None,
) -> Axes:
    """`count` functions drawn from the posterior. The other arguments are those of `fit`."""
    (x, X), ax = _grid(post, x, features), ax or plt.gca()
    curves = sample_predictive(key, post, X, count, latent=True)
    ax.plot(x, _one(curves, post, output).T, color=color, alpha=0.35, linewidth=0.8)
    return ax


def coefficients(
    result: Posterior | TableFit,
    names: Sequence[str] | None = None,
    *,
    level: float = 0.95,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each weight's mean and interval: of one regression, or of the population of pooled groups."""
    if isinstance(result, TableFit):
        if result._options.pool:
            table = result._population(level)
        elif result._options.by:
            raise ValueError("Groups that are fitted alone have no population. Use plot.groups.")
        else:
            table = nw.from_native(result.coefficients(level)).to_dict(as_series=False)
        names, parts = table["term"] if names is None else names, [table[k] for k in _PARTS]
    else:
        require_one("result", result, Posterior, "plot.coefficients")
        parts = [_one(a, result, output) for a in (result.mean, *result.interval(level))]
    names = [f"w[{j}]" for j in range(len(parts[0]))] if names is None else list(names)
    if len(names) != len(parts[0]):
        raise ValueError(f"names must name the {len(parts[0])} weights, got {len(names)}.")
    ax = _intervals(ax or plt.gca(), names, parts, level, math=isinstance(result, Posterior))
    ax.axvline(0, color="0.6", linewidth=0.8, zorder=0)
    return ax


def groups(
    result: TableFit | Posterior,
    term: str | int,
    *,
    grouping: str | None = None,
    level: float = 0.95,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One weight's mean and interval in every group.

    `term` is its name in the fit of a table, or its index in a batch of posteriors. With a
    `grouping`, or for the first of a formula's bars, it draws the groups' `effects`.
    """
    ax = ax or plt.gca()
    if isinstance(result, TableFit) and (grouping or result._design.formula.bars):
        name = grouping or ":".join(result._design.formula.bars[0].by)
        table = nw.from_native(result.effects(name, level))
        inputs.one_of("term", term, *dict.fromkeys(table["term"].to_list()))
        table = table.filter(nw.col("term") == term)
        table = table.sort("mean") if len(table) > _MAX_NAMES else table  # too many to name
        names = table[:, : table.columns.index("term")].rows()
        parts = [table[name].to_numpy() for name in _PARTS]
        ax.axvline(0, color="0.4", linestyle="--", linewidth=1, label="population mean")
    elif isinstance(result, TableFit) and result.labels:
        inputs.one_of("term", term, *result.terms)
        j, d = result.terms.index(str(term)), len(result.terms)
        table, names = nw.from_native(result.coefficients(level)), result.labels
        parts = [table[name].to_numpy()[j::d] for name in _PARTS]
        if result._options.pool:
            centre = result._population(level)["mean"][j]
            ax.axvline(centre, color="0.4", linestyle="--", linewidth=1, label="population mean")
    elif isinstance(result, Posterior) and len(result._batch_shape) == 1:
        j, names = inputs.integer("term", term, 0), list(range(len(result.status)))
        parts = [_one(a, result, output)[:, j] for a in (result.mean, *result.interval(level))]
    else:
        raise TypeError(
            "result must be a fit of groups or a batch of posteriors. For one, use coefficients."
        )
    return _intervals(ax, names, parts, level, math=False)  # a key may hold dollar signs


def residuals(model: TableFit, table: Any, *, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """Each row's leave-one-out z against its prediction, with the band that should hold `level`.

    `table` is the one that the model was fitted on. Larger points have more leverage.
    """
    if not isinstance(model, TableFit):
        raise TypeError(f"model must be a TableFit, got {type(model).__name__}.")
    rows, ax = nw.from_native(model.residuals(table)), ax or plt.gca()
    mean, z, leverage = (rows[name].to_numpy() for name in ("mean", "z", "leverage"))
    band = Student(*np.array([[0], [1], [np.inf]])).ends(level)
    ax.axhspan(band["lower"][0], band["upper"][0], color="0.9", zorder=0)
    ax.axhline(0, color="0.6", linewidth=0.8)
    ax.scatter(mean, z, s=8 + 150 * leverage, alpha=0.6, linewidths=0)
    ax.set(xlabel="prediction from the other rows", ylabel="residual, in SDs")
    return ax


def smooth(model: TableFit, term: str, *, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """One smooth, such as `"s(x)"`, with its band, and with a curve for each level of its `by`.

    A smooth of two columns is a map, hatched where its band holds 0.
    """
    if "".join(str(term).split()) not in ("".join(text.split()) for text in _smooths(model)):
        raise ValueError(f"The model has no smooth {term!r}. It has {_smooths(model)}.")
    table, ax = nw.from_native(model.effects(term, level)), ax or plt.gca()
    keys, surface = table.columns[: table.columns.index("term")], term.strip().startswith("te")
    by, axes = keys[: -1 - surface], keys[-1 - surface :]
    levels = list(dict.fromkeys(table[by[0]].to_list())) if by else [None]
    each = zip(*(np.split(table[name].to_numpy(), len(levels)) for name in (*axes, *_PARTS)))
    if not surface:
        for name, (x, mean, lower, upper) in zip(levels, each):
            color = ax.plot(x, mean, label=name)[0].get_color()
            ax.fill_between(x, lower, upper, color=color, alpha=0.25, linewidth=0)
        ax.set(xlabel=axes[0], ylabel=f"effect and {100 * level:g}% band", title=term)
        if by:
            ax.legend(title=by[0])
        return ax
    # With levels, each has a strip of the axes.
    for i, (name, parts) in enumerate(zip(levels, each)):
        a, b, mean, lower, upper = (part.reshape(round(len(part) ** 0.5), -1) for part in parts)
        own = ax.inset_axes((i / len(levels), 0, 0.75 / len(levels), 1)) if by else ax
        own.clabel(own.contour(a, b, mean, colors="k", linewidths=0.8))
        own.contourf(a, b, mean, cmap="RdBu_r", norm=CenteredNorm(), alpha=0.7)
        own.contourf(a, b, 1.0 * (lower * upper < 0), [0.5, 1.5], colors="none", hatches=["//"])
        own.set(xlabel=axes[0], ylabel="" if i else axes[1], title=str(name) if by else term)
    ax.axis(not by)
    return ax


def smooths(model: TableFit, *, level: float = 0.95) -> list[Axes]:
    """A new figure with each of a model's smooths. It returns the list of their axes."""
    if not (terms := _smooths(model)):
        raise ValueError("The model has no smooth. Write one like y ~ s(x).")
    columns = min(len(terms), 3)
    rows = math.ceil(len(terms) / columns)
    figure = plt.figure(figsize=(4.2 * columns, 3.4 * rows), layout="constrained")
    axes = (figure.add_subplot(rows, columns, i + 1) for i in range(len(terms)))
    return [smooth(model, term, level=level, ax=ax) for term, ax in zip(terms, axes)]


def _smooths(model: TableFit) -> list[str]:
    if not isinstance(model, TableFit):
        raise TypeError(f"model must be a TableFit, got {type(model).__name__}.")
    return [call.text for call in model._design.formula.smooths]


def path(
    result: RollingFit | Posterior,
    names: Sequence[str | None] | None = None,
    *,
    time: Input | None = None,
    level: float = 0.95,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each weight's mean through time, with its band. Fits that failed leave a gap.

    Args:
        result: What `rolling` returns, or any batch of posteriors in order of time.
        names: A label for each weight. A weight whose label is None is left out.
        time: The position of each row, such as its date. By default its number.
        level: The probability inside each band.
        output: Which column of y, if there are several.
        ax: Where to draw.
    """
    post = result.posterior if isinstance(result, RollingFit) else result
    if not isinstance(post, Posterior) or len(post._batch_shape) != 1:
        raise TypeError(
            "result must be one RollingFit or a batch of posteriors. Pick one with [i]."
        )
    mean, lower, upper = (_one(a, post, output) for a in (post.mean, *post.interval(level)))
    names = [f"w[{j}]" for j in range(mean.shape[1])] if names is None else list(names)
    time, ax = np.arange(len(mean)) if time is None else _points("time", time), ax or plt.gca()
    if (len(time), len(names)) != mean.shape:
        raise ValueError(
            f"time and names must have the {len(mean)} rows and {mean.shape[1]} weights of the "
            f"result, got {len(time)} and {len(names)}."
        )
    for j, name in enumerate(names):
        if name is not None:
            color = ax.plot(time, mean[:, j], label=name)[0].get_color()
            ax.fill_between(time, lower[:, j], upper[:, j], color=color, alpha=0.25, linewidth=0)
    ax.set_ylabel(f"mean and {100 * level:g}% interval")
    ax.legend()
    return ax


_PARTS = "mean", "lower", "upper"
_MAX_NAMES = 40


def _intervals(
    ax: Axes, names: Sequence[Any], parts: Sequence[Any], level: float, math: bool
) -> Axes:
    (mean, lower, upper), places = parts, np.arange(len(names))
    (points,) = ax.plot(mean, places, "o", markersize=5 if len(names) <= _MAX_NAMES else 1.5)
    ax.hlines(places, lower, upper, color=points.get_color(), alpha=0.6)
    if len(names) <= _MAX_NAMES:
        labels = [", ".join(map(str, n)) if isinstance(n, tuple) else str(n) for n in names]
        ax.set_yticks(places, labels, parse_math=math)
    ax.set(ylim=(len(names) - 0.5, -0.5), xlabel=f"mean and {100 * level:g}% interval")
    return ax


def _grid(post: Posterior, x: Input, features: Features) -> tuple[np.ndarray, Any]:
    """x in ascending order, and its rows of X."""
    require_one("post", post, Posterior, "plot")
    if post.status >= Status.IMPROPER:
        check(post)
    if np.ma.is_masked(x):
        raise ValueError("x has masked points, where nothing can be drawn. Pass x.compressed().")
    x = np.asarray(_points("x", x))
    if x.shape[1:] not in ((), (1,)) or not x.ndim or not callable(features):
        raise ValueError(
            f"x must have shape (points,), got {x.shape}, and features must be a function that "
            "turns it into rows of X, such as blr.features.with_intercept."
        )
    x = np.sort(x, axis=0)
    return x.ravel(), features(x)


def _points(name: str, values: Input) -> Any:
    """Numbers as every function reads them. Dates and labels are left to matplotlib."""
    if np.asarray(values).dtype.kind in "biuf":
        return np.asarray(inputs.array(name, values))
    if str(getattr(values, "dtype", "")).startswith("period"):  # matplotlib cannot place those
        return values.array.to_timestamp()  # type: ignore[union-attr]
    return values


def _one(values: Any, post: Posterior, output: int | None) -> np.ndarray:
    """The values of one output."""
    if not post._outputs:
        return np.asarray(values)
    if output is None and post._outputs != (1,):
        raise ValueError(f"The fit has {post._outputs[0]} outputs. Choose one with output=.")
    return jax.device_get(values)[..., output or 0]
