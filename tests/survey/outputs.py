"""Several outputs, in each form that their posterior takes. Three of the outputs are judged."""

from types import SimpleNamespace

import numpy as np
from flint import arb, arb_mat

import jaxblr as blr

from .. import awkward, oracle
from .family import Family

FEW = {2: 0.4, 5: 0.5, 10: 0.1}
MANY, OUTPUTS = {20: 1}, 330  # so that the triangles would hold over 2¹⁷ numbers


def responses(rng, k, X, y, weights, mean, sigma):
    """Outputs of very different sizes and noises about the prior's fit, and those sizes."""
    sizes = 2.0 ** rng.integers(-20, 21, k) if rng.uniform() < 0.5 else np.ones(k)
    noise = sigma * rng.normal(size=(len(y), k)) / np.sqrt(np.where(weights, weights, 1))[:, None]
    centre = (X.astype(float) @ mean)[:, None]
    Y = centre + (y[:, None] - centre + noise) * sizes
    return Y.astype(y.dtype), sizes.astype(y.dtype)


def judged(rng, k):
    """The last output is among them, since blocks of outputs end there."""
    return np.append(rng.choice(k - 1, 2, replace=False), k - 1)


def read(post, chosen):
    status = post.status_per_output[chosen]
    return {
        "mean": post.mean[:, chosen],
        "scale": post.scale[:, chosen],
        "log_evidence": post.log_evidence_per_output[chosen],
        "status": status,
        "flagged": status.all(),
    }


def each(found, chosen):
    """The index and the values of each judged output that is not flagged."""
    for i in np.flatnonzero(found.status == 0):
        yield (
            chosen[i],
            SimpleNamespace(**{key: a[..., i] for key, a in vars(found).items() if a.ndim}),
        )


def compute(X, Y, weights, mask, mean, scale, sigma, dof, chosen):
    post = blr.fit(X, Y, blr.Prior(mean, scale), sigma, noise_dof=dof, weights=weights, mask=mask)
    return post, read(post, chosen)


def judge(found, X, Y, weights, mask, mean, scale, sigma, dof, chosen):
    def truth(k):
        own = lambda a, ndim: a[..., k] if a.ndim > ndim else a
        live = weights if mask is None else weights * mask[:, k]
        return awkward.truth(X, Y[:, k], live, own(mean, 1), own(scale, 1), own(sigma, 0), dof)

    return all(oracle.agrees(one, truth(k)) for k, one in each(found, chosen))


def family(k, gaps=False, noises=False, priors=False):
    def prepare(rng, X, y, weights, mean, scale, sigma, dof):
        (Y, sizes), mask = responses(rng, k, X, y, weights, mean, sigma), None
        if gaps:
            mask = rng.uniform(size=Y.shape) > rng.uniform(size=k) ** 3
            Y = np.where(mask, Y, np.nan)
        if noises:
            sigma = sigma * sizes
        if priors:
            shape = len(mean), k
            mean = mean[:, None] * (1 + rng.normal(size=shape) * (scale > 0)[:, None])
            scale = scale[:, None] * sizes * 10 ** rng.uniform(-2, 2, shape)
        mean, scale = mean.astype(y.dtype), scale.astype(y.dtype)
        return X, Y, weights, mask, mean, scale, sigma, dof, judged(rng, k)

    if k == OUTPUTS:
        return Family(compute, judge, prepare, MANY, batch=100)
    return Family(compute, judge, prepare, FEW)


def for_correlated(rng, X, y, weights, mean, scale, sigma, dof):
    """Noises with correlations of up to 1 - 1e-12."""
    Y, sizes = responses(rng, 3, X, y, weights, 0 * mean, sigma)
    Y[:, 1] = sizes[1] * (Y[:, 0] / sizes[0] + (Y[:, 1] / sizes[1] - y) * 10 ** rng.uniform(-6, 0))
    dof = y.dtype.type(5) if dof is None else dof
    return X, Y, weights, mean[:, None] * sizes, scale[:, None] * sizes, sigma * sizes, dof


def by_correlated(X, Y, weights, mean, scale, sigma, dof):
    prior = blr.Prior(mean, scale)
    post = blr.fit(X, Y, prior, sigma, noise_dof=dof, weights=weights, correlated=True)
    joint = {
        "flagged": post.status > 0,
        "joint": post.log_evidence,
        "noise": post.noise_cov.ravel(),
    }
    return post, read(post, np.arange(3)) | joint


def matrix_t(X, Y, weights, mean, scale, sigma, dof):
    """The joint evidence and the noise's covariance. Fits to sums of outputs give the products."""
    live, k, nu = weights > 0, Y.shape[1], arb(float(dof))
    free, errors = int(live.sum() - np.isinf(scale[:, 0]).sum()), []
    prior = oracle.diagonal(scale[:, 0], 1 / arb(float(sigma[0])))
    at = lambda e: oracle.fit(X, e, weights, 0 * mean[:, 0], prior, 1, None).log_evidence
    for j in range(k if live.any() else 0):
        errors += [oracle.matrix(Y[live, j]) - oracle.matrix(X[live]) * oracle.matrix(mean[:, j])]
    S, base = oracle.diagonal(sigma).C * nu, at(0 * errors[0]) if live.any() else 0

    def log_integral(n, S):
        """Of the inverse-Wishart's kernel, with n + k - 1 degrees of freedom."""
        gammas = sum(((n + j) / 2).lgamma() for j in range(k)) + k * (k - 1) * arb.pi().log() / 4
        return gammas - (n + k - 1) / 2 * (S / 2).det().log()

    evidence = k * base - (log_integral(nu, S) if dof else 0)
    if live.any():
        S += arb_mat([[(at(a - b) - at(a + b)) / 2 for a in errors] for b in errors])
    return float(evidence + log_integral(nu + free, S)), oracle.floats(S / (nu + free))


def judge_correlated(found, X, Y, weights, mean, scale, sigma, dof):
    if not judge(found, X, Y, weights, None, mean, scale, sigma, dof, np.arange(3)):
        return False
    evidence, cov = matrix_t(X, Y, weights, mean, scale, sigma, dof)
    sd, error = np.sqrt(cov.diagonal()), abs(found.noise.reshape(cov.shape) - cov)
    close = abs(found.joint - evidence) <= 0.05 + 1e-5 * abs(evidence)
    return close and (error <= 0.02 * np.outer(sd, sd)).all()


PLAIN, GAPS, OWN = family(4), family(4, gaps=True), family(4, noises=True, priors=True)
SPECTRAL, DEFERRED = family(OUTPUTS, noises=True), family(OUTPUTS, gaps=True, noises=True)
CORRELATED = Family(by_correlated, judge_correlated, for_correlated, FEW)
