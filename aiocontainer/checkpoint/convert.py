"""Saves an open checkpoint again, in any format, fetching each tensor as it is written."""

import asyncio
from collections import Counter, OrderedDict, deque
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from ..arrays.dtypes import BY_NAME
from ..arrays.payloads import Deferred, Produced
from ..arrays.strided import View
from ..errors import UsageError, located
from ..runtime.collector import build_in_thread
from ..runtime.tasks import Tasks, shielded
from ..storage.store import Destination
from .distributed.tiling import Tiling
from .drafts import SaveOptions, format_of
from .formats.base import Draft
from .materialize import references_in
from .nodes import CompoundTensor, Opaque, StorageRef, TensorRef
from .parts import PartReader
from .pickles.compounds import subclass_call
from .reader import Keys
from .save import Saving
from .tree import Rebuilder, matching, prune, walk


async def convert(
    source: PartReader, dest: Destination, keys: Keys | None = None, drop: Keys = (), **options: Unpack[SaveOptions]
) -> None:
    """Like `load` and then `save`, in bounded memory. What matches `drop` is left out."""
    if source.format == "torchscript" and format_of(dest, options) == "torch" and not options.get("max_shard_size"):
        raise UsageError("a TorchScript archive's code cannot be converted", source=source.name)
    saving = Saving(dest, options | {"keep_arrays": True})

    def defer() -> tuple[Any, _Deferrer]:
        with located(source.name):
            tree = _chosen(source.tree, keys, drop)
            flat = format_of(dest, options) != "torch"
            plain = flat or options.get("max_shard_size") is not None
            deferrer = _Deferrer(flat, plain, () if tree is source.tree else references_in(tree))
            return saving.draft(deferrer.rebuild(tree)), deferrer

    drafts, deferrer = await build_in_thread(defer)
    feeds = [_Feed(source, draft, deferrer.origins) for draft in drafts.all]
    async with Tasks() as tasks:
        tasks.start(saving.write(drafts))
        try:
            await tasks.join()
        finally:  # first, since a writer's thread may be waiting for a source that has stalled
            await shielded(asyncio.gather(*(feed.aclose() for feed in feeds)))


def _chosen(tree: Any, keys: Keys | None, drop: Keys) -> Any:
    if keys is not None:
        tree = prune(tree, matching(keys, dict(walk(tree))))
    if not drop:
        return tree
    nodes = dict(walk(tree))
    dropped = matching(drop, nodes)
    above = {key[:end] for key in dropped for end in range(len(key)) if key[end] == "."}
    kept = (key for key in nodes if key and key not in above)
    return prune(tree, {key for key in kept if not any(part in dropped for part in _with_prefixes(key))})


def _with_prefixes(key: str) -> Iterator[str]:
    while key:
        yield key
        key = key.rpartition(".")[0]


def _is_lost(node: Any) -> bool:
    """Whether it is a tensor whose bytes `salvage` did not find."""
    if type(node) is CompoundTensor:
        return any(map(_is_lost, node.parts.values()))
    return type(node) is TensorRef and node.storage.file is None


class _Deferrer(Rebuilder):
    """Puts a `Deferred` in the place of each tensor.

    With `flat`, each has bytes of its own, in C order. With `plain`, parameters and subclasses become tensors.
    A storage of which the `chosen` tensors use little is not kept whole.
    """

    def __init__(self, flat: bool, plain: bool, chosen: Iterable[TensorRef]) -> None:
        super().__init__()
        #: What each payload is read from, by its `id`.
        self.origins: dict[int, TensorRef] = {}
        self._flat, self._plain = flat, plain
        self._payloads: list[Produced] = []
        self._shared: dict[StorageRef, Produced] = {}
        self._used: Counter[StorageRef] = Counter()
        for ref in chosen:
            self._used[ref.storage] += ref.nbytes

    def tensor(self, ref: TensorRef) -> Any:
        if _is_lost(ref):
            return None
        storage = ref.storage
        if self._flat or 2 * self._used.get(storage, storage.nbytes) < storage.nbytes or _is_awkward(ref):
            tensor = self._dense(ref)
        else:
            if storage not in self._shared:
                shape = storage.place.shape if type(storage.place) is Tiling else (storage.nbytes // ref.dtype.size,)
                self._shared[storage] = self._payload(TensorRef.all_of(storage, ref.dtype, shape))
            tensor = Deferred(self._shared[storage], ref, ref.requires_grad, storage.device)
        tensor.bare = ref.bare
        if ref.bare and not (storage.typed or self._flat):
            tensor.view = View.dense(BY_NAME["bits8"], ref.shape)  # which is saved as an untyped storage
        return tensor if self._plain or not ref.decoration else self._decorated(tensor, ref)

    def compound(self, node: CompoundTensor) -> Any:
        if _is_lost(node):
            return None
        parts = {name: self.visit(part) for name, part in node.parts.items()}
        if node.kind == "quantized":  # its values are saved as a bare storage, with no strides
            parts["values"] = self._dense(node.parts["values"])
        tensor = replace(node, parts=parts, decoration=None)
        return tensor if self._plain or not node.decoration else self._decorated(tensor, node)

    def _mapping(self, node: Any) -> Any:
        result = super()._mapping(node)
        for key in [key for key, value in node.items() if _is_lost(value)]:
            result.pop(key, None)
        return result

    def _dense(self, ref: TensorRef) -> Deferred:
        return Deferred(self._payload(ref), View.dense(ref.dtype, ref.shape), ref.requires_grad, ref.storage.device)

    def _payload(self, ref: TensorRef) -> Produced:
        self._payloads.append(payload := Produced(ref.nbytes, partial(iter, ())))
        self.origins[id(payload)] = ref
        return payload

    def _decorated(self, tensor: Any, node: TensorRef | CompoundTensor) -> Opaque:
        assert node.decoration
        attributes = self.visit(node.decoration.attributes)
        if not node.decoration.parameter:
            return subclass_call(tensor, node.decoration.subclass or Opaque("torch", "Tensor"), attributes)
        arguments = tensor, node.requires_grad, OrderedDict[str, Any]()
        if attributes is None:
            return Opaque("torch._utils", "_rebuild_parameter", arguments)
        return Opaque("torch._utils", "_rebuild_parameter_with_state", (*arguments, attributes))


def _is_awkward(ref: TensorRef) -> bool:
    """Whether its storage is not a whole number of its elements, or it is a window that stands for a storage."""
    return bool(ref.storage.nbytes % ref.dtype.size) or (ref.bare and not ref.is_its_storage)


class _Feed:
    """Reads a draft's payloads ahead, in the order in which the writer's thread will ask for them."""

    def __init__(self, source: PartReader, draft: Draft, origins: dict[int, TensorRef]) -> None:
        self._loop, self._tasks, self._closed = asyncio.get_running_loop(), Tasks(), False
        refs = [origins[id(each)] for each in draft.payloads if id(each) in origins and each.nbytes]
        self._slabs: AsyncGenerator[list[Any]] = source.slabs(map(source.wanted, refs))
        self._ready: deque[Any] = deque()
        self._left = sum(ref.nbytes for ref in refs)
        draft.payloads = [
            Produced(each.nbytes, partial(self._pieces, each.nbytes)) if id(each) in origins else each
            for each in draft.payloads
        ]

    async def aclose(self) -> None:
        self._closed = True
        async with aclosing(self._slabs):
            await self._tasks.aclose()

    def _pieces(self, size: int) -> Iterator[Any]:
        while size:
            if not self._ready:
                asyncio.run_coroutine_threadsafe(self._refill(), self._loop).result()
            piece = self._ready.popleft().reshape(-1).view(np.uint8)
            size -= len(piece)
            yield piece

    async def _refill(self) -> None:
        if self._closed:
            raise UsageError("the conversion was stopped")
        await self._tasks.start(self._take())

    async def _take(self) -> None:
        arrays = await anext(self._slabs)
        self._left -= sum(array.nbytes for array in arrays)
        if not self._left:  # the last checks, before the writer can commit
            await anext(self._slabs, None)
        self._ready += arrays
