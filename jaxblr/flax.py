"""An exact Bayesian last layer for Flax NNX."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from . import features
from ._base import columns, inputs
from ._base.inputs import Input
from ._base.rows import Rows
from ._base.status import warn
from ._model.fit import log_evidence
from ._model.online import init, update
from ._model.posterior import Posterior
from ._model.predict import predict, reshaped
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
        """The stored posterior's predictions at features of shape `(..., in_features)`.

        They keep the leading axes, which are also those of `weights`.
        """
        X, lead = self._design(X)
        pred = predict(self.posterior, X, weights=_flattened("weights", weights, lead))
        return pred if len(lead) == 1 else reshaped(pred, lead)

    def loss(
        self, X: Input, y: Input, *, weights: Input | None = None, mask: Input | None = None
    ) -> Float[Array, ""]:
        """The negative log evidence of these rows, divided by their number.

        Its gradient reaches the features X, the noise and the prior scale. The evidence is not a
        sum over rows, so a minibatch stands in for the whole set only if it has several times
        more rows than features.
        """
        rows = self._rows(X, y, weights, mask)
        total = log_evidence(
            rows.X, rows.y, self.prior, self.sigma_y, weights=rows.weights, mask=rows.mask
        )
        return -total / jnp.maximum(rows.live().sum(dtype=total.dtype), 1)

    def fit(self, batches: Iterable[tuple[Input, ...]]) -> None:
        """Store the exact posterior of all the `batches`, in one pass.

        Each is `(features, y)`, `(features, y, weights)` or `(features, y, weights, mask)`. The
        last two may be None.
        """
        post, empty = self._empty(self.log_sigma_y.dtype), True
        for batch in batches:
            if not isinstance(batch, tuple | list) or not 2 <= len(batch) <= 4:
                raise TypeError(
                    "Each batch must be a pair (features, y), which weights and then a mask may "
                    f"follow, got {type(batch).__name__}. For one batch pass [(features, y)]."
                )
            post, empty = self._updated(post, *batch), False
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
        self._store(self._updated(self.posterior, X, y, weights, mask))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_version": VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        migrations.require_readable(state.get("_version", 1))
        # Version 1 held the posterior's tree definition, which the number of leaves now implies.
        vars(self).update({k: v for k, v in state.items() if k not in ("_version", "_structure")})

    def _design(self, X: Input) -> tuple[Any, tuple[int, ...]]:
        """The features as rows, and the leading axes that they had."""
        X = inputs.array("features", X)
        if X.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"The features must have shape (..., {self.in_features}), got {X.shape}. "
                "Check in_features."
            )
        lead, X = X.shape[:-1], X.reshape(-1, self.in_features)
        return features.with_intercept(X) if self.use_bias else X, lead

    def _rows(self, X: Input, y: Input, weights: Input | None, mask: Input | None) -> Rows:
        """With one mask for all outputs, since a checkpoint has room for only one count."""
        X, lead = self._design(X)
        outputs = () if self.out_features is None else (self.out_features,)
        y = _flattened("y", y, lead, outputs, f" and out_features={self.out_features}")
        weights, mask = _flattened("weights", weights, lead), _flattened("mask", mask, lead)
        return inputs.rows(X, y, weights, mask)[0]

    def _updated(
        self, post: Posterior, X: Input, y: Input, weights: Input = None, mask: Input = None
    ) -> Posterior:
        rows = self._rows(X, y, weights, mask)
        y = y if columns.of_frame(y) and np.shape(y) == rows.y.shape else rows.y  # matched by name
        return update(post, rows.X, y, weights=rows.weights, mask=rows.mask)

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


def _flattened(
    name: str, value: Input, lead: tuple[int, ...], outputs: tuple[int, ...] = (), cause: str = ""
) -> Any:
    """An argument that has the leading axes of the features, with one axis of rows for those."""
    if value is None:
        return None
    value = value if inputs.is_masked(value) else inputs.array(name, value)
    if value.shape != lead + outputs:
        raise ValueError(
            f"{name} must have shape {lead + outputs} to match the features{cause}, "
            f"got {value.shape}."
        )
    return value.reshape(-1, *outputs)


def _log_param(name: str, value: Input, shape: tuple[int, ...], dtype: Any) -> nnx.Param:
    expected = f"a scalar or of shape {shape}" if shape else "a scalar"
    value = jnp.asarray(inputs.shaped(name, value, expected, (), shape), dtype)
    problem = "not positive and finite{where}. The layer learns its logarithm"
    if message := inputs.first_bad(name, ~((value > 0) & jnp.isfinite(value)), problem):
        raise ValueError(message)
    return nnx.Param(jnp.log(value))
