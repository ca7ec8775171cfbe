"""`Checkpoints`: a run's history in one folder."""

import operator
import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, SupportsIndex, Unpack

from ..errors import UsageError
from ..runtime.limits import Limits
from ..storage.names import as_text, child, display_name, scheme_of
from ..storage.store import Path
from ..transfer.handle import Handle
from ..transfer.session import Session
from .background import PendingSave, start_save
from .drafts import SUFFIXES, Format, SaveOptions
from .save import save

_NAME = re.compile(rf"checkpoint-(\d{{8}}|[1-9]\d{{8,}})\.({'|'.join(SUFFIXES.values())})", re.ASCII)


class Checkpoints(Handle):
    """Saves by step into a folder or prefix, as `checkpoint-00000100.pt`, and prunes the old ones.

    A checkpoint is one file that appears whole, so whatever is listed is complete. Leaving `async with`
    waits for this run's background save, and raises its failure.

    Args:
        location: Any location that can be listed and written. A local folder is made if need be.
        keep: How many of the highest steps to keep; by default all. The step just saved is always kept.
        format: `torch`, `safetensors` or `caffe2`.
    """

    def __init__(
        self,
        location: Path,
        *,
        keep: int | None = None,
        format: Format = "torch",
        limits: Limits | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(limits, storage_options)
        folder = as_text(location)
        if folder is None or (keep is not None and keep < 1) or format not in SUFFIXES:
            raise UsageError("Checkpoints takes a path or URL, keep= of at least 1, and a format that save takes")
        self._folder = folder if scheme_of(folder) else os.path.abspath(folder)
        self._keep, self._suffix, self._storage_options = keep, SUFFIXES[format], storage_options
        self._pending: PendingSave | None = None

    async def save(self, step: SupportsIndex, state: Any, **options: Unpack[SaveOptions]) -> str:
        """Save, then prune. Return the new checkpoint's location."""
        location, options = await self._prepare(step, options)
        await save(state, location, **options)
        await self._prune(location)
        return location

    async def save_in_background(self, step: SupportsIndex, state: Any, **options: Unpack[SaveOptions]) -> PendingSave:
        """Return once `state` has been copied. Pruning follows the commit, in the background."""
        location, options = await self._prepare(step, options)
        self._pending = await start_save(state, location, options, partial(self._prune, location))
        return self._pending

    async def steps(self) -> dict[int, str]:
        """The location of each complete checkpoint, by rising step."""
        return dict(await self._list(self._session))

    async def latest(self) -> tuple[int, str] | None:
        """The highest complete step and its location, or `None` if there is none."""
        return max((await self.steps()).items(), default=None)

    async def _prepare(self, step: SupportsIndex, options: SaveOptions) -> tuple[str, SaveOptions]:
        number = operator.index(step)
        if number < 0 or options.get("max_shard_size") is not None or options.get("format") is not None:
            raise UsageError("a step is not negative, and is saved as one file in the run's own format")
        await self._settle()
        await (await self._session.stores.of(self._folder)).make_folder(self._folder)
        defaults = SaveOptions(limits=self._session.limits, storage_options=self._storage_options)
        return child(self._folder, f"checkpoint-{number:08}.{self._suffix}"), defaults | options

    async def _settle(self) -> None:
        if self._pending:
            await self._pending.raise_if_unseen()
            self._pending = None

    async def _list(self, session: Session) -> list[tuple[int, str]]:
        names = await (await session.stores.of(self._folder)).list(self._folder)
        # Of one step in two formats, this run's own comes last and so wins.
        found = sorted(
            (int(match[1]), match[2] == self._suffix, match[0]) for match in filter(None, map(_NAME.fullmatch, names))
        )
        return [(step, child(self._folder, name)) for step, _, name in found]

    async def _prune(self, just_saved: str) -> None:
        if self._keep is None:
            return
        # A session of its own, since this may run on a background save's loop.
        async with Session(self._session.limits, self._storage_options) as session:
            own = [location for _, location in await self._list(session) if location.endswith(f".{self._suffix}")]
            for location in own[: -self._keep]:
                if location != just_saved:
                    await (await session.stores.of(location)).delete(location)

    async def _open(self) -> None:
        if not (await self._session.stores.of(self._folder)).can_list:
            raise UsageError("Checkpoints needs a location that can be listed", source=display_name(self._folder))

    async def _finish(self, error: BaseException | None) -> None:
        # After an error the save goes on by itself, and its own failure is reported at the next one or at exit.
        if error is None:
            await self._settle()
