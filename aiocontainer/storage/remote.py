"""Reading one version of a remote object by ranges. Plain HTTP and S3 differ only in how they send a GET."""

import re
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import dataclass
from functools import partial

from ..errors import MissingFileError, SourceChangedError, StorageError
from ..runtime.buffers import Scatter
from .base import AsyncSource, ForwardSource, Probe
from .transport import Response, Retries, Transient, Transport

#: Sends a GET with these headers. Raises for any status but 200, 206, 412 and 416.
type Get = Callable[[Mapping[str, str]], AbstractAsyncContextManager[Response]]

READ_STATUSES = (200, 206, 412, 416)
_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19})")


@dataclass(frozen=True)
class _Version:
    size: int | None
    etag: str | None
    modified: str | None

    @classmethod
    def of(cls, response: Response, size: int | None) -> _Version:
        return cls(size, response.headers.get("ETag"), response.headers.get("Last-Modified"))

    def conditions(self) -> dict[str, str]:
        # A server must refuse a weak ETag in If-Match. The replies are compared in any case.
        return {"If-Match": self.etag} if self.etag and not self.etag.startswith("W/") else {}

    def differs_from(self, other: _Version) -> bool:
        if None not in (self.size, other.size) and self.size != other.size:
            return True
        if self.etag and other.etag:
            return self.etag.removeprefix("W/") != other.etag.removeprefix("W/")
        return bool(self.modified and other.modified and self.modified != other.modified)


class _RemoteObject:
    def __init__(self, transport: Transport, name: str, get: Get) -> None:
        self.transport, self.name, self._get = transport, name, get
        self.version = _Version(None, None, None)
        self.head = self.tail = b""
        self.ranged = True

    async def probe(self, probe: Probe) -> None:
        """Learn the size and version, and keep the end of the object where its format has its directory."""
        head = f"0-{probe.size - 1}"
        for wanted in [head] if probe.head_first else [f"-{probe.size}", head]:  # some servers take no suffix ranges
            async with self._get({"Range": f"bytes={wanted}"}) as response:
                if response.status == 416 and wanted != head:
                    continue
                if response.status == 416 or response.content_length == 0:
                    self.version, self.ranged = _Version.of(response, 0), True
                    return
                start, end, size = self._extent(response)
                self.version, self.ranged = _Version.of(response, size), response.status == 206
                if end is not None and end - start <= probe.size and (end == size or not start):
                    data, self.ranged = await response.content.readexactly(end - start), True
                    self.head, self.tail = (b"", data) if end == size else (data, b"")
                if self.ranged:
                    return

    async def body(self, position: int, end: int | None) -> AsyncGenerator[bytes]:
        """Yield exactly the bytes from `position` to `end`, resuming where a reply was cut."""
        retries = Retries(self.transport.options, self.name)
        while end is None or position < end:
            headers = self.version.conditions()
            if self.ranged and end is not None:
                headers["Range"] = f"bytes={position}-{end - 1}"
            try:
                async with self._get(headers) as response:
                    cursor = self._checked_start(response, position)
                    async for chunk, _ in response.content.iter_chunks():  # as they came, where readany joins them
                        start, cursor = cursor, cursor + len(chunk)
                        if cursor > position:
                            wanted = chunk[position - start : None if end is None else end - start]
                            position, retries.failures = position + len(wanted), 0
                            yield wanted
                            if position == end:
                                return
                    if end is None and cursor >= position:
                        return
                    raise Transient("the reply ended early")
            except Transient as failure:
                await retries.wait(failure, position)
            except MissingFileError:
                raise SourceChangedError("the object was deleted while being read", source=self.name) from None

    def _checked_start(self, response: Response, position: int) -> int:
        if response.status not in (412, 416):
            start, _, size = self._extent(response)
            if not self.version.differs_from(_Version.of(response, size)):
                if start != position and response.status == 206:
                    raise Transient(f"the server sent the range from byte {start}, not the one asked for")
                return start
        raise SourceChangedError("the object changed while being read", source=self.name, offset=position)

    def _extent(self, response: Response) -> tuple[int, int | None, int | None]:
        """Where the reply's body starts and ends, and the size of the whole object."""
        encoding = response.headers.get("Content-Encoding", "").lower()
        if encoding not in ("", "identity", "aws-chunked"):  # some uploaders leave the last as a mere label
            raise StorageError(f"the server sends it with Content-Encoding {encoding!r}", source=self.name)
        if response.status == 200 and "Content-Range" not in response.headers:
            return 0, response.content_length, response.content_length
        if match := _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", "")):
            first, last, size = map(int, match.groups())
            if first <= last < size and response.content_length in (None, last + 1 - first):
                return first, last + 1, size
        raise Transient("the server's Content-Range is missing or does not fit its reply")


class _RemoteSource(AsyncSource):
    def __init__(self, remote: _RemoteObject, size: int) -> None:
        self.name, self.size, self._remote = remote.name, size, remote
        self.version = remote.version.etag or remote.version.modified

    async def refresh(self, follow: bool) -> None:
        if follow:
            remote = self._remote
            remote.head = remote.tail = b""
            await remote.transport.retrying(self.name, partial(remote.probe, Probe(True, 1)))
            self.size = remote.version.size or 0

    async def read(self, offset: int, buffers: Sequence[memoryview]) -> None:
        scatter, tail = Scatter(buffers), memoryview(self._remote.tail)
        end, tail_start = offset + sum(map(len, buffers)), self.size - len(tail)
        scatter.feed(head := memoryview(self._remote.head)[offset:end])
        async with aclosing(self._remote.body(offset + len(head), min(end, tail_start))) as body:
            async for chunk in body:
                scatter.feed(chunk)
        if end > tail_start:
            scatter.feed(tail[max(0, offset - tail_start) : end - tail_start])


class _RemoteStream(ForwardSource):
    """An object on a server that ignores Range."""

    def __init__(self, remote: _RemoteObject) -> None:
        self.name, self._body = remote.name, remote.body(0, remote.version.size)
        self.promised = remote.version.size
        self.version = remote.version.etag or remote.version.modified

    async def next_chunk(self) -> bytes:
        return await anext(self._body, b"")

    async def aclose(self) -> None:
        await self._body.aclose()


async def open_remote(transport: Transport, name: str, get: Get, probe: Probe) -> AsyncSource | ForwardSource:
    remote = _RemoteObject(transport, name, get)
    await transport.retrying(name, partial(remote.probe, probe))
    if remote.ranged and remote.version.size is not None:
        return _RemoteSource(remote, remote.version.size)
    return _RemoteStream(remote)
