"""Exact Bayesian linear regression in JAX: fast under `vmap`, and right in float32."""

from . import features
from ._fit import condition, fit, log_evidence
from ._host.batch import fit_batch, learn_batch, predict_batch
from ._host.files import load, save
from ._host.group_fit import GroupFit
from ._host.groups import fit_groups
from ._host.stream import summarize_stream
from ._learn import learn, learn_from_summary
from ._learn_pooled import learn_pooled
from ._learned import Learned, Pooled
from ._loo import loo
from ._online import init, update
from ._posterior import Posterior
from ._predict import predict, predict_cov
from ._predictive import Predictive
from ._prior import Prior
from ._sample import sample, sample_predictive
from ._status import Status, check
from ._summarize_groups import summarize_groups
from ._summary import Summary, discount, merge, summarize

__all__ = [
    "GroupFit",
    "Learned",
    "Pooled",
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
    "fit_batch",
    "fit_groups",
    "init",
    "learn",
    "learn_batch",
    "learn_from_summary",
    "learn_pooled",
    "load",
    "log_evidence",
    "loo",
    "merge",
    "predict",
    "predict_batch",
    "predict_cov",
    "sample",
    "sample_predictive",
    "save",
    "summarize",
    "summarize_groups",
    "summarize_stream",
    "update",
]
