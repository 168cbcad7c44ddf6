"""Summarise rows that arrive in pieces of any length, with a fixed number of compilations."""

from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from .._backend import devices
from .._backend.padding import bucket
from .._base import columns, digits, inputs
from .._base.guards import deliberate
from .._base.inputs import Input
from .._base.rows import Rows
from .._base.status import Status, report
from .._model import summarize
from .._model.summarize import by_group
from .._model.summary import Summary
from .chunks import Plan, allocate


def summarize_stream(
    chunks: Iterable[Sequence[Input]],
    *,
    chunk_size: int | None = None,
    progress: bool | None = None,
    mesh: Mesh | None = None,
) -> Summary:
    """The summary of all the rows in `chunks`, holding only a few megabytes of them at once.

    Args:
        chunks: Tuples `(X, y)`, `(X, y, weights)` or `(X, y, weights, mask)` of any lengths.
        chunk_size: How many rows to send to the devices at once.
        progress: Whether to show a progress bar. By default long work on a terminal has one.
        mesh: The devices to spread the rows over.
    """
    plan, total, done = Plan(chunk_size, progress, mesh), None, 0
    names: columns.Names = {}
    with plan.bar(None, "rows") as bar:
        for block, count in _blocks(_checked(chunks, "chunk", names), plan):
            with digits.kept_for(*block):  # but not while the caller's generator runs
                total = _extended(total, block, mesh)
            if jax.device_get(total.status) == Status.INVALID_INPUT:
                cause = inputs.bad_rows(block, first=done) or "the values are too large."
                raise ValueError(f"INVALID_INPUT: counting all the rows of the stream, {cause}")
            done += count
            bar.update(count)
    if total is None:
        raise ValueError("chunks is empty. A generator can be read only once.")
    total = devices.gather(total)
    report(total.status, lambda: None)
    return columns.attach(jax.device_put(total), names)


def _checked(pieces: Iterable[Sequence[Input]], noun: str, names: columns.Names) -> Iterator[Rows]:
    """Rows on the host, with errors that say whose they are. Frames fill in `names`."""
    first = None
    for i, piece in enumerate(pieces):
        if not isinstance(piece, tuple | list) or not 2 <= len(piece) <= 4:
            raise TypeError(
                f"Each {noun} must be a tuple (X, y), with weights and a mask after them if any. "
                "For one pair of arrays, pass [(X, y)]."
            )
        try:
            X, y = (columns.in_order(name, value, names) for name, value in zip("Xy", piece))
            weights, mask = (*piece, None, None)[2:4]
            rows = inputs.rows(*map(_fetched, (X, y, weights, mask)))[0]
        except (TypeError, ValueError) as error:
            raise type(error)(f"In {noun} {i}: {error}") from None
        shapes = rows.X.shape[1:], rows.y.shape[1:]
        if shapes != (first := first or shapes):
            raise ValueError(f"In {noun} {i}: rows of X and y have shapes {shapes}, not {first}.")
        yield Rows._make(a if a is None else np.asarray(a) for a in rows)


def _fetched(value: Input) -> Input:
    return jax.device_get(value) if isinstance(value, jax.Array) else value


def _row_bytes(rows: Rows) -> int:
    return 8 * (rows.X.shape[1] + rows.Y.shape[1])


def _block_length(rows: Rows, plan: Plan) -> int:
    least = min(summarize.MERGE_COST * rows.X.shape[1], 2**28 // _row_bytes(rows))
    return plan.length(_row_bytes(rows), least=least)


def _blocks(pieces: Iterable[Rows], plan: Plan) -> Iterator[tuple[Rows, int]]:
    """Regroup rows into blocks of one length, each with the number of its rows that are real."""
    waiting: list[Rows] = []
    held = 0
    for rows in pieces:
        length, start = _block_length(rows, plan), 0
        while held + len(rows.X) - start >= length:
            stop = start + length - held
            yield _padded([*waiting, rows.part(start, stop)], length), length
            waiting, held, start = [], 0, stop
        # A copy, since a generator may fill the same buffer again.
        waiting.append(jax.tree.map(np.array, rows.part(start)))
        held += len(rows.X) - start
    if waiting:
        yield _padded(waiting, length), held


def _padded(pieces: Sequence[Rows], length: int) -> Rows:
    """The pieces end to end, and then masked rows up to `length`."""
    extra = length - sum(len(rows.X) for rows in pieces)

    def joined(arrays: Sequence[np.ndarray], default: bool | None) -> np.ndarray:
        arrays = [np.full(len(p.X), default) if a is None else a for a, p in zip(arrays, pieces)]
        return np.concatenate([*arrays, np.zeros((extra, *arrays[0].shape[1:]), arrays[0].dtype)])

    X, y, weights, mask, _ = zip(*pieces)
    precisions = joined(weights, True) if any(w is not None for w in weights) else None
    return Rows._make([joined(X, None), joined(y, None), precisions, joined(mask, True), None])


@deliberate
def _extended(total: Summary | None, block: Rows, mesh: Mesh | None) -> Summary:
    outputs = block.y.shape[1:]
    if mesh is None:  # all blocks have one length, so padding them would only be another copy
        summary = summarize.of_data(block, outputs)
    else:
        summary = summarize.reduced(devices.scatter(block, mesh), outputs, mesh)
    return summary if total is None else summarize.of_data((total, summary), outputs)


def summarize_ragged(members: Sequence[Sequence[Input]], plan: Plan) -> Summary:
    """A summary for each `(X, y, weights, mask)`, in memory that does not depend on the longest."""
    sets = list(_checked(members, "data set", {}))
    plan, outputs = Plan(None, plan.progress, None), sets[0].y.shape[1:]
    dtype, d = inputs.result_dtype([np.zeros((), t) for t in _dtypes(sets)]), sets[0].X.shape[1]
    lengths = np.array([len(rows.X) for rows in sets])
    length = min(_block_length(sets[0], plan), bucket(max(4096, int(lengths.sum()))))
    groups = max(1, length // (2 * d + 2))
    results = None

    def store(indices: np.ndarray, summaries: Summary) -> None:
        nonlocal results
        summaries = devices.gather(summaries)
        results = results or allocate(summaries, len(sets))
        for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(summaries)):
            whole[indices] = part[: len(indices)]
        bar.update(len(indices))

    def alike(block: Rows) -> Rows:
        return block._replace(y=block.y.astype(dtype))  # so that all summaries have that dtype

    with plan.bar(len(sets), "data sets") as bar:
        short = np.flatnonzero(lengths <= length)
        while len(short):
            count = np.searchsorted(lengths[short[:groups]].cumsum(), length, "right")
            taken, short = short[:count], short[count:]
            ids = np.resize(np.append(np.repeat(np.arange(count), lengths[taken]), 0), length)
            block = alike(_padded([sets[i] for i in taken], length))
            store(taken, by_group(block, ids, groups, outputs))
        for i in np.flatnonzero(lengths > length):
            total = None
            for block, _ in _blocks([sets[i]], plan):
                total = _extended(total, alike(block), None)
            store(np.array([i]), jax.tree.map(lambda a: np.asarray(a)[None], total))
    assert results is not None
    return results


def _dtypes(sets: Sequence[Rows]) -> set[np.dtype]:
    return {a.dtype for rows in sets for a in rows if a is not None}
