"""The same calls for code that does not await.

Each runs on a loop in a thread of its own, so they also work where a loop is already running, as in a
notebook. Ctrl-C cancels a call and waits for its clean-up. Callbacks are called on that thread.
"""

from ..dataset.dataset import Dataset
from . import caffe2
from .archive import ArchiveReader, ArchiveWriter
from .checkpoint import (
    Checkpoint,
    Checkpoints,
    load,
    load_into,
    open_checkpoint,
    save,
    save_in_background,
    wait_for_saves,
)
from .keyed import KeyedReader, KeyedWriter
from .tfrecord import ShardedTFRecordWriter, TFRecordReader, TFRecordWriter, infer_features

__all__ = [
    "ArchiveReader",
    "ArchiveWriter",
    "Checkpoint",
    "Checkpoints",
    "Dataset",
    "KeyedReader",
    "KeyedWriter",
    "ShardedTFRecordWriter",
    "TFRecordReader",
    "TFRecordWriter",
    "caffe2",
    "infer_features",
    "load",
    "load_into",
    "open_checkpoint",
    "save",
    "save_in_background",
    "wait_for_saves",
]
