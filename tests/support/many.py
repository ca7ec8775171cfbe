"""Writes many small records and reads them back, at two sizes. Prints the CPU seconds and MiB of each."""

import json
from functools import partial

import numpy as np

from aiocontainer import blocking

from .excess import measured


def round_trip(name, count, path):
    records = {f"r{number}": np.full(5, number, np.float32) for number in range(count)}
    if name in ("torch", "safetensors", "caffe2"):
        blocking.save(records, path, format=name, durable=False)
        found = blocking.load(path).values()
    elif name == "archive":
        with blocking.ArchiveWriter(path, durable=False) as writer:
            writer.write_many(records)
        with blocking.ArchiveReader(path) as reader:
            found = reader.read_many(records).values()
    elif name == "minidb":
        with blocking.caffe2.MinidbWriter(path, durable=False) as writer:
            writer.put_many(records)
        with blocking.caffe2.MinidbReader(path) as reader:
            found = [value for _, value in reader]
    else:
        keyed = name == "keyed"
        with (blocking.KeyedWriter if keyed else blocking.TFRecordWriter)(path, durable=False) as writer:
            writer.write_many(records.values())
        with (blocking.KeyedReader if keyed else blocking.TFRecordReader)(path) as reader:
            found = [record[1] if keyed else record for record in reader]
    assert b"".join(found) == b"".join(records.values())


def main(name, count, path):
    round_trip(name, 300, path)
    print(json.dumps([measured(partial(round_trip, name, times * int(count), path))[1:] for times in (1, 10)]))
