"""Worker threads and background tasks that never outlive the call that started them.

Tasks are plain asyncio tasks rather than a task group's, so that a reader may be opened in one task and
closed in another, and a failed read-ahead never cancels the caller's own code.
"""

import asyncio
import inspect
import math
import os
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Iterator
from typing import Any, Self

import anyio
import anyio.to_thread

CORES = os.process_cpu_count() or 1


async def in_thread[*Args, T](function: Callable[[*Args], T], *args: *Args, abandon: bool = False) -> T:
    """Run `function` in a worker thread. Unless `abandon` is set, cancellation waits until it returns."""
    # `Limits` bounds our threads; the default limiter belongs to the application.
    unbounded = anyio.CapacityLimiter(math.inf)
    return await anyio.to_thread.run_sync(function, *args, abandon_on_cancel=abandon, limiter=unbounded)


def sharing_the_gil[T](items: Iterable[T]) -> Iterator[T]:
    """For a worker's long loop of torch calls. Each frees the GIL so briefly that the event loop misses it."""
    for count, item in enumerate(items, 1):
        yield item
        if not count % 256:
            time.sleep(1e-4)


async def resolved(result: Any) -> Any:
    """The result of a caller's function, which may be async."""
    return await result if inspect.isawaitable(result) else result


async def _outlast(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Wait for `tasks` through any cancellation, which is then raised."""
    cancelled = None
    with anyio.CancelScope(shield=True):
        while not all(task.done() for task in tasks):
            try:
                await asyncio.wait(tasks)
            except asyncio.CancelledError as error:  # Task.cancel() goes through anyio's shield
                cancelled = error
    if cancelled:
        raise cancelled


async def shielded[T](work: Awaitable[T]) -> T:
    """Run `work` to its end even if the caller is cancelled. It must bound its own time."""
    task = asyncio.ensure_future(work)
    try:
        await _outlast([task])
    finally:
        if task.done() and not task.cancelled():
            task.exception()  # when cancellation wins, this error is not a forgotten one
    return task.result()


class Tasks:
    """A set of tasks in which the first failure cancels the rest, and is kept for `check` and `join`."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()
        self._failure: BaseException | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def start[T](self, work: Coroutine[Any, Any, T], cleanup: Callable[[], object] | None = None) -> asyncio.Task[T]:
        """Start `work`. `cleanup` runs when it ends, even if it is cancelled before its first step."""

        def ended(task: asyncio.Task[T]) -> None:
            self._running.discard(task)
            if not task.cancelled() and task.exception() and self._failure is None:
                self._failure = task.exception()
                self._cancel()
            if cleanup:
                cleanup()

        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(ended)
        return task

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    async def wait_until_below(self, count: int) -> None:
        while len(self._running) >= count:
            await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
        self.check()

    async def join(self) -> None:
        await self._drain()
        self.check()

    async def aclose(self) -> None:
        """Cancel what still runs and wait until it has stopped."""
        if self._running:
            self._cancel()
            await shielded(self._drain())

    async def _drain(self) -> None:
        while self._running:
            await asyncio.wait(self._running)

    def _cancel(self) -> None:
        for task in self._running:
            task.cancel()


async def gather[T](jobs: Iterable[Coroutine[Any, Any, T]], at_once: int) -> list[T]:
    """Run `jobs`, which should be lazy, a few at a time. The first failure stops all and is raised bare."""
    started = []
    async with Tasks() as tasks:
        for job in jobs:
            started.append(tasks.start(job))
            await tasks.wait_until_below(at_once)
        await tasks.join()
    return [task.result() for task in started]


async def open_in_thread[T](opener: Callable[[], T], closer: Callable[[T], Awaitable[object]]) -> T:
    """Like `in_thread`, but what was opened for a caller who has since been cancelled is closed."""
    opened: list[T] = []
    try:
        await in_thread(lambda: opened.append(opener()))
    except BaseException:
        if opened:
            await shielded(closer(opened[0]))
        raise
    return opened[0]
