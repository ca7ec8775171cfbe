"""Local files: positional reads, and writes that appear whole or not at all."""

import errno
import fcntl
import io
import os
import stat
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import IO

from ..errors import SourceChangedError, os_errors
from ..runtime import libc
from ..runtime.limits import MiB
from ..runtime.tasks import in_thread
from . import partials
from .base import LocalSource, PartSink, ReadAt, WriteMode
from .direct import DirectReads

_MAX_BUFFERS_PER_CALL = 1024


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


class FileSource(LocalSource):
    """A regular file from byte `start` on. Construct it off the loop."""

    def __init__(self, file: IO[bytes], name: str, *, start: int = 0, owned: bool = False) -> None:
        self.name, self._file, self._start, self._owned = name, file, start, owned
        status = self._status()
        self.size, self.version = max(0, status.st_size - start), _version(status)
        self._direct = DirectReads() if owned and not start else None

    def read_at(self, offset: int, out: memoryview) -> None:
        while out:
            try:
                count = os.preadv(self._file.fileno(), [out], self._start + offset)
            except OSError:
                with os_errors(self.name):  # entered late: this is the hot path
                    raise
            if not count:
                raise self.ended_early(offset)
            offset, out = offset + count, out[count:]

    def reader(self, start: int, size: int) -> AbstractContextManager[ReadAt]:
        if self._direct is None:
            return super().reader(start, size)
        return self._direct.reader(self._file.fileno(), start, size, self.read_at)

    def read_if_at_hand(self, offset: int, buffers: Sequence[memoryview]) -> bool:
        try:
            for out in filter(None, buffers):
                if libc.read_cached(self._file.fileno(), self._start + offset, out) < len(out):
                    return False
                offset += len(out)
        except OSError:  # not cached, or the system cannot tell
            return False
        return True

    def check_unchanged(self) -> None:
        if not self.growing and _version(self._status()) != self.version:
            raise SourceChangedError("the file was changed while it was being read", source=self.name)

    async def refresh(self, follow: bool) -> None:
        status = await in_thread(self._status)
        size, self.size = self.size, max(0, status.st_size - self._start)
        if follow and self._owned and size == self.size and not status.st_nlink:
            raise SourceChangedError("the file was deleted or replaced while it was being followed", source=self.name)

    def _status(self) -> os.stat_result:
        with os_errors(self.name):
            return os.fstat(self._file.fileno())

    async def aclose(self) -> None:
        if self._owned:
            await in_thread(self._file.close)  # frees the blocks of a spooled or replaced file


class ReopenedFile(LocalSource):
    """A file that holds a descriptor only while it is read, for a job with more files than a process may have open."""

    def __init__(self, path: str) -> None:
        self.name, self._path = path, os.path.abspath(path)
        with io.FileIO(path) as file:
            source = FileSource(file, path)
            self.size, self.version = source.size, source.version

    def read_at(self, offset: int, out: memoryview) -> None:
        with os_errors(self.name), io.FileIO(self._path) as file:
            source = FileSource(file, self.name)
            source.version = self.version
            try:
                source.read_at(offset, out)
            finally:
                source.check_unchanged()


class FileSink(PartSink):
    """Writes a temporary file beside `path` and renames it. Construct it off the loop."""

    part_size = 16 * MiB
    parallelism = 2

    def __init__(self, path: str, mode: WriteMode) -> None:
        self.name, self._mode = path, mode
        self._path = os.path.realpath(path)  # replace a symlink's target, not the link
        self._descriptor = -1
        with os_errors(path):
            replaced = self._file_to_replace()
            self._temporary, self._lock = partials.create(self._path, 0o600 if replaced else 0o666)
            try:
                self._descriptor = os.dup(self._lock)  # closed before the rename, as that can report errors
                if replaced:
                    self._inherit(replaced)
                if mode.size_hint:
                    with suppress(OSError):  # the hint may be too high, and the writes report errors
                        libc.reserve(self._descriptor, mode.size_hint)
            except BaseException:
                self._discard()
                raise

    async def write_part(self, offset: int, buffers: Sequence[memoryview]) -> None:
        await in_thread(self._write_at, offset, list(buffers))

    async def commit(self, size: int) -> None:
        await in_thread(self._publish, size)

    async def abort(self) -> None:
        await in_thread(self._discard)

    def _file_to_replace(self) -> os.stat_result | None:
        if self.name.endswith("/") or not self.name:
            raise _os_error(errno.EISDIR)
        try:
            status = os.stat(self._path)
        except FileNotFoundError:
            return None
        if not self._mode.overwrite:
            raise _os_error(errno.EEXIST)
        if not os.access(self._path, os.W_OK):  # a rename would ignore that it is write-protected
            raise _os_error(errno.EACCES)
        return status

    def _inherit(self, replaced: os.stat_result) -> None:
        # Only root may give a file away, and some file systems have no owners or modes at all.
        for user, group in (-1, replaced.st_gid), (replaced.st_uid, -1):
            with suppress(OSError):
                os.fchown(self._descriptor, user, group)
        with suppress(OSError):
            os.fchmod(self._descriptor, stat.S_IMODE(replaced.st_mode))

    def _write_at(self, offset: int, buffers: list[memoryview]) -> None:
        position, first = offset, 0
        with os_errors(self.name):
            while first < len(buffers):
                count = os.pwritev(self._descriptor, buffers[first : first + _MAX_BUFFERS_PER_CALL], position)
                position += count
                while first < len(buffers) and count >= len(buffers[first]):
                    count -= len(buffers[first])
                    first += 1
                if count:
                    buffers[first] = buffers[first][count:]
            if self._mode.durable and sys.platform == "linux":
                # Starts the write-back now, so that the disk works while the rest is produced.
                os.posix_fadvise(self._descriptor, offset, position - offset, os.POSIX_FADV_DONTNEED)

    def _publish(self, size: int) -> None:
        with os_errors(self.name):
            if self._mode.size_hint:
                os.ftruncate(self._descriptor, size)
            if self._mode.durable:
                _sync(self._descriptor)
            self._close()
            if self._mode.overwrite:
                os.replace(self._temporary, self._path)
            else:
                os.link(self._temporary, self._path)  # unlike a rename, fails if the name is taken
                os.unlink(self._temporary)
            self._unlock()
            if self._mode.durable:
                _sync_folder(os.path.dirname(self._path))

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def _unlock(self) -> None:
        lock, self._lock = self._lock, -1
        with suppress(OSError):
            os.close(lock)

    def _discard(self) -> None:
        with suppress(OSError):  # a delayed write error no longer matters
            self._close()
        self._unlock()
        with os_errors(self._temporary), suppress(FileNotFoundError):
            os.unlink(self._temporary)


def _os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # its fsync stops at the drive's cache
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _sync_folder(folder: str) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):  # folders that cannot be synced
            raise
