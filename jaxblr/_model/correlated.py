"""Outputs whose noises are correlated."""

from .._base.pytree import pytree
from .posterior import Posterior


@pytree
class CorrelatedPosterior(Posterior):
    pass


def posterior(settings, data, dtype):
    raise NotImplementedError


def updated(post, rows):
    raise NotImplementedError
