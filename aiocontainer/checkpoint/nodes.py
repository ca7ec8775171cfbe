"""What a checkpoint's tree holds besides plain values: tensors not yet read, and objects not rebuilt."""

import reprlib
from dataclasses import dataclass, field
from typing import Any

from ..arrays.dtypes import DType
from ..arrays.strided import Shape, View, row_major
from ..errors import FormatError

_MAX_DIMENSIONS = 64
_MAX_BYTES = 1 << 62


@dataclass(eq=False, repr=False)
class Opaque:
    """An object that a pickle names and that was neither imported nor called. `save` writes it back as it was.

    Attributes:
        module, name: The class or function.
        args, kwargs: What it was to be called with. `args` is `None` if it was only referred to.
        state: Usually the object's attributes, as a dict.
        items, entries: What was appended to it, and the `(key, value)` pairs set on it.
        new: Whether it was to be made by `__new__` alone.
        maker: What was to be called, if that is itself the result of a call.
    """

    module: str
    name: str
    args: tuple[Any, ...] | None = None
    kwargs: dict[str, Any] | None = None
    state: Any = None
    items: list[Any] = field(default_factory=list)
    entries: list[tuple[Any, Any]] = field(default_factory=list)
    new: bool = False
    maker: Opaque | None = None

    @property
    def class_name(self) -> str:
        return f"{self.module}.{self.name}"

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        parts = {"args": self.args or None, "state": self.state}
        shown = "".join(f", {name}={reprlib.repr(part)}" for name, part in parts.items() if part is not None)
        return f"Opaque({self.class_name!r}{shown})"


@dataclass
class Decoration:
    """What torch keeps about a tensor besides its values."""

    parameter: bool = False
    subclass: Opaque | None = None
    attributes: Any = None


@dataclass(eq=False)
class CompoundTensor:
    """A tensor that numpy has no type for, as its parts. `save` writes it back as a tensor.

    | `kind` | `parts` |
    |---|---|
    | `sparse_coo` | `indices`, `values`, `coalesced` |
    | `sparse_csr`, `sparse_bsr` | `crow_indices`, `col_indices`, `values` |
    | `sparse_csc`, `sparse_bsc` | `ccol_indices`, `row_indices`, `values` |
    | `quantized` | `values` (the integers), `scale`, `zero_point`, `axis` (`None` if per tensor) |
    | `nested` | `buffer`, `sizes`, `strides`, `offsets` |
    | `meta` | `stride` |
    """

    kind: str
    dtype: str
    shape: Shape
    parts: dict[str, Any]
    requires_grad: bool = field(default=False, repr=False)
    decoration: Decoration | None = field(default=None, repr=False)


class StorageRef:
    """A run of bytes in a file. The format that found it sets `file`, and its `place` there."""

    __slots__ = ("device", "dtype", "file", "key", "nbytes", "place", "typed")

    def __init__(self, key: str, dtype: DType, nbytes: int, device: str = "cpu", typed: bool = True) -> None:
        self.key, self.dtype, self.nbytes, self.device, self.typed = key, dtype, nbytes, device, typed
        self.file: Any = None
        self.place: Any = None


class TensorRef(View):
    """A tensor still in its file. A `bare` one stands for a storage that was saved with no tensor around it."""

    __slots__ = ("bare", "decoration", "requires_grad", "storage")

    def __init__(self, storage: StorageRef, dtype: DType, offset: int, shape: Shape, stride: Shape) -> None:
        self.storage, self.dtype, self.offset, self.shape, self.stride = storage, dtype, offset, shape, stride
        self.conj = self.neg = self.requires_grad = self.bare = False
        self.decoration: Decoration | None = None

    @classmethod
    def all_of(cls, storage: StorageRef, dtype: DType, shape: Shape) -> TensorRef:
        """The whole storage, in C order."""
        return cls(storage, dtype, 0, shape, row_major(shape))

    @classmethod
    def checked(cls, storage: StorageRef, dtype: DType, offset: Any, shape: Any, stride: Any) -> TensorRef:
        """From a file's numbers, which are refused if they reach outside the storage."""
        if len(shape) != len(stride) or len(shape) > _MAX_DIMENSIONS:
            raise FormatError(f"a tensor has {len(shape)} dimensions and {len(stride)} strides", record=storage.key)
        last, count, most = offset, 1, _MAX_BYTES // dtype.size
        sound = type(offset) is int and 0 <= offset < most
        for length, step in zip(shape, stride, strict=False):
            if type(length) is not int or type(step) is not int or not (0 <= length < most and 0 <= step < most):
                sound = False
            elif sound:
                last += (length - 1) * step
                count *= length or 1
        if not sound or count >= most or (0 not in shape and (last + 1) * dtype.size > storage.nbytes):
            raise FormatError(
                f"a {dtype.name} tensor of shape {reprlib.repr(shape)}, stride {reprlib.repr(stride)} and offset "
                f"{reprlib.repr(offset)} does not fit its storage of {storage.nbytes} bytes",
                record=storage.key,
            )
        return cls(storage, dtype, offset, tuple(shape), tuple(stride))

    @property
    def is_its_storage(self) -> bool:
        """Whether its elements, in C order, are just the storage's."""
        return self.nbytes == self.storage.nbytes and not (self.conj or self.neg or self.offset) and self.contiguous

    def through(self, view: View) -> TensorRef:
        """Another view of the same storage."""
        ref = TensorRef(self.storage, view.dtype, view.offset, view.shape, view.stride)
        ref.conj, ref.neg = view.conj, view.neg
        return ref
