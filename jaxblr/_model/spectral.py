"""Many outputs from one decomposition."""

from . import conditioning
from .summary import sizes


def proportional(prior):
    return not prior._per_output


def posterior(settings, data, dtype):
    return conditioning.posterior(settings, data, (sizes(data).k,), dtype)
