"""Writes a checkpoint or TFRecord files anew."""

import logging
import os
import re
import sys
from dataclasses import dataclass
from typing import Any

from ..checkpoint.convert import convert as convert_checkpoint
from ..checkpoint.drafts import format_of
from ..checkpoint.formats.shards import parse_size
from ..errors import UsageError
from ..storage.names import as_text, base_name, display_name, scheme_of
from ..tfrecord.reader import TFRecordReader
from ..tfrecord.shards import ShardedTFRecordWriter
from ..tfrecord.writer import RecordWriter, TFRecordWriter
from . import console
from .console import STANDARD, Bars, counted
from .inputs import CHECKPOINTS, Found, Inputs

_SUFFIXES = {".gz": "gzip", ".gzip": "gzip", ".zlib": "zlib", ".zz": "zlib"}

_log = logging.getLogger("aiocontainer")


@dataclass
class Request:
    """The options of `convert`."""

    keys: list[str] | None
    drop: list[str] | None
    format: str | None
    shard_size: str | None
    shard_records: int | None
    compression: str | None
    level: int | None
    force: bool

    def refuse(self, names: tuple[str, ...], what: str) -> None:
        if given := [name for name in names if getattr(self, name) is not None]:
            raise UsageError(f"--{given[0].replace('_', '-')} does not apply to {what}")


async def convert(inputs: Inputs, sources: list[str], dest: str, *, as_json: bool, **options: Any) -> int:
    request = Request(**options)
    first, *others = await inputs.expand(sources)
    found = (await inputs.find(first)).must_be([*CHECKPOINTS, "tfrecord"], "a checkpoint or a TFRecord file")
    with console.progress_bar("convert") as bars:
        if found.kind == "tfrecord":
            data = await _records(inputs, found, others, dest, request, bars)
            summary = f"{counted(data['records'], 'records')} in {counted(len(data['files']), 'files')}"
        elif others:
            raise UsageError("only TFRecord files can be joined; for a sharded model, give its folder")
        else:
            data = await _checkpoint(inputs, found, dest, request, bars)
            summary = f"{data['format']}, {console.size_text(data['size'])}"
    name = display_name(dest)
    await console.report(as_json, {"dest": name, **data}, [f"{name}: {summary}"], to_stderr=dest == STANDARD)
    return 0


async def _checkpoint(inputs: Inputs, found: Found, dest: str, request: Request, bars: Bars) -> dict[str, Any]:
    def progress(done: int, total: int) -> None:
        sizes.append(total)
        bars(None)(done, total)

    request.refuse(("shard_records", "compression", "level"), "a checkpoint")
    target, sizes = console.destination(dest), [0]
    options: Any = {"format": request.format, "max_shard_size": request.shard_size, "overwrite": request.force}
    options["storage_options"] = inputs.storage_options
    format = format_of(target, options)
    async with found.checkpoint() as source:
        metadata = {name: value for name, value in source.metadata.items() if type(value) is str}
        if format == "safetensors" or request.shard_size:
            options["metadata"] = metadata or None
        elif lost := sorted(metadata.keys() - {"format"}):
            _log.warning("this format has no place for the metadata %r", lost)
        await convert_checkpoint(source, target, request.keys, request.drop or (), progress=progress, **options)
    return {"format": format, "size": sizes[-1]}


async def _records(
    inputs: Inputs, first: Found, others: list[str], dest: str, request: Request, bars: Bars
) -> dict[str, Any]:
    request.refuse(("keys", "drop", "format"), "TFRecord files")
    compression = request.compression or _SUFFIXES.get(os.path.splitext(dest)[1], "none")
    options: Any = {"compression": None if compression == "none" else compression, "level": request.level}
    options |= {"overwrite": request.force, "storage_options": inputs.storage_options}
    writer: RecordWriter
    if request.shard_size is None and request.shard_records is None:
        writer = TFRecordWriter(console.destination(dest), **options)
    else:
        max_bytes = None if request.shard_size is None else parse_size(request.shard_size)
        writer = sharded = ShardedTFRecordWriter(
            dest, max_records=request.shard_records, max_bytes=max_bytes, **options
        )
        _refuse_own_inputs(sharded, [first.name, *others])
    count = 0
    async with writer:
        for number, location in enumerate([None, *others]):
            found = (
                first if location is None else (await inputs.find(location)).must_be(["tfrecord"], "a TFRecord file")
            )
            async with TFRecordReader(found.source, progress=bars(number), **found.options) as reader:
                count += await copy_records(reader, writer)
    files = writer.files if isinstance(writer, ShardedTFRecordWriter) else [dest]
    return {"format": "tfrecord", "records": count, "files": list(map(display_name, files))}


async def copy_records(reader: TFRecordReader, writer: RecordWriter) -> int:
    count = 0
    while await reader._make_ready(1):
        reader._cut_more(sys.maxsize)
        records = list(reader._ready)
        reader._ready.clear()
        await writer.write_many(records)
        count += len(records)
    return count


def _refuse_own_inputs(writer: ShardedTFRecordWriter, locations: list[str]) -> None:
    """Shards are replaced one by one, so one could be lost before it has been read."""

    def resolved(location: str) -> str:
        text = as_text(location) or ""
        return text if scheme_of(text) else os.path.realpath(text)

    for source in set(map(resolved, locations)):
        numbers = (
            int(digits[start:]) for digits in re.findall(r"\d+", base_name(source)) for start in range(len(digits))
        )
        if location := next((each for each in map(writer.location_of, numbers) if resolved(each) == source), None):
            raise UsageError("the new shards would replace this input; give them other names", source=location)
