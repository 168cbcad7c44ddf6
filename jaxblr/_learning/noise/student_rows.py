"""`learn` with Student-t noise: the rounds, and then a plain search on their working rows."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ..._base.rows import Rows
from ..._base.status import Status
from ..._model import summarize
from ..._model.conditioning import Settings
from ..._model.heavy_tails import with_tails
from ..._model.posterior import Origin
from ..._model.summary import Data
from ..learned import Learned
from ..single import Task
from . import rounds

Learn = Callable[[Data, Settings, Task, bool], Learned]


def require(data: Data, noise_dof: object, correlated: bool) -> None:
    """Raise unless this model can have heavy tails."""
    if not isinstance(data, Rows):
        raise ValueError(
            "Heavy tails give each row a weight of its own, but a summary has only their sums. "
            'Pass the rows to learn, or use tails="normal".'
        )
    if correlated:
        raise ValueError(
            "Heavy tails weigh the rows of each output apart, so the outputs cannot be correlated. "
            'Drop correlated=True, or use tails="normal".'
        )
    if noise_dof is not None:
        raise ValueError(
            "noise_dof is the doubt about one normal noise, and does not go with heavy tails. Drop "
            "it: without sigma_y, the posterior allows for doubt in the scale. For the degrees of "
            "freedom of each row's noise, pass a number as tails."
        )


def learned(
    plain: Learn, tails: str | float, rows: Data, given: Settings, task: Task, integrate: bool
) -> Learned:
    """Of one output. `plain` learns from one with normal noise."""
    assert isinstance(rows, Rows)
    d, fixed = rows.sizes.d, task.scale_mode == "fixed"
    owners = () if fixed else task.blocks or (range(d) if task.scale_mode == "ard" else [0] * d)
    dof = None if isinstance(tails, str) else tails
    work = rounds.run(rows, given, rounds.Job(tuple(owners), task.learn_noise, dof))

    data = summarize.of_data(rows._replace(y=work.y, weights=work.weights), (), given.sigma.dtype)
    held = given._replace(sigma=work.sigma), task._replace(learn_noise=False)
    found = plain((data,), *held, integrate and not fixed)

    post, prior = found.posterior, found.prior
    status = jnp.maximum(post.status, work.status)
    reported = lambda a: jnp.where(status < Status.IMPROPER, a, jnp.nan)
    evidence, tail_dof = reported(found.log_evidence + work.gain), reported(work.dof)
    if integrate and task.learn_noise:  # an rss that equals the spare rows keeps the scale
        state = post._state._replace(rss=jax.tree.map(jnp.atleast_1d, work.spare), count=work.count)
        post = dataclasses.replace(post, _state=state, _noise_dof=jnp.zeros_like(work.sigma))
    post = dataclasses.replace(
        post, log_evidence_per_output=evidence, status=status, _origin=jnp.int32(Origin.OPAQUE)
    )
    return Learned(
        prior._with(prior.mean, reported(prior._scale), prior._root),
        reported(found.sigma_y),
        None,
        with_tails(post, tail_dof),
        evidence,
        found.converged & work.converged & (status < Status.IMPROPER),
        found.steps + work.rounds,
        block_scales=jax.tree.map(reported, found.block_scales),
        tail_dof=tail_dof,
        row_weights=reported(work.precisions),
    )
