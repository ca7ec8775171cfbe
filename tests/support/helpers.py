import asyncio
import io
import json
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests/data/torch"
MANIFEST = json.loads((SAMPLES / "manifest.json").read_text())["files"]
KiB, MiB = 1 << 10, 1 << 20


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def torch_archive(records):
    """An archive from torch's own writer."""
    writer = torch._C.PyTorchFileWriter(buffer := io.BytesIO())
    for name, data in records.items():
        writer.write_record(name, data, len(data))
    writer.write_end_of_file()
    return buffer.getvalue()


def torch_bytes(state, **options):
    torch.save(state, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def unzip(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def rezip(records, prefix="archive/", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, data in records.items():
            archive.writestr(prefix + name, data)
    return buffer.getvalue()


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


def raw(tensor):
    if isinstance(tensor, torch.Tensor):
        tensor = tensor.detach().resolve_conj().resolve_neg()
        return (
            torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).reshape(-1).view(torch.uint8).numpy().tobytes()
        )
    array = np.asarray(tensor)
    return (array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())).tobytes()


def parts_of(tensor):
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        return [tensor.int_repr(), tensor.dequantize()]
    return [] if tensor.is_meta else [tensor.to_dense()]


def assert_same(actual, expected):
    """Equal in type, structure and every bit."""
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        for name in "dtype", "layout", "device", "requires_grad", *(() if expected.is_nested else ["shape"]):
            assert getattr(actual, name) == getattr(expected, name), name
        assert list(map(raw, parts_of(actual))) == list(map(raw, parts_of(expected)))
        assert_same(vars(actual), vars(expected))
    elif isinstance(expected, np.ndarray) and not expected.dtype.hasobject:
        assert (actual.dtype.name, actual.shape, raw(actual)) == (expected.dtype.name, expected.shape, raw(expected))
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert getattr(actual, "_metadata", None) == getattr(expected, "_metadata", None)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple | np.ndarray | torch.TypedStorage | torch.UntypedStorage):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.nn.Module):
        assert_same(vars(actual), vars(expected))
    else:
        assert actual == expected


def python(code, *arguments, timeout=200, status=0, **options):
    """Run code in a fresh interpreter, and insist on its exit status."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == status, done.stderr
    return done


async def until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.002)


async def chunked(data, size):
    for start in range(0, len(data), size):
        yield data[start : start + size]


class CountingSource:
    name = "counted"

    def __init__(self, data, delay=0):
        self.data, self.size, self.delay = memoryview(data), len(data), delay
        self.reads, self.in_flight, self.most_in_flight = [], 0, 0

    async def read_into(self, offset, out):
        self.reads.append(len(out))
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            await asyncio.sleep(self.delay)
            out[:] = self.data[offset : offset + len(out)]
        finally:
            self.in_flight -= 1


class CollectingSink:
    def __init__(self):
        self.data, self.committed, self.aborted = bytearray(), None, False

    async def write(self, data):
        self.data += data

    async def commit(self):
        self.committed = bytes(self.data)

    async def abort(self):
        self.aborted = True
