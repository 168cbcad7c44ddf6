"""How an operation runs: in float64, over a batch, and in C++ or in JAX."""

from .operation import Kernel, Operation
from .primitive import cast, in_float64, per_member, run

__all__ = ["Kernel", "Operation", "cast", "in_float64", "per_member", "run"]
