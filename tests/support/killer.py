"""Kills saving processes at random moments: python -m tests.support.killer FOLDER KILLS OPTIONS

It runs in a process of its own that has no torch, from which a fork is quick.
"""

import asyncio
import itertools
import json
import os
import random
import signal
import sys
import time

from .formats import FORMATS, content, read_back

NAMES = ["torch", "safetensors", "sharded", "torch", "archive", "keyed", "tfrecord", "caffe2"]
SIZE = 11 << 20


def save_for_ever(write, dest, versions, report, options):
    for number in itertools.count():
        began = time.monotonic()
        os.write(report, b"<")
        asyncio.run(write(dest, versions[number % len(versions)], **options))
        os.write(report, b">%f\n" % (time.monotonic() - began))


def main(folder, kills, settings):
    options, rng = {"storage_options": json.loads(settings)}, random.Random(0)
    versions, olds = [content(seed, SIZE) for seed in range(3)], 0
    for name in itertools.islice(itertools.cycle(NAMES), int(kills)):
        format, dest, (ours, theirs) = FORMATS[name], f"{folder}/{name}", os.pipe()
        if not (child := os.fork()):
            try:
                save_for_ever(format.write, dest, versions, theirs, options)
            finally:
                os._exit(1)
        os.close(theirs)
        with open(ours, "rb") as reports:
            time.sleep(rng.uniform(0, 1.2 * float(reports.readline()[2:])))
            os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
            done = reports.read().count(b">")
        found = asyncio.run(read_back(name, dest, SIZE, **options))
        assert found in (bytes(versions[done % 3]), bytes(versions[(done + 1) % 3])), name
        olds += found == bytes(versions[done % 3])
    print(f"{kills} kills: {olds} left the old checkpoint, and the others the new")


if __name__ == "__main__":
    main(*sys.argv[1:])
