"""Parameters, subclasses, and sparse, quantized, nested and meta tensors, to and from torch's rebuild calls."""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...arrays.dtypes import BY_NUMPY, BYTE, of_array
from ...arrays.strided import Shape, row_major
from ..nodes import CompoundTensor, Decoration, Opaque, TensorRef
from .storages import TENSOR_BUILDERS, named_dtype

SPARSE_PARTS = {
    "sparse_coo": ("indices", "values"),
    **dict.fromkeys(("sparse_csr", "sparse_bsr"), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys(("sparse_csc", "sparse_bsc"), ("ccol_indices", "row_indices", "values")),
}
NESTED_PARTS = ("buffer", "sizes", "strides", "offsets")
#: Values to a byte, for the quantized types that pack them.
PACKED = {"quint4x2": 2, "quint2x4": 4}


def checked_sizes(node: Any) -> Shape:
    sizes = tuple(node.args[0] if type(node) is Opaque and node.args else node)
    if len(sizes) > 64 or not all(type(size) is int and 0 <= size < 1 << 62 for size in sizes):
        raise ValueError("its shape is not a few sizes")
    return sizes


def _tensors(names: tuple[str, ...], parts: Any) -> dict[str, Any]:
    if not all(type(part) is TensorRef for part in parts):
        raise ValueError("its parts are not tensors")
    return dict(zip(names, parts, strict=True))


def _sparse(layout: Any, data: Any) -> CompoundTensor:
    kind = layout.args[0].removeprefix("torch.")
    names = SPARSE_PARTS[kind]
    parts, (shape, *rest) = _tensors(names, data[: len(names)]), data[len(names) :]
    if kind == "sparse_coo":
        parts["coalesced"] = bool(rest and rest[0])
    return CompoundTensor(kind, parts["values"].dtype.name, checked_sizes(shape), parts)


def _quantized(whole: Any, offset: Any, shape: Any, stride: Any, scheme: Any, *_: Any) -> CompoundTensor:
    name = whole.dtype.name
    if not name.startswith("q"):
        raise ValueError(f"{name} is not a quantized type")
    if name in PACKED:
        if offset or checked_sizes(stride) != row_major(checked_sizes(shape)):
            raise ValueError("packed values are strided")
        values = TensorRef.checked(whole.storage, BYTE, 0, (-(-math.prod(shape) // PACKED[name]),), (1,))
    else:
        values = TENSOR_BUILDERS["_rebuild_tensor"](whole, offset, shape, stride)
        values.dtype = BY_NUMPY[values.dtype.numpy_name]
    scale, zero_point, axis = scheme[1], scheme[2], scheme[3] if len(scheme) > 3 else None
    if type(scale) is list:  # as torch 1.4 wrote them
        scale, zero_point = np.fromiter(scale, np.float64), np.fromiter(zero_point, np.int64)
    parts = {"values": values, "scale": scale, "zero_point": zero_point, "axis": axis}
    return CompoundTensor("quantized", name, checked_sizes(shape), parts)


def _meta(dtype: Any, shape: Any, stride: Any, requires_grad: Any) -> CompoundTensor:
    parts = {"stride": checked_sizes(stride)}
    return CompoundTensor("meta", named_dtype(dtype).name, checked_sizes(shape), parts, requires_grad is True)


def _nested(*arguments: Any) -> CompoundTensor:
    parts = _tensors(NESTED_PARTS, arguments)
    return CompoundTensor("nested", parts["buffer"].dtype.name, parts["sizes"].shape[:1], parts)


def _from_host(data: Any, *_: Any) -> Any:
    """XLA and its like save a host copy."""
    if not (type(data) is TensorRef or (type(data) is np.ndarray and of_array(data))):
        raise ValueError("it holds no tensor")
    return data


COMPOUND_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta,
    "torch._utils._rebuild_nested_tensor": _nested,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_host,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_host,
    "torch._utils._rebuild_xla_tensor": _from_host,
}


def decorate(node: Opaque, call: Callable[[Any, Any], Any]) -> Any:
    """Fold a call that makes a tensor a parameter or a subclass into that tensor. Other nodes stay."""
    arguments: Any = node.args
    if node.module == "torch._utils" and node.name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
        inner, requires_grad = arguments[0], arguments[1] is True
        decoration = Decoration(parameter=True, attributes=arguments[3] if len(arguments) > 3 else None)
    elif node.module in ("torch._tensor", "torch.tensor") and node.name.startswith("_rebuild_from_type"):
        function, kind, inner_arguments, attributes = arguments
        inner = inner_arguments[0] if function.class_name == "torch.as_tensor" else call(function, inner_arguments)
        requires_grad = getattr(inner, "requires_grad", False)
        decoration = Decoration(subclass=None if kind.class_name == "torch.Tensor" else kind, attributes=attributes)
    else:
        return node
    if type(inner) not in (TensorRef, CompoundTensor):
        return node
    inner = copy.copy(inner)
    inner.requires_grad, inner.decoration = requires_grad, decoration
    return inner


def subclass_call(tensor: Any, subclass: Opaque, attributes: Any) -> Opaque:
    """The call that makes `tensor` an instance of its subclass, with its attributes."""
    arguments = (Opaque("torch", "as_tensor"), subclass, (tensor,), attributes)
    return Opaque("torch._tensor", "_rebuild_from_type_v2", arguments)


def rebuild_call(tensor: CompoundTensor, storage_of: Callable[[Any, str], Any]) -> Opaque:
    """The inverse of the builders. `storage_of(values, dtype)` makes a dense storage of that dtype."""
    kind, parts, shape = tensor.kind, tensor.parts, tuple(tensor.shape)
    arguments: tuple[Any, ...]
    if tensor.decoration and tensor.decoration.parameter:
        name = "_rebuild_parameter"
        arguments = (replace(tensor, decoration=None), tensor.requires_grad, OrderedDict())
    elif kind == "meta":
        name = "_rebuild_meta_tensor_no_storage"
        arguments = (Opaque("torch", tensor.dtype), shape, tuple(parts["stride"]), tensor.requires_grad)
    elif kind == "nested":
        name, arguments = "_rebuild_nested_tensor", tuple(parts[part] for part in NESTED_PARTS)
    elif kind == "quantized":
        scheme = (Opaque("torch", "per_channel_affine"), parts["scale"], parts["zero_point"], parts["axis"])
        if parts["axis"] is None:
            scheme = (Opaque("torch", "per_tensor_affine"), *scheme[1:3])  # type: ignore[assignment]
        storage = storage_of(parts["values"], tensor.dtype)
        name, arguments = (
            "_rebuild_qtensor",
            (storage, 0, shape, row_major(shape), scheme, False, OrderedDict()),
        )
    else:
        data = [*(parts[part] for part in SPARSE_PARTS[kind]), Opaque("torch", "Size", (shape,))]
        if kind == "sparse_coo":
            data.append(parts.get("coalesced", False))
        layout = Opaque("torch.serialization", "_get_layout", (f"torch.{kind}",))
        name, arguments = "_rebuild_sparse_tensor", (layout, tuple(data))
    return Opaque("torch._utils", name, arguments)
