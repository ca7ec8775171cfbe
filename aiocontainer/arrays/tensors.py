"""torch tensors as bytes and views. Importing this imports torch."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray

from ..errors import UsageError
from ..runtime import libc
from ..runtime.limits import MiB
from . import staging
from .dtypes import BY_NAME, DType
from .payloads import Payload, Produced, dense_payload, memory_at
from .strided import View

TO_TORCH: dict[DType, torch.dtype] = {
    dtype: getattr(torch, name) for name, dtype in BY_NAME.items() if hasattr(torch, name)
}
FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}
PLAIN = {theirs: ours for theirs, ours in FROM_TORCH.items() if not ours.name.startswith("q")}

_SHARDED = (
    ("torch.distributed.tensor", "DTensor"),
    ("torch.distributed._shard.sharded_tensor", "ShardedTensorBase"),
)


def refuse_sharded(tensor: torch.Tensor, what: str) -> None:
    for module, name in _SHARDED:
        if isinstance(tensor, getattr(sys.modules.get(module), name, ())):
            raise UsageError(
                f"{what} is a {type(tensor).__name__}, and this rank holds only its own part; "
                "gather it first (`full_tensor()`), or use torch.distributed.checkpoint"
            )


def dense_dtype(tensor: torch.Tensor) -> DType | None:
    """The dtype of an ordinary strided tensor with memory of its own, and `None` for any other."""
    kind = type(tensor)
    if kind is not torch.Tensor and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    return (
        PLAIN.get(tensor.dtype) if tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested) else None
    )


def view_of(tensor: torch.Tensor) -> View:
    dtype, offset = FROM_TORCH[tensor.dtype], int(tensor.storage_offset())
    return View(dtype, offset, tuple(tensor.shape), tensor.stride(), tensor.is_conj(), tensor.is_neg())


def own_bytes(tensor: torch.Tensor) -> memoryview | None:
    """The tensor's memory, if that holds its elements in C order and can be reached from the host."""
    if staging.is_host(tensor.device) and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        # Not through .numpy(), which would mark the storage as never to be resized.
        return memory_at(tensor.data_ptr(), tensor.nbytes, tensor.untyped_storage())
    return None


def prepare_to_fill(tensor: torch.Tensor) -> None:
    """Memory that was never touched, as after `to_empty`, fills three times as fast in huge pages.

    numpy asks for them by itself, for arrays of the same sizes.
    """
    if tensor.nbytes >= 4 * MiB and tensor.is_cpu and tensor.is_contiguous():
        with suppress(OSError):
            libc.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)


def own_array(tensor: torch.Tensor) -> NDArray[Any] | None:
    """The tensor's memory with any strides, if that holds its values and can be reached from the host."""
    if not staging.is_host(tensor.device) or tensor.is_conj() or tensor.is_neg():
        return None
    storage = tensor.untyped_storage()
    return view_of(tensor).over(memory_at(storage.data_ptr(), storage.nbytes(), storage))


def check_allocated(tensor: torch.Tensor, what: str) -> None:
    if view_of(tensor).byte_range()[1] > tensor.untyped_storage().nbytes():
        raise UsageError(f"{what} has had its memory freed, as FSDP does with the parameters that it shards")


def tensor_payload(tensor: torch.Tensor) -> Payload:
    if (direct := own_bytes(tensor)) is not None:
        return direct
    if (array := own_array(tensor)) is not None:
        return dense_payload(array, FROM_TORCH[tensor.dtype])
    return Produced(tensor.nbytes, partial(staging.tensor_pieces, tensor.detach()))


def payload_maker(device: torch.device) -> Callable[[torch.UntypedStorage], Payload]:
    """What gives the bytes of the storages on a device."""
    if device.type == "meta":
        raise UsageError("the state holds a storage on the meta device, which has no data")
    if staging.is_host(device):
        return lambda storage: memory_at(storage.data_ptr(), storage.nbytes(), storage)
    return lambda storage: tensor_payload(torch.empty(0, dtype=torch.uint8, device=device).set_(storage))


class TensorMaker:
    """Makes tensors that view one storage, which is host memory or a uint8 tensor."""

    __slots__ = ("_memory", "_owner")

    def __init__(self, memory: memoryview | torch.Tensor) -> None:
        self._memory: Any = memory
        self._owner = None if isinstance(memory, memoryview) else memory

    def storage(self) -> torch.UntypedStorage:
        if self._owner is None:
            empty = not len(self._memory)
            self._owner = torch.empty(0, device="cpu") if empty else torch.frombuffer(self._memory, dtype=torch.uint8)
        return self._owner.untyped_storage()

    def tensor(self, view: View) -> torch.Tensor:
        dtype, shape = TO_TORCH[view.dtype], view.shape
        if self._owner is None and (size := len(self._memory)) and not size % view.dtype.size:
            # The usual case, a storage's only tensor, in as few calls into torch as possible.
            tensor = self._owner = torch.frombuffer(self._memory, dtype=dtype)
            if shape != (size // view.dtype.size,) or view.stride != (1,):
                tensor.as_strided_(shape, view.stride, view.offset)
        else:
            storage = self.storage()
            tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, view.offset, shape, view.stride)
        if view.conj or view.neg:
            torch._C._set_conj(tensor, view.conj)
            torch._C._set_neg(tensor, view.neg)
        return tensor
