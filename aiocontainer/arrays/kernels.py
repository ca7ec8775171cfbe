"""Compiles loops over wire bytes. Importing this imports numba, so do it late and off the loop.

Kernels allocate nothing and have no bounds checks, so each checks its own lengths. `NUMBA_BOUNDSCHECK=1`, with an
empty `NUMBA_CACHE_DIR`, turns a missed one into an `IndexError`.
"""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np

from ..runtime.buffers import ByteArray

# Without the runtime, passing an array to a helper costs no atomic reference count.
_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy"}
_compile: Any = numba.njit

#: Casts an index. An unsigned one skips the test for counting from the end, which keeps loops from vectorizing.
at: Any = np.uint64


def kernel[F: Callable[..., Any]](function: F) -> F:
    """An entry point: it runs without the GIL, and is cached on disk."""
    try:
        return cast(F, _compile(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        return cast(F, _compile(**_OPTIONS)(function))


def helper[F: Callable[..., Any]](function: F) -> F:
    """A part of kernels, compiled into each."""
    return cast(F, _compile(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


def inner_loop[F: Callable[..., Any]](function: F) -> F:
    """A part of kernels that stays a function, so that its loop has the registers to itself."""
    return cast(F, _compile(no_cpython_wrapper=True, **_OPTIONS)(function))


@helper
def load64(data: ByteArray, position: int) -> Any:
    """Eight bytes as a little-endian uint64. The compiler makes one load of it."""
    first = at(position)
    word = at(0)
    for index in range(8):
        word |= at(data[first + at(index)]) << at(8 * index)
    return word


@helper
def copy(out: ByteArray, position: int, data: ByteArray, start: int, size: int) -> None:
    for index in range(size):
        out[at(position + index)] = data[at(start + index)]
