"""Let `flax.serialization` store the results that are pytrees.

A state dict holds the version, and the leaves of a pickle under the same names. Flax restores it
into a target, which must have the same shapes and dtypes.
"""

import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .._base import columns
from .._base.pair import Pair
from .._base.pytree import Batchable, PyTree, for_every_result_type
from . import migrations
from .kinds import PYTREES
from .pickles import _to_jax
from .schema import VERSION, Record

_SCHEMAS = {schema.cls: schema for schema in PYTREES}


def to_state_dict(result: Batchable) -> Record:
    state = {"version": VERSION, **_named(result)}
    if names := columns.of_result(result):
        state["names"] = {role: _named(given) for role, given in names.items()}
    return state


def from_state_dict(target: Batchable, state: Record) -> Batchable:
    kind = type(target).__name__
    if not isinstance(state, dict) or "version" not in state:
        raise ValueError(f"The target is a {kind}, but what was stored there is no jaxblr result.")
    state = dict(state)
    migrations.require_readable(int(state.pop("version")))
    names = state.pop("names", {})
    names = {role: [given[str(i)] for i in range(len(given))] for role, given in names.items()}

    # Each leaf gets a stand-in of its own, by which it is found again among the names.
    slots, structure = jax.tree.flatten(jax.tree.map(_stand_in, target))
    wanted, stored = dict(_paths(_named(jax.tree.unflatten(structure, slots)))), dict(_paths(state))
    if difference := _difference(stored, wanted):
        raise ValueError(
            f"What was stored does not match the target {kind}: {difference}. Make the target as "
            "the stored result was made, with the same shapes, dtype and kind of prior and noise."
        )
    leaves = {id(slot): stored[path] for path, slot in wanted.items()}
    result = jax.tree.unflatten(structure, [_restored(leaves[id(slot)], slot) for slot in slots])
    return columns.attach(result, names)


def _named(node: PyTree) -> Any:
    """Nested dicts of the leaves: by a schema's names, or without one by those in memory."""
    if jax.tree_util.all_leaves([node]):
        return node
    if schema := _SCHEMAS.get(type(node)):
        children = {name: a for name, a in schema.leaves(node).items() if not name.endswith("kind")}
    else:
        children = {}
        for path, child in jax.tree.leaves_with_path(node, lambda other: other is not node):
            name = jax.tree_util.keystr(path, simple=True).lstrip("_")
            children |= zip((name, f"{name}_low"), child if isinstance(child, Pair) else [child])
    return {name: _named(child) for name, child in children.items() if child is not None}


def _paths(state: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in state.items():
        if isinstance(value, dict):
            yield from _paths(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


def _stand_in(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=getattr(leaf, "weak_type", False))


def _difference(stored: Record, wanted: Record) -> str | None:
    for path, expected in wanted.items():
        if path not in stored:
            continue
        if not isinstance(expected, jax.ShapeDtypeStruct):  # it is part of the tree's structure
            if stored[path] != expected:
                return f"its {path} is {stored[path]}, and the target's {expected}"
            continue
        found = stored[path] if hasattr(stored[path], "dtype") else np.asarray(stored[path])
        if found.shape != expected.shape:
            return f"its {path} has the shape {found.shape}, and the target's {expected.shape}"
        if found.dtype != expected.dtype:
            return f"its {path} is {found.dtype}, and the target's {expected.dtype}"
    if odd := sorted(stored.keys() ^ wanted.keys()):
        return f"only one of them has {', '.join(odd[:5])}"
    return None


def _restored(leaf: Any, slot: jax.ShapeDtypeStruct) -> Any:
    """On a device, unless JAX would round it."""
    on_host = isinstance(leaf, np.ndarray | np.generic)
    if not on_host or jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
        return leaf
    return _to_jax(np.asarray(leaf), slot.weak_type)


class _FlaxWatcher:
    """Registers the results once Flax has been imported, whether before jaxblr or after.

    Flax is optional and slow to import, and knows only the types in its registry. Python shows
    each import to the finders in `sys.meta_path`. This one finds nothing, but it sees Flax go on
    to the modules that follow its registry.
    """

    waiting = True

    def find_spec(self, *_: object, **__: object) -> None:
        module = sys.modules.get("flax.serialization") if self.waiting else None
        if register := getattr(module, "register_serialization_state", None):
            self.waiting = False
            for_every_result_type(lambda cls: register(cls, to_state_dict, from_state_dict, True))


_watcher = _FlaxWatcher()
_watcher.find_spec()
if _watcher.waiting:
    sys.meta_path.insert(0, _watcher)
