import io
import os
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import aiocontainer as ac
from aiocontainer.checkpoint.convert import convert
from aiocontainer.checkpoint.parts import PartReader

from .support.helpers import ROOT, SAMPLES, MiB, assert_same, flipped, noise, rezip, torch_bytes, unzip

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

DATA = ROOT / "tests/data"
PICKLES = sorted(path.name for path in SAMPLES.glob("*.pt*") if not path.name.startswith("script"))


def records_of(*paths):
    found = []
    for path in paths:
        with ac.blocking.TFRecordReader(path) as reader:
            found += reader
    return found


@pytest.mark.parametrize("name", PICKLES)
def test_a_sample_converts_as_load_and_save_would(command, name):
    def saved_again(source):
        ac.blocking.save(ac.blocking.load(source, framework="torch"), buffer := io.BytesIO(), keep_arrays=True)
        return unzip(buffer.getvalue())

    command("convert", SAMPLES / name, "out.pt")
    assert saved_again("out.pt") == saved_again(SAMPLES / name)
    command("diff", SAMPLES / name, "out.pt")
    command("verify", "out.pt")


@pytest.mark.parametrize("name", ["parameters.pt", "views.pt", "quantized.pt", "sparse.pt", "dtypes_v3.pt"])
def test_torch_reads_what_was_converted(command, name):
    command("convert", SAMPLES / name, "out.pt")
    assert_same(torch.load("out.pt", weights_only=False), torch.load(SAMPLES / name, weights_only=False))


def test_between_formats_and_places(command, s3, key):
    weights = torch.randn(700, 4000)
    state = {"w": weights, "tied": weights, "turned": weights.T, "row": weights[5], "none": torch.zeros(0)}
    state |= {"n": torch.tensor(3), "half": torch.nn.Parameter(torch.randn(9).half(), False)}
    torch.save(state, "0.pt")
    remote = "-o", f"endpoint_url={s3.url}"
    previous = "0.pt"
    for dest, *options in [
        (f"s3://bucket/{key}.pt",),
        ("sharded-torch", "--shard-size", "1MB", "--format", "torch"),
        ("2.minidb",),
        (f"s3://bucket/{key}/sharded", "--shard-size", "12MB"),
        ("4.safetensors",),
    ]:
        command("convert", previous, dest, *options, *remote)
        previous = dest
    flat = safetensors.torch.load_file(previous)
    assert_same({key: flat[key] for key in state}, {key: tensor.data for key, tensor in state.items()})
    assert sum(entry.stat().st_size for entry in os.scandir("sharded-torch")) < 1.1 * weights.nbytes
    dcp.save({"model": flat, "step": 3}, checkpoint_id="folder")
    command("convert", "folder", "joined.pt")
    joined = torch.load("joined.pt")
    assert joined["step"] == 3
    assert_same({key: joined["model"][key] for key in flat}, flat)


def test_keys_and_what_a_format_cannot_hold(command, caplog):
    large = torch.randn(100_000)
    torch.save({"model": {"a": large[:5], "b": torch.ones(2)}, "optimizer": {"m": large, "lr": 0.1}, "step": 4}, "a.pt")
    assert "'optimizer.lr' is a float" in command("convert", "a.pt", "b.safetensors", status=2).err
    command("convert", "a.pt", "b.safetensors", "--drop", "step", "--drop", "*.lr")
    assert list(ac.blocking.load("b.safetensors")) == ["model.a", "model.b", "optimizer.m"]
    command("convert", "a.pt", "b.pt", "-k", "model", "-k", "step", "--drop", "model.b")
    assert_same(torch.load("b.pt"), {"model": {"a": large[:5]}, "step": 4})
    assert os.path.getsize("b.pt") < 5000
    assert "no key matches" in command("convert", "a.pt", "c.pt", "-k", "modle", status=2).err
    assert "code" in command("convert", SAMPLES / "script.pt", "c.pt", status=2).err
    assert "--force" in command("convert", "a.pt", "b.pt", status=2).err
    command("convert", "a.pt", "a.pt", "--force", "-k", "optimizer")
    assert_same(torch.load("a.pt"), {"optimizer": {"m": large, "lr": 0.1}})
    ac.blocking.save({"w": large}, "c.safetensors", metadata={"licence": "MIT"})
    command("convert", "c.safetensors", "d.safetensors")
    assert command("ls", "d.safetensors", "--json").data["metadata"] == {"licence": "MIT"}
    command("convert", "c.safetensors", "d.pt")
    assert "licence" in caplog.text


@pytest.mark.parametrize("writer", ["torch", "ours", "deflated"])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[1:], np.s_[:, 1:]], ids=["whole", "rows", "columns"])
def test_damage_in_a_tensor_of_many_slabs_is_found(command, tmp_path, writer, view):
    state = {"w": torch.zeros(4400, 1000)[view]}
    ac.blocking.save(state, ours := io.BytesIO())
    data = ours.getvalue() if writer == "ours" else torch_bytes(state)
    if writer == "deflated":
        data = rezip(unzip(data), compression=zipfile.ZIP_DEFLATED)
    (tmp_path / "sound").write_bytes(data)
    (tmp_path / "damaged").write_bytes(flipped(data, len(data) // 2))
    command("convert", "sound", "out.safetensors")
    assert_same(safetensors.torch.load_file("out.safetensors"), state)
    for arguments in ("convert", "damaged", "new.safetensors"), ("cat", "damaged", "w"), ("diff", "sound", "damaged"):
        assert "record 'data/0'" in command(*arguments, status=1).err
    assert sorted(os.listdir()) == ["damaged", "out.safetensors", "sound"]


@pytest.mark.parametrize("dest", ["out.pt", "out.safetensors", "out.minidb"])
async def test_converting_keeps_to_the_memory_limit(tmp_path, dest):
    torch.save({"w": torch.ones(32 * MiB), "turned": torch.ones(4096, 4096).T}, tmp_path / "a.pt")
    limits = ac.Limits(memory=16 * MiB)
    tracemalloc.start()
    try:
        async with PartReader(tmp_path / "a.pt", limits=limits) as source:
            await convert(source, tmp_path / dest, limits=limits, durable=False)
        assert MiB < tracemalloc.get_traced_memory()[1] < 72 * MiB
    finally:
        tracemalloc.stop()
    assert all((array == 1).all() for array in (await ac.load(tmp_path / dest)).values())


def test_tfrecords_are_recompressed_and_resharded(command):
    shards = sorted(DATA.glob("tfrecord/train.tfrecord-*"))
    records = records_of(*shards)
    assert command("convert", DATA / "tfrecord/train.tfrecord@3", "all.gz", "--json").data["records"] == len(records)
    assert command("ls", "all.gz", "--json").data["compression"] == "gzip"
    files = command("convert", "all.gz", "part-{:02d}", "--shard-records", 7, "--json").data["files"]
    assert (records_of(*files), len(files)) == (records, -(-len(records) // 7))
    assert (
        "replace this input" in command("convert", "part-*", "part-{:02d}", "--shard-size", "1KB", "-f", status=2).err
    )
    command("convert", "part-*", "joined", "--compression", "zlib", "--level", 9)
    assert records_of("joined") == records
    command("convert", shards[0], DATA / "tfrecord/bad_payload_crc.tfrecord", "never", status=1)
    assert not os.path.exists("never")


@pytest.mark.parametrize("compression", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_salvage_of_a_checkpoint_cut_anywhere(command, tmp_path, compression):
    state = {"step": 5, "model": {name: torch.randn(300) for name in "abcdef"}, "list": [torch.randn(300)]}
    data = torch_bytes(state)
    data = data if compression is None else rezip(unzip(data), compression=compression)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        offsets = [entry.header_offset for entry in archive.infolist()]
        ends = [offsets[archive.namelist().index(f"archive/data/{number}") + 1] for number in range(7)]
    for size in [*range(ends[0] - 40, ends[-1], 211), *ends, len(data) - 1]:
        (tmp_path / "cut").write_bytes(data[:size])
        whole = sum(end <= size for end in ends)
        report = command("salvage", "cut", "out", "-f", "--json", status=int(whole < 7)).data
        assert [each["key"] for each in report["lost"]] == [*(f"model.{name}" for name in "abcdef"), "list.0"][whole:]
        model = dict(list(state["model"].items())[:whole])
        assert_same(torch.load("out"), {"step": 5, "model": model, "list": state["list"] if whole == 7 else [None]})


def test_salvage_of_a_damaged_archive(command, tmp_path):
    inner = torch_bytes({"w": torch.ones(3)})
    records = {"a": noise(3 * MiB), "inner": inner, "empty": b"", "b": noise(999, 1), "c": noise(999, 2)}
    with ac.blocking.ArchiveWriter(buffer := io.BytesIO()) as writer:
        writer.write_many(records)
        writer.write("stream", iter([b"of unknown size"]), compress=True)
    data = buffer.getvalue()
    data = flipped(data, data.index(records["b"]))
    kept = {name: value for name, value in records.items() if name != "b"} | {"stream": b"of unknown size"}
    for damaged in data, data[:-30], flipped(data, data.index(b"PK\x01\x02", data.index(records["c"]))):
        (tmp_path / "damaged").write_bytes(damaged)
        assert "lost: record 'b'" in command("salvage", "damaged", "out", "-f", status=1).text
        found = unzip((tmp_path / "out").read_bytes())
        assert found.keys() - kept.keys() == {"version", "byteorder", ".data/serialization_id"}
        assert kept.items() <= found.items()
    (tmp_path / "hopeless").write_bytes(data[:1000])
    assert "no record is intact" in command("salvage", "hopeless", "never", status=1).err
    assert "lost nothing" in command("salvage", SAMPLES / "script.pt", "script.pt").text
    script, original = (unzip((folder / "script.pt").read_bytes()) for folder in (tmp_path, SAMPLES))
    assert original.items() <= script.items()


def test_salvage_of_records(command, tmp_path):
    records = [noise(100, seed) for seed in range(9)]
    with ac.blocking.TFRecordWriter(tfrecord := io.BytesIO()) as writer:
        writer.write_many(records)
    (tmp_path / "a.tfrecord").write_bytes(flipped(flipped(tfrecord.getvalue(), 0), 400)[:-1])
    lost = command("salvage", "a.tfrecord", "a", "--json", status=1).data["lost"]
    assert [each["offset"] for each in lost] == [0, 348, 928]
    assert records_of("a") == records[1:3] + records[4:8]

    with ac.blocking.KeyedWriter(keyed := io.BytesIO()) as writer:
        keys = writer.write_many([noise(2 * MiB), *records])
    (tmp_path / "keyed").write_bytes(keyed.getvalue()[: keys[3] + 70])
    command("salvage", "keyed", "b", status=1)
    with ac.blocking.KeyedReader("b") as reader:
        assert {key: bytes(data) for key, data in reader} == dict(
            zip(keys, [noise(2 * MiB), *records[:2]], strict=False)
        )

    blobs = {name: np.arange(100, dtype=np.float32) for name in "xyz"}
    ac.blocking.caffe2.save(blobs, minidb := io.BytesIO(), chunk_size=10)
    (tmp_path / "minidb").write_bytes(minidb.getvalue()[:-200])
    assert command("salvage", "minidb", "c", "--json", status=1).data["lost"][0]["key"] == "z"
    assert_same(ac.blocking.load("c"), {name: blobs[name] for name in "xy"})
    ac.blocking.save(blobs, "flat.safetensors")
    assert "can be salvaged" in command("salvage", "flat.safetensors", "d", status=2).err
