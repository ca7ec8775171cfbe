"""What the reader and the writer for torch.distributed.checkpoint share: the folder that they work on."""

import os

from ..errors import UsageError
from ..storage.names import as_text, display_name
from ..storage.store import Path


class InFolder:
    def __init__(self, path: Path | None) -> None:
        self._path: str | None = None
        self.reset(path)

    def reset(self, checkpoint_id: Path | None = None) -> None:
        """Turn to another folder. torch calls this with the `checkpoint_id=` that it is given."""
        if checkpoint_id is not None:
            if not self.validate_checkpoint_id(checkpoint_id):
                raise UsageError(f"a distributed checkpoint needs the path or URL of a folder, not {checkpoint_id!r}")
            self._path = as_text(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike) and bool(os.fspath(checkpoint_id))

    @property
    def checkpoint_id(self) -> str:
        """The folder without any secrets, as torch logs this."""
        return display_name(self._path or "")

    @property
    def _folder(self) -> str:
        if self._path is None:
            raise UsageError(f"no folder was given, either to the {type(self).__name__} or as checkpoint_id=")
        return self._path
