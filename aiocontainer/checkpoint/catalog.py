"""A checkpoint's tensors and values by key."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..arrays.dtypes import of_array
from ..arrays.strided import Shape, View
from .nodes import StorageRef, TensorRef
from .tree import by_key, walk

type Rename = Mapping[str, str] | Callable[[str], str | None]


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """A tensor's numpy dtype, its shape, and the bytes that its elements take."""

    dtype: np.dtype[Any]
    shape: Shape
    nbytes: int


def view_of(node: Any) -> View | None:
    """The geometry of a tensor in the file, which is a reference or an array from within the pickle."""
    if type(node) is TensorRef:
        return node
    dtype = of_array(node) if type(node) is np.ndarray else None
    return View.dense(dtype, node.shape) if dtype else None


class Catalog:
    """Building one walks the tree, so do it in a worker thread."""

    def __init__(self, tree: Any, rename: Rename | None = None) -> None:
        self._nodes = walk(tree)
        if callable(rename):
            renamed = ((rename(key) if view_of(node) else key, node) for key, node in self._nodes)
            self._nodes = [(key, node) for key, node in renamed if key is not None]
        elif rename:
            self._nodes = [(_with_new_prefix(key, rename), node) for key, node in self._nodes]
        self.nodes = dict(self._nodes)

    @cached_property
    def tensors(self) -> dict[str, Any]:
        return by_key((key, node) for key, node in self._nodes if view_of(node))

    def keys_on(self, storages: Callable[[StorageRef], bool]) -> list[str]:
        return [key for key, node in self._nodes if type(node) is TensorRef and storages(node.storage)]


def _with_new_prefix(key: str, rename: Mapping[str, str]) -> str:
    """Apply the longest entry that is the key itself, or a run of its leading parts."""
    end = len(key)
    while True:
        for old in key[:end], f"{key[:end]}.":
            if old in rename:
                return ".".join(filter(None, (rename[old].removesuffix("."), key[end:].removeprefix("."))))
        if not end:
            return key
        end = max(0, key.rfind(".", 0, end))
