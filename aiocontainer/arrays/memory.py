"""Writable, 64-byte aligned memory that is quick to fill for the first time.

Most of a warm restore is the kernel handing out pages. Huge pages halve that, but only ranges of whole,
aligned 2 MiB get them, so the buffers of one restore are cut from one mapping. Each gives its pages back
when its last view dies. Small buffers share slabs, which go when all their buffers have.
"""

import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ..runtime.buffers import ALIGNMENT, ByteArray, aligned_empty
from ..runtime.limits import KiB, MiB

_SMALL = 64 * KiB
_SLAB = 256 * KiB
_WORTH_A_MAPPING = 4 * MiB


def allocate(sizes: Sequence[int]) -> list[memoryview]:
    """One uninitialized buffer for each size."""
    regions: list[int] = []
    places: list[tuple[int, int, int]] = []
    slab = -1
    for size in sizes:
        if size >= _SMALL:
            places.append((len(regions), 0, size))
            regions.append(size)
            continue
        if slab < 0 or regions[slab] + size > _SLAB:
            slab = len(regions)
            regions.append(0)
        start = regions[slab]
        places.append((slab, start, start + size))
        regions[slab] = start + size + -size % ALIGNMENT
    views = [region.data for region in _regions(regions)]
    return [views[region][start:end] for region, start, end in places]


def _regions(sizes: list[int]) -> list[ByteArray]:
    if sum(sizes) < _WORTH_A_MAPPING or not hasattr(mmap, "MADV_HUGEPAGE"):
        return [aligned_empty(size) for size in sizes]
    paged = [size + -size % mmap.PAGESIZE for size in sizes]
    try:
        mapping = mmap.mmap(-1, sum(paged) + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError(f"cannot allocate {sum(paged)} bytes") from None
    with suppress(OSError):  # a kernel built without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    regions, start = [], 0
    for size, length in zip(sizes, paged, strict=True):
        region = np.frombuffer(mapping, np.uint8, size, start)
        weakref.finalize(region, _release, mapping, start, length).atexit = False
        regions.append(region)
        start += length
    return regions


def _release(mapping: mmap.mmap, start: int, length: int) -> None:
    with suppress(OSError):  # locked or pinned pages stay until the whole mapping goes
        mapping.madvise(mmap.MADV_DONTNEED, start, length)
