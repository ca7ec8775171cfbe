"""`KeyedReader`: what the PyTorchFileReader of late 2018 did, for any source."""

import asyncio
import operator
import sys
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing, suppress
from typing import Any, Self

import numpy as np

from ..arrays.memory import allocate
from ..errors import FormatError, MissingRecordError, UsageError, located
from ..runtime.buffers import Buffer, ByteArray, byte_view
from ..runtime.limits import Limits, MiB
from ..runtime.progress import Progress, ProgressCallback
from ..runtime.tasks import shielded
from ..storage.store import SourceLike
from ..transfer.ahead import ReadAhead
from ..transfer.handle import Handle
from ..transfer.identify import explain_unreadable
from ..transfer.input import Input
from ..transfer.plan import Span
from ..transfer.sequential import read_blocks
from ..transfer.windows import Absent, Windows
from . import many
from .layout import BLOCK, MAGIC, Bounds, check_header, intact_size, key_after

_LARGEST_COPIED = MiB
_BETWEEN_PAUSES = 256


class KeyedReader(Handle):
    """Reads records by key, or in order from a cursor: `async for key, data in reader`.

    `read_next`, `read_last`, `read` and `read_into` leave the cursor after their record. Records are writable
    uint8 arrays. A key at which no record starts raises `KeyError`. Calls may run concurrently.

    Args:
        src: A path, URL, buffer, binary file object, async iterable of bytes or `Source`.
        salvage: Open a file that is cut or damaged too, by walking its headers. The reader then has the records
            before the damage, and iteration raises `damage` after the last of them.
    """

    def __init__(
        self,
        src: SourceLike,
        *,
        salvage: bool = False,
        limits: Limits | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(limits, storage_options)
        self._src, self._salvage, self._cursor, self._since_pause = src, salvage, BLOCK, 0
        #: What `salvage` found wrong with the file.
        self.damage: FormatError | None = None
        self._found: tuple[Windows, Bounds] | None = None
        self._turn = asyncio.Lock()
        self._read_aheads: set[ReadAhead[Span]] = set()

    @property
    def name(self) -> str:
        return self._source.name

    @property
    def cursor(self) -> int:
        """The next record's key."""
        return self._cursor

    @property
    def has_next(self) -> bool:
        return self._cursor < self._bounds.end

    @property
    def last_key(self) -> int | None:
        """The last record's key, or `None` if there are no records."""
        return self._bounds.last_key if self._bounds.end > BLOCK else None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, ByteArray]:
        async with self._turn:
            self._since_pause = (self._since_pause + 1) % _BETWEEN_PAUSES
            if not self._since_pause:  # one window can hold a great many records
                await asyncio.sleep(0)
            if not self.has_next:
                raise self.damage or StopAsyncIteration
            return self._take_ready() or (self._cursor, await self._read(self._cursor, walking=True))

    async def read_next(self) -> tuple[int, ByteArray]:
        """The key and the record at the cursor."""
        with suppress(StopAsyncIteration):
            return await anext(self)
        raise MissingRecordError("there is no next record", source=self._source.name, offset=self._cursor)

    def _take_ready(self) -> tuple[int, ByteArray] | None:
        """`read_next`, if there is a next record and it needs no I/O."""
        key, windows = self._cursor, self._windows
        if self.has_next:
            with suppress(Absent), located(windows.source.name):
                size = self._bounds.size_at(key, windows.view(key, BLOCK), walking=True)
                if size <= _LARGEST_COPIED:
                    record = np.frombuffer(bytearray(windows.view(key + BLOCK, size)), np.uint8)
                    self._cursor = key_after(key, size)
                    return key, record
        return None

    async def read_last(self) -> ByteArray:
        if self.last_key is None:
            raise MissingRecordError("the file has no records", source=self._source.name)
        return await self._read(self.last_key, walking=True)

    async def read(self, key: int, *, progress: ProgressCallback | None = None) -> ByteArray:
        return await self._read(operator.index(key), progress=progress)

    async def read_into(self, key: int, out: Buffer, *, progress: ProgressCallback | None = None) -> int:
        """Fill `out`, which must have the record's size, and return that size."""
        size, view = await self.size_of(key), byte_view(out, writable=True)
        if len(view) != size:
            reason = f"the record has {size} bytes and the buffer {len(view)}"
            raise UsageError(reason, source=self._source.name, offset=key)
        await self._fill(operator.index(key), view, progress)
        return size

    async def read_many(self, keys: Iterable[int], *, progress: ProgressCallback | None = None) -> dict[int, ByteArray]:
        """Several records, read concurrently, with neighbours sharing requests."""
        with located(self._source.name):
            return await many.read_many(self._source, self._bounds, list(map(operator.index, keys)), progress)

    async def size_of(self, key: int) -> int:
        return await self._size_of(operator.index(key), walking=False)

    async def sizes(self) -> dict[int, int]:
        """Every record's size by key, from a walk over the headers that passes over large payloads."""
        windows, bounds = Windows(self._source), self._bounds

        def step(key: int) -> tuple[tuple[int, int], int]:
            size = bounds.size_at(key, windows.view(key, BLOCK), walking=True)
            return (key, size), key_after(key, size)

        async with aclosing(windows.walk(step, BLOCK, bounds.end)) as batches:
            return {key: size async for batch in batches for key, size in batch}

    async def chunks(self, key: int, chunk_size: int = MiB) -> AsyncGenerator[ByteArray]:
        """Iterate over a record in chunks of `chunk_size` bytes, and a shorter last one, reading ahead."""
        if chunk_size < 1:
            raise UsageError(f"chunk_size must be positive, not {chunk_size}")
        source, size = self._source, await self.size_of(key)
        block_size, done = chunk_size * max(1, source.block_size(size) // chunk_size), 0
        async with read_blocks(source, operator.index(key) + BLOCK, size, block_size, checksum=False) as blocks:
            self._read_aheads.add(blocks)
            try:
                async for span in blocks:
                    assert isinstance(span.out, memoryview)
                    block, done = np.frombuffer(span.out, np.uint8), done + span.size
                    for start in range(0, len(block), chunk_size):
                        yield block[start : start + chunk_size]
            finally:
                self._read_aheads.discard(blocks)
        if done < size:
            raise UsageError("the reader is closed", source=source.name)

    @property
    def _windows(self) -> Windows:
        return self._opened(self._found)[0]

    @property
    def _bounds(self) -> Bounds:
        return self._opened(self._found)[1]

    @property
    def _source(self) -> Input:
        return self._windows.source

    async def _size_of(self, key: int, walking: bool) -> int:
        with located(self._source.name):
            self._bounds.check_key(key)
            return self._bounds.size_at(key, await self._windows.read(key, BLOCK), walking=walking)

    async def _read(self, key: int, *, walking: bool = False, progress: ProgressCallback | None = None) -> ByteArray:
        out = allocate([await self._size_of(key, walking)])[0]
        await self._fill(key, out, progress)
        return np.frombuffer(out, np.uint8)

    async def _fill(self, key: int, out: memoryview, callback: ProgressCallback | None) -> None:
        size = len(out)
        progress = Progress(callback, size)
        if size <= _LARGEST_COPIED:
            out[:] = await self._windows.read(key + BLOCK, size)
        else:
            await self._source.fetch([Span(key + BLOCK, size, out)], checksum=False, progress=progress)
        progress.finish()
        self._cursor = key_after(key, size)

    async def _open(self) -> None:
        source = await self._session.open(self._src)
        head = await source.read(0, min(BLOCK, source.size))
        if not head or not MAGIC.startswith(head[: len(MAGIC)]):
            raise await explain_unreadable(source, "PyTorch's 2018 keyed container")
        with located(source.name):
            check_header(head)
            if self._salvage:
                bounds, self.damage = await _intact_part(source)
            else:
                bounds = Bounds.parse(await source.read(source.size - BLOCK, BLOCK), source.size)
        self._found = Windows(source), bounds

    async def _finish(self, error: BaseException | None) -> None:
        await shielded(self._stop())

    async def _stop(self) -> None:
        await self._windows.aclose()
        while self._read_aheads:
            await self._read_aheads.pop().aclose()


async def _intact_part(source: Input) -> tuple[Bounds, FormatError | None]:
    windows, last_key, end = Windows(source), BLOCK, BLOCK

    def step(key: int) -> tuple[None, int]:
        nonlocal last_key, end
        size = intact_size(key, windows.view(key, max(0, min(BLOCK, source.size - key))), last_key, source.size)
        if size is None:
            return None, sys.maxsize
        last_key, end = key, key_after(key, size)
        return None, end

    try:
        async for _ in windows.walk(step, BLOCK, sys.maxsize):
            pass
    except FormatError as damage:
        return Bounds(end, last_key), damage
    return Bounds(end, last_key), None
