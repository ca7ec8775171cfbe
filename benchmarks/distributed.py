"""The back ends of torch.distributed.checkpoint, and the ranks that run them. Each rank holds rows of every tensor."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import torch.distributed as dist

from . import models
from .contenders import connector_settings


def ours(action, **options):
    from aiocontainer.torch import StorageReader, StorageWriter

    return _through(action, partial(StorageWriter if action == "save" else StorageReader, **options))


def stock(action, **options):
    from torch.distributed.checkpoint import FileSystemReader, FileSystemWriter

    return _through(action, partial(FileSystemWriter if action == "save" else FileSystemReader, **options))


def fsspec(action):
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

    make = FsspecWriter if action == "save" else FsspecReader
    return _through(action, partial(make, endpoint_url=os.environ["AWS_ENDPOINT_URL"]))


def connector(action):
    from s3torchconnector._s3client import S3Client
    from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

    client = S3Client(**connector_settings())

    def make(url):
        back_end = (S3StorageWriter if action == "save" else S3StorageReader)("us-east-1", url)
        back_end.fs._client = client  # they take no endpoint
        return back_end

    return _through(action, make)


def _through(action, make):
    import torch.distributed.checkpoint as dcp

    if action == "save":
        return lambda state, location: dcp.save(state, storage_writer=make(location))
    return lambda location, model: dcp.load(model.state_dict(), storage_reader=make(location))


def launch(ranks, arguments):
    """Run Python with these arguments on each rank. They must call `join`."""
    with tempfile.TemporaryDirectory() as folder:
        shared = os.environ | {"WORLD_SIZE": str(ranks), "BENCH_GROUP": f"file://{folder}/group"}
        shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}  # torchrun sets the latter too
        processes = [
            subprocess.Popen([sys.executable, *arguments], env=shared | {"RANK": str(rank)}) for rank in range(ranks)
        ]
        if any([process.wait() for process in processes]):  # noqa: C419
            sys.exit(f"a rank of {arguments} failed")


def join():
    """Join the other ranks. False if this process did not come from `launch`."""
    if group := os.environ.get("BENCH_GROUP"):
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", init_method=group, rank=rank, world_size=world_size)
    return bool(group)


def leave():
    """Leave the other ranks, if there are any. Returns this one's number."""
    if not dist.is_initialized():
        return 0
    rank = dist.get_rank()
    dist.destroy_process_group()
    return rank


def wait_for_all():
    if dist.is_initialized():
        dist.barrier()


if __name__ == "__main__":  # writes the input of a row: MODEL FOLDER
    join()
    stock("save")(models.build(sys.argv[1]).state_dict(), sys.argv[2])
    leave()
