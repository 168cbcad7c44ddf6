"""Find and load the compiled C++ library, and say which path a CPU call takes."""

import ctypes
import os
import warnings
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Literal

import jax
import jaxlib

TARGET, PARTITIONED_TARGET = "jaxblr", "jaxblr_partitioned"
INSTRUCTION_SETS = "baseline", "avx2", "avx512"  # in the order of `cpp/runtime/binding.cc`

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
    """Register the kernels on first use, so that a bad build can never break `import jax`."""
    wanted = os.environ.get("JAXBLR_BACKEND", "")
    if wanted not in ("", "native", "jax"):
        raise ValueError(f'JAXBLR_BACKEND must be "native" or "jax", or unset, got {wanted!r}.')
    if wanted == "jax":
        return None
    built = find_spec(f"{__package__}.kernels")
    try:
        library = _open(built)
    except OSError as error:
        message = (
            f"jaxblr's native kernels cannot be used: {error}. To build them, install a C++20 "
            "compiler and run `pip install --force-reinstall --no-deps --no-cache-dir` on jaxblr's "
            "source. To do without them, set JAXBLR_BACKEND=jax."
        )
        if wanted == "native":
            raise RuntimeError(message) from None
        if built:
            warnings.warn(f"{message} Until then the JAX path is used.", RuntimeWarning, 2)
        return None
    for name in TARGET, PARTITIONED_TARGET:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library.jaxblr_call), platform="cpu")
    jax.ffi.register_ffi_target_as_batch_partitionable(PARTITIONED_TARGET)
    return library


def _open(spec: ModuleSpec | None) -> ctypes.CDLL:
    if spec is None:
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
