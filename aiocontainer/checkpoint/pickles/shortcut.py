"""Reads the thirty opcodes of a plain tensor in one step, when they differ from an earlier one's only by key."""

import re
from collections.abc import Callable
from typing import Any

from ..nodes import StorageRef, TensorRef
from .storages import Storages

_number = int.from_bytes
_GET, _PUT, _INT = rb"(?:h.|j.{4})", rb"(?:r.{4}|q.)?+", rb"(?:K.|M..|J.{4})"
_SIZES = rb"(?:%b{0,3}+[)\x85\x86\x87]|\(%b*+t)" % (_INT, _INT)
_TENSOR = re.compile(
    rb"(%(get)b\(\(%(get)b%(get)b)"  # the rebuild function, "storage" and the storage's type
    rb"X(.)\0\0\0([0-9]++)(%(put)b)"  # the storage's key
    rb"(%(get)b|X.\0\0\0cuda:[0-9]++)%(put)b"
    rb"(%(int)bt)%(put)b"  # its length
    rb"(Q%(int)b%(sizes)b)%(put)b(%(sizes)b)%(put)b"  # offset and shape, stride
    rb"([\x88\x89]%(get)b\)R)%(put)b"  # requires_grad, hooks
    rb"(%(get)b?+t)%(put)bR(%(put)b)"  # the dtype, if the storage has none
    % {b"get": _GET, b"put": _PUT, b"int": _INT, b"sizes": _SIZES},
    re.DOTALL,
)


class Shortcut:
    """It skips the memo entries of a tensor's inner tuples. If one is then asked for, read again without it."""

    def __init__(self, storages: Storages, memo: dict[int, Any], evaluate: Callable[[bytes], Any]) -> None:
        self._storages, self._memo, self._evaluate = storages.by_key, memo, evaluate
        self._known: dict[tuple[bytes, ...], Any] = {}

    def tensor_at(self, data: bytes, position: int) -> tuple[TensorRef, int] | None:
        """The tensor whose opcodes start at `position`, and where they end."""
        match = _TENSOR.match(data, position)
        if match is None:
            return None
        start, length, digits, put, device, count, shape, stride, hooks, dtype, last_put = match.groups()
        form, key = (start, device, count, shape, stride, hooks, dtype), digits.decode()
        model = self._known.get(form)
        if model is None:
            model = self._known[form] = self._evaluate(b"".join((start, b"X\1\0\0\0" + b"0", *form[1:], b"R.")))
        if type(model) is not TensorRef or length[0] != len(key) or key in self._storages:
            return None
        if put:
            self._memo[_number(put, "little") >> 8] = key
        like = model.storage
        storage = self._storages[key] = StorageRef(key, like.dtype, like.nbytes, like.device, like.typed)
        ref = TensorRef(storage, model.dtype, model.offset, model.shape, model.stride)
        ref.requires_grad = model.requires_grad
        if last_put:
            self._memo[_number(last_put, "little") >> 8] = ref
        return ref, match.end()
