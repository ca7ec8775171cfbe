"""How a pickle refers to storages, and to the plain tensors that view them."""

from collections.abc import Callable
from typing import Any

from ...arrays.dtypes import BY_NAME, BY_STORAGE, BYTE, DType
from ...errors import FormatError
from ..nodes import Opaque, StorageRef, TensorRef


class Storages:
    """The storages that a file's pickle has mentioned, by key."""

    def __init__(self) -> None:
        self.by_key: dict[str, StorageRef] = {}

    def resolve(self, identifier: Any) -> Any:
        """What a persistent id stands for."""
        if type(identifier) is tuple and identifier[0] == "module":  # a class, with its source text
            return identifier[1]
        tag, kind, key, device, count, *rest = identifier
        dtype = BY_STORAGE.get(kind.name, BYTE if kind.name == "UntypedStorage" else None)
        if tag != "storage" or dtype is None or type(key) is not str or type(device) is not str:
            raise ValueError("a persistent id is not a storage of a known type")
        if type(count) is not int or not 0 <= count < 1 << 58:
            raise ValueError("a storage's size is not valid")
        storage = self.by_key.get(key)
        if storage is None:
            storage = StorageRef(key, dtype, count * dtype.size, device, kind.name != "UntypedStorage")
            self.by_key[key] = storage
        elif storage.nbytes != count * dtype.size:
            raise FormatError("the pickle gives this storage two sizes", record=key)
        if rest and rest[0] is not None:  # very old files have windows on storages
            _, offset, count = rest[0]
            whole = TensorRef.checked(storage, dtype, offset, (count,), (1,))
        else:
            whole = TensorRef(storage, dtype, 0, (count,), (1,))
        whole.bare = True
        return whole


def named_dtype(node: Any) -> DType:
    if type(node) is not Opaque or node.module != "torch" or node.name not in BY_NAME:
        raise ValueError(f"{node!r} is not a known dtype" if type(node) is Opaque else "a dtype is not valid")
    return BY_NAME[node.name]


def _tensor(
    whole: Any,
    offset: Any,
    shape: Any,
    stride: Any,
    requires_grad: Any = False,
    _hooks: Any = None,
    bits: Any = None,
) -> TensorRef:
    if type(whole) is not TensorRef or not whole.bare or type(offset) is not int or offset < 0:
        raise ValueError("a tensor's storage or offset is not valid")
    ref = TensorRef.checked(whole.storage, whole.dtype, whole.offset + offset, shape, stride)
    ref.requires_grad = requires_grad is True
    if bits:
        ref.conj, ref.neg = bool(bits.get("conj")), bool(bits.get("neg"))
        if (ref.conj and not ref.dtype.is_complex) or ref.dtype.name == "bool":
            raise ValueError(f"a {ref.dtype.name} tensor cannot be conjugated or negated")
    return ref


def _tensor_with_dtype(
    whole: Any,
    offset: Any,
    shape: Any,
    stride: Any,
    requires_grad: Any,
    hooks: Any,
    dtype: Any,
    bits: Any = None,
) -> TensorRef:
    typed = TensorRef(whole.storage, named_dtype(dtype), 0, (), ())
    typed.bare = whole.bare
    if not whole.storage.typed:
        whole.storage.dtype = typed.dtype  # decides how big-endian bytes are swapped
    return _tensor(typed, offset, shape, stride, requires_grad, hooks, bits)


TENSOR_BUILDERS: dict[str, Callable[..., TensorRef]] = {
    "_rebuild_tensor": _tensor,
    "_rebuild_tensor_v2": _tensor,
    "_rebuild_tensor_v3": _tensor_with_dtype,
}
