"""The framing of records. No I/O.

    length  uint64 | masked CRC-32C of the length  uint32 | payload | masked CRC-32C of the payload  uint32

All is little-endian. `bounds` are the offsets at which records start, and one more at which the last ends.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime.buffers import ByteArray
from ..runtime.checksums import CRC32C_MASK, crc32c, masked

HEADER, FOOTER = 12, 4
OVERHEAD = HEADER + FOOTER

type Offsets = NDArray[np.int64]
#: The bounds of the whole records that data starts with, up to a count. Lengths are taken on trust.
type Walk = Callable[[ByteArray, int], Offsets]

length_at = struct.Struct("<Q").unpack_from
_LARGEST_UNPACKED = 8192
_GAP = bytes(OVERHEAD)


def _resetting_word() -> int:
    """XORed into a CRC that follows its message, it takes the register back to where it starts."""
    register = 0xFFFFFFFF
    for _ in range(32):
        register = (register ^ 0x82F63B78) << 1 | 1 if register >> 31 else register << 1
    return register ^ 0xFFFFFFFF


_RESET = _resetting_word()


def _words(data: ByteArray, dtype: str = "<u4") -> NDArray[Any]:
    """The integer at each byte offset."""
    return np.ndarray(len(data) - np.dtype(dtype).itemsize + 1, dtype, data, strides=(1,))


def running_total(sizes: Any) -> Offsets:
    totals = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=totals[1:])
    return totals


def walk(data: ByteArray, most: int) -> Offsets:
    view, position, bounds = data.data, 0, [0]
    with suppress(struct.error, OverflowError, IndexError):  # past the end
        for _ in range(most):
            position += length_at(view, position)[0] + 16
            bounds.append(position)
    if position > len(data):
        bounds.pop()
    return np.fromiter(bounds, np.int64, len(bounds))


def count_sound(data: ByteArray, bounds: Offsets) -> int:
    """How many records come before the first with a wrong CRC. `data` is changed meanwhile."""
    count = len(bounds) - 1
    if not count:
        return 0
    words, places = _words(data), np.empty(2 * count, np.int64)
    places[::2], places[1::2] = bounds[:-1] + 8, bounds[1:] - FOOTER
    stored = words[places]
    rotated = stored - CRC32C_MASK
    # With every CRC resetting the register, any run of sound records has the CRC of no bytes at all.
    words[places] = (rotated << 15 | rotated >> 17) ^ _RESET
    if crc32c(data[bounds[0] : bounds[-1]]):
        count = next(index for index in range(count) if crc32c(data[bounds[index] : bounds[index + 1]]))
    words[places] = stored
    return count


@functools.cache
def _length_tables() -> NDArray[np.uint32]:
    """What each value of each byte of a length adds to its CRC."""
    crcs = [[crc32c((value << 8 * place).to_bytes(8, "little")) for value in range(256)] for place in range(8)]
    return np.array(crcs, np.uint32) ^ np.uint32(crcs[0][0])


def _length_crcs(lengths: NDArray[Any]) -> Any:
    crcs = np.full(len(lengths), crc32c(bytes(8)), np.uint32)
    for place in range((int(lengths.max(initial=0)).bit_length() + 7) // 8):
        crcs ^= _length_tables()[place][lengths >> 8 * place & 0xFF]
    return masked(crcs)


def find_header(data: ByteArray) -> int | None:
    """The first offset at which a length under 4 GiB is followed by its CRC."""
    words = _words(data)
    places = np.flatnonzero((words[4:-4] == 0) & (words[8:] != 0))
    found = places[_length_crcs(words[places]) == words[places + 8]]
    return int(found[0]) if len(found) else None


def seal(data: ByteArray, bounds: Offsets, crcs: Sequence[int] | None = None) -> None:
    """Fill in the headers and footers around payloads that are in place."""
    starts, lengths = bounds[:-1], np.diff(bounds) - OVERHEAD
    if crcs is None:
        view, spans = data.data, zip((starts + HEADER).tolist(), (bounds[1:] - FOOTER).tolist(), strict=True)
        crcs = [crc32c(view[start:end]) for start, end in spans]
    _words(data, "<u8")[starts] = lengths
    _words(data)[starts + 8] = _length_crcs(lengths)
    _words(data)[bounds[1:] - FOOTER] = masked(np.fromiter(crcs, np.uint32, len(crcs)))


def frame(records: Sequence[bytes]) -> tuple[ByteArray, Offsets]:
    """One or more records as they stand in a file."""
    bounds = running_total(np.fromiter(map(len, records), np.int64, len(records)) + OVERHEAD)
    data = np.frombuffer(bytearray(_GAP).join([b"", *records, b""]), np.uint8)[FOOTER:-HEADER]
    seal(data, bounds, list(map(crc32c, records)))
    return data, bounds


def frame_one(record: bytes | memoryview) -> tuple[bytes, bytes]:
    """The header and footer of a record that is too large to copy."""
    length = len(record).to_bytes(8, "little")
    return length + masked(crc32c(length)).to_bytes(4, "little"), masked(crc32c(record)).to_bytes(4, "little")


class _Formats(dict[int, str]):
    def __missing__(self, size: int) -> str:
        return self.setdefault(size, f"{HEADER}x{size - OVERHEAD}s{FOOTER}x")


_FORMATS = _Formats()


def payloads(data: ByteArray, bounds: Offsets) -> Sequence[bytes]:
    sizes = np.diff(bounds).tolist()
    if max(sizes, default=0) > _LARGEST_UNPACKED:
        return cut(data, bounds[:-1] + HEADER, bounds[1:] - FOOTER)
    # struct makes all the objects in one call, in two thirds of the time.
    return struct.Struct("".join(map(_FORMATS.__getitem__, sizes))).unpack_from(data.data, bounds[0])


def cut(data: ByteArray, starts: Offsets, ends: Offsets) -> list[bytes]:
    view = data.data
    return [view[start:end].tobytes() for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
