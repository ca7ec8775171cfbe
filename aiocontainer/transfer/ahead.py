"""Reads in order, with the next ones already in flight."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from typing import Self

from ..errors import UsageError
from ..runtime.limits import Lane, Limits
from ..runtime.tasks import Tasks, in_thread

#: The memory that a read's result takes, and the read itself, which draws on the lane it is given.
type Job[T] = tuple[int, Callable[[Lane], Awaitable[T]]]


def threaded[T](work: Callable[[], T]) -> Job[T]:
    """A job of CPU work, whose results only the depth bounds."""
    return 0, lambda _: in_thread(work)


async def _each[T](jobs: Iterable[Job[T]]) -> AsyncGenerator[Job[T]]:
    for job in jobs:
        yield job


class ReadAhead[T]:
    """Yields the results of `jobs` in order. An error is raised in its turn, after the results before it.

    Cancelling a wait for the next result loses nothing.
    """

    def __init__(self, jobs: Iterable[Job[T]] | AsyncGenerator[Job[T]], limits: Limits, depth: int) -> None:
        self._jobs = _each(jobs) if isinstance(jobs, Iterable) else jobs
        # Lanes of its own: results that wait here must not starve the reads that would free them.
        self._results, self._reads = Lane(limits), Lane(limits)
        self._room = asyncio.Semaphore(depth)
        self._pending: deque[tuple[int, asyncio.Task[T | Exception]]] = deque()
        self._changed = asyncio.Event()
        self._tasks = Tasks()
        self._feeder: asyncio.Task[None] | None = None
        self._last_error: Exception | None = None
        self._closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    def start(self) -> None:
        """Begin before the first result is asked for."""
        if self._feeder is None and not self._closed:
            self._feeder = self._tasks.start(self._feed(), self._changed.set)

    async def __anext__(self) -> T:
        self.start()
        while not (self._pending and self._pending[0][1].done()):
            if self._closed or (not self._pending and self._feeder and self._feeder.done()):
                self._tasks.check()
                error, self._last_error = self._last_error, None
                raise error or StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
            if self._closed:
                raise UsageError("the reader is closed")
        memory, task = self._pending.popleft()
        self._results.memory.give_back(memory)
        self._room.release()
        result = task.result()
        if isinstance(result, Exception):
            await self.aclose()
            raise result
        return result

    async def aclose(self) -> None:
        self._closed = True
        try:
            await self._tasks.aclose()
        finally:
            self._last_error = None
            while self._pending:
                self._results.memory.give_back(self._pending.pop()[0])

    async def _feed(self) -> None:
        try:
            async with aclosing(self._jobs):
                await self._room.acquire()
                async for memory, read in self._jobs:
                    await self._results.memory.take(memory)
                    self._pending.append((memory, self._tasks.start(self._outcome(read), self._changed.set)))
                    del read  # it may hold its input
                    await self._room.acquire()
        except Exception as error:
            self._last_error = error

    async def _outcome(self, read: Callable[[Lane], Awaitable[T]]) -> T | Exception:
        try:
            return await read(self._reads)
        except Exception as error:
            return error
