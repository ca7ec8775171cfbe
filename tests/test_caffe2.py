"""`caffe2.save` and `caffe2.load`, and Caffe2 files as checkpoints."""

import asyncio
import contextlib
import io
import itertools
import random
import tracemalloc
import types
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch

import aiocontainer as ac
from aiocontainer import caffe2
from aiocontainer.checkpoint.formats.caffe2 import starts

from .support.helpers import (
    ROOT,
    CollectingSink,
    CountingSource,
    KiB,
    MiB,
    assert_same,
    chunked,
    noise,
    python,
    torch_bytes,
)

SAMPLES = ROOT / "tests/data/caffe2"
DTYPES = ["int8", "int16", "int32", "int64", "uint8", "uint16", "float16", "float32", "float64"]


def random_array(dtype, shape, seed=0):
    """Any bit patterns, with integers of every length."""
    size, rng = int(np.prod(shape)), np.random.default_rng(seed)
    if dtype == "bool":
        return rng.integers(0, 2, size).astype(bool).reshape(shape)
    array = np.frombuffer(noise(size * np.dtype(dtype).itemsize, seed), dtype).copy()
    if array.dtype.kind == "i":
        array >>= rng.integers(0, 8 * array.itemsize, size, dtype)
    return array.reshape(shape)


async def saved(blobs, **options):
    await caffe2.save(blobs, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


async def chunk_counts(src):
    async with caffe2.MinidbReader(src) as reader:
        return Counter([entry.key.rpartition("#%")[0] async for entry in reader.entries()])


@pytest.mark.parametrize(("size", "chunk_size", "count"), [(1234, 32, 39), (1_000_010, -1, 2), (1_000_010, 0, 1)])
async def test_chunk_sizes(tmp_path, size, chunk_size, count):
    blobs = {dtype: random_array(dtype, size) for dtype in DTYPES}
    await caffe2.save(blobs, tmp_path / "db", chunk_size=chunk_size)
    assert await chunk_counts(tmp_path / "db") == dict.fromkeys(DTYPES, count)
    assert_same(await caffe2.load(tmp_path / "db"), blobs)


async def test_the_first_pattern_that_matches_the_whole_saved_name_is_used_alone():
    blobs = dict.fromkeys(["gpu/a1", "gpu/a12", "gpu/b", "gpu/c"], np.zeros(12))
    options = [caffe2.BlobOptions(r"a\d", 2), caffe2.BlobOptions("a.*", 3), caffe2.BlobOptions("b")]
    data = await saved(blobs, strip_prefix="gpu/", chunk_size=6, options=options)
    assert await chunk_counts(data) == {"a1": 6, "a12": 4, "b": 1, "c": 2}


@pytest.mark.parametrize("seed", range(12))
async def test_any_tensors_come_back_from_chunks_in_any_order(seed):
    rng = random.Random(seed)
    chunk_size, most = rng.choice([(1, 40), (33, 2000), (70_001, 300_000), (-1, 1_500_000), (0, 1_500_000)])
    blobs = {}
    for dtype in rng.sample([*DTYPES, "bool"], 4):
        array = random_array(dtype, rng.choice([(), (0, 2), (most // 2, 2), (3, rng.randrange(most // 3))]), seed)
        blobs[dtype] = rng.choice([array, array.T, np.flip(array), array.astype(array.dtype.newbyteorder())])
    limits = ac.Limits(rng.choice([1, 32]), rng.choice([1, 256 * MiB]))
    options = {"chunk_size": chunk_size, "bytes_as_holder": rng.random() < 0.3, "limits": limits}
    await caffe2.save(blobs, store := caffe2.MemoryStore(), **options)
    rng.shuffle(store.entries)
    async with caffe2.MinidbWriter(shuffled := io.BytesIO()) as writer:
        await writer.put_many(store.entries)
    for src in store, CountingSource(shuffled.getvalue()), chunked(await saved(blobs, **options), MiB):
        assert_same(await caffe2.load(src, names=blobs, limits=limits), {k: np.asarray(v) for k, v in blobs.items()})
    assert limits._memory.free == limits.memory


async def test_what_else_can_be_saved():
    blobs = {"t": torch.arange(6).reshape(2, 3).T, "text": np.array(["é", ""]), "scalar": np.int8(-3), "s": "é"}
    expected = {"t": blobs["t"].numpy(), "text": np.array([b"\xc3\xa9", b""], object), "scalar": np.array(-3, "b")}
    assert_same(await caffe2.load(await saved(blobs)), expected | {"s": b"\xc3\xa9"})
    assert await caffe2.load(await saved({})) == {}


@pytest.mark.parametrize(
    ("blobs", "options", "reason"),
    [
        ({"x#%y": b""}, {}, "has no '#%'"),
        ({"": b""}, {}, "not empty"),
        ({3: b""}, {}, "is text"),
        ({"x": 3}, {}, "'x': no serializer is registered for int"),
        ({"x": np.ma.array([1])}, {}, "MaskedArray"),
        ({"x": np.array([b"", None])}, {}, "'x': no serializer is registered for NoneType"),
        ({"x": np.zeros(1, np.uint32)}, {}, "no type for uint32"),
        ({"x": np.zeros(1, ml_dtypes.bfloat16)}, {}, "no type for bfloat16"),
        ({"x": caffe2.Int8Tensor(np.zeros(1))}, {}, "uint8 or int32"),
        ({"x": np.zeros(1 << 29, np.float32)}, {"chunk_size": 0}, "2 GiB"),
        ({"a/x": b"", "b/x": b""}, {"strip_prefix": "/"}, "would be saved as 'x'"),
        ({"a": b"", "b": b""}, {"rename": {"a": "b"}}, "would be saved as 'b'"),
        ({"a": b""}, {"rename": {"b": "c"}}, "no such blob"),
        ({"a": b""}, {"names": ["b"]}, "no such blob"),
        ({"a": b""}, {"chunk_size": -2}, "chunk_size"),
    ],
)
async def test_a_refused_save_leaves_the_old_file(tmp_path, blobs, options, reason):
    (tmp_path / "db").write_bytes(b"old")
    with pytest.raises(ac.UsageError, match=reason):
        await caffe2.save({"first": np.zeros(9)} | blobs, tmp_path / "db", **options)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


async def test_cancelling_a_save_or_a_load_leaves_no_file_task_or_budget_behind():
    blobs, limits, sink = {"x": np.arange(8_000_000)}, ac.Limits(), CollectingSink()
    source, before = CountingSource(await saved(blobs), 0.001), asyncio.all_tasks()
    for call, arguments in (caffe2.save, (blobs, sink)), (caffe2.load, (source,)):
        task = asyncio.create_task(call(*arguments, limits=limits, progress=lambda *_: task.cancel()))  # noqa: B023
        with pytest.raises(asyncio.CancelledError):
            await task
        assert asyncio.all_tasks() == before
    assert (sink.committed, sink.aborted, limits._memory.free) == (None, True, limits.memory)


async def test_names_on_saving_and_loading():
    blobs = {"gpu_0/fc/w": b"w", "net/gpu_0/fc/b": b"b", "lr": b"lr", "unwanted": b""}
    data = await saved(blobs, names=list(blobs)[:3], strip_prefix="gpu_0/", rename={"lr": "rate"})
    assert await caffe2.load(data) == {"fc/w": b"w", "fc/b": b"b", "rate": b"lr"}
    assert await caffe2.load(data, strip_prefix="fc/", add_prefix="m.", names=["m.b"]) == {"m.b": b"b"}
    assert await caffe2.load(data, rename={"fc/w": "rate", "rate": "old"}, names="rate") == {"rate": b"w"}
    with pytest.raises(ac.FormatError, match="both 'fc/w' and 'rate' would be loaded as 'rate'"):
        await caffe2.load(data, rename={"fc/w": "rate"})
    for asked in {"names": ["rate", "absent"]}, {"rename": {"absent": "x"}}, {"into": {"absent": caffe2.Blob()}}:
        with pytest.raises(KeyError, match="'absent': there is no such blob"):
            await caffe2.load(data, **asked)
        assert (await caffe2.load(data, **asked, allow_incomplete=True))["rate"] == b"lr"


async def test_an_unknown_type_takes_its_new_name():
    blobs = await caffe2.load(SAMPLES / "training_state.minidb", names="epoch_counter")
    await caffe2.save(blobs, store := caffe2.MemoryStore(), rename={"epoch_counter": "n"})
    [(key, value)] = store.entries
    message = caffe2.BlobProto.FromString(value)
    assert (key, message.name, message.tensor.name, list(message.tensor.int64_data)) == ("n", "n", "n", [7])


async def test_several_files():
    first, second = await saved({"a": np.arange(3), "both": b"1"}), await saved({"b": np.ones(2), "both": b"2"})
    assert_same(await caffe2.load([first, second], names=["b", "a"]), {"b": np.ones(2), "a": np.arange(3)})
    with pytest.raises(ac.FormatError, match="'both': the blob is also in"):
        await caffe2.load([first, second])
    await caffe2.save({"x": np.arange(2)}, store := caffe2.MemoryStore(), chunk_size=1)
    with pytest.raises(ac.TruncatedError, match="no chunk has"):
        await caffe2.load([caffe2.MemoryStore([entry]) for entry in store.entries], allow_incomplete=True)
    with pytest.raises(FileNotFoundError):
        await caffe2.load([first, SAMPLES / "absent"])
    with pytest.raises(ac.FormatError, match="not a minidb file: it is a ZIP"):
        await caffe2.load(torch_bytes({}))


async def test_other_blobs_are_neither_parsed_nor_fetched():
    source = CountingSource(await saved({"large": np.zeros(4_000_000), "small": b"x"}) + b"\1\0\0\0\1\0\0\0k\xff")
    assert await caffe2.load(source, names="small") == {"small": b"x"}
    assert sum(source.reads) < 100 * KiB


async def test_loading_again_allocates_nothing():
    tensor, array, blob, inner = caffe2.Tensor(), np.zeros(3, "i"), caffe2.Blob(), caffe2.Tensor()
    into = {"tensor": tensor, "array": array, "blob": blob, "inner": caffe2.Blob(inner)}
    blobs = {"tensor": np.ones((4, 5)), "array": np.arange(3, dtype="i"), "blob": b"x", "inner": np.array([b"a"], "O")}
    loaded = await caffe2.load(await saved(blobs), into=into)
    assert all(loaded[name] is target for name, target in into.items())
    assert_same([tensor.data, array, blob.get(bytes), inner.data], list(blobs.values()))
    before = tensor.data
    await caffe2.load(await saved({"tensor": np.arange(7)}), into={"tensor": tensor})
    assert (tensor.data.tolist(), tensor.data.ctypes.data) == (list(range(7)), before.ctypes.data)
    for name, target in ("array", np.zeros(3)), ("array", np.zeros(6, "i")[::2]), ("array", []), ("blob", tensor):
        with pytest.raises(ac.UsageError, match=f"record '{name}'"):
            await caffe2.load(await saved(blobs), into={name: target})


class AsyncStore(dict):
    async def put(self, key, value):
        await asyncio.sleep(0)
        self[key] = value

    async def cursor(self):
        reused = bytearray(1000)
        for key, value in self.items():
            reused[: len(value)] = value
            yield key.encode(), memoryview(reused)[: len(value)]


async def test_other_stores(tmp_path):
    blobs = {"x": np.arange(5000), "s": b"text"}
    await caffe2.save(blobs, store := AsyncStore(), chunk_size=2)
    assert_same(await caffe2.load(store), blobs)
    async with caffe2.MinidbWriter(tmp_path / "db") as writer:
        await caffe2.save(blobs, writer, names="x")
        await caffe2.serialize_blob(blobs["s"], "s", lambda key, value: writer.put(key, value))
    async with caffe2.MinidbReader(tmp_path / "db") as reader:
        assert_same(await caffe2.load(reader), blobs)


def test_through_s3_with_the_blocking_twins(s3, key):
    blobs = {dtype: random_array(dtype, 1_500_000) for dtype in ("float32", "int64")}
    url, calls = f"s3://bucket/{key}", []
    options = {"storage_options": s3.options, "progress": lambda *pair: calls.append(pair)}
    ac.blocking.caffe2.save(blobs, url, **options)
    assert calls[-1] == (18_000_000, 18_000_000)
    assert_same(ac.blocking.caffe2.load(url, **options), blobs)
    assert calls[-1][0] == calls[-1][1] < len(s3.get(key))
    assert_same(ac.blocking.load(url, **options), blobs)
    with pytest.raises(FileExistsError):
        ac.blocking.caffe2.save(blobs, url, overwrite=False, **options)


async def test_a_model_becomes_a_torch_or_safetensors_file_and_back(tmp_path):
    blobs = await caffe2.load(SAMPLES / "dtypes.minidb")
    state = await ac.load(SAMPLES / "dtypes.minidb")
    await ac.save(state, tmp_path / "model.pt")
    await ac.save(state, tmp_path / "model.safetensors")
    assert_same({key: tensor.numpy() for key, tensor in torch.load(tmp_path / "model.pt").items()}, blobs)
    assert_same([safetensors.numpy.load_file(tmp_path / "model.safetensors")[key] for key in blobs], [*blobs.values()])
    await ac.save(torch.load(tmp_path / "model.pt"), tmp_path / "model.db", format="caffe2")
    assert (tmp_path / "model.db").read_bytes() == (SAMPLES / "dtypes.minidb").read_bytes()


@pytest.mark.parametrize("name", ["training_state", "qtensor"])
async def test_blobs_that_are_not_tensors_survive_load_and_save(tmp_path, name):
    state = await ac.load(SAMPLES / f"{name}.minidb", framework="torch")
    await ac.save(state, tmp_path / "again.minidb")
    assert (tmp_path / "again.minidb").read_bytes() == (SAMPLES / f"{name}.minidb").read_bytes()
    await ac.save(state, tmp_path / "state.pt")
    assert_same(await ac.load(tmp_path / "state.pt", framework="torch", allow=map(type, state.values())), state)


async def test_what_a_caffe2_checkpoint_cannot_hold_is_refused():
    for state, options in ({"step": 3}, {}), ({"s": "text"}, {}), ({}, {}), ({"s": b""}, {"metadata": {"a": "b"}}):
        with pytest.raises(ac.UsageError, match="Caffe2"):
            await ac.save(state, io.BytesIO(), format="caffe2", **options)


@pytest.mark.parametrize("options", [{}, {"bytes_as_holder": True, "options": [caffe2.BlobOptions("", 0, "bfloat16")]}])
async def test_slices_casts_and_streams(options):
    data = await saved({dtype: random_array(dtype, (1500, 1000)) for dtype in ("float32", "int32", "bool")}, **options)
    blobs = await caffe2.load(data)
    async with ac.open_checkpoint(source := CountingSource(data)) as checkpoint:
        assert (checkpoint.format, checkpoint.unverified) == ("caffe2", list(blobs))
        assert checkpoint.tensors["int32"] == ac.TensorInfo(np.dtype("int32"), (1500, 1000), 6_000_000)
        assert_same(await checkpoint.read("float32", np.s_[995:1005]), blobs["float32"][995:1005])
        assert sum(source.reads) < 500 * KiB
        for key, index in ("int32", np.s_[990:1400:7, 3]), ("bool", np.s_[1200:, ::2]):
            assert_same(await checkpoint.read(key, index), blobs[key][index])
        assert_same({key: array async for key, array in checkpoint.stream()}, blobs)
    targets = {"int32": torch.zeros(1000, 1500, dtype=torch.int64).T, "float32": torch.zeros(1500, 1000)}
    await ac.load_into(data, targets, cast=True, strict=False)
    assert_same([each.numpy() for each in targets.values()], [blobs["int32"].astype("int64"), blobs["float32"]])


async def test_a_module_through_a_runs_history(tmp_path):
    model, other = (torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)) for _ in range(2))
    expected = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    async with ac.Checkpoints(tmp_path, keep=1, format="caffe2") as run:
        await run.save(1, {"model": other.state_dict()})
        pending = await run.save_in_background(2, {"model": model.state_dict()})
        model[0].weight.data.zero_()
        await pending
        assert await run.steps() == {2: str(tmp_path / "checkpoint-00000002.minidb")}
    await ac.load_into(tmp_path / "checkpoint-00000002.minidb", {"model": other})
    assert_same(dict(other.state_dict()), expected)


async def test_only_caffe2_checkpoints_are_recognized():
    files = [path for path in (ROOT / "tests/data").rglob("*") if path.is_file()]
    recognized = {path for path in files if starts(path.read_bytes()[: 256 * KiB])}
    assert recognized == set(SAMPLES.glob("*.minidb")) - {SAMPLES / "dataset.minidb"}
    assert not any(starts(b"\4\0\0\0\xff\0\0\0name" + noise(255, seed)) for seed in range(5000))


async def test_a_checkpoint_whose_last_blob_is_a_zip_file():
    blobs = {"w": np.ones(2), "embedded": torch_bytes({"other": torch.ones(1)})}
    assert_same(await ac.load(await saved(blobs)), blobs)


def test_heavy_libraries_are_loaded_only_when_needed(tmp_path):
    code = """
        import sys, numpy as np, aiocontainer as ac
        for name in "a.pt", "a.safetensors":
            ac.blocking.save({"x": np.ones(3)}, name)
            ac.blocking.load(name)
        assert not {"numba", "google.protobuf", "torch"} & set(sys.modules)
        ac.blocking.caffe2.save({"x": np.arange(1000), "y": np.ones(1_000_000)}, "db")
        ac.blocking.load("db")
        print(sorted({"numba", "torch"} & set(sys.modules)))
    """
    assert python(code, cwd=tmp_path).stdout == "[]\n"


@pytest.mark.parametrize(("dtype", "chunk_size"), [("float32", -1), ("int32", -1), ("int32", 0)])
async def test_memory_beyond_the_array_follows_the_limits(tmp_path, dtype, chunk_size):
    array = np.arange(1 << 27, (1 << 27) + 20_000_000, dtype=np.int32).view(dtype)
    limits, path, into = ac.Limits(memory=16 * MiB), tmp_path / "db", {"x": np.empty_like(array)}
    await caffe2.load(await saved({"x": array[:100_000]}, chunk_size=chunk_size))  # loads the kernels
    tracemalloc.start()
    try:
        await caffe2.save({"x": array}, path, chunk_size=chunk_size, limits=limits, durable=False)
        await caffe2.load(path, into=into, limits=limits)
        assert tracemalloc.get_traced_memory()[1] < 2.5 * limits.memory
    finally:
        tracemalloc.stop()
    assert np.array_equal(into["x"], array)
    path.unlink()


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_stores_cursor_is_closed_after_an_error(is_async):
    def entries():
        try:
            yield from itertools.repeat(("key", b"\xff"))
        finally:
            closed.append(True)

    async def async_entries():
        with contextlib.closing(entries()) as inner:
            for entry in inner:
                yield entry

    closed, cursor = [], async_entries() if is_async else entries()
    with pytest.raises(ac.FormatError, match=r"^mine, record 'key'"):
        await caffe2.load(types.SimpleNamespace(name="mine", cursor=lambda: cursor))
    assert closed
