"""The life cycle that every public reader and writer shares."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

from ..errors import UsageError
from ..runtime.limits import Limits
from .session import Session


class Handle(ABC):
    """Opens on entering `async with`, once, and closes its session on leaving, whatever happened."""

    def __init__(self, limits: Limits | None, storage_options: Mapping[str, Any] | None) -> None:
        self._session = Session(limits, storage_options)
        self._entered = False

    async def __aenter__(self) -> Self:
        if self._entered:
            raise UsageError(f"this {type(self).__name__} has been opened before; make a new one")
        self._entered = True
        try:
            await self._open()
        except BaseException:
            await self._session.aclose()
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            await self._finish(error)
        finally:
            await self._session.aclose()

    def _opened[T](self, part: T | None) -> T:
        if part is None:
            raise UsageError(f"open the {type(self).__name__} first, with `async with`")
        return part

    @abstractmethod
    async def _open(self) -> None: ...

    @abstractmethod
    async def _finish(self, error: BaseException | None) -> None: ...
