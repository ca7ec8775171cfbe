"""Cuts rows into batches, and decodes, pads and maps them."""

import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import FormatError
from ..runtime.limits import MiB
from ..tfrecord import layout
from ..tfrecord.features import Columns, RaggedArray, joined, rows_of, with_padding
from .corpus import Corpus
from .position import Position
from .rows import Rows
from .settings import IS_PADDING, Settings

_PIECE = 9 * MiB  # a whole chunk
_MOST_BATCHES = 1024


class Slot(NamedTuple):
    """A batch to make. `borrowed` says that its one record is there only to pad it."""

    step: int
    size: int
    borrowed: bool = False


class Piece(NamedTuple):
    """One thread's work: whole batches, of which the first may begin in earlier buffers."""

    parts: list[Rows]
    slots: list[Slot]


class PaddedRecords(list[bytes]):
    is_padding: NDArray[np.bool_]


async def pieces(source: AsyncIterator[Rows], slots: Iterator[Slot], singly: bool) -> AsyncGenerator[Piece]:
    """If the rows run out first, the last batch is short."""
    parts, held, slot = list[Rows](), 0, next(slots, None)
    async for rows in source:
        start, total = 0, len(rows.starts)
        most = 0 if singly else _PIECE * total // (int((rows.ends - rows.starts).sum()) + layout.OVERHEAD * total + 1)
        while slot and start + slot.size - held <= total:
            group, end, slot = [slot], start + slot.size - held, next(slots, None)
            while slot and end + slot.size <= min(total, start + most) and len(group) < _MOST_BATCHES:
                group.append(slot)
                end, slot = end + slot.size, next(slots, None)
            yield Piece([*parts, rows.part(start, end)], group)
            parts, held, start = [], 0, end
        if start < total:
            parts.append(rows.part(start))
            held += total - start
        del rows
    while slot and (held or not slot.size):
        yield Piece(parts, [slot._replace(size=held)])
        parts, held, slot = [], 0, next(slots, None)


class Assembler:
    """Make it off the loop: with features, it loads the kernels."""

    def __init__(self, settings: Settings, corpus: Corpus, rank: int) -> None:
        self._settings, self._corpus, self._rank = settings, corpus, rank
        self.walk: layout.Walk = layout.walk
        self._decoder = None
        if settings.features:
            from ..tfrecord import decode_kernel, decoder

            self._decoder, self.walk = decoder.Decoder(settings.features), decode_kernel.walk
            self._decoder.decode(decoder.packed([]))
            self.walk(np.empty(0, np.uint8), 0)
        self._pads_rows = any(feature.pad is not None for feature in (settings.features or {}).values())

    def batches(self, piece: Piece, position: Position) -> tuple[list[Any], Exception | None]:
        """The batches before the first that fails, and its error. `position` is any of their stage."""
        whole, count, error = self._decode(piece.parts)
        batches, start, settings = list[Any](), 0, self._settings
        flat = isinstance(whole, dict) and not any(isinstance(column, RaggedArray) for column in whole.values())
        for slot in piece.slots:
            if (end := start + slot.size) > count:
                break
            batch = {name: column[start:end] for name, column in whole.items()} if flat else _part(whole, start, end)
            if position.stages[-1].remainder == "pad":
                batch = _filled(batch, slot, settings.batch_size)
            if self._pads_rows:
                batch = with_padding(batch, settings.features or {})
            if settings.map:
                key = settings.seed % (1 << 64), position.epoch, len(position.stages), self._rank, slot.step
                batch = settings.map(batch, np.random.Generator(np.random.PCG64(key)))
            batches.append(batch)
            start = end
        return batches, error

    def _decode(self, parts: list[Rows]) -> tuple[Any, int, FormatError | None]:
        """The columns or records before the first that is at fault, how many they are, and its error."""
        if self._decoder is None:
            records = list(itertools.chain.from_iterable(layout.cut(*rows[:3]) for rows in parts))
            return records, len(records), None
        columns, bad = self._decoder.decode_until_error([rows[:3] for rows in parts])
        before = 0
        for rows in parts:
            if bad and bad.row < before + len(rows.starts):
                file, offset, record = rows.origin.place_of(int(rows.starts[bad.row - before]))
                error = FormatError(bad.reason, source=self._corpus.files[file].name, record=str(record), offset=offset)
                return columns, bad.row, error
            before += len(rows.starts)
        return columns, before, None


def _part(whole: Any, start: int, end: int) -> Any:
    if isinstance(whole, list):
        return whole[start:end]
    return {name: rows_of(column, start, end) for name, column in whole.items()}


def _joined(parts: list[Columns]) -> Columns:
    return {name: joined([part[name] for part in parts]) for name in parts[0]}


def _filled(batch: Any, slot: Slot, size: int) -> Any:
    """Padding repeats the batch's own rows, so that whatever works on those works on it."""
    is_padding = np.arange(size) >= (0 if slot.borrowed else slot.size)
    repeats = -(-size // slot.size)
    if isinstance(batch, list):
        records = PaddedRecords((batch * repeats)[:size])
        records.is_padding = is_padding
        return records
    return (batch if repeats == 1 else _part(_joined([batch] * repeats), 0, size)) | {IS_PADDING: is_padding}
