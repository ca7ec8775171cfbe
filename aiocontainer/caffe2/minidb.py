"""`MinidbReader` and `MinidbWriter`: the entries of a minidb file, whatever they hold."""

import itertools
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from typing import Any, TypeVar

from numpy.typing import NDArray

from ..runtime.buffers import Buffer
from ..runtime.collector import build_in_thread
from ..runtime.limits import Limits
from ..runtime.tasks import in_thread
from ..storage.base import WriteMode
from ..storage.store import Destination, SourceLike
from ..transfer.appender import Appender, byte_views
from ..transfer.handle import Handle
from ..transfer.input import Input
from ..transfer.windows import Batched, Windows
from .datasets import decode_tensors
from .framing import EntryInfo, Read, at_entry, header, parse_entry

T = TypeVar("T")


def walk(source: Input, take: Callable[[EntryInfo, Read], T], *, heavy: bool = False) -> AsyncGenerator[list[T], None]:
    """`take` of each entry, in batches. Only what it reads is fetched, and it is run again once that is there.

    A `heavy` one always runs in a worker thread.
    """
    windows = Windows(source)

    def step(offset: int) -> tuple[T, int]:
        entry = parse_entry(windows.view, offset, source.size)
        return take(entry, windows.view), entry.value_offset + entry.size

    return windows.walk(0, source.size, step, heavy=heavy)


def _pair(entry: EntryInfo, read: Read) -> tuple[str, bytes]:
    return entry.key, read(entry.value_offset, entry.size).tobytes()


def _example(entry: EntryInfo, read: Read) -> tuple[str, list[NDArray[Any]]]:
    with at_entry(entry.key, entry.offset):
        return entry.key, decode_tensors(read(entry.value_offset, entry.size))


class MinidbReader(Handle):
    """Reads entries in the file's order: `async for key, value in reader`.

    Each iteration starts from the first entry. Damage is raised after all the entries before it.

    Args:
        src: A path, URL, buffer, binary file object, async iterable of bytes or `Source`.
    """

    def __init__(
        self, src: SourceLike, *, limits: Limits | None = None, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(limits, storage_options)
        self._src = src
        self._source: Input | None = None

    @property
    def name(self) -> str:
        return self._opened(self._source).name

    def __aiter__(self) -> Batched[tuple[str, bytes]]:
        return self.cursor()

    def cursor(self) -> Batched[tuple[str, bytes]]:
        """Iterate over `(key, value)`."""
        return Batched(walk(self._opened(self._source), _pair))

    def entries(self) -> Batched[EntryInfo]:
        """Iterate over keys, sizes and offsets, passing over large values."""
        return Batched(walk(self._opened(self._source), lambda entry, _: entry))

    def examples(self) -> Batched[tuple[str, list[NDArray[Any]]]]:
        """Iterate over `(key, arrays)` in a data set, whose values are `TensorProtos`."""
        return Batched(walk(self._opened(self._source), _example, heavy=True))

    async def read(self, entry: EntryInfo) -> bytes:
        """The value of one of `entries`."""
        return await in_thread(bytes, await self._opened(self._source).read(entry.value_offset, entry.size))

    async def _open(self) -> None:
        self._source = await self._session.open(self._src, head_first=True)

    async def _finish(self, error: BaseException | None) -> None:
        """Its iterators run no tasks, so closing the source ends them."""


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
        pairs = list(entries.items() if isinstance(entries, Mapping) else entries)

        def headers() -> list[bytes]:
            return [header(key, len(view)) for (key, _), view in zip(pairs, views, strict=True)]

        async with self._writing() as output:
            views = await byte_views([value for _, value in pairs])
            heads = await build_in_thread(headers, items=len(pairs))
            pieces = itertools.chain.from_iterable(zip(heads, views, strict=True))
            await output.write(pieces, sum(map(len, heads)) + sum(map(len, views)))  # type: ignore[arg-type]
