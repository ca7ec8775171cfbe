"""Adapters for PyTorch. Importing this imports torch."""

from .serialization import load, save

__all__ = ["load", "save"]
