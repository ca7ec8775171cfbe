"""For each parser: sample inputs, and a function that reads any bytes in every way. Only `ContainerError` may escape.

Where a checksum or a container would stop most inputs at the door, the bytes are first put inside a sound one.
"""

import atexit
import functools
import gzip
import io
import os
import random
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

import aiocontainer as ac
from aiocontainer.caffe2.salvage import unsound_blobs
from aiocontainer.checkpoint.convert import convert
from aiocontainer.checkpoint.parts import PartReader
from aiocontainer.checkpoint.salvage import salvage_archive
from aiocontainer.transfer.session import Session

from . import wire_fuzz
from .records import framed

DATA = Path(__file__).parents[1] / "data"
refusals = functools.partial(suppress, ac.ContainerError)


def samples(pattern):
    return [path.read_bytes() for path in sorted(DATA.glob(pattern)) if path.stat().st_size < 8000]


@functools.cache
def scratch_folder():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


def discard(_):
    pass


async def checkpoint(source, **options):
    with refusals():
        async with ac.open_checkpoint(source, **options) as opened:
            with refusals():
                await opened.load()
            for key in list(opened.tensors)[:3]:
                await opened.read(key, np.s_[1:] if opened.tensors[key].shape else ...)
                await opened.load([key])
            async for _ in opened.stream():
                pass


async def archive(data):
    with refusals():
        async with ac.ArchiveReader(data, verify=len(data) % 2) as reader:
            for name in reader.names[:4]:
                with refusals():
                    async for _ in reader.chunks(name, 1 << 16):
                        pass
            await reader.read_many(reader.names)
    with refusals():
        await ac.load(data)
    with refusals():
        async with Session(None, None) as session:
            await salvage_archive(await session.open(data), discard, {"format": "torch"}, None)


def pickles():
    found = []
    for data in samples("torch/*.pt"):
        with suppress(zipfile.BadZipFile, ValueError), zipfile.ZipFile(io.BytesIO(data)) as file:
            (name,) = [name for name in file.namelist() if name.endswith("/data.pkl")]
            found.append(file.read(name))
    return found


def around_pickle(pickled):
    """An archive with the storages that the pickle asks for, as far as they are small."""
    from aiocontainer.checkpoint.pickles.machine import Machine
    from aiocontainer.checkpoint.pickles.storages import Storages

    with refusals():
        Machine(pickled, storages := Storages()).load()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        file.writestr("a/data.pkl", pickled)
        for key, storage in storages.by_key.items():
            if key.isascii() and key.isdecimal():
                file.writestr(f"a/data/{key}", bytes(min(storage.nbytes, 4096)))
    return buffer.getvalue()


async def pickle(data):
    data = around_pickle(data)
    await checkpoint(data)
    with refusals():
        await ac.load(data, framework="torch")
    with refusals():
        async with PartReader(data) as source:
            await convert(source, discard)


def headed():
    """safetensors, torch's stream, and the index of a sharded model."""
    state, folder = {"a": np.arange(6, dtype="f4").reshape(2, 3), "b": np.ones(0, "i2")}, scratch_folder()
    ac.blocking.save(state, folder / "one.safetensors", metadata={"x": "y"})
    index = b'{"metadata": {"total_size": 24}, "weight_map": {"a": "one.safetensors", "b": "./one.safetensors"}}'
    return [(folder / "one.safetensors").read_bytes(), index, *samples("torch/stream*")]


async def header(data):
    (path := scratch_folder() / "input").write_bytes(data)
    await checkpoint(path)


@functools.cache
def distributed_files():
    import torch
    import torch.distributed.checkpoint as dcp

    state = {"w": torch.arange(6.0).reshape(2, 3), "list": [torch.ones(2, dtype=torch.int8), 3]}
    dcp.save(state, checkpoint_id=(folder := scratch_folder() / "distributed"), no_dist=True)
    return {folder / name: (folder / name).read_bytes() for name in sorted(os.listdir(folder))}


async def distributed(data):
    """It takes the place of the metadata or of the data file, whichever it is nearer to."""
    (metadata, saved_metadata), (shards, saved_shards) = distributed_files().items()
    is_shards = data[:1] == b"P" or b"PK\5\6" in data
    metadata.write_bytes(saved_metadata if is_shards else data)
    shards.write_bytes(data if is_shards else saved_shards)
    await checkpoint(metadata)


async def keyed(data):
    for salvage in False, True:
        with refusals():
            async with ac.KeyedReader(data, salvage=salvage) as reader:
                with refusals():
                    await reader.read_many(range(64, len(data) - 128, 128))
                with refusals():
                    await reader.read_last()
                with refusals():
                    await reader.read_many(await reader.sizes())
        with refusals():
            async with ac.KeyedReader(data, salvage=salvage) as reader:
                async for key, _ in reader:
                    assert 0 < key < len(data)


async def in_pieces(data, size):
    for start in range(0, len(data), size):
        yield data[start : start + size]


async def tfrecord(data):
    """Also as the content of a gzip stream, and as the index of a sound file."""
    for source, skip in (data, False), (in_pieces(data, len(data) // 3 + 1), True), (gzip.compress(data, 1), True):
        with refusals():
            async with ac.TFRecordReader(source, skip_damaged=skip) as reader:
                async for _ in reader:
                    pass
    sound = framed([b"abc", b"defg"])
    for source, index in (data, True), (sound, data), (gzip.compress(sound, 1), data):
        with refusals():
            async with ac.TFRecordReader(source, index=index) as reader:
                await reader.read_many(range(min(len(reader), 5)))
                await reader.read_at(19)


def examples():
    rng = random.Random(0)
    records = [make(rng) for make in (wire_fuzz.generated, wire_fuzz.numbers) for _ in range(60)]
    return [record for record in records if len(record) < 3000]


async def example(data):
    """The kernel must also agree with protobuf."""
    wire_fuzz.check(data)
    wire_fuzz.check_numbers([data, b"\n\0" + bytes([0x4A, 0xA0, 1]) + bytes(160)])
    features = {"b": ac.Ragged("uint16", raw=True), "i": ac.Fixed("int8", [3], 0), "f": ac.Ragged("float32", pad=0)}
    for name, feature in features.items():
        with refusals():
            ac.decode_examples([data], {name: feature})


async def minidb(data):
    with refusals():
        await ac.caffe2.load(data)
    await checkpoint(data)
    for way in "cursor", "entries", "examples":
        with refusals():
            async with ac.caffe2.MinidbReader(in_pieces(data, 200) if way == "cursor" else data) as reader:
                async for _ in getattr(reader, way)():
                    pass
    async with Session(None, None) as session:
        await unsound_blobs(await session.open(data))


def blobs():
    values = []
    for data in samples("caffe2/*.minidb"):
        with ac.blocking.caffe2.MinidbReader(data) as reader:
            values += [value for _, value in reader]
    return values


async def blob(data):
    """Also as a packed run, on which the kernel must agree with protobuf."""
    from aiocontainer.caffe2 import wire

    with refusals():
        await ac.caffe2.deserialize_blob(data)
    with refusals():
        ac.caffe2.decode_tensors(data)
    run, results = memoryview(data * (1 + 200 // (len(data) + 1))), []
    for by_kernel in False, True:
        with refusals():
            count = wire.unpack(run, out := np.zeros(len(run) - len(data) % 7, np.uint64), by_kernel)
            results.append((count, out[:count].tolist()))
    assert len(results) < 2 or results[0] == results[1]


class Parser(NamedTuple):
    read: Callable
    samples: Callable


PARSERS = {
    "archive": Parser(archive, lambda: samples("torch/*.zip") + samples("torch/[brs]*.pt")),
    "pickle": Parser(pickle, pickles),
    "header": Parser(header, headed),
    "distributed": Parser(distributed, lambda: list(distributed_files().values())),
    "keyed": Parser(keyed, lambda: samples("torch-2018/*.bin")),
    "tfrecord": Parser(tfrecord, lambda: [*samples("tfrecord/*tfrecord*"), b"0 19\n19 20\n", snappy()]),
    "example": Parser(example, examples),
    "minidb": Parser(minidb, lambda: samples("caffe2/*.minidb")),
    "blob": Parser(blob, blobs),
}


def snappy():
    import cramjam

    block = bytes(cramjam.snappy.compress_raw(framed([b"abc" * 20, b"", b"defg"])))
    return len(block).to_bytes(4, "big") + block
