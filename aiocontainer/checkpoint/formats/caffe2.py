"""A Caffe2 checkpoint: blobs by name in a minidb file. It has no magic and no checksums."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...arrays.dtypes import BY_NAME
from ...arrays.payloads import Payload
from ...caffe2 import wire
from ...caffe2.assembly import Assembly, TensorParts
from ...caffe2.encoding import NumericBlob, check_name, prepare
from ...caffe2.filling import Fill, fill_from_file
from ...caffe2.framing import framed
from ...caffe2.loading import index
from ...caffe2.options import Style
from ...errors import UsageError, located
from ...runtime.collector import build_in_thread
from ...runtime.limits import Lane
from ...runtime.progress import Progress
from ...transfer.identify import first_minidb_value
from ...transfer.input import Input
from ...transfer.output import Piece
from ...transfer.plan import Target
from ..nodes import StorageRef, TensorRef
from .base import Contents, Draft, Partial, TensorFile

_NAME_TAG, _TYPE_TAG = wire.tag(1), wire.tag(2)


def starts(head: bytes) -> bool:
    """Whether there is a first entry, whose value begins as a BlobProto: perhaps a name, and then a type."""
    value = first_minidb_value(head)
    try:
        at = sum(wire.read_varint(value, 1)) if value[0] == _NAME_TAG else 0
        length, start = wire.read_varint(value, at + 1)
    except IndexError:
        return False
    kind = value[start : start + length]
    return value[at] == _TYPE_TAG and 0 < len(kind) == length and kind.isascii() and kind.decode().isprintable()


async def read(source: Input, head: bytes) -> Contents:
    assembly = Assembly(lambda name: name)
    await index(source, assembly)
    return await build_in_thread(_contents, source, assembly)


def _contents(source: Input, assembly: Assembly) -> Contents:
    file, storages = _Minidb(source), []
    tree: dict[str, Any] = {}
    for name, parts in assembly.blobs.items():
        if isinstance(parts, TensorParts) and parts.numeric:
            storage = StorageRef(name, BY_NAME[parts.dtype.name], parts.nbytes)
            storage.file, storage.place = file, parts
            storages.append(storage)
            tree[name] = TensorRef.all_of(storage, storage.dtype, parts.dims)
        else:
            with located(source.name, name):
                tree[name] = parts.value()
    return Contents(source.name, "caffe2", tree, storages)


class _Minidb(TensorFile):
    """A storage's `place` is its `TensorParts`."""

    def has_checksum(self, storage: StorageRef) -> bool:
        return False

    async def read(
        self,
        whole: Sequence[tuple[Any, Target]],
        partial: Sequence[Partial],
        progress: Progress,
        lane: Lane,
    ) -> list[StorageRef]:
        def plan() -> list[Fill]:
            fills = [(chunk, target) for parts, target in whole for chunk in parts.chunks]
            return fills + [fill for part in partial for fill in _touched(part)]

        with located(self.source.name):
            await fill_from_file(self.source, await build_in_thread(plan), progress, lane)
        return []


def _touched(part: Partial) -> Iterator[Fill]:
    size = part.storage.dtype.size
    ranges = [(span.offset // size, (span.offset + span.size) // size) for span in part.spans(0, size)]
    for chunk in part.storage.place.chunks:
        if hits := [(begin, end) for begin, end in ranges if max(begin, chunk.begin) < min(end, chunk.end)]:
            yield chunk.narrowed(hits[0][0], hits[-1][1]), part.deliver


def draft(values: Mapping[str, Any]) -> Draft:
    if not values:
        raise UsageError("a Caffe2 checkpoint with no blobs is an empty file, which cannot be told from a lost one")
    # What is not a payload is encoded now, since a background save lets the caller change it.
    blobs: list[NumericBlob | bytes] = []
    for name, value in values.items():
        check_name(name)
        blob = prepare(name, value, Style())
        blobs.append(blob if isinstance(blob, NumericBlob) else b"".join(framed(cut.encode() for cut in blob.cuts())))
    payloads = [blob.payload for blob in blobs if isinstance(blob, NumericBlob)]
    size = sum(blob.size_bound if isinstance(blob, NumericBlob) else len(blob) for blob in blobs)

    def encode(payloads: list[Payload]) -> Iterator[Piece]:
        remaining = iter(payloads)
        for blob in blobs:
            if isinstance(blob, NumericBlob):
                yield from framed(cut.encode() for cut in replace(blob, payload=next(remaining)).cuts())
            else:
                yield memoryview(blob)

    return Draft(payloads, encode, size)
