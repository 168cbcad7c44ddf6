"""Save and load results. `docs/files.md` describes the format."""

import io
import json
import math
import os
import shutil
import tokenize
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np
from narwhals.exceptions import NarwhalsError
from numpy.lib import format as npy

from . import migrations
from .kinds import PYTREES, TABLE_FITS
from .schema import VERSION, Float64Needed, LaterRelease, Part, Reading, Record, refuse_unknown

FORMAT = "jaxblr"
RESULT = Part([*PYTREES, *TABLE_FITS])
# `save` does not compress. A file that was compressed later may grow by this factor, and this much.
_MAX_GROWTH, _SPARE_BYTES = 16, 2**22
# What reading a damaged archive, array header or JSON text can raise.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, OverflowError),
    *(tokenize.TokenError, SyntaxError, KeyError, TypeError, ValueError),
)


def save(path: str | os.PathLike[str], result: Any) -> None:
    """Write a prior or a result, batched or not, to one `.npz`.

    The file appears whole or not at all, under exactly the name given.
    """
    if type(result) not in [schema.cls for schema in RESULT.schemas]:
        kinds = ", ".join(schema.kind for schema in RESULT.schemas)
        raise TypeError(
            f"save(path, result) takes one of {kinds} as its second argument, got "
            f"{type(result).__name__}."
        )
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(result)):
        raise TypeError("save needs values, but the result is being traced. Call it outside jit.")
    arrays: dict[str, np.ndarray] = {}

    def described(value: Any, name: str) -> Any:
        if isinstance(value, np.ndarray):
            arrays[name] = value
            return {"array": name}
        if isinstance(value, dict):
            return {key: described(v, f"{name}/{key}".lstrip("/")) for key, v in value.items()}
        if isinstance(value, list):
            return [described(v, f"{name}/{i}") for i, v in enumerate(value)]
        return value

    record = RESULT.write(result, pickling=False)
    header = {"format": FORMAT, "version": VERSION, "result": described(record, "")}
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Create it first.")
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            _write(file, {"header": np.array(json.dumps(header)), **arrays})
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], *, dtype: Any = None) -> Any:
    """Read what `save` wrote, in the dtype that it had.

    A float64 result needs `jax_enable_x64`, or `dtype="float32"` to narrow it on purpose. A fit
    of a table is always float64, and needs neither.
    """
    if dtype is not None and np.dtype(dtype) not in (np.float32, np.float64):
        raise TypeError(f"dtype must be float32, float64 or None, got {np.dtype(dtype)}.")
    with Path(path).open("rb") as file:
        try:
            version, record = _read(file)
        except LaterRelease as error:
            raise ValueError(f"{path}: {error}") from None
        except _DAMAGE as error:
            raise ValueError(
                f"{path} is truncated or damaged, or was not written by jaxblr.save ({error})."
            ) from None
    try:
        reading = Reading(None if dtype is None else np.dtype(dtype))
        return RESULT.read(migrations.current(record, version), "the result", reading)
    except (LaterRelease, Float64Needed) as error:
        raise ValueError(f"{path}: {error}") from None
    except (LookupError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: it lacks a part of the result ({error}).") from None
    except (TypeError, ValueError, OverflowError, OSError, NarwhalsError) as error:
        raise ValueError(f"{path} is damaged: {error}.") from None


def _write(file: IO[bytes], arrays: dict[str, np.ndarray]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                npy.write_array(entry, array, allow_pickle=False)


def _read(file: IO[bytes]) -> tuple[int, Record]:
    """The version of a file, and its record."""
    size, archive = os.fstat(file.fileno()).st_size, zipfile.ZipFile(file)
    limit = room = _MAX_GROWTH * size + _SPARE_BYTES

    def array(name: str) -> np.ndarray:
        nonlocal room
        info = archive.getinfo(f"{name}.npy")
        if info.compress_size > size:
            raise ValueError(f"{name} claims more bytes than the file has")
        # Of the methods of compression, Python bounds the output of deflate alone.
        room -= info.file_size
        if room < 0 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(
                f"{name} would unpack to {info.file_size:,} bytes, and a file may use only deflate "
                f"and grow at most {_MAX_GROWTH} times. If you compressed it yourself, undo that: "
                "np.savez(new, **np.load(old))"
            )
        with archive.open(info) as entry:
            values = _array(entry.read(info.file_size), name)
        if max(values.shape, default=0) > limit:  # an empty array's other axes cost no bytes
            raise ValueError(f"{name} claims the shape {values.shape}")
        return values

    def filled(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(filled, value))
        if not isinstance(value, dict):
            return value
        if "array" in value:
            refuse_unknown(value, ["array"], "array")
            return array(value["array"])
        return {key: filled(v) for key, v in value.items()}

    header = json.loads(str(array("header")))
    version = {FORMAT: header["version"]}[header["format"]]
    if type(version) is not int or version < 1:
        raise ValueError(f"its version is {version!r}")
    migrations.require_readable(version)
    refuse_unknown(header, ("format", "version", "result"), "header")
    return version, filled(header["result"])


def _array(data: bytes, name: str) -> np.ndarray:
    """One entry. NumPy allocates whatever size an entry claims, so the claim is checked first."""
    entry = io.BytesIO(data)
    short = npy.read_magic(entry) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(entry)
    if math.prod(shape) * max(dtype.itemsize, 1) != len(data) - entry.tell():
        raise ValueError(f"{name} claims the shape {shape}, which does not match its size")
    entry.seek(0)
    return npy.read_array(entry, allow_pickle=False)
