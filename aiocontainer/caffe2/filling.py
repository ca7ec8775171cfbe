"""Brings the chunks of numeric tensors into their targets, concurrently."""

import asyncio
from collections.abc import Iterator
from functools import partial

from ..runtime.buffers import scratch
from ..runtime.collector import build_in_thread
from ..runtime.limits import Lane, Limits, MiB
from ..runtime.progress import Progress
from ..runtime.tasks import CORES, Tasks, gather, in_thread
from ..transfer.ahead import Job, ReadAhead
from ..transfer.input import Input
from ..transfer.plan import WINDOW, Span, Target
from .chunks import Chunk, Encoding
from .decoding import OVERLAP, Decoder
from .dtypes import NUMERIC

type Fill = tuple[Chunk, Target]

_BLOCK = 4 * MiB


async def fill_from_memory(fills: list[Fill], limits: Limits) -> None:
    """Decode those of the chunks that hold their own bytes."""

    def group() -> list[list[Fill]]:
        groups: list[list[Fill]] = []
        room = 0
        for chunk, target in fills:
            if chunk.data:
                if room <= 0:
                    groups.append([])
                    room = WINDOW
                groups[-1].append((chunk, target))
                room -= chunk.size
        return groups

    jobs = (in_thread(decode_held, each) for each in await build_in_thread(group, items=len(fills)))
    await gather(jobs, min(CORES, limits.concurrency))


def decode_held(fills: list[Fill]) -> None:
    for chunk, target in fills:
        if chunk.data:
            Decoder(chunk, target).feed(0, chunk.data)


async def fill_from_file(source: Input, fills: list[Fill], progress: Progress, lane: Lane | None = None) -> None:
    spans, large = await build_in_thread(_plan, fills, items=len(fills))
    await source.fetch(spans, checksum=False, progress=progress, lane=lane)
    await _decode_large(source, large, progress)
    await fill_from_memory(fills, source.limits)


def _plan(fills: list[Fill]) -> tuple[list[Span], list[Fill]]:
    """Spans for the chunks that need no decoding or are delivered in one piece, and the other chunks."""
    spans, large = [], []
    for chunk, target in sorted(fills, key=lambda fill: fill[0].offset):
        if chunk.data is not None or not chunk.size:
            continue
        if chunk.encoding is Encoding.RAW:
            spans.append(Span(chunk.offset, chunk.size, _part_of(target, chunk)))
        elif chunk.size <= WINDOW:
            spans.append(Span(chunk.offset, chunk.size, Decoder(chunk, target).feed))
        else:
            large.append((chunk, target))
    return spans, large


def _part_of(target: Target, chunk: Chunk) -> Target:
    start = chunk.begin * NUMERIC[chunk.data_type].dtype.itemsize
    if callable(target):
        return lambda position, data: target(start + position, data)
    return target[start : start + chunk.size]


async def _decode_large(source: Input, fills: list[Fill], progress: Progress) -> None:
    """Chunks are decoded side by side, and each block by block: a varint's place depends on all before it."""
    limits = source.limits
    block = _BLOCK if limits.memory >= 16 * _BLOCK else WINDOW
    decoders = max(1, min(CORES, limits.concurrency, limits.memory // (4 * block)))

    async def read(decoder: Decoder, offset: int, start: int, end: int, lane: Lane) -> tuple[Decoder, int, memoryview]:
        window = scratch(end - start)
        await source.fetch([Span(offset + start, len(window), window)], checksum=False, lane=lane)
        return decoder, start, window

    def jobs() -> Iterator[Job[tuple[Decoder, int, memoryview]]]:
        for chunk, target in fills:
            decoder = Decoder(chunk, target)
            for start in range(0, chunk.size, block):
                first, end = max(0, start - OVERLAP), min(chunk.size, start + block)
                yield end - first, partial(read, decoder, chunk.offset, first, end)

    async def decode(decoder: Decoder, position: int, window: memoryview, before: asyncio.Task[None] | None) -> None:
        if before and position:
            await before
        await in_thread(decoder.feed, position, window)
        progress.advance(len(window))

    last = None
    async with ReadAhead(jobs(), limits, max(2, source.width)) as windows, Tasks() as tasks:
        async for decoder, position, window in windows:
            await tasks.wait_until_below(decoders)
            last = tasks.start(decode(decoder, position, window, last))
        await tasks.join()
