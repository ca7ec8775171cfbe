"""Files that are past a limit, or that claim far more than they hold. Each maker returns the call to refuse."""

import gzip
import json
import pickle
import struct
import sys
import time
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

import aiocontainer as ac
from aiocontainer.checkpoint.convert import convert
from aiocontainer.checkpoint.parts import PartReader
from aiocontainer.runtime.portal import Portal

from .records import field, framed, header, varint

GiB = 1 << 30
load = ac.blocking.load


def sparse(path, size, head=b"", tail=b""):
    with open(path, "wb") as file:
        file.write(head)
        file.truncate(size - len(tail))
        file.seek(0, 2)
        file.write(tail)
    return path


def directory(path, records, size):
    end = struct.pack("<4sQHHIIQQQQ", b"PK\6\6", 44, 45, 45, 0, 0, records, records, size, 0)
    end += struct.pack("<4sIQI", b"PK\6\7", 0, size, 1) + struct.pack("<4s18x", b"PK\5\6")
    return partial(load, sparse(path, size + len(end), tail=end))


def large_pickle(path):
    name, size = b"a/data.pkl", 5 * GiB
    start = 30 + len(name)
    entry = struct.pack("<4s16xIIHHH8xI", b"PK\1\2", *[2**32 - 1] * 2, len(name), 20, 0, 0) + name
    entry += struct.pack("<HHQQ", 1, 16, size, size)
    end = struct.pack("<4sQHHIIQQQQ", b"PK\6\6", 44, 45, 45, 0, 0, 1, 1, len(entry), start + size)
    tail = entry + end + struct.pack("<4sIQI", b"PK\6\7", 0, 0, 1) + struct.pack("<4s18x", b"PK\5\6")
    return partial(load, sparse(path, start + size + len(tail), tail=tail))


def pickled(path, opcodes, **options):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("a/data.pkl", opcodes + b".")
    return partial(load, path, **options)


def repeated(opcodes):
    return lambda path: pickled(path, b")" + opcodes * (15_000_000 // len(opcodes)))


def inflating(path):
    pickled(path, bytes(1000))
    data = path.read_bytes()
    place = data.index(b"PK\1\2") + 24
    return partial(load, data[:place] + struct.pack("<I", 15 << 20) + data[place + 4 :])


def broadcast(path):
    import torch

    async def expand():
        async with PartReader(path) as source:
            await convert(source, lambda _: None, format="safetensors")

    torch.save({"w": torch.ones(1).expand(1 << 25, 1 << 25)}, path)
    return partial(Portal().call, expand)


def safetensors(path, shape):
    text = json.dumps({"w": {"dtype": "U8", "shape": shape, "data_offsets": [0, 1]}}).encode()
    return partial(load, struct.pack("<Q", len(text)) + text + b"\0")


def records(source, **options):
    def read():
        with ac.blocking.TFRecordReader(source, **options) as reader:
            return reader.read_many([0]) if options else list(reader)

    return read


def blob(dims):
    value = field(2, b"Tensor") + field(3, b"".join(b"\x08" + varint(size) for size in dims) + field(3, bytes(4)))
    return partial(ac.blocking.caffe2.load, struct.pack("<ii", 1, len(value)) + b"w" + value)


CASES = {
    "records in an archive": (lambda path: directory(path, 4_000_001, 200 << 20), "limits are"),
    "directory": (lambda path: directory(path, 1, GiB), "limits are"),
    "pickle": (large_pickle, "more than the limit"),
    "inflated pickle": (lambda path: pickled(path, bytes(17 << 20)), "inflates"),
    "inflated lists": (repeated(b"]"), "values|containers"),
    "inflated objects": (lambda path: pickled(path, b"ca\nb\nq\0" + b"h\0)R" * 3_000_000), "containers"),
    "inflated tuples": (repeated(b"\x85"), "values"),
    "inflated numbers": (repeated(b"K\1"), "values"),
    "inflated copies": (repeated(b"2"), "values"),
    "nesting": (lambda path: pickled(path, b"]" * 5000 + b"a" * 4999), "nested"),
    "long keys": (lambda path: pickled(path, pickle.dumps({"k" * 60_000: [()] * 50_000})[:-1], keys="a"), "long keys"),
    "inflation": (inflating, "cannot hold"),
    "broadcast": (broadcast, "broadcast"),
    "dimensions": (partial(safetensors, shape=[1] * 65), "not valid"),
    "shape": (partial(safetensors, shape=[1 << 40]), "does not take"),
    "safetensors header": (lambda path: partial(load, sparse(path, GiB, struct.pack("<Q", 10**8) + b"{")), "limit"),
    "index": (lambda path: partial(load, sparse(path, GiB, b'{"a"')), "limit"),
    "TFRecord": (lambda path: records(sparse(path, 3 * GiB, header(2 * GiB + 1))), "max_record_size"),
    "claimed TFRecord": (lambda _: records(gzip.compress(header(2 * GiB) + bytes(99))), "ends"),
    "record in an index": (lambda _: records(gzip.compress(framed([b"a"])), index=b"0 %d\n" % (99 * GiB)), "larger"),
    "claim in an index": (lambda _: records(gzip.compress(framed([b"a"])), index=b"0 %d\n" % GiB), "stale"),
    "Snappy block": (lambda _: records(struct.pack(">I", GiB) + varint(4 * GiB - 1) + bytes(99)), "larger"),
    "minidb key": (
        lambda path: partial(ac.blocking.caffe2.load, sparse(path, GiB, struct.pack("<ii", 1 << 29, 1))),
        "limit",
    ),
    "blob dimensions": (lambda _: blob([1] * 65), "limit"),
    "blob shape": (lambda _: blob([1 << 40]), "values|elements"),
}


def kibibytes(name):
    return next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if name in line)


def measured(work):
    """Its result, its CPU seconds, and the MiB that it added at the peak."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    before, began = kibibytes("VmRSS"), time.process_time()
    result = work()
    return result, time.process_time() - began, (kibibytes("VmHWM") - before) / 1024


def refusal(work):
    try:
        work()
    except ac.FormatError as error:
        return str(error)


def main():
    ac.blocking.caffe2.load(store := ac.caffe2.MemoryStore())
    ac.blocking.caffe2.save({"w": np.ones(1)}, store)  # imports protobuf
    print(
        json.dumps(
            {name: measured(partial(refusal, make(Path(sys.argv[1], "file")))) for name, (make, _) in CASES.items()}
        )
    )
