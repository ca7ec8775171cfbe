"""Fuzzes one of `parsers.PARSERS` with atheris: python -m tests.support.fuzz PARSER SECONDS FOLDER

The corpus and any failing input are kept in FOLDER. Copy each of those to tests/data/findings/PARSER-*.
"""

import asyncio
import logging
import os
import resource
import sys
import warnings
from pathlib import Path

import anyio.to_thread
import atheris


async def in_this_thread(function, *args, **_):
    return function(*args)


def main(name, seconds, folder, *flags):
    corpus = Path(folder, name)
    corpus.mkdir(parents=True, exist_ok=True)
    os.environ.update(NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=f"{folder}/kernels")
    # numba cannot compile instrumented functions, and atheris leaks the array of each comparison that `layout` makes.
    untraced = "arrays.kernels", "arrays.varints", "tfrecord.decode_kernel", "tfrecord.layout"
    with atheris.instrument_imports(include=["aiocontainer"], exclude=[f"aiocontainer.{each}" for each in untraced]):
        import aiocontainer.checkpoint.convert
        import aiocontainer.tfrecord.decoder  # noqa: F401

        from .parsers import PARSERS
    logging.disable()
    warnings.simplefilter("ignore")
    parser, run = PARSERS[name], asyncio.new_event_loop().run_until_complete
    for number, data in enumerate(parser.samples()):
        (corpus / f"sample-{number}").write_bytes(data)
        run(parser.read(data))  # imports and compiles before the clock starts
    if name not in ("archive", "pickle"):  # those convert, in which a thread waits for the loop
        anyio.to_thread.run_sync = in_this_thread  # several times as many inputs a second
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (4 << 30),) * 2)
    limits = [f"-max_total_time={seconds}", "-max_len=8192", "-timeout=10", "-rss_limit_mb=1536"]
    arguments = [name, *limits, f"-artifact_prefix={folder}/{name}-", "-print_final_stats=1", *flags, str(corpus)]
    atheris.Setup(arguments, lambda data: run(parser.read(data)))
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
