"""The ways in which a stream of records is compressed as a whole. No I/O."""

import importlib
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from zlib_ng import zlib_ng

from ..errors import ChecksumError, FormatError, LimitError, UsageError
from ..runtime.buffers import slices
from ..runtime.checksums import starts_tfrecord
from ..runtime.limits import KiB, MiB
from ..transfer.output import Piece

type Compression = Literal["gzip", "zlib", "snappy"]
type FlushMode = Literal["none", "partial", "sync", "full"]

_GZIP_MAGIC = b"\x1f\x8b\x08"
_GZIP_OR_ZLIB = 32 + 15
_FLUSH_MODES = {"none": 0, "partial": 1, "sync": 2, "full": 3}  # zlib's constants
_INPUT_STEP = MiB
_SNAPPY_GROWTH = 22  # three bytes stand for 64 at the most


def _starts_zlib(head: bytes) -> bool:
    return len(head) > 1 and head[0] & 0x8F == 8 and not head[1] & 0x20 and (head[0] << 8 | head[1]) % 31 == 0


def _snappy_sizes(head: bytes | bytearray) -> tuple[int, int] | None:
    """The stored and decoded size of the block that `head` starts, if they and its first element can be right."""
    stored, decoded = int.from_bytes(head[:4], "big"), 0
    for index, byte in enumerate(head[4:9]):
        decoded |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            starts_with_literal = not int.from_bytes(head[index + 5 : index + 6], "big") & 3
            possible = decoded <= _SNAPPY_GROWTH * stored and 0 < stored <= 32 + decoded + decoded // 6
            return (stored, decoded) if possible and starts_with_literal else None
    return None


def detect(head: bytes) -> Compression | None:
    """From the first 12 bytes. A length can look like any magic number, so its CRC is tried first."""
    if starts_tfrecord(head):
        return None
    if head.startswith(_GZIP_MAGIC):
        return "gzip"
    if (sizes := _snappy_sizes(head)) and sizes[1]:
        return "snappy"
    # A length whose upper half is zero is far likelier to be a damaged header than deflate's output.
    return "zlib" if _starts_zlib(head) and any(head[4:8]) else None


class Inflater:
    """Any number of gzip members or zlib streams, end to end."""

    def __init__(self) -> None:
        self._state: Any = None
        self._input = memoryview(b"")
        self._consumed = 0
        self._step = _INPUT_STEP
        self._searching = False

    @property
    def finished(self) -> bool:
        return self._state is None

    def feed(self, data: memoryview) -> None:
        self._input = memoryview(b"".join([self._input, data])) if self._input else data

    def read(self, most: int) -> bytes:
        """Empty when more input is needed. All that precedes damage is returned before the error is raised."""
        while not self._searching or self._find_member():
            if self._state is None:
                if not self._input:
                    break
                self._state = zlib_ng.decompressobj(_GZIP_OR_ZLIB)
            state, data = self._state.copy(), self._input[: self._step]  # an error spoils the state and the output
            try:
                output: bytes = state.decompress(data, most)
            except zlib_ng.error as error:  # type: ignore[misc]
                if len(data) <= 1:
                    raise self._explain(str(error).rpartition(": ")[2]) from None
                self._step = len(data) // 2
                continue
            self._advance(len(data) - len(state.unused_data if state.eof else state.unconsumed_tail))
            self._state = None if state.eof else state
            if output or not data:
                return output
        return b""

    def skip_damage(self) -> None:
        """Go on at the next gzip member."""
        self._advance(min(1, len(self._input)))
        self._state, self._step, self._searching = None, _INPUT_STEP, True

    def _find_member(self) -> bool:
        while len(self._input) >= len(_GZIP_MAGIC) and self._searching:
            window = self._input[: 4 * KiB].tobytes()
            found = window.find(_GZIP_MAGIC)
            self._searching = found < 0
            self._advance(len(window) - 2 if found < 0 else found)
        return not self._searching

    def _advance(self, count: int) -> None:
        self._input, self._consumed = self._input[count:], self._consumed + count

    def _explain(self, cause: str) -> FormatError:
        place = f"near byte {self._consumed} of the compressed file"
        if cause in ("incorrect data check", "incorrect length check"):
            return ChecksumError(f"the compressed stream does not match its trailer, {place}")
        if cause == "incorrect header check":
            return FormatError(f"other data follows the compressed stream, {place}")
        return FormatError(f"the compressed stream is damaged {place}: {cause}")


class SnappyBlocks:
    """TensorFlow's own blocks: a big-endian size, then that much raw Snappy."""

    def __init__(self, largest: int) -> None:
        try:
            self._cramjam: Any = importlib.import_module("cramjam")
        except ModuleNotFoundError:
            raise UsageError("it is compressed with Snappy: install aiocontainer's `snappy` extra") from None
        self._input, self._output, self._largest = bytearray(), memoryview(b""), largest + MiB
        self._block_end: int | None = None
        self._given_up = False

    @property
    def finished(self) -> bool:
        return not self._input

    def feed(self, data: memoryview) -> None:
        if not self._given_up:
            self._input += data

    def read(self, most: int) -> memoryview:
        while not self._output and self._decode_block():
            pass
        output, self._output = self._output[:most], self._output[most:]
        return output

    def skip_damage(self) -> None:
        """Go on at the next block. Nothing marks one, so after a wrong size all the rest is lost."""
        self._given_up = self._block_end is None
        del self._input[: self._block_end]

    def _decode_block(self) -> bool:
        self._block_end = None
        end = 4 + int.from_bytes(self._input[:4], "big")
        if len(self._input) < min(end, 10):
            return False
        sizes = _snappy_sizes(self._input[: min(end, 10)])
        if sizes is None:
            raise FormatError("the sizes of a Snappy block are damaged")
        if sizes[1] > self._largest:
            raise LimitError(f"a Snappy block of {sizes[1]} bytes is larger than max_record_size allows")
        if len(self._input) < end:
            return False
        self._block_end = end
        try:
            self._output = memoryview(self._cramjam.snappy.decompress_raw(self._input[4:end]))
        except self._cramjam.DecompressionError as error:
            raise FormatError(f"a Snappy block is damaged: {error}") from None
        del self._input[:end]
        return True


class Deflater:
    """Compresses what a writer has buffered, ending each time with `flush_mode`."""

    def __init__(self, kind: str, level: int | None, flush_mode: FlushMode | int) -> None:
        if kind not in ("gzip", "zlib"):
            raise UsageError(f"compression is None, 'gzip' or 'zlib', not {kind!r}")
        if level is not None and not -1 <= level <= 9:
            raise UsageError(f"level is from 0 to 9, not {level}")
        self.kind, self._level = kind, -1 if level is None else level
        self._flush_mode = _FLUSH_MODES.get(flush_mode) if isinstance(flush_mode, str) else flush_mode
        if self._flush_mode not in _FLUSH_MODES.values():
            raise UsageError(f"flush_mode is one of {', '.join(_FLUSH_MODES)}, not {flush_mode!r}")
        self._state: Any = None

    def compress(self, pieces: Iterable[Piece]) -> Iterator[bytes]:
        self._begin()
        for piece in pieces:
            yield from map(self._state.compress, slices(memoryview(piece), MiB))
        if self._flush_mode:
            yield self._state.flush(self._flush_mode)

    def flush(self) -> Iterator[bytes]:
        """A gzip member is ended, which leaves a whole file. TensorFlow would ignore a second zlib stream."""
        if self.kind == "gzip":
            yield from self.finish(empty_file=False)
        elif self._state:
            yield self._state.flush(zlib_ng.Z_SYNC_FLUSH)

    def finish(self, empty_file: bool) -> Iterator[bytes]:
        """TensorFlow stops at an empty member, so only a file with no records gets one."""
        if empty_file:
            self._begin()
        state, self._state = self._state, None
        if state:
            yield state.flush()

    def _begin(self) -> None:
        self._state = self._state or zlib_ng.compressobj(self._level, wbits=31 if self.kind == "gzip" else 15)
