"""Finds out which elements of which tensor a message holds, and where, without touching them. No I/O."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from ..errors import FormatError
from ..runtime.buffers import byte_view
from . import wire
from .dtypes import NUMERIC, VARINT_FIELDS, DataType, element_count
from .framing import Read

TENSOR = "Tensor"
#: Between a blob's name and the number of its chunk, in a key.
SEPARATOR = "#%"
BFLOAT16_FORMAT = 1

_EDGE = 1024
_TYPE_AND_TENSOR = b"\x12\x06Tensor\x1a"
_FIELDS = {
    wire.FLOAT_DATA: "float_data",
    wire.INT32_DATA: "int32_data",
    wire.BYTE_DATA: "byte_data",
    wire.DOUBLE_DATA: "double_data",
    wire.INT64_DATA: "int64_data",
    wire.RAW_DATA: "raw_data",
}
_PAYLOAD_TAGS = {wire.tag(field): field for field in _FIELDS}
_DIMS_TAG, _DATA_TYPE_TAG, _FORMAT_TAG, _NAME_TAG, _DEVICE_TAG, _SEGMENT_TAG = 0x08, 0x10, 0x78, 0x3A, 0x42, 0x5A


class Encoding(Enum):
    RAW = auto()
    BOOLS = auto()
    BFLOAT16 = auto()
    VARINTS = auto()
    ITEMS = auto()


class Header(NamedTuple):
    """A TensorProto's fields other than its elements."""

    data_type: int
    dims: tuple[int, ...]
    segment: tuple[int, int] | None
    data_format: int


@dataclass(slots=True)
class Chunk:
    """The elements `begin` to `end` of a flattened tensor of `total`."""

    data_type: int
    dims: tuple[int, ...]
    total: int
    begin: int
    end: int
    encoding: Encoding = Encoding.RAW
    #: Where their bytes are, unless `data` holds them.
    offset: int = 0
    size: int = 0
    data: memoryview | None = None
    #: The elements of a tensor of strings or of a user type.
    items: list[bytes] | None = None
    key: str = ""
    entry_offset: int | None = None

    def narrowed(self, begin: int, end: int) -> Chunk:
        """The least of it that can be decoded alone and has these elements, some of which it must hold."""
        if self.encoding is Encoding.VARINTS or self.data is not None:
            return self
        begin, end, width = max(begin, self.begin), min(end, self.end), self.size // (self.end - self.begin)
        offset = self.offset + (begin - self.begin) * width
        return replace(self, begin=begin, end=end, offset=offset, size=(end - begin) * width)


def skim(read: Read, start: int, size: int) -> Chunk | None:
    """A numeric tensor's chunk from the two ends of its BlobProto. `None` unless it is laid out as Caffe2 does."""
    try:
        found = _skim(read, start, start + size)
    except IndexError:
        return None
    if found is None or found[0].data_type not in NUMERIC:
        return None
    header, (field, offset, length) = found
    chunk = _chunk_of(header)
    if field == _field_for(header, field == wire.BYTE_DATA):
        return _locate(chunk, header, field, offset, length)
    return None


def _skim(read: Read, base: int, end: int) -> tuple[Header, tuple[int, int, int]] | None:
    data, at = bytes(read(base, min(end - base, _EDGE))), 0
    if data[0] == wire.tag(1):
        at = sum(wire.read_varint(data, 1))
    if not data.startswith(_TYPE_AND_TENSOR, at):
        return None
    length, at = wire.read_varint(data, at + len(_TYPE_AND_TENSOR))
    if base + at + length != end:
        return None
    dims: list[int] = []
    data_type: int = DataType.FLOAT
    data_format, segment, payload = 0, None, None
    while base + at < end:
        tag, (number, at) = data[at], wire.read_varint(data, at + 1)
        if tag == _DIMS_TAG:
            dims.append(number)
        elif tag == _DATA_TYPE_TAG:
            data_type = number
        elif tag == _FORMAT_TAG:
            data_format = number
        elif tag in (_NAME_TAG, _DEVICE_TAG):
            at += number
        elif tag == _SEGMENT_TAG:
            first, middle = wire.read_varint(data, at + 1)
            last, after = wire.read_varint(data, middle + 1)
            if (data[at], data[middle], after) != (0x08, 0x10, at + number):
                return None
            segment, at = (first, last), after
        elif tag in _PAYLOAD_TAGS and payload is None and 0 <= end - base - at - number <= _EDGE:
            payload, base = (_PAYLOAD_TAGS[tag], base + at, number), base + at + number
            data, at = bytes(read(base, end - base)), 0
        else:
            return None
    return (Header(data_type, tuple(dims), segment, data_format), payload) if payload and base + at == end else None


def from_message(tensor: Any) -> Chunk:
    """The chunk in a parsed TensorProto, however that was laid out."""
    data_type = tensor.data_type if tensor.HasField("data_type") else DataType.FLOAT
    segment = (tensor.segment.begin, tensor.segment.end) if tensor.HasField("segment") else None
    header = Header(data_type, tuple(tensor.dims), segment, tensor.data_format)
    chunk = _chunk_of(header)
    if data_type == DataType.UNDEFINED and not chunk.total and not tensor.string_data:  # it never had a dtype
        return Chunk(DataType.FLOAT, (0,), 0, 0, 0)
    if data_type not in NUMERIC:
        chunk.encoding, chunk.items = Encoding.ITEMS, list(tensor.string_data)
        check_count(chunk, len(chunk.items))
        return chunk
    field = _field_for(header, tensor.HasField("byte_data"))
    values = getattr(tensor, _FIELDS[field])
    if isinstance(values, bytes):
        chunk.data = memoryview(values)[: _locate(chunk, header, field, 0, len(values)).size]
        return chunk
    check_count(chunk, len(values))
    kind = NUMERIC[data_type]
    stored = np.asarray(values, np.int64 if field in VARINT_FIELDS else kind.dtype)
    chunk.data = byte_view(stored.astype(kind.integers if data_type == DataType.FLOAT16 else kind.dtype, copy=False))
    chunk.size = len(chunk.data)
    return chunk


def check_count(chunk: Chunk, count: int) -> None:
    if count != chunk.end - chunk.begin:
        raise FormatError(f"the chunk has {count} values for the elements {chunk.begin} to {chunk.end}")


def _chunk_of(header: Header) -> Chunk:
    data_type, dims, segment, data_format = header
    if data_type not in NUMERIC and data_type not in (DataType.STRING, DataType.UNDEFINED):
        raise FormatError(f"the data type {data_type} is not one that a tensor can have")
    if data_format and (data_format, data_type) != (BFLOAT16_FORMAT, DataType.FLOAT):
        raise FormatError(f"the data format {data_format} is not known for {DataType(data_type).name}")
    total = element_count(dims)
    begin, end = segment or (0, total)
    if not 0 <= begin <= end <= total:
        raise FormatError(f"the segment {begin} to {end} does not lie within the tensor's {total} elements")
    return Chunk(data_type, dims, total, begin, end)


def _field_for(header: Header, has_bytes: bool) -> int:
    kind = NUMERIC[header.data_type]
    return wire.RAW_DATA if header.data_format else wire.BYTE_DATA if has_bytes and kind.narrow else kind.field


def _locate(chunk: Chunk, header: Header, field: int, offset: int, size: int) -> Chunk:
    """Note where the elements are. Each takes a byte at least, so a file cannot claim more than it holds."""
    count = chunk.end - chunk.begin
    least = most = count * NUMERIC[chunk.data_type].dtype.itemsize
    if field in VARINT_FIELDS:
        chunk.encoding, least, most = Encoding.VARINTS, count, count * wire.LONGEST_VARINT
    elif field == wire.RAW_DATA:
        chunk.encoding, least, most = Encoding.BFLOAT16, 2 * count, 2 * count
    elif chunk.data_type == DataType.BOOL:
        chunk.encoding = Encoding.BOOLS
    elif chunk.data_type == DataType.UINT8 and header.segment:  # Caffe2 tolerates a surplus here
        size = min(size, most)
    if not least <= size <= most:
        raise FormatError(f"{size} bytes of {_FIELDS[field]} cannot be the elements {chunk.begin} to {chunk.end}")
    chunk.offset, chunk.size = offset, size
    return chunk
