"""The order of an epoch, as a pure function of the seed, the epoch and the record counts. No I/O.

Blocks of neighbouring records are permuted across all files, which gives each record a place. Places are grouped
into windows, and shuffled within each. Saved positions depend on every detail, so the random numbers are our own:
numpy's may change between its releases.
"""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..tfrecord.layout import Offsets, running_total
from .counts import Counts
from .shares import Runs

_INTERLEAVED = 16
_BOOKKEEPING = 32  # what a record costs in memory besides its bytes


def _random(count: int, *key: object) -> NDArray[np.uint64]:
    """SplitMix64, started from a hash of `key`."""
    start = int.from_bytes(hashlib.blake2b(" ".join(map(str, key)).encode(), digest_size=8).digest(), "little")
    state = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(start)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    state ^= state >> np.uint64(31)
    return state


def permutation(count: int, *key: object) -> Offsets:
    # With its index in the low bits each value is unique, so any sort gives the same result.
    low = np.uint64((1 << count.bit_length()) - 1)
    values = _random(count, *key) & ~low | np.arange(count, dtype=np.uint64)
    values.sort()
    return (values & low).view(np.int64)


class Blocks:
    """The blocks of all files, in file order, as columns."""

    def __init__(self, files: Sequence[Counts], compressed: Sequence[bool]) -> None:
        per_file = np.array([len(counts.bounds) - 1 for counts in files])
        firsts = [np.minimum(np.arange(len(each.bounds)) * each.stride, each.records) for each in files]
        self.file = np.repeat(np.arange(len(files)), per_file)
        self.first = np.concatenate([each[:-1] for each in firsts])
        self.count = np.concatenate([np.diff(each) for each in firsts])
        self.offset = np.concatenate([counts.bounds[:-1] for counts in files])
        self.size = np.concatenate([np.diff(counts.bounds) for counts in files])
        self.records = int(self.count.sum())
        self.compressed = np.array(compressed)
        self._per_file = per_file

    def shuffled(self, window_bytes: int, *key: object) -> Offsets:
        """A compressed file can only be read forward, so its blocks stay in order, among those of a few others."""
        keys = (_random(len(self.file), "blocks", *key) >> np.uint64(11)) / float(1 << 53)
        if self.compressed.any() and self.size.sum() > window_bytes:
            count = int(self.compressed.sum())
            groups, group = -(-count // _INTERLEAVED), np.zeros(len(self.compressed), np.int64)
            group[self.compressed] = permutation(count, "files", *key) % groups
            number = np.arange(len(self.file)) - running_total(self._per_file)[self.file]
            forward = (group[self.file] + (number + keys) / self._per_file[self.file]) / groups
            keys = np.where(self.compressed[self.file], forward, keys)
        return np.argsort(keys, kind="stable")


class Window(NamedTuple):
    """`blocks` hold the places from `base` on. Those from `start` to `end` are shuffled, and `wanted` are taken."""

    blocks: Offsets
    base: int
    start: int
    end: int
    wanted: list[tuple[int, int]]
    key: tuple[Any, ...] | None

    def chosen(self) -> Offsets:
        """Which of the blocks' records to deliver, in order."""
        count = self.end - self.start
        order = np.arange(count) if self.key is None else permutation(count, *self.key)
        parts = [order[start - self.start : end - self.start] for start, end in self.wanted]
        return np.concatenate(parts) + (self.start - self.base)


class Order:
    """No window crosses one of `cuts`, where the first consumers' shares begin, so that they fetch no byte twice."""

    def __init__(self, blocks: Blocks, seed: int | None, epoch: int, window_bytes: int, cuts: Sequence[int]) -> None:
        self._key, self._window_bytes = None if seed is None else (seed, epoch), window_bytes
        self._blocks = np.arange(len(blocks.file)) if seed is None else blocks.shuffled(window_bytes, seed, epoch)
        self._places = running_total(blocks.count[self._blocks])
        self._bytes = running_total((blocks.size + _BOOKKEEPING * blocks.count)[self._blocks])
        bounds = sorted({0, *cuts, blocks.records})
        self._edges = np.unique(np.concatenate([bounds, *itertools.starmap(self._split, itertools.pairwise(bounds))]))

    def windows(self, runs: Runs) -> Iterator[Window]:
        for (start, end), group in itertools.groupby(self._overlaps(runs), lambda overlap: overlap[0]):
            wanted = [overlap[1] for overlap in group]
            if self._key is None:
                start, end = wanted[0][0], wanted[-1][1]
            first, last = self._blocks_between(start, end)
            key = self._key and ("records", *self._key, start)
            yield Window(self._blocks[first:last], int(self._places[first]), start, end, wanted, key)

    def _blocks_between(self, start: int, end: int) -> tuple[int, int]:
        return int(self._places.searchsorted(start, "right")) - 1, int(self._places.searchsorted(end))

    def _split(self, start: int, end: int) -> Offsets:
        """Edges between blocks that make windows of about equal size."""
        first, last = self._blocks_between(start, end)
        size = int(self._bytes[last] - self._bytes[first])
        count = min(-(-size // self._window_bytes), last - first)
        goals = self._bytes[first] + size // count * np.arange(1, count)
        edges: Offsets = self._places[self._bytes.searchsorted(goals)]
        return edges.clip(start, end)

    def _overlaps(self, runs: Runs) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
        for start, end in runs:
            number = int(self._edges.searchsorted(start, "right"))
            while start < end:
                low, high = self._edges[number - 1 : number + 1].tolist()
                yield (low, high), (start, min(end, high))
                start, number = high, number + 1
