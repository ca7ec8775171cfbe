"""Makes torch tensors of a tree's references, on any device. Importing this imports torch."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ..arrays import staging
from ..arrays.dtypes import BY_NAME
from ..arrays.memory import allocate
from ..arrays.strided import row_major
from ..arrays.tensors import PLAIN, TO_TORCH, TensorMaker
from ..errors import FormatError
from .materialize import Materializer, blamed_on_file
from .nodes import CompoundTensor, Opaque, StorageRef, TensorRef
from .pickles.compounds import NESTED_PARTS, PACKED, SPARSE_PARTS, subclass_call
from .tree import attributes_in

_PLAIN = set(PLAIN.values())
_CONSTANTS = (torch.dtype, torch.qscheme, torch.layout, torch.memory_format)
_LAYOUTS = {str(value): value for value in vars(torch).values() if type(value) is torch.layout}
_VALUES: dict[str, Callable[..., Any]] = {
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "torch.serialization._get_layout": _LAYOUTS.__getitem__,
}


class TorchMaterializer(Materializer):
    def __init__(self, allow: Iterable[type], place: Callable[[str], Any] | None) -> None:
        """`place` gives the device for a storage that was saved from the named one. By default the CPU."""
        super().__init__(allow)
        self._place = place
        self._placed: dict[str, torch.device] = {}

    def allocate(self, storages: Sequence[StorageRef]) -> Sequence[Any]:
        for saved_on in {storage.device for storage in storages}.difference(self._placed):
            self._placed[saved_on] = staging.resolve_device(self._place(saved_on) if self._place else "cpu")
        if not self.devices and all(map(staging.is_host, self._placed.values())):
            buffers: list[Any] = allocate([storage.nbytes for storage in storages])
            self.memory.update(zip(storages, map(TensorMaker, buffers), strict=True))
            return buffers
        return [self._allocate_on(self.devices.get(each) or self._placed[each.device], each) for each in storages]

    def _allocate_on(self, device: torch.device, storage: StorageRef) -> Any:
        buffer: Any
        if staging.is_host(device):
            (buffer,) = allocate([storage.nbytes])
        else:
            with staging.on_callers_stream(device):
                buffer = torch.empty(storage.nbytes, dtype=torch.uint8, device=device)
        self.memory[storage] = TensorMaker(buffer)
        return None if device.type == "meta" else buffer

    def view(self, ref: TensorRef) -> Any:
        if ref.dtype in _PLAIN and not ref.bare:
            return self.memory[ref.storage].tensor(ref)
        if ref.dtype not in TO_TORCH or not ref.bare:
            raise FormatError(f"this torch cannot make a plain tensor of {ref.dtype.name}", record=ref.storage.key)
        return _typed(self.memory[ref.storage].storage(), TO_TORCH[ref.dtype])

    def tensor(self, ref: TensorRef) -> Any:
        tensor = self.view(self.apart.get(id(ref), ref))
        return self._decorated(tensor, ref) if ref.decoration or ref.requires_grad else tensor

    def compound(self, node: CompoundTensor) -> Any:
        parts = self.visit(node.parts)
        with blamed_on_file(f"{node.kind} tensor"):
            tensor = _COMPOUNDS.get(node.kind, _sparse)(node, parts)
        return self._decorated(tensor, node)

    def can_rebuild(self, node: Opaque) -> bool:
        return super().can_rebuild(node) or node.class_name in _VALUES or _constant(node) is not None

    def opaque(self, node: Opaque) -> Any:
        if node.args is not None and node.class_name in _VALUES:
            arguments = self.visit(node.args)
            with blamed_on_file(node.class_name):
                return _VALUES[node.class_name](*arguments)
        constant = _constant(node)
        return super().opaque(node) if constant is None else constant

    def _decorated(self, tensor: Any, node: TensorRef | CompoundTensor) -> Any:
        decoration = node.decoration
        subclass = decoration and decoration.subclass and self.classes.get(decoration.subclass.class_name)
        with blamed_on_file("tensor"):
            if decoration and decoration.parameter:
                tensor = torch.nn.Parameter(tensor, node.requires_grad)
            else:
                tensor = (tensor.as_subclass(subclass) if subclass else tensor).requires_grad_(node.requires_grad)
        if decoration is None:
            return tensor
        self.built[id(node)] = tensor  # an attribute may lead back to it
        attributes = self.visit(decoration.attributes)
        if decoration.subclass and not subclass:
            return subclass_call(tensor, decoration.subclass, attributes)
        with blamed_on_file("tensor's attributes"):
            if subclass and subclass.__setstate__ is not torch.Tensor.__setstate__:
                tensor.__setstate__(attributes)
            elif attributes:
                vars(tensor).update(attributes_in(attributes) or attributes)
        return tensor


def _constant(node: Opaque) -> Any:
    value = vars(torch).get(node.name) if node.module == "torch" and node.args is None else None
    return value if type(value) in _CONSTANTS else None


def _typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _sparse(node: CompoundTensor, parts: dict[str, Any]) -> torch.Tensor:
    tensors = [parts[name] for name in SPARSE_PARTS[node.kind]]
    # Unchecked indices would let a file make torch write outside its memory.
    options = {"size": node.shape, "device": tensors[-1].device, "check_invariants": not tensors[-1].is_meta}
    if node.kind == "sparse_coo":
        return torch.sparse_coo_tensor(*tensors, is_coalesced=parts["coalesced"] or None, **options)
    return torch.sparse_compressed_tensor(*tensors, layout=getattr(torch, node.kind), **options)


def _quantized(node: CompoundTensor, parts: dict[str, Any]) -> torch.Tensor:
    values = parts["values"]
    scheme: tuple[Any, ...] = (torch.per_tensor_affine, parts["scale"], parts["zero_point"])
    if parts["axis"] is not None:
        scheme = (torch.per_channel_affine, *map(torch.as_tensor, scheme[1:]), parts["axis"])
    stride = row_major(node.shape) if node.dtype in PACKED else values.stride()
    storage = _typed(values.untyped_storage(), TO_TORCH[BY_NAME[node.dtype]])
    tensor: torch.Tensor = torch._utils._rebuild_qtensor(
        storage, values.storage_offset(), node.shape, stride, scheme, False, OrderedDict()
    )
    return tensor


def _nested(node: CompoundTensor, parts: dict[str, Any]) -> torch.Tensor:
    buffer, sizes, strides, offsets = (parts[name] for name in NESTED_PARTS)
    sizes, strides, offsets = sizes.cpu(), strides.cpu(), offsets.cpu()
    for shape, stride, offset in zip(sizes.tolist(), strides.tolist(), offsets.tolist(), strict=True):
        buffer.as_strided(shape, stride, buffer.storage_offset() + offset)  # refuses what lies outside
    return torch._nested_view_from_buffer(buffer, sizes, strides, offsets)


def _meta(node: CompoundTensor, parts: dict[str, Any]) -> torch.Tensor:
    return torch.empty_strided(node.shape, parts["stride"], dtype=TO_TORCH[BY_NAME[node.dtype]], device="meta")


_COMPOUNDS = {"quantized": _quantized, "nested": _nested, "meta": _meta}
