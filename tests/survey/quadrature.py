"""The posterior integrated over learned scales, by a dense fit at each node of a fine grid.

The rows are reduced to a triangle in exact arithmetic, and each node reflects that and its ridge.
"""

import itertools
from types import SimpleNamespace

import numpy as np
from scipy import special

from .. import oracle

MEAN, SD, POINTS = 0.1, 0.1, 0.04  # the tolerances: see `agrees`
# A column counts as dependent if less than about 1e-13 of it is new. Near that, either is right.
DEPENDENT = 1e-13, 1e-12, 1e-14, 0


def half_cauchy(r):
    return r / (1 + r * r)


def flat_tail(r):
    """Like `half_cauchy`, this is the density of log r."""
    return r / np.sqrt(1 + r * r)


def reduced(X, y, weights, mean, flat, tolerance=0):
    """The triangle of the weighted rows and their residuals, whose flat columns must come first."""
    live = weights > 0
    X, roots = oracle.exact(X[live]), np.sqrt(oracle.exact(weights[live]))
    errors = oracle.exact(y[live]) - X @ oracle.exact(mean)
    tolerances = [tolerance] * flat + [0] * (X.shape[1] + 1 - flat)
    R = oracle.triangle(np.column_stack([X, errors]) * roots[:, None], tolerances)
    return SimpleNamespace(R=R, flat=flat, n=int(live.sum()) - flat)


def at_nodes(rows, ratios, sigma, queries=None):
    """The log evidence, or with queries their means and scales. A ratio is a prior SD over σ."""
    (nodes, proper), d = ratios.shape, len(rows.R) - 1
    units = np.column_stack([np.ones((nodes, rows.flat)), ratios, np.ones(nodes)])
    ridge = np.broadcast_to(np.eye(d + 1)[rows.flat : d], (nodes, proper, d + 1))
    R = np.linalg.qr(np.hstack([rows.R * units[:, None], ridge]), "r")
    rss, log_det = R[:, d, d] ** 2, np.log(abs(R.diagonal(0, 1, 2)[:, :d])).sum(1)
    if queries is None:
        return -log_det - (rss / sigma**2 if sigma else rows.n * np.log(rss)) / 2
    roots = queries * units[:, None, :d] @ np.linalg.inv(R[:, :d, :d])
    noise = np.full(nodes, sigma) if sigma else np.sqrt(rss / rows.n)
    return (roots @ R[:, :d, d:])[..., 0], np.linalg.norm(roots, axis=2) * noise[:, None], noise


def grid(height, size, parts):
    """Flood a lattice from the peaks of a wide scan, and then split each cell along each axis."""
    # Nodes whose log density is this far below the highest are left out.
    depth = 42 / (size if parts == 1 else min(size, 3))
    product = lambda values: np.array(list(itertools.product(values, repeat=size)))
    scan = product(range(-4, 90, 2 * size - 1 if parts == 1 else min(2 * size - 1, 3)))
    heights = height(scan)
    known, edge = {}, scan[heights >= heights.max() - depth]
    moves = np.vstack([np.eye(size, dtype=int), -np.eye(size, dtype=int)])
    best = heights.max()
    while len(edge):
        heights = height(edge)
        known |= dict(zip(map(tuple, edge.tolist()), heights))
        best = max(best, heights.max())
        near = (edge[heights > best - depth, None] + moves).reshape(-1, size)
        near = near[near.max(1) < 100]
        edge = np.array(list(set(map(tuple, near.tolist())) - known.keys()))
    nodes, heights = np.array(list(known)), np.array(list(known.values()))
    if parts > 1:
        nodes = (nodes[:, None] + product(np.arange(parts) / parts - 0.5)).reshape(-1, size)
        heights = height(nodes)
    kept = heights > heights.max() - depth
    return nodes[kept], special.softmax(heights[kept])


def mixture(rows, units, terms, density, sigma, queries, offset=0, parts=3):
    """Column j has the ratio `units[j] r[terms[j]]`, and log r has the given joint density."""
    ratios = lambda logs: units * np.exp(logs)[:, terms]
    some = lambda logs: at_nodes(rows, ratios(logs), sigma) + np.log(density(np.exp(logs)))
    pieces = lambda logs: np.array_split(logs, 1 + len(logs) // 20_000)
    height = lambda logs: np.concatenate([some(piece) for piece in pieces(logs)])
    nodes, weights = grid(height, terms.max(initial=0) + 1, parts)
    means, scales, noises = at_nodes(rows, ratios(nodes), sigma, queries)
    dof, noise = np.inf if sigma else rows.n, np.exp(weights @ np.log(noises))
    return SimpleNamespace(
        weights=weights, offset=offset, means=means, scales=scales, dof=dof, noise=noise
    )


def errors(found, truth):
    """For each answer: its mean's error in SDs, its scale's, and the mass in its 95% interval."""
    mean = truth.means[0] + truth.weights @ (truth.means - truth.means[0])
    deflation = 1 - 2 / truth.dof if truth.dof > 2 else 1
    between = truth.weights @ (truth.means - mean) ** 2
    within = truth.weights @ truth.scales**2
    scale, sd = np.sqrt(within + deflation * between), np.sqrt(within / deflation + between)
    slack = 4 * np.spacing(abs(mean + truth.offset).astype(found.mean.dtype))
    heavy = truth.weights > 1e-7
    with np.errstate(all="ignore"):
        below = lambda x: (
            truth.weights[heavy]
            @ special.stdtr(min(truth.dof, 1e9), (x - truth.means[heavy]) / truth.scales[heavy])
        )
        half = special.stdtrit(np.minimum(found.dof, 1e9), 0.975) * found.scale.astype(float)
        error = found.mean.astype(float) - truth.offset - mean
        # Rounding may have moved the interval off the bulk, where a remote peak leaves no mean.
        bulk = np.quantile(truth.means, 0.5, 0, weights=truth.weights, method="inverted_cdf")
        off = found.mean.astype(float) - truth.offset - bulk
        off -= np.clip(off, *np.multiply.outer([-4, 4], np.spacing(abs(found.mean))))
        held = below(bulk + off + half) - below(bulk + off - half)
        centre = mean + error - np.clip(error, -slack, slack)
        shift = np.where(centre == mean, 0, abs(centre - mean) / sd)
        return shift, np.where(found.scale == scale, 0, found.scale / scale - 1), held


def agrees(found, truth):
    """A mean must be within 0.1 SD, and an SD within 10%.

    Remote tails can decide an SD, or make it infinite. So a smaller one is right too if its 95%
    interval holds at least 91% of the posterior, and a larger one if that holds at most 99%.
    """
    shift, stretch, held = errors(found, truth)
    wide_enough = (stretch >= -SD) | (held >= 0.95 - POINTS)
    narrow_enough = (stretch <= SD) | (held <= 0.95 + POINTS)
    return bool(((shift <= MEAN) & wide_enough & narrow_enough).all())
