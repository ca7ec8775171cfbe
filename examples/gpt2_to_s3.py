"""Streams GPT-2 to S3 and checks it against torch, both ways: `python examples/gpt2_to_s3.py BUCKET`.

It needs torch, boto3, safetensors and huggingface_hub, and uses the usual AWS settings.
"""

import asyncio
import io
import sys
import tempfile

import boto3
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import aiocontainer as ac


def check(what, loaded, weights):
    assert loaded.keys() == weights.keys()
    assert all(loaded[key].dtype == each.dtype and torch.equal(loaded[key], each) for key, each in weights.items())
    print(f"{what}: all {len(weights)} tensors are identical")


async def main(bucket):
    weights = load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))

    await ac.save(weights, f"s3://{bucket}/gpt2.pt")
    check("ac.load from S3", await ac.load(f"s3://{bucket}/gpt2.pt", framework="torch"), weights)

    body = boto3.client("s3").get_object(Bucket=bucket, Key="gpt2.pt")["Body"].read()
    check("torch.load of that object", torch.load(io.BytesIO(body), weights_only=True), weights)

    with tempfile.NamedTemporaryFile(suffix=".pt") as file:
        torch.save(weights, file.name)
        check("ac.load of a torch.save file", await ac.load(file.name, framework="torch"), weights)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
