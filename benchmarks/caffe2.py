"""The rows of Caffe2's formats. CAFFE2_PYTHON names an interpreter with the real Caffe2.

Settings are the defaults, except that Caffe2 never syncs and we do: so writes are timed with all and with none syncing.
"""

import os
import sys
from functools import partial

from .harness import compare, measure, report

ELEMENTS = 50_000_000
DTYPES = {"float32": "float32", "float16": "float16", "int64": "int64 below 1,000"}
BLOB_WORK = {"load": "load {}", "save-nosync": "save {}, nobody syncing", "save": "save {}, everybody syncing"}
RECORD_SIZES = {"small": 4 << 10, "medium": 256 << 10, "large": 32 << 20}


def blobs(action, dtype, name, rounds, trial):
    if "CAFFE2_PYTHON" not in os.environ:
        sys.exit("set CAFFE2_PYTHON to a Python that has torch 1.8.1, as `make bench` does")
    if action == "load":
        trial("prepare", dtype, ELEMENTS, "Caffe2")  # everybody loads the file that Caffe2 wrote
    title, contenders = f"Caffe2: {BLOB_WORK[action].format(DTYPES[dtype])}", ["aiocontainer", "blocking", "Caffe2"]
    return compare(
        name, title, contenders, rounds, ELEMENTS / 1e6, "M elements/s", partial(trial, action, dtype, ELEMENTS)
    )


def containers(action, size, name, rounds, trial):
    count, method = 4 * ELEMENTS // size, action.removesuffix("-nosync")
    title = f"`{method}`, {count:,} records of {size >> 10:,} KiB{'' if method == action else ', nobody syncing'}"
    return compare(
        name, title, ["keyed", "ZIP"], rounds, count * size / 1e9, "GB/s", partial(trial, action, size, count)
    )


def footprints(name, _rounds, trial):
    for dtype, label in DTYPES.items():
        extra = trial("footprint", dtype, 2 * ELEMENTS, "aiocontainer") / 2**20
        report(name, f"Caffe2: round trip of {2 * ELEMENTS:,} {label}", f"{extra:.0f} MiB extra")


NAMES = {
    **{f"caffe2-{action}-{dtype}": partial(blobs, action, dtype) for dtype in DTYPES for action in BLOB_WORK},
    **{
        f"keyed-{action}-{name}": partial(containers, action, size)
        for name, size in RECORD_SIZES.items()
        for action in ("write-nosync", "write_many-nosync", "read", "read_many")
    },
    "caffe2-footprint": footprints,
}
MAIN = [name for name in NAMES if not name.endswith("-medium")]


def run(name, rounds, folder, environment):
    def trial(action, kind, count, contender):
        python = os.environ["CAFFE2_PYTHON"] if contender == "Caffe2" else sys.executable
        arguments = "-m", "benchmarks.caffe2_trial", folder, action, contender, kind, count
        return measure(environment, *arguments, python=python)[0]

    return NAMES[name](name, rounds, trial)
