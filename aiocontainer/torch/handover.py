"""Carries batches from a DataLoader's workers to its process, through a few files in memory that are used in turn.

torch's own way makes new shared memory for each tensor and sends bytes through a pipe, at a fifth of the speed.
"""

import os
import pickle
import tempfile
from contextlib import suppress
from multiprocessing.reduction import DupFd
from typing import IO, Any, NamedTuple

import torch

from ..runtime import libc


class _Slot:
    """Its descriptor travels with it, and is closed when it dies."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def new(cls) -> _Slot:
        with suppress(OSError):
            return cls(libc.file_in_memory())
        with tempfile.TemporaryFile() as file:
            return cls(os.dup(file.fileno()))

    def open(self, mode: str) -> IO[bytes]:
        os.lseek(self.descriptor, 0, os.SEEK_SET)
        return open(self.descriptor, mode, closefd=False)

    def __reduce__(self) -> tuple[object, ...]:
        return _received, (DupFd(self.descriptor),)

    def __del__(self) -> None:
        os.close(self.descriptor)


def _received(duplicate: Any) -> _Slot:
    return _Slot(duplicate.detach())


class Parcel(NamedTuple):
    worker: int
    number: int
    #: Only on its first use.
    slot: _Slot | None
    #: Those that `map` made, which go torch's way.
    tensors: list[torch.Tensor]


class _Packer(pickle.Pickler):
    tensors: list[torch.Tensor]

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        self.tensors.append(value)
        return len(self.tensors) - 1


class _Unpacker(pickle.Unpickler):
    tensors: list[torch.Tensor]

    def persistent_load(self, number: int) -> torch.Tensor:
        return self.tensors[number]


class Sender:
    """A worker's end, for one pass."""

    def __init__(self, prefetch_factor: int) -> None:
        # torch asks for the next batch just before it hands one out, so one more than that many can be unread.
        self._slots, self._sent = [_Slot.new() for _ in range(prefetch_factor + 1)], 0

    def pack(self, batch: Any) -> Parcel:
        slot = self._slots[number := self._sent % len(self._slots)]
        with slot.open("wb") as file:
            packer = _Packer(file, protocol=5)
            packer.tensors = []
            packer.dump(batch)
        self._sent += 1
        return Parcel(os.getpid(), number, slot if self._sent <= len(self._slots) else None, packer.tensors)


class Receiver:
    """The other end of all workers, for one pass. What it unpickles comes from them, and never from a file."""

    def __init__(self) -> None:
        self._slots: dict[tuple[int, int], _Slot] = {}

    def unpack(self, parcel: Parcel) -> Any:
        if parcel.slot:
            self._slots[parcel[:2]] = parcel.slot
        with self._slots[parcel[:2]].open("rb") as file:
            unpacker = _Unpacker(file)
            unpacker.tensors = parcel.tensors
            return unpacker.load()
