"""ARD's posterior by sequential Monte Carlo, which shares nothing with the library's chains."""

from types import SimpleNamespace

import numpy as np
from scipy import special

from ..survey import integrals, quadrature

LOW, HIGH = -8, 20  # of log r


def _particles(height, d, count, rng):
    """Anneal from a wide product distribution, whose draws also serve as proposals."""
    base = lambda x: np.log(quadrature.half_cauchy(np.exp(x)) + 0.05)
    cells = np.linspace(LOW, HIGH, 10_000)
    below = special.softmax(base(cells)).cumsum()
    draw = lambda *shape: np.interp(rng.uniform(size=shape), below, cells)
    gain = lambda x: height(x) - base(x).sum(1)
    x, power = draw(count, d), 0
    gains = gain(x)
    while power < 1:
        step = 1 - power
        while count * ((weights := special.softmax(step * gains)) ** 2).sum() > 1.5:
            step *= 0.8
        power = 1 if step == 1 - power else power + step
        kept = np.searchsorted(weights.cumsum(), (np.arange(count) + rng.uniform()) / count)
        x, gains = x[kept], gains[kept]
        for i in range(d * (8 if power == 1 else 2)):
            new, odds = x.copy(), 0
            if i % 2:
                new[:, i // 2 % d] = draw(count)
            else:
                new += rng.normal(size=x.shape) * 1.5 / np.sqrt(d) + rng.normal(0, 0.3, (count, 1))
                new = np.where(((new > LOW) & (new < HIGH)).all(1)[:, None], new, x)
                odds = (base(new) - base(x)).sum(1)
            proposed = gain(new)
            taken = np.log(rng.uniform(size=count)) < power * (proposed - gains) + odds
            x[taken], gains[taken] = new[taken], proposed[taken]
    return x


def posterior(X, y, sigma=None, count=4000, seed=0):
    """In the form of `quadrature.mixture`."""
    n, d = X.shape
    rows = quadrature.reduced(X, y, np.ones(n), np.zeros(d), 0)
    _, width, density = integrals.relevance(X, np.arange(d), n, None)
    units = np.sqrt(n) * width / np.linalg.norm(X, axis=0)
    at = lambda x, *queries: quadrature.at_nodes(rows, units * np.exp(x), sigma, *queries)
    height = lambda x: at(x) + np.log(density(np.exp(x)))
    means, scales, _ = at(_particles(height, d, count, np.random.default_rng(seed)), np.eye(d))
    weights, dof = np.full(count, 1 / count), np.inf if sigma else n
    return SimpleNamespace(weights=weights, offset=0, means=means, scales=scales, dof=dof)


def problem(kind, d, seed=0):
    """Sparse weights of very different sizes, on data that make their scales interact."""
    rng = np.random.default_rng([d, seed])
    n = {"wide": 2 * d // 3, "one spare row": d + 1, "few rows": d + 4}.get(kind, 3 * d + 8)
    X = rng.normal(size=(n, d))
    if kind == "rivals":
        X[:, 1::2] = X[:, : d - 1 : 2] + 10 ** rng.uniform(-4, -1, d // 2) * X[:, 1::2]
    if kind == "collinear":
        X = X * np.logspace(0, -3, d) @ np.linalg.qr(rng.normal(size=(d, d)))[0]
    w = rng.normal(size=d) * 10 ** rng.uniform(-0.5, 2, d) * (rng.uniform(size=d) < 0.5)
    return X, X @ w + rng.normal(size=n)
