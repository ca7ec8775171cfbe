"""`Blob`: a place for one value, which is asked for by its type."""

from typing import Any

from ..errors import UsageError


class Blob:
    """Holds one value, which it refers to and never copies. `None` stands for nothing."""

    def __init__(self, value: Any = None) -> None:
        self.value = value

    @property
    def empty(self) -> bool:
        return self.value is None

    def holds(self, kind: type) -> bool:
        """Whether the value has exactly this type."""
        return not self.empty and type(self.value) is kind

    def get[T](self, kind: type[T]) -> T:
        if not self.holds(kind):
            held = "nothing" if self.empty else f"a value of the type {type(self.value).__name__}"
            raise UsageError(f"the blob holds {held}, and {kind.__name__} was asked for")
        value: T = self.value
        return value

    def get_or_none[T](self, kind: type[T]) -> T | None:
        return self.get(kind) if self.holds(kind) else None

    def get_mutable[T](self, kind: type[T]) -> T:
        """The value, after replacing it with `kind()` unless it has that type."""
        if not self.holds(kind):
            try:
                self.value = kind()
            except TypeError as error:
                raise UsageError(f"the blob holds no {kind.__name__}, and cannot make one: {error}") from error
        return self.get(kind)

    def reset(self, value: Any = None) -> None:
        """Hold `value`, or nothing."""
        self.value = value

    def __repr__(self) -> str:
        return "Blob()" if self.empty else f"Blob({self.value!r})"
