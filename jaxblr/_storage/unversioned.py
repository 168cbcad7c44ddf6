"""What the results that jaxblr 0.1.0 stored need, and nothing else.

The unversioned pickles name private classes. Stand-ins for them translate the state that each had
into the fields of a pickle of version 2, from which `migrations` goes on.
"""

import contextlib
import dataclasses
import sys
import threading
import types
import weakref
from collections import namedtuple
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

Fields = dict[str, Any]

Pair = namedtuple("Pair", "high low")
Rest = namedtuple("Rest", "cross rss")
Columns = namedtuple("Columns", "y x by weights intercept")
Seen = namedtuple("Seen", "data origin heaviest")
# `totals` holds rss (K,), magnitude (K,), the count of rows and the sum of their log weights.
State = namedtuple("State", "factor mean totals")

PAIRED_LEAVES = 10  # of a float32 layer, whose state has low parts; a float64 layer has 7
_PAIR_ERROR = 2.0**-46
_outermost = threading.local()


def _derived(function: Callable[[Any], Any], leaf: Any) -> Any:
    """Apply a function to a leaf. One that is no array, such as an axis of `vmap`, is passed on."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.eval_shape(function, leaf)
    if isinstance(leaf, np.ndarray | np.generic):
        return np.asarray(function(leaf))
    return function(leaf) if isinstance(leaf, jax.Array) else leaf


def _flat(**parts: Any) -> Fields:
    pairs = {name: part for name, part in parts.items() if isinstance(part, Pair)}
    return parts | {n + end: a for n, pair in pairs.items() for end, a in zip(("", "_low"), pair)}


def _prior(old: Fields) -> Fields:
    return _flat(mean=old["mean"], scale=old["scale"], root=old["_root"], scalar=not old["_ndim"])


def _summary(old: Fields) -> Fields:
    names = "R", "z", "residual", "count", "log_weight", "outputs"
    paired = old["_count"].low is not None
    cross, rss = (Pair(a, filled(a, 0) if paired else None) for a in old["_slack"])
    error = filled(old["_count"].high, _PAIR_ERROR * paired)
    same = {name: old[f"_{name}"] for name in names}
    return _flat(**same, cross=cross, rss=rss, error=error, status=old["status"])


def filled(like: Any, value: float) -> Any:
    return _derived(lambda a: (jnp if isinstance(a, jax.Array) else np).full_like(a, value), like)


def repeated(leaf: Any, k: int) -> Any:
    """K copies along a new last axis."""
    return _derived(lambda a: a[..., None].repeat(k, -1), leaf)


def _posterior(old: Fields) -> Fields:
    factor, mean, totals = old["_state"]
    k = lambda a: a.shape[-1] // 2 - 1
    part = lambda function: Pair(*(_derived(function, a) for a in totals))
    return _flat(
        packed_R=factor,
        mean=mean,
        rss=part(lambda a: a[..., : k(a)]),
        magnitude=_derived(lambda a: a[..., k(a) : -2], totals.high),
        count=part(lambda a: a[..., -2]),
        offset=part(lambda a: a[..., -1:].repeat(k(a), -1) / 2),
        prior_scale=old["_prior_scale"],
        basis=old["_prior_root"],
        sigma_y=old["_sigma"],
        noise_dof=old["_noise_dof"],
        log_evidence=old["log_evidence_per_output"],
        status=old["status"],
        integrated=False,
    )


def _public(old: Fields) -> Fields:
    return {name.lstrip("_"): part for name, part in old.items()}


def _group_fit(old: Fields) -> Fields:
    parts = {"learned": old["_learned"], "columns": old["_columns"]._asdict()}
    parts |= {"bare_labels": old["_bare_labels"], "rows": old["_n_rows"]}
    return parts | {"key_table": old["_keys"].to_native()}


class _StandIn:
    """Pickle creates this, reads its arrays, and sets its state. It then becomes today's result.

    Without x64, JAX rounds a float64 array as it is read. So x64 is on in this thread from the
    creation of the outermost stand-in until its state is set, or a failed load discards it.
    """

    translate: ClassVar[Callable[[Fields], Fields]]
    build: ClassVar[Callable[[str, Fields], Any]]
    x64: bool  # the caller's setting
    close: Callable[[], Any]

    def __new__(cls) -> "_StandIn":
        self, scope = super().__new__(cls), contextlib.ExitStack()
        if not hasattr(_outermost, "x64"):
            _outermost.x64 = jax.enable_x64.value
            scope.callback(vars(_outermost).clear)
            scope.enter_context(jax.enable_x64(True))
        self.x64, self.close = _outermost.x64, weakref.finalize(self, scope.close)
        return self

    def __setstate__(self, state: Fields) -> None:
        try:
            fields = type(self).translate(state)
        finally:
            self.close()
        with jax.enable_x64(self.x64):
            result = _StandIn.build(type(self).__name__, fields)
        self.__dict__ = vars(result)
        self.__class__ = type(result)


def install(build: Callable[[str, Fields], Any], status: type) -> None:
    """Make the released module names importable. `build(kind, fields)` makes a result."""
    _StandIn.build = build

    def stand_in(kind: str, translate: Callable[[Fields], Fields]) -> Any:
        return type(kind, (_StandIn,), {"translate": translate})

    posterior = stand_in("Posterior", _posterior)
    # A layer's pickle holds a tree definition, which opens only if its classes are registered.
    jax.tree_util.register_dataclass(dataclasses.dataclass(posterior, init=False, eq=False), [], [])
    modules: dict[str, list[Any]] = {
        "_prior": [stand_in("Prior", _prior)],
        "_summary": [stand_in("Summary", _summary)],
        "_posterior": [posterior, State],
        "_predictive": [stand_in("Predictive", _public)],
        "_learned": [stand_in("Learned", _public), stand_in("Pooled", _public)],
        "_status": [status],
        "_kernels": [],
        "_kernels.pair": [Pair],
        "_kernels.triangle": [Rest],
        "_host": [],
        "_host.group_fit": [stand_in("GroupFit", _group_fit)],
        "_host.table": [Columns],
        "_host.seen": [Seen],
    }
    for name, classes in modules.items():
        module = sys.modules[f"jaxblr.{name}"] = types.ModuleType(f"jaxblr.{name}")
        vars(module).update({cls.__name__: cls for cls in classes})


def from_checkpoint(leaves: Sequence[Any]) -> Fields:
    """The fields, in version 2, of the posterior that a Flax layer holds as these leaves."""
    *state, scale, sigma, evidence, status = leaves
    highs, lows = (state[::2], state[1::2]) if len(leaves) == PAIRED_LEAVES else (state, [None] * 3)
    old = {"_state": State(*map(Pair, highs, lows)), "_prior_root": None, "_noise_dof": None}
    old |= {"_prior_scale": scale, "_sigma": sigma}
    return _posterior(old | {"log_evidence_per_output": evidence, "status": status})


def to_checkpoint(fields: Fields, paired: bool) -> list[Any]:
    """Undo `from_checkpoint`. In a layer all outputs have the same offset."""

    def state(end: str, magnitude: Any) -> list[Any]:
        rss, count, offset = (fields[name + end] for name in ("rss", "count", "offset"))
        totals = jnp.concatenate([rss, magnitude, count[..., None], 2 * offset[..., :1]], -1)
        return [fields["packed_R" + end], fields["mean" + end], totals]

    leaves = state("", fields["magnitude"])
    if paired:
        lows = state("_low", jnp.zeros_like(fields["magnitude"]))
        leaves = [a for pair in zip(leaves, lows) for a in pair]
    return leaves + [fields[name] for name in ("prior_scale", "sigma_y", "log_evidence", "status")]
