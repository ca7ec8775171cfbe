"""Records: reading, writing, damage, growing files, shards and indexes."""

import asyncio
import gzip
import hashlib
import io
import random
import struct
import time
import zlib

import numpy as np
import pytest

import aiocontainer as ac
from aiocontainer.storage.file import FileSource

from .support.helpers import CountingSource, MiB, chunked, flipped, noise, python, torch_archive
from .support.records import MANIFEST, SAMPLES, framed, header

COMPRESS = {None: bytes, "gzip": gzip.compress, "zlib": zlib.compress}
DECOMPRESS = {None: bytes, "gzip": gzip.decompress, "zlib": zlib.decompress}
BUFFER_SIZES = [*range(1, 21), 65536]
RECORDS = [noise(size, size) for size in (3, 0, 40, 1, 17)]
every_compression = pytest.mark.parametrize("compression", COMPRESS)


async def read(src, **options):
    async with ac.TFRecordReader(src, **options) as reader:
        return [record async for record in reader]


async def read_until_error(src, **options):
    records = []
    async with ac.TFRecordReader(src, **options) as reader:
        try:
            async for record in reader:
                records.append(record)
        except ac.ContainerError as error:
            return records, error
    return records, None


async def write(dest, records, **options):
    async with ac.TFRecordWriter(dest, **options) as writer:
        await writer.write_many(records)
    return dest


@pytest.mark.parametrize("name", MANIFEST)
async def test_a_sample_matches_its_manifest(name):
    expected, data = MANIFEST[name], (SAMPLES / name).read_bytes()
    errors = {"complete": type(None), "bad_length_crc": ac.ChecksumError, "bad_payload_crc": ac.ChecksumError}
    for src in SAMPLES / name, chunked(data, 1 if len(data) < 500 else 997):
        records, error = await read_until_error(src)
        digest = hashlib.sha256(b"".join(struct.pack("<Q", len(record)) + record for record in records))
        assert (len(records), digest.hexdigest()) == (expected["record_count"], expected["records_sha256"])
        assert type(error) is errors.get(expected["ending"], ac.TruncatedError)
        if "error_offset" in expected:
            assert error.offset == expected["error_offset"]


@every_compression
async def test_every_buffer_size(compression, tmp_path):
    for size in BUFFER_SIZES:
        async with ac.TFRecordWriter(tmp_path / "a", compression=compression, buffer_size=size, live=True) as writer:
            await writer.write(b"abc")
            await writer.write(b"defg")
            await writer.flush()
        assert DECOMPRESS[compression]((tmp_path / "a").read_bytes()) == (SAMPLES / "basic.tfrecord").read_bytes()
        async with ac.TFRecordReader(tmp_path / "a", buffer_size=size) as reader:
            assert [record async for record in reader] == [b"abc", b"defg"]
            assert reader.compression == compression
            assert [await reader.read_at(offset) for offset in (0, 19, 39)] == [(b"abc", 19), (b"defg", 39), None]


@pytest.mark.parametrize("flush_mode", ["none", "partial", "sync", "full"])
async def test_levels_and_flush_modes(flush_mode):
    records, sizes = [b"%d" % (number % 7) * 20 for number in range(2000)], []
    for level in 0, 9:
        file = await write(
            io.BytesIO(), records, compression="zlib", level=level, flush_mode=flush_mode, buffer_size=9000
        )
        assert zlib.decompress(file.getvalue()) == framed(records)
        sizes.append(file.tell())
    assert sizes[1] < sizes[0] / 10
    assert (b"\0\0\xff\xff" in file.getvalue()) == (flush_mode in ("sync", "full"))


@every_compression
@pytest.mark.parametrize("seed", range(3))
async def test_any_mix_of_writes_round_trips(compression, seed, tmp_path):
    rng, expected = random.Random(seed), []
    async with ac.TFRecordWriter(tmp_path / "a", compression=compression, level=1, index=True) as writer:
        for _ in range(12):
            largest, count = rng.choice([(30, 3000), (5000, 100), (3 * MiB, 2)])
            records = [rng.randbytes(rng.randrange(largest)) for _ in range(rng.randrange(count + 1))]
            given = [rng.choice([bytes, bytearray, memoryview])(record) for record in records]
            if rng.random() < 0.5:
                await writer.write_many(rng.choice([list, iter])(given))
            else:
                for record in given:
                    await writer.write(record)
            expected += records
    assert DECOMPRESS[compression]((tmp_path / "a").read_bytes()) == framed(expected)
    async with ac.TFRecordReader(tmp_path / "a", index=tmp_path / "a.idx") as reader:
        batches = [batch async for batch in reader.batches(1000)]
        assert [record for batch in batches for record in batch] == expected
        assert {len(batch) for batch in batches[:-1]} <= {1000}
        chosen = [rng.randrange(-len(expected), len(expected)) for _ in range(200)]
        assert (len(reader), await reader.read_many(chosen)) == (len(expected), [expected[i] for i in chosen])


async def test_a_written_buffer_may_be_changed_at_once():
    async with ac.TFRecordWriter(file := io.BytesIO()) as writer:
        for size in 10, 2 * MiB:
            await writer.write(array := np.ones(size, np.uint8))
            array[:] = 0
    assert file.getvalue() == framed([b"\1" * 10, b"\1" * 2 * MiB])


@every_compression
async def test_s3_and_http(compression, s3, mock, key):
    records, options = [noise(100_000, seed) for seed in range(120)], {"storage_options": s3.options}
    url = await write(f"s3://bucket/{key}", records[:100], compression=compression, level=1, **options)
    await write(url, records[100:], append=True, index=True, level=1, **options)
    assert await read(url, **options) == records
    async with ac.TFRecordReader(url, index=True, **options) as reader:
        assert (len(reader), await reader.read_many([119, 0])) == (120, [records[119], records[0]])
    assert await read(mock.put("a", COMPRESS[compression](framed(records[:30])))) == records[:30]


async def test_a_length_that_spells_a_whole_gzip_header():
    records = [noise(559_903), b"next"]
    assert framed(records).startswith(b"\x1f\x8b\x08\x00")
    assert await read(framed(records)) == records


async def test_joined_files():
    for compress in COMPRESS.values():
        assert await read(compress(framed(RECORDS)) + compress(b"") + compress(framed(RECORDS))) == RECORDS * 2


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"<!DOCTYPE html><html>Not found</html>", "HTML"),
        (torch_archive({"a": b"1"}), "ZIP"),
        (noise(99, 1), "not a TFRecord"),
    ],
    ids=["html", "zip", "noise"],
)
async def test_another_kind_of_file_is_named(data, message):
    with pytest.raises(ac.FormatError, match=message):
        await read(data)


@every_compression
async def test_a_cut_is_an_error_after_the_good_records(compression):
    data = COMPRESS[compression](framed(RECORDS))
    between = set() if compression else {len(framed(RECORDS[:count])) for count in range(len(RECORDS))}
    for size in range(1, len(data)):
        records, error = await read_until_error(data[:size])
        assert records == RECORDS[: len(records)]
        assert error is None if size in between else isinstance(error, ac.TruncatedError), size
    assert len(records) == (5 if compression else 4)


@pytest.mark.parametrize("name", ["plain", "gzip", "zlib", "snappy"])
async def test_no_flipped_bit_gives_a_wrong_record(name):
    import cramjam

    def snappy(data):
        block = bytes(cramjam.snappy.compress_raw(data))
        return len(block).to_bytes(4, "big") + block

    data = (COMPRESS | {"plain": bytes, "snappy": snappy})[name](framed(RECORDS))
    for position in range(len(data)):
        records, error = await read_until_error(flipped(data, position))
        assert records == RECORDS[: len(records)]
        assert error or (name != "plain" and records == RECORDS)
        kept, error = await read_until_error(flipped(data, position), skip_damaged=True)
        assert set(records) <= set(kept) <= set(RECORDS)
        assert name != "plain" or (len(kept), error) == (4, None)


@pytest.mark.parametrize("within", [0, 9, 20], ids=["length", "its crc", "payload"])
async def test_damage_in_record_500(within, tmp_path):
    records = [b"%020d" % number for number in range(1000)]
    (tmp_path / "a").write_bytes(flipped(framed(records), 500 * 36 + within))
    found, error = await read_until_error(tmp_path / "a")
    assert found == records[:500]
    assert f"{tmp_path}/a, record '500', at byte 18000: " in str(error)
    async with ac.TFRecordReader(tmp_path / "a", skip_damaged=True) as reader:
        assert [record async for record in reader] == records[:500] + records[501:]
    assert [damage[:3] for damage in reader.damage] == [(str(tmp_path / "a"), 18000, 36)]


async def test_skipping_finds_what_follows_garbage_and_cut_files():
    whole = framed(RECORDS)
    assert await read(whole + noise(3 * MiB) + bytes(MiB) + whole, skip_damaged=True) == RECORDS * 2
    assert await read(whole[:-9] + whole, skip_damaged=True) == RECORDS[:-1] + RECORDS
    assert (
        await read(flipped(gzip.compress(whole), 10)[:14] + bytes(9) + gzip.compress(whole), skip_damaged=True)
        == RECORDS
    )


async def test_a_huge_length_is_refused_before_any_allocation():
    with pytest.raises(ac.LimitError, match="max_record_size"):
        await read(header(1 << 60) + bytes(99))
    with pytest.raises(ac.TruncatedError):
        await read(header((1 << 31) - 1) + bytes(99))


async def test_reading_at_an_offset_leaves_the_reader_usable():
    async with ac.TFRecordReader(framed([b"abc", b"defg" * 9])) as reader:
        with pytest.raises(ac.FormatError, match="at byte 3"):
            await reader.read_at(3)
        assert await reader.read_at(1000) is None
        assert await reader.read_at(0) == (b"abc", 19)
        assert await anext(reader) == b"abc"


@every_compression
async def test_a_reader_opened_earlier_sees_each_flush(compression, tmp_path):
    path, records, sizes = tmp_path / "a", [noise(size) for size in (26, 46, 64, 26)], [0]
    async with (
        ac.TFRecordWriter(path, live=True, compression=compression, flush_mode="sync") as writer,
        ac.TFRecordReader(path) as reader,
    ):
        assert path.stat().st_size == 0
        for count, record in enumerate(records, 1):
            await writer.write(record)
            assert await writer.flush()
            sizes.append(path.stat().st_size)
            assert sizes[-1] > sizes[-2]
            assert [record async for record in reader] == [record]
            offset, seen = 0, []
            while found := await reader.read_at(offset):
                seen.append(found[0])
                offset = found[1]
            assert seen == records[:count]
    assert await read(path) == records


@every_compression
async def test_following_waits_for_the_rest_of_a_record(compression, tmp_path):
    data = COMPRESS[compression](framed([record := noise(500)]))
    (tmp_path / "a").write_bytes(data[:200])
    async with ac.TFRecordReader(tmp_path / "a", follow=True) as reader:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(reader), 0.1)
        with open(tmp_path / "a", "ab") as file:
            file.write(data[200:])
        assert await anext(reader) == record
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(reader), 0.1)


async def test_following_over_http_and_a_rewritten_file(mock):
    async with ac.TFRecordReader(mock.put("a", framed(RECORDS[:1])), follow=True) as reader:
        assert await anext(reader) == RECORDS[0]
        mock.put("a", framed(RECORDS[:2]))
        assert await anext(reader) == RECORDS[1]
        mock.put("a", framed([noise(999)]))
        with pytest.raises(ac.SourceChangedError):
            await anext(reader)
    assert await read(mock.put("a", framed(RECORDS)), follow=0.05) == RECORDS


@every_compression
async def test_without_live_nothing_appears_before_a_clean_end(compression, tmp_path):
    async def fail_after_a_flush():
        async with ac.TFRecordWriter(tmp_path / "a", compression=compression) as writer:
            await writer.write(b"abc")
            assert not await writer.flush()
            assert not (tmp_path / "a").exists()
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await fail_after_a_flush()
    assert list(tmp_path.iterdir()) == []


async def test_a_swallowed_error_sticks(tmp_path):
    async def swallow():
        async with ac.TFRecordWriter(tmp_path / "a") as writer:
            with pytest.raises(ac.UsageError):
                await writer.write_many([b"abc", "text"])

    with pytest.raises(ac.UsageError):
        await swallow()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("compression", "live"), [(None, False), (None, True), ("gzip", False), ("gzip", True), ("zlib", False)]
)
async def test_appending_keeps_the_records_and_the_compression(compression, live, tmp_path):
    await write(tmp_path / "a", RECORDS[:2], compression=compression, append=True, live=live)
    await write(tmp_path / "a", RECORDS[2:], append=True, live=live)
    data = (tmp_path / "a").read_bytes()
    assert DECOMPRESS[compression](data) == framed(RECORDS)
    (tmp_path / "a").write_bytes(data[:-1])
    with pytest.raises(ac.TruncatedError):
        await write(tmp_path / "a", RECORDS, append=True, live=live)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [data[:-1]]


@pytest.mark.parametrize(
    ("limit", "counts"), [({"max_records": 4}, [4, 4, 2]), ({"max_bytes": 130}, [5, 5]), ({"max_bytes": 1}, [1] * 10)]
)
async def test_shards_roll_over(limit, counts, tmp_path):
    records = [b"%010d" % number for number in range(10)]
    async with ac.ShardedTFRecordWriter(tmp_path / "new/train-{:02d}", index=True, **limit) as writer:
        await writer.write(records[0])
        await writer.write_many(iter(records[1:]))
    shards = [await read(file) for file in writer.files]
    assert [len(shard) for shard in shards] == counts
    assert [record for shard in shards for record in shard] == records
    assert (tmp_path / "new/train-01.idx").read_text().startswith("0 26\n")


async def test_shards_are_never_mixed_with_older_ones(tmp_path):
    async def write_shards(records, **options):
        async with ac.ShardedTFRecordWriter(tmp_path / "a-{}", max_records=1, buffer_size=1, **options) as writer:
            await writer.write_many(records)

    with pytest.raises(ac.UsageError):
        await write_shards([b"1", b"2", b"3", None])
    assert list(tmp_path.iterdir()) == []
    await write_shards(RECORDS)
    with pytest.raises(FileExistsError):
        await write_shards(RECORDS[:2])
    await write_shards(RECORDS[:2], overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a-0", "a-1"]


@pytest.mark.parametrize("index", ["examples.tfrecord.idx", "from_tfrecord_package.tfindex"])
@pytest.mark.filterwarnings("error")
async def test_indexes_equal_the_samples(index):
    path, text = SAMPLES / f"{index.partition('.')[0]}.tfrecord", (SAMPLES / index).read_bytes()
    async with ac.TFRecordReader(path) as reader:
        await reader.write_index(file := io.BytesIO())
    assert file.getvalue() == text
    for variant in (
        text,
        b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
        text.replace(b" ", b"\t").strip(),
        text + b"\n\n",
        text + "\u00a0".encode(),
    ):
        async with ac.TFRecordReader(path, index=variant) as reader:
            assert await reader.read_many(range(len(reader))) == await read(path)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (b"0 19\n", "stale"),
        (b"0 20\n20 19\n", "index says"),
        (b"0 19\n20 19\n", "follows"),
        (b"<html>", "not a TFRecord index"),
    ],
)
async def test_a_wrong_index_gives_no_wrong_record(index, message):
    with pytest.raises(ac.FormatError, match=message):
        async with ac.TFRecordReader(SAMPLES / "basic.tfrecord", index=index) as reader:
            await reader.read_many([0, 1])


async def test_read_many_merges_neighbours():
    records = [b"%0100d" % number for number in range(5000)]
    source, index = CountingSource(framed(records)), b"".join(b"%d 116\n" % (116 * n) for n in range(5000))
    async with ac.TFRecordReader(source, index=index) as reader:
        chosen = [*range(4000, 4400, 2), *range(100)]
        assert await reader.read_many(chosen) == [records[number] for number in chosen]
        with pytest.raises(KeyError):
            await reader.read_many([5000])
    assert len(source.reads) <= 3
    assert sum(source.reads) < 60_000


def test_the_blocking_twins(tmp_path):
    records = [b"%d" % number for number in range(5000)]
    with ac.blocking.ShardedTFRecordWriter(tmp_path / "a{}", max_records=9999, buffer_size=999) as writer:
        for record in records:
            writer.write(record)
    with ac.blocking.TFRecordWriter(writer.files[0], append=True) as writer:
        writer.write_many([b"last"])
    with ac.blocking.TFRecordReader(tmp_path / "a0") as reader:
        assert (next(reader), next(reader.batches(2))) == (b"0", [b"1", b"2"])
        assert list(reader) == [*records[3:], b"last"]
        assert (reader.count(), len(reader), reader.read_at(0)) == (5001, 5001, (b"0", 17))


def test_raw_records_need_neither_numba_nor_protobuf(tmp_path):
    code = """
        import sys, aiocontainer as ac
        with ac.blocking.TFRecordWriter("a") as writer:
            writer.write_many([b"abc"] * 999)
        with ac.blocking.TFRecordReader("a") as reader, ac.Dataset("a", shuffle=True).open() as batches:
            print(len(list(reader)), len(list(batches)), {"numba", "google.protobuf", "torch"} & set(sys.modules))
    """
    assert python(code, cwd=tmp_path).stdout == "999 999 set()\n"


@pytest.mark.parametrize("shuffle", [False, True])
async def test_a_slow_disk_is_read_through_a_queue(tmp_path, monkeypatch, shuffle):
    def slowly(source, offset, out):
        waiting.append(offset)
        most.append(len(waiting))
        time.sleep(0.02)
        waiting.pop()
        read_at(source, offset, out)

    records, waiting, most, read_at = [b"%0100000d" % number for number in range(600)], [], [], FileSource.read_at
    async with ac.TFRecordWriter(tmp_path / "a", durable=False) as writer:
        await writer.write_many(records)
    monkeypatch.setattr(FileSource, "read_at", slowly)
    monkeypatch.setattr(time, "thread_time", lambda: 0)  # all of a read is waiting, however slow this machine
    async with ac.Dataset(tmp_path / "a", batch_size=7, shuffle=shuffle, shuffle_bytes=16 << 20).open() as batches:
        assert sorted([record async for batch in batches for record in batch]) == records
    assert max(most) > 2
