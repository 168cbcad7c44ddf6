"""A summary for each group of rows of a long table."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from . import _inputs, _summary
from ._inputs import Input
from ._kernels import choice, segments, wide
from ._kernels.program import Kernel, Launch
from ._kernels.rows import Rows
from ._status import Status, warn_once
from ._summary import Opened, Summary


def summarize_groups(
    X: Input,
    y: Input,
    group: Input,
    n_groups: int,
    *,
    weights: Input | None = None,
    mask: Input | None = None,
) -> Summary:
    """A batch of `n_groups` summaries: member `g` is that of the rows with `group == g`.

    The rows may come in any order, and a group may have none. A bad row spoils only its own group.
    An id outside `range(n_groups)` raises, or under `jit` makes every member `INVALID_INPUT`.
    """
    rows, outputs = _inputs.rows(X, y, weights, mask)
    n_groups = _inputs.integer("n_groups", n_groups, 1)
    ids = _inputs.per_row("group", group, len(rows.X))
    if len(ids) and not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(
            f"group must hold integers from 0 to n_groups - 1, got dtype {ids.dtype}. "
            "np.unique(keys, return_inverse=True) makes them."
        )
    summaries = by_group(rows, ids, n_groups, outputs)
    if not isinstance(summaries.status, jax.core.Tracer) and summaries.status.any():
        outside = jax.tree.map(jnp.asarray, rows).live() & ((ids < 0) | (ids >= n_groups))
        if message := _inputs.first_bad("group", outside, f"not in range({n_groups}){{where}}"):
            raise ValueError(f"{message} Mask those rows, or raise n_groups.")
        warn_once(summaries)
    return summaries


@partial(jax.jit, static_argnames=("groups", "outputs"))
def by_group(rows: Rows, ids: Int[Array, " N"], groups: int, outputs: tuple[int, ...]) -> Summary:
    static = {"groups": groups, "outputs": outputs, "dtype": _inputs.result_dtype(rows)}
    return wide.run(_KERNEL, rows, ids.astype(int), **static)


def _by_group(
    launch: Launch, rows: Rows, ids: Array, groups: int, outputs: tuple[int, ...], dtype: Any
) -> Summary:
    known = (ids >= 0) & (ids < groups)
    status = jnp.where((known | ~rows.live()).all(), Status.OK, Status.INVALID_INPUT)
    still = lax.stop_gradient(rows)
    gram, count, log_weight = segments.grams(still, ids, groups, launch.cpu)
    if rows.weights is not None:
        logs = jnp.log(rows.precisions())
        log_weight += jax.ops.segment_sum(logs - lax.stop_gradient(logs), ids, groups)

    algebra = choice.algebra_for(launch._replace(size=groups), 1, *_summary.sizes(rows)[1:])

    def fast(gram: Any, count: Array) -> Any:
        gram = tuple(map(algebra.unpack, gram))
        # Sums in sequence: their error grows without the limit that blocks would set.
        form, trusted = _summary.from_gram(algebra, gram, 2.0**-53 * (4 + count**0.5), dtype)
        form = form._replace(cross=jnp.zeros_like(form.z))
        return jax.tree.map(lambda a: jnp.where(count == 0, 0, a), form), trusted | (count == 0)

    form, trusted = jax.vmap(fast)(gram, count)
    form = lax.cond(
        trusted.all(), lambda: form, lambda: segments.by_gram_schmidt(still, ids, groups)
    )
    form = segments.following(form, rows, ids, float(jnp.finfo(dtype).eps))

    def store(form: Any, count: Array, log_weight: Array) -> Summary:
        source = Opened(rows, None, count, log_weight, status, 0.0)
        return _summary.checked(form, source, outputs, dtype)

    return jax.vmap(store)(form, count, log_weight)


_KERNEL = Kernel(_by_group)
