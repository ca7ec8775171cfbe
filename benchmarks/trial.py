"""Times one contender once, in this fresh process, and checks its result. Prints the seconds."""

import gc
import os
import re
import shutil
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import torch

from . import distributed, models
from .harness import cache, evict, wake_memory
from .rows import ROWS

DATA = Path(os.environ["BENCH_DATA"])


def timed(model, function, *args):
    gc.collect()
    wake_memory(2 * models.nbytes(model))
    distributed.wait_for_all()
    start = time.perf_counter()
    result = function(*args)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    distributed.wait_for_all()
    return time.perf_counter() - start, result


def files_of(name):
    path = DATA / name
    return list(path.iterdir()) if path.is_dir() else [path]


def saved_size(row, name):
    if not row.remote:
        return sum(file.stat().st_size for file in files_of(name))
    with urllib.request.urlopen(f"{os.environ['AWS_ENDPOINT_URL']}/bucket?list-type=2&prefix={name}") as reply:
        return sum(map(int, re.findall(rb"<Size>(\d+)", reply.read())))


def run(row, function, model, suffix, out):
    root = "s3://bucket/" if row.remote else f"{DATA}/"
    if row.action in ("save", "pause"):
        state, name = models.build(model).to(row.device).state_dict(), f"{out}{suffix}"
        if row.action == "pause":  # the second save is the one that counts
            function(state, f"{root}{out}-first{suffix}").result()
        seconds, pending = timed(model, function, state, root + name)
        if row.action == "pause":
            pending.result()
        assert saved_size(row, name) > models.nbytes(model)
        return seconds
    target = [models.build(model, blank=True, empty=row.empty)] if row.action == "load_into" else []
    for path in files_of(f"{model}{suffix}"):
        (evict if row.cold else cache)(path)
    seconds, state = timed(model, function, f"{root}{model}{suffix}", *target)
    if not isinstance(state, np.ndarray):  # the bare read parses nothing
        expected = int((DATA / f"{model}.fingerprint").read_text().split()[row.action == "columns"])
        assert models.fingerprint(target[0].state_dict() if target else state) == expected
    return seconds


def main(row_name, contender):
    row = ROWS[row_name]
    if row.ranks > 1 and not distributed.join():
        return distributed.launch(row.ranks, ["-m", "benchmarks.trial", row_name, contender])
    factory, suffix = row.contenders[contender]
    function = factory()
    (DATA / "out").mkdir(exist_ok=True)
    # The slow link remembers uploads, and no trial may find or replace another's.
    out = f"out/{os.getppid() if row.ranks > 1 else os.getpid()}"
    try:
        # Everybody first handles a tiny model, untimed, which loads lazy imports and sets clients up.
        run(row, function, "tiny", suffix, f"{out}-warm-up")
        seconds = run(row, function, row.model, suffix, f"{out}-timed")
        distributed.wait_for_all()
    finally:
        shutil.rmtree(DATA / "out", ignore_errors=row.ranks > 1)  # every rank tries
        os.sync()
    if distributed.leave() == 0:
        print(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
