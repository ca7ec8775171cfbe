"""What the one restore path and the one save path need from a format."""

import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...archive.archive import Archive
from ...arrays.payloads import Payload
from ...runtime.buffers import slices
from ...runtime.collector import build_in_thread
from ...runtime.limits import Lane, MiB
from ...runtime.progress import Progress
from ...transfer.input import Input
from ...transfer.output import Piece
from ...transfer.plan import Deliver, Span, Target
from ..nodes import StorageRef

#: About what one tensor takes in a pickle or header.
ITEM_SIZE = 50


class Extent(NamedTuple):
    offset: int
    size: int


class Partial(NamedTuple):
    """Ranges of one storage. `deliver` takes positions within the storage, and may be given more than these."""

    storage: StorageRef
    ranges: list[tuple[int, int]]
    deliver: Deliver
    #: Whether the caller asked for slices, and so would rather leave them unverified than fetch the rest.
    sliced: bool

    def spans(self, offset: int, block: int = 1) -> list[Span]:
        """For a storage at `offset` in its file: the ranges, widened to whole blocks and merged."""
        merged: list[list[int]] = []
        for start, end in sorted(self.ranges):
            start, end = start - start % block, min(end + -end % block, self.storage.nbytes)
            if merged and start <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        return [Span(offset + start, end - start, self._from(start)) for start, end in merged]

    def _from(self, start: int) -> Deliver:
        return lambda position, data: self.deliver(start + position, data)


class TensorFile(ABC):
    """An open file that holds storages."""

    big_endian = False

    def __init__(self, source: Input) -> None:
        self.source = source

    @abstractmethod
    def has_checksum(self, storage: StorageRef) -> bool: ...

    @abstractmethod
    async def read(
        self,
        whole: Sequence[tuple[Any, Target]],
        partial: Sequence[Partial],
        progress: Progress,
        lane: Lane,
    ) -> list[StorageRef]:
        """Read `whole` storages, given by their places, and parts. Return those of the latter left unchecked."""


class FlatFile(TensorFile):
    """A file with no checksums, in which a storage's `place` is an `Extent`."""

    def has_checksum(self, storage: StorageRef) -> bool:
        return False

    async def read(
        self,
        whole: Sequence[tuple[Any, Target]],
        partial: Sequence[Partial],
        progress: Progress,
        lane: Lane,
    ) -> list[StorageRef]:
        def plan() -> list[Span]:
            spans = [Span(place.offset, place.size, target) for place, target in whole]
            spans += [span for part in partial for span in part.spans(part.storage.place.offset)]
            return sorted((span for span in spans if span.size), key=lambda span: span.offset)

        spans = await build_in_thread(plan, items=math.inf if partial else len(whole))
        await self.source.fetch(spans, checksum=False, progress=progress, lane=lane)
        return []


@dataclass
class Contents:
    """An open checkpoint. Its tree has a `TensorRef` for each tensor."""

    name: str
    format: str
    tree: Any
    storages: list[StorageRef]
    metadata: dict[str, Any] = field(default_factory=dict)
    #: The ZIP files that hold the storages.
    archives: list[Archive] = field(default_factory=list)
    #: For `build_in_thread`: about how many tensors' worth of work the tree is.
    items: float = math.inf
    #: For a format that opens its files late: makes sure that they hold the storages, before those get memory.
    confirm_sizes: Callable[[], Awaitable[None]] | None = None


@dataclass
class Draft:
    """A file ready to be written. Until then its `payloads` may be swapped for copies."""

    payloads: list[Payload]
    encode: Callable[[list[Payload]], Iterator[Piece]]
    size_bound: int

    @classmethod
    def of_bytes(cls, data: bytes) -> Draft:
        return cls([], lambda _: slices(memoryview(data), MiB), len(data))
