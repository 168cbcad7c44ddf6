"""The model in FLINT's ball arithmetic at 600 bits, which is fast enough for a million problems.

It uses the normal equations, which square 24 orders of scale and 12 of condition.
"""

from types import SimpleNamespace
from typing import Any, NamedTuple

import flint
import numpy as np
from flint import arb, arb_mat

flint.ctx.prec = 600


class Prior(NamedTuple):
    """With the data's precision G, the posterior's covariance is `(S + C G)^-1 C`."""

    C: Any
    S: Any
    flat: int
    log_det: Any = 0  # of S, without its null space


def matrix(a):
    a = np.asarray(a, float)
    return arb_mat(len(a), a.size // max(len(a), 1), a.ravel().tolist())


def floats(A):
    return np.array(list(map(float, A.entries()))).reshape(A.nrows(), -1)


def diag(values):
    A = arb_mat(len(values), len(values))
    for i, value in enumerate(values):
        A[i, i] = value
    return A


def diagonal(scale, times=1):
    flat = np.isinf(scale).tolist()
    variances = [1 if f else (arb(s) * times) ** 2 for s, f in zip(scale.tolist(), flat)]
    return Prior(diag(variances), diag([int(not f) for f in flat]), sum(flat))


def of_cov(C):
    return Prior(C, diag([1] * C.nrows()), 0)


def of_penalty(B):
    """The precision B'B, for independent rows B."""
    d = B.ncols()
    return Prior(diag([1] * d), B.transpose() * B, d - B.nrows(), (B * B.transpose()).det().log())


def fit(X, y, weights, mean, prior, sigma, dof):
    """None if the posterior is improper. `sigma` and `y` may be exact numbers."""
    live, sigma = weights > 0, sigma if isinstance(sigma, arb) else arb(float(sigma))
    (n, d), m, free = X[live].shape, matrix(mean), int(live.sum()) - prior.flat
    if dof is not None and free + dof <= 0:
        return None
    rows, G, b, rss, log_weight = matrix(X[live]), arb_mat(d, d), arb_mat(d, 1), arb(0), 0.0
    if n:
        e = (y if isinstance(y, arb_mat) else matrix(y[live])) - rows * m
        left, right = rows.transpose(), e.transpose()
        if (weights[live] != 1).any():
            W, log_weight = diag(weights[live].tolist()), np.log(weights[live], dtype=float).sum()
            left, right = left * W, right * W
        G, b, rss = left * rows / sigma**2, left * e / sigma**2, (right * e)[0, 0] / sigma**2
    A = prior.S + prior.C * G
    if not (det := A.det()) > 0:
        return None
    cov = A.solve(prior.C, algorithm="approx")
    shift, ratio = cov * b, 1
    rss -= (b.transpose() * shift)[0, 0]
    evidence = (log_weight + prior.log_det - det.log() - free * (2 * arb.pi()).log()) / 2
    evidence -= n * sigma.log()
    if dof is None:
        evidence -= rss / 2
    else:
        half, total = (arb(float(dof)) + free) / 2, (arb(float(dof)) + rss) / 2
        if not total > 1e-100:
            return None
        ratio, evidence = total / half, evidence + half.lgamma() - half * total.log()
        if dof:
            evidence += (half := arb(float(dof)) / 2) * half.log() - half.lgamma()
    return result(m + shift, cov * ratio, evidence)


def filtered(X, y, weights, mean, scale, sigma, step):
    """The last posterior of a Kalman filter with a proper prior."""
    m, C, evidence = matrix(mean), diagonal(scale).C, arb(0)
    for t, (x, target, weight) in enumerate(zip(X, y.tolist(), weights.tolist())):
        C = C + diagonal(step).C if t else C
        if weight:
            x = matrix(x)
            gain, error = C * x, target - (x.transpose() * m)[0, 0]
            variance = (x.transpose() * gain)[0, 0] + arb(float(sigma)) ** 2 / weight
            evidence -= ((2 * arb.pi() * variance).log() + error * error / variance) / 2
            m, C = (
                (m + gain * (error / variance)).mid(),
                (C - gain * gain.transpose() / variance).mid(),
            )
    return result(m, C, evidence)


def result(mean, cov, evidence):
    variances = [float(cov[j, j]) for j in range(cov.nrows())]
    scale = np.sqrt(np.where(np.greater(variances, 1e-120), variances, 0))
    return SimpleNamespace(mean=floats(mean)[:, 0], scale=scale, log_evidence=evidence)


def agrees(found, truth):
    """Whether a result is within the documented tolerances."""
    if truth is None:
        return False
    evidence = float(truth.log_evidence)
    ulp = np.spacing(abs(truth.mean).astype(found.mean.dtype))
    return bool(
        (abs(found.mean - truth.mean) <= np.maximum(0.05 * truth.scale, 4 * ulp) + 1e-60).all()
        and (abs(found.scale - truth.scale) <= 0.01 * truth.scale).all()
        and abs(found.log_evidence - evidence) <= 0.05 + 1e-5 * abs(evidence)
    )
