"""Adapters for PyTorch. Importing this imports torch. The Lightning plug-in is in `.lightning`."""

import importlib
from typing import TYPE_CHECKING

from .data import DataLoader, IterableDataset
from .serialization import load, save

__all__ = ["DataLoader", "IterableDataset", "PerRank", "RandomState", "StorageReader", "StorageWriter", "load", "save"]

# Imported on first use: torch.distributed.checkpoint is slow to load, and some builds of torch lack it.
_ON_DEMAND = {
    "PerRank": ".distributed_ranks",
    "RandomState": ".distributed_ranks",
    "StorageReader": ".distributed_reader",
    "StorageWriter": ".distributed_writer",
}

if TYPE_CHECKING:
    from .distributed_ranks import PerRank, RandomState
    from .distributed_reader import StorageReader
    from .distributed_writer import StorageWriter
else:

    def __getattr__(name):
        if name not in _ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_ON_DEMAND[name], __name__), name)
