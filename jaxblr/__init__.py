"""Exact Bayesian linear regression in JAX: fast under `vmap`, and right in float32."""

from . import features
from ._fit import condition, fit, log_evidence
from ._loo import loo
from ._online import init, update
from ._posterior import Posterior
from ._predict import predict, predict_cov
from ._predictive import Predictive
from ._prior import Prior
from ._sample import sample, sample_predictive
from ._status import Status, check
from ._summary import Summary, discount, merge, summarize

__all__ = [
    "Posterior",
    "Predictive",
    "Prior",
    "Status",
    "Summary",
    "check",
    "condition",
    "discount",
    "features",
    "fit",
    "init",
    "log_evidence",
    "loo",
    "merge",
    "predict",
    "predict_cov",
    "sample",
    "sample_predictive",
    "summarize",
    "update",
]
