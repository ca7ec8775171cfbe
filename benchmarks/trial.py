"""Times one contender once, in this fresh process, and checks its result. Prints the seconds."""

import gc
import os
import shutil
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import torch

from . import models
from .rows import ROWS

DATA = Path(os.environ["BENCH_DATA"])


def evict(path):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def timed(model, function, *args):
    gc.collect()
    models.wake_memory(model)
    start = time.perf_counter()
    result = function(*args)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def saved_size(row, name):
    if not row.remote:
        path = DATA / name
        return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
    request = urllib.request.Request(f"{os.environ['AWS_ENDPOINT_URL']}/bucket/{name}", method="HEAD")
    with urllib.request.urlopen(request) as reply:
        return int(reply.headers["Content-Length"])


def run(row, function, model, suffix, out):
    root = "s3://bucket/" if row.remote else f"{DATA}/"
    if row.action in ("save", "pause"):
        state, name = models.build(model).state_dict(), f"{out}{suffix}"
        if row.action == "pause":  # the second save is the one that counts
            function(state, f"{root}{out}-first{suffix}").result()
        seconds, pending = timed(model, function, state, root + name)
        if row.action == "pause":
            pending.result()
        assert saved_size(row, name) > models.nbytes(model)
        return seconds
    target = [models.build(model, blank=True)] if row.action == "load_into" else []
    if row.cold:
        evict(DATA / f"{model}{suffix}")
    elif suffix != "/":
        with open(DATA / f"{model}{suffix}", "rb", buffering=0) as file:
            while file.read(1 << 20):
                pass
    seconds, state = timed(model, function, f"{root}{model}{suffix}", *target)
    if not isinstance(state, np.ndarray):  # the bare read parses nothing
        expected = int((DATA / f"{model}.fingerprint").read_text())
        assert models.fingerprint(target[0].state_dict() if target else state) == expected
    return seconds


def main(row_name, contender):
    row = ROWS[row_name]
    factory, suffix = row.contenders[contender]
    function = factory()
    (DATA / "out").mkdir(exist_ok=True)
    try:
        # Everybody first handles a tiny model, untimed, which loads lazy imports and sets clients up.
        run(row, function, "tiny", suffix, "out/warm-up")
        print(run(row, function, row.model, suffix, "out/timed"), flush=True)
    finally:
        shutil.rmtree(DATA / "out")
        os.sync()


if __name__ == "__main__":
    main(*sys.argv[1:])
