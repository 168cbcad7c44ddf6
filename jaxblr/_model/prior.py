"""The Gaussian prior over the weights."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import FrozenInstanceError
from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from .._backend import per_member
from .._base import digits, display, inputs
from .._base.inputs import Input
from .._base.pair import Precise, leading
from .._base.pytree import Batchable, PyTree, exportable
from . import covariance, roots
from .problem import Basis


@jax.tree_util.register_pytree_with_keys_class
class Prior(Batchable):
    """Independent Gaussian priors, `w[j] ~ N(mean[j], scale[j]²)`.

    Args:
        mean: A scalar, `(D,)`, or `(D, K)` to give each of K outputs its own.
        scale: The standard deviation, in any of those shapes. `inf` makes a weight flat, with unit
            density, and 0 pins it to its mean. All outputs must have the same flat weights.
    """

    mean: Float[Array, "*D"] | Float[Array, "D K"]
    # These two are the `Basis`. A flat column of the root may move other weights than its own.
    # `learn` gives each output its own: the scale is then (D, K), and the root (K, D, D).
    _scale: Float[Array, "*D"] | Float[Array, "D K"]
    _root: Precise | None
    _ndim: int  # of `mean`, before any vmap
    # If JAX rounded the arguments: the constructor's name, and the arguments as they were given.
    # They are no part of the pytree, so a prior that went through a transformation has none.
    _given: tuple[str, tuple[np.ndarray, ...]] | None = None

    def __init__(self, mean: Input = 0.0, scale: Input = 1.0) -> None:
        raw = mean, scale
        mean, scale = inputs.array("mean", mean), inputs.array("scale", scale)
        self._remember("", raw, (mean, scale))
        shapes = {mean.shape, scale.shape} - {()}
        shape = max(shapes, key=len, default=())
        if len(shape) > 2 or not shapes <= {shape, shape[:1]}:
            raise ValueError(
                "The prior's mean and scale must each be a scalar, or of shape (features,) or "
                f"(features, outputs), got {mean.shape} and {scale.shape}. For a covariance matrix "
                "use Prior.from_cov; for a batch of priors, jax.vmap(Prior)."
            )
        if scale.ndim == 2:
            scale = _with_common_flats(scale)
        mean = _floats(mean)[:, None] if 0 < mean.ndim < len(shape) else _floats(mean)
        scale = jnp.broadcast_to(_floats(scale), shape if scale.ndim == 2 else shape[:1])
        vars(self).update(
            mean=jnp.broadcast_to(mean, shape), _scale=scale, _root=None, _ndim=len(shape)
        )

    @classmethod
    def from_cov(cls, mean: Input, cov: Input) -> "Prior":
        """The prior `w ~ N(mean, cov)`, for a positive semi-definite `cov` of shape `(D, D)`.

        A variance of `inf`, with zero covariances, makes that weight flat. At a singular `cov`,
        derivatives hold for changes that keep its rank. `mean` is a scalar, `(D,)`, or `(D, K)`
        to give each of K outputs its own.
        """
        remedy = "For independent weights, pass their standard deviations to Prior(mean, scale)."
        matrix = _matrix("cov", cov, "(features, features)", remedy)
        return cls._from_matrix("from_cov", (mean, cov), matrix, covariance.basis, covariance.fault)

    @classmethod
    def from_root(cls, mean: Input, root: Input) -> "Prior":
        """The prior `w ~ N(mean, root @ root.T)`, for a `root` of shape `(D, R)` and of any rank.

        Gradients in `root` are exact at any rank. With R > D, second derivatives are NaN. `mean`
        is as in `from_cov`.
        """
        matrix = _matrix("root", root, "(features, columns)", "For one column use root[:, None].")
        fault = lambda *_: "root must be finite. For flat weights use Prior.from_precision."
        return cls._from_matrix("from_root", (mean, root), matrix, roots.of_root, fault)

    @classmethod
    def from_precision(cls, mean: Input, precision: Input) -> "Prior":
        """The prior with a density proportional to `exp(-(w - mean)' precision (w - mean) / 2)`.

        `precision` is `(D, D)` and positive semi-definite, and its null space is flat. A diagonal
        entry of `inf` pins that weight. `mean` is as in `from_cov`.
        """
        remedy = "For independent weights, pass their standard deviations to Prior(mean, scale)."
        matrix = _matrix("precision", precision, "(features, features)", remedy)

        fault = partial(covariance.fault, name="precision", entry="diagonal entry")
        return cls._from_matrix(
            "from_precision", (mean, precision), matrix, roots.of_precision, fault
        )

    @classmethod
    def _from_matrix(
        cls,
        constructor: str,
        raw: tuple[Input, Input],
        matrix: Array,
        basis: Callable[[Array, DTypeLike], Basis],
        fault: Callable[[Array, DTypeLike], str],
    ) -> "Prior":
        d, dtype, mean = len(matrix), inputs.result_dtype(matrix), inputs.array("mean", raw[0])
        if mean.shape[:1] not in ((), (d,)) or mean.ndim > 2:
            name = constructor.removeprefix("from_")
            raise ValueError(
                f"mean must be a scalar or of shape ({d},) to match {name}, or "
                f"({d}, outputs), got shape {mean.shape}."
            )
        with digits.kept_for(matrix):
            scale, root = basis(matrix, dtype)
        if not isinstance(scale, jax.core.Tracer) and np.isnan(np.asarray(scale)).any():
            raise ValueError(fault(matrix, dtype))
        whole = jnp.broadcast_to(_floats(mean), mean.shape or (d,))
        prior = cls.tree_unflatten(whole.ndim, (whole, scale, root))
        prior._remember(constructor, raw, (mean, matrix))
        return prior

    def _remember(
        self, constructor: str, raw: tuple[Input, ...], arrays: tuple[Array, ...]
    ) -> None:
        """Keep a copy of the arguments if JAX is about to round any of them to float32."""
        if jax.dtypes.canonicalize_dtype(float) == np.float64:
            return
        given = [a if type(a) in (int, float) else checked for a, checked in zip(raw, arrays)]
        if any(isinstance(a, jax.core.Tracer) for a in given):
            return
        if not all(getattr(a, "dtype", None) == np.float32 for a in given):
            vars(self)["_given"] = constructor, tuple(np.array(a) for a in given)

    def _unrounded(self) -> "Prior":
        """The prior as if it had been made here. Call it where float64 is switched on."""
        if self._given is None:
            return self
        constructor, arguments = self._given
        try:
            assert constructor in ("", "from_cov", "from_root", "from_precision")
            return (getattr(Prior, constructor) if constructor else Prior)(*arguments)
        except ValueError:  # the matrix is valid only to the precision of float32
            mean = jnp.broadcast_to(jnp.asarray(arguments[0], float).T, self.mean.shape[::-1]).T
            return self._with(mean, self._scale, self._root)

    def _mean_columns(self, d: int) -> Float[Array, "D #K"]:
        """The mean of each output, or one column for them all."""
        return self.mean if self.mean.ndim == 2 else jnp.broadcast_to(self.mean, d)[:, None]

    def _with(
        self, mean: Array | np.ndarray, scale: Array | np.ndarray, root: Precise | None
    ) -> "Prior":
        """A prior with other leaves. One that was a scalar takes the shape of the new `scale`."""
        return Prior.tree_unflatten(self._ndim or scale.ndim, (mean, scale, root))

    @property
    def scale(self) -> Float[Array, "*D"]:
        """The SD of each weight. It is infinite if a flat direction moves that weight."""
        scale, traced = self._scale, isinstance(self._scale, jax.core.Tracer)
        if self._root is None or not isinstance(scale, jax.Array | np.ndarray):
            return scale
        if not traced and not np.isinf(np.asarray(scale)).any():
            return scale
        xp: ModuleType = np if isinstance(scale, np.ndarray) else jnp
        moved = ((leading(self._root) != 0) & xp.isinf(self._basis.scale)[..., None, :]).any(-1)
        return xp.where(moved.mT if self._per_output else moved, xp.inf, scale)

    @property
    def cov(self) -> Float[Array, "..."]:
        """The covariance matrix, or a scalar prior's variance. For learned outputs, `(K, D, D)`."""
        if isinstance(self.mean, np.ndarray):  # it lives on the host, and keeps its dtype there
            with jax.enable_x64(True):
                return jax.device_get(jax.device_put(self).cov)
        return per_member(_cov, len(self._batch_shape), self, dtype=inputs.result_dtype(self))

    @property
    def _basis(self) -> Basis:
        return Basis(self._scale.mT if self._per_output else self._scale, self._root)

    @property
    def _per_output(self) -> bool:
        """Whether each output has its own scales."""
        return self._ndim == 2 and self._scale.ndim == self.mean.ndim

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.mean.shape[: self.mean.ndim - self._ndim]

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"A Prior is immutable: make a new one to change its {name}.")

    @display.if_concrete
    def __repr__(self) -> str:
        if self._batch_shape:
            return f"Prior batch {self._batch_shape}"
        mean, scale = map(display.number, (self.mean, self.scale))
        return f"Prior(mean={mean}, scale={scale}{', with correlations' if self._root else ''})"

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], int]:
        return (self.mean, self._scale, self._root), self._ndim

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, PyTree]], int]:
        return list(zip(_KEYS, self.tree_flatten()[0])), self._ndim

    @classmethod
    def tree_unflatten(cls, ndim: int, leaves: Iterable[PyTree]) -> "Prior":
        prior = object.__new__(cls)
        vars(prior).update(zip(_LEAVES, leaves), _ndim=ndim)
        return prior


_LEAVES = "mean", "_scale", "_root"
_KEYS = tuple(map(jax.tree_util.GetAttrKey, ("mean", "scale", "_root")))
exportable(Prior, _LEAVES)


def _matrix(name: str, value: Input, shape: str, remedy: str) -> Array:
    value = inputs.array(name, value)
    if value.ndim != 2 or (name != "root" and value.shape[0] != value.shape[1]):
        raise ValueError(f"{name} must have shape {shape}, got {value.shape}. {remedy}")
    inputs.limit_features(name, len(value))
    return value


def _with_common_flats(scale: Float[Array, "D K"]) -> Float[Array, "D K"]:
    """The outputs share their degrees of freedom, and so must share their flat weights."""
    flat = scale == np.inf
    mixed = flat.any(1) & ~flat.all(1)
    if isinstance(mixed, jax.core.Tracer):
        return jnp.where(mixed[:, None], jnp.nan, scale)
    if message := inputs.first_bad("scale", mixed, "infinite for only some outputs{where}"):
        raise ValueError(f"{message} Make those weights flat for all, or fit the outputs apart.")
    return scale


def _floats(a: Array) -> Float[Array, "..."]:
    """Integers become weakly typed floats, so that the data decide the dtype."""
    if jnp.issubdtype(a.dtype, jnp.floating) and not isinstance(a, jax.core.Tracer):
        return jnp.asarray(a)
    # The product also turns a NumPy array beneath vmap into one of JAX.
    with jax.numpy_dtype_promotion("standard"):
        return jnp.asarray(a) * 1.0


def _cov(prior: Prior) -> Float[Array, "..."]:
    if prior._per_output:
        return jax.vmap(_cov)(Prior.tree_unflatten(1, (prior.mean.T, *prior._basis)))
    if prior._root is None:
        return jnp.diag(prior.scale**2) if prior._ndim else prior.scale**2
    root, flat = prior._root, jnp.where(jnp.isinf(prior._scale), prior._root, 0)
    unbounded = flat @ flat.T
    return jnp.where(abs(unbounded) > 1e-12, jnp.copysign(jnp.inf, unbounded), root @ root.T)
