"""The coordinator's steps in a save: each rank has written a data file, and `.metadata` makes them a checkpoint."""

import logging
import re
import secrets
from collections.abc import Collection
from contextlib import suppress

from ...errors import ContainerError, ExistingFileError, FormatError, MissingFileError
from ...runtime.progress import Progress
from ...runtime.tasks import gather, shielded
from ...storage.names import child, display_name
from ..drafts import Drafts, SaveOptions
from ..formats.base import Draft
from ..save import Saving, report_strays
from . import metadata

_SUFFIX = ".distcp"
_DATA_FILE = re.compile(r"__\d+_[0-9a-f]{12}\.distcp")

_log = logging.getLogger("aiocontainer")


def data_file_name(rank: int) -> str:
    """Unique to a save, so that it never touches the files of the one it replaces."""
    return f"__{rank}_{secrets.token_hex(6)}{_SUFFIX}"


class FolderSaving(Saving):
    """One step of a save to a folder. Each opens and closes the session."""

    def __init__(self, folder: str, options: SaveOptions) -> None:
        self._folder, self._index = folder, child(folder, metadata.NAME)
        super().__init__(self._index, options)

    async def refuse_existing(self) -> None:
        async with self.session:
            if metadata.NAME in await (await self.session.stores.of(self._folder)).list(self._folder):
                reason = "the folder holds a checkpoint and overwrite=False"
                raise ExistingFileError(reason, source=display_name(self._folder))

    async def write_data(self, name: str, draft: Draft) -> None:
        async with self.session:
            await self._make_folder()
            await self._write_file(child(self._folder, name), draft, Progress())

    async def abandon(self, names: Collection[str]) -> None:
        async with self.session:
            await shielded(self._remove([child(self._folder, name) for name in names]))

    async def commit(self, pickled: bytes, names: Collection[str]) -> None:
        """Write `.metadata`, which names these data files, and then remove those that the previous one named."""
        index = Draft.of_bytes(pickled)
        # Whether a failed commit has landed is told by a data file's name, so an empty state needs one too.
        own = [child(self._folder, name) for name in names or [data_file_name(0)]]
        drafts = Drafts(self._index, index, dict.fromkeys(own, index))
        async with self.session:
            await self._make_folder()
            try:
                previous = await self._named_by(self._index)
            except ContainerError as error:
                _log.warning("the files of an earlier checkpoint, if there is one, will remain: %s", error)
                previous = set()
            replaced = [child(self._folder, name) for name in previous.difference(names) if name.endswith(_SUFFIX)]
            await shielded(
                gather(
                    [self._commit_index(drafts, Progress(), replaced), self._look_for_strays({*names, *previous})], 2
                )
            )

    async def _look_for_strays(self, known: set[str]) -> None:
        with suppress(ContainerError):  # a save does not need the right to list
            present = await (await self.session.stores.of(self._folder)).list(self._folder)
            report_strays(self._folder, set(filter(_DATA_FILE.fullmatch, present)) - known)

    async def _make_folder(self) -> None:
        await (await self.session.stores.of(self._folder)).make_folder(self._folder)

    async def _named_by(self, index: str) -> set[str]:
        try:
            return await metadata.read_file_names(await self.session.open(index))
        except MissingFileError, FormatError:
            return set()
