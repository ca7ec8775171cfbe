"""Large records, many records, many files, many callers and long runs. `make soak` has the full sizes."""

import asyncio
import gc
import itertools
import json
import random
import threading
import time
import zlib
from contextlib import suppress

import numpy as np
import pytest

import aiocontainer as ac

from .support.excess import kibibytes
from .support.formats import FORMATS, content, read_back, soak
from .support.helpers import ROOT, CountingSource, KiB, MiB, python
from .support.leaks import Baseline, assert_idle
from .support.mock import cut, s3_error

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "a.minidb", "keyed", "tfrecord"])
async def test_one_huge_record(tmp_path, name):
    size, path = soak(70 * MiB, 4200 * MiB), tmp_path / name
    data = np.resize(np.arange(1_000_003, dtype=np.float32), size // 4)
    expected, after = zlib.crc32(data), np.ones(3, np.float32)
    if "." in name:
        await ac.save({"huge": data, "after": after}, path, durable=False)
        del data
        found = list((await ac.load(path)).values())
    else:
        async with (ac.KeyedWriter if name == "keyed" else ac.TFRecordWriter)(path, durable=False) as writer:
            await writer.write_many([data, after])
        del data
        async with ac.KeyedReader(path) if name == "keyed" else ac.TFRecordReader(path, max_record_size=size) as reader:
            found = [record[1] if name == "keyed" else record async for record in reader]
    path.unlink()
    assert list(map(zlib.crc32, found)) == [expected, zlib.crc32(after)]


@pytest.mark.parametrize("name", ["torch", "safetensors", "caffe2", "archive", "keyed", "minidb", "tfrecord"])
def test_ten_times_the_records_cost_ten_times_as_much(tmp_path, name):
    code = "import sys; from tests.support.many import main; main(*sys.argv[1:])"
    (seconds, mebibytes), (more_seconds, more_mebibytes) = json.loads(
        python(code, name, soak(2000, 10_000), tmp_path / "file", cwd=ROOT).stdout
    )
    print(f"{name}: {more_seconds / seconds:.1f} times the CPU time; {mebibytes:.0f} and {more_mebibytes:.0f} MiB")
    assert more_mebibytes < 15 * mebibytes + 30
    assert more_seconds < soak(np.inf, 20) * seconds


def test_many_files_under_few_descriptors(tmp_path):
    code = """
        import resource, sys, numpy as np, aiocontainer as ac
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        folder, count = sys.argv[1], int(sys.argv[2])
        state = {f"w{number}": np.full(2, number) for number in range(count)}
        ac.blocking.save(state, f"{folder}/model", max_shard_size=16, durable=False)
        assert [array[1] for array in ac.blocking.load(f"{folder}/model").values()] == list(range(count))
        with ac.blocking.ShardedTFRecordWriter(folder + "/data/{}.tfrecord", max_records=2, durable=False) as writer:
            writer.write_many(b"%d" % number for number in range(2 * count))
        assert len(writer.files) == count
        for shuffle in False, True:
            with ac.Dataset(f"{folder}/data", batch_size=64, shuffle=shuffle).open() as batches:
                assert sorted(int(record) for batch in batches for record in batch) == list(range(2 * count))
    """
    python(code, tmp_path, soak(400, 10_000), timeout=1700)


async def test_a_shard_that_is_not_held_open_may_not_change(tmp_path):
    await ac.save({f"w{number}": np.full(2, number) for number in range(80)}, tmp_path, max_shard_size=16)
    async with ac.open_checkpoint(tmp_path) as checkpoint:
        await asyncio.sleep(0.02)  # a file's times are only so fine
        await ac.save({"w79": np.zeros(2, int)}, max(tmp_path.glob("model-*")))
        with pytest.raises(ac.SourceChangedError):
            await checkpoint.load()


async def test_200_restores_share_one_limit_and_none_starves(tmp_path):
    async def restore(source, size):
        await ac.load_into(source, {"w": (out := np.empty(size, np.uint8))}, limits=limits)
        ended.append(source)
        return out.min() == out.max() == 7

    limits, ended, sizes, files = ac.Limits(8, 8 * MiB), [], [64 * MiB] * 2 + [soak(100 * KiB, 4 * MiB)] * 198, {}
    for size in set(sizes):
        await ac.save({"w": np.full(size, 7, np.uint8)}, tmp_path / "a.pt", durable=False)
        files[size] = (tmp_path / "a.pt").read_bytes()
    sources = [CountingSource(files[size], delay=0.02) for size in sizes]
    assert all(await asyncio.gather(*map(restore, sources, sizes, strict=True)))
    # The two large ones were first in line, and still kept nobody waiting.
    assert set(ended[-2:]) == set(sources[:2])
    assert max(source.most_in_flight for source in sources) <= 8
    assert_idle(limits)


async def test_a_mixed_run_leaks_nothing(tmp_path, mock):
    async def trouble(request, seen):
        mock.seen.clear()
        if seen.step == "get" and rng.random() < 0.03:
            return await cut(request, await mock.answer(request, seen), 0.5)
        return s3_error(503, "SlowDown") if rng.random() < 0.03 else None

    async def job(slot, name):
        data = content(rng.randrange(9), size := rng.choice([3000, 300 * KiB, 3 * MiB]))
        dest = f"{rng.choice([tmp_path, 's3://bucket'])}/{slot}-{name}"
        with suppress(TimeoutError):
            async with asyncio.timeout(rng.choice([None, None, rng.random() / 20])):
                await FORMATS[name].write(dest, data, durable=False, **options)
                assert await read_back(name, dest, size, **options) == bytes(data)

    async def run(seconds):
        deadline, rounds = time.monotonic() + seconds, 0
        while time.monotonic() < deadline:
            await asyncio.gather(*itertools.starmap(job, enumerate(FORMATS)))
            rounds += 1
        await baseline.check(limits)
        assert (mock.uploads, list(tmp_path.rglob(".*"))) == ({}, [])
        gc.collect()
        return rounds * len(FORMATS), len(gc.get_objects()), kibibytes("VmRSS") >> 10, threading.active_count()

    rng, limits, baseline, mock.fault = random.Random(0), ac.Limits(), Baseline(), trouble
    options = {"limits": limits, "storage_options": mock.options | {"part_size": MiB}}
    early, late = await run(soak(2, 120)), await run(soak(2, 480))
    print("jobs, objects, MiB and threads after the first fifth:", early, "and after the rest:", late)
    assert late[1] - early[1] < 5000
    assert late[2] - early[2] < 200
    assert late[3] - early[3] < 30
