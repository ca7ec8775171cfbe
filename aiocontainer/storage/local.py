"""Local paths, which may also name pipes and devices."""

import io
import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from ..errors import os_errors
from ..runtime.tasks import in_thread, open_in_thread
from .base import TAIL, ForwardSource, LocalSource, PartSink, Probe, RangeSource, Store, WriteMode
from .file import FileSink, FileSource, ReopenedFile
from .objects import ForwardFile, file_object_sink


def _is_special(path: str) -> bool:
    try:
        return not stat.S_ISREG(os.stat(path).st_mode)
    except FileNotFoundError:
        return False


async def _close(source: LocalSource | None) -> None:
    if source:
        await source.aclose()


async def _abort(sink: PartSink | None) -> None:
    if sink:
        await sink.abort()


class LocalStore(Store):
    def names_a_folder(self, location: str) -> bool:
        return False

    async def open(self, location: str, probe: Probe = TAIL) -> RangeSource | ForwardSource:
        def open_regular() -> LocalSource | None:
            if _is_special(location):
                return None
            return (
                ReopenedFile(location) if probe.one_of_many else FileSource(io.FileIO(location), location, owned=True)
            )

        with os_errors(location):
            if source := await open_in_thread(open_regular, _close):
                return source
            # Opening a pipe waits for its other end, maybe for ever.
            return ForwardFile(await in_thread(io.FileIO, location, abandon=True), owned=True)

    async def create(self, location: str, mode: WriteMode) -> PartSink:
        def create_regular() -> PartSink | None:
            if _is_special(location):
                return None
            if not mode.live:
                return FileSink(location, mode)
            file = io.FileIO(location, "a" if mode.append else "w" if mode.overwrite else "x")
            return file_object_sink(file, owned=True, sync=mode.durable)

        with os_errors(location):
            if sink := await open_in_thread(create_regular, _abort):
                return sink
            # A rename would replace the pipe or device itself.
            file = await in_thread(partial(io.FileIO, location, "w"), abandon=True)
            return file_object_sink(file, owned=True)

    async def list(self, folder: str) -> Sequence[str]:
        def files() -> Sequence[str]:
            with os_errors(folder), suppress(FileNotFoundError), os.scandir(folder) as entries:
                return [entry.name for entry in entries if entry.is_file()]
            return []

        return await in_thread(files)

    async def delete(self, location: str) -> None:
        with os_errors(location), suppress(FileNotFoundError):
            await in_thread(os.unlink, location)

    async def make_folder(self, folder: str) -> None:
        with os_errors(folder):
            await in_thread(partial(os.makedirs, folder, exist_ok=True))
