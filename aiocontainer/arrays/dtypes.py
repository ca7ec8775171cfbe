"""The element types of tensors, under the names that torch, numpy and the formats give them."""

import functools
import importlib
import re
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False, slots=True)
class DType:
    #: torch's name for it.
    name: str
    numpy_name: str
    size: int
    #: The class that names it in a pickle. Newer types have none.
    storage: str | None
    safetensors: str | None

    @property
    def numpy(self) -> np.dtype[Any]:
        return numpy_dtype(self.numpy_name)

    @property
    def is_complex(self) -> bool:
        return "complex" in self.name

    @property
    def swap_size(self) -> int:
        """The unit that a change of byte order reverses."""
        return self.size // 2 if self.is_complex else self.size


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    # ml_dtypes takes longer to import than all the rest of the library, so it waits until it is needed.
    kind = getattr(np, name, None) or getattr(importlib.import_module("ml_dtypes"), name)
    dtype: np.dtype[Any] = np.dtype(kind)
    return dtype


def _size(numpy_name: str) -> int:
    bits = re.search(r"\d+", numpy_name)
    return int(bits[0]) // 8 if bits else 1


# Where several share a numpy type, the first is what that numpy type is saved as.
_TABLE: list[tuple[str, str, str | None, str | None]] = [
    ("float64", "float64", "Double", "F64"),
    ("float32", "float32", "Float", "F32"),
    ("float16", "float16", "Half", "F16"),
    ("bfloat16", "bfloat16", "BFloat16", "BF16"),
    ("int64", "int64", "Long", "I64"),
    ("int32", "int32", "Int", "I32"),
    ("int16", "int16", "Short", "I16"),
    ("int8", "int8", "Char", "I8"),
    ("uint8", "uint8", "Byte", "U8"),
    ("bool", "bool", "Bool", "BOOL"),
    ("complex64", "complex64", "ComplexFloat", "C64"),
    ("complex128", "complex128", "ComplexDouble", None),
    ("complex32", "complex32", None, None),
    ("bcomplex32", "bcomplex32", None, None),
    ("uint16", "uint16", None, "U16"),
    ("uint32", "uint32", None, "U32"),
    ("uint64", "uint64", None, "U64"),
    ("float8_e4m3fn", "float8_e4m3fn", None, "F8_E4M3"),
    ("float8_e5m2", "float8_e5m2", None, "F8_E5M2"),
    ("float8_e4m3fnuz", "float8_e4m3fnuz", None, "F8_E4M3FNUZ"),
    ("float8_e5m2fnuz", "float8_e5m2fnuz", None, "F8_E5M2FNUZ"),
    ("float8_e8m0fnu", "float8_e8m0fnu", None, "F8_E8M0"),
    ("float8_e5m3fnu", "float8_e5m3fnu", None, None),
    # numpy has none of these, and sees their bits as integers.
    ("float4_e2m1fn_x2", "uint8", None, "F4"),
    ("bits8", "uint8", None, None),
    ("bits1x8", "uint8", None, None),
    ("bits2x4", "uint8", None, None),
    ("bits4x2", "uint8", None, None),
    ("bits16", "uint16", None, None),
    ("qint8", "int8", "QInt8", None),
    ("quint8", "uint8", "QUInt8", None),
    ("qint32", "int32", "QInt32", None),
    ("quint4x2", "uint8", "QUInt4x2", None),
    ("quint2x4", "uint8", "QUInt2x4", None),
]

BY_NAME = {
    name: DType(name, kind, _size(kind), storage and f"{storage}Storage", code) for name, kind, storage, code in _TABLE
}
BY_NUMPY = {dtype.numpy_name: dtype for dtype in reversed(BY_NAME.values())}
BY_STORAGE = {dtype.storage: dtype for dtype in BY_NAME.values() if dtype.storage}
BY_SAFETENSORS = {dtype.safetensors: dtype for dtype in BY_NAME.values() if dtype.safetensors}
BYTE = BY_NAME["uint8"]


def of_array(array: np.ndarray[Any, Any]) -> DType | None:
    """`None` for strings, objects, dates and the like."""
    return _of_numpy(array.dtype)


@functools.lru_cache(maxsize=64)
def _of_numpy(dtype: np.dtype[Any]) -> DType | None:
    return BY_NUMPY.get(dtype.name)
