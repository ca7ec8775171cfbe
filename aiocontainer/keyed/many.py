"""Reads many records at once, without a request for each one's header."""

import itertools
from typing import Any

import numpy as np

from ..arrays.memory import allocate
from ..errors import SourceChangedError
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

    async def read_sizes(wanted: list[int]) -> dict[int, int]:
        spans = await build_in_thread(_plan, dict.fromkeys(wanted, 0), items=len(wanted))
        await source.fetch(spans, checksum=False)
        return await build_in_thread(_sizes, bounds, spans, items=len(wanted))

    def keep(spans: list[Span]) -> dict[int, int]:
        """Take the records that were guessed right, and return the sizes of the others."""
        wrong = {}
        for span in spans:
            size = bounds.size_at(key := span.offset - BLOCK, span.before)
            if 0 <= span.size - size <= BLOCK:
                arrays[key] = np.frombuffer(span.out, np.uint8, size)  # type: ignore[arg-type]
            else:
                wrong[key] = size
        return wrong

    arrays: dict[int, Any] = dict.fromkeys(keys)
    rooms, sample, others = await build_in_thread(survey, items=len(keys))
    known = await read_sizes(sample + others)
    if any(key_after(key, known[key]) != key + BLOCK + rooms[key] for key in sample):
        known |= await read_sizes([key for key in rooms if key not in known])
    sizes = rooms | known
    progress = Progress(callback, sum(sizes.values()))
    for _ in "guess", "correction":
        spans = await build_in_thread(_plan, sizes, items=len(sizes))
        await source.fetch(spans, checksum=False, progress=progress)
        if not (sizes := await build_in_thread(keep, spans, items=len(sizes))):
            progress.finish()
            return arrays
    raise SourceChangedError("the record's size changed while it was being read", offset=min(sizes))


def _plan(sizes: dict[int, int]) -> list[Span]:
    keys = sorted(sizes)
    views = allocate([sizes[key] for key in keys])
    return [Span(key + BLOCK, len(view), view, BLOCK) for key, view in zip(keys, views, strict=True)]


def _sizes(bounds: Bounds, spans: list[Span]) -> dict[int, int]:
    return {(key := span.offset - BLOCK): bounds.size_at(key, span.before) for span in spans}
