"""Sharing, shuffling and resuming."""

import asyncio
import gzip
import json
import os
import pickle
import random
import shutil
import threading
import time
from collections import Counter

import numpy as np
import pytest

import aiocontainer as ac

from .support.helpers import ROOT, flipped, python, until
from .support.records import SAMPLES, entry, field, framed, int_example, write_shards

FEATURES = {"id": ac.Fixed("int64"), "label": ac.Fixed("int64"), "filler": ac.Ragged("int64")}


def ids_of(batch):
    return batch["id"][~batch.get("is_padding", np.zeros(len(batch["id"]), bool))].tolist()


async def run(dataset, stop=None, **options):
    """The ids of each batch, and the position before each and at the end."""
    found = []
    async with dataset.open(**options) as batches:
        positions = [json.loads(json.dumps(batches.position()))]
        while len(found) != stop and (batch := await anext(batches, None)):
            found.append(ids_of(batch))
            positions.append(json.loads(json.dumps(batches.position())))
    return found, positions


async def run_job(sources, ranks, workers=1, steps=None, resume=None, epoch=None, **options):
    """Each rank's batches, as its DataLoader would interleave them, and the position after them."""
    everything, ends = [], []
    for rank in range(ranks):
        dataset, by_step = ac.Dataset(sources, FEATURES, rank=rank, world_size=ranks, **options), {}
        for worker in range(workers):
            found, positions = await run(dataset, resume=resume, epoch=epoch, worker=worker, workers=workers)
            by_step |= {
                position["stages"][-1][-1]: (ids, position) for ids, position in zip(found, positions[1:], strict=True)
            }
        taken = [by_step[step] for step in sorted(by_step)][:steps]
        everything.append([ids for ids, _ in taken])
        ends.append(taken[-1][1] if taken else resume)
    assert all(end == ends[0] for end in ends)
    assert len({len(batches) for batches in everything}) == 1
    return everything, ends[0]


def flat(nested):
    return [item for part in nested for item in (flat(part) if isinstance(part, list) else [part])]


@pytest.mark.parametrize("shuffle", [False, True])
async def test_103_records_over_2_ranks_of_4_workers(shuffle, tmp_path):
    found, _ = await run_job(write_shards(tmp_path, [103]), 2, 4, batch_size=5, shuffle=shuffle, remainder="keep")
    assert sorted(flat(found)) == list(range(103))


async def test_uneven_shards_over_4_ranks(tmp_path):
    pattern = write_shards(tmp_path, [10, 100, 0])
    padded, _ = await run_job(pattern, 4, batch_size=8, remainder="pad")
    assert (sorted(flat(padded)), len(padded[0])) == (list(range(110)), 4)
    for shuffle in False, True:
        epochs = [
            flat((await run_job(pattern, 4, epoch=epoch, batch_size=8, shuffle=shuffle))[0]) for epoch in range(3)
        ]
        assert {len(set(ids)) for ids in epochs} == {96}
        assert len(set(map(frozenset, epochs))) == 3
    dataset = ac.Dataset(pattern, batch_size=8, rank=1, world_size=4)
    async with dataset.open() as batches:
        assert (batches.dropped, batches.steps_left, len(dataset), await dataset.count()) == (14, 3, 3, 110)


async def test_padding_fills_every_batch_and_is_marked(tmp_path):
    pattern = write_shards(tmp_path, [2])
    for rank, real in enumerate([1, 1, 0]):
        options = {"batch_size": 3, "rank": rank, "world_size": 3, "remainder": "pad"}
        async with (
            ac.Dataset(pattern, FEATURES, **options).open() as decoded,
            ac.Dataset(pattern, **options).open() as raw,
        ):
            [batch], [records] = [each async for each in decoded], [each async for each in raw]
        assert len(batch["id"]) == len(batch["filler"].lengths) == len(records) == 3
        assert batch["is_padding"].tolist() == records.is_padding.tolist() == [False] * real + [True] * (3 - real)


@pytest.mark.parametrize("seed", range(25))
async def test_any_changes_of_shape_lose_and_repeat_nothing(seed, tmp_path):
    rng = random.Random(seed)
    counts = [rng.choice([0, 1, 7, 60]) for _ in range(rng.randrange(1, 6))]
    pattern = write_shards(tmp_path, counts, rng.choice([None, None, gzip.compress]))
    options = {"shuffle": rng.random() < 0.6, "shuffle_bytes": rng.choice([700, 1 << 20]), "seed": seed - 3}
    seen, position = [], None
    for last in False, False, True:
        ranks, workers, batch_size = rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 3]), rng.choice([1, 2, 5])
        remainder = rng.choice(["keep", "pad"] if last or len(seen) + 60 > sum(counts) else ["keep", "pad", "drop"])
        steps = None if last else rng.randrange(4)
        found, position = await run_job(
            pattern, ranks, workers, steps, position, batch_size=batch_size, remainder=remainder, **options
        )
        seen += flat(found)
    assert sorted(seen) == list(range(sum(counts)))


@pytest.mark.parametrize("compress", [None, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True, "shuffle_bytes": 900}, {"rank": 1, "world_size": 2}], ids=str
)
async def test_resuming_at_every_step_gives_the_unbroken_run(compress, options, tmp_path):
    def augment(batch, rng):
        return batch | {"id": batch["id"] + 1000 * rng.integers(1 << 30)}

    pattern = write_shards(tmp_path, [14, 0, 9, 21], compress)

    def dataset(threads):
        return ac.Dataset(pattern, FEATURES, batch_size=7, map=augment, threads=threads, **options)

    unbroken, positions = await run(dataset(1), epochs=2)
    assert len({ids[0] // 1000 for ids in unbroken}) == len(unbroken) >= 6
    for index, position in enumerate(positions):
        assert len(json.dumps(position)) < 300
        assert await run(dataset(5), resume=position, epochs=2) == (unbroken[index:], positions[index:])


async def test_positions_within_large_files(tmp_path):
    pattern = write_shards(tmp_path, [700, 900])
    for path in list(tmp_path.iterdir()):
        path.write_bytes(path.read_bytes() * 80)
    for shuffle in False, True:
        dataset = ac.Dataset(pattern, FEATURES, batch_size=1000, shuffle=shuffle, shuffle_bytes=1 << 20)
        unbroken, positions = await run(dataset)
        assert Counter(flat(unbroken)) == dict.fromkeys(range(1600), 80)
        for index in 3, 56, 101:
            assert (await run(dataset, resume=positions[index]))[0] == unbroken[index:]


async def test_stopping_at_37_and_resuming_on_3_ranks_replays_nothing(mock, tmp_path):
    write_shards(tmp_path, [1500, 900, 1600], filler=100)
    for path in sorted(tmp_path.iterdir()):
        mock.put(path.name, path.read_bytes())
    size, options = sum(map(len, mock.objects.values())), {"shuffle": True, "shuffle_bytes": 50_000, "batch_size": 40}
    options |= {"storage_options": mock.options, "remainder": "keep"}
    await ac.Dataset("s3://bucket/part-*", **options).count()
    mock.seen.clear()
    before, position = await run_job("s3://bucket/part-*", 2, steps=37, **options)
    assert size <= mock.bytes_sent < 1.05 * size  # run_job reads on to the end
    mock.seen.clear()
    after, _ = await run_job("s3://bucket/part-*", 3, resume=position, **options)
    assert sorted(flat([before, after])) == list(range(4000))
    assert mock.bytes_sent < 0.55 * size  # the quarter that is left, and the windows that were begun or are shared


@pytest.mark.parametrize("compress", [None, gzip.compress], ids=["plain", "gzip"])
async def test_files_sorted_by_label_give_mixed_batches(compress, tmp_path):
    pattern = write_shards(tmp_path, [500] * 10, compress)

    async def order(seed, epoch):
        dataset = ac.Dataset(pattern, FEATURES, batch_size=50, shuffle=True, shuffle_bytes=150_000, seed=seed)
        return (await run(dataset, epoch=epoch))[0]

    found = await order(0, 0)
    assert min(len({id // 500 for id in ids}) for ids in found) >= 6
    assert sorted(flat(found)) == list(range(5000))
    assert found == await order(0, 0)
    assert len({str(found), str(await order(0, 1)), str(await order(1, 0))}) == 3


async def test_positions_saved_by_version_1_still_resume():
    for case in json.loads((ROOT / "tests/data/positions-1.json").read_text()):
        dataset = ac.Dataset([SAMPLES / name for name in case["files"]], {"id": ac.Fixed("int64")}, **case["options"])
        assert (await run(dataset, resume=case["position"]))[0] == case["rest"]


async def test_a_position_holds_for_a_copy_and_for_no_other_data(tmp_path):
    (tmp_path / "a").mkdir()
    pattern = write_shards(tmp_path / "a", [30, 30])
    unbroken, positions = await run(ac.Dataset(pattern, FEATURES, batch_size=8))
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert (await run(ac.Dataset(copy, FEATURES, batch_size=8), resume=positions[2]))[0] == unbroken[2:]
    first, second = sorted(copy.iterdir())
    second.write_bytes(flipped(second.read_bytes(), second.stat().st_size - 1))
    refusals = [
        (ac.Dataset(copy), positions[2], {}, "other data"),
        (ac.Dataset(first), positions[2], {}, "other data"),
        (ac.Dataset(pattern, shuffle=True), positions[2], {}, "shuffle=False, not seed=0"),
        (ac.Dataset(pattern), positions[2], {"epoch": 1}, "within epoch 0"),
        (ac.Dataset(pattern), positions[2], {"epoch": 5}, "in epoch 0"),
        (ac.Dataset(pattern), positions[2] | {"version": 2}, {}, "version 2"),
        (ac.Dataset(pattern), positions[2] | {"stages": [[0, 1, 8, "keep", 2]]}, {}, "something else"),
        (ac.Dataset(pattern), positions[2] | {"stages": [[2, 1, 8, "keep", 99]]}, {}, "outside the data"),
        (ac.Dataset(pattern), {}, {}, "something else"),
    ]
    for dataset, position, options, message in refusals:
        with pytest.raises(ac.UsageError, match=message):
            await run(dataset, resume=position, **options)
    assert (await run(ac.Dataset(pattern, FEATURES, batch_size=8), resume=positions[-1], epoch=1))[0] == unbroken


async def test_repeating(tmp_path):
    pattern = write_shards(tmp_path, [3])
    assert (await run(ac.Dataset(pattern, FEATURES, batch_size=2), 5, epochs=None))[0] == [
        [0, 1],
        [2],
        [0, 1],
        [2],
        [0, 1],
    ]
    for dataset in ac.Dataset(pattern, batch_size=4, remainder="drop"), ac.Dataset(SAMPLES / "no_records.tfrecord"):
        assert (await run(dataset, epochs=2))[0] == []
        with pytest.raises(ac.UsageError, match="no batch"):
            await run(dataset, epochs=None)


async def test_counts_come_from_an_index_or_one_scan(mock, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    data = framed([bytes(984)] * 100)

    async def bytes_to_count(url):
        mock.seen.clear()
        assert await ac.Dataset(url).count() == 100
        return mock.bytes_sent

    async with ac.Dataset(url := mock.put("a", data)).open() as batches:
        assert len([batch async for batch in batches]) == 100
    assert (mock.bytes_sent < 1.01 * len(data), list(tmp_path.iterdir())) == (True, [])
    assert await bytes_to_count(url) > len(data) > 100 * await bytes_to_count(url)
    [entry] = tmp_path.glob("*/*/*")
    entry.write_bytes(entry.read_bytes()[:-8])
    assert await bytes_to_count(url) > len(data)
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    mock.put("a.idx", b"".join(b"%d 1000\r\n" % (1000 * number) for number in range(100)))
    assert await bytes_to_count(url) < 2000
    mock.put("a.idx", b"0 1000\n")
    assert await bytes_to_count(url) > len(data)
    mock.put("a.idx", b"0 1000\n1000 99000\n")
    with pytest.raises(ac.FormatError, match="index is stale"):
        await run(ac.Dataset(url, FEATURES, shuffle=True))


async def test_ways_to_name_files(s3, key, tmp_path):
    names = [f"train.tfrecord-0000{number}-of-00003" for number in range(3)]
    for name in names:
        shutil.copy(SAMPLES / name, tmp_path)
        s3.put(f"{key}/{name}", (SAMPLES / name).read_bytes())
    for extra in f"{names[0]}.idx", ".hidden":
        (tmp_path / extra).write_text("0 1\n")
        s3.put(f"{key}/{extra}", b"0 1\n")
    for folder in f"{tmp_path}/", f"s3://bucket/{key}/":
        for sources in (
            *(folder + end for end in ("", "*", "train.tfrecord@3", "*-0000[012]-of-?????")),
            [folder + name for name in names],
        ):
            assert len(ac.Dataset(sources, storage_options=s3.options)) == 7
        for missing in "nothing-*", "train.tfrecord@4":
            with pytest.raises(FileNotFoundError, match=missing[:7]):
                await run(ac.Dataset(folder + missing, storage_options=s3.options))


async def test_a_server_that_ignores_range(mock, tmp_path):
    async def whole(request, seen):
        return await mock.answer(request.clone(headers={}), seen)

    write_shards(tmp_path, [300, 200])
    urls, mock.fault = [mock.put(path.name, path.read_bytes()) for path in sorted(tmp_path.iterdir())], whole
    for shuffle in False, True:
        unbroken, positions = await run(ac.Dataset(tmp_path, FEATURES, batch_size=64, shuffle=shuffle))
        assert (await run(ac.Dataset(urls, FEATURES, batch_size=64, shuffle=shuffle), resume=positions[3]))[
            0
        ] == unbroken[3:]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["plain", "gzip"])
async def test_damage_is_named_or_skipped_on_request(shuffle, compress, tmp_path):
    data = framed(int_example(id=[1000 + id], label=[0]) for id in range(1000))
    size = len(data) // 1000
    (tmp_path / "a").write_bytes(compress(flipped(data, 500 * size + 2)))
    with pytest.raises(ac.ChecksumError, match=f"{tmp_path}/a, record '500', at byte {500 * size}"):
        await run(ac.Dataset(tmp_path / "a", FEATURES, batch_size=30, shuffle=shuffle))
    for _ in "scanned", "cached":
        dataset = ac.Dataset(tmp_path / "a", FEATURES, batch_size=30, shuffle=shuffle, skip_damaged=True)
        assert Counter(flat((await run(dataset, epochs=2))[0])) == {1000 + id: 2 for id in range(1000) if id != 500}
        assert [damage[1:3] for damage in dataset.damage] == [(500 * size, size)]


@pytest.mark.parametrize("shuffle", [False, True])
async def test_a_bad_example_is_named_and_the_error_stays(shuffle, tmp_path):
    pattern, good = write_shards(tmp_path, [20]), [int_example(id=[1], label=[1])] * 7
    (tmp_path / "part-1").write_bytes(framed([*good, int_example(id=[1]), *good]))
    found = []

    async def read_on(batches):
        async for batch in batches:
            found.append(batch)

    async with ac.Dataset(pattern, FEATURES, batch_size=4, shuffle=shuffle).open() as batches:
        for _ in range(2):
            with pytest.raises(
                ac.FormatError, match=f"part-1, record '7', at byte {len(framed(good))}: feature 'label'"
            ):
                await read_on(batches)
    assert shuffle or len(found) == 6


async def test_a_file_that_changes_between_epochs_is_an_error(tmp_path):
    dataset = ac.Dataset(write_shards(tmp_path, [5]), FEATURES)
    await run(dataset)
    write_shards(tmp_path, [6])
    with pytest.raises(ac.SourceChangedError):
        await run(dataset)


def test_the_launchers_rank_is_the_default(monkeypatch):
    dataset = pickle.loads(pickle.dumps(ac.Dataset(SAMPLES / "examples.tfrecord", batch_size=8)))
    assert (dataset.rank, dataset.world_size, len(dataset)) == (0, 1, 13)
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(ac.UsageError, match="RANK"):
        len(dataset)
    monkeypatch.setenv("RANK", "2")
    assert (dataset.rank, dataset.world_size, len(dataset)) == (2, 3, 4)
    assert ac.Dataset("a", world_size=1).rank == 0


async def test_a_slow_consumer_holds_reading_back(mock):
    url = mock.put("a", framed([bytes(100_000)] * 600))
    async with ac.Dataset(url, threads=1, limits=ac.Limits(memory=4 << 20)).open() as batches:
        await anext(batches)
        await asyncio.sleep(0.5)
        assert mock.bytes_sent < 12 << 20


@pytest.mark.parametrize("shuffle", [False, True])
async def test_leaving_early_or_cancelling_leaves_nothing(shuffle, tmp_path):
    pattern, running = write_shards(tmp_path, [50] * 5), set()

    def slow(batch, rng):
        running.add(threading.get_ident())
        time.sleep(0.01)
        running.remove(threading.get_ident())
        return batch

    descriptors = len(os.listdir("/dev/fd"))
    for turns in range(0, 200, 9):
        task = asyncio.create_task(run(ac.Dataset(pattern, FEATURES, shuffle=shuffle, map=slow)))
        for _ in range(turns):
            await asyncio.sleep(0.0001 * (turns > 100))
        task.cancel()
        await until(task.done)
        assert task.cancelled()
        assert (running, len(asyncio.all_tasks()), len(os.listdir("/dev/fd"))) == (set(), 1, descriptors)


def test_many_files_under_few_descriptors(tmp_path):
    code = """
        import resource, sys, aiocontainer as ac
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        for shuffle in False, True:
            with ac.Dataset(sys.argv[1], batch_size=100, shuffle=shuffle).open() as batches:
                print(len({record for batch in batches for record in batch}))
    """
    assert python(code, write_shards(tmp_path, [2] * 600)).stdout == "1200\n1200\n"


def test_a_batch_joins_files_with_unusual_encodings(tmp_path):
    for number in range(3):
        unpacked = field(1, entry("n", field(3, b"\x08" + bytes([number]))) + entry("s", field(1, field(1, b"odd"))))
        (tmp_path / f"{number}").write_bytes(framed([ac.encode_example({"n": 9, "s": b"%d" % number}), unpacked]))
    with ac.Dataset(tmp_path, {"n": ac.Fixed("int64"), "s": ac.Fixed("bytes")}, batch_size=5).open() as batches:
        first, second = batches
    assert (first["n"].tolist(), first["s"].tolist()) == ([9, 0, 9, 1, 9], [b"0", b"odd", b"1", b"odd", b"2"])
    assert second["n"].tolist() == [2]
