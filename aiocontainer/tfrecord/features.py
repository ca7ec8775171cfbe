"""What to take from Examples, and the columns that come of it."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..arrays.dtypes import numpy_dtype
from ..errors import UsageError

#: A Feature's field numbers.
BYTES, FLOAT, INT = 1, 2, 3
KIND_NAMES = {BYTES: "bytes", FLOAT: "float32", INT: "int64"}


class RaggedArray(NamedTuple):
    """Rows of varying length: row `i` is `values[row_splits[i] : row_splits[i + 1]]`. `values` may be ragged too."""

    values: Any
    row_splits: Any

    @property
    def lengths(self) -> Any:
        return self.row_splits[1:] - self.row_splits[:-1]

    def tolist(self) -> list[Any]:
        values = self.values.tolist()
        return [values[start:end] for start, end in itertools.pairwise(self.row_splits.tolist())]

    def padded(self, fill: Any = None, length: int | None = None) -> NDArray[Any]:
        """A dense array, with each row filled up to `length`, or to the longest. The default fill is 0 or `b""`."""
        values = self.values.padded(fill) if isinstance(self.values, RaggedArray) else np.asarray(self.values)
        lengths = np.asarray(self.lengths)
        longest = int(lengths.max(initial=0))
        if length is not None and longest > length:
            raise UsageError(f"a row of {longest} values cannot be padded to {length}")
        dense = np.empty((len(lengths), longest if length is None else length, *values.shape[1:]), values.dtype)
        dense.fill((b"" if values.dtype == object else 0) if fill is None else fill)
        dense[np.arange(dense.shape[1]) < lengths[:, None]] = values[self.row_splits[0] : self.row_splits[-1]]
        return dense


type Column = NDArray[Any] | RaggedArray
type Columns = dict[str, Any]


def rows_of(column: Column, start: int, end: int) -> Column:
    if not isinstance(column, RaggedArray):
        return column[start:end]
    splits = column.row_splits[start : end + 1]
    return RaggedArray(rows_of(column.values, splits[0], splits[-1]), splits - splits[0])


def joined(parts: Sequence[Any]) -> Column:
    if not isinstance(parts[0], RaggedArray):
        return np.concatenate(parts)
    splits = np.cumsum(np.concatenate([[0], *(part.lengths for part in parts)]))
    return RaggedArray(joined([part.values for part in parts]), splits)


class _Feature:
    dtype: Any
    raw: bool
    sequence: bool
    pad: Any
    length: int | None

    @property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(object) if self.dtype == "bytes" else numpy_dtype(self.dtype)

    @property
    def kind(self) -> int:
        return BYTES if self.raw or self.dtype == "bytes" else FLOAT if self.dtype == "float32" else INT

    def converted(self, value: Any, what: str) -> NDArray[Any]:
        """A default or a fill, which must fit the dtype."""
        try:
            given = np.array(value, object)
            if self.dtype == "bytes":
                items = [item.encode() if isinstance(item, str) else memoryview(item).tobytes() for item in given.flat]
                return np.array(items, object).reshape(given.shape)
            array = np.array(value, self.numpy)
            if self.numpy.kind not in "iub" or (array == given).all():
                return array
        except TypeError, ValueError, OverflowError:
            pass
        raise UsageError(f"the {what} {value!r} does not fit {self.dtype}")

    def _settle(self, may_pad: bool) -> None:
        try:
            name = "bytes" if self.dtype in (bytes, "bytes") else self.dtype
            if name != "bytes":
                dtype = numpy_dtype(name) if isinstance(name, str) and name.isidentifier() else np.dtype(name)
                name = dtype.name if dtype.isnative and dtype.kind not in "OSUMm" and not dtype.fields else None
        except TypeError, AttributeError:
            name = None
        stored = name in ("bytes", "float32") or (name is not None and numpy_dtype(name).kind in "iub")
        if name is None or (name == "bytes" if self.raw else not stored):
            raise UsageError(
                "a feature is bytes, float32 or of an integer type, or with raw=True of any little-endian "
                f"type of number; not {self.dtype!r}"
            )
        object.__setattr__(self, "dtype", name)
        if (self.pad is not None and not may_pad) or (self.length is not None and self.pad is None):
            raise UsageError("pad= is for Ragged features and sequences, and length= needs it")
        if self.pad is not None:
            object.__setattr__(self, "pad", self.converted(self.pad, "pad value").reshape(1).tolist()[0])


@dataclass(frozen=True, eq=False)
class Fixed(_Feature):
    """A feature with the same number of values in each record. It gives an array of `[records, *shape]`.

    Args:
        dtype: `bytes`, `float32`, `int64`, or a narrower integer type or `bool`, whose range is checked.
        shape: Of one record's values.
        default: For records that lack the feature: one value, or as many as `shape` holds. With none, that is an error.
        raw: The feature is one bytes value, which holds the little-endian elements of any `dtype`.
        sequence: It is a SequenceExample's feature list, and `shape` is a step's. It gives a `RaggedArray` of steps.
            A record that lacks it has no steps, if there is a `default` at all.
        pad: Pads the steps with this value into a dense array, and adds `NAME_lengths` to the batch.
        length: To pad to, rather than the batch's longest. More is an error.
        key: The feature's name in the file, if that differs from its name in the batch.
    """

    dtype: DTypeLike
    shape: Sequence[int] = ()
    default: Any = None
    _: KW_ONLY
    raw: bool = False
    sequence: bool = False
    pad: Any = None
    length: int | None = None
    key: str | None = None

    def __post_init__(self) -> None:
        self._settle(self.sequence)
        shape = tuple(map(operator.index, np.atleast_1d(self.shape))) if np.size(self.shape) else ()
        if min(shape, default=1) < 1:
            raise UsageError(f"a shape's dimensions must be positive, not {shape}; use Ragged where they vary")
        object.__setattr__(self, "shape", shape)
        if self.default is not None and np.size(self.converted(self.default, "default")) not in (1, math.prod(shape)):
            raise UsageError(f"a default has one value, or as many as the shape {shape} holds")


@dataclass(frozen=True, eq=False)
class Ragged(_Feature):
    """A feature with any number of values, and none where it is absent. It gives a `RaggedArray`.

    The arguments are as for `Fixed`. With `sequence`, the values are a `RaggedArray` too: records, steps, values.
    """

    dtype: DTypeLike
    _: KW_ONLY
    raw: bool = False
    sequence: bool = False
    pad: Any = None
    length: int | None = None
    key: str | None = None

    def __post_init__(self) -> None:
        self._settle(True)


type Features = Mapping[str, Fixed | Ragged]


def checked(features: Features) -> dict[str, Fixed | Ragged]:
    for name, feature in features.items():
        if not isinstance(name, str) or not isinstance(feature, Fixed | Ragged):
            raise UsageError(f"features map names to Fixed or Ragged, not {name!r} to {type(feature).__name__}")
        if feature.pad is not None and f"{name}_lengths" in features:
            raise UsageError(f"padding {name!r} adds '{name}_lengths' to the batch; rename that feature with key=")
    if not features:
        raise UsageError("features is empty; pass None for the raw records")
    return dict(features)


def with_padding(columns: Columns, features: Features) -> Columns:
    for name, feature in features.items():
        if feature.pad is not None:
            ragged = columns[name]
            columns[name], columns[f"{name}_lengths"] = ragged.padded(feature.pad, feature.length), ragged.lengths
    return columns
