"""A checkpoint's tensors one by one, in bounded memory."""

from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Self

from ..errors import UsageError
from ..runtime.limits import Lane, Limits, MiB
from ..runtime.tasks import in_thread
from ..transfer.ahead import ReadAhead
from .nodes import StorageRef, TensorRef

_BATCH = 8 * MiB
_MOST_IN_A_BATCH = 2048


class TensorStream:
    """Yields `(key, tensor)`. Its checkpoint owns the reads in flight, and stops them on closing."""

    def __init__(
        self,
        tensors: Callable[[], dict[str, Any]],
        read: Callable[[dict[str, Any], Lane], Awaitable[dict[str, Any]]],
        storages: Sequence[StorageRef],
        limits: Limits,
        ended: Callable[[TensorStream], object],
    ) -> None:
        self._tensors, self._read, self._storages, self._limits, self._ended = (
            tensors,
            read,
            storages,
            limits,
            ended,
        )
        self._ahead: ReadAhead[dict[str, Any]] | None = None
        self._ready: deque[tuple[str, Any]] = deque()
        self._stopped = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Any]:
        while not self._ready:
            if self._stopped:
                raise UsageError("this stream was closed or has failed")
            try:
                if self._ahead is None:
                    jobs = [(size, partial(self._read, batch)) for size, batch in await in_thread(self._batches)]
                    self._ahead = ReadAhead(jobs, self._limits, self._limits.concurrency)
                self._ready.extend((await anext(self._ahead)).items())
            except StopAsyncIteration:
                self._ended(self)
                raise
            except Exception:
                await self.aclose()
                raise
        return self._ready.popleft()

    async def aclose(self) -> None:
        """Stop reading ahead."""
        self._stopped = True
        self._ready.clear()
        self._ended(self)
        if self._ahead:
            await self._ahead.aclose()

    def _batches(self) -> list[tuple[int, dict[str, Any]]]:
        """Small neighbours go together, and so do the tensors of one storage, which is then read once."""
        users: dict[StorageRef | None, dict[str, Any]] = defaultdict(dict)
        for key, node in self._tensors().items():
            users[node.storage if type(node) is TensorRef else None][key] = node
        batches: list[tuple[int, dict[str, Any]]] = [(0, users.pop(None, {}))]
        for storage in filter(users.__contains__, self._storages):
            size = min(storage.nbytes, 2 * sum(ref.nbytes for ref in users[storage].values()))
            used, batch = batches[-1]
            if used + size > min(_BATCH, self._limits.memory // 4) or len(batch) >= _MOST_IN_A_BATCH:
                batches.append((size, users[storage]))
            else:
                batch.update(users[storage])
                batches[-1] = used + size, batch
        return batches
