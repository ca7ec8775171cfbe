"""Copies what is intact in a cut or damaged file."""

from contextlib import aclosing
from typing import Any

from ..caffe2.minidb import MinidbReader, MinidbWriter
from ..caffe2.salvage import blob_of, unsound_blobs
from ..checkpoint.salvage import salvage_archive
from ..errors import FormatError, UsageError
from ..keyed.reader import KeyedReader
from ..keyed.writer import KeyedWriter
from ..runtime.limits import MiB
from ..runtime.progress import ProgressCallback
from ..storage.names import display_name
from ..storage.store import Destination
from ..tfrecord.reader import TFRecordReader
from ..tfrecord.scanner import Damage
from ..tfrecord.writer import TFRecordWriter
from ..transfer.identify import HEAD, describe
from . import console
from .console import STANDARD, counted
from .convert import copy_records
from .inputs import Found, Inputs

#: How many things were kept, what they are, and an error for each loss.
Outcome = tuple[int, str, list[FormatError]]


class _Salvager(TFRecordReader):
    def _note_damage(self, damage: Damage) -> None:
        self.damage.append(damage)  # the report lists it, so it is not logged


async def salvage(inputs: Inputs, source: str, dest: str, *, force: bool, as_json: bool) -> int:
    found, target = await inputs.find(source), console.destination(dest)
    options: Any = {"overwrite": force, "storage_options": inputs.storage_options}
    with console.progress_bar("salvage") as bars:
        if found.kind == "tfrecord":
            kept, things, lost = await _tfrecord(found, target, options, bars(None))
        elif found.kind == "keyed":
            kept, things, lost = await _keyed(found, target, options, bars(None))
        elif found.kind in ("minidb", "caffe2"):
            kept, things, lost = await _minidb(inputs, found, target, options, bars(None))
        else:
            file = await inputs.session.open(found.source)
            if found.kind == "checkpoint" and (kind := describe(bytes(await file.read(0, min(HEAD, file.size))))):
                raise UsageError(f"only archives, TFRecord, minidb and keyed files can be salvaged; this is {kind}")
            kept, things, lost = await salvage_archive(file, target, options | {"format": "torch"}, bars(None))
    for error in lost:
        error.source = None
    losses = [{"key": error.record, "offset": error.offset, "reason": error.reason} for error in lost]
    summary = f"{display_name(dest)}: kept {counted(kept, things)}{'' if lost else ', and lost nothing'}"
    data = {"dest": display_name(dest), "kept": kept, "unit": things, "lost": losses}
    await console.report(as_json, data, [*(f"lost: {error}" for error in lost), summary], to_stderr=dest == STANDARD)
    return int(bool(lost))


async def _tfrecord(found: Found, dest: Destination, options: Any, progress: ProgressCallback) -> Outcome:
    async with _Salvager(found.source, skip_damaged=True, progress=progress, **found.options) as reader:
        if not await reader._make_ready(1) and reader.damage:
            raise FormatError("no record is intact", source=found.name)
        compression = None if reader.compression == "snappy" else reader.compression
        async with TFRecordWriter(dest, compression=compression, **options) as writer:
            kept = await copy_records(reader, writer)
    lost = [FormatError(f"{each.size} bytes: {each.reason}", offset=each.offset) for each in reader.damage]
    return kept, "records", lost


async def _keyed(found: Found, dest: Destination, options: Any, progress: ProgressCallback) -> Outcome:
    """Records keep their keys, since all before the damage are kept."""
    async with (
        KeyedReader(found.source, salvage=True, **found.options) as reader,
        KeyedWriter(dest, **options) as writer,
    ):
        sizes = await reader.sizes()
        for key, size in sizes.items():
            if size <= MiB:
                await writer.write(await reader.read(key))
            else:
                async with aclosing(reader.chunks(key)) as chunks:
                    await writer.write_chunks(chunks, size)
            progress(key, reader.last_key or 0)
    return len(sizes), "records", [reader.damage] if reader.damage else []


async def _minidb(inputs: Inputs, found: Found, dest: Destination, options: Any, progress: ProgressCallback) -> Outcome:
    """A checkpoint loses each blob that lacks a chunk, so that the rest of it loads."""
    source = await inputs.session.open(found.source)
    unsound = await unsound_blobs(source) if found.kind == "caffe2" else {}
    lost, kept, done = list(unsound.values()), 0, 0
    async with MinidbReader(found.source, **found.options) as reader, MinidbWriter(dest, **options) as writer:
        try:
            async for key, value in reader:
                if blob_of(key) not in unsound:
                    await writer.put(key, value)
                    kept += 1
                progress(done := done + len(value), source.size)
        except FormatError as error:
            error.reason += f"; all {source.size - (error.offset or 0)} bytes from here on"
            lost.append(error)
        if lost and not kept:
            raise FormatError("no record is intact", source=found.name)
    return kept, "records", lost
