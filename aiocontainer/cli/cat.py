"""One record, one tensor, or Examples, to standard output."""

import base64
import io
import sys
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..archive.archive import Archive
from ..caffe2.minidb import MinidbReader
from ..checkpoint.catalog import Catalog, view_of
from ..checkpoint.nodes import TensorRef
from ..checkpoint.tree import no_such_key
from ..errors import MissingRecordError, UsageError, located
from ..keyed.reader import KeyedReader
from ..runtime.buffers import byte_view
from ..runtime.limits import MiB
from ..runtime.tasks import in_thread
from ..tfrecord.examples import decode_sequence_example
from ..tfrecord.reader import TFRecordReader
from . import console
from .inputs import CHECKPOINTS, Found, Inputs

_LINES_AT_ONCE = 256


async def cat(inputs: Inputs, source: str, name: str | None, *, head: int | None, follow: bool, as_json: bool) -> int:
    found = await inputs.find(source)
    if follow:
        found.must_be(["tfrecord"], "a TFRecord file, so --follow does not apply")
    if name is not None:
        if as_json:
            raise UsageError("--json does not apply to one tensor or record")
        console.refuse_terminal()
        await _one(inputs, found, name, head, follow)
    elif found.kind == "tfrecord":
        await _examples(found, sys.maxsize if head is None else head, follow)
    elif found.kind == "minidb":
        async with MinidbReader(found.source, **found.options) as reader:
            async for key, arrays in _first(reader.examples(), head):
                await console.write(_line({"key": key, "tensors": list(map(_values, arrays))}))
    else:
        raise UsageError("name the tensor or record to write; `ls` lists them", source=found.name)
    return 0


async def _one(inputs: Inputs, found: Found, name: str, head: int | None, follow: bool) -> None:
    if found.kind in CHECKPOINTS:
        try:
            return await _tensor(found, name, head)
        except MissingRecordError as error:
            if found.kind == "checkpoint":
                raise
            missing = error
    else:
        missing = MissingRecordError("there is no such record", source=found.name, record=name)
    left = sys.maxsize if head is None else head
    try:
        async with aclosing(_record(inputs, found, name, follow)) as chunks:  # type: ignore[type-var]
            async for chunk in chunks:
                await console.write(chunk[:left])
                left = max(0, left - len(chunk))  # the rest is read too, for its checksum
    except KeyError:
        raise missing from None


async def _record(inputs: Inputs, found: Found, name: str, follow: bool) -> AsyncIterator[bytes | memoryview]:
    number = int(name) if name.isdecimal() else None
    if found.kind in ("archive", "torch"):
        archive = await Archive.open(await inputs.session.open(found.source))
        async with aclosing(archive.windows(name, 4 * MiB)) as windows:
            async for window in windows:
                yield window
        return
    if found.kind in ("minidb", "caffe2"):
        async with MinidbReader(found.source, **found.options) as minidb:
            async for entry in minidb.entries():
                if entry.key == name:
                    yield await minidb.read(entry)
                    return
    elif found.kind == "keyed" and number is not None:
        async with KeyedReader(found.source, **found.options) as keyed, aclosing(keyed.chunks(number)) as chunks:
            async for chunk in chunks:
                yield chunk.data
        return
    elif number is not None:
        async with TFRecordReader(found.source, follow=follow, **found.options) as reader:
            async for record in reader:
                if (number := number - 1) < 0:
                    yield record
                    return
    raise KeyError(name)


async def _tensor(found: Found, key: str, rows: int | None) -> None:
    async with found.checkpoint() as checkpoint:
        with located(checkpoint.name):
            tensors = Catalog(checkpoint.tree).tensors
            if key not in tensors:
                raise no_such_key(key, tensors)
        node, view = tensors[key], view_of(tensors[key])
        assert view is not None
        index = np.s_[:rows] if view.shape else ...
        # .npy has no name for bfloat16 and its like.
        dtype = view.dtype.numpy
        if dtype.isbuiltin != 1:
            dtype = np.dtype(np.complex64 if view.dtype.is_complex else np.float32)
        description = {"descr": dtype.str, "fortran_order": False, "shape": view.select(index).shape}
        np.lib.format.write_array_header_1_0(header := io.BytesIO(), description)
        await console.write(header.getvalue())
        if type(node) is not TensorRef:
            return await console.write(byte_view(node[index].astype(dtype)))
        async with aclosing(checkpoint.slabs([checkpoint.wanted(node.through(node.select(index)))])) as batches:
            async for arrays in batches:
                for array in arrays:
                    await console.write(byte_view(array.astype(dtype, copy=False)))


async def _examples(found: Found, most: int, follow: bool) -> None:
    def lines(records: list[bytes], first: int, add: Callable[[bytes], None]) -> None:
        for number, record in enumerate(records, first):
            with located(found.name, str(number)):
                context, steps = decode_sequence_example(record)
            features = {name: _values(values) for name, values in context.items()}
            lists = {name: list(map(_values, each)) for name, each in steps.items()}
            add(_line({"context": features, "feature_lists": lists} if lists else features))

    done = 0
    async with TFRecordReader(found.source, follow=follow, buffer_size=MiB, **found.options) as reader:
        while done < most and await reader._make_ready(1):
            records = [reader._ready.popleft() for _ in range(min(len(reader._ready), most - done, _LINES_AT_ONCE))]
            text = bytearray()
            try:
                await in_thread(lines, records, done, text.extend)
            finally:  # the lines before an error too
                await console.write(memoryview(text))
            done += len(records)


async def _first(items: AsyncIterable[Any], most: int | None) -> AsyncIterator[Any]:
    iterator = aiter(items)
    for _ in range(sys.maxsize if most is None else most):
        if (item := await anext(iterator, None)) is None:
            return
        yield item


def _line(value: Any) -> bytes:
    return f"{console.as_json(value)}\n".encode()


def _values(array: NDArray[Any] | None) -> Any:
    if array is None or not (array.dtype.hasobject or array.dtype.kind == "f"):
        return None if array is None else array.tolist()
    if array.dtype.hasobject:
        return _each(_text, array)
    # Through its shortest text, a float32 of 0.1 is not written as 0.10000000149.
    shortest = array.astype(str).astype(np.float64)
    return shortest.tolist() if np.isfinite(array).all() else _each(console.json_number, shortest)


def _each(function: Callable[[Any], Any], array: NDArray[Any]) -> Any:
    return np.fromiter(map(function, array.reshape(-1).tolist()), object).reshape(array.shape).tolist()


def _text(value: bytes) -> str | dict[str, str]:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}
