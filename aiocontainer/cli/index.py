"""Writes TFRecord indexes."""

from ..errors import UsageError
from ..runtime.tasks import gather
from ..storage.names import as_text, display_name
from ..tfrecord.index import beside
from ..tfrecord.reader import TFRecordReader
from . import console
from .console import STANDARD, counted
from .inputs import Inputs

_FILES_AT_ONCE = 8


async def index(inputs: Inputs, sources: list[str], output: str | None, *, force: bool, as_json: bool) -> int:
    async def write(location: str) -> tuple[str, str, int]:
        found = await inputs.find(location)
        dest = output or (STANDARD if location == STANDARD else beside(as_text(location) or "")[0])
        async with TFRecordReader(found.source, progress=bars(location), **found.options) as reader:
            count = await reader.write_index(console.write if dest == STANDARD else dest, overwrite=force)
        return found.name, display_name(dest), count

    locations = list(dict.fromkeys(await inputs.expand(sources)))
    if len(locations) > 1 and output:
        raise UsageError("--output takes the index of one file")
    with console.progress_bar("index") as bars:
        done = await gather(map(write, locations), _FILES_AT_ONCE)
    files = [{"source": source, "index": dest, "count": count} for source, dest, count in done]
    lines = [f"{dest}: {counted(count, 'records')}" for _, dest, count in done]
    await console.report(as_json, {"files": files}, lines, to_stderr=any(dest == STANDARD for _, dest, _ in done))
    return 0
