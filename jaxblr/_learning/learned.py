"""What learning returns."""

from dataclasses import field, replace
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .._base import display
from .._base.pair import array_type, pair_type
from .._base.pytree import Batchable, PerOutput, pytree
from .._base.status import Status
from .._model.posterior import Posterior, stored_type
from .._model.prior import Prior

_COLLAPSED = (
    "With heavy tails, the noise scale shrank to suit only a part of the rows, so the intervals "
    "are too narrow. Ties in y cause that, as do many codes for missing values, repeated rows of "
    'wide data, and too small a sigma_y. Mask such rows, raise sigma_y, or use tails="normal".'
)
_UNSETTLED = (
    "With heavy tails, the rows' weights may not have settled. Ties in y cause that, as do two "
    'fits that suit different rows. Hold tails at a number such as 4, or use tails="normal".'
)


@pytree
class Learned(Batchable):
    """The prior and the noise that maximise the evidence, and the posterior.

    Attributes:
        prior: The learned `Prior`. With K outputs, its `mean` and `scale` are `(D, K)`.
        sigma_y: The learned noise SD, or the one that was held.
        noise_dof: The degrees of freedom of an unknown noise, or None.
        posterior: The `Posterior`, integrated over what was learned unless `integrate=False`.
        log_evidence: The maximum that was reached.
        converged: Whether one more Newton step would gain less than the tolerance.
        steps: How many steps the search took.
        block_scales: With `blocks`, the multiplier of each block's prior scales. Otherwise None.
        tail_dof: With heavy `tails`, the degrees of freedom of the Student-t noise, whose scale is
            `sigma_y`. Otherwise None.
        row_weights: With heavy `tails`, the factor on each row's precision, in the shape of y. It
            is about 1 for most rows, near 0 for an outlier, and 0 for a row that does not exist.
    """

    prior: Prior
    sigma_y: PerOutput
    noise_dof: Float[Array, "*batch"] | None
    posterior: Posterior
    log_evidence: Float[Array, "*batch"]
    converged: Bool[Array, "*batch"]
    steps: Int[Array, "*batch"]
    block_scales: Float[Array, "..."] | None = field(default=None, kw_only=True)
    tail_dof: PerOutput | None = field(default=None, kw_only=True)
    row_weights: Float[Array, "..."] | None = field(default=None, kw_only=True)

    @property
    def status(self) -> Int[Array, "..."]:
        """The `Status` of the posterior."""
        return self.posterior.status

    @property
    def _cause(self) -> str:
        """What `check` adds to its general advice. A collapse is ill-conditioned, and stops."""
        if self.tail_dof is None:
            return ""
        stopped = np.asarray(self.status)[~np.asarray(self.converged)]
        if (stopped == Status.ILL_CONDITIONED).any():
            return _COLLAPSED
        return _UNSETTLED if (stopped == Status.OK).any() else ""

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.converged.shape

    @display.if_concrete
    def __repr__(self) -> str:
        if self._batch_shape:
            return display.title(self, f"{np.sum(self.converged):,} converged")
        state = f"{'converged' if self.converged else 'NOT converged'} after {self.steps} steps"
        noise, evidence = map(display.number, (self.sigma_y, self.log_evidence))
        tails = [] if self.tail_dof is None else [f"tail_dof {display.number(self.tail_dof)}"]
        title = display.title(self, f"sigma_y {noise}", *tails, f"log evidence {evidence}", state)
        return f"{title}\n{display.entries('w', self._columns())}"

    def _columns(self) -> dict[str, Any]:
        mean, std = np.asarray(self.posterior.mean), self.posterior.std
        scale = np.broadcast_to(np.transpose(self.prior.scale), mean.T.shape).T
        return {"mean": mean, "std": std, "prior scale": scale}


def learned_type(learned: Learned, dtype: DTypeLike) -> Learned:
    """The declaration of a result that has these shapes inside an operation."""
    rounded = lambda a: array_type(a.shape, dtype if a.dtype == np.float64 else a.dtype)
    plain, root = jax.tree.map(rounded, learned), learned.prior._root
    root = None if root is None else pair_type(root.shape, dtype)
    prior = plain.prior._with(plain.prior.mean, plain.prior._scale, root)
    return replace(plain, prior=prior, posterior=stored_type(learned.posterior, dtype))


@pytree
class Pooled(Learned):
    """What `learn_pooled` returns: a `Learned` whose `posterior` and `status` are per group.

    Attributes:
        mean_cov: The covariance of the estimate `prior.mean`, `(D, D)`.
        mean_dof: For each weight, the degrees of freedom of the Student-t that the error of that
            estimate follows. With `integrate=False` it is None, and the error Gaussian.
    """

    mean_cov: Float[Array, "*batch D D"]
    mean_dof: Float[Array, "*batch D"] | None = field(default=None, kw_only=True)

    def _columns(self) -> dict[str, Any]:
        std = np.sqrt(np.diag(self.mean_cov))
        return {"mean": self.prior.mean, "std": std, "between_std": self.prior.scale}
