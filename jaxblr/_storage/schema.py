"""How a result declares its stored quantities, and what follows from that declaration.

A *record* is a dict of a result's quantities as JSON values and NumPy arrays, which is checked as
it is read. Files hold records. The *leaves* of a pytree are the same fields just as memory holds
them, so they need not be arrays. Pickles of pytrees hold those.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import IntEnum
from operator import attrgetter
from typing import Any, ClassVar

import jax
import numpy as np
from numpy.typing import DTypeLike

from .._base import columns
from .._base.inputs import MAX_FEATURES
from .._base.pair import Pair
from .._model import accuracy

VERSION = 3

Record = dict[str, Any]
Shape = tuple[int, ...]
Axes = dict[str, Shape]  # "D" names one axis, and "*batch" any number of them


class LaterRelease(ValueError):
    """What was stored is sound, but this release cannot represent it."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what}, which needs a later jaxblr. Upgrade it.")


class Float64Needed(ValueError):
    """The record is sound, but cannot be had in float32."""


def refuse_unknown(record: Record, known: Collection[str], what: str) -> None:
    for name, value in record.items():
        if name not in known and value is not None:
            raise LaterRelease(f"This {what} has the field {name!r}")


@dataclass(frozen=True)
class Reading:
    """What is settled while one record is read."""

    wanted: np.dtype | None = None  # the dtype that the caller asked for
    dtype: DTypeLike = np.float64
    narrowing: bool = False
    axes: Axes = dataclasses.field(default_factory=dict)

    def require(self, patterns: str, shape: Shape, label: str) -> None:
        """Raise unless `shape` fits a pattern, as "*batch | *batch K". New names get its sizes."""
        for names in map(str.split, patterns.split("|")):
            axes, start = dict(self.axes), 0
            spare = len(shape) - sum(len(axes[n]) if n in axes else n[0] != "*" for n in names)
            for name in names:
                length = spare if name[0] == "*" else 1
                start += len(axes.setdefault(name, shape[start : start + length]))
            if spare >= 0 and sum((axes[name] for name in names), ()) == shape:
                self.axes.update(axes)
                return
        raise ValueError(f"{label} has the wrong shape")


@dataclass(frozen=True, kw_only=True)
class Field:
    """One stored quantity."""

    held: str = ""  # its path of attributes in memory, if that is not its name
    optional: bool = False  # if so it may be null or absent, which is None in memory
    always: int | None = None  # its value in any result, so that only the leaves have it
    shown: str = ""  # the property that a record holds instead

    leaf_prefix: ClassVar[str] = ""

    def of(self, value: Any, path: str) -> Any:
        return attrgetter(path)(value)

    def write(self, value: Any, pickling: bool) -> Any:
        return value

    def read(self, stored: Any, label: str, reading: Reading) -> Any:
        raise NotImplementedError

    def leaves(self, value: Any, name: str) -> Record:
        """A `Pair` called x is the two leaves `x` and `x_low`."""
        name = self.leaf_prefix + name
        return dict(zip((name, f"{name}_low"), value if isinstance(value, Pair) else [value]))

    def take(self, leaves: Record, name: str) -> Any:
        """Remove its own from these leaves, and put them together."""
        name = self.leaf_prefix + name
        high = leaves.pop(name, None) if self.optional else leaves.pop(name)
        return Pair(high, leaves.pop(f"{name}_low")) if f"{name}_low" in leaves else high


@dataclass(frozen=True)
class Plain(Field):
    """A JSON value of this type."""

    type: type
    among: Collection[Any] | None = None

    def write(self, value: Any, pickling: bool) -> Any:
        return value if self.type is object else self.type(value)

    def read(self, stored: Any, label: str, reading: Reading) -> Any:
        if not isinstance(stored, self.type) or stored not in (self.among or [stored]):
            raise ValueError(f"{label} cannot be {stored!r:.40}")
        return stored


@dataclass(frozen=True)
class Several(Field):
    """A list, whose length may be a named axis."""

    item: Field
    length: str = ""
    container: type = tuple  # in memory

    def write(self, value: Any, pickling: bool) -> Any:
        return [self.item.write(item, pickling) for item in value]

    def read(self, stored: Any, label: str, reading: Reading) -> Any:
        if self.length:
            reading.require(self.length, (len(stored),), label)
        return self.container(self.item.read(item, label, reading) for item in stored)


@dataclass(frozen=True)
class Pairs(Field):
    """A list of pairs, which is a dict in memory. Its keys are data, and not names of fields."""

    item: Field

    def write(self, value: Any, pickling: bool) -> Any:
        return [[key, self.item.write(item, pickling)] for key, item in value.items()]

    def read(self, stored: Any, label: str, reading: Reading) -> Any:
        return {key: self.item.read(item, label, reading) for key, item in stored}


@dataclass(frozen=True)
class Array(Field):
    """An array whose shape has named axes. A record holds real numbers in float64."""

    shape: str
    kind: str = "f"  # of NumPy's dtypes
    _: KW_ONLY
    among: type[IntEnum] | None = None
    below: str = ""  # the axis that its values index, with -1 for the last
    precise: bool = False  # whether memory holds it as a `Pair`

    def write(self, value: Any, pickling: bool) -> Any:
        high, low = value if isinstance(value, Pair) else (value, None)
        a = np.asarray(high, {"f": np.float64, "i": None, "b": bool}[self.kind])
        return a if low is None else np.asarray(a + np.asarray(low))

    def read(self, stored: Any, label: str, reading: Reading) -> Any:
        if self.always is not None:
            shape = sum((reading.axes[name] for name in self.shape.split()), ())
            stored = np.full(shape, self.always, float if self.kind == "f" else np.int32)
        reading.require(self.shape, stored.shape, label)
        if "D D" in self.shape and stored.shape[-1] > MAX_FEATURES:
            raise ValueError(f"{label} has {stored.shape[-1]:,} features")
        if stored.dtype.kind != self.kind:
            raise ValueError(f"{label} has the dtype {stored.dtype}")
        if self.among and not np.isin(stored, list(self.among)).all():
            raise ValueError(f"{label} has an unknown value")
        if self.below and ((stored < -1) | (stored >= reading.axes[self.below][0])).any():
            raise ValueError(f"{label} is out of range")
        return self.in_memory(stored, label, reading) if self.kind == "f" else stored

    def in_memory(self, a: np.ndarray, label: str, reading: Reading) -> np.ndarray | Pair:
        if reading.narrowing:
            size, limit = (
                abs(a[np.isfinite(a)]).max(initial=0),
                accuracy.limits(np.float32, 1).largest,
            )
            if size and not 1 / limit < size < limit:
                raise Float64Needed(f"In this file, {label} is beyond float32. Load it in float64.")
        high: Any = a.astype(reading.dtype, copy=False)
        if not self.precise:
            return high
        with np.errstate(invalid="ignore"):
            return Pair(high, None if high.dtype == np.float64 else (a - high).astype(high.dtype))


class RelativeError(Array):
    """The error of precise quantities, which narrowing adds to."""

    def in_memory(self, a: np.ndarray, label: str, reading: Reading) -> np.ndarray | Pair:
        least = accuracy.PAIR_EPS if reading.narrowing else 0
        return super().in_memory(np.asarray(np.maximum(a, least)), label, reading)


@dataclass(frozen=True)
class Schema:
    """The stored quantities of a class."""

    kind: str  # the name of its records, which never changes
    cls: type
    fields: Mapping[str, Field]  # by their stored names, in the order in which they are read
    # For a path of attributes, what makes that part from its own attributes. The path "" is the
    # value itself, which `cls` makes by default.
    makers: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    axes: Callable[[Record], Axes] = lambda record: {}  # those that no one array settles

    @property
    def recorded(self) -> dict[str, Field]:
        return {name: field for name, field in self.fields.items() if field.always is None}

    def record(self, value: Any, pickling: bool) -> Record:
        record: Record = {"kind": self.kind}
        for name, field in self.recorded.items():
            part = field.of(value, field.shown or field.held or name)
            record[name] = None if part is None else field.write(part, pickling)
        return record

    def from_record(self, record: Record, reading: Reading) -> Any:
        refuse_unknown(record, ["kind", *self.recorded], self.kind)
        reading.axes.update(self.axes(record))
        parts = dict.fromkeys(self.fields)
        for name, field in self.fields.items():
            stored, label = record.get(name), f"the {name} of its {self.kind}"
            if stored is not None or field.always is not None:
                parts[name] = field.read(stored, label, reading)
            elif not field.optional:
                raise ValueError(f"it lacks {label}")
        (d,), (k,) = (reading.axes.get(name, (1,)) for name in "DK")
        if not (d and k):
            raise ValueError(f"its {self.kind} has {d:,} features and {k:,} outputs")
        return self._made(parts)

    def leaves(self, value: Any) -> Record:
        """Nothing is computed."""
        leaves: Record = {"kind": self.kind}
        for name, field in self.fields.items():
            leaves |= field.leaves(field.of(value, field.held or name), name)
        return leaves

    def from_leaves(self, leaves: Record) -> Any:
        rest = dict(leaves)
        parts = {name: field.take(rest, name) for name, field in self.fields.items()}
        refuse_unknown(rest, ["kind"], self.kind)
        return self._made(parts)

    def _made(self, parts: Record) -> Any:
        attributes: dict[str, Record] = {path: {} for path in ("", *self.makers)}
        for name, part in parts.items():
            owner, _, attribute = (self.fields[name].held or name).rpartition(".")
            attributes[owner][attribute] = part
        for path in sorted(filter(None, self.makers), reverse=True):  # "a.b" before "a"
            owner, _, attribute = path.rpartition(".")
            attributes[owner][attribute] = self.makers[path](**attributes[path])
        return self.makers.get("", self.cls)(**attributes[""])


class PytreeSchema(Schema):
    """Of a result that holds JAX's arrays. Its record has a `dtype`, and its columns' `names`."""

    def record(self, value: Any, pickling: bool) -> Record:
        wide = any(leaf.dtype == np.float64 for leaf in jax.tree.leaves(value))
        extras = {
            "dtype": "float64" if wide else "float32",
            "names": columns.of_result(value) or None,
        }
        return super().record(value, pickling) | extras

    def from_record(self, record: Record, reading: Reading) -> Any:
        rest = dict(record)
        stored = np.dtype({"float32": np.float32, "float64": np.float64}[rest.pop("dtype")])
        dtype = stored if reading.wanted is None else reading.wanted
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise Float64Needed(
                f"This {self.kind} is float64, which JAX would round to float32. Switch on "
                'jax_enable_x64, or pass dtype="float32" to accept that.'
            )
        refuse_unknown(names := rest.pop("names", None) or {}, ("X", "y"), "list of names")
        names = {role: list(map(str, given)) for role, given in names.items() if given}
        reading = dataclasses.replace(reading, dtype=dtype, narrowing=dtype < stored)
        return columns.attach(jax.device_put(super().from_record(rest, reading)), names)


@dataclass(frozen=True)
class Part(Field):
    """A record inside another, of one of these kinds. The two share their named axes."""

    schemas: Sequence[Schema]
    batch: str | None = None  # a pytree's batch axes. It then shares only D and K

    def write(self, value: Any, pickling: bool) -> Any:
        return self._of_class(value).record(value, pickling)

    def _of_class(self, value: Any) -> Schema:
        return {schema.cls: schema for schema in self.schemas}[type(value)]

    def _of_kind(self, kind: str, label: str) -> Schema:
        schema = next((schema for schema in self.schemas if schema.kind == kind), None)
        if schema is None:
            raise LaterRelease(f"In this file, {label} is a {kind}")
        return schema

    def read(self, stored: Any, label: str, reading: Reading) -> Any:
        kind = Plain(str).read(stored["kind"], f"the kind of {label}", reading)
        schema = self._of_kind(kind, label)
        if self.batch is None:
            return schema.from_record(stored, reading)
        inner = Reading(reading.wanted)
        value = schema.from_record(stored, inner)
        reading.require(self.batch, inner.axes["*batch"], label)
        for name in inner.axes.keys() & {"D", "K"}:
            reading.require(name, inner.axes[name], label)
        return value


@dataclass(frozen=True)
class Inner(Part):
    """A pytree with the batch, the outputs and the dtype of its owner, but other features."""

    _: KW_ONLY
    features: str  # the owner's axis that counts those

    def read(self, stored: Any, label: str, reading: Reading) -> Any:
        axes = {name: reading.axes[name] for name in ("*batch", "K")}
        axes["D"] = reading.axes[self.features]
        return super().read(stored, label, Reading(np.dtype(reading.dtype), axes=axes))


class Inlined(Part):
    """A part that is no result itself. So its leaves are among its owner's, after its name."""

    def leaves(self, value: Any, name: str) -> Record:
        own = {} if value is None else self._of_class(value).leaves(value)
        return {f"{name}_{leaf}": a for leaf, a in own.items()}

    def take(self, leaves: Record, name: str) -> Any:
        names = [leaf for leaf in leaves if leaf.startswith(f"{name}_")]
        own = {leaf.removeprefix(f"{name}_"): leaves.pop(leaf) for leaf in names}
        return self._of_kind(own["kind"], f"the {name}").from_leaves(own) if own else None
