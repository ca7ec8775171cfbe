"""Twins of the ZIP container's reader and writer."""

from ..archive import chunks, reader, writer
from ..runtime.buffers import ByteArray
from .forward import Attribute, Iterator, Twin, constructs, method_twin, plain_twin


class _Chunks(Iterator[ByteArray]):
    read_into = method_twin(chunks.Chunks.read_into)


class ArchiveWriter(Twin):
    """`aiocontainer.ArchiveWriter`, for `with`."""

    @constructs(writer.ArchiveWriter)
    def __init__(self) -> None: ...

    closed = Attribute[bool]()
    names = Attribute[list[str]]()
    serialization_id = Attribute[str]()
    write = method_twin(writer.ArchiveWriter.write)
    write_many = method_twin(writer.ArchiveWriter.write_many)


class ArchiveReader(Twin):
    """`aiocontainer.ArchiveReader`, for `with` and `for`."""

    @constructs(reader.ArchiveReader)
    def __init__(self) -> None: ...

    names = Attribute[list[str]]()
    unverified = Attribute[list[str]]()
    archive_name = Attribute[str]()
    serialization_id = Attribute[str]()
    version = Attribute[int]()
    __contains__ = plain_twin(reader.ArchiveReader.__contains__)
    size_of = plain_twin(reader.ArchiveReader.size_of)
    offset_of = method_twin(reader.ArchiveReader.offset_of)
    read = method_twin(reader.ArchiveReader.read)
    read_into = method_twin(reader.ArchiveReader.read_into)
    read_many = method_twin(reader.ArchiveReader.read_many)

    def chunks(self, name: str, chunk_size: int = 1 << 20) -> _Chunks:
        return _Chunks(self._portal, self._inner.chunks(name, chunk_size))
