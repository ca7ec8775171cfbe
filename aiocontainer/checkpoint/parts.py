"""Reads tensors of any size in bounded memory, slab by slab, with every checksum checked."""

import itertools
import math
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..archive.layout import Entry
from ..archive.salvage import damaged_records
from ..arrays.strided import slabs
from ..errors import ChecksumError, FormatError, LimitError, located
from ..runtime.buffers import byte_view, keep_freed_memory
from ..runtime.checksums import crc32_share
from ..runtime.collector import build_in_thread
from ..runtime.limits import GiB, Lane, MiB
from ..runtime.progress import Progress, ProgressCallback
from ..runtime.tasks import in_thread
from ..transfer.ahead import Job, ReadAhead
from ..transfer.plan import Span
from .formats.base import Extent, FlatFile
from .nodes import StorageRef, TensorRef
from .reader import Checkpoint
from .reads import Reads

_SLAB = 16 * MiB
_LARGEST_BROADCAST = 4 * GiB
_MOST_IN_A_BATCH = 2048


class Wanted(NamedTuple):
    """A tensor, and the most elements in one of its slabs."""

    ref: TensorRef
    most: int


#: A batch's arrays, and what they add to the CRC of a record that is read in slabs.
type _Result = tuple[list[NDArray[Any]], int]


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
        if ref.nbytes > max(_LARGEST_BROADCAST, ref.storage.nbytes):
            reason = f"a broadcast tensor expands to {ref.nbytes} bytes; the limit is {_LARGEST_BROADCAST}"
            raise LimitError(reason, source=self.name, record=ref.storage.key)
        # Each slab of a transposed or deflated tensor costs a pass over all of it, so those get few.
        costly = not ref.contiguous or (type(ref.storage.place) is Entry and ref.storage.place.method)
        return Wanted(ref, max(self._slab, self._session.limits.memory // 2 if costly else 0) // ref.dtype.size)

    async def slabs(self, wanted: Iterable[Wanted]) -> AsyncGenerator[list[NDArray[Any]]]:
        """Each tensor's slabs in C order, several at a time. They are only known to be sound once this has ended."""
        if self._contents.confirm_sizes:
            await self._contents.confirm_sizes()
        keep_freed_memory()
        limits, unchecked, crc = self._session.limits, dict[StorageRef, None](), 0
        batches = await in_thread(list, _batches(wanted, self._slab))
        offsets = await self._offsets_of({batch[0].storage for _, batch, run in batches if run})
        jobs: list[Job[Any]] = [
            (size, partial(_read_run, batch[0], offsets) if run else partial(self._read, batch, unchecked))
            for size, batch, run in batches
        ]
        depth = max(2, min(2 * self._width, self._ahead // self._slab))
        async with ReadAhead(jobs, limits, depth) as results:
            for _, (first, *_), run in batches:
                arrays, share = await anext(results)
                crc ^= share
                if run and first.byte_range()[1] == first.storage.nbytes:
                    await self._check_crc(first.storage, crc)
                    crc = 0
                yield arrays
        await self._read_for_nothing([each for each in unchecked if each.file.has_checksum(each)], None)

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
    def _ahead(self) -> int:
        """The rest of the memory is left for what the reads stage."""
        return self._session.limits.memory * 3 // 4

    @cached_property
    def _slab(self) -> int:
        return max(MiB, min(_SLAB, self._ahead // max(8, self._width)))

    @cached_property
    def _width(self) -> int:
        return next((int(storage.file.source.width) for storage in self._contents.storages if storage.file), 1)

    async def _offsets_of(self, storages: set[StorageRef]) -> dict[StorageRef, int]:
        offsets = {storage: storage.place.offset for storage in storages if type(storage.place) is Extent}
        in_archives = sorted(storages - offsets.keys(), key=lambda each: (id(each.file), each.place.header))
        for archive, group in itertools.groupby(in_archives, lambda each: each.file.archive):
            own = list(group)
            offsets.update(zip(own, await archive.offsets_of([each.place for each in own]), strict=True))
        return offsets

    async def _check_crc(self, storage: StorageRef, crc: int) -> None:
        entry = storage.place
        if storage.file.has_checksum(storage) and crc != entry.crc:
            error = ChecksumError(entry.crc_mismatch(crc), source=storage.file.source.name, record=entry.name)
            await in_thread(self._name_tensors, error)
            raise error

    async def _read(self, batch: list[TensorRef], unchecked: dict[StorageRef, None], lane: Lane) -> _Result:
        def plan() -> list[NDArray[Any]]:
            arrays = [np.empty(part.shape, part.dtype.numpy) for part in batch]
            for part, array in zip(batch, arrays, strict=True):
                reads.tensor(part, array, sliced=part.nbytes < part.storage.nbytes)
                part.storage.file.source.split_above = _SLAB  # the other batches keep the workers busy
            return arrays

        reads = Reads()
        with located(self.name):
            arrays = await build_in_thread(plan, items=len(batch))
            unchecked |= dict.fromkeys(await self._run(reads, None, lane))
        return arrays, 0

    async def _read_for_nothing(self, storages: Sequence[StorageRef], progress: ProgressCallback | None) -> None:
        def plan() -> None:
            for storage in storages:
                reads.discard(storage)

        reads = Reads()
        with located(self.name):
            await build_in_thread(plan, items=len(storages))
            await self._run(reads, progress)


def _is_one_run(ref: TensorRef) -> bool:
    """Whether its elements, in C order, are one run of a file's bytes: all of a record, if that has a CRC."""
    place, file = ref.storage.place, ref.storage.file
    stored = type(place) is Extent or (type(place) is Entry and not place.method)
    return stored and ref.is_its_storage and not file.big_endian


def _batches(wanted: Iterable[Wanted], most_bytes: int) -> Iterator[tuple[int, list[TensorRef], bool]]:
    """The size and slabs of each, and whether it is one slab of a tensor that is one run."""
    batch, size = list[TensorRef](), 0
    for ref, most in wanted:
        run = math.prod(ref.shape) > most and _is_one_run(ref)
        for index in slabs(ref.shape, most):
            part = ref if index == (...,) else ref.through(ref.select(index))
            if batch and (run or size + part.nbytes > most_bytes or len(batch) >= _MOST_IN_A_BATCH):
                yield size, batch, False
                batch, size = [], 0
            if run:
                yield part.nbytes, [part], True
            else:
                batch.append(part)
                size += part.nbytes
    if batch:
        yield size, batch, False


async def _read_run(part: TensorRef, offsets: dict[StorageRef, int], lane: Lane) -> _Result:
    storage, (start, end) = part.storage, part.byte_range()
    array = np.empty(part.shape, part.dtype.numpy)
    span = Span(offsets[storage] + start, end - start, byte_view(array))
    await storage.file.source.fetch([span], checksum=storage.file.has_checksum(storage), lane=lane, whole=span.size)
    return [array], crc32_share(span.crc, storage.nbytes - end)
