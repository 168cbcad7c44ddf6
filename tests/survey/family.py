"""A family turns one of `awkward.problem`'s into arguments, computes, and judges the result."""

from collections.abc import Callable
from typing import NamedTuple

from .. import awkward

# The share of each number of features. The oracle's cost grows with its cube.
FEATURES = {1: 0.1, 2: 0.3, 3: 0.25, 5: 0.25, 10: 0.09, 20: 0.009, 50: 0.0009, 200: 0.0001}


class Family(NamedTuple):
    # Gives a result, and the values to judge. A "flagged" among those overrules its status.
    compute: Callable
    judge: Callable  # given the values as NumPy's, and then the arguments
    prepare: Callable = lambda rng, *problem: problem
    features: dict = FEATURES
    problem: Callable = awkward.problem
    batch: int = 2000  # the most problems in one `jit` and `vmap`, or 0 for eager calls


def readings(post):
    return {"mean": post.mean, "scale": post.scale, "log_evidence": post.log_evidence}


def plainly(route):
    def compute(*arguments):
        post = route(*arguments)
        return post, readings(post)

    return compute
