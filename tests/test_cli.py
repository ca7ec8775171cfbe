"""`ls`, `cat`, `verify`, `diff` and `index`, and how every command behaves in pipes and terminals."""

import base64
import io
import json
import os
import pty
import signal
import subprocess
import time
from contextlib import suppress

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import aiocontainer as ac

from .support.command import COMMAND, piped
from .support.helpers import ROOT, SAMPLES, MiB, flipped, noise, rezip, torch_bytes
from .support.mock import cut

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

DATA = ROOT / "tests/data"
EXAMPLES = DATA / "tfrecord/examples.tfrecord"
HOSTILE = "\x1b]0;title\x07[bold red]x\n\x9b2J"


def state():
    return {
        "model": {"w": torch.arange(12.0).reshape(3, 4), "b": torch.ones(5, dtype=torch.bfloat16)},
        "n": torch.tensor(7),
    }


@pytest.fixture(params=["a.pt", "a.safetensors", "sharded", "distributed", "stream.pth", "s3"])
def checkpoint(request, tmp_path, key, monkeypatch):
    place = tmp_path / request.param
    if request.param == "s3":
        place = f"s3://bucket/{key}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", request.getfixturevalue("s3").url)
    if request.param == "distributed":
        dcp.save(state(), checkpoint_id=place)
    elif request.param == "stream.pth":
        torch.save(state(), place, _use_new_zipfile_serialization=False)
    else:
        ac.blocking.save(state(), place, max_shard_size=20 if request.param == "sharded" else None)
    return place


def test_ls_cat_and_verify_of_every_checkpoint(command, checkpoint):
    listing = command("ls", checkpoint, "--json").data
    assert {each["key"]: (each["dtype"], each["shape"], each["size"]) for each in listing["tensors"]} == {
        "model.w": ("float32", [3, 4], 48),
        "model.b": ("bfloat16", [5], 10),
        "n": ("int64", [], 8),
    }
    assert command("ls", checkpoint).text.endswith("3 tensors, 18 elements, 66 B\n")

    def tensor(*arguments):
        return np.load(io.BytesIO(command("cat", checkpoint, *arguments).out)).tolist()

    assert tensor("model.w") == state()["model"]["w"].tolist()
    assert tensor("model.w", "--head", 1) == [[0, 1, 2, 3]]
    assert (tensor("model.b"), tensor("n")) == ([1] * 5, 7)
    assert "the nearest are 'model.w'" in command("cat", checkpoint, "model.ww", status=2).err
    has_checksums = listing["format"] in ("torch", "distributed")
    assert command("verify", checkpoint, "--json").data["totals"] == {"sound" if has_checksums else "no checksum": 1}


def test_ls_fetches_no_payload(command, mock):
    ac.blocking.save({"w": np.zeros(40 * MiB, np.uint8)}, buffer := io.BytesIO())
    with ac.blocking.TFRecordWriter(records := io.BytesIO()) as writer:
        writer.write_many([ac.encode_example({"image": noise(100_000)})] * 400)
    for data, most, text in (buffer, MiB, "40.0 MiB"), (records, 16 * MiB, "--count"):
        mock.seen.clear()
        assert text in command("ls", mock.put("file", data.getvalue())).text
        assert mock.bytes_sent < most


def test_records_of_every_container(command):
    with ac.blocking.KeyedWriter("keyed") as keyed:
        key = keyed.write_many([b"first", b"second"])[1]
    with ac.blocking.caffe2.MinidbWriter("data.minidb") as minidb:
        minidb.put("k", value := ac.caffe2.encode_tensors([np.array([0.1, np.inf], np.float32)]))
    with ac.blocking.ArchiveWriter("archive") as archive:
        archive.write("name", b"payload", compress=True)
    with ac.blocking.TFRecordWriter("plain") as writer:
        writer.write_many([b"\xff", b"other"])
    for file, name, data in ("keyed", key, b"second"), ("data.minidb", "k", value), ("archive", "name", b"payload"):
        assert {"key": name, "size": len(data)} in command("ls", file, "--json").data["records"]
        assert command("cat", file, name).out == data
        assert command("cat", file, name, "--head", 2).out == data[:2]
        assert "no such record" in command("cat", file, 1, status=2).err
    assert command("cat", "plain", 1).out == b"other"
    assert "not all records are Examples" in command("ls", "plain").text
    assert "record '0'" in command("cat", "plain", status=1).err
    assert command("cat", "data.minidb").data == {"key": "k", "tensors": [[0.1, "Infinity"]]}
    assert "data.pkl" in command("ls", SAMPLES / "state_dict.pt", "--records").text
    assert command("cat", SAMPLES / "state_dict.pt", "version").out == b"3\n"


def test_examples_as_json_lines(command):
    with ac.blocking.TFRecordWriter("a", compression="gzip") as writer:
        writer.write(ac.encode_example({"n": [1, 2**62], "x": [0.1, np.nan], "s": ["é", b"\xff"]}))
        writer.write(ac.encode_example({"n": [3, 4]}, {"steps": [[1], [2, 3]]}))
    assert list(map(json.loads, command("cat", "a").text.splitlines())) == [
        {"n": [1, 2**62], "s": ["é", {"base64": base64.b64encode(b"\xff").decode()}], "x": [0.1, "NaN"]},
        {"context": {"n": [3, 4]}, "feature_lists": {"steps": [[1], [2, 3]]}},
    ]
    assert command("cat", "a", "-n", 1).text.count("\n") == 1
    listing = command("ls", "a", "--json").data
    assert (listing["count"], listing["compression"], listing["size"]) == (2, "gzip", os.path.getsize("a"))
    assert listing["features"][0] == {"name": "n", "dtype": "int64", "shape": [2], "sequence": False}
    with ac.blocking.TFRecordWriter("many") as writer:
        writer.write_columns({"n": np.arange(5000)})
    assert [command("ls", "many", "--json", *more).data["count"] for more in ([], ["--count"])] == [None, 5000]


def test_follow_waits_for_records(tmp_path):
    with ac.blocking.TFRecordWriter(tmp_path / "log", live=True) as writer:
        writer.write(ac.encode_example({"n": 0}))
        writer.flush()
        with subprocess.Popen(
            [*COMMAND, "cat", tmp_path / "log", "--follow", "-n", "3"], stdout=subprocess.PIPE
        ) as cat:
            for number in range(3):
                assert json.loads(cat.stdout.readline()) == {"n": [number]}
                writer.write(ac.encode_example({"n": number + 1}))
                writer.flush()
    assert cat.returncode == 0


def test_verify_tells_sound_from_damaged_from_unchecked(command, tmp_path):
    weights = {name: torch.randn(5000) for name in "abcd"}
    data = torch_bytes(weights)
    for name in "bd":
        data = flipped(data, data.index(weights[name].numpy().tobytes()) + 9)
    (tmp_path / "flipped.pt").write_bytes(data)
    (tmp_path / "cut.pt").write_bytes(data[:-100])
    sound = torch_bytes({"step": 1})
    (tmp_path / "version.pt").write_bytes(flipped(sound, sound.index(b"3\nPK")))
    dcp.save(weights, checkpoint_id="folder")
    shard = next((tmp_path / "folder").glob("*.distcp"))
    shard.write_bytes(flipped(shard.read_bytes(), 5000))
    expected = {
        "sound": [SAMPLES / "script.pt", SAMPLES / "records_odd.zip", DATA / "tfrecord/no_records.tfrecord"],
        "no checksum": [SAMPLES / "crc_off.pt", DATA / "caffe2/dtypes.minidb", DATA / "torch-2018/basic.bin"],
        "damaged": ["flipped.pt", "cut.pt", "version.pt", "folder", DATA / "tfrecord/bad_length_crc.tfrecord"],
        "unreadable": ["absent"],
    }
    expected["sound"] += [DATA / f"tfrecord/basic.tfrecord.{suffix}" for suffix in ("gz", "zz")]
    statuses = {str(file): status for status, files in expected.items() for file in files}
    files = {each["source"]: each for each in command("verify", *statuses, "--json", status=1).data["files"]}
    assert {name: each["status"] for name, each in files.items()} == statuses
    assert [error.rpartition("tensor ")[2] for error in files["flipped.pt"]["errors"]] == ["'b'", "'d'"]
    assert command("verify", DATA / "tfrecord/train.tfrecord@3", DATA / "tfrecord/train*").text.endswith("6 sound\n")


def test_diff(command):
    large = torch.randn(3000, 1000)
    changed = large.clone()
    changed[[0, 2999], 5] += torch.tensor([0.5, 2])
    shared = {"nan": torch.tensor([np.nan, np.inf]), "empty": torch.zeros(0, 2), "array": np.arange(3), "lr": 0.1}
    first = {"w": large, "turned": large.T, "id": torch.tensor([2**62]), "cast": torch.ones(2), "shape": torch.ones(2)}
    second = {"w": changed, "turned": large.T.contiguous(), "id": torch.tensor([2**62 + 1]), "shape": torch.ones(3)}
    torch.save(shared | first | {"step": 1, "old": torch.ones(1), "lost": torch.ones(1)}, "a")
    torch.save(shared | second | {"step": 2, "cast": torch.ones(2).half(), "lost": torch.tensor([np.nan])}, "b")
    found = {each["key"]: each for each in command("diff", "a", "b", "--json", status=1).data["differences"]}
    assert {key: (each["kind"], each["differing"], each["largest"]) for key, each in found.items()} == {
        "w": ("elements", 2, pytest.approx(2)),
        "id": ("elements", 1, 1),
        "lost": ("elements", 1, "Infinity"),
        "cast": ("dtype", 0, 0),
        "shape": ("shape", 0, 0),
        "step": ("value", 0, 0),
        "old": ("missing", 0, 0),
    }
    assert (
        "w: 1 of 3,000,000 differ, by up to 2" in command("diff", "a", "b", "-k", "w", "--tolerance", 1, status=1).text
    )
    assert command("diff", "a", "a").text.startswith("0 differences")
    assert "not a checkpoint" in command("diff", "a", EXAMPLES, status=2).err


def test_index(command, tmp_path):
    (tmp_path / "a.tfrecord").write_bytes(EXAMPLES.read_bytes())
    expected = EXAMPLES.with_suffix(".tfrecord.idx").read_bytes()
    command("index", "*.tfrecord")
    assert (tmp_path / "a.tfrecord.idx").read_bytes() == expected
    assert "--force" in command("index", "a.tfrecord", status=2).err
    assert command("index", "a.tfrecord", "--force", "--json").data["files"][0]["count"] == expected.count(b"\n")
    assert piped("index", "-", input=EXAMPLES.read_bytes()).out == expected


def test_standard_input_and_output(tmp_path):
    flat = piped("convert", "-", "-", "--format", "safetensors", input=torch_bytes(state()))
    assert ac.blocking.load(flat.out)["model.w"].shape == (3, 4)
    assert flat.err.startswith("-: safetensors")
    assert piped("ls", "-", "--json", input=flat.out).data["count"] == 3
    assert (
        piped("convert", "-", "-", input=EXAMPLES.with_suffix(".tfrecord.gz").read_bytes()).out == EXAMPLES.read_bytes()
    )
    assert "<stdin>" in piped("verify", "-", input=EXAMPLES.read_bytes()[:-1], status=1).text
    with open(SAMPLES / "state_dict.pt", "rb") as file:
        assert subprocess.run([*COMMAND, "verify", "-"], stdin=file, capture_output=True).stdout.endswith(b"1 sound\n")
    ac.blocking.save({"w": np.zeros(MiB)}, tmp_path / "a")
    with subprocess.Popen(
        [*COMMAND, "cat", tmp_path / "a", "w"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as cat:
        cat.stdout.close()
        assert (cat.stderr.read(), cat.wait()) == (b"", 141)


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ([], 2, "required: command"),
        (["ls"], 2, "required: source"),
        (["ls", "--wide", "x"], 2, "unrecognized arguments"),
        (["ls", "absent"], 1, "absent: No such file"),
        (["ls", "page"], 1, "HTML page"),
        (["ls", "ftp://x/y"], 2, "is not one of"),
        (["ls", "page", "-o", "colour=red"], 2, "unknown storage option"),
        (["ls", "http://user:hunter2@127.0.0.1:1/x?signature=hunter2", "-o", "retries=0"], 1, "127.0.0.1:1/x"),
        (["cat", SAMPLES / "state_dict.pt"], 2, "name the tensor"),
        (["convert", EXAMPLES, "out", "--keys", "a"], 2, "--keys does not apply"),
    ],
)
def test_errors_are_one_line(command, tmp_path, arguments, status, text):
    (tmp_path / "page").write_text("<html>Sign in</html>")
    _, out, err = command(*arguments, status=status)
    assert (out, err.count("\n")) == (b"", 1)
    assert text in err
    assert "hunter2" not in err


def test_names_cannot_drive_the_terminal(command, tmp_path):
    ac.blocking.save({HOSTILE: np.ones(2)}, HOSTILE)
    ac.blocking.save({"other": np.ones(2)}, "b")
    data = rezip({HOSTILE: b"payload", "kept": b"x"})
    (tmp_path / "zip").write_bytes(flipped(data, data.index(b"payload")))
    with ac.blocking.TFRecordWriter("records") as writer:
        writer.write(ac.encode_example({HOSTILE: HOSTILE}))
    for status, *arguments in [
        *((0, "ls", file, *more) for file in (HOSTILE, "zip", "records") for more in ([], ["--json"])),
        (0, "cat", "records"),
        (1, "verify", HOSTILE, "zip"),
        (1, "diff", HOSTILE, "b"),
        (1, "salvage", "zip", "out"),
        (2, "cat", HOSTILE, "absent"),
        (2, "convert", "b", HOSTILE),
    ]:
        result = command(*arguments, status=status)
        assert "[bold red]x\\n" in result.text + result.err
        assert (result.text + result.err).replace("\n", "").isprintable()


def on_terminal(*arguments):
    reading, terminal = pty.openpty()
    environment, shown = os.environ | {"TERM": "xterm"}, b""
    with subprocess.Popen([*COMMAND, *arguments], stdout=terminal, stderr=terminal, env=environment):
        os.close(terminal)
        with suppress(OSError), open(reading, "rb", buffering=0) as screen:
            while data := screen.read(4096):
                shown += data
    return shown.decode()


def test_progress_only_on_a_terminal():
    assert "━" in on_terminal("verify", EXAMPLES)
    assert not piped("verify", EXAMPLES).err
    assert "this output is binary" in on_terminal("cat", EXAMPLES, "0")


@pytest.mark.parametrize(("number", "remote"), [(signal.SIGINT, True), (signal.SIGTERM, True), (signal.SIGTERM, False)])
def test_a_signal_leaves_nothing(mock, tmp_path, number, remote):
    async def stall_late_ranges(request, seen):
        first = seen.headers.get("Range", "").removeprefix("bytes=").partition("-")[0]
        if first and 40 * MiB < int(first) < 50 * MiB:
            return await cut(request, await mock.answer(request, seen), 0.5, stall=True)

    source = mock.put("source", torch_bytes({"w": torch.ones(15 * MiB)}))
    mock.fault, dest = stall_late_ranges, "s3://bucket/out" if remote else tmp_path / "out"
    arguments = "convert", source, dest, "-o", f"endpoint_url={mock.url}", "-o", "idle_timeout=3600"
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE) as process:
        while process.poll() is None and not (mock.steps("part") if remote else os.listdir(tmp_path)):
            time.sleep(0.01)
        process.send_signal(number)
        assert (process.stderr.read(), process.wait()) == (b"", 128 + number)
    assert (os.listdir(tmp_path), mock.uploads, list(mock.objects)) == ([], {}, ["source"])
