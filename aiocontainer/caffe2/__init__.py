"""Caffe2's checkpoints and data sets: minidb files, their messages, and the values that they hold."""

from typing import Any

from . import wire
from .blob import Blob
from .datasets import decode_tensors, encode_tensors
from .dtypes import DataType
from .framing import EntryInfo
from .loading import deserialize_blob, load
from .minidb import MinidbReader, MinidbWriter
from .options import BlobOptions
from .quantized import Int8Tensor, QTensor
from .registry import RawBlob, register, unregister
from .saving import save, serialize_blob
from .stores import MemoryStore, ReadableStore, WritableStore
from .tensor import Tensor

__all__ = [
    "Blob",
    "BlobOptions",
    "DataType",
    "EntryInfo",
    "Int8Tensor",
    "MemoryStore",
    "MinidbReader",
    "MinidbWriter",
    "QTensor",
    "RawBlob",
    "ReadableStore",
    "Tensor",
    "WritableStore",
    "decode_tensors",
    "deserialize_blob",
    "encode_tensors",
    "load",
    "register",
    "save",
    "serialize_blob",
    "unregister",
]


def __getattr__(name: str) -> Any:
    """The protobuf classes, which are made on first use."""
    if name in ("BlobProto", "TensorProto", "TensorProtos", "QTensorProto"):
        return wire.classes()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
