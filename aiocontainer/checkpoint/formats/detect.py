"""Finds out what a location holds from its content, and opens it."""

import errno
from collections.abc import Sequence

from ...archive.archive import Archive
from ...errors import ContainerError, FormatError, MissingFileError, StorageError, UsageError
from ...runtime.limits import KiB
from ...runtime.tasks import gather, in_thread
from ...storage.names import as_text, child, display_name, parent, scheme_of
from ...storage.store import SourceLike
from ...transfer.identify import explain_unreadable
from ...transfer.input import Input
from ...transfer.session import Session
from ..distributed import folder as distributed_folder
from ..distributed import metadata as distributed_metadata
from . import caffe2, safetensors, shards, torch_stream, torch_zip
from .base import Contents

_HEAD = 256 * KiB
_STANDARD_NAMES = [*(name for pair in shards.STANDARD_NAMES.values() for name in pair), distributed_metadata.NAME]


async def open_contents(session: Session, location: SourceLike, *, verify: bool) -> Contents:
    text = as_text(location)
    if text is None:
        source = await session.open(location)
    else:
        text, source = await _open_path(session, text)
    contents = await _read_file(source, verify)
    if contents is not None:
        return contents
    is_distributed = distributed_metadata.starts(await _head(source))
    files, metadata = ({}, {}) if is_distributed else await shards.read_index(source)
    if text is None:
        raise FormatError(
            "an index must be given as a path or URL, so that its shards can be found", source=source.name
        )
    if is_distributed:
        return await distributed_folder.read(session, text, source, verify)

    async def read_shard(name: str) -> tuple[str, Contents]:
        shard = await _open(session, child(parent(text), name))
        found = await _read_file(shard, verify)
        if found is None:
            raise await explain_unreadable(shard, "a checkpoint")
        return name, found

    opened = await gather(map(read_shard, dict.fromkeys(files.values())), session.limits.concurrency)
    return await in_thread(shards.merge, source.name, files, metadata, dict(opened))


def _likely_head_first(name: str) -> bool:
    """A name decides only what is fetched first, never the format."""
    return name.endswith(".safetensors")


async def _open(session: Session, location: str) -> Input:
    return await session.open(location, _likely_head_first(display_name(location)))


async def _head(source: Input) -> bytes:
    return bytes(await source.read(0, min(_HEAD, source.size)))


async def _open_path(session: Session, text: str) -> tuple[str, Input]:
    """Open the file, or the one that stands for the model if `text` is a folder."""
    store, name = await session.stores.of(text), display_name(text)
    if not store.names_a_folder(text):
        try:
            return text, await _open(session, text)
        except StorageError as error:
            # In an object store a folder is just a prefix, with no object of that name.
            prefix = isinstance(error, MissingFileError) and scheme_of(text) and store.can_list
            try:
                names = await store.list(text) if prefix or error.errno == errno.EISDIR else None
            except ContainerError:
                raise error from error.__cause__
            if names is None or (prefix and not names):
                raise
    elif store.can_list:
        names = await store.list(text)
    else:
        return await _guess(session, text)
    chosen = child(text, _choose(names, name))
    return chosen, await _open(session, chosen)


def _choose(names: Sequence[str], folder: str) -> str:
    if distributed_metadata.NAME not in names:
        return shards.choose(names, folder)
    # Trainers keep other .pt files beside a distributed checkpoint, so only a model's standard names compete.
    found = [name for name in _STANDARD_NAMES if name in names]
    if len(found) > 1:
        raise UsageError(f"the folder holds several checkpoints; name one of {found}", source=folder)
    return found[0]


async def _guess(session: Session, folder: str) -> tuple[str, Input]:
    for name in _STANDARD_NAMES:
        try:
            return child(folder, name), await _open(session, child(folder, name))
        except MissingFileError:
            continue
    raise MissingFileError(f"the folder has none of {', '.join(_STANDARD_NAMES)}", source=display_name(folder))


async def _read_file(source: Input, verify: bool) -> Contents | None:
    """`None` for what may be an index of other files: JSON text, or the metadata of a distributed checkpoint."""
    # Start with the end of the file that opening has already fetched.
    head = await _head(source) if _likely_head_first(source.name) else b""
    if not safetensors.starts(head) and (archive := await Archive.find(source, verify=verify)):
        return await torch_zip.read(archive)
    head = head or await _head(source)
    for format in safetensors, torch_stream, caffe2:
        if format.starts(head):
            contents: Contents = await format.read(source, head)
            return contents
    if shards.starts(head) or distributed_metadata.starts(head):
        return None
    raise await explain_unreadable(source, "a checkpoint")
