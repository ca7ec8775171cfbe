"""A checkpoint plug-in for Lightning. Importing this imports `lightning`."""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning.fabric import plugins
from lightning.fabric.utilities import AttributeDict

from ..blocking.forward import function_twin
from ..errors import UsageError
from ..runtime.limits import Limits
from ..storage.names import as_text, parent
from ..storage.store import Path
from ..transfer.session import Session
from .serialization import MapLocation, load, save


class CheckpointIO(plugins.CheckpointIO):
    """Pass it in `Trainer(plugins=...)` or `Fabric(plugins=...)`. Its files are those of `torch.save`.

    Args:
        allow: Classes to rebuild on loading, such as those of hyperparameters. Others load as `Opaque`.
        durable: If false, skip the syncs of a local file.
    """

    def __init__(
        self,
        *,
        allow: Iterable[type] = (),
        durable: bool = True,
        limits: Limits | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._allow, self._durable = (AttributeDict, *allow), durable
        self._limits, self._storage_options = limits, dict(storage_options or {})

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Path, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        """All or nothing. `storage_options` are added to the plug-in's."""
        options = {**self._storage_options, **(storage_options or {})}

        async def make_folder(location: str) -> None:
            async with Session(self._limits, options) as session:
                await (await session.stores.of(location)).make_folder(parent(location) or "./")

        function_twin(make_folder)(_text(path))
        save(checkpoint, path, durable=self._durable, limits=self._limits, storage_options=options)

    def load_checkpoint(
        self, path: Path, map_location: MapLocation = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Whatever `weights_only` says, nothing in the pickle is run."""
        checkpoint: dict[str, Any] = load(
            path, map_location, allow=self._allow, limits=self._limits, storage_options=self._storage_options
        )
        return checkpoint

    def remove_checkpoint(self, path: Path) -> None:
        async def remove(location: str) -> None:
            async with Session(self._limits, self._storage_options) as session:
                await (await session.stores.of(location)).delete(location)

        function_twin(remove)(_text(path))


def _text(path: Path) -> str:
    text = as_text(path)
    if text is None:
        raise UsageError(f"a Lightning checkpoint needs a path or URL, not a {type(path).__name__}")
    return text
