"""What is compared with what. The first contender of a row is ours, with its checksums on."""

from dataclasses import dataclass
from functools import partial as with_

from . import contenders as c
from . import distributed as d


@dataclass
class Row:
    title: str
    #: load, load_into, columns, save or pause
    action: str
    model: str
    #: name: (factory, suffix of its file)
    contenders: dict
    remote: bool = False
    #: With 150 ms for each request.
    far: bool = False
    cold: bool = False
    #: Whether the model that is restored into has memory that was never used.
    empty: bool = False
    #: Where a model that is saved lives.
    device: str = "cpu"
    #: The main rows run by default; the others when they are named.
    main: bool = True
    #: For torch.distributed.checkpoint: how many processes share the model.
    ranks: int = 0


def _ours(name, suffix=".pt", **options):
    return {
        "aiocontainer": (with_(c.ours, name, **options), suffix),
        "aiocontainer.blocking": (with_(c.ours, name, blocking=True, **options), suffix),
    }


ST = ".safetensors"
LOAD, LOAD_ST = _ours("load", framework="torch"), _ours("load", ST, framework="torch")
TORCH_LOAD = {"torch.load": (c.torch_load, ".pt")}
RUNAI = {"Run:ai": (c.runai_load, ST)}
SAFETENSORS = {
    "safetensors mmap": (c.safetensors_load, ST),
    "safetensors pread": (with_(c.safetensors_load, backend="pread"), ST),
}
REMOTE_LOADS = {"s3torchconnector": (c.connector_load, ".pt"), "boto3": (c.boto3_load, ".pt")}
REMOTE_SAVES = {"s3torchconnector": (c.connector_save, ".pt"), "boto3": (c.boto3_save, ".pt")}


def _saves(sync):
    return _ours("save", durable=sync) | {
        "torch.save": (with_(c.local_save, "torch", sync), ".pt"),
        "safetensors": (with_(c.local_save, "safetensors", sync), ST),
    }


LOCAL_LOADS = LOAD | TORCH_LOAD | {"torch.load mmap": (c.torch_load_mapped, ".pt")} | RUNAI | SAFETENSORS
INTO = _ours("load_into") | {"torch.load + load_state_dict": (c.torch_load_into, ".pt")}


def _distributed(ranks):
    """Everybody restores the same folder, which the stock writer made on as many ranks."""
    remote = {"s3torchconnector": d.connector, "fsspec": d.fsspec}
    unsynced = {"aiocontainer": with_(d.ours, durable=False), "stock": with_(d.stock, sync_files=False)}
    return {
        f"dcp{ranks}-{name}": Row(
            f"DCP {title}, {ranks} rank{'s' * (ranks > 1)}",
            action,
            "large",
            {who: (with_(make, action), f".dcp{ranks}") for who, make in ({"aiocontainer": d.ours} | others).items()},
            remote=others is remote,
            main=ranks > 1,
            ranks=ranks,
        )
        for name, title, action, others in [
            ("remote-load", "restore over the slow link", "load_into", remote),
            ("remote-save", "save over the slow link", "save", remote),
            ("load", "local restore", "load_into", {"stock": d.stock}),
            ("save", "local save, nobody syncing", "save", unsynced),
        ]
    }


ROWS = {
    "remote-load": Row("Restore over the slow link", "load", "large", LOAD | RUNAI | REMOTE_LOADS, remote=True),
    "remote-save": Row("Upload over the slow link", "save", "large", _ours("save") | REMOTE_SAVES, remote=True),
    "load": Row("Local restore, warm cache", "load", "large", LOCAL_LOADS),
    "load-into": Row("Local restore into a model", "load_into", "large", INTO),
    "empty-into": Row("Local restore into a model after `to_empty`", "load_into", "large", INTO, empty=True),
    "save": Row("Local save, nobody syncing", "save", "large", _saves(False)),
    "save-sync": Row("Local save, everybody syncing", "save", "large", _saves(True)),
    "many-load": Row("Load 20,000 tensors of 4 KiB", "load", "many", LOAD | TORCH_LOAD),
    "many-save": Row("Save 20,000 tensors of 4 KiB, nobody syncing", "save", "many", _saves(False)),
    "st-remote": Row("safetensors over the slow link", "load", "large", LOAD_ST | RUNAI, remote=True),
    "st-shards": Row(
        "8 safetensors shards over the slow link",
        "load",
        "large",
        _ours("load", "/", framework="torch") | {"Run:ai": (c.runai_load, "/")},
        remote=True,
    ),
    "st-load": Row(
        "safetensors, local", "load", "large", LOAD_ST | SAFETENSORS | RUNAI | {"bare read": (c.bare_read, ST)}
    ),
    "pause": Row(
        "Pause for a background save",
        "pause",
        "large",
        _ours("save_in_background") | {"DCP async_save": (c.dcp_async_save, ".dcp")},
    ),
    **_distributed(2),
    **_distributed(1),
    "cold": Row("Local restore, cold cache", "load", "large", LOCAL_LOADS, cold=True, main=False),
    "many-into": Row("20,000 tensors into a model", "load_into", "many", INTO, main=False),
    **{
        f"{size}-{name}": Row(f"{title}, {size} model", action, size, contenders, remote=remote, main=False)
        for size in ("tiny", "medium")
        for name, title, action, contenders, remote in [
            ("load", "Local restore", "load", LOAD | TORCH_LOAD | SAFETENSORS, False),
            ("save", "Local save", "save", _saves(False), False),
            ("remote-load", "Restore over the slow link", "load", LOAD | RUNAI | REMOTE_LOADS, True),
            ("remote-save", "Upload over the slow link", "save", _ours("save") | REMOTE_SAVES, True),
        ]
    },
    "huge-load": Row("Local restore of one 3 GB tensor", "load", "huge", LOCAL_LOADS),
    "huge-save": Row("Local save of one 3 GB tensor, nobody syncing", "save", "huge", _saves(False)),
    "transposed-into": Row("Transposed tensors into a model", "load_into", "transposed", INTO),
    "transposed-save": Row(
        "Transposed tensors to safetensors, nobody syncing",
        "save",
        "transposed",
        _ours("save", ST, durable=False) | {"safetensors": (with_(c.local_save, "safetensors"), ST)},
    ),
    "columns": Row(
        "A quarter of every tensor's columns",
        "columns",
        "large",
        {
            "aiocontainer, safetensors": (c.ours_columns, ST),
            "aiocontainer": (c.ours_columns, ".pt"),
            "torch.load mmap": (c.torch_columns, ".pt"),
            "safetensors": (c.safetensors_columns, ST),
        },
    ),
    "deflated": Row(
        "Local restore of a deflated archive",
        "load",
        "medium",
        _ours("load", ".deflated.pt", framework="torch") | {"torch.load": (c.torch_load, ".deflated.pt")},
    ),
    "far-load": Row("Restore over a 150 ms link", "load", "large", LOAD | RUNAI | REMOTE_LOADS, remote=True, far=True),
    "far-save": Row("Upload over a 150 ms link", "save", "large", _ours("save") | REMOTE_SAVES, remote=True, far=True),
    "gpu-save": Row(
        "4 GB from a GPU to a file, nobody syncing", "save", "gpu", _saves(False), device="cuda", main=False
    ),
    "gpu": Row(
        "4 GB from the page cache to a GPU",
        "load",
        "gpu",
        _ours("load", device="cuda:0")
        | {
            "aiocontainer, safetensors": (with_(c.ours, "load", device="cuda:0"), ST),
            "torch.load": (with_(c.torch_load, map_location="cuda:0"), ".pt"),
            "safetensors": (with_(c.safetensors_load, "cuda:0"), ST),
            "fastsafetensors": (with_(c.fastsafetensors_load, "cuda:0"), ST),
            "Run:ai": (with_(c.runai_load, "cuda:0"), ST),
        },
        main=False,
    ),
}
