"""Kernels for protobuf's varints: 7 bits a byte, lowest first, and the top bit set on all but the last."""

from typing import Any

import numpy as np
from numba.cpython.unsafe import numbers
from numpy.typing import NDArray

from ..runtime.buffers import ByteArray
from .kernels import at, helper, kernel, load64

LONGEST = 10
BATCH, SHORTEST_BATCH, _STRIDE = 1024, 24, 64
_TOP_BITS, _LOW_BITS = at(0x8080808080808080), at(0x7F7F7F7F7F7F7F7F)
_GATHER_TOP_BITS = at(0x0002040810204081)
_signed: Any = np.int64
_u32: Any = np.uint32
_leading_zeros: Any = numbers.leading_zeros
_trailing_zeros: Any = numbers.trailing_zeros


@helper
def read(data: ByteArray, position: int, end: int) -> tuple[int, int]:
    """The value and the position after it, which is -1 if the varint is cut or too long."""
    value, shift = 0, 0
    while position < end and shift < 7 * LONGEST:
        byte = _signed(data[at(position)])
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    return 0, -1


@helper
def size_of(value: int) -> int:
    return _signed(70 - _signed(_leading_zeros(at(value) | at(1)))) * 37 >> 8  # type: ignore[no-any-return]


@helper
def write(out: ByteArray, position: int, value: int) -> int:
    """Return the position after it."""
    rest = at(value)
    while rest >= at(0x80):
        out[at(position)] = rest | at(0x80)
        rest >>= at(7)
        position += 1
    out[at(position)] = rest
    return position + 1


@helper
def _last_bytes(data: ByteArray, position: int) -> Any:
    """A bit for each of 64 bytes, set where a varint ends."""
    ends = at(0)
    for word in range(8):
        ends |= ((~load64(data, position + 8 * word) & _TOP_BITS) * _GATHER_TOP_BITS >> at(56)) << at(8 * word)
    return ends


@helper
def size_in(word: Any) -> int:
    """The length of the varint that `word` starts with, or 9 if it is longer than 8 bytes."""
    return (_signed(_trailing_zeros(~word & _TOP_BITS)) >> 3) + 1  # type: ignore[no-any-return]


@helper
def squeeze(word: Any) -> int:
    """The value of the varint of at most 8 bytes that `word` starts with."""
    ends = ~word & _TOP_BITS
    word &= (ends ^ (ends - at(1))) & _LOW_BITS
    word = word & at(0x007F007F007F007F) | (word & at(0x7F007F007F007F00)) >> at(1)
    word = word & at(0x00003FFF00003FFF) | (word & at(0x3FFF00003FFF0000)) >> at(2)
    return _signed(word & at(0x0FFFFFFF) | word >> at(32) << at(28))  # type: ignore[no-any-return]


@helper
def read_run(data: ByteArray, position: int, end: int, out: NDArray[Any], index: int, limit: int) -> int:
    """Decode a packed run into `out` from `index` on. Return the next index, or -1 if the run is malformed.

    Values past `limit` are counted but not stored. A narrower `out` keeps the low bits.
    """
    # Finding 64 bytes' ends at once leaves no branch that depends on a value's length.
    while position + _STRIDE + 8 <= end and index + _STRIDE <= limit:
        base, ends = position, _last_bytes(data, position)
        if not ends:
            return -1
        while ends:
            after = base + _signed(_trailing_zeros(ends)) + 1
            ends &= ends - at(1)
            if after - position <= 8:
                out[at(index)] = squeeze(load64(data, position))
            elif after - position <= LONGEST:
                out[at(index)] = read(data, position, end)[0]
            else:
                return -1
            position = after
            index += 1
    return read_few(data, position, end, out, index, limit)


@helper
def read_few(data: ByteArray, position: int, end: int, out: NDArray[Any], index: int, limit: int) -> int:
    """`read_run`, value by value."""
    while position < end:
        value, position = read(data, position, end)
        if position < 0:
            return -1
        if index < limit:
            out[at(index)] = value
        index += 1
    return index


@helper
def run_size(values: NDArray[Any], start: int, end: int) -> int:
    size = 0
    for index in range(start, end):
        size += size_of(_signed(values[at(index)]))
    return size


@helper
def write_run(out: ByteArray, position: int, values: NDArray[Any], start: int, end: int) -> int:
    """Encode `values[start:end]`, for which `out` must have room. Return the position after them."""
    for index in range(start, end):
        value = _signed(values[at(index)])
        if 0 <= value < 1 << 28 and index + 4 <= end:  # the next values overwrite what is stored in excess
            size = size_of(value)
            word = value & 0x7F | value << 1 & 0x7F00 | value << 2 & 0x7F0000 | value << 3 & 0x7F000000
            word |= 0x808080 >> 8 * (4 - size)
            for byte in range(4):
                out[at(position) + at(byte)] = word >> 8 * byte
            position += size
        else:
            position = write(out, position, value)
    return position


@kernel
def packed_size(values: NDArray[Any]) -> int:
    return run_size(values, 0, len(values))


def pack(values: NDArray[Any], out: ByteArray) -> int:
    """Encode integers into `out`. Return their size, or -1 if they do not fit."""
    return _pack(values, out, np.empty(BATCH // 2, np.uint64))


def unpack(data: ByteArray, out: NDArray[Any]) -> int:
    """Decode all of `data` into `out`. Return how many values it holds, fitting or not, or -1 if malformed."""
    return _unpack(data, out, np.empty(BATCH, np.uint32))


# Short varints go a batch at a time through `words`. The arithmetic is then a loop of its own, which the compiler
# vectorizes, and only the moves depend on each length. From the first long one on, a run takes the general way.


@helper
def _spread(value: Any) -> tuple[Any, Any]:
    """The varint of a value below 2**21, and its length."""
    two, three = at(value >= at(1 << 7)), at(value >= at(1 << 14))
    word = value & at(0x7F) | value << at(1) & at(0x7F00) | value << at(2) & at(0x7F0000)
    return word | two << at(7) | three << at(15), at(1) + two + three


@kernel
def _pack(values: NDArray[Any], out: ByteArray, words: NDArray[np.uint64]) -> int:
    if len(out) < LONGEST * len(values) and len(out) < run_size(values, 0, len(values)):
        return -1
    position, start = 0, 0
    while start + BATCH + 8 <= len(values):  # the next values overwrite what is stored in excess
        seen = at(0)
        for pair in range(BATCH // 2):
            first, second = at(values[at(start + 2 * pair)]), at(values[at(start + 2 * pair + 1)])
            seen |= first | second
            low, low_size = _spread(first)
            high, high_size = _spread(second)
            words[at(pair)] = low | high << at(8) * low_size | (low_size + high_size) << at(56)
        if seen >> at(21):
            break
        for pair in range(BATCH // 2):
            word = words[at(pair)]
            for byte in range(8):
                out[at(position) + at(byte)] = word >> at(8 * byte)
            position += _signed(word >> at(56))
        start += BATCH
    return write_run(out, position, values, start, len(values))


@helper
def read_short_run(
    data: ByteArray, position: int, end: int, out: NDArray[Any], index: int, limit: int, words: NDArray[np.uint32]
) -> int:
    """`read_run`, for values that are mostly below 2**28. `words` has room for `BATCH` of them."""
    while end - position >= SHORTEST_BATCH:
        stop = min(end, position + BATCH, len(data) - _STRIDE - 8)
        after, count = position, 0
        for base in range(position, stop, _STRIDE):
            ends = _last_bytes(data, base) & ~at(0) >> at(max(0, base + _STRIDE - stop))
            while ends:
                words[at(count)] = load64(data, after)
                after = base + _signed(_trailing_zeros(ends)) + 1
                ends &= ends - at(1)
                count += 1
        if not count or index + count > limit:
            break
        long = _u32(0)
        for each in range(count):
            word = words[at(each)]
            stops = _u32(~word & _u32(0x80808080))
            long = _u32(long | _u32(stops == 0))
            word = _u32(word & _u32(stops ^ _u32(stops - _u32(1))))
            low = _u32(word & _u32(0x7F) | word >> _u32(1) & _u32(0x3F80))
            out[at(index + each)] = _u32(low | word >> _u32(2) & _u32(0x1FC000) | word >> _u32(3) & _u32(0xFE00000))
        if long:
            break
        position, index = after, index + count
    return read_run(data, position, end, out, index, limit)


@kernel
def _unpack(data: ByteArray, out: NDArray[Any], words: NDArray[np.uint32]) -> int:
    return read_short_run(data, 0, len(data), out, 0, len(out), words)
