"""Decodes JPEGs and crops them at random in worker threads, and resumes with exactly the same crops."""

import asyncio
import io
import tempfile

import numpy as np
from PIL import Image

import aiocontainer as ac

SIDE, CROP = 64, 48


def jpeg(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def augment(batch, rng):
    """All its randomness comes from `rng`, which the dataset derives from the position."""
    crops = []
    for encoded in batch["jpeg"]:
        pixels = np.asarray(Image.open(io.BytesIO(encoded)))
        top, left = rng.integers(0, SIDE - CROP + 1, 2)
        crops.append(pixels[top : top + CROP, left : left + CROP][:, :: rng.choice([1, -1])])
    return {"image": np.stack(crops), "label": batch["label"]}


async def main(folder):
    pixels = np.random.default_rng(0).integers(0, 256, (200, SIDE, SIDE, 3), np.uint8)
    async with ac.ShardedTFRecordWriter(folder + "/photos-{:05d}.tfrecord", max_records=50) as writer:
        await writer.write_columns({"jpeg": [jpeg(each) for each in pixels], "label": np.arange(200) // 50})

    features = {"jpeg": ac.Fixed("bytes"), "label": ac.Fixed("int32")}
    dataset = ac.Dataset(folder + "/photos-*", features, batch_size=16, shuffle=True, map=augment)
    async with dataset.open() as batches:
        for _ in range(5):
            await anext(batches)
        position = batches.position()
        unbroken = [batch["image"] async for batch in batches]
    async with dataset.open(resume=position) as batches:
        resumed = [batch["image"] async for batch in batches]

    assert all(np.array_equal(*pair) for pair in zip(unbroken, resumed, strict=True))
    print(f"the {len(resumed)} batches after resuming are identical")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(temporary))
