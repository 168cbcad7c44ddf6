"""The stored quantities of the pytrees.

These names are in users' files: change one only with a new `VERSION` and a migration.

Any batch axes come before the shapes given here. Each record has a `dtype`, in which the result
works. A float32 result holds its triangular matrices as pairs of float32 numbers, which have about
48 bits, and the file keeps all of those bits. A result made from data frames has `names`: for `X`
and for `y`, a list of its columns.

A `Prior` is w = `mean` + T u. Each entry of u is standard normal, or flat with density 1.

- `rank`: The number of axes of `mean`: 0, 1 or 2.
- `mean`: A scalar, `(D,)`, or `(D, K)` for a mean for each output.
- `scale`: The shape of `mean`, or `(D,)` if the outputs share it. It is infinite where u is flat,
  and elsewhere the SD of each weight that no flat direction moves.
- `root`: Optional. T, `(D, D)`, or `(K, D, D)` if `scale` is `(D, K)`. Without it, T is the
  diagonal of `scale`, with 1 for an infinite entry.

A `Summary` has:

- `R`, `z`, `residual`: `(D, D)`, `(D, K)` and `(K,)`: the weighted sum of squares at w is ‖z - R
  w‖² + `residual`².
- `count`, `log_weight`: The number of rows, and the sum of their log weights.
- `error`: The relative error of the columns of `R`, from storage and from dropping nearly dependent
  ones.
- `status`: A `Status`.
- `outputs`: The shape of a row of y.

A `Posterior` has:

- `mean`: `(D, K)`.
- `prior_scale`, `basis`: The prior's `scale` and optional `root`, which give T. If each output has
  its own, they have a first axis K.
- `R`: Upper triangular, `(D, D)`, or `(K, D, D)` if `sigma_y` is per output. With known noise the
  covariance is T (R'R)⁻¹ T'.
- `factor`: In place of `R`, a record of one of the kinds in `forms.py`.
- `sigma_y`, `noise_dof`: As given to the fit. A known noise has an infinite `noise_dof`.
- `rss`: `(K,)`, as in `docs/model.md`.
- `magnitude`: `(K,)`: the size of the numbers that were subtracted to get `rss`. The larger it is,
  the larger the rounding error of `rss` can be.
- `count`, `status`: As in a summary. The count is `(K,)` if the outputs have masks of their own.
- `status_per_output`: `(K,)`, if K is above 1. Without it, every output has `status`.
- `log_evidence`: For each output, in the shape of a row of y.
- `offset`: `(K,)`: the part of the log evidence that does not follow from `R`, `rss`, `count`, the
  flat columns and the noise. After a fit it is half the sum of the rows' log weights, and `drift`
  adds to it.
- `origin`: 0 for a prior times a likelihood. 1 for a mixture over hyperparameters, whose T is the
  root of a typical prior. 2 for a mixture that has no such prior.

The other kinds are:

- `Predictive`: `mean`, `scale` and `latent_scale` in the shape of y; `dof`, `status`.
- `CorrelatedSummary`: Those of a `Summary`, and in `joint` the summary whose columns are those of X
  and y together.
- `CorrelatedPosterior`: Those of a `Posterior`; `joint_log_evidence` and its `joint_offset`; and
  `noise_root`, a `(K, K)` triangle whose product with itself is `noise_dof` I plus the residuals'
  products, in units of `sigma_y`.
- `CorrelatedPredictive`: Those of a `Predictive`, and the triangular `correlation_root` of the
  noise. From `loo`, also each row's `whole_scale`, which is from the noise of all the rows, its
  whitened residual `pull`, and `rest`, which is 1 - ‖`pull`‖².
- `Screening`: `mean`, `scale`, `log_bayes_factor` and `status` for each candidate, and whether it
  is `flat`; the `dof` without one.
- `StudentPosterior`, `StudentPredictive`: Those of a `Posterior` or a `Predictive`, and `tail_dof`,
  the degrees of freedom of each output's noise.
- `Learned`: The records `prior` and `posterior`; `sigma_y`, `log_evidence`, `converged`, `steps`;
  optionally `noise_dof` and `block_scales`. With heavy tails, also `tail_dof` and `row_weights`.
- `Pooled`: Those of `Learned`, and `mean_cov`; optionally `mean_dof`.

A pickle holds each field as memory does, so that nothing is computed: a pair is `x` and `x_low`, a
posterior's triangle is `packed_R`, and a summary also has the leaves that carry its derivatives.
"""

import dataclasses
from functools import partial
from typing import Any

import numpy as np

from .._base.pair import Pair, leading
from .._base.status import Status
from .._learning.learned import Learned, Pooled
from .._linalg import triangular
from .._model.correlated import CorrelatedPosterior, Noise
from .._model.correlated_predictive import CorrelatedPredictive, LeftOut
from .._model.correlated_summary import CorrelatedSummary
from .._model.factor import Form
from .._model.heavy_tails import StudentPosterior, StudentPredictive
from .._model.posterior import Origin, Posterior, State
from .._model.predictive import Predictive
from .._model.prior import Prior
from .._model.problem import Basis
from .._model.screening import Screening
from .._model.summary import Summary
from .forms import FORMS, low_rank
from .schema import (
    Array,
    Axes,
    Field,
    Inlined,
    Inner,
    Part,
    Plain,
    PytreeSchema,
    Reading,
    Record,
    RelativeError,
    Schema,
    Several,
)
from .unversioned import repeated


class Triangle(Array):
    """A posterior's upper triangles, which memory holds packed, unless it holds a `Form`."""

    leaf_prefix = "packed_"

    def of(self, value: Posterior, path: str) -> Any:
        return super().of(value, path) if value._form is None else None

    def write(self, value: Pair, pickling: bool) -> np.ndarray:
        return np.asarray(triangular.unpack(super().write(value, pickling), np))

    def in_memory(self, a: Any, label: str, reading: Reading) -> np.ndarray | Pair:
        return super().in_memory(np.asarray(triangular.pack(a, np)), label, reading)


def _prior_axes(record: Record) -> Axes:
    shape = record["mean"].shape
    batch = len(shape) - record["rank"]
    if record["rank"] == 0 and record.get("root") is not None:
        raise ValueError("its Prior is a scalar with a root")
    outputs = shape[batch + 1 :]
    scales = outputs if record["scale"].ndim == len(shape) else ()
    return {"*weights": shape[batch : batch + 1], "*outputs": outputs, "*scales": scales}


PRIOR = PytreeSchema(
    "Prior",
    Prior,
    {
        "rank": Plain(int, (0, 1, 2), held="_ndim"),
        "mean": Array("*batch *weights *outputs"),
        "scale": Array("*batch *weights *scales", held="_scale"),
        "root": Array(
            "*batch *scales *weights *weights", held="_root", precise=True, optional=True
        ),
    },
    {"": lambda _ndim, mean, _scale, _root: Prior.tree_unflatten(_ndim, (mean, _scale, _root))},
    _prior_axes,
)

SUMMARY = PytreeSchema(
    "Summary",
    Summary,
    {
        "outputs": Several(Plain(int), held="_outputs"),
        "status": Array("*batch", "i", among=Status, held="_status", shown="status"),
        "R": Array("*batch D D", held="_R", precise=True),
        "z": Array("*batch D K", held="_z", precise=True),
        "residual": Array("*batch K", held="_residual", precise=True),
        "count": Array("*batch", held="_count", precise=True),
        "log_weight": Array("*batch", held="_log_weight", precise=True),
        "error": RelativeError("*batch", held="_error"),
        "cross": Array("*batch D K", held="_cross", precise=True, always=0),
        "rss": Array("*batch K", held="_rss", precise=True, always=0),
        "copies": Array("*batch", "i", held="_copies", always=1),
    },
    axes=lambda record: {"K": tuple(record["outputs"]) or (1,)},
)


def _posterior_axes(record: Record) -> Axes:
    """Each of these is an axis K, or none."""
    batch, k = record["status"].ndim, record["mean"].shape[-1:]
    bases = k if record["prior_scale"].ndim == batch + 2 else ()
    noises = k if bases or record["sigma_y"].ndim > batch else ()
    outputs = k if k != (1,) or record["log_evidence"].ndim > batch else ()
    return {"*bases": bases, "*noises": noises, "*outputs": outputs}


def _posterior(cls: type[Posterior], _form: Form | None, _state: State, **parts: Any) -> Posterior:
    """Where only one status was stored, every output has it."""
    if (_form is None) == (_state.factor is None):
        raise ValueError("its Posterior must have either an R or a factor")
    post = cls(_state if _form is None else _state._replace(factor=_form), **parts)
    k = getattr(leading(_state.rss), "shape", (1,))[-1]  # a leaf need not be an array
    if post._statuses is not None or k == 1:
        return post
    return dataclasses.replace(post, _statuses=repeated(post.status, k))


_POSTERIOR: dict[str, Field] = {
    "status": Array("*batch", "i", among=Status),
    "origin": Array("*batch", "i", among=Origin, held="_origin"),
    "mean": Array("*batch D K", held="_state.mean", precise=True),
    "R": Triangle("*batch *noises D D", held="_state.factor", precise=True, optional=True),
    "rss": Array("*batch K", held="_state.rss", precise=True),
    "magnitude": Array("*batch K", held="_state.magnitude"),
    "count": Array("*batch | *batch K", held="_state.count", precise=True),
    "offset": Array("*batch K", held="_state.offset", precise=True),
    "prior_scale": Array("*batch *bases D | *batch", held="_basis.scale"),
    "basis": Array("*batch *bases D D", held="_basis.root", precise=True, optional=True),
    "sigma_y": Array("*batch *noises", held="_sigma"),
    "noise_dof": Array("*batch", held="_noise_dof"),
    "log_evidence": Array("*batch *outputs", held="log_evidence_per_output"),
    "status_per_output": Array("*batch K", "i", among=Status, held="_statuses", optional=True),
}
_NOISE: dict[str, Field] = {
    "noise_root": Array("*batch K K", held="_noise.root", precise=True),
    "joint_log_evidence": Array("*batch", held="_noise.log_evidence", precise=True),
    "joint_offset": Array("*batch", held="_noise.offset", precise=True),
}


def _posterior_schema(cls: type[Posterior], more: dict[str, Field], **makers: Any) -> PytreeSchema:
    """Of a posterior that may have any form. The one inside a `LowRank` has any other."""
    makers |= {"": partial(_posterior, cls), "_state": State, "_basis": Basis}

    def with_forms(*schemas: Schema) -> PytreeSchema:
        fields = {**_POSTERIOR, **more, "factor": Inlined(schemas, held="_form", optional=True)}
        return PytreeSchema(cls.__name__, cls, fields, makers, _posterior_axes)

    return with_forms(*FORMS, low_rank(with_forms(*FORMS)))


POSTERIOR = _posterior_schema(Posterior, {})
CORRELATED_POSTERIOR = _posterior_schema(CorrelatedPosterior, _NOISE, _noise=Noise)
STUDENT_POSTERIOR = _posterior_schema(StudentPosterior, {"tail_dof": Array("*batch *outputs")})


def _predictive_axes(record: Record) -> Axes:
    return {"*last": record["mean"].shape[record["status"].ndim :][-1:]}


PREDICTIVE = PytreeSchema(
    "Predictive",
    Predictive,
    {
        "status": Array("*batch", "i", among=Status),
        "dof": Array("*batch | *batch *last"),
        "mean": Array("*batch *rows"),
        "scale": Array("*batch *rows"),
        "latent_scale": Array("*batch *rows"),
    },
    axes=_predictive_axes,
)

STUDENT_PREDICTIVE = PytreeSchema(
    "StudentPredictive",
    StudentPredictive,
    {**PREDICTIVE.fields, "tail_dof": PREDICTIVE.fields["dof"]},
    axes=_predictive_axes,
)


def _correlated_summary_axes(record: Record) -> Axes:
    return SUMMARY.axes(record) | {"D+K": (sum(record["z"].shape[-2:]),)}


CORRELATED_SUMMARY = PytreeSchema(
    "CorrelatedSummary",
    CorrelatedSummary,
    {**SUMMARY.fields, "joint": Inner([SUMMARY], held="_joint", features="D+K")},
    axes=_correlated_summary_axes,
)

CORRELATED_PREDICTIVE = PytreeSchema(
    "CorrelatedPredictive",
    CorrelatedPredictive,
    {
        **PREDICTIVE.fields,
        "correlation_root": Array("*batch K K", held="_root"),
        "whole_scale": Array("*batch *rows", held="_left_out.scale", optional=True),
        "pull": Array("*batch *rows", held="_left_out.pull", optional=True),
        "rest": Array("*batch M", held="_left_out.rest", optional=True),
    },
    {"_left_out": LeftOut},
    lambda record: {"K": record["mean"].shape[-1:], "*last": ()},
)

SCREENING = PytreeSchema(
    "Screening",
    Screening,
    {
        "flat": Array("*batch M", "b", held="_flat"),
        "status": Array("*batch M *outputs", "i", among=Status),
        "dof": Array("*batch | *batch *outputs", held="_dof"),
        "mean": Array("*batch M *outputs"),
        "scale": Array("*batch M *outputs"),
        "log_bayes_factor": Array("*batch M *outputs"),
    },
)

_LEARNED: dict[str, Field] = {
    "converged": Array("*batch", "b"),
    "steps": Array("*batch", "i"),
    "log_evidence": Array("*batch"),
    "prior": Part([PRIOR], "*batch"),
    "posterior": Part([POSTERIOR, CORRELATED_POSTERIOR, STUDENT_POSTERIOR], "*batch"),
    "sigma_y": Array("*batch | *batch K"),
    "noise_dof": Array("*batch", optional=True),
    "block_scales": Array("*batch P | *batch P K", optional=True),
    "tail_dof": Array("*batch | *batch K", optional=True),
    "row_weights": Array("*batch N | *batch N K", optional=True),
}
LEARNED = PytreeSchema("Learned", Learned, _LEARNED)
POOLED = PytreeSchema(
    "Pooled",
    Pooled,
    {
        **_LEARNED,
        "posterior": Part([POSTERIOR], "*batch G"),
        "mean_cov": Array("*batch D D"),
        "mean_dof": Array("*batch D", optional=True),
    },
)

PYTREES = [PRIOR, SUMMARY, POSTERIOR, PREDICTIVE, SCREENING, LEARNED, POOLED]
PYTREES += [CORRELATED_SUMMARY, CORRELATED_POSTERIOR, CORRELATED_PREDICTIVE]
PYTREES += [STUDENT_POSTERIOR, STUDENT_PREDICTIVE]
