"""Reads files that have no index, in which each entry's header says where the next one starts."""

from collections.abc import AsyncGenerator, Callable
from typing import Generic, Self, TypeAlias, TypeVar

from ..errors import located
from ..runtime.buffers import scratch
from ..runtime.limits import KiB, Lane, MiB
from ..runtime.tasks import in_thread
from .input import Input
from .plan import Span

T = TypeVar("T")

#: Parses the entry at an offset through `Windows.view`, and also returns the next entry's offset.
Step: TypeAlias = Callable[[int], tuple[T, int]]

_PROBE, _LARGEST = 4 * KiB, 16 * MiB
_NEAR = 32 * KiB  # a shorter gap costs less to read than to skip
_GUESSES, _DRIFT = 15, 64
_MOST_IN_A_BATCH = 2048


class Absent(Exception):
    """The bytes have not been fetched."""

    def __init__(self, offset: int, size: int) -> None:
        self.offset, self.size = offset, size


class Windows:
    """The parts of a file that are in memory. They grow while reading goes straight on, and shrink after a jump."""

    def __init__(self, source: Input) -> None:
        self.source = source
        self._held: list[tuple[int, memoryview]] = []
        self._memory = Lane(source.limits).memory
        self._start = self._end = self._stride = self._last_stride = 0
        self._ahead = _PROBE

    def view(self, offset: int, size: int) -> memoryview:
        """A range that lies within the file. Raises `Absent` unless it is held."""
        for start, data in self._held:
            if start <= offset and offset + size <= start + len(data):
                return data[offset - start : offset - start + size]
        if size:
            raise Absent(offset, size)
        return memoryview(b"")

    async def read(self, offset: int, size: int) -> memoryview:
        try:
            return self.view(offset, size)
        except Absent as absent:
            await self._fetch(absent, offset)
            return self.view(offset, size)

    async def walk(
        self, position: int, end: int, step: Step[T], *, heavy: bool = False
    ) -> AsyncGenerator[list[T], None]:
        """The entries in batches. An error follows the entries before it. `step` is repeated after `Absent`."""
        try:
            while position < end:
                # What a few probes hold is parsed sooner than a thread wakes.
                if not heavy and self._end - self._start <= 2 * _PROBE:
                    batch, position, stop = self._parse(position, end, step)
                else:
                    batch, position, stop = await in_thread(self._parse, position, end, step)
                if batch:
                    yield batch
                if isinstance(stop, Absent):
                    await self._fetch(stop, position)
                elif stop:
                    raise stop
        finally:
            self.release()

    def release(self) -> None:
        self._hold([])

    def _parse(self, position: int, end: int, step: Step[T]) -> tuple[list[T], int, Exception | None]:
        batch: list[T] = []
        try:
            with located(self.source.name):
                while position < end and len(batch) < _MOST_IN_A_BATCH:
                    entry, after = step(position)
                    batch.append(entry)
                    self._last_stride, self._stride, position = self._stride, after - position, after
        except Absent as absent:
            return batch, position, absent.with_traceback(None)
        except Exception as error:
            return batch, position, error
        return batch, position, None

    async def _fetch(self, absent: Absent, needed_from: int) -> None:
        offset, size, source = absent.offset, absent.size, self.source
        straight_on = self._start <= offset <= self._end + _NEAR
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
        await source.fetch([Span(start, len(data), data) for start, data in fresh], checksum=False)
        self._start, self._end = offset, offset + length
        self._hold(fresh + kept)

    def _hold(self, windows: list[tuple[int, memoryview]]) -> None:
        self._held = windows
        self._memory.give_back(self._memory.held)
        self._memory.try_take(sum(len(data) for _, data in windows))  # a stream's one block is never refused


class Batched(Generic[T]):
    """Yields the items of `batches` one by one."""

    def __init__(self, batches: AsyncGenerator[list[T], None]) -> None:
        self.batches = batches
        self._ready: list[T] = []

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._ready:
            self._ready = (await anext(self.batches))[::-1]
        return self._ready.pop()
