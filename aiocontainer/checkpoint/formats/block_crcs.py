"""The record that lets a slice of a storage be verified. torch ignores it.

    "ACBC", u32 version 1, then for data/0, data/1, ...: the u32 CRC-32 of the storage's first k blocks,
    for k from 1 to its number of blocks. A storage of at most 64 KiB has none. All is little-endian.

The block size follows from the storage's size. A storage's last CRC equals that of its ZIP record, which
shows that the list belongs to this data.
"""

import struct
from collections.abc import Iterable

from ...runtime.checksums import crc32_share
from ...runtime.limits import KiB, MiB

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


def range_is_sound(crcs: tuple[int, ...], block: int, start: int, size: int, crc: int) -> bool:
    return crc32_share(crcs[start // block], size) ^ crc == crcs[-(-(start + size) // block)]
