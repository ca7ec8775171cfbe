"""Flat byte views of whatever holds bytes."""

import collections.abc
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UsageError

type Buffer = bytes | bytearray | memoryview | NDArray[Any]
type ByteArray = NDArray[np.uint8]

ALIGNMENT = 64


def is_buffer(value: Any) -> bool:
    return isinstance(value, collections.abc.Buffer)


def byte_view(buffer: Buffer, *, writable: bool = False) -> memoryview:
    """View `buffer` as bytes in C order. One that is only read is copied if it is not contiguous."""
    if isinstance(buffer, np.ndarray):
        if buffer.dtype.hasobject:
            raise UsageError("an array of Python objects holds no bytes to transfer")
        if buffer.flags.c_contiguous or not writable:
            # The buffer protocol has no bfloat16, fp8 or datetime.
            buffer = np.ascontiguousarray(buffer).reshape(-1).view(np.uint8)
    try:
        view = memoryview(buffer)
    except TypeError, ValueError:
        raise UsageError(f"expected a contiguous buffer, not {type(buffer).__name__}") from None
    if writable and (view.readonly or not view.c_contiguous):
        raise UsageError("the buffer to fill must be writable and C-contiguous")
    if not view.nbytes:
        return memoryview(bytearray())
    return view.cast("B") if view.c_contiguous else memoryview(view.tobytes())


def scratch(size: int) -> memoryview:
    """Uninitialized memory."""
    return np.empty(size, np.uint8).data


def aligned_empty(size: int) -> ByteArray:
    padded = np.empty(size + ALIGNMENT, np.uint8)
    start = -padded.ctypes.data % ALIGNMENT
    return padded[start : start + size]


@functools.cache
def keep_freed_memory() -> None:
    """Spare a stream of buffers their page faults, which can cost as much as reading them.

    glibc gives free memory back once there is twice as much as the largest block it has unmapped, up to 32 MiB.
    """
    np.empty(31 << 20, np.uint8)


def copy_bytes(out: memoryview, data: memoryview) -> None:
    """Copy, letting other threads run meanwhile if there is much of it."""
    if len(data) < 1 << 16:
        out[:] = data
    else:
        np.frombuffer(out, np.uint8)[:] = np.frombuffer(data, np.uint8)


def slices(view: memoryview, size: int) -> Iterator[memoryview]:
    return (view[start : start + size] for start in range(0, len(view), size))


class Scatter:
    """Fills a sequence of buffers, in order, from chunks of any size."""

    def __init__(self, buffers: Sequence[memoryview]) -> None:
        self._buffers = iter(buffers)
        self._room = memoryview(bytearray())

    def feed(self, chunk: bytes | memoryview) -> None:
        data, room = memoryview(chunk), self._room
        while len(data) > len(room):
            room[:] = data[: len(room)]
            data, room = data[len(room) :], next(self._buffers)
        room[: len(data)] = data
        self._room = room[len(data) :]
