"""What a file holds."""

import math
from typing import Any

from ..archive.archive import Archive
from ..caffe2.minidb import MinidbReader
from ..checkpoint.catalog import view_of
from ..checkpoint.tree import walk
from ..errors import located
from ..keyed.reader import KeyedReader
from ..runtime.limits import KiB, MiB
from ..tfrecord.examples import take_census
from ..tfrecord.features import Fixed
from ..tfrecord.reader import TFRecordReader
from . import console
from .console import counted, size_text, table
from .inputs import CHECKPOINTS, Found, Inputs

_SAMPLE, _SAMPLE_BYTES = 1000, MiB

Listing = tuple[dict[str, Any], list[str]]


async def ls(inputs: Inputs, source: str, *, records: bool, count: bool, as_json: bool) -> int:
    found = await inputs.find(source)
    if found.kind == "tfrecord":
        data, lines = await _features(found, count)
    elif found.kind in CHECKPOINTS and not records:
        data, lines = await _tensors(found)
    else:
        data, lines = await _records(inputs, found)
    await console.report(as_json, {"source": found.name, **data}, lines)
    return 0


async def _tensors(found: Found) -> Listing:
    async with found.checkpoint() as checkpoint:
        with located(checkpoint.name):
            views = [(key, view) for key, node in walk(checkpoint.tree) if (view := view_of(node))]
    tensors = [
        {"key": key, "dtype": view.dtype.name, "shape": list(view.shape), "size": view.nbytes} for key, view in views
    ]
    size, elements = sum(view.nbytes for _, view in views), sum(math.prod(view.shape) for _, view in views)
    data = {"format": checkpoint.format, "metadata": checkpoint.metadata, "tensors": tensors}
    rows = table([(key, view.dtype.name, str(list(view.shape)), size_text(view.nbytes)) for key, view in views])
    total = f"{checkpoint.format}: {counted(len(views), 'tensors')}, {counted(elements, 'elements')}, {size_text(size)}"
    return data | {"count": len(views), "elements": elements, "size": size}, [*rows, total]


async def _records(inputs: Inputs, found: Found) -> Listing:
    sizes: list[tuple[str | int, int]]
    if found.kind == "keyed":
        async with KeyedReader(found.source, **found.options) as keyed:
            format, sizes = "keyed", [*(await keyed.sizes()).items()]
    elif found.kind in ("minidb", "caffe2"):
        async with MinidbReader(found.source, **found.options) as minidb:
            format, sizes = "minidb", [(entry.key, entry.size) async for entry in minidb.entries()]
    else:
        archive = await Archive.open(await inputs.session.open(found.source))
        format, sizes = "archive", [(name, entry.size) for name, entry in archive.entries.items()]
    total = sum(size for _, size in sizes)
    data = {"format": format, "records": [{"key": key, "size": size} for key, size in sizes]}
    rows = table([(str(key), size_text(size)) for key, size in sizes])
    summary = f"{format}: {counted(len(sizes), 'records')}, {size_text(total)}"
    return data | {"count": len(sizes), "size": total}, [*rows, summary]


async def _features(found: Found, to_the_end: bool) -> Listing:
    size = 0

    def note_size(done: int, total: int) -> None:
        nonlocal size
        size = max(done, total)
        bar(done, total)

    with console.progress_bar("ls") as bars:
        bar, step = bars(None), None if to_the_end else 256 * KiB
        async with TFRecordReader(found.source, buffer_size=step, progress=note_size, **found.options) as reader:
            census = await take_census(reader, _SAMPLE, _SAMPLE_BYTES)
            count: int | None = census.taken
            async for records in reader.batches(4096 if to_the_end else 1):
                count = (count or 0) + len(records) if to_the_end else None
                if count is None:
                    break
    features: list[dict[str, Any]] = [
        {
            "name": name if feature.key is None else feature.key,
            "dtype": feature.dtype,
            "shape": list(feature.shape) if isinstance(feature, Fixed) else None,
            "sequence": feature.sequence,
        }
        for name, feature in ({} if census.failure else census.features()).items()
    ]
    rows = [
        (each["name"], each["dtype"], "steps of " * each["sequence"] + str(each["shape"]).replace("None", "ragged"))
        for each in features
    ]
    amount = f"over {census.taken:,} records (--count counts them)" if count is None else counted(count, "records")
    note = [f"no features, as not all records are Examples of one kind: {census.failure}"] if census.failure else []
    summary = f"tfrecord{f', {reader.compression}' if reader.compression else ''}: {amount}, {size_text(size)}"
    data = {"format": "tfrecord", "compression": reader.compression, "features": features}
    return data | {"count": count, "size": size}, [*table(rows), *note, summary]
