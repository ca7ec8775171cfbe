import errno
import fcntl
import io
import os
import stat
import time

import numpy as np
import pytest

import aiocontainer as ac
from aiocontainer.runtime import libc
from aiocontainer.storage import direct
from aiocontainer.transfer import input as input_module

from .support.helpers import MiB, assert_same, chunked, torch_bytes

OLD, NEW = {"w": np.zeros(5)}, {"w": np.ones(5 * MiB)}


async def test_replacing_keeps_the_symlink_and_permissions(tmp_path):
    target, link = tmp_path / "real.pt", tmp_path / "latest.pt"
    target.write_bytes(b"old")
    target.chmod(0o640)
    link.symlink_to("real.pt")
    await ac.save(OLD, link)
    assert link.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    assert list(await ac.load(target)) == ["w"]


async def test_a_new_file_follows_the_umask_and_may_have_a_long_name(tmp_path):
    path, previous = tmp_path / ("é" * 125 + ".pt"), os.umask(0o027)
    try:
        await ac.save(OLD, path)
    finally:
        os.umask(previous)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.parametrize(("durable", "expected"), [(True, ["file", "rename", "folder"]), (False, ["rename"])])
async def test_the_order_of_syncs(tmp_path, monkeypatch, durable, expected):
    calls, replace = [], os.replace
    monkeypatch.setattr(
        os, "fsync", lambda fd: calls.append("folder" if stat.S_ISDIR(os.fstat(fd).st_mode) else "file")
    )
    monkeypatch.setattr(os, "replace", lambda *paths: calls.append("rename") or replace(*paths))
    await ac.save(OLD, tmp_path / "a.pt", durable=durable)
    assert calls == expected


async def test_a_device_is_written_to_and_not_replaced(tmp_path):
    (link := tmp_path / "null").symlink_to(os.devnull)
    await ac.save(OLD, link)
    assert link.is_char_device()


async def test_the_spool_has_a_cap_and_leaves_nothing(tmp_path):
    data = torch_bytes(list(range(1000)))
    with pytest.raises(ac.LimitError, match="spool_limit=1000"):
        await ac.load(chunked(data, 100), storage_options={"spool_limit": 1000, "spool_dir": tmp_path})
    assert os.listdir(tmp_path) == []


async def test_unusable_locations(tmp_path):
    for location, error, message in [
        (tmp_path / "no/such.pt", FileNotFoundError, "no/such.pt"),
        (f"{tmp_path}/absent/", OSError, "absent"),
        (tmp_path, OSError, "directory"),
        ("ftp://user:secret@host/a", ac.UsageError, "^ftp://host/a: ftp:// is not one of"),
        ("http://127.0.0.1:1/a.pt", ac.UsageError, "only be read"),
        ("s3://bucket/", ac.UsageError, "folder"),
        (io.StringIO(), ac.UsageError, "binary mode"),
        (b"bytes", ac.UsageError, "cannot write to bytes"),
    ]:
        with pytest.raises(error, match=message):
            await ac.save(OLD, location)
    assert os.listdir(tmp_path) == []
    with pytest.raises(ac.UsageError, match="unknown storage option 'endpoint'"):
        await ac.load("s3://bucket/a", storage_options={"endpoint": "x"})
    with pytest.raises(FileNotFoundError) as caught:
        await ac.load(tmp_path / "\x1b[2J")
    assert "\x1b" not in str(caught.value)


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def test_the_calls_that_python_may_lack(tmp_path):
    with open(tmp_path / "a", "w+b", buffering=0) as file, open(libc.file_in_memory(), "rb") as in_memory:
        libc.reserve(file.fileno(), MiB)
        os.pwrite(file.fileno(), b"beyond", 5 << 30)
        out = memoryview(bytearray(6))
        assert libc.read_cached(file.fileno(), (5 << 30) + 2, out) == 4
        assert out == b"yond\0\0"
        assert os.fstat(file.fileno()).st_blocks * 512 >= MiB
        assert not os.get_inheritable(in_memory.fileno())
    with pytest.raises(OSError, match="Bad file descriptor"):
        libc.read_cached(-1, 0, out)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
@pytest.mark.parametrize("disk", ["fast", "slow", "refusing"])
async def test_a_cold_file_gives_the_same_values(tmp_path, monkeypatch, name, disk):
    def cold(*_):  # also on a file system that has no cache to leave
        raise BlockingIOError

    def preadv(descriptor, buffers, offset):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            direct_reads.append(offset)
            time.sleep(0.15 * (disk == "slow"))
            if disk == "refusing":
                raise OSError(errno.EINVAL, "not aligned")
        return real(descriptor, buffers, offset)

    rng, real, direct_reads = np.random.default_rng(0), os.preadv, []
    state = {f"w{size}": rng.integers(0, 256, size, np.uint8) for size in (3, 21_000_001, 70_001, 9, 19_000_003)}
    await ac.save(state, path := tmp_path / name)
    monkeypatch.setattr(os, "preadv", preadv)
    monkeypatch.setattr(libc, "read_cached", cold)
    monkeypatch.setattr(input_module, "CORES", 2)
    if disk == "fast":
        monkeypatch.setattr(direct, "_SLOWEST", 0)
    evict(path)
    assert_same(await ac.load(path), state)
    assert len(direct_reads) >= 19 if disk == "fast" else 0 < len(direct_reads) <= 2
    targets = {key: np.zeros(len(array), np.int16) for key, array in state.items()}
    await ac.load_into(path, targets, cast=True)
    assert all(np.array_equal(targets[key], array) for key, array in state.items())
