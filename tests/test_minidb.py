import asyncio
import io
import itertools
import random
import struct
import tracemalloc

import numpy as np
import pytest

import aiocontainer as ac
from aiocontainer import caffe2

from .support.helpers import CollectingSink, CountingSource, KiB, MiB, assert_same, chunked, noise


def minidb(entries):
    return b"".join(struct.pack("<ii", len(key), len(value)) + key + value for key, value in entries)


async def until_damage(src, method="cursor"):
    found = []
    async with caffe2.MinidbReader(src) as reader:
        try:
            async for entry in getattr(reader, method)():
                found.append(entry)
        except ac.FormatError as error:
            return found, error
    return found, None


ENTRIES = [(b"first", b"abc"), ("é#%0".encode(), b"\0"), (b"first", b"again")]


async def test_entries_keep_their_order_and_keys_may_repeat():
    async with caffe2.MinidbWriter(buffer := io.BytesIO()) as writer:
        await writer.put("first", b"abc")
        await writer.put_many([("é#%0", np.zeros(1, np.uint8)), (b"first", bytearray(b"again"))])
    assert writer.closed
    assert buffer.getvalue() == minidb(ENTRIES)
    async with caffe2.MinidbReader(buffer.getvalue()) as reader:
        listed = [entry async for entry in reader.entries()]
        assert listed == [("first", 3, 0, 13), ("é#%0", 1, 16, 29), ("first", 5, 30, 43)]
        assert await reader.read(listed[2]) == b"again"
        assert [pair async for pair in reader] == [(key.decode(), value) for key, value in ENTRIES]


@pytest.mark.parametrize("make", [CountingSource, lambda data: chunked(data, 3)], ids=["ranged", "forward"])
@pytest.mark.parametrize("method", ["cursor", "entries"])
async def test_every_cut_inside_an_entry_is_an_error_after_the_entries_before_it(method, make):
    data, starts = minidb(ENTRIES), [0, 16, 30, 48]
    for end in range(len(data) + 1):
        found, error = await until_damage(make(data[:end]), method)
        assert len(found) == sum(start <= end for start in starts) - 1
        if end in starts:
            assert error is None
        else:
            assert (type(error), error.offset) == (ac.TruncatedError, starts[len(found)])
            assert error.source


@pytest.mark.parametrize("sizes", [(0, 1), (1, 0), (-1, 1), (1, -(1 << 31))])
async def test_a_size_that_is_not_positive_is_an_error(sizes):
    found, error = await until_damage(minidb(ENTRIES * 3000) + struct.pack("<ii", *sizes) + b"kv")
    assert (len(found), error.offset) == (9000, 48 * 3000)
    assert "must be positive" in str(error)


async def test_a_huge_key_is_past_the_limit():
    _, error = await until_damage(minidb([(bytes(70_000), b"v")]))
    assert isinstance(error, ac.LimitError)


async def test_listing_passes_over_large_values_and_small_ones_share_requests():
    source = CountingSource(minidb((b"%d" % index, bytes(MiB)) for index in range(40)), 0.001)
    assert [entry.size for entry in (await until_damage(source, "entries"))[0]] == [MiB] * 40
    assert sum(source.reads) < 300 * KiB
    assert source.most_in_flight > 8
    source = CountingSource(minidb([(b"key", bytes(200))] * 20_000))
    assert len((await until_damage(source))[0]) == 20_000
    assert len(source.reads) < 30


@pytest.mark.parametrize("seed", range(8))
async def test_any_entries_come_back(seed):
    rng = random.Random(seed)
    sizes = [[rng.choice([1, 100, 4090, 50_000, 300_000]) + rng.randrange(9)] * rng.randrange(9) for _ in range(20)]
    entries = [(rng.randbytes(rng.choice([1, 9, 5000])), noise(size)) for size in itertools.chain(*sizes)]
    limits, sink = ac.Limits(memory=rng.choice([1, MiB, 256 * MiB])), CollectingSink()
    async with (
        caffe2.MinidbReader(chunked(minidb(entries), 9999), limits=limits) as reader,
        caffe2.MinidbWriter(sink, limits=limits) as writer,
    ):
        assert [entry.size async for entry in reader.entries()] == [len(value) for _, value in entries]
        async for key, value in reader:
            await writer.put(key, value)
    assert sink.committed == minidb(entries)
    found, error = await until_damage(chunked(minidb(entries), rng.choice([999, 70_000, MiB])))
    assert ([value for _, value in found], error) == ([value for _, value in entries], None)
    assert limits._memory.free == limits.memory


async def test_what_could_not_be_read_back_is_refused():
    async with caffe2.MinidbWriter(buffer := io.BytesIO()) as writer:
        for entry in ("", b"v"), ("k", b""), (7, b"v"), ("k" * 70_000, b"v"), ("k", "text"):
            with pytest.raises(ac.UsageError):
                await writer.put_many([("dropped", b"too"), entry])
        await writer.put("k", b"v")
    assert buffer.getvalue() == minidb([(b"k", b"v")])


async def test_a_cancelled_writer_leaves_the_old_file(tmp_path):
    async def write():
        async with caffe2.MinidbWriter(path) as writer:
            await writer.put("k", bytes(20 * MiB))
            asyncio.current_task().cancel()
            await asyncio.sleep(60)

    (path := tmp_path / "db").write_bytes(b"old")
    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(write())
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_a_data_set_through_s3_with_the_blocking_twins(s3, key):
    examples = {
        f"{index:08}": [np.full((2, index % 3), index / 2, np.float16), np.array(-index), np.array([b"a\0"], object)]
        for index in range(50)
    }
    with ac.blocking.caffe2.MinidbWriter(f"s3://bucket/{key}", storage_options=s3.options) as writer:
        writer.put_many({name: caffe2.encode_tensors(arrays) for name, arrays in examples.items()})
    with ac.blocking.caffe2.MinidbReader(f"s3://bucket/{key}", storage_options=s3.options) as reader:
        assert_same(dict(reader.examples()), examples)
        assert [(entry.key, reader.read(entry)) for entry in reader.entries()] == list(reader)


async def test_a_checkpoint_is_not_taken_for_a_data_set():
    await caffe2.save({"\b\0": b"x"}, buffer := io.BytesIO())
    found, error = await until_damage(buffer.getvalue(), "examples")
    assert not found
    assert "TensorProtos" in str(error)


async def test_a_forward_only_source_is_read_once_as_it_arrives():
    async def pipe():
        yield minidb(ENTRIES[:1])
        await seen.wait()
        yield minidb(ENTRIES[1:])

    seen, values = asyncio.Event(), []
    async with caffe2.MinidbReader(pipe(), storage_options={"spool_limit": 1}) as reader:
        async for _, value in reader:
            values.append(value)
            seen.set()
        for again in reader.cursor(), reader.entries():
            with pytest.raises(ac.UsageError, match="only once"):
                await anext(again)
    assert values == [value for _, value in ENTRIES]


@pytest.mark.parametrize("make", [bytes, lambda data: chunked(data, 4)], ids=["ranged", "forward"])
async def test_a_claimed_size_takes_no_memory(make):
    tracemalloc.start()
    try:
        _, error = await until_damage(make(struct.pack("<ii", 1, (1 << 31) - 1) + b"kvalue"))
        assert tracemalloc.get_traced_memory()[1] < 4 * MiB
    finally:
        tracemalloc.stop()
    assert "ends 5 bytes into a value of 2147483647" in str(error)


@pytest.mark.parametrize("method", ["cursor", "entries"])
async def test_an_interrupted_iteration_leaves_nothing_and_never_seems_complete(method):
    source, limits = CountingSource(minidb([(b"key", bytes(1000))] * 10_000), 0.001), ac.Limits()
    before = asyncio.all_tasks()
    async with caffe2.MinidbReader(source, limits=limits) as reader:
        cancelled, abandoned = getattr(reader, method)(), getattr(reader, method)()
        waiting = asyncio.ensure_future(anext(cancelled))
        await asyncio.sleep(0)
        waiting.cancel()
        await anext(abandoned)
        with pytest.raises(ac.UsageError, match="cancelled"):
            await anext(cancelled)
    assert (asyncio.all_tasks(), limits._memory.free) == (before, limits.memory)
    with pytest.raises(ac.UsageError, match="closed"):
        [entry async for entry in abandoned]
