"""How the shards of a tensor cover it, and which of them a view of it needs. No I/O."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...arrays.strided import Box, Shape, View, row_major
from ...errors import FormatError, LimitError
from ..nodes import StorageRef, TensorRef

_MOST_CELLS_PER_TILE = 1024


class Tile(NamedTuple):
    corner: Shape
    shape: Shape


class Stored(NamedTuple):
    """Where a shard or a value lies. `file` is relative to the folder."""

    file: str
    offset: int
    size: int


def check_cover(key: str, shape: Shape, tiles: Sequence[Tile]) -> None:
    """Each element must be in exactly one of `tiles`, none of which is empty."""
    for tile in tiles:
        same_rank = len(tile.corner) == len(tile.shape) == len(shape)
        if not same_rank or any(at + length > limit for at, length, limit in zip(*tile, shape, strict=True)):
            raise FormatError(f"a shard of shape {tile.shape} at {tile.corner} is outside shape {shape}", record=key)
    if len(tiles) > 1:
        _refuse_overlap(key, tiles)
    if lacking := math.prod(shape) - sum(math.prod(tile.shape) for tile in tiles):
        raise FormatError(f"the shards leave {lacking} elements of shape {shape} uncovered", record=key)


def _refuse_overlap(key: str, tiles: Sequence[Tile]) -> None:
    """Paints the tiles on the grid that their edges make, which for a device mesh has one cell for each."""
    extents = [[(at, at + length) for at, length in zip(*tile, strict=True)] for tile in tiles]
    edges = [sorted({edge for extent in axis for edge in extent}) for axis in zip(*extents, strict=True)]
    cells = [len(axis) - 1 for axis in edges]
    if math.prod(cells) > _MOST_CELLS_PER_TILE * len(tiles):
        raise LimitError(f"the {len(tiles)} shards are too irregular to check for overlaps", record=key)
    numbers = [{edge: number for number, edge in enumerate(axis)} for axis in edges]
    painted = np.zeros(cells, bool)
    for tile, extent in zip(tiles, extents, strict=True):
        box = tuple(slice(number[low], number[high]) for number, (low, high) in zip(numbers, extent, strict=True))
        if painted[box].any():
            raise FormatError(f"the shard of shape {tile.shape} at {tile.corner} overlaps another", record=key)
        painted[box] = True


class Shard:
    """A tile of the tensor whose storage is `whole`.

    `ref` starts as a guess, that the shard is stored densely in C order. A read that finds otherwise replaces it.
    """

    __slots__ = ("guessed", "ref", "stored", "tile", "whole")

    def __init__(self, whole: StorageRef, tile: Tile, stored: Stored) -> None:
        self.whole, self.tile, self.stored = whole, tile, stored
        self.guessed = storage = StorageRef(whole.key, whole.dtype, math.prod(tile.shape) * whole.dtype.size)
        storage.file, storage.place = whole.file, self
        self.ref = TensorRef.all_of(storage, whole.dtype, tile.shape)


class Tiling:
    """The `place` of a storage that is in no one file: that of a whole tensor, in C order."""

    def __init__(self, shape: Shape, shards: dict[Shape, Shard]) -> None:
        self.shape, self.shards = shape, shards

    def split(self, view: View, target: Any) -> Iterator[tuple[Shard, Box, Any]]:
        """For a view from basic indexing: each shard it touches, the part of that, and the part of `target`."""
        wanted = self._ranges(view)
        target = target.reshape([len(each) for each in wanted])  # only axes of length 1 differ, so never a copy
        for shard in self.shards.values():
            inner, outer = [], []
            for each, at, length in zip(wanted, *shard.tile, strict=True):
                first, end = (max(0, -((each.start - edge) // each.step)) for edge in (at, at + length))
                if not (common := each[first:end]):
                    break
                inner.append(slice(common.start - at, common[-1] - at + 1, each.step))
                outer.append(slice(first, first + len(common)))
            else:
                yield shard, tuple(inner), target[(*outer, ...)]

    def _ranges(self, view: View) -> list[range]:
        """Works back from the view's offset and strides to the indices that it takes along each axis."""
        ranges, rest = [], view.offset
        moving = [(length, stride) for length, stride in zip(view.shape, view.stride, strict=True) if length > 1]
        for unit in row_major(self.shape):
            start, rest = divmod(rest, unit)
            length, stride = moving.pop(0) if moving and moving[0][1] >= unit else (1, unit)
            ranges.append(range(start, start + length * (stride // unit), stride // unit))
        return ranges
