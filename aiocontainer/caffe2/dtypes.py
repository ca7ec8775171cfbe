"""Caffe2's element types, and the field that holds each."""

import math
import reprlib
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from ..errors import FormatError, LimitError
from .wire import BYTE_DATA, DOUBLE_DATA, FLOAT_DATA, INT32_DATA, INT64_DATA, LONGEST_VARINT

_MAX_DIMENSIONS = 64
_MAX_ELEMENTS = 1 << 59


class DataType(IntEnum):
    """The values of `TensorProto.data_type`."""

    UNDEFINED = 0
    FLOAT = 1
    INT32 = 2
    BYTE = 3
    STRING = 4
    BOOL = 5
    UINT8 = 6
    INT8 = 7
    UINT16 = 8
    INT16 = 9
    INT64 = 10
    FLOAT16 = 12
    DOUBLE = 13


class Numeric(NamedTuple):
    dtype: np.dtype[Any]
    field: int
    #: The most bytes that an element takes in that field.
    widest: int

    @property
    def narrow(self) -> bool:
        """Whether `byte_data` may hold it instead."""
        return self.dtype.itemsize < 4

    @property
    def integers(self) -> np.dtype[Any]:
        """The type whose values its varints are."""
        return self.dtype if self.dtype.kind == "i" else np.dtype(f"u{self.dtype.itemsize}")


NUMERIC: dict[int, Numeric] = {
    DataType.FLOAT: Numeric(np.dtype("float32"), FLOAT_DATA, 4),
    DataType.DOUBLE: Numeric(np.dtype("float64"), DOUBLE_DATA, 8),
    DataType.FLOAT16: Numeric(np.dtype("float16"), INT32_DATA, 3),
    DataType.INT64: Numeric(np.dtype("int64"), INT64_DATA, LONGEST_VARINT),
    DataType.INT32: Numeric(np.dtype("int32"), INT32_DATA, LONGEST_VARINT),
    DataType.INT16: Numeric(np.dtype("int16"), INT32_DATA, LONGEST_VARINT),
    DataType.INT8: Numeric(np.dtype("int8"), INT32_DATA, LONGEST_VARINT),
    DataType.UINT16: Numeric(np.dtype("uint16"), INT32_DATA, 3),
    DataType.UINT8: Numeric(np.dtype("uint8"), INT32_DATA, 2),
    DataType.BOOL: Numeric(np.dtype("bool"), INT32_DATA, 1),
    DataType.BYTE: Numeric(np.dtype("uint8"), BYTE_DATA, 1),
}
BY_NAME = {kind.dtype.name: code for code, kind in NUMERIC.items() if code != DataType.BYTE}
VARINT_FIELDS = (INT32_DATA, INT64_DATA)


def element_count(dims: Sequence[int]) -> int:
    """Of a shape from a file, which is refused unless numpy can make it."""
    if len(dims) > _MAX_DIMENSIONS:
        raise LimitError(f"the tensor has {len(dims)} dimensions; the limit is {_MAX_DIMENSIONS}")
    if min(dims, default=0) < 0 or math.prod(filter(None, dims)) > _MAX_ELEMENTS:
        raise FormatError(f"the shape {reprlib.repr(list(dims))} is negative or too large")
    return math.prod(dims)
