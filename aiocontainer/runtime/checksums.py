"""CRC-32, and the arithmetic that lets pieces be checked in any order."""

from collections.abc import Callable
from typing import Any, cast

from zlib_ng import zlib_ng

crc32 = cast("Callable[..., int]", zlib_ng.crc32)
_combine = cast(Any, zlib_ng).crc32_combine


def crc32_share(crc: int, bytes_after: int) -> int:
    """What a piece adds to the CRC of the whole, which is the XOR of the shares of all its pieces."""
    return cast(int, _combine(crc, 0, bytes_after))
