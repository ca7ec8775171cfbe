"""Serialization of single blobs, with the cases of Caffe2's blob_test, and messages that are odd or wrong."""

import asyncio
import io
import struct
from dataclasses import dataclass

import numpy as np
import pytest

import aiocontainer as ac
from aiocontainer import caffe2
from aiocontainer.caffe2 import DataType, deserialize_blob, serialize_blob

from .support.helpers import assert_same

NINE = {
    "bool": (DataType.BOOL, "int32_data"),
    "float64": (DataType.DOUBLE, "double_data"),
    "float32": (DataType.FLOAT, "float_data"),
    "int32": (DataType.INT32, "int32_data"),
    "int8": (DataType.INT8, "int32_data"),
    "int16": (DataType.INT16, "int32_data"),
    "uint8": (DataType.UINT8, "int32_data"),
    "uint16": (DataType.UINT16, "int32_data"),
    "int64": (DataType.INT64, "int64_data"),
}


@dataclass
class Tag:
    value: int


class Pages(list):
    pass


@pytest.fixture
def registered():
    calls = []
    caffe2.register(
        Tag,
        "Tag",
        serialize=lambda tag: struct.pack("<i", tag.value),
        deserialize=lambda message: Tag(*struct.unpack("<i", message.content)),
    )
    caffe2.register(
        Pages, "Pages", serialize=iter, deserialize=lambda message: calls.append(1) or message.content, join=Pages
    )
    yield calls
    caffe2.unregister("Tag")
    caffe2.unregister("Pages")


async def message_of(value, **options):
    return caffe2.BlobProto.FromString(await serialize_blob(value, "test", **options))


def tensor(dims, data_type=DataType.INT32, segment=None, **fields):
    if segment:
        fields["segment"] = {"begin": segment[0], "end": segment[1]}
    return caffe2.BlobProto(type="Tensor", tensor={"dims": dims, "data_type": data_type, **fields})


def with_payload(dims, data_type, field, payload):
    """A tensor whose packed field has any bytes."""

    def delimited(number, data):
        return bytes([number << 3 | 2]) + caffe2.wire.varint(len(data)) + data

    inner = caffe2.TensorProto(dims=dims, data_type=data_type).SerializeToString() + delimited(field, payload)
    return delimited(2, b"Tensor") + delimited(3, inner)


async def file_of(messages):
    async with caffe2.MinidbWriter(buffer := io.BytesIO()) as writer:
        await writer.put_many(
            ("w#%0", each if type(each) is bytes else each.SerializePartialToString()) for each in messages
        )
    return buffer.getvalue()


async def test_string_serialization():
    message = await message_of("Hello world?")
    assert (message.name, message.type, message.content) == ("test", "std::string", b"Hello world?")
    assert not message.HasField("tensor")
    assert await deserialize_blob(message) == b"Hello world?"


@pytest.mark.parametrize("shape", [(2, 3), (0, 3)])
@pytest.mark.parametrize("dtype", NINE)
async def test_tensor_serialization_and_empty_tensors(dtype, shape):
    array = np.arange(shape[0] * 3).astype(dtype).reshape(shape)
    message, (data_type, field) = await message_of(caffe2.Blob(caffe2.Tensor.from_array(array))), NINE[dtype]
    assert (message.name, message.type, message.tensor.data_type) == ("test", "Tensor", data_type)
    assert list(getattr(message.tensor, field)) == array.ravel().tolist()
    assert_same(await deserialize_blob(message), array)


async def test_a_tensor_of_a_custom_type(registered):
    array = np.array([Tag(index) for index in range(6)]).reshape(2, 3)
    message = await message_of(array)
    assert (message.type, message.tensor.data_type) == ("Tensor", DataType.UNDEFINED)
    assert_same(await deserialize_blob(message), array)
    with pytest.raises(ac.FormatError, match="deserializer of 'Tag' failed"):
        await deserialize_blob(caffe2.BlobProto(type="Tag", content=b"short"))


@pytest.mark.parametrize("as_bytes", [False, True])
async def test_half(as_bytes):
    bits = (np.arange(3_000_000) % 10_000).astype(np.uint16)
    message = await message_of(bits.view(np.float16), fp16_as_bytes=as_bytes)
    assert message.tensor.byte_data == (bits.astype("<u2").tobytes() if as_bytes else b"")
    assert np.array_equal(message.tensor.int32_data, [] if as_bytes else bits)
    assert_same(await deserialize_blob(message), bits.view(np.float16))


async def test_qtensor_serialization():
    original = caffe2.QTensor((2, 3), 5, scale=1.337, bias=-1.337)
    bits = np.random.default_rng(0).integers(0, 2, (5, 6)).astype(bool)
    for place in np.ndindex(5, 6):
        original.set_bit(*place, bits[place])
    message = await message_of(original)
    stored, loaded = message.qtensor, await deserialize_blob(message)
    assert (message.name, message.type) == ("test", "QTensor")
    assert (stored.precision, stored.scale, stored.bias, stored.is_signed) == (5, 1.337, -1.337, False)
    assert loaded == original
    assert [loaded.get_bit(*place) for place in np.ndindex(5, 6)] == bits.ravel().tolist()
    stored.scales.append(2.0)
    assert (await deserialize_blob(message)).messages == (message.SerializeToString(),)


@pytest.mark.parametrize("dtype", NINE)
async def test_big_tensor_serialization(dtype):
    array = np.empty((2, 50_000_000), dtype)
    steps = np.arange(250_000, dtype=np.int32)
    for index, row in enumerate(array.reshape(400, -1)):
        np.add(steps, index * len(row), out=row, casting="unsafe")
    await caffe2.save({"test": array}, store := caffe2.MemoryStore())
    assert len(store.entries) == 100
    loaded = (await caffe2.load(store, names="test"))["test"]
    assert (loaded.dtype, loaded.shape) == (array.dtype, array.shape)
    assert all(map(np.array_equal, loaded.reshape(400, -1), array.reshape(400, -1), strict=True))


async def test_content_chunks(registered):
    await serialize_blob(Pages([b""] * 10), "test", (store := caffe2.MemoryStore()).put)
    assert [key for key, _ in store.entries] == [f"test#%{index}" for index in range(10)]
    assert await caffe2.load(store) == {"test": [b""] * 10}
    assert len(registered) == 10
    await caffe2.save({"test": Pages([b"a", b"b", b"c"])}, store := caffe2.MemoryStore())
    store.entries.reverse()
    assert_same((await caffe2.load(store))["test"], Pages([b"a", b"b", b"c"]))
    for unfit, message in (Pages([b"a", b"b"]), "cannot be one message"), (Pages(), "would be lost"):
        with pytest.raises(ac.UsageError, match=message):
            await serialize_blob(unfit, "test")


async def test_a_string_in_content_chunks_is_joined():
    assert await deserialize_blob(part(1, 2, b"b", "std::string"), part(0, 2, b"a", "std::string")) == b"ab"


@pytest.mark.parametrize(("chunk_size", "count"), [(100_000_000, 1), (50_000_001, 2), (0, 1)])
async def test_custom_chunk_size(chunk_size, count):
    async def acceptor(key, message):
        await asyncio.sleep(0)
        sizes[key] = len(message)

    sizes = {}
    await serialize_blob(np.zeros(100_000_000, np.float32), "test", acceptor, chunk_size=chunk_size)
    assert list(sizes) == [f"test#%{index}" for index in range(count)]
    assert sum(sizes.values()) > 400_000_000


async def test_a_tensor_with_no_dtype():
    assert_same(await deserialize_blob(await message_of(caffe2.Tensor((0, 4)))), np.empty(0, np.float32))
    with pytest.raises(ac.UsageError, match="no data"):
        await message_of(caffe2.Tensor((2, 4)))


@pytest.mark.parametrize("dtype", ["int32", "bool", "uint8", "int8", "uint16", "int16", "float16"])
async def test_correctness_with_and_without_bytes_as_holder(dtype):
    integers = {"float16": "uint16", "bool": "uint8"}.get(dtype, dtype)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(integers).min, np.iinfo(integers).max)
    values = np.random.default_rng(0).integers(low, high, 1000, endpoint=True).tolist()
    first = await deserialize_blob(tensor([1000, 1], DataType[dtype.upper()], (0, 1000), int32_data=values))
    as_bytes = await message_of(first, bytes_as_holder=True)
    assert as_bytes.tensor.HasField("byte_data") == (dtype != "int32")
    last = await message_of(await deserialize_blob(as_bytes))
    assert (list(last.tensor.dims), list(last.tensor.int32_data)) == ([1000, 1], values)


async def test_bfloat16_keeps_nans_and_leaves_other_types_alone():
    options = [caffe2.BlobOptions(float_format="bfloat16")]
    nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
    assert np.isnan(await deserialize_blob(await message_of(nans, options=options))).all()
    assert await deserialize_blob(await message_of(np.float64(0.1), options=options)) == 0.1


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (tensor([2], DataType.INT8, int32_data=[255, 300]), np.array([-1, 44], np.int8)),
        (tensor([3], DataType.BOOL, int32_data=[0, 256, -1]), np.array([False, True, True])),
        (tensor([2], DataType.BOOL, byte_data=b"\0\7"), np.array([False, True])),
        (tensor([1], DataType.UINT8, (0, 1), byte_data=b"\5surplus"), np.array([5], np.uint8)),
        (tensor([1], DataType.INT16, int32_data=[9], byte_data=b"\1\1"), np.array([257], np.int16)),
        (tensor([1], DataType.BYTE, byte_data=b"\5"), np.array([5], np.uint8)),
        (tensor([], None, float_data=[1.5], device_detail={"device_type": 1, "device_id": 3}), np.array(1.5, "f")),
        (tensor([1], DataType.INT64, int64_data=[-7], name="long" * 1000), np.array([-7])),
        (b"\x12\x06Tensor\x1a\x09\x0a\x01\x02\x10\x0c\x20\x00\x20\x01", np.array([0, 1], np.uint16).view(np.float16)),
        (b"\x1a\x0a\x10\x02\x22\x01\x05\x08\x02\x22\x01\x06\x12\x06Tensor", np.array([5, 6], np.int32)),
    ],
)
async def test_other_ways_to_write_a_tensor(message, expected):
    assert_same(await deserialize_blob(message), expected)
    assert_same(await caffe2.load(await file_of([message])), {"w": expected})


def ints(begin, end, dims=(4,), data_type=DataType.INT32):
    return tensor(dims, data_type, (begin, end), int32_data=range(begin, end))


def part(index, count, content=b"", kind="Thing"):
    return caffe2.BlobProto(type=kind, content=content, content_chunk_id=index, content_num_chunks=count)


def qtensor(kind="QTensor", **fields):
    return caffe2.BlobProto(type=kind, qtensor={"precision": 8, "scale": 1, "bias": 0, "is_signed": False} | fields)


LONG = 70_000
WRONG = [
    (lambda: [ints(0, 1), ints(2, 4)], "no chunk has the elements 1 to 2 of 4"),
    (lambda: [ints(0, 2), ints(0, 2)], "overlap in the elements 0 to 2"),
    (lambda: [ints(0, 3), ints(2, 4)], "overlap"),
    (lambda: [ints(0, 4), ints(4, 4)], "overlap"),
    (lambda: [ints(0, 2), tensor([4], int32_data=range(4))], "overlap"),
    (lambda: [tensor([0]), tensor([0])], "overlap"),
    (lambda: [ints(0, 2), ints(2, 4, (2, 2))], r"disagree: the tensor is INT32 \[4\], and this chunk INT32 \[2, 2\]"),
    (lambda: [ints(0, 2), ints(2, 4, data_type=DataType.INT8)], "disagree"),
    (lambda: [ints(2, 5)], "does not lie within"),
    (lambda: [ints(-1, 4)], "does not lie within"),
    (lambda: [ints(0, 1, (1 << 50,))], "no chunk has the elements 1 to"),
    (lambda: [tensor([1 << 50], DataType.STRING, (0, 1), string_data=[b""])], "no chunk has"),
    (lambda: [tensor([1 << 50], int32_data=[1])], "cannot be the elements"),
    (lambda: [tensor([1 << 50])], "has 0 values"),
    (lambda: [tensor([1 << 40, 1 << 40, 0])], "too large"),
    (lambda: [tensor([-1], int32_data=[1])], "negative"),
    (lambda: [tensor([1] * 65, int32_data=[1])], "65 dimensions"),
    (lambda: [tensor([2], int32_data=[300])], "has 1 values"),
    (lambda: [tensor([2], int32_data=[1, 2, 3])], "too many values"),
    (lambda: [tensor([2], DataType.FLOAT, float_data=[1, 2, 3])], "12 bytes of float_data"),
    (lambda: [tensor([1], DataType.FLOAT, int32_data=[1])], "has 0 values"),
    (lambda: [tensor([1], DataType.INT8, byte_data=b"", int32_data=[1])], "0 bytes of byte_data"),
    (lambda: [tensor([1], 14)], "data type 14"),
    (lambda: [tensor([1], DataType.DOUBLE, data_format=1, raw_data=b"ab")], "data format 1"),
    (lambda: [tensor([1], DataType.FLOAT, data_format=2, raw_data=b"ab")], "data format 2"),
    (lambda: [with_payload([1], DataType.INT32, 4, b"\1\x80")], "not a valid"),
    (lambda: [with_payload([LONG], DataType.INT32, 4, bytes(LONG) + b"\x80")], "malformed"),
    (lambda: [with_payload([LONG], DataType.INT64, 10, b"\x80" * 9 * LONG)], "malformed"),
    (lambda: [with_payload([LONG], DataType.INT8, 4, bytes(2 * LONG))], "too many values"),
    (lambda: [with_payload([LONG], DataType.INT8, 4, b"\x80\1" * (LONG - 1))], f"has {LONG - 1} values"),
    (lambda: [caffe2.BlobProto(type="Tensor")], "has no tensor"),
    (lambda: [caffe2.BlobProto(type="Tensor", tensor={"segment": {"begin": 0}})], "lacks its tensor.segment.end"),
    (lambda: [caffe2.BlobProto(name="w")], "no blob type"),
    (lambda: [b"\xff\xff"], "not a valid BlobProto"),
    (lambda: [caffe2.BlobProto(type="Thing")] * 2, "stored twice"),
    (lambda: [caffe2.BlobProto(type="Thing"), ints(0, 4)], "both as a tensor"),
    (lambda: [part(0, 2), part(0, 2)], "chunk 0 is stored twice"),
    (lambda: [part(2, 2)], "not one of 2"),
    (lambda: [part(None, 1)], "id is missing"),
    (lambda: [part(0, 1 << 30)], "only 1 of"),
    (lambda: [part(0, 2), part(1, 3)], "disagree"),
    (lambda: [qtensor(dims=[1 << 50], data=[1])], "has 1 values"),
    (lambda: [qtensor(dims=[1 << 50], precision=0)], "precision is 0"),
    (lambda: [qtensor("Int8TensorCPU", data=[1], data_type=1)], "data type 1"),
]


@pytest.mark.parametrize(("messages", "reason"), WRONG)
async def test_wrong_messages_are_refused(messages, reason):
    with pytest.raises(ac.FormatError, match=rf"record 'blob': .*{reason}"):
        await deserialize_blob(*messages())
    with pytest.raises(ac.FormatError, match=rf"^<.*>, record 'w.*{reason}"):
        await caffe2.load(await file_of(messages()))


def test_the_blocking_twins_and_the_registry():
    twin, target = ac.blocking.caffe2, caffe2.Tensor()
    assert twin.deserialize_blob(twin.serialize_blob(np.arange(3), "x"), into=target) is target
    assert target.data.tolist() == [0, 1, 2]
    with pytest.raises(ac.UsageError, match="no serializer is registered for Tag"):
        twin.serialize_blob(Tag(1), "x")
    with pytest.raises(ac.UsageError, match="built in"):
        caffe2.register(Tag, "Tensor", serialize=bytes, deserialize=bytes)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64"])
async def test_long_runs_of_varints_of_any_lengths_agree_with_protobuf(dtype):
    rng = np.random.default_rng(0)
    for bits in 1, 7, 8, 14, 15, 21, 22, 28, 29, 63:
        count = LONG + rng.integers(2000)
        values = (rng.integers(0, 1 << bits, count) >> rng.integers(0, bits, count)).astype(dtype)
        values[rng.integers(count // 2, count)] = np.iinfo(dtype).min
        data = await serialize_blob(values, "test")
        message = caffe2.BlobProto.FromString(data)
        assert np.array_equal(getattr(message.tensor, NINE[dtype][1]), values)
        assert message.SerializeToString() == data
        assert_same(await deserialize_blob(data), values)
