"""The bytes of a minidb file. No I/O.

Entries lie end to end, with no magic, index or checksum. Each is two positive little-endian int32, the sizes of
the key and of the value, and then those two.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..errors import ContainerError, FormatError, LimitError, TruncatedError, UsageError
from ..transfer.output import Piece

#: Gives the bytes at an offset and of a size.
type Read = Callable[[int, int], memoryview]

_SIZES = struct.Struct("<ii")
HEADER_SIZE = _SIZES.size
MAX_KEY, MAX_VALUE = 1 << 16, (1 << 31) - 1


class EntryInfo(NamedTuple):
    """An entry's key, the size of its value, and where in the file the entry and the value start."""

    key: str
    size: int
    offset: int
    value_offset: int


class Entry(NamedTuple):
    """An entry to write. The pieces of its value may still be to make, and can be taken once."""

    key: str | bytes
    size: int
    pieces: Iterable[Piece]


def parse_entry(read: Read, offset: int, file_size: int) -> EntryInfo:
    left = file_size - offset - HEADER_SIZE
    if left < 0:
        raise TruncatedError(f"the file ends {file_size - offset} bytes into an entry's header", offset=offset)
    key_size, size = _SIZES.unpack(read(offset, HEADER_SIZE))
    if key_size <= 0 or size <= 0:
        raise FormatError(f"an entry's sizes must be positive, not {key_size} and {size}", offset=offset)
    if key_size > left:
        raise TruncatedError(f"the file ends {left} bytes into a key of {key_size}", offset=offset)
    if key_size > MAX_KEY:
        raise LimitError(f"a key has {key_size} bytes; the limit is {MAX_KEY}", offset=offset)
    key = key_text(read(offset + HEADER_SIZE, key_size))
    if size > left - key_size:
        raise TruncatedError(f"the file ends {left - key_size} bytes into a value of {size}", record=key, offset=offset)
    return EntryInfo(key, size, offset, offset + HEADER_SIZE + key_size)


def key_text(key: str | bytes | memoryview) -> str:
    """Bytes that are not UTF-8 survive as surrogates."""
    return key if isinstance(key, str) else str(key, "utf-8", "surrogateescape")


def header(key: str | bytes, size: int) -> bytes:
    """What comes before a value."""
    try:
        encoded = key if isinstance(key, bytes) else key.encode("utf-8", "surrogateescape")
    except AttributeError, UnicodeError:
        raise UsageError(f"a key is bytes or text that UTF-8 can encode, not {key!r}") from None
    if not (0 < len(encoded) <= MAX_KEY and 0 < size <= MAX_VALUE):
        reason = f"a key has 1 to {MAX_KEY} bytes and a value 1 to {MAX_VALUE}, not {len(encoded)} and {size}"
        raise UsageError(reason, record=key_text(key)[:200])
    return _SIZES.pack(len(encoded), size) + encoded


def framed(entries: Iterable[Entry]) -> Iterator[Piece]:
    for key, size, pieces in entries:
        yield header(key, size)
        yield from pieces


@contextmanager
def at_entry(key: str, offset: int | None) -> Iterator[None]:
    """Add the entry to errors from the parsers of its value."""
    try:
        yield
    except ContainerError as error:
        if error.record is None and error.offset is None:
            error.record, error.offset = key, offset
        raise
