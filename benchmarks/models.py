"""The checkpoints that are timed, as modules with seeded random weights."""

import functools

import torch
import torch.distributed as dist


def _transformer(width, layers, vocabulary):
    shapes = [(vocabulary, width), (1024, width)]
    for _ in range(layers):
        for rows, columns in (3 * width, width), (width, width), (4 * width, width), (width, 4 * width):
            shapes += [(rows, columns), (rows,)]
        shapes += [(width,)] * 4
    return shapes


SHAPES = {
    "tiny": _transformer(32, 2, 100),
    "medium": _transformer(384, 6, 30522),
    "large": _transformer(1024, 24, 50257),  # GPT-2 medium: 1.42 GB
    "gpu": _transformer(1600, 30, 50257),  # 4.0 GB
    "huge": [(24_000, 31_250)],  # 3.0 GB
    "transposed": _transformer(1024, 8, 50257),  # 0.6 GB, its matrices in column order
    "many": [(1024,)] * 20_000,
    "most": [(16,)] * 100_000,
}


def nbytes(name):
    return sum(4 * torch.Size(shape).numel() for shape in SHAPES[name])


def build(name, *, blank=False, empty=False):
    """Unless `empty`, its pages are touched, as in a model in use. In a process group, each rank keeps its rows."""
    module, generator = torch.nn.Module(), torch.Generator().manual_seed(0)
    pool = torch.randn(1 << 20, generator=generator)
    for index, shape in enumerate(SHAPES[name]):
        weights = torch.empty(shape) if empty else torch.zeros(shape)
        if not blank:
            for part in weights.view(-1).split(len(pool)):
                torch.add(pool[: len(part)], index, out=part)
        if name == "transposed" and not blank and len(shape) == 2:
            weights = weights.t().contiguous().t()
        module.register_parameter(f"weight_{index}", torch.nn.Parameter(_spread(weights)))
    return module


def _spread(tensor):
    if not dist.is_initialized():
        return tensor
    from torch.distributed.tensor import Shard, distribute_tensor

    return distribute_tensor(tensor, _mesh(), [Shard(0)], src_data_rank=None)


@functools.cache
def _mesh():
    return dist.init_device_mesh("cpu", (dist.get_world_size(),))


def columns_of(shape):
    """What one of four tensor-parallel ranks takes."""
    return ..., slice(shape[-1] // 4, shape[-1] // 2)


def fingerprint(state):
    """Of the whole model, also where each rank holds a part."""
    parts = (tensor.to_local() if dist.is_initialized() else tensor for tensor in state.values())
    total = torch.tensor(sum(int(part.view(torch.int32).sum(dtype=torch.int64)) for part in parts))
    if dist.is_initialized():
        dist.all_reduce(total)
    return int(total)
