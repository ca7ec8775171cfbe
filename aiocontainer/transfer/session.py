"""What one call or handle has open: connections, inputs and limits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from ..runtime.limits import Limits
from ..runtime.tasks import shielded
from ..storage.base import ForwardSource, Probe, WriteMode
from ..storage.options import StorageOptions
from ..storage.spool import spool
from ..storage.store import Destination, SourceLike, Stores
from .input import Input
from .output import Output

_MOST_HELD = 64


class Session:
    def __init__(self, limits: Limits | None, storage_options: Mapping[str, Any] | None) -> None:
        self.limits = limits or Limits()
        self.stores = Stores(StorageOptions.parse(storage_options))
        self._inputs: list[Input] = []
        self._opened = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def open(self, location: SourceLike, head_first: bool = False) -> Input:
        """Open a source for random access. It is closed with the session."""
        self._opened += 1
        probe = Probe(head_first, one_of_many=self._opened > _MOST_HELD)
        self._inputs.append(await self.seekable(await self.open_as_it_is(location, probe)))
        return self._inputs[-1]

    async def open_as_it_is(self, location: SourceLike, probe: Probe, growing: bool = False) -> Input | ForwardSource:
        """The caller must close it."""
        source = await self.stores.open(location, probe)
        source.growing = growing
        return source if isinstance(source, ForwardSource) else Input(source, self.limits)

    async def seekable(self, source: Input | ForwardSource) -> Input:
        """The source itself, or a copy on disk that takes its place."""
        if isinstance(source, Input):
            return source
        copy = Input(await spool(source, self.stores.options), self.limits)
        copy.version = source.version
        return copy

    async def create(self, location: Destination, mode: WriteMode) -> Output:
        """Open a destination. The caller must commit or abort it."""
        return Output(await self.stores.create(location, replace(mode, limits=self.limits)), self.limits)

    async def aclose(self) -> None:
        await shielded(self._close())

    async def _close(self) -> None:
        try:
            while self._inputs:
                await self._inputs.pop().aclose()
        finally:
            await self.stores.aclose()
