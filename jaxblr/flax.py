"""An exact Bayesian last layer for Flax NNX."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from . import features
from ._base import inputs
from ._base.inputs import Input
from ._base.status import warn
from ._model.fit import log_evidence
from ._model.online import init, update
from ._model.posterior import Posterior
from ._model.predict import predict
from ._model.predictive import Predictive
from ._model.prior import Prior
from ._storage import migrations, unversioned
from ._storage.results import POSTERIOR
from ._storage.schema import VERSION

try:
    from flax import nnx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jaxblr.flax needs Flax. Install it with: pip install flax", name=error.name
    ) from error

__all__ = ["BayesianLastLayer"]


class BayesianLastLayer(nnx.Module):
    """A linear layer whose weights are integrated out, and not trained.

    Train the network beneath on `loss`. Then `fit` the layer to the whole training set, and call
    it for predictions with uncertainty. Until then it predicts from the prior.

    Args:
        in_features: The width of the network beneath.
        out_features: K, if y has shape `(N, K)`.
        prior_scale: The initial prior SD of the weights: a scalar, or one for each weight.
        sigma_y: The initial noise SD: a scalar, or `(K,)` for each output to learn its own.
        use_bias: Whether to add an intercept. It is the first weight, with a prior like the rest.
        dtype: Of the parameters and the posterior. The features may have any, bfloat16 included.

    Attributes:
        log_prior_scale: An `nnx.Param`.
        log_sigma_y: An `nnx.Param`. The posterior is held in `nnx.BatchStat`s.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int | None = None,
        *,
        prior_scale: Input = 1.0,
        sigma_y: Input = 1.0,
        use_bias: bool = True,
        dtype: Any = jnp.float32,
    ) -> None:
        self.in_features = inputs.integer("in_features", in_features, 1)
        self.out_features = out_features
        self.use_bias = bool(use_bias)
        d = self.in_features + self.use_bias
        outputs = () if out_features is None else (inputs.integer("out_features", out_features, 1),)
        self.log_prior_scale = _log_param("prior_scale", prior_scale, (d,), dtype)
        self.log_sigma_y = _log_param("sigma_y", sigma_y, outputs, dtype)
        # Plain arrays, one to a variable, are what every checkpoint format can hold.
        leaves = _to_leaves(self._empty(dtype), jnp.dtype(dtype) == jnp.float32)
        self.posterior_state = nnx.List(nnx.BatchStat(jnp.copy(leaf)) for leaf in leaves)

    @property
    def prior(self) -> Prior:
        """The prior at the current parameters."""
        return Prior(0.0, jnp.exp(self.log_prior_scale[...]))

    @property
    def sigma_y(self) -> Float[Array, "*K"]:
        """The noise SD at the current parameters."""
        return jnp.exp(self.log_sigma_y[...])

    @property
    def posterior(self) -> Posterior:
        """The stored posterior. Training leaves it behind, until the next `fit`."""
        leaves = [leaf[...] for leaf in self.posterior_state]
        post = _from_leaves(leaves)
        if post._dtype == jnp.float32 and len(leaves) != unversioned.PAIRED_LEAVES:
            message = "This layer is float64, but is being used in float32. Set jax_enable_x64."
            warn(message)
        return post

    def __call__(self, X: Input, *, weights: Input | None = None) -> Predictive:
        """The stored posterior's predictions at features of shape `(M, in_features)`."""
        return predict(self.posterior, self._design(X), weights=weights)

    def loss(
        self, X: Input, y: Input, *, weights: Input | None = None, mask: Input | None = None
    ) -> Float[Array, ""]:
        """The negative log evidence of these rows, divided by their number.

        Its gradient reaches the features X, the noise and the prior scale. The evidence is not a
        sum over rows, so a minibatch stands in for the whole set only if it has several times
        more rows than features.
        """
        rows, outputs = inputs.rows(self._design(X), y, weights, mask)
        expected = () if self.out_features is None else (self.out_features,)
        if outputs != expected:
            raise ValueError(
                f"y must have shape {(len(rows.X), *expected)} to match "
                f"out_features={self.out_features}, got {rows.y.shape}."
            )
        total = log_evidence(rows.X, rows.y, self.prior, self.sigma_y, weights=weights, mask=mask)
        return -total / jnp.maximum(rows.live().sum(dtype=total.dtype), 1)

    def fit(self, batches: Iterable[tuple[Input, Input]]) -> None:
        """Store the exact posterior of all the `(features, y)` in `batches`, in one pass."""
        post, empty = self._empty(self.log_sigma_y.dtype), True
        for batch in batches:
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                raise TypeError(
                    f"Each batch must be a pair (features, y), got {type(batch).__name__}. For one "
                    "batch pass [(features, y)]; for weights or a mask, use reset and update."
                )
            post, empty = update(post, self._design(batch[0]), batch[1]), False
        if empty:
            raise ValueError("batches is empty. If it is a generator, it may have been used up.")
        self._store(post)

    def reset(self) -> None:
        """Forget all rows: store the prior, with the current parameters."""
        self._store(self._empty(self.log_sigma_y.dtype))

    def update(
        self, X: Input, y: Input, *, weights: Input | None = None, mask: Input | None = None
    ) -> None:
        """Add rows to the stored posterior, at the parameters of the last `fit` or `reset`."""
        self._store(update(self.posterior, self._design(X), y, weights=weights, mask=mask))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_version": VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        migrations.require_readable(state.get("_version", 1))
        # Version 1 held the posterior's tree definition, which the number of leaves now implies.
        vars(self).update({k: v for k, v in state.items() if k not in ("_version", "_structure")})

    def _design(self, X: Input) -> Any:
        X = inputs.array("features", X)
        if X.ndim != 2 or X.shape[1] != self.in_features:
            raise ValueError(
                f"The features must have shape (rows, {self.in_features}), got {X.shape}. "
                "Check in_features, and flatten any leading axes into rows."
            )
        return features.with_intercept(X) if self.use_bias else X

    def _empty(self, dtype: Any) -> Posterior:
        d = self.in_features + self.use_bias
        return init(d, self.prior, self.sigma_y, n_outputs=self.out_features, dtype=dtype)

    def _store(self, post: Posterior) -> None:
        leaves = _to_leaves(post, len(self.posterior_state) == unversioned.PAIRED_LEAVES)
        for variable, leaf in zip(self.posterior_state, leaves, strict=True):
            if isinstance(variable[...], np.ndarray):  # a restored array may be read-only
                variable.set_value(leaf)
            else:
                variable[...] = leaf


# Checkpoints hold these leaves by position, and restoring one runs none of our code. So their
# order, shapes and dtypes can never change.
@jax.jit(static_argnames="paired")
def _to_leaves(post: Posterior, paired: bool) -> list[Array]:
    return unversioned.to_checkpoint(POSTERIOR.leaves(post), paired)


@jax.jit
def _from_leaves(leaves: list[Array]) -> Posterior:
    fields = {"kind": "Posterior", **unversioned.from_checkpoint(leaves)}
    return POSTERIOR.from_leaves(migrations.current(fields, 2))


def _log_param(name: str, value: Input, shape: tuple[int, ...], dtype: Any) -> nnx.Param:
    expected = f"a scalar or of shape {shape}" if shape else "a scalar"
    value = jnp.asarray(inputs.shaped(name, value, expected, (), shape), dtype)
    problem = "not positive and finite{where}. The layer learns its logarithm"
    if message := inputs.first_bad(name, ~((value > 0) & jnp.isfinite(value)), problem):
        raise ValueError(message)
    return nnx.Param(jnp.log(value))
