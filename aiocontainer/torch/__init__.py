"""Adapters for PyTorch. Importing this imports torch."""

from .data import DataLoader, IterableDataset
from .serialization import load, save

__all__ = ["DataLoader", "IterableDataset", "load", "save"]
