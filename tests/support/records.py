"""TFRecord bytes made without the code under test."""

import json
import struct
from pathlib import Path

from fastcrc import crc32

SAMPLES = Path(__file__).parents[1] / "data/tfrecord"
MANIFEST = {entry["file"]: entry for entry in json.loads((SAMPLES / "manifest.json").read_text())["files"]}


def _masked(data):
    crc = crc32.iscsi(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def header(length):
    return struct.pack("<Q", length) + _masked(struct.pack("<Q", length))


def framed(records):
    return b"".join(header(len(record)) + record + _masked(record) for record in records)


def varint(value):
    value &= (1 << 64) - 1
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def entry(name, feature):
    return field(1, field(1, name.encode()) + field(2, feature))


def int_example(**features):
    lists = {name: field(3, field(1, b"".join(map(varint, values)))) for name, values in features.items()}
    return field(1, b"".join(entry(name, feature) for name, feature in lists.items()))


def write_shards(folder, counts, compress=None, filler=0):
    """Examples with consecutive ids, and their file's number as label. Returns the glob."""
    first = 0
    for number, count in enumerate(counts):
        ids = range(first, first + count)
        data = framed(int_example(id=[id], label=[number], filler=[1] * (filler + id % 3)) for id in ids)
        (folder / f"part-{number:05}.tfrecord").write_bytes(compress(data) if compress else data)
        first += count
    return str(folder / "part-*")
