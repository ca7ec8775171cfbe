"""`.metadata`: a pickle that lists the tensors and values, and says where each shard and value lies.

    Metadata.state_dict_metadata   {key: TensorStorageMetadata(properties, size, chunks) | BytesStorageMetadata}
    Metadata.storage_data          {MetadataIndex(fqn, offset): _StorageInfo(relative_path, offset, length)}
    Metadata.planner_data          {key: its path in the nested state}, from the default planner

It goes through the inert machine, and these classes are never made.
"""

import itertools
import math
import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...arrays.dtypes import DType
from ...arrays.strided import Shape
from ...errors import FormatError, LimitError, located
from ...runtime.checksums import crc32
from ...runtime.collector import build_in_thread
from ...runtime.limits import GiB
from ...transfer.input import Input
from ..formats.shards import is_within_folder
from ..nodes import Opaque
from ..pickles.compounds import checked_sizes
from ..pickles.machine import Machine
from ..pickles.storages import Storages, named_dtype
from ..pickles.values import known_values
from .tiling import Stored, Tile, check_cover

NAME = ".metadata"
MAX_METADATA = 2 * GiB
_MAX_LIST_GAPS = 1 << 20
_START = re.compile(rb"\x80[\x02-\x05].{0,12}torch\.distributed\.(_shard\.)?checkpoint\.metadata", re.DOTALL)


class SavedTensor(NamedTuple):
    dtype: DType
    shape: Shape
    requires_grad: bool
    #: Those that the tensor had when it was saved, if torch noted them. Only planners may want them.
    strides: Shape | None
    shards: dict[Tile, Stored]


@dataclass
class Metadata:
    #: By key: a tensor, or where any other value lies.
    entries: dict[str, SavedTensor | Stored]
    planner_data: Any
    storage_meta: Any
    version: Any
    #: Tells one save from another.
    crc: int

    def all_stored(self) -> Iterator[Stored]:
        for entry in self.entries.values():
            yield from entry.shards.values() if isinstance(entry, SavedTensor) else [entry]


def starts(head: bytes) -> bool:
    return bool(_START.match(head))


async def read(source: Input) -> Metadata:
    with located(source.name):
        return await build_in_thread(_parse, await _fetch(source))


async def read_file_names(source: Input) -> set[str]:
    """The data files, even of a checkpoint that cannot be loaded."""

    def parse(data: bytearray) -> set[str]:
        with _as_format_error():
            return {_stored(info).file for info in _root(Machine(bytes(data), Storages()))["storage_data"].values()}

    with located(source.name):
        return await build_in_thread(parse, await _fetch(source))


async def _fetch(source: Input) -> bytearray:
    if source.size > MAX_METADATA:
        raise LimitError(f"the metadata has {source.size} bytes; the limit is {MAX_METADATA}")
    return await source.read(0, source.size)


@contextmanager
def _as_format_error() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise FormatError(f"this is not the metadata of a distributed checkpoint: {error!r}") from None


def _fields(node: Any, kind: str) -> Any:
    if type(node) is not Opaque or node.name != kind:
        raise ValueError(f"a {kind} was expected")
    return node.state


def _root(machine: Machine) -> Any:
    return _fields(machine.load(), "Metadata")


def _stored(info: Any) -> Stored:
    fields = _fields(info, "_StorageInfo")
    name = fields["relative_path"]
    if not is_within_folder(name) or "." in name.split("/"):  # which would give one file many names
        raise FormatError(f"it names {reprlib.repr(name)}, which is not a file within its folder")
    return Stored(name, *checked_sizes((fields["offset"], fields["length"])))


def _key(node: Any, machine: Machine) -> str:
    if type(node) is not str:
        raise ValueError("a key is not text")
    machine.charge(len(node) >> 6)
    return node


def _parse(data: bytearray) -> Metadata:
    machine = Machine(bytes(data), storages := Storages())
    with _as_format_error():
        root = _root(machine)
        if storages.by_key:
            raise ValueError("it refers to storages")
        places: dict[tuple[str, Shape | None], Stored] = {}
        for index, info in root["storage_data"].items():
            fields = _fields(index, "MetadataIndex")
            key, corner = _key(fields["fqn"], machine), fields.get("offset")
            places[key, None if corner is None else checked_sizes(corner)] = _stored(info)
            if transforms := info.state.get("transform_descriptors"):
                raise FormatError(f"it is saved through {reprlib.repr(transforms)}, which is not supported", record=key)
        saved = root["state_dict_metadata"].items()
        entries = {key: _entry(_key(key, machine), node, places, machine) for key, node in saved}
        others = known_values(machine, [root.get(name) for name in ("planner_data", "storage_meta", "version")])
    metadata = Metadata(entries, others[0], others[1], others[2], crc32(data))
    # Sharing bytes is how a small file would claim to hold much.
    for first, second in itertools.pairwise(sorted(metadata.all_stored())):
        if first.file == second.file and first.offset + first.size > second.offset:
            raise FormatError(f"it puts two things at byte {second.offset} of {second.file!r}")
    return metadata


def _entry(
    key: str, node: Any, places: dict[tuple[str, Shape | None], Stored], machine: Machine
) -> SavedTensor | Stored:
    def place_of(tile: Tile | None) -> Stored:
        stored = places.get((key, tile.corner if tile else None))
        if stored is None:
            raise FormatError("the metadata does not say where this is stored", record=key)
        if tile and math.prod(tile.shape) > stored.size:
            raise FormatError(f"{stored.size} bytes cannot hold a shard of shape {tile.shape}", record=key)
        return stored

    if node.name == "BytesStorageMetadata":
        return place_of(None)
    fields = _fields(node, "TensorStorageMetadata")
    dtype, _, requires_grad, _, _, *newer = _fields(fields["properties"], "TensorProperties")[:6]
    strides = checked_sizes(newer[0]) if newer and newer[0] is not None else None
    machine.charge(16 * len(fields["chunks"]))
    chunks = (_fields(chunk, "ChunkStorageMetadata") for chunk in fields["chunks"])
    tiles = [Tile(checked_sizes(chunk["offsets"]), checked_sizes(chunk["sizes"])) for chunk in chunks]
    shape, tiles = checked_sizes(fields["size"]), [tile for tile in tiles if 0 not in tile.shape]
    check_cover(key, shape, tiles)
    shards = {tile: place_of(tile) for tile in tiles}
    return SavedTensor(named_dtype(dtype), shape, requires_grad is True, strides, shards)


def nest(flat: dict[str, Any], planner_data: Any) -> dict[str, Any]:
    """Undo the planner's flattening. A key that it gives no path for stays at the top."""
    paths = planner_data if type(planner_data) is dict else {}
    root: dict[str, Any] = {}
    made, gaps = {id(root)}, 0
    for key in dict.fromkeys([*filter(flat.__contains__, paths), *flat]):
        path: Any = paths[key] if _spells(paths.get(key), key) else (key,)
        node: Any = root
        for part, following in zip(path, [*path[1:], None], strict=True):
            if id(node) not in made or (type(part) is int) != (type(node) is list):
                raise FormatError("its path in the state runs through another value", record=key)
            if type(node) is list and part >= len(node):
                if (gaps := gaps + part - len(node)) > _MAX_LIST_GAPS + len(flat):
                    raise LimitError("its path in the state leaves huge gaps in a list", record=key)
                node += [None] * (part + 1 - len(node))
            child = node[part] if type(node) is list else node.get(part)
            if following is None and child is not None:
                raise FormatError("its path in the state runs through another value", record=key)
            if child is None:
                child = node[part] = flat[key] if following is None else [] if type(following) is int else {}
                made.update(() if following is None else [id(child)])
            node = child
    return root


def _spells(path: Any, key: str) -> bool:
    if type(path) is not tuple or not 0 < len(path) <= len(key) or type(path[0]) is not str:
        return False
    fits = all(
        len(part) <= len(key) if type(part) is str else type(part) is int and 0 <= part < 1 << 62 for part in path
    )
    return fits and sum(len(str(part)) + 1 for part in path) == len(key) + 1 and ".".join(map(str, path)) == key
