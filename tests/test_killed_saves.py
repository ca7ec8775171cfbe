"""What a killed process leaves at its destination, and beside it."""

import fcntl
import json
import os
import time
from datetime import UTC, datetime, timedelta

import pytest
import torch
import torch.distributed.checkpoint as dcp

import aiocontainer as ac
import aiocontainer.torch

from .support.formats import FORMATS, content, soak
from .support.helpers import ROOT, MiB, python
from .support.mock import s3_error

DATA = content(0, 11 * MiB)


def kill_saves(folder, options):
    code = "import sys; from tests.support.killer import main; main(*sys.argv[1:])"
    print(python(code, folder, soak(8, 200), json.dumps(options), cwd=ROOT, timeout=1700).stdout)


@pytest.mark.soak
@pytest.mark.timeout(1800)
async def test_killed_while_saving_to_a_path(tmp_path):
    kill_saves(tmp_path, {})
    for folder in tmp_path, tmp_path / "sharded":
        assert len(list(folder.glob(".*"))) <= 4  # what the last one was writing
        await ac.save([], folder / "next.pt")
        assert not list(folder.glob(".*"))


@pytest.mark.soak
@pytest.mark.timeout(1800)
async def test_killed_while_saving_to_s3(s3, key, caplog):
    kill_saves(f"s3://bucket/{key}", s3.options | {"part_size": 5 * MiB})
    s3.client.create_multipart_upload(Bucket="bucket", Key=f"{key}/torch")
    await FORMATS["torch"].write(f"s3://bucket/{key}/torch", DATA, storage_options=s3.options)
    assert "unfinished uploads" in caplog.text
    for upload in s3.open_uploads():
        s3.client.abort_multipart_upload(Bucket="bucket", Key=upload["Key"], UploadId=upload["UploadId"])


async def test_only_abandoned_files_are_swept(tmp_path, caplog):
    def leave(name, days=0):
        (path := tmp_path / name).write_bytes(b"abc")
        os.utime(path, (time.time() - days * 86400,) * 2)
        return name

    async with ac.ArchiveWriter(tmp_path / "open.pt"):
        (live,) = os.listdir(tmp_path)
        here = live.split(".")[-2][:4]
        elsewhere = f"{int(here, 16) ^ 1:04x}"
        leave(f".killed.pt.{here}00000000.partial")
        leave(f".killed.pt.{elsewhere}00000000.partial", days=2)
        kept = [leave(f".running.pt.{elsewhere}00000000.partial"), leave(".download.partial", days=2)]
        with open(tmp_path / leave(held := f".idle.pt.{elsewhere}11111111.partial", days=2)) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            (tmp_path / "other").mkdir()
            for name in "other/a.pt", "new.pt":
                await ac.save([], tmp_path / name)
    assert set(os.listdir(tmp_path)) == {*kept, held, "open.pt", "new.pt", "other"}
    assert caplog.text.count("3 bytes that a killed save had left") == 2


async def test_uploads_are_aborted_only_if_old_and_of_this_key(mock, caplog):
    async def save():
        caplog.clear()
        await FORMATS["torch"].write("s3://bucket/run/a", DATA, storage_options=mock.options)

    await save()
    assert not caplog.text
    now = datetime.now(UTC)
    for upload, key, hours in ("dead", "a", 25), ("running", "b", 0):
        mock.uploads[upload] = {"key": f"run/{key}", "began": now - timedelta(hours=hours)}
    await save()
    assert (list(mock.uploads), "unfinished" in caplog.text) == (["running"], False)
    mock.uploads["running"]["began"] -= timedelta(hours=25)
    await save()
    assert list(mock.uploads) == ["running"]
    assert "1 other unfinished uploads, such as 'run/b' (running)" in caplog.text

    async def forbid(request, seen):
        return s3_error(403, "AccessDenied") if seen.step == "uploads" else None

    mock.fault = forbid
    await save()
    assert not caplog.text


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("stray", ["model-00001-of-00002-0123abcd.safetensors", "__0_0123456789ab.distcp"])
def test_data_files_of_no_checkpoint_are_reported(tmp_path, caplog, stray):
    def save():
        if stray.endswith(".distcp"):
            return dcp.save({"w": torch.ones(3)}, storage_writer=aiocontainer.torch.StorageWriter(tmp_path))
        return ac.blocking.save({"w": torch.ones(3)}, tmp_path, max_shard_size=99)

    save()
    save()
    assert "no checkpoint" not in caplog.text
    (tmp_path / stray).touch()
    save()
    assert f"1 data files that belong to no checkpoint, such as {stray!r}" in caplog.text
