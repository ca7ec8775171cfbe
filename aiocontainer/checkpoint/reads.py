"""The one restore path: collects where each storage's bytes should go, then reads all files at once."""

from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays.dtypes import BYTE
from ..arrays.strided import Box, View, copy_array, resolve_bits
from ..runtime.buffers import byte_view
from ..runtime.collector import build_in_thread
from ..runtime.limits import Lane, Limits
from ..runtime.progress import Progress, ProgressCallback
from ..runtime.tasks import gather
from ..transfer.plan import Deliver, Target
from ..transfer.ring import Ring
from .distributed.tiling import Shard, Stored, Tiling
from .formats.base import Partial, TensorFile
from .nodes import StorageRef, TensorRef


class _Fill(NamedTuple):
    start: int
    end: int
    deliver: Deliver
    sliced: bool


class _ShardFill(NamedTuple):
    """Part of a shard, which is read as `assumed` says that it is stored."""

    shard: Shard
    assumed: TensorRef
    box: Box
    target: Any
    sliced: bool


def _fill_array(view: View, target: NDArray[Any], position: int, window: memoryview) -> None:
    for box, part in view.within(position, len(window)):
        copy_array(target[box] if box else target, resolve_bits(view, part.over(window)))


def filler(view: View, target: Any) -> Deliver:
    """What copies `view` into `target`, an array or a tensor, from windows of its storage."""
    if isinstance(target, np.ndarray):
        return partial(_fill_array, view, target)
    from ..arrays import staging, tensors

    # numpy costs less for each window than torch, which would also start threads of its own from ours.
    as_stored = tensors.FROM_TORCH[target.dtype] is view.dtype and not (view.conj or view.neg)
    if as_stored and (array := tensors.own_array(target)) is not None:
        return partial(_fill_array, view, array)
    return partial(staging.fill_tensor, view, target.detach())


def _memory_of(target: Any, ref: TensorRef) -> memoryview | None:
    """The target's memory, if the storage's bytes belong there just as they are."""
    if not ref.is_its_storage:
        return None
    if isinstance(target, np.ndarray):
        return byte_view(target) if target.flags.c_contiguous and target.dtype == ref.dtype.numpy else None
    from ..arrays import tensors

    return tensors.own_bytes(target) if tensors.FROM_TORCH[target.dtype] is ref.dtype else None


def _typed(view: View, memory: Any) -> Any:
    """An array or tensor over a memoryview or a uint8 tensor."""
    if type(memory) is memoryview:
        return view.over(memory)
    from ..arrays import tensors

    return tensors.TensorMaker(memory).tensor(view)


def _fan_out(storage: StorageRef, fills: list[_Fill], position: int, window: memoryview) -> None:
    if storage.file.big_endian:
        unit = storage.dtype.swap_size
        np.frombuffer(window, f"u{unit}", len(window) // unit).byteswap(inplace=True)
    for start, end, deliver, _ in fills:
        if start < position + len(window) and position < end:
            deliver(position, window)


class Reads:
    """Building one is CPU work for a worker thread. `run` then does the I/O."""

    def __init__(self) -> None:
        self._direct: dict[StorageRef, memoryview] = {}
        self._fills: dict[StorageRef, list[_Fill]] = defaultdict(list)
        self._shards: list[_ShardFill] = []
        self._ring: Ring | None = None

    def storage(self, storage: StorageRef, out: Any) -> None:
        """Read all of a storage into a memoryview or a uint8 tensor."""
        if type(storage.place) is Tiling:
            ref = TensorRef.all_of(storage, storage.dtype, storage.place.shape)
            self.tensor(ref, _typed(ref, out))
        elif type(out) is not memoryview:
            self._stage(storage, View.dense(BYTE, (storage.nbytes,)), out, False)
        elif storage in self._direct or storage.file.big_endian:
            self._stage(storage, View.dense(BYTE, (storage.nbytes,)), np.frombuffer(out, np.uint8), False)
        else:
            self._direct[storage] = out

    def tensor(self, ref: TensorRef, target: Any, *, sliced: bool = False) -> None:
        """Read a tensor into an array or tensor of its shape, with any strides, dtype and device."""
        if 0 in ref.shape:
            return
        if type(ref.storage.place) is Tiling:
            whole = target if isinstance(target, np.ndarray) else target.detach()
            for shard, box, part in ref.storage.place.split(ref, whole):
                self.shard(shard, box, part, sliced=sliced)
            return
        if not isinstance(target, np.ndarray):
            from ..arrays import tensors

            tensors.prepare_to_fill(target)
        if (memory := _memory_of(target, ref)) is None:
            self._stage(ref.storage, ref, target, sliced)
        else:
            self.storage(ref.storage, memory)

    def discard(self, storage: StorageRef) -> None:
        """Read all of a storage only to check it."""
        if type(storage.place) is Tiling:
            shape = storage.place.shape
            nowhere = np.lib.stride_tricks.as_strided(np.empty(1, storage.dtype.numpy), shape, [0] * len(shape))
            self.tensor(TensorRef.all_of(storage, storage.dtype, shape), nowhere)
        else:
            self._fills[storage].append(_Fill(0, storage.nbytes, lambda *_: None, False))

    def shard(self, shard: Shard, box: Box, target: Any, *, sliced: bool) -> None:
        """Read a part of one shard of a distributed checkpoint."""
        ref = shard.ref
        self._shards.append(_ShardFill(shard, ref, box, target, sliced))
        self.tensor(ref if target.shape == ref.shape else ref.through(ref.select(box)), target, sliced=sliced)

    @property
    def shard_places(self) -> list[Stored]:
        return [each.shard.stored for each in self._shards]

    async def run(
        self, limits: Limits, callback: ProgressCallback | None, lane: Lane | None = None
    ) -> list[StorageRef]:
        """Return the storages whose slices could not be verified although their file has checksums."""
        by_file, total = await build_in_thread(self._by_file, items=len(self._direct) + 20 * len(self._fills))
        progress, lane = Progress(callback, total), lane or Lane(limits)
        for file in by_file:
            file.source.ring = self._ring or file.source.ring
        files_at_once = max([2, *(file.source.width // 2 for file in by_file)])
        results = await gather((file.read(*wanted, progress, lane) for file, wanted in by_file.items()), files_at_once)
        unverified = [storage for storages in results for storage in storages]
        if self._shards:
            again = await build_in_thread(self._review_shards, unverified, items=len(self._shards))
            unverified += await again.run(limits, None, lane)
        progress.finish()
        return unverified

    def _review_shards(self, unverified: list[StorageRef]) -> Reads:
        """Plan again the shards that are not stored as was assumed. Adds the tensors of unverified ones."""
        again, unchecked = Reads(), set(unverified)
        for shard, assumed, box, target, sliced in self._shards:
            if shard.ref is not assumed:
                again.shard(shard, box, target, sliced=sliced)
            elif assumed.storage in unchecked or not assumed.storage.file.has_checksum(assumed.storage):
                unverified.append(shard.whole)
        return again

    def _stage(self, storage: StorageRef, view: View, target: Any, sliced: bool) -> None:
        self._fills[storage].append(_Fill(*view.byte_range(), filler(view, target), sliced))
        if self._ring is None and not isinstance(target, np.ndarray):
            from ..arrays import staging

            if not staging.is_host(target.device):
                self._ring = Ring(partial(staging.pinned_bytes, device=target.device))

    def _by_file(self) -> tuple[dict[TensorFile, tuple[list[tuple[Any, Target]], list[Partial]]], int]:
        by_file: dict[TensorFile, tuple[list[tuple[Any, Target]], list[Partial]]] = defaultdict(lambda: ([], []))
        total = 0
        for storage, out in self._direct.items():
            if storage in self._fills:  # it has other takers, so all go through one staged read
                self._stage(storage, View.dense(BYTE, (storage.nbytes,)), np.frombuffer(out, np.uint8), False)
            else:
                by_file[storage.file][0].append((storage.place, out))
                total += storage.nbytes
        for storage, fills in self._fills.items():
            deliver = partial(_fan_out, storage, fills)
            part = Partial(storage, [fill[:2] for fill in fills], deliver, all(fill.sliced for fill in fills))
            size = sum(span.size for span in part.spans(0))
            total += size
            if size == storage.nbytes:
                by_file[storage.file][0].append((storage.place, deliver))
            else:
                by_file[storage.file][1].append(part)
        return by_file, total
