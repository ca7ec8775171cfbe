"""Files from the real Caffe2, whole and damaged."""

import hashlib
import io
import json
import random
import struct

import numpy as np
import pytest

import aiocontainer as ac
from aiocontainer import caffe2

from .support.helpers import ROOT, assert_same

SAMPLES = ROOT / "tests/data/caffe2"
MANIFEST = {each["file"]: each for each in json.loads((SAMPLES / "manifest.json").read_text())["files"]}
CHECKPOINTS = [name for name, each in MANIFEST.items() if each["payload"] == "BlobProto"]


def digest(data):
    return hashlib.sha256(data).hexdigest()


def digest_of_items(items):
    return digest(b"".join(struct.pack("<Q", len(item)) + item for item in items))


async def entries_of(src):
    async with caffe2.MinidbReader(src) as reader:
        return [pair async for pair in reader]


def check_array(array, expected):
    assert list(array.shape) == expected["shape"]
    if expected["dtype"] == "custom":
        assert {item.type for item in array.flat} == {expected["element_type"]}
        assert digest_of_items(item.content for item in array.flat) == expected["sha256"]
    elif expected["dtype"] == "bytes":
        assert digest_of_items(array.flat) == expected["sha256"]
    else:
        assert (array.dtype.name, digest(array.tobytes())) == (expected["dtype"], expected["sha256"])
        assert array.flags.writeable


async def check_blob(value, expected):
    kind = expected["type"]
    if kind == "Tensor":
        check_array(value, expected)
    elif kind == "std::string":
        assert digest(value) == expected["sha256"]
    elif kind == "QTensor":
        settings = [list(value.shape), value.precision, value.signed, value.scale, value.bias]
        assert settings == [expected[name] for name in ("shape", "precision", "is_signed", "scale", "bias")]
        assert digest(value.planes) == expected["sha256"]
        sign = 1 << value.precision
        assert value.to_integers().ravel().tolist() == [
            code if code < sign else sign - code for code in expected["codes"]
        ]
    elif kind == "Int8TensorCPU":
        check_array(value.values, expected)
        assert (value.scale, value.zero_point) == (expected["scale"], expected["zero_point"])
    elif "dtype" in expected:
        message = caffe2.BlobProto.FromString(value.messages[0])
        assert value.type == message.type == kind
        message.type = "Tensor"
        check_array(await caffe2.deserialize_blob(message), expected)
    else:
        assert (value.type, digest(value.content)) == (kind, expected["sha256"])


@pytest.mark.parametrize("name", MANIFEST)
async def test_the_entries(name):
    entries, expected = await entries_of(SAMPLES / name), MANIFEST[name]
    assert digest((SAMPLES / name).read_bytes()) == expected["sha256"]
    assert len(entries) == expected["entry_count"]
    assert (
        digest_of_items(part for key, value in entries for part in (key.encode(), value)) == expected["entries_sha256"]
    )
    stored = [key.rpartition("#%")[0] or key for key, _ in entries]
    assert all(stored.count(blob["name"]) == blob["chunks"] for blob in expected.get("blobs", ()))


@pytest.mark.parametrize("name", CHECKPOINTS)
async def test_the_blobs_by_every_way_in(name):
    path = SAMPLES / name
    for blobs in (
        await caffe2.load(path),
        await caffe2.load(caffe2.MemoryStore(await entries_of(path))),
        await ac.load(path),
    ):
        assert sorted(blobs) == [expected["name"] for expected in MANIFEST[name]["blobs"]]
        for expected in MANIFEST[name]["blobs"]:
            await check_blob(blobs[expected["name"]], expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("one_tensor", "dtypes", "fp16_as_int32", "names", "qtensor", "training_state")),
        ("dtypes_as_bytes", {"bytes_as_holder": True}),
        ("fp16_as_bytes", {"fp16_as_bytes": True}),
        ("chunks_of_32", {"chunk_size": 32}),
        ("shapes", {"chunk_size": 7}),
        ("strings", {"chunk_size": 4}),
        ("custom_types", {"chunk_size": 4}),
    ],
)
async def test_we_write_the_same_entries(name, options):
    path = SAMPLES / f"{name}.minidb"
    await caffe2.save(await caffe2.load(path), buffer := io.BytesIO(), **options)
    assert sorted(await entries_of(buffer.getvalue())) == sorted(await entries_of(path))


async def test_we_write_the_same_bfloat16_and_the_same_untyped_tensor():
    path = SAMPLES / "options_bfloat16.minidb"
    ties = np.array([0x3F808000, 0x3F818000, 0x3F807FFF, 0xBF808000], np.uint32).view(np.float32)
    blobs = {"lossy": (await caffe2.load(path))["exact"], "ties": ties, "made": caffe2.Tensor()}
    await caffe2.save(blobs, store := caffe2.MemoryStore(), options=[caffe2.BlobOptions("", 100, "bfloat16")])
    assert store.entries == (await entries_of(path))[1:] + await entries_of(SAMPLES / "untyped_empty.minidb")


async def test_the_data_set():
    path = SAMPLES / "dataset.minidb"
    async with caffe2.MinidbReader(path) as reader:
        examples = [pair async for pair in reader.examples()]
    for (key, arrays), expected in zip(examples, MANIFEST[path.name]["records"], strict=True):
        assert key == expected["key"]
        for pair in zip(arrays, expected["tensors"], strict=True):
            check_array(*pair)
    for load in caffe2.load, ac.load:
        with pytest.raises(ac.FormatError, match="MinidbReader"):
            await load(path)


@pytest.mark.parametrize("name", ["shapes", "qtensor", "custom_types"])
async def test_a_cut_is_an_error_unless_whole_blobs_remain(name):
    data = (SAMPLES / f"{name}.minidb").read_bytes()
    whole, loaded = await caffe2.load(data), 0
    for end in range(len(data)):
        try:
            blobs = await caffe2.load(data[:end])
        except ac.TruncatedError:
            continue
        loaded += 1
        assert_same(blobs, {name: whole[name] for name in blobs})
    assert loaded == len(whole)


@pytest.mark.parametrize("name", ["shapes", "qtensor", "custom_types", "strings", "training_state", "dataset"])
async def test_a_flipped_byte_gives_values_or_an_error_with_its_place(name):
    async def read(data):
        if name != "dataset":
            return await caffe2.load(data)
        async with caffe2.MinidbReader(data) as reader:
            return [pair async for pair in reader.examples()]

    data, errors = (SAMPLES / f"{name}.minidb").read_bytes(), []
    rng, masks = random.Random(0), [0x01, 0x08, 0x40, 0x80, 0xFF]
    for position in range(len(data)):
        try:
            await read(data[:position] + bytes([data[position] ^ rng.choice(masks)]) + data[position + 1 :])
        except ac.FormatError as error:
            errors.append(error)
    assert len(errors) > len(data) // 8
    assert all(error.source and (error.record is not None or error.offset is not None) for error in errors)
