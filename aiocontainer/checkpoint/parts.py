"""Reads tensors of any size in bounded memory, slab by slab, with every checksum checked."""

from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..archive.layout import Entry
from ..archive.salvage import damaged_records
from ..arrays.strided import slabs
from ..errors import ChecksumError, FormatError, located
from ..runtime.checksums import crc32
from ..runtime.collector import build_in_thread
from ..runtime.limits import Lane, MiB
from ..runtime.progress import Progress, ProgressCallback
from ..runtime.tasks import in_thread
from ..transfer.ahead import Job, ReadAhead
from .formats.base import FlatFile
from .nodes import StorageRef, TensorRef
from .reader import Checkpoint
from .reads import Reads

_SLAB = 8 * MiB
_MOST_IN_A_BATCH = 2048


class Wanted(NamedTuple):
    """A tensor, and the most elements in one of its slabs."""

    ref: TensorRef
    most: int


class _Slab(NamedTuple):
    whole: TensorRef
    part: TensorRef


class PartReader(Checkpoint):
    """A checkpoint for tools that pass over all of it."""

    @property
    def name(self) -> str:
        return self._contents.name

    @property
    def tree(self) -> Any:
        """With a `TensorRef` for each tensor."""
        return self._contents.tree

    def count_tensors(self) -> int:
        """Of those whose bytes are in a file."""
        return len(self._catalog.keys_on(lambda storage: storage.file is not None))

    def wanted(self, ref: TensorRef) -> Wanted:
        # Each slab of a transposed or deflated tensor costs a pass over all of it, so those get few.
        costly = not ref.contiguous or (type(ref.storage.place) is Entry and ref.storage.place.method)
        memory = self._session.limits.memory
        return Wanted(ref, max(MiB, memory // 2 if costly else min(_SLAB, memory // 8)) // ref.dtype.size)

    async def slabs(self, wanted: Iterable[Wanted]) -> AsyncGenerator[list[NDArray[Any]], None]:
        """Each tensor's slabs in C order, several at a time. They are only known to be sound once this has ended."""
        if self._contents.confirm_sizes:
            await self._contents.confirm_sizes()
        batches, limits = await in_thread(list, _batches(wanted, self._session.limits.memory)), self._session.limits
        jobs: list[Job[Any]] = [(size, partial(self._read, batch)) for size, batch in batches]
        running = _RunningCrcs()
        async with ReadAhead(jobs, limits, self._depth) as results:
            async for batch, arrays, unchecked in results:
                if unchecked:
                    try:
                        await in_thread(running.add, batch, arrays, unchecked)
                    except ChecksumError as error:
                        await in_thread(self._name_tensors, error)
                        raise
                yield arrays
        self._unchecked_slices -= running.checked
        await self._read_for_nothing(list(running.left_over), None)

    async def damage(self, callback: ProgressCallback | None = None) -> list[FormatError]:
        """Check all that can be checked."""
        archives = self._contents.archives
        progress = Progress(callback, sum(entry.size for each in archives for entry in each.entries.values()))
        errors = [error for each in archives for error in (await damaged_records(each, progress)).values()]
        for error in errors:
            await in_thread(self._name_tensors, error)
        try:
            others = [] if archives else self._contents.storages
            await self._read_for_nothing([each for each in others if not isinstance(each.file, FlatFile)], callback)
        except FormatError as error:
            errors.append(error)
        return errors

    @property
    def _depth(self) -> int:
        files = (storage.file for storage in self._contents.storages if storage.file)
        return 2 * file.source.width if (file := next(files, None)) else 2

    async def _read(self, batch: list[_Slab], lane: Lane) -> tuple[list[_Slab], list[NDArray[Any]], set[StorageRef]]:
        def plan() -> list[NDArray[Any]]:
            arrays = [np.empty(part.shape, part.dtype.numpy) for _, part in batch]
            for (_, part), array in zip(batch, arrays, strict=True):
                reads.tensor(part, array, sliced=part.nbytes < part.storage.nbytes)
            return arrays

        reads = Reads()
        with located(self.name):
            arrays = await build_in_thread(plan, items=len(batch))
            return batch, arrays, set(await self._run(reads, None, lane))

    async def _read_for_nothing(self, storages: Sequence[StorageRef], progress: ProgressCallback | None) -> None:
        def plan() -> None:
            for storage in storages:
                reads.discard(storage)

        reads = Reads()
        self._unchecked_slices.difference_update(storages)
        with located(self.name):
            await build_in_thread(plan, items=len(storages))
            await self._run(reads, progress)


def _batches(wanted: Iterable[Wanted], memory: int) -> Iterator[tuple[int, list[_Slab]]]:
    batch, size = list[_Slab](), 0
    for ref, most in wanted:
        for index in slabs(ref.shape, most):
            part = ref if index == (...,) else ref.through(ref.select(index))
            if batch and (size + part.nbytes > min(_SLAB, memory // 8) or len(batch) >= _MOST_IN_A_BATCH):
                yield size, batch
                batch, size = [], 0
            batch.append(_Slab(ref, part))
            size += part.nbytes
    if batch:
        yield size, batch


class _RunningCrcs:
    """Checks a ZIP record that has no block checksums, if its slabs are its bytes in order."""

    def __init__(self) -> None:
        self.checked: set[StorageRef] = set()
        #: Those that take a pass of their own.
        self.left_over: dict[StorageRef, None] = {}
        self._crc = self._size = 0

    def add(self, batch: list[_Slab], arrays: list[NDArray[Any]], unchecked: set[StorageRef]) -> None:
        for (whole, _), array in zip(batch, arrays, strict=True):
            storage, entry = whole.storage, whole.storage.place
            if storage not in unchecked or not storage.file.has_checksum(storage):
                continue
            if type(entry) is not Entry or storage.file.big_endian or not whole.is_its_storage:
                self.left_over[storage] = None
                continue
            self._crc, self._size = crc32(array.reshape(-1).view(np.uint8), self._crc), self._size + array.nbytes
            if self._size == entry.size:
                if self._crc != entry.crc:
                    source = storage.file.source.name
                    raise ChecksumError(entry.crc_mismatch(self._crc), source=source, record=entry.name)
                self.checked.add(storage)
                self._crc = self._size = 0
