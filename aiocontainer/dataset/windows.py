"""Fetches and checks the blocks of windows."""

import itertools
from collections.abc import AsyncGenerator, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..errors import FormatError
from ..runtime.buffers import ByteArray, keep_freed_memory
from ..runtime.limits import Lane, MiB
from ..runtime.tasks import gather, in_thread
from ..tfrecord.layout import FOOTER, HEADER, Offsets, running_total
from ..tfrecord.scanner import Framer, Rules
from ..transfer.ahead import ReadAhead
from ..transfer.sequential import Chunk
from . import counts
from .corpus import Corpus
from .files import OpenFiles
from .order import Blocks, Window
from .position import Place
from .rows import Origin, Rows

_UNSPLIT = 8 * MiB


class _Stretch(NamedTuple):
    """Blocks that follow one another in a file, and where they go in the window's buffer."""

    place: Place
    records: int
    start: int
    end: int


class WindowReader:
    def __init__(self, corpus: Corpus, blocks: Blocks, files: OpenFiles, rules: Rules) -> None:
        self._corpus, self._blocks, self._files = corpus, blocks, files
        # Counting has reported the damage.
        self._rules = replace(rules, on_damage=rules.on_damage and (lambda _: None))

    async def rows(self, windows: Iterable[Window], shuffled: bool) -> AsyncGenerator[Rows]:
        # Two windows at once could ask a compressed file for its blocks out of order.
        one_by_one = self._blocks.compressed.any() or (shuffled and self._corpus.local)
        depth = 1 if one_by_one else 2 if shuffled else self._corpus.width(self._files)
        jobs = ((int(self._blocks.size[window.blocks].sum()), partial(self._read, window)) for window in windows)
        async with ReadAhead(jobs, self._files.session.limits, depth) as ahead:
            while True:
                try:
                    yield await anext(ahead)  # held in no variable, so that a spent window is freed
                except StopAsyncIteration:
                    return

    async def _read(self, window: Window, lane: Lane) -> Rows:
        keep_freed_memory()
        stretches = self._stretches(np.sort(window.blocks))
        data = np.empty(stretches[-1].end, np.uint8)
        by_file = itertools.groupby(stretches, lambda stretch: stretch.place.file)
        reads = (self._read_file(list(group), data, lane) for _, group in by_file)
        found = list(itertools.chain(*await gather(reads, self._corpus.width(self._files))))
        return await in_thread(self._arrange, window, data, stretches, found)

    def _stretches(self, numbers: Offsets) -> list[_Stretch]:
        blocks = self._blocks
        files = blocks.file[numbers]
        edges = np.flatnonzero((np.diff(numbers, prepend=-2) != 1) | (np.diff(files, prepend=-1) != 0))
        firsts, edges = numbers[edges], np.append(edges, len(numbers))
        places = map(
            Place, *(column[firsts].tolist() for column in (blocks.file, blocks.offset, blocks.first)), strict=True
        )
        records = np.diff(running_total(blocks.count[numbers])[edges]).tolist()
        bounds = running_total(blocks.size[numbers])[edges].tolist()
        return list(map(_Stretch, places, records, bounds[:-1], bounds[1:], strict=True))

    async def _read_file(self, stretches: list[_Stretch], data: ByteArray, lane: Lane) -> list[tuple[Offsets, Offsets]]:
        def read_while_quick() -> None:
            for stretch in itertools.takewhile(lambda _: cursor.source.quick, stretches):
                cursor.source.read_now(stretch.place.offset, data[stretch.start : stretch.end].data)
                found.append(self._check(stretch, data))

        found: list[tuple[Offsets, Offsets]] = []
        async with self._files.use(self._corpus.files[stretches[0].place.file]) as cursor:
            if cursor.source.quick and not cursor.compressed:
                await in_thread(read_while_quick)
            if not (rest := stretches[len(found) :]):
                return found
            await cursor.fill([(each.place.offset, data[each.start : each.end].data) for each in rest], lane, _UNSPLIT)
        return found + await in_thread(lambda: [self._check(stretch, data) for stretch in rest])

    def _check(self, stretch: _Stretch, data: ByteArray) -> tuple[Offsets, Offsets]:
        """Where its payloads start and end in the buffer."""
        file, (_, offset, record) = self._corpus.files[stretch.place.file], stretch.place
        framer, found = Framer(file.name, self._rules, offset, record), []
        framer.feed(Chunk(data[stretch.start : stretch.end], 0))
        try:
            while block := framer.next_block(at_end=True):
                found.append(block.bounds + (block.offset - offset + stretch.start))
            if (records := sum(len(bounds) - 1 for bounds in found)) != stretch.records:
                reason = f"{records} sound records follow here, and {stretch.records} were counted"
                raise FormatError(reason, source=file.name, record=str(record), offset=offset)
        except FormatError as error:
            counts.forget(file, self._rules)
            error.reason += " (if the file is sound, its index is stale)"
            raise
        starts, ends = np.concatenate([each[:-1] for each in found]), np.concatenate([each[1:] for each in found])
        return starts + HEADER, ends - FOOTER

    def _arrange(
        self, window: Window, data: ByteArray, stretches: list[_Stretch], found: list[tuple[Offsets, Offsets]]
    ) -> Rows:
        # The buffer has the blocks in file order, and the window counts records in the order of its blocks.
        sizes, in_buffer = self._blocks.count[window.blocks], np.argsort(window.blocks)
        shifts = -running_total(sizes)[:-1]
        shifts[in_buffer] += running_total(sizes[in_buffer])[:-1]
        chosen = window.chosen()
        chosen += np.repeat(shifts, sizes)[chosen]
        starts, ends = (np.concatenate(column)[chosen] for column in zip(*found, strict=True))
        origin = Origin([(each.start, each.place, pair[0]) for each, pair in zip(stretches, found, strict=True)])
        return Rows(data, starts, ends, origin)
