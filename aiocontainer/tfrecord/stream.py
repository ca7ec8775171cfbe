"""Drives a scanner over a source: from start to end, or to the places that are asked for."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from ..errors import SourceChangedError, TruncatedError
from ..runtime.buffers import copy_bytes
from ..runtime.limits import KiB, Lane, MiB
from ..runtime.progress import ProgressCallback
from ..runtime.tasks import Tasks, in_thread
from ..storage.base import ForwardSource
from ..transfer.input import Input
from ..transfer.plan import Span
from ..transfer.sequential import Chunk, Sequential
from .compression import detect
from .layout import HEADER
from .scanner import Block, Rules, Scanner


class Chunks(Protocol):
    """As `Sequential` gives them."""

    def reader_in_place(self) -> Callable[[], Chunk] | None: ...

    async def next_chunk(self) -> Chunk | None: ...

    async def grew(self, follow: bool) -> bool: ...

    async def aclose(self) -> None: ...


def as_it_is(block: Block) -> Block:
    return block


class BlockStream[T]:
    """Blocks in order, as `prepare` leaves them, with the next one under way. The caller keeps the source open.

    It stays usable after the end, an error or a cancellation, and goes on from the same place.
    """

    def __init__(self, chunks: Chunks, scanner: Scanner, prepare: Callable[[Block], T], *, live: bool = False) -> None:
        self._chunks, self.scanner, self._prepare, self._live = chunks, scanner, prepare, live
        self._tasks, self._started = Tasks(), asyncio.Event()
        self._next: asyncio.Task[T | Exception | None] | None = None

    async def next(self, *, growing: bool = False, follow: Callable[[], float | None] | None = None) -> T | None:
        """`None` at the end. `follow` gives the time to wait there, or `None` when it is time to stop."""
        while True:
            self._next = task = self._next or self._tasks.start(self._advance())
            await asyncio.wait([task])
            self._next, outcome = None, task.result()
            if isinstance(outcome, Exception):
                # A server shows a growing file as a new version at every moment.
                if not (follow and isinstance(outcome, SourceChangedError)):
                    raise outcome
            elif outcome is not None:
                self._started = asyncio.Event()
                self._next = self._tasks.start(self._advance(), self._started.set)
                return outcome
            if growing and await self._chunks.grew(follow is not None):
                self._live = True
            elif follow and (pause := follow()) is not None:
                await asyncio.sleep(pause)
            else:
                self._next = self._tasks.start(self._advance(at_end=True))
                await asyncio.wait([self._next])
                if self._next.result() is None:
                    self._next = None
                    return None

    async def let_it_start(self) -> None:
        """Wait until the next block is under way, for a caller who may then not await for a long time."""
        if self._next and not self._next.done():
            await self._started.wait()

    async def aclose(self) -> None:
        try:
            await self._tasks.aclose()
        finally:
            await self._chunks.aclose()

    async def _advance(self, at_end: bool = False) -> T | Exception | None:
        def scan() -> T | None:
            block = scanner.last_block(self._live) if at_end else scanner.next_block()
            return self._prepare(block) if block else None

        def scan_in_thread(read: Callable[[], Chunk] | None = None) -> T | None:
            loop.call_soon_threadsafe(started.set)
            if read:
                scanner.feed(read())
            return scan()

        scanner, started, loop = self.scanner, self._started, asyncio.get_running_loop()
        try:
            found = await in_thread(scan_in_thread) if scanner.is_heavy or at_end else scan()
            while found is None and not at_end:
                if read := self._chunks.reader_in_place():
                    found = await in_thread(scan_in_thread, read)
                    continue
                started.set()
                if (chunk := await self._chunks.next_chunk()) is None:
                    break
                scanner.feed(chunk)
                found = await in_thread(scan_in_thread) if scanner.is_heavy else scan()
        except Exception as error:
            return error
        return found


def blocks_of(
    source: Input | ForwardSource, rules: Rules, progress: ProgressCallback | None = None
) -> BlockStream[Block]:
    return BlockStream(Sequential(source, progress=progress), Scanner(source.name, rules), as_it_is)


async def is_compressed(source: Input) -> bool:
    return detect(bytes(await source.read(0, min(HEADER, source.size)))) is not None


class Cursor:
    """Random access to the uncompressed stream. Going back in a compressed file starts it again."""

    def __init__(self, source: Input, rules: Rules, compressed: bool, *, live: bool = False) -> None:
        self.source, self.compressed, self._live = source, compressed, live
        self._rules = replace(rules, inflated=MiB)
        self._stream: BlockStream[Block] | None = None
        self._block: Block | None = None
        #: The stream has no records between here and `_block`.
        self._reached = 0
        self._turn = asyncio.Lock()

    async def block_at(self, offset: int) -> Block | None:
        """The first block that ends after `offset`, which in a plain file must be where a record starts."""
        async with self._turn:
            return await self._block_at(offset)

    async def fill(self, spans: Sequence[tuple[int, memoryview]], lane: Lane | None = None, whole: int = 0) -> None:
        """Fill buffers from their offsets, which must ascend. What was skipped as damaged reads as zeros."""
        if not self.compressed:
            wanted = [Span(offset, len(out), out) for offset, out in spans]
            return await self.source.fetch(wanted, checksum=False, lane=lane, whole=whole)
        async with self._turn:
            for offset, out in spans:
                while out:
                    if (block := await self._block_at(offset)) is None:
                        reason = "the records end before this place; if there is an index, it is stale"
                        raise TruncatedError(reason, source=self.source.name, offset=offset)
                    if block.offset <= offset:
                        data = block.data[offset - block.offset :][: len(out)].data
                    else:
                        data = memoryview(bytes(min(len(out), MiB, block.offset - offset)))
                    copy_bytes(out[: len(data)], data)
                    offset, out = offset + len(data), out[len(data) :]

    async def aclose(self) -> None:
        stream, self._stream, self._block = self._stream, None, None
        if stream:
            await stream.aclose()

    async def _block_at(self, offset: int) -> Block | None:
        block = self._block
        if self.compressed:
            reachable = offset >= self._reached
        else:
            reachable = block is not None and offset - block.offset == _bound_near(block, offset)
        if self._stream is None or not reachable:
            await self.aclose()
            self._reached = start = 0 if self.compressed else offset
            chunks = Sequential(self.source, start, first=16 * KiB, largest=MiB if self.compressed else None, depth=2)
            scanner = Scanner(self.source.name, self._rules, start, None if start else 0)
            self._stream = BlockStream(chunks, scanner, as_it_is, live=self._live or self.source.grown)
        while self._block is None or self._block.end <= offset:
            if (found := await self._stream.next(growing=self.source.growing)) is None:
                return None
            self._reached, self._block = self._block.end if self._block else self._reached, found
        return self._block


def _bound_near(block: Block, offset: int) -> int:
    return int(block.bounds[min(len(block), int(block.bounds.searchsorted(offset - block.offset)))])
