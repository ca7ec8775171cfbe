"""Makes typed twins that only forward."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Concatenate, Self, overload

from ..arrays.streams import callers_streams
from ..errors import UsageError
from ..runtime.portal import Portal


def call[**P, T](portal: Portal, function: Callable[P, Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
    with callers_streams():
        return portal.call(functools.partial(function, *args, **kwargs))


def function_twin[**P, T](function: Callable[P, Awaitable[T]]) -> Callable[P, T]:
    @functools.wraps(function)
    def forward(*args: P.args, **kwargs: P.kwargs) -> T:
        with Portal() as portal:
            return call(portal, function, *args, **kwargs)

    return forward


def method_twin[**P, T](method: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def forward(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return call(self._portal, getattr(self._inner, method.__name__), *args, **kwargs)  # type: ignore[no-any-return]

    return forward


def plain_twin[**P, T](method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def forward(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(self._inner, *args, **kwargs)

    return forward


def constructs[**P](make: Callable[P, object]) -> Callable[[object], Callable[Concatenate[Any, P], None]]:
    """Gives a twin's `__init__` the parameters of `make`. Type checkers see that only in a decorator."""

    def __init__(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> None:
        self._inner = make(*args, **kwargs)

    return lambda _: __init__


class Attribute[T]:
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, twin: None, owner: type) -> Self: ...
    @overload
    def __get__(self, twin: object, owner: type) -> T: ...
    def __get__(self, twin: Any, owner: type) -> Any:
        return self if twin is None else getattr(twin._inner, self._name)


class Iterator[T]:
    """An inner iterator's `_take_ready`, which gives `None` where it would wait, spares the crossing to the loop."""

    def __init__(self, portal: Portal, inner: AsyncIterator[T]) -> None:
        self._portal, self._inner = portal, inner
        self._take_ready: Callable[[], T | None] = getattr(inner, "_take_ready", lambda: None)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if (ready := self._take_ready()) is not None:
            return ready
        try:
            return call(self._portal, self._inner.__anext__)
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        """Stop reading ahead."""
        call(self._portal, self._inner.aclose)  # type: ignore[attr-defined]


class Twin:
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
            call(portal, self._inner.__aenter__)
        except BaseException:
            portal.close()
            raise
        self._opened = portal
        return self

    def __exit__(self, *details: Any) -> None:
        if not self._portal.inherited:  # in a forked child, the file and connections are the parent's
            with self._portal as portal:
                call(portal, self._inner.__aexit__, *details)
