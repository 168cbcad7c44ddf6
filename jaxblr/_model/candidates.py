"""The candidates of `screen` as they lie in memory: in any dtype, by rows or by columns.

Copying them would take several times as long as screening them. But JAX copies a NumPy array
unless it is in C order and starts on a cache line, and NumPy's large arrays do not. So an array in
Fortran order goes as its transpose, and any large one from its first aligned entry on.
"""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from .._base.pytree import pytree, static

_ALIGNMENT = 64  # in bytes, and so also the most entries that can precede an aligned one


@pytree
class Candidates:
    """An (N, M) matrix that is stored line by line: its rows, or if `transposed` its columns.

    If it was split, `body` is flat, and begins at the entry `skipped`. Its length does not depend
    on that, so that one program serves any address. `edges` has the lines that it cuts short.
    """

    body: Shaped[Array, "lines length"] | Shaped[Array, " entries"]
    edges: Shaped[Array, "2 few length"] | None = None
    skipped: Int[Array, ""] | None = None
    transposed: bool = static(default=False)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.body.shape
        if self.edges is not None:
            length = self.edges.shape[-1]
            shape = (self.body.size + _ALIGNMENT) // length, length
        return shape[::-1] if self.transposed else shape

    def lines(self) -> Shaped[Array, "lines length"]:
        if self.edges is None or self.skipped is None:
            return self.body
        (first, last), (_, few, length) = self.edges, self.edges.shape
        size = self.body.size + _ALIGNMENT - self.edges.size
        middle = jax.lax.dynamic_slice_in_dim(self.body, few * length - self.skipped, size)
        return jnp.vstack([first, middle.reshape(-1, length), last])


def in_place(matrix: Any, split: bool) -> Candidates:
    """A view of a matrix. Only the kernel reads one that is `split` without joining it first."""
    if not isinstance(matrix, np.ndarray):
        return Candidates(matrix)
    transposed = abs(matrix.strides[0]) < abs(matrix.strides[1])
    lines: Any = matrix.T if transposed else matrix
    if not (split and lines.flags.c_contiguous and lines.flags.aligned):
        return Candidates(lines, transposed=transposed)
    few = -(-_ALIGNMENT // lines.shape[1])
    if len(lines) <= 2 * few:
        return Candidates(lines, transposed=transposed)
    skipped = -lines.ctypes.data % _ALIGNMENT // lines.itemsize
    body = lines.reshape(-1)[skipped : skipped + lines.size - _ALIGNMENT]
    edges: Any = np.stack([lines[:few], lines[-few:]])
    return Candidates(body, edges, cast(Array, np.int32(skipped)), transposed)
