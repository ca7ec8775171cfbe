"""Each takes a `Job`, does its imports and set-up, and returns the work, which returns the count of records."""

import asyncio
import os
from typing import NamedTuple

import numpy as np

from .record_data import KINDS, features_of


class Job(NamedTuple):
    kind: str
    files: list
    decode: bool
    shuffle: bool
    gzip: bool

    @property
    def batch_size(self):
        return KINDS[self.kind].batch_size

    def rows_in(self, batch):
        column = next(iter(batch.values())) if self.decode else batch
        return len(column.row_splits) - 1 if hasattr(column, "row_splits") else len(column)


def _dataset(job):
    import aiocontainer as ac

    features = features_of(job.kind) if job.decode else None
    return ac.Dataset(job.files, features, batch_size=job.batch_size, shuffle=job.shuffle)


def dataset_async(job):
    async def read():
        count = 0
        async with _dataset(job).open() as batches:
            async for batch in batches:
                count += job.rows_in(batch)
        return count

    return lambda: asyncio.run(read())


def dataset_blocking(job):
    def read():
        with _dataset(job).open() as batches:
            return sum(map(job.rows_in, batches))

    return read


def data_loader(job, workers=0):
    import aiocontainer.torch

    return lambda: sum(map(job.rows_in, aiocontainer.torch.DataLoader(_dataset(job), num_workers=workers)))


def reader_async(job, singly=False):
    import aiocontainer as ac

    async def read():
        count = 0
        async with ac.TFRecordReader(*job.files) as reader:
            if singly:
                async for _ in reader:
                    count += 1
            else:
                async for records in reader.batches(job.batch_size):
                    count += len(records)
        return count

    return lambda: asyncio.run(read())


def reader_blocking(job):
    import aiocontainer as ac

    def read():
        with ac.blocking.TFRecordReader(*job.files) as reader:
            return sum(1 for _ in reader)

    return read


def tf_data(job):
    import tensorflow as tf

    def spec(dtype, count):
        dtype = {"int64": tf.int64, "float32": tf.float32, "bytes": tf.string}[dtype]
        return (
            tf.io.RaggedFeature(dtype) if count is None else tf.io.FixedLenFeature([count] if count > 1 else [], dtype)
        )

    def parse(records):
        parsed = tf.io.parse_example(records, {name: spec(*each) for name, each in KINDS[job.kind].features.items()})
        return {
            name: (each.row_lengths(), each.values) if isinstance(each, tf.RaggedTensor) else each
            for name, each in parsed.items()
        }

    auto = tf.data.AUTOTUNE
    if job.shuffle:
        record_size = sum(map(os.path.getsize, job.files)) / KINDS[job.kind].records
        files = tf.data.Dataset.from_tensor_slices(job.files).shuffle(len(job.files))
        data = files.interleave(tf.data.TFRecordDataset, len(job.files), num_parallel_calls=auto)
        data = data.shuffle(int((64 << 20) / record_size))
    else:
        data = tf.data.TFRecordDataset(job.files, "GZIP" if job.gzip else "")
    data = data.batch(job.batch_size)
    data = (data.map(parse, num_parallel_calls=auto) if job.decode else data).prefetch(auto)

    def rows_in(batch):
        column = next(iter(batch.values())) if job.decode else batch
        return len(column[0] if isinstance(column, tuple) else column)

    return lambda: sum(map(rows_in, data.as_numpy_iterator()))


def tfrecord_package(job):
    """It checks no CRC, and gives one record at a time, which is left unbatched."""
    from tfrecord import reader

    names = {"int64": "int", "float32": "float", "bytes": "byte"}
    description = {name: names[dtype] for name, (dtype, _) in KINDS[job.kind].features.items()}
    compression = "gzip" if job.gzip else None
    if job.decode:
        return lambda: sum(
            1 for _ in reader.tfrecord_loader(*job.files, None, description, compression_type=compression)
        )
    return lambda: sum(1 for _ in map(bytes, reader.tfrecord_iterator(*job.files, compression_type=compression)))


def bare_download(job):
    """32 ranges of 8 MiB at a time, dropped as they arrive."""
    import aiohttp

    async def download():
        async def fetch(url, start):
            async with session.get(url, headers={"Range": f"bytes={start}-{start + (8 << 20) - 1}"}) as reply:
                async for _ in reply.content.iter_chunks():
                    pass

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=32), read_bufsize=1 << 20) as session:
            await asyncio.gather(
                *(fetch(url, start) for url, size in sizes.items() for start in range(0, size, 8 << 20))
            )

    names = [file.rpartition("/")[2] for file in job.files]
    sizes = {
        f"{os.environ['AWS_ENDPOINT_URL']}/bucket/{name}": os.path.getsize(f"{os.environ['BENCH_DATA']}/{name}")
        for name in names
    }
    return lambda: asyncio.run(download())


def _records(job):
    import aiocontainer as ac

    with ac.blocking.TFRecordReader(*job.files) as reader:
        return list(reader)


def _out():
    return f"{os.environ['BENCH_DATA']}/written.tfrecord"


def write_ours(job, singly=False, durable=False):
    import aiocontainer as ac

    records = _records(job)

    async def write():
        async with ac.TFRecordWriter(_out(), durable=durable) as writer:
            if singly:
                for record in records:
                    await writer.write(record)
            else:
                await writer.write_many(records)
        return len(records)

    return lambda: asyncio.run(write())


def write_tf(job):
    import tensorflow as tf

    records = _records(job)

    def write():
        with tf.io.TFRecordWriter(_out()) as writer:
            for record in records:
                writer.write(record)
        return len(records)

    return write


def _columns(job):
    rows = 200 if "small" in job.files[0] else KINDS[job.kind].records // 20
    return KINDS[job.kind].columns(np.random.default_rng(0), rows), rows


def columns_ours(job):
    import aiocontainer as ac

    columns, rows = _columns(job)

    def write():
        with ac.blocking.TFRecordWriter(_out(), durable=False) as writer:
            writer.write_columns(columns)
        return rows

    return write


def columns_tf(job):
    import tensorflow as tf

    def feature(values):
        if values.dtype == np.int64:
            return tf.train.Feature(int64_list=tf.train.Int64List(value=values.tolist()))
        return tf.train.Feature(float_list=tf.train.FloatList(value=values.tolist()))

    def write():
        with tf.io.TFRecordWriter(_out()) as writer:
            for row in range(rows):
                features = tf.train.Features(feature={name: feature(column[row]) for name, column in columns.items()})
                writer.write(tf.train.Example(features=features).SerializeToString())
        return rows

    columns, rows = _columns(job)
    columns = {name: column.reshape(rows, -1) for name, column in columns.items()}
    return write
