"""`ArchiveWriter`: what torch's PyTorchStreamWriter does, for any destination."""

from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping
from contextlib import aclosing
from typing import Any

from ..errors import UsageError, located
from ..runtime.buffers import Buffer, byte_view, is_buffer
from ..runtime.limits import Limits
from ..runtime.tasks import in_thread
from ..storage.base import WriteMode
from ..storage.store import Destination
from ..transfer.appender import Appender, is_contiguous
from ..transfer.output import Output
from .encoder import Encoder, OpenRecord, default_archive_name
from .identity import ID_RECORD, MetadataHook, report

type RecordData = Buffer | AsyncIterable[Buffer] | Iterable[Buffer]

_DEFAULT_LEVEL = 6


class ArchiveWriter(Appender):
    """Writes named records into the ZIP container of `torch.save`, without seeking.

    Leaving `async with` cleanly commits. After an error or a cancellation nothing is published, even if the
    error was caught. A buffer may be changed once the call that was given it has returned.

    Args:
        dest: A path, URL, binary file object, write callback or `Sink`.
        alignment: Every payload starts at a multiple of this.
        archive_name: The folder that holds the records. By default the file's stem, or `archive`.
        version: The container version to record.
        metadata_hook: Called with `pytorch.stream.writer.metadata` and its details after the commit.
        overwrite: If false, fail with `FileExistsError` rather than replace anything.
        durable: If false, skip the syncs of a local file.
        size_hint: The expected size, from which S3's parts are sized.
    """

    def __init__(
        self,
        dest: Destination,
        *,
        alignment: int = 64,
        archive_name: str | None = None,
        version: int = 3,
        metadata_hook: MetadataHook | None = None,
        overwrite: bool = True,
        durable: bool = True,
        size_hint: int | None = None,
        limits: Limits | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        name = default_archive_name(dest) if archive_name is None else archive_name
        self._encoder = Encoder(name, alignment=alignment, version=version)
        self._hook = metadata_hook
        super().__init__(dest, WriteMode(overwrite, durable, size_hint), self._encoder.finish, limits, storage_options)

    @property
    def names(self) -> list[str]:
        """The records written so far, in order. After closing, also those that the writer adds."""
        return list(self._encoder.entries)

    @property
    def serialization_id(self) -> str:
        """The id of the content, which is known once the writer has closed."""
        if self._encoder.serialization_id is None:
            raise UsageError("the serialization id is known only after the writer has closed")
        return self._encoder.serialization_id

    async def write(
        self, name: str, data: RecordData, *, compress: bool | int = False, size: int | None = None
    ) -> None:
        """Write one record from a buffer, or from an iterable or async iterable of buffers.

        `compress` deflates it, and may be a level from 1 to 9. `size` is an iterable's length in bytes, if
        known. A repeated name is refused, and the writer stays usable.
        """
        if is_buffer(data):
            return await self.write_many([(name, data)], compress=compress)  # type: ignore[list-item]
        if isinstance(data, str) or not isinstance(data, AsyncIterable | Iterable):
            raise UsageError(f"expected a buffer or an iterable of them, not {type(data).__name__}", record=name)
        output, level = self._opened(self._output), _level(compress)
        async with self._turn:
            output.check()
            if name == ID_RECORD:
                return
            with located(output.name):
                self._encoder.check_name(name)
                try:
                    await self._write_chunks(output, name, data, size, level)
                except BaseException as error:
                    output.fail(error)
                    raise

    async def write_many(
        self, records: Mapping[str, Buffer] | Iterable[tuple[str, Buffer]], *, compress: bool | int = False
    ) -> None:
        """Write several records in one go. If a name is refused, none of them is written."""
        output, level = self._opened(self._output), _level(compress)
        pairs = list(records.items() if isinstance(records, Mapping) else records)
        async with self._turn:
            output.check()
            with located(output.name):
                quick = len(pairs) == 1 and is_contiguous(pairs[0][1])
                views = self._checked(pairs) if quick else await in_thread(self._checked, pairs)
                size = sum(len(view) + 128 for view in views.values())
                await output.write(self._encoder.records(views.items(), level), size)

    def _checked(self, pairs: list[tuple[str, Buffer]]) -> dict[str, memoryview]:
        views = {}
        for name, data in pairs:
            self._encoder.check_name(name)
            if name in views:
                raise UsageError("the name is given twice", record=name)
            if name != ID_RECORD:
                views[name] = byte_view(data)
        return views

    async def _write_chunks(
        self,
        output: Output,
        name: str,
        data: AsyncIterable[Any] | Iterable[Any],
        size: int | None,
        level: int | None,
    ) -> None:
        record = None
        async with aclosing(_views(data)) as chunks:
            async for chunk in chunks:
                # The header must say whether the record is empty, so it waits for the first byte.
                record = record or OpenRecord(self._encoder, name, size, level)
                await output.write(record.add(chunk), len(chunk))
        record = record or OpenRecord(self._encoder, name, size or 0)
        await output.write(record.close(), 0)

    async def _finish(self, error: BaseException | None) -> None:
        await super()._finish(error)
        if error is None:
            report(self._hook, "writer", self.serialization_id, self._encoder.archive_name, self._encoder.size)


def _level(compress: bool | int) -> int | None:
    if not 0 <= compress <= 9:
        raise UsageError(f"compress is a bool or a level from 1 to 9, not {compress}")
    return _DEFAULT_LEVEL if compress is True else compress or None


async def _views(data: AsyncIterable[Any] | Iterable[Any]) -> AsyncGenerator[memoryview]:
    """The chunks that are not empty. A plain iterable may block, so it is advanced in a thread."""
    if isinstance(data, AsyncIterable):
        async for chunk in data:
            if view := byte_view(chunk):
                yield view
    else:
        views = filter(None, map(byte_view, data))
        while found := await in_thread(next, views, None):
            yield found
