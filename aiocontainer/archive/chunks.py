"""A record in chunks of the caller's size."""

from collections.abc import AsyncGenerator, Callable
from typing import Self

import numpy as np

from ..errors import UsageError
from ..runtime.buffers import Buffer, ByteArray, aligned_empty, byte_view, copy_bytes
from ..runtime.limits import MiB
from ..runtime.tasks import in_thread, shielded


class Chunks:
    """Yields a record as uint8 arrays while the next reads are in flight. Its reader owns those reads.

    A wrong CRC is raised before the last chunk.
    """

    def __init__(
        self,
        windows: AsyncGenerator[memoryview],
        size: int,
        chunk_size: int,
        ended: Callable[[Chunks], object],
    ) -> None:
        self._windows, self._remaining, self._chunk_size, self._ended = windows, size, chunk_size, ended
        self._window = memoryview(b"")
        self._stopped = self._waiting = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ByteArray:
        size = min(self._chunk_size, self._remaining)
        if not size:
            await self.aclose()
            raise StopAsyncIteration
        await self._advance()
        if len(self._window) >= size:
            return np.frombuffer(self._take(size), np.uint8)
        chunk = aligned_empty(size)
        await self.read_into(chunk)
        return chunk

    async def read_into(self, out: Buffer) -> int:
        """Put the next chunk, or as much of it as fits, in `out`. Return its length, which is 0 at the end."""
        room = byte_view(out, writable=True)[: min(self._chunk_size, self._remaining)]
        if self._remaining and not room:
            raise UsageError("the buffer to fill is empty")
        count = len(room)
        try:
            while room:
                await self._advance()
                data = self._take(min(len(room), len(self._window)))
                if len(data) > MiB:
                    await in_thread(copy_bytes, room[: len(data)], data)
                else:
                    room[: len(data)] = data
                room = room[len(data) :]
        except BaseException:
            await self.aclose()
            raise
        return count

    async def aclose(self) -> None:
        """Stop reading ahead. Leaving the reader does this too."""
        if not self._stopped:
            self._stopped = True
            self._ended(self)
            if not self._waiting:  # else closing the source ends it, in the task that waits for it
                await shielded(self._windows.aclose())

    async def _advance(self) -> None:
        if self._stopped:
            raise UsageError("these chunks were closed, failed or were cancelled before their end")
        if not self._window:
            try:
                self._waiting = True
                self._window = await anext(self._windows)
            except BaseException:
                self._stopped = True  # the error has ended the generator
                raise
            finally:
                self._waiting = False

    def _take(self, size: int) -> memoryview:
        data, self._window = self._window[:size], self._window[size:]
        self._remaining -= size
        return data
