"""The serialization id, as torch's Linux builds compute it, and the events that report it.

It is two hashes: of the record names, in the order in which libstdc++'s `unordered_set` iterates over them,
and of the records' CRCs, in writing order.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

ID_RECORD = ".data/serialization_id"

type MetadataHook = Callable[[str, dict[str, str]], object]

# fmt: off
_BUCKET_COUNTS = (
    13, 29, 59, 127, 257, 541, 1109, 2357, 5087, 10273, 20753, 42043, 85229, 172933, 351061, 712697,
    1447153, 2938679, 5967347,
)
# fmt: on
_MULTIPLIER, _SEED, _SHIFT = np.uint64(0xC6A4A7935BD1E995), np.uint64(0xC70F6907), np.uint64(47)


def serialization_id(names: Sequence[bytes], crcs: Iterable[int]) -> str:
    return f"{_fold(_in_set_order(_murmur(names))):020d}{_fold(crcs):020d}"


def report(hook: MetadataHook | None, role: str, identifier: str, archive_name: str, size: int) -> None:
    if hook:
        details = {"serialization_id": identifier, "file_name": archive_name, "file_size": str(size)}
        hook(f"pytorch.stream.{role}.metadata", details)


def _fold(values: Iterable[int]) -> int:
    state = 0
    for value in values:
        state ^= (value + 0x9E3779B9 + (state << 6) + (state >> 2)) & 0xFFFFFFFFFFFFFFFF
    return state


def _murmur(names: Sequence[bytes]) -> list[int]:
    """MurmurHash64A of each name, for all names of one length at once."""
    by_length = defaultdict(list)
    for index, name in enumerate(names):
        by_length[len(name)].append(index)
    hashes = np.empty(len(names), np.uint64)
    for length, indices in by_length.items():
        padding = bytes(8 - length % 8)
        words = np.frombuffer(padding.join([names[index] for index in indices]) + padding, "<u8")
        *whole, rest = words.reshape(len(indices), -1).T
        state = np.full(len(indices), length, np.uint64) * _MULTIPLIER ^ _SEED
        for word in whole:
            mixed = word * _MULTIPLIER
            state = (state ^ (mixed ^ mixed >> _SHIFT) * _MULTIPLIER) * _MULTIPLIER
        if length % 8:
            state = (state ^ rest) * _MULTIPLIER
        state = (state ^ state >> _SHIFT) * _MULTIPLIER
        hashes[indices] = state ^ state >> _SHIFT
    result: list[int] = hashes.tolist()
    return result


def _in_set_order(hashes: list[int]) -> list[int]:
    """Each newcomer goes to the front of its bucket, and a new bucket to the front of all."""
    order = np.empty(0, np.uint64)
    for buckets in _BUCKET_COUNTS:
        if len(order) == len(hashes):
            break
        arrivals = np.concatenate([order, np.array(hashes[len(order) : buckets], np.uint64)])
        _, opened_at, bucket = np.unique(arrivals % np.uint64(buckets), return_index=True, return_inverse=True)
        order = arrivals[np.argsort(opened_at[bucket], kind="stable")[::-1]]
    result: list[int] = order.tolist()
    return result
