"""Decides which files a save makes, and what is in each. No I/O."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

import numpy as np

from ..archive.encoder import default_archive_name
from ..arrays.payloads import Deferred, is_torch_tensor
from ..caffe2.encoding import can_save
from ..errors import UsageError
from ..runtime.limits import Limits
from ..runtime.progress import ProgressCallback
from ..storage.names import as_text, base_name, child, parent
from .formats import caffe2, safetensors, shards, torch_zip
from .formats.base import Draft
from .nodes import CompoundTensor, Opaque
from .tree import by_key, children, walk

type Format = Literal["torch", "safetensors", "caffe2"]

SUFFIXES: dict[Format, str] = {"torch": "pt", "safetensors": "safetensors", "caffe2": "minidb"}
_INDEX = ".index.json"


class SaveOptions(TypedDict, total=False):
    """The keyword arguments of `save`."""

    format: Format | None
    metadata: Mapping[str, str] | None
    max_shard_size: int | str | None
    alignment: int
    keep_arrays: bool
    overwrite: bool
    durable: bool
    size_hint: int | None
    progress: ProgressCallback | None
    limits: Limits | None
    storage_options: Mapping[str, Any] | None


@dataclass
class Drafts:
    """`last` is committed last, and makes the checkpoint appear. A sharded model has other files before it."""

    destination: Any
    last: Draft
    shards: dict[str, Draft] = field(default_factory=dict)

    @property
    def all(self) -> list[Draft]:
        return [*self.shards.values(), self.last]


def format_of(dest: Any, options: SaveOptions) -> Format:
    format, text = options.get("format"), as_text(dest) or ""
    if format is not None and format not in SUFFIXES:
        raise UsageError(f"format is 'torch', 'safetensors' or 'caffe2', not {format!r}")
    if format is None:
        name = text or getattr(dest, "name", None)
        name = name.lower().removesuffix(_INDEX) if isinstance(name, str) else ""
        a_folder = options.get("max_shard_size") is not None and not text.endswith(_INDEX)
        by_suffix = (format for format, suffix in SUFFIXES.items() if name.endswith(f".{suffix}"))
        format = "safetensors" if a_folder else next(by_suffix, "torch")
    return format


def make_drafts(state: Any, dest: Any, options: SaveOptions) -> Drafts:
    format, metadata, max_shard_size = format_of(dest, options), options.get("metadata"), options.get("max_shard_size")
    alignment, keep_arrays = options.get("alignment", 64), options.get("keep_arrays", False)
    text = as_text(dest) or ""
    if format == "caffe2":
        if max_shard_size is not None or metadata is not None:
            raise UsageError("a Caffe2 checkpoint is one file of blobs, with no max_shard_size= and no metadata=")
        return Drafts(dest, caffe2.draft(_flatten(state, "a Caffe2 checkpoint", _is_blob)))
    if max_shard_size is not None:
        return _sharded(_flatten(state, "a sharded model"), text, format, metadata, max_shard_size, alignment)
    if format == "safetensors":
        return Drafts(dest, safetensors.draft(_flatten(state, "safetensors"), metadata))
    if metadata is not None:
        raise UsageError("metadata= is for safetensors and sharded models; put it in the state instead")
    return Drafts(dest, torch_zip.draft(state, default_archive_name(dest), alignment, keep_arrays))


def _is_blob(node: Any) -> bool:
    """A `str` or a numpy scalar would come back as something else."""
    return can_save(node) and not isinstance(node, str | np.generic)


def _flatten(state: Any, container: str, holds: Callable[[Any], bool] = lambda _: False) -> dict[str, Any]:
    """The tensors by key, for a format that takes nothing else but what it `holds`."""
    if not isinstance(state, Mapping | list | tuple):
        raise UsageError(f"{container} holds tensors by name, so the state must be a dict, not {type(state).__name__}")
    tensors = []
    for key, node in walk(state, scalars=True)[1:]:
        if is_torch_tensor(node):
            from ..arrays import tensors as torch_tensors

            torch_tensors.refuse_sharded(node, repr(key))
            if not torch_tensors.dense_dtype(node):
                raise UsageError(f"{container} cannot hold {key!r}, which is not a dense tensor with data")
            torch_tensors.check_allocated(node, repr(key))
        elif type(node) not in (np.ndarray, np.memmap, Deferred) and not holds(node):
            if type(node) in (Opaque, CompoundTensor) or not any(True for _ in children(node) or ()):
                kind = f"{'a' if children(node) is None or type(node) is Opaque else 'an empty'} {type(node).__name__}"
                raise UsageError(
                    f"{container} holds only tensors, and {key!r} is {kind}; "
                    "leave it out, put it in a safetensors file's metadata, or save a single .pt file"
                )
            continue
        tensors.append((key, node))
    return by_key(tensors)


def _storage_of(tensor: Any) -> tuple[object, int] | None:
    """Its identity and size."""
    if type(tensor) is Deferred:
        return id(tensor.payload), tensor.payload.nbytes
    storage = tensor.untyped_storage() if is_torch_tensor(tensor) else None
    return None if storage is None else (storage._cdata, storage.nbytes())


def _sharded(
    tensors: dict[str, Any],
    dest: str,
    format: Format,
    metadata: Mapping[str, str] | None,
    max_shard_size: int | str,
    alignment: int,
) -> Drafts:
    if not dest or dest.lower().endswith((".safetensors", ".bin", ".pt", ".pth")):
        raise UsageError("with max_shard_size the destination is a folder, or the path of its *.index.json")
    index = dest if dest.endswith(_INDEX) else child(dest, shards.STANDARD_NAMES[format][1])
    groups: dict[object, list[str]] = defaultdict(list)
    sizes = {}
    for key, tensor in tensors.items():
        # A torch file holds whole storages, so the tensors that share one stay together.
        group, size = (format == "torch" and _storage_of(tensor)) or (key, tensor.nbytes)
        groups[group].append(key)
        sizes[group] = size
    split = shards.split(((keys, sizes[group]) for group, keys in groups.items()), shards.parse_size(max_shard_size))
    names = shards.shard_names(base_name(index).removesuffix(_INDEX), len(split), secrets.token_hex(4))
    drafts, files = {}, dict[str, str]()
    for name, keys in zip(names, split, strict=True):
        part = {key: tensors[key] for key in keys}
        files |= dict.fromkeys(keys, name)
        drafts[child(parent(index), name)] = (
            torch_zip.draft(part, default_archive_name(name), alignment)
            if format == "torch"
            else safetensors.draft(part, {"format": "pt", **(metadata or {})})
        )
    text = shards.index_text({key: files[key] for key in tensors}, sum(sizes.values()), metadata)
    return Drafts(index, Draft.of_bytes(text), drafts)
