"""Counts bytes for a `progress=` callback."""

from collections.abc import Callable

type ProgressCallback = Callable[[int, int], object]


class Progress:
    """Calls `callback(done, total)` on the event loop. `done` never goes back or passes `total`."""

    def __init__(self, callback: ProgressCallback | None = None, total: int = 0) -> None:
        self._callback, self.total, self._done = callback, total, 0

    def advance(self, count: int) -> None:
        if self._callback and self._done < self.total:
            self._done = min(self._done + count, self.total)
            self._callback(self._done, self.total)

    def finish(self) -> None:
        self.advance(self.total)
