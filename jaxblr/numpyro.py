"""A NumPyro likelihood for a linear model whose weights are integrated out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ._base import inputs
from ._base.inputs import Input
from ._model.fit import fit, log_evidence
from ._model.online import init
from ._model.posterior import Posterior
from ._model.prior import Prior
from ._model.sample import sample, sample_predictive

try:
    from numpyro.distributions import Distribution, constraints  # type: ignore[import-untyped]
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jaxblr.numpyro needs NumPyro. Install it with: pip install numpyro",
        name=error.name,
    ) from error

__all__ = ["CollapsedLinear"]

# The number of axes that each argument has in one data set.
_RANKS = {"X": 2, "y": 1, "sigma_y": 0, "noise_dof": 0, "weights": 1, "mask": 1}


class CollapsedLinear(Distribution):
    """The distribution of `y = X w + e`, with `w` drawn from `prior` and integrated out.

    An event is a whole data set, of shape `(N,)`, and its `log_prob` costs O(N D²). Leading axes
    of the arguments broadcast to the batch shape, and each member has its own `w`.

    Args:
        X: The features, `(..., N, D)`.
        prior: A `Prior`, or a batch of them from `jax.vmap(Prior)`.
        sigma_y: The noise SD, `(...)`.
        noise_dof: If given, `(...)`, the noise is integrated out too, as in `fit`.
        weights: The precision of each row, `(..., N)`.
        mask: Which rows exist, `(..., N)`, for ragged groups. The others may hold anything, and
            are 0 in a draw.
    """

    support = constraints.real_vector
    pytree_data_fields = ("_arguments",)

    def __init__(
        self,
        X: Input,
        prior: Prior,
        sigma_y: Input,
        *,
        noise_dof: Input | None = None,
        weights: Input | None = None,
        mask: Input | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(prior, Prior):
            raise TypeError(f"prior must be a jaxblr.Prior, got {type(prior).__name__}.")
        gaps = _masked_rows(X, trailing=1), _masked_rows(weights)
        X = inputs.array("X", X)
        if X.ndim < 2:
            raise ValueError(
                f"X must have shape (..., rows, features), got {X.shape}. "
                "For one feature use x[..., None]."
            )
        n = X.shape[-2]
        self._arguments = {
            "X": X,
            "prior": prior,
            "sigma_y": inputs.array("sigma_y", sigma_y),
            "noise_dof": _noise_dof(noise_dof),
            "weights": None if weights is None else _per_row("weights", weights, n),
            "mask": inputs.without_rows(mask if mask is None else _per_row("mask", mask, n), *gaps),
        }
        super().__init__(_batch_shape(self._arguments), (n,), validate_args=validate_args)

    def log_prob(self, value: Input) -> Float[Array, "*batch"]:
        """The log evidence of each data set."""
        return _mapped(log_evidence, self._given(value))

    def sample(
        self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()
    ) -> Float[Array, "*batch N"]:
        """Draw data sets, each with new weights. A flat prior has no draws, and gives NaN."""
        keys = _keys(key, _batch_shape(self._arguments))
        draws = _mapped(partial(_draw, tuple(sample_shape)), self._arguments | {"key": keys})
        return _draws_first(draws, keys.ndim, len(sample_shape))

    def posterior(self, y: Input) -> Posterior:
        """The posterior of each data set's weights, given its observations."""
        return _mapped(fit, self._given(y))

    def sample_weights(
        self, key: PRNGKeyArray, y: Input, sample_shape: tuple[int, ...] = ()
    ) -> Float[Array, "*batch D"]:
        """Draw from `posterior(y)`. One draw for each of NUTS's gives the joint posterior."""
        post = self.posterior(y)
        keys = _keys(key, post.status.shape)
        draws = _mapped(partial(sample, shape=sample_shape), {"key": keys, "post": post})
        return _draws_first(draws, keys.ndim, len(sample_shape))

    def _given(self, y: Input) -> dict[str, Any]:
        targets = _per_row("y", y, self.event_shape[0])
        mask = inputs.without_rows(self._arguments["mask"], _masked_rows(y))
        return self._arguments | {"y": targets, "mask": mask}


def _masked_rows(value: Input, trailing: int = 0) -> np.ndarray | None:
    return inputs.masked_rows(value, value.ndim - trailing) if inputs.is_masked(value) else None


def _noise_dof(value: Input | None) -> Array | None:
    if isinstance(value, bool):
        raise TypeError(f"noise_dof must be a number, or None for known noise, got {value}.")
    return None if value is None else inputs.array("noise_dof", value)


def _per_row(name: str, value: Input, n: int) -> Array:
    value = inputs.array(name, value)
    if value.shape[-1:] != (n,):
        raise ValueError(
            f"{name} must have shape (..., {n}), with the rows of X last, got {value.shape}."
        )
    return value


def _leading(name: str, value: Any) -> tuple[int, ...]:
    """The batch axes of one argument."""
    if isinstance(value, Prior | Posterior):
        return value._batch_shape
    return () if value is None else jnp.shape(value)[: jnp.ndim(value) - _RANKS.get(name, 0)]


def _batch_shape(arguments: dict[str, Any]) -> tuple[int, ...]:
    shapes = {name: _leading(name, value) for name, value in arguments.items()}
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{shape} in {name}" for name, shape in shapes.items() if shape)
        raise ValueError(
            f"The batch axes must broadcast, got {listed}. sigma_y has one value for each data "
            "set; `weights` vary the noise by row."
        ) from None


def _mapped(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Call `function(**arguments)` for each batch member, without copying what they share."""
    batch = _batch_shape(arguments)
    if not batch:
        return function(**arguments)
    shared, mapped = {}, {}
    for name, value in arguments.items():
        shape = _leading(name, value)
        if len(shape) < len(batch):
            shared[name] = value
        elif shape[0] != batch[0]:
            shared[name] = value[0]
        else:
            mapped[name] = value
    return jax.vmap(lambda member: _mapped(function, shared | member))(mapped)


def _keys(key: PRNGKeyArray, shape: tuple[int, ...]) -> PRNGKeyArray:
    typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    return jax.random.split(key if typed else jax.random.wrap_key_data(key), shape)


def _draws_first(draws: Array, batch_axes: int, draw_axes: int) -> Array:
    return jnp.moveaxis(draws, range(batch_axes, batch_axes + draw_axes), range(draw_axes))


def _draw(
    shape: tuple[int, ...],
    key: PRNGKeyArray,
    X: Array,
    weights: Array | None,
    mask: Array | None,
    **model: Any,
) -> Array:
    rows = inputs.rows(X, X[:, 0], weights, mask)[0]
    dtype, live = inputs.result_dtype(X, weights, model), rows.live()
    # Scaled by the root of its weight, each row has the noise sigma_y.
    root = jnp.sqrt(jnp.where(live, 1 if weights is None else weights, 1).astype(dtype))
    scaled = jnp.where(live[:, None], X, 0).astype(dtype) * root[:, None]
    draws = sample_predictive(key, init(X.shape[1], **model, dtype=dtype), scaled, shape)
    live, root = (jnp.broadcast_to(a, draws.shape) for a in (live, root))
    return jnp.where(live, draws / root, 0)
