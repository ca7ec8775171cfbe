"""Checked records in a buffer, and where they came from."""

import bisect
from typing import NamedTuple

from ..runtime.buffers import ByteArray
from ..tfrecord.layout import FOOTER, HEADER, Offsets
from .position import Place


class Origin(NamedTuple):
    """A buffer holds stretches of files. Each has its offset in the buffer, its place, and its payloads' starts."""

    stretches: list[tuple[int, Place, Offsets]]

    def place_of(self, start: int) -> Place:
        """Of the record whose payload starts here."""
        base, first, starts = self.stretches[
            bisect.bisect(self.stretches, start - HEADER, key=lambda each: each[0]) - 1
        ]
        return Place(first.file, first.offset + start - HEADER - base, first.record + int(starts.searchsorted(start)))

    def place_after(self, start: int, end: int) -> Place:
        file, offset, record = self.place_of(start)
        return Place(file, offset + HEADER + end - start + FOOTER, record + 1)


class Rows(NamedTuple):
    """The payloads are `data[start:end]`."""

    data: ByteArray
    starts: Offsets
    ends: Offsets
    origin: Origin

    def part(self, first: int, last: int | None = None) -> Rows:
        return Rows(self.data, self.starts[first:last], self.ends[first:last], self.origin)
