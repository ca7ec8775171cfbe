"""Where a file's records are. DALI's index files have a line for each: its offset, and its size with the framing."""

import io
import logging
import math
import os
from collections.abc import Iterator
from contextlib import aclosing

import numpy as np

from ..errors import ContainerError, FormatError, StorageError
from ..runtime.limits import KiB
from ..runtime.progress import ProgressCallback
from ..runtime.tasks import in_thread
from ..storage.base import Probe, WriteMode
from ..storage.names import split_query
from ..storage.store import Destination, SourceLike
from ..transfer.input import Input
from ..transfer.sequential import Sequential
from ..transfer.session import Session
from .layout import OVERHEAD, Offsets
from .scanner import Rules
from .stream import blocks_of

SUFFIXES = (".idx", ".index", ".tfindex")
_LINES_AT_ONCE = 16384
_LONGEST_LINE = KiB

_log = logging.getLogger("aiocontainer")


class Marks:
    """The offset of every `stride`-th record. The stride doubles whenever there are more than `most`."""

    def __init__(self, most: float = math.inf) -> None:
        self.count, self.end, self.stride, self._most = 0, 0, 1, most
        self._parts: list[Offsets] = []

    def add(self, bounds: Offsets) -> None:
        self._parts.append(bounds[:-1][-self.count % self.stride :: self.stride].copy())
        self.count, self.end = self.count + len(bounds) - 1, int(bounds[-1])
        while self.count > self._most * self.stride:
            self._parts, self.stride = [np.concatenate(self._parts)[::2]], 2 * self.stride

    def bounds(self) -> Offsets:
        return np.concatenate([*self._parts, [self.end]])


async def scan(source: Input, rules: Rules, most: float = math.inf, progress: ProgressCallback | None = None) -> Marks:
    """Where the records are, from reading them."""
    marks = Marks(most)
    async with aclosing(blocks_of(source, rules, progress)) as blocks:
        while block := await blocks.next():
            marks.add(block.bounds + block.offset)
    return marks


async def read_index(session: Session, location: SourceLike, size: int | None, most: float = math.inf) -> Marks:
    """The records that an index lists. They must leave no gap, and end at `size` if that is known."""
    marks, rest = Marks(most), b""
    async with (
        aclosing(await session.open_as_it_is(location, Probe(True))) as source,
        aclosing(Sequential(source, largest=512 * KiB)) as chunks,
    ):
        while (chunk := await chunks.next_chunk()) or rest:
            lines, _, rest = (rest + (chunk.data.tobytes() if chunk else b"\n")).rpartition(b"\n")
            if len(rest) > _LONGEST_LINE:
                raise FormatError("this is not a TFRecord index: a line is too long", source=source.name)
            if (text := lines.decode("utf-8-sig", "replace")).strip():
                marks.add(await in_thread(_parse, text, marks.end, source.name))
    if size not in (None, end := marks.end):
        raise FormatError(f"the index is stale: it covers {end} bytes, and its file has {size}", source=source.name)
    return marks


def _parse(text: str, start: int, name: str) -> Offsets:
    try:
        offsets, sizes = np.loadtxt(io.StringIO(text), np.int64, comments=None, ndmin=2).T
    except ValueError, OverflowError:
        raise FormatError("this is not a TFRecord index: each line must be an offset and a size", source=name) from None
    ends: Offsets = offsets + sizes
    wrong = np.flatnonzero((offsets != np.append(start, ends[:-1])) | (sizes < OVERHEAD) | (ends < 0))
    if len(wrong):
        line = f"{offsets[wrong[0]]} {sizes[wrong[0]]}"
        raise FormatError(f"the index's line {line!r} is not a record that follows the one before it", source=name)
    return np.append(start, ends)


def beside(location: str) -> list[str]:
    """The names that an index of this file may have. The first is the one that we write."""
    path, query = split_query(location)
    stem, extension = os.path.splitext(path)
    stems = [path, stem] if extension in (".tfrecord", ".tfrecords", ".tfrec") else [path]
    return [each + suffix + query for each in stems for suffix in SUFFIXES]


async def find_index(session: Session, location: str, size: int, most: float = math.inf) -> Marks | None:
    for candidate in beside(location):
        try:
            return await read_index(session, candidate, size, most)
        except StorageError:  # without the right to list, a missing object is reported as forbidden
            continue
        except ContainerError as error:
            _log.warning("ignoring an index: %s", error)
    return None


async def write_index(session: Session, dest: Destination, bounds: Offsets, mode: WriteMode) -> None:
    def lines() -> Iterator[bytes]:
        for first in range(0, len(bounds) - 1, _LINES_AT_ONCE):
            part = bounds[first : first + _LINES_AT_ONCE + 1]
            pairs = zip(part[:-1].tolist(), np.diff(part).tolist(), strict=True)
            yield b"".join([b"%d %d\n" % pair for pair in pairs])

    await (await session.create(dest, mode)).commit(lines())
