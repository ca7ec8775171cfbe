"""Faults of disks, pipes and servers, each met by every format."""

import asyncio
import errno
import gc
import gzip
import io
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from aiohttp import web

import aiocontainer as ac

from .support.formats import FILES, FORMATS, WRITERS, content, encoded, read_back
from .support.helpers import CountingSource, KiB, MiB
from .support.mock import MockServer, cut, s3_error

SIZE = 1500 * KiB
OLD, NEW = content(0, SIZE), content(1, SIZE)
STREAMED = [name for name, format in FORMATS.items() if not format.named]
SINGLE = [name for name in WRITERS if name in FILES]


def each(names):
    return pytest.mark.parametrize("name", names)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def options(mock):
    return {"storage_options": mock.options | {"part_size": 256 * KiB, "retries": 3}}


@each(WRITERS)
@pytest.mark.parametrize("when", ["mid-record", "last bytes", "sync", "close"])
async def test_a_full_disk(tmp_path, monkeypatch, name, when):
    await FORMATS[name].write(path := tmp_path / "file", NEW)
    size = max(map(len, files_in(tmp_path).values()))
    await FORMATS[name].write(path, OLD)
    before, room, write, close = files_in(tmp_path), size - (9 if when == "last bytes" else 9999), os.pwritev, os.close

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def limited(descriptor, buffers, offset):
        return full() if offset >= room else write(descriptor, [b"".join(buffers)[: room - offset]], offset)

    with monkeypatch.context() as patch:
        faults = {"sync": ("fsync", full), "close": ("close", lambda descriptor: full(close(descriptor)))}
        patch.setattr(os, *faults.get(when, ("pwritev", limited)))
        with pytest.raises(OSError, match=r"file.*: No space left") as caught:
            await FORMATS[name].write(path, NEW)
    assert caught.value.errno == pickle.loads(pickle.dumps(caught.value)).errno == errno.ENOSPC
    assert files_in(tmp_path) == before


@each(WRITERS)
@pytest.mark.parametrize("storage", ["local", "s3"])
async def test_several_writers_on_one_path(tmp_path, options, name, storage):
    dest, versions = tmp_path / "file" if storage == "local" else "s3://bucket/file", [OLD, NEW, content(2, SIZE)]
    await asyncio.gather(*(FORMATS[name].write(dest, data, **options) for data in versions))
    assert await read_back(name, dest, SIZE, **options) in map(bytes, versions)
    assert not list(tmp_path.rglob(".*"))


@each(STREAMED)
async def test_through_a_pipe(name):
    async def write():
        with open(ends[1], "wb") as file:
            await FORMATS[name].write(file, NEW)

    with open((ends := os.pipe())[0], "rb") as file:
        assert (await asyncio.gather(read_back(name, file, SIZE), write()))[0] == bytes(NEW)


@each([name for name in WRITERS if name != "sharded"])
async def test_a_buffer_is_free_once_the_call_has_returned(name, mock, options):
    async def slow(request, seen):
        await asyncio.sleep(0.02)

    mock.fault, data = slow, NEW.copy()
    await FORMATS[name].write("s3://bucket/file", data, **options)
    data[:] = 0
    mock.fault = None
    assert await read_back(name, "s3://bucket/file", SIZE, **options) == bytes(NEW)


@pytest.mark.parametrize("make", [ac.KeyedWriter, ac.ArchiveWriter, ac.TFRecordWriter, ac.caffe2.MinidbWriter])
@pytest.mark.parametrize("size", [100, 100 * KiB, 9 * MiB])
async def test_a_record_may_change_once_write_has_returned(make, size):
    async def written(change):
        async def slow(chunk):
            await asyncio.sleep(0.001)
            chunks.append(bytes(chunk))

        chunks, data = [], content(0, size)
        async with make(slow) as writer:
            key = ["key"] * (make in (ac.ArchiveWriter, ac.caffe2.MinidbWriter))
            await getattr(writer, "put" if hasattr(writer, "put") else "write")(*key, data)
            data[:] *= not change
        return b"".join(chunks)

    assert await written(True) == await written(False)


@each(FILES)
@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b"<!DOCTYPE html><html>" + b"Sign in " * 99, "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
    ],
)
async def test_another_kind_of_file_is_named(mock, name, data, kind):
    with pytest.raises(ac.FormatError, match=f"bucket/file.*{kind}"):
        await read_back(name, mock.put("file", data), SIZE)


@each(WRITERS)
async def test_too_few_parts_publish_nothing(name, mock, options):
    options["storage_options"]["max_parts"] = 2
    with pytest.raises(ac.UsageError, match="2 parts"):
        await FORMATS[name].write("s3://bucket/file", NEW, **options)
    assert (mock.objects, mock.uploads) == ({}, {})


@each(SINGLE)
async def test_parts_are_equal(name, mock, options):
    await FORMATS[name].write("s3://bucket/file", NEW, **options)
    assert set(mock.part_sizes[:-1]) == {256 * KiB}


@each(WRITERS)
@pytest.mark.parametrize("step", ["create", "part", "complete"])
async def test_a_refused_step_keeps_the_old_object(name, mock, options, step):
    async def refuse(request, seen):
        return s3_error(403, "AccessDenied") if seen.step == step else None

    await FORMATS[name].write("s3://bucket/file", OLD, **options)
    mock.fault, before = refuse, dict(mock.objects)
    with pytest.raises(PermissionError):
        await FORMATS[name].write("s3://bucket/file", NEW, **options)
    assert (mock.objects, mock.uploads) == (before, {})


@each(WRITERS)
@pytest.mark.parametrize("trouble", ["an error behind 200", "a lost reply"])
async def test_a_troubled_commit(name, mock, options, trouble):
    async def once(request, seen):
        if seen.step == "complete" and len(mock.steps("complete")) == 1:
            if trouble == "an error behind 200":
                return s3_error(200, "InternalError")
            return await cut(request, await mock.answer(request, seen), 0)

    mock.fault = once
    await FORMATS[name].write("s3://bucket/file", NEW, **options)
    assert (await read_back(name, "s3://bucket/file", SIZE, **options), mock.uploads) == (bytes(NEW), {})


@each(FILES)
@pytest.mark.parametrize("conditions", ["kept", "ignored"])
async def test_an_object_swapped_between_two_requests(name, mock, conditions):
    async def swap(request, seen):
        if len(mock.seen) == 2:
            mock.put("file", other)
        if conditions == "ignored":
            return mock._read("file", {"Range": request.headers["Range"]})

    other, url, mock.fault = await encoded(name, NEW), mock.put("file", await encoded(name, OLD)), swap
    with pytest.raises(ac.SourceChangedError):
        await read_back(name, url, SIZE)


@each(FILES)
@pytest.mark.parametrize("reply", ["whole", "shifted", "encoded"])
async def test_bytes_are_never_misplaced(name, mock, options, reply):
    async def misbehave(request, seen):
        if reply == "whole":
            return mock._read("file", {})
        if len(mock.seen) > 1:
            response = mock._read("file", {"Range": f"bytes=7-{SIZE // 2}"} if reply == "shifted" else request.headers)
            headers = {**response.headers, **({"Content-Encoding": "gzip"} if reply == "encoded" else {})}
            body = gzip.compress(response.body, 0) if reply == "encoded" else response.body
            return web.Response(status=206, body=body, headers=headers)

    url, mock.fault = mock.put("file", await encoded(name, OLD)), misbehave
    if reply == "whole":
        assert await read_back(name, url, SIZE, **options) == bytes(OLD)
    else:
        with pytest.raises(ac.StorageError, match=r"not the one asked for|Content-Encoding"):
            await read_back(name, url, SIZE, **options)


@each(FILES)
@pytest.mark.parametrize("stall", [False, True], ids=["drop", "stall"])
async def test_a_body_resumes_at_its_byte(name, mock, options, stall):
    async def once(request, seen):
        response = await mock.answer(request, seen)
        if len(response.body) > 300 * KiB and not resumes:
            start = int(response.headers["Content-Range"][6:].partition("-")[0])
            resumes.append(f"bytes={start + int(0.6 * len(response.body))}-")
            return await cut(request, response, 0.6, stall)
        return response

    resumes, url, mock.fault = [], mock.put("file", await encoded(name, OLD)), once
    options["storage_options"]["idle_timeout"] = 0.3
    assert await read_back(name, url, SIZE, **options) == bytes(OLD)
    assert any(seen.headers["Range"].startswith(resumes[0]) for seen in mock.seen)


@each(FILES)
async def test_a_redirect_that_expires(name, mock, caplog):
    async def redirect(request, seen):
        return web.Response(status=302, headers={"Location": f"{url}?signature=secret{len(mock.seen)}"})

    async def expire(request, seen):
        return web.Response(status=403) if sum(each.query == seen.query for each in other.seen) > 1 else None

    with MockServer() as other, caplog.at_level("DEBUG"):
        url, mock.fault, other.fault = other.put("file", await encoded(name, OLD)), redirect, expire
        options = {"headers": {"Authorization": "Bearer dummy"}}
        assert await read_back(name, f"{mock.url}/file", SIZE, storage_options=options) == bytes(OLD)
    assert [{"Authorization" in seen.headers for seen in server.seen} for server in (mock, other)] == [{True}, {False}]
    assert len(mock.seen) > 1
    assert "secret" not in caplog.text


@each(STREAMED)
async def test_a_slow_source_gets_few_reads(name):
    source = CountingSource(await encoded(name, OLD), delay=0.002)
    assert await read_back(name, source, SIZE) == bytes(OLD)
    assert len(source.reads) < 30


@each(STREAMED)
def test_threads_with_loops_of_their_own(name):
    def round_trip(data):
        asyncio.run(FORMATS[name].write(buffer := io.BytesIO(), data, limits=limits))
        return asyncio.run(read_back(name, buffer.getbuffer(), SIZE, limits=limits))

    limits = ac.Limits(2, MiB)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(round_trip, [OLD, NEW])) == [bytes(OLD), bytes(NEW)]


@each(STREAMED)
async def test_a_buffer_is_let_go_without_the_collector(name):
    source = np.frombuffer(await encoded(name, OLD), np.uint8)
    alive = weakref.ref(source)
    gc.disable()
    try:
        assert await read_back(name, source, SIZE) == bytes(OLD)
        del source
        await asyncio.sleep(0.05)  # a worker thread drops its last job just after it reports
        assert alive() is None
    finally:
        gc.enable()
