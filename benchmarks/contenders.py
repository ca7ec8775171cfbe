"""Each contender, with its default settings. A factory does the imports and returns the function to time."""

import asyncio
import io
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

from .models import columns_of


def _key(url):
    return url.removeprefix("s3://bucket/")


def _boto3():
    import boto3

    return boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"])


def connector_settings():
    from s3torchconnector import S3ClientConfig

    config = S3ClientConfig(force_path_style=True)
    return {"region": "us-east-1", "endpoint": os.environ["AWS_ENDPOINT_URL"], "s3client_config": config}


def _connector():
    from s3torchconnector import S3Checkpoint

    return S3Checkpoint(**connector_settings())


def _fsync(path):
    for each in path, os.path.dirname(path):
        descriptor = os.open(each, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def ours(name, *, blocking=False, **options):
    import aiocontainer as ac

    if blocking:
        return partial(getattr(ac.blocking, name), **options)
    run = asyncio.Runner().run

    async def call(*args):
        results.append(await getattr(ac, name)(*args, **options))

    results = []  # not the task's result, which asyncio would take the repr of
    return lambda *args: run(call(*args)) or results.pop()


def torch_load(**options):
    return partial(torch.load, **options)


def torch_load_mapped():
    return lambda path: {key: tensor.clone() for key, tensor in torch.load(path, mmap=True).items()}


def torch_load_into():
    return lambda path, model: model.load_state_dict(torch.load(path))


def safetensors_load(device="cpu", backend="mmap"):
    from safetensors.torch import load_file

    if backend == "mmap" and device == "cpu":  # a mapping has read nothing
        return lambda path: {key: tensor.clone() for key, tensor in load_file(path).items()}
    return partial(load_file, device=device, backend=backend)


def runai_load(device="cpu"):
    from runai_model_streamer import SafetensorsStreamer

    def load(location):
        paths = [location]
        if location.endswith("/"):  # it is handed the names, which we have to find
            folder = Path(os.environ["BENCH_DATA"], _key(location))
            paths = [location + path.name for path in sorted(folder.glob("*.safetensors"))]
        with SafetensorsStreamer() as streamer:
            streamer.stream_files(paths, device=device)
            return {key: tensor.to(device) for key, tensor in streamer.get_tensors()}

    return load


def ours_columns():
    """`load_into` is given new memory, which the peers allocate too."""
    import aiocontainer as ac

    def targets(checkpoint):
        slices = {key: columns_of(info.shape) for key, info in checkpoint.tensors.items()}
        shapes = {key: (*info.shape[:-1], info.shape[-1] // 4) for key, info in checkpoint.tensors.items()}
        return {key: torch.empty(shape) for key, shape in shapes.items()}, slices

    def load(path):
        with ac.blocking.open_checkpoint(path) as checkpoint:
            state, slices = targets(checkpoint)
            checkpoint.load_into(state, slices=slices)
        return state

    return load


def torch_columns():
    def load(path):
        return {key: each[columns_of(each.shape)].clone() for key, each in torch.load(path, mmap=True).items()}

    return load


def safetensors_columns():
    from safetensors import safe_open

    def load(path):
        with safe_open(path, "pt") as file:
            parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {key: part[columns_of(part.get_shape())].clone() for key, part in parts.items()}

    return load


def fastsafetensors_load(device):
    from fastsafetensors import fastsafe_open

    def load(path):
        with fastsafe_open(filenames=[path], device=device, nogds=True) as file:
            return {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118

    return load


def bare_read():
    def load(path):
        out, step = np.empty(os.path.getsize(path), np.uint8), 8 << 20
        with open(path, "rb") as file, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            counts = pool.map(lambda at: os.preadv(file.fileno(), [out[at : at + step]], at), range(0, len(out), step))
            assert sum(counts) == len(out)
        return out

    return load


def connector_load():
    checkpoint = _connector()

    def load(url):
        with checkpoint.reader(url) as reader:
            return torch.load(reader)

    return load


def boto3_load():
    client = _boto3()

    def load(url):
        client.download_fileobj("bucket", _key(url), buffer := io.BytesIO())
        buffer.seek(0)
        return torch.load(buffer)

    return load


def connector_save():
    checkpoint = _connector()

    def save(state, url):
        with checkpoint.writer(url) as writer:
            torch.save(state, writer)

    return save


def boto3_save():
    client = _boto3()

    def save(state, url):
        torch.save(state, buffer := io.BytesIO())
        buffer.seek(0)
        client.upload_fileobj(buffer, "bucket", _key(url))

    return save


def local_save(library, sync=False):
    from safetensors.torch import save_file

    def save(state, path):
        if library == "torch":
            torch.save(state, path)
        else:
            save_file({key: tensor.contiguous() for key, tensor in state.items()}, path)
        if sync:
            _fsync(path)

    return save


def dcp_async_save():
    import torch.distributed.checkpoint as dcp

    return lambda state, path: dcp.async_save(state, checkpoint_id=path, no_dist=True)
