"""Reads files that have no index, in which each entry's header says where the next one starts."""

import asyncio
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from typing import Self

import numpy as np

from ..errors import UsageError, located
from ..runtime.buffers import scratch
from ..runtime.limits import KiB, Lane, MiB
from ..runtime.tasks import in_thread, shielded
from ..storage.base import ForwardSource
from .input import Input
from .plan import Span
from .sequential import Sequential

#: Parses the entry at an offset through `Walker.view`, and also returns the next entry's offset.
type Step[T] = Callable[[int], tuple[T, int]]

_PROBE, _LARGEST = 4 * KiB, 16 * MiB
_NEAR = 32 * KiB  # a shorter gap costs less to read than to skip
_GUESSES, _DRIFT = 15, 64
_MOST_IN_A_BATCH = 2048


class Absent(Exception):
    """The bytes have not been fetched."""

    def __init__(self, offset: int, size: int) -> None:
        self.offset, self.size = offset, size


class Walker(ABC):
    """Holds some parts of a file in memory, and fetches those that a parser turns out to need."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        self._held: list[tuple[int, memoryview]] = []
        self._stride = self._last_stride = 0
        self._closed = False

    def view(self, offset: int, size: int) -> memoryview:
        """A range that lies within the file. Raises `Absent` unless it is held."""
        for start, data in self._held:
            if start <= offset and offset + size <= start + len(data):
                return data[offset - start : offset - start + size]
        if size:
            raise Absent(offset, size)
        return memoryview(b"")

    async def walk[T](
        self, step: Step[T], position: int = 0, end: int | None = None, *, heavy: bool = False
    ) -> AsyncGenerator[list[T]]:
        """The entries in batches, and then it closes. An error follows the entries before it.

        `step` is repeated after `Absent`. A `heavy` one always runs in a worker thread.
        """
        try:
            while position < (until := self.size if end is None else end):
                # What a few probes hold is parsed sooner than a thread wakes.
                if not heavy and (not self._held or len(self._held[0][1]) <= 2 * _PROBE):
                    await asyncio.sleep(0)
                    batch, position, stop = self._parse(position, until, step)
                else:
                    batch, position, stop = await in_thread(self._parse, position, until, step)
                if batch:
                    yield batch
                self._check_open()
                if isinstance(stop, Absent):
                    await self._fetch(stop, position)
                elif stop:
                    raise stop
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        """Stop reading ahead and give the memory back. The source stays open."""
        self._closed, self._held = True, []

    @abstractmethod
    async def _fetch(self, absent: Absent, needed_from: int) -> None: ...

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("the reader is closed", source=self.name)

    def _parse[T](self, position: int, end: int, step: Step[T]) -> tuple[list[T], int, Exception | None]:
        batch: list[T] = []
        try:
            with located(self.name):
                while position < end and len(batch) < _MOST_IN_A_BATCH:
                    entry, after = step(position)
                    batch.append(entry)
                    self._last_stride, self._stride, position = self._stride, after - position, after
        except Absent as absent:
            return batch, position, absent.with_traceback(None)
        except Exception as error:
            return batch, position, error
        return batch, position, None


class Windows(Walker):
    """Passes over what is not wanted. Its reads grow while parsing goes straight on, and shrink after a jump."""

    def __init__(self, source: Input) -> None:
        super().__init__(source.name, source.size)
        self.source = source
        self._memory = Lane(source.limits).memory
        self._start = self._end = self._fetching = 0
        self._ahead = _PROBE

    async def read(self, offset: int, size: int) -> memoryview:
        try:
            return self.view(offset, size)
        except Absent as absent:
            await self._fetch(absent, offset)
            return self.view(offset, size)

    async def aclose(self) -> None:
        self._hold([])
        await super().aclose()

    async def _fetch(self, absent: Absent, needed_from: int) -> None:
        offset, size, source = absent.offset, absent.size, self.source
        # Of concurrent reads only one looks ahead, or each would fetch a large window of the same bytes.
        straight_on = not self._fetching and self._start <= offset <= self._end + _NEAR
        self._ahead = min(2 * self._ahead, _LARGEST, source.limits.memory // 4) if straight_on else _PROBE
        # Whole entries, if the next are like this one, so that little is fetched twice.
        length = min(max(size, self._ahead - self._ahead % size) + _PROBE // 2, source.size - offset)
        ranges = [(offset, length)]
        if not straight_on and self._stride > _NEAR + length and abs(self._stride - self._last_stride) < _DRIFT:
            # Entries of one size, as the chunks of a tensor are: probe for the next ones in the same round trip.
            guesses = range(offset + self._stride - _PROBE // 4, source.size, self._stride)[:_GUESSES]
            ranges += [(start, min(_PROBE, source.size - start)) for start in guesses]
        kept = [(start, data) for start, data in self._held if max(start, needed_from) < min(offset, start + len(data))]
        self._hold(kept)
        fresh = [(start, scratch(length)) for start, length in ranges]
        self._fetching += 1
        try:
            await source.fetch([Span(start, len(data), data) for start, data in fresh], checksum=False)
        finally:
            self._fetching -= 1
        self._check_open()
        self._start, self._end = offset, offset + length
        self._hold(fresh + kept)

    def _hold(self, windows: list[tuple[int, memoryview]]) -> None:
        self._held = windows
        self._memory.give_back(self._memory.held)
        self._memory.try_take(sum(len(data) for _, data in windows))  # a stream's one block is never refused


class Stream(Walker):
    """Reads every byte once, with the next ones in flight. A forward-only source's size is known only at its end."""

    def __init__(self, source: Input | ForwardSource) -> None:
        super().__init__(source.name, source.size if isinstance(source, Input) else sys.maxsize)
        self._chunks = Sequential(source)

    async def aclose(self) -> None:
        await super().aclose()
        await shielded(self._chunks.aclose())

    async def _fetch(self, absent: Absent, needed_from: int) -> None:
        start, data = self._held[0] if self._held else (0, memoryview(b""))
        parts, end = [np.frombuffer(data[needed_from - start :], np.uint8)], start + len(data)
        # Memory follows the bytes that arrive, and not the size that a header claims.
        while end < absent.offset + absent.size:
            chunk = await self._chunks.next_chunk()
            self._check_open()
            if chunk is None:
                self.size = end
                break
            parts.append(chunk.data)
            end += len(chunk.data)
        joined = chunk.after(parts[0]) if len(parts) == 2 and chunk else None
        if joined is None:
            joined = np.concatenate(parts) if end - needed_from < MiB else await in_thread(np.concatenate, parts)
        self._held = [(needed_from, joined.data)]


class Batched[T]:
    """Yields the items of `batches` one by one. After an error or a cancellation it never ends as if complete."""

    def __init__(self, batches: AsyncGenerator[list[T]]) -> None:
        self._batches = batches
        self._ready: list[T] = []
        self._failure: Exception | None = None

    def __aiter__(self) -> Self:
        return self

    def _take_ready(self) -> T | None:
        return self._ready.pop() if self._ready else None

    async def __anext__(self) -> T:
        while not self._ready:
            if self._failure:
                raise self._failure
            try:
                self._ready = (await anext(self._batches))[::-1]
            except StopAsyncIteration:  # if kept, its traceback would keep the reader and its source alive
                raise
            except BaseException as error:
                self._failure = error if isinstance(error, Exception) else UsageError("the iteration was cancelled")
                raise
        return self._ready.pop()

    async def aclose(self) -> None:
        """Stop reading ahead. Leaving the reader does this too."""
        self._ready, self._failure = [], UsageError("the iteration was closed")
        await self._batches.aclose()
