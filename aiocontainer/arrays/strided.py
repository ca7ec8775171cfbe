"""The geometry of a tensor within its storage. Offsets and strides count elements, and are never negative."""

import itertools
import math
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UsageError
from .dtypes import DType

type Shape = tuple[int, ...]
type Box = tuple[slice, ...]

_TILE = 256


def row_major(shape: Shape) -> Shape:
    stride, step = [], 1
    for length in reversed(shape):
        stride.append(step)
        step *= length or 1
    return tuple(reversed(stride))


class View:
    """`conj` and `neg` say that the stored values must still be conjugated or negated."""

    __slots__ = ("conj", "dtype", "neg", "offset", "shape", "stride")

    def __init__(
        self, dtype: DType, offset: int, shape: Shape, stride: Shape, conj: bool = False, neg: bool = False
    ) -> None:
        self.dtype, self.offset, self.shape, self.stride = dtype, offset, shape, stride
        self.conj, self.neg = conj, neg

    @classmethod
    def dense(cls, dtype: DType, shape: Shape) -> View:
        return View(dtype, 0, shape, row_major(shape))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    @property
    def contiguous(self) -> bool:
        expected = row_major(self.shape)
        return self.stride == expected or all(
            length == 1 or actual == wanted
            for length, actual, wanted in zip(self.shape, self.stride, expected, strict=True)
        )

    def byte_range(self) -> tuple[int, int]:
        """From the first byte that it uses to the end of the last."""
        if 0 in self.shape:
            return 0, 0
        reach = sum((length - 1) * step for length, step in zip(self.shape, self.stride, strict=True))
        return self.offset * self.dtype.size, (self.offset + reach + 1) * self.dtype.size

    def moved(self, offset: int, shape: Shape, stride: Shape) -> View:
        return View(self.dtype, offset, shape, stride, self.conj, self.neg)

    def select(self, index: Any) -> View:
        """The part that numpy's basic indexing gives."""
        parts = index if isinstance(index, tuple) else (index,)
        for part in parts:
            basic = part is None or part is ... or isinstance(part, slice | Integral)
            if not basic or isinstance(part, bool) or (isinstance(part, slice) and (part.step or 1) < 0):
                raise UsageError(f"an index holds integers, forward slices, None and ...; not {part!r}")
        # Lets numpy do the arithmetic, on an array whose elements are never touched.
        ghost = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), self.shape, self.stride)
        try:
            chosen = ghost[parts if ... in parts else (*parts, ...)]
        except (IndexError, TypeError, ValueError) as error:
            raise UsageError(f"the index does not fit shape {self.shape}: {error}") from None
        return self.moved(self.offset + chosen.ctypes.data - ghost.ctypes.data, chosen.shape, chosen.strides)

    def over(self, buffer: memoryview | NDArray[Any]) -> NDArray[Any]:
        """As a numpy view of `buffer`, without `conj` and `neg`."""
        size = self.dtype.size
        offset = 0 if 0 in self.shape else self.offset * size
        return np.ndarray(self.shape, self.dtype.numpy, buffer, offset, [step * size for step in self.stride])

    def within(self, start: int, size: int) -> Iterator[tuple[Box, View]]:
        """The boxes of elements that lie in `size` bytes from `start`, each with its view of those bytes."""
        if 0 in self.shape:
            return
        first, count = start // self.dtype.size, size // self.dtype.size
        pending = [(self.offset - first, (0,) * len(self.shape), self.shape)]
        while pending:
            offset, corner, shape = pending.pop()
            reaches = [(length - 1) * step for length, step in zip(shape, self.stride, strict=True)]
            last = offset + sum(reaches)
            if last < 0 or offset >= count:
                continue
            if offset >= 0 and last < count:
                box = tuple(slice(at, at + length) for at, length in zip(corner, shape, strict=True))
                yield box, self.moved(offset, shape, self.stride)
                continue
            # Cut the outermost axis into the rows before, inside and after; halving ends any overlap.
            axis = max((axis for axis, reach in enumerate(reaches) if reach), key=self.stride.__getitem__)
            step, length = self.stride[axis], shape[axis]
            row_last = last - reaches[axis]
            edges = (
                -(row_last // step),
                -(offset // step),
                -((row_last - count) // step),
                -((offset - count) // step),
            )
            cuts = sorted({edge for edge in edges if 0 < edge < length}) or [length // 2]
            for low, high in zip([0, *cuts], [*cuts, length], strict=True):
                pending.append(
                    (
                        offset + low * step,
                        _with(corner, axis, corner[axis] + low),
                        _with(shape, axis, high - low),
                    )
                )


def _with(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def slabs(shape: Shape, most: int) -> Iterator[tuple[Any, ...]]:
    """Indices that cover an array in C order, with at most `most` elements each."""
    inner = math.prod(shape[1:])
    if math.prod(shape) <= most:
        yield (...,)
    elif inner <= most:
        rows = most // inner
        yield from ((slice(row, row + rows),) for row in range(0, shape[0], rows))
    else:
        yield from ((row, *rest) for row in range(shape[0]) for rest in slabs(shape[1:], most))


def resolve_bits(view: View, array: NDArray[Any]) -> NDArray[Any]:
    if view.conj:
        array = np.conj(array)
    return np.negative(array) if view.neg else array


def copy_array(out: NDArray[Any], source: NDArray[Any]) -> None:
    """`np.copyto`, but several times as fast where one matrix is stored by rows and the other by columns."""
    if out.ndim == 2 and out.strides[0] < out.strides[1]:
        out, source = out.T, source.T
    if out.ndim != 2 or min(out.shape) < 16 or source.strides[0] >= source.strides[1]:
        return np.copyto(out, source, casting="unsafe")
    # Columns that lie a power of two apart evict one another from the cache, so each tile is first spaced out.
    rows, columns = min(out.shape[0], _TILE), min(out.shape[1], _TILE)
    spaced = np.empty((columns, rows + 64 // source.itemsize), source.dtype).T
    for row, column in itertools.product(range(0, out.shape[0], rows), range(0, out.shape[1], columns)):
        box = slice(row, row + rows), slice(column, column + columns)
        tile = spaced[: out.shape[0] - row, : out.shape[1] - column][:rows]
        tile[...] = source[box]
        np.copyto(out[box], tile, casting="unsafe")
