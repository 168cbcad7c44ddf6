"""Find and load the compiled C++ library, and say which path a CPU call takes."""

import ctypes
import os
import sys
import warnings
from functools import cache
from importlib.util import find_spec
from typing import Literal

import jax
import jaxlib
import numpy as np
from jaxlib import lapack

TARGET, PARTITIONED_TARGET = "jaxblr", "jaxblr_partitioned"
INSTRUCTION_SETS = "baseline", "avx2", "avx512"  # in the order of `cpp/runtime/binding.cc`
_COMPILERS = {
    "darwin": "Apple's clang (`xcode-select --install`)",
    "win32": "Visual Studio's C++ Clang tools or MinGW-w64's g++",
}

# The tests set this to "jax" or to an instruction set. Compiled programs are cached by its value.
forced = jax.make_user_context(None)


def backend() -> Literal["native", "jax"]:
    """What a call on a CPU uses: `"native"` for the C++ kernels, or `"jax"`.

    The environment variable `JAXBLR_BACKEND` can ask for either, before the first call. By default
    the kernels are used if they were built. Other devices and `jax.export` always use JAX.
    """
    return "jax" if forced.value == "jax" or load() is None else "native"


@cache
def load() -> ctypes.CDLL | None:
    """The kernels, if they can and should be used. The first call settles that."""
    wanted = os.environ.get("JAXBLR_BACKEND", "")
    if wanted not in ("", "native", "jax"):
        raise ValueError(f'JAXBLR_BACKEND must be "native" or "jax", or unset, got {wanted!r}.')
    library = None if wanted == "jax" else _registered()
    if isinstance(library, str) and wanted == "native":
        raise RuntimeError(library)
    return None if isinstance(library, str) else library


@cache
def warn_if_missing() -> None:
    """Called when a kernel would have served, so that a GPU's or an export's user hears nothing."""
    if not os.environ.get("JAXBLR_BACKEND") and isinstance(reason := _registered(), str):
        warnings.warn(reason, RuntimeWarning, 2)


@cache
def _registered() -> ctypes.CDLL | str:
    """The library, once XLA knows of it, or else the message that says why not."""
    try:
        library = _open()
    except (OSError, AttributeError) as error:
        return (
            f"jaxblr's native kernels cannot be used: {error}. To build them, install "
            f"{_COMPILERS.get(sys.platform, 'GCC or clang')} for C++20, and run `pip install -v "
            "--force-reinstall --no-deps --no-cache-dir` on jaxblr's source. To use the slower JAX "
            "path without this message, set JAXBLR_BACKEND=jax."
        )
    for name in TARGET, PARTITIONED_TARGET:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library.jaxblr_call), platform="cpu")
    jax.ffi.register_ffi_target_as_batch_partitionable(PARTITIONED_TARGET)
    return library


def _open() -> ctypes.CDLL:
    if (spec := find_spec(f"{__package__}.kernels")) is None:
        raise OSError("they were not built")
    library = ctypes.CDLL(spec.origin)
    library.jaxblr_jaxlib_version.restype = ctypes.c_char_p
    built = library.jaxblr_jaxlib_version().decode()
    # A handler built on newer headers than the running jaxlib's stops JAX's whole CPU backend.
    if _release(built) > _release(jaxlib.__version__):
        raise OSError(f"they were built for jaxlib {built}, and this is {jaxlib.__version__}")
    return library


def _release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:3] if part.isdigit()]


def instruction_sets() -> tuple[str, ...]:
    """Those that both the library and this processor have, from the slowest to the fastest."""
    library = load()
    return INSTRUCTION_SETS[: library.jaxblr_instruction_sets()] if library else ()


def interrupt() -> None:
    """Make the kernels that are running give up."""
    if library := load():
        library.jaxblr_interrupt()


# A stored executable runs without being lowered, so whatever it calls must be ready beforehand.
# jaxlib looks up its LAPACK only in lowering, and would otherwise call a null address.
lapack.prepare_lapack_call("potrf_ffi", np.float64)
if os.environ.get("JAXBLR_BACKEND") != "jax":
    _registered()
