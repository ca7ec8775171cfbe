import io
import random

import numpy as np
import pytest
import torch

import aiocontainer as ac
from aiocontainer.arrays import staging

from .support.helpers import SAMPLES, CountingSource, MiB, assert_same, flipped, raw, torch_bytes


class Net(torch.nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.embed, self.norm = torch.nn.Linear(width, width), torch.nn.BatchNorm1d(width)
        self.head = torch.nn.Linear(width, width)
        self.head.weight, self.calls = self.embed.weight, 0

    def forward(self, x):
        self.calls += 1
        return self.head(self.norm(self.embed(x)))

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def trainer(seed, width=8, kind=torch.optim.AdamW):
    torch.manual_seed(seed)
    model = Net(width)
    optimizer = kind(model.parameters(), lr=0.1 / (1 + seed))
    return {"model": model, "optim": optimizer, "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])}


def train(parts, steps):
    for _ in range(steps):
        parts["optim"].zero_grad()
        parts["model"](torch.arange(32.0).view(4, 8).sin()).square().sum().backward()
        parts["optim"].step()
        parts["schedule"].step()
    return {name: part.state_dict() for name, part in parts.items()}


@pytest.fixture(params=["direct", "staged"])
def path_kind(request, monkeypatch):
    """`staged` sends CPU tensors through the code that other devices use."""
    if request.param == "staged":
        monkeypatch.setattr(staging, "is_host", lambda device: False)


@pytest.mark.parametrize("steps_taken", [0, 1])
@pytest.mark.parametrize("atomic", [False, True])
async def test_training_resumes_exactly(steps_taken, atomic, path_kind):
    original, resumed = trainer(0), trainer(1)
    await ac.save(train(original, 2) | {"rng": torch.get_rng_state(), "step": 2}, buffer := io.BytesIO())
    train(resumed, steps_taken)
    addresses = [parameter.data_ptr() for parameter in resumed["model"].parameters()]
    assert await ac.load_into(buffer.getvalue(), resumed, atomic=atomic) == ac.LoadReport(unexpected=["rng"])
    assert addresses == [parameter.data_ptr() for parameter in resumed["model"].parameters()]
    assert_same(train(resumed, 3), train(original, 3))


async def test_an_optimizer_that_does_not_fit_is_found_before_the_model_changes():
    data = torch_bytes(train(trainer(0), 1))
    fewer = torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))])
    for optimizer, message in [
        (trainer(1, width=4)["optim"], r"'optim.state.0.exp_avg' has shape \(8, 8\)"),
        (trainer(1, kind=torch.optim.SGD)["optim"], "not the state of a SGD"),
        (fewer, "parameter groups"),
    ]:
        with pytest.raises(ac.UsageError, match=message):
            await ac.load_into(data, {"model": (model := trainer(1)["model"]), "optim": optimizer})
        assert_same(model.state_dict(), trainer(1)["model"].state_dict())


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"b": np.zeros(4, "f4")}, r"'b' has shape \(3,\) in the file and \(4,\)"),
        ({"b": np.zeros(3, "f8")}, "float32 in the file and float64.*cast=True"),
        ({"b": 0.0}, "plain float"),
        ({"b": torch.empty(3, device="meta")}, "meta device"),
        ({"b": torch.zeros(1).expand(3)}, "broadcast"),
        ({"b": np.frombuffer(bytes(12), "f4")}, "read-only"),
        ({}, "targets lack 'b'"),
        ({"b": np.zeros(3, "f4"), "bb": np.zeros(1)}, "file lacks 'bb'.*nearest are 'b'"),
    ],
)
async def test_everything_is_checked_before_a_byte_is_written(wrong, message):
    with pytest.raises(ac.UsageError, match=f"none was changed.*{message}"):
        await ac.load_into(
            torch_bytes({"a": torch.ones(2), "b": torch.ones(3)}), {"a": (a := np.zeros(2, "f4")), **wrong}
        )
    assert not a.any()


async def test_a_late_failure_says_so_unless_atomic():
    data = torch_bytes({"w": torch.ones(MiB)})
    with pytest.raises(ac.ChecksumError) as caught:
        await ac.load_into(flipped(data, MiB), {"w": (target := torch.zeros(MiB))}, atomic=True)
    assert not target.any()
    assert "changed" not in str(caught.value)
    with pytest.raises(ac.ChecksumError, match=r"'w'.*targets were changed"):
        await ac.load_into(flipped(data, MiB), {"w": target})


async def test_renaming_ties_and_the_report():
    model, fresh = Net(), Net()
    state = {f"module.{key}": value for key, value in model.state_dict().items() if key != "head.weight"}
    for rename in {"module.": ""}, {"module": ""}:
        assert await ac.load_into(torch_bytes(state), fresh, rename=rename) == ac.LoadReport()
        assert_same(fresh.state_dict(), model.state_dict())
    targets = {"bias": torch.zeros(8), "new": torch.zeros(1)}
    rename = {"module.head.bias": "bias", "module.norm.bias": "other"}.get
    report = await ac.load_into(torch_bytes(state), targets, rename=rename, strict=False)
    assert (report, raw(targets["bias"])) == (ac.LoadReport(["new"], ["other"]), raw(model.head.bias))


async def test_a_tie_in_the_file_fills_separate_targets():
    weight = torch.randn(50_000)
    await ac.load_into(torch_bytes([weight, weight]), targets := [torch.zeros(50_000), np.zeros(50_000, "f4")])
    assert raw(targets[0]) == raw(targets[1]) == raw(weight)


async def test_autograd_notices_and_inference_tensors_work():
    model = torch.nn.Linear(2, 2)
    loss = model.weight.square().sum()
    await ac.load_into(data := torch_bytes(torch.nn.Linear(2, 2).state_dict()), model)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
    with torch.inference_mode():
        frozen = torch.nn.Linear(2, 2)
    await ac.load_into(data, frozen)
    assert raw(frozen.weight) == raw(model.weight)


@pytest.mark.parametrize(
    "name", ["views.pt", "conj_neg.pt", "big_endian.pt", "rezip_deflated.pt", "stream_torch2_13.pt"]
)
@pytest.mark.parametrize("make", [np.zeros, lambda *args: torch.from_numpy(np.zeros(*args))], ids=["numpy", "torch"])
async def test_samples_fill_targets(name, make, path_kind):
    async with ac.open_checkpoint(SAMPLES / name) as checkpoint:
        targets = {key: make(info.shape, info.dtype) for key, info in checkpoint.tensors.items()}
        await checkpoint.load_into(targets)
        assert {key: raw(array) async for key, array in checkpoint.stream()} == {
            key: raw(target) for key, target in targets.items()
        }


@pytest.mark.parametrize("seed", range(24))
async def test_random_views_slices_and_casts(seed, path_kind):
    rng = random.Random(seed)
    base = torch.arange(90 * 70 * 130, dtype=torch.int32).view(90, 70, 130)
    source = rng.choice(
        [base, base.permute(rng.sample(range(3), 3)), base[3:, ::2, 1:], base.view(-1).unfold(0, 9000, 8000)]
    )
    index = tuple(rng.choice([slice(None), slice(5, 30), slice(1, None, 3), 7]) for _ in source.shape)
    expected = source[index].to(dtype := rng.choice([torch.int32, torch.float64]))
    target = (
        torch.zeros((*expected.shape, 2), dtype=dtype)[..., 1] if seed % 2 else torch.zeros(expected.shape, dtype=dtype)
    )
    await ac.save({"w": source}, ours := io.BytesIO(), format=rng.choice(["torch", "safetensors"]))
    data = rng.choice([bytes, CountingSource])(rng.choice([ours.getvalue(), torch_bytes({"w": source})]))
    options = {"slices": {"w": index}, "cast": True, "atomic": seed % 5 == 0, "limits": ac.Limits(memory=2 * MiB)}
    await ac.load_into(data, {"w": target.numpy() if seed % 3 else target}, **options)
    assert torch.equal(target, expected)


async def test_staging_reuses_a_few_buffers(monkeypatch):
    def counted(size, device):
        allocated.append(size)
        return pinned(size, device)

    pinned, allocated = staging._pinned, []
    monkeypatch.setattr(staging, "is_host", lambda device: False)
    monkeypatch.setattr(staging, "_pinned", counted)
    base = torch.randn(25 * MiB)
    state = {"base": base, "view": base[5:50:3], "half": torch.randn(3, 5).half().T, "empty": torch.empty(0)}
    await ac.save(state, buffer := io.BytesIO())
    assert 0 < sum(allocated) < 10 * MiB
    allocated.clear()
    loaded = await ac.load(buffer.getvalue(), device="cpu", limits=ac.Limits(memory=8 * MiB))
    assert 0 < sum(allocated) < 20 * MiB
    assert_same(loaded, state)
    assert loaded["view"].data_ptr() == loaded["base"].data_ptr() + 20


@pytest.mark.parametrize("seed", range(12))
async def test_matrices_in_either_order(tmp_path, seed):
    def in_any_order(tensor):
        return tensor.t().contiguous().t() if rng.random() < 0.6 else tensor

    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 15, 16, 255, 257, 1024, 1500], 2).tolist()
    dtype = [torch.uint8, torch.bfloat16, torch.float32, torch.complex64][seed % 4]
    saved = in_any_order(torch.from_numpy(rng.integers(0, 200, shape)).to(dtype))
    for name in "a.pt", "a.safetensors":
        await ac.save({"w": saved}, tmp_path / name, durable=False)
        target = in_any_order(torch.zeros(shape[0] + 2, shape[1] + 3, dtype=dtype))
        await ac.load_into(tmp_path / name, {"w": target[1:-1, 2:-1]})
        assert torch.equal(target, torch.nn.functional.pad(saved, (2, 1, 1, 1)))
