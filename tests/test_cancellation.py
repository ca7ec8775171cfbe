"""Every public async call is cancelled at each step that it, or any task under it, takes."""

import asyncio
import itertools
import os
import random
import types

import anyio
import numpy as np
import pytest

import aiocontainer as ac

from .support.formats import FORMATS, WRITERS, as_records, content, encoded, pieces, read_back, soak
from .support.helpers import KiB, chunked
from .support.leaks import Baseline

pytestmark = pytest.mark.soak
SIZE = 1400 * KiB
OLD, NEW = content(0, SIZE), content(1, SIZE)


async def cancelled_at(step, how, work):
    """Run `work()`, and return whether it reached that step."""
    steps, scope, loop = itertools.count(), anyio.CancelScope(), asyncio.get_running_loop()
    reached = []

    @types.coroutine
    def counting(coroutine):
        resume, value = coroutine.send, None
        while True:
            try:
                waiting_for = resume(value)
            except StopIteration as ended:
                return ended.value
            if next(steps) == step:
                reached.append(loop.call_soon(scope.cancel if how == "scope" else task.cancel))
            try:
                resume, value = coroutine.send, (yield waiting_for)
            except BaseException as error:
                resume, value = coroutine.throw, error

    async def counted(coroutine):
        return await counting(coroutine)

    def make_task(loop, coroutine, **options):
        task = asyncio.Task(counted(coroutine), loop=loop, **options)
        task.add_done_callback(lambda _: coroutine.close())  # it may have been cancelled before its first step
        return task

    async def scoped():
        with scope:
            await work()

    loop.set_task_factory(make_task)
    try:
        await asyncio.wait([task := loop.create_task(scoped())])
    finally:
        loop.set_task_factory(None)
    if not (task.cancelled() and reached and how == "task"):
        task.result()
    return bool(reached)


async def at_each_step(work, limits, check, *, quick=False):
    """CI takes a few steps at random, unless the work is `quick`."""
    await work()
    baseline, rng, step = Baseline(), random.Random(os.environ["PYTEST_CURRENT_TEST"]), 0
    while any([await cancel_and_check(step, how, work, limits, baseline, check) for how in ("scope", "task")]):
        step += 1 if quick else soak(rng.randint(1, 4 + 2 * step), 1)
    assert step


async def cancel_and_check(step, how, work, limits, baseline, check):
    reached = await cancelled_at(step, how, work)
    await check(lambda: baseline.check(limits))
    return reached


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path, mock):
    """A folder, the options to reach it, and what lists the things in it."""
    options = {"limits": ac.Limits()}
    if request.param == "local":
        return tmp_path, options, lambda: [path.name for path in tmp_path.rglob("*") if path.is_file()]
    options["storage_options"] = mock.options | {"part_size": 512 * KiB}
    return "s3://bucket", options, lambda: [*mock.objects, *mock.uploads]


@pytest.mark.parametrize("name", WRITERS)
async def test_a_cancelled_write_leaves_the_old_or_the_new(place, name):
    (folder, options, listing), write = place, FORMATS[name].write
    await write(dest := f"{folder}/file", OLD, durable=False, **options)
    count = len(listing())

    async def check(nothing_is_left):
        await nothing_is_left()
        assert len(listing()) == count
        if (found := await read_back(name, dest, SIZE, **options)) != OLD.tobytes():
            assert found == NEW.tobytes()
            await write(dest, OLD, durable=False, **options)

    await at_each_step(lambda: write(dest, NEW, durable=False, **options), options["limits"], check)


async def cancel_reads(name, source, options):
    async def check(nothing_is_left):
        out[:] = 99
        await nothing_is_left()
        await asyncio.sleep(0.002)
        assert out.min() == out.max() == 99

    out = np.empty(SIZE, np.uint8)
    await at_each_step(lambda: FORMATS[name].read(source(), out, **options), options["limits"], check)


@pytest.mark.parametrize("name", FORMATS)
async def test_a_cancelled_read_lets_go_of_the_buffer(place, name):
    folder, options, _ = place
    await FORMATS[name].write(source := f"{folder}/file", OLD, durable=False, **options)
    await cancel_reads(name, lambda: source, options)


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if not format.named])
async def test_a_cancelled_read_of_a_stream_leaves_no_copy(name):
    data = await encoded(name, OLD)
    await cancel_reads(name, lambda: chunked(data, 600 * KiB), {"limits": ac.Limits()})


@pytest.mark.parametrize("what", ["count", "index", "stream"])
async def test_a_file_is_closed_wherever_the_cancellation_falls(tmp_path, what):
    async with ac.TFRecordWriter(path := tmp_path / "a.tfrecord", index=True) as writer:
        await writer.write(b"abc")
    data, limits = await encoded("safetensors", OLD[:99]), ac.Limits()

    async def read_index():
        async with ac.TFRecordReader(path, index=True, limits=limits):
            pass

    works = {
        "count": lambda: ac.Dataset([path], limits=limits).count(),
        "index": read_index,
        "stream": lambda: ac.load(chunked(data, 999), limits=limits),
    }
    await at_each_step(works[what], limits, lambda nothing_is_left: nothing_is_left(), quick=True)


async def history(folder, options):
    async with ac.Checkpoints(folder, keep=1, **options) as run:
        await run.save(1, pieces(OLD), durable=False)
        await (await run.save_in_background(1, pieces(NEW), durable=False))
        await run.latest()


async def background(folder, options):
    await ac.save_in_background(pieces(NEW), f"{folder}/checkpoint-00000001.pt", durable=False, **options)
    await ac.wait_for_saves()


async def shards(folder, options):
    settings = {"max_records": 25, "index": True, "overwrite": True, "durable": False}
    async with ac.ShardedTFRecordWriter(f"{folder}/part-{{}}.tfrecord", **settings, **options) as writer:
        await writer.write_columns({"record": as_records(OLD[:999])})
    await ac.infer_features(writer.files[0], **options)
    await ac.Dataset(writer.files, **options).count()
    async with ac.TFRecordWriter(writer.files[1], append=True, durable=False, **options) as appender:
        await appender.write(b"")
        await appender.flush()


async def blobs(_, options):
    store, limits = ac.caffe2.MemoryStore(), options["limits"]
    await ac.caffe2.save(pieces(OLD[:999]), store, limits=limits)
    await ac.caffe2.load(store, limits=limits)
    await ac.caffe2.deserialize_blob(await ac.caffe2.serialize_blob(OLD[:999], "a", limits=limits), limits=limits)


@pytest.mark.parametrize("work", [history, background, shards, blobs])
async def test_the_other_calls(place, work):
    folder, options, listing = place
    await work(folder, options)
    expected = set(listing())

    async def check(nothing_is_left):
        await ac.wait_for_saves(release=True)  # one that has begun goes on, as is its purpose
        await nothing_is_left()
        assert set(listing()) == expected

    await at_each_step(lambda: work(folder, options), options["limits"], check)
