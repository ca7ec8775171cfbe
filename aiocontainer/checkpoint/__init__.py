"""Tensors by name, over any format."""
