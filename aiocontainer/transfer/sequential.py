"""Reads any source from one place to its end, which may move."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ..errors import SourceChangedError, TruncatedError
from ..runtime.buffers import ByteArray, aligned_empty, keep_freed_memory
from ..runtime.limits import Lane, Limits, MiB
from ..runtime.progress import ProgressCallback
from ..storage.base import ForwardSource
from .ahead import Job, ReadAhead
from .input import Input
from .plan import Span

_BLOCK = 4 * MiB
_REMEMBERED = 32


class Chunk(NamedTuple):
    """The bytes are `buffer[start:]`. All of `buffer` is the receiver's, who may put an unused rest in front."""

    buffer: ByteArray
    start: int

    @classmethod
    def empty(cls, size: int) -> Chunk:
        keep_freed_memory()
        spare = size >> 4
        return cls(np.empty(spare + size, np.uint8), spare)

    @property
    def data(self) -> ByteArray:
        return self.buffer[self.start :]

    def after(self, rest: ByteArray) -> ByteArray | None:
        """`rest` and then the bytes, if there is room to put it in front."""
        if len(rest) > self.start:
            return None
        joined = self.buffer[self.start - len(rest) :]
        joined[: len(rest)] = rest
        return joined


def chunk_size(limits: Limits, depth: int) -> int:
    """For reading ahead by `depth` chunks."""
    return max(MiB, min(_BLOCK, limits.memory // (2 * depth)))


class Sequential:
    """Chunks of a source that the caller keeps open. They double in size from `first` up to `largest`.

    After an error, the next call goes on from the same place.
    """

    def __init__(
        self,
        source: Input | ForwardSource,
        offset: int = 0,
        *,
        first: int = MiB,
        largest: int | None = None,
        depth: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> None:
        self._source, self._offset, self._first, self._largest, self._depth = source, offset, first, largest, depth
        self._ahead: ReadAhead[Chunk] | None = None
        self._end = offset
        self._last_bytes = b""
        self._progress = progress or (lambda *_: None)

    def start(self) -> None:
        source = self._source
        if isinstance(source, Input) and self._ahead is None and self._offset < source.size:
            depth = self._depth or source.width
            largest = self._largest or chunk_size(source.limits, depth)
            self._end = source.size
            self._ahead = ReadAhead(self._jobs(source, largest), source.limits, depth)
            self._ahead.start()

    def reader_in_place(self) -> Callable[[], Chunk] | None:
        """While the source is quick, what reads the next chunk in the thread that uses it, from that core's cache."""
        source = self._source
        if not (isinstance(source, Input) and source.quick and self._ahead is None and self._offset < source.size):
            return None
        size = min(self._first, self._largest or 2 * chunk_size(source.limits, 2), source.size - self._offset)
        self._first, self._end = max(self._first, 2 * size), source.size
        self._progress(self._offset + size, self._end)

        def read() -> Chunk:
            chunk = Chunk.empty(size)
            source.read_now(self._offset, chunk.data.data)
            return self._passed(chunk)

        return read

    async def next_chunk(self) -> Chunk | None:
        """`None` at the end, as far as that is known."""
        if isinstance(self._source, ForwardSource):
            data = await self._source.next_chunk()
            self._offset += len(data)
            self._progress(self._offset, self._source.promised or 0)
            return Chunk(np.frombuffer(data, np.uint8).copy(), 0) if data else None
        if self._offset == self._end:
            await self.aclose()
        self.start()
        if self._ahead is None:
            return None
        try:
            chunk = await anext(self._ahead)
        except Exception:
            await self.aclose()
            raise
        self._progress(self._offset + len(chunk.data), self._end)
        return self._passed(chunk)

    async def grew(self, follow: bool) -> bool:
        """Look for more after the end. Only with `follow` is a server asked."""
        source = self._source
        if isinstance(source, ForwardSource):
            return False
        await source.refresh(follow)
        known = len(self._last_bytes)
        if source.size == self._offset or (source.size < self._offset and not known):
            return False
        try:
            if await source.read(self._offset - known, known) == self._last_bytes:
                return True
        except TruncatedError:
            pass
        raise SourceChangedError("the file was rewritten while being read", source=source.name, offset=self._offset)

    async def aclose(self) -> None:
        ahead, self._ahead = self._ahead, None
        if ahead:
            await ahead.aclose()

    def _passed(self, chunk: Chunk) -> Chunk:
        self._offset += len(chunk.data)
        self._last_bytes = chunk.data[-_REMEMBERED:].tobytes()
        return chunk

    def _jobs(self, source: Input, largest: int) -> Iterator[Job[Chunk]]:
        offset, size = self._offset, self._first
        while offset < self._end:
            size = min(size, largest, self._end - offset)
            yield size, partial(read_chunk, source, offset, size)
            offset, size = offset + size, 2 * size


def read_blocks(source: Input, offset: int, size: int, block_size: int, *, checksum: bool) -> ReadAhead[Span]:
    """A range in order, as spans that have been read into new buffers."""

    async def read(start: int, length: int, lane: Lane) -> Span:
        span = Span(offset + start, length, aligned_empty(length).data)
        await source.fetch([span], checksum=checksum, lane=lane)
        return span

    blocks = ((start, min(block_size, size - start)) for start in range(0, size, block_size))
    jobs = ((length, partial(read, start, length)) for start, length in blocks)
    return ReadAhead(jobs, source.limits, max(2, source.width))


async def read_chunk(source: Input, offset: int, size: int, lane: Lane) -> Chunk:
    chunk = Chunk.empty(size)
    await source.fetch([Span(offset, size, chunk.data.data)], checksum=False, lane=lane, whole=_BLOCK)
    return chunk
