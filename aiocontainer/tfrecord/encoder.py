"""Encodes columns as framed Examples. Importing this imports numba, so do it late and off the loop."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UsageError
from ..runtime.buffers import ByteArray
from ..runtime.limits import MiB
from . import encode_kernel as kernel
from .features import BYTES, INT, RaggedArray
from .layout import Offsets, running_total, seal
from .values import as_array, kind_of, stored

_SLAB = 2 * MiB


class Table:
    """Checked columns of equal length."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns = {name: _flattened(name, column) for name, column in columns.items()}
        lengths = {name: len(splits) - 1 for name, (_, splits) in self._columns.items()}
        if len(set(lengths.values())) != 1:
            raise UsageError(f"there must be columns, all with the same number of rows, not {lengths}")
        self.rows = max(lengths.values())
        self._sizes = np.arange(self.rows + 1) * sum(len(name) + 12 for name in columns)
        for values, splits in self._columns.values():
            if values.dtype == object:
                self._sizes += running_total([len(item) if hasattr(item, "__len__") else 0 for item in values])[splits]
            self._sizes += splits * values.itemsize

    def slabs(self) -> Iterator[Callable[[], tuple[ByteArray, Offsets]]]:
        """Jobs for any threads, each of which gives a few MiB of records and their bounds."""
        start = 0
        while start < self.rows:
            stop = max(start + 1, int(self._sizes.searchsorted(self._sizes[start] + _SLAB, "right")) - 1)
            yield partial(self._encode, start, stop)
            start = stop

    def _encode(self, start: int, end: int) -> tuple[ByteArray, Offsets]:
        table = np.empty((len(self._columns), kernel.FIELDS), np.int64)
        all_splits = np.empty((len(table), end - start + 1), np.int64)
        words, word_count, octets = [np.empty(0, np.int64)], 0, bytearray()
        for index, (name, (values, splits)) in enumerate(self._columns.items()):
            key, kind = name.encode(), kind_of(name, values)
            flat = stored(name, values[splits[start] : splits[end]])
            table[index] = len(octets), len(key), kind, word_count
            all_splits[index] = splits[start : end + 1] - splits[start]
            octets += key
            if kind in (INT, BYTES):
                words.append(flat if kind == INT else running_total(list(map(len, flat))) + len(octets))
                word_count += len(words[-1])
                octets += b"".join(flat) if kind == BYTES else b""
            else:
                table[index, kernel.BASE] = len(octets)
                octets += flat.tobytes()
        all_words = np.concatenate(words)
        sizes, bounds = np.empty((end - start, len(table) + 1), np.int64), np.empty(end - start + 1, np.int64)
        kernel.measure(table, all_splits, all_words, sizes, bounds)
        data = np.empty(bounds[-1], np.uint8)
        kernel.encode(table, all_splits, all_words, np.frombuffer(octets, np.uint8), sizes, data)
        seal(data, bounds)
        return data, bounds


def _flattened(name: str, column: Any) -> tuple[NDArray[Any], Offsets]:
    """All values in one dimension, and where each row starts. The kernels trust these."""
    if not isinstance(name, str):
        raise UsageError(f"a feature's name is a str, not {name!r}")
    if isinstance(column, RaggedArray):
        if isinstance(column.values, RaggedArray):
            raise UsageError(f"column {name!r} is ragged twice, which needs a SequenceExample")
        values, splits = as_array(column.values), np.array(column.row_splits, np.int64)
        steps = np.diff(splits, prepend=0, append=len(values)) if splits.ndim == 1 and splits.size else np.array([-1])
        if (steps < 0).any() or splits.min() < 0:
            raise UsageError(f"the row_splits of column {name!r} must ascend within its values")
    else:
        rows = column if isinstance(column, list | tuple) or getattr(column, "dtype", None) == np.dtype(object) else ()
        if len(rows) and getattr(rows, "ndim", 1) == 1 and isinstance(next(iter(rows)), list | tuple | np.ndarray):
            return _from_rows(name, [as_array(row).reshape(-1) for row in rows])
        values = as_array(column)
        if not values.ndim:
            raise UsageError(f"column {name!r} must have a value or more for each row")
        splits = np.arange(len(values) + 1)
    kind_of(name, values)
    return values.reshape(-1), splits * (values.size // max(len(values), 1))


def _from_rows(name: str, rows: list[NDArray[Any]]) -> tuple[NDArray[Any], Offsets]:
    filled = [row for row in rows if row.size]
    if not filled and rows[0].dtype == np.float64:
        raise UsageError(f"the rows of column {name!r} are all empty, so give them as arrays of their type")
    kinds = {kind_of(name, row) for row in filled}
    if BYTES in kinds or kinds == {INT}:  # numpy would join signed and unsigned integers as floats
        filled = [row.astype(object) if BYTES in kinds else stored(name, row) for row in filled]
    return np.concatenate(filled or rows), running_total([row.size for row in rows])
