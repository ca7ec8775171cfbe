"""Writes TFRecord files."""

import asyncio
import importlib
import itertools
import logging
from abc import abstractmethod
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing
from typing import Any, Literal, NamedTuple, TypedDict, Unpack

import numpy as np

from ..errors import MissingFileError, UsageError, printable
from ..runtime.buffers import Buffer, byte_view, is_buffer
from ..runtime.limits import KiB, Limits, MiB
from ..runtime.tasks import CORES, in_thread
from ..storage.base import Probe, WriteMode
from ..storage.names import as_text
from ..storage.store import Destination
from ..transfer.ahead import ReadAhead, threaded
from ..transfer.handle import Handle
from ..transfer.output import Output, Piece
from ..transfer.session import Session
from . import index, layout
from .compression import Deflater, FlushMode
from .layout import OVERHEAD, Offsets
from .scanner import Rules
from .stream import blocks_of

_TOO_LARGE_TO_COPY = MiB
_WORTH_A_THREAD = 32 * KiB
_MOST_ENCODERS = 4

_log = logging.getLogger("aiocontainer")


class Framed(NamedTuple):
    """Records as they stand in a file, in memory that nobody else changes until the write returns."""

    pieces: list[Piece]
    bounds: Offsets

    @classmethod
    def of(cls, data: Any, bounds: Offsets) -> Framed:
        return cls([data], bounds)


class FileOptions(TypedDict, total=False):
    compression: Literal["gzip", "zlib"] | None
    level: int | None
    flush_mode: FlushMode | int
    buffer_size: int
    index: bool
    overwrite: bool
    durable: bool
    size_hint: int | None
    limits: Limits | None
    storage_options: Mapping[str, Any] | None


class RecordFile:
    """One open destination: its compression and its index."""

    def __init__(self, session: Session, dest: Destination, options: FileOptions) -> None:
        self._session, self._dest, self._options = session, dest, options
        self.use(options.get("compression"))
        self._bounds = [np.zeros(1, np.int64)] if options.get("index") else None
        if self._bounds and as_text(dest) is None:
            raise UsageError("index=True needs a path or URL, beside which the index is written")
        self.output: Output
        self.count = self.size = 0

    def use(self, compression: str | None) -> None:
        level, flush_mode = self._options.get("level"), self._options.get("flush_mode", "none")
        self.deflater = Deflater(compression.lower(), level, flush_mode) if compression else None

    async def open(self, *, live: bool = False, append: bool = False) -> None:
        options = self._options
        overwrite, durable = options.get("overwrite", True), options.get("durable", True)
        self.output = await self._session.create(
            self._dest, WriteMode(overwrite, durable, options.get("size_hint"), live, append)
        )

    def note(self, bounds: Offsets) -> None:
        if self._bounds:
            self._bounds.append(bounds[1:] - bounds[0] + self.size)
        self.count, self.size = self.count + len(bounds) - 1, self.size + int(bounds[-1] - bounds[0])

    async def write(self, framed: Framed) -> None:
        self.note(framed.bounds)
        size = int(framed.bounds[-1] - framed.bounds[0])
        await self.output.write(self.deflater.compress(framed.pieces) if self.deflater else framed.pieces, size)

    async def flush(self) -> None:
        if self.deflater:
            await self.output.write(self.deflater.flush(), _WORTH_A_THREAD)
        await self.output.flush()

    async def commit(self) -> None:
        await self.output.commit(self.deflater.finish(empty_file=not self.count) if self.deflater else ())
        if self._bounds:
            location, mode = (
                index.beside(as_text(self._dest) or "")[0],
                WriteMode(durable=self._options.get("durable", True)),
            )
            await index.write_index(self._session, location, await in_thread(np.concatenate, self._bounds), mode)


class RecordWriter(Handle):
    """Buffers, encodes and frames records for a subclass, which stores them."""

    def __init__(self, options: FileOptions) -> None:
        if unknown := options.keys() - FileOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        super().__init__(options.get("limits"), options.get("storage_options"))
        self._options, self._buffer_size = options, options.get("buffer_size", 2 * MiB)
        if self._buffer_size < 1:
            raise UsageError(f"buffer_size must be positive, not {self._buffer_size}")
        self._buffered: list[bytes] = []
        #: None is left while the writer is not open or has failed, which sends every write down the checked path.
        self._room = 0
        self._turn = asyncio.Lock()
        self._failure: BaseException | None = UsageError("the writer is not open")

    def _try_write(self, record: Buffer) -> bool:
        """`write`, if it has no need to wait."""
        if type(record) is bytes and (room := self._room - len(record) - OVERHEAD) > 0:
            self._buffered.append(record)
            self._room = room
            return True
        return False

    async def write(self, record: Buffer) -> None:
        """Write one record. A buffer may be changed once this has returned."""
        if not self._try_write(record):
            view = byte_view(record)
            if len(view) >= _TOO_LARGE_TO_COPY:
                return await self._in_turn(lambda: self._store_all(_framed([view], self._buffer_size)))
            if not self._try_write(data := view.tobytes()):
                await self._in_turn(lambda: self._drain(data))

    async def write_many(self, records: Iterable[Buffer] | AsyncIterable[Buffer]) -> None:
        """Write records in order. A plain iterable is advanced in a worker thread, as it may block."""
        if isinstance(records, str) or (is_buffer(records) and not isinstance(records, np.ndarray)):
            raise UsageError(f"write_many takes an iterable of records, not {type(records).__name__}")
        if isinstance(records, AsyncIterable):
            async for record in records:
                await self.write(record)
            return
        few = isinstance(records, list | tuple) and len(records) < 256
        if few and self._failure is None and all(type(record) is bytes for record in records):
            records = list(itertools.dropwhile(self._try_write, records))
            if not records:
                return
        await self._in_turn(lambda: self._store_all(_framed(records, self._buffer_size)))

    async def write_columns(self, columns: Mapping[str, Any]) -> None:
        """Write an Example for each row. A column is an array, a `RaggedArray`, or a list of bytes, text or rows.

        Integers are stored as int64 and floats as float32, and a row's values are flattened.
        """

        def check() -> Any:
            return importlib.import_module(".encoder", __package__).Table(columns)

        async def encode() -> None:
            await self._drain()
            jobs = map(threaded, table.slabs())
            async with ReadAhead(jobs, self._session.limits, min(CORES, _MOST_ENCODERS) + 1) as slabs:
                async for slab in slabs:
                    await self._store(Framed.of(*slab))

        table = await in_thread(check)
        await self._in_turn(encode)

    async def _in_turn(self, work: Callable[[], Awaitable[None]]) -> None:
        """After a failure nothing more is written, even if the caller catches it."""
        async with self._turn:
            if self._failure:
                cancelled = UsageError("an earlier write was cancelled")
                raise self._failure if isinstance(self._failure, Exception) else cancelled
            try:
                self._room = 0
                await work()
            except BaseException as error:
                self._failure = error
                raise
            self._room = self._buffer_size

    async def _drain(self, *more: bytes) -> None:
        records, self._buffered = [*self._buffered, *more], []
        if records:
            small = len(records) < 64 and sum(map(len, records)) < _WORTH_A_THREAD
            await self._store(Framed.of(*(layout.frame(records) if small else await in_thread(layout.frame, records))))

    async def _store_all(self, parts: Iterator[Framed]) -> None:
        await self._drain()
        while framed := await in_thread(next, parts, None):
            await self._store(framed)

    @abstractmethod
    async def _store(self, framed: Framed) -> None: ...

    def _begin(self) -> None:
        self._room, self._failure = self._buffer_size, None

    async def _drain_last(self) -> None:
        if self._turn.locked():
            raise UsageError("the writer was closed while a write was still running")
        await self._in_turn(self._drain)

    def _end(self) -> None:
        self._room, self._failure = 0, UsageError("the writer is closed")


def _framed(records: Iterable[Buffer], buffer_size: int) -> Iterator[Framed]:
    group, room = list[bytes](), buffer_size
    for record in records:
        if type(record) is not bytes or len(record) >= _TOO_LARGE_TO_COPY:
            view = byte_view(record)
            if len(view) >= _TOO_LARGE_TO_COPY:
                if group:
                    yield Framed.of(*layout.frame(group))
                header, footer = layout.frame_one(view)
                yield Framed([header, view, footer], np.array([0, len(view) + OVERHEAD]))
                group, room = [], buffer_size
                continue
            record = view.tobytes()
        group.append(record)
        room -= len(record) + OVERHEAD
        if room <= 0:
            yield Framed.of(*layout.frame(group))
            group, room = [], buffer_size
    if group:
        yield Framed.of(*layout.frame(group))


class TFRecordWriter(RecordWriter):
    """Writes records to one file. Leaving `async with` cleanly commits; after an error nothing is published.

    Args:
        dest: A path, URL, binary file object, write callback or `Sink`.
        compression: `gzip` or `zlib`.
        level: From 0 to 9.
        flush_mode: How zlib ends each buffer: `none`, `partial`, `sync` or `full`.
        buffer_size: How many bytes of records are gathered before they are framed and compressed.
        live: Write a local file in place, so that readers see each `flush`. After an error its records stay.
        append: Keep the file's records, which are checked first, and its compression. Without `live` they are
            copied into the new file.
        index: Also write a DALI index, named like the file with `.idx` added.
        overwrite: If false, fail with `FileExistsError` rather than replace anything.
        durable: If false, skip the syncs of a local file.
        size_hint: The expected size, from which S3's parts are sized.
    """

    def __init__(
        self, dest: Destination, *, live: bool = False, append: bool = False, **options: Unpack[FileOptions]
    ) -> None:
        super().__init__(options)
        if append and (as_text(dest) is None or not options.get("overwrite", True)):
            raise UsageError("append=True needs a path or URL, and cannot go with overwrite=False")
        self._dest, self._live, self._append = dest, live, append
        self._file = RecordFile(self._session, dest, options)
        self._warned = False

    async def flush(self) -> bool:
        """Let readers see every record so far, and return whether they can.

        They cannot in a path or object written without `live`, which appears only when the writer closes.
        """

        async def flush() -> None:
            await self._drain()
            if self._file.output.live:
                await self._file.flush()

        await self._in_turn(flush)
        if not self._file.output.live and not self._warned:
            self._warned = True
            _log.warning(
                "flush() shows nothing of %s before the writer closes; see live=", printable(self._file.output.name)
            )
        return self._file.output.live

    async def _store(self, framed: Framed) -> None:
        await self._file.write(framed)

    async def _open(self) -> None:
        if not (self._append and self._live):
            await self._file.open(live=self._live)
        try:
            if self._append:
                await self._keep_records()
        except BaseException as error:
            if not self._live:
                await self._file.output.abort(error)
            raise
        if self._append and self._live:
            await self._file.open(live=True, append=self._file.count > 0)
        self._begin()

    async def _keep_records(self) -> None:
        """Records added after damage could not be read, so any damage is an error."""
        try:
            source = await self._session.open_as_it_is(as_text(self._dest) or "", Probe(True))
        except MissingFileError:
            return
        async with aclosing(source), aclosing(blocks_of(source, Rules())) as blocks:
            while block := await blocks.next():
                if not block.offset:
                    self._adopt(blocks.scanner.compression, source.name)
                if self._live:
                    self._file.note(block.bounds)
                else:
                    await self._file.write(Framed.of(block.data, block.bounds))

    def _adopt(self, found: str | None, name: str) -> None:
        deflater = self._file.deflater
        if found == "snappy" or (deflater and deflater.kind != found):
            raise UsageError(f"cannot append with this compression to a file that is {found or 'plain'}", source=name)
        if found == "zlib" and self._live:
            raise UsageError("TensorFlow would ignore a second zlib stream; append without live=True", source=name)
        self._file.use(found)

    async def _finish(self, error: BaseException | None) -> None:
        output = self._file.output
        # A live file's readers have seen a part of it, so it is left whole if the fault was not the writer's.
        completes = error is None or (
            self._live and not self._failure and not isinstance(error, asyncio.CancelledError)
        )
        try:
            if completes:
                await self._drain_last()
                await self._file.commit()
        except BaseException as failure:
            await output.abort(failure)
            raise
        finally:
            self._end()
        if error:
            await output.abort(error)
