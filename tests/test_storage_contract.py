"""What every location must do. Data is put in place, and fetched back, without the code under test."""

import asyncio
import gzip
import io
import os
import threading
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any

import aiofiles
import numpy as np
import pytest

import aiocontainer as ac

from .support.helpers import CollectingSink, CountingSource, MiB, chunked, noise, torch_archive, until, unzip

RECORDS = {"empty": b"", "small": b"abc", "large": noise(11 * MiB + 3), "after": noise(70_000, 1)}
ARCHIVE = torch_archive(RECORDS)
REMOTE = ["s3", "minio", "azure", "gcs-mock"]
FILE_OBJECTS = ["file", "bytesio", "aiofiles", "pipe"]
SOURCES = ["path", "file-url", "fifo", "bytes", "array", "gzip", "iterable", "own", "http", *FILE_OBJECTS, *REMOTE]
NAMED = ["path", "file-url", *REMOTE]
DESTINATIONS = [*NAMED, *FILE_OBJECTS, "fifo", "callback", "own"]


@dataclass
class Place:
    location: Any
    options: dict | None = None
    fetch: Any = None
    put: Any = None


class Places:
    def __init__(self, request, folder, key, stack):
        self.request, self.path, self.key, self.stack = request, folder / f"a b%{key}.pt", key, stack

    def named(self, kind):
        path = self.path
        if kind not in REMOTE:
            location = path if kind == "path" else path.as_uri()
            return Place(location, None, lambda: path.read_bytes() if path.exists() else None, path.write_bytes)
        server = self.request.getfixturevalue("mock" if kind == "gcs-mock" else kind)
        scheme, key = {"azure": "az", "gcs-mock": "gs"}.get(kind, "s3"), f"{self.key}/archive.pt"
        options = {"endpoint_url": server.url, "token": "dummy"} if scheme == "gs" else server.options
        options = options | {"part_size": 5 * MiB}
        return Place(f"{scheme}://bucket/{key}", options, lambda: server.get(key), lambda data: server.put(key, data))

    def in_thread(self, function):
        thread = threading.Thread(target=function, daemon=True)
        thread.start()
        self.stack.callback(thread.join)
        return thread

    async def source(self, kind, data):
        if kind in NAMED:
            place = self.named(kind)
            place.put(data)
            return place
        if kind in ("pipe", "fifo"):
            os.mkfifo(self.path)
            self.in_thread(lambda: self.path.write_bytes(data))
        else:
            self.path.write_bytes(gzip.compress(data, 0) if kind == "gzip" else data)
        enter = self.stack.enter_context
        if kind == "aiofiles":
            return Place(await self.stack.enter_async_context(aiofiles.open(self.path, "rb")))
        makers = {
            "fifo": lambda: self.path,
            "bytes": lambda: data,
            "array": lambda: np.frombuffer(data, np.uint8),
            "file": lambda: enter(self.path.open("rb")),
            "pipe": lambda: enter(self.path.open("rb")),
            "gzip": lambda: enter(gzip.open(self.path)),  # noqa: SIM115
            "bytesio": lambda: io.BytesIO(data),
            "iterable": lambda: chunked(data, 300_001),
            "own": lambda: CountingSource(data),
            "http": lambda: self.request.getfixturevalue("mock").put("archive.pt", data),
        }
        return Place(makers[kind]())

    async def destination(self, kind):
        if kind in NAMED:
            return self.named(kind)
        sink, buffer, received = CollectingSink(), io.BytesIO(), []
        if kind in ("pipe", "fifo"):
            os.mkfifo(self.path)
            reader = self.in_thread(lambda: received.append(self.path.read_bytes()))
            file = self.path if kind == "fifo" else self.stack.enter_context(self.path.open("wb"))
            return Place(file, fetch=lambda: (kind == "fifo" or file.close(), reader.join(), received[0])[-1])
        if kind == "file":
            return Place(self.stack.enter_context(self.path.open("wb")), fetch=self.path.read_bytes)
        if kind == "aiofiles":
            file = await self.stack.enter_async_context(aiofiles.open(self.path, "wb"))
            return Place(file, fetch=self.path.read_bytes)
        return {
            "bytesio": Place(buffer, fetch=buffer.getvalue),
            "callback": Place(sink.write, fetch=lambda: bytes(sink.data)),
            "own": Place(sink, fetch=lambda: sink.committed),
        }[kind]


@pytest.fixture
async def places(request, tmp_path, key):
    async with AsyncExitStack() as stack:
        yield Places(request, tmp_path, key, stack)


def reader_at(place, **options):
    return ac.ArchiveReader(place.location, storage_options=place.options, **options)


def writer_at(place, **options):
    return ac.ArchiveWriter(place.location, storage_options=place.options, archive_name="archive", **options)


@pytest.mark.parametrize("kind", SOURCES)
async def test_reads_give_the_stored_bytes(places, kind):
    async with reader_at(await places.source(kind, ARCHIVE)) as reader:
        many, one = await asyncio.gather(reader.read_many(RECORDS), reader.read("large"))
        chunks = [chunk.tobytes() async for chunk in reader.chunks("large", 3 * MiB)]
    assert {name: array.tobytes() for name, array in many.items()} == RECORDS
    assert one.tobytes() == b"".join(chunks) == RECORDS["large"]


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize(("size", "message"), [(0, "empty"), (500_000, "of 500000 bytes.*cut short")])
async def test_a_short_file_is_named_as_such(places, kind, size, message):
    with pytest.raises(ac.TruncatedError, match=message):
        await reader_at(await places.source(kind, ARCHIVE[:size])).__aenter__()


@pytest.mark.parametrize("kind", NAMED)
async def test_a_missing_file(places, kind):
    place = places.named(kind)
    with pytest.raises(FileNotFoundError, match=places.key) as caught:
        await ac.load(place.location, storage_options=place.options)
    assert isinstance(caught.value, ac.StorageError)


@pytest.mark.parametrize("kind", NAMED)
async def test_a_change_between_reads_is_an_error(places, kind):
    place = await places.source(kind, ARCHIVE)
    async with reader_at(place) as reader:
        await asyncio.sleep(0.02)  # a file's times are only so fine
        place.put(torch_archive(RECORDS | {"large": noise(len(RECORDS["large"]), 5)}))
        with pytest.raises(ac.SourceChangedError):
            await reader.read("large")


@pytest.mark.parametrize("kind", DESTINATIONS)
@pytest.mark.parametrize("records", [RECORDS, {"small": b"abc"}], ids=["parts", "small"])
async def test_writes_equal_torchs(places, kind, records):
    place = await places.destination(kind)
    async with writer_at(place) as writer:
        for name, data in records.items():
            await writer.write(name, data)
    assert place.fetch() == torch_archive(records)


@pytest.mark.parametrize("kind", [*NAMED, "own"])
@pytest.mark.parametrize("how", ["error", "cancellation"])
async def test_an_unfinished_write_leaves_what_was_there(places, kind, how):
    place, written = await places.destination(kind), asyncio.Event()
    if place.put:
        place.put(b"old")

    async def write():
        async with writer_at(place) as writer:
            await writer.write_many(RECORDS)
            written.set()
            if how == "error":
                raise ZeroDivisionError
            await asyncio.Event().wait()

    task = asyncio.create_task(write())
    await until(lambda: written.is_set() or task.done())
    task.cancel() if how == "cancellation" else None
    with pytest.raises(ZeroDivisionError if how == "error" else asyncio.CancelledError):
        await task
    assert place.fetch() == (b"old" if place.put else None)
    assert not list(places.path.parent.glob(".*"))
    if kind in ("s3", "minio"):
        assert places.request.getfixturevalue(kind).open_uploads() == []


@pytest.mark.parametrize("kind", NAMED)
@pytest.mark.parametrize("records", [RECORDS, {"small": b"abc"}], ids=["parts", "small"])
async def test_overwrite_false_loses_a_race_cleanly(places, kind, records):
    place = places.named(kind)

    async def write(meanwhile):
        async with writer_at(place, overwrite=False) as writer:
            await writer.write_many(records)
            meanwhile()

    with pytest.raises(FileExistsError):
        await write(lambda: place.put(b"theirs"))
    with pytest.raises(FileExistsError):
        await write(pytest.fail)
    assert place.fetch() == b"theirs"
    places.key, places.path = f"new{places.key}", places.path.with_name("new.pt")
    place = places.named(kind)
    await write(lambda: None)
    assert unzip(place.fetch())["small"] == b"abc"


@pytest.mark.parametrize("kind", NAMED)
async def test_folders_are_listed_and_pruned(places, kind):
    place = places.named(kind)
    place.put(b"not ours")
    folder = str(place.location).rpartition("/")[0]
    async with ac.Checkpoints(folder, keep=4, storage_options=place.options) as run:
        assert await run.latest() is None
        for step in 1, 2, 9, 10, 100, 1_000_000_000:
            await run.save(step, {"step": np.array(step)})
        assert list(await run.steps()) == [9, 10, 100, 1_000_000_000]
        step, location = await run.latest()
    assert (await ac.load(location, storage_options=place.options))["step"] == step == 1_000_000_000
    assert place.fetch() == b"not ours"


@pytest.mark.parametrize("kind", ["file", "bytesio", "aiofiles"])
async def test_a_file_object_is_read_from_its_position(places, kind):
    place = await places.source(kind, b"prefix" + ARCHIVE)
    with suppress(TypeError):
        await place.location.seek(6)
    async with reader_at(place) as reader:
        assert (await reader.read("after")).tobytes() == RECORDS["after"]
