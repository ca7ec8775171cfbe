"""The bytes to save for an array: its own memory where that is possible, or bounded copies."""

import ctypes
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime.buffers import byte_view
from ..runtime.limits import MiB
from .dtypes import DType, of_array
from .strided import View, copy_array, slabs

PIECE = 2 * MiB


@dataclass(frozen=True)
class Produced:
    """Bytes that are made piece by piece, in a worker thread."""

    nbytes: int
    pieces: Callable[[], Iterator[bytes | bytearray]]


type Payload = memoryview | Produced


@dataclass(eq=False)
class Deferred:
    """A tensor that is saved without ever being whole in memory. A `bare` one stands for a storage."""

    payload: Produced
    view: View
    requires_grad: bool = False
    device: str = "cpu"
    bare: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    @property
    def dtype(self) -> str:
        return self.view.dtype.name

    @property
    def nbytes(self) -> int:
        return self.view.nbytes


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, getattr(torch, "Tensor", ()))


@functools.lru_cache(maxsize=1024)
def _memory_type(size: int) -> Any:
    return type("Memory", (ctypes.c_ubyte * size,), {"__slots__": ("owner",)})


def memory_at(address: int, size: int, owner: object) -> memoryview:
    """A view of raw memory that keeps `owner` alive."""
    if not size:
        return memoryview(bytearray())
    memory = _memory_type(size).from_address(address)
    memory.owner = owner
    return memoryview(memory).cast("B")


def dense_payload(array: NDArray[Any], dtype: DType) -> Payload:
    """The array's elements in C order and the host's byte order."""
    if array.flags.c_contiguous and array.dtype.isnative:
        return byte_view(array)

    def pieces() -> Iterator[bytearray]:
        for index in slabs(array.shape, PIECE // dtype.size):
            piece = bytearray((slab := array[index]).nbytes)
            copy_array(np.ndarray(slab.shape, dtype.numpy, piece), slab)
            yield piece

    return Produced(array.nbytes, pieces)


def place_arrays(arrays: Iterable[NDArray[Any]]) -> dict[int, tuple[Payload, View]]:
    """A storage and a view of it for each array, by `id`. Arrays that overlap in memory share a storage."""
    placed: dict[int, tuple[Payload, View]] = {}
    by_dtype: dict[DType, list[tuple[int, int, NDArray[Any], View]]] = defaultdict(list)
    for array in {id(array): array for array in arrays}.values():
        dtype = of_array(array)
        if dtype is None:
            continue
        size = dtype.size
        if not array.size or not array.dtype.isnative or any(step < 0 or step % size for step in array.strides):
            placed[id(array)] = dense_payload(array, dtype), View.dense(dtype, array.shape)
            continue
        view = View(dtype, 0, array.shape, tuple([step // size for step in array.strides]))
        start = array.__array_interface__["data"][0]
        length = array.nbytes if array.flags.c_contiguous else view.byte_range()[1]
        by_dtype[dtype].append((start, start + length, array, view))
    for dtype, extents in by_dtype.items():
        for start, end, members in _overlapping(extents):
            # A column of a large matrix is saved alone, rather than with all that lies between its elements.
            dense = end - start <= sum([array.nbytes for _, _, array, _ in members])
            if dense and not any((at - start) % dtype.size for at, _, _, _ in members):
                payload = memory_at(start, end - start, members)
                for at, _, array, view in members:
                    view.offset = (at - start) // dtype.size
                    placed[id(array)] = payload, view
            else:
                for _, _, array, _ in members:
                    placed[id(array)] = dense_payload(array, dtype), View.dense(dtype, array.shape)
    return placed


def _overlapping(extents: list[Any]) -> Iterator[tuple[int, int, list[Any]]]:
    extents.sort(key=lambda extent: extent[0])
    start, end, members = extents[0][0], extents[0][1], [extents[0]]
    for extent in extents[1:]:
        if extent[0] >= end:
            yield start, end, members
            start, members = extent[0], []
        end = max(end, extent[1])
        members.append(extent)
    yield start, end, members


def copy_payload(payload: Payload, out: memoryview) -> None:
    position = 0
    for piece in [payload] if isinstance(payload, memoryview) else payload.pieces():
        np.frombuffer(out, np.uint8)[position : position + len(piece)] = np.frombuffer(piece, np.uint8)
        position += len(piece)
