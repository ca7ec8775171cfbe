"""Writes checkpoints, all or nothing."""

import logging
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Unpack

from ..arrays.streams import callers_streams
from ..errors import ContainerError, ExistingFileError, FormatError, MissingFileError, UsageError, located
from ..runtime.collector import build_in_thread, short_lived_objects
from ..runtime.progress import Progress
from ..runtime.tasks import gather, shielded
from ..storage.base import WriteMode
from ..storage.names import as_text, base_name, child, display_name, parent
from ..storage.store import Destination
from ..transfer.session import Session
from .drafts import Drafts, SaveOptions, make_drafts
from .formats import shards
from .formats.base import Draft

_SHARDS_AT_ONCE = 4

_log = logging.getLogger("aiocontainer")


async def save(state: Any, dest: Destination, **options: Unpack[SaveOptions]) -> None:
    """Write `state` so that `dest` holds either all of it or what it held before.

    The tensors are lent: do not change them until this returns.

    Args:
        state: Whatever `torch.save` takes. numpy arrays are saved as tensors unless it also holds torch's.
        dest: A path, URL, binary file object, write callback or `Sink`.
        format: `torch`, `safetensors` or `caffe2`. By default `safetensors` for that suffix and for sharded
            models, and `caffe2` for `.minidb`.
        metadata: Strings for a safetensors header or a sharded model's index.
        max_shard_size: Bytes, or a size such as `5GB`. `dest` is then a folder, laid out for transformers.
        alignment: Of the storages in a torch file; 64 by default.
        keep_arrays: Pickle numpy arrays as arrays, as `torch.save` does, even if there is no torch tensor.
        overwrite: If false, fail with `FileExistsError` rather than replace anything.
        durable: If false, skip the syncs of a local file.
        size_hint: The least size to plan for. The real one is known, so it is rarely needed.
        progress: Called with the bytes done and their total.
    """
    saving = Saving(dest, options)
    with callers_streams(), short_lived_objects():
        await saving.write(await build_in_thread(saving.draft, state))


def report_strays(folder: str, names: Collection[str]) -> None:
    """They are not removed, since they may be those of a save that is still running."""
    if names:
        message = "%r has %d data files that belong to no checkpoint, such as %r; if their save was killed, delete them"
        _log.warning(message, display_name(folder), len(names), min(names))


class Saving:
    """One save in two steps, between which a background save takes its copy."""

    def __init__(self, dest: Destination, options: SaveOptions) -> None:
        if unknown := options.keys() - SaveOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self._dest, self._options = dest, options
        self._mode = WriteMode(options.get("overwrite", True), options.get("durable", True))
        self.session = Session(options.get("limits"), options.get("storage_options"))

    def draft(self, state: Any) -> Drafts:
        with located(display_name(as_text(self._dest) or "")):
            return make_drafts(state, self._dest, self._options)

    async def write(self, drafts: Drafts) -> None:
        progress = Progress(self._options.get("progress"), sum(draft.size_bound for draft in drafts.all))
        async with self.session:
            if drafts.shards:
                await self._write_sharded(drafts, progress)
            else:
                await self._write_file(drafts.destination, drafts.last, progress)
        progress.finish()

    async def _write_file(self, dest: Destination, draft: Draft, progress: Progress) -> None:
        size = max(draft.size_bound, self._options.get("size_hint") or 0)
        output = await self.session.create(dest, replace(self._mode, size_hint=size))
        output.progress = progress
        with located(output.name):
            await output.commit(draft.encode(draft.payloads))

    async def _write_sharded(self, drafts: Drafts, progress: Progress) -> None:
        index: str = drafts.destination
        folder = parent(index) or "./"
        store = await self.session.stores.of(index)
        await store.make_folder(folder)
        present = await store.list(folder)
        replaced = await self._files_to_replace(index, present)
        single = base_name(index).removesuffix(".index.json")
        report_strays(folder, {name for name in present if shards.is_shard_of(single, name)} - replaced)
        try:
            jobs = (self._write_file(location, draft, progress) for location, draft in drafts.shards.items())
            await gather(jobs, _SHARDS_AT_ONCE)
        except BaseException:
            await shielded(self._remove(drafts.shards))
            raise
        await shielded(self._commit_index(drafts, progress, [child(folder, name) for name in replaced]))

    async def _commit_index(self, drafts: Drafts, progress: Progress, replaced: list[str]) -> None:
        try:
            await self._write_file(drafts.destination, drafts.last, progress)
        except Exception:
            # The commit may have landed all the same. Unless it surely has not, its shards must stay.
            with suppress(ContainerError):
                if base_name(next(iter(drafts.shards))) not in await self._named_by(drafts.destination):
                    await self._remove(drafts.shards)
            raise
        single = drafts.destination.removesuffix(".index.json")
        if child(parent(single) or "./", base_name(single)) in replaced:
            # Loaders prefer it to the index, so the save has not taken effect until it is gone.
            await (await self.session.stores.of(single)).delete(single)
        await self._remove(replaced)

    async def _files_to_replace(self, index: str, present: Iterable[str]) -> set[str]:
        names, own = set(present), base_name(index)
        single = own.removesuffix(".index.json")
        if own == shards.STANDARD_NAMES["torch"][1] and names.intersection(shards.STANDARD_NAMES["safetensors"]):
            raise UsageError(
                "the folder holds a safetensors model, which loaders would prefer to this one", source=index
            )
        if not self._mode.overwrite and names & {own, single}:
            raise ExistingFileError("the folder holds a model and overwrite=False", source=index)
        return names & {single, *await self._named_by(index)}

    async def _named_by(self, index: str) -> set[str]:
        try:
            return set((await shards.read_index(await self.session.open(index)))[0].values())
        except MissingFileError, FormatError:
            return set()

    async def _remove(self, locations: Iterable[str]) -> None:
        async def remove(location: str) -> None:
            try:
                await (await self.session.stores.of(location)).delete(location)
            except ContainerError as error:
                _log.warning("a file that is no longer needed remains: %s", error)

        await gather(map(remove, locations), self.session.limits.concurrency)
