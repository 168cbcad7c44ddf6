"""The model in FLINT's ball arithmetic at 600 bits, which is fast enough for a million problems.

It uses the normal equations, which square 24 orders of scale and 12 of condition.
"""

from types import SimpleNamespace
from typing import Any, NamedTuple

import flint
import numpy as np
from flint import arb, arb_mat
from scipy import linalg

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


def exact(a):
    """An array of exact numbers, for arithmetic entry by entry."""
    return np.frompyfunc(arb, 1, 1)(np.asarray(a).astype(object))


middle = np.frompyfunc(arb.mid, 1, 1)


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
    shift = cov * b
    rss -= (b.transpose() * shift)[0, 0]
    evidence = (log_weight + prior.log_det - det.log()) / 2 - n * sigma.log()
    noise = with_noise(evidence, rss, free, dof)
    return noise and result(m + shift, cov * noise[0], noise[1])


def wide(X, y, weights, mean, scale, sigma, dof, chosen):
    """`fit` by the covariance of the rows, for the chosen weights. Flat is an SD of 2^200."""
    live, flat, sigma = weights > 0, np.isinf(scale), arb(float(sigma))
    n, free, dof = int(live.sum()), int(live.sum() - flat.sum()), dof if dof is None else float(dof)
    if dof is not None and free + dof <= 0:
        return None
    if not n:
        return fit(X[:, chosen], y, weights, mean[chosen], diagonal(scale[chosen]), sigma, dof)
    with flint.ctx.workprec(1600):
        sd = np.where(flat, 2.0**200, scale.astype(float))
        B = arb_mat((exact(X[live]) * exact(sd)).tolist())
        V = B * B.transpose() + diag([sigma**2 / w for w in weights[live].tolist()])
        e, seen = matrix(y[live]) - matrix(X[live]) * matrix(mean), matrix(X[live][:, chosen])
        C, inverse = diagonal(sd[chosen]).C, V.solve(diag([1] * n), algorithm="approx")
        gain = C * seen.transpose() * inverse
        evidence = (200 * arb(2).log()) * int(flat.sum()) - V.det().log() / 2
        rss = (e.transpose() * inverse * e)[0, 0]
        if (noise := with_noise(evidence, rss, free, dof)) is None:
            return None
        found = result(matrix(mean[chosen]) + gain * e, (C - gain * seen * C) * noise[0], noise[1])
    return found if (found.scale < 2.0**160).all() else None


def with_noise(evidence, rss, free, dof):
    """The factor on the covariance, and the evidence with its terms in rss. None if improper."""
    evidence -= free * (2 * arb.pi()).log() / 2
    if dof is None:
        return 1, evidence - rss / 2
    half, total = (arb(float(dof)) + free) / 2, (arb(float(dof)) + rss) / 2
    if not total > 1e-100:
        return None
    ratio, evidence = total / half, evidence + half.lgamma() - half * total.log()
    if dof:
        evidence += (half := arb(float(dof)) / 2) * half.log() - half.lgamma()
    return ratio, evidence


def triangle(A, tolerances):
    """The Cholesky factor of A'A, rounded.

    A column gets no row if what is new in it is within its tolerance, relative to the terms of the
    combination of earlier columns that explains it.
    """
    d = A.shape[1]
    if not len(A):
        return np.zeros((d, d))
    A = arb_mat(A.tolist())
    G, R = np.array((A.transpose() * A).tolist()), np.zeros((d, d))
    squares = G.diagonal().astype(float)
    for j in range(d):
        kept = R.diagonal() > 0
        terms = linalg.solve_triangular(R[kept][:, kept], R[kept, j]) if tolerances[j] else 0
        size = squares[j] + np.sum(terms**2 * squares[kept])
        if G[j, j] > size * max(tolerances[j] ** 2, 1e-100):
            row = G[j, j:] / G[j, j].sqrt()
            G[j:, j:] = middle(G[j:, j:] - np.outer(row, row))
            R[j, j:] = row
    return R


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
