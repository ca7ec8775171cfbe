"""The record that lets a slice of a storage be verified. torch ignores it.

    "ACBC", u32 version 1, then for data/0, data/1, ...: the u32 CRC-32 of the storage's first k blocks,
    for k from 1 to its number of blocks. A storage of at most 64 KiB has none. All is little-endian.

The block size follows from the storage's size. A storage's last CRC equals that of its ZIP record, which
shows that the list belongs to this data.
"""

import struct
from collections.abc import Iterable

from ...errors import ChecksumError
from ...runtime.checksums import crc32_share
from ...runtime.limits import KiB, MiB
from ...transfer.plan import Span
from .base import Partial

RECORD = "aiocontainer/block_crcs"
HEADER = b"ACBC" + struct.pack("<I", 1)
UNMARKED = 64 * KiB


def block_size(nbytes: int) -> int:
    """Small enough that a tenth of the storage, widened to whole blocks, grows by under a fifth."""
    return min(MiB, max(16 * KiB, 1 << (nbytes >> 8).bit_length()))


def block_count(nbytes: int) -> int:
    return -(-nbytes // block_size(nbytes)) if nbytes > UNMARKED else 0


def list_offsets(sizes: Iterable[int]) -> list[int]:
    """Where each storage's list starts in the record, and then the record's size."""
    offsets = [len(HEADER)]
    for size in sizes:
        offsets.append(offsets[-1] + 4 * block_count(size))
    return offsets


def pack(crcs: list[int]) -> bytes:
    return HEADER + struct.pack(f"<{len(crcs)}I", *crcs)


def unpack_list(data: memoryview) -> tuple[int, ...]:
    """One storage's CRCs, indexed by the number of blocks."""
    return (0, *struct.unpack(f"<{len(data) // 4}I", data))


def unpack_only_list(record: bytes, nbytes: int, crc: int) -> tuple[int, ...] | None:
    """The list in the record of an archive with one storage, if it belongs to that storage."""
    if not record.startswith(HEADER) or len(record) != list_offsets([nbytes])[-1]:
        return None
    crcs = unpack_list(memoryview(record)[len(HEADER) :])
    return crcs if crcs[-1] == crc else None


def worth_skipping(part: Partial) -> bool:
    """Whether to leave it unverified if it has no list. Otherwise, reading all of it is the price of a check."""
    return part.sliced and part.storage.nbytes > UNMARKED


def check_span(crcs: tuple[int, ...], block: int, start: int, span: Span) -> None:
    """Check whole blocks that were read from `start` in their storage."""
    if crc32_share(crcs[start // block], span.size) ^ span.crc != crcs[-(-(start + span.size) // block)]:
        reason = f"the data is damaged: {span.size} bytes do not match their block checksums"
        raise ChecksumError(reason, offset=span.offset)
