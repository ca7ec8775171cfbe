import asyncio
import os
import threading

import numpy as np
import pytest
import torch

import aiocontainer as ac
from aiocontainer.checkpoint import background

from .support.helpers import MiB, assert_same, python, until
from .support.mock import s3_error


@pytest.fixture
def gate(mock):
    """Uploads wait until it is set."""

    async def fault(request, seen):
        if seen.method != "GET":
            await until(gate.is_set)

    mock.fault, gate = fault, threading.Event()
    yield gate
    gate.set()
    ac.blocking.wait_for_saves(release=True)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
async def test_the_copy_is_private_single_and_reused(mock, gate, name):
    state = {"w": torch.zeros(5 * MiB), "strided": np.zeros(1000)[::-3], "small": torch.zeros(3)}
    first = await ac.save_in_background(state, f"s3://bucket/1{name}", storage_options=mock.options)
    memory = background._queue.copy
    for tensor in state.values():
        tensor += 1
    second = asyncio.create_task(ac.save_in_background(state, f"s3://bucket/2{name}", storage_options=mock.options))
    with pytest.raises(TimeoutError):
        await ac.wait_for_saves(0.2)
    assert not first.done()
    assert not second.done()
    gate.set()
    await (await second)
    assert background._queue.copy is memory
    assert list(mock.objects) == [f"1{name}", f"2{name}"]
    for value, data in enumerate(mock.objects.values()):
        assert all((array == value).all() for array in (await ac.load(data)).values())


async def test_a_cancelled_wait_keeps_the_order(mock, gate):
    await ac.save_in_background(1, "s3://bucket/a.pt", storage_options=mock.options)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ac.save_in_background(2, "s3://bucket/a.pt", storage_options=mock.options), 0.1)
    with pytest.raises(TimeoutError):
        await ac.wait_for_saves(0.1)
    gate.set()
    await (await ac.save_in_background(3, "s3://bucket/a.pt", storage_options=mock.options))
    assert await ac.load(mock.get("a.pt")) == 3


def test_a_failure_is_raised_once_somewhere(tmp_path):
    missing = tmp_path / "no/a.pt"
    with pytest.raises(FileNotFoundError):
        ac.blocking.save_in_background({}, missing).result()
    ac.blocking.save_in_background({}, missing)
    with pytest.raises(FileNotFoundError, match="earlier background save"):
        ac.blocking.save_in_background({}, tmp_path / "a.pt")
    ac.blocking.save_in_background({}, missing)
    with pytest.raises(FileNotFoundError):
        ac.blocking.wait_for_saves()
    ac.blocking.wait_for_saves()
    code = "import sys, aiocontainer as ac; ac.blocking.save_in_background({}, sys.argv[1]); print('trained')"
    done = python(code, missing, status=1)
    assert "exiting after a background save that failed" in done.stderr
    assert done.stdout == "trained\n"


@pytest.mark.parametrize("ending", ["exit", "signal"])
def test_the_process_ends_only_after_the_save(mock, ending):
    async def slow(request, seen):
        await asyncio.sleep(0.3)

    mock.fault = slow
    code = """
        import asyncio, os, signal, sys, time, numpy as np, aiocontainer as ac
        def stop(*_):
            ac.blocking.wait_for_saves(timeout=60)
            os._exit(0)
        signal.signal(signal.SIGTERM, stop)
        options = {"endpoint_url": sys.argv[1]}
        asyncio.run(ac.save_in_background(np.ones(3 << 20), "s3://bucket/a.pt", storage_options=options))
        if sys.argv[2] == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
    """
    python(code, mock.url, ending)
    assert_same(ac.blocking.load(mock.get("a.pt")), np.ones(3 << 20))


def test_a_run_in_the_background(tmp_path):
    mine = ["checkpoint-1.pt", "checkpoint-00000001.pt.bak", "best.pt"]
    for name in mine:
        (tmp_path / name).write_text("mine")
    with ac.blocking.Checkpoints(tmp_path, keep=2) as run:
        for step in 8, 9, 10, 11:
            run.save_in_background(step, {"step": step})
    assert set(os.listdir(tmp_path)) == {*mine, "checkpoint-00000010.pt", "checkpoint-00000011.pt"}
    with ac.blocking.Checkpoints(tmp_path, keep=2) as run:
        run.save(5, {"step": 5})  # after going back to an earlier step
        assert list(run.steps()) == [5, 10, 11]
        assert ac.blocking.load(run.latest()[1]) == {"step": 11}


async def test_nothing_is_pruned_for_a_save_that_failed(mock):
    async def refuse(request, seen):
        return s3_error(403, "AccessDenied") if seen.step == "put" else None

    run = await ac.Checkpoints("s3://bucket/run", keep=1, storage_options=mock.options).__aenter__()
    await run.save(1, {})
    mock.fault = refuse
    await run.save_in_background(2, {})
    with pytest.raises(PermissionError):
        await run.__aexit__(None, None, None)
    assert list(mock.objects) == ["run/checkpoint-00000001.pt"]
