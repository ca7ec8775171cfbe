"""The TFRecord data that is timed. A kind of data says how to make its columns, and how many go in a batch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import aiocontainer as ac


class Kind(NamedTuple):
    columns: Callable
    #: By name: the type, and the count of values, or `None` if that varies.
    features: dict
    records: int
    batch_size: int


def _scalars(rng, rows):
    integers = {f"int_{number}": rng.integers(0, 10 ** (1 + number % 6), rows) for number in range(20)}
    return integers | {f"float_{number}": rng.random(rows, np.float32) for number in range(20)}


def _images(rng, rows):
    return {
        "image": [rng.bytes(size) for size in rng.integers(90_000, 130_000, rows)],
        "label": rng.integers(0, 1000, rows),
    }


def _sparse(rng, rows):
    def column():
        splits = np.cumsum([0, *(rng.integers(1, 5, rows) * (rng.random(rows) < 0.15))])
        return ac.RaggedArray(rng.integers(0, 1 << 24, splits[-1]), splits)

    return {f"sparse_{number}": column() for number in range(200)}


KINDS = {
    "scalars": Kind(
        _scalars,
        {
            f"{name}_{number}": (dtype, 1)
            for name, dtype in (("int", "int64"), ("float", "float32"))
            for number in range(20)
        },
        1_000_000,
        1024,
    ),
    "tokens": Kind(
        lambda rng, rows: {"ids": rng.integers(0, 50257, (rows, 1024))}, {"ids": ("int64", 1024)}, 300_000, 256
    ),
    "images": Kind(_images, {"image": ("bytes", 1), "label": ("int64", 1)}, 10_000, 64),
    "tiny": Kind(lambda rng, rows: {"a": rng.integers(1 << 42, 1 << 43, rows)}, {"a": ("int64", 1)}, 1_000_000, 1024),
    "sparse": Kind(_sparse, {f"sparse_{number}": ("int64", None) for number in range(200)}, 100_000, 1024),
}
WARM_UP_RECORDS, SHARDS = 200, 8


def features_of(kind):
    return {
        name: ac.Ragged(dtype) if count is None else ac.Fixed(dtype, [count] if count > 1 else [])
        for name, (dtype, count) in KINDS[kind].features.items()
    }


def files_of(folder, kind, form):
    """`form` is `plain`, `gzip` or `shards`, with `-small` for the warm-up's."""
    return [folder / f"{kind}-{form}-{number}.tfrecord" for number in range(SHARDS if form.startswith("shards") else 1)]


def write(folder, kind, form):
    rng, paths = np.random.default_rng(0), files_of(folder, kind, form)
    count = WARM_UP_RECORDS if form.endswith("small") else KINDS[kind].records
    for path in (path for path in paths if not path.exists()):
        with ac.blocking.TFRecordWriter(path, compression="gzip" if form.startswith("gzip") else None) as writer:
            for _ in range(25):
                columns = KINDS[kind].columns(rng, count // len(paths) // 25)
                if kind == "sparse":
                    writer.write_many(_in_changing_order(rng, columns))
                else:
                    writer.write_columns(columns)


def _in_changing_order(rng, columns):
    """Each record has only its own features, in an order of its own."""
    names, rows = list(columns), [column.tolist() for column in columns.values()]
    for row in zip(*rows, strict=True):
        parts = [ac.encode_example({names[index]: row[index]})[2:] for index in rng.permutation(len(row)) if row[index]]
        size = sum(map(len, parts))
        yield b"\n" + bytes([size & 0x7F | 0x80, size >> 7] if size > 127 else [size]) + b"".join(parts)
