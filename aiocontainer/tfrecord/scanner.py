"""Turns the bytes of a file, in chunks of any size, into blocks of checked records. No I/O."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import ChecksumError, FormatError, LimitError, TruncatedError, located
from ..runtime.buffers import ByteArray, copy_bytes
from ..runtime.checksums import starts_tfrecord
from ..runtime.limits import GiB, KiB, MiB
from ..transfer.identify import HEAD, describe
from ..transfer.sequential import Chunk
from . import layout
from .compression import Compression, Inflater, SnappyBlocks, detect
from .layout import HEADER, OVERHEAD, Offsets

LARGEST_RECORD = 2 * GiB
_MOST_RECORDS = 32768
_SEARCH_STEP = 256 * KiB


class Damage(NamedTuple):
    """Bytes that were skipped. Offsets count decompressed bytes, so `size` is 0 where decompression failed."""

    source: str
    offset: int
    size: int
    reason: str

    def log(self) -> None:
        error = FormatError(self.reason, source=self.source, offset=self.offset)
        logging.getLogger("aiocontainer").warning("skipped %d damaged bytes: %s", self.size, error)


@dataclass(frozen=True)
class Rules:
    max_record_size: int = LARGEST_RECORD
    #: Told of what is skipped. With none, damage is an error.
    on_damage: Callable[[Damage], object] | None = None
    walk: layout.Walk = layout.walk
    #: How much is decompressed at a time.
    inflated: int = 4 * MiB


@dataclass
class Block:
    """Records in a row, as they stand in the uncompressed stream."""

    data: ByteArray
    bounds: Offsets
    offset: int
    #: How many records come before it, if that is known.
    first: int | None

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def end(self) -> int:
        return self.offset + len(self.data)

    def records(self) -> list[bytes]:
        return list(layout.payloads(self.data, self.bounds))


class Framer:
    """For an uncompressed stream. An error leaves it at the damaged record."""

    def __init__(self, name: str, rules: Rules, offset: int = 0, count: int | None = 0) -> None:
        self._name, self._rules, self.offset, self._count = name, rules, offset, count
        self._data: ByteArray = np.empty(0, np.uint8)
        self._waiting: list[ByteArray] = []
        self.held, self._needed = 0, HEADER
        self._most = _MOST_RECORDS
        self._lost: Damage | None = None

    def feed(self, chunk: Chunk) -> None:
        if self._waiting or (joined := chunk.after(self._data)) is None:
            self._waiting.append(chunk.data)
        else:
            self._data = joined
        self.held += len(chunk.data)

    @property
    def is_hungry(self) -> bool:
        return self.held < self._needed

    def next_block(self, at_end: bool = False) -> Block | None:
        """`None` when more bytes are needed. `at_end` says that none will come."""
        while self.held >= self._needed or (at_end and self.held):
            if self._waiting:
                self._data, self._waiting = np.concatenate([self._data, *self._waiting]), []
            if self._lost and not self._search(at_end):
                continue
            bounds = self._rules.walk(self._data, self._most)
            if bounds[-1] > self._rules.max_record_size:
                too_large = np.flatnonzero(np.diff(bounds) - OVERHEAD > self._rules.max_record_size)
                bounds = bounds[: too_large[0] + 1] if len(too_large) else bounds
            if count := layout.count_sound(self._data, bounds):
                return self._take(bounds[: count + 1])
            self._examine(at_end)
        if at_end:
            self._report()
        return None

    def restart(self, error: FormatError) -> None:
        """Give up the unfinished record, as the bytes that follow do not continue it."""
        self._lose(error, self.held)

    def error(self, kind: type[FormatError], reason: str) -> FormatError:
        record = None if self._count is None else str(self._count)
        return kind(reason, source=self._name, record=record, offset=self.offset)

    def _take(self, bounds: Offsets) -> Block:
        self._report()
        block = Block(self._data[: bounds[-1]], bounds, self.offset, self._count)
        self._count = None if self._count is None else self._count + len(block)
        self._most = min(2 * self._most, _MOST_RECORDS)
        self._drop(len(block.data))
        if self._header_is_sound() and (length := self._length()) <= self._rules.max_record_size:
            self._needed = length + OVERHEAD  # spares a pass that would find nothing
        return block

    def _examine(self, at_end: bool) -> None:
        """Find out why the first record cannot be taken, and wait, raise or skip."""
        skip = 1
        if self.held < HEADER:
            error = self.error(TruncatedError, f"the file ends {self.held} bytes into a record's header")
        elif not self._header_is_sound():
            if not self.offset and (kind := describe(self._data[:HEAD].tobytes())):
                raise FormatError(f"this is not a TFRecord file: it is {kind}", source=self._name)
            hint = "" if self.offset else "; the file is damaged, or not a TFRecord file"
            error = self.error(ChecksumError, f"a record's length does not match its CRC{hint}")
        elif (length := self._length()) > (largest := self._rules.max_record_size):
            raise self.error(LimitError, f"a record of {length} bytes is larger than max_record_size={largest}")
        elif (size := length + OVERHEAD) > self.held:
            self._needed = size
            if not at_end:
                return
            error = self.error(TruncatedError, f"the file ends {self.held} bytes into a record of {size}")
        elif self._rules.on_damage and size + HEADER > self.held and not at_end:
            self._needed = size + HEADER
            return
        else:
            error = self.error(ChecksumError, "a record's payload does not match its CRC")
            # With no record after it, it may be a cut one, with the records of another file joined to it.
            skip = size if size == self.held or self._header_is_sound(size) else 1
        self._lose(error, skip)

    def _lose(self, error: FormatError, size: int) -> None:
        if self._rules.on_damage is None:
            raise error
        self._lost = self._lost or Damage(self._name, self.offset, 0, error.reason)
        self._most = 1  # damage comes in runs, and each one wastes a pass over the records after it
        self._drop(size)

    def _search(self, at_end: bool) -> bool:
        """Drop bytes up to the next sound header, and say whether it was reached."""
        if self.held < HEADER:
            self._drop(self.held)
            return False
        window = self._data[:_SEARCH_STEP]
        steps = (0 if self._header_is_sound() else layout.find_header(part) for part in (window[: 4 * KiB], window))
        found = next((step for step in steps if step is not None), None)
        self._drop(len(window) - HEADER + 1 if found is None else found)
        return found is not None

    def _report(self) -> None:
        lost, self._lost = self._lost, None
        if lost and self._rules.on_damage:
            self._rules.on_damage(lost._replace(size=self.offset - lost.offset))

    def _drop(self, size: int) -> None:
        if size == self.held:
            self._waiting = []
        self._data, self.offset, self.held = self._data[size:], self.offset + size, self.held - size
        self._needed = HEADER

    def _header_is_sound(self, position: int = 0) -> bool:
        return starts_tfrecord(self._data[position : position + HEADER].tobytes())

    def _length(self) -> int:
        return int(layout.length_at(self._data.data)[0])


class Scanner:
    """For a file from its first byte on, compressed or not. From any other `offset` it must be plain."""

    def __init__(self, name: str, rules: Rules, offset: int = 0, count: int | None = 0) -> None:
        self._name, self._rules = name, rules
        self._framer = Framer(name, rules, offset, count)
        self._head: bytes | None = None if offset else b""
        self._decoder: Inflater | SnappyBlocks | None = None
        self.compression: Compression | None = None

    @property
    def is_heavy(self) -> bool:
        """Whether the next block is worth a thread."""
        return self.compression is not None or (self._framer.held > 32 * KiB and not self._framer.is_hungry)

    def feed(self, chunk: Chunk) -> None:
        if self._head is not None:
            if self._head:
                chunk = Chunk(np.concatenate([np.frombuffer(self._head, np.uint8), chunk.data]), 0)
            self._head = chunk.data[:HEADER].tobytes()
            if len(self._head) < HEADER:
                return
            self.compression, self._head = detect(self._head), None
            with located(self._name):
                if self.compression == "snappy":
                    self._decoder = SnappyBlocks(self._rules.max_record_size)
                elif self.compression:
                    self._decoder = Inflater()
        if self._decoder:
            self._decoder.feed(chunk.data.data)
        else:
            self._framer.feed(chunk)

    def next_block(self) -> Block | None:
        """`None` when more bytes are needed."""
        while not (block := self._framer.next_block()) and self._decoder:
            try:
                if not self._decompress(self._decoder):
                    break
            except FormatError as error:
                if isinstance(error, LimitError):
                    raise self._framer.error(LimitError, error.reason) from None
                self._framer.restart(self._framer.error(type(error), error.reason))
                self._decoder.skip_damage()
        return block

    def last_block(self, live: bool) -> Block | None:
        """Call it at the end of the file until it gives `None`. A `live` compressed stream may lack its trailer."""
        if self._head:
            if _is_empty_stream(self._head):
                return None
            if self._rules.on_damage is None:
                raise self._framer.error(TruncatedError, f"the file has only {len(self._head)} bytes")
            self._framer.feed(Chunk(np.frombuffer(self._head, np.uint8).copy(), 0))
            self._head = None
        if self._decoder and not self._decoder.finished and not self._framer.held and not live:
            reason = "the compressed stream has no end: it was cut, or is still being written (then pass live=True)"
            self._framer.restart(self._framer.error(TruncatedError, reason))
            self._decoder.skip_damage()
        return self._framer.next_block(at_end=True)

    def _decompress(self, decoder: Inflater | SnappyBlocks) -> bool:
        # The chunk gets the unfinished record in front, and one that is much larger than the output wastes nothing.
        chunk = Chunk.empty(self._rules.inflated)
        room = chunk.data.data
        while room:
            try:
                output = decoder.read(len(room))
            except FormatError:
                if len(room) == self._rules.inflated:
                    raise
                break  # it comes again, after the records before it
            if not output:
                break
            copy_bytes(room[: len(output)], memoryview(output))
            room = room[len(output) :]
        if len(room) < self._rules.inflated:
            used = chunk.buffer[: len(chunk.buffer) - len(room)]
            small = len(used) - chunk.start < chunk.start
            self._framer.feed(Chunk(used[chunk.start :].copy(), 0) if small else Chunk(used, chunk.start))
        return len(room) < self._rules.inflated


def _is_empty_stream(data: bytes) -> bool:
    inflater = Inflater()
    inflater.feed(memoryview(data))
    try:
        return not inflater.read(1) and inflater.finished
    except FormatError:
        return False
