"""Finds out, from its content, which reader a location needs."""

import io
import re
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

from ..archive.archive import Archive
from ..checkpoint.formats import caffe2
from ..checkpoint.parts import PartReader
from ..dataset.patterns import expand, is_pattern
from ..errors import FormatError, MissingFileError, StorageError, UsageError
from ..runtime.checksums import starts_tfrecord
from ..runtime.limits import KiB, Limits
from ..storage.base import ForwardSource, Probe
from ..storage.names import as_text, display_name, scheme_of
from ..storage.store import SourceLike
from ..tfrecord.compression import detect
from ..transfer.identify import describe, starts_minidb
from ..transfer.input import Input
from ..transfer.plan import Span
from ..transfer.session import Session
from .console import STANDARD

#: `checkpoint` is any that is not in a ZIP or minidb file, and whatever is unknown: its reader says what that is.
type Kind = Literal["torch", "caffe2", "checkpoint", "archive", "keyed", "minidb", "tfrecord"]

CHECKPOINTS = ("torch", "caffe2", "checkpoint")
_HEAD = 64 * KiB
_TFRECORD_NAME = re.compile(r"\.tfrec[^/]*$|-\d{5}-of-\d{5}$")


@dataclass
class Found:
    kind: Kind
    name: str
    #: Unless it is a TFRecord file in a pipe, it can be opened again and again.
    source: SourceLike
    #: What every reader takes.
    options: dict[str, Any]

    def checkpoint(self) -> PartReader:
        return PartReader(self.source, **self.options)

    def must_be(self, kinds: Sequence[str], expected: str) -> Self:
        if self.kind not in kinds:
            raise UsageError(f"this is not {expected}", source=self.name)
        return self


class Inputs:
    """Holds what must stay open for the readers: pipes, and their copies on disk."""

    def __init__(self, storage_options: Mapping[str, Any]) -> None:
        #: Writers take only these. With the readers' limits, read-ahead would leave them one block at a time.
        self.storage_options = storage_options
        self.session = Session(Limits(), storage_options)
        self.options = {"limits": self.session.limits, "storage_options": storage_options}
        self._kept = AsyncExitStack()
        self._took_stdin = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self.session:
            await self._kept.aclose()

    async def expand(self, locations: Sequence[str]) -> list[str]:
        """Shells leave the patterns of URLs to us."""
        found = []
        for location in locations:
            found += await expand(self.session, [as_text(location) or ""]) if is_pattern(location) else [location]
        return found

    async def find(self, location: str) -> Found:
        text = as_text(location) or ""
        name = "<stdin>" if location == STANDARD else display_name(text)
        given = self._stdin() if location == STANDARD else text
        if location != STANDARD and (await self.session.stores.of(text)).names_a_folder(text):
            return Found("checkpoint", name, text, self.options)
        try:
            source = await self.session.open_as_it_is(given, Probe(True, _HEAD))
        except StorageError as error:
            if not isinstance(error, MissingFileError) and not isinstance(error.__cause__, IsADirectoryError):
                raise
            return Found("checkpoint", name, text, self.options)  # perhaps a folder
        if isinstance(source, Input):
            async with aclosing(source):
                return Found(await _kind_of(source), name, given, self.options)
        self._kept.push_async_callback(source.aclose)
        peeked = await _Peeked.of(source)
        kind = _kind_by_head(peeked.head, name)
        if kind == "tfrecord" and not scheme_of(text):
            return Found(kind, name, peeked, self.options)
        if kind in ("tfrecord", "checkpoint") and scheme_of(text):  # an index needs its location
            await source.aclose()
            return Found(kind, name, text, self.options)
        copy = await self.session.open(peeked)
        return Found(await _kind_of(copy), name, _Spooled(copy), self.options)

    def _stdin(self) -> io.FileIO:
        if self._took_stdin:
            raise UsageError("standard input can be read only once")
        self._took_stdin, file = True, io.FileIO(sys.stdin.fileno(), closefd=False)
        file.name = "<stdin>"
        return file


def _kind_by_head(head: bytes, name: str) -> Kind | None:
    """`None` if it takes a look for a ZIP directory."""
    if starts_tfrecord(head) or detect(head[:12]) in ("gzip", "zlib"):
        return "tfrecord"
    if head.startswith(b"PYTORCH1"):
        return "keyed"
    if starts_minidb(head):
        return "caffe2" if caffe2.starts(head) else "minidb"
    if head.startswith(b"PK"):
        return None
    if describe(head):
        return "checkpoint"
    # Only the name can tell what an empty file is, or one whose first bytes are damaged.
    if detect(head[:12]) or _TFRECORD_NAME.search(name):
        return "tfrecord"
    return "minidb" if name.endswith(".minidb") else None


async def _kind_of(source: Input) -> Kind:
    head = bytes(await source.read(0, min(_HEAD, source.size)))
    if kind := _kind_by_head(head, source.name):
        return kind
    with suppress(FormatError):
        if archive := await Archive.find(source):
            return "torch" if "data.pkl" in archive.entries else "archive"
    return "archive" if head.startswith(b"PK") else "checkpoint"


class _Peeked:
    """A pipe whose first bytes have been looked at."""

    def __init__(self, source: ForwardSource, head: bytes) -> None:
        self.name, self.head, self._source = source.name, head, source

    @classmethod
    async def of(cls, source: ForwardSource) -> _Peeked:
        head = b""
        # A growing stream of records must not be kept waiting for more.
        while len(head) < _HEAD and not (len(head) >= 12 and (starts_tfrecord(head) or detect(head[:12]))):
            if not (chunk := await source.next_chunk()):
                break
            head += chunk
        return cls(source, head)

    async def __aiter__(self) -> AsyncIterator[bytes | memoryview]:
        yield self.head
        while chunk := await self._source.next_chunk():
            yield chunk


class _Spooled:
    """A `Source` over a pipe's copy."""

    def __init__(self, copy: Input) -> None:
        self.name, self.size, self._copy = copy.name, copy.size, copy

    async def read_into(self, offset: int, out: memoryview) -> None:
        await self._copy.fetch([Span(offset, len(out), out)], checksum=False)
