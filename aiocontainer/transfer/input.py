"""Concurrent ranged reads into their final buffers, with a CRC-32 taken on the way."""

import asyncio
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ..errors import TruncatedError, UsageError
from ..runtime.buffers import scratch
from ..runtime.checksums import crc32, crc32_share
from ..runtime.limits import KiB, Lane, Limits, MiB
from ..runtime.progress import Progress
from ..runtime.tasks import CORES, Tasks, in_thread, shielded
from ..storage.base import AsyncSource, LocalSource, RangeSource, ReadAt
from .plan import Request, Segment, Span, in_runs, plan
from .ring import Ring

_LARGEST_BLOCK = 8 * MiB
_LARGEST_REQUEST, _LARGEST_LOCAL_REQUEST = 16 * MiB, 32 * MiB
_FITS_IN_CACHE = 2 * MiB
_AT_HAND, _SPANS_AT_HAND = 512 * KiB, 128
_MOST_LOCAL_READERS = 16
_WAITS_OF_A_DISK = 4
_LONG_WAIT, _GIL_WAIT = 0.002, 0.00001


class Input:
    """An open source and its share of the limits."""

    def __init__(self, source: RangeSource, limits: Limits) -> None:
        self.name, self.size, self.limits = source.name, source.size, limits
        self.version, self.growing = source.version, source.growing
        #: Whether it has been seen to grow, which shows that it is still being written.
        self.grown = False
        #: Buffers larger than this are filled by several requests. By default it follows the job's size.
        self.split_above: int | None = None
        #: Where staged bytes wait, if not in ordinary memory.
        self.ring: Ring | None = None
        self._sources = [source]
        self._turn = itertools.count()
        self._lane = Lane(limits)
        self._crc_lock = threading.Lock()
        self._fetches: set[Tasks] = set()
        self._closed = False
        self._local_readers, self._recent_waits = min(max(2, CORES), _MOST_LOCAL_READERS), 0

    @property
    def width(self) -> int:
        """How many requests are worth having in flight."""
        return min(self.limits.concurrency, self._local_readers) if self.local else self.limits.concurrency

    @property
    def local(self) -> bool:
        return all(isinstance(source, LocalSource) for source in self._sources)

    @property
    def quick(self) -> bool:
        """Whether its bytes have so far come from memory or the page cache, with no wait worth a queue."""
        return self.local and self._recent_waits < _WAITS_OF_A_DISK

    def read_now(self, offset: int, out: memoryview) -> None:
        """Read a `local` source in this worker thread."""
        self._check_open()
        source = self._sources[0]
        assert isinstance(source, LocalSource)
        waited = _watch_for_waits()
        source.read_at(offset, out)
        source.check_unchanged()
        # A wait for the GIL looks the same, but does not come time after time.
        self._recent_waits = self._recent_waits + 1 if waited(0) else 0
        if not self.quick:
            self._local_readers = _MOST_LOCAL_READERS

    def add_mirror(self, mirror: Input) -> None:
        """Spread requests over another source of the same bytes too."""
        self._sources += mirror._sources

    def block_size(self, total: int) -> int:
        """Large enough to hide a request's cost, and small enough to keep all the workers busy."""
        return max(MiB, min(_LARGEST_BLOCK, min(total, self.limits.memory) // self.width))

    async def refresh(self, follow: bool) -> None:
        """Take note of what was added to a growing source."""
        self._check_open()
        await self._sources[0].refresh(follow)
        self.grown |= self._sources[0].size > self.size
        self.size = self._sources[0].size

    async def read(self, offset: int, size: int) -> bytearray:
        out = bytearray(size)
        await self.fetch([Span(offset, size, memoryview(out))], checksum=False)
        return out

    async def fetch(
        self,
        spans: Sequence[Span],
        *,
        checksum: bool = True,
        progress: Progress | None = None,
        lane: Lane | None = None,
        whole: int = 0,
    ) -> None:
        """Read `spans`, which should be in file order. Once this ends, in any way, nothing writes to them.

        A caller that keeps the workers busy with other reads has spans of up to `whole` bytes left unsplit.
        Its buffers are taken to be a stream's, whose pages have been used before.
        """
        lane = lane or self._lane
        # The job may span several files, which share the workers.
        total = max(sum([span.size for span in spans]), progress.total if progress else 0)
        block_size = most_staged = self.block_size(total)
        if not any(isinstance(source, AsyncSource) and source.copies for source in self._sources):
            # What goes straight to its place takes no memory. Equal rounds leave no worker idle in the last.
            rounds = -(-total // (self.width * (_LARGEST_LOCAL_REQUEST if self.local else _LARGEST_REQUEST))) or 1
            block_size = max(MiB, (total + (total >> 7)) // (rounds * self.width))
        # Local bytes are staged a little at a time, in memory that stays in the core's cache.
        if self.local and self.ring is None:
            most_staged = min(most_staged, _FITS_IN_CACHE)
        if self.split_above is not None:
            block_size = min(block_size, max(self.split_above, 64 * KiB))
        # A small read from the page cache is done sooner than a thread wakes.
        small = total <= _AT_HAND and len(spans) <= _SPANS_AT_HAND and not any(callable(span.out) for span in spans)
        if small:
            await asyncio.sleep(0)
        async with Tasks() as tasks:
            self._fetches.add(tasks)
            try:
                requests = plan(spans, block_size, most_staged, self.split_above or whole)
                for run in in_runs(requests, block_size if self.local else 0):
                    if (end := max([request.end for request in run])) > self.size:
                        reason = f"the file ends here, before byte {end}"
                        raise TruncatedError(reason, source=self.name, offset=self.size)
                    source = self._sources[next(self._turn) % len(self._sources)]
                    while small and run and self._read_if_at_hand(source, run[0], checksum, progress):
                        del run[0]
                    if not run:
                        continue
                    memory = max([request.staged_size for request in run])
                    if isinstance(source, AsyncSource) and source.copies:
                        memory += run[0].size
                    await tasks.wait_until_below(self.width)
                    await lane.take(memory)
                    tasks.start(self._run(source, run, checksum, not whole, progress), partial(lane.give_back, memory))
                await tasks.join()
            finally:
                self._fetches.discard(tasks)
        self._check_open()

    async def aclose(self) -> None:
        """Stop the reads that other tasks still have in flight, then close the source."""
        if not self._closed:
            self._closed = True
            await shielded(self._close())

    async def _close(self) -> None:
        for tasks in list(self._fetches):
            await tasks.aclose()
        await self._sources[0].aclose()

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("the reader is closed", source=self.name)

    def _read_if_at_hand(
        self, source: RangeSource, request: Request, checksum: bool, progress: Progress | None
    ) -> bool:
        self._check_open()
        if not isinstance(source, LocalSource):
            return False
        buffers = _buffers(request, scratch(request.staged_size))
        if not source.read_if_at_hand(request.offset, buffers):
            return False
        source.check_unchanged()
        self._absorb_all(request, buffers, checksum)
        if progress:
            progress.advance(request.size)
        return True

    async def _run(
        self, source: RangeSource, run: list[Request], checksum: bool, fresh: bool, progress: Progress | None
    ) -> None:
        self._check_open()
        ring, size = self.ring, max([request.staged_size for request in run])
        room = await ring.take(size) if ring else scratch(size)
        if isinstance(source, LocalSource):
            await in_thread(self._read_local, source, run, room, checksum, fresh)
        else:
            (request,) = run
            buffers = _buffers(request, room)
            if request.size - size >= MiB and fresh:
                await in_thread(_touch, buffers)
            await source.read(request.offset, buffers)
            if checksum or size:
                await in_thread(self._absorb_all, request, buffers, checksum)
        if ring:
            ring.give_back(room)
        if progress:
            progress.advance(sum([request.size for request in run]))

    def _read_local(
        self, source: LocalSource, run: list[Request], room: memoryview, checksum: bool, once: bool
    ) -> None:
        waited, size = _watch_for_waits(), sum([request.size for request in run])
        in_one_piece = run[-1].end - run[0].offset <= size + (size >> 3)
        with source.reader(run[0].offset, size if once and in_one_piece else 0) as read_at:
            for request in run:
                for segment, buffer in zip(request.segments, _buffers(request, room), strict=True):
                    self._read_segment(read_at, segment, buffer, checksum)
        source.check_unchanged()
        # One reader a core is fastest from the page cache. A disk or a network file system wants a queue.
        pieces = sum(len(segment.pieces) for request in run for segment in request.segments)
        if waited(pieces) or read_at != source.read_at:
            self._local_readers = _MOST_LOCAL_READERS

    def _read_segment(self, read_at: ReadAt, segment: Segment, buffer: memoryview, checksum: bool) -> None:
        if segment.out is None or not checksum:
            read_at(segment.offset, buffer)
            return self._absorb(segment, buffer, checksum)
        crc = 0
        for start in range(0, len(buffer), _FITS_IN_CACHE):
            chunk = buffer[start : start + _FITS_IN_CACHE]
            read_at(segment.offset + start, chunk)
            crc = crc32(chunk, crc)
        self._add_crc(*segment.pieces[0], crc)

    def _absorb_all(self, request: Request, buffers: list[memoryview], checksum: bool) -> None:
        for segment, buffer in zip(request.segments, buffers, strict=True):
            self._absorb(segment, buffer, checksum)

    def _absorb(self, segment: Segment, buffer: memoryview, checksum: bool) -> None:
        """Check the pieces that `buffer` holds, and pass on those that are not yet in place."""
        base, staged = segment.offset, segment.out is None
        for span, position, length in segment.pieces:
            start, out = span.offset + position - base, span.out
            if span.lead and staged and not position:
                span.before = buffer[start - span.lead : start].tobytes()
            if not length:
                continue
            data = buffer[start : start + length]
            if checksum and length == span.size:
                span.crc = crc32(data)
            elif checksum:
                self._add_crc(span, position, length, crc32(data))
            if callable(out):
                out(position, data)
            elif staged:
                out[:] = data

    def _add_crc(self, span: Span, position: int, length: int, crc: int) -> None:
        share = crc32_share(crc, span.size - position - length)
        with self._crc_lock:
            span.crc ^= share


def _watch_for_waits() -> Callable[[int], bool]:
    """What tells whether this thread has since mostly waited, given how often it has let go of the GIL."""
    started, cpu = time.monotonic(), time.thread_time()
    return lambda times: time.monotonic() - started > 3 * (time.thread_time() - cpu) + _LONG_WAIT + times * _GIL_WAIT


def _touch(buffers: list[memoryview]) -> None:
    """Fault fresh pages in here, in parallel, rather than on the loop as the bytes arrive."""
    for buffer in buffers:
        np.frombuffer(buffer, np.uint8)[::4096] = 0


def _buffers(request: Request, room: memoryview) -> list[memoryview]:
    """Where each segment is read to. The staged ones share `room`."""
    buffers = []
    for segment in request.segments:
        if segment.out is None:
            size = segment.end - segment.offset
            buffers.append(room[:size])
            room = room[size:]
        else:
            buffers.append(segment.out)
    return buffers
