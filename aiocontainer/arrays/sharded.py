"""The part of a `DTensor` that this rank holds."""

import math
import sys
from typing import Any

from ..errors import UsageError
from .strided import Box


def is_dtensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_part(tensor: Any) -> tuple[Any, Box | None]:
    """The local tensor, and where it lies in the whole. `None` if this rank has no elements."""
    local, mesh, placements = tensor._local_tensor, tensor.device_mesh, tensor.placements
    for axis, placement in enumerate(placements):
        if placement.is_partial():
            raise UsageError("is a DTensor with a pending reduction, so its ranks hold no part of its value")
        if hasattr(placement, "split_factor"):  # a strided shard is one box only if later axes take up its strides
            later = [
                mesh.size(other)
                for other in range(axis + 1, len(placements))
                if getattr(placements[other], "dim", None) == placement.dim
            ]
            if placement.split_factor != math.prod(later):
                raise UsageError(f"is a DTensor placed as {placement!r}, which gives a rank scattered parts")
    if mesh.get_coordinate() is None or not local.numel():
        return local, None
    chunk, *others = tensor.__create_chunk_list__()
    if others or chunk.sizes != local.shape:
        raise UsageError(f"is a DTensor whose local shape, {tuple(local.shape)}, is not what its placements give")
    return local, tuple(slice(at, at + length) for at, length in zip(chunk.offsets, chunk.sizes, strict=True))
