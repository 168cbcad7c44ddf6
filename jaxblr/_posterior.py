"""The posterior over the weights: what is stored, and what is computed from it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from . import _display, _student
from ._inputs import Input
from ._interval import central_interval
from ._kernels import choice
from ._kernels.pair import Pair, join
from ._kernels.triangle import Basis, expand
from ._prior import whitening
from ._result import Batchable, PerOutput, PerWeight, per_member, pytree
from ._status import Status, nan_unless


class State(NamedTuple):
    """What more data would change. It stays finite while the posterior is improper.

    In the prior's basis, centred on `mean`, the problem so far is |factor u|² + rss. So an update
    stacks `factor` on the new rows, and adds to the rest.
    """

    factor: Pair  # compressed, with a leading axis K if each output has its own noise
    mean: Pair  # (D, K)
    # In one array, since each costs compile time: rss (K,) in units of sigma_y², the root of
    # `Sensitivity.magnitude` (K,), the count of rows, and the sum of their log weights.
    totals: Pair


@pytree
class Posterior(Batchable):
    """The posterior over the weights: Gaussian, or Student-t if the noise is unknown.

    Shapes follow y. With y of shape `(N, K)`, `mean`, `std` and `scale` are `(D, K)`, `cov` is
    `(K, D, D)`, and `sigma_y` and `log_evidence_per_output` are `(K,)`.

    Attributes:
        log_evidence_per_output: The log marginal likelihood of each output.
        status: A `Status`.
    """

    _state: State
    _prior_scale: Float[Array, "..."]
    _prior_root: Pair | None
    _sigma: Float[Array, "..."]
    _noise_dof: Float[Array, "*batch"] | None
    log_evidence_per_output: PerOutput
    status: Int[Array, "*batch"]

    @property
    def mean(self) -> PerWeight:
        """The mean of each weight."""
        return self._compute(_mean)

    @property
    def scale(self) -> PerWeight:
        """The Student-t scale of each weight. It equals `std` if the noise is known."""
        return self._compute(_scale)

    @property
    def std(self) -> PerWeight:
        """The standard deviation of each weight, which is infinite at `dof <= 2`."""
        return self._compute(_std)

    @property
    def cov(self) -> Float[Array, "... D D"]:
        """The covariance of the weights."""
        return self._compute(_cov)

    @property
    def sigma_y(self) -> PerOutput:
        """The noise scale: as given if it is known, and otherwise updated by the data."""
        return self._compute(_sigma_y)

    @property
    def dof(self) -> Float[Array, "*batch"]:
        """`noise_dof + rows - flat weights`, or `inf` if the noise is known."""
        return self._compute(_dof)

    @property
    def log_evidence(self) -> Float[Array, "*batch"]:
        """The log marginal likelihood, summed over the outputs."""
        each = self.log_evidence_per_output
        return each.sum(-1) if self._outputs else each

    def interval(self, level: Input = 0.95) -> tuple[Array, Array]:
        """The lower and upper ends of each weight's central credible interval."""
        dof = None if self._noise_dof is None else self.dof
        return central_interval(self.mean, self.scale, dof, self.status.ndim, level)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.status.shape

    @property
    def _outputs(self) -> tuple[int, ...]:
        """The shape of a row of y."""
        return self.log_evidence_per_output.shape[self.status.ndim :]

    @property
    def _n_features(self) -> int:
        return self._state.mean.high.shape[-2]

    @property
    def _dtype(self) -> Any:
        return self._state.mean.high.dtype

    def _compute(self, function: Any) -> Array:
        return per_member(function, self._dtype, self.status.ndim, self)

    @_display.if_concrete
    def __repr__(self) -> str:
        if self._batch_shape:
            return _display.title(self, f"weights of shape {(self._n_features, *self._outputs)}")
        facts = {"sigma_y": self.sigma_y, "dof": self.dof, "log evidence": self.log_evidence}
        shown = (f"{k} {_display.number(v)}" for k, v in facts.items() if k != "dof" or v < jnp.inf)
        table = _display.entries("w", {"mean": self.mean, "std": self.std})
        return f"{_display.title(self, *shown)}\n{table}"


class Belief(NamedTuple):
    """One posterior in float64: w[:, k] = mean[:, k] + spread[k] T R[k]⁻¹ t, for standard t.

    R has one factor for all outputs or one for each. NaN stands for a failed posterior's values.
    """

    mean: Float[Array, "D K"]
    basis: Basis
    R: Float[Array, "#K D D"]
    rss: Float[Array, " K"]
    magnitude: Float[Array, " K"]
    n: Float[Array, ""]
    spread: Float[Array, " K"]
    sigma: Float[Array, " K"]  # as given; the posterior's is sigma * spread
    dof: Float[Array, ""] | None

    def whiten(self, X: Float[Array, "M D"]) -> Float[Array, "#K D M"]:
        """V with V'V = X cov X' at unit spread."""
        return jax.vmap(lambda R: choice.solve(R, self.basis.adjoint(X.T), True))(self.R)

    def variances(self, X: Float[Array, "M D"]) -> Float[Array, "M #K"]:
        """The diagonal of X cov X' at unit spread."""
        return jax.vmap(choice.squared_norms, (0, None), 1)(self.R, self.basis.adjoint(X.T))

    def colour(self, t: Float[Array, "#K D M"]) -> Float[Array, "#K D M"]:
        """T R⁻¹ t."""
        R, axis = (self.R, 0) if len(self.R) > 1 else (self.R[0], None)
        return self.basis.apply(jax.vmap(choice.solve, (axis, 0))(R, t))

    def root(self) -> Float[Array, "#K D D"]:
        """S with S S' = cov at unit spread."""
        return self.colour(jnp.broadcast_to(jnp.eye(len(self.mean)), self.R.shape))


def belief(post: Posterior) -> Belief:
    """Open a posterior whose leaves are in float64."""
    factor, mean, totals = map(join, post._state)
    d, k = mean.shape
    rss, magnitude, count = totals[:k], totals[k : 2 * k] ** 2, totals[2 * k]
    basis, flat = whitening(post._prior_scale, post._prior_root, d)
    R = expand(factor if post._sigma.ndim else factor[None])
    good, free = nan_unless(post.status < Status.IMPROPER), count - flat.sum()
    spread = jnp.sqrt(_student.noise_ratio(rss, free, post._noise_dof)) * good
    dof = None if post._noise_dof is None else (post._noise_dof + free) * good
    sigma = jnp.broadcast_to(post._sigma, (k,))
    return Belief(mean * good, basis, R, rss, magnitude, count, spread, sigma, dof)


def safe_sqrt(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """The square root, with derivative 0 at 0: there a pinned weight's SD has a corner."""
    return jnp.where(x == 0, 0.0, jnp.sqrt(jnp.where(x == 0, 1.0, x)))


def like_y(post: Posterior, a: Float[Array, "... K"]) -> Float[Array, "..."]:
    """Drop the output axis if y had none."""
    return a.reshape(a.shape[:-1] + post._outputs)


def covariance(post: Posterior, unit: Float[Array, "#K M M"]) -> Float[Array, "*K M M"]:
    """The covariance of each output, from its scale matrix at unit spread."""
    b = belief(post)
    cov = _student.inflate(unit * b.spread[:, None, None] ** 2, b.dof, 1)
    return cov.reshape(post._outputs + cov.shape[1:])


def dof_or_inf(dof: Float[Array, ""] | None) -> Float[Array, ""]:
    return jnp.float64(jnp.inf) if dof is None else dof


def _mean(post: Posterior) -> Array:
    # The high part is the rounded mean already.
    return like_y(post, post._state.mean.high * nan_unless(post.status < Status.IMPROPER))


def _scale(post: Posterior) -> Array:
    b = belief(post)
    return like_y(post, safe_sqrt((b.root() ** 2).sum(-1)).T * b.spread)


def _std(post: Posterior) -> Array:
    return _student.inflate(_scale(post), belief(post).dof, 0.5)


def _cov(post: Posterior) -> Array:
    root = belief(post).root()
    return covariance(post, root @ root.mT)


def _sigma_y(post: Posterior) -> Array:
    b = belief(post)
    return like_y(post, b.sigma * b.spread)


def _dof(post: Posterior) -> Array:
    return dof_or_inf(belief(post).dof)
