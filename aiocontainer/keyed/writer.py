"""`KeyedWriter`: what the PyTorchFileWriter of late 2018 did, for any destination."""

from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any

from ..errors import UsageError
from ..runtime.buffers import Buffer
from ..runtime.collector import build_in_thread
from ..runtime.limits import Limits
from ..storage.base import WriteMode
from ..storage.store import Destination
from ..transfer.appender import Appender, byte_views, listed
from . import layout


class KeyedWriter(Appender):
    """Writes unnamed records, without seeking, and returns the key of each.

    Leaving `async with` cleanly commits. After a failed or cancelled write nothing is published, even if the
    error was caught. A buffer may be changed once the call that was given it has returned.

    Args:
        dest: A path, URL, binary file object, write callback or `Sink`.
        overwrite: If false, fail with `FileExistsError` rather than replace anything.
        durable: If false, skip the syncs of a local file.
        size_hint: The expected size, from which S3's parts are sized.
    """

    def __init__(
        self,
        dest: Destination,
        *,
        overwrite: bool = True,
        durable: bool = True,
        size_hint: int | None = None,
        limits: Limits | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(dest, WriteMode(overwrite, durable, size_hint), self._footer, limits, storage_options)
        self._size = self._last_key = layout.BLOCK

    @property
    def size(self) -> int:
        """The file's size so far, which is the next record's key. After closing it includes the footer."""
        return self._size

    async def write(self, data: Buffer) -> int:
        """Write one record and return its key."""
        return (await self.write_many([data]))[0]

    async def write_many(self, records: Iterable[Buffer]) -> list[int]:
        """Write several records in one go and return their keys."""
        async with self._writing() as output:
            views = await byte_views(await listed(records))
            keys = await build_in_thread(lambda: [self._advance(len(view)) for view in views], items=len(views))
            if keys:
                await output.write(layout.records(views), self._size - keys[0])
            return keys

    async def write_chunks(self, chunks: AsyncIterable[Buffer], size: int) -> int:
        """Write one record of `size` bytes, which its header needs first, as they arrive. Return its key."""
        if size < 0:
            raise UsageError(f"size cannot be {size}")
        async with self._writing() as output:
            try:
                await output.write([layout.record_header(size)], 0)
                key, missing = self._advance(size), size
                async for chunk in chunks:
                    views = await byte_views([chunk])
                    if (missing := missing - len(views[0])) < 0:
                        break
                    await output.write(views, len(views[0]))
                if missing:
                    raise UsageError(f"the chunks hold {'fewer' if missing > 0 else 'more'} bytes than size={size}")
                await output.write([layout.padding(size)], 0)
            except BaseException as error:
                output.fail(error)
                raise
            return key

    def _advance(self, size: int) -> int:
        self._last_key, self._size = self._size, layout.key_after(self._size, size)
        return self._last_key

    def _footer(self) -> list[bytes]:
        self._size += layout.BLOCK
        return [layout.footer(self._last_key)]

    async def _open(self) -> None:
        await super()._open()
        output = self._opened(self._output)
        try:
            await output.write([layout.HEADER], 0)
        except BaseException as error:
            await output.abort(error)
            raise
