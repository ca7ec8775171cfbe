"""CRC-32, with the arithmetic that lets pieces be checked in any order, and CRC-32C."""

from collections.abc import Callable
from typing import Any, cast

from fastcrc import crc32 as _fastcrc32
from zlib_ng import zlib_ng

crc32 = cast("Callable[..., int]", zlib_ng.crc32)
crc32c = cast("Callable[[Any], int]", _fastcrc32.iscsi)
_combine = cast(Any, zlib_ng).crc32_combine

CRC32C_MASK = 0xA282EAD8


def masked(crc: Any) -> Any:
    """How TFRecord stores a CRC-32C. Takes an int or a uint32 array."""
    return ((crc >> 15 | crc << 17) + CRC32C_MASK) & 0xFFFFFFFF


def starts_tfrecord(head: bytes) -> bool:
    """Whether the first 8 bytes are followed by their masked CRC-32C."""
    return bool(head[8:12] == masked(crc32c(head[:8])).to_bytes(4, "little"))


def crc32_share(crc: int, bytes_after: int) -> int:
    """What a piece adds to the CRC of the whole, which is the XOR of the shares of all its pieces."""
    return cast(int, _combine(crc, 0, bytes_after))
