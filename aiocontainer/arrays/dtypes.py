"""The element types of tensors, under the names that torch, numpy and the formats give them."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True, eq=False, slots=True)
class DType:
    #: torch's name for it.
    name: str
    numpy: np.dtype[Any]
    size: int
    #: The class that names it in a pickle. Newer types have none.
    storage: str | None
    safetensors: str | None

    @property
    def swap_size(self) -> int:
        """The unit that a change of byte order reverses."""
        return self.size // 2 if self.name.startswith("complex") else self.size


# Where several share a numpy type, the first is what that numpy type is saved as.
_TABLE: list[tuple[str, Any, str | None, str | None]] = [
    ("float64", np.float64, "Double", "F64"),
    ("float32", np.float32, "Float", "F32"),
    ("float16", np.float16, "Half", "F16"),
    ("bfloat16", ml_dtypes.bfloat16, "BFloat16", "BF16"),
    ("int64", np.int64, "Long", "I64"),
    ("int32", np.int32, "Int", "I32"),
    ("int16", np.int16, "Short", "I16"),
    ("int8", np.int8, "Char", "I8"),
    ("uint8", np.uint8, "Byte", "U8"),
    ("bool", np.bool_, "Bool", "BOOL"),
    ("complex64", np.complex64, "ComplexFloat", "C64"),
    ("complex128", np.complex128, "ComplexDouble", None),
    ("complex32", ml_dtypes.complex32, None, None),
    ("uint16", np.uint16, None, "U16"),
    ("uint32", np.uint32, None, "U32"),
    ("uint64", np.uint64, None, "U64"),
    ("float8_e4m3fn", ml_dtypes.float8_e4m3fn, None, "F8_E4M3"),
    ("float8_e5m2", ml_dtypes.float8_e5m2, None, "F8_E5M2"),
    ("float8_e4m3fnuz", ml_dtypes.float8_e4m3fnuz, None, "F8_E4M3FNUZ"),
    ("float8_e5m2fnuz", ml_dtypes.float8_e5m2fnuz, None, "F8_E5M2FNUZ"),
    ("float8_e8m0fnu", ml_dtypes.float8_e8m0fnu, None, "F8_E8M0"),
    # numpy has none of these, and sees their bits as integers.
    ("float4_e2m1fn_x2", np.uint8, None, "F4"),
    ("bits8", np.uint8, None, None),
    ("bits1x8", np.uint8, None, None),
    ("bits2x4", np.uint8, None, None),
    ("bits4x2", np.uint8, None, None),
    ("bits16", np.uint16, None, None),
    ("qint8", np.int8, "QInt8", None),
    ("quint8", np.uint8, "QUInt8", None),
    ("qint32", np.int32, "QInt32", None),
    ("quint4x2", np.uint8, "QUInt4x2", None),
    ("quint2x4", np.uint8, "QUInt2x4", None),
]

BY_NAME = {
    name: DType(name, np.dtype(kind), np.dtype(kind).itemsize, storage and f"{storage}Storage", code)
    for name, kind, storage, code in _TABLE
}
BY_NUMPY = {dtype.numpy: dtype for dtype in reversed(BY_NAME.values())}
BY_STORAGE = {dtype.storage: dtype for dtype in BY_NAME.values() if dtype.storage}
BY_SAFETENSORS = {dtype.safetensors: dtype for dtype in BY_NAME.values() if dtype.safetensors}
BYTE = BY_NAME["uint8"]


def of_array(array: np.ndarray[Any, Any]) -> DType | None:
    """`None` for strings, objects, dates and the like."""
    return BY_NUMPY.get(array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
