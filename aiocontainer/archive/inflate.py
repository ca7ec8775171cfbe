"""Inflates a record in bounded steps, holding it to its declared size."""

from collections.abc import Iterator

from zlib_ng import zlib_ng

from ..errors import FormatError
from ..runtime.checksums import crc32
from ..transfer.plan import WINDOW
from .layout import Entry


class Inflater:
    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._stream = zlib_ng.decompressobj(-15)
        self._window = bytearray()
        self._size = 0
        self.crc = 0

    def feed(self, data: bytes | memoryview) -> Iterator[memoryview]:
        """Yield the output that `data` completes, in windows of exactly `WINDOW` bytes and a shorter last."""
        entry, stream = self._entry, self._stream
        while not stream.eof:
            try:
                output = stream.decompress(data, WINDOW - len(self._window))
            except zlib_ng.error as error:  # type: ignore[misc]
                raise self._damaged(f"the deflated data is damaged ({error})") from None
            data = stream.unconsumed_tail
            self._size += len(output)
            if self._size > entry.size:
                raise self._damaged(f"it inflates to more than its declared {entry.size} bytes")
            self.crc = crc32(output, self.crc)
            self._window += output
            if self._window and (len(self._window) == WINDOW or stream.eof):
                window, self._window = self._window, bytearray()
                yield memoryview(window)
            elif not data:
                return

    def check_complete(self) -> None:
        if self._size != self._entry.size or (self._entry.stored_size and not self._stream.eof):
            raise self._damaged(f"the deflated data ends after {self._size} of {self._entry.size} bytes")

    def _damaged(self, reason: str) -> FormatError:
        return FormatError(reason, record=self._entry.name, offset=self._entry.header)
