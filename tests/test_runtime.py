"""Limits, cancellation, the event loop, the blocking twins and processes."""

import asyncio
import gc
import inspect
import random
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import aiocontainer as ac
from aiocontainer.runtime.limits import Lane

from .support.helpers import CollectingSink, CountingSource, MiB, assert_same, noise, python, torch_archive, until
from .support.leaks import assert_idle

STATE = {f"t{index}": np.full(MiB, index, np.uint8) for index in range(24)}


@pytest.fixture
def path(tmp_path):
    ac.blocking.save(STATE, tmp_path / "a.pt", durable=False)
    return tmp_path / "a.pt"


def test_one_limit_across_threads_and_loops(path):
    limits, source = ac.Limits(concurrency=4), CountingSource(path.read_bytes(), delay=0.005)
    with ThreadPoolExecutor(3) as pool:
        for loaded in pool.map(lambda _: ac.blocking.load(source, limits=limits), range(3)):
            assert_same(loaded, STATE)
    assert 1 < source.most_in_flight <= 4 + 2  # each other stream may always have one
    assert_idle(limits)


async def test_waiters_are_served_in_order_and_cancelled_ones_leak_nothing():
    limits, served, rng = ac.Limits(memory=100), [], random.Random(0)
    lanes = [Lane(limits) for _ in range(10)]

    async def wait(index):
        await lanes[index].memory.take(amount := 90 if index % 2 else 50)
        served.append(index)
        lanes[index].memory.give_back(amount)

    for lane in lanes:
        await lane.memory.take(1)
    await lanes[0].memory.take(90)
    tasks = [asyncio.create_task(wait(index)) for index in range(10)]
    await asyncio.sleep(0)
    lanes[0].memory.give_back(90)
    for index in (cancelled := {0, *rng.sample(range(10), 3)}):
        tasks[index].cancel()
    await asyncio.wait(tasks)
    assert served == [index for index in range(10) if index not in cancelled]
    assert limits._memory.free == 90


async def test_a_reader_feeds_a_writer_under_the_smallest_limit(tmp_path):
    limits, data = ac.Limits(1, 1), torch_archive({"key": noise(40 * MiB)})
    async with (
        ac.ArchiveReader(data, limits=limits) as reader,
        ac.ArchiveWriter(tmp_path / "archive.pt", limits=limits) as writer,
    ):
        await writer.write("key", reader.chunks("key"), size=reader.size_of("key"))
    assert (tmp_path / "archive.pt").read_bytes() == data
    assert_idle(limits)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_tensors_are_freed_without_the_collector(tmp_path, name, no_collector):
    state = {"w": torch.ones(MiB)}
    ac.blocking.save(state, tmp_path / name)
    ac.blocking.load_into(tmp_path / name, state)
    loads = [ac.blocking.load(tmp_path / name, keys=keys, framework="torch") for keys in (None, "w")]
    references = [weakref.ref(tree.pop("w").untyped_storage()) for tree in (state, *loads)]
    ac.blocking.caffe2.save({"w": np.ones(MiB)}, tmp_path / "blobs")
    references.append(weakref.ref(ac.blocking.caffe2.load(tmp_path / "blobs")["w"]))
    assert [reference() is None for reference in references] == [True] * 4
    assert not gc.isenabled()


async def test_the_loop_does_none_of_the_heavy_work(tmp_path, no_collector):
    """By its share of the CPU time, which a busy machine does not change. The benchmarks time the stalls."""
    state = {str(index): np.zeros(4, np.uint8) for index in range(100_000)} | {"large": np.ones(200 * MiB, np.uint8)}
    for work in ac.save(state, tmp_path / "a.pt", durable=False), ac.load(tmp_path / "a.pt"):
        loop_before, all_before = time.thread_time(), time.process_time()
        await work
        assert time.thread_time() - loop_before < 0.3 * (time.process_time() - all_before)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_restoring_2_gib_in_place_keeps_to_a_small_budget(tmp_path):
    code = """
        import re, sys, numpy as np, aiocontainer as ac
        def status(field): return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10
        state = {"flat": np.ones(1 << 28, "i4"), "matrix": np.ones((1 << 14, 1 << 14), "i4")}
        limits, before = ac.Limits(memory=64 << 20), status("VmRSS")
        ac.blocking.save(state, sys.argv[1], durable=False, limits=limits)
        state["flat"][::999] = state["matrix"][::7] = 0
        ac.blocking.load_into(sys.argv[1], {"flat": state["flat"], "matrix": state["matrix"][::-1]}, limits=limits)
        assert status("VmHWM") - before < 90
        assert state["flat"].min() == state["matrix"].min() == 1
        del state
        loaded = ac.blocking.load(sys.argv[1])
        del loaded["matrix"]
        assert status("VmRSS") < before - 900
    """
    python(code, tmp_path / "a.pt")
    (tmp_path / "a.pt").unlink()


async def test_the_collector_is_not_held_off_for_a_slow_source():
    await ac.save([np.ones(1) for _ in range(20_000)], sink := CollectingSink())
    assert gc.isenabled()
    source = CountingSource(sink.committed)
    task = asyncio.create_task(ac.load(source, progress=lambda *_: setattr(source, "delay", 60), limits=ac.Limits(1)))
    await until(lambda: source.delay and gc.isenabled())
    assert task.cancel()
    await asyncio.wait([task])


def test_importing_is_light():
    python("import sys, aiocontainer; assert not {'torch', 'aiohttp', 'botocore', 'ml_dtypes'} & set(sys.modules)")


@pytest.mark.parametrize("name", ["ArchiveReader", "ArchiveWriter", "Checkpoint", "Checkpoints"])
def test_each_twin_has_every_public_member(name):
    def public(kind):
        return {member for member, _ in inspect.getmembers(kind) if not member.startswith("_")}

    assert public(getattr(ac.blocking, name)) == public(getattr(ac, name))


async def test_the_twins_work_inside_a_running_loop(path):
    threads = {thread for thread in threading.enumerate() if "aiocontainer" in thread.name}
    with ac.blocking.open_checkpoint(path) as checkpoint:
        assert_same(dict(checkpoint.stream()), STATE)
    with ac.blocking.ArchiveReader(path) as reader, ac.blocking.ArchiveWriter(path.with_name("b")) as writer:
        writer.write("copy", reader.chunks("data/3", 1000_000))
    with ac.blocking.ArchiveReader(path.with_name("b")) as reader:
        assert ("copy" in reader, reader.serialization_id) == (True, writer.serialization_id)
        assert_same(reader.read("copy"), STATE["t3"])
    with pytest.raises(ac.UsageError, match="closed"):
        reader.read("copy")
    assert {thread for thread in threading.enumerate() if "aiocontainer" in thread.name} == threads


def test_ctrl_c_aborts_a_blocking_save(mock):
    async def interrupt(request, seen):
        if seen.query.get("partNumber") == "2":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.sleep(60)

    mock.fault, previous = interrupt, signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        ac.blocking.save(STATE, "s3://bucket/a.pt", storage_options=mock.options)
    signal.signal(signal.SIGINT, previous)
    assert (len(mock.steps("abort")), mock.objects, mock.uploads) == (1, {}, {})


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_after_the_parent_has_read(mock, path, tmp_path, method):
    mock.put("a.pt", path.read_bytes())
    (tmp_path / "main.py").write_text("""if True:
        import gc, multiprocessing, sys, aiocontainer as ac
        options, inherited = {"endpoint_url": sys.argv[1]}, []

        def work(limits):
            if inherited:
                try:
                    inherited[0].read("t1")
                    return "an inherited handle worked"
                except ac.UsageError:
                    inherited.pop().__exit__(None, None, None)
                gc.collect()
            return int(ac.blocking.load("s3://bucket/a.pt", limits=limits, storage_options=options)["t5"][-1])

        if __name__ == "__main__":
            inherited.append(ac.blocking.open_checkpoint("s3://bucket/a.pt", storage_options=options).__enter__())
            assert inherited[0].read("t1")[0] == 1
            with multiprocessing.get_context(sys.argv[2]).Pool(4) as pool:
                assert pool.map(work, [ac.Limits(4)] * 4, 1) == [5] * 4
            assert inherited[0].read("t2")[0] == 2  # and it is left open at exit
    """)
    python(
        "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')",
        tmp_path / "main.py",
        mock.url,
        method,
    )


def test_obstore_in_a_forked_child_fails_at_once(mock, path):
    mock.put("a.pt", path.read_bytes())
    code = """
        import os, sys, aiocontainer as ac
        def load():
            return ac.blocking.load("gs://bucket/a.pt", storage_options={"endpoint_url": sys.argv[1], "token": "dummy"})
        load()
        if not os.fork():
            try:
                load()
            except ac.UsageError as error:
                os._exit(0 if "spawn" in str(error) else 1)
            os._exit(1)
        assert os.wait()[1] == 0
        load()
    """
    python(code, mock.url)


async def test_anonymous_gcs_never_looks_for_credentials(mock, monkeypatch):
    for name in "GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP":
        monkeypatch.setenv(name, mock.url.removeprefix("http://"))
    options = {"endpoint_url": mock.url, "anonymous": True}
    await ac.save([1], "gs://bucket/a.pt", storage_options=options)
    assert await ac.load("gs://bucket/a.pt", storage_options=options) == [1]
    assert all(seen.path.startswith("/bucket/") for seen in mock.seen)
