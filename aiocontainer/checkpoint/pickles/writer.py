"""Writes a tree as the protocol 2 pickle that `torch.load` expects, and collects its storages.

It extends Python's pure pickler, because the C one cannot name a function without importing it. Tensors,
which are most of the work, bypass it: their opcodes are put together directly.
"""

import io
import pickle
import struct
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...arrays.dtypes import BY_NAME, BYTE, DType
from ...arrays.payloads import Deferred, Payload, dense_payload, is_torch_tensor, place_arrays
from ...arrays.strided import Shape, View
from ...errors import ContainerError, UsageError
from ..nodes import CompoundTensor, Opaque
from ..tree import SCALARS, bounded_depth, children
from .compounds import rebuild_call

_U32 = struct.Struct("<I").pack
# Memo slots for the pieces that every tensor repeats. One-byte indices keep the pickle short.
_SHARED_SLOTS = 128

type _Numbered = tuple[bytes, DType, int, str]  # the opcodes of a storage's key, its dtype, size and device
type _Layout = tuple[int, Shape, Shape, bool, bool]  # offset, shape, stride, conj, neg


@dataclass
class _Storage:
    payload: Payload
    dtype: DType


class _HoldsTorchTensors(Exception):
    pass


def dump(tree: Any, keep_arrays: bool) -> tuple[bytes, list[Payload]]:
    """The pickle, and the storages in order of their keys."""
    try:
        with bounded_depth():
            try:
                return _Pickler({} if keep_arrays else place_arrays(_arrays_in(tree))).run(tree)
            except _HoldsTorchTensors:  # then arrays stay arrays, as in torch.save
                return _Pickler({}).run(tree)
    except ContainerError:
        raise
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(f"the state holds a value that cannot be saved: {error}") from error


def dump_view(view: View, payload: Payload) -> bytes:
    """The pickle of one tensor, whose storage is `payload`."""
    return _Pickler({id(view): (payload, view)}).run(view)[0]


def _arrays_in(tree: Any) -> list[np.ndarray[Any, Any]]:
    """Those in containers. An array inside another kind of object must come back to it as an array."""
    arrays, pending, seen = [], [tree], set()
    while pending:
        node = pending.pop()
        if type(node) in (np.ndarray, np.memmap):
            arrays.append(node)
        elif is_torch_tensor(node):
            raise _HoldsTorchTensors
        elif id(node) not in seen:
            seen.add(id(node))
            pending += [child for _, child in children(node) or () if type(child) not in SCALARS]
    return arrays


def _stored_as(dtype: DType) -> DType:
    return dtype if dtype.storage else BYTE


def _integer(value: int) -> bytes:
    if value < 1 << 16:
        return b"K%c" % value if value < 256 else b"M" + value.to_bytes(2, "little")
    return b"J" + _U32(value) if value < 1 << 31 else b"\x8a\x08" + value.to_bytes(8, "little")


def _integers(values: tuple[int, ...]) -> bytes:
    body = b"".join(map(_integer, values))
    return body + b")\x85\x86\x87"[len(values) : len(values) + 1] if len(values) < 4 else b"(" + body + b"t"


def _text(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    return b"X" + _U32(len(data)) + data


class _Pickler(pickle._Pickler):
    memo: dict[int, tuple[int, Any]]
    write: Any
    put: Any
    get: Any
    memoize: Any
    save_reduce: Any

    def __init__(self, arrays: dict[int, tuple[Payload, View]]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=2)
        self._arrays, self._arrays_are_tensors = arrays, bool(arrays)
        self._payloads: list[Payload] = []
        self._numbered: dict[int, _Numbered] = {}
        self._owners: list[object] = []
        self._shared: dict[bytes, bytes] = {}
        self._forms: dict[object, tuple[bytes, bytes]] = {}
        self._payload_makers: dict[str, Any] = {}
        self._torch: Any = None
        self._tensor_type: object = None
        if hasattr(sys.modules.get("torch"), "Tensor"):
            from ...arrays import tensors

            self._torch, self._tensors = sys.modules["torch"], tensors
            self._tensor_type = self._torch.Tensor
        self.memo.update({-1 - slot: (slot, None) for slot in range(_SHARED_SLOTS)})

    def run(self, tree: Any) -> tuple[bytes, list[Payload]]:
        self.write = self._file.write  # protocol 2 has no frames
        self.dump(tree)
        return self._file.getvalue(), self._payloads

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        kind = type(obj)
        if kind is str and len(obj) < 256:
            data = obj.encode("utf-8", "surrogatepass")
            self.write(b"X%b%b" % (_U32(len(data)), data))
        elif kind is self._tensor_type and id(obj) not in self.memo and self._save_plain_tensor(obj):
            pass
        elif kind is float or kind is int:
            self.dispatch[kind](self, obj)  # type: ignore[arg-type]
        elif id(obj) in self.memo:
            self.write(self.get(self.memo[id(obj)][0]))
        elif id(obj) in self._arrays:
            payload, view = self._arrays[id(obj)]
            storage = self._number(id(payload), payload, view.dtype, "cpu", None)
            self._save_tensor(obj, storage, (view.offset, view.shape, view.stride, False, False), False)
        elif kind is Deferred:
            self._save_deferred(obj)
        elif kind is Opaque:
            self._save_opaque(obj)
        elif kind is CompoundTensor:
            self._save_compound(obj)
        elif kind is _Storage:
            self._save_storage(self._number(id(obj), obj.payload, obj.dtype, "cpu", obj))
        elif not (self._torch and self._save_torch(obj)):
            super().save(obj)  # type: ignore[misc]

    def _save_deferred(self, tensor: Deferred) -> None:
        view = tensor.view
        storage = self._number(id(tensor.payload), tensor.payload, view.dtype, tensor.device, None)
        if tensor.bare:
            return self._save_storage(storage)
        layout = view.offset, view.shape, view.stride, view.conj, view.neg
        self._save_tensor(tensor, storage, layout, tensor.requires_grad)

    def _save_plain_tensor(self, tensor: Any) -> bool:
        if self._arrays_are_tensors:
            raise _HoldsTorchTensors
        dtype = self._tensors.dense_dtype(tensor)
        if dtype is None or tensor.__dict__:
            return False
        storage = self._torch_storage(tensor.untyped_storage(), dtype, tensor.is_cpu)
        if not storage[2]:
            self._tensors.check_allocated(tensor, "a tensor in the state")
        conj = dtype.is_complex and tensor.is_conj()
        layout = tensor.storage_offset(), tensor.shape, tensor.stride(), conj, tensor.is_neg()
        self._save_tensor(tensor, storage, layout, tensor.requires_grad)
        return True

    def _save_torch(self, obj: Any) -> bool:
        """Other tensors reduce themselves to plain ones and storages."""
        torch = self._torch
        if isinstance(obj, torch.storage.TypedStorage):
            self._save_storage(self._torch_storage(obj._untyped_storage, self._tensors.FROM_TORCH[obj.dtype]))
        elif isinstance(obj, torch.UntypedStorage):
            self._save_storage(self._torch_storage(obj, BY_NAME["bits8"]))
        else:
            if isinstance(obj, torch.Tensor):
                if self._arrays_are_tensors:
                    raise _HoldsTorchTensors
                self._tensors.refuse_sharded(obj, "a tensor in the state")
            return False
        return True

    def _torch_storage(self, storage: Any, dtype: DType, on_cpu: bool = False) -> _Numbered:
        device = "cpu" if on_cpu else str(storage.device)
        payload_of = self._payload_makers.get(device)
        if payload_of is None:
            payload_of = self._payload_makers[device] = self._tensors.payload_maker(storage.device)
        return self._number(storage._cdata, payload_of(storage), dtype, device, storage)

    def _number(self, identity: int, payload: Payload, dtype: DType, device: str, owner: object) -> _Numbered:
        """Storages are numbered as they first appear. Keeping `owner` keeps its identity from being reused."""
        numbered = self._numbered.get(identity)
        if numbered is None:
            key = b"%d" % len(self._payloads)
            numbered = self._numbered[identity] = b"X%c\0\0\0%b" % (len(key), key), dtype, payload.nbytes, device
            self._payloads.append(payload)
            self._owners.append(owner)
            return numbered
        key, first, nbytes, _ = numbered
        if _stored_as(first) is not _stored_as(dtype) and nbytes:
            raise UsageError(
                f"two tensors view the same memory as {first.name} and as {dtype.name}, "
                "which torch.load cannot restore; clone one of them"
            )
        return key, dtype, nbytes, device

    def _persistent_id(self, storage: _Numbered) -> tuple[bytes, bytes]:
        """Its opcodes before and after the key."""
        _, dtype, nbytes, device = storage
        kind = f"ctorch\n{dtype.storage}\n".encode() if dtype.storage else b"ctorch.storage\nUntypedStorage\n"
        before = b"(" + self._once(_text("storage")) + self._once(kind)
        return before, self._once(_text(device)) + _integer(nbytes // _stored_as(dtype).size) + b"tQ"

    def _save_storage(self, storage: _Numbered) -> None:
        self.write(storage[0].join(self._persistent_id(storage)))

    def _save_tensor(self, obj: Any, storage: _Numbered, layout: _Layout, requires_grad: bool) -> None:
        form = storage[1:], layout, requires_grad
        around_key = self._forms.get(form)
        if around_key is None:
            around_key = self._tensor_opcodes(storage, layout, requires_grad)
            self._forms[form] = self._tensor_opcodes(storage, layout, requires_grad)  # now with memo lookups
        index = len(self.memo)
        self.memo[id(obj)] = index, obj
        self.write(b"%b%b%br%b" % (around_key[0], storage[0], around_key[1], _U32(index)))

    def _tensor_opcodes(self, storage: _Numbered, layout: _Layout, requires_grad: bool) -> tuple[bytes, bytes]:
        (offset, shape, stride, conj, neg), dtype = layout, storage[1]
        function = self._once(b"ctorch._utils\n_rebuild_tensor_v%d\n" % (2 if dtype.storage else 3))
        before, after = self._persistent_id(storage)
        after += _integer(offset) + _integers(shape) + _integers(stride) + (b"\x88" if requires_grad else b"\x89")
        after += self._once(b"ccollections\nOrderedDict\n") + b")R"
        if not dtype.storage:
            after += self._once(f"ctorch\n{dtype.name}\n".encode())
        if conj or neg:
            after += b"}" + (_text("conj") + b"\x88s") * conj + (_text("neg") + b"\x88s") * neg
        return function + b"(" + before, after + b"tR"

    def _once(self, opcodes: bytes) -> bytes:
        """`opcodes` the first time, and a memo lookup from then on."""
        lookup = self._shared.get(opcodes)
        if lookup is None and len(self._shared) < _SHARED_SLOTS:
            self._shared[opcodes] = b"h%c" % len(self._shared)
            return opcodes + b"q%c" % (len(self._shared) - 1)
        return lookup or opcodes

    def _save_compound(self, tensor: CompoundTensor) -> None:
        def storage_of(values: Any, dtype: str) -> _Storage:
            payload = values.payload if type(values) is Deferred else dense_payload(values, BY_NAME[dtype])
            return _Storage(payload, BY_NAME[dtype])

        # Its parts are tensors whatever else the tree holds.
        parts = [part for part in tensor.parts.values() if type(part) is np.ndarray and id(part) not in self._arrays]
        self._arrays.update(place_arrays(parts))
        self.save(rebuild_call(tensor, storage_of))
        self.memoize(tensor)

    def _save_opaque(self, node: Opaque) -> None:
        if node.args is None:
            if "\n" in node.class_name:
                raise UsageError(f"{node.class_name!r} is not a name that a pickle can hold")
            outer, dot, inner = node.name.rpartition(".")
            if dot:  # protocol 2 has no nested names
                self.save(Opaque("__builtin__", "getattr", (Opaque(node.module, outer), inner)))
            else:
                self.write(f"c{node.module}\n{node.name}\n".encode())
            return
        function = node.maker or Opaque(node.module, node.name)
        if node.kwargs:
            self.save(Opaque("copyreg", "__newobj_ex__"))
            self.save((function, node.args, node.kwargs))
        else:
            self.save(function)
            self.save(tuple(node.args))
        self.write(pickle.NEWOBJ if node.new and not node.kwargs else pickle.REDUCE)
        self.memoize(node)
        for item in node.items:
            self.save(item)
            self.write(pickle.APPEND)
        for key, value in node.entries:
            self.save(key)
            self.save(value)
            self.write(pickle.SETITEM)
        if node.state is not None:
            self.save(node.state)
            self.write(pickle.BUILD)
