"""One column as an Arrow IPC stream, which is read only if its bytes bound what it becomes."""

import io
import struct
from typing import Any

import narwhals as nw
import numpy as np

from .._tables.key_order import pyarrow

_SCHEMA, _DICTIONARY = 1, 2  # the types of message, beside a batch of rows


def of_arrow(array: Any) -> np.ndarray:
    pa, buffer = pyarrow(), io.BytesIO()
    table = pa.table({"key": array}).unify_dictionaries()
    with pa.ipc.new_stream(buffer, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(buffer.getvalue(), np.uint8)


def of_polars(series: Any) -> np.ndarray:
    buffer = io.BytesIO()
    series.to_frame("key").write_ipc_stream(buffer)
    return np.frombuffer(buffer.getvalue(), np.uint8)


def arrow(stream: np.ndarray) -> Any:
    pa = pyarrow()
    try:
        table = pa.ipc.open_stream(_bounded(stream)).read_all()
        table.validate(full=True)
    except pa.ArrowException as error:
        raise ValueError(f"Arrow cannot read its keys ({error})") from None
    return table.column(0)


def polars(stream: np.ndarray) -> Any:
    pl = nw.Implementation.POLARS.to_native_namespace()
    try:
        return pl.read_ipc_stream(io.BytesIO(_bounded(stream))).to_series()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise ValueError(f"Polars cannot read its keys ({error})") from None


def _bounded(stream: np.ndarray) -> bytes:
    """Neither library limits what it unpacks, so the messages' headers are read here first.

    Those are FlatBuffers, whose fields are numbered in the order of Arrow's `Message.fbs`.
    """
    data = stream.tobytes()

    def number(code: str, place: int | None) -> int:
        if place is not None and not 0 <= place <= len(data) - struct.calcsize(code):
            raise ValueError("its stream of keys is cut short")
        return 0 if place is None else struct.unpack_from(f"<{code}", data, place)[0]

    def field(table: int, index: int) -> int | None:
        offsets, entry = table - number("i", table), 4 + 2 * index
        offset = number("H", offsets + entry) if entry < number("H", offsets) else 0
        return table + offset if offset else None

    def target(place: int | None) -> int:
        if place is None:
            raise ValueError("its stream of keys lacks a part")
        return place + number("I", place)

    def sizes(batch: int, index: int, position: int) -> list[int]:
        """One of the two numbers in each entry of a vector."""
        vector = target(field(batch, index))
        return [number("Q", vector + 4 + 16 * i + 8 * position) for i in range(number("I", vector))]

    start = 0
    while number("i", start) == -1 and (length := number("I", start + 4)):
        message = target(start + 8)
        kind, body = number("B", field(message, 1)), number("Q", field(message, 3))
        if kind != _SCHEMA:
            batch = target(field(message, 2))
            batch = target(field(batch, 1)) if kind == _DICTIONARY else batch
            if field(batch, 3) is not None:
                raise ValueError("its stream of keys is compressed, which `save` never does")
            # Each value takes at least a bit.
            rows, used = [number("Q", field(batch, 0)), *sizes(batch, 1, 0)], sizes(batch, 2, 1)
            if max(rows) > 8 * body or sum(used) > body:
                raise ValueError("its stream of keys claims more than it holds")
        start += 8 + length + body
    if data[start:] != b"\xff\xff\xff\xff\0\0\0\0":
        raise ValueError("its stream of keys does not end properly")
    return data
