"""Measures one contender once, in this fresh process, and checks its result. It also runs in Caffe2's Python 3.9."""

import asyncio
import gc
import os
import sys
import time
from pathlib import Path

import numpy as np

from .harness import memory, wake_memory

WARM_UP = 100_000  # enough elements to take the same code paths


def make_array(dtype, count):
    rng, array = np.random.default_rng(0), np.empty(count, dtype)
    for start in range(0, count, 1 << 16):  # in steps, so that the peak is the array's
        size = len(array[start : start + (1 << 16)])
        array[start : start + size] = rng.integers(0, 1000, size) if dtype == "int64" else rng.standard_normal(size)
    return array


def timed(nbytes, function):
    gc.collect()
    wake_memory(4 * nbytes)
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


class Caffe2:
    """Only the operators are timed, and not the copies into and out of the workspace."""

    def __init__(self):
        from caffe2.python import core, workspace

        self.core, self.workspace = core, workspace

    def run(self, kind, inputs, outputs, path):
        operator = self.core.CreateOperator(kind, inputs, outputs, db=str(path), db_type="minidb", absolute_path=1)
        assert self.workspace.RunOperatorOnce(operator)

    def save(self, array, path, sync):
        def save():
            self.run("Save", ["x"], [], path)
            if sync:
                with open(path, "rb") as file:
                    os.fsync(file.fileno())

        self.workspace.FeedBlob("x", array)
        return timed(array.nbytes, save)[0]

    def load(self, path, nbytes):
        self.workspace.ResetWorkspace()
        return timed(nbytes, lambda: self.run("Load", [], ["x"], path))[0], self.workspace.FetchBlob("x")


class Ours:
    def __init__(self, blocking):
        import aiocontainer as ac

        self.api = ac.blocking.caffe2 if blocking else ac.caffe2
        self.run = (lambda result: result) if blocking else asyncio.new_event_loop().run_until_complete

    def save(self, array, path, sync):
        return timed(array.nbytes, lambda: self.run(self.api.save({"x": array}, path, durable=sync)))[0]

    def load(self, path, nbytes):
        return timed(nbytes, lambda: self.run(self.api.load(path))["x"])


def blob_trial(folder, action, sync, contender, dtype, count):
    library = Caffe2() if contender == "Caffe2" else Ours(contender.endswith("blocking"))
    for array, name in (make_array(dtype, WARM_UP), "warm-up.db"), (make_array(dtype, count), "timed.db"):
        path = folder / (name if action == "save" else f"input-{name}")
        if action == "load":
            path.read_bytes()  # into the page cache
        else:
            seconds = library.save(array, path, sync)
        load_seconds, loaded = library.load(path, array.nbytes)
        assert loaded.dtype == array.dtype
        assert np.array_equal(loaded, array)
        if action == "save":
            path.unlink()
    return load_seconds if action == "load" else seconds


def container_trial(folder, action, sync, contender, size, count):
    import aiocontainer as ac

    keyed, path, run = contender == "keyed", folder / "records", asyncio.new_event_loop().run_until_complete

    async def write(records):
        async with (ac.KeyedWriter if keyed else ac.ArchiveWriter)(path, durable=sync) as writer:
            if action == "write":
                keys = [
                    await (writer.write(data) if keyed else writer.write(name, data)) for name, data in records.items()
                ]
            else:
                keys = await writer.write_many(records.values() if keyed else records)
        return keys if keyed else list(records)

    async def read(keys):
        async with ac.KeyedReader(path) if keyed else ac.ArchiveReader(path, verify=contender == "ZIP") as reader:
            if action == "read":
                return [await reader.read(key) for key in keys]
            return list((await reader.read_many(keys)).values())

    def round_trip(data):
        records = {str(index): row for index, row in enumerate(data)}
        write_seconds, keys = timed(data.nbytes, lambda: run(write(records)))
        read_seconds, found = timed(data.nbytes, lambda: run(read(keys)))
        assert len(found) == len(data)
        assert all(map(np.array_equal, found, data))
        path.unlink()
        return write_seconds if action.startswith("write") else read_seconds

    round_trip(np.ones((2, WARM_UP), np.uint8))
    return round_trip(np.frombuffer(np.random.default_rng(0).bytes(size * count), np.uint8).reshape(count, size))


def footprint(folder, dtype, count):
    """The peak beyond the one array that exists at a time. It includes importing protobuf and numba."""
    from aiocontainer.blocking import caffe2

    array, path = make_array(dtype, count), folder / "footprint.db"
    before = memory("VmRSS")
    caffe2.save({"x": array}, path)
    del array
    loaded = caffe2.load(path)["x"]
    extra = memory("VmHWM") - before
    assert np.array_equal(loaded, make_array(dtype, count))
    path.unlink()
    return extra


def main(folder, action, contender, kind, count):
    sync, action = action.startswith(("save", "write")) and "-nosync" not in action, action.removesuffix("-nosync")
    if action == "footprint":
        print(footprint(Path(folder), kind, int(count)))
    elif contender.startswith(("keyed", "ZIP")):
        print(container_trial(Path(folder), action, sync, contender, int(kind), int(count)))
    else:
        print(blob_trial(Path(folder), action, sync, contender, kind, int(count)))


if __name__ == "__main__":
    main(*sys.argv[1:])
