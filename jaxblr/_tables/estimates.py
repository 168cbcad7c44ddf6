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
from .._learning.population import Population
from .._linalg import triangular
from .._linalg.factors import Blocked, Dense
from .._model import accuracy, formulas, student
from .._model.posterior import Posterior
from .dependence import EXACTLY

Values = Float[np.ndarray, "*shape"]
Members = Int[np.ndarray, " P"]

_BLOCK = 2**19  # the numbers that are gathered at a time
NO_UNIT = 1e-100  # the size of a column of zeros, beside which any value in it counts


def checked_level(level: float) -> float:
    if not isinstance(level, float):
        level = float(inputs.shaped("level", level, "a scalar", ()))
    if not 0 < level < 1:
        raise ValueError(f"level must lie strictly between 0 and 1, such as 0.95, got {level}.")
    return level


class Student(NamedTuple):
    """Student-t distributions, which are Gaussian where `dof` is infinite."""

    mean: Values
    scale: Values
    dof: Values

    @property
    def std(self) -> Values:
        std = student.inflate(self.scale, self.dof, 0.5)  # type: ignore[arg-type]
        return np.where(self.scale == 0, 0, std)

    def ends(self, level: float) -> dict[str, Values]:
        """Of the central intervals."""
        level, (distinct, inverse) = checked_level(level), np.unique(self.dof, return_inverse=True)
        quantiles = -special.stdtrit(np.minimum(distinct, 1e30), (1 - level) / 2)
        quantiles[distinct == 0] = np.inf
        half = np.where(self.scale == 0, 0, quantiles[inverse]) * self.scale
        return {"lower": self.mean - half, "upper": self.mean + half}

    def prob_positive(self) -> Values:
        with np.errstate(all="ignore"):
            return special.stdtr(np.minimum(self.dof, 1e30), self.mean / self.scale)


class Prediction(NamedTuple):
    """Of new observations and of their mean. A mixture's SD need not be that of its Student-t."""

    observed: Student
    latent: Student
    std: Values
    latent_std: Values

    def columns(self, level: float, latent: bool = False) -> dict[str, Values]:
        ends = (self.latent if latent else self.observed).ends(level)
        return {"mean": self.observed.mean, "std": self.std, "latent_std": self.latent_std, **ends}


class Forecast(NamedTuple):
    observed: Student
    latent: Student
    status: Int[np.ndarray, " P"]

    def of_rows(self, rows: Members, offset: Values) -> "Forecast":
        """Some of the forecasts, each with its offset added."""
        (mean, scale, dof), latent = self.observed, self.latent.scale
        new = Student((mean + offset)[rows], scale[rows], dof[rows])
        return Forecast(new, new._replace(scale=latent[rows]), self.status[rows])

    def columns(self, level: float) -> dict[str, Values]:
        new, latent, _ = self
        return Prediction(new, latent, new.std, latent.std).columns(level)


class Separate(NamedTuple):
    """Member m has the weights `mean[m] + root[m] t`, for a standard Student-t vector t."""

    mean: Float[np.ndarray, "M D"]
    root: Float[np.ndarray, "M D D"]

    @property
    def gathered(self) -> int:
        """How many numbers the prediction of a row needs."""
        return self.mean.shape[1] if len(self.mean) == 1 else self.root[0].size

    def prediction(self, members: Members, X: Float[np.ndarray, "P D"]) -> tuple[Values, Values]:
        """The mean and the squared scale of each row's x'w."""
        if len(self.mean) == 1:
            return X @ self.mean[0], Dense(self.root[0]).variances(X)
        squares = Dense(self.root[members]).variances(X[:, None])[:, 0]
        return np.vecdot(X, self.mean[members]), squares

    def marginals(self, members: Members) -> tuple[Values, Values]:
        """The same of each weight, `(P, D)`."""
        return self.mean[members], np.vecdot(self.root, self.root)[members]

    def deviations_drawn(self, members: Members, count: int, rng: np.random.Generator) -> Values:
        """Of the weights from their means, `(count, P, D)`, for a normal t."""
        t = rng.normal(size=(len(members), self.mean.shape[1], count))
        return np.moveaxis(self.root[members] @ t, 2, 0)

    def widened(self, kept: Bool[np.ndarray, " W"], shift: Float[np.ndarray, " W"]) -> "Separate":
        """As some of more weights, with 0 for the others, and then shifted."""
        return Separate(spread(self.mean, kept, 1) + shift, spread(self.root, kept, 1, 2))


class Linked(NamedTuple):
    """Pooled members: each has the shared weights, and its own deviations in those that vary.

    All are one Student-t, whose `Blocked` factor has these roots.
    """

    mean: Float[np.ndarray, " D"]
    varying: Int[np.ndarray, " Q"]
    deviations: Float[np.ndarray, "M Q"]
    level_root: Float[np.ndarray, "M Q Q"]
    through: Float[np.ndarray, "M Q D"]
    shared_root: Float[np.ndarray, "D D"]

    @property
    def gathered(self) -> int:
        return len(self.mean) + self.through[0].size

    def prediction(self, members: Members, X: Float[np.ndarray, "P D"]) -> tuple[Values, Values]:
        Z = X[:, self.varying]
        factor = Blocked(Dense(self.level_root), self.through, Dense(self.shared_root))
        mean = X @ self.mean + np.vecdot(Z, self.deviations[members])
        return mean, factor.variances(members, Z, X)

    def marginals(self, members: Members) -> tuple[Values, Values]:
        mean = np.tile(self.mean, (len(members), 1))
        squares = np.tile(np.vecdot(self.shared_root, self.shared_root), (len(members), 1))
        for j in self.varying:
            X = np.broadcast_to(np.eye(len(self.mean))[j], mean.shape)
            mean[:, j], squares[:, j] = _prediction(self, members, X)
        return mean, squares

    def deviations_drawn(self, members: Members, count: int, rng: np.random.Generator) -> Values:
        factor = Blocked(
            Dense(self.level_root[members]), self.through[members], Dense(self.shared_root)
        )
        alone = rng.normal(size=(len(members), len(self.varying), count))
        own, shared = factor.colour(alone, rng.normal(size=(len(self.mean), count)))
        weights = np.tile(shared, (len(members), 1, 1))
        weights[:, self.varying] += own
        return np.moveaxis(weights, 2, 0)

    def widened(self, kept: Bool[np.ndarray, " W"], shift: Float[np.ndarray, " W"]) -> "Linked":
        return self._replace(
            mean=spread(self.mean, kept, 0) + shift,
            varying=np.flatnonzero(kept)[self.varying],
            through=spread(self.through, kept, 2),
            shared_root=spread(self.shared_root, kept, 0, 1),
        )


def _prediction(
    weights: Separate | Linked, members: Members, X: Float[np.ndarray, "P D"]
) -> Float[np.ndarray, "2 P"]:
    moments, length = np.empty((2, len(X))), max(1, _BLOCK // weights.gathered)
    for start in range(0, len(X), length):
        rows = slice(start, start + length)
        moments[:, rows] = weights.prediction(members[rows], X[rows])
    return moments


def spread(values: np.ndarray, kept: Bool[np.ndarray, " W"], *axes: int) -> Values:
    """Along these axes the values go where `kept` is true, with zeros between them."""
    for axis in () if kept.all() else axes:
        values = np.insert(values, np.cumsum(kept)[~kept], 0, axis)
    return values


class OpenDirections(NamedTuple):
    """Nothing is known of member m's weights along the columns of `directions[pattern[m]]`.

    Most of those columns are 0, and most members have the first pattern.
    """

    pattern: Int[np.ndarray, " M"]
    directions: Float[np.ndarray, "K D D"]
    units: Float[np.ndarray, "K D"]  # the sizes of the columns of X, to tell rounding from signal

    def of_weights(self, members: Members) -> Bool[np.ndarray, "P D"]:
        """Which weights move along an open direction."""
        moves = abs(self.directions) * self.units[..., None] > self._rounding()[:, None]
        # A direction always moves the weight of its own column, however large the others' units.
        moves |= np.eye(moves.shape[1], dtype=bool) & (self.directions != 0)
        return np.asarray(moves.any(2))[self.pattern[members]]

    def of_rows(self, members: Members, X: Float[np.ndarray, "P D"]) -> Bool[np.ndarray, " P"]:
        """The same for each row's x'w."""
        pattern, rounding, moves = self.pattern[members], self._rounding(), np.zeros(len(X), bool)
        suspects = np.flatnonzero(rounding.max(1)[pattern] > 0)
        length = max(1, _BLOCK // X.shape[1] ** min(len(self.units), 2))
        for start in range(0, len(suspects), length):
            rows = suspects[start : start + length]
            k, x = pattern[rows] if len(self.units) > 1 else 0, X[rows]
            size = np.linalg.norm(x / self.units[k], axis=1, keepdims=True)
            parts = np.einsum("...i,...ij->...j", x, self.directions[k])
            moves[rows] = (abs(parts) > rounding[k] * size).any(1)
        return moves

    def _rounding(self) -> Float[np.ndarray, "K D"]:
        """Columns that cancel, as a timestamp and the intercept do, make a direction very long.

        That must not hide the weights which move about as much as that of its own column.
        """
        moves = self.directions * self.units[..., None]
        length, own = np.linalg.norm(moves, axis=1), abs(np.linalg.diagonal(moves))
        return accuracy.OPEN_SHARE * own + EXACTLY * length


def open_directions(
    count: int, members: Members, directions: Float[np.ndarray, "P D D"], units: Values
) -> OpenDirections:
    """Of `count` members, only the given ones have any."""
    pattern, d = np.zeros(count, int), directions.shape[1]
    pattern[members] = 1 + np.arange(len(members))
    units = np.vstack([np.ones(d), np.broadcast_to(units, (len(members), d))])
    return OpenDirections(pattern, np.vstack([np.zeros((1, d, d)), directions]), units)


class Marginals(NamedTuple):
    """The Student-t of each weight of each member, for results that need no correlations."""

    mean: Float[np.ndarray, "M D"]
    scale: Float[np.ndarray, "M D"]
    dof: Float[np.ndarray, " M"]
    status: Int[np.ndarray, " M"]
    open: Bool[np.ndarray, "M D"]  # which weights the rows leave open

    def marginals(self, members: Members) -> tuple[Student, Int[np.ndarray, "P D"]]:
        """As those of `Estimates`."""
        weights = Student(self.mean[members], self.scale[members], self.dof[members, None])
        return unless_open(weights, self.status[members, None], self.open[members])


def unless_open(
    values: Student, status: np.ndarray, open: np.ndarray
) -> tuple[Student, np.ndarray]:
    status = np.where(open, np.maximum(status, np.int32(Status.IMPROPER)), status)
    return Student(*(np.where(open, np.nan, a) for a in values)), status


class Estimates(NamedTuple):
    """A member that failed is NaN. One without degrees of freedom has an infinite scale."""

    weights: Separate | Linked
    noise: Float[np.ndarray, " M"]  # the scale of the noise
    dof: Float[np.ndarray, " M"]
    status: Int[np.ndarray, " M"]
    open: OpenDirections

    def marginals(self, members: Members) -> tuple[Student, Int[np.ndarray, "P D"]]:
        """The distribution of each of these members' weights, and its status."""
        moments = self.weights.marginals(members)
        return self._student(members[:, None], *moments, self.open.of_weights(members))

    def latent(self, members: Members, X: Float[np.ndarray, "P D"]) -> tuple[Student, np.ndarray]:
        """The distribution of `X[i] w` in `members[i]`, and its status."""
        mean, squares = _prediction(self.weights, members, X)
        return self._student(members, mean, squares, self.open.of_rows(members, X))

    def _student(
        self, members: np.ndarray, mean: Values, squares: Values, unknown: np.ndarray
    ) -> tuple[Student, np.ndarray]:
        dof, status = self.dof[members], self.status[members]
        scale = np.where((dof == 0) & (squares > 0), np.inf, np.sqrt(squares))
        return unless_open(Student(mean, scale, dof), status, unknown)

    def kept_marginals(self) -> Marginals:
        members = np.arange(len(self.status))
        (mean, scale, _), open = self.marginals(members)[0], self.open.of_weights(members)
        return Marginals(mean, scale, self.dof, self.status, open)

    def forecast(
        self, members: Members, X: Values, weights: Values | None, offset: Values | float
    ) -> Forecast:
        latent, status = self.latent(members, X)
        latent = latent._replace(mean=latent.mean + offset)
        with np.errstate(divide="ignore"):
            noise = self.noise[members] / (1 if weights is None else np.sqrt(weights))
        return Forecast(latent._replace(scale=np.hypot(latent.scale, noise)), latent, status)


def left_out(y: Values, fitted: Values, scale: Values, noise: Values) -> list[Values]:
    """For fitted rows and a known noise: the prediction from the others, z and the leverage."""
    leverage = (scale / noise) ** 2
    usable = np.where(leverage < accuracy.FULL_LEVERAGE, leverage, np.nan)
    mean, variance = formulas.left_out(fitted, y - fitted, usable)
    std = noise * np.sqrt(1 + variance)
    return [mean, std, (y - mean) / std, leverage]


def of_roots(
    mean: Float[np.ndarray, "M D"],
    root: Float[np.ndarray, "M D D"],
    noise: Float[np.ndarray, " M"],
    dof: Float[np.ndarray, " M"],
    status: Int[np.ndarray, " M"],
    open: Bool[np.ndarray, "M D"],
    units: Float[np.ndarray, "M D"],
) -> Estimates:
    """The columns of `root` that are marked `open` are directions of which nothing is known."""
    members = np.flatnonzero(open.any(1))
    marks = open[members, None]
    unknown = open_directions(len(mean), members, np.where(marks, root[members], 0), units[members])
    if len(members):
        root = np.where(open[:, None] & ~np.isnan(root), 0, root)
    return Estimates(Separate(mean, root), noise, dof, status, unknown)


def of_posteriors(post: Posterior, partial: bool = False) -> Estimates:
    """From a batch of float64 posteriors of one output.

    With `partial`, a member whose rows leave some flat weights open keeps what they do determine.
    """
    post = joined(jax.tree.map(np.asarray, post))
    packed, mean, rss, magnitude, count, _ = post._state
    R: Any = triangular.unpack(packed, np)
    mean, rss, status = mean[..., 0], rss[:, 0], np.asarray(post.status)
    scale = np.broadcast_to(post._basis.scale.reshape(len(R), -1), mean.shape)
    unseen, eye = np.linalg.diagonal(R) == 0, np.eye(R.shape[1])
    R = np.where(np.isfinite(R).all((1, 2), keepdims=True), R, eye)
    basis = post._basis._replace(scale=scale)
    root, units = basis.factor(R + eye * unseen[:, None]).colour(eye), np.linalg.norm(R, axis=1)
    free = count - (scale == np.inf).sum(1) + unseen.sum(1)
    with np.errstate(all="ignore"):
        size, dof = map(np.asarray, student.updated_noise(rss, free, post._noise_dof))
        diagonal = np.where(scale == np.inf, 1, scale)
        units = np.where((units > 0) & (diagonal > 0), units / diagonal, NO_UNIT)
        if partial and unseen.any():
            known = np.where(unseen[:, None], 0, root)
            condition = np.linalg.norm(units[..., None] * known, axis=(1, 2))
            usable = (status == Status.IMPROPER) & unseen.any(1) & (dof > 0)
            exact = np.isfinite(dof) & (rss <= (accuracy.PARTIAL_RESIDUAL * magnitude[:, 0]) ** 2)
            usable &= condition < accuracy.PARTIAL_CONDITION
            status = np.where(usable, np.where(exact, Status.ILL_CONDITIONED, Status.OK), status)
    failed = status >= Status.IMPROPER
    size, dof = (np.where(failed, np.nan, a) for a in (size, dof))
    mean, unseen = np.where(failed[:, None], np.nan, mean), unseen & ~failed[:, None]
    root *= np.where(unseen, 1, size[:, None])[:, None]
    return of_roots(mean, root, size * post._sigma, dof, status.astype(np.int32), unseen, units)


def of_population(population: Population, varying: Members, status: Members) -> Estimates:
    """For a shared noise. `status` is that of each member's data, and so gives their number."""
    m, (levels, through, rest) = len(status), population.factor
    assert levels.R is None and rest.R is None
    parts: Any = (
        population.mean,
        varying,
        population.deviations[:m],
        levels.T[:m],
        through[:m],
        rest.T,
    )
    weights, d = Linked._make(map(np.asarray, parts)), len(population.mean)
    noise, dof = (np.full(m, a, float) for a in (population.noise, population.dof))
    if population.status >= Status.IMPROPER:
        dof[:] = np.nan  # as all else is
    nothing = open_directions(m, np.zeros(0, int), np.zeros((0, d, d)), np.ones(d))
    return Estimates(
        weights, noise, dof, np.maximum(status, np.asarray(population.status)), nothing
    )


def warn_if_open(status: Int[np.ndarray, " P"], fitted: Int[np.ndarray, "#P"]) -> None:
    """`fitted` is the status of the fit behind each answer."""
    if count := (status > fitted).sum():
        message = (
            f"IMPROPER: {count:,} answers are NaN, since they depend on weights that the "
            "fitted rows leave open, such as that of a level which their group never had, or of "
            "a cell without rows. Drop the dependent columns, or give them a prior."
        )
        warn(message)


class Means(NamedTuple):
    """The Student-t of each weight's mean in the population, and the SD between groups."""

    mean: Float[np.ndarray, " D"]
    std: Float[np.ndarray, " D"]
    between_std: Float[np.ndarray, " D"]
    dof: Float[np.ndarray, " D"]


def means(learned: Pooled, fits: Estimates) -> Means:
    """The last member must be a new group."""
    prior, variance = jax.device_get(learned.prior), np.diag(learned.mean_cov)
    mean, between = (np.full(len(variance), a, float) for a in (prior.mean, prior.scale))
    # `mean_cov` is about the maximum, but a new group is centred on the posterior's mean.
    if variance.any():
        centre = fits.marginals(np.array([-1]))[0].mean[0]
        mean, variance = centre, variance - (centre - mean) ** 2
    dof = np.full(len(mean), np.inf if learned.mean_dof is None else np.asarray(learned.mean_dof))
    return Means(mean, np.sqrt(variance), between, dof)
