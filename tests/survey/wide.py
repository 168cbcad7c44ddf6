"""Far more features than rows, where the posterior has a factor of low rank."""

from functools import partial

import numpy as np

from .. import awkward, oracle
from .family import Family


def prepare(rng, X, y, weights, mean, scale, sigma, dof):
    """At most five weights stay flat. Those are judged, with the unusual ones and some others."""
    flat = np.flatnonzero(np.isinf(scale))
    kept, rest = np.split(flat, [rng.integers(6)])
    scale[rest] = sigma / (abs(X[:, rest]).max(0) + (X[:, rest] == 0).all(0))
    unusual = [0, 1, len(mean) - 1, *kept, abs(X).max(0).argmin(), scale.argmin()]
    largest = np.argsort(-np.where(np.isinf(scale), 0, scale) * abs(X.astype(float)).max(0))[:4]
    chosen = list(dict.fromkeys([*unusual, *largest, *rng.permutation(len(mean))[:24]]))[:24]
    return X, y, weights, mean, scale, sigma, dof, np.array(chosen)


def compute(*arguments):
    post, chosen = awkward.by_fit(*arguments[:-1]), arguments[-1]
    values = {"mean": post.mean[chosen], "scale": post.scale[chosen]}
    return post, values | {"log_evidence": post.log_evidence}


def judge(found, *arguments):
    return oracle.agrees(found, oracle.wide(*arguments))


FIT = Family(compute, judge, prepare, {1024: 1}, partial(awkward.problem, rows=16), batch=100)
