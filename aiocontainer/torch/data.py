"""A `Dataset` for PyTorch's DataLoader."""

import inspect
import json
from collections.abc import Iterator, Mapping
from multiprocessing import forkserver
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.utils.data

from ..arrays.dtypes import of_array
from ..arrays.tensors import TO_TORCH
from ..dataset.batches import Batches
from ..dataset.dataset import Dataset
from ..dataset.position import Position
from ..errors import UsageError
from ..runtime.limits import KiB
from ..tfrecord.features import RaggedArray
from .handover import Parcel, Receiver, Sender

_NOTE_SIZE = 64 * KiB

_ACCELERATE_ADVICE = (
    "this dataset already gives each rank its own share, and Accelerate would split that again and lose records; "
    "leave its DataLoader out of accelerator.prepare(), and move each batch to accelerator.device yourself"
)


def as_tensors(batch: Any) -> Any:
    """With tensors that share memory in place of its arrays of numbers. An array of bytes values becomes a list."""
    if isinstance(batch, np.ndarray):
        if batch.dtype.hasobject:
            return batch.tolist()
        if (dtype := of_array(batch)) is None:
            return batch
        if not batch.flags.writeable or min(batch.strides, default=0) < 0:
            batch = batch.copy()
        if batch.dtype.isbuiltin == 1:
            return torch.from_numpy(batch)
        return torch.from_numpy(batch.view(f"i{batch.itemsize}")).view(TO_TORCH[dtype])  # bfloat16 and fp8
    if type(batch) is dict:
        return {name: as_tensors(value) for name, value in batch.items()}
    if isinstance(batch, RaggedArray):
        return RaggedArray(as_tensors(batch.values), as_tensors(batch.row_splits))
    if type(batch) in (tuple, list) and not (batch and isinstance(batch[0], bytes)):
        return type(batch)(as_tensors(item) for item in batch)
    return batch


class _Note:
    """A little JSON in shared memory, which therefore reaches workers that are already running."""

    def __init__(self) -> None:
        self._memory = torch.zeros(_NOTE_SIZE, dtype=torch.uint8, device="cpu").share_memory_()
        self.write(epoch=None, resume=None)

    def read(self) -> Any:
        return json.loads(self._memory.numpy().tobytes().partition(b"\0")[0])

    def write(self, **fields: Any) -> None:
        text = json.dumps(fields).encode() + b"\0"
        self._memory.numpy()[: len(text)] = np.frombuffer(text, np.uint8)


def _under_accelerate() -> bool:
    """Accelerate leaves no other trace on a dataset that it wraps. A forked worker has its parent's stack."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "accelerate.data_loader":
        frame = frame.f_back
    return frame is not None


def _worker() -> tuple[int, int]:
    info = torch.utils.data.get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


class IterableDataset(torch.utils.data.IterableDataset[Any]):
    """The batches of a `Dataset`, with tensors for arrays, shared among ranks and workers. Use `batch_size=None`.

    Call `set_epoch` before each pass. `state_dict` is for torchdata's `StatefulDataLoader`, which resumes on the
    same numbers of ranks and workers; `aiocontainer.torch.DataLoader` resumes on any.
    """

    def __init__(self, dataset: Dataset) -> None:
        if not isinstance(dataset, Dataset):
            raise UsageError(f"expected an aiocontainer.Dataset, not {type(dataset).__name__}")
        self.dataset, self._note = dataset, _Note()
        self._loaded: Mapping[str, Any] | None = None
        self._current: dict[str, Any] = {"epoch": 0, "position": "null", "worker": 0}
        self._batches: Batches | None = None
        self._accelerated = False

    def set_epoch(self, epoch: int) -> None:
        """For the next pass. It also reaches persistent workers."""
        self._note.write(epoch=int(epoch), resume=None)

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Any]:
        return (as_tensors(batch) for batch, _ in self._begin())

    def state_dict(self) -> dict[str, Any]:
        if self._loaded or not self._batches:
            return dict(self._loaded or self._current)
        return self._current | {"position": json.dumps(self._batches.position())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """For the next pass."""
        self._loaded = dict(state)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batches": None, "_accelerated": _under_accelerate()}

    def _begin(self) -> Iterator[tuple[Any, Batches]]:
        """Not a generator: what a pass starts from is settled when it is asked for."""
        self._accelerated = (self._accelerated and bool(torch.utils.data.get_worker_info())) or _under_accelerate()
        if self._accelerated and self.dataset.world_size > 1:
            raise UsageError(_ACCELERATE_ADVICE)
        note, (worker, workers) = self._note.read(), _worker()
        epoch, resume, shape = note["epoch"], note["resume"], list(self.dataset.shape(workers))
        if loaded := self._loaded:
            if workers > 1 and loaded.get("shape", shape) != shape:
                raise UsageError(
                    "each worker's state holds only for the same ranks, workers and batch size; "
                    "to change those, resume with aiocontainer.torch.DataLoader"
                )
            epoch = loaded["epoch"] if epoch is None else epoch
            resume, worker = json.loads(loaded["position"]), loaded["worker"] if workers > 1 else 0
        elif resume:
            # A DataLoader asks its first worker first, so that one must have the next step.
            worker = (worker + Position.parse(resume).entering(self.dataset.shape(workers)).stages[-1].steps) % workers
        self._current = {"epoch": epoch or 0, "position": json.dumps(resume), "worker": worker, "shape": shape}
        self._loaded = self._batches = None
        return self._read(self.dataset.open(epoch or 0, resume, worker=worker, workers=workers))

    def _read(self, batches: Batches) -> Iterator[tuple[Any, Batches]]:
        with batches:
            self._batches = batches
            for batch in batches:
                yield batch, batches


class _Delivery(NamedTuple):
    batch: Any
    position: str
    ends_epoch: bool


class _WithPositions(IterableDataset):
    """Tells its DataLoader where each batch ends."""

    #: If set, batches go as parcels, and this many are under way from each worker.
    prefetch_factor: int | None = None

    def __iter__(self) -> Iterator[Any]:
        source = self._begin()
        if self._accelerated:  # which has taken this dataset into a DataLoader of its own
            return (as_tensors(batch) for batch, _ in source)
        convert = Sender(self.prefetch_factor).pack if self.prefetch_factor else as_tensors
        return (
            _Delivery(convert(batch), json.dumps(batches.position()), batches.steps_left == 0)
            for batch, batches in source
        )

    def start_from(self, epoch: int, resume: Mapping[str, Any] | None) -> None:
        self._note.write(epoch=epoch, resume=resume)


def _import_once_for_all_workers() -> None:
    """Workers that come from a fork server would each take seconds over these imports, in every pass."""
    already = getattr(forkserver._forkserver, "_preload_modules", ["__main__"])  # it has no getter
    forkserver.set_forkserver_preload([*dict.fromkeys([*already, __name__, "aiocontainer.tfrecord.decoder"])])


def _as_it_is(item: Any) -> Any:
    return item


class DataLoader(torch.utils.data.DataLoader[Any]):
    """A DataLoader of a `Dataset`, correctly set, that knows its position. Each whole pass moves on an epoch.

    Args:
        dataset: It does the batching, shuffling and sharing among ranks.
        resume: A `position()`, from any numbers of ranks and workers.
        options: torch's `num_workers`, `pin_memory`, `persistent_workers`, `prefetch_factor` and the like.
            A `Dataset` has threads of its own, so workers help only with a `map` that holds the GIL.
    """

    _epoch: int
    #: As JSON: the latest position, and one that was loaded and has not been moved on from.
    _position: str
    _resume: str | None

    def __init__(self, dataset: Dataset, *, resume: Mapping[str, Any] | None = None, **options: Any) -> None:
        if taken := options.keys() & {"batch_size", "shuffle", "drop_last", "sampler", "batch_sampler", "collate_fn"}:
            raise UsageError(f"the Dataset makes the batches, so {min(taken)}= does not apply; see its arguments")
        if not options.get("in_order", True):
            raise UsageError("with in_order=False no position could be exact")
        self._source = _WithPositions(dataset)
        # Each pass draws its workers' seed. From the global generator, that would shift a resumed run's dropout.
        options.setdefault("generator", torch.Generator().manual_seed(torch.initial_seed()))
        super().__init__(self._source, batch_size=None, collate_fn=_as_it_is, **options)
        self.load_state_dict(
            {"epoch": Position.parse(resume).epoch if resume else 0, "position": json.dumps(resume and dict(resume))}
        )

    @property
    def epoch(self) -> int:
        """Of the next batch."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """For the next pass. A position that was loaded must be in this epoch, or at the end of the one before."""
        if epoch != self._epoch:
            self._epoch, self._position = epoch, self._resume or "null"

    def position(self) -> dict[str, Any] | None:
        """Where the batches received so far end, as `Batches.position` gives it. `None` before the first."""
        position: dict[str, Any] | None = json.loads(self._position)
        return position

    def state_dict(self) -> dict[str, Any]:
        """It has the same keys at all times, as torch.distributed.checkpoint needs."""
        return {"epoch": self._epoch, "position": self._position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._epoch, self._position = state["epoch"], state["position"]
        self._resume = None if self._position == "null" else self._position

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._source.prefetch_factor = self.prefetch_factor if self.num_workers and not self.pin_memory else None
        self._source.start_from(self._epoch, json.loads(self._resume or "null"))
        if self.num_workers:
            _import_once_for_all_workers()
            # Listing, counting and loading the kernels are then done once, and not by each worker.
            with self._source.dataset.open(self._epoch, json.loads(self._resume or "null"), workers=self.num_workers):
                pass
        return self._deliver(super().__iter__(), self._epoch)

    def _deliver(self, deliveries: Iterator[Any], epoch: int) -> Iterator[Any]:
        receiver = Receiver()
        for batch, position, ends_epoch in deliveries:
            self._position, self._resume = position, None
            if ends_epoch:  # a trainer that knows the length never asks for more
                self._epoch = epoch + 1
            yield as_tensors(receiver.unpack(batch)) if type(batch) is Parcel else batch
        self._epoch, self._resume = epoch + 1, None
