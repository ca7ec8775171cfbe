"""The TFRecord and dataset rows, and their trials."""

import gc
import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from . import harness, record_data
from . import record_contenders as contenders
from .record_data import KINDS

TITLES = {
    "scalars": "40 scalar features",
    "tokens": "1,024 tokens",
    "images": "110 KB images",
    "tiny": "20-byte records",
    "sparse": "200 sparse features in changing order",
}
USUAL = ["scalars", "tokens", "images"]
REMOTE = "slow link"


class Row(NamedTuple):
    title: str
    kind: str
    contenders: dict
    form: str = "plain"
    decode: bool = True
    #: Of the kind's records, the part that the work covers.
    part: float = 1
    cold: bool = False
    #: With 150 ms for each request.
    far: bool = False


def _rows(kind):
    title, ours, tf = TITLES[kind], {"aiocontainer": contenders.dataset_async}, {"tf.data": contenders.tf_data}
    package = {"tfrecord": contenders.tfrecord_package}
    raw = {"aiocontainer": contenders.reader_async}
    others = {
        "blocking": contenders.dataset_blocking,
        "DataLoader": contenders.data_loader,
        "DataLoader, 2 workers": partial(contenders.data_loader, workers=2),
    }
    singly = {
        "`async for`, singly": partial(contenders.reader_async, singly=True),
        "`for`, singly": contenders.reader_blocking,
    }
    link = {
        f"aiocontainer, {REMOTE}": contenders.dataset_async,
        "aiocontainer, local": contenders.dataset_async,
        f"bare download, {REMOTE}": contenders.bare_download,
    }
    writers = {
        "aiocontainer, no sync": contenders.write_ours,
        "singly, no sync": partial(contenders.write_ours, singly=True),
        "with sync": partial(contenders.write_ours, durable=True),
        "tf.io.TFRecordWriter, no sync": contenders.write_tf,
    }
    encoders = {"aiocontainer": contenders.columns_ours, "building Examples": contenders.columns_tf}
    rows = {
        "decode": Row(f"Decode {title}", kind, ours | others | tf | (package if kind == "images" else {})),
        "raw": Row(f"Raw records, {title}", kind, raw | singly | tf | package, decode=False),
    }
    if kind in USUAL:
        rows["shuffle"] = Row(f"Shuffle and decode {title}", kind, ours | tf, "shards")
        rows["remote"] = Row(f"Decode {title}, {REMOTE}", kind, link)
        rows["write"] = Row(f"`write_many`, {title}", kind, writers)
    if kind in ("scalars", "tokens"):
        rows["gzip"] = Row(f"GZIP, raw records, {title}", kind, raw | tf, "gzip", decode=False)
        rows["columns"] = Row(f"`write_columns`, {title}", kind, encoders, part=1 / 20)
    if kind == "scalars":
        few = record_data.WARM_UP_RECORDS / KINDS[kind].records
        rows["few"] = Row(f"Decode 200 records of {title}", kind, ours | others | tf, "few-small", part=few)
    if kind == "tokens":
        rows["cold"] = Row(f"Decode {title}, cold cache", kind, ours | tf, cold=True)
        rows["far"] = Row(f"Decode {title}, 150 ms link", kind, link, far=True)
        rows["remote-shuffle"] = Row(f"Shuffle and decode {title}, {REMOTE}", kind, link, "shards")
    return {f"{name}-{kind}": row for name, row in rows.items()}


ROWS = {name: row for kind in KINDS for name, row in _rows(kind).items()}
NAMES = [*ROWS, "dataset-footprint"]
MAIN = NAMES


def trial(name, contender):
    """Everybody first handles a small file, untimed, which loads lazy imports."""
    row, folder = ROWS[name], Path(os.environ["BENCH_DATA"])
    for form in f"{row.form}-small", row.form:
        paths = record_data.files_of(folder, row.kind, form)
        files = [f"s3://bucket/{path.name}" if REMOTE in contender else str(path) for path in paths]
        job = contenders.Job(row.kind, files, row.decode, row.form == "shards", row.form == "gzip")
        work = row.contenders[contender](job)
        for path in paths:
            (harness.evict if row.cold else harness.cache)(path)
        gc.collect()
        harness.wake_memory(0)
        start = time.perf_counter()
        count = work()
        seconds = time.perf_counter() - start
        (folder / "written.tfrecord").unlink(missing_ok=True)
    assert count in (None, round(KINDS[row.kind].records * row.part)), count
    print(seconds)


def footprint(shuffle, copies):
    """Seconds since the epoch at the first batch, and the peak memory after a whole pass."""
    import aiocontainer as ac

    files = record_data.files_of(Path(os.environ["BENCH_DATA"]), "tokens", "shards") * int(copies)
    with ac.Dataset(
        files, record_data.features_of("tokens"), batch_size=256, shuffle=shuffle == "True"
    ).open() as batches:
        next(batches)
        first = time.time()
        for _ in batches:
            pass
    print(first, harness.memory("VmHWM"))


def footprints(environment):
    for shuffle, copies in (False, 1), (False, 10), (True, 1), (True, 10):
        runs = [
            (time.time(), *harness.measure(environment, "-m", __spec__.name, "--footprint", shuffle, copies))
            for _ in range(3)
        ]
        first, peak = statistics.median(run[1] - run[0] for run in runs), statistics.median(run[2] for run in runs)
        work = f"Decode tokens, {'shuffled' if shuffle else 'in order'}, {0.82 * copies:.1f} GB"
        harness.report("dataset-footprint", work, f"first batch after {first:.2f} s; peak {peak / 2**20:.0f} MiB")


def run(name, rounds, folder, environment):
    def measure(contender):
        link = harness.far(environment) if row.far else environment
        return harness.measure(link, "-m", __spec__.name, "--trial", name, contender)[0]

    row = ROWS.get(name, ROWS["shuffle-tokens"])
    for form in row.form, f"{row.form}-small":
        record_data.write(folder, row.kind, form)
    if name not in ROWS:
        return footprints(environment)
    if row.form == "shards":  # the one scan that counts the records is not timed
        for contender in row.contenders:
            if contender.startswith("aiocontainer"):
                measure(contender)
    thousands = KINDS[row.kind].records * row.part / 1e3
    return harness.compare(name, row.title, row.contenders, rounds, thousands, "k records/s", measure)


if __name__ == "__main__":
    {"--trial": trial, "--footprint": footprint}[sys.argv[1]](*sys.argv[2:])
