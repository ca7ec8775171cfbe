"""Stream ML checkpoints and training records between numpy buffers and files, HTTP and object storage."""

from . import blocking, caffe2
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
from .dataset.batches import Batches
from .dataset.dataset import Dataset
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
from .keyed.reader import KeyedReader
from .keyed.writer import KeyedWriter
from .runtime.limits import Limits
from .storage.base import Sink, Source
from .tfrecord.examples import decode_example, decode_examples, decode_sequence_example, encode_example, infer_features
from .tfrecord.features import Fixed, Ragged, RaggedArray
from .tfrecord.reader import TFRecordReader
from .tfrecord.scanner import Damage
from .tfrecord.shards import ShardedTFRecordWriter
from .tfrecord.writer import TFRecordWriter

__all__ = [
    "ArchiveReader",
    "ArchiveWriter",
    "Batches",
    "Checkpoint",
    "Checkpoints",
    "ChecksumError",
    "CompoundTensor",
    "ContainerError",
    "Damage",
    "Dataset",
    "Fixed",
    "FormatError",
    "KeyedReader",
    "KeyedWriter",
    "LimitError",
    "Limits",
    "LoadReport",
    "Opaque",
    "PendingSave",
    "Ragged",
    "RaggedArray",
    "ShardedTFRecordWriter",
    "Sink",
    "Source",
    "SourceChangedError",
    "StorageError",
    "TFRecordReader",
    "TFRecordWriter",
    "TensorInfo",
    "TruncatedError",
    "UsageError",
    "blocking",
    "caffe2",
    "decode_example",
    "decode_examples",
    "decode_sequence_example",
    "encode_example",
    "infer_features",
    "load",
    "load_into",
    "open_checkpoint",
    "save",
    "save_in_background",
    "wait_for_saves",
]
