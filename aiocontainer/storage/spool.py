"""Gives a forward-only source random access, through a nameless temporary file."""

import tempfile
from contextlib import suppress
from functools import partial
from typing import IO

from ..errors import LimitError, os_errors
from ..runtime.limits import MiB
from ..runtime.tasks import in_thread, open_in_thread, shielded
from .base import ForwardSource
from .file import FileSource
from .options import StorageOptions


async def _close(file: IO[bytes]) -> None:
    await in_thread(file.close)


async def spool(source: ForwardSource, options: StorageOptions) -> FileSource:
    """Read `source` to its end, and close it."""
    where = f"the temporary copy of {source.name}"
    file: IO[bytes] | None = None
    try:
        try:
            with os_errors(where):
                file = await open_in_thread(lambda: tempfile.TemporaryFile(dir=options.spool_dir), _close)  # noqa: SIM115
            await _copy(source, file, where, options.spool_limit)
        finally:
            await shielded(source.aclose())
        return await in_thread(partial(FileSource, file, source.name, owned=True))
    except BaseException:
        if file:
            with suppress(OSError):
                await shielded(_close(file))
        raise


async def _copy(source: ForwardSource, file: IO[bytes], where: str, limit: int) -> None:
    def write(*chunks: bytearray | bytes | memoryview) -> None:
        with os_errors(where):
            file.writelines(chunks)
            file.flush()

    gathered, size = bytearray(), 0
    while chunk := await source.next_chunk():
        size += len(chunk)
        if size > limit:
            reason = f"it must be copied to disk to be read, and is longer than spool_limit={limit} bytes"
            raise LimitError(reason, source=source.name)
        if len(gathered) + len(chunk) < MiB:
            gathered += chunk
        else:
            await in_thread(write, gathered, chunk)
            gathered.clear()
    await in_thread(write, gathered)
