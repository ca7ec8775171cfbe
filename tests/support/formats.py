"""Every format behind one pair of calls, which between them use every public async call.

`write(dest, data, **options)` stores an array of bytes in four pieces. `read(src, out, **options)` opens that once,
reads it in several ways, and leaves it in `out`.
"""

import asyncio
import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import aiocontainer as ac

SOAK = bool(os.environ.get("SOAK"))
NAMES = ["a", "b", "c", "d"]


def soak(quick, long):
    return long if SOAK else quick


def content(seed, size):
    """Half of each byte is noise, so that it can be compressed a little."""
    return np.random.default_rng(seed).integers(0, 16, size, np.uint8)


def pieces(data):
    return dict(zip(NAMES, np.split(data, [10, len(data) // 8, len(data) - 100]), strict=True))


def same(first, second):
    assert bytes(first) == bytes(second), "two ways of reading gave different bytes"


async def in_chunks(data):
    for chunk in np.array_split(data, 3):
        yield chunk


async def save(dest, data, **options):
    await ac.save(pieces(data), dest, **options)


async def save_shards(dest, data, **options):
    await ac.save(pieces(data), dest, max_shard_size=len(data) // 4, format="torch", **options)


async def load(src, out, **options):
    out[:] = np.concatenate(list((await ac.load(src, **options)).values()))


async def load_into(src, out, **options):
    await ac.load_into(src, pieces(out), **options)


async def browse(src, out, **options):
    async with ac.open_checkpoint(src, **options) as checkpoint:
        await checkpoint.load_into(parts := pieces(out))
        same(await checkpoint.read("c", np.s_[5:50]), parts["c"][5:50])
        same((await checkpoint.load(["b"]))["b"], parts["b"])
        async for key, array in checkpoint.stream():
            same(array, parts[key])


async def write_archive(dest, data, **options):
    a, b, c, d = pieces(data).values()
    async with ac.ArchiveWriter(dest, **options) as writer:
        await writer.write("a", a)
        await writer.write("b", in_chunks(b), compress=1)
        await writer.write_many({"c": c, "d": d})


async def read_archive(src, out, **options):
    async with ac.ArchiveReader(src, **options) as reader:
        for name, part in (parts := pieces(out)).items():
            await reader.read_into(name, part, chunk_size=len(out) // 20 if name == "b" else None)
        same((await reader.read_many(["a", "d"]))["d"], await reader.read("d"))
        same(b"".join([chunk async for chunk in reader.chunks("c")]), parts["c"])
        await reader.offset_of("c")


async def write_keyed(dest, data, **options):
    a, b, c, d = pieces(data).values()
    async with ac.KeyedWriter(dest, **options) as writer:
        await writer.write(a)
        await writer.write_chunks(in_chunks(b), len(b))
        await writer.write_many([c, d])


async def read_keyed(src, out, **options):
    async with ac.KeyedReader(src, **options) as reader:
        records = {key: data async for key, data in reader}
        for key, part in zip(await reader.sizes(), pieces(out).values(), strict=True):
            await reader.read_into(key, part)
            same(b"".join([chunk async for chunk in reader.chunks(key)]), records[key])
        same(b"".join((await reader.read_many(records)).values()), out)
        same(await reader.read_last(), await reader.read(key))


def as_records(data):
    """Each starts with its number."""
    return [b"%c%b" % (number, part.tobytes()) for number, part in enumerate(np.array_split(data, 40))]


def from_records(records, out):
    assert [record[0] for record in records] == list(range(40)), "records were lost or repeated"
    out[:] = np.frombuffer(b"".join(record[1:] for record in records), np.uint8)


async def write_records(dest, data, **options):
    first, *others = as_records(data)
    async with ac.TFRecordWriter(dest, buffer_size=len(data) // 3, **options) as writer:
        await writer.write(first)
        await writer.write_many(iter(others))


async def stream_records(src, out, **options):
    async with ac.TFRecordReader(src, **options) as reader:
        first = await anext(reader)
        from_records([first, *[record async for batch in reader.batches(7) for record in batch]], out)


async def browse_records(src, out, **options):
    async with ac.TFRecordReader(src, **options) as reader:
        from_records(records := await reader.read_many(range(await reader.count())), out)
        same((await reader.read_at(0))[0], records[0])
        await reader.write_index(lambda _: None)


async def write_examples(dest, data, **options):
    async with ac.TFRecordWriter(dest, **options) as writer:
        await writer.write_columns({"record": as_records(data)})


async def read_dataset(src, out, shuffle=False, **options):
    dataset = ac.Dataset(src, {"record": ac.Fixed("bytes")}, batch_size=7, shuffle=shuffle, **options)
    async with dataset.open() as batches:
        records = [record async for batch in batches for record in batch["record"]]
    from_records(sorted(records) if shuffle else records, out)


async def write_minidb(dest, data, **options):
    first, *others = pieces(data).items()
    async with ac.caffe2.MinidbWriter(dest, **options) as writer:
        await writer.put(*first)
        await writer.put_many(others)


async def read_minidb(src, out, **options):
    async with ac.caffe2.MinidbReader(src, **options) as reader:
        values = [await reader.read(entry) async for entry in reader.entries()]
        same(b"".join([value async for _, value in reader]), b"".join(values))
    out[:] = np.frombuffer(b"".join(values), np.uint8)


async def save_blobs(dest, data, **options):
    await ac.caffe2.save(pieces(data), dest, chunk_size=len(data) // 3, **options)


async def load_blobs(src, out, **options):
    await ac.caffe2.load(src, into=pieces(out), **options)


class Format(NamedTuple):
    write: Callable
    read: Callable
    checksums: bool = False
    #: Whether it needs a path or URL, and whether that names a folder.
    named: bool = False
    folder: bool = False


FORMATS = {
    "torch": Format(save, browse, checksums=True),
    "torch-load": Format(save, load, checksums=True),
    "safetensors": Format(partial(save, format="safetensors"), load_into),
    "sharded": Format(save_shards, load_into, named=True, folder=True),
    "archive": Format(write_archive, read_archive, checksums=True),
    "keyed": Format(write_keyed, read_keyed),
    "tfrecord": Format(write_records, browse_records, checksums=True),
    "tfrecord-stream": Format(write_records, stream_records, checksums=True),
    "gzip": Format(partial(write_records, compression="gzip", level=1), stream_records, checksums=True),
    "dataset": Format(write_examples, read_dataset, checksums=True, named=True),
    "shuffled": Format(write_examples, partial(read_dataset, shuffle=True), checksums=True, named=True),
    "minidb": Format(write_minidb, read_minidb),
    "caffe2": Format(save_blobs, load_blobs),
}
#: One of each writer.
WRITERS = [name for name in FORMATS if name not in ("torch-load", "tfrecord-stream", "shuffled")]
FILES = [name for name, format in FORMATS.items() if not format.folder]


async def encoded(name, data):
    chunks = []
    await FORMATS[name].write(lambda chunk: chunks.append(bytes(chunk)), data)
    return b"".join(chunks)


async def read_back(name, src, size, **options):
    async with asyncio.timeout(120):
        await FORMATS[name].read(src, out := np.full(size, 255, np.uint8), **options)
    return out.tobytes()
