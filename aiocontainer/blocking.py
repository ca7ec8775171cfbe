"""The same calls for code that does not await.

Each runs on a loop in a thread of its own, so they also work where a loop is already running, as in a
notebook. Ctrl-C cancels a call and waits for its clean-up. Callbacks are called on that thread.
"""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from .archive import chunks, reader, writer
from .arrays.streams import callers_streams
from .checkpoint import background, history
from .checkpoint import load as _load
from .checkpoint import reader as _checkpoint
from .checkpoint import save as _save
from .checkpoint.catalog import TensorInfo
from .errors import UsageError
from .runtime.buffers import ByteArray
from .runtime.portal import Portal

__all__ = [
    "ArchiveReader",
    "ArchiveWriter",
    "Checkpoint",
    "Checkpoints",
    "load",
    "load_into",
    "open_checkpoint",
    "save",
    "save_in_background",
    "wait_for_saves",
]

P = ParamSpec("P")
T = TypeVar("T")


def _call(portal: Portal, function: Callable[P, Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
    with callers_streams():
        return portal.call(functools.partial(function, *args, **kwargs))


def _function(function: Callable[P, Awaitable[T]]) -> Callable[P, T]:
    @functools.wraps(function)
    def forward(*args: P.args, **kwargs: P.kwargs) -> T:
        with Portal() as portal:
            return _call(portal, function, *args, **kwargs)

    return forward


def _method(method: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def forward(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _call(self._portal, getattr(self._inner, method.__name__), *args, **kwargs)  # type: ignore[no-any-return]

    return forward


def _plain(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def forward(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(self._inner, *args, **kwargs)

    return forward


def _constructs(make: Callable[P, object]) -> Callable[[object], Callable[Concatenate[Any, P], None]]:
    """Gives a twin's `__init__` the parameters of `make`. Type checkers see that only in a decorator."""

    def __init__(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> None:
        self._inner = make(*args, **kwargs)

    return lambda _: __init__


class _Attribute(Generic[T]):
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, twin: None, owner: type) -> Self: ...
    @overload
    def __get__(self, twin: object, owner: type) -> T: ...
    def __get__(self, twin: Any, owner: type) -> Any:
        return self if twin is None else getattr(twin._inner, self._name)


class _Iterator(Generic[T]):
    def __init__(self, portal: Portal, inner: AsyncIterator[T]) -> None:
        self._portal, self._inner = portal, inner

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return _call(self._portal, self._inner.__anext__)
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        """Stop reading ahead."""
        _call(self._portal, self._inner.aclose)  # type: ignore[attr-defined]


class _Chunks(_Iterator[ByteArray]):
    read_into = _method(chunks.Chunks.read_into)


class _Twin:
    _inner: Any
    _opened: Portal | None = None

    @property
    def _portal(self) -> Portal:
        if self._opened is None:
            raise UsageError(f"open the {type(self).__name__} first, with `with`")
        return self._opened

    def __enter__(self) -> Self:
        portal = Portal()
        try:
            _call(portal, self._inner.__aenter__)
        except BaseException:
            portal.close()
            raise
        self._opened = portal
        return self

    def __exit__(self, *details: Any) -> None:
        if not self._portal.inherited:  # in a forked child, the file and connections are the parent's
            with self._portal as portal:
                _call(portal, self._inner.__aexit__, *details)


class ArchiveWriter(_Twin):
    """`aiocontainer.ArchiveWriter`, for `with`."""

    @_constructs(writer.ArchiveWriter)
    def __init__(self) -> None: ...

    names = _Attribute[list[str]]()
    serialization_id = _Attribute[str]()
    write = _method(writer.ArchiveWriter.write)
    write_many = _method(writer.ArchiveWriter.write_many)


class ArchiveReader(_Twin):
    """`aiocontainer.ArchiveReader`, for `with` and `for`."""

    @_constructs(reader.ArchiveReader)
    def __init__(self) -> None: ...

    names = _Attribute[list[str]]()
    unverified = _Attribute[list[str]]()
    archive_name = _Attribute[str]()
    serialization_id = _Attribute[str]()
    version = _Attribute[int]()
    __contains__ = _plain(reader.ArchiveReader.__contains__)
    size_of = _plain(reader.ArchiveReader.size_of)
    offset_of = _method(reader.ArchiveReader.offset_of)
    read = _method(reader.ArchiveReader.read)
    read_into = _method(reader.ArchiveReader.read_into)
    read_many = _method(reader.ArchiveReader.read_many)

    def chunks(self, name: str, chunk_size: int = 1 << 20) -> _Chunks:
        return _Chunks(self._portal, self._inner.chunks(name, chunk_size))


class Checkpoint(_Twin):
    """What `aiocontainer.open_checkpoint` gives, for `with` and `for`."""

    @_constructs(_load.open_checkpoint)
    def __init__(self) -> None: ...

    format = _Attribute[str]()
    metadata = _Attribute[dict[str, Any]]()
    tensors = _Attribute[dict[str, TensorInfo]]()
    unverified = _Attribute[list[str]]()
    load = _method(_checkpoint.Checkpoint.load)
    load_into = _method(_checkpoint.Checkpoint.load_into)
    read = _method(_checkpoint.Checkpoint.read)

    def stream(self, keys: _checkpoint.Keys | None = None) -> _Iterator[tuple[str, Any]]:
        return _Iterator(self._portal, self._inner.stream(keys))


class Checkpoints(_Twin):
    """`aiocontainer.Checkpoints`, for `with`."""

    @_constructs(history.Checkpoints)
    def __init__(self) -> None: ...

    save = _method(history.Checkpoints.save)
    save_in_background = _method(history.Checkpoints.save_in_background)
    steps = _method(history.Checkpoints.steps)
    latest = _method(history.Checkpoints.latest)


open_checkpoint = Checkpoint
load = _function(_load.load)
load_into = _function(_load.load_into)
save = _function(_save.save)
save_in_background = _function(background.save_in_background)
wait_for_saves = _function(background.wait_for_saves)
