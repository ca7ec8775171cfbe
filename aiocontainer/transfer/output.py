"""The write pipeline: cuts a format's pieces into the sink's parts, and keeps several in flight."""

import itertools
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial

from ..errors import UsageError, printable
from ..runtime.buffers import copy_bytes, scratch
from ..runtime.limits import KiB, Lane, Limits
from ..runtime.progress import Progress
from ..runtime.tasks import Tasks, in_thread, shielded
from ..storage.base import PartSink

#: A memoryview is lent by the caller. Any other run of bytes is the pipeline's, and counts against the budget.
type Piece = memoryview | bytes | bytearray

_SMALL = 32 * KiB
_LARGEST_GATHERED = 512 * KiB

_log = logging.getLogger("aiocontainer")


class _Part:
    def __init__(self, offset: int, capacity: int, spares: deque[memoryview]) -> None:
        self.offset, self.room = offset, capacity
        self.buffers: list[memoryview] = []
        #: How many of the bytes are ours.
        self.owned = 0
        self._lent: list[int] = []
        self._space: memoryview | None = None
        self._capacity, self._spares = capacity, spares
        self._block: memoryview | None = None
        self._gathered = bytearray()

    def fill(self, pieces: Iterator[Piece], copy: bool) -> Piece | None:
        """Take pieces until the part is full, and return what is left of the last. `None` if they ran out."""
        for piece in pieces:
            rest: Piece = b""
            if len(piece) > self.room:
                piece, rest = piece[: self.room], piece[self.room :]
            if len(piece) < _SMALL:
                self._gathered.extend(piece)
                if len(self._gathered) >= _LARGEST_GATHERED:
                    self.seal()
            else:
                self.seal()
                self._add(piece, copy)
            self.room -= len(piece)
            if not self.room:
                return rest
        return None

    def copy_lent(self) -> None:
        # One block for the whole part: many smaller ones fragment the heaps of the threads that make them.
        while self._lent:
            index = self._lent.pop()
            if self._block is None:
                self._block = self._spares.pop() if self._spares else scratch(self._capacity)
            space = self._block if self._space is None else self._space
            size = len(self.buffers[index])
            copy_bytes(space[:size], self.buffers[index])
            self.buffers[index], self._space = space[:size], space[size:]
            self.owned += size

    def recycle(self) -> None:
        if self._block is not None:
            self._spares.append(self._block)

    def seal(self) -> None:
        if self._gathered:
            self._add(self._gathered, False)
            self._gathered = bytearray()

    def _add(self, piece: Piece, copy: bool) -> None:
        if isinstance(piece, memoryview):
            self._lent.append(len(self.buffers))
        else:
            self.owned += len(piece)
        self.buffers.append(memoryview(piece))
        if copy:
            self.copy_lent()


class Output:
    """An open sink and its share of the limits. One call at a time; after a failure only `abort` works.

    Pieces are pulled in a worker thread, so a format computes checksums and compresses as it yields them,
    while earlier parts are on their way.
    """

    def __init__(self, sink: PartSink, limits: Limits) -> None:
        self.name, self._sink = sink.name, sink
        self.progress = Progress()
        self._width = min(sink.parallelism, limits.concurrency)
        self._lane = Lane(limits)
        self._tasks = Tasks()
        self._part: _Part | None = None
        self._spares: deque[memoryview] = deque(maxlen=2)
        self._sent = 0
        self._failure: BaseException | None = None
        self._ended = self.committed = False

    def check(self) -> None:
        self._tasks.check()
        if isinstance(self._failure, Exception):
            raise self._failure
        if self._failure or self._ended:
            reason = "an earlier write was cancelled" if self._failure else "the writer is closed"
            raise UsageError(reason, source=self.name)

    def fail(self, error: BaseException) -> None:
        """Make sure that nothing is published. The first error sticks."""
        self._failure = self._failure or error

    async def write(self, pieces: Iterable[Piece], size: int) -> None:
        """Write pieces of about `size` bytes in all. Lent memory is free again when this returns."""
        self.check()
        # Waiting for lent parts drains the pipeline, which costs more than a copy unless they are many.
        borrow = size >= self._sink.part_size * self._width
        try:
            await self._pull(iter(pieces), copy=not borrow, inline=size < _SMALL)
            if borrow:
                if self._part:
                    await in_thread(self._part.copy_lent)
                await self._tasks.join()
        except BaseException as error:
            self.fail(error)
            await self._tasks.aclose()
            raise

    @property
    def live(self) -> bool:
        return self._sink.live

    async def flush(self) -> None:
        """Make all that was written visible. Only for a `live` sink."""
        self.check()
        try:
            await self._send_part()
            await self._tasks.join()
            await self._sink.flush()
        except BaseException as error:
            self.fail(error)
            await self._tasks.aclose()
            raise

    async def commit(self, pieces: Iterable[Piece]) -> None:
        """Write the last pieces and publish the whole, or abort."""
        try:
            self.check()
            await self._pull(iter(pieces), copy=False, inline=False)
            await self._send_part()
            await self._tasks.join()
            await self._sink.commit(self._sent)
        except BaseException as error:
            await self.abort(error)
            raise
        self._ended = self.committed = True
        self._spares.clear()

    async def abort(self, cause: BaseException) -> None:
        """Leave nothing behind, even if cancelled. A failure to do so is noted on `cause`, and logged."""
        if not self._ended:
            self._ended = True
            self.fail(cause)
            await shielded(self._abort(cause))

    async def _abort(self, cause: BaseException) -> None:
        await self._tasks.aclose()
        if self._part:
            self._part = None
            self._lane.memory.give_back(self._sink.part_size)
        try:
            await self._sink.abort()
        except Exception as error:
            note = printable(f"cleaning up failed too: {error}")
            cause.add_note(note)
            _log.warning("%s", note)  # nobody sees the notes on a cancellation

    async def _pull(self, pieces: Iterator[Piece], *, copy: bool, inline: bool) -> None:
        rest: Piece | None = b""
        while rest is not None:
            if self._part is None:
                await self._lane.memory.take(self._sink.part_size)
                self._part = _Part(self._sent, self._sink.part_size, self._spares)
            self.check()
            fill = partial(self._part.fill, itertools.chain((rest,), pieces), copy)
            rest = fill() if inline else await in_thread(fill)
            if rest is not None:
                await self._send_part()

    async def _send_part(self) -> None:
        if self._part is None:
            return
        await self._tasks.wait_until_below(self._width)
        await self._lane.slots.take(1)
        if self._part is None:  # aborted meanwhile
            self._lane.slots.give_back(1)
            return self.check()
        part, self._part = self._part, None
        part.seal()
        size, owned = self._sink.part_size - part.room, part.owned
        self._sent += size
        self._lane.memory.give_back(self._sink.part_size - owned)
        self._tasks.start(self._write_part(part, size), partial(self._lane.give_back, owned))
        self._tasks.check()

    async def _write_part(self, part: _Part, size: int) -> None:
        if size:
            await self._sink.write_part(part.offset, part.buffers)
            part.recycle()
            self.progress.advance(size)
