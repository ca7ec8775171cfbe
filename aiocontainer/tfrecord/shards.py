"""Writes records to a row of files."""

import itertools
import string
from typing import Unpack

from ..errors import ContainerError, ExistingFileError, UsageError
from ..runtime.tasks import shielded
from ..storage.names import as_text, base_name, display_name, parent
from ..storage.store import Path
from . import index
from .writer import FileOptions, Framed, RecordFile, RecordWriter


class ShardedTFRecordWriter(RecordWriter):
    """Like `TFRecordWriter`, but starts a new file when one is full. Each appears whole, when it is full.

    It refuses to start where shards of that pattern exist, and after an error it removes those that it wrote.
    With `overwrite=True` it replaces them one by one instead, and at its end removes the old ones beyond its last.

    Args:
        pattern: A path or URL with a field for the shard's number in its name, as in `train-{:05d}.tfrecord`.
        max_records: In one file.
        max_bytes: In one file, before compression. A larger record gets a file of its own.
        options: As for `TFRecordWriter`.
    """

    def __init__(
        self,
        pattern: Path,
        *,
        max_records: int | None = None,
        max_bytes: int | None = None,
        **options: Unpack[FileOptions],
    ) -> None:
        super().__init__(FileOptions(overwrite=False) | options)
        text = as_text(pattern) or ""
        self._folder, self._name = parent(text), base_name(text)
        try:
            [field] = [field for _, field, _, _ in string.Formatter().parse(self._name) if field is not None]
            usable = field in ("", "0", "shard") and self._name_of(0) != self._name_of(1)
        except ValueError:
            usable = False
        if not usable:
            raise UsageError(
                "the name needs one field for a number, as in train-{:05d}.tfrecord", source=display_name(text)
            )
        if min((most for most in (max_records, max_bytes) if most is not None), default=0) < 1:
            raise UsageError("give a positive max_records, max_bytes or both")
        self._max_records, self._max_bytes = max_records or 1 << 62, max_bytes or 1 << 62
        #: The locations of the files that are complete.
        self.files: list[str] = []
        self._next = RecordFile(self._session, self.location_of(0), self._options)
        self._file: RecordFile | None = None
        self._old: list[str] = []

    def _name_of(self, number: int) -> str:
        return self._name.format(number, shard=number)

    def location_of(self, number: int) -> str:
        return self._folder + self._name_of(number)

    async def _open(self) -> None:
        store = await self._session.stores.of(self._folder)
        await store.make_folder(self._folder or ".")
        present = set(await store.list(self._folder or "."))
        self._old = list(itertools.takewhile(present.__contains__, map(self._name_of, itertools.count())))
        if self._old and not self._options["overwrite"]:
            raise ExistingFileError(
                "shards exist; pass overwrite=True", source=display_name(self._folder + self._old[0])
            )
        self._begin()

    async def _store(self, framed: Framed) -> None:
        pieces, bounds = framed
        while len(bounds) > 1:
            file = await self._current()
            fitting = int(bounds.searchsorted(bounds[0] + self._max_bytes - file.size, "right")) - 1
            count = max(min(fitting, self._max_records - file.count), 0 if file.count else 1)
            if count > 0:
                part = pieces if len(pieces) > 1 else [pieces[0][bounds[0] : bounds[count]]]
                await file.write(Framed(part, bounds[: count + 1]))
                bounds = bounds[count:]
            if len(bounds) > 1:
                await self._commit(file)

    async def _current(self) -> RecordFile:
        if self._file is None:
            await self._next.open()
            self._file = self._next
        return self._file

    async def _commit(self, file: RecordFile) -> None:
        try:
            await file.commit()
        finally:
            if file.output.committed:
                self.files.append(self.location_of(len(self.files)))
        self._file = None
        self._next = RecordFile(self._session, self.location_of(len(self.files)), self._options)

    async def _finish(self, error: BaseException | None) -> None:
        try:
            if error is None:
                await self._drain_last()
                await self._commit(await self._current())
        except BaseException as failure:
            await shielded(self._undo(failure))
            raise
        finally:
            self._end()
        if error:
            return await shielded(self._undo(error))
        await self._remove([self._folder + name for name in self._old[len(self.files) :]])

    async def _undo(self, cause: BaseException) -> None:
        if self._file:
            await self._file.output.abort(cause)
        if self._old:
            cause.add_note(f"the first {len(self.files)} shards are new, and any after them are the old ones")
            return
        try:
            await self._remove(self.files)
        except ContainerError as error:
            cause.add_note(f"removing the shards failed too: {error}")

    async def _remove(self, files: list[str]) -> None:
        """From the last one back, so that any that remain are found by the next writer."""
        store = await self._session.stores.of(self._folder)
        while files:
            if self._options.get("index"):
                await store.delete(index.beside(files[-1])[0])
            await store.delete(files[-1])
            files.pop()
