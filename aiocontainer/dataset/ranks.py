"""Which of a job's processes this is."""

import os
import sys

from ..errors import UsageError


def process_group() -> tuple[int, int] | None:
    """The rank and size of a group that torch or JAX has set up. Neither is imported for this."""
    torch, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax")
    if torch and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    if jax and jax.distributed.is_initialized():
        return jax.process_index(), jax.process_count()
    return None


def resolve(rank: int | None, world_size: int | None, inherited: tuple[int, int] | None) -> tuple[int, int]:
    """What was given, or else what a process group or the launcher says."""
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        found = process_group() or inherited or (_variable("RANK"), _variable("WORLD_SIZE"))
        rank, world_size = found[0] if rank is None else rank, found[1] if world_size is None else world_size
    if not rank and world_size in (None, 1):
        return 0, 1
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise UsageError(f"rank={rank} and world_size={world_size} do not fit; pass both, or set RANK and WORLD_SIZE")
    return rank, world_size


def _variable(name: str) -> int | None:
    try:
        return int(os.environ[name]) if os.environ.get(name) else None
    except ValueError:
        raise UsageError(f"{name} must be a number, not {os.environ[name]!r}") from None
