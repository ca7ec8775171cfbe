"""The caller's own objects as locations: buffers, file objects, iterables, callbacks, sources and sinks."""

import asyncio
import inspect
import io
import os
import stat
from collections.abc import AsyncIterable, Callable, Sequence
from numbers import Integral
from typing import Any

from ..errors import StorageError, UsageError, os_errors
from ..runtime.buffers import Buffer, Scatter, byte_view, copy_bytes, is_buffer, scratch
from ..runtime.limits import MiB
from ..runtime.tasks import in_thread, resolved
from .base import AsyncSource, ForwardSource, LocalSource, PartSink, RangeSource, Sink, Source
from .file import FileSource


async def _call(method: Callable[..., Any], *args: object, abandon: bool = False) -> Any:
    """Call a method of a file object, which may be async or may block."""
    if inspect.iscoroutinefunction(method):
        return await method(*args)
    return await resolved(await in_thread(method, *args, abandon=abandon))


def _name_of(thing: object, default: str | None = None) -> str:
    name = getattr(thing, "name", None)
    return name if isinstance(name, str) else default or f"<{type(thing).__name__}>"


def _refuse_text(file: object) -> None:
    if isinstance(file, io.TextIOBase) or isinstance(getattr(file, "encoding", None), str):
        raise UsageError("the file must be opened in binary mode", source=_name_of(file))


class MemorySource(LocalSource):
    def __init__(self, buffer: Buffer) -> None:
        self._view = byte_view(buffer)
        self.name, self.size = "<buffer>", len(self._view)

    def read_at(self, offset: int, out: memoryview) -> None:
        copy_bytes(out, self._view[offset : offset + len(out)])

    def read_if_at_hand(self, offset: int, buffers: Sequence[memoryview]) -> bool:
        Scatter(buffers).feed(self._view[offset : offset + sum(map(len, buffers))])
        return True

    async def aclose(self) -> None:
        self._view = memoryview(b"")  # lets the caller resize or close the buffer


class _UserSource(AsyncSource):
    copies = True

    def __init__(self, source: Source) -> None:
        self.name, self.size, self._source = source.name, source.size, source

    async def refresh(self, follow: bool) -> None:
        self.size = self._source.size

    async def read(self, offset: int, buffers: Sequence[memoryview]) -> None:
        out = buffers[0] if len(buffers) == 1 else scratch(sum(map(len, buffers)))
        count = await self._source.read_into(offset, out)
        if type(count) is int and count < len(out):
            raise self.ended_early(offset + count)
        if len(buffers) > 1:
            await in_thread(Scatter(buffers).feed, out)


class _SeekableFile(AsyncSource):
    def __init__(self, file: Any, start: int, end: int) -> None:
        self.name, self.size, self._file, self._start = _name_of(file), max(0, end - start), file, start
        self._position = asyncio.Lock()

    async def refresh(self, follow: bool) -> None:
        async with self._position:
            with os_errors(self.name):
                await _call(self._file.seek, 0, os.SEEK_END)
                self.size = max(0, await _call(self._file.tell) - self._start)

    async def read(self, offset: int, buffers: Sequence[memoryview]) -> None:
        async with self._position:
            with os_errors(self.name):
                await _call(self._file.seek, self._start + offset)
                for out in buffers:
                    while out:
                        count = await self._read_some(out)
                        if not count:
                            raise self.ended_early(offset)
                        offset, out = offset + count, out[count:]

    async def _read_some(self, out: memoryview) -> int:
        if hasattr(self._file, "readinto") and not inspect.iscoroutinefunction(self._file.readinto):
            return int(await _call(self._file.readinto, out) or 0)
        # An async handle's thread goes on after cancellation, so it never gets the caller's buffer.
        data = await _call(self._file.read, len(out))
        out[: len(data)] = data
        return len(data)


class ForwardFile(ForwardSource):
    def __init__(self, file: Any, *, owned: bool = False) -> None:
        self.name, self._file, self._owned = _name_of(file), file, owned

    async def next_chunk(self) -> bytes | memoryview:
        with os_errors(self.name):
            chunk = await _call(self._file.read, MiB, abandon=True)  # a pipe may stay silent for ever
        if chunk is None:
            raise UsageError("a non-blocking file cannot be a source", source=self.name)
        return byte_view(chunk)

    async def aclose(self) -> None:
        if self._owned:
            self._file.close()


class _ForwardIterable(ForwardSource):
    def __init__(self, chunks: AsyncIterable[Buffer]) -> None:
        self.name, self._chunks = _name_of(chunks, "<stream>"), aiter(chunks)

    async def next_chunk(self) -> bytes | memoryview:
        async for chunk in self._chunks:
            if view := byte_view(chunk):
                return view
        return b""


def _as_regular_file(file: Any) -> FileSource | None:
    # By exact type: the `fileno` of a wrapper such as GzipFile holds other bytes than it reads.
    raw = file.raw if type(file) in (io.BufferedReader, io.BufferedRandom) else file
    if type(raw) is not io.FileIO or not stat.S_ISREG(os.fstat(raw.fileno()).st_mode):
        return None
    file.flush()
    return FileSource(raw, _name_of(file), start=file.tell())


async def open_object(thing: Any) -> RangeSource | ForwardSource:
    """Open anything that is not a path or a URL. A file object is read from its current position."""
    if isinstance(thing, Source):
        return _UserSource(thing)
    if is_buffer(thing):
        return MemorySource(thing)
    if hasattr(thing, "read"):
        _refuse_text(thing)
        with os_errors(_name_of(thing)):
            if not hasattr(thing, "seekable") or not await _call(thing.seekable):
                return ForwardFile(thing)
            if source := await in_thread(_as_regular_file, thing):
                return source
            start = await _call(thing.tell)
            await _call(thing.seek, 0, os.SEEK_END)
            return _SeekableFile(thing, start, await _call(thing.tell))
    if isinstance(thing, AsyncIterable):
        return _ForwardIterable(thing)
    raise UsageError(
        f"cannot read from {type(thing).__name__}: give a path, URL, buffer, binary file, "
        "async iterable of bytes or Source"
    )


class OrderedSink(PartSink):
    """Hands bytes to a function, in order and one call at a time."""

    def __init__(
        self,
        name: str,
        write: Callable[[memoryview], Any],
        commit: Callable[[], Any] = lambda: None,
        abort: Callable[[], Any] = lambda: None,
        flush: Callable[[], Any] | None = None,
    ) -> None:
        self.name, self._write, self._commit, self._abort, self._flush = name, write, commit, abort, flush
        self.live = flush is not None

    async def flush(self) -> None:
        await resolved(self._flush and self._flush())

    async def write_part(self, offset: int, buffers: Sequence[memoryview]) -> None:
        for buffer in buffers:
            data = buffer.toreadonly()
            while data:
                taken = await resolved(self._write(data))
                count = len(data) if taken is None else taken
                if not isinstance(count, Integral) or not 0 < int(count) <= len(data):
                    reason = f"a write of {len(data)} bytes returned {taken!r}, not None or a count above 0"
                    raise StorageError(reason, source=self.name, offset=offset)
                offset, data = offset + int(count), data[int(count) :]

    async def commit(self, size: int) -> None:
        await resolved(self._commit())

    async def abort(self) -> None:
        await resolved(self._abort())


def file_object_sink(file: Any, *, owned: bool = False, sync: bool = False) -> OrderedSink:
    _refuse_text(file)
    name = _name_of(file)
    # Transports keep what they are given after the call, and the memory is only lent.
    keeps_data = not isinstance(file, io.IOBase)

    async def write(data: memoryview) -> Any:
        with os_errors(name):
            if isinstance(file, asyncio.StreamWriter):
                file.write(bytes(data))
                return await file.drain()
            taken = await _call(file.write, bytes(data) if keeps_data else data)
        return 0 if taken is None and isinstance(file, io.RawIOBase) else taken

    async def close() -> None:
        if owned:
            await _call(file.close)

    async def flush() -> None:
        with os_errors(name):
            if hasattr(file, "flush"):
                await _call(file.flush)

    async def commit() -> None:
        await flush()
        with os_errors(name):
            if sync:
                await in_thread(os.fsync, file.fileno())
            await close()

    return OrderedSink(name, write, commit, close, flush)


def create_object(thing: Any) -> PartSink:
    """Wrap a destination that is not a path or a URL. It is never sought or closed."""
    if isinstance(thing, Sink):
        return OrderedSink(_name_of(thing), thing.write, thing.commit, thing.abort, getattr(thing, "flush", None))
    if hasattr(thing, "write"):
        return file_object_sink(thing)
    if callable(thing):
        return OrderedSink("<callback>", thing, flush=lambda: None)
    raise UsageError(f"cannot write to {type(thing).__name__}: give a path, URL, binary file, write callback or Sink")
