"""Turns a location into an open source or sink."""

import importlib
import os
from collections.abc import AsyncIterable, Awaitable, Callable
from typing import Any, Protocol

from ..errors import UsageError, located
from ..runtime.buffers import Buffer
from ..runtime.tasks import in_thread
from .base import ForwardSource, PartSink, Probe, RangeSource, Sink, Source, Store, WriteMode
from .local import LocalStore
from .names import as_text, display_name, scheme_of
from .objects import create_object, open_object
from .options import StorageOptions


class _Readable(Protocol):
    def read(self, size: int, /) -> Any: ...


class _Writable(Protocol):
    def write(self, data: Any, /) -> Any: ...


type Path = str | os.PathLike[str]
type SourceLike = Path | Buffer | _Readable | AsyncIterable[Buffer] | Source
type Destination = Path | _Writable | Callable[[memoryview], Awaitable[int | None] | int | None] | Sink

# Imported on first use, in a thread: aiohttp and botocore take longer to load than all the rest.
_REMOTE_STORES = {
    "http": (".http", "HttpStore"),
    "https": (".http", "HttpStore"),
    "s3": (".s3.store", "S3Store"),
    "gs": (".cloud", "CloudStore"),
    "az": (".cloud", "CloudStore"),
    "hf": (".hub", "HubStore"),
}


class Stores:
    """The stores that one call or handle uses, and their connections."""

    def __init__(self, options: StorageOptions) -> None:
        self.options = options
        self._open: dict[str, Store] = {}

    async def open(self, location: SourceLike, probe: Probe) -> RangeSource | ForwardSource:
        text = as_text(location)
        if text is None:
            return await open_object(location)
        with located(display_name(text)):
            return await (await self.of(text)).open(text, probe)

    async def create(self, location: Destination, mode: WriteMode) -> PartSink:
        text = as_text(location)
        if text is None:
            return create_object(location)
        with located(display_name(text)):
            if mode.live and scheme_of(text):
                raise UsageError("an object appears only when it is complete, so live=True needs a local file")
            return await (await self.of(text)).create(text, mode)

    async def of(self, location: str) -> Store:
        scheme = scheme_of(location)
        if scheme not in self._open:
            make_store = await self.import_for(location)
            if scheme not in self._open:
                self._open[scheme] = make_store(self.options)
        return self._open[scheme]

    @staticmethod
    async def import_for(location: str) -> Callable[[StorageOptions], Store]:
        scheme = scheme_of(location)
        if not scheme:
            return lambda _: LocalStore()
        if scheme not in _REMOTE_STORES:
            known = ", ".join(f"{name}://" for name in ("file", *_REMOTE_STORES))
            raise UsageError(f"{scheme}:// is not one of {known}", source=display_name(location))
        module_name, class_name = _REMOTE_STORES[scheme]
        module = await in_thread(importlib.import_module, module_name, __package__)
        make_store: Callable[[StorageOptions], Store] = getattr(module, class_name)
        return make_store

    async def aclose(self) -> None:
        while self._open:
            await self._open.popitem()[1].aclose()
