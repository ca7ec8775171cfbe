"""State that differs from rank to rank. torch keeps only one rank's copy of a key that all ranks save."""

import random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.checkpoint.storage import StorageReader

from ..errors import UsageError


class PerRank:
    """Saves each rank's own state of an object, under a key such as `rank_0_of_2`.

    It can be restored only on as many ranks as saved it. On any other number the key is missing, which is an error.
    """

    def __init__(self, stateful: Stateful) -> None:
        self._stateful = stateful

    def state_dict(self) -> dict[str, Any]:
        # torch stores a tuple as one value, so the state need not have the same structure when it is restored.
        return {_own_key(): (self._stateful.state_dict(),)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if _own_key() not in state_dict:
            raise UsageError(f"the state is that of {list(state_dict)[:3]}, and this is {_own_key()}")
        self._stateful.load_state_dict(state_dict[_own_key()][0])

    @staticmethod
    def fits(reader: StorageReader) -> bool:
        """Whether the reader's checkpoint has per-rank state from as many ranks as there are now."""
        return any(key.endswith(f".{_own_key()}") for key in reader.read_metadata().state_dict_metadata)


class RandomState(PerRank):
    """This rank's global random generators: Python's, numpy's, and torch's for the CPU and the current accelerator."""

    def __init__(self) -> None:
        super().__init__(_Generators())


def _own_key() -> str:
    joined = dist.is_available() and dist.is_initialized()
    return f"rank_{dist.get_rank()}_of_{dist.get_world_size()}" if joined else "rank_0_of_1"


def _torch_generators() -> dict[str, Any]:
    """What has `get_rng_state` and `set_rng_state`, by device type."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return {"cpu": torch} | ({accelerator.type: torch.get_device_module(accelerator)} if accelerator else {})


class _Generators:
    """The state holds only plain values, so every reader gives it back alike."""

    def state_dict(self) -> dict[str, Any]:
        numpy_state: Any = np.random.get_state(legacy=False)
        parts = {name: np.asarray(part).tolist() for name, part in numpy_state["state"].items()}
        return {
            "python": random.getstate(),
            "numpy": {**numpy_state, "state": parts},
            "torch": {kind: bytes(each.get_rng_state().tolist()) for kind, each in _torch_generators().items()},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        random.setstate(state_dict["python"])
        np.random.set_state(state_dict["numpy"])
        for kind, each in _torch_generators().items():
            if kind in state_dict["torch"]:
                each.set_rng_state(torch.frombuffer(bytearray(state_dict["torch"][kind]), dtype=torch.uint8))
