"""Walks, copies and prunes trees, and gives their tensors keys."""

import copy
import difflib
import fnmatch
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import FormatError, LimitError, MissingRecordError, UsageError
from .nodes import CompoundTensor, Opaque, TensorRef

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_SEQUENCES = (list, tuple, deque)
_MAX_KEY_PARTS = 1000
_MAX_KEY_BITS = 4096
_MAX_REVISITS, _REVISITS_PER_NODE = 100_000, 8
_MAX_DEPTH = 300
_MAX_KEY_LENGTH = 1 << 16


@contextmanager
def bounded_depth() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise LimitError("the tree is nested hundreds of levels deep") from None


def key_size(key: Any) -> int:
    """How many parts it has, if hashing it is safe. A nested tuple can take for ever, or overflow the C stack."""
    pending, seen = [key], 0
    while pending:
        part, seen = pending.pop(), seen + 1
        if isinstance(part, tuple | frozenset):
            pending += part if len(part) <= _MAX_KEY_PARTS else [None] * _MAX_KEY_PARTS
        if seen + len(pending) > _MAX_KEY_PARTS or (type(part) is int and part.bit_length() > _MAX_KEY_BITS):
            raise LimitError(f"a dict key or set member has over {_MAX_KEY_PARTS} parts or {_MAX_KEY_BITS} bits")
    return seen


def checked_key(key: Any) -> Any:
    key_size(key)
    try:
        hash(key)
    except TypeError as error:
        raise FormatError(f"a dict key or set member cannot be one ({error})") from None
    return key


def attributes_in(state: Any) -> dict[Any, Any] | None:
    """An object's attributes, from its pickled state: a dict, or a pair of them if the class has slots."""
    if type(state) is tuple and len(state) == 2 and all(part is None or type(part) is dict for part in state):
        return {**(state[0] or {}), **(state[1] or {})}
    return state if isinstance(state, dict) else None


def children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """The `(name, child)` pairs that keys go through, or `None` for a leaf."""
    if isinstance(node, dict | Mapping):
        return node.items()
    if isinstance(node, _SEQUENCES):
        return enumerate(node)
    if type(node) is CompoundTensor:
        return node.parts.items()
    if type(node) is Opaque:
        attributes = attributes_in(node.state)
        parts = [("state", node.state)] if attributes is None else list(attributes.items())
        arguments = [(name, part) for name, part in (("args", node.args), ("kwargs", node.kwargs)) if part]
        return [*parts, *arguments, *enumerate(node.items), *node.entries]
    return None


def join(prefix: str, name: Any) -> str:
    if type(name) is not str:
        name = str(name) if type(name) in SCALARS or type(name) is tuple else f"<{type(name).__name__} {id(name):x}>"
    return f"{prefix}.{name}" if prefix else name


def walk(tree: Any, *, scalars: bool = False) -> list[tuple[str, Any]]:
    """Every node with its key, parents first. Scalars within sequences are left out unless asked for."""
    found: list[tuple[str, Any]] = [("", tree)]
    path = [("", tree, iter(children(tree) or ()), False)]
    seen, ancestors, leaf_types, allowance = {id(tree)}, {id(tree)}, set(SCALARS), _MAX_REVISITS
    while path:
        prefix, node, pairs, again = path[-1]
        named = scalars or not isinstance(node, _SEQUENCES)
        for name, child in pairs:
            allowance += (-1 if again else _REVISITS_PER_NODE) - (len(prefix) >> 6)  # each child's key repeats it
            kind = type(child)
            key = join(prefix, name) if named or kind not in SCALARS else None
            if allowance < 0 or len(path) > _MAX_DEPTH or (key and len(key) > _MAX_KEY_LENGTH):
                raise LimitError(
                    "the tree is too deep, has too long keys, or reaches its shared parts in too many ways"
                )
            if key is None:
                continue
            found.append((key, child))
            if kind in leaf_types or id(child) in ancestors:
                continue
            if (grandchildren := children(child)) is None:
                leaf_types.add(kind)
                continue
            path.append((key, child, iter(grandchildren), id(child) in seen))
            seen.add(id(child))
            ancestors.add(id(child))
            break
        else:
            ancestors.remove(id(path.pop()[1]))
    return found


def by_key(nodes: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    keyed: dict[str, Any] = {}
    for key, node in nodes:
        if key in keyed:
            raise UsageError(f"two paths in the tree have the same key, {key!r}, so it cannot be used by key")
        keyed[key] = node
    return keyed


def no_such_key(key: str, keys: Collection[str]) -> MissingRecordError:
    near = difflib.get_close_matches(key, list(keys)[:5000], n=3, cutoff=0.5)
    hint = f"the nearest are {', '.join(map(repr, near))}" if near else f"the first are {list(keys)[:3]}"
    return MissingRecordError(f"no key matches {key!r}; {hint}")


def matching(patterns: str | Iterable[str], keys: Collection[str]) -> set[str]:
    """The keys that equal a pattern, lie under it or match it as a glob. Each pattern must find one."""
    chosen: set[str] = set()
    known = set(keys)
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if pattern in known:
            chosen.add(pattern)
            continue
        test = re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}").match
        found = list(filter(test, keys))
        if not found:
            raise no_such_key(pattern, keys)
        chosen.update(found)
    return chosen


def prune(tree: Any, keys: set[str]) -> Any:
    """The tree with only what lies at or under `keys`. Sequences keep their positions, with `None` in the gaps."""
    dropped, ancestors = object(), set()

    def cut(prefix: str, node: Any) -> Any:
        pairs = children(node)
        if pairs is None or id(node) in ancestors:
            return dropped
        ancestors.add(id(node))
        results = ((name, child if (key := join(prefix, name)) in keys else cut(key, child)) for name, child in pairs)
        kept = {name: child for name, child in results if child is not dropped}
        ancestors.remove(id(node))
        if not kept and prefix:
            return dropped
        if isinstance(node, dict):
            result = _empty_like(node)
            dict.update(result, kept) if type(node) is Counter else result.update(kept)
            return result
        if isinstance(node, _SEQUENCES):
            return type(node)(kept.get(index) for index in range(len(node)))
        attributes = attributes_in(node.state) if type(node) is Opaque else None
        if attributes is None:
            return node  # its parts mean nothing apart
        return replace(node, state={name: kept[name] for name in attributes if name in kept})

    with bounded_depth():
        return tree if "" in keys else cut("", tree)


def _empty_like(mapping: Any) -> Any:
    result = type(mapping)()
    if type(mapping) is defaultdict:
        result.default_factory = mapping.default_factory
    elif type(mapping) is OrderedDict:
        vars(result).update(vars(mapping))
    return result


class Rebuilder:
    """Copies a tree, keeping what is shared and cyclic. Subclasses say what its special nodes become."""

    def __init__(self) -> None:
        self.built: dict[int, Any] = {}
        self._originals: list[Any] = []  # keeps the ids in `built` from being reused
        self._handlers: dict[type, Callable[[Any], Any]] = {}

    def rebuild(self, tree: Any) -> Any:
        self._handlers = {
            **dict.fromkeys((dict, OrderedDict, defaultdict, Counter), self._mapping),
            **dict.fromkeys((list, deque), self._list),
            **dict.fromkeys((set, frozenset), self._set),
            tuple: self._tuple,
            slice: lambda node: slice(*self.visit((node.start, node.stop, node.step))),
            np.ndarray: self._array,
            Opaque: self.opaque,
            TensorRef: self.tensor,
            CompoundTensor: self.compound,
        }
        try:
            with bounded_depth():
                return self.visit(tree)
        finally:
            self._handlers = {}  # a cycle, which would keep every tensor alive until the next collection

    def tensor(self, ref: TensorRef) -> Any:
        return ref

    def compound(self, node: CompoundTensor) -> Any:
        return node

    def visit(self, node: Any) -> Any:
        handler = self._handlers.get(type(node))
        if handler is None:
            return node
        identity = id(node)
        if identity in self.built:
            return self.built[identity]
        self._originals.append(node)
        result = self.built[identity] = handler(node)
        return result

    def key(self, node: Any) -> Any:
        return checked_key(self.visit(node))

    def opaque(self, node: Opaque) -> Any:
        result = self.built[id(node)] = copy.copy(node)
        for part in "args", "kwargs", "state", "items", "entries":
            setattr(result, part, self.visit(getattr(node, part)))
        return result

    def _mapping(self, node: Any) -> Any:
        result = self.built[id(node)] = _empty_like(node)
        visit = self.visit
        for key, value in node.items():
            result[key if type(key) is str else self.key(key)] = visit(value)
        if type(node) is OrderedDict:
            vars(result).update({name: visit(value) for name, value in vars(node).items()})
        return result

    def _list(self, node: Any) -> Any:
        result = self.built[id(node)] = [] if type(node) is list else deque(maxlen=node.maxlen)
        result.extend([self.visit(item) for item in node])
        return result

    def _tuple(self, node: tuple[Any, ...]) -> Any:
        result = tuple([self.visit(item) for item in node])
        return self.built.get(id(node), result)  # a cycle through it has already built it

    def _set(self, node: Any) -> Any:
        return type(node)([self.key(item) for item in node])

    def _array(self, node: np.ndarray[Any, Any]) -> Any:
        result = self.built[id(node)] = node.copy(order="K")
        if node.dtype.hasobject and node.size:  # the other axes of an empty one may be huge
            for index in np.ndindex(node.shape):
                result[index] = self.visit(node[index])
        return result
