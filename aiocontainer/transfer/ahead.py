"""Reads in order, with the next ones already in flight."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Generic, Self, TypeAlias, TypeVar

from ..errors import UsageError
from ..runtime.limits import Lane, Limits
from ..runtime.tasks import Tasks

T = TypeVar("T")

#: The memory that a read's result takes, and the read itself, which draws on the lane it is given.
Job: TypeAlias = tuple[int, Callable[[Lane], Awaitable[T]]]


class ReadAhead(Generic[T]):
    """Yields the results of `jobs` in order. An error is raised in its turn, after the results before it."""

    def __init__(self, jobs: Iterable[Job[T]], limits: Limits, depth: int) -> None:
        self._jobs, self._depth = iter(jobs), depth
        # Lanes of its own: results that wait here must not starve the reads that would free them.
        self._results, self._reads = Lane(limits), Lane(limits)
        self._next_job = next(self._jobs, None)
        self._pending: deque[tuple[int, asyncio.Task[T | Exception]]] = deque()
        self._tasks = Tasks()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        self._top_up()
        if not self._pending:
            raise StopAsyncIteration
        await asyncio.wait([self._pending[0][1]])
        if not self._pending:
            raise UsageError("the reader is closed")
        memory, task = self._pending.popleft()
        self._results.memory.give_back(memory)
        result = task.result()
        if isinstance(result, Exception):
            await self.aclose()
            raise result
        self._top_up()
        return result

    async def aclose(self) -> None:
        self._next_job = None
        while self._pending:
            self._results.memory.give_back(self._pending.pop()[0])
        await self._tasks.aclose()

    def _top_up(self) -> None:
        while self._next_job and len(self._pending) < self._depth:
            memory, read = self._next_job
            if not self._results.memory.try_take(memory):
                return
            self._pending.append((memory, self._tasks.start(self._outcome(read))))
            self._next_job = next(self._jobs, None)

    async def _outcome(self, read: Callable[[Lane], Awaitable[T]]) -> T | Exception:
        try:
            return await read(self._reads)
        except Exception as error:
            return error
