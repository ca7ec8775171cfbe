"""Caffe2's messages, and the little of protobuf's wire format that keeps large payloads out of them.

protobuf and numba are imported on first use, so call these in a worker thread.
"""

import functools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import FormatError
from ..runtime.buffers import byte_view

# The enums are declared as int32, since proto2 would hide an unknown number.
_PROTO = """
message DeviceOption { optional int32 device_type = 1; optional int32 device_id = 2; }
message Segment { required int64 begin = 1; required int64 end = 2; }
message TensorProto {
  repeated int64 dims = 1;
  optional int32 data_type = 2;
  repeated float float_data = 3 [packed = true];
  repeated int32 int32_data = 4 [packed = true];
  optional bytes byte_data = 5;
  repeated bytes string_data = 6;
  optional string name = 7;
  optional DeviceOption device_detail = 8;
  repeated double double_data = 9 [packed = true];
  repeated int64 int64_data = 10 [packed = true];
  optional Segment segment = 11;
  optional bytes raw_data = 13;
  optional uint32 data_format = 15;
}
message TensorProtos { repeated TensorProto protos = 1; }
message QTensorProto {
  repeated int64 dims = 1;
  required int32 precision = 2;
  required double scale = 3;
  required double bias = 4;
  required bool is_signed = 5;
  repeated int32 data = 6 [packed = true];
  optional string name = 7;
  optional int32 data_type = 8;
  repeated double scales = 9;
  repeated double biases = 10;
  optional int32 axis = 11;
  optional bool is_multiparam = 12;
}
message BlobProto {
  optional string name = 1;
  optional string type = 2;
  optional TensorProto tensor = 3;
  optional bytes content = 4;
  optional QTensorProto qtensor = 5;
  optional int32 content_num_chunks = 6;
  optional int32 content_chunk_id = 7;
}
"""

#: The numbers of TensorProto's fields that hold elements, and of those that are written between them.
FLOAT_DATA, INT32_DATA, BYTE_DATA, STRING_DATA, NAME, DOUBLE_DATA, INT64_DATA = 3, 4, 5, 6, 7, 9, 10
SEGMENT, RAW_DATA = 11, 13
LONGEST_VARINT = 10
#: A tensor with fewer elements goes through protobuf, rather than load numba.
LONG_RUN = 1 << 16

_PACKED_AT_ONCE = 1 << 17
_making = threading.Lock()


@functools.cache
def _make_classes() -> dict[str, Any]:
    from ..arrays.messages import message_classes

    return message_classes(_PROTO)


def classes() -> dict[str, Any]:
    with _making:  # two sets of classes would refuse each other's messages
        return _make_classes()


def new(kind: str, /, **fields: Any) -> Any:
    return classes()[kind](**fields)


def parse(kind: str, data: bytes | memoryview) -> Any:
    from google.protobuf.message import DecodeError

    try:
        message = classes()[kind].FromString(data)
    except DecodeError, UnicodeError:
        raise FormatError(f"the value is not a valid {kind}") from None
    if not message.IsInitialized():
        raise FormatError(f"the {kind} lacks its {message.FindInitializationErrors()[0]}")
    return message


def has_unknown_fields(message: Any) -> bool:
    from google.protobuf.unknown_fields import UnknownFieldSet

    return len(UnknownFieldSet(message)) > 0


def is_message(value: object) -> bool:
    return hasattr(value, "SerializeToString")


def varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    """The value and the position after it. Raises `IndexError` if it is cut or too long."""
    number = 0
    for shift in range(0, 7 * LONGEST_VARINT, 7):
        byte = data[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, position
    raise IndexError(position)


def tag(field: int) -> int:
    """That of a field whose length comes first."""
    return field << 3 | 2


def prefix(field: int, size: int) -> bytes:
    return varint(tag(field)) + varint(size)


def pack(values: NDArray[Any], long: bool) -> Iterator[bytes]:
    """Integers as varints, in pieces."""
    if long:
        from ..arrays import varints

        room = np.empty(LONGEST_VARINT * min(len(values), _PACKED_AT_ONCE), np.uint8)
        for start in range(0, len(values), _PACKED_AT_ONCE):
            yield room[: varints.pack(_read_only(values[start : start + _PACKED_AT_ONCE]), room)].tobytes()
    elif len(values):
        field = new("TensorProto", int64_data=values.tolist()).SerializeToString()
        yield field[read_varint(field, 1)[1] :]


def packed_size(values: NDArray[Any]) -> int:
    from ..arrays import varints

    return varints.packed_size(_read_only(values))


def unpack(data: memoryview, out: NDArray[Any], long: bool) -> int:
    """Decode varints into `out`, which keeps their low bits. Return how many there are, fitting or not."""
    if long:
        from ..arrays import varints

        count = varints.unpack(np.frombuffer(data.toreadonly(), np.uint8), out)
        if count < 0:
            raise FormatError("its packed integers are malformed")
        return count
    values = np.asarray(parse("TensorProto", prefix(INT64_DATA, len(data)) + data).int64_data, np.int64)
    out[: len(values)] = values[: len(out)]
    return len(values)


def _read_only(values: NDArray[Any]) -> NDArray[Any]:
    """numba would compile a kernel twice, for arrays that can be written and for those that cannot."""
    return np.frombuffer(byte_view(values).toreadonly(), values.dtype)
