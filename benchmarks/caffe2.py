"""Caffe2's formats: `python -m benchmarks.caffe2 [--rounds N] [--elements N] [TABLE ...]`.

CAFFE2_PYTHON names an interpreter with the real Caffe2. Contenders take turns, each in a fresh process.
Settings are the defaults, except that Caffe2 never syncs and we do: so writes are timed with all and with none syncing.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

DTYPES = {"float32": "float32", "float16": "float16", "int64": "int64 below 1,000"}
OURS = ["aiocontainer", "aiocontainer.blocking"]
SYNC, NO_SYNC = "everybody syncing", "nobody syncing"
RECORD_SIZES = {"4 KiB": 4 << 10, "256 KiB": 256 << 10, "32 MiB": 32 << 20}


def trial(folder, action, contender, kind, count):
    python = os.environ["CAFFE2_PYTHON"] if contender == "Caffe2" else sys.executable
    command = [python, "-m", "benchmarks.caffe2_trial", folder, action, contender, str(kind), str(count)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=600)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return float(done.stdout.splitlines()[-1])


def compare(title, contenders, rounds, work, run):
    """The ratios are each contender's time over the first one's."""
    seconds, order = {contender: [] for contender in contenders}, list(contenders)
    for _ in range(rounds):
        for contender in order:
            seconds[contender].append(run(contender))
        order.append(order.pop(0))
    for index, (contender, times) in enumerate(seconds.items()):
        ratios = [theirs / ours for theirs, ours in zip(times, seconds[contenders[0]], strict=True)]
        lead = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})" if index else ""
        median = statistics.median(times)
        print(f"| {'' if index else title} | {contender} | {median:.4f} | {work / median:.0f} | {lead} |", flush=True)


def header(unit):
    print(f"\n| Work | Contender | Seconds | {unit} | Our lead: median (range) |\n|---|---|---|---|---|")


def blobs(folder, rounds, elements):
    header("Million elements/s")
    for dtype, label in DTYPES.items():
        trial(folder, "prepare", "Caffe2", dtype, elements)  # everybody loads the file that Caffe2 wrote
        for action, title in (
            ("load", "Load {}"),
            ("save-nosync", f"Save {{}}, {NO_SYNC}"),
            ("save", f"Save {{}}, {SYNC}"),
        ):
            run = partial(trial, folder, action, kind=dtype, count=elements)
            compare(title.format(label), [*OURS, "Caffe2"], rounds, elements / 1e6, run)


def containers(folder, rounds, elements):
    header("MB/s")
    for label, size in RECORD_SIZES.items():
        count = max(1, 4 * elements // size)
        for action in "write-nosync", "write_many-nosync", "write_many", "read", "read_many":
            method, reads = action.removesuffix("-nosync"), action.startswith("read")
            note = "" if reads else f", {SYNC if method == action else NO_SYNC}"
            contenders = ["keyed", "ZIP", *["ZIP verify=False"] * reads]
            run = partial(trial, folder, action, kind=size, count=count)
            compare(f"`{method}`, {count:,} records of {label}{note}", contenders, rounds, count * size / 1e6, run)


def footprints(folder, _rounds, elements):
    print(f"\n| Round trip of {2 * elements:,} elements | MiB beyond the array |\n|---|---|")
    for dtype, label in DTYPES.items():
        print(f"| {label} | {trial(folder, 'footprint', OURS[0], dtype, 2 * elements) / 2**20:.0f} |", flush=True)


def main():
    tables = {"blobs": blobs, "keyed": containers, "footprint": footprints}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of: {', '.join(tables)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--elements", type=int, default=50_000_000, help="the round trip has twice as many")
    arguments = parser.parse_args()
    names = arguments.tables or list(tables)
    if unknown := set(names) - set(tables):
        parser.error(f"there is no table {min(unknown)!r}")
    if "blobs" in names and "CAFFE2_PYTHON" not in os.environ:
        parser.error("set CAFFE2_PYTHON to a Python that has torch 1.8.1")
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            tables[name](folder, arguments.rounds, arguments.elements)


if __name__ == "__main__":
    main()
