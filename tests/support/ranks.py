"""Runs a function on several real processes, joined by gloo on loopback."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

# Ranks are forked from a clean process that has made the slow imports once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch._dynamo", "aiocontainer.storage.s3.store", "tests.test_distributed_ranks"])


def on_ranks(count, function, *arguments, dying=()):
    """Return each rank's result of `function(rank, *arguments)`. Only the ranks in `dying` may fail."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            _CONTEXT.Process(target=_run, args=(folder, rank, count, dict(os.environ), function, arguments))
            for rank in range(count)
        ]
        try:
            for process in processes:
                process.start()
            running = {process.sentinel: rank for rank, process in enumerate(processes)}
            while running:
                rank = running.pop(multiprocessing.connection.wait(running)[0])
                processes[rank].join()
                errors = "\n".join(path.read_text() for path in sorted(folder.glob("*.error")))
                assert processes[rank].exitcode == 0 or rank in dying, f"rank {rank} failed:\n{errors}"
        finally:
            for process in filter(lambda process: process.is_alive(), processes):
                process.kill()
                process.join()
        return [None if rank in dying else torch.load(folder / str(rank), weights_only=False) for rank in range(count)]


def _run(folder, rank, count, environment, function, arguments):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{folder}/group", rank=rank, world_size=count, timeout=timeout)
    try:
        torch.save(function(rank, *arguments), folder / str(rank))
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    dist.destroy_process_group()
