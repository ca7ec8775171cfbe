import asyncio
import hashlib
import io
import json
import random
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch

import aiocontainer as ac

from .support.helpers import (
    MANIFEST,
    SAMPLES,
    CollectingSink,
    CountingSource,
    KiB,
    MiB,
    chunked,
    flipped,
    noise,
    rezip,
    torch_archive,
    until,
    unzip,
)

ID = ".data/serialization_id"
ZIPS = [name for name, about in MANIFEST.items() if about["format"] == "zip" and not name.endswith(".json")]


async def written(records, compress=False, **options):
    async with ac.ArchiveWriter(sink := CollectingSink(), **options) as writer:
        await writer.write_many(records, compress=compress)
    return sink.committed


async def read_all(source, **options):
    async with ac.ArchiveReader(source, **options) as reader:
        return {name: array.tobytes() for name, array in (await reader.read_many(reader.names)).items()}


@pytest.mark.parametrize("name", ZIPS)
async def test_samples_match_their_manifest(name):
    about = MANIFEST[name]
    records = [record for record in about["records"] if record["name"] and not record["name"].endswith("/")]
    async with ac.ArchiveReader(SAMPLES / name) as reader:
        assert reader.names == [record["name"] for record in records]
        assert (reader.archive_name, reader.serialization_id) == (about["archive_name"], about["special"].get(ID, ""))
        assert reader.unverified == [record["name"] for record in records if record["size"] and not record["crc32"]]
        for record in records:
            assert reader.size_of(record["name"]) == record["size"]
            assert await reader.offset_of(record["name"]) == record["data_offset"]
            assert hashlib.sha256(await reader.read(record["name"])).hexdigest() == record["sha256"]


@pytest.mark.parametrize(
    ("name", "options"),
    [("records_odd.zip", {}), ("records_version10.zip", {"version": 10}), ("align_4096.pt", {"alignment": 4096})],
)
async def test_samples_are_written_again_byte_for_byte(name, options, tmp_path):
    records = await read_all(SAMPLES / name)
    if "version" in options:
        del records[".data/version"], records["byteorder"]
    path = tmp_path / f"{MANIFEST[name]['archive_name']}.pt"
    async with ac.ArchiveWriter(path, **options) as writer:
        await writer.write_many(records)
    assert path.read_bytes() == (SAMPLES / name).read_bytes()


@pytest.mark.parametrize("seed", range(30))
async def test_random_archives_equal_torchs_and_read_back(seed):
    rng = random.Random(seed)
    sizes = [0, 1, 7, 8, 63, 64, 4096, 64 * KiB - 1, 64 * KiB, 700_001, 2 * MiB]
    records = {
        f"{'é/x' * rng.randrange(6)}{index}": rng.choice([b"", b"PK\7\10"]) + noise(rng.choice(sizes), index)
        for index in range(rng.choice([0, 1, 11, 12, 28, 60]))
    }
    data = await written(records)
    assert data == torch_archive(records)
    limits = ac.Limits(rng.choice([1, 3, 32]), rng.choice([1, MiB, 64 * MiB]))
    source = rng.choice([bytes, CountingSource])(rng.choice([data, await written(records, compress=1)]))
    wanted = rng.sample(list(records), rng.randint(0, len(records)))
    async with ac.ArchiveReader(source, limits=limits, parallel_threshold=rng.choice([None, 1, MiB])) as reader:
        arrays = await reader.read_many(wanted)
    assert {name: array.tobytes() for name, array in arrays.items()} == {name: records[name] for name in wanted}
    assert all(array.flags.writeable and not (array.size and array.ctypes.data % 64) for array in arrays.values())


@pytest.mark.parametrize("count", [65_534, 65_535, 65_536, 70_000])
async def test_record_counts_around_the_zip64_limit(count):
    records = {str(index): b"x" for index in range(count - 3)}
    data = await written(records)
    assert data == torch_archive(records)
    async with ac.ArchiveReader(source := CountingSource(data)) as reader:
        assert len(reader.names) == count
    assert len(source.reads) < 12


class SparseFile(io.FileIO):
    """For data that is zero but for the last bytes of a write."""

    def write(self, data):
        if len(data) < 32 * KiB or np.frombuffer(data, np.uint8).max():
            self.seek(skipped := max(0, len(data) - 32 * KiB), io.SEEK_CUR)
            return skipped + super().write(data[skipped:])
        self.seek(len(data), io.SEEK_CUR)
        return len(data)


@pytest.mark.parametrize("size", [2**32 - 1, 2**32 + 1])
async def test_records_around_4_gib_equal_torchs(tmp_path, size):
    huge = np.zeros(size, np.uint8)
    huge[-1] = 7
    with SparseFile(tmp_path / "ours", "w") as file:
        async with ac.ArchiveWriter(file) as writer:
            await writer.write_many({"huge": huge, "after": b"tail"})
    with SparseFile(tmp_path / "theirs", "w") as file:
        theirs = torch._C.PyTorchFileWriter(file)
        theirs.write_record("huge", torch.from_numpy(huge).untyped_storage(), size)
        theirs.write_record("after", b"tail", 4)
        theirs.write_end_of_file()
    ours, theirs = (np.memmap(tmp_path / name, mode="r") for name in ("ours", "theirs"))
    assert (len(ours), bytes(ours[:4096]), bytes(ours[-4096:])) == (
        len(theirs),
        bytes(theirs[:4096]),
        bytes(theirs[-4096:]),
    )
    with zipfile.ZipFile(tmp_path / "ours") as archive:
        assert (archive.getinfo("archive/huge").file_size, archive.read("archive/after")) == (size, b"tail")
    async with ac.ArchiveReader(tmp_path / "theirs") as reader:
        assert (await reader.read("after")).tobytes() == b"tail"
        total = 0
        async for chunk in reader.chunks("huge", 8 * MiB):
            total += len(chunk)
        assert (total, chunk[-1]) == (size, 7)


async def test_the_zip64_sample(tmp_path):
    about = json.loads((SAMPLES / "zip64.extents.json").read_text())
    with open(tmp_path / "huge.pt", "wb") as file:
        for offset, data in about["extents"]:
            file.seek(offset)
            file.write(bytes.fromhex(data))
    expected = {tensor["path"][0]: tensor for tensor in MANIFEST["zip64.extents.json"]["tensors"]}
    async with ac.open_checkpoint(tmp_path / "huge.pt") as checkpoint:
        assert {key: list(info.shape) for key, info in checkpoint.tensors.items()} == {
            key: tensor["shape"] for key, tensor in expected.items()
        }
        for key in "before", "after":
            assert hashlib.sha256(await checkpoint.read(key)).hexdigest() == expected[key]["sha256"]


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("size", [0, 5, 3 * MiB + 1])
@pytest.mark.parametrize("kind", ["async", "sync", "sized"])
async def test_records_from_iterables_are_read_by_torch_and_zipfile(tmp_path, compress, size, kind):
    data, path = noise(size // 2) + bytes(size - size // 2), tmp_path / "a.pt"
    chunks = iter([b"", data[:3], data[3:]]) if kind == "sync" else chunked(data, 100_000)
    async with ac.ArchiveWriter(path) as writer:
        await writer.write("stream", chunks, compress=compress, size=size if kind == "sized" else None)
        await writer.write("after", b"abcdef", compress=compress)
    assert torch._C.PyTorchFileReader(str(path)).get_record("stream") == data
    assert await read_all(path) == unzip(path.read_bytes())
    assert unzip(path.read_bytes())["stream"] == data
    assert (path.stat().st_size < size) == (compress and size > MiB)
    async with ac.ArchiveReader(path) as reader:
        assert await reader.offset_of("after") % 64 == 0
        assert b"".join([chunk.tobytes() async for chunk in reader.chunks("stream", 700_000)]) == data


async def test_names_the_id_and_the_metadata_hook(tmp_path):
    events, sink = [], CollectingSink()
    async with ac.ArchiveWriter(sink.write, metadata_hook=lambda *event: events.append(event)) as writer:
        await writer.write("key1", bytes(range(127, 0, -1)))
        await writer.write(ID, b"mine")
        with pytest.raises(ac.UsageError, match=r"'key1'.*already"):
            await writer.write_many({"key2": b"", "key1": b"again"})
        await writer.write("key2", np.arange(64, 0, -1, dtype=np.uint8))
        assert writer.names == ["key1", "key2"]
    assert writer.names == ["key1", "key2", "version", "byteorder", ID]
    assert sink.data == (SAMPLES / "records_basic.zip").read_bytes()
    async with ac.ArchiveReader(sink.data, metadata_hook=lambda *event: events.append(event)) as reader:
        assert reader.serialization_id == writer.serialization_id == "0625588061608183039900001622881333826626"
    details = {"serialization_id": reader.serialization_id, "file_name": "archive", "file_size": "1174"}
    assert events == [("pytorch.stream.writer.metadata", details), ("pytorch.stream.reader.metadata", details)]
    with pytest.raises(ac.UsageError, match="closed"):
        await writer.write("late", b"")


async def test_any_array_is_a_record():
    matrix = np.arange(12).reshape(3, 4)
    records = {"transposed": matrix.T, "bfloat16": matrix.astype(ml_dtypes.bfloat16), "scalar": np.array(3.0)}
    found = unzip(await written(records))
    assert all(found[name] == array.tobytes() for name, array in records.items())


async def test_short_counts_are_continued_and_zero_is_an_error():
    received = bytearray()

    async def take_seven(data):
        received.extend(data[:7])
        return min(7, len(data))

    async with ac.ArchiveWriter(take_seven) as writer:
        await writer.write("a", b"abc")
    assert received == torch_archive({"a": b"abc"})
    with pytest.raises(ac.StorageError, match="returned 0"):
        await ac.save({}, lambda data: 0)


@pytest.mark.parametrize("size", [100, MiB, 9 * MiB])
async def test_a_buffer_may_change_once_write_has_returned(size):
    sink, array = CollectingSink(), np.ones(size, np.uint8)

    async def slowly(data):
        await asyncio.sleep(0.002)
        await sink.write(data)

    async with ac.ArchiveWriter(slowly) as writer:
        for value in range(1, 4):
            await writer.write(str(value), array)
            array += 1
    assert all(unzip(sink.data)[str(value)] == bytes([value]) * size for value in range(1, 4))


async def test_a_slow_sink_holds_the_producer_back():
    produced, blocked = 0, asyncio.Event()

    async def chunks():
        nonlocal produced
        for produced in range(500):  # noqa: B007
            yield bytes(MiB)

    async def stall(data):
        blocked.set()
        await asyncio.Event().wait()

    async def write():
        async with ac.ArchiveWriter(stall) as writer:
            await writer.write("stream", chunks())

    task = asyncio.create_task(write())
    await blocked.wait()
    await asyncio.sleep(0.3)
    task.cancel()
    await asyncio.wait([task])
    assert produced < 16


@pytest.mark.parametrize("failure", ["raises", "too short"])
async def test_a_swallowed_error_still_publishes_nothing(failure):
    async def broken():
        yield b"abc"
        if failure == "raises":
            raise ZeroDivisionError

    expected, sink = ZeroDivisionError if failure == "raises" else ac.UsageError, CollectingSink()
    writer = await ac.ArchiveWriter(sink).__aenter__()
    with pytest.raises(expected):
        await writer.write("a", broken(), size=10)
    with pytest.raises(expected):
        await writer.__aexit__(None, None, None)
    assert (sink.committed, sink.aborted) == (None, True)


async def test_concurrent_writes_do_not_interleave():
    records = {str(index): noise(3 * MiB, index) for index in range(5)}
    async with ac.ArchiveWriter(sink := CollectingSink()) as writer:
        await asyncio.gather(*(writer.write(name, data) for name, data in records.items()))
    assert sink.committed == torch_archive(records)


@pytest.mark.parametrize("chunk_size", [100, 150, 1010])
async def test_chunks(chunk_size):
    data = noise(1000)
    expected = [data[start : start + chunk_size] for start in range(0, 1000, chunk_size)]
    async with ac.ArchiveReader(torch_archive({"key": data})) as reader:
        assert [chunk.tobytes() for chunk in [chunk async for chunk in reader.chunks("key", chunk_size)]] == expected
        chunks, buffer, filled = reader.chunks("key", chunk_size), bytearray(chunk_size), []
        while count := await chunks.read_into(buffer):
            filled.append(bytes(buffer[:count]))
        assert filled == expected

        def copy(target, chunk):
            assert chunk.obj is buffer
            copied.append(bytes(chunk))
            target[:] = chunk

        out, copied = bytearray(1000), []
        assert await reader.read_into("key", out, chunk_size=chunk_size, scratch=buffer, copy=copy) == 1000
        assert (out, copied) == (data, expected)


async def test_chunks_are_read_ahead_within_the_limit_and_stop_with_the_reader():
    source, tasks = CountingSource(torch_archive({"key": noise(40 * MiB)})), asyncio.all_tasks()
    async with ac.ArchiveReader(source, limits=ac.Limits(memory=4 * MiB)) as reader:
        first, second = reader.chunks("key", MiB), reader.chunks("key", MiB)
        await anext(first)
        await until(lambda: sum(source.reads) > 4 * MiB)
        await anext(second)  # although the first holds all the memory
        source.delay = 60
        await anext(first)
    assert sum(source.reads) < 9 * MiB
    assert asyncio.all_tasks() == tasks


async def test_allocators():
    calls = []

    def allocator(tag):
        return lambda size: calls.append((tag, size)) or pool[tag][:size]

    pool = {"reader": np.zeros(200, np.uint8), "call": np.zeros(200, np.uint8)}
    async with ac.ArchiveReader(SAMPLES / "records_basic.zip", allocator=allocator("reader")) as reader:
        assert np.shares_memory(await reader.read("key2", allocator=allocator("call")), pool["call"])
        assert not pool["reader"].any()
        assert np.shares_memory(await reader.read("key1"), pool["reader"])
    assert calls == [("call", 64), ("reader", 127)]


async def test_one_record_in_parallel_over_extra_sources():
    data = torch_archive({"key": noise(4 * MiB)})
    for threshold, parallel in (256 * KiB, True), (4 * MiB, False):
        sources = [CountingSource(data, 0.01) for _ in range(3)]
        async with ac.ArchiveReader(sources[0], extra_sources=sources[1:], parallel_threshold=threshold) as reader:
            for source in sources:
                source.reads.clear()
            assert (await reader.read("key")).tobytes() == noise(4 * MiB)
        assert sum(bool(source.reads) for source in sources) == (3 if parallel else 1)
    with pytest.raises(ac.UsageError, match="not the same file"):
        await read_all(data, extra_sources=[torch_archive({"key": noise(4 * MiB, 1)})])


async def test_mistakes_leave_the_reader_usable():
    async with ac.ArchiveReader(SAMPLES / "records_basic.zip") as reader:
        with pytest.raises(KeyError, match=r"records_basic.zip, record 'key3'"):
            await reader.read("key3")
        with pytest.raises(ac.UsageError, match="127 bytes and the buffer 5"):
            await reader.read_into("key1", bytearray(5))
        with pytest.raises(ac.UsageError, match="writable"):
            await reader.read_into("key1", bytes(127))
        await reader.read_into("key2", out := np.empty((4, 4), np.float32))
        assert out.tobytes() == bytes(range(64, 0, -1))
    with pytest.raises(ac.UsageError, match="closed"):
        await reader.read("key1")


async def test_debug_records_can_be_hidden():
    (debug,) = [name for name in await read_all(SAMPLES / "records_debug.zip") if name.endswith(".debug_pkl")]
    async with ac.ArchiveReader(SAMPLES / "records_debug.zip", debug_records=False) as reader:
        assert debug not in reader
        assert debug not in reader.names
        assert len(await reader.read(debug)) == await reader.read_into(debug, bytearray(9)) == 0
        assert [chunk async for chunk in reader.chunks(debug)] == []


@pytest.mark.parametrize("size", [1000, 20 * MiB])
async def test_a_flipped_bit_fails_every_kind_of_read(size):
    data = flipped(torch_archive({"key": noise(size)}), size // 2)
    async with ac.ArchiveReader(data) as reader:
        with pytest.raises(ac.ChecksumError, match="record 'key'"):
            await reader.read("key")
        chunks = reader.chunks("key", size // 2)
        with pytest.raises(ac.ChecksumError):
            _ = await anext(chunks), await anext(chunks)
    assert len((await read_all(data, verify=False))["key"]) == size


@pytest.mark.parametrize("name", ["records_basic.zip", "rezip_deflated.pt"])
async def test_no_cut_or_flip_gives_wrong_bytes(name):
    data = (SAMPLES / name).read_bytes()
    expected = await read_all(data)
    for position in range(0, len(data), 1 + len(data) // 1200):
        with pytest.raises(ac.FormatError):
            await read_all(data[:position])
        try:
            found = await read_all(flipped(data, position))
        except ac.FormatError:
            continue
        assert found.items() <= expected.items()


class Unseekable(io.BytesIO):
    def seek(self, *_):
        raise OSError


async def test_archives_that_other_tools_made():
    records = unzip(torch_archive({"a": noise(3 * MiB), "b/c": b"abc"}))
    with zipfile.ZipFile(streamed := Unseekable(), "w") as archive:  # its descriptors are wider than they seem
        for name, data in records.items():
            with archive.open(f"archive/{name}", "w", force_zip64=True) as member:
                member.write(data)
        archive.writestr("__MACOSX/archive/._a", b"junk")
        archive.comment = b"PK\5\6 a comment that looks like an end record"
    for data in streamed.getvalue(), rezip(records, ""), rezip(records, compression=zipfile.ZIP_DEFLATED) + bytes(1000):
        assert await read_all(data) == records
    with pytest.raises(ac.FormatError, match="method 12"):
        await read_all(rezip(records, compression=zipfile.ZIP_BZIP2))
    with pytest.raises(ac.FormatError, match="joined"):
        await read_all(rezip(records) * 2)
    with pytest.raises(ac.FormatError, match="versions 1 to 10"):
        await read_all(rezip(records | {"version": b"11\n"}))


async def test_a_record_cannot_inflate_past_its_declared_size():
    data = bytearray(rezip({"version": b"3", "bomb": bytes(MiB)}, compression=zipfile.ZIP_DEFLATED))
    entry = data.rindex(b"PK\1\2")
    for size, message in (100, "more than its declared"), (2**31, "cannot hold"):
        data[entry + 24 : entry + 28] = size.to_bytes(4, "little")
        with pytest.raises(ac.FormatError, match=message):
            await read_all(data)
