"""ZIP structures, as pure functions over bytes.

    record*  central directory  ZIP64 end  ZIP64 locator  end
    record = local header, name, [ZIP64 field], padding field, payload, [descriptor]

Writing follows torch's miniz to the byte. Reading trusts only the central directory, as torch's local
headers hold no sizes, and takes what other ZIP tools write too.
"""

import functools
import struct
from operator import attrgetter
from typing import NamedTuple

from ..errors import FormatError, LimitError, TruncatedError
from ..runtime.limits import MiB

STORED, DEFLATED = 0, 8
LOCAL_MAGIC, DESCRIPTOR_MAGIC = b"PK\x03\x04", b"PK\x07\x08"
_CENTRAL_MAGIC, _END64_MAGIC, _LOCATOR_MAGIC, _END_MAGIC = (
    b"PK\x01\x02",
    b"PK\x06\x06",
    b"PK\x06\x07",
    b"PK\x05\x06",
)

LOCAL = struct.Struct("<4sHHH16xHH")
_LOCAL_SIZE, _LOCAL_LENGTHS = LOCAL.size, struct.Struct("<4s22xHH").unpack_from
_CENTRAL = struct.Struct("<4s2xHHH4xIIIHHH8xI")
_END64 = struct.Struct("<4sQHHIIQQQQ")
_LOCATOR = struct.Struct("<4sIQI")
_END = struct.Struct("<4sHHHHIIH")
_FIELD = struct.Struct("<HH")
DESCRIPTOR, DESCRIPTOR64 = struct.Struct("<4sIII"), struct.Struct("<4sIQQ")

OVERFLOW = 0xFFFFFFFF
_ENCRYPTED, _HAS_DESCRIPTOR, _UTF8 = 0x1, 0x8, 0x800
_PADDING_FIELD = 0x4246
_BEST_DEFLATE_RATIO = 1032

MAX_ALIGNMENT = 32768
MAX_RECORDS = 4_000_000
MAX_DIRECTORY = 512 * MiB
#: Holds the end records behind the longest comment.
END_SEARCH = _END64.size + _LOCATOR.size + _END.size + 0xFFFF


class Entry:
    """A record as the central directory describes it. `end` is where whatever follows it starts."""

    __slots__ = ("crc", "end", "flags", "header", "method", "name", "path", "size", "stored_size", "wide")

    def __init__(
        self,
        path: bytes,
        flags: int,
        method: int,
        crc: int,
        stored_size: int,
        size: int,
        header: int,
        wide: bool,
    ) -> None:
        self.path, self.flags, self.method, self.crc = path, flags, method, crc
        self.stored_size, self.size, self.header, self.wide = stored_size, size, header, wide
        self.name, self.end = "", 0

    @property
    def has_crc(self) -> bool:
        """torch writes 0 when told not to compute it, and signals that in no other way."""
        return bool(self.crc or not self.size)

    def crc_mismatch(self, crc: int) -> str:
        return f"the data is damaged: its CRC-32 is {crc:08x}, not the recorded {self.crc:08x}"

    def likely_offset(self) -> int:
        """Where the payload starts if nothing lies between the records. Only the local header can confirm it."""
        descriptor = (24 if self.wide else 16) if self.flags & _HAS_DESCRIPTOR else 0
        return self.end - descriptor - self.stored_size

    def payload_offset(self, header: bytes | bytearray | memoryview) -> int:
        """Where the payload starts, given the bytes from the local header on, up to the end of its name."""
        magic, name_length, extra_length = _LOCAL_LENGTHS(header)
        offset: int = self.header + _LOCAL_SIZE + name_length + extra_length
        if magic != LOCAL_MAGIC or header[_LOCAL_SIZE : _LOCAL_SIZE + name_length] != self.path:
            raise FormatError("the local header does not match the directory", record=self.name, offset=self.header)
        if offset + self.stored_size > self.end:
            raise FormatError("the payload runs into what follows it", record=self.name, offset=offset)
        return offset

    def check_readable(self) -> None:
        if self.flags & _ENCRYPTED:
            problem = "it is encrypted"
        elif self.method not in (STORED, DEFLATED):
            problem = f"it is compressed with ZIP method {self.method}; only stored and deflated ones can be read"
        elif self.size != self.stored_size if self.method == STORED else self._inflates_too_far():
            problem = f"{self.stored_size} stored bytes cannot hold the {self.size} that the directory declares"
        else:
            return
        raise FormatError(problem, record=self.name, offset=self.header)

    def _inflates_too_far(self) -> bool:
        return self.size > self.stored_size * _BEST_DEFLATE_RATIO


class End(NamedTuple):
    records: int
    size: int
    offset: int


def find_end(tail: bytes | bytearray, file_size: int) -> End | None:
    """Locate the central directory from the file's last `END_SEARCH` bytes. `None` if they hold no end record."""
    position = len(tail) - _END.size + len(_END_MAGIC)
    while position > 0 and (position := tail.rfind(_END_MAGIC, 0, position)) >= 0:
        end, start = End(*_END.unpack_from(tail, position)[4:7]), position
        wide = position - _LOCATOR.size - _END64.size
        if wide >= 0 and tail.startswith(_END64_MAGIC, wide) and tail.startswith(_LOCATOR_MAGIC, wide + _END64.size):
            end, start = End(*_END64.unpack_from(tail, wide)[7:]), wide
        # An archive stored inside a record, or a comment, can hold an end record too; its offsets do not fit.
        if end.offset + end.size == file_size - len(tail) + start:
            if end.records > MAX_RECORDS or end.size > MAX_DIRECTORY:
                raise LimitError(
                    f"the directory has {end.records} records in {end.size} bytes; "
                    f"the limits are {MAX_RECORDS} and {MAX_DIRECTORY}"
                )
            return end
    return None


def parse_directory(directory: bytes, end: End) -> list[Entry]:
    entries: list[Entry] = []
    position, fixed, unpack = 0, _CENTRAL.size, _CENTRAL.unpack_from
    try:
        for _ in range(MAX_RECORDS):
            if position >= end.size:
                break
            magic, _, flags, method, crc, stored_size, size, name_length, extra, comment, header = unpack(
                directory, position
            )
            if magic != _CENTRAL_MAGIC:
                raise FormatError("the central directory is damaged", offset=end.offset + position)
            name_end = position + fixed + name_length
            wide = extra > 0 and OVERFLOW in (size, stored_size, header)
            if wide:
                size, stored_size, header = _widen(directory[name_end : name_end + extra], size, stored_size, header)
            path = directory[name_end - name_length : name_end]
            entries.append(Entry(path, flags, method, crc, stored_size, size, header, wide))
            position = name_end + extra + comment
    except struct.error:
        raise TruncatedError("a directory entry is cut short", offset=end.offset + position) from None
    # Tools without ZIP64 let the count wrap or stick at its maximum.
    if position != len(directory) or end.records not in (len(entries), len(entries) & 0xFFFF, 0xFFFF):
        raise FormatError(f"the directory should hold {end.records} records, not {len(entries)}", offset=end.offset)
    _mark_ends(entries, end.offset)
    return entries


def parse_local(data: bytes, position: int, offset: int) -> tuple[Entry, int]:
    """The entry of a local header in `data`, which starts at `offset`, and where its payload starts.

    Its `end` stays 0 if a descriptor has its sizes.
    """
    _, _, flags, method, name_length, extra = LOCAL.unpack_from(data, position)
    crc, stored_size, size = struct.unpack_from("<III", data, position + 14)
    name_end = position + LOCAL.size + name_length
    if OVERFLOW in (size, stored_size):
        size, stored_size = _widen(data[name_end : name_end + extra], size, stored_size)
    entry = Entry(
        data[name_end - name_length : name_end], flags, method, crc, stored_size, size, offset + position, False
    )
    payload = offset + name_end + extra
    entry.end = 0 if flags & _HAS_DESCRIPTOR else payload + stored_size
    return entry, payload


def _widen(extra: bytes, *values: int) -> list[int]:
    position = 0
    while position < len(extra):
        kind, length = _FIELD.unpack_from(extra, position)
        position += _FIELD.size
        if kind == 1:
            wide = iter(struct.unpack_from(f"<{values.count(OVERFLOW)}Q", extra, position))
            return [next(wide) if value == OVERFLOW else value for value in values]
        position += length
    return list(values)


def _mark_ends(entries: list[Entry], limit: int) -> None:
    """Also refuses records that overlap, which is how a small archive claims to hold much."""
    for entry in sorted(entries, key=attrgetter("header"), reverse=True):
        if entry.header + _LOCAL_SIZE + len(entry.path) + entry.stored_size > limit:
            name = entry.path.decode(errors="replace")
            raise FormatError("the record runs into what follows it", record=name, offset=entry.header)
        entry.end, limit = limit, entry.header


def new_entry(path: bytes, header: int, size: int | None, method: int) -> Entry:
    """The entry of a record about to be written. One of unknown size must be ready to pass 4 GiB."""
    reach = OVERFLOW if size is None else size if method == STORED else size + size // 4
    flags = _UTF8 if size == 0 else _UTF8 | _HAS_DESCRIPTOR
    return Entry(path, flags, method, 0, 0, size or 0, header, reach >= OVERFLOW)


def _zip64_field(entry: Entry) -> bytes:
    values = [entry.size, entry.stored_size] if entry.wide else []
    if entry.header >= OVERFLOW:
        values.append(entry.header)
    return struct.pack(f"<HH{len(values)}Q", 1, 8 * len(values), *values)


def local_header(entry: Entry, alignment: int) -> bytes:
    extra = _zip64_field(entry) if entry.wide or entry.header >= OVERFLOW else b""
    fixed, padding = _header_frame(
        entry.header % alignment, alignment, entry.flags, entry.method, len(entry.path), extra
    )
    return fixed + entry.path + padding


@functools.lru_cache(maxsize=256)
def _header_frame(offset: int, alignment: int, flags: int, method: int, name: int, extra: bytes) -> tuple[bytes, bytes]:
    """What stands before and after a name of that length."""
    padding = -(offset + LOCAL.size + name + len(extra) + _FIELD.size) % alignment
    extra += _FIELD.pack(_PADDING_FIELD, padding) + b"Z" * padding
    return LOCAL.pack(LOCAL_MAGIC, 20 if method else 0, flags, method, name, len(extra)), extra


def descriptor(entry: Entry) -> bytes:
    if not entry.flags & _HAS_DESCRIPTOR:
        return b""
    shape = DESCRIPTOR64 if entry.wide or entry.header >= OVERFLOW else DESCRIPTOR
    return shape.pack(DESCRIPTOR_MAGIC, entry.crc, entry.stored_size, entry.size)


def central_entry(entry: Entry) -> bytes:
    extra, stored_size, size, header = b"", entry.stored_size, entry.size, entry.header
    if entry.wide or header >= OVERFLOW:
        extra, header = _zip64_field(entry), min(header, OVERFLOW)
        if entry.wide:
            stored_size = size = OVERFLOW
    method, path = entry.method, entry.path
    version = 20 if method else 0
    fixed = _CENTRAL.pack(
        _CENTRAL_MAGIC, version, entry.flags, method, entry.crc, stored_size, size, len(path), len(extra), 0, header
    )
    return fixed + path + extra


def end_records(end: End) -> bytes:
    count = min(end.records, 0xFFFF)
    return (
        _END64.pack(_END64_MAGIC, 44, 0x031E, 45, 0, 0, end.records, end.records, end.size, end.offset)
        + _LOCATOR.pack(_LOCATOR_MAGIC, 0, end.offset + end.size, 1)
        + _END.pack(_END_MAGIC, 0, 0, count, count, min(end.size, OVERFLOW), min(end.offset, OVERFLOW), 0)
    )
