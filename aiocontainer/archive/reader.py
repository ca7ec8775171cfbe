"""`ArchiveReader`: what torch's PyTorchStreamReader does, for any source."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Any

import numpy as np

from ..arrays.memory import allocate
from ..errors import FormatError, UsageError
from ..runtime.buffers import Buffer, ByteArray, byte_view, copy_bytes
from ..runtime.limits import KiB, Limits, MiB
from ..runtime.progress import Progress, ProgressCallback
from ..runtime.tasks import in_thread, resolved, shielded
from ..storage.store import SourceLike
from ..transfer.handle import Handle
from . import layout
from .archive import Archive
from .chunks import Chunks
from .identity import ID_RECORD, MetadataHook, report

type Allocator = Callable[[int], Buffer]
type Copy = Callable[[memoryview, memoryview], object]

_DEBUG_SUFFIX = ".debug_pkl"
_VERSION_RECORDS = (".data/version", "version")


class ArchiveReader(Handle):
    """Reads the records of a `torch.save` ZIP container. Calls may run concurrently.

    A missing record raises `KeyError`, and no error but cancellation of its opening spoils the reader.

    Args:
        src: A path, URL, buffer, binary file object, async iterable of bytes or `Source`.
        allocator: Called once for each record read, with its exact size, to get the memory for it.
        debug_records: If false, `*.debug_pkl` records are absent and read as 0 bytes.
        verify: If false, CRCs are not checked.
        parallel_threshold: Records larger than this are read as concurrent ranges. By default 1 to 8 MiB.
        extra_sources: Other sources of the same file, over which the ranges are spread.
        metadata_hook: Called with `pytorch.stream.reader.metadata` and its details on opening.
    """

    def __init__(
        self,
        src: SourceLike,
        *,
        allocator: Allocator | None = None,
        debug_records: bool = True,
        verify: bool = True,
        parallel_threshold: int | None = None,
        extra_sources: Sequence[SourceLike] = (),
        metadata_hook: MetadataHook | None = None,
        limits: Limits | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(limits, storage_options)
        self._src, self._extra_sources, self._hook = src, extra_sources, metadata_hook
        self._allocator, self._debug_records, self._verify = allocator, debug_records, verify
        self._parallel_threshold = parallel_threshold
        self._found: Archive | None = None
        self._identity: tuple[str, int] | None = None
        self._iterators: set[Chunks] = set()

    @property
    def names(self) -> list[str]:
        """The record names, in the directory's order and without the archive's folder."""
        return [name for name in self._archive.entries if not self._hidden(name)]

    @property
    def unverified(self) -> list[str]:
        """The records that are read unchecked, because they were saved without a CRC or `verify` is off."""
        return [name for name in self.names if not (self._verify and self._archive.entries[name].has_crc)]

    @property
    def archive_name(self) -> str:
        return self._archive.name

    @property
    def serialization_id(self) -> str:
        """The id that the writer recorded, or an empty string."""
        return self._opened(self._identity)[0]

    @property
    def version(self) -> int:
        return self._opened(self._identity)[1]

    def __contains__(self, name: str) -> bool:
        return name in self._archive.entries and not self._hidden(name)

    def size_of(self, name: str) -> int:
        """The record's size, uncompressed."""
        return 0 if self._hidden(name) else self._archive.entry(name).size

    async def offset_of(self, name: str) -> int:
        """Where the record's payload starts in the file."""
        return await self._archive.offset_of(self._archive.entry(name))

    async def read(
        self, name: str, *, allocator: Allocator | None = None, progress: ProgressCallback | None = None
    ) -> ByteArray:
        """The record as a writable uint8 array, in the allocator's memory or else 64-byte aligned."""
        return (await self.read_many([name], allocator=allocator, progress=progress))[name]

    async def read_many(
        self,
        names: Iterable[str],
        *,
        allocator: Allocator | None = None,
        progress: ProgressCallback | None = None,
    ) -> dict[str, ByteArray]:
        """Several records, read concurrently, with neighbours sharing requests."""
        allocator, distinct = allocator or self._allocator, list(dict.fromkeys(names))

        def prepare() -> tuple[dict[str, memoryview], dict[str, ByteArray]]:
            sizes = [self.size_of(name) for name in distinct]
            views = [_allocated(allocator, size) for size in sizes] if allocator else allocate(sizes)
            arrays = [np.frombuffer(view, np.uint8) for view in views]
            return dict(zip(distinct, views, strict=True)), dict(zip(distinct, arrays, strict=True))

        # The caller's allocator runs on the caller's thread.
        views, arrays = prepare() if allocator or len(distinct) < 100 else await in_thread(prepare)
        await self._fill(views, progress)
        return arrays

    async def read_into(
        self,
        name: str,
        out: Buffer,
        *,
        chunk_size: int | None = None,
        scratch: Buffer | None = None,
        copy: Copy | None = None,
        progress: ProgressCallback | None = None,
    ) -> int:
        """Fill `out`, which must have the record's size, and return that size.

        With `chunk_size`, `scratch` or `copy`, the record goes through a scratch buffer chunk by chunk, and
        `copy(part_of_out, chunk)` alone touches `out`. It may be async.
        """
        if self._hidden(name):
            return 0
        size, view = self.size_of(name), byte_view(out, writable=True)
        if len(view) != size:
            reason = f"the record has {size} bytes and the buffer {len(view)}"
            raise UsageError(reason, source=self._archive.source.name, record=name)
        if chunk_size is None and scratch is None and copy is None:
            await self._fill({name: view}, progress)
            return size
        if scratch is None:
            scratch = np.empty(max(1, min(size, chunk_size or MiB)), np.uint8)
        stage, counter, done = byte_view(scratch, writable=True), Progress(progress, size), 0
        async with aclosing(self.chunks(name, len(stage) if chunk_size is None else chunk_size)) as chunks:
            while count := await chunks.read_into(stage):
                await resolved((copy or copy_bytes)(view[done : done + count], stage[:count]))
                done += count
                counter.advance(count)
        return size

    def chunks(self, name: str, chunk_size: int = MiB) -> Chunks:
        """Iterate over the record in chunks of `chunk_size` bytes, and a shorter last one."""
        if chunk_size < 1:
            raise UsageError(f"chunk_size must be positive, not {chunk_size}")
        archive, size = self._archive, self.size_of(name)
        # Whole chunks to a block, so that they can be handed out without a copy.
        block_size = chunk_size * max(1, archive.source.block_size(size) // chunk_size)
        chunks = Chunks(archive.windows(name, block_size), size, chunk_size, self._iterators.discard)
        self._iterators.add(chunks)
        return chunks

    @property
    def _archive(self) -> Archive:
        return self._opened(self._found)

    def _hidden(self, name: str) -> bool:
        return not self._debug_records and name.endswith(_DEBUG_SUFFIX)

    async def _fill(self, views: dict[str, memoryview], callback: ProgressCallback | None) -> None:
        entries = self._archive.entries
        wanted = [(entries[name], view) for name, view in views.items() if not self._hidden(name)]
        progress = Progress(callback, sum(map(len, views.values())))
        await self._archive.read(wanted, progress)
        progress.finish()

    async def _open(self) -> None:
        source = await self._session.open(self._src)
        archive = await Archive.open(source, verify=self._verify)
        settings = await archive.read_small(dict.fromkeys((*_VERSION_RECORDS, ID_RECORD), 4 * KiB))
        version = _version(settings, source.name)
        # The tail holds the serialization id and the CRCs, so equal tails mean equal content.
        tail = max(0, source.size - layout.END_SEARCH), min(source.size, layout.END_SEARCH)
        for location in self._extra_sources:
            mirror = await self._session.open(location)
            if mirror.size != source.size or await mirror.read(*tail) != await source.read(*tail):
                raise UsageError(f"this extra source is not the same file as {source.name}", source=mirror.name)
            source.add_mirror(mirror)
        source.split_above = self._parallel_threshold
        self._found, self._identity = (
            archive,
            (settings.get(ID_RECORD, b"").decode(errors="replace"), version),
        )
        report(self._hook, "reader", self.serialization_id, archive.name, source.size)

    async def _finish(self, error: BaseException | None) -> None:
        await shielded(self._stop_iterators())

    async def _stop_iterators(self) -> None:
        while self._iterators:
            await self._iterators.pop().aclose()


def _allocated(allocator: Allocator, size: int) -> memoryview:
    view = byte_view(allocator(size), writable=True)
    if len(view) < size:
        raise UsageError(f"the allocator returned {len(view)} bytes when asked for {size}")
    return view[:size]


def _version(settings: dict[str, bytearray], source: str) -> int:
    for name in _VERSION_RECORDS:
        if name in settings:
            match = re.match(rb"\s*(\d{1,9})", settings[name])
            if not match or not 1 <= int(match[1]) <= 10:
                reason = f"the container version is {bytes(settings[name][:20])!r}; versions 1 to 10 can be read"
                raise FormatError(reason, source=source, record=name)
            return int(match[1])
    raise FormatError("this ZIP archive has no version record, so torch did not write it", source=source)
