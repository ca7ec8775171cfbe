"""What every benchmark shares: fresh processes, contenders that take turns, and the slow link."""

import os
import statistics
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]


@contextmanager
def _endpoint(folder, latency):
    command = [sys.executable, "-m", "benchmarks.slow_link", folder, str(latency)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


@contextmanager
def slow_link(folder):
    """Yields the environment in which every client talks to it, and to nothing else."""
    with _endpoint(folder, 0.030) as usual, _endpoint(folder, 0.150) as distant:
        yield {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "PYTHONDONT"))} | {
            "AWS_ENDPOINT_URL": usual,
            "AWS_ACCESS_KEY_ID": "bench",
            "AWS_SECRET_ACCESS_KEY": "benchsecret",
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
            "BENCH_DATA": str(folder),
            "BENCH_FAR": distant,
            "XDG_CACHE_HOME": str(folder / "cache"),
        }


def far(environment):
    """With 150 ms for each request."""
    return environment | {"AWS_ENDPOINT_URL": environment["BENCH_FAR"]}


def measure(environment, *arguments, python=sys.executable):
    """The numbers on the last line that a fresh process prints."""
    command = [python, *map(str, arguments)]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=600)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return [float(number) for number in done.stdout.splitlines()[-1].split()]


HEADER = "| Row | Work | aiocontainer | Its lead over the others: median (range) |\n|---|---|---|---|"


def report(row, work, ours, others=""):
    print(f"| `{row}` | {work} | {ours} | {others} |", flush=True)


def compare(row, title, contenders, rounds, work, unit, run):
    """`run(contender)` gives seconds. Returns the leads: a contender's time over the first one's in each round."""
    seconds, order = {contender: [] for contender in contenders}, list(contenders)
    first = order[0]
    for _ in range(rounds):
        for contender in order:
            seconds[contender].append(run(contender))
        order.append(order.pop(0))
    ours = seconds.pop(first)
    leads = {contender: np.divide(times, ours).tolist() for contender, times in seconds.items()}
    median = statistics.median(ours)
    speed = f"{work / median:.2f}" if work < 100 * median else f"{work / median:,.0f}"
    others = (f"{name} {statistics.median(x):.2f}x ({min(x):.2f} to {max(x):.2f})" for name, x in leads.items())
    report(row, title, f"{1000 * median:,.{int(median < 0.1)}f} ms, {speed} {unit}", "<br>".join(others))
    return leads


def wake_memory(size):
    """Touch and free this much memory, just before anybody's timed run.

    A VM that hands idle pages back to its host takes up to 40 times as long over a page's first use. That
    falls on whoever happens to get such pages, and would drown all else. BENCH_COLD_MEMORY=1 leaves it in.
    """
    if not os.environ.get("BENCH_COLD_MEMORY"):
        np.empty(max(size, 1 << 30), np.uint8)[::4096] = 1


def cache(path):
    with open(path, "rb", buffering=0) as file:
        while file.read(1 << 20):
            pass


def evict(path):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def memory(field):
    """`VmRSS` or `VmHWM` of this process, in bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])
