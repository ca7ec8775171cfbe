"""Finds which records of a cut or damaged archive are sound."""

import re
import struct
from collections.abc import Sequence
from contextlib import aclosing, suppress

from ..errors import FormatError, LimitError, TruncatedError, located
from ..runtime.limits import KiB
from ..runtime.progress import Progress
from ..runtime.tasks import in_thread
from ..transfer.input import Input
from ..transfer.sequential import Sequential
from . import layout
from .archive import Archive, by_name
from .layout import Entry

_MAGIC = re.compile(rb"PK(?:\x03\x04|\x07\x08)")
_LONGEST_HEADER = layout.LOCAL.size + 128 * KiB


async def damaged_records(archive: Archive, progress: Progress) -> dict[str, FormatError]:
    """Read every record, and give the error of each that fails."""

    async def check(entries: Sequence[Entry], progress: Progress | None = None) -> dict[str, FormatError]:
        try:
            await archive.read([(archive.checked(entry), lambda *_: None) for entry in entries], progress)
        except FormatError as error:
            if len(entries) == 1:
                return {entries[0].name: error}
            return await check(entries[: len(entries) // 2]) | await check(entries[len(entries) // 2 :])
        return {}

    return await check(list(archive.entries.values()), progress)


async def without_directory(source: Input) -> tuple[Archive, list[FormatError]]:
    """The records whose header and end can be found by searching, and an error for each other header."""
    search, rest, offset = _Search(source.size), b"", 0
    async with aclosing(Sequential(source)) as chunks:
        with located(source.name):
            while chunk := await chunks.next_chunk():
                data = b"".join([rest, chunk.data.data])
                # A header that starts in the last part may run into the next chunk.
                end = len(data) if offset + len(data) == source.size else max(0, len(data) - _LONGEST_HEADER)
                await in_thread(search.feed, data, offset, end)
                rest, offset = data[end:], offset + end
            whole, unfinished = await in_thread(search.results)
            name, entries = by_name(whole)
    skip, reason = len(name) + bool(name), "the record is cut, or its end cannot be found"
    errors: list[FormatError] = [
        TruncatedError(
            reason, source=source.name, record=entry.path.decode(errors="replace")[skip:], offset=entry.header
        )
        for entry in unfinished
    ]
    return Archive(source, name, entries, True), errors


class _Search:
    """torch's local headers hold no sizes, so a record ends at the descriptor whose size leads back to its start."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._by_payload: dict[int, Entry] = {}

    def feed(self, data: bytes, offset: int, end: int) -> None:
        for match in _MAGIC.finditer(data, 0, end + len(layout.LOCAL_MAGIC) - 1):
            with suppress(struct.error):
                if match[0] == layout.LOCAL_MAGIC:
                    entry, payload = layout.parse_local(data, match.start(), offset)
                    self._by_payload[payload] = entry
                else:
                    self._close(data, match.start(), offset + match.start())
            if len(self._by_payload) > layout.MAX_RECORDS:
                raise LimitError(f"the file has more than {layout.MAX_RECORDS} record headers")

    def results(self) -> tuple[list[Entry], list[Entry]]:
        whole, unfinished, reached = dict[bytes, Entry](), [], 0
        for entry in self._by_payload.values():
            if entry.header < reached:  # within another record, as in a stored archive
                continue
            if 0 < entry.end <= self._size:
                whole.setdefault(entry.path, entry)
                reached = entry.end
            else:
                unfinished.append(entry)
        return list(whole.values()), unfinished

    def _close(self, data: bytes, position: int, offset: int) -> None:
        for shape in layout.DESCRIPTOR, layout.DESCRIPTOR64:
            _, crc, stored_size, size = shape.unpack_from(data, position)
            entry = self._by_payload.get(offset - stored_size)
            # The first half of a wide descriptor reads as a narrow one with a size of 0.
            if entry and not entry.end and (size or shape is layout.DESCRIPTOR64 or not crc):
                entry.crc, entry.stored_size, entry.size = crc, stored_size, size
                entry.wide, entry.end = shape is layout.DESCRIPTOR64, offset + shape.size
                return
