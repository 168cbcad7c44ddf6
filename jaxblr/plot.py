"""Pictures of fits, with matplotlib.

Each function draws on `ax`, by default the current one, and returns it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import narwhals as nw
import numpy as np

from . import _inputs
from ._host.group_fit import GroupFit
from ._inputs import Input
from ._posterior import Posterior
from ._predict import predict
from ._result import require_one
from ._sample import sample_predictive
from ._status import Status, check

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jaxblr.plot needs matplotlib: pip install matplotlib", name=error.name
    ) from error

__all__ = ["coefficients", "draws", "fit", "groups"]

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
        name = f"{'_' * bool(label)}{name}, {100 * level:g}%"
        ax.fill_between(x, low, high, color=line.get_color(), alpha=alpha, linewidth=0, label=name)
    if data is not None:
        y = np.asarray(data[1])
        y = _one(y, post, output) if y.ndim == 2 and post._outputs else y
        ax.plot(
            data[0],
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
    result: Posterior | GroupFit,
    names: Sequence[str] | None = None,
    *,
    level: float = 0.95,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each weight's mean and interval: of one posterior, or of the population of a `GroupFit`."""
    if isinstance(result, GroupFit):
        table = result._population(level)
        names, parts = table["term"] if names is None else names, [table[k] for k in _PARTS]
    else:
        require_one("result", result, Posterior, "plot.coefficients")
        parts = [_one(a, result, output) for a in (result.mean, *result.interval(level))]
    names = [f"w[{j}]" for j in range(len(parts[0]))] if names is None else list(names)
    if len(names) != len(parts[0]):
        raise ValueError(f"names must name the {len(parts[0])} weights, got {len(names)}.")
    ax = _intervals(ax or plt.gca(), names, parts, level, math=True)
    ax.axvline(0, color="0.6", linewidth=0.8, zorder=0)
    return ax


def groups(
    result: GroupFit | Posterior,
    term: str | int,
    *,
    level: float = 0.95,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One weight's mean and interval in every group.

    `term` is its name in a `GroupFit`, or its index in a batch of posteriors.
    """
    ax = ax or plt.gca()
    if isinstance(result, GroupFit):
        _inputs.one_of("term", term, *result.terms)
        j, d = result.terms.index(str(term)), len(result.terms)
        table, names = nw.from_native(result.coefficients(level)), result.labels
        parts = [table[name].to_numpy()[j::d] for name in _PARTS]
        centre = result._population(level)["mean"][j]
        ax.axvline(centre, color="0.4", linestyle="--", linewidth=1, label="population mean")
    elif isinstance(result, Posterior) and len(result._batch_shape) == 1:
        j, names = _inputs.integer("term", term, 0), list(range(len(result.status)))
        parts = [_one(a, result, output)[:, j] for a in (result.mean, *result.interval(level))]
    else:
        raise TypeError(
            "result must be a GroupFit or a batch of posteriors. For one, use coefficients."
        )
    return _intervals(ax, names, parts, level, math=False)  # a key may hold dollar signs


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
    x = np.asarray(x)
    if x.shape[1:] not in ((), (1,)) or not x.ndim or not callable(features):
        raise ValueError(
            f"x must have shape (points,), got {x.shape}, and features must be a function that "
            "turns it into rows of X, such as blr.features.with_intercept."
        )
    x = np.sort(x, axis=0)
    return x.ravel(), features(x)


def _one(values: Any, post: Posterior, output: int | None) -> np.ndarray:
    """The values of one output."""
    if not post._outputs:
        return np.asarray(values)
    if output is None and post._outputs != (1,):
        raise ValueError(f"The fit has {post._outputs[0]} outputs. Choose one with output=.")
    return jax.device_get(values)[..., output or 0]
