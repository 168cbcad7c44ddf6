"""Match the columns of data frames by name, from one call to the next.

The names are no part of a result's tree, so that results of frames and of arrays have one type.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import ArrayLike

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Names = dict[str, list[str]]  # of the columns of "X" and of "y", for each that was a frame

_ROLES = {"X": "X", "X_new": "X", "y": "y", "y_new": "y"}


class Named(np.ndarray):
    """An array made from a frame, with its names. What is computed from it has none."""

    columns: Sequence[str] = ()


def named(array: ArrayLike, names: Sequence[str]) -> Named:
    result = np.asarray(array).view(Named)
    result.columns = names
    return result


def by_name(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Give frames the order of a result among the arguments, and pass the names on."""
    parameters = list(inspect.signature(function).parameters)

    @wraps(function)
    def wrapped(*args: Any, **options: Any) -> Any:
        names: Names = {}
        for value in (*args, *options.values()):
            for role, held in of_result(value).items():
                if held != names.setdefault(role, held):
                    raise ValueError(
                        f"One result has the columns {names[role]} in {role}, and another {held}. "
                        "Select the same columns, in one order, before you summarise them."
                    )
        y = (dict(zip(parameters, args)) | options).get("y")
        leading = [in_order(name, value, names) for name, value in zip(parameters, args)]
        options = {name: in_order(name, value, names) for name, value in options.items()}
        if options.get("mask") is not None and "y" in names:
            options["mask"] = _mask_in_order(options["mask"], of_frame(y), names["y"])
        return attach(function(*leading, *args[len(leading) :], **options), names)

    return wrapped


def in_order(argument: str, value: Any, names: Names) -> Any:
    """A frame with the columns in `names`. If those are not known yet, they become its own."""
    if argument not in _ROLES:
        return value
    present = of_frame(value)
    if argument.endswith("_new") and not present:
        present = _of_row(value, names.get(_ROLES[argument], []))
    if not present:
        return value
    wanted = names.setdefault(_ROLES[argument], present)
    if present == wanted:
        return value
    if lacking := [name for name in wanted if present.count(name) != 1 or wanted.count(name) != 1]:
        raise ValueError(
            f"{argument} must have each column of the earlier rows once, but not so {lacking}: "
            f"it has {present}. Rename them, or pass np.asarray({argument}) to go by position."
        )
    if isinstance(value, Named):
        return value[:, [present.index(name) for name in wanted]]
    return value.select(wanted) if hasattr(type(value), "column_names") else value[wanted]


def _mask_in_order(mask: Any, given: list[str], wanted: list[str]) -> Any:
    """A mask for each output goes by its own names, or else lines up with y as it was `given`."""
    if set(wanted) <= set(of_frame(mask)):
        return in_order("y", mask, {"y": wanted})
    if given and given != wanted and np.shape(mask)[1:] == (len(given),):
        mask = mask if hasattr(mask, "take") and not of_frame(mask) else np.asarray(mask)
        return mask.take(np.array([given.index(name) for name in wanted]), axis=1)
    return mask


def of_frame(value: Any) -> list[str]:
    """The names in a frame of Arrow, pandas or Polars. Numbers are only positions."""
    for attribute in "column_names", "columns":
        if hasattr(type(value), attribute):
            names = list(getattr(value, attribute))
            return names if all(isinstance(name, str) for name in names) else []
    return []


def _of_row(value: Any, wanted: list[str]) -> list[str]:
    """The labels of a pandas Series, unless it is plainly a column and no row."""
    if not hasattr(type(value), "iloc") or value.ndim != 1:
        return []
    labels = list(value.index)
    is_row = len(labels) == len(wanted) or not set(wanted).isdisjoint(labels)
    return labels if is_row and all(isinstance(label, str) for label in labels) else []


def of_result(result: Any) -> Names:
    return result._names if hasattr(type(result), "_names") else {}


def attach(result: Result, names: Names | None) -> Result:
    """Name the columns of a new result, and of the posterior that it holds."""
    if names and hasattr(type(result), "_names"):
        vars(result)["_names"] = names
        attach(vars(result).get("posterior"), names)
    return result
