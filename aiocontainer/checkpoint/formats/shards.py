"""Sharded models, as transformers lays them out: a folder with data files and a JSON index of their tensors."""

import json
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...errors import FormatError, LimitError, MissingFileError, UsageError, located
from ...runtime.limits import MiB
from ...runtime.tasks import in_thread
from ...transfer.input import Input
from .base import Contents

MAX_INDEX = 100 * MiB
_MAX_PATH = 1024
#: The single file and the index of each format, in the order in which transformers looks for them.
STANDARD_NAMES = {
    "safetensors": ("model.safetensors", "model.safetensors.index.json"),
    "torch": ("pytorch_model.bin", "pytorch_model.bin.index.json"),
}
_NUMBERED = re.compile(r"-\d{5}-of-\d{5}")
_UNITS = {
    "": 1,
    "k": 10**3,
    "m": 10**6,
    "g": 10**9,
    "t": 10**12,
    "ki": 2**10,
    "mi": 2**20,
    "gi": 2**30,
    "ti": 2**40,
}


def starts(head: bytes) -> bool:
    return bool(re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', head))


def choose(names: Sequence[str], folder: str) -> str:
    """The file that stands for the model in a folder. safetensors wins."""
    for suffixes, standard in zip(
        ((".safetensors",), (".bin", ".pt", ".pth", ".ckpt")), STANDARD_NAMES.values(), strict=True
    ):
        indexes = [name for name in names if name.endswith(tuple(f"{each}.index.json" for each in suffixes))]
        singles = [name for name in names if name.endswith(suffixes) and not _NUMBERED.search(name)]
        for found in [name for name in standard if name in names][:1], indexes, singles:
            if len(found) > 1:
                raise UsageError(
                    f"the folder holds several checkpoints; name one of {sorted(found)[:8]}", source=folder
                )
            if found:
                return found[0]
    orphans = " (it has shards, but not their index)" if any(map(_NUMBERED.search, names)) else ""
    raise MissingFileError(f"the folder holds no checkpoint{orphans}", source=folder)


async def read_index(source: Input) -> tuple[dict[str, str], dict[str, Any]]:
    """Each tensor's file, and the metadata."""
    with located(source.name):
        if source.size > MAX_INDEX:
            raise LimitError(f"this JSON text has {source.size} bytes; the limit for an index is {MAX_INDEX}")
        return await in_thread(_parse_index, await source.read(0, source.size))


def _parse_index(text: bytearray) -> tuple[dict[str, str], dict[str, Any]]:
    try:
        index = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"this is not valid JSON, as the index of a sharded model would be: {error}") from None
    files, metadata = index.get("weight_map"), index.get("metadata")
    if not isinstance(files, dict):
        raise FormatError("this JSON text has no weight_map, so it is not the index of a sharded model")
    for key, name in files.items():
        if not is_within_folder(name):
            raise FormatError(f"the index puts {key!r} in {name!r}, which is not a file within its folder")
    # Under many spellings of its name, one file would be loaded many times.
    plain = {name: posixpath.normpath(name) for name in set(files.values())}
    return {key: plain[name] for key, name in files.items()}, metadata if isinstance(metadata, dict) else {}


def is_within_folder(name: Any) -> bool:
    """Whether a name from a file is a relative path that cannot lead out of that file's folder."""
    if type(name) is not str or len(name) > _MAX_PATH or not name.isprintable():
        return False
    return not {"", ".."} & set(name.split("/"))


def merge(name: str, files: Mapping[str, str], metadata: dict[str, Any], shards: Mapping[str, Contents]) -> Contents:
    tree = {}
    for key, file in files.items():
        shard = shards[file]
        if not isinstance(shard.tree, dict) or key not in shard.tree:
            raise FormatError(f"the index {name} puts {key!r} in this file, which lacks it", source=shard.name)
        tree[key] = shard.tree[key]
    for shard in shards.values():  # transformers loads what the index leaves out too
        tree.update({key: value for key, value in shard.tree.items() if key not in tree})
    storages = [each for shard in shards.values() for each in shard.storages]
    archives = [each for shard in shards.values() for each in shard.archives]
    return Contents(name, "sharded", tree, storages, metadata, archives)


def parse_size(size: int | str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmgt]i?|)b?\s*", str(size).lower())
    if not match or float(match[1]) * _UNITS[match[2]] < 1:
        raise UsageError(f"max_shard_size is a number of bytes, or a size such as '5GB' or '512MiB'; not {size!r}")
    return int(float(match[1]) * _UNITS[match[2]])


def split(groups: Iterable[tuple[list[str], int]], most: int) -> list[list[str]]:
    """Pack groups of keys, in order, into shards of at most `most` bytes. A larger group gets its own."""
    shards: list[list[str]] = [[]]
    used = 0
    for keys, size in groups:
        if shards[-1] and used + size > most:
            shards.append([])
            used = 0
        shards[-1] += keys
        used += size
    return shards


def shard_names(single: str, count: int, token: str) -> list[str]:
    """`token` is unique to a save, so that it never touches the files of the one it replaces."""
    stem, _, suffix = single.rpartition(".")
    return [f"{stem}-{number:05}-of-{count:05}-{token}.{suffix}" for number in range(1, count + 1)]


def is_shard_of(single: str, name: str) -> bool:
    """Whether `shard_names` may have made this name."""
    stem, _, suffix = map(re.escape, single.rpartition("."))
    return bool(re.fullmatch(rf"{stem}-\d{{5,}}-of-\d{{5,}}-[0-9a-f]{{8}}\.{suffix}", name))


def index_text(files: Mapping[str, str], total_size: int, metadata: Mapping[str, str] | None) -> bytes:
    index = {"metadata": {**(metadata or {}), "total_size": total_size}, "weight_map": dict(files)}
    return json.dumps(index, indent=2).encode() + b"\n"
