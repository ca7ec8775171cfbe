"""Runs the benchmarks: `python -m benchmarks [--rounds N] [ROW ...]`. See docs/benchmarks.md for the method."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import save_file

import aiocontainer as ac

from . import distributed, models
from .rows import ROWS

FOOTPRINTS = [
    *(
        (action, place, "large")
        for action in ("load", "load_into", "load_into with a cast", "save", "write of unknown size")
        for place in ("local", "remote")
    ),
    *((action, "local", model) for model in ("many", "most") for action in ("load", "load_into", "save")),
]


def write_inputs(folder, names):
    for name in names:
        if not (folder / f"{name}.fingerprint").exists():
            state = models.build(name).state_dict()
            torch.save(state, folder / f"{name}.pt")
            save_file(state, folder / f"{name}.safetensors")
            ac.blocking.save(state, folder / name, max_shard_size=models.nbytes(name) * 10 // 77)
            (folder / f"{name}.fingerprint").write_text(str(models.fingerprint(state)))
    os.sync()


def write_distributed_inputs(folder, rows):
    for name, ranks in {(name, row.ranks) for row in rows if row.ranks for name in ("tiny", row.model)}:
        if not (path := folder / f"{name}.dcp{ranks}" / ".metadata").exists():
            distributed.launch(ranks, ["-m", "benchmarks.distributed", name, str(path.parent)])


@contextmanager
def slow_link(folder):
    """Yields the environment in which every client talks to it, and to nothing else."""
    with subprocess.Popen([sys.executable, "-m", "benchmarks.slow_link", folder], stdout=subprocess.PIPE) as server:
        try:
            yield {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "PYTHONDONT"))} | {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{int(server.stdout.readline())}",
                "AWS_ACCESS_KEY_ID": "bench",
                "AWS_SECRET_ACCESS_KEY": "benchsecret",
                "AWS_REGION": "us-east-1",
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_CONFIG_FILE": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
                "AWS_EC2_METADATA_DISABLED": "true",
                "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
                "BENCH_DATA": str(folder),
            }
        finally:
            server.kill()


def measure(environment, *arguments):
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=600)
    if done.returncode:
        sys.exit(f"{arguments} failed:\n{done.stderr}")
    return [float(number) for number in done.stdout.splitlines()[-1].split()]


def compare(name, rounds, environment):
    row = ROWS[name]
    seconds, order = {contender: [] for contender in row.contenders}, list(row.contenders)
    for _ in range(rounds):
        for contender in order:
            seconds[contender] += measure(environment, "-m", "benchmarks.trial", name, contender)
        order.append(order.pop(0))
    for index, (contender, times) in enumerate(seconds.items()):
        ratios = [theirs / ours for theirs, ours in zip(times, seconds["aiocontainer"], strict=True)]
        lead = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})" if index else ""
        median = statistics.median(times)
        speed = models.nbytes(row.model) / median / 1e9
        print(f"| {'' if index else row.title} | {contender} | {median:.4f} | {speed:.2f} | {lead} |", flush=True)


def footprints(environment):
    print("\n| Work | Extra MiB, default limits | Extra MiB, 64 MiB limit | Longest heartbeat wait, ms |")
    print("|---|---|---|---|")
    for case in FOOTPRINTS:
        default, small = (measure(environment, "-m", "benchmarks.footprint", *case, limit) for limit in ("256", "64"))
        wait = 1000 * max(default[1], small[1])
        print(f"| {', '.join(case)} | {default[0] / 2**20:.0f} | {small[0] / 2**20:.0f} | {wait:.0f} |", flush=True)
    code = "import time; start = time.perf_counter(); import aiocontainer; print(time.perf_counter() - start)"
    print(f"\n`import aiocontainer`: {statistics.median(measure(environment, '-c', code)[0] for _ in range(7)):.3f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(ROWS)}, footprint")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--data", type=Path, help="a folder in which to keep the inputs between runs")
    arguments = parser.parse_args()
    names = arguments.rows or [*(name for name, row in ROWS.items() if row.main), "footprint"]
    compared = [name for name in names if name != "footprint"]
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.data or Path(temporary)).resolve()
        folder.mkdir(exist_ok=True)
        needed = {ROWS[name].model for name in compared} | (
            {"large", "many", "most"} if "footprint" in names else set()
        )
        write_distributed_inputs(folder, [ROWS[name] for name in compared])
        write_inputs(folder, {"tiny", *needed})
        with slow_link(folder) as environment:
            print("| Work | Contender | Seconds | GB/s | Our lead: median (range) |\n|---|---|---|---|---|")
            for name in compared:
                compare(name, arguments.rounds, environment)
            if "footprint" in names:
                footprints(environment)


main()
