"""Restores for torch.distributed.checkpoint: each rank reads its parts straight into its tensors."""

import io
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata as theirs
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from ..arrays import tensors
from ..blocking.forward import function_twin
from ..checkpoint.distributed import metadata
from ..checkpoint.distributed.folder import Folder
from ..checkpoint.distributed.metadata import SavedTensor
from ..checkpoint.distributed.tiling import Stored
from ..checkpoint.formats.base import Contents
from ..checkpoint.materialize_torch import TorchMaterializer
from ..checkpoint.reader import mark_modified, noting_change
from ..checkpoint.reads import Reads
from ..checkpoint.targets import inspect_target
from ..errors import FormatError, SourceChangedError, UsageError, located
from ..runtime.collector import build_in_thread
from ..runtime.limits import Limits
from ..runtime.tasks import CORES, gather
from ..storage.names import child
from ..storage.store import Path
from ..transfer.session import Session
from .distributed_folder import InFolder
from .serialization import place, with_safe_globals


class _Wanted(NamedTuple):
    item: ReadItem
    target: torch.Tensor
    #: The target itself, or a stand-in for one that has no plain memory.
    memory: torch.Tensor


class StorageReader(InFolder, storage.StorageReader):
    """Pass it as `storage_reader=` to `torch.distributed.checkpoint.load`. No pickle in the checkpoint is run.

    Args:
        path: The folder or prefix. It may instead be given as `checkpoint_id=`.
        allow: Classes to rebuild in values other than tensors, besides torch's safe globals. Others are refused.
        verify: If false, checksums are not checked.
        raw_values: Hand values other than tensors to the planner as they are stored, for a planner with an encoding
            of its own. The default planner then runs their pickles.

    Attributes:
        unverified: The keys of which this rank's last load read something that it could not check.
    """

    def __init__(
        self,
        path: Path | None = None,
        *,
        allow: Iterable[type] = (),
        verify: bool = True,
        raw_values: bool = False,
        limits: Limits | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(path)
        self._allow, self._verify, self._raw_values = (io.BytesIO, *allow), verify, raw_values
        self._session = partial(Session, limits, storage_options)
        self._saved: metadata.Metadata | None = None
        self.unverified: list[str] = []

    def read_metadata(self) -> theirs.Metadata:
        # With no **kwargs, torch reports this call's error and does not go on to look for each rank's own metadata.
        async def read() -> metadata.Metadata:
            async with self._session() as session:
                return await metadata.read(await session.open(child(self._folder, metadata.NAME), head_first=True))

        self._saved = function_twin(read)()
        with located(self.checkpoint_id):
            return _as_torch_metadata(self._saved, self._materializer(theirs.StorageMeta))

    def set_up_storage_reader(self, metadata: theirs.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self.unverified = []

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return replace(plan, storage_data=self._metadata.crc)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            reason = "the ranks have opened different checkpoints; it may have been replaced meanwhile"
            raise SourceChangedError(reason, source=self.checkpoint_id)
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        values = [item for item in plan.items if item.type is LoadItemType.BYTE_IO]
        with located(self.checkpoint_id):
            wanted = [_wanted(item, planner) for item in plan.items if item.type is not LoadItemType.BYTE_IO]
            found = function_twin(self._read)([item.storage_index.fqn for item in values], wanted)
        for item in values:
            planner.load_bytes(item, io.BytesIO(found[item.storage_index.fqn]))
        mark_modified([each.memory for each in wanted])
        for item, target, memory in wanted:
            planner.commit_tensor(item, target if memory is target else target.copy_(memory))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    @property
    def _metadata(self) -> metadata.Metadata:
        if self._saved is None:
            raise UsageError("read_metadata() must come first", source=self.checkpoint_id)
        return self._saved

    def _materializer(self, *also: type) -> TorchMaterializer:
        return TorchMaterializer(with_safe_globals([*self._allow, *also]), partial(place, None))

    async def _read(self, keys: list[str], wanted: list[_Wanted]) -> dict[str, bytes]:
        """Fill the tensors, and return the values of `keys`. Those go first, as they may be refused."""
        async with self._session() as session:
            # An empty source stands in for the metadata, which was read in a session of its own.
            folder = Folder(session, self._folder, await session.open(b""), self._verify)
            rounds = await build_in_thread(lambda: [self._plan(folder, each) for each in _in_rounds(wanted)])
            entries = {key: self._metadata.entries[key] for key in keys}
            places = {key: entry for key, entry in entries.items() if isinstance(entry, Stored)}
            await folder.open_files([*places.values(), *(stored for reads in rounds for stored in reads.shard_places)])
            fetched = await folder.fetch_values(places)
            jobs = (self._value(folder, session, key, places[key], data) for key, data in fetched.items())
            values = dict(zip(fetched, await gather(jobs, CORES), strict=True))
            with noting_change(bool(wanted)):
                unchecked = {each.key for reads in rounds for each in await reads.run(session.limits, None)}
            self.unverified = [key for key in self._metadata.entries if key in unchecked]
            return values

    def _plan(self, folder: Folder, wanted: list[_Wanted]) -> Reads:
        reads, shards = Reads(), {}
        for item, _, memory in wanted:
            key, corner = item.storage_index.fqn, tuple(item.storage_index.offset or ())
            if key not in shards and isinstance(saved := self._metadata.entries.get(key), SavedTensor):
                shards[key] = folder.tensor(key, saved).storage.place.shards
            if (shard := shards.get(key, {}).get(corner)) is None:
                raise UsageError(f"the planner asks for a shard at {corner}, which was not saved", record=key)
            box = tuple(slice(at, at + length) for at, length in zip(item.storage_offsets, item.lengths, strict=True))
            if memory.shape != (shape := shard.ref.select(box).shape):
                reason = f"the planner gives a target of shape {tuple(memory.shape)} for a part of shape {shape}"
                raise UsageError(reason, record=key)
            reads.shard(shard, box, memory, sliced=True)
        return reads

    async def _value(self, folder: Folder, session: Session, key: str, stored: Stored, data: memoryview) -> bytes:
        """torch's planner unpickles whatever it is given, so it gets a new pickle of what was rebuilt here."""
        if self._raw_values:
            return bytes(data)
        contents = await folder.open_value(key, stored, data)
        if contents is None:
            reason = "this value is not a torch.save archive; if your planner wrote it, pass raw_values=True"
            raise FormatError(reason, record=key)
        materializer, reads = self._materializer(), Reads()

        def plan(contents: Contents) -> None:
            if problem := materializer.unknown_class(key, contents.tree):
                raise UsageError(problem)
            materializer.reserve_storages(contents.storages, reads)

        def pickle_again(contents: Contents) -> bytes:
            torch.save(materializer.rebuild(contents.tree), buffer := io.BytesIO())
            return buffer.getvalue()

        with located(contents.name):
            await build_in_thread(plan, contents)
            await reads.run(session.limits, None)
            return await build_in_thread(pickle_again, contents)


def _wanted(item: ReadItem, planner: LoadPlanner) -> _Wanted:
    target = planner.resolve_tensor(item).detach()
    plain = tensors.dense_dtype(target)
    return _Wanted(item, target, target if plain else torch.empty(target.shape, dtype=target.dtype, device="cpu"))


def _in_rounds(wanted: list[_Wanted]) -> list[list[_Wanted]]:
    """Targets that share memory cannot be filled and checked at once. Of tied ones the last wins, as in torch."""
    distinct = {}
    for each in wanted:
        try:
            distinct[inspect_target(each.memory)[1]] = each
        except UsageError as error:
            raise UsageError(f"{each.item.dest_index.fqn!r} {error.reason.removeprefix('it ')}") from None
    rounds: list[list[_Wanted]] = []
    #: For each round, the key that reaches furthest in memory so far, and its device and end.
    fronts: list[tuple[str, tuple[str, int]]] = []
    for each in sorted(distinct.values(), key=lambda each: (str(each.memory.device), each.memory.data_ptr())):
        first, last = tensors.view_of(each.memory).byte_range()
        key, device, address = each.item.dest_index.fqn, str(each.memory.device), each.memory.data_ptr()
        if first == last:
            continue
        free = (number for number, (owner, end) in enumerate(fronts) if owner == key or end <= (device, address))
        if (number := next(free, len(rounds))) == len(rounds):
            rounds.append([])
            fronts.append((key, (device, address)))
        rounds[number].append(each)
        fronts[number] = key, max(fronts[number][1], (device, address + last - first))
    return rounds


def _as_torch_metadata(saved: metadata.Metadata, materializer: TorchMaterializer) -> theirs.Metadata:
    entries: dict[str, theirs.STORAGE_TYPES] = {}
    places = {}
    for key, entry in saved.entries.items():
        if isinstance(entry, Stored):
            entries[key], places[theirs.MetadataIndex(key)] = theirs.BytesStorageMetadata(), _StorageInfo(*entry)
            continue
        if entry.dtype not in tensors.TO_TORCH:
            raise FormatError(f"this torch has no {entry.dtype.name}", record=key)
        properties = theirs.TensorProperties(tensors.TO_TORCH[entry.dtype], requires_grad=entry.requires_grad)
        properties.strides = entry.strides  # not an argument in every torch
        chunks = [theirs.ChunkStorageMetadata(torch.Size(tile.corner), torch.Size(tile.shape)) for tile in entry.shards]
        entries[key] = theirs.TensorStorageMetadata(properties, torch.Size(entry.shape), chunks)
        for number, (tile, stored) in enumerate(entry.shards.items()):
            places[theirs.MetadataIndex(key, tile.corner, number)] = _StorageInfo(*stored)
    planner_data, meta, version = materializer.rebuild([saved.planner_data, saved.storage_meta, saved.version])
    meta = meta if isinstance(meta, theirs.StorageMeta) else theirs.StorageMeta()
    meta.load_id = str(uuid.uuid4())
    return theirs.Metadata(entries, planner_data, places, meta, version)
