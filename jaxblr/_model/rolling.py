"""A regression that moves through time: a posterior and a one-step forecast for every row."""

import dataclasses
from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from .._backend import cast, host, padding
from .._base import columns, display, inputs
from .._base.inputs import Input
from .._base.pytree import Batchable, keeps_float64, pytree
from .._base.rows import Rows
from .._base.status import Status, report, warn
from . import filtering, fit, online, smoothing
from .conditioning import Settings
from .eager import entry_point
from .posterior import Posterior
from .predictive import Predictive
from .prior import Prior


@pytree
class RollingFit(Batchable):
    """What `rolling` returns. Time is the last batch axis of `posterior` and of `forecast`.

    Attributes:
        posterior: A batch of N posteriors, of which `posterior[t]` has seen row t.
        forecast: Each row's prediction from the rows before it. Its `mean` has the shape of y, and
            each row has its own `dof` and `status`.
        log_evidence: The sum of `log_evidence_per_row`, without its NaNs.
        log_evidence_per_row: The log density of each row under its forecast, summed over the
            outputs. It is 0 for a masked row, and NaN if the forecast is improper or invalid.
    """

    posterior: Posterior
    forecast: Predictive
    log_evidence: Float[Array, "*batch"]
    log_evidence_per_row: Float[Array, "*batch N"]
    _step: Prior | None = None
    _elapsed: Float[Array, "*batch N"] | None = None

    @property
    @keeps_float64
    def smoothed(self) -> Posterior:
        """With a drift: a batch of N posteriors, of the weights at each row given all the rows.

        Each has the `dof`, `sigma_y` and `log_evidence` of `posterior[-1]`. They are computed
        whenever this is read, so keep the result.
        """
        if self._step is None:
            raise ValueError(
                "smoothed needs a drift, and this fit holds none. Call rolling with drift=step. If "
                "it had one, it was stored by a jaxblr that did not keep the step, so fit it again."
            )
        series, n = (self.posterior, self._elapsed), self.status.shape[-1]
        length = None if self._batch_shape else padding.length(self.status, self)
        if length not in (None, n):  # the last row is repeated, and no time passes
            repeated = lambda a: np.asarray(a)[np.arange(length).clip(max=n - 1)]
            elapsed = np.ones(n, self.posterior._dtype) if series[1] is None else series[1]
            series = jax.tree.map(repeated, series[0]), padding.resized(elapsed, length)
        post = _smoothed(*series, self._step) if n else self.posterior
        if length is not None:
            post = jax.tree.map(lambda a: padding.resized(a, n), post)
        return columns.attach(post, self._names)

    @property
    def status(self) -> Int[Array, "*batch N"]:
        """The `Status` of each posterior."""
        return self.posterior.status

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.log_evidence.shape

    @display.if_concrete
    def __repr__(self) -> str:
        evidence = (
            [] if self._batch_shape else [f"log evidence {display.number(self.log_evidence)}"]
        )
        return display.title(self, f"{self.status.shape[-1]:,} rows", *evidence)


@entry_point
def rolling(
    X: Input,
    y: Input,
    prior: Prior,
    sigma_y: Input,
    *,
    window: int | None = None,
    discount: Input | None = None,
    drift: Prior | None = None,
    elapsed: Input | None = None,
    noise_dof: Input | None = None,
    weights: Input | None = None,
    mask: Input | None = None,
) -> RollingFit:
    """Fit at every row of a series, in a time per row that does not depend on the window.

    Give at most one of `window`, `discount` and `drift`. With none, each fit has all the rows so
    far. A bad row sets the statuses of the fits that hold it, and does not raise.

    Args:
        X: The features, `(N, D)`, in order of time.
        y: The targets, `(N,)` or `(N, K)`.
        prior: As in `fit`.
        sigma_y: As in `fit`.
        window: Each fit has the last so many rows. A masked row takes up its place.
        discount: Before each row, the earlier ones are discounted by this factor in (0, 1].
        drift: The prior of the change of the weights before each row but the first.
        elapsed: For uneven steps, the time since the row before, `(N,)`. It multiplies the mean
            and the variance of the drift, so 0 means no step. The first entry is not used.
        noise_dof: As in `fit`.
        weights: As in `fit`.
        mask: As in `fit`.
    """
    rows, outputs = inputs.rows(X, y, weights, mask)
    settings = fit._settings("rolling", rows, outputs, prior, sigma_y, noise_dof)
    modes = {"window": window, "discount": discount, "drift": drift}
    if len(given := [name for name, mode in modes.items() if mode is not None]) > 1:
        raise ValueError(
            f"Give at most one of window, discount and drift, got {' and '.join(given)}."
        )
    if window is not None:
        window = inputs.integer("window", window, 1)
    if discount is not None:
        discount = inputs.shaped("discount", discount, "a scalar", ())
        problem = "not in (0, 1]. Use a factor such as 0.99, or 1 to forget nothing"
        if message := inputs.first_bad("discount", ~((discount > 0) & (discount <= 1)), problem):
            raise ValueError(message)
    if drift is not None:
        fit.require_prior("drift", drift, "rolling", rows.sizes.d, outputs)
    if elapsed is not None:
        elapsed = _checked_elapsed(elapsed, len(rows.X), drift)

    n, longer = len(rows.X), padding.padded(rows, settings, discount, drift, elapsed)
    elapsed = padding.resized(elapsed, len(longer.X))
    window = None if window is None or window >= len(longer.X) else window
    path = _rolling(longer, settings, discount, drift, elapsed, window)
    if longer is not rows:
        cut = partial(jax.tree.map, lambda a: padding.resized(a, n))
        parts = "posterior", "forecast", "log_evidence_per_row", "_elapsed"
        path = dataclasses.replace(path, **{name: cut(getattr(path, name)) for name in parts})
    if not isinstance(path.status, jax.core.Tracer):
        _report(np.asarray(path.status), rows, settings, drift)
        if n > rows.sizes.d + 1 and (np.asarray(path.forecast.status) >= Status.IMPROPER).all():
            message = "No row has a forecast, so log_evidence is an empty sum. See blr.check."
            warn(message)
    return path


def _checked_elapsed(elapsed: Input, n: int, step: Prior | None) -> Float[Array, " N"]:
    if step is None:
        raise ValueError("elapsed scales the steps of a drift. Give drift too, or leave it out.")
    elapsed = inputs.per_row("elapsed", elapsed, n)
    if not isinstance(elapsed, jax.core.Tracer):
        times = np.asarray(elapsed)[1:]
        problem = "negative or not finite{where}. Sort the rows by time, and use 0 for a tie"
        if message := inputs.first_bad("elapsed", ~((times >= 0) & (times < np.inf)), problem, 1):
            raise ValueError(message)
    return elapsed


def _report(status: np.ndarray, rows: Rows, settings: Settings, step: Prior | None) -> None:
    """Raise for a bad argument other than the rows, and warn of fits that only look right."""
    if status.max(initial=0) == Status.INVALID_INPUT:
        (prior, sigma, dof), outputs = settings, rows.y.shape[1] if rows.y.ndim == 2 else None
        start = online.init(rows.sizes.d, prior, sigma, noise_dof=dof, n_outputs=outputs)
        if step is not None:
            online.drift(start, step)
    if (status == Status.ILL_CONDITIONED).any():
        report(np.int32(Status.ILL_CONDITIONED), lambda: None)  # type: ignore[arg-type]


@partial(host.jit, static_argnames="window")
def _rolling(
    rows: Rows,
    settings: Settings,
    discount: Array | None,
    step: Prior | None,
    elapsed: Array | None,
    window: int | None,
) -> RollingFit:
    dtype = inputs.result_dtype(rows, settings, discount, step)
    settings = fit.in_dtype(settings, dtype)
    path = filtering.run(settings, rows, discount, None, step, window, elapsed=elapsed)
    return RollingFit(*path, cast(step, dtype), None if elapsed is None else elapsed.astype(dtype))


@host.jit
def _smoothed(path: Posterior, elapsed: Array | None, step: Prior) -> Posterior:
    function = smoothing.smoothed
    for _ in step._batch_shape:
        function = jax.vmap(function)
    return function(path, step, elapsed)
