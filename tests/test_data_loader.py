"""A Dataset under torch's and torchdata's DataLoaders, and under launchers."""

import itertools
import json
import os
import subprocess
import sys
import textwrap

import ml_dtypes
import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import aiocontainer as ac
from aiocontainer.torch import DataLoader, IterableDataset

from .support.helpers import python
from .support.records import write_shards
from .support.servers import free_ports

FEATURES = {"id": ac.Fixed("int64")}
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital")


@pytest.fixture
def dataset(tmp_path):
    pattern = write_shards(tmp_path, [70, 0, 33])
    return lambda **options: ac.Dataset(pattern, FEATURES, **{"batch_size": 5, "shuffle": True} | options)


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def joined(batches):
    return sorted(itertools.chain(*batches))


@pytest.mark.parametrize(("method", "workers"), [("fork", 4), ("spawn", 2), ("forkserver", 2)])
def test_workers_after_the_parent_has_read_from_s3(method, workers, s3, key, tmp_path):
    write_shards(tmp_path, [103])
    s3.put(key, (tmp_path / "part-00000.tfrecord").read_bytes())
    dataset = ac.Dataset(f"s3://bucket/{key}", FEATURES, batch_size=5, shuffle=True, storage_options=s3.options)
    source = IterableDataset(dataset)
    loader = torch.utils.data.DataLoader(
        source, batch_size=None, num_workers=workers, multiprocessing_context=method, persistent_workers=True
    )
    with dataset.open() as in_parent:
        first, epochs = next(in_parent), []
        for epoch in 0, 1, 0:
            source.set_epoch(epoch)
            epochs.append(ids(loader))
        assert joined(ids([first, *in_parent])) == joined(epochs[0]) == joined(epochs[1]) == list(range(103))
    assert epochs[0] == epochs[2] != epochs[1]
    assert len(loader) == len(epochs[0]) == 21


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_loader_resumes_exactly_and_moves_on_by_itself(workers, shuffle, dataset):
    loader, unbroken, states = DataLoader(dataset(shuffle=shuffle), num_workers=workers), [], []
    while loader.epoch < 2:
        for batch in loader:
            unbroken += ids([batch])
            states.append(json.dumps(loader.state_dict()))
    assert joined(unbroken) == sorted([*range(103)] * 2)
    assert (unbroken[:21] != unbroken[21:]) == shuffle
    loader = DataLoader(dataset(shuffle=shuffle), num_workers=workers, persistent_workers=workers > 0)
    for index in 0, 7, 19, 20, 21, 41:
        loader.load_state_dict(json.loads(states[index]))
        found = []
        while loader.epoch < 2:
            loader.set_epoch(loader.epoch)
            found += ids(loader)
        assert found == unbroken[index + 1 :]


def test_the_loader_resumes_on_other_ranks_and_workers(dataset):
    seen, positions = [], []
    for rank in range(2):
        loader = DataLoader(dataset(rank=rank, world_size=2), num_workers=2)
        seen += ids(itertools.islice(loader, 3))
        positions.append(loader.position())
    assert positions[0] == positions[1]
    for rank in range(3):
        seen += ids(DataLoader(dataset(rank=rank, world_size=3, remainder="keep"), resume=positions[0]))
    assert joined(seen) == list(range(103))


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdatas_stateful_loader(workers, dataset):
    def make(**options):
        return StatefulDataLoader(IterableDataset(dataset(**options)), batch_size=None, num_workers=workers)

    loader, unbroken, states = make(), [], []
    loader.dataset.set_epoch(4)
    for batch in loader:
        unbroken += ids([batch])
        states.append(loader.state_dict())
    for index in 0, 7, 8, 20:
        (resumed := make()).load_state_dict(states[index])
        assert ids(resumed) == unbroken[index + 1 :]
    resumed.dataset.set_epoch(5)
    following = ids(resumed)
    assert joined(following) == list(range(103))
    assert following != unbroken
    if workers:
        (resumed := make(rank=0, world_size=2)).load_state_dict(states[7])
        with pytest.raises(ac.UsageError, match="same ranks"):
            ids(resumed)


@pytest.mark.parametrize("workers", [0, 1])
def test_what_a_batch_holds(workers, tmp_path):
    halves = np.arange(300_000).astype(ml_dtypes.bfloat16).reshape(2, -1)
    with ac.blocking.TFRecordWriter(tmp_path / "a") as writer:
        writer.write_columns({"raw": [row.tobytes() for row in halves], "ids": [[1], [2, 3]], "text": ["a", "b"]})
    features = {"raw": ac.Fixed("bfloat16", [150_000], raw=True), "ids": ac.Ragged("int32"), "text": ac.Fixed("bytes")}
    [batch] = DataLoader(ac.Dataset(tmp_path / "a", features, batch_size=2), num_workers=workers)
    assert torch.equal(batch["raw"], torch.arange(300_000).to(torch.bfloat16).reshape(2, -1))
    assert (batch["ids"].values.dtype, batch["ids"].tolist(), batch["text"]) == (
        torch.int32,
        [[1], [2, 3]],
        [b"a", b"b"],
    )
    with pytest.raises(ac.UsageError, match="batch_size"):
        DataLoader(ac.Dataset(tmp_path / "a"), batch_size=2)


def test_exit_does_not_wait_for_an_abandoned_pass(tmp_path):
    code = """
        import sys, aiocontainer as ac, aiocontainer.torch
        batches = iter(ac.torch.DataLoader(ac.Dataset(sys.argv[1])))
        print(len(next(batches)))
    """
    done = python(code, write_shards(tmp_path, [99]))
    assert (done.stdout, done.stderr) == ("1\n", "")


def on_two_processes(code, *arguments):
    """What each printed last, as JSON."""
    shared = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-c", textwrap.dedent(code), *arguments]
    processes = [
        subprocess.Popen([*command, str(rank)], env=os.environ | shared, stdout=subprocess.PIPE) for rank in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def test_under_accelerate_the_data_is_covered_once_or_the_loader_refuses(tmp_path):
    code = """
        import json, os, sys
        rank = sys.argv[3]
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
        import accelerate, torch, aiocontainer as ac, aiocontainer.torch
        torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(rank), world_size=2)
        accelerator = accelerate.Accelerator(cpu=True)
        del os.environ["RANK"], os.environ["WORLD_SIZE"]  # the process group must be enough

        def make(workers=0, **options):
            dataset = ac.Dataset(sys.argv[1], {"id": ac.Fixed("int64")}, batch_size=4, shuffle=True, **options)
            return ac.torch.DataLoader(dataset, num_workers=workers)

        def ids(loader):
            return [id for batch in loader for id in batch["id"].tolist()]

        found = {"left out": ids(make(2)), "shared by accelerate": ids(accelerator.prepare(make(world_size=1)))}
        for workers in (0, 2) if accelerator.is_main_process else ():  # only it reads from a prepared loader
            try:
                ids(accelerator.prepare(make(workers)))
            except ac.UsageError as error:
                found[f"error {workers}"] = str(error)
        accelerator.wait_for_everyone()
        print(json.dumps(found))
    """
    first, second = on_two_processes(code, write_shards(tmp_path, [50, 46]), tmp_path / "group")
    for way in "left out", "shared by accelerate":
        assert sorted(first[way] + second[way]) == list(range(96))
    assert all("out of accelerator.prepare()" in first[f"error {workers}"] for workers in (0, 2))


def test_the_rank_of_a_jax_process():
    code = """
        import json, os, sys
        os.environ["JAX_PLATFORMS"] = "cpu"
        import jax, aiocontainer as ac
        address = "127.0.0.1:" + sys.argv[1]
        jax.config.update("jax_cpu_collectives_implementation", None)  # which would listen on the host's address
        jax.distributed.initialize(
            address, 2, int(sys.argv[2]), cluster_detection_method="deactivate", coordinator_bind_address=address
        )
        dataset = ac.Dataset("unread")
        print(json.dumps([dataset.rank, dataset.world_size]), flush=True)
    """
    assert on_two_processes(code, str(free_ports(1))) == [[0, 2], [1, 2]]
