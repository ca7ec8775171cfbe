"""Twins of the checkpoint calls."""

from typing import Any

from ..checkpoint import background, history
from ..checkpoint import load as _load
from ..checkpoint import reader as _checkpoint
from ..checkpoint import save as _save
from ..checkpoint.catalog import TensorInfo
from .forward import Attribute, Iterator, Twin, constructs, function_twin, method_twin


class Checkpoint(Twin):
    """What `aiocontainer.open_checkpoint` gives, for `with` and `for`."""

    @constructs(_load.open_checkpoint)
    def __init__(self) -> None: ...

    format = Attribute[str]()
    metadata = Attribute[dict[str, Any]]()
    tensors = Attribute[dict[str, TensorInfo]]()
    unverified = Attribute[list[str]]()
    load = method_twin(_checkpoint.Checkpoint.load)
    load_into = method_twin(_checkpoint.Checkpoint.load_into)
    read = method_twin(_checkpoint.Checkpoint.read)

    def stream(self, keys: _checkpoint.Keys | None = None) -> Iterator[tuple[str, Any]]:
        return Iterator(self._portal, self._inner.stream(keys))


class Checkpoints(Twin):
    """`aiocontainer.Checkpoints`, for `with`."""

    @constructs(history.Checkpoints)
    def __init__(self) -> None: ...

    save = method_twin(history.Checkpoints.save)
    save_in_background = method_twin(history.Checkpoints.save_in_background)
    steps = method_twin(history.Checkpoints.steps)
    latest = method_twin(history.Checkpoints.latest)


open_checkpoint = Checkpoint
load = function_twin(_load.load)
load_into = function_twin(_load.load_into)
save = function_twin(_save.save)
save_in_background = function_twin(background.save_in_background)
wait_for_saves = function_twin(background.wait_for_saves)
