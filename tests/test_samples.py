"""Every sample checkpoint gives what its manifest says, and what torch gives."""

import hashlib
import io
import re
import sys
import types

import numpy as np
import pytest
import torch

import aiocontainer as ac

from .support.helpers import MANIFEST, SAMPLES, assert_same, chunked, raw, torch_bytes

NAMES = [name for name, about in MANIFEST.items() if "tensors" in about and not name.endswith(".json")]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def follow(node, path):
    for step in path:
        if isinstance(node, ac.Opaque):
            node = node.state
        if isinstance(step, dict):
            (step,) = [key for key in node if repr(key) == step["repr"]]
        node = node[step] if hasattr(node, "__getitem__") else getattr(node, step)
    return node


@pytest.mark.parametrize("name", NAMES)
async def test_tensors_match_the_manifest(name):
    tree = await ac.load(chunked((SAMPLES / name).read_bytes(), 1000))
    async with ac.open_checkpoint(SAMPLES / name) as checkpoint:
        for row in MANIFEST[name]["tensors"]:
            found, key = follow(tree, row["path"]), [*map(str, row["path"])]
            if isinstance(found, ac.CompoundTensor):
                assert (found.kind, found.parts.get("axis")) == (row["kind"], row.get("axis"))
                if found.kind == "meta":
                    assert (found.dtype, list(found.shape)) == (row["dtype"], row["shape"])
                    continue
                if found.kind == "quantized":
                    assert [np.array(found.parts[part]).tolist() for part in ("scale", "zero_point")] == [
                        row["scale"],
                        row["zero_point"],
                    ]
                key.append(row.get("part", "values"))
                found = found.parts[key[-1]]
            assert (list(found.shape), hashlib.sha256(raw(found)).hexdigest()) == (row["shape"], row["sha256"])
            assert found.dtype.name == row["dtype"] or row["dtype"].startswith(("q", "bits", "float4"))
            if row["kind"] != "numpy_scalar":
                assert raw(await checkpoint.read(".".join(key))) == raw(found)


@pytest.mark.parametrize("name", NAMES)
async def test_values_match_the_manifest(name, tinynet):
    tree = await ac.load(SAMPLES / name, framework="torch", allow=[tinynet.TinyNet])
    for row in MANIFEST[name].get("values", []):
        found = follow(tree, row["path"])
        if "attribute" in row:
            found = getattr(found, row["attribute"])
        if "length" in row:
            assert (type(found).__name__, len(found)) == (row["type"], row["length"])
        else:
            assert repr(dict(found) if row.get("attribute") == "_metadata" else found) == row["repr"]


@pytest.fixture
def tinynet(monkeypatch):
    module = types.ModuleType("tinynet")
    module.TinyNet = type("TinyNet", (torch.nn.Module,), {"__module__": "tinynet"})
    monkeypatch.setitem(sys.modules, "tinynet", module)
    return module


def torch_load(source, weights_only=False):
    encoding = {"encoding": "latin1"} if "py2_numpy" in str(source) else {}
    return torch.load(source, map_location="cpu", weights_only=weights_only, **encoding)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("script.pt", "zip_torch1_4_opt_in.pt")])
async def test_loading_and_saving_again_equal_torch(name, tinynet):
    expected = torch_load(SAMPLES / name)
    assert_same(await ac.load(SAMPLES / name, framework="torch", allow=[tinynet.TinyNet]), expected)
    await ac.save(await ac.load(SAMPLES / name, framework="torch"), again := io.BytesIO())
    weights_only = MANIFEST[name]["weights_only"] and "nested" not in name  # which torch no longer allows
    assert_same(torch_load(io.BytesIO(again.getvalue()), weights_only), expected)


@pytest.mark.parametrize("name", ["sparse.pt", "quantized.pt", "meta_nested.pt", "dtypes_v2.pt", "whole_module.pt"])
async def test_a_trip_through_numpy(name, tinynet):
    await ac.save(await ac.load(SAMPLES / name), again := io.BytesIO())
    again.seek(0)
    actual, expected = torch_load(again), torch_load(SAMPLES / name)
    if name == "whole_module.pt":  # numpy has no parameters
        actual, expected = actual.state_dict(), expected.state_dict()
    assert_same(actual, expected)


async def test_a_frozen_torchscript_module_keeps_its_weights():
    """The sample is torch 1.8.1's `jit.freeze` of a `Linear(3, 4)` with this bias, less its debug record."""
    async with ac.open_checkpoint(SAMPLES / "script_frozen.pt") as checkpoint:
        assert raw(np.arange(4, dtype=np.float32)) in [raw(array) async for _, array in checkpoint.stream()]


async def test_every_dtype_that_torch_saves():
    bits, state = torch.arange(32, dtype=torch.uint8) % 2, {}
    for dtype in {each for each in vars(torch).values() if type(each) is torch.dtype}:
        if not re.fullmatch(r"torch\.(q.*|u?int[1-7])", str(dtype)):  # quantized, or torch cannot save it
            state[str(dtype)] = bits.clone().view(dtype)
    assert len(state) >= 29
    for framework in "torch", "numpy":
        await ac.save(await ac.load(torch_bytes(state), framework=framework), again := io.BytesIO())
        for name, tensor in torch_load(io.BytesIO(again.getvalue())).items():
            assert torch.equal(tensor.view(torch.uint8), bits)
            assert str(tensor.dtype) == name or (framework == "numpy" and re.search("bits|_x2", name))
