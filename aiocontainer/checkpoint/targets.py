"""Matches a checkpoint's tensors to the caller's, and checks it all before anything is written."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..arrays.dtypes import DType, of_array
from ..arrays.payloads import is_torch_tensor
from ..arrays.sharded import is_dtensor, local_part
from ..arrays.strided import Box, Shape, View
from ..errors import UsageError
from ..runtime.buffers import aligned_empty, byte_view
from ..runtime.tasks import sharing_the_gil
from .catalog import Catalog, view_of
from .nodes import TensorRef
from .reads import Reads, filler
from .tree import bounded_depth, children, join, no_such_key, walk

_SHOWN = 5


@dataclass
class LoadReport:
    """Keys that the targets have and the file lacks, the reverse, and keys read without a checksum check."""

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    unverified: list[str] = field(default_factory=list)


class _Target(NamedTuple):
    key: str
    dtype: DType | None
    shape: Shape
    #: What is written to. Of a `DTensor` that is the local part, which lies at `box`, or nowhere if it is empty.
    memory: Any
    box: Box | None


def is_stateful(target: Any) -> bool:
    return hasattr(target, "load_state_dict") and hasattr(target, "state_dict")


def is_tensor(target: Any) -> bool:
    return isinstance(target, np.ndarray) or is_torch_tensor(target)


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return ", ".join(map(repr, items[:_SHOWN])) + more


def inspect_target(target: Any) -> tuple[DType | None, object]:
    """The target's dtype, and something that is equal for targets that are tied."""
    address: object
    if isinstance(target, np.ndarray):
        if not target.flags.writeable:
            raise UsageError("is read-only")
        dtype, address, stride = of_array(target), target.ctypes.data, target.strides
    else:
        from ..arrays import tensors

        tensors.refuse_sharded(target, "it")
        if target.is_meta:
            raise UsageError("is on the meta device and has no memory; call `to_empty(device=...)` first")
        if not tensors.dense_dtype(target):
            raise UsageError("is not a dense tensor with memory of its own")
        tensors.check_allocated(target, "it")
        dtype, address, stride = (
            tensors.FROM_TORCH[target.dtype],
            (target.device, target.data_ptr()),
            target.stride(),
        )
    shape = tuple(target.shape)
    if 0 not in shape and any(length > 1 and not step for length, step in zip(shape, stride, strict=True)):
        raise UsageError("is broadcast, so its elements share memory")
    return dtype, id(target) if 0 in shape else (address, shape, stride, dtype)


class Binding:
    """The plan of one `load_into`. Once `reads` has run, `builders` make new values and `finishers` set them."""

    def __init__(self, catalog: Catalog, slices: Mapping[str, Any], cast: bool, atomic: bool) -> None:
        self.catalog, self._slices, self._cast, self._atomic = catalog, slices, cast, atomic
        self.reads = Reads()
        self.report = LoadReport()
        self.claimed: set[str] = set()
        self.problems: list[str] = []
        self.builders: list[Callable[[], object]] = []
        self.finishers: list[Callable[[], object]] = []
        self.written: list[Any] = []
        self._tied: dict[object, list[_Target]] = {}

    def bind(self, targets: Any, strict: bool, bind_stateful: Callable[[str, Any], None]) -> None:
        with bounded_depth():
            self._visit("", targets, bind_stateful)
        object_finishers, self.finishers = self.finishers, []
        for names in sharing_the_gil(self._tied.values()):
            self._bind_tied(names)
        self.finishers += object_finishers  # objects are told once their tensors are in place
        self.report.unexpected = [key for key in self.catalog.tensors if key not in self.claimed]
        self.problems += [f"slices= names {key!r}, which is not a target" for key in self._slices.keys() - self._keys()]
        if strict:
            self._require_all(targets)
        if self.problems:
            more = f"; and {len(self.problems) - _SHOWN} more" if len(self.problems) > _SHOWN else ""
            raise UsageError(f"the targets do not fit, and none was changed: {'; '.join(self.problems[:_SHOWN])}{more}")

    def tensor(self, key: str, target: Any) -> None:
        try:
            memory, box = local_part(target) if is_dtensor(target) else (target, ())
            dtype, identity = inspect_target(memory)
        except UsageError as error:
            self.problems.append(f"{key!r} {error.reason.removeprefix('it ')}")
        else:
            self._tied.setdefault(identity, []).append(_Target(key, dtype, tuple(target.shape), memory, box))
            self.written += [] if memory is target else [target]
        self.claimed.add(key)

    def claim(self, key: str, node: Any) -> None:
        """Count all the tensors at and under `key` as wanted."""
        self.claimed.update(join(key, inner) if inner else key for inner, _ in walk(node))

    def check(self, key: str, view: View, shape: Iterable[int], dtype: DType | None) -> bool:
        shape, count = tuple(shape), len(self.problems)
        if view.shape != shape:
            self.problems.append(f"{key!r} has shape {view.shape} in the file and {shape} in the target")
        elif dtype is None:
            self.problems.append(f"{key!r} has a dtype that tensors do not have")
        elif view.dtype.numpy_name != dtype.numpy_name:
            hint = "" if self._cast else " (pass cast=True to convert)"
            if not self._cast or view.dtype.is_complex > dtype.is_complex:
                self.problems.append(f"{key!r} is {view.dtype.name} in the file and {dtype.name} in the target{hint}")
        return len(self.problems) == count

    def _visit(self, key: str, target: Any, bind_stateful: Callable[[str, Any], None]) -> None:
        if is_stateful(target):
            bind_stateful(key, target)
        elif is_tensor(target):
            self.tensor(key, target)
        elif (pairs := children(target)) is not None:
            for name, child in sharing_the_gil(pairs):
                self._visit(join(key, name), child, bind_stateful)
        else:
            self.problems.append(
                f"{key!r} is a plain {type(target).__name__}, which cannot be set in place; "
                f"get it with load(src, keys=[{key!r}])"
            )

    def _keys(self) -> set[str]:
        return {name.key for names in self._tied.values() for name in names} if self._slices else set()

    def _bind_tied(self, names: list[_Target]) -> None:
        """One name is enough. Of several the last wins, as in `load_state_dict`."""
        present = [name for name in names if name.key in self.catalog.tensors]
        if not present:
            self.report.missing += [name.key for name in names]
        for name in present:
            key, dtype, shape, target, box = name
            node = self.catalog.tensors[key]
            view = view_of(node)
            assert view is not None
            try:
                view = view.select(self._slices[key]) if key in self._slices else view
            except UsageError as error:
                self.problems.append(f"{key!r}: {error.reason}")
                continue
            if self.check(key, view, shape, dtype) and name is present[-1] and box is not None:
                part = view.select(box) if box else view
                self._fill(node, part, target, key in self._slices or part.shape != view.shape)

    def _fill(self, node: Any, view: View, target: Any, sliced: bool) -> None:
        self.written.append(target)
        if type(node) is not TensorRef:
            memory = byte_view(node.astype(view.dtype.numpy, order="C"))
        elif self._atomic:
            memory, ref, view = (
                aligned_empty(view.nbytes).data,
                node.through(view),
                View.dense(view.dtype, view.shape),
            )
            self.reads.tensor(ref, view.over(memory), sliced=sliced)
        else:
            return self.reads.tensor(node.through(view) if sliced else node, target, sliced=sliced)
        self.finishers.append(partial(filler(view, target), 0, memory))

    def _require_all(self, targets: Any) -> None:
        missing, unexpected = self.report.missing, self.report.unexpected
        if isinstance(targets, Mapping) and any(map(is_stateful, targets.values())):
            # The caller has picked sections of a training checkpoint, such as the model without the optimizer.
            sections = tuple(f"{name}." for name in targets)
            unexpected = [key for key in unexpected if key.startswith(sections)]
        if missing:
            hint = no_such_key(missing[0], self.catalog.tensors).reason.partition("; ")[2]
            self.problems.insert(0, f"the file lacks {_listed(missing)} ({hint})")
        if unexpected:
            self.problems.append(f"the targets lack {_listed(unexpected)} (pass strict=False to skip them)")
