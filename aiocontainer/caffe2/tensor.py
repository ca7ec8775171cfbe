"""`Tensor`: a buffer that can change its shape and type, and allocates only when it must."""

import copy
import math
import operator
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..arrays.memory import allocate
from ..errors import UsageError
from ..runtime.buffers import Buffer, byte_view


def checked_shape(shape: int | Iterable[int]) -> tuple[int, ...]:
    lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if min(lengths, default=0) < 0:
        raise UsageError(f"the shape {lengths} has a negative dimension")
    return lengths


class Tensor:
    """A shape and a dtype, and memory from the first `mutable_data` on. Copying one makes a clone.

    Args:
        shape: Without it the tensor is undefined, and has the shape `(0,)`.
        dtype: A numpy dtype, or for Python objects a class such as `bytes`, whose instances start as `dtype()`.
        keep_on_shrink: Whether a smaller shape keeps the buffer.
        max_keep_on_shrink: The most unused bytes for which it does.
    """

    def __init__(
        self,
        shape: int | Iterable[int] | None = None,
        dtype: Any = None,
        *,
        keep_on_shrink: bool = True,
        max_keep_on_shrink: int | None = None,
    ) -> None:
        self.keep_on_shrink, self.max_keep_on_shrink = keep_on_shrink, max_keep_on_shrink
        self._shape = None if shape is None else checked_shape(shape)
        self._dtype: np.dtype[Any] | None = None
        self._item_class: type | None = None
        if dtype is not None:
            self._dtype, self._item_class = _element_type(dtype)
        #: Flat: bytes, or objects.
        self._buffer: NDArray[Any] | None = None

    @classmethod
    def from_array(cls, array: NDArray[Any]) -> Self:
        """A tensor over the memory of a writable, C-contiguous array."""
        tensor = cls(array.shape)
        tensor.share(array)
        return tensor

    @property
    def defined(self) -> bool:
        return self._shape is not None or self._dtype is not None

    @property
    def shape(self) -> tuple[int, ...]:
        return (0,) if self._shape is None else self._shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any] | None:
        return self._dtype

    @property
    def nbytes(self) -> int:
        return 0 if self._dtype is None else self.size * self._dtype.itemsize

    @property
    def capacity(self) -> int:
        """The bytes in its buffer, or 0 if it has none."""
        return 0 if self._buffer is None else self._buffer.nbytes

    @property
    def data(self) -> NDArray[Any]:
        """Its elements, not copied. Raises `UsageError` if they have not been allocated."""
        if self._dtype is not None and not self.size:
            return np.empty(self.shape, self._dtype)
        if self._dtype is None or self._buffer is None:
            raise UsageError("the tensor has no data yet; call mutable_data first")
        flat = self._buffer[: self.size] if self._dtype.hasobject else self._buffer[: self.nbytes].view(self._dtype)
        return flat.reshape(self.shape)

    def mutable_data(self, dtype: Any = None) -> NDArray[Any]:
        """Its elements, as `dtype` if given. The buffer is kept if it is large enough; new numbers are arbitrary."""
        element, item_class = (self._dtype, self._item_class) if dtype is None else _element_type(dtype)
        if element is None:
            raise UsageError("the tensor has no dtype yet; give one")
        buffer, needed = self._buffer, self.size * element.itemsize
        if buffer is None or buffer.nbytes < needed or item_class is not self._item_class:
            self._buffer = _new_buffer(self.size, element, item_class) if needed else None
        self._dtype, self._item_class = element, item_class
        return self.data

    def resize(self, shape: int | Iterable[int]) -> None:
        """Take another shape. The buffer is let go if it is too small, or too large to keep."""
        before, self._shape = self.size, checked_shape(shape)
        spare, most = self.capacity - self.nbytes, self.max_keep_on_shrink if self.keep_on_shrink else 0
        if spare < 0 or (self.size != before and most is not None and spare > most):
            self.free()

    def reshape(self, shape: int | Iterable[int]) -> None:
        """Take another shape with as many elements."""
        lengths = checked_shape(shape)
        if math.prod(lengths) != self.size:
            raise UsageError(f"the shape {lengths} does not have the {self.size} elements of {self.shape}")
        self._shape = lengths

    def free(self) -> None:
        """Let the buffer go. Aliases, and arrays from `data`, keep it."""
        self._buffer = None

    def share(self, memory: Buffer, dtype: Any = None) -> None:
        """Use outside memory as the buffer. `dtype` is by default an array's own, or else the tensor's."""
        if dtype is None:
            dtype = memory.dtype if isinstance(memory, np.ndarray) else self._dtype
        if dtype is None:
            raise UsageError("the tensor has no dtype yet; give one")
        element, item_class = _element_type(dtype)
        if item_class is None:
            buffer = np.frombuffer(byte_view(memory, writable=True), np.uint8)
        elif isinstance(memory, np.ndarray) and memory.dtype == object and memory.flags.c_contiguous:
            buffer = memory.reshape(-1)
        else:
            raise UsageError("Python objects can be shared only as a C-contiguous array of them")
        if buffer.nbytes < self.size * element.itemsize:
            raise UsageError(f"{buffer.nbytes} bytes cannot hold {self.size} elements of {element}")
        self._buffer, self._dtype, self._item_class = buffer, element, item_class

    def alias(self) -> Self:
        """A tensor with a shape of its own over the same buffer, until either of them lets it go."""
        if self.size and self._buffer is None:
            raise UsageError("the tensor has no data to share yet; call mutable_data first")
        return self._with_buffer(self._buffer)

    def clone(self) -> Self:
        """A tensor with a copy of the elements."""
        if self._buffer is None or not self.size:
            return self._with_buffer(None)
        flat = self.data.reshape(-1)
        return self._with_buffer(copy.deepcopy(flat) if self._item_class else flat.view(np.uint8).copy())

    __copy__ = clone

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.data, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"Tensor({self.shape}, {self._dtype})" if self.defined else "Tensor()"

    def _with_buffer(self, buffer: NDArray[Any] | None) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _buffer=buffer)
        return other


def _element_type(dtype: Any) -> tuple[np.dtype[Any], type | None]:
    """The numpy dtype, and the class of the elements if they are Python objects."""
    element = np.dtype(object if dtype in (bytes, str) else dtype)
    if element.kind == "O":
        return element, dtype if isinstance(dtype, type) and dtype is not object else type(None)
    if element.hasobject or not element.itemsize:
        raise UsageError(f"a tensor cannot have the dtype {element}")
    return element, None


def _new_buffer(count: int, dtype: np.dtype[Any], item_class: type | None) -> NDArray[Any]:
    if item_class is None:
        return np.frombuffer(allocate([count * dtype.itemsize])[0], np.uint8)
    try:
        return np.fromiter((item_class() for _ in range(count)), object, count)
    except TypeError as error:
        raise UsageError(f"a tensor of {item_class.__name__} cannot be allocated: {error}") from error
