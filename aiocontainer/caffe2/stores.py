"""Key-value stores that `save` and `load` take in place of a file."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Generator, Iterable, Iterator
from typing import Any, Protocol, runtime_checkable

from ..runtime.buffers import Buffer, byte_view
from ..runtime.tasks import in_thread, resolved, shielded
from .framing import key_text

type Pair = tuple[str | bytes, Buffer]
type Put = Callable[[str, bytes], object]

_MOST_IN_A_BATCH = 2048


@runtime_checkable
class ReadableStore(Protocol):
    def cursor(self) -> Iterable[Pair] | AsyncIterable[Pair]:
        """Every `(key, value)`, in any order. This is called, and a plain iterable advanced, in worker threads."""


@runtime_checkable
class WritableStore(Protocol):
    def put(self, key: str, value: bytes, /) -> object:
        """Keep one entry. It may be async; a plain method is called in worker threads, one call at a time."""


class MemoryStore:
    """A store that is a list, `entries`, of `(key, value)` in the order of writing."""

    def __init__(self, entries: Iterable[Pair] = ()) -> None:
        self.entries = [_kept(pair) for pair in entries]

    def cursor(self) -> Iterator[tuple[str, bytes]]:
        return iter(self.entries)

    def put(self, key: str | bytes, value: Buffer) -> None:
        self.entries.append(_kept((key, value)))


def name_of(store: object) -> str:
    name = getattr(store, "name", None)
    return name if isinstance(name, str) else f"<{type(store).__name__}>"


def _kept(pair: Pair) -> tuple[str, bytes]:
    """A cursor's buffers may be valid only until it moves."""
    key, value = pair
    return key_text(key), value if type(value) is bytes else byte_view(value).tobytes()


class _Batch:
    def __init__(self, room: int) -> None:
        self.pairs: list[tuple[str, bytes]] = []
        self._room = room

    def add(self, pair: Pair) -> bool:
        """Return whether it is now full."""
        self.pairs.append(_kept(pair))
        self._room -= len(self.pairs[-1][1])
        return self._room <= 0 or len(self.pairs) >= _MOST_IN_A_BATCH


async def read_batches(store: ReadableStore, size: int) -> AsyncGenerator[list[tuple[str, bytes]]]:
    """The store's entries, about `size` bytes at a time."""
    cursor: Any = await resolved(await in_thread(store.cursor))
    batch = _Batch(size)
    try:
        if isinstance(cursor, AsyncIterable):
            async for pair in cursor:
                if batch.add(pair):
                    yield batch.pairs
                    batch = _Batch(size)
        else:
            remaining = await in_thread(iter, cursor)
            while await in_thread(any, map(batch.add, remaining)):
                yield batch.pairs
                batch = _Batch(size)
    finally:
        if hasattr(cursor, "aclose"):
            await shielded(cursor.aclose())
        elif isinstance(cursor, Generator):
            await shielded(in_thread(cursor.close))
    yield batch.pairs


async def put_all(put: Put, pairs: list[tuple[str, bytes]]) -> None:
    remaining = iter(pairs)

    def until_awaitable() -> Awaitable[object] | None:
        return next(filter(inspect.isawaitable, (put(*pair) for pair in remaining)), None)

    on_loop = inspect.iscoroutinefunction(put)
    while (pending := until_awaitable() if on_loop else await in_thread(until_awaitable)) is not None:
        on_loop = True  # whatever it is, it does not block
        await pending
