"""A scikit-learn estimator. It takes and returns NumPy, and computes in float64."""

import copy
import numbers
from collections.abc import Callable
from typing import Any, Self, cast

import jax
import numpy as np
from scipy.sparse import issparse

from ._backend.padding import bucket, resized
from ._base import columns, inputs
from ._base.inputs import Input
from ._base.status import warn
from ._batch.training_data import Array, TrainingData, require_plain
from ._learning.learn import ScaleMode, learn, learn_from_summary
from ._learning.learned import Learned
from ._learning.noise.tails import checked
from ._model import outputs
from ._model.predict import predict, predict_cov
from ._model.predictive import Predictive
from ._model.prior import Prior
from ._model.summary import Summary
from ._storage import migrations
from ._storage.schema import VERSION

try:
    from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jaxblr.sklearn needs scikit-learn: pip install scikit-learn", name=error.name
    ) from error

__all__ = ["BayesianLinearRegressor"]

_NO_DOF = 1e-9  # so few degrees of freedom that every interval is infinite
_BLOCK = 2**16  # rows to predict at once


class BayesianLinearRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Bayesian linear regression that learns its noise and its prior scale from the evidence.

    With y of shape `(N, K)`, each output is learned alone, and each attribute gains a first axis K.

    Args:
        fit_intercept: Whether to add an intercept, with a flat prior.
        scale_mode: `"shared"` learns one prior SD for all coefficients, `"ard"` one for each, and
            `"fixed"` keeps `prior_scale`.
        prior_scale: The prior SDs, a scalar or one per feature. Unless fixed they are relative,
            and with `standardize` per SD of each column. `inf` leaves a coefficient unpenalised.
        sigma_y: If given, the noise SD is held at this value.
        noise_dof: If given, the noise is integrated out, and intervals are Student-t.
        tails: `"student"` for Student-t noise, which outliers hardly move, or its degrees of
            freedom. The estimator then keeps its rows, so that `partial_fit` can weigh them again.
        integrate: Whether the intervals count the uncertainty of the learned scale and noise.
        standardize: Whether a learned scale applies to the columns divided by their SDs, so that
            their units do not matter. The attributes are in the columns' own units either way.
        max_steps: As in `jaxblr.learn`.
        tol: As in `jaxblr.learn`.

    Attributes:
        coef_ (ndarray): The posterior mean of each coefficient.
        coef_std_ (ndarray): Its posterior SD.
        intercept_ (float): The posterior mean of the intercept.
        intercept_std_ (float): Its posterior SD.
        prior_scale_ (ndarray): The learned prior SD of each coefficient.
        sigma_y_ (float): The noise SD: the `sigma_y` of the posterior.
        tail_dof_ (float): The degrees of freedom of the noise, infinite under normal tails. Under
            heavy ones, `sigma_y_` is the Student-t's scale.
        log_evidence_ (float): The log marginal likelihood, summed over the outputs.
        converged_ (bool): Whether the search reached a maximum for every output.
        n_features_in_ (int): The number of features.
        feature_names_in_ (ndarray): Their names, if X had any.

    Examples:
        >>> from jaxblr.sklearn import BayesianLinearRegressor
        >>> model = BayesianLinearRegressor().fit([[1], [2], [3], [4]], [3.1, 4.9, 7.0, 9.1])
        >>> mean, std = model.predict([[5]], return_std=True)
        >>> print(mean.round(1), std.round(1))
        [11.] [0.5]
    """

    _seen: TrainingData
    _outputs: tuple[int, ...]
    _names: columns.Names

    def __init__(
        self,
        fit_intercept: bool = True,
        scale_mode: ScaleMode = "shared",
        *,
        prior_scale: Input = 1.0,
        sigma_y: Input | None = None,
        noise_dof: float | None = None,
        tails: str | float = "normal",
        integrate: bool = True,
        standardize: bool = True,
        max_steps: int | None = None,
        tol: float | None = None,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.scale_mode = scale_mode
        self.prior_scale = prior_scale
        self.sigma_y = sigma_y
        self.noise_dof = noise_dof
        self.tails = tails
        self.integrate = integrate
        self.standardize = standardize
        self.max_steps = max_steps
        self.tol = tol

    def fit(self, X: Input, y: Input, sample_weight: Input | None = None) -> Self:
        """Fit to these rows alone. A `sample_weight` of 2 counts its row twice."""
        return self._add(X, y, sample_weight, first=True)

    def partial_fit(self, X: Input, y: Input, sample_weight: Input | None = None) -> Self:
        """Add rows. The result is that of one `fit` on all the rows so far."""
        return self._add(X, y, sample_weight, first=not hasattr(self, "coef_"))

    def predict(self, X: Input, return_std: bool = False, return_cov: bool = False) -> Any:
        """The predictive mean, and if asked the SD or the covariance of new observations.

        With K outputs the SD is `(M, K)` and the covariance `(M, M, K)`.
        """
        if return_std and return_cov:
            raise ValueError("Ask for return_std or for return_cov, not for both.")
        X = self._new_rows(X)
        mean = self._like_y([X @ mean for mean in self._means])
        if return_std:
            return mean, self._marginals(X, lambda pred: pred.std)
        if not return_cov:
            return mean
        with jax.enable_x64(True):
            covs = [np.asarray(predict_cov(post, X)) for post in self._posteriors]
        return mean, self._like_y(covs)

    def predict_interval(
        self, X: Input, level: float = 0.95, latent: bool = False
    ) -> tuple[Array, Array]:
        """The lower and upper ends of intervals: of new observations, or of their `latent` mean."""
        ends = lambda pred: np.stack(pred.interval(level, latent), axis=1)
        both = self._marginals(self._new_rows(X), ends)
        return both[:, 0], both[:, 1]

    def coef_interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """The lower and upper ends of each coefficient's interval."""
        check_is_fitted(self, "coef_")
        with jax.enable_x64(True):
            ends = np.array([post.interval(level) for post in self._posteriors])
        lower, upper = (self._like_coef(ends[:, i, -self.n_features_in_ :]) for i in (0, 1))
        return lower, upper

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__(), _version=VERSION)
        if "_seen" in state:
            data, origin, heaviest, counts = self._seen
            rows = {"summary": data} if isinstance(data, Summary) else {"X": data[0], "Y": data[1]}
            state["_seen"] = rows | {"origin": origin, "heaviest": heaviest, "counts": counts}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrations.current_estimator(state)
        if seen := state.get("_seen"):
            data = seen["summary"] if "summary" in seen else (seen["X"], seen["Y"])
            state["_seen"] = TrainingData(
                data, seen["origin"], seen["heaviest"], seen.get("counts")
            )
        super().__setstate__(state)

    def _add(self, X: Input, y: Input, sample_weight: Input | None, first: bool) -> Self:
        if issparse(y):
            raise TypeError("y is sparse, but the targets must be dense. Pass y.toarray().")
        for name, value in ("X", X), ("y", y), ("sample_weight", sample_weight):
            require_plain(name, value)
        draft = copy.copy(self)  # so that a failure leaves the earlier fit as it was
        draft._names = {} if first else dict(self._names)
        y = columns.in_order("y", y, draft._names)  # scikit-learn checks the names in X
        checks = {"multi_output": True, "y_numeric": True, "dtype": np.float64}
        X, y = validate_data(draft, X, y, reset=first, **checks)
        y, counts = np.asarray(y, float), _counts(sample_weight, len(X))
        if counts is not None and not counts.any():
            if first:
                raise ValueError("sample_weight is zero for all rows. Give some a positive weight.")
            return self
        if first:
            draft._seen, draft._outputs = (
                TrainingData(None, X[0] if self.fit_intercept else None),
                y.shape[1:],
            )
        elif y.shape[1:] != self._outputs:
            raise ValueError(f"Rows of y had shape {self._outputs} at first, got {y.shape[1:]}.")
        elif bool(self.fit_intercept) != (self._seen.origin is not None):
            raise ValueError("fit_intercept cannot change between calls of partial_fit. Use fit.")
        heavy = checked(self.tails) != "normal"
        if heavy and isinstance(draft._seen.data, Summary):
            raise ValueError(
                "Heavy tails need the earlier rows, but under normal tails only their sums were "
                "kept. Use fit."
            )

        with jax.enable_x64(True):
            draft._seen = draft._seen.added(X, y.reshape(len(y), -1), counts, heavy)
            draft._keep([draft._learn(draft._seen.data, k) for k in range(y.size // len(y))])
        draft._warn(counts)
        self.__dict__ = draft.__dict__
        return self

    def _warn(self, counts: Array | None) -> None:
        free = self._seen.n - bool(self.fit_intercept)
        if counts is not None and free <= 1e-9 and np.count_nonzero(counts) > 2:
            message = "sample_weight counts rows, and sums to too few to learn from. Scale it up."
            warn(message, UserWarning)
        kept = np.count_nonzero(self.prior_scale_, axis=-1).max()
        overfits = self.scale_mode == "ard" and self.sigma_y is None and not self.integrate
        if overfits and kept >= max(free - 1, 2):
            message = (
                f"ARD kept {kept} features for {self._seen.n:g} rows, so it fits their noise "
                "and its intervals are too narrow. "
                'Leave integrate=True, use scale_mode="shared", or give sigma_y.'
            )
            warn(message, UserWarning)

    def _learn(self, data: Any, k: int) -> Learned:
        d, noise = self.n_features_in_, self.sigma_y
        scale = inputs.shaped("prior_scale", self.prior_scale, f"a scalar or ({d},)", (), (d,))
        inputs.switch("standardize", self.standardize)
        if self.standardize and self.scale_mode != "fixed":
            scale = np.asarray(scale) / self._seen.spreads()
        scale = np.append([np.inf] * bool(self.fit_intercept), np.broadcast_to(scale, d))
        prior = Prior.tree_unflatten(1, (np.zeros(len(scale)), scale, None))  # NumPy's are faster
        if noise is not None:
            noise = np.asarray(
                inputs.shaped("sigma_y", noise, "a scalar, or one per output", (), self._outputs)
            )
            noise = noise[k] if noise.ndim else noise
        names = "scale_mode", "noise_dof", "tails", "integrate", "max_steps", "tol"
        options = {name: getattr(self, name) for name in names}
        # With no row to spare, nothing is known of the noise. The means still are.
        lacking = np.isinf(scale).sum() - self._seen.n
        if self.integrate and noise is None and lacking >= 0:
            options |= {"integrate": False, "noise_dof": lacking + _NO_DOF, "tails": "normal"}
        if isinstance(data, Summary):
            summary = cast(Summary, outputs.of_data((data,), k)[0])
            return learn_from_summary(summary, prior, noise, **options)
        return learn(data[0], data[1][:, k], prior, noise, counts=self._seen.counts, **options)

    def _keep(self, learned: list[Learned]) -> None:
        d, each = self.n_features_in_, lambda f: np.array([f(one) for one in learned])
        self._posteriors = jax.tree.map(np.asarray, [one.posterior for one in learned])
        self._means = each(lambda one: one.posterior.mean)
        zero = self._seen.design(np.zeros((1, d)))
        self.intercept_ = self._like_coef(self._means @ zero[0])
        self.intercept_std_ = self._like_coef(self._marginals(zero, lambda p: p.latent_std).ravel())
        self.coef_std_ = self._like_coef(each(lambda one: one.posterior.std)[:, -d:])
        self.prior_scale_ = self._like_coef(each(lambda one: one.prior.scale)[:, -d:])
        self.sigma_y_ = self._like_coef(each(lambda one: one.posterior.sigma_y))
        self.tail_dof_ = self._like_coef(each(lambda one: one.tail_dof or np.inf).astype(float))
        self.log_evidence_ = float(each(lambda one: one.log_evidence).sum())
        self.converged_ = bool(each(lambda one: one.converged).all())
        self.coef_ = self._like_coef(self._means[:, -d:].copy())

    def _new_rows(self, X: Input) -> Array:
        check_is_fitted(self, "coef_")
        require_plain("X", X)
        return self._seen.design(validate_data(self, X, reset=False, dtype=np.float64))

    def _marginals(self, X: Array, read: Callable[[Predictive], Any]) -> Array:
        def block(post: Any, X: Array) -> Array:
            # Padding here, and not in `predict`, lets NumPy cut the results.
            return np.asarray(read(predict(post, resized(X, bucket(len(X))))))[: len(X)]

        blocks = [X[i : i + _BLOCK] for i in range(0, len(X), _BLOCK)]
        with jax.enable_x64(True):
            parts = [[block(post, rows) for rows in blocks] for post in self._posteriors]
        return self._like_y([np.concatenate(part) for part in parts])

    def _like_y(self, outputs: list[Array]) -> Array:
        return np.stack(outputs, axis=-1) if self._outputs else np.array(outputs[0])

    def _like_coef(self, outputs: Array) -> Any:
        return outputs if self._outputs else outputs[0]


def _counts(sample_weight: Input | None, n: int) -> Array | None:
    if sample_weight is None:
        return None
    if isinstance(sample_weight, numbers.Number):
        sample_weight = np.full(n, sample_weight)
    counts = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if counts.shape != (n,):
        raise ValueError(f"sample_weight must be a scalar or of shape ({n},), got {counts.shape}.")
    if message := inputs.first_bad("sample_weight", counts < 0, "negative{where}"):
        raise ValueError(f"{message} Use 0 to drop a row.")
    return counts
