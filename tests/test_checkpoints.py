import argparse
import collections
import dataclasses
import datetime
import enum
import gc
import io
import random
import tarfile
import threading

import ml_dtypes
import numpy as np
import pytest
import torch

import aiocontainer as ac
import aiocontainer.torch
from aiocontainer.arrays.dtypes import BY_NAME

from .support.helpers import (
    SAMPLES,
    CountingSource,
    MiB,
    assert_same,
    flipped,
    noise,
    python,
    raw,
    rezip,
    torch_bytes,
    unzip,
)


async def saved(state, **options):
    await ac.save(state, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def training_state():
    model = torch.nn.Sequential(torch.nn.Linear(300, 200), torch.nn.BatchNorm1d(200))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 300)).sum().backward()
    optimizer.step()
    base, complex_ = torch.arange(24.0), torch.randn(3, dtype=torch.complex64)
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "rng": [torch.get_rng_state(), random.getstate()],
        "views": (base, base[3:9].view(2, 3).T, base[5:6].expand(4, 4), base[24:], torch.empty(0, 3)),
        "bits": [complex_.conj(), complex_.conj().imag.clone()._neg_view()],
        "parameter": model[0].weight,
        "values": {1: None, (2, "a"): 1e300, "big": -(2**70), "text": "重み\ud800", "bytes": b"\0\xff", "set": {3}},
    }


@pytest.mark.parametrize("options", [{"weights_only": True}, {"mmap": True}])
async def test_torch_reads_what_we_write(tmp_path, options):
    state = training_state()
    await ac.save(state, tmp_path / "a.pt")
    loaded = torch.load(tmp_path / "a.pt", **options)
    assert_same(loaded, state)
    assert [view.stride() for view in loaded["views"]] == [view.stride() for view in state["views"]]
    assert len({view.untyped_storage().data_ptr() for view in loaded["views"][:4]}) == 1


@pytest.mark.parametrize("alignment", [64, 4096])
async def test_torch_computes_the_right_offsets_on_the_meta_device(tmp_path, alignment):
    state = {"a": torch.randn(5), "empty": torch.empty(0), "b": torch.randn(100_000), "c": torch.randn(7)}
    await ac.save(state, path := tmp_path / "a.pt", alignment=alignment)
    for key, tensor in torch.load(path, map_location="meta").items():
        offset = tensor.untyped_storage()._checkpoint_offset
        assert (offset % alignment, path.read_bytes()[offset:][: tensor.nbytes]) == (0, raw(state[key]))


@pytest.mark.parametrize(
    "options", [*({"pickle_protocol": n} for n in range(1, 6)), {"_use_new_zipfile_serialization": False}]
)
async def test_we_read_what_torch_writes(options):
    state = training_state()
    loaded = await ac.load(torch_bytes(state, **options), framework="torch")
    assert_same(loaded, state)
    assert len({view.untyped_storage()._cdata for view in loaded["views"][:4]}) == 1
    assert loaded["parameter"].data_ptr() == loaded["model"]["0.weight"].data_ptr()
    views = (await ac.load(torch_bytes(state, **options)))["views"]
    views[0][5] = -1
    assert (views[0].ctypes.data % 64, views[1][2, 0], views[2][3, 3]) == (0, -1, -1)


@pytest.mark.parametrize("dtype", [name for name in BY_NAME if not name.startswith("q")])
@pytest.mark.filterwarnings("ignore:ComplexHalf")
async def test_every_dtype(dtype):
    tensor = torch.randint(2, (3, 16), dtype=torch.uint8).view(getattr(torch, dtype))
    for loaded in torch.load(io.BytesIO(await saved(tensor))), await ac.load(torch_bytes(tensor), framework="torch"):
        assert loaded.dtype == tensor.dtype
        assert torch.equal(loaded.view(torch.uint8), tensor.view(torch.uint8))
    array = await ac.load(torch_bytes(tensor))
    assert array.tobytes() == raw(tensor.view(torch.uint8))
    assert_same(await ac.load(await saved(array)), array)


@pytest.mark.parametrize("seed", range(20))
async def test_random_numpy_views_round_trip(seed):
    rng = random.Random(seed)
    base = np.arange(6 * 7 * 8).astype(rng.choice(["<f4", ">i8", "u1", ml_dtypes.bfloat16])).reshape(6, 7, 8)

    def view():
        index = [slice(rng.choice([None, 1, 4]), None, rng.choice([1, 1, 2, -1])) for _ in range(3)]
        return base[tuple(index)].transpose(rng.sample(range(3), 3))

    state = [view() for _ in range(rng.randint(1, 4))] + [np.broadcast_to(base[0, 0], (3, 8)), np.array(2.5)]
    data = await saved(state)
    assert_same(await ac.load(data), state)
    assert list(map(raw, torch.load(io.BytesIO(data)))) == list(map(raw, state))


async def test_numpy_sharing_is_kept_and_a_small_view_stays_small():
    base = np.zeros((2000, 2000), np.float32)
    data = await saved({"rows": base[:2], "row": base[1], "column": np.zeros_like(base)[:, 0]})
    loaded = await ac.load(data)
    assert len(data) < 30_000
    assert np.shares_memory(loaded["rows"], loaded["row"])
    large = np.arange(3 * MiB).reshape(3, -1)[::-1, ::2]
    assert_same(await ac.load(await saved(large)), large)


async def test_arrays_stay_arrays_beside_tensors_and_inside_objects():
    others = [np.array(["a", "bc"]), np.array(["2024-01-02"], "M8[D]"), np.float32(2), np.ones(2, ml_dtypes.bfloat16)]
    for state in {"a": np.ones(3), "t": torch.ones(3), "others": others}, [np.ones(3), torch.nn.Linear(1, 1)]:
        assert_same(torch.load(io.BytesIO(await saved(state)), weights_only=False), state)
        assert_same(await ac.load(await saved(state), framework="torch", allow=[torch.nn.Linear]), state)
    generator = torch.load(io.BytesIO(await saved([np.ones(1), np.random.default_rng(5)])), weights_only=False)[1]
    assert generator.random() == np.random.default_rng(5).random()


class Color(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Config:
    width: int
    table: object = None

    class Inner(list):
        __slots__ = ("slot",)


class Tagged(torch.Tensor):
    pass


Point = collections.namedtuple("Point", "x y")


def objects():
    inner, tagged = Config.Inner([1]), torch.ones(2).as_subclass(Tagged)
    inner.slot, tagged.tag = 5, "mine"
    when = datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC)
    return [Config(3, torch.tensor(4.0)), Color.RED, inner, Point(1, 2), tagged, argparse.Namespace(when=when), Config]


@pytest.mark.parametrize("protocol", [2, 4])
async def test_unknown_objects_are_inert_and_survive_a_save(protocol):
    loaded = await ac.load(torch_bytes(objects(), pickle_protocol=protocol), framework="torch")
    assert [type(node) for node in loaded] == [*[ac.Opaque] * 5, argparse.Namespace, ac.Opaque]
    assert (loaded[0].class_name, loaded[0].state["table"]) == (f"{__name__}.Config", 4.0)
    again = await saved(loaded)
    rebuilt = torch.load(io.BytesIO(again), weights_only=False)
    assert_same(rebuilt, objects())
    assert rebuilt[2].slot == 5
    async with ac.open_checkpoint(again) as checkpoint:
        assert list(checkpoint.tensors) == ["0.table", "4"]


@pytest.mark.parametrize("protocol", [2, 4])
async def test_allowed_classes_are_rebuilt(protocol):
    allow = [Config, Config.Inner, Color, Point, Tagged]
    loaded = await ac.load(torch_bytes(objects(), pickle_protocol=protocol), framework="torch", allow=allow)
    assert_same(loaded, objects())


async def test_cycles_and_tensors_as_keys():
    optimizer = torch.optim.Adam([parameter := torch.nn.Parameter(torch.ones(2))])
    optimizer.state[parameter]["step"] = 3
    state = {"optimizer": optimizer, "config": Config(1)}
    state["config"].table = state
    loaded = await ac.load(await saved(state), allow=[Config])
    assert loaded["config"].table is loaded
    ((key, value),) = loaded["optimizer"].state["state"].items()
    assert (key.tolist(), value) == ([1, 1], {"step": 3})


async def test_what_cannot_be_saved_is_refused_before_anything_is_written(tmp_path):
    base, freed = torch.zeros(4), torch.zeros(4)
    freed.untyped_storage().resize_(0)
    for state, message in [
        (threading.Lock(), "cannot be saved"),
        ([base, base.view(torch.int32)], "same memory"),
        (freed, "freed"),
    ]:
        with pytest.raises(ac.UsageError, match=message):
            await ac.save(state, tmp_path / "a.pt")
    assert list(tmp_path.iterdir()) == []
    await saved(base)
    assert base.untyped_storage().resizable()


def test_sharded_tensors_are_refused(tmp_path):
    python(
        """
        import os, sys, pytest, torch, torch.distributed as dist, aiocontainer as ac
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}/group", rank=0, world_size=1)
        state = {"w": distribute_tensor(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])}
        for name in "a.pt", "a.safetensors":
            with pytest.raises(ac.UsageError, match="DTensor"):
                ac.blocking.save(state, f"{sys.argv[1]}/{name}")
        dist.destroy_process_group()
        """,
        tmp_path,
    )


@pytest.mark.parametrize("order", ["big", None])
async def test_byte_order(order):
    units = {torch.float32: 4, torch.bfloat16: 2, torch.complex64: 4, torch.uint16: 2}
    state = [torch.arange(600_000.0).to(dtype) for dtype in units]
    records = unzip(torch_bytes(state))
    del records["byteorder"]
    if order:
        records["byteorder"] = b"big"
        for key, unit in enumerate(units.values()):
            records[f"data/{key}"] = np.frombuffer(records[f"data/{key}"], f"u{unit}").byteswap().tobytes()
    assert_same(await ac.load(rezip(records), framework="torch"), state)
    await ac.load_into(rezip(records), targets := [torch.zeros_like(tensor) for tensor in state])
    assert_same(targets, state)


async def test_a_flipped_bit_names_the_tensor_and_no_crc_is_reported(caplog):
    data = torch_bytes({"first": torch.ones(3), "layer": {"weight": torch.ones(1000)}})
    with pytest.raises(ac.ChecksumError, match=r"record 'data/1'.*'layer.weight'"):
        await ac.load(flipped(data, len(data) // 2))
    async with ac.open_checkpoint(data) as sound, ac.open_checkpoint(SAMPLES / "crc_off.pt") as unchecked:
        assert (sound.unverified, unchecked.unverified) == ([], list(unchecked.tensors))
    assert "crc_off.pt" in caplog.text
    assert "unverified" in caplog.text


def tar():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("storages"))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n<!DOCTYPE html><html>Sign in</html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n", "Git LFS pointer"),
        (bytes.fromhex("0300000000000000b099490e") + b"abc" + bytes(4), "TFRecord"),
        (tar(), "tar format"),
        ((SAMPLES / "state_dict.pt").read_bytes()[:-1], "cut short"),
        ((SAMPLES / "state_dict.pt").read_bytes()[:2000], "cut short"),
        ((SAMPLES / "stream_torch1_4.pth").read_bytes()[:-1], "cut short"),
        ((SAMPLES / "stream_torch1_4.pth").read_bytes()[:500], "cut short"),
        (noise(100), "unknown kind"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_wrong_file_is_named_with_its_url_and_size(mock, data, message):
    with pytest.raises(ac.FormatError, match=message) as caught:
        await ac.load(url := mock.put("model.pt", data))
    assert str(caught.value).startswith(url)
    assert str(len(data)) in caught.value.reason


async def test_archives_of_the_wrong_kind():
    with pytest.raises(ac.FormatError, match=r"pre-1\.6"):
        await ac.ArchiveReader(SAMPLES / "stream_torch1_4.pth").__aenter__()
    for name, message in ("script_torch1_0.pt", r"TorchScript 1\.0"), ("records_basic.zip", "key1"):
        with pytest.raises(ac.FormatError, match=message):
            await ac.load(SAMPLES / name)


async def test_many_small_tensors_take_few_parallel_reads():
    state = {f"t{index}": torch.full((1024,), float(index)) for index in range(5000)}
    source, progress = CountingSource(torch_bytes(state), delay=0.02), []
    loaded = await ac.load(source, progress=lambda *counts: progress.append(counts))
    assert [array[-1] for array in loaded.values()] == list(range(5000))
    assert len(source.reads) < 40
    assert source.most_in_flight > 8
    assert progress == sorted(set(progress))
    assert progress[-1] == (5000 * 4096,) * 2


@pytest.mark.parametrize("framework", ["numpy", "torch"])
async def test_a_view_outlives_everything_around_it(framework):
    data = torch_bytes([torch.full((size,), 7.0) for size in (5, MiB, 5, MiB + 3, 20_000, MiB)])
    kept = [tensor[1:] for tensor in (await ac.load(data, framework=framework))[2:5]]
    gc.collect()
    assert all((tensor == 7).all() for tensor in kept)


def test_the_drop_ins(tmp_path):
    aiocontainer.torch.save(state := {"array": np.ones(2)}, tmp_path / "a.safetensors")
    assert_same(torch.load(io.BytesIO((tmp_path / "a.safetensors").read_bytes()), weights_only=False), state)
    assert_same(aiocontainer.torch.load(tmp_path / "a.safetensors"), state)
    path = SAMPLES / "cuda_location.pt"
    for place in "cpu", torch.device("cpu"), {"cuda:0": "cpu"}, lambda storage, _: storage:
        assert_same(aiocontainer.torch.load(path, map_location=place), torch.load(path, map_location="cpu"))
    assert all(tensor.is_meta for tensor in aiocontainer.torch.load(path, "meta").values())
    with pytest.raises(ac.UsageError, match="saved on 'cuda:0' cannot go to 'cuda:99'"):
        aiocontainer.torch.load(path, {"cuda:0": "cuda:99"})
    with torch.serialization.safe_globals([Config]):
        assert aiocontainer.torch.load(torch_bytes(Config(2)), weights_only=True) == Config(2)
