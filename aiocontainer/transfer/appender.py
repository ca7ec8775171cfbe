"""The life cycle of a writer that only appends."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from ..errors import UsageError, located
from ..runtime.buffers import Buffer, byte_view
from ..runtime.limits import Limits
from ..runtime.tasks import in_thread
from ..storage.base import WriteMode
from ..storage.store import Destination
from .handle import Handle
from .output import Output, Piece


class Appender(Handle):
    """Takes one write at a time, and commits on a clean exit, after the pieces that `trailer` returns."""

    def __init__(
        self,
        dest: Destination,
        mode: WriteMode,
        trailer: Callable[[], Iterable[Piece]],
        limits: Limits | None,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        super().__init__(limits, storage_options)
        self._dest, self._mode, self._trailer = dest, mode, trailer
        self._output: Output | None = None
        self._turn = asyncio.Lock()
        self._closed = False

    @property
    def closed(self) -> bool:
        return self._closed

    @asynccontextmanager
    async def _writing(self) -> AsyncIterator[Output]:
        output = self._opened(self._output)
        try:
            async with self._turn:
                output.check()
                with located(output.name):
                    yield output
        except asyncio.CancelledError as error:  # the caller cannot know how much of it was written
            output.fail(error)
            raise

    async def _open(self) -> None:
        self._output = await self._session.create(self._dest, self._mode)

    async def _finish(self, error: BaseException | None) -> None:
        output, self._closed = self._opened(self._output), True
        if error is None and self._turn.locked():
            error = UsageError("the writer was closed while a write was still running", source=output.name)
            await output.abort(error)
            raise error
        await (output.commit(self._trailer()) if error is None else output.abort(error))


async def listed[T](items: Iterable[T]) -> list[T]:
    """Any iterable but a collection may block, so it is advanced in a thread."""
    return list(items) if isinstance(items, Collection) else await in_thread(lambda: list(items))


async def byte_views(buffers: list[Buffer]) -> list[memoryview]:
    """`byte_view` of each, in a thread unless that is sure to be quick."""
    if len(buffers) == 1 and is_contiguous(buffers[0]):
        return [byte_view(buffers[0])]
    return await in_thread(lambda: [byte_view(buffer) for buffer in buffers])


def is_contiguous(buffer: Any) -> bool:
    return bool(getattr(getattr(buffer, "flags", buffer), "c_contiguous", True))
