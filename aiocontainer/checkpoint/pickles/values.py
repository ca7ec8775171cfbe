"""Rebuilds the data types that checkpoints commonly hold, from the calls that the machine recorded."""

import datetime
import pathlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ...arrays.dtypes import BY_NUMPY
from ...errors import FormatError
from ..nodes import Opaque
from ..tree import Rebuilder
from .compounds import COMPOUND_BUILDERS, decorate
from .machine import BUILTINS, Machine

_SIMPLE_DTYPE = re.compile(r"[biufcSUOVMm]\d{1,9}")
_TIME_UNIT = re.compile(r"[A-Za-z]{1,7}")


class _Unsupported(Exception):
    """A form of a known type that is not rebuilt. It stays an `Opaque`, so nothing is lost."""


def read_pickle(machine: Machine) -> Any:
    """The next pickle's value, with `TensorRef` for its tensors."""
    machine.made_opaque = False
    tree = machine.load()
    return known_values(machine, tree) if machine.made_opaque else tree


def known_values(machine: Machine, tree: Any) -> Any:
    """A copy of something that the machine has loaded, with its known types rebuilt."""
    return _KnownValues(machine).rebuild(tree)


def _only(kinds: tuple[type, ...], build: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*arguments: Any) -> Any:
        if not all(type(argument) in kinds for argument in arguments):
            raise _Unsupported
        return build(*arguments)

    return checked


def _raw(data: Any) -> bytes | bytearray:
    if type(data) is str:  # from Python 2
        return data.encode("utf-8", "surrogateescape")
    if type(data) not in (bytes, bytearray):
        raise _Unsupported
    return data  # type: ignore[no-any-return]


def _encode(text: str, encoding: str) -> bytes:
    if encoding not in ("latin1", "latin-1"):
        raise _Unsupported
    return text.encode("latin1")


def _bytearray(content: Any = b"", encoding: Any = None) -> bytearray:
    return bytearray(_encode(content, encoding) if encoding else content)


def _packed_time(kind: type) -> Callable[..., Any]:
    def build(packed: Any, zone: Any = None) -> Any:
        if zone is not None and type(zone) is not datetime.timezone:
            raise _Unsupported
        value = kind(bytes(_raw(packed)), *[zone] * (zone is not None))
        return value.replace()  # the packed form is not range-checked

    return build


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any = "C", axes: Any = None) -> np.ndarray[Any, Any]:
    if order == "K":  # protocol 5 keeps an array's axes in the order of its memory
        return _from_buffer(data, dtype, shape).transpose(tuple(axes))
    if not isinstance(dtype, np.dtype) or dtype.hasobject or not dtype.itemsize or order not in ("C", "F"):
        raise _Unsupported
    return np.frombuffer(_raw(data), dtype).reshape(shape, order=order)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": _only((str,), _encode),
    "builtins.bytes": _only((), bytes),
    "builtins.bytearray": _only((bytes, str), _bytearray),
    "builtins.complex": _only((int, float), complex),
    "builtins.range": _only((int,), range),
    "builtins.xrange": _only((int,), range),
    "builtins.slice": _only((int, type(None)), slice),
    "datetime.datetime": _packed_time(datetime.datetime),
    "datetime.date": _packed_time(datetime.date),
    "datetime.time": _packed_time(datetime.time),
    "datetime.timedelta": _only((int,), datetime.timedelta),
    "datetime.timezone": _only((datetime.timedelta, str), datetime.timezone),
    "pathlib.PosixPath": _only((str,), pathlib.PosixPath),
    "pathlib.PurePosixPath": _only((str,), pathlib.PurePosixPath),
    "pathlib.PureWindowsPath": _only((str,), pathlib.PureWindowsPath),
    "numpy.core.multiarray.scalar": lambda dtype, data=b"": _from_buffer(data, dtype, ())[()],
    "numpy.core.numeric._frombuffer": _from_buffer,
}


def _dtype(node: Opaque) -> np.dtype[Any]:
    code, (order, subarray, names) = (node.args or ())[0], node.state[1:4]
    if type(code) is Opaque and code.module == "ml_dtypes" and code.name in BY_NUMPY:
        return BY_NUMPY[code.name].numpy
    if type(code) is not str or not _SIMPLE_DTYPE.fullmatch(code) or subarray is not None or names is not None:
        raise _Unsupported
    if code[0] in "Mm":
        unit, count = _raw(node.state[8][1][0]).decode(), node.state[8][1][1]
        if type(count) is not int or not _TIME_UNIT.fullmatch(unit):
            raise _Unsupported
        code += "" if unit == "generic" else f"[{count}{unit}]"
    return np.dtype("O") if code[0] == "O" else np.dtype(code).newbyteorder(order)


def _array(node: Opaque) -> np.ndarray[Any, Any]:
    kind, (*_, shape, dtype, fortran, data) = (node.args or ())[0], node.state
    if kind.class_name != "numpy.ndarray":
        raise _Unsupported
    if isinstance(dtype, np.dtype) and dtype.hasobject and type(data) is list:
        return np.fromiter(data, object, len(data)).reshape(shape)
    return _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _canonical(node: Opaque) -> str:
    module = "builtins" if node.module in BUILTINS else node.module.replace("numpy._core", "numpy.core")
    return f"{module.removesuffix('._local')}.{node.name}"  # Python 3.13 has pathlib._local


class _KnownValues(Rebuilder):
    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self._machine = machine

    def opaque(self, node: Opaque) -> Any:
        return self._known(super().opaque(node))

    def _known(self, node: Any) -> Any:
        if type(node) is not Opaque or node.args is None or node.maker is not None or node.new:
            return node
        try:
            return self._build(_canonical(node), node, node.args)
        except _Unsupported:
            return node
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise FormatError(f"the pickle holds a {node.class_name} that is not valid: {error}") from None

    def _build(self, name: str, node: Opaque, arguments: tuple[Any, ...]) -> Any:
        if name == "numpy.dtype":
            return _dtype(node)
        if name == "numpy.core.multiarray._reconstruct":
            self._machine.charge(len(node.state[-1]))
            return _array(node)
        if name in _BUILDERS and node.state is None:
            self._machine.charge(sum(len(part) for part in arguments if isinstance(part, str | bytes | bytearray)))
            return _BUILDERS[name](*arguments)
        if name in COMPOUND_BUILDERS:
            return COMPOUND_BUILDERS[name](*arguments)
        return decorate(node, lambda function, inner: self._known(self._machine.call(function, inner)))
