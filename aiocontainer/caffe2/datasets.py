"""The examples of a data set: each is a TensorProtos. CPU work, with no I/O."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import FormatError, UsageError
from ..runtime.buffers import Buffer, byte_view
from . import wire
from .assembly import TensorParts
from .chunks import TENSOR, from_message
from .encoding import whole_message
from .filling import decode_held
from .options import Style


def decode_tensors(value: Buffer) -> list[NDArray[Any]]:
    """The arrays in a serialized TensorProtos."""
    message = wire.parse("TensorProtos", byte_view(value))
    if wire.has_unknown_fields(message):
        raise FormatError("the value is not a TensorProtos; if this is a checkpoint, use caffe2.load")
    return [_array(tensor) for tensor in message.protos]


def _array(tensor: Any) -> NDArray[Any]:
    chunk = from_message(tensor)
    parts = TensorParts(chunk)
    parts.add(chunk)
    parts.check()
    if not parts.numeric:
        return parts.value()
    array = np.empty(parts.dims, parts.dtype)
    decode_held([(chunk, byte_view(array))])
    return array


def encode_tensors(arrays: Iterable[NDArray[Any]]) -> bytes:
    """A serialized TensorProtos."""
    message = wire.new("TensorProtos")
    for array in arrays:
        blob = wire.parse("BlobProto", whole_message("", array, Style(0)))
        if blob.type != TENSOR:
            raise UsageError(f"an example holds arrays, not {type(array).__name__}")
        for field in "name", "device_detail", "segment":
            blob.tensor.ClearField(field)
        message.protos.append(blob.tensor)
    data: bytes = message.SerializeToString()
    return data
