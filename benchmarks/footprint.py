"""Measures one operation's extra memory and the longest wait of a 1 ms heartbeat on its loop. Prints both."""

import asyncio
import gc
import os
import sys
import time
from pathlib import Path

import aiocontainer as ac

from . import models
from .harness import memory, wake_memory

DATA = Path(os.environ["BENCH_DATA"])


async def stream_records(dest, count, limits):
    async def chunks():
        for _ in range(count):
            yield chunk

    chunk = bytes(1 << 20)
    async with ac.ArchiveWriter(dest, limits=limits) as writer:
        await writer.write("stream", chunks())


def operation(action, root, name, limits):
    """The work, the bytes of its result, which are not extra, and the model, whose freeing is not timed."""
    source, dest = f"{root}{name}.pt", f"{root}footprint.out"
    if action == "load":
        return ac.load(source, framework="torch", limits=limits), models.nbytes(name), None
    if action == "write of unknown size":
        return stream_records(dest, models.nbytes(name) >> 20, limits), 0, None
    model = models.build(name)
    if action == "save":
        return ac.save(state := model.state_dict(), dest, limits=limits), 0, state
    cast = action == "load_into with a cast"
    return ac.load_into(source, model.double() if cast else model, cast=cast, limits=limits), 0, model


async def main(action, place, name, mebibytes):
    root, limits = "s3://bucket/" if place == "remote" else f"{DATA}/", ac.Limits(memory=int(mebibytes) << 20)
    await operation(action, root, "tiny", limits)[0]
    work, result_size, _model = operation(action, root, name, limits)
    gc.collect()
    gc.disable()  # the collector's pauses are the interpreter's, and depend on the rest of the process
    wake_memory(2 * models.nbytes(name))
    Path("/proc/self/clear_refs").write_text("5")
    before, longest, task = memory("VmRSS"), 0.0, asyncio.ensure_future(work)
    while not task.done():
        start = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - start)
    task.result()
    print(memory("VmHWM") - before - result_size, longest)
    (DATA / "footprint.out").unlink(missing_ok=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
