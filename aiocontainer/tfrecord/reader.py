"""Reads the records of one TFRecord file."""

import asyncio
import itertools
import operator
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from ..errors import ContainerError, FormatError, LimitError, MissingRecordError, UsageError
from ..runtime.limits import KiB, Limits, MiB
from ..runtime.progress import ProgressCallback
from ..runtime.tasks import in_thread, shielded
from ..storage.base import ForwardSource, Probe, WriteMode
from ..storage.names import as_text
from ..storage.store import Destination, SourceLike
from ..transfer.handle import Handle
from ..transfer.input import Input
from ..transfer.sequential import Chunk, Sequential
from . import index as indexes
from . import layout
from .compression import Compression
from .layout import FOOTER, HEADER, OVERHEAD, Offsets
from .scanner import LARGEST_RECORD, Block, Damage, Framer, Rules, Scanner
from .stream import BlockStream, Cursor, is_compressed

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 0.5
_READ_AT_ONCE = 64 * MiB
_RUN, _MOST_CUT_BY_THE_CALLER = 256 * KiB, 12 * MiB


class _UnknownLengthError(UsageError, TypeError):
    """A `TypeError`, so that `list(reader)` goes on without a length."""


class TFRecordReader(Handle):
    """Yields the records of a TFRecord file as bytes, with every CRC checked. It finds the compression itself.

    Damage is raised after the good records before it. The reader stays usable after that and after the end, and
    goes on from there if a local file has grown. Offsets count the bytes of the uncompressed stream.

    Args:
        src: A path, URL, buffer, binary file object, async iterable of bytes or `Source`.
        follow: Wait for more at the end: for ever, or until the file has not grown for this many seconds.
        live: The file is still being written, so a compressed stream may end without its trailer.
        skip_damaged: Go on at the next good record, and list what was lost in `damage`.
        index: The location of a DALI index, or `True` to find one beside the file or else scan it. For `len`.
        buffer_size: The most bytes to read at a time.
        max_record_size: A longer record is a `LimitError`.
        progress: Called during iteration with the file's bytes read so far and its size, which is 0 if unknown.
    """

    def __init__(
        self,
        src: SourceLike,
        *,
        follow: bool | float = False,
        live: bool = False,
        skip_damaged: bool = False,
        index: SourceLike | bool = False,
        buffer_size: int | None = None,
        max_record_size: int = LARGEST_RECORD,
        progress: ProgressCallback | None = None,
        limits: Limits | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(limits, storage_options)
        if buffer_size is not None and buffer_size < 1:
            raise UsageError(f"buffer_size must be positive, not {buffer_size}")
        #: What `skip_damaged` has passed over.
        self.damage: list[Damage] = []
        self._src, self._follow, self._live, self._index = src, follow, live or bool(follow), index
        self._buffer_size, self._progress = buffer_size, progress
        self._strict = Rules(max_record_size)
        self._rules = replace(self._strict, on_damage=self._note_damage if skip_damaged else None)
        self._source: Input | ForwardSource | None = None
        self._stream: BlockStream[Iterator[Sequence[bytes]]] | None = None
        self._cursor: Cursor | None = None
        self._bounds: Offsets | None = None
        self._turn, self._seeking = asyncio.Lock(), asyncio.Lock()
        self._closed = False
        self._runs: Iterator[Sequence[bytes]] = iter(())
        self._ready: deque[bytes] = deque()

    @property
    def name(self) -> str:
        """The source, as messages name it."""
        return self._opened(self._source).name

    @property
    def compression(self) -> Compression | None:
        """Known once a record has been read."""
        return self._stream.scanner.compression if self._stream else None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if self._ready or self._cut_more(1) or await self._make_ready(1):
            return self._ready.popleft()
        raise StopAsyncIteration

    def batches(self, size: int) -> RecordBatches:
        """The next records in lists of `size`. The list before the end or an error may be shorter."""
        return RecordBatches(self, size)

    async def read_at(self, offset: int) -> tuple[bytes, int] | None:
        """The record that starts at `offset` and the offset of the next, or `None` at the end.

        It leaves iteration where it is. In a compressed file, going back means inflating from the start.
        """
        if offset < 0:
            raise UsageError(f"an offset cannot be negative, as {offset} is")
        cursor = await self._random_access()
        block = await cursor.block_at(offset)
        if block is None:
            return None
        number = int(block.bounds.searchsorted(offset - block.offset))
        if block.offset + block.bounds[number] != offset:
            raise FormatError("no record starts here", source=cursor.source.name, offset=offset)
        start, end = block.bounds[number : number + 2].tolist()
        payload = block.data[start + HEADER : end - FOOTER]
        return payload.tobytes() if len(payload) < MiB else await in_thread(payload.tobytes), block.offset + end

    def __len__(self) -> int:
        if self._bounds is None:
            raise _UnknownLengthError("the number of records is not known yet: pass index=True, or call count()")
        return len(self._bounds) - 1

    def __bool__(self) -> bool:
        return True

    async def count(self) -> int:
        """The number of records, from the index or else from one scan of the file."""
        return len(await self._all_bounds()) - 1

    async def read_many(self, indices: Iterable[int]) -> list[bytes]:
        """The records of these numbers, in the order given. Neighbours share a request."""
        bounds, cursor = await self._all_bounds(), await self._random_access()
        numbers, order = await in_thread(_distinct, indices, len(bounds) - 1, cursor.source.name)
        totals = layout.running_total(bounds[numbers + 1] - bounds[numbers])
        records, at_once = list[bytes](), min(_READ_AT_ONCE, self._session.limits.memory)
        while (first := len(records)) < len(numbers):
            last = max(first + 1, int(totals.searchsorted(totals[first] + at_once, "right")) - 1)
            last = min(last, first + 65536)
            records += await self._read_group(cursor, bounds, numbers[first:last])
        return await in_thread(lambda: [records[place] for place in order.tolist()])

    async def write_index(self, dest: Destination, *, overwrite: bool = True) -> int:
        """Scan the file and write its index in DALI's format. Return the number of records."""
        marks = await indexes.scan((await self._random_access()).source, self._strict, progress=self._progress)
        self._bounds = await in_thread(marks.bounds)
        await indexes.write_index(self._session, dest, self._bounds, WriteMode(overwrite))
        return len(self)

    async def _read_group(self, cursor: Cursor, bounds: Offsets, numbers: Offsets) -> list[bytes]:
        places = layout.running_total(bounds[numbers + 1] - bounds[numbers])
        if (largest := int(np.diff(places).max()) - OVERHEAD) > (most := self._strict.max_record_size):
            reason = f"the index has a record of {largest} bytes, which is larger than max_record_size={most}"
            raise LimitError(reason, source=cursor.source.name)
        data = np.empty(places[-1], np.uint8)

        def runs() -> list[tuple[int, memoryview]]:
            firsts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1)
            edges, view = np.append(places[firsts], len(data)).tolist(), data.data
            return [
                (offset, view[edges[run] : edges[run + 1]])
                for run, offset in enumerate(bounds[numbers[firsts]].tolist())
            ]

        def check() -> list[bytes]:
            found = layout.walk(data, len(numbers))
            agreeing = int(np.argmax(np.append(found != places[: len(found)], True))) - 1
            if (bad := layout.count_sound(data, places[: agreeing + 1])) < len(numbers):
                framer = Framer(cursor.source.name, self._strict, int(bounds[numbers[bad]]), int(numbers[bad]))
                framer.feed(Chunk(data[places[bad] : places[bad + 1]], 0))
                if bad < agreeing:
                    framer.next_block()
                raise framer.error(
                    FormatError, "the record is not where the index says: one of them is damaged or stale"
                )
            return Block(data, places, 0, None).records()

        await cursor.fill(await in_thread(runs))
        return await in_thread(check)

    async def _make_ready(self, wanted: int) -> bool:
        """Make `wanted` records ready if the file has them, and say whether any are."""
        async with self._turn:
            source = self._usable_source()
            if self._stream is None:
                chunks = Sequential(source, largest=self._buffer_size, progress=self._progress)
                live = self._live or (isinstance(source, Input) and source.grown)
                self._stream = BlockStream(chunks, Scanner(source.name, self._rules), _in_runs, live=live)
            while not self._cut_more(wanted):
                try:
                    runs = await self._stream.next(growing=True, follow=self._pauses(source))
                except ContainerError:
                    if not self._ready:
                        raise
                    break  # it comes again, after these
                if runs is None:
                    break
                self._runs = runs
                await self._stream.let_it_start()
            return bool(self._ready)

    def _cut_more(self, wanted: int) -> bool:
        """Make `wanted` records ready, if that takes no I/O."""
        while len(self._ready) < wanted and (run := next(self._runs, None)) is not None:
            self._ready += run
        return len(self._ready) >= wanted

    def _note_damage(self, damage: Damage) -> None:
        self.damage.append(damage)
        damage.log()

    def _pauses(self, source: Input | ForwardSource) -> Callable[[], float | None] | None:
        if not self._follow or isinstance(source, ForwardSource):
            return None
        since, size = time.monotonic(), source.size

        def pause() -> float | None:
            nonlocal since, size
            self._usable_source()
            if size != source.size:
                since, size = time.monotonic(), source.size
            waited = time.monotonic() - since
            if self._follow is not True and waited >= self._follow:
                return None
            return min(max(_SHORTEST_PAUSE, waited / 4), _LONGEST_PAUSE)

        return pause

    def _usable_source(self) -> Input | ForwardSource:
        if self._closed:
            raise UsageError("the reader is closed")
        return self._opened(self._source)

    async def _random_access(self) -> Cursor:
        async with self._seeking:
            source = self._usable_source()
            if isinstance(source, ForwardSource) and self._stream:
                raise UsageError("this source can be read only once, and iteration has begun", source=source.name)
            self._source = source = await self._session.seekable(source)
            if self._cursor is None or self._cursor.source.size < HEADER:
                await source.refresh(False)
                await self._close_cursor()
                cursor = Cursor(source, self._strict, await is_compressed(source), live=self._live)
                self._cursor = cursor
            return self._cursor

    async def _all_bounds(self) -> Offsets:
        cursor = await self._random_access()
        async with self._seeking:
            if self._bounds is None:
                self._bounds = await in_thread((await self._marks(cursor)).bounds)
            return self._bounds

    async def _marks(self, cursor: Cursor) -> indexes.Marks:
        text, size = as_text(self._src), None if cursor.compressed else cursor.source.size
        if not isinstance(self._index, bool):
            return await indexes.read_index(self._session, self._index, size)
        found = await indexes.find_index(self._session, text, size) if text and size else None
        return found or await indexes.scan(cursor.source, self._strict)

    async def _close_cursor(self) -> None:
        if self._cursor:
            await self._cursor.aclose()

    async def _open(self) -> None:
        self._source = await self._session.open_as_it_is(self._src, Probe(True), growing=True)
        try:
            if self._index is not False:
                await self._all_bounds()
        except BaseException as error:
            await self._finish(error)
            raise

    async def _finish(self, error: BaseException | None) -> None:
        self._closed = True
        self._ready.clear()
        self._runs = iter(())
        await shielded(self._close())

    async def _close(self) -> None:
        for part in self._stream, self._cursor, self._source:
            if part is not None:
                await part.aclose()


class RecordBatches:
    def __init__(self, reader: TFRecordReader, size: int) -> None:
        if size < 1:
            raise UsageError(f"a batch has at least one record, not {size}")
        self._reader, self._size = reader, size

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[bytes]:
        if self._reader._cut_more(self._size) or await self._reader._make_ready(self._size):
            return self._take()
        raise StopAsyncIteration

    def _take_ready(self) -> list[bytes] | None:
        return self._take() if self._reader._cut_more(self._size) else None

    def _take(self) -> list[bytes]:
        ready = self._reader._ready
        return list(itertools.starmap(ready.popleft, itertools.repeat((), min(self._size, len(ready)))))


def _in_runs(block: Block) -> Iterator[Sequence[bytes]]:
    """Records are cut just before their use, into the memory that the last ones left in the cache."""
    if len(block.data) > _MOST_CUT_BY_THE_CALLER:
        return iter([block.records()])
    step = max(1, min(2048, _RUN * len(block) // len(block.data)))
    return (layout.payloads(block.data, block.bounds[first : first + step + 1]) for first in range(0, len(block), step))


def _distinct(indices: Iterable[int], count: int, name: str) -> tuple[Offsets, Offsets]:
    """The numbers in ascending order, and the place of each index among them."""
    numbers = [operator.index(index) for index in indices]
    if (missing := next((number for number in numbers if not -count <= number < count), None)) is not None:
        raise MissingRecordError(f"the file has {count} records", source=name, record=str(missing))
    return np.unique(np.array(numbers, np.int64) % max(count, 1), return_inverse=True)
