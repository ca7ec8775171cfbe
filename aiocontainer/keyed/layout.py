"""The bytes of the keyed container. No I/O.

Every part starts at a multiple of 64 with a block of two little-endian u64 and padding:

    header   `PYTORCH1`, version
    record   tag 1, size; then the payload, and 1 to 64 bytes of padding
    footer   tag 2, the last record's key

A record's key is the offset of its block.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import FormatError, MissingRecordError, TruncatedError

BLOCK = 64
MAGIC = b"PYTORCH1"
_VERSION, _RECORD, _FOOTER = 1, 1, 2
_PAIR = struct.Struct("<QQ")
_PADDING = b"\xef" * BLOCK


def _block(first: int, second: int) -> bytes:
    return _PAIR.pack(first, second) + _PADDING[_PAIR.size :]


HEADER = _block(int.from_bytes(MAGIC, "little"), _VERSION)


def record_header(size: int) -> bytes:
    return _block(_RECORD, size)


def padding(size: int) -> bytes:
    return _PADDING[size % BLOCK :]


def records(payloads: list[memoryview]) -> Iterator[bytes | memoryview]:
    for payload in payloads:
        yield from (record_header(len(payload)), payload, padding(len(payload)))


def footer(last_key: int) -> bytes:
    return _block(_FOOTER, last_key)


def key_after(key: int, size: int) -> int:
    return key + 2 * BLOCK + size - size % BLOCK


def check_header(head: bytearray) -> None:
    if len(head) < BLOCK:
        raise TruncatedError("the file ends inside its header", offset=len(head))
    if (version := _PAIR.unpack_from(head)[1]) > _VERSION:
        raise FormatError(f"the container version is {version}; versions up to {_VERSION} can be read", offset=8)


def intact_size(key: int, block: memoryview, last_key: int, file_size: int) -> int | None:
    """The size of the record at `key`, without trusting the file's end. `None` for a footer that is right."""
    if len(block) < BLOCK:
        raise TruncatedError("the file ends before its footer", offset=min(key, file_size))
    tag, number = _PAIR.unpack_from(block)
    left = file_size - key - BLOCK
    if tag == _RECORD:
        if number > left:
            raise TruncatedError(f"the file ends {left} bytes into a record of {number}", offset=key)
        return int(number)
    if tag != _FOOTER:
        raise FormatError(_not_a_record(tag), offset=key)
    if number != last_key:
        raise _wrong_footer(number, key)
    if left:
        raise FormatError(f"{left} bytes follow the footer", offset=key + BLOCK)
    return None


def _not_a_record(tag: int) -> str:
    return f"no record starts here: the tag is {tag}, not {_RECORD}"


def _wrong_footer(last_key: int, offset: int) -> FormatError:
    return FormatError(f"the footer names the key {last_key}, which is not the last record's", offset=offset)


@dataclass(frozen=True)
class Bounds:
    """Where the records of a file end."""

    #: The offset after the last record's padding, where the footer belongs.
    end: int
    last_key: int

    @classmethod
    def parse(cls, tail: bytearray, size: int) -> Bounds:
        if size < 2 * BLOCK or size % BLOCK or _PAIR.unpack_from(tail)[0] != _FOOTER:
            reason = "the file does not end with its footer: it was cut short or damaged; see salvage="
            raise TruncatedError(reason, offset=size)
        last_key, end = _PAIR.unpack_from(tail)[1], size - BLOCK
        if last_key % BLOCK or not BLOCK <= last_key <= max(BLOCK, end - 2 * BLOCK):
            raise FormatError(f"the footer names the key {last_key}, where no record can start", offset=end)
        return cls(end, last_key)

    def check_key(self, key: int) -> None:
        if key % BLOCK or not BLOCK <= key < self.end:
            raise MissingRecordError(f"keys are multiples of {BLOCK}, from {BLOCK} to below {self.end}", offset=key)

    def size_at(self, key: int, block: bytes | memoryview, *, walking: bool = False) -> int:
        """The size in a record's header. When `walking`, the file itself gave the key, and not the caller."""
        tag, size = _PAIR.unpack_from(block)
        if tag != _RECORD:
            kind = FormatError if walking else MissingRecordError
            raise kind(_not_a_record(tag), offset=key)
        after = key_after(key, size)
        if after > self.end:
            raise TruncatedError(f"a record of {size} bytes would not end before the footer", offset=key)
        if walking and (after == self.end) != (key == self.last_key):
            raise _wrong_footer(self.last_key, key)
        return int(size)
