import asyncio
import io

import numpy as np
import pytest
import torch

import aiocontainer as ac

from .support.helpers import CountingSource, MiB, assert_same, flipped, noise, rezip, torch_bytes, unzip

TREE = {
    "model": {"layers": [{"w": torch.full((2,), 1.0)}, {"w": torch.full((2,), 2.0)}], "head.w[0]": torch.ones(3)},
    "step": 7,
}
MATRIX = np.frombuffer(noise(8 * MiB), np.int32).reshape(2048, 1024).copy()


async def encoded(state, kind):
    if kind == "torch.save":
        return torch_bytes({key: torch.from_numpy(array) for key, array in state.items()})
    await ac.save(state, buffer := io.BytesIO(), format=kind)
    return buffer.getvalue()


async def test_keys_prune_the_tree():
    async def load(*keys):
        return await ac.load(torch_bytes(TREE), keys=keys, framework="torch")

    assert_same(
        await load("model.layers.1.*", "step"), {"model": {"layers": [None, TREE["model"]["layers"][1]]}, "step": 7}
    )
    assert_same(await load("model"), {"model": TREE["model"]})
    assert_same(await load("model.head.w[0]"), {"model": {"head.w[0]": torch.ones(3)}})
    with pytest.raises(KeyError, match=r"'model.layer.0.w'; the nearest are 'model.layers.0.w'"):
        await load("model.layer.0.w")


async def test_an_ambiguous_key_is_an_error_only_where_keys_are_used():
    data = torch_bytes({"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}})
    assert list(await ac.load(data)) == ["a.b", "a"]
    with pytest.raises(ac.UsageError, match=r"same key, 'a\.b'"):
        await ac.load(data, keys=["a.b"])


async def test_listing_and_indices():
    async with ac.open_checkpoint(await encoded({"m": MATRIX}, "torch")) as checkpoint:
        assert checkpoint.tensors == {"m": ac.TensorInfo(np.dtype("int32"), (2048, 1024), 8 * MiB)}
        for index in np.s_[-1], np.s_[3, 4], np.s_[..., 5::7], np.s_[None, 10:10], np.s_[2000:9999]:
            assert_same(await checkpoint.read("m", index), np.asarray(MATRIX[index]))
        for index in np.s_[::-1], [1, 2], 2048, np.s_[1, 2, 3]:
            with pytest.raises(ac.UsageError):
                await checkpoint.read("m", index)


@pytest.mark.parametrize("kind", ["torch", "safetensors"])
async def test_listing_a_gigabyte_is_cheap(mock, tmp_path, kind):
    zeros = np.zeros(1 << 30, np.uint8)
    state = {f"model.layers.{index}.weight": part for index, part in enumerate(np.split(zeros, 8192))}
    await ac.save(state | {"small": np.arange(1024, dtype="f4")}, tmp_path / "big", format=kind, durable=False)
    url = mock.put("big", b"")
    mock.objects["big"] = np.memmap(tmp_path / "big", mode="r").data
    async with ac.open_checkpoint(url) as checkpoint:
        assert len(checkpoint.tensors) == 8193
        assert len(mock.seen) <= 3
        assert mock.bytes_sent <= 2 * MiB
        mock.seen.clear()
        assert (await checkpoint.read("small"))[-1] == 1023
        assert len(mock.seen) <= 1
        assert mock.bytes_sent < 5000
    (tmp_path / "big").unlink()


@pytest.mark.parametrize("kind", ["torch", "torch.save", "safetensors"])
async def test_a_tenth_moves_little_more_than_a_tenth(kind):
    state = {f"t{index}": np.full(10_000 + 3000 * (index % 7), index) for index in range(200)} | {"m": MATRIX}
    source = CountingSource(await encoded(state, kind))
    async with ac.open_checkpoint(source) as checkpoint:
        source.reads.clear()
        tenth = await checkpoint.load("t*3")
        assert_same(tenth, {key: array for key, array in state.items() if key.endswith("3")})
        assert sum(source.reads) <= 1.2 * sum(array.nbytes for array in tenth.values())
        source.reads.clear()
        assert_same(await checkpoint.read("m", np.s_[1001:1206]), MATRIX[1001:1206])
        assert sum(source.reads) <= 1.2 * MATRIX[1001:1206].nbytes
        assert checkpoint.unverified == {"torch": [], "torch.save": ["m"], "safetensors": list(state)}[kind]


async def test_slices_of_our_files_are_verified():
    data = await encoded({"before": MATRIX[:100] + 1, "m": MATRIX}, "torch")
    async with ac.open_checkpoint(flipped(data, data.index(MATRIX[1000].tobytes()))) as checkpoint:
        for sound in np.s_[:900], np.s_[2040:]:
            assert_same(await checkpoint.read("m", sound), MATRIX[sound])
        with pytest.raises(ac.ChecksumError, match="the tensor 'm'"):
            await checkpoint.read("m", np.s_[990:1010])


@pytest.mark.parametrize("change", ["other data", "other version"])
async def test_block_checksums_that_do_not_apply_are_reported_not_trusted(change):
    records = unzip(await encoded({"m": MATRIX}, "torch"))
    name = "data/0" if change == "other data" else "aiocontainer/block_crcs"
    records[name] = flipped(records[name], 5)
    report = await ac.load_into(rezip(records), {"m": (rows := np.zeros((10, 1024), "i4"))}, slices={"m": np.s_[5:15]})
    assert_same(rows, MATRIX[5:15])
    assert report.unverified == ["m"]


async def test_a_whole_view_of_anothers_file_is_still_verified():
    data = torch_bytes({"view": torch.from_numpy(MATRIX)[:10]})
    assert (await ac.load(data, keys="view"))["view"].tobytes() == MATRIX[:10].tobytes()
    with pytest.raises(ac.ChecksumError):
        await ac.load(flipped(data, 10_000), keys="view")


async def test_a_stream_keeps_to_its_budget_and_stops_with_its_checkpoint():
    state = {f"t{index}": np.full(MiB, index, np.uint8) for index in range(60)}
    source, tasks = CountingSource(await encoded(state, "torch")), asyncio.all_tasks()
    async with ac.open_checkpoint(source, limits=ac.Limits(memory=8 * MiB)) as checkpoint:
        source.reads.clear()
        async for key, array in checkpoint.stream():
            await asyncio.sleep(0.003)
            assert_same(array, state[key])
            assert sum(source.reads) < (int(array[0]) + 12) * MiB
        assert key == "t59"
        assert (await anext(checkpoint.stream(["t1*"])))[0] == "t1"
    assert asyncio.all_tasks() == tasks
