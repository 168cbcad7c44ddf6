"""Save and load results. `docs/files.md` describes the format."""

import json
import os
import shutil
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from . import records

FORMAT, VERSION = "jaxblr", 1


def save(path: str | os.PathLike[str], result: Any) -> None:
    """Write a prior, posterior, summary, learned result or group fit, or a batch, to one `.npz`.

    The file appears whole or not at all, under exactly the name given.
    """
    arrays: dict[str, Any] = {}

    def described(value: Any, name: str) -> Any:
        if isinstance(value, np.ndarray):
            arrays[name] = value
            return {"array": name}
        if isinstance(value, dict):
            return {key: described(v, f"{name}/{key}".lstrip("/")) for key, v in value.items()}
        return value

    header = {"format": FORMAT, "version": VERSION, "result": described(records.of(result), "")}
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Create it first.")
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            np.savez(file, allow_pickle=False, header=json.dumps(header), **arrays)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], *, dtype: Any = None) -> Any:
    """Read what `save` wrote, in the dtype that it had.

    A float64 result needs `jax_enable_x64`, or `dtype="float32"` to narrow it on purpose. A group
    fit is always float64, and needs neither.
    """
    if dtype is not None and np.dtype(dtype) not in (np.float32, np.float64):
        raise TypeError(f"dtype must be float32, float64 or None, got {np.dtype(dtype)}.")
    record = _read(path)
    try:
        if record["kind"] == "GroupFit":
            with jax.enable_x64(True):
                return records.group_fit(record)
        return records.result(record, dtype)
    except (KeyError, IndexError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: it lacks a part of the result ({error}).") from None


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    def filled(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return (
            archive[value["array"]]
            if "array" in value
            else {k: filled(v) for k, v in value.items()}
        )

    damage = zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError, RuntimeError
    with Path(path).open("rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            header = json.loads(str(archive["header"]))
            version = {FORMAT: header["version"]}[header["format"]]
            if version <= VERSION:
                return filled(header["result"])
        except (*damage, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is truncated or damaged, or was not written by jaxblr.save ({error})."
            ) from None
    raise ValueError(
        f"{path} has format version {version}, but this jaxblr reads up to {VERSION}. Upgrade it."
    )
