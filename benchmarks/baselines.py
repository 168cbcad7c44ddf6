"""What a user would write instead of jaxblr. They aim to be fast.

Each takes a batch, a prior SD and a noise SD, and returns the posterior mean, the Cholesky factor
of the precision and the log evidence. An X of two axes is shared by the batch.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular


def _evidence(xp, n, d, scale, sigma, yy, mean, b, L):
    log_det = xp.log(xp.linalg.diagonal(L)).sum(-1)
    constant = n * xp.log(sigma) + d * xp.log(scale) + n / 2 * math.log(2 * math.pi)
    return -(yy / sigma**2 - (mean * b).sum(-1)) / 2 - log_det - constant


def one_textbook(X, y, scale, sigma):
    n, d = X.shape
    # On tall X, einsum is over twice as fast as X.T @ X, which copies X.
    A = jnp.einsum("ni,nj->ij", X, X) / sigma**2 + jnp.eye(d, dtype=X.dtype) / scale**2
    L, b = jnp.linalg.cholesky(A), y @ X / sigma**2
    mean = cho_solve((L, True), b)
    return mean, L, _evidence(jnp, n, d, scale, sigma, y @ y, mean, b, L)


def textbook_evidence(X, y, scale, sigma):
    """The evidence alone needs only one triangular solve."""
    n, d = X.shape
    A = jnp.einsum("ni,nj->ij", X, X) / sigma**2 + jnp.eye(d, dtype=X.dtype) / scale**2
    L = jnp.linalg.cholesky(A)
    z = solve_triangular(L, y @ X / sigma**2, lower=True)
    return _evidence(jnp, n, d, scale, sigma, y @ y, z, z, L)


def textbook_learning(X, y, steps=20):
    """The posterior mean at the evidence's maximum, by MacKay's updates on the eigenvalues."""
    squares, V = jnp.linalg.eigh(jnp.einsum("ni,nj->ij", X, X))
    b, yy = y @ X @ V, y @ y

    def step(_, ridge):
        u, used = b / (squares + ridge), (squares / (squares + ridge)).sum()
        noise = (yy - u @ (2 * b - squares * u)) / (len(y) - used)
        return noise * used / (u @ u)

    return V @ (b / (squares + jax.lax.fori_loop(0, steps, step, jnp.ones((), X.dtype))))


def textbook(X, y, scale, sigma):
    return jax.vmap(one_textbook, (0 if X.ndim == 3 else None, 0, None, None))(X, y, scale, sigma)


def batched_numpy(X, y, scale, sigma):
    n, d = X.shape[-2:]
    A = X.mT @ X / sigma**2 + np.eye(d, dtype=X.dtype) / scale**2
    if X.ndim == 2:
        b = y @ X / sigma**2
        mean = b @ np.linalg.inv(A)
    else:
        b = (y[:, None] @ X)[:, 0] / sigma**2
        mean = np.linalg.solve(A, b[..., None])[..., 0]
    L = np.linalg.cholesky(A)
    return mean, L, _evidence(np, n, d, scale, sigma, np.einsum("bn,bn->b", y, y), mean, b, L)


def batched_torch(X, y, scale, sigma):
    import torch

    n, d = X.shape[-2:]
    A = X.mT @ X / sigma**2 + torch.eye(d, dtype=X.dtype, device=X.device) / scale**2
    L, b = torch.linalg.cholesky_ex(A).L, (y[:, None] @ X)[:, 0] / sigma**2
    z = torch.linalg.solve_triangular(L, b[..., None], upper=False)
    mean = torch.linalg.solve_triangular(L.mT, z, upper=True)[..., 0]
    evidence = _evidence(torch, n, d, scale, sigma, (y * y).sum(-1), mean, b, L)
    if X.is_cuda:
        torch.cuda.synchronize()
    return mean, L, evidence
