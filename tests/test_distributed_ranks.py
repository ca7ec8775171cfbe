"""Distributed checkpoints on real processes. Each group runs several scenarios, as starting one is slow."""

import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard

import aiocontainer as ac
from aiocontainer.torch import PerRank, RandomState, StorageReader, StorageWriter

from .support.helpers import assert_same, python, raw
from .support.ranks import on_ranks


def mesh_of(*shape):
    return init_device_mesh("cpu", shape or (dist.get_world_size(),))


def spread(tensors, mesh, *placements, blank=False):
    """`tensors` as DTensors. By default their rows are split, unless their names say otherwise."""

    def placed(name, tensor):
        default = Replicate() if not tensor.ndim or name == "copied" else Shard(1 if name == "columns" else 0)
        tensor = torch.zeros_like(tensor) if blank else tensor
        return distribute_tensor(tensor, mesh, placements or [default], src_data_rank=None)

    return {name: placed(name, tensor) for name, tensor in tensors.items()}


def gathered(tensors):
    return {name: tensor.full_tensor() for name, tensor in tensors.items()}


def weights(seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"rows": (701, 300), "columns": (300, 401), "copied": (200, 100), "one_row": (1, 7), "scalar": ()}
    state = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return state | {"half": state["rows"].to(torch.bfloat16), "empty": torch.zeros(0, 3)}


RECORDS = [b"%03d" % number for number in range(100)]


def dataset(url, options):
    """It takes its rank from the process group."""
    return ac.Dataset(f"{url}.tfrecord", batch_size=5, shuffle=True, storage_options=options)


def save_on_two(rank, url, options, local):
    with dataset(url, options).open() as batches:
        seen = [record for _ in range(4) for record in next(batches)]
        state = {"model": spread(weights(), mesh_of()), "data": batches.position(), "rng": RandomState()}
    dcp.save(state, storage_writer=StorageWriter(url, storage_options=options))
    dcp.save(state, storage_writer=dcp.FileSystemWriter(local / "stock"))
    pending = dcp.async_save(state, storage_writer=StorageWriter(), checkpoint_id=local / "ours")
    state["model"]["rows"].zero_()  # the save has its own copy
    pending.result()
    return state["data"], seen


def restore_on_three(rank, url, options, local):
    positions = []
    with dataset(url, options).open() as batches:
        start = batches.position()
    for reader, unverified in [
        (StorageReader(url, storage_options=options), set()),
        (StorageReader(local / "stock"), {"model.rows", "model.columns", "model.half"}),
        (dcp.FileSystemReader(local / "ours"), set()),
    ]:
        state = {"model": spread(weights(), mesh_of(), blank=True), "data": dict(start)}
        dcp.load(state, storage_reader=reader)
        assert_same(gathered(state["model"]), weights())
        assert {*getattr(reader, "unverified", ())} - {"model.columns"} == unverified - {"model.columns"}
        positions.append(state["data"])

    targets = spread(weights(), mesh_of(), blank=True)
    report = ac.blocking.load_into(url, {"model": targets}, storage_options=options)
    assert_same(gathered(targets), weights())
    assert report.unverified == []

    reader = StorageReader(url, storage_options=options)
    assert not RandomState.fits(reader)
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*rng\.rank_\d_of_3"):
        dcp.load({"rng": RandomState()}, storage_reader=reader)
    with pytest.raises(ac.UsageError, match=f"this is rank_{rank}_of_3"):
        ac.blocking.load_into(url, {"rng": RandomState()}, storage_options=options)
    with pytest.raises(dcp.CheckpointException, match="opened different checkpoints"):
        dcp.load({"model": targets}, storage_reader=StorageReader(local / ("ours" if rank else "stock")))
    with dataset(url, options).open(resume=positions[0]) as batches:
        return positions, [record for batch in batches for record in batch]


def test_save_on_two_ranks_and_restore_on_three(s3, key, tmp_path):
    arguments = f"s3://bucket/{key}", s3.options, tmp_path
    with ac.blocking.TFRecordWriter(f"s3://bucket/{key}.tfrecord", storage_options=s3.options) as writer:
        writer.write_many(RECORDS)
    before, after = on_ranks(2, save_on_two, *arguments), on_ranks(3, restore_on_three, *arguments)
    saved = before[0][0]
    assert [positions for positions, _ in after] == [[saved] * 3] * 3
    assert sorted(record for _, seen in before + after for record in seen) == RECORDS

    for place in arguments[0], tmp_path / "stock", tmp_path / "ours" / ".metadata":
        tree = ac.blocking.load(place, framework="torch", storage_options=s3.options)
        assert_same(tree["model"], weights())
        assert tree["data"] == saved
        assert list(tree["rng"]) in (["rank_0_of_2", "rank_1_of_2"], ["rank_1_of_2", "rank_0_of_2"])
    with ac.blocking.open_checkpoint(tmp_path / "ours") as checkpoint:
        for name in "rows", "columns":
            for index in np.s_[5:299:7, 3::11], np.s_[-1], np.s_[None, :, 250], np.s_[299, 299], np.s_[4:4]:
                assert raw(checkpoint.read(f"model.{name}", index)) == raw(weights()[name][index])
    without_torch = """
        import sys
        sys.modules["torch"] = None
        import aiocontainer as ac
        print(ac.blocking.load(sys.argv[1])["model"]["half"].view("u2").sum())
    """
    expected = weights()["half"].view(torch.uint16).numpy().sum()
    assert int(python(without_torch, tmp_path / "stock").stdout) == expected


class Training:
    def __init__(self, seed):
        torch.manual_seed(0)
        layers = torch.nn.Linear(16, 65), torch.nn.Dropout(0.5), torch.nn.Linear(65, 1)
        self.model = fully_shard(torch.nn.Sequential(*layers), mesh=mesh_of())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        for seed_with in torch.manual_seed, random.seed, np.random.seed:
            seed_with(seed)

    def steps(self, count):
        losses = []
        for _ in range(count):
            loss = self.model(torch.randn(8, 16) * random.random() + np.random.normal()).square().mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.item())
        return losses, [raw(parameter.to_local()) for parameter in self.model.parameters()]

    def state_dict(self):
        return dict(zip(("model", "optim"), get_state_dict(self.model, self.optimizer), strict=True))

    def load_state_dict(self, state):
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])


class Notes:
    def __init__(self, **notes):
        self.notes = notes

    def state_dict(self):
        return self.notes

    def load_state_dict(self, state):
        self.notes = state


def train_and_save(rank, url, options):
    training = Training(seed=rank)
    training.steps(3)
    state = {"app": training, "rng": RandomState(), "notes": PerRank(Notes(seen=torch.arange(rank + 1)))}
    dcp.save(state, storage_writer=StorageWriter(url, storage_options=options))
    plain = {"model": training.model, "optim": training.optimizer, "rng": RandomState()}
    dcp.save(plain, storage_writer=StorageWriter(f"{url}-plain", storage_options=options))
    return training.steps(3)


def resume(rank, url, options):
    reader, runs = StorageReader(url, storage_options=options), []
    assert RandomState.fits(reader)
    training, notes = Training(seed=99), Notes()
    dcp.load({"app": training, "rng": RandomState(), "notes": PerRank(notes)}, storage_reader=reader)
    assert_same(notes.notes, {"seen": torch.arange(rank + 1)})
    runs.append(training.steps(3))

    training = Training(seed=99)
    ac.blocking.load_into(url, {"app": training, "rng": RandomState()}, storage_options=options)
    runs.append(training.steps(3))

    training = Training(seed=99)
    targets = {"model": training.model, "optim": training.optimizer, "rng": RandomState()}
    ac.blocking.load_into(f"{url}-plain", targets, storage_options=options)
    runs.append(training.steps(3))

    training = Training(seed=99)
    dcp.load({"app": training}, storage_reader=reader)
    return runs, training.steps(3)


def test_a_run_with_dropout_resumes_bit_for_bit(s3, key):
    arguments = f"s3://bucket/{key}", s3.options
    uninterrupted = on_ranks(2, train_and_save, *arguments)
    assert uninterrupted[0][0] != uninterrupted[1][0]
    for expected, (resumed, without_rng) in zip(uninterrupted, on_ranks(2, resume, *arguments), strict=True):
        assert resumed == [expected] * 3
        assert without_rng != expected


class FailingPlanner(dcp.DefaultSavePlanner):
    def __init__(self, fail):
        super().__init__()
        self.fail = fail

    def resolve_data(self, item):
        if dist.get_rank() == 1:
            self.fail()
        return super().resolve_data(item)


def fail_in_many_ways(rank, url, options):
    def save(seed, url=url, planner=None, options=options, **more):
        writer = StorageWriter(url, storage_options=options, **more)
        dcp.save(spread(weights(seed), mesh_of()), storage_writer=writer, planner=planner)

    save(1)
    save(0)
    for place in url, f"{url}-new":
        with pytest.raises(dcp.CheckpointException, match=r"(?s)ZeroDivisionError.*on rank 1"):
            save(2, place, FailingPlanner(lambda: 1 / 0))
    with pytest.raises(dcp.CheckpointException, match="AccessDeniedError"):
        save(2, options=options | {"secret_access_key": "wrong"} if rank else options)
    with pytest.raises(dcp.CheckpointException, match="overwrite=False"):
        save(2, overwrite=False)
    with pytest.raises(dcp.CheckpointException, match="uncovered"):
        dcp.save(
            spread(weights(2), mesh_of()), storage_writer=StorageWriter(url, storage_options=options), no_dist=True
        )

    writer, planner = StorageWriter(url, storage_options=options), FailingPlanner(lambda: 1 / 0)
    pending = dcp.async_save(spread(weights(2), mesh_of()), storage_writer=writer, planner=planner)
    with pytest.raises(dcp.CheckpointException, match="ZeroDivisionError"):
        pending.result()

    save(0, f"{url}-killed")
    with pytest.raises(RuntimeError):
        save(2, f"{url}-killed", FailingPlanner(lambda: os._exit(9)))


def test_a_failed_rank_leaves_the_earlier_checkpoint(s3, key):
    def names(folder):
        found = s3.client.list_objects_v2(Bucket="bucket", Prefix=f"{folder}/").get("Contents", [])
        return sorted(each["Key"].rpartition("/")[2][:4] for each in found)

    on_ranks(2, fail_in_many_ways, f"s3://bucket/{key}", s3.options, dying=[1])
    assert names(key) == [".met", "__0_", "__1_"]
    assert names(f"{key}-new") == []
    assert not [each for each in s3.open_uploads() if each["Key"].startswith(key)]
    for folder in key, f"{key}-killed":
        assert_same(ac.blocking.load(f"s3://bucket/{folder}", framework="torch", storage_options=s3.options), weights())


def large_model():
    generator = torch.Generator().manual_seed(0)
    return {f"layer{number}": torch.randn(1001, 1000, generator=generator) for number in range(6)}


def save_large(rank, options, local):
    state = spread(large_model(), mesh_of())
    dcp.save(state, storage_writer=StorageWriter("s3://bucket/ours", storage_options=options))
    dcp.save(state, storage_writer=dcp.FileSystemWriter(local))


def restore_rows(rank, options, names):
    expected = spread(large_model(), mesh_of())
    for name in names:
        targets, url = spread(large_model(), mesh_of(), blank=True), f"s3://bucket/{name}"
        if name.startswith("reader"):
            dcp.load(targets, storage_reader=StorageReader(url, storage_options=options))
        else:
            ac.blocking.load_into(url, targets, storage_options=options)
        assert all(torch.equal(targets[key].to_local(), expected[key].to_local()) for key in expected)


def test_all_ranks_together_fetch_little_more_than_the_model(mock, tmp_path):
    on_ranks(2, save_large, mock.options, tmp_path / "stock")
    ours = {key.partition("/")[2]: data for key, data in mock.objects.items()}
    stock = {path.name: path.read_bytes() for path in (tmp_path / "stock").iterdir()}
    folders = {"reader-ours": ours, "reader-stock": stock, "into-ours": ours, "into-stock": stock}
    for folder, files in folders.items():
        for name, data in files.items():
            mock.put(f"{folder}/{name}", data)
    torch.save(large_model(), tmp_path / "theirs.pt")
    mock.put("theirs.pt", (tmp_path / "theirs.pt").read_bytes())
    for name in "mine.pt", "mine.safetensors":
        ac.blocking.save(large_model(), f"s3://bucket/{name}", storage_options=mock.options)
    names = [*folders, "theirs.pt", "mine.pt", "mine.safetensors"]
    mock.seen.clear()
    on_ranks(3, restore_rows, mock.options, names)
    size = sum(tensor.nbytes for tensor in large_model().values())
    for name in names:
        fetched = sum(seen.sent for seen in mock.seen if seen.path.startswith(f"/bucket/{name}"))
        assert size <= fetched <= 1.2 * size, name


def restore_on_a_grid(rank, folder):
    whole = {"w": torch.arange(12 * 10.0).view(12, 10), "odd": torch.arange(15.0).view(3, 5)}
    mesh, path = mesh_of(2, 2), folder / f"{rank}.pt"
    ac.blocking.save(whole, path)
    dcp.save(spread(whole, mesh, Shard(0), Shard(1)), storage_writer=StorageWriter(folder / "grid"))
    for source in path, folder / "grid":
        for placements in (Shard(1), Shard(0)), (Replicate(), Shard(0)), (Shard(0), Shard(0)):
            ac.blocking.load_into(source, targets := spread(whole, mesh, *placements, blank=True), atomic=True)
            assert_same(gathered(targets), whole)

    # As FSDP on top of tensor parallelism places it.
    strided = DTensor.from_local(torch.zeros(3, 10), mesh, [_StridedShard(0, split_factor=2), Shard(0)])
    ac.blocking.load_into(path, {"w": strided}, strict=False)
    assert_same(strided.full_tensor(), whole["w"])

    part = spread({"w": torch.zeros(6, 10, dtype=torch.float64)}, mesh, Shard(0), Shard(1))
    ac.blocking.load_into(folder / "grid", part, slices={"w": np.s_[::2]}, cast=True, strict=False)
    assert_same(part["w"].full_tensor(), whole["w"][::2].double())

    some = spread(whole, dist.DeviceMesh("cpu", [0, 1]), blank=True)
    ac.blocking.load_into(path, some)
    assert raw(some["w"].to_local()) == raw(whole["w"][6 * rank : 6 * rank + 6])

    for local, placements, complaint in [
        (torch.zeros(12, 10), [Partial(), Replicate()], "pending reduction"),
        (torch.zeros(6, 10), [_StridedShard(0, split_factor=2), Replicate()], "scattered"),
        (torch.zeros(7, 10), [Shard(0), Replicate()], r"\(12, 10\) in the file and \(14, 10\)"),
    ]:
        with pytest.raises(ac.UsageError, match=complaint):
            ac.blocking.load_into(path, {"w": DTensor.from_local(local, mesh, placements)}, strict=False)


def test_a_mesh_of_two_dimensions(tmp_path):
    on_ranks(4, restore_on_a_grid, tmp_path)
    assert ac.blocking.load(tmp_path / "grid")["odd"].tolist() == np.arange(15).reshape(3, 5).tolist()
