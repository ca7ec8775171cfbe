"""`load` and `deserialize_blob`. All files are checked before any tensor is allocated or filled."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

import numpy as np

from ..arrays.memory import allocate
from ..errors import FormatError, LimitError, MissingRecordError, UsageError, located
from ..runtime.buffers import byte_view
from ..runtime.collector import build_in_thread
from ..runtime.limits import Limits, MiB
from ..runtime.progress import Progress, ProgressCallback
from ..runtime.tasks import in_thread
from ..storage.store import SourceLike
from ..transfer.input import Input
from ..transfer.session import Session
from . import wire
from .assembly import Assembly, TensorParts
from .blob import Blob
from .filling import Fill, fill_from_file, fill_from_memory
from .framing import at_entry
from .minidb import scan
from .options import Naming, name_list
from .stores import ReadableStore, name_of, read_batches
from .tensor import Tensor

type Origin = SourceLike | ReadableStore

_STORE_BATCH = 32 * MiB
# A store has no size to check a shape against, so a tensor gets memory once it has shown this much of itself.
_SHOWN_SHARE, _SHOWN_ELEMENTS = 16, 8_000_000


async def load(
    src: Origin | Sequence[Origin],
    *,
    names: str | Iterable[str] | None = None,
    strip_prefix: str = "",
    add_prefix: str = "",
    rename: Mapping[str, str] | None = None,
    allow_incomplete: bool = False,
    into: Mapping[str, Any] | None = None,
    progress: ProgressCallback | None = None,
    limits: Limits | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The blobs of a checkpoint by name: arrays, bytes, quantized tensors, registered types and `RawBlob`s.

    Args:
        src: A minidb file at any source, or a store with `cursor()`, or a list of these.
        names: The blobs to load, as they are named after the next three; by default all.
        strip_prefix: Its first occurrence in a stored name is dropped, with all before it.
        add_prefix: Is then put before each name.
        rename: Then replaces whole names.
        allow_incomplete: Let the blobs that `names`, `rename` and `into` ask for be absent. Chunks never may.
        into: By name, a `Tensor` to resize and fill, an array of the right shape and dtype, or a `Blob`.
            The result has these in place of new values. After an error they may hold part of the new ones.
        progress: Called with the bytes of tensors read from files, and their total.
    """
    origins: Sequence[Any] = src if isinstance(src, list | tuple) else [src]
    wanted = None if names is None else name_list(names)
    loading = _Loading(Naming(strip_prefix, add_prefix, rename), wanted, into or {})
    async with Session(limits, storage_options) as session:
        for origin in origins:
            if isinstance(origin, ReadableStore):
                await loading.add_store(origin, session.limits)
            else:
                await loading.add_file(await session.open(origin, head_first=True))
        if not allow_incomplete:
            loading.check_complete()
        return await loading.finish(progress)


async def deserialize_blob(message: Any, *other_chunks: Any, into: Any = None, limits: Limits | None = None) -> Any:
    """The value in a BlobProto, which is a message or its bytes, or in all the chunks of one blob.

    `into` is a `Tensor`, array or `Blob` to fill, as in `load`.
    """
    targets = None if into is None else {"blob": into}
    return (await load(_Messages((message, *other_chunks)), into=targets, limits=limits))["blob"]


class _Messages:
    name = "<BlobProto>"

    def __init__(self, messages: Iterable[Any]) -> None:
        self._messages = messages

    def cursor(self) -> Iterable[tuple[str, Any]]:
        return (("blob", each.SerializePartialToString() if wire.is_message(each) else each) for each in self._messages)


async def index(source: Input, assembly: Assembly) -> None:
    """Add a file's entries to `assembly`, and check that they make whole blobs."""
    await scan(source, assembly.add_entry)
    with located(source.name):
        await in_thread(assembly.check)


class _Loading:
    def __init__(self, naming: Naming, wanted: list[str] | None, into: Mapping[str, Any]) -> None:
        self._naming, self._into = naming, into
        self._wanted = None if wanted is None else dict.fromkeys(wanted)
        self._name_for = partial(_name_for, naming, self._wanted)  # a method would hold the tensors in a cycle
        self._origins: list[tuple[str, Assembly, Input | None]] = []
        self._found_in: dict[str, str] = {}
        #: Of the numeric tensors.
        self._values: dict[str, Any] = {}
        self._memory: dict[str, memoryview] = {}

    async def add_file(self, source: Input) -> None:
        assembly = Assembly(self._name_for)
        await index(source, assembly)
        self._add(source.name, assembly, source)

    async def add_store(self, store: ReadableStore, limits: Limits) -> None:
        def take(batch: list[tuple[str, bytes]]) -> list[Fill]:
            for key, value in batch:
                assembly.add_value(key, value)
            grown, assembly.grown = assembly.grown, {}
            return self._place({name: parts for name, parts in grown.items() if _has_shown_enough(parts)})

        assembly = Assembly(self._name_for)
        with located(name_of(store)):
            async with aclosing(read_batches(store, min(_STORE_BATCH, limits.memory // 4))) as batches:
                async for batch in batches:
                    await fill_from_memory(await in_thread(take, batch), limits)
            await in_thread(assembly.check)
        self._add(name_of(store), assembly, None)

    def check_complete(self) -> None:
        asked = [*(self._wanted or ()), *self._into]
        if missing := [*sorted(self._naming.unused), *(name for name in asked if name not in self._found_in)]:
            others = f", nor {len(missing) - 1} more of those asked for" if missing[1:] else ""
            label = ", ".join(name for name, _, _ in self._origins)
            raise MissingRecordError(f"there is no such blob{others}", source=label, record=missing[0])

    async def finish(self, callback: ProgressCallback | None) -> dict[str, Any]:
        def place() -> list[tuple[Input, list[Fill]]]:
            planned = []
            for label, assembly, source in self._origins:
                if source:
                    with located(label):
                        planned.append((source, self._place(assembly.grown)))
            progress.total = sum(chunk.size for _, fills in planned for chunk, _ in fills)
            return planned

        progress = Progress(callback)
        for source, fills in await build_in_thread(place):
            with located(source.name):
                await fill_from_file(source, fills, progress)
        progress.finish()
        return await in_thread(self._results)

    def _add(self, label: str, assembly: Assembly, source: Input | None) -> None:
        if twice := assembly.blobs.keys() & self._found_in.keys():
            raise FormatError(f"the blob is also in {self._found_in[min(twice)]}", source=label, record=min(twice))
        self._found_in |= dict.fromkeys(assembly.blobs, label)
        self._origins.append((label, assembly, source))

    def _place(self, tensors: dict[str, TensorParts]) -> list[Fill]:
        """Give the tensors memory if they have none, and take their chunks."""
        fresh = [name for name in tensors if name not in self._memory and _filled(self._into.get(name)) is None]
        try:
            memory = dict(zip(fresh, allocate([tensors[name].nbytes for name in fresh]), strict=True))
        except MemoryError, OverflowError:
            largest = max(fresh, key=lambda name: tensors[name].nbytes)
            raise LimitError(f"there is no memory for {tensors[largest].nbytes} bytes", record=largest) from None
        fills: list[Fill] = []
        for name, parts in tensors.items():
            if name in memory:
                self._values[name] = np.ndarray(parts.dims, parts.dtype, memory[name])
                self._memory[name] = memory[name]
            elif name not in self._memory:
                self._values[name] = target = _filled(self._into[name])
                with at_entry(name, None):
                    self._memory[name] = byte_view(_elements_of(target, parts), writable=True)
            fills += [(chunk, self._memory[name]) for chunk in parts.chunks]
            parts.chunks = []
        return fills

    def _results(self) -> dict[str, Any]:
        results = {}
        for label, assembly, _ in self._origins:
            for name, parts in assembly.blobs.items():
                with located(label, name):
                    results[name] = self._result(name, parts)
        return {name: results[name] for name in self._wanted or results if name in results}

    def _result(self, name: str, parts: Any) -> Any:
        target = self._into.get(name)
        value = self._values[name] if name in self._values else parts.value()
        if name not in self._values and (filled := _filled(target)) is not None:
            if isinstance(parts, TensorParts):
                _elements_of(filled, parts)[...] = value
                value = filled
            elif filled is target:
                raise UsageError(f"the blob is a {type(value).__name__}, which only a Blob can be filled with")
        if isinstance(target, Blob):
            target.reset(value)
            return target
        return value


def _name_for(naming: Naming, wanted: Mapping[str, None] | None, stored: str) -> str | None:
    name = naming(stored)
    return name if wanted is None or name in wanted else None


def _has_shown_enough(parts: TensorParts) -> bool:
    return parts.covered >= min(parts.total // _SHOWN_SHARE, _SHOWN_ELEMENTS)


def _filled(target: Any) -> Any:
    """What takes a tensor's elements in place, or `None` if they need new memory."""
    return target.get_or_none(Tensor) if isinstance(target, Blob) else target


def _elements_of(target: Any, parts: TensorParts) -> np.ndarray[Any, Any]:
    if isinstance(target, Tensor):
        target.resize(parts.dims)
        return target.mutable_data(parts.dtype)
    if not isinstance(target, np.ndarray):
        raise UsageError(f"into= takes a Tensor, an array or a Blob, not {type(target).__name__}")
    if (target.dtype, target.shape) != (parts.dtype, parts.dims):
        raise UsageError(f"the tensor is {parts.dtype} {parts.dims}, and the array {target.dtype} {target.shape}")
    return target
