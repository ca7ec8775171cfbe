"""Part sizes for object stores. All parts of an upload are equal, as some stores require."""

from ..errors import UsageError
from ..runtime.limits import GiB, MiB
from .options import StorageOptions

_PART = 8 * MiB
_PART_IF_SIZE_UNKNOWN = 32 * MiB  # 10,000 of these hold 312 GiB
_LARGEST_PART = 5 * GiB


def choose_part_size(options: StorageOptions, size_hint: int | None) -> int:
    if size_hint is None:
        return options.part_size or _PART_IF_SIZE_UNKNOWN
    needed = -(-size_hint // options.max_parts)
    part_size = options.part_size or max(_PART, (needed // MiB + 1) * MiB)
    if not needed <= part_size <= _LARGEST_PART:
        largest = min(part_size, _LARGEST_PART)
        raise UsageError(f"{size_hint} bytes do not fit in {options.max_parts} parts of {largest} bytes")
    return part_size


def check_part_number(name: str, number: int, part_size: int, options: StorageOptions) -> None:
    if number > options.max_parts:
        raise UsageError(
            f"the object outgrew {options.max_parts} parts of {part_size} bytes; "
            "pass its size as size_hint= so that the parts are made large enough",
            source=name,
        )
