"""Checked by mypy, as a user's program would be. Each ignore must be needed."""

from typing import assert_type

import aiocontainer as ac
from aiocontainer.runtime.buffers import ByteArray


async def awaiting() -> None:
    assert_type(await ac.load_into("a.pt", {}), ac.LoadReport)
    await ac.save({}, "a.pt", format="onnx")  # type: ignore[arg-type]
    async with ac.TFRecordReader("a") as reader:
        assert_type([record async for record in reader], list[bytes])


def blocking() -> None:
    assert_type(ac.blocking.load_into("a.pt", {}), ac.LoadReport)
    ac.blocking.load("a.pt", framework="jax")  # type: ignore[arg-type]
    ac.blocking.save({}, "a.pt", durabel=False)  # type: ignore[call-arg]
    ac.blocking.ArchiveWriter("a.zip", alignment="64")  # type: ignore[arg-type]
    with ac.blocking.open_checkpoint("a.pt") as checkpoint:
        assert_type(checkpoint.tensors, dict[str, ac.TensorInfo])
    with ac.blocking.ArchiveReader("a.zip") as archive:
        assert_type(archive.read_many(["a"]), dict[str, ByteArray])
        archive.read(1)  # type: ignore[arg-type]
    with ac.blocking.TFRecordReader("a") as reader:
        assert_type(list(reader.batches(2)), list[list[bytes]])
        assert_type(reader.read_at(0), tuple[bytes, int] | None)
    with ac.blocking.KeyedWriter("a") as writer:
        assert_type(writer.write(b""), int)
    with ac.blocking.Checkpoints("run") as run:
        assert_type(run.latest(), tuple[int, str] | None)
