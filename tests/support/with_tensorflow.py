"""Each side reads what the other writes. It runs in a process of its own, as TensorFlow starts threads for good."""

import numpy as np
import tensorflow as tf

import aiocontainer as ac
from aiocontainer import Fixed, Ragged

rng = np.random.default_rng(0)
ROWS = 300
columns = {
    "id": np.arange(ROWS) - 150,
    "grid": rng.random((ROWS, 2, 3), np.float32),
    "name": [rng.bytes(row % 9) for row in range(ROWS)],
    "tokens": [rng.integers(-(1 << 40), 1 << 40, row % 70) for row in range(ROWS)],
}
ours = {"id": Fixed("int64"), "grid": Fixed("float32", [2, 3]), "name": Fixed("bytes"), "tokens": Ragged("int64")}
theirs = {
    "id": tf.io.FixedLenFeature([], tf.int64),
    "grid": tf.io.FixedLenFeature([2, 3], tf.float32),
    "name": tf.io.FixedLenFeature([], tf.string),
    "tokens": tf.io.RaggedFeature(tf.int64),
}
ours["absent"], theirs["absent"] = Fixed("float32", [2], [1, 2]), tf.io.FixedLenFeature([2], tf.float32, [1.0, 2.0])


def as_lists(batch):
    return {
        name: each.to_list() if isinstance(each, tf.RaggedTensor) else np.asarray(each).tolist()
        for name, each in batch.items()
    }


def read(path):
    with ac.blocking.TFRecordReader(path) as reader:
        return list(reader)


for compression in "", "GZIP", "ZLIB":
    with ac.blocking.TFRecordWriter("ours", compression=compression.lower() or None, live=True) as writer:
        writer.flush()
        writer.write_columns({name: column[:100] for name, column in columns.items()})
        writer.flush()
        writer.flush()
        assert len(list(tf.data.TFRecordDataset("ours", compression))) == 100
        for row in range(100, 200):
            writer.write(ac.encode_example({name: column[row] for name, column in columns.items()}))
    with ac.blocking.TFRecordWriter("ours", append=True, live=compression != "ZLIB") as writer:
        writer.write_columns({name: column[200:] for name, column in columns.items()})
    records = list(tf.data.TFRecordDataset("ours", compression).as_numpy_iterator())
    parsed = as_lists(tf.io.parse_example(records, theirs))
    for name, column in columns.items():
        assert parsed[name] == [each if isinstance(each, bytes) else each.tolist() for each in column], name

    rewritten = [tf.train.Example.FromString(record).SerializeToString() for record in records]
    with tf.io.TFRecordWriter("theirs", compression) as writer:
        for record in rewritten:
            writer.write(record)
    assert read("theirs") == rewritten
    with ac.Dataset("theirs", ours, batch_size=ROWS).open() as batches:
        assert {name: column.tolist() for name, column in next(batches).items()} == parsed

big = [rng.bytes(1000) * 90 for _ in range(9)]
tf.data.experimental.TFRecordWriter("snappy", "SNAPPY").write(tf.data.Dataset.from_tensor_slices(big))
assert read("snappy") == big

sequences = [
    ac.encode_example({"id": row}, {"frames": rng.random((row, 2)), "words": [[b"w"] * step for step in range(1, row)]})
    for row in range(6)
]
lists = {"frames": tf.io.FixedLenSequenceFeature([2], tf.float32), "words": tf.io.RaggedFeature(tf.string)}
context, steps, lengths = tf.io.parse_sequence_example(sequences, {"id": theirs["id"]}, lists)
wanted = {
    "id": ours["id"],
    "frames": Fixed("float32", [2], sequence=True, pad=0),
    "words": Ragged("bytes", sequence=True),
}
batch = ac.decode_examples(sequences, wanted)
assert {name: column.tolist() for name, column in batch.items()} == as_lists(
    context | steps | {"frames_lengths": lengths["frames"]}
)
