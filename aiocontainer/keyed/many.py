"""Reads many records at once, without a request for each one's header."""

import itertools

import numpy as np

from ..arrays.memory import allocate
from ..runtime.buffers import ByteArray
from ..runtime.collector import build_in_thread
from ..runtime.limits import MiB
from ..runtime.progress import Progress, ProgressCallback
from ..transfer.input import Input
from ..transfer.plan import Span
from .layout import BLOCK, Bounds, key_after

_SAMPLES = 16
_LARGEST_GUESS = 4 * MiB


async def read_many(
    source: Input, bounds: Bounds, keys: list[int], callback: ProgressCallback | None
) -> dict[int, ByteArray]:
    """If a sample of the records are each followed by the next one wanted, the keys give the others' sizes.

    The headers, which come with the payloads, confirm them. A wrong guess costs a second read.
    """

    def survey() -> tuple[dict[int, int], list[int], list[int]]:
        for key in keys:
            bounds.check_key(key)
        ordered = sorted(set(keys))
        rooms = {key: after - key - BLOCK for key, after in itertools.pairwise([*ordered, bounds.end])}
        sample = ordered[: -1 : len(ordered) // _SAMPLES + 1]
        return rooms, sample, [*ordered[-1:], *(key for key, room in rooms.items() if room > _LARGEST_GUESS)]

    def fills_room(key: int, size: int) -> bool:
        return key_after(key, size) == key + BLOCK + rooms[key]

    async def read_sizes(wanted: list[int]) -> dict[int, int]:
        spans, _ = await build_in_thread(_plan, dict.fromkeys(wanted, 0), items=len(wanted))
        await source.fetch(spans, checksum=False)
        return await build_in_thread(_sizes, bounds, spans, items=len(wanted))

    def trim() -> dict[int, int]:
        """Cut each array to its record's size, and return the sizes that were guessed wrong."""
        wrong = {}
        for key, size in _sizes(bounds, spans).items():
            if key in known or fills_room(key, size):
                arrays[key] = arrays[key][:size]
            else:
                wrong[key] = size
        return wrong

    rooms, sample, others = await build_in_thread(survey, items=len(keys))
    known = await read_sizes(sample + others)
    if not all(fills_room(key, known[key]) for key in sample):
        known |= await read_sizes([key for key in rooms if key not in known])
    sizes = rooms | known
    progress = Progress(callback, sum(sizes.values()))
    spans, arrays = await build_in_thread(_plan, sizes, items=len(keys))
    await source.fetch(spans, checksum=False, progress=progress)
    if wrong := await build_in_thread(trim, items=len(keys)):
        spans, again = await build_in_thread(_plan, wrong, items=len(wrong))
        await source.fetch(spans, checksum=False)
        arrays |= again
    progress.finish()
    return {key: arrays[key] for key in keys}


def _plan(sizes: dict[int, int]) -> tuple[list[Span], dict[int, ByteArray]]:
    keys = sorted(sizes)
    views = allocate([sizes[key] for key in keys])
    spans = [Span(key + BLOCK, len(view), view, BLOCK) for key, view in zip(keys, views, strict=True)]
    return spans, {key: np.frombuffer(view, np.uint8) for key, view in zip(keys, views, strict=True)}


def _sizes(bounds: Bounds, spans: list[Span]) -> dict[int, int]:
    return {(key := span.offset - BLOCK): bounds.size_at(key, span.before) for span in spans}
