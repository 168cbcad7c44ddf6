"""Importance sampling on a lattice, from a proposal that follows the density along each axis."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from ..terms import lattice

Nodes = Float[np.ndarray, "N P"]
Each = Float[np.ndarray, " N"]
Height = Callable[[Nodes], Each]  # a log density, up to a constant

_OFFSETS = np.sinh(np.linspace(-3.6, 3.6, 17))  # of a scan, in widths
_FINE = np.sinh(np.linspace(-5.5, 5.5, 1101))
NORMALS = np.linspace(-6, 6, 241)
_MIDDLE = len(NORMALS) // 2
_LEAST_DECAY = 0.1  # of the log density for each width, beyond the scan
_MAX_SCANS, _MAX_ROUNDS = 5, 4
_GOOD_SHARE, _LEAST_SHARE = 0.5, 0.1  # effective shares of the nodes
# Among at most so many entries, one is lowered by so much. It has a rival if raising that gains so
# much log density, and ends within this depth of the centre's.
_MAX_RIVALS, _FALL, _GAIN, _DEPTH = 4, 3.0, 1.0, 8.0
_WALL_SHIFT = 1.0  # toward the rival, so that a lone peak at the corner stays whole


class Sample(NamedTuple):
    nodes: Nodes
    weights: Each
    log_terms: Each  # their exponentials add up to the integral


def sample(
    height: Height, centre: Float[np.ndarray, " P"], width: Float[np.ndarray, " P"]
) -> Sample:
    """The last call of `height` is on the nodes that are returned.

    The scans give each entry a map under which it is about standard normal. A normal proposal in
    those coordinates then adapts to how the entries depend on each other.
    """
    quantiles = _scanned(height, centre, width)
    if not (rival := _rival(height, quantiles)):
        return _adapted(height, quantiles)
    # The density is bent like an L. A soft wall parts its arms, and each gets every other node.
    (fallen, risen, other), best = rival, quantiles[:, _MIDDLE]
    wall = lambda x: 2 * (x[:, fallen] - best[fallen] - x[:, risen] + other[risen] + _WALL_SHIFT)
    sides = []
    for sign, start in (1, best), (-1, other):
        side = partial(_beside, height, wall, sign)
        sides.append(_adapted(side, _scanned(side, start, width)))
    which, index = np.arange(len(sides[0].nodes)) % 2, np.arange(len(sides[0].nodes))
    nodes, weights, log_terms = (np.array(both)[which, index] for both in zip(*sides))
    totals = np.array([special.logsumexp(side.log_terms) for side in sides])
    weights *= (special.softmax(totals) / np.bincount(which, weights))[which]
    height(nodes)
    return Sample(nodes, weights, log_terms + np.log(2))


def _beside(height: Height, wall: Height, sign: int, nodes: Nodes) -> Each:
    return height(nodes) + special.log_expit(sign * wall(nodes))


def _rival(
    height: Height, quantiles: Float[np.ndarray, "P Z"]
) -> tuple[int, int, Float[np.ndarray, " P"]] | None:
    """An entry that can fall if another rises, that other, and the highest such node."""
    best, pairs = quantiles[:, _MIDDLE], list(itertools.permutations(range(len(quantiles)), 2))
    if not 1 < len(best) <= _MAX_RIVALS:
        return None
    raised = quantiles[:, _MIDDLE::10]
    nodes = np.tile(best, (len(pairs), raised.shape[1], 1))
    for line, (fallen, risen) in zip(nodes, pairs):
        line[:, fallen], line[:, risen] = best[fallen] - _FALL, raised[risen]
    heights = np.fmax(height(np.vstack([best, *nodes])), -np.inf)
    top, lines = heights[0], heights[1:].reshape(len(pairs), -1)
    lines = np.where(lines > np.maximum(lines[:, :1] + _GAIN, top - _DEPTH), lines, -np.inf)
    pair, place = np.unravel_index(lines.argmax(), lines.shape)
    return (*pairs[pair], nodes[pair, place]) if lines.max() > -np.inf else None


def _adapted(height: Height, quantiles: Float[np.ndarray, "P Z"]) -> Sample:
    p, slopes = len(quantiles), np.diff(quantiles) / np.diff(NORMALS)
    normals = special.ndtri(lattice.points(p + 1)[:, 1:])
    mean, root, room = np.zeros(p), np.eye(p), 1 + 0.4 / np.sqrt(p)
    for _ in range(_MAX_ROUNDS):
        z = np.clip(mean + room * normals @ root.T, NORMALS[0], NORMALS[-1])
        nodes = np.transpose([np.interp(a, NORMALS, b) for a, b in zip(z.T, quantiles)])
        piece = np.searchsorted(NORMALS[1:-1], z)
        log_terms = np.log(room * root.diagonal() * slopes[np.arange(p), piece]).sum(1)
        log_terms += (normals**2 + np.log(2 * np.pi)).sum(1) / 2 - np.log(len(z))
        log_terms = np.fmax(log_terms + height(nodes), -np.inf)
        weights, power = special.softmax(log_terms), 1.0
        # If a few nodes would take all the weight, move the target toward the proposal.
        while (effective := 1 / (weights @ weights)) < _LEAST_SHARE * len(z) and power > 0.01:
            weights = special.softmax((power := 0.8 * power) * log_terms)
        if effective > _GOOD_SHARE * len(z):
            break
        # The old proposal counts as so many nodes, since few cannot tell many covariances.
        trust, apart = effective / (effective + 2 * p), z - weights @ z
        cov = trust * (apart.T * weights) @ apart + (1 - trust) * root @ root.T
        mean, root = mean + trust * (weights @ z - mean), np.linalg.cholesky(cov)
    return Sample(nodes, weights, log_terms)


def weighted_quantiles(values: Each, weights: Each, tails: np.ndarray) -> np.ndarray:
    order = np.argsort(values)
    return np.interp(tails, np.cumsum(weights[order]) - weights[order] / 2, values[order])


def along(height: Height, centre: float, width: float) -> tuple[Float[np.ndarray, " Z"], float]:
    """The quantiles at `NORMALS` of a density in one dimension, and the log of its integral."""
    quantiles = _scanned(height, np.array([centre]), np.array([width]))[0]
    slope = np.gradient(quantiles, NORMALS)[_MIDDLE]
    peak = height(quantiles[None, _MIDDLE, None])[0]
    return quantiles, float(peak + np.log(slope * np.sqrt(2 * np.pi)))


def _scanned(height: Height, centre: np.ndarray, width: np.ndarray) -> Float[np.ndarray, "P Z"]:
    """The quantiles of each entry at `NORMALS`, with the other entries at their medians."""
    p = len(centre)
    for _ in range(_MAX_SCANS):
        nodes = centre + (np.diag(width)[:, None] * _OFFSETS[:, None]).reshape(-1, p)
        heights = np.fmax(height(nodes), -np.inf).reshape(p, -1)
        offsets = np.array([_quantiles(np.maximum(h - h.max(), -500)) for h in heights])
        quantiles = centre[:, None] + width[:, None] * offsets
        shift, stretch = (
            offsets[:, _MIDDLE],
            (offsets[:, _MIDDLE + 20] - offsets[:, _MIDDLE - 20]) / 2,
        )
        centre, width = quantiles[:, _MIDDLE], width * np.clip(stretch, 0.1, 3)
        if (abs(shift) < stretch).all() and (abs(np.log(stretch)) < 1).all():
            break
    return quantiles


def _quantiles(heights: Float[np.ndarray, " S"]) -> Float[np.ndarray, " Z"]:
    """Between the points of a scan the log density is straight, and beyond them it falls."""
    decay = np.maximum((heights[[1, -2]] - heights[[0, -1]]) / np.diff(_OFFSETS)[0], _LEAST_DECAY)
    middles = (_FINE[1:] + _FINE[:-1]) / 2
    beyond = np.maximum(abs(middles) - _OFFSETS[-1], 0) * np.where(middles < 0, *decay)
    mass = np.exp(np.interp(middles, _OFFSETS, heights) - beyond) * np.diff(_FINE)
    cumulative = np.append(0, np.cumsum(mass))
    return np.interp(special.ndtr(NORMALS), cumulative / cumulative[-1], _FINE)
