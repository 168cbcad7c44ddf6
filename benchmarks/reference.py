"""One Bayesian linear regression in plain NumPy and float64, by QR. It aims to be right."""

import math
from typing import NamedTuple

import numpy as np


class Reference(NamedTuple):
    mean: np.ndarray
    scale_matrix: np.ndarray  # the covariance, if the noise is known
    log_evidence: float
    sigma_y: float
    dof: float

    @property
    def scale(self) -> np.ndarray:
        return np.sqrt(np.diag(self.scale_matrix))


def fit(X, y, mean, scale, sigma_y, *, noise_dof=None, weights=None, mask=None) -> Reference:
    """The posterior for one output. `scale` holds the prior SDs, or is a root of its covariance."""
    X, y = np.asarray(X, float), np.asarray(y, float)
    weights = np.ones(len(y)) if weights is None else np.asarray(weights, float)
    live = (weights != 0) & (True if mask is None else np.asarray(mask))
    X, y, weights = X[live], y[live], weights[live]
    n, d = X.shape

    mean, scale = np.broadcast_to(np.asarray(mean, float), d), np.asarray(scale, float)
    root = scale if scale.ndim == 2 else np.diag(np.broadcast_to(scale, d))
    flat = np.isinf(np.diag(root))
    root = np.where(np.isinf(root), 1.0, root)

    precision = np.sqrt(weights) / sigma_y
    A = np.vstack([precision[:, None] * X @ root, np.eye(d)[~flat]])
    b = np.concatenate([precision * (y - X @ mean), np.zeros(d - flat.sum())])
    Q, R = np.linalg.qr(A)
    z = Q.T @ b
    rss, S = np.sum((b - Q @ z) ** 2), root @ np.linalg.inv(R)

    free = n - flat.sum()
    evidence = np.log(precision).sum() - np.log(abs(np.diag(R))).sum()
    evidence -= free / 2 * math.log(2 * math.pi)
    if noise_dof is None:
        ratio, dof = 1.0, math.inf
        evidence -= rss / 2
    else:
        dof = noise_dof + free
        ratio = (noise_dof + rss) / dof
        evidence += math.lgamma(dof / 2) - dof / 2 * math.log((noise_dof + rss) / 2)
        if noise_dof:
            evidence += noise_dof / 2 * math.log(noise_dof / 2) - math.lgamma(noise_dof / 2)
    return Reference(mean + S @ z, ratio * S @ S.T, evidence, sigma_y * math.sqrt(ratio), dof)
