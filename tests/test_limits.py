"""Input past a limit is refused, in little memory. `make soak` also holds the refusals to a second."""

import json
import pickle
import re
import zipfile

import numpy as np
import pytest

import aiocontainer as ac

from .support.excess import CASES
from .support.formats import soak
from .support.helpers import ROOT, python, rezip

pytestmark = pytest.mark.soak


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    code, folder = "from tests.support.excess import main; main()", tmp_path_factory.mktemp("excess")
    found = json.loads(python(code, folder, cwd=ROOT).stdout)
    print("The slowest and the largest refusal:", *(max(found.items(), key=lambda item: item[1][n]) for n in (1, 2)))
    return found


@pytest.mark.parametrize("name", CASES)
def test_a_refusal(refusals, name):
    message, seconds, mebibytes = refusals[name]
    assert re.search(CASES[name][1], message)
    assert mebibytes < 200
    assert seconds < soak(np.inf, 1)


async def test_what_users_bring_is_below_the_limits():
    state = {
        "zeros": [0] * 1_000_000,
        "flags": [True, None] * 200_000,
        "history": [{"step": step, "loss": [step / 7]} for step in range(100_000)],
        "pairs": {(step, -step): step << 70 for step in range(20_000)},
        "k" * 300: [()] * 20_000,
    }
    data = rezip({"data.pkl": pickle.dumps(state, 2)}, compression=zipfile.ZIP_DEFLATED)
    assert await ac.load(data, keys=list(state)) == state


async def test_one_shard_under_many_names_is_loaded_once(tmp_path):
    await ac.save({"a": np.ones(9), "b": np.ones(9)}, tmp_path / "s.safetensors")
    index = {"weight_map": {"a": "s.safetensors", "b": "././s.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    totals = []
    await ac.load(tmp_path, progress=lambda _, total: totals.append(total))
    assert set(totals) == {2 * 9 * 8}
