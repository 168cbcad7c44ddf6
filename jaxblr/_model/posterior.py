"""The posterior over the weights: what is stored, and what is computed from it."""

import enum
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from .._backend import Kernel, Operation, cast, per_member, run
from .._base import display
from .._base.inputs import Input, limit_features
from .._base.pair import Precise, array_type, leading, pair_type
from .._base.pytree import Batchable, PerOutput, PerWeight, PyTree, keeps_float64, pytree
from .._base.status import Status, nan_unless
from .._linalg import triangular
from . import failures, student
from .factor import Factor, Form, Triangles
from .interval import central_interval
from .problem import Basis

MAX_ENTRIES = 2**30


class State(NamedTuple):
    """What more data would change. It stays finite while the posterior is improper.

    With w = mean + T u, the problem so far is |R u|² + rss. So an update stacks R on the new rows,
    and adds to the rest.
    """

    # R, packed, with a leading axis K if each output has its own noise. Or else a `Form`.
    factor: Precise
    mean: Precise  # (D, K)
    rss: Precise  # (K,), in units of sigma_y²
    magnitude: Float[Array, "... K"]  # the root of `Sensitivity.magnitude`, over all the rows
    count: Precise  # of the rows, or (K,) if each output has gaps of its own
    offset: Precise  # (K,): the log evidence less `formulas.log_evidence`, such as Σ log weight / 2


class Origin(enum.IntEnum):
    """What a posterior is, which decides how `loo` takes a row out of it."""

    FIT = 0  # a prior times the likelihood of its rows
    # The moments of a mixture of fits. Its basis is the prior that shrinks as much as they do.
    MIXTURE = 1
    OPAQUE = 2  # such moments, with a basis that says nothing of the priors


@pytree
class Posterior(Batchable):
    """The posterior over the weights: Gaussian, or Student-t if the noise is unknown.

    Shapes follow y. With y of shape `(N, K)`, `mean`, `std` and `scale` are `(D, K)`, `cov` is
    `(K, D, D)`, and `sigma_y` and `log_evidence_per_output` are `(K,)`.

    Attributes:
        log_evidence_per_output: The log marginal likelihood of each output.
        status: A `Status`: the worst of `status_per_output`.
    """

    # Nothing is static, and the shapes and the prior say what is None. So a learned posterior has
    # the structure of a fit under its prior, and `lax.cond` or a `scan` can choose between them.
    _state: State
    _basis: Basis  # with a leading axis K if each output has its own
    _sigma: Float[Array, "..."]
    _noise_dof: Float[Array, "*batch"]  # infinite if the noise is known
    log_evidence_per_output: PerOutput
    status: Int[Array, "*batch"]
    _origin: Int[Array, "*batch"]
    _statuses: Int[Array, "*batch K"] | None = None  # for more than one output

    @property
    def status_per_output(self) -> Int[Array, "..."]:
        """The `Status` of each output, in the shape of `log_evidence_per_output`."""
        if self._statuses is not None:
            return self._statuses
        return self.status[..., None] if self._outputs else self.status

    @property
    @keeps_float64
    def mean(self) -> PerWeight:
        """The mean of each weight."""
        return self._describe("mean")

    @property
    def scale(self) -> PerWeight:
        """The Student-t scale of each weight. It equals `std` if the noise is known."""
        return self._describe("scale")

    @property
    def std(self) -> PerWeight:
        """The standard deviation of each weight, which is infinite at `dof <= 2`."""
        return self._describe("std")

    @property
    def cov(self) -> Float[Array, "... D D"]:
        """The covariance of the weights. It is refused if it would have over 2³⁰ entries."""
        require_room("cov", *self._batch_shape, *self._outputs, *[self._n_features] * 2)
        return self._describe("cov")

    @property
    def sigma_y(self) -> PerOutput:
        """The noise scale: as given if it is known, and otherwise updated by the data."""
        return self._describe("sigma_y")

    @property
    def noise_cov(self) -> Float[Array, "*batch K K"]:
        """The scale matrix of the noise, if the outputs are correlated."""
        raise AttributeError(
            "This posterior has no noise_cov, since its outputs are independent. Pass "
            "correlated=True to fit, summarize, init or learn."
        )

    @property
    def dof(self) -> PerOutput:
        """`noise_dof + rows - flat weights`, or `inf` if the noise is known. It is `(K,)` if the
        outputs have masks of their own."""
        return self._describe("dof")

    @property
    def log_evidence(self) -> Float[Array, "*batch"]:
        """The log marginal likelihood, summed over the outputs."""
        each = self.log_evidence_per_output
        return each.sum(-1) if self._outputs else each

    @keeps_float64
    def interval(self, level: Input = 0.95) -> tuple[Array, Array]:
        """The lower and upper ends of each weight's central credible interval."""
        return central_interval(self.mean, self.scale, self.dof, self.status.ndim, level)

    @keeps_float64
    def log_prob(self, w: Input) -> Float[Array, "..."]:
        """The log density of weights with the shape of `mean`, for all the outputs together.

        `w` may have more leading axes. If the prior pins weights or directions, this is the density
        on what is left, and `-inf` elsewhere.
        """
        from . import density  # it imports this module

        return density.log_prob(self, w)

    @property
    @keeps_float64
    def entropy(self) -> Float[Array, "*batch"]:
        """The mean of `-log_prob` over the posterior, in nats."""
        from . import density

        return density.entropy(self)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.status.shape

    @property
    def _outputs(self) -> tuple[int, ...]:
        """The shape of a row of y."""
        return self.log_evidence_per_output.shape[self.status.ndim :]

    @property
    def _per_output(self) -> bool:
        """Whether each output has its own basis."""
        return self._basis.scale.ndim == self.status.ndim + 2

    @property
    def _form(self) -> Form | None:
        """The stored factor, unless that is packed triangles."""
        return self._state.factor if hasattr(self._state.factor, "updated") else None

    @property
    def _has_gaps(self) -> bool:
        """Whether each output has its own count of rows."""
        return leading(self._state.count).ndim > self.status.ndim

    @property
    def _has_kernels(self) -> bool:
        return self._form is None and not self._has_gaps

    @property
    def _marginals(self) -> "Posterior":
        """The posterior of each output alone."""
        return self

    @property
    def _n_features(self) -> int:
        return leading(self._state.mean).shape[-2]

    @property
    def _dtype(self) -> np.dtype:
        return self._state.mean.high.dtype

    @keeps_float64
    def _describe(self, name: str) -> Array:
        depth = self.status.ndim
        return per_member(_DESCRIBE, depth, self._marginals, name=name, dtype=self._dtype)

    @display.if_concrete
    def __repr__(self) -> str:
        if self._batch_shape:
            return display.title(self, f"weights of shape {(self._n_features, *self._outputs)}")
        facts = {"sigma_y": self.sigma_y, "dof": self.dof, "log evidence": self.log_evidence}
        if np.all(facts["dof"] == jnp.inf):
            del facts["dof"]
        shown = (f"{name} {display.number(value)}" for name, value in facts.items())
        table = display.entries("w", {"mean": self.mean, "std": self.std})
        return f"{display.title(self, *shown)}\n{table}"


class Factored(NamedTuple):
    """One posterior inside an operation.

    A draw of the weights is w[:, k] = mean[:, k] + spread[k] S[k] t, for a standard t.
    `spread` is the posterior's noise scale over the given `sigma`: 1 if the noise is known.
    NaN stands for a failed posterior's values.
    """

    mean: Float[Array, "D K"]
    basis: Basis
    factor: Factor
    rss: Float[Array, " K"]
    magnitude: Float[Array, " K"]
    n: Float[Array, "*K"]
    spread: Float[Array, " K"]
    sigma: Float[Array, " K"]  # as given; the posterior's is sigma * spread
    dof: Float[Array, "*K"]


def factored(post: Posterior) -> Factored:
    """Unpack a posterior whose leaves are in float64."""
    factor, mean, rss, magnitude, count, _ = post._state
    (d, k), basis = mean.shape, post._basis
    flat, rss = basis.flat(d), _withheld(post, rss)
    if post._form is None:
        packed = _withheld(post, factor, 0) if post._sigma.ndim else factor[None]
        factor = Triangles(basis, triangular.unpack(packed))
    else:
        factor = post._form.factor(post)
    good, free = nan_unless(post.status_per_output.min() < Status.IMPROPER), count - flat.sum()
    spread, dof = (a * good for a in student.updated_noise(rss, free, post._noise_dof))
    mean, spread = _withheld(post, mean * good), _withheld(post, spread)
    sigma = jnp.broadcast_to(post._sigma, (k,))
    return Factored(mean, basis, factor, rss, magnitude**2, count, spread, sigma, dof)


def stored_type(post: Posterior, dtype: DTypeLike) -> Posterior:
    """The declaration of a posterior that has these shapes inside an operation.

    Its real numbers are all pairs, but for the few fields that are named here.
    """
    plain = "magnitude", "scale", "_sigma", "_noise_dof", "log_evidence_per_output"

    def declared(path: jax.tree_util.KeyPath, a: Array) -> Precise:
        if not jnp.issubdtype(a.dtype, jnp.floating):
            return array_type(a.shape, a.dtype)
        return (array_type if path[-1].name in plain else pair_type)(a.shape, dtype)

    return jax.tree.map_with_path(declared, post)


def posterior_operation(compute: Callable[..., Posterior], **more: Any) -> Operation:
    """An operation whose posterior is declared by tracing it. It takes the static `dtype`."""

    def declare(*args: PyTree, **static: Any) -> Posterior:
        return stored_type(jax.eval_shape(partial(compute, **static), *args), static["dtype"])

    return Operation(compute, declare, **more)


def dense(post: Posterior) -> Posterior:
    """The same posterior in packed triangles."""
    if post._form is None:
        return post
    limit_features("A dense posterior, as drift and discount need,", post._n_features)
    require_room("A factor for each output", *post._outputs, *[post._n_features] * 2)
    return run(_DENSE, post, dtype=post._dtype)


_DENSE = posterior_operation(lambda post, dtype: post._form.dense(cast(post, jnp.float64)))


def require_room(name: str, *shape: int) -> None:
    if math.prod(shape) > MAX_ENTRIES:
        raise ValueError(
            f"{name} would have the shape {shape}, which is over {MAX_ENTRIES:,} numbers. Use std, "
            "predict or sample, which need no such matrix, or predict_cov on a few unit vectors."
        )


def _withheld(post: Posterior, a: Array, axis: int = -1) -> Array:
    """`a` with NaN for the outputs that have failed alone, which lie along this axis."""
    if post._statuses is None or a.dtype == bool:
        return a
    failed = failures.alone(post._statuses)
    return failures.withheld(a, failed.reshape(-1, *[1] * (a.ndim - 1 - axis % a.ndim)))


def safe_sqrt(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """The square root, with derivative 0 at 0: there a pinned weight's SD has a corner."""
    return jnp.where(x == 0, 0.0, jnp.sqrt(jnp.where(x == 0, 1.0, x)))


def like_y(post: Posterior, a: Float[Array, "... K"]) -> Float[Array, "..."]:
    """Drop the output axis if y had none."""
    return _withheld(post, a).reshape(a.shape[:-1] + post._outputs)


def covariance(post: Posterior, unit: Float[Array, "#K M M"]) -> Float[Array, "*K M M"]:
    """The covariance of each output, from its scale matrix at unit spread."""
    b = factored(post)
    cov = student.inflate(unit * b.spread[:, None, None] ** 2, b.dof[..., None, None], 1)
    return _withheld(post, cov, 0).reshape(post._outputs + cov.shape[1:])


def _mean(post: Posterior) -> Array:
    return like_y(post, factored(post).mean)


def _scale(post: Posterior) -> Array:
    b = factored(post)
    return like_y(post, safe_sqrt(b.factor.diagonal()) * b.spread)


def _std(post: Posterior) -> Array:
    return student.inflate(_scale(post), factored(post).dof, 0.5)


def _cov(post: Posterior) -> Array:
    return covariance(post, factored(post).factor.covariance(None))


def _sigma_y(post: Posterior) -> Array:
    b = factored(post)
    return like_y(post, b.sigma * b.spread)


def _dof(post: Posterior) -> Array:
    return factored(post).dof


_QUANTITIES = {
    "scale": _scale, "std": _std, "cov": _cov, "sigma_y": _sigma_y, "dof": _dof, "mean": _mean
}  # fmt: skip


def _declare(post: Posterior, name: str, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    d, k = post._n_features, post._outputs
    shapes = {"cov": (*k, d, d), "sigma_y": k, "dof": post._state.count.shape}
    return jax.ShapeDtypeStruct(shapes.get(name, (d, *k)), dtype)


_DESCRIBE = Operation(
    lambda post, name, dtype: _QUANTITIES[name](cast(post, jnp.float64)),
    _declare,
    lambda post, name, dtype: Kernel(f"describe_{name}") if post._has_kernels else None,
)
