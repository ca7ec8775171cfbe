"""A dataset's files: what tells each from any other, and a bounded set of open ones."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import NamedTuple

from ..errors import SourceChangedError, UsageError
from ..runtime.tasks import shielded
from ..storage.base import ForwardSource, Probe
from ..storage.names import display_name, scheme_of
from ..tfrecord.compression import detect
from ..tfrecord.layout import HEADER
from ..tfrecord.scanner import Rules
from ..tfrecord.stream import Cursor
from ..transfer.input import Input
from ..transfer.session import Session

_HEAD, _TAIL = 256, 32
_MOST_IDLE = 48


class DataFile(NamedTuple):
    location: str
    size: int
    version: str | None
    head: bytes
    #: `None` from a server that ignores Range, where it would cost a download.
    tail: bytes | None

    @property
    def name(self) -> str:
        return display_name(self.location)

    @property
    def compressed(self) -> bool:
        return detect(self.head[:HEADER]) is not None


class OpenFiles:
    """Keeps files open between reads. Of those that hold a descriptor or buffers, only the latest few stay."""

    def __init__(self, session: Session, rules: Rules) -> None:
        self.session, self._rules = session, rules
        self._open: dict[str, Cursor] = {}
        self._costly: OrderedDict[str, None] = OrderedDict()
        self._users: Counter[str] = Counter()
        self._opening: dict[str, asyncio.Lock] = {}
        self._turns = asyncio.Semaphore(session.limits.concurrency)

    async def look_at(self, location: str) -> DataFile:
        source = await self.session.open_as_it_is(location, Probe(True, _HEAD))
        if isinstance(source, ForwardSource) and (source.promised is not None or not scheme_of(location)):
            async with aclosing(source):
                return await _look_at_stream(location, source)
        seekable = await self.session.seekable(source)
        try:
            size = seekable.size
            head, tail = (
                await seekable.read(0, min(size, _HEAD)),
                await seekable.read(max(0, size - _TAIL), min(size, _TAIL)),
            )
            file = DataFile(location, size, seekable.version, bytes(head), bytes(tail))
        except BaseException:
            await seekable.aclose()
            raise
        await self._keep(file, seekable)
        await self._close_idle()
        return file

    @asynccontextmanager
    async def use(self, file: DataFile) -> AsyncIterator[Cursor]:
        async with self._turns:
            self._users[file.location] += 1
            try:
                yield await self._cursor(file)
            finally:
                self._users[file.location] -= 1
            await self._close_idle()

    async def aclose(self) -> None:
        await shielded(self._close_all())

    async def _close_all(self) -> None:
        while self._open:
            await _close(self._open.popitem()[1])

    async def _cursor(self, file: DataFile) -> Cursor:
        async with self._opening.setdefault(file.location, asyncio.Lock()):
            if file.location not in self._open:
                source = await self.session.open_as_it_is(file.location, Probe(True, 1))
                await self._keep(file, await self.session.seekable(source))
        cursor = self._open[file.location]
        if (cursor.source.size, cursor.source.version) != (file.size, file.version):
            raise SourceChangedError("the file has changed since the Dataset first looked at it", source=file.name)
        if file.location in self._costly:
            self._costly.move_to_end(file.location)
        return cursor

    async def _keep(self, file: DataFile, source: Input) -> None:
        if file.location in self._open:  # it is listed twice
            return await source.aclose()
        self._open[file.location] = Cursor(source, self._rules, file.compressed)
        if source.local or file.compressed:
            self._costly[file.location] = None

    async def _close_idle(self) -> None:
        while len(self._costly) > _MOST_IDLE:
            if (idle := next((location for location in self._costly if not self._users[location]), None)) is None:
                return
            del self._costly[idle]
            await shielded(_close(self._open.pop(idle)))


async def _look_at_stream(location: str, source: ForwardSource) -> DataFile:
    if source.promised is None:
        raise UsageError("a pipe can be read only once: use TFRecordReader", source=source.name)
    head = b""
    while len(head) < _HEAD and (chunk := await source.next_chunk()):
        head += chunk[:_HEAD]
    return DataFile(location, source.promised, source.version, head[:_HEAD], None)


async def _close(cursor: Cursor) -> None:
    try:
        await cursor.aclose()
    finally:
        await cursor.source.aclose()
