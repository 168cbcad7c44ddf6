"""The table of a mixed model's SDs and correlations."""

import numpy as np
from jaxtyping import Float
from scipy import linalg

from ..._learning.mixed.integral import Nodes
from ..._learning.mixed.sampler import weighted_quantiles
from ..._learning.mixed.sums import spans
from ..answers import Answer
from ..estimates import checked_level
from .model import Learned, MixedModel


def table(
    model: MixedModel,
    learned: Learned,
    draws: Float[np.ndarray, "N P+1"],
    weights: Float[np.ndarray, " N"],
    level: float,
) -> Answer:
    """`draws` are weighted `values`."""
    (i, j), tails = _entries(model), (1 + checked_level(level) * np.array([-1, 1])) / 2
    lower, upper = np.transpose([weighted_quantiles(a, weights, tails) for a in draws.T])
    return {
        "group": [*(model.labels[k][0] for k in i), "noise"],
        "term": [*(model.labels[k][1] for k in i), None],
        "other": [*(None if a == b else model.labels[b][1] for a, b in zip(i, j)), None],
        "estimate": values(model, learned.best)[0],
        "lower": lower,
        "upper": upper,
        "edf": [*(None if np.isnan(a) else float(a) for a in _edf(model, learned)[i]), None],
    }


def _entries(model: MixedModel) -> tuple[np.ndarray, np.ndarray]:
    """Each group has its SDs and then its correlations."""
    system, (i, j) = model.system, model.system.entries
    order = np.lexsort([i != j, system.by_effect(np.arange(len(system.terms)))[i]])
    return i[order], j[order]


def values(model: MixedModel, nodes: Nodes) -> Float[np.ndarray, "N P+1"]:
    """The noise comes last. A smooth's SD is that which its block adds to the average row."""
    system, grouped = model.system, sum(map(len, model.data.bases))
    (i, j), (roots, noises, _) = _entries(model), nodes
    sizes = np.sqrt(system.counts / system.fixed.rows) / system.units.diagonal()
    if system.terms and system.terms[-1].name == "prior":
        sizes[-1] = 1
    roots = linalg.block_diag(*model.data.bases, np.diag(sizes[grouped:])) @ system.units @ roots
    cov = roots @ roots.mT
    sds, sigma = np.sqrt(np.linalg.diagonal(cov)), np.sqrt(noises)[:, None]
    with np.errstate(invalid="ignore"):  # a variance of 0 has no correlation
        correlations = np.clip(cov[:, i, j] / (sds[:, i] * sds[:, j]), -1, 1)
    return np.hstack([np.where(i == j, sigma * sds[:, i], correlations), sigma])


def _edf(model: MixedModel, learned: Learned) -> Float[np.ndarray, " K"]:
    """That of each smooth, or of each level of one, stands at its first block."""
    design, edf = model.design, np.full(len(learned.edf), np.nan)
    free = model.coordinates.flat[design.term_of < 0]
    start, smooths = sum(map(len, model.data.bases)), design.smooths
    for smooth, span in zip(smooths, spans([len(smooth.free_names) for smooth in smooths])):
        levels, end = len(smooth.levels or [None]), start + len(smooth.blocks)
        each = (a.reshape(levels, -1).sum(1) for a in (learned.edf[start:end], free[span]))
        edf[start : end : len(smooth.blocks) // levels], start = sum(each), end
    return edf
