import asyncio
import io
import json
import os
import zipfile

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
import transformers

import aiocontainer as ac
from aiocontainer.arrays.dtypes import BY_SAFETENSORS

from .support.helpers import assert_same, chunked, flipped, raw
from .support.mock import s3_error


def by_name(state):
    return dict(sorted(state.items()))


async def test_both_ways_with_the_real_library(tmp_path):
    kinds = [getattr(torch, dtype.name) for dtype in BY_SAFETENSORS.values()]
    state = {str(kind): torch.randint(2, (3, 8), dtype=torch.uint8).view(kind) for kind in kinds}
    state |= {"scalar": torch.tensor(2.0), "empty": torch.empty(0, 2), "重み": torch.ones(3, dtype=torch.int8)}

    def described(tensors):
        return {key: (each.dtype, each.shape, raw(each.reshape(-1).view(torch.uint8))) for key, each in tensors.items()}

    await ac.save(state, tmp_path / "ours.safetensors", metadata={"note": "é"})
    with safetensors.safe_open(tmp_path / "ours.safetensors", "pt") as file:
        assert (file.metadata(), described(file.get_tensors())) == ({"note": "é"}, described(state))
    safetensors.torch.save_file(state, tmp_path / "misnamed.pt", {"note": "é"})
    async with ac.open_checkpoint(
        chunked((tmp_path / "misnamed.pt").read_bytes(), 99), framework="torch"
    ) as checkpoint:
        assert (checkpoint.format, checkpoint.metadata) == ("safetensors", {"note": "é"})
        assert described(await checkpoint.load()) == described(state)


async def test_ties_and_views_are_written_out_and_values_are_refused(tmp_path):
    weight, path = torch.randn(4, 3, dtype=torch.complex64), tmp_path / "a.safetensors"
    await ac.save({"a": weight, "nested": {"tied": weight, "views": [weight.T.conj(), np.arange(6)[::-2]]}}, path)
    expected = {
        "a": weight,
        "nested.tied": weight,
        "nested.views.0": weight.T.conj(),
        "nested.views.1": torch.tensor([5, 3, 1]),
    }
    assert_same(by_name(safetensors.torch.load_file(path)), expected)
    for value in 3, None, [weight, 1], {}, np.array(["a"]), torch.eye(2).to_sparse(), torch.ones(1).cdouble():
        with pytest.raises(ac.UsageError, match="'step"):
            await ac.save({"a": weight, "step": value}, path)


async def test_damaged_headers():
    data = safetensors.torch.save({"a": torch.ones(2), "b": torch.ones(2)})
    for old, new, message in [
        (b"[8,16]", b"[4,12]", "overlap"),
        (b"[2]", b"[9]", "does not take"),
        (b'"b"', b'"a"', "twice"),
        (b"F32", b"F33", "F33"),
    ]:
        with pytest.raises(ac.FormatError, match=message):
            await ac.load(data.replace(old, new))
    with pytest.raises(ac.FormatError, match="follow the last tensor"):
        await ac.load(data + data)
    for position in range(len(data) - 16):
        with pytest.raises(ac.FormatError):
            await ac.load(data[: position + 16])
        try:
            assert [array.tolist() for array in (await ac.load(flipped(data, position))).values()] == [[1, 1]] * 2
        except ac.FormatError:
            continue


@pytest.fixture
def model():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=300))


@pytest.mark.parametrize("format", ["safetensors", "torch"])
async def test_transformers_loads_our_shards(model, tmp_path, format):
    await ac.save(model.state_dict(), tmp_path / "new", max_shard_size="60KB", format=format)
    assert len(os.listdir(tmp_path / "new")) > 4
    model.config.save_pretrained(tmp_path / "new")
    assert_same(transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "new").state_dict(), model.state_dict())
    assert_same(await ac.load(tmp_path / "new", framework="torch"), dict(model.state_dict()))


async def test_we_load_transformers_shards_from_anywhere(model, tmp_path, mock):
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    torch.save({"stale": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    index = tmp_path / "model.safetensors.index.json"
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b"\r\n"))
    for path in tmp_path.iterdir():
        mock.put(f"m/{path.name}", path.read_bytes())
    urls = [f"{mock.url}/bucket/m/", f"{mock.url}/bucket/m/{index.name}?token=1", "s3://bucket/m", "s3://bucket/m/"]
    for location in tmp_path, index, *urls:
        fresh = transformers.GPT2LMHeadModel(model.config)
        await ac.load_into(location, fresh, storage_options=mock.options)
        assert_same(fresh.state_dict(), model.state_dict())


def state(value, count=4):
    return {f"t{index}": np.full(100, value) for index in range(count)}


async def test_replacing_leaves_only_the_new_model_and_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    await ac.save(state(0), tmp_path / "model.safetensors")
    for value, count in (1, 4), (2, 2):
        await ac.save(state(value, count), tmp_path, max_shard_size=800)
        assert_same(await ac.load(tmp_path), state(value, count))
        assert len(os.listdir(tmp_path)) == count + 2
    with pytest.raises(FileExistsError):
        await ac.save(state(3), tmp_path, max_shard_size=800, overwrite=False)
    with pytest.raises(ac.UsageError, match="would prefer"):
        await ac.save(state(3), tmp_path, max_shard_size=800, format="torch")


@pytest.mark.parametrize("victim", ["00003-of", "index", "cancel"])
async def test_a_failed_replacement_leaves_the_old_model(mock, victim):
    async def fault(request, seen):
        if seen.step == "put" and victim == "cancel" and "00004-of" in seen.path:
            loop.call_soon_threadsafe(task.cancel)
            await asyncio.sleep(60)
        return s3_error(403, "AccessDenied") if seen.step == "put" and victim in seen.path else None

    await ac.save(state(1), "s3://bucket/m", max_shard_size=800, storage_options=mock.options)
    before, mock.fault, loop = dict(mock.objects), fault, asyncio.get_running_loop()
    task = asyncio.create_task(ac.save(state(2), "s3://bucket/m", max_shard_size=800, storage_options=mock.options))
    with pytest.raises(asyncio.CancelledError if victim == "cancel" else PermissionError):
        await task
    assert mock.objects == before


async def test_unclear_folders_and_bad_indexes(tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        await ac.load(tmp_path)
    for name in "a.pt", "b.pt":
        await ac.save(state(1), tmp_path / name)
    with pytest.raises(ac.UsageError, match=r"several.*a\.pt"):
        await ac.load(tmp_path)
    for files, error, message in [
        ({"t0": "../a.pt"}, ac.FormatError, "within its folder"),
        ({"t0": str(tmp_path / "a.pt")}, ac.FormatError, "within its folder"),
        ({"t9": "a.pt"}, ac.FormatError, "lacks it"),
        ({"t0": "c.pt"}, FileNotFoundError, r"c\.pt"),
        (None, ac.FormatError, "weight_map"),
    ]:
        (tmp_path / "x.index.json").write_text(json.dumps({"weight_map": files}))
        with pytest.raises(error, match=message):
            await ac.load(tmp_path / "x.index.json")
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        archive.write(tmp_path / "a.pt", "a.pt")
    with pytest.raises(ac.FormatError, match="unzip it"):
        await ac.load(zipped.getvalue())
