"""Saves for torch.distributed.checkpoint: a data file from each rank, and then `.metadata`."""

import io
import pickle
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta, TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from ..arrays import tensors
from ..arrays.payloads import Payload
from ..arrays.strided import View
from ..blocking.forward import function_twin
from ..checkpoint.distributed import frames
from ..checkpoint.distributed.commit import FolderSaving, data_file_name
from ..checkpoint.distributed.tiling import Tile, check_cover
from ..checkpoint.drafts import SaveOptions
from ..checkpoint.formats.base import Draft
from ..errors import UsageError, located
from ..runtime.limits import Limits
from ..storage.store import Path
from ..transfer.output import Piece
from .distributed_folder import InFolder


@dataclass
class _Failure:
    """Stands in for a rank's results. If it raised, torch would skip `finish`, which alone can clean up."""

    rank: int
    error: Exception


class StorageWriter(InFolder, storage.StorageWriter):
    """Pass it as `storage_writer=` to `torch.distributed.checkpoint.save` or `async_save`.

    The folder holds either the whole new checkpoint or the one that it held before.

    Args:
        path: A folder or prefix that every rank can write to. It may instead be given as `checkpoint_id=`.
        overwrite: If false, fail rather than replace a checkpoint.
        durable: If false, skip the syncs of local files.
    """

    def __init__(
        self,
        path: Path | None = None,
        *,
        overwrite: bool = True,
        durable: bool = True,
        limits: Limits | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(path)
        self._options = SaveOptions(
            overwrite=overwrite, durable=durable, limits=limits, storage_options=storage_options
        )
        self._rank = 0

    def reset(self, checkpoint_id: Path | None = None) -> None:
        super().reset(checkpoint_id)
        self._save_id = str(uuid.uuid4())

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(self.checkpoint_id, self._save_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._rank, saving = kwargs.get("rank", 0), self._saving()
        if not kwargs.get("use_collectives", True):
            reason = "with use_collectives=False no rank knows when all have finished, so nothing can be committed"
            raise UsageError(reason, source=self.checkpoint_id)
        if is_coordinator and not self._options["overwrite"]:
            function_twin(saving.refuse_existing)()

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        done: Future[list[WriteResult]] = Future()
        try:
            with located(self.checkpoint_id):
                done.set_result(self._write(plan.items, planner) if plan.items else [])
        except Exception as error:
            done.set_result([WriteResult(MetadataIndex(""), 0, _Failure(self._rank, error))])
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        written = [result for of_rank in results for result in of_rank]
        names = {each.storage_data.relative_path for each in written if isinstance(each.storage_data, _StorageInfo)}
        try:
            _raise_failures([each.storage_data for each in written if isinstance(each.storage_data, _Failure)])
            with located(self.checkpoint_id):
                _check_complete(metadata)
            metadata.storage_data = {each.index: each.storage_data for each in written}
            metadata.storage_meta = self.storage_meta()
            metadata.version = CURRENT_DCP_VERSION
            pickled = pickle.dumps(metadata, protocol=4)
        except BaseException:
            function_twin(self._saving().abandon)(names)
            raise
        function_twin(self._saving().commit)(pickled, names)

    def _saving(self) -> FolderSaving:
        return FolderSaving(self._folder, self._options)

    def _write(self, items: list[WriteItem], planner: SavePlanner) -> list[WriteResult]:
        name, results = data_file_name(self._rank), list[WriteResult]()
        # Values go first, where the request that opens the file fetches them too.
        items = sorted(items, key=lambda item: item.tensor_data is not None)
        drafts = [_draft(item, planner.resolve_data(item)) for item in items]

        def encode(_: list[Payload]) -> Iterator[Piece]:
            position = 0
            for item, draft in zip(items, drafts, strict=True):
                start = position
                for piece in draft.encode(draft.payloads):
                    position += len(piece)
                    yield piece
                results.append(WriteResult(item.index, position - start, _StorageInfo(name, start, position - start)))

        function_twin(self._saving().write_data)(name, Draft([], encode, sum(each.size_bound for each in drafts)))
        return results


def _draft(item: WriteItem, data: torch.Tensor | io.BytesIO) -> Draft:
    if isinstance(data, io.BytesIO):
        return Draft.of_bytes(data.getvalue())
    key, dtype = repr(item.index.fqn), tensors.dense_dtype(data)
    if dtype is None:
        raise UsageError(f"{key} is not a dense tensor with memory of its own")
    if item.tensor_data is None or data.shape != item.tensor_data.chunk.sizes:
        raise UsageError(f"this rank's part of {key} has shape {tuple(data.shape)}, which is not what was planned")
    tensors.check_allocated(data, key)
    return frames.draft(View.dense(dtype, tuple(data.shape)), tensors.tensor_payload(data))


def _raise_failures(failures: list[_Failure]) -> None:
    if failures:
        ranks = [failure.rank for failure in failures]
        failures[0].error.add_note(f"this happened on rank {ranks[0]}; the ranks that failed are {ranks}")
        raise failures[0].error


def _check_complete(metadata: Metadata) -> None:
    """torch does not look for gaps in a save by one process, which may be one rank of many."""
    for key, entry in metadata.state_dict_metadata.items():
        if isinstance(entry, TensorStorageMetadata):
            tiles = [Tile(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in entry.chunks if 0 not in chunk.sizes]
            check_cover(key, tuple(entry.size), tiles)
