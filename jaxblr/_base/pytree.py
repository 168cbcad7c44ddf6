"""What all of the library's pytrees share: they keep working once `vmap` has added axes."""

import copy
import dataclasses
import json
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ClassVar, Self, TypeVar, cast, dataclass_transform

import jax
import numpy as np
from jaxtyping import Array, Float

from . import columns
from .guards import deliberate, mark_members
from .status import warn

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])

PyTree = Any  # arrays in any nesting of containers, which a type checker cannot follow

# Shapes follow y: there is an axis K if y has one.
PerOutput = Float[Array, "*batch"] | Float[Array, "*batch K"]
PerWeight = Float[Array, "*batch D"] | Float[Array, "*batch D K"]
PerRow = Float[Array, "*batch M"] | Float[Array, "*batch M K"]


def static(**options: Any) -> Any:
    """A field that is part of the tree's structure."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def pytree(cls: type[T]) -> type[T]:
    frozen = dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
    fields = [field.name for field in dataclasses.fields(frozen)]  # type: ignore[arg-type]
    return exportable(jax.tree_util.register_dataclass(frozen), fields)


def exportable(cls: type[T], fields: Sequence[str]) -> type[T]:
    """Let `jax.export` serialise a pytree node, whose static part is numbers or tuples of them.

    An export holds the arrays by position. The name lists the fields, so that a version of the
    library with other fields refuses it.
    """
    name = f"jaxblr.{cls.__name__}({', '.join(fields)})"
    if issubclass(cls, tuple):
        return jax.export.register_namedtuple_serialization(cls, serialized_name=name)
    return jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=name,
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=lambda text: _with_tuples(json.loads(text)),
    )


def _with_tuples(value: object) -> object:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


_RESULT_TYPES: list[type] = []
_ACTIONS: list[Callable[[type], None]] = []


def for_every_result_type(action: Callable[[type], None]) -> None:
    """Call `action` on each subclass of `Batchable`, including those that are yet to come."""
    _ACTIONS.append(action)
    for cls in _RESULT_TYPES:
        action(cls)


class Batchable:
    """A pytree whose leaves all begin with the same batch axes."""

    _names: ClassVar[columns.Names] = {}  # an instance made from a frame has its own

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        mark_members(cls)
        _RESULT_TYPES.append(cls)
        for action in _ACTIONS:
            action(cls)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @deliberate
    def __getitem__(self, index: Any) -> Self:
        """Pick members of a batch."""
        shape = self._batch_shape
        if not shape:
            raise TypeError(f"This {type(self).__name__} is not a batch, so it has no members.")
        index = index if isinstance(index, tuple) else (index,)
        index = tuple(np.asarray(i) if isinstance(i, list) else i for i in index)
        if not any(isinstance(i, jax.core.Tracer) for i in index):
            np.broadcast_to(False, shape)[index]  # raises where JAX would clamp the index
        picked = jax.tree.map(lambda a: a[index + (slice(None),) * (a.ndim - len(shape))], self)
        return columns.attach(picked, self._names)

    # Without these two, a copy would go through the pickled record, and so through the host.
    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def holds_float64(result: object) -> bool:
    """Whether a result is in float64. A prior does not count, since the data set the dtype."""
    has_status = "status" in vars(result) or hasattr(type(result), "status")
    return has_status and getattr(jax.tree.leaves(result)[0], "dtype", None) == np.float64


def _would_round(value: object) -> bool:
    """Whether a result holds float64 values, and JAX would round them to float32."""
    return not jax.enable_x64.value and holds_float64(value)


def warn_if_rounded(name: str, value: object) -> None:
    if _would_round(value):
        warn(
            f"{name} is a float64 {type(value).__name__}, but without jax_enable_x64 a "
            "transformation rounds it to float32. Switch that on, or narrow it on purpose with "
            'save and load(path, dtype="float32").'
        )


def keeps_float64(method: Method) -> Method:
    """Let a float64 result be read without x64. It then gives NumPy's float64."""

    @wraps(method)
    def wrapped(self: Any, *args: Any, **options: Any) -> Any:
        if not _would_round(self):
            return method(self, *args, **options)
        if any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves((args, options))):
            warn_if_rounded("This", self)
            return method(jax.device_put(self), *args, **options)
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            return jax.device_get(method(self, *args, **options))

    return cast(Method, wrapped)


def require_one(name: str, value: object, kind: type, function: str) -> None:
    """Raise unless `value` is a single, unbatched instance of `kind`."""
    if not isinstance(value, kind):
        part = kind.__name__.lower()
        hint = f" Pass its .{part}." if hasattr(value, part) else getattr(value, "_advice", "")
        raise TypeError(
            f"{name} must be a jaxblr.{kind.__name__}, got {type(value).__name__}.{hint}"
        )
    assert isinstance(value, Batchable)
    warn_if_rounded(name, value)
    if value._batch_shape:
        raise ValueError(
            f"{name} is a batch of shape {value._batch_shape}, but {function} takes one. "
            f"Use jax.vmap(blr.{function}), or pick a member with {name}[i]."
        )
