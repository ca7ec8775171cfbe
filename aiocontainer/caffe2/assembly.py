"""Collects the entries of one file or store into blobs, and refuses those that do not add up. No I/O."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import FormatError, TruncatedError
from . import registry
from .chunks import SEPARATOR, TENSOR, Chunk, from_message, skim
from .dtypes import NUMERIC, DataType
from .framing import EntryInfo, Read, at_entry


class TensorParts:
    """The chunks of a tensor, which may come in any order."""

    def __init__(self, first: Chunk) -> None:
        self.data_type, self.dims, self.total = first.data_type, first.dims, first.total
        self.numeric = NUMERIC.get(first.data_type)
        self.chunks: list[Chunk] = []
        self.covered = 0
        self._segments: list[tuple[int, int]] = []

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.numeric.dtype if self.numeric else np.dtype(object)

    @property
    def nbytes(self) -> int:
        return self.total * self.dtype.itemsize

    def add(self, chunk: Chunk) -> None:
        if (chunk.data_type, chunk.dims) != (self.data_type, self.dims):
            raise FormatError(
                f"the chunks disagree: the tensor is {DataType(self.data_type).name} {list(self.dims)}, "
                f"and this chunk {DataType(chunk.data_type).name} {list(chunk.dims)}"
            )
        if self._segments and self.covered + max(1, chunk.end - chunk.begin) > self.total:
            raise FormatError(f"the chunks overlap: they hold more than the tensor's {self.total} elements")
        self.covered += chunk.end - chunk.begin
        self._segments.append((chunk.begin, chunk.end))
        self.chunks.append(chunk)

    def check(self) -> None:
        reached = 0
        for begin, end in [*sorted(each for each in self._segments if each[0] < each[1]), (self.total, self.total)]:
            if begin < reached:
                raise FormatError(f"the chunks overlap in the elements {begin} to {min(end, reached)}")
            if begin > reached:
                raise TruncatedError(f"no chunk has the elements {reached} to {begin} of {self.total}")
            reached = end

    def value(self) -> NDArray[Any]:
        """That of a tensor of strings or of a user type."""
        array = np.empty(self.total, object)
        for chunk in self.chunks:
            for index, item in enumerate(chunk.items or (), chunk.begin):
                array[index] = item if self.data_type == DataType.STRING else registry.decode_element(item)
        return array.reshape(self.dims)


class ContentParts:
    """The message of a blob that is not a tensor, or its content chunks."""

    def __init__(self, first: Any) -> None:
        self._kind = self._kind_of(first)
        self._parts: dict[int, tuple[Any, bytes]] = {}

    @staticmethod
    def _kind_of(message: Any) -> tuple[str, int | None]:
        return message.type, message.content_num_chunks if message.HasField("content_num_chunks") else None

    def add(self, message: Any, data: bytes) -> None:
        count = self._kind[1]
        if self._kind_of(message) != self._kind:
            raise FormatError("the chunks disagree on the blob's type or on their number")
        if count is None:
            if self._parts:
                raise FormatError("the blob is stored twice")
        elif not (message.HasField("content_chunk_id") and 0 <= message.content_chunk_id < count):
            raise FormatError(f"a content chunk's id is missing, or is not one of {count}")
        elif message.content_chunk_id in self._parts:
            raise FormatError(f"the content chunk {message.content_chunk_id} is stored twice")
        self._parts[message.content_chunk_id] = message, data

    def check(self) -> None:
        if len(self._parts) < (self._kind[1] or 1):
            raise TruncatedError(f"there are only {len(self._parts)} of its {self._kind[1]} content chunks")

    def value(self) -> Any:
        return registry.decode(list(self._parts.values()))


class Assembly:
    """`name_for` gives the name to load a stored blob under, or `None` to pass over it unparsed."""

    def __init__(self, name_for: Callable[[str], str | None]) -> None:
        self.blobs: dict[str, TensorParts | ContentParts] = {}
        #: The numeric tensors that have had a chunk since this was last emptied.
        self.grown: dict[str, TensorParts] = {}
        self._name_for = name_for
        self._stored_names: dict[str, str] = {}

    def add_entry(self, entry: EntryInfo, read: Read) -> None:
        """Add an entry of a file, in which the elements of numeric tensors stay."""
        self._add(entry.key, entry.offset, read, entry.value_offset, entry.size)

    def add_value(self, key: str, value: bytes) -> None:
        view = memoryview(value)
        chunk = self._add(key, None, lambda offset, size: view[offset : offset + size], 0, len(view))
        if chunk and chunk.data is None:
            chunk.data = view[chunk.offset : chunk.offset + chunk.size]

    def check(self) -> None:
        for name, parts in self.blobs.items():
            with at_entry(name, None):
                parts.check()

    def _add(self, key: str, offset: int | None, read: Read, start: int, size: int) -> Chunk | None:
        stored = key.partition(SEPARATOR)[0]
        name = self._name_for(stored)
        if name is None:
            return None
        with at_entry(key, offset):
            if self._stored_names.setdefault(name, stored) != stored:
                raise FormatError(f"both {self._stored_names[name]!r} and {stored!r} would be loaded as {name!r}")
            chunk = skim(read, start, size)
            if chunk is None:
                data = read(start, size)
                message = registry.parse_blob(data)
                if message.type != TENSOR:
                    self._parts(name, ContentParts, message).add(message, bytes(data))
                    return None
                if not message.HasField("tensor"):
                    raise FormatError("a blob of the type Tensor has no tensor")
                chunk = from_message(message.tensor)
            chunk.key, chunk.entry_offset = key, offset
            parts = self._parts(name, TensorParts, chunk)
            parts.add(chunk)
            if parts.numeric:
                self.grown[name] = parts
            return chunk

    def _parts[Parts: (TensorParts, ContentParts)](self, name: str, kind: type[Parts], first: Any) -> Parts:
        if name not in self.blobs:
            self.blobs[name] = kind(first)
        parts = self.blobs[name]
        if not isinstance(parts, kind):
            raise FormatError("the blob is stored both as a tensor and as something else")
        return parts
