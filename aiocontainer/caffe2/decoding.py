"""Turns a chunk's bytes into elements, in their final place. No I/O."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import FormatError
from ..runtime.limits import KiB
from ..transfer.plan import Target
from . import wire
from .chunks import Chunk, Encoding, check_count
from .dtypes import NUMERIC
from .framing import at_entry

#: How far a window must reach back into the one before it, for a varint that lies across both.
OVERLAP = wire.LONGEST_VARINT

_STEP = 512 * KiB


class Decoder:
    """Takes the bytes of one numeric chunk in order, in a worker thread."""

    def __init__(self, chunk: Chunk, target: Target) -> None:
        self._chunk, self._target, self._dtype = chunk, target, NUMERIC[chunk.data_type].dtype
        self._done, self._index = 0, chunk.begin

    def feed(self, position: int, window: memoryview) -> None:
        chunk = self._chunk
        with at_entry(chunk.key, chunk.entry_offset):
            while data := window[self._done - position :][:_STEP]:
                if chunk.encoding is Encoding.VARINTS and self._done + len(data) < chunk.size:
                    data = _whole_varints(data)
                    if not data:
                        break
                self._decode(data)
                self._done += len(data)
            if self._done == chunk.size:
                check_count(chunk, self._index - chunk.begin)

    def _decode(self, data: memoryview) -> None:
        encoding, target, size = self._chunk.encoding, self._target, self._dtype.itemsize
        width = size if encoding is Encoding.RAW else 2 if encoding is Encoding.BFLOAT16 else 1
        count = min(len(data) // width, self._chunk.end - self._index)
        start = self._index * size
        out = np.empty(count, self._dtype) if callable(target) else np.ndarray(count, self._dtype, target, start)
        if encoding is Encoding.VARINTS:
            count = self._unpack(data, out)
        elif encoding is Encoding.BFLOAT16:
            np.left_shift(np.frombuffer(data, np.uint16), 16, out=out.view(np.uint32), dtype=np.uint32)
        else:
            out[:] = np.frombuffer(data, np.uint8 if encoding is Encoding.BOOLS else self._dtype)
        if callable(target):
            target(start, out[:count].view(np.uint8).data)
        self._index += count

    def _unpack(self, data: memoryview, out: NDArray[Any]) -> int:
        chunk, is_bool = self._chunk, self._dtype.kind == "b"
        integers = np.empty(len(out), np.uint32) if is_bool else out.view(f"u{out.itemsize}")
        count = wire.unpack(data, integers, chunk.total >= wire.LONG_RUN)
        if count > len(out):
            raise FormatError(f"the chunk has too many values for the elements {chunk.begin} to {chunk.end}")
        if is_bool:
            out[:count] = integers[:count]
        return count


def _whole_varints(data: memoryview) -> memoryview:
    end = len(data)
    while end and data[end - 1] > 0x7F:
        end -= 1
        if len(data) - end >= wire.LONGEST_VARINT:
            raise FormatError("its packed integers are malformed")
    return data[:end]
