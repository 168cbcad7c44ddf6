"""What the rest of the library hands to the backend."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from .._base.pytree import PyTree

Constants = Mapping[str, float | Sequence[float]]


class Kernel(NamedTuple):
    """A C++ function by its name in `cpp/runtime/kernels.cc`, and its constants.

    The C++ reads a number with `call.constant(name)`, and a sequence with `call.list(name)`.
    """

    name: str
    constants: Constants = MappingProxyType({})
    pullback: bool = False  # whether it has a reverse-mode derivative in C++ too
    # If the result is a new value of the first argument, as in a loop: the names of the fields
    # that stay as they are, and whether the kernel may write over the others.
    unchanged: tuple[str, ...] = ()
    in_place: bool = False


@dataclass(frozen=True, eq=False)
class Operation:
    """A computation on one member of a batch.

    Each function takes the operation's arguments, which are pytrees of arrays, and then its static
    keyword arguments. A `Pair` arrives as one float64 array. The functions compute in float64,
    and the backend rounds their results to the declared types.

    Attributes:
        compute: The definition, in JAX. It is right for any input.
        declare: The shapes and dtypes of the result, so that nothing is traced to find them.
        kernel: The `Kernel` that does the same in C++, or None if there is none for this input.
        attempt: A faster `compute`, which returns `(result, trusted)`. The JAX path runs it first,
            and gives `compute` only the members whose results are not trusted.
        resume: If given, the result of the functions above is `(result, saved)`, and
            `resume(saved, ...)` returns it again, cheaply and with the right derivatives. JAX
            differentiates it in place of `compute`, and so never a reflection or a search.
        resume_attempt: A `resume` with a faster derivative, which returns `(result, trusted)`.
        chunk: The most members that the JAX path computes at once, given how many numbers fit.
        tiny: Whether the matrices of `attempt` are so small that a GPU should compute a large batch
            of them entry by entry.
        shares: Whether the members share most of the work of `attempt`, which each chunk would do
            again. It first gets the arguments with a boolean for each array: whether it is mapped.
    """

    compute: Callable[..., PyTree]
    declare: Callable[..., PyTree]
    kernel: Callable[..., Kernel | None] | None = None
    attempt: Callable[..., PyTree] | None = None
    resume: Callable[..., PyTree] | None = None
    resume_attempt: Callable[..., PyTree] | None = None
    chunk: Callable[..., int] | None = None
    tiny: Callable[..., bool] | None = None
    shares: Callable[..., bool] | None = None
