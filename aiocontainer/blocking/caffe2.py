"""Twins of `aiocontainer.caffe2`. Its other names, such as `Tensor` and `register`, need none."""

from typing import Any

from numpy.typing import NDArray

from ..caffe2 import loading, minidb, saving
from ..caffe2.framing import EntryInfo
from .forward import Attribute, Iterator, Twin, constructs, function_twin, method_twin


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

    name = Attribute[str]()
    read = method_twin(minidb.MinidbReader.read)

    def __iter__(self) -> Iterator[tuple[str, bytes]]:
        return self.cursor()

    def cursor(self) -> Iterator[tuple[str, bytes]]:
        return Iterator(self._portal, self._inner.cursor())

    def entries(self) -> Iterator[EntryInfo]:
        return Iterator(self._portal, self._inner.entries())

    def examples(self) -> Iterator[tuple[str, list[NDArray[Any]]]]:
        return Iterator(self._portal, self._inner.examples())


load = function_twin(loading.load)
save = function_twin(saving.save)
serialize_blob = function_twin(saving.serialize_blob)
deserialize_blob = function_twin(loading.deserialize_blob)
