"""What surrounds a shard's bytes. Each shard is a whole `torch.save` archive of one tensor. No I/O.

    head: data.pkl, settings, the header of data/0 | payload | tail: [block CRCs], version, id, directory

Reading each directory first would take a request for every shard. But the size of the tail follows from that of
the payload, so the payload's place is predicted, and confirmed by the head and tail, which are read along with it.
"""

import functools
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...archive import layout
from ...archive.archive import by_name
from ...archive.encoder import Encoder
from ...arrays.payloads import Payload
from ...arrays.strided import View
from ...errors import FormatError
from ...runtime.checksums import crc32
from ...runtime.limits import KiB
from ..formats import block_crcs, torch_zip
from ..formats.base import Draft
from ..nodes import TensorRef
from ..pickles.machine import Machine
from ..pickles.storages import Storages
from ..pickles.values import read_pickle
from ..pickles.writer import dump_view

_ARCHIVE, _ALIGNMENT = "archive", 64
_PAYLOAD = "data/0"
_LONGEST_HEAD = 4 * KiB
_HEAD = ("data.pkl", "byteorder", ".format_version", ".storage_alignment")
#: How many of those records an archive has, and whether it has block CRCs: ours, torch's, and older releases'.
#: Their directories differ in size modulo the alignment, so at most one fits.
_STYLES = ((4, True), (4, False), (3, False), (2, False))


class Guess(NamedTuple):
    start: int
    #: Whether the tail holds block CRCs.
    marked: bool


class Frame(NamedTuple):
    view: TensorRef
    entry: layout.Entry
    block_crcs: tuple[int, ...] | None


def draft(view: View, payload: Payload) -> Draft:
    """A shard's archive."""
    return torch_zip.draft_pickled(dump_view(view, payload), [payload], _ARCHIVE, _ALIGNMENT)


def guess(size: int, nbytes: int) -> Guess | None:
    """For an archive of `size` bytes that should hold `nbytes`."""
    for records, marked in _STYLES:
        if nbytes < size and (not marked or block_crcs.block_count(nbytes)):
            start = size - nbytes - _tail_size(nbytes, records, marked)
            if 0 < start <= _LONGEST_HEAD and not start % _ALIGNMENT:
                return Guess(start, marked)
    return None


@functools.lru_cache(maxsize=4096)
def _tail_size(nbytes: int, records: int, marked: bool) -> int:
    """Found by encoding such an archive, less its payload."""

    def drop(pieces: Iterable[object]) -> None:
        for _ in pieces:
            pass

    encoder = Encoder(_ARCHIVE, alignment=_ALIGNMENT)
    drop(encoder.records((name, memoryview(b"1")) for name in _HEAD[:records]))
    entry, _ = encoder.begin(_PAYLOAD, nbytes, layout.STORED)
    entry.stored_size, payload_end = nbytes, encoder.size + nbytes
    encoder.end(entry, b"\0")
    if marked:
        drop(encoder.record(block_crcs.RECORD, block_crcs.pack([0] * block_crcs.block_count(nbytes))))
    drop(encoder.finish())
    return encoder.size - payload_end


def confirm(head: bytes, nbytes: int, tail: bytes, marked: bool) -> Frame | None:
    """`None` unless `head` and `tail` are sound, and what lies between them is a tensor's storage."""
    tail_start = len(head) + nbytes

    def from_offset(offset: int) -> bytes:
        return head[offset:] if offset < tail_start else tail[offset - tail_start :]

    def content(name: str) -> bytes:
        entry = entries[name]
        data = from_offset(entry.payload_offset(from_offset(entry.header)))[: entry.size]
        if entry.method or len(data) != entry.size or (entry.has_crc and crc32(data) != entry.crc):
            raise FormatError("the record is not sound")
        return data

    try:
        end = layout.find_end(tail, tail_start + len(tail))
        if end is None:
            return None
        entries = by_name(layout.parse_directory(from_offset(end.offset)[: end.size], end))[1]
        entry, view = entries[_PAYLOAD], _unpickle(content("data.pkl"))
        entry.check_readable()
        crcs = block_crcs.unpack_only_list(content(block_crcs.RECORD), nbytes, entry.crc) if marked else None
        sound = (
            (entry.payload_offset(head[entry.header :]), entry.size, entry.method) == (len(head), nbytes, 0)
            and content("byteorder") == b"little"
            and type(view) is TensorRef
            and (view.storage.key, view.storage.nbytes, view.bare) == ("0", nbytes, False)
            and marked == (crcs is not None)
        )
    except FormatError, KeyError, struct.error:  # the ordinary reader will say what is wrong
        return None
    return Frame(view, entry, crcs) if sound else None


@functools.lru_cache(maxsize=256)
def _unpickle(pickled: bytes) -> Any:
    """Shards of one shape have the same pickle."""
    return read_pickle(Machine(pickled, Storages()))
