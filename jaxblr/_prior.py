"""The Gaussian prior over the weights."""

from dataclasses import FrozenInstanceError
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from . import _display, _inputs
from ._inputs import Input
from ._kernels import semidefinite
from ._kernels.pair import Pair, join
from ._kernels.triangle import Basis
from ._result import Batchable, per_member


@jax.tree_util.register_pytree_with_keys_class
class Prior(Batchable):
    """Independent Gaussian priors, `w[j] ~ N(mean[j], scale[j]²)`.

    Args:
        mean: A scalar, or one value per feature.
        scale: The standard deviation: a scalar, or one value per feature. `inf` makes a weight
            flat, with unit density, and 0 pins it to its mean.
    """

    mean: Float[Array, "*D"]
    scale: Float[Array, "*D"]
    _root: Pair | None  # a square root of a full covariance, with 1 for a flat weight
    _ndim: int  # of `mean`, before any vmap

    def __init__(self, mean: Input = 0.0, scale: Input = 1.0) -> None:
        mean, scale = _inputs.array("mean", mean), _inputs.array("scale", scale)
        if max(mean.ndim, scale.ndim) > 1 or len({mean.shape, scale.shape} - {()}) > 1:
            raise ValueError(
                "The prior's mean and scale must each be a scalar or of shape (features,), got "
                f"{mean.shape} and {scale.shape}. For a covariance matrix use Prior.from_cov; "
                "for a batch of priors, jax.vmap(Prior)."
            )
        shape = mean.shape or scale.shape
        mean, scale = (jnp.broadcast_to(_floats(a), shape) for a in (mean, scale))
        vars(self).update(mean=mean, scale=scale, _root=None, _ndim=len(shape))

    @classmethod
    def from_cov(cls, mean: Input, cov: Input) -> "Prior":
        """The prior `w ~ N(mean, cov)`, for a positive semi-definite `cov` of shape `(D, D)`.

        A variance of `inf`, with zero covariances, makes that weight flat. At a singular `cov`,
        derivatives hold for changes that keep its rank.
        """
        cov = _inputs.array("cov", cov)
        if cov.ndim != 2 or cov.shape[0] != cov.shape[1]:
            raise ValueError(
                f"cov must have shape (features, features), got {cov.shape}. "
                "For independent weights, pass their standard deviations to Prior(mean, scale)."
            )
        d = len(cov)
        _inputs.limit_features("cov", d)
        mean = _inputs.shaped("mean", mean, f"a scalar or of shape ({d},) to match cov", (), (d,))
        scale, root = semidefinite.square_root(cov, _inputs.result_dtype(cov))
        if _inputs.first_bad("cov", jnp.isnan(scale), ""):
            raise ValueError(
                "cov must be symmetric and positive semi-definite, with no NaN. "
                "Build it as A @ A.T, or clip its eigenvalues at 0."
            )
        return cls.tree_unflatten(1, (jnp.broadcast_to(_floats(mean), (d,)), scale, root))

    @property
    def cov(self) -> Float[Array, "..."]:
        """The covariance matrix, or the variance if the prior is a scalar one."""
        if isinstance(self.mean, np.ndarray):  # it lives on the host, and keeps its dtype there
            with jax.enable_x64(True):
                return jax.device_get(jax.device_put(self).cov)
        return per_member(_cov, _inputs.result_dtype(self), len(self._batch_shape), self)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.mean.shape[: self.mean.ndim - self._ndim]

    def __setattr__(self, name: str, value: Any) -> None:
        raise FrozenInstanceError(f"A Prior is immutable: make a new one to change its {name}.")

    @_display.if_concrete
    def __repr__(self) -> str:
        if self._batch_shape:
            return f"Prior batch {self._batch_shape}"
        mean, scale = map(_display.number, (self.mean, self.scale))
        return f"Prior(mean={mean}, scale={scale}{', with correlations' * bool(self._root)})"

    def tree_flatten_with_keys(self) -> tuple[Any, int]:
        return [(jax.tree_util.GetAttrKey(n), getattr(self, n)) for n in _LEAVES], self._ndim

    @classmethod
    def tree_unflatten(cls, ndim: int, leaves: Any) -> "Prior":
        prior = object.__new__(cls)
        vars(prior).update(zip(_LEAVES, leaves), _ndim=ndim)
        return prior


_LEAVES = "mean", "scale", "_root"


def _floats(a: Any) -> Float[Array, "..."]:
    """Integers become weakly typed floats, so that the data decide the dtype."""
    if jnp.issubdtype(a.dtype, jnp.floating) and not isinstance(a, jax.core.Tracer):
        return jnp.asarray(a)
    # The product also turns a NumPy array beneath vmap into one of JAX.
    with jax.numpy_dtype_promotion("standard"):
        return jnp.asarray(a) * 1.0


def _cov(prior: Prior) -> Float[Array, "..."]:
    if prior._root is None:
        return jnp.diag(prior.scale**2) if prior._ndim else prior.scale**2
    root = join(prior._root)
    return jnp.where(jnp.diag(jnp.isinf(prior.scale)), jnp.inf, root @ root.T)


def whitening(
    scale: Float[Array, "*D"], root: Pair | None, d: int
) -> tuple[Basis, Bool[Array, " D"]]:
    """The basis in which a prior is standard normal, and which of its weights are flat."""
    scale = jnp.broadcast_to(scale, (d,))
    flat = scale == jnp.inf
    if root is None:
        return Basis(jnp.where(flat, 1.0, scale)[:, None], None), flat
    return Basis(jnp.ones((d, 1)), join(root)), flat
