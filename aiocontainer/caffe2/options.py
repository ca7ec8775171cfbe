"""The options of saving and loading: names, chunk sizes and encodings."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from ..errors import UsageError

DEFAULT_CHUNK_SIZE = 1_000_000


@dataclass(frozen=True)
class BlobOptions:
    """How to save the blobs whose whole saved name matches the regular expression `pattern`. Empty matches all.

    Attributes:
        chunk_size: Elements to a chunk; -1 for 1,000,000, and 0 for no chunking.
        float_format: `bfloat16` rounds float32 tensors to half their size. Caffe2 1.8 cannot load those.
    """

    pattern: str = ""
    chunk_size: int = -1
    float_format: Literal["default", "bfloat16"] = "default"

    def __post_init__(self) -> None:
        if operator.index(self.chunk_size) < -1:
            raise UsageError(f"chunk_size is a count, -1 for the default or 0 for none, not {self.chunk_size}")
        if self.float_format not in ("default", "bfloat16"):
            raise UsageError(f"float_format is 'default' or 'bfloat16', not {self.float_format!r}")
        try:
            re.compile(self.pattern)
        except re.error as error:
            raise UsageError(f"{self.pattern!r} is not a regular expression: {error}") from None


class EncodingOptions(TypedDict, total=False):
    """The keyword arguments that `save` and `serialize_blob` share."""

    chunk_size: int
    options: Iterable[BlobOptions]
    fp16_as_bytes: bool
    bytes_as_holder: bool


@dataclass(frozen=True)
class Style:
    """How one blob is saved. A `chunk_size` of 0 stands for none."""

    chunk_size: int = DEFAULT_CHUNK_SIZE
    bfloat16: bool = False
    fp16_as_bytes: bool = False
    bytes_as_holder: bool = False


class Styles:
    def __init__(
        self,
        chunk_size: int = -1,
        options: Iterable[BlobOptions] = (),
        fp16_as_bytes: bool = False,
        bytes_as_holder: bool = False,
    ) -> None:
        self._rules: Sequence[BlobOptions] = [*options, BlobOptions(chunk_size=chunk_size)]
        self._flags = fp16_as_bytes, bytes_as_holder

    def of(self, name: str) -> Style:
        rule = next(rule for rule in self._rules if not rule.pattern or re.fullmatch(rule.pattern, name))
        size = DEFAULT_CHUNK_SIZE if rule.chunk_size == -1 else int(rule.chunk_size)
        return Style(size, rule.float_format == "bfloat16", *self._flags)


class Naming:
    """Strips a name, prefixes it, and then renames it."""

    def __init__(self, strip_prefix: str, add_prefix: str, rename: Mapping[str, str] | None) -> None:
        self._strip, self._add, self._rename = strip_prefix, add_prefix, rename or {}
        #: The keys of `rename` that no name has matched.
        self.unused = set(self._rename)

    def __call__(self, name: str) -> str:
        if self._strip and self._strip in name:
            name = name.partition(self._strip)[2]
        name = self._add + name
        self.unused.discard(name)
        return self._rename.get(name, name)


def name_list(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))
