"""Twins of `aiocontainer.caffe2`. Its other names, such as `Tensor` and `register`, need none."""

from collections import abc
from typing import Any, TypeVar

from numpy.typing import NDArray

from ..caffe2 import loading, minidb, saving
from ..caffe2.framing import EntryInfo
from ..transfer.windows import Batched
from .forward import Attribute, Iterator, Twin, constructs, function_twin, method_twin

T = TypeVar("T")


class MinidbWriter(Twin):
    """`aiocontainer.caffe2.MinidbWriter`, for `with`."""

    @constructs(minidb.MinidbWriter)
    def __init__(self) -> None: ...

    closed = Attribute[bool]()
    put = method_twin(minidb.MinidbWriter.put)
    put_many = method_twin(minidb.MinidbWriter.put_many)


class MinidbReader(Twin):
    """`aiocontainer.caffe2.MinidbReader`, for `with` and `for`."""

    _inner: minidb.MinidbReader

    @constructs(minidb.MinidbReader)
    def __init__(self) -> None: ...

    read = method_twin(minidb.MinidbReader.read)

    def __iter__(self) -> abc.Iterator[tuple[str, bytes]]:
        return self.cursor()

    def cursor(self) -> abc.Iterator[tuple[str, bytes]]:
        return self._items(self._inner.cursor())

    def entries(self) -> abc.Iterator[EntryInfo]:
        return self._items(self._inner.entries())

    def examples(self) -> abc.Iterator[tuple[str, list[NDArray[Any]]]]:
        return self._items(self._inner.examples())

    def _items(self, inner: Batched[T]) -> abc.Iterator[T]:
        return (item for batch in Iterator(self._portal, inner.batches) for item in batch)


load = function_twin(loading.load)
save = function_twin(saving.save)
serialize_blob = function_twin(saving.serialize_blob)
deserialize_blob = function_twin(loading.deserialize_blob)
