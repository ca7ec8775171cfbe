"""Reads a cold file past the page cache, where the disk is faster than the kernel can fill that.

A slower disk goes through the cache, so that other processes and later reads need not wait for it again.
"""

import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from ..runtime import libc
from ..runtime.buffers import copy_bytes, scratch
from ..runtime.limits import MiB
from .base import ReadAt

_PAGE, _WINDOW = 4096, 2 * MiB
_SMALLEST = 8 * MiB
_TRIAL_SECONDS, _SLOWEST = 0.1, 2e9


class DirectReads:
    """Of one open file, from any threads."""

    def __init__(self) -> None:
        self._worthwhile = hasattr(os, "O_DIRECT")
        self._began, self._bytes = 0.0, 0

    @contextmanager
    def reader(self, cached: int, start: int, size: int, read_cached: ReadAt) -> Iterator[ReadAt]:
        """For reading this range in order. `cached` is the file's usual descriptor."""
        descriptor = _open_if_cold(cached, start + size // 2) if size >= _SMALLEST and self._worthwhile else None
        if descriptor is None:
            yield read_cached
            return
        window, first, end = _huge_page(), 0, 0

        def read_at(offset: int, out: memoryview) -> None:
            nonlocal first, end
            while out:
                if not first <= offset < end:
                    first = offset - offset % _PAGE
                    end = first + self._fill(descriptor, window, first)
                    if end <= offset:  # the usual read explains an error or an early end
                        return read_cached(offset, out)
                count = min(len(out), end - offset)
                copy_bytes(out[:count], window[offset - first :][:count])
                offset, out = offset + count, out[count:]

        try:
            yield read_at
        finally:
            os.close(descriptor)

    def _fill(self, descriptor: int, window: memoryview, offset: int) -> int:
        self._began = self._began or time.monotonic()
        if self._bytes < _SLOWEST * (time.monotonic() - self._began - _TRIAL_SECONDS):
            self._worthwhile = False
        try:
            count = os.preadv(descriptor, [window], offset) if self._worthwhile else 0
        except OSError:
            self._worthwhile, count = False, 0
        self._bytes += count
        return count


def _huge_page() -> memoryview:
    """A disk may take four times as long over memory that is scattered."""
    mapping = mmap.mmap(-1, 2 * _WINDOW, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    return memory[-memory.ctypes.data % _WINDOW :][:_WINDOW].data


def _open_if_cold(cached: int, offset: int) -> int | None:
    try:
        libc.read_cached(cached, offset, scratch(1))
    except BlockingIOError:
        with suppress(OSError):
            return os.open(f"/proc/self/fd/{cached}", os.O_RDONLY | os.O_DIRECT)
    except OSError:  # the system cannot tell
        pass
    return None
