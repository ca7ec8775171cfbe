"""An open archive: its directory, and checked reads of its records. Readers of every kind build on it."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial

from ..errors import ChecksumError, FormatError, LimitError, MissingRecordError, located
from ..runtime.buffers import copy_bytes, scratch
from ..runtime.checksums import crc32_share
from ..runtime.collector import build_in_thread
from ..runtime.limits import KiB, Lane, MiB
from ..runtime.progress import Progress
from ..runtime.tasks import CORES, gather, in_thread
from ..transfer.identify import explain_unreadable
from ..transfer.input import Input
from ..transfer.plan import WINDOW, Span, Target
from ..transfer.sequential import read_blocks
from . import layout
from .inflate import Inflater
from .layout import Entry

_LONGEST_HEADER = 33 * KiB


class Archive:
    def __init__(self, source: Input, name: str, entries: dict[str, Entry], verify: bool) -> None:
        self.source, self.name, self.entries, self.verify = source, name, entries, verify

    @classmethod
    async def open(cls, source: Input, *, verify: bool = True) -> Archive:
        archive = await cls.find(source, verify=verify)
        if archive is None:
            raise await explain_unreadable(source, "a ZIP container")
        return archive

    @classmethod
    async def find(
        cls, source: Input, *, verify: bool = True, start: int = 0, size: int | None = None
    ) -> Archive | None:
        """Open the archive that is the source, or `size` bytes of it. `None` if that does not end like one."""
        size = source.size if size is None else size
        with located(source.name):
            tail_start = max(0, size - layout.END_SEARCH)
            tail = await source.read(start + tail_start, size - tail_start)
            end = layout.find_end(tail, size)
            if end is None:
                return None
            if end.offset >= tail_start:
                directory = tail[end.offset - tail_start :][: end.size]
            else:
                directory = await source.read(start + end.offset, end.size)
            name, entries = await build_in_thread(
                lambda: by_name(layout.parse_directory(bytes(directory), end)), items=end.size / 46
            )
            for entry in entries.values() if start else ():
                entry.header, entry.end = start + entry.header, start + entry.end
            return cls(source, name, entries, verify)

    def entry(self, name: str) -> Entry:
        """A record that can be read, with a size that is safe to allocate."""
        entry = self.entries.get(name)
        if entry is None:
            raise MissingRecordError("there is no such record", source=self.source.name, record=name)
        return self.checked(entry)

    def checked(self, entry: Entry) -> Entry:
        if entry.method or entry.flags & 1 or entry.size != entry.stored_size:
            with located(self.source.name):
                entry.check_readable()
        return entry

    async def read_small(self, limits: dict[str, int]) -> dict[str, bytearray]:
        """The content of each record in `limits` that exists, unless it is larger than its limit."""
        entries = [self.entry(name) for name in limits if name in self.entries]
        for entry in entries:
            if entry.size > limits[entry.name]:
                reason = f"its {entry.size} bytes are more than the limit of {limits[entry.name]}"
                raise LimitError(reason, source=self.source.name, record=entry.name)
        contents = {entry.name: await _zeros(entry.size) for entry in entries}
        await self.read([(entry, memoryview(contents[entry.name])) for entry in entries])
        return contents

    async def offset_of(self, entry: Entry) -> int:
        return (await self.offsets_of([entry]))[0]

    async def offsets_of(self, entries: Sequence[Entry]) -> list[int]:
        """Where their payloads start, from their local headers."""
        headers = [scratch(layout.LOCAL.size + len(entry.path)) for entry in entries]
        spans = [Span(entry.header, len(out), out) for entry, out in zip(entries, headers, strict=True)]
        await self.source.fetch(spans, checksum=False)
        with located(self.source.name):
            return [entry.payload_offset(header) for entry, header in zip(entries, headers, strict=True)]

    async def read(
        self,
        wanted: Sequence[tuple[Entry, Target]],
        progress: Progress | None = None,
        lane: Lane | None = None,
    ) -> None:
        """Read whole records concurrently, and check them."""
        fetch = partial(self.source.fetch, checksum=self.verify, progress=progress, lane=lane)
        with located(self.source.name):
            entries, spans, awkward = await build_in_thread(self._plan, wanted, items=len(wanted))
            await fetch(spans)
            awkward += await build_in_thread(self._check_spans, entries, spans, items=len(spans))
            jobs = (self._read_awkward(entry, target, progress, lane) for entry, target in awkward)
            await gather(jobs, min(CORES, self.source.width))

    async def windows(self, name: str, block_size: int) -> AsyncGenerator[memoryview]:
        """A record's content in order, in fresh buffers. A wrong CRC is raised before the last of them."""
        entry = self.entry(name)
        offset, crc, done = await self.offset_of(entry), 0, 0
        inflater = Inflater(entry) if entry.method else None
        checksum = self.verify and not inflater
        last = None
        with located(self.source.name):
            async with read_blocks(self.source, offset, entry.stored_size, block_size, checksum=checksum) as blocks:
                async for span in blocks:
                    assert isinstance(span.out, memoryview)
                    crc = crc32_share(crc, span.size) ^ span.crc
                    outputs = inflater.feed(span.out) if inflater else iter([span.out])
                    while window := await in_thread(next, outputs, None) if inflater else next(outputs, None):
                        done += len(window)
                        if done == entry.size:
                            last = window
                        else:
                            yield window
            if inflater:
                inflater.check_complete()
            self._check_crc(entry, inflater.crc if inflater else crc)
        if last:
            yield last

    def _plan(
        self, wanted: Sequence[tuple[Entry, Target]]
    ) -> tuple[list[Entry], list[Span], list[tuple[Entry, Target]]]:
        """Read each header along with its payload, at the likely offset, to save a round trip."""
        entries, spans, awkward = [], [], []
        for entry, target in sorted(wanted, key=_header_offset):
            if not entry.method:
                offset = entry.likely_offset()
                lead = offset - entry.header
                if layout.LOCAL.size + len(entry.path) <= lead <= _LONGEST_HEADER:
                    entries.append(entry)
                    spans.append(Span(offset, entry.size, target, lead))
                    continue
            elif entry.end - entry.header <= WINDOW:
                entries.append(entry)
                spans.append(Span(entry.header, entry.end - entry.header, partial(self._inflate, entry, target)))
                continue
            awkward.append((entry, target))
        return entries, spans, awkward

    def _check_spans(self, entries: list[Entry], spans: list[Span]) -> list[tuple[Entry, Target]]:
        """Check what was read, and return the records that were not where they seemed to be."""
        misplaced = []
        for entry, span in zip(entries, spans, strict=True):
            if entry.method:
                continue
            if entry.payload_offset(span.before) != span.offset:
                misplaced.append((entry, span.out))
            elif span.crc != entry.crc:
                self._check_crc(entry, span.crc)
        return misplaced

    def _inflate(self, entry: Entry, target: Target, _: int, record: memoryview) -> None:
        start, inflater = entry.payload_offset(record) - entry.header, Inflater(entry)
        for index, window in enumerate(inflater.feed(record[start : start + entry.stored_size])):
            _put(target, index * WINDOW, window)
        inflater.check_complete()
        self._check_crc(entry, inflater.crc)

    async def _read_awkward(self, entry: Entry, target: Target, progress: Progress | None, lane: Lane | None) -> None:
        if not entry.method:
            span = Span(await self.offset_of(entry), entry.size, target)
            await self.source.fetch([span], checksum=self.verify, progress=progress, lane=lane)
            return self._check_crc(entry, span.crc)
        position = 0
        async with aclosing(self.windows(entry.name, MiB)) as windows:
            async for window in windows:
                await in_thread(_put, target, position, window)
                position += len(window)
                if progress:
                    progress.advance(len(window))

    def _check_crc(self, entry: Entry, crc: int) -> None:
        if self.verify and entry.has_crc and crc != entry.crc:
            raise ChecksumError(entry.crc_mismatch(crc), record=entry.name, offset=entry.header)


def _header_offset(pair: tuple[Entry, Target]) -> int:
    return pair[0].header


async def _zeros(size: int) -> bytearray:
    return bytearray(size) if size < MiB else await in_thread(bytearray, size)


def _put(target: Target, position: int, data: memoryview) -> None:
    if isinstance(target, memoryview):
        copy_bytes(target[position : position + len(data)], data)
    else:
        target(position, data)


def by_name(entries: list[Entry]) -> tuple[str, dict[str, Entry]]:
    """The folder that holds the records, and the records by their names within it."""
    # Folders have entries of their own after re-zipping, and macOS adds files that nobody asked for.
    files = [
        entry
        for entry in entries
        if not entry.path.endswith((b"/", b"/.DS_Store")) and not entry.path.startswith(b"__MACOSX/")
    ]
    prefix = _common_folder(files)
    named, skip = {}, len(prefix)
    for entry in files:
        entry.name = name = entry.path[skip:].decode("utf-8", "surrogateescape")
        if name in named:
            raise FormatError("the archive holds two records of this name", record=name, offset=entry.header)
        named[name] = entry
    return prefix[:-1].decode(errors="replace"), named


def _common_folder(files: list[Entry]) -> bytes:
    """Empty if the archive was zipped again from inside its folder."""
    folder = files[0].path[: files[0].path.find(b"/") + 1] if files else b""
    paths = [entry.path for entry in files]
    return folder if paths and min(paths).startswith(folder) and max(paths).startswith(folder) else b""
