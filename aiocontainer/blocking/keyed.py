"""Twins of the keyed container's reader and writer."""

from collections.abc import AsyncIterator, Iterable
from typing import Self

from ..errors import FormatError
from ..keyed import reader, writer
from ..runtime.buffers import Buffer, ByteArray
from ..runtime.tasks import in_thread
from .forward import Attribute, Iterator, Twin, call, constructs, method_twin


class KeyedWriter(Twin):
    """`aiocontainer.KeyedWriter`, for `with`."""

    _inner: writer.KeyedWriter

    @constructs(writer.KeyedWriter)
    def __init__(self) -> None: ...

    size = Attribute[int]()
    closed = Attribute[bool]()
    write = method_twin(writer.KeyedWriter.write)
    write_many = method_twin(writer.KeyedWriter.write_many)

    def write_chunks(self, chunks: Iterable[Buffer], size: int) -> int:
        return call(self._portal, self._inner.write_chunks, _from_thread(chunks), size)


class KeyedReader(Twin):
    """`aiocontainer.KeyedReader`, for `with` and `for`."""

    _inner: reader.KeyedReader

    @constructs(reader.KeyedReader)
    def __init__(self) -> None: ...

    name = Attribute[str]()
    damage = Attribute[FormatError | None]()
    cursor = Attribute[int]()
    has_next = Attribute[bool]()
    last_key = Attribute[int | None]()
    read_next = method_twin(reader.KeyedReader.read_next)
    read_last = method_twin(reader.KeyedReader.read_last)
    read = method_twin(reader.KeyedReader.read)
    read_into = method_twin(reader.KeyedReader.read_into)
    read_many = method_twin(reader.KeyedReader.read_many)
    size_of = method_twin(reader.KeyedReader.size_of)
    sizes = method_twin(reader.KeyedReader.sizes)

    def chunks(self, key: int, chunk_size: int = 1 << 20) -> Iterator[ByteArray]:
        return Iterator(self._portal, self._inner.chunks(key, chunk_size))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, ByteArray]:
        return next(Iterator(self._portal, self._inner))


async def _from_thread(chunks: Iterable[Buffer]) -> AsyncIterator[Buffer]:
    remaining = iter(chunks)
    while (chunk := await in_thread(next, remaining, None)) is not None:
        yield chunk
