"""Twins of the TFRecord reader and writers. They cross to the loop once a block, not once a record."""

from collections.abc import Iterator as PlainIterator

from ..runtime.buffers import Buffer
from ..tfrecord import examples, reader, shards, writer
from ..tfrecord.compression import Compression
from ..tfrecord.scanner import Damage
from .forward import Attribute, Iterator, Twin, call, constructs, function_twin, method_twin, plain_twin

infer_features = function_twin(examples.infer_features)


class TFRecordReader(Twin):
    """`aiocontainer.TFRecordReader`, for `with` and `for`."""

    @constructs(reader.TFRecordReader)
    def __init__(self) -> None: ...

    name = Attribute[str]()
    compression = Attribute[Compression | None]()
    damage = Attribute[list[Damage]]()
    __len__ = plain_twin(reader.TFRecordReader.__len__)
    __bool__ = plain_twin(reader.TFRecordReader.__bool__)
    read_at = method_twin(reader.TFRecordReader.read_at)
    count = method_twin(reader.TFRecordReader.count)
    read_many = method_twin(reader.TFRecordReader.read_many)
    write_index = method_twin(reader.TFRecordReader.write_index)

    def __iter__(self) -> PlainIterator[bytes]:
        ready = self._inner._ready
        while ready or self._inner._cut_more(1) or call(self._portal, self._inner._make_ready, 1):
            yield ready.popleft()

    def __next__(self) -> bytes:
        return next(iter(self))

    def batches(self, size: int) -> PlainIterator[list[bytes]]:
        return Iterator(self._portal, self._inner.batches(size))


class _RecordWriter(Twin):
    write_many = method_twin(writer.RecordWriter.write_many)
    write_columns = method_twin(writer.RecordWriter.write_columns)

    def write(self, record: Buffer) -> None:
        if not self._inner._try_write(record):
            call(self._portal, self._inner.write, record)


class TFRecordWriter(_RecordWriter):
    """`aiocontainer.TFRecordWriter`, for `with`."""

    @constructs(writer.TFRecordWriter)
    def __init__(self) -> None: ...

    flush = method_twin(writer.TFRecordWriter.flush)


class ShardedTFRecordWriter(_RecordWriter):
    """`aiocontainer.ShardedTFRecordWriter`, for `with`."""

    @constructs(shards.ShardedTFRecordWriter)
    def __init__(self) -> None: ...

    files = Attribute[list[str]]()
