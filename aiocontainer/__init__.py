"""Stream ML checkpoints between numpy buffers and files, HTTP and object storage, asynchronously."""

from . import blocking
from .archive.reader import ArchiveReader
from .archive.writer import ArchiveWriter
from .checkpoint.background import PendingSave, save_in_background, wait_for_saves
from .checkpoint.catalog import TensorInfo
from .checkpoint.history import Checkpoints
from .checkpoint.load import load, load_into, open_checkpoint
from .checkpoint.nodes import CompoundTensor, Opaque
from .checkpoint.reader import Checkpoint
from .checkpoint.save import save
from .checkpoint.targets import LoadReport
from .errors import (
    ChecksumError,
    ContainerError,
    FormatError,
    LimitError,
    SourceChangedError,
    StorageError,
    TruncatedError,
    UsageError,
)
from .runtime.limits import Limits
from .storage.base import Sink, Source

__all__ = [
    "ArchiveReader",
    "ArchiveWriter",
    "Checkpoint",
    "Checkpoints",
    "ChecksumError",
    "CompoundTensor",
    "ContainerError",
    "FormatError",
    "LimitError",
    "Limits",
    "LoadReport",
    "Opaque",
    "PendingSave",
    "Sink",
    "Source",
    "SourceChangedError",
    "StorageError",
    "TensorInfo",
    "TruncatedError",
    "UsageError",
    "blocking",
    "load",
    "load_into",
    "open_checkpoint",
    "save",
    "save_in_background",
    "wait_for_saves",
]
