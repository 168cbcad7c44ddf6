"""What learning returns."""

import jax
from jaxtyping import Array, Bool, Float, Int

from ._posterior import Posterior
from ._prior import Prior
from ._result import Batchable, PerOutput, pytree


@pytree
class Learned(Batchable):
    """The prior and the noise that maximise the evidence, and the posterior under them.

    Attributes:
        prior: The learned `Prior`.
        sigma_y: The learned noise SD, or the one that was held.
        noise_dof: The degrees of freedom of an unknown noise, or None.
        posterior: The `Posterior` under those three.
        log_evidence: The maximum that was reached.
        converged: Whether one more Newton step would gain less than the tolerance.
        steps: How many steps the search took.
    """

    prior: Prior
    sigma_y: PerOutput
    noise_dof: Float[Array, "*batch"] | None
    posterior: Posterior
    log_evidence: Float[Array, "*batch"]
    converged: Bool[Array, "*batch"]
    steps: Int[Array, "*batch"]

    @property
    def status(self) -> Int[Array, "..."]:
        """The `Status` of the posterior."""
        return self.posterior.status

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.converged.shape

    def __repr__(self) -> str:
        if not isinstance(self.converged, jax.Array):
            return object.__repr__(self)
        return f"Learned(prior={self.prior}, sigma_y={self.sigma_y}, converged={self.converged})"


@pytree
class Pooled(Learned):
    """What `learn_pooled` returns: a `Learned` whose `posterior` and `status` are per group.

    Attributes:
        mean_cov: The covariance of the estimate `prior.mean`, `(D, D)`.
    """

    mean_cov: Float[Array, "*batch D D"]
