"""What `torch.save` and `torch.jit.save` put in the ZIP container."""

import operator
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from ...archive.archive import Archive
from ...archive.encoder import Encoder, OpenRecord, size_bound
from ...archive.layout import Entry
from ...arrays.payloads import Payload
from ...errors import FormatError, LimitError, located
from ...runtime.buffers import scratch
from ...runtime.collector import build_in_thread
from ...runtime.limits import GiB, Lane, MiB
from ...runtime.progress import Progress
from ...runtime.tasks import gather, in_thread
from ...transfer.output import Piece
from ...transfer.plan import Span, Target
from ..nodes import Opaque, StorageRef
from ..pickles.machine import Machine
from ..pickles.storages import Storages
from ..pickles.values import read_pickle
from ..pickles.writer import dump
from . import block_crcs
from .base import ITEM_SIZE, Contents, Draft, Partial, TensorFile

MAX_PICKLE = 4 * GiB
_MAX_PICKLE_INFLATION = 50


class _ZipFile(TensorFile):
    """A storage's `place` is its directory entry."""

    def __init__(self, archive: Archive, big_endian: bool) -> None:
        super().__init__(archive.source)
        self.archive, self.big_endian = archive, big_endian

    def has_checksum(self, storage: StorageRef) -> bool:
        return self.archive.verify and storage.place.has_crc

    async def read(
        self,
        whole: Sequence[tuple[Any, Target]],
        partial: Sequence[Partial],
        progress: Progress,
        lane: Lane,
    ) -> list[StorageRef]:
        crcs = await self._block_crcs([part.storage for part in partial]) if partial else {}
        records, ranged = list(whole), []
        for part in partial:
            storage = part.storage
            by_range = storage in crcs or block_crcs.worth_skipping(part) or not self.has_checksum(storage)
            if by_range and not storage.place.method:
                ranged.append(part)
            else:
                records.append((storage.place, part.deliver))
        if not ranged:
            await self.archive.read(records, progress, lane)
            return []
        jobs = [self.archive.read(records, progress, lane)] if records else []
        await gather([*jobs, self._read_ranges(ranged, crcs, progress, lane)], 2)
        return [part.storage for part in ranged if part.storage not in crcs]

    async def _read_ranges(
        self, parts: list[Partial], crcs: dict[StorageRef, tuple[int, ...]], progress: Progress, lane: Lane
    ) -> None:
        offsets = await self.archive.offsets_of([part.storage.place for part in parts])
        planned = []
        for part, offset in zip(parts, offsets, strict=True):
            block = block_crcs.block_size(part.storage.nbytes) if part.storage in crcs else 1
            planned += [(span, span.offset - offset, block, part.storage) for span in part.spans(offset, block)]
        planned.sort(key=lambda item: item[0].offset)
        await self.source.fetch([item[0] for item in planned], checksum=bool(crcs), progress=progress, lane=lane)
        for span, start, block, storage in planned:
            if storage in crcs:
                with located(self.source.name, storage.place.name):
                    block_crcs.check_span(crcs[storage], block, start, span)

    async def _block_crcs(self, storages: list[StorageRef]) -> dict[StorageRef, tuple[int, ...]]:
        """The lists of those storages that have a usable one."""
        entries = self.archive.entries
        record = entries.get(block_crcs.RECORD)
        marked = [
            storage for storage in storages if self.has_checksum(storage) and storage.nbytes > block_crcs.UNMARKED
        ]
        if record is None or record.method or not marked:
            return {}
        starts = await in_thread(self._list_starts, record.size)
        marked = sorted((each for each in marked if each.place.name in starts), key=lambda each: int(each.key))
        offset, header = await self.archive.offset_of(record), scratch(len(block_crcs.HEADER))
        lists = {storage: scratch(4 * block_crcs.block_count(storage.nbytes)) for storage in marked}
        spans = [Span(offset + starts[storage.place.name], len(out), out) for storage, out in lists.items()]
        await self.source.fetch([Span(offset, len(header), header), *spans], checksum=False)
        found = {storage: block_crcs.unpack_list(out) for storage, out in lists.items() if header == block_crcs.HEADER}
        return {storage: crcs for storage, crcs in found.items() if crcs[-1] == storage.place.crc}

    def _list_starts(self, record_size: int) -> dict[str, int]:
        entries, names = self.archive.entries, list[str]()
        while (name := f"data/{len(names)}") in entries:
            names.append(name)
        *starts, end = block_crcs.list_offsets(entries[name].size for name in names)
        return dict(zip(names, starts, strict=True)) if end == record_size else {}


async def read(archive: Archive, *, lacking_records: bool = False) -> Contents:
    """With `lacking_records`, a storage whose record is absent is left with no `file`."""
    entries, name = archive.entries, archive.source.name
    if "data.pkl" not in entries:
        raise FormatError(f"this ZIP archive has no data.pkl, so it is not a checkpoint: {_kind(archive)}", source=name)
    for entry in filter(None, map(entries.get, ("data.pkl", "constants.pkl"))):
        if entry.size > max(16 * MiB, _MAX_PICKLE_INFLATION * entry.stored_size):
            reason = f"it inflates to more than {_MAX_PICKLE_INFLATION} times its size"
            raise LimitError(reason, source=name, record=entry.name)
    records = await archive.read_small({"data.pkl": MAX_PICKLE, "constants.pkl": MAX_PICKLE, "byteorder": 64})
    if "byteorder" not in records:  # it may be there under a damaged name, which its own header would show
        await archive.offsets_of([entry for entry in entries.values() if _one_off(entry.name, "byteorder")])
    order = bytes(records.get("byteorder", b"little"))
    if order not in (b"little", b"big"):
        raise FormatError(f"the byte order is {order!r}, not little or big", source=name, record="byteorder")
    file, storages, work = _ZipFile(archive, order == b"big"), list[StorageRef](), list[int]()

    def unpickle(record: str, *folders: str) -> Any:
        found = Storages()
        with located(name, record):
            tree = read_pickle(machine := Machine(bytes(records.pop(record)), found, entries[record].stored_size))
        work.append(len(machine.data) + machine.charged)
        folder = next((each for each in folders if f"{each}/{next(iter(found.by_key), '')}" in entries), folders[0])
        for key, storage in found.by_key.items():
            entry = entries.get(f"{folder}/{key}")
            if entry is None and lacking_records:
                continue
            if entry is None or entry.size != storage.nbytes:
                raise _mismatch(storage, entry, name, f"{folder}/{key}")
            storage.file, storage.place = file, archive.checked(entry)
        storages.extend(found.by_key.values())
        return tree

    tree = await build_in_thread(unpickle, "data.pkl", "data", "tensors")  # torch 1.4 used the second
    if "constants.pkl" not in records:
        # Views that are conjugated, and the indices of sparse tensors, cost a pass over their data.
        items = (sum(work) + archive.source.size / 200) / ITEM_SIZE
        return Contents(name, "torch", tree, storages, archives=[archive], items=items)
    # A frozen TorchScript module keeps its weights among its constants.
    constants = await build_in_thread(unpickle, "constants.pkl", "constants")
    if constants and type(tree) is Opaque and type(tree.state) is dict:
        tree.state["CONSTANTS"] = constants
    return Contents(name, "torchscript", tree, storages, archives=[archive])


def _one_off(name: str, expected: str) -> bool:
    return len(name) == len(expected) and sum(map(operator.ne, name, expected, strict=True)) == 1


def _mismatch(storage: StorageRef, entry: Entry | None, source: str, record: str) -> FormatError:
    found = f"the record has {entry.size} bytes" if entry else "the archive lacks this record"
    return FormatError(f"{found}, but the pickle declares {storage.nbytes}", source=source, record=record)


def _kind(archive: Archive) -> str:
    if "model.json" in archive.entries:
        return "it is a TorchScript 1.0 archive, whose records ArchiveReader can read"
    if archive.entries and all(name.endswith(".npy") for name in archive.entries):
        return "it is a NumPy .npz file"
    return f"it holds {list(archive.entries)[:5]}; if one of them is the checkpoint, unzip it"


def draft(tree: Any, archive_name: str, alignment: int, keep_arrays: bool = False) -> Draft:
    return draft_pickled(*dump(tree, keep_arrays), archive_name, alignment)


def draft_pickled(pickled: bytes, payloads: list[Payload], archive_name: str, alignment: int) -> Draft:
    encoder = Encoder(archive_name, alignment=alignment)
    if len(pickled) > MAX_PICKLE:
        raise LimitError(f"the values other than tensors take {len(pickled)} bytes; the limit is {MAX_PICKLE}")
    sizes = [payload.nbytes for payload in payloads]
    bound = size_bound([len(pickled), *sizes, sum(sizes) >> 10], archive_name, alignment)
    settings = {".format_version": "1", ".storage_alignment": str(alignment), "byteorder": sys.byteorder}
    head = {"data.pkl": pickled, **{name: text.encode() for name, text in settings.items()}}
    return Draft(payloads, partial(_encode, encoder, head), bound)


def _encode(encoder: Encoder, head: dict[str, bytes], payloads: list[Payload]) -> Iterator[Piece]:
    for name, data in head.items():
        yield from encoder.record(name, data)
    crcs: list[int] = []
    small: list[tuple[str, memoryview]] = []
    for key, payload in enumerate(payloads):
        size = payload.nbytes
        if size <= block_crcs.UNMARKED and isinstance(payload, memoryview):
            small.append((f"data/{key}", payload))
            continue
        yield from encoder.records(small)
        small = []
        record = OpenRecord(encoder, f"data/{key}", size)
        record.mark_every = block_crcs.block_size(size)
        for piece in [payload] if isinstance(payload, memoryview) else payload.pieces():
            yield from record.add(piece)
        yield from record.close()
        crcs += [*record.marks, record.entry.crc][: block_crcs.block_count(size)]
    yield from encoder.records(small)
    if crcs:
        # After the last storage: between two, it would break the offsets that torch computes.
        yield from encoder.record(block_crcs.RECORD, block_crcs.pack(crcs))
    yield from encoder.finish()
