"""What a user's source or sink must offer, and the richer forms that the transfer layer drives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

from ..errors import TruncatedError, UsageError
from ..runtime.limits import KiB, Limits, MiB
from .names import display_name

type ReadAt = Callable[[int, memoryview], None]


@runtime_checkable
class Source(Protocol):
    """Random access to bytes. Reads may run concurrently."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    async def read_into(self, offset: int, out: memoryview) -> object:
        """Fill all of `out` from `offset`, or raise."""


@runtime_checkable
class Sink(Protocol):
    """Takes bytes in order, one call at a time. Ends with `commit`, or with `abort` after any failure."""

    async def write(self, data: memoryview) -> int | None:
        """Take `data`, which is valid until this returns. Return `None` for all of it, or a count."""

    async def commit(self) -> None: ...

    async def abort(self) -> None: ...


class Probe(NamedTuple):
    """What to fetch with the request that opens a remote file, and whether a local one must spare descriptors."""

    head_first: bool = False
    size: int = 256 * KiB
    one_of_many: bool = False


TAIL = Probe()


class OpenSource:
    name: str
    #: With the name and size, it tells this content from any other. `None` if nothing does.
    version: str | None = None
    #: Whether bytes may be added while it is read.
    growing = False

    async def refresh(self, follow: bool) -> None:
        """Take note of what was added. A server is asked only with `follow`."""

    async def aclose(self) -> None:
        """Release what opening took."""

    def ended_early(self, offset: int) -> TruncatedError:
        return TruncatedError("the data ends here, but more was expected", source=self.name, offset=offset)


class AsyncSource(OpenSource, ABC):
    """Random access through the event loop."""

    size: int
    #: Whether a read goes through a temporary one, which the budget must cover.
    copies = False

    @abstractmethod
    async def read(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fill `buffers` from one range, which lies within `size`."""


class LocalSource(OpenSource, ABC):
    """Random access from worker threads, so that I/O and checksum share one hop."""

    size: int

    @abstractmethod
    def read_at(self, offset: int, out: memoryview) -> None:
        """Fill `out` from one range, which lies within `size`."""

    def reader(self, start: int, size: int) -> AbstractContextManager[ReadAt]:
        """The quickest `read_at` for going through this range in order, once."""
        return nullcontext(self.read_at)

    def read_if_at_hand(self, offset: int, buffers: Sequence[memoryview]) -> bool:
        """Fill `buffers` from one range only if that takes no waiting, so that the loop may do it."""
        return False

    def check_unchanged(self) -> None:
        """Raise `SourceChangedError` if the bytes may differ from those at opening."""


type RangeSource = AsyncSource | LocalSource


class ForwardSource(OpenSource, ABC):
    """An open source that can be read only once, from start to end."""

    #: Its size, if a server has announced that.
    promised: int | None = None

    @abstractmethod
    async def next_chunk(self) -> bytes | memoryview:
        """The next bytes, valid until the next call. Empty at the end."""


@dataclass(frozen=True)
class WriteMode:
    overwrite: bool = True
    durable: bool = True
    size_hint: int | None = None
    #: Write in place, so that readers see the file grow. `append` keeps what it holds.
    live: bool = False
    append: bool = False
    #: For a sink that buffers by itself.
    limits: Limits = field(default_factory=Limits)


class PartSink(ABC):
    """An open destination. It is given parts of exactly `part_size` bytes, and a shorter last one."""

    name: str
    part_size = 4 * MiB
    #: The most parts in flight. With 1 they arrive in order.
    parallelism = 1
    #: Whether bytes are seen before the commit. Such a sink takes parts of any size, and can `flush`.
    live = False

    async def flush(self) -> None:  # noqa: B027
        """Pass on what was written."""

    @abstractmethod
    async def write_part(self, offset: int, buffers: Sequence[memoryview]) -> None: ...

    @abstractmethod
    async def commit(self, size: int) -> None:
        """Publish the `size` bytes that were written."""

    @abstractmethod
    async def abort(self) -> None:
        """Leave nothing behind. Also called after a failed or cancelled `commit`."""


class Store(ABC):
    """The files behind one URL scheme."""

    can_list = True

    def names_a_folder(self, location: str) -> bool:
        """Whether its form alone says so."""
        return location.endswith("/") or "/" not in location.partition("://")[2]

    @abstractmethod
    async def open(self, location: str, probe: Probe = TAIL) -> RangeSource | ForwardSource:
        """Open a file that exists."""

    async def create(self, location: str, mode: WriteMode) -> PartSink:
        raise UsageError("this kind of location can only be read")

    async def list(self, folder: str) -> Sequence[str]:
        """The names of the files directly in `folder`. Empty if there is no such folder."""
        raise UsageError("this kind of location cannot be listed", source=display_name(folder))

    async def delete(self, location: str) -> None:
        """Remove a file, if it exists."""
        raise UsageError("this kind of location can only be read", source=display_name(location))

    async def make_folder(self, folder: str) -> None:  # noqa: B027
        """Object stores have no need to."""

    async def aclose(self) -> None:  # noqa: B027
        """Close its connections."""
