"""Turns a tree of references into real values: gives tensors memory, and rebuilds the allowed classes."""

import argparse
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from ..arrays.memory import allocate
from ..arrays.strided import resolve_bits
from ..errors import ContainerError, FormatError, UsageError
from .nodes import CompoundTensor, Decoration, Opaque, StorageRef, TensorRef
from .reads import Reads
from .tree import Rebuilder, checked_key, join, walk

_ALWAYS_ALLOWED = (argparse.Namespace, types.SimpleNamespace)


class _Collector(Rebuilder):
    def __init__(self) -> None:
        super().__init__()
        self.refs: list[TensorRef] = []

    def tensor(self, node: TensorRef | CompoundTensor) -> Any:
        self.built[id(node)] = node
        if isinstance(node, TensorRef):
            self.refs.append(node)
        else:
            self.visit(node.parts)
        if node.decoration:
            self.visit(node.decoration.attributes)
        return node

    compound = tensor


def references_in(tree: Any) -> list[TensorRef]:
    collector = _Collector()
    collector.rebuild(tree)
    return collector.refs


class _ArrayKey(np.ndarray[Any, Any]):
    """An array that is a dict key, as the parameters of a pickled optimizer are."""

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


class Materializer(Rebuilder):
    """Makes numpy arrays. First `reserve_*` memory, then run the reads, then `rebuild`."""

    def __init__(self, allow: Iterable[type] = ()) -> None:
        super().__init__()
        self.classes: dict[str, Any] = {}
        for kind in (*_ALWAYS_ALLOWED, *allow):
            if not hasattr(kind, "__qualname__"):
                raise UsageError(f"allow= takes the classes themselves, not {kind!r}")
            self.classes[f"{kind.__module__}.{kind.__qualname__}"] = kind
            for name, member in getattr(kind, "__members__", {}).items():
                self.classes[f"{kind.__module__}.{kind.__qualname__}.{name}"] = member  # of an enum, by name
        self.memory: dict[StorageRef, Any] = {}
        #: The torch devices of particular storages.
        self.devices: dict[StorageRef, Any] = {}
        self.apart: dict[int, TensorRef] = {}
        self._resolved: dict[object, Any] = {}

    def reserve_storages(self, storages: Sequence[StorageRef], reads: Reads) -> None:
        for storage, memory in zip(storages, self.allocate(storages), strict=True):
            if memory is not None:
                reads.storage(storage, memory)

    def reserve_tensors(self, refs: Iterable[TensorRef], reads: Reads, *, sliced: bool = False) -> None:
        """Tensors that use little of their storage get memory of their own, and the rest of it is not kept."""
        users = defaultdict(list)
        for ref in refs:
            users[ref.storage].append(ref)
        whole, apart = [], []
        for storage, views in users.items():
            used = sum([view.nbytes for view in views])
            if not sliced and (2 * used >= storage.nbytes or any(view.bare for view in views)):
                whole.append(storage)
            else:
                apart += views
        self.reserve_storages(whole, reads)
        own = [StorageRef(ref.storage.key, ref.dtype, ref.nbytes, ref.storage.device) for ref in apart]
        self.devices |= {
            new: self.devices[ref.storage] for ref, new in zip(apart, own, strict=True) if ref.storage in self.devices
        }
        for ref, storage, memory in zip(apart, own, self.allocate(own), strict=True):
            dense = self.apart[id(ref)] = TensorRef.all_of(storage, ref.dtype, ref.shape)
            if memory is not None:
                reads.tensor(ref, self.view(dense), sliced=sliced)

    def allocate(self, storages: Sequence[StorageRef]) -> Sequence[Any]:
        """Memory for each storage to be read into, or `None` if it needs no reading."""
        buffers = allocate([storage.nbytes for storage in storages])
        self.memory.update(zip(storages, buffers, strict=True))
        return buffers

    def view(self, ref: TensorRef) -> Any:
        memory = self.memory[ref.storage]
        if ref.conj or ref.neg:
            # Once for the whole storage: a broadcast view may be far larger than it.
            variant = ref.storage, ref.dtype, ref.conj, ref.neg
            if variant not in self._resolved:
                elements = np.frombuffer(memory, ref.dtype.numpy, len(memory) // ref.dtype.size)
                self._resolved[variant] = resolve_bits(ref, elements).view(np.uint8)
            memory = self._resolved[variant]
        return ref.over(memory)

    def tensor(self, ref: TensorRef) -> Any:
        return self.view(self.apart.get(id(ref), ref))

    def compound(self, node: CompoundTensor) -> Any:
        decoration = node.decoration and Decoration(parameter=node.decoration.parameter)
        return replace(node, parts=self.visit(node.parts), decoration=decoration)

    def key(self, node: Any) -> Any:
        value = self.visit(node)
        return checked_key(value.view(_ArrayKey) if type(value) is np.ndarray else value)

    def can_rebuild(self, node: Opaque) -> bool:
        return node.maker is None and (node.class_name in self.classes or node.class_name == "torch.Size")

    def unknown_class(self, key: str, tree: Any) -> str | None:
        """What to say if the tree at `key` holds an object that would stay inert."""
        for inner, node in walk(tree):
            if type(node) is Opaque and not self.can_rebuild(node):
                path = join(key, inner) if inner else key
                return f"{path!r} is a {node.class_name}, which is rebuilt only if allow= names it"
        return None

    def opaque(self, node: Opaque) -> Any:
        if node.class_name == "torch.Size" and node.args and type(node.args[0]) is tuple:
            return self.visit(node.args[0])
        kind = self.classes.get(node.class_name)
        if kind is None or node.maker:
            return super().opaque(node)
        if node.args is None:
            return kind
        arguments, keywords = self.visit(node.args), self.visit(node.kwargs) or {}
        with blamed_on_file(node.class_name):
            made = kind.__new__(kind, *arguments, **keywords) if node.new else kind(*arguments, **keywords)
        self.built[id(node)] = made
        items, entries, state = self.visit(node.items), self.visit(node.entries), self.visit(node.state)
        with blamed_on_file(node.class_name):
            for item in items:
                made.append(item)
            for key, value in entries:
                made[key] = value
            if state is not None:
                set_state(made, state)
        return made


@contextmanager
def blamed_on_file(what: str) -> Iterator[None]:
    try:
        yield
    except ContainerError, MemoryError, RecursionError:
        raise
    except Exception as error:
        raise FormatError(f"cannot rebuild a {what} from what the file holds: {error}") from error


def set_state(made: Any, state: Any) -> None:
    """As pickle does."""
    if hasattr(type(made), "__setstate__"):
        return made.__setstate__(state)  # type: ignore[no-any-return]
    attributes, slots = state if type(state) is tuple else (state, None)
    if attributes:
        vars(made).update(attributes)
    for name, value in (slots or {}).items():
        setattr(made, name, value)
