"""`MinidbReader` and `MinidbWriter`: the entries of a minidb file, whatever they hold."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing
from typing import Any

from numpy.typing import NDArray

from ..errors import FormatError, UsageError
from ..runtime.buffers import Buffer, scratch
from ..runtime.collector import build_in_thread
from ..runtime.limits import Limits, MiB
from ..runtime.tasks import in_thread, shielded
from ..storage.base import ForwardSource, Probe, WriteMode
from ..storage.store import Destination, SourceLike
from ..transfer.appender import Appender, byte_views, listed
from ..transfer.handle import Handle
from ..transfer.identify import HEAD, describe, starts_minidb
from ..transfer.input import Input
from ..transfer.plan import Span
from ..transfer.windows import Batched, Stream, Walker, Windows
from . import wire
from .datasets import decode_tensors
from .framing import EntryInfo, Read, at_entry, header, parse_entry

_CLOSED = "the reader is closed"


def walk[T](walker: Walker, take: Callable[[EntryInfo, Read], T], *, heavy: bool = False) -> AsyncGenerator[list[T]]:
    """`take` of each entry, in batches. If it reads what has not been fetched, it is run again once that is there."""

    def step(offset: int) -> tuple[T, int]:
        try:
            entry = parse_entry(walker.view, offset, walker.size)
            return take(entry, walker.view), entry.value_offset + entry.size
        except FormatError:
            head = b"" if offset else bytes(walker.view(0, min(HEAD, walker.size)))
            if not starts_minidb(head) and (kind := describe(head)):
                raise FormatError(f"this is not a minidb file: it is {kind}") from None
            raise

    return walker.walk(step, heavy=heavy)


async def scan(source: Input, take: Callable[[EntryInfo, Read], None]) -> None:
    """Show each entry to `take`, which may parse messages, passing over the values that it does not read."""
    await in_thread(wire.classes)
    async with aclosing(walk(Windows(source), take)) as batches:
        async for _ in batches:
            pass


def _pair(entry: EntryInfo, read: Read) -> tuple[str, bytes]:
    return entry.key, read(entry.value_offset, entry.size).tobytes()


def _example(entry: EntryInfo, read: Read) -> tuple[str, list[NDArray[Any]]]:
    with at_entry(entry.key, entry.offset):
        return entry.key, decode_tensors(read(entry.value_offset, entry.size))


class MinidbReader(Handle):
    """Reads entries in the file's order: `async for key, value in reader`.

    Each iteration starts from the first entry. Damage is raised after all the entries before it. A forward-only
    source is read once as it arrives, unless `entries` or `read` comes first and has it copied to disk.

    Args:
        src: A path, URL, buffer, binary file object, async iterable of bytes or `Source`.
    """

    def __init__(
        self, src: SourceLike, *, limits: Limits | None = None, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(limits, storage_options)
        self._src = src
        self._source: Input | ForwardSource | None = None
        self._walkers: set[Walker] = set()
        self._turn = asyncio.Lock()
        self._refusal: str | None = None

    @property
    def name(self) -> str:
        return self._opened(self._source).name

    def __aiter__(self) -> Batched[tuple[str, bytes]]:
        return self.cursor()

    def cursor(self) -> Batched[tuple[str, bytes]]:
        """Iterate over `(key, value)`."""
        return Batched(self._walk(_pair))

    def entries(self) -> Batched[EntryInfo]:
        """Iterate over keys, sizes and offsets, passing over large values."""
        return Batched(self._walk(lambda entry, _: entry, skipping=True))

    def examples(self) -> Batched[tuple[str, list[NDArray[Any]]]]:
        """Iterate over `(key, arrays)` in a data set, whose values are `TensorProtos`."""
        return Batched(self._walk(_example, heavy=True))

    async def read(self, entry: EntryInfo) -> bytes:
        """The value of one of `entries`."""
        source, value = await self._seekable(), scratch(entry.size)
        await source.fetch([Span(entry.value_offset, entry.size, value)], checksum=False)
        return value.tobytes() if entry.size < MiB else await in_thread(value.tobytes)

    async def _walk[T](
        self, take: Callable[[EntryInfo, Read], T], *, skipping: bool = False, heavy: bool = False
    ) -> AsyncGenerator[list[T]]:
        walker: Walker
        if skipping:
            walker = Windows(await self._seekable())
        else:
            async with self._turn:
                walker = Stream(self._claim())
        self._walkers.add(walker)
        try:
            async with aclosing(walk(walker, take, heavy=heavy)) as batches:
                async for batch in batches:
                    yield batch
        finally:
            self._walkers.discard(walker)

    def _claim(self) -> Input | ForwardSource:
        source = self._opened(self._source)
        if self._refusal:
            raise UsageError(self._refusal, source=source.name)
        if isinstance(source, ForwardSource):
            self._refusal = "this source can be read only once; call entries() first to have it copied to disk"
        return source

    async def _seekable(self) -> Input:
        async with self._turn:
            self._source = source = await self._session.seekable(self._claim())
            if self._refusal == _CLOSED:
                await source.aclose()
                raise UsageError(_CLOSED, source=source.name)
            self._refusal = None
            return source

    async def _open(self) -> None:
        self._source = await self._session.open_as_it_is(self._src, Probe(head_first=True))

    async def _finish(self, error: BaseException | None) -> None:
        self._refusal = _CLOSED
        await shielded(self._close())

    async def _close(self) -> None:
        while self._walkers:
            await self._walkers.pop().aclose()
        await self._opened(self._source).aclose()


class MinidbWriter(Appender):
    """Writes entries in order, without seeking. Keys may repeat, and neither they nor values may be empty.

    Leaving `async with` cleanly commits. After a failed or cancelled write nothing is published, even if the
    error was caught. A buffer may be changed once the call that was given it has returned.

    Args:
        dest: A path, URL, binary file object, write callback or `Sink`.
        overwrite: If false, fail with `FileExistsError` rather than replace anything.
        durable: If false, skip the syncs of a local file.
        size_hint: The expected size, from which S3's parts are sized.
    """

    def __init__(
        self,
        dest: Destination,
        *,
        overwrite: bool = True,
        durable: bool = True,
        size_hint: int | None = None,
        limits: Limits | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(dest, WriteMode(overwrite, durable, size_hint), tuple, limits, storage_options)

    async def put(self, key: str | bytes, value: Buffer) -> None:
        await self.put_many([(key, value)])

    async def put_many(self, entries: Mapping[str, Buffer] | Iterable[tuple[str | bytes, Buffer]]) -> None:
        """Write several entries in one go. If one is refused, none is written and the writer stays usable."""

        def headers() -> list[bytes]:
            return [header(key, len(view)) for (key, _), view in zip(pairs, views, strict=True)]

        async with self._writing() as output:
            pairs = await listed(entries.items() if isinstance(entries, Mapping) else entries)
            views = await byte_views([value for _, value in pairs])
            heads = await build_in_thread(headers, items=len(pairs))
            pieces = itertools.chain.from_iterable(zip(heads, views, strict=True))
            await output.write(pieces, sum(map(len, heads)) + sum(map(len, views)))  # type: ignore[arg-type]
