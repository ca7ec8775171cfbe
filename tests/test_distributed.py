"""The folders of torch.distributed.checkpoint, in one process."""

import argparse
import copy
import io
import os
import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.utils.serialization import config

import aiocontainer as ac
from aiocontainer.arrays import staging
from aiocontainer.torch import StorageReader, StorageWriter

from .support.helpers import MiB, assert_same, flipped, python, raw, rezip, torch_bytes, unzip
from .support.mock import s3_error

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WRITERS = pytest.mark.parametrize("writer", [StorageWriter, dcp.FileSystemWriter], ids=["ours", "stock"])


def varied():
    torch.manual_seed(0)
    base = torch.randn(600, 500)
    return {
        "dtypes": {str(kind)[6:]: (base[:40] * 9).to(kind) for kind in (torch.bfloat16, torch.int8, torch.bool)},
        "fp8": base.to(torch.float8_e4m3fn),
        "large": base,
        "view": base[100:400, 7:300],
        "transposed": base.T,
        "channels_last": torch.randn(32, 16, 7, 7).to(memory_format=torch.channels_last),
        "conjugate": torch.randn(5, dtype=torch.complex64).conj(),
        "list": [torch.tensor(1.5), {"deep": torch.zeros(0, 2), "text": "x"}, None],
        "values": {"step": 7, "pair": (torch.arange(3), b"y"), "args": argparse.Namespace(lr=0.1), "ids": [1, [2]]},
    }


def blank(tree):
    if isinstance(tree, dict):
        return {key: blank(value) for key, value in tree.items()}
    if isinstance(tree, list) and isinstance(tree[0], torch.Tensor):
        return list(map(blank, tree))
    return torch.zeros(tree.shape, dtype=tree.dtype) if isinstance(tree, torch.Tensor) else None


def restored(state, reader, **options):
    dcp.load(targets := blank(state), storage_reader=reader, **options)
    return targets


def refusal(state, reader, **options):
    """The error that torch has wrapped."""
    with pytest.raises(dcp.CheckpointException) as caught:
        restored(state, reader, **options)
    return caught.value.failures[0][0]


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def data_file(folder):
    (path,) = folder.glob("*.distcp")
    return path


@WRITERS
def test_every_reader_gives_what_was_saved(tmp_path, writer):
    dcp.save(varied(), storage_writer=writer(tmp_path))
    assert_same(restored(varied(), reader := StorageReader(tmp_path)), varied())
    assert reader.unverified == []
    assert_same(restored(varied(), dcp.FileSystemReader(tmp_path)), varied())
    assert_same(ac.blocking.load(tmp_path, framework="torch"), varied())
    ours, theirs = reader.read_metadata(), dcp.FileSystemReader(tmp_path).read_metadata()
    assert (ours.planner_data, ours.version) == (theirs.planner_data, theirs.version)
    assert ours.storage_meta.save_id == theirs.storage_meta.save_id
    assert ours.state_dict_metadata["large"] == theirs.state_dict_metadata["large"]


@WRITERS
async def test_parts_of_a_folder(tmp_path, writer):
    dcp.save(state := varied(), storage_writer=writer(tmp_path))
    pruned = await ac.load(tmp_path, keys=["view", "values.step"], framework="torch")
    assert_same(pruned, {"view": state["view"], "values": {"step": 7}})
    async with ac.open_checkpoint(tmp_path) as checkpoint:
        assert checkpoint.format == "distributed"
        assert checkpoint.tensors["list.0"] == ac.TensorInfo(np.dtype("f4"), (), 4)
        streamed = {key: raw(array) async for key, array in checkpoint.stream()}
        assert streamed.keys() == checkpoint.tensors.keys()
        assert streamed["channels_last"] == raw(state["channels_last"])
        for key in "large", "transposed":
            assert raw(await checkpoint.read(key, np.s_[100:300:3, 5])) == raw(state[key][100:300:3, 5])
        assert "large" not in checkpoint.unverified if writer is StorageWriter else "large" in checkpoint.unverified


@pytest.mark.parametrize("scheme", ["file", "az", "gs"])
def test_other_locations_that_can_be_listed(request, tmp_path, key, scheme):
    url, options = tmp_path.as_uri(), None
    if scheme != "file":
        url, server = f"{scheme}://bucket/{key}", request.getfixturevalue("azure" if scheme == "az" else "mock")
        options = server.options if scheme == "az" else {"endpoint_url": server.url, "token": "dummy"}
    for step in 1, 2:
        state = {"w": torch.randn(300, 400), "step": step}
        # async_save pickles the writer if it saves from another process.
        writer = pickle.loads(pickle.dumps(StorageWriter(url, limits=ac.Limits(4), storage_options=options)))
        dcp.async_save(state, storage_writer=writer).result()
    with pytest.raises(dcp.CheckpointException, match="overwrite=False"):
        dcp.save({"step": 3}, storage_writer=StorageWriter(url, overwrite=False, storage_options=options))
    assert_same(restored(state, StorageReader(url, storage_options=options)), state)
    assert_same(ac.blocking.load(url, framework="torch", storage_options=options), state)


def test_save_and_restore_keep_to_the_memory_limit(tmp_path):
    state, limits = {"flat": torch.ones(1 << 24), "strided": torch.ones(4096, 4096).T}, ac.Limits(memory=16 * MiB)
    targets = {"flat": torch.zeros(1 << 24, dtype=torch.float64), "strided": torch.zeros(4096, 4096).T}
    tracemalloc.start()  # it sees bytes and numpy arrays, which are all that is staged in
    try:
        dcp.save(state, storage_writer=StorageWriter(tmp_path, durable=False, limits=limits))
        dcp.load(targets, storage_reader=StorageReader(tmp_path, limits=limits))
        assert MiB < tracemalloc.get_traced_memory()[1] < 32 * MiB
    finally:
        tracemalloc.stop()
    assert all(target.eq(1).all() for target in targets.values())


def test_a_folder_goes_to_a_device_through_staging(tmp_path, monkeypatch):
    dcp.save(varied(), storage_writer=dcp.FileSystemWriter(tmp_path / "stock"))
    monkeypatch.setattr(staging, "is_host", lambda device: False)
    dcp.save(varied(), storage_writer=StorageWriter(tmp_path / "ours"))
    for name in "stock", "ours":
        assert_same(ac.blocking.load(tmp_path / name, device="cpu"), varied())
        assert_same(restored(varied(), StorageReader(tmp_path / name)), varied())


@WRITERS
def test_many_shards_take_few_requests(mock, tmp_path, writer):
    state = {f"t{index}": torch.randn(index * 97 + 1) for index in range(300)} | {f"v{n}": n for n in range(30)}
    dcp.save(state, storage_writer=writer(tmp_path))
    for path in tmp_path.iterdir():
        mock.put(f"run/{path.name}", path.read_bytes())
    size = sum(map(len, mock.objects.values()))
    for load in (
        lambda: restored(state, StorageReader("s3://bucket/run", storage_options=mock.options)),
        lambda: ac.blocking.load("s3://bucket/run", framework="torch", storage_options=mock.options),
        lambda: ac.blocking.load(f"{mock.url}/bucket/run/", framework="torch"),
    ):
        mock.seen.clear()
        assert_same(load(), state)
        assert len(mock.seen) < 35
        assert mock.bytes_sent < 1.05 * size


@pytest.mark.parametrize("shape", ["older torch", "another zip tool", "big-endian", "no CRC"])
def test_shards_that_are_laid_out_otherwise(tmp_path, shape):
    state = {"w": torch.randn(300, 100)}
    records = unzip(torch_bytes(state["w"]))
    if shape == "older torch":
        writer = torch._C.PyTorchFileWriter(buffer := io.BytesIO())
        for name in "data.pkl", "byteorder", "data/0":
            writer.write_record(name, records[name], len(records[name]))
        writer.write_end_of_file()
        shard = buffer.getvalue()
    elif shape == "no CRC":
        with config.patch("save.compute_crc32", False):
            shard = torch_bytes(state["w"])
    else:
        swapped = {"byteorder": b"big", "data/0": state["w"].numpy().byteswap().tobytes()}
        shard = rezip(records | swapped if shape == "big-endian" else records)
    dcp.save(state, storage_writer=StorageWriter(tmp_path))
    (tmp_path / "other").write_bytes(b"padding" + shard + b"more")
    place = {MetadataIndex("w", [0, 0]): _StorageInfo("other", 7, len(shard))}
    edit_metadata(tmp_path, lambda metadata: metadata.storage_data.update(place))
    assert_same(restored(state, reader := StorageReader(tmp_path)), state)
    assert reader.unverified == ac.blocking.load_into(tmp_path, blank(state)).unverified == ["w"] * (shape == "no CRC")
    with ac.blocking.open_checkpoint(tmp_path) as checkpoint:
        assert raw(checkpoint.read("w", np.s_[200:])) == raw(state["w"][200:])


@WRITERS
def test_damage_is_found_or_harmless(tmp_path, writer):
    state = {"w": torch.randn(20_000), "small": torch.randn(4), "step": 12345}
    dcp.save(state, storage_writer=writer(tmp_path))
    path = data_file(tmp_path)
    data = path.read_bytes()
    start = data.index(raw(state["w"]))
    for position in *range(0, start, 29), *range(start + 80_000, len(data), 29):
        path.write_bytes(flipped(data, position))
        try:
            loaded = ac.blocking.load(tmp_path, framework="torch")
        except ac.FormatError:
            continue
        assert_same(loaded, state)
    for key in "w", "small":
        path.write_bytes(flipped(data, data.index(raw(state[key])) + 9))
        with pytest.raises(ac.ChecksumError, match=f"distcp.*tensor '{key}'"):
            ac.blocking.load(tmp_path)
        assert "targets were changed" in str(error := refusal(state, StorageReader(tmp_path)))
        assert isinstance(error, ac.ChecksumError)
        assert raw(restored(state, StorageReader(tmp_path, verify=False))[key]) != raw(state[key])
    path.write_bytes(flipped(data, data.index((12345).to_bytes(2, "little") + b".")))
    assert isinstance(refusal(state, StorageReader(tmp_path)), ac.ChecksumError)
    path.write_bytes(data[:-1])
    assert isinstance(refusal(state, StorageReader(tmp_path)), ac.TruncatedError)
    path.unlink()
    assert isinstance(refusal(state, StorageReader(tmp_path)), FileNotFoundError)


def test_slices_of_our_shards_are_verified(tmp_path):
    dcp.save(state := {"w": torch.randn(1000, 500)}, storage_writer=StorageWriter(tmp_path))
    data = data_file(tmp_path).read_bytes()
    data_file(tmp_path).write_bytes(flipped(data, data.index(raw(state["w"][700]))))
    with ac.blocking.open_checkpoint(tmp_path) as checkpoint:
        assert raw(checkpoint.read("w", np.s_[100:600])) == raw(state["w"][100:600])
        with pytest.raises(ac.ChecksumError, match=r"block checksums.*'w'"):
            checkpoint.read("w", np.s_[690:710])


def with_chunks(*boxes):
    def change(metadata):
        chunks = [ChunkStorageMetadata(torch.Size(corner), torch.Size(shape)) for corner, shape in boxes]
        metadata.state_dict_metadata["w"].chunks = chunks

    return change


def with_place(**fields):
    def change(metadata):
        index = MetadataIndex("w", [0, 0])
        metadata.storage_data[index] = replace(metadata.storage_data[index], **fields)

    return change


def with_shape(*shape):
    def change(metadata):
        metadata.state_dict_metadata["w"].size = torch.Size(shape)
        with_chunks(((0, 0), shape))(metadata)

    return change


BAD_METADATA = {
    "uncovered": with_chunks(((0, 0), (3, 6))),
    "overlaps": with_chunks(((0, 0), (3, 6)), ((2, 0), (1, 6))),
    "outside shape": with_chunks(((1, 0), (4, 6))),
    "does not say where": with_chunks(((0, 0), (2, 6)), ((2, 0), (2, 6))),
    r"'\.\./secret', which is not a file within": with_place(relative_path="../secret"),
    "'/etc/secret', which is not a file within": with_place(relative_path="/etc/secret"),
    "two things at byte": with_place(offset=1),
    "not the metadata": with_place(length=-1),
    "stream.zstd": with_place(transform_descriptors=["stream.zstd/1"]),
    "cannot hold": with_shape(1 << 25, 1 << 25),
    "is not a dense tensor of shape|Size mismatch": with_shape(6, 4),
    "the file ends here|Size mismatch": lambda each: (
        with_shape(1 << 25, 1 << 25)(each),
        with_place(length=1 << 53)(each),
    ),
}


@pytest.mark.parametrize("complaint", BAD_METADATA)
def test_bad_metadata_is_refused(tmp_path, complaint):
    dcp.save(state := {"step": 1, "w": torch.ones(4, 6)}, storage_writer=StorageWriter(tmp_path))
    edit_metadata(tmp_path, BAD_METADATA[complaint])
    with pytest.raises(ac.FormatError, match=complaint) as caught:
        ac.blocking.load(tmp_path)
    assert str(tmp_path) in str(caught.value)
    with pytest.raises(dcp.CheckpointException, match=complaint):
        restored(state, StorageReader(tmp_path))


def test_cut_and_damaged_metadata_gives_our_errors(tmp_path):
    dcp.save({"a": [torch.ones(2), 1]}, storage_writer=StorageWriter(tmp_path))
    data, failures = (tmp_path / ".metadata").read_bytes(), 0
    for position in range(0, len(data), 7):
        for changed in data[:position], flipped(data, position):
            (tmp_path / ".metadata").write_bytes(changed)
            try:
                ac.blocking.load(tmp_path)
            except ac.ContainerError:
                failures += 1
    assert failures > len(data) // 7


def test_paths_in_the_state_are_bounded(tmp_path):
    def rename(metadata):
        metadata.state_dict_metadata = {"a.4000000000": metadata.state_dict_metadata["a"]}
        metadata.storage_data = {MetadataIndex("a.4000000000"): metadata.storage_data[MetadataIndex("a")]}
        metadata.planner_data = {"a.4000000000": ("a", 4_000_000_000)}

    dcp.save({"a": 1}, storage_writer=StorageWriter(tmp_path))
    edit_metadata(tmp_path, rename)
    with pytest.raises(ac.LimitError, match="gaps in a list"):
        ac.blocking.load(tmp_path)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class Settings:
    width = 0


class RawPlanner(dcp.DefaultSavePlanner):
    def transform_object(self, item, value):
        return io.BytesIO(pickle.dumps(value))


def test_no_pickle_is_run(tmp_path):
    trap, settings = MakesFolder(tmp_path / "ran"), Settings()
    settings.width = 5
    dcp.save({"trap": trap, "settings": settings}, storage_writer=StorageWriter(folder := tmp_path / "run"))
    edit_metadata(folder, lambda metadata: setattr(metadata, "planner_data", trap))
    assert ac.blocking.load(folder)["trap"].name == "mkdir"
    assert StorageReader(folder).read_metadata().planner_data.name == "mkdir"
    assert "mkdir, which is rebuilt only if allow=" in str(refusal({"trap": 0}, StorageReader(folder)))
    assert restored({"settings": 0}, StorageReader(folder, allow=[Settings]))["settings"].width == 5

    dcp.save({"trap": trap}, storage_writer=StorageWriter(folder), planner=RawPlanner())
    assert ac.blocking.load(folder) == {"trap": pickle.dumps(trap)}
    assert "raw_values=True" in str(refusal({"trap": 0}, StorageReader(folder)))

    class Keeping(dcp.DefaultLoadPlanner):
        def load_bytes(self, item, value):
            self.kept = value.getvalue()

    restored({"trap": 0}, StorageReader(folder, raw_values=True), planner=(planner := Keeping()))
    assert planner.kept == pickle.dumps(trap)

    (folder / ".metadata").write_bytes(pickle.dumps(trap))
    assert "not the metadata" in str(refusal({"trap": 0}, StorageReader(folder)))
    dcp.save({"step": 1}, storage_writer=StorageWriter(folder))
    assert not (tmp_path / "ran").exists()


def test_replacing_removes_only_the_earlier_data_files(tmp_path):
    dcp.save({"step": 1, "w": torch.ones(4, 6)}, storage_writer=dcp.FileSystemWriter(tmp_path))
    edit_metadata(tmp_path, with_place(relative_path="meta.pt"))
    for name in "meta.pt", "unrelated.distcp":
        (tmp_path / name).write_bytes(b"mine")
    planner, writer = dcp.DefaultSavePlanner(), StorageWriter(tmp_path)
    for step in 2, 3:
        dcp.save({"step": step}, storage_writer=writer, planner=planner)
        assert ac.blocking.load(tmp_path) == {"step": step}
        assert len(os.listdir(tmp_path)) == 4
    dcp.save({}, storage_writer=writer)
    assert sorted(os.listdir(tmp_path)) == [".metadata", "meta.pt", "unrelated.distcp"]
    ac.blocking.save({"w": np.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(ac.UsageError, match="several checkpoints"):
        ac.blocking.load(tmp_path)


def test_the_metadata_is_the_commit(mock):
    def save(step):
        dcp.save({"step": step}, storage_writer=StorageWriter("s3://bucket/run", storage_options=mock.options))

    async def refuse_metadata(request, seen):
        return s3_error(403, "AccessDenied") if seen.step == "put" and seen.path.endswith(".metadata") else None

    save(1)
    mock.seen.clear()
    save(2)
    changes = [(seen.step, seen.path.rpartition(".")[2]) for seen in mock.seen if seen.step in ("put", "delete")]
    assert changes == [("put", "distcp"), ("put", "metadata"), ("delete", "distcp")]
    before, mock.fault = dict(mock.objects), refuse_metadata
    with pytest.raises(dcp.CheckpointException, match="AccessDenied"):
        save(3)
    assert mock.objects == before


def test_wrong_use(tmp_path):
    for state, options, complaint in [
        ({"w": torch.ones(2).to_sparse()}, {}, "'w' is not a dense tensor"),
        ({"w": torch.ones(2)}, {"use_collectives": False}, "nothing can be committed"),
    ]:
        with pytest.raises((dcp.CheckpointException, ac.UsageError), match=complaint):
            dcp.save(state, storage_writer=StorageWriter(tmp_path), **options)
    assert os.listdir(tmp_path) == []
    assert "no folder was given" in str(refusal({"w": 0}, StorageReader()))
    with pytest.raises(ac.UsageError, match="path or URL of a folder"):
        StorageWriter(io.BytesIO())


def test_targets_that_share_memory(tmp_path):
    flat = torch.randn(400_000)
    dcp.save(
        {"flat": flat, "tail": flat[100_000:], "a": flat * 2, "b": flat * 3}, storage_writer=StorageWriter(tmp_path)
    )
    target, tied = torch.zeros_like(flat), torch.zeros(400_000, dtype=torch.float64)
    dcp.load({"flat": target, "tail": target[100_000:], "a": tied, "b": tied}, storage_reader=StorageReader(tmp_path))
    assert_same([target, tied], [flat, (flat * 3).double()])


def test_objects_get_back_the_keys_that_flattening_changed(tmp_path):
    def objects():
        model = torch.nn.Linear(3, 2)
        optimizer = torch.optim.Adam(model.parameters())
        return {"model": model, "optim": optimizer, "plan": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])}

    trained = objects()
    for _ in range(2):  # the first time, the optimizer has no state
        dcp.save(trained, storage_writer=StorageWriter(tmp_path))
        ac.blocking.load_into(tmp_path, fresh := objects())
        for name, each in trained.items():
            assert_same(fresh[name].state_dict(), copy.deepcopy(each.state_dict()))
        trained["model"](torch.ones(3)).sum().backward()
        trained["optim"].step()


def test_importing_the_adapters_loads_no_more_than_torch():
    code = """
        import sys, aiocontainer.torch
        print([name for name in ("lightning", "torch.distributed.checkpoint") if name in sys.modules])
    """
    assert python(code).stdout == "[]\n"
