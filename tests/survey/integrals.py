"""Posteriors that are integrated over what was learned, under the hyperpriors of the manual."""

from functools import partial
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
from scipy import special

import jaxblr as blr

from .. import oracle
from . import outputs, quadrature
from .family import Family
from .quadrature import flat_tail, half_cauchy


def normalised(A):
    norms = np.linalg.norm(A, axis=0)
    return A / np.where(norms, norms, 1)


def rank(A, tolerance=1e-13):
    return np.linalg.matrix_rank(normalised(A), tolerance) if A.any() else 0


# A hyperprior takes the scaled columns as the flat ones leave them, their indices, and the numbers
# of rows and of spare rows. It gives each column's term, the scale of r, and the density of log r.


def one_scale(A, columns, n, spare):
    density = flat_tail if spare > 0 and A.any() else half_cauchy
    return np.zeros(len(columns), int), 1, lambda r: density(r[:, 0])


def relevance(A, columns, n, spare):
    if not len(columns):
        return one_scale(A, columns, n, spare)
    seen, doublings = A.any(0), 2.0 ** np.arange(140)
    p = max(seen.sum(), 1)

    def density(r):
        values, index = np.unique(r[:, seen], return_inverse=True)  # a grid has few of them
        local = half_cauchy(values[:, None] / doublings)[index].prod(1)
        return local @ doublings ** -float(n <= p) * half_cauchy(r[:, ~seen]).prod(1)

    # A column that no row sees borrows the largest norm, so that it too ignores the prior's unit.
    units = np.where(seen, 1, np.linalg.norm(A, axis=0).max(initial=0) or 1)
    return np.arange(len(columns)), p**-0.5 / units, density


def blocks(count, A, columns, n, spare):
    terms = np.unique(columns % count, return_inverse=True)[1]
    counts, (_, s, V) = np.bincount(terms, A.any(0), 1), np.linalg.svd(normalised(A), False)
    seen = np.bincount(terms, s**2 / (s**2 + 1e-10) @ V**2, 1)  # shared directions are split
    flat = (n - seen.sum() > 0.5) & (counts > 0) & (seen > np.minimum(counts, 3) - 0.45)
    density = lambda r: np.where(flat, flat_tail(r), half_cauchy(r)).prod(1)
    return terms, max(np.count_nonzero(counts), 1) ** -0.5, density


def may_repeat(A, e, kept, rounding):
    """Whether the columns fit y, and both nearly vanish in all but so many directions."""

    def vanishes(A):
        U, s, _ = np.linalg.svd(A, False)
        faint = (s[kept:] <= 1e-3 * np.linalg.norm(s) / np.sqrt(kept)).all()
        left = np.linalg.norm(e - U[:, :kept] @ (e @ U[:, :kept]))
        return faint and left <= 1e-3 * np.linalg.norm(e) + rounding

    return kept > 0 and abs(e[-1]) <= rounding and (vanishes(A) or vanishes(normalised(A)))


def judge(hyperprior, found, X, y, weights, mean, scale, sigma):
    flat, proper = np.flatnonzero(np.isinf(scale)), np.flatnonzero((scale > 0) & (scale < np.inf))
    order, f = [*flat, *proper], len(flat)
    errors = oracle.exact(y) - oracle.exact(X) @ oracle.exact(mean)
    rows = quadrature.reduced(X[:, order], errors, weights, np.zeros(len(order)), f)
    if not rows.R.diagonal()[:f].all() or rows.n < (sigma is None):
        return False
    sizes, left = (np.linalg.norm(rows.R[first:, f:-1], axis=0) for first in (0, f))
    rows.R[f:, f:-1] *= left > 1e-13 * sizes
    A, e = rows.R[f:, f:-1] * scale[proper], rows.R[f:, -1]
    length = lambda a: np.sqrt(weights @ a.astype(float) ** 2)
    size = max(length(y), length(errors))
    rounding = max(
        1e-12 * size, 100 * np.finfo(y.dtype).eps * length(abs(X) @ abs(found.mean) + abs(y))
    )
    if sigma is None and found.dof < rows.n:
        if not may_repeat(A, e, int(found.dof), rounding):
            return False
        rows.n = int(found.dof)
    # An exact fit has no posterior, and its noise stops at a floor. The mean must then fit y.
    fits = length(y - X.astype(float) @ found.mean) <= 1e-4 * size + rounding
    rows.R[-1, -1] = np.hypot(e[-1], 1e-15 * size)

    def agrees(spare, fine):
        terms, width, density = hyperprior(A, proper, rows.n, spare)
        signals = np.bincount(terms, (A**2).sum(0))[terms]
        units = scale[proper] * np.sqrt(max(rows.n, 1) / np.where(signals, signals, 1)) * width
        judged = np.ones(len(mean), bool)
        judged[proper] = signals > 0  # no ratio of signal to noise is defined for the others
        queries = np.eye(len(mean))[judged][:, order]
        parts = 4 if terms.max(initial=0) < 2 else 2 if fine else 1
        truth = quadrature.mixture(
            rows, units, terms, density, sigma and float(sigma), queries, mean[judged], parts
        )
        own = SimpleNamespace(mean=found.mean[judged], scale=found.scale[judged], dof=found.dof)
        # With a spare row and no residual the integral diverges, if only beyond the grid.
        left = min(truth.noise * np.sqrt(rows.n), abs(e[-1]) if rows.n > len(proper) else np.inf)
        return fits if sigma is None and left < 1e-12 * size else quadrature.agrees(own, truth)

    # What is new in a column is a share of all of it, and not of what the flat ones leave.
    whole = rows.R[f:, f:-1] / np.where(sizes, sizes, 1)
    ranks = (np.linalg.matrix_rank(whole, t) if A.any() else 0 for t in quadrature.DEPENDENT[:3])
    spares = {rows.n > r for r in ranks}
    # A fine grid of many scales takes seconds, so it decides only what a coarse one doubts.
    return any(agrees(spare, fine) for fine in (False, True) for spare in spares)


def read(post):
    return {"mean": post.mean, "scale": post.scale, "dof": post.dof}


def for_learning(rng, X, y, weights, mean, scale, sigma, dof):
    return X, y, weights, mean, scale, sigma if dof is None else None


def family(hyperprior, features, options=lambda d: {}):
    def compute(X, y, weights, mean, scale, sigma):
        prior = blr.Prior(mean, scale)
        learned = blr.learn(X, y, prior, sigma, weights=weights, **options(len(mean)))
        return learned, read(learned.posterior)

    return Family(compute, partial(judge, hyperprior), for_learning, features)


def in_blocks(count, features):
    return family(partial(blocks, count), features, lambda d: {"blocks": np.arange(d) % count})


def for_outputs(rng, X, y, weights, mean, scale, sigma, dof):
    Y, sizes = outputs.responses(rng, outputs.OUTPUTS, X, y, weights, mean, sigma)
    sigma = sigma * sizes if dof is None else None
    return X, Y, weights, mean, scale, sigma, outputs.judged(rng, outputs.OUTPUTS)


def by_outputs(X, Y, weights, mean, scale, sigma, chosen):
    learned = blr.learn(X, Y, blr.Prior(mean, scale), sigma, weights=weights)
    post = learned.posterior
    return learned, outputs.read(post, chosen) | {"dof": jnp.full(3, post.dof)}


def judge_outputs(found, X, Y, weights, mean, scale, sigma, chosen):
    """The outputs share the fewest degrees of freedom of any. If another's repeats have taken
    some, the interval that results is judged against the posterior of all the rows."""
    free = (weights > 0).sum() - np.isinf(scale).sum()

    def right(k, one):
        problem = X, Y[:, k], weights, mean, scale, sigma if sigma is None else sigma[k]
        if judge(one_scale, one, *problem):
            return True
        if sigma is not None or one.dof >= free:
            return False
        stretch = special.stdtrit(one.dof, 0.975) / special.stdtrit(free, 0.975)
        same = SimpleNamespace(mean=one.mean, scale=one.scale * stretch, dof=free)
        return judge(one_scale, same, *problem)

    return all(right(k, one) for k, one in outputs.each(found, chosen))


GROUPS = 6


def in_groups(rng, X, y, weights, sigma, count):
    """Groups of very different sizes, whose levels differ by 0.01 to 1,000 noise SDs."""
    g = rng.choice(count, len(y), p=rng.dirichlet(np.full(count, 10 ** rng.uniform(-0.5, 1))))
    g[:count] = np.arange(count)
    return g, (sigma * 10 ** rng.uniform(-2, 3) * rng.normal(size=count))[g]


def for_pooling(rng, X, y, weights, mean, scale, sigma, dof):
    g, levels = in_groups(rng, X, y, weights, sigma, GROUPS)
    X = np.column_stack([np.ones_like(y), X[:, 1:]])
    return X, (y + levels).astype(y.dtype), weights, g


def by_pooling(X, y, weights, g):
    summaries = blr.summarize_groups(X, y, g, GROUPS, weights=weights)
    pooled = blr.learn_pooled(summaries, varying=np.arange(X.shape[1]) == 0)
    post = pooled.posterior
    return pooled, {"mean": post.mean.ravel(), "scale": post.scale.ravel(), "dof": post.dof[0]}


def judge_pooling(found, X, y, weights, g):
    d, Z = X.shape[1], np.eye(GROUPS)[g]
    rows = quadrature.reduced(np.c_[X, Z], y, weights, np.zeros(d + GROUPS), d)
    if not rows.R.diagonal()[:d].all() or rows.n < 1:
        return False
    unit = np.sqrt((weights > 0).sum() / weights.sum(dtype=float))
    queries = np.c_[np.tile(np.eye(d), (GROUPS, 1)), np.kron(np.eye(GROUPS), np.eye(d)[:, :1])]
    terms, density = np.zeros(GROUPS, int), lambda r: half_cauchy(r[:, 0])
    return quadrature.agrees(found, quadrature.mixture(rows, unit, terms, density, None, queries))


ONE_SCALE = family(one_scale, {1: 0.1, 2: 0.3, 5: 0.4, 10: 0.2})
SPECTRAL = Family(by_outputs, judge_outputs, for_outputs, outputs.MANY, batch=100)
ARD = family(relevance, {2: 0.7, 3: 0.3}, lambda d: {"scale_mode": "ard"})
BLOCKS = in_blocks(2, {3: 0.5, 6: 0.5})
THREE_BLOCKS = in_blocks(3, {4: 0.5, 7: 0.5})
FOUR_BLOCKS = in_blocks(4, {5: 0.5, 10: 0.5})
POOLED = Family(by_pooling, judge_pooling, for_pooling, {2: 0.7, 3: 0.3})
