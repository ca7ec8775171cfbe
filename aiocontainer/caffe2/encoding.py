"""Turns values into entries, byte for byte as Caffe2 does. CPU work for worker threads, with no I/O."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays.dtypes import BY_NAME as DTYPES
from ..arrays.payloads import Deferred, Payload, dense_payload, is_torch_tensor
from ..errors import UsageError
from ..runtime.buffers import byte_view, copy_bytes, scratch, slices
from ..runtime.limits import MiB
from ..transfer.output import Piece
from . import registry, wire
from .blob import Blob
from .chunks import BFLOAT16_FORMAT, SEPARATOR, TENSOR
from .dtypes import BY_NAME, NUMERIC, VARINT_FIELDS, DataType
from .framing import MAX_VALUE, Entry, at_entry
from .options import DEFAULT_CHUNK_SIZE, Style
from .tensor import Tensor

_TENSOR_FIELD = 3
_FRAMING = 96  # the most that an entry takes besides its elements, its shape and its name
_ROUNDED_AT_ONCE = 1 << 18


class Cut(NamedTuple):
    """An entry still to be encoded. Several may be encoded at once."""

    #: The bytes of the array that it holds, and about the most memory that it takes until it is written.
    nbytes: int
    memory: int
    encode: Callable[[], Entry]


class _Envelope:
    """What each chunk of a tensor repeats. The elements go between these parts, in the order of field numbers."""

    def __init__(self, name: str, data_type: int, shape: tuple[int, ...], field: int) -> None:
        self._name, self._field = name, field
        self._blob: bytes = wire.new("BlobProto", name=name, type=TENSOR).SerializeToString()
        self._shape: bytes = wire.new("TensorProto", dims=shape, data_type=data_type).SerializeToString()
        self._place: bytes = wire.new("TensorProto", name=name, device_detail={"device_type": 0}).SerializeToString()
        self._format = b""
        if field == wire.RAW_DATA:
            self._format = wire.new("TensorProto", data_format=BFLOAT16_FORMAT).SerializeToString()

    def entry(self, index: int, begin: int, end: int, size: int, pieces: Iterable[Piece]) -> Entry:
        """`pieces` are the content of the field, or for strings the fields themselves."""
        bounds = b"\x08" + wire.varint(begin) + b"\x10" + wire.varint(end)
        parts = [self._shape, self._place, wire.prefix(wire.SEGMENT, len(bounds)) + bounds, self._format]
        place = 1 + (self._field > wire.NAME) + (self._field > wire.SEGMENT)
        before, after = b"".join(parts[:place]), b"".join(parts[place:])
        if self._field in (wire.BYTE_DATA, wire.RAW_DATA) or (size and self._field != wire.STRING_DATA):
            before += wire.prefix(self._field, size)
        before = self._blob + wire.prefix(_TENSOR_FIELD, len(before) + size + len(after)) + before
        key, total = f"{self._name}{SEPARATOR}{index}", len(before) + size + len(after)
        if total > MAX_VALUE:
            raise UsageError(f"a message of {total} bytes is over protobuf's 2 GiB; use smaller chunks", record=key)
        return Entry(key, total, itertools.chain([before], pieces, [after]))


def _segments(total: int, style: Style) -> Iterator[tuple[int, int, int]]:
    step = style.chunk_size or max(1, total)
    return ((index, begin, min(total, begin + step)) for index, begin in enumerate(range(0, max(1, total), step)))


@dataclass(frozen=True)
class NumericBlob:
    name: str
    data_type: int
    shape: tuple[int, ...]
    payload: Payload
    style: Style

    @property
    def field(self) -> int:
        kind, style = NUMERIC[self.data_type], self.style
        if style.bfloat16 and self.data_type == DataType.FLOAT:
            return wire.RAW_DATA
        as_bytes = style.bytes_as_holder or (style.fp16_as_bytes and self.data_type == DataType.FLOAT16)
        return wire.BYTE_DATA if as_bytes and kind.narrow else kind.field

    @property
    def size_bound(self) -> int:
        total = math.prod(self.shape)
        chunks = total // (self.style.chunk_size or max(1, total)) + 1
        return total * self._widest + chunks * self._overhead

    @property
    def _widest(self) -> int:
        kind = NUMERIC[self.data_type]
        return kind.widest if self.field in VARINT_FIELDS else 2 if self.field == wire.RAW_DATA else kind.dtype.itemsize

    @property
    def _overhead(self) -> int:
        return _FRAMING + 3 * len(self.name.encode()) + (1 + wire.LONGEST_VARINT) * len(self.shape)

    def cuts(self) -> Iterator[Cut]:
        kind, field, total, overhead = NUMERIC[self.data_type], self.field, math.prod(self.shape), self._overhead
        envelope, take = _Envelope(self.name, self.data_type, self.shape, field), _taker(self.payload)
        # Elements that are stored as they are stay in the caller's array.
        owned = self._widest * (field in VARINT_FIELDS) + kind.dtype.itemsize * (type(self.payload) is not memoryview)

        def encode(index: int, begin: int, end: int, data: memoryview) -> Entry:
            size = len(data)
            pieces: Iterable[Piece] = slices(data, MiB)
            if field == wire.RAW_DATA:
                size, pieces = size // 2, _bfloat16(np.frombuffer(data, np.uint32))
            elif field in VARINT_FIELDS:
                size, pieces = _varints(np.frombuffer(data, kind.integers), total >= wire.LONG_RUN)
            return envelope.entry(index, begin, end, size, pieces)

        for index, begin, end in _segments(total, self.style):
            data = take((end - begin) * kind.dtype.itemsize)
            yield Cut(len(data), 8 * overhead + (end - begin) * owned, partial(encode, index, begin, end, data))


def _taker(payload: Payload) -> Callable[[int], memoryview]:
    """What gives the payload's next bytes, without a copy where they lie in one piece."""
    pieces = iter([payload]) if isinstance(payload, memoryview) else map(byte_view, payload.pieces())
    rest = memoryview(b"")

    def next_part(most: int) -> memoryview:
        nonlocal rest
        rest = rest or next(pieces) if most else rest
        part, rest = rest[:most], rest[most:]
        return part

    def take(size: int) -> memoryview:
        part = next_part(size)
        if len(part) == size:
            return part
        room = whole = scratch(size)
        while part:
            copy_bytes(room[: len(part)], part)
            room = room[len(part) :]
            part = next_part(len(room))
        return whole

    return take


def _varints(values: NDArray[Any], long: bool) -> tuple[int, Iterable[Piece]]:
    if len(values) > DEFAULT_CHUNK_SIZE:  # too many to hold, so they are measured now and packed as they are written
        return wire.packed_size(values), wire.pack(values, long)
    pieces = list(wire.pack(values, long))
    return sum(map(len, pieces)), pieces


def _bfloat16(bits: NDArray[np.uint32]) -> Iterator[bytes]:
    """Ties round away from zero, as in Caffe2. Unlike there, every NaN stays one."""
    for start in range(0, len(bits), _ROUNDED_AT_ONCE):
        part = bits[start : start + _ROUNDED_AT_ONCE]
        rounded = np.where(part & 0x7FFFFFFF > 0x7F800000, part | 0x400000, part + np.uint32(0x8000))
        yield (rounded >> 16).astype(np.uint16).tobytes()


@dataclass(frozen=True)
class ObjectBlob:
    """A tensor of Python objects or one with no dtype, or a value that is no tensor."""

    name: str
    value: Any
    style: Style

    def cuts(self) -> Iterator[Cut]:
        with at_entry(self.name, None):
            for entry in self._entries():
                yield Cut(0, entry.size, partial(Entry, *entry))

    def _entries(self) -> Iterator[Entry]:
        value = self.value
        if not isinstance(value, Tensor) and not _is_array(value):
            yield from (Entry(key, len(data), [data]) for key, data in registry.encode(self.name, value))
            return
        flat = np.empty(0, object) if isinstance(value, Tensor) else value.reshape(-1)
        strings = not isinstance(value, Tensor) and all(isinstance(item, bytes | str) for item in flat)
        envelope = _Envelope(
            self.name, DataType.STRING if strings else DataType.UNDEFINED, value.shape, wire.STRING_DATA
        )
        for index, begin, end in _segments(len(flat), self.style):
            items = [_string(item) if strings else _element(item) for item in flat[begin:end]]
            fields = b"".join([wire.prefix(wire.STRING_DATA, len(item)) + item for item in items])
            yield envelope.entry(index, begin, end, len(fields), [fields])


def _string(item: bytes | str) -> bytes:
    return item.encode() if isinstance(item, str) else bytes(item)


def _element(item: object) -> bytes:
    if not registry.can_encode(item):
        raise registry.no_serializer(item)
    return whole_message("", item, Style(0))


def _is_array(value: object) -> bool:
    """Not any subclass: a masked array, say, would lose its mask."""
    return type(value) in (np.ndarray, np.memmap)


def can_save(value: object) -> bool:
    return isinstance(value, Tensor | Blob | np.generic) or registry.can_encode(value)


def prepare(name: str, value: Any, style: Style) -> NumericBlob | ObjectBlob:
    """Check that `value` is of a kind that can be saved, and find its memory."""
    with at_entry(name, None):
        if isinstance(value, Blob):
            value = value.value
        if isinstance(value, Tensor) and (value.dtype is not None or value.size):
            value = value.data
        elif isinstance(value, np.generic) and not isinstance(value, bytes | str):
            value = np.asarray(value)
        if type(value) is Deferred:
            return NumericBlob(name, _data_type(value.dtype), value.shape, value.payload, style)
        if is_torch_tensor(value):
            dtype, payload = _torch_payload(value)
            return NumericBlob(name, _data_type(dtype), tuple(value.shape), payload, style)
        if _is_array(value) and value.dtype.kind not in "OSUT":
            data_type = _data_type(value.dtype.name)
            return NumericBlob(name, data_type, value.shape, dense_payload(value, DTYPES[value.dtype.name]), style)
        if not (_is_array(value) or can_save(value)):
            raise registry.no_serializer(value)
        return ObjectBlob(name, value, style)


def _data_type(dtype: str) -> int:
    if dtype not in BY_NAME:
        raise UsageError(f"Caffe2 has no type for {dtype}; convert it to one of {', '.join(BY_NAME)}")
    return BY_NAME[dtype]


def _torch_payload(tensor: Any) -> tuple[str, Payload]:
    from ..arrays import tensors

    tensors.refuse_sharded(tensor, "it")
    dtype = tensors.dense_dtype(tensor)
    if dtype is None:
        raise UsageError("Caffe2 cannot hold a tensor that is not dense, or has no data")
    tensors.check_allocated(tensor, "it")
    return dtype.name, tensors.tensor_payload(tensor)


def check_name(name: object) -> None:
    if not isinstance(name, str) or not name or SEPARATOR in name or name.encode(errors="replace").decode() != name:
        raise UsageError(f"a blob's name is text that is not empty and has no {SEPARATOR!r} in it, not {name!r}")


def value_of(entry: Entry) -> bytes:
    return b"".join(entry.pieces)


def whole_message(name: str, value: Any, style: Style) -> bytes:
    """`style` must ask for no chunking."""
    first, *others = prepare(name, value, style).cuts()
    if others:
        raise UsageError(f"a {type(value).__name__} is saved in content chunks, so it cannot be one message")
    return value_of(first.encode())
