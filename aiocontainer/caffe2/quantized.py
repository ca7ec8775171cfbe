"""Caffe2's two quantized tensors, which share one message."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import FormatError, UsageError
from . import wire
from .dtypes import DataType, element_count
from .tensor import checked_shape

_MAX_PRECISION = 63
_DATA_FIELD = 6
_INT8_TYPES: dict[int, str] = {DataType.UINT8: "uint8", DataType.INT32: "int32"}


class QTensor:
    """Integers `x` of `precision` bits and perhaps a sign, which stand for `scale * (x + bias)`. All start as 0.

    Attributes:
        planes: A row of bytes for each bit, lowest first and the sign last. A byte's top bit is its first element's.
    """

    def __init__(
        self, shape: Sequence[int], precision: int, *, signed: bool = False, scale: float = 1.0, bias: float = 0.0
    ) -> None:
        if not 1 <= precision <= _MAX_PRECISION:
            raise UsageError(f"precision is from 1 to {_MAX_PRECISION}, not {precision}")
        self.shape, self.precision, self.signed = checked_shape(shape), precision, bool(signed)
        self.scale, self.bias = scale, bias
        self.planes = np.zeros((precision + self.signed, -(-self.size // 8)), np.uint8)

    @classmethod
    def from_integers(
        cls, integers: ArrayLike, precision: int, *, signed: bool = False, scale: float = 1.0, bias: float = 0.0
    ) -> Self:
        """Raises `UsageError` unless each is a whole number that fits."""
        values = np.asarray(integers)
        tensor, values = cls(values.shape, precision, signed=signed, scale=scale, bias=bias), values.reshape(-1)
        most = (1 << precision) - 1
        least = -most if signed else 0
        whole = values.dtype.kind in "biu" or np.array_equal(values, np.rint(values))
        if values.size and not (whole and least <= values.min().item() and values.max().item() <= most):
            raise UsageError(f"the values must be whole numbers from {least} to {most}")
        magnitudes = np.abs(values.astype(np.int64))
        for plane in range(precision):
            tensor.planes[plane] = np.packbits(magnitudes >> plane & 1)
        if signed:
            tensor.planes[precision] = np.packbits(values < 0)
        return tensor

    @classmethod
    def from_array(
        cls, array: ArrayLike, precision: int, *, signed: bool = False, scale: float = 1.0, bias: float = 0.0
    ) -> Self:
        """Round real values to the nearest that it can stand for. Those out of its range are refused."""
        integers = np.rint(np.asarray(array, np.float64) / scale - bias)
        return cls.from_integers(integers, precision, signed=signed, scale=scale, bias=bias)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.planes.nbytes

    def get_bit(self, plane: int, index: int) -> bool:
        """`index` counts elements in C order."""
        return bool(self.planes[plane, index // 8] & self._mask(plane, index))

    def set_bit(self, plane: int, index: int, value: bool) -> None:
        mask = self._mask(plane, index)
        self.planes[plane, index // 8] = self.planes[plane, index // 8] & (0xFF ^ mask) | (mask if value else 0)

    def to_integers(self) -> NDArray[np.int64]:
        values = np.zeros(self.size, np.int64)
        for plane in range(self.precision):
            values |= self._bits(plane).astype(np.int64) << plane
        if self.signed:
            np.negative(values, out=values, where=self._bits(self.precision).view(bool))
        return values.reshape(self.shape)

    def to_array(self) -> NDArray[np.float64]:
        """The real values."""
        return np.asarray(self.scale * (self.to_integers() + self.bias), np.float64)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, QTensor):
            return NotImplemented
        return self._settings == other._settings and np.array_equal(self.to_integers(), other.to_integers())

    def __repr__(self) -> str:
        return "QTensor({}, {}, signed={}, scale={}, bias={})".format(*self._settings)

    @property
    def _settings(self) -> tuple[object, ...]:
        return self.shape, self.precision, self.signed, self.scale, self.bias

    def _bits(self, plane: int) -> NDArray[np.uint8]:
        return np.unpackbits(self.planes[plane], count=self.size)

    def _mask(self, plane: int, index: int) -> int:
        if not (0 <= plane < len(self.planes) and 0 <= index < self.size):
            raise IndexError(f"there are {len(self.planes)} planes of {self.size} bits, and no bit ({plane}, {index})")
        return 0x80 >> index % 8


@dataclass(eq=False)
class Int8Tensor:
    """Caffe2's `Int8TensorCPU`: uint8 or int32 `values` that stand for `scale * (values - zero_point)`."""

    values: NDArray[Any]
    scale: float = 1.0
    zero_point: int = 0

    def to_array(self) -> NDArray[np.float64]:
        """The real values."""
        return np.asarray(self.scale * (self.values.astype(np.float64) - self.zero_point))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Int8Tensor):
            return NotImplemented
        ours, theirs = ((each.values.dtype, each.scale, each.zero_point) for each in (self, other))
        return ours == theirs and np.array_equal(self.values, other.values)


def _message(data: NDArray[Any], **fields: Any) -> Any:
    message = wire.new("BlobProto", qtensor=wire.new("QTensorProto", name="", **fields))
    packed = b"".join(wire.pack(data.reshape(-1), data.size >= wire.LONG_RUN))
    message.qtensor.MergeFromString(wire.prefix(_DATA_FIELD, len(packed)) + packed)
    return message


def serialize_planes(tensor: QTensor) -> Any:
    settings = {"precision": tensor.precision, "scale": tensor.scale, "bias": tensor.bias}
    return _message(tensor.planes, dims=tensor.shape, is_signed=tensor.signed, **settings)


def serialize_int8(tensor: Int8Tensor) -> Any:
    values = tensor.values
    data_type = next((code for code, name in _INT8_TYPES.items() if name == values.dtype.name), None)
    if data_type is None:
        raise UsageError(f"an Int8Tensor holds uint8 or int32, not {values.dtype}")
    settings = {"precision": 8, "scale": tensor.scale, "bias": tensor.zero_point, "is_signed": False}
    return _message(values.astype(values.dtype.name), dims=values.shape, data_type=data_type, **settings)


def _data(stored: Any, count: int) -> NDArray[np.int32]:
    if len(stored.data) != count:
        raise FormatError(f"the quantized tensor has {len(stored.data)} values, and its shape needs {count}")
    return np.asarray(stored.data, np.int32)


def deserialize_planes(message: Any) -> QTensor:
    stored = message.qtensor
    if not 1 <= stored.precision <= _MAX_PRECISION:
        raise FormatError(f"the precision is {stored.precision}, and not from 1 to {_MAX_PRECISION}")
    data = _data(stored, (stored.precision + stored.is_signed) * -(-element_count(stored.dims) // 8))
    tensor = QTensor(stored.dims, stored.precision, signed=stored.is_signed, scale=stored.scale, bias=stored.bias)
    tensor.planes[:] = data.reshape(tensor.planes.shape)
    return tensor


def deserialize_int8(message: Any) -> Int8Tensor:
    stored = message.qtensor
    dtype = _INT8_TYPES.get(stored.data_type if stored.HasField("data_type") else DataType.INT32)
    if dtype is None or not stored.bias.is_integer():
        raise FormatError(f"an Int8TensorCPU cannot have the data type {stored.data_type} and zero {stored.bias}")
    values = _data(stored, element_count(stored.dims)).astype(dtype)
    return Int8Tensor(values.reshape(tuple(stored.dims)), stored.scale, int(stored.bias))
