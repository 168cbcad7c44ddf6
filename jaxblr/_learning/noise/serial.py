"""Noise whose correlation is φ^gap. It is a Markov chain, so only neighbours in time matter."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg, special

Each = Float[np.ndarray, " N"]

# The prior of φ is a beta distribution over its range. Its weight near 1 allows for a random walk,
# whose rows nearly always make φ look smaller.
_LOW, _HIGH = 0.5, 0.25
_NEIGHBOURS = 0.1  # the share of the gaps that must be one step, to show the sign of φ


class Spacing(NamedTuple):
    """φ is the correlation at the typical gap. It is a function of z, which has no bounds."""

    typical: float  # in steps
    signed: bool

    @classmethod
    def of(cls, gaps: Each) -> "Spacing":
        if (gaps == 1).mean() >= _NEIGHBOURS and (gaps == gaps.round()).all():
            return cls(1.0, True)
        return cls(float(np.median(gaps)), False)

    def phi(self, z: Each | float) -> np.ndarray:
        return np.tanh(z) if self.signed else special.expit(2 * np.asarray(z))

    def z(self, phi: float) -> float:
        return float(np.arctanh(phi) if self.signed else special.logit(max(phi, 0.1)) / 2)


def log_prior(z: Each) -> Each:
    logs = _LOW * special.log_expit(2 * z) + _HIGH * special.log_expit(-2 * z)
    return logs + np.log(2) - special.betaln(_LOW, _HIGH)


def step(phi: float, gaps: Each) -> tuple[Each, Each]:
    """The correlation across each gap, which may be infinite, and the share of variance left."""
    logs = gaps * np.log(max(abs(phi), np.finfo(float).tiny))
    signs = np.cos(np.pi * np.where(gaps < np.inf, gaps, 0)) if phi < 0 else 1
    return signs * np.exp(logs), 1 - signs**2 - signs**2 * np.expm1(2 * logs)


def bridge(phi: float, since: Each, until: Each) -> tuple[Each, Each, Each]:
    """The noise between two others, in SDs: its regression on each, and the variance left."""
    (before, a), (after, b) = step(phi, since), step(phi, until)
    both = a + b - a * b
    return before * b / both, after * a / both, a * b / both


def shocks(phi: float, gaps: Each) -> Each:
    """How many equal shocks would have tails like the sum of those within each gap."""
    whole, one = step(phi, gaps)[1], step(phi, np.ones(1))[1]
    return np.maximum(1, whole / (2 - whole) * (2 - one) / one)


def accumulated(carried: Each, x: Float[np.ndarray, "N *S"], backward: bool = False) -> np.ndarray:
    """The e with e[i] = x[i] + carried[i] e[i - 1], or the transpose of that map."""
    bands = np.array([np.append(0, -carried[1:]), np.ones(len(carried))])
    solved = linalg.lapack.dtbtrs(bands, x.reshape(len(x), -1), trans="N" if backward else "T")[0]
    return solved.reshape(x.shape)
