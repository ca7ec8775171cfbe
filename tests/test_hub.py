import copy
import re

import numpy as np
import pytest
import torch
import transformers
from aiohttp import web

import aiocontainer as ac

from .support.helpers import assert_same
from .support.mock import MockServer

OLD, NEW = "a" * 40, "b" * 40
STATE = {"a": np.arange(200_000), "b": np.ones(200_000)}


@pytest.fixture
def hub(mock, tmp_path, monkeypatch):
    """A repository whose `main` moves on as soon as it has been asked for. Its files are on another origin."""

    async def answer(request, seen):
        if seen.headers.get("Authorization") != "Bearer hf_token":
            return web.Response(status=401)
        if seen.path == "/api/models/me/model/revision/main":
            commit = OLD if len(mock.seen) == 1 else NEW
            return web.json_response({"sha": commit, "siblings": [{"rfilename": name} for name in mock.cdn.objects]})
        if match := re.fullmatch(f"/me/model/resolve/{OLD}/(.*)", seen.path):
            return web.Response(status=302, headers={"Location": f"{mock.cdn.url}/bucket/{match[1]}?signed=1"})

    for name in "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_ENDPOINT", mock.url)
    (tmp_path / "token").write_text("hf_token\n")
    with MockServer() as mock.cdn:
        ac.blocking.save(STATE, "s3://bucket", max_shard_size="2MB", storage_options=mock.cdn.options)
        mock.fault, mock.cdn.seen = answer, []
        yield mock


@pytest.mark.parametrize(
    "location",
    [
        "hf://me/model",
        "hf://me/model@main/model.safetensors.index.json",
        "{hub}/me/model",
        "{hub}/me/model/blob/main/model.safetensors.index.json?download=true",
    ],
)
async def test_one_commit_and_the_token_stays_home(hub, location):
    assert_same(await ac.load(location.format(hub=hub.url)), STATE)
    assert hub.cdn.seen
    assert not any("Authorization" in seen.headers for seen in hub.cdn.seen)


async def test_the_cache_and_offline_mode(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(FileNotFoundError, match="HF_HUB_OFFLINE"):
        await ac.load("hf://me/model")
    repo = tmp_path / "hub/models--me--model"
    (repo / "snapshots" / OLD).mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(OLD)
    for name, data in hub.cdn.objects.items():
        (repo / "snapshots" / OLD / name).write_bytes(data)
    assert_same(await ac.load("hf://me/model"), STATE)
    assert hub.seen == []
    monkeypatch.delenv("HF_HUB_OFFLINE")
    assert_same(await ac.load("hf://me/model"), STATE)
    assert (len(hub.seen), hub.cdn.seen) == (1, [])
    with pytest.raises(FileNotFoundError):  # main has moved on, so the cache is not used
        await ac.load("hf://me/model")
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")
    with pytest.raises(ac.StorageError, match="set HF_HUB_OFFLINE=1"):  # the cache may be of an older commit
        await ac.load("hf://me/model", storage_options={"retries": 0})


async def test_mistakes(hub):
    with pytest.raises(PermissionError, match="HF_TOKEN"):
        await ac.load("hf://me/model", storage_options={"anonymous": True})
    for location in "hf://model", "hf://me/model/../../token", "hf://me/model@..%2Fx/a":
        with pytest.raises(ac.UsageError, match="has the form"):
            await ac.load(location)


MODELS = {
    "openai-community/gpt2": (transformers.GPT2Model, {"input_ids": torch.arange(8)[None]}),
    "google-t5/t5-small": (
        transformers.T5ForConditionalGeneration,
        {"input_ids": torch.arange(8)[None], "decoder_input_ids": torch.arange(4)[None]},
    ),
    "microsoft/resnet-50": (transformers.ResNetForImageClassification, {"pixel_values": torch.rand(1, 3, 64, 64)}),
}


@pytest.mark.hub
@pytest.mark.parametrize("repo", MODELS)
def test_real_models_give_the_stock_loaders_outputs(repo, tmp_path, monkeypatch):
    kind, inputs = MODELS[repo]
    stock = copy.deepcopy(kind.from_pretrained(repo)).eval()  # kernels round differently on its unaligned mapping
    torch.save(stock.state_dict(), tmp_path / "converted.pt")
    for source in f"hf://{repo}", tmp_path / "converted.pt", f"https://huggingface.co/{repo}":
        model = kind(stock.config).eval()
        report = ac.blocking.load_into(source, model, strict=False)
        assert report.missing == []
        with torch.no_grad():
            assert torch.equal(model(**inputs)[0], stock(**inputs)[0])
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))  # so that the last is really fetched
