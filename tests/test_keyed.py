import asyncio
import hashlib
import io
import json
import random
import struct

import numpy as np
import pytest

import aiocontainer as ac

from .support.helpers import ROOT, CollectingSink, CountingSource, KiB, MiB, chunked, noise

SAMPLES = ROOT / "tests/data/torch-2018"
MANIFEST = json.loads((SAMPLES / "manifest.json").read_text())["files"]
BASIC = (SAMPLES / "basic.bin").read_bytes()


async def written(records):
    async with ac.KeyedWriter(buffer := io.BytesIO()) as writer:
        keys = await writer.write_many(records)
    return buffer.getvalue(), keys


async def walked(src, **options):
    async with ac.KeyedReader(src, **options) as reader:
        return [(key, data.tobytes()) async for key, data in reader]


def patched(data, offset, number):
    return data[:offset] + struct.pack("<Q", number) + data[offset + 8 :]


@pytest.mark.parametrize("name", MANIFEST)
async def test_a_sample_reads_as_its_manifest_says_and_is_written_back_the_same(name):
    expected, records = MANIFEST[name], await walked(SAMPLES / name)
    assert [(key, len(data), hashlib.sha256(data).hexdigest()) for key, data in records] == [
        (record["key"], record["size"], record["sha256"]) for record in expected["records"]
    ]
    async with ac.KeyedReader(SAMPLES / name) as reader:
        assert await reader.sizes() == {key: len(data) for key, data in records}
        assert {key: data.tobytes() for key, data in (await reader.read_many(dict(records))).items()} == dict(records)
        assert reader.last_key == (expected["last_record_key"] if records else None)
    data, keys = await written(data for _, data in records)
    assert keys == [key for key, _ in records]
    assert (
        hashlib.sha256(data).hexdigest()
        == (expected if expected["pad_byte"] == 0xEF else MANIFEST["basic.bin"])["sha256"]
    )


async def test_the_writer_tells_its_size_and_refuses_records_once_closed():
    async with ac.KeyedWriter(buffer := io.BytesIO()) as writer:
        assert (writer.size, writer.closed) == (64, False)
        assert await writer.write(np.arange(127, 0, -1, dtype=np.uint8)) == 64
        with pytest.raises(ac.UsageError, match="not str"):
            await writer.write_many([b"never written", "text"])
        assert writer.size == 256
        assert await writer.write_chunks(chunked(bytes(range(64, 0, -1)), 10), 64) == 256
    assert (writer.size, writer.closed, buffer.getvalue()) == (512, True, BASIC)
    with pytest.raises(ac.UsageError, match="closed"):
        await writer.write(b"late")


async def test_the_cursor_follows_every_single_read():
    async with ac.KeyedReader(BASIC) as reader:
        assert (reader.cursor, reader.has_next) == (64, True)
        assert len(await reader.read_last()) == 64
        assert not reader.has_next
        with pytest.raises(KeyError, match="no next record"):
            await reader.read_next()
        first = await reader.read(np.int64(64))
        assert first.tolist() == list(range(127, 0, -1))
        first[:] = 0
        assert (await reader.read_next())[0] == 256
        assert await reader.read_into(64, out := bytearray(127)) == 127
        assert (out[0], reader.cursor) == (127, 256)
        await reader.read_many([256])
        assert reader.cursor == 256
        with pytest.raises(ac.UsageError, match="127 bytes and the buffer 5"):
            await reader.read_into(64, bytearray(5))
    with pytest.raises(ac.UsageError, match="closed"):
        await reader.read(64)


async def test_an_empty_file_has_no_last_record():
    async with ac.KeyedReader(SAMPLES / "no_records.bin") as reader:
        assert not reader.has_next
        with pytest.raises(KeyError, match="no records"):
            await reader.read_last()


@pytest.mark.parametrize("key", [-64, 0, 65, 128, 448, 512, 1 << 70])
async def test_a_wrong_key_is_an_error_that_leaves_the_reader_usable(key):
    async with ac.KeyedReader(BASIC) as reader:
        for attempt in reader.read, lambda key: reader.read_many([64, key]):
            with pytest.raises(KeyError, match=f"at byte {key}"):
                await attempt(key)
        assert (await reader.read_next())[0] == 64


async def test_a_payload_must_end_before_the_footer():
    async with ac.KeyedReader(patched(BASIC, 264, 128)) as reader:
        assert (await reader.read_next())[0] == 64
        for attempt in reader.read_next, reader.read_last, reader.sizes, lambda: reader.read_many([256]):
            with pytest.raises(ac.TruncatedError, match=r"at byte 256: .* before the footer"):
                await attempt()


async def test_the_footer_must_name_the_last_record():
    for last_key in 64, 320:
        with pytest.raises(ac.FormatError, match=f"footer names the key {last_key}"):
            await walked(patched(BASIC, 456, last_key))


@pytest.mark.parametrize(
    ("data", "message"),
    [(patched(BASIC, 8, 2), "version is 2"), (b"<html>" * 100, "HTML"), (b"", "empty"), (BASIC + b"x", "footer")],
)
async def test_other_files_are_explained(data, message):
    with pytest.raises(ac.FormatError, match=message):
        await walked(data)


async def test_every_cut_is_an_error_and_no_flip_loses_a_record():
    for end in range(len(BASIC)):
        with pytest.raises(ac.TruncatedError):
            await walked(BASIC[:end])
    for position in range(len(BASIC)):
        try:
            records = await walked(BASIC[:position] + bytes([BASIC[position] ^ 0x81]) + BASIC[position + 1 :])
        except ac.FormatError:
            assert position % 64 < 16
        else:
            assert [key for key, _ in records] == [64, 256]


@pytest.mark.parametrize("seed", range(8))
async def test_any_records_come_back_in_any_way(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 64, rng.randrange(200), rng.randrange(100 * KiB)]) for _ in range(150)] + [5 * MiB]
    rng.shuffle(sizes)
    records = [noise(size, index) for index, size in enumerate(sizes)]
    data, keys = await written(records)
    expected, limits = dict(zip(keys, records, strict=True)), ac.Limits(memory=rng.choice([1, MiB, 256 * MiB]))
    assert dict(await walked(chunked(data, 70_000), limits=limits)) == expected
    async with ac.KeyedReader(CountingSource(data), limits=limits) as reader:
        for count in 0, 1, 30, 148, 150, 151:
            some = rng.sample(keys, count)
            found = await reader.read_many(some)
            assert [(key, array.tobytes()) for key, array in found.items()] == [(key, expected[key]) for key in some]
        assert [array.tobytes() for array in await asyncio.gather(*map(reader.read, keys))] == records
        for key in keys[sizes.index(5 * MiB)], keys[0]:
            chunks = [chunk async for chunk in reader.chunks(key, 300_001)]
            assert b"".join(chunks) == expected[key]
            assert all(len(chunk) == 300_001 for chunk in chunks[:-1])
    assert limits._memory.free == limits.memory


async def test_small_records_share_requests_and_listing_passes_over_large_ones():
    data, keys = await written([noise(1000)] * 5000)
    assert len(await walked(source := CountingSource(data))) == 5000
    assert len(source.reads) < 30
    async with ac.KeyedReader(source := CountingSource(data)) as reader:
        await reader.read_many(keys)
    assert len(source.reads) < 30
    async with ac.KeyedReader(source := CountingSource((await written([bytes(MiB)] * 20))[0])) as reader:
        assert list((await reader.sizes()).values()) == [MiB] * 20
    assert sum(source.reads) < 200 * KiB


async def test_chunks_do_not_end_quietly_when_the_reader_closes():
    async with ac.KeyedReader(CountingSource((await written([bytes(8 * MiB)]))[0], 0.001)) as reader:
        chunks = reader.chunks(64)
        await anext(chunks)
    with pytest.raises(ac.UsageError, match="closed"):
        await anext(chunks)


@pytest.mark.parametrize("size", [9, 11])
async def test_a_failed_write_publishes_nothing_even_if_it_is_caught(size):
    async def write():
        async with ac.KeyedWriter(sink) as writer:
            with pytest.raises(ac.UsageError):
                await writer.write_chunks(chunked(bytes(10), 4), size)

    sink = CollectingSink()
    with pytest.raises(ac.UsageError, match=f"size={size}"):
        await write()
    assert (sink.committed, sink.aborted) == (None, True)


def test_the_blocking_twins_through_s3(s3, key):
    url, large = f"s3://bucket/{key}", noise(20 * MiB)
    with ac.blocking.KeyedWriter(url, storage_options=s3.options) as writer:
        keys = [writer.write(b"abc"), *writer.write_many([large, b""]), writer.write_chunks([b"d", b"", b"e"], 2)]
    assert writer.closed
    assert writer.size == len(s3.get(key))
    with ac.blocking.KeyedReader(url, storage_options=s3.options) as reader:
        assert [(key, bytes(data)) for key, data in reader] == list(zip(keys, [b"abc", large, b"", b"de"], strict=True))
        assert b"".join(reader.chunks(keys[1])) == large
        assert bytes(reader.read_last()) == b"de"
        assert list(reader.sizes()) == list(reader.read_many(keys)) == keys


async def salvaged(data):
    records = []
    async with ac.KeyedReader(data, salvage=True) as reader:
        try:
            async for key, record in reader:
                records.append((key, record.tobytes()))
        except ac.FormatError as error:
            raised = error
        else:
            raised = None
        found = await reader.read_many(await reader.sizes())
        assert [(key, record.tobytes()) for key, record in found.items()] == records
        assert (reader.damage, reader.last_key) == (raised, records[-1][0] if records else None)
    return records, raised


async def test_salvage_gives_the_whole_records_before_any_cut():
    whole = await walked(BASIC)
    for end in range(64, len(BASIC)):
        records, error = await salvaged(BASIC[:end])
        assert records == whole[: (end >= 255) + (end >= 384)]
        assert type(error) is ac.TruncatedError
        assert error.source
        assert error.offset <= end
    assert await salvaged(BASIC) == (whole, None)
    assert await salvaged(SAMPLES / "no_records.bin") == ([], None)


@pytest.mark.parametrize(
    ("data", "count", "reason"),
    [
        (patched(BASIC, 256, 7), 1, "at byte 256: no record starts here"),
        (patched(BASIC, 264, 1 << 63), 1, "at byte 256: the file ends 192 bytes into a record"),
        (patched(BASIC, 456, 64), 2, "at byte 448: the footer names the key 64"),
        (BASIC + BASIC, 2, "at byte 512: 512 bytes follow the footer"),
    ],
    ids=["tag", "size", "footer", "joined"],
)
async def test_salvage_gives_the_records_before_other_damage(data, count, reason):
    records, error = await salvaged(data)
    assert records == (await walked(BASIC))[:count]
    assert reason in str(error)


async def test_concurrent_reads_do_not_each_read_ahead():
    data, keys = await written([noise(500)] * 20_000)
    async with ac.KeyedReader(source := CountingSource(data, 0.001)) as reader:
        await asyncio.gather(*map(reader.read, keys[:100]))
    assert sum(source.reads) < 2 * MiB


@pytest.mark.parametrize("steps", [1, 3, 10])
async def test_a_cancelled_write_publishes_nothing_even_if_it_is_caught(tmp_path, steps):
    async def write():
        async with ac.KeyedWriter(tmp_path / "file", limits=limits) as writer:
            task = asyncio.create_task(writer.write_many([bytes(MiB)] * 40))
            for _ in range(steps):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])

    limits, before = ac.Limits(), asyncio.all_tasks()
    with pytest.raises(ac.UsageError, match="cancelled"):
        await write()
    assert (list(tmp_path.iterdir()), asyncio.all_tasks(), limits._memory.free) == ([], before, limits.memory)
