"""Restoring to a device and saving from it. Without a GPU, the CPU stands in, and is staged as a device is."""

import asyncio
import contextlib

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import aiocontainer as ac
import aiocontainer.torch
from aiocontainer.arrays import staging

from .support.helpers import MiB, flipped

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def _staged(monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(staging, "is_host", lambda device: False)


def state_on(device):
    generator = torch.Generator().manual_seed(0)
    base = torch.randn(3001, 2000, generator=generator).to(device)
    return {
        "large": base,
        "view": base[5:900, 7:].t(),
        "half": torch.randn(700_001, generator=generator).to(device, torch.bfloat16),
        "conj": torch.randn(5, 3, dtype=torch.complex64, generator=generator).to(device).conj(),
        "flags": (base[0] > 0).clone(),
        "empty": base.new_empty(0, 3),
        **{f"small.{number}": torch.full((number,), number, device=device) for number in range(300)},
    }


def assert_equal(actual, expected, device=DEVICE):
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (actual[key].device, actual[key].dtype) == (device, tensor.dtype), key
        assert torch.equal(actual[key].cpu(), tensor.cpu()), key


@contextlib.contextmanager
def behind_slow_work():
    """On a stream of its own, where whatever is queued next runs only after a good while."""
    if DEVICE.type == "cpu":
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        yield
    torch.cuda.synchronize()


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
@pytest.mark.parametrize("limits", [None, ac.Limits(2, 8 * MiB)], ids=["default", "tight"])
async def test_there_and_back(tmp_path, name, limits):
    state = state_on(DEVICE)
    await ac.save(state, path := tmp_path / name, limits=limits)
    assert_equal(await ac.load(path, device=DEVICE, limits=limits), state)
    assert_equal(await ac.load(path, framework="torch"), state, torch.device("cpu"))
    targets = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    await ac.load_into(path, targets, limits=limits)
    assert_equal(targets, state)


def test_torch_reads_ours_and_we_read_torchs(tmp_path):
    state = state_on(DEVICE)
    aiocontainer.torch.save(state, tmp_path / "ours.pt")
    assert_equal(torch.load(tmp_path / "ours.pt"), state)
    torch.save({"state": state, "rng": torch.get_rng_state()}, tmp_path / "theirs.pt")
    loaded = aiocontainer.torch.load(tmp_path / "theirs.pt")
    assert_equal(loaded["state"], state)
    assert loaded["rng"].is_cpu
    assert loaded["state"]["view"].untyped_storage().data_ptr() == loaded["state"]["large"].data_ptr()


async def test_slices_and_casts_over_http(tmp_path, mock):
    await ac.save({"large": (large := state_on("cpu")["large"])}, tmp_path / "a.pt")
    url, target = mock.put("a", (tmp_path / "a.pt").read_bytes()), torch.zeros(999, 2901, dtype=torch.half).t()
    await ac.load_into(url, {"large": (target := target.to(DEVICE))}, slices={"large": np.s_[100:, 1:1000]}, cast=True)
    assert torch.equal(target.cpu(), large[100:, 1:1000].half())
    assert torch.equal((await ac.load(url, device=DEVICE))["large"].cpu(), large)


@pytest.mark.parametrize("how", ["blocking", "async", "background"])
def test_copies_follow_the_work_on_the_callers_stream(tmp_path, how):
    def call(name, *arguments):
        return asyncio.run(getattr(ac, name)(*arguments)) if how == "async" else getattr(ac.blocking, name)(*arguments)

    state, path = {"w": torch.zeros(5 * MiB, device=DEVICE)}, tmp_path / "a.pt"
    with behind_slow_work():
        state["w"].fill_(1)
        call("save_in_background" if how == "background" else "save", state, path)
        state["w"].fill_(2)
    ac.blocking.wait_for_saves(release=True)
    with behind_slow_work():
        state["w"].fill_(3)
        call("load_into", path, state)
    assert state["w"].unique().tolist() == [1]


async def test_damage_is_found_on_the_way(tmp_path):
    await ac.save(state_on(DEVICE), path := tmp_path / "a.pt")
    with pytest.raises(ac.ChecksumError, match="'large'"):
        await ac.load(flipped(path.read_bytes(), 20 * MiB), device=DEVICE)


def test_training_resumes_exactly(tmp_path):
    def trainer(seed):
        torch.manual_seed(seed)
        model = torch.nn.Linear(300, 200, device=DEVICE)
        return {"model": model, "optim": torch.optim.AdamW(model.parameters())}

    def step(model, optim):
        model(torch.ones(300, device=DEVICE)).square().sum().backward()
        optim.step()
        optim.zero_grad()

    first, second = trainer(0), trainer(1)
    step(**first)
    ac.blocking.save({name: part.state_dict() for name, part in first.items()}, tmp_path / "a.pt")
    ac.blocking.load_into(tmp_path / "a.pt", second)
    for each in first, second:
        step(**each)
    assert_equal(second["model"].state_dict(), first["model"].state_dict())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_distributed_checkpoint(tmp_path):
    state = state_on(DEVICE)
    dcp.save(state, storage_writer=aiocontainer.torch.StorageWriter(tmp_path), no_dist=True)
    for reader in aiocontainer.torch.StorageReader, dcp.FileSystemReader:
        targets = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
        dcp.load(targets, storage_reader=reader(tmp_path), no_dist=True)
        assert_equal(targets, state)
