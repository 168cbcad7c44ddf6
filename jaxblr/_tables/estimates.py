"""A batch of posteriors as NumPy arrays, from which tables are answered without compiling."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import special

from .._base import inputs
from .._base.pair import joined
from .._base.status import Status, warn
from .._learning.learned import Pooled
from .._linalg import triangular
from .._model import accuracy
from .._model.posterior import Posterior

Values = Float[np.ndarray, "*shape"]

_BLOCK = 2**19  # the numbers that are gathered at a time
NO_UNIT = 1e-100  # the size of a column of zeros, beside which any value in it counts


class Student(NamedTuple):
    """Student-t distributions, which are Gaussian where `dof` is infinite."""

    mean: Values
    scale: Values
    dof: Values

    @property
    def std(self) -> Values:
        with np.errstate(all="ignore"):
            inflated = self.scale / np.sqrt(np.maximum(1 - 2 / self.dof, 0))
        return np.where(self.scale == 0, 0, inflated)

    def ends(self, level: float) -> dict[str, Values]:
        """Of the central intervals."""
        if not isinstance(level, float):
            level = float(inputs.shaped("level", level, "a scalar", ()))
        if not 0 < level < 1:
            raise ValueError(f"level must lie strictly between 0 and 1, such as 0.95, got {level}.")
        distinct, inverse = np.unique(self.dof, return_inverse=True)
        quantiles = -special.stdtrit(np.minimum(distinct, 1e30), (1 - level) / 2)
        quantiles[distinct == 0] = np.inf
        half = np.where(self.scale == 0, 0, quantiles[inverse]) * self.scale
        return {"lower": self.mean - half, "upper": self.mean + half}

    def prob_positive(self) -> Values:
        with np.errstate(all="ignore"):
            return special.stdtr(np.minimum(self.dof, 1e30), self.mean / self.scale)


class Forecast(NamedTuple):
    observed: Student
    latent: Student
    status: Int[np.ndarray, " M"]

    def columns(self, level: float) -> dict[str, Values]:
        new = self.observed
        return {"mean": new.mean, "std": new.std, "latent_std": self.latent.std, **new.ends(level)}


class Estimates(NamedTuple):
    """Member g has the weights `mean[g] + root[g] t`, for a standard Student-t vector t.

    The columns of `root` that are marked `open` are directions of which nothing is known. A member
    that failed is NaN. One without degrees of freedom has a mean, and an infinite scale.
    """

    mean: Float[np.ndarray, "G D"]
    root: Float[np.ndarray, "G D D"]
    noise: Float[np.ndarray, " G"]  # the scale of the noise
    dof: Float[np.ndarray, " G"]
    status: Int[np.ndarray, " G"]
    open: Bool[np.ndarray, "G D"]
    units: Float[np.ndarray, "G D"]  # the sizes of the columns of X, to tell rounding from signal

    def of(self, members: Any) -> "Estimates":
        return Estimates(*(a[members] for a in self))

    def weights(self) -> tuple[Student, Int[np.ndarray, "G D"]]:
        """Each weight alone, and its status."""
        scale = np.linalg.norm(self.root * ~self.open[:, None], axis=2)
        unknown: Any = np.zeros(scale.shape, bool)
        if self.open.any():
            unknown = self._leaves_open(self.root, 1 / self.units).any(2)
        return _known(self.mean, scale, self.dof[:, None], self.status[:, None], unknown)

    def at(self, ids: Int[np.ndarray, " M"], X: Float[np.ndarray, "M D"]) -> tuple[Student, Any]:
        """The distribution of `X[i] w` in member `ids[i]`, and its status."""
        (mean, scale), unknown = np.empty((2, len(X))), np.zeros(len(X), bool)
        length = max(1, _BLOCK // X.shape[1] ** min(len(self.mean), 2))
        for start in range(0, len(X), length):
            rows = slice(start, start + length)
            x, own = X[rows], self if len(self.mean) == 1 else self.of(ids[rows])
            V = x @ own.root[0] if len(own.root) == 1 else np.einsum("mi,mij->mj", x, own.root)
            if own.open.any():
                size = np.linalg.norm(x / own.units, axis=1, keepdims=True)
                unknown[rows] = own._leaves_open(V[:, None], size).any((1, 2))
            mean[rows], scale[rows] = (x * own.mean).sum(1), np.linalg.norm(V * ~own.open, axis=1)
        return _known(mean, scale, self.dof[ids], self.status[ids], unknown)

    def _leaves_open(self, parts: Float[np.ndarray, "G M D"], sizes: Values) -> np.ndarray:
        lengths = np.linalg.norm(self.root * self.units[..., None], axis=1)[:, None]
        return self.open[:, None] & (abs(parts) > accuracy.OPEN_SHARE * lengths * sizes[..., None])

    def forecast(self, ids: np.ndarray, X: Any, weights: Any, offset: Any = 0) -> Forecast:
        latent, status = self.at(ids, X)
        latent = latent._replace(mean=latent.mean + offset)
        with np.errstate(divide="ignore"):
            noise = self.noise[ids] / (1 if weights is None else np.sqrt(weights))
        return Forecast(latent._replace(scale=np.hypot(latent.scale, noise)), latent, status)

    def left_out(self, ids: np.ndarray, X: np.ndarray, y: np.ndarray, weights: Any) -> list[Values]:
        """For fitted rows and a known noise: the prediction from the others, z and the leverage."""
        fit, noise = self.at(ids, X)[0], self.noise[ids] / np.sqrt(weights)
        leverage = (fit.scale / noise) ** 2
        rest = np.where(leverage < accuracy.FULL_LEVERAGE, 1 - leverage, np.nan)
        error, std = (y - fit.mean) / rest, noise / np.sqrt(rest)
        return [y - error, std, error / std, leverage]


def _known(mean: Values, scale: Values, dof: Values, status: Any, unknown: Any) -> Any:
    spoil, scale = np.where(unknown, np.nan, 1), np.where((dof == 0) & (scale > 0), np.inf, scale)
    status = np.maximum(status, np.int32(Status.IMPROPER) * unknown)
    return Student(mean * spoil, scale * spoil, dof + 0 * spoil), status


def of(post: Posterior, partial: bool = False) -> Estimates:
    """From a batch of float64 posteriors of one output.

    With `partial`, a member whose rows leave some flat weights open keeps what they do determine.
    """
    post = joined(jax.tree.map(np.asarray, post))
    (factor, mean, rss, magnitude, count, _), (scale, T) = post._state, post._basis
    R: Any = triangular.unpack(factor, np)
    mean, rss, status = mean[..., 0], rss[:, 0], np.asarray(post.status)
    scale = np.broadcast_to(scale.reshape(len(R), -1), mean.shape)
    unseen, eye = np.linalg.diagonal(R) == 0, np.eye(R.shape[1])
    R = np.where(np.isfinite(R).all((1, 2), keepdims=True), R, eye)
    inverse, units = np.linalg.inv(R + eye * unseen[:, None]), np.linalg.norm(R, axis=1)
    dof = post._noise_dof + count - (scale == np.inf).sum(1) + unseen.sum(1)
    with np.errstate(all="ignore"):
        spread = np.where(dof == np.inf, 1, np.sqrt((post._noise_dof + rss) / dof))
        if partial and unseen.any():
            condition = np.linalg.norm(units[..., None] * inverse * ~unseen[:, None], axis=(1, 2))
            usable = (status == Status.IMPROPER) & unseen.any(1) & (dof > 0)
            exact = np.isfinite(dof) & (rss <= (accuracy.PARTIAL_RESIDUAL * magnitude[:, 0]) ** 2)
            usable &= condition < accuracy.PARTIAL_CONDITION
            status = np.where(usable, np.int32(Status.ILL_CONDITIONED) * exact, status)
        good = np.where(status < Status.IMPROPER, 1, np.nan)
        diagonal = np.where(scale == np.inf, 1, scale)
        root = diagonal[..., None] * inverse if T is None else T @ inverse
        root *= np.where(unseen, 1, (spread * good)[:, None])[:, None]
        units = np.where((units > 0) & (diagonal > 0), units / diagonal, NO_UNIT)
    noise = post._sigma * spread * good
    return Estimates(mean * good[:, None], root, noise, dof * good, status, unseen, units)


def warn_if_open(status: Int[np.ndarray, " M"], fitted: Int[np.ndarray, "#M"]) -> None:
    """`fitted` is the status of the fit behind each answer."""
    if count := (status > fitted).sum():
        message = (
            f"IMPROPER: {count:,} answers are NaN, since they depend on weights that the "
            "fitted rows leave open, such as that of a level which their group never had, or of "
            "a cell without rows. Drop the dependent columns, or give them a prior."
        )
        warn(message)


def population(learned: Pooled) -> Float[np.ndarray, "4 D"]:
    """Each weight's population mean, its SD, the SD between groups, and the mean's dof.

    The last posterior must be that of a new group.
    """
    prior, post = jax.device_get(learned.prior), learned.posterior
    variance = np.diag(learned.mean_cov)
    mean, between = (np.broadcast_to(a, len(variance)) for a in (prior.mean, prior.scale))
    # An integrated posterior of a new group is centred on the population's mean.
    if np.asarray(post._origin).any() and variance.any():
        shift = np.asarray(post._state.mean.high)[-1, :, 0] - mean
        mean, variance = mean + shift, variance - shift**2
    dof = np.full(len(mean), np.inf) if learned.mean_dof is None else learned.mean_dof
    return np.array([mean, np.sqrt(variance), between, dof], float)
