"""Every error the library raises. A message names the source, the place and the cause."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager


def printable(text: str) -> str:
    """Escape control characters, so that text from a file or a server cannot drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class ContainerError(Exception):
    """The root of all errors. `source`, `record` and `offset` say where it happened, when known."""

    def __init__(
        self, reason: str, *, source: str | None = None, record: str | None = None, offset: int | None = None
    ) -> None:
        super().__init__(reason)
        self.reason, self.source, self.record, self.offset = reason, source, record, offset

    def __str__(self) -> str:
        place = [self.source] if self.source else []
        if self.record is not None:
            place.append(f"record {self.record!r}")
        if self.offset is not None:
            place.append(f"at byte {self.offset}")
        return printable(f"{', '.join(place)}: {self.reason}" if place else self.reason)


class FormatError(ContainerError):
    """The bytes are not what the format requires."""


class TruncatedError(FormatError):
    """The data ends too early."""


class ChecksumError(FormatError):
    """The data does not match its checksum."""


class LimitError(FormatError):
    """The input is past a stated limit."""


class StorageError(ContainerError, OSError):
    """Bytes could not be moved. `errno` is the operating system's, when it was the cause."""

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.args, {**vars(self), "errno": self.errno}


class SourceChangedError(StorageError):
    """The file or object was changed while it was being read."""


class MissingFileError(StorageError, FileNotFoundError):
    """There is no such file or object."""


class ExistingFileError(StorageError, FileExistsError):
    """The destination exists and `overwrite=False`."""


class AccessDeniedError(StorageError, PermissionError):
    """The credentials or permissions do not allow it."""


class UsageError(ContainerError):
    """The call cannot be carried out as it was made."""


class MissingRecordError(UsageError, KeyError):
    """The file has no record or tensor of that name."""


_BY_ERRNO: dict[int | None, type[StorageError]] = {
    errno.ENOENT: MissingFileError,
    errno.EEXIST: ExistingFileError,
    errno.EACCES: AccessDeniedError,
    errno.EPERM: AccessDeniedError,
}


@contextmanager
def os_errors(source: str) -> Iterator[None]:
    """Raise an `OSError` again as a `StorageError` with the same `errno`."""
    try:
        yield
    except ContainerError:
        raise
    except OSError as cause:
        error = _BY_ERRNO.get(cause.errno, StorageError)(cause.strerror or str(cause), source=source)
        error.errno = cause.errno
        raise error from cause


@contextmanager
def located(source: str, record: str | None = None) -> Iterator[None]:
    """Add the place to errors from parsers, which see only bytes."""
    try:
        yield
    except ContainerError as error:
        error.source = error.source or source
        error.record = error.record or record
        raise
