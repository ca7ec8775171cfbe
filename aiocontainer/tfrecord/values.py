"""Turns what a caller gives into the three kinds of values that an Example holds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UsageError
from .features import BYTES, FLOAT, INT

_TEXT = (bytes, str, bytearray, memoryview)


def as_array(values: Any) -> NDArray[Any]:
    """Text stays in Python objects: numpy's own string types drop trailing NULs."""
    first = values
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(values, _TEXT):
        return np.fromiter([values], object).reshape(())
    if isinstance(first, _TEXT) and first is values[0]:
        return np.fromiter(values, object, len(values))
    array = np.asarray(values, object if isinstance(first, _TEXT) else None)
    # Python integers that int64 cannot hold would turn the whole list into floats.
    if array.dtype.kind in "fSU" and isinstance(values, list | tuple) and not isinstance(first, float):
        objects = np.asarray(values, object)
        if array.dtype.kind != "f" or (objects.size and all(isinstance(item, int) for item in objects.flat)):
            return objects
    return array


def kind_of(name: str, array: NDArray[Any]) -> int:
    if array.dtype.kind in "iub":
        return INT
    if array.dtype.kind in "OSUT":
        return BYTES
    if array.dtype.kind == "f" or "float" in array.dtype.name:
        return FLOAT
    raise UsageError(f"feature {name!r} is {array.dtype}, and an Example holds only integers, floats and bytes")


def stored(name: str, array: NDArray[Any]) -> Any:
    """The values in C order: an int64 or float32 array, or a list of bytes."""
    kind, flat = kind_of(name, array), array.reshape(-1)
    if kind == BYTES:
        items = flat.tolist()
        if (other := next((type(item) for item in items if not isinstance(item, _TEXT)), None)) is not None:
            raise UsageError(f"feature {name!r} must be all text, or all numbers that fit; it has a {other.__name__}")
        return [item.encode() if isinstance(item, str) else bytes(item) for item in items]
    try:
        if flat.dtype == np.uint64 and flat.max(initial=0) >> 63:
            raise OverflowError
        with np.errstate(over="raise"):
            return flat.astype(np.int64 if kind == INT else np.float32, copy=False)
    except ArithmeticError:
        raise UsageError(
            f"feature {name!r} has a value too large for {'int64' if kind == INT else 'float32'}"
        ) from None
