"""Reads the shards and values in a checkpoint's data files, opening only the files that are needed."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ...archive.archive import Archive
from ...archive.layout import LOCAL_MAGIC
from ...arrays.strided import row_major
from ...errors import ChecksumError, ContainerError, FormatError, TruncatedError, located
from ...runtime.buffers import scratch
from ...runtime.collector import build_in_thread
from ...runtime.limits import Lane
from ...runtime.progress import Progress
from ...runtime.tasks import CORES, gather
from ...storage.names import child, parent
from ...transfer.identify import explain_unreadable
from ...transfer.input import Input
from ...transfer.plan import Span, Target
from ...transfer.session import Session
from ..formats import block_crcs, torch_zip
from ..formats.base import Contents, Partial, TensorFile
from ..nodes import StorageRef, TensorRef
from . import frames, metadata
from .metadata import SavedTensor
from .tiling import Shard, Stored, Tiling


class _ShardRead:
    """The spans of one shard at its predicted place, and the checks once they have been read."""

    def __init__(self, shard: Shard, guess: frames.Guess, wanted: Target | Partial, verify: bool) -> None:
        self.shard, self._marked, self._verify = shard, guess.marked, verify
        _, offset, size = shard.stored
        self._nbytes = nbytes = shard.guessed.nbytes
        self._start = start = offset + guess.start
        self._head, self._tail = scratch(guess.start), scratch(size - guess.start - nbytes)
        self._block = block_crcs.block_size(nbytes) if verify and guess.marked else 1
        if not isinstance(wanted, Partial):
            self._payload = [Span(start, nbytes, wanted)]
        elif guess.marked or not verify or block_crcs.worth_skipping(wanted):
            self._payload = wanted.spans(start, self._block)
        else:
            self._payload = [Span(start, nbytes, wanted.deliver)]
        self.spans = [Span(offset, guess.start, self._head), *self._payload]
        self.spans.append(Span(start + nbytes, len(self._tail), self._tail))
        self.unchecked = False

    def confirm(self) -> bool:
        """Whether the payload was where it seemed to be. Corrects the shard's strides if need be."""
        shard, frame = self.shard, frames.confirm(bytes(self._head), self._nbytes, bytes(self._tail), self._marked)
        if frame is None or (frame.view.dtype, frame.view.shape) != (shard.whole.dtype, shard.tile.shape):
            return False
        if self._verify:
            self._check(frame)
        view, ref = frame.view, shard.ref
        same_order = view.stride == ref.stride or (view.contiguous and ref.contiguous)
        if not same_order or (view.offset, view.conj, view.neg) != (ref.offset, ref.conj, ref.neg):
            shard.ref = ref.through(view)
        return True

    def _check(self, frame: frames.Frame) -> None:
        if frame.entry.has_crc and self._payload[0].size == self._nbytes:
            if (crc := self._payload[0].crc) != frame.entry.crc:
                raise ChecksumError(frame.entry.crc_mismatch(crc), offset=self._start)
        elif frame.block_crcs:
            for span in self._payload:
                block_crcs.check_span(frame.block_crcs, self._block, span.offset - self._start, span)
        else:
            self.unchecked = True


class Folder(TensorFile):
    """`source` is the `.metadata`. A storage's `place` is a `Tiling` for a whole tensor, and else a `Shard`."""

    def __init__(self, session: Session, location: str, source: Input, verify: bool) -> None:
        super().__init__(source)
        self._session, self._location, self._verify = session, location, verify
        self._files: dict[str, Input] = {}
        self._opening: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def has_checksum(self, storage: StorageRef) -> bool:
        return self._verify  # a shard that turns out to have none is reported when it is read

    def tensor(self, key: str, saved: SavedTensor) -> TensorRef:
        whole = StorageRef(key, saved.dtype, math.prod(saved.shape) * saved.dtype.size)
        whole.file = self
        shards = {tile.corner: Shard(whole, tile, stored) for tile, stored in saved.shards.items()}
        whole.place = Tiling(saved.shape, shards)
        return TensorRef.checked(whole, saved.dtype, 0, saved.shape, row_major(saved.shape))

    async def open_files(self, needed: Iterable[Stored]) -> None:
        """Also makes sure that they are long enough."""

        def ends() -> dict[str, int]:
            return {stored.file: stored.offset + stored.size for stored in sorted(needed)}

        async def open_file(name: str, end: int) -> None:
            async with self._opening[name]:
                if name not in self._files:
                    self._files[name] = await self._session.open(child(self._location, name), head_first=True)
            if (file := self._files[name]).size < end:
                reason = f"the file ends here, but the metadata needs {end} bytes of it"
                raise TruncatedError(reason, source=file.name, offset=file.size)

        await gather((open_file(*each) for each in (await build_in_thread(ends)).items()), self._at_once)

    async def fetch_values(self, places: dict[str, Stored]) -> dict[str, memoryview]:
        """The bytes of values other than tensors, by key."""
        await self.open_files(places.values())
        found, spans = dict[str, memoryview](), defaultdict(list)
        for key, stored in sorted(places.items(), key=lambda item: item[1]):
            found[key] = scratch(stored.size)
            spans[stored.file].append(Span(stored.offset, stored.size, found[key]))
        await gather((self._files[name].fetch(each, checksum=False) for name, each in spans.items()), self._at_once)
        return found

    async def open_value(self, key: str, stored: Stored, data: memoryview) -> Contents | None:
        """`None` unless it is a `torch.save` archive, as the default planner's values are."""
        source = await self._session.open(data)
        source.name = f"{self._files[stored.file].name}, value {key!r}"
        if archive := await Archive.find(source, verify=self._verify):
            return await torch_zip.read(archive)
        if data[: len(LOCAL_MAGIC)] == LOCAL_MAGIC:
            raise await explain_unreadable(source, "a saved value")
        return None

    async def read(
        self,
        whole: Sequence[tuple[Any, Target]],
        partial: Sequence[Partial],
        progress: Progress,
        lane: Lane,
    ) -> list[StorageRef]:
        wanted: list[tuple[Shard, Target | Partial]] = [*whole, *((part.storage.place, part) for part in partial)]
        reads: dict[str, list[_ShardRead]] = defaultdict(list)
        unusual: list[Shard] = []

        def plan() -> None:
            for shard, target in sorted(wanted, key=lambda pair: pair[0].stored):
                if guess := frames.guess(shard.stored.size, shard.guessed.nbytes):
                    reads[shard.stored.file].append(_ShardRead(shard, guess, target, self._verify))
                else:
                    unusual.append(shard)

        def confirm(name: str) -> None:
            for each in reads[name]:
                with self._blaming(each.shard):
                    unusual.extend([] if each.confirm() else [each.shard])

        async def read_file(name: str) -> None:
            file, spans = self._files[name], [span for each in reads[name] for span in each.spans]
            file.ring = self.source.ring
            await file.fetch(spans, checksum=self._verify, progress=progress, lane=lane)
            await build_in_thread(confirm, name)

        await self.open_files(shard.stored for shard, _ in wanted)
        await build_in_thread(plan)
        await gather(map(read_file, reads), max([2, *(self._files[name].width // 2 for name in reads)]))
        await gather(map(self._locate, unusual), self._at_once)
        return [each.shard.guessed for file in reads.values() for each in file if each.unchecked]

    @property
    def _at_once(self) -> int:
        return self._session.limits.concurrency

    async def _locate(self, shard: Shard) -> None:
        """Open the shard as any other archive, for the next round of reads."""
        name, offset, size = shard.stored
        with self._blaming(shard):
            archive = await Archive.find(self._files[name], verify=self._verify, start=offset, size=size)
            if archive is None:
                raise FormatError(f"these {size} bytes do not end as a torch.save archive does", offset=offset)
            ref = (await torch_zip.read(archive)).tree
            if type(ref) is not TensorRef or ref.bare or ref.shape != shard.tile.shape:
                raise FormatError(f"the archive here is not a dense tensor of shape {shard.tile.shape}", offset=offset)
            shard.ref = ref

    @contextmanager
    def _blaming(self, shard: Shard) -> Iterator[None]:
        try:
            with located(self._files[shard.stored.file].name):
                yield
        except ContainerError as error:
            error.reason += f"; it holds the shard at {shard.tile.corner} of the tensor {shard.whole.key!r}"
            raise


async def read(session: Session, location: str, source: Input, verify: bool) -> Contents:
    """The checkpoint whose `.metadata` is open as `source`, with whole tensors in the tree that was saved."""
    saved = await metadata.read(source)
    folder = Folder(session, parent(location), source, verify)
    places = {key: entry for key, entry in saved.entries.items() if isinstance(entry, Stored)}
    fetched = await folder.fetch_values(places)
    opened = await gather((folder.open_value(key, places[key], data) for key, data in fetched.items()), CORES)

    def join() -> Contents:
        flat = {key: value.tree if value else bytes(fetched[key]) for key, value in zip(fetched, opened, strict=True)}
        refs = {
            key: folder.tensor(key, entry) for key, entry in saved.entries.items() if isinstance(entry, SavedTensor)
        }
        storages = [ref.storage for ref in refs.values()]
        storages += [storage for value in opened if value for storage in value.storages]
        tree = metadata.nest(
            {key: refs[key] if key in refs else flat[key] for key in saved.entries}, saved.planner_data
        )
        return Contents(source.name, "distributed", tree, storages, confirm_sizes=confirm_sizes)

    confirmed = False

    async def confirm_sizes() -> None:
        nonlocal confirmed
        if not confirmed:
            await folder.open_files(saved.all_stored())
            confirmed = True

    with located(source.name):
        return await build_in_thread(join)
