"""The real Caffe2, in the interpreter that CAFFE2_PYTHON names, loads what we write and saves it again."""

import os
import subprocess

import numpy as np
import pytest

from aiocontainer import caffe2

from .support.helpers import assert_same
from .test_caffe2 import DTYPES, SAMPLES, random_array

pytestmark = pytest.mark.interop

LOAD_AND_SAVE = """
import numpy as np
from caffe2.python import core, workspace

where = dict(db_type="minidb", absolute_path=1)
workspace.RunOperatorOnce(core.CreateOperator("Load", [], [], db="ours.db", load_all=1, **where))
names = workspace.Blobs()
np.savez("fetched.npz", **{name: workspace.FetchBlob(name) for name in names if name.startswith("array ")})
workspace.RunOperatorOnce(core.CreateOperator("Save", names, [], db="theirs.db", **where))
"""


@pytest.mark.parametrize(
    "options", [{}, {"chunk_size": 0}, {"chunk_size": 4099}, {"fp16_as_bytes": True}, {"bytes_as_holder": True}]
)
async def test_caffe2_loads_what_we_write(tmp_path, options):
    assert "CAFFE2_PYTHON" in os.environ, "set CAFFE2_PYTHON to a Python that has torch 1.8.1"
    shapes = [(), (0, 3), (2, 3), (3, 400_001)]
    arrays = {f"array {dtype} {shape}": random_array(dtype, shape) for dtype in [*DTYPES, "bool"] for shape in shapes}
    others = await caffe2.load([SAMPLES / f"{name}.minidb" for name in ("strings", "qtensor", "training_state")])
    await caffe2.save(arrays | others, tmp_path / "ours.db", **options)
    command = [os.environ["CAFFE2_PYTHON"], "-I", "-c", LOAD_AND_SAVE]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    with np.load(tmp_path / "fetched.npz") as fetched:
        assert_same({name: fetched[name] for name in arrays}, arrays)
    assert_same(await caffe2.load(tmp_path / "theirs.db", names=arrays | others), arrays | others)
