"""Reuses buffers that are costly to make, such as pinned ones."""

from collections import defaultdict
from collections.abc import Callable

from ..runtime.limits import KiB
from ..runtime.tasks import in_thread

_SMALLEST = 256 * KiB


class Ring:
    """Holds no more buffers of a size than were once in use together, which `Limits` bounds."""

    def __init__(self, allocate: Callable[[int], memoryview]) -> None:
        self._allocate = allocate
        self._free: dict[int, list[memoryview]] = defaultdict(list)

    async def take(self, size: int) -> memoryview:
        """A buffer of at least `size` bytes."""
        size = max(_SMALLEST, 1 << (size - 1).bit_length())
        return self._free[size].pop() if self._free[size] else await in_thread(self._allocate, size)

    def give_back(self, buffer: memoryview) -> None:
        self._free[len(buffer)].append(buffer)
