"""Streams a checkpoint and restores it: `python examples/demo.py [PATH_OR_URL]`. By default to a temporary file."""

import asyncio
import sys
import tempfile
import time

import numpy as np

import aiocontainer as ac


async def main(location):
    rng = np.random.default_rng(0)
    state = {f"layer{index}.weight": rng.random((2048, 2048), np.float32) for index in range(16)}
    gigabytes = sum(array.nbytes for array in state.values()) / 1e9

    start = time.perf_counter()
    await ac.save(state, location)
    print(f"saved {gigabytes:.2f} GB in {time.perf_counter() - start:.2f} s")

    start = time.perf_counter()
    restored = await ac.load(location)
    print(f"restored it, with every checksum checked, in {time.perf_counter() - start:.2f} s")

    assert all(np.array_equal(restored[key], state[key]) for key in state)
    print(f"all {len(state)} tensors are identical")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else f"{folder}/demo.pt"))
