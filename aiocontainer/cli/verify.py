"""Checks many files at once."""

from collections import Counter
from collections.abc import Sequence
from contextlib import aclosing
from typing import Literal, NamedTuple

from ..archive.archive import Archive
from ..archive.salvage import damaged_records
from ..caffe2.minidb import MinidbReader
from ..errors import ContainerError, FormatError
from ..keyed.reader import KeyedReader
from ..runtime.progress import Progress, ProgressCallback
from ..runtime.tasks import gather
from ..storage.base import Probe
from ..storage.names import display_name
from ..tfrecord.scanner import Rules
from ..tfrecord.stream import blocks_of
from ..transfer.session import Session
from . import console
from .console import counted
from .inputs import CHECKPOINTS, Found, Inputs

_FILES_AT_ONCE = 8


class Verdict(NamedTuple):
    status: Literal["sound", "no checksum", "damaged", "unreadable"]
    summary: str
    errors: Sequence[ContainerError] = ()


async def verify(inputs: Inputs, sources: list[str], *, as_json: bool) -> int:
    async def judge(number: int, location: str) -> Verdict:
        try:
            return await _check(await inputs.find(location), bars(number))
        except ContainerError as error:
            return Verdict("damaged" if isinstance(error, FormatError) else "unreadable", "", [error])

    locations = await inputs.expand(sources)
    with console.progress_bar("verify") as bars:
        verdicts = await gather((judge(*each) for each in enumerate(locations)), _FILES_AT_ONCE)
    files, lines = [], []
    for location, (status, summary, errors) in zip(locations, verdicts, strict=True):
        name = display_name(location)
        files.append({"source": name, "status": status, "summary": summary, "errors": list(map(str, errors))})
        lines += [f"{status:11}  {text}" for text in [*map(str, errors)] or [f"{name}: {summary}"]]
    totals = Counter(verdict.status for verdict in verdicts)
    lines.append(", ".join(f"{count:,} {status}" for status, count in totals.items()))
    await console.report(as_json, {"files": files, "totals": totals}, lines)
    return int(any(verdict.errors for verdict in verdicts))


def _verdict(errors: Sequence[ContainerError], count: int, unchecked: int, things: str) -> Verdict:
    if errors:
        return Verdict("damaged", counted(count, things), errors)
    if unchecked:
        return Verdict("no checksum", f"the layout is sound; {unchecked:,} of {counted(count, things)} are unchecked")
    return Verdict("sound", counted(count, things))


async def _check(found: Found, progress: ProgressCallback) -> Verdict:
    if found.kind in CHECKPOINTS:
        async with found.checkpoint() as checkpoint:
            errors = await checkpoint.damage(progress)
            return _verdict(errors, checkpoint.count_tensors(), len(checkpoint.unverified), "tensors")
    if found.kind == "keyed":
        async with KeyedReader(found.source, **found.options) as keyed:
            count = len(await keyed.sizes())
            return _verdict([], count, count, "records")
    if found.kind == "minidb":
        async with MinidbReader(found.source, **found.options) as minidb:
            count = sum([1 async for _ in minidb.entries()])
            return _verdict([], count, count, "records")
    async with Session(**found.options) as session:
        if found.kind == "archive":
            archive = await Archive.open(await session.open(found.source))
            entries = archive.entries.values()
            damaged = await damaged_records(archive, Progress(progress, sum(entry.size for entry in entries)))
            return _verdict([*damaged.values()], len(entries), sum(not entry.has_crc for entry in entries), "records")
        source, count = await session.open_as_it_is(found.source, Probe(True)), 0
        async with aclosing(source), aclosing(blocks_of(source, Rules(), progress)) as blocks:
            while block := await blocks.next():
                count += len(block)
        return _verdict([], count, 0, "records")
