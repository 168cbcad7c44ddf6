"""`fit`, `learn` and `predict` for batches on the host or on disk."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from .._backend import padding
from .._base import inputs
from .._base.inputs import Input
from .._base.pytree import PyTree, require_one
from .._base.status import warn_once
from .._learning.learn import ScaleMode, learn, learn_from_summary, warn_if_certain
from .._learning.learned import Learned
from .._learning.noise.tails import checked
from .._model.eager import entry_point
from .._model.fit import condition, fit
from .._model.posterior import Posterior
from .._model.predict import predict
from .._model.predictive import Predictive
from .._model.prior import Prior
from .chunks import Plan, nbytes, over_batch
from .stream import summarize_ragged

Result = TypeVar("Result", Posterior, Learned)
Axes = Sequence[int | None]

# Padding rows copies the whole batch. Up to this many bytes, that costs far less than compiling.
_MAX_COPY = 2**22


@entry_point
def fit_batch(
    X: Input,
    y: Input,
    prior: Prior,
    sigma_y: Input,
    *,
    in_axes: Axes = (0, 0, None, None),
    noise_dof: Input | None = None,
    weights: Input | None = None,
    mask: Input | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
    mesh: Mesh | None = None,
) -> Posterior:
    """`fit` for each of B data sets, sent to the devices a chunk at a time.

    A bad member gets its status, and the call warns once.

    Args:
        X: An array or memmap `(B, N, D)`, or a list of B arrays `(N_i, D)`.
        y: `(B, N)` or `(B, N, K)`, or a list like X.
        prior: As in `fit`.
        sigma_y: As in `fit`.
        in_axes: The batch axis of X, y, prior and sigma_y, or None where all members share one.
        noise_dof: A scalar, or `(B,)`.
        weights: `(N,)` for all members, or with a batch axis where y has it, or a list like X.
        mask: Like `weights`.
        chunk_size: How many data sets to send at once.
        progress: Whether to show a progress bar. By default long work on a terminal has one.
        mesh: The devices to spread each chunk over.
    """
    plan, data = Plan(chunk_size, progress, mesh), (X, y, weights, mask)
    return _run((fit, condition), data, prior, sigma_y, noise_dof, in_axes, plan)


@entry_point
def learn_batch(
    X: Input,
    y: Input,
    prior: Prior | None = None,
    sigma_y: Input | None = None,
    *,
    in_axes: Axes = (0, 0, None, None),
    scale_mode: ScaleMode = "shared",
    noise_dof: Input | None = None,
    tails: str | float = "normal",
    weights: Input | None = None,
    mask: Input | None = None,
    blocks: Input | None = None,
    integrate: bool = True,
    optimizer: Any = None,
    max_steps: int | None = None,
    tol: float | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
    mesh: Mesh | None = None,
) -> Learned:
    """`learn` for each of B data sets alone. The arguments are those of `learn` and `fit_batch`.

    With heavy `tails`, a list of data sets is padded to the longest, and so are the `row_weights`.
    """
    plan, data = Plan(chunk_size, progress, mesh), (X, y, weights, mask)
    search = {"scale_mode": scale_mode, "optimizer": optimizer, "max_steps": max_steps, "tol": tol}
    search["tails"] = checked(tails)
    if search["tails"] != "normal" and _is_ragged(X, in_axes):
        data = _stacked(_members(data, in_axes))
    functions = learn, learn_from_summary
    model = prior, sigma_y, noise_dof
    search["blocks"] = None if blocks is None else tuple(np.ravel(blocks).tolist())
    learned = _run(functions, data, *model, in_axes, plan, integrate=integrate, **search)
    if scale_mode == "shared" and not integrate:
        warn_if_certain(learned, prior)
    return learned


@entry_point
def predict_batch(
    post: Posterior,
    X_new: Input,
    *,
    weights: Input | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
    mesh: Mesh | None = None,
) -> Predictive:
    """`predict` for each member of a batch: `X_new` is `(B, M, D)`, or `(M, D)` for all.

    `weights` is `(B, M)` or `(M,)`. The other options are those of `fit_batch`.
    """
    if not isinstance(post, Posterior):
        require_one("post", post, Posterior, "predict_batch")
    if len(post._batch_shape) != 1:
        raise ValueError(
            f"post must be a batch of shape (B,), got {post._batch_shape}. For one, use predict."
        )
    X_new, weights = _array("X_new", X_new), _array("weights", weights)
    arguments = {
        "post": (post, 0),
        "X_new": (X_new, _axis_if(X_new, 3)),
        "weights": (weights, _axis_if(weights, 2)),
    }
    each, same = _sorted(arguments)
    m = X_new.shape[-2] if X_new.ndim > 1 else 0
    made = 24 * m * len(post.status) * max(post._outputs, default=1)
    padded = made <= _MAX_COPY and _pad_rows(each, same, m, {"X_new": (2,), "weights": (1,)})
    result = over_batch(predict, each, same, Plan(chunk_size, progress, mesh))
    if padded:
        names = "mean", "scale", "latent_scale"
        parts = {name: padding.resized(getattr(result, name), m, 1) for name in names}
        result = dataclasses.replace(result, **parts)
    warn_once(result)
    return result


def _run(
    functions: tuple[Callable[..., Result], Callable[..., Result]],
    data: tuple[Input, ...],
    prior: Prior | None,
    sigma_y: Input | None,
    noise_dof: Input | None,
    in_axes: Axes,
    plan: Plan,
    **static: object,
) -> Result:
    """`functions` are the one for rows and the one for a summary."""
    if not isinstance(in_axes, tuple | list) or len(in_axes) != 4:
        raise ValueError(
            f"in_axes must give the batch axis of X, y, prior and sigma_y, got {in_axes!r}. "
            "The default is (0, 0, None, None)."
        )
    X_axis, y_axis, prior_axis, sigma_axis = in_axes
    if not isinstance(prior, Prior | None) or isinstance(noise_dof, bool):
        raise TypeError("prior must be a jaxblr.Prior, and noise_dof a number or None.")
    if prior is not None and bool(prior._batch_shape) != (prior_axis is not None):
        raise ValueError(
            f"prior has the batch shape {prior._batch_shape}, but in_axes[2] is {prior_axis}. "
            "Use 0 for a batch of priors, such as jax.vmap(Prior) makes, and None for one."
        )
    noise_dof = _array("noise_dof", noise_dof)
    arguments = {
        "prior": (prior, None if prior_axis is None else 0),
        "sigma_y": (_array("sigma_y", sigma_y), sigma_axis),
        "noise_dof": (noise_dof, _axis_if(noise_dof, 1)),
    }
    ragged = _is_ragged(data[0], in_axes)
    if ragged:
        arguments["summary"] = summarize_ragged(_members(data, in_axes), plan), 0
    else:
        X, y, weights, mask = map(_array, _NAMES, data)
        if X_axis is not None and X.ndim != 3:
            raise ValueError(
                f"X must have shape (data sets, rows, features), got {X.shape}. "
                "If all data sets share it, pass in_axes=(None, 0, None, None)."
            )
        axes = X_axis, y_axis, _axis_if(weights, 2, y_axis or 0), _axis_if(mask, 2, y_axis or 0)
        arguments |= zip(_NAMES, zip((X, y, weights, mask), axes))
    each, same = _sorted(arguments)
    if not ragged and X.ndim > 1:
        _drop_masked(
            each, same, {name: (a, arguments[name][1]) for name, a in zip(_NAMES[:3], data)}
        )
        n = (each | same)["X"].shape[-2]
        unmasked = (each | same)["mask"] is None
        masked = same | {"mask": np.ones(n, bool)} if unmasked else same
        if _pad_rows(each, masked, n, {"X": (2,), "y": (1, 2), "weights": (1,), "mask": (1,)}):
            same = masked
    of_rows, of_summary = functions
    result = over_batch(of_summary if ragged else of_rows, each, same, plan, **static)
    if (row_weights := getattr(result, "row_weights", None)) is not None:
        cut: dict[str, Any] = {"row_weights": padding.resized(row_weights, n, 1)}
        result = dataclasses.replace(result, **cut)
    warn_once(result)
    return result


_NAMES = "X", "y", "weights", "mask"


def _is_ragged(X: Input, in_axes: Axes) -> bool:
    mapped = isinstance(in_axes, tuple | list) and len(in_axes) == 4 and in_axes[0] is not None
    return mapped and isinstance(X, list | tuple)


def _stacked(members: list[tuple[Input, ...]]) -> tuple[Input, ...]:
    """X, y, weights and mask for data sets of any lengths, whose rows must be kept."""
    each = [inputs.rows(*member)[0] for member in members]
    if len(shapes := {(rows.X.shape[1], rows.y.shape[1:]) for rows in each}) > 1:
        raise ValueError(f"The data sets must have the same features and outputs, got {shapes}.")
    n = max(len(rows.X) for rows in each)

    def stack(name: str) -> np.ndarray:
        parts = ((getattr(rows, name), np.ones(len(rows.X), bool)) for rows in each)
        return np.stack([padding.resized(np.asarray(b if a is None else a), n) for a, b in parts])

    weighted = any(rows.weights is not None for rows in each)
    return stack("X"), stack("y"), stack("weights") if weighted else None, stack("mask")


def _drop_masked(each: dict, same: dict, given: dict[str, tuple[Input, int | None]]) -> None:
    """Take the rows that masked arrays hide out of the mask, in place."""
    for name, (value, axis) in given.items():
        if isinstance(value, list | tuple) and any(map(inputs.is_masked, value)):
            value = np.ma.stack(value)
        if not inputs.is_masked(value):
            continue
        value = np.moveaxis(value, axis, 0) if axis else value
        gaps, mask = inputs.masked_rows(value, 1 if axis is None else 2), (each | same)["mask"]
        if gaps is None:
            continue
        if mask is not None and mask.shape[-1:] != gaps.shape[-1:]:
            raise ValueError(f"mask must have the {gaps.shape[-1]} rows of {name}: {mask.shape}.")
        mask = ~gaps if mask is None else np.where(gaps, False, mask)
        same.pop("mask", None)
        (each if mask.ndim > 1 else same)["mask"] = mask


def _pad_rows(each: dict, same: dict, n: int, ndims: dict[str, tuple[int, ...]]) -> bool:
    """Lengthen a small batch's `n` rows with zeros, in place, so that lengths share a program.

    `ndims` says how many axes each array may have in one member. Arrays of a wrong shape are left
    alone, so that the error shows the shapes that the user gave.
    """
    places = [
        (arrays, name, axis)
        for axis, arrays in enumerate((same, each))
        for name in ndims
        if arrays.get(name) is not None
    ]
    right = all(a[k].ndim - axis in ndims[k] and a[k].shape[axis] == n for a, k, axis in places)
    if not right or nbytes([arrays[name] for arrays, name, _ in places]) > _MAX_COPY:
        return False
    for arrays, name, axis in places:
        arrays[name] = padding.resized(np.asarray(arrays[name]), padding.bucket(n), axis)
    return True


def _members(data: tuple[Input, ...], in_axes: Axes) -> list[tuple[Input, ...]]:
    size = len(data[0])
    if not size or tuple(in_axes[:2]) != (0, 0):
        raise ValueError(
            "A list X must hold at least one data set, and needs in_axes of 0 for X and y."
        )
    for name, value in zip(_NAMES, data):
        if value is not None and len(value) != size:
            raise ValueError(
                f"{name} must have an entry for each of the {size} in X, got {len(value)}."
            )
    return list(zip(*([None] * size if value is None else value for value in data)))


def _array(name: str, value: Input | None) -> Any:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        raise TypeError(f"{name} is being traced. Inside jit, use jax.vmap of the core function.")
    return None if value is None else inputs.without_gaps(name, inputs.array(name, value))


def _axis_if(a: np.ndarray | None, ndim: int, axis: int = 0) -> int | None:
    return axis if a is not None and a.ndim >= ndim else None


def _sorted(arguments: dict[str, tuple[PyTree, int | None]]) -> tuple[dict, dict]:
    """The arguments with their batch axis first, and those without one."""
    each, same = {}, {}
    for name, (value, axis) in arguments.items():
        if axis is None or value is None:
            same[name] = value
        elif hasattr(value, "ndim") and not -value.ndim <= axis < value.ndim:
            raise ValueError(f"in_axes maps axis {axis} of {name}, which has shape {value.shape}.")
        else:
            each[name] = np.moveaxis(value, axis, 0) if axis else value
    sizes = {name: len(jax.tree.leaves(value)[0]) for name, value in each.items()}
    if len(set(sizes.values())) != 1:
        raise ValueError(f"The batched arguments must have one batch size, got {sizes}.")
    return each, same
