"""Turns records into the pieces of an archive, in order and without I/O."""

import sys
from collections.abc import Iterable, Iterator

from zlib_ng import zlib_ng

from ..errors import LimitError, UsageError
from ..runtime.buffers import slices
from ..runtime.checksums import crc32
from ..runtime.limits import KiB, MiB
from ..storage.names import as_text, base_name
from ..transfer.output import Piece
from . import layout
from .identity import ID_RECORD, serialization_id

_SMALL = 64 * KiB
_LONGEST_PATH = 0xFFFF


def default_archive_name(destination: object) -> str:
    """The folder that torch puts the records in: the file's name less its last extension."""
    text = as_text(destination) or ""
    name = base_name(text)
    stem = name.rpartition(".")[0] if "." in name else name
    return stem if stem and text.isascii() and "\\" not in stem else "archive"


def size_bound(sizes: Iterable[int], archive_name: str, alignment: int) -> int:
    """At least the size of an archive of stored records with names as short as those of `torch.save`."""
    overhead = 2 * (len(archive_name) + 32) + alignment + 160
    return sum(size + overhead for size in sizes) + 8 * overhead


class Encoder:
    def __init__(self, archive_name: str, *, alignment: int = 64, version: int = 3) -> None:
        if not 1 <= alignment <= layout.MAX_ALIGNMENT:
            raise UsageError(f"alignment must be from 1 to {layout.MAX_ALIGNMENT}, not {alignment}")
        if not 1 <= version <= 10:
            raise UsageError(f"torch reads container versions 1 to 10, not {version}")
        if not archive_name or "/" in archive_name:
            raise UsageError(f"the archive name cannot be empty or hold a slash: {archive_name!r}")
        self.archive_name, self._alignment, self._version = archive_name, alignment, version
        self._prefix = f"{archive_name}/".encode()
        self.entries: dict[str, layout.Entry] = {}
        self.size = 0
        self.serialization_id: str | None = None
        self._hashed_crcs: list[int] = []

    def check_name(self, name: str) -> None:
        if not isinstance(name, str) or not name or name.endswith("/") or "\0" in name:
            raise UsageError(f"a record name is text, not empty, with no NUL or final slash; not {name!r}")
        if name in self.entries:
            raise UsageError("a record of this name has already been written", record=name)
        try:
            length = len(self._prefix) + len(name.encode())
        except UnicodeError:
            raise UsageError("the name is not valid Unicode", record=name) from None
        if length > _LONGEST_PATH:
            raise UsageError(f"a record name of {length} bytes is too long for ZIP")

    def records(self, records: Iterable[tuple[str, memoryview]], level: int | None = None) -> Iterator[Piece]:
        """Whole records, deflated if there is a `level`. Small ones come joined, many to a piece."""
        batch: list[Piece] = []
        batch_start = self.size
        for name, data in records:
            size = len(data)
            if size < _SMALL and (level is None or size < 4):  # torch's miniz stores what is too short to deflate
                entry, header = self.begin(name, size, layout.STORED)
                entry.crc, entry.stored_size = crc32(data), size
                batch += header, data, self.end(entry, data)
                if self.size - batch_start < MiB:
                    continue
                yield b"".join(batch)
            else:
                yield b"".join(batch)
                record = OpenRecord(self, name, size, level)
                yield from record.add(data)
                yield from record.close()
            batch, batch_start = [], self.size
        yield b"".join(batch)

    def record(self, name: str, data: bytes) -> Iterator[Piece]:
        return self.records([(name, memoryview(data))])

    def begin(self, name: str, size: int | None, method: int) -> tuple[layout.Entry, bytes]:
        if len(self.entries) >= layout.MAX_RECORDS:
            raise LimitError(f"an archive holds at most {layout.MAX_RECORDS} records", record=name)
        entry = self.entries[name] = layout.new_entry(self._prefix + name.encode(), self.size, size, method)
        header = layout.local_header(entry, self._alignment)
        self.size += len(header)
        return entry, header

    def end(self, entry: layout.Entry, stored: Piece) -> bytes:
        """Return the descriptor. `stored` is at least the first 8 stored bytes."""
        if entry.size:
            # torch takes any write that starts like a descriptor for one, and hashes its "CRC" too.
            if stored[0] == 0x50 and stored[:4] == layout.DESCRIPTOR_MAGIC and len(stored) >= 8:
                self._hashed_crcs.append(int.from_bytes(stored[4:8], "little"))
            self._hashed_crcs.append(entry.crc)
        descriptor = layout.descriptor(entry)
        self.size += entry.stored_size + len(descriptor)
        return descriptor

    def finish(self) -> Iterator[Piece]:
        """The records that the writer adds itself, and the directory."""
        if "version" not in self.entries and ".data/version" not in self.entries:
            name = ".data/version" if self._version >= 6 else "version"
            yield from self.record(name, b"%d\n" % self._version)
        if "byteorder" not in self.entries:
            yield from self.record("byteorder", sys.byteorder.encode())
        identifier = serialization_id([name.encode() for name in self.entries], self._hashed_crcs)
        yield from self.record(ID_RECORD, identifier.encode())
        directory = b"".join(map(layout.central_entry, self.entries.values()))
        if len(directory) > layout.MAX_DIRECTORY:
            raise LimitError(f"the record names fill more than the {layout.MAX_DIRECTORY} bytes of a directory")
        yield from slices(memoryview(directory), MiB)
        end = layout.end_records(layout.End(len(self.entries), len(directory), self.size))
        yield end
        self.size += len(directory) + len(end)
        self.serialization_id = identifier


class OpenRecord:
    """A record whose bytes come in chunks. With no `size` it may have any length but 0."""

    def __init__(self, encoder: Encoder, name: str, size: int | None, level: int | None = None) -> None:
        self._encoder, self._declared, self._name = encoder, size, name
        self._deflater = None if level is None else zlib_ng.compressobj(level, zlib_ng.DEFLATED, -15)
        self.entry, self._header = encoder.begin(name, size, layout.DEFLATED if self._deflater else layout.STORED)
        self.entry.size = 0
        self._first_stored = b""
        #: If set, `marks` gets the running CRC at each multiple of this many bytes.
        self.mark_every = 0
        self.marks: list[int] = []

    def add(self, data: Piece) -> Iterator[Piece]:
        if self._header:
            yield self._header
            self._header = b""
        entry = self.entry
        if self._declared is not None and entry.size + len(data) > self._declared:
            raise UsageError(f"the data is longer than the size given, {self._declared}", record=self._name)
        for chunk in slices(data, MiB) if isinstance(data, memoryview) else (data,):
            self._checksum(memoryview(chunk))
            yield self._stored(self._deflater.compress(chunk) if self._deflater else chunk)

    def close(self) -> Iterator[Piece]:
        if self._declared not in (None, self.entry.size):
            reason = f"the data has {self.entry.size} bytes, not the size given, {self._declared}"
            raise UsageError(reason, record=self._name)
        yield self._header
        if self._deflater:
            yield self._stored(self._deflater.flush())
        yield self._encoder.end(self.entry, self._first_stored)

    def _checksum(self, chunk: memoryview) -> None:
        entry, block, start = self.entry, self.mark_every, 0
        crc, mark = entry.crc, self.marks.append
        for end in range(block - entry.size % block, len(chunk) + 1, block) if block else ():
            crc = crc32(chunk[start:end], crc)
            mark(crc)
            start = end
        entry.crc = crc32(chunk[start:], crc)
        entry.size += len(chunk)

    def _stored(self, piece: Piece) -> Piece:
        if self.entry.stored_size < 8:
            self._first_stored += bytes(piece[: 8 - self.entry.stored_size])
        self.entry.stored_size += len(piece)
        return piece
