"""Exact Bayesian linear regression in JAX: fast under `vmap`, and right in float32."""

from . import features
from ._backend.library import backend
from ._base.status import Status, check
from ._batch.batch import fit_batch, learn_batch, predict_batch
from ._batch.stream import summarize_stream
from ._learning.learn import learn, learn_from_summary
from ._learning.learn_pooled import learn_pooled
from ._learning.learned import Learned, Pooled
from ._model.divergence import kl
from ._model.fit import condition, fit, log_evidence
from ._model.loo import loo
from ._model.online import discount, drift, init, update
from ._model.posterior import Posterior
from ._model.predict import predict, predict_cov
from ._model.predictive import Predictive
from ._model.prior import Prior
from ._model.rolling import RollingFit, rolling
from ._model.sample import sample, sample_predictive
from ._model.screen import screen
from ._model.screening import Screening
from ._model.summarize import merge, summarize, summarize_groups
from ._model.summary import Summary
from ._storage import state_dicts as _state_dicts  # noqa: F401
from ._storage.files import load, save
from ._storage.pickles import _unpickle as _unpickle
from ._tables.compare import compare
from ._tables.fit_groups import fit_groups
from ._tables.fit_table import fit_table
from ._tables.rolling_table import RollingTableFit, rolling_table
from ._tables.table_fit import TableFit

__all__ = [
    "Learned",
    "Pooled",
    "Posterior",
    "Predictive",
    "Prior",
    "RollingFit",
    "RollingTableFit",
    "Screening",
    "Status",
    "Summary",
    "TableFit",
    "backend",
    "check",
    "compare",
    "condition",
    "discount",
    "drift",
    "features",
    "fit",
    "fit_batch",
    "fit_groups",
    "fit_table",
    "init",
    "kl",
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
    "rolling",
    "rolling_table",
    "sample",
    "sample_predictive",
    "save",
    "screen",
    "summarize",
    "summarize_groups",
    "summarize_stream",
    "update",
]
