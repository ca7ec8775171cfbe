"""How two checkpoints differ, in bounded memory."""

import math
import reprlib
from collections import deque
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ..arrays.strided import slabs
from ..errors import located
from ..runtime.progress import Progress, ProgressCallback
from ..runtime.tasks import in_thread
from .catalog import view_of
from .nodes import CompoundTensor, Opaque, TensorRef
from .parts import PartReader, Wanted
from .reader import Keys
from .tree import SCALARS, by_key, matching, walk

_AT_ONCE = 1 << 18


@dataclass
class Difference:
    """`first` and `second` describe each side, and are `None` where it lacks the key."""

    key: str
    kind: Literal["missing", "shape", "dtype", "elements", "value"]
    first: str | None
    second: str | None
    #: For tensors of one shape: how many elements differ, of how many, and the largest absolute difference.
    differing: int = 0
    elements: int = 0
    largest: float = 0.0


async def compare(
    first: PartReader,
    second: PartReader,
    keys: Keys | None = None,
    tolerance: float = 0.0,
    progress: ProgressCallback | None = None,
) -> tuple[list[Difference], int]:
    """The differences in tensors and plain values, and how many keys were compared. NaN equals NaN."""
    found, pairs = await in_thread(_pair_up, first, second, keys)
    counter = Progress(progress, sum(view.nbytes for _, left, _ in pairs if (view := view_of(left))))
    sides = _Side(first), _Side(second)

    def plan() -> None:
        for _, *nodes in pairs:
            sizes = [side.reader.wanted(node).most for side, node in zip(sides, nodes, strict=True) if _in_file(node)]
            for side, node in zip(sides, nodes, strict=True):
                side.expect(node, max(sizes, default=_AT_ONCE))

    def measure() -> int:
        done = 0
        while steps and all(side.has_next for side in sides):
            left, right = (side.take() for side in sides)
            _measure(steps.popleft(), left, right, tolerance)
            done += left.nbytes
        return done

    await in_thread(plan)
    steps = deque(pairs[number][0] for number in sides[0].tensor_numbers)
    async with aclosing(first.slabs(sides[0].wanted)) as lefts, aclosing(second.slabs(sides[1].wanted)) as rights:
        while steps:
            for side, batches in zip(sides, (lefts, rights), strict=True):
                if not side.has_next:
                    side.arrived += await anext(batches)
            counter.advance(await in_thread(measure))
        for batches in lefts, rights:
            await anext(batches, None)  # the last checks
    return [each for each in found if each and (each.kind != "elements" or each.differing)], len(found)


def _in_file(node: Any) -> bool:
    return type(node) is TensorRef


class _Side:
    """One checkpoint's slabs in order. Those of arrays within its pickle need no reading."""

    def __init__(self, reader: PartReader) -> None:
        self.reader = reader
        self.wanted: list[Wanted] = []
        #: For each slab, which tensor it belongs to.
        self.tensor_numbers: list[int] = []
        self.arrived: deque[NDArray[Any]] = deque()
        self._expected: deque[NDArray[Any] | None] = deque()
        self._count = 0

    def expect(self, node: Any, most: int) -> None:
        if _in_file(node):
            self.wanted.append(Wanted(node, most))
        for index in slabs(node.shape, most):
            self._expected.append(None if _in_file(node) else node[index])
            self.tensor_numbers.append(self._count)
        self._count += 1

    @property
    def has_next(self) -> bool:
        return self._expected[0] is not None or bool(self.arrived)

    def take(self) -> NDArray[Any]:
        array = self._expected.popleft()
        return self.arrived.popleft() if array is None else array


def _leaves(reader: PartReader) -> dict[str, Any]:
    with located(reader.name):
        nodes = walk(reader.tree, scalars=True)
        return by_key(
            (key, node) for key, node in nodes if not isinstance(node, dict | list | tuple | deque) or view_of(node)
        )


def _pair_up(
    first: PartReader, second: PartReader, keys: Keys | None
) -> tuple[list[Difference | None], list[tuple[Difference, Any, Any]]]:
    lefts, rights = _leaves(first), _leaves(second)
    every = lefts | rights
    chosen = every.keys() if keys is None else matching(keys, every)
    found, pairs = list[Difference | None](), []
    for key in filter(chosen.__contains__, every):
        texts = _describe(lefts[key]) if key in lefts else None, _describe(rights[key]) if key in rights else None
        left, right = view_of(lefts.get(key)), view_of(rights.get(key))
        if None in texts:
            found.append(Difference(key, "missing", *texts))
        elif not (left and right):
            same = not (left or right) and _same_value(lefts[key], rights[key])
            found.append(None if same else Difference(key, "value", *texts))
        elif left.shape != right.shape:
            found.append(Difference(key, "shape", *texts))
        else:
            difference = Difference(key, "elements" if left.dtype is right.dtype else "dtype", *texts)
            difference.elements = math.prod(left.shape)
            found.append(difference)
            pairs.append((difference, lefts[key], rights[key]))
    return found, pairs


def _describe(node: Any) -> str:
    if view := view_of(node):
        return f"{view.dtype.name} {list(view.shape)}"
    if type(node) is CompoundTensor:
        return f"{node.kind} {node.dtype} {list(node.shape)}"
    return node.class_name if type(node) is Opaque else reprlib.repr(node)


def _same_value(left: Any, right: Any) -> bool:
    if type(left) is not type(right):
        return False
    if type(left) in (Opaque, CompoundTensor):  # their parts have keys of their own
        return _describe(left) == _describe(right)
    if type(left) in SCALARS:
        return bool(left == right or (left != left and right != right))
    return bool(np.array_equal(left, right)) or repr(left) == repr(right)


def _runs(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    flat = np.ascontiguousarray(array).reshape(-1)
    return (flat[start : start + _AT_ONCE] for start in range(0, len(flat), _AT_ONCE))


def _measure(difference: Difference, lefts: NDArray[Any], rights: NDArray[Any], tolerance: float) -> None:
    for left, right in zip(_runs(lefts), _runs(rights), strict=True):
        if left.dtype == right.dtype and np.array_equal(left.view(np.uint8), right.view(np.uint8)):
            continue
        with np.errstate(all="ignore"):
            if left.dtype.kind in "iub" and right.dtype.kind in "iub":
                gaps = _integer_gaps(left, right)
            else:
                wide = np.complex128 if "complex" in left.dtype.name + right.dtype.name else np.float64
                left, right = left.astype(wide), right.astype(wide)
                gaps = np.abs(left - right)
                gaps[np.isnan(gaps)] = np.inf
                gaps[(left == right) | (np.isnan(left) & np.isnan(right))] = 0
        difference.differing += int(np.count_nonzero(gaps > tolerance))
        difference.largest = max(difference.largest, float(gaps.max()))


def _integer_gaps(left: NDArray[Any], right: NDArray[Any]) -> Any:
    """float64 cannot tell large neighbours apart, and int64 can overflow."""
    gaps = np.abs(left.astype(np.float64) - right.astype(np.float64))
    return np.where(gaps < 2.0**53, np.abs(left.astype(np.int64) - right.astype(np.int64)), gaps)
